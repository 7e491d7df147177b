"""The ways in which the scheduler can run a request, each compared with the reference."""

import random
from typing import Any
from unittest import mock

import torch
from vllm import LLM, SamplingParams

from vllm_cairn.states import RecurrentLayer
from vllm_cairn_testkit.engines import generate, preemptions
from vllm_cairn_testkit.reference import Reference

__all__ = ["CRAMPED", "errors_by_scenario"]

_CHUNK = 48

CRAMPED: dict[str, Any] = {
    "max_model_len": 160,
    "max_num_batched_tokens": _CHUNK,
    "block_size": 32,
    "num_gpu_blocks_override": 13,
}
"""Engine arguments under which `errors_by_scenario` gets its chunks and its preemption."""


def random_prompt(length: int, vocabulary: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(vocabulary), k=length)


def errors_by_scenario(llm: LLM, reference: Reference) -> dict[str, float]:
    """The worst log-probability error in each scenario. Asserts that each took place."""

    def prompt(length: int, seed: int) -> list[int]:
        return random_prompt(length, reference.vocabulary, seed)

    def params(tokens: int) -> SamplingParams:
        # Sampled, because a greedy model soon repeats itself, which hides a wrong cache.
        return SamplingParams(max_tokens=tokens, ignore_eos=True, logprobs=5, seed=tokens)

    runs = {"alone": generate(llm, [prompt(9, 0)], params(28))}

    # Requests end at different steps, and the later ones are still reading while others decode.
    lengths = 1, 16, 33, 7, 50
    runs["mixed"] = generate(
        llm, [prompt(n, n) for n in lengths], [params(4 + 3 * i) for i in range(len(lengths))]
    )

    assert llm.llm_engine.vllm_config.scheduler_config.max_num_batched_tokens == _CHUNK
    long = prompt(2 * _CHUNK + 19, 100)
    runs["chunked"] = generate(llm, [long], params(6))

    runs["prefix hit"] = generate(llm, [long[:100] + prompt(5, 101)], params(6))
    assert runs["prefix hit"][0].num_cached_tokens, "the prefix cache was not hit"

    before = preemptions(llm)
    runs["preempted"] = generate(llm, [prompt(29, 200 + i) for i in range(8)], params(22))
    assert preemptions(llm) > before, "no request was preempted"

    return {name: reference.worst_error(outputs) for name, outputs in runs.items()}


def errors_at_state_edges(llm: LLM, reference: Reference) -> dict[str, float]:
    """The same for rows of one token that do not decode, in slots that were left full of NaN.

    Turn prefix caching off: with it, vLLM cuts chunks at the edges of blocks.
    """
    from vllm_cairn_mamba.states import StateIndex  # The test kit does not require it.

    params = SamplingParams(max_tokens=5, ignore_eos=True, logprobs=5, seed=0)
    # The lengths of the prompts, and the start of the last one's row of one token.
    cases = {
        "one-token prompt": ([1], 0),
        "one-token first chunk": ([_CHUNK - 1, 9], 0),
        "one-token last chunk": ([_CHUNK + 1], _CHUNK),
    }
    errors = {}
    for name, (lengths, start) in cases.items():
        assert llm.apply_model(_poison_states)[0], "the model has no recurrent layer"
        prompts = [random_prompt(length, reference.vocabulary, length) for length in lengths]
        with mock.patch.object(
            StateIndex, "update", autospec=True, side_effect=StateIndex.update
        ) as update:
            outputs = generate(llm, prompts, params)
        rows = [row for call in update.call_args_list for row in call.args[1].rows if row.request]
        seen = {(row.request.prompt_length, row.start, row.count) for row in rows}
        assert (lengths[-1], start, 1) in seen, f"there was no {name}"
        errors[name] = reference.worst_error(outputs)
    return errors


@torch.inference_mode()
def _poison_states(model: torch.nn.Module) -> int:
    layers = [layer for layer in model.modules() if isinstance(layer, RecurrentLayer)]
    for layer in layers:
        for part in layer.states.parts:
            part[1:] = torch.nan  # Block 0 is no request's.
    return len(layers)
