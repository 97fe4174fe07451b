"""Gaussian variational inference for high dimensions, where the joint mode is far from the mass or does not exist.

Under the optimal Gaussian, the mean gradient is zero and the mean negative Hessian equals the precision (Opper and
Archambeau, 2009). Newton's method solves these equations. The partial non-centering is fitted at the same time, so that
group effects are nearly independent of their scales.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.analysis import prove_concavity
from posteriori.inference.engines.sampling.preconditioner import Preconditioner
from posteriori.inference.engines.sampling.reparameterization import Reparameterization
from posteriori.inference.target.marginal_density import ContinuousDensity
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.numerics.segments import zero_nonfinite
from posteriori.utils.arrays import Array

# Antithetic pairs of points that estimate the mean gradient; more reduce the noise and slow each iteration.
ANTITHETIC_PAIR_COUNT = 16
# The size of the Monte Carlo sample for the mean Hessian in each iteration; trades noise against cost.
CURVATURE_POINT_COUNT = 4
# The size of the Monte Carlo sample for the final mean Hessian, which needs less noise than the intermediate ones.
FINAL_CURVATURE_POINT_COUNT = 16
# If the variational fit needs more Newton iterations, the posterior is left to NUTS.
MAX_NEWTON_ITERATIONS = 30
# The most hyperparameter coordinates; their proposal is an adaptive mixture, which needs a low dimension.
MAX_HYPERPARAMETERS = 12
# The longest Newton step in a log scale. Far from the optimum, a longer one would end deep in the neck of a funnel.
MAX_LOG_SCALE_STEP = 1.5
MIN_REPARAMETERIZATION_GAIN = 2.0  # below this squared Newton decrement, the reparameterization is frozen
BACKTRACKING_STEP_SIZES = 1.0, 0.5, 0.2, 0.05, 1e-2, 1e-3, 1e-5


class NewtonStep(NamedTuple):
    """A Newton step for the center of the Gaussian. `displacement` has shape (dimension, 1)."""

    displacement: Array
    squared_decrement: float  # twice the predicted gain in log density
    mean_log_density: float  # before the step


def draw_antithetic_signs(dimension: int, pair_count: int, rng: np.random.Generator) -> Array:
    """Return random signs and their negatives, with shape (dimension, 2 * pair_count).

    They give the exact mean gradient of a cubic without cross terms.
    """
    signs = rng.choice([-1.0, 1.0], (dimension, pair_count))
    return np.stack([signs, -signs], -1).reshape(dimension, -1)


# The Armijo condition: the fraction of the first-order gain that a line search step must achieve.
ARMIJO_FRACTION = 0.1


class GaussianApproximation(NamedTuple):
    """A Gaussian fitted to `density`. All its fields are in the coordinates of `reparameterization`."""

    reparameterization: Reparameterization
    density: ContinuousDensity
    center: Array
    preconditioner: Preconditioner

    @property
    def hyperparameter_indices(self) -> Array:
        """The coordinates of the bounded variables that all groups share and that are not reparameterized."""
        target = self.density.target
        is_bounded = target.expand_to_coordinates(
            [block.transform.value is not block.coordinate for block in target.unconstrained.transformed]
        )
        return self.preconditioner.shared_indices[
            (is_bounded & ~self.reparameterization.reparameterized_mask)[self.preconditioner.shared_indices]
        ]

    def unwhiten(self, z_scores: Array) -> Array:
        return self.center[:, None] + self.preconditioner(z_scores)

    def refit_reparameterization(self, z_scores: Array, rng: np.random.Generator) -> GaussianApproximation:
        """Refit the site parameters, and rebuild the center and the preconditioner in the new coordinates."""
        points = self.unwhiten(z_scores[:, ::2])
        is_reparameterized = self.reparameterization.reparameterized_mask
        mirrored = np.where(is_reparameterized[:, None], 2 * self.center[:, None] - points, points)
        pairs = np.stack([points, mirrored], 1)
        reparameterization = self.reparameterization.refit(pairs, self.density.sample_discrete_values(pairs, rng))
        new_points = reparameterization.from_original(
            self.reparameterization.to_original(
                np.column_stack([self.center, self.unwhiten(z_scores[:, :CURVATURE_POINT_COUNT])])
            )
        )
        approximation = GaussianApproximation(
            reparameterization,
            ContinuousDensity(reparameterization.target, self.density.stage),
            new_points[:, 0],
            self.preconditioner,
        )
        return approximation.rebuild_preconditioner(new_points[:, 1:], self.preconditioner.marginal_sds, rng)

    def rebuild_preconditioner(
        self, points: Array, marginal_sds: Array, rng: np.random.Generator
    ) -> GaussianApproximation:
        """Return this approximation with a preconditioner fitted from scratch to the curvature at `points`."""
        diagonal = Preconditioner.from_diagonal(
            self.density.target, np.where(self.reparameterization.reparameterized_mask, 1.0, marginal_sds)
        )
        return self._replace(preconditioner=diagonal.adapt_to_curvature(self.density, points, rng))

    def compute_newton_step(self, points: Array, fixed_indices: Array | None = None) -> NewtonStep | None:
        """Return the Newton step for the mean log density of `points`, or None if that is not finite."""
        scale_indices = self.hyperparameter_indices
        preconditioner = self.preconditioner.triangularize(
            scale_indices
            if fixed_indices is None
            else np.append(fixed_indices, scale_indices[~np.isin(scale_indices, fixed_indices)])
        )
        values, gradients = self.density.value_and_gradient(points)
        if not np.isfinite(values.sum()):
            return None
        mean_gradient = preconditioner.pull_back_gradient(zero_nonfinite(gradients).mean(1, keepdims=True))
        mean_gradient[[] if fixed_indices is None else fixed_indices] = 0.0
        step = mean_gradient.copy()
        step[scale_indices] /= max(
            np.abs(preconditioner(mean_gradient)[scale_indices]).max(initial=0.0) / MAX_LOG_SCALE_STEP, 1.0
        )
        return NewtonStep(preconditioner(step), float((step * mean_gradient).sum()), float(values.mean()))

    def backtrack_step(self, points: Array, step: NewtonStep) -> Array:
        """Return the longest trial displacement that meets the Armijo condition, or zero."""
        accepted_sizes = (
            step_size
            for step_size in BACKTRACKING_STEP_SIZES
            if self.density(points + step_size * step.displacement).mean()
            > step.mean_log_density + ARMIJO_FRACTION * step_size * step.squared_decrement
        )
        return next(accepted_sizes, 0.0) * step.displacement

    def update_curvature(self, z_scores: Array, rng: np.random.Generator) -> GaussianApproximation:
        return self._replace(
            preconditioner=self.preconditioner.adapt_to_curvature(self.density, self.unwhiten(z_scores), rng)
        )


@lru_cache(16)
def is_concave_given_scales(unconstrained: UnconstrainedProblem) -> bool:
    """Return True if the log density is provably concave given a few bounded variables, such as group scales."""
    unbounded = [block.coordinate for block in unconstrained.transformed if block.transform.value is block.coordinate]
    scales = [node for node in unconstrained.coordinates if node not in unbounded]
    has_few_scales = not any(node.plate for node in scales) and sum(node.size for node in scales) <= MAX_HYPERPARAMETERS
    return has_few_scales and prove_concavity(unconstrained.log_density, unbounded) is not None


# The initial sds as a fraction of the prior scales; small, so that the first points have a finite density.
INITIAL_SCALE_FRACTION = 0.1
# The minimum of every log coordinate at the second start, which tests for another optimum at large scales.
SECOND_START_LOG_OFFSET = 2


def fit_gaussian_approximation(
    original: ContinuousDensity, rng: np.random.Generator, mode: Array | None = None
) -> GaussianApproximation | None:
    """Fit from `mode` or the prior location, and again from large scales. Return None unless the two optima agree."""
    target = original.target
    assert target.unconstrained.gradient_program
    # Cache the data expressions once, for every reparameterization to share.
    target.data.evaluate_all(target.unconstrained.gradient_program.data_inputs)
    reparameterization, (center, scale) = (
        Reparameterization(target),
        (values[:, 0] for values in target.prior_location_scale),
    )
    preconditioner = Preconditioner.from_diagonal(
        target, INITIAL_SCALE_FRACTION * np.where(reparameterization.reparameterized_mask, 1.0, scale.clip(1e-300, 1.0))
    )
    start = GaussianApproximation(
        reparameterization,
        ContinuousDensity(reparameterization.target, original.stage),
        np.where(reparameterization.reparameterized_mask, 0.0, center if mode is None else mode),
        preconditioner,
    )
    approximation = _iterate_to_convergence(start, rng)
    if approximation is None:
        return None
    second_start = approximation._replace(
        center=np.where(
            target.is_logarithmic, np.maximum(approximation.center, 0) + SECOND_START_LOG_OFFSET, approximation.center
        )
    )
    return approximation if _iterate_to_convergence(second_start, rng, approximation) is approximation else None


# At convergence, an iteration changes the preconditioner's log determinant by less than this per coordinate.
MAX_MEAN_LOG_SCALE_CHANGE = 0.02
# The largest squared Newton decrement at convergence, which is a step of about 0.2 sds.
MAX_SQUARED_DECREMENT = 0.05
# A fit within this squared Mahalanobis distance (3 sds) of a known optimum is assumed to converge to it.
MAX_SAME_OPTIMUM_SQUARED_DISTANCE = 9.0


def _iterate_to_convergence(
    approximation: GaussianApproximation, rng: np.random.Generator, known_optimum: GaussianApproximation | None = None
) -> GaussianApproximation | None:
    """Alternate curvature updates and Newton steps. Return the optimum, `known_optimum` if it is reached, or None."""
    z_scores = draw_antithetic_signs(len(approximation.center), ANTITHETIC_PAIR_COUNT, rng)
    should_reparameterize = known_optimum is None and bool(approximation.reparameterization.plan.blocks)
    for _ in range(MAX_NEWTON_ITERATIONS):
        previous = approximation
        if should_reparameterize:
            approximation = approximation.refit_reparameterization(z_scores, rng)
        else:
            approximation = approximation.update_curvature(z_scores[:, :CURVATURE_POINT_COUNT], rng)
        points = approximation.unwhiten(z_scores)
        step = approximation.compute_newton_step(points)
        if step is None:
            return None
        is_stable = abs(
            approximation.preconditioner.log_determinant - previous.preconditioner.log_determinant
        ) < MAX_MEAN_LOG_SCALE_CHANGE * len(z_scores)
        if step.squared_decrement < MAX_SQUARED_DECREMENT and is_stable and not should_reparameterize:
            return approximation._replace(center=approximation.center + step.displacement[:, 0]).update_curvature(
                z_scores[:, :FINAL_CURVATURE_POINT_COUNT], rng
            )
        approximation = approximation._replace(
            center=approximation.center + approximation.backtrack_step(points, step)[:, 0]
        )
        should_reparameterize = should_reparameterize and step.squared_decrement > MIN_REPARAMETERIZATION_GAIN
        if (
            known_optimum
            and np.square(
                known_optimum.preconditioner.inverse((approximation.center - known_optimum.center)[:, None])
            ).sum()
            < MAX_SAME_OPTIMUM_SQUARED_DISTANCE
        ):
            return known_optimum
    return None
