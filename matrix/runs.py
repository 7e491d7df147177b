"""Which sets of features make a run, what a run costs, and which pairs it vouches for."""

import functools
import math
from collections.abc import Iterable
from itertools import combinations

from matrix.families import BY_NAME
from matrix.features import FEATURES

Run = frozenset[str]
Pair = frozenset[str]

MOST_RANKS = 4
_SECONDS_A_RUN = 8.0
_SECONDS_A_RANK = 4.0


def ordered(names: Iterable[str]) -> list[str]:
    return sorted(names, key=list(FEATURES).index)


def spelled(run: Run) -> str:
    """As `--run` takes it."""
    return ",".join(ordered(run))


def ranks(run: Run) -> int:
    return math.prod(FEATURES[name].ranks for name in run)


def seconds(run: Run) -> float:
    """An estimate for two cores, with the run's share of checkpoints and plain engines."""
    slowdown = math.prod(FEATURES[name].slowdown for name in ordered(run))
    return _SECONDS_A_RUN + _SECONDS_A_RANK * ranks(run) * slowdown


@functools.cache
def completions(wanted: frozenset[str]) -> tuple[Run, ...]:
    """The ways to add what these features need, a family included. The plainest is first."""
    features = [FEATURES[name] for name in ordered(wanted)]
    kinds = [feature.kind for feature in features if feature.kind]
    if len(set(kinds)) < len(kinds) or ranks(wanted) > MOST_RANKS:
        return ()
    for choices in *(need for feature in features for need in feature.needs), BY_NAME:
        if wanted.isdisjoint(choices):
            return tuple(run for name in choices for run in completions(wanted | {name}))
    return (wanted,)


def is_run(features: frozenset[str]) -> bool:
    return features in completions(features)


def all_pairs() -> list[Pair]:
    """Alternatives by nature are not among them, because no run has both."""
    return [pair for pair in map(frozenset, combinations(FEATURES, 2)) if completions(pair)]


def pairs_of(run: Run) -> set[Pair]:
    noisy = {name for name in run if FEATURES[name].noisy}
    return {pair for pair in map(frozenset, combinations(run, 2)) if noisy <= pair}


def plain(run: Run) -> Run:
    """The run that must give the same answers."""
    return frozenset(name for name in run if name in BY_NAME or FEATURES[name].changes_answers)
