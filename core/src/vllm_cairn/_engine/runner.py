"""The default runner: admit, plan, lay out, forward, sample, commit."""

from collections.abc import Callable, Mapping
from functools import cache, partial

import numpy as np
import torch
from vllm import SamplingParams

from vllm_cairn._engine.filters import apply_grammars
from vllm_cairn._engine.prompt_scores import PromptScorer
from vllm_cairn.ledger import Ledger, Request, Schedule
from vllm_cairn.runner import HostLogprobs, Runner, RunnerParts, StepOutput
from vllm_cairn.sampling import Draw
from vllm_cairn.step import Batch, Kind, Row


class GenerationRunner(Runner):
    def __init__(self, parts: RunnerParts) -> None:
        self._device = parts.device
        self._model = parts.model
        self._sampler = parts.sampler
        self._stages = parts.stages
        self.ledger = Ledger(parts.device)
        self._scorer = PromptScorer(parts.device, parts.model, self.ledger.tokens)
        buffers = torch.zeros(
            (2, parts.device.settings.max_tokens),
            dtype=torch.int64,
            device=parts.device.torch_device,
        )
        self._inputs = cache(lambda size: buffers[:, :size].unbind())
        self._started: tuple[Batch, torch.Tensor] | None = None

    def start(self, schedule: Schedule) -> None:
        self.ledger.admit(schedule)
        if schedule.counts:
            batch = self._plan(schedule.counts)
            self._started = batch, self._run(batch)

    def finish(self, grammars: Mapping[str, np.ndarray]) -> Callable[[], StepOutput]:
        assert self._started is not None, "finish() follows a start() that had tokens"
        (batch, hidden), self._started = self._started, None
        prompts = self._scorer.score(batch, hidden) if self._model.has_head else {}
        sampled = self._sample(batch, hidden, grammars)

        def wait() -> StepOutput:
            tokens, reported = sampled()
            waiting: dict[str, list[int]] = {r.request.id: [] for r in batch.rows if r.request}
            return StepOutput(
                # Those with a token come first, in step with the rows of the log-probabilities.
                tokens=tokens | {key: [] for key in waiting if key not in tokens},
                logprobs=reported,
                prompt_logprobs={k: s.join_best() for k, s in prompts.items() if s.best},
                prompt_token_logprobs={k: s.join_named() for k, s in prompts.items() if s.named},
            )

        return wait

    def rehearse(self, batch: Batch) -> None:
        if self._started:  # An idle step may come before `finish`, and replay over its result.
            self._started = self._started[0], self._started[1].clone()
        self._run(batch)

    def rehearse_largest(self) -> None:
        settings = self._device.settings
        full_rows, rest = divmod(settings.max_tokens, settings.max_length)
        counts = [settings.max_length] * full_rows + [rest] * bool(rest)
        hidden = self._run(Batch().padded(counts[: settings.max_requests]))
        if not self._model.has_head:
            return
        logits = self._model.logits(hidden[: settings.max_requests])
        # A top-k this large makes any device sort the vocabulary.
        params = SamplingParams(top_p=0.9, top_k=logits.shape[1] - 1, logprobs=1)
        nobody = Request("", self.ledger.spare_row, params, 0, 1, 1, 1, 0, [])
        draws = [Draw(index, nobody, 1) for index in range(len(logits))]
        self._sampler.sample(logits, draws, self.ledger.tokens)

    def _plan(self, counts: Mapping[str, int]) -> Batch:
        rows = []
        for request_id, count in counts.items():
            request = self.ledger[request_id]
            kind = Kind.PREFILL if request.computed < request.arrival_length else Kind.DECODE
            rows.append(Row(kind, request, request.computed, count))
        # Short rows first: a layer may run them together, and each long one by itself.
        return Batch(tuple(sorted(rows, key=lambda row: (row.kind is Kind.PREFILL, row.count))))

    def _run(self, batch: Batch) -> torch.Tensor:
        run: Callable[[Batch], torch.Tensor] = self._forward
        for stage in reversed(self._stages):
            run = partial(stage.lay_out, proceed=run)
        return run(batch)

    def _forward(self, view: Batch) -> torch.Tensor:
        tokens, positions = self._inputs(view.size)
        spare = self.ledger.spare_row
        owners = np.array([row.request.row if row.request else spare for row in view.rows])
        self._device.upload(view.positions, positions)
        tokens.copy_(self.ledger.read(owners[view.token_rows], view.positions))
        for index in self._model.indexes:
            index.update(view)

        forward: Callable[[], torch.Tensor] = partial(self._model.forward, tokens, positions)
        for stage in reversed(self._stages):
            forward = partial(stage.forward, view, forward)
        return forward()

    def _sample(
        self, batch: Batch, hidden: torch.Tensor, grammars: Mapping[str, np.ndarray]
    ) -> Callable[[], tuple[dict[str, list[int]], HostLogprobs | None]]:
        draws: list[Draw] = []
        last_tokens = []
        for row, stop in zip(batch.rows, batch.query_starts[1:], strict=True):
            if row.request is not None and row.stop >= row.request.arrival_length:
                draws.append(Draw(len(draws), row.request, row.stop))
                last_tokens.append(stop - 1)
        if draws and not self._model.has_head:
            self._commit(draws, hidden.new_empty(len(draws), dtype=torch.int64))
        if not draws or not self._model.has_head:
            return lambda: ({}, None)

        upload = self._device.upload
        if len(draws) < batch.size:
            hidden = hidden[upload(np.array(last_tokens))]
        logits = self._model.logits(hidden)
        self._model.hide_reserved(logits)
        if bound := [draw for draw in draws if draw.request.id in grammars]:
            words = np.stack([grammars[draw.request.id] for draw in bound])
            apply_grammars(logits, upload(np.array([d.index for d in bound])), upload(words))
        chosen, reported = self._sampler.sample(logits, draws, self.ledger.tokens)
        self._commit(draws, chosen)

        download = self._device.download(chosen, *(reported or ()))

        def wait() -> tuple[dict[str, list[int]], HostLogprobs | None]:
            tokens, *values = download()
            by_request = {d.request.id: [t] for d, t in zip(draws, tokens.tolist(), strict=True)}
            return by_request, values or None

        return wait

    def _commit(self, draws: list[Draw], tokens: torch.Tensor) -> None:
        waits = [stage.share(tokens) for stage in self._stages]
        self.ledger.commit([draw.request for draw in draws], tokens, waits)
