"""Sequential updates match a batch fit, for any split of the rows and whether rows or statistics are stored."""

import gc
import math
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from posteriori import DataError, Model, PosterioriError
from posteriori.api import model as model_module
from posteriori.inference.updating import update
from tests.support.warm_start import record_start_points

# Conjugate models, whose closed-form posteriors give the expected values of the tests.
NORMAL_MEAN = "mu ~ Normal(0, 10); x ~ Normal(mu, 1)"  # posterior precision n + 0.01, mean sum(x) / precision
BETA_BINOMIAL = "p ~ Beta(2, 3); k ~ Binomial(n, p)"  # posterior mean (2 + sum(k)) / (5 + sum(n))
REGRESSION = "a ~ Normal(0, 10); b ~ Normal(0, 10); mu = a + b * x; y ~ Normal(mu, 1)"
GAMMA_POISSON = "r ~ Gamma(2, 1); k ~ Poisson(r * hours)"


def draw_integers(rng, size, high):
    """Return integers in [0, high) as floats, so that NaN can mark some of them as missing."""
    return rng.integers(0, high, size).astype(float)


# (model text, latent variable, one-letter names of the observed variables, function that simulates n rows)
STREAM_CASES = [
    (NORMAL_MEAN, "mu", "x", lambda rng, n: {"x": rng.normal(3, 1, n)}),
    (BETA_BINOMIAL, "p", "k", lambda rng, n: {"k": draw_integers(rng, n, 6), "n": 5 + draw_integers(rng, n, 2)}),
    (REGRESSION, "b", "y", lambda rng, n: {"x": rng.normal(5, 1, n), "y": rng.normal(size=n)}),
    (GAMMA_POISSON, "r", "k", lambda rng, n: {"k": draw_integers(rng, n, 9), "hours": rng.uniform(1, 2, n)}),
    ("t ~ Pareto(2, 0.1); x ~ Uniform(0, t)", "t", "x", lambda rng, n: {"x": rng.uniform(0, 3, n)}),
    (
        "m ~ Normal(0, 5); s ~ HalfNormal(2); x ~ Normal(m, s * sd)",
        "s",
        "x",
        lambda rng, n: {"x": rng.normal(size=n), "sd": rng.uniform(1, 2, n)},
    ),
    (
        "m ~ Normal(0, 5); u ~ Normal(m, 1); v ~ Normal(m, 3)",
        "m",
        "uv",
        lambda rng, n: {"u": rng.normal(size=n), "v": rng.normal(size=n)},
    ),
    (
        "r ~ Gamma(2, 1); t ~ Censored(Exponential(r), right=alive)",
        "r",
        "t",
        lambda rng, n: {"t": rng.exponential(2, n), "alive": draw_integers(rng, n, 2)},
    ),
    ("m ~ Normal(0, 3); y ~ Cauchy(m, 1)", "m", "y", lambda rng, n: {"y": rng.normal(size=n)}),
]


@pytest.fixture(params=["rows", "statistics"])
def storage(request, monkeypatch):
    """Run a test once with stored rows and once with sufficient statistics, with a row buffer that fills quickly."""
    monkeypatch.setattr(update, "MAX_BUFFERED_ROWS", 4)
    if request.param == "statistics":
        monkeypatch.setattr(update, "MAX_RETAINED_ELEMENTS", 0)
    return request.param


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("model_text", "latent_name", "observed_names", "simulate_rows"), STREAM_CASES)
def test_any_split_of_the_rows_matches_the_batch_fit(
    storage, seed, model_text, latent_name, observed_names, simulate_rows
):
    rng = np.random.default_rng(seed)
    model = Model.parse(model_text)
    data = simulate_rows(rng, 40)
    counts = np.ones(40, int)
    for name in observed_names:
        data[name][2:][rng.random(38) < 0.15] = np.nan
    boundaries = [0, *sorted(rng.choice(np.arange(2, 40), 6, replace=False)), 40]

    posterior = model.posterior({name: column[: boundaries[1]] for name, column in data.items()})
    for start, stop in zip(boundaries[1:], boundaries[2:]):
        chunk = {name: column[start:stop] for name, column in data.items()}
        update_kind = ("table", "counted table", "single rows", "single rows")[rng.integers(4)]
        if update_kind == "table":
            posterior = posterior.update(chunk)
        elif update_kind == "counted table":
            counts[start:stop] = rng.integers(0, 4, stop - start)
            posterior = posterior.update(chunk | {"times": counts[start:stop]}, counts="times")
        else:
            for row_index in range(stop - start):
                posterior = posterior.update({name: column[row_index].item() for name, column in chunk.items()})

    batch = model.posterior({name: column.repeat(counts) for name, column in data.items()})
    tolerance = 1e-9 if batch.method == "exact" else 2e-6
    assert posterior.method == batch.method
    assert posterior.keeps_rows == (storage == "rows" or "Cauchy" in model_text)
    assert abs(posterior[latent_name].mean() - batch[latent_name].mean()) < tolerance * batch[latent_name].std()
    assert posterior[latent_name].std() == pytest.approx(batch[latent_name].std(), rel=tolerance)
    assert posterior.log_evidence == pytest.approx(batch.log_evidence, abs=tolerance)
    assert posterior.map()[latent_name] == pytest.approx(batch.map()[latent_name], rel=1e-6)
    assert posterior.prob(f"{latent_name} > 0.4") == pytest.approx(batch.prob(f"{latent_name} > 0.4"), abs=2e-6)


def test_long_stream_matches_the_closed_form_in_constant_memory(monkeypatch):
    monkeypatch.setattr(update, "MAX_RETAINED_ELEMENTS", 1000)
    values = np.random.default_rng(0).normal(3, 1, 40_000)
    posterior = Model.parse(NORMAL_MEAN).posterior()
    allocated_bytes = []
    tracemalloc.start()
    for chunk in np.split(values, 4):
        for x in chunk:
            posterior = posterior.update(x=x)
        assert posterior.observed["x"][1] == 0
        gc.collect()
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(allocated_bytes[1:]) - allocated_bytes[0] < 30_000  # about a tenth of the size of the rows
    assert posterior.observed == {"x": (40_000, 0)}
    assert posterior["mu"].mean() == pytest.approx(math.fsum(values) / 40_000.01, rel=1e-13)
    assert posterior["mu"].var() == pytest.approx(1 / 40_000.01, rel=1e-13)


def test_variance_is_accurate_for_observations_near_1e12(monkeypatch):
    monkeypatch.setattr(update, "MAX_RETAINED_ELEMENTS", 0)
    values = 1e12 + np.random.default_rng(1).normal(size=600)
    posterior = Model.parse("m ~ Flat(); v ~ InverseGamma(2, 1); x ~ Normal(m, var=v)").posterior(x=values[:2])
    for pair in values[2:].reshape(-1, 2):
        posterior = posterior.update(x=pair)
    # The marginal of v is InverseGamma(2 + 599 / 2, 1 + sum_of_squares / 2).
    sum_of_squares = np.var(values - 1e12) * 600
    assert posterior["v"].mean() == pytest.approx((1 + sum_of_squares / 2) / (2 + 599 / 2 - 1), rel=1e-6)


def test_update_does_not_mutate_earlier_posteriors_or_alias_its_input(storage):
    history = [Model.parse(NORMAL_MEAN).posterior()]
    reused_row = {}
    for x in range(12):
        reused_row["x"] = float(x)
        history.append(history[-1].update(reused_row))
    values = np.array([1.0, 2.0])
    branches = [posterior.update(x=100.0) for posterior in history] + [history[3].update(x=values)]
    values[:] = 50
    assert branches[-1]["mu"].mean() == pytest.approx(6 / 5.01)
    for row_count in (7, 12, 0, 3, 4, 5):
        total = sum(range(row_count))
        assert branches[row_count]["mu"].mean() == pytest.approx((total + 100) / (row_count + 1.01))
        assert history[row_count]["mu"].mean() == pytest.approx(total / (row_count + 0.01))


def test_scalar_inputs_are_inherited_until_they_are_given_again(storage):
    posterior = Model.parse(BETA_BINOMIAL).posterior(k=7, n=10).update(k=3).update(k=4).update(k=5)
    assert (posterior.data_report.inherited_names, posterior.inputs) == (("n",), {"n": 10})
    assert posterior["n * p"].mean() == pytest.approx(10 * 21 / 45)
    posterior = posterior.update(k=1, n=2).update(k=1, n=3).update(k=0, n=4).update(k=2).update(k=2).update(k=2)
    assert posterior["p"].mean() == pytest.approx(29 / 66)
    assert posterior.predict("k", {}).mean() == pytest.approx(4 * 29 / 66)
    with pytest.raises(DataError, match="n is a column, so it must be given again"):
        posterior.update(k=[1, 2], n=[5, 6]).update(k=1)


def test_update_may_observe_any_subset_of_the_variables(storage):
    model = Model.parse("m ~ Normal(0, 1); u ~ Normal(m, 1); v ~ Normal(m, s)")
    posterior = model.posterior(u=[1, 2]).update(u=3)
    posterior = posterior.update(v=4, s=0.5).update(u=[1, 1], v=[2, 2, 2]).update(v=1, s=1).update(u=0)
    assert posterior.observed == {"u": (6, 0), "v": (5, 0)}
    # The posterior mean is the precision-weighted mean of the prior and the observations.
    assert posterior["m"].mean() == pytest.approx((8 + 4 * 10 + 1) / (1 + 6 + 4 * 4 + 1))


def test_update_with_design_matrix_rows_matches_ridge_regression(storage):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(9, 3))
    y = rng.normal(size=9)
    posterior = Model.parse("b[K] ~ Normal(0, 1); y ~ Normal(X @ b, 1)").posterior(X=X[:3], y=y[:3], K=3)
    posterior = posterior.update(X=X[3:8], y=y[3:8]).update(X=X[8], y=y[8]).update(X=X[:0], y=[])
    assert_allclose(posterior["b"].mean(), np.linalg.solve(X.T @ X + np.eye(3), X.T @ y), rtol=1e-11)


def test_update_with_vector_observations_matches_the_dirichlet_posterior(storage):
    posterior = Model.parse("p ~ Dirichlet(a); c ~ Multinomial(n, p)").posterior(a=[1, 2, 3], c=[1, 0, 1], n=2)
    posterior = posterior.update(c=[0, 0, 2]).update(c=[[3, 0, 0], [1, 1, 1]], n=3)
    assert_allclose(posterior["p"].mean(), np.array([6, 3, 7]) / 16)


def test_update_with_named_outcomes_matches_the_beta_posterior(storage):
    posterior = Model.parse('p ~ Beta(1, 1); c ~ Categorical({"H": p, "T": 1 - p})').posterior(c="H")
    assert posterior.update(c="T").update(c="H").update(c=["H", None])["p"].mean() == pytest.approx(4 / 6)


def test_data_aggregates_are_frozen_at_their_first_value(storage):
    x = np.arange(8.0)
    y = x**2
    posterior = Model.parse("b ~ Normal(0, 1); y ~ Normal(b * (x - mean(x)), 1)").posterior().update(x=x[:3], y=y[:3])
    for row_index in range(3, 8):
        posterior = posterior.update(x=x[row_index], y=y[row_index])
    centered = x - 1  # The first three rows have mean 1.
    assert posterior["b"].mean() == pytest.approx(centered @ y / (1 + centered @ centered))


def test_cumsum_is_not_treated_as_a_sufficient_statistic(storage):
    posterior = Model.parse("b ~ Normal(0, 1); y ~ Normal(b * cumsum(x), 1)").posterior(x=[1, 1], y=[1, 2])
    posterior = posterior.update(x=1, y=3).update(x=1, y=4).update(x=1, y=5)
    assert posterior["b"].mean() == pytest.approx(55 / 56)  # The squares of 1 to 5 sum to 55.


def test_cumsum_of_a_scalar_input_accumulates_over_rows():
    model = Model.parse("b ~ Normal(0, 2); y ~ Normal(b * cumsum(x), 1)")
    for posterior in (model.posterior(x=1, y=[1, 2, 3]), model.posterior(x=1, y=1).update(x=1, y=2).update(y=3)):
        assert_allclose(posterior["b"].mean(), 14 / 14.25)  # The squares of 1 to 3 sum to 14.


def test_new_factor_levels_keep_their_exact_labels():
    posterior = Model.parse("a[g] ~ Normal(0, 1); y ~ Normal(a[g], 1)").posterior(g=["007", "8"], y=[2, 4])
    marginal = posterior.update(g="007", y=1).update(g=["7"], y=[6])["a"]
    assert dict(zip(marginal.labels, marginal.mean())) == pytest.approx({"007": 1, "8": 2, "7": 3})  # sum(y) / (1 + n)


def test_condition_persists_across_updates(storage):
    posterior = Model.parse(NORMAL_MEAN).posterior(x=1).given("mu > 0")
    posterior = posterior.update(x=-1).update(x=-1).update(x=-1).given("mu < 1")
    mean = -2 / 4.01
    sd = 4.01**-0.5
    assert posterior["mu"].mean() == pytest.approx(
        stats.truncnorm.mean(-mean / sd, (1 - mean) / sd, mean, sd), abs=1e-6
    )


def test_per_row_queries_require_stored_rows(storage):
    posterior = Model.parse(REGRESSION).posterior(x=[0, 1], y=[1, 3]).update(x=2, y=5).update(x=3, y=7)
    predicted_means = posterior.predict("mu", x=[0, 1, 2, 3]).mean()
    assert "y (4 values)" in str(posterior.summary())
    if storage == "rows":
        assert_allclose(posterior["mu"].mean(), predicted_means)
        return
    assert set(posterior.sample(3)) == {"a", "b"}
    for query in ("mu", "sum(mu)", "b * mean(x)"):
        with pytest.raises(DataError, match="not kept"):
            posterior[query].mean()


def test_statistics_of_a_large_fit_accept_missing_values_and_new_columns(monkeypatch):
    monkeypatch.setattr(model_module, "MAX_RETAINED_ELEMENTS", 2)
    posterior = Model.parse(BETA_BINOMIAL).posterior(k=[1, 2, 3], n=5)
    assert not posterior.keeps_rows
    posterior = posterior.update(k=[None, 4], n=[1, 8])
    assert posterior.observed == {"k": (4, 1)}
    assert posterior["p"].mean() == pytest.approx(12 / 28)


def test_refit_starts_at_the_previous_mode(monkeypatch):
    posterior = Model.parse("m ~ Normal(0, 30); y ~ Cauchy(m, 0.2)").posterior(y=[9.0, 8.6, 9.4])
    start_points = record_start_points(monkeypatch)
    updated = posterior.update(y=9.1)
    assert any(start.size == 1 and abs(start.item() - 9) < 0.1 for start in start_points)

    def compute_joint_density(m):
        return stats.norm.pdf(m, 0, 30) * stats.cauchy.pdf([9.0, 8.6, 9.4, 9.1], m, 0.2).prod()

    evidence, _ = integrate.quad(compute_joint_density, -20, 40, points=[9])
    assert updated.log_evidence == pytest.approx(math.log(evidence), abs=1e-6)


@pytest.mark.parametrize("noise_sd", [1, [1, 1]])
def test_missing_scalar_input_drops_the_rows_of_its_update(noise_sd):
    model = Model.parse("m ~ Normal(0, 1); y ~ Normal(m, e)")
    posterior = model.posterior(y=[1, 2], e=noise_sd, drop_blank_rows=True)
    posterior = posterior.update(y=3, e=None).update(y=[3, 4], e=None).update(y=5, e=1)
    assert posterior.data_report.dropped_row_count == 3
    assert_allclose(posterior["m"].mean(), 2)  # (1 + 2 + 5) / (1 + 3)


def test_error_gives_the_row_number_within_the_update():
    posterior = Model.parse("r ~ Gamma(2, 1); k ~ Poisson(r)").posterior(k=[3, 4, 5])
    with pytest.raises(PosterioriError, match="row 2"):
        posterior.update(k=[1, "x"])
    with pytest.raises(PosterioriError, match="row 1"):
        posterior.update(k="x")


@pytest.mark.parametrize(
    ("model_text", "valid_row", "invalid_row", "pattern"),
    [
        (BETA_BINOMIAL, {"k": 1, "n": 5}, {"k": 6, "n": 5}, "k is 6.*outside the support"),
        (BETA_BINOMIAL, {"k": 1, "n": 5}, {"k": 1.5, "n": 5}, "only integers"),
        (BETA_BINOMIAL, {"k": 1, "n": 5}, {"k": [1, -1], "n": 5}, "k is -1 in row 2"),
        (BETA_BINOMIAL, {"k": 1, "n": 5}, {"k": 1, "n": math.nan}, "n is blank"),
        (BETA_BINOMIAL, {"k": 1, "n": 5}, {"k": 1, "w": -1, "counts": "w"}, "counts must be non-negative"),
        (GAMMA_POISSON, {"k": 1, "hours": 2}, {"k": 1, "hours": -2}, "rate of k"),
        (NORMAL_MEAN, {"x": 1.0}, {"x": math.inf}, "infinite"),
        (NORMAL_MEAN, {"x": 1.0}, {"x": "high"}, "high"),
        (NORMAL_MEAN, {"x": 1.0}, {"x": 2**53 + 1}, "double|digits"),
        (NORMAL_MEAN, {"x": 1.0}, {"X": 1.0}, "Did you mean x"),
        (NORMAL_MEAN, {"x": 1.0}, {}, "no observation"),
        ("m ~ Normal(c, 1); x ~ Normal(m, 1)", {"x": 1, "c": 0}, {"x": 1, "c": 2}, "c is used by a prior"),
        ("m ~ Normal(0, 1); x ~ Normal(m, s)", {"x": 1, "s": 1}, {"x": 1, "s": -1}, "sd of x is -1"),
        ("m ~ Normal(0, 1); x ~ Normal(m * log(t), 1)", {"x": 1, "t": 2}, {"x": 1, "t": -1}, "must be finite"),
        (REGRESSION, {"x": 1, "y": 1}, {"x": [1, 2], "y": [1, 2, 3]}, "shape"),
    ],
)
def test_buffered_update_raises_immediately_on_invalid_rows(storage, model_text, valid_row, invalid_row, pattern):
    posterior = Model.parse(model_text).posterior(valid_row).update(**valid_row).update(**valid_row).update(**valid_row)
    assert isinstance(posterior._core, update.BufferedPosterior)
    with pytest.raises(PosterioriError, match=pattern):
        posterior.update(**invalid_row)
    assert next(iter(posterior.update(valid_row).observed.values())) == (5, 0)
