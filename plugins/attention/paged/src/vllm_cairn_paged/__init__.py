"""Causal attention over a paged cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_cairn import hookimpl

if TYPE_CHECKING:
    from vllm_cairn.attention import Attention, AttentionShape
    from vllm_cairn.checks import Example, Trial


@hookimpl
def cairn_attention() -> dict[str, Callable[[AttentionShape], Attention]]:
    from vllm_cairn_paged._layer import PagedAttention

    return {"decoder": PagedAttention}


@hookimpl
def cairn_examples() -> list[Example]:
    from vllm_cairn_paged._examples import EXAMPLES

    return EXAMPLES


@hookimpl
def cairn_trials() -> list[Trial]:
    from vllm_cairn_paged._examples import TRIALS

    return TRIALS
