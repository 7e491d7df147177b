"""Process groups whose other ranks are absent.

A rank of the same pipeline stage is taken to send what this one does. Another stage has a process
of its own, with which the host's values and the drawn tokens are really exchanged.
"""

import itertools
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FileStore, _create_work_from_future
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.platforms import current_platform

from vllm_cairn_planner._cards import Card
from vllm_cairn_planner._meter import Meter

_WITH_VALUES = torch.int32, torch.int64


@contextmanager
def absent_peers(parallel: Any, rank: int, store: Path, card: Card, meter: Meter) -> Iterator[None]:
    """Around the making of vLLM's groups. `rank` counts within its engine."""
    alike = parallel.world_size // parallel.pipeline_parallel_size

    def make(options: Any, _: object) -> _Group:
        ranks = options.global_ranks_in_group or range(options.group_size)
        stages = [each % parallel.world_size // alike for each in ranks]
        return _Group(options, ranks, stages, card, meter)

    for backend in "gloo", current_platform.dist_backend:
        devices = ["cpu", current_platform.device_type]
        dist.Backend.register_backend(backend, make, extended_api=True, devices=devices)
    dist.init_process_group(
        current_platform.dist_backend,
        store=FileStore(str(store), -1),
        rank=parallel.data_parallel_rank * parallel.world_size + rank,
        world_size=parallel.world_size_across_dp,
    )
    # Both would wait for the others outside any group: through sockets, and shared memory.
    with (
        mock.patch.object(MessageQueue, "create_from_process_group", return_value=None),
        mock.patch.object(parallel_state, "_node_count", return_value=parallel.nnodes),
    ):
        yield


class _Group(dist.ProcessGroup):
    def __init__(
        self, options: Any, ranks: Sequence[int], stages: Sequence[int], card: Card, meter: Meter
    ) -> None:
        super().__init__(options.group_rank, options.group_size)  # type: ignore[call-arg]
        self._name, self._store, self._turns = options.group_id, options.store, itertools.count()
        self._stages, self._stage = stages, stages[options.group_rank]
        self._card, self._meter = card, meter
        self._backend = card.backend(options.group_rank, options.group_size)
        meter.links[self._backend] = self._link = meter.link_among(ranks)

    @property
    def group_name(self) -> Any:
        return self._name

    def _get_backend(self, device: torch.device) -> Any:
        return self._backend

    # A ring passes on all but a rank's own share, once to sum and once to gather.

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        return self._done(tensors[0], 2 * self._others_share)

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Any:
        return self._done(x, self._others_share)

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Any:
        if x.dtype in _WITH_VALUES:
            out.view(self.size(), *x.shape).copy_(x)
        return self._done(out, self._others_share)

    def all_to_all_single(self, out: Tensor, x: Tensor, sizes: Any, *_: Any) -> Any:
        return self._done(x, self._others_share)

    def allgather(self, outs: Any, tensors: Any, opts: Any = None) -> Any:
        turn = self._publish(tensors[0]) if len(set(self._stages)) > 1 else None
        for out, stage in zip(outs[0], self._stages, strict=True):
            out.copy_(tensors[0] if stage == self._stage else self._fetch(turn, stage))
        return self._done(tensors[0], self.size() - 1)

    def broadcast(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        if len(set(self._stages)) > 1:
            with self._meter.paused():
                turn = self._publish(tensors[0])
            values = self._fetch(turn, self._stages[opts.rootRank])
            with self._meter.paused():
                tensors[0].copy_(values)
        return self._done(tensors[0], 1)

    def send(self, tensors: Any, *_: Any) -> Any:
        return self._done(tensors[0], 1)

    def recv(self, tensors: Any, *_: Any) -> Any:
        return self._done(tensors[0], 0)  # The sender counts the bytes.

    def barrier(self, opts: Any = None) -> Any:
        return _finished()

    # Their names before torch 2.14.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]

    @property
    def _others_share(self) -> float:
        return 1 - 1 / self.size()

    def _publish(self, x: Tensor) -> int:
        turn = next(self._turns)
        self._store.set(f"{turn}/{self._stage}", pickle.dumps(x.cpu().numpy()))
        return turn

    def _fetch(self, turn: int | None, stage: int) -> Tensor:
        with self._meter.paused():
            return torch.from_numpy(pickle.loads(self._store.get(f"{turn}/{stage}")))

    def _done(self, x: Tensor, times: float) -> Any:
        if self.size() > 1:
            note = partial(self._meter.exchange, x.nbytes * times, self._link)
            if x.is_cpu:
                note()
            else:
                self._backend.exchange(note)
        return _finished()


def _finished() -> Any:
    future: Any = torch.futures.Future()
    future.set_result([])
    return _create_work_from_future(future)
