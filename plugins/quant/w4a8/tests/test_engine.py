"""W4A8 checkpoints against the floats that they stand for, and quantizing while loading."""

import pytest

from vllm_cairn_testkit.engines import engine, portable_operations, statistics
from vllm_cairn_testkit.format_checks import errors_by_layer, tiny_in_groups
from vllm_cairn_testkit.layer_probes import layer_errors, layer_outputs
from vllm_cairn_testkit.quantized_checkpoints import (
    compressed,
    modelslim_int8,
    modelslim_w4a8,
    quantized_copy,
)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return tiny_in_groups(tmp_path_factory.mktemp("deepseek"), "deepseek_v3")


def test_modelslim_mixes_schemes_by_layer(deepseek, tmp_path):
    def format_of(layer):
        if ".experts." in layer:
            return modelslim_w4a8(32 if "layers.2." in layer else -1)
        return None if "kv_b" in layer else modelslim_int8("W8A8_DYNAMIC")

    path = quantized_copy(deepseek, tmp_path / "model", modelslim_w4a8(), format_of)
    errors = errors_by_layer(path)
    assert len(errors) == 19
    assert max(errors.values()) < 1e-5, errors


def test_compressed_tensors(tmp_path):
    source = tiny_in_groups(tmp_path / "float", "llama")
    errors = errors_by_layer(quantized_copy(source, tmp_path / "ct", compressed(int8_inputs=True)))
    assert len(errors) == 8
    assert max(errors.values()) < 1e-5, errors


def test_floats_are_quantized_while_loading(deepseek):
    with engine(deepseek, enforce_eager=True) as llm:
        floats = layer_outputs(llm)
    with engine(deepseek, enforce_eager=True, quantization="w4a8") as llm:
        errors, counters = layer_errors(layer_outputs(llm), floats), statistics(llm)
    # Sixteen steps lose 8% of normal values. These are each layer's worst outputs.
    assert len(errors) == 19
    assert 0.05 < min(errors.values()) <= max(errors.values()) < 0.2, errors
    assert {"int4_linear", "int4_grouped_linear", "int8_embed"} <= counters["kernels"].keys()
    assert portable_operations(counters) == []
