"""Pacing: how many drafts to make, going by how many stood and by how long the steps took.

A cycle runs from one drafting to the next, so it has the cost of making drafts and of verifying
them. The depth holds for a spell of cycles, after which the estimates are brought up to date.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import median_low
from typing import NamedTuple

import numpy as np

_SPELL = 8
_MEMORY = 0.8  # What is left of a spell's weight after the next.
_PROBING = 0.005  # The share of the time that trying other depths may lose.
_MARGIN = 0.01  # Within it the deeper choice wins, as it notices a better text sooner.
_LEAST_WAIT = 3


class Cycle(NamedTuple):
    depth: int
    """The most drafts that a request could get."""

    longest: int
    """The most that one got."""

    accepted: Sequence[int]
    """For each request."""

    seconds: float
    """NaN if a prompt took some of the time."""

    resumes: bool
    """Whether it is the first after a rest, in which a draft model falls behind."""


class Pacer:
    """It keeps a `Pace` for each size of batch. `agree` gives all ranks the same times."""

    def __init__(self, most: int, agree: Callable[[np.ndarray], np.ndarray]) -> None:
        self._paces: dict[int, Pace] = defaultdict(lambda: Pace(most, agree))
        self._pace: Pace | None = None
        self._depth, self._resumes, self._started = most, False, np.nan

    def next_depth(
        self, now: float, limit: int, longest: int, accepted: Sequence[int], prompts: int
    ) -> int:
        """Take note of a step, which had so many `prompts` beside the requests that decoded."""
        pace = self._paces[(len(accepted) + prompts - 1).bit_length()]
        now = np.nan if prompts else now
        if accepted and pace is self._pace:
            # In a pipeline, the drafts may be older than the last choice.
            depth = max(self._depth, longest)
            pace.note(Cycle(depth, longest, accepted, now - self._started, self._resumes))
        depth = pace.choose(limit)
        self._resumes = bool(depth and not self._depth)
        self._pace, self._depth, self._started = pace, depth, now
        return depth


class Pace:
    """The depth that gives the most tokens a second, and now and then another on trial."""

    def __init__(self, most: int, agree: Callable[[np.ndarray], np.ndarray]) -> None:
        self._agree = agree
        self._made, self._accepted = _Runs(most), _Runs(most)
        self._seconds = np.full(most + 1, np.nan)  # Of a cycle, by its longest draft.
        self._depth = self._limit = self._last_depth = most
        self._cycles: list[Cycle] = []
        self._wait = 0.0
        self._turns = itertools.cycle((1, -1, -most))

    def choose(self, limit: int) -> int:
        self._limit = limit
        return min(self._depth, limit)

    def note(self, cycle: Cycle) -> None:
        self._cycles.append(cycle)
        if len(self._cycles) < _SPELL:
            return
        cycles, self._cycles = self._cycles, []
        tried = min(self._depth, self._limit)
        self._made.update([(each.longest, each.depth) for each in cycles])
        self._accepted.update([(count, each.depth) for each in cycles for count in each.accepted])
        catching_up = self._time(cycles, tried == self._last_depth)
        self._last_depth = tried
        if np.isnan(self._seconds[0]):
            self._depth = 0 if np.isfinite(self._seconds).any() else self._depth
            return

        rates = self._rates()[: self._limit + 1]
        best = int(np.flatnonzero(rates >= (1 - _MARGIN) * rates.max())[-1])
        self._depth, self._wait = best, self._wait - 1
        if tried != best:
            loss = 1 - rates[tried] / rates[best] + catching_up
            self._wait = max(self._wait, loss / _PROBING)
        elif self._wait <= 0 and self._limit:
            neighbour = min(max(best + next(self._turns), 0), self._limit)
            self._depth = neighbour if best else 1 + int(rates[1:].argmax())
            self._wait = _LEAST_WAIT + 1

    def _time(self, cycles: Sequence[Cycle], is_steady: bool) -> float:
        """Update the costs, and return the time that catching up took, as a share of a spell."""
        known, times = self._seconds, defaultdict(list)
        measured = self._agree(np.array([each.seconds for each in cycles])).tolist()
        timed = [pair for pair in zip(cycles, measured, strict=True) if pair[1] > 0]
        for cycle, seconds in timed:
            if not cycle.resumes:
                times[cycle.longest].append(seconds)
        ratios = [each / known[n] for n, own in times.items() for each in own if known[n] > 0]
        # A change at one depth comes from longer contexts or a busier machine, and holds for all.
        half_change = median_low(ratios) ** 0.5 if is_steady and ratios else 1
        known *= half_change
        for longest, own in times.items():
            old, new = known[longest], median_low(own) / half_change
            # A few cycles may all have been held up, so they cannot move a cost far.
            weight = len(own) / (len(own) + 4)
            known[longest] = old + weight * (min(new, 1.5 * old) - old) if old > 0 else new
        resuming = [(s, known[c.longest]) for c, s in timed if c.resumes]
        return float(sum(spent / usual - 1 for spent, usual in resuming if spent > usual)) / _SPELL

    def _rates(self) -> np.ndarray:
        """A request's tokens a second, at each depth."""
        (known,) = np.isfinite(self._seconds).nonzero()
        seconds = np.interp(np.arange(len(self._seconds)), known, self._seconds[known])
        costs = np.append(seconds[0], self._made.chances * np.diff(seconds)).cumsum()
        rates: np.ndarray = np.append(1, self._accepted.chances).cumsum() / costs
        return rates


class _Runs:
    """The `chances` that a run of drafts is at least 1, 2, ... long, if no depth cuts it short."""

    def __init__(self, most: int) -> None:
        self._places = np.arange(most)
        self._counts = np.zeros((2, most))
        self.chances = np.full(most, 0.5).cumprod()

    def update(self, runs: Sequence[tuple[int, int]]) -> None:
        """Each is a length, and the depth that it had room for."""
        lengths, depths = np.array(runs).T[:, :, None]
        went_on = lengths > self._places
        could_have = (lengths >= self._places) & (depths > self._places)
        self._counts = _MEMORY * self._counts + (went_on.sum(0), could_have.sum(0))
        # A place that has seldom been reached is taken to be like the one before it.
        shares = [self.chances[0]]
        for hits, tries in self._counts.T.tolist():
            shares.append((hits + shares[-1]) / (tries + 1))
        self.chances = np.cumprod(shares[1:])
