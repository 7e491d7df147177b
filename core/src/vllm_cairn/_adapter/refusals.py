"""Requests that vLLM lets through, and that the worker could not serve."""

import math
from collections.abc import Collection, Iterator
from typing import Any

from vllm_cairn._adapter import request_size
from vllm_cairn.features import FEATURES

_PARAMETERS = {f.what: f.name for f in FEATURES if f.setting.startswith("request.")}


def objections(
    inputs: Any, params: Any, vocabulary: int, features: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Each parameter at fault, and what to tell the client."""

    def given(name: str) -> Any:
        return getattr(params, name, None)  # Pooling has other parameters than sampling.

    for name, feature in _PARAMETERS.items():
        if given(name) is not None and given(name) is not False and feature not in features:
            yield name, f"No plugin of this server implements {name}. Send the request without it."
    if (given("top_k") or 0) >= 2**63:
        yield "top_k", "top_k does not fit in 64 bits. Give 0 to keep every token."
    if not all(bias < math.inf for bias in (given("logit_bias") or {}).values()):
        yield "logit_bias", "logit_bias has a NaN or an infinite reward. Give finite values."
    # Every step goes through this list, which would keep the other requests waiting.
    if len(given("allowed_token_ids") or ()) > vocabulary > 0:
        too_long = f"allowed_token_ids is longer than the vocabulary of {vocabulary}."
        yield "allowed_token_ids", f"{too_long} Name each token once."
    if why := request_size.objection(given("n") or 1, request_size.prompt_bytes(inputs), given):
        yield "n", why
    # vLLM lets a multimodal model's placeholders through, even with --language-model-only.
    if (largest := max(inputs.get("prompt_token_ids") or (), default=0)) >= vocabulary > 0:
        unknown = f"The prompt has the token {largest}, which the model has no embedding for."
        yield "prompt", f"{unknown} Use tokens below {vocabulary}."
