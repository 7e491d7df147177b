"""Moonshot's own Kimi K3 as the oracle, from the copy in the llmcompressor package.

Its GPU kernels are replaced by transformers' plain versions of the same functions.
"""

import functools
import importlib
import importlib.util
import json
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import einops
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from vllm_cairn.checks import randomized
from vllm_cairn_testkit.checkpoints import SIZES, byte_tokenizer

__all__: list[str] = []

_TINY: dict[str, Any] = SIZES | {
    "num_hidden_layers": 5,
    "linear_attn_config": {
        **{"kda_layers": [1, 2, 4], "full_attn_layers": [3, 5], "short_conv_kernel_size": 4},
        **{"num_heads": 4, "head_dim": 16, "use_full_rank_gate": True, "gate_lower_bound": -0.2},
    },
    "num_key_value_heads": 4,
    **{"q_lora_rank": 24, "kv_lora_rank": 48, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16},
    **{"v_head_dim": 16, "mla_use_nope": True, "mla_use_output_gate": True},
    **{"num_experts": 8, "num_experts_per_token": 3, "num_shared_experts": 2},
    **{"moe_intermediate_size": 32, "first_k_dense_replace": 1, "routed_scaling_factor": 1.7},
    **{"routed_expert_hidden_size": 96, "latent_moe_use_norm": True},
    **{"hidden_act": "situ", "activation_situ_beta": 2.0, "activation_situ_linear_beta": 3.0},
    **{"attn_res_block_size": 2, "rms_norm_eps": 1e-5, "dtype": "float32"},
}


def tiny_k3(folder: Path, mxfp4: bool = False, **config: Any) -> Any:
    """Save a `randomized` K3 as published but for its tower, and return its language model."""
    text, source = _TINY | config, _source()
    model = randomized(source.KimiLinearForCausalLM(source.KimiLinearConfig(**text)))
    model.config._attn_implementation = "eager"
    packed = _round_experts_to_mxfp4(model) if mxfp4 else {}
    tensors = {}
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor = nn.functional.pad(tensor, (0, 128 - len(tensor)))
        for stored, values in packed.get(name, {name: tensor}).items():
            tensors[f"language_model.{stored}"] = values.contiguous()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")

    text["model_type"] = "kimi_linear"
    if mxfp4:
        text["quantization_config"] = _quantization()
    outer = {"model_type": "kimi_k3", "architectures": ["KimiLinearForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    byte_tokenizer().save_pretrained(folder)
    return model


def moonshot_module(name: str) -> Any:
    _source()
    return importlib.import_module(f"moonshot.{name}")


def _quantization() -> dict[str, Any]:
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme("MXFP4A16", ["Linear"]).model_dump(mode="json")
    return {
        **{"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"},
        "config_groups": {"group_0": scheme},
        "ignore": ["re:^(?!.*[.]experts[.]).*"],
    }


@torch.no_grad()
def _round_experts_to_mxfp4(model: nn.Module) -> dict[str, dict[str, Tensor]]:
    """By compressed-tensors. Returns what stands for each matrix in a checkpoint."""
    from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme, packed = preset_name_to_scheme("MXFP4A16", ["Linear"]), {}
    for name, weight in model.named_parameters():
        if ".experts." in name:
            largest = weight.unflatten(1, (-1, 32)).abs().amax(-1)
            plain = {"weight": weight.data, "weight_scale": (largest / 6).log2().ceil().exp2()}
            stored = MXFP4PackedCompressor.compress(plain, scheme)
            weight.copy_(MXFP4PackedCompressor.decompress(stored, scheme)["weight"])
            packed[name] = {name.removesuffix("weight") + key: v for key, v in stored.items()}
    return packed


@functools.cache
def _source() -> Any:
    found = importlib.util.find_spec("llmcompressor")
    if found is None or found.origin is None:
        raise ModuleNotFoundError("Moonshot's model needs: pip install --no-deps llmcompressor")
    package = ModuleType("moonshot")
    package.__path__ = [str(Path(found.origin).parent / "modeling" / "kimi_k3")]
    sys.modules["moonshot"] = package
    # The rest of llmcompressor has requirements that conflict with vLLM's.
    context = "llmcompressor.modeling.moe.context"
    sys.modules[context] = mock.Mock(get_calibrate_all_experts_flag=lambda: False)
    source: Any = importlib.import_module("moonshot.modeling_kimi_linear")
    del sys.modules[context]
    source.rearrange, source.chunk_kda = einops.rearrange, _kda
    source.ShortConvolution, source.FusedRMSNormGated = _Convolution, _GatedNorm
    return source


class _Convolution(nn.Module):
    def __init__(self, hidden_size: int, kernel_size: int, activation: str) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(hidden_size, 1, kernel_size))
        self._activation = activation

    def forward(self, x: Tensor, **_: object) -> tuple[Tensor, None]:
        from transformers.models.kimi_linear.modeling_kimi_linear import causal_conv1d_fn

        return causal_conv1d_fn(x.mT, self.weight[:, 0], activation=self._activation).mT, None


class _GatedNorm(nn.RMSNorm):
    def __init__(self, width: int, eps: float, activation: str) -> None:
        super().__init__(width, eps)
        self._activation = getattr(torch, activation)

    def forward(self, x: Tensor, gate: Tensor) -> Any:  # type: ignore[override]
        return super().forward(x) * self._activation(gate)


def _kda(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
    from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextForgetGate
    from transformers.models.kimi_linear.modeling_kimi_linear import recurrent_kimi_delta_attention

    # GLM-5's gate is KDA's, with the lower bound.
    gate: Any = SimpleNamespace(
        **{"f_a_proj": nn.Identity(), "f_b_proj": nn.Identity()},
        **{"num_heads": q.shape[2], "head_dim": q.shape[3]},
        **{"A_log": options["A_log"], "dt_bias": options["dt_bias"]},
        safe_gate_lower_bound=options["lower_bound"],
    )
    log_decay = Glm5NextTextForgetGate.forward(gate, g.flatten(2))
    return recurrent_kimi_delta_attention(
        q, k, v, log_decay, beta.sigmoid(), None, False, use_qk_l2norm_in_kernel=True
    )
