"""Tests that the reported Monte Carlo errors of the deviation's posterior cover the true errors."""

import numpy as np
import pytest
from scipy import special

from tests.analysis.benford.references import (
    ALL_COUNTS,
    BENFORD_PROBABILITIES,
    MILD_DEVIATION_COUNTS,
    SMALL_SAMPLE_COUNTS,
    integrate_kappa,
    screen_counts,
)


@pytest.mark.parametrize("counts", ALL_COUNTS)
def test_reported_error_covers_the_exact_mean(counts):
    kappa, weights, _ = integrate_kappa(counts)
    # For p ~ Beta(a, b), E|p - c| = E[p] - c + 2 E[max(c - p, 0)].
    c = BENFORD_PROBABILITIES
    a = kappa * c + counts
    b = a.sum(1, keepdims=True) - a
    mean = a / (a + b)
    lower_partial_moment = c * special.betainc(a, b, c) - mean * special.betainc(a + 1, b, c)
    exact_mean = weights @ (mean - c + 2 * lower_partial_moment).mean(1)

    posteriors = [screen_counts(counts, seed=seed).departure for seed in range(20)]
    miss_count = sum(abs(posterior.mean() - exact_mean) > posterior.error * posterior.std() for posterior in posteriors)
    assert miss_count <= 3  # At a miss rate of 1 in 80, a higher count has probability 1e-4.


@pytest.mark.parametrize("counts", [SMALL_SAMPLE_COUNTS, MILD_DEVIATION_COUNTS])
def test_exceedance_probability_matches_direct_simulation(counts):
    kappa, weights, _ = integrate_kappa(counts)
    concentrations = kappa * BENFORD_PROBABILITIES + counts
    rng = np.random.default_rng(1)
    draws = rng.gamma(concentrations[rng.choice(len(concentrations), 200_000, p=weights)])
    exceeds_threshold = np.abs(draws / draws.sum(1, keepdims=True) - BENFORD_PROBABILITIES).mean(1) > 0.015

    result = screen_counts(counts)
    assert abs(result.probability - exceeds_threshold.mean()) < 2 * result.departure.probability_error(0.015)
