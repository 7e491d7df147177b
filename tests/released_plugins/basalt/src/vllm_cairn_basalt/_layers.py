"""One decoder layer. Being made of vLLM's layers, it gets Cairn's kernels and tensor parallelism.

Tensors are [tokens, width], with all the requests of a step end to end.
"""

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.rotary_embedding import get_rope


def _options(engine: VllmConfig, prefix: str) -> dict[str, object]:
    """Those of every linear layer here. With them, a quantization method can take it over."""
    return {"bias": False, "quant_config": engine.quant_config, "prefix": prefix}


class GatedAttention(nn.Module):
    def __init__(self, engine: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = engine.model_config.hf_config
        hidden, width = config.hidden_size, config.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.qkv = QKVParallelLinear(
            hidden, width, heads, kv_heads, **_options(engine, f"{prefix}.qkv")
        )
        self.gate = ColumnParallelLinear(
            hidden, heads * width, **_options(engine, f"{prefix}.gate")
        )
        self.out = RowParallelLinear(heads * width, hidden, **_options(engine, f"{prefix}.out"))
        self.rotary = get_rope(
            width,
            config.max_position_embeddings,
            rope_parameters={"rope_type": "default", "rope_theta": config.rotary_base},
        )

        own_heads, own_kv_heads = self.qkv.num_heads, self.qkv.num_kv_heads  # This rank's.
        self._widths = [own_heads * width, own_kv_heads * width, own_kv_heads * width]
        self.attend = Attention(
            own_heads,
            width,
            scale=width**-0.5,
            num_kv_heads=own_kv_heads,
            cache_config=engine.cache_config,
            prefix=f"{prefix}.attend",
        )

    def forward(self, positions: Tensor, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x)[0].split(self._widths, dim=-1)
        query, key = self.rotary(positions, query, key)
        return self.out(self.attend(query, key, value) * self.gate(x)[0].sigmoid())[0]


class Mlp(nn.Module):
    def __init__(self, engine: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = engine.model_config.hf_config
        hidden, inner = config.hidden_size, config.intermediate_size
        self.up = ColumnParallelLinear(hidden, inner, **_options(engine, f"{prefix}.up"))
        self.down = RowParallelLinear(inner, hidden, **_options(engine, f"{prefix}.down"))

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.up(x)[0].relu().square())[0]


class Layer(nn.Module):
    def __init__(self, engine: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = engine.model_config.hf_config
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.attention = GatedAttention(engine, f"{prefix}.attention")
        self.mlp = Mlp(engine, f"{prefix}.mlp")

    def forward(self, positions: Tensor, hidden: Tensor) -> Tensor:
        x = self.norm(hidden)
        return hidden + self.attention(positions, x) + self.mlp(x)
