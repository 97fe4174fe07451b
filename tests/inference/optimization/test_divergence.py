"""Tests that improper posteriors raise an error, and that their proper neighbors do not.

Each expected verdict follows from the power of the marginal density in its tail. All data are simulated.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from posteriori import InferenceError, Model
from posteriori.inference.posterior import fitting

NOISE = np.random.default_rng(4).normal(size=180)
MANY_GROUPS = np.repeat(np.arange(60), 3)
COUNTS = np.random.default_rng(5).poisson(np.exp(1 + NOISE[MANY_GROUPS]))
DESIGN = np.random.default_rng(6).normal(size=(180, 8))
UNITS = [1e-9, 1.0, 1e15]


class EngineReachedError(Exception):
    """The analysis accepted the posterior."""


@pytest.fixture
def is_improper(monkeypatch):
    """A function that returns the verdict on a model and its data, without running an engine."""

    def stop_fit(*_):
        raise EngineReachedError

    def get_verdict(text, **data):
        with pytest.raises((EngineReachedError, InferenceError)) as caught:
            Model.parse(text).posterior(data)
        assert caught.type is EngineReachedError or "improper" in str(caught.value)
        return caught.type is not EngineReachedError

    monkeypatch.setattr(fitting, "solve_batch", stop_fit)
    return get_verdict


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("family", ["Normal", "Cauchy", "Gumbel"])
def test_flat_location_and_scale_need_three_observations(is_improper, family, unit):
    text = f"m ~ Flat(); s ~ HalfFlat(); y ~ {family}(m, s)"
    assert is_improper(text, y=unit * NOISE[:2])
    assert not is_improper(text, y=unit * NOISE[:3])


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("family", ["Normal", "Logistic"])
def test_flat_group_sd_needs_three_groups(is_improper, family, unit):
    text = f"m ~ Flat(); tau ~ HalfFlat(); a[g] ~ Normal(m, tau); y ~ {family}(a[g], {unit})"
    assert is_improper(text, g=MANY_GROUPS[:6], y=unit * NOISE[:6])
    assert not is_improper(text, g=MANY_GROUPS[:9], y=unit * NOISE[:9])


@pytest.mark.parametrize("unit", UNITS)
def test_separation_is_improper_and_one_overlap_is_not(is_improper, unit):
    text, x = "a ~ Flat(); b ~ Flat(); k ~ Binomial(4, logistic(a + b * x))", unit * np.array([1.0, 2, 3, 4])
    assert is_improper(text, x=x, k=[0, 0, 4, 4])
    assert is_improper(text, x=x, k=[0, 1, 4, 4])
    assert not is_improper(text, x=x, k=[0, 1, 3, 4])


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ("t ~ Flat(); a[g] ~ Normal(0, exp(t)); y ~ Normal(a[g], 1)", {"g": MANY_GROUPS, "y": NOISE + MANY_GROUPS}),
        ("t ~ Flat(); a[g] ~ Normal(1, exp(t)); k ~ Poisson(exp(a[g]))", {"g": MANY_GROUPS, "k": COUNTS}),
        ("t ~ Flat(); x[row] ~ Normal(prev(x, Normal(0, 5)), exp(t)); k ~ Poisson(exp(x))", {"k": COUNTS}),
        ("d ~ HalfFlat(); a[g] ~ StudentT(d, 0, 1); k ~ Poisson(exp(a[g]))", {"g": MANY_GROUPS, "k": COUNTS}),
        ("c ~ HalfFlat(); w[g] ~ Gamma(c, c); y ~ Logistic(w[g], 1)", {"g": MANY_GROUPS, "y": NOISE}),
        ("a[g] ~ Flat(); k ~ Poisson(exp(a[g]))", {"g": MANY_GROUPS, "k": (COUNTS + 1) * (MANY_GROUPS != 7)}),
        ("a ~ HalfFlat(); b ~ HalfFlat(); k ~ BetaBinomial(90, a, b)", {"k": COUNTS}),
        ("b[8] ~ Flat(); y ~ Bernoulli(logistic(X @ b))", {"X": DESIGN, "y": 1 * (DESIGN.sum(1) > 0)}),
        ("a ~ Flat(); b ~ Flat(); y ~ Logistic(a + b, 1)", {"y": NOISE}),
        ("a ~ Flat(); b ~ Normal(5, 1); y ~ Normal(a * b, 1)", {"y": NOISE}),
        ("v ~ Flat(); k ~ HalfCauchy(1); y ~ Normal(v * x / (k + x), 1)", {"x": COUNTS, "y": NOISE}),
        (
            "a ~ Flat(); b ~ Flat(); d ~ Normal(0, 9); y ~ Normal(a * x + 2 * b * x, exp(d * x))",
            {"x": COUNTS, "y": NOISE},
        ),
    ],
)
def test_improper_posterior_is_detected(is_improper, text, data):
    assert is_improper(text, **data)


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ("m ~ Flat(); t ~ HalfFlat(); a[g] ~ Normal(m, t); k ~ Poisson(exp(a[g]))", {"g": MANY_GROUPS, "k": COUNTS}),
        (
            "m ~ Flat(); v ~ Gamma(0.001, 0.001); a[g] ~ Normal(m, sqrt(v)); y ~ Normal(a[g], 1)",
            {"g": MANY_GROUPS, "y": NOISE},
        ),
        (
            "m ~ Normal(0, 1e6); t ~ HalfFlat(); a[g] ~ Normal(m, t); y ~ Normal(a[g], 1)",
            {"g": MANY_GROUPS[:6], "y": NOISE[:6]},
        ),
        ("t ~ HalfFlat(); x[row] ~ Normal(prev(x, 0), t); k ~ Poisson(exp(x))", {"k": COUNTS}),
        ("b[8] ~ Flat(); s ~ HalfFlat(); y ~ StudentT(3, X @ b, s)", {"X": DESIGN, "y": NOISE}),
        ("a ~ Flat(); b ~ Flat(); d ~ Normal(9, 9); y ~ Normal(a + b * x, exp(d * x))", {"x": MANY_GROUPS, "y": NOISE}),
        ("a ~ Flat(); b ~ LogNormal(0, 1); y ~ Normal(a * b, 1)", {"y": NOISE}),
        ("t ~ Flat(); k ~ Poisson(exp(t))", {"k": 10**12}),
        ("t ~ Flat(); y ~ Cauchy(t, 1)", {"y": [0, 1e12]}),
    ],
)
def test_proper_posterior_is_accepted(is_improper, text, data):
    assert not is_improper(text, **data)


@pytest.mark.parametrize("unit", UNITS)
def test_gumbel_location_matches_its_closed_form_in_any_units(unit):
    # Under a flat prior, exp(m / unit) has a Gamma(n, sum(exp(-y / unit))) posterior.
    y = NOISE[:12]
    posterior = Model.parse(f"m ~ Flat(); y ~ Gumbel(m, {unit})").posterior(y=unit * y)
    assert_allclose(posterior["m"].mean() / unit, special.digamma(12) - special.logsumexp(-y), atol=1e-5)


def test_heavy_tail_under_proper_priors_is_not_called_improper():
    with pytest.raises(InferenceError, match="floating-point range") as caught:
        Model.parse("a ~ StudentT(0.1, 0, 1); y ~ Bernoulli(logistic(a))").posterior(y=1)
    assert "improper" not in str(caught.value)


def test_unbounded_likelihood_under_proper_priors_is_answered():
    # The only failure is the longest time, so the likelihood grows without bound along a ridge in the shape.
    times, failed = np.array([3.0, 7, 10, 5]), np.array([0, 0, 1, 0])
    log_shape, log_scale = np.meshgrid(np.linspace(-6, 5, 400), np.linspace(-6, 14, 4000))
    log_hazards = np.exp(log_shape)[..., None] * (np.log(times) - log_scale[..., None])
    log_likelihood = log_shape + log_hazards[..., 2] - np.exp(log_hazards.clip(max=100)).sum(-1)
    weights = special.softmax(log_likelihood - log_shape**2 / 2 - (log_scale - 2) ** 2 / 8)
    text = "k ~ LogNormal(0, 1); s ~ LogNormal(2, 2); t ~ Censored(Weibull(k, s), right=1 - failed)"
    posterior = Model.parse(text).posterior(t=times, failed=failed)
    assert_allclose(posterior["log(k)"].mean(), (weights * log_shape).sum(), atol=0.1)
