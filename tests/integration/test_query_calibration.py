"""Run a subset of the query benchmark, check its references, and check that its report detects each defect."""

import copy
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from benchmarks.calibration.queries.references import BivariatePosterior, ContinuousMarginal, make_edges
from benchmarks.calibration.queries.report import find_missed_goals, format_report
from benchmarks.calibration.queries.trial import (
    FINE_ORDER,
    GENERATORS,
    compute_expected_values,
    generate_problem,
    run_trial,
)

MIN_QUERY_COUNT = 10


@pytest.fixture(scope="module")
def records():
    return [run_trial(seed) for seed in (0, 4, 5)]  # a location, dice, and an improper posterior


@pytest.mark.parametrize(
    ("distribution", "lower", "mode"),
    [(stats.gamma(2.5), 0, 1.5), (stats.t(6, 40, 0.01), -np.inf, 40), (stats.expon(3), 3, 3)],
)
def test_reference_marginal_matches_scipy(distribution, lower, mode):
    with np.errstate(all="ignore"):
        marginal = ContinuousMarginal(distribution.logpdf, make_edges(0, 1, lower), FINE_ORDER)
    assert_allclose(
        [marginal.mean(), marginal.std(), marginal.ppf(0.025), marginal.sf(distribution.isf(1e-8))],
        [distribution.mean(), distribution.std(), distribution.ppf(0.025), 1e-8],
        rtol=1e-9,
    )
    assert_allclose(marginal.mode(), mode, rtol=1e-6)


def test_bivariate_reference_matches_a_normal_gamma_distribution():
    def compute_log_density(x, precision):
        return stats.gamma.logpdf(precision, 5) + stats.norm.logpdf(x, 2, precision**-0.5)

    with np.errstate(all="ignore"):
        x, precision = BivariatePosterior(compute_log_density, [0, 0], FINE_ORDER, is_second_positive=True).marginals
    assert_allclose([x.cdf(1.0), precision.mean()], [stats.t.cdf(1, 10, 2, 5**-0.5), 5], rtol=1e-9)


@pytest.mark.parametrize("seed", range(len(GENERATORS)))
def test_proper_problem_has_enough_queries_with_precise_references(seed):
    _, problem, _ = generate_problem(seed, 2)
    if problem.compute_reference:
        _, queries = compute_expected_values(seed, problem)
        assert sum(query["error"] < 1e-8 * abs(query["expected"]) for query in queries) >= MIN_QUERY_COUNT


def test_subset_meets_the_goals(records):
    assert find_missed_goals(records) == []


@pytest.mark.parametrize("factor", [1.001, math.nan])
def test_wrong_figure_is_listed_with_its_seed_and_query(records, factor):
    record = copy.deepcopy(records[0])
    record["fits"][1]["results"][0]["value"] *= factor
    assert {"the stated error was exceeded by a factor of 3 or more", "two spellings disagree"} <= set(
        find_missed_goals([record])
    )
    assert any(line.startswith("- seed 0") and "m.mean()" in line for line in format_report([record]))


@pytest.mark.parametrize(
    ("index", "fit", "message"),
    [
        (2, {"method": "nuts", "results": []}, "an improper posterior was not refused"),
        (2, {"failure": {"status": "timeout", "message": ""}}, "an improper posterior was not refused"),
        (0, {"failure": {"status": "refused", "message": ""}}, "1% or more of the proper posteriors were refused"),
        (0, {"failure": {"status": "crashed", "message": ""}}, "an exception other than PosterioriError was raised"),
    ],
)
def test_wrong_outcome_of_a_fit_is_detected(records, index, fit, message):
    assert message in find_missed_goals([records[index] | {"fits": [{"variant": "plain", "unit": 1.0} | fit]}])
