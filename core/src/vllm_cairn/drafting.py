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
from vllm_cairn.step import Batch, Row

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
    """The tokens that the step computed for it, less the drafts that were rejected."""

    first: int
    """The index of that row's first token among the step's, and so in the `features`."""

    tokens: Sequence[int]
    """The new output tokens, which the ledger has too. Empty while it reads its prompt."""

    @property
    def length(self) -> int:
        """The request's length with `tokens`. Its own `length` does not include them yet."""
        return self.request.length + len(self.tokens)


@attrs.frozen
class Drafts:
    """What `Drafter.draft` wrote into the ledger."""

    counts: Sequence[int]
    """Number of draft tokens proposed for each request that sampled a token."""

    confidences: Tensor | None = None
    """fp32 [requests with drafts, depth]: a draft's chance of acceptance, given those before."""

    tokens: Sequence[Sequence[int]] | None = None
    """The drafts that `counts` counts, if the host has them. That spares a wait for the device."""

    caught_up: int = 0
    """Tokens read now that earlier steps put off. Their time is not the cost of these drafts."""

    burden: float | None = None
    """From a drafter that can put prompts off: the tokens that it must read in order to draft for
    these requests, for each token that they are expected to generate."""


class Workshop(ABC):
    """What a `Drafter` is made with: the worker's parts, and a way to load a draft model."""

    device: Device
    ledger: Ledger
    sampler: Sampler

    settings: Settings
    """The draft model's settings. The target's are `device.settings`."""

    @abstractmethod
    def load(self, borrowing: Borrowing) -> Any:
        """Load the draft model, and return it. Its layers get caches before the first step."""

    @abstractmethod
    def new_pass(
        self,
        forward: Callable[[Tensor, Tensor, Tensor], Tensor],
        *,
        feature_width: int = 0,
        token_shift: int = 0,
        row_length: int | None = None,
    ) -> Pass:
        """Put `forward(tokens, positions, features)`, which calls that model, inside its stages.

        The last three arguments are those of `Model`, with the width of its `input_buffer`.
        """


class Drafter(ABC):
    """Proposes tokens. Each rank with the target's head has one, and all must propose the same."""

    @classmethod
    def taps(cls, settings: Settings) -> Taps:
        """The hidden states that `draft` needs as features. By default it gets the final ones."""
        return Taps()

    @abstractmethod
    def __init__(self, workshop: Workshop) -> None: ...

    def anticipate(self, batch: Batch, features: Tensor) -> None:  # noqa: B027
        """Launch what `draft` would do first, before it is known which drafts stand.

        It is called only on a device that queues work, which is then busy during the step's wait.
        The ledger has a drawn token after each of the step's.
        """

    @abstractmethod
    def draft(self, advances: Sequence[Advance], features: Tensor | None, depth: int) -> Drafts:
        """Write up to `depth` drafts into the ledger, from each `Advance.length` on.

        It is called after each step's tokens are drawn. `features` is [the step's tokens, width].
        `depth` may change from step to step, and is 0 while drafts do not pay.
        An idle step has no advances and no features.
        """
