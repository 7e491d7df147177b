"""DeepSeek V4.1's attention, over one whole sequence."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

linear = functools.partial(nn.Linear, bias=False)


@dataclass
class Shared:
    """What the latest source layers have left for the layers after them."""

    entries: Tensor = field(init=False)  # [entry, head_dim]
    index_keys: Tensor = field(init=False)  # [entry, index_head_dim]
    chosen: Tensor = field(init=False)  # [token, entry], a mask
    candidates: Tensor | None = None  # [token, entry], a mask
    context: Tensor | None = None  # For a draft's block: the inputs of the tokens before it


class Attention(nn.Module):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self._config, self._ratio = config, config.compress_ratios[layer]
        self._speeds = _speeds(config, compressed=self._ratio > 0)
        hidden, heads, width = config.hidden_size, config.num_attention_heads, config.head_dim
        self.wq_a = linear(hidden, config.q_lora_rank)
        self.q_norm = nn.RMSNorm(config.q_lora_rank, config.rms_norm_eps)
        self.wq_b = linear(config.q_lora_rank, heads * width)
        self.wkv = linear(hidden, width)
        self.kv_norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.attn_sink = nn.Parameter(torch.zeros(heads))
        self.wo_a = linear(heads * width // config.o_groups, config.o_groups * config.o_lora_rank)
        self.wo_b = linear(config.o_groups * config.o_lora_rank, hidden)
        compresses = layer in config.kv_source_layer_ids
        self.compressor = _Compressor(config, self._ratio) if compresses else None
        self.indexer = _Indexer(config, layer) if layer in config.index_source_layer_ids else None

    def forward(self, x: Tensor, shared: Shared) -> Any:
        first = 0 if shared.context is None else len(shared.context)
        x = x if shared.context is None else torch.cat([shared.context, x])
        config, positions = self._config, torch.arange(len(x))
        angles = positions[:, None] * self._speeds
        low_rank = self.q_norm(self.wq_a(x))
        queries = _rotated(self.wq_b(low_rank).unflatten(1, (-1, config.head_dim)), angles)
        keys = _rotated(self.kv_norm(self.wkv(x)), angles)
        age = positions[:, None] - positions
        seen = (age >= 0) & (age < config.sliding_window)
        if first:
            seen[first:] = positions >= first - config.sliding_window

        if self.compressor is not None:
            assert self.indexer is not None
            latents = self.compressor(x)
            of_first_tokens = angles[:: self._ratio][: len(latents)]
            shared.entries = _rotated(latents, of_first_tokens)
            shared.index_keys = _rotated(self.indexer.keys(latents), of_first_tokens)
        if self.indexer is not None:
            shared.chosen = self.indexer(x, low_rank, angles, shared)
        if self._ratio:
            keys, seen = torch.cat([keys, shared.entries]), torch.cat([seen, shared.chosen], 1)

        scores = torch.einsum("thd,kd->thk", queries, keys) / config.head_dim**0.5
        scores = scores.masked_fill(~seen[:, None], -math.inf)
        sinks = self.attn_sink[:, None].expand(len(x), -1, 1)
        shares = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
        # The keys are the values too, so the result has a rotation to be undone.
        groups = _rotated(shares @ keys, -angles).reshape(len(x), config.o_groups, -1)
        wo_a = self.wo_a.weight.unflatten(0, (config.o_groups, -1))
        return self.wo_b(torch.einsum("tgi,goi->tgo", groups, wo_a).flatten(1))[first:]


class _Compressor(nn.Module):
    def __init__(self, config: Any, ratio: int) -> None:
        super().__init__()
        self._ratio = ratio
        self.wkv = linear(config.hidden_size, config.head_dim)
        self.wgate = linear(config.hidden_size, config.head_dim) if ratio > 1 else None
        self.norm = nn.RMSNorm(config.head_dim, config.rms_norm_eps)

    def forward(self, x: Tensor) -> Any:
        count = len(x) // self._ratio
        runs = x[: count * self._ratio].unflatten(0, (count, self._ratio))
        shares = 1 if self.wgate is None else self.wgate(runs).softmax(1)
        return self.norm((shares * self.wkv(runs)).sum(1))


class _Indexer(nn.Module):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self._config, self._layer = config, layer
        self.wq_b = linear(config.q_lora_rank, config.index_n_heads * config.index_head_dim)
        self.weights_proj = linear(config.hidden_size, config.index_n_heads)
        if layer in config.kv_source_layer_ids:
            self.wk = linear(config.head_dim, config.index_head_dim)
            self.k_norm = nn.RMSNorm(config.index_head_dim, config.rms_norm_eps)

    def keys(self, latents: Tensor) -> Any:
        return self.k_norm(self.wk(latents))

    def forward(self, x: Tensor, low_rank: Tensor, angles: Tensor, shared: Shared) -> Tensor:
        config = self._config
        queries = _rotated(self.wq_b(low_rank).unflatten(1, (config.index_n_heads, -1)), angles)
        matches = (queries @ shared.index_keys.T).relu()
        # Only the order of the scores is used, so their constant factor is left out.
        scores = torch.einsum("th,the->te", self.weights_proj(x), matches)
        complete = torch.arange(1, len(x) + 1)[:, None] // config.compress_ratios[self._layer]
        scores = scores.masked_fill(torch.arange(scores.shape[1]) >= complete, -math.inf)
        if shared.candidates is not None:
            scores = scores.masked_fill(~shared.candidates, -math.inf)
        if self._layer == config.candidate_source_layer_id:
            shared.candidates = self._candidates(scores, complete)
        return _best(scores, config.index_topk)

    def _candidates(self, scores: Tensor, complete: Tensor) -> Tensor:
        """The entries of the newest block, and of the blocks that hold the best scores."""
        size = self._config.candidate_block_size
        block = (torch.arange(scores.shape[1]) // size).expand_as(scores)
        scores = scores.masked_fill(block == (complete - 1) // size, math.inf)
        peaks = torch.full_like(scores, -math.inf).scatter_reduce(1, block, scores, "amax")
        return _best(peaks, self._config.candidate_topk_blocks).gather(1, block)


def _best(scores: Tensor, count: int) -> Tensor:
    """A mask of each row's `count` highest scores, without those that are ruled out."""
    places = scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    return (places < count) & (scores > -math.inf)


def _speeds(config: Any, compressed: bool) -> Tensor:
    """Radians per token of each rotary pair. Only layers with entries use YaRN."""
    width, yarn = config.qk_rope_head_dim, config.rope_scaling
    theta = config.compress_rope_theta if compressed else config.rope_theta
    pairs = torch.arange(width // 2)
    speeds: Tensor = theta ** (-2 * pairs / width)
    if not compressed or yarn["rope_type"] == "default":
        return speeds
    turns = yarn["original_max_position_embeddings"] / math.tau
    fast, slow = (width / 2 * math.log(turns / yarn[b], theta) for b in ("beta_fast", "beta_slow"))
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), width - 1)
    slowed = ((pairs - first) / max(last - first, 1e-3)).clamp(0, 1)
    return speeds.lerp(speeds / yarn["factor"], slowed)


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    """Turn neighbouring pairs at the end of each vector. `x` is [row, width] or has heads too."""
    angles, start = angles[:, None] if x.dim() == 3 else angles, x.shape[-1] - 2 * angles.shape[-1]
    a, b, turned = x[..., start::2], x[..., start + 1 :: 2], x.clone()
    turned[..., start::2] = a * angles.cos() - b * angles.sin()
    turned[..., start + 1 :: 2] = a * angles.sin() + b * angles.cos()
    return turned
