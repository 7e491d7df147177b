"""Where a step's rows keep their recurrent states."""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import attrs
import numpy as np
import torch

from vllm_cairn.caches import contiguous_pieces
from vllm_cairn.device import Device
from vllm_cairn.indexes import RowIndex
from vllm_cairn.ledger import Request
from vllm_cairn.step import Batch, Kind, Row

__all__ = ["StateIndex", "States"]

# Bounds the memory that moving states takes, for which no dummy run leaves room.
_MOVED_AT_ONCE = 32 << 20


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

    def __init__(
        self, device: Device, group: int, block_size: int, memory: Sequence[torch.Tensor]
    ) -> None:
        """`memory` has the parts of all the group's layers, each as [blocks, layers, *shape]."""
        settings = device.settings
        super().__init__(device, settings.max_rows)
        self._group = group
        self._block_size = block_size
        self._memory = memory
        self.blocks = self._zeros(settings.max_tokens)
        self.host_blocks = []
        self.short_limit = 1 + settings.max_drafts
        self._spans = self._zeros(2, settings.max_requests)
        self._with_drafts: WeakKeyDictionary[Request, dict[int, int]] = WeakKeyDictionary()

    def update(self, view: Batch) -> None:
        rows = view.whole
        self._take_rows(view, rows)
        blocks = np.zeros(rows.size, np.int32)
        moves = []
        for first, row in zip(self.host_query_starts, rows.rows, strict=False):
            if row.request is None:
                continue
            owned = row.request.blocks[self._group]
            earlier = self._with_drafts.pop(row.request, {}).get(row.start - 1)
            if row.kind is Kind.VERIFY:
                own = owned[self._columns(row)].tolist()
                self._with_drafts[row.request] = dict(enumerate(own, row.start))
            else:
                # A state lies in the block of its latest token. When it moves on, the copy that
                # stays behind is what the prefix cache keeps.
                own = [int(owned[(row.stop - 1) // self._block_size])]
            blocks[first : first + row.count] = own
            if row.start == 0:
                for part in self._memory:
                    part[own[0]].zero_()
            elif (earlier := earlier or owned[(row.start - 1) // self._block_size]) != own[0]:
                moves.append((earlier, own[0]))

        upload = self._device.upload
        if moves:
            self._move(moves)
        upload(blocks, self.blocks)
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

    def _move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copy the states of all layers from the first block of each pair to the second."""
        for part in self._memory:
            layers = range(part.shape[1])
            table = np.array([(*move, layer) for move in moves for layer in layers], np.int64)
            step = max(1, _MOVED_AT_ONCE // part[0, 0].nbytes)
            for sources, targets, own in self._device.upload(table.T.copy()).split(step, dim=1):
                pieces, numbers = contiguous_pieces(part, sources, own)
                pieces[contiguous_pieces(part, targets, own)[1]] = pieces[numbers]

    def _columns(self, row: Row) -> list[int]:
        """The scheduler gives a spare column for each draft. A token that ends a block gets that
        block's own, so that the prefix cache finds its state there whatever comes next."""
        first, offset = divmod(row.start, self._block_size)
        columns = list(range(first + 1, first + row.count))
        edge = self._block_size - 1 - offset
        columns.insert(edge if edge < row.count else 0, first)
        return columns


@attrs.frozen
class States:
    """One layer's parts, each as [blocks, *shape]. A block is contiguous; the blocks may not be.

    So take several at once by core's `read_blocks` and `write_blocks`.
    """

    parts: tuple[torch.Tensor, ...]
    index: StateIndex
