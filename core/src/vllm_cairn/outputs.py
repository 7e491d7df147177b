"""What a step gives back."""

import enum
from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np
from torch import Tensor

from vllm_cairn.ledger import Request

__all__ = ["Fault", "HostLogprobs", "Outcome", "StepOutput"]

HostLogprobs = Sequence[np.ndarray]
"""The tokens, values and ranks of a `Logprobs`."""


class Fault(enum.Enum):
    """Why a request ends in place of the tokens that a step drew for it."""

    NOT_FINITE = (
        "The model's logits for this request are not finite. If it is served in float16, try "
        "--dtype bfloat16. Otherwise check its weights."
    )
    NO_TOKEN = (
        "The request's constraints leave no token with a finite score. Relax its "
        "allowed_token_ids, bad_words, min_tokens, penalties or structured output."
    )


@attrs.frozen
class StepOutput:
    """A step's results, on the host. A request that is still reading its prompt has no tokens."""

    tokens: Mapping[str, list[int]]
    logprobs: HostLogprobs | None
    """A row for each token, in the order of `tokens`."""
    prompt_logprobs: Mapping[str, HostLogprobs] = attrs.Factory(dict)
    prompt_token_logprobs: Mapping[str, np.ndarray] = attrs.Factory(dict)
    """The values for `SamplingParams.prompt_logprob_token_ids`."""
    verified: Mapping[str, int] | None = None
    """How many drafts each request ran, in an engine that has them."""
    pooled: Mapping[str, np.ndarray] | None = None
    """A pooling model's results, for the requests whose prompts are complete."""

    faults: Mapping[str, Fault] = attrs.Factory(dict)


@attrs.frozen
class Outcome:
    """A step that has been sampled from. Its results may still be on the device."""

    output: Callable[[], StepOutput] = lambda: StepOutput({}, None)
    """Waits for the device, perhaps after the next step has started."""

    requests: Sequence[Request] = ()
    """The requests that gain tokens."""

    tokens: Tensor | None = None
    """The int64 token drawn for each of them. A rank without the model's head has none."""
