"""The description of a grouped posterior, with one row per group."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from posteriori.errors import PosterioriError
from posteriori.inference.engines.registry import ENGINES
from posteriori.presentation.description import Description
from posteriori.presentation.formatting import format_count
from posteriori.presentation.provenance import build_data_facts, build_dropped_rows_fact, build_method_facts
from posteriori.presentation.summary_statistics import (
    format_element_names,
    format_error_reason,
    summarize_condition,
    summarize_outcomes,
    summarize_quantity,
)
from posteriori.presentation.tables import ROW_FIELD_NAMES, Fact, OutputColumn, OutputTable

if TYPE_CHECKING:
    from posteriori.inference.posterior.groups import GroupMarginal, Groups


def _select_rows(column: OutputColumn, rows: Any, **changes: Any) -> OutputColumn:
    """Return `column` restricted to `rows`, with the fields in `changes` replaced."""
    arrays = {name: getattr(column, name) for name in ROW_FIELD_NAMES}
    return replace(column, **{name: array[rows] for name, array in arrays.items() if array is not None}, **changes)


class GroupColumnBuilder:
    """Collects the summary columns of grouped marginals, one set of columns per element."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self.columns: list[OutputColumn] = []
        self.notes: list[str] = []
        self.moment_notes: list[tuple[str, np.ndarray]] = []  # per element: its name, and a note or None per group

    def add_marginal(self, section: str, text: str, get_marginal: Callable[[str], GroupMarginal]) -> bool:
        """Add the columns for the expression `text`, and return whether every query succeeded."""
        try:
            marginal = get_marginal(text)
        except PosterioriError as error:
            self.notes.append(f"failed for {text}: {format_error_reason(error)}")
            return False
        names = format_element_names(text, marginal.shape[1:])
        compute_probability = partial(self._groups.prob, text)
        if marginal.outcomes:
            statistics = summarize_outcomes(marginal)
            columns = [statistics.build_probability_column(outcome) for outcome in marginal.outcomes]
        elif section == "asked" and (condition_statistics := summarize_condition(marginal, compute_probability)):
            statistics = condition_statistics
            columns = [condition_statistics.build_probability_column()]
        else:
            statistics = summarize_quantity(marginal)
            columns = statistics.build_columns()
            self.moment_notes += zip(names, statistics.describe_missing_moments().reshape(-1, len(names)).T)
        for index, name in enumerate(names):
            parent_keys = (section, f"new {name}" if section == "predicted" else name)
            self.columns += [
                _select_rows(column, slice(index, None, len(names)), parent_keys=parent_keys) for column in columns
            ]
        self.notes += [f"failed for {text}: {message}" for message in statistics.error_messages]
        return not statistics.error_messages


def _is_scalar(groups: Groups, name: str) -> bool:
    try:
        return len(groups[name].shape) == 1
    except PosterioriError:
        return False


def _build_evidence_columns(groups: Groups) -> list[OutputColumn]:
    try:
        return [OutputColumn("log_evidence", groups.log_evidence, output_kind="export")]
    except PosterioriError:
        return [OutputColumn("log_evidence", np.full(len(groups), None), output_kind="export")]


class GroupSummaries(NamedTuple):
    """The summaries of one partition of the groups, as plain values that can be sent between processes."""

    labels: Sequence[Any]
    row_counts: np.ndarray
    failures: dict[Any, str]
    columns: Sequence[OutputColumn] = ()
    error_messages: Sequence[str] = ()
    moment_notes: Sequence[tuple[str, np.ndarray]] = ()
    notes: Sequence[str] = ()
    facts: Sequence[Fact] = ()
    steps: Sequence[str] = ()
    dropped_row_count: int = 0
    is_complete: bool = True

    @property
    def valid_mask(self) -> np.ndarray:
        failures = self.failures
        return (
            np.array([label not in failures for label in self.labels])
            if failures
            else np.ones(len(self.row_counts), bool)
        )


def summarize_groups(groups: Groups, ask: Sequence[str], new: Any, for_display: bool = False) -> GroupSummaries:
    """Summarize each group. A group whose fit or query fails is reported only by its error message."""
    representative = groups.representative_posterior
    with np.errstate(all="ignore"):
        builder = GroupColumnBuilder(groups)
        for name in [
            *representative.unknowns,
            *(name for name in representative.derived_names if _is_scalar(groups, name)),
        ]:
            builder.add_marginal("variables", name, groups.__getitem__)
        success_flags = [builder.add_marginal("asked", text, groups.__getitem__) for text in dict.fromkeys(ask)]
        for name in representative.observed if new is not None else ():
            success_flags.append(builder.add_marginal("predicted", name, lambda text: groups.predict(text, new)))
        evidence_columns = (
            []
            if for_display
            and any(not engine.has_cheap_evidence and name in groups.method for name, engine in ENGINES.items())
            else _build_evidence_columns(groups)
        )
        method = groups.method
        error = groups.error
        failures = groups.failures

    return GroupSummaries(
        groups.groups,
        groups.rows,
        {label: format_error_reason(failure) for label, failure in failures.items()},
        [
            *builder.columns,
            OutputColumn("method", method, output_kind="export"),
            OutputColumn("error", error, output_kind="export"),
            *evidence_columns,
        ],
        builder.notes,
        builder.moment_notes,
        list(groups.data_report.notes),
        build_data_facts(representative, None),
        representative.steps,
        groups.data_report.dropped_row_count,
        all(success_flags),
    )


def _concatenate_columns(partitions: Sequence[GroupSummaries]) -> list[OutputColumn]:
    """Concatenate matching columns of `partitions`. A column that a partition lacks is marked as missing there."""
    if len(partitions) == 1:
        return list(partitions[0].columns)
    columns_by_partition = [
        {(column.parent_keys, column.key): column for column in partition.columns} for partition in partitions
    ]
    concatenated = []
    for key, template in {key: column for columns in columns_by_partition for key, column in columns.items()}.items():
        partial_columns = []
        for partition, columns in zip(partitions, columns_by_partition):
            nan_values = np.full(len(partition.row_counts), np.nan)
            column = columns.get(key) or OutputColumn(
                template.key,
                nan_values,
                error=nan_values,
                scale=nan_values,
                missing_mask=np.isnan(nan_values),
                sampled_mask=np.zeros(len(nan_values), bool),
            )
            partial_columns.append(
                column
                if column.missing_mask is not None
                else replace(column, missing_mask=np.zeros(len(nan_values), bool))
            )
        field_names = [name for name in ROW_FIELD_NAMES if getattr(template, name) is not None]
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(partial_column, name) for partial_column in partial_columns])
            for name in field_names
        }
        concatenated.append(replace(template, **arrays))
    return concatenated


def describe_group_summaries(
    by: str, partitions: Sequence[GroupSummaries], order: np.ndarray | None = None
) -> Description:
    """Merge `partitions` into one description. At least one must contain a successful fit.

    `order` is a permutation of the concatenated groups.
    """
    labels = np.concatenate(
        [np.fromiter(partition.labels, object, len(partition.row_counts)) for partition in partitions]
    )
    row_counts = np.concatenate([partition.row_counts for partition in partitions])
    valid_mask = np.concatenate([partition.valid_mask for partition in partitions])
    order = np.arange(len(row_counts)) if order is None else order
    failure_reasons = {label: reason for partition in partitions for label, reason in partition.failures.items()}
    failed_labels = labels[order[~valid_mask[order]]].tolist()
    columns = [OutputColumn("group", labels, by), OutputColumn("rows", row_counts), *_concatenate_columns(partitions)]
    columns = [_select_rows(column, order[valid_mask[order]]) for column in columns]
    tables = [
        OutputTable("groups", columns, f"by {by}", row_groups=[(valid_mask.sum(), "groups")]),
        OutputTable(
            "failures",
            [
                OutputColumn("group", failed_labels, by),
                OutputColumn("reason", [failure_reasons[label] for label in failed_labels]),
            ],
            "Failed",
            row_groups=[(len(failed_labels), "failed groups")],
        ),
    ]
    notes = list(
        dict.fromkeys(note for partition in partitions for note in (*partition.notes, *partition.error_messages))
    )
    note_counts: Counter[tuple[str, str]] = Counter()
    for partition in partitions:
        partition_mask = partition.valid_mask
        for name, moment_notes in partition.moment_notes:
            note_counts.update((name, moment_note) for moment_note in filter(None, moment_notes[partition_mask]))
    notes += [
        f"for {name} in {format_count(count, 'group')}, {moment_note}"
        for (name, moment_note), count in note_counts.items()
    ]
    if failed_labels:
        notes.append(
            f"{len(failed_labels):,} of {format_count(len(row_counts), 'group')} failed; each is listed with its reason"
        )
    method, error = (
        np.asarray(column.values) for column in columns if not column.parent_keys and column.key in ("method", "error")
    )
    first_partition = next(partition for partition in partitions if partition.columns)
    dropped_row_count = sum(partition.dropped_row_count for partition in partitions)
    facts = [
        Fact("by", by, "groups", f"{len(row_counts):,}, from {format_count(row_counts.sum(), 'row')}"),
        *(
            build_dropped_rows_fact(dropped_row_count) if fact.key == "dropped_rows" else fact
            for fact in first_partition.facts
        ),
        *build_method_facts(
            ", ".join(dict.fromkeys(method.tolist())),
            first_partition.steps,
            float(error.max(initial=0)),
            " of any group",
        ),
    ]
    is_complete = all([*(partition.is_complete for partition in partitions), valid_mask.any()])
    return Description(f"Posterior for each {by}", facts, tables, notes, is_complete=is_complete)


def describe_groups(
    groups: Groups, ask: Sequence[str] = (), new: Any = None, *, for_display: bool = True
) -> Description:
    """Describe each group's posterior. The arguments are those of `describe_posterior`."""
    description = describe_group_summaries(groups.by, [summarize_groups(groups, ask, new, for_display)])
    return description.attach_subject(groups, groups.planner.parsed_model.source, ask=ask)
