"""A model, as the step sees it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from vllm_cairn.indexes import RowIndex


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
