"""Giving a model's layers room for adapters."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import (
    LinearBase,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.utils import get_packed_modules_mapping

from vllm_cairn import StartupError
from vllm_cairn.collectives import TokenShards, tensor_group
from vllm_cairn.device import Device
from vllm_cairn.loading import ModelEdit, towers
from vllm_cairn.slots import filled
from vllm_cairn_lora import ops
from vllm_cairn_lora._experts import MOST_SLOTS, AdaptedExperts
from vllm_cairn_lora._slices import AGAIN, LoraSlice, LoraSlices, room
from vllm_cairn_lora._vocabulary import adapt_vocabulary

NUMBERED_LAYER = re.compile(r".*?\.\d+\.")
# Routers, convolutions and hyper-connections are made of linear layers, but are no projections.
_OTHER_USES = re.compile(r"\.(\w*_gate|gate|router|\w*conv1d|fn)$")
# vLLM lists no parts for it. They stay in the model beside it, and are never called.
_ALSO_PACKED = {"wk_weights_proj": ["wk", "weights_proj"]}


class _Adapted:
    """Takes the place of a layer's `quant_method`, whatever format that has."""

    def __init__(self, plain: Any, slices: Sequence[LoraSlice], slots: Tensor) -> None:
        self._plain, self._slices, self._slots = plain, slices, slots

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out: Tensor = self._plain.apply(layer, x, bias)
        rows, results = x.reshape(-1, x.shape[-1]), out.view(-1, out.shape[-1])
        slots = self._slots[: len(rows)]
        for piece in self._slices:
            ops.add_low_rank(rows, piece.down, piece.up, slots, results[:, piece.columns])
        return out


class AddLoraSlices(ModelEdit):
    order = 500  # Inside any exchange of tokens, so that a layer sees all of the step's.

    def __init__(self, device: Device) -> None:
        self._device = device
        self._config: Any = device.settings.vllm_config.lora_config

    def loaded(self, model: nn.Module) -> None:
        tokens = self._device.settings.max_tokens + tensor_group().size  # Exchanges may pad.
        slots = torch.full((tokens,), -1, dtype=torch.int32, device=self._device.torch_device)
        made = vars(model)["cairn_lora_slices"] = LoraSlices(slots)
        # Those whose rows are the step's tokens, each by the first name that it has.
        elsewhere = {module for tower in towers(model) for module in tower.modules()}
        modules = {path: each for path, each in model.named_modules() if each not in elsewhere}
        adapt_vocabulary(modules, made, self._device)
        # Engines share their experts, but each has adapters of its own.
        if self._device.settings.vllm_config.parallel_config.data_parallel_size == 1:
            self._adapt_experts(modules, made)
        packed = _ALSO_PACKED | get_packed_modules_mapping(model)
        wanted = self._config.target_modules
        for path, layer in _projections(modules):
            parent, _, own_name = path.rpartition(".")
            names = getattr(layer, "lora_packed_modules", None) or packed.get(own_name, [own_name])
            if wanted is not None and not {own_name, *names} & set(wanted):
                continue
            slices = list(self._slices_of(layer))
            # One matrix of a checkpoint may be several of the layer's runs. It then comes first.
            first = len(slices) - len(names) + 1
            runs = [slices[:first], *([piece] for piece in slices[first:])]
            keys = (f"{parent}.{x}{AGAIN * names[:n].count(x)}" for n, x in enumerate(names))
            made.by_module.update(zip(keys, runs, strict=True))
            made.by_module[path] = slices
            layer.quant_method = _Adapted(layer.quant_method, slices, slots)

    def _adapt_experts(self, modules: dict[str, Any], made: LoraSlices) -> None:
        wanted = self._config.target_modules
        for path, layer in modules.items():
            if not (hasattr(layer, "adapter") and hasattr(layer, "placement")):
                continue
            if (numbered := NUMBERED_LAYER.match(path)) and (wanted is None or "experts" in wanted):
                if self._config.max_loras > MOST_SLOTS:
                    raise StartupError(
                        f"Experts have room for at most {MOST_SLOTS} adapters.",
                        "Lower --max-loras, or leave experts out of --lora-target-modules.",
                    )
                layer.adapter = AdaptedExperts(layer, made.slots, self._device)
                made.experts[numbered[0]] = layer.adapter
                for name, piece in layer.adapter.slices.items():
                    made.by_module[f"{numbered[0]}*.{name}"] = [piece]

    def _slices_of(self, layer: Any) -> Iterator[LoraSlice]:
        inputs, ranks = slice(0, layer.input_size), layer.tp_size
        widths = layer.output_partition_sizes
        wholes = getattr(layer, "output_sizes", None) or [layer.output_size]
        if isinstance(layer, QKVParallelLinear):  # It counts a head once for each rank with it.
            heads = layer.total_num_heads, layer.total_num_kv_heads, layer.total_num_kv_heads
            wholes = [
                n * size
                for n, size in zip(
                    heads, (layer.head_size,) * 2 + (layer.v_head_size,), strict=True
                )
            ]
        elif isinstance(layer, RowParallelLinear):
            if ranks != tensor_group().size and not layer.disable_tp:
                raise StartupError(
                    "Adapters cannot follow tokens that are traded for heads.",
                    "Start without --enable-lora, or without enable_flashcomm2_parallel_size.",
                )
            share = layer.input_size // ranks
            inputs = slice(layer.tp_rank * share, (layer.tp_rank + 1) * share)
        column = 0
        for width, whole in zip(widths, wholes, strict=True):
            start = layer.tp_rank * (whole // width) // ranks * width
            yield LoraSlice(
                down=self._zeros(inputs.stop - inputs.start),
                up=self._zeros(width),
                columns=slice(column, column + width),
                inputs=inputs,
                outputs=slice(start, start + width),
                shape=(whole, layer.input_size),
            )
            column += width

    def _zeros(self, width: int) -> Tensor:
        return room(self._device, self._config.max_loras, self._config.max_lora_rank, width)


def _projections(modules: dict[str, nn.Module]) -> Iterator[tuple[str, Any]]:
    sharded = filled(TokenShards)().size > 1
    for path, layer in modules.items():
        if (
            isinstance(layer, LinearBase)
            # A layer that every rank has whole may then be given only the rank's tokens.
            and not (sharded and (layer.tp_size == 1 or isinstance(layer, ReplicatedLinear)))
            and NUMBERED_LAYER.match(path)
            and not _OTHER_USES.search(path)
            # Latent attention applies this one to its cache.
            and not getattr(layer, "requires_unquantized_input", False)
        ):
            yield path, layer
