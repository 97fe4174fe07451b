"""Tests of the elimination of linear-Gaussian variables, against dense linear algebra. All data are simulated."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from posteriori import Model
from tests.support import regression_cases
from tests.support.regression_cases import assert_matches_reference


@pytest.mark.parametrize(
    "case", [regression_cases.MIXED_MODEL_EXPONENTIAL_NOISE, regression_cases.MIXED_MODEL_HALF_CAUCHY_NOISE]
)
def test_rounding_at_a_vanishing_noise_scale_does_not_corrupt_the_effects(case):
    assert_matches_reference(case)


def solve_dense_regression(design, prior_sd, noise_sd, y):
    """Return the posterior means, sds and log evidence of y = design @ coefficients + noise."""
    covariance = np.linalg.inv(design.T @ design / noise_sd**2 + np.diag(prior_sd**-2.0))
    marginal = stats.multivariate_normal(cov=design * prior_sd**2 @ design.T + noise_sd**2 * np.eye(len(y)))
    return covariance @ design.T @ y / noise_sd**2, np.sqrt(np.diag(covariance)), marginal.logpdf(y)


@pytest.mark.parametrize("seed", range(3))
def test_crossed_groups_with_slopes_match_dense_algebra(seed):
    rng = np.random.default_rng(seed)
    g, h = (np.append(np.arange(size), rng.integers(size, size=40 - size)) for size in (7, 3))
    x, y = rng.normal(size=(2, 40))
    posterior = Model.parse("""
        a[g] ~ Normal(0, 2); s[g] ~ Normal(0, 0.5); c[h] ~ Normal(0, 1); b ~ Normal(0, 3)
        y ~ Normal(a[g] + s[g] * x + c[h] + b * x, 0.7)
    """).posterior({"g": g, "h": h, "x": x, "y": y})
    design = np.column_stack([np.eye(7)[g], np.eye(7)[g] * x[:, None], np.eye(3)[h], x])
    mean, sd, log_evidence = solve_dense_regression(design, np.repeat([2, 0.5, 1, 3], [7, 7, 3, 1]), 0.7, y)
    assert posterior.method == "exact"
    assert_allclose(np.hstack([posterior[name].mean() for name in "ascb"]), mean, atol=1e-10)
    assert_allclose(np.hstack([posterior[name].std() for name in "ascb"]), sd, rtol=1e-10)
    assert_allclose(posterior.log_evidence, log_evidence, rtol=1e-10)


def test_latent_group_scale_matches_scipy_integral():
    g = np.arange(12) % 4
    y = np.random.default_rng(3).normal(size=12) + np.arange(12) % 4
    model = Model.parse("m ~ Normal(0, 5); tau ~ HalfNormal(2); a[g] ~ Normal(m, tau); y ~ Normal(a[g], 1)")
    posterior = model.posterior({"g": g, "y": y})

    def integrand(tau):
        mean, _, log_evidence = solve_dense_regression(
            np.column_stack([np.ones(12), np.eye(4)[g]]), np.array([5, *[tau] * 4]), 1, y
        )
        return np.exp(log_evidence) * stats.halfnorm.pdf(tau, scale=2) * np.array([1, tau, mean[0] + mean[3]])

    mass, tau, effect = integrate.quad_vec(integrand, 0, 20, epsabs=0, epsrel=1e-9)[0]
    assert_allclose(
        [posterior.log_evidence, posterior["tau"].mean(), posterior["a[2]"].mean()],
        [np.log(mass), tau / mass, effect / mass],
        1e-6,
    )


def test_regression_far_from_the_origin_keeps_precision():
    x = np.arange(20.0)
    noise = np.random.default_rng(4).integers(-8, 8, 20) / 8
    model = Model.parse("a ~ Flat(); b ~ Flat(); y ~ Normal(a + b * x, 1)")
    slope = model.posterior({"x": 1e12 + x, "y": 1e12 + 2 * x + noise})["b"]
    assert_allclose([slope.mean(), slope.var()], [np.polyfit(x, 2 * x + noise, 1)[0], 1 / (20 * x.var())], rtol=1e-10)
