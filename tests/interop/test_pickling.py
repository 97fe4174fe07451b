"""Models, results and errors survive pickling, also between processes. All data are simulated."""

import multiprocessing
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from posteriori import InferenceError, Model, Posterior, PosterioriError, benford

X, NOISE = np.random.default_rng(0).normal(size=(2, 24))
DATA = {"x": X, "y": X + NOISE, "g": ["007", "7", "b"] * 8}
VARYING_INTERCEPTS = "s ~ HalfNormal(2); b ~ Normal(0, 2); a[g] ~ Normal(0, 1); y ~ Normal(a[g] + b * (x - mean(x)), s)"
REGRESSION = "s ~ HalfNormal(2); b ~ Normal(0, 2); y ~ Normal(b * x, s)"
TIMEOUT_SECONDS = 120


def build_results():
    """Return one result of every kind that holds a posterior, keyed by a description."""
    regression = Model.parse(REGRESSION)
    intercepts = Model.parse(VARYING_INTERCEPTS).posterior(DATA)
    nonlinear = Model.parse(
        REGRESSION.replace("b * x", "saturate(b * x)"), functions={"saturate": lambda x: 3 * np.tanh(x / 3)}
    )
    groups = regression.posterior(DATA | {"x": [None, *X[1:]]}, by="g")
    large_batch = {"x": np.tile(X, 3000), "y": np.tile(DATA["y"], 3000)}
    return {
        "intercepts": intercepts,
        "function": nonlinear.posterior(DATA),
        "sampled": regression.posterior(DATA, method="importance"),
        "condition": intercepts.given("b > 1"),
        "updated": intercepts.update(x=[3.0], y=[1.0], g=["c"]),
        "row by row": regression.posterior(DATA).update(x=1.0, y=2.0).update(x=2.0, y=1.0).update(x=0.5, y=0.0),
        "statistics": regression.posterior(DATA).update(large_batch),
        "groups": groups,
        "one group": groups.group("b"),
        "marginal": intercepts['a["007"] - a["7"]'],
        "prediction": intercepts.predict("y", x=[0.0, 1.0], g=["7", "unseen"]),
        "marginal of groups": groups.predict("y", x=2.0),
    }


def compute_statistics(result):
    """Return a flat array of statistics of a marginal or a posterior, for comparison across processes."""
    if hasattr(result, "ppf"):
        return np.ravel([result.mean(), result.std()])
    return np.ravel([result["b"].mean(), result["s"].median(), result.log_evidence, result.error])


def fit_model(model):
    return model.posterior(DATA)


def test_results_can_be_sent_to_and_received_from_a_spawned_process():
    local_results = build_results()
    model = Model.parse(REGRESSION.replace("b * x", "f(b, x)"), functions={"f": lambda b, x: b * x})
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        remote_statistics = {
            name: pool.apply_async(compute_statistics, (result,)).get(TIMEOUT_SECONDS)
            for name, result in local_results.items()
        }
        remote_results = pool.apply_async(build_results).get(TIMEOUT_SECONDS)
        remote_posterior = pool.apply_async(fit_model, (model,)).get(TIMEOUT_SECONDS)
    for name, result in local_results.items():
        expected = compute_statistics(result)
        assert_allclose(remote_statistics[name], expected, rtol=1e-9, err_msg=name)
        assert_allclose(compute_statistics(remote_results[name]), expected, rtol=1e-9, err_msg=name)
    assert_allclose(compute_statistics(remote_posterior), compute_statistics(fit_model(Model.parse(REGRESSION))))
    assert list(remote_results["groups"].failures) == ["007"]
    assert remote_results["intercepts"]["a"].labels == ["007", "7", "b"]
    new_rows = {"x": [5.0], "y": [4.0], "g": ["7"]}
    for name in ("intercepts", "statistics"):
        actual = compute_statistics(remote_results[name].update(new_rows))
        assert_allclose(actual, compute_statistics(local_results[name].update(new_rows)), rtol=1e-9)


def test_unpickling_does_not_rerun_the_sampler(monkeypatch):
    posterior = Model.parse(REGRESSION).posterior(DATA, method="nuts")
    payload = pickle.dumps(posterior)
    expected = compute_statistics(posterior)
    monkeypatch.setattr("posteriori.inference.engines.nuts.engine.solve", None)
    assert_allclose(compute_statistics(pickle.loads(payload))[:2], expected[:2], rtol=1e-12)


def test_pickle_keeps_line_numbers_and_omits_unused_columns(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("x,y,secret\n1,1,unshared\n,2,b\n2,2.5,c\n3,2.6,d\n1,9,e\n")
    payload = pickle.dumps(Model.parse(REGRESSION).posterior(path, drop_blank_rows=True))
    path.unlink()
    assert b"unshared" not in payload
    assert "line 6 of" in next(iter(pickle.loads(payload).loo().worst))


def test_error_keeps_its_type_message_and_fix():
    with pytest.raises(PosterioriError) as excinfo:
        Model.parse("y ~ Normall(0, 1)")
    restored = pickle.loads(pickle.dumps(excinfo.value))
    assert (type(restored), str(restored), restored.fix) == (excinfo.type, str(excinfo.value), excinfo.value.fix)


def test_decision_and_screening_survive_pickling():
    decision = Model.parse("p ~ Beta(2, 2)").posterior().decide({"bet": "0.4 - p", "pass": 0})
    screening = benford(np.arange(1.0, 500) ** 2)
    for result in (decision, screening):
        assert repr(pickle.loads(pickle.dumps(result))) == repr(result)
    assert isinstance(screening.posterior, Posterior)


def test_inference_error_keeps_its_attempt_as_a_posterior():
    with pytest.raises(InferenceError) as excinfo:
        Model.parse("m ~ Normal(0, 1); y ~ Cauchy(m, 1)").posterior(y=0.5, method="importance", tolerance=1e-9)
    attempt = pickle.loads(pickle.dumps(excinfo.value)).attempt
    assert isinstance(attempt, Posterior)
    assert "UNRELIABLE" in str(attempt.summary())


def test_posterior_whose_log_density_has_large_rounding_error_is_restored():
    times = 5e5 + np.random.default_rng(3).normal(0, 0.5, 30)
    posterior = Model.parse("k ~ LogNormal(22, 4); t ~ Gamma(k, k / 5e5)").posterior(t=times)
    assert pickle.loads(pickle.dumps(posterior))["log(k)"].mean() == pytest.approx(posterior["log(k)"].mean())
