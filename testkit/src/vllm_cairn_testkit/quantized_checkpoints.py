"""Float checkpoints rewritten in the formats with groups, and in FP8 and MXFP4."""

import json
import re
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

__all__: list[str] = []

Parts = dict[str, Tensor]

DESCRIPTION = "quant_model_description.json"

_LINEAR = re.compile(
    r"(?<!eh)(?<!weights)(?<!res)_proj(_with_mqa|_qkv|_z)?$|experts\.(\d+\.)?w\d$|attn\.w(q_.|kv|o_.)$"
    r"|indexer\.w(k|q_b)$"
)
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@attrs.frozen
class Format:
    """What `write` makes of a matrix, and what config.json or ModelSlim's description says."""

    write: Callable[[Tensor], Parts]
    declaration: dict[str, Any] | str


def quantized_copy(
    source: str, folder: Path, format: Format, format_of: Callable[[str], Any] | None = None
) -> str:
    """`format_of` a layer may give another `Format` of the same tool, or None for floats."""
    ignored = shutil.ignore_patterns("*.safetensors")
    shutil.copytree(source, folder, ignore=ignored, dirs_exist_ok=True)
    tensors = load_file(Path(source) / "model.safetensors")
    labels: dict[str, Any] = dict.fromkeys(tensors, "FLOAT")
    for layer in [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]:
        if _LINEAR.search(layer) and (own := format_of(layer) if format_of else format):
            for last, tensor in own.write(tensors.pop(f"{layer}.weight").float()).items():
                tensors[f"{layer}.{last}"] = tensor.contiguous()
                labels[f"{layer}.{last}"] = own.declaration
    save_file(tensors, folder / "model.safetensors")
    if isinstance(format.declaration, str):
        (folder / DESCRIPTION).write_text(json.dumps(labels | {"version": "1.0.0"}))
    else:
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = format.declaration
        (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def awq(group: int = 32) -> Format:
    def write(matrix: Tensor) -> Parts:
        codes, scales, zeros, _ = _integers(matrix, 4, group, symmetric=False)
        words = partial(_words, bits=4, places=[0, 4, 1, 5, 2, 6, 3, 7])
        return {"qweight": words(codes.T), "qzeros": words(zeros.T), "scales": scales.T.half()}

    said = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True}
    return Format(write, said | {"version": "gemm"})


def gptq(group: int = 32, bits: int = 4, symmetric: bool = True, ordered: bool = False) -> Format:
    def write(matrix: Tensor) -> Parts:
        codes, scales, zeros, groups = _integers(matrix, bits, group, symmetric, ordered)
        return {
            "qweight": _words(codes, bits).T,
            "qzeros": _words(zeros.T - 1, bits),
            "scales": scales.T.half(),
            "g_idx": groups.int(),
        }

    said = {"quant_method": "gptq", "bits": bits, "group_size": group}
    return Format(write, said | {"sym": symmetric, "desc_act": ordered})


def compressed(
    group: int = 32,
    bits: int = 4,
    symmetric: bool = True,
    ordered: bool = False,
    int8_inputs: bool = False,
) -> Format:
    """compressed-tensors' integers, which that library packs. A `group` of -1 is a whole row."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    def write(matrix: Tensor) -> Parts:
        codes, scales, zeros, groups = _integers(matrix, bits, group, symmetric, ordered)
        signed, middle = ((each - 2 ** (bits - 1)).to(torch.int8) for each in (codes, zeros))
        parts = {
            "weight_packed": pack_to_int32(signed, bits),
            "weight_scale": scales,
            "weight_shape": torch.tensor(matrix.shape),
        }
        if not symmetric:
            parts["weight_zero_point"] = pack_to_int32(middle, bits, packed_dim=0)
        return parts | ({"weight_g_idx": groups.int()} if ordered else {})

    sharing = {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    weights = {"num_bits": bits, "symmetric": symmetric, **sharing}
    inputs = {"num_bits": 8, "strategy": "token", "dynamic": True} if int8_inputs else None
    return Format(write, _compressed("pack-quantized", weights, inputs))


def modelslim_w4a8(group: int = -1) -> Format:
    def write(matrix: Tensor) -> Parts:
        codes, scales, _, _ = _integers(matrix, 4, group, symmetric=True)
        first = scales.amax(1, keepdim=True)
        parts = {
            "weight": ((codes ^ 8)[::2] + 16 * (codes ^ 8)[1::2]).to(torch.uint8).view(torch.int8),
            "weight_scale": first,
            "weight_offset": 0 * first,
            "scale_bias": 8 * matrix.sum(1, keepdim=True),
        }
        second = {"weight_scale_second": scales / first, "weight_offset_second": 0 * scales}
        return parts | (second if group > 0 else {})

    return Format(write, "W4A8_DYNAMIC")


def modelslim_int8(label: str) -> Format:
    """W8A8_DYNAMIC, or W8A16 with offsets."""

    def write(matrix: Tensor) -> Parts:
        codes, scales, zeros, _ = _integers(matrix, 8, -1, symmetric=label != "W8A16")
        signed = (codes - 128).to(torch.int8)
        return {"weight": signed, "weight_scale": scales, "weight_offset": zeros - 128.0}

    return Format(write, label)


def fp8(block: Sequence[int] | str = (32, 32), scale: str = "weight_scale_inv") -> Format:
    """`block` may be "tensor", or "channel" as compressed-tensors has it. V4's is named "scale"."""

    def write(matrix: Tensor) -> Parts:
        named = {"tensor": matrix.shape, "channel": (1, matrix.shape[1])}
        rows, columns = named[block] if isinstance(block, str) else block
        peaks = functional.max_pool2d(matrix.abs()[None], (rows, columns), ceil_mode=True)[0]
        # Apart by more than the weights are, so that a neighbour's scale would show.
        drawn = torch.rand(peaks.shape, generator=torch.Generator().manual_seed(0))
        scales = peaks / 448 * (1 + 3 * drawn)
        if scale == "scale":
            scales = scales.log2().ceil().exp2().to(torch.float8_e8m0fnu)
        spread = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        values = (matrix / spread[: len(matrix), : matrix.shape[1]]).to(torch.float8_e4m3fn)
        if block == "tensor":
            return {
                "weight": values,
                "weight_scale": scales[0, 0],
                "input_scale": torch.tensor(1.0),
            }
        return {"weight": values, "weight_scale" if block == "channel" else scale: scales}

    if block == "channel":
        floats = {"num_bits": 8, "type": "float"}
        inputs = floats | {"strategy": "token", "dynamic": True}
        return Format(write, _compressed("float-quantized", floats | {"strategy": block}, inputs))
    sizes = {} if block == "tensor" else {"weight_block_size": list(block)}
    scaling = "static" if block == "tensor" else "dynamic"
    return Format(write, {"quant_method": "fp8", "activation_scheme": scaling, **sizes})


def mxfp4(deepseek: bool = False) -> Format:
    def write(matrix: Tensor) -> Parts:
        runs = matrix.unflatten(1, (-1, 32))
        exponents = (runs.abs().amax(2, keepdim=True) / 6).log2().ceil()
        sizes = ((runs.abs() / exponents.exp2())[..., None] - _E2M1).abs().argmin(-1)
        codes = (sizes + 8 * (runs < 0)).flatten(1)
        pairs = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
        scales = (exponents[..., 0] + 127).to(torch.uint8)
        if deepseek:
            return {"weight": pairs.view(torch.int8), "scale": scales.view(torch.float8_e8m0fnu)}
        return {"weight_packed": pairs, "weight_scale": scales}

    weights = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
    return Format(write, _compressed("mxfp4-pack-quantized", weights, None))


def _compressed(storage: str, weights: Any, inputs: Any) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": storage, "config_groups": {"0": group}}


def _integers(
    matrix: Tensor, bits: int, group: int, symmetric: bool, ordered: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The codes, the scales, the zero points, and each column's group."""
    columns, top = matrix.shape[1], 2**bits - 1
    groups = torch.arange(columns) // (group if group > 0 else columns)
    if ordered:  # Alike for matrices with the same inputs.
        groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(columns))]
    parts = [matrix[:, groups == each] for each in range(int(groups.max()) + 1)]
    low = torch.stack([part.amin(1) for part in parts], 1)
    high = torch.stack([part.amax(1) for part in parts], 1)
    scales = ((2 * torch.maximum(high, -low) if symmetric else high - low) / top).half().float()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    zeros = zeros.clamp(1, top)
    codes = ((matrix / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return codes.long(), scales, zeros.long(), groups


def _words(codes: Tensor, bits: int, places: Sequence[int] = ()) -> Tensor:
    shifts = bits * torch.tensor(places or range(32 // bits))
    return torch.sum(codes.unflatten(1, (-1, len(shifts))) << shifts, 2).int()
