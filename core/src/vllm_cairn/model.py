"""A model, as the step sees it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from vllm_cairn.indexes import RowIndex

__all__ = ["Model"]


class Model(ABC):
    """A loaded model, or one pipeline stage of it. `module` is vLLM's."""

    module: torch.nn.Module

    indexes: Sequence[RowIndex]
    """The indexes of its caches, to be updated before each `forward`."""

    input_buffer: torch.Tensor | None = None
    """[max tokens, width], where `forward` reads what an earlier stage or a drafter gives it."""

    has_head: bool = True
    """False in a pipeline's earlier stages, which have no `logits`."""

    token_shift: int = 0
    """At position p it is given the token of position p + `token_shift`."""

    row_length: int | None = None
    """Set if every row that it runs has this many tokens."""

    @abstractmethod
    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, **others: torch.Tensor
    ) -> torch.Tensor:
        """Return [tokens, width]: final hidden states and then taps, or the next stage's inputs.

        The `others` are arguments for the module, from services. A module that has `num_taps`
        returns its output, and then that many tensors of hidden states.
        """

    @abstractmethod
    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return fp32 [rows, vocabulary] for rows of `forward`'s result. It may be overwritten."""

    def features(self, hidden: torch.Tensor) -> torch.Tensor:
        """The columns of `forward`'s result that a drafter gets: the taps, or else all."""
        return hidden

    def hide_reserved(self, logits: torch.Tensor) -> None:  # noqa: B027
        """Mask, in place, the tokens that this engine may never generate."""
