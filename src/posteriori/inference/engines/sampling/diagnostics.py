"""Diagnostics of importance weights (Vehtari et al., 2024) and of Markov chains (Vehtari et al., 2021).

Chains have shape (..., draw_count, chain_count).
"""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from posteriori.inference.engines.sampling.qmc import uniform_to_normal
from posteriori.utils.arrays import Array


def pareto_shape(weights: Array) -> float:
    """Estimate the generalized Pareto shape k of the largest weights (Zhang and Stephens, 2009).

    Above k = 1/2 the variance of the weights is infinite.
    """
    # The tail length, the grid of candidates and the final shrinkage toward 0.5 follow Vehtari et al. (2024).
    tail_count = math.ceil(min(weights.size / 5, 3 * math.sqrt(weights.size)))
    tail = np.sort(np.partition(weights, -tail_count - 1, None)[-tail_count - 1 :])
    excess = tail[1:] - tail[0]
    quartile = excess[int(tail_count / 4 + 0.5) - 1]
    if not quartile > 0:
        return math.inf if tail[-1] > 2 * tail[0] else -math.inf
    grid_size = 30 + int(math.sqrt(tail_count))
    rates = 1 / excess[-1] + (1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-rates[:, None] * excess).mean(1)
    profile_log_likelihoods = tail_count * (np.log(-rates / shapes) - shapes - 1)
    grid_weights = np.exp(profile_log_likelihoods - profile_log_likelihoods.max())
    shape = np.log1p(-(rates @ grid_weights / grid_weights.sum()) * excess).mean()
    return float((tail_count * shape + 5) / (tail_count + 10))


def _split_chains(chains: Array) -> Array:
    """Split each chain in two. The result has shape (..., 2 * chain_count, draw_count // 2)."""
    half_length = chains.shape[-2] // 2
    return np.concatenate([chains[..., :half_length, :], chains[..., -half_length:, :]], -1).swapaxes(-1, -2).copy()


@lru_cache(4)
def _make_rank_score_table(size: int) -> Array:
    """Return the normal scores of the ranks 1, 1.5, ..., `size`. Half ranks arise from ties."""
    return uniform_to_normal((np.arange(2 * size - 1) / 2 + 5 / 8) / (size + 1 / 4))


def _rank_normalize(split_chains: Array) -> Array:
    """Replace each draw by the normal score of its average rank among all the chains."""
    rows = split_chains.reshape(-1, split_chains.shape[-2] * split_chains.shape[-1])
    scores, table = np.empty(rows.shape), _make_rank_score_table(rows.shape[1])
    for values, row_scores in zip(rows, scores):
        order = values.argsort()
        sorted_values = values[order]
        tie_boundaries = np.flatnonzero(np.concatenate([[True], sorted_values[1:] != sorted_values[:-1], [True]]))
        row_scores[order] = table[tie_boundaries[:-1] + tie_boundaries[1:] - 1].repeat(
            tie_boundaries[1:] - tie_boundaries[:-1]
        )
    return scores.reshape(split_chains.shape)


def _compute_variances(split_chains: Array) -> tuple[Array, Array]:
    """Return the within-chain variance and the pooled estimate of the marginal variance."""
    within_variance = split_chains.var(-1, ddof=1).mean(-1)
    return within_variance, within_variance * (1 - 1 / split_chains.shape[-1]) + split_chains.mean(-1).var(-1, ddof=1)


def r_hat(chains: Array) -> Array:
    """Return the rank-normalized split R-hat: the larger of the bulk and the folded (tail) versions."""
    split_chains = _split_chains(chains)
    within_variance, pooled_variance = _compute_variances(
        _rank_normalize(
            np.stack([split_chains, np.abs(split_chains - np.median(split_chains, (-2, -1), keepdims=True))])
        )
    )
    with np.errstate(all="ignore"):
        return np.sqrt(np.where(pooled_variance > 0, pooled_variance / within_variance, 1.0)).max(0)


def effective_sample_size(chains: Array) -> Array:
    """Return the effective sample size of the mean, by Geyer's initial monotone sequence on the split chains."""
    split_chains = _split_chains(chains)
    (chain_count, draw_count), (within_variance, pooled_variance) = (
        split_chains.shape[-2:],
        _compute_variances(split_chains),
    )
    spectrum = np.fft.rfft(split_chains - split_chains.mean(-1, keepdims=True), 1 << (2 * draw_count - 1).bit_length())
    autocovariance = (
        np.fft.irfft((np.square(spectrum.real) + np.square(spectrum.imag)).mean(-2))[..., :draw_count] / draw_count
    )
    autocorrelation = (
        1
        - (within_variance[..., None] - autocovariance) / np.where(pooled_variance > 0, pooled_variance, 1.0)[..., None]
    )
    autocorrelation[..., 0] = 1.0
    pair_sums = autocorrelation[..., : (draw_count - 1) // 2 * 2].reshape(*pooled_variance.shape, -1, 2).sum(-1)
    is_initial_positive = np.logical_and.accumulate(pair_sums[..., :-1] > 0, -1)
    last_term = np.take_along_axis(autocorrelation, 2 * is_initial_positive.sum(-1, keepdims=True), -1)[..., 0]
    autocorrelation_time = (
        2 * np.where(is_initial_positive, np.minimum.accumulate(pair_sums[..., :-1], -1), 0.0).sum(-1)
        - 1
        + np.maximum(last_term, 0.0)
    )
    return (
        chain_count
        * draw_count
        / np.where(pooled_variance > 0, np.maximum(autocorrelation_time, 1 / math.log10(chain_count * draw_count)), 1.0)
    )


def variance_effective_sample_size(chains: Array) -> Array:
    """Return the effective sample size of the squared deviations from the mean."""
    return effective_sample_size(np.square(chains - chains.mean((-2, -1), keepdims=True)))
