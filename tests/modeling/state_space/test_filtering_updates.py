"""Tests that updating a state-space posterior equals refitting on all the rows. All data are simulated."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import posteriori
from posteriori import Model, PosterioriError
from tests.support.models import RANDOM_WALK

TRACKING_MODEL = """
    v[row] ~ Normal(prev(v, Normal(0, 10)), 0.3 * sqrt(dt))
    x = prev(x, Normal(0, 100)) + v * dt
    y ~ Normal(x, 5); radar ~ Normal(v, 0.5)
"""
SWITCHING_MODEL = "x[row] ~ Bernoulli(logistic(3 * prev(x, Bernoulli(0.5)) - dt)); y ~ Normal(x + prev(y, 0), 1)"
UPDATES = [
    {"y": 0.3, "dt": 1.0},
    {"y": 0.9},
    {"y": [1.2, 2.0], "dt": [0.5, 2.0]},
    {"y": 1.5, "dt": 3.0},
    {"y": [2.5, 2.0]},
]
ALL_ROWS = {"y": [*RANDOM_WALK[:3], 0.3, 0.9, 1.2, 2.0, 1.5, 2.5, 2.0], "dt": [1, 1, 1, 1, 1, 0.5, 2, 3, 3, 3]}


def assert_posteriors_agree(posterior, refitted):
    for query in (
        lambda fit: fit["x[-1]"],
        lambda fit: fit.predict("y", dt=[1, 2]),
        lambda fit: fit["x[0]"],
        lambda fit: fit["x"],
    ):
        actual, expected = query(posterior), query(refitted)
        max_difference = 2 * np.maximum(actual.error, expected.error) * expected.std()  # 2e-10 sds, unless sampled
        assert np.all(np.abs([actual.mean() - expected.mean(), actual.std() - expected.std()]) <= max_difference)
    assert_allclose(posterior.log_evidence, refitted.log_evidence, rtol=1e-10)
    assert posterior.observed == refitted.observed


@pytest.mark.parametrize(
    ("text", "is_filtered"),
    [
        (TRACKING_MODEL, True),
        (SWITCHING_MODEL, True),
        ("x[row] ~ Normal(0.5 * prev(x, 0) + 0.2 * prev(prev(x, 0), 1), dt); y ~ Normal(x, 1)", True),
        ("d ~ Normal(0, 1); x[row] ~ Normal(prev(x, 0) + d * dt, 1); y ~ Normal(x, 1)", False),
        ("x[row] ~ Normal(prev(x, 0), 1); y ~ Normal(x + cumsum(dt), 1)", False),
    ],
)
def test_updates_equal_a_refit(text, is_filtered, tmp_path):
    model = Model.parse(text)
    posterior = model.posterior(y=RANDOM_WALK[:3], dt=1.0)
    refitted = model.posterior(ALL_ROWS)
    for new_rows in UPDATES:
        posterior = posterior.update(new_rows)
    if is_filtered:  # The last state and the forecast need no earlier row.
        posterior["x[-1]"].mean(), posterior.predict("y", dt=1).mean(), posterior.log_evidence
        assert posterior._core.pending_updates[1] is not None
        assert posterior._core.last_update_posterior.observed["y"] == (2, 0)
    assert_posteriors_agree(posterior, refitted)
    posterior.save(tmp_path / "chain")
    for restored in (posteriori.load(tmp_path / "chain"), pickle.loads(pickle.dumps(posterior))):
        assert_posteriors_agree(restored.update(y=1.0), refitted.update(y=1.0, dt=3.0))


def test_initial_value_computed_from_the_data_is_frozen_at_the_first_fit():
    text = "x[row] ~ Normal(prev(x, Normal({}, 1)), 1); y ~ Normal(x, 1); z ~ Normal(x, 2)"
    posterior = (
        Model.parse("q ~ Uniform(0, 1); " + text.format("mean(y) + q"))
        .posterior(y=RANDOM_WALK[:4], z=RANDOM_WALK[4:8])
        .update(y=3.0)
    )
    frozen_model = Model.parse("q ~ Uniform(0, 1); " + text.format(f"{RANDOM_WALK[:4].mean()} + q"))
    assert_allclose(
        posterior["x"].mean(),
        frozen_model.posterior(y=[*RANDOM_WALK[:4], 3], z=[*RANDOM_WALK[4:8], None])["x"].mean(),
        rtol=1e-6,
    )


def test_update_leaves_a_series_without_new_rows_unchanged():
    model = Model.parse(
        "x[row] ~ Normal(prev(x, 0), 1); y ~ Normal(x, 1); w[row] ~ Normal(prev(w, 0), 1); z ~ Normal(w, 1)"
    )
    posterior = model.posterior(y=RANDOM_WALK[:4], z=RANDOM_WALK[:2])
    assert_allclose(posterior.update(y=1.0)["w[-1]"].std(), posterior["w[-1]"].std(), rtol=1e-12)


def test_updates_with_intermittent_sensors_equal_a_refit():
    model = Model.parse(TRACKING_MODEL)
    initial = model.posterior(y=RANDOM_WALK[:2], dt=[1.0, 2.0])
    posterior = initial.update(radar=0.2, dt=1.0).update(y=1.0, radar=0.1).update(y=None, radar=0.3).update(y=2.0)
    refitted = model.posterior(
        y=[*RANDOM_WALK[:2], None, 1, None, 2], radar=[None, None, 0.2, 0.1, 0.3, None], dt=[1, 2, 1, 1, 1, 1]
    )
    assert_allclose(posterior.cov("x[-1]", "v[-1]"), refitted.cov("x[-1]", "v[-1]"), rtol=1e-9)
    assert_posteriors_agree(posterior, refitted)
    with pytest.raises(PosterioriError, match="dt is a column"):
        initial.update(y=1.0)
    with pytest.raises(PosterioriError, match="row 2"):
        initial.update(y=[1.0, 2.0], dt=[1.0, -1.0])
