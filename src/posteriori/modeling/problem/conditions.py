"""Rewrite Boolean conditions on latent variables in disjoint disjunctive normal form.

Each case is a conjunction of inequality constraints, which an engine can use as limits of integration.
"""

from __future__ import annotations

from functools import partial, reduce

from posteriori.compiler.graph.array_ops import list_elements
from posteriori.compiler.graph.elementwise import absolute, equal, floor, less_equal, maximum, minimum, sqrt
from posteriori.compiler.graph.inversion import invert_expression
from posteriori.compiler.graph.node import Node, make_placeholder, substitute, walk_graph
from posteriori.modeling.problem.problem import INTEGER_ROUNDING_ATOL, ZERO, Constraint, make_order_constraints

# The maximum number of disjoint cases into which a condition is split, since each is a separate integral. A condition
# with more cases is kept as one indicator constraint.
MAX_DISJOINT_CASES = 32
# The relative tolerance of an equality between discrete values: a few hundred times the float64 machine epsilon.
EQUALITY_RTOL = 1e-13

Conjunction = list[Constraint]


def is_indicator(node: Node) -> bool:
    """Return True if the value of `node` is always 0 or 1."""
    if node.op in ("mul", "maximum") or (node.op == "sub" and node.args[0].scalar_value == 1):
        return all(map(is_indicator, node.args))
    return node.op in ("less", "less_equal", "equal") or node.scalar_value in (0, 1)


def cast_to_indicator(node: Node) -> Node:
    """Return an expression that is 1 where `node` is not zero, and 0 elsewhere."""
    return node if is_indicator(node) else 1 - equal(node, 0)


def relax_equalities(condition: Node, continuous_nodes: frozenset[Node]) -> Node:
    """Give equalities on discrete values a relative tolerance of `EQUALITY_RTOL`, so that 3 * 0.1 equals 0.3."""
    equalities = [
        node
        for node in walk_graph([condition], lambda node: node.placeholders)
        if node.op == "equal" and node.placeholders
    ]
    replacements = {
        equality: equal(
            less_equal(absolute(equality.args[0] - equality.args[1]), EQUALITY_RTOL * absolute(equality.args[1])), 1
        )
        for equality in equalities
        if equality.args[1].scalar_value
        and not any(
            node.op == "floor" or (node in continuous_nodes and not node.shape) for node in walk_graph([equality])
        )
    }
    return substitute(condition, replacements) if replacements else condition


def split_into_disjoint_cases(
    condition: Node, continuous_nodes: frozenset[Node], polarity: bool = True
) -> list[Conjunction]:
    """Return disjoint conjunctions whose union is the event that `condition` has the truth value `polarity`."""
    unsplit_case = [[Constraint(condition - 0.5 if polarity else 0.5 - condition)]]
    if condition.scalar_value is not None:
        return [[]] if bool(condition.scalar_value) == polarity else []
    if condition.placeholders.isdisjoint(continuous_nodes) and condition.op not in ("less", "less_equal", "mul"):
        return unsplit_case
    left, right = condition.args[0], condition.args[-1]
    if condition.op == "sub":  # negation is 1 - x
        return split_into_disjoint_cases(right, continuous_nodes, not polarity)
    if condition.op in ("less", "less_equal"):
        is_strict = condition.op == "less"
        return (
            _split_inequality(left, right, is_strict, continuous_nodes)
            if polarity
            else _split_inequality(right, left, not is_strict, continuous_nodes)
        )
    if condition.op == "equal" and _invert_through_floor(left - right, continuous_nodes):
        return split_into_disjoint_cases(less_equal(left, right) * less_equal(right, left), continuous_nodes, polarity)
    if condition.op not in ("mul", "maximum"):
        return unsplit_case
    # `mul` is conjunction and `maximum` is disjunction. Negation exchanges them, by De Morgan's laws.
    if (condition.op == "mul") == polarity:
        cases = _intersect_cases(
            split_into_disjoint_cases(left, continuous_nodes, polarity),
            split_into_disjoint_cases(right, continuous_nodes, polarity),
        )
    else:
        cases = split_into_disjoint_cases(left, continuous_nodes, polarity) + _intersect_cases(
            split_into_disjoint_cases(left, continuous_nodes, not polarity),
            split_into_disjoint_cases(right, continuous_nodes, polarity),
        )
    return cases if len(cases) <= MAX_DISJOINT_CASES else unsplit_case


def _intersect_cases(left_cases: list[Conjunction], right_cases: list[Conjunction]) -> list[Conjunction]:
    """Return the cases of the intersection of two events."""
    return [left + right for left in left_cases for right in right_cases]


def _invert_through_floor(slack: Node, continuous_nodes: frozenset[Node]) -> tuple[Node, Node, float] | None:
    """Invert a `slack` that depends on continuous variables only through one `floor`, or return None.

    Return the argument of the floor, the value of the floor at which `slack` is zero, and the sign of the slope.
    """
    nodes = walk_graph([slack], lambda node: node.placeholders and node.op != "floor")
    floor_nodes = [node for node in nodes if node.op == "floor" and not node.placeholders.isdisjoint(continuous_nodes)]
    if len(floor_nodes) != 1 or floor_nodes[0].shape:
        return None
    floor_placeholder = make_placeholder("whole part", floor_nodes[0].plate, bounds=floor_nodes[0].bounds)
    outer_expression = substitute(slack, {floor_nodes[0]: floor_placeholder})
    inverse = (
        invert_expression(outer_expression, floor_placeholder, ZERO)
        if outer_expression.placeholders.isdisjoint(continuous_nodes)
        else None
    )
    if inverse is None or inverse.direction.scalar_value is None or inverse.slacks:
        return None
    return floor_nodes[0].args[0], inverse.value, inverse.direction.scalar_value


def _unroll_extremum(node: Node) -> Node:
    """Rewrite the maximum or minimum over a short vector as nested binary operations. Other nodes are unchanged."""
    reduction = node.args[0] if node.op == "neg" else node
    if (
        reduction.op != "max_elements"
        or reduction.shape
        or not reduction.placeholders
        or reduction.args[0].size > MAX_DISJOINT_CASES
    ):
        return node
    if node is reduction:
        return reduce(lambda accumulator, element: maximum(element, accumulator), list_elements(reduction.args[0]))
    return reduce(lambda accumulator, element: minimum(element, accumulator), list_elements(-reduction.args[0]))


def _split_inequality(
    lower: Node, upper: Node, is_strict: bool, continuous_nodes: frozenset[Node]
) -> list[Conjunction]:
    """Return the disjoint cases of `lower <= upper`, or of `lower < upper` if `is_strict`."""
    split = partial(_split_inequality, continuous_nodes=continuous_nodes)
    lower, upper = _unroll_extremum(lower), _unroll_extremum(upper)
    if floor_inverse := _invert_through_floor(upper - lower, continuous_nodes):
        argument, threshold, direction = floor_inverse
        threshold = threshold + (direction if is_strict else -direction) * INTEGER_ROUNDING_ATOL
        return (
            split(-floor(-threshold), argument, False) if direction > 0 else split(argument, floor(threshold) + 1, True)
        )
    # A quotient is multiplied out, with one case for each sign of its denominator.
    for side_index, ratio in enumerate((lower, upper)):
        if ratio.op == "div" and ratio.args[1].placeholders and ratio.args[1].bounds[0] < 0 < ratio.args[1].bounds[1]:
            numerator, denominator = ratio.args
            scaled_sides = (numerator, upper * denominator) if not side_index else (lower * denominator, numerator)
            positive_cases = _intersect_cases([[Constraint(denominator, True)]], split(*scaled_sides, is_strict))
            return positive_cases + _intersect_cases(
                [[Constraint(-denominator, True)]], split(*scaled_sides[::-1], is_strict)
            )
    if upper.op == "square" and upper.placeholders and upper.args[0].bounds[0] < 0 and not lower.placeholders:
        return [
            [Constraint(-lower, True)],
            *_intersect_cases(
                [[Constraint(lower)]], split(sqrt(maximum(lower, 0)), absolute(upper.args[0]), is_strict)
            ),
        ]
    if lower.op == "square" and lower.placeholders and lower.args[0].bounds[0] < 0 and not upper.placeholders:
        return _intersect_cases(
            [[Constraint(upper)]], split(absolute(lower.args[0]), sqrt(maximum(upper, 0)), is_strict)
        )
    if upper.op == "abs" and upper.placeholders:
        argument = upper.args[0]
        return [
            [Constraint(argument), *make_order_constraints(lower, argument, is_strict)],
            [Constraint(-argument, True), *make_order_constraints(lower, -argument, is_strict)],
        ]
    if upper.op == "maximum" and upper.placeholders:
        first, second = upper.args
        return split(lower, first, is_strict) + _intersect_cases(
            split(first, lower, not is_strict), split(lower, second, is_strict)
        )
    if lower.op == "minimum" and lower.placeholders:
        first, second = lower.args
        return split(first, upper, is_strict) + _intersect_cases(
            split(upper, first, not is_strict), split(second, upper, is_strict)
        )
    return [make_order_constraints(lower, upper, is_strict)]
