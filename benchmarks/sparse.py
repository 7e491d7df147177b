"""Time a decode step of sparse attention and of dense MLA, after a short and a long context.

The checkpoints are seeded, in bf16, and have a quarter of the published heads, at their published
widths. The engines take turns round by round.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from architectures import engine_of, in_cairn, save

from vllm_cairn_testkit import PRIVATE_ENVIRONMENT

_SHARED = {"num_hidden_layers": 4, "q_lora_rank": 384, "vocab_size": 8000}
_SHARED |= {"n_routed_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
_DENSE = _SHARED | {
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "first_k_dense_replace": 0,
}
MODELS: dict[str, dict[str, Any]] = {
    "deepseek_v3": _DENSE,
    "deepseek_v32": _DENSE | {"index_n_heads": 16},
    "deepseek_v4": {
        **_SHARED,
        **{"num_attention_heads": 16, "index_n_heads": 16, "o_groups": 2, "o_lora_rank": 384},
        "compress_ratios": [4, 128, 4, 128],
    },
}
_STEPS = 128


def step_seconds(llm: Any, prompt: list[int]) -> float:
    """The first call puts the prompt into the prefix cache, so the others differ in steps alone."""
    times = []
    for count in 1, 1, 1 + _STEPS:
        started = time.perf_counter()
        in_cairn(llm, prompt, count)
        times.append(time.perf_counter() - started)
    return (times[2] - times[1]) / _STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--contexts", type=int, nargs="+", default=[16, 8000])
    options = parser.parse_args()
    os.environ.update(PRIVATE_ENVIRONMENT, VLLM_LOGGING_LEVEL="ERROR")
    with ExitStack() as stack:
        engines = {}
        for name, config in MODELS.items():
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            size = save(Path(folder), name, config)
            llm = engines[f"{name}, {size / 1e6:.0f}M"] = engine_of(folder)
            stack.callback(llm.llm_engine.engine_core.shutdown)
        print("| Context | " + " | ".join(engines) + " |")
        for context in options.contexts:
            prompt = random.choices(range(10, _SHARED["vocab_size"]), k=context)
            rounds = [
                [step_seconds(llm, prompt) for llm in engines.values()]
                for _ in range(options.rounds)
            ]
            medians = (statistics.median(each) * 1e3 for each in zip(*rounds, strict=True))
            print(f"| {context:,} | " + " | ".join(f"{ms:.1f} ms" for ms in medians) + " |")


if __name__ == "__main__":
    main()
