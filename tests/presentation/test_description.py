"""Summaries contain the correct statistics, and the text, JSON, CSV and HTML formats escape their labels."""

import csv
import io
import json
import math
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import InferenceError, Model, Summary
from posteriori.inference.queries.marginal import Marginal
from posteriori.presentation.posteriors import describe_groups, describe_posterior

BETA_BINOMIAL = "p ~ Beta(1, 1); k ~ Binomial(n, p)"  # The posterior is Beta(1 + k, 1 + n - k).
STATISTIC_NAMES = ["mean", "sd", "median", "lower", "upper"]


def compute_reference_statistics(distribution):
    return [distribution.mean(), distribution.std(), *distribution.ppf([0.5, 0.025, 0.975])]


def parse_json(description):
    """Parse the JSON output, and fail on NaN or Infinity, which are not valid JSON."""
    return json.loads(description.to_json(), parse_constant=pytest.fail)


def parse_csv(description):
    return list(csv.DictReader(io.StringIO(description.to_csv())))


def find_text_row(description, prefix):
    """Return the cells of the first line of the text output that starts with `prefix`."""
    return next(
        line.split() for line in str(description).splitlines() if " ~ " not in line and line.strip().startswith(prefix)
    )


def test_every_format_matches_the_closed_form():
    summary = Model.parse(BETA_BINOMIAL).posterior({"k": [7, None], "n": 10, "other": 1}).summary()
    expected = compute_reference_statistics(stats.beta(8, 4))
    document = parse_json(summary)
    assert_allclose([document["variables"]["p"][name] for name in STATISTIC_NAMES], expected, rtol=1e-9)
    assert_allclose([float(parse_csv(summary)[0][name]) for name in STATISTIC_NAMES], expected, rtol=1e-9)
    assert find_text_row(summary, "p ")[1:6] == [f"{value:.5f}" for value in expected]
    assert document["log_evidence"] == pytest.approx(-math.log(11))
    assert document["observed"] == {"k": {"used": 1, "blank": 1}}
    assert document["unused"] == ["other"]
    for phrase in ["Beta(a=8, b=4)", "1 blank", "n = 10"]:
        assert phrase in str(summary)
        assert phrase in summary._repr_html_()


def test_results_render_as_html_tables():
    model = Model.parse("p ~ Beta(1, 1); k ~ Binomial(10, p)")
    posterior = model.posterior({"k": 7})
    for result in (posterior, posterior["p"], model.posterior({"k": [7], "shop": ["u"]}, by="shop")):
        assert "0.66667" in [cell.text for cell in ElementTree.fromstring(result._repr_html_()).iter("td")]


def test_sparkline_heights_follow_the_probabilities():
    summary = Model.parse("k ~ Binomial(3, 0.5); u ~ Uniform(2, 5)").posterior().summary()
    assert find_text_row(summary, "k ")[6] == "▃██▃"
    assert find_text_row(summary, "u ")[6] == "█" * 12
    assert summary.to_text(unicode=False).isascii()


def test_median_keeps_its_digits_when_the_sd_is_huge():
    assert find_text_row(Model.parse("g ~ LogNormal(0, 4)").posterior().summary(), "g ")[3] == "1.00000"


def test_undefined_moments_are_null_and_have_a_note():
    summary = Model.parse("c ~ Cauchy(3, 1)").posterior().summary()
    statistics = parse_json(summary)["variables"]["c"]
    assert (statistics["mean"], statistics["sd"], statistics["median"]) == (None, None, pytest.approx(3))
    assert "no mean or sd exists" in statistics["note"]
    assert "no mean or sd exists" in str(summary)


def test_named_outcomes_are_keyed_by_name():
    model = Model.parse('c ~ Categorical({"fair": 0.9, "bent": 0.1}); y ~ Bernoulli({"fair": 0.5, "bent": 0.8}[c])')
    outcomes = parse_json(model.posterior({"y": 1}).summary())["variables"]["c"]
    assert outcomes["bent"]["probability"] == pytest.approx(0.08 / 0.53)  # Bayes' rule


def test_long_vector_is_truncated_in_text_but_not_in_json():
    model = Model.parse("a[g] ~ Normal(0, 1); y ~ Normal(a[g], 1)")
    summary = model.posterior({"g": [f"g{index}" for index in range(40)], "y": np.arange(40.0)}).summary()
    assert "28 more" in str(summary)
    assert "g39" not in str(summary)
    assert parse_json(summary)["variables"]['a["g39"]']["mean"] == pytest.approx(19.5)  # y / 2


def test_failed_query_does_not_affect_the_other_queries(monkeypatch):
    def raise_inference_error(self):
        raise InferenceError("too hard")

    posterior = Model.parse(BETA_BINOMIAL).posterior({"k": 7, "n": 10})
    monkeypatch.setattr(Marginal, "mean", raise_inference_error)
    description = Summary.from_description(describe_posterior(posterior._core, ["typo > 1", "p > 0.5"]))
    assert find_text_row(description, "p ")[1:4] == ["-", "-", "0.67620"]
    assert "too hard" in str(description)
    assert "typo is not defined" in str(description)
    assert parse_json(description)["asked"]["p > 0.5"]["probability"] == pytest.approx(stats.beta(8, 4).sf(0.5))
    assert not description.is_complete


def test_unreliable_fit_is_marked_in_every_format(monkeypatch):
    monkeypatch.setattr("posteriori.inference.posterior.posterior.Posterior.is_reliable", False)
    summary = Model.parse(BETA_BINOMIAL).posterior({"k": 7, "n": 10}).summary()
    for text in [str(summary), summary._repr_html_(), parse_json(summary)["warning"], parse_csv(summary)[0]["warning"]]:
        assert "UNRELIABLE" in text


def test_failed_group_has_a_reason_and_no_statistics():
    groups = Model.parse(BETA_BINOMIAL).posterior({"shop": ["a", "b", "c"], "k": [1, 20, 3], "n": 10}, by="shop")
    description = Summary.from_description(describe_groups(groups._core, ["p > 0.2"]))
    document = parse_json(description)
    assert list(document["groups"]) == ["a", "c"]
    assert "20" in document["failures"]["b"]["reason"]
    statistics = document["groups"]["c"]["variables"]["p"]
    assert_allclose([statistics[name] for name in STATISTIC_NAMES], compute_reference_statistics(stats.beta(4, 8)))
    rows_by_label = {row["group"]: row for row in parse_csv(description)}
    assert float(rows_by_label["a"]["p > 0.2.probability"]) == pytest.approx(stats.beta(2, 10).sf(0.2))
    assert rows_by_label["b"]["p.mean"] == ""
    assert rows_by_label["b"]["reason"]


def test_labels_with_formulas_markup_or_control_characters_are_escaped():
    labels = ["=1+1", "@a", "-b", "\x1b[31mred", "<b>x</b>", 'c,"d"', "e\nf"]
    summary = Model.parse(BETA_BINOMIAL).posterior({"shop": labels, "k": [1] * 7, "n": 10}, by="shop").summary()
    assert "\x1b" not in str(summary) + summary.to_csv() + summary.to_json() + summary._repr_html_()
    assert "<b>" not in summary._repr_html_()
    escaped_labels = ["'=1+1", "'@a", "'-b", r"\x1b[31mred", "<b>x</b>", 'c,"d"', r"e\nf"]
    assert [row["group"] for row in parse_csv(summary)] == escaped_labels
    assert list(parse_json(summary)["groups"]) == labels
