"""The same requests to two engines, which must give the same answers."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from vllm import RequestOutput, SamplingParams

from vllm_cairn_testkit.engines import Engines, engine, engines, generate
from vllm_cairn_testkit.reference import TOLERANCE
from vllm_cairn_testkit.scenarios import random_prompt

__all__ = ["LONG_PROMPT", "check_drafts", "check_transcript"]

Ask = Callable[[Sequence[Sequence[int]], Sequence[SamplingParams]], list[RequestOutput]]

CHUNKED: dict[str, Any] = {
    "max_model_len": 400,
    "max_num_batched_tokens": 67,
    "kv_cache_memory_bytes": 128 << 20,
    "enable_prefix_caching": True,
    "tokenizer_mode": "hf",
}
"""Engine arguments under which `transcript` gets its chunks and its prefix hits."""

SHORT_PROMPTS = [random_prompt(length, 256, length) for length in (1, 2, 17, 23, 38)]
LONG_PROMPT = random_prompt(301, 256, seed=0)


def transcript(ask: Ask) -> list[RequestOutput]:
    """Greedy and seeded requests: tiny and odd prompts together, then chunks, then prefix hits."""

    def run(*prompts: Sequence[int]) -> list[RequestOutput]:
        params = [
            SamplingParams(
                max_tokens=5 + 3 * number,
                ignore_eos=True,
                logprobs=3,
                seed=number,
                temperature=heat,
            )
            for heat in (0, 1)
            for number in range(len(prompts))
        ]
        return ask([*prompts, *prompts], params)

    outputs = run(*SHORT_PROMPTS) + run(LONG_PROMPT)
    hits = run(LONG_PROMPT[:290] + random_prompt(31, 256, seed=1), LONG_PROMPT[:299])
    assert all(output.num_cached_tokens for output in hits[:2]), "the prefix cache was not hit"
    return outputs + hits


def difference(outputs: Sequence[RequestOutput], expected: Sequence[RequestOutput]) -> float:
    """Assert that the tokens are the same. Returns the largest gap in a log-probability."""
    gaps = [0.0]
    for output, wanted in zip(outputs, expected, strict=True):
        ours: Any = output.outputs[0]
        theirs: Any = wanted.outputs[0]
        assert list(ours.token_ids) == list(theirs.token_ids), (ours.token_ids, theirs.token_ids)
        for a, b in zip(ours.logprobs or (), theirs.logprobs or (), strict=True):
            pairs = ((a[token].logprob, b[token].logprob) for token in a.keys() & b.keys())
            gaps += [x - y for x, y in pairs if x != y]  # Both may be -inf.
    return float(torch.tensor(gaps).abs().max())


@functools.cache
def plain_transcript(model: str) -> list[RequestOutput]:
    """That of one rank without graphs. No other engine may be open."""
    with engine(model, **CHUNKED, enforce_eager=True) as llm:
        return transcript(partial(generate, llm))


@contextmanager
def checked_engine(model: str, **arguments: Any) -> Iterator[Any]:
    """An fp32 `LLM`, or data-parallel `Engines`, that has given the `plain_transcript`."""
    expected, several = plain_transcript(model), arguments.get("data_parallel_size", 1) > 1
    started: Any
    with (engines if several else engine)(model, **(CHUNKED | arguments)) as started:
        outputs = transcript(started.generate if several else partial(generate, started))
        print("largest difference:", gap := difference(outputs, expected))
        assert gap < TOLERANCE
        yield started


def check_transcript(model: str, **arguments: Any) -> list[dict[str, Any]]:
    """Each worker's statistics of a `checked_engine`."""
    with checked_engine(model, **arguments) as started:
        if isinstance(started, Engines):
            return started.statistics()
        return list(started.collective_rpc("cairn_statistics"))


def check_drafts(model: str, spec: dict[str, Any], **arguments: Any) -> dict[str, Any]:
    """The last rank's `check_transcript`, in which some drafts must stand and some fail."""
    counters = check_transcript(model, speculative_config=dict(spec), **arguments)[-1]
    accepted, verified = counters["drafts_accepted"], counters["drafts_verified"]
    print(f"accepted {accepted} of {verified} drafts")
    assert 0 < accepted < verified
    return counters
