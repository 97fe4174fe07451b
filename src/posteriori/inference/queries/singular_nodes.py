"""Quadrature averages for an expression that is infinite, undefined or rounding noise at some of the nodes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from posteriori.inference.engines.base import PointBlock
from posteriori.inference.queries.conditional_moments import ConditionalMoments
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.inference.queries.radial_profile import find_ray_origins
from posteriori.inference.queries.tail_analysis import (
    SHELL_INNER_PROBABILITY,
    SHELL_OUTER_PROBABILITY,
)
from posteriori.inference.queries.weighted_points import PointChunk, WeightedMoments, WeightedPoints
from posteriori.utils.arrays import Array

# The distance, in posterior sds, at which an expression is evaluated on both sides of a removable singularity. It
# balances the interpolation error, which is its square, against cancellation.
SINGULARITY_STEP_SDS = 3e-4


def merge_averages(average: WeightedMoments, other: WeightedMoments, mask: Array | None = None) -> WeightedMoments:
    """Return `average` with the values of `other` in `mask`, by default where only `other` has a finite moment."""
    if mask is None:
        mask = (np.isfinite(other.variance) & ~np.isfinite(average.variance)) | (
            np.isfinite(other.mean) & ~np.isfinite(average.mean)
        )
    return WeightedMoments(*(np.where(mask, new, old) for new, old in zip(other, average)))


def average_without_negligible_nodes(
    points: WeightedPoints, state: PosteriorState, conditional: ConditionalMoments
) -> WeightedMoments:
    """Average without the nodes of negligible weight. The nodes in the shell count fully toward the error."""

    def trim_block(block: PointBlock) -> PointBlock:
        ratio = 1.0 if block.embedded_rule_ratio is None else block.embedded_rule_ratio
        return replace(
            block,
            weights=np.where(block.weights < SHELL_INNER_PROBABILITY, 0.0, block.weights),
            embedded_rule_ratio=ratio + (block.weights < SHELL_OUTER_PROBABILITY),
            moments=None,
        )

    trimmed = WeightedPoints(points.solution, list(map(trim_block, points.point_blocks)))
    return trimmed.average_nodes(conditional.nodes, state.data)


def interpolate_singular_nodes(
    points: WeightedPoints, state: PosteriorState, conditional: ConditionalMoments
) -> WeightedMoments:
    """Average with the value at each removable singularity replaced by the midpoint of the values on both sides.

    A quadrature node can coincide with a value at which an expression is undefined or is rounding noise, such as a = 0
    in sin(a) / a. Such a node has a value far outside the range of its two neighbors. A node at any other
    isolated singularity counts as zero, which the embedded rule then reports as an error.
    """
    origins = find_ray_origins(points)
    step = np.zeros((len(origins.scale), 1, points.batch_size))
    # Irrational ratios keep the step from being parallel to a singular line such as a = b.
    direction = np.cos(2.0 * np.arange(len(step)))[:, None, None]
    step[..., origins.batch_indices] = SINGULARITY_STEP_SDS * direction * origins.scale

    def evaluate_shifted(step_count: int) -> Iterator[tuple[PointChunk, list[Array]]]:
        def shift_block(block: PointBlock) -> PointBlock:
            def get_coordinates(columns: Array | slice) -> Array:
                return block.get_coordinates(columns) + step_count * step[..., block.segment_ids[columns]]

            return replace(block, get_coordinates=get_coordinates, moments=None)

        shifted = WeightedPoints(points.solution, list(map(shift_block, points.point_blocks)))
        return shifted.evaluate_nodes(conditional.nodes, state.data)

    def interpolate(value: Array, left: Array, right: Array, far_right: Array) -> Array:
        midpoint, spread = (left + right) / 2, np.abs(right - left)
        is_removable = np.abs(far_right - right) <= spread + SINGULARITY_STEP_SDS * np.abs(midpoint)
        is_finite = np.isfinite(value)
        is_outlier = np.isfinite(midpoint) & ~(np.abs(value - midpoint) <= spread)
        return np.where(is_outlier & is_removable, midpoint, np.where(is_outlier & ~is_finite, 0.0, value))

    return points.average_values(
        (chunk, list(map(interpolate, values, left, right, far_right)))
        for (chunk, values), (_, left), (_, right), (_, far_right) in zip(*map(evaluate_shifted, (0, -1, 1, 2)))
    )
