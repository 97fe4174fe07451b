"""Numerical check that one fitted model is nested in another, either in the interior or on a boundary."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from posteriori.analysis.likelihood.fit import MaximumLikelihood
from posteriori.compiler.graph.elementwise import maximum, minimum, where
from posteriori.compiler.graph.node import Node, substitute_all
from posteriori.compiler.runtime.program import Program
from posteriori.utils.arrays import Array

LOG_DENSITY_RTOL = 1e-3  # log densities that agree to this fraction of 1 plus their magnitude count as equal
# Maximum number of elements of a term that are compared between the models; longer terms are subsampled for speed.
MAX_COMPARED_ELEMENTS = 600
# Maximum number of parameters for which nesting is checked; bounds the run time of the least-squares search.
MAX_PARAMETER_COUNT = 100
START_COUNT = 24  # restarts of the search before the models are declared not nested
PROBE_STEPS = (-40, -3, 3, 40)  # far and near displacements that test whether a coordinate has any effect


class Nesting(NamedTuple):
    """The position of the small model's fit in the parameter space of the large model."""

    is_nested: bool  # whether the large model reproduces the small model's densities, possibly as a limit
    boundary_parameters: tuple[str, ...] = ()  # the parameters that are on a boundary of their range at that position
    unidentified_parameters: tuple[str, ...] = ()  # the parameters that do not affect the densities at that position


def _build_log_densities(fit: MaximumLikelihood, include_neighbors: bool) -> list[Node]:
    """Return the pointwise log density of each observation.

    With `include_neighbors`, also evaluate at nearby values, since two distributions can agree at a few by chance.
    """
    log_densities = []
    for observation in sorted(fit.plan.translator.observations, key=lambda observation: observation.name):
        distribution = observation.distribution
        x = observation.value
        assert distribution
        points = [x]
        if include_neighbors and not distribution.event_shape:
            lower, upper = distribution.support()
            neighbors = (x - 1, x + 1) if distribution.is_discrete else (0.9 * x, 0.99 * x)
            points += [minimum(maximum(point, lower), upper) for point in neighbors]
        log_densities += [
            where(observation.weight, distribution.log_density(point) + observation.log_factor, 0) for point in points
        ]
    return log_densities


def _get_distribution_parameters(fit: MaximumLikelihood) -> dict[tuple[object, ...], Node]:
    """Return the parameter nodes of the observed distributions, keyed so that two models' entries can be paired."""
    return {
        (observation.name, type(observation.distribution), name, node.shape): node
        for observation in fit.plan.translator.observations
        if observation.distribution
        for name, node in observation.distribution.parameters.items()
    }


def classify_nesting(small: MaximumLikelihood, large: MaximumLikelihood) -> Nesting | None:
    """Search for parameters of `large` that reproduce the pointwise log densities of the fit `small`.

    Return None if the check is not possible, as when integrating out random effects leaves no pointwise densities.
    """
    observations = [observation for fit in (small, large) for observation in fit.plan.translator.observations]
    is_discrete = any(parameter.distribution.is_discrete for parameter in large.likelihood.parameters)
    if (
        small.integrated_names
        or large.integrated_names
        or is_discrete
        or not all(observation.distribution for observation in observations)
    ):
        return None
    include_neighbors = not any(observation.value.placeholders for observation in observations)
    small_nodes = _build_log_densities(small, include_neighbors)
    large_nodes = _build_log_densities(large, include_neighbors)
    layouts = [[(bool(node.plate), node.shape) for node in nodes] for nodes in (small_nodes, large_nodes)]
    if layouts[0] != layouts[1] or large.degrees_of_freedom > MAX_PARAMETER_COUNT:
        return None
    search = _NestingSearch(small, small_nodes, large, large_nodes)
    # Matching the parameters of a shared family converges from distant starts, unlike matching log densities.
    parameters = [_get_distribution_parameters(fit) for fit in (small, large)]
    shared_keys = [key for key in parameters[0] if key in parameters[1]]
    initial_point = search.start
    if shared_keys:
        parameter_search = _NestingSearch(
            small, [parameters[0][key] for key in shared_keys], large, [parameters[1][key] for key in shared_keys]
        )
        initial_point = parameter_search.minimize_residuals(initial_point)
    return search.classify(initial_point, math.sqrt(2 * abs(large.log_likelihood - small.log_likelihood)))


# Magnitude of the finite starting value for an unconstrained coordinate whose estimate is on the boundary.
BOUNDARY_START_COORDINATE = 5
# Substitute for a NaN or infinite residual, which the least-squares solver rejects.
NONFINITE_RESIDUAL = 1e9
# Gradient tolerance of the least-squares solver; tight, so that the solver converges toward a limit on a boundary.
GRADIENT_TOLERANCE = 1e-13
# Maximum number of residual evaluations from one starting point; bounds run time.
MAX_SOLVER_EVALUATIONS = 80
JACOBIAN_STEP_SDS = 1e-4  # the central-difference step of the Jacobian, in standard errors
# The normalized Jacobian is treated as rank deficient if it has a singular value below this threshold.
MIN_SINGULAR_VALUE = 1e-6


class _NestingSearch:
    """A nonlinear least-squares search for the point at which nodes of the large model equal those of the small one.

    A point holds the large model's unconstrained coordinates, then the standard normal noise of its linear parameters.
    """

    def __init__(
        self, small: MaximumLikelihood, small_nodes: list[Node], large: MaximumLikelihood, large_nodes: list[Node]
    ) -> None:
        likelihood = large.likelihood
        self.target, position, _ = large.maximum.optimum
        unconstrained = likelihood.compiled.unconstrained
        plate_lengths = self.target.data.plate_lengths
        roots = unconstrained.to_coordinates(substitute_all(large_nodes, likelihood.linear_parameter_expansions))
        self.program = Program(roots, [*unconstrained.inputs, *likelihood.noise])
        self.noise_shapes = [
            (*noise_node.shape, plate_lengths[noise_node.plate] if noise_node.plate else 1)
            for noise_node in likelihood.noise
        ]
        self.block_ends = np.cumsum([self.target.dimension, *map(math.prod, self.noise_shapes)])
        self.reference_values = [
            np.moveaxis(values[0], 0, -1) for values in small.maximum.evaluate_nodes(small.likelihood, small_nodes)
        ]
        self.start = np.zeros(self.block_ends[-1])
        self.start[: self.block_ends[0]] = np.nan_to_num(
            position[:, 0], posinf=BOUNDARY_START_COORDINATE, neginf=-BOUNDARY_START_COORDINATE
        )
        self.basis = np.eye(self.block_ends[-1])
        if np.isfinite(large.maximum.curvature_error[0]) and np.isfinite(position).all():
            self.basis[: self.block_ends[0], : self.block_ends[0]] = large.maximum.scale_factor[..., 0]

    def compute_residuals(self, point: Array) -> Array:
        """Return the relative differences at `point`, compressed by arcsinh so that outliers do not dominate."""
        target = self.target
        block_ends = self.block_ends
        noise = [
            point[start:stop].reshape(*shape, 1, 1)
            for start, stop, shape in zip(block_ends, block_ends[1:], self.noise_shapes)
        ]
        inputs = target.build_inputs(point[: block_ends[0], None, None], target.discrete_values[:, None])
        residuals = []
        for values, reference in zip(self.program(target.data, [*inputs, *noise]), self.reference_values):
            pair = np.broadcast_arrays(values[..., 0, 0], reference)
            actual, expected = (array.ravel()[:: math.ceil(array.size / MAX_COMPARED_ELEMENTS)] for array in pair)
            residuals.append(((actual - expected) / (1 + np.abs(expected)))[np.isfinite(expected)])
        return np.arcsinh(
            np.nan_to_num(
                np.concatenate(residuals), nan=NONFINITE_RESIDUAL, posinf=NONFINITE_RESIDUAL, neginf=-NONFINITE_RESIDUAL
            )
        )

    def _compute_max_residual(self, point: Array) -> float:
        return float(np.abs(self.compute_residuals(point)).max(initial=0))

    def minimize_residuals(self, start: Array) -> Array:
        """Return the local least-squares solution from `start`."""
        from scipy.optimize import least_squares

        solution = least_squares(
            lambda z: self.compute_residuals(start + self.basis @ z),
            0 * start,
            gtol=GRADIENT_TOLERANCE,
            max_nfev=MAX_SOLVER_EVALUATIONS,
        )
        return np.asarray(start + self.basis @ solution.x)

    def _find_matching_point(self, initial_point: Array, distance: float) -> Array | None:
        """Return a point with negligible residuals, found by multistart least squares, or None.

        `distance` is the expected distance of that point from the maximum-likelihood estimate, in standard errors.
        """
        rng = np.random.default_rng(0)
        dimension = len(self.start)
        for attempt in range(-1, START_COUNT):
            z_scores = rng.standard_normal(dimension) * (attempt > 0)
            start = (
                initial_point
                if attempt < 0
                else self.start + self.basis @ z_scores * max(distance, 1) / math.sqrt(dimension)
            )
            if attempt % 3 == 1:
                start[: self.block_ends[0]] = self.target.make_initial_points(
                    z_scores[: self.block_ends[0], None], np.zeros(1, np.intp)
                ).ravel()
            if self._compute_max_residual(point := self.minimize_residuals(start)) < LOG_DENSITY_RTOL:
                return point
        return None

    def classify(self, initial_point: Array, distance: float) -> Nesting:
        """Find a matching point, and determine which parameters are on a boundary or unidentified there."""
        if (point := self._find_matching_point(initial_point, distance)) is None:
            return Nesting(False)
        target = self.target
        boundary_names = []
        unidentified_names = []
        for axis, unit_vector in enumerate(np.eye(len(point))[: target.dimension]):
            has_effect = [
                self._compute_max_residual(point + step * unit_vector) > 2 * LOG_DENSITY_RTOL for step in PROBE_STEPS
            ]
            if not any(has_effect[:2]) and not any(has_effect[2:]):
                unidentified_names.append(target.get_variable_name(axis))
            elif target.is_logarithmic[axis] and not all(has_effect[1:3]):
                boundary_names.append(target.get_variable_name(axis))
        # The linear parameters may compensate for an unidentified one, which only a Jacobian rank test detects.
        if target.dimension and not boundary_names and not unidentified_names:
            jacobian = np.array(
                [
                    self.compute_residuals(point + step) - self.compute_residuals(point - step)
                    for step in JACOBIAN_STEP_SDS * self.basis.T
                ]
            )
            norms = np.linalg.norm(jacobian, axis=1) + 1e-300
            directions, singular_values, _ = np.linalg.svd(jacobian / norms[:, None], full_matrices=False)
            if singular_values[-1] < MIN_SINGULAR_VALUE:
                null_direction = self.basis @ (directions[:, -1] / norms)
                unidentified_names.append(
                    target.get_variable_name(int(np.abs(null_direction[: target.dimension]).argmax()))
                )
        return Nesting(True, tuple(boundary_names), tuple(unidentified_names))
