"""A step's batch, and the stages that wrap its forward pass."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate

import attrs
import numpy as np
import torch

from vllm_cairn.ledger import Request

__all__ = ["SHORT_ROW", "Batch", "Extent", "Kind", "Row", "Split", "Stage"]

SHORT_ROW = 16
"""Rows of up to this many tokens come first in a batch, and a layer may run them together."""


class Kind(enum.Enum):
    """What a row is doing. It is decided when the step is planned, and never again."""

    PREFILL = enum.auto()
    DECODE = enum.auto()
    VERIFY = enum.auto()
    """A request's newest token, and then drafts."""
    PADDING = enum.auto()


@attrs.frozen
class Row:
    """`count` consecutive tokens of a request, from position `start`. Padding has no request."""

    kind: Kind
    request: Request | None
    start: int
    count: int

    @property
    def stop(self) -> int:
        return self.start + self.count


@attrs.frozen
class Extent:
    """The largest step among ranks whose batches differ, but which must make the same exchanges."""

    tokens: int = 0
    """The most tokens in any rank's batch."""

    longest_row: int = 0

    prompts: bool = False
    """Whether any has a prefill row. A graph that was captured without this serves none."""

    split: bool = False
    """Whether any has a `Split`, whose exchanges no graph holds."""


class Split(ABC):
    """Ranks share out the tokens of one batch, and a view has this rank's.

    The view keeps the order of the rows. One of more than `SHORT_ROW` tokens may be cut, and the
    view then has up to two pieces of it.
    """

    whole: Batch

    @abstractmethod
    def joined(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        """Gather tensors that have a row for each token of the view into those for the batch."""

    @abstractmethod
    def own(self, x: torch.Tensor) -> torch.Tensor:
        """Select the view's tokens from a tensor that covers the whole batch."""


@attrs.frozen(slots=False)
class Batch:
    """The rows of one step. Its tokens are theirs, one row after another."""

    rows: tuple[Row, ...] = ()
    peers: Extent = Extent()
    split: Split | None = None

    def padded(self, counts: Iterable[int]) -> Batch:
        """This batch with a padding row for each of `counts`.

        A batch has room for `Settings.max_tokens` tokens, in `Settings.max_rows` rows.
        """
        rows = *self.rows, *(Row(Kind.PADDING, None, 0, count) for count in counts)
        return Batch(rows, self.peers, self.split)

    @property
    def whole(self) -> Batch:
        """The batch of which this is a rank's share, or else itself."""
        return self.split.whole if self.split else self

    @cached_property
    def extent(self) -> Extent:
        """The extent of this batch and its `peers` together."""
        peers, rows = self.peers, self.rows
        return Extent(
            max(peers.tokens, self.size),
            max([peers.longest_row, *(row.count for row in rows)]),
            peers.prompts or any(row.kind is Kind.PREFILL for row in rows),
            peers.split or self.split is not None,
        )

    @cached_property
    def size(self) -> int:
        """The number of tokens."""
        return sum(row.count for row in self.rows)

    @cached_property
    def query_starts(self) -> np.ndarray:
        """The index of each row's first token, and then `size`."""
        return np.array([0, *accumulate([row.count for row in self.rows])])

    @cached_property
    def token_rows(self) -> np.ndarray:
        """For each token, the index of its row."""
        return np.arange(len(self.rows)).repeat([row.count for row in self.rows])

    def ledger_rows(self, spare_row: int) -> np.ndarray:
        """For each token, its request's row in the ledger. Padding has `spare_row`."""
        rows = np.array([row.request.row if row.request else spare_row for row in self.rows])
        by_token: np.ndarray = rows[self.token_rows]
        return by_token

    @cached_property
    def positions(self) -> np.ndarray:
        """For each token, its position in its request. Padding is at position 0."""
        positions: list[int] = []
        for row in self.rows:
            positions += [0] * row.count if row.request is None else range(row.start, row.stop)
        return np.array(positions, np.int64)


class Stage:
    """Wraps each step. A stage with a lower `order` is further out. Override what you need.

    Cairn's plugins have the orders 100 (splitting prompts), 200 (agreeing with other engines),
    800 (sharding tokens), 900 (the pipeline) and 1000 (graphs).
    """

    order: int = 0

    allows_overlap: bool = False
    """Whether it takes only views of a forward pass's result, which may then still be under way."""

    def lay_out(self, batch: Batch, proceed: Callable[[Batch], torch.Tensor]) -> torch.Tensor:
        """Pass a view of `batch` (padded, say) to `proceed`, and undo that on what it returns.

        The result is the hidden state of each token of `batch`.
        """
        return proceed(batch)

    def forward(self, view: Batch, proceed: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Return the hidden states of `view`, which `proceed` computes.

        By now the step's inputs are in buffers that never move, and `proceed` reads only those.
        """
        return proceed()

    def share(self, tokens: torch.Tensor) -> Callable[[], object]:
        """Start copying a step's `tokens` to the ranks without a head, where they are still empty.

        The function returned is called before they are read, and waits for them.
        """
        return lambda: None

    def warm_up(self, dummy_run: Callable[[Batch], object]) -> None:
        """Prepare for serving, once the caches exist. `dummy_run` runs a step of padding rows."""

    def reset(self) -> None:
        """Drop what `warm_up` made. It ran on stand-in caches for measuring, and runs again."""

    def statistics(self) -> Mapping[str, float]:
        """Counters for the worker's `cairn_statistics` call, under names of the stage's own."""
        return {}
