"""A proposal for high dimensions: an adaptive mixture for the few scales, and skewed Gaussians given those."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from posteriori.inference.engines.importance.gaussian_vi import GaussianApproximation
from posteriori.inference.engines.sampling.preconditioner import Preconditioner
from posteriori.inference.engines.sampling.proposal import MAX_SKEW, MixtureProposal, ProposalComponent, apply_skew
from posteriori.inference.engines.sampling.qmc import uniform_to_normal
from posteriori.numerics.segments import sorted_unique, zero_nonfinite
from posteriori.utils.arrays import Array

# The hyperparameter z-score at which the trends in the conditional means and log scales are measured.
TREND_STEP_SDS = 1.5
# The hyperparameter z-score beyond which the conditional means and log scales are not extrapolated.
MAX_TREND_SDS = 3.5
# The log scale slopes and mean curvatures are clipped to this magnitude, because their estimates are noisy.
MAX_TREND_COEFFICIENT = 0.3
# The scale of each conditional coordinate is multiplied by 1 + SCALE_INFLATION / sqrt(conditional_count).
SCALE_INFLATION = 0.15


@dataclass(frozen=True)
class ConditionalProposal:
    """The proposal q(hyperparameters) q(other coordinates | hyperparameters).

    The preconditioner of `approximation` is triangular, so the hyperparameters depend only on their own z-scores.
    """

    approximation: GaussianApproximation
    hyperparameter_indices: Array
    conditional_indices: Array
    skew: Array  # (conditional_count,)
    # Both have shape (conditional_count, hyperparameter_count). The log scale of each conditional coordinate is linear
    # in the hyperparameter z-scores, and its mean is linear in their squares.
    log_scale_slope: Array
    mean_curvature: Array
    hyperparameter_gaussian: ProposalComponent  # the marginal of the hyperparameters under `approximation`
    hyperparameter_proposal: MixtureProposal | None  # None if the model has no hyperparameters

    @classmethod
    def from_gaussian(cls, approximation: GaussianApproximation, rng: np.random.Generator) -> ConditionalProposal:
        """Build the proposal from a Gaussian approximation, by measuring the skew and the trends of the density."""
        hyperparameter_indices = approximation.hyperparameter_indices
        conditional_indices = np.delete(np.arange(len(approximation.center)), hyperparameter_indices)
        approximation = approximation._replace(
            preconditioner=approximation.preconditioner.triangularize(hyperparameter_indices)
        )
        skew = _estimate_skew(approximation, hyperparameter_indices)
        hyperparameter_rows = np.searchsorted(approximation.preconditioner.shared_indices, hyperparameter_indices)
        marginal = ProposalComponent.from_gaussian(
            approximation.center[hyperparameter_indices],
            Preconditioner.from_dense(
                approximation.preconditioner.dense_block[np.ix_(hyperparameter_rows, hyperparameter_rows)]
            ),
        )
        log_scale_slope, mean_curvature = _estimate_trends(
            approximation, hyperparameter_indices, conditional_indices, rng
        )
        # Recenter, so that the skew and the quadratic trend leave the mean unchanged.
        shift = -skew
        shift[conditional_indices] -= mean_curvature.sum(1)
        approximation = approximation._replace(center=approximation.unwhiten(shift[:, None])[:, 0])
        mixture = MixtureProposal.from_component(marginal) if len(hyperparameter_indices) else None
        return cls(
            approximation,
            hyperparameter_indices,
            conditional_indices,
            skew[conditional_indices],
            log_scale_slope,
            mean_curvature,
            marginal,
            mixture,
        )

    def replace_hyperparameter_proposal(self, mixture: MixtureProposal) -> ConditionalProposal:
        return replace(self, hyperparameter_proposal=mixture)

    def complete_points(self, hyperparameters: Array, z_scores: Array | float = 0.0) -> tuple[Array, Array]:
        """Return full points from `hyperparameters` and the conditional `z_scores`, and the log of the factor by
        which the hyperparameters scale the conditional volume.
        """
        whitened = np.empty((len(self.approximation.center), hyperparameters.shape[1]))
        whitened[self.hyperparameter_indices] = clipped_scores = self.hyperparameter_gaussian.whiten(
            hyperparameters
        ).clip(-MAX_TREND_SDS, MAX_TREND_SDS)
        whitened[self.conditional_indices] = z_scores * np.exp(
            self.log_scale_slope @ clipped_scores
        ) + self.mean_curvature @ np.square(clipped_scores)
        points = self.approximation.unwhiten(whitened)
        points[self.hyperparameter_indices] = hyperparameters
        return points, self.log_scale_slope.sum(0) @ clipped_scores

    def approximate_log_marginal(self, hyperparameters: Array) -> Array:
        """Approximate the marginal log density of the hyperparameters, up to a constant."""
        points, log_volume_ratio = self.complete_points(hyperparameters)
        return self.approximation.density(points) + log_volume_ratio

    def sample_with_log_density(self, uniforms: Array) -> tuple[Array, Array]:
        """Map uniforms with shape (1 + dimension, point_count) to points, and return them with their log density."""
        split_index = len(self.hyperparameter_indices) + 1
        conditional_count = len(self.conditional_indices)
        hyperparameters, hyperparameter_log_density = (
            self.hyperparameter_proposal.sample_with_log_density(uniforms[:split_index])
            if self.hyperparameter_proposal
            else (uniforms[:0], 0.0)
        )
        z_scores = uniform_to_normal(uniforms[split_index:])
        inflation = 1 + SCALE_INFLATION / math.sqrt(conditional_count or 1)
        whitened, derivative = apply_skew(z_scores, self.skew[:, None])
        log_volume = (
            self.approximation.preconditioner.log_determinant
            - self.hyperparameter_gaussian.preconditioner.log_determinant
            + conditional_count * math.log(inflation)
        )
        negative_log_density = (
            np.einsum("ij,ij->j", z_scores, z_scores) / 2
            + np.log(derivative).sum(0)
            + conditional_count / 2 * math.log(2 * math.pi)
        )
        points, log_volume_ratio = self.complete_points(hyperparameters, inflation * whitened)
        return points, hyperparameter_log_density - negative_log_density - log_volume - log_volume_ratio


def _estimate_skew(approximation: GaussianApproximation, hyperparameter_indices: Array) -> Array:
    """Estimate each coordinate's skew from third derivatives.

    The skew of one group is small, but ignoring it in thousands of groups would make the weights degenerate.
    """
    preconditioner = approximation.preconditioner
    variable_indices = approximation.density.target.expand_to_coordinates(
        np.arange(len(approximation.density.target.slices))
    )
    index_groups = [
        indices[variable_indices[indices] == variable_index]
        for indices in preconditioner.local_indices.T
        for variable_index in sorted_unique(variable_indices[indices])
    ]
    index_groups += list(
        np.delete(
            preconditioner.shared_indices, np.searchsorted(preconditioner.shared_indices, hyperparameter_indices)
        )[:, None]
    )
    whitened = np.zeros((preconditioner.dimension, len(index_groups)))
    skew = np.zeros(preconditioner.dimension)
    for column, indices in enumerate(index_groups):
        whitened[indices, column] = 1.0
    gradients = preconditioner.pull_back_gradient(
        approximation.density.value_and_gradient(approximation.unwhiten(np.column_stack([skew, whitened, -whitened])))[
            1
        ]
    )
    third_derivatives = (
        gradients[:, 1 : 1 + len(index_groups)] + gradients[:, 1 + len(index_groups) :] - 2 * gradients[:, :1]
    )
    # In a time series each z-score moves many rows, so the difference does not isolate its third derivative.
    return (
        zero_nonfinite((third_derivatives * whitened).sum(1) / 6).clip(-MAX_SKEW, MAX_SKEW)
        * ~approximation.reparameterization.state_space_mask
    )


def _estimate_trends(
    approximation: GaussianApproximation,
    hyperparameter_indices: Array,
    conditional_indices: Array,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Return the log scale slope and the mean curvature, from gradients on both sides of each hyperparameter."""
    dimension = approximation.preconditioner.dimension
    hyperparameter_count = len(hyperparameter_indices)
    whitened = np.zeros((dimension, 2 * hyperparameter_count + 1, 2, 2))
    signs = rng.choice([-1.0, 1.0], (len(conditional_indices), 1, 2))
    whitened[hyperparameter_indices] = (
        TREND_STEP_SDS
        * np.hstack([np.eye(hyperparameter_count), -np.eye(hyperparameter_count), np.zeros((hyperparameter_count, 1))])[
            ..., None, None
        ]
    )
    whitened[conditional_indices] = signs[..., None] * [1.0, -1.0]
    gradients = approximation.preconditioner.pull_back_gradient(
        approximation.density.value_and_gradient(approximation.unwhiten(whitened.reshape(dimension, -1)))[1]
    ).reshape(whitened.shape)
    precisions = ((gradients[conditional_indices, ..., 1] - gradients[conditional_indices, ..., 0]) * signs).mean(
        -1
    ) / 2
    means = gradients[conditional_indices].mean((2, 3)) / precisions
    log_scale_slope = np.log(precisions[:, hyperparameter_count:-1] / precisions[:, :hyperparameter_count]) / (
        4 * TREND_STEP_SDS
    )
    mean_curvature = (means[:, :hyperparameter_count] + means[:, hyperparameter_count:-1] - 2 * means[:, -1:]) / (
        2 * TREND_STEP_SDS**2
    )
    return zero_nonfinite(log_scale_slope).clip(-MAX_TREND_COEFFICIENT, MAX_TREND_COEFFICIENT), zero_nonfinite(
        mean_curvature
    ).clip(-MAX_TREND_COEFFICIENT, MAX_TREND_COEFFICIENT)
