"""The entries that stand for runs of tokens, and the indexer that selects among them."""

from __future__ import annotations

from typing import Any

import attrs
import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm

from vllm_cairn.attention import as_attention
from vllm_cairn.caches import PagedCache
from vllm_cairn.parts import Linears, vector
from vllm_cairn_deepseek_v4._config import DeepseekConfig, LayerPlan
from vllm_cairn_deepseek_v4.ops import (
    Finish,
    Norm,
    compress_entries,
    keep_entries,
    pool_states,
    turn_ends,
)
from vllm_cairn_sparse.entries import Entries
from vllm_cairn_sparse.ops import Shortlist
from vllm_cairn_sparse.runs import select


@attrs.define
class Findings:
    """What the latest layers of a forward pass have left for the later ones."""

    entries: PagedCache = attrs.field(init=False)
    index_keys: PagedCache = attrs.field(init=False)
    chosen: Tensor | None = None
    shortlist: Shortlist | None = None


class Compressor(nn.Module):
    """Its state has an entry for each recent token, so a rejected draft needs no undoing."""

    def __init__(
        self, config: DeepseekConfig, plan: LayerPlan, engine: VllmConfig, prefix: str, width: int
    ) -> None:
        super().__init__()
        make, hidden = Linears(engine, prefix), config.hidden_size
        self._width, self._overlaps = width, plan.selects and not config.is_v41
        self.norm = RMSNorm(width, config.rms_norm_eps)
        self.states = None
        if plan.compress_ratio == 1:
            self.wkv = make.replicated("wkv", hidden, width)
            return
        span, wide = plan.compress_ratio * (1 + self._overlaps), width * (1 + self._overlaps)
        self.wkv_wgate = make.merged("wkv_wgate", hidden, [wide, wide], replicated=True)
        self.states = Entries(2 * wide, window=span)
        if config.is_v41:
            self.register_buffer(
                "ape", vector(plan.compress_ratio, wide).data.zero_(), persistent=False
            )
        else:
            self.ape = vector(plan.compress_ratio, wide)

    def forward(self, x: Tensor, positions: Tensor, angles: Tensor, cache: PagedCache) -> None:
        """Put the entries that these tokens complete into `cache`."""
        finish = Finish(Norm.of(self.norm), positions, angles)
        if self.states is None:
            keep_entries(self.pooled(x), finish, cache)
            return
        self.states.keep(self.wkv_wgate(x)[0][:, None])
        compress_entries(self.states.cache, self.ape.data, self._overlaps, finish, cache)

    def pooled(self, x: Tensor) -> Any:
        """[tokens, 1, width]: the entry that each token completes, if it does, before its norm."""
        if self.states is None:
            return self.wkv(x)[0][:, None]
        self.states.keep(self.wkv_wgate(x)[0][:, None])
        pooled = x.new_empty(len(x), 1, self._width)
        as_attention(pool_states, self.states.cache, self.ape.data, self._overlaps, pooled)
        return pooled


class Indexer(nn.Module):
    """Every rank has all of it. In V4 its keys are compressed by themselves."""

    def __init__(
        self, config: DeepseekConfig, plan: LayerPlan, engine: VllmConfig, prefix: str
    ) -> None:
        super().__init__()
        make, heads, width = Linears(engine, prefix), config.index_n_heads, config.index_head_dim
        self._config, self._plan = config, plan
        self.wq_b = make.replicated("wq_b", config.q_lora_rank, heads * width)
        self.weights_proj = make.replicated("weights_proj", config.hidden_size, heads)
        if not plan.compresses:
            return
        self.keys = Entries(width, compress_ratio=plan.compress_ratio, content="index keys")
        if config.is_v41:
            self.wk = make.replicated("wk", config.head_dim, width)
            self.k_norm = RMSNorm(width, config.rms_norm_eps)
        else:
            self.compressor = Compressor(config, plan, engine, f"{prefix}.compressor", width)

    def keep_keys_of(self, entries: Tensor, positions: Tensor, angles: Tensor) -> None:
        """For V4.1. The attention's `entries` are normed, but not yet rotated."""
        finish = Finish(Norm.of(self.k_norm), positions, angles)
        keep_entries(self.wk(entries[:, 0])[0][:, None], finish, self.keys.cache)

    def forward(
        self, x: Tensor, narrow_query: Tensor, positions: Tensor, angles: Tensor, found: Findings
    ) -> None:
        config, shortlist = self._config, found.shortlist
        query = self.wq_b(narrow_query)[0].unflatten(1, (config.index_n_heads, -1))
        turn_ends(query, positions, angles, 0, False)
        found.chosen = x.new_empty(len(x), config.index_topk, dtype=torch.int32)
        if self._plan.nominates:
            runs = found.chosen.new_empty(len(x), config.candidate_topk_blocks)
            shortlist = Shortlist(runs, config.candidate_block_size, made_here=True)
            found.shortlist = attrs.evolve(shortlist, made_here=False)
        weights = self.weights_proj(x)[0]
        as_attention(select, query, weights, found.index_keys, shortlist, found.chosen)
