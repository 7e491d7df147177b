"""The fused projections of latent attention, beside other features."""

import pytest
from vllm import SamplingParams

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.engines import engine, generate, statistics
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.scenarios import random_prompt

pytestmark = pytest.mark.slow

SIZES = {
    **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"hidden_size": 6144, "q_lora_rank": 1536, "num_hidden_layers": 1, "head_dim": 64},
    **{"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1},
}
TOLERANCE = 0.25
PROMPTS = [random_prompt(length, 256, length) for length in (140, 3)]
PARAMS = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=3, seed=0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_architecture(tmp_path_factory.mktemp("wide"), "deepseek_v3", **SIZES)


def serving(path, options, **arguments):
    limits = {"max_model_len": 256, "max_num_batched_tokens": 256, "max_num_seqs": 2}
    fixed = {"dtype": "bfloat16", "tokenizer_mode": "hf", "enforce_eager": True} | limits
    options = arguments.pop("additional_config", {}) | options
    return engine(path, additional_config=options, **(arguments | fixed))


def test_a_cache_moves_between_an_engine_that_fuses_and_one_that_does_not(model, tmp_path):
    path, reference = model
    files = {"shared_storage_path": str(tmp_path)}
    transfer = {"kv_connector": "ExampleConnector", "kv_connector_extra_config": files}
    for role, fuses in ("kv_producer", False), ("kv_consumer", True):
        connected = transfer | {"kv_role": role}
        with serving(path, {"enable_mlapo": fuses}, kv_transfer_config=connected) as llm:
            outputs = generate(llm, PROMPTS[:1], PARAMS)
            assert ("preprocess" in statistics(llm)["kernels"]) == fuses
        assert reference.worst_error(outputs) < TOLERANCE
    assert outputs[0].num_cached_tokens == 128


def test_no_matrix_is_held_twice_and_both_levels_of_sleep_restore_them(model):
    path, reference = model

    def held_by_layers(module):
        plain = "fused_qkv_a_proj", "q_b_proj"
        layers = [layer for name, layer in module.named_modules() if name.endswith(plain)]
        return [(layer.weight.numel(), layer.quant_method) for layer in layers]

    options = {"enable_mlapo": True, "weight_nz_mode": 2}
    with serving(path, options, enable_sleep_mode=True) as llm:
        assert llm.apply_model(held_by_layers) == [[(0, None)] * 2]
        for level in 1, 2:
            llm.sleep(level)
            llm.wake_up()
            assert reference.worst_error(generate(llm, PROMPTS, PARAMS)) < TOLERANCE
        assert list(statistics(llm)["kernels"]["preprocess"]) == ["ascend"]


def test_matrices_that_are_quantized_while_loading_are_not_fused(model):
    path, reference = model
    with serving(path, {}, quantization="w8a8") as llm:
        outputs = generate(llm, PROMPTS, PARAMS)
        assert "preprocess" not in statistics(llm)["kernels"]
    assert reference.errors(outputs).median() < TOLERANCE


@pytest.mark.parametrize("layout", ["TP2+DCP2", "PCP2", "TP2+SP"])
def test_with_caches_prompts_or_tokens_shared_out(model, monkeypatch, layout):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    path, reference = model
    arguments = arguments_for(layout, "NONE") | {"kv_cache_memory_bytes": 32 << 20}
    with serving(path, {"enable_mlapo": True}, **arguments) as llm:
        outputs = generate(llm, PROMPTS, PARAMS)
        assert list(statistics(llm)["kernels"]["preprocess"]) == ["ascend"]
    assert reference.worst_error(outputs) < TOLERANCE
