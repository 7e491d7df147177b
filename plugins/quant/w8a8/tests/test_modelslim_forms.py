"""What ModelSlim's recipes write beyond plain W8A8. The long tests run the recipes themselves."""

import json
import re
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate, refusal
from vllm_cairn_testkit.int8_checkpoints import (
    DESCRIPTION,
    WEIGHTS,
    compressed_tensors_copy,
    modelslim_copy,
)
from vllm_cairn_testkit.int8_oracle import by_the_formulas, layer_errors, typical_error
from vllm_cairn_testkit.int8_preparation import shifted_copy
from vllm_cairn_testkit.reference import TOLERANCE, Reference

NORM = "model.layers.1.input_layernorm"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("plain"), "qwen3")


@pytest.fixture(scope="module")
def shifted(plain, tmp_path_factory):
    return shifted_copy(plain, tmp_path_factory.mktemp("shifted"))


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return tiny_architecture(tmp_path_factory.mktemp("deepseek"), "deepseek_v3")[0]


def error(path, reference, **arguments):
    with engine(path, **arguments) as llm:
        return typical_error(partial(generate, llm), reference)


def change_tensors(folder, change):
    tensors = load_file(folder / WEIGHTS)
    change(tensors)
    save_file(tensors, folder / WEIGHTS)


@pytest.mark.parametrize(
    ("scheme", "ranks"), [("W8A8", 2), ("W8A8S", 1), ("W8A8_DYNAMIC", 1), ("W8A8_MIX", 1)]
)
def test_added_biases_and_an_int8_head(shifted, tmp_path, scheme, ranks):
    path = modelslim_copy(shifted, tmp_path, lambda _: scheme, head=True)
    assert load_file(tmp_path / WEIGHTS)["lm_head.weight"].dtype is torch.int8
    assert error(path, by_the_formulas(path), tensor_parallel_size=ranks) < TOLERANCE


def test_both_kinds_of_scales_with_a_bias_in_quant_bias_alone(shifted, tmp_path):
    def copy(scheme):
        return modelslim_copy(
            shifted,
            tmp_path / scheme,
            lambda layer: "FLOAT" if re.search(r"(o|down)_proj", layer) else scheme,
        )

    path = copy("W8A8_MIX")
    change_tensors(
        tmp_path / "W8A8_MIX",
        lambda tensors: [tensors.pop(name) for name in list(tensors) if "_proj.bias" in name],
    )
    assert error(path, by_the_formulas(copy("W8A8"))) < TOLERANCE


def test_the_int8_head_of_compressed_tensors(plain, tmp_path):
    path = compressed_tensors_copy(plain, tmp_path, head=True)
    assert error(path, by_the_formulas(path)) < TOLERANCE
    assert "head_dtype" in refusal(path, dtype="bfloat16", hf_overrides={"head_dtype": "float32"})


def test_added_biases_in_latent_attention(deepseek, tmp_path):
    source = shifted_copy(deepseek, tmp_path / "float")
    path = modelslim_copy(source, tmp_path / "described", lambda _: "FLOAT")
    assert "model.layers.1.self_attn.q_a_layernorm.bias" in load_file(f"{path}/{WEIGHTS}")
    assert error(path, Reference(deepseek)) < TOLERANCE


def test_experts_with_both_kinds_of_scales(deepseek, tmp_path):
    path = modelslim_copy(deepseek, tmp_path, lambda _: "W8A8_MIX")
    with engine(path, enforce_eager=True) as llm:
        errors = layer_errors(llm, path)
    assert any(".experts." in name for name in errors)
    assert max(errors.values()) < 1e-5


@pytest.mark.parametrize(
    ("layer", "scheme"),
    [
        ("self_attn.kv_b_proj", "W8A8"),
        ("self_attn.kv_b_proj", "FLOAT"),
        ("mlp.experts.0.up_proj", "FLOAT"),
    ],
)
def test_a_bias_that_no_layer_would_add(deepseek, tmp_path, layer, scheme):
    layer = f"model.layers.1.{layer}"
    path = modelslim_copy(deepseek, tmp_path, lambda name: scheme if name == layer else "FLOAT")

    def add_bias(tensors):
        if scheme == "FLOAT":
            tensors[f"{layer}.bias"] = torch.ones(len(tensors[f"{layer}.weight"]))
        else:
            tensors[f"{layer}.quant_bias"] += 1000

    change_tensors(tmp_path, add_bias)
    message = refusal(path)
    assert all(part in message for part in (layer, path, "bias")), message


def test_the_wrapped_norms_of_older_versions(plain, shifted, tmp_path):
    path = modelslim_copy(shifted, tmp_path, lambda _: "FLOAT")

    def wrap(tensors):
        for last in "weight", "bias":
            tensors[f"{NORM}.module.{last}"] = tensors[f"{NORM}.{last}"].clone()
        tensors[f"{NORM}.weight"] *= 3

    change_tensors(tmp_path, wrap)
    entries = json.loads((tmp_path / DESCRIPTION).read_text())
    entries |= {f"{NORM}.module.{last}": "W8A8" for last in ("weight", "bias")}
    (tmp_path / DESCRIPTION).write_text(json.dumps(entries))
    assert error(path, Reference(plain)) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (f"{NORM}.bias", torch.ones(63), "does not fit"),
        (f"{NORM}.bias", torch.full((64,), torch.nan), "not finite"),
        ("model.layers.1.self_attn.o_proj.heads_rotation", torch.eye(4), "online rotation"),
        ("model.layers.1.mlp.up_proj.div.mul_scale", torch.ones(64), "smoothing"),
    ],
)
def test_tensors_that_are_refused(shifted, tmp_path, name, tensor, cause):
    path = modelslim_copy(shifted, tmp_path)
    change_tensors(tmp_path, lambda tensors: tensors.update({name: tensor}))
    message = refusal(path)
    assert all(part in message for part in (str(tmp_path / WEIGHTS), name, cause)), message


def test_dummy_weights_have_the_declared_scales(plain, tmp_path):
    def fixed_scales(worker):
        layer = worker.get_model().model.layers[0]
        methods = layer.self_attn.qkv_proj.quant_method, layer.mlp.down_proj.quant_method
        return [each._weight.input_scale is not None for each in methods]

    with engine(modelslim_copy(plain, tmp_path), load_format="dummy") as llm:
        assert llm.collective_rpc(fixed_scales) == [[True, False]]
