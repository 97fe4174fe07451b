"""Distributions of functions of independent variables, which are built by queries and not callable in models."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Self

import numpy as np

from posteriori.compiler.graph.array_ops import broadcast, count_rows, ensure_trailing_axes, reduce_max, reduce_sum
from posteriori.compiler.graph.elementwise import (
    absolute,
    add_n,
    equal,
    exp,
    less,
    log,
    log1mexp,
    logaddexp,
    maximum,
    minimum,
    multiply_no_nan,
    where,
)
from posteriori.compiler.graph.node import OPERATIONS, Node, NodeLike, Shape, as_node, constant
from posteriori.distributions.base import Distribution, NodeEvaluator
from posteriori.distributions.family import EXTENDED_REAL, ONE, REAL, ZERO, evaluate_parameter
from posteriori.utils.arrays import Array

# The log probability below which the union bound (the sum of the event probabilities) is exact up to rounding error.
MAX_ADDITIVE_LOG_PROBABILITY = -50.0
# The lower bound on the shift of a log-sum-exp, which keeps it finite when every term is minus infinity.
_MIN_LOG_SHIFT = -1e300


def build_log_tail(distribution: Distribution, x: Node, upper: bool) -> Node:
    """Return `guarded_log_tail` of a distribution that is known to have formulas for its tails."""
    log_tail = distribution.guarded_log_tail(x, upper)
    assert log_tail is not None
    return log_tail


def estimate_location_scale(distribution: Distribution) -> tuple[Node, Node]:
    """Return `get_location_scale`, or zero and one if the distribution has none."""
    return distribution.get_location_scale() or (ZERO, ONE)


class DerivedDistribution(Distribution):
    """The distribution of a function of independent draws from `operands`, all of which have formulas for the tails."""

    name = "Derived"
    needs_tail_variance_check = False

    def __init__(self, operands: Sequence[Distribution], *values: NodeLike) -> None:
        super().__init__(*values)
        self.operands = tuple(operands)
        self.is_discrete = all(operand.is_discrete for operand in operands)

    @property
    def inner_distributions(self) -> tuple[Distribution, ...]:
        return self.operands

    def map_parameters(self, transform: Callable[[Node], Node]) -> Self:
        mapped = super().map_parameters(transform)
        mapped.operands = tuple(operand.map_parameters(transform) for operand in self.operands)
        return mapped

    def build_tail(self, x: Node, upper: bool) -> Node:
        """Return log P(X > x) if `upper`, and otherwise log P(X <= x)."""
        raise NotImplementedError

    def log_cdf(self, x: Node) -> Node:
        return self.build_tail(x, False)

    def log_sf(self, x: Node) -> Node:
        return self.build_tail(x, True)

    def quantile_from_logit(self, log_odds: Node) -> Node | None:
        # Bisection cannot solve a formula that reduces over a plate, and its result would omit the interpolation error.
        if self.is_interpolated or any(node.plate for node in self.parameter_nodes):
            return None
        return super().quantile_from_logit(log_odds)


class Affine(DerivedDistribution):
    """The distribution of `offset + scale * X` for a nonzero `scale`.

    If X is discrete, `offset` must be an integer and `scale` must be 1 or -1.
    """

    domains = {"scale": REAL, "offset": REAL}
    scale: Node
    offset: Node

    def _select_by_sign(self, if_positive: Node, if_negative: Node) -> Node:
        return if_positive if self.scale.bounds[0] >= 0 else where(less(self.scale, 0), if_negative, if_positive)

    def _invert(self, x: Node) -> Node:
        return (x - self.offset) / self.scale

    def support(self) -> tuple[Node, Node]:
        first, second = (self.offset + self.scale * bound for bound in self.operands[0].support())
        return self._select_by_sign(first, second), self._select_by_sign(second, first)

    def log_density(self, x: Node) -> Node:
        return self.operands[0].log_density(self._invert(x)) - log(absolute(self.scale))

    def build_tail(self, x: Node, upper: bool) -> Node:
        operand, value = self.operands[0], self._invert(x)
        reflected = build_log_tail(operand, value - 1 if self.is_discrete else value, not upper)
        return self._select_by_sign(build_log_tail(operand, value, upper), reflected)

    def quantile_from_logit(self, log_odds: Node) -> Node | None:
        if self.is_discrete:
            return super().quantile_from_logit(log_odds)
        quantile = self.operands[0].quantile_from_logit(self._select_by_sign(log_odds, -log_odds))
        return quantile and self.offset + self.scale * quantile

    def expectation(self) -> Node | None:
        mean = self.operands[0].expectation()
        return mean and self.offset + self.scale * mean

    def variance(self) -> Node | None:
        variance = self.operands[0].variance()
        return variance and self.scale**2 * variance

    def get_location_scale(self) -> tuple[Node, Node]:
        location, scale = estimate_location_scale(self.operands[0])
        return self.offset + self.scale * location, absolute(self.scale) * scale

    def get_breakpoint_hints(self, x: Node) -> list[Node]:
        return self.operands[0].get_breakpoint_hints(self._invert(x))

    def sample(self, rng: np.random.Generator, evaluate_node: NodeEvaluator, size: Shape) -> Array:
        scale, offset = (evaluate_parameter(node, evaluate_node) for node in (self.scale, self.offset))
        return offset + scale * self.operands[0].sample(rng, evaluate_node, size)


class Increasing(DerivedDistribution):
    """The distribution of the operation `op` of a continuous X, on whose support `op` has an increasing inverse."""

    def __init__(self, operand: Distribution, op: str) -> None:
        super().__init__([operand])
        self.op = op

    def _apply(self, x: Node) -> Node:
        return OPERATIONS[self.op].build(x)

    def _invert(self, x: Node) -> Node:
        inverse = OPERATIONS[self.op].traits.inverse
        assert inverse is not None
        return as_node(inverse.build(x))

    def support(self) -> tuple[Node, Node]:
        lower, upper = self.operands[0].support()
        return self._apply(lower), self._apply(upper)

    def log_density(self, x: Node) -> Node:
        value, partials = self._invert(x), OPERATIONS[self.op].partials
        assert partials is not None
        return self.operands[0].log_density(value) - log(as_node(partials(x, value)[0] or 0))

    def build_tail(self, x: Node, upper: bool) -> Node:
        return build_log_tail(self.operands[0], self._invert(x), upper)

    def quantile_from_logit(self, log_odds: Node) -> Node | None:
        quantile = self.operands[0].quantile_from_logit(log_odds)
        return quantile and self._apply(quantile)

    def get_location_scale(self) -> tuple[Node, Node]:
        location, scale = estimate_location_scale(self.operands[0])
        neighbor = minimum(location + scale, (location + self.operands[0].support()[1]) / 2)
        return self._apply(location), self._apply(neighbor) - self._apply(location)

    def sample(self, rng: np.random.Generator, evaluate_node: NodeEvaluator, size: Shape) -> Array:
        return np.asarray(OPERATIONS[self.op].evaluate(self.operands[0].sample(rng, evaluate_node, size)))


class Folded(DerivedDistribution):
    """The distribution of the absolute value of X."""

    def support(self) -> tuple[Node, Node]:
        lower, upper = self.operands[0].support()
        return maximum(maximum(lower, -upper), 0), maximum(-lower, upper)

    def log_density(self, x: Node) -> Node:
        positive_log_density, negative_log_density = (self.operands[0].guarded_log_density(value) for value in (x, -x))
        return logaddexp(
            positive_log_density,
            where(x, negative_log_density, -math.inf) if self.is_discrete else negative_log_density,
        )

    def build_tail(self, x: Node, upper: bool) -> Node:
        operand = self.operands[0]
        if upper:
            return logaddexp(
                build_log_tail(operand, x, True), build_log_tail(operand, -x - int(self.is_discrete), False)
            )
        log_mass = operand.log_interval_mass(-x, x)
        assert log_mass is not None
        return log_mass

    def get_location_scale(self) -> tuple[Node, Node]:
        location, scale = estimate_location_scale(self.operands[0])
        return maximum(absolute(location), scale / 2), scale

    def sample(self, rng: np.random.Generator, evaluate_node: NodeEvaluator, size: Shape) -> Array:
        return np.abs(self.operands[0].sample(rng, evaluate_node, size))


class Indicator(DerivedDistribution):
    """The Bernoulli distribution, given the log probabilities of both outcomes so that either can be very small."""

    name = "Indicator"
    domains = {"log_false": EXTENDED_REAL, "log_true": EXTENDED_REAL}
    log_false: Node
    log_true: Node

    def support(self) -> tuple[Node, Node]:
        return ZERO, ONE

    def log_density(self, x: Node) -> Node:
        return where(x, self.log_true, self.log_false)

    def build_tail(self, x: Node, upper: bool) -> Node:
        return self.log_true if upper else self.log_false

    def expectation(self) -> Node:
        return exp(self.log_true)

    def variance(self) -> Node:
        return exp(self.log_true + self.log_false)

    def get_location_scale(self) -> tuple[Node, Node]:
        return constant(0.5), constant(0.5)

    def sample(self, rng: np.random.Generator, evaluate_node: NodeEvaluator, size: Shape) -> Array:
        return (np.log(rng.random(size)) < evaluate_parameter(self.log_true, evaluate_node)).astype(float)


class Maximum(DerivedDistribution):
    """The distribution of the maximum of independent variables, whose cdf is the product of their cdfs.

    The operands are all discrete or all continuous. With `indices`, the vector or column 0, 1, 2, ..., the one operand
    has an independent element for each index, and the maximum is over all of them other than `excluded_index`.
    """

    domains = {"indices": REAL, "excluded_index": REAL}
    indices: Node
    excluded_index: Node

    def __init__(self, operands: Sequence[Distribution], indices: NodeLike = 0, excluded_index: NodeLike = -1) -> None:
        super().__init__(operands, indices, excluded_index)

    def _mask(self, x: Node, fill_value: float) -> Node:
        """Replace the excluded element of `x` by `fill_value`."""
        includes_all_indices = self.excluded_index.scalar_value == -1
        return x if includes_all_indices else where(equal(self.indices, self.excluded_index), fill_value, x)

    def _reduce(self, x: Node, reduction: Callable[[Node], Node]) -> Node:
        """Apply `reduction` along the axis of `indices`. A plate that only `x` has is kept."""
        if self.indices.plate:
            return reduction(broadcast(x, self.indices.plate, ()))
        op = "sum_elements" if reduction is reduce_sum else "max_elements"
        return OPERATIONS[op].build(broadcast(x, None, self.indices.shape)) if self.indices.shape else x

    def _sum(self, terms: Sequence[Node]) -> Node:
        """Return the sum of `terms`, one for each operand, over the operands and the included elements."""
        total = self._mask(add_n(list(terms)), 0)
        if self.indices.plate and not total.plate:
            return multiply_no_nan(count_rows(self.indices.plate), total)
        return self._reduce(total, reduce_sum) if total.shape or total.plate else self.indices.size * total

    def _maximize(self, terms: Sequence[Node]) -> Node:
        largest = self._mask(reduce(maximum, terms), -math.inf)
        return self._reduce(largest, reduce_max) if largest.shape or largest.plate else largest

    def _sum_in_log_space(self, terms: Sequence[Node]) -> Node:
        shift = maximum(self._maximize(terms), _MIN_LOG_SHIFT)
        return shift + log(self._sum([exp(term - shift) for term in terms]))

    def _build_operand_log_cdfs(self, x: Node) -> list[Node]:
        """Return the log cdf of each operand, with relative accuracy where it is close to zero too."""
        tails = [(build_log_tail(operand, x, False), build_log_tail(operand, x, True)) for operand in self.operands]
        return [where(less(log_sf, log_cdf), log1mexp(log_sf), log_cdf) for log_cdf, log_sf in tails]

    def support(self) -> tuple[Node, Node]:
        lower_bounds, upper_bounds = zip(*(operand.support() for operand in self.operands))
        lower, upper = (
            reduce(maximum, bounds)
            if all(bound.scalar_value is not None for bound in bounds)
            else self._maximize(bounds)
            for bounds in (lower_bounds, upper_bounds)
        )
        return lower, upper

    def log_density(self, x: Node) -> Node:
        log_cdfs = self._build_operand_log_cdfs(x)
        log_cdf = self._sum(log_cdfs)
        if self.is_discrete:
            log_fraction = log1mexp(minimum(self._sum(self._build_operand_log_cdfs(x - 1)) - log_cdf, 0))
        else:
            log_fraction = self._sum_in_log_space(
                [operand.guarded_log_density(x) - term for operand, term in zip(self.operands, log_cdfs)]
            )
        return where(equal(log_cdf, -math.inf), -math.inf, log_cdf + log_fraction)

    def build_tail(self, x: Node, upper: bool) -> Node:
        log_cdf = self._sum(self._build_operand_log_cdfs(x))
        if not upper:
            return log_cdf
        log_union = self._sum_in_log_space([build_log_tail(operand, x, True) for operand in self.operands])
        return where(less(log_union, MAX_ADDITIVE_LOG_PROBABILITY), log_union, log1mexp(log_cdf))

    def get_location_scale(self) -> tuple[Node, Node]:
        locations, scales = zip(*map(estimate_location_scale, self.operands))
        return self._maximize(locations), self._maximize(scales)

    def get_breakpoint_hints(self, x: Node) -> list[Node]:
        if self.indices.plate or self.indices.shape:
            return []
        return [hint for operand in self.operands for hint in operand.get_breakpoint_hints(x)]

    def sample(self, rng: np.random.Generator, evaluate_node: NodeEvaluator, size: Shape) -> Array:
        indices, excluded_index = (evaluate_parameter(node, evaluate_node) for node in self.parameters.values())
        draw_shape = np.broadcast_shapes(ensure_trailing_axes(indices).shape, size)
        draws = reduce(np.maximum, [operand.sample(rng, evaluate_node, draw_shape) for operand in self.operands])
        draws = np.where(indices == excluded_index, -np.inf, draws)
        return draws.max(0).reshape(size) if draw_shape != tuple(size) else draws
