"""MiniMax-M3 against transformers, on prompts far longer than its selection."""

from vllm_cairn_testkit.architectures import check_architecture
from vllm_cairn_testkit.engines import portable_operations
from vllm_cairn_testkit.minimax_m3 import tiny_m3_text


def test_it_matches_transformers(tmp_path):
    counters = check_architecture(*tiny_m3_text(tmp_path))
    assert {"select_blocks", "paged_attention"} <= set(counters["kernels"])
    assert portable_operations(counters) == []
    assert counters["graph_replays"] > 50
