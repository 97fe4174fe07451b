"""Tests that a moment is reported as infinite or undefined exactly when it is, and that heavy tails are resolved.

All data are simulated.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from posteriori import Model, PosterioriError
from tests.support import regression_cases
from tests.support.models import fit_model
from tests.support.regression_cases import assert_matches_reference, compute_moments


@pytest.mark.parametrize(
    ("text", "expression", "mean", "variance"),
    [
        ("t ~ Cauchy(0, 1)", "t", np.nan, np.nan),
        ("t ~ HalfCauchy(1)", "t", np.inf, np.inf),
        ("t ~ StudentT(2, 3, 1)", "t", 3, np.inf),
        ("t ~ Normal(1, 1)", "1 / t", np.nan, np.nan),
        ("t ~ Exponential(1.5)", "exp(t)", 3, np.inf),
    ],
)
def test_nonexistent_moment_is_nan_or_infinite(text, expression, mean, variance):
    marginal = Model.parse(text).posterior(method="quadrature")[expression]
    assert_allclose([marginal.mean(), marginal.var()], [mean, variance], rtol=1e-5)


def test_existence_of_moments_is_decided_for_each_vector_element():
    posterior = Model.parse("t[2] ~ StudentT([1.5, 9], 0, 1)").posterior(method="quadrature")
    assert_allclose([posterior["t[0]"].var(), posterior["t[1]"].var()], [np.inf, 9 / 7], rtol=1e-5)


@pytest.mark.parametrize(
    ("text", "expression", "mean", "variance"),
    [
        ("k ~ Geometric(0.5)", "2^k", np.inf, np.inf),
        ("k ~ Geometric(0.5)", "1.9^k", 19, np.inf),
        ("k ~ Poisson(3)", "exp(k)", np.exp(3 * np.expm1(1)), np.exp(3 * np.expm1(2)) - np.exp(6 * np.expm1(1))),
        ("p ~ Gamma(1.1, 1)", "1 / p", 10, np.inf),
        ("p ~ Gamma(1, 1)", "1 / p", np.inf, np.inf),
        ("r ~ Gamma(3, 1)", "exp(0.9 * r)", 1000, np.inf),
        ("c[5] ~ Normal(0, 1)", "max(c) > 5", (p := 1 - stats.norm.cdf(5) ** 5), p * (1 - p)),
    ],
)
def test_moments_dominated_by_a_far_tail_match_closed_form(text, expression, mean, variance):
    marginal = fit_model(text)[expression]
    assert_allclose([marginal.mean(), marginal.var()], [mean, variance], rtol=1e-5)


def test_barely_finite_variance_reports_a_larger_error():
    m = fit_model("m ~ Flat(); y ~ StudentT(2.1, m, 1)", y=0)["m"]
    assert abs(m.std() / 21**0.5 - 1) <= m.error < 0.01


@pytest.mark.parametrize(
    "case",
    [
        regression_cases.MIXED_MODEL_LOG_UNIFORM_SCALE,
        regression_cases.MIXED_MODEL_INVERSE_GAMMA_SCALES,
        regression_cases.MIXED_MODEL_FOUR_ROWS,
    ],
    ids=["local minimum of the density", "magnitude rounded to zero", "magnitude rounded nearly to zero"],
)
def test_numerical_artifact_far_in_the_tail_is_not_reported_as_divergence(case):
    assert_matches_reference(case)


def test_density_that_rises_after_a_local_minimum_is_not_reported_as_improper():
    case = regression_cases.LOGISTIC_CURVE_HEAVY_TAILED_MIDPOINT
    # This prior has a finite variance and the likelihood is bounded, so the posterior variance is finite.
    assert "half ~ HalfStudentT(3, 1.79)" in case.text
    half = Model.parse(case.text).posterior(case.data, seed=24230)["half"]
    assert half.interval(0.68)[1] - half.interval(0.68)[0] < 2 * half.std() < np.inf


@pytest.mark.parametrize(
    ("case", "seed"),
    [(regression_cases.LOGISTIC_CURVE_TINY_SCALE, 24350), (regression_cases.SHRINKAGE_REGRESSION, 24067)],
)
def test_tail_decay_hidden_by_rounding_leaves_the_moments_finite(case, seed):
    # Every prior has a finite variance, which a bounded likelihood keeps finite.
    assert "Cauchy" not in case.text
    assert np.isfinite(compute_moments(Model.parse(case.text).posterior(case.data, seed=seed), case)).all()


@pytest.mark.parametrize(
    ("method", "distribution_text", "reference", "may_raise"),
    [
        ("importance", "StudentT(2.5, 0, 1)", stats.t(2.5), True),
        ("importance", "InverseGamma(3, 1)", stats.invgamma(3), False),
        ("nuts", "InverseGamma(3, 1)", stats.invgamma(3), False),
        ("nuts", "LogNormal(0, 1.5)", stats.lognorm(1.5), False),
    ],
)
def test_heavy_tailed_sd_is_accurate_or_raises_an_error(method, distribution_text, reference, may_raise):
    model = Model.parse(f"x ~ {distribution_text}; z ~ Logistic(0, 1); y ~ Logistic(z + 1e-9 * tanh(x), 1)")
    for seed in range(1, 3):
        posterior = model.posterior({"y": 0.3}, method=method, seed=seed)
        try:
            assert posterior["x"].std() == pytest.approx(reference.std(), rel=posterior.error)
        except PosterioriError as error:
            assert may_raise and "tails may be too heavy" in str(error)


@pytest.mark.parametrize("seed", [6, 8, 48398])
def test_heavy_prior_tail_along_a_curved_ridge_enters_the_sd(seed):
    case = regression_cases.DECAY_CURVE_STUDENT_T_AMPLITUDE
    posterior = Model.parse(case.text).posterior(case.data, seed=seed)
    # The reference is from two runs of NUTS with tolerance=0.01.
    assert posterior["top"].std() == pytest.approx(6120, rel=posterior.error)


def test_likelihood_with_a_flat_asymptote_is_not_reported_as_divergence():
    """The reference integrates A and B out analytically, and sums over a grid of w and s."""
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, 10, 25))
    data = {"t": t, "y": 1.5 * np.sin(2.3 * t + 0.5) + rng.normal(0, 0.4, 25)}
    text = "w ~ LogNormal(0, 1); A ~ Normal(0, 3); B ~ Normal(0, 3); s ~ HalfNormal(1)\n"
    text += "y ~ Normal(A * sin(w * t) + B * cos(w * t), s)"
    posterior = Model.parse(text).posterior(data)
    w, s = np.meshgrid(np.linspace(2.1, 2.45, 60), np.linspace(0.2, 1, 40))
    covariance = 9 * np.cos(w[..., None, None] * (t - t[:, None])) + s[..., None, None] ** 2 * np.eye(25)
    log_weights = -np.linalg.slogdet(covariance)[1] / 2 - np.linalg.solve(covariance, data["y"]) @ data["y"] / 2
    weights = special.softmax(log_weights + stats.lognorm.logpdf(w, 1) - s**2 / 2)
    assert posterior["w"].mean() == pytest.approx(
        (weights * w).sum(), abs=max(posterior.error, 1e-3) * posterior["w"].std()
    )
    assert posterior["w"].std() < 0.1


def test_lognormal_prior_tail_enters_the_sd_where_the_likelihood_is_flat():
    case = regression_cases.DECAY_CURVE_LOGNORMAL_AMPLITUDE
    posterior = Model.parse(case.text).posterior(case.data, seed=144350)
    # The reference is from five million prior draws, weighted by the likelihood in NumPy.
    assert posterior["top"].std() == pytest.approx(9.02e-5, rel=posterior.error)
