"""Whole engines against transformers, in every way that the scheduler can run a request."""

import pytest
from vllm import SamplingParams

from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate, portable_operations, statistics
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import CRAMPED, errors_by_scenario, random_prompt

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


@pytest.mark.parametrize(
    "replayed", [pytest.param(False, marks=pytest.mark.slow), True], ids=["eager", "replayed"]
)
@pytest.mark.parametrize(
    "model",
    [
        "tiny_qwen3",
        "tiny_windowed",
        *(pytest.param(m, marks=pytest.mark.slow) for m in (SMOLLM2, GPT2)),
    ],
)
def test_fp32_matches_transformers(model, replayed, request):
    path = request.getfixturevalue(model) if model.startswith("tiny") else model
    with engine(path, enforce_eager=not replayed, **CRAMPED) as llm:
        errors = errors_by_scenario(llm, Reference(path))
        counters = statistics(llm)
    print(model, "replayed" if replayed else "eager", errors)

    assert all(error < TOLERANCE for error in errors.values()), errors
    assert portable_operations(counters) == []
    assert counters["kernels"]["paged_attention"]["cpu"] > 0
    if replayed:
        assert counters["graph_replays"] > 50
        assert counters["graph_misses"] == 1  # The eager step before capture.
    else:
        assert "graph_replays" not in counters
    if replayed and model in (SMOLLM2, "tiny_qwen3"):
        assert counters["graph_callbacks"] == 0


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.25), ("float16", 0.03)])
def test_16_bit_dtypes_stay_close_to_fp32(tiny_qwen3, dtype, tolerance):
    with engine(tiny_qwen3, dtype=dtype, **CRAMPED) as llm:
        errors = errors_by_scenario(llm, Reference(tiny_qwen3))
        kernels = statistics(llm)["kernels"]
    assert all(1e-4 < error < tolerance for error in errors.values()), errors
    assert all(list(calls) == ["cpu"] for calls in kernels.values())


def test_synchronous_scheduling(tiny_llama):
    with engine(tiny_llama, async_scheduling=False, **CRAMPED) as llm:
        errors = errors_by_scenario(llm, Reference(tiny_llama))
    assert all(error < TOLERANCE for error in errors.values()), errors


@pytest.mark.parametrize(
    "model_type", [pytest.param("qwen2", marks=pytest.mark.slow), "phi"]
)  # Phi's head gets a bias while loading.
def test_a_model_of_vllms_transformers_backend(tmp_path, model_type):
    model = tiny_checkpoint(tmp_path, model_type)
    with engine(model, model_impl="transformers", **CRAMPED) as llm:
        errors = errors_by_scenario(llm, Reference(model))
        assert statistics(llm)["graph_replays"] > 50
    assert all(error < TOLERANCE for error in errors.values()), errors


def test_the_comparison_notices_one_wrong_cache_block(tiny_qwen3):
    prompt = random_prompt(70, 256, seed=1)
    params = SamplingParams(max_tokens=4, logprobs=5, seed=1, ignore_eos=True)
    with engine(tiny_qwen3) as llm:
        generate(llm, [prompt], params)
        llm.collective_rpc(lambda worker: worker._state.caches.zero([1]))
        outputs = generate(llm, [prompt], params)
    assert Reference(tiny_qwen3).worst_error(outputs) > 50 * TOLERANCE
