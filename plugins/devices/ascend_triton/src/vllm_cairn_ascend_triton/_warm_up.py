"""Compiling the kernels at start-up. A first request would otherwise wait for the compiler."""

from collections.abc import Sequence

from vllm_cairn.kernels import Kernel
from vllm_cairn.services import Service, Worker
from vllm_cairn_ascend.rehearsal import rehearse


class Compiling(Service):
    order = 1000  # After the trial, whose own rehearsal serves as well.

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._kernels: Sequence[Kernel] = ()

    def screen(self, kernels: Sequence[Kernel]) -> Sequence[Kernel]:
        self._kernels = kernels
        return kernels

    def approves(self) -> bool:
        rehearse(self._worker, self._kernels)
        return True
