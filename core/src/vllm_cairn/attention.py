"""What an attention plugin supplies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar

import attrs
import torch

from vllm_cairn.caches import PagedLayer
from vllm_cairn.capture import outside_graph

__all__ = ["Attention", "AttentionShape", "as_attention", "attention_outside_graphs"]

_breaks_graphs = ContextVar("attention_breaks_graphs", default=False)


@attrs.frozen
class AttentionShape:
    """One attention layer on this rank, as the model declared it.

    A query sees the latest `window` tokens, its own among them. With a `soft_cap`, each scaled
    score s becomes `soft_cap * tanh(s / soft_cap)`. Unless it is `causal`, it sees as far ahead.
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

    alibi_slopes: tuple[float, ...] | None = None
    """For each head, what a score loses for each token between the query and the key."""
    sinks: torch.Tensor | None = attrs.field(default=None, eq=False)
    """[heads]: one more score in each softmax, which has no value. It is loaded later."""
    kv_source: Attention | None = None
    """The earlier layer whose cache this one reads. It declares and writes none of its own."""
    extras: Mapping[str, Any] = attrs.field(factory=dict, eq=False)
    """Other arguments of vLLM's layer by their names, and a subclass's layer by its class name."""
    chunk: int | None = None
    """Positions are cut into runs of this length, and a query sees only its own."""

    @property
    def variants(self) -> set[str]:
        """The names of all that makes it more than plain attention: these fields, and `extras`."""
        own = "alibi_slopes", "sinks", "kv_source", "chunk"
        return {name for name in own if getattr(self, name) is not None}.union(self.extras)


class Attention(PagedLayer, ABC):
    """The computation of one of vLLM's attention layers. It is made from an `AttentionShape`."""

    priority: ClassVar[int] = 0
    """Of the providers that accept a layer, that with the highest gets it."""
    supports: ClassVar[Set[str]] = frozenset()
    """The `AttentionShape.variants` that it implements. It is offered no layer with another."""

    @classmethod
    def accepts(cls, shape: AttentionShape) -> bool:
        """Whether it wants a layer whose variants it supports."""
        return True

    @abstractmethod
    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, out: torch.Tensor
    ) -> None:
        """Cache the step's keys and values, and fill `out`. All are [tokens, heads, width].

        It may be captured in a graph. A padding row's result need only be finite.
        """


def as_attention(function: Callable[..., None], *arguments: object) -> None:
    """Call `function(*arguments)` so that a full graph holds it, and a piecewise one does not."""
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
