"""The sampling parameters that change logits. None of them waits for the device.

They keep no state: what they need of a request's past is in the ledger's tokens, so preemption
cannot leave them out of step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np
import torch

from vllm_cairn import ops
from vllm_cairn.device import Device
from vllm_cairn.ledger import Request
from vllm_cairn.sampling import Draw, LogitsFilter

if TYPE_CHECKING:
    from vllm import SamplingParams


_BIAS = np.dtype([("token", np.int32), ("value", np.float32)])


class OwnFilter(LogitsFilter):
    def __init__(self, device: Device) -> None:
        self._upload = device.upload
        self._arrays: WeakKeyDictionary[Request, np.ndarray] = WeakKeyDictionary()

    def _as_arrays(
        self, draws: Sequence[Draw], make: Callable[[SamplingParams], np.ndarray]
    ) -> list[np.ndarray]:
        """Made once for each request. Going through a long list would hold up every step."""
        for draw in draws:
            if draw.request not in self._arrays:
                self._arrays[draw.request] = make(draw.request.params)
        return [self._arrays[draw.request] for draw in draws]

    def _integers(self, values: object) -> torch.Tensor:
        return self._upload(np.array(values, np.int64))

    def _cells(
        self, draws: Sequence[Draw], columns: Sequence[Sequence[int] | np.ndarray]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """An index into the logits: for each draw, its row at the given columns."""
        rows = np.repeat([draw.index for draw in draws], [len(each) for each in columns])
        joined = np.concatenate([np.asarray(each, np.int64) for each in columns])
        return self._upload(rows), self._upload(joined)


class AllowedIds(OwnFilter):
    order = 100

    def wanted_by(self, params: SamplingParams) -> bool:
        return bool(params.allowed_token_ids)

    def apply(self, logits: torch.Tensor, draws: Sequence[Draw], tokens: torch.Tensor) -> None:
        cells = self._cells(draws, self._as_arrays(draws, lambda p: np.array(p.allowed_token_ids)))
        allowed = logits[cells]
        logits[self._integers([draw.index for draw in draws])] = -torch.inf
        logits[cells] = allowed


class Bias(OwnFilter):
    order = 200

    def wanted_by(self, params: SamplingParams) -> bool:
        return bool(params.logit_bias)

    def apply(self, logits: torch.Tensor, draws: Sequence[Draw], tokens: torch.Tensor) -> None:
        biases = self._as_arrays(draws, lambda p: np.fromiter((p.logit_bias or {}).items(), _BIAS))
        cells = self._cells(draws, [bias["token"] for bias in biases])
        logits[cells] += self._upload(np.concatenate([bias["value"] for bias in biases]))


class MinTokens(OwnFilter):
    order = 300

    def wanted_by(self, params: SamplingParams) -> bool:
        return bool(params.min_tokens and params.all_stop_token_ids)

    def apply(self, logits: torch.Tensor, draws: Sequence[Draw], tokens: torch.Tensor) -> None:
        early = [draw for draw in draws if draw.generated < draw.request.params.min_tokens]
        if not early:
            return
        vocabulary = range(logits.shape[1])
        stops = [[t for t in d.request.params.all_stop_token_ids if t in vocabulary] for d in early]
        cells = self._cells(early, stops)
        before = logits[cells]
        logits[cells] = -torch.inf
        # A finished grammar allows nothing but stopping, and that outranks min_tokens.
        stuck = logits.amax(dim=-1) == -torch.inf
        logits[cells] = torch.where(stuck[cells[0]], before, -torch.inf)


class Penalties(OwnFilter):
    order = 400

    def wanted_by(self, params: SamplingParams) -> bool:
        return bool(
            params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        )

    def apply(self, logits: torch.Tensor, draws: Sequence[Draw], tokens: torch.Tensor) -> None:
        places = [(d.index, d.request.row, d.request.prompt_length, d.position) for d in draws]
        params = (draw.request.params for draw in draws)
        factors = [(p.repetition_penalty, p.frequency_penalty, p.presence_penalty) for p in params]
        arrays = np.array(places, np.int64), np.array(factors, np.float32)
        ops.penalize(logits, tokens, ops.Penalties(*arrays, self._upload))


class BadWords(OwnFilter):
    order = 500

    def wanted_by(self, params: SamplingParams) -> bool:
        return bool(params.bad_words_token_ids)

    def apply(self, logits: torch.Tensor, draws: Sequence[Draw], tokens: torch.Tensor) -> None:
        """Mask the last token of each word whose other tokens end the output so far."""
        words = [
            (draw, word)
            for draw in draws
            for word in draw.request.params.bad_words_token_ids or ()
            # The tokenizer may have tokens that the model lacks.
            if 0 <= len(word) - 1 <= draw.generated and word[-1] < logits.shape[1]
        ]
        if not words:
            return
        width = max(len(word) for _, word in words) - 1
        # Beginnings are aligned at their ends; -1 matches any token.
        beginnings = self._integers([[-1] * (width + 1 - len(w)) + w[:-1] for _, w in words])
        indexes, rows, ends, last = self._integers(
            [(draw.index, draw.request.row, draw.position, word[-1]) for draw, word in words]
        ).unbind(1)
        positions = (ends[:, None] + self._integers(np.arange(-width, 0))).clamp(min=0)
        latest = tokens[rows[:, None].expand_as(positions), positions]
        begun = ((latest == beginnings) | (beginnings < 0)).all(dim=1)
        logits.index_put_((indexes, last), torch.where(begun, -torch.inf, 0.0), accumulate=True)


def apply_grammars(
    logits: torch.Tensor, rows: Sequence[int], words: np.ndarray, device: Device
) -> None:
    """In `rows` of `logits`, mask each token whose bit in the int32 `words` is clear or absent."""
    vocabulary = logits.shape[1]
    words = np.pad(words, ((0, 0), (0, max(0, -(-vocabulary // 32) - words.shape[1]))))
    ops.mask_tokens(logits, np.array(rows, np.int64), words, device.upload)
