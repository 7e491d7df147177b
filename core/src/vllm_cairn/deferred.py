"""Putting a norm or a gate off until its result is used, so that its user may do both at once.

Within a `Scope`, such a layer returns a stand-in for its result. A layer that can fuse asks what
is `pending`, and takes that work over. Any other use of the stand-in, a second one too, computes
it first. So a model's class needs no changes, and fusing never depends on knowing it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary, WeakSet

import attrs
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_cairn import ops

__all__ = [
    "Scope",
    "Work",
    "once",
    "pending",
    "rms_norm",
    "settle_all",
    "settled",
    "silu_gate",
]

_Value = TypeVar("_Value")
_scope: Scope | None = None


@attrs.define(eq=False)
class Work:
    """The `rms_norm` of `x`, with a `residual` or without, or if it `is_gate` the SiLU gate."""

    x: Tensor
    residual: Tensor | None = None
    scale: Tensor | None = None
    epsilon: float = 0.0
    is_gate: bool = False
    _refuse: Callable[[], object] = attrs.field(default=lambda: None, kw_only=True)
    _is_taken: bool = attrs.field(default=False, init=False)
    _value: Tensor | None = attrs.field(default=None, init=False)

    def take(self, total: Tensor | None = None, value: Tensor | None = None) -> None:
        """Say that it was fused, with the `total` if it had a residual, and any plain result."""
        self._is_taken, self._value = True, None if value is None else value.contiguous()
        if total is not None:
            self.x, self.residual = total, None

    def _result(self) -> Tensor:
        if self._value is None:
            if not self._is_taken:
                self._refuse()
            if self.is_gate:
                self.take(value=ops.act_and_mul(self.x, "silu"))
            elif self.residual is None:
                self.take(value=ops.rms_norm(self.x, self.scale, self.epsilon))
            else:
                self.take(*ops.add_rms_norm(self.x, self.residual, self.scale, self.epsilon)[::-1])
        assert self._value is not None
        return self._value


class Scope(TorchFunctionMode):
    """Enter it around each forward pass of one model.

    The modules among `norms` may defer, and with `gates` all gates. Each stops for good once its
    result is first used by what cannot fuse. It also stops if
    torch writes into its inputs while they may still be needed.
    """

    def __init__(self, norms: Iterable[torch.nn.Module], gates: bool) -> None:
        super().__init__()
        self._sites: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
        self._gates, self._norm = gates, None
        for norm in norms:  # vLLM's layer does not say who asks for a norm.
            norm.register_forward_pre_hook(lambda module, _: setattr(self, "_norm", module))
        self._live: WeakSet[Work] = WeakSet()
        self._made: dict[Hashable, Any] = {}
        self._is_first = True

    def __enter__(self) -> Scope:
        global _scope
        self._outer, self._norm, _scope = _scope, None, self
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        global _scope
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        _scope, self._outer, self._is_first = self._outer, None, False
        self._made.clear()
        self._live.clear()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        writes = name in _WRITING or (name.endswith("_") and not name.endswith("__"))
        targets = args[:1] if writes or kwargs.get("inplace") else kwargs.get("out")
        for target in tree_leaves(targets) if self._live and targets is not None else ():
            if isinstance(target, Tensor):
                self._protect(_memory_of(settled(target)))
        return func(*args, **kwargs)

    def _protect(self, memory: int) -> None:
        for work in list(self._live):
            inputs = (each for each in (work.x, work.residual) if each is not None)
            if work._value is None and memory in map(_memory_of, inputs):
                work._refuse()
                work._result()

    def _start(self, site: object, if_new: bool, *arguments: Any) -> Work | None:
        if not self._sites.setdefault(site, if_new and self._is_first):
            return None
        work = Work(*arguments, refuse=lambda: self._sites.update({site: False}))
        self._live.add(work)
        return work


_WRITING = {"__setitem__", *(f"__i{each}__" for each in ("add", "sub", "mul", "div", "truediv"))}
_FORM = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_contiguous, Tensor.__len__),
}
_RESHAPING = {Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.unflatten, Tensor.contiguous}


class _StandIn(Tensor):
    """A meta tensor, so that whatever passes `__torch_function__` by cannot read it unnoticed."""

    work: Work
    is_total: bool

    @classmethod
    def of(cls, work: Work, shape: torch.Size, is_total: bool = False) -> _StandIn:
        made = Tensor._make_subclass(cls, torch.empty(shape, dtype=work.x.dtype, device="meta"))
        made.work, made.is_total = work, is_total
        return made

    def computed(self) -> Tensor:
        work = self.work
        if self.is_total and work.residual is not None:
            work._result()
        value = work.x if self.is_total else work._result()  # The sum takes the place of `x`.
        return value if value.shape == self.shape else value.reshape(self.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == Tensor.device.__get__:
            return args[0].work.x.device
        if func in _FORM or func in _RESHAPING:
            with torch._C.DisableTorchFunctionSubclass():
                form = func(*args, **kwargs)
                if func in _FORM:
                    return form
                if form.dtype is args[0].dtype and form.is_contiguous():
                    return cls.of(args[0].work, form.shape, args[0].is_total)
        args, kwargs = tree_map_only(cls, settled, (args, kwargs))
        return func(*args, **kwargs)


def rms_norm(x: Tensor, residual: Tensor | None, scale: Tensor | None, epsilon: float) -> Any:
    """The result of `ops.rms_norm`, or of `ops.add_rms_norm` if there is a residual."""
    x, residual, work = settled(x), settled(residual), None
    if _scope and (site := _scope._norm):
        _scope._norm = None
        if residual is None or (residual.shape, residual.dtype) == (x.shape, x.dtype):
            work = _scope._start(site, True, x, residual, scale, epsilon)
    if work is None and residual is not None:
        return ops.add_rms_norm(x, residual, scale, epsilon)
    if work is None:
        return ops.rms_norm(x, scale, epsilon)
    normed = _StandIn.of(work, x.shape)
    return normed if residual is None else (normed, _StandIn.of(work, x.shape, True))


def silu_gate(site: object, x: Tensor) -> Tensor:
    """The result of `ops.act_and_mul` with SiLU."""
    x = settled(x)
    if not (work := _scope and _scope._start(site, _scope._gates, x, None, None, 0.0, True)):
        return ops.act_and_mul(x, "silu")
    return _StandIn.of(work, torch.Size([*x.shape[:-1], x.shape[-1] // 2]))


def pending(x: Tensor) -> Work | None:
    """The work whose result `x` is, perhaps in another shape, if that is yet to be computed."""
    is_open = type(x) is _StandIn and not x.is_total and x.work._value is None
    return x.work if is_open else None  # type: ignore[attr-defined]


def settled(x: _Value) -> _Value:
    """An ordinary tensor in place of a stand-in. Anything else is returned as it is."""
    return cast(_Value, x.computed()) if isinstance(x, _StandIn) else x


def settle_all() -> None:
    """Compute what nothing has taken over, as before work goes on on another stream."""
    for work in list(_scope._live) if _scope else ():
        if not work._is_taken:
            work._result()


def once(key: Hashable, make: Callable[[], _Value]) -> _Value:
    """What `make` gives, which within a scope is made only once for each `key` and pass."""
    if _scope is None:
        return make()
    if key not in _scope._made:
        _scope._made[key] = make()
    made: _Value = _scope._made[key]
    return made


def _memory_of(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
