"""The facts and tables of a description. They hold values at full precision and are independent of the format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np


class Fact(NamedTuple):
    """One named result. JSON has `value` if `key` is nonempty; text and HTML show `label` if `text` is nonempty."""

    key: str
    value: Any
    label: str = ""
    text: str = ""


# The fields of `OutputColumn` that have one element for each row.
ROW_FIELD_NAMES = ("values", "error", "scale", "missing_mask", "sampled_mask")


@dataclass(frozen=True)
class OutputColumn:
    """A column of numbers (NaN where undefined) or of labels (None where missing)."""

    key: str
    values: Sequence[Any] | np.ndarray
    heading: str | None = None  # displayed instead of `key`
    error: np.ndarray | None = None  # numerical error of each value; smaller digits are not displayed
    scale: np.ndarray | None = None  # scale of each value, such as its sd; sets the display resolution
    missing_mask: np.ndarray | None = None  # True where the value could not be computed
    # True where the value was estimated by sampling. A column that has this mask also gives its errors in JSON.
    sampled_mask: np.ndarray | None = None
    parent_keys: tuple[str, ...] = ()  # enclosing JSON keys; in text, each distinct value gets a separate table
    output_kind: Literal["all", "display", "export"] = "all"  # "export" is JSON, CSV and data frames
    is_sparkline: bool = False

    @property
    def header(self) -> str:
        """The column's name in CSV and in data frames."""
        return ".".join([*self.parent_keys[-1:], self.key])

    @property
    def is_numeric(self) -> bool:
        return isinstance(self.values, np.ndarray) and self.values.dtype.kind in "fiu"

    def to_list(self) -> list[Any]:
        """Return the cells as Python values, with None where they are missing."""
        cells = self.values.tolist() if isinstance(self.values, np.ndarray) else list(self.values)
        for row_index in () if self.missing_mask is None else np.flatnonzero(self.missing_mask).tolist():
            cells[row_index] = None
        return cells


@dataclass(frozen=True)
class OutputTable:
    """A table whose first `index_column_count` columns identify a row. JSON merges tables with the same key.

    `row_groups` partitions the rows, for example by vector. Text and HTML truncate each group separately.
    """

    key: str
    columns: Sequence[OutputColumn]
    title: str = ""
    index_column_count: int = 1
    row_groups: Sequence[tuple[int, str]] = ()  # the length and label of each, such as (85, "rows of a")

    def __len__(self) -> int:
        return len(self.columns[0].values) if self.columns else 0

    def get_columns_for(self, output_kind: str) -> list[OutputColumn]:
        return [column for column in self.columns if column.output_kind in ("all", output_kind)]
