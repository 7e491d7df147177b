"""The portable definitions of what only Kimi K3 has."""

from __future__ import annotations

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Operation
from vllm_cairn_moe.ops import multiply_by_expert

__all__ = ["Mxfp4", "grouped_mxfp4", "mix_residuals", "pack_mxfp4", "situ"]


@Operation
def situ(x: Tensor, control_limit: float, value_limit: float | None) -> Tensor:
    """SwiGLU whose two linear factors level off, by tanh, at their limits."""
    control, value = x.float().chunk(2, dim=-1)
    if value_limit:
        value = value_limit * torch.tanh(value / value_limit)
    bounded = control_limit * torch.tanh(control / control_limit)
    return (bounded * control.sigmoid() * value).to(x.dtype)


@Operation
def mix_residuals(
    bank: Tensor, running: Tensor, update: Tensor | None, probe: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """A weighted mean of the `bank`'s sums and of `running + update`, and that last sum.

    The bank is [entries, tokens, width]. The weights are a softmax of each sum's RMS norm times
    the fp32 vector `probe`.
    """
    total = running if update is None else running + update
    sums = torch.cat([bank, total[None]]).float()
    scores = (sums * probe).sum(-1) * torch.rsqrt(sums.square().mean(-1) + epsilon)
    return (scores.softmax(0)[..., None] * sums).sum(0).to(total.dtype), total


@attrs.frozen
class Mxfp4:
    """Experts' matrices of `rows` by `columns`, in four bits each.

    As loaded, `codes` is uint8 [experts, rows, columns / 2], with the even column in the low bits.
    A code is a sign, two bits of exponent and one of mantissa. Each run of 32 columns is
    multiplied by 2 ** (its byte of `scales` - 127).
    """

    codes: Tensor
    scales: Tensor | None
    rows: int
    columns: int
    format: str = "plain"


@Operation
def pack_mxfp4(weight: Mxfp4) -> Mxfp4:
    """Store loaded experts for `grouped_mxfp4`."""
    return weight


@Operation
def grouped_mxfp4(x: Tensor, weight: Mxfp4, counts: Tensor) -> Tensor:
    """Multiply each expert's rows of `x` by its matrix."""
    # Tables by a byte's value, so that each expert takes a few passes over its matrix.
    dtype, byte = x.dtype, torch.arange(256, dtype=torch.int32, device=x.device)
    codes = torch.stack([byte & 15, byte // 16], dim=-1)  # Ascend shifts on a slower unit.
    exponent, mantissa = codes // 2 & 3, codes & 1
    halves = torch.where(exponent > 0, (2 + mantissa) * 2.0 ** (exponent - 1), mantissa)
    pairs, factors = torch.where(codes > 7, -halves, halves), 2.0 ** (byte[:, None].float() - 128)

    def matrix_of(expert: int) -> Tensor:
        assert weight.scales is not None
        values = functional.embedding(weight.codes[expert].int(), pairs).view(weight.rows, -1, 32)
        scales = functional.embedding(weight.scales[expert].int(), factors)
        return (values * scales).flatten(1).to(dtype)

    out = x.new_empty(len(x), weight.rows)
    outside_graph(multiply_by_expert, x, matrix_of, counts, out)
    return out
