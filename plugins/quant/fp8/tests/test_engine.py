"""FP8 checkpoints against the floats that they stand for."""

from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from vllm_cairn_fp8 import _format
from vllm_cairn_testkit.engines import refusal
from vllm_cairn_testkit.format_checks import errors_by_layer, tiny_in_groups
from vllm_cairn_testkit.quantized_checkpoints import fp8, quantized_copy

# For a layer's worst output. Int8 rounds weights and inputs by 0.7% each, and FP8 itself by 2.7%.
ROUNDING = 0.025


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_in_groups(tmp_path_factory.mktemp("llama"), "llama")


def test_blocks_as_deepseek_publishes_them(tmp_path, caplog, monkeypatch):
    source = tiny_in_groups(tmp_path / "float", "deepseek_v3")
    monkeypatch.setattr(_format._log, "handlers", [caplog.handler])
    _format._tell.cache_clear()
    # The latent's matrix has 80 rows, so its last block is short.
    errors = errors_by_layer(quantized_copy(source, tmp_path / "fp8", fp8((32, 32))))
    assert {"w13", "w2", "fused_qkv_a_proj"} <= {name.split(".")[-1] for name in errors}
    assert max(errors.values()) < ROUNDING, errors
    assert "converted to W8A8" in caplog.text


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
