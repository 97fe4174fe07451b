"""A check that weighted points resolve an integrand: that no peak lies between them, and no kink beyond them.

The error estimate of an average uses only the values at the points, so it cannot reveal a region that they all miss.
The graph defines the regions in which an operation changes its behavior. A region is unresolved if it contains almost
no points, and if the change that the operation could make there would exceed the tolerance.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto
from functools import reduce
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.array_ops import broadcast, reduce_max
from posteriori.compiler.graph.elementwise import absolute, log, maximum, minimum
from posteriori.compiler.graph.node import Node, rebuild_node, substitute, walk_graph
from posteriori.compiler.runtime.program import DataContext
from posteriori.inference.queries.weighted_points import WeightedPoints
from posteriori.modeling.problem.problem import ZERO
from posteriori.numerics.segments import sum_segments, zero_nonfinite
from posteriori.utils.arrays import Array

# The probability below which an event counts as rare, because a sample contains too few points from it.
RARE_EVENT_PROBABILITY = 2e-3
# The expected number of points in a region that a sample misses with probability 5%.
MISSED_POINT_COUNT = 3
# The magnitude of the argument of a sigmoid function within which it makes most of its transition.
TRANSITION_HALF_WIDTH = 2.0
# The weight that the points must have on each side of a transition for it to count as lying between them.
MIN_SIDE_WEIGHT = 1e-12
# The maximum number of regions that are checked. Each one adds a perturbed copy of the expression to the graph.
MAX_REGION_COUNT = 64

_SIGMOID_OPS = ("logistic", "tanh", "atan", "log_ndtr")
_COMPARISON_OPS = ("less", "less_equal")


class RegionKind(Enum):
    """The behavior of an operation in a region."""

    PEAK = auto()  # the value exceeds half of its maximum
    TRANSITION = auto()  # a sigmoid function passes from one asymptote to the other
    KINK = auto()  # a continuous piecewise function switches branch
    JUMP = auto()  # a comparison takes its other value


class Region(NamedTuple):
    """The region `slack > 0`, in which the expression would differ by `change` from its value outside."""

    kind: RegionKind
    slack: Node
    change: Node
    centers: tuple[Node, ...]  # each is zero at the center of a peak or a transition


class UnresolvedRegion(NamedTuple):
    """A region, with arrays of shape (row_count, batch_size)."""

    region: Region
    mask: Array  # where the region is unresolved
    frequency: Array  # the total weight of the points in the region
    probability: Array  # an estimated upper bound on the probability of the region
    squared_change: Array  # the typical size of the squared change


def has_regions(root: Node) -> bool:
    """Return True if some operation of `root` has a region that points could miss."""
    nodes = walk_graph([root], lambda node: node.placeholders)
    return any(node.placeholders and _describe_regions(node, root.placeholders) for node in nodes)


def find_regions(root: Node, continuous_nodes: frozenset[Node]) -> list[Region]:
    """Return the regions in which an operation of `root` changes its behavior, outermost operations first."""

    def is_active(node: Node) -> bool:
        return not node.placeholders.isdisjoint(continuous_nodes)

    regions: list[Region] = []
    inner_products: set[Node] = set()  # the region of the outermost product represents those of its factors
    for node in filter(is_active, reversed(walk_graph([root], is_active))):
        if node in inner_products or _is_conjunction(node):
            inner_products.update(arg for arg in node.args if arg.op == "mul")
        if node in inner_products:
            continue
        for kind, slack, replacement, centers in _describe_regions(node, continuous_nodes):
            if slack.shape and slack.plate and slack.plate is root.plate:
                continue
            if slack.shape or slack.plate not in (None, root.plate):
                slack = reduce_max(slack)
            if len(regions) < MAX_REGION_COUNT:
                replacement = broadcast(replacement, node.plate, node.shape)
                regions.append(Region(kind, slack, substitute(root, {node: replacement}) - root, centers))
    return regions


def _describe_regions(
    node: Node, continuous_nodes: frozenset[Node]
) -> list[tuple[RegionKind, Node, Node, tuple[Node, ...]]]:
    """Return the kind, the slack, the value of `node` inside, and the centers, for each region of one operation."""
    if node.op in _COMPARISON_OPS:
        difference = node.args[1] - node.args[0]
        return [(RegionKind.JUMP, slack, 1 - node, ()) for slack in (difference, -difference)]
    if node.op in ("maximum", "minimum", "abs"):
        difference = node.args[0] if node.op == "abs" else node.args[0] - node.args[1]
        return [(RegionKind.KINK, slack, node + difference, ()) for slack in (difference, -difference)]
    if _is_conjunction(node):  # a conjunction of common events may be rare
        return [(RegionKind.JUMP, _build_support_slack(node) or ZERO, node + 1, ())]
    if node.op in _SIGMOID_OPS:
        slack = TRANSITION_HALF_WIDTH - absolute(node.args[0])
        return [(RegionKind.TRANSITION, slack, rebuild_node(node, [broadcast(0, node.plate, node.shape)]), node.args)]
    is_reciprocal = node.op == "power" and (node.args[1].scalar_value or 0) < 0
    if node.op not in ("exp", "div") and not is_reciprocal:
        return []

    def is_even_function(term: Node) -> bool:
        is_even_power = term.op == "power" and (term.args[1].scalar_value or 1) % 2 == 0
        if term.placeholders.isdisjoint(continuous_nodes) or not (is_even_power or term.op in ("square", "abs")):
            return False
        return term.args[0].bounds[0] < 0 < term.args[0].bounds[1]

    def should_traverse(term: Node) -> bool:
        return bool(term.placeholders) and not is_even_function(term) and not term.traits.is_factorization

    argument_index = int(node.op == "div")
    argument = node.args[argument_index]
    even_terms = list(filter(is_even_function, walk_graph([argument], should_traverse)))
    at_peak = substitute(argument, {term: broadcast(0, term.plate, term.shape) for term in even_terms})
    if not even_terms or (node.op != "exp" and not argument.bounds[0] > 0 and at_peak.bounds[1] <= 0):
        return []
    if node.op == "exp":
        log_height = argument - at_peak
    else:
        log_height = log(at_peak / argument) * (-node.args[1] if is_reciprocal else 1)
    peak = rebuild_node(node, [at_peak if index == argument_index else arg for index, arg in enumerate(node.args)])
    return [(RegionKind.PEAK, log_height + math.log(2), peak, tuple(term.args[0] for term in even_terms))]


def _is_conjunction(node: Node) -> bool:
    return node.op == "mul" and all(map(_build_support_slack, node.args))


def _build_support_slack(node: Node) -> Node | None:
    """Return an expression that is positive where the comparison, hinge or product `node` is not zero, if known."""
    if node.op in _COMPARISON_OPS and node.placeholders:
        return node.args[1] - node.args[0]
    if node.op == "maximum" and ZERO in node.args:
        return reduce(maximum, [arg for arg in node.args if arg is not ZERO])
    slacks = [slack for arg in node.args if (slack := _build_support_slack(arg))] if node.op == "mul" else []
    return reduce(minimum, slacks) if slacks else None


def find_unresolved_regions(
    points: WeightedPoints, data: DataContext, regions: Sequence[Region], variance: Array
) -> list[UnresolvedRegion]:
    """Return the regions that could change the moments by more than the error bound, given the `variance`.

    Quadrature is checked only for peaks and transitions, because a kink or a jump always gets a separate integral.
    """
    point_count = sum(
        np.bincount(block.segment_ids, minlength=points.batch_size) * len(block.weights)
        for block in points.point_blocks
    )
    unresolved_regions = []
    for region in regions:
        is_checked = (points.is_sampled | bool(region.centers)) & np.isfinite(variance)
        if not is_checked.any():
            continue
        frequency, positive_frequency, nearest_weight = _compute_region_weights(points, data, region)
        is_missed = is_checked & np.where(points.is_sampled, frequency < RARE_EVENT_PROBABILITY, frequency == 0)
        if region.kind is RegionKind.TRANSITION:  # beyond the points, a sigmoid function is only an exponential tail
            is_missed &= np.minimum(positive_frequency, 1 - positive_frequency) > MIN_SIDE_WEIGHT
        if not is_missed.any():
            continue
        change = points.average_values(
            (chunk, [zero_nonfinite(values)]) for chunk, (values,) in points.evaluate_nodes([region.change], data)
        )
        squared_change = change.mean**2 + change.variance
        if region.kind is RegionKind.KINK:  # the change grows with the distance, so evaluate it one sd beyond the kink
            slack = points.average_nodes([region.slack], data)
            squared_change = squared_change * np.where(slack.variance > 0, 1 / (1 + slack.mean**2 / slack.variance), 1)
        probability = np.where(points.is_sampled, frequency + MISSED_POINT_COUNT / point_count, nearest_weight)
        tolerance = np.fmax(points.error_bound, 0)
        mask = is_missed & (
            (probability * squared_change > 2 * tolerance * variance)
            | (probability**2 * squared_change > tolerance**2 * variance)
        )
        if mask.any():
            arrays = np.broadcast_arrays(mask, frequency, probability, squared_change)
            unresolved_regions.append(UnresolvedRegion(region, *arrays))
    return unresolved_regions


def _compute_region_weights(points: WeightedPoints, data: DataContext, region: Region) -> tuple[Array, Array, Array]:
    """Return the total weights in the region, on the positive side of a transition, and of the nearest nodes.

    An undefined slack counts as inside the region.
    """
    side = region.centers[0] if region.kind is RegionKind.TRANSITION else region.slack
    side = side if side.plate is region.slack.plate and not side.shape else reduce_max(side)
    totals = []
    for chunk, (slack, side_values) in points.evaluate_nodes([region.slack, side], data):
        slack = np.where(chunk.weights > 0, slack, -np.inf)
        masks = np.broadcast_arrays(~(slack <= 0), side_values > 0, slack == slack.max(1, keepdims=True))
        totals.append(sum_segments((np.stack(masks) * chunk.weights).sum(2), chunk.batch_indices, points.batch_size))
    frequency, positive_frequency, nearest_weight = np.sum(totals, 0)
    return frequency, positive_frequency, nearest_weight
