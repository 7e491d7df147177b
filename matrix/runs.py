"""Which sets of features make a run, what a run costs, and which pairs it vouches for."""

import functools
import math
from collections.abc import Iterable
from itertools import combinations

from matrix.families import BY_NAME, family_of
from matrix.features import FEATURES, LOOKUPS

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
    # A draft must learn what coarse weights answer. It does so on its plainest family alone.
    taught = next((f for f in features if f.kind == "drafter" and f.name not in LOOKUPS), None)
    is_hopeless = taught and next(iter((*taught.needs, BY_NAME)[0])) not in wanted
    return () if is_hopeless and any(feature.coarse for feature in features) else (wanted,)


def is_run(features: frozenset[str]) -> bool:
    return features in completions(features)


def all_pairs() -> list[Pair]:
    """Alternatives by nature are not among them, because no run has both."""
    return [pair for pair in map(frozenset, combinations(FEATURES, 2)) if completions(pair)]


def pairs_of(run: Run) -> set[Pair]:
    noisy = {name for name in run if FEATURES[name].noisy}
    pairs = {pair for pair in map(frozenset, combinations(run, 2)) if noisy <= pair}
    # Every other pair can have a run that is compared more closely.
    return {pair for pair in pairs if pair & {"tp", "sp"}} if rounds_apart(run) else pairs


def rounds_apart(run: Run) -> bool:
    """Whether ranks round parts of one input to int8, each with a scale of its own."""
    if not any(FEATURES[name].noisy and FEATURES[name].kind == "weights" for name in run):
        return False
    return "tp" in run or (family_of(run).experts and "ep" not in run and bool(run & {"dp", "pcp"}))


def plain(run: Run) -> Run:
    """The run that must give the same answers."""
    return frozenset(name for name in run if name in BY_NAME or FEATURES[name].changes_answers)
