"""Modes that no start reaches, pointed modes, and posteriors far from zero, against direct sums with SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import InferenceError, Model
from posteriori.inference.target import density_bounds


def compute_moments(values, log_density):
    weights = np.exp(log_density - log_density.max())
    mean = np.average(values, weights=weights)
    return mean, np.sqrt(np.average((values - mean) ** 2, weights=weights))


def test_narrow_mode_on_a_plateau_is_found_in_each_batch_element():
    text = """
        a ~ Normal(0, 10); b ~ Normal(0, 10)
        y ~ Mixture([0.5, 0.5], [Normal(0, 1), Normal(a + b * x, 0.01)])
    """
    x = np.arange(4.0)
    data = {"x": np.tile(x, 2), "y": np.append(3 + x, 9 - 2 * x), "line": np.repeat(["p", "q"], 4)}
    marginal = Model(text).posterior(data, by="line")["a"]
    # Every row belongs to the line, so this is least squares with the known noise sd.
    assert_allclose(marginal.mean(), [3, 9], atol=1e-3)
    assert_allclose(marginal.std(), 0.01 * np.sqrt(0.7), rtol=1e-3)


def test_source_near_three_of_many_sensors_is_found():
    rng = np.random.default_rng(0)
    sensors = np.hstack([rng.uniform(0, 200, (2, 40)), [[131.0, 131.6, 131.0], [22.0, 22.0, 22.6]]])

    def predict(u, v):
        return 12 * np.exp(-((sensors[0] - u) ** 2 + (sensors[1] - v) ** 2))

    y = predict(131.2, 22.3) + rng.normal(0, 0.4, 43)
    text = "u ~ Uniform(0, 200); v ~ Uniform(0, 200); y ~ Normal(12 * exp(-((p - u)^2 + (q - v)^2)), 0.4)"
    marginal = Model(text).posterior({"p": sensors[0], "q": sensors[1], "y": y})["u"]
    u, v = np.meshgrid(np.linspace(130.8, 131.6, 81), np.linspace(21.9, 22.7, 81))
    log_density = stats.norm.logpdf(y, predict(u[..., None], v[..., None]), 0.4).sum(-1)
    assert_allclose([marginal.mean(), marginal.std()], compute_moments(u, log_density), atol=1e-6)


COUNTS = np.arange(20_000.0)
SUMS = [
    (
        "n ~ Poisson(5); y ~ Mixture([1e-70, 1 - 1e-70], [Normal(0, 50), Normal(n, 0.05)])",
        stats.poisson.logpmf(COUNTS, 5)
        + np.logaddexp(np.log(1e-70) + stats.norm.logpdf(77, 0, 50), stats.norm.logpdf(77, COUNTS, 0.05)),
    ),
    (
        "n ~ DiscreteUniform(0, 19999); y ~ Normal(80 * exp(-(n - 6131)^2 / 9) + n / 4000, 9)",
        stats.norm.logpdf(77, 80 * np.exp(-((COUNTS - 6131) ** 2) / 9) + COUNTS / 4000, 9),
    ),
]


@pytest.mark.parametrize(("text", "log_mass"), SUMS, ids=["two modes", "peak between grid values"])
def test_sum_includes_a_mode_beyond_a_deep_minimum(text, log_mass):
    marginal = Model(text).posterior({"y": 77.0})["n"]
    assert_allclose([marginal.mean(), marginal.std()], compute_moments(COUNTS, log_mass), rtol=1e-8)


POINTED_MODES = [
    ("x ~ Normal(-1, 3); y ~ Laplace(abs(x - 0.5), 1e-4)", {"x": -3.5}),
    ("x ~ Normal(0.2, 3); y ~ Laplace(x^2, 1e-3)", {"x": 2.0}),
    ("x ~ Gamma(2, 0.3); y ~ Laplace(abs(x - 6), 1e-5)", {"x": 2.0}),
    ("a ~ Normal(1, 3); b ~ Normal(-0.5, 3); y ~ Laplace(abs(a) + abs(b), 0.2)", {"a": 2.25, "b": -1.75}),
    ("a ~ Normal(3, 3); b ~ Normal(4, 3); y ~ Laplace(sqrt(a^2 + b^2), 0.05)", {"a": 2.4, "b": 3.2}),
]


@pytest.mark.parametrize(("text", "expected"), POINTED_MODES)
def test_map_is_at_the_highest_kink(text, expected):
    mode = Model(text).posterior({"y": 4.0}, tolerance=1e-3).map()
    assert_allclose([mode[name] for name in expected], list(expected.values()), atol=1e-6)


OFFSETS = np.array([0.75, -1.5, 2.25, 0.5])
NOISE_FAMILIES = [
    ("y ~ Gumbel(m, 1)", stats.gumbel_r),
    ("y ~ Laplace(m, 1)", stats.laplace),
    ("y = m + Gamma(4, 1)", stats.gamma(4)),
    ("y = m + LogNormal(0, 0.5)", stats.lognorm(0.5)),
]


@pytest.mark.parametrize("prior", ["Normal(0, 1e13)", "HalfNormal(1e13)"])
@pytest.mark.parametrize(("likelihood", "noise"), NOISE_FAMILIES)
def test_error_covers_a_narrow_posterior_far_from_zero(prior, likelihood, noise):
    posterior = Model(f"m ~ {prior}; {likelihood}").posterior({"y": 3e11 + OFFSETS})
    grid = np.linspace(-20, 20, 40_001)
    mean, sd = compute_moments(grid, noise.logpdf(OFFSETS[:, None] - grid).sum(0))
    assert posterior.error < 0.05
    assert_allclose([posterior["m"].mean() - 3e11, posterior["m"].std()], [mean, sd], atol=posterior.error * sd)


@pytest.mark.parametrize("likelihood", ["y ~ Gumbel(m, 0.1)", "y = m + LogNormal(0, 0.5)"])
def test_posterior_narrower_than_the_spacing_of_doubles_raises(likelihood):
    with pytest.raises(InferenceError, match="double precision"):
        Model(f"m ~ Normal(0, 1e17); {likelihood}").posterior({"y": [1e16, 1e16]})


@pytest.mark.parametrize(
    "text",
    [
        "m ~ Cauchy(0, 10); s ~ HalfCauchy(5); y ~ Gumbel(m, s)",
        "m ~ Normal(0, 5); t ~ HalfCauchy(5); a[g] ~ Normal(m, t); y ~ Normal(a[g], x)",
        "k ~ LogNormal(0, 1); s ~ LogNormal(0, 2); y ~ Weibull(k, s)",
    ],
)
def test_ordinary_models_skip_branch_and_bound(text, monkeypatch):
    monkeypatch.setattr(density_bounds, "MAX_FUNCTION_SPLIT_COST", None)  # any use raises TypeError
    Model(text).posterior({"y": [1.0, 2.5, 0.7, 3.1], "x": [1.0, 2.0, 1.5, 1.0], "g": list("pqrs")})
