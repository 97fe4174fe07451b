"""Ranking of groups by their deviation from Benford's law, with an empirical Bayes prior for each group's kappa."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from posteriori.analysis.benford.deviation import DEPARTS, UNDECIDED, get_verdict, sample_until_verdicts_stable
from posteriori.analysis.benford.digit_counts import GroupCounts
from posteriori.analysis.benford.digit_probabilities import (
    MAX_BATCH_SIZE,
    NODES_PER_PANEL,
    PANEL_COUNT,
    DigitProbabilityPosterior,
)
from posteriori.analysis.benford.digits import DigitTest, compute_log10_lower_bounds

# Initial number of posterior draws of each group's deviation; small, because there may be many groups.
MIN_GROUP_DRAW_COUNT = 400
# Maximum number of posterior draws of each group's deviation; trades Monte Carlo error against run time.
MAX_GROUP_DRAW_COUNT = 6400
# Maximum number of fixed-point iterations for the empirical Bayes prior on kappa.
MAX_POOLING_ITERATIONS = 500
# The empirical Bayes iteration has converged when no panel probability changes by this absolute amount.
POOLING_TOLERANCE = 1e-5


class RankedGroup(NamedTuple):
    """One group's entry in the ranking. The deviation is the true mean absolute deviation from Benford's law.

    Attributes
    ----------
    label : object
        The group's label, or None for the rows whose label is missing.
    n : int
        The number of screened amounts.
    verdict : str
        "conforms", "departs" or "too few to tell".
    departure : float
        The posterior mean of the deviation.
    lower, upper : float
        The endpoints of its equal-tailed 95% interval.
    sd : float
        Its posterior standard deviation.
    error : float
        The Monte Carlo error of the mean, in units of `sd`. That of the endpoints is about three times larger.
    probability : float
        The posterior probability that the deviation exceeds the threshold.
    mad : float
        The observed mean absolute deviation.
    digit : int
        The digit whose count is the most standard errors above its expected count.
    span : float
        The number of powers of ten between the smallest and the largest magnitude.
    """

    label: Any
    n: int
    verdict: str
    departure: float
    lower: float
    upper: float
    sd: float
    error: float
    probability: float
    mad: float
    digit: int
    span: float


def pool_groups(digit_posterior: DigitProbabilityPosterior, multiplicities: np.ndarray) -> DigitProbabilityPosterior:
    """Return the posteriors under a prior for each group's kappa that is estimated from the other groups.

    The prior is a histogram over the quadrature panels, with a Dirichlet hyperprior whose weight equals one group. It
    is the collapsed fixed point at which each group's prior is the hyperprior plus the sum of the other groups'
    posteriors, so a single group keeps the original prior. `multiplicities[i]` groups have the counts of element `i`.
    """
    weights = digit_posterior.weights.reshape(-1, PANEL_COUNT, NODES_PER_PANEL)
    likelihood = posterior = weights.sum(2)  # The original prior gives every panel the same probability.
    for _ in range(MAX_POOLING_ITERATIONS):
        prior = 1 / PANEL_COUNT + np.maximum(multiplicities @ posterior - posterior, 0)
        previous_posterior = posterior
        posterior = prior * likelihood
        posterior /= posterior.sum(1, keepdims=True)
        if np.abs(posterior - previous_posterior).max() < POOLING_TOLERANCE:
            break
    weights = (weights * prior[:, :, None]).reshape(len(weights), -1)
    return digit_posterior._replace(weights=weights / weights.sum(1, keepdims=True))


def rank_groups(groups: GroupCounts, test: DigitTest, threshold: float, rng: np.random.Generator) -> list[RankedGroup]:
    """Screen the non-empty groups, and sort them with those that depart first and then by descending `lower`."""
    group_indices = np.flatnonzero(groups.counts.any(1))
    # Groups that have identical counts are fitted once.
    counts, batch_indices, multiplicities = np.unique(
        groups.counts[group_indices], axis=0, return_inverse=True, return_counts=True
    )
    unpooled = DigitProbabilityPosterior.fit_batch(test, counts)
    pooled = pool_groups(unpooled, multiplicities)

    summaries = []
    for start in range(0, len(counts), MAX_BATCH_SIZE):
        batch = np.arange(start, min(start + MAX_BATCH_SIZE, len(counts)))
        pooled_deviations, unpooled_deviations = (
            sample_until_verdicts_stable(
                posterior.take(batch), threshold, MIN_GROUP_DRAW_COUNT, MAX_GROUP_DRAW_COUNT, rng
            )
            for posterior in (pooled, unpooled)
        )
        for deviation, unpooled_deviation in zip(pooled_deviations, unpooled_deviations):
            probability = deviation.sf(threshold)
            # A group's verdict is UNDECIDED unless the pooled and the unpooled posteriors give the same verdict.
            group_verdict = get_verdict(probability)
            if group_verdict != get_verdict(unpooled_deviation.sf(threshold)):
                group_verdict = UNDECIDED
            lower, upper = deviation.ppf([0.025, 0.975]).tolist()
            summaries.append(
                (group_verdict, deviation.mean(), lower, upper, deviation.std(), deviation.error, probability)
            )

    amount_counts = counts.sum(1)
    residuals = counts / amount_counts[:, None] - test.expected
    mads = np.abs(residuals).mean(1)
    top_digits = test.min_digit + (residuals / np.sqrt(test.expected)).argmax(1)
    log10_maxima = compute_log10_lower_bounds(groups.max_bins[group_indices])
    spans = log10_maxima - compute_log10_lower_bounds(groups.min_bins[group_indices])
    results = [
        RankedGroup(
            groups.labels[group_index],
            int(amount_counts[batch_index]),
            *summaries[batch_index],
            float(mads[batch_index]),
            int(top_digits[batch_index]),
            span,
        )
        for group_index, batch_index, span in zip(
            group_indices.tolist(), batch_indices.ravel().tolist(), spans.tolist()
        )
    ]
    return sorted(results, key=lambda result: (result.verdict != DEPARTS, -result.lower))
