"""A threshold below the rounding error of an expression gives the right probability or an error, never zero."""

import pytest

from posteriori import InferenceError, Model, ModelError


def test_threshold_that_is_absorbed_by_a_constant_raises():
    posterior = Model("x ~ Pareto(3, 2)").posterior()
    with pytest.raises(InferenceError, match="rounding error of the difference"):
        posterior.prob("x - 2 < 1e-25")
    with pytest.raises(InferenceError, match="rounding error of the difference"):
        posterior["2 - x"].sf(-1e-25)


def test_true_zero_and_resolved_thresholds_are_answered():
    posterior = Model("x ~ Pareto(3, 2)").posterior()
    assert posterior.prob("x - 2 < -1e-25") == posterior.prob("x - 1 < 1e-25") == posterior["x - 2"].cdf(0) == 0
    assert posterior.prob("x - 2 < 0.5") == pytest.approx(1 - 0.8**3)


def test_literal_that_is_lost_in_a_threshold_raises():
    posterior = Model("p ~ Beta(1, 0.05)").posterior()
    with pytest.raises(ModelError, match="1e-18 of this threshold is lost"):
        posterior.prob("p > 1 - 1e-18")
    assert posterior.prob("1 - p < 1e-18") == pytest.approx(1e-18**0.05)
