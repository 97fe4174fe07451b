"""Definitions that all cell converters share: missing-value markers, size limits and the error for an invalid cell."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# Lowercase spellings of a missing value.
MISSING_MARKERS = frozenset(["", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n"])
# The minimum number of cells in a column that Arrow converts. Python converts a shorter column in less time than Arrow
# takes to load its compute kernels.
MIN_ARROW_CELL_COUNT = 20_000
# The magnitude from which float64 no longer represents every integer.
EXACT_INTEGER_LIMIT = 2.0**53

DATES_NOTE = "dates are read as days since 1970-01-01"
DURATIONS_NOTE = "durations are read as days"

# A callback that records an assumption of the reader in `Table.notes`.
NoteFn = Callable[[str], None]


class InvalidCellError(Exception):
    """A cell cannot be converted. `Table` adds the column name and the row location, and raises `DataError`.

    `index` is the cell's index in row-major order, or None if the error has no single location.
    """

    def __init__(self, index: int | None, value: Any, reason: str, fix: str | None = None) -> None:
        self.index = index
        self.value = value
        self.reason = reason
        self.fix = fix


def is_missing_text(cell: str) -> bool:
    """Return True if `cell` is one of `MISSING_MARKERS`, ignoring case and surrounding whitespace."""
    return cell.strip().lower() in MISSING_MARKERS
