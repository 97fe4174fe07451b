"""Prior sensitivity matches the conjugate normal formulas and flags prior-dominated variables. Data are simulated."""

import numpy as np
import pytest

from posteriori import Model

GROUP_EFFECTS, NOISE = np.random.default_rng(0).normal(size=(2, 60))


@pytest.mark.parametrize(
    ("prior_mean", "prior_sd", "is_sensitive"), [(0, 10, False), (0, 0.1, True), (-8, 1, True), (0, 1, False)]
)
def test_mean_shift_and_prior_precision_fraction_match_the_conjugate_normal_formulas(
    prior_mean, prior_sd, is_sensitive
):
    posterior = Model.parse(f"m ~ Normal({prior_mean}, {prior_sd}); y ~ Normal(m, 1)").posterior(y=NOISE)
    sensitivity = posterior.prior_sensitivity()
    precision_fraction = posterior["m"].var() / prior_sd**2  # prior precision / posterior precision
    expected_mean_shift = precision_fraction * (prior_mean - posterior["m"].mean()) / posterior["m"].std()
    assert abs(sensitivity["m"].share - precision_fraction) <= 2 * sensitivity["m"].error
    assert abs(sensitivity["m"].pull - expected_mean_shift) <= 2 * sensitivity["m"].error
    assert sensitivity.leaning == (["m"] if is_sensitive else [])
    assert len(sensitivity.notes) == int(is_sensitive)


@pytest.mark.parametrize(
    ("model_text", "data", "sensitive_names"),
    [
        ("m ~ Uniform(-5, -0.1); y ~ Normal(m, 1)", {"y": NOISE}, ["m"]),
        ("m ~ Uniform(-5, 5); y ~ Normal(m, 1)", {"y": NOISE}, []),
        ("m ~ Flat(); y ~ Cauchy(m, 1)", {"y": [0.5]}, []),
        ("t ~ Uniform(0, 1); x ~ Uniform(0, t)", {"x": 0.5}, ["t"]),
        ("p ~ Uniform(0, 1); k ~ Binomial(50, p)", {"k": 50}, []),
        ("m ~ Flat(); u ~ Normal(0, 1); y ~ Normal(m, 1)", {"y": NOISE}, ["u"]),
        ("ill ~ Bernoulli(0.01); y ~ Bernoulli([0.05, 0.95][ill])", {"y": 1}, ["ill"]),
        ("a ~ Normal(0, 1); b ~ Normal(0, 1); y ~ Normal(a + b, 1)", {"y": NOISE}, ["a", "b"]),
        (
            "m ~ Normal(0, 50); t ~ HalfNormal(50); a[g] ~ Normal(m, t); y ~ Normal(a[g], 1)",
            {"y": NOISE + np.repeat(GROUP_EFFECTS[:20], 3), "g": np.repeat(np.arange(20), 3)},
            [],
        ),
    ],
)
def test_prior_sensitive_variables_are_listed(model_text, data, sensitive_names):
    sensitivity = Model.parse(model_text).posterior(data).prior_sensitivity()
    assert sensitivity.leaning == sensitive_names
    assert all(name in str(sensitivity) for name in sensitive_names)


def test_identified_sum_of_unidentified_variables_is_not_sensitive():
    posterior = Model.parse("a ~ Normal(0, 1); b ~ Normal(0, 1); y ~ Normal(a + b, 1)").posterior(y=NOISE)
    assert posterior.prior_sensitivity("a + b", "a - b").leaning == ["a - b"]
