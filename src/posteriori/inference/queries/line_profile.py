"""A dense profile of the posterior along lines through its center, out to where the remaining mass is negligible.

A `RadialProfile` shows whether a moment diverges. This profile shows how probable the region of the divergence is. Each
line is treated as a one-dimensional distribution. The lines include the regression direction of each expression, along
which a normal posterior reaches any value of a linear expression with the greatest density.
"""

from __future__ import annotations

import numpy as np

from posteriori.compiler.runtime.program import DataContext, Program
from posteriori.inference.queries.radial_profile import RayOrigins, get_ray_directions
from posteriori.inference.target.target import Target
from posteriori.inference.target.transforms import MAX_EXP_COORDINATE
from posteriori.utils.arrays import Array

# The radii, in posterior sds, at which the length of each line is first bracketed.
COARSE_RADII_SDS = 4.0 ** np.arange(-5, 25)
# The radius, in posterior sds, within which a line continues through a region of negligible mass, since another mode
# may lie beyond it.
MAX_MODE_RADIUS_SDS = 64
# The decrease of the log mass, in nats, at which a line ends. It corresponds to a probability of about 1e-39.
LINE_END_NATS = 90
# The number of radii of a line. With sinh spacing, a normal density has about ten between 8 and 12 sds.
RADIUS_COUNT = 96
# The distance of the origin from the center, in posterior sds. It prevents lines from passing through isolated points
# of symmetry.
ORIGIN_OFFSET_SDS = 0.1
# The maximum number of rows of one expression that contribute a regression direction.
MAX_DIRECTION_ROWS = 4


class LineProfile:
    """The probability at `radii` along each line. Arrays have shape (line_count, radius_count, origin_count).

    `program` takes the inputs of `target` and then standard normal z-scores. `ensemble` holds equally weighted draws of
    the coordinates and the z-scores, with shape (axis_count, draw_count, origin_count). The first radius is negative
    and the second is zero, so that a feature at the origin is bracketed.
    """

    def __init__(
        self, target: Target, data: DataContext, program: Program, origins: RayOrigins, ensemble: Array
    ) -> None:
        self._target, self._data, self._program, self._origins = target, data, program, origins
        deviations = ensemble - ensemble.mean(1, keepdims=True)
        padding = ((0, len(ensemble) - target.dimension), (0, 0), (0, 0))
        mixing_weights = np.random.default_rng(0).standard_normal(ensemble.shape[1]) / np.sqrt(ensemble.shape[1])
        offset = ORIGIN_OFFSET_SDS * np.einsum("dkb,k->db", deviations, mixing_weights)[:, None]
        self._origin = np.pad(origins.coordinates, padding) + offset
        scale = np.pad(origins.scale, padding, constant_values=1.0)
        self._directions = self._build_directions(ensemble, deviations, scale)

        shape = (self._directions.shape[1], len(COARSE_RADII_SDS), len(origins.batch_indices))
        self.coarse_radii = np.broadcast_to(COARSE_RADII_SDS[:, None], shape)
        self.radii = self._choose_radii()
        log_density = self.evaluate_log_density(self.radii)
        log_mass = log_density + np.log(np.gradient(self.radii, axis=1))
        log_mass[:, 0] = -np.inf
        is_defined = ~np.isnan(log_mass)
        log_mass[~is_defined] = -np.inf
        # A line covers one side of the origin, and so half of the probability.
        self.log_normalizer = np.logaddexp.reduce(log_mass, 1, keepdims=True) + np.log(2)
        self.log_mass = log_mass - self.log_normalizer
        self.tail_probability = np.exp(self.log_mass)[:, ::-1].cumsum(1)[:, ::-1]
        self.is_last_radius = is_defined & (is_defined[:, ::-1].cumsum(1)[:, ::-1] == 1)

    def evaluate_outputs(self, radii: Array) -> list[Array]:
        """Return the outputs of the program at `radii`, each of shape (element_count, *radii.shape)."""
        return [output.reshape(-1, *radii.shape) for output in self._run_program(self._build_points(radii))]

    def evaluate_log_density(self, radii: Array) -> Array:
        """Return the unnormalized log density at `radii`. It is NaN beyond the bounds of the coordinates."""
        target = self._target
        coordinates, noise = np.split(self._build_points(radii), [target.dimension])
        inputs = target.build_inputs(coordinates, self._origins.discrete_values)
        log_density = target.unconstrained.density_program(target.data, inputs, self._origins.batch_indices)[0][0]
        bounds = target.coordinate_bounds
        is_in_bounds = ((coordinates > bounds[:, :1, None]) & (coordinates < bounds[:, 1:, None])).all(0)
        log_density = log_density - np.square(noise).sum(0) / 2
        return np.where(is_in_bounds & (log_density < np.inf), log_density, np.nan).reshape(radii.shape)

    def _build_points(self, radii: Array) -> Array:
        points = self._origin[:, None] + self._directions[:, :, None] * radii
        return points.reshape(len(points), -1, points.shape[-1])

    def _run_program(self, points: Array) -> list[Array]:
        coordinates, noise = np.split(points, [self._target.dimension])
        inputs = [*self._target.build_inputs(coordinates, self._origins.discrete_values), *noise[:, None]]
        zeros = np.zeros(points.shape[1:])
        outputs = self._program(self._data, inputs, self._origins.batch_indices)
        return [(output + zeros).reshape(-1, *zeros.shape) for output in outputs]

    def _build_directions(self, ensemble: Array, deviations: Array, scale: Array) -> Array:
        """Return the step of each line per unit of radius, with shape (axis_count, line_count, origin_count)."""
        directions = [get_ray_directions(len(scale))[:, :, None] * scale]
        if len(scale) == 1:
            return directions[0]
        is_log_scale = np.zeros(len(scale), bool)
        is_log_scale[: self._target.dimension] = self._target.coordinate_bounds[:, 1] == MAX_EXP_COORDINATE
        if is_log_scale.sum() > 1:
            directions.append(is_log_scale[:, None, None] * scale[is_log_scale].min(0))
        for output in self._run_program(ensemble):
            rows = np.unique(np.linspace(0, len(output) - 1, MAX_DIRECTION_ROWS).astype(np.intp))
            values = output[rows][(output[rows] != output[rows, :1]).any((1, 2))]
            # Ranks replace the values, whose variance may not exist.
            ranks = values.argsort(1).argsort(1) - (ensemble.shape[1] - 1) / 2
            slopes = np.einsum("dkb,nkb->dnb", deviations, ranks) * np.sqrt(12) / ensemble.shape[1] ** 2
            directions += [slopes, -slopes]
        return np.concatenate(directions, 1)

    def _choose_radii(self) -> Array:
        """Return radii that are evenly spaced in the bulk of each line and geometrically spaced in its tail."""
        radii = self.coarse_radii
        log_density = self.evaluate_log_density(radii)
        log_mass = log_density + np.log(radii)
        is_near = radii <= MAX_MODE_RADIUS_SDS
        has_mass = log_mass > np.fmax.reduce(np.where(is_near, log_mass, np.nan), 1, keepdims=True) - LINE_END_NATS
        has_mass &= np.logical_and.accumulate(has_mass | (radii < MAX_MODE_RADIUS_SDS), 1)
        step_ratio = COARSE_RADII_SDS[1] / COARSE_RADII_SDS[0]
        max_radius = step_ratio * np.where(has_mass, radii, radii[:, :1]).max(1, keepdims=True)
        is_in_bulk = np.logical_and.accumulate(log_density > log_density[:, :1] - 1, 1)
        bulk_radius = np.where(is_in_bulk, radii, radii[:, :1]).max(1, keepdims=True)
        fractions = np.arange(-1, RADIUS_COUNT - 1)[:, None] / (RADIUS_COUNT - 2)
        return bulk_radius * np.sinh(fractions * np.arcsinh(max_radius / bulk_radius))
