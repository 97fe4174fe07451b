"""Tests of recurrences written with `prev`, against explicit loops and grids. All data are simulated."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import Model
from tests.support.models import RANDOM_WALK


def integrate_on_grid(log_density, low, high):
    """Return Gauss-Legendre nodes, their posterior weights, and the log evidence under a uniform prior."""
    x, weights = np.polynomial.legendre.leggauss(400)
    x = low + (x + 1) / 2 * (high - low)
    weights = weights / 2 * np.exp(log_density(x))
    return x, weights / weights.sum(), math.log(weights.sum())


def test_autoregression_equals_a_regression_on_shifted_columns():
    template = "a ~ Normal(0, 1); b ~ Normal(0, 1); s ~ HalfNormal(1); y ~ Normal(a * {} + b * {}, s)"
    autoregression = Model.parse(template.format("prev(y, 0)", "prev(prev(y, 0), 0)")).posterior(y=RANDOM_WALK)
    regression = Model.parse(template.format("u", "w")).posterior(
        y=RANDOM_WALK, u=[0, *RANDOM_WALK[:-1]], w=[0, 0, *RANDOM_WALK[:-2]]
    )
    assert_allclose(
        [autoregression.log_evidence, autoregression["b"].std()],
        [regression.log_evidence, regression["b"].std()],
        rtol=1e-9,
    )
    assert_allclose(
        autoregression.predict("y", {}).interval(),
        regression.predict("y", u=RANDOM_WALK[-1], w=RANDOM_WALK[-2]).interval(),
        rtol=1e-6,
    )


@pytest.mark.parametrize(
    "text",
    [
        "mu = 0.8 * prev(y, 0) + b * prev(y - mu, 0); y ~ Normal(mu, 0.4)",
        "e[row] ~ Normal(0, 0.4); y = 0.8 * prev(y, 0) + e + b * prev(e, 0)",
    ],
)
def test_arma_matches_a_grid(text):
    def compute_innovations(b):
        innovations = [0 * b]
        for previous, value in zip([0, *RANDOM_WALK], RANDOM_WALK):
            innovations.append(value - 0.8 * previous - b * innovations[-1])
        return np.array(innovations[1:])

    b, weights, log_evidence = integrate_on_grid(
        lambda b: stats.norm.logpdf(compute_innovations(b), 0, 0.4).sum(0), -1, 1
    )
    posterior = Model.parse(f"b ~ Uniform(-1, 1); {text}").posterior(y=RANDOM_WALK)
    next_mean = 0.8 * RANDOM_WALK[-1] + b * compute_innovations(b)[-1]
    assert_allclose([posterior.log_evidence, posterior["b"].mean()], [log_evidence, weights @ b], rtol=1e-6)
    assert_allclose(posterior.predict("y", {"t": [1, 2]}).mean(), np.array([1, 0.8]) * (weights @ next_mean), rtol=1e-6)


def test_garch_matches_a_grid():
    r = np.diff(RANDOM_WALK) * 3

    def compute_variances(b):
        variances = [1 + 0 * b]
        for previous in [0, *r]:
            variances.append(0.2 + 0.1 * previous**2 + b * variances[-1])
        return np.array(variances[1:])

    b, weights, log_evidence = integrate_on_grid(
        lambda b: stats.norm.logpdf(r[:, None], 0, compute_variances(b)[:-1] ** 0.5).sum(0), 0, 0.9
    )
    text = "b ~ Uniform(0, 0.9); h = 0.2 + 0.1 * prev(r, 0)^2 + b * prev(h, 1); r ~ Normal(0, sqrt(h))"
    posterior = Model.parse(text).posterior(r=r)
    h = compute_variances(b)
    assert_allclose([posterior.log_evidence, *posterior["h"].mean()], [log_evidence, *(h[:-1] @ weights)], rtol=1e-6)
    forecast = posterior.predict("r", {"t": [1, 2]})
    assert_allclose(
        forecast.std(), np.sqrt([h[-1] @ weights, (0.2 + (0.1 + b) * h[-1]) @ weights]), rtol=2 * forecast.error.max()
    )


def test_nuts_on_a_poisson_random_walk_matches_forward_backward_on_a_grid():
    k = np.random.default_rng(1).poisson(np.exp(1 + RANDOM_WALK[:25]))
    posterior = Model.parse("x[row] ~ Normal(prev(x, 1), 0.3); k ~ Poisson(exp(x))").posterior(k=k, method="nuts")
    x = np.linspace(-4, 6, 500)
    transition_density = stats.norm.pdf(x[:, None], x, 0.3)
    likelihoods = stats.poisson.pmf(k[:, None], np.exp(x))
    forward = [stats.norm.pdf(x, 1, 0.3) * likelihoods[0]]
    backward = [np.ones(500)]
    for i in range(1, 25):
        forward.append(transition_density @ forward[-1] * likelihoods[i])
        backward.insert(0, transition_density @ (backward[0] * likelihoods[-i]))
    weights = np.multiply(forward, backward) / (forward[-1]).sum()
    mean = weights @ x
    sd = np.sqrt(weights @ x**2 - (weights @ x) ** 2)
    assert np.abs([posterior["x"].mean() - mean, posterior["x"].std() - sd] / sd).max() < 2 * 0.05
    assert abs(posterior.predict("x", {}).std() / math.hypot(sd[-1], 0.3) - 1) < 0.05
    assert (
        abs(posterior.log_evidence - math.log(forward[-1].sum() * (x[1] - x[0]) ** 25))
        < 2 * posterior.log_evidence_error
    )


@pytest.mark.parametrize(
    ("text", "mean", "variance"),
    [
        ("x ~ Normal(0.5 * prev(x, 4), 1)", 0.5, 1 + 1 / 4 + 1 / 16),
        ("x = prev(x, Normal(1, 2)) + Uniform(0, 1)", 2.5, 4.25),
        ("x[row] ~ Laplace(prev(x, 0), 1)", 0, 6),
        ("x ~ Poisson(prev(x, 3) + 1)", 6, 4 + 5 + 6),
        ("x ~ Binomial(prev(x, 8), 0.5)", 1, 7 / 8),
        ("h = 1 + 0.2 * prev(x, 0)^2 + 0.3 * prev(h, 0); x ~ Normal(0, sqrt(h))", 0, 1.75),
    ],
)
def test_simulated_recurrence_has_the_closed_form_moments(text, mean, variance):
    x = Model.parse(text).simulate(20_000, {"t": range(3)})["x"][:, -1]
    assert abs(x.mean() - mean) < 5 * math.sqrt(variance / 20_000)
    assert abs(x.var() / variance - 1) < 0.06
