"""Tests of the NUTS engine: execution paths, multimodal posteriors and interruption. All data are simulated."""

import _thread
import threading

import numpy as np
import pytest
from scipy import stats

from posteriori import Model
from posteriori.inference.engines.nuts import chains
from tests.support import regression_cases
from tests.support.models import LOGISTIC_HIERARCHY_DATA, LOGISTIC_HIERARCHY_TEXT
from tests.support.regression_cases import assert_matches_reference
from tests.support.sampling import (
    TOLERANCE,
    build_discrete_latent_case,
    build_funnel_case,
    compute_standardized_errors,
    run_engine,
)


def test_nuts_runs_without_native_code(monkeypatch):
    monkeypatch.setattr(chains, "compile_gradient_kernel", lambda value_and_gradient: None)
    case = build_discrete_latent_case()
    target, result = run_engine("nuts", case)
    assert not result.failures
    assert compute_standardized_errors(case, target, result).max() < 2 * TOLERANCE


def test_draws_do_not_depend_on_the_time_slice(monkeypatch):
    def run_chains():
        return run_engine("nuts", build_funnel_case(), 0.2)[1].point_blocks[0].get_coordinates(slice(None))

    expected = run_chains()
    monkeypatch.setattr(chains, "TIME_SLICE_SECONDS", 3e-4)
    assert np.array_equal(run_chains(), expected)


def test_low_mass_mode_that_holds_most_of_the_variance_is_weighted_correctly():
    assert_matches_reference(regression_cases.TWO_COMPONENT_MIXTURE, method="nuts", seed=1033)


def test_sign_symmetric_modes_are_weighted_in_high_dimensions():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 3, 40)
    model = Model.parse("z[50] ~ Logistic(0, 1); p ~ Normal(0.3, 1); q ~ Normal(0, 1); y ~ Logistic(p * q * x, 2)\n"
                        "w ~ Logistic(sum(z), 30)")  # fmt: skip
    y = 4 * x + 2 * rng.logistic(size=40)
    p, q = np.meshgrid(*[np.linspace(-6, 6, 241)] * 2)
    log_density = sum(stats.logistic.logpdf(value, p * q * slope, 2) for slope, value in zip(x, y))
    expected_mean = np.average(p, weights=np.exp(log_density - (p - 0.3) ** 2 / 2 - q**2 / 2))
    posterior = model.posterior({"x": x, "y": y, "w": 0.0}, method="nuts", seed=1)
    assert posterior["p"].mean() == pytest.approx(expected_mean, abs=2 * TOLERANCE * posterior["p"].std())


def test_keyboard_interrupt_stops_native_chains_and_leaves_the_model_usable():
    model = Model.parse(LOGISTIC_HIERARCHY_TEXT)
    mean_before = model.posterior(LOGISTIC_HIERARCHY_DATA, method="nuts")["t"].mean()
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        model.posterior(LOGISTIC_HIERARCHY_DATA, method="nuts", tolerance=0.005)
    assert model.posterior(LOGISTIC_HIERARCHY_DATA, method="nuts")["t"].mean() == mean_before
