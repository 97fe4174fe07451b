"""Special functions as graph operations: the gamma family, log cdfs and quantiles.

Only the incomplete gamma and beta functions and the quantiles import SciPy, when they are evaluated.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from posteriori.compiler.graph import intervals
from posteriori.compiler.graph.elementwise import (
    NONNEGATIVE_BOUNDS,
    NodeBuilder,
    add_n,
    exp,
    less,
    log,
    log1p,
    minimum,
    register_elementwise,
    softplus,
    sqrt,
    square,
    where,
    xlogy,
)
from posteriori.compiler.graph.node import UNBOUNDED, UNDEFINED_BOUNDS, Bounds, Node, NodeLike, as_node, constant
from posteriori.compiler.graph.traits import SMOOTH, SMOOTH_POLYNOMIAL
from posteriori.numerics import gamma_functions, incomplete_gamma_beta
from posteriori.numerics.gamma_functions import (
    ASYMPTOTIC_THRESHOLD,
    LOG_SQRT_TWO_PI,
    TRIGAMMA_COEFFICIENTS,
    apply_in_chunks,
    polyval,
)
from posteriori.utils.arrays import Array

NONPOSITIVE_BOUNDS: Bounds = (-math.inf, 0.0)
LGAMMA_ARGMIN = 1.4616321449683623  # where lgamma attains its minimum on the positive axis
# Absolute margin by which the interval bounds of lgamma are widened to cover rounding error.
LGAMMA_BOUNDS_ATOL = 1e-14
# Minimum a at which the derivative of log_rising(a, k) uses an asymptotic series. It balances the truncation error of
# the series against cancellation in a difference of digammas.
MIN_LOG_RISING_SERIES_ARGUMENT = 1e3
# For x below this value, the derivative of log_ndtr(x) uses the asymptotic series of the inverse Mills ratio. The
# threshold balances the truncation error of the series against cancellation in the direct formula.
MAX_LOG_NDTR_SERIES_ARGUMENT = -40
# Relative step size of a central difference. A step near the cube root of machine epsilon minimizes the sum of
# truncation error and rounding error.
CENTRAL_DIFFERENCE_RELATIVE_STEP = 1e-5


def _evaluate_without_warnings(function: Callable[..., Array], *arguments: float) -> float:
    with np.errstate(all="ignore"):
        return float(function(*arguments))


def _compute_lgamma_bounds(x: Bounds) -> Bounds:
    if x[0] < 0:
        return UNBOUNDED
    at_lower, at_upper, min_value = (
        _evaluate_without_warnings(gamma_functions.lgamma, point) for point in (*x, min(max(LGAMMA_ARGMIN, x[0]), x[1]))
    )
    return min_value - LGAMMA_BOUNDS_ATOL, max(at_lower, at_upper) + LGAMMA_BOUNDS_ATOL


def _compute_log_rising_bounds(a: Bounds, k: Bounds) -> Bounds:
    if a[0] < 0 or k[0] < 0:
        return UNDEFINED_BOUNDS
    return NONNEGATIVE_BOUNDS if a[0] >= 2 else UNBOUNDED


def _differentiate_log_rising(y: Node, a: Node, k: Node) -> tuple[Node, Node]:
    # A difference of digammas cancels for large a, so their asymptotic series are subtracted term by term.
    fraction = k / (a + k)
    series = log1p(k / a) + fraction / a * (0.5 + (2 - fraction) / (12 * a))
    return where(less(a, MIN_LOG_RISING_SERIES_ARGUMENT), digamma(a + k) - digamma(a), series), digamma(a + k)


def _differentiate_trigamma(y: Node, x: Node) -> tuple[Node]:
    """Return the tetragamma function, by the recurrence relation followed by the asymptotic series."""
    inverse = 1 / (x + ASYMPTOTIC_THRESHOLD)
    coefficients = [(2 * (len(TRIGAMMA_COEFFICIENTS) - i) + 1) * c for i, c in enumerate(TRIGAMMA_COEFFICIENTS)]
    series = square(inverse) * (1 + inverse * (1 + inverse * polyval(coefficients, square(inverse))))
    return (-series - 2 * add_n([(x + step) ** -3 for step in range(int(ASYMPTOTIC_THRESHOLD))]),)


def _differentiate_log_ndtr(y: Node, x: Node) -> tuple[Node]:
    # In the far left tail the exponent suffers cancellation, so the asymptotic inverse Mills ratio is used.
    series = -x * polyval((706, -74, 10, -2, 1, 1), 1 / square(x))
    return (where(less(x, MAX_LOG_NDTR_SERIES_ARGUMENT), series, exp(-0.5 * square(x) - LOG_SQRT_TWO_PI - y)),)


lgamma: NodeBuilder = register_elementwise(
    "lgamma", gamma_functions.lgamma, lambda y, x: (digamma(x),), _compute_lgamma_bounds, traits=SMOOTH
)
digamma: NodeBuilder = register_elementwise(
    "digamma",
    gamma_functions.digamma,
    lambda y, x: (trigamma(x),),
    intervals.make_increasing_rule(partial(_evaluate_without_warnings, gamma_functions.digamma), NONNEGATIVE_BOUNDS),
    traits=SMOOTH_POLYNOMIAL,
)
trigamma: NodeBuilder = register_elementwise(
    "trigamma",
    gamma_functions.trigamma,
    _differentiate_trigamma,
    lambda x: NONNEGATIVE_BOUNDS if x[0] >= 0 else UNDEFINED_BOUNDS,
    traits=SMOOTH_POLYNOMIAL,
)
log_rising: NodeBuilder = register_elementwise(  # lgamma(a + k) - lgamma(a)
    "log_rising",
    gamma_functions.log_rising,
    _differentiate_log_rising,
    _compute_log_rising_bounds,
    lambda a, k: constant(0) if k.scalar_value == 0 else log(a) if k.scalar_value == 1 else None,
    traits=SMOOTH_POLYNOMIAL,
)
log_ndtr: NodeBuilder = register_elementwise(  # log P(Z <= x) for a standard normal Z
    "log_ndtr",
    gamma_functions.log_ndtr,
    _differentiate_log_ndtr,
    intervals.make_increasing_rule(
        partial(_evaluate_without_warnings, gamma_functions.log_ndtr), UNBOUNDED, NONPOSITIVE_BOUNDS
    ),
    traits=SMOOTH_POLYNOMIAL._replace(increasing_convexity=-1),
)


def log_beta(first: NodeLike, second: NodeLike) -> Node:
    """Return log B(first, second), accurately even if one argument is very large.

    If both arguments depend on placeholders, only `second` may be the large one.
    """
    a, b = as_node(first), as_node(second)
    if not a.placeholders and not b.placeholders:
        a, b = where(less(a, b), a, b), where(less(a, b), b, a)
    elif not b.placeholders:
        a, b = b, a
    return lgamma(a) - log_rising(b, a)


def log_choose(n: Node, k: Node) -> Node:
    """Return the log of the binomial coefficient, without cancellation for large `n`."""
    smaller_count = minimum(k, n - k)
    return log_rising(n - smaller_count + 1, smaller_count) - lgamma(smaller_count + 1)


def central_difference(function: Callable[[Node], Node], shape: Node) -> Node:
    """Return the central-difference derivative of `function` in a positive `shape` parameter."""
    step = CENTRAL_DIFFERENCE_RELATIVE_STEP * minimum(shape, sqrt(shape))
    upper_shape, lower_shape = shape + step, shape - step
    return (function(upper_shape) - function(lower_shape)) / (upper_shape - lower_shape)


def _log_gamma_density(a: Node, x: Node) -> Node:
    return xlogy(a - 1, x) - x - lgamma(a)


def _log_logit_beta_density(a: Node, b: Node, t: Node) -> Node:
    return -a * softplus(-t) - b * softplus(t) - log_beta(a, b)


def _log_logistic_density(log_odds: Node) -> Node:
    return -softplus(log_odds) - softplus(-log_odds)


def _make_shape_parameter_bounds_rule(shape_count: int, image: Bounds) -> Callable[..., Bounds]:
    """Return the bounds rule of a function that is defined if its first `shape_count` arguments are nonnegative."""
    return lambda *bounds: image if all(lower >= 0 for lower, _ in bounds[:shape_count]) else UNDEFINED_BOUNDS


log_gamma_cdf: NodeBuilder = register_elementwise(  # log P(X <= x) for X ~ Gamma(a, 1)
    "log_gamma_cdf",
    partial(apply_in_chunks, incomplete_gamma_beta.log_gamma_cdf),
    lambda y, a, x: (central_difference(lambda a: log_gamma_cdf(a, x), a), exp(_log_gamma_density(a, x) - y)),
    _make_shape_parameter_bounds_rule(2, NONPOSITIVE_BOUNDS),
    traits=SMOOTH_POLYNOMIAL,
)
log_gamma_sf: NodeBuilder = register_elementwise(
    "log_gamma_sf",
    partial(apply_in_chunks, incomplete_gamma_beta.log_gamma_sf),
    lambda y, a, x: (central_difference(lambda a: log_gamma_sf(a, x), a), -exp(_log_gamma_density(a, x) - y)),
    _make_shape_parameter_bounds_rule(2, NONPOSITIVE_BOUNDS),
    traits=SMOOTH_POLYNOMIAL,
)
log_beta_cdf: NodeBuilder = (
    register_elementwise(  # log P(logit(X) <= t) for X ~ Beta(a, b); the other tail is that of (b, a, -t)
        "log_beta_cdf",
        partial(apply_in_chunks, incomplete_gamma_beta.log_beta_cdf),
        lambda y, a, b, t: (
            central_difference(lambda a: log_beta_cdf(a, b, t), a),
            central_difference(lambda b: log_beta_cdf(a, b, t), b),
            exp(_log_logit_beta_density(a, b, t) - y),
        ),
        _make_shape_parameter_bounds_rule(2, NONPOSITIVE_BOUNDS),
        traits=SMOOTH_POLYNOMIAL,
    )
)

# The quantiles take a probability as its log odds, which is accurate in both tails.
normal_quantile: NodeBuilder = register_elementwise(
    "normal_quantile",
    incomplete_gamma_beta.normal_quantile,
    lambda z, log_odds: (exp(_log_logistic_density(log_odds) + 0.5 * square(z) + LOG_SQRT_TWO_PI),),
    traits=SMOOTH_POLYNOMIAL,
)
gamma_quantile: NodeBuilder = register_elementwise(
    "gamma_quantile",
    partial(apply_in_chunks, incomplete_gamma_beta.gamma_quantile),
    lambda x, a, log_odds: (
        central_difference(lambda a: gamma_quantile(a, log_odds), a),
        exp(_log_logistic_density(log_odds) - _log_gamma_density(a, x)),
    ),
    _make_shape_parameter_bounds_rule(1, NONNEGATIVE_BOUNDS),
    traits=SMOOTH_POLYNOMIAL,
)
beta_quantile: NodeBuilder = register_elementwise(  # the logit of the quantile
    "beta_quantile",
    partial(apply_in_chunks, incomplete_gamma_beta.beta_quantile),
    lambda t, a, b, log_odds: (
        central_difference(lambda a: beta_quantile(a, b, log_odds), a),
        central_difference(lambda b: beta_quantile(a, b, log_odds), b),
        exp(_log_logistic_density(log_odds) - _log_logit_beta_density(a, b, t)),
    ),
    _make_shape_parameter_bounds_rule(2, UNBOUNDED),
    traits=SMOOTH_POLYNOMIAL,
)
