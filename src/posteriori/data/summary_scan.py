"""The search of a table, chunk by chunk, for the candidates that `summary_rows` classifies.

The scanner carries its state from one chunk to the next, so the result does not depend on where a file is split.
Converting every column is slow, so the rows are summed only if the search finds a candidate that needs it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from posteriori.data import summary_rows
from posteriori.data.block_statistics import match_block_statistic
from posteriori.data.cell_values import InvalidCellError, is_missing_text
from posteriori.data.float_conversion import convert_to_floats
from posteriori.data.header import get_nonempty_cells, get_trimmed_length, is_word_cell
from posteriori.data.labels import factorize_cells
from posteriori.data.number_parsing import TextFormat, find_empty_rows, find_word_rows, parse_number
from posteriori.data.summary_rows import Candidate, Finding, RowKind

if TYPE_CHECKING:
    from posteriori.data.table_cleanup import RawTable

TOTAL_WORDS = (
    r"(?:.*\W)?(?:sub)?totals?(?:\W.*)?|sum|sum of .*|overall|ytd"
    r"|(?:zwischen)?summe|gesamt\w*|insgesamt|totale|totaal|somme"
)
STATISTIC_WORDS = (
    r"average|(?:average|mean) of .*|mean|avg|mittelwert|durchschnitt|moyenne|median|variance|max|maximum|min|minimum"
    r"|count|anzahl|st(?:d|andard)?\.? ?(?:dev(?:iation)?|err(?:or)?)\.?"
)
LABEL_TEMPLATE = r"(?i)^\s*(?:{})\s*:?\s*$"
TOTAL_PATTERN = LABEL_TEMPLATE.format(TOTAL_WORDS)
SUMMARY_PATTERN = LABEL_TEMPLATE.format(f"{TOTAL_WORDS}|{STATISTIC_WORDS}")
# Matches the label of a statistic at the end of a table. It adds labels such as "n", "sd" and "se", which elsewhere are
# more often a state, a direction or a name.
FOOTER_PATTERN = LABEL_TEMPLATE.format(rf"{STATISTIC_WORDS}|n|sd|std|se|sem|var|(?:average|mean|avg) .*")
# The normalized label that pandas gives to the margin of a pivot table.
MARGIN_LABEL = "all"

# The number of leading rows from which the label columns and the value columns are inferred.
LAYOUT_ROW_COUNT = 20
# The maximum number of trailing rows searched for statistics, which bounds the cost of the search.
MAX_FOOTER_ROW_COUNT = 12
# The number of preceding rows with which a row that has no summary label is compared before entire columns are summed.
WINDOW_ROW_COUNT = 200
# The number of unlabeled rows tested for being sums. Later ones are candidates only if at least half of these may be
# sums.
UNLABELED_SAMPLE_COUNT = 20
# The number of rows with one label that are compared with the statistic of the block above them, which bounds the cost.
STATISTIC_SAMPLE_COUNT = 20
# The ratio of a value to the largest magnitude in the preceding `WINDOW_ROW_COUNT` rows above which the value may be
# the sum of a longer block.
OUTLIER_RATIO = 1.5

LabelKey = tuple[str, bool]  # a normalized label, and whether it is outside the key columns


def _is_numeric_cell(cell: Any) -> bool:
    return bool(parse_number(cell)) if isinstance(cell, str) else type(cell) in (int, float)


def _is_filled_cell(cell: Any) -> bool:
    return not (isinstance(cell, str) and is_missing_text(cell))


def _normalize_label(label: Any) -> str:
    return str(label).strip(" :").lower()


def _get_label_key(label: str, is_inner: bool) -> LabelKey:
    """Return the key under which rows are classified together. All inner totals share one, whatever their wording."""
    return ("total" if is_inner and re.search(TOTAL_PATTERN, label) else _normalize_label(label)), is_inner


def _convert_leniently(column: Any, text_format: TextFormat) -> np.ndarray:
    """Convert a column to float64, with NaN for non-numeric cells.

    A column that still cannot be converted is all NaN. Its error is raised later if the column is used.
    """
    try:
        return convert_to_floats(column, text_format, lambda note: None)
    except InvalidCellError:
        codes, cells = (np.arange(len(column)), column) if isinstance(column, list) else factorize_cells(column)
    try:
        numeric_cells = [cell if _is_numeric_cell(cell) else "" for cell in cells]
        return convert_to_floats(numeric_cells, text_format, lambda note: None)[codes]
    except InvalidCellError:
        return np.full(len(column), np.nan)


class SummaryRowScanner:
    """The state of the search in one file. Pass every chunk, in order, to `search` and then to `add_sums`."""

    def __init__(self) -> None:
        self._row_count = 0
        self._key_columns: list[int] = []  # A row's label is in the first column or the first column of words.
        self._label_columns: list[int] = []
        self._value_columns: list[int] = []
        self._previous_rows: list[Any] = []  # the window above the current chunk, as a slice of each column
        self._last_empty_line = -1
        self._block_start = 0  # the index of the row after the last unlabeled row
        self._last_separated_index = -2  # the row index of the last total or separated statistic
        # The labels of statistics that are not separated from the data rows.
        self._embedded_labels: set[LabelKey] = set()
        self._data_labels: set[LabelKey] = set()  # the labels of statistics that have been found to label data rows
        self._statistic_matches: dict[LabelKey, list[bool | None]] = {}  # whether each row equals its statistic
        self._statistic_block = range(0)  # the indices of the rows above the current run of labeled rows
        self._run_labels: list[LabelKey] = []  # the labels of that run
        self._unlabeled_checks: list[bool] = []
        self._ignores_unlabeled_rows = False
        self._candidates: list[Candidate] = []
        self._chunk_candidates: list[Candidate] = []
        self._final_sum: Any = 0.0

    def search(self, table: RawTable) -> bool:
        """Find the candidates in the next chunk, and return True if any of them needs the sums of the rows."""
        row_count = len(table.line_numbers)
        if row_count and not self._row_count:
            self._infer_column_roles(table)
        rows = self._find_candidates(table) if row_count and self._value_columns else {}
        self._chunk_candidates = [rows[index] for index in sorted(rows)]
        self._row_count += row_count
        if not table.position.is_last:
            self._previous_rows = [self._get_window(table, index, row_count) for index in range(len(table.columns))]
            self._last_empty_line = max(table.empty_line_numbers, default=self._last_empty_line)
        return any(row.needs_check and not self._has_data_label(row) for row in self._chunk_candidates)

    def add_sums(self, table: RawTable) -> None:
        """Record the values of the candidates in the chunk just searched, and the block sums between them."""
        row_count = len(table.line_numbers)
        if not row_count or not self._value_columns:
            return
        rows = [row for row in self._chunk_candidates if not self._has_data_label(row)]
        indices = np.array([row.index - (self._row_count - row_count) for row in rows], np.intp)
        row_values = np.empty((len(rows), len(self._value_columns)))
        block_sums = np.empty((len(rows) + 1, 2, len(self._value_columns)))
        for value_index, column_index in enumerate(self._value_columns):
            values = _convert_leniently(table.columns[column_index], table.text_format)
            row_values[:, value_index] = values[indices]
            terms = summary_rows.make_block_sum(np.append(values, 0.0))  # The padding keeps the last block non-empty.
            terms[:, indices] = 0
            with np.errstate(all="ignore"):
                block_sums[:, :, value_index] = np.add.reduceat(terms, np.r_[0, indices + 1], axis=1).T
        block_sums[0] += self._final_sum
        self._final_sum = block_sums[-1]
        for row, values, block_sum in zip(rows, row_values, block_sums):
            row.values, row.sum_above = values, block_sum
        self._candidates += rows

    def classify_rows(self) -> list[Finding]:
        """Return the findings for all rows that have been summed. A single row cannot summarize others."""
        if self._row_count < 2 or not self._candidates:
            return []
        for row in filter(self._has_data_label, self._candidates):
            row.kind, row.needs_check = RowKind.OTHER, False
        with np.errstate(all="ignore"):
            return summary_rows.classify_rows(self._candidates, self._final_sum, self._row_count)

    def _has_data_label(self, row: Candidate) -> bool:
        return row.kind is RowKind.STATISTIC and _get_label_key(row.label, row.is_inner) in self._data_labels

    def _infer_column_roles(self, table: RawTable) -> None:
        sample = [table.get_row(index) for index in range(min(len(table.line_numbers), LAYOUT_ROW_COUNT))]
        columns = list(zip(*sample))[: get_trimmed_length(table.header)]
        filled_columns = [
            index for index, cells in enumerate(columns) if 2 * sum(map(_is_filled_cell, cells)) > len(cells)
        ]
        self._value_columns = [
            index
            for index, cells in enumerate(columns)
            if 2 * sum(map(_is_numeric_cell, cells)) >= sum(map(_is_filled_cell, cells))
        ]
        first_column = next((index for index, cells in enumerate(columns) if get_nonempty_cells(cells)), 0)
        self._label_columns = [
            index for index in filled_columns if index == first_column or index not in self._value_columns
        ]
        word_columns = (
            index for index in self._label_columns if 2 * sum(map(is_word_cell, columns[index])) > len(sample)
        )
        self._key_columns = sorted({first_column, next(word_columns, first_column)})

    def _get_window(self, table: RawTable, column_index: int, row_index: int) -> list[Any]:
        """Return a column's cells in the `WINDOW_ROW_COUNT` rows above a row, which may reach into earlier chunks."""
        cells = table.columns[column_index][max(row_index - WINDOW_ROW_COUNT, 0) : row_index]
        earlier_cells = self._previous_rows[column_index] if column_index < len(self._previous_rows) else []
        return [*earlier_cells, *(cells if isinstance(cells, list) else cells.to_pylist())][-WINDOW_ROW_COUNT:]

    def _find_candidates(self, table: RawTable) -> dict[int, Candidate]:
        """Return the candidates by their index in the chunk."""
        labels: dict[int, str] = {}
        for column_index in reversed(self._key_columns):
            labels |= find_word_rows(table.columns[column_index], SUMMARY_PATTERN)
        closing_index = self._search_footer(table, labels) if table.position.is_last else None
        rows = self._find_unlabeled_rows(table, labels, closing_index) | self._find_labeled_rows(table, labels)
        if closing_index is not None:
            if closing_index not in rows:
                label = next(filter(is_word_cell, table.get_row(closing_index)), "")
                kind = RowKind.MARGIN if _normalize_label(label) == MARGIN_LABEL else RowKind.OTHER
                rows[closing_index] = self._make_candidate(table, closing_index, kind, label)
            row = rows[closing_index]
            row.is_closing = True
            # `_may_be_sum` would miss a grand total if the window contains subtotals.
            has_subtotals = self._last_separated_index >= 0 or any(self._unlabeled_checks)
            needs_all_rows = has_subtotals or row.kind is RowKind.MARGIN
            row.needs_check = needs_all_rows or row.index <= WINDOW_ROW_COUNT or self._may_be_sum(table, closing_index)
        return rows

    def _make_candidate(self, table: RawTable, row_index: int, kind: RowKind, label: str = "") -> Candidate:
        line_number = int(table.line_numbers[row_index]) + table.position.line_offset
        return Candidate(self._row_count + row_index, line_number, kind, label.strip())

    def _find_unlabeled_rows(
        self, table: RawTable, labels: dict[int, str], closing_index: int | None
    ) -> dict[int, Candidate]:
        """Return the rows whose key columns are empty. Add those that name a total in another column to `labels`."""
        indices = find_empty_rows(table.columns[self._key_columns[0]])
        if len(indices) and len(self._key_columns) > 1:
            indices = np.intersect1d(indices, find_empty_rows(table.columns[self._key_columns[1]]))
        rows = {}
        may_be_sum_flags = self._unlabeled_checks
        for index in indices.tolist():
            if self._ignores_unlabeled_rows and index != closing_index:
                continue
            if label := next((cell for cell in table.get_row(index) if re.search(TOTAL_PATTERN, str(cell))), ""):
                labels[index] = label
            else:
                row = rows[index] = self._make_candidate(table, index, RowKind.UNLABELED)
                if len(may_be_sum_flags) < UNLABELED_SAMPLE_COUNT:
                    row.needs_check = self._may_be_sum(table, index, block_length=row.index - self._block_start)
                    may_be_sum_flags.append(row.needs_check)
                    self._ignores_unlabeled_rows = (
                        len(may_be_sum_flags) == UNLABELED_SAMPLE_COUNT > 2 * sum(may_be_sum_flags)
                    )
            self._block_start = self._row_count + index + 1
        return rows

    def _find_labeled_rows(self, table: RawTable, labels: dict[int, str]) -> dict[int, Candidate]:
        """Return the totals and statistics among `labels`, and record which labels recur and which are separated."""
        rows = {}
        empty_lines = {self._last_empty_line, *table.empty_line_numbers}
        inner_labels: dict[int, str] = {}
        for column_index in sorted(set(self._label_columns) - set(self._key_columns)):
            inner_labels |= find_word_rows(table.columns[column_index], SUMMARY_PATTERN)
        for index, label in sorted((inner_labels | labels).items()):
            is_inner = index not in labels
            if (key := _get_label_key(label, is_inner)) in self._data_labels:
                continue
            kind = RowKind.TOTAL if not is_inner and re.search(TOTAL_PATTERN, label) else RowKind.STATISTIC
            row = rows[index] = self._make_candidate(table, index, kind, label)
            row.is_inner = is_inner
            if row.index != (run_stop := self._statistic_block.stop + len(self._run_labels)):
                self._statistic_block, self._run_labels = range(run_stop, row.index), []
            if kind is RowKind.STATISTIC:
                cells = table.get_row(index)
                other_labels = [cells[column] for column in self._label_columns if cells[column] != label]
                follows_empty_row = row.index > 0 and row.line_number - 1 in empty_lines
                row.is_separated = follows_empty_row or bool(other_labels and not get_nonempty_cells(other_labels))
            if kind is RowKind.TOTAL or row.is_separated or self._last_separated_index == row.index - 1:
                self._last_separated_index = row.index
            else:
                self._embedded_labels.add(key)
            if kind is RowKind.STATISTIC:
                self._classify_label(table, index, key)
            self._run_labels.append(key)
        return rows

    def _classify_label(self, table: RawTable, row_index: int, key: LabelKey) -> None:
        """Mark a label that is inner or recurs among data rows as data, unless most of its rows equal its statistic."""
        label, is_inner = key
        matches = self._statistic_matches.setdefault(key, [])
        if len(matches) < STATISTIC_SAMPLE_COUNT:
            matches.append(key not in self._run_labels and self._match_statistic(table, row_index, label))
        may_be_data = is_inner or (key in self._embedded_labels and len(matches) > 1)
        has_evidence = False in matches or len(matches) == STATISTIC_SAMPLE_COUNT
        if may_be_data and has_evidence and matches.count(False) >= matches.count(True):
            self._data_labels.add(key)

    def _match_statistic(self, table: RawTable, row_index: int, label: str) -> bool | None:
        """Return whether a row equals the statistic `label` of the block above it, or None if that is undetermined."""
        cells, run_length = table.get_row(row_index), len(self._run_labels)
        block_length = len(self._statistic_block)
        columns = []
        for index in self._value_columns:
            window = self._get_window(table, index, row_index)[::-1][run_length : run_length + block_length]
            columns.append(_convert_leniently([cells[index], *window], table.text_format))
        matrix = np.array(columns).T
        with np.errstate(all="ignore"):
            return match_block_statistic(label, matrix[0], matrix[1:], is_partial=len(matrix) <= block_length)

    def _search_footer(self, table: RawTable, labels: dict[int, str]) -> int | None:
        """Add the statistics at the end of the table to `labels`, and return the index of the row above them."""
        last_index = len(table.line_numbers) - 1
        for index in range(last_index, max(last_index - MAX_FOOTER_ROW_COUNT, -1), -1):
            cells = table.get_row(index)
            column = next((key for key in self._key_columns if re.search(FOOTER_PATTERN, str(cells[key]))), None)
            if column is None:
                return index
            if index not in labels:
                if cells[column] in self._get_window(table, column, index):
                    return index  # The label recurs, so the row is data.
                labels[index] = cells[column]
        return None

    def _may_be_sum(self, table: RawTable, row_index: int, block_length: int = 0) -> bool:
        """Return False if the window above a row shows that it is not a sum.

        The row may be a sum if it exceeds `OUTLIER_RATIO` times the largest magnitude in the window, equals the sum of
        the last `block_length` rows, or equals a suffix sum of the window that satisfies `is_long_sum`.
        """
        cells = table.get_row(row_index)
        columns = [index for index in self._value_columns if _is_numeric_cell(cells[index])]
        if not columns or not self._row_count + row_index:
            return False
        windows = [[*self._get_window(table, index, row_index), cells[index]] for index in columns]
        matrix = np.array([_convert_leniently(window, table.text_format) for window in windows]).T
        values, terms = matrix[-1], summary_rows.make_block_sum(matrix[-2::-1])
        with np.errstate(all="ignore"):
            term_counts = summary_rows.count_matching_terms(values, terms.cumsum(axis=1).swapaxes(0, 1))
            is_outlier = np.abs(values) > OUTLIER_RATIO * np.abs(terms[0]).max(axis=0)
        is_block_sum = summary_rows.match_most_columns(values, term_counts[block_length - 1 : block_length] > 0)
        return bool(is_outlier.any() or is_block_sum.any() or summary_rows.is_long_sum(values, term_counts))


def find_summary_rows(table: RawTable) -> list[Finding]:
    """Return the findings for a file that is in memory."""
    scanner = SummaryRowScanner()
    if scanner.search(table):
        scanner.add_sums(table)
    return scanner.classify_rows()


def find_summary_rows_in_chunks(tables: Iterable[RawTable]) -> list[Finding]:
    """Return the findings for all chunks of a file."""
    scanner = SummaryRowScanner()
    for table in tables:
        scanner.search(table)
        scanner.add_sums(table)
    return scanner.classify_rows()
