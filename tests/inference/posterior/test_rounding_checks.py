"""The checks for rounding in the log density, compared with exact rational arithmetic."""

from fractions import Fraction

import numpy as np
import pytest

from posteriori import Model
from posteriori.errors import InferenceError

GROUPS = np.arange(40) % 2
RESPONSES = 20 + 0.05 * np.random.default_rng(5).standard_normal(len(GROUPS))
DATA = {"y": RESPONSES, "u": GROUPS, "v": 1 - GROUPS, "g": GROUPS}


def compute_exact_intercept(prior_sd):
    """Return the posterior mean and sd of the intercept of the model with both indicators and a noise sd of 0.05."""
    prior_variance = Fraction(prior_sd) ** 2
    group_variance = prior_variance + Fraction(0.05) ** 2 / 20
    precision = 1 / prior_variance + 2 / group_variance
    return float(sum(map(Fraction, RESPONSES)) / 20 / group_variance / precision), float(precision) ** -0.5


@pytest.mark.parametrize("prior_sd", [1e3, 1e7, 1e10])
@pytest.mark.parametrize(
    "text",
    [
        "b ~ Normal(0, {0}); c ~ Normal(0, {0}); y ~ Normal(a + b * u + c * v, 0.05)",
        "b[g] ~ Normal(0, {0}); y ~ Normal(a + b[g], 0.05)",
        "b ~ Normal(0, {0}); c ~ Normal(0, {0}); s ~ Uniform(0.04, 0.06); y ~ Normal(a + b * u + c * v, s)",
    ],
)
def test_error_covers_the_rounding_of_a_collinear_design(text, prior_sd):
    model = Model.parse(f"a ~ Normal(0, {prior_sd}); {text.format(prior_sd)}")
    post = model.posterior({name: DATA[name] for name in (("y", "g") if "[g]" in text else ("y", "u", "v"))})
    mean, sd = compute_exact_intercept(prior_sd)
    assert abs(post["a"].mean() - mean) <= post.error * sd
    assert abs(post["a"].std() - sd) <= post.error * sd
    assert post.error < max(1e-6, 1e-11 * prior_sd) * 1.01


def test_large_offset_of_a_predictor_is_not_ill_conditioning():
    model = Model.parse("a ~ Normal(0, 1e15); b ~ Normal(0, 100); y ~ Normal(a + b * t, 0.05)")
    assert model.posterior(y=RESPONSES, t=1e12 + np.arange(40)).error < 1e-9


def test_collinear_design_beyond_double_precision_raises():
    model = Model.parse("a ~ Normal(0, 1e18); b ~ Normal(0, 1e18); y ~ Normal(a * x + b * x, 0.05)")
    with pytest.raises(InferenceError, match="collinear"):
        model.posterior(y=RESPONSES, x=np.linspace(1, 2, 40))


def test_rounded_probability_without_a_stable_form_raises():
    model = Model.parse("b ~ Normal(0, 5); k ~ Binomial(n, 0.5 + atan(b * x) / 3.141592653589793)")
    data = {"n": [9000, 9000, 1], "k": [1000, 8000, 0]}
    assert model.posterior(data | {"x": [-1, 1, 5]})["b"].mean() > 1
    with pytest.raises(InferenceError, match="rounds to 0 or 1"):
        model.posterior(data | {"x": [-1, 1, 1e17]})


def test_posterior_at_a_singular_covariance_raises():
    times = np.linspace(0, 1, 15)
    data = {"y": np.zeros(len(times)), "K": np.exp(-0.5 * (times[:, None] - times) ** 2), "I": np.eye(len(times))}
    with pytest.raises(InferenceError, match="singular"):
        Model.parse("s ~ Normal(0, 20); y ~ MultivariateNormal(0, K + exp(s) * I)").posterior(data)


def test_mean_of_a_log_complement_is_finite():
    post = Model.parse("t ~ Normal(60, 2); p = 1 / (1 + exp(-t))").posterior()
    assert post["log(1 - p)"].mean() == pytest.approx(-60)
