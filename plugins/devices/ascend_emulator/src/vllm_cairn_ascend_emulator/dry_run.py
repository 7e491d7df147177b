"""A card that has shapes but no data, for planning at any size.

Each operator is held to the same rules as ever, once for each form of its arguments. Only small
integer tensors have values, since they decide what the host does next. Any other reads as zeros.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import attrs
import torch
from torch import Tensor

from vllm_cairn_ascend_emulator import (
    _clock,
    _collectives,
    _dispatch,
    _graphs,
    _streams,
    triton_ascend,
)
from vllm_cairn_ascend_emulator._memory import on_device, point_at, to_device, to_host, usage
from vllm_cairn_ascend_emulator._nested import mapped, tensors_in

__all__ = ["AbsentHccl", "Launch", "Memory", "memory", "own_seconds", "start"]

_MOST_VALUES = 1 << 16
_WITH_VALUES = torch.int32, torch.int64, torch.bool
_REVEALING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@attrs.frozen
class Launch:
    """One operator on the card, such as "aten::mm", with meta tensors for the device's.

    Among `kwargs`, a small integer tensor is on the host and has its values.
    """

    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any
    copied_bytes: int
    """What the card copies first, or afterwards, because it is not contiguous."""
    declared: Callable[..., Mapping[str, float]] | None = None
    """Gives the "bytes" and "flops" of a Triton kernel. It takes arguments to replace."""
    line: str = ""
    """What `locate` said when the host made the call."""


@attrs.frozen
class Memory:
    """Bytes of the card. `now` includes the pools of `graphs` and HCCL's `buffers`."""

    now: int
    peak: int
    graphs: int
    buffers: int


def memory() -> Memory:
    """What is in use, also outside a dry run. The peak is that since torch_npu's last reset."""
    buffers = sum(each.buffer for each in _collectives.communicators.values())
    return Memory(usage.now, usage.peak, usage.graphs, buffers)


def own_seconds() -> float:
    """How long this process has spent in the emulator's operators, copies and replays."""
    return _clock.seconds


class AbsentHccl:
    """HCCL's side of a process group whose other ranks do not exist."""

    get_hccl_comm_name = _collectives.name_of

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = lambda: rank, lambda: size
        self.options = SimpleNamespace(hccl_config={})

    @staticmethod
    def named(name: str) -> object:
        """The one that an operator's argument names."""
        return _collectives.communicators[name].backend

    def exchange(self, run: Callable[[], object]) -> None:
        """Call `run` whenever a collective that is launched now would. It takes the buffer."""
        _collectives.use(self)
        _launch("a collective", run)


def start(size: int, observe: Callable[[Launch], None], locate: Callable[[], str] = str) -> None:
    """From now on the installed emulator computes nothing, and its card has `size` bytes.

    `observe` gets each operator when it would run, so that of a graph at each replay.
    """
    usage.total, usage.is_dry = size, True
    _dispatch.executor = _Executor(observe, locate)
    triton_ascend.executor = partial(_launch_kernel, observe, locate)


def _launch_kernel(
    observe: Callable[[Launch], None],
    locate: Callable[[], str],
    kernel: Any,
    grid: Sequence[int],
    given: Mapping[str, Any],
) -> None:
    def shown(value: Any) -> Any:
        return (to_host if _has_values(value) else _meta)(value) if on_device(value) else value

    arguments = {name: shown(value) for name, value in given.items()}

    def work(**replaced: Any) -> Mapping[str, float]:
        return triton_ascend.declared(kernel, grid, arguments | replaced)

    launch = Launch(f"triton::{kernel.__name__}", (), arguments, None, 0, work, locate())
    _launch(launch.name, partial(observe, launch))


@attrs.frozen
class _Form:
    """What holds for all calls of an operator with the same shapes, strides and host values."""

    launch: Launch
    places: Mapping[int, int]
    """Where each meta tensor among the arguments stands in their order, by its id."""
    resized: Sequence[tuple[int, Tensor]]
    has_values: bool
    shown: Sequence[str]
    """The keyword arguments that have values."""


class _Executor:
    def __init__(self, observe: Callable[[Launch], None], locate: Callable[[], str]) -> None:
        self._observe, self._locate = observe, locate
        self._forms: dict[object, _Form] = {}

    def __call__(
        self, operator: Any, compute: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]
    ) -> Any:
        inputs: list[Tensor] = []
        key = operator, _key(args, inputs), *kwargs, _key(kwargs.values(), inputs)
        if (form := self._forms.get(key)) is None:
            if _reveals_values(operator, args):
                return _dispatch.execute(operator, compute, args, kwargs)
            waits, form = _streams.waits.total(), _learn(operator, compute, args, kwargs)
            if waits == _streams.waits.total():  # Or else the next call must wait too.
                self._forms[key] = form
        for place, meta in form.resized:
            point_at(inputs[place], meta)

        def up(meta: Any) -> Any:
            if not isinstance(meta, Tensor):
                return meta
            return inputs[form.places[id(meta)]] if id(meta) in form.places else to_device(meta)

        launch, result = form.launch, mapped(form.launch.result, up)
        if launch.name in _dispatch.ALLOCATING:
            return result
        if form.shown:
            shown = {name: to_host(kwargs[name]) for name in form.shown}
            launch = attrs.evolve(launch, kwargs={**launch.kwargs, **shown})
        if line := self._locate():
            launch = attrs.evolve(launch, line=line)
        fill = _filling(form, compute, args, kwargs, result)

        def run() -> None:
            if fill:
                fill()
            self._observe(launch)

        _launch(launch.name, run)
        return result


def _launch(name: str, run: Callable[[], object]) -> None:
    if (tasks := _graphs.recording()) is None:
        run()
    else:
        tasks.append(_graphs.Task(name, run))


def _key(values: Iterable[Any], inputs: list[Tensor]) -> tuple[object, ...]:
    """It adds the device's tensors to `inputs`."""
    key: list[object] = []
    for value in values:
        if isinstance(value, Tensor):
            key.append((value.dtype, value.shape, value.stride()))
            if value.is_cpu:
                key.append(None if value.dim() else value.item())
            else:
                inputs.append(value)
        elif isinstance(value, list | tuple):
            key.append(_key(value, inputs))
        else:
            key += type(value), value
    return tuple(key)


def _reveals_values(operator: Any, args: Any) -> bool:
    if operator._schema.name == "aten::index":
        return any(index.dtype is torch.bool for index in tensors_in(args[1]))
    return not _REVEALING.isdisjoint(operator.tags)


def _learn(
    operator: Any, compute: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]
) -> _Form:
    cost = _dispatch.checked_cost(operator, args, kwargs)
    metas: list[tuple[Tensor, torch.Size]] = []

    def down(value: Any) -> Any:
        if on_device(value):
            metas.append((_meta(value), value.shape))
            return metas[-1][0]
        if isinstance(value, torch.Generator):
            return None
        return torch.device("meta") if isinstance(value, torch.device) else value

    own_args, own_kwargs = mapped(args, down), {k: mapped(v, down) for k, v in kwargs.items()}
    with torch.device("meta") if operator.namespace == "npu" else nullcontext():
        result = compute(*own_args, **own_kwargs)
    result = mapped(result, lambda x: _meta(x) if isinstance(x, Tensor) and x.is_cpu else x)
    tensors = [*(meta for meta, _ in metas), *tensors_in(result)]
    return _Form(
        Launch(operator._schema.name, own_args, own_kwargs, result, cost.copied_bytes),
        {id(meta): place for place, (meta, _) in enumerate(metas)},
        [(place, meta) for place, (meta, shape) in enumerate(metas) if meta.shape != shape],
        operator.namespace == "aten" and all(map(_has_values, tensors)),
        [k for k, v in own_kwargs.items() if operator.namespace == "npu" and _has_values(v)],
    )


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _has_values(value: Any) -> bool:
    is_integer = isinstance(value, Tensor) and value.dtype in _WITH_VALUES
    return is_integer and value.numel() <= _MOST_VALUES


def _filling(
    form: _Form, compute: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], result: Any
) -> Callable[[], object] | None:
    """What gives the results their values. It holds none of the card's memory."""
    if form.launch.name == "npu::npu_moe_init_routing_v2":
        # The choices are unknown, and a balanced router would spread them like this.
        counts, (each, rest) = to_host(result[2]), divmod(len(result[0]), len(result[2]))
        return lambda: counts.fill_(each)[:rest].add_(1)
    if not form.has_values:
        return None

    def down(value: Any) -> Any:
        if on_device(value):
            return to_host(value)
        return torch.device("cpu") if isinstance(value, torch.device) else value

    host_args, host_kwargs = mapped(args, down), {k: mapped(v, down) for k, v in kwargs.items()}
    targets = [
        None if id(meta) in form.places else to_host(tensor)
        for meta, tensor in zip(tensors_in(form.launch.result), tensors_in(result), strict=True)
    ]

    def fill() -> None:
        values = tensors_in(compute(*host_args, **host_kwargs))
        for target, value in zip(targets, values, strict=True):
            if target is not None:
                target.copy_(value)

    return fill
