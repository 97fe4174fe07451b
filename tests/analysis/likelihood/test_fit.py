"""Maximum likelihood estimates and standard errors match SciPy's optimizer and closed forms. Data are simulated."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from posteriori import Model

RNG = np.random.default_rng(1)
X = np.linspace(0, 4, 60)
GROUP = np.repeat(np.arange(12), 5)
GAMMA_Y = RNG.gamma(3, 2, 60)
LOGISTIC_Y = RNG.binomial(1, special.expit(X - 2))
SINUSOID_Y = 2 * np.sin(5.3 * X) + RNG.normal(0, 0.5, 60)
MIXED_NORMAL_Y = 3 + 2 * RNG.normal(size=12)[GROUP] + RNG.normal(size=60)
MIXED_LOGISTIC_Y = RNG.binomial(1, special.expit(2 * RNG.normal(size=12)[GROUP]))


def compute_mixed_logistic_log_likelihood(mean, sd):
    """Return the log likelihood of each group, with its random effect integrated out by the trapezoid rule."""
    z_scores = np.linspace(-9, 9, 601)
    success_counts = MIXED_LOGISTIC_Y.reshape(12, 5).sum(1)[:, None]
    logits = mean + sd * z_scores
    log_likelihoods = success_counts * special.log_expit(logits) + (5 - success_counts) * special.log_expit(-logits)
    return special.logsumexp(log_likelihoods, 1, stats.norm.pdf(z_scores) * (z_scores[1] - z_scores[0]))


def maximize_with_scipy(log_likelihood, start):
    """Return the Nelder-Mead estimates, their standard errors by central differences, and the log likelihood there."""

    def compute_loss(point):
        return -log_likelihood(*point).sum()

    result = optimize.minimize(compute_loss, start, method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-11})

    def compute_second_difference(a, b):
        x = result.x
        return compute_loss(x + a + b) - compute_loss(x + a - b) - compute_loss(x - a + b) + compute_loss(x - a - b)

    step_size = 1e-4
    steps = step_size * np.eye(len(start))
    hessian = np.array([[compute_second_difference(a, b) for a in steps] for b in steps]) / (2 * step_size) ** 2
    return result.x, np.sqrt(np.diag(np.linalg.inv(hessian))), -result.fun


@pytest.mark.parametrize(
    ("model_text", "y", "log_likelihood", "start"),
    [
        (
            "a ~ HalfFlat(); b ~ HalfFlat(); y ~ Gamma(a, b)",
            GAMMA_Y,
            lambda a, b: stats.gamma.logpdf(GAMMA_Y, a, scale=1 / b),
            [3, 0.5],
        ),
        (
            "a ~ Normal(0, 0.01); b ~ Flat(); y ~ Bernoulli(logistic(a + b * x))",
            LOGISTIC_Y,
            lambda a, b: special.log_expit((2 * LOGISTIC_Y - 1) * (a + b * X)),
            [-2, 1],
        ),
        (
            "a ~ HalfFlat(); b ~ Uniform(0, 20); c ~ HalfFlat(); y ~ Normal(a * sin(b * x), c)",
            SINUSOID_Y,
            lambda a, b, c: stats.norm.logpdf(SINUSOID_Y, a * np.sin(b * X), c),
            [2, 5.3, 0.5],
        ),
        (
            "a ~ Flat(); b ~ HalfFlat(); c ~ HalfFlat(); level[group] ~ Normal(a, b); y ~ Normal(level[group], c)",
            MIXED_NORMAL_Y,
            lambda a, b, c: stats.multivariate_normal.logpdf(
                MIXED_NORMAL_Y.reshape(12, 5), [a] * 5, b**2 + c**2 * np.eye(5)
            ),
            [3, 2, 1],
        ),
        (
            "a ~ Flat(); b ~ HalfFlat(); level[group] ~ Normal(a, b); y ~ Bernoulli(logistic(level[group]))",
            MIXED_LOGISTIC_Y,
            compute_mixed_logistic_log_likelihood,
            [0, 2],
        ),
    ],
    ids=["gamma", "logistic", "multimodal", "normal random effects", "logistic random effects"],
)
def test_maximum_likelihood_matches_scipy(model_text, y, log_likelihood, start):
    fit = Model.parse(model_text).mle({"y": y, "x": X, "group": GROUP})
    names = ["a", "b", "c"][: len(start)]
    estimates, standard_errors, max_log_likelihood = maximize_with_scipy(log_likelihood, start)
    assert_allclose([fit[name] for name in names], estimates, atol=1e-6)
    assert_allclose([fit.standard_error[name] for name in names], standard_errors, rtol=1e-4)
    assert_allclose(fit.interval("a", 0.9), stats.norm.interval(0.9, estimates[0], standard_errors[0]), rtol=1e-4)
    assert fit.log_likelihood == pytest.approx(max_log_likelihood, abs=1e-8)


def test_fit_survives_pickling():
    model = Model.parse("a ~ Flat(); b ~ Flat(); s ~ HalfFlat(); y ~ Normal(a + b * x, s)")
    fit = model.mle(x=[1, 2, 3, 4], y=[1, 3, 2, 5])
    assert pickle.loads(pickle.dumps(fit))["b"] == pytest.approx(1.1)  # the least-squares slope


def test_wald_interval_is_clipped_to_the_support():
    fit = Model.parse("p ~ Beta(1, 1); k ~ Binomial(10, p)").mle(k=1)
    assert_allclose(fit.interval("p"), [0, 0.1 + 1.959964 * 0.009**0.5])  # The variance is p (1 - p) / n.
