"""Products with MXFP4 weights, which are unpacked on the chip. Idle experts are never read."""

from typing import Any

import attrs
import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_cairn_ascend_triton._launching import inlined, kernel, offer, on_cube_cores

_FORMAT = "triton"
_GROUP, _QUARTERS = 32, 4
_ROWS, _DEPTH, _WORDS = 64, 128, 64
_BYTES_AT_ONCE = 1 << 25


@inlined
def _add_quarter(
    sums: tl.tensor,
    inputs: tl.tensor,
    top: tl.tensor,
    scales: tl.tensor,
    mask: tl.tensor,
    DEPTH: tl.constexpr,
    WORDS: tl.constexpr,
) -> tl.tensor:
    """Multiply by the codes in the `top` four bits."""
    # As fp16's sign, lowest two bits of exponent and highest of mantissa: its value / 2 ** 14.
    values = ((top >> 3) & -0x7200).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    exponents = tl.load(scales, mask, 0).to(tl.float32).to(tl.int32) + (128 + 14)
    factors = (exponents << 23).to(tl.float32, bitcast=True)
    weights = tl.reshape(values, [DEPTH // 32, 32, WORDS]) * factors[:, None, :]
    return tl.dot(inputs, tl.reshape(weights, [DEPTH, WORDS]).to(inputs.dtype), sums)


@inlined
def _put_quarter(
    out: tl.tensor,
    sums: tl.tensor,
    biases: tl.tensor,
    place: tl.tensor,
    words: tl.tensor,
    lines_held: tl.tensor,
    words_held: tl.tensor,
) -> None:
    if biases is not None:
        sums += tl.load(biases + place + words, words_held, 0.0).to(tl.float32)
    tl.store(out, sums.to(out.dtype.element_ty), lines_held & words_held)


def _reached(a: Any) -> tuple[float, float]:
    """The rows that are multiplied, and the matrices that are read."""
    if a.expert_counts is None:
        return a.rows, 1
    return float(a.expert_counts.sum()), float(a.expert_counts.clamp(max=1).sum())


def _moved(a: Any) -> float:
    (rows, matrices), stored = _reached(a), (a.codes, a.scales, a.biases)
    each = sum(x.nbytes for x in stored if x is not None) / a.EXPERTS
    return float(rows * 2 * (a.INPUTS + 4 * a.QUARTER) + matrices * each + 8 * a.EXPERTS)


@kernel(_moved, lambda a: 2 * _reached(a)[0] * a.INPUTS * 4 * a.QUARTER)
def mxfp4_product(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    expert_counts: tl.tensor,
    out: tl.tensor,
    rows: int,
    row_stride: int,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    QUARTER: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    tiles, programs = (QUARTER + WORDS - 1) // WORDS, tl.num_programs(0)
    lines, words = tl.arange(0, ROWS)[:, None], tl.arange(0, WORDS)[None, :]
    depths, groups = tl.arange(0, DEPTH), tl.arange(0, DEPTH // 32)[:, None]
    # The tiles of all experts are dealt out in turn. This program's next is `turn` tiles on.
    start, turn = 0, tl.program_id(0)
    for expert in range(EXPERTS):
        count = rows if expert_counts is None else tl.load(expert_counts + expert).to(tl.int32)
        if count > 0:
            items = tl.cdiv(count, ROWS) * tiles
            for item in range(turn, items, programs):
                first, word = item // tiles * ROWS, item % tiles * WORDS
                lines_held, words_held = lines < count - first, words < QUARTER - word
                source = x + (start + first).to(tl.int64) * row_stride
                own_codes = codes + expert.to(tl.int64) * (INPUTS * QUARTER) + word
                own_scales = scales + expert.to(tl.int64) * (INPUTS // 8 * QUARTER) + word
                a = tl.zeros([ROWS, WORDS], tl.float32)
                b = tl.zeros([ROWS, WORDS], tl.float32)
                c = tl.zeros([ROWS, WORDS], tl.float32)
                d = tl.zeros([ROWS, WORDS], tl.float32)
                for depth in range(0, INPUTS, DEPTH):
                    inputs = tl.load(
                        source + depth + (lines * row_stride + depths[None, :]),
                        lines_held & (depths[None, :] < INPUTS - depth),
                        0.0,
                    )
                    packed = tl.load(
                        own_codes + depth * QUARTER + (depths[:, None] * QUARTER + words),
                        (depths[:, None] < INPUTS - depth) & words_held,
                        0,
                    )
                    at = own_scales + depth // 8 * QUARTER + (groups * (4 * QUARTER) + words)
                    mask = (groups < (INPUTS - depth) // 32) & words_held
                    a = _add_quarter(a, inputs, packed << 12, at, mask, DEPTH, WORDS)
                    b = _add_quarter(b, inputs, packed << 8, at + QUARTER, mask, DEPTH, WORDS)
                    c = _add_quarter(c, inputs, packed << 4, at + 2 * QUARTER, mask, DEPTH, WORDS)
                    d = _add_quarter(d, inputs, packed, at + 3 * QUARTER, mask, DEPTH, WORDS)
                to = out + (start + first).to(tl.int64) * (4 * QUARTER) + word
                to += lines * (4 * QUARTER) + words
                place = expert * (4 * QUARTER) + word
                # fmt: off
                _put_quarter(to, a, biases, place, words, lines_held, words_held)
                _put_quarter(
                    to + QUARTER, b, biases, place + QUARTER, words, lines_held, words_held)
                _put_quarter(
                    to + 2 * QUARTER, c, biases, place + 2 * QUARTER, words, lines_held, words_held)
                _put_quarter(
                    to + 3 * QUARTER, d, biases, place + 3 * QUARTER, words, lines_held, words_held)
                # fmt: on
            start += count
            turn = (turn + programs - items % programs) % programs


def _pack(weight: Any) -> Any:
    """The codes as int16 [matrices, inputs, outputs / 4], with one of each quarter of the outputs.

    So a tile of words gives four tiles of weights, and none of their elements has to move.
    The scales become int8 [matrices, groups, outputs], less 128.
    """
    rows, quarter = weight.rows, weight.rows // _QUARTERS
    plain = weight.codes.reshape(-1, _QUARTERS, quarter, weight.columns // 2)
    codes = plain.new_empty(len(plain), weight.columns, quarter, 2)
    together = max(1, min(len(plain) // 8, _BYTES_AT_ONCE // plain[0].nbytes))
    for source, target in zip(plain.split(together), codes.split(together), strict=True):
        # Ascend shifts bytes on a slower unit.
        odd = source // 16
        by_column = torch.stack([source - 16 * odd, odd], -1).flatten(-2).unflatten(1, (2, 2))
        target.copy_((by_column[:, :, 0] + 16 * by_column[:, :, 1]).permute(0, 3, 2, 1))
    scales = weight.scales.reshape(len(plain), rows, -1).mT.clone(
        memory_format=torch.contiguous_format
    )
    signed = (scales + 128).view(torch.int8)
    return attrs.evolve(
        weight, codes=codes.flatten(2).view(torch.int16), scales=signed, format=_FORMAT
    )


def _takes(weight: Any) -> bool:
    return weight.dtype in (torch.float16, torch.bfloat16) and weight.rows % _QUARTERS == 0


def _multiply(x: Tensor, weight: Any, biases: Tensor | None, counts: Tensor | None) -> Tensor:
    inputs = x.reshape(-1, weight.columns).to(weight.dtype)
    inputs = inputs if inputs.stride(1) == 1 else inputs.contiguous()
    out, rows = inputs.new_empty(*x.shape[:-1], weight.rows), len(inputs)
    experts, _, quarter = weight.codes.shape
    items = (min(rows, experts) + (rows - 1) // _ROWS) * triton.cdiv(quarter, _WORDS)
    mxfp4_product[on_cube_cores(items)](
        *(inputs, weight.codes, weight.scales, biases, counts, out, rows, inputs.stride(0)),
        *(experts, weight.columns, quarter, _ROWS, _DEPTH, _WORDS),
    )
    return out.to(x.dtype)


def _is_packed(x: Tensor, weight: Any, *_: object) -> bool:
    return bool(weight.format == _FORMAT)


def _takes_biased(x: Tensor, product: Any, biases: Tensor, counts: Tensor) -> bool:
    name = getattr(getattr(product, "operation", None), "name", None)
    return name == "grouped_mxfp4" and _is_packed(x, product.weight)


KERNELS = [
    offer("vllm_cairn_mxfp4.ops:pack_mxfp4", _pack, _takes),
    offer(
        "vllm_cairn_mxfp4.ops:mxfp4_linear",
        lambda x, weight, bias: _multiply(x, weight, bias, None),
        _is_packed,
    ),
    offer(
        "vllm_cairn_mxfp4.ops:grouped_mxfp4",
        lambda x, weight, counts: _multiply(x, weight, None, counts),
        _is_packed,
    ),
    offer(
        "vllm_cairn_moe.ops:biased_product",
        lambda x, product, biases, counts: _multiply(x, product.weight, biases, counts),
        _takes_biased,
    ),
]
