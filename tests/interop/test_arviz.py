"""`to_arviz` exports draws and log likelihoods that ArviZ 0.x and 1.x can use. All data are simulated."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from posteriori import Model, PosterioriError

RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(2, 60))
DATA = {"x": X, "y": X + NOISE + np.tile([0, 1, 2], 20), "farm": ["north", "south", "east"] * 20}
VARYING_INTERCEPTS = Model.parse(
    "s ~ HalfNormal(2); b ~ Normal(0, 2); a[farm] ~ Normal(0, 3); y ~ Normal(a[farm] + b * x, s)"
)
BETA_BINOMIAL = "p ~ Beta(1, 1); k ~ Binomial(10, p)"


@pytest.fixture(scope="module")
def az():
    pytest.importorskip("matplotlib").use("agg")
    return pytest.importorskip("arviz")


def test_arviz_summary_and_loo_match_the_posterior(az):
    posterior = VARYING_INTERCEPTS.posterior(DATA)
    inference_data = posterior.to_arviz()
    exact_loo = posterior.loo(refits="all")
    table = az.summary(inference_data, round_to=6).loc[["a[north]", "a[south]", "a[east]"]].astype(float)
    assert_allclose([table["mean"], table["sd"]], [posterior["a"].mean(), posterior["a"].std()], atol=0.015)
    assert table["r_hat"].max() < 1.01
    assert table["ess_bulk"].min() > 3000
    arviz_loo = az.loo(inference_data, pointwise=True)
    if az.__version__ < "1":
        score, pointwise = arviz_loo.elpd_loo, arviz_loo.loo_i
    else:
        score, pointwise = arviz_loo.elpd, arviz_loo.elpd_i
    assert_allclose([score, arviz_loo.se], [exact_loo.score, exact_loo.standard_error], atol=0.2)
    assert_allclose(pointwise, exact_loo.pointwise, atol=0.06)
    assert abs(np.mean(arviz_loo.pareto_k.values) - posterior.loo(refits=5).pareto_k.mean()) < 0.1


def test_log_likelihood_uses_the_exported_draws_and_omits_missing_rows(az):
    inference_data = VARYING_INTERCEPTS.posterior(DATA | {"y": [None, *DATA["y"][1:]]}).to_arviz(draws=5, chains=2)
    draws = {name: inference_data["posterior"][name].values[..., None] for name in ("b", "s")}
    mean = inference_data["posterior"]["a"].sel(farm=DATA["farm"][1:]).values + draws["b"] * X[1:]
    assert_allclose(inference_data["log_likelihood"]["y"], stats.norm.logpdf(DATA["y"][1:], mean, draws["s"]))
    assert_allclose(inference_data["observed_data"]["y"], DATA["y"][1:])
    assert_allclose(inference_data["constant_data"]["x"], X)
    assert inference_data["posterior_predictive"]["y"]["y_row"].values.tolist() == list(range(1, 60))


@pytest.mark.filterwarnings("ignore")
def test_arviz_plots_accept_the_export(az):
    from matplotlib import pyplot

    inference_data = VARYING_INTERCEPTS.posterior(DATA).to_arviz(draws=100, chains=2)
    az.plot_forest(inference_data, var_names=["a"])
    texts = [label.get_text() for ax in pyplot.gcf().axes for label in (*ax.get_yticklabels(), *ax.texts)]
    assert any("north" in text for text in texts)
    az.plot_trace(inference_data, var_names=["b"])
    if az.__version__ < "1":
        az.plot_ppc(inference_data, num_pp_samples=5)
    else:
        az.plot_ppc_dist(inference_data, num_samples=5)
    assert len(pyplot.get_fignums()) >= 3
    pyplot.close("all")


@pytest.mark.parametrize(
    ("model_text", "data", "options", "expected_shapes"),
    [
        (BETA_BINOMIAL, {"k": 7}, {}, {"observed_data/k": (), "log_likelihood/k": (4, 5)}),
        (BETA_BINOMIAL, {"k": [7, 1], "w": [2, 3]}, {"counts": "w"}, {"log_likelihood/k": (4, 5, 5)}),
        (BETA_BINOMIAL, {}, {}, {"prior/p": (4, 5)}),
        (
            "p ~ Dirichlet([1, 1, 1]); k ~ Multinomial(6, p)",
            {"k": [1, 2, 3]},
            {},
            {"posterior_predictive/k": (4, 5, 3)},
        ),
        (
            'p ~ Beta(1, 1); c ~ Categorical({"a": p, "b": 1 - p})',
            {"c": ["b", None, "a"]},
            {},
            {"observed_data/c": (2,)},
        ),
        (
            "a[chain, 2] ~ Normal(0, 1); y ~ Censored(Normal(sum(a[chain]), 1), right=c)",
            {"chain": [4, 4, 9], "y": [1, 2, 3], "c": [0, 0, 1]},
            {},
            {"posterior/a": (4, 5, 2, 2), "log_likelihood/y": (4, 5, 3)},
        ),
    ],
)
def test_exported_arrays_have_the_expected_shapes(az, model_text, data, options, expected_shapes):
    inference_data = Model.parse(model_text).posterior(data, **options).to_arviz(draws=5)
    for path, expected_shape in expected_shapes.items():
        group, name = path.split("/")
        assert inference_data[group][name].shape == expected_shape, path


def test_export_without_stored_rows_needs_the_data_or_rows_false(az):
    k = RNG.binomial(10, 0.3, 60_000)
    posterior = Model.parse(BETA_BINOMIAL).posterior().update(k=k)
    with pytest.raises(PosterioriError, match="rows=False"):
        posterior.to_arviz()
    with pytest.raises(PosterioriError, match="GB"):
        posterior.to_arviz({"k": k})
    assert posterior.to_arviz({"k": k}, draws=2)["log_likelihood"]["k"].shape == (4, 2, 60_000)
    assert float(posterior.to_arviz(rows=False)["posterior"]["p"].mean()) == pytest.approx(k.mean() / 10, abs=1e-4)
