"""A layer, and the hyper-connections by which its halves read and write the residual streams."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm

from vllm_cairn.ops import pack_weight
from vllm_cairn.parts import vector
from vllm_cairn_deepseek_v4 import ops
from vllm_cairn_deepseek_v4._attention import Attention
from vllm_cairn_deepseek_v4._compression import Findings
from vllm_cairn_deepseek_v4._config import DeepseekConfig, LayerPlan
from vllm_cairn_deepseek_v4._experts import Mixture


@attrs.define
class Flow:
    """One forward pass, on its way through the layers."""

    tokens: Tensor
    positions: Tensor
    streams: Tensor
    weights: Tensor | None = None
    """The latest sublayer's. In V4.1, the next one reads by them."""
    found: Findings = attrs.Factory(Findings)


def streams_of(config: DeepseekConfig, embedded: Tensor) -> Tensor:
    return embedded[:, None].expand(-1, config.hc_mult, -1).contiguous()


class Connection(nn.Module):
    """Weighs the streams. Unless it `writes`, as before the head, it does so only for reading."""

    def __init__(self, config: DeepseekConfig, writes: bool = True) -> None:
        super().__init__()
        self._config, count = config, config.hc_mult
        self._sizes = [count, count, count * count] if writes else [count]
        self.fn = vector(sum(self._sizes), count * config.hidden_size)
        self.base, self.scale = vector(sum(self._sizes)), vector(len(self._sizes))

    def process_weights_after_loading(self) -> None:
        config = self._config
        scales = torch.cat([x.expand(n) for x, n in zip(self.scale, self._sizes, strict=True)])
        self._mixing = ops.Mixing(
            scales, self.base.data, config.hc_sinkhorn_iters, config.rms_norm_eps, config.hc_eps
        )
        self._projection, self.fn = pack_weight(self.fn.data, False), None

    def forward(self, streams: Tensor) -> Tensor:
        return ops.weigh_streams(streams, self._projection, self._mixing)


class Exit(nn.Module):
    """Makes one vector of the streams. V4.1 has no weights of its own for that."""

    def __init__(self, config: DeepseekConfig) -> None:
        super().__init__()
        self.hc_head = None if config.is_v41 else Connection(config, writes=False)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def joined(self, streams: Tensor, weights: Tensor | None = None) -> Tensor:
        return ops.read_streams(streams, self._weights(streams, weights))

    def forward(self, streams: Tensor, weights: Tensor | None = None) -> Tensor:
        return ops.enter_streams(streams, self._weights(streams, weights), ops.Norm.of(self.norm))

    def _weights(self, streams: Tensor, latest: Tensor | None) -> Any:
        return self.hc_head(streams) if self.hc_head else latest


class Layer(nn.Module):
    def __init__(
        self, config: DeepseekConfig, plan: LayerPlan, engine: VllmConfig, prefix: str
    ) -> None:
        super().__init__()
        self._reads_late = config.is_v41
        self.attn = Attention(config, plan, engine, f"{prefix}.attn")
        self.ffn = Mixture(config, plan, engine, f"{prefix}.ffn")
        self.hc_attn, self.hc_ffn = Connection(config), Connection(config)
        self.attn_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.ffn_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, flow: Flow) -> None:
        positions, found = flow.positions, flow.found
        self._pass(flow, self.hc_attn, self.attn_norm, lambda x: self.attn(x, positions, found))
        self._pass(flow, self.hc_ffn, self.ffn_norm, lambda x: self.ffn(x, flow.tokens))

    def _pass(
        self, flow: Flow, connection: Connection, norm: RMSNorm, run: Callable[[Tensor], Tensor]
    ) -> None:
        weights = connection(flow.streams)
        if (reading := flow.weights if self._reads_late else weights) is None:
            x = norm(flow.streams[:, 0])  # All the streams are still the embedding.
        else:
            x = ops.enter_streams(flow.streams, reading, ops.Norm.of(norm))
        flow.streams, flow.weights = ops.write_streams(flow.streams, run(x), weights), weights
