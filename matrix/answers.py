"""An engine's answers, and their comparison with the plain engine's."""

import math
from statistics import median

import attrs
import numpy as np

from matrix.features import FEATURES
from matrix.runs import Run, rounds_apart

# For the median difference in a log-probability. Sums in another order now and then round an input
# to the next int8. Ranks that have scales of their own round every input otherwise.
_SAME_ROUNDING, _OTHER_ROUNDING = 0.01, 1.0
_ROW_TOLERANCE = 0.03  # Two conversions of a row to int8 differ by 1%.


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

    matrices: list[tuple[str, np.ndarray]] = attrs.field(factory=list)
    """Each rank's share of each quantized matrix, as its kernel applies it."""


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


def mismatch(ours: Transcript, plain: Transcript, run: Run) -> str | None:
    return _other_answers(ours, plain.answers, run) or _other_weights(ours, plain)


def _other_weights(ours: Transcript, plain: Transcript) -> str | None:
    """Each row of a share must be a row of the whole matrix, in one of the runs of its columns."""
    wholes = dict(plain.matrices)
    for name, share in ours.matrices:
        if name not in wholes:
            return f"The plain engine has no quantized {name}."
        squares, errors = np.square(share).sum(1), []
        for part in np.split(wholes[name], wholes[name].shape[1] // share.shape[1], axis=1):
            distances = squares[:, None] - 2 * share @ part.T + np.square(part).sum(1)
            errors.append((distances.min(1) / squares.clip(1e-12)).max())
        if not (error := np.sqrt(np.abs(errors).min())) < _ROW_TOLERANCE:
            return f"A row of {name} is off by {error:.0%}."
    return None


def _other_answers(ours: Transcript, plain: Answers, run: Run) -> str | None:
    found = {name: gaps(ours.answers[name], answer) for name, answer in plain.items()}
    if any(FEATURES[name].noisy for name in run):
        limit = _OTHER_ROUNDING if rounds_apart(run) else _SAME_ROUNDING
        # Apart, or right prompts could outvote wrong decoding, which leaves the text at once.
        for what, part in ("first", slice(1)), ("later", slice(1, None)):
            gap = median([gap for each in found.values() for gap in each[part]] or [math.inf])
            if gap >= limit:
                return f"The {what} tokens' log-probabilities are typically off by {gap:.2g}."
        return None
    for name, answer in plain.items():
        if (gap := max(found[name], default=0.0)) >= ours.tolerance:
            return f"A log-probability of the request '{name}' is off by {gap:.2g}."
        if ours.answers[name].tokens != answer.tokens:
            return f"The request '{name}' has other tokens than in the plain engine."
    return None
