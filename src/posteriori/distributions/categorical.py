"""Distributions over the outcomes 0, 1, ..., K - 1."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

import numpy as np

from posteriori.compiler.graph.array_ops import expand_dims, list_elements, stack, sum_elements, take
from posteriori.compiler.graph.elementwise import (
    equal,
    exp,
    expm1,
    less,
    less_equal,
    log,
    multiply_no_nan,
    softplus,
    square,
)
from posteriori.compiler.graph.node import Node, Shape, constant
from posteriori.compiler.graph.probability import log_probability
from posteriori.distributions.base import DISCRETE_QUANTILE_ATOL, Domain, ParameterCondition
from posteriori.distributions.discrete import DiscreteFamily
from posteriori.distributions.family import REAL, SIMPLEX, ZERO
from posteriori.utils.arrays import Array


def _look_up_outcome(table: Node, x: Node) -> Node:
    """Return `table[x]`, elementwise if x has element axes."""
    if not x.shape:
        return take(table, x)
    return sum_elements(multiply_no_nan(equal(expand_dims(x), constant(np.arange(table.size))), table))


def draw_category(rng: np.random.Generator, size: Shape, probabilities: Array) -> Array:
    """Draw outcome indices of shape `size` by the inverse cdf method. Axis 0 of `probabilities` is the outcome."""
    cumulative = np.cumsum(probabilities, 0)
    uniform, draws = rng.random(size) * cumulative[-1], np.zeros(size)
    for threshold in cumulative[:-1]:
        draws += uniform >= threshold
    return draws


class CategoricalFamily(DiscreteFamily):
    """A family on finitely many outcomes, whose moments are sums over `masses`."""

    @property
    def masses(self) -> Node:
        """The probabilities of the outcomes, along the last element axis."""
        raise NotImplementedError

    @property
    def outcomes(self) -> Node:
        return constant(np.arange(self.masses.shape[-1]))

    def expectation(self) -> Node:
        return sum_elements(self.masses * self.outcomes)

    def variance(self) -> Node:
        return sum_elements(self.masses * square(self.outcomes - expand_dims(self.expectation())))


class Categorical(CategoricalFamily):
    """The categorical distribution: the zero-based outcome k has probability `probabilities[k]`."""

    name = "Categorical"
    domains = {"probabilities": SIMPLEX}
    probabilities: Node

    @property
    def masses(self) -> Node:
        return self.probabilities

    def support(self) -> tuple[Node, Node]:
        return ZERO, constant(self.probabilities.size - 1)

    def log_density(self, x: Node) -> Node:
        return _look_up_outcome(log_probability(self.probabilities), x)

    def log_cdf(self, x: Node) -> Node:
        return log(sum_elements(less_equal(self.outcomes, expand_dims(x)) * self.probabilities))

    def log_sf(self, x: Node) -> Node:
        return log(sum_elements(less(expand_dims(x), self.outcomes) * self.probabilities))

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        return draw_category(rng, size, parameters[0])


class OrderedLogistic(CategoricalFamily):
    """The ordered logistic distribution: the number of `cutpoints` below `location` plus standard logistic noise."""

    name = "OrderedLogistic"
    domains = {"location": REAL, "cutpoints": Domain("an increasing list of numbers", rank=1)}
    location: Node
    cutpoints: Node

    def get_conditions(self) -> list[ParameterCondition]:
        return [ParameterCondition(b - a, "increasing cutpoints") for a, b in pairwise(list_elements(self.cutpoints))]

    def support(self) -> tuple[Node, Node]:
        return ZERO, constant(self.cutpoints.size)

    def _build_cutpoint_tables(self) -> tuple[Node, Node, Node]:
        """Return three vectors indexed by outcome: lower cutpoint, upper cutpoint, and log(1 - exp(lower - upper))."""
        cutpoints = list_elements(self.cutpoints)
        log_gaps = [log(-expm1(a - b)) for a, b in pairwise(cutpoints)]
        return stack(-math.inf, *cutpoints), stack(*cutpoints, math.inf), stack(0, *log_gaps, 0)

    @staticmethod
    def _compute_log_mass(location: Node, lower_cutpoint: Node, upper_cutpoint: Node, log_gap: Node) -> Node:
        """Return the log of a difference of two logistic cdfs, factored as a product to avoid cancellation."""
        return log_gap - softplus(lower_cutpoint - location) - softplus(location - upper_cutpoint)

    @property
    def masses(self) -> Node:
        return exp(self._compute_log_mass(expand_dims(self.location), *self._build_cutpoint_tables()))

    def log_density(self, x: Node) -> Node:
        return self._compute_log_mass(
            self.location, *(_look_up_outcome(table, x) for table in self._build_cutpoint_tables())
        )

    def log_cdf(self, x: Node) -> Node:
        return -softplus(self.location - _look_up_outcome(self._build_cutpoint_tables()[1], x))

    def log_sf(self, x: Node) -> Node:
        return -softplus(_look_up_outcome(self._build_cutpoint_tables()[1], x) - self.location)

    def quantile_from_logit(self, log_odds: Node) -> Node:
        return sum_elements(less(self.cutpoints, expand_dims(self.location + log_odds - DISCRETE_QUANTILE_ATOL)))

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        location, cutpoints = parameters
        latent = location + rng.logistic(size=size)
        return sum((cutpoint < latent for cutpoint in cutpoints), np.zeros(size))
