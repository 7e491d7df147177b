"""Writing the map of all pipeline stages into one file."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from vllm.distributed import get_pp_group

from vllm_cairn_eplb import _maps

_log = logging.getLogger("vllm.cairn.eplb")


class Recorder:
    """For the first of the `ranks` of each stage. `places` has their number in all its layers."""

    def __init__(self, path: str, places: Sequence[Sequence[int]], ranks: int) -> None:
        self._path, self._ranks, self._stages = path, ranks, get_pp_group()
        self._first = sum(map(sum, places[: self._stages.rank_in_group]))
        self._ends = np.cumsum([size for stage in places for size in stage])
        self._sending: Any = None

    def record(self, layouts: Sequence[np.ndarray]) -> None:
        """Only the last stage waits, and writes: the others have been through this step already."""
        whole, own = np.zeros(self._ends[-1], np.int64), [n for each in layouts for n in each]
        whole[self._first : self._first + len(own)] = own
        summed = torch.from_numpy(whole)
        self._sending = dist.all_reduce(summed, group=self._stages.cpu_group, async_op=True)
        if self._stages.is_last_rank:
            self._sending.wait()
            try:
                _maps.write(self._path, np.split(whole, self._ends[:-1]), self._ranks)
            except OSError as error:
                _log.warning("The expert map was not written to %s: %s.", self._path, error)
