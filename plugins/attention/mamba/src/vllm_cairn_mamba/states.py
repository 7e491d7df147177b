"""Where a step's rows keep their recurrent states."""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import attrs
import numpy as np
import torch

from vllm_cairn.caches import contiguous_pieces
from vllm_cairn.device import Device
from vllm_cairn.indexes import RowIndex
from vllm_cairn.kernels import Composite
from vllm_cairn.ledger import Request
from vllm_cairn.step import Batch, Kind, Row

__all__ = ["StateIndex", "States", "move_states"]

# Bounds the memory that moving states takes, for which no dummy run leaves room.
_MOVED_AT_ONCE = 32 << 20
# The counts of rows are uploaded with the blocks, which stay aligned behind so many numbers.
_HEADER = 16


@Composite
def move_states(
    memory: Sequence[torch.Tensor], moves: Sequence[tuple[int, int]], device: Device
) -> None:
    """Copy the states from the first block of each pair to the second. Block 0 stands for zeros.

    `memory` has parts as [blocks, layers, *shape]. No block is both a source and a target.
    """
    for part in memory:
        for target in (target for source, target in moves if not source):
            part[target].zero_()
        if copies := [(*m, layer) for m in moves if m[0] for layer in range(part.shape[1])]:
            table = device.upload(np.array(copies, np.int64).T.copy())
            step = max(1, _MOVED_AT_ONCE // part[0, 0].nbytes)
            for sources, targets, own in table.split(step, dim=1):
                pieces, numbers = contiguous_pieces(part, sources, own)
                pieces[contiguous_pieces(part, targets, own)[1]] = pieces[numbers]


class StateIndex(RowIndex):
    """Where the current step's rows keep their state, for one group of layers.

    A row's state is in the block of its first token: zeros at the start of a request, and otherwise
    the state after its earlier tokens. The state after a token goes to that token's block. They are
    all the same block, except in a row with drafts, any of which may turn out to be its last.
    The rows are those of the whole step, so the layer works on `joined` tokens.
    """

    blocks: torch.Tensor
    """int32 [tokens], which never moves. Padding has block 0, and must leave it as it is."""

    host_blocks: list[int]
    """That of each row's first token."""

    short_limit: int
    """The most tokens in a row that `token_by_token` serves. No longer row has drafts."""

    row_counts: torch.Tensor
    """int32 [2], which never moves: the step's `short_rows(short_limit)`, and all its rows."""

    def __init__(
        self, device: Device, group: int, block_size: int, memory: Sequence[torch.Tensor]
    ) -> None:
        """`memory` has the parts of all the group's layers, each as [blocks, layers, *shape]."""
        settings = device.settings
        super().__init__(device, settings.max_rows)
        self._group = group
        self._block_size = block_size
        self._memory = memory
        self._table = self._zeros(_HEADER + settings.max_tokens)
        self.row_counts, self.blocks = self._table[:2], self._table[_HEADER:]
        self.host_blocks = []
        self.short_limit = 1 + settings.max_drafts
        self._spans = self._zeros(2, settings.max_requests)
        self._with_drafts: WeakKeyDictionary[Request, dict[int, int]] = WeakKeyDictionary()
        if memory:  # No step of padding moves a state, and a kernel must be ready before serving.
            move_states(memory, [], device)

    def update(self, view: Batch) -> None:
        rows = view.whole
        self._take_rows(view, rows)
        table = np.zeros(_HEADER + rows.size, np.int32)
        table[:2], blocks = (self.short_rows(self.short_limit), len(rows.rows)), table[_HEADER:]
        moves = []
        for first, row in zip(self.host_query_starts, rows.rows, strict=False):
            if row.request is None:
                continue
            owned = row.request.blocks[self._group]
            earlier = self._with_drafts.pop(row.request, {}).get(row.start - 1)
            if not earlier:
                earlier = int(owned[(row.start - 1) // self._block_size]) if row.start else 0
            if row.kind is Kind.VERIFY:
                own = self._for_drafts(row, owned, earlier)
                self._with_drafts[row.request] = dict(enumerate(own, row.start))
            else:
                # A state lies in the block of its latest token. When it moves on, the copy that
                # stays behind is what the prefix cache keeps.
                own = [int(owned[(row.stop - 1) // self._block_size])]
            blocks[first : first + row.count] = own
            if earlier != own[0]:
                moves.append((earlier, own[0]))

        upload = self._device.upload
        if moves:
            move_states(self._memory, moves, self._device)
        upload(table, self._table)
        self.host_blocks = blocks[rows.query_starts[:-1]].tolist()
        if self.short_limit > 1:
            spans = np.zeros(self._spans.shape, np.int32)
            edges = rows.query_starts[: spans.shape[1] + 1]
            spans[:, : len(edges) - 1] = edges[:-1], edges[1:]
            upload(spans, self._spans)

    def token_by_token(
        self, advance: Callable[..., torch.Tensor], out: torch.Tensor, *inputs: torch.Tensor
    ) -> None:
        """Fill `out` for the step's first rows, which are short, in a way that a graph can hold.

        `advance(sources, targets, *inputs)` takes one token of each row from a block to a block,
        and returns its result. Without `sources` they are the `targets`.
        """
        count = len(out)
        if (depth := min(self.longest_row, self.short_limit)) == 1:
            out.copy_(advance(None, self.blocks[:count], *inputs))
            return
        first, stop = self._spans[:, :count].long()
        results, sources = out.new_zeros(count + 1, *out.shape[1:]), None
        for offset in range(depth):
            live = (first + offset < stop) & (stop <= count)
            tokens = (first + offset) * live
            targets = self.blocks[tokens] * live
            earlier = None if sources is None else sources * live
            result = advance(earlier, targets, *(x[tokens] for x in inputs))
            results[torch.where(live, tokens, count)], sources = result.to(out.dtype), targets
        out.copy_(results[:count])

    def _for_drafts(self, row: Row, owned: np.ndarray, earlier: int) -> list[int]:
        """The scheduler gives a spare block for each draft. A token that ends a block gets that
        block's own, so that the prefix cache finds its state there whatever comes next."""
        first, offset = divmod(row.start, self._block_size)
        edge = self._block_size - 1 - offset
        spare: list[int] = owned[first : first + row.count].tolist()
        cached = [spare.pop(0)] if edge < row.count else []
        spare.sort(key=lambda block: block != earlier)  # Going on from there saves a copy.
        return [*spare[:edge], *cached, *spare[edge:]]


@attrs.frozen
class States:
    """One layer's parts, each as [blocks, *shape]. A block is contiguous; the blocks may not be.

    So take several at once by core's `read_blocks` and `write_blocks`.
    """

    parts: tuple[torch.Tensor, ...]
    index: StateIndex
