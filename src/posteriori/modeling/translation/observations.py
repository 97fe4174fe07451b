"""Translation of observed statements into likelihood terms.

An observed `~` statement contributes its log density. An observed `=` statement is solved for one latent variable
(a change of variables), or becomes the probability of an interval of its noise, or else a constraint.
"""

from __future__ import annotations

import math
from functools import reduce
from typing import TYPE_CHECKING

from posteriori.compiler.graph.analysis import varies_continuously
from posteriori.compiler.graph.array_ops import broadcast, gather
from posteriori.compiler.graph.elementwise import equal, less_equal, logaddexp, maximum, where
from posteriori.compiler.graph.inversion import invert_expression
from posteriori.compiler.graph.node import (
    Node,
    Shape,
    infer_plate,
    make_placeholder,
    make_plate_indices,
    substitute,
    walk_graph,
)
from posteriori.compiler.graph.plates import Plate
from posteriori.distributions import PointMass
from posteriori.distributions.base import Distribution
from posteriori.errors import DataError, ModelError
from posteriori.modeling.binding.input_keys import InputKind, get_input_kind
from posteriori.modeling.notation.parser import Statement
from posteriori.modeling.problem.conditions import is_indicator, split_into_disjoint_cases
from posteriori.modeling.problem.observation import Observation
from posteriori.modeling.problem.problem import (
    ONE,
    ZERO,
    Constraint,
    Variable,
    VariableKind,
    compute_constrained_log_mass,
    make_order_constraints,
)
from posteriori.modeling.translation.checks import Check, make_observation_checks, make_parameter_checks
from posteriori.modeling.translation.distribution_calls import align_with_value, get_batch_shape
from posteriori.modeling.translation.expressions import align_nodes, convert_to_vector, format_shape

if TYPE_CHECKING:
    from posteriori.modeling.translation.translator import Translator

# The relative tolerance for rounding error when a discrete formula is compared with its observed value.
EQUALITY_RTOL = 1e-12
# The upper bound in the check that a log Jacobian is finite. It is infinite where the noise is multiplied by zero.
MAX_LOG_JACOBIAN = 1e300


def observe_random_statement(
    translator: Translator, statement: Statement, distribution: Distribution, declared_shape: Shape
) -> Node:
    """Register the observation and checks of a `~` statement that is in the data, and return its column."""
    name, span = statement.name, statement.span
    column, present_mask = translator.make_observed_inputs(name, distribution.labels)
    value = column
    if declared_shape and declared_shape != value.shape:
        data_shape = (translator.binding.get_plate_length(value.plate), *value.shape) if value.plate else (1,)
        if data_shape != declared_shape:
            raise DataError(
                f"{name} is declared with {format_shape(declared_shape)} elements, "
                f"but the data contain {format_shape(data_shape)}",
                at=span,
            )

    event_rank = len(distribution.event_shape)
    if len(value.shape) < event_rank:
        value = convert_to_vector(translator, value)
        present_mask = convert_to_vector(translator, present_mask)
    if event_rank and present_mask is not ONE:
        # A multivariate observation cannot be partly missing, and an `InputKind.COLUMN` leaf raises if it is.
        complete_column = translator.make_column_input(name)
        value = complete_column if value.plate else convert_to_vector(translator, complete_column)
        present_mask = ONE
    distribution = align_with_value(translator, distribution, value, span)

    point_masses = [inner for inner in distribution.inner_distributions if isinstance(inner, PointMass)]
    location_latents = frozenset().union(*(point_mass.parameter_nodes[0].placeholders for point_mass in point_masses))
    if any(
        variable.node in location_latents and not variable.distribution.is_discrete for variable in translator.variables
    ):
        fix = "Give that component a small variance, as in Normal(t, 0.01)."
        raise ModelError(f"the point mass of {name} cannot lie at a continuous latent variable", at=span, fix=fix)

    expected_shape = get_batch_shape(distribution) + distribution.event_shape
    parameter_plate = infer_plate(*distribution.parameter_nodes)
    if (
        (parameter_plate and not value.plate)
        or expected_shape != value.shape[len(value.shape) - len(expected_shape) :]
        or len(expected_shape) > len(value.shape)
    ):
        raise DataError(
            f"{name} has {_describe_size(translator, value.plate, value.shape)}, but its distribution has "
            f"{_describe_size(translator, parameter_plate, expected_shape)}",
            at=span,
            fix="Give one observation for each row and element; observations are not broadcast.",
        )
    weight = present_mask * (translator.make_weight_input(value.plate) or ONE)
    translator.checks += make_parameter_checks(
        distribution, name, statement.expression.span, is_observed=True, mask=present_mask
    )
    translator.checks += make_observation_checks(distribution, value, name, span, weight)
    translator.observations.append(Observation(name, distribution, value, weight))
    return column


def _describe_size(translator: Translator, plate: Plate | None, shape: Shape) -> str:
    elements = f"{format_shape(shape)} elements" if shape else "one value"
    return f"{elements} for each of {translator.describe_plate(plate)}" if plate else elements


def translate_derived_statement(translator: Translator, statement: Statement) -> Node:
    """Translate an `=` statement. If it is in the data, register its observation and return the observed value."""
    name, span = statement.name, statement.span
    formula = translator.translate_expression(statement.expression)
    if not translator.is_data(name):
        return formula
    if not formula.placeholders:
        raise DataError(f"{name} is in the data, but the model computes it", at=span, fix="Rename one of them.")
    value, present_mask = translator.make_observed_inputs(name, None)
    formula, value = align_nodes(translator, [formula, value], span)
    if (formula.plate and not value.plate) or formula.shape != value.shape:
        raise DataError(
            f"{name} has {_describe_size(translator, value.plate, value.shape)}, but its formula has "
            f"{_describe_size(translator, formula.plate, formula.shape)}",
            at=span,
        )
    weight = present_mask * (translator.make_weight_input(value.plate) or ONE)
    continuous_nodes = frozenset(
        variable.node for variable in translator.variables if not variable.distribution.is_discrete
    )
    continuous_or_lagged = continuous_nodes.union(translator.pending_lags)
    discrete_nodes = formula.placeholders - continuous_or_lagged
    is_continuous = varies_continuously(formula, continuous_or_lagged)

    for variable in reversed(translator.variables):
        if not _is_pivot_candidate(translator, variable, formula, value, is_continuous):
            continue
        if variable.kind is not VariableKind.ANONYMOUS_NOISE and not (is_continuous and weight is ONE):
            continue
        inversion = invert_expression(formula, variable.node, value)
        if not inversion or (inversion.value.plate and not variable.node.plate):
            continue
        log_jacobian = inversion.log_jacobian if is_continuous else ZERO
        if log_jacobian.scalar_value is None and log_jacobian.placeholders <= discrete_nodes:
            requirement = f"the noise in {name} can be multiplied by zero, and no density describes an exact value"
            fix = "Give it a point mass, as in Mixture([1 - p, p], [0, Normal(5, 1)]), or add noise to it."
            check = Check(log_jacobian, "", requirement, span, high=MAX_LOG_JACOBIAN, mask=weight, fix=fix)
            translator.checks.append(check)
        constraints = tuple(Constraint(slack, mask=present_mask) for slack in inversion.slacks)
        _substitute_pivot(translator, variable, inversion.value)
        translator.observations.append(
            Observation(name, variable.distribution, inversion.value, weight, log_jacobian, constraints)
        )
        return value

    if is_continuous and weight is ONE and _observe_through_levels(translator, name, formula, value):
        return value
    if is_continuous:
        raise ModelError(
            f"{name} is observed, but it cannot be solved for one random variable that has a value for each "
            "observation",
            at=span,
            fix=f"Give it measurement noise, as in {name} ~ Normal({statement.expression.span.text}, sd).",
        )
    if not _observe_discretized_noise(translator, statement, formula, value, weight):
        excess_error = maximum(formula - value, value - formula) - EQUALITY_RTOL * maximum(value, -value)
        conjunctions = (
            []
            if formula.placeholders <= discrete_nodes
            else split_into_disjoint_cases(equal(formula, value), continuous_nodes)
        )
        is_interval = len(conjunctions) == 1 and len(conjunctions[0]) > 1
        conjunction = conjunctions[0] if is_interval else [Constraint(less_equal(excess_error, 0) - 0.5)]
        constraints = tuple(constraint._replace(mask=weight) for constraint in conjunction)
        translator.observations.append(Observation(name, None, value, constraints=constraints))
    return value


def _observe_through_levels(translator: Translator, name: str, formula: Node, value: Node) -> bool:
    """Solve `formula` for a continuous variable that has exactly one row per level. Return True on success."""
    lookups = {
        node.args[0]: node
        for node in walk_graph([formula], lambda node: node.placeholders)
        if node.op == "gather" and node.plate and get_input_kind(node.args[1]) is InputKind.LEVEL_INDEX
    }
    for variable in reversed(translator.variables):
        lookup, distribution = lookups.get(variable.node), variable.distribution
        if lookup is None or distribution.is_discrete or distribution.event_shape or lookup.shape != value.shape:
            continue
        key = lookup.args[1].attr
        row_node = make_placeholder("level by row", lookup.plate, lookup.shape, lookup.bounds)
        row_formula = substitute(formula, {lookup: row_node})
        inversion = invert_expression(row_formula, row_node, value)
        if (
            not inversion
            or variable.node in row_formula.placeholders
            or not translator.binding.has_one_row_per_level(key.factor, key.level_index)
        ):
            continue
        level_indices = make_plate_indices(variable.node.required_plate)
        solution, log_jacobian = (
            gather(broadcast(node, lookup.plate, node.shape), level_indices)
            for node in (inversion.value, inversion.log_jacobian)
        )
        _substitute_pivot(translator, variable, solution)
        constraints = tuple(map(Constraint, inversion.slacks))
        translator.observations.append(Observation(name, distribution, solution, ONE, log_jacobian, constraints))
        return True
    return False


def _is_pivot_candidate(
    translator: Translator, variable: Variable, formula: Node, value: Node, is_continuous: bool
) -> bool:
    """Return True if `variable` is a univariate input of `formula`, of the same type, with one draw per observation."""
    has_matching_plate = variable.node.plate == value.plate or bool(
        value.plate and not variable.node.plate and translator.binding.has_length(value.plate, 1)
    )
    return (
        variable.node in formula.placeholders
        and has_matching_plate
        and variable.distribution.is_discrete != is_continuous
        and not variable.distribution.event_shape
    )


def _substitute_pivot(translator: Translator, pivot: Variable, solution: Node) -> None:
    """Remove the latent variable `pivot`, and replace it by `solution` in everything translated so far."""
    replacements = {pivot.node: solution}
    translator.variables = [
        variable.substitute(replacements) for variable in translator.variables if variable is not pivot
    ]
    translator.observations = [observation.substitute(replacements) for observation in translator.observations]
    translator.values = {name: substitute(node, replacements) for name, node in translator.values.items()}
    translator.checks = [check._replace(value=substitute(check.value, replacements)) for check in translator.checks]


def _observe_discretized_noise(
    translator: Translator, statement: Statement, formula: Node, value: Node, weight: Node
) -> bool:
    """Marginalize the anonymous noise of an observed comparison or `floor` with its cdf. Return True on success."""
    spans = [subexpression.span for subexpression in statement.expression.walk()]
    noise = next((variable for variable in reversed(translator.variables) if variable.call_span in spans), None)
    if noise is None or noise.node.plate != value.plate or noise.distribution.event_shape:
        return False

    # Each event is a list of disjoint conjunctions: one event for `floor`, and true and false for a comparison.
    low: float
    high: float
    if formula.op == "floor":
        events = [
            [
                make_order_constraints(value, formula.args[0])
                + make_order_constraints(formula.args[0], value + 1, is_strict=True)
            ]
        ]
        low, high, requirement = -math.inf, math.inf, "its formula is integer-valued"
    elif is_indicator(formula):
        events = [split_into_disjoint_cases(formula, formula.placeholders, polarity) for polarity in (True, False)]
        low, high, requirement = 0, 1, "its formula evaluates to 0 or 1"
    else:
        return False
    log_masses = [[compute_constrained_log_mass(noise, conjunction) for conjunction in event] for event in events]
    if any(term is None for terms in log_masses for term in terms) or not all(log_masses):
        return False
    log_probabilities = [reduce(logaddexp, terms) for terms in log_masses]
    check = Check(value, statement.name, requirement, statement.span, low, high, is_integer=True, mask=weight)
    translator.checks.append(check)
    translator.variables.remove(noise)
    log_likelihood = where(value, log_probabilities[0], log_probabilities[-1])
    translator.observations.append(Observation(statement.name, None, value, weight, log_likelihood))
    return True
