"""Vectorized exponentials and logarithms, accurate to a few ulp and with the special values of IEEE 754.

The argument reductions are those of fdlibm. Each coefficient table is the Chebyshev interpolant (`mpmath.chebyfit`) of
the function in its comment.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

from posteriori.compiler.codegen.ir import Operand, Value, call_intrinsic, define_routine, multiply_add, select

# Adding this constant rounds a double to an integer, and leaves that integer in the low mantissa bits.
_ROUNDING_SHIFT = 1.5 * 2.0**52
_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023
# The IEEE 754 bit pattern of sqrt(1/2), the lower bound of the reduced argument of log.
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
# The high-order part of log(2) for Cody-Waite argument reduction. Its product with any exponent is exact.
_LOG2_HIGH = 6.93147180369123816490e-01
# The low-order part of log(2), equal to log(2) - _LOG2_HIGH.
_LOG2_LOW = 1.90821492927058770002e-10

# exp(x) underflows to 0 for x at or below this value.
EXP_UNDERFLOW_ARGUMENT = -746.0
# exp(x) overflows to infinity for x at or above this value.
EXP_OVERFLOW_ARGUMENT = 710.0
# expm1(x) rounds to -1 for x at or below this value.
EXPM1_SATURATION_ARGUMENT = -40.0
MAX_LINEAR_EXPM1_ARGUMENT = 2.0**-54  # below this magnitude, expm1(x) rounds to x
# For x above this value, log1p(x) needs no correction for the rounding error of 1 + x.
MAX_CORRECTED_LOG1P_ARGUMENT = 2.0**64

# fmt: off
_EXP_COEFFICIENTS = (  # (exp(r) - 1 - r) / r^2 for |r| <= log(2) / 2
    0.5000000000000001, 0.16666666666666669, 0.04166666666662413, 0.008333333333330062, 0.0013888888917213717,
    0.00019841269863053618, 2.4801521295954376e-05, 2.7557268459997064e-06, 2.7620088445409746e-07,
    2.510038549551032e-08,
)
_ATANH_COEFFICIENTS = (  # (2 atanh(s) / s - 2) / s^2, in powers of s^2, for |s| <= 3 - 2 sqrt(2)
    0.666666666666667, 0.3999999999989889, 0.28571428626253836, 0.22222211089379496, 0.1818289243253687,
    0.15331611722055008, 0.14617807153417325,
)
_WIDE_ATANH_COEFFICIENTS = (  # (2 atanh(s) / s - 2) / s^2, in powers of s^2, for |s| <= 1/3
    0.6666666666666666, 0.40000000000014585, 0.2857142856710876, 0.22222222717427864, 0.18181789436132859,
    0.15385570064958623, 0.13314144209654935, 0.12001072809590713, 0.08800738486144674, 0.1616404561194353,
)
# fmt: on


def polyval_estrin(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial, given from the constant term up, by Estrin's scheme, which has short dependency chains."""
    terms: list[Operand] = list(coefficients)
    while len(terms) > 2:
        pairs = [multiply_add(x, high, low) for low, high in zip(terms[::2], terms[1::2])]
        terms, x = [*pairs, *terms[2 * len(pairs) :]], x * x
    return multiply_add(x, terms[1], terms[0])


def clamp_min(x: Value, lower: Operand) -> Value:
    """Return max(x, lower), propagating a NaN in `x`."""
    return select(x < lower, lower, x)


def clamp_max(x: Value, upper: Operand) -> Value:
    """Return min(x, upper), propagating a NaN in `x`."""
    return select(x > upper, upper, x)


def _reduce_exp_argument(x: Value, bias: int) -> tuple[Value, Value]:
    """Write exp(x) as 2^k (1 + q), and return an integer whose low bits are k + `bias`, and q."""
    rounded = multiply_add(x, 1 / math.log(2), _ROUNDING_SHIFT + bias)
    k = rounded - (_ROUNDING_SHIFT + bias)
    r = multiply_add(k, -_LOG2_LOW, multiply_add(k, -_LOG2_HIGH, x))
    return rounded.bitcast(), multiply_add(r * r, polyval_estrin(r, _EXP_COEFFICIENTS), r)


def _make_power_of_two(biased_exponent: Value) -> Value:
    return (biased_exponent << _MANTISSA_BITS).bitcast()


@define_routine
def exp(x: Value) -> Value:
    exponent, q = _reduce_exp_argument(
        clamp_max(clamp_min(x, EXP_UNDERFLOW_ARGUMENT), EXP_OVERFLOW_ARGUMENT), 2 * _EXPONENT_BIAS
    )
    half_exponent = exponent >> 1  # scaling by 2^k in two steps gives correct overflow and gradual underflow
    first_scale = _make_power_of_two(half_exponent)
    return multiply_add(q, first_scale, first_scale) * _make_power_of_two(exponent - half_exponent)


@define_routine
def _exp_negative(x: Value) -> Value:
    """Return exp(-x) for x >= 0. The exponent is offset by 128 so that subnormal results round correctly."""
    exponent, q = _reduce_exp_argument(-clamp_max(x, -EXP_UNDERFLOW_ARGUMENT), _EXPONENT_BIAS + 128)
    scale = _make_power_of_two(exponent)
    return multiply_add(q, scale, scale) * 2.0**-128


@define_routine
def expm1(x: Value) -> Value:
    exponent, q = _reduce_exp_argument(
        clamp_max(clamp_min(x, EXPM1_SATURATION_ARGUMENT), EXP_OVERFLOW_ARGUMENT), _EXPONENT_BIAS - 1
    )
    half_scale = _make_power_of_two(exponent)
    return select(abs(x) < MAX_LINEAR_EXPM1_ARGUMENT, x, 2 * multiply_add(half_scale, q, half_scale - 0.5))


def _reduce_log_argument(x: Value) -> tuple[Value, Value, Value]:
    """Write a positive normal x as 2^k m with sqrt(1/2) <= m < sqrt(2), and return the biased integer k, k and m."""
    shifted = x.bitcast() + ((_EXPONENT_BIAS << _MANTISSA_BITS) - _SQRT_HALF_BITS)
    biased_exponent = shifted >> _MANTISSA_BITS
    k = (biased_exponent | ((_EXPONENT_BIAS + _MANTISSA_BITS) << _MANTISSA_BITS)).bitcast() - (
        2.0**_MANTISSA_BITS + _EXPONENT_BIAS
    )
    return biased_exponent, k, ((shifted & ((1 << _MANTISSA_BITS) - 1)) + _SQRT_HALF_BITS).bitcast()


def _log1p_by_atanh(f: Value, coefficients: Sequence[float]) -> Value:
    """Return log(1 + f) as 2 atanh(s), where s = f / (2 + f)."""
    s = f / (f + 2)
    return multiply_add(s, multiply_add(s * s, polyval_estrin(s * s, coefficients), -f), f)


def _reconstruct_log(k: Value, f: Value) -> Value:
    """Return log(2^k (1 + f))."""
    return multiply_add(k, _LOG2_HIGH, multiply_add(k, _LOG2_LOW, _log1p_by_atanh(f, _ATANH_COEFFICIENTS)))


@define_routine
def log(x: Value) -> Value:
    _, k, m = _reduce_log_argument(x)

    def emit_slow_path() -> Value:
        """Return the logarithm of a subnormal, zero, negative, infinite or NaN argument."""
        _, k, m = _reduce_log_argument(x * 2.0**54)
        special_value = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
        return select((x > 0) & (x < 1), _reconstruct_log(k - 54, m - 1), special_value)

    return x.function.select_lazily(
        ~((x >= sys.float_info.min) & (x < math.inf)), emit_slow_path, _reconstruct_log(k, m - 1)
    )


@define_routine
def log1p(x: Value) -> Value:
    rounded = 1 + x
    biased_exponent, k, m = _reduce_log_argument(rounded)
    inverse_scale = _make_power_of_two(
        2 * _EXPONENT_BIAS - biased_exponent
    )  # 2^-k, which scales the rounding error of 1 + x
    fast_result = call_intrinsic(
        "copysign", _reconstruct_log(k, multiply_add(x - (rounded - 1), inverse_scale, m - 1)), x
    )
    return x.function.select_lazily(~((x > -1) & (x < MAX_CORRECTED_LOG1P_ARGUMENT)), lambda: log(rounded), fast_result)


@define_routine
def _log1p_unit_interval(x: Value) -> Value:
    """Return log(1 + x) for x in [0, 1]."""
    return _log1p_by_atanh(x, _WIDE_ATANH_COEFFICIENTS)


def softplus(x: Value) -> Value:
    return _log1p_unit_interval(_exp_negative(abs(x))) + clamp_min(x, 0.0)


def logistic(x: Value) -> Value:
    exponential = _exp_negative(abs(x))
    upper_half_value = 1 / (1 + exponential)
    return select(x < 0, exponential * upper_half_value, upper_half_value)


def logaddexp(a: Value, b: Value) -> Value:
    distance = select(a.equals(b), 0.0, abs(a - b))  # avoids inf - inf
    return select(a < b, b, a) + _log1p_unit_interval(_exp_negative(distance))


def log_exponential_cdf(log_hazard: Value) -> Value:
    hazard = exp(log_hazard)
    small_hazard_value = select(log_hazard < EXPM1_SATURATION_ARGUMENT, log_hazard, log(-expm1(-hazard)))
    return select(log_hazard < 0, small_hazard_value, log1p(-_exp_negative(clamp_min(hazard, 1.0))))


def log_near_one(logarithm: Value, p: Value) -> Value:
    return select(p < 0.5, log1p(-clamp_max(p, 0.5)), logarithm)


def tanh(x: Value) -> Value:
    t = expm1(-2 * abs(x))
    return call_intrinsic("copysign", t / (t + 2), x)
