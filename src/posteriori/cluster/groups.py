"""Fitting one posterior for each group of a Dask frame. A shuffle brings each group's rows to one worker."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from posteriori.cluster.frames import (
    get_global_row_indices,
    get_schema,
    read_head,
    read_partition,
    select_frame_columns,
)
from posteriori.cluster.protocols import FittableModel
from posteriori.data import Table, read
from posteriori.errors import DataError, ModelError, PosterioriError
from posteriori.modeling.binding.columns import FIT_OPTION_NAMES, BoundColumn, ColumnSelection, select_columns
from posteriori.modeling.binding.update_batch import copy_cells
from posteriori.presentation.description import Description
from posteriori.presentation.formatting import format_list
from posteriori.presentation.groups import GroupSummaries, describe_group_summaries, summarize_groups
from posteriori.presentation.summary_statistics import format_error_reason
from posteriori.presentation.tables import Fact, OutputColumn

if TYPE_CHECKING:
    from dask.dataframe import DataFrame as DaskFrame

    from posteriori.data.type_aliases import DataSource, DataValue

# Number of groups that are fitted eagerly to infer the columns of the result.
TRIAL_GROUP_COUNT = 3
ROW_INDEX_COLUMN = "global row index"


class GroupedFitJob(NamedTuple):
    """The model, queries and options that are sent to every worker."""

    model: FittableModel
    by: str
    ask: Sequence[str]
    new: Any  # rows to predict
    options: Mapping[str, Any]  # keyword arguments of `Model.posterior`, including the constants

    @property
    def constants(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name not in FIT_OPTION_NAMES}

    def select_columns(self, table: Table, drop_blank_rows: bool = False) -> ColumnSelection:
        constants = self.constants
        option_columns = {"by": self.by, "counts": self.options.get("counts")}
        return select_columns(
            self.model.planner.parsed_model, read(table, constants), constants, option_columns, drop_blank_rows
        )

    def fit_partition(self, rows: Any) -> list[FittedGroups]:
        """Fit and summarize the complete groups in the pandas frame `rows`.

        A grouped fit raises if all its groups fail. The groups are then bisected, to find the error of each.
        """
        codes, labels = read(rows).labels(self.by)
        # A constant whose length equals the row count would be misread as a column and split among the groups.
        is_ambiguous = any(np.shape(value)[:1] == (len(rows),) for value in self.constants.values())
        first_indices = rows[ROW_INDEX_COLUMN].to_numpy()[np.unique(codes, return_index=True)[1]]
        if not (is_ambiguous and len(labels) > 1):
            table = read_partition(rows.drop(columns=ROW_INDEX_COLUMN), rows[ROW_INDEX_COLUMN].to_numpy())
            # Mark the rows as read from a file, so that they are not copied defensively and keep their source
            # locations.
            table.is_from_file = True
            try:
                groups = self.model.posterior(table, by=self.by, **{**self.options, "progress": False})
                return [
                    FittedGroups(
                        summarize_groups(groups.to_core(), self.ask, self.new), dict(zip(labels, first_indices))
                    )
                ]
            except PosterioriError as error:
                if isinstance(error, ModelError):
                    raise
                if len(labels) == 1:
                    failure = GroupSummaries(
                        [labels[0]], np.array([len(rows)]), {labels[0]: format_error_reason(error)}
                    )
                    return [FittedGroups(failure, {labels[0]: first_indices[0]})]
        is_first_half = codes < len(labels) // 2
        return [*self.fit_partition(rows[is_first_half]), *self.fit_partition(rows[~is_first_half])]


def _read_prediction_rows(model: FittableModel, new: Any) -> dict[str, Any] | None:
    """Return the rows to predict as arrays, because the workers may have neither the file nor its reader."""
    if new is None:
        return None
    parsed_model = model.planner.parsed_model
    columns = select_columns(parsed_model, read(new), {}, {}, False, requires_observations=False).columns
    return {name: copy_cells(parsed_model, name, column) for name, column in columns.items()}


class FittedGroups(NamedTuple):
    """The summaries of some groups, with the indices that restore their order of first appearance."""

    summaries: GroupSummaries
    first_row_indices: dict[Any, int]  # the global index of each group's first row, by label


def _add_row_indices(rows: Any, job: GroupedFitJob, partition_info: Any = None) -> Any:
    """Add the column of global row indices, and check for missing labels. Dask supplies `partition_info`."""
    row_indices = get_global_row_indices(partition_info["number"] if partition_info else 0, len(rows))
    rows = rows.assign(**{ROW_INDEX_COLUMN: np.arange(row_indices.start, row_indices.stop)})
    if not job.options.get("drop_blank_rows"):
        BoundColumn(job.by, read_partition(rows, row_indices)).require_complete()
    return rows


def _fit_shuffled_partition(rows: Any, job: GroupedFitJob) -> list[FittedGroups]:
    """Restore the row order, on which `prev` and `cumsum` depend, drop incomplete rows if requested, and fit."""
    rows = rows.sort_values(ROW_INDEX_COLUMN)
    results = []
    if len(rows) and job.options.get("drop_blank_rows"):
        selection = job.select_columns(read(rows), drop_blank_rows=True)
        if selection.dropped_row_count:
            rows = rows.iloc[selection.columns[job.by].parent_row_indices]
            drop_report = GroupSummaries([], np.zeros(0, np.intp), {}, dropped_row_count=selection.dropped_row_count)
            results = [FittedGroups(drop_report, {})]
    return results + job.fit_partition(rows) if len(rows) else results


def _fit_trial_groups(rows: Any, job: GroupedFitJob) -> list[FittedGroups]:
    """Fit the first few groups of a partition, or all its groups if those fail."""
    codes = read(rows).labels(job.by).codes
    trial_results = _fit_shuffled_partition(rows[codes < TRIAL_GROUP_COUNT], job)
    return (
        trial_results
        if any(result.summaries.columns for result in trial_results)
        else _fit_shuffled_partition(rows, job)
    )


def _prepare_frame(frame: Any, job: GroupedFitJob, selection: ColumnSelection) -> Any:
    """Return the columns of `frame` that the model uses, with the global row indices added."""
    columns = selection.columns.values()
    frame = select_frame_columns(frame, [column.name for column in columns if column.name not in job.constants])
    if job.by not in frame.columns:
        raise DataError(f"{job.by} must be a column of the Dask frame, to define the groups")
    return frame.map_partitions(
        _add_row_indices, job, meta=get_schema(frame).assign(**{ROW_INDEX_COLUMN: np.zeros(0, np.int64)})
    )


def _make_all_failed_error(by: str, partition_summaries: Sequence[GroupSummaries]) -> DataError:
    reasons = (reason for summaries in partition_summaries for reason in summaries.failures.values())
    return DataError(next(reasons, f"{by} must be a column with at least one row, to define the groups"))


def _format_column_name(column: OutputColumn) -> str:
    return ".".join([*column.parent_keys[-1:], column.key])


def _build_result_frame(fitted_groups: list[FittedGroups], meta: Any, by: str) -> Any:
    """Return a pandas frame with the schema `meta` and one row for each group, indexed by its first row."""
    import pandas as pd

    frames = [meta]
    for summaries, first_indices in (result for result in fitted_groups if result.first_row_indices):
        columns = {by: summaries.labels, "rows": summaries.row_counts}
        for column in summaries.columns:
            columns[_format_column_name(column)] = column.to_list()
        columns["note"] = [
            summaries.failures.get(label) or " ".join(summaries.error_messages) or None for label in summaries.labels
        ]
        frame = pd.DataFrame(columns, index=[first_indices[label] for label in summaries.labels]).reindex(
            columns=meta.columns
        )
        is_failed = [label in summaries.failures for label in summaries.labels]
        frame = frame.astype(meta.dtypes)
        frame.loc[is_failed, meta.columns[2:-1]] = None
        frame.loc[is_failed, "method"] = "failed"
        frames.append(frame)
    return pd.concat(frames).sort_index()


def _fit_to_frame(rows: Any, job: GroupedFitJob, schema: Any) -> Any:
    return _build_result_frame(_fit_shuffled_partition(rows, job), schema, job.by)


def by_group(
    model: FittableModel,
    frame: DaskFrame,
    by: str,
    ask: Sequence[str] = (),
    new: DataSource | None = None,
    *,
    counts: str | None = None,
    drop_blank_rows: bool = False,
    tolerance: float | None = None,
    time_limit: float | None = None,
    seed: int | None = None,
    method: str | None = None,
    **constants: DataValue,
) -> DaskFrame:
    """Fit one posterior for each group of a Dask frame, on the workers.

    A few groups are fitted immediately, to infer the result's columns and to detect an invalid model early.

    Parameters
    ----------
    model
        The `Model` to fit.
    frame
        The data.
    by
        The name of the column of labels.
    ask
        Conditions, for their probabilities, and expressions, for their marginals.
    new
        Rows for which each group predicts the observed variables.
    counts, drop_blank_rows, tolerance, time_limit, seed, method
        As in `Model.posterior`.
    **constants
        Further data, by name.

    Returns
    -------
    dask.dataframe.DataFrame
        A lazy frame with one row for each group. Sorting by its index gives the order of first appearance.

    Raises
    ------
    ModelError
        If the model or an expression is invalid.
    DataError
        If `by` is not a column of `frame`, or every group fails.
    """
    import pandas as pd
    from dask import delayed

    options = {
        "counts": counts,
        "drop_blank_rows": drop_blank_rows,
        "tolerance": tolerance,
        "time_limit": time_limit,
        "seed": seed,
        "method": method,
        **constants,
    }
    job = GroupedFitJob(
        model, by, [ask] if isinstance(ask, str) else list(ask), _read_prediction_rows(model, new), options
    )
    rows = _prepare_frame(frame, job, job.select_columns(read_head(frame)))
    failures = []
    for partition in rows.to_delayed():
        trial_summaries = [
            result.summaries for result in delayed(_fit_trial_groups)(partition, delayed(job, traverse=False)).compute()
        ]
        failures += [summaries for summaries in trial_summaries if summaries.failures][:1]
        if template := next((summaries for summaries in trial_summaries if summaries.columns), None):
            break
    else:
        raise _make_all_failed_error(by, failures)
    if not template.is_complete:
        raise PosterioriError(" ".join(template.error_messages))
    dtypes: dict[str, Any] = {
        _format_column_name(column): "string" if column.key == "method" else float for column in template.columns
    }
    dtypes = {"rows": np.int64, **dtypes, "note": "string"}
    if by in dtypes:
        raise DataError(f"the table of results already has a column {by}", fix=f"Rename the column {by} in the data.")
    label_dtype = get_schema(rows)[by].dtype
    dtypes = {by: label_dtype if label_dtype.kind in "iufb" else "string", **dtypes}
    meta = pd.DataFrame({name: pd.Series([], np.zeros(0, np.int64), dtype) for name, dtype in dtypes.items()})
    return rows.shuffle(by, ignore_index=True).map_partitions(_fit_to_frame, job, meta, meta=meta)


def describe_by_group(
    model: FittableModel, frame: Any, by: str, ask: Sequence[str], new: Any, **options: Any
) -> Description:
    """Return the same description as for local groups. Only the summaries are collected from the workers."""
    from dask import compute, delayed

    job = GroupedFitJob(model, by, ask, _read_prediction_rows(model, new), options)
    selection = job.select_columns(read_head(frame))
    partitions = _prepare_frame(frame, job, selection).shuffle(by, ignore_index=True).to_delayed()
    delayed_job = delayed(job, traverse=False)
    fitted = [
        result
        for results in compute(*(delayed(_fit_shuffled_partition)(rows, delayed_job) for rows in partitions))
        for result in results
    ]
    partition_summaries = [result.summaries for result in fitted]
    if not any(summaries.columns for summaries in partition_summaries):
        raise _make_all_failed_error(by, partition_summaries)
    order = np.argsort([first_indices[label] for summaries, first_indices in fitted for label in summaries.labels])
    description = describe_group_summaries(by, partition_summaries, order)
    unused_fact = Fact("unused", selection.unused_names, "unused", format_list(selection.unused_names))
    return replace(description, facts=[unused_fact if fact.key == "unused" else fact for fact in description.facts])
