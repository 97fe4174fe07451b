"""Maximum likelihood in non-regular cases: a non-smooth, boundary, non-unique or nonexistent maximum."""

import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import InferenceError, Model


def test_nonsmooth_maximum_is_exact_in_the_smooth_parameters_too():
    fit = Model.parse("center ~ Flat(); scale ~ HalfFlat(); x ~ Laplace(center, scale)").mle(x=[1, 3, 2, 8, 9])
    # The estimates are the median and the mean absolute deviation from it.
    assert_allclose([fit["center"], fit["scale"]], [3, 2.8], rtol=1e-9)


def test_boundary_maximum_has_no_standard_error():
    fit = Model.parse("t ~ HalfFlat(); x ~ Uniform(0, t)").mle(x=[1, 3, 2])
    assert fit["t"] == 3
    with pytest.raises(InferenceError, match="boundary"):
        fit.standard_error["t"]


def test_maximum_near_the_boundary_is_accurate():
    model = Model.parse("t ~ HalfFlat(); x ~ Normal(t, 1)")
    assert_allclose([model.mle(x=x)["t"] for x in (1e-3, 1e-6)], [1e-3, 1e-6], rtol=1e-6)
    # The estimate is max(x, 0), so this is E[(max(x, 0) - 0.5)^2] for x ~ Normal(0.5, 1).
    expected_mse = stats.norm.cdf(0.5) - 0.5 * stats.norm.pdf(0.5) + 0.25 * stats.norm.sf(0.5)
    assert model.estimator("t", given="x", rule="mle").mse(at=0.5) == pytest.approx(expected_mse)


@pytest.mark.parametrize(
    ("model_text", "data"),
    [
        ("a ~ Flat(); b ~ Flat(); y ~ Bernoulli(logistic(a + b * x))", {"x": [1, 2, 3, 4], "y": [0, 0, 1, 1]}),
        ("a ~ Flat(); s ~ HalfFlat(); y ~ Normal(a * x, s)", {"x": [1, 2, 3], "y": [2, 4, 6]}),
        ("a ~ Flat(); b ~ Flat(); y ~ Normal(a + b, 1)", {"y": [2, 4, 6]}),
    ],
    ids=["complete separation", "zero residuals", "not identifiable"],
)
def test_likelihood_without_an_isolated_maximum_raises(model_text, data):
    with pytest.raises(InferenceError, match="no maximum"):
        Model.parse(model_text).mle(data)


@pytest.mark.parametrize(
    ("distribution", "x", "expected_magnitude", "expected_note"),
    [
        ("Uniform(t - 1, t + 1)", [5, 5.5], 5.25, "from 4.5 to 6"),
        ("Laplace(t, 1)", [1, 2, 8, 9], 5, "from 2 to 8"),
        ("Cauchy(t, 1)", [-5, 5], 24**0.5, "4.89897"),  # two maxima, at plus and minus sqrt(5^2 - 1)
        ("Laplace(t, 1)", [1, 2, 8], 2, ""),
        ("Cauchy(t, 1)", [-0.5, 1.1], 0.3, ""),
    ],
)
def test_only_a_nonunique_maximum_gets_a_note(distribution, x, expected_magnitude, expected_note):
    fit = Model.parse(f"t ~ Flat(); x ~ {distribution}").mle(x=x)
    assert abs(fit["t"]) == pytest.approx(expected_magnitude)
    assert expected_note in fit.note
    assert bool(expected_note) == ("not unique" in str(fit))
