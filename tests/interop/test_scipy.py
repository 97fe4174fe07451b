"""A marginal has the methods of a frozen SciPy distribution, and they return the same values."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from posteriori import Model, PosterioriError

BETA_BINOMIAL = Model.parse("p ~ Beta(1, 1); k ~ Binomial(10, p)")  # The posterior is Beta(1 + k, 11 - k).
# Maps a case name to (function that builds the marginal, equivalent SciPy distribution).
CASES = {
    "closed form": (lambda: BETA_BINOMIAL.posterior(k=7)["p"], stats.beta(8, 4)),
    "quadrature": (lambda: BETA_BINOMIAL.posterior(k=7, method="quadrature")["p"], stats.beta(8, 4)),
    "far from zero": (lambda: Model.parse("x ~ Normal(1e4, 2)").posterior()["x"], stats.norm(1e4, 2)),
    "expression": (lambda: Model.parse("x ~ Normal(0, 0.4)").posterior()["exp(x)"], stats.lognorm(0.4)),
    "count": (lambda: Model.parse("k ~ Poisson(4)").posterior()["k"], stats.poisson(4)),
    "prediction": (lambda: BETA_BINOMIAL.posterior(k=7).predict("k", {}), stats.betabinom(10, 8, 4)),
}


@pytest.mark.parametrize(("build_marginal", "reference"), CASES.values(), ids=CASES)
def test_methods_match_scipy(build_marginal, reference):
    marginal = build_marginal()
    x = reference.ppf([0.001, 0.3, 0.9])
    tail_probabilities = [1e-9, 0.01, 0.6]
    for name in ("logpmf" if marginal.is_discrete else "logpdf", "logcdf", "logsf"):
        assert_allclose(getattr(marginal, name)(x), getattr(reference, name)(x), rtol=1e-4, atol=1e-5, err_msg=name)
    assert_allclose(marginal.isf(tail_probabilities), reference.isf(tail_probabilities), rtol=1e-5)
    assert_allclose(marginal.stats("mvsk"), reference.stats("mvsk"), rtol=1e-5, atol=1e-5)
    assert_allclose([marginal.moment(n) for n in range(4)], [reference.moment(n) for n in range(4)], rtol=1e-5)
    assert_allclose(marginal.support(), reference.support(), atol=1e-300)
    assert marginal.entropy() == pytest.approx(reference.entropy(), abs=1e-4)
    limits = {"lb": x[0], "ub": x[1], "conditional": True}
    assert marginal.expect(np.sqrt, **limits) == pytest.approx(reference.expect(np.sqrt, **limits), rel=1e-5)
    assert marginal.expect() == pytest.approx(reference.mean(), rel=1e-6)


def test_family_is_normal_only_for_an_affine_function_of_a_normal():
    posterior = Model.parse("x ~ Normal(0, 1)").posterior()
    assert (posterior["2 * x + 1"].family, posterior["exp(x)"].family) == ("Normal(mean=1, sd=2)", None)


def test_log_methods_and_isf_are_accurate_in_the_far_tails():
    def evaluate_tails(normal):
        return [normal.logpdf(50), normal.logcdf(-50), normal.logsf(50), normal.logcdf(9), normal.isf(1e-30)]

    assert_allclose(evaluate_tails(Model.parse("x ~ Normal(0, 1)").posterior()["x"]), evaluate_tails(stats.norm))


def test_nonexistent_moments_are_infinite_or_nan():
    posterior = Model.parse("t ~ StudentT(3.5, 0, 1); c ~ Cauchy(0, 1)").posterior()
    assert posterior["t"].stats("k") == math.inf
    assert np.isnan(posterior["c"].stats("s"))
    assert posterior["c"].moment(2) == math.inf
    assert posterior["c"].entropy() == pytest.approx(stats.cauchy.entropy(), abs=1e-4)


def test_entropy_of_bimodal_discrete_and_mixed_marginals():
    posterior = Model.parse(
        "x ~ Mixture([0.3, 0.7], [Normal(-6, 1), Normal(6, 0.5)]); k ~ Binomial(3, 0.2)"
    ).posterior()
    pdf = posterior["x"].pdf
    expected_entropy = sum(
        integrate.fixed_quad(lambda x: -pdf(x) * np.log(pdf(x)), lower, lower + 4, n=40)[0]
        for lower in range(-14, 14, 4)
    )
    assert posterior["x"].entropy() == pytest.approx(expected_entropy, abs=1e-4)
    # A one-to-one function does not change the entropy of a discrete variable.
    assert posterior["sqrt(k)"].entropy() == pytest.approx(stats.binom.entropy(3, 0.2))
    with pytest.raises(PosterioriError, match="point mass"):
        posterior["max(x, 0)"].entropy()


def test_entropy_and_skewness_of_a_sampled_marginal_match_scipy():
    marginal = BETA_BINOMIAL.posterior(k=7, method="importance")["p"]
    reference = stats.beta(8, 4)
    assert_allclose([marginal.entropy(), marginal.stats("s")], [reference.entropy(), reference.stats("s")], atol=0.05)


def test_methods_broadcast_over_groups_and_vector_elements():
    grouped_marginal = BETA_BINOMIAL.posterior({"k": [7, 1], "coin": ["a", "b"]}, by="coin")["p"]
    vector_marginal = Model.parse("p[2] ~ Beta([8, 2], [4, 10])").posterior()["p"]
    reference = stats.beta([8, 2], [4, 10])
    for marginal in (grouped_marginal, vector_marginal):
        assert_allclose(marginal.stats("sk"), reference.stats("sk"), atol=1e-5)
        assert_allclose(
            [marginal.entropy(), marginal.logpdf([0.5, 0.2])],
            [reference.entropy(), reference.logpdf([0.5, 0.2])],
            atol=1e-4,
        )
        assert marginal.rvs().shape == (2,)
        assert marginal.rvs((3, 4, 2)).shape == (3, 4, 2)


def test_scipy_functions_accept_a_marginal():
    marginal = BETA_BINOMIAL.posterior(k=7, method="quadrature")["p"]
    reference = stats.beta(8, 4)
    sample = reference.rvs(200, random_state=0)
    expected_p_value = stats.kstest(sample, reference.cdf).pvalue
    assert stats.kstest(sample, marginal.cdf).pvalue == pytest.approx(expected_p_value, abs=1e-4)
    assert_allclose(stats.probplot(sample, dist=marginal)[1], stats.probplot(sample, dist=reference)[1], atol=1e-5)


def test_rvs_draws_from_the_marginal_and_uses_random_state():
    marginal = BETA_BINOMIAL.posterior(k=7, method="quadrature")["p"]
    rng = np.random.default_rng(0)
    draws = [marginal.rvs(random_state=rng) for _ in range(150)]
    assert len(set(draws)) == 150
    assert stats.kstest(draws, stats.beta(8, 4).cdf).pvalue > 0.001
    assert marginal.rvs(random_state=1) == marginal.rvs(random_state=1)
    assert marginal.rvs(random_state=1) != marginal.rvs(random_state=np.random.RandomState(1))


@pytest.mark.parametrize(
    "call",
    [
        lambda marginal: marginal.expect(math.sin),
        lambda marginal: marginal.expect(lb="0"),
        lambda marginal: marginal.moment(1.5),
        lambda marginal: marginal.stats("x"),
        lambda marginal: marginal.isf(5),
        lambda marginal: marginal.rvs(-1),
    ],
)
def test_invalid_arguments_raise(call):
    with pytest.raises(PosterioriError):
        call(BETA_BINOMIAL.posterior(k=7)["p"])
