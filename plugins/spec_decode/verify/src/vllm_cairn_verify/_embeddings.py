"""Giving a draft model the target's embedding and head, in place of copies of its own."""

import re
from collections.abc import Iterator
from typing import Any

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

_EMBEDDING = re.compile(r"embed_tokens\.|^mtp\.\d+\.(embed|emb\.tok_emb)\.")
_HEAD = re.compile(r"lm_head\.|shared_head\.head\.|^mtp\.\d+\.head\.")


class SharedEmbeddings(ModelEdit):
    def __init__(
        self, device: Device, settings: Settings, target: nn.Module, borrowing: Borrowing
    ) -> None:
        self._device = device
        self._settings = settings
        self._target = target
        self._borrowing = borrowing
        self._replaced: tuple[re.Pattern[str], ...] = ()
        self._heads: list[str] = []

    def leaves_out(self, tensor: str) -> bool:
        return any(names.search(tensor) for names in self._replaced)

    def built(self, model: nn.Module) -> None:
        if self._borrowing == "nothing":
            return
        own = []
        if self._settings.vllm_config.load_config.load_format != "dummy":
            own = [name for name, _ in read_checkpoint(self._settings, model)]
        if self._borrowing == "all":  # A quantizer may have rotated the target's, and not these.
            own = [name for name in own if name.startswith("mtp.")]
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
            model.set_submodule(path, nn.Module() if names is _HEAD else _Lookup(self._embedding()))
        if not any(isinstance(table, ParallelLMHead) for _, table in tables):
            self._heads.append("lm_head")  # EAGLE's class leaves even its place to the runner.

    def loaded(self, model: nn.Module) -> None:
        tables = [table for _, table in _tables(self._target)]
        for path in self._heads:  # A model with tied weights may have no head but its embedding.
            head = max(tables, key=lambda table: isinstance(table, ParallelLMHead))
            model.set_submodule(path, head)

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
            table: Any = VocabParallelEmbedding(config.get_vocab_size(), config.get_hidden_size())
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

    def __init__(self, table: nn.Module) -> None:
        super().__init__()
        self._look_up = table.forward

    def forward(self, tokens: Tensor) -> Any:
        return self._look_up(tokens)


def _tables(model: nn.Module) -> Iterator[tuple[str, VocabParallelEmbedding]]:
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, VocabParallelEmbedding):
            yield path, module
