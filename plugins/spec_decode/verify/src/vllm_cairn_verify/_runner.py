"""The runner that verifies drafts, and has new ones made.

A draw depends on the request's seed and position alone. So a token is drawn after each draft, and a
draft stands if it is the very token that was drawn in its place. The text is then that of an engine
without drafts, whoever made them and however.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import attrs
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_pcp_group, get_tp_group

from vllm_cairn.drafting import Advance, Drafts
from vllm_cairn.generation import GenerationRunner, Sampled, faults_of
from vllm_cairn.ledger import Request, Schedule, StepResult
from vllm_cairn.outputs import Outcome, StepOutput
from vllm_cairn.runner import RunnerParts
from vllm_cairn.sampling import Draw
from vllm_cairn.step import Batch, Kind
from vllm_cairn_verify._budget import Budget
from vllm_cairn_verify._options import DraftOptions, is_paced
from vllm_cairn_verify._pacing import Pacer
from vllm_cairn_verify.ops import verify_drafts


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
        self._pacer = Pacer(self._most, _first_ranks) if is_paced(parts.device) else None
        self._values = WeakKeyDictionary[Request, Callable[[], Sequence[int]]]()
        self._counts: Counter[str] = Counter(drafts_verified=0, drafts_accepted=0)

    def plan(self, schedule: Schedule) -> Batch:
        self._depth = schedule.next_drafts
        self._latest = [self.parts.ledger[name] for name in schedule.counts]
        return super().plan(schedule)

    def accept(
        self, batch: Batch, draws: Sequence[Draw], sampled: Sampled
    ) -> Callable[[], StepOutput]:
        device, tokens = self.parts.device, self.parts.ledger.tokens
        if all(draw.position == draw.request.length for draw in draws):  # There are no drafts.
            cells = np.array([(draw.request.row, draw.position) for draw in draws]).T
            self.parts.ledger.write(cells[0], cells[1], sampled.tokens)
            accepted = super().accept(batch, draws, sampled)
            return lambda: attrs.evolve(accepted(), verified={})
        places = np.array([draw.request.row * tokens.shape[1] + draw.position for draw in draws])
        agrees = verify_drafts(tokens, device.upload(places), sampled.tokens)
        download = device.download(agrees, sampled.checks, sampled.tokens, *sampled.logprobs or ())
        return lambda: self._standing(batch, draws, *download())

    def draft(self, batch: Batch, hidden: Tensor, outcome: Outcome) -> Drafts | None:
        if (drafter := self.parts.drafter) is None:
            return None
        features = self.parts.target.model.features(hidden)
        if self.parts.device.queues_work:
            drafter.anticipate(batch, features)
        # The step's one wait for the device: the drafts' positions must be known on the host.
        advances = _advances(batch, outcome.output().tokens)
        if (pacer := self._pacer) is None:
            return drafter.draft(advances, features, self._depth)
        accepted = [len(a.tokens) - 1 for a in advances if a.row.kind is not Kind.PREFILL]
        longest = batch.rows[len(accepted) - 1].count - 1 if accepted else 0  # They are sorted.
        prompts = len(advances) - len(accepted)
        depth = pacer.next_depth(time.perf_counter(), self._depth, longest, accepted, prompts)
        drafts = drafter.draft(advances, features, depth)
        pacer.drafted(time.perf_counter(), drafts.caught_up, drafts.burden)
        return drafts

    def commit(self, outcome: Outcome, drafts: Drafts | None) -> None:
        device, requests = self.parts.device, outcome.requests
        if drafts is None:  # An earlier stage, whose message the last one fills.
            shape = len(requests), 2 + len(self._window)
            self._send(requests, torch.empty(shape, dtype=torch.int64, device=device.torch_device))
            return
        tokens, drafted = outcome.output().tokens, drafts.counts
        gained = [len(tokens[request.id]) for request in requests]
        if self._budget and drafts.confidences is not None:
            trimmed, drafting = np.array(drafted), np.flatnonzero(drafted)
            own = [requests[number] for number in drafting]
            trimmed[drafting] = self._budget.trim(own, drafts.confidences, len(requests))
            drafted = trimmed.tolist()
        counts = list(zip(gained, map(int, drafted), strict=True))
        self._fetch_for_grammars(requests, gained, drafts)
        if self._alone:  # No other stage needs the tokens.
            self.parts.ledger.commit(StepResult(requests, None, counts=lambda: counts))
            return
        parts = [device.upload(np.array(counts, np.int32)), self._following(requests)]
        self._send(requests, torch.cat(parts, dim=1).long(), counts)

    def drafts(self) -> dict[str, list[int]]:
        ledger = self.parts.ledger
        requests = [request for request in self._latest if request in ledger]
        if self.parts.drafter is None:
            return {}
        ledger.settle({request.id for request in requests})
        values = (self._values.get(each, lambda: [-1] * self._most)() for each in requests)
        return {r.id: list(own[: r.drafted]) for r, own in zip(requests, values, strict=True)}

    def rehearse_sample(self, hidden: Tensor) -> None:
        super().rehearse_sample(hidden)
        ledger, zero = self.parts.ledger, self.parts.device.upload(np.zeros(1, np.int64))
        verify_drafts(ledger.tokens[ledger.spare_row :], zero, zero)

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

    def _standing(self, batch: Batch, draws: Sequence[Draw], *results: np.ndarray) -> StepOutput:
        agrees, checks, tokens, *reported = results
        firsts = [draw for draw in draws if draw.position == draw.request.length]
        starts = np.array([draw.index for draw in firsts])
        # A fault after a draft waits for the next step, since the request may end before it.
        goes_on = agrees.astype(bool) & np.roll(np.isfinite(checks).all(0), -1)
        goes_on[starts - 1] = False  # No draft lies in the place of a request's last draw.
        (lasts,) = np.nonzero(~goes_on)
        spans = list(map(range, starts, lasts[np.searchsorted(lasts, starts)] + 1))
        kept, drawn = [index for span in spans for index in span], tokens.tolist()
        self._counts.update(
            drafts_verified=len(draws) - len(firsts), drafts_accepted=len(kept) - len(firsts)
        )
        return StepOutput(
            {d.request.id: drawn[s.start : s.stop] for d, s in zip(firsts, spans, strict=True)},
            [values[kept] for values in reported] or None,
            verified={
                row.request.id: row.count - 1
                for row in batch.rows
                if row.request and row.kind is not Kind.PREFILL
            },
            faults=faults_of(firsts, checks),
        )

    def _fetch_for_grammars(
        self, requests: Sequence[Request], gained: Sequence[int], drafts: Drafts
    ) -> None:
        """The copy starts now, so that it arrives while the next forward pass is running."""
        bound = [n for n, request in enumerate(requests) if request.params.structured_outputs]
        if (known := drafts.tokens) is not None:
            self._values.update((requests[n], partial(list, known[n])) for n in bound)
        elif bound:
            download = self.parts.device.download(self._following([requests[n] for n in bound]))

            def after(place: int, skipped: int) -> list[int]:
                values: list[int] = download()[0][place, skipped:].tolist()
                return values

            for place, number in enumerate(bound):
                self._values[requests[number]] = partial(after, place, gained[number])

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


def _first_ranks(values: np.ndarray) -> np.ndarray:
    """Replace `values` with those of the first of the ranks that draft."""
    for group in get_tp_group(), get_pcp_group():
        if group.world_size > 1:
            dist.broadcast(torch.from_numpy(values), group.first_rank, group.cpu_group)
    return values


def _advances(batch: Batch, tokens: Mapping[str, list[int]]) -> list[Advance]:
    advances = []
    for row, first in zip(batch.rows, batch.query_starts.tolist(), strict=False):
        assert row.request is not None
        gained = tokens.get(row.request.id, [])
        standing = attrs.evolve(row, count=len(gained)) if row.kind is Kind.VERIFY else row
        advances.append(Advance(row.request, standing, first, gained))
    return advances
