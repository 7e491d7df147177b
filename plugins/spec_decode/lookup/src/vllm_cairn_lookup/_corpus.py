"""Text in which to find where a few tokens occurred before, in time that does not grow with it."""

from array import array
from collections.abc import Iterable, Sequence

END = -1
"""Closes a text, so that no match or draft runs into the next."""

# Each place costs a comparison, and the latest are the likeliest.
_MOST_PLACES = 32


class Corpus:
    """The latest `capacity` tokens. Places that follow the same `gram` tokens are chained.

    Text has an `owner`, a 64-bit number, and matches only for that owner.
    """

    def __init__(self, capacity: int, gram: int) -> None:
        self.length = 0
        self.start = 0
        """Nothing before this place is used."""
        self._capacity = capacity
        self._gram = gram
        self._tokens = array("i", bytes(4 * capacity))
        self._earlier = array("q", bytes(8 * capacity))
        self._latest = array("q", bytes(8 * capacity))
        self._owners = array("q", bytes(8 * capacity))
        self._recent: tuple[int, ...] = ()

    def extend(self, tokens: Iterable[int], owner: int = 0) -> None:
        capacity, recent, place = self._capacity, self._recent, self.length
        for token in tokens:
            bucket = (hash(recent) ^ owner) % capacity
            self._owners[place % capacity] = owner
            self._tokens[place % capacity] = token
            self._earlier[place % capacity] = self._latest[bucket]
            self._latest[bucket] = place
            recent, place = (*recent, token)[-self._gram :], place + 1
        self._recent, self.length = recent, place
        self.start = max(self.start, place - capacity)

    def read(self, start: int, count: int) -> list[int]:
        places = range(max(start, self.start), min(start + count, self.length))
        tokens = [self._tokens[place % self._capacity] for place in places]
        return tokens[: tokens.index(END)] if END in tokens else tokens

    def matches(self, ending: Sequence[int], owner: int = 0) -> list[tuple[int, int]]:
        """Places that follow the last tokens of `ending`, latest first: how many, and the place."""
        capacity, tokens, found = self._capacity, self._tokens, []
        place = self._latest[(hash(tuple(ending[-self._gram :])) ^ owner) % capacity]
        for _ in range(_MOST_PLACES):
            if place <= self.start:
                break
            length, most = 0, min(len(ending), place - self.start)
            while length < most and tokens[(place - 1 - length) % capacity] == ending[-1 - length]:
                length += 1
            if length >= self._gram and self._owners[place % capacity] == owner:
                found.append((length, place))
            place = self._earlier[place % capacity]
        return found
