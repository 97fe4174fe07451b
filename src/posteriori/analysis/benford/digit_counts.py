"""Mergeable digit counts, so that the chunks of a file or the partitions of a Dask frame are counted separately."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from posteriori.analysis.benford import digits
from posteriori.analysis.benford.amounts import read_amounts
from posteriori.analysis.benford.digits import BIN_COUNT, FIRST_DIGIT_BIN, DigitTest
from posteriori.data import Table
from posteriori.data.column_storage import take_cells
from posteriori.errors import DataError

# Maximum number of groups; bounds the memory of the counts if `by` names a column such as an invoice number.
MAX_GROUP_COUNT = 250_000
# Maximum number of characters of an unreadable cell that a message quotes.
MAX_DISPLAYED_CHARACTERS = 60


class CountingOptions(NamedTuple):
    """The options that determine which amounts and which of their digits are counted."""

    column: str
    test: DigitTest
    sign: str = "both"
    minimum: float = 0.0
    by: str | None = None
    # The label of the one group of `by` to count; empty for all groups.
    selected_groups: tuple[Any, ...] = ()


class GroupCounts(NamedTuple):
    """The digit counts of each group, and the bins of its smallest and largest magnitudes."""

    labels: list[Any]
    counts: np.ndarray  # (group_count, digit_count)
    min_bins: np.ndarray  # (group_count,)
    max_bins: np.ndarray  # (group_count,)

    @classmethod
    def make_empty(cls, labels: list[Any], digit_count: int) -> GroupCounts:
        group_count = len(labels)
        if group_count > MAX_GROUP_COUNT:
            raise DataError(f"there are over {MAX_GROUP_COUNT:,} groups", fix="Group by a column such as the vendor.")
        counts = np.zeros((group_count, digit_count), np.int64)
        return cls(labels, counts, np.full(group_count, BIN_COUNT), np.zeros(group_count, np.int64))

    def merge(self, other: GroupCounts) -> GroupCounts:
        """Return the combined counts. Groups are matched by label and stay in order of first appearance."""
        index_by_label = {label: index for index, label in enumerate(dict.fromkeys(self.labels + other.labels))}
        merged = GroupCounts.make_empty(list(index_by_label), self.counts.shape[1])
        for operand in (self, other):
            group_indices = np.array([index_by_label[label] for label in operand.labels], np.intp)
            np.add.at(merged.counts, group_indices, operand.counts)
            np.minimum.at(merged.min_bins, group_indices, operand.min_bins)
            np.maximum.at(merged.max_bins, group_indices, operand.max_bins)
        return merged


@dataclass(frozen=True)
class DigitCounts:
    """The sufficient statistics of a screening, and the reader's notes."""

    histogram: np.ndarray  # The number of rows in each bin, with shape (BIN_COUNT,).
    groups: GroupCounts | None = None
    notes: list[str] = field(default_factory=list)
    first_unreadable_cell: str = ""  # The cell's value and location.

    def merge(self, other: DigitCounts) -> DigitCounts:
        """Return the counts of these rows followed by those of `other`."""
        groups = self.groups.merge(other.groups) if self.groups and other.groups else None
        notes = list(dict.fromkeys(self.notes + other.notes))
        first_unreadable_cell = self.first_unreadable_cell or other.first_unreadable_cell
        return DigitCounts(self.histogram + other.histogram, groups, notes, first_unreadable_cell)


class AmountChunk:
    """The converted amounts of one chunk of the source, with the options for counting them."""

    def __init__(self, table: Table, options: CountingOptions) -> None:
        self.table = table
        self.options = options
        self.values, self._unreadable_indices = read_amounts(table, options.column)

    @cached_property
    def _group_codes_and_labels(self) -> tuple[np.ndarray, list[Any]]:
        """The group of each row, and the labels. Rows with a missing label form the last group, labeled None."""
        assert self.options.by is not None
        codes, levels = self.table.labels(self.options.by)
        if codes.shape != self.values.shape:
            cause = f"{self.options.by} has {codes.size} rows, but {self.options.column} has {len(self.values)}"
            raise DataError(cause, fix="Give one label for each amount.")
        return codes % (len(levels) + 1), [*levels, None]

    def _iterate_filtered_bins(self) -> Iterator[tuple[Any, np.ndarray]]:
        """Yield (rows, bins) in blocks, where `rows` is a slice or an index array.

        An amount that `sign` or `minimum` excludes gets the bin for that reason. Rows of other groups are omitted.
        """
        options = self.options
        if options.selected_groups:
            codes, labels = self._group_codes_and_labels
            is_selected = np.array([label in options.selected_groups for label in labels])[codes]
        for rows, bins in digits.iterate_bin_indices(self.values):
            values = self.values[rows]
            start, stop = np.searchsorted(self._unreadable_indices, [rows.start, rows.stop])
            bins[self._unreadable_indices[start:stop] - rows.start] = digits.UNREADABLE_BIN
            if options.sign == "positive":
                bins[(values < 0) & (bins >= FIRST_DIGIT_BIN)] = digits.NEGATIVE_BIN
            if options.sign == "negative":
                bins[(values > 0) & (bins >= FIRST_DIGIT_BIN)] = digits.POSITIVE_BIN
            if options.minimum:
                bins[(np.abs(values) < options.minimum) & (bins >= FIRST_DIGIT_BIN)] = digits.BELOW_MINIMUM_BIN
            if options.selected_groups:
                yield rows.start + np.flatnonzero(is_selected[rows]), bins[is_selected[rows]]
            else:
                yield rows, bins

    def compute_digit_indices(self) -> np.ndarray:
        """Return the index of each row's digit in `options.test.digits`, or -1 if the row is not screened."""
        digit_indices = np.full(len(self.values), -1, np.int8)
        for rows, bins in self._iterate_filtered_bins():
            digit_indices[rows] = self.options.test.get_digit_indices(bins)
        return digit_indices

    def count_digits(self) -> DigitCounts:
        """Count the rows in each bin and, if all groups of `options.by` are screened, the digits of each group."""
        test = self.options.test
        histogram = np.zeros(BIN_COUNT, np.int64)
        groups = None
        if self.options.by is not None and not self.options.selected_groups:
            codes, labels = self._group_codes_and_labels
            groups = GroupCounts.make_empty(labels, len(test.digits))
        for rows, bins in self._iterate_filtered_bins():
            np.add.at(histogram, bins, 1)
            if groups:
                is_screened = bins >= FIRST_DIGIT_BIN
                group_indices = codes[rows][is_screened]
                digit_bins = bins[is_screened]
                flat_indices = group_indices * len(test.digits) + test.get_digit_indices(digit_bins)
                np.add.at(groups.counts.reshape(-1), flat_indices, 1)
                np.minimum.at(groups.min_bins, group_indices, digit_bins)
                np.maximum.at(groups.max_bins, group_indices, digit_bins)
        return DigitCounts(histogram, groups, list(self.table.notes), self._describe_first_unreadable_cell())

    def _describe_first_unreadable_cell(self) -> str:
        if not len(self._unreadable_indices) or self.options.selected_groups:
            return ""
        [cell] = take_cells(self.table.get_cells(self.options.column)[0], self._unreadable_indices[:1])
        text = "a very long integer" if type(cell) is int else repr(str(cell).strip()[:MAX_DISPLAYED_CHARACTERS])
        return f"{text} in {self.table.format_location(int(self._unreadable_indices[0]))}"
