"""Forcing the end of thinking. The host never sees the latest tokens, so the device decides."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams

from vllm_cairn.device import Device
from vllm_cairn.ledger import Request
from vllm_cairn.sampling import Draw, LogitsFilter

_ANY = -1
# No other token stands a chance against this logit, and it stays finite at any temperature.
_CERTAIN = 1e20


class ThinkingBudget(LogitsFilter):
    order = 700

    def __init__(self, device: Device) -> None:
        self._upload, self._settings = device.upload, device.settings
        config: Any = device.settings.vllm_config.reasoning_config
        start, forced = config.reasoning_start_token_ids, config.reasoning_end_token_ids
        self._forced: list[int] = forced
        self._markers = start, config.natural_reasoning_end_token_ids, forced
        self._span = max(map(len, self._markers))
        self._patterns = self._aligned(self._markers)
        self._beginnings = self._aligned([forced[:count] for count in range(len(forced))])
        # For each row of the ledger, where each marker last ended among the tokens read, or 0.
        self._ends = self._upload(np.zeros((device.settings.max_requests, 3), np.int64))
        self._read: WeakKeyDictionary[Request, int] = WeakKeyDictionary()

    def wanted_by(self, params: SamplingParams) -> bool:
        if params.thinking_token_budget is None:
            return False
        if max(self._forced) >= self._settings.vllm_config.model_config.get_vocab_size():
            raise ValueError("The end of thinking has a token that the model lacks.")
        return True

    def apply(self, logits: Tensor, draws: Sequence[Draw], tokens: Tensor) -> None:
        requests = [draw.request for draw in draws]
        for request in requests:
            if request not in self._read:
                self._read_arrival(request)
        facts = [
            (d.index, r.row, d.position, r.length) for d, r in zip(draws, requests, strict=True)
        ]
        indexes, rows, positions, lengths = np.array(facts).T.copy()
        read = np.array([self._read[request] for request in requests])

        # [draws, places]: where a marker may end that is not on record. The last is the draw's own.
        places = np.maximum(positions[:, None] + np.arange(min(read - positions), 1), 0)
        before = places[:, :, None] + np.arange(-self._span, 0)
        cells = rows[:, None, None] * tokens.shape[1] + np.maximum(before, 0)
        texts = tokens.view(-1).index_select(0, self._upload(cells.ravel())).view(cells.shape)
        texts = texts.masked_fill(self._upload(before < 0), _ANY)
        found = _matches(texts, self._patterns)

        def last_ends(candidates: np.ndarray) -> Tensor:
            newest = (found * self._upload(candidates[:, :, None])).amax(1)
            return torch.maximum(newest, self._ends[self._upload(rows)])

        began, *ended = last_ends(places).unbind(1)
        # Drafts may yet fail, so only what lies within a request's length goes on record.
        self._ends[self._upload(rows)] = last_ends(places * (places <= lengths[:, None]))
        self._read.update((request, request.length) for request in requests)

        most = self._settings.max_length
        budgets = np.array([min(each.params.thinking_token_budget or 0, most) for each in requests])
        is_due = (began > torch.maximum(*ended)) & (began <= self._upload(positions - budgets))
        begun = _matches(texts[:, -1], self._beginnings)
        count = (begun * self._upload(np.arange(len(self._forced)))).amax(1)
        chosen = self._upload(indexes), self._upload(np.array(self._forced))[count]
        logits[chosen] = logits[chosen].masked_fill(is_due, _CERTAIN)

    def _read_arrival(self, request: Request) -> None:
        """On the host, so that a long prompt widens no step."""
        text = np.array([*[_ANY] * self._span, *request.arrival_tokens])
        ends = []
        for marker in self._markers:
            places = np.arange(len(request.arrival_tokens) + 1)
            for back, token in enumerate(reversed(marker), 1):
                places = places[text[self._span + places - back] == token]
            ends.append(places.max(initial=0))
        self._upload(np.array(ends), self._ends[request.row])
        self._read[request] = request.arrival_length

    def _aligned(self, patterns: Sequence[Sequence[int]]) -> Tensor:
        rows = [[*[_ANY] * (self._span - len(each)), *each] for each in patterns]
        return self._upload(np.array(rows, np.int32))


def _matches(texts: Tensor, patterns: Tensor) -> Tensor:
    """[..., patterns]: whether each of `texts` ends with each pattern."""
    return ((texts[..., None, :] == patterns) | (patterns == _ANY)).all(-1)
