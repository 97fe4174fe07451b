"""Tests of the elimination of discrete variables, against enumeration and grids. All data are simulated."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from posteriori import InferenceError, Model
from tests.support.assertions import assert_within_twice_the_error, compute_grid_moments


@pytest.mark.parametrize("seed", range(3))
def test_random_bayesian_network_matches_enumeration(seed):
    rng, variable_count = np.random.default_rng(seed), 10
    parents = [rng.integers(max(i, 1), size=2) for i in range(variable_count)]
    tables = rng.uniform(0.05, 0.95, (variable_count, 2, 2)).round(3)
    statements = [f"v{i} ~ Bernoulli({tables[i].tolist()}[v{a}][v{b}])" for i, (a, b) in enumerate(parents)][1:]
    posterior = Model.parse("\n".join(["v0 ~ Bernoulli(0.3)", *statements])).posterior({"v9": 1, "v6": 0})
    v = np.array(list(itertools.product((0, 1), repeat=variable_count))).T
    probabilities = [0.3, *(tables[i][v[a], v[b]] for i, (a, b) in enumerate(parents) if i)]
    joint = np.prod([np.where(v[i], p, 1 - p) for i, p in enumerate(probabilities)], axis=0) * v[9] * (1 - v[6])
    assert_allclose(posterior.log_evidence, np.log(joint.sum()), rtol=1e-10)
    assert_allclose(posterior.prob("v1 and not v4"), joint @ (v[1] * (1 - v[4])) / joint.sum(), rtol=1e-10)


def test_unbounded_count_matches_the_thinned_poisson():
    n = Model.parse("n ~ Poisson(30); k ~ Binomial(n, 0.25)").posterior({"k": 4})["n"]
    assert_allclose([n.mean(), n.var(), n.sf(70)], [26.5, 22.5, stats.poisson.sf(66, 22.5)], rtol=1e-9)
    assert_allclose([n.pmf(204), n.sf(150)], [stats.poisson.pmf(200, 22.5), stats.poisson.sf(146, 22.5)], rtol=1e-9)


def test_mixture_label_of_each_row_is_summed_out():
    y = np.array([-0.5, 0.2, 2.9, 3.4, 1.4])
    posterior = Model.parse("w ~ Beta(2, 2); z[row] ~ Bernoulli(w); y ~ Normal(3 * z, 1)").posterior({"y": y})

    def integrand(w):
        first_component = (1 - w) * stats.norm.pdf(y)
        second_component = w * stats.norm.pdf(y, 3)
        return (
            w
            * (1 - w)
            * np.prod(first_component + second_component)
            * np.array([1, w, *second_component / (first_component + second_component)])
        )

    mass, *first_moments = integrate.quad_vec(integrand, 0, 1)[0]
    assert_allclose([posterior["w"].mean(), *posterior["z"].mean()], np.divide(first_moments, mass), rtol=1e-6)


def test_change_point_with_conjugate_rates_is_exact():
    k = np.random.default_rng(5).poisson(np.repeat([4, 1], 10))
    posterior = Model.parse("""
        at ~ DiscreteUniform(0, 19); before ~ Exponential(1); after ~ Exponential(1)
        k ~ Poisson(where(year < at, before, after))
    """).posterior({"k": k, "year": np.arange(20)})
    change_points, early_shape = np.arange(20), 1 + np.cumsum(k) - k
    late_shape = 2 + k.sum() - early_shape
    probabilities = special.softmax(
        special.gammaln(early_shape)
        - early_shape * np.log(1 + change_points)
        + special.gammaln(late_shape)
        - late_shape * np.log(21 - change_points)
    )
    assert posterior.method == "exact"
    assert_allclose(
        [*posterior["at"].pmf(change_points), posterior["after"].mean()],
        [*probabilities, probabilities @ (late_shape / (21 - change_points))],
        rtol=1e-10,
    )


N_MIXTURE_MODEL = """
    rate ~ Gamma(2, 0.1)
    birds[row] ~ Poisson(rate)
    first ~ Binomial(birds, 0.6)
    second ~ Binomial(birds, 0.6)
"""


@pytest.mark.parametrize("mean_count", [4, 60])
def test_unbounded_count_in_each_row_is_summed_over_a_sufficient_range(mean_count):
    rng = np.random.default_rng(mean_count)
    first, second = rng.binomial(rng.poisson(mean_count, 6), 0.6, (2, 6))
    posterior = Model.parse(N_MIXTURE_MODEL).posterior({"first": first, "second": second})
    rate = np.linspace(0.01, 120, 3000)
    birds = np.arange(250)[:, None, None]
    likelihood = stats.binom.pmf(first[:, None], birds, 0.6) * stats.binom.pmf(second[:, None], birds, 0.6)
    joint = stats.poisson.pmf(birds, rate) * likelihood + 1e-300
    log_weights = np.log(joint.sum(0)).sum(0) + stats.gamma.logpdf(rate, 2, scale=10)
    assert_within_twice_the_error(posterior, "rate", compute_grid_moments(rate, log_weights))
    assert_allclose(
        posterior["birds"].mean(), (birds * joint).sum(0) / joint.sum(0) @ special.softmax(log_weights), rtol=1e-5
    )
    assert_allclose(posterior.log_evidence, special.logsumexp(log_weights) + np.log(rate[1] - rate[0]), atol=1e-5)


def test_second_mode_beyond_the_initial_summation_range_is_included():
    posterior = Model.parse("k[row] ~ DiscreteUniform(0, 100); y ~ Normal(abs(k - 45), 1)").posterior(
        {"y": [35.0, 40.0]}
    )
    assert_allclose(posterior["k"].mean(), [45, 45], atol=1e-5)


def test_count_beyond_the_largest_summation_range_raises_an_error():
    with pytest.raises(InferenceError, match="k has one value for each row"):
        Model.parse("k[row] ~ Poisson(5e7); y ~ Normal(k, 1e4)").posterior({"y": [5e7, 5.001e7]})
