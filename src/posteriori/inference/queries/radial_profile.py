"""The posterior log density along rays that extend from the center of the weighted points far into the tails.

The radii are geometrically spaced, so the density times the radius is the mass per unit of log radius. An integral
along a ray converges only if that product, times the integrand, eventually decreases.
"""

from __future__ import annotations

import math
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from posteriori.inference.queries.weighted_points import PointChunk, WeightedPoints
from posteriori.inference.target.target import Target
from posteriori.inference.target.transforms import MAX_EXP_COORDINATE
from posteriori.numerics.segments import argmax_segments, sum_segments
from posteriori.utils.arrays import Array

# The maximum number of coordinate axes along which rays are evaluated, which limits the cost in high dimensions.
MAX_RAY_AXES = 24
# The maximum dimension in which diagonal rays are included, since they bring the total to 3^dimension - 1 rays.
MAX_DIAGONAL_RAY_DIMENSION = 3
# The distances from the center at which each ray is evaluated, in posterior sds.
RAY_RADII_SDS = 4.0 ** np.array([1, 1.5, 2, 2.5, 3, 4, 5, 7, 10, 14, 18])
# The index in `RAY_RADII_SDS` from which an increase of the density can be attributed to rounding error.
FIRST_TAIL_RADIUS_INDEX = 3
# The distance along a ray within which rounding does not corrupt the density, in log units for a scale parameter
# and otherwise in prior scales.
MAX_ACCURATE_DISTANCE = 20.0
# An increase of the log mass along a ray by more than this many nats means that the ray is leaving a local minimum.
MAX_TAIL_INCREASE_NATS = 1
# The minimum decrease of a log integrand between two radii, in nats, for its integral to count as convergent.
MIN_DECAY_NATS = 1e-3
# The relative rounding error of a log density.
LOG_MASS_RTOL = 1e-13
# The absolute term, in nats, of the test for catastrophic cancellation: a log integrand is discarded if |log integrand|
# + CANCELLATION_NATS <= CANCELLATION_RTOL * |log mass|.
CANCELLATION_NATS = 1e3
# The fraction of |log mass| below which a log integrand is attributed to catastrophic cancellation.
CANCELLATION_RTOL = 1e-9
# The quadrature weight of a ray point: the spacing of the inner radii in log units,
# times the standard normal density at its mode.
_RADIAL_WEIGHT = math.log(2) / math.sqrt(2 * math.pi)


class RayOrigins(NamedTuple):
    """A central point for each batch element that has points. The last axis follows `batch_indices`."""

    batch_indices: Array
    coordinates: Array  # (dimension, 1, origin_count)
    discrete_values: Array  # (discrete_count, 1, origin_count)
    scale: Array  # (dimension, 1, origin_count): the root mean squared distance of the points from the origin
    sample_range: Array | None  # (2 * dimension, 1, origin_count): -minimum, then maximum; None for quadrature


class RadialProfile:
    """The log mass at fixed radii along rays from the center of each batch element's posterior.

    `noise_dimension` adds standard normal axes, which represent variables that were drawn at the points.
    `log_mass`, `unsampled_mass` and `has_vanishing_scale` have `shape`: (ray_count, radius_count, origin_count).
    `log_mass` is NaN where it is unreliable. `inputs` are the program inputs at all the ray points.
    """

    def __init__(self, points: WeightedPoints, noise_dimension: int) -> None:
        target = points.solution.deduplicated_target
        origins = find_ray_origins(points)
        coordinates, noise = _build_ray_points(target, origins, noise_dimension)
        self.batch_indices = origins.batch_indices
        self.shape = (coordinates.shape[1] // len(RAY_RADII_SDS), len(RAY_RADII_SDS), len(self.batch_indices))

        inputs = target.build_inputs(coordinates, origins.discrete_values)
        self.inputs = [*inputs, *noise[:, None]]
        bounds = target.coordinate_bounds
        is_in_bounds = ((coordinates > bounds[:, :1, None]) & (coordinates < bounds[:, 1:, None])).all(0)
        log_density = self._evaluate_log_density(target, inputs) - np.square(noise).sum(0) / 2
        log_density = np.where(is_in_bounds & np.isfinite(log_density), log_density, np.nan)
        self.log_mass = log_density.reshape(self.shape) + np.log(RAY_RADII_SDS)[:, None]
        self.unsampled_mass = self._estimate_unsampled_mass(target, origins, coordinates, noise)

        displacement = coordinates - origins.coordinates
        is_vanishing = displacement[target.is_logarithmic] < -MAX_ACCURATE_DISTANCE
        self.has_vanishing_scale = is_vanishing.any(0).reshape(self.shape)
        # A proper density decreases in the far tail, so an increase there is rounding error. Within the range of the
        # prior, however, the likelihood may have become flat before the prior starts to decay. The extended profile
        # continues through such an increase.
        is_increasing = self.log_mass[:, FIRST_TAIL_RADIUS_INDEX:] > self.log_mass[:, FIRST_TAIL_RADIUS_INDEX - 1 : -1]
        is_inaccurate = self._is_beyond_accurate_range(target, origins, displacement)[:, FIRST_TAIL_RADIUS_INDEX:]
        self._extended_log_mass = _truncate_rays(self.log_mass, is_increasing & is_inaccurate)
        self.log_mass = _truncate_rays(self.log_mass, is_increasing)

    def is_divergent(self, log_magnitude: Array, power: int) -> Array:
        """Return whether the integral of magnitude^power diverges along each ray, in both profiles.

        `log_magnitude` has shape (row_count, *shape), and the result (row_count, ray_count, origin_count).
        """
        is_growing = _is_growing_at_last_radius(self.log_mass, log_magnitude, power)
        if not is_growing.any():
            return is_growing
        return is_growing & _is_growing_at_last_radius(self._extended_log_mass, log_magnitude, power)

    def _evaluate_log_density(self, target: Target, inputs: list[Array]) -> Array:
        return target.unconstrained.density_program(target.data, inputs, self.batch_indices)[0][0]

    def _estimate_unsampled_mass(self, target: Target, origins: RayOrigins, coordinates: Array, noise: Array) -> Array:
        """Estimate the mass near each ray point that the sample does not cover, assuming normality across the ray."""
        if origins.sample_range is None:
            return np.zeros(self.shape)
        # A ray point is covered if the sample extends to twice its distance from the origin.
        doubled_coordinates = 2 * coordinates - origins.coordinates
        is_outside = (np.concatenate([-doubled_coordinates, doubled_coordinates]) > origins.sample_range).any(0)
        is_unsampled = (is_outside | noise.any(0)).reshape(self.shape) & (RAY_RADII_SDS[:, None] > RAY_RADII_SDS[0])
        origin_inputs = target.build_inputs(origins.coordinates, origins.discrete_values)
        log_mass_ratio = np.minimum(self.log_mass - self._evaluate_log_density(target, origin_inputs), 0)
        return is_unsampled * np.nan_to_num(np.exp(log_mass_ratio)) * _RADIAL_WEIGHT

    def _is_beyond_accurate_range(self, target: Target, origins: RayOrigins, displacement: Array) -> Array:
        prior_location, prior_scale = (
            values[:, None, np.searchsorted(target.batch_indices, self.batch_indices)]
            for values in target.prior_location_scale
        )
        max_distance = np.where(
            target.is_logarithmic[:, None, None],
            MAX_ACCURATE_DISTANCE,
            MAX_ACCURATE_DISTANCE * prior_scale + np.abs(prior_location - origins.coordinates),
        )
        return np.reshape((np.abs(displacement) > max_distance).any(0), self.shape)


def _select_central_points(points: WeightedPoints, chunk: PointChunk, mass: Array) -> Array:
    """Return the index of a central point in each column of `chunk`, whose total weights are `mass`.

    For quadrature this is the node of largest weight. The largest sampled weight can occur anywhere, so for a sample
    it is the point nearest to the mean in standardized coordinates.
    """
    point_indices = chunk.weights.argmax(0)
    if not chunk.is_sampled:
        return point_indices
    coordinates = chunk.coordinates[:MAX_RAY_AXES]
    squares = np.square(coordinates - (np.einsum("qi,dqi->di", chunk.weights, coordinates) / mass)[:, None])
    squared_distance = np.nan_to_num(squares / np.einsum("qi,dqi->di", chunk.weights, squares)[:, None]).sum(0)
    nearest_indices = np.where(chunk.weights > 0, squared_distance, np.inf).argmin(0)
    return np.where(points.is_sampled[chunk.batch_indices], nearest_indices, point_indices)


def find_ray_origins(points: WeightedPoints) -> RayOrigins:
    """Choose, for each batch element, the central point of its column of largest mass."""
    column_summaries, column_ranges = [], []
    for chunk in points.iterate_chunks():
        mass = chunk.weights.sum(0)
        point_indices, column_indices = _select_central_points(points, chunk, mass), np.arange(len(mass))
        center = chunk.coordinates[:, point_indices, column_indices]
        squares = np.einsum("qi,dqi->di", chunk.weights, np.square(chunk.coordinates - center[:, None]))
        discrete_values = chunk.discrete_values[:, point_indices % chunk.discrete_values.shape[1], column_indices]
        column_summaries.append((chunk.batch_indices, mass, center, squares, discrete_values))
        if chunk.is_sampled:
            column_ranges.append(np.concatenate([-chunk.coordinates.min(1), chunk.coordinates.max(1)]))
    segment_ids, mass, center, squares, discrete_values = (
        np.concatenate(arrays, -1) for arrays in zip(*column_summaries)
    )
    origin_columns = argmax_segments(np.fmax(mass, 0), segment_ids)
    batch_indices = segment_ids[origin_columns]
    offsets = center - center[:, origin_columns[np.searchsorted(batch_indices, segment_ids)]]
    scale = np.sqrt(sum_segments(squares + mass * offsets * offsets, segment_ids, points.batch_size))
    sample_range = None
    if column_ranges:
        sample_range = np.full((points.batch_size, 2 * len(center)), -np.inf)
        np.maximum.at(sample_range, segment_ids, np.hstack(column_ranges).T)
        sample_range = sample_range.T[:, None, batch_indices]
    return RayOrigins(
        batch_indices,
        center[:, None, origin_columns],
        discrete_values[:, None, origin_columns],
        scale[:, None, batch_indices],
        sample_range,
    )


@cache
def get_ray_directions(dimension: int) -> Array:
    """Return the axes in both directions, and in low dimensions the diagonals, shape (dimension, ray_count)."""
    if dimension <= MAX_DIAGONAL_RAY_DIMENSION:
        return np.array([signs for signs in product((-1.0, 0.0, 1.0), repeat=dimension) if any(signs)]).T
    axes = np.eye(dimension, min(dimension, MAX_RAY_AXES))
    return np.hstack([axes, -axes])


def _build_ray_points(target: Target, origins: RayOrigins, noise_dimension: int) -> tuple[Array, Array]:
    """Return coordinates (dimension, point_count, origin_count) and noise (noise_dimension, point_count, 1).

    The points are ordered by ray, and by radius within a ray.
    """
    directions = get_ray_directions(target.dimension + noise_dimension)
    offsets = (directions[:, :, None] * RAY_RADII_SDS).reshape(len(directions), -1, 1)
    coordinates = origins.coordinates + offsets[: target.dimension] * origins.scale
    is_log_scale = target.coordinate_bounds[:, 1:, None] == MAX_EXP_COORDINATE
    if is_log_scale.sum() > 1:  # add a ray along which all the scale parameters grow in proportion
        offsets = np.concatenate([offsets, np.zeros_like(offsets[:, : len(RAY_RADII_SDS)])], 1)
        joint_scale_ray = origins.coordinates + is_log_scale * RAY_RADII_SDS[:, None] / RAY_RADII_SDS[0]
        coordinates = np.concatenate([coordinates, joint_scale_ray], 1)
    return coordinates, offsets[target.dimension :]


def _truncate_rays(log_mass: Array, stop_mask: Array) -> Array:
    """Return `log_mass` with each ray set to NaN from its first stop onward. `stop_mask` covers the tail radii."""
    truncated = log_mass.copy()
    truncated[:, FIRST_TAIL_RADIUS_INDEX:][np.logical_or.accumulate(stop_mask, axis=1)] = np.nan
    return truncated


def _is_growing_at_last_radius(log_mass: Array, log_magnitude: Array, power: int) -> Array:
    """Return whether mass * magnitude^power fails to decrease between the last two usable radii of each ray."""
    # Use the running maximum: rounding can make a magnitude vanish at one radius, and its recovery is not growth.
    log_integrand = log_mass + power * np.maximum(np.fmax.accumulate(log_magnitude, axis=2), log_magnitude)
    is_usable = np.isfinite(log_integrand) & (
        np.abs(log_integrand) + CANCELLATION_NATS > CANCELLATION_RTOL * np.abs(log_mass)
    )
    is_last_step = is_usable[:, :, ::-1].cumsum(2)[:, :, -2::-1] == 1
    is_last_step &= ~(log_mass[:, 1:] > log_mass[:, :-1] + MAX_TAIL_INCREASE_NATS)
    rounding_error = LOG_MASS_RTOL * np.abs(log_mass[:, 1:])  # the error of a large constant can exceed a decrease
    is_growing = log_integrand[:, :, 1:] - log_integrand[:, :, :-1] >= rounding_error - MIN_DECAY_NATS
    return (is_last_step & is_usable[:, :, 1:] & is_growing).any(2)
