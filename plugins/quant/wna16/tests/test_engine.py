"""Checkpoints of each tool's format, against transformers with the floats that they stand for."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from vllm_cairn_testkit.engines import portable_operations, refusal
from vllm_cairn_testkit.format_checks import check_weights_only, tiny_in_groups
from vllm_cairn_testkit.quantized_checkpoints import (
    awq,
    compressed,
    gptq,
    modelslim_int8,
    quantized_copy,
)

LAYER = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_in_groups(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize(
    "format",
    [awq(), compressed(symmetric=False, ordered=True), modelslim_int8("W8A16")],
    ids=["awq", "compressed-tensors", "modelslim"],
)
def test_dense_layers(llama, tmp_path, format):
    counters = check_weights_only(quantized_copy(llama, tmp_path / "model", format))
    assert "wna16_linear" in counters["kernels"]
    assert portable_operations(counters) == []


def test_gptq_with_latent_attention_experts_and_layers_that_differ(tmp_path):
    usual, wide = gptq(symmetric=False, ordered=True), gptq(bits=8)

    def format_of(layer):
        return None if "shared" in layer else wide if layer.endswith("o_proj") else usual

    source = tiny_in_groups(tmp_path / "float", "deepseek_v3")
    counters = check_weights_only(quantized_copy(source, tmp_path / "gptq", usual, format_of))
    assert {"wna16_linear", "wna16_grouped_linear"} <= counters["kernels"].keys()
    assert portable_operations(counters) == []


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("scales", None, "without its scales"),
        ("qzeros", None, "without its qzeros"),
        ("scales", lambda scales: scales[:3].clone(), "is F16 [3, 64]"),
        ("scales", lambda scales: scales * torch.inf, "a scale that is not finite"),
        ("g_idx", torch.zeros_like, "does not make groups of 32"),
    ],
)
def test_a_damaged_layer_is_refused(llama, tmp_path, part, change, cause):
    file = Path(quantized_copy(llama, tmp_path, gptq()), "model.safetensors")
    tensors = load_file(file)
    tensor = tensors.pop(f"{LAYER}.{part}")
    save_file(tensors | ({f"{LAYER}.{part}": change(tensor)} if change else {}), file)
    message = refusal(str(tmp_path))
    assert all(each in message for each in (str(file), LAYER, cause)), message


def test_an_unknown_scheme_is_refused(llama, tmp_path):
    file = Path(quantized_copy(llama, tmp_path, compressed()), "config.json")
    config = json.loads(file.read_text())
    group = config["quantization_config"]["config_groups"]["0"]
    group["targets"], group["weights"]["num_bits"] = [LAYER], 3
    file.write_text(json.dumps(config))
    message = refusal(str(tmp_path))
    assert all(each in message for each in (str(file), LAYER, "int3", "not supported")), message


def test_fused_matrices_must_be_alike(llama, tmp_path):
    quantized_copy(llama, tmp_path, gptq(), lambda layer: gptq(bits=8 if "k_" in layer else 4))
    assert "unlike a matrix that vLLM fuses it with" in refusal(str(tmp_path))
