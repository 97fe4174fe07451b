"""Fitting by map-reduce: each chunk of rows gives its sufficient statistics, and those are merged.

The caller supplies the executor that runs a job on every chunk. Jobs and their results can be pickled.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from posteriori.compiler.graph.node import Node, constant, substitute_all, walk_graph
from posteriori.data import Table, chunks, read
from posteriori.errors import InferenceError, PosterioriError
from posteriori.inference.posterior.fitting import Planner
from posteriori.inference.posterior.plan import PlanOptions
from posteriori.inference.posterior.posterior import DataReport, Posterior, fit_posterior
from posteriori.inference.updating.accumulator import (
    StatisticsAccumulator,
    StatisticsBinding,
    ValueCounts,
    create_accumulator,
    merge_value_counts,
)
from posteriori.inference.updating.node_digests import index_by_digest
from posteriori.inference.updating.statistics import (
    STATISTIC_KINDS,
    compute_statistics,
    is_rowwise_statistic,
    merge_statistics,
)
from posteriori.inference.updating.update import LazyPosterior, get_accumulator_template, get_frozen_aggregates
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.columns import ColumnSelection, select_columns
from posteriori.modeling.binding.input_keys import InputKind, get_input_kind
from posteriori.modeling.binding.stream_schema import STREAM_PLATE, ChunkBinding
from posteriori.modeling.binding.update_batch import UpdateBatch, align_columns
from posteriori.options import Settings
from posteriori.utils.arrays import Array

# The maximum number of notes from the data reader that are kept, over all chunks.
MAX_NOTE_COUNT = 50
# The size in bytes of the initial part of a file that is read only to infer the schema.
HEAD_SIZE_BYTES = 1 << 20


class NotChunkableError(PosterioriError):
    """The model cannot be fitted from separate chunks of its rows."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"this model needs all its rows in memory: {cause}",
            fix="Fit one posterior per group with by= (--by), or load the rows into memory with .compute().",
        )


class PartialAggregate(NamedTuple):
    """The statistics of some chunks. They are keyed by digest, because nodes differ between processes."""

    values: Mapping[str, Array]
    operations: Mapping[str, str]  # the kind of each statistic
    value_counts: ValueCounts = {}
    dropped_row_count: int = 0
    notes: tuple[str, ...] = ()

    def merge(self, other: PartialAggregate) -> PartialAggregate:
        return PartialAggregate(
            merge_statistics(self.values, other.values, self.operations.__getitem__),
            self.operations,
            merge_value_counts(self.value_counts, other.value_counts),
            self.dropped_row_count + other.dropped_row_count,
            tuple(dict.fromkeys(self.notes + other.notes))[:MAX_NOTE_COUNT],
        )


def _make_partial_aggregate(nodes_by_key: Mapping[str, Node], values: Mapping[Node, Array]) -> PartialAggregate:
    return PartialAggregate(
        {key: values[node] for key, node in nodes_by_key.items()}, {key: node.op for key, node in nodes_by_key.items()}
    )


class MapReduceJob(NamedTuple):
    """One pass over the chunks. Data aggregates such as mean(x) require separate passes before the final one."""

    planner: Planner
    constants: Mapping[str, Any]
    counts_column: str | None
    drop_blank_rows: bool
    plan_options: PlanOptions
    headers: tuple[str, ...] = ()  # the headers of the columns that the model uses
    fixed_inputs: tuple[str, ...] = ()
    frozen_aggregates: Mapping[str, Array] = {}
    totals: Mapping[str, Array] | None = None  # the sums from earlier passes; None in the final pass

    def select_columns(self, table: Table) -> ColumnSelection:
        options = {"counts": self.counts_column}
        return select_columns(self.planner.parsed_model, table, self.constants, options, self.drop_blank_rows)

    def create_accumulator(self, selection: ColumnSelection) -> tuple[StatisticsAccumulator, UpdateBatch]:
        """Return an empty accumulator, and the selected rows as its first batch."""
        return create_accumulator(
            self.planner,
            self.plan_options,
            selection.columns,
            self.fixed_inputs,
            self.frozen_aggregates,
            self.counts_column,
        )

    def aggregate_chunk(self, table: Table) -> PartialAggregate:
        """Return the contribution of one chunk to this pass."""
        table = read(table, self.constants)
        selection = self.select_columns(table)
        empty_accumulator, batch = self.create_accumulator(selection)
        if self.totals is not None:
            chunk, aggregates = _bind_aggregates(empty_accumulator, batch)
            pending_sums = _find_pending_sums(aggregates, self.totals)[0]
            return _make_partial_aggregate(pending_sums, compute_statistics(list(pending_sums.values()), chunk.data))
        accumulator = empty_accumulator.add_rows(batch)
        if accumulator is None:
            raise NotChunkableError("its columns do not have the same shape in every chunk of the data")
        return _make_partial_aggregate(index_by_digest(accumulator.values), accumulator.values)._replace(
            value_counts=accumulator.value_counts,
            dropped_row_count=selection.dropped_row_count,
            notes=tuple(table.notes),
        )


Executor = Callable[[MapReduceJob], PartialAggregate]  # runs a job on every chunk, and merges the results


def _bind_aggregates(empty_accumulator: StatisticsAccumulator, batch: UpdateBatch) -> tuple[ChunkBinding, list[Node]]:
    """Return the binding of `batch`, and the leaves of the model's data aggregates."""
    schema, statistics_plan = empty_accumulator.extend_schema(batch).get_complete_plans(empty_accumulator)[0]
    row_shapes = dict(schema.row_shapes) | ({batch.counts_column: ()} if batch.counts_column else {})
    rows = align_columns(empty_accumulator.planner.parsed_model, batch.columns, row_shapes, batch.counts_column)
    return ChunkBinding(schema, rows, batch.counts_column), statistics_plan.plan.data_aggregates


def _find_pending_sums(aggregates: list[Node], totals: Mapping[str, Array]) -> tuple[dict[str, Node], list[Node]]:
    """Return the sums for the next pass by digest, and the aggregates' formulas with the known `totals` substituted."""
    roots = aggregates
    while formulas := {
        node: node.attr.node for node in walk_graph(roots) if get_input_kind(node) is InputKind.AGGREGATE
    }:
        roots = substitute_all(roots, formulas)
    while sums := [
        node for node in walk_graph(roots) if node.op in STATISTIC_KINDS and node.args[0].plate == STREAM_PLATE
    ]:
        innermost_sums = index_by_digest(node for node in sums if {*walk_graph(node.args)}.isdisjoint(sums))
        if not all(map(is_rowwise_statistic, innermost_sums.values())):
            raise NotChunkableError("one of its data aggregates depends on the order of the rows")
        if not innermost_sums.keys() <= totals.keys():
            return innermost_sums, roots
        roots = substitute_all(
            roots, {node: constant(totals[key][..., 0, 0, 0]) for key, node in innermost_sums.items()}
        )
    return {}, roots


def _complete_job(job: MapReduceJob, selection: ColumnSelection, settings: Settings) -> MapReduceJob:
    """Check on the first rows that the model can be fitted in chunks, and add their schema to `job`."""
    binding = Binding(selection.columns, job.counts_column)
    data_report = DataReport(tuple(selection.unused_names))
    try:
        head_posterior = LazyPosterior(job.planner, binding, job.plan_options, settings, data_report)
    except PosterioriError as error:
        has_declared_axes = any(statement.axes for statement in job.planner.parsed_model.statements.values())
        if has_declared_axes or any(map(np.ndim, job.constants.values())):
            cause = f"a vector may need one element for every row, since for the first rows, {error.cause}"
            raise NotChunkableError(cause) from error
        raise
    template = get_accumulator_template(head_posterior)
    if not template:
        raise NotChunkableError("it has no sufficient statistics, so every evaluation of the density reads every row")
    for name, column in selection.columns.items():
        if name in template.shapes and column.name in job.constants and name not in template.last_scalar_values:
            raise NotChunkableError(f"{name} is passed separately from the table, and belongs to none of its chunks")
        if name in template.constants and column.name not in job.constants:
            raise NotChunkableError(f"it takes the column {name} as one vector")
    return job._replace(
        headers=tuple(column.name for column in selection.columns.values() if column.name not in job.constants),
        fixed_inputs=tuple(template.constants),
        frozen_aggregates=get_frozen_aggregates(head_posterior),
    )


def _compute_aggregates(job: MapReduceJob, selection: ColumnSelection, execute: Executor) -> dict[str, Array]:
    """Return the data aggregates of all the rows, with one pass for each level of nesting."""
    chunk, aggregates = _bind_aggregates(*job.create_accumulator(selection))
    totals: dict[str, Array] = {}
    while True:
        pending_sums, formulas = _find_pending_sums(aggregates, totals)
        if not pending_sums:
            return {leaf.attr.name: value for leaf, value in zip(aggregates, chunk.data.evaluate_all(formulas))}
        totals |= execute(job._replace(totals=dict(totals))).values


def run_map_reduce(job: MapReduceJob, head: Table, execute: Executor, settings: Settings) -> Posterior:
    """Fit the model from the merged statistics of all chunks. The schema is inferred from the rows in `head`."""
    selection = job.select_columns(read(head, job.constants))
    job = _complete_job(job, selection, settings)
    if job.frozen_aggregates:
        job = job._replace(frozen_aggregates=_compute_aggregates(job, selection, execute))
    total = execute(job)
    empty_accumulator, batch = job.create_accumulator(selection)
    template = empty_accumulator.extend_schema(batch)
    plans = template.get_complete_plans(empty_accumulator)
    nodes_by_key = index_by_digest(node for _, plan in plans for node in plan.observed_by_statistic)
    values = {node: total.values[key] for key, node in nodes_by_key.items()}
    accumulator = replace(template, shapes=plans[0][0].row_shapes, value_counts=total.value_counts, values=values)
    data_report = DataReport(tuple(selection.unused_names), total.dropped_row_count, total.notes, job.drop_blank_rows)
    return fit_posterior(job.planner, StatisticsBinding(accumulator), job.plan_options, settings, data_report)


def make_sequential_executor(source: Any, settings: Settings) -> Executor:
    """Return an executor that reads the chunks of a file or a frame one after another, in this process."""

    def aggregate_chunk(job: MapReduceJob, table: Table) -> PartialAggregate:
        if settings.report_progress:
            settings.report_progress("reading rows", None)
        if time.monotonic() > settings.deadline:
            raise InferenceError("the time limit expired while the rows were read", fix="Raise time_limit.")
        return job.aggregate_chunk(table)

    return lambda job: reduce(
        PartialAggregate.merge, (aggregate_chunk(job, table) for table in chunks(source, columns=job.headers))
    )


def fit_file_in_chunks(job: MapReduceJob, path: Any, settings: Settings) -> Posterior | None:
    """Fit the model to a file by map-reduce. Return None if the model needs all the rows in memory."""
    try:
        head = next(chunks(path, size=HEAD_SIZE_BYTES))
        return run_map_reduce(job, head, make_sequential_executor(path, settings), settings)
    except NotChunkableError:
        return None
