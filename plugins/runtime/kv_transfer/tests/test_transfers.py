"""One engine's caches in another, through vLLM's connector that uses files."""

import pytest
from vllm import SamplingParams

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.engines import engine, generate, refusal, statistics
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import random_prompt

PROMPTS = [random_prompt(length, 256, length) for length in (140, 150, 200)]
PARAMS = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=3, seed=0)


def through(folder, role, **options):
    extra = {"shared_storage_path": str(folder)}
    transfer = {"kv_connector": "ExampleConnector", "kv_connector_extra_config": extra}
    return {
        "kv_transfer_config": transfer | {"kv_role": role},
        "block_size": 128,
        "compilation_config": {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [2, 16]},
        **options,
    }


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("qwen3", {}, id="dense"),
        pytest.param("deepseek_v3", {}, marks=pytest.mark.slow, id="latent"),
        pytest.param(
            "qwen3",
            {"pipeline_parallel_size": 2},
            marks=[pytest.mark.slow, pytest.mark.host],
            id="pp2",
        ),
    ],
)
def test_decoding_from_anothers_prefill_and_from_a_lost_one(tiny_qwen3, tmp_path, name, options):
    path = tiny_qwen3 if name == "qwen3" else tiny_architecture(tmp_path / "model", name)[0]
    reference, store = Reference(path), tmp_path / "store"
    with engine(path, **through(store, "kv_producer")) as llm:
        expected = generate(llm, PROMPTS[:1], PARAMS)
        kept = set(store.iterdir())
        expected += generate(llm, PROMPTS[1:], PARAMS)
    lost = min(set(store.iterdir()) - kept)
    max(lost.iterdir()).unlink()

    with engine(path, **through(store, "kv_consumer", **options)) as llm:
        outputs = generate(llm, PROMPTS[:1], PARAMS)
        assert (outputs[0].num_cached_tokens, statistics(llm)["recomputed_tokens"]) == (128, 0)
        outputs += generate(llm, PROMPTS[1:], PARAMS)
        assert statistics(llm)["recomputed_tokens"] >= 128
    assert [o.outputs[0].token_ids for o in outputs] == [o.outputs[0].token_ids for o in expected]
    assert reference.worst_error(outputs) < TOLERANCE


def test_ranks_that_would_share_one_file_are_refused(tiny_qwen3, tmp_path):
    arguments = through(tmp_path, "kv_both", tensor_parallel_size=2)
    assert "one file" in refusal(tiny_qwen3, **arguments)


def test_a_prompt_that_two_steps_share_is_not_stored_in_part(tiny_qwen3, tmp_path):
    with engine(tiny_qwen3, **through(tmp_path, "kv_producer", max_num_batched_tokens=100)) as llm:
        generate(llm, PROMPTS[:1], PARAMS)
    with engine(tiny_qwen3, **through(tmp_path, "kv_consumer")) as llm:
        assert Reference(tiny_qwen3).worst_error(generate(llm, PROMPTS[:1], PARAMS)) < TOLERANCE
