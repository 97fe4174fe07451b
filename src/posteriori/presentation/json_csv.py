"""Rendering of a description as JSON or CSV. Cells are converted column by column, because tables can be long."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from posteriori.presentation.description import Description
from posteriori.presentation.formatting import escape_unprintable, format_label
from posteriori.presentation.tables import OutputColumn, OutputTable

# Most table rows for which JSON is indented; indenting is several times slower.
MAX_INDENTED_ROWS = 1000
FORMULA_PREFIXES = tuple("=+-@＝＋－＠")  # a spreadsheet evaluates a cell that starts with one of these


def _to_json_value(value: Any) -> Any:
    """Convert NumPy values to Python values recursively, and non-finite numbers to None."""
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_to_json_value(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _convert_json_cells(column: OutputColumn) -> list[Any]:
    cells = column.to_list()
    for row_index in np.flatnonzero(~np.isfinite(column.values)).tolist() if column.is_numeric else ():
        cells[row_index] = None
    return cells


def _build_records(columns: Sequence[OutputColumn], depth: int = 0) -> list[dict[str, Any]]:
    """Return one dict per row, nested according to the columns' `parent_keys` from `depth` on."""
    fields: dict[str, list[Any]] = {}
    for column in columns:
        if len(column.parent_keys) == depth:
            fields[column.key] = _convert_json_cells(column)
            if column.sampled_mask is not None and column.error is not None:
                fields[f"{column.key}_error"] = _convert_json_cells(replace(column, values=column.error))
        elif (key := column.parent_keys[depth]) not in fields:
            fields[key] = _build_records(
                [candidate for candidate in columns if candidate.parent_keys[depth : depth + 1] == (key,)], depth + 1
            )
    return [dict(zip(fields, row)) for row in zip(*fields.values())]


def _add_table(document: dict[str, Any], table: OutputTable) -> None:
    """Merge `table` into `document`: as a list of records, or as nested dicts keyed by its index columns."""
    columns = table.get_columns_for("export")
    records = _build_records(columns[table.index_column_count :])
    if not table.index_column_count:
        document.setdefault(table.key, []).extend(records)
        return
    root = document.setdefault(table.key, {})
    index_labels = [map(format_label, column.to_list()) for column in columns[: table.index_column_count]]
    for *outer_keys, name, record in zip(*index_labels, records):
        parent = root
        for key in outer_keys:
            parent = parent.setdefault(key, {})
        parent[name] = record


def render_json(description: Description) -> str:
    """Render a description as strict JSON, in which non-finite numbers are null."""
    document: dict[str, Any] = {"warning": description.warning} if description.warning else {}
    document |= {fact.key: _to_json_value(fact.value) for fact in description.facts if fact.key}
    for table in description.tables:
        _add_table(document, table)
    document["notes"] = list(description.notes)
    indent = 2 if sum(map(len, description.tables)) <= MAX_INDENTED_ROWS else None
    return json.dumps(document, indent=indent, allow_nan=False, check_circular=False, default=str)


def _format_csv_field(value: Any) -> str:
    """Format and quote one field. Text that a spreadsheet would evaluate gets a leading apostrophe."""
    if not isinstance(value, str):
        return "" if value is None else format_label(value)
    text = escape_unprintable(value)
    if text.lstrip().startswith(FORMULA_PREFIXES):
        text = f"'{text}"
    return '"{}"'.format(text.replace('"', '""')) if "," in text or '"' in text or ";" in text else text


def _format_csv_column(column: OutputColumn) -> list[str]:
    cells = column.to_list()
    if column.is_numeric:
        return ["" if cell is None else repr(cell) for cell in cells]
    fields = {cell: _format_csv_field(cell) for cell in set(cells)}
    return [fields[cell] for cell in cells]


def render_csv(description: Description) -> str:
    """Render all tables under one header, with a `section` column if they have different keys."""
    has_sections = len({table.key for table in description.tables}) > 1
    tables = [{column.header: column for column in table.get_columns_for("export")} for table in description.tables]
    header = list(dict.fromkeys(name for columns in tables for name in columns))
    lines = [
        ",".join(map(_format_csv_field, header + ["section"] * has_sections + ["warning"] * bool(description.warning)))
    ]
    for table, columns in zip(description.tables, tables):
        fields = [_format_csv_column(columns[name]) if name in columns else [""] * len(table) for name in header]
        constants = [table.key] * has_sections + [description.warning] * bool(description.warning)
        lines += map(",".join, zip(*fields, *([_format_csv_field(constant)] * len(table) for constant in constants)))
    return "\n".join(lines)
