"""The logs of the regularized incomplete gamma and beta functions, and their inverses, on flat arrays.

SciPy, imported on first use, computes the bulk of each distribution, and continued fractions compute the tails where it
underflows. Probabilities are passed as log odds, which keep their precision near both 0 and 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from posteriori.numerics.gamma_functions import (
    ASYMPTOTIC_THRESHOLD,
    LOG_SQRT_TWO_PI,
    lgamma,
    log_ndtr,
    log_rising,
    polyval,
    stirling_error,
)
from posteriori.utils.arrays import Array
from posteriori.utils.threads import serial_matmul

# The smallest tail probability taken from SciPy, whose intermediate values underflow before its results do.
MIN_SCIPY_PROBABILITY = 1e-200
# The largest absolute log odds passed to SciPy's inverses, which are unreliable further into the tails.
MAX_SCIPY_LOG_ODDS = 100.0
_TABLE_NODE_COUNT = 32  # Chebyshev nodes per axis of a beta quantile table
# The minimum number of beta quantiles that amortizes building a Chebyshev table.
_MIN_TABLE_QUANTILE_COUNT = 1500
_ONE_PLUS_EPSILON = 1 + 2.0**-52  # moves an integer to a neighboring non-integer double
# The number of quantiles interpolated per chunk, small enough that the Chebyshev terms fit the CPU cache.
_TABLE_CHUNK_SIZE = 4096
_SIGN_BIT = np.int64(-(1 << 63))

# The maximum number of bisection steps: 64 for the bits of a double, and 64 for expanding an integer search.
MAX_BISECTION_ITERATIONS = 128
# The maximum number of terms of a continued fraction. It is a safeguard: the fractions are used only in the tails,
# where they converge quickly.
MAX_FRACTION_TERMS = 1000
# The relative convergence tolerance of a continued fraction: a few units of rounding error.
FRACTION_RTOL = 1e-15
# Below this value of |x - a| / (x + a), the deviance is computed by its series to avoid cancellation (Loader, 2000).
MAX_DEVIANCE_SERIES_RATIO = 0.1
# Above this log probability, a tail is computed as the complement of the other tail, to keep relative accuracy.
MAX_DIRECT_LOG_PROBABILITY = -0.01
# The x at which log(1 - exp(x)) switches between log1p and expm1: about -log(2), where they are equally accurate.
LOG1MEXP_CROSSOVER = -0.7
MAX_SQUARABLE = 1e100  # larger magnitudes take a limiting form, so that their squares cannot overflow
# Below this z-score, the inverse Mills ratio pdf / cdf would lose digits, so its limit -z is used.
MIN_MILLS_RATIO_Z = -1e3
SMALLEST_SUBNORMAL = 5e-324

# Above this gamma shape, SciPy truncates its series too early in the lower tail.
MAX_SCIPY_GAMMA_SHAPE = 1e4
# For a shape above MAX_SCIPY_GAMMA_SHAPE, SciPy's gamma cdf is used only down to this many standard deviations below
# the mean.
MAX_SCIPY_GAMMA_SDS = 4
# For a shape above MAX_SCIPY_GAMMA_SHAPE, SciPy's gamma quantile is used only down to these log odds.
MIN_SCIPY_GAMMA_LOG_ODDS = -10
# SciPy's beta cdf loses digits for integer shapes if one is below this and the other above LARGE_INTEGER_SHAPE.
SMALL_INTEGER_SHAPE = 41
# If one beta shape is above this, another below SMALL_INTEGER_SHAPE is perturbed to a non-integer for SciPy's cdf.
LARGE_INTEGER_SHAPE = 100
# Above this beta shape SciPy's cdf may overflow, so the gamma limit is used.
MAX_SCIPY_BETA_SHAPE = 1e100
# Above this logit(x), the beta cdf is computed from 1 - x, which keeps its precision.
MAX_DIRECT_BETA_LOGIT = 2
# The smallest logit(x) for SciPy's beta cdf; x underflows slightly below it.
MIN_SCIPY_BETA_LOGIT = -700
# For a beta quantile x above this, 1 - x is computed by the complementary inverse to keep its precision.
MAX_DIRECT_BETA_QUANTILE = 0.999
# The largest log cdf residual of a beta quantile from which one Newton step reliably reaches full precision.
MAX_NEWTON_RESIDUAL_NATS = 1e-9
TABLE_COEFFICIENT_ATOL = 2e-14  # smaller Chebyshev coefficients are dropped as rounding noise
# Beta quantiles at lower log odds are computed directly instead of from a Chebyshev table.
MIN_TABLE_LOG_ODDS = -10
# Decimals of the log odds in a table's cache key; rounding lets both endpoints of a central interval share a table.
TABLE_KEY_DECIMALS = 13


def _overwrite_where(value: Array, mask: Array, function: Callable[..., Array], *arguments: Array) -> Array:
    """Overwrite `value` in place with `function(*arguments)` where `mask` is True, and return it."""
    if mask.any():
        value[mask] = function(*(argument[mask] for argument in arguments))
    return value


def _convert_ordinal(bits: Array) -> Array:
    """Convert the bits of a double to its rank among all doubles. The conversion is its own inverse."""
    return np.where(bits < 0, _SIGN_BIT - bits, bits)


def bisect(residual_fn: Callable[[Array], Array], low: Any, high: Any, is_integer: bool = False) -> Array:
    """Return the smallest x in [low, high] at which the increasing `residual_fn` is nonnegative, or NaN if it is NaN.

    Each step halves the number of doubles in the bracket rather than its width, so 64 steps suffice for any bracket.
    """
    low, high = np.asarray(low - 1.0 if is_integer else low, dtype=float), np.asarray(high, dtype=float)
    if not is_integer:
        low = np.asarray(np.nextafter(low, -np.inf))
    for _ in range(MAX_BISECTION_ITERATIONS):
        low_ordinal, high_ordinal = _convert_ordinal(low.view(np.int64)), _convert_ordinal(high.view(np.int64))
        middle = _convert_ordinal((low_ordinal >> 1) + (high_ordinal >> 1) + (low_ordinal & high_ordinal & 1)).view(
            float
        )
        if is_integer:  # Doubly exponential search: counts are rarely large, so each step at most squares the bound.
            max_magnitude = np.square(np.minimum(np.abs(low), np.abs(high)) + 2)
            middle = np.minimum(np.maximum(np.floor(np.clip(middle, -max_magnitude, max_magnitude)), low + 1), high)
        is_active = (low < middle) & (middle < high)
        if not is_active.any():
            break
        residual = residual_fn(middle)
        low = np.where(is_active & (residual < 0), middle, low)
        high = np.where(is_active & ~(residual < 0), np.where(np.isnan(residual), np.nan, middle), high)
    return high


def _evaluate_continued_fraction(b0: Array, get_terms: Callable[[int], tuple[Array, Array]]) -> Array:
    """Evaluate b0 + a1 / (b1 + a2 / (b2 + ...)) by Lentz's method. `get_terms(m)` returns (a_m, b_m)."""
    value, numerator_ratio, denominator_ratio = b0, b0, np.zeros_like(b0)
    for m in range(1, MAX_FRACTION_TERMS):
        a, b = get_terms(m)
        numerator_ratio, denominator_ratio = b + a / numerator_ratio, 1 / (b + a * denominator_ratio)
        value = value * (numerator_ratio * denominator_ratio)
        if not (np.abs(numerator_ratio * denominator_ratio - 1) > FRACTION_RTOL).any():
            break
    return value


def _log_gamma_kernel(a: Array, x: Array) -> Array:
    """Return log(x^a exp(-x) / gamma(a)), avoiding cancellation where x is near a large `a`."""
    v = (x - a) / (x + a)
    series = polyval([1 / power for power in range(19, 1, -2)], v * v)
    deviance = (x - a) * v - 2 * a * v**3 * series  # Loader (2000), "Fast and accurate computation of binomial..."
    saddle_point_value = 0.5 * np.log(a) - LOG_SQRT_TWO_PI - stirling_error(a) - deviance
    return np.where(
        (a >= ASYMPTOTIC_THRESHOLD) & (np.abs(v) < MAX_DEVIANCE_SERIES_RATIO),
        saddle_point_value,
        a * np.log(x) - x - lgamma(a),
    )


def _log_gamma_cdf_fraction(a: Array, x: Array) -> Array:
    def get_terms(m: int) -> tuple[Array, Array]:
        ratio = x / (a + (2 * m - 1))
        return (a + (m - 1)) * m * ratio**2, m + m * ratio + (a + m) / (a + (2 * m + 1)) * (a - x + (2 * m + 1))

    return _log_gamma_kernel(a, x) - np.log(_evaluate_continued_fraction(a / (a + 1) * (a - x + 1), get_terms))


def _log_gamma_sf_fraction(a: Array, x: Array) -> Array:
    """Return the log survival function of Gamma(a, 1) at x, by Legendre's continued fraction."""
    return _log_gamma_kernel(a, x) - np.log(
        _evaluate_continued_fraction(x - a + 1, lambda m: (m * (a - m), x - a + (2 * m + 1)))
    )


def _log_gamma_cdf_direct(a: Array, x: Array) -> Array:
    """Return the log gamma cdf, which loses relative accuracy where the cdf is near 1."""
    from scipy.special import gammainc

    p = gammainc(a, x)
    is_truncated = (a > MAX_SCIPY_GAMMA_SHAPE) & (x < a - MAX_SCIPY_GAMMA_SDS * np.sqrt(a))
    return _overwrite_where(
        np.log(p), ((p < MIN_SCIPY_PROBABILITY) | is_truncated) & (x > 0) & (a < np.inf), _log_gamma_cdf_fraction, a, x
    )


def _log_gamma_sf_direct(a: Array, x: Array) -> Array:
    """Return the log gamma survival function, which loses relative accuracy where that function is near 1."""
    from scipy.special import gammaincc

    q = gammaincc(a, x)
    return _overwrite_where(
        np.log(q), (q < MIN_SCIPY_PROBABILITY) & (x > 1) & (x < np.inf), _log_gamma_sf_fraction, a, x
    )


def _log1mexp(log_p: Array) -> Array:
    return np.where(log_p < LOG1MEXP_CROSSOVER, np.log1p(-np.exp(log_p)), np.log(-np.expm1(log_p)))


def log_gamma_cdf(a: Array, x: Array) -> Array:
    """Return log P(X <= x) for X ~ Gamma(a, 1), with relative accuracy in both tails."""
    value = _log_gamma_cdf_direct(a, x)
    return _overwrite_where(
        value, value > MAX_DIRECT_LOG_PROBABILITY, lambda a, x: _log1mexp(_log_gamma_sf_direct(a, x)), a, x
    )


def log_gamma_sf(a: Array, x: Array) -> Array:
    """Return log P(X > x) for X ~ Gamma(a, 1), with relative accuracy in both tails."""
    value = _log_gamma_sf_direct(a, x)
    return _overwrite_where(
        value, value > MAX_DIRECT_LOG_PROBABILITY, lambda a, x: _log1mexp(_log_gamma_cdf_direct(a, x)), a, x
    )


def _logistic(t: Array) -> Array:
    return 1 / (1 + np.exp(-t))


def _log_beta(a: Array, b: Array) -> Array:
    smaller_shape = np.minimum(a, b)
    return lgamma(smaller_shape) - log_rising(np.maximum(a, b), smaller_shape)


def _log_beta_kernel(a: Array, b: Array, t: Array) -> Array:
    """Return the log density of logit(X) at t, for X ~ Beta(a, b)."""
    return -a * np.logaddexp(0, -t) - b * np.logaddexp(0, t) - _log_beta(a, b)


def _log_beta_cdf_fraction(a: Array, b: Array, t: Array) -> Array:
    """Return the log beta cdf by the continued fraction of DiDonato and Morris (1992), which avoids 1 - x."""
    x, y = _logistic(t), _logistic(-t)
    lambda_plus_one = a * y - b * x + 1

    def get_terms(m: int) -> tuple[Array, Array]:
        inverse = 1 / (a + (2 * m - 1))
        common_factor = m * (b - m) * x
        numerator = (a + (m - 1)) * inverse * ((a + b + (m - 1)) * x * inverse) * common_factor
        return numerator, m + common_factor * inverse + (a + m) / (a + (2 * m + 1)) * (lambda_plus_one + m * (1 + y))

    return _log_beta_kernel(a, b, t) - np.log(_evaluate_continued_fraction(a / (a + 1) * lambda_plus_one, get_terms))


def _log_beta_cdf_direct(a: Array, b: Array, t: Array) -> Array:
    """Return the log beta cdf at logistic(t), which loses relative accuracy where the cdf is near 1."""
    from scipy.special import betainc, betaincc

    # For one small and one large integer shape, SciPy raises 1 - x to the power of the large shape, which loses
    # precision.
    a, b = (
        np.where((a < SMALL_INTEGER_SHAPE) & (b > LARGE_INTEGER_SHAPE), a * _ONE_PLUS_EPSILON, a),
        np.where((b < SMALL_INTEGER_SHAPE) & (a > LARGE_INTEGER_SHAPE), b * _ONE_PLUS_EPSILON, b),
    )
    # Near 1, x is too coarsely rounded to determine 1 - x.
    p = _overwrite_where(
        np.empty(len(t)), ~(t > MAX_DIRECT_BETA_LOGIT), lambda a, b, t: betainc(a, b, _logistic(t)), a, b, t
    )
    p = _overwrite_where(p, t > MAX_DIRECT_BETA_LOGIT, lambda a, b, t: betaincc(b, a, _logistic(-t)), a, b, t)
    is_far_tail = ((p < MIN_SCIPY_PROBABILITY) | (t < MIN_SCIPY_BETA_LOGIT)) & (t > -np.inf) & (a > 0) & (b > 0)
    value = _overwrite_where(np.log(p), is_far_tail, _log_beta_cdf_fraction, a, b, t)
    # SciPy overflows for a very large b, where the gamma limit is exact to rounding.
    return _overwrite_where(
        value,
        np.isnan(p) & (b > MAX_SCIPY_BETA_SHAPE),
        lambda a, b, t: _log_gamma_cdf_direct(a, b * np.logaddexp(0, t)),
        a,
        b,
        t,
    )


def log_beta_cdf(a: Array, b: Array, t: Array) -> Array:
    """Return log P(logit(X) <= t) for X ~ Beta(a, b), with relative accuracy in both tails."""
    value = _log_beta_cdf_direct(a, b, t)
    return _overwrite_where(
        value, value > MAX_DIRECT_LOG_PROBABILITY, lambda a, b, t: _log1mexp(_log_beta_cdf_direct(b, a, -t)), a, b, t
    )


def approximate_normal_quantile(log_p: Array) -> Array:
    """Approximate the normal quantile monotonically, to 0.003 for p <= 0.5 (Abramowitz and Stegun, 26.2.22)."""
    t = math.sqrt(2) * np.sqrt(-log_p)
    return np.where(t < MAX_SQUARABLE, (2.30753 + 0.27061 * t) / (1 + t * (0.99229 + 0.04481 * t)), 0.0) - t


def normal_quantile(log_odds: Array) -> Array:
    """Return the standard normal quantile by Halley's method on the log cdf, which avoids the slow import of SciPy."""
    log_p = -np.logaddexp(0, np.abs(log_odds))
    z = approximate_normal_quantile(log_p)
    for _ in range(2):
        log_cdf = log_ndtr(z)
        log_cdf_gradient = np.where(z < MIN_MILLS_RATIO_Z, -z, np.exp(-0.5 * z * z - log_cdf) / math.sqrt(2 * math.pi))
        step = (log_cdf - log_p) / log_cdf_gradient
        z = np.where(z > -MAX_SQUARABLE, z - step / (1 + 0.5 * step * (z + log_cdf_gradient)), z)
    return np.where(log_odds > 0, -z, np.where(log_odds == 0, 0.0, z))


def _bisect_gamma_quantile(a: Array, log_odds: Array) -> Array:
    x = bisect(lambda x: log_gamma_cdf(a, x) - log_gamma_sf(a, x) - log_odds, np.zeros(len(a)), np.full(len(a), np.inf))
    return np.where(x > SMALLEST_SUBNORMAL, x, 0 * x)


def gamma_quantile(a: Array, log_odds: Array) -> Array:
    """Return the quantile of Gamma(a, 1) at `log_odds`: by SciPy in the bulk, and by bisection in the far tails."""
    from scipy.special import gammainccinv, gammaincinv

    tail = _logistic(-np.abs(log_odds))
    x = _overwrite_where(np.empty(len(a)), log_odds <= 0, gammaincinv, a, tail)
    x = _overwrite_where(x, ~(log_odds <= 0), gammainccinv, a, tail)
    is_far_tail = (np.abs(log_odds) > MAX_SCIPY_LOG_ODDS) | (
        (a > MAX_SCIPY_GAMMA_SHAPE) & (log_odds < MIN_SCIPY_GAMMA_LOG_ODDS)
    )
    return _overwrite_where(x, is_far_tail & np.isfinite(log_odds), _bisect_gamma_quantile, a, log_odds)


def _bisect_beta_quantile(a: Array, b: Array, log_p: Array) -> Array:
    infinity = np.full(len(a), np.inf)
    return bisect(lambda t: log_beta_cdf(a, b, t) - log_p, -infinity, infinity)


def _lower_beta_quantile(a: Array, b: Array, log_odds: Array) -> Array:
    """Return the logit of a lower-tail quantile: SciPy's inverse and one Newton step, or bisection where that fails."""
    from scipy.special import betainccinv, betaincinv

    log_p, p = -np.logaddexp(0, -log_odds), _logistic(np.maximum(log_odds, -MAX_SCIPY_LOG_ODDS))
    x = betaincinv(a, b, p)
    y = _overwrite_where(1 - x, x > MAX_DIRECT_BETA_QUANTILE, betainccinv, b, a, p)
    t = np.log(x / y)
    log_cdf = log_beta_cdf(a, b, t)
    t += (log_p - log_cdf) * np.exp(log_cdf - _log_beta_kernel(a, b, t))
    return _overwrite_where(
        t, ~((np.abs(log_p - log_cdf) < MAX_NEWTON_RESIDUAL_NATS) & np.isfinite(t)), _bisect_beta_quantile, a, b, log_p
    )


def _compute_chebyshev_basis(x: Array, term_count: int) -> Array:
    """Return the first `term_count` Chebyshev polynomials at x, with shape (term_count, *x.shape)."""
    basis, two_x = np.empty((term_count, *x.shape)), 2 * x
    basis[0], basis[1] = 1.0, x
    for k in range(2, term_count):
        np.multiply(two_x, basis[k - 1], out=basis[k])
        basis[k] -= basis[k - 2]
    return basis


@lru_cache(maxsize=32)
def _build_beta_table(log_odds: float) -> Array | None:
    """Return the Chebyshev coefficients of one quantile of all Betas with 1/a + 1/b <= 1, or None if they do not decay.

    The logit of the quantile minus log(a / b) is smooth in the scale sqrt(1/a + 1/b) and the skew (b - a) / (a + b),
    including at the normal and gamma limits.
    """
    nodes = np.cos(np.pi * (np.arange(_TABLE_NODE_COUNT) + 0.5) / _TABLE_NODE_COUNT)
    scale, skew = (axis.ravel() for axis in np.meshgrid((nodes + 1) / 2, nodes, indexing="ij"))
    a, b = 2 / (scale**2 * (1 + skew)), 2 / (scale**2 * (1 - skew))
    offsets = _lower_beta_quantile(a, b, np.full(len(a), log_odds)) - np.log(a / b)
    inverse = np.linalg.inv(_compute_chebyshev_basis(nodes, _TABLE_NODE_COUNT).T)
    table = inverse @ offsets.reshape(_TABLE_NODE_COUNT, _TABLE_NODE_COUNT) @ inverse.T
    row_count, column_count = (
        max(nonzero_indices.max(initial=0) + 1, 2)
        for nonzero_indices in np.nonzero(~(np.abs(table) < TABLE_COEFFICIENT_ATOL))
    )
    return table[:row_count, :column_count].copy() if max(row_count, column_count) < _TABLE_NODE_COUNT else None


def _interpolate_beta_quantile(table: Array, a: Array, b: Array) -> Array:
    coordinates, t = np.stack([2 * np.sqrt(1 / a + 1 / b) - 1, (b - a) / (a + b)]), np.log(a / b)
    row_count, column_count = table.shape
    for start in range(0, len(t), _TABLE_CHUNK_SIZE):
        basis = _compute_chebyshev_basis(
            coordinates[:, start : start + _TABLE_CHUNK_SIZE], max(row_count, column_count)
        )
        t[start : start + _TABLE_CHUNK_SIZE] += np.einsum(
            "ij,ij->j", serial_matmul(table, basis[:column_count, 1]), basis[:row_count, 0]
        )
    return t


def beta_quantile(a: Array, b: Array, log_odds: Array) -> Array:
    """Return the logit of the Beta(a, b) quantile. Large batches with equal `log_odds` are interpolated to 1e-12."""
    is_upper = log_odds > 0
    a, b, log_odds = np.where(is_upper, b, a), np.where(is_upper, a, b), -np.abs(log_odds)
    is_valid = (np.minimum(a, b) > 0) & (a + b < np.inf)
    t = np.where(is_valid & (log_odds == -np.inf), -np.inf, np.nan)
    is_interpolable = is_valid & (1 / a + 1 / b <= 1) & (log_odds > MIN_TABLE_LOG_ODDS)
    while np.count_nonzero(is_interpolable) >= _MIN_TABLE_QUANTILE_COUNT:
        table_log_odds = float(log_odds[is_interpolable.argmax()])
        uses_table = is_interpolable & (log_odds == table_log_odds)
        if (
            np.count_nonzero(uses_table) < _MIN_TABLE_QUANTILE_COUNT
            or (table := _build_beta_table(round(table_log_odds, TABLE_KEY_DECIMALS))) is None
        ):
            break
        _overwrite_where(t, uses_table, partial(_interpolate_beta_quantile, table), a, b)
        is_interpolable &= ~uses_table
    _overwrite_where(t, is_valid & np.isnan(t) & np.isfinite(log_odds), _lower_beta_quantile, a, b, log_odds)
    return np.where(is_upper, -t, t)
