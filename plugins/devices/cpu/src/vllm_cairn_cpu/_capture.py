"""Graphs on the CPU.

Capture runs the work once and watches it. A run of native kernels becomes one C call. Any other
torch operation is seen at the dispatcher, and becomes a kernel too if there is one for it, or else
a callback on the same memory.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_cairn import StartupError
from vllm_cairn.capture import Graph, GraphPool
from vllm_cairn_cpu._aten import KERNEL, launches
from vllm_cairn_cpu._native import Field, Library
from vllm_cairn_cpu._scratch import Scratch

_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty}
_HOST_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__"}
_LITERALS = {"tensor", "as_tensor"}
_SPLIT_BY_VALUES = _aten.tensor_split.tensor_indices_or_sections
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class CpuGraph(Graph):
    def __init__(self, library: Library, scratch: Scratch) -> None:
        self._library = library
        self.callbacks = 0
        self.steps: list[Callable[[], object]] = []
        self.last_kernels = library.program([])
        # The kernels hold raw pointers, into the scratch memory and into other tensors.
        self.kept: list[object] = [scratch]
        self.result = torch.empty(0)

    def replay(self) -> torch.Tensor:
        return self._run(aside=False)

    def first_result(self) -> torch.Tensor:
        # A callback that cannot be repeated should fail the start, and not a request's step.
        return self.replay() if self.callbacks else self.result

    def launch(self) -> torch.Tensor:
        return self._run(self._library.may_work_aside)

    def _run(self, aside: bool) -> torch.Tensor:
        self._library.join()
        for step in self.steps:
            step()
        self.last_kernels(self if aside else None)
        return self.result


class CpuGraphPool(GraphPool):
    def __init__(self, library: Library) -> None:
        self._library = library
        self._scratch = Scratch()

    def record(self, work: Callable[[], torch.Tensor]) -> Graph:
        recorder = self._recorder = _Recorder(self._library, self._scratch)
        self._library.observer = recorder.add_kernel
        try:
            with _RefuseHostReads(recorder), recorder:
                result = work()
        finally:
            self._library.observer = None
        return recorder.finish(result)

    def record_callback(self, function: Callable[..., None], arguments: tuple[object, ...]) -> None:
        recorder = self._recorder
        with recorder.looking_away() as was_watching:
            function(*arguments)
            if was_watching:
                recorder.add_callback(partial(function, *recorder.pinned(arguments)))


class _Recorder(TorchDispatchMode):
    def __init__(self, library: Library, scratch: Scratch) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.watching = True
        self._library = library
        self._scratch = scratch
        self._graph = CpuGraph(library, scratch)
        self._kernels: list[tuple[int, bytes]] = []

    @contextmanager
    def looking_away(self) -> Iterator[bool]:
        """What happens inside a callback is the callback's to repeat."""
        was_watching, self.watching = self.watching, False
        try:
            yield was_watching
        finally:
            self.watching = was_watching

    def add_kernel(self, kernel: int, arguments: bytes, fields: Sequence[Field]) -> None:
        if self.watching:
            self._kernels.append((kernel, arguments))
            tensors = (each for each in fields if isinstance(each, torch.Tensor))
            self._graph.kept += [each for each in tensors if not self._scratch.owns(each)]

    def add_callback(self, callback: Callable[[], object]) -> None:
        if self._kernels:
            self._graph.steps.append(self._library.program(self._kernels))
            self._kernels = []
        self._graph.steps.append(callback)
        self._graph.callbacks += 1

    def pinned(self, values: Any) -> Any:
        return tree_map_only(torch.Tensor, self._scratch.pin, values)

    def finish(self, result: torch.Tensor) -> CpuGraph:
        self._graph.last_kernels = self._library.program(self._kernels)
        self._graph.result = self._scratch.pin(result)
        return self._graph

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _is_plain_view(func):  # Most are, and none needs replaying.
            return func(*args, **kwargs)
        if self.watching:
            if _depends_on_values(func, args, kwargs):
                raise _cannot_capture(str(func))
            if func is _aten.lift_fresh.default:  # A literal, which the work may go on to change.
                func = _aten.clone.default
            elif _is_composite(func):  # Only its parts say whether they depend on values.
                with self:
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
        with self.looking_away() as was_watching:
            result = func(*args, **kwargs)
        return self._record(func, args, kwargs, result) if was_watching else result

    def _record(self, operation: Any, args: Any, kwargs: Mapping[str, Any], result: Any) -> Any:
        if operation.overloadpacket in _ALLOCATIONS:
            # An empty tensor may be about to be resized, which lent memory cannot be.
            return self._scratch.lend_like(result) if result.numel() else result
        inputs = _tensors((args, kwargs))
        existing = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        outputs: list[torch.Tensor | None] = []

        def move_to_scratch(output: torch.Tensor) -> torch.Tensor:
            if output.untyped_storage().data_ptr() in existing:
                outputs.append(None)
                return output
            moved = self._scratch.lend_like(output).copy_(output)
            outputs.append(self._scratch.pin(moved))
            return moved

        result = tree_map_only(torch.Tensor, move_to_scratch, result)
        writes = operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags
        if calls := launches(operation, args, kwargs, result):
            for fields in calls:
                self._library.launch(KERNEL, *fields)
        # What is left is a view, which needs no replaying.
        elif writes or any(output is not None for output in outputs):
            args, kwargs = self.pinned((args, kwargs))
            self.add_callback(partial(_redo, operation, args, kwargs, outputs))
        return result


class _RefuseHostReads(TorchFunctionMode):
    """A value that reaches Python would be frozen into the graph. Not all such reads dispatch."""

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        reads = name in _HOST_READS
        if name in _LITERALS:
            data = args[0] if args else (kwargs or {}).get("data")
            reads = not isinstance(data, torch.Tensor) and bool(_tensors(data))
        if reads and self._recorder.watching:
            raise _cannot_capture(f"{name}()")
        return func(*args, **(kwargs or {}))


def _redo(
    operation: Any, args: Any, kwargs: Mapping[str, Any], outputs: Sequence[torch.Tensor | None]
) -> None:
    result = operation(*args, **kwargs)
    values = [result] if isinstance(result, torch.Tensor) else _tensors(result)
    for output, value in zip(outputs, values, strict=True):
        if output is not None:
            output.copy_(value)


@cache
def _is_plain_view(operation: Any) -> bool:
    is_literal = operation is _aten.lift_fresh.default
    return bool(operation.is_view) and not (is_literal or _is_composite(operation))


@cache
def _is_composite(operation: Any) -> bool:
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operation.name())
    return has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CPU)


def _depends_on_values(operation: Any, *arguments: object) -> bool:
    """Whether the values of the inputs decide a shape or a Python number."""
    if operation is _aten.index.Tensor:
        return any(index.dtype is torch.bool for index in _tensors(arguments)[1:])
    revealing = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return operation is _SPLIT_BY_VALUES or not revealing.isdisjoint(operation.tags)


def _tensors(values: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _cannot_capture(what: str) -> StartupError:
    return StartupError(
        f"The model calls {what}, whose result depends on a tensor's values in a way that a graph "
        "cannot replay.",
        "Start with --enforce-eager, or have the model make that call through outside_graph().",
    )
