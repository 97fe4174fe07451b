"""Tests of moments that depend on a peak between the points, or on a region that no point reaches."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import Model

FIVE_NORMALS = "; ".join(f"{name} ~ Normal(0, 1)" for name in "abcde")


@pytest.mark.parametrize(
    ("expression", "area", "squared_area"),
    [
        ("exp(-((x - 2.2) / 1e-4)^2)", 1e-4 * np.sqrt(np.pi), 1e-4 * np.sqrt(np.pi / 2)),
        ("exp(-abs(x - 2.2) * 1e5)", 2e-5, 1e-5),
        ("logistic((x - 2.1995) * 1e6) * logistic((2.2005 - x) * 1e6)", 1e-3, 1e-3 - 2e-6),
    ],
)
def test_peak_between_quadrature_nodes_is_integrated(expression, area, squared_area):
    marginal, density = Model.parse("x ~ Gamma(3, 1)").posterior()[expression], stats.gamma(3).pdf(2.2)
    expected = [area * density, squared_area * density - (area * density) ** 2]
    assert_allclose([marginal.mean(), marginal.var()], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("expression", "mean", "second_moment"),
    [
        ("(a > 1.5) * (b > 1.5) * (c > 1.5) * (d > 1.5) * (e + 9)", *np.multiply([9, 82], stats.norm.sf(1.5) ** 4)),
        ("exp(-(a^2 + b^2 + c^2 + d^2 + e^2) / 0.02)", 101**-2.5, 201**-2.5),
    ],
)
def test_region_that_a_sample_misses_is_simulated(expression, mean, second_moment):
    marginal = Model.parse(FIVE_NORMALS).posterior()[expression]
    assert_allclose([marginal.mean(), marginal.var()], [mean, second_moment], rtol=0.2)
