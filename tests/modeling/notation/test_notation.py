"""Tests that the model notation has its documented meaning, and that an error shows its location and its fix."""

import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from posteriori import Model, PosterioriError

FORMULAS = [
    ("2 + 3 * 4", 14),
    ("-2^2", -4),
    ("2^3^2", 512),
    ("2 ** -1", 0.5),
    ("8 / 4 / 2", 1),
    ("1 - 2 - 3", -4),
    ("1 < 2 < 3", 1),
    ("3 > 2 > 2", 0),
    ("not 1 > 2 and 0 or 1", 1),
    ("[[1, 2], [3, 4]][1][0]", 3),
    ("[5, 6, 7][-1]", 7),
    ("[1, 2] @ [3, 4]", 11),
    ("min(2, 3) + max([4, 9, 1])", 11),
    ("std([1, 2, 6])", np.std([1, 2, 6], ddof=1)),
    ("cumsum([1, 2, 3])[2] + mean([1, 2])", 7.5),
    ("softmax([1, 2])[0]", special.softmax([1, 2])[0]),
    ("logit(logistic(0.3)) + log10(1e3) + floor(-1.5)", 1.3),
    ("atan(tan(0.4)) + sin(pi / 2) + tanh(0.2)", 1.4 + math.tanh(0.2)),
    ("where(1 > 2, 5, 6)", 6),
]


@pytest.mark.parametrize(("formula", "expected"), FORMULAS)
def test_formulas_follow_standard_precedence_and_functions(formula, expected):
    assert Model.parse(f"y ~ Normal({formula}, 1)").posterior()["y"].mean() == pytest.approx(expected, abs=1e-12)


ARITHMETIC_FORMULAS = st.recursive(
    st.integers(1, 9).map(str),
    lambda operands: (
        st.builds("{} {} {}".format, operands, st.sampled_from("+-*"), operands) | operands.map("(-{})".format)
    ),
    max_leaves=10,
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(ARITHMETIC_FORMULAS)
def test_arithmetic_matches_python(formula):
    assert Model.parse(f"y ~ Normal({formula}, 1)").posterior()["y"].mean() == eval(formula)


@pytest.mark.parametrize(
    "text",
    [
        "m ~ Normal(0, 2); y ~ Normal(m, 1)",
        "y ~ Normal(m, 1)  # in any order\r\n\r\nm ~ Normal(0, var=4)",
        "m ~ Normal(\n  sd=2,\n  mean=0\n)\ny = m + Normal(0, 1)",
        "lambda ~ Normal(0, precision=1/4); m = lambda; y ~ Normal(m, 1)",
        "θ ~ Normal(0, 1); m = 2 * θ; y ~ Normal(m, 1)",
    ],
)
def test_equivalent_spellings_give_the_same_posterior(text):
    m = Model.parse(text).posterior({"y": [1.0, 2.0]})["m"]
    assert (m.mean(), m.var()) == pytest.approx((3 / 2.25, 1 / 2.25), rel=1e-10)


INVALID_MODELS = [
    ("x ~ Nromal(0, 1)", {}, "Normal"),
    ("x ~ Normal(0, 1", {}, r"line 1"),
    ("x = Normal(0, 1)", {}, "~"),
    ("x ~ Normal(0, 1)\nx ~ Normal(1, 1)", {}, "line 2"),
    ("a ~ Normal(b, 1); b ~ Normal(a, 1)", {}, r"\ba\b.*\bb\b|\bb\b.*\ba\b"),
    ("x ~ Normal(0)", {}, "sd"),
    ("x ~ Normal(0, -1)", {}, "sd"),
    ("x ~ Normal(0, sigma_=1)", {}, "sigma_"),
    ("s ~ Normal(0, 1); y ~ Normal(0, s)", {"y": 1}, "Truncated|require"),
    ("g ~ Gamma(3, 1); y ~ Normal(0, 22 - g)", {"y": 1}, r"probability about [4-9]e-08"),  # SciPy: 7.4e-8
    ("m ~ Normal(0, 1); y ~ Normal(m * heigth, 1)", {"y": [1, 2], "height": [1, 2]}, "Did you mean height"),
    ("c ~ DiscreteUniform(0, 2); y ~ Normal([1, 2][c], 1)", {"y": 1}, "index"),
    ("t ~ Normal(x, 1); y ~ Normal(t, 1)", {"x": [1, 2], "y": [1, 2]}, r"t\[row\]"),
    ("r ~ Gamma(1, 1); k ~ Poisson(r)", {"k": [1, 2.5]}, r"2\.5.*row|row.*2\.5"),
    ("p ~ Beta(1, 1); k ~ Binomial(n, p)", {"k": [1, 7], "n": [5, 5]}, "7"),
    ("m ~ Normal(0, 1); y ~ Normal(m * x, 1)", {"y": [1, 2], "x": [1, None]}, r"x.*blank|blank.*x"),
    ("m ~ Normal(0, 1); y ~ Normal(m * x, 1)", {"y": [1, 2], "x": [1, 2, 3]}, r"2 rows.*3 rows|3 rows.*2 rows"),
    ("m ~ Normal(0, 1); y ~ Normal(m, 1)", {"y": [1, math.inf]}, "inf"),
    ("m ~ Normal(0, 1); y ~ Normal(m, 1)", {"y": [1, "two"]}, "two"),
    ("m ~ Normal(0, 1); y ~ Normal(m, 1)", {"z": [1, 2]}, r"\bz\b"),
    ("t ~ Uniform(0, 1); x ~ Uniform(0, t)", {"x": 2}, "x is 2.*outside the support"),
    ("a ~ Normal(0, 1); y = a^2", {"y": [1, 2]}, "noise"),
    ("x ~ Normal(__import__('os'), 1)", {}, "__import__"),
]


@pytest.mark.parametrize(("text", "data", "message"), INVALID_MODELS)
def test_invalid_model_or_data_error_names_the_cause(text, data, message):
    with pytest.raises(PosterioriError) as caught:
        Model.parse(text).posterior(data)
    assert re.search(message, str(caught.value), re.S)


def test_error_carets_point_at_the_undefined_name():
    with pytest.raises(PosterioriError) as caught:
        Model.parse("a ~ Normal(0, 1)\ny ~ Normal(a + slope, 1)").posterior({"y": 1})
    heading, source_line, carets = str(caught.value).splitlines()[:3]
    assert heading.startswith("line 2")
    assert source_line[carets.index("^") : len(carets)] == "slope"


def test_misspelled_option_is_not_treated_as_a_constant():
    with pytest.raises(PosterioriError, match="tolerence"):
        Model.parse("x ~ Normal(0, 1)").posterior(tolerence=0.1)


def test_missing_observations_are_dropped_and_counted():
    posterior = Model.parse("p ~ Beta(1, 1); k ~ Bernoulli(p)").posterior({"k": [1, None, 1, math.nan, 0]})
    assert posterior["p"].family == "Beta(a=3, b=2)"
    assert posterior.observed == {"k": (3, 2)}


def test_counts_are_equivalent_to_repeated_rows():
    model = Model.parse("m ~ Normal(0, 5); s ~ HalfNormal(2); y ~ Logistic(m, s)")
    counted = model.posterior({"y": [1.0, 2.5, 4.0], "n": [3, 0, 2]}, counts="n")
    repeated = model.posterior({"y": [1.0, 1.0, 1.0, 4.0, 4.0]})
    assert (counted["s"].mean(), counted.log_evidence) == pytest.approx(
        (repeated["s"].mean(), repeated.log_evidence), rel=1e-6
    )


@pytest.mark.parametrize(
    ("date_text", "epoch_day"), [("2024-01-01", 19723), ("2023-12-31", 19722), ("1/2/2024", 19723), ("24-01", 19723)]
)
def test_date_literal_is_not_parsed_as_arithmetic(date_text, epoch_day):
    with pytest.raises(PosterioriError, match=f"(?s){date_text} looks like a date.*date - {epoch_day}"):
        Model.parse(f"b ~ Normal(0, 1); y ~ Normal(b * (date-{date_text}), 1)")
