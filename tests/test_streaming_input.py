"""A session whose input comes in turns."""

import asyncio

import pytest
from vllm import SamplingParams
from vllm.engine.protocol import StreamingInput
from vllm.sampling_params import RequestOutputKind

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.engines import engines
from vllm_cairn_testkit.scenarios import random_prompt

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [None, NGRAM], ids=["plain", "drafts"])
def test_a_turn_that_overflows_is_dropped_and_the_session_goes_on(tmp_path, drafts):
    path, reference = tiny_architecture(tmp_path, "qwen3_next")
    first, large, last = (random_prompt(length, 256, length) for length in (150, 120, 20))
    kind = RequestOutputKind.DELTA
    params = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, output_kind=kind)

    async def turns():
        for tokens in first, large, last:
            yield StreamingInput({"prompt_token_ids": tokens})

    async def replies():
        found = [[]]
        async with asyncio.timeout(300):
            async for output in running.client.generate(turns(), params, "session"):
                for each in output.outputs:
                    found[-1] += each.token_ids
                    found += [[]] * bool(each.finish_reason)
        return found[:3]

    with engines(path, speculative_config=drafts, enforce_eager=True) as running:
        one, dropped, two = running.run(replies())
    assert (len(one), dropped, len(two)) == (12, [], 12)
    # vLLM leaves a turn's last token out of the session.
    for context, reply in (first, one), (first + one[:-1] + last, two):
        assert reference.logits(context + reply)[len(context) - 1 : -1].argmax(-1).tolist() == reply
