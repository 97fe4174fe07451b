"""The commands `estimator`, `test`, `mle` and `compare` print the closed-form answers."""

import pytest
from numpy.testing import assert_allclose
from scipy import stats

FAIR_COIN = "k ~ Binomial(100, 0.5)"
BIASED_COIN = "p ~ Beta(1, 1); k ~ Binomial(100, p)"


def test_estimator_prints_the_linear_lms_rule(run_cli_json):
    arguments = ["-e", "t ~ Uniform(0, 1); x ~ Uniform(0, t)", "--target", "t", "--given", "x"]
    output = run_cli_json("estimator", *arguments, "--rule", "linear", "--at", "t=0.5", "--apply", "x=0.5")
    # The linear LMS estimate is (6 x + 2) / 7.
    assert_allclose([*output["coefficients"], output["overall"]["linear"]["mse"]], [6 / 7, 1 / 21])
    assert_allclose([output["at"]["linear"]["bias"], output["applied"]["linear"]["estimate"]], [0, 5 / 7], atol=1e-8)


def test_estimator_suggests_the_rows_option_for_a_vector_input(run_cli):
    arguments = ["-e", "t ~ Normal(0, 1); x ~ Normal(t, 1)", "--target", "t", "--given", "x"]
    result = run_cli("estimator", *arguments, "--apply", "x=[1,2,3]")
    assert result.exit_code != 0
    assert "--rows 3" in result.stderr


def test_test_command_prints_the_threshold_decision_and_sample_size(run_cli_json):
    arguments = ["-e", "h ~ Bernoulli(0.5); x ~ Normal(2 * h, 1)", "--hypothesis", "h", "--given", "x"]
    output = run_cli_json("test", *arguments, "--apply", "x=1.5", "--error", "0.03")
    # With n rows, the error probability is norm.sf(sqrt(n)).
    assert_allclose([*output["thresholds"], output["error_probability"]], [1, stats.norm.sf(1)])
    assert (output["applied"]["decision"], output["rows_needed"]) == (1, 4)


def test_mle_prints_the_estimate_and_a_delta_method_standard_error(run_cli_json):
    output = run_cli_json("mle", "-e", BIASED_COIN, "--set", "k=20", "--ask", "2 * p")
    assert_allclose([output["variables"]["p"]["estimate"], output["asked"]["2 * p"]["standard_error"]], [0.2, 0.08])


def test_compare_prints_the_best_model_or_the_likelihood_ratio_test(run_cli_json):
    assert run_cli_json("compare", "-e", FAIR_COIN, BIASED_COIN, "--set", "k=80")["best"] == "model 2"
    output = run_cli_json("compare", "-e", FAIR_COIN, BIASED_COIN, "--set", "k=50", "--likelihood-ratio")
    assert output["p_value"] == pytest.approx(1)
