"""Tests of marginal, joint and conditional queries on a posterior, against SciPy and closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

from posteriori import Model, PosterioriError
from tests.support.models import NESTED_UNIFORM_MODEL

TWO_RATES_MODEL = Model.parse("a ~ Beta(1, 1); b ~ Beta(1, 1); j ~ Binomial(40, a); k ~ Binomial(50, b)")


def test_every_summary_of_the_nested_uniform_model_matches_closed_form():
    posterior = NESTED_UNIFORM_MODEL.posterior({"x": 0.5})
    evidence = np.log(2)
    theta = posterior["theta"]
    actual = [theta.mean(), theta.median(), theta.mode(), theta.pdf(0.8), theta.sf(0.8), *theta.hdi(0.5)]
    expected = [0.5 / evidence, 0.5**0.5, 0.5, 1 / (0.8 * evidence), -np.log(0.8) / evidence, 0.5, 0.5**0.5]
    assert_allclose(
        [*actual, posterior.log_evidence, posterior.map()["theta"]], [*expected, np.log(evidence), 0.5], rtol=1e-6
    )
    assert (theta.pdf(0.4), theta.cdf(0.4), theta.cdf(1.0)) == pytest.approx((0, 0, 1))


@pytest.mark.parametrize("method", [None, "quadrature"])
@pytest.mark.parametrize(
    ("expression", "reference"),
    [
        ("exp(z)", stats.lognorm(1)),
        ("z^2", stats.chi2(1)),
        ("abs(z)", stats.halfnorm()),
        ("3 - 2 * z", stats.norm(3, 2)),
    ],
)
def test_marginal_of_an_expression_matches_scipy(expression, reference, method):
    marginal = Model.parse("z ~ Normal(0, 1)").posterior(method=method)[expression]
    probabilities = [0.01, 0.5, 0.975]
    assert_allclose(
        [marginal.mean(), marginal.std(), *marginal.ppf(probabilities)],
        [reference.mean(), reference.std(), *reference.ppf(probabilities)],
        atol=3e-6,
    )
    assert_allclose([marginal.pdf(1.3), marginal.sf(reference.isf(1e-12))], [reference.pdf(1.3), 1e-12], rtol=1e-4)


def test_comparison_of_two_rates_matches_scipy_integrals():
    posterior = TWO_RATES_MODEL.posterior({"j": 4, "k": 40})
    a = stats.beta(5, 37)
    b = stats.beta(41, 11)
    expected_probability = integrate.quad(lambda t: a.pdf(t) * b.cdf(t), 0, 1, epsabs=0)[0]
    expected_excess = integrate.quad(lambda t: a.cdf(t - 0.7) * b.sf(t), 0.7, 1)[0]
    assert_allclose(posterior.prob("a > b"), expected_probability, rtol=1e-4)
    assert_allclose(posterior["max(b - a - 0.7, 0)"].mean(), expected_excess, rtol=1e-5)
    assert_allclose([posterior.cov("a", "b"), posterior.cov("a", "a - b")], [0, a.var()], atol=1e-8)


def test_conditioning_an_exponential_on_its_tail_is_memoryless():
    posterior = Model.parse("t ~ Exponential(0.1)").posterior().given("t > 80")
    assert_allclose(
        [posterior["t"].mean(), posterior["t"].std(), posterior.prob("t > 90")], [90, 10, np.exp(-1)], rtol=1e-6
    )


def test_hdi_has_equal_density_at_both_ends():
    reference = stats.gamma(3)
    lower_probability = optimize.brentq(
        lambda q: reference.pdf(reference.ppf(q)) - reference.pdf(reference.ppf(q + 0.9)), 1e-9, 0.1 - 1e-9
    )
    assert_allclose(
        Model.parse("t ~ Gamma(3, 1)").posterior()["t"].hdi(0.9),
        reference.ppf([lower_probability, lower_probability + 0.9]),
        1e-6,
    )


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda posterior: posterior["thetta"], "Did you mean theta"),
        (lambda posterior: posterior["x"], "predict"),
        (lambda posterior: posterior.predict("theta", {"x": []}), "no rows"),
        (lambda posterior: posterior.prob("theta"), "not a condition"),
        (lambda posterior: posterior["theta"].interval(95), "0.95"),
        (lambda posterior: posterior.given("theta < 0.1"), "impossible"),
    ],
)
def test_invalid_query_raises_an_error_that_names_the_cause(query, message):
    with pytest.raises(PosterioriError, match=message):
        query(NESTED_UNIFORM_MODEL.posterior({"x": 0.5}))
