"""Log-probabilities of prompts, gathered chunk by chunk."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np
import torch

from vllm_cairn._builtin import logprobs
from vllm_cairn.device import Device
from vllm_cairn.ledger import Request
from vllm_cairn.outputs import HostLogprobs
from vllm_cairn.passes import Pass
from vllm_cairn.step import Batch, Kind

# A whole chunk's logits could take gigabytes.
_ROWS_AT_ONCE = 64


class _Table:
    """Arrays with a row for each scored token, which come to the host a piece at a time.

    Kept apart, the pieces would each pin a hole of their logits' size in the heap.
    """

    def __init__(self, rows: int) -> None:
        self._rows, self._filled = rows, 0
        self._arrays: list[np.ndarray] = []
        self._pending: Callable[[], list[np.ndarray]] | None = None

    def __bool__(self) -> bool:
        return bool(self._arrays or self._pending)

    def add(self, piece: Callable[[], list[np.ndarray]]) -> None:
        """It waits only for the piece before, so the device stays busy."""
        self.joined()
        self._pending = piece

    def joined(self) -> list[np.ndarray]:
        if self._pending:
            parts, self._pending = self._pending(), None
            self._arrays = self._arrays or [
                np.empty((self._rows, *part.shape[1:]), part.dtype) for part in parts
            ]
            for array, part in zip(self._arrays, parts, strict=True):
                array[self._filled : self._filled + len(part)] = part
            self._filled += len(parts[0])
        return [array[: self._filled] for array in self._arrays]


class PromptScores:
    """One prompt's scores: of the best tokens, and of those that the request names."""

    def __init__(self, rows: int) -> None:
        self.best, self.named = _Table(rows), _Table(rows)

    def join_best(self) -> HostLogprobs:
        return self.best.joined()

    def join_named(self) -> np.ndarray:
        return self.named.joined()[0]


class PromptScorer:
    def __init__(self, device: Device, target: Pass, tokens: torch.Tensor) -> None:
        self._device = device
        self._target = target
        self._tokens = tokens
        self._mode: str = device.settings.vllm_config.model_config.logprobs_mode
        self._unfinished: WeakKeyDictionary[Request, PromptScores] = WeakKeyDictionary()

    def score(self, batch: Batch, hidden: torch.Tensor) -> dict[str, PromptScores]:
        """Score the batch's prompt tokens, and return the prompts that it completes."""
        finished = {}
        for number, row in enumerate(batch.rows):
            request = row.request
            if row.kind is not Kind.PREFILL or request is None or not _wants_scores(request):
                continue
            scores = self._unfinished.setdefault(request, PromptScores(request.prompt_length))
            offset = int(batch.query_starts[number]) - row.start
            # The state at one position predicts the next, so the prompt's last is not scored.
            stop = min(row.stop, request.prompt_length - 1)
            for start in range(max(row.start, _first_scored(request)), stop, _ROWS_AT_ONCE):
                states = hidden[offset + start : offset + min(start + _ROWS_AT_ONCE, stop)]
                self._score_piece(request, start, states, scores)
            if row.stop >= request.prompt_length:
                finished[request.id] = self._unfinished.pop(request)
        return finished

    def _score_piece(
        self, request: Request, start: int, hidden: torch.Tensor, scores: PromptScores
    ) -> None:
        values = logprobs.scores(self._target.logits(hidden, [request] * len(hidden)), self._mode)
        if (count := request.params.prompt_logprobs) is not None:
            following = self._tokens[request.row, start + 1 : start + 1 + len(hidden)].long()
            report = logprobs.report(values, following, logprobs.best_tokens(values, count))
            scores.best.add(self._device.download(*report))
        named = request.params.prompt_logprob_token_ids
        # A later chunk of streamed input has rows for itself alone. vLLM's runner skips those too.
        if named is not None and len(named) == request.prompt_length - 1 - _first_scored(request):
            first = start - _first_scored(request)
            ids = self._device.upload(np.array(named[first : first + len(hidden)], np.int64))
            picked = values.gather(1, ids.clamp(min=0)).masked_fill(ids < 0, -torch.inf)
            scores.named.add(self._device.download(picked))


def _wants_scores(request: Request) -> bool:
    params = request.params
    asked = params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None
    # One that comes back with output had its prompt reported before it was preempted.
    return asked and request.arrival_length == request.prompt_length


def _first_scored(request: Request) -> int:
    return int(request.params.prompt_logprob_start or 0)
