"""Tests of posterior moments that depend on rare events or on isolated singularities, against SciPy."""

import numpy as np
import pytest
from scipy import special, stats

from posteriori import Model
from tests.support import regression_cases


def test_constant_has_zero_sd_under_sampling():
    case = regression_cases.CORRELATED_SLOPES
    diagonal_element = Model.parse(case.text).posterior(case.data, seed=21)["R[0, 0]"]
    assert diagonal_element.mean() == pytest.approx(1, abs=1e-15)
    assert diagonal_element.std() < 4e-15


@pytest.mark.parametrize(
    ("text", "function", "reference"),
    [
        ("(exp(a) - 1) / a", special.exprel, stats.norm()),
        ("sin(a - 1) / (a - 1)", lambda a: np.sinc((a - 1) / np.pi), stats.norm()),
        ("log(abs(a))", lambda a: np.log(abs(a)), stats.norm()),
        ("atan(a / b)", np.arctan, stats.cauchy()),
        ("a^2 / (a^2 + b^2)", lambda fraction: fraction, stats.beta(0.5, 0.5)),
        ("log(1 + exp(t))", lambda t: np.logaddexp(0, t), stats.t(3)),
        ("exp(t) / (1 + exp(t))", special.expit, stats.t(3)),
    ],
)
def test_isolated_singularity_or_overflow_leaves_the_mean_finite(text, function, reference):
    marginal = Model.parse("a ~ Normal(0, 1); b ~ Normal(0, 1); t ~ StudentT(3, 0, 1)").posterior()[text]
    low, high = np.clip(reference.support(), -40, 40) if reference.dist.name == "norm" else reference.support()
    expected = reference.expect(function, lb=0, ub=high) + (reference.expect(function, lb=low, ub=0) if low else 0)
    assert marginal.mean() == pytest.approx(expected, abs=marginal.error * marginal.std())


def test_nearly_certain_discrete_variable_keeps_its_sd_under_sampling():
    model = Model.parse("k ~ Bernoulli(0.5); a ~ Logistic(0, 1); x ~ Normal(k, 0.2); y ~ Normal(a + k / 10, 1)")
    data = {"x": 1.1, "y": 0.3}
    expected = model.posterior(data, method="quadrature")["k"].std()
    assert 1e-4 < expected < 1e-3
    assert model.posterior(data, method="nuts")["k"].std() == pytest.approx(expected, rel=0.05)


def test_singularity_makes_the_mean_infinite_only_if_it_is_not_integrable():
    posterior = Model.parse("r ~ LogNormal(2, 0.3); k ~ Poisson(r); a ~ Normal(0, 1); b ~ Normal(0, 1)").posterior()
    assert posterior["log(k) + sin(r)"].mean() == -np.inf
    assert posterior["1 / (a^2 + b^2)"].mean() == np.inf
    assert posterior["1 / sqrt(abs(a))"].mean() == pytest.approx(special.gamma(0.25) / 2**0.25 / np.pi**0.5, rel=1e-6)
