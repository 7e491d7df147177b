"""The runner that verifies drafts, and has new ones made.

A draw depends on the request's seed and position alone. So a token is drawn after each draft, and a
draft stands if it is the very token that was drawn in its place. The text is then that of an engine
without drafts, whoever made them and however.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np
import torch
from torch import Tensor

from vllm_cairn.drafting import Advance, Drafts
from vllm_cairn.generation import GenerationRunner, Sampled, faults_of
from vllm_cairn.ledger import Request, Schedule, StepResult
from vllm_cairn.outputs import Outcome, StepOutput
from vllm_cairn.runner import RunnerParts
from vllm_cairn.sampling import Draw
from vllm_cairn.step import Batch, Kind
from vllm_cairn_verify._budget import Budget
from vllm_cairn_verify._options import DraftOptions


class VerifyingRunner(GenerationRunner):
    def __init__(self, parts: RunnerParts) -> None:
        super().__init__(parts)
        settings = parts.device.settings
        self._most = self._depth = settings.max_drafts
        # A request's result: its accepted drafts and one token more, and then its new drafts.
        self._window = np.arange(1 + 2 * self._most)
        self._alone = settings.vllm_config.parallel_config.pipeline_parallel_size == 1
        self._latest: list[Request] = []
        self._adaptive = settings.options(DraftOptions).adaptive_verification
        self._budget: Budget | None = None
        self._counts: Counter[str] = Counter(drafts_verified=0, drafts_accepted=0)

    def plan(self, schedule: Schedule) -> Batch:
        self._depth = schedule.next_drafts
        self._latest = [self.parts.ledger[name] for name in schedule.counts]
        return super().plan(schedule)

    def accept(
        self, batch: Batch, draws: Sequence[Draw], sampled: Sampled
    ) -> Callable[[], StepOutput]:
        output = self._verify(batch, draws, sampled)
        return lambda: output

    def draft(self, batch: Batch, hidden: Tensor, outcome: Outcome) -> Drafts | None:
        if (drafter := self.parts.drafter) is None:
            return None
        advances = _advances(batch, outcome.output().tokens)
        return drafter.draft(advances, self.parts.target.model.features(hidden), self._depth)

    def commit(self, outcome: Outcome, drafts: Drafts | None) -> None:
        device, requests = self.parts.device, outcome.requests
        if drafts is None:  # An earlier stage, whose message the last one fills.
            shape = len(requests), 2 + len(self._window)
            self._send(requests, torch.empty(shape, dtype=torch.int64, device=device.torch_device))
            return
        gained = (len(outcome.output().tokens[request.id]) for request in requests)
        counts = list(zip(gained, drafts.counts, strict=True))
        if self._alone and not self._adaptive:  # No other stage needs the tokens.
            self.parts.ledger.commit(StepResult(requests, None, counts=lambda: counts))
            return
        known = device.upload(np.array(counts, np.int32))
        message = torch.cat([known, self._following(requests)], dim=1).long()
        if self._budget and drafts.confidences is not None:
            drafting = device.upload(np.flatnonzero(drafts.counts))
            message[:, 1][drafting] = self._budget.trim(drafts.confidences, len(requests))
            self._send(requests, message)
        else:
            self._send(requests, message, counts)

    def drafts(self) -> dict[str, list[int]]:
        ledger = self.parts.ledger
        requests = [request for request in self._latest if request in ledger]
        if self.parts.drafter is None or not requests:
            return {}
        ledger.settle({request.id for request in requests})
        (rows,) = self.parts.device.download(self._following(requests))()
        return {r.id: row[: r.drafted] for r, row in zip(requests, rows.tolist(), strict=True)}

    def warm_up(self) -> None:
        super().warm_up()
        if self._adaptive:
            self._budget = Budget(self.parts)

    def idle(self) -> None:
        super().idle()
        if self.parts.drafter:
            self.parts.drafter.draft([], None, self._most)

    def statistics(self) -> dict[str, int]:
        return dict(self._counts)

    def _verify(self, batch: Batch, draws: Sequence[Draw], sampled: Sampled) -> StepOutput:
        """The step's one wait for the device: drafting needs the lengths on the host."""
        device, ledger, (chosen, reported, checks) = self.parts.device, self.parts.ledger, sampled
        places = np.array([(draw.request.row, draw.position) for draw in draws]).T
        firsts = [draw for draw in draws if draw.position == draw.request.length]
        verified = {
            row.request.id: row.count - 1
            for row in batch.rows
            if row.request and row.kind is not Kind.PREFILL
        }
        results = [checks, chosen, *(reported or ())]
        if has_drafts := len(firsts) < len(draws):
            offsets, starts = np.arange(self._most), np.array([draw.index for draw in firsts])
            counts = np.array([verified.get(draw.request.id, 0) for draw in firsts])
            real = offsets < counts[:, None]
            # A fault after a draft waits for the next step, since the request may end before it.
            stands = (chosen == ledger.read(*places)) & checks.isfinite().all(0).roll(-1)
            agrees = stands[device.upload((starts[:, None] + offsets) * real)]
            misses = (~(agrees & device.upload(real))).cumsum(1, dtype=torch.int32)
            results.append((misses == 0).sum(1))
        ledger.write(places[0], places[1], chosen)
        checked, *host = device.download(*results)()

        accepted = host.pop().tolist() if has_drafts else [0] * len(firsts)
        self._counts.update(drafts_verified=len(draws) - len(firsts), drafts_accepted=sum(accepted))
        spans = [range(d.index, d.index + 1 + n) for d, n in zip(firsts, accepted, strict=True)]
        tokens = host[0].tolist()
        return StepOutput(
            {d.request.id: tokens[s.start : s.stop] for d, s in zip(firsts, spans, strict=True)},
            [values[[index for span in spans for index in span]] for values in host[1:]] or None,
            verified=verified,
            faults=faults_of(firsts, checked),
        )

    def _following(self, requests: Sequence[Request]) -> Tensor:
        """What the ledger has after each one's length."""
        rows, lengths = np.array([(request.row, request.length) for request in requests]).T
        places = rows.repeat(len(self._window)), (lengths[:, None] + self._window).ravel()
        return self.parts.ledger.read(*places).view(len(requests), -1)

    def _send(
        self, requests: Sequence[Request], message: Tensor, counts: Sequence[Sequence[int]] = ()
    ) -> None:
        """A row of `message` has the counts of tokens and of drafts, and then the window."""

        def read_counts() -> Sequence[Sequence[int]]:
            return counts or self.parts.device.download(message[:, :2])()[0].tolist()

        waits = [stage.share(message) for stage in self.parts.target.stages]
        self.parts.ledger.commit(StepResult(requests, message[:, 2:], waits, read_counts))


def _advances(batch: Batch, tokens: Mapping[str, list[int]]) -> list[Advance]:
    advances = []
    for row, first in zip(batch.rows, batch.query_starts.tolist(), strict=False):
        assert row.request is not None
        gained = tokens.get(row.request.id, [])
        standing = attrs.evolve(row, count=len(gained)) if row.kind is Kind.VERIFY else row
        advances.append(Advance(row.request, standing, first, gained))
    return advances
