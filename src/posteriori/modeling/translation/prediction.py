"""Translation for the posterior predictive distribution at new rows.

Global latent variables are shared with the fit, and variables of a new row or an unseen level are drawn from their
priors. An expression of the model that combines rows, such as `mean(x)`, keeps its value on the fitted rows, because
the latent variables were fitted to that value.
"""

from __future__ import annotations

from contextlib import nullcontext

from posteriori.compiler.graph.array_ops import broadcast, gather
from posteriori.compiler.graph.elementwise import less_equal, maximum, where
from posteriori.compiler.graph.node import Node, Shape, walk_graph
from posteriori.compiler.graph.plates import Plate, is_row_plate
from posteriori.errors import DataError, ModelError, SourceSpan
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.input_keys import InputKind, LevelIndex
from posteriori.modeling.notation.parser import Expression, Statement
from posteriori.modeling.notation.symbol_table import ROW, find_names
from posteriori.modeling.translation.functions import AGGREGATE_FUNCTIONS, build_aggregate
from posteriori.modeling.translation.indexing import make_level_codes, select_row
from posteriori.modeling.translation.requirements import truncate_to_requirements
from posteriori.modeling.translation.translator import Translator
from posteriori.modeling.translation.variables import translate_random_statement


class Predictor(Translator):
    """Translates a model for the new rows in `binding`, reusing the nodes of the translator `fitted`."""

    def __init__(self, fitted: Translator, binding: Binding) -> None:
        super().__init__(fitted.parsed_model, binding, fix_observed=True)
        self.fitted = fitted
        self.labels = dict(fitted.labels)
        self.factors = dict(fitted.factors)
        self.values = {name: fitted.values[name] for name in _find_shared_names(fitted)}
        self._unseen_level_values: dict[str, Node] = {}
        self._observed_names = [name for name in self.parsed_model.statements if fitted.is_data(name)]
        self._fitted_plates = {fitted.binding.layouts[name].plate for name in self._observed_names}

    def get_scalar(self, name: str) -> float:
        return self.fitted.get_scalar(name) if self._is_inherited(name) else super().get_scalar(name)

    def is_factor(self, variable_name: str, names: list[Expression]) -> bool:
        if variable_name in self.fitted.factors:
            return any(names[0].value in columns for columns in self.fitted.factors[variable_name])
        return super().is_factor(variable_name, names)

    def find_broadcast_plate(self, statement: Statement | None) -> Plate | None:
        row_names = self.fitted.binding.row_names
        plates = (layout.plate for name, layout in self.binding.layouts.items() if name in row_names or name == ROW)
        return next(filter(None, plates), None) or super().find_broadcast_plate(statement)

    def translate_statement(self, statement: Statement) -> Node:
        """Restrict a new value of an observed variable by the `require` statements that hold in each of its rows."""
        first_index = len(self.variables)
        node = super().translate_statement(statement)
        if self.parsed_model.requirements and statement.name in self._observed_names and node.placeholders:
            self.values[statement.name] = node
            truncate_to_requirements(self, statement.name, self.variables[first_index:])
            return self.values[statement.name]
        return node

    def translate_name(self, expression: Expression) -> Node:
        if self._is_inherited(expression.value):
            return self.fitted.translate_name(expression)
        return super().translate_name(expression)

    def translate_aggregate(self, call: Expression) -> Node:
        """Reuse the fitted value of an aggregate over rows, unless it is a query on random variables."""
        depends_only_on_data = all(
            self.fitted.is_data(name) or name not in self.parsed_model.random_names for name in find_names(call)
        )
        is_random_query = self.current_statement is None and self._is_random(call)
        is_frozen = depends_only_on_data and not is_random_query and self._has_fitted_inputs(call)
        if is_frozen and not self._inspect_fitted(call.args[0]).shape:
            return self.fitted.translate_query(call)
        if self._is_fitted_expression(call) and self._is_fitted_column(call.args[0]):
            return self._reuse_fitted(call)
        return super().translate_aggregate(call)

    def translate_cumsum(self, call: Expression) -> Node:
        """Continue a cumulative sum over rows from its total on the fitted rows."""
        node = super().translate_cumsum(call)
        if node.shape or (node.plate and not is_row_plate(node.plate)) or not self._is_fitted_expression(call):
            return node
        plate = self._inspect_fitted(call).plate or self.fitted.find_broadcast_plate(self.current_statement)
        if plate not in self._fitted_plates:
            return node
        fitted_terms = broadcast(self._reuse_fitted(call.args[0]), plate, ())
        return node + build_aggregate("sum", fitted_terms, self.fitted.make_weight_input(plate))

    def translate_index(self, expression: Expression) -> Node:
        """Resolve a row index in the model, such as `x[0]`, against the fitted rows."""
        base, *indices = expression.args
        if base.kind == "table" or not indices or indices[0].value == ROW or not self._is_fitted_expression(expression):
            return super().translate_index(expression)
        node = self._inspect_fitted(base)
        is_column = base.kind == "name" and self.fitted.is_data(base.value)
        if not is_row_plate(node.plate) or node.plate not in self._fitted_plates or (node.shape and not is_column):
            return super().translate_index(expression)
        if not any(map(find_names, indices)):
            return self._reuse_fitted(expression)
        if len(indices) > 1 or (is_column and base.value not in self.fitted.binding.row_names):
            return super().translate_index(expression)
        return select_row(self, self._reuse_fitted(base), indices[0], base)

    def translate_matmul(self, expression: Expression) -> Node:
        """Reuse the fitted value of an inner product of two columns."""
        if self._is_fitted_expression(expression) and all(map(self._is_fitted_column, expression.args)):
            return self._reuse_fitted(expression)
        return super().translate_matmul(expression)

    def translate_softmax(self, call: Expression) -> Node:
        if self._is_fitted_expression(call):
            self._check_softmax_over_rows(call)
        return super().translate_softmax(call)

    def translate_initial_value(self, call: Expression, shape: Shape, labels: tuple[str, ...] | None) -> Node:
        """Continue a recurrence from the last fitted row."""
        fitted = self.fitted
        has_rows = any(layout.plate for layout in fitted.binding.layouts.values())
        if not fitted.observations and not has_rows:
            return super().translate_initial_value(call, shape, labels)
        self._check_no_new_observations(call)
        node = fitted.translate_query(call.args[0])
        if not is_row_plate(node.plate):
            return node
        row_count = fitted.binding.get_plate_length(node.required_plate)
        return gather(node, row_count - 1) if row_count else super().translate_initial_value(call, shape, labels)

    def translate_level(self, name: str, index: LevelIndex, span: SourceSpan) -> Node:
        """Use the fitted variable for a level that the fit contains, and a new draw from the prior for any other."""
        if name not in self.fitted.factors:
            return super().translate_level(name, index, span)
        if not any(is_column and self.is_data(label) for is_column, label in index):
            return self.fitted.translate_level(name, index, span)
        factor = self.factors[name]
        is_any_fitted, is_all_fitted = self.binding.check_fitted_levels(factor, index)
        fitted_codes = make_level_codes(self, InputKind.FITTED_LEVEL_INDEX, factor, index, span)
        fitted_values = gather(self.values[name], maximum(fitted_codes, 0))
        if is_all_fitted:
            return fitted_values
        if name not in self._unseen_level_values:
            statement = self.parsed_model.statements[name]
            self.define_names(self.parsed_model.dependencies[name])
            with self.enter_statement(statement):
                self._unseen_level_values[name] = translate_random_statement(self, statement)
        new_codes = make_level_codes(self, InputKind.LEVEL_INDEX, factor, index, span)
        new_values = gather(self._unseen_level_values[name], new_codes)
        return where(less_equal(0, fitted_codes), fitted_values, new_values) if is_any_fitted else new_values

    def _is_inherited(self, name: str) -> bool:
        """Return True if `name` is an input of the fit that does not vary by row and that the new data omit."""
        fitted_binding = self.fitted.binding
        return (
            name not in self.parsed_model.statements
            and not self.is_data(name)
            and name in fitted_binding.layouts
            and name not in fitted_binding.row_names
        )

    def _is_random(self, expression: Expression) -> bool:
        return not self.parsed_model.find_ancestors(find_names(expression)).isdisjoint(self.parsed_model.random_names)

    def _has_fitted_inputs(self, expression: Expression) -> bool:
        """Return True if the fitted data hold every input of `expression`."""
        names = self.parsed_model.find_ancestors(find_names(expression)) - {ROW, "pi"}
        return all(name in self.parsed_model.statements or self.fitted.is_data(name) for name in names)

    def _is_fitted_expression(self, expression: Expression) -> bool:
        """Return True if `expression` occurs in the model and refers to the fitted rows.

        A query about random values refers to the new rows, and so does a named aggregate of random values on which no
        observation depends.
        """
        parsed_model = self.parsed_model
        is_random = self._is_random(expression)
        is_random_query = is_random and self.current_statement is None
        if not self._observed_names or not self._has_fitted_inputs(expression) or is_random_query:
            return False
        is_random_aggregate = is_random and (expression.kind == "@" or expression.value in AGGREGATE_FUNCTIONS)
        names = parsed_model.find_ancestors(self._observed_names) if is_random_aggregate else parsed_model.names
        text = parsed_model.format_canonical(expression)
        return any(
            subexpression.kind == expression.kind and parsed_model.format_canonical(subexpression) == text
            for name in parsed_model.statements.keys() & names
            for subexpression in parsed_model.statements[name].expression.walk()
        )

    def _is_fitted_column(self, expression: Expression) -> bool:
        """Return True if `expression` has one scalar for each fitted row."""
        node = self._inspect_fitted(expression)
        return not node.shape and node.plate in self._fitted_plates

    def _inspect_fitted(self, expression: Expression) -> Node:
        """Translate `expression` on a copy of the fit, only for inspection: the result may duplicate its noise."""
        fitted_copy = self.fitted.copy_with_binding(self.fitted.binding)
        with nullcontext() if self.softmax_values is None else fitted_copy.enter_softmax():
            return fitted_copy.translate_query(expression)

    def _reuse_fitted(self, expression: Expression) -> Node:
        """Return the node of `expression` on the fitted rows."""
        if self.parsed_model.has_noise(expression):
            cause = "this expression uses noise of the fitted rows that has no name, so new rows cannot refer to it"
            raise ModelError(
                cause, at=expression.span, fix="Define the noise in a separate statement, as in e[row] ~ ..."
            )
        return self.fitted.translate_query(expression)

    def _check_softmax_over_rows(self, call: Expression) -> None:
        """Raise ModelError if the likelihood uses a softmax over the fitted rows and the new data change its input."""
        probabilities = self._inspect_fitted(call)
        likelihood_nodes = walk_graph(node for observation in self.fitted.observations for node in observation.nodes)
        row_conversions = [
            node for node in likelihood_nodes if node.op == "to_rows" and node.plate in self._fitted_plates
        ]
        is_over_rows = any(
            node.op == "to_vector" and node.args[0].plate in self._fitted_plates for node in walk_graph([probabilities])
        )
        has_new_inputs = any(map(self.is_data, self.parsed_model.find_ancestors(find_names(call))))
        if is_over_rows and probabilities in walk_graph(row_conversions) and has_new_inputs:
            fix = "Write it as exp(x) / sum(exp(x)), whose sum stays that of the fitted rows."
            raise ModelError(
                "softmax is normalized over the fitted rows, so it is undefined for new rows", at=call.span, fix=fix
            )

    def _check_no_new_observations(self, call: Expression) -> None:
        """Raise DataError if the new rows observe the lagged state, since prediction would silently ignore them."""
        parsed_model = self.parsed_model
        given_names = [name for name in parsed_model.statements if self.is_data(name)]
        ancestors = parsed_model.find_ancestors(find_names(call.args[0]), stop=given_names)
        hidden_states = ancestors.difference(given_names, self.values) & parsed_model.stochastic_names
        for name in given_names:
            if not hidden_states.isdisjoint(parsed_model.find_ancestors([name])):
                fix = f"Leave {name} out to forecast, or add these rows with update."
                raise DataError(
                    f"the new rows contain {name}, but a forecast does not condition on observations", fix=fix
                )


def _find_shared_names(fitted: Translator) -> list[str]:
    """Return the latent variables that all rows share. An outcome is not shared, even if it was not observed."""
    parsed_model = fitted.parsed_model
    conditioned_names = parsed_model.find_ancestors(
        name for condition in fitted.condition_expressions for name in find_names(condition)
    )
    conditioned_names |= parsed_model.find_ancestors(observation.name for observation in fitted.observations)
    return [
        name
        for name, node in fitted.values.items()
        if parsed_model.statements[name].kind == "~"
        and not fitted.is_data(name)
        and not is_row_plate(node.plate)
        and not any(axis.value == ROW for axis in parsed_model.statements[name].axes)
        and (name not in parsed_model.outcome_names or name in conditioned_names or name in fitted.factors)
    ]
