"""Prompts that are cut among ranks."""

import pytest

from vllm_cairn.step import Kind, Row
from vllm_cairn_pcp._split import pieces_of
from vllm_cairn_testkit.engines import tokens_by_rank
from vllm_cairn_testkit.transcripts import checked_engine

NORM = "model.layers.1.input_layernorm"


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("count", [17, 100, 1001])
def test_the_pieces_cover_a_row_once_and_have_as_much_to_attend_to(count, ranks):
    row = Row(Kind.PREFILL, None, 5, count)
    shares = [
        [
            position
            for piece in pieces_of(row, rank, ranks)
            for position in range(piece.start, piece.stop)
        ]
        for rank in range(ranks)
    ]
    assert sorted(position for share in shares for position in share) == list(range(5, row.stop))
    keys = [sum(share) for share in shares]
    assert max(keys) - min(keys) <= 2 * row.stop


def test_each_rank_computes_its_share_of_a_prompt(tiny_qwen3):
    with checked_engine(tiny_qwen3, prefill_context_parallel_size=2, enforce_eager=True) as llm:
        assert tokens_by_rank(llm, NORM, 41) == [21, 20]


@pytest.mark.slow
def test_three_ranks_with_sliding_windows(tiny_windowed):
    with checked_engine(tiny_windowed, prefill_context_parallel_size=3, enforce_eager=True) as llm:
        assert tokens_by_rank(llm, NORM, 42) == [14, 14, 14]
