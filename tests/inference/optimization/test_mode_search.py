"""Tests that the mode search finds all non-negligible modes, and detects improper posteriors.

All data are simulated.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from posteriori import InferenceError, Model
from tests.support import regression_cases


def test_narrow_peak_under_a_vague_prior_is_found():
    t = Model.parse("t ~ Cauchy(0, 1e6); y ~ Laplace(t, 1e-4)").posterior({"y": 123456.0})["t"]
    assert_allclose([t.mean() - 123456, t.std()], [0, 2**0.5 * 1e-4], atol=1e-9)


def test_both_sign_symmetric_modes_are_found():
    posterior = Model.parse("t ~ Normal(1, 50); y ~ Normal(t^2, 0.1)").posterior({"y": 3600.0})
    assert_allclose(posterior.prob("t > 0"), special.expit(120 / 2500), rtol=1e-6)
    assert posterior.map()["t"] == pytest.approx(60)
    assert len(posterior["t"].regions()) == 2


@pytest.mark.parametrize(
    ("text", "data", "variable_name"),
    [
        ("b ~ Flat(); y ~ Bernoulli(logistic(b * x))", {"x": [-1, 1], "y": [0, 1]}, "b"),
        ("a ~ Flat(); b ~ Flat(); y ~ Normal(a + b, 1)", {"y": [1, 2]}, "b"),
        (
            "a ~ Flat(); b ~ Flat(); k ~ Binomial(5, logistic(a + b * x))",
            {"x": [-1, -0.05, 1], "k": [0, 3, 5]},
            "b",
        ),
        ("s ~ HalfFlat(); y ~ Normal(0, s)", {"y": 1}, "s"),
    ],
)
def test_improper_posterior_error_names_the_variable(text, data, variable_name):
    with pytest.raises(InferenceError, match=rf"improper.*\b{variable_name}\b"):
        Model.parse(text).posterior(data)


def test_sign_symmetric_mode_of_a_sinusoid_is_found():
    case = regression_cases.SINUSOID
    assert case.text.splitlines()[:2] == ["p ~ Gumbel(1, 1)", "q ~ Logistic(0, 0.5)"]
    assert "p * sin(2 * q * x)" in case.text
    posterior = Model.parse(case.text).posterior(case.data, seed=256)
    # The likelihood is the same at (-p, -q), so the prior of p alone sets the odds of the two modes.
    amplitude = posterior["abs(p)"].mean()
    odds = stats.gumbel_r.pdf(-amplitude, 1) / stats.gumbel_r.pdf(amplitude, 1)
    assert posterior.prob("p < 0") == pytest.approx(odds / (1 + odds), abs=0.02)


@pytest.mark.parametrize("method", ["importance", "nuts"])
def test_every_component_of_a_vector_mixture_prior_is_searched(method):
    components = ", ".join(f"MultivariateNormal({center}, sd={[1] * 6})" for center in (0, 5))
    posterior = Model.parse(f"b[6] ~ Mixture([0.7, 0.3], [{components}]); y ~ Normal(b[0], 3)").posterior(
        {"y": 5}, method=method
    )
    weights = special.softmax(np.log([0.7, 0.3]) + stats.norm.logpdf(5, [0, 5], 10**0.5))
    means = np.array([0.5, 5.0])
    sd = np.sqrt(0.9 + weights @ means**2 - (weights @ means) ** 2)
    assert_allclose(
        [posterior["b[0]"].mean(), posterior["b[0]"].std()], [weights @ means, sd], atol=posterior.error * sd
    )
