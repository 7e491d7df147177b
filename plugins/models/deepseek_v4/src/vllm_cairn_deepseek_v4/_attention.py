"""Attention over a window of tokens and over compressed entries. A key is also its value."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm

from vllm_cairn.attention import as_attention
from vllm_cairn.collectives import tensor_group
from vllm_cairn.parts import Linears, split_vector
from vllm_cairn_deepseek_v4._compression import Compressor, Findings, Indexer
from vllm_cairn_deepseek_v4._config import DeepseekConfig, LayerPlan
from vllm_cairn_deepseek_v4.ops import (
    Finish,
    Norm,
    attend_entries,
    finish_heads,
    keep_entries,
    turn_ends,
)
from vllm_cairn_mla.ops import pack_heads, per_head
from vllm_cairn_sparse.entries import Entries
from vllm_cairn_sparse.ops import Source


class Attention(nn.Module):
    def __init__(
        self, config: DeepseekConfig, plan: LayerPlan, engine: VllmConfig, prefix: str
    ) -> None:
        super().__init__()
        self._config, self._plan, make = config, plan, Linears(engine, prefix)
        hidden, heads, width = config.hidden_size, config.num_attention_heads, config.head_dim
        groups, rank = config.o_groups, config.o_lora_rank
        self.wq_a = make.replicated("wq_a", hidden, config.q_lora_rank)
        self.q_norm = RMSNorm(config.q_lora_rank, config.rms_norm_eps)
        self.wq_b = make.column_parallel("wq_b", config.q_lora_rank, heads * width)
        self.wkv = make.replicated("wkv", hidden, width)
        self.kv_norm = RMSNorm(width, config.rms_norm_eps)
        self.attn_sink = split_vector(heads)
        self.wo_a = make.column_parallel("wo_a", heads * width // groups, groups * rank)
        # Each group of heads has its own rows of it, so a quantizer leaves it in floats.
        self.wo_a.requires_unquantized_input = True
        self.wo_b = make.row_parallel("wo_b", groups * rank, hidden)
        self._groups = groups // tensor_group().size
        self.register_buffer("ones", torch.ones(width), persistent=False)
        self.rotary_emb = config.rotary(plan)
        self.recent = Entries(width, config.sliding_window + plan.block, causal=not plan.block)
        if plan.compresses:
            self.compressor = Compressor(config, plan, engine, f"{prefix}.compressor", width)
            self.entries = Entries(width, compress_ratio=plan.compress_ratio)
        if plan.selects:
            self.indexer = Indexer(config, plan, engine, f"{prefix}.indexer")

    def process_weights_after_loading(self) -> None:
        # By applying the layer, which works in any weight format.
        identity = torch.diag(self.get_buffer("ones").new_ones(self.wo_a.input_size))
        matrix = self.wo_a(identity)[0].T
        self._by_group = pack_heads(matrix.unflatten(0, (self._groups, -1)))
        self.wo_a = None

    def remember(self, x: Tensor, positions: Tensor) -> None:
        """Put these tokens into the window."""
        finish = Finish(Norm.of(self.kv_norm), positions, self.rotary_emb.cos_sin_cache)
        keep_entries(self.wkv(x)[0][:, None], finish, self.recent.cache)

    def forward(self, x: Tensor, positions: Tensor, found: Findings) -> Any:
        config, angles = self._config, self.rotary_emb.cos_sin_cache
        narrow = self.q_norm(self.wq_a(x)[0])
        query = self.wq_b(narrow)[0].unflatten(1, (-1, config.head_dim))
        if config.is_v41:
            turn_ends(query, positions, angles, 0, False)
        else:
            unscaled = Norm(self.get_buffer("ones"), config.rms_norm_eps)
            query = finish_heads(query, Finish(unscaled, positions, angles))
        self.remember(x, positions)
        if self._plan.compresses:
            self._compress(x, positions, found)
        if self._plan.selects:
            self.indexer(x, narrow, positions, angles, found)
        sources = [Source(self.recent.cache, window=self.recent.cache_shape.window)]
        if self._plan.compress_ratio:
            sources.append(Source(found.entries, found.chosen))
        out, scale, sinks = torch.empty_like(query), config.head_dim**-0.5, self.attn_sink.data
        as_attention(attend_entries, sources, scale, sinks, query, positions, angles, out)
        narrowed = x.new_empty(len(x), self._groups, config.o_lora_rank)
        per_head(out.view(len(x), self._groups, -1), self._by_group, narrowed)
        return self.wo_b(narrowed.flatten(1))[0]

    def _compress(self, x: Tensor, positions: Tensor, found: Findings) -> None:
        angles = self.rotary_emb.cos_sin_cache
        if self._config.is_v41:  # Its indexer's keys are made of the entries.
            entries, norm = self.compressor.pooled(x), Norm.of(self.compressor.norm)
            self.indexer.keep_keys_of(norm(entries), positions, angles)
            keep_entries(entries, Finish(norm, positions, angles), self.entries.cache)
        else:
            self.compressor(x, positions, angles, self.entries.cache)
            if self._plan.selects:
                self.indexer.compressor(x, positions, angles, self.indexer.keys.cache)
        if self._plan.selects:
            found.index_keys = self.indexer.keys.cache
        found.entries, found.chosen = self.entries.cache, None
