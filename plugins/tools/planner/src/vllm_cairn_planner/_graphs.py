"""Capturing only those of a very large model's graphs that a plan needs. All would take minutes."""

from collections.abc import Callable
from contextvars import copy_context

from torch import Tensor

from vllm_cairn.capture import Graph, GraphPool
from vllm_cairn_planner._meter import Meter

_MANY_LAUNCHES = 8000


class SparingPool(GraphPool):
    """The first graph is the largest. If it has many launches, the others wait for a step.

    `tokens` gives the size of the step that is being laid out.
    """

    def __init__(self, pool: GraphPool, meter: Meter, tokens: Callable[[], int]) -> None:
        self._pool, self._meter, self._tokens = pool, meter, tokens
        self._first: tuple[Tensor, int] | None = None

    def capture(self, work: Callable[[], Tensor]) -> Graph:
        return self.record(work)

    def record(self, work: Callable[[], Tensor]) -> Graph:
        if self._first is None:
            before, graph = self._meter.launches, self._pool.capture(work)
            if self._meter.launches - before > _MANY_LAUNCHES:
                self._first = graph.replay(), self._tokens()
            return graph
        context, pool, meter = copy_context(), self._pool, self._meter

        def capture() -> Graph:
            with meter.paused():
                return context.run(pool.capture, work)

        result, tokens = self._first
        return _Deferred(capture, result[: len(result) * self._tokens() // tokens])

    def record_callback(self, function: Callable[..., None], arguments: tuple[object, ...]) -> None:
        self._pool.record_callback(function, arguments)


class _Deferred(Graph):
    callbacks = 0

    def __init__(self, capture: Callable[[], Graph], blank: Tensor) -> None:
        self._capture, self._blanks = capture, [blank]
        self._graph: Graph | None = None

    def replay(self) -> Tensor:
        if self._blanks:  # The warm-up's own replay.
            return self._blanks.pop()
        self._graph = self._graph or self._capture()
        return self._graph.replay()
