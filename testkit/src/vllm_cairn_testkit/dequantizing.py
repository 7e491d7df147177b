"""The floats that a quantized checkpoint stands for, by each format's formula, in numpy."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

__all__: list[str] = []

_MARKS = "qweight", "weight_scale", "weight_scale_inv", "scale"
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def dequantized_copy(source: str, folder: Path) -> str:
    """The same model as a float checkpoint."""
    ignored = shutil.ignore_patterns("*.safetensors*", "quant*.json")
    shutil.copytree(source, folder, ignore=ignored, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    declared = config.pop("quantization_config", {})
    (folder / "config.json").write_text(json.dumps(config))
    tensors: dict[str, torch.Tensor] = {}
    for file in Path(source).glob("*.safetensors"):
        tensors |= load_file(file)
    for layer in {name.rpartition(".")[0] for name in tensors if name.split(".")[-1] in _MARKS}:
        names = [n for n in tensors if n.rpartition(".")[0] == layer and not n.endswith(".bias")]
        own = {name.rpartition(".")[2]: tensors.pop(name) for name in names}
        tensors[f"{layer}.weight"] = torch.tensor(_matrix(own, declared)).float().contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def _matrix(own: Mapping[str, torch.Tensor], declared: Mapping[str, Any]) -> Any:
    parts = {name: (x.double() if x.is_floating_point() else x).numpy() for name, x in own.items()}
    if "qweight" in parts:
        return _from_words(parts, declared)
    scales = next(parts[name] for name in _MARKS if name in parts)
    stored = parts.get("weight_packed", parts.get("weight"))
    assert stored is not None
    (group,) = list(declared.get("config_groups", {"": {"weights": {}}}).values())[:1]
    weights = group["weights"]
    if stored.dtype == np.float64:  # FP8.
        block = declared.get("weight_block_size") or weights.get("block_structure")
        return stored * (_spread(scales, block, stored.shape) if block else scales)
    if stored.dtype == np.uint8 or "scale" in parts:
        values = _E2M1[_fields(stored.view(np.uint8), 4, 2)]
        factors = scales if "scale" in parts else 2.0 ** (scales.astype(int) - 127)
        return values * factors.repeat(32, 1)
    bits, zeros = weights.get("num_bits", 8), parts.get("weight_offset", 0 * scales)
    if stored.dtype == np.int32:
        stored = _fields(stored, bits, 32 // bits) - 2 ** (bits - 1)
    elif len(stored) < len(scales):  # ModelSlim's pairs of rows.
        stored = (_fields(stored.view(np.uint8).T, 4, 2).T + 8) % 16 - 8
    if "weight_zero_point" in parts:
        zeros = _fields(parts["weight_zero_point"].T, bits, 32 // bits).T - 2 ** (bits - 1)
    if "weight_scale_second" in parts:
        scales, zeros = scales * parts["weight_scale_second"], parts["weight_offset_second"]
    columns = stored.shape[1]
    size = weights.get("group_size") or columns // scales.shape[1]
    groups = parts.get("weight_g_idx", np.arange(columns) // size)
    return (stored - zeros[: len(stored), groups]) * scales[:, groups]


def _from_words(parts: Mapping[str, Any], declared: Mapping[str, Any]) -> Any:
    scales = parts["scales"]
    bits = 32 * parts["qzeros"].shape[1] // scales.shape[1]
    zeros = _fields(parts["qzeros"], bits, 32 // bits)
    if parts["qweight"].shape[1] < scales.shape[1]:  # AWQ.
        places = np.arange(scales.shape[1]).reshape(-1, 8)[:, [0, 4, 1, 5, 2, 6, 3, 7]].flatten()
        codes, zeros = _fields(parts["qweight"], 4, 8)[:, places], zeros[:, places]
    else:
        codes = _fields(parts["qweight"].T, bits, 32 // bits).T
        zeros += declared.get("packing_format") != "auto_round"
    size = declared["group_size"] if len(scales) > 1 else len(codes)
    groups = parts.get("g_idx", np.arange(len(codes)) // size)
    return ((codes - zeros[groups]) * scales[groups]).T


def _fields(words: Any, bits: int, count: int) -> Any:
    each = words.astype(np.int64)[..., None] >> bits * np.arange(count) & (1 << bits) - 1
    return each.reshape(len(words), -1)


def _spread(scales: Any, block: Any, shape: tuple[int, ...]) -> Any:
    return np.kron(scales, np.ones(block))[: shape[0], : shape[1]]
