"""Partial non-centering, which removes the funnel that a latent scale creates.

Take x ~ Normal(mean, sd) with a latent sd, and approximate the rest of the model by a Gaussian site exp(site_shift * x
- site_precision * x^2 / 2). The sampler's coordinate is x, standardized by its resulting distribution given mean and
sd. A site precision of zero gives the non-centered form and a large one the centered form; in between, the coordinate
suits both ends of the funnel. Any site parameters give the same posterior. They are fitted to draws, one pair per
element.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.array_ops import broadcast, dot, matmul, reduce_sum, sum_elements, transpose
from posteriori.compiler.graph.autodiff import differentiate
from posteriori.compiler.graph.elementwise import exp, log, log1p, multiply_no_nan, sqrt, square
from posteriori.compiler.graph.linalg import cholesky, identity, log_determinant, upper_inverse
from posteriori.compiler.graph.node import Node, constant, make_data_leaf, substitute, substitute_all
from posteriori.compiler.graph.scalarization import flatten_to_scalars, sparse_dot
from posteriori.compiler.runtime.program import DataContext, Program
from posteriori.compiler.runtime.scan import assemble_from_scalars, resolve_recurrences
from posteriori.distributions.base import Distribution
from posteriori.distributions.location_scale import LocationScaleFamily, Normal
from posteriori.distributions.multivariate import MultivariateNormal
from posteriori.distributions.positive import LogNormal
from posteriori.inference.engines.sampling.monte_carlo_error import ReplicatedSample
from posteriori.inference.target.marginal_density import MIN_CHUNK_POINTS
from posteriori.inference.target.target import Target
from posteriori.inference.target.unconstrained import TransformedVariable, UnconstrainedProblem
from posteriori.modeling.state_space import kalman
from posteriori.modeling.state_space.transition import extract_coefficient_rows, extract_transition
from posteriori.numerics.segments import zero_nonfinite
from posteriori.utils.arrays import Array

# The largest multivariate normal that is reparameterized, because it needs a Cholesky factorization per point.
MAX_MULTIVARIATE_DIMENSION = 200
# Array elements of points that are transformed at once; bounds memory.
CHUNK_SIZE = 1 << 20


class BlockReparameterization(NamedTuple):
    """The change of coordinates of one variable. One placeholder stands for the original and the new coordinate."""

    variable_index: int
    log_prior: Node  # the variable's term of the log density, in the original coordinate
    prior_scale: Node  # the scale of each element under that term
    original_coordinate: Node  # as a function of the new coordinate
    reparameterized_coordinate: Node  # as a function of the original coordinate
    log_jacobian: Node
    is_state_space: bool = False


def _make_site_leaves(block: TransformedVariable) -> tuple[Node, Node]:
    """Return the data leaves that hold the site precision and the site shift of a variable."""
    coordinate = block.coordinate
    site_precision = make_data_leaf(
        ("site precision", coordinate.attr), coordinate.plate, coordinate.shape, (0.0, np.inf)
    )
    site_shift = make_data_leaf(("site shift", coordinate.attr), coordinate.plate, coordinate.shape)
    return site_precision, site_shift


def _reparameterize_state_space(
    block: TransformedVariable, distribution: Distribution, variable_index: int, earlier_coordinates: set[Node]
) -> BlockReparameterization | None:
    """Standardize a linear-Gaussian time series by its Kalman smoother under the sites, or return None if nonlinear."""
    coordinate, (mean, sd), (site_precision, site_shift) = (
        block.coordinate,
        distribution.parameter_nodes,
        _make_site_leaves(block),
    )
    if (
        not coordinate.plate
        or not mean.placeholders <= {coordinate, *earlier_coordinates}
        or not sd.placeholders <= earlier_coordinates
    ):
        return None
    root_precision = sqrt(site_precision)
    transition = extract_transition(
        [(coordinate - mean) / sd, root_precision * coordinate - multiply_no_nan(site_shift, 1 / root_precision)],
        [coordinate],
        coordinate.plate,
    )
    if transition is None or not transition.carries:
        return None
    coefficient_rows = extract_coefficient_rows(
        flatten_to_scalars(*transition.roots, *(carry.next_value for carry in transition.carries.values())),
        [coordinate, *transition.carries],
    )
    if coefficient_rows is None:
        return None
    state_size = len(transition.carries)
    carry_nodes = list(transition.carries)
    scalar_coordinates = flatten_to_scalars(coordinate)
    filtered = kalman.run_information_filter(
        coefficient_rows[:-state_size], coefficient_rows[-state_size:], coordinate.size, coordinate.plate
    )
    values, smoothed_states = kalman.run_smoother(
        filtered, coefficient_rows[-state_size:], transition.carries, [], scalar_coordinates, coordinate.plate
    )
    residuals = [
        sparse_dot(row, [*scalar_coordinates, *carry_nodes, constant(1)]) for row in filtered.conditional_residuals
    ]
    original_coordinate = substitute(assemble_from_scalars(iter(values), coordinate.shape), smoothed_states)
    new_coordinate = substitute(
        assemble_from_scalars(iter(residuals), coordinate.shape),
        resolve_recurrences(transition.carries, coordinate.plate),
    )
    return BlockReparameterization(
        variable_index,
        reduce_sum(distribution.log_density(coordinate)),
        broadcast(sd, coordinate.plate, coordinate.shape),
        original_coordinate,
        new_coordinate,
        filtered.log_jacobian,
        True,
    )


def _reparameterize_variable(
    unconstrained: UnconstrainedProblem, variable_index: int
) -> BlockReparameterization | None:
    """Return one variable's change of coordinates, or None if its prior has no latent scale in a supported form."""
    block = unconstrained.transformed[variable_index]
    coordinate = block.coordinate
    value = block.transform.value
    distribution = block.variable.distribution.substitute(unconstrained.definitions)
    earlier_coordinates = set(unconstrained.coordinates[:variable_index])
    if (
        isinstance(distribution, Normal)
        and value is coordinate
        and any(coordinate in node.placeholders for node in distribution.parameter_nodes)
    ):
        return _reparameterize_state_space(block, distribution, variable_index, earlier_coordinates)
    if not all(
        node.placeholders <= earlier_coordinates and node.plate in (None, coordinate.plate)
        for node in distribution.parameter_nodes
    ):
        return None
    site_precision, site_shift = _make_site_leaves(block)
    if (isinstance(distribution, LocationScaleFamily) and distribution.is_symmetric and value is coordinate) or (
        isinstance(distribution, LogNormal) and value is exp(coordinate)
    ):
        mean, sd = list(distribution.parameters.values())[-2:]
        if not sd.placeholders:
            return None
        precision_ratio = site_precision * square(sd)
        conditional_sd = sd / sqrt(1 + precision_ratio)
        offset = conditional_sd * (site_shift - site_precision * mean)
        original_coordinate = mean + conditional_sd * (coordinate + offset)
        new_coordinate = (coordinate - mean) / conditional_sd - offset
        log_jacobian = log(sd) - 0.5 * log1p(precision_ratio)
    elif (
        isinstance(distribution, MultivariateNormal)
        and value is coordinate
        and len(coordinate.shape) == 1
        and coordinate.size <= MAX_MULTIVARIATE_DIMENSION
    ):
        mean, prior_factor = distribution.mean, distribution.cholesky_factor
        if not prior_factor.placeholders:
            return None
        sd = sqrt(sum_elements(square(transpose(prior_factor))))
        precision_factor = cholesky(
            identity(coordinate.size) + matmul(prior_factor * site_precision, transpose(prior_factor))
        )
        covariance_factor = upper_inverse(precision_factor)
        offset = dot(transpose(covariance_factor), dot(prior_factor, site_shift - site_precision * mean))
        original_coordinate = mean + dot(transpose(prior_factor), dot(covariance_factor, coordinate + offset))
        new_coordinate = dot(precision_factor, dot(transpose(upper_inverse(prior_factor)), coordinate - mean)) - offset
        log_jacobian = broadcast(
            log_determinant(prior_factor) - log_determinant(precision_factor), coordinate.plate, ()
        )
    else:
        return None
    log_prior = reduce_sum(distribution.log_density(value)) + reduce_sum(block.transform.log_jacobian)
    return BlockReparameterization(
        variable_index,
        log_prior,
        broadcast(sd, coordinate.plate, coordinate.shape),
        original_coordinate,
        new_coordinate,
        reduce_sum(log_jacobian),
    )


class ReparameterizationPlan:
    """The graphs and programs of a problem's change of coordinates. They hold no data."""

    def __init__(self, unconstrained: UnconstrainedProblem) -> None:
        self.original = unconstrained
        self.blocks = [
            change
            for variable_index in range(len(unconstrained.transformed))
            if (change := _reparameterize_variable(unconstrained, variable_index))
        ]
        self.coordinates = [unconstrained.coordinates[change.variable_index] for change in self.blocks]

    def _substitute_new_coordinates(self, nodes: Sequence[Node], block_count: int) -> list[Node]:
        """Rewrite `nodes` with the first `block_count` reparameterized variables in their new coordinates."""
        result = list(nodes)
        for node, change in reversed(list(zip(self.coordinates, self.blocks))[:block_count]):
            result = substitute_all(result, {node: change.original_coordinate})
        return result

    @cached_property
    def _partial_log_densities(self) -> list[Node]:
        """Element i is the log density with variables i onward in their new coordinates; the last is the original."""
        log_densities = [self.original.log_density]
        for node, change in reversed(list(zip(self.coordinates, self.blocks))):
            log_densities.insert(
                0, substitute(log_densities[0], {node: change.original_coordinate}) + change.log_jacobian
            )
        return log_densities

    @cached_property
    def reparameterized(self) -> UnconstrainedProblem:
        """The problem in the new coordinates. Only its density and gradient are valid."""
        if not self.blocks:
            return self.original
        return self.original.replace_density(self._partial_log_densities[0])

    @cached_property
    def to_original_program(self) -> Program:
        return Program(
            self._substitute_new_coordinates(self.coordinates, len(self.coordinates)), self.original.coordinates
        )

    @cached_property
    def from_original_program(self) -> Program:
        return Program([change.reparameterized_coordinate for change in self.blocks], self.original.coordinates)

    @cached_property
    def prior_scale_program(self) -> Program:
        return Program([change.prior_scale for change in self.blocks], self.original.coordinates)

    @cached_property
    def site_gradient_program(self) -> Program:
        """The program for the gradient of each site: the log density without that variable's prior.

        Its inputs are the new coordinates. Each gradient is with respect to the original coordinate, with the later
        variables fixed in their new coordinates.
        """
        gradients = [
            self._substitute_new_coordinates(differentiate(log_density - change.log_prior, [node]), index + 1)[0]
            for index, (node, change, log_density) in enumerate(
                zip(self.coordinates, self.blocks, self._partial_log_densities[1:])
            )
        ]
        return Program(gradients, self.original.inputs)


get_reparameterization_plan = lru_cache(16)(ReparameterizationPlan)


# Scalar operations between two deadline checks.
MAX_CHUNK_COST = 10**8
# A site precision fewer than this many standard errors above zero is set to zero, which gives the non-centered form.
MIN_SITE_PRECISION_Z_SCORE = 2


class Reparameterization:
    """A change of coordinates with its site parameters.

    `target` is the density in the new coordinates. Points have shape (dimension, ...).
    """

    def __init__(self, original: Target, site_precision: Array | None = None, site_shift: Array | None = None) -> None:
        self.original_target = original
        self.plan = get_reparameterization_plan(original.unconstrained)
        self._site_precision = np.zeros(original.dimension) if site_precision is None else site_precision
        leaves: dict[Hashable, Array] = {}
        for change in self.plan.blocks:
            coordinate_slice = original.slices[change.variable_index]
            shape = (*original.shapes[change.variable_index], 1, 1)
            for leaf, values in zip(
                _make_site_leaves(original.unconstrained.transformed[change.variable_index]),
                (self._site_precision, site_shift),
            ):
                leaves[leaf.attr] = np.zeros(shape) if values is None else values[coordinate_slice].reshape(shape)
        extended_data = DataContext(ChainMap(leaves, original.data.leaves), original.data.plate_lengths)  # type: ignore[arg-type]
        extended_data.cache = dict(original.data.cache)
        self.target = Target(
            self.plan.reparameterized,
            extended_data,
            original.settings,
            original.batch_indices,
            original.discrete_values,
        )

    @cached_property
    def reparameterized_mask(self) -> Array:
        """A mask of the coordinates that change."""
        return self.original_target.expand_to_coordinates(
            [node in self.plan.coordinates for node in self.original_target.unconstrained.coordinates]
        )

    @property
    def state_space_mask(self) -> Array:
        """A mask of the coordinates that belong to a reparameterized time series."""
        state_space_indices = {change.variable_index for change in self.plan.blocks if change.is_state_space}
        return self.original_target.expand_to_coordinates(
            [variable_index in state_space_indices for variable_index in range(len(self.original_target.slices))]
        )

    def _apply_program(self, program: Program, points: Array, discrete_values: Array | None = None) -> Array:
        """Return a copy of `points` with the reparameterized blocks replaced by the outputs of `program`."""
        if not self.plan.blocks:
            return points
        target, result = self.target, np.array(points, order="C").reshape(len(points), -1, 1)
        discrete_values = (
            np.zeros((0, result.shape[1]))
            if discrete_values is None
            else discrete_values.reshape(len(discrete_values), result.shape[1])
        )
        chunk_size = max(
            min(CHUNK_SIZE // len(points), MAX_CHUNK_COST // (program.estimate_cost(target.data) + 1)), MIN_CHUNK_POINTS
        )
        for start in range(0, result.shape[1], chunk_size):
            target.settings.check_deadline("changing coordinates")
            chunk = result[:, start : start + chunk_size]
            outputs = program(
                target.data, target.build_inputs(chunk.copy(), discrete_values[:, start : start + chunk_size, None])
            )
            for change, values in zip(self.plan.blocks, outputs):
                block_shape = (*target.shapes[change.variable_index], *chunk.shape[1:])
                chunk[target.slices[change.variable_index]] = np.broadcast_to(values, block_shape).reshape(
                    -1, *chunk.shape[1:]
                )
        return result.reshape(points.shape)

    def to_original(self, points: Array) -> Array:
        return self._apply_program(self.plan.to_original_program, points)

    def from_original(self, points: Array) -> Array:
        return self._apply_program(self.plan.from_original_program, points)

    def compute_prior_scales(self, original_points: Array) -> Array:
        """Return `original_points` with each reparameterized coordinate replaced by its prior scale."""
        return self._apply_program(self.plan.prior_scale_program, original_points)

    def refit(self, draws: Array, discrete_values: Array) -> Reparameterization:
        """Fit the site parameters by weighted within-chain regression of the site gradient on the original coordinate.

        `draws` is in the current coordinates, with shape (dimension, draw_count, chain_count).
        """
        original_draws = self.to_original(draws)
        site_gradients = zero_nonfinite(self._apply_program(self.plan.site_gradient_program, draws, discrete_values))
        weights = zero_nonfinite(
            1 / (self.compute_prior_scales(original_draws) ** -2.0 + self._site_precision[:, None, None])
        )

        def compute_weighted_mean(values: Array, axis: int | tuple[int, int]) -> Array:
            return (weights * values).sum(axis, keepdims=True) / weights.sum(axis, keepdims=True)

        deviations = zero_nonfinite(original_draws - compute_weighted_mean(original_draws, 1))
        gradient_deviations = zero_nonfinite(site_gradients - compute_weighted_mean(site_gradients, 1))
        sample_axes, variance = (1, 2), compute_weighted_mean(np.square(deviations), (1, 2))
        site_precision = -compute_weighted_mean(deviations * gradient_deviations, sample_axes) / variance
        standard_error = np.sqrt(
            compute_weighted_mean(np.square(gradient_deviations + site_precision * deviations), sample_axes)
            / variance
            / original_draws[0].size
        )
        site_precision = np.where(site_precision > MIN_SITE_PRECISION_Z_SCORE * standard_error, site_precision, 0.0)
        site_shift = np.where(
            site_precision > 0,
            compute_weighted_mean(site_gradients + site_precision * original_draws, sample_axes),
            0.0,
        )
        return Reparameterization(
            self.original_target, zero_nonfinite(site_precision.ravel()), zero_nonfinite(site_shift.ravel())
        )


# Points in the systematic resample that is tested for a funnel.
FUNNEL_SAMPLE_SIZE = 500
# A prior scale with a smaller posterior sd on the log scale is treated as known.
MIN_FUNNEL_LOG_SCALE_SD = 0.2


def find_funnel_variable(target: Target, sample: ReplicatedSample) -> str | None:
    """Return the name of a variable with funnel geometry, or None.

    For at least half of its elements, the prior scale is uncertain and falls below the element's posterior sd.
    """
    changes = get_reparameterization_plan(target.unconstrained).blocks
    if not changes:
        return None
    resampled_indices = np.searchsorted(
        sample.weights.cumsum()[:-1], (np.arange(FUNNEL_SAMPLE_SIZE) + 0.5) / FUNNEL_SAMPLE_SIZE
    )
    points = sample.points.reshape(target.dimension, -1)[:, resampled_indices]
    prior_scales = Reparameterization(target).compute_prior_scales(points)
    for change in changes:
        coordinate_slice = target.slices[change.variable_index]
        if (
            np.mean(
                (np.log(prior_scales[coordinate_slice]).std(1) > MIN_FUNNEL_LOG_SCALE_SD)
                & (prior_scales[coordinate_slice].min(1) < points[coordinate_slice].std(1))
            )
            >= 0.5
        ):
            return target.get_variable_name(coordinate_slice.start)
    return None
