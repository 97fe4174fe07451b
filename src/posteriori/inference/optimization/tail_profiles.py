"""Tests of whether the mass of a density decays along a coordinate, with the others fixed or integrated out.

Both tests use the log mass per unit of log distance, which tends to -inf if the integral converges. They evaluate it at
the greatest distance at which the arithmetic is still accurate, so their results do not depend on the units.
"""

from __future__ import annotations

import numpy as np

from posteriori.inference.optimization.conditional_density import ConditionalDensity, LaplaceApproximation
from posteriori.numerics.segments import EPSILON
from posteriori.utils.arrays import Array

# A log density with a larger rounding error is not used as evidence of divergence.
MAX_ROUNDING_NATS = 1e-2
# A change of the log density is accurate whatever its size, if the rounding error is below this fraction of it.
MAX_RELATIVE_ROUNDING = 1e-9
# The log distances of the points on a ray along an untransformed coordinate: 1e-25 to 1e50.
LINEAR_RAY_GRID = np.log(10) * np.linspace(-25, 50, 16)
# The points on a ray along a log coordinate, whose variable ranges from 1e-52 to 1e52.
LOG_RAY_GRID = np.linspace(-120, 120, 41)
# The log distances from 0 at which a pole is measured: 1e-40 to 1e-50.
POLE_GRID = np.log(10) * np.array([[-40.0], [-45.0], [-50.0]])
# The subdivisions of the interval of a ray in which the arithmetic fails, in each round of refinement.
RAY_SUBDIVISION_COUNT = 8
# The rounds of refinement; two locate the failure to within a factor of 1.5 in distance.
RAY_REFINEMENT_ROUNDS = 2
# A slower decay along a ray, in nats per unit of log distance, is treated as zero.
MIN_RAY_DECAY_RATE = 1e-6
# A mass that is constant over this log distance (12 orders of magnitude) is treated as divergent; a later decrease is
# attributed to rounding error.
MIN_PLATEAU_LENGTH = 27
# The largest change of the log mass between two points of a plateau.
PLATEAU_TOLERANCE_NATS = 1e-3


def find_divergent_rays(density: ConditionalDensity, signs: Array, is_logarithmic: bool, is_flat: Array) -> Array:
    """Return, per column, whether the integral over its one free coordinate diverges in the direction of `signs`.

    `is_flat` marks the coordinates with an improper prior. Under a proper prior the density itself must fail to decay,
    because the arithmetic may fail before the prior has any effect.
    """

    def evaluate(grid: Array, columns: Array) -> tuple[Array, Array]:
        selected = density.select_columns(columns)
        if is_logarithmic:
            start = np.take_along_axis(selected.origin, selected.free_axes, 0)
            return selected.evaluate((signs[columns] * grid - start)[None])
        values, errors = selected.evaluate((signs[columns] * np.exp(grid))[None])
        return values + grid * is_flat[columns], errors

    columns = np.arange(len(signs))
    grid = np.repeat((LOG_RAY_GRID if is_logarithmic else LINEAR_RAY_GRID)[:, None], len(signs), 1)
    log_mass, errors = evaluate(grid, columns)
    is_divergent = np.zeros(len(signs), bool)
    if is_logarithmic:
        is_divergent = is_flat & _has_plateau(log_mass, errors, LOG_RAY_GRID[1] - LOG_RAY_GRID[0])
    for remaining_rounds in range(RAY_REFINEMENT_ROUNDS, -1, -1):
        last_index, has_unresolved_tail = _find_last_accurate_point(log_mass, errors)
        is_final = (last_index == len(grid) - 1) | (remaining_rounds == 0)
        min_decay = MIN_RAY_DECAY_RATE * (grid[1] - grid[0])
        is_divergent[columns] |= (
            has_unresolved_tail & is_final & _is_tail_nondecaying(log_mass, errors, last_index, min_decay)
        )
        pending = np.flatnonzero(has_unresolved_tail & ~is_final)
        if not len(pending):
            break
        fractions = np.linspace(-1, 1, 2 * RAY_SUBDIVISION_COUNT + 1)[:, None]
        grid, columns = grid[last_index[pending], pending] + fractions * (grid[1] - grid[0])[pending], columns[pending]
        log_mass, errors = evaluate(grid, columns)
    return is_divergent


def find_divergent_poles(density: ConditionalDensity, signs: Array) -> Array:
    """Return, per column, whether the integral diverges as its free coordinate tends to 0 from the side of `signs`."""
    origin = density.origin.copy()
    origin[density.free_axes[0], np.arange(len(signs))] = 0.0
    values, errors = density._replace(origin=origin).evaluate((signs * np.exp(POLE_GRID))[None])
    min_decay = MIN_RAY_DECAY_RATE * (POLE_GRID[0] - POLE_GRID[1])
    return _is_tail_nondecaying(values + POLE_GRID, errors, np.full(len(signs), len(POLE_GRID) - 1), min_decay)


def _has_plateau(log_mass: Array, errors: Array, step: float) -> Array:
    """Return, per column, whether the log mass is constant over `MIN_PLATEAU_LENGTH`."""
    is_constant = (np.abs(np.diff(log_mass, axis=0)) < PLATEAU_TOLERANCE_NATS) & (errors[1:] < PLATEAU_TOLERANCE_NATS)
    windows = np.lib.stride_tricks.sliding_window_view(is_constant, int(np.ceil(MIN_PLATEAU_LENGTH / step)), 0)
    return np.asarray(windows.all(-1).any(0))


def _is_accurate(log_mass: Array, errors: Array) -> Array:
    """Return a mask of the points whose rounding error is small, absolutely or relative to the last increment."""
    changes = np.nan_to_num(np.abs(np.diff(log_mass, axis=0, prepend=np.nan)), posinf=0.0)
    return np.isfinite(log_mass) & (errors < np.maximum(MAX_ROUNDING_NATS, MAX_RELATIVE_ROUNDING * changes))


def _find_last_accurate_point(log_mass: Array, errors: Array, error_factor: float = 1.0) -> tuple[Array, Array]:
    """Return, per column, the index of the last accurate point, and whether the next one may have as much mass."""
    is_accurate = _is_accurate(log_mass, errors)
    last_index, columns = len(log_mass) - 1 - is_accurate[::-1].argmax(0), np.arange(log_mass.shape[1])
    next_bound = (log_mass + error_factor * errors)[np.minimum(last_index + 1, len(log_mass) - 1), columns]
    return last_index, is_accurate.any(0) & ~(next_bound < log_mass[last_index, columns] - 1)


def _is_tail_nondecaying(log_mass: Array, errors: Array, last_index: Array, min_decay: Array | float) -> Array:
    """Return, per column, whether the mass falls by less than `min_decay` in both intervals before the index `last`.

    The two increments must be similar, as under a power law. An irregular rise leads to a distant mode.
    """
    indices = np.maximum(last_index + np.arange(-2, 1)[:, None], 0)
    is_accurate = np.take_along_axis(_is_accurate(log_mass, errors), indices, 0)
    log_mass, errors = np.take_along_axis(log_mass, indices, 0), np.take_along_axis(errors, indices, 0)
    increments = np.diff(log_mass, axis=0)
    return (
        (last_index >= 2)
        & is_accurate.all(0)
        & (increments > -min_decay - errors[1:] - errors[:-1]).all(0)
        & (increments.max(0) < MAX_INCREMENT_RATIO * (np.abs(increments).min(0) + 1))
    )


# The largest ratio of successive increments of the log mass along a divergent tail.
MAX_INCREMENT_RATIO = 2
# The log distance between two points of a profile; trades the number of maximizations against their iterations.
PROFILE_STEP = 4.0
# The points of a profile on each side of the mode. The last is at a distance of 5e8 sds, or a factor of 5e8.
PROFILE_STEP_COUNT = 5
# The most points of a profile that keeps rising; they span 43 orders of magnitude.
MAX_PROFILE_STEP_COUNT = 25
# Rounding error also affects the maximizations of a profile, so a drop must exceed it by this factor.
PROFILE_ERROR_FACTOR = 1e6
# A slower decay along a profile, in nats per unit of log distance, is within the error of the Laplace approximation.
MIN_PROFILE_DECAY_RATE = 0.1
# The tolerance of each conditional maximum of a profile, in sds.
PROFILE_TOLERANCE_SDS = 0.1
# The most Newton iterations for one point of a profile; bounds the time spent where there is no regular maximum.
MAX_PROFILE_ITERATIONS = 12
# A conditional maximum is unresolved if its width is below this number of units in the last place of its position.
MIN_WIDTH_ULPS = 1e3
# The distance at which a density is tested for decay, as a multiple of the position and the sd of its mode.
RECESSION_MULTIPLE = 1e4
# A profile along a log coordinate ends once one drop is this many times the previous. Its tail is then exponential in
# the variable, which gives a ratio of exp(PROFILE_STEP) or more.
EXPONENTIAL_DROP_RATIO = 30
# A profile ends once its log mass is this far below that of the mode, even allowing for the size of the data.
MAX_PROFILE_DROP_NATS = 1e9


def find_divergent_profiles(
    density: ConditionalDensity, scale_factor: Array, indices: Array, is_concave: bool
) -> Array:
    """Return, per column, whether the marginal density of the free coordinate `indices` has a divergent tail.

    The origin of `density` is its mode, and `scale_factor` that of the Laplace approximation there.
    """
    both_sides, signs = np.tile(np.arange(len(indices)), 2), np.repeat([1.0, -1.0], len(indices))
    density, indices, columns = density.select_columns(both_sides), indices[both_sides], np.arange(len(signs))
    log_mass, errors = _trace_profiles(density, scale_factor[..., both_sides], indices, signs, is_concave=is_concave)
    # If the maximization followed a divergent log coordinate until the arithmetic failed, the accurate part of the tail
    # lies before the estimated mode.
    is_logarithmic = density.target.is_logarithmic[density.free_axes[indices, columns]]
    opposite = np.roll(columns, len(columns) // 2)
    log_mass, errors = (
        np.vstack([np.where(is_logarithmic, values[PROFILE_STEP_COUNT:0:-1, opposite], np.nan), values])
        for values in (log_mass, errors)
    )
    return np.asarray(_is_divergent_profile(log_mass, errors).reshape(2, -1).any(0))


def find_recession_directions(density: ConditionalDensity, marginal_sds: Array) -> Array:
    """Return, per column, whether the density stays constant as the untransformed free coordinates are scaled up.

    The origin of `density` is its estimated mode. Under complete separation, that is a separating hyperplane.
    """
    direction = np.take_along_axis(density.origin, density.free_axes, 0)
    direction[density.target.is_logarithmic[density.free_axes]] = 0.0
    offsets = direction * RECESSION_MULTIPLE * np.maximum((marginal_sds / np.abs(direction)).min(0), 1)
    values, errors = density.evaluate(np.stack([0 * offsets, offsets], 1))
    return np.abs(values[1] - values[0]) + errors.sum(0) < 1


def find_divergent_scales(density: ConditionalDensity, indices: Array) -> Array:
    """Return, per column, whether the marginal density of the log coordinate `indices` diverges toward infinity.

    The profile starts at the origin of `density`, since a funnel has no useful mode, and ends once it decays.
    """
    basis = np.eye(len(density.free_axes))[..., None].repeat(len(indices), 2)
    return _is_divergent_profile(*_trace_profiles(density, basis, indices, np.ones(len(indices)), starts_at_mode=False))


def _is_divergent_profile(log_mass: Array, errors: Array) -> Array:
    last_index, has_unresolved_tail = _find_last_accurate_point(log_mass, errors, PROFILE_ERROR_FACTOR)
    return has_unresolved_tail & _is_tail_nondecaying(
        log_mass, errors, last_index, MIN_PROFILE_DECAY_RATE * PROFILE_STEP
    )


def _trace_profiles(
    density: ConditionalDensity,
    scale_factor: Array,
    indices: Array,
    signs: Array,
    is_concave: bool = False,
    starts_at_mode: bool = True,
) -> tuple[Array, Array]:
    """Return the log mass per unit of log distance and its rounding error, each with shape (step_count, column_count).

    The other free coordinates are integrated out by Laplace's method, which follows a curved ridge by continuation. A
    concave density diverges only if its maximum does not decay, so its volume is ignored.
    """
    columns, free_count = np.arange(len(indices)), len(density.free_axes)
    axes, position = density.free_axes[indices, columns], density.origin.copy()
    other_indices = (indices + np.arange(1, free_count)[:, None]) % free_count
    other_axes = np.take_along_axis(density.free_axes, other_indices, 0)
    # A triangular factor with the profiled coordinate first gives its sd and the distribution of the rest given it.
    triangle = _triangularize(np.take_along_axis(scale_factor, np.vstack([indices, other_indices])[:, None], 0))
    sd, slopes, basis = np.abs(triangle[0, 0]), triangle[1:, 0] / triangle[0, 0], triangle[1:, 1:].copy()
    is_logarithmic, center = density.target.is_logarithmic[axes], position[axes, columns]

    log_densities, log_mass, errors = np.full((3, MAX_PROFILE_STEP_COUNT + 1, len(columns)), np.nan)
    has_failed = np.zeros(log_mass.shape, bool)
    increments, previous_factor, active = np.zeros(other_axes.shape), np.full(basis.shape, np.nan), columns
    for step in range(MAX_PROFILE_STEP_COUNT + 1):
        log_distance = step * PROFILE_STEP
        coordinate = center + signs * np.where(is_logarithmic, log_distance, sd * np.exp(log_distance))
        regression = slopes * (coordinate - position[axes, columns])
        position[axes, columns] = coordinate
        conditional = density._replace(origin=position, free_axes=other_axes).select_columns(active)
        start = _predict_maximum(conditional, increments[:, active], regression[:, active])
        laplace = conditional._replace(origin=start).fit_laplace(
            basis[..., active], PROFILE_TOLERANCE_SDS, MAX_PROFILE_ITERATIONS
        )
        increments[:, active] = np.take_along_axis(laplace.position - conditional.origin, conditional.free_axes, 0)
        position[:, active], factor = laplace.position, _triangularize(laplace.scale_factor)
        basis[..., active] = _extrapolate_factor(factor, previous_factor[..., active])
        previous_factor[..., active] = factor

        log_densities[step, active], errors[step, active], has_failed[step, active] = _measure_maximum(
            conditional, laplace
        )
        log_mass[step] = log_densities[step] + np.where(is_logarithmic, 0.0, log_distance)
        if not is_concave:
            log_mass[step, active] += np.linalg.slogdet(factor.T)[1]
        is_active = log_mass[step] > log_mass[0] - MAX_PROFILE_DROP_NATS
        if step > 1:
            previous_drop, drop = -np.diff(log_densities[step - 2 : step + 1], axis=0)
            is_active &= ~(is_logarithmic & (previous_drop > 1) & (drop > EXPONENTIAL_DROP_RATIO * previous_drop))
        if step >= (PROFILE_STEP_COUNT if starts_at_mode else 1):
            is_active &= log_mass[step] > log_mass[step - 1] - MIN_PROFILE_DECAY_RATE * PROFILE_STEP
            # A profile that rises above the estimated mode may be approaching the true mode.
            is_active &= (log_densities[step] > log_densities[0] + 1) | (not starts_at_mode)
        active = np.flatnonzero(is_active)
        if not len(active):
            break
    # A failed Newton maximization is not evidence of divergence, unlike a maximum unresolved due to rounding error.
    has_failed &= not is_concave
    return np.where(has_failed, -np.inf, log_mass), np.where(has_failed, 0.0, errors)


def _triangularize(scale_factor: Array) -> Array:
    """Return the lower triangular factor of the same covariance, with shape (free_count, free_count, column_count)."""
    return np.asarray(np.linalg.qr(np.nan_to_num(scale_factor).T, "r")).T


def _extrapolate_factor(factor: Array, previous_factor: Array) -> Array:
    """Predict the next triangular scale factor of a profile, assuming each element is a power of the distance."""
    powers = np.nan_to_num(np.log(np.abs(factor / previous_factor)) / PROFILE_STEP)
    return factor * np.exp(PROFILE_STEP * np.rint(powers).clip(-1, 1))


def _predict_maximum(density: ConditionalDensity, increments: Array, regression: Array) -> Array:
    """Return the best of several extrapolations, given the previous step's `increments` in the free coordinates."""
    geometric = increments * np.exp(PROFILE_STEP)
    mixed = np.where(density.target.is_logarithmic[density.free_axes], increments, geometric)
    offsets = np.stack([0 * increments, regression, increments, geometric, mixed, increments / np.exp(PROFILE_STEP)], 1)
    best_indices = density.compute_log_density(offsets).argmax(0)
    return density.make_points(np.take_along_axis(offsets, best_indices[None, None], 1))[:, 0]


def _measure_maximum(density: ConditionalDensity, laplace: LaplaceApproximation) -> tuple[Array, Array, Array]:
    """Return each column's log density, its rounding error (inf if unresolved), and whether maximization failed."""
    offsets = np.zeros(density.free_axes.shape)[:, None]
    (values,), (errors,) = density._replace(origin=laplace.position).evaluate(offsets)
    magnitudes = np.abs(np.take_along_axis(laplace.position, density.free_axes, 0))
    is_resolved = (compute_conditional_sds(laplace.scale_factor) > MIN_WIDTH_ULPS * EPSILON * magnitudes).all(0)
    is_accurate = errors < np.maximum(MAX_ROUNDING_NATS, MAX_RELATIVE_ROUNDING * np.abs(values))
    is_extreme = np.abs(values) * EPSILON > MAX_ROUNDING_NATS
    return values, np.where(is_resolved, errors, np.inf), is_accurate & (~laplace.is_stationary | is_extreme)


def compute_conditional_sds(scale_factor: Array) -> Array:
    """Return the sd of each coordinate given all the others, with shape (free_count, column_count)."""
    marginal_sds = np.linalg.norm(scale_factor, axis=1)
    _, singular_values, right_vectors = np.linalg.svd(np.nan_to_num(scale_factor / marginal_sds[:, None]).T)
    whitening = right_vectors / np.maximum(singular_values, EPSILON)[..., None]
    return marginal_sds / np.linalg.norm(whitening, axis=1).T
