"""Cutting prompts so that every rank has as many tokens, and as much attention to do."""

from collections.abc import Callable, Sequence

import attrs
import numpy as np
from torch import Tensor

from vllm_cairn.collectives import Group, padded
from vllm_cairn.step import SHORT_ROW, Batch, Extent, Kind, Row, Split


def is_cut(row: Row, ranks: int, rehearsed: bool = False) -> bool:
    """If a prompt is `rehearsed`, padding stands for it."""
    return (
        (rehearsed or row.kind is Kind.PREFILL) and row.count > SHORT_ROW and row.count >= 2 * ranks
    )


def pieces_of(row: Row, rank: int, ranks: int, rehearsed: bool = False) -> list[Row]:
    """A late token attends to more, so a rank gets one piece from each end of the row."""
    if not is_cut(row, ranks, rehearsed):
        return [row]
    edges = [row.start + row.count * edge // (2 * ranks) for edge in range(2 * ranks + 1)]
    return [
        attrs.evolve(row, start=edges[piece], count=edges[piece + 1] - edges[piece])
        for piece in (rank, 2 * ranks - 1 - rank)
    ]


class HeadAndTail(Split):
    def __init__(self, whole: Batch, group: Group, upload: Callable[[np.ndarray], Tensor]) -> None:
        self.whole = whole
        self._group = group
        tokens = [self._tokens_of(rank) for rank in range(group.size)]
        self._most = max(map(len, tokens))
        # Every rank has the rows that are not cut. All keep the first one's values, and so agree.
        sources = np.empty(whole.size, np.int64)
        for rank in reversed(range(group.size)):
            sources[tokens[rank]] = rank * self._most + np.arange(len(tokens[rank]))
        self._sources, self._own = upload(sources), upload(tokens[group.rank])

    def view(self) -> Batch:
        rank = self._group.rank
        rows = tuple(piece for row in self.whole.rows for piece in self._pieces(row, rank))
        return Batch(rows, Extent(self._most), self)

    def joined(self, *tensors: Tensor) -> Sequence[Tensor]:
        gathered = self._group.all_gather_rows(*(padded(x, self._most) for x in tensors))
        return [x.index_select(0, self._sources) for x in gathered]

    def own(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._own)

    def _pieces(self, row: Row, rank: int) -> list[Row]:
        return pieces_of(row, rank, self._group.size, self.whole.peers.prompts)

    def _tokens_of(self, rank: int) -> np.ndarray:
        """Their places in the whole batch."""
        return np.concatenate(
            [
                first - row.start + np.arange(piece.start, piece.stop)
                for first, row in zip(self.whole.query_starts, self.whole.rows, strict=False)
                for piece in self._pieces(row, rank)
            ]
        )
