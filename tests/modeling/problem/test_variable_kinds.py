"""The role of a variable follows from how it is declared, never from its name."""

import numpy as np
import pytest

from posteriori import Model

OBSERVATIONS = np.array([1.0, 2.5, 0.5, 4.0])


@pytest.mark.parametrize("name", ["sigma", "the noise level", "the component of x"])
def test_maximum_likelihood_estimates_a_declared_scale_under_any_name(name):
    model = Model.parse(f"mu ~ Flat(); `{name}` ~ LogNormal(0, 1); y ~ Normal(mu, `{name}`)")
    assert model.mle({"y": OBSERVATIONS})[f"`{name}`"] == pytest.approx(OBSERVATIONS.std(), rel=1e-6)


def test_map_accepts_a_variable_named_like_a_mixture_indicator():
    model = Model.parse("`the component of x` ~ Normal(0, 1); y ~ Normal(`the component of x`, 1)")
    assert model.posterior({"y": 3.0}).map()["the component of x"] == pytest.approx(1.5)
