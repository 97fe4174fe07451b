"""Scans of a target along coordinates, sign flips and mixture components, which yield starts for the mode search."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.node import Node, walk_graph
from posteriori.distributions.base import SupportKind
from posteriori.inference.target.breakpoints import refine_trial_points
from posteriori.inference.target.target import Target
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.numerics.adaptive_quadrature import MAX_LOG_MASS_GAP_NATS
from posteriori.utils.arrays import Array

# The most coordinates scanned around a mode; trades the probability of missing another mode against time.
MAX_SCANNED_COORDINATES = 24
# Up to this number of subproblems, denser trial points cost little.
MAX_SMALL_SUBPROBLEM_COUNT = 16


@lru_cache(8)
def make_geometric_offsets(resolution: int) -> Array:
    """Return a symmetric column of offsets in scale units, sinh-spaced up to 10 and geometric up to 1e30."""
    inner_offsets = np.sinh(np.linspace(0, 3, 3 * resolution + 1))
    positive_offsets = np.concatenate(
        [inner_offsets, np.geomspace(10, 1e4, 3 * resolution + 1)[1:], np.geomspace(1e4, 1e30, 14)[1:]]
    )
    return np.concatenate([-positive_offsets[:0:-1], positive_offsets])[:, None]


# Breakpoint hints per unit of resolution. There may be one hint per data row, so they are thinned.
HINTS_PER_RESOLUTION = 16
# The most breakpoint hints among the trial points; bounds their cost at a high resolution.
MAX_HINT_COUNT = 256


def make_trial_points(
    target: Target,
    axis: int,
    position: Array,
    subproblem_indices: Array,
    resolution: int,
    local_scale: Array | None = None,
) -> Array:
    """Return sorted abscissae along `axis`, with shape (point_count, column_count).

    They cover the prior, the breakpoint hints, the coordinate bounds and, given `local_scale`, the neighborhood of
    `position` (dimension, column_count). Hints that depend on a NaN coordinate of `position` are omitted.
    """
    prior_location, prior_scale = target.prior_location_scale
    candidates = [
        prior_location[axis, subproblem_indices]
        + prior_scale[axis, subproblem_indices] * make_geometric_offsets(resolution)
    ]
    max_hint_count = min(HINTS_PER_RESOLUTION * resolution, MAX_HINT_COUNT)
    candidates.append(
        target.evaluate_breakpoint_hints(target.get_variable_index(axis), position, subproblem_indices, max_hint_count)
    )
    if local_scale is not None:
        # The local grid omits the outermost offsets, which the prior grid covers.
        candidates.append(position[axis] + local_scale * make_geometric_offsets(1)[10:-10])
    low, high = target.coordinate_bounds[axis]
    candidates.append(target.coordinate_bounds[axis, :, None].repeat(len(subproblem_indices), 1))
    return np.sort(np.minimum(np.fmax(np.concatenate(candidates), low), high), axis=0)


# A smaller relative change of the log density is treated as rounding.
LOG_DENSITY_RTOL = 1e-9
# Trial points that are relatively closer than this are treated as duplicates.
ABSCISSA_RTOL = 1e-12


def _find_local_maxima(abscissae: Array, values: Array) -> tuple[Array, Array]:
    """Return a mask of the interior local maxima along axis 0, and the gap from each point to the next."""
    gaps, increments = abscissae[1:] - abscissae[:-1], values[1:] - values[:-1]
    is_maximum = np.zeros(values.shape, bool)
    rounding_error = LOG_DENSITY_RTOL * (1 + np.abs(values[1:-1]))
    # Duplicate points repeat a value, so each is compared with the nearest distinct point on either side.
    interval_indices = np.arange(len(increments))[:, None]
    is_distinct = gaps > ABSCISSA_RTOL * np.abs(abscissae[1:])
    previous_increments = increments[
        np.maximum.accumulate(is_distinct * interval_indices, axis=0), np.arange(increments.shape[1])
    ]
    is_maximum[1:-1] = (
        is_distinct[1:] & (previous_increments[:-1] > rounding_error) & (increments[1:] <= rounding_error)
    )
    return is_maximum, np.concatenate([gaps, gaps[-1:]])


class CoordinateScan(NamedTuple):
    """Candidate starts for Newton's method, with two diagnostics for each subproblem that was scanned."""

    position: Array
    value: Array
    gap: Array
    subproblem_indices: Array
    is_divergent: Array
    is_multimodal: Array


# The resolution of `make_trial_points` for a few one-dimensional subproblems, where the scan is the whole search.
FINE_SCAN_RESOLUTION = 8
# The resolution of `make_trial_points` for scans in several dimensions or of many subproblems.
DEFAULT_SCAN_RESOLUTION = 3
# The resolution of `make_trial_points` for rescanning an oscillating density, whose highest peak may be narrow.
OSCILLATION_SCAN_RESOLUTION = 1000
# A scan that finds more local maxima than this may have undersampled an oscillation.
MAX_RESOLVED_MAXIMA = 2
# Farther than this along a log axis, a low local maximum is attributed to rounding.
MAX_LOG_AXIS_DISTANCE = 30


def scan_coordinate(
    target: Target, axis: int, position: Array, scale: Array | None, subproblem_indices: Array, resolution: int = 0
) -> CoordinateScan:
    """Find the local maxima along `axis` through `position`, omitting those within `scale / 2` of it."""
    is_small_batch = target.subproblem_count <= MAX_SMALL_SUBPROBLEM_COUNT
    abscissae = make_trial_points(
        target,
        axis,
        position,
        subproblem_indices,
        resolution or (FINE_SCAN_RESOLUTION if is_small_batch and target.dimension == 1 else DEFAULT_SCAN_RESOLUTION),
        scale,
    )
    abscissae = refine_trial_points(target, axis, position, subproblem_indices, abscissae)[0]
    points = np.repeat(position[:, None], len(abscissae), 1)
    points[axis] = abscissae
    values = target.log_density(points, subproblem_indices)
    is_candidate, gaps = _find_local_maxima(abscissae, values)
    is_multimodal = is_candidate.sum(0) > MAX_RESOLVED_MAXIMA
    # The density oscillates, and its highest peak may be narrow.
    if is_multimodal.any() and is_small_batch and not resolution:
        return scan_coordinate(target, axis, position, scale, subproblem_indices, OSCILLATION_SCAN_RESOLUTION)._replace(
            is_multimodal=is_multimodal
        )
    is_candidate[values.argmax(0), np.arange(len(subproblem_indices))] = True
    is_candidate &= values > -np.inf
    if scale is not None:
        is_candidate &= np.abs(abscissae - position[axis]) > scale / 2
        if target.is_logarithmic[axis]:
            is_candidate &= (np.abs(abscissae - position[axis]) < MAX_LOG_AXIS_DISTANCE) | (
                values > values.max(0) - 3 * MAX_LOG_MASS_GAP_NATS
            )
    is_divergent = np.zeros(len(subproblem_indices), bool)
    if not target.unconstrained.problem.is_proper:
        is_divergent = _has_divergent_tail(abscissae, values) | _has_divergent_tail(abscissae[::-1], values[::-1])
    return CoordinateScan(
        points[:, is_candidate],
        values[is_candidate],
        gaps[is_candidate],
        subproblem_indices[is_candidate.nonzero()[1]],
        is_divergent,
        is_multimodal,
    )


@lru_cache(64)
def may_have_sign_symmetry(unconstrained: UnconstrainedProblem) -> bool:
    """Return True if signed variables are multiplied together or enter a periodic function.

    A mode may then have a symmetric copy that differs in several coordinates, which no coordinate scan finds.
    """
    signed_coordinates = {
        block.coordinate
        for block in unconstrained.transformed
        if block.variable.distribution.support_kind is not SupportKind.CORRELATION_MATRIX
    }
    signed_coordinates -= {
        block.coordinate for block in unconstrained.transformed if block.transform.value.bounds[0] >= 0
    }

    def is_signed(node: Node) -> bool:
        return not node.placeholders.isdisjoint(signed_coordinates) and not (node.bounds[0] >= 0 or node.bounds[1] <= 0)

    return any(
        node.traits.is_periodic or (node.op in ("mul", "div", "dot") and all(map(is_signed, node.args)))
        for node in walk_graph([unconstrained.log_density], lambda node: node.placeholders)
        if node.placeholders
    )


def find_sign_symmetric_modes(
    target: Target, position: Array, subproblem_indices: Array, min_barrier_nats: float = 1.0
) -> CoordinateScan:
    """Return the sign flips of `position` whose log density exceeds that of the midpoint by `min_barrier_nats`.

    The flips cover one or two coordinates, one or two variables, and all coordinates. Log coordinates never flip.
    """
    variable_masks = np.zeros((len(target.slices), target.dimension))
    for row, coordinate_slice in zip(variable_masks, target.slices):
        row[coordinate_slice] = 1.0
    flip_masks = [np.ones((1, target.dimension))]
    for masks in (
        np.eye(min(target.dimension, MAX_SCANNED_COORDINATES), target.dimension),
        variable_masks[:MAX_SCANNED_COORDINATES],
    ):
        first, second = np.triu_indices(len(masks))
        flip_masks.append(np.maximum(masks[first], masks[second]))
    allowed_masks = np.concatenate(flip_masks) * ~target.is_logarithmic
    flips = np.array(sorted({row.tobytes(): row for row in allowed_masks}.values(), key=np.sum)).T[..., None]
    points = position[:, None] * (1 - 2 * flips)
    values = target.log_density(points, subproblem_indices)
    is_separated = values > target.log_density(position[:, None] * (1 - flips), subproblem_indices) + min_barrier_nats
    all_false = np.zeros(len(subproblem_indices), bool)
    return CoordinateScan(
        points[:, is_separated],
        values[is_separated],
        values[is_separated],
        subproblem_indices[is_separated.nonzero()[1]],
        all_false,
        all_false,
    )


def scan_component_centers(target: Target, position: Array, subproblem_indices: Array) -> list[CoordinateScan]:
    """Return starts with a whole array at each component of its mixture prior, which no coordinate scan reaches."""
    scans, all_false = [], np.zeros(len(subproblem_indices), bool)
    for variable_index, program in target.unconstrained.component_center_programs:
        for center in target.run_program(program, position[:, None], subproblem_indices):
            point = position.copy()
            point[target.slices[variable_index]] = center.reshape(-1, center.shape[-1])
            values = target.log_density(point[:, None], subproblem_indices)[0]
            is_feasible = values > -np.inf
            scans.append(
                CoordinateScan(
                    point[:, is_feasible],
                    values[is_feasible],
                    values[is_feasible],
                    subproblem_indices[is_feasible],
                    all_false,
                    all_false,
                )
            )
    return scans


# A tail integral is treated as divergent if its log mass per unit of log distance decreases by less than this.
DIVERGENCE_TOLERANCE_NATS = 1e-3


def _has_divergent_tail(abscissae: Array, values: Array) -> Array:
    """Return, per column, whether the mass per doubling of the distance has not decreased at the last point."""
    inner_offset = np.maximum((np.abs(abscissae[::-1]) < 0.5 * np.abs(abscissae[-1])).argmax(0), 1)
    columns = np.arange(values.shape[1])
    log_mass = values + np.log(np.abs(abscissae))
    return np.isfinite(log_mass[-1]) & (
        log_mass[-1] >= log_mass[-1 - inner_offset, columns] - DIVERGENCE_TOLERANCE_NATS
    )
