"""Graphs. A capture runs nothing, and keeps each operator with its addresses and host arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from vllm_cairn_ascend_emulator import _streams
from vllm_cairn_ascend_emulator._clock import emulated
from vllm_cairn_ascend_emulator._memory import Allocation, Pool, usage
from vllm_cairn_ascend_emulator._streams import Stream, current_stream


@attrs.frozen
class Task:
    name: str
    run: Callable[[], object]
    reads: Sequence[Allocation] = ()
    writes: Sequence[Allocation] = ()


@attrs.define
class TaskGroup:
    graph: NPUGraph
    start: int
    stop: int = 0


_updates: dict[Stream, tuple[TaskGroup, list[Task]]] = {}


def recording() -> list[Task] | None:
    """Where work on the current stream goes instead of running, if anywhere."""
    stream = current_stream()
    if stream in _updates:
        return _updates[stream][1]
    return stream._capture._tasks if stream._capture else None


def run(task: Task) -> None:
    if not all(_streams.has_waited_for(allocation.writer) for allocation in task.reads):
        raise RuntimeError(f"{task.name} reads what another stream wrote, without waiting for it.")
    task.run()
    now = _streams.tick()
    for allocation in task.writes:
        allocation.writer = now


class NPUGraph:
    def __init__(self) -> None:
        self._tasks: list[Task] = []
        self._streams: list[Stream] = []
        self._replayed: tuple[Stream, int] | None = None

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str = "global") -> None:
        if current_stream() is _streams.default_stream:
            raise RuntimeError("The default stream cannot be captured.")
        if self._tasks or current_stream()._capture:
            raise RuntimeError("This graph or this stream is already in a capture.")
        self._add_stream(current_stream())
        usage.pool = self._pool = pool or Pool()

    def capture_end(self) -> None:
        streams, self._streams, usage.pool = self._streams, [], None
        joined = all(_streams.has_waited_for((s, s._clocks.get(s, 0))) for s in streams)
        for stream in streams:
            stream._capture = None
        if not joined:
            raise RuntimeError("The capture ended before a stream that it forked was joined.")

    @emulated
    def replay(self) -> None:
        _streams.calls["NPUGraph.replay"] += 1
        for task in self._tasks:
            run(task)
        self._replayed = _streams.tick()

    def _add_stream(self, stream: Stream) -> None:
        if stream._capture is None:
            stream._capture = self
            self._streams.append(stream)


class ExternalEvent:
    """An event that a graph waits for, and that is recorded outside it."""

    def __init__(self) -> None:
        self._set = False

    def record(self, stream: Stream | None = None) -> None:
        self._set = True

    def wait(self, stream: Stream | None = None) -> None:
        def check() -> None:
            if not self._set:
                raise RuntimeError("The graph waits for an event that nothing recorded: a hang.")

        _capture_of(stream)._tasks.append(Task("ExternalEvent.wait", check))

    def reset(self, stream: Stream | None = None) -> None:
        clear = Task("ExternalEvent.reset", lambda: setattr(self, "_set", False))
        _capture_of(stream)._tasks.append(clear)


def _capture_of(stream: Stream | None) -> NPUGraph:
    capture: NPUGraph | None = (stream or current_stream())._capture
    if capture is None:
        raise RuntimeError("The stream is not capturing.")
    return capture


_open_groups: dict[Stream, TaskGroup] = {}


def graph_pool_handle() -> Pool:
    return Pool()


def graph_task_group_begin(stream: Stream) -> None:
    graph = _capture_of(stream)
    _open_groups[stream] = TaskGroup(graph, len(graph._tasks))


def graph_task_group_end(stream: Stream) -> TaskGroup:
    group = _open_groups.pop(stream)
    group.stop = len(group.graph._tasks)
    return group


@emulated
def graph_task_update_begin(stream: Stream, handle: TaskGroup) -> None:
    with _streams.stream(stream):
        if not _streams.has_waited_for(handle.graph._replayed):
            raise RuntimeError("A task is updated while the graph's last replay may be running.")
    _updates[stream] = handle, []


@emulated
def graph_task_update_end(stream: Stream) -> None:
    group, tasks = _updates.pop(stream)
    captured = group.graph._tasks[group.start : group.stop]
    if [task.name for task in tasks] != [task.name for task in captured]:
        raise RuntimeError("An update must launch the same operators as its task group did.")
    group.graph._tasks[group.start : group.stop] = tasks
