"""Sparse latent attention, with the weights that vLLM's DeepSeek class has for its indexer."""

from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer

from vllm_cairn.attention import as_attention
from vllm_cairn.ops import rope
from vllm_cairn_mla.attention import LatentShape, SelectiveAttention
from vllm_cairn_sparse import ops, runs
from vllm_cairn_sparse.caches import SparseCache
from vllm_cairn_sparse.entries import Entries, LayerNorm, index_of, keep_index_keys


class Unused(SparseAttnIndexer):
    """vLLM's own would look for CUDA kernels as it is made."""

    def __init__(self, *_: object, **__: object) -> None:
        nn.Module.__init__(self)


class IndexedAttention(SelectiveAttention):
    """Where ranks share the latents out, each keeps all index keys, and so chooses alike."""

    def __init__(self, shape: LatentShape, modules: Any) -> None:
        super().__init__(shape, modules)
        self.cache_shape = SparseCache(**attrs.asdict(self.cache_shape), may_be_sharded=True)
        self._parts, self._scale = modules, shape.scale
        # All layers have the same one, so a layer without an indexer finds the latest selection.
        self.chosen: Tensor = modules.topk_indices_buffer
        self.has_indexer = modules.indexer is not None
        if indexer := modules.indexer:
            register = get_current_vllm_config().compilation_config.static_forward_context
            del register[indexer.k_cache.prefix], indexer.k_cache, indexer.indexer_op
            self.index_keys = Entries(indexer.head_dim, content="index keys")

    @property
    def absorbs_all(self) -> bool:
        return True  # No two tokens read the same latents, so expanding them would save nothing.

    def select(self, positions: Tensor, x: Tensor, narrow_query: Tensor) -> None:
        if not self.has_indexer:
            return
        indexer, rotary = self._parts.indexer, self._parts.indexer_rotary_emb
        key, weights = indexer.wk_weights_proj(x)[0].tensor_split([indexer.head_dim], dim=1)
        query = indexer.wq_b(narrow_query)[0].unflatten(1, (indexer.n_head, -1))
        turn, norm = (positions, rotary.cos_sin_cache, not rotary.is_neox_style), indexer.k_norm
        norm = LayerNorm(norm.weight, norm.bias, norm.eps)
        keep_index_keys(key[:, None], norm, *turn, self.index_keys.cache)
        query = rope(query, *turn)
        chosen = self.chosen[: len(x)]
        as_attention(runs.select, query, weights, self.index_keys.cache, None, chosen)

    def attend_absorbed(self, query: Tensor, rotary: Tensor) -> Tensor:
        index, latents = index_of(self.cache), torch.empty_like(query)
        sources = [ops.Source(self.cache, index.entries_held(self.chosen[: len(query)]))]
        attend = partial(runs.attend, sources, self._scale, None)
        as_attention(index.attend_held, attend, latents, query, rotary)
        return self.expand_values(latents)
