"""Descriptions of a Benford screening and of the rows that it selects."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from posteriori.analysis.benford.deviation import CONFORMS, DEPARTS, UNDECIDED
from posteriori.analysis.benford.screening import MIN_SPAN_DECADES, Screening
from posteriori.presentation.description import Description
from posteriori.presentation.formatting import format_count, format_label, format_list, format_number
from posteriori.presentation.sparklines import BLOCK_CHARACTERS
from posteriori.presentation.tables import Fact, OutputColumn, OutputTable

MAX_BAR_CHARACTERS = 30  # length of the bar of the largest proportion
# Number of overrepresented digits whose repeated amounts are listed.
MAX_LISTED_DIGITS = 5
INTERPRETATION_NOTE = (
    "A departure is a reason to look, not proof of fraud: fixed prices, limits and rounding also cause one. "
    "Nor does conforming rule fraud out."
)
# Smallest expected count per digit for the chi-square approximation, by the usual rule.
MIN_EXPECTED_COUNT = 5
# Error of an interval endpoint relative to that of the mean; endpoints thus show fewer digits.
QUANTILE_ERROR_FACTOR = 3
# Smallest p-value that is printed as a number; close to float64 underflow.
MIN_DISPLAYED_P_VALUE = 1e-300
# Base-10 log of the Bayes factor above which it is printed as a power of ten.
MAX_DISPLAYED_LOG10_ODDS = 5


def describe_screening(result: Screening) -> Description:
    """Describe the verdict, the digit counts, the most repeated amounts and any groups."""
    options = result.options
    title = f"Benford screening of {options.column}: {options.test.name}"
    title += (
        f", where {options.by} is {_format_group_label(options.selected_groups[0])}" if options.selected_groups else ""
    )
    tables = [_build_digit_table(result), _build_repeated_amount_table(result)]
    if options.by is not None and not options.selected_groups:
        tables.append(_build_group_table(result))
    notes = result.notes
    if result.n * result.expected.min() < MIN_EXPECTED_COUNT:
        notes.append("some digits expect fewer than five records, so the p-value of chi-square is approximate")
    return Description(title, _build_screening_facts(result), tables, notes).attach_subject(result, result.model_source)


def describe_rows(result: Screening, digits: Sequence[int] | None) -> Description:
    """Describe the input rows that have one of `digits`, or an excess digit if it is None."""
    records = result.rows(digits)
    columns = [
        OutputColumn(name, _convert_cells([record[name] for record in records]))
        for name in (records[0] if records else ())
    ]
    title = f"{format_count(len(records), 'row')} by the {result.options.test.name} of {result.options.column}"
    return Description(
        title, tables=[OutputTable("rows", columns, index_column_count=0)], notes=result.notes, subject=result
    )


def _convert_cells(values: list[Any]) -> Any:
    """Convert NaN to None, and values that are not JSON scalars to strings."""
    scalar_types = (type(None), bool, int, float, str)
    return [None if cell != cell else cell if isinstance(cell, scalar_types) else str(cell) for cell in values]


def _format_group_label(group: Any) -> str:
    return "(blank)" if group is None else format_label(group)


def _format_probability(probability: float) -> str:
    return "over 0.99" if probability > 0.99 else "under 0.01" if probability < 0.01 else f"{probability:.2f}"


def _build_screening_facts(result: Screening) -> list[Fact]:
    departure = result.departure
    options = result.options
    lower, upper = departure.interval()
    error = departure.error * departure.std()
    departure_summary = {
        "mean": departure.mean(),
        "sd": departure.std(),
        "lower": lower,
        "upper": upper,
        "error": departure.error,
    }
    interval_text = " to ".join(format_number(bound, QUANTILE_ERROR_FACTOR * error) for bound in (lower, upper))
    departure_text = f"{format_number(departure.mean(), error)}, 95% interval {interval_text}"
    probability_text = (
        f"the true deviation passes {result.threshold:g} with probability {_format_probability(result.probability)}"
    )
    skipped_text = ", ".join(f"{count:,} {reason}" for reason, count in result.skipped.items() if count)
    p_value_text = "p < 1e-300" if result.p_value < MIN_DISPLAYED_P_VALUE else f"p = {result.p_value:.2g}"
    classical_text = (
        f"mean absolute deviation {result.mad:.3g}, noise included; chi-square {result.chi_square:,.1f}, {p_value_text}"
    )
    narrow_range_text = (
        f"too narrow for the law to apply: the middle 98% of the amounts span {result.span:.1f} powers of ten, and it "
        f"takes about {MIN_SPAN_DECADES:g}. Valid amounts in a narrow range also depart from the law."
    )
    return [
        Fact("column", options.column),
        Fact("test", options.test.name),
        Fact(
            "verdict",
            result.verdict,
            "Verdict",
            f"{result.verdict}: {probability_text}{_format_verdict_caveat(result)}",
        ),
        *_build_group_facts(result),
        Fact("is_narrow", result.is_narrow, "Range", narrow_range_text if result.is_narrow else ""),
        Fact("span", result.span),
        Fact("threshold", result.threshold),
        Fact("probability", result.probability),
        Fact("probability_error", departure.probability_error(result.threshold)),
        Fact("departure", departure_summary, "Departure", f"{departure_text} (the true mean absolute deviation)"),
        Fact(
            "excess",
            result.excess,
            "In excess",
            format_list(list(map(str, result.excess))) or "no digit is credibly so",
        ),
        Fact(
            "log_bayes_factor", result.log_bayes_factor, "Bayes factor", _format_bayes_factor(result.log_bayes_factor)
        ),
        Fact("mad", result.mad, "Classical", classical_text),
        Fact("chi_square", result.chi_square),
        Fact("p_value", result.p_value),
        Fact(
            "n", result.n, "Amounts", f"{result.n:,} screened" + (f"; left out: {skipped_text}" if skipped_text else "")
        ),
        Fact("skipped", result.skipped),
        Fact("caution", INTERPRETATION_NOTE, "Caution", INTERPRETATION_NOTE),
    ]


def _format_verdict_caveat(result: Screening) -> str:
    """Return a sentence that qualifies the verdict, or an empty string."""
    # The expected mean absolute deviation from sampling noise alone, under Benford's law.
    sampling_mad = np.sqrt(2 / math.pi * result.expected * (1 - result.expected) / result.n).mean()
    if result.verdict == CONFORMS and sampling_mad > result.threshold:
        return ". This is sensitive to the prior: with so few amounts, a moderate departure could be masked by noise."
    lower, upper = result.departure.interval()
    if result.verdict == UNDECIDED and upper - lower < result.threshold / 2:
        return ". It is estimated precisely, but is too close to that threshold to decide."
    return ""


def _format_bayes_factor(log_factor: float) -> str:
    log10_odds = abs(log_factor) / math.log(10)
    odds = f"{float(f'{10**log10_odds:.2g}'):,g}" if log10_odds < MAX_DISPLAYED_LOG10_ODDS else f"10^{log10_odds:,.0f}"
    return f"{odds} to 1 for " + ("some departure, however small" if log_factor > 0 else "the exact law")


def _build_group_facts(result: Screening) -> list[Fact]:
    if result.options.by is None or result.options.selected_groups:
        return []
    departing_labels = [_format_group_label(group.label) for group in result.ranking if group.verdict == DEPARTS]
    conforming_count = sum(group.verdict == CONFORMS for group in result.ranking)
    undecided_count = len(result.ranking) - len(departing_labels) - conforming_count
    text = f"departs: {format_list(departing_labels) or 'none'}; "
    text += f"conforms: {conforming_count:,}; too few to tell: {undecided_count:,}"
    text += " (neither cleared nor flagged; a longer period gives more amounts to judge by)" * bool(undecided_count)
    return [Fact("by", result.options.by, "Groups", text)]


def _render_digit_bar(observed: float, expected: float) -> str:
    """Render a bar of length `observed` with a marker at `expected`, both measured in characters."""
    marker_index = round(expected)
    filled = (BLOCK_CHARACTERS[-1] * round(observed)).ljust(marker_index)
    return f"{filled[:marker_index]}|{filled[marker_index:]}"


def _build_digit_table(result: Screening) -> OutputTable:
    observed = result.counts / result.n
    expected = result.expected
    excess_records = result.excess_records
    characters_per_unit = MAX_BAR_CHARACTERS / max(observed.max(), expected.max())
    decimal_count = 1 + (len(expected) > 10)
    unit_error = np.ones(len(expected))
    excess_digits = result.excess
    columns = [
        OutputColumn("digit", result.digits),
        OutputColumn("count", result.counts),
        OutputColumn("observed", observed, output_kind="export"),
        OutputColumn("expected", expected, output_kind="export"),
        OutputColumn(
            "observed",
            np.round(100 * observed, decimal_count),
            "observed %",
            unit_error / 10**decimal_count,
            output_kind="display",
        ),
        OutputColumn(
            "expected",
            np.round(100 * expected, decimal_count),
            "expected %",
            unit_error / 10**decimal_count,
            output_kind="display",
        ),
        OutputColumn("difference", result.counts - result.n * expected, "difference", error=unit_error),
        OutputColumn("excess", excess_records.mean, error=unit_error),
        OutputColumn("lower", excess_records.lower, "from", error=unit_error),
        OutputColumn("upper", excess_records.upper, "to", error=unit_error),
        OutputColumn("in_excess", [digit in excess_digits for digit in result.digits], output_kind="export"),
        OutputColumn("flag", ["*" * (digit in excess_digits) for digit in result.digits], "", output_kind="display"),
        OutputColumn(
            "bar",
            list(map(_render_digit_bar, characters_per_unit * observed, characters_per_unit * expected)),
            "| marks expected",
            output_kind="display",
            is_sparkline=True,
        ),
    ]
    title = "Digits (excess is the difference after shrinkage; simultaneous 95% intervals; * interval above 0)"
    return OutputTable("digits", columns, title, row_groups=[(10, "digits")] * 9 if len(expected) == 90 else ())


def _build_repeated_amount_table(result: Screening) -> OutputTable:
    repeats = result.repeated(result.excess[:MAX_LISTED_DIGITS])
    columns = [
        OutputColumn("digit", [repeat.digit for repeat in repeats]),
        OutputColumn("amount", [repeat.amount for repeat in repeats]),
        OutputColumn("count", np.array([repeat.times for repeat in repeats], np.int64)),
    ]
    return OutputTable("repeated", columns, "Most repeated amounts among the digits in excess", index_column_count=0)


def _build_group_table(result: Screening) -> OutputTable:
    ranking = result.ranking

    def collect_field(name: str) -> np.ndarray:
        return np.array([getattr(group, name) for group in ranking])

    error = collect_field("error") * collect_field("sd")
    columns = [
        OutputColumn("group", [group.label for group in ranking], output_kind="export"),
        OutputColumn(
            "group", [_format_group_label(group.label) for group in ranking], result.options.by, output_kind="display"
        ),
        OutputColumn("count", collect_field("n")),
        OutputColumn("verdict", [group.verdict for group in ranking]),
        OutputColumn("departure", collect_field("departure"), error=error),
        OutputColumn("lower", collect_field("lower"), "from", error=QUANTILE_ERROR_FACTOR * error),
        OutputColumn("upper", collect_field("upper"), "to", error=QUANTILE_ERROR_FACTOR * error),
        *(
            OutputColumn(name, collect_field(name), output_kind="export")
            for name in ("sd", "error", "probability", "mad")
        ),
        OutputColumn("digit", collect_field("digit"), "top digit"),
        OutputColumn("span", collect_field("span"), "powers of ten", error=np.full(len(ranking), 0.1)),
    ]
    title = "Groups, with the most certain large departure first (small groups are partially pooled)"
    return OutputTable("groups", columns, title, index_column_count=0, row_groups=[(len(ranking), "groups")])
