"""Taking in whatever a checkpoint has for one linear layer, or for a head."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_cairn.loading import Tensors
from vllm_cairn_w8a8 import _stored, ops
from vllm_cairn_w8a8._layers import Int8Linear


class Receiver:
    """Gives `layer` a parameter for each name that a checkpoint may have, until `finish`.

    So the model class maps the names, and the layer's own loader cuts out this rank's share.
    If an int8 matrix arrives, `method` becomes the layer's format.
    """

    def __init__(self, layer: Any, method: Int8Linear) -> None:
        self._layer, self._method = layer, method
        self._weight = method.blank(layer)
        is_head = isinstance(layer, VocabParallelEmbedding)
        self._outputs = layer.org_vocab_size if is_head else layer.output_size
        self._inputs = layer.embedding_dim if is_head else layer.input_size
        # Such a layer's matrix is used in other ways than by calling it.
        self._wants_floats = getattr(layer, "requires_unquantized_input", False)
        self._quantizes = method.quantizes and not self._wants_floats
        self._place = layer.weight.weight_loader
        self._arrivals: Counter[str] = Counter()
        self._rows = 0
        self._by_row: dict[str, nn.Parameter] = {}
        self._of_inputs: dict[str, float] = {}

        layer.weight.weight_loader = self._load_matrix
        for name in _stored.COMPANIONS:
            slot: Any = nn.Parameter(torch.empty(0), False)
            slot.weight_loader = partial(self._load_companion, name)
            layer.register_parameter(name, slot)
        if not hasattr(layer, "load_weights"):
            layer.load_weights = self._load_weights  # Or vLLM would warn of each change of dtype.

    def is_uniform(self) -> bool:
        """Whether each of the fused matrices came with the same tensors."""
        needed = (n for name, n in self._arrivals.items() if name not in _stored.WEIGHT_OFFSETS)
        return len(set(needed)) <= 1 and not {"float", "int8"} <= self._arrivals.keys()

    def finish(self) -> None:
        """A `ValueError` refuses the layer."""
        layer = self._layer
        for name in _stored.COMPANIONS:
            delattr(layer, name)
        layer.weight.weight_loader = self._place
        vars(layer).pop("load_weights", None)
        if self._by_row.keys() & _stored.WEIGHT_SCALES:
            self._method.loaded = weight = self._completed()
            if self._wants_floats:
                self._require_no_bias(weight)
                scales = weight.scales[:, None] / (weight.input_scale or 1)
                layer.weight.data = (layer.weight.data * scales).to(weight.dtype)
        if not layer.weight.is_floating_point():
            layer.quant_method = self._method
        elif layer.quant_method is self._method:
            layer.quant_method = UnquantizedLinearMethod()

    def _load_weights(self, tensors: Tensors) -> Iterator[str]:
        for name, tensor in tensors:
            parameter = self._layer.get_parameter(name)
            parameter.weight_loader(parameter, tensor)
            yield name

    def _load_matrix(self, parameter: Any, matrix: Tensor, *shard: Any, **named: Any) -> None:
        self._rows += len(matrix)
        if self._quantizes:  # Core sees only the codes, so it cannot tell.
            if matrix.shape[1:] != (self._inputs,) or self._rows > self._outputs:
                raise ValueError("its shape is wrong")
            if not matrix.is_floating_point():
                raise ValueError("it is quantized already")
            matrix, scales = ops.quantized(matrix, self._weight.mixing)
            self._put("weight_scale", scales, *shard, **named)
        elif not matrix.is_floating_point() and self._splits_inputs():
            self._put("totals", matrix.sum(1, dtype=torch.int32), *shard, **named)
        if matrix.is_floating_point() != parameter.is_floating_point():
            dtype = self._weight.dtype if matrix.is_floating_point() else torch.int8
            parameter.data = torch.empty_like(parameter, dtype=dtype)
        self._arrivals["float" if matrix.is_floating_point() else "int8"] += 1
        self._place(parameter, matrix, *shard, **named)

    def _load_companion(self, name: str, _: Any, tensor: Tensor, *shard: Any, **named: Any) -> None:
        self._arrivals[name] += 1
        if name in _stored.WEIGHT_OFFSETS:
            _stored.require_symmetric(tensor)
        elif name in _stored.WEIGHT_SCALES:
            self._put(name, _stored.scales_of(tensor), *shard, **named)
        elif name == "quant_bias":
            self._put(name, tensor.int(), *shard, **named)
        else:
            key, value = name if name == "input_scale" else "input_offset", float(tensor)
            if not (0 < value < torch.inf if key == "input_scale" else value in range(-128, 128)):
                raise ValueError(f"it cannot be {value}")
            if self._of_inputs.setdefault(key, value) != value:
                raise ValueError("it differs from that of a matrix with the same input")

    def _put(self, name: str, values: Tensor, *shard: Any, **named: Any) -> None:
        """Keep this rank's share of a value for each row, or of one for all."""
        if name not in self._by_row:
            empty = self._weight.scales.new_zeros(self._weight.rows, dtype=values.dtype)
            self._by_row[name] = nn.Parameter(empty, False)
            vars(self._by_row[name]).update(output_dim=0)
        values = values.flatten()
        every = values.expand(self._outputs) if len(values) == 1 else values
        self._place(self._by_row[name], every, *shard, **named)

    def _splits_inputs(self) -> bool:
        return bool(self._weight.columns < self._inputs)

    def _require_no_bias(self, weight: ops.Int8Weight) -> None:
        totals = self._layer.weight.data.sum(1, dtype=torch.int32)
        if weight.offsets is not None and (weight.offsets + weight.input_offset * totals).any():
            raise ValueError("its quant_bias holds a bias, and its matrix is used without one")

    def _goes_by_token(self) -> bool:
        """Whether it has scales for either way, and can do without the fixed ones."""
        layer, by_row, format = self._layer, self._by_row, self._method.format
        is_dynamic = format and format.inputs and format.inputs.dynamic
        if not (is_dynamic and {"weight_scale", "quant_bias"} <= by_row.keys()):
            return False
        if layer.bias is not None and len(layer.bias):
            return True
        # Without a bias in floats, quant_bias may be the only place that has one.
        totals = by_row.get("totals", layer.weight.data.sum(1, dtype=torch.int32))
        return not (
            by_row["quant_bias"] + int(self._of_inputs.get("input_offset", 0)) * totals
        ).any()

    def _completed(self) -> ops.Int8Weight:
        layer, by_row = self._layer, self._by_row
        if self._goes_by_token():
            return attrs.evolve(self._weight, scales=by_row["weight_scale"].data)
        scales = by_row["deq_scale" if "deq_scale" in by_row else "weight_scale"].data
        if (input_scale := self._of_inputs.get("input_scale")) is None:
            return attrs.evolve(self._weight, scales=scales)
        # Each rank takes the inputs' offset out of its own sums, which keeps them small.
        offset = int(self._of_inputs.get("input_offset", 0))
        totals = layer.weight.data.sum(1, dtype=torch.int32)
        offsets = -offset * totals
        if "deq_scale" not in by_row:
            scales = scales * input_scale
        else:  # quant_bias holds that for the whole matrix, and the float bias too.
            if not self._splits_inputs():
                offsets = by_row["quant_bias"].data
            elif layer.tp_rank == 0:
                offsets += by_row["quant_bias"] + offset * by_row["totals"]
            if layer.bias is not None:
                layer.bias.data.zero_()
        return attrs.evolve(
            self._weight,
            scales=scales,
            offsets=offsets,
            input_scale=input_scale,
            input_offset=offset,
        )
