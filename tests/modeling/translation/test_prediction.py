"""Predictions for new rows, in models whose expressions combine several rows (indexing, `cumsum`, aggregates)."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from posteriori import Model, PosterioriError


@pytest.mark.parametrize(
    ("predictor", "fitted_x", "new_x", "fitted_predictor", "new_predictor"),
    [
        ("x - x[0]", [1, 2, 3], [10, 11], [0, 1, 2], [9, 10]),
        ("x - x[0]", [1, 2, 3], 10, [0, 1, 2], 9),
        ("x / x[-1]", [1, 2, 4], [8, 2], [0.25, 0.5, 1], [2, 0.5]),
        ("cumsum(x)", [1, 1, 1], [1, 1], [1, 2, 3], [4, 5]),
        ("cumsum(x)", 1, [1, 2], [1, 2, 3], [4, 6]),
        ("cumsum(x)", [1, 2, 1], 3, [1, 3, 4], 7),
        ("x / (x @ x)", [1, 2, 0], [5, 10], [0.2, 0.4, 0], [1, 2]),
        ("sum(x)", [[1, 0], [1, 1], [1, 2]], [[2, 2], [5, 0]], [1, 2, 3], [4, 5]),
    ],
)
def test_cross_row_predictor_continues_from_the_fitted_rows(
    predictor, fitted_x, new_x, fitted_predictor, new_predictor
):
    y = [1, 2, 3]
    posterior = Model.parse(f"b ~ Normal(0, 2); mu = b * ({predictor}); y ~ Normal(mu, 1)").posterior(x=fitted_x, y=y)
    # The reference is ridge regression through the origin, with prior precision 0.25.
    slope = np.dot(fitted_predictor, y) / (np.dot(fitted_predictor, fitted_predictor) + 0.25)
    assert_allclose(posterior.predict("mu", {"x": new_x}).mean(), slope * np.array(new_predictor))


def test_cross_row_definition_of_the_outcome_continues_from_the_fitted_rows():
    posterior = Model.parse("b ~ Normal(0, 2); y ~ Normal(b, 1); c = cumsum(y); d = y - y[0]").posterior(y=[1, 2])
    # The next y has mean 3 / 2.25 = 4 / 3.
    assert_allclose([posterior.predict("c").mean(), posterior.predict("d").mean()], [3 + 4 / 3, 4 / 3 - 1])


def test_cross_row_query_refers_to_the_new_rows_only():
    model = Model.parse("b ~ Normal(0, 2); mu = b * x; all = sum(mu); y ~ Normal(mu, 1)")
    posterior = model.posterior(x=[1, 2], y=[1, 2])  # b has mean 5 / 5.25
    for query, coefficient in [("mu[0]", 3), ("cumsum(mu)", [3, 7]), ("sum(mu)", 7), ("all", 7)]:
        assert_allclose(posterior.predict(query, x=[3, 4]).mean(), np.array(coefficient) * 5 / 5.25)


@pytest.mark.parametrize("drift", ["u - u[0]", "cumsum(u)"])
def test_forecast_matches_a_fit_with_missing_observations(drift):
    model = Model.parse(f"x[row] ~ Normal(prev(x, 0) + {drift}, 1); y ~ Normal(x, 1)")
    forecast = model.posterior(u=[1, 2], y=[1, 2]).update(u=3, y=4).predict("x", u=[5, 7])
    batch = model.posterior(u=[1, 2, 3, 5, 7], y=[1, 2, 4, None, None])["x"]
    assert_allclose([forecast.mean(), forecast.std()], [batch.mean()[3:], batch.std()[3:]])


def test_mean_of_latent_variables_is_taken_over_the_fitted_rows():
    model = Model.parse("a[g] ~ Normal(0, 5); mu = a[g] - mean(a[g]); y ~ Normal(mu, 1)")
    posterior = model.posterior(g=["a", "b"], y=[3, -3])
    assert_allclose(posterior.predict("mu", {"g": ["a"]}).mean(), [3 * 25 / 26])  # The shrinkage factor is 25 / 26.


def test_softmax_over_rows_raises():
    posterior = Model.parse("b ~ Normal(0, 2); mu = b * softmax(x); y ~ Normal(mu, 1)").posterior(
        x=[1, 2, 3], y=[0, 1, 2]
    )
    with pytest.raises(PosterioriError, match="undefined for new rows"):
        posterior.predict("mu", x=[1, 2])


def test_softmax_over_categories_uses_the_new_inputs():
    posterior = Model.parse("b ~ Normal(0, 2); p = softmax(b * x); k ~ Categorical(p)").posterior(x=[1, 2, 3], k=[0, 2])
    assert_allclose(posterior.predict("p", x=[1, 1, 1]).mean(), [1 / 3] * 3)


def test_changing_the_covariates_of_a_fitted_factor_level_raises():
    model = Model.parse("u[d] ~ Normal(0, 1); a[g] ~ Normal(u[d] + w, 1); y ~ Normal(a[g], 1)")
    posterior = model.posterior(g=["a", "b"], d=["n", "s"], w=[1, 2], y=[1, 2])
    # The data equal their prior means, so every prediction has mean w.
    assert_allclose(posterior.predict("y", g=["b", "c"], d=["s", "n"], w=[2, 5]).mean(), [2, 5])
    with pytest.raises(PosterioriError, match="g 'a' was fitted with d n, but new row 2 gives it d s"):
        posterior.predict("y", g=["b", "a"], d="s", w=[2, 1])
    with pytest.raises(PosterioriError, match="was fitted with w 1"):
        posterior.predict("y", g="a", w=3)
