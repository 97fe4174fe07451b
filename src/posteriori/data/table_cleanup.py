"""Removal of the rows of a worksheet or a text file that are not data: titles, units, totals and footnotes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from posteriori.data.cell_values import is_missing_text
from posteriori.data.float_conversion import DECIMAL_MARK_SAMPLE_ROW_COUNT
from posteriori.data.header import Row, get_nonempty_cells, get_trimmed_length, is_value_cell, is_word_cell
from posteriori.data.number_parsing import (
    WORKBOOK_SEPARATOR,
    TextFormat,
    detect_decimal_mark,
    find_empty_rows,
    find_matching_rows,
    parse_number,
)
from posteriori.data.options import ReadOptions, SummaryRowPolicy
from posteriori.data.summary_rows import Finding, Verdict
from posteriori.data.summary_scan import find_summary_rows
from posteriori.data.table import Table
from posteriori.errors import DataError

# The number of trailing rows searched for footnotes.
FOOTNOTE_SEARCH_ROW_COUNT = 20
# The number of rows below a row of units that must contain numbers or dates. In a shorter table, all rows must.
UNITS_LOOKAHEAD_ROW_COUNT = 5
# The maximum number of line numbers listed in a note or an error message.
MAX_LISTED_LINE_COUNT = 5

FOOTNOTE_PATTERN = (
    r"(?i)\s*(?:[#*©]|```|\(?\d+ (?:rows?|records?)|(?:sources?|notes?|generated|exported|printed|end of)\b)"
)
UNIT_PATTERN = r"\s*(\(.*\)|\[.*\]|-+)\s*"


class ChunkPosition(NamedTuple):
    """The position of a chunk within its file. Every chunk but the first begins with a copy of the header."""

    line_offset: int = 0  # the line number in the file minus the line number in the chunk
    is_first: bool = True
    is_last: bool = True


ENTIRE_FILE = ChunkPosition()


@dataclass
class RawTable:
    """The unconverted cells below a header. Call `drop_layout_rows` and then `build_table`."""

    file_name: str
    separator: str
    notes: list[str]
    header: list[str]
    columns: list[Any] = field(default_factory=list)  # each a list or an Arrow text array
    line_numbers: np.ndarray = field(default_factory=lambda: np.empty(0, np.intp))
    padded_line_numbers: list[int] = field(default_factory=list)  # rows with fewer cells than the header
    empty_line_numbers: list[int] = field(default_factory=list)  # counted from the start of the file
    position: ChunkPosition = ENTIRE_FILE
    text_format: TextFormat = field(init=False)

    @classmethod
    def from_rows(
        cls,
        rows: Sequence[Row],
        line_numbers: Sequence[int],
        header_index: int | None,
        file_name: str,
        separator: str,
        notes: list[str],
        position: ChunkPosition = ENTIRE_FILE,
    ) -> RawTable:
        """Transpose the rows below `rows[header_index]` to columns. Raise `DataError` if there is no header."""
        if header_index is None:
            if not any(map(get_trimmed_length, rows)):
                raise DataError(f"{file_name} is empty")
            raise DataError(f"{file_name} has no header", fix="Add a first row that names the columns.")
        header = [" ".join(str(cell).split("\n")).strip() for cell in rows[header_index]]
        table = cls(file_name, separator, notes, header, position=position)
        if title_lines := [line_numbers[index] for index in range(header_index) if get_trimmed_length(rows[index])]:
            notes.append(f"skipped {table._format_lines(*title_lines)}, above the header")
        body = rows[header_index + 1 :]
        body_lines = line_numbers[header_index + 1 :]
        column_count = len(header)
        if separator == WORKBOOK_SEPARATOR:
            column_count = max(column_count, max(map(len, body), default=0))
        body = [
            row if len(row) == column_count else table.resize_row(row, line_number, column_count)
            for row, line_number in zip(body, body_lines)
        ]
        table.columns = [[row[index] for row in body] for index in range(column_count)]
        table.line_numbers = np.array(body_lines, np.intp)
        return table

    def resize_row(self, row: Row, line_number: int, column_count: int) -> list[Any]:
        """Pad or truncate `row` to `column_count` cells. Raise `DataError` if that would remove a non-empty cell."""
        trimmed_length = get_trimmed_length(row)
        if trimmed_length > column_count:
            raise self._make_extra_cells_error(line_number, row)
        if trimmed_length > 0 and len(row) < get_trimmed_length(self.header) and self.separator != WORKBOOK_SEPARATOR:
            self.padded_line_numbers.append(line_number)
        return [*row[:column_count], *[""] * (column_count - len(row))]

    def drop_layout_rows(self) -> RawTable:
        """Remove empty rows, footnotes, units and repeated headers, and return this table."""
        named_indices = [index for index, name in enumerate(self.header) if name]
        self._check_unnamed_columns()
        self._drop_empty_rows(len(named_indices))
        self.text_format = self._make_text_format()
        if self.position.is_last:
            self._drop_footnotes(len(named_indices))
        if self.position.is_first:
            self._drop_units_row()
        self._drop_repeated_headers(named_indices[0])
        return self

    def build_table(self, options: ReadOptions, findings: list[Finding] | None = None) -> Table:
        """Remove the summary rows, and return the named columns. A chunk needs the `findings` of its entire file."""
        self._drop_summary_rows(find_summary_rows(self) if findings is None else findings, options.summary_rows)
        if self.padded_line_numbers:
            padded_lines = np.intersect1d(self.padded_line_numbers, self.line_numbers).tolist()
            if padded_lines:
                self.notes.append(f"read the cells that are missing from {self._format_lines(*padded_lines)} as blank")
        if not len(self.line_numbers) and self.position == ENTIRE_FILE:
            self.notes.append(f"{self.file_name} has a header, but no rows")
        return Table(
            [(name, column) for name, column in zip(self.header, self.columns) if name],
            file=self.file_name,
            line_numbers=self.line_numbers + self.position.line_offset,
            text_format=self.text_format,
            notes=self.notes,
        )

    def _format_lines(self, *line_numbers: int) -> str:
        """Return a location for a message, such as "lines 4, 9 of sales.csv"."""
        unit = "row" if self.separator == WORKBOOK_SEPARATOR else "line"
        if len(line_numbers) > 1:
            unit += "s"
        listed = ", ".join(str(number + self.position.line_offset) for number in line_numbers[:MAX_LISTED_LINE_COUNT])
        if len(line_numbers) > MAX_LISTED_LINE_COUNT:
            listed += f" and {len(line_numbers) - MAX_LISTED_LINE_COUNT} more"
        return f"{unit} {listed} of {self.file_name}"

    def _format_rows(self, *row_indices: int) -> str:
        return self._format_lines(*self.line_numbers[list(row_indices)].tolist())

    def _make_extra_cells_error(self, line_number: int, row: Row) -> DataError:
        return DataError(
            f"{self._format_lines(line_number)} has {get_trimmed_length(row)} cells, "
            f"but the header has {get_trimmed_length(self.header)}",
            fix=f"Name every column, and put quotes around values that contain {self.separator!r}.",
        )

    def get_row(self, index: int) -> list[Any]:
        return [column[index] if isinstance(column, list) else column[index].as_py() for column in self.columns]

    def _make_text_format(self) -> TextFormat:
        prefixes = [column[:DECIMAL_MARK_SAMPLE_ROW_COUNT] for column in self.columns]
        samples = [prefix if isinstance(prefix, list) else prefix.to_pylist() for prefix in prefixes]

        @cache
        def infer_decimal_mark() -> str | None:
            """Return the decimal mark of the columns that contain only numbers, or None if they do not determine it."""
            numeric_cells: set[str] = set()
            for sample in samples:
                text_cells = {cell for cell in sample if isinstance(cell, str) and not is_missing_text(cell)}
                if all(map(parse_number, text_cells)):
                    numeric_cells |= text_cells
            return detect_decimal_mark(numeric_cells)

        return TextFormat(self.separator, infer_decimal_mark)

    def _find_rows(self, column_index: int, pattern: str) -> list[int]:
        """Return the indices of the rows whose cell in the given column is text that matches `pattern`."""
        return list(find_matching_rows(self.columns[column_index], pattern).tolist())

    def _drop_rows(self, row_indices: Sequence[int], description: str | None = None) -> None:
        """Remove rows, and add a note if there is a `description` of them."""
        if not len(row_indices):
            return
        if description:
            self.notes.append(f"skipped {self._format_rows(*row_indices)}: {description}")
        kept_indices = np.delete(np.arange(len(self.line_numbers)), list(row_indices))
        self.line_numbers = self.line_numbers[kept_indices]
        is_contiguous = not len(kept_indices) or kept_indices[-1] - kept_indices[0] == len(kept_indices) - 1
        if is_contiguous:
            start = int(kept_indices[0]) if len(kept_indices) else 0
            self.columns = [column[start : start + len(kept_indices)] for column in self.columns]
        elif isinstance(self.columns[0], list):
            indices = kept_indices.tolist()
            self.columns = [[column[index] for index in indices] for column in self.columns]
        else:
            from posteriori.data import arrow

            for index, column in enumerate(self.columns):
                self.columns[index] = arrow.take_rows(column, kept_indices)

    def _check_unnamed_columns(self) -> None:
        """Raise `DataError` for text beyond the last named column, since an unquoted separator has shifted that row."""
        if self.separator == WORKBOOK_SEPARATOR:
            return
        for column_index in range(get_trimmed_length(self.header), len(self.columns)):
            if row_indices := self._find_rows(column_index, r"\S"):
                raise self._make_extra_cells_error(self.line_numbers[row_indices[0]], self.get_row(row_indices[0]))

    def _drop_empty_rows(self, named_column_count: int) -> None:
        """Remove empty rows. In a file of one column, those between values are kept as missing values."""
        empty_indices = find_empty_rows(self.columns[0]).tolist()
        for column_index in range(1, len(self.columns)):
            if empty_indices:
                empty_indices = sorted(
                    {*empty_indices}.intersection(find_empty_rows(self.columns[column_index]).tolist())
                )
        if named_column_count == 1:
            # An empty row is leading if no non-empty row precedes it, and trailing if all of them do.
            nonempty_count = len(self.line_numbers) - len(empty_indices)
            empty_indices = [
                index
                for rank, index in enumerate(empty_indices)
                if (index == rank and self.position.is_first)
                or (index == nonempty_count + rank and self.position.is_last)
            ]
        self.empty_line_numbers = (self.line_numbers[empty_indices] + self.position.line_offset).tolist()
        self._drop_rows(empty_indices)

    def _drop_footnotes(self, named_column_count: int) -> None:
        """Remove trailing rows of one text cell that follow an empty line or match `FOOTNOTE_PATTERN`."""
        row_count = len(self.line_numbers)
        footnote_start = row_count
        has_several_columns = named_column_count > 1
        for index in range(row_count - 1, max(row_count - FOOTNOTE_SEARCH_ROW_COUNT, 0), -1):
            cells = get_nonempty_cells(self.get_row(index))
            if len(cells) != 1 or not is_word_cell(cells[0]):
                break
            text = cells[0]
            if text.startswith("#") and text.isupper():  # A spreadsheet error such as #DIV/0! must be reported.
                break
            has_several_words = " " in text.strip()
            is_after_gap = self.line_numbers[index] > self.line_numbers[index - 1] + 1
            is_marked = re.match(FOOTNOTE_PATTERN, text) and (has_several_columns or has_several_words)
            if is_marked or (is_after_gap and has_several_words and has_several_columns):
                footnote_start = index
            elif named_column_count == 1:
                break
        self._drop_rows(range(footnote_start, row_count), "a footnote")

    def _drop_units_row(self) -> None:
        """Remove a first row of bracketed units. Raise `DataError` for other words above several numeric columns."""
        row_count = len(self.line_numbers)
        if row_count < 2 or any(map(is_value_cell, first_row := self.get_row(0))):
            return
        columns_below = zip(*map(self.get_row, range(1, min(row_count, 1 + UNITS_LOOKAHEAD_ROW_COUNT))))
        text_cells = [
            cell
            for cell, cells_below in zip(first_row, columns_below)
            if is_word_cell(cell) and all(map(is_value_cell, cells_below))
        ]
        if text_cells and all(re.fullmatch(UNIT_PATTERN, cell) for cell in get_nonempty_cells(first_row)):
            self._drop_rows([0], "units")
        elif len(text_cells) > 1 and not text_cells[0].startswith("#"):
            cause = f"{self._format_rows(0)} has words, such as {text_cells[0]!r}, above columns of numbers"
            raise DataError(cause, fix="If it contains units or a second header, remove it.")

    def _drop_repeated_headers(self, label_column_index: int) -> None:
        candidate_indices = self._find_rows(
            label_column_index, rf"^\W*{re.escape(self.header[label_column_index])}\s*$"
        )
        # In a file of one column, a value that equals the column's name may be data.
        if len(self.columns) > 1:
            self._drop_rows(
                [index for index in candidate_indices if self._is_header_row(index)], "a repeat of the header"
            )

    def _is_header_row(self, index: int) -> bool:
        return [str(cell).strip(" \ufeff") for cell in self.get_row(index)[: len(self.header)]] == self.header

    def _drop_summary_rows(self, findings: list[Finding], policy: SummaryRowPolicy | None) -> None:
        """Apply the findings that concern this table. Without a `policy`, raise `DataError` for an ambiguous row."""
        summary_indices: set[int] = set()
        finding_by_index: dict[int, Finding] = {}
        for finding in findings:
            line_number = finding.row.line_number - self.position.line_offset
            if finding.verdict is Verdict.RAISE and policy is None:
                rows = "the rows below it" if finding.applies_below else "it"
                fix = (
                    f'Use posteriori.data.read(source, summary_rows="skip") to skip {rows}, or summary_rows="keep" '
                    f"to read {rows} as data (--summary-rows skip or keep on the command line)."
                )
                raise DataError(f"{self._format_lines(line_number)} {finding.cause}", fix=fix)
            start, stop = np.searchsorted(self.line_numbers, [line_number, line_number + 1]).tolist()
            indices = range(stop, len(self.line_numbers)) if finding.applies_below else range(start, stop)
            if finding.verdict is Verdict.SKIP:
                summary_indices.update(indices)
            else:
                finding_by_index |= dict.fromkeys(indices, finding)
        ambiguous_indices = sorted(finding_by_index.keys() - summary_indices)
        if summary_indices:
            location = self._format_rows(*sorted(summary_indices))
            self.notes.append(f"skipped {location}: a total or average of other rows")
        if ambiguous_indices and policy:
            action = "skipped" if policy == "skip" else "kept"
            self.notes.append(f'{action} {self._format_rows(*ambiguous_indices)}: summary_rows="{policy}"')
        elif ambiguous_indices:
            subject = "it" if len(ambiguous_indices) == 1 else "the first"
            cause = f"{subject} {finding_by_index[ambiguous_indices[0]].cause}"
            self.notes.append(
                f'kept {self._format_rows(*ambiguous_indices)} as data: {cause} (see summary_rows="skip")'
            )
        self._drop_rows(sorted(summary_indices.union(ambiguous_indices if policy == "skip" else ())))
