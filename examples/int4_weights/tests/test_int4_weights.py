"""compressed-tensors packs the checkpoint, and transformers runs what that stands for."""

import json
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import load_file, save_file
from vllm import SamplingParams

from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate, statistics
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.transcripts import LONG_PROMPT

PARAMS = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=1, seed=0)


def quantize(path, with_int8):
    """The MLPs get 4 bits, and the attention W8A8 or floats. Returns the rounded model."""
    reference, file = Reference(path), Path(path, "model.safetensors")
    tensors = load_file(file)
    for name, layer in reference.module.named_modules():
        if name.endswith("_proj") and ("mlp" in name or with_int8):
            weight, narrow = layer.weight.data, "mlp" in name
            groups = weight.view(len(weight), -1, 32 if narrow else weight.shape[1])
            scales = groups.abs().amax(2, keepdim=True) / (7 if narrow else 127)
            codes = (groups / scales).round()
            groups.copy_(codes * scales)
            codes, tensors[f"{name}.weight_scale"] = codes.flatten(1).char(), scales[..., 0]
            tensors[f"{name}.weight"] = codes
            if narrow:
                tensors[f"{name}.weight_packed"] = pack_to_int32(tensors.pop(f"{name}.weight"), 4)
                tensors[f"{name}.weight_shape"] = torch.tensor(weight.shape)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)

    four = preset_name_to_scheme("W4A16", ["re:.*mlp.*"]).model_dump(mode="json")
    four["weights"]["group_size"] = 32
    groups = {"four": four | {"format": "pack-quantized"}}
    if with_int8:
        groups["eight"] = preset_name_to_scheme("W8A8", ["Linear"]).model_dump(mode="json")
    config = json.loads(Path(path, "config.json").read_text())
    config["quantization_config"] = {"quant_method": "compressed-tensors", "config_groups": groups}
    Path(path, "config.json").write_text(json.dumps(config))
    return reference


# Rounding W8A8's inputs costs about 0.1, and 4-bit layers that were read wrongly several units.
@pytest.mark.parametrize(("with_int8", "limit"), [(False, TOLERANCE), (True, 0.3)])
def test_it_shares_a_checkpoint(tmp_path, with_int8, limit):
    reference = quantize(
        path := tiny_checkpoint(tmp_path, "llama", intermediate_size=96), with_int8
    )
    with engine(path, enforce_eager=True) as llm:
        outputs = generate(llm, [LONG_PROMPT[:40]], PARAMS)
        calls = {name: sum(own.values()) for name, own in statistics(llm)["kernels"].items()}
    assert reference.worst_error(outputs) < limit
    assert calls["int4_linear"] > 0
    assert calls.get("int8_linear", 0) == calls["int4_linear"] * with_int8
