"""A session whose input comes in turns."""

import asyncio
from uuid import uuid4

import pytest
from vllm import SamplingParams
from vllm.engine.protocol import StreamingInput
from vllm.sampling_params import RequestOutputKind

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.engines import engines
from vllm_cairn_testkit.scenarios import random_prompt

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}
GREEDY = {"max_tokens": 12, "temperature": 0, "output_kind": RequestOutputKind.DELTA}
SLOW = pytest.mark.slow


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("qwen3_next", {"enable_prefix_caching": True}), id="states"),
        pytest.param(("qwen3_next", {"enable_prefix_caching": False}), id="uncached", marks=SLOW),
        pytest.param(("qwen3_next", {"async_scheduling": False}), id="in-step", marks=SLOW),
        pytest.param(("qwen3_next", {"speculative_config": NGRAM}), id="drafts", marks=SLOW),
        pytest.param(("deepseek_v4", {"speculative_config": NGRAM}), id="windows", marks=SLOW),
        pytest.param(("deepseek_v4", {}), id="compressed", marks=SLOW),
    ],
)
def session(request, tmp_path_factory):
    """A function from a session's turns to its replies, and one that checks a reply."""
    architecture, arguments = request.param
    path, reference = tiny_architecture(tmp_path_factory.mktemp("model"), architecture)

    async def replies(turns, params, waits):
        async def inputs():
            for number, tokens in enumerate(turns):
                while waits and len(found) <= number:
                    await asyncio.sleep(0.05)
                # vLLM extends the list that it is given.
                yield StreamingInput({"prompt_token_ids": list(tokens)})

        found = [[]]
        async with asyncio.timeout(300):
            async for output in running.client.generate(inputs(), params, uuid4().hex):
                for each in output.outputs:
                    found[-1] += each.token_ids
                    found += [[]] * bool(each.finish_reason)
        return found[: len(turns)]

    def check(context, reply):
        assert reference.logits(context + reply)[len(context) - 1 : -1].argmax(-1).tolist() == reply

    def run(*turns, waits=False, **params):
        """With `waits`, each turn is sent only after the reply to the one before."""
        return running.run(replies(turns, SamplingParams(**GREEDY, **params), waits))

    with engines(path, enforce_eager=True, **arguments) as running:
        yield run, check


def test_a_turn_that_overflows_is_dropped_and_the_session_goes_on(session):
    replies, check = session
    first, large, last = (random_prompt(length, 256, length) for length in (150, 120, 20))
    one, dropped, two = replies(first, large, last, ignore_eos=True)
    assert (len(one), dropped, len(two)) == (12, [], 12)
    check(first, one)
    check(first + one[:-1] + last, two)  # vLLM leaves a turn's last token out of the session.


@pytest.mark.parametrize("waits", [False, True], ids=["queued", "paused"])
def test_a_turn_that_ends_at_a_stop_token_leaves_no_later_step_in_the_cache(session, waits):
    replies, check = session
    turns = [random_prompt(length, 256, length) for length in (150, 20, 3)]
    for number, stop in enumerate(replies(turns[0], ignore_eos=True)[0][2:7]):
        scores = 1 if number == 4 else None  # They skip the prefix cache.
        context, found = (
            [],
            replies(*turns, waits=waits, stop_token_ids=[stop], prompt_logprobs=scores),
        )
        assert len(found[0]) < 12
        for turn, reply in zip(turns, found, strict=True):
            check(context + turn, reply)
            context += turn + reply[:-1]
