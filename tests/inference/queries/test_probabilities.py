"""Tests of probabilities and densities at steps, oscillations, thin regions and far tails, against closed forms.

Points chosen for the bulk of the posterior would give a plausible but wrong value in each case.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from tests.support.models import fit_model

NORMAL = stats.norm()
NORMAL_PAIR = "a ~ Normal(0, 1); b ~ Normal(0, 1)"


@pytest.mark.parametrize(
    ("text", "condition", "expected"),
    [
        ("r ~ Normal(170, 10)", "floor(r) == 185", NORMAL.cdf(1.6) - NORMAL.cdf(1.5)),
        ("r ~ Exponential(1)", "5 * floor(r / 5) >= 10", np.exp(-10)),
        ("r ~ Exponential(1)", "floor(r) != 1", 1 - np.exp(-1) + np.exp(-2)),
        ("r ~ Uniform(0, 365)", "r - 7 * floor(r / 7) < 1", 53 / 365),
        ("r ~ Uniform(0, 1000)", "sin(r) > 0.9", 159 * 2 * np.arccos(0.9) / 1000),
        ("r ~ Uniform(0, 20 * pi)", "abs(sin(r) - 0.5) < 1e-4", (np.arcsin(0.5001) - np.arcsin(0.4999)) / np.pi),
        ("x ~ LogNormal(0, 5)", "floor(x / 10^floor(log10(x))) == 1", np.log10(2)),
        ("k ~ DiscreteUniform(1, 10)", "k * 0.1 == 0.3 or k == 5", 0.2),
        (NORMAL_PAIR, "a == 1", 0),
        (NORMAL_PAIR, "abs(a - b) < 1e-9", 1e-9 / np.sqrt(np.pi)),
        (NORMAL_PAIR, "(a - 1)^2 + (b - 0.5)^2 < 0.01", stats.ncx2.cdf(0.01, 2, 1.25)),
        ("c[5] ~ Normal(0, 1)", "max(c) > 5", 1 - NORMAL.cdf(5) ** 5),
        ("p ~ Beta(10.01, 0.01); q ~ Beta(10.01, 0.01)", "p > q", 0.5),
    ],
)
def test_probability_of_an_irregular_region_matches_closed_form(text, condition, expected):
    assert_allclose(fit_model(text).prob(condition), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("text", "expression", "x", "reference"),
    [
        ("a ~ Normal(0, 1)", "a^2", [0, 0.001, 20, 40], stats.chi2(1)),
        ("a ~ Normal(0, 1)", "abs(a)", [-1, 0, 1e-7], stats.halfnorm()),
        ("a ~ Uniform(0, 2 * pi)", "sin(a)", [0.9999], stats.arcsine(-1, 2)),
        ("t ~ Beta(2, 5)", "t / (1 - t)", [0, 1e-4], stats.betaprime(2, 5)),
    ],
)
def test_density_near_a_boundary_and_in_a_tail_matches_scipy(text, expression, x, reference):
    assert_allclose(fit_model(text)[expression].pdf(x), reference.pdf(x), rtol=1e-5)
