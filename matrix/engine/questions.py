"""The requests of a run, and what their answers prove."""

import random
import re
import string
from collections import Counter
from pathlib import Path
from typing import Any

import attrs
from vllm import RequestOutput, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from matrix.answers import Answer
from matrix.runs import Run
from vllm_cairn_testkit.images import picture
from vllm_cairn_testkit.reference import TOLERANCE
from vllm_cairn_testkit.transcripts import SHORT_PROMPTS

_LIKELIEST = 5
_GRAMMAR = "(yes|no|[0-9]{3}),[a-f]{6}"
_TEXT = "".join(random.Random(0).choices(string.ascii_letters, k=300))


@attrs.frozen
class Question:
    name: str
    prompt: Any
    params: SamplingParams
    adapter: LoRARequest | None = None
    engine: int = 0
    """Under data parallelism."""


def rounds(run: Run, model: Path) -> list[list[Question]]:
    """A lone short prompt, then a mixed batch, then prompts that begin as its longest did.

    The adapter, the image and the grammar share requests, so that they really meet.
    """
    adapter = LoRARequest("adapter", 1, str(model / "adapter")) if "lora" in run else None

    def text(image: int, length: int) -> dict[str, Any]:
        if "images" not in run:
            return {"prompt": _TEXT[:length]}
        # The first chunk ends inside the image.
        prompt = _TEXT[:20] + (model / "placeholder.txt").read_text() + _TEXT[20:length]
        return {"prompt": prompt, "multi_modal_data": {"image": [picture(64, 48, image)]}}

    def formal() -> SamplingParams:
        if "structured_output" not in run:
            return _params(6)
        grammar = StructuredOutputsParams(regex=_GRAMMAR)
        return _params(12, structured_outputs=grammar, ignore_eos=False)

    def tokens(prompt: list[int]) -> dict[str, Any]:
        return {"prompt_token_ids": prompt}

    # The draft models were taught these greedy answers.
    taught = [
        Question(f"greedy {n}", tokens(prompt), _params(5 + 2 * n, temperature=0), engine=n % 2)
        for n, prompt in enumerate(SHORT_PROMPTS)
    ]
    # With two tokens to choose from, a lookup finds drafts, and about half of them stand.
    two = tokens(random.Random(0).choices([7, 9], k=60))
    mixed = [
        *taught,
        Question("two tokens", two, _params(16, allowed_token_ids=[7, 9], temperature=2), engine=1),
        Question("adapted", taught[2].prompt, _params(6), adapter, engine=1),
        Question("long", text(0, 270), formal(), adapter),
    ]
    last = [
        Question("same start", text(0, 290), _params(6), adapter),
        Question("one image", text(1, 30), formal(), engine=1),
        Question("another image", text(2, 30), formal(), engine=1),
    ]
    return [[Question("alone", tokens(SHORT_PROMPTS[2][:9]), _params(1), adapter)], mixed, last]


def answer_of(output: RequestOutput) -> Answer:
    completion: Any = output.outputs[0]
    if completion.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"A request ended with: {completion.stop_reason}")
    rows = [{token: each.logprob for token, each in row.items()} for row in completion.logprobs]
    return Answer(list(completion.token_ids), rows)


def facts_of(outputs: dict[str, RequestOutput]) -> Counter[str]:
    def differ(one: str, other: str) -> bool:
        firsts = (answer_of(outputs[name]).logprobs[0] for name in (one, other))
        ours, theirs = (sorted(row.values(), reverse=True)[:_LIKELIEST] for row in firsts)
        return any(abs(a - b) > 10 * TOLERANCE for a, b in zip(ours, theirs, strict=True))

    formal = (outputs[name].outputs[0].text for name in ("long", "one image", "another image"))
    return Counter(
        tokens=sum(len(each.outputs[0].token_ids) for each in outputs.values()),
        cached_tokens=outputs["same start"].num_cached_tokens or 0,
        grammars_kept=all(re.fullmatch(_GRAMMAR, text) for text in formal),
        adapter_matters=differ("adapted", "greedy 2"),
        image_matters=differ("one image", "another image"),
    )


def _params(tokens: int, **fields: Any) -> SamplingParams:
    usual: dict[str, Any] = {"ignore_eos": True, "logprobs": _LIKELIEST, "seed": tokens}
    return SamplingParams(max_tokens=tokens, **(usual | fields))
