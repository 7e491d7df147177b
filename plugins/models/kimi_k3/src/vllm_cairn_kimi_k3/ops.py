"""The portable definitions of what only Kimi K3 has."""

from __future__ import annotations

import torch
from torch import Tensor

from vllm_cairn.kernels import Composite, Operation
from vllm_cairn.ops import rms_norm

__all__ = ["grouped_situ", "mix_and_norm", "mix_residuals", "situ"]


@Operation
def situ(x: Tensor, control_limit: float, value_limit: float | None) -> Tensor:
    """SwiGLU whose two linear factors level off, by tanh, at their limits."""
    control, value = x.float().chunk(2, dim=-1)
    if value_limit:
        value = value_limit * torch.tanh(value / value_limit)
    bounded = control_limit * torch.tanh(control / control_limit)
    return (bounded * control.sigmoid() * value).to(x.dtype)


@Composite
def grouped_situ(
    x: Tensor, control_limit: float, value_limit: float | None, counts: Tensor
) -> Tensor:
    """`situ` for experts. A kernel may leave the rows beyond their int64 `counts` unset."""
    return situ(x, control_limit, value_limit)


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


@Composite
def mix_and_norm(
    bank: Tensor,
    running: Tensor,
    update: Tensor | None,
    probe: Tensor,
    epsilon: float,
    scale: Tensor,
) -> tuple[Tensor, Tensor]:
    """`mix_residuals`, with the `rms_norm` of its mean in place of that."""
    mixed, total = mix_residuals(bank, running, update, probe, epsilon)
    return rms_norm(mixed, scale, epsilon), total
