"""The hidden states that a draft model has yet to read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from vllm_cairn.drafting import Workshop
from vllm_cairn.ledger import Request
from vllm_cairn.step import Batch, Kind, Row

if TYPE_CHECKING:
    from vllm_cairn_verify.drafts import Round


class FeatureBacklog:
    """Gathers the features of steps that want no drafts, so that one pass can `read` them all.

    Those of a request that leaves before are dropped. Prompts are not put off, since other
    requests will share them.
    """

    def __init__(self, workshop: Workshop, read: Callable[[Batch, Tensor], object]) -> None:
        self._workshop, self._read = workshop, read
        self._rows: list[Row] = []
        self._features: list[Tensor] = []
        self._room = workshop.settings.max_tokens

    def puts_off(self, this: Round, features: Tensor) -> bool:
        """Keep the step's `features` for later if possible, or else read what was kept before."""
        if this.rests:
            batch, standing = this.standing(features)
            if batch.size <= self._room and not batch.extent.prompts:
                self._rows += batch.rows
                self._features.append(standing.clone())
                self._room -= batch.size
                return True
        if self._rows:
            this.caught_up = 0 if this.rests else sum(row.count for row in self._rows)
            self._catch_up()
        return False

    def _catch_up(self) -> None:
        workshop, kept, features = self._workshop, Batch(tuple(self._rows)), self._features
        self._rows, self._features, self._room = [], [], workshop.settings.max_tokens
        places: dict[Request, list[int]] = defaultdict(list)
        for row, first in zip(kept.rows, kept.query_starts.tolist(), strict=False):
            if row.request and row.request in workshop.ledger:
                places[row.request] += range(first, first + row.count)
        if ordered := sorted(places.items(), key=lambda each: len(each[1])):
            rows = (Row(Kind.PREFILL, r, int(kept.positions[p[0]]), len(p)) for r, p in ordered)
            selection = workshop.device.upload(np.concatenate([own for _, own in ordered]))
            self._read(Batch(tuple(rows)), torch.cat(features)[selection])
