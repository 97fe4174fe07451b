"""Regularity checks on a batch of likelihood maxima: existence, identifiability and the observed information."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from posteriori.analysis.likelihood.flat_maximum import center_flat_maximum, restrict_to_axis
from posteriori.analysis.likelihood.problem import LikelihoodProblem
from posteriori.analysis.likelihood.random_effects import maximize_marginal_likelihood
from posteriori.compiler.graph.node import Node
from posteriori.compiler.runtime.program import DataContext
from posteriori.errors import InferenceError, PosterioriError
from posteriori.inference.optimization.maximize import MAXIMUM_TOLERANCE_SDS, GlobalMaximum, find_global_maximum
from posteriori.inference.posterior.fit_checks import COLLINEARITY_THRESHOLD
from posteriori.inference.posterior.joint_mode import evaluate_at_maximum
from posteriori.inference.target.target import Target
from posteriori.numerics.newton import (
    LocalMaxima,
    ObjectiveFn,
    ValueAndGradientFn,
    estimate_curvature,
    maximize_newton,
    scale_offsets,
)
from posteriori.options import Settings
from posteriori.utils.arrays import Array

BOUNDARY_LOG_COORDINATE = 100.0  # the finite value that replaces an infinite log-transformed coordinate
# Finite-difference steps of the Hessian, in standard errors; the first at which it converges is used.
CURVATURE_STEP_SIZES = (0.02, 2e-3, 2e-4)
# Relative tolerance between the finite-difference Hessians at a step size and at half that step size.
CURVATURE_RTOL = 0.01


class LikelihoodMaximum(NamedTuple):
    """The maximum of the likelihood for each batch element, with its diagnostics."""

    optimum: GlobalMaximum
    scale_factor: Array  # (dimension, directions, batch): a square root of the inverse observed information
    curvature_error: Array  # the relative error of the curvature; infinite where the maximum is not smooth
    failures: dict[int, PosterioriError]
    flat_intervals: Array  # (2, dimension, batch): the constrained endpoints of a plateau, or NaN

    def evaluate_nodes(self, likelihood: LikelihoodProblem, nodes: Sequence[Node]) -> list[Array]:
        """Return the value of each node at the maximum, with shape (batch, rows, *node.shape)."""
        return evaluate_at_maximum(likelihood.compiled, self.optimum, nodes)[0]


def replace_infinite_coordinates(position: Array) -> Array:
    """Return `position` with each infinite coordinate at the finite value that represents its boundary."""
    return np.where(np.isinf(position), np.sign(position) * BOUNDARY_LOG_COORDINATE, position)


def make_unbounded_error(name: str) -> InferenceError:
    return InferenceError(
        f"the likelihood has no maximum: it grows without limit as {name} approaches the boundary of its range",
        fix=f"Keep {name} away from that boundary by the range of its prior, add data, or use posterior().",
    )


def _make_unidentifiable_error(name: str) -> InferenceError:
    return InferenceError(
        f"the likelihood has no maximum that is isolated: it does not decrease as {name} changes, "
        f"so the data do not determine {name} (it is not identifiable)",
        fix="Remove a term that is collinear or that separates the outcomes, add data, or use posterior().",
    )


def maximize_likelihood(likelihood: LikelihoodProblem, data: DataContext, settings: Settings) -> LikelihoodMaximum:
    """Find and diagnose the maximum for each batch element. Call this inside `np.errstate(all="ignore")`."""
    return diagnose_maximum(likelihood, find_likelihood_optimum(likelihood, data, settings))


def find_likelihood_optimum(likelihood: LikelihoodProblem, data: DataContext, settings: Settings) -> GlobalMaximum:
    """Run the optimizer, with quadrature over the random effects if there are any."""
    if likelihood.random_effects:
        return maximize_marginal_likelihood(likelihood.random_effects, data, settings)
    return find_global_maximum(likelihood.compiled.unconstrained, data, settings)


UNBOUNDED_GROWTH_RTOL = 1e-6  # a larger relative increase at a boundary means that the likelihood is unbounded
EQUAL_LIKELIHOOD_RTOL = 1e-9  # log likelihoods that agree to this tolerance count as equal


def diagnose_maximum(likelihood: LikelihoodProblem, optimum: GlobalMaximum) -> LikelihoodMaximum:
    """Refine `optimum`, estimate the observed information, and record a failure for each irregular batch element.

    The failures are zero likelihood, collinearity, an unbounded likelihood, an unidentifiable parameter and an infinite
    estimate.
    """
    target = optimum.target
    if likelihood.random_effects:
        flat_intervals = np.full((2, *optimum.position.shape), np.nan)
    else:
        optimum, flat_intervals = center_flat_maximum(optimum)
    is_flat = ~np.isnan(flat_intervals[0])
    midpoint = optimum.position
    position = optimum.position.copy()
    value = optimum.value.copy()
    scale_factor = np.zeros((target.dimension, target.dimension, target.subproblem_count))
    curvature_error = np.zeros(target.subproblem_count)
    failures = _find_degenerate_data(likelihood, optimum)

    def record_failure(subproblem_indices: Array, error: PosterioriError) -> None:
        for batch_index in target.batch_indices[subproblem_indices].tolist():
            failures.setdefault(batch_index, error)

    # Subproblems with the same coordinates on a boundary are refined together.
    boundary_patterns, pattern_indices = np.unique(np.isinf(position), axis=1, return_inverse=True)
    for pattern_index, is_on_boundary in enumerate(boundary_patterns.T if target.dimension else ()):
        subproblem_indices = np.flatnonzero(pattern_indices.ravel() == pattern_index)
        free_axes = np.flatnonzero(~is_on_boundary)
        base = np.where(
            is_on_boundary[:, None],
            np.sign(position[:, subproblem_indices]) * BOUNDARY_LOG_COORDINATE,
            position[:, subproblem_indices],
        )
        for axis in np.flatnonzero(is_on_boundary).tolist():
            probes = np.repeat(base[:, None], 2, 1)
            probes[axis, 1] *= 2
            near_value, far_value = target.log_density(probes, subproblem_indices)
            record_failure(
                subproblem_indices[far_value > near_value + UNBOUNDED_GROWTH_RTOL * (1 + np.abs(near_value))],
                make_unbounded_error(target.get_variable_name(axis)),
            )
        if len(free_axes):
            free_position, free_value, free_scale_factor, curvature_error[subproblem_indices], unidentified_axis = (
                _analyze_curvature(target, base, subproblem_indices, free_axes)
            )
            position[np.ix_(free_axes, subproblem_indices)] = free_position
            value[subproblem_indices] = free_value
            scale_factor[np.ix_(free_axes, free_axes, subproblem_indices)] = free_scale_factor
            has_kink = np.isinf(curvature_error[subproblem_indices])
            smooth_axes = np.intersect1d(free_axes, _find_smooth_axes(target))
            if has_kink.any() and 0 < len(smooth_axes) < len(free_axes):  # a kink prevents convergence on all axes
                base[free_axes] = free_position
                refined = _maximize_free_axes(target, base[:, has_kink], subproblem_indices[has_kink], smooth_axes)
                position[np.ix_(smooth_axes, subproblem_indices[has_kink])] = refined.position
                value[subproblem_indices[has_kink]] = refined.value
            base[free_axes] = free_position
            for axis in free_axes[target.is_logarithmic[free_axes]].tolist():
                if len(candidate_indices := np.flatnonzero(unidentified_axis >= 0)):
                    identified_indices = candidate_indices[
                        _is_identified_near_boundary(
                            target,
                            base[:, candidate_indices],
                            subproblem_indices[candidate_indices],
                            axis,
                            free_axes,
                            is_flat[axis, subproblem_indices[candidate_indices]],
                        )
                    ]
                    unidentified_axis[identified_indices] = -1
                    curvature_error[subproblem_indices[identified_indices]] = np.inf
            for axis in np.unique(unidentified_axis[unidentified_axis >= 0]).tolist():
                record_failure(
                    subproblem_indices[unidentified_axis == axis],
                    _make_unidentifiable_error(target.get_variable_name(free_axes[axis])),
                )
    is_centered = is_flat.any(0) & (np.abs(value - optimum.value) <= EQUAL_LIKELIHOOD_RTOL * (1 + np.abs(value)))
    position[:, is_centered] = midpoint[:, is_centered]
    curvature_error[is_centered] = np.inf
    flat_intervals[..., ~is_centered] = np.nan
    optimum = GlobalMaximum(target, position, value)
    for batch_index, error in _find_infinite_estimates(likelihood, optimum).items():
        failures.setdefault(batch_index, error)
    return LikelihoodMaximum(optimum, scale_factor, curvature_error, failures, flat_intervals)


def _find_degenerate_data(likelihood: LikelihoodProblem, optimum: GlobalMaximum) -> dict[int, PosterioriError]:
    """Return an error for each batch element whose likelihood is zero or whose predictors are collinear."""
    target, position, value = optimum
    log_likelihoods = np.full(target.data.batch_size, -np.inf)
    log_likelihoods[target.batch_indices] = value
    impossible_error = InferenceError(
        "the data are impossible under the model: their likelihood is zero at every value that was tried",
        fix="Check the values against the ranges that the priors and the supports allow.",
    )
    log_likelihoods += compute_constant_terms(likelihood, target.data)
    failures: dict[int, PosterioriError] = {}
    failures |= dict.fromkeys(np.flatnonzero(~(log_likelihoods > -np.inf)).tolist(), impossible_error)
    if collinearity_check := likelihood.compiled.reduced.collinearity_check:
        ratios = evaluate_at_maximum(
            likelihood.compiled,
            optimum._replace(position=replace_infinite_coordinates(position)),
            [collinearity_check[0]],
        )[0][0]
        for batch_index, element_index in np.argwhere(~(ratios[:, 0] > COLLINEARITY_THRESHOLD))[::-1].tolist():
            failures[batch_index] = _make_unidentifiable_error(collinearity_check[1][element_index])
    return failures


def _find_infinite_estimates(likelihood: LikelihoodProblem, optimum: GlobalMaximum) -> dict[int, PosterioriError]:
    """Return an error for each batch element in which the estimate of some parameter is not finite."""
    batch_size = optimum.target.data.batch_size
    failures: dict[int, PosterioriError] = {}
    estimates = evaluate_at_maximum(
        likelihood.compiled, optimum, [parameter.node for parameter in likelihood.parameters]
    )[0]
    for parameter, estimate in zip(likelihood.parameters, estimates):
        divergence_error = InferenceError(
            f"the likelihood has no maximum: it increases as {parameter.name} goes to infinity",
            fix=f"Limit {parameter.name} by the range of its prior, add data, or use posterior().",
        )
        for batch_index in np.flatnonzero(~np.isfinite(estimate).reshape(batch_size, -1).all(1)).tolist():
            failures.setdefault(batch_index, divergence_error)
    return failures


def compute_constant_terms(likelihood: LikelihoodProblem, data: DataContext) -> Array:
    """Return the terms of the log likelihood that depend on no parameter, with shape (batch,)."""
    return data.evaluate(likelihood.compiled.unconstrained.constant_term)[0, 0]


def _restrict_to_free_axes(
    target: Target, base: Array, subproblem_indices: Array, free_axes: Array
) -> tuple[ObjectiveFn, ValueAndGradientFn | None]:
    """Return the log likelihood and its gradient as functions of `free_axes`, with the other axes fixed at `base`."""

    def build_points(u: Array, indices: Array) -> Array:
        point = np.repeat(base[:, None, indices], u.shape[1], 1)
        point[free_axes] = u
        return point

    def value_and_gradient(u: Array, indices: Array) -> tuple[Array, Array]:
        value, gradient = target.value_and_gradient(build_points(u, indices), subproblem_indices[indices])
        return value, gradient[free_axes]

    def compute_value(u: Array, indices: Array) -> Array:
        return target.log_density(build_points(u, indices), subproblem_indices[indices])

    return compute_value, value_and_gradient if target.unconstrained.gradient_program else None


# Initial scale of the Newton steps, relative to the coordinates; small, because the start is near the maximum.
INITIAL_RELATIVE_SCALE = 1e-3


def _maximize_free_axes(target: Target, base: Array, subproblem_indices: Array, free_axes: Array) -> LocalMaxima:
    """Maximize over `free_axes` by Newton's method from `base`, of shape (dimension, subproblems)."""
    start = base[free_axes]
    max_scales = np.where(target.is_logarithmic[free_axes], BOUNDARY_LOG_COORDINATE, np.inf)
    scale = INITIAL_RELATIVE_SCALE * np.maximum(np.abs(start), INITIAL_RELATIVE_SCALE)
    return maximize_newton(
        *_restrict_to_free_axes(target, base, subproblem_indices, free_axes),
        start,
        scale,
        max_scales,
        MAXIMUM_TOLERANCE_SDS,
    )


# A log likelihood within this many nats of the maximum is treated as equal to it in the boundary check.
BOUNDARY_GAP_NATS = 1e-3
MAX_FINITE_BOUNDARY = 1e30  # a boundary of larger magnitude is treated as infinite
# Minimum decrease of the profile log likelihood away from a boundary, in nats, for a parameter to be identified.
MIN_PROFILE_DROP_NATS = 1e-6


def _is_identified_near_boundary(
    target: Target, base: Array, subproblem_indices: Array, axis: int, free_axes: Array, is_flat: Array
) -> Array:
    """Return True where a parameter only appears unidentified because its log transform flattens a finite boundary.

    The profile likelihood must then decrease away from that boundary, or be flat on a bounded interval.
    """
    log_likelihood, constrained_value = restrict_to_axis(target, base, axis, subproblem_indices)
    max_value = log_likelihood(base[axis][None])[0]
    indices = np.arange(len(subproblem_indices))
    other_axes = free_axes[free_axes != axis]
    boundaries = np.tile([[-BOUNDARY_LOG_COORDINATE], [BOUNDARY_LOG_COORDINATE]], len(subproblem_indices))
    is_near_boundary = (np.abs(log_likelihood(boundaries) - max_value) < BOUNDARY_GAP_NATS) & (
        np.abs(constrained_value(boundaries)) < MAX_FINITE_BOUNDARY
    )
    inward_coordinates = (
        base[axis] + np.where(is_near_boundary[0], 1.0, -1.0) * np.arange(1.0, 2 * BOUNDARY_LOG_COORDINATE)[:, None]
    )
    is_lower = log_likelihood(inward_coordinates) < max_value - BOUNDARY_GAP_NATS
    is_identified = is_near_boundary.any(0) & is_lower.any(0)
    if not len(other_axes):
        return np.asarray(is_identified | is_flat)
    interior_point = base.copy()
    interior_point[axis] = inward_coordinates[is_lower.argmax(0), indices]
    is_identified &= (
        _maximize_free_axes(target, interior_point, subproblem_indices, other_axes).value
        < max_value - MIN_PROFILE_DROP_NATS
    )
    return np.asarray(
        (is_identified | is_flat) & (_analyze_curvature(target, base, subproblem_indices, other_axes)[4] < 0)
    )


def _find_smooth_axes(target: Target) -> list[int]:
    """Return the axes on which no kink of the log likelihood depends."""
    nonsmooth_coordinates = frozenset().union(
        *(kink.placeholders for kink in target.unconstrained.to_coordinates(target.unconstrained.nonsmooth_points))
    )
    smooth_slices = [
        axis_slice
        for transformed, axis_slice in zip(target.unconstrained.transformed, target.slices)
        if transformed.coordinate not in nonsmooth_coordinates
    ]
    return [axis for axis_slice in smooth_slices for axis in range(axis_slice.start, axis_slice.stop)]


# Minimum eigenvalue of the whitened observed information, which is near the identity at a regular maximum.
MIN_WHITENED_CURVATURE = 0.01
RAY_RELATIVE_LENGTH = 10  # distance of the identifiability probes, relative to the magnitude of the coordinates
# Ratio of standard error to coordinate magnitude above which a direction of nondecreasing likelihood is unidentified.
MAX_RELATIVE_STANDARD_ERROR = 1e3


def _analyze_curvature(
    target: Target, base: Array, subproblem_indices: Array, free_axes: Array
) -> tuple[Array, Array, Array, Array, Array]:
    """Refine the maximum over `free_axes`, and estimate its Hessian by Richardson extrapolation.

    Return the position, the value, the scale factor, the relative error of the curvature, and the index into
    `free_axes` of an unidentified coordinate (-1 if there is none). The last axis of each is the subproblem.
    """
    log_likelihood, gradient = _restrict_to_free_axes(target, base, subproblem_indices, free_axes)
    indices = np.arange(len(subproblem_indices))
    optima = _maximize_free_axes(target, base, subproblem_indices, free_axes)
    scale_factor = optima.scale_factor.copy()
    curvature_error = np.full(len(subproblem_indices), np.inf)
    for step in CURVATURE_STEP_SIZES:
        pending_indices = np.flatnonzero(np.isinf(curvature_error))
        if not len(pending_indices):
            break
        fine, coarse = (
            estimate_curvature(
                log_likelihood,
                gradient,
                optima.position[:, pending_indices],
                optima.scale_factor[..., pending_indices] * h,
                pending_indices,
            ).transpose(2, 0, 1)
            / h**2
            for h in (step / 2, step)
        )
        eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num((4 * fine - coarse) / 3, posinf=0, neginf=0))
        relative_change = np.abs(fine - coarse).max((1, 2)) / eigenvalues[:, 0]
        is_converged = (eigenvalues[:, 0] > MIN_WHITENED_CURVATURE) & (relative_change < CURVATURE_RTOL)
        rotated_factor = optima.scale_factor.transpose(2, 0, 1)[pending_indices] @ (
            eigenvectors / np.sqrt(eigenvalues)[:, None]
        )
        scale_factor[..., pending_indices[is_converged]] = rotated_factor[is_converged].transpose(1, 2, 0)
        curvature_error[pending_indices[is_converged]] = relative_change[is_converged]

    # A maximum at a kink has no Hessian, but the likelihood must still be lower far from it in every direction.
    identity = np.eye(len(free_axes))
    rays = np.concatenate(
        [scale_offsets(optima.scale_factor, np.hstack([identity, -identity])), optima.position[:, None]], 1
    )
    magnitude = np.maximum(np.abs(optima.position), 1.0)[:, None]
    rays = RAY_RELATIVE_LENGTH * rays / np.maximum((np.abs(rays) / magnitude).max(0), 1e-300)
    is_not_lower = log_likelihood(optima.position[:, None] + rays, indices) >= optima.value - EQUAL_LIKELIHOOD_RTOL * (
        1 + np.abs(optima.value)
    )
    is_not_lower &= np.abs(rays).max(0) > 0
    is_unidentified = np.isinf(curvature_error) & (
        is_not_lower.any(0)
        | (not target.unconstrained.nonsmooth_points and not target.unconstrained.has_indicator_constraints)
    )
    is_unidentified |= is_not_lower.any(0) & (np.abs(scale_factor) / magnitude > MAX_RELATIVE_STANDARD_ERROR).any(
        (0, 1)
    )
    unidentified_axis = (np.abs(optima.scale_factor) / magnitude).max(1).argmax(0)
    return (
        optima.position,
        optima.value,
        scale_factor,
        curvature_error,
        np.where(is_unidentified, unidentified_axis, -1),
    )
