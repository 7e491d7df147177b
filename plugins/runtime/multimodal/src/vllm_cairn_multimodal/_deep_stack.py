"""DeepStack: features that several layers add to an image's tokens.

A model's `embed_input_ids` leaves them in buffers with a row for each token. Its `forward` reads
the first rows, even if its rank has other tokens, and empties them in Python, which a graph skips.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from vllm.distributed.utils import get_pp_indices

from vllm_cairn import StartupError

# By their attributes. Beside those, a tower may give features that take the embedding's place.
_LEVELS = {"deepstack_input_embeds": True, "_ds_buffers": False}


def features_per_token(module: nn.Module, modality: str) -> int:
    """How many vectors of the model's width a tower gives for each of an item's tokens."""
    for name, embeds in _LEVELS.items():
        if modality in ("image", "video") and (levels := _levels(module, name)):
            return len(levels) + embeds
    return 1


def short_first_stage(config: Any) -> Iterator[StartupError]:
    """The buffers do not follow the tokens down a pipeline."""
    tower = getattr(config.model_config.hf_config, "vision_config", None)
    levels = len(getattr(tower, "deepstack_visual_indexes", None) or ())
    layers = config.model_config.get_total_num_hidden_layers()
    stages = config.parallel_config.pipeline_parallel_size
    if levels and stages > 1 and (own := get_pp_indices(layers, 0, stages)[1]) < levels:
        yield StartupError(
            f"The model adds an image's features to its first {levels} layers (DeepStack), and "
            f"the first pipeline stage has {own}.",
            f"Use fewer stages, or begin VLLM_PP_LAYER_PARTITION with at least {levels}.",
        )


def _levels(module: nn.Module, name: str) -> list[Tensor]:
    levels = getattr(module, name, None)
    return [] if levels is None else [level.flatten(0, -2) for level in levels]


class DeepStack:
    """Makes them arguments of the model, so that ranks share them out like its other ones."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._tokens = 0
        if self._buffers():
            module.register_forward_pre_hook(self._take, with_kwargs=True)

    def emptied(self, tokens: int) -> dict[str, Tensor]:
        """The arguments for a step, which `embed_input_ids` is yet to fill."""
        self._tokens = tokens
        return {name: buffer[:tokens].zero_() for name, buffer in self._buffers().items()}

    def _take(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        for name, buffer in self._buffers().items():
            if (own := kwargs.pop(name, None)) is not None and len(own) < self._tokens:
                buffer[: len(own)] = own
        return args, kwargs

    def _buffers(self) -> dict[str, Tensor]:
        buffers = [level for name in _LEVELS for level in _levels(self._module, name)]
        return {f"deepstack_level_{number}": buffer for number, buffer in enumerate(buffers)}
