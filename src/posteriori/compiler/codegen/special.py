"""Vectorized special functions. The fitted coefficient tables are Chebyshev interpolants, as in `elementary`."""

from __future__ import annotations

import math

from posteriori.compiler.codegen.elementary import exp, log, log1p, polyval_estrin
from posteriori.compiler.codegen.ir import (
    REAL,
    Value,
    call_intrinsic,
    define_routine,
    multiply_add,
    select,
    wrap_c_function,
)

# Minimum argument at which the asymptotic series of the log-gamma and polygamma functions reach full precision.
MIN_ASYMPTOTIC_ARGUMENT = 10
# Maximum |b log a| at which a ** b is computed as exp(b log a). It keeps the relative error below 1e-13.
MAX_POWER_LOG_MAGNITUDE = 150
# The Bernoulli numbers B2, B4, ..., B16.
_BERNOULLI_NUMBERS = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
# The coefficients of 1 / x, 1 / x^3, ... in Stirling's series for lgamma(x).
_STIRLING_COEFFICIENTS = [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI_NUMBERS, 1)]
_LOG_SQRT_TWO_PI = 0.9189385332046728
_DIGAMMA_ROOT = (1.4616321449683622, 9.549995429965697e-17)  # the positive root of digamma, as a sum of two doubles

# fmt: off
_LGAMMA_COEFFICIENTS = (  # lgamma(2 + t) / t for |t| <= 1/2
    0.42278433509846713, 0.3224670334241132, -0.06735230105319563, 0.02058080842778338, -0.007385551028935545,
    0.002890510330865901, -0.0011927539009983087, 0.0005096695196526673, -0.00022315497746292723, 9.945761692157133e-05,
    -4.4923727564247656e-05, 2.050601970174762e-05, -9.45628851510172e-06, 4.3828545383846665e-06,
    -1.9743106888421067e-06, 9.242852225162277e-07, -5.811277768921246e-07, 2.7475390051909663e-07,
)
_DIGAMMA_COEFFICIENTS = (  # x digamma(x) / (x - root) at x = 3/2 + t, for |t| <= 1/2
    1.4265838140477494, 0.31561474410964213, -0.06281369492029978, 0.017935099659918786, -0.005921836372897031,
    0.0021055245446859176, -0.0007808824168024009, 0.0002971386992203237, -0.00011492336176934886,
    4.4925108689132856e-05, -1.7694365857968033e-05, 7.000115165772718e-06, -2.745020735209861e-06,
    1.092012498099367e-06, -5.1758163215571e-07, 2.0651639995273118e-07,
)
_ERFC_COEFFICIENTS = (  # log(erfc(z) exp(z^2) / t) at t = 2 / (2 + z), in powers of 2 t - 1
    -0.6717940840566923, 0.6726432239776567, 0.04734330684190473, -0.046895610231182674, -0.009872689366406727,
    0.008824938557327763, 0.001758933558165434, -0.002345812504982584, -0.00014624686754045134, 0.0006736788382506061,
    -9.373500301998985e-05, -0.00017430319942974635, 7.140089189099235e-05, 3.174616564355679e-05,
    -3.0187528842243815e-05, 1.3509102932957954e-07, 8.56191490492248e-06, -2.9430926821341833e-06,
    -1.271343067023655e-06, 1.2437191416721655e-06, -1.6939237579995655e-07, -2.4404662375581676e-07,
    1.538760666928522e-07, -1.711069646695314e-09, -3.9356533447809914e-08, 1.2225710551260416e-08,
    4.089222480896167e-09, -2.0464670329192375e-09,
)
# fmt: on


@define_routine
def lgamma(x: Value) -> Value:
    """Return lgamma by Stirling's series, or by recurrence to near 2, which is accurate at both roots."""
    function, is_large = x.function, x >= MIN_ASYMPTOTIC_ARGUMENT
    t = x - call_intrinsic("floor", x + 0.5)

    def multiply_factor(product: Value, i: Value) -> Value:
        factor = x - i.cast("sitofp", REAL)
        return product * select(factor >= 1.5, factor, 1.0)

    product = function.emit_fold(1, MIN_ASYMPTOTIC_ARGUMENT - 1, select(x < 0.5, 1 + x, 1.0), multiply_factor)
    logarithm = log(select(is_large | (x < 1.5), x, 1.0) * select(is_large, 1.0, product))
    recurrence_value = multiply_add(t, polyval_estrin(t, _LGAMMA_COEFFICIENTS), select(x < 1.5, -logarithm, logarithm))
    r = 1 / x
    series = multiply_add(r, polyval_estrin(r * r, _STIRLING_COEFFICIENTS), _LOG_SQRT_TWO_PI - 0.5)
    stirling_value = multiply_add(x - 0.5, logarithm - 1, series)
    return function.select_lazily(
        x < 0, lambda: wrap_c_function("lgamma")(x), select(is_large, stirling_value, recurrence_value)
    )


@define_routine
def _digamma_positive(x: Value) -> Value:
    """Return digamma for x >= 0 by the asymptotic series, or by recurrence to [1, 2] with the root factored out."""
    integer_part = call_intrinsic("floor", x)
    t = x - integer_part
    reduced_value = (
        ((t - (_DIGAMMA_ROOT[0] - 1)) - _DIGAMMA_ROOT[1]) * polyval_estrin(t - 0.5, _DIGAMMA_COEFFICIENTS) / (t + 1)
    )

    def add_term(total: Value, i: Value) -> Value:
        shift = i.cast("sitofp", REAL)
        return total + select(shift < integer_part, 1 / (t + shift), 0.0)

    r = 1 / x
    series = polyval_estrin(r * r, [b / (2 * n) for n, b in enumerate(_BERNOULLI_NUMBERS, 1)])
    recurrence_value = reduced_value + x.function.emit_fold(
        1, MIN_ASYMPTOTIC_ARGUMENT - 1, select(x < 1, -r, 0.0), add_term
    )
    return select(x >= MIN_ASYMPTOTIC_ARGUMENT, log(x) - r * multiply_add(r, series, 0.5), recurrence_value)


@define_routine
def digamma(x: Value) -> Value:
    """Return digamma, using the reflection formula for negative arguments."""
    positive_value = _digamma_positive(select(x < 0, 1 - x, abs(x)))

    def emit_reflection() -> Value:
        fraction = x - call_intrinsic("floor", x + 0.5)
        return select(
            fraction.equals(0), math.nan, positive_value - math.pi / wrap_c_function("tan")(math.pi * fraction)
        )

    return x.function.select_lazily(x < 0, emit_reflection, positive_value)


@define_routine
def trigamma(x: Value) -> Value:
    """Return trigamma by upward recurrence and the asymptotic series. It is NaN for x < 0, as in the interpreter."""

    def add_term(total: Value, i: Value) -> Value:
        r = 1 / (x + i.cast("sitofp", REAL))
        return multiply_add(r, r, total)

    r = 1 / (x + MIN_ASYMPTOTIC_ARGUMENT)
    series = r * multiply_add(r, multiply_add(r, polyval_estrin(r * r, _BERNOULLI_NUMBERS), 0.5), 1.0)
    return select(x < 0, math.nan, x.function.emit_fold(0, MIN_ASYMPTOTIC_ARGUMENT, series, add_term))


def _emit_stirling_divided_difference(r: Value, s: Value) -> Value:
    """Return the divided difference of Stirling's series between two values `r` and `s` of 1 / x, by Horner's rule."""
    value, difference = r.function.promote_operands(_STIRLING_COEFFICIENTS[-1], 0.0, is_vector=True)
    for coefficient in reversed(_STIRLING_COEFFICIENTS[:-1]):
        value, difference = multiply_add(value, s * s, coefficient), multiply_add(difference, r * r, value)
    return multiply_add(r * (r + s), difference, value)


@define_routine
def log_rising(a: Value, k: Value) -> Value:
    """Return lgamma(a + k) - lgamma(a). For large arguments, the Stirling series are subtracted term by term."""
    shifted_a = a + k
    r, s = 1 / a, 1 / shifted_a
    asymptotic_value = multiply_add(
        a - 0.5, log1p(k / a), k * (log(shifted_a) - 1 - r * s * _emit_stirling_divided_difference(r, s))
    )
    is_small = ~((a >= MIN_ASYMPTOTIC_ARGUMENT) & (shifted_a >= MIN_ASYMPTOTIC_ARGUMENT))
    return select(
        k.equals(0), 0.0, a.function.select_lazily(is_small, lambda: lgamma(shifted_a) - lgamma(a), asymptotic_value)
    )


@define_routine
def log_ndtr(x: Value) -> Value:
    """Return the log of the normal cdf. The smaller tail is exp(-x^2 / 2) times a smooth function of 1 / (2 + |x|)."""
    half_t = 1 / multiply_add(abs(x), math.sqrt(0.5), 2.0)
    exponent = multiply_add(-0.5 * x, x, polyval_estrin(multiply_add(half_t, 4.0, -1.0), _ERFC_COEFFICIENTS))
    left_tail_value = x.function.select_lazily(~(x > 0), lambda: log(half_t) + exponent, exponent)
    return x.function.select_lazily(x > 0, lambda: log1p(-half_t * exp(exponent)), left_tail_value)


@define_routine
def power(a: Value, b: Value) -> Value:
    """Return a ** b as exp(b log |a|), to a relative error of 1e-13.

    The C library handles special values, and integer powers of integers, which must be exact.
    """
    exponent, is_integer_exponent = b * log(abs(a)), call_intrinsic("floor", b).equals(b)
    magnitude, is_odd = exp(exponent), call_intrinsic("floor", 0.5 * b) < 0.5 * b
    needs_c_library = (
        ~(abs(exponent) < MAX_POWER_LOG_MAGNITUDE)
        | ((a < 0) & ~is_integer_exponent)
        | (is_integer_exponent & call_intrinsic("floor", a).equals(a))
    )
    return a.function.select_lazily(
        needs_c_library, lambda: wrap_c_function("pow")(a, b), select((a < 0) & is_odd, -magnitude, magnitude)
    )
