"""Sums, extremes and rankings of independent variables are integrated, and agree with outside formulas."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from posteriori import Model


def integrate_function(function, lower, upper, points=None):
    return integrate.quad(function, lower, upper, points=points, epsabs=0, epsrel=1e-11, limit=400)[0]


def convolve_masses(*masses):
    total = np.ones(1)
    for term in masses:
        total = np.convolve(total, term)
    return total


CLOSED_SUMS = [
    ("x[7] ~ Exponential(3e-9)", "sum(x)", stats.gamma(7, scale=1 / 3e-9)),
    ("x[40] ~ Exponential(2)", "mean(x)", stats.gamma(40, scale=1 / 80)),
    ("x[5] ~ Normal(3, 2)", "sum(((x - 3) / 2)^2)", stats.chi2(5)),
    ("a ~ Gamma(0.3, 2); b ~ Exponential(4); c ~ Gamma(2, 1)", "a + 2 * b + c / 2", stats.gamma(3.3, scale=0.5)),
    ("x[9] ~ Cauchy(1, 2)", "mean(x)", stats.cauchy(1, 2)),
    ("x[3] ~ Normal(0, 2)", "sqrt(sum(x^2))", stats.maxwell(scale=2)),
    ("x[6] ~ Weibull(2, 3)", "min(x)", stats.weibull_min(2, scale=3 / math.sqrt(6))),
    ("x[500] ~ Gumbel(1, 2)", "max(x)", stats.gumbel_r(1 + 2 * math.log(500), 2)),
    ("a ~ Exponential(1); b ~ Exponential(2); c ~ Exponential(4)", "min([a, b, c])", stats.expon(scale=1 / 7)),
    ("x[12] ~ Uniform(0, 1)", "max(x)", stats.beta(12, 1)),
    ("x[4] ~ Normal(1, 1)", "sum(x^2)", stats.ncx2(4, 4)),
    ("x[5] ~ InverseGamma(0.5, 1)", "sum(x)", stats.levy(scale=50)),
    ("x[6] ~ StudentT(1, 1e9, 1)", "sum(x) - 6e9", stats.cauchy(0, 6)),
    ("a ~ Exponential(1); b ~ Exponential(2); c ~ Exponential(3)", "a + b + c", stats.exponweib(3, 1)),
]


@pytest.mark.parametrize(("model", "expression", "reference"), CLOSED_SUMS)
def test_continuous_distribution_matches_scipy_in_both_tails(model, expression, reference):
    marginal = Model(model).posterior()[expression]
    x = reference.ppf([1e-8, 0.02, 0.5, 0.97, 1 - 1e-8])
    assert_allclose(marginal.cdf(x), reference.cdf(x), rtol=1e-6)
    assert_allclose(marginal.sf(x), reference.sf(x), rtol=1e-6)
    assert_allclose(marginal.pdf(x), reference.pdf(x), rtol=1e-6)
    assert_allclose(marginal.interval(0.9), reference.interval(0.9), rtol=1e-6)
    if np.isfinite(reference.std()):
        assert_allclose([marginal.mean(), marginal.std()], [reference.mean(), reference.std()], rtol=1e-5)


def test_sum_of_uniforms_matches_the_irwin_hall_formula():
    marginal = Model("u[7] ~ Uniform(2, 3)").posterior()["sum(u)"]
    for x in (Fraction(1, 100), Fraction(5, 2), Fraction(7, 2)):
        expected = sum((-1) ** k * math.comb(7, k) * (x - k) ** 7 for k in range(int(x) + 1)) / math.factorial(7)
        assert_allclose([marginal.cdf(14 + float(x)), marginal.sf(21 - float(x))], float(expected), rtol=1e-6)


def test_stop_loss_of_a_convolution_is_accurate_in_the_far_tail():
    posterior = Model("a ~ Exponential(1); b ~ Exponential(2); c ~ Exponential(3)").posterior()
    expected = 3 * math.exp(-25) - 1.5 * math.exp(-50)
    assert_allclose(posterior["max(a + b + c - 25, 0)"].mean(), expected, rtol=1e-4)


def test_longest_path_of_a_network_is_a_product_of_convolved_cdfs():
    posterior = Model("a ~ Uniform(0, 1); b ~ Uniform(0, 1); c ~ Gamma(2, 3); d ~ Exponential(3)").posterior()

    def compute_cdf(x):
        return stats.triang(0.5, scale=2).cdf(x) * stats.gamma(3, scale=1 / 3).cdf(x)

    marginal = posterior["max(a + b, c + d)"]
    assert_allclose(marginal.mean(), integrate_function(lambda x: 1 - compute_cdf(x), 0, 20, [1, 2]), rtol=1e-5)
    assert_allclose(marginal.cdf(1.3), compute_cdf(1.3), rtol=1e-5)


def test_hundred_dice_are_exact_in_the_far_tail():
    posterior = Model("d[100] ~ DiscreteUniform(1, 6)").posterior()
    masses = convolve_masses(*[np.full(6, 1 / 6)] * 100)
    assert_allclose(posterior["sum(d)"].pmf([100, 350, 590]), masses[[0, 250, 490]], rtol=1e-10)
    assert_allclose(posterior.prob("sum(d) > 500"), masses[401:].sum(), rtol=1e-10)
    assert_allclose(posterior.prob("sum(d) == 333"), masses[233], rtol=1e-10)
    assert_allclose(posterior.prob("sum(d == 6) >= 30"), stats.binom(100, 1 / 6).sf(29), rtol=1e-10)
    assert posterior["sum(d)"].median() == 350


@pytest.mark.parametrize(
    ("condition", "predicate"),
    [
        ("sum(d) - min(d) >= 12", lambda d: sum(d) - min(d) >= 12),
        ("max(d) - min(d) == 2", lambda d: max(d) - min(d) == 2),
        ("min(d) == 2", lambda d: min(d) == 2),
        ("d[1] == max(d)", lambda d: d[1] == max(d)),
        ("d[0] < min([d[1], d[2], d[3]])", lambda d: d[0] < min(d[1:])),
        ("0.5 * d[0] - 1.5 * d[1] + d[2] > 0", lambda d: d[0] - 3 * d[1] + 2 * d[2] > 0),
        ("sum(d^2) < 30", lambda d: sum(x * x for x in d) < 30),
    ],
)
def test_functions_of_a_short_discrete_vector_match_enumeration(condition, predicate):
    expected = np.mean([predicate(d) for d in itertools.product(range(1, 6), repeat=4)])
    assert_allclose(Model("d[4] ~ DiscreteUniform(1, 5)").posterior().prob(condition), expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("model", "expression", "masses"),
    [
        ("k[30] ~ Poisson(0.4)", "sum(k)", stats.poisson(12).pmf(np.arange(200))),
        ("k[6] ~ Geometric(0.3)", "sum(k) - 6", stats.nbinom(6, 0.3).pmf(np.arange(400))),
        ("k[20] ~ Categorical([0.5, 0.2, 0.3])", "sum(k)", convolve_masses(*[[0.5, 0.2, 0.3]] * 20)),
        ("x[25] ~ Normal(0, 1)", "sum(x > 0.5)", stats.binom(25, stats.norm.sf(0.5)).pmf(np.arange(26))),
        (
            "a ~ Poisson(3); b ~ Binomial(40, 0.2); c ~ NegativeBinomial(mean=4, dispersion=2)",
            "a + b + c",
            convolve_masses(
                *(d.pmf(np.arange(200)) for d in (stats.poisson(3), stats.binom(40, 0.2), stats.nbinom(2, 1 / 3)))
            ),
        ),
    ],
)
def test_sums_of_counts_match_their_masses(model, expression, masses):
    marginal = Model(model).posterior()[expression]
    assert_allclose(marginal.pmf([0, 7, 22]), masses[[0, 7, 22]], rtol=1e-9)
    assert_allclose(marginal.sf(23), masses[24:].sum(), rtol=1e-9)


def compute_largest_probabilities(distributions, sign=1):
    def compute_integrand(x, index):
        others = [d.cdf(x) if sign > 0 else d.sf(x) for i, d in enumerate(distributions) if i != index]
        return distributions[index].pdf(x) * np.prod(others, 0)

    grids = [np.linspace(*d.ppf([1e-13, 1 - 1e-13]), 4001) for d in distributions]
    return [integrate.simpson(compute_integrand(x, index), x=x) for index, x in enumerate(grids)]


COUNTS, EXPOSURES = np.array([12, 30, 9, 21, 17]), np.array([10.0, 21.0, 5.0, 19.0, 11.0])
RATES = [stats.gamma(2 + count, scale=1 / (1 + exposure)) for count, exposure in zip(COUNTS, EXPOSURES)]


def fit_rates():
    return Model("r[g] ~ Gamma(2, 1); k ~ Poisson(r[g] * t)").posterior(g=list("abcde"), k=COUNTS, t=EXPOSURES)


@pytest.mark.parametrize(("condition", "sign"), [("r == max(r)", 1), ("r >= max(r)", 1), ("r <= min(r)", -1)])
def test_extreme_level_probabilities_match_quadrature(condition, sign):
    assert_allclose(fit_rates().prob(condition), compute_largest_probabilities(RATES, sign), atol=1e-6)


def test_sum_over_a_short_plate_is_convolved():
    p = np.linspace(0.1, 0.9, 18)
    expected = convolve_masses(*([1 - x, x] for x in p))[15:].sum()
    assert_allclose(Model("z ~ Bernoulli(p)").posterior(p=p).prob("sum(z) >= 15"), expected, rtol=1e-9)


def test_error_of_a_convolved_tail_covers_the_interpolation_error():
    probability = Model("x[4] ~ Normal(1, 1)").posterior().prob("sum(x^2) > 9")
    assert abs(probability - stats.ncx2(4, 4).sf(9)) <= probability.error
    assert 1e-8 < probability.error < 1e-5


def test_maximum_over_levels_matches_quadrature():
    expected = integrate_function(lambda x: 1 - np.prod([rate.cdf(x) for rate in RATES]), 0, 12)
    assert_allclose(fit_rates()["max(r)"].mean(), expected, atol=1e-5)


@pytest.mark.parametrize(
    "condition", ["a > b and a > c and a > d and a > e", "a > max([b, c, d, e])", "a == max([a, b, c, d, e])"]
)
def test_largest_of_named_normals_matches_quadrature(condition):
    parameters = [(0.3, 1), (0, 2), (1, 0.2), (-1, 1), (0.5, 0.5)]
    model = Model("; ".join(f"{name} ~ Normal{values}" for name, values in zip("abcde", parameters)))
    expected = compute_largest_probabilities([stats.norm(*values) for values in parameters])[0]
    assert_allclose(model.posterior().prob(condition), expected, atol=1e-6)


def test_largest_element_of_a_vector_matches_quadrature():
    means = [0, 0.5, 1, -1, 0.2, 0.9]
    expected = compute_largest_probabilities([stats.norm(mean, 0.7) for mean in means])
    assert_allclose(Model(f"x[6] ~ Normal({means}, 0.7)").posterior().prob("x == max(x)"), expected, atol=1e-6)


def test_conditionally_independent_terms_are_integrated_given_their_parent():
    posterior = Model("rate ~ Gamma(5, 2); x[8] ~ Exponential(rate)").posterior()
    assert_allclose(posterior.prob("sum(x) > 30"), stats.betaprime(8, 5, scale=2).sf(30), rtol=1e-5)
    assert_allclose(posterior["min(x)"].sf(1), (1 + 8 / 2) ** -5, rtol=1e-5)


def test_convolution_has_one_table_for_each_batch_element():
    model = Model("p ~ Beta(1, 1); k ~ Binomial(9, p); a ~ Binomial(n, 0.3); b ~ Poisson(2); c ~ Bernoulli(0.5)")
    posterior = model.posterior({"k": [1, 2], "n": [4, 11], "site": ["x", "y"]}, by="site")
    poisson = stats.poisson(2).pmf(np.arange(40))
    expected = [convolve_masses(stats.binom(n, 0.3).pmf(np.arange(12)), poisson, [0.5, 0.5])[:6].sum() for n in (4, 11)]
    assert_allclose(np.ravel(posterior.prob("sum(a) + b + c <= 5")), expected, rtol=1e-9)


def test_moments_of_an_extreme_exist_only_where_its_tail_allows():
    posterior = Model("x[3] ~ Pareto(0.6, 2)").posterior()
    assert_allclose(posterior["min(x)"].mean(), stats.pareto(1.8, scale=2).mean(), rtol=1e-4)
    assert posterior["min(x)"].std() == posterior["max(x)"].mean() == math.inf


def test_a_variable_with_two_uses_is_not_treated_as_independent():
    posterior = Model("a ~ Exponential(1); b ~ Exponential(1); c ~ Exponential(1)").posterior()
    assert_allclose(posterior.prob("a / (a + b + c) < 0.2"), stats.beta(1, 2).cdf(0.2), rtol=1e-5)
    assert_allclose(posterior["max(a + b, a + c)"].mean(), 2.5, rtol=1e-5)


@pytest.mark.parametrize(("n", "a", "b"), [(400_000, 2.5, 0.7), (400_000, 9e5, 2e6), (3e10, 0.4, 6)])
def test_long_beta_binomial_tails_match_a_sum_or_the_beta_limit(n, a, b):
    marginal = Model(f"k ~ BetaBinomial({n}, {a}, {b})").posterior()["k"]
    x = np.floor(n * stats.beta(a, b).ppf([0.3, 0.6, 1 - 1e-4]))
    if n < 1e6:
        log_masses = stats.betabinom(n, a, b).logpmf(np.arange(n + 1))
        expected = [np.exp(special.logsumexp(log_masses[int(value) + 1 :])) for value in x]
    else:
        expected = stats.beta(a, b).sf(x / n)
    assert_allclose(marginal.sf(x), expected, rtol=1e-6)
    assert_allclose(marginal.cdf(x), 1 - np.array(expected), rtol=1e-6)
