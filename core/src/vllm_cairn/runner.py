"""What runs the steps. Most plugins add a `Stage` instead of replacing it."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import attrs
import numpy as np
import torch

from vllm_cairn.device import Device
from vllm_cairn.indexes import RowIndex
from vllm_cairn.ledger import Ledger, Schedule
from vllm_cairn.sampling import Sampler

if TYPE_CHECKING:
    from vllm_cairn.drafting import Drafter
    from vllm_cairn.passes import Pass


class Model(ABC):
    """A loaded model."""

    module: torch.nn.Module

    indexes: Sequence[RowIndex]
    """The indexes of its caches, to be updated before each `forward`."""

    inlet: torch.Tensor | None = None
    """[max tokens, width], where `forward` reads what an earlier stage or a drafter gives it."""

    has_head: bool = True
    """False in a pipeline's earlier stages, which have no `logits`."""

    token_shift: int = 0
    """At each position it is given the token that many places on."""

    row_length: int | None = None
    """Set if every row that it runs has this many tokens."""

    @abstractmethod
    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, **others: torch.Tensor
    ) -> torch.Tensor:
        """Each token's final hidden state and then its taps, or its row of the next `inlet`.

        The `others` are arguments for the module, from services.
        """

    @abstractmethod
    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """From rows of what `forward` gave: fp32 [rows, vocabulary], for the caller to change."""

    def features(self, hidden: torch.Tensor) -> torch.Tensor:
        """The part of those rows that a drafter gets: their taps, or else all."""
        return hidden

    def hide_reserved(self, logits: torch.Tensor) -> None:  # noqa: B027
        """Mask, in place, the tokens that this engine may never generate."""


@attrs.frozen
class RunnerParts:
    """What the other hooks handed over. Only a rank with the model's head has the drafter."""

    device: Device
    ledger: Ledger
    target: Pass
    sampler: Sampler
    drafter: Drafter | None = None
    draft_passes: Sequence[Pass] = ()


HostLogprobs = Sequence[np.ndarray]
"""The tokens, values and ranks of a `Logprobs`."""


class Fault(enum.Enum):
    """Why a request ends in place of the tokens that a step drew for it."""

    NOT_FINITE = (
        "The model's logits for this request are not finite. If it is served in float16, try "
        "--dtype bfloat16. Otherwise check its weights."
    )
    NO_TOKEN = (
        "The request's constraints leave no token with a finite score. Relax its "
        "allowed_token_ids, bad_words, min_tokens, penalties or structured output."
    )


@attrs.frozen
class StepOutput:
    """A step's results, on the host. A request that is still reading its prompt has no tokens."""

    tokens: Mapping[str, list[int]]
    logprobs: HostLogprobs | None
    """A row for each token, in the order of `tokens`."""
    prompt_logprobs: Mapping[str, HostLogprobs] = attrs.Factory(dict)
    prompt_token_logprobs: Mapping[str, np.ndarray] = attrs.Factory(dict)
    """The values for `SamplingParams.prompt_logprob_token_ids`."""
    verified: Mapping[str, int] | None = None
    """How many drafts each request ran, in an engine that has them."""
    pooled: Mapping[str, np.ndarray] | None = None
    """A pooling model's results, for the requests whose prompts are complete."""

    faults: Mapping[str, Fault] = attrs.Factory(dict)


class Runner(ABC):
    """A step comes in two calls, so that vLLM can work out grammars during the forward pass."""

    @abstractmethod
    def start(self, schedule: Schedule) -> None:
        """Run the model for a `schedule` that has tokens, and that the ledger has admitted."""

    @abstractmethod
    def finish(self, grammars: Mapping[str, np.ndarray]) -> Callable[[], StepOutput]:
        """Sample. The function returned waits for the device, perhaps after the next `start`.

        For some requests, `grammars` has a row of int32 words for each token to be drawn, with a
        bit set for each token allowed.
        """

    @abstractmethod
    def warm_up(self) -> None:
        """Prepare for serving, once the caches exist."""

    @abstractmethod
    def idle(self) -> None:
        """Run a step of padding, with all the exchanges of a real one."""

    @abstractmethod
    def rehearse_largest(self) -> None:
        """Take as much memory as any step could, sampling included, and change no request."""

    def tasks(self) -> Sequence[str]:
        """vLLM's names for what requests may ask of it."""
        return ("generate",)

    def drafts(self) -> Mapping[str, list[int]]:
        """Those that the latest step's requests have now. It may wait for the device."""
        return {}

    def statistics(self) -> Mapping[str, int]:
        """Counters for the worker's `cairn_statistics` call."""
        return {}
