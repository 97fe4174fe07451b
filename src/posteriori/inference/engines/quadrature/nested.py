"""Iterated adaptive quadrature: panels on the first coordinate, with the others integrated at each node."""

from __future__ import annotations

import numpy as np

from posteriori.inference.engines.base import PointBlock, make_coordinate_getter
from posteriori.inference.optimization.coordinate_scan import MAX_SMALL_SUBPROBLEM_COUNT, make_trial_points
from posteriori.inference.target.breakpoints import refine_trial_points
from posteriori.inference.target.target import Target
from posteriori.inference.target.transforms import MAX_EXP_COORDINATE
from posteriori.numerics import adaptive_quadrature
from posteriori.numerics.adaptive_quadrature import EMBEDDED_RULE_RATIO, Panels
from posteriori.numerics.segments import sum_segments
from posteriori.utils.arrays import Array

# Inner integrals that are computed at once; bounds memory.
INNER_INTEGRALS_PER_CHUNK = 1500
# A log coordinate of larger magnitude has lost precision, so a density that drops to zero there is attributed to
# overflow rather than to a boundary of the support.
OVERFLOW_THRESHOLD = 25.0


class EvaluationBudgetExceeded(Exception):
    """Nested quadrature needs more density evaluations than its budget allows."""


# The trial point resolution of the outermost axis, by dimension. It decreases because each point costs more.
OUTER_RESOLUTIONS = (12, 4, 1)
# The outermost integral uses the tolerance divided by this, because the errors of all nesting levels add up.
OUTER_TOLERANCE_DIVISOR = 4
# Inner integrals use the tolerance divided by this, because their errors are noise in the outer integrand.
INNER_TOLERANCE_DIVISOR = 16
# A panel with a smaller fraction of the mass is treated as the edge of the integrated region.
MAX_FRINGE_MASS = 1e-12
# Multiplies the error weight of a panel with less mass than MAX_FRINGE_MASS, to account for the omitted tail.
FRINGE_ERROR_FACTOR = 10


class NestedQuadrature:
    """Integrates a target one coordinate at a time, within a budget of density evaluations.

    `mode_points` has shape (dimension, point_count, subproblem_count), and is added to the prior's trial points.
    `coordinate_offsets` has shape (dimension, subproblem_count), as `compute_coordinate_offsets` returns it.
    """

    def __init__(
        self,
        target: Target,
        tolerance: float,
        budget: float,
        mode_points: Array | None = None,
        coordinate_offsets: Array | None = None,
    ) -> None:
        self.target = target
        self.tolerance = tolerance
        self.evaluation_budget = budget
        self.mode_points = mode_points
        self.coordinate_offsets = (
            np.zeros((target.dimension, target.subproblem_count)) if coordinate_offsets is None else coordinate_offsets
        )

    def integrate_axis(self, outer_coordinates: Array, subproblem_indices: Array) -> Panels:
        """Integrate along the next coordinate, given `outer_coordinates` with shape (axis, column_count)."""
        target, axis = self.target, len(outer_coordinates)
        position = np.full((target.dimension, len(subproblem_indices)), np.nan)
        position[:axis] = outer_coordinates
        if axis == 0 and target.subproblem_count <= MAX_SMALL_SUBPROBLEM_COUNT:
            resolution = OUTER_RESOLUTIONS[target.dimension - 1]
        else:
            resolution = 2 if axis < 2 else 1
        abscissae = make_trial_points(target, axis, position, subproblem_indices, resolution)
        if self.mode_points is not None:
            mode_abscissae = np.clip(self.mode_points[axis][:, subproblem_indices], *target.coordinate_bounds[axis])
            abscissae = np.sort(np.vstack([abscissae, mode_abscissae]), axis=0)
        abscissae, is_complete = refine_trial_points(target, axis, position, subproblem_indices, abscissae)
        if not is_complete:
            raise EvaluationBudgetExceeded
        transform = target.unconstrained.transformed[target.get_variable_index(axis)].transform
        if not transform.is_logarithmic:
            overflow_threshold = np.inf
        elif target.unconstrained.has_indicator_constraints and transform.value.op == "exp":
            # A plain exponential keeps its precision, so a drop to zero density may be an actual constraint.
            overflow_threshold = MAX_EXP_COORDINATE / 2
        else:
            overflow_threshold = OVERFLOW_THRESHOLD

        def evaluate_integrand(positions: Array, column_indices: Array) -> tuple[Array, Array | float]:
            points = np.concatenate(
                [np.broadcast_to(outer_coordinates[:, None, column_indices], (axis, *positions.shape)), positions[None]]
            )
            return self.integrate_inner(points, subproblem_indices[column_indices])

        return adaptive_quadrature.integrate_adaptively(
            evaluate_integrand,
            abscissae,
            self.tolerance / (OUTER_TOLERANCE_DIVISOR if axis == 0 else INNER_TOLERANCE_DIVISOR),
            overflow_threshold,
            self.coordinate_offsets[axis, subproblem_indices],
        )

    def integrate_inner(self, points: Array, subproblem_indices: Array) -> tuple[Array, Array | float]:
        """Return the log integral over the remaining coordinates, and its error.

        `points` holds the fixed coordinates, with shape (fixed_count, point_count, column_count).
        """
        if len(points) == self.target.dimension:
            self.evaluation_budget -= points[0].size
            if self.evaluation_budget < 0:
                raise EvaluationBudgetExceeded
            return self.target.log_density(points, subproblem_indices), 0.0
        flat_points = points.reshape(len(points), -1)
        column_subproblems = np.tile(subproblem_indices, points.shape[1])
        result = np.empty((2, len(column_subproblems)))
        for start in range(0, len(column_subproblems), INNER_INTEGRALS_PER_CHUNK):
            chunk = slice(start, start + INNER_INTEGRALS_PER_CHUNK)
            inner = self.integrate_axis(flat_points[:, chunk], column_subproblems[chunk])
            result[:, chunk] = inner.log_integral, inner.error
        return result[0].reshape(points.shape[1:]), result[1].reshape(points.shape[1:])

    def collect_point_blocks(self, outermost: Panels, subproblem_indices: Array) -> list[PointBlock]:
        """Return the nodes of the innermost panels, by a second pass over the outer nodes with non-negligible mass."""
        blocks = []
        pending = [
            (
                outermost,
                np.zeros((0, len(subproblem_indices))),
                subproblem_indices,
                -outermost.log_integral,
                np.ones(len(subproblem_indices)),
            )
        ]
        while pending:
            panel_set, outer_coordinates, column_subproblems, log_weights, rule_ratio = pending.pop()
            positions, column_indices = panel_set.abscissae, panel_set.integral_indices
            points = np.concatenate(
                [
                    np.broadcast_to(
                        outer_coordinates[:, None, column_indices], (len(outer_coordinates), *positions.shape)
                    ),
                    positions[None],
                ]
            )
            log_weights = log_weights[column_indices] + panel_set.log_weights
            rule_ratio = rule_ratio[column_indices] * EMBEDDED_RULE_RATIO[:, None]
            if len(points) == self.target.dimension:
                weights = np.exp(log_weights + panel_set.log_values)
                # An integrand that is still large at the edge must be reflected in the error estimate.
                is_edge_panel = weights.sum(0) < MAX_FRINGE_MASS
                blocks.append(
                    PointBlock(
                        column_subproblems[column_indices],
                        weights,
                        make_coordinate_getter(points),
                        rule_ratio + FRINGE_ERROR_FACTOR * is_edge_panel,
                    )
                )
                continue
            has_mass = log_weights + panel_set.log_values > -adaptive_quadrature.MAX_LOG_MASS_GAP_NATS - 4
            fields = (
                points[:, has_mass],
                np.broadcast_to(column_subproblems[column_indices], has_mass.shape)[has_mass],
                log_weights[has_mass],
                rule_ratio[has_mass],
            )
            for start in range(0, len(fields[1]), INNER_INTEGRALS_PER_CHUNK):
                outer_coordinates, column_subproblems, log_weights, rule_ratio = (
                    field[..., start : start + INNER_INTEGRALS_PER_CHUNK] for field in fields
                )
                pending.append(
                    (
                        self.integrate_axis(outer_coordinates, column_subproblems),
                        outer_coordinates,
                        column_subproblems,
                        log_weights,
                        rule_ratio,
                    )
                )
        # Renormalize, because the log weights have a rounding error proportional to their magnitude. An error in the
        # total weight would bias the mean of a posterior that is far from zero.
        total_weight = sum(
            sum_segments(block.weights.sum(0), block.segment_ids, self.target.subproblem_count) for block in blocks
        )
        for block in blocks:
            block.weights /= np.asarray(total_weight)[block.segment_ids]
        return blocks
