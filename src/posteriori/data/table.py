"""The `Table` class, which holds named columns from any source and converts each one on request."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from posteriori.data.cell_values import DATES_NOTE, InvalidCellError, NoteFn, is_missing_text
from posteriori.data.column_storage import flatten_cells, is_missing
from posteriori.data.float_conversion import convert_to_floats
from posteriori.data.labels import Labels, convert_to_labels
from posteriori.data.number_parsing import WORKBOOK_SEPARATOR, TextFormat, is_word
from posteriori.errors import DataError, suggest_name

# The text format of sources whose values have types, such as mappings, data frames, Parquet and JSON.
TYPED_FORMAT = TextFormat()

# Matches the name of a column that may contain a spreadsheet's serial dates (day numbers).
DATE_COLUMN_PATTERN = r"(?i)(?<![a-z])(?:date|day|datum)(?![a-z])"
# The serial date of 1990-01-01: the lower bound on the first value of a column that gets a note about serial dates.
MIN_SERIAL_DATE = 32_874
# The serial date of 2050-01-01: the upper bound on the first value of a column that gets a note about serial dates.
MAX_SERIAL_DATE = 54_789

# The number of rows that `Table.is_text` tests before it computes the distinct values of an entire Arrow column.
TEXT_SAMPLE_ROW_COUNT = 1000

# The maximum number of column names listed in an error message.
MAX_LISTED_NAME_COUNT = 30
# The maximum length of a cell value in an error message, in characters.
MAX_DISPLAYED_CHARACTERS = 60
# The maximum size of an integer printed in an error message, in bits. A larger one is described by its digit count.
MAX_DISPLAYED_INTEGER_BITS = 1024

# A converter takes a column's name, its cells, the text format and a note callback, and returns float64 values.
ColumnConverter = Callable[[str, Any, TextFormat, NoteFn], np.ndarray]


class Table:
    """Named columns and constants, as returned by `read`.

    Parameters
    ----------
    columns : iterable of (str, object)
        The name and the values of each column. If `fetch` is given, the second item is the key to pass to it.
    fetch : callable, optional
        A function that loads a column by its key when the column is used.
    file : str, optional
        The name of the source file, for messages.
    line_numbers : ndarray, optional
        The line of the file on which each row starts.
    text_format : TextFormat, optional
        Information for parsing the text cells of a file.
    notes : iterable of str, optional
        The initial value of `notes`.

    Attributes
    ----------
    names : list of str
        The names of the columns and constants.
    notes : list of str
        What the reader skipped or assumed. Converting a column may append to it.
    """

    def __init__(
        self,
        columns: Iterable[tuple[str, Any]] = (),
        *,
        fetch: Callable[[Any], Any] | None = None,
        file: str | None = None,
        line_numbers: np.ndarray | None = None,
        text_format: TextFormat = TYPED_FORMAT,
        notes: Iterable[str] = (),
    ) -> None:
        self._columns: dict[str, Any] = {}
        self._duplicate_names: set[str] = set()
        for name, column in columns:
            if name in self._columns:
                self._duplicate_names.add(name)
            self._columns[name] = column
        self._constants: dict[str, Any] = {}
        self._fetch = fetch
        self._file_name = file
        self._line_numbers = line_numbers
        self._text_format = text_format
        self._row_offset = 0
        self._convert_column: ColumnConverter = _convert_standalone_column
        self.names = list(self._columns)
        self.is_from_file = file is not None
        self.notes = list(notes)
        self._date_names: frozenset[str] = frozenset()

    def __repr__(self) -> str:
        return f"Table({', '.join(self.names)})"

    def copy_with_constants(self, constants: Mapping[str, Any]) -> Table:
        """Return a shallow copy that also holds `constants`. Raise `DataError` if one of their names is in use."""
        for name in constants:
            if (existing_name := self.find_name(name)) is not None:
                cause = f"{existing_name} is given twice: in the data and as a constant"
                raise DataError(cause, fix="Remove one of them.")
        table = Table()
        vars(table).update(vars(self), names=[*self.names, *constants], notes=list(self.notes))
        table._constants = {**self._constants, **constants}
        return table

    def set_chunk_context(self, row_offset: int, convert_column: ColumnConverter) -> None:
        """Make this table a chunk that follows `row_offset` rows and converts numbers with `convert_column`."""
        self._row_offset = row_offset
        self._convert_column = convert_column

    def set_line_numbers(self, line_numbers: np.ndarray) -> None:
        """Record the line of the file on which each row starts, for error messages."""
        self._line_numbers = line_numbers

    def find_name(self, name: str) -> str | None:
        """Return the name under which the table stores `name`, or None if it is absent.

        If there is no exact match, a file's headers are compared ignoring case and surrounding whitespace.
        Raise `DataError` if several columns match.
        """
        if name in self._columns or name in self._constants:
            matches = [name]
        elif self.is_from_file:
            matches = [header for header in self._columns if header.strip().casefold() == name.strip().casefold()]
        else:
            return None
        if len(matches) > 1:
            cause = f"{name} matches both {matches[0]!r} and {matches[1]!r} in {self._file_name}"
            raise DataError(cause, fix="Rename one.")
        if matches and matches[0] in self._duplicate_names:
            raise DataError(f"two columns of {self._file_name or 'the data'} are named {matches[0]}", fix="Rename one.")
        return matches[0] if matches else None

    def format_location(self, row_index: int) -> str:
        """Return the location of a row for a message, such as "line 4 of sales.csv" or "row 3"."""
        if self._line_numbers is not None and 0 <= row_index < len(self._line_numbers):
            unit = "row" if self._text_format.separator == WORKBOOK_SEPARATOR else "line"
            return f"{unit} {self._line_numbers[row_index]} of {self._file_name}"
        return f"row {self._row_offset + row_index + 1}" + (f" of {self._file_name}" if self.is_from_file else "")

    def get_row_numbers(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the rows' line numbers in a text file, or their one-based row numbers in any other source."""
        return self._row_offset + row_indices + 1 if self._line_numbers is None else self._line_numbers[row_indices]

    def get_cells(self, name: str) -> tuple[Any, tuple[int, ...]]:
        """Return a column's unconverted cells, in a form that `flatten_cells` returns, and its shape."""
        return self._load_column(name)[1:3]

    def numbers(self, name: str, replacement_cells: Any = None) -> np.ndarray:
        """Return a column or a constant as numbers.

        Parameters
        ----------
        name : str
            The name of the column or constant.
        replacement_cells : list or Arrow array, optional
            Cells to convert instead of the column's, with the column's text format and row locations.

        Returns
        -------
        ndarray of float64
            The values, with NaN for missing cells and dates as days since 1970-01-01. A float64 input is not copied.

        Raises
        ------
        DataError
            If `name` is absent, or a cell is invalid or ambiguous.
        """
        name, cells, shape, text_format = self._load_column(name, replacement_cells)
        try:
            values = self._convert_column(name, cells, text_format, lambda note: self._add_note(name, note))
        except InvalidCellError as error:
            raise self._make_data_error(name, error, shape) from None
        is_in_date_range = text_format.separator and values.size and MIN_SERIAL_DATE < values.flat[0] < MAX_SERIAL_DATE
        if is_in_date_range and re.search(DATE_COLUMN_PATTERN, name):
            self._add_note(name, "if these numbers are a spreadsheet's dates, subtract 25569 for days since 1970-01-01")
        return values if values.shape == shape else values.reshape(shape)

    def labels(self, name: str) -> Labels:
        """Return a column or a constant as categorical labels.

        Parameters
        ----------
        name : str
            The name of the column or constant.

        Returns
        -------
        Labels
            A code for each row, which is -1 for a missing cell, and the levels in order of first appearance.

        Raises
        ------
        DataError
            If `name` is absent, the column is a matrix, or a cell is not a valid label.
        """
        name, cells, shape, text_format = self._load_column(name)
        if len(shape) > 1:
            raise DataError(f"{name} has shape {shape}, but labels must be one column")
        try:
            codes, levels = convert_to_labels(cells, text_format, lambda note: self._add_note(name, note))
        except InvalidCellError as error:
            raise self._make_data_error(name, error, shape) from None
        return Labels(codes.reshape(shape), levels)

    def is_text(self, name: str) -> bool:
        """Return True if the column has text and no numbers or dates. Here "yes" and "no" count as text."""
        cells = self._load_column(name)[1]
        if isinstance(cells, np.ndarray):
            return False
        if not isinstance(cells, list):
            starts = range(0, len(cells), TEXT_SAMPLE_ROW_COUNT)
            batches = (cells.slice(start, TEXT_SAMPLE_ROW_COUNT).to_pylist() for start in starts)
            if not _has_only_words(next(filter(any, batches), [])):
                return False
            cells = cells.unique().to_pylist()
        return _has_only_words(cells)

    def has_dates(self, name: str) -> bool:
        """Return True if a conversion of the column stored under `name` has read dates."""
        return name in self._date_names

    def has_text_cells(self, name: str) -> bool:
        """Return True if cells may be stored as strings, so that a label ("007") may differ from its number (7)."""
        cells = self._load_column(name)[1]
        return not isinstance(cells, np.ndarray) and (not isinstance(cells, list) or str in {*map(type, cells)})

    def _load_column(
        self, requested_name: str, replacement_cells: Any = None
    ) -> tuple[str, Any, tuple[int, ...], TextFormat]:
        """Return a column's stored name, cells, shape and text format. The shape (n, 1) is reported as (n,)."""
        name = self.find_name(requested_name)
        if name is None:
            listed_names = ", ".join(self.names[:MAX_LISTED_NAME_COUNT]) or "none"
            fix = suggest_name(requested_name, self.names, f"The available names are: {listed_names}.")
            raise DataError(f"{requested_name} is not in {self._file_name or 'the data'}", fix=fix)
        text_format = self._text_format
        if name in self._constants:
            value = self._constants[name]
            text_format = TYPED_FORMAT
        elif replacement_cells is not None:
            value = replacement_cells
        else:
            value = self._fetch(self._columns[name]) if self._fetch else self._columns[name]
        try:
            cells, shape = flatten_cells(value)
        except InvalidCellError as error:
            raise self._make_data_error(name, error, (1,)) from None
        return name, cells, shape[:1] if shape[1:] == (1,) else shape, text_format

    def _add_note(self, name: str, note: str) -> None:
        if note == DATES_NOTE:
            self._date_names |= {name}
        if (text := f"{name}: {note}") not in self.notes:
            self.notes.append(text)

    def _make_data_error(self, name: str, error: InvalidCellError, shape: tuple[int, ...]) -> DataError:
        location = name
        if shape and error.index is not None:
            row_index, element_index = divmod(error.index, math.prod(shape[1:]))
            location += f", row {row_index + 1}" if name in self._constants else f", {self.format_location(row_index)}"
            location += f", entry {element_index + 1}" if len(shape) > 1 else ""
        return DataError(f"{location}: {_format_value(error.value)} {error.reason}", fix=error.fix)


def _convert_standalone_column(name: str, cells: Any, text_format: TextFormat, add_note: NoteFn) -> np.ndarray:
    """Convert a column of a table that is not a chunk. This is the default `ColumnConverter`."""
    return convert_to_floats(cells, text_format, add_note)


def _format_value(value: Any) -> str:
    if isinstance(value, int) and value.bit_length() > MAX_DISPLAYED_INTEGER_BITS:
        return f"an integer of {int(math.log10(abs(value))) + 1} digits"
    text = repr(str(value).strip()) if isinstance(value, str) else str(value)
    return text if len(text) <= MAX_DISPLAYED_CHARACTERS else f"{text[: MAX_DISPLAYED_CHARACTERS - 3]}..."


def _has_only_words(cells: list[Any]) -> bool:
    """Return True if at least one cell is non-numeric, non-date text and all other cells are missing or such text."""
    has_word = False
    checked_cells = set()
    for cell in cells:
        if not isinstance(cell, str):
            if not is_missing(cell):
                return False
        elif cell not in checked_cells:
            checked_cells.add(cell)
            if is_word(cell):
                has_word = True
            elif not is_missing_text(cell):
                return False
    return has_word
