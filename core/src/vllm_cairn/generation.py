"""The default runner: admit, plan, lay out, forward, sample, commit."""

from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams

from vllm_cairn._engine.filters import apply_grammars
from vllm_cairn._engine.prompt_scores import PromptScorer
from vllm_cairn.ledger import Request, Schedule
from vllm_cairn.runner import Runner, RunnerParts, StepOutput
from vllm_cairn.sampling import Draw, Logprobs
from vllm_cairn.step import Batch, Kind, Row

__all__ = ["GenerationRunner", "Sampled"]

Sampled = tuple[Tensor, Logprobs | None]
"""What the sampler gave."""


class GenerationRunner(Runner):
    """A subclass changes what becomes of the tokens drawn by overriding `conclude`."""

    def __init__(self, parts: RunnerParts) -> None:
        self.parts = parts
        self._model = parts.target.model
        self._scorer = PromptScorer(parts.device, self._model, parts.ledger.tokens)
        self._started: tuple[Batch, Tensor] | None = None

    def start(self, schedule: Schedule) -> None:
        self.parts.ledger.admit(schedule)
        if schedule.counts:
            batch = self._plan(schedule)
            self._started = batch, self.parts.target.run(batch)

    def finish(self, grammars: Mapping[str, np.ndarray]) -> Callable[[], StepOutput]:
        assert self._started is not None, "finish() follows a start() that had tokens"
        (batch, hidden), self._started = self._started, None
        draws, tokens = _draws_of(batch)
        prompts, sampled = {}, None
        if self._model.has_head:
            prompts = self._scorer.score(batch, hidden)
            if len(draws) == batch.size:
                sampled = self._sample(hidden, draws, grammars)
            elif draws:
                chosen = hidden[self.parts.device.upload(np.array(tokens))]
                sampled = self._sample(chosen, draws, grammars)
        concluded = self.conclude(batch, hidden, draws, sampled)

        def wait() -> StepOutput:
            output = concluded()
            if not prompts and len(output.tokens) == len(batch.rows):
                return output
            waiting: dict[str, list[int]] = {r.request.id: [] for r in batch.rows if r.request}
            return attrs.evolve(
                output,
                tokens=waiting | dict(output.tokens),
                prompt_logprobs={k: s.join_best() for k, s in prompts.items() if s.best},
                prompt_token_logprobs={k: s.join_named() for k, s in prompts.items() if s.named},
            )

        return wait

    def conclude(
        self, batch: Batch, hidden: Tensor, draws: Sequence[Draw], sampled: Sampled | None
    ) -> Callable[[], StepOutput]:
        """Commit the step. Nothing was `sampled` if there are no `draws`, or if it has no head.

        The function returned gives the requests that gained tokens, in the order of the batch.
        """
        if draws:
            chosen = sampled[0] if sampled else hidden.new_empty(len(draws), dtype=torch.int64)
            waits = [stage.share(chosen) for stage in self.parts.target.stages]
            self.parts.ledger.commit([draw.request for draw in draws], chosen, waits)
        if sampled is None:
            return lambda: StepOutput({}, None)
        download = self.parts.device.download(sampled[0], *(sampled[1] or ()))

        def wait() -> StepOutput:
            tokens, *values = download()
            by_request = {d.request.id: [t] for d, t in zip(draws, tokens.tolist(), strict=True)}
            return StepOutput(by_request, values or None)

        return wait

    def warm_up(self) -> None:
        for each in self.parts.target, *self.parts.draft_passes:
            each.warm_up()

    def idle(self) -> None:
        if self._started:  # An idle step may come before `finish`, and replay over its result.
            self._started = self._started[0], self._started[1].clone()
        self.parts.target.idle()

    def rehearse_largest(self) -> None:
        settings, ledger = self.parts.device.settings, self.parts.ledger
        hidden = self.parts.target.rehearse_largest()
        for each in self.parts.draft_passes:
            each.rehearse_largest()
        if not self._model.has_head:
            return
        logits = self._model.logits(hidden[: settings.max_requests * (1 + settings.max_drafts)])
        # A top-k this large makes any device sort the vocabulary.
        params = SamplingParams(top_p=0.9, top_k=logits.shape[1] - 1, logprobs=1)
        nobody = Request("", ledger.spare_row, params, 0, 1, 1, 1, 0, [])
        draws = [Draw(index, nobody, 1) for index in range(len(logits))]
        self.parts.sampler.sample(logits, draws, ledger.tokens)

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

    def _sample(
        self, hidden: Tensor, draws: Sequence[Draw], grammars: Mapping[str, np.ndarray]
    ) -> Sampled:
        logits, upload = self._model.logits(hidden), self.parts.device.upload
        self._model.hide_reserved(logits)
        if bound := [draw for draw in draws if draw.request.id in grammars]:
            words = np.stack([grammars[d.request.id][d.position - d.request.length] for d in bound])
            apply_grammars(logits, upload(np.array([d.index for d in bound])), upload(words))
        return self.parts.sampler.sample(logits, draws, self.parts.ledger.tokens)


def _draws_of(batch: Batch) -> tuple[list[Draw], list[int]]:
    """One for each position that has no token for certain, and the batch's token before it."""
    draws: list[Draw] = []
    tokens = []
    for row, first in zip(batch.rows, batch.query_starts.tolist(), strict=False):
        assert row.request is not None
        for position in range(row.request.length, row.stop + 1):
            draws.append(Draw(len(draws), row.request, position))
            tokens.append(first + position - 1 - row.start)
    return draws, tokens
