"""Starts for the mode search from interval branch and bound, which finds peaks between the trial points."""

from __future__ import annotations

import numpy as np

from posteriori.compiler.runtime.program import Program
from posteriori.inference.target.density_bounds import (
    bound_log_density,
    choose_split_count,
    get_search_region,
    has_only_heavy_tailed_modes,
)
from posteriori.inference.target.target import Target
from posteriori.numerics.adaptive_quadrature import MAX_LOG_MASS_GAP_NATS
from posteriori.numerics.branch_and_bound import Boxes, BoxProblem, locate_mass
from posteriori.numerics.newton import LocalMaxima
from posteriori.numerics.segments import argmax_segments, max_segments, rank_within_segments
from posteriori.utils.arrays import Array

# The most box centers per subproblem that are grouped into basins; bounds the cost of the barrier tests.
MAX_CANDIDATE_COUNT = 512
# The most basins per subproblem that are distinguished, highest first.
MAX_BASIN_COUNT = 32
# Fractions of the way from a point to a higher one at which the density is tested for a barrier between them.
BARRIER_TRIAL_FRACTIONS = np.array([0.01, 0.1, 0.35, 0.62])[:, None]
# A smaller decrease of the log density between two points does not separate their basins.
MIN_BARRIER_NATS = 0.5
# A known maximum represents its basin unless a box center is higher by this much.
KNOWN_MAXIMUM_MARGIN_NATS = 0.1
# An engine's points cover this many sds around the best mode, so they include any other mode of similar width in that
# region.
COVERED_RADIUS_SDS = 12.0


def _select_basin_representatives(target: Target, position: Array, value: Array, subproblem_indices: Array) -> Array:
    """Return the index of the highest point of each basin, by the hill-valley test (Ursem, 1999)."""
    pending_indices = np.flatnonzero(value > -np.inf)
    representatives = [pending_indices[:0]]
    highest_indices = np.zeros(target.subproblem_count, np.intp)
    while len(pending_indices) and len(representatives) <= MAX_BASIN_COUNT:
        pending_subproblems = subproblem_indices[pending_indices]
        representatives.append(pending_indices[argmax_segments(value[pending_indices], pending_subproblems)])
        highest_indices[subproblem_indices[representatives[-1]]] = representatives[-1]
        start = position[:, None, pending_indices]
        path = start + BARRIER_TRIAL_FRACTIONS * (position[:, None, highest_indices[pending_subproblems]] - start)
        lowest_value = target.log_density(path, pending_subproblems).min(0)
        is_separated = lowest_value < value[pending_indices] - MIN_BARRIER_NATS
        pending_indices = pending_indices[is_separated & (pending_indices != highest_indices[pending_subproblems])]
    return np.concatenate(representatives)


def _locate_target_mass(target: Target, program: Program, best_mode: LocalMaxima, includes_height: bool) -> Boxes:
    """Run branch and bound on each subproblem, with the Laplace mass of `best_mode` as the mass already known."""
    radius = COVERED_RADIUS_SDS * np.sqrt(np.square(best_mode.scale_factor).sum(1))
    is_covered = best_mode.converged & (not includes_height and has_only_heavy_tailed_modes(target.unconstrained))

    def compute_upper_bound(lower: Array, upper: Array, subproblem_indices: Array) -> Array:
        discrete_values = target.discrete_values[:, subproblem_indices]
        lower, upper = np.vstack([discrete_values, lower]), np.vstack([discrete_values, upper])
        return bound_log_density(target, program, lower, upper, target.batch_indices[subproblem_indices])

    problem = BoxProblem(
        lambda points, subproblem_indices: target.log_density(points[:, None], subproblem_indices)[0],
        compute_upper_bound,
        *target.prior_location_scale,
        np.zeros((target.dimension, 1), bool),
        best_mode.position + np.stack([-radius, radius]) * is_covered,
    )
    # On a plateau the curvature vanishes, so the Laplace mass is capped by that of the prior's scale.
    log_volume = np.fmin(np.linalg.slogdet(best_mode.scale_factor.T)[1], np.log(problem.scale).sum(0))
    return locate_mass(
        problem,
        *get_search_region(target),
        np.where(best_mode.converged, best_mode.value + log_volume, -np.inf),
        best_mode.value if includes_height else np.full(target.subproblem_count, np.inf),
        choose_split_count(target, program, target.dimension),
        MAX_LOG_MASS_GAP_NATS,
    )


def find_missed_starts(
    target: Target, program: Program, maxima: LocalMaxima, maxima_subproblems: Array, includes_height: bool
) -> tuple[Array, Array, Array]:
    """Return the position, scale and subproblem index of a start in each basin that has mass but none of `maxima`.

    `program` bounds the log density. With `includes_height`, a basin also counts if it is the highest, however narrow.
    """
    best_mode = maxima.select(argmax_segments(maxima.value, maxima_subproblems))
    boxes = _locate_target_mass(target, program, best_mode, includes_height)
    log_mass = boxes.value + boxes.log_volume
    highest_value, highest_log_mass = (
        max_segments(values, boxes.function_indices, target.subproblem_count)[boxes.function_indices]
        for values in (boxes.value, log_mass)
    )
    boxes = boxes.select(np.maximum(boxes.value - highest_value, log_mass - highest_log_mass) > -MAX_LOG_MASS_GAP_NATS)
    boxes = boxes.select(rank_within_segments(boxes.value, boxes.function_indices) < MAX_CANDIDATE_COUNT)
    representatives = _select_basin_representatives(
        target,
        np.hstack([boxes.center, maxima.position]),
        np.append(boxes.value, maxima.value + KNOWN_MAXIMUM_MARGIN_NATS),
        np.append(boxes.function_indices, maxima_subproblems),
    )
    starts = boxes.select(representatives[representatives < len(boxes.value)])
    scale = np.minimum(starts.upper - starts.lower, target.prior_location_scale[1][:, starts.function_indices])
    return starts.center, scale, starts.function_indices
