"""Time one request's decoding with and without drafts. The engines take turns, round by round.

Each round has a new text, so that no store of earlier responses can help.
"""

import argparse
import json
import os
import random
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

from vllm_cairn_testkit import PRIVATE_ENVIRONMENT

_TOKENS = 128
# The example that trains a draft uses none of these.
_SUBJECTS = "lighthouses, tea, glaciers, juggling, maps, taxes, owls, bridges, pottery, vaccines"


def _asking(llm: Any, question: str) -> str:
    chat = [{"role": "user", "content": question}]
    return str(
        llm.get_tokenizer().apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    )


def editing(llm: Any, number: int) -> tuple[str, float]:
    """Correct a passage of Python's language reference, in which every 15th word is misspelt."""
    words = " ".join(topics["execmodel"].split()).split(" ")[150 * number + 20 :][:150]
    faulty = [w[:1] + w[2:3] + w[1:2] + w[3:] if n % 15 == 14 else w for n, w in enumerate(words)]
    question = f"Repeat this text with its spelling corrected:\n\n{' '.join(faulty)}"
    return _asking(llm, question) + " ".join(words[:3]), 0


def chat(llm: Any, number: int) -> tuple[str, float]:
    subjects = _SUBJECTS.split(", ")
    return _asking(llm, f"Tell me about {subjects[number % len(subjects)]}."), 0


def novel(llm: Any, number: int) -> tuple[str, float]:
    """Sampled text, in which next to nothing repeats."""
    return random.Random(number).choice(["Yesterday", "In 1950", "Nobody"]), 1.2


WORKLOADS: dict[str, Callable[[Any, int], tuple[str, float]]] = {
    each.__name__: each for each in (editing, chat, novel)
}


def decode(llm: Any, prompt: str, temperature: float, seed: int) -> tuple[float, int]:
    """Tokens per second after the first, and the steps that those took."""
    from vllm import SamplingParams

    params = SamplingParams(max_tokens=_TOKENS, temperature=temperature, seed=seed, ignore_eos=True)
    engine, arrivals = llm.llm_engine, []
    engine.add_request(str(seed), {"prompt_token_ids": llm.get_tokenizer().encode(prompt)}, params)
    while engine.has_unfinished_requests():
        if engine.step():
            arrivals.append(time.perf_counter())
    time.sleep(0.2)  # A step may still be on its way, and would slow the next engine.
    return (_TOKENS - 1) / (arrivals[-1] - arrivals[0]), len(arrivals) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="+", type=json.loads, help="each a --speculative-config")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    os.environ.update(PRIVATE_ENVIRONMENT, VLLM_LOGGING_LEVEL="WARNING")
    from vllm import LLM

    specs = [None, *options.specs]
    limits: dict[str, Any] = {"max_model_len": 1024, "max_num_seqs": 8}
    llms = [LLM(options.model, speculative_config=s and dict(s), **limits) for s in specs]
    print("| Workload | Drafts | Tokens/s | Ratio | Tokens a step |\n|---|---|---|---|---|")
    for name in options.workloads:
        rounds = [
            [decode(llm, *WORKLOADS[name](llm, number), seed=number) for llm in llms]
            for number in range(options.rounds)
        ]
        for column, spec in enumerate(specs):
            speed = statistics.median(each[column][0] for each in rounds)
            ratio = statistics.median(each[column][0] / each[0][0] for each in rounds)
            length = (_TOKENS - 1) / statistics.mean(each[column][1] for each in rounds)
            cells = name, json.dumps(spec), f"{speed:.1f}", f"{ratio:.2f}", f"{length:.2f}"
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
