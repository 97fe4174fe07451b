"""Bijectors from unconstrained coordinates onto an interval, a simplex or the correlation matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.array_ops import (
    broadcast,
    cumsum,
    dot,
    expand_dims,
    list_elements,
    reshape,
    stack,
    sum_elements,
    transpose,
)
from posteriori.compiler.graph.elementwise import add_n, equal, exp, less, log, logistic, maximum, softplus, tanh, where
from posteriori.compiler.graph.node import Node, constant, make_placeholder, walk_graph
from posteriori.distributions.base import Distribution, SupportKind
from posteriori.modeling.problem.problem import ONE, ZERO, Variable

# The bound of search and integration for an untransformed variable. It admits very heavy tails while the density can
# still be evaluated.
MAX_COORDINATE = 1e24
# The bound of search and integration for a log or logit coordinate, toward a finite end of the support.
MAX_LOG_COORDINATE = 1e9
# The bound of search and integration for a log coordinate, toward infinity; exp(230) is about 1e100.
MAX_EXP_COORDINATE = 230.0


class Transform(NamedTuple):
    """A bijector as graph nodes: the variable's `value` and the `log_jacobian` are functions of `coordinate`."""

    coordinate: Node
    value: Node
    log_jacobian: Node
    inverse: Callable[[Node], Node]
    # Takes the prior's location and scale; returns an initial coordinate, treating `coordinate` as a z-score.
    initializer: Callable[[Node, Node], Node]
    coordinate_bounds: tuple[float, float]  # bounds of search and integration

    @property
    def is_logarithmic(self) -> bool:
        """Whether the coordinate is on a log or logit scale."""
        return self.coordinate_bounds[0] > -MAX_COORDINATE


def has_joint_constraint(distribution: Distribution) -> bool:
    """Return True if the support constrains the elements jointly, so that none has separate bounds."""
    return distribution.support_kind is not SupportKind.INTERVAL


def build_transform(variable: Variable, lower: Node, upper: Node) -> Transform:
    """Build the bijector onto the support of `variable`.

    If the graph cannot tell whether a bound is infinite, the result selects among the bijectors at run time.
    """
    node = variable.node
    if has_joint_constraint(variable.distribution):
        return JOINT_BIJECTORS[variable.distribution.support_kind].build_transform(variable)
    coordinate = make_placeholder(("coordinate", node.attr), node.plate, node.shape)
    is_lower_infinite = _is_infinite(lower, -math.inf)
    is_upper_infinite = _is_infinite(upper, math.inf)
    # The keys are (is the lower bound infinite, is the upper bound infinite).
    cases = {
        (1, 1): lambda: Transform(
            coordinate,
            coordinate,
            ZERO,
            lambda x: x,
            lambda location, scale: location + scale * coordinate,
            (-MAX_COORDINATE, MAX_COORDINATE),
        ),
        (0, 1): lambda: _build_half_line_transform(coordinate, lower, 1),
        (1, 0): lambda: _build_half_line_transform(coordinate, upper, -1),
        (0, 0): lambda: _build_interval_transform(coordinate, lower, upper),
    }
    candidates = {
        key: build_case()
        for key, build_case in cases.items()
        if is_lower_infinite.scalar_value != 1 - key[0] and is_upper_infinite.scalar_value != 1 - key[1]
    }
    if len(candidates) == 1:
        return candidates.popitem()[1]

    def select_field(get_field: Callable[[Transform], Node]) -> Node:
        first_key, *other_keys = candidates
        result = get_field(candidates[first_key])
        for key in other_keys:
            result = where(
                equal(is_lower_infinite, key[0]) * equal(is_upper_infinite, key[1]), get_field(candidates[key]), result
            )
        return result

    return Transform(
        coordinate,
        select_field(lambda transform: transform.value),
        select_field(lambda transform: transform.log_jacobian),
        lambda x: select_field(lambda transform: transform.inverse(x)),
        lambda location, scale: select_field(lambda transform: transform.initializer(location, scale)),
        (-MAX_COORDINATE, MAX_COORDINATE) if (1, 1) in candidates else (-MAX_LOG_COORDINATE, MAX_LOG_COORDINATE),
    )


def _is_infinite(bound: Node, infinity: float) -> Node:
    """Return a node that is 1 where `bound` equals `infinity`.

    Data are finite, so a bound can be infinite only through an infinite constant or a function with a pole.
    """

    def may_be_infinite(node: Node) -> bool:
        return (node.op == "constant" and np.isinf(node.attr).any()) or (
            node.op == "log" and not node.args[0].bounds[0] > 0
        )

    is_bounded = bound.bounds[0] > -math.inf if infinity < 0 else bound.bounds[1] < math.inf
    return ZERO if is_bounded or not any(map(may_be_infinite, walk_graph([bound]))) else equal(bound, infinity)


# The sd of an initial log coordinate; trades coverage of the support against starts in the far tails.
HALF_LINE_INITIAL_SCALE = 1.5
# The smallest initial distance from a bound; keeps its logarithm finite when the prior scale is zero.
MIN_INITIAL_DISTANCE = 1e-300


def _build_half_line_transform(coordinate: Node, bound: Node, sign: int) -> Transform:
    """Build the log transform `bound + sign * exp(coordinate)`."""

    def initialize(location: Node, scale: Node) -> Node:
        distance = sign * (location - bound)
        return (
            log(where(less(0, distance), distance, maximum(scale, MIN_INITIAL_DISTANCE)))
            + HALF_LINE_INITIAL_SCALE * coordinate
        )

    value = bound + exp(coordinate) if sign > 0 else bound - exp(coordinate)
    return Transform(
        coordinate,
        value,
        coordinate,
        lambda x: log(maximum(sign * (x - bound), 0)),
        initialize,
        (-MAX_LOG_COORDINATE, MAX_EXP_COORDINATE),
    )


def _build_interval_transform(coordinate: Node, lower: Node, upper: Node) -> Transform:
    """Build the logit transform onto (lower, upper)."""
    width = upper - lower
    log_jacobian = broadcast(log(width), coordinate.plate, coordinate.shape) + coordinate - 2 * softplus(coordinate)
    value = lower + width * logistic(coordinate)
    return Transform(
        coordinate,
        value,
        log_jacobian,
        lambda x: log(maximum(x - lower, 0)) - log(maximum(upper - x, 0)),
        _make_fixed_initializer(coordinate),
        (-MAX_LOG_COORDINATE, MAX_LOG_COORDINATE),
    )


# The sd of an initial logit. This normal approximates the logistic distribution, so initial values are nearly uniform.
INTERVAL_INITIAL_SCALE = 1.7


def _make_fixed_initializer(coordinate: Node, scale: float = INTERVAL_INITIAL_SCALE) -> Callable[[Node, Node], Node]:
    """Return an initializer that ignores the prior's location and scale."""
    return lambda *_: scale * coordinate


# The sd of the initial stick-breaking logits.
SIMPLEX_INITIAL_SCALE = 1.0


def _build_simplex_transform(variable: Variable) -> Transform:
    """Build the stick-breaking transform, under which the coordinates of a Dirichlet are independent."""
    node = variable.node
    size = node.shape[-1]
    coordinate = make_placeholder(("coordinate", node.attr), node.plate, (*node.shape[:-1], size - 1))
    logit = coordinate - constant(np.log(np.arange(size - 1, 0, -1)))
    log_fraction, log_complement = -softplus(-logit), -softplus(logit)
    log_remaining = cumsum(log_complement) - log_complement
    log_values = dot(constant(np.eye(size, size - 1)), _transpose_if_batched(log_fraction + log_remaining)) + constant(
        np.eye(size)[-1]
    ) * expand_dims(sum_elements(log_complement))
    return Transform(
        coordinate,
        exp(log_values),
        log_fraction + log_complement + log_remaining,
        lambda x: x,
        _make_fixed_initializer(coordinate, SIMPLEX_INITIAL_SCALE),
        (-MAX_LOG_COORDINATE, MAX_LOG_COORDINATE),
    )


def _transpose_if_batched(x: Node) -> Node:
    return transpose(expand_dims(x)) if len(x.shape) > 1 else x


def count_coordinates(variable: Variable) -> int:
    """Return the number of unconstrained coordinates in one row or level of `variable`."""
    node, distribution = variable.node, variable.distribution
    if has_joint_constraint(distribution):
        return JOINT_BIJECTORS[distribution.support_kind].count_coordinates(node)
    return 0 if distribution.is_discrete else node.size


def transform_joint_coordinates(variable: Variable, coordinates: Sequence[Node]) -> tuple[Node, Node]:
    """Return a simplex or correlation matrix as a function of scalar `coordinates`, and the log Jacobian."""
    shape = variable.node.shape
    transform_draw = JOINT_BIJECTORS[variable.distribution.support_kind].transform_scalars
    draw_count = variable.node.size // math.prod(variable.distribution.event_shape)
    draw_size = len(coordinates) // draw_count
    values, log_jacobians = zip(
        *(transform_draw(shape[-1], coordinates[i * draw_size : (i + 1) * draw_size]) for i in range(draw_count))
    )
    return reshape(stack(*values), shape) if len(shape) > len(values[0].shape) else values[0], add_n(
        list(log_jacobians)
    )


def _transform_simplex_scalars(size: int, coordinates: Sequence[Node]) -> tuple[Node, Node]:
    """Return the stick-breaking simplex of length `size`, and the log Jacobian."""
    probabilities, log_remaining, log_jacobian = [], ZERO, ZERO
    for i, coordinate in enumerate(coordinates):
        logit = coordinate - math.log(size - 1 - i)
        probabilities.append(exp(log_remaining - softplus(-logit)))
        log_remaining = log_remaining - softplus(logit)
        log_jacobian = log_jacobian + log_remaining - softplus(-logit)
    return stack(*probabilities, exp(log_remaining)), log_jacobian


def _transform_correlation_scalars(size: int, coordinates: Sequence[Node]) -> tuple[Node, Node]:
    """Return a correlation matrix and the log Jacobian.

    The partial correlations tanh(z) fill its Cholesky factor (Lewandowski, Kurowicka and Joe, 2009).
    """
    coordinate_iterator, rows, log_jacobians = iter(coordinates), [], []
    for i in range(size):
        row, log_remaining = [], ZERO
        for j in range(i):
            z = next(coordinate_iterator)
            log_complement = 2 * (math.log(2) + z - softplus(2 * z))  # log(1 - tanh(z)^2)
            row.append(tanh(z) * exp(0.5 * log_remaining))
            log_remaining = log_remaining + log_complement
            log_jacobians.append((size - j) / 2 * log_complement)
        rows.append([*row, exp(0.5 * log_remaining)])
    products = [
        [ONE if a is b else add_n([x * y for x, y in zip(*sorted((a, b), key=len))]) for b in rows] for a in rows
    ]
    return stack(*(stack(*row) for row in products)), add_n(log_jacobians)


# The sd of the initial partial correlations, on the atanh scale.
CORRELATION_INITIAL_SCALE = 0.6


def _build_correlation_transform(variable: Variable) -> Transform:
    node = variable.node
    coordinate = make_placeholder(("coordinate", node.attr), node.plate, (count_coordinates(variable),))
    return Transform(
        coordinate,
        *transform_joint_coordinates(variable, list_elements(coordinate)),
        lambda x: x,
        _make_fixed_initializer(coordinate, CORRELATION_INITIAL_SCALE),
        (-MAX_LOG_COORDINATE, MAX_LOG_COORDINATE),
    )


class JointBijector(NamedTuple):
    """The map from unconstrained coordinates onto a support that constrains several elements jointly."""

    build_transform: Callable[[Variable], Transform]
    # Takes the length of the last axis and the scalar coordinates of one draw; returns its value and log Jacobian.
    transform_scalars: Callable[[int, Sequence[Node]], tuple[Node, Node]]
    count_coordinates: Callable[[Node], int]  # for one row or level of the variable


JOINT_BIJECTORS = {
    SupportKind.SIMPLEX: JointBijector(
        _build_simplex_transform, _transform_simplex_scalars, lambda node: node.size - node.size // node.shape[-1]
    ),
    SupportKind.CORRELATION_MATRIX: JointBijector(
        _build_correlation_transform,
        _transform_correlation_scalars,
        lambda node: node.size * (node.shape[-1] - 1) // (2 * node.shape[-1]),
    ),
}
