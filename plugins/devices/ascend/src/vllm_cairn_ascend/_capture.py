"""ACL graphs.

A capture freezes host arguments along with addresses, and attention takes its lengths as host
lists. So each attention is captured as a task group behind an event. Before a replay, a side stream
launches it again with the step's lengths, which rewrites the task, and then sets the event.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import torch
import torch_npu
from torch.overrides import TorchFunctionMode

from vllm_cairn.capture import Graph, GraphPool
from vllm_cairn_ascend._side_streams import join_side_streams

_log = logging.getLogger("vllm.cairn.ascend")

_MANY_SEGMENTS = 1500


@attrs.frozen
class _Task:
    launch: Callable[[], None]
    handle: Any
    updated: Any


@attrs.define
class _Segment:
    """A stretch of work with no callback in it."""

    graph: Any
    update_stream: Any
    host_waits: bool
    tasks: list[_Task] = attrs.Factory(list)

    def replay(self) -> None:
        if self.tasks:
            self.update_tasks()
        self.graph.replay()

    def update_tasks(self) -> None:
        stream = self.update_stream
        # The host runs ahead: the replay before this one may still need the old lengths.
        if self.host_waits:
            torch_npu.npu.current_stream().synchronize()
        stream.wait_stream(torch_npu.npu.current_stream())
        with torch_npu.npu.stream(stream):
            for task in self.tasks:
                torch_npu.npu.graph_task_update_begin(stream, task.handle)
                task.launch()
                torch_npu.npu.graph_task_update_end(stream)
                task.updated.record(stream)


@attrs.define
class AclGraph(Graph):
    steps: list[Callable[[], None]] = attrs.Factory(list)
    callbacks: int = 0
    result: torch.Tensor = attrs.field(init=False)

    def replay(self) -> torch.Tensor:
        for step in self.steps:
            step()
        return self.result


class _FillingMasks(TorchFunctionMode):
    """Has `x[mask] = number`, which some of vLLM's drafts use, not wait for the mask's count."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__setitem__ and isinstance(args[2], int | float):
            x, mask, number = args
            is_mask = isinstance(mask, torch.Tensor) and mask.dtype is torch.bool
            if is_mask and mask.device == x.device and mask.shape == x.shape[: mask.dim()]:
                x.masked_fill_(mask[(..., *[None] * (x.dim() - mask.dim()))], number)
                return None
        return func(*args, **(kwargs or {}))


class AclGraphPool(GraphPool):
    capturing: "AclGraphPool | None" = None

    def __init__(self, host_waits: bool) -> None:
        self._host_waits = host_waits
        self._memory = torch_npu.npu.graph_pool_handle()
        self._stream = torch_npu.npu.Stream()  # The default stream cannot be captured.
        self._update_stream = torch_npu.npu.Stream()
        self._segments = 0
        self._workspace: torch.Tensor | None = None

    def record(self, work: Callable[[], torch.Tensor]) -> Graph:
        # Operators prepare themselves at their first call for a shape, which a capture cannot hold.
        self._graph: AclGraph | None = None
        with _FillingMasks():
            work()
        join_side_streams()
        torch_npu.npu.synchronize()

        graph = self._graph = AclGraph()
        with torch_npu.npu.stream(self._stream), _FillingMasks():
            self._begin_segment()
            AclGraphPool.capturing = self
            try:
                graph.result = borrowed(work())
            finally:
                AclGraphPool.capturing = None
                self._end_segment(graph)
        return graph

    def record_callback(self, function: Callable[..., None], arguments: tuple[object, ...]) -> None:
        if self._graph is None:
            function(*arguments)
            return
        # It is not called now: nothing captured has run, so its inputs hold no values yet.
        self._end_segment(self._graph)
        kept = (borrowed(each) if isinstance(each, torch.Tensor) else each for each in arguments)
        self._graph.steps.append(partial(function, *kept))
        self._graph.callbacks += 1
        self._begin_segment()

    def record_task(self, launch: Callable[[], None]) -> None:
        """Capture one operator, whose host arguments `launch` works out anew for each replay."""
        updated = torch_npu.npu.ExternalEvent()
        updated.wait(self._stream)
        updated.reset(self._stream)
        torch_npu.npu.graph_task_group_begin(self._stream)
        launch()
        handle = torch_npu.npu.graph_task_group_end(self._stream)
        self._segment.tasks.append(_Task(launch, handle, updated))

    def share(self, workspace: torch.Tensor) -> torch.Tensor:
        """A workspace at least this large. Tasks run one at a time, so one serves them all."""
        if self._workspace is None or self._workspace.nbytes < workspace.nbytes:
            self._workspace = workspace
        return self._workspace

    def _begin_segment(self) -> None:
        self._segment = _Segment(torch_npu.npu.NPUGraph(), self._update_stream, self._host_waits)
        self._segments += 1
        if self._segments == _MANY_SEGMENTS:
            _log.warning(
                "%d graph pieces have been captured, and a card may soon run out of streams. If "
                "capture fails, give fewer capture sizes or use FULL_DECODE_ONLY.",
                self._segments,
            )
        self._segment.graph.capture_begin(pool=self._memory)

    def _end_segment(self, graph: AclGraph) -> None:
        join_side_streams()
        self._segment.graph.capture_end()
        graph.steps.append(self._segment.replay)


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory without owning it, so that later layers and graphs can reuse it."""
    alias: torch.Tensor = torch_npu._C._weak_ref_tensor(tensor)
    return alias
