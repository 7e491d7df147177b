"""The limit on one request's copies: vLLM's engine keeps all of it for each choice and prompt."""

import json
from collections.abc import Callable, Sized
from typing import Any

MOST_BYTES = 256 << 20

# What Python takes for each of these.
_CHOICE, _TOKEN, _BIAS, _SCORE = 4096, 48, 96, 192
_CHARACTERS_PER_TOKEN = 4


def objection(copies: int, prompt_bytes: int, given: Callable[[str], Any]) -> str | None:
    """What to tell the client if that is too much. `given` looks its parameters up by name."""
    if copies < 2:
        return None
    scores = given("prompt_logprobs")
    if scores is None and given("echo"):
        scores = given("logprobs")
    if isinstance(scores, int):  # Each choice gets a copy of these too.
        prompt_bytes += prompt_bytes * (abs(scores) + 1) * _SCORE // _TOKEN
    each = _CHOICE + prompt_bytes + _BIAS * _length(given("logit_bias"))
    each += _TOKEN * _length(given("allowed_token_ids"))
    others = "extra_args", "prompt_logprob_token_ids", "response_format", "structured_outputs"
    each += sum(len(repr(given(name))) for name in (*others, "stop", "vllm_xargs"))
    if (copies - 1) * each <= MOST_BYTES:
        return None
    return (
        f"The request's {copies:,} choices would take {copies * each >> 20:,} MiB, since each has "
        f"a copy of its prompt and parameters, and the limit is {MOST_BYTES >> 20} MiB. "
        f"Send several requests of at most {MOST_BYTES // each + 1:,} choices."
    )


def prompt_bytes(inputs: Any) -> int:
    """Of a prompt as vLLM has rendered it."""
    embeddings = inputs.get("prompt_embeds")
    tokens = _TOKEN * _length(inputs.get("prompt_token_ids"))
    return tokens + (0 if embeddings is None else int(embeddings.nbytes))


def objection_to_body(body: bytes) -> str | None:
    """For an HTTP request with several prompts, each of which the engine sees as one by itself."""
    try:
        request = json.loads(body)
        prompts = request.get("prompt") or request.get("prompt_embeds") or request["messages"]
        if not isinstance(prompts, list) or not isinstance(prompts[0], str | list):
            return None
        choices = int(request.get("n") or 1)
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return None  # vLLM says what is wrong with it.
    tokens = sum(
        len(each) // _CHARACTERS_PER_TOKEN if isinstance(each, str) else _length(each)
        for each in prompts
    )
    copied = _TOKEN * tokens * (choices - 1) // max(1, len(prompts) * choices - 1)
    return objection(len(prompts) * choices, copied, request.get)


def _length(value: object) -> int:
    return len(value) if isinstance(value, Sized) else 0
