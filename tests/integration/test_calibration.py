"""Run a subset of the calibration benchmark, and check that its metrics detect a wrong result."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from benchmarks.calibration import metrics
from benchmarks.calibration.generators import generate_case
from benchmarks.calibration.marginalization import marginalize_gaussian
from benchmarks.calibration.reference import compute_reference
from benchmarks.calibration.simulated_model import SimulatedModel
from benchmarks.calibration.trial import run_trial

# Model generators that the tests skip, because their reference posterior requires a long NUTS run.
SLOW_GENERATORS = ("multilevel_glm", "shrinkage_regression", "varying_slopes", "nonidentifiable", "label_switching")


@pytest.fixture(scope="module")
def records():
    seeds = [seed for seed in range(24) if generate_case(seed).generator_name not in SLOW_GENERATORS]
    return [run_trial(seed, cross_check=False) for seed in seeds]


def test_subset_meets_calibration_goals_for_every_method(records):
    assert metrics.find_missed_goals(records, min_model_count=4) == []
    assert metrics.summarize_by_method(records)["all"].quantity_count > 200


def test_understated_error_is_detected(records):
    inflated_records = [
        record | {"errors": (10 * np.array(record["errors"])).tolist()} for record in records if "errors" in record
    ]
    missed_goals = metrics.find_missed_goals(inflated_records, min_model_count=4)
    assert "nuts: the stated error was exceeded by a factor of 3 or more" in missed_goals


@pytest.mark.parametrize(("posterior_sd", "is_uniform"), [(1.0, True), (0.9, False), (1.1, False)])
def test_pooled_rank_test_allows_dependence_and_detects_ten_percent_sd_error(posterior_sd, is_uniform):
    rng = np.random.default_rng(0)
    # The eight z-scores of each model are standard normal, with correlation 0.36.
    z_scores = 0.6 * rng.normal(size=(500, 1)) + 0.8 * rng.normal(size=(500, 8))
    p_value = metrics.compute_pooled_p_value(stats.norm.cdf(z_scores / posterior_sd))
    assert (p_value > 0.01) == is_uniform


def test_quadrature_and_gaussian_references_match_closed_form():
    model = SimulatedModel(np.random.default_rng(0))
    model.row_count = 4
    model.scale = 1.0
    model.add_latent("m", "Normal(0, 1)")
    model.add_observed("y", "Normal(m, 2)")
    with np.errstate(all="ignore"):
        quadrature_reference = compute_reference(model, 1e-9)
        marginalize_gaussian(model, ["m"])
        gaussian_reference = compute_reference(model, 1e-9)
    expected = [model.data["y"].mean() / 2, 0.5**0.5]
    for reference in (quadrature_reference, gaussian_reference):
        assert_allclose(np.ravel([reference.mean, reference.sd]), expected, rtol=1e-10)
