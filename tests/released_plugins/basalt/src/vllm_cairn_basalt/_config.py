"""What config.json holds. vLLM plans caches and ranks by transformers' usual names."""

from transformers import PreTrainedConfig


class Config(PreTrainedConfig):
    model_type = "basalt"

    vocab_size: int = 32000
    hidden_size: int = 2048
    intermediate_size: int = 8192
    num_hidden_layers: int = 16
    num_attention_heads: int = 16
    num_key_value_heads: int = 4
    head_dim: int = 128
    max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-6
    rotary_base: float = 10000.0
