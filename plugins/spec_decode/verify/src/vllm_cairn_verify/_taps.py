"""Taking hidden states out of a model, for a drafter."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from vllm.model_executor.models.utils import PPMissingLayer

from vllm_cairn import StartupError
from vllm_cairn.drafting import Taps
from vllm_cairn.loading import ModelEdit, towers


class TapModel(ModelEdit):
    """Has a model return its output and then each tap of this stage.

    As part of the output, they are put together again like it if ranks share the tokens out.
    """

    order = 10_000  # Its hook must be the last one that is put in front.

    def __init__(self, taps: Taps, depth: int) -> None:
        self._taps, self._depth = taps, depth

    def loaded(self, model: nn.Module) -> None:
        taken: dict[int, Tensor] = {}
        layers, materialized = self._taps.layers, self._taps.materialized
        tap = getattr(model, "tap", None) or partial(_tap_residual, _layers_of(model, self._depth))
        own = [n for n in layers if tap(n, materialized, partial(taken.__setitem__, n))]

        def hand_over(_: nn.Module, __: Any, output: Any) -> tuple[Any, ...]:
            return output, *(taken.pop(layer).flatten(0, -2) for layer in own)

        model.register_forward_hook(hand_over, prepend=True)
        vars(model)["num_taps"] = len(own)


def _layers_of(model: nn.Module, depth: int) -> nn.ModuleList:
    in_towers = {each for tower in towers(model) for each in tower.modules()}
    for module in model.modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth and module not in in_towers:
            return module
    raise StartupError(
        f"The draft reads hidden states between layers, but the model has no list of {depth}.",
        "Choose a speculative method without taps, such as suffix.",
    )


def _tap_residual(
    layers: nn.ModuleList, number: int, materialized: bool, keep: Callable[[Tensor], None]
) -> bool:
    """A layer takes and gives the sum, or its latest term and the rest."""

    def add_up(values: Any) -> None:
        first, *rest = (v for v in tree_leaves(values) if torch.is_tensor(v) and _is_state(v))
        keep(first + rest[0] if rest and number else first.clone())

    layer = layers[max(number - 1, 0)]
    if isinstance(layer, PPMissingLayer):
        return False
    if number:
        layer.register_forward_hook(lambda _, __, output: add_up(output))
    else:
        layer.register_forward_pre_hook(lambda _, *inputs: add_up(inputs), with_kwargs=True)
    return True


def _is_state(value: Tensor) -> bool:
    return value.is_floating_point() and value.dim() > 1
