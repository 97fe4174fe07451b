"""Multistart Newton search for all modes with non-negligible mass."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from posteriori.inference.optimization.coordinate_scan import (
    MAX_SCANNED_COORDINATES,
    MAX_SMALL_SUBPROBLEM_COUNT,
    CoordinateScan,
    find_sign_symmetric_modes,
    may_have_sign_symmetry,
    scan_component_centers,
    scan_coordinate,
)
from posteriori.inference.target.density_bounds import choose_split_count, get_bound_program
from posteriori.inference.target.target import Target
from posteriori.inference.target.unconstrained import MAX_QUADRATURE_DIMENSION
from posteriori.numerics.adaptive_quadrature import MAX_LOG_MASS_GAP_NATS
from posteriori.numerics.newton import LocalMaxima, MultistartPruner, maximize_newton
from posteriori.numerics.segments import argmax_segments, rank_within_segments
from posteriori.utils.arrays import Array

# The most Newton starts per subproblem and round; trades the probability of missing a mode against time.
MAX_STARTS_PER_ROUND = 12
# The most rounds of coordinate scans around the best mode; bounds the time of a search.
MAX_SCAN_ROUNDS = 4
# The default tolerance of a mode's position, in sds; enough to center a grid or a proposal.
DEFAULT_MODE_TOLERANCE_SDS = 0.1
# Finite differences are cheap if evaluating the density once at every start takes fewer scalar operations.
MAX_FINITE_DIFFERENCE_COST = 100_000


class ModeSearchResult(NamedTuple):
    """The modes of each subproblem of a target, with the diagnostics of the search."""

    best_mode: LocalMaxima  # one per subproblem; its value is -inf if no trial point had positive density
    secondary_modes: LocalMaxima  # the other modes with non-negligible mass
    secondary_subproblems: Array  # the subproblem index of each secondary mode
    divergent_axis: Array  # per subproblem, a coordinate along which the integral diverges, or -1
    is_multimodal: Array  # per subproblem, whether it has so many local maxima that some may have been missed


@lru_cache(32)
def _make_low_discrepancy_scores(dimension: int, point_count: int) -> tuple[Array, Array]:
    """Return approximate z-scores (dimension, point_count) by Roberts' additive recurrence, and neighbor indices."""
    # Fixed-point iteration for the generalized golden ratio, the root of x^(dimension + 1) = x + 1.
    ratio = 2.0
    for _ in range(30):
        ratio = (1 + ratio) ** (1 / (dimension + 1))
    unit_points = (0.5 + np.arange(point_count) * ratio ** -np.arange(1.0, dimension + 1)[:, None]) % 1
    gram = unit_points.T @ unit_points
    distance = np.diag(gram)[:, None] + np.diag(gram) - 2 * gram
    unit_points = 0.002 + 0.996 * unit_points
    return 0.7 * np.log(unit_points / (1 - unit_points)), np.argsort(distance, axis=1)[:, 1 : 2 * min(dimension, 4) + 5]


# Up to this dimension, finite differences replace the gradient if the cost is below MAX_FINITE_DIFFERENCE_COST.
MAX_FINITE_DIFFERENCE_DIMENSION = 5
# Up to this dimension, finite differences replace the gradient regardless of the cost of the density.
MAX_GRADIENT_FREE_DIMENSION = 3
# The tightest tolerance, in sds, for finite differences; a tighter one uses the exact gradient.
MIN_FINITE_DIFFERENCE_TOLERANCE_SDS = 1e-3


def maximize_from_starts(
    target: Target,
    start: Array,
    start_subproblems: Array,
    scale: Array | float,
    tolerance: float,
    pruner: MultistartPruner | None = None,
) -> LocalMaxima:
    """Run damped Newton maximization from each column of `start`, which has shape (dimension, start_count)."""
    # Finite differences take more evaluations than a gradient, but need no second graph or compilation.
    is_cheap = (
        target.dimension <= MAX_FINITE_DIFFERENCE_DIMENSION
        and len(start_subproblems) * target.unconstrained.density_program.estimate_cost(target.data)
        < MAX_FINITE_DIFFERENCE_COST
    )
    uses_gradient = (
        (target.dimension > MAX_GRADIENT_FREE_DIMENSION and not is_cheap)
        or tolerance < MIN_FINITE_DIFFERENCE_TOLERANCE_SDS
    ) and target.unconstrained.gradient_program is not None
    return maximize_newton(
        lambda points, start_indices: target.log_density(points, start_subproblems[start_indices]),
        (lambda points, start_indices: target.value_and_gradient(points, start_subproblems[start_indices]))
        if uses_gradient
        else None,
        start,
        np.minimum(scale, target.max_scales[:, None]) + np.zeros(start.shape),
        target.max_scales,
        tolerance,
        pruner=pruner,
    )


# Prior points at which the density is evaluated to choose starts. A large batch uses this many in total.
PRIOR_POINTS_PER_DIMENSION = 48
# The most prior points evaluated to choose starts; bounds their cost in high dimensions.
MAX_PRIOR_POINTS = 256
# The lower bound on the initial Newton scale, which would otherwise be zero at a duplicate trial point.
MIN_START_SCALE = 1e-9
# The most starts per subproblem in a one-dimensional search, whose single round replaces all the usual rounds.
MAX_SCAN_STARTS = 4 * MAX_STARTS_PER_ROUND


class _MultistartSearch:
    """The local maxima found so far for a target, with the subproblem of each and the diagnostics of the scans."""

    maxima: LocalMaxima
    maxima_subproblems: Array

    def __init__(self, target: Target, tolerance: float) -> None:
        self.target = target
        self.tolerance = tolerance
        # With a tight tolerance the search is for the global maximum; with a loose one, for the modes with mass.
        self.seeks_exact_maximum = tolerance < MIN_FINITE_DIFFERENCE_TOLERANCE_SDS
        self.subproblem_indices = np.arange(target.subproblem_count)
        self.prior_location, self.prior_scale = target.prior_location_scale
        self.divergent_axis = np.full(target.subproblem_count, -1)
        self.is_multimodal = np.zeros(target.subproblem_count, bool)
        can_prune = (
            target.subproblem_count == 1
            and target.unconstrained.problem.is_proper
            and tolerance >= DEFAULT_MODE_TOLERANCE_SDS
            and target.dimension > 1
        )
        self.pruner = MultistartPruner() if can_prune else None

    def start_from_single_point(self) -> None:
        """Maximize a concave density from the previous mode, or else from the prior location."""
        warm_start = self.target.warm_start
        start = warm_start[0] if warm_start else self.prior_location
        scale = np.minimum(self.prior_scale, 1.0)
        self.maxima = maximize_from_starts(self.target, start, self.subproblem_indices, scale, self.tolerance)
        self.maxima_subproblems = self.subproblem_indices

    def start_from_scan(self) -> None:
        """Maximize a one-dimensional density from the highest local maxima of a scan."""
        scan = scan_coordinate(self.target, 0, self.prior_location, None, self.subproblem_indices)
        self.is_multimodal = scan.is_multimodal
        self.divergent_axis[scan.is_divergent] = 0
        is_selected = _select_highest(scan.value, scan.subproblem_indices, MAX_SCAN_STARTS)
        # A subproblem without any candidate starts from its prior location.
        empty_indices = np.flatnonzero(np.bincount(scan.subproblem_indices, None, self.target.subproblem_count) == 0)
        start = np.hstack([scan.position[:, is_selected], self.prior_location[:, empty_indices]])
        scale = np.append(np.maximum(scan.gap[is_selected], MIN_START_SCALE), self.prior_scale[0, empty_indices])
        self.maxima_subproblems = np.append(scan.subproblem_indices[is_selected], empty_indices)
        self.maxima = maximize_from_starts(self.target, start, self.maxima_subproblems, scale, self.tolerance)

    def start_from_prior_points(self, extra_start_count: int) -> None:
        """Maximize from the low-discrepancy prior points that are higher than all their neighbors."""
        target = self.target
        point_count = PRIOR_POINTS_PER_DIMENSION
        if target.subproblem_count <= MAX_SMALL_SUBPROBLEM_COUNT:
            point_count = min(PRIOR_POINTS_PER_DIMENSION * target.dimension, MAX_PRIOR_POINTS)
        z_scores, neighbor_indices = _make_low_discrepancy_scores(target.dimension, point_count)
        points = target.make_initial_points(z_scores, self.subproblem_indices)
        values = target.log_density(points, self.subproblem_indices)
        is_start = (values > values[neighbor_indices].max(1)) | (np.arange(len(values))[:, None] == values.argmax(0))
        is_start[is_start] = _select_highest(values[is_start], is_start.nonzero()[1], MAX_STARTS_PER_ROUND)
        if extra_start_count:
            is_start |= values > np.sort(values, 0)[-extra_start_count - 1]
        self.maxima_subproblems = is_start.nonzero()[1]
        self.maxima = self._maximize(points[:, is_start], self.maxima_subproblems)

    def _maximize(self, start: Array, start_subproblems: Array) -> LocalMaxima:
        scale = self.prior_scale[:, start_subproblems]
        return maximize_from_starts(self.target, start, start_subproblems, scale, self.tolerance, self.pruner)

    def add_starts(self, start: Array, start_subproblems: Array) -> None:
        """Maximize from more starts, with shape (dimension, start_count), and record the results."""
        self.maxima = self.maxima.concatenate(self._maximize(start, start_subproblems))
        self.maxima_subproblems = np.append(self.maxima_subproblems, start_subproblems)

    def select_best_modes(self) -> LocalMaxima:
        return self.maxima.select(argmax_segments(self.maxima.value, self.maxima_subproblems))

    def _scan_around(self, best_mode: LocalMaxima, active_indices: Array) -> list[CoordinateScan]:
        """Collect candidates from coordinate scans, sign flips and mixture components, and update the diagnostics."""
        target, position = self.target, best_mode.position[:, active_indices]
        marginal_sds = np.sqrt(np.square(best_mode.scale_factor[..., active_indices]).sum(1))
        scans = [
            scan_coordinate(target, axis, position, marginal_sds[axis], active_indices)
            for axis in range(min(target.dimension, MAX_SCANNED_COORDINATES))
        ]
        for axis, scan in enumerate(scans):
            self.divergent_axis[active_indices[scan.is_divergent]] = axis
            self.is_multimodal[active_indices] |= scan.is_multimodal
        if not target.is_concave and may_have_sign_symmetry(target.unconstrained):
            scans.append(find_sign_symmetric_modes(target, position, active_indices))
        return scans + scan_component_centers(target, position, active_indices)

    def improve_by_scans(
        self,
    ) -> None:
        """Restart from the candidates around each best mode until it stops improving."""
        best_mode, active_indices = self.select_best_modes(), self.subproblem_indices
        for _ in range(MAX_SCAN_ROUNDS):
            scans = self._scan_around(best_mode, active_indices)
            start = np.concatenate([scan.position for scan in scans], -1)
            values = np.concatenate([scan.value for scan in scans])
            start_subproblems = np.concatenate([scan.subproblem_indices for scan in scans])
            is_selected = _select_highest(values, start_subproblems, MAX_STARTS_PER_ROUND)
            is_selected &= self.divergent_axis[start_subproblems] < 0
            if not is_selected.any():
                break
            self.add_starts(start[:, is_selected], start_subproblems[is_selected])
            previous_mode, best_mode = best_mode, self.select_best_modes()
            active_indices = np.flatnonzero(best_mode.value > previous_mode.value + self.tolerance)
            if not len(active_indices):
                break

    def add_branch_and_bound_starts(self) -> None:
        """Maximize in each basin that interval branch and bound finds and that has no known maximum."""
        target = self.target
        # A subclass evaluates a density other than that of the graph, to which the bounds do not apply.
        if (
            target.dimension > MAX_QUADRATURE_DIMENSION
            or type(target) is not Target
            or (self.divergent_axis >= 0).all()
        ):
            return
        program = get_bound_program(target.unconstrained, is_discrete_fixed=True)
        if program is None or not choose_split_count(target, program, target.dimension):
            return
        from posteriori.inference.optimization.box_search import find_missed_starts

        start, scale, start_subproblems = find_missed_starts(
            target, program, self.maxima, self.maxima_subproblems, self.seeks_exact_maximum
        )
        if len(start_subproblems):
            new_maxima = maximize_from_starts(target, start, start_subproblems, scale, self.tolerance)
            self.maxima = self.maxima.concatenate(new_maxima)
            self.maxima_subproblems = np.append(self.maxima_subproblems, start_subproblems)

    def refine_at_kinks(self) -> None:
        """Move each maximum of a non-smooth density onto its kink, if the exact position is required."""
        target = self.target
        if (
            self.seeks_exact_maximum
            and target.dimension <= MAX_QUADRATURE_DIMENSION
            and target.unconstrained.nonsmooth_points
        ):
            from posteriori.inference.optimization.kink_refinement import refine_maxima

            self.maxima = refine_maxima(target, self.maxima, self.maxima_subproblems)


def find_modes(
    target: Target,
    tolerance: float = DEFAULT_MODE_TOLERANCE_SDS,
    hints: tuple[Array, Array] | None = None,
    extra_start_count: int = 0,
) -> ModeSearchResult:
    """Find the modes of each subproblem by multistart Newton maximization, to `tolerance` in sds.

    A provably concave density needs one start. Otherwise the starts are points dispersed like the prior, the `hints`
    (positions and their subproblem indices), and the local maxima along each coordinate through the best mode so far.
    The `extra_start_count` highest prior points are starts too, even if a neighbor is higher. In up to three
    dimensions, interval branch and bound adds a start in each basin that these missed.
    """
    search = _MultistartSearch(target, tolerance)
    subproblem_indices = search.subproblem_indices
    is_proper = target.unconstrained.problem.is_proper
    hints = hints or target.warm_start
    if target.is_concave:
        search.start_from_single_point()
        if is_proper and search.maxima.converged.all():
            search.refine_at_kinks()
            no_indices = subproblem_indices[:0]
            no_modes = search.maxima.select(no_indices)
            return ModeSearchResult(search.maxima, no_modes, no_indices, search.divergent_axis, search.is_multimodal)
    elif target.dimension == 1:
        search.start_from_scan()
    else:
        search.start_from_prior_points(extra_start_count)
    if hints:
        search.add_starts(*hints)
    if target.dimension > 1 or target.is_concave:
        search.improve_by_scans()
    if not target.is_concave:
        search.add_branch_and_bound_starts()
    search.refine_at_kinks()
    best_mode = search.select_best_modes()

    divergent_axis = search.divergent_axis
    maxima, maxima_subproblems = search.maxima, search.maxima_subproblems
    if len(maxima_subproblems) > len(subproblem_indices):
        is_secondary = _is_secondary_mode(maxima, best_mode.select(maxima_subproblems))
    else:
        is_secondary = np.zeros(len(maxima_subproblems), bool)
    return ModeSearchResult(
        best_mode, maxima.select(is_secondary), maxima_subproblems[is_secondary], divergent_axis, search.is_multimodal
    )


def _select_highest(values: Array, segment_ids: Array, max_count: int) -> Array:
    """Return a mask of the `max_count` highest values in each segment."""
    return (
        rank_within_segments(values, segment_ids) < max_count if len(values) > max_count else np.ones(len(values), bool)
    )


# A maximum within this squared Mahalanobis distance (half an sd) of the best mode is the same mode.
MIN_SQUARED_MODE_DISTANCE = 0.25


def _is_secondary_mode(maxima: LocalMaxima, best_mode: LocalMaxima) -> Array:
    """Return a mask of the maxima that differ from their best mode and have non-negligible height or Laplace mass."""

    def estimate_log_mass(modes: LocalMaxima) -> Array:
        return modes.value + np.linalg.slogdet(modes.scale_factor.transpose(2, 0, 1))[1]

    offset = (maxima.position - best_mode.position).T[:, :, None]
    is_distinct = (
        np.square(np.linalg.pinv(best_mode.scale_factor.transpose(2, 0, 1), 1e-300) @ offset).sum((1, 2))
        > MIN_SQUARED_MODE_DISTANCE
    )
    return is_distinct & (
        np.maximum(estimate_log_mass(maxima) - estimate_log_mass(best_mode), maxima.value - best_mode.value)
        > -MAX_LOG_MASS_GAP_NATS
    )
