"""A matrix as a checkpoint stores it, and the format in which a rank keeps its share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping

import attrs
import torch
from torch import Tensor

__all__ = ["Linear", "Matrix", "MatrixFormat", "Share", "SplitError", "require_whole_groups"]

_ELEMENTS_AT_ONCE = 1 << 19

Linear = Callable[[Tensor, Tensor | None], Tensor]
"""Takes the inputs and the bias."""


class MatrixFormat(ABC):
    """How a rank keeps a matrix of some width. Matrices that vLLM fuses must have equal ones."""

    @abstractmethod
    def tensors(self) -> Mapping[str, tuple[int | None, torch.dtype]]:
        """The width and the dtype of a row in each, or None for one value. "weight" is one."""

    @abstractmethod
    def linear(
        self, tensors: Mapping[str, Tensor], order: Tensor | None, dtype: torch.dtype
    ) -> Linear:
        """Pack those tensors for inputs of `dtype`. `order` is the `Share`'s."""

    @abstractmethod
    def grouped(
        self, stacks: Mapping[str, Tensor], order: Tensor | None, dtype: torch.dtype
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """The same for a stack of experts, as the moe plugin's `GroupedProduct`."""


@attrs.frozen
class Share:
    """Some columns of a matrix. `convert` gives a run of its rows as the `format`'s tensors.

    A format that reorders the columns has the input that each one meets in `order`.
    """

    format: MatrixFormat
    convert: Callable[[slice], Mapping[str, Tensor]]
    order: Tensor | None = None

    def has_order(self, order: Tensor | None) -> bool:
        """Whether its own is that one."""
        if self.order is None or order is None:
            return self.order is order
        return self.order.equal(order)


class Matrix(ABC):
    """A checkpoint's matrix of `rows` outputs by `columns` inputs. It is decoded piecemeal."""

    rows: int
    columns: int

    @abstractmethod
    def floats(self, rows: slice) -> Tensor:
        """Those rows' values, in fp32."""

    @abstractmethod
    def share(self, columns: slice) -> Share:
        """Those columns. A `ValueError` refuses the checkpoint."""

    def slabs(self, rows: slice) -> Iterator[slice]:
        """`rows` in runs that are small enough to decode at once."""
        step = max(2, _ELEMENTS_AT_ONCE // self.columns)
        for start in range(rows.start, rows.stop, step):
            yield slice(start, min(start + step, rows.stop))


class SplitError(ValueError):
    """A matrix cannot be split among so many ranks."""


def require_whole_groups(group: int, share: int, columns: int) -> None:
    """Refuse a `share` of a matrix's `columns` that would cut a group in two."""
    if group < columns and share < columns and share % group:
        raise SplitError(
            f"its group size of {group} does not divide a rank's {share} of its {columns} inputs"
        )
