"""What a plugin supplies to load weights in its own way, or to change the model around them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import torch

from vllm_cairn import ops
from vllm_cairn.ops import Weight

__all__ = [
    "ModelEdit",
    "Rotation",
    "Tensors",
    "WeightLoader",
    "WeightTransform",
    "float_weight",
    "multiplier",
    "plain_tables",
    "towers",
]

Tensors = Iterable[tuple[str, torch.Tensor]]
"""Tensors with the names that they have in the checkpoint."""


class WeightLoader(ABC):
    """Fills a model that was built, but is still empty."""

    @abstractmethod
    def load(self, model: torch.nn.Module, read_checkpoint: Callable[[], Tensors]) -> None:
        """Give `model` its weights.

        `read_checkpoint` yields the checkpoint's tensors under their own names, one at a time.
        Afterwards core lets each layer's weight format finish, and packs the float matrices.
        A `ValueError` while a tensor is being taken becomes a refusal that names it and its file.
        """


class WeightTransform(ABC):
    """Wraps the weight loader. One with a lower `order` is further out, and nearer to the files."""

    order: int = 0

    @abstractmethod
    def load(
        self,
        model: torch.nn.Module,
        read_checkpoint: Callable[[], Tensors],
        proceed: Callable[[Callable[[], Tensors]], None],
    ) -> None:
        """Call `proceed` once, with `read_checkpoint` or a function that yields other tensors.

        It may prepare `model` before that, and finish it afterwards. Dummy weights are not read.
        """


class ModelEdit:
    """Changes the model's modules, by hooks or by swapping them. A lower `order` goes first."""

    order: int = 0

    def built(self, model: torch.nn.Module) -> None:
        """Called before the weights load: the time to refuse the model, or to resize parameters."""

    def loaded(self, model: torch.nn.Module) -> None:
        """Called once the weights are loaded and packed into their final formats."""


class Rotation(ABC):
    """A quantizer's change of the basis of the hidden states, which whatever reads them must undo.

    The plugin that reads the checkpoint sets it as the model's `rotation` before the weights load,
    and passes it to each module that has a method `follow_rotation`.
    """

    @abstractmethod
    def matrix(self) -> torch.Tensor | None:
        """Q in fp32, on the host: an original state `h` is `h @ Q` here. None if it is unknown."""

    @abstractmethod
    def final_norm(self) -> torch.Tensor | None:
        """The weights of the final norm went into the head. This matrix gives them back to the
        model's output, as a linear layer in the new basis. None if they are unknown.
        """


def multiplier(
    matrix: torch.Tensor, dtype: torch.dtype, device: torch.device
) -> Callable[[torch.Tensor], torch.Tensor]:
    """What applies a square `matrix`, as a linear layer's, to each run of so many channels."""
    weight = ops.pack_weight(matrix.to(dtype).contiguous().to(device), False)
    return lambda x: ops.linear(x.reshape(-1, weight.columns), weight, None, x.dtype).view(x.shape)


def float_weight(layer: torch.nn.Module) -> Weight | None:
    """The packed matrix of a loaded linear layer, or None if it is quantized or has an adapter."""
    weight = getattr(getattr(layer, "quant_method", None), "weight", None)
    return weight if isinstance(weight, Weight) else None


def plain_tables(model: torch.nn.Module) -> set[torch.Tensor]:
    """The matrices that torch's own modules read. They must stay, even if they are packed too."""
    tables = (each for each in model.modules() if isinstance(each, torch.nn.Embedding))
    outputs = (x.out_proj for x in model.modules() if isinstance(x, torch.nn.MultiheadAttention))
    plain = (each for each in tables if not hasattr(each, "quant_method"))
    return {each.weight for each in plain} | {each.weight for each in outputs}


def towers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The parts of a multimodal model that encode media, and so never see a step's tokens."""
    return [model.get_submodule(name) for name in getattr(model, "_tower_model_names", ())]
