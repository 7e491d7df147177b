"""Pacing: how many drafts to make, going by how many stood and by how long the steps took.

A cycle is the making of a batch's drafts and the step that verifies them. The depth holds for a
spell of cycles, after which the estimates are brought up to date.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import median_low
from typing import NamedTuple

import attrs
import numpy as np

_SPELL = 8
_MEMORY = 0.8  # What is left of a spell's weight after the next.
_PROBING = 0.005  # The share of the time that trying other depths may lose.
_MARGIN = 0.01  # Within it the deeper choice wins, as it notices a better text sooner.
_LEAST_WAIT, _MOST_WAIT = 4, 512  # In spells, between trials.
_FEW_TOKENS = 64  # The time of reading fewer says little.
_HOPED_SAVING = 0.25  # The share of a plain step that a depth on trial is taken to save.


class Drafting(NamedTuple):
    """`seconds` is NaN if a prompt took some of the time."""

    depth: int
    seconds: float
    caught_up: int


class Cycle(NamedTuple):
    drafting: Drafting

    longest: int
    """The most drafts that a request got."""

    accepted: Sequence[int]
    """For each request."""

    seconds: float
    """With those of the drafting."""


@attrs.define
class Costs:
    """What the paces of all sizes learn together, in seconds."""

    reading: float = 0.0
    """For a draft model, of one token."""
    plain_step: float = np.inf
    """The latest estimate at any size."""

    def note_reading(self, tokens: int, seconds: float) -> None:
        """It fades while nothing is read, so that one slow pass cannot end the drafts for good."""
        if tokens:
            self.reading += (seconds - tokens * self.reading) / (tokens + _FEW_TOKENS)
        else:
            self.reading *= 1 - _PROBING


class Pacer:
    """It keeps a `Pace` for each size of batch. `agree` gives all ranks the same times."""

    def __init__(self, most: int, agree: Callable[[np.ndarray], np.ndarray]) -> None:
        costs = Costs()
        self._paces: dict[int, Pace] = defaultdict(lambda: Pace(most, agree, costs))
        self._burden: float | None = None
        self._draftings: dict[int, Drafting] = {}
        self._size = self._depth = 0
        self._since = np.nan

    def next_depth(
        self, now: float, limit: int, longest: int, accepted: Sequence[int], prompts: int
    ) -> int:
        """Take note of a step, which had so many `prompts` beside the requests that decoded."""
        self._size = (len(accepted) + prompts - 1).bit_length()
        pace, now = self._paces[self._size], np.nan if prompts else now
        if accepted and (drafting := self._draftings.get(self._size)):
            pace.note(Cycle(drafting, longest, accepted, drafting.seconds + now - self._since))
        self._depth, self._since = pace.choose(limit, (self._burden or 0) * len(accepted)), now
        # Prompts are put off until the batch that they end up in is known to want drafts.
        if prompts and self._burden is not None:
            self._depth = 0
        return self._depth

    def drafted(self, now: float, caught_up: int, burden: float | None) -> None:
        """The drafts that `next_depth` allowed have been made. The rest is as in `Drafts`."""
        self._draftings[self._size] = Drafting(self._depth, now - self._since, caught_up)
        self._since, self._burden = now, burden


class Pace:
    """The depth that gives the most tokens a second, and now and then another on trial."""

    def __init__(self, most: int, agree: Callable[[np.ndarray], np.ndarray], costs: Costs) -> None:
        self._agree, self._costs = agree, costs
        self._made, self._accepted = _Runs(most), _Runs(most)
        self._seconds = np.full(most + 1, np.nan)  # Of a cycle, by its longest draft.
        self._depth = self._limit = self._last_depth = most
        self._cycles: list[Cycle] = []
        self._catching_up: list[Drafting] = []
        self._saving: float | None = None  # Seconds, for one token of each request.
        self._wait = 0.0
        self._spells = 0
        self._turns = itertools.cycle((1, -1, -most))

    def choose(self, limit: int, burden: float) -> int:
        """No drafts if they save less than it takes to read `burden` tokens."""
        costs, self._limit = self._costs, limit
        saving = _HOPED_SAVING * costs.plain_step if self._saving is None else self._saving
        return 0 if burden and burden * costs.reading > saving else min(self._depth, limit)

    def note(self, cycle: Cycle) -> None:
        if cycle.drafting.caught_up:  # That says nothing of drafts, but a trial must pay for it.
            if not np.isnan(cycle.drafting.seconds):
                self._catching_up.append(cycle.drafting)
            return
        self._cycles.append(cycle)
        if len(self._cycles) == _SPELL:
            self._end_spell()

    def _end_spell(self) -> None:
        cycles, tried = self._cycles, min(self._depth, self._limit)
        own_times = np.array([*(each.seconds for each in cycles), self._reading_time()])
        *times, catching_up = self._agree(own_times).tolist()
        self._costs.note_reading(sum(each.caught_up for each in self._catching_up), catching_up)
        self._cycles, self._catching_up = [], []
        # After a change of size, or in a pipeline, drafts may be older than the last choice.
        rooms = [(each, max(each.longest, each.drafting.depth)) for each in cycles]
        self._made.update([(each.longest, room) for each, room in rooms])
        self._accepted.update([(count, room) for each, room in rooms for count in each.accepted])
        timed = [(c.longest, spent) for c, spent in zip(cycles, times, strict=True) if spent > 0]
        self._update_costs(timed, is_steady=tried == self._last_depth)
        self._last_depth, self._spells = tried, self._spells + 1
        # Steps that are full of prompts have no idle arithmetic for drafts to use.
        if not timed or np.isnan(self._seconds[0]):
            self._depth = 0
            return

        rates = self._rates()[: self._limit + 1]
        best = int(np.flatnonzero(rates >= (1 - _MARGIN) * rates.max())[-1])
        self._depth, self._wait = best, self._wait - 1
        self._saving, self._costs.plain_step = 1 / rates[0] - 1 / rates[best], self._seconds[0]
        if tried != best:
            # The first spells may have been unlucky, so their verdict does not hold for long.
            wait = min((1 - rates[tried] / rates[best]) / _PROBING, 2 * self._spells)
            wait += catching_up / self._seconds[0] / _SPELL / _PROBING
            self._wait = min(max(self._wait, wait), _MOST_WAIT)
        elif self._wait <= 0 and self._limit:
            neighbour = min(max(best + next(self._turns), 0), self._limit)
            self._depth = neighbour if best else 1 + int(rates[1:].argmax())
            self._wait = _LEAST_WAIT
            self._saving = max(self._saving, _HOPED_SAVING * self._seconds[0])

    def _reading_time(self) -> float:
        """That of this spell's catching up, less that of the drafts which were made with it."""
        usual = [each.drafting.seconds for each in self._cycles if each.drafting.seconds >= 0]
        return sum(max(each.seconds - median_low(usual or [0]), 0) for each in self._catching_up)

    def _update_costs(self, timed: Sequence[tuple[int, float]], is_steady: bool) -> None:
        known, times = self._seconds, defaultdict(list)
        for longest, seconds in timed:
            times[longest].append(seconds)
        ratios = [seconds / known[longest] for longest, seconds in timed if known[longest] > 0]
        # A change at one depth comes from longer contexts or a busier machine, and holds for all.
        half_change = median_low(ratios) ** 0.5 if is_steady and ratios else 1
        known *= half_change
        for longest, own in times.items():
            old, new = known[longest], median_low(own) / half_change
            # A few cycles may all have been held up, so they cannot move a cost far.
            weight = len(own) / (len(own) + 4)
            known[longest] = old + weight * (min(new, 1.5 * old) - old) if old > 0 else new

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
