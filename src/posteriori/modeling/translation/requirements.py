"""Conversion of the `require` statements on an observed variable into a truncation of its predictive distribution."""

from __future__ import annotations

from collections.abc import Sequence

from posteriori.compiler.graph.elementwise import floor
from posteriori.compiler.graph.node import make_placeholder, substitute
from posteriori.distributions import Distribution, Truncated
from posteriori.errors import ModelError
from posteriori.modeling.notation.parser import Expression
from posteriori.modeling.notation.symbol_table import ParsedModel
from posteriori.modeling.problem.conditions import cast_to_indicator, split_into_disjoint_cases
from posteriori.modeling.problem.problem import INTEGER_ROUNDING_ATOL, Constraint, Variable, derive_bounds
from posteriori.modeling.translation.functions import AGGREGATE_FUNCTIONS
from posteriori.modeling.translation.translator import Translator


def truncate_to_requirements(translator: Translator, name: str, own_variables: Sequence[Variable]) -> None:
    """Truncate the last of `own_variables`, which generate `name`, to the values that the requirements allow.

    Raise ModelError if a requirement on `name` is not an interval given the variables that all rows share.
    """
    parsed_model = translator.parsed_model
    for requirement in parsed_model.requirements:
        if name not in _find_row_names(parsed_model, requirement.expression):
            continue
        with translator.enter_statement(requirement):
            condition = cast_to_indicator(translator.translate_query(requirement.expression))
        variables = [variable for variable in translator.variables if variable.node in condition.placeholders]
        if not variables:
            continue
        variable, distribution = variables[0], None
        if len(variables) == 1 and any(own_variable.name == variable.name for own_variable in own_variables):
            node = variable.node
            if condition.plate and not node.plate:  # bounds that vary by row need a value for each row
                row_node = make_placeholder(node.attr, condition.plate, node.shape, node.bounds)
                condition, variable = substitute(condition, {node: row_node}), variable._replace(node=row_node)
                translator.values = {
                    key: substitute(value, {node: row_node}) for key, value in translator.values.items()
                }
            cases = split_into_disjoint_cases(condition, condition.placeholders)
            if len(cases) == 1 and condition.shape == node.shape:
                distribution = _truncate_distribution(variable, cases[0])
        if distribution is None:
            raise ModelError(
                f"new values of {name} cannot be predicted, because this condition is not an interval of {name} alone",
                at=requirement.span,
                fix=f"Express the condition in the distribution of {name}, with Truncated or Mixture.",
            )
        truncated = variable._replace(distribution=distribution)
        translator.variables = [truncated if other is variables[0] else other for other in translator.variables]


def _find_row_names(parsed_model: ParsedModel, expression: Expression) -> set[str]:
    """Return the names that `expression` uses row by row, directly or through formulas without noise."""
    if expression.is_call(AGGREGATE_FUNCTIONS) and len(expression.args) == 1:
        return set()
    if expression.kind != "name":
        return {name for arg in expression.args for name in _find_row_names(parsed_model, arg)}
    statement = parsed_model.statements.get(expression.value)
    if statement is None or statement.name in parsed_model.stochastic_names | parsed_model.state_names:
        return {expression.value}
    return {expression.value} | _find_row_names(parsed_model, statement.expression)


def _truncate_distribution(variable: Variable, constraints: list[Constraint]) -> Distribution | None:
    """Return the distribution of `variable` given `constraints`, or None unless they are bounds on it."""
    node, distribution = variable.node, variable.distribution
    constraints = [constraint for constraint in constraints if node in constraint.slack.placeholders]
    if distribution.is_discrete:
        constraints = [
            Constraint(slack + (-INTEGER_ROUNDING_ATOL if is_strict else INTEGER_ROUNDING_ATOL))
            for slack, is_strict, _ in constraints
        ]
    lower, upper, unsolved_constraints = derive_bounds(constraints, node)
    if unsolved_constraints or distribution.event_shape:
        return None
    return Truncated(distribution, *((-floor(-lower), floor(upper)) if distribution.is_discrete else (lower, upper)))
