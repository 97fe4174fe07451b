"""Nelder-Mead maximization from many starts at once, for maxima at kinks, where Newton's method stalls."""

from __future__ import annotations

import numpy as np

from posteriori.numerics.newton import ObjectiveFn
from posteriori.numerics.segments import EPSILON
from posteriori.utils.arrays import Array

# Multiples of the step from the worst vertex to the centroid of the others, measured from that centroid: reflection,
# expansion, outside contraction and inside contraction.
TRIAL_STEP_LENGTHS = np.array([1.0, 2.0, 0.5, -0.5])[:, None]
# Values or positions that differ by fewer units in the last place are treated as equal.
ROUNDING_ULPS = 4


def _iterate_simplices(objective: ObjectiveFn, vertices: Array, max_iterations: int) -> tuple[Array, Array]:
    """Iterate each simplex until its values or vertices agree, and return its best vertex and the value there.

    `vertices` has shape (dimension, dimension + 1, start_count).
    """
    active_indices = np.arange(vertices.shape[-1])
    values = objective(vertices, active_indices).copy()
    best_position, best_value = vertices[:, 0].copy(), values[0].copy()
    for _ in range(max_iterations):
        order, columns = np.argsort(-values, 0, kind="stable"), np.arange(len(active_indices))
        vertices, values = vertices[:, order, columns], values[order, columns]
        best_position[:, active_indices], best_value[active_indices] = vertices[:, 0], values[0]
        is_active = (values[0] - values[-1] > ROUNDING_ULPS * EPSILON * (1 + np.abs(values[0]))) & (
            np.abs(vertices - vertices[:, :1]) > ROUNDING_ULPS * EPSILON * np.abs(vertices[:, :1])
        ).any((0, 1))
        if not is_active.all():
            vertices, values, active_indices = vertices[..., is_active], values[:, is_active], active_indices[is_active]
            columns = columns[: len(active_indices)]
            if not len(active_indices):
                break
        centroid = vertices[:, :-1].mean(1, keepdims=True)
        trial_points = centroid + TRIAL_STEP_LENGTHS * (centroid - vertices[:, -1:])
        trial_values = objective(trial_points, active_indices)
        reflected_value, expanded_value = trial_values[:2]
        trial_indices = np.where(
            reflected_value > values[-2],
            (reflected_value > values[0]) & (expanded_value > reflected_value),
            2 + (reflected_value <= values[-1]),
        )
        needs_shrinking = (trial_indices >= 2) & ~(
            trial_values[trial_indices, columns] > np.maximum(reflected_value, values[-1])
        )
        shrunk_vertices = (vertices[..., needs_shrinking] + vertices[:, :1, needs_shrinking]) / 2
        vertices[:, -1], values[-1] = trial_points[:, trial_indices, columns], trial_values[trial_indices, columns]
        if needs_shrinking.any():
            vertices[..., needs_shrinking] = shrunk_vertices
            values[:, needs_shrinking] = objective(shrunk_vertices, active_indices[needs_shrinking])
    return best_position, best_value


def maximize_nelder_mead(
    objective: ObjectiveFn, start: Array, value: Array, steps: Array, max_iterations: int
) -> tuple[Array, Array]:
    """Return the best point found from each column of `start`, where the objective is `value`, and its value.

    `start` and the initial `steps` have shape (dimension, start_count). A start is returned unchanged unless the
    objective improves by more than the rounding error.
    """
    vertices = start[:, None] + np.eye(len(start), len(start) + 1, 1)[..., None] * steps[:, None]
    new_position, new_value = _iterate_simplices(objective, vertices, max_iterations)
    has_improved = new_value > value + ROUNDING_ULPS * EPSILON * (1 + np.abs(new_value))
    return np.where(has_improved, new_position, start), np.where(has_improved, new_value, value)
