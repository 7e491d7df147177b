"""FP8 checkpoints against the floats that they stand for."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from vllm_cairn_fp8 import _format
from vllm_cairn_testkit.engines import engine, generate, refusal
from vllm_cairn_testkit.format_checks import errors_by_layer, tiny_in_groups
from vllm_cairn_testkit.int8_oracle import NOISE, typical_error
from vllm_cairn_testkit.quantized_checkpoints import fp8, quantized_copy
from vllm_cairn_testkit.reference import Reference

# For a layer's worst output. Int8 rounds weights and inputs by 0.7% each, and FP8 itself by 2.7%.
ROUNDING = 0.025


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_in_groups(tmp_path_factory.mktemp("llama"), "llama")


def test_blocks_as_deepseek_publishes_them(tmp_path, monkeypatch):
    source, logged = tiny_in_groups(tmp_path / "float", "deepseek_v3"), []
    monkeypatch.setattr(_format._log, "info", lambda line, *_: logged.append(line))
    _format._tell.cache_clear()
    # The latent's matrix has 80 rows, so its last block is short.
    errors = errors_by_layer(quantized_copy(source, tmp_path / "fp8", fp8((32, 32))))
    assert {"w13", "w2", "fused_qkv_a_proj"} <= {name.split(".")[-1] for name in errors}
    assert max(errors.values()) < ROUNDING, errors
    assert sum("converted to W8A8" in line for line in logged) == 1


@pytest.mark.parametrize("sharing", ["tensor", "channel"])
def test_one_scale_for_a_matrix_or_a_row(llama, tmp_path, sharing):
    errors = errors_by_layer(quantized_copy(llama, tmp_path / "fp8", fp8(sharing)))
    assert len(errors) == 8
    assert max(errors.values()) < ROUNDING, errors


def test_a_missing_scale_is_refused(llama, tmp_path):
    file = Path(quantized_copy(llama, tmp_path, fp8()), "model.safetensors")
    tensors = load_file(file)
    del tensors["model.layers.0.mlp.up_proj.weight_scale_inv"]
    save_file(tensors, file)
    cause = f"{file} has model.layers.0.mlp.up_proj without its weight_scale_inv"
    assert cause in refusal(str(tmp_path))


def test_a_float_checkpoint_is_told_what_quantizes_it(llama):
    assert "--quantization w8a8 or w4a8" in refusal(llama, quantization="fp8", dtype="half")


def test_a_float_draft_is_told_so_too(llama):
    spec = {"method": "draft_model", "model": llama, "num_speculative_tokens": 2}
    message = refusal(llama, speculative_config=spec | {"quantization": "fp8"})
    assert "does not declare 'fp8'" in message


def test_mistrals_two_forms_and_the_scales_that_gpus_use(llama, tmp_path):
    path = quantized_copy(llama, tmp_path, fp8("tensor"))
    tensors = load_file(file := tmp_path / "model.safetensors")
    tensors = {name.replace(".input_scale", ".activation_scale"): x for name, x in tensors.items()}
    save_file(tensors | {"model.layers.0.self_attn.kv_scale": torch.tensor(0.5)}, file)
    index = {"weight_map": dict.fromkeys(tensors, file.name)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    own = {"layers.0.attention.wq.weight": torch.zeros(64, 64).to(torch.float8_e4m3fn)}
    save_file(own, tmp_path / "consolidated.safetensors")

    assert "--load-format hf --config-format hf" in refusal(path)
    with engine(path, load_format="hf", config_format="hf", enforce_eager=True) as llm:
        assert typical_error(partial(generate, llm), Reference(llama)) < NOISE / 2
