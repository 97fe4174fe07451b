"""Tests of every univariate family against SciPy.

One row in `CONTINUOUS` or `DISCRETE` adds a distribution to all the checks: density, tails, quantiles, moments, draws
and gradients.
"""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from posteriori import distributions
from posteriori.compiler.graph.autodiff import differentiate
from posteriori.compiler.graph.elementwise import exp, logistic
from posteriori.compiler.graph.node import constant, make_data_leaf, make_placeholder, walk_graph
from posteriori.compiler.runtime.program import evaluate
from tests.support.distributions import X, evaluate_formula, evaluate_scalar, get_case_id
from tests.support.plates import ROW_PLATE

INF, NAN = math.inf, math.nan


class FoldedDistribution:
    """The distribution of the absolute value of a SciPy distribution that is symmetric about zero."""

    def __init__(self, symmetric):
        self.symmetric = symmetric

    def logpdf(self, x):
        return self.symmetric.logpdf(x) + math.log(2)

    def cdf(self, x):
        return 1 - 2 * self.symmetric.sf(x)

    def sf(self, x):
        return 2 * self.symmetric.sf(x)

    def ppf(self, p):
        return self.symmetric.isf((1 - p) / 2)

    def mean(self):
        return 2 * self.symmetric.expect(lambda x: x, lb=0, epsabs=1e-13, epsrel=1e-13)

    def var(self):
        return self.symmetric.var() - self.mean() ** 2


def make_scipy_categorical(probabilities):
    return stats.rv_discrete(values=(range(len(probabilities)), probabilities))


CONTINUOUS = [
    (distributions.Normal(1, 2), stats.norm(1, 2)),
    (distributions.LogNormal(0.5, 1.5), stats.lognorm(1.5, scale=math.exp(0.5))),
    (distributions.HalfNormal(2), stats.halfnorm(scale=2)),
    (distributions.Uniform(-1, 3), stats.uniform(-1, 4)),
    (distributions.LogUniform(0.1, 50), stats.loguniform(0.1, 50)),
    (distributions.Triangular(-1, 0, 3), stats.triang(0.25, -1, 4)),
    (distributions.Beta(2, 5), stats.beta(2, 5)),
    (distributions.Beta(0.4, 0.9), stats.beta(0.4, 0.9)),
    (distributions.Beta(300, 300), stats.beta(300, 300)),
    (distributions.Gamma(0.3, 2), stats.gamma(0.3, scale=0.5)),
    (distributions.Gamma(900, 0.1), stats.gamma(900, scale=10)),
    (distributions.InverseGamma(3.5, 2), stats.invgamma(3.5, scale=2)),
    (distributions.Exponential(0.25), stats.expon(scale=4)),
    (distributions.StudentT(4.5, 1, 2), stats.t(4.5, 1, 2)),
    (distributions.HalfStudentT(5, 2), FoldedDistribution(stats.t(5, 0, 2))),
    (distributions.Cauchy(1, 2), stats.cauchy(1, 2)),
    (distributions.HalfCauchy(2), stats.halfcauchy(scale=2)),
    (distributions.Laplace(1, 2), stats.laplace(1, 2)),
    (distributions.Logistic(1, 2), stats.logistic(1, 2)),
    (distributions.Gumbel(1, 2), stats.gumbel_r(1, 2)),
    (distributions.Weibull(1.7, 3), stats.weibull_min(1.7, scale=3)),
    (distributions.Pareto(3.5, 2), stats.pareto(3.5, scale=2)),
    (distributions.Rayleigh(2), stats.rayleigh(scale=2)),
]
DISCRETE = [
    (distributions.Bernoulli(0.3), stats.bernoulli(0.3)),
    (distributions.Binomial(40, 0.3), stats.binom(40, 0.3)),
    (distributions.Poisson(6.5), stats.poisson(6.5)),
    (distributions.Geometric(0.2), stats.geom(0.2)),
    (distributions.NegativeBinomial(6, 2.5), stats.nbinom(2.5, 2.5 / 8.5)),
    (distributions.BetaBinomial(25, 0.7, 2), stats.betabinom(25, 0.7, 2)),
    (distributions.Hypergeometric(50, 30, 35), stats.hypergeom(50, 30, 35)),
    (distributions.DiscreteUniform(-3, 7), stats.randint(-3, 8)),
    (distributions.Categorical(constant([0.15, 0.5, 0.35])), make_scipy_categorical([0.15, 0.5, 0.35])),
    (
        distributions.OrderedLogistic(0.4, constant([-1, 0.5, 2])),
        make_scipy_categorical(np.diff(stats.logistic(0.4).cdf([-INF, -1, 0.5, 2, INF]))),
    ),
]
PROBABILITIES = np.array([1e-4, 0.02, 0.31, 0.5, 0.8, 0.999])


def parametrize_cases(cases):
    return pytest.mark.parametrize(("distribution", "reference"), cases, ids=get_case_id)


def test_case_tables_cover_every_univariate_family():
    tested_elsewhere = {"Mixture", "Truncated", "Censored", "Dirichlet", "Multinomial", "MultivariateNormal", "LKJ"}
    assert {distribution.name for distribution, _ in CONTINUOUS + DISCRETE} | tested_elsewhere | {
        "Flat",
        "HalfFlat",
    } == set(distributions.FAMILIES)


@parametrize_cases(CONTINUOUS + DISCRETE)
def test_log_density_and_tails_match_scipy(distribution, reference):
    x = reference.ppf(PROBABILITIES)
    assert_allclose(
        evaluate_formula(distribution.log_density, x),
        (reference.logpmf if distribution.is_discrete else reference.logpdf)(x),
        rtol=1e-10,
    )
    assert_allclose(np.exp(evaluate_formula(distribution.log_cdf, x)), reference.cdf(x), rtol=1e-10)
    assert_allclose(np.exp(evaluate_formula(distribution.log_sf, x)), reference.sf(x), rtol=1e-10, atol=3e-16)


@parametrize_cases(CONTINUOUS + DISCRETE)
def test_quantiles_match_scipy(distribution, reference):
    assert_allclose(evaluate_formula(distribution.quantile, PROBABILITIES), reference.ppf(PROBABILITIES), rtol=1e-10)
    assert_array_equal(
        evaluate_formula(distribution.quantile, [0, 1]), [bound.scalar_value for bound in distribution.support()]
    )


@parametrize_cases(DISCRETE)
def test_discrete_quantile_inverts_the_cdf_at_its_steps(distribution, reference):
    x = reference.ppf(PROBABILITIES[1:-1])
    assert_array_equal(evaluate_formula(distribution.quantile, reference.cdf(x)), x)


@parametrize_cases(CONTINUOUS + DISCRETE)
def test_moments_match_scipy(distribution, reference):
    actual = [evaluate_scalar(distribution.expectation()), evaluate_scalar(distribution.variance())]
    assert_allclose(actual, [reference.mean(), reference.var()], rtol=1e-11)
    location, scale = map(evaluate_scalar, distribution.get_location_scale())
    assert 0 < scale < INF and abs(location - reference.ppf(0.5)) < 2 * scale


@parametrize_cases(CONTINUOUS + DISCRETE)
def test_density_and_tails_outside_the_support(distribution, reference):
    low, high = (bound.scalar_value for bound in distribution.support())
    outside = [x for x in (low - 1, high + 1, low + 0.5 if distribution.is_discrete else INF) if math.isfinite(x)]
    assert (evaluate_formula(distribution.guarded_log_density, outside) == -INF).all()
    assert_array_equal(
        evaluate_formula(lambda x: distribution.guarded_log_tail(x, False), [low - 1, high + 1]), [-INF, 0]
    )
    assert_array_equal(
        evaluate_formula(lambda x: distribution.guarded_log_tail(x, True), [low - 1, high + 1]), [0, -INF]
    )
    finite_bounds = [x for x in (low, high) if math.isfinite(x)]
    assert not np.isnan(evaluate_formula(distribution.guarded_log_density, finite_bounds)).any()


@parametrize_cases(CONTINUOUS + DISCRETE)
def test_interval_probability_matches_scipy(distribution, reference):
    x = reference.ppf(PROBABILITIES)
    upper = make_placeholder("upper")
    lows, highs = np.meshgrid([-INF, *x, INF], [-INF, *x, INF])
    actual = evaluate(distribution.log_interval_mass(X, upper), {X: lows[None], upper: highs[None]})[0]
    expected = np.maximum(reference.cdf(highs) - reference.cdf(lows - distribution.is_discrete), 0)
    expected = np.where(highs == -INF, 0, np.where(lows == -INF, reference.cdf(highs), expected))
    assert_allclose(np.exp(actual), expected, rtol=1e-10, atol=1e-15)


@parametrize_cases(CONTINUOUS + DISCRETE)
def test_draws_follow_the_scipy_cdf(distribution, reference):
    draws = distribution.sample(np.random.default_rng(3), evaluate, (1, 20_000, 1))
    x = reference.ppf(PROBABILITIES)
    assert draws.shape == (1, 20_000, 1) and draws.dtype == float
    # By the Dvoretzky-Kiefer-Wolfowitz inequality, a false alarm has probability below 1e-5.
    assert_allclose((draws.reshape(-1, 1) <= x).mean(0), reference.cdf(x), atol=0.018, rtol=0)


@parametrize_cases(CONTINUOUS + DISCRETE)
def test_only_invalid_parameters_draw_nan(distribution, reference):
    for name, node in distribution.parameters.items():
        leaf = make_placeholder(name, shape=node.shape)
        domain = distribution.domains[name]
        valid_value = evaluate(node)
        values = np.concatenate(
            [valid_value, valid_value * NAN, valid_value * 0 + (domain.low - 1 if domain.low > -INF else INF)], -2
        )
        parameterized = type(distribution)(*{**distribution.parameters, name: leaf}.values())
        draws = parameterized.sample(np.random.default_rng(4), {leaf: values}.__getitem__, (1, 3, 1))
        assert np.isnan(draws).ravel().tolist() == [False, True, True]


@parametrize_cases(CONTINUOUS + DISCRETE)
@pytest.mark.parametrize("formula", ["log_density", "log_cdf", "log_sf"])
def test_gradients_match_five_point_finite_differences(distribution, reference, formula):
    leaves = {name: make_placeholder(name, shape=node.shape) for name, node in distribution.parameters.items()}
    values = {leaves[name]: evaluate(node) for name, node in distribution.parameters.items()}
    values[X] = np.array(reference.ppf(0.4))
    output = getattr(type(distribution)(*leaves.values()), formula)(X)
    continuous_leaves = [leaf for name, leaf in leaves.items() if not distribution.domains[name].is_integer] + (
        [] if distribution.is_discrete else [X]
    )
    for leaf, derivative in zip(continuous_leaves, differentiate(output, continuous_leaves)):
        magnitude = np.maximum(np.abs(values[leaf]), 0.01)
        step = 1e-4 * magnitude * np.random.default_rng(5).uniform(0.5, 1, magnitude.shape)
        stencil_values = [evaluate(output, {**values, leaf: values[leaf] + k * step}).item() for k in (-2, -1, 1, 2)]
        assert_allclose(
            (evaluate(derivative, values) * step).sum(), np.dot(stencil_values, [1, -8, 8, -1]) / 12, 1e-7, 1e-14
        )


@parametrize_cases(CONTINUOUS + DISCRETE)
def test_formulas_broadcast_over_vectors_and_rows(distribution, reference):
    x = make_data_leaf("x", ROW_PLATE, (2,))
    values = reference.ppf(PROBABILITIES).reshape(2, 3, 1, 1)
    assert (distribution.log_density(x).plate, distribution.log_density(x).shape) == (ROW_PLATE, (2,))
    x = make_placeholder("x", None, (2,))
    for formula, arguments in (
        (distribution.log_density, values),
        (distribution.log_sf, values),
        (distribution.quantile, PROBABILITIES),
    ):
        actual = evaluate(formula(x), {x: arguments.reshape(2, 1, 3, 1)})
        assert_allclose(np.broadcast_to(actual, (2, 1, 3, 1)).ravel(), evaluate_formula(formula, arguments), rtol=1e-13)


def test_logistic_link_uses_one_softplus_and_matches_scipy():
    t, x = make_placeholder("t"), make_data_leaf("x")
    for distribution, reference in (
        (distributions.Bernoulli(logistic(t)), stats.binom(1, 0.75)),
        (distributions.Binomial(9, logistic(t)), stats.binom(9, 0.75)),
    ):
        log_density = distribution.log_density(x)
        assert [node.op for node in walk_graph([log_density])].count("softplus") == 1
        assert_allclose(evaluate(log_density, {t: math.log(3), x: [[[0, 1]]]}).ravel(), reference.logpmf([0, 1]), 1e-13)


def test_inverse_transform_sampling_reads_parameters_that_a_formula_would_simplify_away():
    scale = exp(make_placeholder("u"))
    draws = distributions.LogUniform(scale, 10).sample(
        np.random.default_rng(6), {scale: np.full((1, 1, 1), 5)}.get, (1, 99, 1)
    )
    assert ((draws > 5) & (draws < 10)).all()
