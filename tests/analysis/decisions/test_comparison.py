"""Bayes factors match closed forms, and models whose likelihoods are not comparable raise. Data are synthetic."""

import numpy as np
import pytest
from scipy import stats

from posteriori import DataError, InferenceError, Model, ModelError, compare, likelihood_ratio_test

DATA = {"y": [0, 1, 2, 4], "lost": [0, 0, 1, 0], "end": [0, 1, 3, 4]}


def parse_models(**model_texts):
    return {name: Model.parse(text) for name, text in model_texts.items()}


def test_bayes_factor_and_model_probabilities_match_the_closed_form():
    models = parse_models(fair="k ~ Binomial(100, 0.5)", biased="p ~ Beta(1, 1); k ~ Binomial(100, p)")
    expected_factor = 101 * stats.binom.pmf(61, 100, 0.5)  # Under a uniform prior, every k has evidence 1 / 101.
    comparison = compare(models, {"k": 61}, prior={"fair": 3, "biased": 1})
    bayes_factor = comparison.bayes_factor("fair", "biased")
    assert abs(bayes_factor - expected_factor) <= bayes_factor.error < 1e-9
    assert comparison.probability["biased"] == pytest.approx(1 / (1 + 3 * expected_factor))
    with pytest.raises(InferenceError, match="in flat.*improper"):
        compare(models | parse_models(flat="t ~ Flat(); k ~ Binomial(100, logistic(t))"), {"k": 61})
    with pytest.raises(DataError, match="same data"):
        compare(models | parse_models(extended="k ~ Binomial(100, 0.5); j ~ Poisson(3)"), {"k": 61, "j": 2})


def test_model_that_excludes_the_data_has_probability_zero():
    models = parse_models(short="x ~ Uniform(0, 1)", long="x ~ Uniform(0, 3)")
    comparison = compare(models, {"x": 2})
    assert dict(comparison.probability) == {"short": 0, "long": 1}
    assert comparison.bayes_factor("long", "short") == np.inf
    with pytest.raises(DataError, match="outside the support"):
        compare(models, {"x": 4})


@pytest.mark.parametrize(
    "statement",
    [
        "y ~ Poisson(m)",
        "y ~ Truncated(Poisson(m), upper=9)",
        "y ~ Mixture([0.2, 0.8], [0, Poisson(m)])",
        "y ~ Mixture([0.2, 0.8], [0, Exponential(m)])",
        "y ~ Censored(Normal(m, 2), right=lost)",
        "y ~ Censored(Normal(m, 2), until=end)",
        "y = floor(m + Normal(0, 2))",
        "y = Poisson(m) - 1",
    ],
)
def test_comparing_a_probability_mass_with_a_density_raises(statement):
    models = parse_models(normal="m ~ Gamma(2, 1); y ~ Normal(m, 2)", other=f"m ~ Gamma(2, 1); {statement}")
    with pytest.raises(ModelError, match="cannot be compared with a density"):
        compare(models, DATA)


def test_likelihood_ratio_of_a_probability_mass_and_a_density_raises():
    null = Model.parse("y ~ Normal(2, 2)")
    alternative = Model.parse("m ~ HalfFlat(); y ~ Truncated(Poisson(m), upper=9)")
    with pytest.raises(ModelError, match="cannot be compared with a density"):
        likelihood_ratio_test(null, alternative, DATA)


def test_point_mass_at_an_unobserved_value_is_comparable_with_a_density():
    models = parse_models(a="y ~ Exponential(1)", b="y ~ Mixture([0.2, 0.8], [0, Exponential(1)])")
    assert compare(models, {"y": np.array([0.5, 1.0, 2.0])}).bayes_factor("b", "a") == pytest.approx(0.8**3)


def test_models_with_the_same_censoring_are_comparable():
    y = np.array([0.5, 1.0, 2.0])
    is_censored = np.array([0, 1, 0])
    models = parse_models(a="y ~ Censored(Exponential(1), right=lost)", b="y ~ Censored(HalfNormal(1), right=lost)")
    comparison = compare(models, {"y": y, "lost": is_censored})
    evidence_a, evidence_b = (
        np.where(is_censored, reference.sf(y), reference.pdf(y)).prod() for reference in (stats.expon, stats.halfnorm)
    )
    assert comparison.bayes_factor("a", "b") == pytest.approx(evidence_a / evidence_b)
