"""Giving a model's linear layers room for adapters."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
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

_IN_A_NUMBERED_LAYER = re.compile(r"\.\d+\.")
# Routers, convolutions and hyper-connections are made of linear layers, but are no projections.
_OTHER_USES = re.compile(r"\.(\w*_gate|gate|router|\w*conv1d|fn)$")


@attrs.frozen(eq=False)
class LoraSlice:
    """Where a run of a layer's outputs takes an adapter: one `down` and `up` for each slot."""

    down: Tensor
    up: Tensor
    columns: slice
    """Among the layer's outputs on this rank."""

    inputs: slice
    outputs: slice
    """This rank's share of the `shape`."""

    shape: tuple[int, int]
    """Of the unsplit matrix: outputs, inputs."""


@attrs.frozen(eq=False)
class LoraSlices:
    by_module: dict[str, Sequence[LoraSlice]]
    """By the names in a checkpoint, where several may make up one of vLLM's layers."""

    slots: Tensor
    """That of each token of the step, or -1."""

    @staticmethod
    def of(model: nn.Module) -> LoraSlices:
        found: LoraSlices = vars(model)["cairn_lora_slices"]
        return found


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
        room = self._device.settings.max_tokens + tensor_group().size  # Exchanges may pad.
        slots = torch.full((room,), -1, dtype=torch.int32, device=self._device.torch_device)
        made = vars(model)["cairn_lora_slices"] = LoraSlices({}, slots)
        packed, wanted = get_packed_modules_mapping(model), self._config.target_modules
        for path, layer in _adaptable_layers(model):
            parent, _, own_name = path.rpartition(".")
            names = packed.get(own_name, [own_name])
            if wanted is not None and not {own_name, *names} & set(wanted):
                continue
            slices = list(self._slices_of(layer))
            # One matrix of a checkpoint may be several of the layer's runs. It then comes first.
            first = len(slices) - len(names) + 1
            runs = [slices[:first], *([piece] for piece in slices[first:])]
            made.by_module.update(zip((f"{parent}.{name}" for name in names), runs, strict=True))
            made.by_module[path] = slices
            layer.quant_method = _Adapted(layer.quant_method, slices, slots)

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
        shape, device = (self._config.max_loras, self._config.max_lora_rank, width), self._device
        return torch.zeros(shape, dtype=device.settings.dtype, device=device.torch_device)


def _adaptable_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Those whose rows are the step's tokens, each by the first name that it has."""
    elsewhere = {module for tower in towers(model) for module in tower.modules()}
    sharded = filled(TokenShards)().size > 1
    for path, layer in model.named_modules():
        if (
            isinstance(layer, LinearBase)
            # A layer that every rank has whole may then be given only the rank's tokens.
            and not (sharded and (layer.tp_size == 1 or isinstance(layer, ReplicatedLinear)))
            and layer not in elsewhere
            and _IN_A_NUMBERED_LAYER.search(path)
            and not _OTHER_USES.search(path)
            # Latent attention applies this one to its cache.
            and not getattr(layer, "requires_unquantized_input", False)
        ):
            yield path, layer
