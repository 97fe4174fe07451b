"""The log gamma, polygamma and log normal cdf functions, without SciPy, whose import takes longer than most fits.

Each has a scalar implementation for small arrays and a vectorized one for large arrays. None raises an exception, and
the caller suppresses floating-point warnings.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from posteriori.utils.arrays import Array

LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
# Above this argument, the asymptotic series of lgamma and the polygamma functions are accurate to rounding.
ASYMPTOTIC_THRESHOLD = 10.0
# The number of array elements per chunk, small enough that the temporary arrays fit the CPU cache.
CHUNK_SIZE = 1 << 14
_LGAMMA_TABLE_SIZE = 1024  # lgamma of smaller integers is looked up; trades setup time against coverage
# Up to these array sizes, a Python loop over `math` is faster than the vectorized implementation.
MAX_SCALAR_LGAMMA_SIZE = 400
MAX_SCALAR_LOG_RISING_SIZE = 16
MAX_SCALAR_POLYGAMMA_SIZE = 32
MAX_SCALAR_LOG_NDTR_SIZE = 128
# The smallest z-score at which the normal cdf is computed by erfc, which underflows slightly below it.
MIN_ERFC_Z = -30

# Coefficients of the asymptotic series of lgamma, digamma and trigamma in 1 / x^2, highest power first (Abramowitz and
# Stegun 6.1.41, 6.3.18, 6.4.12).
_STIRLING_COEFFICIENTS = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_DIGAMMA_COEFFICIENTS = (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)
TRIGAMMA_COEFFICIENTS = (7 / 6, -691 / 2730, 5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6)
# A Chebyshev fit of (1 + z) exp(z^2 / 2) P(Z > z) in (z - 5) / (z + 5), accurate to 1e-17 for all z >= 0.
_NORMAL_TAIL_COEFFICIENTS = (
    -3.9886338590692045e-10, -2.8233272215141205e-10, 4.500725392479864e-09, 3.6280682399194867e-09,
    -3.120147211147667e-08, -2.6287875968778985e-08, 1.9663442631364518e-07, 1.278804945396261e-07,
    -1.3077682743993349e-06, -7.034836922558877e-08, 9.060011716331426e-06, -9.896096712884405e-06,
    -5.3607652870422455e-05, 0.00018233414474988366, 7.79161509574746e-06, -0.0016760723444742157,
    0.006522000665119207, -0.015170415402525146, 0.02453696324390185, -0.02640104296630763,
    0.010002352385220747, 0.03103036842596369, -0.09155228183400893, 0.46151582985003775,
)  # fmt: skip


def polyval(coefficients: Sequence[float], x: Any) -> Any:
    """Evaluate a polynomial by Horner's rule, highest power first, at a number, an array or a node."""
    value = coefficients[0] * x
    for coefficient in coefficients[1:-1]:
        value += coefficient
        value *= x
    return value + coefficients[-1]


def broadcast_and_flatten(*arguments: Any) -> tuple[tuple[int, ...], list[Array]]:
    """Return the broadcast shape of the arguments, and each argument as a flat float array of that size."""
    arrays = np.broadcast_arrays(*(np.asarray(argument, dtype=float) for argument in arguments))
    return arrays[0].shape, [array.ravel() for array in arrays]


def apply_in_chunks(function: Callable[..., Array], *arguments: Any) -> Array:
    """Apply an elementwise function of flat arrays to broadcastable arguments, `CHUNK_SIZE` elements at a time."""
    shape, flat_arrays = broadcast_and_flatten(*arguments)
    result = np.empty(flat_arrays[0].size)
    for start in range(0, result.size, CHUNK_SIZE):
        result[start : start + CHUNK_SIZE] = function(*(array[start : start + CHUNK_SIZE] for array in flat_arrays))
    return result.reshape(shape)


def _dispatch_by_size(
    scalar_fn: Callable[[float], float], vector_fn: Callable[[Array], Array], max_scalar_size: int
) -> Callable[[Any], Array]:
    """Return a function that maps `scalar_fn` over small arrays, and otherwise, or on error, calls `vector_fn`."""

    def evaluate(argument: Any) -> Array:
        x = np.asarray(argument)
        if x.size <= max_scalar_size:
            try:
                return np.fromiter(map(scalar_fn, x.ravel().tolist()), float, x.size).reshape(x.shape)
            except (ValueError, ArithmeticError):
                pass
        return apply_in_chunks(vector_fn, x)

    return evaluate


def stirling_error(x: Any) -> Any:
    """Return lgamma(x) minus Stirling's approximation, for x >= ASYMPTOTIC_THRESHOLD."""
    inverse = 1 / x
    return inverse * polyval(_STIRLING_COEFFICIENTS, inverse * inverse)


def _lgamma_asymptotic(x: Array) -> Array:
    return (x - 0.5) * (np.log(x) - 1) + (LOG_SQRT_TWO_PI - 0.5) + stirling_error(x)


@cache
def _get_lgamma_table() -> Array:
    return np.array([math.inf, *map(math.lgamma, range(1, _LGAMMA_TABLE_SIZE))])


def _lgamma_vectorized(x: Array) -> Array:
    """Compute lgamma by table lookup, or by Stirling's series with the recurrence and reflection formulas."""
    min_x = x.min()
    if min_x >= 0 and x[0] % 1 == 0 and x.max() < _LGAMMA_TABLE_SIZE:
        integers = x.astype(np.intp)
        if (integers == x).all():
            return _get_lgamma_table()[integers]
    if min_x >= ASYMPTOTIC_THRESHOLD:
        return _lgamma_asymptotic(x)
    positive_x = np.abs(x)
    # The recurrence product x (x + 1) ... (x + 9), computed from the pairs (x + i) (x + 9 - i).
    outer_pair = positive_x * (positive_x + 9)
    product = outer_pair * (outer_pair + 8) * (outer_pair + 14) * (outer_pair + 18) * (outer_pair + 20)
    is_small = positive_x < ASYMPTOTIC_THRESHOLD
    value = _lgamma_asymptotic(positive_x + ASYMPTOTIC_THRESHOLD * is_small) - np.log(np.where(is_small, product, 1.0))
    if not min_x >= 0:
        reflected = np.log(np.pi / np.abs(np.sin(np.pi * (x - np.round(x))))) - np.log(positive_x) - value
        value = np.where(x < 0, np.where(x == np.floor(x), np.inf, reflected), value)
    return value


# `lgamma(x)` is log |gamma(x)| and is infinite at the poles, as in C.
lgamma = _dispatch_by_size(math.lgamma, _lgamma_vectorized, MAX_SCALAR_LGAMMA_SIZE)


def _log_rising_asymptotic(a: Any, k: Any, library: Any) -> Any:
    stirling_error_difference = stirling_error(a + k) - stirling_error(a)
    return (a - 0.5) * library.log1p(k / a) + k * (library.log(a + k) - 1) + stirling_error_difference


def _log_rising_scalar(a: float, k: float) -> float:
    if k == 0:
        return 0.0
    return (
        _log_rising_asymptotic(a, k, math)
        if a >= ASYMPTOTIC_THRESHOLD and a + k >= ASYMPTOTIC_THRESHOLD
        else math.lgamma(a + k) - math.lgamma(a)
    )


def log_rising(a: Any, k: Any) -> Array:
    """Return lgamma(a + k) - lgamma(a). For large `a` the Stirling series are subtracted term by term."""
    pairs = np.broadcast(a, k)
    if pairs.size <= MAX_SCALAR_LOG_RISING_SIZE:
        try:
            return np.array([_log_rising_scalar(float(x), float(y)) for x, y in pairs]).reshape(pairs.shape)
        except (ValueError, ArithmeticError):
            pass
    is_large = np.minimum(a, a + k) >= ASYMPTOTIC_THRESHOLD
    value = 0.0 if is_large.all() else lgamma(a + k) - lgamma(a)
    if is_large.any():
        series = partial(_log_rising_asymptotic, library=np)
        value = np.where(is_large, series(a, k) if pairs.size <= CHUNK_SIZE else apply_in_chunks(series, a, k), value)
    return np.where(k == 0, 0.0, value)


def _digamma_asymptotic(x: Any, library: Any) -> Any:
    inverse = 1 / x
    return library.log(x) - inverse * (0.5 + inverse * polyval(_DIGAMMA_COEFFICIENTS, inverse * inverse))


def _digamma_scalar(x: float) -> float:
    if x <= 0:
        raise ValueError
    recurrence_sum = 0.0
    while x < ASYMPTOTIC_THRESHOLD:
        recurrence_sum, x = recurrence_sum + 1 / x, x + 1
    return _digamma_asymptotic(x, math) - recurrence_sum


def _digamma_vectorized(x: Array) -> Array:
    min_x = x.min()
    if min_x >= ASYMPTOTIC_THRESHOLD:
        return _digamma_asymptotic(x, np)
    positive_x = np.where(x < 0, 1 - x, x)
    value = _digamma_asymptotic(positive_x + ASYMPTOTIC_THRESHOLD, np)
    for step in range(int(ASYMPTOTIC_THRESHOLD)):
        value -= 1 / (positive_x + step)
    if not min_x >= 0:
        reflected = value - np.pi / np.tan(np.pi * (x - np.round(x)))
        value = np.where(x < 0, np.where(x == np.floor(x), np.nan, reflected), value)
    return value


digamma = _dispatch_by_size(_digamma_scalar, _digamma_vectorized, MAX_SCALAR_POLYGAMMA_SIZE)


def _trigamma_positive(x: Any) -> Any:
    inverse = 1 / (x + ASYMPTOTIC_THRESHOLD)
    value = inverse * (1 + inverse * (0.5 + inverse * polyval(TRIGAMMA_COEFFICIENTS, inverse * inverse)))
    for step in range(int(ASYMPTOTIC_THRESHOLD)):
        inverse = 1 / (x + step)
        value += inverse * inverse
    return value


trigamma = _dispatch_by_size(  # NaN for x < 0
    lambda x: _trigamma_positive(x) if x >= 0 else math.nan,
    lambda x: np.where(x >= 0, _trigamma_positive(x), np.nan),
    MAX_SCALAR_POLYGAMMA_SIZE,
)


def _scaled_normal_tail(z: Any) -> Any:
    """Return exp(z^2 / 2) P(Z > z) for a standard normal Z and z >= 0."""
    return polyval(_NORMAL_TAIL_COEFFICIENTS, 1 - 10 / (z + 5)) / (1 + z)


def _log_ndtr_scalar(x: float) -> float:
    if x < MIN_ERFC_Z:
        return math.log(_scaled_normal_tail(-x)) - 0.5 * x * x
    tail = 0.5 * math.erfc(abs(x) * math.sqrt(0.5))
    return math.log(tail) if x <= 0 else math.log1p(-tail)


def _log_ndtr_vectorized(x: Array) -> Array:
    scaled_tail, exponent = _scaled_normal_tail(np.abs(x)), -0.5 * x * x
    return np.where(x <= 0, np.log(scaled_tail) + exponent, np.log1p(-scaled_tail * np.exp(exponent)))


log_ndtr = _dispatch_by_size(_log_ndtr_scalar, _log_ndtr_vectorized, MAX_SCALAR_LOG_NDTR_SIZE)
