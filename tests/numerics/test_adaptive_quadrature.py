"""Tests of adaptive Clenshaw-Curtis quadrature in log space, against SciPy's densities and closed forms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from posteriori.numerics.adaptive_quadrature import CHEBYSHEV_DEGREE, PANEL_NODES, PANEL_WEIGHTS, integrate_adaptively

TOLERANCE = 1e-9
# The tolerance added to the reported quadrature error, which excludes rounding in the abscissae and in the sum.
ROUNDING_ERROR = 1e-10


def integrate_density(log_density, low, high, tolerance=TOLERANCE):
    """Integrate exp(log_density) from `low` to `high`, starting from 20 evenly spaced trial points."""
    trial_points = np.linspace(low, high, 20)[:, None]
    return integrate_adaptively(lambda x, _: (log_density(x), 0.0), trial_points, tolerance)


def test_rule_integrates_polynomials_up_to_its_order():
    degrees = np.arange(CHEBYSHEV_DEGREE + 1)
    assert_allclose(PANEL_WEIGHTS @ PANEL_NODES**degrees, 1 / (degrees + 1), rtol=1e-11)


@pytest.mark.parametrize("tolerance", [1e-4, TOLERANCE])
@pytest.mark.parametrize(
    "reference",
    [stats.norm(1, 2), stats.cauchy(0.3, 0.01), stats.laplace(0.7), stats.expon(0.3), stats.gamma(1.5)],
    ids=["smooth", "heavy-tailed", "nonsmooth", "discontinuous", "infinite derivative"],
)
def test_reported_error_meets_the_tolerance_and_covers_the_true_error(reference, tolerance):
    result = integrate_density(reference.logpdf, -5, 9, tolerance)
    true_error = abs(result.log_integral[0] - np.log(reference.cdf(9) - reference.cdf(-5)))
    assert result.error[0] <= tolerance
    assert true_error <= result.error[0] + ROUNDING_ERROR


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.floats(-40, 40), st.integers(-5, 0))
def test_narrow_peak_between_trial_points_is_found(location, exponent):
    result = integrate_density(stats.norm(location, 10.0**exponent).logpdf, -100, 100)
    assert_allclose(result.log_integral, 0, atol=1e-8)


def test_both_of_two_separated_modes_are_integrated():
    def log_density(x):
        return np.logaddexp(stats.norm.logpdf(x, -31, 0.01), np.log(3) + stats.norm.logpdf(x, 42, 0.02))

    assert_allclose(integrate_density(log_density, -100, 100).log_integral, np.log(4), rtol=TOLERANCE)


@pytest.mark.parametrize("log_scale", [-5000, 5000])
def test_integral_may_lie_outside_the_range_of_doubles(log_scale):
    result = integrate_density(lambda x: log_scale + stats.norm.logpdf(x), -12, 12)
    assert_allclose(result.log_integral, log_scale, rtol=0, atol=TOLERANCE)


def test_batch_of_integrals_gives_the_density_cdf_and_quantiles_of_each():
    means = np.array([-3.0, 0.5, 7.0])
    sds = np.array([0.05, 1.0, 2.0])
    reference = stats.norm(means, sds)

    def integrand(x, integral_indices):
        return -0.5 * ((x - means[integral_indices]) / sds[integral_indices]) ** 2, 0.0

    result = integrate_adaptively(integrand, np.linspace(np.full(3, -30), 30, 20), TOLERANCE)
    assert_allclose(np.exp(result.log_integral), np.sqrt(2 * np.pi) * sds, rtol=TOLERANCE)
    x = reference.ppf([[0.01], [0.4], [0.95]])
    assert_allclose(result.compute_pdf_and_cdf(x), [reference.pdf(x), reference.cdf(x)], rtol=1e-7)
    probabilities = np.array([0.01, 0.4, 0.95])
    assert_allclose(result.quantile(probabilities, np.arange(3)), reference.ppf(probabilities), rtol=1e-7)


def test_relative_error_of_the_integrand_is_added_to_the_reported_error():
    result = integrate_adaptively(
        lambda x, _: (stats.norm.logpdf(x), 1e-3), np.linspace(-12, 12, 20)[:, None], TOLERANCE
    )
    assert 0.999e-3 <= result.error[0] < 2e-3
