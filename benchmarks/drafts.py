"""Time whole requests with and without drafts. The engines take turns, round by round.

Each request has a cache salt of its own, so that no earlier prompt or response can help.
"""

import argparse
import json
import os
import random
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from vllm_cairn_testkit import PRIVATE_ENVIRONMENT

# No constant and no draft was tuned on these.
_QUESTIONS = Path(__file__).with_name("chat_prompts.txt").read_text().splitlines()


class Prompt(NamedTuple):
    text: str
    temperature: float = 0
    ignore_eos: bool = False
    tokens: int = 128


def _asking(llm: Any, question: str) -> str:
    chat = [{"role": "user", "content": question}]
    return str(
        llm.get_tokenizer().apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    )


def editing(llm: Any, number: int) -> Prompt:
    """Correct a passage of Python's language reference, in which every 15th word is misspelt."""
    words = topics["execmodel"].split()[100 * (number % 12) + 20 :][:100]
    faulty = [w[:1] + w[2:3] + w[1:2] + w[3:] if n % 15 == 14 else w for n, w in enumerate(words)]
    question = f"Repeat this text with its spelling corrected:\n\n{' '.join(faulty)}"
    return Prompt(_asking(llm, question) + " ".join(words[:3]))


def chat(llm: Any, number: int) -> Prompt:
    return Prompt(_asking(llm, _QUESTIONS[number % len(_QUESTIONS)]))


def novel(llm: Any, number: int) -> Prompt:
    """Sampled text, in which next to nothing repeats."""
    return Prompt(random.Random(number).choice(["Yesterday", "In 1950", "Nobody"]), 1.2, True)


def document(llm: Any, number: int) -> Prompt:
    """A short answer about a long passage."""
    passage = " ".join(topics["specialnames"].split()[300 * (number % 24) :][:300])
    return Prompt(_asking(llm, f"{passage}\n\nWhat is this passage about?"), tokens=24)


WORKLOADS: dict[str, Callable[[Any, int], Prompt]] = {
    each.__name__: each for each in (editing, chat, novel, document)
}


def generate(llm: Any, workload: str, numbers: Sequence[int]) -> tuple[int, float, int]:
    """The tokens that these requests get when sent at once, the seconds, and the drafts in them."""
    from vllm import SamplingParams

    def accepted() -> int:
        return int(llm.collective_rpc("cairn_statistics")[0].get("drafts_accepted", 0))

    prompts = [WORKLOADS[workload](llm, number) for number in numbers]
    inputs = [{"prompt": each.text, "cache_salt": uuid.uuid4().hex} for each in prompts]
    params = [
        SamplingParams(
            max_tokens=p.tokens, seed=n, temperature=p.temperature, ignore_eos=p.ignore_eos
        )
        for n, p in zip(numbers, prompts, strict=True)
    ]
    before, started = accepted(), time.perf_counter()
    outputs = llm.generate(inputs, params, use_tqdm=False)
    seconds = time.perf_counter() - started
    return sum(len(each.outputs[0].token_ids) for each in outputs), seconds, accepted() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="+", type=json.loads, help="each a --speculative-config")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--requests", nargs="+", type=int, default=[1, 16], help="at once")
    parser.add_argument("--rounds", type=int, help="after one that is not counted")
    options = parser.parse_args()
    os.environ.update(PRIVATE_ENVIRONMENT, VLLM_LOGGING_LEVEL="WARNING")
    from vllm import LLM

    specs = [None, *options.specs]
    common: dict[str, Any] = {"max_model_len": 1024, "quantization": options.quantization}
    common |= {"max_num_seqs": max(options.requests), "kv_cache_memory_bytes": 1 << 30}
    llms = [LLM(options.model, speculative_config=s and dict(s), **common) for s in specs]
    print("| Workload | Requests | Drafts | Tokens/s | Ratio | Drafted |\n" + "|---" * 6 + "|")
    for size in options.requests:
        count = options.rounds or max(3, len(_QUESTIONS) // size)
        for name in options.workloads:
            rounds = [
                [generate(llm, name, range(n * size, (n + 1) * size)) for llm in llms]
                for n in range(count + 1)
            ]
            totals = [list(map(sum, zip(*c, strict=True))) for c in zip(*rounds[1:], strict=True)]
            plain = totals[0][0] / totals[0][1]
            for spec, (tokens, seconds, drafted) in zip(specs, totals, strict=True):
                speed, share = tokens / seconds, f"{drafted / tokens:.0%}"
                cells = name, size, json.dumps(spec), f"{speed:.1f}", f"{speed / plain:.2f}", share
                print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
