"""Exact marginalization of discrete latent variables with small supports.

A variable on a plate is summed out separately in each row or level. Scalar variables are summed out by variable
elimination (Zhang and Poole, 1994), in a greedy order that keeps the factor tables small.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from posteriori.compiler.graph.array_ops import (
    broadcast,
    gather,
    logsumexp,
    max_elements,
    reduce_sum,
    segment_sum,
    stack,
    sum_elements,
    take,
)
from posteriori.compiler.graph.elementwise import (
    add_n,
    equal,
    exp,
    floor,
    less,
    logaddexp,
    maximum,
    multiply_no_nan,
    where,
)
from posteriori.compiler.graph.node import (
    OPERATIONS,
    Node,
    constant,
    make_placeholder,
    make_plate_indices,
    substitute,
    walk_graph,
)
from posteriori.compiler.graph.plates import is_row_plate
from posteriori.distributions import Categorical, Truncated
from posteriori.inference.elimination.reduced_problem import ReducedProblem, TruncatedSum
from posteriori.inference.elimination.rule import EliminationContext, EliminationRule, EliminationStage, register_rule
from posteriori.inference.elimination.sufficient_statistics import collect_terms, hoist_data_sums
from posteriori.modeling.problem.observation import Observation
from posteriori.modeling.problem.problem import (
    INTEGER_ROUNDING_ATOL,
    ONE,
    ZERO,
    Constraint,
    Problem,
    Variable,
    derive_bounds,
    make_support_constraints,
    make_variable,
)

# The maximum number of values of a variable that is summed out. Each value adds a copy of its factors to the graph.
MAX_SUPPORT_SIZE = 64
# The maximum number of joint values of the variables that one elimination step couples, which limits the graph size.
MAX_FACTOR_TABLE_SIZE = 4096
# The maximum number of joint values of the discrete variables that the engines enumerate without elimination.
MAX_ENUMERATED_JOINT_VALUES = 512
# The maximum number of terms in a sum over a count that is one vector. Time and memory grow in proportion.
MAX_WINDOW_LENGTH = 8192
# The maximum number of terms in a sum over a count that has a subgraph for each, which limits the compile time.
MAX_UNROLLED_WINDOW_LENGTH = 256
# The number of terms at each end of a window from which the omitted mass is estimated.
EDGE_LENGTH = 4
# The operations that act on the plate axis alone, and so accept an operand with an added element axis.
PLATE_OPS = ("gather", "segment_sum", "broadcast_plate")

MarginalResult = tuple[Node, list[Variable], dict[Node, Node]]  # log total, eliminated variables, back-substitutions


def _get_small_support(variable: Variable) -> range | None:
    """Return the support of `variable` if it is a small range of integers that can be summed over, or else None."""
    lower, upper = variable.node.bounds
    if (
        not variable.distribution.is_discrete
        or variable.node.shape
        or not upper - lower < MAX_SUPPORT_SIZE
        or variable.distribution.inner_distributions
    ):
        return None
    return range(math.ceil(lower), math.floor(upper) + 1)


def _marginalize_values(
    variable: Variable, values: list[Node], log_densities: list[Node], maximize: bool
) -> MarginalResult:
    """Sum or maximize over the consecutive `values` of `variable`, given the log density at each of them.

    Return the log of the sum (or the maximum), the eliminated variables and the back-substitution for `variable`.
    """
    node = variable.node
    log_total = reduce(maximum if maximize else logaddexp, log_densities)
    if maximize:
        best_value = values[-1]
        for value, log_density in zip(values[-2::-1], log_densities[-2::-1]):
            best_value = where(equal(log_density, log_total), value, best_value)
        return log_total, [], {node: broadcast(best_value, node.plate, ())}
    conditional = Categorical(stack(*(exp(log_density - log_total) for log_density in log_densities)))
    index_variable = make_variable(variable.name, ("position", node.attr), conditional, node.plate, ())
    return log_total, [index_variable], {node: index_variable.node + values[0]}


def build_row_log_density(factor: Observation) -> Node:
    """Return the unweighted log density of `factor` in each row, which is -inf where a constraint is violated."""
    constraints = list(factor.constraints)
    if factor.distribution:
        constraints += make_support_constraints(factor.distribution, factor.value)
    log_density = (factor.distribution.log_density(factor.value) if factor.distribution else ZERO) + factor.log_factor
    for constraint in constraints:
        log_density = (
            where(constraint.indicator, log_density, -math.inf) if constraint.slack.placeholders else log_density
        )
    log_density = broadcast(log_density, log_density.plate or factor.value.plate, log_density.shape)
    while log_density.shape:
        log_density = sum_elements(log_density)
    return log_density


def eliminate_by_row(reduced: ReducedProblem, context: EliminationContext) -> ReducedProblem:
    """Sum out the discrete variables that have one value for each row or level.

    A count with a large support is summed over `context.truncation_length` values, and the omitted mass is estimated.
    """
    variables = list(reduced.problem.variables)
    factors = list(reduced.factors)
    result = ReducedProblem(Problem((), (), ()))
    messages: list[Node] = []  # log marginals by row or level, not yet multiplied by the row weights
    parent_nodes = frozenset().union(*(variable.parents for variable in variables))

    def is_deferred(variable: Variable) -> bool:
        """Return False for a leaf with a small support. It is eliminated first, so that no window depends on it."""
        return variable.node in parent_nodes or not _get_small_support(variable)

    has_windows = any(
        variable.node.plate and variable.distribution.is_discrete and not _get_small_support(variable)
        for variable in variables
    )
    children_first = variables[::-1]
    for variable in sorted(children_first, key=lambda variable: has_windows and is_deferred(variable)):
        node = variable.node
        if node in context.excluded_nodes or not node.plate or not variable.distribution.is_discrete:
            continue
        if any(node in constraint.slack.placeholders for constraint in reduced.problem.constraints):
            continue
        dependent_factors = [factor for factor in factors if any(node in root.placeholders for root in factor.nodes)]
        weighted_densities: list[tuple[Node, Node | None]] = [
            (build_row_log_density(factor), factor.weight) for factor in dependent_factors
        ]
        weighted_densities += [(message, None) for message in messages if node in message.placeholders]
        if support := _get_small_support(variable):
            values = list(map(constant, support))
            log_densities = _tabulate_factors(weighted_densities, node, values, context)
            if not log_densities:
                continue
            marginal = _marginalize_values(variable, values, log_densities, context.maximize)
        elif truncation := _sum_over_window(variable, dependent_factors, weighted_densities, context):
            marginal, truncated_sum = truncation
            result = replace(result, truncated_sums=(*result.truncated_sums, truncated_sum))
        else:
            continue
        log_total, eliminated_variables, back_substitutions = marginal

        messages = [message for message in messages if node not in message.placeholders]
        messages.append(broadcast(log_total, node.plate, ()))
        factors = [factor for factor in factors if factor not in dependent_factors]
        variables = [other for other in variables if other is not variable]
        step = f"{variable.name} summed out"
        result = result.apply_step(result.problem, eliminated_variables, back_substitutions, step)
    terms = [
        term for message in messages for term in hoist_data_sums(message, context.get_row_weight(message.plate) or ONE)
    ]
    return reduced.apply_factor_step(replace(result, problem=Problem((), tuple(terms), ())), variables, factors)


def _tabulate_factors(
    weighted_densities: list[tuple[Node, Node | None]], node: Node, values: list[Node], context: EliminationContext
) -> list[Node]:
    """Return the total log density at each of the `values` of `node`, or an empty list if the rows are coupled."""
    tables = [
        tabulate_factor(log_density, weight, node, values, context.get_row_weight(log_density.plate))
        for log_density, weight in weighted_densities
    ]
    return [] if None in tables else [add_n(list(terms)) for terms in zip(*filter(None, tables))]


def _sum_over_window(
    variable: Variable,
    factors: list[Observation],
    weighted_densities: list[tuple[Node, Node | None]],
    context: EliminationContext,
) -> tuple[MarginalResult, TruncatedSum] | None:
    """Sum or maximize over `context.truncation_length` consecutive values of a count. Return None if unsupported.

    A short window is unrolled into scalar terms. A long one is an element axis, so that the graph stays small.
    """
    node, prior, length = variable.node, variable.distribution, context.truncation_length
    if not length or node.shape or node.bounds[0] == -math.inf:
        return None
    if prior.inner_distributions and not (isinstance(prior, Truncated) and not prior.inner.inner_distributions):
        return None
    summands = _tabulate_factors(weighted_densities, node, [node], context)
    if not summands:
        return None
    first_value = minimum_value = _derive_minimum_value(node, factors)
    if starts := dict(context.truncation_starts).get(variable.name):
        first_value = maximum(minimum_value, take(constant(starts), make_plate_indices(node.required_plate)))

    is_vectorizable = all(
        not subexpression.shape and (OPERATIONS[subexpression.op].is_elementwise or subexpression.op in PLATE_OPS)
        for subexpression in walk_graph(summands, lambda subexpression: node in subexpression.placeholders)
        if node in subexpression.placeholders and subexpression is not node
    )
    if is_vectorizable and length > MAX_SUPPORT_SIZE:
        window = first_value + constant(list(range(length)))
        log_density = collect_terms(_tabulate_factors(weighted_densities, node, [window], context)[0])
        marginal = _marginalize_window(variable, window, first_value, log_density, context.maximize)
        log_densities = [take(log_density, index) for index in (*range(EDGE_LENGTH), *range(length)[-EDGE_LENGTH:])]
        omitted_mass = None
    else:
        values = [first_value + offset for offset in range(length)]
        log_densities = list(map(collect_terms, _tabulate_factors(weighted_densities, node, values, context)))
        marginal = _marginalize_values(variable, values, log_densities, context.maximize)
        omitted_mass = None if starts else _estimate_omitted_mass(variable, values, log_densities, marginal[0])
    if omitted_mass is None:
        lower_mass, upper_mass = (
            add_n([exp(log_term - marginal[0]) for log_term in edge])
            for edge in (log_densities[:EDGE_LENGTH], log_densities[-EDGE_LENGTH:])
        )
        # Beyond an edge of negligible mass, the terms decay at least on the scale of the window.
        omitted_mass = reduce_sum(where(less(minimum_value, first_value), lower_mass, 0) + upper_mass)
        omitted_mass = omitted_mass * (length / EDGE_LENGTH)
    max_length = MAX_WINDOW_LENGTH if is_vectorizable else MAX_UNROLLED_WINDOW_LENGTH
    return marginal, TruncatedSum(variable, summands[0], minimum_value, omitted_mass, max_length)


def _marginalize_window(
    variable: Variable, window: Node, first_value: Node, log_density: Node, maximize: bool
) -> MarginalResult:
    """Apply the vectorized form of `_marginalize_values`, with the values and log densities on an element axis."""
    node, log_maximum = variable.node, max_elements(log_density)
    if maximize:
        best_value = -max_elements(where(equal(log_density, log_maximum), -window, -math.inf))
        return log_maximum, [], {node: broadcast(best_value, node.plate, ())}
    log_total = where(less(-math.inf, log_maximum), logsumexp(log_density), -math.inf)
    conditional = Categorical(exp(log_density - log_total))
    index_variable = make_variable(variable.name, ("position", node.attr), conditional, node.plate, ())
    return log_total, [index_variable], {node: index_variable.node + first_value}


def _derive_minimum_value(node: Node, factors: list[Observation]) -> Node:
    """Return the smallest value of the count `node` that its support and the data allow, or a lower bound on it."""
    constraints: list[Constraint] = []
    for factor in factors:
        constraints += factor.constraints
        if factor.distribution:
            constraints += make_support_constraints(factor.distribution, factor.value, factor.weight)
    row_constraints = [
        constraint
        for constraint in constraints
        if constraint.slack.placeholders == {node} and constraint.slack.plate == node.plate
    ]
    lower_bound = maximum(derive_bounds(row_constraints, node)[0], node.bounds[0])
    support_minimum, level_indices = node.bounds[0], make_plate_indices(node.required_plate)
    for lookup in walk_graph([constraint.slack for constraint in constraints], lambda other: other.placeholders):
        if lookup.op != "gather" or lookup.args[0] is not node or not lookup.plate:
            continue
        row_node = make_placeholder("count by row", lookup.plate, (), node.bounds)
        row_constraints = [constraint.substitute({lookup: row_node}) for constraint in constraints]
        row_constraints = [constraint for constraint in row_constraints if constraint.slack.placeholders == {row_node}]
        excess = maximum(derive_bounds(row_constraints, row_node)[0] - support_minimum, 0)
        # The mean of the row bounds within a level is also a lower bound, and avoids a segmented maximum.
        total, row_count = (
            segment_sum(broadcast(term, lookup.plate, ()), lookup.args[1], level_indices) for term in (excess, ONE)
        )
        lower_bound = maximum(lower_bound, support_minimum + total / maximum(row_count, 1))
    return -floor(INTEGER_ROUNDING_ATOL - lower_bound)


def _estimate_omitted_mass(
    variable: Variable, values: list[Node], log_densities: list[Node], log_total: Node
) -> Node | None:
    """Estimate the relative mass beyond the last of `values`, summed over the rows.

    The estimate is the prior tail probability times the largest likelihood among `values`. It is None if the prior
    has no survival function.
    """
    if variable.distribution.log_sf(variable.node) is None:
        return None
    log_priors = [variable.distribution.log_density(value) for value in values]
    log_likelihoods = [
        where(less(-math.inf, log_density), log_density - log_prior, -math.inf)
        for log_density, log_prior in zip(log_densities, log_priors)
    ]
    log_tail = variable.distribution.guarded_log_tail(values[-1], upper=True)
    assert log_tail
    return reduce_sum(exp(log_tail + reduce(maximum, log_likelihoods) - log_total))


def tabulate_factor(
    log_density: Node, weight: Node | None, node: Node, values: list[Node], frequency_weight: Node | None
) -> list[Node] | None:
    """Evaluate a row log density at each of the `values` of the variable `node`, on the plate of that variable.

    Rows that index the variable by level are summed within each level. Return None if a row depends on the variable in
    more than one row or level.
    """
    cross_row_nodes = [
        subexpression
        for subexpression in walk_graph([log_density], lambda subexpression: node in subexpression.placeholders)
        if subexpression.traits.crosses_rows and node in subexpression.placeholders
    ]
    # Summing out another variable on the same plate leaves a gather and a segment sum, which do not couple levels.
    stays_within_levels = len({other.args[1:2] for other in cross_row_nodes}) <= 1 and all(
        (other.op == "gather" and other.args[0].plate == node.plate and is_row_plate(other.plate))
        or (other.op == "segment_sum" and other.plate == node.plate)
        for other in cross_row_nodes
    )
    if log_density.plate == node.plate and stays_within_levels:
        # The caller applies the frequency weights after the sum, so here they only mask absent rows.
        row_weight = ONE
        if weight is not None:
            row_weight = 1 - equal(weight, 0) if frequency_weight else weight
        return [multiply_no_nan(row_weight, substitute(log_density, {node: value})) for value in values]
    if (
        len(cross_row_nodes) != 1
        or cross_row_nodes[0].op != "gather"
        or cross_row_nodes[0].args[0] is not node
        or not cross_row_nodes[0].plate
    ):
        return None
    level_index = cross_row_nodes[0].args[1]
    level_indices = make_plate_indices(node.required_plate)
    weighted_log_density = multiply_no_nan(weight or frequency_weight or ONE, log_density)
    row_values = [gather(value, level_index) if value.plate else value for value in values]
    return [
        segment_sum(substitute(weighted_log_density, {cross_row_nodes[0]: value}), level_index, level_indices)
        for value in row_values
    ]


def eliminate_discrete(reduced: ReducedProblem, context: EliminationContext) -> ReducedProblem:
    """Sum out scalar discrete variables until the joint values of the others are few enough to enumerate."""
    names = []
    for name, marginal_problem, eliminated_variables, back_substitutions in _generate_elimination_steps(
        reduced.problem, context.maximize, context.excluded_nodes
    ):
        reduced = reduced.apply_step(marginal_problem, eliminated_variables, back_substitutions, None)
        names.append(name)
    return replace(reduced, steps=(*reduced.steps, f"{', '.join(names)} summed out")) if names else reduced


def marginalize_discrete(problem: Problem, excluded_nodes: frozenset[Node]) -> Problem:
    """Return the problem that `eliminate_discrete` leaves, without the conditionals of the eliminated variables."""
    for _, marginal_problem, _, _ in _generate_elimination_steps(problem, False, excluded_nodes):
        problem = marginal_problem
    return problem


def _generate_elimination_steps(
    problem: Problem, maximize: bool, excluded_nodes: frozenset[Node]
) -> Iterator[tuple[str, Problem, list[Variable], dict[Node, Node]]]:
    """Yield the variable name, remaining problem, eliminated variables and back-substitutions of each step.

    Each step eliminates the variable with the smallest factor table (the min-weight heuristic).
    """
    while True:
        support_sizes = {
            variable.node: len(support)
            for variable in problem.variables
            if variable.is_scalar and (support := _get_small_support(variable))
        }
        if math.prod(support_sizes.values()) <= MAX_ENUMERATED_JOINT_VALUES:
            break
        support_sizes = {node: size for node, size in support_sizes.items() if node not in excluded_nodes}
        if not support_sizes:
            break
        scopes = [term.placeholders for term in problem.terms] + [
            constraint.slack.placeholders for constraint in problem.constraints
        ]
        table_sizes = {
            node: math.prod(
                support_sizes.get(neighbor, 1)
                for neighbor in frozenset().union(*(scope for scope in scopes if node in scope))
            )
            for node in support_sizes
        }
        candidates = [other for other in problem.variables if other.node in support_sizes]
        variable = min(candidates, key=lambda candidate: table_sizes[candidate.node])
        if table_sizes[variable.node] > MAX_FACTOR_TABLE_SIZE:
            break
        node = variable.node
        constraints = [constraint for constraint in problem.constraints if node in constraint.slack.placeholders]
        log_factor = add_n(
            [
                *(term for term in problem.terms if node in term.placeholders),
                *(constraint.log_indicator for constraint in constraints),
            ]
        )
        values = list(map(constant, _get_small_support(variable) or ()))
        log_densities = [substitute(log_factor, {node: value}) for value in values]
        log_total, eliminated_variables, back_substitutions = _marginalize_values(
            variable, values, log_densities, maximize
        )
        problem = replace(
            problem,
            variables=tuple(other for other in problem.variables if other is not variable),
            terms=(*(term for term in problem.terms if node not in term.placeholders), log_total),
            constraints=tuple(constraint for constraint in problem.constraints if constraint not in constraints),
            breakpoint_hints=tuple(hint for hint in problem.breakpoint_hints if node not in hint.placeholders),
        )
        yield variable.name, problem, eliminated_variables, back_substitutions


ROW_WISE_SUMMATION = register_rule(
    EliminationRule(
        "row-wise summation",
        eliminate_by_row,
        order=20,
        stage=EliminationStage.FACTORS,
        is_discrete=True,
        supports_maximization=True,
        preserves_gradient=True,
    )
)
VARIABLE_ELIMINATION = register_rule(
    EliminationRule(
        "variable elimination",
        eliminate_discrete,
        order=40,
        is_discrete=True,
        supports_maximization=True,
        preserves_gradient=True,
    )
)
