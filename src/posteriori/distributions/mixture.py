"""Finite mixtures, and the point masses that can be their components."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Self

import numpy as np

from posteriori.compiler.graph.array_ops import list_elements, take
from posteriori.compiler.graph.elementwise import (
    absolute,
    add_n,
    equal,
    less,
    less_equal,
    logaddexp,
    maximum,
    minimum,
    multiply_no_nan,
    square,
    where,
)
from posteriori.compiler.graph.node import Node, NodeLike, Shape
from posteriori.compiler.graph.probability import log_probability
from posteriori.distributions.base import Distribution, NodeEvaluator
from posteriori.distributions.categorical import draw_category
from posteriori.distributions.family import INFINITY, REAL, SIMPLEX, ZERO, Family, broadcast_like, evaluate_parameter
from posteriori.distributions.truncation import CompositeFamily, is_infinite_bound
from posteriori.utils.arrays import Array


def _get_nodes_if_complete(nodes: Sequence[Node | None]) -> list[Node] | None:
    """Return `nodes` as a list, or None if any of them is None."""
    available_nodes = [node for node in nodes if node is not None]
    return available_nodes if len(available_nodes) == len(nodes) else None


class PointMass(Family):
    """The degenerate distribution at `value`, used as a mixture component. It is discrete at an integer constant."""

    name = "PointMass"
    domains = {"value": REAL}
    value: Node
    needs_tail_variance_check = False

    def __init__(self, value: Node | float) -> None:
        super().__init__(value)
        self.is_discrete = self.value.scalar_value is not None and self.value.scalar_value % 1 == 0
        self.has_atoms = not self.is_discrete

    def support(self) -> tuple[Node, Node]:
        return self.value, self.value

    def is_in_support(self, x: Node) -> Node:
        return equal(x, self.value)

    def is_atom(self, x: Node) -> Node:
        return self.is_in_support(x)

    def log_density(self, x: Node) -> Node:
        return broadcast_like(ZERO, x)

    def log_cdf(self, x: Node) -> Node:
        return broadcast_like(ZERO, x)

    def log_sf(self, x: Node) -> Node:
        return broadcast_like(-INFINITY, x)

    def log_interval_mass(self, lower: Node, upper: Node, exclusive: Node | float = 0) -> Node:
        indicator = where(exclusive, less(lower, self.value), less_equal(lower, self.value)) * less_equal(
            self.value, upper
        )
        return where(indicator, 0, -math.inf)

    def quantile_from_logit(self, log_odds: Node) -> Node:
        return broadcast_like(self.value, log_odds)

    def expectation(self) -> Node:
        return self.value

    def variance(self) -> Node:
        return ZERO

    def get_location_scale(self) -> tuple[Node, Node]:
        return self.value, ZERO


class Mixture(CompositeFamily):
    """A finite mixture, which selects one of `components` with probabilities `weights`.

    At a value where some component has a point mass, the densities of the other components contribute nothing.
    """

    name = "Mixture"
    domains = {"weights": SIMPLEX}
    weights: Node

    def __init__(self, weights: Node, components: Sequence[Distribution | NodeLike]) -> None:
        super().__init__(weights)
        self.components = tuple(
            component if isinstance(component, Distribution) else PointMass(component) for component in components
        )
        self.is_discrete = all(component.is_discrete for component in self.components)
        self.is_proper = all(component.is_proper for component in self.components)
        self.has_atoms = not self.is_discrete and any(
            component.is_discrete or component.has_atoms for component in self.components
        )

    @property
    def inner_distributions(self) -> tuple[Distribution, ...]:
        return self.components

    @property
    def event_shape(self) -> Shape:
        return self.components[0].event_shape

    def map_parameters(self, transform: Callable[[Node], Node]) -> Self:
        mapped = super().map_parameters(transform)
        mapped.components = tuple(component.map_parameters(transform) for component in self.components)
        return mapped

    def _compute_log_average(self, log_terms: Sequence[Node]) -> Node:
        """Return the log of the weighted average of `exp(log_terms)`, which has one term per component."""
        terms = [log_probability(take(self.weights, i)) + term for i, term in enumerate(log_terms)]
        return reduce(logaddexp, terms)

    def _compute_average(self, values: Sequence[Node]) -> Node:
        """Return the weighted average of `values`. A component of zero weight is ignored even if its value is NaN."""
        return add_n([multiply_no_nan(weight, value) for weight, value in zip(list_elements(self.weights), values)])

    def support(self) -> tuple[Node, Node]:
        lows, highs = zip(*(component.support() for component in self.components))
        return reduce(minimum, lows), reduce(maximum, highs)

    def is_atom(self, x: Node) -> Node:
        return reduce(maximum, [component.is_atom(x) for component in self.components])

    def log_density(self, x: Node) -> Node:
        log_terms = [component.guarded_log_density(x) for component in self.components]
        if self.has_atoms:
            is_atom = self.is_atom(x)
            log_terms = [
                term if component.is_discrete else where(less(component.is_atom(x), is_atom), -math.inf, term)
                for component, term in zip(self.components, log_terms)
            ]
        return self._compute_log_average(log_terms)

    def guarded_log_density(self, x: Node) -> Node:
        return self.log_density(x)

    def log_interval_mass(self, lower: Node, upper: Node, exclusive: NodeLike = 0) -> Node | None:
        log_terms = _get_nodes_if_complete(
            [component.log_interval_mass(lower, upper, exclusive) for component in self.components]
        )
        return self._compute_log_average(log_terms) if log_terms and self.is_proper else None

    def expectation(self) -> Node | None:
        means = _get_nodes_if_complete([component.expectation() for component in self.components])
        return self._compute_average(means) if means else None

    def variance(self) -> Node | None:
        means = _get_nodes_if_complete([component.expectation() for component in self.components])
        variances = _get_nodes_if_complete([component.variance() for component in self.components])
        if not means or not variances:
            return None
        within_variance, mean = self._compute_average(variances), self._compute_average(means)
        return where(
            equal(within_variance, math.inf),
            within_variance,
            within_variance + self._compute_average([square(m - mean) for m in means]),
        )

    def get_location_scale(self) -> tuple[Node, Node] | None:
        location_scales = [
            location_scale for component in self.components if (location_scale := component.get_location_scale())
        ]
        if len(location_scales) < len(self.components):
            return None
        center = self._compute_average([location for location, _ in location_scales])
        return center, self._compute_average(
            [scale + absolute(location - center) for location, scale in location_scales]
        )

    def get_breakpoint_hints(self, x: Node) -> list[Node]:
        hints, bounds = [], self.support()
        for component in self.components:
            location_scale = component.get_location_scale()
            hints += component.get_breakpoint_hints(x) or ([x - location_scale[0]] if location_scale else [])
            hints += [
                x - bound for bound in component.support() if not is_infinite_bound(bound) and bound not in bounds
            ]
        return list(dict.fromkeys(hints))

    def get_element_marginal(self, index: int) -> Distribution | None:
        marginals = [marginal for component in self.components if (marginal := component.get_element_marginal(index))]
        return Mixture(self.weights, marginals) if len(marginals) == len(self.components) else None

    def sample(self, rng: np.random.Generator, evaluate_node: NodeEvaluator, size: Shape) -> Array:
        rank = len(self.event_shape)
        with np.errstate(all="ignore"):
            component_indices = draw_category(
                rng, (*size[: -3 - rank], *(1,) * rank, *size[-3:]), evaluate_parameter(self.weights, evaluate_node)
            )
            component_indices = np.where(self.compute_valid_mask(evaluate_node), component_indices, np.nan)
        draws = np.full(size, np.nan)
        for i, component in enumerate(self.components):
            draws = np.where(component_indices == i, component.sample(rng, evaluate_node, size), draws)
        return draws
