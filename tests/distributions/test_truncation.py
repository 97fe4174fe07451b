"""Tests of truncated and censored distributions against SciPy."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from posteriori import distributions
from posteriori.compiler.graph.autodiff import differentiate
from posteriori.compiler.graph.node import constant, make_data_leaf, make_placeholder, walk_graph
from posteriori.compiler.runtime.program import evaluate
from tests.support.distributions import X, draw_samples, evaluate_formula

FLAG, UNTIL = make_data_leaf("flag"), make_data_leaf("until")
INF = math.inf
PROBABILITIES = np.array([1e-3, 0.2, 0.5, 0.9, 0.999])
WEIGHTS = constant([0.3, 0.7])


def truncate_scipy_discrete(distribution, low, high):
    """Return the discrete SciPy `distribution` restricted to the integers from `low` to `high`, inclusive."""
    counts = np.arange(low, high + 1)
    masses = np.exp(distribution.logpmf(counts) - distribution.logpmf(counts).max())
    return stats.rv_discrete(values=(counts, masses / masses.sum()))


TRUNCATED = [
    (distributions.Truncated(distributions.Normal(1, 2), 0), stats.truncnorm(-0.5, INF, 1, 2)),
    (distributions.Truncated(distributions.Normal(0, 1), -1, 2), stats.truncnorm(-1, 2)),
    (distributions.Truncated(distributions.Normal(0, 1), 50, 51), stats.truncnorm(50, 51)),
    (distributions.Truncated(distributions.Normal(0, 1), upper=-50), stats.truncnorm(-INF, -50)),
    (distributions.Truncated(distributions.Truncated(distributions.Normal(0, 1), -1), upper=2), stats.truncnorm(-1, 2)),
    (distributions.Truncated(distributions.Exponential(2), 1000), stats.expon(1000, 0.5)),
    (distributions.Truncated(distributions.Gamma(1, 1), -5, 3), stats.truncexpon(3)),
    (distributions.Truncated(distributions.Cauchy(0, 2), 0), stats.halfcauchy(0, 2)),
    (distributions.Truncated(distributions.Weibull(2, 1), 1, 2), stats.truncweibull_min(2, 1, 2)),
    (distributions.Truncated(distributions.Uniform(0, 5), 2, 9), stats.uniform(2, 3)),
    (distributions.Truncated(distributions.Flat(), 2, 5), stats.uniform(2, 3)),
    (distributions.Truncated(distributions.HalfFlat(), upper=5), stats.uniform(0, 5)),
    (distributions.Truncated(distributions.Poisson(2), 1), truncate_scipy_discrete(stats.poisson(2), 1, 60)),
    (distributions.Truncated(distributions.Poisson(2), 1.5, 5.5), truncate_scipy_discrete(stats.poisson(2), 2, 5)),
    (distributions.Truncated(distributions.Poisson(100), 800), truncate_scipy_discrete(stats.poisson(100), 800, 840)),
    (
        distributions.Truncated(distributions.NegativeBinomial(3, 3), 1),
        truncate_scipy_discrete(stats.nbinom(3, 0.5), 1, 90),
    ),
    (
        distributions.Truncated(distributions.Categorical(constant([0.5, 0.125, 0.375])), 1),
        stats.bernoulli(0.75, loc=1),
    ),
]


@pytest.mark.parametrize(("distribution", "reference"), TRUNCATED)
def test_truncated_distribution_matches_scipy(distribution, reference):
    x = reference.ppf(PROBABILITIES)
    density = (reference.pmf if distribution.is_discrete else reference.pdf)(x)
    assert distribution.is_proper
    assert_allclose(np.exp(evaluate_formula(distribution.log_density, x)), density, rtol=1e-10)
    assert_allclose(np.exp(evaluate_formula(distribution.log_cdf, x)), reference.cdf(x), rtol=1e-9)
    assert_allclose(np.exp(evaluate_formula(distribution.log_sf, x)), reference.sf(x), rtol=1e-9, atol=1e-15)
    assert_allclose(evaluate_formula(distribution.quantile, PROBABILITIES), x, rtol=1e-10)
    if distribution.expectation() is not None:
        assert_allclose(
            [distribution.expectation().scalar_value, distribution.variance().scalar_value],
            reference.stats(),
            rtol=1e-12,
        )
    low, high = (bound.scalar_value for bound in distribution.support())
    assert low <= distribution.get_location_scale()[0].scalar_value <= high
    assert 0 < distribution.get_location_scale()[1].scalar_value < INF
    # By the Dvoretzky-Kiefer-Wolfowitz inequality, a false alarm has probability below 1e-5.
    assert_allclose((draw_samples(distribution, 2500)[:, None] <= x).mean(0), reference.cdf(x), atol=0.05, rtol=0)


def test_flat_distribution_truncated_on_one_side_stays_improper():
    distribution = distributions.Truncated(distributions.Flat(), 2)
    assert not distribution.is_proper
    assert distribution.quantile(X) is None
    assert distribution.log_cdf(X) is None
    assert_array_equal(evaluate_formula(distribution.guarded_log_density, [1, 3]), [-INF, 0])


@pytest.mark.parametrize("upper", [3.0, INF])
def test_gradient_with_a_possibly_infinite_bound_matches_finite_differences(upper):
    sd = make_placeholder("sd")
    (derivative,) = differentiate(distributions.Truncated(distributions.Normal(1, sd), 0, UNTIL).log_density(X), [sd])
    stencil_values = [stats.truncnorm(-1 / s, (upper - 1) / s, 1, s).logpdf(0.5) for s in (2 - 1e-5, 2 + 1e-5)]
    assert_allclose(evaluate(derivative, {sd: 2, X: 0.5, UNTIL: upper}), np.diff(stencil_values)[0] / 2e-5, rtol=1e-8)


def test_interval_probability_simplifies_at_a_constant_infinite_bound():
    distribution = distributions.Normal(0, 1)
    assert [node.op for node in walk_graph([distribution.log_interval_mass(X, INF)])].count("log_ndtr") == 1
    assert [node.op for node in walk_graph([distribution.log_interval_mass(-INF, X)])].count("log_ndtr") == 1
    assert distribution.log_interval_mass(-INF, INF).scalar_value == 0


def test_substitution_reaches_nested_distributions_and_preserves_the_original():
    m = make_placeholder("m")
    distribution = distributions.Censored(
        distributions.Truncated(distributions.Mixture(WEIGHTS, [m, distributions.Normal(m, 1)]), m - 1), until=m + 1
    )
    assert not any(node.placeholders for node in distribution.substitute({m: constant(2)}).parameter_nodes)
    assert distribution.inner.inner.components[1].mean is m


@pytest.mark.parametrize(
    ("uncensored", "reference"),
    [
        (distributions.Normal(1, 2), stats.norm(1, 2)),
        (distributions.Weibull(1.5, 2), stats.weibull_min(1.5, scale=2)),
        (distributions.LogNormal(0, 1), stats.lognorm(1)),
        (distributions.Gamma(0.5, 1), stats.gamma(0.5)),
        (distributions.Uniform(0, 4), stats.uniform(0, 4)),
        (distributions.Poisson(3), stats.poisson(3)),
    ],
)
def test_censored_likelihood_matches_scipy(uncensored, reference):
    uncensored_density = (reference.pmf if uncensored.is_discrete else reference.pdf)(2)
    x, flags = np.array([2, -1, 0, 2, 5]), {FLAG: [0, 1, 1, 1, 1]}
    for distribution, expected in (
        (distributions.Censored(uncensored, right=FLAG), reference.sf(x)),
        (distributions.Censored(uncensored, left=FLAG), reference.cdf(x)),
        (distributions.Censored(uncensored, right=FLAG, until=UNTIL), reference.cdf(x + 2) - reference.cdf(x)),
    ):
        inputs = {**flags, UNTIL: x + 2}
        assert_allclose(
            np.exp(evaluate_formula(distribution.log_density, x, inputs)),
            [uncensored_density, *expected[1:]],
            rtol=1e-12,
        )
        assert_allclose(
            np.exp(evaluate_formula(distribution.guarded_log_density, x, inputs)),
            [uncensored_density, *expected[1:]],
            rtol=1e-12,
        )
        low, high = (evaluate_formula(lambda _, bound=bound: bound, x, inputs) for bound in distribution.support())
        assert ((low <= x) & (x <= high))[expected > 0].all()
    unflagged = evaluate_formula(
        distributions.Censored(uncensored, until=UNTIL).log_density, [2, -1], {UNTIL: [2, INF]}
    )
    assert_allclose(np.exp(unflagged), [uncensored_density, reference.sf(-1)], rtol=1e-12)


def test_censoring_adds_no_redundant_operations():
    rate, x = make_placeholder("rate"), make_data_leaf("x", bounds=(0.0, INF))
    assert distributions.Censored(distributions.Exponential(rate), right=1).log_density(x) is -(rate * x)
    weibull = distributions.Censored(distributions.Weibull(rate, make_placeholder("scale")), right=FLAG).log_density(
        make_data_leaf("x")
    )
    assert [node.op for node in walk_graph([weibull])].count("exp") == 1


@pytest.mark.parametrize(
    "family", [distributions.Weibull, distributions.Gamma, distributions.LogNormal, distributions.InverseGamma]
)
def test_row_censored_at_zero_has_zero_log_density_and_gradient(family):
    first = make_placeholder("first", bounds=(5e-324, INF))
    second = make_placeholder("second", bounds=(5e-324, INF))
    log_density = distributions.Censored(family(first, second), right=FLAG).log_density(UNTIL)
    for node in (log_density, *differentiate(log_density, [first, second])):
        assert evaluate(node, {first: 0.5, second: 2, FLAG: 1, UNTIL: 0}) == 0
