"""Tests of the bracketed secant search for quantiles, against SciPy's quantile functions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from posteriori.numerics.root_finding import solve_quantile

PROBABILITIES = np.array([1e-12, 1e-4, 0.03, 0.31, 0.5, 0.8, 0.999])
Z_SCORE_TOLERANCE = 1e-11


def search_quantiles(tail, probabilities, is_upper=False, is_integer=False):
    """Invert `tail` from an initial location of 0 and scale of 1, whatever the true location and scale are."""
    location = np.zeros_like(probabilities)
    scale = np.ones_like(probabilities)
    return solve_quantile(tail, probabilities, is_upper, location, scale, is_integer, lambda: Z_SCORE_TOLERANCE)


@pytest.mark.parametrize(
    "reference",
    [stats.norm(1e6, 3), stats.norm(1e-8, 1e-9), stats.cauchy(1), stats.gamma(0.3), stats.lognorm(5), stats.beta(2, 5)],
    ids=["distant", "narrow", "heavy-tailed", "singular at zero", "skewed", "bounded"],
)
def test_continuous_quantiles_of_both_tails_match_scipy(reference):
    assert_allclose(search_quantiles(reference.cdf, PROBABILITIES), reference.ppf(PROBABILITIES), rtol=1e-8)
    actual = search_quantiles(reference.sf, PROBABILITIES, is_upper=True)
    assert_allclose(actual, reference.isf(PROBABILITIES), rtol=1e-8)


@pytest.mark.parametrize(
    "reference",
    [stats.poisson(0.2), stats.poisson(1e5), stats.binom(40, 0.3), stats.geom(3e-3)],
    ids=["small Poisson", "large Poisson", "binomial", "geometric"],
)
def test_integer_quantiles_of_both_tails_equal_scipy(reference):
    probabilities = PROBABILITIES[1:]
    assert_array_equal(search_quantiles(reference.cdf, probabilities, is_integer=True), reference.ppf(probabilities))
    actual = search_quantiles(reference.sf, probabilities, is_upper=True, is_integer=True)
    assert_array_equal(actual, reference.isf(probabilities))


def test_probability_at_a_step_of_the_cdf_returns_that_integer():
    reference = stats.poisson(6.5)
    counts = np.arange(15.0)
    assert_array_equal(search_quantiles(reference.cdf, reference.cdf(counts), is_integer=True), counts)


def test_probability_inside_a_jump_returns_the_location_of_the_point_mass():
    def cdf(x):
        return 0.5 * stats.norm.cdf(x) + 0.5 * (x >= 0.7)

    # The cdf jumps from 0.379 to 0.879 at x = 0.7.
    assert_array_equal(search_quantiles(cdf, np.array([0.4, 0.6, 0.85])), 0.7)


def test_nan_distribution_does_not_affect_the_rest_of_the_batch():
    reference = stats.norm([2, np.nan, -3])
    assert_allclose(search_quantiles(reference.cdf, np.full(3, 0.9)), reference.ppf(0.9), rtol=1e-9)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.floats(-100, 100), st.integers(-12, 12), st.floats(1e-9, 0.999))
def test_logistic_quantile_matches_scipy_at_any_location_and_scale(standardized_location, exponent, probability):
    scale = 10.0**exponent
    reference = stats.logistic(standardized_location * scale, scale)
    actual = search_quantiles(reference.cdf, np.array([probability]))
    assert_allclose(actual, reference.ppf(probability), rtol=0, atol=1e-8 * scale)
