"""The biases that ModelSlim's smoothing adds to layers that the model's class builds without.

It moves a shift of the activations into a bias of the norm, and the layers after that take it out.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from vllm_cairn.loading import Tensors, WeightTransform

_NORMS = GemmaRMSNorm, RMSNorm, nn.RMSNorm


class ReceiveBiases(WeightTransform):
    """Each such layer has an empty bias while the model's class maps the checkpoint's names."""

    order = -950  # Outside the weight formats, which may take a bias over.

    def load(
        self,
        model: nn.Module,
        read_checkpoint: Callable[[], Tensors],
        proceed: Callable[[Callable[[], Tensors]], None],
    ) -> None:
        layers: list[Any] = [layer for layer in model.modules() if _could_add_one(layer)]
        for layer in layers:
            slot: Any = nn.Parameter(layer.weight.new_empty(0, dtype=_dtype(layer)), False)
            slot.weight_loader = partial(_load, layer)
            vars(slot).update({"output_dim": 0} if isinstance(layer, LinearBase) else {})
            layer.bias = slot
        proceed(read_checkpoint)

        shifted = {layer for layer in layers if len(layer.bias)}
        norms = {layer for layer in shifted if isinstance(layer, _NORMS)}
        # A block may fuse its inner norms with its matrices, unless those have biases.
        blocks = (block for block in model.modules() if not norms.isdisjoint(block.children()))
        shifted |= {layer for block in blocks for layer in block.children() if _is_called(layer)}
        for layer in layers:
            del layer.bias.weight_loader
            if layer not in shifted:
                layer.bias = None
            elif layer in norms:
                layer.register_forward_hook(_add_bias)
            elif not len(layer.bias):
                _allocate(layer)


def _could_add_one(layer: Any) -> bool:
    is_norm = isinstance(layer, _NORMS) and isinstance(layer.weight, nn.Parameter)
    return (is_norm or _is_called(layer)) and getattr(layer, "bias", None) is None


def _is_called(layer: Any) -> bool:
    """Whether it is a linear layer that adds its bias, and whose matrix is not used otherwise."""
    return (
        isinstance(layer, LinearBase)
        and hasattr(layer, "weight")
        and not layer.skip_bias_add
        and not getattr(layer, "requires_unquantized_input", False)
    )


def _dtype(layer: Any) -> Any:
    return layer.params_dtype if isinstance(layer, LinearBase) else layer.weight.dtype


def _allocate(layer: Any) -> None:
    rows = sum(getattr(layer, "output_partition_sizes", ())) or len(layer.weight)
    layer.bias.data = layer.bias.new_zeros(rows)


def _load(layer: Any, bias: Tensor, values: Tensor, *shard: Any, **named: Any) -> None:
    if not values.isfinite().all():
        raise ValueError("it is not finite")
    if not values.any():  # Most recipes only rescale.
        return
    if not len(bias):
        _allocate(layer)
    owner = layer if isinstance(layer, LinearBase) else layer.weight
    getattr(owner, "weight_loader", default_weight_loader)(bias, values, *shard, **named)


def _add_bias(norm: Any, _: Any, output: Any) -> Any:
    """Given a residual, a norm returns the new one too."""
    normed, *rest = output if isinstance(output, tuple) else (output,)
    normed = (normed + norm.bias).to(normed.dtype)
    return (normed, *rest) if rest else normed
