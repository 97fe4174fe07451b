"""Posteriors that are fitted on first use, so that an update costs no more than reading its rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from posteriori.compiler.graph.node import Node, walk_graph
from posteriori.compiler.graph.plates import is_row_plate
from posteriori.errors import DataError
from posteriori.inference.posterior.fit_inputs import FitInputs
from posteriori.inference.posterior.fitting import Planner
from posteriori.inference.posterior.plan import PlanOptions
from posteriori.inference.posterior.posterior import DataReport, Posterior, fit_posterior
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.inference.updating.accumulator import (
    StatisticsAccumulator,
    StatisticsBinding,
    create_accumulator,
    validate_data,
)
from posteriori.inference.updating.row_validator import RowValidator, build_row_validator
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.update_batch import (
    UpdateBatch,
    append_update_batch,
    find_fixed_inputs,
    read_update_batch,
)
from posteriori.options import Settings
from posteriori.utils.arrays import Array

# Up to this many data values, the rows are kept even if sufficient statistics could replace them, so that checks and
# plots still work on small data.
MAX_RETAINED_ELEMENTS = 50_000
# The maximum number of single-row updates that are buffered and then merged as one batch, which amortizes the merge.
MAX_BUFFERED_ROWS = 2048

# A persistent linked list of rows, newest first. Posteriors that branch from one another share its tail.
RowLinkedList = tuple[tuple[float, ...], "RowLinkedList"] | None


class LazyPosterior(Posterior):
    """A posterior that has a plan, and runs its fit when `state` is first read."""

    last_single_row: dict[str, Any] | None = None  # the update that produced it, if that was one row of scalars
    saved_mode: Mapping[Node, Array] = {}  # the warm start from a saved file

    def __init__(
        self, planner: Planner, binding: Binding, plan_options: PlanOptions, settings: Settings, data_report: DataReport
    ) -> None:
        binding.unused_names = data_report.unused_names
        with np.errstate(all="ignore"):
            plan, binding = planner.get_unbatched_plan(binding, plan_options)
        self._fit_inputs = FitInputs(planner, plan, binding, settings, data_report)
        self._state: PosteriorState | None = None

    @property
    def fit_inputs(self) -> FitInputs:
        return self._fit_inputs

    @property
    def state(self) -> PosteriorState:
        if self._state is None:
            fitted = fit_posterior(self.planner, self.binding, self.plan_options, self.settings, self.data_report)
            # The fit may have changed the truncation ranges of its sums over counts, and therefore the plan.
            self._fit_inputs, self._state = replace(self._fit_inputs, plan=fitted.plan), fitted.state
        return self._state

    @property
    def is_fitted(self) -> bool:
        return self._state is not None

    def check_rows(self) -> None:
        """Raise if the data are invalid, without running the fit."""
        required_nodes = [*(self.plan.sufficient_statistics or ()), *self.plan.data_aggregates]
        with np.errstate(all="ignore"):
            validate_data(self.binding, self.plan.validator, required_nodes)

    @cached_property
    def _row_validator(self) -> RowValidator | None:
        template = get_accumulator_template(self)
        if not template or not self.last_single_row:
            return None
        return build_row_validator(template, self.last_single_row, self.data_report.unused_names)

    def try_buffer_row(self, more: Any, constants: dict[str, Any]) -> Posterior | None:
        row = get_single_row(more, constants)
        if not row or not self.last_single_row or row.keys() != self.last_single_row.keys():
            return None
        if self._row_validator and (values := self._row_validator.validate_row(row)):
            return BufferedPosterior(self, self._row_validator, (values, None), 1)
        return None


class BufferedPosterior(Posterior):
    """A posterior followed by validated single rows, which are merged into it when anything is read."""

    def __init__(self, base: LazyPosterior, validator: RowValidator, rows: RowLinkedList, row_count: int) -> None:
        # The buffer is a single attribute, so that other threads observe a flush atomically.
        self._buffer: tuple[LazyPosterior, RowValidator, RowLinkedList, int] = base, validator, rows, row_count

    @property
    def fit_inputs(self) -> FitInputs:
        return self.flush_rows().fit_inputs

    @property
    def state(self) -> PosteriorState:
        return self.flush_rows().state

    def flush_rows(self) -> LazyPosterior:
        base, validator, linked_rows, row_count = self._buffer
        if row_count:
            rows = []
            while linked_rows:
                row, linked_rows = linked_rows
                rows.append(row)
            columns, last_values = validator.stack_rows(rows[::-1])
            batch = read_batch_for_posterior(base, columns, {})
            batch = batch._replace(
                last_scalar_values=batch.last_scalar_values | last_values,
                inherited_names=base.data_report.inherited_names,
                unused_names=base.data_report.unused_names,
            )
            base = apply_update_batch(base, batch)
            self._buffer = base, validator, None, 0
        return base

    def try_buffer_row(self, more: Any, constants: dict[str, Any]) -> Posterior | None:
        base, validator, linked_rows, row_count = self._buffer
        if not ((row := get_single_row(more, constants)) and (values := validator.validate_row(row))):
            return None
        if row_count == MAX_BUFFERED_ROWS:
            base, linked_rows, row_count = self.flush_rows(), None, 0
        return BufferedPosterior(base, validator, (values, linked_rows), row_count + 1)


def get_single_row(new_data: Any, constants: dict[str, Any]) -> dict[str, Any] | None:
    """Return the arguments of an update as one mapping if they may be a single row, and otherwise None."""
    return constants if new_data is None else new_data if type(new_data) is dict and not constants else None


def read_batch_for_posterior(posterior: Posterior, new_data: Any, constants: Mapping[str, Any]) -> UpdateBatch:
    """Read the arguments of an update, and check them against the data that `posterior` was fitted to."""
    parsed_model, drop_blank_rows = posterior.planner.parsed_model, posterior.data_report.drop_blank_rows
    return read_update_batch(
        parsed_model, posterior.binding, new_data, constants, posterior.fixed_inputs, drop_blank_rows
    )


def apply_update_batch(posterior: Posterior, batch: UpdateBatch) -> LazyPosterior:
    """Return the unfitted posterior with `batch` merged into the statistics, or appended to the rows."""
    planner, old_binding, settings = posterior.planner, posterior.binding, posterior.settings.clear_deadline()
    if isinstance(old_binding, StatisticsBinding):
        accumulator = old_binding.accumulator.add_rows(batch)
        if accumulator is None:
            raise DataError(
                "only statistics of the earlier rows were kept, and they are insufficient for rows with these columns",
                fix="Give the same columns and constants as before, or fit all the rows at once.",
            )
        binding: Binding = StatisticsBinding(accumulator)
    else:
        binding = append_update_batch(planner.parsed_model, old_binding, batch, get_frozen_aggregates(posterior))
    data_report = update_data_report(posterior.data_report, batch)
    updated = LazyPosterior(planner, binding, posterior.plan_options, settings, data_report)
    if binding.has_rows:
        updated.check_rows()
        if binding.value_count > MAX_RETAINED_ELEMENTS and not data_report.always_keep_rows:
            updated = compress_to_statistics(updated) or updated
        if updated.keeps_rows:
            binding.detach()
    if updated.plan.sufficient_statistics is None:
        settings.previous_mode = get_last_mode(posterior)
    # The reader adds notes as columns are first converted, so they are complete only now.
    updated.fit_inputs.data_report = data_report._replace(notes=tuple(batch.notes))
    return updated


def update_data_report(data_report: DataReport, batch: UpdateBatch) -> DataReport:
    """Return the report after `batch`. Dropped rows accumulate; the other fields describe the latest batch."""
    return data_report._replace(
        unused_names=batch.unused_names,
        dropped_row_count=data_report.dropped_row_count + batch.dropped_row_count,
        notes=[*batch.notes],
        inherited_names=batch.inherited_names,
    )


def get_last_mode(posterior: Posterior) -> Mapping[Node, Array]:
    """Return a warm start for a refit, by coordinate node. This never runs a fit."""
    if posterior.is_fitted:
        return _find_best_point(posterior.state)
    saved_mode = posterior.saved_mode if isinstance(posterior, LazyPosterior) else None
    return saved_mode or posterior.settings.previous_mode


def _find_best_point(state: PosteriorState) -> dict[Node, Array]:
    """Return the highest-density point in the point block column that contains the largest weight."""
    target, blocks = state.points.solution.target, state.points.solution.point_blocks
    if not target.dimension or target.unconstrained.discrete_nodes:
        return {}
    max_weight_block = max(blocks, key=lambda block: block.weights.max())
    points = max_weight_block.get_coordinates(np.array([max_weight_block.weights.max(0).argmax()]))
    with np.errstate(all="ignore"):
        best_point = points[:, target.log_density(points, np.zeros(1, np.intp)).argmax(), 0]
    layout = zip(target.unconstrained.coordinates, target.slices, target.shapes)
    return {node: best_point[coordinate_slice].reshape(shape) for node, coordinate_slice, shape in layout}


def get_frozen_aggregates(posterior: Posterior) -> dict[str, Array]:
    """Return the values of the model's data aggregates, such as mean(x), which later rows do not change."""
    with np.errstate(all="ignore"):
        return {node.attr.name: posterior.binding.data.evaluate(node) for node in posterior.plan.data_aggregates}


def _split_fitted_data(posterior: Posterior) -> tuple[StatisticsAccumulator, UpdateBatch]:
    """Return an empty accumulator, and the kept rows of `posterior` as its first batch."""
    binding = posterior.binding
    fixed_names = find_fixed_inputs(posterior.planner.parsed_model, binding, posterior.fixed_inputs)
    for name in fixed_names:
        binding.columns[name].detach()
    return create_accumulator(
        posterior.planner,
        posterior.plan_options,
        binding.columns,
        fixed_names,
        get_frozen_aggregates(posterior),
        binding.counts_column,
    )


def get_accumulator_template(posterior: Posterior) -> StatisticsAccumulator | None:
    """Return a possibly empty accumulator with the data's schema, or None if there are no sufficient statistics."""
    if isinstance(posterior.binding, StatisticsBinding):
        return posterior.binding.accumulator
    plan = posterior.plan
    nodes = walk_graph(node for observation in plan.translator.observations for node in observation.nodes)
    aligns_vector_with_rows = any(node.op == "to_rows" and is_row_plate(node.plate) for node in nodes)
    if plan.sufficient_statistics is None or aligns_vector_with_rows:
        return None
    empty_accumulator, batch = _split_fitted_data(posterior)
    template = empty_accumulator.extend_schema(batch)
    return (
        template.update_scalars(posterior.binding.last_scalar_values)
        if template.get_complete_plans(empty_accumulator)
        else None
    )


def accumulate_statistics(posterior: Posterior) -> StatisticsAccumulator | None:
    """Return the sufficient statistics of all the rows of `posterior`, or None if the model has none."""
    template = get_accumulator_template(posterior)
    if not template or not posterior.keeps_rows:
        return template
    empty_accumulator, batch = _split_fitted_data(posterior)
    accumulator = empty_accumulator.add_rows(batch)
    return accumulator and accumulator.update_scalars(posterior.binding.last_scalar_values)


def compress_to_statistics(posterior: Posterior) -> LazyPosterior | None:
    """Return an equal posterior that holds sufficient statistics instead of rows, or None if the model has none."""
    accumulator = accumulate_statistics(posterior)
    if not accumulator:
        return None
    binding = StatisticsBinding(accumulator)
    return LazyPosterior(posterior.planner, binding, posterior.plan_options, posterior.settings, posterior.data_report)
