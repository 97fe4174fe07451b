"""Mergeable sufficient statistics: which ones a plan has, and how each kind is computed, merged and stored."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from posteriori.compiler.graph.linalg import compute_centered_factor, uncenter_factor
from posteriori.compiler.graph.node import OPERATIONS, Node, Shape, make_plate_indices, walk_graph
from posteriori.compiler.runtime.program import DataContext
from posteriori.errors import NotBatchableError, PosterioriError
from posteriori.inference.posterior.fitting import Planner
from posteriori.inference.posterior.plan import Plan, PlanOptions
from posteriori.modeling.binding.input_keys import COLUMN_KINDS, InputKind, get_input_kind
from posteriori.modeling.binding.stream_schema import STREAM_PLATE, RowlessBinding, StreamSchema, find_row_leaves
from posteriori.modeling.translation.validator import Validator
from posteriori.utils.arrays import Array

Key = TypeVar("Key")


def _return_unchanged(value: Any) -> Any:
    return value


class StatisticKind(NamedTuple):
    """The operations on one kind of statistic. Its stored, mergeable form may differ from its value in the graph."""

    merge: Callable[[Array, Array], Array]
    to_graph_value: Callable[[Array], Array] = _return_unchanged
    get_stored_shape: Callable[[Shape], Shape] = _return_unchanged  # maps the graph node's shape to the stored shape
    anonymize: Callable[[Array], Array] = _return_unchanged  # returns an equivalent statistic that exposes no data row


def _merge_least_squares_factors(first: Array, second: Array) -> Array:
    """Merge two least-squares statistics by a QR factorization, about the origin of the one with more weight.

    Each is the R factor of the rows [1, x - origin], stacked above the row [0, origin]. Subtracting an origin avoids
    cancellation for data such as 1e12 + x.
    """
    base, other = (first, second) if abs(first[0, 0]).max() >= abs(second[0, 0]).max() else (second, first)
    shifted = other[:-1] + other[:-1, :1] * (other[-1] - base[-1])
    return np.concatenate([OPERATIONS["qr_r"].evaluate(np.concatenate([base[:-1], shifted])), base[-1:]])


def _move_origin_to_mean(statistic: Array) -> Array:
    """Replace the origin, which is initially the first data row, by the mean. Only the first row of R changes."""
    shifted = statistic.copy()
    if statistic[0, 0].all():
        shifted[-1, 1:] += statistic[0, 1:] / statistic[0, 0]
        shifted[0] += statistic[0, 0] * (statistic[-1] - shifted[-1])
    return shifted


STATISTIC_KINDS = {
    "sum_rows": StatisticKind(np.add),
    "max_rows": StatisticKind(np.maximum),
    "least_squares_factor": StatisticKind(
        _merge_least_squares_factors,
        lambda statistic: uncenter_factor(statistic[:-1], statistic[-1, 1:]),
        lambda shape: (shape[0] + 1, shape[1] + 1),
        _move_origin_to_mean,
    ),
}


def compute_statistics(nodes: Sequence[Node], data: DataContext) -> dict[Node, Array]:
    """Return the value of each statistic on `data`, in its mergeable form."""
    plain_nodes = [node for node in nodes if node.op != "least_squares_factor"]
    values = dict(zip(plain_nodes, data.evaluate_all(plain_nodes)))
    for node in nodes:
        if node.op == "least_squares_factor":
            factor, origin = compute_centered_factor(*data.evaluate_all(node.args))
            origin_row = np.concatenate([np.zeros_like(origin[:1]), origin])
            values[node] = np.concatenate([factor, origin_row[None]])
    return values


def merge_statistics(
    first: Mapping[Key, Array], second: Mapping[Key, Array], get_operation: Callable[[Key], str]
) -> dict[Key, Array]:
    """Return the statistics of two sets of rows together. `get_operation` gives the kind of each key."""
    merged = dict(first)
    with np.errstate(all="ignore"):
        for key, value in second.items():
            merged[key] = STATISTIC_KINDS[get_operation(key)].merge(merged[key], value) if key in merged else value
    return merged


def is_rowwise_statistic(statistic: Node) -> bool:
    """Return True if each row's contribution depends only on that row's values, and not on its index."""
    row_indices = make_plate_indices(STREAM_PLATE)
    for node in walk_graph(statistic.args):
        if not node.traits.is_row_local and STREAM_PLATE in (node.plate, *(arg.plate for arg in node.args)):
            return False
        if row_indices in node.args and node.op != "broadcast_plate":
            return False
        is_row_input = node.op == "data" and node.plate == STREAM_PLATE and node is not row_indices
        if is_row_input and get_input_kind(node) not in (*COLUMN_KINDS, InputKind.ROW_WEIGHT):
            return False
    return True


def _find_observed_names(statistic: Node, observed_names: Collection[str]) -> frozenset[str]:
    """Return the observed variables whose likelihood uses `statistic`. A row that lacks them contributes nothing."""
    leaves = find_row_leaves([statistic])
    masked_names = {leaf.attr.name for leaf in leaves if leaf.attr.kind is InputKind.PRESENCE_MASK}
    return frozenset(masked_names or {leaf.attr.name for leaf in leaves}.intersection(observed_names))


class StatisticsPlan:
    """The plan for one schema of a stream, with its statistics and the observed variables that each belongs to."""

    def __init__(self, plan: Plan, observed_by_statistic: dict[Node, frozenset[str]]) -> None:
        self.plan, self.observed_by_statistic = plan, observed_by_statistic
        self._validators: dict[frozenset[str], Validator] = {}

    def get_validator(self, column_names: Collection[str]) -> Validator:
        """Return the validator for rows that hold only the given columns."""
        names, translator = frozenset(column_names), self.plan.translator
        if names not in self._validators:
            checks = [
                check
                for check in translator.checks
                if names >= {leaf.attr.name for leaf in find_row_leaves([check.indicator, check.mask])}
            ]
            self._validators[names] = Validator(checks, translator.variables, self.plan.prior_constraints)
        return self._validators[names]


def get_statistics_plan(planner: Planner, plan_options: PlanOptions, schema: StreamSchema) -> StatisticsPlan | None:
    """Return the plan for rows of `schema`, or None if the model has no sufficient statistics for them."""
    if planner.parsed_model.is_recursive:
        return None
    try:
        with np.errstate(all="ignore"):
            plan = planner.get_plan(RowlessBinding(schema, {}, {}), plan_options)
    except (PosterioriError, NotBatchableError):
        return None  # any error in the model or data is raised when the original rows are planned
    if not all(node.attr.name in schema.frozen_aggregates for node in plan.data_aggregates):
        return None
    return plan.query_cache.get_or_build(
        ("statistics plan",), [], lambda: _build_statistics_plan(plan, schema.observed_names)
    )


def _build_statistics_plan(plan: Plan, observed_names: Collection[str]) -> StatisticsPlan | None:
    if plan.sufficient_statistics is None:
        return None
    statistics = [node for node in plan.sufficient_statistics if any(arg.plate == STREAM_PLATE for arg in node.args)]
    if not all(map(is_rowwise_statistic, statistics)):
        return None
    names_by_statistic = {node: _find_observed_names(node, observed_names) for node in statistics}
    if len(observed_names) > 1 and not all(names_by_statistic.values()):
        return None
    return StatisticsPlan(
        plan, {node: names or frozenset(observed_names) for node, names in names_by_statistic.items()}
    )
