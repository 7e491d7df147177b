"""What a plugin supplies to load weights in its own way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import torch

Tensors = Iterable[tuple[str, torch.Tensor]]


class WeightLoader(ABC):
    """Fills a model that was built, but is still empty."""

    @abstractmethod
    def load(self, model: torch.nn.Module, read_checkpoint: Callable[[], Tensors]) -> None:
        """Give `model` its weights.

        `read_checkpoint` yields the checkpoint's tensors under their own names, one at a time.
        Afterwards core lets each layer's weight format finish, and packs the float matrices.
        """
