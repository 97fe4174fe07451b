"""Rao-Blackwellization: the mean and variance of an expression, conditional on the weighted points.

Eliminated variables have known conditional distributions. Where the expression allows it, the laws of total
expectation and total variance integrate them out analytically, so that they add no numerical error.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from posteriori.compiler.graph.analysis import extract_affine_form, find_nonsmooth_points
from posteriori.compiler.graph.array_ops import broadcast, dot, reduce_sum, sum_elements
from posteriori.compiler.graph.autodiff import differentiate
from posteriori.compiler.graph.elementwise import add_n, multiply_no_nan, square
from posteriori.compiler.graph.node import Bounds, Node, make_placeholder, substitute, substitute_all, walk_graph
from posteriori.distributions import LogNormal
from posteriori.distributions.multivariate import Dirichlet, Multinomial
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.inference.queries.resolution import Region, find_regions, has_regions
from posteriori.inference.queries.rewrites import enumerate_outcomes, find_required_variables, is_standard_normal
from posteriori.inference.queries.simplification import simplify_query
from posteriori.modeling.problem.problem import ZERO, Variable

# The operations whose result is a polynomial in their arguments.
_POLYNOMIAL_OPS = ("add", "sub", "neg", "mul", "multiply_no_nan", "square", "broadcast_plate")


class ConditionalMoments(NamedTuple):
    """Expressions for the mean and variance given the points and `remaining_variables`, and their properties."""

    mean: Node
    variance: Node
    remaining_variables: list[Variable]  # eliminated variables that could not be integrated out analytically
    is_rowwise: bool  # all the rows of a plate can be evaluated together
    is_smooth: bool  # the mean has no non-smooth point other than those that the quadrature already splits at
    has_elementwise_jumps: bool  # the expression has an indicator in each of several elements or rows
    has_polynomial_tail: bool  # the expression is a latent variable whose prior may have no fourth moment
    has_lognormal_tail: bool  # the expression is a latent variable with a log-normal prior
    # The mean inverts a triangular factor, which has no correct digits where its row scales differ by a factor of 1e16.
    # That occurs only at points of negligible weight.
    is_ill_conditioned: bool
    bounds: Bounds  # the bounds of the original expression, not of its conditional mean
    regions: list[Region]  # where the points may miss a peak or a kink of the mean

    @property
    def nodes(self) -> tuple[Node, Node]:
        return self.mean, self.variance

    @property
    def is_bounded(self) -> bool:
        return math.isfinite(self.bounds[1] - self.bounds[0])


def derive_conditional_moments(
    state: PosteriorState, node: Node, use_stick_breaking: bool = False
) -> ConditionalMoments:
    """Integrate as many eliminated variables as possible out of `node`, children before parents."""
    query = simplify_query(state.rewrite_nodes([node]), state.eliminated_variables, use_stick_breaking)
    mean, variance, plate = query.roots[0], ZERO, node.plate
    remaining: list[Variable] = []
    for variable in reversed(query.eliminated_variables):
        has_remaining_child = any(variable.node in other.parents for other in remaining)
        integrated = None if has_remaining_child else _integrate_out(mean, variance, variable, bool(plate))
        if integrated:
            mean, variance = integrated
        else:
            remaining.insert(0, variable)
    remaining = find_required_variables([mean, variance], remaining)
    # Stick-breaking is the second attempt, because an affine function of a Dirichlet has closed-form moments.
    if not use_stick_breaking and any(variable.distribution.event_shape for variable in remaining):
        return derive_conditional_moments(state, node, True)

    is_rowwise = (
        not plate
        or query.is_sequential
        or (query.is_rowwise and not any(variable.node.plate for variable in remaining))
    )
    continuous_nodes = state.continuous_nodes | {
        variable.node for variable in remaining if not variable.distribution.is_discrete
    }
    nonsmooth_points = find_nonsmooth_points([mean], continuous_nodes)
    priors = [
        variable.distribution for variable in state.unconstrained.source_problem.variables if variable.node is node
    ]
    return ConditionalMoments(
        mean=broadcast(mean, plate, ()),
        variance=variance,
        remaining_variables=remaining,
        is_rowwise=is_rowwise,
        # The quadrature already splits at the non-smooth points that a declared variable inherits from the density.
        is_smooth=not nonsmooth_points
        or (node.op == "placeholder" and set(nonsmooth_points) <= set(state.unconstrained.nonsmooth_points)),
        has_elementwise_jumps=any(
            term.op in ("less", "less_equal") and term.placeholders and (term.plate or term.shape)
            for term in walk_graph([node], lambda term: term.placeholders)
        ),
        has_polynomial_tail=any(prior.needs_tail_variance_check for prior in priors),
        has_lognormal_tail=any(isinstance(prior, LogNormal) for prior in priors),
        is_ill_conditioned=any(
            term.op == "upper_inverse" and term.placeholders
            for term in walk_graph([mean], lambda term: term.placeholders)
        ),
        bounds=node.bounds,
        regions=find_regions(mean, continuous_nodes) if has_regions(node) else [],
    )


def _extract_quadratic_coefficient(variance: Node, variable: Variable, by_row: bool) -> Node | None:
    """Return the coefficient of the square of `variable`, or None unless `variance` is at most quadratic in it."""
    node = variable.node
    if extract_affine_form(variance, [node], by_row) is not None:
        return ZERO
    dependents = [
        term
        for term in walk_graph([variance], lambda term: node in term.placeholders)
        if node in term.placeholders and term is not node
    ]
    if (
        node.shape
        or (not by_row and node.plate)
        or any(term.op not in _POLYNOMIAL_OPS or term.shape for term in dependents)
    ):
        return None
    derivative_form = extract_affine_form(differentiate(variance, [node], by_row=True)[0], [node], by_row=True)
    return derivative_form and derivative_form.coefficients[0] / 2


def _integrate_out(mean: Node, variance: Node, variable: Variable, by_row: bool) -> tuple[Node, Node] | None:
    """Apply the laws of total expectation and total variance to `variable`, or return None if no formula applies.

    The mean must be affine in the variable and the variance at most quadratic, unless the variable can be enumerated.
    """
    distribution, node = variable.distribution, variable.node
    if is_standard_normal(variable) and variable.is_scalar:
        # A normal variable that enters through a single exponential is replaced by a log-normal variable.
        exponentials = [
            term
            for term in walk_graph([mean, variance], lambda term: node in term.placeholders)
            if term.op == "exp" and node in term.placeholders
        ]
        has_single_exponential = len(exponentials) == 1 and not exponentials[0].shape
        exponent_form = extract_affine_form(exponentials[0].args[0], [node], by_row) if has_single_exponential else None
        if exponent_form and (by_row or not exponentials[0].plate):
            node = make_placeholder("exponential", exponentials[0].plate)
            distribution = LogNormal(exponent_form.offset, exponent_form.coefficients[0])
            mean, variance = substitute_all([mean, variance], {exponentials[0]: node})
            if variable.node in mean.placeholders | variance.placeholders:
                return None

    outcomes = enumerate_outcomes(variable, [mean, variance], by_row)
    if outcomes and extract_affine_form(mean, [node], by_row) is None:
        total_mean = add_n([multiply_no_nan(p, m) for p, (m, _) in outcomes])
        return total_mean, add_n([multiply_no_nan(p, square(m - total_mean) + v) for p, (m, v) in outcomes])

    mean_form = extract_affine_form(mean, [node], by_row)
    variable_mean, variable_variance = distribution.expectation(), distribution.variance()
    if mean_form is None or variable_mean is None or variable_variance is None:
        return None
    quadratic_coefficient = _extract_quadratic_coefficient(variance, variable, by_row)
    if quadratic_coefficient is None:
        return None
    coefficient = mean_form.coefficients[0]
    variable_mean = broadcast(variable_mean, node.plate, node.shape)
    if isinstance(distribution, Dirichlet) and node.shape == distribution.event_shape:
        deviation = coefficient - dot(coefficient, variable_mean)
        added_variance = dot(square(deviation), variable_mean) / (
            sum_elements(distribution.parameters["concentrations"]) + 1
        )
    elif isinstance(distribution, Multinomial) and node.shape == distribution.event_shape:
        probabilities = distribution.parameters["probabilities"]
        deviation = coefficient - dot(coefficient, probabilities)
        added_variance = distribution.parameters["n"] * dot(square(deviation), probabilities)
    elif distribution.event_shape:
        return None
    else:
        added_variance = multiply_no_nan(square(coefficient) + quadratic_coefficient, variable_variance)
    added_mean = multiply_no_nan(coefficient, variable_mean)
    while added_variance.shape:
        added_variance = sum_elements(added_variance)
    while added_mean.shape:
        added_mean = sum_elements(added_mean)
    if not by_row:
        added_variance, added_mean = reduce_sum(added_variance), reduce_sum(added_mean)
    return mean_form.offset + added_mean, substitute(variance, {node: variable_mean}) + added_variance
