"""Tests of importance sampling and NUTS against closed forms and numerical integrals, with no variable eliminated.

An engine keeps its 95% error bound within the tolerance, so an error of twice the tolerance is at least 3.9 standard
errors: a false alarm for fewer than 1 quantity in 10,000.
"""

import time

import numpy as np
import pytest
from scipy import stats

from posteriori import distributions
from posteriori.compiler.graph.node import constant
from posteriori.errors import DeadlineExceeded
from posteriori.inference.engines.registry import get_engine
from posteriori.modeling.problem.problem import make_variable
from tests.support.sampling import (
    TOLERANCE,
    build_discrete_latent_case,
    build_funnel_case,
    build_gamma_case,
    build_gaussian_process_case,
    build_high_noise_groups_case,
    build_label_switching_case,
    build_low_noise_groups_case,
    build_narrow_ridge_case,
    build_skewed_case,
    build_unequal_modes_case,
    build_unit_disk_case,
    build_wide_component_case,
    compute_standardized_errors,
    make_case,
    make_scalar_variable,
    run_engine,
)

SAMPLERS = ["importance", "nuts"]
COMMON_CASES = [
    build_gamma_case,
    build_skewed_case,
    build_narrow_ridge_case,
    build_unequal_modes_case,
    build_label_switching_case,
    build_discrete_latent_case,
    build_unit_disk_case,
    build_low_noise_groups_case,
    build_high_noise_groups_case,
    build_funnel_case,
]
SOLVABLE_CASES = [(method, build_case) for method in SAMPLERS for build_case in COMMON_CASES]
SOLVABLE_CASES += [("importance", build_wide_component_case), ("nuts", build_gaussian_process_case)]


@pytest.mark.parametrize(("method", "build_case"), SOLVABLE_CASES)
def test_moments_and_evidence_match_the_reference(method, build_case):
    case = build_case()
    target, result = run_engine(method, case)
    assert not result.failures
    assert get_engine(method).is_stochastic
    assert result.error[0] <= result.error_bound[0] == TOLERANCE
    (block,) = result.point_blocks
    assert len(block.segment_ids) >= 16
    assert not block.segment_ids.any()
    assert block.weights.sum() == pytest.approx(1)
    assert compute_standardized_errors(case, target, result).max() < 2 * TOLERANCE
    with np.errstate(all="ignore"):
        log_evidence, error = result.estimate_evidence()
    assert (
        abs(log_evidence + case.data.evaluate(case.unconstrained.constant_term).item() - case.log_evidence)
        < 2 * error
        < 0.3
    )


@pytest.mark.parametrize("method", SAMPLERS)
def test_error_exceeds_the_tolerance_for_under_one_quantity_in_twenty(method):
    case = build_skewed_case()
    errors = np.concatenate(
        [compute_standardized_errors(case, *run_engine(method, case, seed=seed)) for seed in range(10)]
    )
    assert (errors > TOLERANCE).sum() <= stats.binom(len(errors), 0.05).isf(0.1)


@pytest.mark.parametrize(("method", "tolerance"), [("importance", 0.002), ("nuts", 0.015)])
def test_tight_tolerance_is_met(method, tolerance):
    case = build_skewed_case()
    target, result = run_engine(method, case, tolerance)
    assert not result.failures
    assert compute_standardized_errors(case, target, result).max() < 2 * tolerance


@pytest.mark.parametrize("method", SAMPLERS)
def test_unattainable_tolerance_fails_and_keeps_the_partial_result(method):
    _, result = run_engine(method, build_skewed_case(), 1e-9)
    assert "tolerance" in result.failures[0].fix
    assert 0 < result.point_blocks[0].weights.size < 100_000


@pytest.mark.parametrize("method", SAMPLERS)
def test_symmetric_modes_in_high_dimension_are_weighted_by_nuts(method):
    side = make_scalar_variable(
        "side",
        distributions.Mixture(constant([0.5, 0.5]), [distributions.Normal(-3, 0.1), distributions.Normal(3, 0.1)]),
    )
    nuisance = make_variable("nuisance", "nuisance", distributions.Normal(0, 1), None, (60,))
    result = run_engine(method, make_case([side, nuisance], [], {}))[1]
    if method == "importance":
        assert result.failures
    else:
        (block,) = result.point_blocks
        assert not result.failures
        assert abs((block.weights * block.get_coordinates(slice(None))[0]).sum()) < 2 * TOLERANCE * 3


@pytest.mark.parametrize("method", SAMPLERS)
def test_improper_posterior_failure_names_the_variable(method):
    a = make_scalar_variable("a", distributions.Normal(0, 1))
    b = make_scalar_variable("loose", distributions.Flat())
    failure = run_engine(method, make_case([a, b], [], {}, is_proper=False))[1].failures[0]
    assert failure.is_final and "improper" in failure.reason and "loose" in failure.reason


@pytest.mark.parametrize("method", SAMPLERS)
def test_latent_without_a_finite_sd_is_sampled_with_a_note(method):
    _, result = run_engine(method, make_case([make_scalar_variable("wide", distributions.HalfCauchy(1))], [], {}))
    assert not result.failures and "wide" in result.notes[0]
    (block,) = result.point_blocks
    assert block.weights[block.get_coordinates(slice(None))[0] < 0].sum() == pytest.approx(0.5, abs=TOLERANCE)


@pytest.mark.parametrize("method", SAMPLERS)
def test_seed_determines_the_result(method):
    case = build_skewed_case()
    first, repeated, other = (run_engine(method, case, seed=seed)[1].error[0] for seed in (1, 1, 2))
    assert first == pytest.approx(repeated, rel=1e-6)
    assert first != pytest.approx(other, rel=1e-6)


@pytest.mark.parametrize("method", SAMPLERS)
def test_timeout_keeps_the_partial_result(method):
    def raise_timeout(stage, fraction):
        if fraction is not None:
            raise DeadlineExceeded

    _, result = run_engine(method, build_skewed_case(), 0.005, report_progress=raise_timeout)
    assert result.failures[0].is_final and result.point_blocks
    with pytest.raises(DeadlineExceeded):
        run_engine(method, build_skewed_case(), deadline=time.monotonic() - 1)
