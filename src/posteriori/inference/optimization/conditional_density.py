"""The density of a few coordinates of a target given the others, with its rounding error and Laplace approximation."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.array_ops import reduce_sum
from posteriori.compiler.graph.elementwise import absolute, add_n, less
from posteriori.compiler.graph.node import walk_graph
from posteriori.compiler.runtime.program import Program
from posteriori.inference.target.target import Target
from posteriori.inference.target.unconstrained import UnconstrainedProblem, sum_magnitudes
from posteriori.numerics.newton import LocalMaxima, maximize_newton
from posteriori.numerics.segments import EPSILON
from posteriori.utils.arrays import Array

# The rounding error of a log density, in units in the last place of the summed magnitudes of its terms.
ROUNDING_ULPS = 16
# Beyond this exponent, the square of an exponential may overflow or underflow and make a positive density zero.
MAX_EXPONENT = 300.0
# Newton's method treats a log density of greater magnitude as undefined, since its differences may overflow.
MAX_LOG_DENSITY_MAGNITUDE = 1e150
# The most coordinate values in one evaluation; bounds memory.
MAX_CHUNK_ELEMENTS = 1 << 22
# Up to this number of free coordinates, finite differences cost less than compiling and evaluating a gradient.
MAX_GRADIENT_FREE_DIMENSION = 4
# The multiples of an axis of a Laplace approximation at which its width is verified, in decreasing order.
AXIS_MULTIPLES = 8.0 ** -np.arange(1, 18)
# The values of a log coordinate among which a start is chosen; its variable ranges from 1e-31 to 1e31.
START_GRID = np.linspace(-72, 72, 49)
# The most log coordinates whose start is chosen on START_GRID; bounds the time.
MAX_SCANNED_COORDINATES = 4
# The widths among which the initial scale of a coordinate is chosen, in decreasing order.
TRIAL_WIDTHS = np.geomspace(1e20, 1e-20, 21)
# An axis is too long if the log density falls by more than this at both of its ends. A Gaussian falls by 0.5.
MAX_AXIS_DROP_NATS = 2.0
# A point is not a maximum if the log density rises by more than this along an axis.
MAX_AXIS_GAIN_NATS = 0.5
# An axis is regular if the log density falls by an amount in this range at both of its ends.
REGULAR_DROP_RANGE_NATS = (0.1, 4.0)


class LaplaceApproximation(NamedTuple):
    """Conditional maxima, one per column. No axis of `scale_factor` greatly exceeds the width of the density."""

    position: Array  # (dimension, column_count), including the fixed coordinates
    scale_factor: Array  # (free_count, free_count, column_count)
    is_regular: Array  # whether the maximization converged to a point around which the density is nearly Gaussian
    is_stationary: Array  # whether no point that was tried along an axis is much higher


class ConditionalDensity(NamedTuple):
    """A target's log density, in which each column frees some coordinates and fixes the others."""

    target: Target
    origin: Array  # (dimension, column_count)
    free_axes: Array  # (free_count, column_count)
    subproblem_indices: Array  # (column_count,)

    def select_columns(self, columns: Array) -> ConditionalDensity:
        return ConditionalDensity(self.target, *(field[..., columns] for field in self[1:]))

    def make_points(self, offsets: Array) -> Array:
        """Add `offsets` (free_count, point_count, column_count) to the free coordinates of the origin."""
        points = np.repeat(self.origin[:, None], offsets.shape[1], 1)
        points[self.free_axes, :, np.arange(offsets.shape[2])] += offsets.transpose(0, 2, 1)
        return points

    def evaluate(self, offsets: Array) -> tuple[Array, Array]:
        """Return the log density and a bound on its rounding error, each with shape (point_count, column_count).

        Unlike `Target.log_density`, this distinguishes a density of zero (-inf) from an arithmetic failure (NaN).
        """
        target, unconstrained = self.target, self.target.unconstrained
        program = unconstrained.get_or_build("density and magnitude", lambda: _build_error_program(unconstrained))
        values, magnitudes, overflow_counts = np.empty((3, *offsets.shape[1:]))
        chunk_size = max(MAX_CHUNK_ELEMENTS // (target.dimension * offsets.shape[1]), 1)
        for start in range(0, offsets.shape[2], chunk_size):
            target.settings.check_deadline("checking that the posterior is proper")
            columns = np.arange(start, min(start + chunk_size, offsets.shape[2]))
            chunk = self.select_columns(columns)
            outputs = target.run_program(program, chunk.make_points(offsets[..., columns]), chunk.subproblem_indices)
            values[:, columns], magnitudes[:, columns], overflow_counts[:, columns] = (output[0] for output in outputs)
        is_zero = (values == -np.inf) & (overflow_counts == 0)
        rounding_errors = np.where(is_zero, 0.0, ROUNDING_ULPS * EPSILON * magnitudes)
        return np.where(np.isfinite(values) | is_zero, values, np.nan), rounding_errors

    def compute_log_density(self, offsets: Array) -> Array:
        values = self.target.log_density(self.make_points(offsets), self.subproblem_indices)
        return np.where(np.abs(values) < MAX_LOG_DENSITY_MAGNITUDE, values, -np.inf)

    def fit_laplace(self, basis: Array, tolerance: float, max_iterations: int) -> LaplaceApproximation:
        """Maximize over the free coordinates by Newton's method, starting at the origin with the scale factor `basis`.

        Newton's method overestimates the width of a plateau, so each axis is then shortened until the log density at
        one of its ends is within `MAX_AXIS_DROP_NATS` of the maximum.
        """
        maxima = self._maximize(basis, tolerance, max_iterations)
        position = self.make_points(_apply_basis(basis, maxima.position[:, None]))[:, 0]
        centered, scale_factor = self._replace(origin=position), _apply_basis(basis, maxima.scale_factor)
        free_count = len(basis)
        values = centered.compute_log_density(np.concatenate([0 * basis[:, :1], scale_factor, -scale_factor], 1))
        drops = (values[0] - values[1:]).reshape(2, free_count, -1)
        is_regular = ((drops > REGULAR_DROP_RANGE_NATS[0]) & (drops < REGULAR_DROP_RANGE_NATS[1])).all((0, 1))
        is_stationary = drops.min((0, 1)) > -MAX_AXIS_GAIN_NATS
        axes, columns = np.nonzero(~(drops.min(0) < MAX_AXIS_DROP_NATS))
        if len(axes):
            offsets = scale_factor[:, axes, columns][:, None] * np.append(AXIS_MULTIPLES, -AXIS_MULTIPLES)[:, None]
            trial_values = centered.select_columns(columns).compute_log_density(offsets).reshape(2, -1, len(axes))
            is_stationary[columns[trial_values.max((0, 1)) > values[0, columns] + MAX_AXIS_GAIN_NATS]] = False
            is_within_drop_limit = trial_values.max(0) > values[0, columns] - MAX_AXIS_DROP_NATS
            scale_factor[:, axes, columns] *= AXIS_MULTIPLES[
                np.where(is_within_drop_limit.any(0), is_within_drop_limit.argmax(0), -1)
            ]
        return LaplaceApproximation(position, scale_factor, is_regular & maxima.converged, is_stationary)

    def find_mode(self, tolerance: float, max_iterations: int) -> LaplaceApproximation:
        """Maximize from the origin. Without a regular maximum, retry from `choose_start` with measured widths."""
        identity = np.eye(len(self.free_axes))[..., None]
        mode = self.fit_laplace(identity.repeat(len(self.subproblem_indices), 2), tolerance, max_iterations)
        columns = np.flatnonzero(~mode.is_regular)
        if len(columns):
            density = self.select_columns(columns).choose_start()
            retry = density.fit_laplace(identity * density.measure_widths(), tolerance, max_iterations)
            is_better = retry.is_regular | (retry.is_stationary & ~mode.is_stationary[columns])
            for field, retry_field in zip(mode, retry):
                field[..., columns[is_better]] = retry_field[..., is_better]
        return mode

    def choose_start(self) -> ConditionalDensity:
        """Set the untransformed free coordinates to 0, and each log coordinate in turn to its best value on a grid.

        All columns must have the same free coordinates.
        """
        origin, axes = self.origin.copy(), self.free_axes[:, 0]
        origin[axes] = 0.0
        log_axes = axes[self.target.is_logarithmic[axes]][:MAX_SCANNED_COORDINATES]
        for axis in [*log_axes[::-1], *log_axes]:
            points = origin[:, None].repeat(len(START_GRID), 1)
            points[axis] = START_GRID[:, None]
            origin[axis] = START_GRID[self.target.log_density(points, self.subproblem_indices).argmax(0)]
        return self._replace(origin=origin)

    def measure_widths(self) -> Array:
        """Return the longest step in each free coordinate that changes the log density little."""
        widths: Array = np.ones(self.free_axes.shape)
        steps = np.concatenate([[0.0], TRIAL_WIDTHS, -TRIAL_WIDTHS])[None, :, None].repeat(
            len(self.subproblem_indices), 2
        )
        for index in np.flatnonzero(~self.target.is_logarithmic[self.free_axes[:, 0]]):
            values = self._replace(free_axes=self.free_axes[index, None]).compute_log_density(steps)
            is_within_drop_limit = (
                (np.abs(values[1:] - values[0]) < MAX_AXIS_DROP_NATS).reshape(2, len(TRIAL_WIDTHS), -1).all(0)
            )
            widths[index] = np.where(is_within_drop_limit.any(0), TRIAL_WIDTHS[is_within_drop_limit.argmax(0)], 1.0)
        return widths

    def _maximize(self, basis: Array, tolerance: float, max_iterations: int) -> LocalMaxima:
        """Return the maxima in the coordinates z of `origin + basis @ z`."""

        def compute_value(z: Array, columns: Array) -> Array:
            return self.select_columns(columns).compute_log_density(_apply_basis(basis[..., columns], z))

        def compute_gradient(z: Array, columns: Array) -> tuple[Array, Array]:
            selected = self.select_columns(columns)
            points = selected.make_points(_apply_basis(basis[..., columns], z))
            values, gradient = self.target.value_and_gradient(points, selected.subproblem_indices)
            free_gradient = np.take_along_axis(gradient, selected.free_axes[:, None], 0)
            gradient = _apply_basis(basis[..., columns].swapaxes(0, 1), free_gradient)
            return values, np.where(np.abs(gradient) < MAX_LOG_DENSITY_MAGNITUDE, gradient, np.nan)

        uses_gradient = len(basis) > MAX_GRADIENT_FREE_DIMENSION and self.target.unconstrained.gradient_program
        start = np.zeros(self.free_axes.shape)
        return maximize_newton(
            compute_value,
            compute_gradient if uses_gradient else None,
            start,
            start + 1,
            np.full(len(basis), np.inf),
            tolerance,
            max_iterations,
        )


def _build_error_program(unconstrained: UnconstrainedProblem) -> Program:
    """Return the program for the log density, the magnitude of its terms, and its count of overflowing parameters."""
    log_density = unconstrained.log_density
    overflows = [
        reduce_sum(less(MAX_EXPONENT, absolute(node.args[0])))
        for node in walk_graph([log_density], lambda node: node.placeholders)
        if node.op == "exp" and node.placeholders and not node.plate
    ]
    return Program([log_density, sum_magnitudes(log_density), add_n(overflows)], unconstrained.inputs)


def _apply_basis(basis: Array, z: Array) -> Array:
    """Return `basis @ z` for each column, given the shapes (n, n, column_count) and (n, point_count, column_count)."""
    return np.matmul(basis.transpose(2, 0, 1), z.transpose(2, 0, 1)).transpose(1, 2, 0)
