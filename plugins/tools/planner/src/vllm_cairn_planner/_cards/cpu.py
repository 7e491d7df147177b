"""This machine's processor, and the work of its kernels.

Tensors are real, but a large one is never touched, and so takes no memory.
"""

import math
import mmap
import re
import time
import weakref
from contextlib import ExitStack
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from vllm.config import VllmConfig

from vllm_cairn import ops, startup
from vllm_cairn.capture import outside_graph
from vllm_cairn.device import Device
from vllm_cairn.kernels import Kernel, other_kernels
from vllm_cairn_cpu import dry_run
from vllm_cairn_planner._cards import Card, Use, aten
from vllm_cairn_planner._cards.aten import attended, bytes_in
from vllm_cairn_planner._meter import Meter, Work

_MOST_VALUES, _MOST_PICKLED = 1 << 16, 1 << 22
_MAP_NORESERVE = 0x4000
_REVEALING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_FORMATS = re.compile("^(int8|int4|wna16|mxfp4)_")
# Together they exceed any processor's caches.
_PROBES, _PROBE_SHAPE, _PROBE_TOKENS = 64, (2048, 1024), 512


class CpuCard(Card):
    def __init__(self, meter: Meter, config: VllmConfig, engines_here: int) -> None:
        ranks = config.parallel_config.local_world_size * engines_here
        self.size = dry_run.available_memory() // ranks
        self._meter, self._tensors = meter, _Untouched(meter)

    def start(self, device: Device) -> None:
        with other_kernels(startup.kernels_of(device)):
            memory, floats = _measure(device.settings.dtype)
        self._meter.rates = attrs.evolve(
            self._meter.rates, memory=memory, floats=floats, int8=2 * floats
        )
        dry_run.skip_kernels()
        self._for_good = ExitStack()
        self._for_good.enter_context(self._tensors)

    def memory(self) -> Use:
        return Use(self._tensors.now, self._tensors.peak)

    def reset_peak(self) -> None:
        self._tensors.peak = self._tensors.now

    def adjusted(self, budget: int, utilization: float | None) -> int:
        taken = self._tensors.peak
        room = self.size - taken
        return budget - taken if utilization else min(budget, room, room * 3 // 4)

    def metered(self, kernel: Kernel) -> Kernel:
        rule = getattr(self, f"_{_FORMATS.sub('', kernel.target.name)}", _whole)

        def run(*args: Any) -> Any:
            result = kernel.run(*args)
            with _disable_current_modes():  # A capture would give these memory of its own.
                forms = tree_map_only(Tensor, _meta, (result, *args))
            outside_graph(self._meter.launch, partial(rule, *forms), kernel.target.name)
            return result

        return attrs.evolve(kernel, run=run)

    # By operation. One that is not listed reads its plain tensors whole, and has no products.

    def _linear(self, out: Tensor, x: Tensor, weight: Any, *_: Any) -> Work:
        stored = _stored(weight)
        sums = 2 * out.numel() * weight.columns
        return Work(bytes_in(out, x, stored), sums, _in_int8(weight))

    def _per_head(self, _: None, x: Tensor, weight: Any, out: Tensor) -> Work:
        return self._linear(out, x, weight)

    def _grouped_linear(self, out: Tensor, x: Tensor, weight: Any, counts: Tensor) -> Work:
        stored, (rows, matrices) = _stored(weight), self._meter.grouped(len(x), len(counts))
        moved = bytes_in(x, out) + stored.nbytes * matrices / len(counts)
        return Work(moved, 2 * rows * x.shape[1] * out.shape[1], _in_int8(weight))

    _grouped_mxfp4 = _grouped_linear

    def _paged_attention(self, _: None, cache: Any, shape: Any, query: Tensor, *outs: Any) -> Work:
        width = cache.keys.shape[3] + cache.values.shape[3]
        return _attention(cache, query, width, shape.window or math.inf)

    def _latent_attention(self, _: None, cache: Any, scale: float, query: Tensor, *a: Any) -> Work:
        return _attention(cache, query, 2 * query.shape[2] + a[0].shape[2], math.inf)

    def _attention_with_lse(self, outs: Any, query: Tensor, key: Tensor, *args: Any) -> Work:
        value, _, causal = args
        pairs = len(query) * (len(key) - causal * (len(query) - 1) / 2)
        width = key.shape[2] + value.shape[2]
        return Work(bytes_in(outs, query, key, value), 2 * pairs * query.shape[1] * width)


def _whole(*forms: Any) -> Work:
    """A tensor that is longer than the step is a table or a state, of which a token has one row."""
    tensors = [x for x in tree_leaves(forms) if isinstance(x, Tensor) and x.dim() and len(x)]
    tokens = len(tensors[0]) if tensors else 0
    return Work(sum(x.nbytes * min(1, tokens / len(x)) for x in tensors))


def _attention(cache: Any, query: Tensor, width: int, most: float) -> Work:
    keys, pairs = attended(cache.index.host_query_starts[1:], cache.index.host_lengths, most)
    entry = sum(math.prod(x.shape[2:]) * x.itemsize for x in (cache.keys, cache.values))
    return Work(2 * query.nbytes + keys * entry, 2 * pairs * query.shape[1] * width)


def _stored(weight: Any) -> Tensor:
    """The largest tensor of a weight in any format."""
    fields = attrs.astuple(weight, recurse=False)
    return max((each for each in fields if isinstance(each, Tensor)), key=lambda x: x.nbytes)


def _in_int8(weight: Any) -> bool:
    """Whether a weight's inputs are rounded to int8. Only such a weight can have them mixed."""
    return hasattr(weight, "mixing")


def _measure(dtype: torch.dtype) -> tuple[float, float]:
    """The bytes and the arithmetic a second that this machine reaches in the device's product."""
    matrix = torch.ones(_PROBE_SHAPE, dtype=dtype)
    weights = [ops.pack_weight(matrix.clone(), False) for _ in range(_PROBES)]

    def seconds(tokens: int, count: int) -> float:
        x, started = torch.ones(tokens, matrix.shape[1], dtype=dtype), time.perf_counter()
        for weight in weights[:count]:
            ops.linear(x, weight, None, dtype)
        return (time.perf_counter() - started) / count

    reading = min(seconds(1, _PROBES) for _ in range(5))
    computing = min(seconds(_PROBE_TOKENS, 4) for _ in range(3))
    return weights[0].data.nbytes / reading, 2 * _PROBE_TOKENS * matrix.numel() / computing


class _Untouched(TorchDispatchMode):
    """Runs only what is small, gives zeros for the rest, and counts the memory of both."""

    def __init__(self, meter: Meter) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._meter = meter
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.now = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func._schema.name
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        if is_view or not all(x.is_cpu for x in inputs) or "meta" in str(kwargs.get("device")):
            result = func(*args, **kwargs)
        elif "empty" in name:
            result = _zeros(func(*_metas(args), **kwargs | {"device": "meta"}))
        else:
            result = self._compute(func, inputs, args, kwargs)
            self._meter.launch(partial(aten.work_of, name, args, result), name)
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.is_cpu:
                self._count(tensor.untyped_storage())
        return result

    def _compute(self, func: Any, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        reveals = not _REVEALING.isdisjoint(func.tags) and func is not torch.ops.aten.index.Tensor
        if reveals or (inputs and all(map(_is_small, inputs))):
            return func(*args, **kwargs)
        originals: dict[int, tuple[Tensor, Tensor]] = {}

        def down(tensor: Tensor) -> Tensor:
            meta = _meta(tensor)
            originals[id(meta)] = tensor, meta
            return meta

        own_args, own = tree_map_only(Tensor, down, (args, kwargs))
        takes_device = any(each.name == "device" for each in func._schema.arguments)
        forms = func(*own_args, **own | ({"device": "meta"} if takes_device else {}))
        if not inputs and (not isinstance(forms, Tensor) or _is_small(forms)):
            return func(*args, **kwargs)
        return tree_map_only(
            Tensor, lambda x: originals[id(x)][0] if id(x) in originals else _zeros(x), forms
        )

    def _count(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._counted:
            self._counted.add(storage)
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def _is_small(x: Tensor) -> bool:
    return x.numel() <= (_MOST_PICKLED if x.dtype is torch.uint8 else _MOST_VALUES)


def _meta(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _metas(values: Any) -> Any:
    return tree_map(lambda x: _meta(x) if isinstance(x, Tensor) else x, values)


def _zeros(form: Tensor) -> Tensor:
    if _is_small(form):
        return torch.empty_strided(
            form.shape, form.stride(), dtype=form.dtype, device="cpu"
        ).zero_()
    size = form.untyped_storage().nbytes()
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=form.dtype).as_strided(form.shape, form.stride())
