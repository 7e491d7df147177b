"""Several emulated cards, each in a process of its own."""

import pytest
from vllm import SamplingParams

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, engines, generate, portable_operations, statistics
from vllm_cairn_testkit.reference import Reference
from vllm_cairn_testkit.scenarios import random_prompt

SERVING = {
    "dtype": "float16",
    "max_model_len": 400,
    "compilation_config": {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4]},
}
PARAMS = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=3, seed=0)
PROMPTS = [random_prompt(length, 256, length) for length in (1, 9, 300)]
TP2 = {"tensor_parallel_size": 2}


@pytest.fixture(autouse=True)
def forked(monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")  # Quicker, and CANN is not here.


@pytest.fixture(scope="module")
def fusable(tmp_path_factory):
    """Its matrices are deep enough for the fused products, and its one KV head can be shared."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_key_value_heads": 1}
    return tiny_checkpoint(tmp_path_factory.mktemp("fusable"), "qwen3", head_dim=128, **sizes)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("layout", "operations"),
    [
        ({"pipeline_parallel_size": 2}, set()),
        slow(TP2 | {"pipeline_parallel_size": 2}, {"all_reduce"}),
        slow(TP2 | {"additional_config": {"enable_matmul_allreduce": True}}, {"linear_sum"}),
        slow(
            TP2 | {"additional_config": {"enable_flashcomm1": True}},
            {"gather_linear", "linear_scatter"},
        ),
        slow(TP2 | {"additional_config": {"enable_flashcomm2_parallel_size": 1}}, {"all_to_all"}),
        slow(TP2 | {"decode_context_parallel_size": 2}, {"merge_attention", "span_attention"}),
        slow({"prefill_context_parallel_size": 2}, {"all_gather"}),
    ],
    ids=["PP2", "PP2+TP2", "fused sums", "SP", "FlashComm2", "DCP2", "PCP2"],
)
def test_a_layout_in_full_graphs(fusable, layout, operations):
    with engine(fusable, **SERVING, **layout, max_num_batched_tokens=280) as llm:
        outputs = generate(llm, PROMPTS, PARAMS)
        counted = statistics(llm)
    assert Reference(fusable).worst_error(outputs) < 0.03
    assert counted["graph_replays"] > 5
    # A sharded cache's long rows are attended to from the host.
    assert counted["graph_callbacks"] == 0 or "merge_attention" in operations
    served = set(counted["kernels"]) - set(portable_operations(counted))
    assert operations | {"paged_attention"} <= served


@pytest.mark.slow
def test_two_engines_reach_their_experts_by_mc2_and_then_by_all_to_all(tmp_path):
    # Every expert is chosen, or rounding could tip a choice.
    sizes = {"num_experts": 4, "num_experts_per_tok": 4, "head_dim": 64}
    path, reference = tiny_architecture(tmp_path, "qwen3_moe", **sizes)
    with engines(path, **SERVING, data_parallel_size=2, enable_expert_parallel=True) as both:
        outputs = both.generate(PROMPTS[:1], [PARAMS]) + both.generate(PROMPTS, [PARAMS] * 3)
        counters = both.statistics()
    assert reference.worst_error(outputs) < 0.06
    for counted in counters:
        assert counted["kernels"]["exchange_on_device"]["ascend"] > 0
        assert counted["all_to_all_exchanges"] > 0
        assert (counted["graph_replays"] > 10, counted["graph_callbacks"]) == (True, 0)
