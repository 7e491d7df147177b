"""DeepSeek V3.2's attention, with the weights that vLLM's class has for its indexer."""

from typing import Any

import attrs
import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer

from vllm_cairn import StartupError
from vllm_cairn.attention import as_attention
from vllm_cairn.ops import rope
from vllm_cairn_mla.attention import LatentShape, SelectiveAttention
from vllm_cairn_sparse import ops
from vllm_cairn_sparse.caches import SparseCache
from vllm_cairn_sparse.entries import Entries


class Unused(SparseAttnIndexer):
    """vLLM's own would look for CUDA kernels as it is made."""

    def __init__(self, *_: object, **__: object) -> None:
        nn.Module.__init__(self)


class IndexedAttention(SelectiveAttention):
    def __init__(self, shape: LatentShape, modules: Any) -> None:
        super().__init__(shape, modules)
        if (indexer := modules.indexer) is None:
            raise StartupError(
                "Some of the model's layers reuse the tokens that an earlier one selected, which "
                "vllm-cairn-sparse does not implement.",
                "Serve a model with an indexer in every layer.",
            )
        register = get_current_vllm_config().compilation_config.static_forward_context
        del register[indexer.k_cache.prefix], indexer.k_cache, indexer.indexer_op
        self.cache_shape = SparseCache(*attrs.astuple(self.cache_shape))
        self.index_keys = Entries(indexer.head_dim, content="index keys")
        self._parts, self._scale = modules, shape.scale

    @property
    def absorbs_all(self) -> bool:
        return True  # No two tokens read the same latents, so expanding them would save nothing.

    def select(self, positions: Tensor, x: Tensor, narrow_query: Tensor) -> None:
        indexer, rotary = self._parts.indexer, self._parts.indexer_rotary_emb
        key, weights = indexer.wk_weights_proj(x)[0].tensor_split([indexer.head_dim], dim=1)
        query = indexer.wq_b(narrow_query)[0].unflatten(1, (indexer.n_head, -1))
        query, key = (
            rope(each, positions, rotary.cos_sin_cache, not rotary.is_neox_style)
            for each in (query, indexer.k_norm(key)[:, None])
        )
        self.index_keys.keep(key)
        self._chosen = x.new_empty(len(x), indexer.topk_tokens, dtype=torch.int32)
        as_attention(ops.select_entries, query, weights, self.index_keys.cache, None, self._chosen)

    def attend_absorbed(self, query: Tensor, rotary: Tensor) -> Tensor:
        sources = [ops.Source(self.cache, vars(self).pop("_chosen"))]
        latents = torch.empty_like(query)
        as_attention(ops.sparse_attention, sources, self._scale, None, query, rotary, latents)
        return self.expand_values(latents)
