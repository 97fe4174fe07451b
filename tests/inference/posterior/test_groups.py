"""Tests that a fit with `by=` equals separate fits of each group. All data are simulated."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from posteriori import Model


@pytest.mark.parametrize(
    "text",
    [
        "t ~ Normal(0, 3); y ~ Normal(t * x, 1)",
        "t ~ Normal(0, 3); y ~ Cauchy(t, 0.3)",
        "t ~ Normal(0, 3); s ~ HalfNormal(2); y ~ Logistic(t * (x - mean(x)), s)",
        "t ~ Uniform(0, 30); y ~ Uniform(-t, t)",
        "t ~ DiscreteUniform(-3, 3); y ~ Normal(t, 2)",
    ],
)
def test_ragged_groups_match_separate_fits(text):
    rng, model = np.random.default_rng(0), Model.parse(text)
    shop = rng.permutation(np.repeat(list("abcde"), [3, 4, 5, 9, 20]))
    x, y = rng.normal(size=(2, len(shop)))
    posterior = model.posterior({"shop": shop, "x": x, "y": y}, by="shop")
    separate_fits = [model.posterior({"x": x[shop == label], "y": y[shop == label]}) for label in posterior.groups]
    assert list(posterior.groups) == list(dict.fromkeys(shop)) and not posterior.failures
    for query in (
        lambda result: result["t"].mean(),
        lambda result: result["t"].ppf(0.9),
        lambda result: result.prob("t > 1"),
        lambda result: result.log_evidence,
    ):
        assert_allclose(query(posterior), [query(fit) for fit in separate_fits], atol=5e-6)


def test_thousands_of_conjugate_groups_match_scipy():
    rng = np.random.default_rng(1)
    n = rng.integers(1, 5000, 4000)
    k = rng.binomial(n, rng.uniform(size=4000))
    model = Model.parse("p ~ Beta(2, 2); k ~ Binomial(n, p)")
    p = model.posterior({"id": np.arange(4000), "n": n, "k": k}, by="id")["p"]
    reference = stats.beta(2 + k, 2 + n - k)
    assert_allclose([p.mean(), *p.interval()], [reference.mean(), *reference.interval(0.95)], rtol=1e-10)


def test_each_of_thousands_of_groups_is_within_its_reported_error():
    rng = np.random.default_rng(2)
    n = rng.integers(1, 200, 3000)
    k = rng.binomial(n, special.expit(rng.normal(0, 3, 3000)))
    model = Model.parse("t ~ Normal(0, 3); k ~ Binomial(n, logistic(t))")
    posterior = model.posterior({"id": np.arange(3000), "n": n, "k": k}, by="id")
    t = np.linspace(-25, 25, 1001)
    weights = special.softmax(np.outer(k, t) - np.outer(n, np.logaddexp(0, t)) - t * t / 18, axis=1)
    mean = weights @ t
    sd = np.sqrt(weights @ t**2 - (weights @ t) ** 2)
    assert (np.abs([posterior["t"].mean() - mean, posterior["t"].std() - sd]) <= posterior.error * sd).all()
    assert posterior.error.max() == 1e-6


def test_failed_group_is_listed_and_does_not_affect_the_others():
    data = {"shop": ["fine", "late", "minus", "fine"], "x": [0.5, 3.0, -1.0, 0.2]}
    posterior = Model.parse("t ~ Uniform(0, 1); x ~ Uniform(0, t)").posterior(data, by="shop")
    assert list(posterior.failures) == ["late", "minus"]
    assert "-1" in str(posterior.failures["minus"])
    assert_allclose(posterior["t"].mean(), [np.log(2), np.nan, np.nan], rtol=1e-6)
    assert posterior.group("fine")["t"].mean() == pytest.approx(np.log(2))
