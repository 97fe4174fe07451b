"""Tests of the posterior of the digit probabilities against a mixture of SciPy's Beta distributions."""

import pytest
from numpy.testing import assert_allclose
from scipy import stats

from tests.analysis.benford.references import (
    BENFORD_PROBABILITIES,
    MILD_DEVIATION_COUNTS,
    SMALL_SAMPLE_COUNTS,
    integrate_kappa,
    screen_counts,
)


@pytest.mark.parametrize("counts", [SMALL_SAMPLE_COUNTS, MILD_DEVIATION_COUNTS])
def test_means_and_interval_tails_match_the_beta_mixture(counts):
    kappa, weights, _ = integrate_kappa(counts)
    n = sum(counts)
    a = kappa * BENFORD_PROBABILITIES + counts
    components = stats.beta(a, kappa + n - a)

    mean, lower, upper = (excess / n + BENFORD_PROBABILITIES for excess in screen_counts(counts).excess_records)
    assert_allclose(weights @ components.mean(), mean, rtol=1e-5)
    assert_allclose([weights @ components.cdf(lower), weights @ components.sf(upper)], 0.025 / 9, rtol=1e-3)
