"""Adaptive verification: how many of a step's drafts are worth their time."""

import time
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_world_group

from vllm_cairn.ledger import Request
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
        self._costs = np.interp(np.arange(most + 1), sizes, seconds.cummax(0).values.numpy())
        self._device, self._most = parts.device, settings.max_drafts
        self._usual: WeakKeyDictionary[Request, np.ndarray] = WeakKeyDictionary()
        self._arriving: tuple[Sequence[Request], Callable[[], list[np.ndarray]]] | None = None

    def trim(self, drafting: Sequence[Request], confidences: Tensor, requests: int) -> np.ndarray:
        """How many drafts each of those `drafting` keeps, in a step of so many `requests`."""
        download = self._device.download(confidences)
        if not self._device.queues_work:
            return best_counts(download()[0], requests, self._costs)
        # Waiting for these would leave the device idle, so a request's earlier ones stand in.
        earlier, self._arriving = self._arriving, (drafting, download)
        if earlier:
            for request, own in zip(earlier[0], earlier[1]()[0], strict=True):
                own = np.pad(own, (0, self._most - len(own)), "edge")
                self._usual[request] = (self._usual.get(request, own) + own) / 2
        usual = np.array([self._usual.get(each, np.ones(self._most)) for each in drafting])
        return best_counts(usual[:, : confidences.shape[1]], requests, self._costs)


def best_counts(confidences: np.ndarray, requests: int, costs: np.ndarray) -> np.ndarray:
    """How many drafts of each row give the most tokens a second. A step of n tokens `costs[n]`."""
    chances = np.nan_to_num(confidences).cumprod(1).ravel()
    order = np.argsort(-chances, kind="stable")
    expected = requests + np.append(0, chances[order].cumsum())
    best = (expected / costs[requests : requests + len(expected)]).argmax()
    return np.bincount(order[:best] // confidences.shape[1], minlength=len(confidences))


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
