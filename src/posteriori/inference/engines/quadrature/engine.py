"""Quadrature in up to three dimensions: a trapezoid grid for one smooth mode, otherwise nested adaptive panels."""

from __future__ import annotations

import numpy as np

from posteriori.errors import EngineFailure
from posteriori.inference.engines.base import EngineResult, PointBlock, make_improper_failure
from posteriori.inference.engines.cost_model import estimate_point_cost
from posteriori.inference.engines.quadrature import rounding, trapezoid
from posteriori.inference.engines.quadrature.nested import EvaluationBudgetExceeded, NestedQuadrature
from posteriori.inference.optimization.coordinate_scan import MAX_SMALL_SUBPROBLEM_COUNT
from posteriori.inference.optimization.mode_search import ModeSearchResult, find_modes
from posteriori.inference.target.target import Target
from posteriori.inference.target.transforms import MAX_COORDINATE, MAX_EXP_COORDINATE
from posteriori.numerics import adaptive_quadrature
from posteriori.numerics.adaptive_quadrature import Panels
from posteriori.numerics.newton import scale_offsets
from posteriori.numerics.segments import EPSILON, rank_within_segments, sorted_unique, sum_segments, zero_nonfinite
from posteriori.utils.arrays import Array

NESTED_COST_BUDGET = 1.5e9  # scalar operations of nested quadrature per batch element: a few seconds
# Subproblems that nested quadrature integrates at once; bounds memory.
SUBPROBLEMS_PER_CHUNK = 256


# The default tolerance of quadrature in one or two dimensions, in posterior sds.
DEFAULT_TOLERANCE = 1e-6
# The default tolerance in three dimensions, in posterior sds. The cost of each digit grows with the dimension.
DEFAULT_3D_TOLERANCE = 1e-4


def get_default_tolerance(dimension: int) -> float:
    return DEFAULT_TOLERANCE if dimension < 3 else DEFAULT_3D_TOLERANCE


# The tolerance that one-dimensional integration aims for, in posterior sds. Extra digits cost almost nothing there, and
# save later queries a second fit.
INTERNAL_1D_TOLERANCE = 1e-9


def _choose_internal_tolerance(target: Target, tolerance: float) -> float:
    """Return the tolerance that the integration aims for, which may be tighter than the one that is reported."""
    return (
        min(tolerance, INTERNAL_1D_TOLERANCE)
        if target.dimension == 1 and target.subproblem_count <= MAX_SMALL_SUBPROBLEM_COUNT
        else tolerance
    )


def solve(target: Target, tolerance: float, grid_only: bool = False) -> EngineResult:
    """Integrate every subproblem to `tolerance` in posterior sds. With `grid_only`, skip nested quadrature."""
    modes = find_modes(target)
    result = EngineResult(
        np.full(target.subproblem_count, np.nan),
        np.full(target.subproblem_count, np.nan),
        np.full(target.subproblem_count, tolerance),
        [],
    )
    result.notes.append("one mode, proved" if target.is_concave else "modes searched for")
    is_pending = modes.divergent_axis < 0
    result.failures = {
        int(subproblem_index): make_improper_failure(target, modes.divergent_axis[subproblem_index])
        for subproblem_index in np.flatnonzero(~is_pending)
    }
    grid_indices = np.flatnonzero(_is_grid_suitable(target, modes))
    grid_results = []
    if len(grid_indices):
        grid_results = trapezoid.integrate_on_grid(
            target, modes.best_mode.select(grid_indices), grid_indices, _choose_internal_tolerance(target, tolerance)
        )
    for grid_result in grid_results:
        solved_indices = grid_result.subproblem_indices
        result.log_mass[solved_indices] = grid_result.log_mass
        result.error[solved_indices] = grid_result.error
        result.error_bound[solved_indices] = np.maximum(tolerance, 2 * grid_result.rounding_error)
        result.point_blocks.append(grid_result.point_block)
        is_pending[solved_indices] = False
    pending_indices = np.flatnonzero(is_pending)
    if grid_only:
        result.failures.update(
            dict.fromkeys(
                pending_indices.tolist(),
                EngineFailure(f"the trapezoid grid did not converge to tolerance={tolerance:g}"),
            )
        )
        return result
    for start in range(0, len(pending_indices), SUBPROBLEMS_PER_CHUNK):
        _integrate_nested(target, modes, pending_indices[start : start + SUBPROBLEMS_PER_CHUNK], tolerance, result)
    return result


def _is_grid_suitable(target: Target, modes: ModeSearchResult) -> Array:
    """Return a mask of the subproblems with a single smooth mode."""
    # In one dimension, panels are cheap and handle kinks exactly. In more dimensions the grid is tried anyway, because
    # a kink that affects the result prevents its convergence.
    is_nonsmooth = target.unconstrained.has_indicator_constraints or (
        target.dimension == 1 and bool(target.unconstrained.nonsmooth_points)
    )
    is_suitable = (
        modes.best_mode.converged
        & (modes.divergent_axis < 0)
        & ~(modes.is_multimodal & (target.dimension < 3))
        & (not is_nonsmooth)
    )
    is_suitable[modes.secondary_subproblems] = False
    return is_suitable


# The most secondary modes used per subproblem; each adds trial points to every inner integral.
MAX_SECONDARY_MODES = 16
# Offsets, in sds, of the trial points around each mode. In three dimensions only the mode is used, to save time.
MODE_OFFSETS_SDS = [-8.0, -3.0, 0.0, 3.0, 8.0]
# The fixed overhead per point, in scalar operations.
POINT_OVERHEAD_COST = 30
# Multiplies NESTED_COST_BUDGET in one or two dimensions, where nested quadrature is more likely to finish.
LOW_DIMENSION_BUDGET_FACTOR = 8


def _build_nested_quadrature(
    target: Target, modes: ModeSearchResult, subproblem_indices: Array, tolerance: float
) -> NestedQuadrature:
    """Return a nested quadrature with an evaluation budget, and with trial points around each subproblem's modes."""
    mode_sets = [modes.best_mode]
    ranks = rank_within_segments(modes.secondary_modes.value, modes.secondary_subproblems)
    for rank in range(min(ranks.max(initial=-1) + 1, MAX_SECONDARY_MODES)):
        mode_set = type(modes.best_mode)(*(field.copy() for field in modes.best_mode))
        for field, secondary_field in zip(mode_set, modes.secondary_modes.select(ranks == rank)):
            field[..., modes.secondary_subproblems[ranks == rank]] = secondary_field
        mode_sets.append(mode_set)
    offsets = np.array(MODE_OFFSETS_SDS if target.dimension < 3 else [0.0])[:, None]
    mode_points = [
        mode.position[:, None] + np.sqrt(np.square(mode.scale_factor).sum(1))[:, None] * offsets for mode in mode_sets
    ]
    batch_size = len(sorted_unique(target.batch_indices[subproblem_indices]))
    budget = (
        NESTED_COST_BUDGET * batch_size / (estimate_point_cost(target.unconstrained, target.data) + POINT_OVERHEAD_COST)
    )
    return NestedQuadrature(
        target,
        tolerance,
        budget * (1 if target.dimension == 3 else LOW_DIMENSION_BUDGET_FACTOR),
        zero_nonfinite(np.concatenate(mode_points, 1)),
        rounding.compute_coordinate_offsets(target, modes.best_mode.position, np.arange(target.subproblem_count)),
    )


# The mass near the coordinate bounds must be this many times smaller than the tolerance.
TOLERANCE_PER_TAIL_MASS = 100
# The reported error is at least this many units in the last place of the coordinates and of the log density.
MIN_ROUNDING_ULPS = 2


def _integrate_nested(
    target: Target, modes: ModeSearchResult, subproblem_indices: Array, tolerance: float, result: EngineResult
) -> None:
    """Integrate these subproblems by nested adaptive quadrature, and record their points or failures in `result`."""
    quadrature = _build_nested_quadrature(
        target, modes, subproblem_indices, _choose_internal_tolerance(target, tolerance)
    )
    evaluation_budget = quadrature.evaluation_budget
    try:
        outermost = quadrature.integrate_axis(np.zeros((0, len(subproblem_indices))), subproblem_indices)
        quadrature.evaluation_budget = np.inf
        blocks = quadrature.collect_point_blocks(outermost, subproblem_indices)
    except EvaluationBudgetExceeded:
        failure = EngineFailure(
            f"nested quadrature used its budget of {evaluation_budget:.2g} density evaluations, or its limit on "
            f"trial points, before reaching tolerance={tolerance:g}"
        )
        result.failures.update(dict.fromkeys(subproblem_indices.tolist(), failure))
        return
    result.log_mass[subproblem_indices] = outermost.log_integral
    result.error[subproblem_indices] = outermost.error
    result.point_blocks += [block for block in blocks if block.weights.size]
    tail_mass, underflow_mass, relative_position = _measure_extreme_mass(target, blocks)
    axis_spacings = rounding.measure_relative_spacing(target, blocks, quadrature.coordinate_offsets)
    relative_spacing = axis_spacings.max(0)[subproblem_indices]
    rounding_error = 32 * (
        EPSILON * (np.abs(zero_nonfinite(outermost.log_integral)) + relative_position[subproblem_indices])
        + relative_spacing
    )
    # The embedded rule shares its nodes, so its error estimate excludes the rounding error of the nodes and their log
    # densities.
    min_error = MIN_ROUNDING_ULPS * (EPSILON * np.abs(zero_nonfinite(outermost.log_integral)) + relative_spacing)
    result.error_bound[subproblem_indices] = np.maximum(
        np.maximum(tolerance, min_error), np.minimum(rounding_error, outermost.error)
    )
    has_mass_at_bounds = (tail_mass[:, subproblem_indices] > tolerance / TOLERANCE_PER_TAIL_MASS).any(0)
    for subproblem_index in subproblem_indices[
        has_mass_at_bounds | ~(outermost.error <= result.error_bound[subproblem_indices])
    ].tolist():
        result.failures[subproblem_index] = _diagnose_failure(
            target,
            tail_mass[:, subproblem_index],
            underflow_mass[:, subproblem_index],
            result.error[subproblem_index],
            tolerance,
        )
    # Mass at the bound of one coordinate may lie on a ridge that is unresolved in another, far from the bulk of the
    # posterior.
    is_unresolved = (relative_spacing > rounding.MAX_RELATIVE_SPACING) & ~has_mass_at_bounds
    for subproblem_index in subproblem_indices[is_unresolved].tolist():
        if subproblem_index not in result.failures or not result.failures[subproblem_index].is_final:
            axis = int(axis_spacings[:, subproblem_index].argmax())
            result.failures[subproblem_index] = rounding.make_resolution_failure(target, axis)


# An integral is taken to diverge if more than this fraction of its mass is at a bound.
MIN_DIVERGENT_MASS = 0.5
# The smallest error estimate of a divergent integral. An integrable singularity has its mass at a bound too, but
# converges to a smaller error.
MIN_DIVERGENT_ERROR = 1e-3


def _diagnose_failure(
    target: Target, tail_mass: Array, underflow_mass: Array, error: float, tolerance: float
) -> EngineFailure:
    """Return the cause of one subproblem's failure. Both masses have shape (dimension,)."""
    axis = int(tail_mass.argmax())
    if tail_mass[axis] > MIN_DIVERGENT_MASS and not target.unconstrained.problem.is_proper:
        return make_improper_failure(target, axis)
    if underflow_mass.max() > MIN_DIVERGENT_MASS and error > MIN_DIVERGENT_ERROR:
        name = target.get_variable_name(int(underflow_mass.argmax()))
        return EngineFailure(
            f"the posterior is not normalizable: the likelihood grows without bound as {name} nears its limit",
            f"The model may fit the data exactly. Keep {name} away from that limit, for instance by a LogNormal prior.",
            is_final=True,
        )
    if tail_mass[axis] > tolerance / TOLERANCE_PER_TAIL_MASS:
        name = target.get_variable_name(axis)
        # If the integral did not converge either, the mass may be rounding error on a ridge that a sampler avoids.
        return EngineFailure(
            f"the posterior of {name} has a tail that exceeds the floating-point range",
            f"Give {name} a prior with a lighter tail.",
            is_final=bool(error < MIN_DIVERGENT_ERROR),
        )
    return EngineFailure(f"the error estimate stalled at {error:.1e}, above tolerance={tolerance:g}")


# Below this log coordinate, a variable is numerically at its bound.
UNDERFLOW_LOG_COORDINATE = -100


def _measure_extreme_mass(target: Target, blocks: list[PointBlock]) -> tuple[Array, Array, Array]:
    """Return three diagnostics of each subproblem.

    They are the mass near the bounds of each coordinate and the mass where a log coordinate is close to underflow, both
    with shape (dimension, subproblem_count), and the mean ratio of position to panel width, which scales the rounding
    error.
    """
    tail_mass = np.zeros((target.dimension, target.subproblem_count))
    relative_position = np.zeros(target.subproblem_count)
    underflow_mass = tail_mass.copy()
    tail_bounds = np.where(
        target.coordinate_bounds == MAX_EXP_COORDINATE,
        MAX_EXP_COORDINATE / 2,
        target.coordinate_bounds / np.where(abs(target.coordinate_bounds) == MAX_COORDINATE, 1e3, 10),
    )
    for block in blocks:
        points = block.get_coordinates(slice(None))
        is_in_tail = (points < tail_bounds[:, :1, None]) | (points > tail_bounds[:, 1:, None])
        tail_mass += sum_segments((block.weights * is_in_tail).sum(1), block.segment_ids, target.subproblem_count)
        underflow_mass += sum_segments(
            (block.weights * (points < UNDERFLOW_LOG_COORDINATE)).sum(1), block.segment_ids, target.subproblem_count
        )
        relative_position += sum_segments(
            block.weights.sum(0) * np.abs(points[-1]).max(0) / (np.ptp(points[-1], axis=0) + 1e-300),
            block.segment_ids,
            target.subproblem_count,
        )
    return tail_mass, underflow_mass * target.is_logarithmic[:, None], relative_position


def compute_marginal_density(target: Target, tolerance: float) -> Panels | None:
    """Return the marginal density of the first coordinate of each subproblem, or None if it misses `tolerance`."""
    modes, subproblem_indices = find_modes(target), np.arange(target.subproblem_count)
    grid_results = (
        trapezoid.integrate_on_grid(target, modes.best_mode, subproblem_indices, tolerance)
        if _is_grid_suitable(target, modes).all()
        else []
    )
    if sum(len(grid_result.subproblem_indices) for grid_result in grid_results) == target.subproblem_count:
        for refinement_factor in (1, 2):
            marginal = _marginalize_on_grid(target, modes, grid_results, tolerance, refinement_factor)
            if (marginal.error <= tolerance).all():
                return marginal
    try:
        marginal = _build_nested_quadrature(target, modes, subproblem_indices, tolerance / 10).integrate_axis(
            np.zeros((0, target.subproblem_count)), subproblem_indices
        )
    except EvaluationBudgetExceeded:
        return None
    return marginal if (marginal.error <= tolerance).all() else None


# Initial panel edges around the mode, clipped to the extent of the grid.
PANEL_EDGES_SDS = [-1e9, -1e5, -1e3, -100, -30, -12, -6, -2.5, 0, 2.5, 6, 12, 30, 100, 1e3, 1e5, 1e9]


def _marginalize_on_grid(
    target: Target,
    modes: ModeSearchResult,
    grid_results: list[trapezoid.GridResult],
    tolerance: float,
    refinement_factor: int,
) -> Panels:
    """Integrate adaptively along the first axis, with the converged grid on the others, refined by the given factor."""
    best_mode = trapezoid.triangularize_scale_factor(modes.best_mode)
    rules = [grid_result.rule for grid_result in grid_results]
    step = min(rule.step for rule in rules) / refinement_factor
    first_indices = (
        np.rint([np.multiply(rule.first_indices, rule.step / step) for rule in rules]).min(0).astype(int).tolist()
    )
    last_indices = (
        np.rint([np.multiply(rule.last_indices, rule.step / step) for rule in rules]).max(0).astype(int).tolist()
    )
    rule = trapezoid.TrapezoidRule(step, (0, *first_indices[1:]), (0, *last_indices[1:]), rules[0].sinh_scale)
    inner_nodes = trapezoid.build_grid_nodes(rule)
    grid_bounds = rule.to_abscissae(np.array([first_indices[0], last_indices[0]]))
    edge_z_scores = np.array(PANEL_EDGES_SDS)
    panel_edges = (
        best_mode.position[0]
        + np.abs(best_mode.scale_factor[0, 0]) * sorted_unique(edge_z_scores.clip(*grid_bounds))[:, None]
    )

    log_volume = np.log(np.diagonal(best_mode.scale_factor)[:, 1:]).sum(1) - np.log(step) * (target.dimension > 1)

    def integrate_inner(positions: Array, subproblem_indices: Array) -> tuple[Array, Array | float]:
        if target.dimension == 1:
            return target.log_density(positions[None], subproblem_indices), 0.0
        result = np.empty((2, positions.size))
        column_subproblems = np.tile(subproblem_indices, len(positions))
        chunk_size = max(4 * trapezoid.POINTS_PER_CHUNK // inner_nodes.abscissae.shape[1], 1)
        for start in range(0, len(column_subproblems), chunk_size):
            chunk = slice(start, start + chunk_size)
            chunk_modes = best_mode.select(column_subproblems[chunk])
            conditional_center = (
                chunk_modes.position
                + chunk_modes.scale_factor[:, 0]
                * (positions.ravel()[chunk] - chunk_modes.position[0])
                / chunk_modes.scale_factor[0, 0]
            )
            log_values = (
                target.log_density(
                    conditional_center[:, None] + scale_offsets(chunk_modes.scale_factor, inner_nodes.abscissae),
                    column_subproblems[chunk],
                )
                + inner_nodes.log_weights
            )
            log_scale = zero_nonfinite(log_values.max(0))
            weights = np.exp(log_values - log_scale)
            mass = weights.sum(0)
            result[:, chunk] = (
                log_scale + np.log(mass) + log_volume[column_subproblems[chunk]],
                np.abs((weights * inner_nodes.coarse_rule_ratio).sum(0) / (2 * mass) - 1),
            )
        return result[0].reshape(positions.shape), zero_nonfinite(result[1]).reshape(positions.shape)

    return adaptive_quadrature.integrate_adaptively(integrate_inner, panel_edges, tolerance / 100)
