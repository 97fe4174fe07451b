"""The inference problem: latent variables, the terms of their log density, and constraints. It holds no data values."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from posteriori.compiler.graph.array_ops import reduce_max, reduce_sum
from posteriori.compiler.graph.elementwise import (
    floor,
    less,
    less_equal,
    logistic,
    maximum,
    minimum,
    sqrt,
    square,
    where,
)
from posteriori.compiler.graph.inversion import invert_expression
from posteriori.compiler.graph.node import Node, constant, make_placeholder, substitute, substitute_all, walk_graph
from posteriori.compiler.graph.plates import Plate
from posteriori.distributions.base import Distribution
from posteriori.errors import SourceSpan

ONE, ZERO = constant(1), constant(0)
# The absolute tolerance within which a bound is treated as an integer, which allows for rounding error from inverting
# an expression.
INTEGER_ROUNDING_ATOL = 1e-9


class VariableKind(Enum):
    """How a random variable entered the model."""

    DECLARED = auto()  # the left side of a `~` statement
    ANONYMOUS_NOISE = auto()  # a distribution call inside an expression
    MIXTURE_INDICATOR = auto()  # selects a component of a mixture that has point masses


class Variable(NamedTuple):
    """A latent variable with its distribution.

    The distribution is the prior while the variable is in a problem, and the full conditional once it is eliminated.
    """

    name: str  # for display only
    node: Node
    distribution: Distribution
    kind: VariableKind = VariableKind.DECLARED
    call_span: SourceSpan | None = None  # the distribution call, if this variable is the value of anonymous noise
    mixture_name: str | None = None  # the variable whose component a mixture indicator selects

    @property
    def parents(self) -> frozenset[Node]:
        """The placeholders on which the parameters of the distribution depend."""
        return frozenset().union(*(node.placeholders for node in self.distribution.parameter_nodes))

    @property
    def is_scalar(self) -> bool:
        return not self.node.plate and not self.node.shape

    def substitute(self, replacements: Mapping[Node, Node]) -> Variable:
        """Return a copy with `replacements` applied to the parameters of the distribution."""
        return self._replace(distribution=self.distribution.substitute(replacements))


def make_variable(
    name: str, key: object, distribution: Distribution, plate: Plate | None, shape: tuple[int, ...]
) -> Variable:
    """Create a latent variable whose placeholder is identified by `key` and has the bounds of the support."""
    lower, upper = distribution.support()
    minimum_value = -math.inf if math.isnan(lower.bounds[0]) else lower.bounds[0]
    maximum_value = math.inf if math.isnan(upper.bounds[1]) else upper.bounds[1]
    if minimum_value == 0 and not distribution.is_discrete and not getattr(distribution, "has_atoms", False):
        minimum_value = math.ulp(0.0)  # the variable is positive with probability one
    return Variable(name, make_placeholder(key, plate, shape, (minimum_value, maximum_value)), distribution)


class Constraint(NamedTuple):
    """The condition `slack >= 0`, or `slack > 0` if strict, in every row and element where `mask` is not zero."""

    slack: Node
    is_strict: bool = False
    mask: Node = ONE

    @property
    def indicator(self) -> Node:
        """One in each row and element where the constraint holds or is masked out, and zero elsewhere."""
        return where(self.mask, (less if self.is_strict else less_equal)(0, self.slack), 1)

    @property
    def log_indicator(self) -> Node:
        """A scalar that is zero if the constraint holds everywhere, and -inf otherwise."""
        return reduce_sum(where(self.indicator, 0, -math.inf))

    def substitute(self, replacements: Mapping[Node, Node]) -> Constraint:
        return self._replace(slack=substitute(self.slack, replacements))

    def solve_for_bounds(self, node: Node) -> tuple[Node, Node] | None:
        """Return equivalent lower and upper bounds on the variable `node`, or None if the slack cannot be inverted."""
        inverse = invert_expression(self.slack, node, ZERO, self.is_strict)
        if inverse is None:
            return None
        lower = where(self.mask, where(less(0, inverse.direction), inverse.value, -math.inf), -math.inf)
        upper = where(self.mask, where(less(inverse.direction, 0), inverse.value, math.inf), math.inf)
        if node.plate or node.shape:
            has_matching_layout = lower.plate in (None, node.plate) and lower.shape in ((), node.shape)
            return (lower, upper) if has_matching_layout and upper.plate in (None, node.plate) else None
        if inverse.direction.scalar_value is not None:
            return (
                (reduce_max(lower), constant(math.inf))
                if inverse.direction.scalar_value > 0
                else (constant(-math.inf), -reduce_max(-upper))
            )
        return reduce_max(lower), -reduce_max(-upper)


def make_order_constraints(lower: Node, upper: Node, is_strict: bool = False, mask: Node = ONE) -> list[Constraint]:
    """Return constraints equivalent to `lower <= upper`, with `maximum`, `minimum` and `abs` split where possible."""
    if lower.scalar_value == -math.inf or upper.scalar_value == math.inf:
        return []
    if lower.op == "maximum" and lower.placeholders:
        return [constraint for arg in lower.args for constraint in make_order_constraints(arg, upper, is_strict, mask)]
    if upper.op == "minimum" and upper.placeholders:
        return [constraint for arg in upper.args for constraint in make_order_constraints(lower, arg, is_strict, mask)]
    if lower.op == upper.op and lower.op in (
        "exp",
        "logistic",
    ):  # compare the arguments, because these functions saturate
        return make_order_constraints(lower.args[0], upper.args[0], is_strict, mask)
    if lower.op == "abs" and lower.placeholders:
        return make_order_constraints(lower.args[0], upper, is_strict, mask) + make_order_constraints(
            -upper, lower.args[0], is_strict, mask
        )
    return [Constraint(upper - lower, is_strict, mask)]


def make_support_constraints(distribution: Distribution, value: Node, mask: Node = ONE) -> list[Constraint]:
    """Return the constraints that `value` lies between the bounds of the support of `distribution`."""
    lower, upper = distribution.support()
    return make_order_constraints(lower, value, mask=mask) + make_order_constraints(value, upper, mask=mask)


def _split_square_constraint(constraint: Constraint, node: Node) -> list[Constraint] | None:
    """Rewrite a constraint of the form `base^2 <= limit`, in which only `base` depends on `node`, or return None.

    The result is `limit >= 0`, `base <= sqrt(limit)` and `base >= -sqrt(limit)`. An example is `x^2 + y^2 <= 1`.
    """
    slack = constraint.slack
    if node not in slack.placeholders or slack.plate or slack.shape or constraint.mask is not ONE:
        return None
    squares = [
        subexpression
        for subexpression in walk_graph([slack], lambda subexpression: node in subexpression.placeholders)
        if subexpression.op == "square"
    ]
    squares = [
        subexpression
        for subexpression in squares
        if node in subexpression.placeholders and not subexpression.shape and not subexpression.plate
    ]
    square_placeholder = make_placeholder("square", bounds=(0.0, math.inf))
    outer_expression = substitute(slack, {squares[0]: square_placeholder}) if len(squares) == 1 else slack
    inverse = (
        None if node in outer_expression.placeholders else invert_expression(outer_expression, square_placeholder, ZERO)
    )
    if inverse is None or inverse.direction.scalar_value != -1:
        return None
    base = squares[0].args[0]
    radius = sqrt(maximum(inverse.value, 0))
    return [Constraint(inverse.value), Constraint(radius - base), Constraint(base + radius)]


def derive_bounds(constraints: Iterable[Constraint], node: Node) -> tuple[Node, Node, list[Constraint]]:
    """Return the tightest lower and upper bounds on `node`, and the constraints that are not expressed by them."""
    lower, upper = constant(-math.inf), constant(math.inf)
    unsolved_constraints: list[Constraint] = []
    for constraint in constraints:
        bounds = constraint.solve_for_bounds(node) if node in constraint.slack.placeholders else None
        if bounds:
            lower, upper = maximum(lower, bounds[0]), minimum(upper, bounds[1])
        elif (split_constraints := _split_square_constraint(constraint, node)) and not (
            split_bounds := derive_bounds(split_constraints[1:], node)
        )[2]:
            lower, upper = maximum(lower, split_bounds[0]), minimum(upper, split_bounds[1])
            unsolved_constraints.append(split_constraints[0])
        else:
            unsolved_constraints.append(constraint)
    return lower, upper, unsolved_constraints


def compute_constrained_log_mass(variable: Variable, constraints: list[Constraint]) -> Node | None:
    """Return the per-row log probability that `variable` satisfies `constraints`, or None unless all are bounds."""
    log_odds_distribution = variable.distribution.get_logit_distribution()
    if log_odds_distribution:  # the logit scale keeps precision near 1, and makes `logit(p)` invertible
        log_odds = make_placeholder(("log odds", variable.node.attr), variable.node.plate, variable.node.shape)
        log_mass = compute_constrained_log_mass(
            variable._replace(node=log_odds, distribution=log_odds_distribution),
            [constraint.substitute({variable.node: logistic(log_odds)}) for constraint in constraints],
        )
        if log_mass is not None:
            return log_mass
    lower, upper = constant(-math.inf), constant(math.inf)
    for constraint in constraints:
        inverse = invert_expression(constraint.slack, variable.node, ZERO, constraint.is_strict)
        if inverse is None:
            return None
        lower_candidate = upper_candidate = inverse.value
        if variable.distribution.is_discrete:
            tolerance = INTEGER_ROUNDING_ATOL if constraint.is_strict else -INTEGER_ROUNDING_ATOL
            lower_candidate, upper_candidate = -floor(-lower_candidate - tolerance), floor(upper_candidate - tolerance)
        lower = maximum(lower, where(less(0, inverse.direction), lower_candidate, -math.inf))
        upper = minimum(upper, where(less(inverse.direction, 0), upper_candidate, math.inf))
    return variable.distribution.log_interval_mass(lower, upper)


def gaussian_log_kernel(residual: Node) -> Node:
    """Return `-0.5 * sum(residual^2)`, in the form that `extract_residual` recognizes as a Gaussian term."""
    return -0.5 * reduce_sum(square(residual))


def extract_residual(term: Node) -> Node | None:
    """Return the residual of a term built by `gaussian_log_kernel`, or None for any other term."""
    if term.op != "mul" or term.args[0].scalar_value != -0.5:
        return None
    summand = term.args[1]
    while summand.op in ("sum_rows", "sum_elements"):
        summand = summand.args[0]
    return summand.args[0] if summand.op == "square" else None


@dataclass(frozen=True, eq=False)
class Problem:
    """An unnormalized joint density over latent variables, restricted to the region where the constraints hold."""

    variables: tuple[Variable, ...]  # parents before children
    terms: tuple[Node, ...]  # scalars, whose sum is the log density
    constraints: tuple[Constraint, ...]
    is_proper: bool = True  # whether the density is known to have a finite integral
    breakpoint_hints: tuple[Node, ...] = ()  # each is zero where the density may have a mode

    @property
    def continuous_nodes(self) -> frozenset[Node]:
        return frozenset(variable.node for variable in self.variables if not variable.distribution.is_discrete)

    def substitute(self, replacements: Mapping[Node, Node]) -> Problem:
        """Return the problem with each variable in `replacements` removed and replaced by its expression."""
        return Problem(
            tuple(
                variable.substitute(replacements) for variable in self.variables if variable.node not in replacements
            ),
            tuple(substitute_all(self.terms, replacements)),
            tuple(constraint.substitute(replacements) for constraint in self.constraints),
            self.is_proper,
            tuple(substitute_all(self.breakpoint_hints, replacements)),
        )

    def extend(
        self, variables: Sequence[Variable] = (), terms: Sequence[Node] = (), constraints: Sequence[Constraint] = ()
    ) -> Problem:
        """Return the problem with more terms, constraints and variables, including the priors of those variables."""
        log_priors = [reduce_sum(variable.distribution.log_density(variable.node)) for variable in variables]
        support_constraints = [
            constraint
            for variable in variables
            for constraint in make_support_constraints(variable.distribution, variable.node)
        ]
        return replace(
            self,
            variables=(*self.variables, *variables),
            terms=(*self.terms, *log_priors, *terms),
            constraints=(*self.constraints, *support_constraints, *constraints),
            breakpoint_hints=(
                *self.breakpoint_hints,
                *(hint for variable in variables for hint in variable.distribution.get_breakpoint_hints(variable.node)),
            ),
        )
