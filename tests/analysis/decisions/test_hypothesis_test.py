"""Hypothesis tests match closed forms and SciPy, and the MAP rule minimizes the error probability."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats
from scipy.stats import norm

from posteriori import InferenceError, Model, ModelError, PosterioriError

NORMAL_SHIFT = "h ~ Bernoulli(0.4); x ~ Normal(h, 2)"
THREE_RATES = 'h ~ Categorical({"a": 0.2, "b": 0.5, "c": 0.3}); x ~ Poisson({"a": 1, "b": 3, "c": 7}[h])'


def build_test(model_text, hypothesis="h", given="x", **options):
    return Model.parse(model_text).test(hypothesis, given, **options)


def compute_shift_error_probability(row_count):
    """Return the error probability of the MAP rule for NORMAL_SHIFT, which thresholds the sample mean."""
    sd = 2 / math.sqrt(row_count)
    threshold = 0.5 + sd**2 * math.log(1.5)
    return 0.6 * norm.sf(threshold / sd) + 0.4 * norm.cdf((threshold - 1) / sd)


@pytest.mark.parametrize(
    ("model_text", "rows"),
    [
        (NORMAL_SHIFT, 3),
        (THREE_RATES, 2),
        ("h ~ Bernoulli(0.3); x ~ Normal(0, 1 + 2 * h)", 1),
        ("h ~ Categorical([0.5, 0.3, 0.2]); x ~ Cauchy(2 * h, 1)", 1),
        ("h ~ Bernoulli(0.5); p ~ Beta(2, 5); x ~ Binomial(20, where(h, p, 0.5))", 1),
    ],
)
def test_map_rule_minimizes_error_probability_and_bayes_rule_minimizes_expected_loss(model_text, rows):
    rng = np.random.default_rng(0)
    map_test = build_test(model_text, rows=rows)
    hypothesis_count = len(map_test.values)
    off_diagonal = 1 - np.eye(hypothesis_count)
    losses = [rng.uniform(0.2, 5, off_diagonal.shape) * off_diagonal for _ in range(2)]
    other_tests = [build_test(model_text, rows=rows, loss=loss) for loss in losses]
    for loss, bayes_test in zip(losses, other_tests):
        assert bayes_test.expected_loss <= map_test.prior @ (map_test.confusion * loss).sum(1) + 1e-8
    if hypothesis_count == 2:
        other_tests.append(build_test(model_text, rows=rows, false_alarm=0.1))
    for test in (map_test, *other_tests):
        assert map_test.error_probability() <= test.error_probability() + 1e-8
        assert test.error_probability() == pytest.approx(1 - test.prior @ np.diag(test.confusion), abs=1e-8)


@pytest.mark.parametrize(
    ("model_text", "rows", "thresholds", "error_probability"),
    [
        (NORMAL_SHIFT, 9, [0.5 + 4 / 9 * math.log(1.5)], compute_shift_error_probability(9)),
        ("h ~ DiscreteUniform(0, 7); x ~ Normal(h, 0.3)", 1, np.arange(7) + 0.5, 7 / 4 * norm.sf(0.5 / 0.3)),
        ("h ~ Bernoulli(0.5); x ~ Cauchy(2 * h, 1)", 1, [1], 0.25),  # The odds tend to 1 in both tails.
        ("h ~ Bernoulli(0.5); x ~ Uniform(0, 1 + h)", 3, [1], 1 / 16),
        ("h ~ Bernoulli(0.5); v ~ InverseGamma(3, 2); x ~ Normal(2 * h, var=v)", 1, [1], stats.t.sf(1.5**0.5, 6)),
        ("t ~ Normal(0, 1); x ~ Normal(t, 1); h = t > 0", 1, [0], 0.25),
        ("t ~ Uniform(0, 1); x ~ Uniform(0, t); h = t > 0.5", 1, [0.25], 0.25),
    ],
)
def test_quadrature_over_one_statistic_matches_the_closed_form(model_text, rows, thresholds, error_probability):
    test = build_test(model_text, rows=rows)
    assert_allclose(test.thresholds, thresholds, atol=1e-7)
    assert abs(test.error_probability() - error_probability) <= test.error <= 1e-6
    assert test.method == "quadrature"


def test_nuisance_amplitude_is_integrated_out():
    def compute_signal_density(x):
        """Return the density of x given h = 1: Uniform(1, 3) convolved with a standard normal."""
        return (norm.cdf(3 - x) - norm.cdf(1 - x)) / 2

    test = build_test("h ~ Bernoulli(0.5); a ~ Uniform(1, 3); x ~ Normal(a * h, 1)")
    threshold = optimize.brentq(lambda x: compute_signal_density(x) - norm.pdf(x), 0, 3, xtol=1e-13)
    miss_probability, _ = integrate.quad(compute_signal_density, -12, threshold)
    assert_allclose(test.thresholds, [threshold], atol=1e-7)
    assert_allclose(test.confusion[[0, 1], [1, 0]], [norm.sf(threshold), miss_probability], atol=1e-7)
    null_probability = norm.pdf(2) / (norm.pdf(2) + compute_signal_density(2))
    assert test.error_probability(2.0) == pytest.approx(null_probability, abs=1e-7)


def test_thresholds_are_accurate_where_the_densities_underflow():
    assert_allclose(build_test(NORMAL_SHIFT, loss=[[0, 1], [1e-30, 0]]).thresholds, [0.5 + 4 * math.log(1.5e30)])
    narrow_test = build_test("h ~ Bernoulli(0.01); x ~ Normal(50 * h, [1, 0.001][h])")
    roots = np.roots([0.5 - 5e5, 5e7, math.log(1000 / 99) - 1.25e9])  # The log odds are quadratic in x.
    assert_allclose(narrow_test.thresholds, sorted(roots), atol=1e-7)
    assert [region.decision for region in narrow_test.regions] == [0, 1, 0]


def test_miss_probability_of_a_rare_hypothesis_is_accurate():
    test = build_test("h ~ Bernoulli(1e-7); x ~ Normal(6 * h, 1)")
    assert test.confusion[1][0] == pytest.approx(norm.cdf(math.log(1e7 - 1) / 6 - 3), abs=1e-8)


def test_small_error_probability_has_a_small_relative_error():
    probability = build_test(NORMAL_SHIFT, rows=800).error_probability()
    assert abs(probability - compute_shift_error_probability(800)) <= probability.error <= 1e-4 * probability


def test_three_named_hypotheses_match_enumeration():
    joint = stats.poisson.pmf(np.arange(200)[:, None], [2, 6, 14]) * [0.2, 0.5, 0.3]  # axes: (sum of x, hypothesis)
    test = build_test(THREE_RATES, rows=2)
    assert_allclose(test.confusion, (joint / joint.sum(0)).T @ np.eye(3)[joint.argmax(1)], atol=1e-10)
    assert test.regions == [(0, 2, "a"), (3, 10, "b"), (11, math.inf, "c")]
    assert test([[0, 1], [9, 9]]).tolist() == ["a", "c"]
    assert_allclose(test.probabilities([2, 3]), joint[5] / joint[5].sum())


def test_continuous_and_discrete_observations_are_combined():
    test = build_test("h ~ Bernoulli(0.5); x ~ Normal(h, 1); k ~ Poisson(1 + 2 * h)", given=["x", "k"])
    k = np.arange(60)
    thresholds = 2.5 - k * math.log(3)  # the x at which the log odds are zero, for each k
    expected = (stats.poisson.pmf(k, 1) @ norm.sf(thresholds) + stats.poisson.pmf(k, 3) @ norm.cdf(thresholds - 1)) / 2
    assert abs(test.error_probability() - expected) <= test.error <= 1e-6


def test_roc_curve_matches_the_binormal_formula():
    false_alarm_rates, detection_rates = build_test(NORMAL_SHIFT, rows=4).roc()
    assert_allclose(detection_rates, norm.sf(norm.isf(false_alarm_rates.clip(0, 1)) - 1), atol=1e-3)


def test_rows_needed_is_the_smallest_sufficient_sample_size():
    expected = next(row_count for row_count in range(1, 999) if compute_shift_error_probability(row_count) <= 0.01)
    assert build_test(NORMAL_SHIFT).rows_needed(0.01) == expected


def test_summary_prints_enough_digits_of_a_threshold():
    assert "1000.005" in str(build_test("h ~ Bernoulli(0.5); x ~ Normal(1000 + h * 0.01, 0.01)"))


def test_summary_notes_a_test_that_never_rejects_and_a_composite_null():
    discrete_summary = str(build_test("h ~ Bernoulli(0.5); x ~ DiscreteUniform(1, [20, 10][h])", false_alarm=0.1))
    assert "never rejects" in discrete_summary
    assert "averaged" not in discrete_summary
    assert "averaged" in str(build_test("t ~ Normal(0, 1); x ~ Normal(t, 1)", "t > 0", false_alarm=0.1))


@pytest.mark.parametrize(
    ("call", "error_type", "pattern"),
    [
        (lambda: build_test("h ~ Normal(0, 1); x ~ Normal(h, 1)"), ModelError, "continuous"),
        (
            lambda: build_test("t ~ Normal(0, 1); x ~ Normal(t, 1)", "t == 0").error_probability(),
            ModelError,
            "point null",
        ),
        (lambda: build_test(THREE_RATES, false_alarm=0.05), ModelError, "two hypotheses"),
        (lambda: build_test(NORMAL_SHIFT, loss=[[0, 1]]), PosterioriError, "2 by 2"),
        (lambda: build_test(NORMAL_SHIFT, false_alarm=5), PosterioriError, "between 0 and 1"),
        (lambda: build_test(NORMAL_SHIFT)(1e19), InferenceError, "rounding"),
        (
            lambda: build_test("h ~ Bernoulli(0.5); x ~ Laplace(h, 1)", rows=2).thresholds,
            InferenceError,
            "reduce to a scalar",
        ),
        (
            lambda: build_test("h ~ Bernoulli(0.5); x ~ Normal(0, 1)").rows_needed(0.1),
            InferenceError,
            "no number of rows",
        ),
    ],
)
def test_invalid_request_raises_with_the_cause(call, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        call()
