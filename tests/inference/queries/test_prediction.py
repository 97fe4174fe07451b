"""Tests of posterior predictive distributions, against SciPy and closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import Model


def test_regression_predictive_is_student_t():
    x = np.arange(8.0)
    y = np.array([0.3, 1.1, 1.7, 3.4, 3.9, 5.2, 5.8, 7.3])
    new_x = np.array([2.5, 20.0])
    model = Model.parse("a ~ Flat(); b ~ Flat(); u ~ Flat(); mu = a + b * x; y ~ Normal(mu, exp(u))")
    posterior = model.posterior({"x": x, "y": y})
    least_squares_fit = np.polynomial.Polynomial.fit(x, y, 1)
    variance = ((y - least_squares_fit(x)) ** 2).sum() / 6
    leverage = 1 / 8 + (new_x - x.mean()) ** 2 / (8 * x.var())
    for name, noise_weight in (("mu", 0), ("y", 1)):
        reference = stats.t(6, least_squares_fit(new_x), np.sqrt(variance * (leverage + noise_weight)))
        assert_allclose(posterior.predict(name, {"x": new_x}).interval(), reference.interval(0.95), rtol=1e-6)


def test_binomial_predictive_is_beta_binomial():
    posterior = Model.parse("p ~ Beta(2, 2); k ~ Binomial(n, p)").posterior({"k": 7, "n": 10})
    assert_allclose(
        posterior.predict("k", {"n": 5}).pmf(np.arange(6)), stats.betabinom.pmf(np.arange(6), 5, 9, 5), 1e-8
    )


def test_unseen_level_is_predicted_from_the_population():
    posterior = Model.parse("a[shop] ~ Normal(1, 2); y ~ Normal(a[shop], 1)").posterior({"shop": ["old"], "y": [6.0]})
    y = posterior.predict("y", {"shop": ["new", "old"]})
    assert_allclose([y.mean(), y.var()], [[1, 5], [5, 1.8]])
    assert posterior['a["old"]'].mean() == pytest.approx(5)


@pytest.mark.parametrize("trials", [[0, 7, 300], [5, 10**6]])
def test_predictive_counts_of_a_beta_hierarchy_match_a_grid(trials):
    sold = np.array([20, 35, 12, 50])
    returned = np.array([3, 9, 0, 11])
    posterior = Model.parse("m ~ Beta(2, 6); p[shop] ~ Beta(20 * m, 20 * (1 - m)); k ~ Binomial(n, p[shop])").posterior(
        {"shop": np.arange(4), "n": sold, "k": returned}
    )
    m = (np.arange(400)[:, None] + 0.5) / 400
    row_count = len(trials)
    weights = stats.beta.pdf(m[:, 0], 2, 6) * stats.betabinom.pmf(returned, sold, 20 * m, 20 * (1 - m)).prod(1)
    conditional = stats.betabinom(
        trials, (20 * m + returned)[:, :row_count], (20 * (1 - m) + sold - returned)[:, :row_count]
    )
    predictive = posterior.predict("k", {"shop": np.arange(row_count), "n": trials})
    weights = weights / weights.sum()
    mean = weights @ conditional.mean()
    assert_allclose(
        [predictive.mean(), predictive.var()],
        [mean, weights @ (conditional.var() + (conditional.mean() - mean) ** 2)],
        rtol=1e-6,
    )
    assert_allclose(predictive.cdf(2)[:-1], (weights @ conditional.cdf(2))[:-1], atol=1e-6)


def test_poisson_predictive_is_negative_binomial():
    posterior = Model.parse("r ~ Gamma(2, 2); k ~ Poisson(r * hours)").posterior({"hours": 10, "k": 3})
    hours = np.array([0, 1, 1e9])
    predictive = posterior.predict("k", {"hours": hours})
    reference = stats.nbinom(5, 12 / (12 + hours))
    assert_allclose([predictive.pmf(0), predictive.ppf(0.975)], [reference.pmf(0), reference.ppf(0.975)], rtol=1e-7)


def test_rows_that_share_a_level_are_not_summed_as_if_independent():
    data = {"g": ["a", "b"], "k": [3, 1]}
    new_data = {"g": ["a"] * 30}
    poisson_posterior = Model.parse("r[g] ~ Gamma(1, 1); k ~ Poisson(r[g])").posterior(data)
    assert poisson_posterior.predict("sum(k)", new_data).std() == pytest.approx(stats.nbinom(4, 2 / 32).std(), rel=1e-9)
    assert poisson_posterior.predict("sum(r[g])", new_data).std() == pytest.approx(30, rel=1e-9)
    assert_allclose(poisson_posterior.predict("r[g] - mean(r[g])", new_data).std(), 0, atol=1e-9)
    binomial_total = (
        Model.parse("p[g] ~ Beta(1, 1); k ~ Binomial(10, p[g])").posterior(data).predict("sum(k)", new_data)
    )
    assert binomial_total.std() == pytest.approx(stats.betabinom(300, 4, 8).std(), rel=binomial_total.error)
