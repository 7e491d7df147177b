"""Mistakes that a card would punish, planted in the Ascend plugin. Each must fail the tests."""

from itertools import accumulate

import pytest
import torch_npu
from vllm import SamplingParams

from vllm_cairn_ascend import _capture
from vllm_cairn_ascend._kernels import _fused_attention as attention
from vllm_cairn_testkit.engines import engine, generate
from vllm_cairn_testkit.reference import Reference
from vllm_cairn_testkit.scenarios import random_prompt

TOLERANCE = 0.03


@pytest.fixture
def compare(wide_heads):
    """The comparison that the other tests make, in full graphs."""

    def run():
        config = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4]}
        params = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=3, seed=0)
        untried = {"additional_config": {"kernel_trial": False}}  # It would drop some of these.
        with engine(wide_heads, dtype="float16", compilation_config=config, **untried) as llm:
            outputs = generate(llm, [random_prompt(n, 256, n) for n in (9, 4, 20)], params)
        error = Reference(wide_heads).worst_error(outputs)
        assert error < TOLERANCE, "wrong log-probabilities"

    return run


def test_without_a_fault(compare):
    compare()


def test_stale_kv_lengths_in_a_replay(compare, monkeypatch):
    lengths, first = attention._lengths, []

    def stale(index, rows):
        if rows != 4 or not any(index.host_lengths) or index.host_query_starts[-1] != 4:
            return lengths(index, rows)
        first.append(lengths(index, rows))
        return first[0]

    monkeypatch.setattr(attention, "_lengths", stale)
    with pytest.raises(AssertionError, match="wrong log-probabilities"):
        compare()


def test_a_replay_without_an_update(compare, monkeypatch):
    monkeypatch.setattr(_capture._Segment, "update_tasks", lambda segment: None)
    with pytest.raises(RuntimeError, match="a hang"):
        compare()


def test_cumulative_kv_lengths(compare, monkeypatch):
    lengths = attention._lengths

    def cumulative(index, rows):
        right = lengths(index, rows)
        return right | {"actual_seq_lengths_kv": list(accumulate(right["actual_seq_lengths_kv"]))}

    monkeypatch.setattr(attention, "_lengths", cumulative)
    with pytest.raises(AssertionError, match="wrong log-probabilities"):
        compare()


def test_a_misspelt_operator_argument(compare, monkeypatch):
    monkeypatch.setattr(attention, "visibility", lambda *_: {"spars_mode": 3})
    with pytest.raises(RuntimeError, match="spars_mode"):
        compare()


def test_a_host_read_before_its_event(compare, monkeypatch):
    monkeypatch.setattr(torch_npu.npu.Event, "synchronize", lambda event: None)
    # What is read is the mark of memory that holds no value.
    with pytest.raises(AssertionError, match="not finite"):
        compare()


def test_a_stream_that_does_not_wait(compare, monkeypatch):
    monkeypatch.setattr(torch_npu.npu.Stream, "wait_stream", lambda stream, other: None)
    with pytest.raises(RuntimeError, match=r"without waiting|may be running"):
        compare()
