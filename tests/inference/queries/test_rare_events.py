"""Tests of queries that rare events dominate, or that leave the domain of a function. All data are simulated."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import Model, PosterioriError
from tests.support.models import fit_model


@pytest.mark.parametrize(
    ("text", "data", "expression", "message"),
    [
        ("h ~ Bernoulli(0.5); y = h * Normal(0, 1)", {"y": 0}, "h", "Mixture"),
        ("t ~ Truncated(Mixture([0.5, 0.5], [0, Normal(0, 1)]), upper=1)", {}, "t", "components"),
        ("t ~ Uniform(0, 2); y ~ Mixture([0.5, 0.5], [t, Normal(0, 1)])", {"y": 1}, "t", "point mass"),
        ("t[2] ~ Normal([20, 0], 1)", {}, "sqrt(t) < 1", "negative"),
        ("t[g] ~ Normal(0, 9); y ~ Normal(t[g], 1)", {"g": [1, 2], "y": [20, 0]}, "log(t) < 1", "negative"),
        ("t ~ Normal(0, 1)", {}, "sqrt(t) < 1", "negative"),
        ("t ~ Uniform(0, 1); x ~ Uniform(0, t)", {"x": 0}, "t", "not normalizable"),
        ("c[5] ~ Normal(0, 1)", {}, "max(c[0] * c[1] + c[2] * c[3] + c[4] - 400, 0)", "rare"),
        (
            "R ~ LKJ(2, 1); y ~ MultivariateNormal([0, 0], sd=[1, 1], corr=R)",
            {"y": [[1, 1], [2, 2], [3, 3]]},
            "R",
            "not normalizable",
        ),
    ],
)
def test_query_without_a_reliable_value_raises_an_error(text, data, expression, message):
    with pytest.raises(PosterioriError, match=message):
        fit_model(text, **data)[expression].mean()


@pytest.mark.parametrize(
    ("distribution_text", "reference", "text", "function", "start"),
    [
        ("Poisson(60)", stats.poisson(60), "min(x, 10) - 10", lambda x: np.minimum(x, 10) - 10, 0),
        ("Poisson(60)", stats.poisson(60), "max(x - 131, 0)", lambda x: x - 131, 131),
        ("Poisson(60)", stats.poisson(60), "where(x > 140, 1e6, 0)", lambda x: 1e6 + 0 * x, 141),
        ("Normal(0, 1)", stats.norm(), "max(x - 10, 0)", lambda x: x - 10, 10),
        ("Normal(0, 1)", stats.norm(), "where(x > 9, 1, 0)", lambda x: 1 + 0 * x, 9),
    ],
)
def test_rare_deviation_from_a_constant_has_finite_moments(distribution_text, reference, text, function, start):
    is_count = distribution_text.startswith("Poisson")
    x = start + (np.arange(200.0) if is_count else (np.arange(400_000) + 0.5) * 1e-5)
    weights = reference.pmf(x) if is_count else 1e-5 * reference.pdf(x)
    marginal = Model.parse(f"x ~ {distribution_text}").posterior()[text]
    sd = np.sqrt(weights @ function(x) ** 2)
    assert_allclose([marginal.mean(), marginal.std()], [weights @ function(x), sd], atol=1e-6 * sd)


def test_rare_indicator_in_a_vector_has_a_positive_mean():
    posterior = Model.parse("b[5] ~ Normal(0, 1); y ~ Normal(sum(b), 1000)").posterior({"y": 0}, method="importance")
    marginal, expected = posterior["sum(b > 4)"], 5 * stats.norm.sf(4)
    assert_allclose([marginal.mean(), marginal.var()], expected, rtol=0.2)


def test_rare_jump_enters_the_sd_of_a_sampled_expression():
    marginal = fit_model("c[5] ~ Normal(0, 1)")["c[0] + c[1]^3 + c[2] * c[3] + 1e4 * (c[4] > 4)"]
    assert marginal.std() == pytest.approx(np.sqrt(17 + 1e8 * stats.norm.sf(4)), rel=2 * marginal.error)
