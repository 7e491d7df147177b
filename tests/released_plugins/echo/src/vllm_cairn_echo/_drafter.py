"""Guessing that a token is followed by what last followed it."""

from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor
from vllm_cairn.drafting import Advance, Drafter, Drafts, Workshop
from vllm_cairn.ledger import Request


class Pairs:
    """The latest successor of each token of one text."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._successors: dict[int, int] = {}
        self._last = tokens[0]
        self.extend(tokens[1:])

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._successors[self._last] = token
            self._last = token

    def guess(self, depth: int) -> list[int]:
        drafts, token = [], self._last
        while len(drafts) < depth and token in self._successors:
            token = self._successors[token]
            drafts.append(token)
        return drafts


class PairDrafter(Drafter):
    """Every rank with the model's head has one, and all of them must guess the same."""

    def __init__(self, workshop: Workshop) -> None:
        self._workshop = workshop
        # A request that ends or is preempted takes its entry with it.
        self._pairs: WeakKeyDictionary[Request, Pairs] = WeakKeyDictionary()

    def draft(self, advances: Sequence[Advance], features: Tensor | None, depth: int) -> Drafts:
        counts, cells = [], []
        for advance in advances:
            if not advance.tokens:  # It is still reading its prompt.
                continue
            request = advance.request
            if request not in self._pairs:
                self._pairs[request] = Pairs(request.arrival_tokens)
            self._pairs[request].extend(advance.tokens)
            drafts = self._pairs[request].guess(depth)
            counts.append(len(drafts))
            cells += [(request.row, *cell) for cell in enumerate(drafts, advance.length)]
        if cells:
            rows, positions, tokens = map(np.array, zip(*cells, strict=True))
            self._workshop.ledger.write(rows, positions, self._workshop.device.upload(tokens))
        return Drafts(counts)
