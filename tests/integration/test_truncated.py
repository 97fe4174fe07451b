"""Tests of fits of truncated distributions whose location may lie far outside the bounds, against SciPy.

All data are simulated.
"""

import numpy as np
import pytest
from scipy import integrate, optimize, stats

from posteriori import InferenceError, Model

RNG = np.random.default_rng(1)
Y = stats.truncnorm.rvs(-1, 8, 1, 1, size=60, random_state=RNG)
COUNTS = np.array([0, 1, 2, 4, 5, 3, 5])
# Maps a distribution to its observations and to SciPy's log likelihood as a function of m.
CASES = {
    "Truncated(Normal(m, 1), lower=0)": (Y, lambda m: stats.truncnorm.logpdf(Y, -m, np.inf, m).sum()),
    "Truncated(Normal(m, 1), lower=0, upper=9)": (Y, lambda m: stats.truncnorm.logpdf(Y, -m, 9 - m, m).sum()),
    "Truncated(LogNormal(m, 1), lower=1)": (np.exp(Y), lambda m: stats.truncnorm.logpdf(Y, -m, np.inf, m).sum()),
    "Truncated(Poisson(m), upper=5)": (
        COUNTS,
        lambda m: (stats.poisson.logpmf(COUNTS, m) - stats.poisson.logcdf(5, m)).sum(),
    ),
}


@pytest.mark.parametrize("distribution_text", CASES)
def test_flat_prior_gives_the_maximum_and_mean_of_the_likelihood(distribution_text):
    y, log_likelihood = CASES[distribution_text]
    is_count = "Poisson" in distribution_text
    model = Model.parse(f"m ~ {'HalfFlat' if is_count else 'Flat'}(); y ~ {distribution_text}")
    low, high = (1e-9, 80) if is_count else (-2, 4)
    optimum = optimize.minimize_scalar(lambda m: -log_likelihood(m), bounds=(low, high), options={"xatol": 1e-9})
    mass, first_moment = integrate.quad_vec(
        lambda m: np.exp(log_likelihood(m) + optimum.fun) * np.array([1, m]), low, high
    )[0]
    assert model.mle(y=y)["m"] == pytest.approx(optimum.x, abs=1e-6)
    assert model.posterior(y=y)["m"].mean() == pytest.approx(first_moment / mass, abs=1e-6)


def test_maximum_likelihood_of_location_and_scale_matches_the_sample_moments():
    fit = Model.parse("m ~ Flat(); s ~ HalfFlat(); y ~ Truncated(Normal(m, s), lower=0)").mle(y=Y)
    # In an exponential family, the maximum matches the first two moments of the data.
    fitted = stats.truncnorm(-fit["m"] / fit["s"], np.inf, fit["m"], fit["s"])
    assert (fitted.mean(), fitted.var()) == pytest.approx((Y.mean(), Y.var()), rel=1e-6)


@pytest.mark.parametrize(
    ("distribution_text", "make_reference"),
    [
        ("LogNormal(log(a), b)", lambda a, b: stats.lognorm(b, scale=a)),
        ("Logistic(a, b)", stats.logistic),
        ("NegativeBinomial(a, b)", lambda a, b: stats.nbinom(b, b / (a + b))),
    ],
)
def test_rounding_in_the_normalizing_constant_does_not_create_a_false_maximum(distribution_text, make_reference):
    y = make_reference(3, 1.2).rvs(300, random_state=2)
    is_count = "Binomial" in distribution_text
    y = y[(y >= 1) & (y <= 7)]

    def compute_negative_log_likelihood(parameters):
        reference = make_reference(*parameters)
        mass = reference.cdf(7) - reference.cdf(1 - is_count)
        return len(y) * np.log(mass) - (reference.logpmf if is_count else reference.logpdf)(y).sum()

    optimum = optimize.minimize(
        compute_negative_log_likelihood, [3, 1.2], method="Nelder-Mead", options={"xatol": 1e-6, "fatol": 1e-9}
    )
    fit = Model.parse(f"a ~ HalfFlat(); b ~ HalfFlat(); y ~ Truncated({distribution_text}, lower=1, upper=7)").mle(y=y)
    assert (fit.log_likelihood, fit["a"], fit["b"]) == pytest.approx((-optimum.fun, *optimum.x), rel=1e-5)


@pytest.mark.parametrize(
    ("text", "y"),
    [
        ("m ~ Flat(); y ~ Truncated(Normal(m, 1), lower=0)", [0, 0]),
        ("m ~ HalfFlat(); y ~ Truncated(Poisson(m), upper=5)", [5, 5]),
        ("m ~ Flat(); s ~ HalfFlat(); y ~ Truncated(Normal(m, s), lower=0)", Y),
        ("m ~ Flat(); s ~ HalfCauchy(1); y ~ Truncated(LogNormal(m, s), lower=1)", np.exp(Y)),
        ("m ~ HalfFlat(); s ~ HalfFlat(); y ~ Truncated(Normal(3 - m, s), lower=0)", Y),
    ],
)
def test_improper_posterior_raises_an_error(text, y):
    with pytest.raises(InferenceError, match="improper"):
        Model.parse(text).posterior(y=y)


def test_flat_location_that_cannot_cross_the_bound_gives_a_proper_posterior():
    model = Model.parse("m ~ HalfFlat(); s ~ HalfFlat(); y ~ Truncated(Normal(m, s), lower=0)")
    assert model.posterior(y=Y + 30)["m"].mean() == pytest.approx(Y.mean() + 30, abs=1e-6)
