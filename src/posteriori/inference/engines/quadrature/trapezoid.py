"""The trapezoid rule on a product grid around a single mode, with a sinh map that extends it into the tails.

The rule converges exponentially for smooth densities, so it is tried first. The nodes with even indices form an
embedded rule with twice the step, which gives the error estimate.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from posteriori.inference.engines.base import PointBlock
from posteriori.inference.engines.quadrature.rounding import MAX_RELATIVE_SPACING, compute_coordinate_offsets
from posteriori.inference.optimization.coordinate_scan import MAX_SMALL_SUBPROBLEM_COUNT
from posteriori.inference.target.target import Target
from posteriori.numerics.newton import LocalMaxima, scale_offsets
from posteriori.numerics.segments import EPSILON
from posteriori.utils.arrays import Array
from posteriori.utils.threads import parallel_map, serial_matmul

# The largest fraction of the weight in an outermost layer of the grid; multiplied by 1e3 in three dimensions.
MAX_EDGE_WEIGHT = 1e-13
# The most grid points, by dimension. A subproblem that needs more falls back to nested quadrature.
MAX_GRID_POINTS = {1: 3_000, 2: 70_000, 3: 1_200_000}
# Rows of (largest departure from a Gaussian log density at 3 sds, initial step, sinh scale).
INITIAL_RULE_PARAMETERS = ((1.5, 0.42, 5.0), (6.0, 0.26, 3.0), (math.inf, 0.16, 2.0))
# The largest distance of a node from the mode before the sinh map, which is about 1e9 sds after it.
MAX_GRID_EXTENT = 60.0
# Grid points evaluated at once over a batch; bounds memory.
POINTS_PER_CHUNK = 1 << 17
# Weights with a smaller logarithm are set to zero, because arithmetic near underflow is slow.
MIN_LOG_WEIGHT = -200.0
TRIAL_RADII_SDS = np.array([3, 7, 8.5, 10, 13, 17, 24, 36, 60, 150])  # distances at which the tails are measured


class TrapezoidRule(NamedTuple):
    """Nodes at the sinh map of `step * k`, for k from `first_indices` to `last_indices` on each axis."""

    step: float
    first_indices: tuple[int, ...]
    last_indices: tuple[int, ...]
    sinh_scale: float = 3.0  # sds within which the grid is nearly even

    def to_abscissae(self, grid_indices: Array) -> Array:
        return self.sinh_scale * np.sinh(self.step / self.sinh_scale * grid_indices)

    def to_grid_index(self, z_scores: Array) -> Array:
        return self.sinh_scale / self.step * np.arcsinh(z_scores / self.sinh_scale)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(last - first + 1 for first, last in zip(self.first_indices, self.last_indices))


class GridNodes(NamedTuple):
    """The nodes of a trapezoid rule in standardized coordinates, with their weights."""

    abscissae: Array  # (dimension, points)
    log_weights: Array
    coarse_rule_ratio: Array  # the factor that turns the weights into those of twice the step
    # `coarse_rule_ratio` inflated in the outermost layer, so that a large integrand there increases the error.
    embedded_rule_ratio: Array
    moment_matrix: Array  # rows that give the mass, first and second moments, under this rule and then the coarse one


# Multiplies the error weight of the outermost layer of the grid, to account for the omitted tail.
EDGE_ERROR_FACTOR = 20


@lru_cache(32)
def build_grid_nodes(rule: TrapezoidRule) -> GridNodes:
    grid_indices = np.stack(
        [
            axis.ravel()
            for axis in np.meshgrid(*map(np.arange, rule.first_indices, np.add(rule.last_indices, 1)), indexing="ij")
        ]
    )
    z_scores = rule.to_abscissae(grid_indices)
    coarse_ratio = np.prod(2.0 * (grid_indices % 2 == 0), axis=0)
    embedded_ratio = coarse_ratio + EDGE_ERROR_FACTOR * (
        np.equal(rule.first_indices, grid_indices.T) | np.equal(rule.last_indices, grid_indices.T)
    ).any(1)
    monomials = np.vstack([np.ones(grid_indices.shape[1]), z_scores, z_scores * z_scores])
    return GridNodes(
        z_scores,
        np.log(rule.step * np.hypot(1, z_scores / rule.sinh_scale)).sum(0)[:, None],
        coarse_ratio[:, None],
        embedded_ratio[:, None],
        np.vstack([monomials, monomials * coarse_ratio]),
    )


class GridResult(NamedTuple):
    """The subproblems that converged under one rule."""

    subproblem_indices: Array
    log_mass: Array
    error: Array
    rounding_error: Array
    point_block: PointBlock
    rule: TrapezoidRule


def _make_grid_getter(mode: LocalMaxima, z_scores: Array) -> Callable[[Array | slice], Array]:
    """Return a function that maps the standardized nodes to the coordinates of the selected subproblems."""
    return lambda column_indices: (
        mode.position[:, None, column_indices] + scale_offsets(mode.scale_factor[..., column_indices], z_scores)
    )


def triangularize_scale_factor(mode: LocalMaxima) -> LocalMaxima:
    """Return `mode` with a lower-triangular factor of the same covariance, so that only axis 0 moves coordinate 0."""
    if len(mode.position) == 1:
        return mode
    lower_factor = np.asarray(np.linalg.qr(mode.scale_factor.T, mode="r")).T
    return mode._replace(scale_factor=lower_factor * np.sign(np.diagonal(lower_factor).T))


@lru_cache(3)
def _make_trial_rays(dimension: int) -> Array:
    """Return points on rays from the origin, with shape (dimension, direction_count, radius_count)."""
    steps = (-2, -1, 0, 1, 2) if dimension == 2 else (-1, 0, 1)
    rays = np.array(
        [direction for direction in itertools.product(steps, repeat=dimension) if math.gcd(*direction) == 1]
    ).T
    return (rays / np.linalg.norm(rays, axis=0))[..., None] * TRIAL_RADII_SDS


def _get_max_edge_weight(dimension: int) -> float:
    return MAX_EDGE_WEIGHT * (1e3 if dimension == 3 else 1)


# The initial rule for a few one-dimensional subproblems, where an oversized grid costs less than measuring the tails.
DEFAULT_1D_RULE = TrapezoidRule(0.2, (-60,), (60,))
# At most this many subproblems are measured to choose the initial rule.
TRIAL_SUBPROBLEM_COUNT = 32
# The longest initial grid step, in sds; a longer one would rarely converge in the first pass.
MAX_INITIAL_STEP = 0.62
# The initial grid extends at least this many sds from the mode in each direction.
MIN_GRID_RADIUS_SDS = 6


def _choose_initial_rule(
    target: Target, mode: LocalMaxima, subproblem_indices: Array, tolerance: float
) -> TrapezoidRule:
    """Choose the step from the departure from a Gaussian, and the extent from the decay of the tails.

    The choice only saves passes: the rule must still pass the convergence tests.
    """
    dimension = target.dimension
    if dimension == 1 and len(subproblem_indices) <= MAX_SMALL_SUBPROBLEM_COUNT:
        return DEFAULT_1D_RULE
    trial_slice = slice(0, len(subproblem_indices), len(subproblem_indices) // TRIAL_SUBPROBLEM_COUNT + 1)
    z_scores = _make_trial_rays(dimension)
    values = (
        target.log_density(
            _make_grid_getter(mode, z_scores.reshape(dimension, -1))(trial_slice), subproblem_indices[trial_slice]
        )
        - mode.value[trial_slice]
    )
    values = values.reshape(*z_scores.shape[1:], -1)
    # Use the 7/8 quantile over the subproblems; the others may need a second pass.
    quantile_index = values.shape[-1] * 7 // 8
    departure = np.sort(np.abs(values[:, 0] + TRIAL_RADII_SDS[0] ** 2 / 2).max(0))[quantile_index]
    step, sinh_scale = next(rule for limit, *rule in INITIAL_RULE_PARAMETERS if not departure > limit)
    # A loose tolerance allows a longer step, and a tight one needs a shorter step.
    step *= 2 if tolerance >= 1e-4 else 0.7 if tolerance < 1e-6 else 1.15 if dimension == 1 else 1
    rule = TrapezoidRule(min(step, MAX_INITIAL_STEP), (), (), sinh_scale)
    has_mass = values + dimension * np.log(TRIAL_RADII_SDS / 8)[:, None] > math.log(_get_max_edge_weight(dimension))
    radius_indices = np.sort((has_mass * np.arange(1, len(TRIAL_RADII_SDS) + 1)[:, None]).max(1), axis=1)[
        :, quantile_index
    ]
    end_points = z_scores[:, np.arange(len(radius_indices)), radius_indices.clip(1, len(TRIAL_RADII_SDS) - 1)]
    lower_counts, upper_counts = (
        np.ceil(rule.to_grid_index(np.maximum((sign * end_points).max(1), MIN_GRID_RADIUS_SDS)) + 1).astype(int)
        for sign in (-1, 1)
    )
    # The predicted grid is too large, so start from a coarse grid, which `_refine_grid` resizes.
    if np.prod(lower_counts + upper_counts + 1) > MAX_GRID_POINTS[dimension] / 4:
        return TrapezoidRule(0.6, (-12,) * dimension, (12,) * dimension)
    return rule._replace(first_indices=tuple((-lower_counts).tolist()), last_indices=tuple(upper_counts.tolist()))


def integrate_on_grid(
    target: Target, mode: LocalMaxima, subproblem_indices: Array, tolerance: float
) -> list[GridResult]:
    """Return the results of the subproblems that converge, omitting the others.

    Each grid is widened until its edges have negligible weight, then refined until it agrees with its embedded rule.
    """
    mode = triangularize_scale_factor(mode)
    rule = _choose_initial_rule(target, mode, subproblem_indices, tolerance)
    chunk_size = max(POINTS_PER_CHUNK // int(np.prod(rule.shape)), 1)
    chunks = [slice(start, start + chunk_size) for start in range(0, len(subproblem_indices), chunk_size)]
    chunk_results = parallel_map(
        lambda chunk: _refine_grid(target, mode.select(chunk), subproblem_indices[chunk], rule, tolerance), chunks
    )
    return [result for results in chunk_results for result in results]


class _GridSums(NamedTuple):
    """One evaluation of a grid. The last axis of each field runs over the subproblems."""

    weights: Array  # (point_count, subproblem_count), normalized
    log_scale: Array  # the largest log weight, which was subtracted before summation
    sums: Array  # (2, 1 + 2 * dimension, subproblem_count): mass, first and second moments under both rules
    means: Array  # (2, dimension, subproblem_count), in standardized coordinates
    sds: Array  # (dimension, subproblem_count), in standardized coordinates
    error: Array  # the largest disagreement of the two rules in relative mass, or in a mean or sd in units of the sd


def _evaluate_grid(target: Target, mode: LocalMaxima, subproblem_indices: Array, nodes: GridNodes) -> _GridSums:
    """Compute the weights and moments under a rule and its embedded rule."""
    dimension = target.dimension
    weights = (
        target.log_density(_make_grid_getter(mode, nodes.abscissae)(slice(None)), subproblem_indices)
        + nodes.log_weights
    )
    log_scale = weights.max(0)
    weights -= log_scale
    np.exp(np.maximum(weights, MIN_LOG_WEIGHT, out=weights), out=weights)
    weights -= np.exp(MIN_LOG_WEIGHT)
    sums = serial_matmul(nodes.moment_matrix, weights).reshape(2, 1 + 2 * dimension, -1)
    weights /= sums[0, 0]
    means = sums[:, 1 : 1 + dimension] / sums[:, :1]
    sds = np.sqrt(sums[:, 1 + dimension :] / sums[:, :1] - means**2)
    moment_error = np.maximum(np.abs(means[1] - means[0]), np.abs(sds[1] - sds[0])) / sds[0]
    error = np.maximum(np.abs(sums[1, 0] / sums[0, 0] - 1), moment_error.max(0))
    return _GridSums(weights, log_scale, sums, means, sds[0], error)


def _compute_block_moments(grid_sums: _GridSums, mode: LocalMaxima, selection: Array | slice) -> Array:
    """Return `PointBlock.moments` for the selected columns of a one-dimensional grid."""
    sums, scale = grid_sums.sums, mode.scale_factor[0, 0, selection]
    mass, first_moment, second_moment = (sums[..., selection] / sums[0, 0, selection]).swapaxes(0, 1)
    center = grid_sums.means[0, 0, selection]
    squared_deviation = (second_moment - center * (2 * first_moment - center * mass)) * scale**2
    return np.stack([mass, first_moment / mass * scale + mode.position[0, selection], squared_deviation], 1)


# Multiplies the grid step when the error is only slightly above the tolerance. The log of the error is proportional to
# 1 / step, so halving the step is unnecessary.
NEAR_MISS_STEP_RATIO = 0.7


def _refine_grid(
    target: Target, initial_mode: LocalMaxima, initial_indices: Array, initial_rule: TrapezoidRule, tolerance: float
) -> list[GridResult]:
    """Widen and refine the rule for one chunk of subproblems, dropping those whose grid exceeds the limits."""
    dimension, results = target.dimension, []
    max_edge_weight = _get_max_edge_weight(dimension)
    pending = [(initial_rule, initial_mode, initial_indices)]
    while pending:
        rule, mode, subproblem_indices = pending.pop()
        point_count = int(np.prod(rule.shape))
        extent = max(*rule.last_indices, *np.negative(rule.first_indices)) * rule.step
        if point_count > MAX_GRID_POINTS[dimension] or extent > MAX_GRID_EXTENT:
            continue
        if len(subproblem_indices) > 1 and point_count * len(subproblem_indices) > 4 * POINTS_PER_CHUNK:
            pending += [
                (rule, mode.select(half), subproblem_indices[half])
                for half in np.array_split(np.arange(len(subproblem_indices)), 2)
            ]
            continue
        nodes = build_grid_nodes(rule)
        grid_sums = _evaluate_grid(target, mode, subproblem_indices, nodes)
        weights, log_scale, sums, _, sds, error = grid_sums
        scales = np.abs(np.diagonal(mode.scale_factor).T)
        magnitudes = np.abs(mode.position) + compute_coordinate_offsets(target, mode.position, subproblem_indices)
        # Rounding can also inflate the scale of the mode, so a smaller measured sd replaces it.
        relative_spacing = EPSILON * (magnitudes / (scales * np.fmin(sds, 1))).max(0)
        rounding_error = 4 * (EPSILON * np.abs(log_scale) + relative_spacing)
        grid_weights = weights.reshape(*rule.shape, -1)
        marginals = [
            grid_weights.sum(tuple(set(range(dimension)) - {axis})) if dimension > 1 else grid_weights
            for axis in range(dimension)
        ]
        is_covered = np.all(
            [(marginal[0] < max_edge_weight) & (marginal[-1] < max_edge_weight) for marginal in marginals], axis=0
        )
        # A node well above the mode shows that the mode search missed a higher one.
        is_plausible = log_scale < mode.value + nodes.log_weights.max() + 1 + rounding_error
        is_plausible &= relative_spacing <= MAX_RELATIVE_SPACING
        is_converged = is_covered & is_plausible & (error <= np.maximum(tolerance / 2, rounding_error))
        if is_converged.any():
            selection = slice(None) if is_converged.all() else np.flatnonzero(is_converged)
            get_coordinates = _make_grid_getter(mode.select(selection), nodes.abscissae)
            block = PointBlock(
                subproblem_indices[selection], weights[:, selection], get_coordinates, nodes.embedded_rule_ratio
            )
            if dimension == 1:
                block.moments = _compute_block_moments(grid_sums, mode, selection)
            log_mass = log_scale[selection] + np.log(sums[0, 0, selection]) + np.log(scales[:, selection]).sum(0)
            results.append(
                GridResult(
                    subproblem_indices[selection], log_mass, error[selection], rounding_error[selection], block, rule
                )
            )
        is_near_tolerance = dimension > 1 and np.nanmax(error, initial=0) < (tolerance / 4) ** NEAR_MISS_STEP_RATIO
        needs_widening = ~is_covered & is_plausible & np.isfinite(error)
        needs_refining = is_covered & is_plausible & ~is_converged
        for mask, step_ratio in (
            (needs_widening, 1.0),
            (needs_refining, NEAR_MISS_STEP_RATIO if is_near_tolerance else 0.5),
        ):
            if mask.any():
                layer_weights = [marginal[:, mask].max(1) for marginal in marginals]
                pending.append(
                    (
                        _resize_rule(rule, layer_weights, max_edge_weight, step_ratio),
                        mode.select(mask),
                        subproblem_indices[mask],
                    )
                )
    return results


def _resize_rule(
    rule: TrapezoidRule, layer_weights: list[Array], max_edge_weight: float, step_ratio: float
) -> TrapezoidRule:
    """Return `rule` trimmed to its non-negligible layers, with its step multiplied by `step_ratio`.

    If the step is unchanged, the index range is doubled at each edge that has non-negligible weight.
    """
    first_indices, last_indices = [], []
    for start, weights in zip(rule.first_indices, layer_weights):
        significant_layers = np.flatnonzero(weights >= max_edge_weight / 4)
        low, high = start + int(significant_layers[0]) - 1, start + int(significant_layers[-1]) + 1
        first_indices.append(math.floor(low / step_ratio) if step_ratio < 1 or significant_layers[0] else 2 * low)
        last_indices.append(
            math.ceil(high / step_ratio) if step_ratio < 1 or significant_layers[-1] < len(weights) - 1 else 2 * high
        )
    return TrapezoidRule(rule.step * step_ratio, tuple(first_indices), tuple(last_indices), rule.sinh_scale)
