"""Keeping an exception in somebody else's filter from ending the engine."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from vllm_cairn.device import Device
from vllm_cairn.ledger import Ledger
from vllm_cairn.sampling import Draw, LogitsFilter

if TYPE_CHECKING:
    from vllm import SamplingParams

_log = logging.getLogger("vllm.cairn")


class GuardedFilter(LogitsFilter):
    """If the filter raises, it gets each request alone, and one for which it raises fails."""

    def __init__(self, inner: LogitsFilter, device: Device, ledger: Ledger) -> None:
        self.order = inner.order
        self._inner, self._upload, self._ledger = inner, device.upload, ledger
        self._refused: dict[int, Exception] = {}

    def wanted_by(self, params: SamplingParams) -> bool:
        try:
            return self._inner.wanted_by(params)
        except Exception as error:  # Its request is not known until `apply`, which follows.
            self._refused[id(params)] = error
            return True

    def apply(self, logits: torch.Tensor, draws: Sequence[Draw], tokens: torch.Tensor) -> None:
        refused, self._refused = self._refused, {}
        if not refused:
            before = logits.clone()
            try:
                self._inner.apply(logits, draws, tokens)
                return
            except Exception:
                logits.copy_(before)  # It may have changed some rows already.
        for request in dict.fromkeys(draw.request for draw in draws):
            own = [draw for draw in draws if draw.request is request]
            if error := refused.get(id(request.params)) or self._alone(logits, own, tokens):
                _log.debug("A filter failed.", exc_info=error)
                reason = f"A logits processor refused the request: {error!r}"
                if request in self._ledger:  # As against one that is only rehearsed.
                    self._ledger.fail(request, reason)

    def _alone(
        self, logits: torch.Tensor, draws: Sequence[Draw], tokens: torch.Tensor
    ) -> Exception | None:
        rows = self._upload(np.array([draw.index for draw in draws]))
        own = logits[rows]
        try:
            renumbered = [Draw(n, draw.request, draw.position) for n, draw in enumerate(draws)]
            self._inner.apply(own, renumbered, tokens)
        except Exception as error:
            return error
        logits[rows] = own
        return None
