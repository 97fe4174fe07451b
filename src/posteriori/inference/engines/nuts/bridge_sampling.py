"""Bridge sampling of the normalizing constant, with the optimal bridge function of Meng and Wong (1996)."""

from __future__ import annotations

import math

import numpy as np

from posteriori.inference.engines.sampling.monte_carlo_error import compute_error_bound
from posteriori.inference.engines.sampling.preconditioner import Preconditioner
from posteriori.inference.engines.sampling.proposal import MixtureProposal, ProposalComponent
from posteriori.inference.engines.sampling.qmc import ScrambledSobol
from posteriori.inference.target.marginal_density import ContinuousDensity, logsumexp_array
from posteriori.utils.arrays import Array

# The most array elements in each half of the draws; longer chains are thinned to bound memory.
MAX_BRIDGE_ELEMENTS = 1 << 23


# The limit on fixed-point iterations of the bridge estimator, which converges slowly only when the proposal and the
# posterior barely overlap.
MAX_BRIDGE_ITERATIONS = 200
# The convergence tolerance of the log normalizing constant, far below its Monte Carlo error.
BRIDGE_TOLERANCE_NATS = 1e-6


def estimate_log_mass(
    density: ContinuousDensity,
    draws: Array,
    geometry: Preconditioner | MixtureProposal,
    rng: np.random.Generator,
    weights: Array | None = None,
) -> tuple[float, float]:
    """Return the log integral of `density`, and the half-width of its 95% interval.

    `draws` has shape (dimension, draw_count, chain_count). The first half of each chain adapts `geometry` into a
    proposal, and the second half enters the bridge estimator. `weights`, with shape (draw_count, chain_count), are
    those of draws from a biased density.
    """
    dimension, half_length = len(draws), draws.shape[1] // 2
    stride = max(draws.size // (2 * MAX_BRIDGE_ELEMENTS), 1)
    fit_draws = draws[:, :half_length:stride].reshape(dimension, -1)
    bridge_draws = draws[:, half_length::stride]
    if isinstance(geometry, MixtureProposal) and geometry.components[0].preconditioner.local_indices.size:
        proposal = geometry  # a refit would need dense covariances
    elif isinstance(geometry, MixtureProposal):
        proposal = geometry.refit(fit_draws, np.full(fit_draws.shape[1], 1 / fit_draws.shape[1]))
    else:
        center = fit_draws.mean(1)
        gradients = np.nan_to_num(density.value_and_gradient(fit_draws)[1])
        preconditioner = geometry.adapt_to_draws(
            fit_draws - center[:, None], gradients - gradients.mean(1, keepdims=True)
        )
        proposal = MixtureProposal.from_component(ProposalComponent.from_gaussian(center, preconditioner))
    proposal_draws = proposal.transform_uniforms(
        ScrambledSobol(rng, dimension + 1, bridge_draws.shape[2])
        .generate_points(0, bridge_draws.shape[1])
        .reshape(dimension + 1, -1)
    )
    posterior_log_ratios, proposal_log_ratios = (
        (density(points) - proposal.log_density(points)).reshape(bridge_draws.shape[1:])
        for points in (bridge_draws.reshape(dimension, -1), proposal_draws)
    )
    bridge_weights = np.ones(1) if weights is None else weights[half_length::stride]
    log_weights = np.log(bridge_weights / bridge_weights.mean())
    estimate = float(np.median(posterior_log_ratios))
    for _ in range(MAX_BRIDGE_ITERATIONS):
        posterior_terms = log_weights - np.logaddexp(0, posterior_log_ratios - estimate)
        proposal_terms = -np.logaddexp(0, estimate - proposal_log_ratios)
        change = float(logsumexp_array(proposal_terms.ravel()) - logsumexp_array(posterior_terms.ravel()))
        estimate += change
        if not abs(change) > BRIDGE_TOLERANCE_NATS:
            break
    chain_fractions = (
        np.exp(logsumexp_array(terms, 0) - logsumexp_array(terms.ravel()))
        for terms in (posterior_terms, proposal_terms)
    )
    weight_fractions = 0.0 if weights is None else bridge_weights.sum(0) / bridge_weights.sum()
    influences = next(chain_fractions) - weight_fractions, next(chain_fractions)
    return estimate, math.hypot(*(compute_error_bound(influence - influence.mean()) for influence in influences))
