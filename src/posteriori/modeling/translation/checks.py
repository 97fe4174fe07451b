"""Validity conditions on parameters, indices and observations, as graph nodes with their error messages."""

from __future__ import annotations

import math
from typing import NamedTuple

from posteriori.compiler.graph.array_ops import sum_elements, transpose
from posteriori.compiler.graph.elementwise import absolute, equal, floor, less, less_equal
from posteriori.compiler.graph.node import SMALLEST_POSITIVE, Node, walk_graph
from posteriori.distributions import Censored, Mixture, Multinomial
from posteriori.distributions.base import Distribution, Domain
from posteriori.errors import DataError, OutOfSupportError, SourceSpan
from posteriori.modeling.binding.input_keys import InputKind, get_input_kind
from posteriori.modeling.problem.problem import ONE

# The absolute tolerance for rounding error in probabilities or counts that must have a given sum.
SUM_ATOL = 1e-6
# The relative tolerance for rounding error between a computed covariance matrix and its transpose.
SYMMETRY_RTOL = 1e-9
# The largest magnitude that passes a finiteness check, just below the float64 maximum.
MAX_FINITE = 1.7e308
# The operations that can map an infinite operand to a finite value, so their operands are not checked for finiteness.
GUARDING_OPS = ("where", "minimum", "maximum", "exp", "logistic")


class Check(NamedTuple):
    """The condition `low <= value <= high` wherever `mask` is nonzero.

    Its message has the form "`subject` is <value>, but `requirement`", or is `requirement` if `subject` is empty.
    """

    value: Node
    subject: str
    requirement: str
    span: SourceSpan
    low: Node | float = -math.inf
    high: Node | float = math.inf
    is_integer: bool = False  # whether `value` must also be an integer
    mask: Node = ONE
    is_structural: bool = False  # whether the condition holds for all prior draws or almost none, so few draws suffice
    fix: str | None = None
    error_type: type[DataError] = DataError  # raised when the data fail the check

    @property
    def indicator(self) -> Node:
        """The node that is 1 where the condition holds and 0 elsewhere, before masking."""
        is_in_bounds = less_equal(self.low, self.value) * less_equal(self.value, self.high)
        return is_in_bounds * equal(floor(self.value), self.value) if self.is_integer else is_in_bounds


def make_index_checks(index: Node, size: int, span: SourceSpan, vector_text: str) -> list[Check]:
    """Return the check that `index` is an integer from 0 to `size` - 1."""
    requirement = f"{vector_text} has {size} elements, counted from 0 to {size - 1}"
    fix = "Subtract 1 from an index that counts from 1." if index.scalar_value is None else None
    return [Check(index, f"the index {span.text}", requirement, span, 0, size - 1, is_integer=True, fix=fix)]


def _make_domain_checks(value: Node, domain: Domain, subject: str, span: SourceSpan) -> list[Check]:
    checks = [
        Check(value, subject, f"it must be {domain.description}", span, domain.low, domain.high, domain.is_integer)
    ]
    if domain.is_simplex:
        low, high = 1 - SUM_ATOL, 1 + SUM_ATOL
        checks.append(
            Check(sum_elements(value), f"the sum of {subject}", "it must be 1", span, low, high, is_structural=True)
        )
    return checks if domain.allows_infinity else checks + _make_finiteness_checks(value, subject, span)


def _make_finiteness_checks(value: Node, subject: str, span: SourceSpan) -> list[Check]:
    """Return checks that the data-only subexpressions of `value`, such as log(x), are finite unless guarded."""
    nodes = walk_graph([value], lambda node: node.placeholders and node.op not in GUARDING_OPS)
    unbounded_nodes = [
        node
        for node in nodes
        if not node.placeholders and node.op != "data" and not math.isfinite(node.bounds[1] - node.bounds[0])
    ]
    unbounded_nodes += [node for node in nodes if get_input_kind(node) is InputKind.AGGREGATE]
    fix = "Look for a log or root of a negative number, or a division by zero."
    subjects = [subject if node is value else f"a part of {subject}" for node in unbounded_nodes]
    return [
        Check(node, node_subject, "it must be finite", span, -MAX_FINITE, MAX_FINITE, fix=fix)
        for node, node_subject in zip(unbounded_nodes, subjects)
    ]


def make_parameter_checks(
    distribution: Distribution, name: str, span: SourceSpan, is_observed: bool, mask: Node = ONE
) -> list[Check]:
    """Return the checks on the parameters of the variable `name`, those of inner distributions first."""
    is_inner_observed = is_observed and len(distribution.inner_distributions) == 1
    checks = [
        check
        for inner in distribution.inner_distributions
        for check in make_parameter_checks(inner, name, span, is_inner_observed, mask)
    ]
    for parameter, value in distribution.parameters.items():
        domain = distribution.domains[parameter]
        if (
            is_observed
            and distribution.is_discrete
            and value.placeholders
            and value in walk_graph(distribution.support())
        ):
            domain = domain._replace(low=-math.inf)  # the likelihood is zero where this bound is below the data
        checks += _make_domain_checks(value, domain, f"the {parameter} of {name}", span)
        if parameter == "cov":
            asymmetry = absolute(value - transpose(value)) - SYMMETRY_RTOL * absolute(value)
            subject = f"the asymmetry of the cov of {name}"
            checks.append(Check(asymmetry, subject, "it must be symmetric", span, high=0, is_structural=True))
    for condition in distribution.get_conditions():
        slack = condition.slack
        if is_observed and condition.is_enforced_by_data and slack.placeholders:
            continue
        # A random slack whose lower bound is zero is accepted, since it reaches zero only on the boundary.
        is_strict = condition.is_strict and not (slack.placeholders and slack.bounds[0] == 0)
        indicator = less(0, slack) if is_strict else less_equal(0, slack)
        checks.append(
            Check(
                indicator,
                "",
                f"the {distribution.name} of {name} needs {condition.description}",
                span,
                SMALLEST_POSITIVE,
            )
        )
    return [
        check._replace(mask=mask) if check.value.plate == mask.plate and not mask.shape else check for check in checks
    ]


def make_observation_checks(
    distribution: Distribution, value: Node, name: str, span: SourceSpan, mask: Node
) -> list[Check]:
    """Return the checks that the observed `value` is in the support of `distribution` for some parameter values."""
    family = distribution.name
    lower, upper = (
        bound.bounds[side] if bound.placeholders else bound for side, bound in enumerate(distribution.support())
    )
    lower = -math.inf if isinstance(lower, float) and math.isnan(lower) else lower
    upper = math.inf if isinstance(upper, float) and math.isnan(upper) else upper
    requirement = f"that is outside the support of {family}"
    checks = [Check(value, name, requirement, span, lower, upper, mask=mask, error_type=OutOfSupportError)]
    if distribution.is_open_below and not isinstance(distribution, Censored):
        requirement = f"the support of {family} contains only positive values"
        checks.append(Check(value, name, requirement, span, SMALLEST_POSITIVE, mask=mask, error_type=OutOfSupportError))
    if distribution.is_discrete and not isinstance(distribution, Mixture):
        checks.append(
            Check(value, name, f"the support of {family} contains only integers", span, is_integer=True, mask=mask)
        )
    if distribution.is_simplex or isinstance(distribution, Multinomial):
        expected_sum = distribution.parameters.get("n", ONE)
        if not expected_sum.placeholders:
            requirement = "it must be 1" if distribution.is_simplex else "it must equal n"
            observed_sum = sum_elements(value)
            low, high = expected_sum - SUM_ATOL, expected_sum + SUM_ATOL
            checks.append(Check(observed_sum, f"the sum of {name}", requirement, span, low, high, mask=mask))
    return checks
