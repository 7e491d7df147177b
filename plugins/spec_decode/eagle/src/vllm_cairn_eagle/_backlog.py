"""What a draft model that reads only tokens has yet to read."""

import sys
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from vllm_cairn.drafting import Advance
from vllm_cairn.indexes import PageIndex
from vllm_cairn.ledger import Request
from vllm_cairn.passes import Pass
from vllm_cairn.step import Batch, Kind, Row
from vllm_cairn_verify.drafts import Round

_NOWHERE = sys.maxsize
_MOST_AT_ONCE = 512  # Every request waits for the step.


class TokenBacklog:
    """The ledger keeps the tokens, so the model can fall behind by any number of them."""

    def __init__(self, reader: Pass, max_tokens: int) -> None:
        self._pass, self._room = reader, min(max_tokens, _MOST_AT_ONCE)
        self._unread_from = WeakKeyDictionary[Request, int]()
        # Through the prefix cache, several requests may own one of them.
        self._unread_blocks: set[int] = set()

    def put_off(self, advances: Sequence[Advance]) -> None:
        for advance in advances:
            request, row = advance.request, advance.row
            self._unread_from[request] = self._first_unread(advance)
            self._unread_blocks.update(self._blocks(request, row.start, row.stop))

    def catch_up(self, this: Round, advances: Sequence[Advance]) -> None:
        """Read what precedes these rows, or a part of it. The caller reads the rows themselves."""
        rows, room = [], self._room
        for advance in advances:
            request, row, start = advance.request, advance.row, self._first_unread(advance)
            if count := min(row.start - start, room):
                rows.append(Row(Kind.PREFILL, request, start, count))
            read, room = start + count, room - count
            self._unread_blocks.difference_update(self._blocks(request, start, row.stop))
            self._unread_from[request] = _NOWHERE
            if read < row.start:
                self._unread_from[request] = read
                self._unread_blocks.update(self._blocks(request, read, row.stop))
                this.leave_out(request)
        if rows:
            this.caught_up = self._room - room
            self._read(Batch(tuple(sorted(rows, key=lambda row: row.count))))

    def unread(self, advance: Advance) -> int:
        """At most so many of a request's tokens are unread after this step."""
        return max(advance.row.stop - self._unread_from[advance.request], 0)

    def _read(self, batch: Batch) -> None:
        self._pass.run(batch)

    def _first_unread(self, advance: Advance) -> int:
        request, stop = advance.request, advance.row.start
        start = min(self._unread_from.get(request, 0), stop)
        if start == stop or (index := self._index()) is None:
            return start if request in self._unread_from else stop
        blocks = enumerate(self._blocks(request, start, stop), start // index.block_span)
        unread = (n * index.block_span for n, block in blocks if block in self._unread_blocks)
        return max(start, next(unread, stop))

    def _blocks(self, request: Request, start: int, stop: int) -> list[int]:
        if (index := self._index()) is None:
            return []
        span = index.block_span
        blocks: list[int] = request.blocks[index.group][start // span : -(-stop // span)].tolist()
        return blocks

    def _index(self) -> PageIndex | None:
        return next((i for i in self._pass.model.indexes if isinstance(i, PageIndex)), None)
