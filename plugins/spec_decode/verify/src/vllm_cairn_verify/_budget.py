"""Adaptive verification: how many of a step's drafts are worth their time."""

import time

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_world_group

from vllm_cairn.runner import RunnerParts
from vllm_cairn.step import Batch

_ROUNDS = 3


class Budget:
    """Every rank makes one at the same moment, because it times steps of padding."""

    def __init__(self, parts: RunnerParts) -> None:
        settings = parts.device.settings
        most = settings.max_requests * (1 + settings.max_drafts)
        sizes = np.unique(np.geomspace(1, min(most, settings.max_tokens), 12).round().astype(int))
        seconds = torch.tensor([_time_step(parts, int(size)) for size in sizes], device="cpu")
        dist.all_reduce(seconds, dist.ReduceOp.MAX, get_world_group().cpu_group)
        costs = np.interp(np.arange(most + 1), sizes, seconds.cummax(0).values.numpy())
        self._costs = parts.device.upload(costs.astype(np.float32))

    def trim(self, confidences: Tensor, requests: int) -> Tensor:
        return best_counts(confidences, requests, self._costs)


def best_counts(confidences: Tensor, requests: int, costs: Tensor) -> Tensor:
    """How many drafts of each row give the most tokens a second. A step of n tokens `costs[n]`."""
    chances, order = confidences.cumprod(1).flatten().sort(descending=True, stable=True)
    expected = requests + torch.cat([chances.new_zeros(1), chances.cumsum(0)])
    best = (expected / costs[requests : requests + len(expected)]).argmax()
    taken = (torch.arange(len(order), device=order.device) < best).long()
    return torch.empty_like(taken).scatter(0, order, taken).view(confidences.shape).sum(1)


def _time_step(parts: RunnerParts, size: int) -> float:
    row, model = 1 + parts.device.settings.max_drafts, parts.target.model
    batch = Batch().padded(min(row, size - done) for done in range(0, size, row))
    times = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        hidden = parts.target.run(batch)
        if model.has_head:
            model.logits(hidden)
        for each in parts.draft_passes:
            each.idle()
        parts.device.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)
