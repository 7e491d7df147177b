"""Beam, in vLLM's Transformers backend."""

from functools import partial
from typing import Any

from torch import Tensor
from transformers.models.beam import BeamConfig
from vllm.config import VllmConfig
from vllm.model_executor.models import transformers

from vllm_cairn.collectives import tensor_group


class TransformersMoEForCausalLM(transformers.TransformersMoEForCausalLM):
    """vLLM knows its backend by this name."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        config: Any = vllm_config.model_config.hf_config
        # vLLM's class of configuration has flattened what transformers' model reads.
        if "sliding_attention" not in (rotary := config.rope_parameters):
            config.rope_parameters = {"sliding_attention": rotary, "full_attention": None}
        plan = BeamConfig.base_model_tp_plan  # It lacks this too.
        config.base_model_tp_plan = {name: plan[name] for name in plan if name.endswith("_proj")}
        super().__init__(vllm_config=vllm_config, prefix=prefix)

    def process_weights_after_loading(self) -> None:
        """The backend's attention has its heads side by side, which a bias by head misses."""
        ranks = tensor_group()
        layers: list[Any] = [each for each in self.modules() if hasattr(each, "gate_bias")]
        for layer in layers:
            bias = layer.gate_bias.chunk(ranks.size)[ranks.rank].repeat_interleave(layer.head_dim)
            layer.register_buffer("bias_by_channel", bias, persistent=False)
            layer.gate_proj.register_forward_hook(partial(_add_bias, layer))
            layer.gate_bias.data = bias.new_zeros(1)


def _add_bias(layer: Any, _: object, __: object, gates: Tensor) -> Any:
    return gates + layer.bias_by_channel
