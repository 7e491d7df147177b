"""A drafter that knows the answers, and makes a mistake now and then."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from vllm import RequestOutput

from vllm_cairn.drafting import Advance, Drafter, Drafts, Workshop
from vllm_cairn.ledger import Request

__all__: list[str] = []


def script(outputs: Sequence[RequestOutput], drafts: int) -> dict[str, Any]:
    """The `speculative_config` with which it drafts these answers. Use the fixture `scripted`."""
    texts = [[*(each.prompt_token_ids or ()), *each.outputs[0].token_ids] for each in outputs]
    options = {"texts": texts}
    return {"method": "scripted", "num_speculative_tokens": drafts, "speculator_options": options}


class ScriptedDrafter(Drafter):
    """Its rows have every number of drafts, none included, and fail at every place."""

    def __init__(self, workshop: Workshop) -> None:
        self._workshop = workshop
        spec: Any = workshop.settings.vllm_config.speculative_config
        self._texts: list[list[int]] = spec.speculator_options["texts"]
        self._known: dict[Request, list[int]] = {}

    def draft(self, advances: Sequence[Advance], features: Tensor | None, depth: int) -> Drafts:
        counts = []
        for advance in (each for each in advances if each.tokens):
            request = advance.request
            known = self._known.setdefault(request, list(request.arrival_tokens))
            known += advance.tokens
            text = next((text for text in self._texts if text[: len(known)] == known), known)
            drafts = np.array([*text[len(known) :], *[1] * depth][:depth], np.int64)
            luck = np.random.default_rng(zlib.crc32(repr(known).encode()))
            drafts[luck.random(depth) < 0.2] = 2
            drafts = drafts[: luck.integers(2 * depth + 1)]
            places = np.full(len(drafts), request.row), advance.length + np.arange(len(drafts))
            self._workshop.ledger.write(*places, self._workshop.device.upload(drafts))
            counts.append(len(drafts))
        return Drafts(counts)
