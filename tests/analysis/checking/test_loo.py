"""Leave-one-out scores match closed forms, SciPy's quadrature and brute-force refits. All data are simulated."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from posteriori import DataError, InferenceError, Model, PosterioriError
from posteriori.analysis.checking import draws

REGRESSION = Model.parse("a ~ Flat(); b ~ Flat(); s ~ LogUniform(1e-3, 1e3); y ~ Normal(a + b * (x - mean(x)), s)")
NORMAL_MEAN = Model.parse("m ~ Normal(0, 3); y ~ Normal(m, 1)")


def simulate_regression(row_count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    return {"x": x, "y": 1 + 2 * x + rng.normal(size=row_count)}


def compute_regression_loo(x, y):
    """Return the exact pointwise scores of REGRESSION: the Student t log density of each deleted residual."""
    design = np.c_[np.ones(len(x)), x]
    df = len(x) - 3
    residuals = y - design @ np.linalg.lstsq(design, y)[0]
    leverage = np.square(np.linalg.qr(design)[0]).sum(1)
    deleted_variance = (residuals @ residuals - residuals**2 / (1 - leverage)) / df
    return stats.t.logpdf(residuals / (1 - leverage), df, scale=np.sqrt(deleted_variance / (1 - leverage)))


def compute_normal_mean_loo(y):
    """Return the exact pointwise scores of NORMAL_MEAN, from its conjugate predictive distribution."""
    precision = 1 / 9 + len(y) - 1
    return stats.norm.logpdf(y, (y.sum() - y) / precision, np.sqrt(1 + 1 / precision))


def compute_loo_by_refitting(model, data):
    """Return the pointwise scores as the log evidence of all rows minus the log evidence without each y."""
    log_evidence = model.posterior(data).log_evidence
    y = np.array(data["y"], float)
    masked_copies = (np.where(np.arange(len(y)) == row_index, np.nan, y) for row_index in range(len(y)))
    return np.array([log_evidence - model.posterior(data | {"y": masked}).log_evidence for masked in masked_copies])


def test_small_regression_is_refitted_exactly():
    data = simulate_regression(25)
    loo = REGRESSION.posterior(data).loo()
    expected = compute_regression_loo(**data)
    assert loo.refitted.all()
    assert abs(loo.score - expected.sum()) <= loo.error < 1e-3
    assert_allclose(loo.pointwise, expected, atol=2e-6)
    assert loo.standard_error == pytest.approx(5 * expected.std(ddof=1), rel=1e-5)
    assert f"y in row {expected.argmin() + 1}" in str(loo)


def test_importance_sampling_error_covers_the_exact_score_and_an_outlier_is_refitted():
    miss_count = 0
    for seed in range(12):
        data = simulate_regression(40, seed)
        data["x"][7], data["y"][7] = 6, -3
        loo = REGRESSION.posterior(data, seed=seed).loo(refits=5)
        expected = compute_regression_loo(**data)
        assert loo.refitted[7]
        assert loo.pointwise[7] == pytest.approx(expected[7], abs=1e-5)
        assert loo.error < 0.3
        miss_count += abs(loo.score - expected.sum()) > loo.error
    assert miss_count <= 2  # At the nominal miss rate of 0.05, the false-alarm rate is 0.02.


def test_exceeding_the_refit_limit_raises():
    with pytest.raises(InferenceError, match=r"(?s)y in row 4.*refits=1"):
        NORMAL_MEAN.posterior(y=[0.1, -0.3, 0.2, 9.0, *[0.0] * 26]).loo(refits=0)


def test_score_of_a_sampled_fit_is_within_its_reported_error():
    data = simulate_regression(30)
    data["x"][0], data["y"][0] = 7, 9
    loo = REGRESSION.posterior(data, method="importance").loo()
    assert loo.refitted[0]
    assert loo.refitted.sum() < 4
    assert abs(loo.score - compute_regression_loo(**data).sum()) <= loo.error < 1


def test_row_that_bounds_the_support_is_not_reweighted():
    x = np.array([0.2, 0.3, 0.1, 0.7])
    posterior = Model.parse("t ~ Uniform(0, 1); x ~ Uniform(0, t)").posterior(x=x)

    def compute_evidence(rows):
        return integrate.quad(lambda t: t ** -len(rows), rows.max(), 1)[0]

    expected = [np.log(compute_evidence(x) / compute_evidence(np.delete(x, row_index))) for row_index in range(4)]
    assert_allclose(posterior.loo(refits=4).pointwise, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("model_text", "inputs"),
    [
        ("m ~ Normal(0, 5); t ~ HalfNormal(5); a[g] ~ Normal(m, t); y ~ Normal(a[g], 1)", {"g": list("aabbbc")}),
        ("m ~ Normal(0, 5); z[row] ~ Normal(m, 3); y ~ Normal(z, 0.1)", {}),
        ("m ~ Normal(0, 5); y = m + Laplace(0, 2)", {}),
        ("m ~ Normal(0, 5); y = floor(m + Normal(0, 2))", {}),
        ("k ~ DiscreteUniform(1, 5); y ~ Poisson(where(t <= k, 1, 6))", {"t": np.arange(1, 7)}),
        ("r ~ Gamma(2, 1); y ~ Censored(Exponential(r), right=c)", {"c": [0, 0, 0, 0, 1, 1]}),
        ("m ~ Normal(0, 5); require m > 3; y ~ Normal(m, 3)", {}),
    ],
)
@pytest.mark.parametrize("refits", [None, 6])
def test_pointwise_scores_match_brute_force_refits(model_text, inputs, refits):
    model = Model.parse(model_text)
    data = inputs | {"y": [1, 2, 1, 4, 7, 9]}
    loo = model.posterior(data).loo(refits=refits)
    assert abs(loo.pointwise - compute_loo_by_refitting(model, data)).max() <= 2 * loo.error < 0.5


def test_per_row_discrete_latent_is_marginalized_before_reweighting():
    component_means = np.tile([0, 20], 20)
    y = np.random.default_rng(0).normal(component_means)
    loo = Model.parse("p ~ Beta(1, 1); z[row] ~ Bernoulli(p); y ~ Normal(20 * z, 1)").posterior(y=y).loo(refits=0)
    # The components do not overlap, and each row's component has predictive probability (1 + 19) / (2 + 39).
    assert abs(loo.score - (np.log(20 / 41) + stats.norm.logpdf(y, component_means)).sum()) <= loo.error


def test_all_rows_are_refitted_when_reweighting_fails_for_many():
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(size=30).cumsum() + rng.normal(size=30)}
    model = Model.parse("s ~ HalfNormal(2); x[row] ~ Normal(prev(x, Normal(0, 5)), 1); y ~ Normal(x, s)")
    assert_allclose(model.posterior(data).loo(refits=30).pointwise, compute_loo_by_refitting(model, data), atol=1e-5)


def test_rows_with_counts_match_repeated_rows_and_missing_rows_score_nan():
    model = Model.parse("p ~ Beta(1, 1); y ~ Bernoulli(p)")
    expected = 700 * np.log(700 / 1001) + 300 * np.log(300 / 1001)  # Laplace's rule of succession on 999 rows
    counted = model.posterior({"y": [1, 0, 1], "w": [700, 300, 0]}, counts="w").loo()
    repeated = model.posterior(y=[1] * 700 + [None] + [0] * 300).loo()
    assert_allclose([counted.score, repeated.score, counted.n, repeated.n], [expected, expected, 1000, 1000])
    assert counted.standard_error == pytest.approx(repeated.standard_error)
    assert np.isnan(repeated.pointwise[700])
    assert np.isnan(counted.pointwise[2])


def test_entire_row_is_left_out_unless_one_variable_is_named():
    u, v = np.random.default_rng(0).normal(size=(2, 8))
    posterior = Model.parse("m ~ Normal(0, 3); u ~ Normal(m, 1); v ~ Normal(m, 1)").posterior(u=u, v=v)
    # Without one row, 14 observations remain, and the pair (u, v) of that row is bivariate normal.
    precision = 1 / 9 + 14
    loo_means = ((u + v).sum() - u - v) / precision
    residuals = np.c_[u - loo_means, v - loo_means]
    expected = stats.multivariate_normal(cov=np.eye(2) + 1 / precision).logpdf(residuals)
    assert_allclose(posterior.loo().pointwise, expected)
    assert_allclose(NORMAL_MEAN.posterior(y=np.c_[u, v]).loo().pointwise, expected)
    assert_allclose(posterior.loo(name="v").pointwise, compute_normal_mean_loo(np.append(u, v))[8:])


def test_single_observation_is_scored_by_the_prior_predictive_unless_the_prior_is_improper():
    loo = Model.parse("p ~ Beta(2, 3); k ~ Binomial(10, p)").posterior(k=7).loo()
    assert loo.score == pytest.approx(stats.betabinom.logpmf(7, 10, 2, 3))
    assert np.isnan(loo.standard_error)
    with pytest.raises(InferenceError, match="without y in row 1.*improper"):
        Model.parse("m ~ Flat(); y ~ Normal(m, 1)").posterior(y=[1.0]).loo()


def test_scores_do_not_depend_on_the_chunk_size(monkeypatch):
    rng = np.random.default_rng(0)
    model = Model.parse("a[g] ~ Normal(0, 1); b ~ Normal(0, 1); y ~ Normal(a[g] + b * x, 1)")
    posterior = model.posterior(simulate_regression(70) | {"g": rng.integers(0, 3, 70)})
    single_chunk_loo = posterior.loo(refits=9)
    monkeypatch.setattr(draws, "CHUNK_ELEMENTS", 64_000)
    assert_allclose(posterior.loo(refits=9).pointwise, single_chunk_loo.pointwise, rtol=1e-10)


def test_posterior_without_stored_rows_requires_the_original_data():
    k = np.random.default_rng(0).poisson(3, 60_000)
    posterior = Model.parse("r ~ Gamma(a, 1); k ~ Poisson(r)").posterior(k=k[:10], a=2).update(k=k[10:])
    for method in (posterior.loo, posterior.check):
        with pytest.raises(DataError, match="rows again"):
            method()
    with pytest.raises(DataError, match="not the data"):
        posterior.loo({"k": k[1:]})
    loo = posterior.loo({"k": k})
    # Without one row, r is Gamma(shape, len(k)), so the predictive distribution is negative binomial.
    shape = 2 + k.sum() - k
    log_coefficient = special.gammaln(shape + k) - special.gammaln(shape) - special.gammaln(k + 1)
    expected = log_coefficient - k * np.log(len(k) + 1) - shape * np.log1p(1 / len(k))
    assert abs(loo.score - expected.sum()) <= loo.error


def test_score_difference_is_paired_and_requires_the_same_data():
    data = simulate_regression(20)
    differences = compute_regression_loo(**data) - compute_normal_mean_loo(data["y"])
    regression_loo = REGRESSION.posterior(data).loo()
    mean_loo = NORMAL_MEAN.posterior(data).loo()
    assert_allclose((regression_loo - mean_loo)[:2], [differences.sum(), differences.std(ddof=1) * 20**0.5], rtol=1e-5)
    with pytest.raises(DataError, match="different data"):
        regression_loo - NORMAL_MEAN.posterior(y=2 * data["y"]).loo()


@pytest.mark.parametrize("options", [{"refits": -1}, {"refits": "some"}, {"name": "m"}, {"data": "y"}])
def test_invalid_options_raise(options):
    with pytest.raises(PosterioriError):
        NORMAL_MEAN.posterior(y=[1, 2]).loo(**options)
