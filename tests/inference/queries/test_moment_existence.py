"""Tests of moments with a pole, a removable singularity, or a divergence in a region of negligible probability."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from posteriori import Model


@pytest.mark.parametrize(
    ("text", "expression", "function", "reference", "limits"),
    [
        ("Normal(11, 1)", "1 / x", lambda x: 1 / x, stats.norm(11), (2, 20)),
        ("Normal(15, 1)", "max(1 / x - 0.07, 0)", lambda x: 1 / x - 0.07, stats.norm(15), (5, 1 / 0.07)),
        ("Normal(0.5, 0.02)", "tan(x)", np.tan, stats.norm(0.5, 0.02), (0.3, 0.7)),
        ("Normal(0, 0.1)", "exp(exp(x))", lambda x: np.exp(np.exp(x)), stats.norm(0, 0.1), (-1.2, 1.2)),
        ("Normal(0, 1)", "(1 - cos(x)) / x^2", lambda x: np.sinc(x / 2 / np.pi) ** 2 / 2, stats.norm(), (-9, 9)),
        ("Normal(0, 1)", "1 / x - 1 / (exp(x) - 1)", lambda x: 1 / x - 1 / np.expm1(x), stats.norm(), (-9, 10)),
    ],
)
def test_negligible_or_removable_singularity_leaves_moments_finite(text, expression, function, reference, limits):
    mean = integrate.quad(lambda x: function(x) * reference.pdf(x), *limits, epsabs=0)[0]
    sd = np.sqrt(integrate.quad(lambda x: function(x) ** 2 * reference.pdf(x), *limits, epsabs=0)[0] - mean**2)
    marginal = Model.parse(f"x ~ {text}").posterior()[expression]
    assert_allclose([marginal.mean(), marginal.std()], [mean, sd], rtol=0, atol=2e-6 * sd)


@pytest.mark.parametrize(
    ("text", "expression", "mean", "variance"),
    [
        ("x ~ Normal(3, 1)", "1 / (x^2 - 6*x + 9)^2", np.inf, np.inf),
        ("x ~ Gamma(4, 1)", "1 / (1 - cos(x - 2))", np.inf, np.inf),
        ("x ~ Normal(1, 1); y ~ Logistic(0, 1)", "-1 / (x^2 + y^2 - 2*x*y)", -np.inf, np.inf),
        ("x ~ Normal(4, 1)", "1 / x", np.nan, np.nan),
        ("x ~ Normal(0, 1)", "exp(exp(x))", np.inf, np.inf),
        ("x ~ Cauchy(1e9, 1)", "x", np.nan, np.nan),
        # The asymptotic series of the mean is the sum of (2k - 1)!! / 8^(2k + 1).
        ("x ~ Normal(8, 1)", "1 / x", np.array([1, 1, 3, 15, 105, 945]) @ 8.0 ** -np.arange(1, 12, 2), np.inf),
        ("x ~ Gamma(5, 1); y ~ Gamma(5, 1)", "(x^2 - y^2) / (x - y)", 10, 10),
    ],
)
def test_each_moment_exists_only_if_its_divergence_is_negligible(text, expression, mean, variance):
    marginal = Model.parse(text).posterior()[expression]
    assert_allclose([marginal.mean(), marginal.var()], [mean, variance], rtol=1e-5)


def test_conditional_variance_that_is_infinite_with_negligible_probability_is_finite():
    marginal = Model.parse("df ~ Gamma(400, 40); y ~ StudentT(df, 0, 1)").posterior()["y"]
    expected = stats.gamma(400, scale=1 / 40).expect(lambda df: df / (df - 2), lb=5, ub=16)
    assert marginal.var() == pytest.approx(expected, rel=1e-5)


def test_existence_is_decided_for_each_element_with_its_own_pole():
    marginal = Model.parse("x[2] ~ Normal([1, 1000], 1)").posterior()["1 / x"]
    assert_allclose(marginal.mean(), [np.nan, 1e-3 + 1e-9], rtol=1e-8)
