"""Run a real quantizer. usage: quantize.py KIND SOURCE TARGET

It has a process of its own, because both tools change torch and transformers as they import.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TEXTS = [
    "A cairn is a heap of stones that marks a path where the ground shows none.",
    "def mean(values):\n    return sum(values) / len(values)  # 1, 2 and 6 give 3.",
]


def modelslim(static, source, target):
    def scheme(scope, symmetric=True):
        return {"scope": scope, "symmetric": symmetric, "dtype": "int8", "method": "minmax"}

    inputs = scheme("per_tensor", symmetric=False) if static else scheme("per_token")
    step = {
        "type": "linear_quant",
        "qconfig": {"act": inputs, "weight": scheme("per_channel")},
        "include": ["*"],
        "exclude": ["lm_head", *(["*down_proj"] if static else [])],
    }
    os.umask(0o027)  # It refuses files that others may write.
    with tempfile.TemporaryDirectory() as folder:
        texts, recipe = Path(folder, "texts.json"), Path(folder, "recipe.yaml")
        texts.write_text(json.dumps(TEXTS))
        spec = {"process": [step], "dataset": str(texts), "runner": "model_wise"}
        spec["save"] = [{"type": "ascendv1_saver", "part_file_size": 4}]
        recipe.write_text(json.dumps({"apiversion": "modelslim_v1", "spec": spec}))
        command = [Path(sys.executable).with_name("msmodelslim"), "quant", "--device", "cpu"]
        command += ["--model_type", "default", "--config_path", recipe]
        command += ["--model_path", source, "--save_path", target]
        subprocess.run(command, stdin=subprocess.DEVNULL, check=True)


def llmcompressor(static, source, target):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import AutoTokenizer

    how = {"scheme": "W8A8", "targets": "Linear"}
    data = {}
    if static:
        group = {
            "targets": ["Linear"],
            "weights": {"num_bits": 8, "strategy": "channel"},
            "input_activations": {"num_bits": 8, "strategy": "tensor", "symmetric": False},
        }
        how = {"config_groups": {"group_0": group}}
        tokens = AutoTokenizer.from_pretrained(source)(TEXTS)
        data = {"dataset": Dataset.from_dict(dict(tokens)), "num_calibration_samples": len(TEXTS)}
    recipe = QuantizationModifier(ignore=["lm_head"], **how)
    oneshot(model=source, recipe=recipe, output_dir=target, **data)


if __name__ == "__main__":
    tool, _, kind = sys.argv[1].partition("-")
    {"modelslim": modelslim, "llmcompressor": llmcompressor}[tool](kind == "static", *sys.argv[2:])
