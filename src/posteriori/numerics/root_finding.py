"""Inverts the tail probabilities of many distributions at once, by the secant method safeguarded with bisection."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from posteriori.numerics.incomplete_gamma_beta import approximate_normal_quantile
from posteriori.utils.arrays import Array

# The iteration limit of the root search; enough to expand the bracket and then bisect all 64 bits.
MAX_ITERATIONS = 200
# After this many secant iterations every second step bisects, which guarantees progress.
INITIAL_SECANT_ITERATIONS = 8
# After this iteration, bisection halves the range of bit patterns, in case the magnitude of the root is unknown.
MAX_ARITHMETIC_BISECTION_ITERATION = 12
# The relative tolerance on a probability, so that rounding cannot move a discrete quantile to the next step of the cdf.
DISCRETE_PROBABILITY_RTOL = 1e-12
MAX_BRACKET_PRECISION_RATIO = 8  # a bracket has converged if its z-score width is at most this times `precision`
# The largest exponent of the power of 2 that expands the bracket; keeps it finite.
MAX_EXPANSION_EXPONENT = 900
# The largest magnitude of a trial point, just below the overflow of a double.
MAX_ABSCISSA = 1e308


def approximate_z_score(p: Array) -> Array:
    """Return a monotone approximation of the standard normal quantile of p, accurate for p <= 0.5."""
    return approximate_normal_quantile(np.log(np.minimum(p, 1.0)))


def _compute_ordinal_midpoint(low: Array, high: Array) -> Array:
    """Return the median of all doubles between `low` and `high`, which bisects the range of their exponents."""

    def convert_ordinal(bits: Array) -> Array:
        return np.where(bits < 0, np.int64(-(2**63)) - bits, bits)

    low_ordinal, high_ordinal = convert_ordinal(low.view(np.int64)), convert_ordinal(high.view(np.int64))
    return convert_ordinal((low_ordinal >> 1) + (high_ordinal >> 1) + (low_ordinal & high_ordinal & 1)).view(float)


def solve_quantile(
    tail: Callable[[Array], Array],
    p: Array,
    upper: bool,
    center: Array,
    scale: Array,
    is_integer: bool,
    precision: Callable[[], Array],
) -> Array:
    """Return the smallest x with `tail(x) >= p`, or with `tail(x) <= p` if `upper`.

    The search starts from a normal approximation with `center` and `scale`. It stops when the z-score of `tail(x)` is
    within `precision()` of that of p, or when the bracket collapses onto a jump. Finished elements are passed to `tail`
    as NaN, which it must skip.
    """
    sign = -1.0 if upper else 1.0
    target_z_score = sign * approximate_z_score(p * (1 - sign * DISCRETE_PROBABILITY_RTOL * is_integer))
    x = center + scale * target_z_score
    low, high = np.full(x.shape, -np.inf), np.full(x.shape, np.inf)
    result = np.full(x.shape, np.nan)
    residual_low, residual_high = low.copy(), high.copy()
    previous_x, previous_residual = result.copy(), result.copy()
    x = np.rint(x) if is_integer else x
    for iteration in range(MAX_ITERATIONS):
        residual = sign * approximate_z_score(tail(x)) - target_z_score
        low, residual_low = np.where(residual < 0, x, low), np.where(residual < 0, residual, residual_low)
        high, residual_high = np.where(residual >= 0, x, high), np.where(residual >= 0, residual, residual_high)
        inverse_slope = (x - previous_x) / (residual - previous_residual)
        secant_x = x - residual * np.where(inverse_slope > 0, inverse_slope, scale if not iteration else np.nan)
        is_bracketed = (secant_x > low) & (secant_x < high)
        is_collapsed = high <= (low + 1 if is_integer else np.nextafter(low, np.inf))
        is_narrow = residual_high - residual_low <= MAX_BRACKET_PRECISION_RATIO * precision()
        is_close = (np.abs(residual) <= precision()) | is_narrow
        is_converged = ~np.isnan(residual) & (is_collapsed | (is_close & (not is_integer)))
        result = np.where(is_converged, np.where(is_collapsed, high, np.where(is_bracketed, secant_x, x)), result)
        expansion = (np.abs(x - center) + scale) * 2.0 ** min(2 ** (iteration // 2) - 1, MAX_EXPANSION_EXPONENT)
        bisection_x = (
            _compute_ordinal_midpoint(low, high)
            if iteration > MAX_ARITHMETIC_BISECTION_ITERATION and not is_integer
            else low / 2 + high / 2
        )
        bisection_x = np.where(np.isinf(low), high - expansion, np.where(np.isinf(high), low + expansion, bisection_x))
        bisection_x = bisection_x.clip(-MAX_ABSCISSA, MAX_ABSCISSA)
        previous_x, previous_residual = x, residual
        allows_secant = iteration < INITIAL_SECANT_ITERATIONS or iteration % 2 == 0
        x = np.where(is_bracketed & allows_secant, secant_x, bisection_x)
        x = np.where(is_converged | np.isnan(residual), np.nan, np.rint(x).clip(low + 1, high - 1) if is_integer else x)
        if np.isnan(x).all():
            break
    return result
