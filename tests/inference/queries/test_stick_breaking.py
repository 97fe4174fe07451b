"""Tests of queries on elements of Dirichlet and LKJ variables, against their Beta marginals."""

import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import Model


def test_dirichlet_elements_are_integrated_exactly():
    posterior = Model.parse("p ~ Dirichlet([1, 1, 1, 1, 1]); y ~ Multinomial(30, p)").posterior({"y": [9, 6, 5, 5, 5]})
    assert posterior.prob("p[0] > p[1]") == pytest.approx(stats.beta(10, 7).sf(0.5), abs=1e-6)
    assert posterior.prob("p[0] > 20 * p[1]") == pytest.approx(stats.beta(10, 7).sf(20 / 21), rel=1e-4)
    assert_allclose(posterior["p[0] + p[-4]"].interval(), stats.beta(17, 18).interval(0.95), atol=1e-7)
    assert posterior["p[0] / p[1]"].mean() == pytest.approx(10 / 6, abs=1e-6)
    assert posterior["p[0] - p[1]"].mean() == pytest.approx(3 / 35, rel=1e-12)


def test_query_on_all_elements_of_the_dirichlet_of_one_level():
    model = Model.parse("p[shop] ~ Dirichlet([1, 1, 1]); y ~ Categorical(p[shop])")
    posterior = model.posterior({"shop": ["a"] * 3 + ["b"] * 2, "y": [0, 1, 2, 0, 0]})
    assert posterior.prob('p["b"][0] > p["b"][1] + p["b"][2]') == pytest.approx(stats.beta(3, 2).sf(0.5), abs=1e-6)


@pytest.mark.parametrize("size", [3, 5])
def test_lkj_element_has_a_beta_marginal(size):
    element = Model.parse(f"R ~ LKJ({size}, 2)").posterior()[f"R[{size - 1}, 1]"]
    shape = 1 + size / 2
    assert_allclose(element.interval(), stats.beta(shape, shape, -1, 2).interval(0.95), atol=1e-9)
