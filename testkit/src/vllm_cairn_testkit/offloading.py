"""Engines whose prefix cache reaches beyond the device."""

import time
from collections.abc import Sequence
from typing import Any

from vllm import LLM, RequestOutput, SamplingParams

from vllm_cairn_testkit.engines import generate
from vllm_cairn_testkit.reference import TOLERANCE
from vllm_cairn_testkit.transcripts import difference, transcript

__all__: list[str] = []


def forget(llm: LLM) -> None:
    """Step until all is saved, as a server would. Then empty the device's caches, bytes and all."""
    client: Any = llm.llm_engine.engine_core
    core, deadline = client.engine_core, time.monotonic() + 60
    while core.scheduler.has_requests() or core.batch_queue:
        assert time.monotonic() < deadline, "the engine does not come to rest"
        client.get_output()
        time.sleep(0.001)
    assert llm.reset_prefix_cache(), "some blocks are still held"
    llm.collective_rpc(_wipe)


def _wipe(worker: Any) -> None:
    for memory in worker._state.cache_memory():
        memory.zero_()


def afresh(
    llm: LLM, prompts: Sequence[Sequence[int]], params: SamplingParams | Sequence[SamplingParams]
) -> list[RequestOutput]:
    """As `generate`, with nothing cached on the device before or after."""
    outputs = generate(llm, prompts, params)
    forget(llm)
    return outputs


def check_loads(llm: LLM, expected: Sequence[RequestOutput], tier: str) -> list[dict[str, Any]]:
    """The `transcript`, whose prefix hits must all come from the tier. Returns the statistics."""
    outputs = transcript(lambda prompts, params: afresh(llm, prompts, params))
    print("largest difference:", gap := difference(outputs, expected))
    print("cached tokens:", [output.num_cached_tokens for output in outputs[-4:]])
    ranks: list[dict[str, Any]] = llm.collective_rpc("cairn_statistics")
    print([{name: n for name, n in rank.items() if name.startswith(tier)} for rank in ranks])
    assert gap < TOLERANCE
    assert all(r[f"{tier}_load_blocks"] and not r[f"{tier}_loads_failed"] for r in ranks)
    return ranks
