"""Tests of the univariate families in far tails, at the bounds of the support and at extreme parameter values.

The references are mpmath, closed forms and limiting distributions.
"""

import math

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import distributions
from posteriori.compiler.graph.elementwise import exp
from posteriori.compiler.graph.node import constant
from posteriori.compiler.runtime.program import evaluate
from tests.support.distributions import evaluate_formula, evaluate_scalar, get_case_id

INF, NAN = math.inf, math.nan


def compute_exact_student_sf(df, z):
    return mp.betainc(mp.mpf(df) / 2, 0.5, 0, df / (df + z * z), regularized=True) / 2


def sum_masses(mass, counts):
    return mp.fsum(mass(k) for k in counts)


FAR_TAILS = [  # distribution, whether the tail is the upper one, x, and the exact tail probability at x
    (distributions.Normal(0, 1), False, -50, mp.ncdf),
    (distributions.Normal(0, 1), True, 50, lambda x: mp.ncdf(-x)),
    (distributions.LogNormal(0, 1), False, 1e-30, lambda x: mp.ncdf(mp.log(x))),
    (distributions.LogNormal(0, 1), True, 1e30, lambda x: mp.ncdf(-mp.log(x))),
    (distributions.HalfNormal(1), False, 1e-300, lambda x: mp.erf(x / mp.sqrt(2))),
    (distributions.HalfNormal(1), False, 0.003, lambda x: mp.erf(x / mp.sqrt(2))),
    (distributions.HalfNormal(1), True, 60, lambda x: mp.erfc(x / mp.sqrt(2))),
    (distributions.Uniform(0, 2), False, 1e-300, lambda x: x / 2),
    (distributions.Uniform(-2, 0), True, -1e-300, lambda x: -x / 2),
    (distributions.Triangular(0, 1, 4), False, 1e-200, lambda x: x * x / 4),
    (distributions.Triangular(0, 0, 4), False, 1e-300, lambda x: x * (8 - x) / 16),
    (distributions.Triangular(-4, -1, 0), True, -1e-200, lambda x: x * x / 4),
    (distributions.Beta(5, 2), False, 1e-100, lambda x: mp.betainc(5, 2, 0, x, regularized=True)),
    (distributions.Beta(2, 900), True, 0.75, lambda x: mp.betainc(900, 2, 0, 1 - x, regularized=True)),
    (distributions.Gamma(5, 2), False, 1e-100, lambda x: mp.gammainc(5, 0, 2 * x, regularized=True)),
    (distributions.Gamma(5, 2), True, 1000, lambda x: mp.gammainc(5, 2 * x, regularized=True)),
    (distributions.InverseGamma(5, 2), False, 1e-3, lambda x: mp.gammainc(5, 2 / x, regularized=True)),
    (distributions.InverseGamma(5, 2), True, 1e100, lambda x: mp.gammainc(5, 0, 2 / x, regularized=True)),
    (distributions.Exponential(2), False, 1e-300, lambda x: -mp.expm1(-2 * x)),
    (distributions.Exponential(2), True, 1e4, lambda x: mp.exp(-2 * x)),
    (distributions.StudentT(3, 0, 1), False, -1e200, lambda x: compute_exact_student_sf(3, x)),
    (distributions.StudentT(900, 0, 1), True, 100, lambda x: compute_exact_student_sf(900, x)),
    (distributions.StudentT(1e300, 0, 1), True, 50, lambda x: mp.ncdf(-x)),
    (distributions.StudentT(1e300, 0, 1), True, 2, lambda x: mp.ncdf(-x)),
    (distributions.HalfStudentT(1, 1), False, 1e-300, lambda x: 2 * mp.atan(x) / mp.pi),
    (distributions.HalfStudentT(3, 1), True, 1e200, lambda x: 2 * compute_exact_student_sf(3, x)),
    (distributions.Cauchy(0, 1), False, -1e300, lambda x: compute_exact_student_sf(1, x)),
    (distributions.Cauchy(0, 1), True, 1e300, lambda x: compute_exact_student_sf(1, x)),
    (distributions.HalfCauchy(1), False, 1e-300, lambda x: 2 * mp.atan(x) / mp.pi),
    (distributions.HalfCauchy(1), True, 1e300, lambda x: 2 * compute_exact_student_sf(1, x)),
    (distributions.Laplace(0, 1), False, -1000, lambda x: mp.exp(x) / 2),
    (distributions.Laplace(0, 1), True, 1000, lambda x: mp.exp(-x) / 2),
    (distributions.Logistic(0, 1), True, 1000, lambda x: 1 / (1 + mp.exp(x))),
    (distributions.Gumbel(0, 1), False, -8, lambda x: mp.exp(-mp.exp(-x))),
    (distributions.Gumbel(0, 1), True, 1000, lambda x: -mp.expm1(-mp.exp(-x))),
    (distributions.Weibull(4, 2), False, 1e-200, lambda x: -mp.expm1(-((x / 2) ** 4))),
    (distributions.Weibull(4, 2), True, 20, lambda x: mp.exp(-((x / 2) ** 4))),
    (distributions.Pareto(3, 2), False, 2 + 1e-13, lambda x: 1 - (2 / x) ** 3),
    (distributions.Pareto(3, 2), True, 1e200, lambda x: (2 / x) ** 3),
    (distributions.Rayleigh(1), False, 1e-200, lambda x: -mp.expm1(-x * x / 2)),
    (distributions.Rayleigh(1), True, 100, lambda x: mp.exp(-x * x / 2)),
    (
        distributions.Binomial(2000, 0.5),
        False,
        3,
        lambda x: sum_masses(lambda k: mp.binomial(2000, k), range(4)) / 2**2000,
    ),
    (
        distributions.Binomial(2000, 0.5),
        True,
        1996,
        lambda x: sum_masses(lambda k: mp.binomial(2000, k), range(4)) / 2**2000,
    ),
    (distributions.Poisson(2000), False, 5, lambda x: mp.gammainc(6, 2000, regularized=True)),
    (distributions.Poisson(2), True, 400, lambda x: mp.gammainc(401, 0, 2, regularized=True)),
    (distributions.Geometric(0.5), True, 3000, lambda x: 2**-x),
    (distributions.NegativeBinomial(1, 1), True, 3000, lambda x: 2 ** -(x + 1)),
    (distributions.NegativeBinomial(2, 1e300), True, 400, lambda x: mp.gammainc(401, 0, 2, regularized=True)),
    (distributions.NegativeBinomial(2, 1e300), False, 1, lambda x: 3 * mp.exp(-2)),
    (distributions.BetaBinomial(2000, 1e300, 1e300), False, 1, lambda x: 2001 / mp.mpf(2) ** 2000),
    (distributions.Hypergeometric(4000, 2000, 2000), True, 1999, lambda x: 1 / mp.binomial(4000, 2000)),
    (distributions.OrderedLogistic(900, constant([0, 1])), False, 1, lambda x: 1 / (1 + mp.exp(899))),
]


@pytest.mark.parametrize(("distribution", "is_upper", "x", "exact_tail"), FAR_TAILS, ids=get_case_id)
def test_far_tails_and_their_quantiles_match_mpmath(distribution, is_upper, x, exact_tail):
    with mp.workdps(60):
        tail = exact_tail(mp.mpf(x))
        log_tail = float(mp.log(tail))
        log_odds = float(mp.log(tail / (1 - tail))) * (-1 if is_upper else 1)
    assert_allclose(
        evaluate_formula(distribution.log_sf if is_upper else distribution.log_cdf, x), log_tail, rtol=1e-11
    )
    assert_allclose(
        evaluate_formula(distribution.quantile_from_logit, log_odds - 1e-6 * distribution.is_discrete), x, rtol=1e-10
    )


@pytest.mark.parametrize("magnitude", [1e16, 1e100, 1e300])
@pytest.mark.parametrize(
    ("make_distribution", "limit_log_density"),
    [
        (lambda magnitude: distributions.StudentT(magnitude, 1, 2), stats.norm(1, 2).logpdf),
        (lambda magnitude: distributions.NegativeBinomial(3, magnitude), stats.poisson(3).logpmf),
        (
            lambda magnitude: distributions.BetaBinomial(12, 0.25 * magnitude, 0.75 * magnitude),
            stats.binom(12, 0.25).logpmf,
        ),
        (lambda magnitude: distributions.Binomial(magnitude, 3 / magnitude), stats.poisson(3).logpmf),
        (lambda magnitude: distributions.Hypergeometric(magnitude, 12, 0.25 * magnitude), stats.binom(12, 0.25).logpmf),
    ],
)
def test_families_reach_their_limiting_distributions_at_huge_parameters(
    make_distribution, limit_log_density, magnitude
):
    assert_allclose(
        evaluate_formula(make_distribution(magnitude).log_density, [0, 2, 9]), limit_log_density([0, 2, 9]), rtol=1e-11
    )


def test_binomial_with_a_trillion_trials_is_accurate_at_both_bounds():
    n, p = 10**12, 2.0**-38
    with mp.workdps(60):
        expected = float(mp.log(mp.binomial(n, 5)) + 5 * mp.log(p) + (n - 5) * mp.log1p(-p))
    assert_allclose(
        [
            evaluate_formula(distributions.Binomial(n, p).log_density, 5),
            evaluate_formula(distributions.Binomial(n, 1 - p).log_density, n - 5),
        ],
        expected,
        1e-12,
    )


@pytest.mark.parametrize(
    ("distribution", "x", "density"),
    [
        (distributions.Weibull(1, 2), 0, 0.5),
        (distributions.Weibull(2, 2), 0, 0),
        (distributions.Weibull(0.5, 2), 0, INF),
        (distributions.Gamma(1, 2), 0, 2),
        (distributions.Beta(1, 3), 0, 3),
        (distributions.Beta(3, 1), 1, 3),
        (distributions.Triangular(0, 0, 4), 0, 0.5),
        (distributions.Triangular(0, 4, 4), 4, 0.5),
        (distributions.Poisson(0), 0, 1),
        (distributions.NegativeBinomial(0, 2), 0, 1),
        (distributions.Binomial(4, 1), 4, 1),
        (distributions.Binomial(0, 0.3), 0, 1),
        (distributions.Bernoulli(0), 0, 1),
        (distributions.Geometric(1), 1, 1),
        (distributions.Flat(), -3, 1),
        (distributions.HalfFlat(), 3, 1),
    ],
    ids=get_case_id,
)
def test_density_at_boundary_values_matches_closed_form(distribution, x, density):
    assert_allclose(np.exp(evaluate_formula(distribution.log_density, x)), density, rtol=1e-14)


@pytest.mark.parametrize(
    ("distribution", "mean", "variance"),
    [
        (distributions.StudentT(1, 0, 1), NAN, NAN),
        (distributions.StudentT(2, 3, 1), 3, INF),
        (distributions.HalfStudentT(1, 1), INF, INF),
        (distributions.HalfStudentT(2, 1), math.sqrt(2), INF),
        (distributions.InverseGamma(1, 1), INF, INF),
        (distributions.InverseGamma(2, 1), 1, INF),
        (distributions.Pareto(0.5, 1), INF, INF),
        (distributions.Pareto(2, 1), 2, INF),
        (distributions.Weibull(1e6, 1), 0.99999942278532415, 1.6449297637827162e-12),
        (distributions.LogUniform(1, 1 + 2.0**-30), 1 + 2.0**-31, 2.0**-60 / 12),
    ],
    ids=get_case_id,
)
def test_moments_that_are_undefined_infinite_or_prone_to_cancellation(distribution, mean, variance):
    assert_allclose(
        [evaluate_scalar(distribution.expectation()), evaluate_scalar(distribution.variance())],
        [mean, variance],
        rtol=1e-12,
    )


def test_gamma_keeps_its_mass_below_the_smallest_double():
    distribution = distributions.Gamma(0.001, 0.001)
    expected = float(mp.log(mp.gammainc(0.001, 0, 0.001 * mp.exp(-2000), regularized=True)))
    assert_allclose(evaluate_formula(lambda u: distribution.log_cdf(exp(u)), -2000), expected, rtol=1e-12)
    assert np.isfinite(evaluate_formula(lambda u: distribution.log_density(exp(u)), -2000))


def test_probability_of_a_narrow_interval_is_accurate():
    actual = evaluate_scalar(distributions.Normal(0, 1).log_interval_mass(constant(1), constant(1 + 2.0**-45)))
    assert_allclose(actual, stats.norm.logpdf(1) - 45 * math.log(2), rtol=1e-13)


@pytest.mark.parametrize(
    "distribution",
    [distributions.Poisson(1e20), distributions.Binomial(1e20, 0.3), distributions.Hypergeometric(1e10, 5e9, 400)],
    ids=get_case_id,
)
def test_draws_with_parameters_beyond_the_limits_of_numpy(distribution):
    draws = distribution.sample(np.random.default_rng(7), evaluate, (1, 50, 1))
    z = (draws - evaluate_scalar(distribution.expectation())) / math.sqrt(evaluate_scalar(distribution.variance()))
    assert abs(z.mean()) < 0.7 and 0.5 < z.std() < 1.5  # five standard errors
