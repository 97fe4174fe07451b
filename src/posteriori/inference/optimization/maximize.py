"""Global maximization of a target, including maxima on the boundary of the support."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from posteriori.compiler.runtime.program import DataContext
from posteriori.inference.optimization.mode_search import find_modes
from posteriori.inference.target.enumeration import enumerate_discrete_values
from posteriori.inference.target.target import Target
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.numerics.segments import argmax_segments
from posteriori.options import Settings
from posteriori.utils.arrays import Array

MAXIMUM_TOLERANCE_SDS = 1e-7  # convergence tolerance of the position, in sds of the Laplace approximation
BOUNDARY_LOG_COORDINATE = 30.0  # a log coordinate of this magnitude is within about 1e-13 of its bound


class GlobalMaximum(NamedTuple):
    """The maximum of each batch element, which has one subproblem in `target`.

    `position` has shape (dimension, batch_size), and is infinite in a coordinate that is on a boundary.
    """

    target: Target
    position: Array
    value: Array


def _maximize_subproblems(target: Target) -> tuple[Array, Array]:
    """Return the position and log density of the maximum of each subproblem."""
    subproblem_indices = np.arange(target.subproblem_count)
    if not target.dimension:
        return np.zeros((0, target.subproblem_count)), target.log_density(
            np.zeros((0, 1, target.subproblem_count)), subproblem_indices
        )[0]
    best_mode = find_modes(target, MAXIMUM_TOLERANCE_SDS).best_mode
    return snap_to_boundaries(target, best_mode.position, best_mode.value)


# A maximum whose log coordinate has a larger magnitude may lie on the boundary, so the density there is evaluated.
MIN_SNAP_LOG_COORDINATE = BOUNDARY_LOG_COORDINATE / 3
# The log coordinate at which the density on the boundary is evaluated.
BOUNDARY_TRIAL_LOG_COORDINATE = 100
# The relative rounding error by which the log density on the boundary may be lower and still count as the maximum.
BOUNDARY_VALUE_RTOL = 1e-12


def snap_to_boundaries(target: Target, position: Array, value: Array) -> tuple[Array, Array]:
    """Set a large log coordinate to infinity where the density does not decrease toward the boundary.

    `position` (dimension, subproblem_count) and `value` (subproblem_count,) are modified in place and returned.
    """
    # Newton's method only approaches a maximum on a boundary, which is at an infinite coordinate.
    for axis in np.flatnonzero(target.is_logarithmic).tolist():
        candidate_indices = np.flatnonzero(np.abs(position[axis]) > MIN_SNAP_LOG_COORDINATE)
        if len(candidate_indices):
            boundary_position = position[:, candidate_indices].copy()
            boundary_position[axis] = np.sign(boundary_position[axis]) * np.maximum(
                np.abs(boundary_position[axis]), BOUNDARY_TRIAL_LOG_COORDINATE
            )
            boundary_value = target.log_density(boundary_position[:, None], candidate_indices)[0]
            is_no_worse = boundary_value >= value[candidate_indices] - BOUNDARY_VALUE_RTOL * np.abs(
                value[candidate_indices]
            )
            position[axis, candidate_indices[is_no_worse]] = np.sign(boundary_position[axis, is_no_worse]) * np.inf
            value[candidate_indices[is_no_worse]] = boundary_value[is_no_worse]
    return position, value


def find_global_maximum(unconstrained: UnconstrainedProblem, data: DataContext, settings: Settings) -> GlobalMaximum:
    """Maximize over the discrete variables by enumeration, and over the continuous ones by multistart Newton."""
    with np.errstate(all="ignore"):
        target = enumerate_discrete_values(
            unconstrained, data, settings, lambda candidate: _maximize_subproblems(candidate)[1]
        )
        position, value = _maximize_subproblems(target)
    subproblem_indices = argmax_segments(value, target.batch_indices)
    return GlobalMaximum(
        target.select_subproblems(subproblem_indices), position[:, subproblem_indices], value[subproblem_indices]
    )
