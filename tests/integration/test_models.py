"""Tests of applied models from text to posterior, each against an explicit sum or grid. All data are simulated."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import Model
from tests.support.assertions import assert_within_twice_the_error, compute_grid_moments


def test_nonsmooth_likelihood_is_sampled_unless_the_tolerance_is_tight():
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 10, 110)
    y = rng.normal(np.maximum(x - 4, 0), 0.5)
    model = Model.parse("knot ~ Uniform(1, 9); s ~ Uniform(0.1, 2); y ~ Normal(max(x - knot, 0), s)")
    knot, s = np.meshgrid(np.linspace(3, 5, 801), np.linspace(0.1, 2, 201))
    expected = compute_grid_moments(
        knot, stats.norm.logpdf(y, np.maximum(x - knot[..., None], 0), s[..., None]).sum(-1)
    )
    for tolerance, method in ((None, "importance"), (1e-3, "quadrature")):
        posterior = model.posterior({"x": x, "y": y}, tolerance=tolerance)
        assert posterior.method == method
        assert_within_twice_the_error(posterior, "knot", expected)


def test_crossed_factors_with_many_levels_match_the_marginal_normal():
    rng = np.random.default_rng(2)
    y = rng.normal(size=(120, 1)) + rng.normal(0, 0.7, 30) + rng.normal(size=(120, 30))
    wine, judge = np.indices(y.shape).reshape(2, -1)
    text = "s ~ HalfNormal(2); t ~ HalfNormal(2); a[wine] ~ Normal(0, s); b[judge] ~ Normal(0, t)"
    model = Model.parse(text + "; y ~ Normal(a[wine] + b[judge], 1)")
    posterior = model.posterior({"wine": wine, "judge": judge, "y": y.ravel()})
    s, t = np.meshgrid(np.linspace(0.5, 1.8, 200), np.linspace(0.2, 2, 200))
    strata = [
        (119, y.mean(1).var() * y.size, 1 + 30 * s**2),
        (29, y.mean(0).var() * y.size, 1 + 120 * t**2),
        (1, y.mean() ** 2 * y.size, 1 + 30 * s**2 + 120 * t**2),
    ]
    log_weights = sum(
        -df / 2 * np.log(variance) - sum_of_squares / (2 * variance) for df, sum_of_squares, variance in strata
    )
    assert not any("integrated out" in step for step in posterior.steps)
    assert_within_twice_the_error(posterior, "t", compute_grid_moments(t, log_weights - (s**2 + t**2) / 8))


def test_poisson_hierarchy_matches_integration_of_each_group():
    k = np.array([1, 4, 2, 9, 0, 3, 6, 2, 14, 5])
    model = Model.parse("s ~ HalfNormal(1); a[g] ~ Normal(1, s); k ~ Poisson(exp(a[g]))")
    s = np.linspace(0.002, 4, 1000)
    z = np.linspace(-8, 8, 801)[:, None, None]
    group_likelihoods = (stats.poisson.pmf(k[:, None], np.exp(1 + s * z)) * stats.norm.pdf(z)).sum(0)
    expected = compute_grid_moments(s, np.log(group_likelihoods).sum(0) - s**2 / 2)
    assert_within_twice_the_error(model.posterior({"g": np.arange(10), "k": k}), "s", expected)


def test_mean_under_heteroscedastic_noise_is_eliminated_with_a_gradient():
    rng = np.random.default_rng(3)
    x = rng.uniform(0, 3, 40)
    y = rng.normal(1, np.sqrt(1 + 2 * x))
    posterior = Model.parse("m ~ Normal(0, 3); v ~ Gamma(2, 1); y ~ Normal(m, sqrt(1 + v * x))").posterior(
        {"x": x, "y": y}
    )
    m, v = np.meshgrid(np.linspace(-3, 5, 101), np.exp(np.linspace(-12, 4, 400)))
    log_weights = (
        stats.norm.logpdf(y, m[..., None], np.sqrt(1 + v[..., None] * x)).sum(-1) - m**2 / 18 + 2 * np.log(v) - v
    )
    assert posterior._core.plan.compiled.unconstrained.gradient_program
    assert_within_twice_the_error(posterior, "m", compute_grid_moments(m, log_weights))
    assert_within_twice_the_error(posterior, "v", compute_grid_moments(v, log_weights))


def test_nested_groups_with_a_group_predictor_support_updates_and_new_levels():
    model = Model.parse("s[state] ~ Normal(0, 2); a[county] ~ Normal(s[state] + u, 0.5); y ~ Normal(a[county], 0.6)")
    data = {"state": list("xxyyxz"), "county": list("aabcad"), "u": [1, 1, 2, 0, 1, 3], "y": [1, 2, 4, 1, 0, 5.0]}
    first_rows, new_rows = (
        {name: column[row_slice] for name, column in data.items()} for row_slice in (slice(4), slice(4, 6))
    )
    posterior = model.posterior(first_rows)
    refitted = model.posterior(data)
    assert_allclose(posterior.update(new_rows)["a"].mean(), refitted["a"].mean(), rtol=1e-10)
    predictive = posterior.predict("y", {"state": ["x", "x"], "county": ["a", "e"], "u": [1, 7]})
    assert_allclose(predictive.mean(), [posterior['a["a"]'].mean(), posterior['s["x"]'].mean() + 7], rtol=1e-10)
