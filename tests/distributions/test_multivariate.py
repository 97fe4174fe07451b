"""Tests of the vector and matrix distributions against SciPy and known marginals."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import distributions
from posteriori.compiler.graph.autodiff import differentiate
from posteriori.compiler.graph.node import constant, make_placeholder
from posteriori.compiler.runtime.program import evaluate

COVARIANCE = np.array([[4, 1, -0.5], [1, 2, 0.3], [-0.5, 0.3, 1]])
PROBABILITIES = np.array([0.2, 0.3, 0.5])
CASES = [
    (distributions.Dirichlet(constant([0.5, 2, 3])), stats.dirichlet([0.5, 2, 3]).logpdf, PROBABILITIES),
    (
        distributions.Multinomial(9, constant(PROBABILITIES)),
        stats.multinomial(9, PROBABILITIES).logpmf,
        np.array([0, 4, 5]),
    ),
    (
        distributions.MultivariateNormal(constant([1, 2, 3]), constant(COVARIANCE)),
        stats.multivariate_normal([1, 2, 3], COVARIANCE).logpdf,
        PROBABILITIES,
    ),
    (
        distributions.MultivariateNormal(2, constant(COVARIANCE)),
        stats.multivariate_normal([2, 2, 2], COVARIANCE).logpdf,
        PROBABILITIES,
    ),
]


def evaluate_constant(node):
    """Evaluate a constant node, and drop its plate, point and batch axes."""
    return evaluate(node)[..., 0, 0, 0]


@pytest.mark.parametrize(("distribution", "reference", "x"), CASES)
def test_log_density_of_one_and_several_values_matches_scipy(distribution, reference, x):
    assert distribution.event_shape == (3,)
    assert_allclose(evaluate_constant(distribution.log_density(constant(x))), reference(x), rtol=1e-13)
    assert_allclose(
        evaluate_constant(distribution.log_density(constant([x, x[::-1]]))),
        [reference(x), reference(x[::-1])],
        rtol=1e-13,
    )


@pytest.mark.parametrize(
    "distribution", [*(case[0] for case in CASES), distributions.LKJ(2, 0.7), distributions.LKJ(4, 2)]
)
@pytest.mark.parametrize("batch_shape", [(), (2,)])
def test_draws_have_the_declared_moments(distribution, batch_shape):
    size = (*batch_shape, *distribution.event_shape, 1, 10_000, 1)
    draws = distribution.sample(np.random.default_rng(1), evaluate, size)
    assert draws.shape == size
    squared_deviations = (draws - evaluate(distribution.expectation())) ** 2
    for sampled, declared in ((draws, distribution.expectation()), (squared_deviations, distribution.variance())):
        standard_error = sampled.std((-3, -2, -1)) / 100
        error = np.abs(sampled.mean((-3, -2, -1)) - evaluate_constant(declared))
        assert (error <= 5 * standard_error).all()


@pytest.mark.parametrize("distribution", [case[0] for case in CASES])
def test_element_marginals_have_the_moments_of_the_vector(distribution):
    assert_allclose(
        [distribution.get_element_marginal(i).expectation().scalar_value for i in range(3)],
        evaluate_constant(distribution.expectation()),
        rtol=1e-14,
    )
    assert_allclose(
        [distribution.get_element_marginal(i).variance().scalar_value for i in range(3)],
        evaluate_constant(distribution.variance()),
        rtol=1e-14,
    )


def test_multivariate_normal_draws_have_the_given_covariance():
    draws = CASES[2][0].sample(np.random.default_rng(2), evaluate, (3, 1, 40_000, 1))
    assert_allclose(np.cov(draws.reshape(3, -1)), COVARIANCE, atol=0.15)  # five standard errors of the largest element


def test_dirichlet_draws_sum_to_one_for_tiny_concentrations():
    draws = distributions.Dirichlet(constant([1e-4] * 3)).sample(np.random.default_rng(3), evaluate, (3, 1, 100, 1))
    assert_allclose(draws.sum(0), 1, rtol=1e-14)


@pytest.mark.parametrize(
    "distribution",
    [
        distributions.Dirichlet(constant([1, -1])),
        distributions.Multinomial(3, constant([0.9, 0.9])),
        distributions.Multinomial(-3, constant([0.5, 0.5])),
        distributions.MultivariateNormal(0, constant([[1, 2], [2, 1]])),
        distributions.MultivariateNormal(0, constant([[1, 0.5], [0, 1]])),
        distributions.LKJ(2, -1),
        distributions.Mixture(constant([0.9, 0.9]), [0, 1]),
    ],
)
def test_invalid_parameters_draw_nan(distribution):
    assert np.isnan(distribution.sample(np.random.default_rng(4), evaluate, (*distribution.event_shape, 1, 5, 1))).all()


def test_lkj_of_size_two_is_a_beta_on_minus_one_to_one():
    actual = distributions.LKJ(2, 3.5).log_density(constant([[1, 0.4], [0.4, 1]])).scalar_value
    assert_allclose(actual, stats.beta(3.5, 3.5, -1, 2).logpdf(0.4), rtol=1e-13)


@pytest.mark.parametrize(("size", "volume"), [(3, math.pi**2 / 2), (4, 32 * math.pi**2 / 27)])
def test_uniform_lkj_density_is_the_reciprocal_volume_of_the_correlation_matrices(size, volume):
    assert_allclose(
        distributions.LKJ(size, 1).log_density(constant(np.eye(size))).scalar_value, -math.log(volume), rtol=1e-13
    )


def test_lkj_draws_are_consistent_with_the_density():
    """A ratio of two normalized densities has mean 1 under the distribution in its denominator."""
    x = make_placeholder("x", shape=(4, 4))
    draws = distributions.LKJ(4, 1.5).sample(np.random.default_rng(5), evaluate, (4, 4, 1, 20_000, 1))
    ratios = np.exp(
        evaluate(distributions.LKJ(4, 2.5).log_density(x) - distributions.LKJ(4, 1.5).log_density(x), {x: draws})
    )
    assert abs(ratios.mean() - 1) < 5 * ratios.std() / math.sqrt(ratios.size)


def test_normal_from_sd_and_corr_has_the_density_and_gradient_of_its_covariance():
    sd = make_placeholder("sd", shape=(3,))
    scales = np.sqrt(COVARIANCE.diagonal())
    corr = COVARIANCE / np.outer(scales, scales)
    distribution = distributions.build_distribution(
        "MultivariateNormal", [constant(0)], {"sd": sd, "corr": constant(corr)}
    )
    log_density = distribution.log_density(constant(PROBABILITIES))
    inputs = {sd: scales.reshape(3, 1, 1, 1)}

    def compute_scipy_log_density(scales):
        return stats.multivariate_normal(cov=corr * np.outer(scales, scales)).logpdf(PROBABILITIES)

    assert_allclose(evaluate(log_density, inputs), compute_scipy_log_density(scales), rtol=1e-13)
    assert_allclose(
        evaluate(distribution.cholesky_factor, inputs).reshape(3, 3), np.linalg.cholesky(COVARIANCE).T, atol=1e-14
    )
    central_differences = [
        (compute_scipy_log_density(scales + step) - compute_scipy_log_density(scales - step)) / 2e-5
        for step in 1e-5 * np.eye(3)
    ]
    assert_allclose(evaluate(differentiate(log_density, [sd])[0], inputs).ravel(), central_differences, rtol=1e-8)
    assert "every sd positive" in [condition.description for condition in distribution.get_conditions()]


def test_mixture_of_vectors_draws_one_component_for_all_elements():
    distribution = distributions.Mixture(
        constant([0.5, 0.5]), [distributions.MultivariateNormal(mean, constant(COVARIANCE)) for mean in (-50, 50)]
    )
    draws = distribution.sample(np.random.default_rng(6), evaluate, (3, 1, 50, 1))
    assert set(np.sign(draws).sum(0).ravel()) == {-3, 3}
    expected = stats.multivariate_normal([50] * 3, COVARIANCE).logpdf([49] * 3) + math.log(0.5)
    assert_allclose(distribution.log_density(constant([49] * 3)).scalar_value, expected, rtol=1e-13)
