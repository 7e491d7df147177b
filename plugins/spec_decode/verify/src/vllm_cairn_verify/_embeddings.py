"""Giving a draft model the target's embedding and head, in place of copies of its own."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_cairn import StartupError
from vllm_cairn.adapted import pack_float_weights, read_checkpoint
from vllm_cairn.device import Device
from vllm_cairn.drafting import Borrowing
from vllm_cairn.loading import ModelEdit
from vllm_cairn.settings import Settings
from vllm_cairn_verify._basis import Bridge, Change

_EMBEDDING = re.compile(r"embed_tokens\.|^mtp\.\d+\.(embed|emb\.tok_emb)\.")
_HEAD = re.compile(r"lm_head\.|shared_head\.head\.|^mtp\.\d+\.head\.")
_ROWS_COMPARED = 64


class SharedEmbeddings(ModelEdit):
    def __init__(
        self,
        device: Device,
        settings: Settings,
        target: nn.Module,
        borrowing: Borrowing,
        bridge: Bridge,
    ) -> None:
        self._bridge = bridge
        self._device = device
        self._settings = settings
        self._target = target
        self._borrowing = borrowing
        self._replaced: tuple[re.Pattern[str], ...] = ()
        self._heads: list[str] = []
        self._embeddings: list[str] = []

    def leaves_out(self, tensor: str) -> bool:
        return any(names.search(tensor) for names in self._replaced)

    def built(self, model: nn.Module) -> None:
        if self._borrowing == "nothing":
            return
        own = self._stored_tables(model)
        target = self._device.settings.vllm_config.model_config
        fitting = target.get_vocab_size(), target.get_hidden_size()
        tables = list(_tables(model))
        for path, table in tables:
            names = _HEAD if isinstance(table, ParallelLMHead) else _EMBEDDING
            has_own = any(map(names.search, own))
            if has_own or (table.org_vocab_size, table.embedding_dim) != fitting:
                continue
            self._replaced += (names,)
            if names is _HEAD:
                self._heads.append(path)
            else:
                self._embeddings.append(path)
            model.set_submodule(path, nn.Module())
        if not any(isinstance(table, ParallelLMHead) for _, table in tables):
            self._heads.append("lm_head")  # EAGLE's class leaves even its place to the runner.

    def loaded(self, model: nn.Module) -> None:
        if self._borrowing != "nothing":
            self._bridge.meet(model)
        for path in self._embeddings:
            model.set_submodule(path, _Lookup(self._embedding(), self._bridge.out_of_layers))
        for path in self._heads:
            model.set_submodule(path, self._head())

    def _stored_tables(self, model: nn.Module) -> list[str]:
        """The names of the tables that the draft has for itself."""
        if self._settings.vllm_config.load_config.load_format == "dummy":
            return []
        tensors = read_checkpoint(self._settings, model)
        tables = {
            name: each for name, each in tensors if _EMBEDDING.search(name) or _HEAD.search(name)
        }
        if self._borrowing != "all":
            return list(tables)
        # A quantizer may have rotated the target's and not these, or folded another norm into each.
        return [
            name for name in tables if name.startswith("mtp.") or _is_another_head(name, tables)
        ]

    def _head(self) -> nn.Module:
        """A model with tied weights may have no head but its embedding."""
        tables = [table for _, table in _tables(self._target)]
        head: Any = max(tables, key=lambda table: isinstance(table, ParallelLMHead))
        if change := self._bridge.into_head():
            head, inner = copy.copy(head), head.quant_method
            head.quant_method = _ChangingInputs(inner, change)
        module: nn.Module = head
        return module

    def _embedding(self) -> nn.Module:
        vocabulary = self._device.settings.vllm_config.model_config.get_vocab_size()
        for _, table in _tables(self._target):
            if not isinstance(table, ParallelLMHead) and table.org_vocab_size == vocabulary:
                return table
        return self._read_embedding()

    def _read_embedding(self) -> nn.Module:
        """For the last stage of a pipeline, which has none."""
        settings = self._device.settings
        config = settings.vllm_config.model_config
        with self._device.torch_device:
            sizes = config.get_vocab_size(), config.get_hidden_size()
            table: Any = VocabParallelEmbedding(*sizes, params_dtype=settings.dtype)
        if settings.vllm_config.load_config.load_format == "dummy":
            table.weight.zero_()
        else:
            tensors = read_checkpoint(settings, self._target)
            its_name = re.compile(r"(.*embed_tokens|embed)\.weight").fullmatch
            found = next((tensor for name, tensor in tensors if its_name(name)), None)
            if found is None:
                raise StartupError(
                    "The draft needs the model's embedding, but no tensor is named embed_tokens.",
                    "Start without --pipeline-parallel-size.",
                )
            table.weight_loader(table.weight, found)
        pack_float_weights(table, vocabulary_too=True)
        module: nn.Module = table
        return module


class _Lookup(nn.Module):
    """Calls the table without the hooks that are for the target's tokens, and hides its weight."""

    def __init__(self, table: nn.Module, change: Change) -> None:
        super().__init__()
        self._look_up, self._change = table.forward, change

    def forward(self, tokens: Tensor) -> Any:
        rows = self._look_up(tokens)
        return self._change(rows) if self._change else rows


@attrs.frozen
class _ChangingInputs:
    """Takes the place of a head's `quant_method`."""

    _inner: Any
    _change: Callable[[Tensor], Tensor]

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Any:
        return self._inner.apply(layer, self._change(x), bias)


def _is_another_head(name: str, tables: Mapping[str, Tensor]) -> bool:
    """Whether it is an MTP layer's head, and no copy of the model's."""
    if not name.endswith("shared_head.head.weight"):
        return False
    heads = (each for other, each in tables.items() if other.endswith("lm_head.weight"))
    ours, theirs = tables[name][:_ROWS_COMPARED], next(heads, tables[name])[:_ROWS_COMPARED]
    return ours.dtype != theirs.dtype or not ours.equal(theirs)


def _tables(model: nn.Module) -> Iterator[tuple[str, VocabParallelEmbedding]]:
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, VocabParallelEmbedding):
            yield path, module
