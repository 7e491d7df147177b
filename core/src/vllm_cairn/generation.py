"""The default runner, which draws tokens."""

from collections.abc import Callable, Mapping, Sequence
from math import isfinite
from typing import Any, NamedTuple

import attrs
import numpy as np
from torch import Tensor
from vllm import SamplingParams

from vllm_cairn import ops
from vllm_cairn._builtin.filters import apply_grammars
from vllm_cairn._builtin.prompt_scores import PromptScorer
from vllm_cairn._lazy import lazy
from vllm_cairn.ledger import Request
from vllm_cairn.outputs import Fault, Outcome, StepOutput
from vllm_cairn.runner import Runner, RunnerParts
from vllm_cairn.sampling import Draw, Logprobs
from vllm_cairn.step import Batch

__all__ = ["GenerationRunner", "Sampled", "apply_grammars", "faults_of"]


class Sampled(NamedTuple):
    """The int64 token of each draw, with what is needed to report it and to check it."""

    tokens: Tensor
    logprobs: Logprobs | None
    checks: Tensor
    """[2, draws]: the model's highest logit, and then the token's own. Both must be finite."""


def faults_of(draws: Sequence[Draw], checks: np.ndarray) -> dict[str, Fault]:
    """The fault of each request for which one of `draws` has `Sampled.checks` that fail."""
    if all(map(isfinite, checks.ravel().tolist())):
        return {}
    finite = np.isfinite(checks)
    failed = (draw for draw in draws if not finite[:, draw.index].all())
    return {
        d.request.id: Fault.NO_TOKEN if finite[0, d.index] else Fault.NOT_FINITE for d in failed
    }


class GenerationRunner(Runner):
    """Samples a token after each request's last known token, and after each of its drafts."""

    def __init__(self, parts: RunnerParts) -> None:
        super().__init__(parts)
        self._model = parts.target.model
        self._scorer = PromptScorer(parts.device, parts.target, parts.ledger.tokens)

    def sample(self, batch: Batch, hidden: Tensor, grammars: Mapping[str, np.ndarray]) -> Outcome:
        draws, places = _draws_of(batch)
        requests = list(dict.fromkeys(draw.request for draw in draws))
        prompts, sampled, accepted = {}, None, Outcome().output
        if self._model.has_head:
            prompts = self._scorer.score(batch, hidden)
        if self._model.has_head and draws:
            if len(draws) < batch.size:
                hidden = hidden[self.parts.device.upload(np.array(places))]
            sampled = self._draw(hidden, draws, grammars)
            accepted = self.accept(batch, draws, sampled)

        @lazy
        def output() -> StepOutput:
            gained = accepted()
            if not prompts and len(gained.tokens) == len(batch.rows):
                return gained
            waiting: dict[str, list[int]] = {r.request.id: [] for r in batch.rows if r.request}
            return attrs.evolve(
                gained,
                tokens=waiting | dict(gained.tokens),
                prompt_logprobs={k: s.join_best() for k, s in prompts.items() if s.best},
                prompt_token_logprobs={k: s.join_named() for k, s in prompts.items() if s.named},
            )

        return Outcome(output, requests, sampled.tokens if sampled else None)

    def accept(
        self, batch: Batch, draws: Sequence[Draw], sampled: Sampled
    ) -> Callable[[], StepOutput]:
        """Decide which tokens stand. The function returned gives them, in the batch's order."""
        download = self.parts.device.download(
            sampled.tokens, sampled.checks, *(sampled.logprobs or ())
        )

        def wait() -> StepOutput:
            tokens, checks, *values = download()
            by_request = {d.request.id: [t] for d, t in zip(draws, tokens.tolist(), strict=True)}
            return StepOutput(by_request, values or None, faults=faults_of(draws, checks))

        return wait

    def rehearse_sample(self, hidden: Tensor) -> None:
        settings, ledger = self.parts.device.settings, self.parts.ledger
        most = settings.max_requests * (1 + settings.max_drafts)
        logits = self._model.logits(hidden[:most]).contiguous()  # As in `_draw`.
        # A top-k this large makes any device sort the vocabulary.
        asked: dict[str, Any] = {"top_p": 0.9, "top_k": logits.shape[1] - 1, "logprobs": 1}
        nobody = Request("", ledger.spare_row, SamplingParams(**asked), 0, 1, 1, 1, 0, [])
        draws = [Draw(index, nobody, 1) for index in range(len(logits))]
        # A device may have kernels to try or to compile for these.
        penalized = attrs.evolve(nobody, params=SamplingParams(repetition_penalty=2, **asked))
        apply_grammars(logits, [0], np.full((1, 1), -1, np.int32), self.parts.device)
        self.parts.sampler.sample(logits, [Draw(0, penalized, 1), *draws[1:]], ledger.tokens)

    def tasks(self) -> Sequence[str]:
        module = self._model.module
        offered = {
            "generate": not getattr(module, "supports_transcription_only", False),
            "transcription": getattr(module, "supports_transcription", False),
        }
        return [task for task in offered if offered[task]]

    def _draw(
        self, hidden: Tensor, draws: Sequence[Draw], grammars: Mapping[str, np.ndarray]
    ) -> Sampled:
        # Cut from a padded vocabulary, they would be copied by every operator on some devices.
        logits = self.parts.target.logits(hidden, [draw.request for draw in draws]).contiguous()
        highest = ops.highest_logits(logits)
        self._model.hide_reserved(logits)
        if bound := [draw for draw in draws if draw.request.id in grammars]:
            words = np.stack([grammars[d.request.id][d.position - d.request.length] for d in bound])
            apply_grammars(logits, [draw.index for draw in bound], words, self.parts.device)
        chosen, reported = self.parts.sampler.sample(logits, draws, self.parts.ledger.tokens)
        return Sampled(chosen, reported, ops.draw_checks(logits, chosen, highest))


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
