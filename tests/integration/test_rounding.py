"""Fits and queries whose probabilities round to 0 or 1, and covariance matrices that are nearly singular."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import log_expit

from posteriori import Model
from posteriori.errors import PosterioriError

GRID = np.linspace(-2, 4, 60_001)
DOSE_RESPONSE = {
    "x": np.array([-1, 1, 40.0]),
    "n": np.array([8000, 8000, 1.0]),
    "k": np.array([1500, 6600, 0.0]),
}


def compute_grid_moments(log_density):
    weights = np.exp(log_density - log_density.max())
    mean = np.average(GRID, weights=weights)
    return mean, math.sqrt(np.average((GRID - mean) ** 2, weights=weights))


@pytest.mark.parametrize(
    ("formula", "guessing_rate"),
    [
        ("1 / (1 + exp(-b * x))", 0),
        ("1 - 1 / (1 + exp(b * x))", 0),
        ("(1 + tanh(b * x / 2)) / 2", 0),
        ("exp(b * x / 2) / (exp(b * x / 2) + exp(-b * x / 2))", 0),
        ("softmax([b * x, 0])[0]", 0),
        ("exp(x)^b / (1 + exp(x)^b)", 0),
        ("0.1 + 0.9 / (1 + exp(-b * x))", 0.1),
    ],
)
def test_outlying_row_keeps_its_likelihood(formula, guessing_rate):
    x, n, k = DOSE_RESPONSE.values()
    log_odds = GRID[:, None] * x
    log_p = np.log(guessing_rate + (1 - guessing_rate) * np.exp(log_expit(log_odds)))
    expected = compute_grid_moments(log_p @ k + log_expit(-log_odds) @ (n - k) - GRID**2 / 18)
    slope = Model.parse(f"b ~ Normal(0, 3); k ~ Binomial(n, {formula})").posterior(DOSE_RESPONSE)["b"]
    assert_allclose([slope.mean(), slope.std()], expected, rtol=1e-6)


def test_zero_dose_under_a_logarithm_gives_a_probability_of_one():
    data = {"dose": [0, 1, 2, 4], "k": [20, 11, 6, 2]}
    log_odds = -np.exp(GRID)[:, None] * np.log([1, 2, 4])
    expected = compute_grid_moments(log_expit(log_odds) @ [11, 6, 2] + log_expit(-log_odds) @ [9, 14, 18] - GRID**2 * 8)
    model = Model.parse("b ~ Normal(0, 0.25); k ~ Binomial(20, 1 / (1 + exp(exp(b) * log(dose))))")
    assert_allclose(model.posterior(data)["b"].mean(), expected[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "event", "expected"),
    [
        ("p ~ Beta(1, 0.02)", "1 - p < 1e-30", 1e-30**0.02),
        ("p ~ Beta(1, 0.02)", "logit(p) > 900", math.exp(-18)),
        ("p ~ Beta(1, 0.02)", "log(1 - p) < -60", math.exp(-1.2)),
        ("p ~ Beta(1, 0.02)", "p / (1 - p) > 1e40", 1e-40**0.02),
        ("p ~ Uniform(0, 1)", "1 - p < 1e-25", 1e-25),
        ("p[3] ~ Dirichlet([1, 0.02, 0.01])", "1 - p[0] < 1e-25", 1e-25**0.03),
        ("t ~ Normal(45, 5); p = 1 / (1 + exp(-t))", "logit(p) > 55", stats.norm.sf(2)),
        ("h ~ Gamma(50, 1); p = 1 - exp(-h)", "1 - p < 1e-25", stats.gamma.sf(25 * math.log(10), 50)),
    ],
)
def test_threshold_near_one_keeps_relative_accuracy(text, event, expected):
    assert_allclose(Model.parse(text).posterior().prob(event), expected, rtol=1e-8)


def test_density_of_a_complement_keeps_relative_accuracy():
    density = Model.parse("p ~ Beta(2, 0.02)").posterior()["1 - p"].pdf(1e-25)
    assert_allclose(density, stats.beta.pdf(1e-25, 0.02, 2), rtol=1e-8)


def test_kernel_plus_noise_needs_no_jitter():
    times = np.linspace(0, 1, 15)
    kernel = np.exp(-0.5 * (times[:, None] - times) ** 2)
    y = np.sin(times) + 0.1 * np.random.default_rng(3).standard_normal(len(times))
    eigenvalues, eigenvectors = np.linalg.eigh(kernel)
    variances = eigenvalues.clip(0) + np.exp(-4 * GRID[:, None])
    expected, _ = compute_grid_moments(
        -0.5 * (np.log(variances) + (y @ eigenvectors) ** 2 / variances).sum(1) - GRID**2 / 32
    )
    model = Model.parse("s ~ Normal(0, 4); y ~ MultivariateNormal(0, K + exp(-4 * s) * I)")
    assert_allclose(model.posterior({"y": y, "K": kernel, "I": np.eye(len(times))})["s"].mean(), expected, rtol=1e-5)


@pytest.mark.parametrize("argument", ["J", "s * J", "s * J + J", "precision=J", "precision=s * J"])
def test_singular_matrix_is_named_as_the_cause(argument):
    model = Model.parse(f"s ~ Exponential(1); y ~ MultivariateNormal(s, {argument})")
    with pytest.raises(PosterioriError, match="matrix is singular"):
        model.posterior({"y": np.arange(4.0), "J": np.ones((4, 4))})
