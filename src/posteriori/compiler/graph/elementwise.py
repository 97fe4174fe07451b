"""Elementwise operations, each with its NumPy implementation, derivatives, bounds and algebraic simplifications.

A `_simplify_*` function returns a simpler or numerically more stable equivalent node, or None if no rewrite applies.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from posteriori.compiler.graph import intervals
from posteriori.compiler.graph.node import (
    OPERATIONS,
    SMALLEST_POSITIVE,
    UNBOUNDED,
    Bounds,
    Node,
    NodeLike,
    Operation,
    add_operation,
    as_node,
    constant,
    infer_plate,
    infer_shape,
    make_node,
    rebuild_node,
)
from posteriori.compiler.graph.traits import (
    ADDITIVE,
    BILINEAR,
    DEFAULT_TRAITS,
    SELECTING,
    SMOOTH,
    SMOOTH_POLYNOMIAL,
    STEP,
    MonotoneInverse,
    RowAccess,
    Traits,
)
from posteriori.utils.arrays import Array

NodeBuilder = Callable[..., Node]
POSITIVE_BOUNDS: Bounds = (SMALLEST_POSITIVE, math.inf)
NONNEGATIVE_BOUNDS: Bounds = (0.0, math.inf)
# Maximum number of factors for which the log of a product is expanded into a sum of logs. It bounds the graph size.
MAX_LOG_PRODUCT_FACTORS = 100
MAX_EXP_ARGUMENT = 709  # the largest integer at which `math.exp` does not overflow
MAX_LINEAR_LOG_HAZARD = -40.0  # for a hazard h with a smaller logarithm, 1 - exp(-h) rounds to h
_PRINCIPAL_ANGLES: Bounds = (-math.pi / 2, math.pi / 2)
_COMPARISON = STEP._replace(locate_break=lambda node: node.args[0] - node.args[1])
_EXTREMUM = SELECTING._replace(locate_break=_COMPARISON.locate_break)
_SINUSOID = SMOOTH_POLYNOMIAL._replace(is_periodic=True, monotone_length=math.pi / 2)


def register_elementwise(
    name: str,
    evaluate: Callable[..., Any],
    partials: Callable[..., tuple[NodeLike | None, ...]] | None,
    bounds_rule: Callable[..., Bounds] | None = None,
    simplify: Callable[..., Node | None] | None = None,
    traits: Traits = DEFAULT_TRAITS,
) -> NodeBuilder:
    """Add an elementwise operation to the operation table and return its constructor.

    An operation without a lowering rule in `codegen` is evaluated by NumPy.

    Parameters
    ----------
    name
        The unique name of the operation. It is hashed into the digests in saved files, so it must never change.
    evaluate
        The NumPy implementation, which broadcasts its arguments as a ufunc does.
    partials
        `partials(result, *arguments)` returns the derivative in each argument: a node or a number, 0 for a step
        function, or None if there is no formula. Pass None if the operation has no derivative at all.
    bounds_rule
        Maps the `(lower, upper)` bounds of the arguments to those of the result. By default the result is unbounded.
    simplify
        `simplify(*arguments)` returns an equivalent node, or None to build the operation as it is.
    traits
        The mathematical properties of the operation. `row_access` is always set to `RowAccess.SAME_ROW`.

    Returns
    -------
    Callable
        The constructor. It takes nodes or numbers, and broadcasts their plates and shapes.

    Raises
    ------
    ValueError
        If `name` is already registered.
    """

    def build(*values: NodeLike) -> Node:
        args = tuple(map(as_node, values))
        plate, shape = infer_plate(*args), infer_shape(*args)
        simplified = simplify(*args) if simplify else None
        if simplified is not None:
            return OPERATIONS["broadcast"].build(simplified, plate, shape)
        return make_node(name, args, plate, shape)

    traits = traits._replace(row_access=RowAccess.SAME_ROW)
    add_operation(name, Operation(evaluate, build, bounds_rule, partials, traits=traits, is_elementwise=True))
    return build


def _simplify_add(a: Node, b: Node) -> Node | None:
    if a.scalar_value == 0:
        return b
    if b.scalar_value == 0:
        return a
    if a.op == "neg" and a.args[0].op == b.op == "softplus" and a.args[0].args[0] is -b.args[0]:
        return b.args[0]  # logit(logistic(t)) = t
    return a - b.args[0] if b.op == "neg" else None


def _simplify_sub(a: Node, b: Node) -> Node | None:
    if a.scalar_value == 1 and b.op == "logistic":
        return logistic(-b.args[0])
    if a.op == "add" and b in a.args and math.isfinite(b.scalar_value or 0):
        return a.args[1 - a.args.index(b)]  # (lower + exp(u)) - lower would lose precision
    if b.scalar_value == 0:
        return a
    if a.scalar_value == 0:
        return -b
    return a + b.args[0] if b.op == "neg" else None


def _simplify_mul(a: Node, b: Node) -> Node | None:
    if a.scalar_value == 1:
        return b
    if b.scalar_value == 1:
        return a
    if a.scalar_value == -1:
        return -b
    return -a if b.scalar_value == -1 else None


def _simplify_multiply_no_nan(weight: Node, x: Node) -> Node | None:
    if weight.scalar_value == 0 or x.scalar_value == 0:
        return constant(0)
    is_nonzero = weight.bounds[0] > 0 or weight.bounds[1] < 0
    return weight * x if (is_nonzero and not weight.placeholders) or math.isfinite(x.scalar_value or math.nan) else None


def _evaluate_multiply_no_nan(weight: Array, x: Array) -> Array:
    product = weight * x
    return np.where(weight == 0, 0.0, product) if product.size and np.isnan(product.min()) else product


def _simplify_power(a: Node, b: Node) -> Node | None:
    builders_by_exponent = {
        0: lambda: constant(1),
        1: lambda: a,
        2: lambda: square(a),
        0.5: lambda: sqrt(a),
        -1: lambda: 1 / a,
    }
    if b.scalar_value in builders_by_exponent:
        return builders_by_exponent[b.scalar_value]()
    return exp(b * a.args[0]) if a.op == "exp" else None


def _has_too_many_factors(x: Node) -> bool:
    """Return True if `x` expands to too many factors. Shared subexpressions can make their count exponential."""
    pending = [x]
    for _ in range(MAX_LOG_PRODUCT_FACTORS):
        while pending and pending[-1].op not in ("mul", "div"):
            pending.pop()
        if not pending:
            return False
        pending += pending.pop().args
    return True


def _match_one_plus_exp(x: Node) -> Node | None:
    """Return exp(t) if `x` is 1 + exp(t), a form that overflows where its logarithm and its ratios are finite."""
    terms = [arg for arg in x.args if arg.scalar_value != 1] if x.op == "add" and x.placeholders else []
    return terms[0] if len(terms) == 1 and terms[0].op == "exp" else None


def match_logistic(numerator: Node, denominator: Node) -> Node | None:
    """Return `numerator / denominator` in terms of `logistic`, or None if it is not an expanded logistic function.

    The forms are `c / (1 + exp(t))`, and `a / (a + b)` for positive `a` and `b` of which one is an exponential.
    """
    if denominator.op != "add" or not denominator.placeholders:
        return None
    if numerator in denominator.args:
        terms = numerator, denominator.args[1 - denominator.args.index(numerator)]
        if all(term.bounds[0] > 0 for term in terms) and any(term.op == "exp" for term in terms):
            log_numerator, log_other_term = (term.args[0] if term.op == "exp" else log(term) for term in terms)
            return logistic(log_numerator - log_other_term)
    exponential = _match_one_plus_exp(denominator)
    return numerator * logistic(-exponential.args[0]) if exponential and numerator.op != "exp" else None


def _simplify_div(a: Node, b: Node) -> Node | None:
    if b.scalar_value == 1:
        return a
    if a.op == b.op == "logistic" and b.args[0] is -a.args[0]:
        return exp(a.args[0])  # the odds p / (1 - p) of p = logistic(t) are exp(t)
    # A ratio that all rows share is not rewritten, since its form determines the sufficient statistics in saved files.
    return match_logistic(a, b) if b.plate or _match_one_plus_exp(b) is a else None


def _simplify_log(x: Node) -> Node | None:
    """Push a logarithm toward the leaves, so that an intermediate value such as exp(-2000) cannot underflow."""
    if not x.placeholders or _has_too_many_factors(x):
        return None
    a, b = (x.args[0], x.args[-1]) if x.args else (x, x)
    if x.op == "exp":
        return a
    if x.op == "logistic":
        return -softplus(-a)
    if x.op == "sqrt":
        return 0.5 * log(a)
    if x.op == "square":
        return 2 * log(absolute(a))
    if x.op == "power" and a.bounds[0] >= 0:
        return multiply_no_nan(b, log(a))
    if x.op in ("mul", "div") and (a.bounds[0] > 0 or b.bounds[0] > 0):
        return log(a) + log(b) if x.op == "mul" else log(a) - log(b)
    if x.op == "sub" and a.scalar_value == 1:
        return log1p(-b)
    if exponential := _match_one_plus_exp(x):
        return log1p(exponential)
    if x.op == "where":
        return where(a, log(x.args[1]), log(b))
    if x.op == "stack":
        return rebuild_node(x, map(log, x.args))
    is_rearrangement = x.op in ("take", "gather", "to_rows", "to_vector", "broadcast_shape", "broadcast_plate")
    if is_rearrangement and a.op in ("exp", "logistic", "stack"):
        return rebuild_node(x, [log(a), *x.args[1:]])
    return None


def _simplify_log1p(x: Node) -> Node | None:
    if x.op == "neg" and x.args[0].op == "logistic":
        return -softplus(x.args[0].args[0])
    if x.op == "neg" and (p := x.args[0]).op == "sub" and p.args[0].scalar_value == 1 and p.args[1].op == "placeholder":
        return log(p.args[1])
    return softplus(x.args[0]) if x.op == "exp" else None


def _evaluate_softplus(x: Array) -> Array:
    return np.log1p(np.exp(-np.abs(x))) + np.maximum(x, 0.0)


def _evaluate_logaddexp(a: Array, b: Array) -> Array:
    larger = np.maximum(a, b)
    return larger + np.log1p(np.exp(np.fmin(np.minimum(a, b) - larger, 0.0)))


def _evaluate_log_exponential_cdf(log_hazard: Array) -> Array:
    hazard = np.exp(log_hazard)
    small_hazard_value = np.where(log_hazard < MAX_LINEAR_LOG_HAZARD, log_hazard, np.log(-np.expm1(-hazard)))
    return np.where(log_hazard < 0, small_hazard_value, np.log1p(-np.exp(-hazard)))


def _differentiate_log_exponential_cdf(_: Node, log_hazard: Node) -> tuple[Node]:
    hazard = exp(minimum(maximum(log_hazard, MAX_LINEAR_LOG_HAZARD), math.log(MAX_EXP_ARGUMENT)))
    return (hazard / expm1(hazard),)


def _sort_by_bounds(a: Node, b: Node) -> tuple[Node | None, Node | None]:
    """Return (smaller, larger) if the bounds determine the order, and otherwise (None, None)."""
    if a is b or a.bounds[1] <= b.bounds[0]:
        return a, b
    return (b, a) if b.bounds[1] <= a.bounds[0] else (None, None)


def _register_comparison(name: str, compare: Callable[[Any, Any], Any]) -> NodeBuilder:
    """Register `<` or `<=` as an operation with values 0 and 1, folded to a constant if the bounds determine it."""

    def simplify(a: Node, b: Node) -> Node | None:
        if compare(a.bounds[1], b.bounds[0]) or (a.op == "logistic" and a.placeholders and b.scalar_value == 1):
            return constant(1)
        if b.op == "logistic" and b.placeholders and a.scalar_value == 1:  # logistic(t) < 1 in exact arithmetic
            return constant(0)
        return constant(0) if a.bounds[0] > b.bounds[1] else None

    return register_elementwise(
        name, lambda a, b: compare(a, b).astype(float), lambda *_: (0, 0), lambda *_: (0.0, 1.0), simplify, _COMPARISON
    )


def _simplify_where(condition: Node, if_true: Node, if_false: Node) -> Node | None:
    if if_true is if_false or condition.bounds[0] > 0 or condition.bounds[1] < 0:
        return if_true
    return if_false if condition.scalar_value == 0 else None


add = register_elementwise("add", np.add, lambda y, a, b: (1, 1), intervals.add, _simplify_add, traits=ADDITIVE)
sub = register_elementwise("sub", np.subtract, lambda y, a, b: (1, -1), intervals.sub, _simplify_sub, traits=ADDITIVE)
mul = register_elementwise("mul", np.multiply, lambda y, a, b: (b, a), intervals.mul, _simplify_mul, traits=BILINEAR)
div = register_elementwise(
    "div", np.divide, lambda y, a, b: (1 / b, -y / b), intervals.div, _simplify_div, traits=SMOOTH
)
neg = register_elementwise(
    "neg",
    np.negative,
    lambda y, x: (-1,),
    intervals.neg,
    lambda x: x.args[0] if x.op == "neg" else None,
    traits=ADDITIVE,
)
# A product in which a zero first factor overrides infinity and NaN, as in 0 log 0 or a row that is masked out.
multiply_no_nan = register_elementwise(
    "multiply_no_nan",
    _evaluate_multiply_no_nan,
    lambda y, w, x: (x, w),
    intervals.mul,
    _simplify_multiply_no_nan,
    traits=BILINEAR,
)
power = register_elementwise(
    "power",
    np.power,
    lambda y, a, b: (multiply_no_nan(b, a ** (b - 1)), multiply_no_nan(y, log(a))),
    intervals.power,
    _simplify_power,
    traits=SMOOTH,
)
square: NodeBuilder = register_elementwise(
    "square",
    np.square,
    lambda y, x: (2 * x,),
    intervals.square,
    traits=SMOOTH_POLYNOMIAL._replace(
        preserves_integers=True,
        inverse=MonotoneInverse(lambda y: sqrt(y), NONNEGATIVE_BOUNDS, NONNEGATIVE_BOUNDS),
    ),
)
sqrt: NodeBuilder = register_elementwise(
    "sqrt",
    np.sqrt,
    lambda y, x: (0.5 / y,),
    intervals.make_increasing_rule(math.sqrt, NONNEGATIVE_BOUNDS, NONNEGATIVE_BOUNDS),
    lambda x: exp(0.5 * x.args[0]) if x.op == "exp" else None,
    traits=SMOOTH_POLYNOMIAL._replace(
        increasing_convexity=-1,
        inverse=MonotoneInverse(square, NONNEGATIVE_BOUNDS),
        domain_minimum=0,
    ),
)
exp: NodeBuilder = register_elementwise(
    "exp",
    np.exp,
    lambda y, x: (y,),
    intervals.exp,
    traits=SMOOTH._replace(increasing_convexity=1, inverse=MonotoneInverse(lambda y: log(y), NONNEGATIVE_BOUNDS)),
)
log: NodeBuilder = register_elementwise(
    "log",
    np.log,
    lambda y, x: (1 / x,),
    intervals.log,
    _simplify_log,
    traits=SMOOTH_POLYNOMIAL._replace(increasing_convexity=-1, inverse=MonotoneInverse(exp), domain_minimum=0),
)
expm1: NodeBuilder = register_elementwise(
    "expm1",
    np.expm1,
    lambda y, x: (y + 1,),
    intervals.make_increasing_rule(math.expm1, UNBOUNDED, (-1.0, math.inf)),
    traits=SMOOTH._replace(inverse=MonotoneInverse(lambda y: log1p(y), (-1.0, math.inf))),
)
log1p: NodeBuilder = register_elementwise(
    "log1p",
    np.log1p,
    lambda y, x: (1 / (1 + x),),
    intervals.make_increasing_rule(math.log1p, (-1.0, math.inf)),
    _simplify_log1p,
    traits=SMOOTH_POLYNOMIAL._replace(increasing_convexity=-1, inverse=MonotoneInverse(expm1), domain_minimum=-1),
)
logistic: NodeBuilder = register_elementwise(
    "logistic",
    lambda x: 1 / (1 + np.exp(-x)),
    lambda y, x: (y * logistic(-x),),
    intervals.make_increasing_rule(
        lambda x: 1 / (1 + math.exp(min(-x, MAX_EXP_ARGUMENT))), UNBOUNDED, (SMALLEST_POSITIVE, 1.0)
    ),
    traits=SMOOTH_POLYNOMIAL._replace(inverse=MonotoneInverse(lambda y: log(y) - log1p(-y), (0.0, 1.0))),
)
softplus = register_elementwise(  # log(1 + exp(x))
    "softplus",
    _evaluate_softplus,
    lambda y, x: (logistic(x),),
    intervals.make_increasing_rule(lambda x: max(x, 0) + math.log1p(math.exp(-abs(x))), UNBOUNDED, POSITIVE_BOUNDS),
    traits=SMOOTH_POLYNOMIAL._replace(
        increasing_convexity=1,
        inverse=MonotoneInverse(lambda y: y + log1mexp(-y), NONNEGATIVE_BOUNDS),
    ),
)
logaddexp = register_elementwise(
    "logaddexp",
    _evaluate_logaddexp,
    lambda y, a, b: (exp(a - y), exp(b - y)),
    lambda a, b: (max(a[0], b[0]), max(a[1], b[1]) + 1),
    lambda a, b: b if a.scalar_value == -math.inf else a if b.scalar_value == -math.inf else None,
    traits=SMOOTH_POLYNOMIAL._replace(increasing_convexity=1),
)
log_exponential_cdf = register_elementwise(  # log(1 - exp(-exp(x))), the log of the inverse complementary log-log link
    "log_exponential_cdf",
    _evaluate_log_exponential_cdf,
    _differentiate_log_exponential_cdf,
    lambda x: (min(x[0], 0.0) - 1, min(x[1], 0.0)),
    traits=SMOOTH_POLYNOMIAL._replace(
        increasing_convexity=-1, inverse=MonotoneInverse(lambda y: log(-log1mexp(y)), (-math.inf, 0.0))
    ),
)
# `log_near_one(y, p)` is y = log(1 - p), recomputed from `p` where p < 0.5, because y has only absolute accuracy.
# Its two branches are equal, so it is smooth.
log_near_one = register_elementwise(
    "log_near_one",
    lambda y, p: np.where(p < 0.5, np.log1p(-p), y),
    lambda _, y, p: (1 - less(p, 0.5), where(less(p, 0.5), 1 / (p - 1), 0)),
    lambda y, p: (min(y[0], -math.log(2)), max(y[1], math.log1p(-min(p[0], 0.5)))),
    traits=SMOOTH_POLYNOMIAL,
)
absolute = register_elementwise(
    "abs",
    np.abs,
    lambda y, x: (where(less(x, 0), -1, 1),),
    intervals.absolute,
    lambda x: x if x.bounds[0] >= 0 else None,
    traits=SELECTING._replace(has_flat_regions=False, locate_break=lambda node: node.args[0]),
)
floor: NodeBuilder = register_elementwise(
    "floor",
    np.floor,
    lambda y, x: (0,),
    intervals.make_increasing_rule(math.floor),
    traits=STEP._replace(locate_break=lambda node: node.args[0] - floor(node.args[0]), monotone_length=1.0),
)
sin = register_elementwise("sin", np.sin, lambda y, x: (cos(x),), lambda _: (-1.0, 1.0), traits=_SINUSOID)
cos: NodeBuilder = register_elementwise("cos", np.cos, lambda y, x: (-sin(x),), lambda _: (-1.0, 1.0), traits=_SINUSOID)
tan: NodeBuilder = register_elementwise(
    "tan",
    np.tan,
    lambda y, x: (1 + square(y),),
    traits=_SINUSOID._replace(
        has_polynomial_growth=False, inverse=MonotoneInverse(lambda y: atan(y), domain=_PRINCIPAL_ANGLES)
    ),
)
atan: NodeBuilder = register_elementwise(
    "atan",
    np.arctan,
    lambda y, x: (1 / (1 + square(x)),),
    intervals.make_increasing_rule(math.atan, UNBOUNDED, _PRINCIPAL_ANGLES),
    traits=SMOOTH_POLYNOMIAL._replace(inverse=MonotoneInverse(tan, _PRINCIPAL_ANGLES)),
)
tanh = register_elementwise(
    "tanh",
    np.tanh,
    lambda y, x: (1 - square(y),),
    intervals.make_increasing_rule(math.tanh, UNBOUNDED, (-1.0, 1.0)),
    traits=SMOOTH_POLYNOMIAL._replace(inverse=MonotoneInverse(lambda y: 0.5 * (log1p(y) - log1p(-y)), (-1.0, 1.0))),
)
minimum = register_elementwise(
    "minimum",
    np.minimum,
    lambda y, a, b: (less(a, b), less_equal(b, a)),
    lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    lambda a, b: _sort_by_bounds(a, b)[0],
    traits=_EXTREMUM,
)
maximum = register_elementwise(
    "maximum",
    np.maximum,
    lambda y, a, b: (less(b, a), less_equal(a, b)),
    lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    lambda a, b: _sort_by_bounds(a, b)[1],
    traits=_EXTREMUM,
)
less: NodeBuilder = _register_comparison("less", np.less)
less_equal: NodeBuilder = _register_comparison("less_equal", np.less_equal)
equal = register_elementwise(
    "equal", lambda a, b: np.equal(a, b).astype(float), lambda *_: (0, 0), lambda *_: (0.0, 1.0), traits=_COMPARISON
)
where: NodeBuilder = register_elementwise(
    "where",
    np.where,
    lambda y, test, a, b: (0, 1 - equal(test, 0), equal(test, 0)),
    lambda _, a, b: intervals.union(a, b),
    _simplify_where,
    traits=SMOOTH_POLYNOMIAL._replace(has_flat_regions=True),
)


def xlogy(weight: NodeLike, x: NodeLike) -> Node:
    """Return weight * log(x), which is 0 wherever `weight` is 0."""
    return multiply_no_nan(weight, log(x))


def log1mexp(x: NodeLike) -> Node:
    """Return log(1 - exp(x)) for x <= 0, switching formulas at -log(2) to preserve precision (Maechler, 2012)."""
    x = as_node(x)
    return where(less(x, -math.log(2)), log1p(-exp(x)), log(-expm1(x)))


def add_n(terms: list[Node]) -> Node:
    """Return the sum of `terms` from left to right, or 0 if there are none."""
    return sum(terms, constant(0))
