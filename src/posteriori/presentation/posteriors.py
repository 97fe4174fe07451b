"""Descriptions of a posterior and of a single marginal."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from posteriori.errors import PosterioriError
from posteriori.inference.engines.registry import get_engine
from posteriori.presentation import sparklines
from posteriori.presentation.description import Description
from posteriori.presentation.formatting import format_list, format_number
from posteriori.presentation.groups import describe_groups
from posteriori.presentation.model_facts import build_censoring_facts, build_prior_fact, describe_prior_conflicts
from posteriori.presentation.provenance import build_data_facts, build_method_facts
from posteriori.presentation.summary_statistics import (
    SummaryStatistics,
    format_element_names,
    format_error_reason,
    summarize_condition,
    summarize_outcomes,
    summarize_quantity,
)
from posteriori.presentation.tables import ROW_FIELD_NAMES, Fact, OutputColumn, OutputTable

if TYPE_CHECKING:
    from posteriori.inference.posterior.posterior import Posterior
    from posteriori.inference.queries.marginal import Marginal

__all__ = ["describe_posterior", "describe_groups"]

UNRELIABLE_WARNING = "UNRELIABLE: a best attempt, which did not meet the tolerance"
# Most elements for which a vector gets sparklines; limits rendering time.
MAX_SPARKLINE_COUNT = 2000
# Smallest error of the log evidence, in nats, that is printed.
MIN_DISPLAYED_EVIDENCE_ERROR = 1e-4


def _concatenate_columns(columns: Sequence[OutputColumn]) -> OutputColumn:
    """Concatenate the rows of columns that have the same key."""

    def concatenate_field(name: str) -> Any:
        arrays = [getattr(column, name) for column in columns]
        return None if arrays[0] is None else np.concatenate(arrays)

    return replace(columns[0], **{name: concatenate_field(name) for name in ROW_FIELD_NAMES})


def _build_text_column(key: str, values: Any, **options: Any) -> OutputColumn:
    return OutputColumn(key, np.array(values, dtype=object), **options)


class SectionBuilder:
    """Collects marginals into tables, with separate ones for quantities, conditions and named outcomes."""

    def __init__(self, key: str, title: str, has_sparklines: bool) -> None:
        self._key = key
        self._title = title
        self._has_sparklines = has_sparklines
        self._row_groups_by_kind: dict[str, list[tuple[str, list[OutputColumn]]]] = {}
        self.medians: dict[str, np.ndarray] = {}  # the elementwise medians, keyed by expression text
        self.notes: list[str] = []
        self.is_complete = True

    def add_marginal(
        self, text: str, get_marginal: Callable[[str], Marginal], *, may_be_condition: bool = False
    ) -> None:
        """Add the rows for the expression `text`. If a query fails, add a note with the error message."""
        try:
            marginal = get_marginal(text)
        except PosterioriError as error:
            statistics = SummaryStatistics(1, error_messages=[format_error_reason(error)])
            self._add_rows("quantities", text, statistics, _build_quantity_columns([text], statistics, None, [None]))
            return
        if 0 in marginal.shape:
            return
        names = format_element_names(text, marginal.shape, marginal.labels)
        if marginal.outcomes:
            statistics = summarize_outcomes(marginal)
            self._add_rows("outcomes", text, statistics, _build_outcome_columns(names, marginal.outcomes, statistics))
        elif may_be_condition and (condition_statistics := summarize_condition(marginal, marginal.probability)):
            columns = [
                _build_text_column("name", names, heading=""),
                condition_statistics.build_probability_column(),
                _build_note_column(condition_statistics),
            ]
            self._add_rows("conditions", text, condition_statistics, columns)
        else:
            statistics = summarize_quantity(marginal)
            self.medians[text] = statistics["median"]
            family = marginal.family if not marginal.shape and not statistics.error_messages else None
            self._add_rows(
                "quantities",
                text,
                statistics,
                _build_quantity_columns(names, statistics, family, self._render_sparklines(marginal, statistics)),
            )
            moment_notes = statistics.describe_missing_moments()
            for note in dict.fromkeys(filter(None, moment_notes)):
                affected_names = [name for name, element_note in zip(names, moment_notes) if element_note == note]
                self.notes.append(f"for {format_list(affected_names)}, {note}")

    def _add_rows(self, table_kind: str, text: str, statistics: SummaryStatistics, columns: list[OutputColumn]) -> None:
        self._row_groups_by_kind.setdefault(table_kind, []).append((text, columns))
        self.notes += [f"failed for {text}: {message}" for message in statistics.error_messages]
        self.is_complete &= not statistics.error_messages

    def _render_sparklines(self, marginal: Marginal, statistics: SummaryStatistics) -> Sequence[str | None]:
        lower = statistics["lower"]
        upper = statistics["upper"]
        if self._has_sparklines and statistics.size <= MAX_SPARKLINE_COUNT and np.isfinite(upper - lower).all():
            try:
                return sparklines.render_sparklines(marginal, lower, upper, statistics.is_integer)
            except PosterioriError:
                pass  # the statistics are still shown without a sparkline
        return [None] * statistics.size

    def build_tables(self) -> list[OutputTable]:
        """Return one table per kind of marginal, or one empty table if there are no marginals."""
        tables = [
            OutputTable(
                self._key,
                [
                    _concatenate_columns(matching_columns)
                    for matching_columns in zip(*(columns for _, columns in row_groups))
                ],
                "" if index else self._title,
                index_column_count=2 if table_kind == "outcomes" else 1,
                row_groups=[(len(columns[0].values), f"rows of {text}") for text, columns in row_groups],
            )
            for index, (table_kind, row_groups) in enumerate(self._row_groups_by_kind.items())
        ]
        return tables or [OutputTable(self._key, [])]


def _build_note_column(statistics: SummaryStatistics) -> OutputColumn:
    """Build the machine-readable column of notes. Text and HTML show the same notes below the table."""
    failure_notes = [f"failed: {' '.join(statistics.error_messages)}"] * statistics.size
    return _build_text_column(
        "note",
        failure_notes if statistics.error_messages else statistics.describe_missing_moments(),
        output_kind="export",
    )


def _build_quantity_columns(
    names: Sequence[str], statistics: SummaryStatistics, family: str | None, histograms: Sequence[str | None]
) -> list[OutputColumn]:
    return [
        _build_text_column("name", names, heading=""),
        *statistics.build_columns(),
        _build_text_column("shape", histograms, output_kind="display", is_sparkline=True),
        _build_text_column("family", [family] * len(names), heading="closed form"),
        _build_note_column(statistics),
    ]


def _build_outcome_columns(
    names: Sequence[str], outcomes: Sequence[str], statistics: SummaryStatistics
) -> list[OutputColumn]:
    """Build columns with one row per element and outcome."""
    probabilities = SummaryStatistics(len(names) * len(outcomes), error_messages=statistics.error_messages)
    if statistics.values:
        for stacked, by_outcome in (
            (probabilities.values, statistics.values),
            (probabilities.errors, statistics.errors),
        ):
            stacked["probability"] = np.stack([by_outcome[outcome] for outcome in outcomes], 1).ravel()
        probabilities.sampled_keys = {"probability"} if statistics.sampled_keys else set()
    return [
        _build_text_column("name", [name for name in names for _ in outcomes], heading=""),
        _build_text_column("outcome", [*outcomes] * len(names)),
        probabilities.build_probability_column(),
        _build_text_column(
            "bar",
            list(map(sparklines.render_bar, probabilities["probability"])),
            heading="",
            output_kind="display",
            is_sparkline=True,
        ),
        _build_note_column(probabilities),
    ]


def _build_evidence_facts(posterior: Posterior) -> list[Fact]:
    try:
        value = posterior.log_evidence
        error = posterior.log_evidence_error
    except PosterioriError as failure:
        value = None
        error = None
        text = failure.cause
    else:
        text = format_number(value, error, 1.0) + (f" +/- {error:.1g}" if error > MIN_DISPLAYED_EVIDENCE_ERROR else "")
    return [
        Fact("log_evidence", value, "log evidence", text if posterior.observed else ""),
        Fact("log_evidence_error", error),
    ]


def _is_scalar(posterior: Posterior, name: str) -> bool:
    try:
        return not posterior[name].shape
    except PosterioriError:
        return True  # so that the summary reports the error


def describe_posterior(
    posterior: Posterior, ask: Sequence[str] = (), new: Any = None, *, for_display: bool = True
) -> Description:
    """Describe `posterior`, the conditions or expressions in `ask`, and predictions for the `new` rows.

    With `for_display`, add sparklines, and omit the evidence if it would need further sampling.
    """
    with np.errstate(all="ignore"):
        variable_section = SectionBuilder("variables", "", for_display)
        for name in [*posterior.unknowns, *(name for name in posterior.derived_names if _is_scalar(posterior, name))]:
            variable_section.add_marginal(name, posterior.__getitem__)
        sections = [variable_section, SectionBuilder("asked", "Asked", for_display)]
        for text in dict.fromkeys(ask):
            sections[-1].add_marginal(text, posterior.__getitem__, may_be_condition=True)
        if new is not None:
            sections.append(SectionBuilder("predicted", "Predicted for the new rows", for_display))
            for name in posterior.observed or posterior.unknowns:
                sections[-1].add_marginal(name, lambda text: posterior.predict(text, new))
        model_facts = [*build_censoring_facts(posterior), build_prior_fact(posterior)]
        conflict_notes = describe_prior_conflicts(posterior, variable_section.medians)
        evidence_facts = (
            []
            if for_display and not get_engine(posterior.method).has_cheap_evidence
            else _build_evidence_facts(posterior)
        )
    return Description(
        "Posterior" if posterior.observed else "Prior",
        [
            *build_data_facts(posterior, posterior.observed),
            *model_facts,
            *build_method_facts(posterior.method, posterior.steps, posterior.error),
            *evidence_facts,
        ],
        [table for section in sections for table in section.build_tables()],
        [*posterior.data_report.notes, *conflict_notes, *(note for section in sections for note in section.notes)],
        "" if posterior.is_reliable else UNRELIABLE_WARNING,
        all(section.is_complete for section in sections[1:]),
    ).attach_subject(posterior, posterior.planner.parsed_model.source, ask=ask, new=new)


def describe_marginal(marginal: Marginal) -> Description:
    section = SectionBuilder("variables", "", True)
    with np.errstate(all="ignore"):
        section.add_marginal(marginal.text, lambda _: marginal)
    return Description(
        marginal.text,
        (),
        section.build_tables(),
        section.notes,
        UNRELIABLE_WARNING * bool(marginal.state.warning_prefix),
    )
