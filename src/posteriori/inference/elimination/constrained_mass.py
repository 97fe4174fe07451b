"""Exact marginalization of variables with many elements that only inequality conditions depend on.

The probability that `x < theta` holds in every row is a product of cdfs, so the rows of `x` need no integration.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product

from posteriori.compiler.graph.array_ops import broadcast
from posteriori.compiler.graph.elementwise import logaddexp, where
from posteriori.compiler.graph.inversion import invert_expression
from posteriori.compiler.graph.node import Node, make_placeholder, substitute, walk_graph
from posteriori.compiler.graph.plates import Plate
from posteriori.modeling.problem.conditions import MAX_DISJOINT_CASES, Conjunction
from posteriori.modeling.problem.observation import Observation
from posteriori.modeling.problem.problem import ONE, ZERO, Constraint, Variable, compute_constrained_log_mass

Condition = list[Conjunction]  # disjoint cases, of which one must hold in each row and element


def marginalize_constrained_leaves(
    variables: Sequence[Variable], conditions: Sequence[Condition], get_row_weight: Callable[[Plate], Node | None]
) -> tuple[list[Variable], list[Condition], list[Observation]]:
    """Integrate out each variable with rows or elements that has no children and that `conditions` only bound.

    Return the remaining variables and conditions, and likelihood factors for the eliminated conditions.
    """
    remaining_variables, remaining_conditions = list(variables), list(conditions)
    factors: list[Observation] = []
    for variable in reversed(variables):
        node = variable.node
        own_conditions = [
            condition
            for condition in remaining_conditions
            if any(node in constraint.slack.placeholders for case in condition for constraint in case)
        ]
        is_parent = any(node in other.parents for other in remaining_variables) or any(
            node in factor.log_factor.placeholders for factor in factors
        )
        if not own_conditions and not is_parent:
            remaining_variables = [other for other in remaining_variables if other is not variable]
        elif not is_parent and not variable.is_scalar and (log_mass := _build_log_mass(variable, own_conditions)):
            weight = (get_row_weight(node.plate) if node.plate else None) or ONE
            factors.append(Observation(variable.name, None, broadcast(ZERO, node.plate, node.shape), weight, log_mass))
            remaining_variables = [other for other in remaining_variables if other is not variable]
            remaining_conditions = [other for other in remaining_conditions if other not in own_conditions]
    return remaining_variables, remaining_conditions, factors


def _build_log_mass(variable: Variable, conditions: Sequence[Condition]) -> Node | None:
    """Return the log probability of `conditions` in each row and element of `variable`, or else None."""
    node, distribution = variable.node, variable.distribution
    if distribution.event_shape or not distribution.is_proper or math.prod(map(len, conditions)) > MAX_DISJOINT_CASES:
        return None
    is_conjunction = all(len(condition) == 1 for condition in conditions)
    log_masses = []
    for cases in product(*conditions):
        constraints = [constraint for case in cases for constraint in case]
        if is_conjunction:
            constraints = [_distribute_maximum(constraint, node) for constraint in constraints]
        if not all(_is_elementwise(constraint.slack, node) for constraint in constraints):
            return None
        bounds = [constraint for constraint in constraints if node in constraint.slack.placeholders]
        log_mass = compute_constrained_log_mass(variable, bounds)
        if log_mass is None:
            return None
        for constraint in constraints:
            log_mass = log_mass if constraint in bounds else where(constraint.indicator, log_mass, -math.inf)
        log_masses.append(log_mass)
    return reduce(logaddexp, log_masses) if log_masses else None


def _distribute_maximum(constraint: Constraint, node: Node) -> Constraint:
    """Rewrite an upper bound on a maximum over the rows or elements of `node` as a bound on each of them."""
    slack = constraint.slack
    maxima = [
        subexpression
        for subexpression in walk_graph([slack], lambda subexpression: node in subexpression.placeholders)
        if subexpression.op in ("max_rows", "max_elements") and node in subexpression.placeholders
    ]
    if len(maxima) != 1 or slack.plate or slack.shape:
        return constraint
    placeholder = make_placeholder("maximum", bounds=maxima[0].bounds)
    outer_expression = substitute(slack, {maxima[0]: placeholder})
    inverse = None if node in outer_expression.placeholders else invert_expression(outer_expression, placeholder, ZERO)
    if inverse is None or inverse.direction.scalar_value != -1:
        return constraint
    return constraint.substitute({maxima[0]: maxima[0].args[0]})


def _is_elementwise(slack: Node, node: Node) -> bool:
    """Return True if each row and element of `slack` depends on no other row or element of `node`."""
    if slack.plate not in (None, node.plate) or slack.shape not in ((), node.shape):
        return False
    return all(
        (subexpression.plate, subexpression.shape) == (node.plate, node.shape)
        and not (subexpression.args and subexpression.traits.crosses_rows)
        for subexpression in walk_graph([slack], lambda subexpression: node in subexpression.placeholders)
        if node in subexpression.placeholders
    )
