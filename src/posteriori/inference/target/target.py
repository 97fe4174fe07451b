"""The target density: an unconstrained problem bound to its data, which an engine integrates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from posteriori.compiler.runtime.program import DataContext, Program
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.options import Settings
from posteriori.utils.arrays import Array

# Caps the Newton scale on a log or logit axis, where a flat density would otherwise give unbounded steps.
MAX_LOG_COORDINATE_SCALE = 100.0


class Target:
    """The log density of a set of subproblems, each a batch element with one joint value of the discrete variables.

    Points have shape (dimension, point_count, column_count), and `subproblem_indices` gives the subproblem of each
    column. A block is the slice of coordinates that belongs to one continuous variable.
    """

    def __init__(
        self,
        unconstrained: UnconstrainedProblem,
        data: DataContext,
        settings: Settings,
        batch_indices: Array | None = None,
        discrete_values: Array | None = None,
    ) -> None:
        self.unconstrained, self.data, self.settings = unconstrained, data, settings
        self.batch_indices = np.arange(data.batch_size) if batch_indices is None else batch_indices
        if discrete_values is None:
            discrete_values = np.zeros((0, len(self.batch_indices)))
        self.discrete_values = discrete_values  # (discrete_count, subproblem_count)
        self.subproblem_count = len(self.batch_indices)
        # If a discrete range was truncated, this marks the subproblems at the ends of its window.
        self.truncation_mask: Array | None = None
        # For each continuous variable: the shape of its coordinates, and their slice of the first axis of a point.
        self.shapes = [
            (*node.shape, data.plate_lengths[node.plate] if node.plate else 1) for node in unconstrained.coordinates
        ]
        self.slices, self.dimension = [], 0
        for shape in self.shapes:
            start, self.dimension = self.dimension, self.dimension + math.prod(shape)
            self.slices.append(slice(start, self.dimension))

    def select_subproblems(self, subproblem_indices: Array) -> Target:
        return Target(
            self.unconstrained,
            self.data,
            self.settings,
            self.batch_indices[subproblem_indices],
            self.discrete_values[:, subproblem_indices],
        )

    def build_inputs(self, points: Array, discrete_values: Array) -> list[Array]:
        """Return the values of `unconstrained.inputs` at `points`.

        `discrete_values` has shape (discrete_count, point_count or 1, column_count).
        """
        return [
            *discrete_values[:, None],
            *(
                points[coordinate_slice].reshape(*shape, *points.shape[1:])
                for coordinate_slice, shape in zip(self.slices, self.shapes)
            ),
        ]

    def run_program(self, program: Program, points: Array, subproblem_indices: Array) -> list[Array]:
        """Evaluate a program whose inputs are `unconstrained.inputs`."""
        return program(
            self.data,
            self.build_inputs(points, self.discrete_values[:, None, subproblem_indices]),
            self.batch_indices[subproblem_indices],
        )

    def log_density(self, points: Array, subproblem_indices: Array) -> Array:
        """Return the log density without its data-only terms, with shape (point_count, column_count).

        It is -inf where the density is undefined.
        """
        self.settings.check_deadline("integrating")
        return _mask_undefined(
            self.run_program(self.unconstrained.density_program, points, subproblem_indices)[0][0], points.shape[1:]
        )

    def value_and_gradient(self, points: Array, subproblem_indices: Array) -> tuple[Array, Array]:
        """Return the log density and its gradient, which has the shape of `points`."""
        assert self.unconstrained.gradient_program
        self.settings.check_deadline("searching")
        value, *gradient_blocks = self.run_program(self.unconstrained.gradient_program, points, subproblem_indices)
        return _mask_undefined(value[0], points.shape[1:]), self.flatten_blocks(gradient_blocks, points.shape[1:])

    def flatten_blocks(self, blocks: Sequence[Array], point_shape: tuple[int, ...]) -> Array:
        """Broadcast and stack one array per variable into shape (dimension, *point_shape)."""
        flattened = np.empty((self.dimension, *point_shape))
        for coordinate_slice, shape, block in zip(self.slices, self.shapes, blocks):
            flattened[coordinate_slice].reshape(*shape, *point_shape)[...] = block
        return flattened

    def make_initial_points(self, z_scores: Array, subproblem_indices: Array) -> Array:
        """Map standard normal `z_scores` (dimension, point_count) to points dispersed roughly like the prior."""
        points = self.flatten_blocks(
            self.run_program(self.unconstrained.initializer_program, z_scores[..., None], subproblem_indices),
            (z_scores.shape[1], len(subproblem_indices)),
        )
        return np.where(np.isfinite(points), points, z_scores[..., None])

    @cached_property
    def prior_location_scale(self) -> tuple[Array, Array]:
        """The approximate prior location and scale, each with shape (dimension, subproblem_count)."""
        location, shifted = self.make_initial_points(
            np.tile([0.0, 1.0], (self.dimension, 1)), np.arange(self.subproblem_count)
        ).swapaxes(0, 1)
        return location, np.where(shifted != location, np.abs(shifted - location), 1.0)

    @property
    def warm_start(self) -> tuple[Array, Array] | None:
        """The previous fit's mode and its subproblem indices, if any. New levels start at their prior location."""
        previous_mode = self.settings.previous_mode
        if not previous_mode or not all(node in previous_mode for node in self.unconstrained.coordinates):
            return None
        start = self.prior_location_scale[0].copy()
        for node, coordinate_slice, shape in zip(self.unconstrained.coordinates, self.slices, self.shapes):
            block = start[coordinate_slice].reshape(*shape, self.subproblem_count)[
                ..., : previous_mode[node].shape[-1], :
            ]
            block[...] = previous_mode[node][..., : block.shape[-2], None]
        return start, np.arange(self.subproblem_count)

    def evaluate_breakpoint_hints(
        self, variable_index: int, position: Array, subproblem_indices: Array, max_count: int
    ) -> Array:
        """Return the coordinates of a scalar variable at which a peak or a breakpoint is expected.

        The other coordinates are fixed at `position`, with shape (dimension, column_count). The result has shape
        (hint_count, column_count), thinned evenly to at most `max_count` rows.
        """
        program = self.unconstrained.breakpoint_programs[variable_index]
        if program is None:
            return np.zeros((0, len(subproblem_indices)))
        outputs = [
            value.reshape(-1, value.shape[-1])
            for value in self.run_program(program, position[:, None], subproblem_indices)
        ]
        hints = np.sort(
            np.vstack([np.broadcast_to(value, (len(value), len(subproblem_indices))) for value in outputs]), axis=0
        )
        hints = hints[np.isfinite(hints).any(1) & np.append(True, (hints[1:] != hints[:-1]).any(1))]
        return hints if len(hints) <= max_count else hints[np.linspace(0, len(hints) - 1, max_count).astype(np.intp)]

    @cached_property
    def coordinate_bounds(self) -> Array:
        """The bounds of search and integration for each coordinate, with shape (dimension, 2)."""
        bounds = np.array([block.transform.coordinate_bounds for block in self.unconstrained.transformed]).reshape(
            -1, 2
        )
        return self.expand_to_coordinates(bounds)

    @cached_property
    def is_logarithmic(self) -> Array:
        """A mask of the coordinates that are on a log or logit scale."""
        return self.expand_to_coordinates(
            [block.transform.is_logarithmic for block in self.unconstrained.transformed]
        ).astype(bool)

    @cached_property
    def max_scales(self) -> Array:
        """The largest scale that Newton's method may use for each coordinate."""
        return np.where(self.is_logarithmic, MAX_LOG_COORDINATE_SCALE, np.inf)

    def expand_to_coordinates(self, variable_values: ArrayLike) -> Array:
        """Repeat one value per continuous variable for each of its coordinates."""
        return np.repeat(
            variable_values,
            [coordinate_slice.stop - coordinate_slice.start for coordinate_slice in self.slices],
            axis=0,
        )

    @cached_property
    def is_concave(self) -> bool:
        """Whether the graph proves that the log density of every subproblem is concave."""
        conditions = self.unconstrained.concavity_conditions
        return conditions is not None and all((value >= 0).all() for value in self.data.evaluate_all(conditions))

    def get_variable_name(self, coordinate: int) -> str:
        return self.unconstrained.transformed[self.get_variable_index(coordinate)].variable.name

    def get_variable_index(self, coordinate: int) -> int:
        """Return the index in `unconstrained.transformed` of the variable that has this coordinate."""
        return next(index for index, coordinate_slice in enumerate(self.slices) if coordinate < coordinate_slice.stop)


def _mask_undefined(values: Array, point_shape: tuple[int, ...]) -> Array:
    """Replace NaN and +inf with -inf, and broadcast to `point_shape`."""
    if not values.max(initial=0.0) < np.inf:
        values = np.where(values < np.inf, values, -np.inf)
    return values if values.shape == point_shape else np.broadcast_to(values, point_shape)
