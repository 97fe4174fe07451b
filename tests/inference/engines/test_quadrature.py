"""Tests of quadrature on posteriors that a uniform grid gets wrong, against closed forms and fine sums.

The reported error must cover the true error.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from posteriori import InferenceError, Model
from tests.support.models import fit_model


def assert_moments_match_grid(posterior, name, x, log_density):
    """Assert that the mean and sd of `name` match those of the grid `x` to within the reported error."""
    weights = special.softmax(log_density)
    mean = (weights * x).sum()
    sd = np.sqrt((weights * (x - mean) ** 2).sum())
    assert posterior.error <= 1e-4
    assert_allclose([posterior[name].mean(), posterior[name].std()], [mean, sd], rtol=0, atol=posterior.error * sd)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.floats(-40, 40), min_size=1, max_size=5), st.sampled_from([0.05, 1.0]), st.integers(-6, 9))
def test_multimodal_cauchy_posterior_is_accurate_at_any_scale(observations, width, exponent):
    unit, x = 10.0**exponent, np.linspace(-250, 250, 100_001)
    model = Model.parse(f"t ~ Normal(0, {30 * unit}); y ~ Cauchy(t, {width * unit})")
    log_density = -((x / 30) ** 2) / 2 - sum(np.log1p(((y - x) / width) ** 2) for y in observations)
    assert_moments_match_grid(model.posterior({"y": unit * np.array(observations)}), "t", unit * x, log_density)


@pytest.mark.parametrize("row_count", [6, 30, 400])
def test_two_dimensional_logistic_regression_matches_a_fine_grid(row_count):
    rng = np.random.default_rng(row_count)
    x = np.linspace(-1, 2, row_count)
    y = rng.logistic(size=row_count) < 2 * x - 1
    posterior = Model.parse("a ~ Normal(0, 4); b ~ Normal(0, 4); y ~ Bernoulli(logistic(a + b * x))").posterior(
        {"x": x, "y": y}
    )
    axis = np.linspace(-1, 1, 201) * min(30, 60 / row_count**0.5)
    a, b = np.meshgrid(axis - 1, axis + 2)
    log_density = -(a * a + b * b) / 32 + sum(
        special.log_expit((2 * outcome - 1) * (a + b * predictor)) for predictor, outcome in zip(x, y)
    )
    assert_moments_match_grid(posterior, "a", a, log_density)
    assert_moments_match_grid(posterior, "b", b, log_density)


def test_three_dimensional_poisson_regression_matches_a_fine_grid():
    x = np.linspace(-1, 1, 12)
    y = np.array([0, 1, 0, 2, 1, 1, 3, 2, 5, 4, 8, 7])
    posterior = Model.parse("b[3] ~ Normal(0, 2); y ~ Poisson(exp(b[0] + b[1] * x + b[2] * x^2))").posterior(
        {"x": x, "y": y}
    )
    b = np.meshgrid(*[np.linspace(-5, 6, 91)] * 3, sparse=True)
    log_rates = [b[0] + b[1] * t + b[2] * t * t for t in x]
    log_density = (
        sum(k * eta - np.exp(eta) for k, eta in zip(y, log_rates)) - sum(coefficient**2 for coefficient in b) / 8
    )
    assert posterior.method == "quadrature"
    for i in range(3):
        assert_moments_match_grid(posterior, f"b[{i}]", b[i], log_density)


def test_thin_ring_matches_the_radial_integral():
    posterior = Model.parse("a ~ Normal(0, 1); b ~ Normal(0, 1); r ~ Normal(sqrt(a^2 + b^2), 0.02)").posterior(
        {"r": 2.0}
    )
    mass, second_moment = (
        integrate.quad(lambda r, k: r**k * np.exp(-r * r / 2 - (r - 2) ** 2 / 8e-4), 1.8, 2.2, (k,))[0] for k in (1, 3)
    )
    assert_allclose(
        [posterior["a"].mean(), posterior["b"].var()], [0, second_moment / mass / 2], atol=4 * posterior.error
    )


def test_support_that_depends_on_two_latents_matches_scipy():
    posterior = Model.parse("low ~ Uniform(-5, 0); high ~ Uniform(0, 5); y ~ Uniform(low, high)").posterior(
        {"y": [-1.0, 0.5, 2.0]}
    )
    mass, first_moment = (
        integrate.dblquad(lambda high, low, k: high**k / (high - low) ** 3, -5, -1, 2, 5, (k,))[0] for k in (0, 1)
    )
    assert_allclose(
        [posterior["high"].mean(), posterior.log_evidence], [first_moment / mass, np.log(mass / 25)], rtol=1e-6
    )


def test_density_that_is_infinite_at_its_boundary_matches_the_conjugate_posterior():
    t = Model.parse("t ~ Gamma(0.01, 1); y ~ Poisson(t)").posterior({"y": 0}, method="quadrature")["t"]
    expected = stats.gamma(0.01, scale=0.5)
    assert_allclose(
        [t.mean(), t.std(), t.cdf(1e-50)], [expected.mean(), expected.std(), expected.cdf(1e-50)], rtol=1e-6
    )


def test_require_renormalizes_the_prior():
    posterior = Model.parse("a ~ Uniform(0, 1); b ~ Uniform(0, 1); require a < b; y ~ Bernoulli(a)").posterior({"y": 1})
    assert_allclose(
        [posterior["a"].mean(), posterior["b"].mean(), posterior.log_evidence], [1 / 2, 3 / 4, np.log(1 / 3)], rtol=1e-6
    )


def test_timeout_error_names_the_time_limit_option():
    with pytest.raises(InferenceError, match="time_limit"):
        Model.parse("t ~ Cauchy(0, 1); y ~ Cauchy(t, 1)").posterior({"y": [1, 9]}, time_limit=1e-9)


@pytest.mark.parametrize(
    ("text", "data", "expected"),
    [
        ("t ~ Uniform(0, 100); require sin(t) > 0.999", {}, 15.5 * np.pi),
        ("t ~ Normal(170, 10); y = floor(t)", {"y": 185}, stats.truncnorm(1.5, 1.6, 170, 10).mean()),
        ("t ~ Uniform(0, 1); y ~ Poisson(1 + 20 * exp(-((t - 0.3137) / 0.003)^2))", {"y": 20}, 0.3137),
        ("t ~ Uniform(0, 95 * pi); y ~ Normal(sin(t), 0.01)", {"y": 0.5}, 47.5 * np.pi),
        ("t ~ Uniform(0, 1); u ~ Uniform(0, 1); require (t - 0.3)^2 + (u - 0.6)^2 < 1e-6", {}, 0.3),
        ("t ~ Density(t^-0.9, 0, 1)", {}, 1 / 11),
        ("t ~ Bernoulli(0.5); y = (2 * t - 1) * Normal(1, 1)", {"y": 1}, special.expit(2)),
    ],
)
def test_mean_of_a_discontinuous_or_multimodal_posterior_matches_closed_form(text, data, expected):
    assert_allclose(fit_model(text, **data)["t"].mean(), expected, rtol=1e-6)
