"""What takes the place of vLLM's latent attention."""

from typing import Any

from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper

from vllm_cairn import StartupError
from vllm_cairn.ops import Rotary, rope_pair
from vllm_cairn.slots import filled
from vllm_cairn_mla import ops
from vllm_cairn_mla.attention import LatentAttention, LatentShape, SelectiveAttention


class Wrapper(MultiHeadLatentAttentionWrapper):
    """A subclass only so that vLLM's registry takes it. The model owns the projections."""

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        mla_modules: Any,
        *_: object,
        **options: object,
    ) -> None:
        nn.Module.__init__(self)
        if options.get("non_causal_multi_token_decode"):
            raise StartupError(
                "The model's latent attention is not causal, which vllm-cairn-mla does not "
                "implement.",
                "Serve another model.",
            )
        self._layers = mla_modules
        self._query_rank = q_lora_rank
        self._shape = LatentShape(
            num_heads, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, v_head_dim, scale
        )
        self.attention = (
            filled(SelectiveAttention)(self._shape, mla_modules)
            if mla_modules.is_sparse
            else LatentAttention(self._shape, mla_modules.kv_b_proj)
        )
        engine = get_current_vllm_config()
        config = engine.model_config.hf_text_config
        # vLLM's DeepSeek class does not read this key, which transformers does.
        self._adjacent = getattr(config, "rope_interleave", True) and not getattr(
            mla_modules.rotary_emb, "is_neox_style", True
        )
        # The fused form reads the matrices, and would pass their adapters and an indexer by.
        scaled = getattr(config, "llama_4_scaling", None)
        self._fusable = not (scaled or engine.lora_config or mla_modules.is_sparse)
        self._fused: ops.Projections | None = None
        # A cache that travels must be laid out alike, whether the engine at either end fuses.
        travels = engine.kv_transfer_config is not None
        self._unpairs = travels and self._adjacent and not mla_modules.is_sparse

    def process_weights_after_loading(self) -> None:
        layers, rank = self._layers, self._query_rank
        fused = (layers.fused_qkv_a_proj, layers.q_b_proj) if rank else ()
        floats = all(layer.weight.is_floating_point() and layer.bias is None for layer in fused)
        # The fused form writes floats into the cache.
        if self._fusable and rank and self._adjacent and floats and not self.attention.coding:
            projections = ops.Projections(
                query_down=layers.fused_qkv_a_proj.weight.data[:rank],
                query_scale=layers.q_a_layernorm.weight.data,
                query_up=layers.q_b_proj.weight.data,
                latent_down=layers.fused_qkv_a_proj.weight.data[rank:],
                latent_scale=layers.kv_a_layernorm.weight.data,
                key_up=self.attention.expansions()[0],
                angles=layers.rotary_emb.cos_sin_cache,
                epsilon=layers.kv_a_layernorm.variance_epsilon,
            )
            self._fused = ops.fuse_projections(projections)
        if self._fused:
            self._unpairs = True  # As the fused form does, with which long rows share the cache.
            for layer in fused:  # Long rows use the fused matrices too, so none is held twice.
                layer.weight.data = layer.weight.new_empty(0, layer.weight.shape[1])
                layer.quant_method = None  # It is never called, and has nothing left to pack.

    def forward(
        self,
        positions: Tensor,
        hidden_states: Tensor,
        llama_4_scaling: Tensor | None = None,
        skip_o_proj: bool = False,
    ) -> Tensor:
        attention, layers = self.attention, self._layers
        if self._fused and attention.absorbs_all:
            queries = ops.preprocess(hidden_states, positions, self._fused, attention.cache)
            out = attention.attend_absorbed(*queries).flatten(1)
        else:
            out = attention(*self._project(positions, hidden_states, llama_4_scaling)).flatten(1)
        if gate := getattr(layers, "g_proj", None):
            out = out * gate(hidden_states)[0].sigmoid()
        return out if skip_o_proj else layers.o_proj(out)[0]

    def _project(self, positions: Tensor, x: Tensor, scaling: Tensor | None) -> tuple[Tensor, ...]:
        layers, shape, rank = self._layers, self._shape, self._query_rank
        if rank is None:
            query, compressed = layers.q_proj(x)[0], layers.kv_a_proj_with_mqa(x)[0]
        elif fused := self._fused:
            narrow = layers.q_a_layernorm(fused.product(x, fused.query_down))
            query = fused.product(narrow, fused.query_up)
            compressed = fused.product(x, fused.latent_down)
        else:
            both = layers.fused_qkv_a_proj(x)[0]
            narrow = layers.q_a_layernorm(both[:, :rank])
            query, compressed = layers.q_b_proj(narrow)[0], both[:, rank:]
            if isinstance(self.attention, SelectiveAttention):
                self.attention.select(positions, x, narrow)
        query = query.unflatten(1, (shape.heads, -1))
        if scaling is not None:
            query = (query * scaling).to(query.dtype)
        rotary, key = query[..., shape.plain_width :], compressed[:, None, shape.latent_width :]
        if layers.rotary_emb is not None:
            table = Rotary(layers.rotary_emb.cos_sin_cache, self._adjacent)
            turned: Any = rope_pair(rotary, key, positions, table, None, None)
            rotary, key = map(ops.unpaired, turned) if self._unpairs else turned
        latent = layers.kv_a_layernorm(compressed[:, : shape.latent_width])[:, None]
        return query[..., : shape.plain_width], rotary, latent, key
