"""Plain-text tables, for commands."""

from collections.abc import Sequence

__all__ = ["print_table"]


def print_table(lines: Sequence[Sequence[str]]) -> None:
    """Print rows of equally many cells, with the columns aligned."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        print("  ".join(cells).rstrip(), flush=True)
