"""What a plugin supplies to guess a request's next tokens. A wrong guess costs only time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal

import attrs
from torch import Tensor

from vllm_cairn.device import Device
from vllm_cairn.ledger import Ledger, Request
from vllm_cairn.passes import Pass
from vllm_cairn.sampling import Sampler
from vllm_cairn.settings import Settings
from vllm_cairn.step import Row

__all__ = ["Advance", "Borrowing", "Drafter", "Drafts", "Taps", "Workshop"]

Borrowing = Literal["all", "missing", "nothing"]
"""Which of its embedding and its head a draft model takes from the target.

Even with "all", it keeps those that the checkpoint has under `mtp.`.
"""


@attrs.frozen
class Taps:
    """The target's hidden states that a drafter reads. Tap n comes after n layers.

    It is the residual sum there, or if `materialized` what the next layer makes of it before its
    norm. Those differ only in a model with a method `tap(layer, materialized, keep)`. That returns
    whether this pipeline stage has the tap, and if so has each forward pass call `keep` with it.
    """

    layers: tuple[int, ...] = ()
    materialized: bool = False


@attrs.frozen
class Advance:
    """What a step did for one request."""

    request: Request

    row: Row
    """What it computed, without the drafts that failed."""

    first: int
    """Where that starts among the step's tokens."""

    tokens: Sequence[int]
    """What it gained, which is nothing while it reads its prompt. The ledger has them."""

    @property
    def length(self) -> int:
        """With those tokens. The request's own is still that of before."""
        return self.request.length + len(self.tokens)


@attrs.frozen
class Drafts:
    counts: Sequence[int]
    """For each advance with tokens."""

    confidences: Tensor | None = None
    """fp32 [those with drafts, depth]: each one's chance to stand if those before it do."""


class Workshop(ABC):
    """What a drafter is made with."""

    device: Device
    ledger: Ledger
    sampler: Sampler

    settings: Settings
    """Those of the draft model. The target's are the device's."""

    @abstractmethod
    def load(self, borrowing: Borrowing) -> Any:
        """The draft model, built and loaded. Its layers get their caches before the first step."""

    @abstractmethod
    def new_pass(
        self,
        forward: Callable[[Tensor, Tensor, Tensor], Tensor],
        *,
        feature_width: int = 0,
        token_shift: int = 0,
        row_length: int | None = None,
    ) -> Pass:
        """Put `forward(tokens, positions, features)`, which calls that model, inside its stages."""


class Drafter(ABC):
    """It runs on every rank that has the target's head, and must guess the same on all of them."""

    @classmethod
    def taps(cls, settings: Settings) -> Taps:
        """Without any, its features are the final hidden states."""
        return Taps()

    @abstractmethod
    def __init__(self, workshop: Workshop) -> None: ...

    @abstractmethod
    def draft(self, advances: Sequence[Advance], features: Tensor | None, depth: int) -> Drafts:
        """Write up to `depth` drafts into the ledger, from each `Advance.length` on.

        `features` has a row for each of the step's tokens. An idle step has neither.
        """
