"""The translation context: its state, its scoped modes, the dispatch on expression kinds, and the hooks."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from posteriori.compiler.graph.node import UNBOUNDED, Bounds, Node, Shape, constant, make_data_leaf
from posteriori.compiler.graph.plates import Plate, is_row_plate
from posteriori.compiler.graph.probability import stabilize_expression
from posteriori.distributions.base import Distribution
from posteriori.errors import SourceSpan
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.input_keys import GroupingFactor, InputKey, InputKind, LevelIndex
from posteriori.modeling.notation.parser import Expression, Statement
from posteriori.modeling.notation.symbol_table import ROW, ParsedModel, find_names, get_outcome_labels
from posteriori.modeling.problem.observation import Observation
from posteriori.modeling.problem.problem import ONE, Variable, VariableKind
from posteriori.modeling.translation import (
    distribution_calls,
    expressions,
    functions,
    indexing,
    observations,
    recurrences,
    row_plates,
    variables,
)
from posteriori.modeling.translation.checks import Check

# The maximum number of column names listed to identify a row plate in an error message.
MAX_LISTED_COLUMNS = 4

# The handler for each kind of expression. The `==` and `!=` handlers apply only if an operand is a string literal.
EXPRESSION_HANDLERS: dict[str, Callable[[Translator, Expression], Node]] = {
    "number": lambda translator, expression: constant(expression.value),
    "name": lambda translator, expression: translator.translate_name(expression),
    "index": lambda translator, expression: translator.translate_index(expression),
    "@": lambda translator, expression: translator.translate_matmul(expression),
    "call": functions.translate_call,
    "list": expressions.translate_list,
    "==": expressions.translate_label_comparison,
    "!=": expressions.translate_label_comparison,
}

# The attributes of `Translator` that `copy_with_binding` copies rather than shares.
_MUTABLE_STATE = ("values", "variables", "observations", "checks", "labels", "factors", "lag_nodes", "pending_lags")


class Translator:
    """Translates the statements of a parsed model into graph nodes, for one layout of the data.

    With `fix_observed`, a random variable that is in the data is set to that value and adds no likelihood term, as a
    simulation requires.

    A subclass customizes translation by overriding the methods in the section "Hooks". Every construct calls them
    through the translator, so an override applies at any depth of an expression.
    """

    def __init__(self, parsed_model: ParsedModel, binding: Binding, fix_observed: bool = False) -> None:
        self.parsed_model = parsed_model
        self.binding = binding
        self.fix_observed = fix_observed

        self.values: dict[str, Node] = {}  # the node of each translated statement
        self.variables: list[Variable] = []  # the latent variables, parents first
        self.observations: list[Observation] = []
        self.checks: list[Check] = []
        self.labels: dict[Node, tuple[str, ...]] = {}  # the outcome labels of categorical nodes
        self.factors: dict[str, GroupingFactor] = {}  # the grouping factor of each variable that has levels
        self.condition_expressions: list[Expression] = []  # conditions, whose variables keep their values for new rows
        self.lag_nodes: dict[tuple[str, ...], Node] = {}  # the node of each `prev` call, by its argument texts
        self.pending_lags: dict[Node, recurrences.PendingLag] = {}  # unresolved `prev` calls, by placeholder

        # Each of these modes is set by one of the context managers below.
        self.current_statement: Statement | None = None
        self.density_arguments: dict[str, Node] = {}
        self.softmax_values: dict[str, Node] | None = None
        self.is_in_initial_value = False

    def copy_with_binding(self, binding: Binding | None) -> Self:
        """Return an independent copy for other data of the same layout, or one without data if `binding` is None."""
        duplicate = copy.copy(self)
        for attribute in _MUTABLE_STATE:
            setattr(duplicate, attribute, copy.copy(getattr(self, attribute)))
        duplicate.binding = binding  # type: ignore[assignment]
        return duplicate

    # Entry points

    def define_names(self, names: Iterable[str]) -> None:
        """Translate the named statements and their ancestors, in topological order."""
        required_names = self.parsed_model.find_ancestors(names, stop=self.values)
        for name in self.parsed_model.topological_order:
            if name in required_names and name not in self.values:
                statement = self.parsed_model.statements[name]
                with self.enter_statement(statement):
                    self.values[name] = self.translate_statement(statement)
        if self.current_statement is None:
            recurrences.resolve_pending_lags(self)

    def is_definable(self, name: str) -> bool:
        """Return True if the data hold every input of the statement `name`.

        A statement on which no observation depends may receive its inputs later, in `predict`.
        """
        missing_inputs = self.parsed_model.inputs.keys() - {*self.binding.layouts, "pi", ROW}
        roots = self.parsed_model.uncensored_dependencies.get(name, [name])
        return not missing_inputs or missing_inputs.isdisjoint(
            self.parsed_model.find_ancestors(roots, stop=self.values)
        )

    def translate_query(self, expression: Expression) -> Node:
        """Translate an expression from outside the model, together with the statements that it refers to."""
        self.parsed_model.check_calls(expression)
        expressions.reject_absorbed_thresholds(expression)
        self.define_names(find_names(expression))
        return stabilize_expression(recurrences.resolve_pending_lags(self, self.translate_expression(expression))[0])

    def translate_expression(self, expression: Expression) -> Node:
        """Translate an expression whose names are already defined."""
        operations = []  # a long sum is a left-deep tree, so left operands are traversed iteratively
        while expression.kind in functions.OPERATORS and not any(arg.kind == "text" for arg in expression.args):
            operations.append(expression)
            expression = expression.args[0]
        if expression.kind not in EXPRESSION_HANDLERS:
            raise expressions.make_misplaced_expression_error(expression)
        result = EXPRESSION_HANDLERS[expression.kind](self, expression)
        for operation in reversed(operations):
            operands = expressions.align_nodes(
                self, [result, *map(self.translate_expression, operation.args[1:])], operation.span
            )
            result = functions.OPERATORS[operation.kind](*operands)
        return result

    # Scoped modes

    @contextmanager
    def enter_statement(self, statement: Statement | None) -> Iterator[None]:
        """Translate as part of `statement`, which determines the rows of anonymous noise. None means a query."""
        outer_statement = self.current_statement
        self.current_statement = statement
        try:
            yield
        finally:
            self.current_statement = outer_statement

    @contextmanager
    def enter_density(self, name: str, argument: Node) -> Iterator[None]:
        """Translate the formula of a `Density`, in which `name` refers to the placeholder `argument`."""
        self.density_arguments = {name: argument}
        try:
            yield
        finally:
            self.density_arguments = {}

    @contextmanager
    def enter_softmax(self) -> Iterator[None]:
        """Translate the argument of `softmax`, where a vector holds one row's elements regardless of its length.

        Derived quantities are translated again under that rule, and memoized in `softmax_values`.
        """
        outer_values = self.softmax_values
        if outer_values is None:
            self.softmax_values = {}
        try:
            yield
        finally:
            self.softmax_values = outer_values

    @contextmanager
    def enter_initial_value(self) -> Iterator[None]:
        """Translate the second argument of `prev`, where noise is drawn once and not for each row."""
        was_in_initial_value = self.is_in_initial_value
        self.is_in_initial_value = True
        try:
            yield
        finally:
            self.is_in_initial_value = was_in_initial_value

    # Data leaves and variables

    def make_input(self, key: InputKey, bounds: Bounds) -> Node:
        """Return the data leaf for `key`, with the plate and shape of the column `key.name`."""
        layout = self.binding.layouts[key.name]
        return make_data_leaf(key, layout.plate, layout.shape, bounds)

    def make_column_input(self, name: str, kind: InputKind = InputKind.COLUMN, bounds: Bounds = UNBOUNDED) -> Node:
        """Return the data leaf of the given kind for the column `name`."""
        return self.make_input(InputKey(kind, name, self.binding.scope), bounds)

    def make_outcome_input(self, name: str, labels: tuple[str, ...], allows_missing: bool = False) -> Node:
        """Return the data leaf that holds the index in `labels` of each value of the column `name`."""
        key = InputKey(InputKind.OUTCOME_INDEX, name, self.binding.scope, labels, allows_missing)
        return self.make_input(key, (0.0, len(labels) - 1.0))

    def make_observed_inputs(self, name: str, labels: tuple[str, ...] | None) -> tuple[Node, Node]:
        """Return the observed value of the variable `name`, and a mask that is 1 where it is not missing."""
        has_missing = self.binding.layouts[name].has_missing and not self.fix_observed
        if labels:
            value = self.make_outcome_input(name, labels, allows_missing=has_missing)
            self.labels[value] = labels
        else:
            value = self.make_column_input(name, InputKind.FILLED_COLUMN if has_missing else InputKind.COLUMN)
        present_mask = self.make_column_input(name, InputKind.PRESENCE_MASK, (0.0, 1.0)) if has_missing else ONE
        return value, present_mask

    def make_weight_input(self, plate: Plate | None) -> Node | None:
        """Return the data leaf of the frequency weights of `plate`, or None if its rows are not weighted."""
        if not self.binding.is_weighted(plate):
            return None
        return make_data_leaf(
            InputKey(InputKind.ROW_WEIGHT, scope=self.binding.scope, plate=plate), plate, (), (0.0, math.inf)
        )

    def add_latent_variable(
        self,
        name: str,
        key: Any,
        distribution: Distribution,
        plate: Plate | None,
        shape: Shape,
        span: SourceSpan,
        kind: VariableKind = VariableKind.DECLARED,
    ) -> Node:
        """Register a latent variable and the checks of its parameters, and return its node, identified by `key`."""
        return variables.register_latent(self, name, key, distribution, plate, shape, span, kind)

    def get_outcome_labels(self, node: Node) -> tuple[str, ...] | None:
        """Return the outcome labels of a categorical node, or of the node that it indexes, or None."""
        while node not in self.labels and node.op in ("gather", "take"):
            node = node.args[0]
        return self.labels.get(node)

    def describe_plate(self, plate: Plate) -> str:
        """Describe `plate` for an error message. A row plate is named by its columns and its length."""
        if not is_row_plate(plate):
            return f"the {plate}"
        names = [name for name, layout in self.binding.layouts.items() if layout.plate == plate]
        row_count = self.binding.columns[names[0]].shape[0] if names else self.binding.data.plate_lengths[plate]
        return f"{', '.join(names[:MAX_LISTED_COLUMNS]) or 'the fitted data'} ({row_count} rows)"

    # Hooks

    def is_data(self, name: str) -> bool:
        """Return True if `name` takes its value from the data."""
        return name in self.binding.layouts

    def get_scalar(self, name: str) -> float:
        """Return the value of a scalar input that determines a size."""
        return self.binding.get_scalar(name)

    def is_factor(self, variable_name: str, names: list[Expression]) -> bool:
        """Return True if the axis of `variable_name` that consists of `names` declares levels, and not a size."""
        return variables.is_factor_axis(self, variable_name, names)

    def find_broadcast_plate(self, statement: Statement | None) -> Plate | None:
        """Return the row plate over which `cumsum` repeats a scalar in `statement`."""
        return row_plates.find_observed_plate(self, statement)

    def translate_statement(self, statement: Statement) -> Node:
        """Return the node of a statement, and register its latent variables, observation and checks."""
        if self.is_data(statement.name) and self.fix_observed:
            return self.make_observed_inputs(statement.name, get_outcome_labels(statement.expression))[0]
        if statement.kind == "~":
            return variables.translate_random_statement(self, statement)
        return observations.translate_derived_statement(self, statement)

    def translate_axes(self, statement: Statement) -> tuple[Plate | None, GroupingFactor, Shape]:
        """Return the plate, grouping factor and element shape that the left side of `statement` declares."""
        return variables.translate_declared_axes(self, statement)

    def translate_distribution(self, call: Expression) -> Distribution:
        """Return the distribution that `call` denotes, with its parameters aligned."""
        return distribution_calls.translate_distribution_call(self, call)

    def translate_noise(self, call: Expression) -> Node:
        """Return a new anonymous variable for a distribution call inside an expression."""
        return variables.translate_noise_call(self, call)

    def translate_initial_value(self, call: Expression, shape: Shape, labels: tuple[str, ...] | None) -> Node:
        """Return the value of a `prev` call in the first row. `shape` and `labels` describe the lagged quantity."""
        return recurrences.translate_initial_argument(self, call, shape, labels)

    def translate_name(self, expression: Expression) -> Node:
        """Return the node of a `Density` argument, a column, a translated statement or `pi`, in that precedence."""
        name = expression.value
        if name in self.density_arguments:
            return self.density_arguments[name]
        if self.is_data(name) and self.labels.get(self.values.get(name, ONE)) is None:
            return self.make_column_input(name)
        if name in self.values:
            if self.softmax_values is None or name in self.parsed_model.stochastic_names:
                return self.values[name]
            if name not in self.softmax_values:
                self.softmax_values[name] = self.translate_expression(self.parsed_model.statements[name].expression)
            return self.softmax_values[name]
        if name == "pi":
            return constant(math.pi)
        raise functions.make_undefined_name_error(self, expression)

    def translate_index(self, expression: Expression) -> Node:
        """Return the node of `base[indices]`."""
        return indexing.translate_subscript(self, expression)

    def translate_level(self, name: str, index: LevelIndex, span: SourceSpan) -> Node:
        """Return the value of the variable `name` at the levels that `index` selects."""
        return indexing.select_level(self, name, index, span)

    def translate_matmul(self, expression: Expression) -> Node:
        """Return the node of `left @ right`."""
        return expressions.translate_matrix_product(self, expression)

    def translate_aggregate(self, call: Expression) -> Node:
        """Return the node of `sum`, `mean`, `std`, `min` or `max` with one argument."""
        return functions.translate_aggregate_call(self, call)

    def translate_cumsum(self, call: Expression) -> Node:
        """Return the cumulative sum over elements, or else over rows."""
        return functions.translate_cumsum_call(self, call)

    def translate_softmax(self, call: Expression) -> Node:
        """Return the softmax over elements, or else over the plate."""
        return functions.translate_softmax_call(self, call)
