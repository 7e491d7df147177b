"""Turning unsigned codes by output into the operators' signed ones by input.

torch_npu's own conversion takes an int32 for each weight, and works on the host. This one works
on bytes, a slice at a time, and has no shifts or byte-wide logic, which run on a slower unit.
"""

import torch
from torch import Tensor
from torch.nn import functional

BYTES_AT_ONCE = 1 << 24
OUTPUTS_IN_WORD = 8
# As int16: the top bit of each byte, and of each nibble.
_SIGNS = {8: 0x8080 - 0x10000, 4: 0x8888 - 0x10000}


def signed_bytes(codes: Tensor) -> Tensor:
    """Int8 [..., columns, rows] for 8-bit `codes`, with the rows padded to whole words."""
    return _signed(_transposed(codes, 8, codes.shape[-1]), 8).view(torch.int8)


def signed_nibbles(codes: Tensor, bits: int, depth: int) -> Tensor:
    """Int4 in int32, as [..., depth, rows], with the rows padded to whole words.

    An 8-bit code becomes two outputs, of which the first is its low half.
    """
    return _signed(_transposed(codes, bits, depth), 4).view(torch.int32)


def by_group(values: Tensor) -> Tensor:
    """Floats as [..., groups, rows], with the same padding."""
    turned = padded(values.mT, -values.shape[-2] % OUTPUTS_IN_WORD)
    # With the strides that a single group would keep, CANN could take it for transposed.
    return turned.clone(memory_format=torch.contiguous_format)


def padded(x: Tensor, more: int) -> Tensor:
    return functional.pad(x, (0, more)) if more else x


def _signed(stored: Tensor, bits: int) -> Tensor:
    stored.view(torch.int16).bitwise_xor_(_SIGNS[bits])
    return stored


def _transposed(codes: Tensor, bits: int, depth: int) -> Tensor:
    stack = codes if codes.dim() == 3 else codes[None]
    (count, rows, width), in_byte = stack.shape, 8 // bits
    more = -rows % OUTPUTS_IN_WORD
    target = stack.new_zeros(count, depth, (rows + more) // in_byte)
    together = max(1, min(count // 8, BYTES_AT_ONCE // (rows * width)))
    step = max(1, BYTES_AT_ONCE // rows)
    for sources, targets in zip(stack.split(together), target.split(together), strict=True):
        for start in range(0, width, step):
            piece = padded(sources[..., start : start + step].mT, more)
            piece = _regrouped(piece) if bits == 4 else piece
            targets.narrow(1, start * in_byte, piece.shape[1]).copy_(piece)
    return target if codes.dim() == 3 else target[0]


def _regrouped(pairs: Tensor) -> Tensor:
    """From bytes of two columns as [..., columns / 2, rows], to bytes of two rows."""
    first, second = (each.contiguous() for each in (pairs[..., ::2], pairs[..., 1::2]))
    first_high, second_high = first // 16, second // 16
    even = first - 16 * first_high + 16 * (second - 16 * second_high)
    return torch.stack([even, first_high + 16 * second_high], -2).flatten(-3, -2)
