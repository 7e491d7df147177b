"""From a run that met an obstacle to the features that are responsible."""

from collections.abc import Callable

import attrs

from matrix.families import BY_NAME
from matrix.features import FEATURES
from matrix.outcomes import Finding, Outcome
from matrix.runs import Run, completions, is_run, ordered

Attempt = Callable[[Run, bool], Outcome]
"""Tries a run, or with True its configuration alone."""


def narrow(run: Run, outcome: Outcome, attempt: Attempt) -> Finding:
    """Drop features, in ever smaller groups, for as long as the obstacle stays."""
    # Two features may be idle for different reasons, so follow one of them.
    followed = attrs.evolve(outcome, idle=frozenset(ordered(outcome.idle)[:1]))

    def again(smaller: Run) -> Outcome | None:
        if not is_run(smaller) or not followed.idle <= smaller:
            return None
        found = attempt(smaller, followed.early)
        return found if found.is_like(followed) else None

    size = len(run) // 2
    while size:
        before, names = run, _dearest_first(run)
        for start in range(0, len(names), size):
            smaller = _without(run, names[start : start + size])
            if smaller != run and (found := again(smaller)):
                run, outcome = smaller, found
        # What a feature needs can go only after that feature, so the last pass may repeat.
        if size > 1 or run == before:
            size //= 2

    features = run.difference(BY_NAME)
    other = next((each for each in completions(features) if each != run), None)
    in_any_family = features and other and again(other)
    return Finding(features if in_any_family else run, run, outcome)


def _dearest_first(run: Run) -> list[str]:
    """Once those are gone, the other attempts are quick."""
    names = ordered(run.difference(BY_NAME))
    return sorted(names, key=lambda name: -FEATURES[name].ranks * FEATURES[name].slowdown)


def _without(run: Run, names: list[str]) -> Run:
    """Nor those that needed them."""
    rest = run.difference(names)
    return frozenset(
        name for name in rest if not any(rest.isdisjoint(need) for need in FEATURES[name].needs)
    )
