"""The `Distribution` interface: parameters are graph nodes, and methods build formulas in them."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import ClassVar, NamedTuple, Self

import numpy as np

from posteriori.compiler.graph.elementwise import equal, floor, less, less_equal, log, log1mexp, minimum, where
from posteriori.compiler.graph.node import Node, NodeLike, Shape, as_node, constant, make_placeholder, substitute_all
from posteriori.compiler.runtime.program import Interpreter
from posteriori.distributions.numeric_ops import build_bisection
from posteriori.errors import PosterioriError
from posteriori.utils.arrays import Array

# Absolute tolerance, in log odds, that keeps rounding error from moving a discrete quantile to the next integer.
DISCRETE_QUANTILE_ATOL = 1e-12
# The mass of an interval is computed by the midpoint rule if the log tail probabilities at its endpoints differ by less
# than this many nats, because their difference would suffer cancellation.
MAX_MIDPOINT_TAIL_GAP_NATS = 1e-6
# Minimum distance, in interval widths, from an interval to the bounds of the support for the midpoint rule to apply.
# The density may be singular at a bound.
MIN_MIDPOINT_BOUND_DISTANCE_WIDTHS = 1e5

NodeEvaluator = Callable[[Node], Array]  # Returns the value of a parameter node, in the array layout of the graph.


class SupportKind(Enum):
    """The geometry of a support, which selects the bijector onto it."""

    INTERVAL = auto()  # each element lies between the bounds that `support` gives
    SIMPLEX = auto()  # positive elements that sum to 1
    CORRELATION_MATRIX = auto()  # a positive definite matrix with a unit diagonal


class Domain(NamedTuple):
    """The set of valid values of a distribution parameter.

    Attributes
    ----------
    description : str
        The phrase that completes "the parameter must be ..." in an error message.
    low, high : float
        The inclusive bounds of each element.
    is_integer : bool
        Whether each element must be an integer.
    rank : int
        The number of axes of one value: 0 for a scalar, 1 for a vector, 2 for a matrix.
    is_simplex : bool
        Whether the elements must sum to 1.
    allows_infinity : bool
        Whether an element may be infinite.
    """

    description: str
    low: float = -math.inf
    high: float = math.inf
    is_integer: bool = False
    rank: int = 0
    is_simplex: bool = False
    allows_infinity: bool = False


class ParameterCondition(NamedTuple):
    """A joint constraint on parameters, which holds where `slack > 0`, or `slack >= 0` unless `is_strict`."""

    slack: Node
    description: str  # completes "the family needs ...", such as "lower below upper"
    is_strict: bool = True
    # True if values that violate the condition have zero likelihood given the data, so that they are not an error.
    is_enforced_by_data: bool = False


class GaussianForm(NamedTuple):
    """A log density in the form `log_normalizer - sum(residual^2) / 2`."""

    residual: Node
    log_normalizer: Node


class Distribution:
    """A probability distribution whose parameters and formulas are nodes of the expression graph.

    A subclass defines `log_density`, a sampling method, and `support` unless that is the real line. The other
    formulas are optional: they return None by default, and callers then use a numerical method. To define a new family,
    subclass `Family`.

    Parameters
    ----------
    *values : Node or float
        The parameters, in the order of `domains`. Each becomes an attribute of the same name.

    Attributes
    ----------
    name : str
        The name by which a model calls the family.
    domains : dict of str to Domain
        The valid values of each parameter, in positional order.
    is_discrete : bool
        Whether the support consists of integers, so that `log_density` is a log probability mass.
    is_proper : bool
        Whether the density integrates to 1.
    """

    name: ClassVar[str]
    domains: ClassVar[dict[str, Domain]] = {}  # the parameters, in positional order; each is an attribute
    is_discrete: bool = False
    is_proper: bool = True
    has_atoms: bool = False  # whether a distribution that is not discrete has point masses
    is_open_below: bool = False  # the lower bound is excluded from the support, and the formulas may be NaN there
    support_kind: SupportKind = SupportKind.INTERVAL
    # Whether the density is Gaussian in x or constant, so that the variable can be part of a linear-Gaussian block.
    is_gaussian_or_flat: bool = False
    is_sequential: ClassVar[bool] = False  # whether the rows are dependent, and are therefore drawn in order
    # Whether a Monte Carlo sd under this prior is checked by a separate run that tests for variance in the far tails.
    needs_tail_variance_check: bool = True
    labels: tuple[str, ...] | None = None  # names of the outcomes 0, 1, ...

    def __init__(self, *values: NodeLike) -> None:
        for name, value in zip(self.domains, values, strict=True):
            setattr(self, name, as_node(value))

    @property
    def is_simplex(self) -> bool:
        """Whether the elements of a draw are positive and sum to 1."""
        return self.support_kind is SupportKind.SIMPLEX

    @property
    def parameters(self) -> dict[str, Node]:
        return {name: getattr(self, name) for name in self.domains}

    @property
    def inner_distributions(self) -> tuple[Distribution, ...]:
        """The distributions that this one is composed of, such as the components of a mixture."""
        return ()

    @property
    def is_interpolated(self) -> bool:
        """Whether the formulas read an interpolated table, so that their error exceeds rounding error."""
        return any(inner.is_interpolated for inner in self.inner_distributions)

    @property
    def parameter_nodes(self) -> list[Node]:
        """The parameters of this distribution, followed by those of its inner distributions."""
        return [
            *self.parameters.values(),
            *(node for inner in self.inner_distributions for node in inner.parameter_nodes),
        ]

    @property
    def event_shape(self) -> Shape:
        """The shape of one draw."""
        return ()

    def map_parameters(self, transform: Callable[[Node], Node]) -> Self:
        """Return a copy with `transform` applied to every parameter, including those of the inner distributions."""
        mapped = copy.copy(self)
        for name, node in self.parameters.items():
            setattr(mapped, name, transform(node))
        return mapped

    def substitute(self, replacements: Mapping[Node, Node]) -> Self:
        """Return a copy in whose parameters each key of `replacements` is replaced by its value."""
        nodes = self.parameter_nodes
        return self.map_parameters(dict(zip(nodes, substitute_all(nodes, replacements))).__getitem__)

    def get_conditions(self) -> list[ParameterCondition]:
        """Return the joint constraints on the parameters, which `domains` cannot express."""
        return []

    def support(self) -> tuple[Node, Node]:
        """Return the inclusive lower and upper bounds of each element of a draw."""
        return constant(-math.inf), constant(math.inf)

    def log_density(self, x: Node) -> Node:
        """Return the normalized log density or log mass of one draw. The caller ensures x is in the support."""
        raise NotImplementedError

    def get_gaussian_form(self, x: Node) -> tuple[Node, Node] | None:
        """Return the log density as a `GaussianForm` whose residual is affine in the mean, or None if it has none."""
        return None

    def log_cdf(self, x: Node) -> Node | None:
        """Return log P(X <= x) for x in the support, with relative accuracy far into the lower tail."""
        return None

    def log_sf(self, x: Node) -> Node | None:
        """Return log P(X > x) for x in the support, with relative accuracy far into the upper tail."""
        return None

    def quantile(self, p: Node) -> Node | None:
        """Return the smallest x with P(X <= x) >= p, or None if there is no formula."""
        return None

    def quantile_from_logit(self, log_odds: Node) -> Node | None:
        """Return the quantile at probability `logistic(log_odds)`; log odds keep their precision in both tails.

        The default inverts `log_cdf` and `log_sf` by bisection, and returns None if either is missing.
        """

        def build_residual(x: Node) -> Node | None:
            log_cdf, log_sf = self.guarded_log_tail(x, False), self.guarded_log_tail(x, True)
            return (
                None
                if log_cdf is None or log_sf is None
                else log_cdf - log_sf - (log_odds - DISCRETE_QUANTILE_ATOL * self.is_discrete)
            )

        low, high = self.support()
        root = build_bisection(build_residual, low, high, self.is_discrete)
        if root is None:
            return None
        return where(equal(log_odds, -math.inf), low, where(equal(log_odds, math.inf), high, root))

    def expectation(self) -> Node | None:
        """Return the mean, which is infinite or NaN where it does not exist."""
        return None

    def variance(self) -> Node | None:
        """Return the variance of each element, which is infinite or NaN where it does not exist."""
        return None

    def get_location_scale(self) -> tuple[Node, Node] | None:
        """Return an approximate location and scale to initialize searches: finite and free of special functions."""
        return None

    def get_breakpoint_hints(self, x: Node) -> list[Node]:
        """Return expressions that are zero at a mode or a non-smooth point of the density inside the support."""
        return []

    def get_element_marginal(self, index: int) -> Distribution | None:
        """Return the marginal distribution of element `index` of a vector, or None if it has no closed form."""
        return None

    def sample(self, rng: np.random.Generator, evaluate_node: NodeEvaluator, size: Shape) -> Array:
        """Draw samples of shape `size`, by inverse transform sampling unless a subclass overrides this method.

        `size` consists of the element axes followed by the graph's three trailing axes.
        """
        uniform = (rng.integers(0, 1 << 52, size) + 0.5) / (1 << 52)
        p = make_placeholder("uniform draw", None, size[:-3])
        detached, parameter_values = self.detach_parameters(evaluate_node)
        quantile = detached.quantile(p)
        if quantile is None:
            raise PosterioriError(
                f"{self.name} has no way to draw samples",
                fix="Return a value from draw_samples, quantile_from_logit, or both log_cdf and log_sf.",
            )
        with np.errstate(all="ignore"):
            return np.broadcast_to(
                Interpreter([quantile], [*parameter_values, p])([*parameter_values.values(), uniform])[0], size
            )

    def detach_parameters(self, evaluate_node: NodeEvaluator) -> tuple[Self, dict[Node, Array]]:
        """Return a copy whose non-constant parameters are placeholders, and the value of each placeholder.

        Algebraic simplification cannot remove a placeholder, so formulas of the copy need only these values.
        """
        nonconstant_nodes = dict.fromkeys(node for node in self.parameter_nodes if node.op != "constant")
        placeholders = {
            node: make_placeholder(("parameter", i), None, node.shape) for i, node in enumerate(nonconstant_nodes)
        }
        detached = self.map_parameters(lambda node: placeholders.get(node, node))
        return detached, {placeholder: evaluate_node(node) for node, placeholder in placeholders.items()}

    def is_in_support(self, x: Node) -> Node:
        """Return a node that is 1 where x is in the support of a univariate distribution, and 0 elsewhere."""
        low, high = self.support()
        indicator = (
            constant(1) if low.scalar_value == -math.inf else (less if self.is_open_below else less_equal)(low, x)
        )
        indicator = indicator if high.scalar_value == math.inf else indicator * less_equal(x, high)
        return indicator * equal(floor(x), x) if self.is_discrete else indicator

    def is_atom(self, x: Node) -> Node:
        """Return a node that is 1 where x has a probability mass rather than a density, and 0 elsewhere."""
        return self.is_in_support(x) if self.is_discrete else constant(0)

    def guarded_log_density(self, x: Node) -> Node:
        """Return the log density of a univariate distribution for any x: minus infinity outside the support."""
        return where(self.is_in_support(x), self.log_density(x), -math.inf)

    def get_logit_distribution(self) -> Distribution | None:
        """Return the distribution of logit(X) for X on the unit interval, or None if it has no closed form."""
        return None

    def guarded_log_tail(self, x: Node, upper: bool) -> Node | None:
        """Return log P(X > x) if `upper`, and log P(X <= x) otherwise, for x inside or outside the support."""
        low, high = self.support()
        x = floor(x) if self.is_discrete else x
        value_below, value_above = (constant(0), constant(-math.inf)) if upper else (constant(-math.inf), constant(0))
        is_below = less_equal(x, low - 1 if self.is_discrete else low)
        is_above = less_equal(high, x)
        if is_below.scalar_value == 1 or is_above.scalar_value == 1:
            return value_above if is_above.scalar_value == 1 else value_below
        log_tail = self.log_sf(x) if upper else self.log_cdf(x)
        return None if log_tail is None else where(is_above, value_above, where(is_below, value_below, log_tail))

    def log_interval_mass(self, lower: Node, upper: Node, exclusive: NodeLike = 0) -> Node | None:
        """Return log P(lower <= X <= upper) for any bounds, or log P(lower < X <= upper) where `exclusive` is 1."""
        start = where(exclusive, lower, -floor(-lower) - 1) if self.is_discrete else lower
        low, high = self.support()
        if less_equal(high, upper).bounds[0] == 1:
            return self.guarded_log_tail(start, True)
        if (less if self.is_discrete else less_equal)(start, low).bounds[0] == 1:
            return self.guarded_log_tail(upper, False)
        tails = [self.guarded_log_tail(x, is_upper) for is_upper in (False, True) for x in (start, upper)]
        available_tails = [tail for tail in tails if tail is not None]
        if len(available_tails) < len(tails):
            return None
        log_cdf_start, log_cdf_end, log_sf_start, log_sf_end = available_tails
        is_lower_tail = less(log_cdf_end, log_sf_start)  # subtract within the smaller tail
        log_outer_tail, log_inner_tail = (
            where(is_lower_tail, log_cdf_end, log_sf_start),
            where(is_lower_tail, log_cdf_start, log_sf_end),
        )
        log_mass = where(
            less_equal(log_outer_tail, log_inner_tail),
            -math.inf,
            log_outer_tail + log1mexp(log_inner_tail - log_outer_tail),
        )
        return where(
            less(start, upper),
            log_mass
            if self.is_discrete
            else self._apply_midpoint_rule(lower, upper, log_inner_tail - log_outer_tail, log_mass),
            -math.inf,
        )

    def _apply_midpoint_rule(self, lower: Node, upper: Node, log_tail_gap: Node, log_mass: Node) -> Node:
        """Replace `log_mass` by the midpoint rule where the two log tails are so close that they cancel."""
        (low, high), width = self.support(), upper - lower
        bound_distance = minimum(lower - low, high - upper)
        is_narrow = less(-MAX_MIDPOINT_TAIL_GAP_NATS, log_tail_gap) * less(
            MIN_MIDPOINT_BOUND_DISTANCE_WIDTHS * width, bound_distance
        )
        return where(is_narrow, self.log_density(lower + 0.5 * width) + log(width), log_mass)
