"""The rules that decide which rows of a file are totals, subtotals or other statistics of its data.

Only a row whose label names a summary is skipped by default. Any other row that may be one raises `DataError` or is
kept with a note, unless the option `summary_rows` is set. `summary_scan` finds the candidates.

A *block sum* has shape (2, column_count): the sum of some rows, and the number of nonzero terms in it.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

# The minimum number of significant digits in a total that is not labeled as one, since short sums match by chance.
MIN_TOTAL_DIGIT_COUNT = 3
# The minimum number of nonzero terms in a total that is not labeled as one, since sums of few terms match by chance.
MIN_TOTAL_TERM_COUNT = 4
# The minimum number of nonzero terms in an unlabeled subtotal. A row that equals a single term may be a repeated value.
MIN_SUBTOTAL_TERM_COUNT = 2
# The relative tolerance between a total and the sum of terms that were rounded for display.
ROUNDED_SUM_RTOL = 1e-3
# The rounding tolerance of a displayed value, in units of its last digit: slightly over one half.
LAST_DIGIT_TOLERANCE = 0.51
# The relative tolerance between an integer and a statistic that was rounded to it. It requires two significant digits,
# since small integers match by chance.
ROUNDED_INTEGER_RTOL = 0.05
# The number of significant digits retained in a non-integer value. Further digits are treated as floating-point error.
MAX_DIGIT_COUNT = 12
# Matches the label of a subtotal, which more data rows may follow.
SUBTOTAL_PATTERN = r"(?i)sub.*|zwischen.*|(?!grand ).* total\W*"

# Indices of the running block sums. A sum starts at the top of the table (TABLE), at the last skipped total (SECTION),
# or at the last total or unlabeled row (BLOCK). The WITH_AMBIGUOUS sums also include the rows that may be summaries.
TABLE, TABLE_WITH_AMBIGUOUS, SECTION, SECTION_WITH_AMBIGUOUS, BLOCK = range(5)


class RowKind(Enum):
    """The category of a candidate row, according to its label."""

    TOTAL = auto()
    STATISTIC = auto()
    MARGIN = auto()  # the final row "All" of a pivot table, which holds sums or means
    UNLABELED = auto()
    OTHER = auto()


class Verdict(Enum):
    """The default action for a row. The option `summary_rows` overrides RAISE and KEEP_WITH_NOTE."""

    SKIP = auto()
    RAISE = auto()
    KEEP_WITH_NOTE = auto()


@dataclass
class Candidate:
    """A row that may be a summary."""

    index: int  # the row index in the entire file
    line_number: int
    kind: RowKind
    label: str = ""
    is_inner: bool = False  # whether the label is outside the key columns, like the inner level of a pivot table
    is_closing: bool = False  # whether only statistics, or no rows, follow the row
    is_separated: bool = False  # whether the row follows an empty row, or its other label columns are empty
    needs_check: bool = True  # False if the rows directly above show that the row is not a sum
    values: np.ndarray = field(init=False)
    sum_above: np.ndarray = field(init=False)  # the block sum of the rows since the previous candidate


class Finding(NamedTuple):
    """The classification of a candidate or, if `applies_below` is True, of all rows below it."""

    row: Candidate
    verdict: Verdict
    cause: str = ""
    applies_below: bool = False


def make_block_sum(values: np.ndarray) -> np.ndarray:
    """Return the block sum of a single row, in which missing values count as zero."""
    terms = np.where(np.isnan(values), 0.0, values)
    return np.array([terms, terms != 0])


def _format_digits(value: float) -> str:
    if value.is_integer():
        return str(int(abs(value)))
    return np.format_float_positional(abs(value), MAX_DIGIT_COUNT, fractional=False, trim="-")


def _get_resolution(value: float) -> float:
    """Return the unit of the last displayed digit of `value`."""
    return 10.0 ** -len(_format_digits(value).partition(".")[2])


def match_rounded_statistic(value: float, statistic: float) -> bool:
    """Return True if `value` equals `statistic`, up to rounding for display."""
    tolerance = LAST_DIGIT_TOLERANCE * _get_resolution(value)
    if value.is_integer():
        tolerance = min(tolerance, ROUNDED_INTEGER_RTOL * max(abs(value), 1))
    return bool(abs(value - statistic) <= tolerance)


def _is_margin(row: Candidate, block_sum: np.ndarray) -> bool:
    """Return True if most values of `row` equal the sum or the mean of the rows above it."""
    is_match = count_matching_terms(row.values, block_sum[None], True) > 0
    # A block sum does not distinguish zeros from missing values, so the divisor of a mean is known only within bounds.
    sums, term_counts = block_sum
    means = sums / np.clip(np.round(sums / row.values), term_counts, row.index)
    is_match |= [match_rounded_statistic(*pair) for pair in zip(row.values.tolist(), means.tolist())]
    return bool(match_most_columns(row.values, is_match).any())


def count_matching_terms(values: np.ndarray, block_sums: np.ndarray, is_labeled: bool = False) -> np.ndarray:
    """Return the number of nonzero terms where a row's value equals a block's sum, and 0 elsewhere.

    `block_sums` has shape (block_count, 2, column_count), and the result (block_count, column_count). The terms may
    have been rounded for display, but an integer must match exactly unless it is labeled as a total.
    """
    resolutions = np.array([_get_resolution(value) for value in values.tolist()])
    sums, term_counts = block_sums[:, 0], block_sums[:, 1]
    rounding_errors = np.minimum(0.5 * resolutions * np.sqrt(term_counts), ROUNDED_SUM_RTOL * np.abs(values))
    tolerances = np.maximum(LAST_DIGIT_TOLERANCE * resolutions, rounding_errors * (is_labeled | (resolutions < 1)))
    if not is_labeled:
        values = np.where(values == 0, np.nan, values)
    return np.where(np.abs(sums - values) <= tolerances, term_counts, 0)


def is_long_sum(values: np.ndarray, term_counts: np.ndarray) -> bool:
    """Return True if a value is a sum with enough terms, and enough digits after any leading zeros, to be a total."""
    sums = values[(term_counts >= MIN_TOTAL_TERM_COUNT).any(axis=0)].tolist()
    return any(len(_format_digits(value).replace(".", "").lstrip("0")) >= MIN_TOTAL_DIGIT_COUNT for value in sums)


def match_most_columns(values: np.ndarray, is_match: np.ndarray) -> np.ndarray:
    """Return a mask of the blocks that match at least half of the nonzero values. The others may be prices or rates."""
    is_nonzero = np.abs(values) > 0
    is_compared = is_nonzero if is_nonzero.any() else values == 0
    return np.asarray(2 * (is_match & is_compared).sum(axis=1) >= max(is_compared.sum(), 1))


def _sum_rows_below_totals(candidates: list[Candidate], final_sum: np.ndarray) -> dict[int, list[np.ndarray]]:
    """Return, by row index, the block sums below each total: up to the next total, and up to the table's end."""
    sums_below = {}
    section_sum = remaining_sum = final_sum
    for row in reversed(candidates):
        added_sum = row.sum_above
        if row.kind is RowKind.TOTAL:
            sums_below[row.index] = [section_sum, remaining_sum]
            section_sum = np.zeros_like(final_sum)
        else:
            added_sum = added_sum + make_block_sum(row.values)
        section_sum = section_sum + added_sum
        remaining_sum = remaining_sum + added_sum
    return sums_below


def classify_rows(candidates: list[Candidate], final_sum: np.ndarray, row_count: int) -> list[Finding]:
    """Return the findings in file order. `final_sum` is the block sum of the rows below the last candidate."""
    findings: dict[int, Finding] = {}
    sums_below = _sum_rows_below_totals(candidates, final_sum)
    running_sums = np.zeros((BLOCK + 1, *final_sum.shape))
    unlabeled_term_counts: dict[int, int] = {}  # the term count of each unlabeled sum, by row index
    table_total = None
    for row in candidates:
        running_sums += row.sum_above
        finding = None
        if row.kind is RowKind.STATISTIC:
            previous_finding = findings.get(row.index - 1)
            is_separated = row.is_separated or (previous_finding and previous_finding.verdict is Verdict.SKIP)
            cause = f"is labelled {row.label!r}, which may name a statistic of the other rows"
            finding = Finding(row, Verdict.SKIP if is_separated else Verdict.RAISE, cause)
        elif row.kind is RowKind.TOTAL:
            block_sums = np.array([*running_sums, *sums_below[row.index]])
            is_match = match_most_columns(row.values, count_matching_terms(row.values, block_sums, True) > 0)
            verdict = Verdict.SKIP if is_match.any() else Verdict.RAISE if row.is_closing else Verdict.KEEP_WITH_NOTE
            finding = Finding(row, verdict, f"is labelled {row.label!r}, but is not the sum of other rows")
            if verdict is Verdict.SKIP:
                is_table_total = is_match[:SECTION].any() and not re.fullmatch(SUBTOTAL_PATTERN, row.label)
                table_total = row if is_table_total else None
                running_sums[SECTION:] = 0
        elif row.kind is RowKind.MARGIN and _is_margin(row, running_sums[TABLE]):
            finding = Finding(row, Verdict.RAISE, f"({row.label!r}) equals the sum or the mean of the rows above it")
        elif row.needs_check:
            term_counts = count_matching_terms(row.values, running_sums)
            if is_long_sum(row.values, term_counts):
                label = f"({row.label!r})" if row.label else "has no label, and"
                finding = Finding(row, Verdict.RAISE, f"{label} equals the sum of rows above it")
            if row.kind is RowKind.UNLABELED and (is_match := match_most_columns(row.values, term_counts > 0)).any():
                unlabeled_term_counts[row.index] = int(term_counts[is_match].max())
        if finding:
            findings[row.index] = finding
        if not finding and row.index not in unlabeled_term_counts:
            running_sums += make_block_sum(row.values)
        elif not finding or finding.verdict is not Verdict.SKIP:
            running_sums[[TABLE_WITH_AMBIGUOUS, SECTION_WITH_AMBIGUOUS]] += make_block_sum(row.values)
        if row.kind in (RowKind.TOTAL, RowKind.UNLABELED):
            running_sums[BLOCK] = 0

    findings = _classify_unlabeled_rows(candidates, unlabeled_term_counts) | findings
    results = [findings[index] for index in sorted(findings)]
    if table_total and sum(index > table_total.index for index in findings) < row_count - table_total.index - 1:
        cause = f"({table_total.label!r}) is the total of all rows above it, but more rows follow"
        results.append(Finding(table_total, Verdict.RAISE, cause, applies_below=True))
    return results


def _classify_unlabeled_rows(candidates: list[Candidate], term_counts: dict[int, int]) -> dict[int, Finding]:
    """Classify the unlabeled rows together: even short sums are subtotals if at least half of these rows are sums."""
    rows = [row for row in candidates if row.kind is RowKind.UNLABELED]
    sum_rows = [row for row in rows if term_counts.get(row.index, 0) >= MIN_SUBTOTAL_TERM_COUNT]
    cause = "has no label, and equals the sum of rows above it"
    if 2 * len(term_counts) < len(rows) or all(row.is_closing for row in sum_rows):
        return {row.index: Finding(row, Verdict.KEEP_WITH_NOTE, cause) for row in sum_rows if row.is_closing}
    findings = {row.index: Finding(row, Verdict.KEEP_WITH_NOTE, "has no label, like the subtotals") for row in rows}
    return findings | {row.index: Finding(row, Verdict.RAISE, cause) for row in rows if row.index in term_counts}
