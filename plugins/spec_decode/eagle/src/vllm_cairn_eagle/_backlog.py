"""What a draft model that reads only tokens has yet to read."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from vllm_cairn.drafting import Advance
from vllm_cairn.indexes import PageIndex
from vllm_cairn.ledger import Request
from vllm_cairn.passes import Pass
from vllm_cairn.step import Batch, Kind, Row


class TokenBacklog:
    """The ledger keeps the tokens, so the model can fall behind by any number of them."""

    def __init__(self, reader: Pass, chunk: int) -> None:
        self._pass, self._chunk = reader, chunk
        self._behind = WeakKeyDictionary[Request, int | None]()
        # Through the prefix cache, another request may come to own them.
        self._unread_blocks: set[int] = set()

    def put_off(self, advances: Sequence[Advance]) -> None:
        for advance in advances:
            request, row = advance.request, advance.row
            self._behind[request] = self._first_unread(advance)
            self._unread_blocks.update(self._blocks(request, row.start, row.stop))

    def catch_up(self, advances: Sequence[Advance]) -> None:
        """Read all that precedes these rows. The caller reads the rows themselves."""
        rows: list[Row] = []
        room = self._chunk
        for advance in advances:
            request, start = advance.request, self._first_unread(advance)
            self._behind[request] = None
            self._unread_blocks.difference_update(self._blocks(request, start, advance.row.stop))
            while count := min(advance.row.start - start, room):
                rows.append(Row(Kind.PREFILL, request, start, count))
                start, room = start + count, room - count
                if not room:
                    self._read(rows)
                    rows, room = [], self._chunk
        if rows:
            self._read(rows)

    def _read(self, rows: Sequence[Row]) -> None:
        self._pass.run(Batch(tuple(sorted(rows, key=lambda row: row.count))))

    def _first_unread(self, advance: Advance) -> int:
        request, start = advance.request, advance.row.start
        if request in self._behind:
            behind = self._behind[request]
            return start if behind is None else min(behind, start)
        for number, block in enumerate(self._blocks(request, 0, start)):
            if block in self._unread_blocks and (index := self._index()):
                return number * index.block_span
        return start

    def _blocks(self, request: Request, start: int, stop: int) -> list[int]:
        if (index := self._index()) is None:
            return []
        span = index.block_span
        blocks: list[int] = request.blocks[index.group][start // span : -(-stop // span)].tolist()
        return blocks

    def _index(self) -> PageIndex | None:
        return next((i for i in self._pass.model.indexes if isinstance(i, PageIndex)), None)
