"""`posteriori infer` reads a model and data, and prints the posterior and the answers to queries."""

import json
import math

import pytest
from scipy import stats

from posteriori import InferenceError, Model

# Given x = 0.5, theta has density 1 / (theta log 2) on [0.5, 1], and the evidence is log 2.
UNIFORM_BOUND = "theta ~ Uniform(0, 1); x ~ Uniform(0, theta)"
BETA_BINOMIAL = "p ~ Beta(1, 1); k ~ Binomial(n, p)"


def test_json_output_matches_the_closed_form(run_cli_json):
    output = run_cli_json("infer", "-e", UNIFORM_BOUND, "--set", "x=0.5", "--ask", "theta > 0.75", "--ask", "2 * theta")
    expected_mean = 0.5 / math.log(2)
    assert output["method"] == "quadrature"
    assert output["error"] <= 1e-6
    assert output["log_evidence"] == pytest.approx(math.log(math.log(2)))
    assert output["variables"]["theta"]["mean"] == pytest.approx(expected_mean)
    assert output["variables"]["theta"]["lower"] == pytest.approx(0.5**0.975)
    assert output["asked"]["theta > 0.75"]["probability"] == pytest.approx(-math.log2(0.75))
    assert output["asked"]["2 * theta"]["mean"] == pytest.approx(2 * expected_mean)


def test_model_file_with_counts_missing_values_and_predictions(run_cli_json, tmp_path):
    (tmp_path / "coin.model").write_text(BETA_BINOMIAL)
    (tmp_path / "new.csv").write_text("n\n3\n30\n")
    options = ["--counts", "times", "--drop-blank-rows", "--predict", tmp_path / "new.csv"]
    output = run_cli_json("infer", tmp_path / "coin.model", *options, "-", stdin="k,n,times\n1,2,3\n4,4,1\n1,,1\n")
    assert output["dropped_rows"] == 1
    # The complete rows hold 7 successes and 3 failures, so p is Beta(8, 4).
    assert output["predicted"]["k[1]"]["sd"] == pytest.approx(stats.betabinom(30, 8, 4).std())


def test_failed_group_is_reported_beside_the_other_groups(run_cli):
    result = run_cli("infer", "-e", BETA_BINOMIAL, "-", "--set", "n=10", "--by", "shop", stdin="shop,k\na,7\nb,11\n")
    assert result.exit_code == 0
    assert "0.66667" in result.stdout  # the mean of Beta(8, 4)
    assert "k is 11" in result.stdout
    assert "1 of 2 groups failed" in result.stderr


def test_variable_may_have_the_name_of_an_option(run_cli_json):
    output = run_cli_json("infer", "-", "--set", "seed=[1,1,0]", stdin="p ~ Beta(1, 1); seed ~ Bernoulli(p)")
    assert output["variables"]["p"]["mean"] == pytest.approx(0.6)  # the mean of Beta(3, 2)


@pytest.mark.parametrize(("name", "contents"), [("data.xlsx", b"PK\x03\x04\xff\xfe"), ("data.csv", b"x,y\n1,2\n")])
def test_data_file_in_place_of_the_model_is_named_as_such(run_cli, tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    assert "the first argument must be the model" in run_cli("infer", str(tmp_path / name)).stderr


def test_invalid_query_sets_the_exit_code_but_the_summary_is_printed(run_cli):
    result = run_cli("infer", "-e", UNIFORM_BOUND, "--set", "x=0.5", "--ask", "thta > 0")
    assert result.exit_code == 1
    assert "0.72135" in result.stdout  # 0.5 / log(2)
    assert "Did you mean theta?" in result.stderr


def test_unreliable_fit_is_printed_with_a_nonzero_exit_code(run_cli, monkeypatch):
    error = InferenceError("no engine met the tolerance")
    error.attempt = Model.parse(UNIFORM_BOUND).posterior({"x": 0.5})

    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(Model, "posterior", raise_error)
    monkeypatch.setattr("posteriori.inference.posterior.posterior.Posterior.is_reliable", False)
    result = run_cli("infer", "-e", UNIFORM_BOUND)
    assert result.exit_code == 1
    assert result.stdout.startswith("UNRELIABLE")
    assert "no engine" in result.stderr


def test_decide_prints_the_bayes_action_and_the_value_of_information(run_cli_json):
    output = run_cli_json("infer", "-e", "t ~ Normal(1, 2)", "--decide", "buy=-t", "--decide", "pass=0")
    assert output["action"] == "buy"
    # The expected value of perfect information is E[max(-t, 0)].
    assert output["value_of_information"] == pytest.approx(2 * stats.norm.pdf(0.5) - stats.norm.sf(0.5))


@pytest.mark.parametrize(
    "arguments", [["--decide", "buy"], ["--decide", "a=0", "--decide", "a=t"], ["--decide", "a=0", "--by", "g"]]
)
def test_invalid_decide_option_is_a_usage_error(run_cli, arguments):
    result = run_cli("infer", "-e", "t ~ Normal(1, 2)", *arguments)
    assert result.exit_code == 2
    assert "--decide" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("output_format", ["table", "json", "csv"])
def test_explain_keeps_each_output_format_parsable(run_cli, output_format):
    model_text = "p ~ Beta(1, 1); k ~ Binomial(10, p)"
    result = run_cli("infer", "-e", model_text, "--set", "k=7", "--explain", "--format", output_format)
    assert result.exit_code == 0
    if output_format == "json":
        derivation = "\n".join(json.loads(result.stdout)["working"])
    elif output_format == "table":
        derivation = result.stdout
    else:
        derivation = result.stderr
        assert "1 + 7" not in result.stdout
    assert "Beta(a=1 + 7, b=1 + 3)" in derivation
