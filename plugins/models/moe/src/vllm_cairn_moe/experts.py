"""The expert layer, and the slot for the format of its weights."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from vllm_cairn import StartupError
from vllm_cairn.slots import filled
from vllm_cairn_moe import ops
from vllm_cairn_moe.placement import GroupedProduct, Placement, Shared

__all__ = ["ExpertFormat", "Experts"]


class ExpertFormat(ABC):
    """How experts' matrices are stored and multiplied.

    A vLLM `QuantizationConfig` returns one from `get_quant_method` for an `Experts` layer, or None
    if that layer is not quantized.
    """

    @abstractmethod
    def tensors(self, columns: int) -> Mapping[str, tuple[int, torch.dtype]]:
        """What a checkpoint has for a matrix, by last name: each row's width, and the dtype."""

    @abstractmethod
    def pack(self, stacks: Mapping[str, Tensor]) -> GroupedProduct:
        """Take over those tensors, each as [experts, rows, width]."""


class _FloatFormat(ExpertFormat):
    def tensors(self, columns: int) -> Mapping[str, tuple[int, torch.dtype]]:
        return {"weight": (columns, torch.get_default_dtype())}

    def pack(self, stacks: Mapping[str, Tensor]) -> GroupedProduct:
        weight = ops.pack_experts(stacks["weight"])
        return lambda x, counts: ops.grouped_linear(x, weight, counts)


class Experts(nn.Module):
    """`count` gated MLPs of `width` inputs and outputs.

    `activation` takes the gate and up projections side by side. `names` are the checkpoint's for
    the gate, up and down projections. The parameters are named as in vLLM, whose models load them.
    """

    takes_token_shards = True

    def __init__(
        self,
        count: int,
        width: int,
        inner_width: int,
        activation: Callable[[Tensor], Tensor],
        names: tuple[str, str, str],
        quant_config: Any,
        prefix: str,
    ) -> None:
        nn.Module.__init__(self)
        self.placement = filled(Placement)(count)
        held = len(self.placement.held)
        inner_width //= self.placement.slicing.size
        self._activation = activation
        self._shards = dict(zip(names, ("w1", "w3", "w2"), strict=True))
        self._format = _format_of(self, quant_config, prefix)
        for stack, rows, columns in ("w13", 2 * inner_width, width), ("w2", width, inner_width):
            for name, (row_width, dtype) in self._format.tensors(columns).items():
                parameter: Any = nn.Parameter(
                    torch.empty(held, rows, row_width, dtype=dtype), False
                )
                parameter.weight_loader = self._load_shard
                self.register_parameter(f"{stack}_{name}", parameter)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[str]:
        """Takes "7.up_proj.weight", or all experts at once as "gate_up_proj" and "down_proj"."""
        for name, tensor in weights:
            if stack := {"gate_up_proj": "w13_weight", "down_proj": "w2_weight"}.get(name):
                self._load_stack(self.get_parameter(stack).data, tensor, stack == "w2_weight")
            else:
                expert, projection, last = name.split(".")
                shard = self._shards[projection]
                stack = f"{'w2' if shard == 'w2' else 'w13'}_{last}"
                self._load_shard(self.get_parameter(stack), tensor, name, shard, int(expert))
            yield stack

    def process_weights_after_loading(self) -> None:
        self._widen, self._narrow = (self._pack(stack) for stack in ("w13_", "w2_"))

    def forward(
        self, x: Tensor, logits: Tensor, routing: ops.Routing, shared: Shared = None
    ) -> Tensor:
        """The weighted sum of each token's experts, plus `shared()`, for `finished` to complete."""
        return self.placement.answer((x, *ops.route(logits, routing)), self._run, shared)

    def finished(self, answer: Tensor) -> Tensor:
        """Complete such a sum, or what a shared expert's unreduced row-parallel layer gave."""
        return self.placement.finished(answer)

    def _run(self, rows: Tensor, counts: Tensor) -> Tensor:
        return self._narrow(self._activation(self._widen(rows, counts)), counts)

    def _pack(self, prefix: str) -> GroupedProduct:
        names = [
            name for name, _ in self.named_parameters(recurse=False) if name.startswith(prefix)
        ]
        stacks = {name.removeprefix(prefix): self.get_parameter(name).data for name in names}
        for name in names:
            delattr(self, name)
        return self._format.pack(stacks)

    def _load_stack(self, stack: Tensor, tensor: Tensor, narrows: bool) -> None:
        held = self.placement.held
        if len(tensor) != self.placement.count:
            raise ValueError(f"it must have {self.placement.count} experts")
        tensor = tensor[held.start : held.stop]
        if narrows:
            self._fill(stack, tensor, 2)
        else:
            for place, half in zip(stack.chunk(2, 1), tensor.chunk(2, 1), strict=True):
                self._fill(place, half, 1)

    def _load_shard(
        self, stack: Tensor, tensor: Tensor, name: str, shard_id: str, expert_id: int, **_: object
    ) -> bool:
        if expert_id >= self.placement.count:
            raise ValueError(f"the model has {self.placement.count} experts")
        if expert_id not in self.placement.held:
            return False
        matrix = stack.data[expert_id - self.placement.held.start]
        if shard_id == "w2":
            self._fill(matrix, tensor, 1)
        else:
            self._fill(matrix.chunk(2)[shard_id == "w3"], tensor, 0)
        return True

    def _fill(self, place: Tensor, tensor: Tensor, split: int) -> None:
        """Copy this rank's share of the dimension `split`."""
        whole, ranks = list(place.shape), self.placement.slicing
        whole[split] *= ranks.size
        if (whole, place.is_floating_point()) != (list(tensor.shape), tensor.is_floating_point()):
            raise ValueError(f"it must be {whole}, of {place.dtype}")
        place.copy_(tensor.chunk(ranks.size, split)[ranks.rank])


def _format_of(layer: Experts, quant_config: Any, prefix: str) -> ExpertFormat:
    chosen = quant_config.get_quant_method(layer, prefix) if quant_config else None
    if chosen is not None and not isinstance(chosen, ExpertFormat):
        raise StartupError(
            f"The quantization method '{quant_config.get_name()}' has no format for experts.",
            "Serve a float checkpoint.",
        )
    return chosen or _FloatFormat()
