"""The expert layer, and the slot for the format of its weights."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vllm_cairn import StartupError
from vllm_cairn.slots import filled
from vllm_cairn_moe import ops
from vllm_cairn_moe.placement import GroupedProduct, PackedProduct, Placement, Shared

__all__ = ["Cut", "ExpertFormat", "Experts"]

_STACKS = {"w1": "w13", "w3": "w13", "w2": "w2"}
_WHOLE_STACKS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


class Cut(NamedTuple):
    """A rank's share of a matrix: the format that keeps it, and its tensors by runs of rows."""

    format: ExpertFormat
    slabs: Iterable[Mapping[str, Tensor]]


class ExpertFormat(ABC):
    """How experts' matrices are stored and multiplied.

    A vLLM `QuantizationConfig` returns one from `get_quant_method` for an `Experts` layer, or None
    if that layer is not quantized.
    """

    @abstractmethod
    def tensors(self, columns: int) -> Mapping[str, tuple[int | None, torch.dtype]]:
        """What a checkpoint may have for a matrix, by last name: each row's width, and the dtype.

        The width is None for one value that belongs to the whole row, and 0 for what is not kept.
        """

    def stored(self, name: str, tensor: Tensor, columns: int) -> Mapping[str, Tensor] | None:
        """What to keep of a checkpoint's tensor, of whose matrix a rank holds `columns`.

        None says that the matrix is not quantized. A `ValueError` refuses the checkpoint.
        """
        return {name: tensor}

    def cut(self, tensor: Tensor, expert: int, rows: slice, columns: slice) -> Cut | None:
        """This rank's share of a "weight", for a format that cuts it itself. None asks `stored`."""
        return None

    @abstractmethod
    def pack(self, stacks: Mapping[str, Tensor]) -> GroupedProduct:
        """Take over those tensors, each as [experts, rows, width] or [experts, rows].

        Only a `PackedProduct` lets experts move between ranks.
        """


class _FloatFormat(ExpertFormat):
    def tensors(self, columns: int) -> Mapping[str, tuple[int, torch.dtype]]:
        return {"weight": (columns, torch.get_default_dtype())}

    def pack(self, stacks: Mapping[str, Tensor]) -> GroupedProduct:
        return PackedProduct(ops.grouped_linear, ops.pack_experts(stacks["weight"]))


class Experts(nn.Module):
    """`count` MLPs of `width` inputs and outputs.

    `names` are the checkpoint's for the gate, up and down projections, and `activation` takes the
    first two side by side. Without a gate, the second name is None and the first is the up
    projection's. The parameters are named as in vLLM, whose models load them.
    """

    takes_token_shards = True

    interleaved = False
    """Whether the gate's and the up projection's rows alternate in "gate_up_proj"."""

    transposed = False
    """Whether a float "gate_up_proj" or "down_proj" may have the inputs before the outputs."""

    adapter: Any = None
    """If set, its `answer` is called in place of the placement's. It may give `run` a third
    argument: for each of the two products, a function of its inputs and outputs that adds to those.
    """

    def __init__(
        self,
        count: int,
        width: int,
        inner_width: int,
        activation: Callable[[Tensor], Tensor],
        names: tuple[str, str | None, str],
        quant_config: Any,
        prefix: str,
        has_biases: bool = False,
    ) -> None:
        nn.Module.__init__(self)
        self.placement = filled(Placement)(count)
        self.width, self.inner_width, self.names = width, inner_width, names
        inner_width //= self.placement.slicing.size
        self._activation = activation
        self._shards = dict(zip((*_STACKS, *names), 2 * (*_STACKS,), strict=True))
        self._halves = 2 if names[1] else 1
        self._sizes = {"w13": (self._halves * inner_width, width), "w2": (width, inner_width)}
        self._formats: dict[str, ExpertFormat] = {}
        self._products: dict[str, GroupedProduct] = {}
        self._begun: set[str] = set()
        for stack in self._sizes:
            self._allocate(stack, _format_of(self, quant_config, prefix))
        self.biases = nn.ParameterDict(
            (stack, nn.Parameter(torch.empty(len(self.placement.held), rows), False))
            for stack, (rows, _) in self._sizes.items()
            if has_biases
        )

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[str]:
        """Takes "7.up_proj.weight", or all experts at once as "gate_up_proj" and "down_proj".

        The biases of all are "gate_up_proj_bias" and "down_proj_bias".
        """
        for name, tensor in weights:
            stem = name.removesuffix("_bias")
            if shards := (self._shards[stem],) if stem in self._shards else _WHOLE_STACKS.get(stem):
                last, stack = "bias" if name.endswith("_bias") else "weight", _STACKS[shards[0]]
                self._load_all(shards, last, tensor)
                yield f"biases.{stack}" if last == "bias" else f"{stack}_weight"
            else:
                expert, projection, last = name.split(".")
                shard = self._shards[projection]
                self._load_one(last, None, tensor, name, shard, int(expert))
                yield f"{_STACKS[shard]}_{last}"

    def process_weights_after_loading(self) -> None:
        self._widen, self._narrow = map(self._pack, self._sizes)

    def forward(
        self, x: Tensor, logits: Tensor, routing: ops.Routing, shared: Shared = None
    ) -> Tensor:
        """The weighted sum of each token's experts, plus `shared()`, for `finished` to complete."""
        return self.answer(x, *ops.route(logits, routing), shared)

    def answer(self, x: Tensor, weights: Tensor, chosen: Tensor, shared: Shared = None) -> Tensor:
        """The same for fp32 `weights` and int32 experts that were `chosen` in another way."""
        answer: Callable[..., Tensor] = (self.adapter or self.placement).answer
        return answer((x, weights, chosen), self._run, shared)

    def finished(self, answer: Tensor) -> Tensor:
        """Complete such a sum, or what a shared expert's unreduced row-parallel layer gave."""
        return self.placement.finished(answer)

    def movable(self) -> list[Tensor] | None:
        """All that the loaded experts consist of, or None if their format does not tell.

        Each tensor has an equal run for each held expert. A subclass adds its own as buffers.
        """
        tensors = [*self.biases.values(), *self.buffers()]
        for product in self._products.values():
            if not isinstance(product, PackedProduct):
                return None
            tensors += product.tensors()
        return tensors

    def activate(self, rows: Tensor, counts: Tensor) -> Tensor:
        """The `activation`. A subclass may spare the rows beyond the `counts`, which none reads."""
        return self._activation(rows)

    def afterwards(self, rows: Tensor, counts: Tensor) -> Tensor:
        """What a subclass does to this rank's part of the answers, before they are weighed."""
        return rows

    def _run(self, rows: Tensor, counts: Tensor, amend: Any = (lambda *_: None,) * 2) -> Tensor:
        amend[0](rows, wide := self._widen(rows, counts))
        inner = self.activate(wide, counts)
        del wide
        amend[1](inner, out := self._narrow(inner, counts))
        return self.afterwards(out, counts)

    def _allocate(self, stack: str, form: ExpertFormat) -> None:
        # A model class looks its parameters up before it loads, so those that stay are reused.
        old = self._taken(stack) if stack in self._formats else {}
        self._formats[stack], (rows, columns) = form, self._sizes[stack]
        for name, (width, dtype) in form.tensors(columns).items():
            shape = len(self.placement.held), rows, *([] if width is None else [width])
            if (parameter := old.get(name)) is None:
                parameter = nn.Parameter(torch.empty(shape, dtype=dtype), False)
            else:
                parameter.data = parameter.new_empty(shape, dtype=dtype)
            vars(parameter)["weight_loader"] = partial(self._load_one, name)
            self.register_parameter(f"{stack}_{name}", parameter)

    def _taken(self, stack: str) -> dict[str, Any]:
        names = self._formats[stack].tensors(self._sizes[stack][1])
        return {name: self._parameters.pop(f"{stack}_{name}") for name in names}

    def _pack(self, stack: str) -> GroupedProduct:
        stacks = {name: parameter.data for name, parameter in self._taken(stack).items()}
        product = self._products[stack] = self._formats[stack].pack(stacks)
        if (biases := self.biases.get(stack)) is None:
            return product
        return lambda x, counts: ops.biased_product(x, product, biases, counts)

    def _load_all(self, shards: tuple[str, ...], last: str, tensor: Tensor) -> None:
        if len(tensor) != self.placement.count:
            raise ValueError(f"it must have {self.placement.count} experts")
        # A quantizer of such a model's stacks goes by outputs, as any other does.
        turns = self.transposed and last == "weight" and type(tensor) is Tensor
        # transformers saves them the other way round than it reads them.
        turns = turns and tensor.shape[2 if "w2" in shards else 1] == self._sizes["w2"][0]
        for expert, number in enumerate(self.placement.held):
            whole = tensor[number].T if turns else tensor[number]
            size, step = len(whole) // len(shards), len(shards)
            for n, shard in enumerate(shards):
                part = whole[n::step] if self.interleaved else whole[n * size : (n + 1) * size]
                self._store(shard, expert, last, part)

    def _load_one(
        self,
        last: str,
        _: object,
        tensor: Tensor,
        name: str,
        shard_id: str,
        expert_id: int,
        **__: object,
    ) -> bool:
        if last == "weight" and tensor.dim() == 3:  # Some classes send all experts as the first.
            self._load_all((shard_id,), last, tensor)
            return True
        if expert_id >= self.placement.count:
            raise ValueError(f"the model has {self.placement.count} experts")
        places = [place for place, held in enumerate(self.placement.held) if held == expert_id]
        for place in places:
            self._store(shard_id, place, last, tensor)
        return bool(places)

    def _store(self, shard: str, expert: int, last: str, tensor: Tensor) -> None:
        stack = _STACKS[shard]
        if last == "weight" and (cut := self._cut(shard, expert, tensor)):
            self._store_cut(shard, expert, cut, tensor.shape)
            return
        if last == "bias" and self.biases:
            self._store_bias(shard, self.biases[stack].data[expert], tensor)
            return
        if last == "bias" and not tensor.any():  # GPTQ's packers write such ones.
            return
        kept = self._formats[stack].stored(last, tensor, self._sizes[stack][1])
        if kept is None:
            if stack in self._begun:
                raise ValueError("it is not quantized, unlike the matrices beside it")
            self._allocate(stack, _FloatFormat())
            kept = {last: tensor}
        self._begun.add(stack)
        for name, values in kept.items():
            self._fill(shard, self.get_parameter(f"{stack}_{name}").data[expert], values)

    def _store_bias(self, shard: str, place: Tensor, tensor: Tensor) -> None:
        self._fill(shard, place, tensor)
        if shard == "w2" and self.placement.slicing.rank:  # The ranks' answers are added up.
            place.zero_()

    def _cut(self, shard: str, expert: int, tensor: Tensor) -> Cut | None:
        (width, inner), ranks = self._sizes["w2"], self.placement.slicing
        own, whole = slice(ranks.rank * inner, (ranks.rank + 1) * inner), slice(0, width)
        rows, columns = (whole, own) if shard == "w2" else (own, whole)
        return self._formats[_STACKS[shard]].cut(tensor, expert, rows, columns)

    def _store_cut(self, shard: str, expert: int, cut: Cut, shape: torch.Size) -> None:
        (width, inner), stack = self._sizes["w2"], _STACKS[shard]
        wanted = [self.inner_width, width][:: -1 if shard == "w2" else 1]
        if list(shape) != wanted:
            raise ValueError(f"it must stand for a matrix of {wanted}")
        if cut.format is not self._formats[stack]:
            if stack in self._begun:
                raise ValueError("it is quantized unlike the matrices beside it")
            self._allocate(stack, cut.format)
        self._begun.add(stack)
        start = inner if shard == "w3" else 0
        for slab in cut.slabs:
            rows = slice(start, start := start + len(slab["weight"]))
            for name, values in slab.items():
                self.get_parameter(f"{stack}_{name}").data[expert, rows].copy_(values)

    def _fill(self, shard: str, place: Tensor, tensor: Tensor) -> None:
        """Copy this rank's share of the inner width, if the tensor has that dimension."""
        if not (split := int(shard == "w2")):
            place = place.chunk(self._halves)[shard == "w3"]
        whole, ranks, splits = list(place.shape), self.placement.slicing, split < place.dim()
        if place.dim() == 1 and tensor.shape == (1,):  # One value for all rows.
            tensor = tensor.expand(len(place) * (ranks.size if splits else 1))
        if splits:
            whole[split] *= ranks.size
        if (whole, place.is_floating_point()) != (list(tensor.shape), tensor.is_floating_point()):
            raise ValueError(f"it must be {whole}, of {place.dtype}")
        place.copy_(tensor.chunk(ranks.size, split)[ranks.rank] if splits else tensor)


def _format_of(layer: Experts, quant_config: Any, prefix: str) -> ExpertFormat:
    chosen = quant_config.get_quant_method(layer, prefix) if quant_config else None
    if chosen is not None and not isinstance(chosen, ExpertFormat):
        raise StartupError(
            f"The quantization method '{quant_config.get_name()}' has no format for experts.",
            "Serve a float checkpoint.",
        )
    return chosen or _FloatFormat()
