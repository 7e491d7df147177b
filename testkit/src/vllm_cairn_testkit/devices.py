"""A device without kernels, and steps made by hand, for testing below the level of an engine."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams

from vllm_cairn.device import Device
from vllm_cairn.ledger import Request
from vllm_cairn.settings import Settings
from vllm_cairn.step import Kind, Row


class PlainDevice(Device):
    """The least that a device can be: every operation runs by its portable definition."""

    torch_type = "cpu"
    dispatch_key = "CPU"
    collectives = "gloo"
    block_size = 16
    torch_device = torch.device("cpu")

    @classmethod
    def total_memory(cls) -> int:
        return 1 << 30

    @classmethod
    def with_limits(cls, max_requests: int, max_tokens: int, max_length: int) -> "PlainDevice":
        """One that belongs to no engine."""
        config: Any = SimpleNamespace(
            model_config=SimpleNamespace(max_model_len=max_length, seed=0),
            scheduler_config=SimpleNamespace(
                max_num_seqs=max_requests, max_num_batched_tokens=max_tokens
            ),
        )
        return cls(Settings(config, {}), local_rank=0)

    def describe(self) -> str:
        return "no kernels"

    def cache_budget(
        self, utilization: float | None, one_context: int, rehearse: Callable[[], None]
    ) -> int:
        return 2 * one_context

    def synchronize(self) -> None:
        """Every operation has finished when it returns."""


def row_over(blocks: Sequence[int], start: int, count: int) -> Row:
    """A prefill row of a request that owns these scheduler blocks."""
    length = start + count
    request = Request(
        id="",
        row=0,
        params=SamplingParams(),
        seed=0,
        prompt_length=length,
        arrival_length=length,
        length=length,
        computed=start,
        blocks=[np.array(blocks, np.int32)],
    )
    return Row(Kind.PREFILL, request, start, count)
