"""A cache that ranks share out."""

import pytest
import torch
from vllm import SamplingParams

from vllm_cairn_dcp.ops import merge_attention
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import generate, refusal
from vllm_cairn_testkit.transcripts import checked_engine


def take_written_bytes(worker):
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    caches = [layer.impl.attention.cache for layer in layers]
    parts = [part[1:] for c in caches for part in (c.keys, c.values)]  # Block 0 is no request's.
    written = sum(part.itemsize * int(part.count_nonzero()) for part in parts)
    for part in parts:
        part.zero_()
    return written


@pytest.mark.parametrize(
    ("ranks", "run", "tokens"),
    [(2, 1, [51, 50]), pytest.param(4, 8, [29, 24, 24, 24], marks=pytest.mark.slow)],
)
def test_each_rank_keeps_its_share_of_a_request(tiny_llama, ranks, run, tokens):
    layout = {"tensor_parallel_size": ranks, "decode_context_parallel_size": ranks}
    small = {"kv_cache_memory_bytes": 4 << 20, "enforce_eager": True}
    with checked_engine(tiny_llama, **layout, **small, cp_kv_cache_interleave_size=run) as llm:
        llm.collective_rpc(take_written_bytes)
        generate(llm, [[255] * 101], SamplingParams(max_tokens=1))
        written = llm.collective_rpc(take_written_bytes)
    token_bytes = 2 * 2 * 16 * 4  # Layers, a key and a value, the one head's width, fp32.
    assert written == [n * token_bytes for n in tokens]


def test_merged_parts_are_the_attention_over_all_keys():
    scores, values = torch.randn(3, 5, 4, 7), torch.randn(3, 7, 16)
    parts = torch.einsum("pthk,pkw->pthw", scores.softmax(-1), values)
    whole = scores.permute(1, 2, 0, 3).flatten(2).softmax(-1) @ values.flatten(0, 1)
    torch.testing.assert_close(merge_attention(parts, scores.logsumexp(-1)), whole)


def test_a_model_with_nothing_but_windows_is_refused(tmp_path):
    path = tiny_checkpoint(tmp_path, "mistral", sliding_window=20)
    message = refusal(path, tensor_parallel_size=4, decode_context_parallel_size=2)
    assert "sliding windows" in message


def test_runs_that_do_not_fill_a_block(tiny_llama):
    layout = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    message = refusal(tiny_llama, **layout, block_size=16, cp_kv_cache_interleave_size=7)
    assert "--cp-kv-cache-interleave-size 8" in message
