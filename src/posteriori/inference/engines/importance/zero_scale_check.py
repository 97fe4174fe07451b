"""A check for posterior mass near a zero group scale, which a proposal fitted at the mode may not cover.

The likelihood is flat in the log scale there, and the other variables take their completely pooled values.
"""

from __future__ import annotations

import math

import numpy as np

from posteriori.inference.engines.importance.conditional_proposal import MAX_TREND_SDS, ConditionalProposal
from posteriori.inference.engines.importance.gaussian_vi import CURVATURE_POINT_COUNT, draw_antithetic_signs
from posteriori.inference.target.marginal_density import logsumexp_array
from posteriori.utils.arrays import Array

# The log scale is tested at LOG_SCALE_OFFSET * max(1, 2 * sd) below the center of the approximation.
LOG_SCALE_OFFSET = 4.0
# If the Gaussian fit near zero scale needs more Newton iterations, the proposal is assumed to miss the mass.
MAX_NEWTON_ITERATIONS = 8
MAX_PROPOSAL_GAP_NATS = 1.0  # how far the proposal's evidence lower bound may fall below the best Gaussian's
# Quadrature nodes for the integral over smaller scales, as distances below the tested log scale.
TAIL_OFFSETS = np.array([0, 1, 2, 4, 8, 16, 32, 64, 128, 256.0])


def find_missed_zero_scale_mass(
    proposal: ConditionalProposal, log_mass: float, tolerance: float, rng: np.random.Generator
) -> int | None:
    """Return the coordinate of a group scale whose uncovered mass near zero could change a result, or None."""
    reparameterization = proposal.approximation.reparameterization
    scale_nodes = frozenset().union(*(change.prior_scale.placeholders for change in reparameterization.plan.blocks))
    is_scale = reparameterization.original_target.expand_to_coordinates(
        [node in scale_nodes for node in reparameterization.original_target.unconstrained.coordinates]
    )
    for index, coordinate in enumerate(proposal.hyperparameter_indices):
        if is_scale[coordinate] and _is_mass_missed(proposal, index, log_mass, tolerance, rng):
            return int(coordinate)
    return None


# The Gaussian fit stops early if its predicted log mass plus this margin is still negligible.
EARLY_EXIT_MARGIN_NATS = 5
# The squared Newton decrement at which the Gaussian fit has converged: a step would gain less than 0.1 nats.
MAX_SQUARED_DECREMENT = 0.2


def _is_mass_missed(
    proposal: ConditionalProposal,
    hyperparameter_index: int,
    log_mass: float,
    tolerance: float,
    rng: np.random.Generator,
) -> bool:
    """Fit a Gaussian with one scale fixed near zero, and test whether the mass there is relevant and poorly covered.

    Both tests use the evidence lower bound (ELBO) over the other coordinates.
    """
    approximation = proposal.approximation
    fixed_indices = proposal.hyperparameter_indices[hyperparameter_index : hyperparameter_index + 1]
    sds = proposal.hyperparameter_gaussian.preconditioner.marginal_sds
    offset = LOG_SCALE_OFFSET * max(1.0, 2 * sds[hyperparameter_index])
    z_scores = draw_antithetic_signs(len(approximation.center), CURVATURE_POINT_COUNT, rng)
    z_scores[fixed_indices] = 0.0
    hyperparameters = (
        proposal.hyperparameter_gaussian.center[:, None] + sds[:, None] * z_scores[proposal.hyperparameter_indices]
    )
    hyperparameters[hyperparameter_index] -= offset
    points, log_volume_ratio = proposal.complete_points(hyperparameters, z_scores[proposal.conditional_indices])
    entropy = (len(z_scores) - 1) / 2 * math.log(2 * math.pi * math.e)  # of a standard normal in the other coordinates
    proposal_elbo = (
        approximation.density(points).mean()
        + log_volume_ratio.mean()
        + approximation.preconditioner.log_determinant
        - math.log(sds[hyperparameter_index])
        + entropy
    )
    # A mass fraction below 0.1 * tolerance is negligible for the tail quantiles. The sd of the scale also requires a
    # fraction below tolerance * sd**2 / 2, where sd is that of the log scale.
    min_log_mass = math.log(tolerance * min(0.1, sds[hyperparameter_index] ** 2 / 2)) + log_mass
    local_fit, elbo = approximation._replace(center=points.mean(1)), -math.inf
    for _ in range(MAX_NEWTON_ITERATIONS):
        local_fit = local_fit.rebuild_preconditioner(points[:, :2], approximation.preconditioner.marginal_sds, rng)
        local_fit = local_fit._replace(preconditioner=local_fit.preconditioner.triangularize(fixed_indices))
        points = local_fit.unwhiten(z_scores)
        step = local_fit.compute_newton_step(points, fixed_indices)
        if step is None:
            return False  # the density is zero there
        elbo = (
            step.mean_log_density
            + local_fit.preconditioner.log_determinant
            - math.log(local_fit.preconditioner.marginal_sds[fixed_indices[0]])
            + entropy
        )
        if elbo + offset + 2 * step.squared_decrement + EARLY_EXIT_MARGIN_NATS < min_log_mass:
            return False
        if step.squared_decrement < MAX_SQUARED_DECREMENT:
            break
        points = points + local_fit.backtrack_step(points, step)
        local_fit = local_fit._replace(center=points.mean(1))
    else:
        return True
    tail_points = np.repeat(local_fit.center[:, None], len(TAIL_OFFSETS), 1)
    tail_points[fixed_indices] -= TAIL_OFFSETS
    log_tail_integral = _estimate_log_tail_integral(
        approximation.density(tail_points), offset - MAX_TREND_SDS * sds[hyperparameter_index]
    )
    return bool(elbo + log_tail_integral > min_log_mass and not elbo - proposal_elbo < MAX_PROPOSAL_GAP_NATS)


def _estimate_log_tail_integral(log_densities: Array, upper_length: float) -> float:
    """Return the log of the integral along the log scale, relative to the density at the first node.

    It covers all smaller scales, and `upper_length` toward larger ones by exponential extrapolation.
    """
    slope = float(np.clip(log_densities[0] - log_densities[1], 1e-3, 1.0))
    log_lower_integral = logsumexp_array(log_densities[:-1] - log_densities[0] + np.log(np.diff(TAIL_OFFSETS)))
    return float(np.logaddexp(log_lower_integral, math.log(math.expm1(slope * upper_length) / slope)))
