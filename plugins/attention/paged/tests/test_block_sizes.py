"""Engines with only this plugin and a device."""

import pytest

from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, statistics
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import CRAMPED, errors_by_scenario


@pytest.mark.parametrize(
    ("block_size", "blocks", "path"), [(16, 20, "cpu"), (48, 8, "cpu"), (8, 40, "portable")]
)
def test_a_block_size_gets_the_kernel_or_the_portable_path(tiny_llama, block_size, blocks, path):
    sizes = {"block_size": block_size, "num_gpu_blocks_override": blocks}
    with engine(tiny_llama, **(CRAMPED | sizes)) as llm:
        errors = errors_by_scenario(llm, Reference(tiny_llama))
        assert list(statistics(llm)["kernels"]["paged_attention"]) == [path]
    assert all(error < TOLERANCE for error in errors.values()), errors


def test_a_window_with_heads_too_narrow_for_the_kernel(tmp_path):
    model = tiny_checkpoint(tmp_path, "gemma2", head_dim=24, sliding_window=9)
    with engine(model, **CRAMPED) as llm:
        errors = errors_by_scenario(llm, Reference(model))
        assert list(statistics(llm)["kernels"]["paged_attention"]) == ["portable"]
    assert all(error < TOLERANCE for error in errors.values()), errors
