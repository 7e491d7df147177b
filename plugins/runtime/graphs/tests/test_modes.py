"""vLLM's graph settings, on real engines."""

import pytest
from vllm import SamplingParams

from vllm_cairn_testkit.engines import engine, generate, statistics
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import CRAMPED, errors_by_scenario

LAYERS = 2


def counted(llm, prompt_length, output_length, requests=1):
    """The replays, callbacks and misses of one run."""
    before = statistics(llm)
    params = SamplingParams(max_tokens=output_length, ignore_eos=True)
    generate(llm, [[number] * prompt_length for number in range(requests)], params)
    after = statistics(llm)
    names = "graph_replays", "graph_callbacks", "graph_misses"
    return tuple(after.get(name, 0) - before.get(name, 0) for name in names)


@pytest.mark.parametrize(
    ("mode", "counts"),
    [
        ("NONE", (0, 0, 0)),
        ("PIECEWISE", (4, 4 * LAYERS, 0)),
        ("FULL_DECODE_ONLY", (3, 0, 1)),
        ("FULL", (4, 0, 0)),
        ("FULL_AND_PIECEWISE", (4, LAYERS, 0)),
        (None, (4, 0, 0)),
    ],
)
def test_each_mode_replays_what_it_names(tiny_llama, mode, counts):
    config = {"cudagraph_mode": mode} if mode else {}
    with engine(tiny_llama, compilation_config=config, **CRAMPED) as llm:
        assert counted(llm, prompt_length=11, output_length=4) == counts
        errors = errors_by_scenario(llm, Reference(tiny_llama))
    assert all(error < TOLERANCE for error in errors.values()), errors


@pytest.mark.parametrize(
    "arguments",
    [
        {"enforce_eager": True},
        {"enforce_eager": True, "compilation_config": {"cudagraph_mode": "FULL"}},
        {"optimization_level": 0},
    ],
)
def test_turning_graphs_off(tiny_llama, arguments):
    with engine(tiny_llama, **arguments) as llm:
        assert "graphs" not in statistics(llm)


def test_capture_sizes_pad_smaller_steps_and_leave_larger_ones_eager(tiny_llama):
    config = {"cudagraph_capture_sizes": [4, 12]}
    with engine(tiny_llama, compilation_config=config, max_num_seqs=16) as llm:
        assert statistics(llm)["graphs"] == 2
        assert counted(llm, prompt_length=12, output_length=2) == (2, 0, 0)
        assert counted(llm, prompt_length=13, output_length=2) == (1, 0, 1)


def test_decode_graphs_pad_with_rows(tiny_llama):
    config = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [6]}
    with engine(tiny_llama, compilation_config=config, **CRAMPED) as llm:
        assert statistics(llm)["graphs"] == 1
        assert counted(llm, prompt_length=2, output_length=3, requests=3) == (2, 0, 1)
        assert counted(llm, prompt_length=2, output_length=3, requests=7) == (0, 0, 3)
        errors = errors_by_scenario(llm, Reference(tiny_llama))
    assert all(error < TOLERANCE for error in errors.values()), errors


def test_a_largest_size(tiny_llama):
    with engine(tiny_llama, compilation_config={"max_cudagraph_capture_size": 16}) as llm:
        assert counted(llm, prompt_length=16, output_length=1) == (1, 0, 0)
        assert counted(llm, prompt_length=17, output_length=1) == (0, 0, 1)
