"""Pickling of results for transfer between processes.

The data and the engines' weighted points are serialized. The receiving process rebuilds the plans and the machine
code, and verifies that they use the same coordinates. Each `_reduce_*` function returns what `__reduce__` would, and
the matching `_restore_*` function runs when the pickle is loaded.
"""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from posteriori.analysis.decisions.estimator import Estimator
from posteriori.analysis.decisions.experiment import Experiment
from posteriori.analysis.decisions.hypothesis_test import HypothesisTest
from posteriori.analysis.likelihood.fit import MaximumLikelihood
from posteriori.compiler.graph import node as graph
from posteriori.compiler.graph.node import Node
from posteriori.compiler.runtime.program import Program
from posteriori.data import Labels, Table
from posteriori.errors import DataError, PosterioriError
from posteriori.inference.engines.base import make_coordinate_getter
from posteriori.inference.engines.dispatch import BatchSolution
from posteriori.inference.posterior.fit_inputs import DataReport
from posteriori.inference.posterior.fitting import Planner
from posteriori.inference.posterior.groups import GroupMarginal, Groups
from posteriori.inference.posterior.plan import CompiledProblem, Plan, PlanOptions
from posteriori.inference.posterior.posterior import FittedPosterior, Posterior, PosteriorMarginal
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.inference.queries.weighted_points import WeightedPoints, get_or_build
from posteriori.inference.target.target import Target
from posteriori.inference.updating.accumulator import StatisticsBinding
from posteriori.inference.updating.update import LazyPosterior
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.columns import BoundColumn
from posteriori.modeling.binding.repeated_rows import RepeatedRowsBinding
from posteriori.modeling.translation.parse_model import parse_model
from posteriori.options import Settings
from posteriori.utils.arrays import Array

ReduceValue = tuple[Any, ...]  # the return value of `__reduce__`

# Size of the planner cache; trades memory against recompilation when a process receives results of several models.
MAX_CACHED_PLANNERS = 8
CHECK_POINT_COUNT = 8  # points at which the receiver compares its variables' values with the sender's
# The tolerance between the sender's and the receiver's values of a variable, relative to its largest magnitude at the
# compared points. Their math libraries may round differently.
VARIABLE_VALUE_RTOL = 1e-6


def reduce_result(result: object) -> ReduceValue:
    """Return the `__reduce__` value of a core result: a nested pickle that was written with `REDUCERS`."""
    buffer = io.BytesIO()
    _ResultPickler(buffer, result).dump(result)
    return restore_result, (buffer.getvalue(),)


def restore_result(contents: bytes) -> Any:
    """Load a nested pickle. Referring to this function, not `pickle.loads`, imports the graph operations first."""
    with np.errstate(all="ignore"):
        return pickle.loads(contents)


class _ResultPickler(pickle.Pickler):
    """A pickler that applies `REDUCERS` to `root` and to every object that it refers to."""

    def __init__(self, file: io.BytesIO, root: object) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._root = root

    def reducer_override(self, value: Any) -> Any:
        reducer = next((REDUCERS[base] for base in type(value).__mro__ if base in REDUCERS), None)
        if reducer:
            return reducer(value)
        if value is self._root:  # its `__reduce__` may be the caller, so the default would recurse infinitely
            return object.__new__, (type(value),), vars(value)
        return NotImplemented


def _reduce_node(node: Node) -> ReduceValue:
    """Reduce a node to a call of its constructor, so that hash-consing makes equal expressions identical again."""
    if node.op == "constant":
        return graph.constant, (np.reshape(node.attr, node.shape),)
    if node.args:
        return graph.make_node, (node.op, node.args, node.plate, node.shape, node.attr)
    make_leaf = {"placeholder": graph.make_placeholder, "data": graph.make_data_leaf}[node.op]
    return make_leaf, (node.attr, node.plate, node.shape, node.bounds)


def _reduce_planner(planner: Planner) -> ReduceValue:
    parsed_model = planner.parsed_model
    return _restore_planner, (pickle.dumps((parsed_model.source, parsed_model.traced_functions or None)),)


@lru_cache(MAX_CACHED_PLANNERS)
def _restore_planner(pickled_model: bytes) -> Planner:
    """Return a cached planner, so that a process that receives many results of one model plans it once."""
    return Planner(parse_model(*pickle.loads(pickled_model)))


class _RestoredTable(Table):
    """A table of one column, whose error messages locate rows as the original source did.

    `location_template` is the text before and after the row number in a location such as "line 3 of a.csv".
    """

    def __init__(self, name: str, values: Array, row_numbers: Array | None, location_template: list[str]) -> None:
        super().__init__([(name, values)], line_numbers=row_numbers)
        self._location_template = location_template

    def format_location(self, row_index: int) -> str:
        return str(self.get_row_numbers(np.array(row_index))).join(self._location_template)


def _reduce_column(column: BoundColumn) -> ReduceValue:
    """Reduce a column to its values, labels and source row numbers, without the table that it was read from."""
    root = column
    row_indices = np.arange(column.shape[0] if column.shape else 0)
    while root.parent and (parent_indices := root.parent_row_indices) is not None:
        root, row_indices = root.parent, parent_indices[row_indices]
    labels = root.cached_labels and column.labels
    row_numbers = root.table.get_row_numbers(row_indices)
    if len(column.shape) < 2 and root.table.has_text_cells(root.name):
        with suppress(DataError):  # raised for numbers that are not valid labels
            labels = column.labels
    values = column.copy_values() if column.numeric_values is None else column.numeric_values
    location_template = re.split(r"\d+", root.table.format_location(0), maxsplit=1)
    is_consecutive = np.array_equal(row_numbers, np.arange(1, len(row_numbers) + 1))
    return _restore_column, (column.name, values, labels, None if is_consecutive else row_numbers, location_template)


def _restore_column(
    name: str, values: Array, labels: Labels | None, row_numbers: Array | None, location_template: list[str]
) -> BoundColumn:
    column = BoundColumn(name, _RestoredTable(name, values, row_numbers, location_template))
    column.cached_labels = labels
    column.owns_memory = True
    return column


def _reduce_binding(binding: Binding) -> ReduceValue:
    attributes = {"unused_names": binding.unused_names, "last_scalar_values": binding.last_scalar_values}
    if isinstance(binding, StatisticsBinding):
        return StatisticsBinding, (binding.accumulator,), attributes
    binding_type = RepeatedRowsBinding if isinstance(binding, RepeatedRowsBinding) else Binding
    return binding_type, (binding.columns, binding.counts_column, binding.frozen_aggregates, binding.batch), attributes


class _SerializedFit(NamedTuple):
    """A `PosteriorState` without its references to compiled code."""

    problem_attribute: str  # the attribute of the plan that holds the fitted `CompiledProblem`
    source_indices: Array | None  # the batch elements of the binding that were fitted; None means all
    batch_indices: Array  # the batch index of each subproblem
    discrete_values: Array  # the values of the enumerated variables in each subproblem
    solution: BatchSolution  # without `unconstrained` and `target`, and with arrays for its `get_coordinates`
    failures: dict[int, PosterioriError] | None
    check_values: list[Array]


def _compute_check_values(solution: BatchSolution) -> list[Array]:
    """Return each continuous variable at a few points, to verify that two processes share their coordinates.

    The log density is unsuitable for this check: under cancellation, it differs even between backends in one process.
    """
    unconstrained = solution.unconstrained
    if not solution.point_blocks or not unconstrained.definitions:
        return []
    block, target = solution.point_blocks[0], solution.target
    column_indices = block.weights.max(0).argsort()[-CHECK_POINT_COUNT:]
    assert block.discrete_values is not None
    inputs = target.build_inputs(block.get_coordinates(column_indices), block.discrete_values[..., column_indices])
    program = get_or_build(
        unconstrained, "definitions", lambda: Program(list(unconstrained.definitions.values()), unconstrained.inputs)
    )
    return program(target.data, inputs, block.segment_ids[column_indices])


def _are_values_equal(values: Array, expected: Array) -> bool:
    """Return True if the receiver's `values` of one variable equal the sender's, to within rounding error."""
    atol = VARIABLE_VALUE_RTOL * np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return values.shape[:-2] == expected.shape[:-2] and np.allclose(values, expected, 0, atol, equal_nan=True)


def _return_or_raise(outcome: tuple[float, float] | PosterioriError) -> tuple[float, float]:
    if isinstance(outcome, PosterioriError):
        raise outcome
    return outcome


def _precompute_evidence(estimate_evidence: Callable[[], tuple[float, float]]) -> Callable[[], tuple[float, float]]:
    """Return a picklable function that replays the estimate or its error. The sampler's state is not serialized."""
    try:
        return partial(_return_or_raise, estimate_evidence())
    except PosterioriError as error:
        return partial(_return_or_raise, error)


def _serialize_fit(plan: Plan, state: PosteriorState) -> _SerializedFit:
    solution = state.points.solution
    problem_attribute = next(
        name
        for name, value in vars(plan).items()
        if isinstance(value, CompiledProblem) and value.unconstrained is state.unconstrained
    )
    picklable_fields: dict[str, Any] = {
        "unconstrained": None,
        "target": None,
        "point_blocks": [
            replace(block, get_coordinates=block.get_coordinates(slice(None)))  # type: ignore[arg-type]
            for block in solution.point_blocks
        ],
        "evidence_estimators": {
            batch_index: _precompute_evidence(estimator)
            for batch_index, estimator in solution.evidence_estimators.items()
        },
    }
    return _SerializedFit(
        problem_attribute,
        state.data.source_indices,
        solution.target.batch_indices,
        solution.target.discrete_values,
        replace(solution, **picklable_fields),
        state.failures,
        _compute_check_values(solution),
    )


def _reduce_posterior(posterior: Posterior) -> ReduceValue:
    """Reduce a posterior to its inputs, and to its weighted points if it has been fitted."""
    posterior = posterior.flush_rows()
    inputs = posterior.planner, posterior.binding, posterior.plan_options, posterior.settings, posterior.data_report
    if not posterior.is_fitted:
        return LazyPosterior, inputs
    with np.errstate(all="ignore"):
        return _restore_posterior, (*inputs, _serialize_fit(posterior.plan, posterior.state))


def _restore_posterior(
    planner: Planner,
    binding: Binding,
    plan_options: PlanOptions,
    settings: Settings,
    data_report: DataReport,
    fit: _SerializedFit,
) -> FittedPosterior:
    """Rebuild the plan, attach the points of `fit`, and verify that they map to the sender's variable values."""
    plan = planner.get_plan(binding, plan_options)
    compiled: CompiledProblem = getattr(plan, fit.problem_attribute)
    data = binding.data if fit.source_indices is None else binding.data.select_batch(fit.source_indices)
    solution = replace(
        fit.solution,
        unconstrained=compiled.unconstrained,
        target=Target(compiled.unconstrained, data, settings, fit.batch_indices, fit.discrete_values),
        point_blocks=[
            replace(block, get_coordinates=make_coordinate_getter(block.get_coordinates))  # type: ignore[arg-type]
            for block in fit.solution.point_blocks
        ],
    )
    state = PosteriorState(compiled.reduced, WeightedPoints(solution), data, settings, fit.failures)
    values = _compute_check_values(solution)
    if len(values) != len(fit.check_values) or not all(map(_are_values_equal, values, fit.check_values)):
        fix = "Use the same release in both processes, or transfer it with save() and load()."
        raise PosterioriError(
            "this posterior was pickled by a process that parameterizes its model differently", fix=fix
        )
    return FittedPosterior(planner, plan, binding, state, data_report)


def _get_query(marginal: PosteriorMarginal) -> tuple[str, dict[str, BoundColumn] | None]:
    """Return the expression of `marginal`, and the columns of the new rows if it is a prediction."""
    if marginal.query_source is None:
        fix = "Send its summary statistics instead."
        raise PosterioriError(f"this marginal of {marginal.text} cannot be pickled", fix=fix)
    _, expression, new_rows = marginal.query_source
    return expression, None if new_rows is None else new_rows.columns


def _reduce_marginal(marginal: PosteriorMarginal) -> ReduceValue:
    posterior = marginal.query_source and marginal.query_source[0]
    return _restore_marginal, (posterior, *_get_query(marginal))


def _restore_marginal(
    posterior: Posterior, expression: str, new_columns: dict[str, BoundColumn] | None
) -> PosteriorMarginal:
    new_rows = None
    if new_columns is not None:
        new_rows = Binding(new_columns, fitted=posterior.binding, fitted_data=posterior.state.data)
    return posterior.build_marginal(expression, new_rows)


class _BatchMarginal(NamedTuple):
    """A marginal of one batch of groups. It refers to the posterior in `Groups`, so that no second copy is pickled."""

    posterior: Posterior
    marginal: PosteriorMarginal


def _reduce_batch_marginal(batch_marginal: _BatchMarginal) -> ReduceValue:
    return _restore_marginal, (batch_marginal.posterior, *_get_query(batch_marginal.marginal))


def _reduce_group_marginal(marginal: GroupMarginal) -> ReduceValue:
    batch_marginals = [
        _BatchMarginal(posterior, marginal.batch_marginals[id(posterior)][1])
        for _, posterior in marginal.groups.batches
    ]
    return _restore_group_marginal, (marginal.groups, batch_marginals)


def _restore_group_marginal(groups: Groups, marginals: list[PosteriorMarginal]) -> GroupMarginal:
    marginals_by_id = {id(posterior): marginal for (_, posterior), marginal in zip(groups.batches, marginals)}
    return GroupMarginal(groups, lambda posterior: marginals_by_id[id(posterior)])


def _reduce_settings(settings: Settings) -> ReduceValue:
    """Reduce settings without the deadline and the progress callback, which apply only in this process."""
    attributes = {name: value for name, value in vars(settings.clear_deadline()).items() if name != "report_progress"}
    return Settings, (), attributes


REDUCERS: dict[type, Callable[[Any], ReduceValue]] = {
    Experiment: Experiment.get_reduce_value,
    Estimator: Estimator.get_reduce_value,
    HypothesisTest: HypothesisTest.get_reduce_value,
    MaximumLikelihood: MaximumLikelihood.get_reduce_value,
    Node: _reduce_node,
    Planner: _reduce_planner,
    Settings: _reduce_settings,
    BoundColumn: _reduce_column,
    Binding: _reduce_binding,
    Posterior: _reduce_posterior,
    PosteriorMarginal: _reduce_marginal,
    GroupMarginal: _reduce_group_marginal,
    _BatchMarginal: _reduce_batch_marginal,
}
