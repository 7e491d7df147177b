"""The stage that pads a batch to a bucket and replays its graph."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext

import attrs
import torch

from vllm_cairn.attention import attention_outside_graphs
from vllm_cairn.capture import Graph, GraphPool
from vllm_cairn.step import Batch, Stage
from vllm_cairn_graphs._buckets import Bucket, Buckets

_log = logging.getLogger("vllm.cairn.graphs")


class GraphStage(Stage):
    # Innermost: the other stages' padding comes first, and their work is not captured.
    order = 1000
    allows_overlap = True

    def __init__(self, buckets: Buckets, new_pool: Callable[[], GraphPool]) -> None:
        self._buckets = buckets
        self._new_pool = new_pool
        self._pool = new_pool()
        self._graphs: dict[Bucket, Graph] = {}
        self._capturing: Bucket | None = None
        self._counts: Counter[str] = Counter(graph_replays=0, graph_callbacks=0, graph_misses=0)

    def warm_up(self, dummy_run: Callable[[Batch], object]) -> None:
        started = time.perf_counter()
        for bucket in self._buckets.all():
            self._capturing = bucket
            dummy_run(bucket.fill(Batch()))
        self._capturing = None
        callbacks = max(graph.callbacks for graph in self._graphs.values())
        rest = f" A replay calls back into Python up to {callbacks} times." if callbacks else ""
        seconds = time.perf_counter() - started
        _log.info("Captured %d graphs in %.1f s.%s", len(self._graphs), seconds, rest)

    def reset(self) -> None:
        self._graphs.clear()
        self._pool = self._new_pool()

    def lay_out(self, batch: Batch, proceed: Callable[[Batch], torch.Tensor]) -> torch.Tensor:
        if self._capturing and not self._capturing.longest_row:  # Layers must expect prompts.
            batch = attrs.evolve(batch, peers=attrs.evolve(batch.peers, prompts=True))
        bucket = self._captured_for(batch)
        if bucket is None or bucket.size == batch.size:
            return proceed(batch)
        return proceed(bucket.fill(batch))[: batch.size]

    def forward(self, view: Batch, proceed: Callable[[], torch.Tensor]) -> torch.Tensor:
        if bucket := self._capturing:
            with attention_outside_graphs() if bucket.piecewise else nullcontext():
                graph = self._graphs[bucket] = self._pool.capture(proceed)
            return graph.first_result()
        if bucket := self._captured_for(view):
            graph = self._graphs[bucket]
            self._counts.update(graph_replays=1, graph_callbacks=graph.callbacks)
            return graph.launch()
        self._counts.update(graph_misses=1)
        return proceed()

    def statistics(self) -> dict[str, int]:
        return {"graphs": len(self._graphs), **self._counts}

    def _captured_for(self, batch: Batch) -> Bucket | None:
        bucket = None if self._capturing else self._buckets.choose(batch)
        return bucket if bucket in self._graphs else None
