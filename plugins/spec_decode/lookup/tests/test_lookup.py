"""Finding earlier text, and drafting from it."""

import itertools
import random
from functools import partial
from unittest import mock

import pytest
from vllm import SamplingParams

from vllm_cairn.drafting import Advance
from vllm_cairn.ledger import Request
from vllm_cairn_lookup._corpus import END, Corpus
from vllm_cairn_lookup._drafters import NgramDrafter, most_frequent
from vllm_cairn_testkit.engines import generate, statistics
from vllm_cairn_testkit.reference import TOLERANCE
from vllm_cairn_testkit.transcripts import (
    check_drafts,
    checked_engine,
    difference,
    plain_transcript,
    transcript,
)


def test_a_corpus_finds_what_a_search_of_its_latest_tokens_finds():
    text = random.Random(0).choices(range(6), k=1000)
    corpus = Corpus(300, 3)
    for start in range(0, len(text), 7):
        corpus.extend(text[start : start + 7])
    for ending in (text[end - 3 : end] for end in range(3, 1000, 13)):
        places = [place for place in range(999, 702, -1) if text[place - 3 : place] == ending]
        assert corpus.matches(ending) == [(3, place) for place in places]
    assert max(corpus.matches(text[800:830])) == (30, 830)
    assert corpus.read(830, 4) == text[830:834]


def test_a_draft_stops_where_its_text_does():
    corpus = Corpus(50, 1)
    corpus.extend([1, 2, 3, END, 4, 5])
    assert corpus.read(1, 4) == [2, 3]


def test_the_most_frequent_way_is_followed_while_it_is_likely():
    sequels = [[9, 9, 9], [1, 2, 3], [1, 2, 4], [1, 5], [1, 2, 4, 6]]
    assert most_frequent(sequels, 0.1) == [1, 2, 4, 6]
    assert most_frequent(sequels, 0.5) == [1, 2]


def test_ngrams(tiny_llama):
    spec = {"method": "ngram", "num_speculative_tokens": 3}
    check_drafts(tiny_llama, spec | {"prompt_lookup_min": 1, "prompt_lookup_max": 3})


def test_the_text_holds_while_pacing_pauses_and_resumes(tiny_llama):
    spec = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    depths = itertools.cycle((0, 0, 3, 0, 2))
    with mock.patch("vllm_cairn_verify._pacing.Pacer.next_depth", side_effect=depths):
        check_drafts(tiny_llama, spec, additional_config={"fixed_drafts": False})


@pytest.mark.parametrize("stored", [10000, 0])
def test_suffixes_come_from_earlier_responses_unless_none_are_kept(tiny_llama, stored):
    spec = {"method": "suffix", "suffix_decoding_max_cached_requests": stored}
    with checked_engine(tiny_llama, speculative_config=spec) as llm:
        first = statistics(llm)["drafts_accepted"]
        again = transcript(partial(generate, llm))
        second = statistics(llm)["drafts_accepted"] - first
    assert difference(again, plain_transcript(tiny_llama)) < TOLERANCE
    assert second > first + 40 if stored else second == first


def test_text_from_a_pause_is_drafted_from_afterwards():
    workshop = mock.MagicMock()
    workshop.ledger.__contains__.return_value = True
    workshop.device.settings.configure_mock(max_length=64, max_drafts=3)
    spec = workshop.settings.vllm_config.speculative_config
    spec.configure_mock(prompt_lookup_min=1, prompt_lookup_max=2)
    request = Request("a", 0, SamplingParams(), 0, 2, 2, 2, 0, [], arrival_tokens=(1, 2))
    drafter = NgramDrafter(workshop)
    *_, resumed, later = (
        drafter.draft([Advance(request, None, 0, [token])], None, depth)
        for token, depth in [(5, 0), (6, 0), (7, 0), (8, 0), (5, 3), (6, 3)]
    )
    assert (resumed.tokens, resumed.caught_up) == ([[6, 7, 8]], 4)
    assert (later.tokens, later.caught_up) == ([[7, 8, 5]], 0)
