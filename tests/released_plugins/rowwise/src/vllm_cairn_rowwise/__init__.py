"""Causal attention. Cairn imports this module before torch, so it stays light."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_cairn import StartupError, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.attention import Attention, AttentionShape
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_attention() -> dict[str, Callable[[AttentionShape], Attention]]:
    from ._attention import RowAttention

    return {"decoder": RowAttention}


@hookimpl
def cairn_configure(settings: Settings) -> None:
    parallel = settings.vllm_config.parallel_config
    if max(parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size) > 1:
        raise StartupError(
            "vllm-cairn-rowwise needs all of a request's tokens on one rank.",
            "Start without context parallelism, or use vllm-cairn-paged in its place.",
        )
