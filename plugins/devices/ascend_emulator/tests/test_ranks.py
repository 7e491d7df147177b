"""Several emulated cards, each in a process of its own."""

import pytest
from vllm import SamplingParams

from vllm_cairn_testkit.engines import engine, generate, statistics
from vllm_cairn_testkit.reference import Reference
from vllm_cairn_testkit.scenarios import random_prompt


@pytest.mark.parametrize(("tp", "pp"), [(1, 2), (2, 2)])
def test_a_layout_in_full_graphs(wide_heads, monkeypatch, tp, pp):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")  # Quicker, and CANN is not here.
    graphs = {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4]}
    layout = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
    params = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=3, seed=0)
    with engine(wide_heads, dtype="float16", compilation_config=graphs, **layout) as llm:
        outputs = generate(llm, [random_prompt(n, 256, n) for n in (1, 9, 130)], params)
        counted = statistics(llm)
    assert Reference(wide_heads).worst_error(outputs) < 0.03
    assert (counted["graph_replays"] > 5, counted["graph_callbacks"]) == (True, 0)
    assert ("all_reduce" in counted["kernels"]) == (tp > 1)
