"""Tests of a fitted posterior's evidence, draws, data handling and partial results."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import Model, PosterioriError
from tests.support.models import LOGISTIC_HIERARCHY_DATA, LOGISTIC_HIERARCHY_TEXT, NESTED_UNIFORM_MODEL, fit_model


def test_joint_mode_excludes_the_jacobian():
    y = np.array([1.0, 2.0, 4.0, 8.0])
    mode = Model.parse("m ~ Flat(); s ~ HalfFlat(); y ~ Normal(m, s)").posterior({"y": y}).map()
    assert_allclose([mode["m"], mode["s"]], [y.mean(), y.std()], rtol=1e-6)


def test_draws_follow_the_posterior_and_the_seed():
    posterior = NESTED_UNIFORM_MODEL.posterior({"x": 0.5})
    draws = posterior.sample(4000)["theta"]
    assert stats.kstest(draws, lambda t: np.log2(2 * t)).pvalue > 1e-3
    assert (draws == posterior.sample(4000)["theta"]).all()
    assert (draws != posterior.sample(4000, seed=1)["theta"]).any()


def test_prior_simulation_follows_the_model():
    draws = NESTED_UNIFORM_MODEL.simulate(4000)
    assert stats.kstest(draws["x"], lambda x: x - x * np.log(x)).pvalue > 1e-3
    assert (draws["x"] <= draws["theta"]).all()


def test_posterior_copies_its_data():
    y = np.array([1.0, 2.0, 7.0])
    model = Model.parse("t ~ Normal(0, 5); y ~ Laplace(t, 1)")
    posterior = model.posterior({"y": y})
    expected = model.posterior({"y": y.copy()})["t"].sf(6)
    y[:] = 100
    assert posterior["t"].sf(6) == expected


def test_evidence_error_of_a_huge_count_covers_the_rounding_error():
    for k, max_error in ((0, 1e-9), (5 * 10**11, 0.1)):
        posterior = fit_model("p ~ Beta(1, 1); k ~ Binomial(n, p)", k=k, n=10**12)
        assert abs(posterior.log_evidence + np.log(1e12 + 1)) <= posterior.log_evidence_error < max_error


def test_row_with_a_zero_count_is_not_validated():
    posterior = Model.parse("m ~ Uniform(0, 10); y ~ Uniform(0, m)").posterior({"y": [1, 20], "c": [3, 0]}, counts="c")
    assert posterior["m"].mean() == pytest.approx(0.9 / 0.495)


def test_partial_result_of_a_failed_fit_is_shown_without_more_sampling(monkeypatch):
    with pytest.raises(PosterioriError, match="would be needed") as caught:
        Model.parse(LOGISTIC_HIERARCHY_TEXT).posterior(LOGISTIC_HIERARCHY_DATA, method="nuts", tolerance=1e-4)
    monkeypatch.setattr(
        "posteriori.inference.queries.posterior_state.solve_batch", lambda *_: pytest.fail("sampled again")
    )
    assert repr(caught.value.attempt["exp(3 * t)"]).startswith("UNRELIABLE: exp(3 * t): mean ")
