"""Damped Newton maximization from many starting points at once, in coordinates whitened by the latest curvature."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from posteriori.numerics.segments import EPSILON
from posteriori.utils.arrays import Array

# Maps positions of shape (dimension, point_count, start_count) and start indices to values (point_count, start_count).
ObjectiveFn = Callable[[Array, Array], Array]
ValueAndGradientFn = Callable[[Array, Array], tuple[Array, Array]]

# The multiples of the Newton step that the line search tries.
_COMMON_STEP_LENGTHS = np.array([1, 2, 0.5, 0.2, 0.05])
_EXTREME_STEP_LENGTHS = np.array([4, 16, 64, 1e-2, 1e-3, 1e-4, 1e-6, 1e-9])
_ALL_STEP_LENGTHS = np.append(_COMMON_STEP_LENGTHS, _EXTREME_STEP_LENGTHS)
# With fewer starts, the line search tries all step lengths in one call, since call overhead dominates.
MIN_TWO_ROUND_STARTS = 4
# With more starts, the line search first tries only the full Newton step, to evaluate fewer points.
MAX_COMMON_ROUND_STARTS = 64

# A start is classified as lagging only if its objective is at least this far below the best maximum so far.
MIN_LAGGING_GAP_NATS = 100.0
# A start is classified as lagging only if it would need more iterations than this to reach the best maximum so far.
MAX_CATCH_UP_ITERATIONS = 50
MAX_LAGGING_ITERATIONS = 3  # a start is pruned after lagging for this many consecutive iterations
# A smaller improvement of the best maximum does not justify recomputing its whitening matrix.
MIN_INCUMBENT_GAIN_NATS = 0.1
# The relative cutoff of the whitening pseudoinverse; it discards only singular values that are effectively zero.
WHITENING_RCOND = 1e-300
# A start can be in the best maximum's basin of attraction only if the quadratic model predicts a drop in the objective
# below MAX_BASIN_DROP_NATS + dimension / 2.
MAX_BASIN_DROP_NATS = 8
# The absolute tolerance between the actual and the predicted drop, for a start in the best maximum's basin.
BASIN_ATOL_NATS = 0.1
# The relative tolerance between the actual and the predicted drop, for a start in the best maximum's basin.
BASIN_RTOL = 0.2

MAX_NEWTON_ITERATIONS = 120  # bounds the time spent on a start that does not converge
# The finite-difference step, in standard deviations, trades truncation error against rounding error.
MAX_PREFERRED_DIFFERENCE_STEP = 0.03
# The smallest finite-difference step, as a multiple of the square root of the objective's rounding error.
MIN_STEP_NOISE_RATIO = 1e3
# The smallest finite-difference step, in units in the last place of the position.
MIN_DIFFERENCE_STEP_ULPS = 64
# The largest finite-difference step; keeps it finite when an axis has collapsed, as in the neck of a funnel.
MAX_DIFFERENCE_STEP = 1e100
FALLBACK_CURVATURE = 1e3  # replaces a non-finite curvature, which shrinks the axes by a factor of about 30
# The lower bound on the whitened curvature; bounds the Newton step along a flat direction.
MIN_CURVATURE = 1e-3
MIN_RESCALE_FACTOR = 1e-6  # bounds how much one iteration can shrink an axis
# An axis that one iteration rescales by a smaller factor is poorly scaled, which rules out convergence.
MIN_WELL_SCALED_FACTOR = 0.05
# An axis that one iteration rescales by a larger factor is poorly scaled, which rules out convergence.
MAX_WELL_SCALED_FACTOR = 20
# A point is stationary if its squared Newton decrement is below this multiple of the objective's rounding error.
MIN_DECREMENT_NOISE_RATIO = 64
# A step has stalled if it gains at most this multiple of the objective's rounding error.
MIN_GAIN_NOISE_RATIO = 4
# A stalled step adds 1 to a start's stall score, plus this penalty if poor scaling cannot explain the stall.
WELL_SCALED_STALL_PENALTY = 3
# A start stops when its stall score, a weighted count of its steps without gain, reaches this value.
MAX_STALL_SCORE = 12


class LocalMaxima(NamedTuple):
    """The results of maximization, with one element per start along the last axis.

    `position` has shape (dimension, start_count), and `scale_factor` (dimension, dimension, start_count). Near a
    maximum, the objective at `position + scale_factor @ z` is `value - |z|^2 / 2`.
    """

    position: Array
    value: Array
    scale_factor: Array
    converged: Array

    def select(self, selection: Array | slice) -> LocalMaxima:
        return LocalMaxima(*(field[..., selection] for field in self))

    def concatenate(self, others: LocalMaxima) -> LocalMaxima:
        return LocalMaxima(*(np.concatenate(pair, -1) for pair in zip(self, others)))


def scale_offsets(scale_factor: Array, offsets: Array) -> Array:
    """Return `scale_factor @ offsets` with shape (dimension, point_count, start_count).

    `offsets` has shape (dimension, point_count) and is shared by all starts.
    """
    if len(offsets) == 1:
        return scale_factor[:, 0, None] * offsets[0, :, None]
    return np.matmul(offsets.T, scale_factor)


@lru_cache(16)
def _build_stencil(dimension: int) -> Array:
    """Return the central-difference offsets as columns: zero, each e_i, each e_i + e_j, and then their negatives."""
    identity = np.eye(dimension)
    steps = np.array([*identity, *(identity[i] + identity[j] for i, j in combinations(range(dimension), 2))]).T
    return np.hstack([np.zeros((dimension, 1)), steps, -steps])


def _differentiate_values(
    objective: ObjectiveFn, position: Array, scale_factor: Array, start_indices: Array
) -> tuple[Array, Array, Array]:
    """Return the value, gradient and negative Hessian in the basis `scale_factor`, by central differences of values."""
    dimension, stencil = len(position), _build_stencil(len(position))
    values = objective(position[:, None] + scale_offsets(scale_factor, stencil), start_indices)
    direction_count = len(values) // 2
    forward, backward = values[1 : 1 + direction_count], values[1 + direction_count :]
    second_differences = 2 * values[0] - forward - backward
    curvature = np.empty((dimension, dimension, len(start_indices)))
    for i in range(dimension):
        curvature[i, i] = second_differences[i]
    for k, (i, j) in enumerate(combinations(range(dimension), 2), dimension):
        curvature[i, j] = curvature[j, i] = (second_differences[k] - second_differences[i] - second_differences[j]) / 2
    return values[0], (forward[:dimension] - backward[:dimension]) / 2, curvature


def _differentiate_gradients(
    gradient_fn: ValueAndGradientFn, position: Array, scale_factor: Array, start_indices: Array
) -> tuple[Array, Array, Array]:
    """Return the value, gradient and negative Hessian in the basis `scale_factor`, by forward gradient differences."""
    values, gradients = gradient_fn(
        position[:, None] + np.concatenate([0 * scale_factor[:, :1], scale_factor], 1), start_indices
    )
    gradients = np.matmul(scale_factor.T, gradients.transpose(2, 0, 1)).transpose(1, 2, 0)
    differences = gradients[:, :1] - gradients[:, 1:]
    return values[0], gradients[:, 0], (differences + differences.swapaxes(0, 1)) / 2


def estimate_curvature(
    objective: ObjectiveFn,
    gradient_fn: ValueAndGradientFn | None,
    position: Array,
    scale_factor: Array,
    start_indices: Array,
) -> Array:
    """Return the negative Hessian (dimension, dimension, start_count) in the basis `scale_factor`.

    It is estimated by central differences, with the columns of `scale_factor` as the steps.
    """
    if gradient_fn is None:
        return _differentiate_values(objective, position, scale_factor, start_indices)[2]
    forward, backward = (
        _differentiate_gradients(gradient_fn, position, sign * scale_factor, start_indices)[2] for sign in (1, -1)
    )
    return (forward + backward) / 2


class MultistartPruner:
    """Prunes the starts that will not find a new competitive maximum. `incumbent` is the best maximum so far."""

    def __init__(self) -> None:
        self.incumbent: LocalMaxima | None = None

    def prune_starts(
        self, iterates: LocalMaxima, active_indices: Array, previous_values: Array, lag_counts: Array
    ) -> Array:
        """Return a mask of the active starts to stop, and update `lag_counts` in place.

        A start in the incumbent's basin is overwritten with the incumbent. A start that stays far below the incumbent,
        in both its value and the Laplace approximation of its log integral, is stopped at its current position.
        """
        converged_values = np.where(iterates.converged, iterates.value, -np.inf)
        if converged_values.max() > (self.incumbent.value[0] + MIN_INCUMBENT_GAIN_NATS if self.incumbent else -np.inf):
            self.incumbent = iterates.select(converged_values.argmax(0, keepdims=True))
            scale_factor = self.incumbent.scale_factor[..., 0]
            row_scales = np.abs(scale_factor).max(1)
            self._whitening = np.linalg.pinv(scale_factor / row_scales[:, None], WHITENING_RCOND) / row_scales
            self._log_volume = np.linalg.slogdet(scale_factor)[1]
        if not self.incumbent:
            return np.zeros(len(active_indices), bool)
        predicted_drop = (
            np.square(self._whitening @ (iterates.position[:, active_indices] - self.incumbent.position)).sum(0) / 2
        )
        gap = self.incumbent.value - iterates.value[active_indices]
        is_in_basin = (predicted_drop < MAX_BASIN_DROP_NATS + len(self._whitening) / 2) & (
            np.abs(gap - predicted_drop) < BASIN_ATOL_NATS + BASIN_RTOL * predicted_drop
        )
        is_lagging = (gap > MIN_LAGGING_GAP_NATS) & (
            MAX_CATCH_UP_ITERATIONS * (iterates.value[active_indices] - previous_values) < gap
        )
        if is_lagging.any():
            log_volumes = np.linalg.slogdet(iterates.scale_factor[..., active_indices].T)[1]
            is_lagging &= gap + self._log_volume - log_volumes > MIN_LAGGING_GAP_NATS
        lag_counts[active_indices] = (lag_counts[active_indices] + 1) * is_lagging
        for field, incumbent_field in zip(iterates, self.incumbent) if is_in_basin.any() else ():
            field[..., active_indices[is_in_basin]] = incumbent_field
        return is_in_basin | (lag_counts[active_indices] >= MAX_LAGGING_ITERATIONS)


def maximize_newton(
    objective: ObjectiveFn,
    gradient_fn: ValueAndGradientFn | None,
    start: Array,
    scale: Array,
    max_scale: Array,
    precision: float,
    max_iterations: int = MAX_NEWTON_ITERATIONS,
    pruner: MultistartPruner | None = None,
) -> LocalMaxima:
    """Maximize `objective` from each column of `start`, to within `precision` standard deviations of a local maximum.

    `start` has shape (dimension, start_count), and `scale` gives the initial standard deviations. No column of the
    scale factor exceeds `max_scale`, of shape (dimension,), in any coordinate. The Hessian is estimated by finite
    differences, of the gradient if `gradient_fn` is given.
    """
    dimension, start_count = start.shape
    position, scale_factor = start.copy(), np.eye(dimension)[:, :, None] * scale
    value, converged = np.zeros(start_count), np.zeros(start_count, bool)
    stall_scores, lag_counts = np.zeros((2, start_count), np.intp)
    active_indices = np.arange(start_count)
    for _ in range(max_iterations):
        current_position, current_factor = position[:, active_indices], scale_factor[..., active_indices]
        relative_magnitude = np.abs(current_position) / np.abs(current_factor).max(1)
        rounding_error = EPSILON * (np.abs(value[active_indices]) + 1)
        difference_step = np.maximum(
            min(precision**0.5, MAX_PREFERRED_DIFFERENCE_STEP), MIN_STEP_NOISE_RATIO * np.sqrt(rounding_error)
        )
        difference_step = np.maximum(difference_step, MIN_DIFFERENCE_STEP_ULPS * EPSILON * relative_magnitude.max(0))
        difference_step = np.fmin(difference_step, MAX_DIFFERENCE_STEP)
        current_value, gradient, curvature = (
            _differentiate_gradients(gradient_fn, current_position, current_factor * difference_step, active_indices)
            if gradient_fn
            else _differentiate_values(objective, current_position, current_factor * difference_step, active_indices)
        )
        is_nonfinite = ~np.isfinite(curvature.sum((0, 1)))
        if is_nonfinite.any():  # The stencil left the support, so shrink it for the next iteration.
            gradient[:, is_nonfinite] = 0.0
            curvature[..., is_nonfinite] = (
                FALLBACK_CURVATURE * np.eye(dimension)[:, :, None] * difference_step[is_nonfinite] ** 2
            )
        if dimension == 1:
            eigenvalues = curvature[0] / difference_step**2
            gradient = gradient / difference_step
            rotated_factor = current_factor
        else:
            eigenvalues, eigenvectors = np.linalg.eigh(curvature.T)
            eigenvalues = eigenvalues.T / difference_step**2
            gradient = np.einsum("sij,is->js", eigenvectors, gradient) / difference_step
            rotated_factor = np.matmul(current_factor.transpose(2, 0, 1), eigenvectors).transpose(1, 2, 0)
        # Saddle-free Newton: absolute eigenvalues make the step an ascent direction where the objective is not concave.
        abs_eigenvalues = np.maximum(np.abs(eigenvalues), MIN_CURVATURE)
        rescale_factors = np.minimum(abs_eigenvalues**-0.5, (max_scale[:, None, None] / np.abs(rotated_factor)).min(0))
        scale_factor[..., active_indices] = rotated_factor * np.maximum(rescale_factors, MIN_RESCALE_FACTOR)
        step = (rotated_factor * (gradient / abs_eigenvalues)).sum(1)
        squared_decrement = (gradient * gradient / abs_eigenvalues).sum(0)
        is_axis_well_scaled = (rescale_factors > MIN_WELL_SCALED_FACTOR) & (rescale_factors < MAX_WELL_SCALED_FACTOR)
        is_well_scaled = is_axis_well_scaled.all(0) & ~is_nonfinite
        is_stationary = squared_decrement < np.maximum(precision**2, MIN_DECREMENT_NOISE_RATIO * rounding_error)
        has_converged = is_stationary & is_well_scaled & (eigenvalues > 0).all(0)
        value[active_indices] = current_value
        search_indices = np.flatnonzero(~has_converged)
        step_length, best_value = _run_line_search(
            objective,
            current_position[:, search_indices],
            step[:, search_indices],
            current_value[search_indices],
            active_indices[search_indices],
        )
        step[:, search_indices] *= step_length
        position[:, active_indices] = current_position + np.where(np.isfinite(step), step, 0.0)
        value[active_indices[search_indices]] = best_value
        converged[active_indices] = has_converged
        is_stalled = best_value <= current_value[search_indices] + MIN_GAIN_NOISE_RATIO * rounding_error[search_indices]
        stall_weights = 1 + WELL_SCALED_STALL_PENALTY * is_well_scaled[search_indices]
        stall_scores[active_indices[search_indices]] += is_stalled * stall_weights
        is_active = ~has_converged & (stall_scores[active_indices] < MAX_STALL_SCORE) & np.isfinite(current_value)
        if pruner:
            is_active &= ~pruner.prune_starts(
                LocalMaxima(position, value, scale_factor, converged), active_indices, current_value, lag_counts
            )
        active_indices = active_indices[is_active]
        if not len(active_indices):
            break
    return LocalMaxima(position, value, scale_factor, converged)


def _run_line_search(
    objective: ObjectiveFn, current_position: Array, step: Array, current_value: Array, start_indices: Array
) -> tuple[Array, Array]:
    """Return the best multiple of each step and the value there. With more starts, fewer multiples are tried first."""
    step_length, best_value = np.zeros(len(start_indices)), current_value.copy()
    pending_indices = np.arange(len(start_indices))
    if len(start_indices) < MIN_TWO_ROUND_STARTS:
        rounds = [_ALL_STEP_LENGTHS]
    elif len(start_indices) <= MAX_COMMON_ROUND_STARTS:
        rounds = [_COMMON_STEP_LENGTHS, _EXTREME_STEP_LENGTHS]
    else:
        rounds = [_COMMON_STEP_LENGTHS[:1], _ALL_STEP_LENGTHS]
    for lengths in rounds:
        if len(pending_indices):
            trial_values = objective(
                current_position[:, None, pending_indices] + step[:, None, pending_indices] * lengths[:, None],
                start_indices[pending_indices],
            )
            max_values = trial_values.max(0)
            step_length[pending_indices] = np.where(
                max_values > best_value[pending_indices], lengths[trial_values.argmax(0)], step_length[pending_indices]
            )
            best_value[pending_indices] = np.maximum(max_values, best_value[pending_indices])
            # Continue where nothing improved, or where the best length was 2 and a longer step may be better.
            pending_indices = pending_indices[step_length[pending_indices] % 2 == 0]
    return step_length, best_value
