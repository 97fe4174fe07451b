"""The accumulated sufficient statistics of a stream of rows. Updates, large files, Dask and saving all use them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from posteriori.compiler.graph.node import Node
from posteriori.inference.posterior.fit_checks import find_validation_errors
from posteriori.inference.posterior.fitting import Planner
from posteriori.inference.posterior.plan import PlanOptions
from posteriori.inference.updating.statistics import (
    STATISTIC_KINDS,
    StatisticsPlan,
    compute_statistics,
    get_statistics_plan,
    merge_statistics,
)
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.columns import BoundColumn
from posteriori.modeling.binding.stream_schema import ChunkBinding, RowlessBinding, StreamSchema
from posteriori.modeling.binding.update_batch import (
    UpdateBatch,
    align_columns,
    collect_scalar_inputs,
    group_names_by_table,
    infer_row_shapes,
    is_unchanged,
)
from posteriori.modeling.translation.validator import Validator
from posteriori.utils.arrays import Array

ValueCounts = Mapping[str, tuple[int, int]]  # for each observed variable, its counts of present and missing values


@dataclass(frozen=True)
class StatisticsAccumulator:
    """The sufficient statistics of the accumulated rows, with the schema that they were computed under.

    A scalar input stays a scalar until an update changes it. To allow for that, the statistics are also kept under
    a second schema in which the scalars are columns.
    """

    planner: Planner
    plan_options: PlanOptions
    constants: Mapping[str, BoundColumn]  # the inputs of priors, and vectors
    frozen_aggregates: Mapping[str, Array]
    counts_column: str | None = None
    last_scalar_values: Mapping[str, BoundColumn] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # the shape of one row, by column
    value_counts: ValueCounts = field(default_factory=dict)
    values: Mapping[Node, Array] = field(default_factory=dict)  # each statistic's value, in mergeable form

    def get_schemas(self) -> list[StreamSchema]:
        """Return the current schema and, if it differs, the schema in which the observations' scalars are columns."""
        parsed_model = self.planner.parsed_model
        observed_names = tuple(name for name in parsed_model.statements if name in self.shapes)
        used_names = parsed_model.find_ancestors(observed_names)
        widened_shapes = {name: () for name in self.last_scalar_values if name in used_names} | dict(self.shapes)
        schemas = []
        for shapes in [self.shapes, widened_shapes] if len(widened_shapes) > len(self.shapes) else [self.shapes]:
            constants = {**self.constants, **_omit_names(self.last_scalar_values, shapes)}
            schemas.append(StreamSchema(constants, shapes, observed_names, self.frozen_aggregates))
        return schemas

    def iterate_plans(self) -> Iterator[tuple[StreamSchema, StatisticsPlan]]:
        """Yield each schema under which the model has sufficient statistics, with its plan."""
        for schema in self.get_schemas():
            if plan := get_statistics_plan(self.planner, self.plan_options, schema):
                yield schema, plan

    @property
    def statistics(self) -> list[Node]:
        """The statistics of all schemas, whether or not `values` holds them."""
        return [node for _, plan in self.iterate_plans() for node in plan.observed_by_statistic]

    def get_complete_plans(
        self, earlier: StatisticsAccumulator | None = None
    ) -> list[tuple[StreamSchema, StatisticsPlan]]:
        """Return the plans for which `earlier` (default: this accumulator) holds every statistic of its rows."""
        earlier = earlier or self
        return [
            (schema, plan)
            for schema, plan in self.iterate_plans()
            if all(
                node in earlier.values or observed_names.isdisjoint(earlier.shapes)
                for node, observed_names in plan.observed_by_statistic.items()
            )
        ]

    def extend_schema(self, batch: UpdateBatch) -> StatisticsAccumulator:
        """Return an accumulator without values, whose schema also covers the columns of `batch`."""
        parsed_model = self.planner.parsed_model
        earlier_names = parsed_model.find_ancestors(name for name in self.shapes if name in parsed_model.statements)
        batch_names = parsed_model.find_ancestors(name for name in batch.columns if name in parsed_model.statements)
        has_changed_scalar = any(
            name in earlier_names and not is_unchanged(column, batch.columns[name])
            for name, column in _omit_names(self.last_scalar_values, self.shapes).items()
        )
        columns = {
            name: column
            for name, column in batch.columns.items()
            if (name in earlier_names or name in batch_names)
            and (has_changed_scalar or name not in batch.last_scalar_values)
        }
        return replace(
            self,
            counts_column=batch.counts_column,
            last_scalar_values=batch.last_scalar_values,
            shapes=infer_row_shapes(parsed_model, columns) | dict(self.shapes),
            value_counts={},
            values={},
        )

    def add_rows(self, batch: UpdateBatch) -> StatisticsAccumulator | None:
        """Validate `batch` and merge its statistics. Return None if no schema covers both it and the earlier rows."""
        extended = self.extend_schema(batch)
        plans = extended.get_complete_plans(self)
        if not plans:
            return None
        extended = replace(extended, shapes=plans[0][0].row_shapes)
        values: dict[Node, Array] = {}
        value_counts: dict[str, tuple[int, int]] = {}
        with np.errstate(all="ignore"):
            for plan_index, (schema, plan) in enumerate(plans):
                for chunk in extended.iterate_chunk_bindings(schema, batch):
                    if plan_index == 0:
                        validate_data(chunk, plan.get_validator(chunk.row_columns))
                        observed_names = [name for name in schema.observed_names if name in chunk.row_columns]
                        value_counts |= {name: chunk.count_values(name) for name in observed_names}
                    new_statistics = [
                        node
                        for node, names in plan.observed_by_statistic.items()
                        if node not in values and not names.isdisjoint(chunk.row_columns)
                    ]
                    values |= compute_statistics(new_statistics, chunk.data)
        retained_statistics = {node for _, plan in plans for node in plan.observed_by_statistic}
        earlier_values = {node: value for node, value in self.values.items() if node in retained_statistics}
        return replace(
            extended,
            values=merge_statistics(earlier_values, values, lambda node: node.op),
            value_counts=merge_value_counts(self.value_counts, value_counts),
        )

    def iterate_chunk_bindings(self, schema: StreamSchema, batch: UpdateBatch) -> Iterator[ChunkBinding]:
        """Yield a binding for each set of columns that share their rows, if `batch` has one of its observations."""
        parsed_model = self.planner.parsed_model
        for names in group_names_by_table(parsed_model, schema.row_shapes, self.counts_column):
            if any(name in schema.observed_names and name in batch.columns for name in names):
                row_shapes = {name: schema.row_shapes.get(name, ()) for name in names}
                rows = align_columns(parsed_model, batch.columns, row_shapes, self.counts_column)
                yield ChunkBinding(schema, rows, self.counts_column)

    def update_scalars(self, last_values: Mapping[str, BoundColumn]) -> StatisticsAccumulator:
        """Return a copy that records `last_values` for the scalars that have become columns."""
        return replace(self, last_scalar_values={**self.last_scalar_values, **last_values})


class StatisticsBinding(RowlessBinding):
    """A binding whose statistics come from an accumulator."""

    def __init__(self, accumulator: StatisticsAccumulator) -> None:
        values = {node: STATISTIC_KINDS[node.op].to_graph_value(value) for node, value in accumulator.values.items()}
        super().__init__(accumulator.get_schemas()[0], values, accumulator.value_counts)
        self.accumulator, self.counts_column = accumulator, accumulator.counts_column
        self.last_scalar_values = {
            name: column for name, column in accumulator.last_scalar_values.items() if name in accumulator.shapes
        }


def create_accumulator(
    planner: Planner,
    plan_options: PlanOptions,
    columns: Mapping[str, BoundColumn],
    fixed_names: Collection[str],
    frozen_aggregates: Mapping[str, Array],
    counts_column: str | None,
) -> tuple[StatisticsAccumulator, UpdateBatch]:
    """Return an empty accumulator whose constants are `fixed_names`, and the other columns as its first batch."""
    constants = {name: columns[name] for name in fixed_names}
    rows = _omit_names(columns, constants)
    batch = UpdateBatch(rows, counts_column, collect_scalar_inputs(planner.parsed_model, rows, counts_column))
    return StatisticsAccumulator(planner, plan_options, constants, frozen_aggregates), batch


def merge_value_counts(first: ValueCounts, second: ValueCounts) -> ValueCounts:
    """Return the counts of present and missing values in two sets of rows together."""
    merged = dict(first)
    for name, (present_count, missing_count) in second.items():
        earlier_counts = merged.get(name, (0, 0))
        merged[name] = earlier_counts[0] + present_count, earlier_counts[1] + missing_count
    return merged


def validate_data(binding: Binding, validator: Validator, required_nodes: Sequence[Node] = ()) -> None:
    """Raise the first validation error of a single data set, if it has one."""
    if errors := find_validation_errors(binding, validator, required_nodes):
        raise errors[0]


def _omit_names(columns: Mapping[str, BoundColumn], names: Collection[str]) -> dict[str, BoundColumn]:
    return {name: column for name, column in columns.items() if name not in names}
