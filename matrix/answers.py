"""An engine's answers, and their comparison with the plain engine's."""

import math
from statistics import median

import attrs


@attrs.frozen
class Answer:
    tokens: list[int]
    logprobs: list[dict[int, float]]
    """At each position: those of the chosen token and of the likeliest."""


Answers = dict[str, Answer]


@attrs.frozen
class Transcript:
    answers: Answers
    facts: dict[str, int]
    tolerance: float
    """The test kit's limit for a difference in a log-probability."""

    noise: float
    """Its limit for the median difference in int8."""


def gaps(ours: Answer, theirs: Answer) -> list[float]:
    """The largest difference at each position that has the same text before it in both."""
    found = []
    for a, b, x, y in zip(ours.tokens, theirs.tokens, ours.logprobs, theirs.logprobs, strict=False):
        # Both may be -inf.
        each = [0.0 if x[token] == y[token] else abs(x[token] - y[token]) for token in x.keys() & y]
        found.append(max(each) if each and not any(map(math.isnan, each)) else math.inf)
        if a != b:
            break
    return found


def mismatch(ours: Transcript, plain: Answers, noisy: bool) -> str | None:
    found = {name: gaps(ours.answers[name], answer) for name, answer in plain.items()}
    if noisy:
        # Apart, or right prompts could outvote wrong decoding, which leaves the text at once.
        for what, part in ("first", slice(1)), ("later", slice(1, None)):
            gap = median([gap for each in found.values() for gap in each[part]] or [math.inf])
            if gap >= ours.noise:
                return f"The {what} tokens' log-probabilities are typically off by {gap:.2g}."
        return None
    for name, answer in plain.items():
        if (gap := max(found[name], default=0.0)) >= ours.tolerance:
            return f"A log-probability of the request '{name}' is off by {gap:.2g}."
        if ours.answers[name].tokens != answer.tokens:
            return f"The request '{name}' has other tokens than in the plain engine."
    return None
