"""Estimators match closed forms and SciPy, and the least mean squares (LMS) rule has its theoretical properties."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from posteriori import DataError, InferenceError, Model, ModelError, PosterioriError

UNIFORM_BOUND = "t ~ Uniform(0, 1); x ~ Uniform(0, t)"
UNIFORM_NOISE = "t ~ Uniform(4, 10); x = t + Uniform(-1, 1)"
GAMMA_POISSON = "t ~ Gamma(3, 2); x ~ Poisson(t)"
DISCRETE_TARGET = "t ~ DiscreteUniform(1, 20); x ~ Binomial(t, 0.37)"
MIXTURE_NOISE = "t ~ Beta(2, 3); outlier ~ Bernoulli(0.2); x ~ Normal(t, 0.1 + outlier)"
# Maps a case name to (model text, row count), for the tests of the properties of the LMS estimator.
PROPERTY_CASES = {
    "uniform bound": (UNIFORM_BOUND, 1),
    "maximum of three": (UNIFORM_BOUND, 3),
    "uniform noise": (UNIFORM_NOISE, 1),
    "nonsmooth prior": ("t ~ Laplace(0, 1); x ~ Normal(t, 1)", 4),
    "heavy-tailed noise": ("t ~ Normal(0, 1); x ~ StudentT(5, t, 1)", 1),
    "counts": (GAMMA_POISSON, 4),
    "logistic": ("t ~ Normal(0, 1.5); x ~ Binomial(12, logistic(t))", 1),
    "discrete target": (DISCRETE_TARGET, 2),
    "nuisance variable": (MIXTURE_NOISE, 1),
}
parametrize_property_cases = pytest.mark.parametrize(
    ("model_text", "rows"), PROPERTY_CASES.values(), ids=PROPERTY_CASES
)


def assert_within_reported_error(actual, expected, max_error=1e-6):
    """Assert that `actual.error` covers the true error and is at most `max_error * max(abs(expected), 1)`."""
    assert abs(actual - expected) <= actual.error + 1e-13
    assert actual.error <= max_error * max(abs(expected), 1)


def integrate_with_scipy(integrand, lower, upper, **options):
    return integrate.quad(integrand, lower, upper, epsabs=1e-12, epsrel=1e-11, limit=200, **options)[0]


def simulate_data_sets(model, rows, draw_count):
    """Return prior draws of t, and for each a data set x, with shape (draw_count,) or (draw_count, rows)."""
    draws = model.simulate(draw_count, seed=1)
    if rows == 1:
        return draws["t"], draws["x"]
    return draws["t"], model.simulate(rows, {"t": draws["t"]}, seed=2)["x"].T


@parametrize_property_cases
def test_lms_error_has_mean_zero_and_is_uncorrelated_with_the_estimate(model_text, rows):
    model = Model.parse(model_text)
    estimator = model.estimator("t", "x", rows=rows)
    assert abs(estimator.bias()) <= 1e-6
    t, x = simulate_data_sets(model, rows, 40_000)
    estimates = estimator(x)
    errors = estimates - t
    for values, expected_mean in (
        (errors, 0),
        (errors * (estimates - estimates.mean()), 0),
        (errors**2, estimator.mse()),
    ):
        assert abs(values.mean() - expected_mean) < 4.5 * stats.sem(values)  # The false-alarm rate is 1 in 150,000.


@parametrize_property_cases
def test_explained_and_residual_variances_sum_to_the_prior_variance(model_text, rows):
    lms, linear = Model.parse(model_text).estimator("t", "x", ["lms", "linear"], rows=rows)
    for estimator in (lms, linear):
        prior, explained, residual = estimator.split
        assert abs(explained + residual - prior) <= prior.error + explained.error + residual.error <= 1e-5 * prior
    assert linear.mse() == pytest.approx((1 - linear.correlation**2) * prior, rel=1e-6)


@parametrize_property_cases
def test_lms_has_the_smallest_mean_squared_error(model_text, rows):
    if rows == 1:
        formula = "x"
    elif model_text == UNIFORM_BOUND:
        formula = "max(x)"
    else:
        formula = "mean(x)"
    map_rule = [] if model_text == MIXTURE_NOISE else ["map"]  # Finding the mode of a mixture takes seconds.
    estimators = Model.parse(model_text).estimator("t", "x", ["lms", "linear", "median", *map_rule, formula], rows=rows)
    mse = estimators.mse()
    assert (mse[0] <= mse[1:] + estimators.error).all()
    assert mse[0] < mse[-1]


@pytest.mark.parametrize(
    ("model_text", "rule", "rows", "expected_mse"),
    [
        (UNIFORM_BOUND, "lms", 1, 1 / 3 - math.log(4 / 3)),
        (UNIFORM_BOUND, "map", 1, 1 / 9),
        (UNIFORM_BOUND, "linear", 1, 1 / 21),
        (UNIFORM_BOUND, "mle", 5, 1 / 63),
        (UNIFORM_BOUND, "max(x)", 5, 1 / 63),
        (GAMMA_POISSON, "lms", 1000, 1.5 / 1002),
        (GAMMA_POISSON, "map", 4, 1 / 4 + 1 / 36),
        ("t ~ Gamma(4, 2); x ~ Exponential(t)", "lms", 3, 5 / 8),
        ("t ~ Normal(0, 1); x ~ StudentT(3, t, 1)", "linear", 5, 3 / 8),
        ("v ~ InverseGamma(4, 3); t ~ Normal(0, var=v); x ~ Normal(t, var=v)", "linear", 4, 1 / 5),
    ],
)
def test_bayes_risk_matches_the_closed_form(model_text, rule, rows, expected_mse):
    assert_within_reported_error(Model.parse(model_text).estimator("t", "x", rule, rows=rows).mse(), expected_mse)


def test_estimator_without_a_closed_form_matches_nested_scipy_quadrature():
    def compute_moment(x, power):
        """Return the integral of t^power times the joint density of t and x, scaled by 2 sqrt(2 pi)."""
        breakpoints = [0] if abs(x) < 12 else None
        return integrate_with_scipy(
            lambda t: t**power * math.exp(-abs(t) - (x - t) ** 2 / 2), x - 12, x + 12, points=breakpoints
        )

    estimator = Model.parse("t ~ Laplace(0, 1); x ~ Normal(t, 1)").estimator("t", "x")
    mass, first_moment, second_moment = (compute_moment(1.3, power) for power in range(3))
    assert estimator(1.3) == pytest.approx(first_moment / mass, abs=1e-7)
    assert estimator.conditional_mse(1.3) == pytest.approx(second_moment / mass - (first_moment / mass) ** 2, abs=1e-7)
    # The Bayes risk is the prior variance, 2, minus the variance of the posterior mean, which is symmetric in x.
    half_integral = integrate_with_scipy(lambda x: compute_moment(x, 1) ** 2 / compute_moment(x, 0), 0, 45)
    assert_within_reported_error(estimator.mse(), 2 - half_integral / math.sqrt(2 * math.pi))
    mean_estimate = integrate_with_scipy(
        lambda x: stats.norm.pdf(x, 1) * compute_moment(x, 1) / compute_moment(x, 0), -9, 11
    )
    assert_within_reported_error(estimator.bias(at=1), mean_estimate - 1)


def test_discrete_target_matches_enumeration():
    t = np.arange(1, 21)
    joint = stats.binom.pmf(np.arange(21)[:, None], t, 0.37) / 20  # axes: (x, t)
    estimators = Model.parse(DISCRETE_TARGET).estimator("t", "x", ["lms", "map"])
    for estimator, expected in zip(estimators, (joint @ t / joint.sum(1), t[joint.argmax(1)])):
        assert_allclose(estimator(np.arange(21)), expected, rtol=1e-10)
        assert_within_reported_error(estimator.mse(), (joint * (t - expected[:, None]) ** 2).sum())


def test_normal_variance_estimators_have_the_textbook_bias_and_variance():
    model = Model.parse("mu ~ Flat(); sd ~ HalfFlat(); x = mu + Normal(0, sd)")
    true_values = {"mu": 1, "sd": 2}
    estimators = model.estimator("sd^2", "x", ["mle", "std(x)^2"], rows=6)
    assert_within_reported_error(estimators["mle"].bias(true_values), -4 / 6, 1e-5)  # -sd^2 / n
    assert_within_reported_error(estimators["std(x)^2"].variance(true_values), 2 * 16 / 5)  # 2 sd^4 / (n - 1)
    x = np.random.default_rng(0).normal(size=(3, 6))
    assert_allclose(estimators(x), [x.var(1), x.var(1, ddof=1)], rtol=1e-6)


def test_formula_of_the_sufficient_statistic_matches_inverse_gamma_moments():
    estimator = Model.parse("t ~ Gamma(4, 2); x ~ Exponential(t)").estimator("t", "x", "30 / sum(x)", rows=30)
    assert_within_reported_error(estimator.bias(at=2), 2 / 29)  # t / (n - 1)
    assert_within_reported_error(estimator.mse(at=2), 4 * 32 / (29 * 28))  # t^2 (n + 2) / ((n - 1) (n - 2))


def test_simulated_mse_of_the_midrange_is_within_its_reported_error():
    model = Model.parse("t ~ Uniform(0, 1); x = t + Uniform(-1, 1)")
    estimator = model.estimator("t", "x", "(min(x) + max(x)) / 2", rows=5)
    expected_mse = 2 / (6 * 7)  # 2 / ((n + 1) (n + 2))
    assert_within_reported_error(estimator.mse(), expected_mse, 0.003 * expected_mse)
    assert estimator.methods == {"simulation"}


def test_simulation_that_exceeds_its_budget_raises(monkeypatch):
    monkeypatch.setattr("posteriori.analysis.decisions.data_expectation.DATASET_BUDGETS", (4000,))
    with pytest.raises(InferenceError, match="cannot be simulated"):
        model = Model.parse("t ~ Normal(0, 1); x ~ Laplace(t, 1)")
        model.estimator("t", given="x", rule="(max(x) + min(x)) / 2", rows=5).mse(at=0)


def test_nuisance_variable_omitted_from_at_is_integrated_out():
    # The LMS estimate is x / 6.
    estimator = Model.parse("t ~ Normal(0, 1); drift ~ Normal(0, 2); x ~ Normal(t + drift, 1)").estimator("t", "x")
    assert_within_reported_error(estimator.variance(at=3), 5 / 36)
    assert_within_reported_error(estimator.variance(at={"t": 3, "drift": 1}), 1 / 36)
    assert_within_reported_error(estimator.bias(at={"t": 3, "drift": 1}), 4 / 6 - 3)


def test_mle_risk_at_a_true_value_matches_the_closed_form():
    rate = Model.parse("t ~ Gamma(2, 1); x ~ Exponential(t)").estimator("t", given="x", rule="mle", rows=2)
    assert rate.bias(at=2) == pytest.approx(2)  # t / (n - 1)
    shift = Model.parse("t ~ Flat(); x = t + Exponential(1)").estimator("t", given="x", rule="mle", rows=5)
    assert shift.mse(at=3) == pytest.approx(2 / 25)  # min(x) - t is Exponential(n).


def test_true_value_outside_the_prior_support_raises():
    with pytest.raises(InferenceError, match="outside the range of its prior"):
        Model.parse(UNIFORM_BOUND).estimator("t", given="x").bias(at=2)


@pytest.mark.parametrize(
    ("model_text", "rule", "rows"),
    [
        ("t ~ Normal(0, 1); x ~ Normal(t, 1)", "mle", 25),
        ("t ~ Gamma(2, 1); x ~ Poisson(t)", "mle", 100),
        ("t ~ Normal(0, 1); x ~ Laplace(t, 1)", "1 / mean(x)", 25),
    ],
)
def test_pole_at_improbable_data_makes_the_mse_infinite(model_text, rule, rows):
    with pytest.raises(InferenceError, match="infinite"):
        Model.parse(model_text).estimator("1 / t", given="x", rule=rule, rows=rows).mse(at={"t": 3})


def test_pole_of_an_exactly_summed_statistic_gives_an_infinite_mse():
    estimator = Model.parse("t ~ Gamma(2, 1); x ~ Poisson(t)").estimator(
        "1 / t", given="x", rule="1 / mean(x)", rows=10
    )
    assert estimator.mse(at={"t": 3}) == np.inf


def test_map_returns_the_midpoint_of_a_flat_maximum():
    uniform_model = Model.parse("t ~ Uniform(4, 10); x ~ Uniform(t - 1, t + 1)")
    estimator = uniform_model.estimator("t", given="x", rule="map")
    assert_allclose(estimator([3.5, 6, 7, 8]), [4.25, 6, 7, 8])
    assert estimator.mse() == pytest.approx(5 / 18)
    doubled = uniform_model.estimator("2 * t", given="x", rule="map")
    assert_allclose(doubled([3.5, 6, 7]), [8.5, 12, 14], rtol=1e-6)
    laplace_model = Model.parse("t ~ Uniform(0, 10); x ~ Laplace(t, 1)")  # The MAP estimate is the sample median.
    assert laplace_model.estimator("t", given="x", rule="map", rows=2)([1, 4]) == pytest.approx(2.5)
    assert laplace_model.estimator("t", given="x", rule="map", rows=3)([1, 2, 9]) == pytest.approx(2)


def test_several_observed_variables_are_weighted_by_precision():
    model = Model.parse("t ~ Normal(1, 2); x ~ Normal(t, 1); y ~ Normal(2 * t, 3)")
    estimator = model.estimator("t", ["x", "y"], rows=2)
    precision = 1 / 4 + 2 + 8 / 9
    assert_within_reported_error(estimator.mse(), 1 / precision)
    assert estimator([1, 2], [3, 4]) == estimator(y=[3, 4], x=[1, 2]) == pytest.approx((1 / 4 + 3 + 14 / 9) / precision)
    linear = model.estimator("t", ["x", "y"], "linear")
    assert_allclose([*linear.coefficients, linear.intercept], np.array([1, 2 / 9, 1 / 4]) / (1 / 4 + 1 + 4 / 9))


@pytest.mark.parametrize("rule", ["lms", "linear", "map", "mle"])
def test_regression_coefficients_match_ridge_or_least_squares(rule):
    X = np.array([[1.0, 0], [1, 1], [1, 3]])
    y = [1, 2, 4]
    prior_precision = 0 if rule == "mle" else 1 / 4
    covariance = np.linalg.inv(X.T @ X + prior_precision * np.eye(2))
    estimator = Model.parse("b[2] ~ Normal(0, 2); y ~ Normal(X @ b, 1)").estimator("b", "y", rule, data={"X": X})
    assert_allclose(estimator(y), covariance @ X.T @ y)
    assert_allclose(estimator.mse(), np.diag(covariance))


@pytest.mark.parametrize(("distribution", "rows"), [("Categorical(p)", 4), ("Multinomial(4, p)", 1)])
def test_dirichlet_bayes_risk_matches_the_closed_form(distribution, rows):
    model = Model.parse(f"p ~ Dirichlet([1, 2, 3]); x ~ {distribution}")
    concentration = np.array([1, 2, 3])
    expected_mse = concentration * (6 - concentration) / 420  # a (A - a) / (A (A + 1) (A + n)), with A = 6 and n = 4
    for rule in ["lms", "linear"] if rows == 1 else ["lms"]:
        assert_allclose(model.estimator("p", "x", rule, rows=rows).mse(), expected_mse, rtol=1e-6)


def test_autoregressive_rows_keep_their_order():
    model = Model.parse("t ~ Normal(0, 1); x ~ Normal(t + 0.5 * prev(x, 0), 1)")
    estimators = model.estimator("t", "x", ["lms", "linear"], rows=4)
    # The posterior mean is sum(x - 0.5 * prev(x, 0)) / 5.
    assert_allclose(estimators(np.eye(4)), [[0.1, 0.1, 0.1, 0.2]] * 2)
    assert_allclose(estimators.mse(), 0.2)


@pytest.mark.parametrize("invalid_value", [-1, 2.5, 11])
def test_one_invalid_value_in_a_large_batch_raises(invalid_value):
    x = np.random.default_rng(0).integers(0, 11, (20_000, 30)).astype(float)
    x[17_000, 4] = invalid_value
    with pytest.raises(DataError, match="input 17000"):
        Model.parse("t ~ Beta(1, 1); x ~ Binomial(10, t)").estimator("t", "x", rows=30)(x)


def test_estimator_survives_pickling():
    estimator = pickle.loads(pickle.dumps(Model.parse(GAMMA_POISSON).estimator("t", "x", rows=4)))
    assert estimator([1, 2, 0, 3]) == pytest.approx(1.5)  # the mean of Gamma(9, 6)


def test_estimate_of_a_condition_is_its_posterior_probability():
    estimator = Model.parse("t ~ Normal(0, 1); x ~ Normal(t, 1)").estimator("t > 0", "x")
    assert estimator(1) == pytest.approx(stats.norm.cdf(0.5**0.5))
    assert_within_reported_error(estimator.mse(), 1 / 6)  # E[u (1 - u)], because the estimate u is uniform


def test_large_batch_is_accurate_at_nonsmooth_points_and_at_the_support_bounds():
    x = np.linspace(3, 11, 50_001)
    estimator = Model.parse(UNIFORM_NOISE).estimator("t", "x")
    # The posterior is uniform on the intersection of [4, 10] and [x - 1, x + 1].
    assert_allclose(estimator(x), (np.maximum(4, x - 1) + np.minimum(10, x + 1)) / 2, atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    ("model_text", "call", "error_type", "pattern"),
    [
        (UNIFORM_BOUND, lambda model: model.estimator("t", "x")([0.5, 2]), DataError, "input 1.*x is 2"),
        (UNIFORM_BOUND, lambda model: model.estimator("t", "x", rows=3)([0.1, 0.2]), DataError, "takes 3 values"),
        (UNIFORM_BOUND, lambda model: model.estimator("t", "x", "medain"), ModelError, "Did you mean median"),
        (UNIFORM_BOUND, lambda model: model.estimator("t", "x", "x + t"), ModelError, "uses unknowns"),
        (UNIFORM_BOUND, lambda model: model.estimator("t", "x").coefficients, PosterioriError, "only a linear rule"),
        (UNIFORM_BOUND, lambda model: model.estimator("t", "x", row=3), PosterioriError, "row is not an option"),
        ("t ~ Flat(); x ~ Normal(t, 1)", lambda model: model.estimator("t", "x").mse(), InferenceError, "flat"),
        (
            "t ~ Normal(0, 1); x ~ Cauchy(t, 1)",
            lambda model: model.estimator("t", "x", "linear"),
            InferenceError,
            "variance",
        ),
        (
            "t ~ Gamma(4, 2); x ~ Exponential(t)",
            lambda model: model.estimator("t", "x", "mle").mse(at=2),
            InferenceError,
            "infinite",
        ),
    ],
)
def test_invalid_request_raises_with_the_cause(model_text, call, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        call(Model.parse(model_text))
