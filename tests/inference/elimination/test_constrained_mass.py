"""`require` on an observed variable normalizes the joint density of the latent and the observed variables."""

import numpy as np
import pytest
from scipy import integrate, stats

from posteriori import Model, ModelError

MODEL_PREFIX = "t ~ Uniform(0, 2); x ~ Uniform(0, 2); require "


def compute_uniform_evidence(largest, row_count):
    """Return the evidence of t / 2 ~ Beta(row_count + 1, 1) and x ~ Uniform(0, t)."""
    return (row_count + 1) * (2 - largest) / 2 ** (row_count + 1)


@pytest.mark.parametrize("condition", ["x < t", "max(x) < t", "x / t < 1"])
@pytest.mark.parametrize("x", [1.5, [0.2, 1.5], np.linspace(0.1, 1.5, 300)], ids=["scalar", "2 rows", "300 rows"])
def test_evidence_equals_that_of_the_conditional_formulation(condition, x):
    posterior = Model.parse(MODEL_PREFIX + condition).posterior(x=x)
    assert posterior.log_evidence == pytest.approx(np.log(compute_uniform_evidence(1.5, np.size(x))))


def test_evidence_with_counts_groups_and_updates():
    model = Model.parse(MODEL_PREFIX + "x < t")
    groups = model.posterior({"x": [1, 0.5, 1.2, 0.3], "n": [2, 1, 4, 1], "g": list("aabb")}, by="g", counts="n")
    expected = [compute_uniform_evidence(1, 3), compute_uniform_evidence(1.2, 5)]
    assert np.exp(groups.log_evidence) == pytest.approx(expected)
    assert np.exp(model.posterior(x=[1, 0.5]).update(x=[0.2]).log_evidence) == pytest.approx(expected[0])


@pytest.mark.parametrize("observation", ["y ~ Normal(m, 1)", "y = m + Normal(0, 1)", "y[3] ~ Normal(m, 1)"])
def test_evidence_with_a_disjunction(observation):
    y, normal = np.array([-1.5, 2.2, 3.0]), stats.norm
    joint = stats.multivariate_normal(cov=1 + np.eye(3)).pdf(y)
    mass = integrate.quad(lambda m: normal.pdf(m) * (normal.cdf(-1 - m) + normal.sf(2 - m)) ** 3, -12, 12)[0]
    posterior = Model.parse(f"m ~ Normal(0, 1); {observation}; require y < -1 or y > 2").posterior(y=y)
    assert posterior.log_evidence == pytest.approx(np.log(joint / mass))


def test_observed_parent_of_a_restricted_variable_is_integrated_out():
    posterior = Model.parse("x ~ Normal(0, 1); t ~ Normal(x, 1); require t > 0").posterior(x=0.7)
    assert np.exp(posterior.log_evidence) == pytest.approx(2 * stats.norm.pdf(0.7) * stats.norm.cdf(0.7))


@pytest.mark.parametrize(
    ("text", "expected_mean"),
    [
        ("t ~ Uniform(0, 4); y ~ Uniform(0, 4); require y < t * x", 1.5),  # t ~ Uniform(2, 4), y ~ Uniform(0, t)
        ("y ~ Normal(0, x); require y > 0", stats.halfnorm.mean()),
        ("y = 1 + Normal(0, x); require y > 0", stats.truncnorm(-1, np.inf, loc=1).mean()),
        ("y ~ Poisson(x); require y > 0", 1 / (1 - np.exp(-1))),
    ],
)
def test_prediction_satisfies_the_requirement(text, expected_mean):
    posterior = Model.parse(text).posterior(y=[1, 2], x=[1, 1])
    assert posterior.predict("y", x=[1, 1, 1]).mean() == pytest.approx([expected_mean] * 3)


def test_predicted_rows_have_their_own_bounds():
    posterior = Model.parse("y ~ Uniform(0, 4); require y < x").posterior(y=[1, 2], x=[3, 3])
    assert posterior.predict("y", x=[1, 3]).mean() == pytest.approx([0.5, 1.5])


def test_prediction_under_a_disjunction_raises():
    with pytest.raises(ModelError, match="not an interval of y"):
        Model.parse("m ~ Normal(0, 1); y ~ Normal(m, 1); require abs(y) > 1").posterior(y=[2, 3]).predict("y")
