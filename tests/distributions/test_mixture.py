"""Tests of mixture distributions, with and without point masses, against SciPy."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import distributions
from posteriori.compiler.graph.autodiff import differentiate
from posteriori.compiler.graph.elementwise import log
from posteriori.compiler.graph.node import constant, make_placeholder, substitute, walk_graph
from tests.support.distributions import X, draw_samples, evaluate_formula

WEIGHTS = constant([0.3, 0.7])


@pytest.mark.parametrize(
    ("components", "first", "second"),
    [
        ([distributions.Normal(-2, 1), distributions.Gamma(3, 1)], stats.norm(-2, 1), stats.gamma(3)),
        ([0, distributions.Poisson(4)], stats.rv_discrete(values=([0], [1])), stats.poisson(4)),
        ([distributions.Binomial(5, 0.5), distributions.Geometric(0.2)], stats.binom(5, 0.5), stats.geom(0.2)),
    ],
)
def test_mixture_matches_the_weighted_sum_of_scipy_components(components, first, second):
    distribution = distributions.Mixture(WEIGHTS, components)
    x = np.array([-3.0, 0, 1, 4, 9])

    def mix_components(method, *arguments):
        return 0.3 * getattr(first, method)(*arguments) + 0.7 * getattr(second, method)(*arguments)

    assert not distribution.has_atoms
    assert_allclose(
        np.exp(evaluate_formula(distribution.log_density, x)),
        mix_components("pmf" if distribution.is_discrete else "pdf", x),
        rtol=1e-12,
    )
    assert_allclose(np.exp(evaluate_formula(distribution.log_cdf, x)), mix_components("cdf", x), rtol=1e-12)
    assert_allclose(np.exp(evaluate_formula(distribution.log_sf, x)), mix_components("sf", x), rtol=1e-12)
    assert_allclose(evaluate_formula(distribution.quantile, mix_components("cdf", x[1:])), x[1:], atol=1e-11)
    assert_allclose(distribution.expectation().scalar_value, mix_components("mean"), rtol=1e-12)
    assert_allclose(
        distribution.variance().scalar_value, mix_components("moment", 2) - mix_components("mean") ** 2, rtol=1e-12
    )
    assert_allclose((draw_samples(distribution)[:, None] <= x).mean(0), mix_components("cdf", x), atol=0.018, rtol=0)


@pytest.mark.parametrize("point", [0, 2.5])
def test_point_mass_excludes_the_continuous_density_at_its_value(point):
    distribution = distributions.Mixture(WEIGHTS, [point, distributions.Exponential(2)])
    continuous = stats.expon(scale=0.5)
    assert distribution.has_atoms and not distribution.is_discrete
    assert_allclose(
        np.exp(evaluate_formula(distribution.log_density, [point, 1, -1])),
        [0.3, 0.7 * continuous.pdf(1), 0],
        rtol=1e-13,
    )
    assert_allclose(math.exp(distribution.log_interval_mass(point, point).scalar_value), 0.3, rtol=1e-13)
    assert_allclose(np.exp(evaluate_formula(distribution.log_sf, point)), 0.7 * continuous.sf(point), rtol=1e-13)
    assert evaluate_formula(distribution.quantile, 0.7 * continuous.cdf(point) + 0.1) == point
    assert_allclose(
        np.exp(evaluate_formula(distributions.Truncated(distribution, point).log_density, point)),
        0.3 / (0.3 + 0.7 * continuous.sf(point)),
    )


def test_hurdle_model_has_a_finite_gradient_at_zero():
    mu = make_placeholder("mu")
    (derivative,) = differentiate(
        distributions.Mixture(WEIGHTS, [0, distributions.LogNormal(mu, 1)]).log_density(X), [mu]
    )
    assert_allclose(evaluate_formula(lambda _: derivative, [0, math.e], {mu: 0.25}), [0, 0.75], rtol=1e-13)


def test_components_with_unbounded_support_need_no_support_check():
    distribution = distributions.Mixture(
        WEIGHTS, [distributions.Normal(0, 1), distributions.Normal(make_placeholder("m"), 1)]
    )
    assert "where" not in {node.op for node in walk_graph([distribution.log_density(log(X))])}


def test_numerical_quantile_follows_a_substitution():
    m = make_placeholder("m")
    mixture = distributions.Mixture(constant([0.5, 0.5]), [distributions.Normal(0, 1), distributions.Normal(m, 1)])
    median = mixture.quantile(constant(0.5))
    assert_allclose(substitute(median, {m: constant(3)}).scalar_value, 1.5, rtol=1e-13)
