"""The guesses alone, and real engines that verify them."""

from vllm_cairn_testkit.architectures import check_architecture
from vllm_cairn_testkit.reference import Reference
from vllm_cairn_testkit.transcripts import check_drafts

from vllm_cairn_echo import METHOD
from vllm_cairn_echo._drafter import Pairs

SPEC = {"method": METHOD, "num_speculative_tokens": 3}


def test_the_latest_successors_are_followed():
    pairs = Pairs([1, 9, 1, 2, 3])
    assert pairs.guess(4) == []
    pairs.extend([1])
    assert pairs.guess(4) == [2, 3, 1, 2]


def test_drafts_stand_and_fail_without_changing_the_text(tiny_llama):
    counters = check_drafts(tiny_llama, SPEC)
    assert 0 < counters["drafts_accepted"] < counters["drafts_verified"]


def test_it_matches_transformers_however_requests_are_scheduled(tiny_llama):
    counters = check_architecture(tiny_llama, Reference(tiny_llama), speculative_config=dict(SPEC))
    assert counters["drafts_verified"] > 0
