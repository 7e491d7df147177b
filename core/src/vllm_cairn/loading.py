"""What a plugin supplies to load weights in its own way, or to change the model around them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import torch

from vllm_cairn.ops import Weight

Tensors = Iterable[tuple[str, torch.Tensor]]


class WeightLoader(ABC):
    """Fills a model that was built, but is still empty."""

    @abstractmethod
    def load(self, model: torch.nn.Module, read_checkpoint: Callable[[], Tensors]) -> None:
        """Give `model` its weights.

        `read_checkpoint` yields the checkpoint's tensors under their own names, one at a time.
        Afterwards core lets each layer's weight format finish, and packs the float matrices.
        A `ValueError` while a tensor is being taken becomes a refusal that names it and its file.
        """


class ModelEdit:
    """Changes the model's modules, by hooks or by swapping them. A lower `order` goes first."""

    order: int = 0

    def built(self, model: torch.nn.Module) -> None:
        """The model has no weights yet, so this is the time to refuse it or to resize them."""

    def loaded(self, model: torch.nn.Module) -> None:
        """Its weights are in their final formats."""


def float_weight(layer: torch.nn.Module) -> Weight | None:
    """The matrix of a loaded linear layer, if all that the layer does is multiply by it."""
    weight = getattr(getattr(layer, "quant_method", None), "weight", None)
    return weight if isinstance(weight, Weight) else None


def towers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The parts of a multimodal model that encode media, and so never see a step's tokens."""
    return [model.get_submodule(name) for name in getattr(model, "_tower_model_names", ())]
