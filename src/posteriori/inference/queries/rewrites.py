"""Graph rewrites that reduce a query to the few scalar eliminated variables that it requires.

For example, a vector of which one element is used is replaced by the marginal of that element. For an expression on a
plate the rewrites preserve the marginal distribution of each row, but not the joint distribution of the rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from posteriori.compiler.graph.analysis import classify_linearity, extract_affine_form
from posteriori.compiler.graph.array_ops import (
    broadcast,
    dot,
    expand_dims,
    gather,
    list_elements,
    stack,
    transpose,
)
from posteriori.compiler.graph.elementwise import minimum
from posteriori.compiler.graph.node import (
    OPERATIONS,
    Node,
    constant,
    rebuild_node,
    substitute_all,
    walk_graph,
)
from posteriori.compiler.runtime.program import DataContext
from posteriori.distributions import (
    Beta,
    BetaBinomial,
    Binomial,
    Categorical,
    Distribution,
    Gamma,
    MultivariateNormal,
    NegativeBinomial,
    Normal,
    Poisson,
)
from posteriori.distributions.discrete import Bernoulli
from posteriori.inference.engines.registry import EXACT_TOLERANCE
from posteriori.inference.target.unconstrained import get_element_distribution
from posteriori.modeling.problem.problem import Variable, make_variable
from posteriori.modeling.state_space.transition import find_ancestors, find_recurrences

# The maximum trial count for collapsing a Beta and a Binomial into a BetaBinomial, whose cdf is a sum over the counts.
MAX_BETA_BINOMIAL_TRIALS = 2000
_INDEXING_OPS = ("gather", "take", "to_rows")


class SimplifiedQuery(NamedTuple):
    """Expressions, and the eliminated variables that they depend on."""

    roots: list[Node]
    eliminated_variables: list[Variable]  # in topological order

    @property
    def nodes(self) -> list[Node]:
        return [
            *self.roots,
            *(node for variable in self.eliminated_variables for node in variable.distribution.parameter_nodes),
        ]

    @property
    def variable_nodes(self) -> frozenset[Node]:
        return frozenset(variable.node for variable in self.eliminated_variables)

    @property
    def is_rowwise(self) -> bool:
        """Whether each row depends only on the same row of each eliminated variable."""
        variable_nodes = self.variable_nodes
        return not self.has_markov_paths and not any(
            term.traits.crosses_rows and not term.placeholders.isdisjoint(variable_nodes)
            for term in walk_graph(self.nodes, lambda term: term.placeholders)
        )

    @property
    def formula_rtol(self) -> float:
        """The relative error of the distributions' formulas, which is larger for an interpolated convolution."""
        if not any(variable.distribution.is_interpolated for variable in self.eliminated_variables):
            return EXACT_TOLERANCE
        from posteriori.numerics.convolution import DENSITY_TABLE_RTOL

        return DENSITY_TABLE_RTOL

    @property
    def has_markov_paths(self) -> bool:
        return any(variable.distribution.is_sequential for variable in self.eliminated_variables)

    @property
    def is_sequential(self) -> bool:
        """Whether the rows must be sampled in sequence, so that the points for one row cover all the rows."""
        recurrences = find_recurrences(self.nodes, self.variable_nodes)
        noise_nodes = frozenset(variable.node for variable in self.eliminated_variables if is_standard_normal(variable))
        has_other_inputs = any(
            not node.placeholders.isdisjoint(self.variable_nodes - noise_nodes) for node in recurrences
        )
        return (
            self.has_markov_paths or has_other_inputs or not all(classify_linearity(recurrences, noise_nodes).values())
        )

    def map_nodes(self, transform: Callable[[list[Node]], list[Node]]) -> SimplifiedQuery:
        """Apply `transform` jointly to the roots and to the parameters of the variables."""
        nodes = self.nodes
        get_replacement = dict(zip(nodes, transform(nodes))).__getitem__
        return SimplifiedQuery(
            list(map(get_replacement, self.roots)),
            [
                variable._replace(distribution=variable.distribution.map_parameters(get_replacement))
                for variable in self.eliminated_variables
            ],
        )

    def substitute(self, substitutions: dict[Node, Node]) -> SimplifiedQuery:
        return self.map_nodes(lambda nodes: substitute_all(nodes, substitutions)) if substitutions else self


def find_required_variables(roots: Sequence[Node], variables: Sequence[Variable]) -> list[Variable]:
    """Return those of `variables` that `roots` depend on, directly or indirectly, in their original order."""
    ancestors = find_ancestors(variables, frozenset().union(*(root.placeholders for root in roots)))
    return [variable for variable in variables if variable.node in ancestors]


def select_row(node: Node, index: Node) -> Node:
    """Return row `index` of `node`, with the indexing applied to the data so that no other row is computed."""
    return push_down_indexing([gather(node, index)], node.placeholders)[0]


def enumerate_outcomes(variable: Variable, nodes: Sequence[Node], by_row: bool) -> list[tuple[Node, list[Node]]] | None:
    """Return the probability of each outcome of a categorical variable, with `nodes` given that outcome.

    Return None unless the variable has one value per row, on which no other row depends.
    """
    node = variable.node
    if not (by_row and node.plate and isinstance(variable.distribution, Categorical)) or node.shape:
        return None
    if not SimplifiedQuery(list(nodes), [variable]).is_rowwise:
        return None
    return [
        (probability, substitute_all(nodes, {node: constant(outcome)}))
        for outcome, probability in enumerate(list_elements(variable.distribution.probabilities))
    ]


def is_standard_normal(variable: Variable) -> bool:
    return isinstance(variable.distribution, Normal) and [
        node.scalar_value for node in variable.distribution.parameter_nodes
    ] == [0, 1]


def replace_variable(
    query: SimplifiedQuery, index: int, new_variables: Sequence[Variable], substitutions: dict[Node, Node]
) -> SimplifiedQuery:
    """Replace the variable at `index` by `new_variables`, and apply `substitutions` to the query."""
    return SimplifiedQuery(
        query.roots, [*query.eliminated_variables[:index], *new_variables, *query.eliminated_variables[index + 1 :]]
    ).substitute(substitutions)


def standardize_normal(query: SimplifiedQuery, index: int) -> SimplifiedQuery | None:
    """Rewrite the normal variable at `index` in non-centered form, or return None if it is not normal."""
    variable = query.eliminated_variables[index]
    distribution, node = variable.distribution, variable.node
    if is_standard_normal(variable):
        return query
    if not isinstance(distribution, Normal | MultivariateNormal):
        return None
    noise = make_variable(variable.name, ("standard", node.attr), Normal(0, 1), node.plate, node.shape)
    if isinstance(distribution, Normal):
        scaled_noise = distribution.sd * noise.node
    else:
        scaled_noise = dot(
            transpose(distribution.cholesky_factor),
            transpose(expand_dims(noise.node)) if len(node.shape) > 1 else noise.node,
        )
    return replace_variable(query, index, [noise], {node: distribution.mean + scaled_noise})


def push_down_indexing(nodes: list[Node], active_latents: frozenset[Node]) -> list[Node]:
    """Move the indexing of rows and elements toward the leaves, until it applies directly to `active_latents`."""
    cache: dict[tuple[str, Node, Node], Node] = {}

    def apply_index_cached(op: str, operand: Node, index: Node) -> Node:
        if (op, operand, index) not in cache:
            cache[op, operand, index] = push_down_index(op, operand, index)
        return cache[op, operand, index]

    def push_down_index(op: str, operand: Node, index: Node) -> Node:
        indexed = OPERATIONS[op].build(operand, index)
        if (
            operand.placeholders.isdisjoint(active_latents)
            or index.placeholders
            or (op == "gather" and not operand.plate)
        ):
            return indexed
        if op == "gather" and operand.op in ("gather", "to_rows", "broadcast_plate"):
            if operand.op == "broadcast_plate":
                inner = operand.args[0]
            elif operand.op == "to_rows":
                inner = apply_index_cached("take", operand.args[0], index)
            else:
                inner = apply_index_cached(op, operand.args[0], gather(operand.args[1], index))
            return broadcast(inner, index.plate, operand.shape)
        if not operand.args:
            return indexed
        if op == "gather" and operand.op == "lag" and index.scalar_value is not None:
            return (
                apply_index_cached(op, operand.args[0], index - 1)
                if index.scalar_value
                else broadcast(operand.args[1], None, operand.shape)
            )
        if op == "gather" and operand.traits.is_row_local and operand.op != "broadcast_plate":
            return rebuild_node(
                operand, [apply_index_cached(op, arg, index) if arg.plate else arg for arg in operand.args]
            )
        rank = len(operand.shape) + (operand.op == "dot")
        if (
            op != "gather"
            and (OPERATIONS[operand.op].is_elementwise or operand.op == "dot")
            and all(arg.shape[0] == operand.shape[0] for arg in operand.args if len(arg.shape) == rank)
        ):
            return rebuild_node(
                operand, [apply_index_cached(op, arg, index) if len(arg.shape) == rank else arg for arg in operand.args]
            )
        return indexed

    rewritten: dict[Node, Node] = {}
    for node in walk_graph(nodes, lambda node: not node.placeholders.isdisjoint(active_latents)):
        if node.args and not node.placeholders.isdisjoint(active_latents):
            args = [rewritten.get(arg, arg) for arg in node.args]
            if node.op in _INDEXING_OPS:
                rewritten[node] = apply_index_cached(node.op, *args)
            elif tuple(args) != node.args:
                rewritten[node] = rebuild_node(node, args)
    return [rewritten.get(node, node) for node in nodes]


def _index_parameter(consumer: Node, parameter: Node) -> Node:
    """Apply the indexing operation `consumer` to `parameter`, if the parameter varies along that axis."""
    indexed_axis = parameter.plate if consumer.op == "gather" else parameter.shape
    return rebuild_node(consumer, [parameter, consumer.args[1]]) if indexed_axis else parameter


def _may_repeat_index(consumer: Node) -> bool:
    """Return True if several rows of the indexing operation `consumer` may select the same element."""
    return consumer.op != "to_rows" and bool(consumer.args[1].plate)


def _has_row_interaction(query: SimplifiedQuery, index: int, consumers: list[Node]) -> bool:
    """Return True if the query combines rows of `consumers`, so that it matters which rows share an element."""
    descendants = {query.eliminated_variables[index].node}
    for other in query.eliminated_variables[index + 1 :]:
        if not other.parents.isdisjoint(descendants):
            descendants.add(other.node)
    nodes = walk_graph(
        query.nodes, lambda node: node not in consumers and not node.placeholders.isdisjoint(descendants)
    )
    return any(
        term.traits.crosses_rows and term not in consumers and not term.placeholders.isdisjoint(descendants)
        for term in nodes
    )


def select_used_elements(query: SimplifiedQuery, index: int) -> SimplifiedQuery:
    """Replace the vector variable at `index` by one variable for each element used, if that is valid."""
    variable = query.eliminated_variables[index]
    node, distribution = variable.node, variable.distribution
    if variable.is_scalar:
        return query
    consumers = [term for term in walk_graph(query.nodes, lambda term: node in term.placeholders) if node in term.args]
    if (
        not consumers
        or node in query.nodes
        or any(term.op not in _INDEXING_OPS or term.args[1].placeholders for term in consumers)
    ):
        return query
    if len(consumers) > 1 and any(
        term.args[1].scalar_value is None or term.op != consumers[0].op for term in consumers
    ):
        return query
    if any(_may_repeat_index(consumer) for consumer in consumers) and _has_row_interaction(query, index, consumers):
        return query
    element_variables = []
    for consumer in consumers:
        element_index = consumer.args[1]
        if consumer.op == "gather":
            marginal = distribution.map_parameters(partial(_index_parameter, consumer))
        elif distribution.event_shape:
            element_marginal = (
                _build_element_marginal(distribution, consumer)
                if len(consumers) == 1 and node.shape == distribution.event_shape
                else None
            )
            if element_marginal is None:
                return query
            marginal = element_marginal
        elif (
            len(node.shape) == 1
            and not distribution.inner_distributions
            and all(domain.rank == 0 for domain in distribution.domains.values())
        ):
            marginal = distribution.map_parameters(partial(_index_parameter, consumer))
        elif element_index.scalar_value is not None and len(node.shape) == 1:
            marginal = get_element_distribution(distribution, node.shape, int(element_index.scalar_value))
        else:
            return query
        element_variables.append(
            make_variable(variable.name, ("element", consumer), marginal, consumer.plate, consumer.shape)
        )
    query = replace_variable(
        query,
        index,
        element_variables,
        {consumer: element.node for consumer, element in zip(consumers, element_variables)},
    )
    for offset in reversed(range(len(element_variables))):
        query = select_used_elements(query, index + offset)
    return query


def _build_element_marginal(distribution: Distribution, consumer: Node) -> Distribution | None:
    """Return the marginal of the element that `consumer` selects from a multivariate distribution, if it is known."""
    marginals = (
        [distribution.get_element_marginal(i) for i in range(distribution.event_shape[0])]
        if len(distribution.event_shape) == 1
        else [None]
    )
    if marginals[0] is None:
        return None
    parameters = zip(*(marginal.parameter_nodes for marginal in marginals if marginal))
    return type(marginals[0])(*(rebuild_node(consumer, [stack(*values), consumer.args[1]]) for values in parameters))


def bound_binomial_trials(variable: Variable, data: DataContext) -> Variable:
    """Replace a Binomial's `n` by `minimum(n, MAX_BETA_BINOMIAL_TRIALS)` if no value in `data` exceeds that limit.

    The values of `n` do not change, but `n.bounds` then records the limit for the rewrites, which cannot read `data`.
    """
    distribution = variable.distribution
    if (
        isinstance(distribution, Binomial)
        and not distribution.n.placeholders
        and (data.evaluate(distribution.n) <= MAX_BETA_BINOMIAL_TRIALS).all()
    ):
        return variable._replace(
            distribution=Binomial(minimum(distribution.n, MAX_BETA_BINOMIAL_TRIALS), distribution.p)
        )
    return variable


def _build_compound_count(parent: Variable, child: Variable) -> Distribution | None:
    """Return the marginal of `child` for a Beta-Binomial or Gamma-Poisson pair, and otherwise None."""
    node, prior, likelihood = parent.node, parent.distribution, child.distribution
    if node.shape or node.plate not in (None, child.node.plate):
        return None
    if (
        isinstance(prior, Beta)
        and isinstance(likelihood, Binomial)
        and likelihood.p is node
        and node not in likelihood.n.placeholders
    ):
        return (
            BetaBinomial(likelihood.n, prior.a, prior.b) if likelihood.n.bounds[1] <= MAX_BETA_BINOMIAL_TRIALS else None
        )
    rate_form = (
        extract_affine_form(likelihood.rate, [node], by_row=True)
        if isinstance(prior, Gamma) and isinstance(likelihood, Poisson)
        else None
    )
    if rate_form and isinstance(prior, Gamma) and rate_form.offset.scalar_value == 0:
        return NegativeBinomial(rate_form.coefficients[0] * prior.shape / prior.rate, prior.shape)
    return None


def form_compound_distributions(query: SimplifiedQuery) -> SimplifiedQuery:
    """Marginalize each variable whose only use is as a parameter of one child with a known compound distribution.

    A count and its conjugate prior form a BetaBinomial or a NegativeBinomial. A single categorical outcome whose
    probabilities are affine in the variable depends only on the mean of the variable.
    """
    for variable in reversed(query.eliminated_variables):
        children = [other for other in query.eliminated_variables if variable.node in other.parents]
        if len(children) != 1 or any(variable.node in root.placeholders for root in query.roots):
            continue
        child, mean = children[0], variable.distribution.expectation()
        is_single_draw = not child.node.shape and (
            not child.node.plate or (all(root.plate for root in query.roots) and query.is_rowwise)
        )
        if is_single_draw and (compound := _build_compound_count(variable, child)):
            variables = [
                other._replace(distribution=compound) if other is child else other
                for other in query.eliminated_variables
                if other is not variable
            ]
            query = SimplifiedQuery(query.roots, variables)
        elif (
            mean
            and is_single_draw
            and isinstance(child.distribution, Bernoulli | Categorical)
            and all(classify_linearity(child.distribution.parameter_nodes, [variable.node]).values())
        ):
            query = query.substitute({variable.node: broadcast(mean, variable.node.plate, variable.node.shape)})
            query = SimplifiedQuery(
                query.roots, [other for other in query.eliminated_variables if other.node is not variable.node]
            )
    return query
