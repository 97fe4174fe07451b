"""Table layout shared by text and HTML: cells are rounded and escaped, and long tables are truncated."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from posteriori.presentation.formatting import escape_unprintable, format_label, format_number
from posteriori.presentation.tables import OutputColumn, OutputTable

# Most rows for which a row group is shown in full; a longer group is truncated to half this number.
MAX_DISPLAYED_ROWS = 24
# The prefix of a displayed value that was estimated by sampling.
SAMPLED_MARK = "~"


class FormattedTable(NamedTuple):
    """A table whose cells are display strings."""

    title: str
    columns: list[OutputColumn]
    headings: list[str]
    rows: list[list[str] | str]  # the cells of a row, or a notice such as the number of omitted rows


def _format_cell(column: OutputColumn, row_index: int) -> str:
    value = column.values[row_index]
    if column.missing_mask is not None and column.missing_mask[row_index]:
        return "-"
    if value is None:
        return ""
    if not column.is_numeric:
        return escape_unprintable(format_label(value))
    if isinstance(value, np.integer):
        return str(value)
    is_sampled = column.sampled_mask is not None and column.sampled_mask[row_index] and np.isfinite(value)
    return SAMPLED_MARK * bool(is_sampled) + format_number(
        float(value),
        *(0.0 if magnitudes is None else float(magnitudes[row_index]) for magnitudes in (column.error, column.scale)),
    )


def _select_displayed_rows(table: OutputTable, max_rows: int) -> Iterator[int | str]:
    """Yield the indices of the displayed rows, and a notice wherever rows are omitted."""
    start = 0
    for length, row_label in table.row_groups or [(len(table), "rows")]:
        displayed_count = length if length <= max_rows else max_rows // 2
        yield from range(start, start + displayed_count)
        if displayed_count < length:
            yield escape_unprintable(
                f"... {length - displayed_count:,} more {row_label}; CSV and JSON have all {length:,}"
            )
        start += length


def format_table(table: OutputTable, max_rows: int = MAX_DISPLAYED_ROWS) -> Iterator[FormattedTable]:
    """Yield one table per distinct `parent_keys`, each repeating the top-level columns. Omit empty columns."""
    if not len(table):
        return
    displayed_rows = list(_select_displayed_rows(table, max_rows))
    row_indices = [row for row in displayed_rows if isinstance(row, int)]
    cells = [
        (column, {row: _format_cell(column, row) for row in row_indices}) for column in table.get_columns_for("display")
    ]
    cells = [(column, texts) for column, texts in cells if any(texts.values())]
    for parent_keys in dict.fromkeys(column.parent_keys for column, _ in cells if column.parent_keys) or [()]:
        selected_cells = [(column, texts) for column, texts in cells if column.parent_keys in ((), parent_keys)]
        has_sampled_values = any(
            column.is_numeric and text.startswith(SAMPLED_MARK)
            for column, texts in selected_cells
            for text in texts.values()
        )
        rows = [row if isinstance(row, str) else [texts[row] for _, texts in selected_cells] for row in displayed_rows]
        yield FormattedTable(
            escape_unprintable(" ".join(filter(None, [*parent_keys[-1:], table.title]))),
            [column for column, _ in selected_cells],
            [
                escape_unprintable(column.key if column.heading is None else column.heading)
                for column, _ in selected_cells
            ],
            [*rows, f"{SAMPLED_MARK} estimated by sampling"] if has_sampled_values else rows,
        )
