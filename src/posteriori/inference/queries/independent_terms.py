"""Replacement of sums and extremes of independent eliminated variables by one variable with a derived distribution.

One pass over the graph, arguments first, writes each node as an offset plus a weighted sum of independent terms. An
argument contributes its terms only if nothing else uses it. Every other argument is conditioned on: it becomes part of
an offset, a weight or a parameter. The terms are therefore independent given the variables that remain.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.analysis import is_integer_valued
from posteriori.compiler.graph.elementwise import absolute, add_n, floor, log1mexp, minimum, square
from posteriori.compiler.graph.node import (
    Node,
    constant,
    make_placeholder,
    make_plate_indices,
    rebuild_node,
    walk_graph,
)
from posteriori.distributions import Categorical, Distribution, Gamma, HalfNormal, LogNormal, Normal
from posteriori.distributions.derived import Affine, Folded, Increasing, Indicator, Maximum, build_log_tail
from posteriori.distributions.family import ONE, ZERO
from posteriori.inference.queries.rewrites import SimplifiedQuery, find_required_variables
from posteriori.inference.queries.sum_rules import (
    Summand,
    add_closed_summands,
    add_elements,
    can_convolve,
    convolve_summands,
    find_closure,
    sum_over_layout,
)
from posteriori.modeling.problem.problem import INTEGER_ROUNDING_ATOL, Variable, make_variable

# The smallest number of terms that a query convolves. With two, it needs only a one-dimensional integral or sum.
MIN_CONVOLVED_TERMS = 3

_TEST_ARGUMENT = make_placeholder("tail argument")


class _Term(NamedTuple):
    """The product `scale * node`, where the elements of `node` are independent and have `distribution`."""

    node: Node
    distribution: Distribution
    scale: Node = ONE

    @property
    def summand(self) -> Summand:
        return Summand(self.distribution, self.scale)


class _Form(NamedTuple):
    """The sum of `offset` and of `terms`, which are independent of each other given the variables in the offset."""

    offset: Node
    terms: tuple[_Term, ...] = ()

    @property
    def expression(self) -> Node:
        return add_n([term.scale * term.node for term in self.terms]) + self.offset

    def map_coefficients(self, transform: Callable[[Node], Node]) -> _Form:
        """Apply the linear function `transform` to the offset and to the scale of each term."""
        terms = tuple(term._replace(scale=transform(term.scale)) for term in self.terms)
        return _Form(ZERO if self.offset.scalar_value == 0 else transform(self.offset), terms)


def find_leaf_variables(query: SimplifiedQuery) -> list[Variable]:
    """Return the variables that have no children, independent elements, formulas for both tails and no point masses."""
    parents = frozenset().union(*(variable.parents for variable in query.eliminated_variables))
    return [
        variable
        for variable in query.eliminated_variables
        if variable.node not in parents
        and len(variable.node.shape) + bool(variable.node.plate) <= 1
        and _has_elementwise_tails(variable.distribution)
    ]


def _has_elementwise_tails(distribution: Distribution) -> bool:
    if distribution.event_shape or distribution.has_atoms or not distribution.is_proper:
        return False
    return all(distribution.guarded_log_tail(_TEST_ARGUMENT, upper) for upper in (False, True))


def has_vector_parameter(distribution: Distribution) -> bool:
    """Return True if one draw has a vector parameter, whose axis must not be confused with that of the elements."""
    return any(domain.rank for domain in distribution.domains.values()) or any(
        map(has_vector_parameter, distribution.inner_distributions)
    )


def collapse_independent_terms(query: SimplifiedQuery, positive_nodes: frozenset[Node]) -> SimplifiedQuery:
    """Replace each sum and each extreme of independent variables by one variable.

    `positive_nodes` are expressions that are known to be positive although their bounds do not show it.
    """
    return _TermCollector(query, positive_nodes).rewrite_query()


class _TermCollector:
    """The state of one pass: the form of each node, and the variables that have been derived."""

    def __init__(self, query: SimplifiedQuery, positive_nodes: frozenset[Node]) -> None:
        self._query = query
        self._positive_nodes = positive_nodes
        self._variables = list(query.eliminated_variables)
        self._forms = {
            variable.node: _Form(ZERO, (_Term(variable.node, variable.distribution),))
            for variable in find_leaf_variables(query)
        }
        leaves = frozenset(self._forms)
        self._nodes = [
            node
            for node in walk_graph(query.roots, lambda node: not node.placeholders.isdisjoint(leaves))
            if not node.placeholders.isdisjoint(leaves)
        ]
        self._use_counts = Counter([*query.roots, *(arg for node in self._nodes for arg in node.args)])
        self._expressions: dict[Node, Node] = {}

    def rewrite_query(self) -> SimplifiedQuery:
        for node in self._nodes:
            if node.args:
                self._forms[node] = self._derive_form(node) or _Form(self._rebuild(node))
        roots = [self._get_expression(root) for root in self._query.roots]
        return SimplifiedQuery(roots, find_required_variables(roots, self._variables))

    def _rebuild(self, node: Node) -> Node:
        args = tuple(map(self._get_expression, node.args))
        return node if args == node.args else rebuild_node(node, args)

    def _get_expression(self, node: Node) -> Node:
        """Return `node` with its terms merged. It is the original node if no variable has been replaced."""
        if node not in self._forms:
            return node
        if node not in self._expressions:
            form = self._forms[node]
            is_gaussian = all(
                isinstance(term.distribution, Normal) for term in form.terms
            )  # merged by projection later
            if not (node.plate or node.shape or is_gaussian):
                form = self._merge_terms(form, node, MIN_CONVOLVED_TERMS)
            expression = form.expression
            self._expressions[node] = node if expression.placeholders == node.placeholders else expression
        return self._expressions[node]

    def _get_private_form(self, arg: Node, layout: Node) -> _Form:
        """Return the form of `arg`, with terms only if it has one use and is not broadcast to the axes of `layout`."""
        is_private = self._use_counts[arg] == 1 and (arg.plate, arg.shape) == (layout.plate, layout.shape)
        return self._forms[arg] if is_private and arg in self._forms else _Form(self._get_expression(arg))

    def _add_variable(self, source: Node, summand: Summand, layout: Node = ZERO) -> _Form:
        """Return the form of `summand` in a new variable, which represents the expression `source`."""
        name = next(variable.name for variable in self._variables if variable.node in source.placeholders)
        variable = make_variable(name, ("derived", source), summand.distribution, layout.plate, layout.shape)
        if all(other.node is not variable.node for other in self._variables):
            self._variables.append(variable)
        return _Form(summand.offset, (_Term(variable.node, summand.distribution, summand.scale),))

    def _is_nonzero(self, node: Node) -> bool:
        """Return True if `node` is provably not zero, so that it scales a density and does not create a point mass."""
        if node.bounds[0] > 0 or node.bounds[1] < 0 or node in self._positive_nodes:
            return True
        if node.op in ("mul", "div"):
            return all(map(self._is_nonzero, node.args))
        if node.op == "add":
            return all(arg.bounds[0] >= 0 for arg in node.args) and any(map(self._is_nonzero, node.args))
        nonzero_preserving_ops = (
            "neg",
            "abs",
            "sqrt",
            "square",
            "gather",
            "take",
            "broadcast_plate",
            "broadcast_shape",
        )
        return node.op in nonzero_preserving_ops and self._is_nonzero(node.args[0])

    # Forms of operations

    def _derive_form(self, node: Node) -> _Form | None:
        """Return the form of `node`, or None if it has no terms."""
        if node.op in ("sum_elements", "sum_rows", "max_elements", "max_rows"):
            return None if node.plate or node.shape else self._derive_reduction(node)
        if node.op == "dot" and not (node.plate or node.shape):
            return self._sum_form(node, self._multiply(node, node.args[0]), node.args[0], node.args[0].size)
        if node.op in ("add", "sub", "neg"):
            forms = [self._get_private_form(arg, node) for arg in node.args]
            if node.op != "add":
                forms[-1] = forms[-1].map_coefficients(Node.__neg__)
            terms = tuple(term for form in forms for term in form.terms)
            return _Form(add_n([form.offset for form in forms]), terms) if terms else None
        if node.op == "mul":
            product = self._multiply(node, node)
            return product if product.terms else None
        if node.op == "div" and (form := self._get_private_form(node.args[0], node)).terms:
            return form.map_coefficients(lambda x: x / self._get_expression(node.args[1]))
        if node.op in ("maximum", "minimum"):
            return self._derive_extreme(node)
        if node.op in ("less", "less_equal"):
            return self._derive_comparison(node)
        if node.op == "equal":
            return self._derive_equality(node)
        return self._derive_function(node) if node.op == "abs" or node.traits.inverse else None

    def _multiply(self, node: Node, layout: Node) -> _Form:
        """Return the form of a product in which exactly one factor has terms, and otherwise an empty form."""
        forms = [self._get_private_form(factor, layout) for factor in node.args]
        if bool(forms[0].terms) == bool(forms[1].terms):
            return _Form(ZERO)
        form, factor = forms if forms[0].terms else forms[::-1]
        return form.map_coefficients(lambda x: factor.offset * x)

    def _derive_reduction(self, node: Node) -> _Form | None:
        """Return the form of a sum or a maximum over the independent rows or elements of its argument."""
        operand, length, excluded_index = node.args[0], None if node.args[0].plate else node.args[0].size, constant(-1)
        if operand.op == "to_vector" and self._use_counts[operand] == 1:
            operand = operand.args[0]
        indices = make_plate_indices(operand.plate) if operand.plate else constant(np.arange(operand.size))
        if node.op.startswith("sum"):
            return self._sum_form(node, self._get_private_form(operand, operand), operand, length)
        if operand.op == "where" and operand.args[1].scalar_value == -math.inf and self._use_counts[operand] == 1:
            mask = operand.args[0]
            if mask.op == "equal" and mask.args[0] is indices and not mask.placeholders:
                operand, excluded_index = operand.args[2], mask.args[1]
            elif mask.op == "constant" and mask.shape == operand.shape and np.count_nonzero(mask.attr) == 1:
                operand, excluded_index = operand.args[2], constant(np.flatnonzero(mask.attr)[0])
        if (
            excluded_index.plate
            or excluded_index.shape
            or (operand.plate, operand.shape) != (indices.plate, indices.shape)
        ):
            return None
        if operand.plate and any(root.plate for root in self._query.roots):  # the cdf would mix the two sets of rows
            return None
        distribution = self._to_distribution(self._get_private_form(operand, operand), operand)
        if distribution is None:
            return None
        return self._add_variable(node, Summand(Maximum([distribution], indices, excluded_index)))

    def _sum_form(self, node: Node, form: _Form, layout: Node, length: int | None) -> _Form | None:
        """Return the form of `node`, the sum of `form` over the `length` rows or elements of `layout`."""
        total = _Form(sum_over_layout(form.offset, layout))
        for index, term in enumerate(form.terms):
            is_degenerate = not term.distribution.is_discrete and not self._is_nonzero(term.scale)
            if is_degenerate and not isinstance(term.distribution, Normal):
                return None
            is_identical = (
                isinstance(term.distribution, Categorical)
                and term.distribution.probabilities.plate is None
                and len(term.distribution.probabilities.shape) == 1
            )
            if has_vector_parameter(term.distribution) and not is_identical:
                return None
            summand = add_elements(term.summand, layout, length, is_identical)
            if summand is None:
                return None
            part = self._add_variable(node + index, summand)
            total = _Form(total.offset + part.offset, total.terms + part.terms)
        return total if total.terms else None

    def _derive_extreme(self, node: Node) -> _Form | None:
        """Return the form of the maximum or minimum of two scalars. A minimum is the negated maximum of negations."""
        forms = [self._get_private_form(arg, node) for arg in node.args]
        if node.plate or node.shape or not all(form.terms for form in forms):
            return None
        sign = ONE if node.op == "maximum" else -ONE
        operands: list[Distribution] = []
        for form in forms:
            distribution = self._to_distribution(form.map_coefficients(sign.__mul__), node)
            if distribution is None:
                return None
            is_nested = isinstance(distribution, Maximum) and distribution.indices is ZERO
            operands += distribution.inner_distributions if is_nested else [distribution]
        if len({operand.is_discrete for operand in operands}) > 1:
            return None
        return self._add_variable(node, Summand(Maximum(operands), sign))

    def _derive_comparison(self, node: Node) -> _Form | None:
        """Return the form of a comparison, a Bernoulli variable whose probability is a tail of one side.

        The comparison of a scalar maximum is replaced immediately, since that removes its dimension from the integral.
        """
        for side in (0, 1):
            form = self._get_private_form(node.args[side], node)
            if len(form.terms) != 1 or not (distribution := self._to_distribution(form, node)):
                continue
            is_maximum = isinstance(form.terms[0].distribution, Maximum)
            if not is_maximum and self._get_private_form(node.args[1 - side], node).terms:
                continue
            threshold = self._get_expression(node.args[1 - side])
            if distribution.is_discrete:  # the events are X <= threshold and its complement
                includes_ties = (node.op == "less_equal") == (side == 0)
                threshold = floor(threshold + (INTEGER_ROUNDING_ATOL if includes_ties else -INTEGER_ROUNDING_ATOL))
            indicator = Indicator(
                (), *(build_log_tail(distribution, threshold, upper) for upper in (side == 0, side == 1))
            )
            if is_maximum:
                return self._add_variable(node, Summand(indicator))
            return _Form(ZERO, (_Term(self._rebuild(node), indicator),))
        return None

    def _derive_equality(self, node: Node) -> _Form | None:
        """Return the form of an equality with one discrete term, a Bernoulli variable whose probability is a mass."""
        form = self._get_private_form(node.args[0], node)
        distribution = self._to_distribution(form, node) if len(form.terms) == 1 else None
        if distribution is None or not distribution.is_discrete:
            return None
        log_mass = distribution.guarded_log_density(self._get_expression(node.args[1]))
        return _Form(ZERO, (_Term(self._rebuild(node), Indicator((), log1mexp(minimum(log_mass, 0)), log_mass)),))

    def _derive_function(self, node: Node) -> _Form | None:
        """Return the form of an absolute value of one term, or a square or increasing function of a continuous one."""
        form = self._get_private_form(node.args[0], node)
        operand = self._to_distribution(form, node) if len(form.terms) == 1 else None
        if operand is None or (operand.is_discrete and node.op != "abs"):
            return None
        value = self._rebuild(node)
        if isinstance(operand, Normal) and node.op == "exp":
            return _Form(ZERO, (_Term(value, LogNormal(operand.mean, operand.sd)),))
        if isinstance(operand, Normal) and operand.mean.scalar_value == 0 and node.op in ("square", "abs"):
            variance = square(operand.sd)
            if node.op == "abs":
                return _Form(ZERO, (_Term(value, HalfNormal(operand.sd)),))
            return _Form(ZERO, (_Term(value, Gamma(0.5, 0.5 / variance)),))
        lower, upper = operand.support()
        if node.op in ("square", "abs") and not lower.bounds[0] >= 0:
            operand = Folded([operand])
        elif (inverse := node.traits.inverse) and not (
            inverse.domain[0] <= lower.bounds[0] and upper.bounds[1] <= inverse.domain[1]
        ):
            return None
        return _Form(ZERO, (_Term(value, operand if node.op == "abs" else Increasing(operand, node.op)),))

    # Merging

    def _to_distribution(self, form: _Form, layout: Node) -> Distribution | None:
        """Return the distribution of `form`, or None unless its terms merge into one and the result is valid."""
        offset, terms = self._merge_terms(form, layout, 2)
        if len(terms) != 1 or (layout.shape and has_vector_parameter(terms[0].distribution)):
            return None
        _, distribution, scale = terms[0]
        if scale.scalar_value == 1 and offset.scalar_value == 0:
            return distribution
        if distribution.is_discrete:
            is_lattice = scale.scalar_value in (1, -1) and is_integer_valued(offset, ())
            return Affine([distribution], scale, offset) if is_lattice else None
        if not self._is_nonzero(scale):
            return None
        if isinstance(distribution, Normal):
            mean = offset if distribution.mean.scalar_value == 0 else offset + scale * distribution.mean
            return Normal(mean, absolute(scale) * distribution.sd)
        return Affine([distribution], scale, offset)

    def _merge_terms(self, form: _Form, layout: Node, min_convolved_count: int) -> _Form:
        """Add the members of each closed family, and then convolve the discrete and the continuous terms."""

        def get_closure_key(term: _Term) -> Hashable:
            closure = find_closure(term.summand)
            is_valid = isinstance(term.distribution, Normal) or self._is_nonzero(term.scale)
            return closure.key if closure and is_valid else None

        def add_closed_terms(terms: Sequence[_Term]) -> Summand:
            return add_closed_summands([closure for term in terms if (closure := find_closure(term.summand))])

        def get_convolution_key(term: _Term) -> Hashable:
            is_valid = can_convolve(term.distribution) and self._is_nonzero(term.scale)
            return term.distribution.is_discrete if is_valid else None

        def convolve_terms(terms: Sequence[_Term]) -> Summand | None:
            if len(terms) < min_convolved_count:
                return None
            return convolve_summands([term.summand for term in terms], [1] * len(terms))

        if len(form.terms) < 2:
            return form
        form = self._merge_groups(form, layout, get_closure_key, add_closed_terms)
        return (
            form
            if layout.plate or layout.shape
            else self._merge_groups(form, layout, get_convolution_key, convolve_terms)
        )

    def _merge_groups(
        self,
        form: _Form,
        layout: Node,
        get_key: Callable[[_Term], Hashable],
        add_terms: Callable[[Sequence[_Term]], Summand | None],
    ) -> _Form:
        """Replace the terms that share a key other than None by their sum, where `add_terms` returns one."""
        groups: dict[Hashable, list[_Term]] = defaultdict(list)
        for term in form.terms:
            groups[get_key(term)].append(term)
        merged = _Form(form.offset)
        for key, terms in groups.items():
            part = _Form(ZERO, tuple(terms))
            if key is not None and len(terms) > 1 and (summand := add_terms(terms)):
                part = self._add_variable(part.expression, summand, layout)
            merged = _Form(merged.offset + part.offset, merged.terms + part.terms)
        return merged
