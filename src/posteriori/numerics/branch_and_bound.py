"""Best-first branch and bound that locates the mass of exp(f), for many functions f at once.

An upper bound on f over a box detects a peak that lies between the evaluated points. A box is discarded if that bound
proves its mass negligible, and is final once the bound is close to the value at its center.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from posteriori.numerics.segments import EPSILON, max_segments, rank_within_segments
from posteriori.utils.arrays import Array

# Each split halves a box this many times, over the axes that contribute most to the slack of its bound.
BISECTIONS_PER_SPLIT = 4
CHILDREN_PER_SPLIT = 2**BISECTIONS_PER_SPLIT
# A box is resolved if its upper bound exceeds the value at its center by less than this, which rules out an undetected
# peak.
MAX_RESOLVED_SLACK_NATS = 2.0
# The maximum number of rounds of splitting; enough to narrow three axes by a factor of 1e15 each.
MAX_SPLIT_ROUNDS = 40
# The budget of splits is spread over at least this many rounds, so that it is not exhausted at a small search depth.
MIN_SPLIT_ROUNDS = 16
# An interval is divided evenly if it is narrower than this on the asinh scale, which is then nearly linear.
MAX_LINEAR_ASINH_WIDTH = 0.5
# The smallest width of an interval that is split, in units in the last place of its endpoints.
MIN_SPLIT_WIDTH_ULPS = 16
# Replaces an infinite or unknown bound in differences of bounds.
LARGEST_BOUND = 1e300


class Boxes(NamedTuple):
    """Boxes along the last axis. `lower`, `upper` and `center` have shape (dimension, box_count)."""

    function_indices: Array
    lower: Array
    upper: Array
    center: Array
    value: Array  # f at the center
    bound: Array  # an upper bound on f in the box
    log_volume: Array

    def select(self, selection: Array) -> Boxes:
        return Boxes(*(field[..., selection] for field in self))

    def concatenate(self, others: Boxes) -> Boxes:
        return Boxes(*(np.concatenate(pair, -1) for pair in zip(self, others)))


class BoxProblem(NamedTuple):
    """Functions with their upper bounds. Each array of coordinates has shape (dimension, column_count).

    `evaluate(points, function_indices)` and `bound(lower, upper, function_indices)` return one value per column.
    Intervals are divided evenly within about `scale` of `location`, and geometrically beyond. Both have one column per
    function. On an axis that `is_integer` marks, an interval holds the integers from `lower` to `upper - 1`.
    """

    evaluate: Callable[[Array, Array], Array]
    bound: Callable[[Array, Array, Array], Array]
    location: Array
    scale: Array
    is_integer: Array  # (dimension, 1)
    excluded_region: Array | None = None  # (2, dimension, function_count): the corners of a box that is not searched

    def interpolate(self, lower: Array, upper: Array, fraction: Array | float, function_indices: Array) -> Array:
        """Return the point at `fraction` of each interval on the asinh scale."""
        location, scale = self.location[:, function_indices], self.scale[:, function_indices]
        start, end = np.arcsinh((lower - location) / scale), np.arcsinh((upper - location) / scale)
        point = np.where(
            end - start < MAX_LINEAR_ASINH_WIDTH,
            lower + fraction * (upper - lower),
            location + scale * np.sinh(start + fraction * (end - start)),
        )
        point = np.where(fraction == 0, lower, np.where(fraction == 1, upper, point.clip(lower, upper)))
        return np.where(self.is_integer, np.floor(point), point)

    def compute_bound(self, lower: Array, upper: Array, function_indices: Array) -> Array:
        """Return the upper bound on each box, with LARGEST_BOUND in place of an unknown one."""
        return np.fmin(self.bound(lower, upper - self.is_integer, function_indices), LARGEST_BOUND)

    def compute_open_bound(self, lower: Array, upper: Array, function_indices: Array) -> Array:
        """Return the upper bound on each box, or -inf for a box within the excluded region."""
        bound = self.compute_bound(lower, upper, function_indices)
        if self.excluded_region is None:
            return bound
        excluded_lower, excluded_upper = self.excluded_region[..., function_indices]
        return np.where(((lower > excluded_lower) & (upper < excluded_upper)).all(0), -np.inf, bound)

    def build_boxes(self, lower: Array, upper: Array, function_indices: Array) -> Boxes:
        center = self.interpolate(lower, upper, 0.5, function_indices)
        value, bound = self.evaluate(center, function_indices), self.compute_open_bound(lower, upper, function_indices)
        return Boxes(function_indices, lower, upper, center, value, bound, np.log(upper - lower).sum(0))


def _find_splittable_axes(problem: BoxProblem, boxes: Boxes) -> Array:
    min_width = np.maximum(MIN_SPLIT_WIDTH_ULPS * EPSILON * np.abs(boxes.center), problem.is_integer)
    return boxes.upper - boxes.lower > min_width


def _allocate_bisections(problem: BoxProblem, boxes: Boxes) -> Array:
    """Return the bisection count of each axis of each box, based on how much fixing that axis lowers the bound."""
    dimension, box_count = boxes.lower.shape
    if dimension == 1:
        return np.full((1, box_count), BISECTIONS_PER_SPLIT)
    is_collapsed = np.eye(dimension, dtype=bool).repeat(box_count, 1)
    center = np.tile(boxes.center, dimension)
    collapsed_bounds = problem.compute_bound(
        np.where(is_collapsed, center, np.tile(boxes.lower, dimension)),
        np.where(is_collapsed, center + problem.is_integer, np.tile(boxes.upper, dimension)),
        np.tile(boxes.function_indices, dimension),
    ).reshape(dimension, box_count)
    # The logarithm prevents one axis with a very large slack from receiving all bisections when every axis is wide.
    priority = np.log1p((boxes.bound - collapsed_bounds).clip(EPSILON, LARGEST_BOUND))
    priority *= _find_splittable_axes(problem, boxes)
    bisection_counts = np.zeros((dimension, box_count), np.intp)
    for _ in range(BISECTIONS_PER_SPLIT):
        bisection_counts[(priority / 2.0**bisection_counts).argmax(0), np.arange(box_count)] += 1
    return bisection_counts


def _split_boxes(problem: BoxProblem, boxes: Boxes) -> Boxes:
    """Divide each box into CHILDREN_PER_SPLIT parts, and return those that are not empty."""
    bisection_counts = _allocate_bisections(problem, boxes).repeat(CHILDREN_PER_SPLIT, 1)
    parents = boxes.select(np.arange(len(boxes.value)).repeat(CHILDREN_PER_SPLIT))
    # Consecutive bit fields of a child's index give its part along each axis.
    child_indices = np.arange(len(parents.value)) % CHILDREN_PER_SPLIT
    part_counts = 1 << bisection_counts
    part_indices = (child_indices >> (bisection_counts.cumsum(0) - bisection_counts)) % part_counts
    fractions = np.stack([part_indices, part_indices + 1]) / part_counts
    lower, upper = problem.interpolate(parents.lower, parents.upper, fractions, parents.function_indices)
    is_nonempty = (lower < upper).all(0)
    return problem.build_boxes(lower[:, is_nonempty], upper[:, is_nonempty], parents.function_indices[is_nonempty])


def locate_mass(
    problem: BoxProblem,
    lower: Array,
    upper: Array,
    known_log_mass: Array,
    known_height: Array,
    max_split_count: int,
    gap_nats: float,
) -> Boxes:
    """Return boxes that cover all non-negligible mass, and every value above `known_height`, within the given bounds.

    `lower` and `upper` have one column per function. `known_log_mass` is a lower estimate of each log integral, or
    -inf, and a box is negligible if the bound on its log mass is at least `gap_nats` below that. `known_height` is the
    incumbent, the largest known value of each function; with inf, a box is retained only for its mass. Each function
    has at most `max_split_count` splits, applied to the boxes with the highest bound on their mass; boxes that remain
    unresolved are also returned.
    """
    function_count = len(known_log_mass)
    boxes = problem.build_boxes(lower, upper, np.arange(function_count))
    remaining_splits = np.full(function_count, max_split_count)
    splits_per_round = max(max_split_count // MIN_SPLIT_ROUNDS, 1)
    for round_index in range(MAX_SPLIT_ROUNDS + 1):
        is_resolved = boxes.bound < boxes.value + MAX_RESOLVED_SLACK_NATS
        resolved_log_mass = np.where(is_resolved, boxes.value + boxes.log_volume, -np.inf)
        known_log_mass = np.fmax(
            known_log_mass, max_segments(resolved_log_mass, boxes.function_indices, function_count)
        )
        known_height = np.fmax(known_height, max_segments(boxes.value, boxes.function_indices, function_count))
        is_retained = (boxes.bound + boxes.log_volume > known_log_mass[boxes.function_indices] - gap_nats) | (
            boxes.bound > known_height[boxes.function_indices]
        )
        boxes, is_resolved = boxes.select(is_retained), is_resolved[is_retained]
        is_selected = ~is_resolved & _find_splittable_axes(problem, boxes).any(0)
        function_indices = boxes.function_indices[is_selected]
        ranks = rank_within_segments((boxes.bound + boxes.log_volume)[is_selected], function_indices)
        is_selected[is_selected] = ranks < np.minimum(remaining_splits, splits_per_round)[function_indices]
        if round_index == MAX_SPLIT_ROUNDS or not is_selected.any():
            break
        remaining_splits -= np.bincount(boxes.function_indices[is_selected], minlength=function_count)
        boxes = boxes.select(~is_selected).concatenate(_split_boxes(problem, boxes.select(is_selected)))
    return boxes
