"""Run a real quantizer. usage: quantize.py TOOL-KIND SOURCE TARGET

It has a process of its own, because the tools change torch and transformers as they import.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TEXTS = [
    "A cairn is a heap of stones that marks a path where the ground shows none.",
    "def mean(values):\n    return sum(values) / len(values)  # 1, 2 and 6 give 3.",
]


def modelslim(kind, source, target):
    def scheme(scope, symmetric=True, dtype="int8"):
        return {"scope": scope, "symmetric": symmetric, "dtype": dtype, "method": "minmax"}

    def step(inputs, weights, include, *exclude):
        qconfig = {"act": inputs, "weight": weights}
        listed = {"include": [include], "exclude": ["lm_head", *exclude]}
        return {"type": "linear_quant", "qconfig": qconfig, **listed}

    by_token, by_row = scheme("per_token"), scheme("per_channel")
    steps = {
        "static": [step(scheme("per_tensor", symmetric=False), by_row, "*", "*down_proj")],
        "dynamic": [step(by_token, by_row, "*")],
        "w4a8": [
            step(by_token, by_row, "*self_attn*"),
            step(by_token, scheme("per_channel", dtype="int4"), "*mlp*", "*.gate"),
        ],
    }[kind]
    os.umask(0o027)  # It refuses files that others may write.
    with tempfile.TemporaryDirectory() as folder:
        texts, recipe = Path(folder, "texts.json"), Path(folder, "recipe.yaml")
        texts.write_text(json.dumps(TEXTS))
        spec = {"process": steps, "dataset": str(texts), "runner": "model_wise"}
        spec["save"] = [{"type": "ascendv1_saver", "part_file_size": 4}]
        recipe.write_text(json.dumps({"apiversion": "modelslim_v1", "spec": spec}))
        command = [Path(sys.executable).with_name("msmodelslim"), "quant", "--device", "cpu"]
        command += ["--model_type", "default", "--config_path", recipe]
        command += ["--model_path", source, "--save_path", target]
        subprocess.run(command, stdin=subprocess.DEVNULL, check=True)


def llmcompressor(kind, source, target):
    """`kind` is "static", "dynamic", "gptq", or one of its own schemes."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from transformers import AutoTokenizer

    groups = {
        "static": {
            "weights": {"num_bits": 8, "strategy": "channel"},
            "input_activations": {"num_bits": 8, "strategy": "tensor", "symmetric": False},
        },
        "gptq": {"weights": {"num_bits": 4, "group_size": 32, "actorder": "weight"}},
        "W4A16g64": {"weights": {"num_bits": 4, "group_size": 64}},
    }
    how, data = {"scheme": "W8A8" if kind == "dynamic" else kind, "targets": "Linear"}, {}
    if kind in groups:
        how = {"config_groups": {"group_0": {"targets": ["Linear"], **groups[kind]}}}
    if kind in ("static", "gptq", "FP8"):
        tokens = AutoTokenizer.from_pretrained(source)(TEXTS)
        data = {"dataset": Dataset.from_dict(dict(tokens)), "num_calibration_samples": len(TEXTS)}
    modifier = GPTQModifier if kind == "gptq" else QuantizationModifier
    oneshot(model=source, recipe=modifier(ignore=["lm_head"], **how), output_dir=target, **data)


def autoround(kind, source, target):
    """`kind` is its format, the bits, "sym" or "asym", and the group's size, with commas."""
    from auto_round import AutoRound

    format, bits, symmetry, group = kind.split(",")
    how = {"scheme": f"W{bits}A16", "sym": symmetry == "sym", "group_size": int(group)}
    tool = AutoRound(source, **how, iters=0, disable_opt_rtn=True, device_map="cpu")
    with tempfile.TemporaryDirectory() as folder:
        tool.quantize_and_save(folder, format=format)
        shutil.copytree(next(Path(folder).rglob("config.json")).parent, target)


if __name__ == "__main__":
    tool, _, kind = sys.argv[1].partition("-")
    tools = {each.__name__: each for each in (modelslim, llmcompressor, autoround)}
    tools[tool](kind, *sys.argv[2:])
