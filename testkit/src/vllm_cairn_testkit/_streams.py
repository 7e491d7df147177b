"""The oracle of a model whose layers pass several streams on, as DeepSeek V4's do."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from vllm_cairn_testkit.reference import Reference


class StreamsReference(Reference):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._decoder = getattr(model, "model", model)  # V4.1's has the publisher's names.
        self._embedding = model.embed if self._decoder is model else self._decoder.embed_tokens
        self._head = model.head if self._decoder is model else model.lm_head

    def streams(self, tokens: Sequence[int]) -> list[Tensor]:
        """[tokens, streams, width], after each layer."""
        return [each[0] for each in self._outputs_of(self._decoder.layers, tokens)]

    def taps(self, tokens: Sequence[int], materialized: bool) -> list[Tensor]:
        """A tap is the mean of the streams."""
        modules = self._embedding, *self._decoder.layers, self._decoder.norm
        first, *between, last = self._outputs_of(modules, tokens)
        means = (each[0].mean(1) for each in between)
        return [first.view(len(tokens), -1), *means, last.view(len(tokens), -1)]

    def tables(self) -> tuple[Tensor, Tensor]:
        return self._embedding.weight, self._head.weight

    @torch.no_grad()
    def _outputs_of(self, modules: Sequence[Any], tokens: Sequence[int]) -> list[Any]:
        taken: list[Any] = []
        with ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_hook(lambda _, __, y: taken.append(y)))
            self.module(torch.tensor([tokens]), use_cache=False)
        return taken
