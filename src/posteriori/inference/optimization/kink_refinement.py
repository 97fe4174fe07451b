"""Refinement of the maxima of a non-smooth density, near which Newton's method stalls.

The Nelder-Mead method reaches a kink. If the kink is a ridge, Newton's method then follows it, since the density is
smooth along the set on which the arguments of the active kinks are zero.
"""

from __future__ import annotations

import numpy as np

from posteriori.compiler.runtime.program import Program
from posteriori.inference.target.target import Target
from posteriori.numerics.nelder_mead import maximize_nelder_mead
from posteriori.numerics.newton import LocalMaxima, maximize_newton
from posteriori.numerics.segments import EPSILON, rank_within_segments, zero_nonfinite
from posteriori.utils.arrays import Array

# For each round: the most maxima per subproblem that are refined, highest first, and the most Nelder-Mead iterations
# per dimension. A maximum is not refined further after a round without improvement.
ROUND_LIMITS = ((48, 60), (8, 100), (4, 150), (2, 200), (1, 200), (1, 200))
# The smallest initial step, in units in the last place of the position or of a unit coordinate. Newton's scale can
# shrink to nearly zero at a kink, and a step of that size would change the density by less than its rounding error.
MIN_STEP_ULPS = 4096
# A log coordinate is not moved beyond this magnitude, where the variable is numerically at its bound.
MAX_REFINED_LOG_COORDINATE = 40.0
# A kink is active within this distance, in units of the coordinates. It is also the step of finite differences.
ACTIVE_KINK_DISTANCE = 1e-4
# Two kinks whose unit normals leave a smaller singular value are the same surface.
MIN_INDEPENDENT_SINGULAR_VALUE = 1e-6
# Iterations of the chord method that project a point onto a ridge. Convergence is linear, at a rate set by the change
# in the direction of the ridge.
PROJECTION_ITERATIONS = 8
# The most Newton iterations along a ridge, where the density is smooth and convergence takes a few.
MAX_RIDGE_ITERATIONS = 12
# The tolerance of the position along a ridge, in sds.
RIDGE_TOLERANCE_SDS = 1e-7
# The most ridges that are followed per round. They are followed one at a time, so this bounds the time for a batch.
MAX_RIDGE_COUNT = 256


def _evaluate_kinks(target: Target, points: Array, subproblem_indices: Array) -> Array:
    """Return the expressions that are zero at a kink, with shape (kink_count, point_count, column_count)."""
    unconstrained = target.unconstrained
    program = unconstrained.get_or_build(
        "kinks", lambda: Program(unconstrained.to_coordinates(unconstrained.nonsmooth_points), unconstrained.inputs)
    )
    return np.concatenate(
        [
            np.broadcast_to(value, (*value.shape[:-2], *points.shape[1:])).reshape(-1, *points.shape[1:])
            for value in target.run_program(program, points, subproblem_indices)
        ]
    )


def _follow_ridge(target: Target, position: Array, unit: Array, subproblem_index: Array) -> tuple[Array, float]:
    """Return the highest point on the kinks through `position` and its value, which is -inf if they form no ridge.

    `position` and the `unit` of each coordinate have shape (dimension, 1).
    """
    dimension = len(position)
    offsets = ACTIVE_KINK_DISTANCE * unit * np.hstack([np.zeros((dimension, 1)), np.eye(dimension), -np.eye(dimension)])
    kinks = _evaluate_kinks(target, (position + offsets)[..., None], subproblem_index)[..., 0]
    jacobian = zero_nonfinite(kinks[:, 1 : 1 + dimension] - kinks[:, 1 + dimension :]) / (2 * ACTIVE_KINK_DISTANCE)
    slopes = np.linalg.norm(jacobian, axis=1)
    active_kinks: list[int] = []
    for index in np.flatnonzero(np.abs(kinks[:, 0]) < ACTIVE_KINK_DISTANCE * slopes).tolist():
        normals = jacobian[[*active_kinks, index]] / slopes[[*active_kinks, index], None]
        if np.linalg.matrix_rank(normals, MIN_INDEPENDENT_SINGULAR_VALUE) > len(active_kinks):
            active_kinks.append(index)
        if len(active_kinks) == dimension:
            break
    if not 0 < len(active_kinks) < dimension:
        return position, -np.inf
    tangents = unit * np.linalg.svd(jacobian[active_kinks])[2][len(active_kinks) :].T
    correction = unit * np.linalg.pinv(jacobian[active_kinks])

    def project(steps: Array) -> Array:
        points = position[..., None] + np.tensordot(tangents, steps, 1)
        for _ in range(PROJECTION_ITERATIONS):
            points = points - np.tensordot(
                correction, _evaluate_kinks(target, points, subproblem_index)[active_kinks], 1
            )
        return points

    start = np.zeros((dimension - len(active_kinks), 1))
    maximum = maximize_newton(
        lambda steps, _: target.log_density(project(steps), subproblem_index),
        None,
        start,
        start + 1,
        np.full(len(start), np.inf),
        RIDGE_TOLERANCE_SDS,
        MAX_RIDGE_ITERATIONS,
    )
    point = project(maximum.position[:, None])
    return point[:, 0], float(target.log_density(point, subproblem_index)[0, 0])


def _run_nelder_mead(
    target: Target, start: Array, value: Array, steps: Array, subproblem_indices: Array, max_iterations: int
) -> tuple[Array, Array]:
    """Maximize from each start, without leaving the coordinate bounds."""
    max_magnitude = np.where(
        target.is_logarithmic[:, None],
        np.maximum(np.abs(start), MAX_REFINED_LOG_COORDINATE),
        target.coordinate_bounds[:, 1:],
    )

    def evaluate_objective(points: Array, start_indices: Array) -> Array:
        is_inside = (np.abs(points) <= max_magnitude[:, None, start_indices]).all(0)
        return np.where(is_inside, target.log_density(points, subproblem_indices[start_indices]), -np.inf)

    return maximize_nelder_mead(evaluate_objective, start, value, steps, max_iterations)


def refine_maxima(target: Target, maxima: LocalMaxima, subproblem_indices: Array) -> LocalMaxima:
    """Return `maxima` with each position moved to the nearby kink, where that raises its value."""
    position, value = maxima.position.copy(), maxima.value.copy()
    prior_scale = target.prior_location_scale[1][:, subproblem_indices]
    min_steps = MIN_STEP_ULPS * EPSILON * (np.abs(position) + np.minimum(prior_scale, 1))
    steps = np.maximum(np.fmin(np.abs(maxima.scale_factor).max(1), prior_scale), min_steps)
    units = np.maximum(np.minimum(prior_scale, 1), min_steps / ACTIVE_KINK_DISTANCE)
    is_active = np.isfinite(value)
    for round_index, (max_count, iterations_per_dimension) in enumerate(ROUND_LIMITS):
        indices = np.flatnonzero(is_active & (rank_within_segments(value, subproblem_indices) < max_count))
        if not len(indices):
            break
        previous_value = value[indices]
        position[:, indices], value[indices] = _run_nelder_mead(
            target,
            position[:, indices],
            previous_value,
            (-1) ** round_index * steps[:, indices],
            subproblem_indices[indices],
            iterations_per_dimension * target.dimension,
        )
        for index in indices[:MAX_RIDGE_COUNT, None] if target.dimension > 1 else ():
            ridge_position, ridge_value = _follow_ridge(
                target, position[:, index], units[:, index], subproblem_indices[index]
            )
            if ridge_value > value[index] + MIN_STEP_ULPS * EPSILON:
                position[:, index], value[index] = ridge_position, ridge_value
        is_active[indices] = value[indices] > previous_value
    return maxima._replace(position=position, value=value)
