"""The summary spells priors with keywords, counts censored values and reports conflicts between prior and data."""

import json

import pytest

from posteriori import Model
from posteriori.modeling.notation.parser import parse_expression
from posteriori.presentation.model_facts import spell_with_keywords


def summarize(text, **data):
    return json.loads(Model(text).posterior(data).summary().to_json())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Gamma(2, 0.5)", "Gamma(shape=2, rate=0.5)"),
        ("Normal((a + b) / 2,(3))", "Normal(mean=(a + b) / 2,sd=(3))"),
        ("Normal(max(a, b), var=4)", "Normal(mean=max(a, b), var=4)"),
        ("Truncated(Normal(0, 1), 0, upper=2)", "Truncated(Normal(mean=0, sd=1), lower=0, upper=2)"),
        ("Flat()", "Flat()"),
    ],
)
def test_positional_arguments_get_their_keywords(text, expected):
    assert spell_with_keywords(parse_expression(text)) == expected


def test_summary_lists_priors_and_counts_censored_values():
    text = "rate ~ Gamma(2, 1); t ~ Censored(Exponential(rate), right=running)"
    document = summarize(text, t=[1, 2, None, 3], running=[0, 1, 1, 1])
    assert document["priors"] == {"rate": "Gamma(shape=2, rate=1)"}
    assert document["censored"] == {"t": 2}


@pytest.mark.parametrize(
    ("text", "y", "has_conflict"),
    [
        ("m ~ Normal(0, 1); y ~ Normal(m, 1)", 8, True),
        ("m ~ Normal(0, 1); y ~ Normal(m, 1)", 2, False),
        ("m ~ HalfNormal(1); y ~ Normal(0, m)", [300, -200, 250], True),
        ("m ~ HalfNormal(1000); y ~ Normal(0, m)", [0.3, -0.2, 0.25, 0.1], False),
        ("m ~ Beta(1, 1); y ~ Binomial(1000000, m)", 3, False),
    ],
)
def test_conflict_is_reported_only_where_the_prior_excludes_the_posterior(text, y, has_conflict):
    notes = summarize(text, y=y)["notes"]
    assert any("the prior of m conflicts with the data" in note for note in notes) == has_conflict


def test_summary_says_that_a_negligible_divergence_is_left_out():
    document = summarize("distance ~ Normal(100, 1); time ~ Normal(9, 0.01); speed = distance / time")
    assert document["variables"]["speed"]["mean"] == pytest.approx(100 / 9 * (1 + (0.01 / 9) ** 2))
    assert [note for note in document["notes"] if "divergence" in note] == [
        "for speed, the mean and sd leave out a divergence of probability below 1e-15"
    ]
