"""Few and cheap runs that cover the given pairs."""

from collections.abc import Collection, Iterator

from matrix.features import FEATURES
from matrix.runs import Pair, Run, completions, pairs_of, seconds, spelled

# The seconds that one more pair may add to a run. No single price suits every state of the matrix.
_PRICES = 1.0, 2.0, 6.0


def plan(pairs: Collection[Pair], avoided: Collection[frozenset[str]]) -> list[Run]:
    """No run has all the features of an `avoided` set. A pair that would need one is left out."""
    possible = {pair for pair in pairs if any(_allowed(pair, avoided))}
    plans = (list(_cover(possible, avoided, price)) for price in _PRICES)
    return min(plans, key=lambda runs: sum(map(seconds, runs)))


def _allowed(wanted: frozenset[str], avoided: Collection[frozenset[str]]) -> Iterator[Run]:
    return (run for run in completions(wanted) if not any(each <= run for each in avoided))


def _cover(pairs: set[Pair], avoided: Collection[frozenset[str]], price: float) -> Iterator[Run]:
    left = set(pairs)

    def worth(run: Run) -> float:
        return price * len(pairs_of(run) & left) - seconds(run)

    for seed in sorted(pairs, key=_urgency):
        if seed not in left:
            continue
        run = max(_allowed(seed, avoided), key=lambda each: (seed in pairs_of(each), worth(each)))
        while True:
            larger = (each for name in FEATURES for each in _allowed(run | {name}, avoided))
            best = max((each for each in larger if seed in pairs_of(each)), key=worth, default=run)
            if worth(best) <= worth(run):
                break
            run = best
        left -= pairs_of(run)
        yield run


def _urgency(pair: Pair) -> tuple[int, str]:
    """A family and a drafter need a run to themselves, in which the other pairs ride along."""
    return -sum(FEATURES[name].kind in ("family", "drafter") for name in pair), spelled(pair)
