"""Truncated and censored distributions, and the base classes of distributions that are composed of others."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Self

import numpy as np

from posteriori.compiler.graph.elementwise import (
    equal,
    floor,
    less,
    less_equal,
    logaddexp,
    maximum,
    minimum,
    multiply_no_nan,
    softplus,
    where,
)
from posteriori.compiler.graph.node import Node, NodeLike, Shape, as_node
from posteriori.distributions.base import Distribution, NodeEvaluator, ParameterCondition
from posteriori.distributions.bounded import Uniform
from posteriori.distributions.discrete import Poisson
from posteriori.distributions.family import BINARY, EXTENDED_REAL, INFINITY, ONE, ZERO, Family, broadcast_like
from posteriori.distributions.location_scale import Normal
from posteriori.distributions.positive import Exponential, LogNormal
from posteriori.utils.arrays import Array

# Upper bound on the combined relative rounding error of a log density and a log tail probability.
LOG_DENSITY_ROUNDING_RTOL = 2.0**-47


def is_infinite_bound(bound: Node) -> bool:
    """Return True if `bound` is known to be plus or minus infinity."""
    return bound.bounds[0] == math.inf or bound.bounds[1] == -math.inf


class CompositeFamily(Family):
    """A family composed of inner distributions, whose conditions it inherits. Its tails use `log_interval_mass`."""

    @property
    def needs_tail_variance_check(self) -> bool:  # type: ignore[override]
        return any(inner.needs_tail_variance_check for inner in self.inner_distributions)

    def get_conditions(self) -> list[ParameterCondition]:
        return [condition for inner in self.inner_distributions for condition in inner.get_conditions()]

    def guarded_log_tail(self, x: Node, upper: bool) -> Node | None:
        return self.log_interval_mass(x, INFINITY, 1) if upper else self.log_interval_mass(-INFINITY, x)

    def log_cdf(self, x: Node) -> Node | None:
        return self.guarded_log_tail(x, False)

    def log_sf(self, x: Node) -> Node | None:
        return self.guarded_log_tail(x, True)

    def compute_valid_mask(self, evaluate_node: NodeEvaluator) -> Array:
        inner_masks = [
            inner.compute_valid_mask(evaluate_node) for inner in self.inner_distributions if isinstance(inner, Family)
        ]
        return reduce(np.logical_and, inner_masks, super().compute_valid_mask(evaluate_node))


class WrapperFamily(CompositeFamily):
    """A family that modifies one univariate distribution, `inner`."""

    def _set_inner(self, inner: Distribution) -> None:
        self.inner = inner
        self.is_discrete, self.is_proper, self.has_atoms = inner.is_discrete, inner.is_proper, inner.has_atoms
        self.is_open_below, self.labels = inner.is_open_below, inner.labels

    @property
    def inner_distributions(self) -> tuple[Distribution, ...]:
        return (self.inner,)

    def map_parameters(self, transform: Callable[[Node], Node]) -> Self:
        mapped = super().map_parameters(transform)
        mapped.inner = self.inner.map_parameters(transform)
        return mapped

    def get_breakpoint_hints(self, x: Node) -> list[Node]:
        return self.inner.get_breakpoint_hints(x)


class Truncated(WrapperFamily):
    """The distribution `inner` conditioned on lower <= X <= upper."""

    name = "Truncated"
    domains = {"lower": EXTENDED_REAL, "upper": EXTENDED_REAL}
    lower: Node
    upper: Node

    def __init__(self, inner: Distribution, lower: NodeLike = -math.inf, upper: NodeLike = math.inf) -> None:
        super().__init__(lower, upper)
        self._set_inner(inner)
        self.is_proper = inner.is_proper or not any(map(is_infinite_bound, self.support()))

    def get_conditions(self) -> list[ParameterCondition]:
        conditions = super().get_conditions()
        if is_infinite_bound(self.lower) or is_infinite_bound(self.upper):
            return conditions
        description = "lower at most upper" if self.is_discrete else "lower below upper"
        return [
            *conditions,
            ParameterCondition(self.upper - self.lower, description, not self.is_discrete, is_enforced_by_data=True),
        ]

    def support(self) -> tuple[Node, Node]:
        low, high = self.inner.support()
        lower, upper = (-floor(-self.lower), floor(self.upper)) if self.is_discrete else (self.lower, self.upper)
        return maximum(low, lower), minimum(high, upper)

    def is_in_support(self, x: Node) -> Node:
        indicator = self.inner.is_in_support(x)
        indicator = indicator if self.lower.scalar_value == -math.inf else indicator * less_equal(self.lower, x)
        return indicator if self.upper.scalar_value == math.inf else indicator * less_equal(x, self.upper)

    def is_atom(self, x: Node) -> Node:
        return multiply_no_nan(self.inner.is_atom(x), self.is_in_support(x))

    @property
    def log_mass(self) -> Node:
        """The log mass of `inner` between the bounds, or 0 if that mass is infinite."""
        log_mass = self.inner.log_interval_mass(self.lower, self.upper) if self.is_proper else ZERO
        assert log_mass is not None, f"{self.inner.name} has no cdf"
        return log_mass

    def _get_equivalent_uniform(self) -> Uniform | None:
        """Return the equivalent `Uniform` if the truncated density is constant, and None otherwise."""
        is_flat = isinstance(self.inner, Uniform) or (self.is_proper and not self.inner.is_proper)
        return Uniform(*self.support()) if is_flat else None

    def log_density(self, x: Node) -> Node:
        return self.inner.log_density(x) - self.log_mass + self._compute_rounding_penalty(x)

    def _compute_rounding_penalty(self, x: Node) -> Node:
        """Return a small negative term that dominates the rounding error of the log density.

        When the mean is extremely far outside the bounds, the log density and the log mass cancel, and the rounding
        error would create a spurious mode. The term is zero on a bound, where the true density is high.
        """
        penalty = LOG_DENSITY_ROUNDING_RTOL * self.log_mass
        if penalty.placeholders and isinstance(self.inner, Normal | LogNormal):
            fixed_bounds = [
                bound
                for bound in (self.lower, self.upper)
                if not (is_infinite_bound(bound) or bound.placeholders or x.placeholders)
            ]
            return multiply_no_nan(math.prod((1 - equal(x, bound) for bound in fixed_bounds), start=ONE), penalty)
        if penalty.placeholders and isinstance(self.inner, Poisson) and not is_infinite_bound(self.upper):
            # The penalty is linear in x, so it needs no further sufficient statistic.
            return self.support()[1] * penalty - x * penalty
        return ZERO

    def log_interval_mass(self, lower: Node, upper: Node, exclusive: NodeLike = 0) -> Node | None:
        exclusive = multiply_no_nan(exclusive, less_equal(self.lower, lower))
        log_mass = self.inner.log_interval_mass(maximum(lower, self.lower), minimum(upper, self.upper), exclusive)
        return None if log_mass is None else log_mass - self.log_mass

    def guarded_log_tail(self, x: Node, upper: bool) -> Node | None:
        return super().guarded_log_tail(x, upper) if self.is_proper else None

    def quantile_from_logit(self, log_odds: Node) -> Node | None:
        if not self.inner.is_proper:
            uniform = self._get_equivalent_uniform()
            return uniform.quantile_from_logit(log_odds) if uniform else None
        if self.has_atoms:
            return super().quantile_from_logit(log_odds)
        low, high = self.support()
        log_mass_below = self.inner.guarded_log_tail(low - 1 if self.is_discrete else low, False)
        log_mass_above = self.inner.guarded_log_tail(high, True)
        if log_mass_below is None or log_mass_above is None:
            return None
        log_cdf = logaddexp(log_mass_below, self.log_mass - softplus(-log_odds))
        log_sf = logaddexp(log_mass_above, self.log_mass - softplus(log_odds))
        x = self.inner.quantile_from_logit(log_cdf - log_sf)
        return None if x is None else minimum(maximum(x, low), high)

    def _get_unbounded_exponential(self) -> Exponential | None:
        """Return `inner` if it is exponential and has no upper bound, so that truncation only shifts it."""
        return self.inner if isinstance(self.inner, Exponential) and self.upper.scalar_value == math.inf else None

    def expectation(self) -> Node | None:
        if exponential := self._get_unbounded_exponential():
            return self.support()[0] + exponential.expectation()
        return uniform.expectation() if (uniform := self._get_equivalent_uniform()) else None

    def variance(self) -> Node | None:
        equivalent = self._get_unbounded_exponential() or self._get_equivalent_uniform()
        return equivalent.variance() if equivalent else None

    def get_location_scale(self) -> tuple[Node, Node] | None:
        if uniform := self._get_equivalent_uniform():
            return uniform.get_location_scale()
        location_scale = self.inner.get_location_scale()
        if location_scale is None:
            return None
        low, high = self.support()
        scale = minimum(location_scale[1], 0.3 * (high - low))
        center = minimum(maximum(location_scale[0], low + 0.5 * scale), high - 0.5 * scale)
        return center, maximum(scale, 0.5) if self.is_discrete else scale

    def sample(self, rng: np.random.Generator, evaluate_node: NodeEvaluator, size: Shape) -> Array:
        return super().sample(rng, evaluate_node, size) if self.is_proper else np.full(size, np.nan)


class Censored(WrapperFamily):
    """The likelihood of a censored observation x of a true value that is distributed as `inner`.

    Where `right` is 1 the true value is above x, and where `left` is 1 it is at most x. With `until`, it lies in
    (min(x, until), max(x, until)] on flagged rows or, if there are no flags, wherever until > x. Moments, tails and
    draws are those of the true value.
    """

    name = "Censored"
    domains = {"right": BINARY, "left": BINARY}
    right: Node
    left: Node
    until: Node | None = None

    def __init__(
        self, inner: Distribution, right: NodeLike = 0, left: NodeLike = 0, until: NodeLike | None = None
    ) -> None:
        super().__init__(right, left)
        self._set_inner(inner)
        self.is_open_below = False
        self._has_flags = self.right.scalar_value != 0 or self.left.scalar_value != 0
        if until is not None:
            self.until = as_node(until)
            vars(self)["domains"] = {**self.domains, "until": EXTENDED_REAL}

    def get_conditions(self) -> list[ParameterCondition]:
        conditions = super().get_conditions()
        if self.right.scalar_value == 0 or self.left.scalar_value == 0:
            return conditions
        return [
            *conditions,
            ParameterCondition(
                1 - self.right - self.left, "at most one of right and left set on a row", is_strict=False
            ),
        ]

    def support(self) -> tuple[Node, Node]:
        low, high = self.inner.support()
        if self.until is None:
            return where(self.right, -math.inf, low), where(self.left, math.inf, high)
        if not self._has_flags:
            return where(less_equal(low, self.until), -math.inf, low), high
        flag = maximum(self.right, self.left)
        return where(flag, -math.inf, low), where(flag, math.inf, high)

    def _build_log_tail(self, x: Node, upper: bool) -> Node:
        tail = self.inner.guarded_log_tail(x, upper)
        assert tail is not None, f"{self.inner.name} has no cdf"
        return tail

    def is_censored(self, x: Node) -> Node:
        """Return a node that is 1 where the observation x represents an interval of values, and 0 elsewhere."""
        flag = maximum(self.right, self.left)
        if self.until is None:
            return flag
        return flag * (1 - equal(x, self.until)) if self._has_flags else less(x, self.until)

    def _build_log_likelihood(self, x: Node, log_likelihood: Node) -> Node:
        """Replace the uncensored `log_likelihood` by the log mass of the censoring interval on censored rows."""
        if self.until is None:
            log_likelihood = (
                log_likelihood
                if self.left.scalar_value == 0
                else where(self.left, self._build_log_tail(x, False), log_likelihood)
            )
            return (
                log_likelihood
                if self.right.scalar_value == 0
                else where(self.right, self._build_log_tail(x, True), log_likelihood)
            )
        if self._has_flags:
            log_interval_mass = self.inner.log_interval_mass(minimum(x, self.until), maximum(x, self.until), 1)
        else:
            log_interval_mass = self.inner.log_interval_mass(x, self.until, 1)
        assert log_interval_mass is not None, f"{self.inner.name} has no cdf"
        return where(self.is_censored(x), log_interval_mass, log_likelihood)

    def log_density(self, x: Node) -> Node:
        inner, (low, high) = self.inner, self.inner.support()
        if self.until is not None:
            return self._build_log_likelihood(x, inner.guarded_log_density(x))
        if self.is_discrete or self.has_atoms or low.placeholders or high.placeholders:
            return self._build_log_likelihood(x, inner.log_density(x))
        # Clipping x to the support avoids a support check, so the tails can share subexpressions with the density.
        x = minimum(maximum(x, low), high)
        log_likelihood = inner.log_density(x)
        for flag, formula in ((self.left, inner.log_cdf), (self.right, inner.log_sf)):
            log_likelihood = log_likelihood if flag.scalar_value == 0 else where(flag, formula(x), log_likelihood)
        return broadcast_like(log_likelihood, x)

    def guarded_log_density(self, x: Node) -> Node:
        return self._build_log_likelihood(x, self.inner.guarded_log_density(x))

    def log_interval_mass(self, lower: Node, upper: Node, exclusive: NodeLike = 0) -> Node | None:
        return self.inner.log_interval_mass(lower, upper, exclusive)

    def quantile_from_logit(self, log_odds: Node) -> Node | None:
        return self.inner.quantile_from_logit(log_odds)

    def expectation(self) -> Node | None:
        return self.inner.expectation()

    def variance(self) -> Node | None:
        return self.inner.variance()

    def get_location_scale(self) -> tuple[Node, Node] | None:
        return self.inner.get_location_scale()

    def get_breakpoint_hints(self, x: Node) -> list[Node]:
        return [
            hint for bound in (x, self.until) if bound is not None for hint in self.inner.get_breakpoint_hints(bound)
        ]

    def sample(self, rng: np.random.Generator, evaluate_node: NodeEvaluator, size: Shape) -> Array:
        return self.inner.sample(rng, evaluate_node, size)
