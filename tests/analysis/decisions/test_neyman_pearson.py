"""Tests with a fixed false-alarm rate match the critical values and powers of the Neyman-Pearson lemma."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import binom, norm, poisson

from posteriori import Model

NORMAL_SHIFT = "h ~ Bernoulli(0.4); x ~ Normal(h, 2)"


@pytest.mark.parametrize(
    ("model_text", "false_alarm", "size", "power"),
    [
        (NORMAL_SHIFT, 0.05, 0.05, norm.sf(norm.isf(0.05) - 0.5)),
        (NORMAL_SHIFT, 1e-6, 1e-6, norm.sf(norm.isf(1e-6) - 0.5)),
        ("h ~ Bernoulli(0.5); x ~ Laplace(-h, 1)", 0.05, 0.05, 0.05 * math.e),  # constant likelihood ratio in the tail
        ("h ~ Bernoulli(0.5); x ~ Poisson([2, 5][h])", 0.05, poisson.sf(5, 2), poisson.sf(5, 5)),
    ],
)
def test_size_and_power_match_the_closed_form(model_text, false_alarm, size, power):
    test = Model.parse(model_text).test("h", "x", false_alarm=false_alarm)
    assert_allclose(test.confusion[:, 1], [size, power], rtol=1e-6)


def test_simulation_error_includes_the_error_of_the_critical_value():
    model = Model.parse("h ~ Bernoulli(0.5); x ~ Normal(h * s, 1)")
    test = model.test("h", "x", data={"s": [1, 2, 0.5, 1]}, false_alarm=0.05)
    assert test.method == "simulation"
    power = norm.sf(norm.isf(0.05) - 2.5)  # The signal s has norm 2.5.
    assert np.abs(test.confusion[:, 1] - [0.05, power]).max() <= test.error < 0.01


@pytest.mark.parametrize(
    ("distribution", "rows", "critical_value"),
    [
        ("Normal(50 * h, 1)", 1, norm.isf(0.05)),
        ("Normal(2 * h, 1)", 1000, norm.isf(0.05) / 1000**0.5),
        ("Bernoulli([0.5, 0.8][h])", 4000, binom.isf(0.05, 4000, 0.5)),
        ("Poisson([3, 5][h])", 3000, poisson.isf(0.05, 9000)),
    ],
)
def test_critical_value_is_accurate_where_the_odds_underflow(distribution, rows, critical_value):
    test = Model.parse(f"h ~ Bernoulli(0.25); x ~ {distribution}").test("h", given="x", rows=rows, false_alarm=0.05)
    assert_allclose(test.thresholds, [critical_value], rtol=1e-6)


def test_false_alarm_rate_bounds_the_error_probability_from_below():
    test = Model.parse("h ~ Bernoulli(0.25); x ~ Normal(2 * h, 1)").test("h", given="x", rows=500, false_alarm=0.05)
    assert test.error_probability() == pytest.approx(0.0375)  # P(h = 0) times the false-alarm rate
