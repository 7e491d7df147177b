"""Time seeded checkpoints of about 200M parameters in Cairn and in transformers, in one process.

Both run one greedy request at a time, and take turns round by round. transformers runs in bf16 and
in fp32, and the ratio is to whichever is faster.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from vllm_cairn_testkit import PRIVATE_ENVIRONMENT

_VOCABULARY = 32000
_COMMON = {"vocab_size": _VOCABULARY, "hidden_size": 768, "max_position_embeddings": 16384}

# The published proportions and head widths, at a smaller hidden size.
MODELS: dict[str, dict[str, Any]] = {
    "deepseek_v3": {
        **{"num_hidden_layers": 12, "first_k_dense_replace": 1, "intermediate_size": 2048},
        **{"num_attention_heads": 8, "num_key_value_heads": 8},
        **{"q_lora_rank": 384, "kv_lora_rank": 256},
        **{"n_routed_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 128},
    },
    "qwen3_5_text": {
        **{"num_hidden_layers": 24, "intermediate_size": 2048, "tie_word_embeddings": True},
        **{"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256},
        **{"linear_num_key_heads": 6, "linear_num_value_heads": 6},
    },
}

# Nothing but recurrent layers, with little else to hide them.
_NARROW = {"hidden_size": 512, "num_hidden_layers": 4, "intermediate_size": 64}
_LINEAR_ONLY = _NARROW | {"layer_types": ["linear_attention"] * 4}
RECURRENT: dict[str, dict[str, Any]] = {
    "mamba2": _NARROW | {"intermediate_size": 1024, "num_heads": 16, "n_groups": 1},
    "qwen3_5_text": _LINEAR_ONLY | {"linear_num_key_heads": 8, "linear_num_value_heads": 8},
    "kimi_linear": {
        **_LINEAR_ONLY,
        **{"linear_num_heads": 8, "mlp_layer_types": ["dense"] * 4},
        **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    },
}

Run = Callable[[list[int], int], object]
"""Generates so many tokens after a prompt."""


def save(folder: Path, model_type: str, config: dict[str, Any]) -> int:
    from vllm_cairn.checks import random_model

    model = random_model(model_type, **(_COMMON | config))
    model.to(torch.bfloat16).save_pretrained(folder)
    return int(model.num_parameters())


def in_cairn(llm: Any, prompt: list[int], count: int) -> None:
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, detokenize=False)
    (output,) = llm.generate([{"prompt_token_ids": prompt}], params, use_tqdm=False)
    assert len(output.outputs[0].token_ids) == count


def in_transformers(model: Any, prompt: list[int], count: int) -> None:
    tokens = model.generate(
        torch.tensor([prompt]), max_new_tokens=count, do_sample=False, eos_token_id=None
    )
    assert tokens.shape[1] == len(prompt) + count


def median_seconds(runs: list[Run], prompt: int, count: int, rounds: int) -> list[float]:
    """After one round that is not counted. Prompts are fresh, so that no cache can help."""

    def seconds(run: Run) -> float:
        tokens = random.choices(range(10, _VOCABULARY), k=prompt)
        started = time.perf_counter()
        run(tokens, count)
        return time.perf_counter() - started

    timings = [[seconds(run) for run in runs] for _ in range(rounds + 1)]
    return [statistics.median(each) for each in zip(*timings[1:], strict=True)]


def engine_of(folder: str) -> Any:
    """In a process of its own, so that nothing that Cairn sets up affects transformers."""
    from vllm import LLM

    return LLM(folder, skip_tokenizer_init=True, use_tqdm_on_load=False)


def against_transformers(model_type: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        size = save(Path(folder), model_type, MODELS[model_type])
        llm = engine_of(folder)
        runs: list[Run] = [partial(in_cairn, llm)]
        for dtype in torch.bfloat16, torch.float32:
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
            runs.append(partial(in_transformers, model))
        for workload, prompt, count in ("decode", 16, 128), ("prefill", 1024, 1):
            tokens = count if count > 1 else prompt
            ours, *theirs = (tokens / s for s in median_seconds(runs, prompt, count, rounds))
            rates = " | ".join(f"{rate:.1f}" for rate in (ours, *theirs))
            ratio = ours / max(theirs)
            print(f"| {model_type}, {size / 1e6:.0f}M | {workload} | {rates} | {ratio:.2f} |")
        llm.llm_engine.engine_core.shutdown()


def growth(model_type: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder), model_type, RECURRENT[model_type])
        llm = engine_of(folder)
        seconds = [
            median_seconds([partial(in_cairn, llm)], length, 1, rounds)[0]
            for length in (1000, 2000, 5000, 10000)
        ]
        times = " | ".join(f"{each * 1e3:.0f}" for each in seconds)
        print(f"| {model_type} | {times} | {seconds[-1] / seconds[0]:.1f} |")
        llm.llm_engine.engine_core.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--only", nargs="+", default=[*MODELS, "growth"], choices=[*MODELS, "growth"]
    )
    options = parser.parse_args()
    os.environ.update(PRIVATE_ENVIRONMENT, VLLM_LOGGING_LEVEL="ERROR")

    print("| Model | Workload | Cairn | transformers, bf16 | transformers, fp32 | Ratio |")
    for model_type in MODELS:
        if model_type in options.only:
            against_transformers(model_type, options.rounds)
    if "growth" in options.only:
        print("| Recurrent layers, ms | 1,000 tokens | 2,000 | 5,000 | 10,000 | Last / first |")
        for model_type in RECURRENT:
            growth(model_type, options.rounds)


if __name__ == "__main__":
    main()
