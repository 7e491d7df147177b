"""Adapters for the embedding and the head."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_cairn.device import Device
from vllm_cairn_lora import ops
from vllm_cairn_lora._slices import LoraSlice, LoraSlices, room


def adapt_vocabulary(modules: dict[str, nn.Module], made: LoraSlices, device: Device) -> None:
    config: Any = device.settings.vllm_config
    lora, model, stage = config.lora_config, config.model_config, get_pp_group()

    def is_wanted(path: str) -> bool:
        if lora.target_modules is None:
            return bool(lora.enable_embedding_modules)
        return path.rpartition(".")[2] in lora.target_modules

    tables = {
        path: each
        for path, each in modules.items()
        if isinstance(each, VocabParallelEmbedding)
        and each.org_vocab_size == model.get_vocab_size()
    }
    heads = {path: each for path, each in tables.items() if isinstance(each, ParallelLMHead)}
    embeddings = {path: each for path, each in tables.items() if path not in heads}
    for path in filter(is_wanted, embeddings if stage.is_first_rank else ()):
        made.by_module[path] = [_adapt_embedding(embeddings[path], made.slots, device)]

    # For a head of another dtype, vLLM reads the matrix by itself.
    if stage.is_last_rank and model.runner_type == "generate" and model.head_dtype == model.dtype:
        # A model with tied weights may have no head but its embedding.
        tied = {_head_beside(path): each for path, each in embeddings.items()}
        path, head = next(iter((heads or tied).items()), ("", None))
        if head is not None and is_wanted(path):
            vars(head)["quant_method"] = method = _AdaptedHead(head, made, device)
            made.head, made.by_module[path] = path, [method.piece]


def _head_beside(embedding: str) -> str:
    return ".".join([*embedding.split(".")[:-2], "lm_head"])


def _adapt_embedding(layer: Any, slots: Tensor, device: Device) -> LoraSlice:
    """By a hook, which a draft that borrows the table does not run. Every rank has it whole."""
    lora: Any = device.settings.vllm_config.lora_config
    count, rank = lora.max_loras, lora.max_lora_rank
    tokens, width = layer.org_vocab_size, layer.embedding_dim
    table, up = room(device, tokens, count * rank), room(device, count, rank, width)
    # A token's row has the values of all slots, and this picks those of its own.
    picks = torch.eye(count * rank, device="cpu") * float(getattr(layer, "embed_scale", 1))
    picks = picks.to(table).view(count, rank, -1)

    def add(_: nn.Module, arguments: Any, out: Tensor) -> None:
        rows = functional.embedding(arguments[0].flatten(), table)
        ops.add_low_rank(rows, picks, up, slots[: len(rows)], out.view(-1, width))

    layer.register_forward_hook(add)
    down, whole = table.T.unflatten(0, (count, rank)), slice(None)
    return LoraSlice(down, up, whole, whole, whole, (width, tokens))


class _AdaptedHead:
    """Takes the place of the head's `quant_method`. It adds in fp32, as the logits are."""

    def __init__(self, layer: Any, slices: LoraSlices, device: Device) -> None:
        self._plain, self._slices = layer.quant_method, slices
        lora: Any = device.settings.vllm_config.lora_config
        first, last = (
            getattr(layer.shard_indices, f"org_vocab_{e}_index") for e in ("start", "end")
        )
        down, up = (
            room(device, lora.max_loras, lora.max_lora_rank, width, dtype=torch.float32)
            for width in (layer.embedding_dim, last - first)
        )
        shape = layer.org_vocab_size, layer.embedding_dim
        self.piece = LoraSlice(
            down, up, slice(last - first), slice(None), slice(first, last), shape
        )

    def embedding(self, layer: nn.Module, tokens: Tensor) -> Any:
        return self._plain.embedding(layer, tokens)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out: Tensor = self._plain.apply(layer, x, bias)
        if (slots := self._slices.head_slots) is not None:
            out, piece = out.float(), self.piece
            ops.add_low_rank(x.float(), piece.down, piece.up, slots, out[:, piece.columns])
        return out
