"""The attention between a latent layer's projections."""

from __future__ import annotations

from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from vllm_cairn import StartupError
from vllm_cairn.attention import as_attention
from vllm_cairn.caches import CacheShape, PagedLayer
from vllm_cairn.capture import outside_graph
from vllm_cairn_mla import ops
from vllm_cairn_paged.coding import CodableLayer
from vllm_cairn_paged.long_rows import attend_long_rows, short_tokens
from vllm_cairn_paged.ops import cache_write

__all__ = ["LatentAttention", "LatentShape", "SelectiveAttention"]


@attrs.frozen
class LatentShape:
    """A head's key has `plain_width` channels of its own, and `rotary_width` that all share."""

    heads: int
    latent_width: int
    plain_width: int
    rotary_width: int
    value_width: int
    scale: float


class LatentAttention(nn.Module, CodableLayer, PagedLayer):
    """`expand` is the vLLM linear layer that makes each head's key and value of a latent."""

    content = "latents"

    def __init__(self, shape: LatentShape, expand: nn.Module) -> None:
        super().__init__()
        self._shape = shape
        self._expand = expand
        # Its matrix is also applied to queries and outputs, so a quantizer leaves it in floats.
        vars(expand)["requires_unquantized_input"] = True
        dtype = torch.get_default_dtype()
        self.cache_shape = CacheShape(1, shape.latent_width, shape.rotary_width, dtype)

    def process_weights_after_loading(self) -> None:
        key_up, value_up = self.expansions()
        self._into_latent = ops.pack_heads(key_up.mT)
        self._out_of_latent = ops.pack_heads(value_up)

    def expansions(self) -> tuple[Tensor, Tensor]:
        """The matrices for keys and for values, as [heads, width, latent width]."""
        # By applying the layer, which works in any weight format.
        device = next(self._expand.parameters()).device
        identity = torch.eye(self._shape.latent_width, dtype=self.cache_shape.dtype, device=device)
        key_up, value_up = self._keys_and_values(identity)
        return key_up.permute(1, 2, 0), value_up.permute(1, 2, 0)

    @property
    def absorbs_all(self) -> bool:
        """Whether every row of the current step is short enough for `attend_absorbed`.

        A longer one expands its latents into keys and values. Ascend absorbs no more at once.
        """
        return self.cache.index.all_short

    def forward(self, query: Tensor, rotary: Tensor, latent: Tensor, key: Tensor) -> Tensor:
        """Takes both parts of each query, and one head of normed latents and rotary keys.

        All are [tokens, heads, width], and so is the result.
        """
        latent, key = self.cache.index.joined(latent, key)
        cache_write(latent, key, self.cache)
        if self.absorbs_all:
            return self.attend_absorbed(self._absorb(query), rotary)
        out = query.new_empty(*query.shape[:2], self._shape.value_width)
        outside_graph(self._attend_rows, query, rotary, latent, key, out)
        return out

    def attend_absorbed(self, query: Tensor, rotary: Tensor) -> Tensor:
        """The rest of `forward`, for queries as wide as a latent, whose keys are in the cache."""
        latents = query.new_empty(query.shape)
        attend = partial(ops.latent_attention, self.cache, self._shape.scale)
        as_attention(self.cache.index.attend_short, attend, latents, query, rotary)
        return self.expand_values(latents)

    def expand_values(self, latents: Tensor) -> Tensor:
        """Each head's value for its mean of latents."""
        out = latents.new_empty(*latents.shape[:2], self._shape.value_width)
        ops.per_head(latents, self._out_of_latent, out)
        return out

    def _absorb(self, query: Tensor) -> Tensor:
        absorbed = query.new_empty(*query.shape[:2], self._shape.latent_width)
        ops.per_head(query, self._into_latent, absorbed)
        return absorbed

    def _attend_rows(
        self, query: Tensor, rotary: Tensor, latent: Tensor, key: Tensor, out: Tensor
    ) -> None:
        if tokens := short_tokens(self.cache.index):
            out[:tokens] = self.attend_absorbed(self._absorb(query[:tokens]), rotary[:tokens])
        if tokens < len(query):
            both = torch.cat([query, rotary], dim=-1)
            attend_long_rows(
                self.cache, self._shape.scale, both, (latent, key), out, self._expanded
            )

    def _expanded(self, latent: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        plain, values = self._keys_and_values(latent[:, 0])
        return torch.cat([plain, key.expand(-1, self._shape.heads, -1)], dim=-1), values

    def _keys_and_values(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        both = self._expand(latents)[0].unflatten(1, (self._shape.heads, -1))
        return both[..., : self._shape.plain_width], both[..., self._shape.plain_width :]


class SelectiveAttention(LatentAttention):
    """A slot, for a layer whose `modules`, vLLM's `MLAModules`, have an indexer."""

    def __init__(self, shape: LatentShape, modules: Any) -> None:
        if type(self) is SelectiveAttention:
            raise StartupError(
                "The model's latent attention is sparse, which no plugin in use implements.",
                "Install vllm-cairn-sparse, or serve another model.",
            )
        super().__init__(shape, modules.kv_b_proj)

    def select(self, positions: Tensor, x: Tensor, narrow_query: Tensor) -> None:
        """Choose the tokens that the next `forward` attends to."""
        raise NotImplementedError
