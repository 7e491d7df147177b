"""The step, and what runs it. Most plugins add a `Stage` instead of replacing the runner."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING

import attrs
import numpy as np
import torch
from torch import Tensor

from vllm_cairn._service import Service
from vllm_cairn.ledger import Ledger, Schedule, StepResult
from vllm_cairn.outputs import Outcome, StepOutput
from vllm_cairn.step import Batch, Kind, Row

if TYPE_CHECKING:
    from vllm.v1.outputs import KVConnectorOutput

    from vllm_cairn.device import Device
    from vllm_cairn.drafting import Drafter, Drafts
    from vllm_cairn.passes import Pass
    from vllm_cairn.sampling import Sampler

__all__ = ["Runner", "RunnerParts"]


@attrs.frozen
class RunnerParts:
    """What the other hooks handed over. Only a rank with the model's head has the drafter."""

    device: Device
    ledger: Ledger
    target: Pass
    sampler: Sampler
    services: Sequence[Service] = ()
    drafter: Drafter | None = None
    draft_passes: Sequence[Pass] = ()


class Runner(ABC):
    """Runs an engine's steps. A subclass says how to `sample`, and may change the other phases."""

    def __init__(self, parts: RunnerParts) -> None:
        self.parts = parts
        self._started: tuple[Batch, Tensor] | None = None

    # The step. It comes in two calls, so that vLLM can work out grammars during the forward pass.

    def start(self, schedule: Schedule) -> KVConnectorOutput | None:
        """Admit, plan and forward, and return a service's report on transfers, if there is one.

        If the step has tokens, `finish` is called next.
        """
        self.parts.ledger.admit(schedule)
        for service in self.parts.services:
            service.begin(schedule)
        if schedule.counts:
            batch = self.plan(schedule)
            with self.parts.device.aside() if self.overlaps else nullcontext():
                hidden = self.parts.target.run(batch)  # Lay out, and forward.
            self._started = batch, hidden
        reports = [service.end(schedule) for service in self.parts.services]
        return next(filter(None, reports), None)

    def finish(self, grammars: Mapping[str, np.ndarray]) -> Callable[[], StepOutput]:
        """Sample, draft and commit. The function returned waits for the step's output."""
        assert self._started is not None, "finish() follows a start() with tokens"
        (batch, hidden), self._started = self._started, None
        outcome = self.sample(batch, hidden, grammars)
        drafts = self.draft(batch, hidden, outcome)
        if outcome.requests:
            self.commit(outcome, drafts)
        return outcome.output

    # Its phases.

    def plan(self, schedule: Schedule) -> Batch:
        """Make a row of each scheduled request, and decide its kind."""
        rows = []
        for request_id, count in schedule.counts.items():
            request = self.parts.ledger[request_id]
            count -= max(0, schedule.drafts.get(request_id, 0) - request.drafted)
            kind = Kind.DECODE if count == 1 else Kind.VERIFY
            if request.computed < request.arrival_length:
                kind = Kind.PREFILL
            rows.append(Row(kind, request, request.computed, count))
        # Short rows first: a layer may run them together, and each long one by itself.
        return Batch(tuple(sorted(rows, key=lambda row: (row.kind is Kind.PREFILL, row.count))))

    @abstractmethod
    def sample(self, batch: Batch, hidden: Tensor, grammars: Mapping[str, np.ndarray]) -> Outcome:
        """Turn `hidden`, which is [tokens, width] and lasts one step, into results, on every rank.

        For some requests, `grammars` has a row of int32 words for each token to be drawn, with a
        bit set for each token allowed.
        """

    def draft(self, batch: Batch, hidden: Tensor, outcome: Outcome) -> Drafts | None:
        """Guess the next tokens. It precedes `commit`, so that one message can carry both."""
        return None

    def commit(self, outcome: Outcome, drafts: Drafts | None) -> None:
        """Give the ledger of every rank a token for each of the outcome's requests."""
        if (tokens := outcome.tokens) is None:
            where = self.parts.device.torch_device
            tokens = torch.empty(len(outcome.requests), dtype=torch.int64, device=where)
        waits = [stage.share(tokens) for stage in self.parts.target.stages]
        self.parts.ledger.commit(StepResult(outcome.requests, tokens, waits))

    # Steps of padding.

    def warm_up(self) -> None:
        """Prepare for serving, once the caches exist."""
        for each in self.parts.target, *self.parts.draft_passes:
            each.warm_up()

    def idle(self) -> None:
        """Run a step of padding, with all the exchanges of a real one."""
        if self._started:  # An idle step may come before `finish`, and replay over its result.
            self._started = self._started[0], self._started[1].clone()
        self.parts.target.idle()

    def rehearse_largest(self) -> None:
        """Take as much memory as any step could, and change no request."""
        hidden = self.parts.target.rehearse_largest()
        for each in self.parts.draft_passes:
            each.rehearse_largest()
        if self.parts.target.model.has_head:
            self.rehearse_sample(hidden)

    @abstractmethod
    def rehearse_sample(self, hidden: Tensor) -> None:
        """Take as much memory as `sample` could, on a rank with the model's head."""

    # Queries.

    @property
    def in_step(self) -> bool:
        """Whether a forward pass waits to be sampled from."""
        return self._started is not None

    @cached_property
    def overlaps(self) -> bool:
        """Whether `start` may leave the forward pass running, so that vLLM's own work overlaps it.

        The worker then waits for the device before it calls `finish` or `idle`.
        """
        parts, config = self.parts, self.parts.device.settings.vllm_config
        is_unread = all(stage.allows_overlap for stage in parts.target.stages) and all(
            type(service).end is Service.end for service in parts.services
        )
        is_unread &= type(self).start is Runner.start
        shares_thread = config.parallel_config.distributed_executor_backend == "uni"
        has_work = config.scheduler_config.async_scheduling
        can = parts.device.works_aside and parts.target.stages
        return bool(can and is_unread and shares_thread and has_work)

    def tasks(self) -> Sequence[str]:
        """vLLM's names for what requests may ask of it."""
        return ("generate",)

    def drafts(self) -> Mapping[str, list[int]]:
        """The draft tokens of the latest step's requests, by id. It may wait for the device.

        Only a grammar needs their values, so any other request's may be -1.
        """
        return {}

    def statistics(self) -> Mapping[str, float]:
        """Counters for the worker's `cairn_statistics` call."""
        return {}
