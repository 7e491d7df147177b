"""The vLLM layers that core owns, sent to Cairn's operations through vLLM's registries."""

import functools
from collections.abc import Iterator
from typing import Any, cast

import torch
from vllm import ir
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_cairn import deferred, ops
from vllm_cairn.loading import plain_tables

PROVIDER = "cairn"


@functools.cache
def register_norms() -> None:
    def rms_norm(
        x: torch.Tensor,
        weight: torch.Tensor | None,
        epsilon: float,
        variance_size: int | None = None,
    ) -> torch.Tensor:
        return cast(torch.Tensor, deferred.rms_norm(x, None, weight, epsilon))

    def add_rms_norm(
        x: torch.Tensor,
        x_residual: torch.Tensor,
        weight: torch.Tensor | None,
        epsilon: float,
        variance_size: int | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        normed, total = deferred.rms_norm(x, x_residual, weight, epsilon)
        return normed, total

    ir.ops.rms_norm.register_impl(
        PROVIDER, supports_args=lambda x, weight, epsilon, variance_size=None: not variance_size
    )(rms_norm)
    ir.ops.fused_add_rms_norm.register_impl(
        PROVIDER,
        supports_args=lambda x, x_residual, weight, epsilon, variance_size=None: not variance_size,
    )(add_rms_norm)


@functools.cache
def replacements() -> dict[str, type]:
    forwards: dict[type, Any] = {SiluAndMul: _silu_gate, GeluAndMul: _gelu_gate}
    for rotary in _family(RotaryEmbedding):
        # The scaled variants differ only in their table of angles.
        if rotary.forward_native is RotaryEmbedding.forward_native:
            forwards[rotary] = _rotate
    made = {
        layer.__name__: type(layer.__name__, (layer,), {"forward_oot": forward})
        for layer, forward in forwards.items()
    }
    return {**made, "GemmaRMSNorm": _OffsetNorm, "MRotaryEmbedding": _RotaryOfAxes}


def _family(layer: Any) -> Iterator[Any]:
    yield layer
    for child in layer.__subclasses__():
        yield from _family(child)


def _silu_gate(layer: SiluAndMul, x: torch.Tensor) -> torch.Tensor:
    return deferred.silu_gate(layer, x)


def _gelu_gate(layer: GeluAndMul, x: torch.Tensor) -> torch.Tensor:
    gated: torch.Tensor
    gated = (
        ops.act_and_mul(x, "gelu_tanh") if layer.approximate == "tanh" else layer.forward_native(x)
    )
    return gated


def _rotate(
    layer: Any,
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None = None,
    axes: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    positions = positions.flatten() if axes is None else positions

    def by_head(x: torch.Tensor) -> tuple[torch.Tensor, ops.HeadNorm | None]:
        shape, norm = (positions.shape[-1], -1, layer.head_size), None
        work = deferred.pending(x)
        is_norm = work and work.residual is None and work.x.shape[-1] == layer.head_size
        if work and is_norm and work.scale is not None and work.scale.dim() == 1:
            work.take()
            x, norm = work.x, (work.scale, work.epsilon)
        return deferred.settled(x).reshape(shape), norm

    queries, query_norm = by_head(query)
    keys, key_norm = (None, None) if key is None else by_head(key)
    rotary = ops.Rotary(layer.cos_sin_cache, not layer.is_neox_style, axes)
    queries, keys = ops.rope_pair(queries, keys, positions, rotary, query_norm, key_norm)
    return queries.view(query.shape), None if key is None or keys is None else keys.view(key.shape)


class _RotaryOfAxes(MRotaryEmbedding):
    """M-RoPE: each channel takes its angle from one axis of the positions, if they have several."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        sections = self.mrope_section or [self.rotary_dim // 2]
        axes = [axis for axis, size in enumerate(sections) for _ in range(size)]
        if self.mrope_interleaved:
            turns = (divmod(channel, len(sections)) for channel in range(len(axes)))
            axes = [axis if turn < sections[axis] else 0 for turn, axis in turns]
        self._axes = torch.tensor(axes * 2)

    def forward_oot(self, positions: torch.Tensor, query: torch.Tensor, key: Any = None) -> Any:
        return _rotate(self, positions, query, key, None if positions.dim() == 1 else self._axes)


class _OffsetNorm(GemmaRMSNorm):
    """Scales by 1 + weight, which vLLM would work out anew in every call."""

    def process_weights_after_loading(self) -> None:
        self._scale = self.weight.float() + 1

    def forward_oot(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        return deferred.rms_norm(x, residual, self._scale, self.variance_epsilon)


class _FloatLinear(UnquantizedLinearMethod):
    """The weight format of a linear layer that is not quantized."""

    def __init__(self, weight: ops.Weight) -> None:
        super().__init__()
        self.weight = weight

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        # An fp32 matrix in a 16-bit model, such as a router's, is there for its precision.
        return ops.linear(x, self.weight, bias, torch.promote_types(x.dtype, self.weight.dtype))


class _FloatVocabulary(UnquantizedEmbeddingMethod):
    """The same for an embedding or an output head. Logits keep the fp32 of their sums."""

    def __init__(self, weight: ops.Weight) -> None:
        super().__init__()
        self.weight = weight

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return ops.linear(x, self.weight, bias, torch.float32)

    def embedding(self, layer: torch.nn.Module, input_: torch.Tensor) -> torch.Tensor:
        return ops.embed(input_, self.weight)


def pack_float_weights(model: torch.nn.Module, vocabulary_too: bool) -> None:
    """Hand each float matrix to the device, once even if two layers share it."""
    formats: dict[type, type] = {UnquantizedLinearMethod: _FloatLinear}
    if vocabulary_too:
        formats[UnquantizedEmbeddingMethod] = _FloatVocabulary
    packed: dict[torch.Tensor, ops.Weight] = {}
    tables = {
        getattr(layer, "weight", None)
        for layer in model.modules()
        if isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead)
    }
    plain = plain_tables(model)
    layer: Any
    for layer in model.modules():
        weight_format = formats.get(type(getattr(layer, "quant_method", None)))
        if weight_format and not layer.weight.is_meta:  # As the head of a model that pools is.
            if layer.weight not in packed:
                weight = packed[layer.weight] = ops.pack_weight(
                    layer.weight.data, layer.weight in tables
                )
                if weight.format != "plain" and layer.weight not in plain:
                    layer.weight.data = layer.weight.new_empty(0)
            layer.quant_method = weight_format(packed[layer.weight])
