"""Rewrites that let a short vector or a short plate use the same algorithms as separate scalar variables."""

from __future__ import annotations

import math
from collections import Counter
from functools import partial, reduce

import numpy as np

from posteriori.compiler.graph.array_ops import (
    broadcast,
    gather,
    reduce_max,
    stack,
    to_rows,
    to_vector,
)
from posteriori.compiler.graph.elementwise import equal, less_equal, maximum, minimum, where
from posteriori.compiler.graph.node import (
    OPERATIONS,
    Node,
    constant,
    make_plate_indices,
    substitute_all,
    walk_graph,
)
from posteriori.compiler.graph.scalarization import flatten_to_scalars
from posteriori.distributions import Categorical
from posteriori.inference.queries.independent_terms import find_leaf_variables, has_vector_parameter
from posteriori.inference.queries.rewrites import SimplifiedQuery, push_down_indexing, replace_variable
from posteriori.inference.queries.sum_rules import select_element
from posteriori.modeling.problem.problem import Variable, make_variable

# The maximum length of a discrete vector that is split into scalars, whose joint values can then be enumerated.
MAX_SPLIT_DISCRETE_ELEMENTS = 8
# The maximum length of a continuous vector that is split into scalars: one for a closed form, three for quadrature.
MAX_SPLIT_CONTINUOUS_ELEMENTS = 4
# The maximum length of a vector for which each element is compared with the maximum by a separate integral.
MAX_RANKED_ELEMENTS = 64


def _list_dependents(roots: list[Node], variables: frozenset[Node]) -> list[Node]:
    """Return the operations in `roots` that depend on `variables`, arguments first."""
    nodes = walk_graph(roots, lambda node: not node.placeholders.isdisjoint(variables))
    return [node for node in nodes if node.args and not node.placeholders.isdisjoint(variables)]


def _make_element_variable(variable: Variable, index: Node) -> Variable:
    """Return a scalar variable for the row or the element `index` of `variable`."""
    distribution = variable.distribution
    if variable.node.plate:
        distribution = distribution.map_parameters(lambda node: gather(node, index))
    elif isinstance(distribution, Categorical):
        probabilities = distribution.probabilities
        distribution = Categorical(select_element(probabilities, index)) if probabilities.shape[1:] else distribution
    else:
        distribution = distribution.map_parameters(partial(select_element, index=index))
    return make_variable(variable.name, ("element", variable.node, index), distribution, None, ())


def _can_select_elements(variable: Variable) -> bool:
    distribution = variable.distribution
    if distribution.event_shape or len(variable.node.shape) + bool(variable.node.plate) != 1:
        return False
    return not variable.node.shape or isinstance(distribution, Categorical) or not has_vector_parameter(distribution)


def split_short_vectors(query: SimplifiedQuery) -> SimplifiedQuery:
    """Replace each short vector of independent elements by scalars, if the query is a scalar."""
    if any(root.plate or root.shape for root in query.roots):
        return query
    original_query = query
    conversions = [node for node in _list_dependents(query.roots, query.variable_nodes) if node.op == "to_vector"]
    plate_lengths = {node.args[0].plate: node.shape[0] for node in conversions}
    for index, variable in reversed(list(enumerate(query.eliminated_variables))):
        node, is_discrete = variable.node, variable.distribution.is_discrete
        length = plate_lengths.get(node.plate, 0) if node.plate else node.size
        max_length = MAX_SPLIT_DISCRETE_ELEMENTS if is_discrete else MAX_SPLIT_CONTINUOUS_ELEMENTS
        if not (_can_select_elements(variable) and 0 < length <= max_length):
            continue
        variable = query.eliminated_variables[index]
        elements = [_make_element_variable(variable, constant(element)) for element in range(length)]
        vector = stack(*(element.node for element in elements))
        replacement = to_rows(vector, make_plate_indices(node.plate)) if node.plate else vector
        query = replace_variable(query, index, elements, {node: replacement})
    if query is original_query:
        return query
    variable_nodes = query.variable_nodes
    query = query.substitute(
        {
            node: stack(*(gather(node.args[0], row) for row in range(node.shape[0])))
            for node in _list_dependents(query.nodes, variable_nodes)
            if node.op == "to_vector"
        }
    ).map_nodes(partial(push_down_indexing, active_latents=variable_nodes))
    return query.map_nodes(
        lambda nodes: [
            node if node.shape or node.plate or not node.placeholders else flatten_to_scalars(node)[0] for node in nodes
        ]
    )


def lay_out_ranked_vectors(query: SimplifiedQuery) -> SimplifiedQuery:
    """Move a vector onto the plate of a query such as `x == max(x)`, so that its rows are integrated separately."""
    plate = query.roots[0].plate
    if plate is None or not 0 < (plate.fixed_length or 0) <= MAX_RANKED_ELEMENTS:
        return query
    for variable in find_leaf_variables(query):
        node, rows = variable.node, make_plate_indices(plate)
        dependents = _list_dependents(query.roots, frozenset([node]))
        structural_ops = {term.op for term in dependents if not OPERATIONS[term.op].is_elementwise}
        if (
            node.shape == (plate.fixed_length,)
            and structural_ops == {"to_rows", "max_elements"}
            and any(term.op == "equal" for term in dependents)
            and not has_vector_parameter(variable.distribution)
        ):
            distribution = variable.distribution.map_parameters(
                lambda x, shape=node.shape, rows=rows: to_rows(broadcast(x, None, shape), rows) if x.shape else x  # type: ignore[misc]
            )
            column = make_variable(variable.name, ("rows", node), distribution, plate, ())
            index = [other.node for other in query.eliminated_variables].index(node)
            return replace_variable(query, index, [column], {node: to_vector(column.node, node.size)})
    return query


def _separate_ranked_element(query: SimplifiedQuery) -> SimplifiedQuery:
    """Rewrite `max(x)` as `max(x[i], the maximum of the others)` if the query also uses the one element `x[i]`."""
    if any(root.plate or root.shape for root in query.roots):
        return query
    dependents = _list_dependents(query.roots, query.variable_nodes)
    reductions = [node for node in dependents if node.op in ("max_rows", "max_elements")]
    if len(reductions) != 1 or reductions[0].plate or reductions[0].shape:
        return query
    reduction, operand = reductions[0], reductions[0].args[0]
    operand = operand.args[0] if operand.op == "to_vector" else operand
    variables = [
        variable
        for variable in find_leaf_variables(query)
        if variable.node in operand.placeholders and _can_select_elements(variable)
    ]
    vectors = frozenset(variable.node for variable in variables)
    selections = [node for node in dependents if node.op in ("gather", "take") and node.args[0] in vectors]
    if len({node.args[1] for node in selections}) != 1:
        return query
    index = selections[0].args[1]
    other_uses = substitute_all(query.roots, dict.fromkeys([reduction, *selections], constant(0.5)))
    if (
        index.plate
        or index.placeholders
        or any((vector.plate, vector.shape) != (operand.plate, operand.shape) for vector in vectors)
        or not all(OPERATIONS[node.op].is_elementwise for node in _list_dependents([operand], vectors))
        or not all(node.placeholders.isdisjoint(vectors) for node in other_uses)
    ):
        return query
    indices = make_plate_indices(operand.plate) if operand.plate else constant(np.arange(operand.size))
    element = push_down_indexing([select_element(operand, index)], vectors)[0]
    query = query.substitute(
        {reduction: maximum(element, reduce_max(where(equal(indices, index), -math.inf, operand)))}
    )
    elements = [_make_element_variable(variable, index) for variable in variables]
    return SimplifiedQuery(query.roots, [*query.eliminated_variables, *elements]).substitute(
        {select_element(variable.node, index): element.node for variable, element in zip(variables, elements)}
    )


def unroll_listed_reductions(query: SimplifiedQuery) -> SimplifiedQuery:
    """Rewrite a reduction of a list of scalars, such as `max([a, b, c])`, as nested binary operations."""
    vectors = frozenset(variable.node for variable in query.eliminated_variables if not variable.is_scalar)
    reductions = [
        node
        for node in _list_dependents(query.roots, query.variable_nodes)
        if node.op in ("max_elements", "sum_elements", "dot")
        and not (node.plate or node.shape)
        and node.args[0].size <= MAX_RANKED_ELEMENTS
        and node.placeholders.isdisjoint(vectors)
        and any(term.op == "stack" for term in _list_dependents([node], query.variable_nodes))
    ]
    return query.substitute({node: flatten_to_scalars(node)[0] for node in reductions})


def rewrite_rankings(query: SimplifiedQuery) -> SimplifiedQuery:
    """Rewrite each test of whether an element is the extreme as a comparison with the extreme of the others."""
    separated = _separate_ranked_element(query)
    compared = _compare_with_other_operands(separated)
    return query if compared is separated else compared


def _list_extreme_operands(node: Node, op: str) -> list[Node]:
    """Return the arguments of nested applications of `op`, which is "maximum" or "minimum"."""
    if node.op == "neg" and node.args[0].op in {"maximum", "minimum"} - {op}:
        return [-operand for operand in _list_extreme_operands(node.args[0], node.args[0].op)]
    return [x for arg in node.args for x in _list_extreme_operands(arg, op)] if node.op == op else [node]


def _compare_with_other_operands(query: SimplifiedQuery) -> SimplifiedQuery:
    """Rewrite `a == max(a, b, c)` as `max(b, c) <= a`, whose sides are independent, and likewise a minimum."""
    substitutions = {}
    for node in _list_dependents(query.roots, query.variable_nodes):
        if node.op not in ("equal", "less_equal") or node.plate or node.shape:
            continue
        for lower, upper in [node.args, node.args[::-1]][: 1 + (node.op == "equal")]:
            smaller, larger = _list_extreme_operands(lower, "maximum"), _list_extreme_operands(upper, "minimum")
            if upper in smaller and (others := [operand for operand in smaller if operand is not upper]):
                substitutions[node] = less_equal(reduce(maximum, others), upper)
            elif lower in larger and (others := [operand for operand in larger if operand is not lower]):
                substitutions[node] = less_equal(lower, reduce(minimum, others))
    return query.substitute(substitutions)


def order_shared_variable_first(query: SimplifiedQuery) -> SimplifiedQuery | None:
    """Reorder the variables of conditions such as `a > b, a > c`, or return None if the roots are not of that form.

    Every root has the shared variable and at most one other. The last variables are integrated first, each by its
    cdf, which leaves a one-dimensional integral over the shared one.
    """
    leaves = [variable for variable in find_leaf_variables(query) if variable.is_scalar]
    leaf_nodes = frozenset(variable.node for variable in leaves)
    root_counts = Counter(node for root in query.roots for node in root.placeholders & leaf_nodes)
    shared_nodes = {node for node, count in root_counts.items() if count > 1}
    unshared_nodes = leaf_nodes - shared_nodes
    if (
        len(shared_nodes) != 1
        or len(unshared_nodes) < 2
        or not all(variable.is_scalar for variable in query.eliminated_variables)
        or any(len(root.placeholders & unshared_nodes) > 1 for root in query.roots)
    ):
        return None
    variables = sorted(query.eliminated_variables, key=lambda variable: variable.node in unshared_nodes)
    return SimplifiedQuery(query.roots, variables)
