"""Rare regions that no draw reaches, compared with closed forms."""

import pytest
from scipy import stats

from posteriori import Model

# The posterior of m is Normal with mean 0 and variance 1 / (1 + 16 / 5).
HIERARCHY = "m ~ Normal(0, 1); b[4] ~ Normal(m, 1); y ~ Normal(sum(b), 1)"


@pytest.mark.parametrize(
    ("text", "options", "condition", "expected"),
    [
        ("a[5] ~ Logistic(0, 1)", {}, "max(abs(a - 3) + 0 * sum(a)^3) < 0.01", (0.02 * stats.logistic.pdf(3)) ** 5),
        ("a[6] ~ Normal(0, 1)", {}, "sqrt(sum((a - 2)^2)) + sum((a - 2)^2) < 0.75", stats.ncx2(6, 24).cdf(0.25)),
        (HIERARCHY, {"y": 0, "method": "importance"}, "m + exp(m) > 3 + exp(3)", stats.norm.sf(3 * 4.2**0.5)),
    ],
)
def test_rare_probability_is_within_its_error(text, options, condition, expected):
    probability = Model(text).posterior(**options).prob(condition)
    assert abs(probability - expected) <= 1.5 * probability.error < 0.6 * expected


def test_region_beyond_the_maximum_of_the_expression_has_probability_zero():
    probability = Model("a[6] ~ Exponential(1)").posterior().prob("sum(a^2) / sum(a)^2 < 0.16")  # the minimum is 1 / 6
    assert probability == 0
    assert probability.error < 1e-6
