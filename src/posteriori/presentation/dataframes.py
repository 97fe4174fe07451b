"""Conversion of a description's tables to pandas and Polars data frames."""

from __future__ import annotations

from typing import Any

import numpy as np

from posteriori.errors import PosterioriError
from posteriori.presentation.description import Description
from posteriori.presentation.formatting import format_label
from posteriori.presentation.tables import OutputColumn
from posteriori.utils.optional_dependencies import import_optional


def _convert_column(column: OutputColumn | None, length: int) -> np.ndarray:
    """Return `column` as an array with NaN for missing numbers; all NaN if `column` is None."""
    if column is None:
        return np.full(length, np.nan)
    if not column.is_numeric:
        return np.fromiter(column.to_list(), object, length)
    values = np.array(column.values)
    return (
        values
        if column.missing_mask is None or not column.missing_mask.any()
        else np.where(column.missing_mask, np.nan, values)
    )


def _collect_columns(description: Description, key: str | None) -> tuple[dict[str, Any], list[str]]:
    """Concatenate the tables with `key`, and return their columns by CSV header and the names of the index columns.

    If `key` is None, use the first table and append the failed groups, so that none is silently omitted.
    """
    keys = list(dict.fromkeys(table.key for table in description.tables if table.columns))
    if not keys or key not in (None, *keys):
        fix = f"There are: {', '.join(keys)}." if keys else "Use to_json()."
        raise PosterioriError(f"this summary has no table{f' {key!r}' if key else ''}", fix=fix)
    tables = [table for table in description.tables if table.key == (key or keys[0]) and table.columns]
    tables += [table for table in description.tables if not key and table.key == "failures" and len(table)]
    columns_by_table = [{column.header: column for column in table.get_columns_for("export")} for table in tables]
    frame_columns: dict[str, Any] = {}
    for header in dict.fromkeys(header for columns in columns_by_table for header in columns):
        cells = np.concatenate(
            [_convert_column(columns.get(header), len(table)) for columns, table in zip(columns_by_table, tables)]
        )
        frame_columns[header] = [None if cell != cell else cell for cell in cells] if cells.dtype == object else cells
    if description.warning:
        frame_columns["warning"] = [description.warning] * sum(map(len, tables))
    return frame_columns, list(columns_by_table[0])[: min(table.index_column_count for table in tables)]


def to_pandas(description: Description, key: str | None) -> Any:
    """Return the table with `key`, or the first table, as an indexed pandas data frame."""
    columns, index = _collect_columns(description, key)
    frame = import_optional("pandas", "to_pandas()").DataFrame(columns)
    return frame.set_index(index) if index else frame


def to_polars(description: Description, key: str | None) -> Any:
    """Return the table with `key`, or the first table, as a Polars data frame."""

    def unify_types(cells: Any) -> Any:
        """Convert a column of mixed types to strings, since a Polars column has one type."""
        is_mixed = isinstance(cells, list) and len({*map(type, cells)} - {type(None)}) > 1
        return [None if cell is None else format_label(cell) for cell in cells] if is_mixed else cells

    columns = _collect_columns(description, key)[0]
    return import_optional("polars", "to_polars()").DataFrame(
        {header: unify_types(cells) for header, cells in columns.items()}
    )
