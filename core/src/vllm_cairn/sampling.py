"""What a plugin supplies to change how tokens are drawn."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import attrs
import torch

from vllm_cairn.ledger import Request

if TYPE_CHECKING:
    from vllm import SamplingParams

__all__ = ["Draw", "LogitsFilter", "Logprobs", "Sampler"]


@attrs.frozen
class Draw:
    """The choice of the token at `position` of `request`, from row `index` of the logits."""

    index: int
    request: Request
    position: int

    @property
    def generated(self) -> int:
        """How many output tokens come before it."""
        return self.position - self.request.prompt_length


class Logprobs(NamedTuple):
    """For each row, a chosen token in column 0 and then its alternatives.

    `ranks` counts the tokens that score at least as high as the chosen one.
    """

    tokens: torch.Tensor
    values: torch.Tensor
    ranks: torch.Tensor


class LogitsFilter(ABC):
    """Changes logits before the temperature is applied. A lower `order` runs earlier.

    Core's filters have the orders 100 (allowed ids), 200 (bias), 300 (min tokens),
    400 (penalties), 500 (bad words) and 600 (vLLM's custom logits processors).
    """

    order: int

    @abstractmethod
    def wanted_by(self, params: SamplingParams) -> bool:
        """Whether a request needs this filter. It is asked once, and again after preemption."""

    @abstractmethod
    def apply(self, logits: torch.Tensor, draws: Sequence[Draw], tokens: torch.Tensor) -> None:
        """Change, in place, the rows of the fp32 `logits` that `draws` name.

        `tokens[draw.request.row, :draw.position]` is the text so far, on the device.

        After an exception its changes are undone, and it is called for each request by itself. A
        request for which it raises then ends with an error.
        """


class Sampler(ABC):
    """Turns logits into tokens."""

    @abstractmethod
    def sample(
        self, logits: torch.Tensor, draws: Sequence[Draw], tokens: torch.Tensor
    ) -> tuple[torch.Tensor, Logprobs | None]:
        """An int64 token for each row, and log-probabilities if any request asks for them.

        The arguments are those of `LogitsFilter.apply`, with a draw for every row.
        """
