"""A model with experts, served with no other model plugin installed."""

from vllm_cairn_testkit.architectures import check_architecture, tiny_architecture
from vllm_cairn_testkit.engines import portable_operations


def test_qwen3_moe_matches_transformers(tmp_path):
    counters = check_architecture(*tiny_architecture(tmp_path, "qwen3_moe"))
    assert counters["kernels"]["grouped_linear"]["cpu"] > 0
    assert portable_operations(counters) == []
