"""Skewed routing, and following an engine through a move of its experts."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import attrs
from safetensors.torch import load_file, save_file
from vllm import RequestOutput, SamplingParams

from vllm_cairn_testkit.engines import Engines, generate
from vllm_cairn_testkit.scenarios import random_prompt

__all__: list[str] = []

# Seven, so that each step of a graph has a row of padding.
PROMPTS = [random_prompt(length, 256, length) for length in (1, 5, 9, 17, 23, 30, 38)]
PARAMS = [SamplingParams(max_tokens=12, ignore_eos=True, logprobs=3, temperature=0)] * len(PROMPTS)
GRAPHS = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [8]}


def skew(model: str, hot: Sequence[int]) -> str:
    """Change a checkpoint's routers so that they prefer the `hot` experts."""
    tensors = load_file(file := Path(model) / "model.safetensors")
    biases = [each for name, each in tensors.items() if name.endswith("correction_bias")]
    for bias in biases:
        bias[list(hot)] += 5
    for name in () if biases else (name for name in tensors if name.endswith(".gate.weight")):
        pairs = tensors[name][list(hot[::2])] * 4  # Of two opposite rows, one always scores.
        tensors[name][list(hot[::2])], tensors[name][list(hot[1::2])] = pairs, -pairs
    save_file(tensors, file, {"format": "pt"})
    return model


def balanced(spares: int, window: int = 40) -> dict[str, Any]:
    """Engine arguments under which a round of `PROMPTS` ends before the first move."""
    config = {"window_size": window, "step_interval": window, "num_redundant_experts": spares}
    given = {"enable_eplb": True, "eplb_config": config, "compilation_config": dict(GRAPHS)}
    return given | {"enable_expert_parallel": True, "enable_prefix_caching": False}


@attrs.frozen
class Course:
    rounds: list[list[RequestOutput]]
    """The answers to `PROMPTS`: before the first move, during it, and after it."""
    before: float
    after: float
    """The busiest rank's load over the mean, in the first window and in the second."""
    counters: dict[str, Any]


def follow(started: Any, ranks: int) -> Course:
    """Repeat `PROMPTS` until two windows have been counted. `ranks` share the experts."""
    several = isinstance(started, Engines)
    ask = started.generate if several else partial(generate, started)
    read = started.statistics if several else partial(started.collective_rpc, "cairn_statistics")
    rounds: list[list[RequestOutput]] = []
    by_windows: dict[int, dict[str, Any]] = {}
    while 2 not in by_windows:
        assert len(rounds) < 30, "the windows do not end"
        rounds.append(ask(PROMPTS, PARAMS))
        counters = read()[-1]
        by_windows.setdefault(counters["balance_windows"], counters)
    assert by_windows[0]["experts_moved"] == 0 < counters["experts_moved"]
    assert counters["graph_replays"] >= 11 * len(rounds)
    (busiest, total), (both_busiest, both) = (
        (by_windows[n]["busiest_rank_choices"], by_windows[n]["counted_choices"]) for n in (1, 2)
    )
    before, after = ranks * busiest / total, ranks * (both_busiest - busiest) / (both - total)
    print(f"busiest rank over the mean: {before:.2f}, then {after:.2f}")
    return Course(rounds, before, after, counters)
