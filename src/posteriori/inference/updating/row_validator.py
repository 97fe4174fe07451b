"""Validation of a single row of plain numbers, prepared once so that each row takes microseconds.

A `RowValidator` never raises. A row that it cannot prove valid falls back to the general update, which reports errors.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from posteriori.compiler.graph.array_ops import reduce_max
from posteriori.compiler.graph.elementwise import less
from posteriori.compiler.graph.node import (
    SMALLEST_POSITIVE,
    Node,
    PlateIndicesKey,
    as_node,
    constant,
    make_data_leaf,
    make_plate_indices,
    substitute,
    substitute_all,
    walk_graph,
)
from posteriori.compiler.runtime.program import Interpreter
from posteriori.inference.updating.accumulator import StatisticsAccumulator
from posteriori.modeling.binding.columns import BoundColumn
from posteriori.modeling.binding.input_keys import COLUMN_KINDS, InputKind, get_input_kind
from posteriori.modeling.binding.prediction import make_columns
from posteriori.modeling.binding.stream_schema import STREAM_PLATE, ChunkBinding, StreamSchema, find_row_leaves
from posteriori.modeling.problem.problem import ONE
from posteriori.modeling.translation.validator import Validator

# The types of value that a `RowValidator` accepts.
SCALAR_TYPES = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_})
# The magnitude up to which a double represents every integer exactly.
MAX_EXACT_INTEGER = 2.0**53
# The row index input of the validation program, which evaluates a single row.
FIRST_ROW_INDEX = np.zeros((1, 1, 1))
# The maximum number of validated rows that are memoized. Rows of counts and booleans often repeat.
MAX_CACHED_ROWS = 1024


@dataclass(frozen=True)
class _RowValueKey:
    """The `attr` of the leaf that holds one value of the row being validated."""

    name: str


def _make_value_leaf(name: str, bounds: tuple[float, float] = (-MAX_EXACT_INTEGER, MAX_EXACT_INTEGER)) -> Node:
    return make_data_leaf(_RowValueKey(name), None, (), bounds)


class RowValidator:
    """The checks for rows that have exactly the given `keys`.

    `varying_names` may change from row to row, and `input_names` is the subset that excludes observations.
    `fixed_values` must not change. `is_valid` is an expression in the varying values that is 1 for a valid row.
    """

    def __init__(
        self,
        keys: Collection[str],
        varying_names: Sequence[str],
        input_names: Collection[str],
        fixed_values: Mapping[str, Any],
        is_valid: Node,
    ) -> None:
        self._keys, self._varying_names = frozenset(keys), varying_names
        self._input_names, self._fixed_values = input_names, dict(fixed_values)
        leaves = [*map(_make_value_leaf, varying_names), make_plate_indices(STREAM_PLATE)]
        self._check_values = None if is_valid.scalar_value else Interpreter([is_valid], leaves)
        self._valid_rows: set[tuple[float, ...]] = set()

    def validate_row(self, row: dict[str, Any]) -> tuple[float, ...] | None:
        """Return the varying values of `row` if it is certainly valid, and otherwise None."""
        if row.keys() != self._keys:
            return None
        values = tuple([row[name] for name in self._varying_names])
        for value in values:
            if type(value) not in SCALAR_TYPES or not -MAX_EXACT_INTEGER < value < MAX_EXACT_INTEGER:
                return None
        for name, value in self._fixed_values.items():
            if type(row[name]) is not type(value) or row[name] != value:
                return None
        if self._check_values and values not in self._valid_rows:
            with np.errstate(all="ignore"):
                if not self._check_values([*map(np.float64, values), FIRST_ROW_INDEX])[0].item():
                    return None
            if len(self._valid_rows) < MAX_CACHED_ROWS:
                self._valid_rows.add(values)
        return values

    def stack_rows(self, rows: Sequence[tuple[float, ...]]) -> tuple[dict[str, Any], dict[str, BoundColumn]]:
        """Return validated rows as the columns of one update, and the last value of each input.

        An input that did not vary becomes a scalar.
        """
        columns = dict(zip(self._varying_names, np.array(rows, float).T))
        last_values = {name: columns[name][-1] for name in self._input_names}
        constant_inputs = {name: value for name, value in last_values.items() if (columns[name] == value).all()}
        return columns | constant_inputs, make_columns(last_values)


def build_row_validator(
    accumulator: StatisticsAccumulator, row: Mapping[str, Any], unused_names: Collection[str]
) -> RowValidator | None:
    """Return a validator for rows like `row`, the last that `accumulator` received, or None if none applies."""
    schema, plan = (accumulator.get_complete_plans() if accumulator.values else list(accumulator.iterate_plans()))[-1]
    varying_names = [name for name in row if name in schema.row_shapes]
    label_kinds = (InputKind.OUTCOME_INDEX, InputKind.LABEL_MATCH)
    reads_labels = any(leaf.attr.kind in label_kinds for leaf in find_row_leaves(plan.observed_by_statistic))
    if accumulator.counts_column in row or reads_labels:
        return None
    if any(type(row[name]) not in SCALAR_TYPES or schema.row_shapes[name] for name in varying_names):
        return None
    observed_names = [name for name in varying_names if name in schema.observed_names]
    available_names = {*varying_names, *(name for name in accumulator.last_scalar_values if name in schema.row_shapes)}
    required_names = accumulator.planner.parsed_model.find_ancestors(observed_names).intersection(schema.row_shapes)
    if not available_names >= required_names:
        return None
    is_valid = _build_validity_indicator(
        plan.get_validator(available_names), schema, accumulator.last_scalar_values, varying_names
    )
    if is_valid is None:
        return None
    fixed_values = {
        name: value for name, value in row.items() if name not in varying_names and name not in unused_names
    }
    input_names = [name for name in varying_names if name not in observed_names]
    return RowValidator(row, varying_names, input_names, fixed_values, is_valid)


def _build_validity_indicator(
    validator: Validator, schema: StreamSchema, scalars: Mapping[str, BoundColumn], varying_names: Collection[str]
) -> Node | None:
    """Return a scalar in the row's varying values that is 1 only if every check passes, or None if there is none."""
    data_checks = [
        node
        for node in validator.data_checks
        if any(leaf.attr.name in varying_names for leaf in find_row_leaves([node]))
    ]
    roots = [*data_checks, *(check.indicator for check in validator.latent_checks)]
    constant_leaves = _evaluate_constant_leaves(schema, scalars, varying_names, roots)
    varying_leaves = {leaf: leaf.attr.name for leaf in find_row_leaves(roots) if leaf not in constant_leaves}
    value_leaves = {leaf: _make_value_leaf(name) for leaf, name in varying_leaves.items()}
    indicators = substitute_all(data_checks, constant_leaves | value_leaves)
    # A check that involves latent variables must follow from interval bounds, given that the row's values are positive.
    positive_bounds = SMALLEST_POSITIVE, MAX_EXACT_INTEGER
    substitutions = constant_leaves | {
        leaf: _make_value_leaf(name, positive_bounds) for leaf, name in varying_leaves.items()
    }
    for check in validator.latent_checks:
        if names := {varying_leaves[leaf] for leaf in find_row_leaves([check.indicator]) if leaf in varying_leaves}:
            low, high = (substitute(as_node(bound), substitutions) for bound in (check.low, check.high))
            narrowed_check = check._replace(value=substitute(check.value, substitutions), low=low, high=high, mask=ONE)
            if Validator([narrowed_check], validator.variables, validator.constraints).latent_checks:
                return None
            indicators += [less(0, _make_value_leaf(name)) for name in names]
    is_valid = math.prod((-reduce_max(-node) if node.shape or node.plate else node for node in indicators), start=ONE)
    has_other_inputs = any(
        leaf.op == "data" and not isinstance(leaf.attr, _RowValueKey) and leaf is not make_plate_indices(STREAM_PLATE)
        for leaf in walk_graph([is_valid])
    )
    return None if has_other_inputs else is_valid


def _evaluate_constant_leaves(
    schema: StreamSchema, scalars: Mapping[str, BoundColumn], varying_names: Collection[str], roots: list[Node]
) -> dict[Node, Node]:
    """Return constants for the data leaves under `roots` that are the same in every accepted row."""
    inherited_values = {name: scalars[name].copy_values()[None] for name in scalars if name in schema.row_shapes}
    chunk = ChunkBinding(schema, make_columns(inherited_values))
    constants: dict[Node, Node] = {}
    for leaf in walk_graph(roots):
        if leaf.op != "data" or isinstance(leaf.attr, PlateIndicesKey):
            continue
        if leaf.plate == STREAM_PLATE and get_input_kind(leaf) in COLUMN_KINDS and leaf.attr.name in varying_names:
            if leaf.attr.kind is InputKind.PRESENCE_MASK:
                constants[leaf] = ONE
        elif leaf.plate in (None, STREAM_PLATE):
            constants[leaf] = constant(chunk.data.evaluate(leaf)[..., 0, 0, 0])
    return constants
