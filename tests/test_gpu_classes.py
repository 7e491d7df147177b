"""vLLM's classes that need a GPU are refused by the name of what they need."""

import sys

import pytest
import torch
from vllm import ModelRegistry
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.platforms import current_platform

from vllm_cairn._adapter.model_faults import refusal_for
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import refusal
from vllm_cairn_testkit.mechanisms import tiny_mechanism


@pytest.mark.parametrize(
    ("model_type", "needed"),
    [("beam", "the Triton kernel _rms_norm_kernel"), ("flint", "the package flashinfer")],
)
def test_a_class_that_needs_a_gpu(tmp_path, model_type, needed):
    name = f"{model_type.capitalize()}ForCausalLM"
    ModelRegistry.register_model(f"Own{name}", f"vllm.models.{model_type}:{name}")
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    path = tiny_checkpoint(tmp_path, model_type, **experts, n_group=1, topk_group=1)
    assert needed in refusal(path, hf_overrides={"architectures": [f"Own{name}"]})


def test_a_class_that_cannot_be_imported(tiny_llama):
    message = refusal(
        tiny_llama, hf_overrides={"architectures": ["Inkling2ForConditionalGeneration"]}
    )
    assert "needs Triton" in message


def test_an_operator_of_vllms_extension():
    from vllm import _custom_ops

    with pytest.raises(AttributeError) as caught:
        _custom_ops.rms_norm(*torch.zeros(3, 1), 1e-6)
    assert "the operator _C::rms_norm" in str(refusal_for(caught.value))


def test_a_package_that_is_only_missing_is_not_blamed_on_the_device(tiny_llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastsafetensors", None)
    message = refusal(tiny_llama, load_format="fastsafetensors")
    assert "fastsafetensors" in message
    assert "Install that package" in message
    assert "GPU" not in message


def test_a_fault_outside_vllm_keeps_its_traceback():
    with pytest.raises(AttributeError) as caught:
        torch.ops._C.rms_norm()
    assert refusal_for(caught.value) is None


def test_a_key_that_only_vllm_reads(tmp_path):
    assert "lacks 'block_dim'" in refusal(tiny_checkpoint(tmp_path, "lfm2"))


def test_the_transformers_backend_has_no_recurrent_layers(tmp_path):
    path, _ = tiny_mechanism(tmp_path, "zaya")
    assert "no layers of the type hybrid" in refusal(path, model_impl="transformers")


def test_vllm_still_lists_the_platforms_that_have_experts_without_a_gate():
    """When this fails, the platform's `is_xpu` can go."""
    assert "is_xpu" in FusedMoEConfig.__post_init__.__code__.co_names
    assert not current_platform.is_xpu()
