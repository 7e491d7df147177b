"""The tensors that stand beside an int8 matrix, in either kind of checkpoint."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from vllm_cairn import StartupError
from vllm_cairn.checkpoints import StoredTensor

WEIGHT_SCALES = "weight_scale", "deq_scale"
WEIGHT_OFFSETS = "weight_offset", "weight_zero_point"
INPUT_OFFSETS = "input_offset", "input_zero_point"
STATIC = "deq_scale", "quant_bias", "input_scale", "input_offset"
"""What ModelSlim stores for inputs with a fixed scale."""
COMPANIONS = *WEIGHT_SCALES, *WEIGHT_OFFSETS, *INPUT_OFFSETS, "input_scale", "quant_bias"

EITHER_WAY = "W8A8_MIX"
"""ModelSlim's label for a layer with both kinds of scales. A token's own is the more exact."""

INCOMPLETE = "Check that the files are whole, and that all come from one run of the quantizer."


def check_layer(tensors: Mapping[str, StoredTensor], layer: str, needed: Iterable[str]) -> None:
    """Refuse an int8 `layer` that lacks a `needed` tensor, or whose tensors do not fit together."""
    if (weight := tensors.get(f"{layer}.weight")) is None:
        file = tensors[f"{layer}.weight_scale"].file
        raise StartupError(f"{file} has {layer}.weight_scale without its weight.", INCOMPLETE)
    if weight.dtype != "I8" or len(weight.shape) != 2:
        raise StartupError(
            f"{layer}.weight in {weight.file} is {weight.dtype} {list(weight.shape)}, but a W8A8 "
            "layer has an I8 matrix.",
            INCOMPLETE,
        )
    for name in needed:
        if f"{layer}.{name}" not in tensors:
            raise StartupError(f"{weight.file} has {layer}.weight without its {name}.", INCOMPLETE)
    for name in COMPANIONS:
        rows = 1 if name.startswith("input_") else weight.shape[0]
        tensor = tensors.get(f"{layer}.{name}")
        if tensor and tensor.shape not in ((), (1,), (rows,), (rows, 1)):
            raise StartupError(
                f"{layer}.{name} in {tensor.file} is {list(tensor.shape)}, but W8A8 has {rows} "
                "values there.",
                INCOMPLETE,
            )


def scales_of(tensor: Tensor) -> Tensor:
    """As fp32. For a model that is not bf16, ModelSlim keeps their bits in an int64."""
    scales = tensor.int().view(torch.float32) if tensor.dtype is torch.int64 else tensor.float()
    if not scales.isfinite().all():
        raise ValueError("it has a scale that is not finite")
    return scales


def require_symmetric(offsets: Tensor) -> None:
    if offsets.any():
        raise ValueError("it is not zero, and only symmetric weights are supported")
