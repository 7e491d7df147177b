"""The first half of a step, which runners share: plan, lay out, forward."""

from abc import abstractmethod
from collections.abc import Callable, Mapping

import numpy as np
from torch import Tensor

from vllm_cairn.ledger import Schedule
from vllm_cairn.runner import Runner, RunnerParts, StepOutput
from vllm_cairn.step import Batch, Kind, Row

__all__ = ["PlanningRunner"]


class PlanningRunner(Runner):
    """A subclass says what becomes of the hidden states."""

    def __init__(self, parts: RunnerParts) -> None:
        self.parts = parts
        self._started: tuple[Batch, Tensor] | None = None

    @abstractmethod
    def answer(
        self, batch: Batch, hidden: Tensor, grammars: Mapping[str, np.ndarray]
    ) -> Callable[[], StepOutput]:
        """`finish`. The next step may overwrite `hidden`."""

    @abstractmethod
    def rehearse_answer(self, hidden: Tensor) -> None:
        """Take as much memory as `answer` could, on a rank with the model's head."""

    def start(self, schedule: Schedule) -> None:
        batch = self._plan(schedule)
        self._started = batch, self.parts.target.run(batch)

    def finish(self, grammars: Mapping[str, np.ndarray]) -> Callable[[], StepOutput]:
        assert self._started is not None, "finish() follows a start()"
        (batch, hidden), self._started = self._started, None
        return self.answer(batch, hidden, grammars)

    def warm_up(self) -> None:
        for each in self.parts.target, *self.parts.draft_passes:
            each.warm_up()

    def idle(self) -> None:
        if self._started:  # An idle step may come before `finish`, and replay over its result.
            self._started = self._started[0], self._started[1].clone()
        self.parts.target.idle()

    def rehearse_largest(self) -> None:
        hidden = self.parts.target.rehearse_largest()
        for each in self.parts.draft_passes:
            each.rehearse_largest()
        if self.parts.target.model.has_head:
            self.rehearse_answer(hidden)

    def _plan(self, schedule: Schedule) -> Batch:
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
