"""Tests of the special functions against mpmath and SciPy, for both small and large arrays."""

import math

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special as scipy_special

from posteriori.compiler.graph import special
from posteriori.compiler.graph.autodiff import differentiate
from posteriori.compiler.graph.node import OPERATIONS, make_placeholder
from posteriori.compiler.runtime.program import evaluate

ARITY = {
    **dict.fromkeys(["lgamma", "digamma", "trigamma", "log_ndtr", "normal_quantile"], 1),
    **dict.fromkeys(["log_rising", "log_gamma_cdf", "log_gamma_sf", "gamma_quantile"], 2),
    **dict.fromkeys(["log_beta_cdf", "beta_quantile"], 3),
}
# Array lengths that select the scalar (1) and the vectorized (500) implementation of a special function.
ARRAY_SIZES = [1, 500]
POSITIVE_POINTS = [1e-300, 1e-9, 0.1, 0.5, 1, 1.4616, 2, 3.7, 9.999, 10, 10.5, 171, 1023, 1024, 1e6, 1e15, 1e300]


@pytest.fixture(autouse=True)
def set_mpmath_precision():
    with mp.workdps(60):
        yield


def evaluate_operation(name, *arguments):
    with np.errstate(all="ignore"):
        return OPERATIONS[name].evaluate(*(np.asarray(x, dtype=float) for x in arguments))


def evaluate_at_point(name, size, *point):
    """Evaluate operation `name` on arrays of `size` copies of `point`, and return one element of the result."""
    return evaluate_operation(name, *(np.full(size, float(x)) for x in point))[-1]


def compute_exact_log_rising(a, k):
    with mp.workdps(350):
        return mp.loggamma(mp.mpf(a) + k) - mp.loggamma(a)


def compute_exact_log_ndtr(x):
    return mp.log1p(-mp.ncdf(-x)) if x > 0 else mp.log(mp.ncdf(x))


@pytest.mark.parametrize("size", ARRAY_SIZES)
@pytest.mark.parametrize(
    ("name", "reference", "points", "atol"),
    [
        ("lgamma", lambda x: mp.loggamma(x).real, [*POSITIVE_POINTS, -0.5, -3.2, -20.7], 1e-14),
        ("digamma", mp.digamma, [*POSITIVE_POINTS, -0.5, -3.2], 2e-15),
        ("trigamma", lambda x: mp.psi(1, x), POSITIVE_POINTS[1:], 0),
        ("log_ndtr", compute_exact_log_ndtr, [-1e100, -1e5, -38, -30.1, -29.9, -5, -1, -1e-9, 0, 0.3, 2, 6], 0),
    ],
)
def test_values_match_mpmath(name, reference, points, atol, size):
    actual = [evaluate_at_point(name, size, x) for x in points]
    assert_allclose(actual, [float(reference(mp.mpf(x))) for x in points], rtol=1e-14, atol=atol)


@pytest.mark.parametrize("size", ARRAY_SIZES)
@pytest.mark.parametrize("k", [1e-9, 0.5, 1, 7, 1e4, 1e12])
def test_log_rising_is_accurate_for_any_base(k, size):
    actual = [evaluate_at_point("log_rising", size, a, k) for a in POSITIVE_POINTS]
    # At the first point both log-gamma terms are near 690, so their difference carries that rounding error.
    assert_allclose(
        actual[1:], [float(compute_exact_log_rising(a, k)) for a in POSITIVE_POINTS[1:]], rtol=1e-14, atol=2e-14
    )
    assert_allclose(actual[0], float(compute_exact_log_rising(POSITIVE_POINTS[0], k)), rtol=1e-14)


@pytest.mark.parametrize("size", ARRAY_SIZES)
def test_log_rising_is_exactly_zero_for_zero_factors(size):
    assert all(evaluate_at_point("log_rising", size, a, 0) == 0 for a in [0, *POSITIVE_POINTS, math.inf])


def test_arrays_that_span_several_branches_match_scipy():
    x = np.exp(np.random.default_rng(1).uniform(-8, 8, 40_000))
    assert_allclose(evaluate_operation("lgamma", x), scipy_special.gammaln(x), rtol=1e-14, atol=2e-14)
    assert_allclose(evaluate_operation("digamma", x), scipy_special.digamma(x), rtol=1e-14, atol=3e-15)
    assert_allclose(evaluate_operation("log_ndtr", 3 - x), scipy_special.log_ndtr(3 - x), rtol=1e-14)
    assert_allclose(evaluate_operation("log_rising", x, 2), np.log(x * (x + 1)), rtol=1e-14, atol=3e-14)


@pytest.mark.parametrize("size", ARRAY_SIZES)
def test_values_at_poles_and_infinities(size):
    assert [evaluate_at_point("lgamma", size, x) for x in (0, -2, math.inf)] == [math.inf] * 3
    assert [evaluate_at_point("digamma", size, x) for x in (0, math.inf)] == [-math.inf, math.inf]
    assert [evaluate_at_point("log_ndtr", size, x) for x in (-math.inf, math.inf)] == [-math.inf, 0]


@pytest.mark.parametrize("name", ARITY)
def test_special_values_never_raise_and_nan_propagates(name):
    special_values = np.array([math.nan, -math.inf, -2, -0.5, 0, 1, 1e308, math.inf])
    grid = [axis.ravel() for axis in np.meshgrid(*[special_values] * ARITY[name])]
    actual = evaluate_operation(name, *grid)
    assert np.isnan(actual[np.isnan(grid).any(0) & (grid[-1] != 0)]).all()
    assert evaluate_operation(name, *[np.empty(0)] * ARITY[name]).shape == (0,)
    for x in special_values:
        with np.errstate(all="ignore"):
            assert OPERATIONS[name].evaluate(*[x] * ARITY[name]).shape == ()


def compute_exact_log_gamma_tail(a, x, upper):
    """Return the log of the upper or lower regularized incomplete gamma function, computed from the smaller tail."""
    a, x = mp.mpf(a), mp.mpf(x)
    if x > a:
        tail = mp.gammainc(a, x, regularized=True)
    else:
        tail = mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1)) * mp.hyp1f1(1, a + 1, x, maxterms=10**6)
    return float(mp.log(tail) if upper == (x > a) else mp.log1p(-tail))


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize(
    ("a", "x"),
    [(1e-3, 1e-200), (1e-3, 900), (0.5, 0.3), (3, 1e-250), (3, 40), (3, 1e8), (900, 20), (900, 5000), (1e7, 9.984e6)],
)
def test_log_incomplete_gamma_matches_mpmath_beyond_underflow(a, x, upper):
    actual = evaluate_at_point("log_gamma_sf" if upper else "log_gamma_cdf", 1, a, x)
    assert_allclose(actual, compute_exact_log_gamma_tail(a, x, upper), rtol=1e-12)


@pytest.mark.parametrize(
    ("a", "b", "t"),
    [
        (2, 3, 0.1),
        (2, 3, -2000),
        (1e-3, 1e-3, -900),
        (500, 700, -4),
        (0.5, 2000, -0.5),
        (1e4, 0.5, 1),
        (3, 4, 30),
        (3, 1e9, -20),
    ],
)
def test_log_incomplete_beta_matches_mpmath_beyond_underflow(a, b, t):
    if t > math.log(a / b):
        a, b, t = b, a, -t
    tail = mp.betainc(a, b, 0, 1 / (1 + mp.exp(-t)), regularized=True)
    assert_allclose(evaluate_at_point("log_beta_cdf", 1, a, b, t), float(mp.log(tail)), rtol=1e-12)
    assert_allclose(evaluate_at_point("log_beta_cdf", 1, b, a, -t), float(mp.log1p(-tail)), rtol=1e-12)


def test_quantiles_invert_the_log_tail_probabilities():
    log_odds = np.array([-5000, -690, -120, -80, -20, -3, 0, 0.4, 3, 20, 80, 120, 690, 5000])
    z = evaluate_operation("normal_quantile", log_odds)
    assert_allclose(
        evaluate_operation("log_ndtr", z) - evaluate_operation("log_ndtr", -z), log_odds, rtol=1e-11, atol=1e-12
    )
    for a in (9, 300, 1e6):
        x = evaluate_operation("gamma_quantile", a, log_odds)
        assert_allclose(
            evaluate_operation("log_gamma_cdf", a, x) - evaluate_operation("log_gamma_sf", a, x),
            log_odds,
            rtol=1e-11,
            atol=1e-12,
        )
    for a, b in ((0.01, 0.02), (0.5, 30), (1.1, 1.2), (2, 1000), (400, 300), (1e9, 3), (1000, 1e10)):
        t = evaluate_operation("beta_quantile", a, b, log_odds)
        actual = evaluate_operation("log_beta_cdf", a, b, t) - evaluate_operation("log_beta_cdf", b, a, -t)
        assert_allclose(actual, log_odds, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("p", [1e-6, 1e-4, 0.025, 0.5, 0.975])
def test_vectorized_beta_quantiles_invert_the_scipy_cdf(p):
    a, b = np.exp(np.random.default_rng(2).uniform(math.log(1.01), math.log(1e6), (2, 3000)))
    quantiles = scipy_special.expit(evaluate_operation("beta_quantile", a, b, scipy_special.logit(p)))
    # SciPy's inverse cannot be the reference: for parameters near 1e5 its error exceeds 1e-12.
    below, above = (scipy_special.betainc(a, b, np.minimum(quantiles * (1 + side * 1e-12), 1)) for side in (-1, 1))
    assert ((below < p) & (p < above)).all()


def evaluate_derivative(name, point, argument_index, order=1):
    leaves = [make_placeholder(f"x{i}") for i in range(len(point))]
    node = getattr(special, name)(*leaves)
    for _ in range(order):
        (node,) = differentiate(node, [leaves[argument_index]])
    return evaluate(node, dict(zip(leaves, point))).item()


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("x", [0.01, 2.5, 400])
def test_derivatives_of_lgamma_match_mpmath(x, order):
    assert_allclose(evaluate_derivative("lgamma", [x], 0, order), float(mp.psi(order - 1, x)), rtol=1e-13)


@pytest.mark.parametrize("a", [0.2, 999, 1001, 1e9, 1e250])
def test_derivative_of_log_rising_is_accurate_for_a_huge_base(a):
    with mp.workdps(300):
        expected = float(mp.digamma(mp.mpf(a) + 2.5) - mp.digamma(a))
    assert_allclose(evaluate_derivative("log_rising", [a, 2.5], 0), expected, rtol=1e-12)


@pytest.mark.parametrize("x", [-1e12, -41, -39, 0, 8])
def test_derivative_of_log_ndtr_is_accurate_in_the_far_left_tail(x):
    assert_allclose(evaluate_derivative("log_ndtr", [x], 0), float(mp.npdf(x) / mp.ncdf(x)), rtol=1e-12)


@pytest.mark.parametrize("name", ARITY)
def test_derivatives_match_five_point_finite_differences(name):
    point = np.array([2.5, 4.0, 0.7][-ARITY[name] :])
    for argument_index, step in enumerate(1e-3 * np.eye(len(point))):
        stencil_values = [evaluate_at_point(name, 1, *(point + k * step)) for k in (-2, -1, 1, 2)]
        assert_allclose(
            evaluate_derivative(name, point, argument_index), np.dot(stencil_values, [1, -8, 8, -1]) / 12e-3, rtol=1e-8
        )


@pytest.mark.parametrize("name", ["lgamma", "digamma", "trigamma", "log_ndtr"])
@pytest.mark.parametrize("input_bounds", [(0.0, 1.0), (0.5, 4.0), (3.0, math.inf), (5e-324, math.inf)])
def test_inferred_bounds_contain_the_values(name, input_bounds):
    low, high = getattr(special, name)(make_placeholder("x", bounds=input_bounds)).bounds
    values = evaluate_operation(name, np.linspace(input_bounds[0], min(input_bounds[1], 50), 30))
    assert low <= values.min() and values.max() <= high


def test_normal_quantile_matches_scipy_at_any_log_odds():
    magnitudes = np.concatenate([np.linspace(0, 60, 3000), np.geomspace(1e-3, 1e307, 3000), [np.inf]])
    with np.errstate(all="ignore"):
        actual = OPERATIONS["normal_quantile"].evaluate(np.concatenate([-magnitudes, magnitudes]))
    lower_quantiles = scipy_special.ndtri_exp(-np.logaddexp(0, magnitudes))
    assert_allclose(actual, np.concatenate([lower_quantiles, -lower_quantiles]), rtol=2e-12, atol=1e-15)
