"""Watching which kernel each operation gets, and why none takes it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import attrs
from torch import Tensor

from vllm_cairn.kernels import (
    Composite,
    Kernel,
    Operation,
    install_kernels,
    kernel_calls,
    operations,
    other_kernels,
)
from vllm_cairn.services import Service
from vllm_cairn.step import Batch
from vllm_cairn_planner._meter import Meter

_LAST = -(10**9)


class Choices(Service):
    order = 10**9  # It sees the kernels that the other services have left.

    def __init__(self, meter: Meter, metered: Callable[[Kernel], Kernel]) -> None:
        self._meter, self._metered = meter, metered
        self._objections: dict[Operation[..., Any], str] = {}
        self.portable: dict[str, str] = {}
        """Why each operation lacks a kernel, if it takes more than one launch."""
        self.tokens = 1
        """In the model's latest step."""

    def feed(self, view: Batch, inputs: dict[str, Tensor]) -> None:
        self.tokens = view.size
        self._meter.note_step(view)

    def screen(self, kernels: Sequence[Kernel]) -> Sequence[Kernel]:
        self._kernels = [
            attrs.evolve(self._metered(each), objection=partial(self._object, each))
            for each in kernels
        ]
        return self._kernels

    def start(self) -> None:
        """Only now: the step that measures memory asks for more than any request does."""
        self._earlier = kernel_calls()
        last_resorts = (
            Kernel(each, "portable", partial(self._fall_back, each), priority=_LAST)
            for each in operations()
            if not isinstance(each, Composite)
        )
        install_kernels([*self._kernels, *last_resorts])

    @contextmanager
    def unnoted(self) -> Iterator[None]:
        with other_kernels(self._kernels):
            yield

    def kernels(self) -> dict[str, list[str]]:
        earlier, later = self._earlier, kernel_calls()
        return {n: [*earlier.get(n, ()), *later.get(n, ())] for n in sorted({*earlier, *later})}

    def _object(self, kernel: Kernel, *args: Any) -> str | None:
        if reason := kernel.objection and kernel.objection(*args):
            self._objections[kernel.target] = reason
        return reason or None

    def _fall_back(self, operation: Operation[..., Any], *args: Any) -> Any:
        before, objection = self._meter.launches, self._objections.pop(operation, None)
        result = operation.portable(*args)
        if self._meter.launches - before > 1 and operation.name not in self.portable:
            self.portable[operation.name] = objection or self._cause(operation, args)
        return result

    def _cause(self, operation: Operation[..., Any], args: Sequence[Any]) -> str:
        if all(kernel.target is not operation for kernel in self._kernels):
            return "the device has no kernel for it"
        tensors = (each for each in args if isinstance(each, Tensor))
        forms = (f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)}" for x in tensors)
        return f"the device's kernel does not take this call, of {', '.join(forms) or 'no tensor'}"
