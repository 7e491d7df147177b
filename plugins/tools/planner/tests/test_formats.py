"""The memory and the kernels that are planned for each format of weights."""

import json

import pytest

from vllm_cairn_planner.results import Workload

slow = pytest.mark.slow

FLAGS = "--max-model-len", 4096, "--max-num-seqs", 4, "--enforce-eager"
# Two layers of Qwen3-30B-A3B, and the weights in their experts and in their attention.
SPARSE = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "dtype": "bfloat16"}
SPARSE |= {"num_hidden_layers": 2, "head_dim": 128}
IN_EXPERTS, IN_ATTENTION = 2 * 128 * 3 * 2048 * 768, 2 * 2048 * 128 * (32 + 4 + 4 + 32)
LATENT = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
LATENT |= {"dtype": "bfloat16", "num_hidden_layers": 2, "first_k_dense_replace": 1}
LATENT |= {"n_routed_experts": 32, "num_nextn_predict_layers": 1}


def compressed(**inputs):
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs or None}
    said = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return said | {"config_groups": {"group_0": group}}


@pytest.fixture(scope="module")
def sparse(folder_with):
    return folder_with(SPARSE)


@pytest.fixture(scope="module")
def in_floats(plan, sparse):
    return plan(sparse, *FLAGS, workloads=[]).memory[0].weights


def products_of(made):
    """Those with quantized weights. None of them may be portable."""
    assert made.refusals == []
    packings = {name for name in made.kernels if name.startswith("pack_")} - {"pack_weight"}
    assert all(made.kernels[name] in (["ascend"], ["triton"]) for name in packings)
    return {name.removeprefix("pack_") for name in packings}


# The bytes of a weight, with its scales, among the experts and elsewhere. Experts in groups share
# one layer's zeros for offsets, and have their zero points as floats.
@pytest.mark.parametrize(
    ("declared", "products", "of_experts", "of_others"),
    [
        ("w4a8", {"int4", "int8"}, 0.509, 1),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, {"wna16"}, 0.5 + 5 / 128, 0.53),
        pytest.param("gptq", {"wna16"}, 0.5 + 3 / 128, 0.52, marks=slow),
        pytest.param("w4a16", {"wna16"}, 0.5 + 3 / 128, 0.52, marks=slow),
        pytest.param(compressed(), {"wna16"}, 0.5 + 3 / 32, 0.56, marks=slow),
        pytest.param(
            compressed(num_bits=8, strategy="token", dynamic=True),
            *({"int4"}, 0.5 + 3 / 32, 0.56),
            marks=slow,
        ),
        pytest.param({"quant_method": "mxfp4"}, {"mxfp4"}, 0.5 + 1 / 32, 2, marks=slow),
        pytest.param("fp8", {"int8"}, 1, 1, marks=slow),
    ],
)
def test_memory(plan, folder_with, sparse, in_floats, declared, products, of_experts, of_others):
    if isinstance(declared, str):
        made = plan(sparse, *FLAGS, weights=declared, workloads=[])
    else:
        made = plan(folder_with(SPARSE | {"quantization_config": declared}), *FLAGS, workloads=[])
    assert products_of(made) == products
    saved = (2 - of_experts) * IN_EXPERTS + (2 - of_others) * IN_ATTENTION
    assert in_floats - made.memory[0].weights == pytest.approx(saved, rel=0.002)


def test_a_dense_model_gets_w4a8_while_loading(plan, shallow):
    named = plan(shallow, *FLAGS, "--quantization", "ascend", weights="w4a8", workloads=[])
    by_flag = plan(shallow, *FLAGS, "--quantization", "w4a8", workloads=[])
    assert products_of(named) == {"int4", "int8"}
    assert named.memory == by_flag.memory
    assert "--quantization w4a8" in named.assumptions[0]


@pytest.mark.parametrize("method", ["ascend", pytest.param("compressed-tensors", marks=slow)])
def test_static_w8a8_keeps_a_scale_and_an_offset_for_each_input(plan, sparse, method):
    flags = sparse, *FLAGS, "--quantization", method
    static, dynamic = (plan(*flags, weights=w, workloads=[]) for w in ("w8a8-static", "w8a8"))
    assert products_of(static) == {"int8"}
    inputs, outputs = 2 * (2048 + 4096), 2 * (5120 + 2048)  # Of attention. Experts stay dynamic.
    # Both are kept in 32 bits, and in 16 for the operator that rounds within a norm.
    assert static.memory[0].weights - dynamic.memory[0].weights == 12 * inputs + 4 * outputs


@slow
@pytest.mark.parametrize(("config", "gain"), [(SPARSE, 2), (LATENT, 1.8)])
def test_an_int8_cache(plan, folder_with, config, gain):
    model = folder_with(config)
    floats, int8 = (plan(model, *FLAGS, weights=w, workloads=[]) for w in ("w4a8", "w4a8c8"))
    assert int8.cache.tokens == pytest.approx(gain * floats.cache.tokens, rel=0.03)


@slow
def test_mtps_experts_keep_eight_bits(plan, folder_with):
    spec = {"method": "mtp", "num_speculative_tokens": 1}
    flags = folder_with(LATENT), *FLAGS, "--speculative-config", spec
    made = plan(*flags, weights="w4a8", workloads=[Workload("decode", 1, 8)])
    assert made.kernels["int4_grouped_linear"] == made.kernels["int8_grouped_linear"] == ["ascend"]


@slow
def test_a_group_that_a_rank_would_cut_is_refused(plan, sparse):
    (refused,) = plan(sparse, *FLAGS, "-tp", 4, weights="awq").refusals
    assert "group size of 128" in refused
    assert plan(sparse, *FLAGS, "-tp", 4, "-ep", weights="awq", workloads=[]).starts


def test_a_broken_config_is_named_under_any_format(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3", "hidden_size": "8"}))
    assert str(tmp_path / "config.json") in plan(tmp_path, weights="w4a8").refusals[0]
