"""Detection of flat maxima (plateaus), whose midpoint is reported as the estimate."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from posteriori.compiler.runtime.program import Program
from posteriori.inference.optimization.maximize import BOUNDARY_LOG_COORDINATE, GlobalMaximum
from posteriori.inference.queries.marginal import Marginal
from posteriori.inference.queries.weighted_points import get_or_build
from posteriori.inference.target.target import Target
from posteriori.utils.arrays import Array

# Maximum number of coordinates for which every axis is scanned for a plateau; bounds run time.
MAX_SCANNED_DIMENSION = 16
FLATNESS_PROBES = ((-1.3,), (0.2,), (1.1,))  # arbitrary coordinates at which a smooth function is tested for constancy
_SIDES = np.array([[-1.0], [1.0]])


def restrict_to_axis(
    target: Target, base: Array, axis: int, subproblem_indices: Array
) -> tuple[Callable[[Array], Array], ...]:
    """Return the log density and the constrained value as functions of the coordinate `axis` alone.

    The other coordinates stay at `base`, of shape (dimension, subproblems). Both functions map arrays of shape (points,
    subproblems) to that shape.
    """
    unconstrained = target.unconstrained
    variable_index = target.get_variable_index(axis)
    transformed = unconstrained.transformed[variable_index]
    program = get_or_build(
        unconstrained,
        ("constrained_value", variable_index),
        lambda: Program([transformed.transform.value], unconstrained.inputs),
    )

    def build_points(u: Array) -> Array:
        points = np.repeat(base[:, None], len(u), 1)
        points[axis] = u
        return points

    def compute_constrained_value(u: Array) -> Array:
        values = target.run_program(program, build_points(u), subproblem_indices)[0]
        return np.broadcast_to(
            values.reshape(-1, *values.shape[-2:])[axis - target.slices[variable_index].start], u.shape
        )

    return lambda u: target.log_density(build_points(u), subproblem_indices), compute_constrained_value


# Bisection steps that locate an endpoint of a plateau; they shrink the bracket by a factor of about 1e14.
BISECTION_ITERATIONS = 46


def _bisect_last_true(predicate: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """Return the point nearest `high` at which `predicate` holds, by elementwise bisection from `low`."""
    for _ in range(BISECTION_ITERATIONS):
        middle = (low + high) / 2
        is_true = predicate(middle)
        low = np.where(is_true, middle, low)
        high = np.where(is_true, high, middle)
    return low


# Lower end of the bisection bracket on the log distance from the optimum to an endpoint of a plateau.
MIN_LOG_DISTANCE = -40
# Upper end of the bisection bracket on the log distance from the optimum to an endpoint of a plateau.
MAX_LOG_DISTANCE = 30


def _find_level_set_endpoints(log_density: Callable[[Array], Array], start: Array, rtol: float) -> Array:
    """Return the endpoints (2, subproblems) of the level set at `rtol` below the log density at `start`."""
    start_value = log_density(start[None])[0]
    threshold = start_value - rtol * (1 + np.abs(start_value))
    ones = np.ones((2, len(start)))
    return start + _SIDES * np.exp(
        _bisect_last_true(
            lambda log_distance: log_density(start + _SIDES * np.exp(log_distance)) >= threshold,
            MIN_LOG_DISTANCE * ones,
            MAX_LOG_DISTANCE * ones,
        )
    )


# Relative drop in log density that defines the level set around a maximum.
FLAT_RTOL = 1e-9
# Relative drop in log density that defines a second, narrower level set, which detects a strict maximum.
NARROW_FLAT_RTOL = 1e-12
# Minimum ratio of the level set's width at NARROW_FLAT_RTOL to its width at FLAT_RTOL for a plateau.
MIN_WIDTH_RATIO = 0.9
# Minimum width of a plateau, relative to the magnitude of its endpoints; a narrower one is rounding error.
MIN_RELATIVE_WIDTH = 1e-11
# Minimum absolute width of a plateau, in the parameter's units; excludes rounding error near zero.
MIN_FLAT_WIDTH = 1e-12
# A plateau wider than this, in the parameter's units, is treated as unbounded.
MAX_FLAT_WIDTH = 1e12


def _find_flat_interval(
    target: Target, base: Array, axis: int, subproblem_indices: Array
) -> tuple[Array, Array, Array]:
    """Return whether the maximum is flat along `axis`, its constrained endpoints, and the coordinate of its midpoint.

    The level set around a strict maximum shrinks with the tolerance, whereas that of a plateau does not.
    """
    log_density, constrained_value = restrict_to_axis(target, base, axis, subproblem_indices)
    limit = 3 * BOUNDARY_LOG_COORDINATE if target.is_logarithmic[axis] else np.inf
    wide_endpoints = _find_level_set_endpoints(log_density, base[axis], FLAT_RTOL).clip(-limit, limit)
    narrow_endpoints = _find_level_set_endpoints(log_density, wide_endpoints.mean(0), NARROW_FLAT_RTOL).clip(
        -limit, limit
    )
    endpoints = constrained_value(narrow_endpoints)
    width = np.ptp(endpoints, axis=0)
    is_flat = (
        (width > MIN_WIDTH_RATIO * np.ptp(constrained_value(wide_endpoints), axis=0))
        & (width > MIN_RELATIVE_WIDTH * np.abs(endpoints).max(0))
        & (width < MAX_FLAT_WIDTH)
    )
    is_flat &= width > MIN_FLAT_WIDTH
    if not is_flat.any():
        return is_flat, endpoints, base[axis]
    midpoint = _bisect_last_true(
        lambda u: np.abs(constrained_value(u) - endpoints[0]) <= width / 2, narrow_endpoints[:1], narrow_endpoints[1:]
    )
    max_log_density = log_density(base[axis][None])[0]
    return (
        is_flat & (log_density(midpoint)[0] >= max_log_density - FLAT_RTOL * (1 + np.abs(max_log_density))),
        np.sort(endpoints, axis=0),
        midpoint[0],
    )


# Steps per interquartile range of a marginal; its density has a plateau if it is constant over one step.
STEPS_PER_IQR = 50
# Relative tolerance within which a marginal density counts as equal to its value at the mode.
FLAT_DENSITY_RTOL = 1e-7
# Search radius around the mode for the endpoints of a plateau, in steps of 1 / STEPS_PER_IQR interquartile ranges.
MAX_PLATEAU_STEPS = 200


def find_central_mode(marginal: Marginal) -> Array:
    """Return the mode of a scalar marginal for each batch element, or the midpoint where its density has a plateau."""
    mode = np.ravel(marginal.mode())
    if marginal.is_discrete:
        return mode
    step = np.ravel(marginal.ppf(0.75) - marginal.ppf(0.25)) / STEPS_PER_IQR
    threshold = (1 - FLAT_DENSITY_RTOL) * marginal.pdf(mode[None])
    is_flat = ((marginal.pdf(mode + _SIDES * step) >= threshold) & (threshold > 0)).any(0) & (
        marginal.pmf(mode[None])[0] == 0
    )
    if not is_flat.any():
        return mode
    start = np.tile(mode, (2, 1))
    endpoints = _bisect_last_true(
        lambda x: np.asarray(marginal.pdf(x) >= threshold), start, start + MAX_PLATEAU_STEPS * _SIDES * step
    )
    return np.where(is_flat, endpoints.mean(0), mode)


def center_flat_maximum(optimum: GlobalMaximum) -> tuple[GlobalMaximum, Array]:
    """Move `optimum` to the midpoint of its plateau along each axis.

    Also return the constrained endpoints, of shape (2, dimension, subproblems), with NaN where there is no plateau.
    """
    target = optimum.target
    position = optimum.position.copy()
    flat_intervals = np.full((2, *position.shape), np.nan)
    unconstrained = target.unconstrained
    for axis in range(target.dimension if target.dimension <= MAX_SCANNED_DIMENSION and target.subproblem_count else 0):
        if unconstrained.transformed[target.get_variable_index(axis)].variable.distribution.event_shape:
            continue
        base = np.where(np.isinf(position), np.sign(position) * BOUNDARY_LOG_COORDINATE, position)
        subproblem_indices = np.arange(target.subproblem_count)
        # An analytic function is constant either everywhere or on no interval.
        if not unconstrained.nonsmooth_points and not unconstrained.has_indicator_constraints:
            probe_values = restrict_to_axis(target, base, axis, subproblem_indices)[0](
                np.tile(FLATNESS_PROBES, target.subproblem_count)
            )
            subproblem_indices = np.flatnonzero(
                (np.abs(probe_values - optimum.value) <= FLAT_RTOL * (1 + np.abs(optimum.value))).all(0)
            )
        if len(subproblem_indices):
            is_flat, endpoints, midpoint = _find_flat_interval(
                target, base[:, subproblem_indices], axis, subproblem_indices
            )
            position[axis, subproblem_indices[is_flat]] = midpoint[is_flat]
            flat_intervals[:, axis, subproblem_indices[is_flat]] = endpoints[:, is_flat]
    return optimum._replace(position=position), flat_intervals
