"""Float checkpoints rewritten in ModelSlim's and compressed-tensors' int8 formats."""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

__all__: list[str] = []

DESCRIPTION = "quant_model_description.json"
WEIGHTS = "quant_model_weights-00001-of-00001.safetensors"

_INPUT_OFFSET = -9
_LINEAR = re.compile(
    r"(?<!eh)(?<!weights)_proj(_with_mqa|_qkv|_z)?$|experts\.(\d+\.)?w\d$|attn\.w(q_.|kv|o_.)$"
    r"|visual\.blocks\.\d+\.(attn\.(qkv|proj)|mlp\.linear_fc\d)$"
)


def as_published(layer: str) -> str:
    """The schemes of most checkpoints: static attention, and dynamic MLPs and experts."""
    return "W8A8" if "attn" in layer else "W8A8_DYNAMIC"


def modelslim_copy(
    source: str,
    folder: Path,
    scheme_of: Callable[[str], str] = as_published,
    bits: bool = False,
    head: bool = False,
) -> str:
    """`scheme_of` a layer is FLOAT or a label of W8A8. With `bits`, deq_scale is int64."""
    tensors, layers = _copied(source, folder, head)
    description = dict.fromkeys(tensors, "FLOAT")
    for layer in layers:
        if (scheme := scheme_of(layer)) == "FLOAT":
            continue
        codes, scales = _rounded(tensors[f"{layer}.weight"])
        parts = {"weight_scale": scales, "weight_offset": torch.zeros_like(scales)}
        if scheme != "W8A8_DYNAMIC":
            both = scales[:, 0] * _input_scale(layer)
            bias = tensors.get(f"{layer}.bias", 0) / both - _INPUT_OFFSET * codes.sum(1)
            parts = (parts if scheme == "W8A8_MIX" else {}) | {
                "deq_scale": both.view(torch.int32).long() if bits else both,
                "quant_bias": bias.round().int(),
                "input_scale": torch.tensor([_input_scale(layer)]),
                "input_offset": torch.tensor([float(_INPUT_OFFSET)]),
            }
        for name, tensor in (parts | {"weight": codes}).items():
            tensors[f"{layer}.{name}"], description[f"{layer}.{name}"] = tensor, scheme
    save_file(tensors, folder / WEIGHTS)
    others: dict[str, Any] = {"version": "1.0.0", "group_size": 0, "metadata": {}}
    (folder / DESCRIPTION).write_text(json.dumps(description | others, indent=1))
    return str(folder)


def compressed_tensors_copy(
    source: str, folder: Path, static: bool = False, head: bool = False
) -> str:
    tensors, layers = _copied(source, folder, head)
    for layer in layers:
        codes, scales = _rounded(tensors[f"{layer}.weight"])
        tensors |= {f"{layer}.weight": codes, f"{layer}.weight_scale": scales}
        if static:
            tensors[f"{layer}.input_scale"] = torch.tensor([_input_scale(layer)])
            tensors[f"{layer}.input_zero_point"] = torch.tensor([_INPUT_OFFSET], dtype=torch.int8)
    save_file(tensors, folder / "model.safetensors")
    int8 = {"type": "int", "num_bits": 8, "symmetric": True}
    inputs = {"strategy": "tensor" if static else "token", "symmetric": not static}
    group = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel"},
        "input_activations": int8 | inputs | {"dynamic": not static},
    }
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"group_0": group},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def _copied(source: str, folder: Path, head: bool) -> tuple[dict[str, Tensor], list[str]]:
    shutil.copytree(
        source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
    )
    tensors = load_file(Path(source) / "model.safetensors")
    layers = (name.removesuffix(".weight") for name in tensors if name.endswith(".weight"))
    return tensors, [
        layer for layer in layers if _LINEAR.search(layer) or (head and layer.endswith("lm_head"))
    ]


def _input_scale(layer: str) -> float:
    """Wide enough for most of a tiny model's activations."""
    return 0.15 if layer.endswith(("down_proj", "out_proj")) else 0.04


def _rounded(matrix: Tensor) -> tuple[Tensor, Tensor]:
    scales = matrix.float().abs().amax(1, keepdim=True) / 127
    return (matrix / scales).round().to(torch.int8), scales
