"""The reader for Excel workbooks, which uses the first visible sheet that contains numbers or dates."""

from __future__ import annotations

import io
import warnings
import zipfile
from typing import Any

import openpyxl

from posteriori.data.header import LAYOUT_SAMPLE_ROW_COUNT, find_header, get_trimmed_length, is_value_cell
from posteriori.data.number_parsing import WORKBOOK_SEPARATOR
from posteriori.data.options import ReadOptions
from posteriori.data.table import Table
from posteriori.data.table_cleanup import RawTable
from posteriori.errors import DataError

# The byte sequences in a worksheet's XML that end a formula with no cached value.
UNCALCULATED_FORMULA_MARKERS = (b"</f><v/>", b"</f><v />", b"</f><v></v>", b"</f></c>")


def read_workbook(data: bytes, file_name: str, options: ReadOptions) -> Table:
    """Read the contents of an .xlsx file, with a note that names any non-empty sheets that are not used."""
    if not data.startswith(b"PK"):
        fix = "Save it as .xlsx or CSV, with no password."
        raise DataError(f"{file_name} is an old or encrypted Excel workbook", fix=fix)
    try:
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles and extensions, not about data.
            sheets = _load_nonempty_sheets(data)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError, ValueError, TypeError, EOFError) as error:
        fix = "Save it as .xlsx or CSV."
        raise DataError(f"{file_name} cannot be read as an Excel workbook: {error}", fix=fix) from None
    if not sheets:
        raise DataError(f"{file_name} is empty")
    data_titles = [title for title, rows in sheets.items() if any(is_value_cell(cell) for row in rows for cell in row)]
    title = (data_titles or list(sheets))[0]
    unused_titles = ", ".join(repr(other_title) for other_title in sheets if other_title != title)
    notes = [f"read sheet {title!r} of {file_name}, and not {unused_titles}"] if unused_titles else []
    rows = sheets[title]
    header_index = find_header(rows[:LAYOUT_SAMPLE_ROW_COUNT])
    row_numbers = range(1, len(rows) + 1)
    raw_table = RawTable.from_rows(rows, row_numbers, header_index, file_name, WORKBOOK_SEPARATOR, notes)
    return raw_table.drop_layout_rows().build_table(options)


def _load_nonempty_sheets(data: bytes) -> dict[str, list[list[Any]]]:
    """Return the rows of each visible, non-empty sheet by title, with the cached values of formulas.

    A formula that has no cached value becomes an error cell, so that it is not read as a missing value.
    """
    sheets = _load_visible_sheets(data, data_only=True)
    if _has_uncalculated_formulas(data):
        for title, formula_rows in _load_visible_sheets(data, data_only=False).items():
            for row, formulas in zip(sheets[title], formula_rows):
                row[:] = [
                    "#UNCALCULATED!" if cell is None and formula else cell for cell, formula in zip(row, formulas)
                ]
    sheets = {title: [["" if cell is None else cell for cell in row] for row in rows] for title, rows in sheets.items()}
    return {title: rows for title, rows in sheets.items() if any(map(get_trimmed_length, rows))}


def _has_uncalculated_formulas(data: bytes) -> bool:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        documents = (archive.read(path) for path in archive.namelist() if "worksheets/" in path)
        return any(marker in document for document in documents for marker in UNCALCULATED_FORMULA_MARKERS)


def _load_visible_sheets(data: bytes, data_only: bool) -> dict[str, list[list[Any]]]:
    workbook = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=data_only)
    sheets = {}
    for sheet in workbook.worksheets:
        if sheet.sheet_state == "visible":
            sheet.reset_dimensions()  # Some programs write incorrect dimensions.
            # A formula that evaluates to "" also has no value, but it has the data type "str".
            sheets[sheet.title] = [
                [cell.value if cell.value is not None or cell.data_type != "str" else "" for cell in row]
                for row in sheet.iter_rows()
            ]
    return sheets
