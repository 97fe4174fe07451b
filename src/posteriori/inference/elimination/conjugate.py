"""Conjugate elimination, which recognizes conjugate pairs by collecting terms (as in Autoconj; Hoffman et al., 2018).

If the rest of the log density depends on a latent variable x only through the sufficient statistics of its prior (log x
and x for a Gamma), the posterior is in the family of the prior. This one test covers every textbook pair, and also
known multipliers, censoring, `where`, grouping factors and dependence on other latent variables.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from posteriori.compiler.graph.analysis import extract_affine_form
from posteriori.compiler.graph.array_ops import broadcast, reduce_sum, sum_elements
from posteriori.compiler.graph.elementwise import add_n, less, log, log1p, multiply_no_nan, where
from posteriori.compiler.graph.node import OPERATIONS, Node, make_placeholder, rebuild_node
from posteriori.compiler.graph.special import log_beta, log_rising
from posteriori.distributions import Beta, Dirichlet, Gamma, InverseGamma, Pareto
from posteriori.distributions.base import Distribution
from posteriori.distributions.bounded import Uniform
from posteriori.distributions.positive import Exponential
from posteriori.inference.elimination.reduced_problem import ReducedProblem
from posteriori.inference.elimination.rule import EliminationContext, EliminationRule, register_rule
from posteriori.inference.elimination.sufficient_statistics import build_log_density_terms, hoist_data_sums
from posteriori.modeling.problem.problem import ONE, Problem, Variable, derive_bounds, make_support_constraints

LOG_BASIS, LOG_COMPLEMENT_BASIS = "log x", "log(1 - x)"
Basis = str | float  # a basis function of x: one of the two logarithms, or the exponent of a power
# The operations that only select or rearrange elements, and so commute with every basis function.
_SELECTION_OPS = ("gather", "take", "to_rows", "to_vector", "broadcast_plate", "broadcast_shape", "reshape")


def _update_beta(a: Node, b: Node, successes: Node, failures: Node) -> tuple[Distribution, Node]:
    """Return the posterior and log evidence of Beta(a, b) under the likelihood x^successes * (1 - x)^failures."""
    log_evidence = log_rising(a, successes) + log_rising(b, failures) - log_rising(a + b, successes + failures)
    if not log_evidence.placeholders:  # use the formula with less cancellation, given the size of the counts
        log_evidence = where(
            less(a + b, successes + failures), log_beta(a + successes, b + failures) - log_beta(a, b), log_evidence
        )
    return Beta(a + successes, b + failures), log_evidence


def _update_gamma(
    family: type[Distribution], shape: Node, rate: Node, count: Node, exposure: Node
) -> tuple[Distribution, Node]:
    """Return the posterior and log evidence of a Gamma prior on x under the likelihood x^count * exp(-exposure * x).

    With `family` InverseGamma, x is the reciprocal of the variable.
    """
    log_evidence = (
        log_rising(shape, count) - shape * log1p(exposure / rate) - multiply_no_nan(count, log(rate + exposure))
    )
    return family(shape + count, rate + exposure), log_evidence


def _update_dirichlet(prior: Any, counts: Node) -> tuple[Distribution, Node]:
    """Return the posterior and log evidence of a Dirichlet prior under the likelihood prod(x^counts)."""
    alpha = prior.concentrations
    log_evidence = sum_elements(log_rising(alpha, counts)) - log_rising(sum_elements(alpha), sum_elements(counts))
    return Dirichlet(alpha + counts), log_evidence


def _update_pareto(prior: Any, count: Node, lower_bound: Node) -> tuple[Distribution, Node]:
    """Return the posterior and log evidence of a Pareto prior under the likelihood x^-count for x >= lower_bound."""
    shape = prior.shape + count
    return Pareto(shape, lower_bound), log(prior.shape / shape) + prior.shape * log(prior.minimum) - shape * log(
        lower_bound
    )


class ConjugateRule(NamedTuple):
    """The sufficient statistics of a prior family, and its conjugate update.

    `update(prior, lower_bound, *coefficients)` returns the posterior and the log evidence. It takes the coefficient of
    each function of `basis` in the log likelihood.
    """

    basis: tuple[Basis, ...]
    update: Callable[..., tuple[Distribution, Node]]


CONJUGATE_RULES: dict[type[Distribution], ConjugateRule] = {
    Beta: ConjugateRule(
        (LOG_BASIS, LOG_COMPLEMENT_BASIS),
        lambda prior, _, successes, failures: _update_beta(prior.a, prior.b, successes, failures),
    ),
    Uniform: ConjugateRule(
        (LOG_BASIS, LOG_COMPLEMENT_BASIS),
        lambda prior, _, successes, failures: _update_beta(ONE, ONE, successes, failures),
    ),
    Gamma: ConjugateRule(
        (LOG_BASIS, 1.0), lambda prior, _, count, slope: _update_gamma(Gamma, prior.shape, prior.rate, count, -slope)
    ),
    Exponential: ConjugateRule(
        (LOG_BASIS, 1.0), lambda prior, _, count, slope: _update_gamma(Gamma, ONE, prior.rate, count, -slope)
    ),
    InverseGamma: ConjugateRule(
        (LOG_BASIS, -1.0),
        lambda prior, _, exponent, slope: _update_gamma(InverseGamma, prior.shape, prior.scale, -exponent, -slope),
    ),
    Dirichlet: ConjugateRule((LOG_BASIS,), lambda prior, _, counts: _update_dirichlet(prior, counts)),
    Pareto: ConjugateRule(
        (LOG_BASIS,), lambda prior, lower_bound, exponent: _update_pareto(prior, -exponent, lower_bound)
    ),
}


class _NotConjugateError(Exception):
    """Raised when a term depends on the variable other than through the basis functions."""


def _rewrite_in_basis(term: Node, x: Node, basis_placeholders: dict[Basis, Node]) -> Node:
    """Return `term` with each basis function of `x` replaced by its placeholder, or raise _NotConjugateError."""
    cache: dict[tuple[Basis, Node], Node] = {}

    def apply_basis(basis: Basis, node: Node) -> Node:
        """Return `basis(node)` in terms of the placeholders, with memoization."""
        if (basis, node) not in cache:
            cache[basis, node] = push_down_basis(basis, node)
        return cache[basis, node]

    def push_down_basis(basis: Basis, node: Node) -> Node:
        """Push `basis` through the operation of `node`, by identities such as log(a * b) = log(a) + log(b)."""
        if x not in node.placeholders:
            if isinstance(basis, float):
                return node**basis
            return log(node) if basis == LOG_BASIS else log1p(-node)
        if node is x and basis in basis_placeholders:
            return basis_placeholders[basis]
        op, args = node.op, node.args
        if (op in _SELECTION_OPS and all(x not in arg.placeholders for arg in args[1:])) or op == "stack":
            return rebuild_node(
                node, [apply_basis(basis, arg) if not index or op == "stack" else arg for index, arg in enumerate(args)]
            )
        if op == "where" and x not in args[0].placeholders:
            return rebuild_node(node, [args[0], apply_basis(basis, args[1]), apply_basis(basis, args[2])])
        if op == "sub" and args[0].scalar_value == 1 and isinstance(basis, str):
            return apply_basis(LOG_BASIS if basis == LOG_COMPLEMENT_BASIS else LOG_COMPLEMENT_BASIS, args[1])
        exponents = {"mul": (1, 1), "div": (1, -1), "sqrt": (0.5,), "square": (2,)}.get(op)
        if op == "power" and args[1].scalar_value is not None:
            exponents = (args[1].scalar_value,)
        if exponents and basis == LOG_BASIS:
            return add_n([exponent * apply_basis(LOG_BASIS, arg) for exponent, arg in zip(exponents, args)])
        if exponents and isinstance(basis, float):
            return math.prod((apply_basis(basis * exponent, arg) for exponent, arg in zip(exponents, args)), start=ONE)
        if op == "multiply_no_nan" and isinstance(basis, float) and basis > 0 and x not in args[0].placeholders:
            return multiply_no_nan(args[0] ** basis, apply_basis(basis, args[1]))
        if basis == 1.0 and op == "log":
            return apply_basis(LOG_BASIS, args[0])
        if basis == 1.0 and op == "log1p" and args[0].op == "neg":
            return apply_basis(LOG_COMPLEMENT_BASIS, args[0].args[0])
        if basis == 1.0 and (
            op in ("add", "sub", "neg", "multiply_no_nan", "dot") or (args and OPERATIONS[op].is_linear)
        ):
            return rebuild_node(node, [apply_basis(1.0, arg) for arg in args])
        raise _NotConjugateError

    return apply_basis(1.0, term)


def _remove_terms(terms: tuple[Node, ...], removed_terms: list[Node]) -> list[Node] | None:
    """Return the multiset difference of `terms` and `removed_terms`, or None if one of the latter is absent."""
    remaining_terms = list(terms)
    for term in removed_terms:
        if term not in remaining_terms:
            return None
        remaining_terms.remove(term)
    return remaining_terms


def _marginalize_variable(problem: Problem, variable: Variable) -> tuple[Problem, Variable] | None:
    """Return `problem` without `variable`, and `variable` with its full conditional; or None if it is not conjugate."""
    x, prior = variable.node, variable.distribution
    rule = CONJUGATE_RULES.get(type(prior))
    if not rule or (isinstance(prior, Uniform) and [bound.scalar_value for bound in prior.support()] != [0, 1]):
        return None
    if any(
        x in other.parents and other.node.plate and not other.distribution.is_discrete for other in problem.variables
    ):
        return None  # a sampler needs the hierarchical prior of `other` in its original form
    other_terms = _remove_terms(problem.terms, build_log_density_terms(prior, x))
    constraints = [constraint for constraint in problem.constraints if x in constraint.slack.placeholders]
    lower, upper, unsolved_constraints = derive_bounds(constraints, x)
    if other_terms is None or unsolved_constraints:
        return None
    # Only the Pareto family is closed under truncation, and only from below.
    if isinstance(prior, Pareto):
        if upper.scalar_value != math.inf:
            return None
    elif constraints != make_support_constraints(prior, x):
        return None

    basis_placeholders = {basis: make_placeholder(("basis", basis), x.plate, x.shape) for basis in rule.basis}
    try:
        log_likelihood = add_n(
            [_rewrite_in_basis(term, x, basis_placeholders) for term in other_terms if x in term.placeholders]
        )
    except _NotConjugateError:
        return None
    affine_form = extract_affine_form(log_likelihood, list(basis_placeholders.values()))
    if affine_form is None:
        return None

    posterior, log_evidence = rule.update(prior, lower, *affine_form.coefficients)
    terms = [term for term in other_terms if x not in term.placeholders] + hoist_data_sums(affine_form.offset)
    terms.append(reduce_sum(broadcast(log_evidence, x.plate, log_evidence.shape)))
    marginal_problem = replace(
        problem,
        variables=tuple(other for other in problem.variables if other is not variable),
        terms=tuple(terms),
        constraints=tuple(constraint for constraint in problem.constraints if constraint not in constraints),
        breakpoint_hints=tuple(hint for hint in problem.breakpoint_hints if x not in hint.placeholders),
    )
    return marginal_problem, variable._replace(distribution=posterior)


def eliminate_conjugate(reduced: ReducedProblem, context: EliminationContext) -> ReducedProblem:
    """Integrate out every variable whose prior is conjugate to the rest of the density, children before parents."""
    for variable in reversed(reduced.problem.variables):
        if variable.node in context.excluded_nodes:
            continue
        if result := _marginalize_variable(reduced.problem, variable):
            marginal_problem, conditional = result
            step = f"{variable.name} is conjugate ({conditional.distribution.name})"
            reduced = reduced.apply_step(marginal_problem, [conditional], {}, step)
    return reduced


CONJUGACY = register_rule(EliminationRule("conjugacy", eliminate_conjugate, order=30, preserves_gradient=True))
