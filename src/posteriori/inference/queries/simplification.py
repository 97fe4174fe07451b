"""Simplification of a query, so that it depends on as few eliminated variables as possible."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from posteriori.compiler.graph.analysis import classify_linearity
from posteriori.compiler.graph.node import Node
from posteriori.distributions import Normal
from posteriori.inference.queries.gaussian_projection import project_gaussian_noise
from posteriori.inference.queries.rewrites import (
    SimplifiedQuery,
    find_required_variables,
    form_compound_distributions,
    is_standard_normal,
    push_down_indexing,
    replace_variable,
    select_used_elements,
    standardize_normal,
)
from posteriori.inference.queries.stick_breaking import decompose_into_betas
from posteriori.modeling.problem.problem import Variable
from posteriori.modeling.state_space.transition import find_recurrences
from posteriori.utils.lazy_import import LazyModule

if TYPE_CHECKING:
    from posteriori.inference.queries import independent_terms, vector_rewrites
else:
    independent_terms = LazyModule("posteriori.inference.queries.independent_terms")
    vector_rewrites = LazyModule("posteriori.inference.queries.vector_rewrites")


def simplify_query(
    roots: Sequence[Node], variables: Sequence[Variable], needs_distribution: bool = True
) -> SimplifiedQuery:
    """Apply each rewrite in turn to the expressions `roots` and the eliminated `variables` that they depend on.

    Without `needs_distribution` the caller needs only moments, which an affine function has in closed form.
    """
    query = SimplifiedQuery(list(roots), find_required_variables(roots, variables))
    if query.has_markov_paths or find_recurrences(query.nodes, query.variable_nodes):
        from posteriori.inference.queries.state_space_marginals import marginalize_hidden_states

        query = marginalize_hidden_states(query)
        query = SimplifiedQuery(query.roots, find_required_variables(query.roots, query.eliminated_variables))
        if query.is_sequential:
            return query
    query = query.map_nodes(partial(push_down_indexing, active_latents=query.variable_nodes))
    normal_sds = frozenset(
        variable.distribution.sd for variable in query.eliminated_variables if isinstance(variable.distribution, Normal)
    )
    for index in reversed(range(len(query.eliminated_variables))):
        if (rewritten := standardize_normal(query, index) or select_used_elements(query, index)) is not query:
            query = rewritten.map_nodes(partial(push_down_indexing, active_latents=rewritten.variable_nodes))
    if needs_distribution:
        for index in reversed(range(len(query.eliminated_variables))):
            if decomposition := decompose_into_betas(query.eliminated_variables[index], query.nodes):
                query = replace_variable(query, index, *decomposition)
    query = form_compound_distributions(query)
    by_row = any(root.plate for root in roots)
    if not _may_have_independent_terms(query, needs_distribution):
        return _drop_unused_variables(project_gaussian_noise(query, by_row))
    query = _collapse_terms(vector_rewrites.lay_out_ranked_vectors(query), normal_sds)
    if ordered := vector_rewrites.order_shared_variable_first(query):
        return ordered
    query = _drop_unused_variables(project_gaussian_noise(query, by_row))
    split_query = vector_rewrites.split_short_vectors(query)
    return query if split_query is query else _collapse_terms(_drop_unused_variables(split_query), normal_sds)


def _drop_unused_variables(query: SimplifiedQuery) -> SimplifiedQuery:
    return SimplifiedQuery(query.roots, find_required_variables(query.roots, query.eliminated_variables))


def _may_have_independent_terms(query: SimplifiedQuery, needs_distribution: bool) -> bool:
    """Return False if the query has one scalar variable, or is affine and already has the closed form that it needs."""
    variables = query.eliminated_variables
    if query.has_markov_paths or (len(variables) < 2 and all(variable.is_scalar for variable in variables)):
        return False
    is_affine = classify_linearity(query.roots, query.variable_nodes)
    is_gaussian = all(map(is_standard_normal, variables)) and len(query.roots) == 1
    if any(root.plate for root in query.roots) and all(is_affine.values()):
        return False
    return not all(is_affine.values()) or (needs_distribution and not is_gaussian)


def _collapse_terms(query: SimplifiedQuery, positive_nodes: frozenset[Node]) -> SimplifiedQuery:
    """Replace sums, extremes and comparisons with an extreme by variables with derived distributions."""
    query = vector_rewrites.rewrite_rankings(vector_rewrites.unroll_listed_reductions(query))
    collapsed = independent_terms.collapse_independent_terms(query, positive_nodes)
    return query if collapsed.roots == query.roots else form_compound_distributions(collapsed)
