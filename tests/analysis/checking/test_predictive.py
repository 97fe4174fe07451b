"""Posterior predictive checks match closed-form tail probabilities and flag wrong models. All data are simulated."""

import json

import numpy as np
import pytest
from scipy import stats

from posteriori import Model, PosterioriError

NORMAL_MODEL = Model.parse("m ~ Normal(0, 10); s ~ HalfNormal(10); y ~ Normal(m, s)")
X, NOISE = np.random.default_rng(0).normal(size=(2, 60))


def test_tail_probabilities_of_one_count_match_the_beta_binomial():
    statistic = Model.parse("p ~ Beta(20, 20); k ~ Binomial(12, p)").posterior(k=10).check("k")["value"]
    reference = stats.betabinom(12, 30, 22)
    assert abs(statistic.below - reference.cdf(10)) <= statistic.error
    assert abs(statistic.above - reference.sf(9)) <= statistic.error < 0.01


@pytest.mark.parametrize("statement", ["y ~ Normal(m, 1)", "y = m + Normal(0, 1)"])
def test_rows_of_one_replicate_use_the_same_parameter_draw(statement):
    y = 1.2 * NOISE + 0.3
    check = Model.parse(f"m ~ Normal(0, 0.1); {statement}").posterior(y=[*y, None]).check("y")
    # A replicated mean has the posterior variance of m plus 1 / 60. The sum of squares is chi-squared with 59 df.
    replicated_mean = stats.norm(y.sum() / 160, np.sqrt(1 / 160 + 1 / 60))
    assert abs(check["mean"].above - replicated_mean.sf(y.mean())) <= 1.5 * check["mean"].error
    assert abs(check["sd"].above - stats.chi2.sf(59 * y.var(ddof=1), 59)) <= 1.5 * check["sd"].error
    assert np.isnan(check.replicated_values[:, -1]).all()
    assert check.replicated_values.shape == (4000, 61)


def test_correct_model_has_no_misfits():
    assert NORMAL_MODEL.posterior(y=NOISE).check().misfits == []


def test_skewed_data_are_flagged():
    assert "skewness" in NORMAL_MODEL.posterior(y=np.exp(NOISE)).check().misfits


def test_zero_inflated_counts_are_flagged():
    check = Model.parse("r ~ Gamma(1, 0.1); k ~ Poisson(r)").posterior(k=np.rint(6 + X) * (NOISE > 0)).check("k")
    assert {"sd", "share of zeros"} <= set(check.misfits)
    assert check["share of zeros"].above > 0
    assert "does not reproduce" in str(check)
    assert json.loads(check.summary().to_json())["misfits"] == check.misfits


def test_regression_outlier_inside_the_range_of_y_is_flagged():
    y = 30 * X + NOISE + 12 * (np.abs(X) == np.abs(X).min())
    posterior = Model.parse("b ~ Flat(); s ~ HalfNormal(10); y ~ Normal(b * x, s)").posterior(x=X, y=y)
    assert posterior.check("y").misfits == ["worst row"]


def test_custom_statistic_detects_autocorrelation():
    statistics = {"lag": lambda y: np.corrcoef(y[1:], y[:-1])[0, 1]}
    assert NORMAL_MODEL.posterior(y=np.sort(NOISE)).check(statistics=statistics).misfits == ["lag"]


def test_rows_with_counts_match_repeated_rows():
    model = Model.parse("r ~ Gamma(1, 1); k ~ Poisson(r)")
    k = [0, 1, 5]
    counts = [20, 3, 4]
    check = model.posterior({"k": k, "w": counts}, counts="w").check()
    assert check.statistics == model.posterior(k=np.repeat(k, counts)).check().statistics


def test_named_outcomes_are_checked_by_their_frequencies():
    model = Model.parse('p ~ Beta(1, 1); c ~ Categorical({"a": p / 2, "b": p / 2, "z": 1 - p})')
    assert model.posterior(c=["a"] * 30 + ["z"] * 9).check().misfits[:2] == ["share of a", "share of b"]


def test_vector_observations_are_checked_per_element():
    model = Model.parse("m[2] ~ Normal(0, 5); y ~ MultivariateNormal(m, [[1, 0], [0, 1]])")
    misfits = model.posterior(y=np.c_[X, 2 * NOISE]).check().misfits
    assert "sd[1]" in misfits
    assert "sd[0]" not in misfits
    # One element of a Dirichlet-multinomial vector is beta-binomial.
    statistic = (
        Model.parse("p ~ Dirichlet([1, 1, 1]); k ~ Multinomial(10, p)").posterior(k=[1, 2, 7]).check()["value[2]"]
    )
    assert abs(statistic.below - stats.betabinom.cdf(7, 10, 8, 5)) <= 1.5 * statistic.error


@pytest.mark.parametrize(
    ("run_check", "pattern"),
    [
        (lambda: NORMAL_MODEL.posterior().check(), "nothing is observed"),
        (lambda: NORMAL_MODEL.posterior(y=X).check("Y"), "Did you mean y"),
        (lambda: NORMAL_MODEL.posterior(y=X).check("y", statistics={"all": np.sort}), "did not return a number"),
        (lambda: NORMAL_MODEL.posterior(y=X).check("y", statistics=[np.median]), "map names"),
        (lambda: Model.parse("m ~ Normal(0, 1); w ~ Normal(0, 1); y = m + w").posterior(y=1).check(), "no noise"),
        (
            lambda: (
                Model.parse("r ~ Gamma(1, 1); y ~ Censored(Exponential(r), right=c)")
                .posterior(y=[1, 2], c=[0, 1])
                .check()
            ),
            "censored",
        ),
    ],
)
def test_invalid_check_raises_with_the_cause(run_check, pattern):
    with pytest.raises(PosterioriError, match=pattern):
        run_check()
