"""Compare a running vLLM server's perplexity with that of transformers in fp32."""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from openai import OpenAI
from transformers import AutoTokenizer

from vllm_cairn_testkit.reference import Reference

_WINDOW = 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--windows", type=int, default=12, help=f"of {_WINDOW} tokens each")
    parser.add_argument(
        "--halves", action="store_true", help="score second halves only, as llama-perplexity does"
    )
    options = parser.parse_args()

    client = OpenAI(base_url=f"{options.url}/v1", api_key="none")
    model = client.models.list().data[0].id
    text = options.text.read_text() if options.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(model).encode(text, verbose=False)
    starts = range(0, min(len(tokens) - 1, options.windows * _WINDOW), _WINDOW)

    reference, first = Reference(model), _WINDOW // 2 if options.halves else 0
    served: list[float] = []
    expected: list[float] = []
    for window in (tokens[start : start + _WINDOW] for start in starts):
        reply = client.completions.create(
            model=model, prompt=window, max_tokens=1, echo=True, logprobs=0
        )
        logprobs = reply.choices[0].logprobs
        assert logprobs is not None
        served += (logprobs.token_logprobs or [])[first + 1 : len(window)]
        rows = reference.logprobs(window)[first:-1]
        expected += rows[torch.arange(len(rows)), window[first + 1 :]].tolist()

    assert len(served) == len(expected)
    ours, theirs = (math.exp(-sum(values) / len(values)) for values in (served, expected))
    print(
        f"{len(served)} tokens: served {ours:.4f}, transformers fp32 {theirs:.4f}, "
        f"difference {ours / theirs - 1:+.3%}"
    )


if __name__ == "__main__":
    main()
