"""The natural interval extension of a graph (Moore, 1966), built as a graph so that it bounds many boxes at once.

An endpoint that evaluates to NaN is unknown. Endpoints are not rounded outward, so they hold up to rounding error.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import reduce
from typing import NamedTuple

from posteriori.compiler.graph import intervals
from posteriori.compiler.graph.array_ops import logsumexp, sum_elements
from posteriori.compiler.graph.elementwise import (
    equal,
    exp,
    floor,
    less,
    less_equal,
    log,
    maximum,
    minimum,
    multiply_no_nan,
    where,
)
from posteriori.compiler.graph.node import OPERATIONS, UNBOUNDED, Bounds, Node, constant, rebuild_node, walk_graph
from posteriori.compiler.graph.special import LGAMMA_ARGMIN


class Interval(NamedTuple):
    """Expressions for the endpoints of a value. `static_bounds` are the bounds that hold in every box."""

    lower: Node
    upper: Node
    static_bounds: Bounds = UNBOUNDED

    @property
    def endpoints(self) -> list[Node]:
        """The distinct endpoints: one for a value that is constant over a box, and otherwise two."""
        return list(dict.fromkeys((self.lower, self.upper)))


def _negate(x: Interval) -> Interval:
    return Interval(-x.upper, -x.lower, intervals.neg(x.static_bounds))


def _multiply(a: Interval, b: Interval) -> Interval:
    """Return the interval of a product, omitting the endpoint products that the static signs rule out."""
    if a.static_bounds[1] <= 0 and not a.static_bounds[0] >= 0:
        return _negate(_multiply(_negate(a), b))
    if b.static_bounds[1] <= 0 and not b.static_bounds[0] >= 0:
        return _negate(_multiply(a, _negate(b)))

    def list_products(side: int) -> list[Node]:
        return [
            multiply_no_nan(first, second)
            for first in (a[side : side + 1] if b.static_bounds[0] >= 0 else a.endpoints)
            for second in (b[side : side + 1] if a.static_bounds[0] >= 0 else b.endpoints)
        ]

    return Interval(reduce(minimum, list_products(0)), reduce(maximum, list_products(1)))


def _invert(x: Interval) -> Interval:
    """Return the interval of 1 / x."""
    if x.lower is x.upper or x.static_bounds[0] >= 0:
        return Interval(1 / x.upper, 1 / x.lower, (0.0, math.inf) if x.static_bounds[0] >= 0 else UNBOUNDED)
    has_pole = less(x.lower, 0) * less_equal(0, x.upper)
    return Interval(where(has_pole, -math.inf, 1 / x.upper), where(has_pole, math.inf, 1 / x.lower))


def _bound_magnitude(x: Interval) -> Interval:
    """Return the interval of |x|."""
    if x.static_bounds[0] >= 0:
        return x
    return Interval(maximum(maximum(x.lower, -x.upper), 0), maximum(-x.lower, x.upper), (0.0, math.inf))


def _bound_even_function(node: Node, x: Interval) -> Interval:
    """Return the interval of a function that increases with |x|."""
    magnitude = _bound_magnitude(x)
    return Interval(rebuild_node(node, [magnitude.lower]), rebuild_node(node, [magnitude.upper]))


def _bound_power(node: Node, base: Interval, exponent: Interval) -> Interval:
    magnitude, power = _bound_magnitude(base), node.args[1].scalar_value
    if power is not None and power % 2 == 1:
        odd_power = Interval(base.lower ** abs(power), base.upper ** abs(power))
        return odd_power if power > 0 else _invert(odd_power)
    logarithm = _multiply(exponent, Interval(log(magnitude.lower), log(magnitude.upper)))
    lower, upper = exp(logarithm.lower), exp(logarithm.upper)
    return Interval(where(less(base.lower, 0), -upper, lower) if power is None else lower, upper)


def _bound_sinusoid(node: Node, x: Interval, peak_phase: float) -> Interval:
    def contains_phase(phase: float) -> Node:
        return less(floor((x.lower - phase) / math.tau), floor((x.upper - phase) / math.tau))

    at_lower, at_upper = rebuild_node(node, [x.lower]), rebuild_node(node, [x.upper])
    return Interval(
        where(contains_phase(peak_phase + math.pi), -1, minimum(at_lower, at_upper)),
        where(contains_phase(peak_phase), 1, maximum(at_lower, at_upper)),
    )


def _bound_lgamma(node: Node, x: Interval) -> Interval:
    """Return the interval of lgamma on the positive axis, where it is convex."""
    lower, upper = maximum(x.lower, 0), maximum(x.upper, 0)
    return Interval(
        rebuild_node(node, [minimum(maximum(lower, LGAMMA_ARGMIN), upper)]),
        maximum(rebuild_node(node, [lower]), rebuild_node(node, [upper])),
    )


def _bound_log_rising(node: Node, a: Interval, k: Interval) -> Interval:
    """Return the interval of lgamma(a + k) - lgamma(a), which is increasing in a and convex in k for a, k >= 0."""
    min_a, max_a = maximum(a.lower, 0), maximum(a.upper, 0)
    counts = [maximum(count, 0) for count in k.endpoints]
    minimizing_count = minimum(maximum(counts[0], LGAMMA_ARGMIN - min_a), counts[1]) if len(counts) > 1 else counts[0]
    return Interval(
        rebuild_node(node, [min_a, minimizing_count]),
        reduce(maximum, [rebuild_node(node, [max_a, count]) for count in counts]),
    )


def _bound_where(node: Node, condition: Interval, if_true: Interval, if_false: Interval) -> Interval:
    if condition.lower is condition.upper:
        return Interval(
            where(condition.lower, if_true.lower, if_false.lower), where(condition.lower, if_true.upper, if_false.upper)
        )
    magnitude = _bound_magnitude(condition)

    def select_endpoint(combine: Callable[[Node, Node], Node], true_value: Node, false_value: Node) -> Node:
        return where(magnitude.lower, true_value, where(magnitude.upper, combine(true_value, false_value), false_value))

    return Interval(
        select_endpoint(minimum, if_true.lower, if_false.lower), select_endpoint(maximum, if_true.upper, if_false.upper)
    )


def _bound_dot(node: Node, a: Interval, b: Interval) -> Interval:
    product = _multiply(a, b)
    return Interval(sum_elements(product.lower), sum_elements(product.upper))


# The rules of the operations that are not monotone. Each takes the node and the intervals of its arguments.
INTERVAL_RULES: dict[str, Callable[..., Interval]] = {
    "mul": lambda node, a, b: _multiply(a, b),
    "multiply_no_nan": lambda node, a, b: _multiply(a, b),
    "div": lambda node, a, b: _multiply(a, _invert(b)),
    "dot": _bound_dot,
    "abs": lambda node, x: _bound_magnitude(x),
    "square": _bound_even_function,
    "power": _bound_power,
    "sin": lambda node, x: _bound_sinusoid(node, x, math.pi / 2),
    "cos": lambda node, x: _bound_sinusoid(node, x, 0.0),
    "lgamma": _bound_lgamma,
    "log_rising": _bound_log_rising,
    "where": _bound_where,
    "equal": lambda node, a, b: Interval(
        equal(a.lower, b.upper) * equal(a.upper, b.lower), less_equal(a.lower, b.upper) * less_equal(b.lower, a.upper)
    ),
}

# The monotonicity of operations whose traits do not declare it: 1 if increasing in an argument, and -1 if decreasing.
MONOTONE_DIRECTIONS: dict[str, tuple[int, ...]] = {
    "add": (1, 1),
    "sub": (1, -1),
    "neg": (-1,),
    "minimum": (1, 1),
    "maximum": (1, 1),
    "floor": (1,),
    "less": (-1, 1),
    "less_equal": (-1, 1),
    "normal_quantile": (1,),
    "gamma_quantile": (1, 1),
    "beta_quantile": (1, -1, 1),
    "log_gamma_cdf": (-1, 1),
    "log_gamma_sf": (1, -1),
    "log_beta_cdf": (-1, 1, 1),
}


def _get_monotone_directions(node: Node, arguments: list[Interval]) -> tuple[int, ...] | None:
    """Return the direction in which `node` varies with each argument, or None if it is not known to be monotone."""
    if node.op in MONOTONE_DIRECTIONS:
        return MONOTONE_DIRECTIONS[node.op]
    traits, bounds_rule = node.traits, OPERATIONS[node.op].bounds_rule
    has_fixed_indices = all(argument.lower is argument.upper for argument in arguments[1:])
    is_increasing = (
        traits.increasing_convexity
        or (traits.inverse and traits.inverse.domain == UNBOUNDED)
        or bounds_rule is intervals.union
        or (bounds_rule in (intervals.inherit_first, intervals.sum_any_count) and has_fixed_indices)
    )
    return (1,) * len(arguments) if is_increasing else None


def _bound_operation(node: Node, known: Mapping[Node, Interval]) -> Interval | None:
    """Return the interval of `node` from the `known` intervals of its descendants, or None without a rule."""
    arguments = [known[arg] for arg in node.args]
    # The shift occurs twice in a log-sum-exp and cancels, so bounding each occurrence separately would widen the
    # interval (the dependency problem).
    if node.op == "add" and node.args[0].op == "max_elements" and node is logsumexp(node.args[0].args[0]):
        terms = known[node.args[0].args[0]]
        return Interval(logsumexp(terms.lower), logsumexp(terms.upper))
    if node.op in INTERVAL_RULES:
        return INTERVAL_RULES[node.op](node, *arguments)
    directions = _get_monotone_directions(node, arguments)
    if directions is None:
        is_bounded = math.isfinite(node.bounds[1] - node.bounds[0]) and not node.plate and not node.shape
        return Interval(constant(node.bounds[0]), constant(node.bounds[1])) if is_bounded else None

    def build_endpoint(sign: int) -> Node:
        values = [x.upper if sign * direction > 0 else x.lower for x, direction in zip(arguments, directions)]
        if node.traits.domain_minimum is not None:
            values[0] = maximum(values[0], node.traits.domain_minimum)
        return rebuild_node(node, values)

    return Interval(build_endpoint(-1), build_endpoint(1))


def build_interval_extension(root: Node, box: Mapping[Node, Interval]) -> Interval | None:
    """Return expressions that bound `root` while each placeholder in `box` ranges over its interval.

    Other placeholders keep their values. Return None if an operation that depends on the box has no interval rule.
    """
    node_intervals = {leaf: interval._replace(static_bounds=leaf.bounds) for leaf, interval in box.items()}
    for node in walk_graph([root], lambda node: not node.placeholders.isdisjoint(box)):
        if node.placeholders.isdisjoint(box):
            node_intervals[node] = Interval(node, node, node.bounds)
        elif node not in node_intervals:
            interval = _bound_operation(node, node_intervals)
            if interval is None:
                return None
            node_intervals[node] = interval._replace(static_bounds=node.bounds)
    return node_intervals[root]
