"""The likelihood-ratio test matches classical tests and verifies that its models are nested. Data are simulated."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import InferenceError, Model, ModelError, likelihood_ratio_test

Y = np.random.default_rng(0).gamma(9, 1, 50)
NORMAL = "m ~ Flat(); s ~ HalfFlat(); y ~ Normal(m, s)"
EXPONENTIAL = "r ~ HalfFlat(); y ~ Exponential(r)"


def test_categorical_likelihood_ratio_test_matches_the_g_test():
    null = Model.parse("c ~ Categorical([0.2, 0.3, 0.5])")
    alternative = Model.parse("p ~ Dirichlet([1, 1, 1]); c ~ Categorical(p)")
    data = {"c": [0, 0, 1, 2, 2, 2]}
    result = likelihood_ratio_test(null, alternative, data)
    assert_allclose([result.statistic, result.p_value], stats.power_divergence([2, 1, 3], [1.2, 1.8, 3], lambda_=0))
    assert result.df == 2
    with pytest.raises(ModelError, match="special case"):
        likelihood_ratio_test(alternative, null, data)


@pytest.mark.parametrize(
    ("null_text", "alternative_text", "data"),
    [
        (EXPONENTIAL, NORMAL, {"y": Y}),
        (EXPONENTIAL, "m ~ Flat(); s ~ HalfFlat(); y ~ LogNormal(m, s)", {"y": Y}),
        ("k ~ Binomial(100, 0.5)", "p ~ Uniform(0.55, 1); k ~ Binomial(100, p)", {"k": 61}),
    ],
)
def test_models_that_are_not_nested_raise(null_text, alternative_text, data):
    with pytest.raises(ModelError, match="not a special case"):
        likelihood_ratio_test(Model.parse(null_text), Model.parse(alternative_text), data)


@pytest.mark.parametrize("slope", [0, 1, 100, 1e5])
def test_nested_regression_is_recognized_at_any_effect_size(slope):
    x = np.arange(50.0)
    regression = Model.parse("a ~ Flat(); b ~ Flat(); noise ~ HalfFlat(); y ~ Normal(a + b * x, noise)")
    result = likelihood_ratio_test(Model.parse(NORMAL), regression, {"y": Y + slope * x, "x": x})
    # For normal errors, the statistic is n times the log ratio of the residual variances.
    residual_variance = np.var(Y - np.polyval(np.polyfit(x, Y, 1), x))
    assert result.statistic == pytest.approx(50 * np.log(np.var(Y + slope * x) / residual_variance))
    assert not result.note


def test_null_on_the_boundary_halves_the_p_value():
    null = Model.parse("m ~ HalfFlat(); k ~ Poisson(m)")
    alternative = Model.parse("m ~ HalfFlat(); d ~ HalfFlat(); k ~ NegativeBinomial(m, d)")
    result = likelihood_ratio_test(null, alternative, {"k": np.rint(2 * Y)})
    # The null distribution is an equal mixture of 0 and chi-squared with 1 df (Chernoff, 1954).
    assert result.p_value == pytest.approx(stats.chi2.sf(result.statistic, 1) / 2)
    assert "boundary" in result.note


def test_parameter_that_is_unidentified_under_the_null_raises():
    sinusoid = Model.parse(
        "m ~ Flat(); s ~ HalfFlat(); b ~ Flat(); w ~ Uniform(1, 2); y ~ Normal(m + b * sin(w * x), s)"
    )
    with pytest.raises(InferenceError, match="w has no effect"):
        likelihood_ratio_test(Model.parse(NORMAL), sinusoid, {"y": Y, "x": np.arange(50) / 9})
