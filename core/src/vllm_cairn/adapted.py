"""What plugins need of the adapter to vLLM: to run a second model, and to explain a refusal."""

from vllm_cairn._adapter.layouts import explained
from vllm_cairn._adapter.loading import load_model, read_checkpoint
from vllm_cairn._adapter.model import forward_context
from vllm_cairn._adapter.speculation import method_config
from vllm_cairn._builtin.layers import pack_float_weights

__all__ = [
    "explained",
    "forward_context",
    "load_model",
    "method_config",
    "pack_float_weights",
    "read_checkpoint",
]
