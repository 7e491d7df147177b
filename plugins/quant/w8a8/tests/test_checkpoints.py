"""Quantized checkpoints in a real engine, and those that are refused."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate, portable_operations, refusal, statistics
from vllm_cairn_testkit.int8_checkpoints import (
    DESCRIPTION,
    WEIGHTS,
    as_published,
    compressed_tensors_copy,
    modelslim_copy,
)
from vllm_cairn_testkit.int8_oracle import NOISE, layer_errors, typical_error
from vllm_cairn_testkit.reference import Reference
from vllm_cairn_testkit.transcripts import SHORT_PROMPTS

QUERY = "model.layers.1.self_attn.q_proj"
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    folder = tmp_path_factory.mktemp("biased")
    return tiny_checkpoint(folder, "llama", attention_bias=True, mlp_bias=True)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return tiny_architecture(tmp_path_factory.mktemp("deepseek"), "deepseek_v3")[0]


def check(path, source, layers, **arguments):
    with engine(path, enforce_eager=True, **arguments) as llm:
        assert typical_error(partial(generate, llm), Reference(source)) < NOISE
        errors = layer_errors(llm, path)
        assert portable_operations(statistics(llm)) == []
    assert len(errors) >= layers
    assert max(errors.values()) < 1e-5, errors
    return errors


def without_down(layer):
    return "FLOAT" if "down_proj" in layer else as_published(layer)


@pytest.mark.parametrize("ranks", [1, 2])
def test_modelslim_with_both_schemes(biased, tmp_path, ranks):
    path = modelslim_copy(biased, tmp_path, bits=ranks == 1)
    check(path, biased, 8, tensor_parallel_size=ranks, quantization="ascend")


def test_modelslim_is_detected_as_windows_saved_it(biased, tmp_path):
    path = modelslim_copy(biased, tmp_path, without_down)
    text = (tmp_path / DESCRIPTION).read_text().replace("\n", "\r\n")
    (tmp_path / DESCRIPTION).write_bytes(text.encode("utf-8-sig"))
    assert len(check(path, biased, 6)) == 6


@pytest.mark.parametrize("static", [False, True])
def test_compressed_tensors(biased, tmp_path, static):
    check(compressed_tensors_copy(biased, tmp_path, static), biased, 8)


@pytest.mark.parametrize("schemes", [as_published, without_down])
def test_latent_attention_and_experts(deepseek, tmp_path, schemes):
    errors = check(modelslim_copy(deepseek, tmp_path, schemes), deepseek, 30)
    assert any("fused_qkv_a_proj" in name for name in errors)
    assert any(".experts." in name for name in errors)


@pytest.mark.parametrize("model", ["biased", "deepseek", "tiny_llama"])
def test_quantizing_while_loading(request, model):
    source = request.getfixturevalue(model)
    with engine(source, quantization="w8a8") as llm:
        assert typical_error(partial(generate, llm), Reference(source)) < NOISE
        kernels = statistics(llm)["kernels"]
    assert {"int8_linear", "int8_embed"} <= kernels.keys()
    assert not {"embed", "grouped_linear"} & kernels.keys()
    assert ("linear" in kernels) == (model == "deepseek")  # Its routers, and its expansions.


def test_dummy_weights(deepseek):
    with engine(deepseek, quantization="w8a8", load_format="dummy") as llm:
        generate(llm, SHORT_PROMPTS, SamplingParams(max_tokens=2))
        assert "int8_grouped_linear" in statistics(llm)["kernels"]


def edit_json(file, change):
    entries = json.loads(file.read_text())
    change(entries)
    file.write_text(json.dumps(entries))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        (f"{DOWN}.weight", "W4A4_DYNAMIC", "not supported"),
        (f"{DOWN}.weight", "W8A8_MXFP8", "not supported"),
        (f"{DOWN}.weight", "FLOAT", "is I8"),
        ("model.layers.9.mlp.down_proj.weight", "W8A8", "no weights file"),
    ],
)
def test_a_description_that_does_not_fit(biased, tmp_path, name, value, cause):
    path = modelslim_copy(biased, tmp_path)
    edit_json(tmp_path / DESCRIPTION, lambda entries: entries.update({name: value}))
    message = refusal(path)
    assert all(part in message for part in (str(tmp_path / DESCRIPTION), name, cause)), message


@pytest.mark.parametrize(
    ("layer", "last", "change", "cause"),
    [
        (DOWN, "weight", lambda t: t.float(), "is F32"),
        (DOWN, "weight", lambda t: t.float().to(torch.float8_e4m3fn), "F8_E4M3"),
        (DOWN, "weight_scale", lambda t: None, "without its weight_scale"),
        (DOWN, "weight_scale", lambda t: t.repeat(1, 2), "64 values"),
        (DOWN, "weight_scale", lambda t: t / 0, "not finite"),
        (DOWN, "weight_offset", lambda t: t + 1, "symmetric"),
        (QUERY, "quant_bias", lambda t: None, "without its quant_bias"),
        (QUERY, "input_scale", lambda t: t * 0, "cannot be 0"),
        ("model.layers.1.self_attn.v_proj", "input_scale", lambda t: t * 2, "same input"),
    ],
)
def test_weights_that_do_not_fit(biased, tmp_path, layer, last, change, cause):
    path = modelslim_copy(biased, tmp_path)
    tensors = load_file(tmp_path / WEIGHTS)
    if (changed := change(tensors.pop(f"{layer}.{last}"))) is not None:
        tensors[f"{layer}.{last}"] = changed
    save_file(tensors, tmp_path / WEIGHTS)
    message = refusal(path)
    assert all(part in message for part in (str(tmp_path / WEIGHTS), layer, cause)), message


@pytest.mark.parametrize(("keep", "cause"), [(0.8, "ends within model."), (0.001, "header")])
def test_a_truncated_shard(biased, tmp_path, keep, cause):
    path = modelslim_copy(biased, tmp_path)
    whole = (tmp_path / WEIGHTS).read_bytes()
    (tmp_path / WEIGHTS).write_bytes(whole[: int(keep * len(whole))])
    message = refusal(path)
    assert f"{tmp_path / WEIGHTS} is truncated" in message
    assert cause in message


@pytest.mark.parametrize("text", ["", '{"a.weight": "W8', "[]"])
def test_a_description_that_is_no_json_object(biased, tmp_path, text):
    path = modelslim_copy(biased, tmp_path)
    (tmp_path / DESCRIPTION).write_text(text)
    assert str(tmp_path / DESCRIPTION) in refusal(path)


@pytest.mark.parametrize("other", ["FLOAT", "W8A8_DYNAMIC"])
def test_fused_matrices_that_differ(biased, tmp_path, other):
    path = modelslim_copy(biased, tmp_path, lambda layer: other if layer == QUERY else "W8A8")
    assert "parts of model.layers.1.self_attn.qkv_proj" in refusal(path)


@pytest.mark.parametrize("lost", ["1.self_attn.q_a_proj", "2.mlp.experts.5.up_proj"])
def test_a_float_matrix_that_is_missing(deepseek, tmp_path, lost):
    path = modelslim_copy(deepseek, tmp_path, lambda layer: "FLOAT")
    tensors = load_file(tmp_path / WEIGHTS)
    del tensors[f"model.layers.{lost}.weight"]
    save_file(tensors, tmp_path / WEIGHTS)
    assert f"lacks model.layers.{lost}.weight" in refusal(path)


def test_one_scale_for_a_whole_matrix(deepseek, tmp_path):
    path = compressed_tensors_copy(deepseek, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors |= {k: v.mean()[None] for k, v in tensors.items() if k.endswith("weight_scale")}
    save_file(tensors, tmp_path / "model.safetensors")
    with engine(path, enforce_eager=True) as llm:
        assert max(layer_errors(llm, path).values()) < 1e-5


def test_static_experts(deepseek, tmp_path):
    message = refusal(modelslim_copy(deepseek, tmp_path, lambda layer: "W8A8"))
    assert ".experts." in message
    assert "dynamically" in message


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("weights", {"type": "float"}, "float8"),
        ("weights", {"num_bits": 3}, "int3"),
        ("input_activations", {"symmetric": False}, "asymmetric by token"),
    ],
)
def test_another_scheme_of_compressed_tensors(biased, tmp_path, part, change, cause):
    path = compressed_tensors_copy(biased, tmp_path)
    edit_json(
        tmp_path / "config.json",
        lambda config: config["quantization_config"]["config_groups"]["group_0"][part].update(
            change
        ),
    )
    message = refusal(path)
    assert all(each in message for each in (f"{path}/config.json", "Linear", cause)), message


def test_the_wrong_flag(biased, tmp_path):
    assert "--quantization w8a8" in refusal(biased, quantization="ascend")
    assert "quantized already" in refusal(modelslim_copy(biased, tmp_path), quantization="w8a8")


@pytest.mark.parametrize("change", [lambda t: None, lambda t: t[:-1], lambda t: t.repeat(2, 1)])
def test_a_float_checkpoint_is_still_held_to_its_model(biased, tmp_path, change):
    for file in Path(biased).iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    tensors = load_file(tmp_path / "model.safetensors")
    name = "model.layers.1.mlp.up_proj.weight"
    if (changed := change(tensors.pop(name))) is not None:
        tensors[name] = changed
    save_file(tensors, tmp_path / "model.safetensors")
    assert name in refusal(str(tmp_path), quantization="w8a8")
