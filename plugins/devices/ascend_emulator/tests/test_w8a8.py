"""W8A8 through torch_npu's quantized operators."""

from collections import Counter
from functools import partial

import pytest

from vllm_cairn_ascend_emulator import counters
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.engines import engine, generate, portable_operations, statistics
from vllm_cairn_testkit.int8_checkpoints import compressed_tensors_copy, modelslim_copy
from vllm_cairn_testkit.int8_oracle import NOISE, layer_errors, typical_error
from vllm_cairn_testkit.reference import Reference

# A few roundings of the output. Experts' scales are rounded to bf16 too.
LIMITS = {"float16": 1e-3, "bfloat16": 1e-2}
QUANTIZING = {"npu_quantize", "npu_dynamic_quant", "npu_quant_matmul", "npu_format_cast"}


def int8_without_kernels(llm):
    return [name for name in portable_operations(statistics(llm)) if "int8" in name]


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
def test_every_layer_of_a_modelslim_checkpoint(tmp_path, dtype):
    source, _ = tiny_architecture(tmp_path / "float", "deepseek_v3", num_hidden_layers=2)
    path = modelslim_copy(source, tmp_path / "int8", bits=dtype == "float16")
    before = Counter(counters()["calls"])
    with engine(path, dtype=dtype, enforce_eager=True) as llm:
        errors = layer_errors(llm, path)
        assert int8_without_kernels(llm) == []
    assert len(errors) > 25
    assert max(errors.values()) < LIMITS[dtype], errors
    assert {*QUANTIZING, "npu_grouped_matmul"} <= set(Counter(counters()["calls"]) - before)


@pytest.mark.slow
@pytest.mark.parametrize("static", [False, True])
def test_every_layer_of_a_compressed_tensors_checkpoint(wide_heads, tmp_path, static):
    path = compressed_tensors_copy(wide_heads, tmp_path, static)
    options = {"weight_nz_mode": 0}
    with engine(path, dtype="float16", enforce_eager=True, additional_config=options) as llm:
        errors = layer_errors(llm, path)
    assert len(errors) == 8
    assert max(errors.values()) < LIMITS["float16"], errors


def test_quantizing_while_loading_in_graphs(wide_heads):
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [8]}
    with engine(wide_heads, dtype="float16", quantization="w8a8", compilation_config=graphs) as llm:
        assert typical_error(partial(generate, llm), Reference(wide_heads)) < NOISE
        assert statistics(llm)["graph_replays"]
        assert "int8_embed" in statistics(llm)["kernels"]
        assert int8_without_kernels(llm) == []
