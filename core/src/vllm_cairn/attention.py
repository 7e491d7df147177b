"""What an attention plugin supplies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import attrs
import torch

from vllm_cairn.caches import PagedLayer
from vllm_cairn.capture import outside_graph

_breaks_graphs = ContextVar("attention_breaks_graphs", default=False)


@attrs.frozen
class AttentionShape:
    """One attention layer, as the model declared it.

    A query sees the latest `window` tokens, its own among them. With a `soft_cap`, each scaled
    score s becomes `soft_cap * tanh(s / soft_cap)`. Unless it is `causal`, it sees its whole row.
    """

    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    scale: float
    dtype: torch.dtype
    window: int | None = None
    soft_cap: float | None = None
    causal: bool = True


class Attention(PagedLayer, ABC):
    """The computation of one of vLLM's attention layers."""

    @abstractmethod
    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, out: torch.Tensor
    ) -> None:
        """Cache the step's keys and values, and fill `out`. All are [tokens, heads, width]."""


def as_attention(function: Callable[..., None], *arguments: object) -> None:
    """Call `function(*arguments)`: inside a full graph, but between the pieces of another."""
    if _breaks_graphs.get():
        outside_graph(function, *arguments)
    else:
        function(*arguments)


@contextmanager
def attention_outside_graphs() -> Iterator[None]:
    """Leave every attention out of the graphs captured in this block: piecewise capture."""
    token = _breaks_graphs.set(True)
    try:
        yield
    finally:
        _breaks_graphs.reset(token)
