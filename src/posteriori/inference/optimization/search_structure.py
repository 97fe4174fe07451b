"""A partition of the variables by the mode search that each needs, derived once from the graph.

A variable in which the log density is provably concave, given the others, needs no search. An array whose elements are
conditionally independent is scanned element by element. The few variables that remain need a multistart search.
"""

from __future__ import annotations

from typing import NamedTuple

from posteriori.compiler.graph.analysis import extract_affine_form, prove_concavity
from posteriori.compiler.graph.array_ops import broadcast, segment_sum, to_rows
from posteriori.compiler.graph.elementwise import absolute, add_n, log, logaddexp
from posteriori.compiler.graph.inversion import invert_expression
from posteriori.compiler.graph.node import (
    OPERATIONS,
    Node,
    make_placeholder,
    make_plate_indices,
    substitute,
    walk_graph,
)
from posteriori.compiler.graph.plates import make_element_plate
from posteriori.compiler.runtime.program import Program
from posteriori.distributions import Normal
from posteriori.distributions.multivariate import MultivariateNormal
from posteriori.inference.target.unconstrained import TransformedVariable, UnconstrainedProblem
from posteriori.modeling.problem.problem import ZERO
from posteriori.numerics.segments import EPSILON


class GroupedVariable(NamedTuple):
    """An array whose groups (levels, rows or vector elements) are independent given all other variables."""

    variable_index: int
    # Its outputs sum to the log density of each group, up to terms that do not depend on the variable.
    density_program: Program
    # Its outputs are pairs: the coordinate at which a row's term has a peak or a kink, and the group index of that row.
    hint_program: Program | None
    # The sum of the scalar terms that couple groups, such as the tilt of a query. `density_program` omits them.
    coupling_program: Program | None


class SearchStructure(NamedTuple):
    """The roles of the variables in a mode search, as indices into `UnconstrainedProblem.transformed`."""

    searched_indices: list[int]  # neither provably concave nor fully separable into groups
    grouped_variables: list[GroupedVariable]
    scale_indices: list[int]  # prior scales of other latent variables, in which the joint density has a funnel

    @property
    def needs_search(self) -> bool:
        return bool(self.searched_indices or self.grouped_variables)


def get_search_structure(unconstrained: UnconstrainedProblem) -> SearchStructure:
    """Return the search structure of a problem, which is cached with it."""
    return unconstrained.get_or_build("search structure", lambda: _build_search_structure(unconstrained))


def _build_search_structure(unconstrained: UnconstrainedProblem) -> SearchStructure:
    blocks, log_density = unconstrained.transformed, _remove_rounding_bound(unconstrained.log_density)
    structure = SearchStructure(
        [], [], [index for index, block in enumerate(blocks) if _is_latent_scale(block, blocks)]
    )
    unbounded = [block.coordinate for block in blocks if block.transform.value is block.coordinate]
    convex_form = _rewrite_in_convex_form(log_density)
    concave_coordinates = unbounded if prove_concavity(convex_form, unbounded) is not None else []
    # Arrays come first, so that the greedy choice leaves few coordinates to search.
    for node in sorted(unbounded, key=lambda node: (not node.plate, -node.size)):
        if node not in concave_coordinates and prove_concavity(convex_form, [*concave_coordinates, node]) is not None:
            concave_coordinates.append(node)
    for index, block in enumerate(blocks):
        is_scale_like = block.coordinate not in unbounded or index in structure.scale_indices
        if block.coordinate in concave_coordinates or (
            is_scale_like and not _has_nonmonotonic_effect(unconstrained, block)
        ):
            continue
        grouped_variable = _build_grouped_variable(unconstrained, log_density, index)
        if grouped_variable:
            structure.grouped_variables.append(grouped_variable)
        if not grouped_variable or grouped_variable.coupling_program:
            structure.searched_indices.append(index)
    return structure


def _remove_rounding_bound(log_density: Node) -> Node:
    """Return the log density without the bound on its rounding error, which is neither concave nor separable."""
    has_bound = log_density.op == "sub" and any(arg.scalar_value == 4 * EPSILON for arg in log_density.args[1].args)
    return log_density.args[0] if has_bound else log_density


def _rewrite_in_convex_form(log_density: Node) -> Node:
    """Rewrite the negative binomial term (r + count) * log1p(exp(u) / r) in a form that is provably convex in u."""
    replacements = {}
    for node in walk_graph([log_density], lambda node: node.placeholders):
        if node.op == "mul" and node.args[0].op == "add" and node.args[1].op == "log1p":
            ratio = node.args[1].args[0]
            if ratio.op == "div" and ratio.args[0].op == "exp" and ratio.args[1] in node.args[0].args:
                log_ratio = ratio.args[0].args[0] - log(ratio.args[1])
                replacements[node] = absolute(node.args[0]) * logaddexp(0, log_ratio)
    return substitute(log_density, replacements)


def _is_latent_scale(block: TransformedVariable, blocks: list[TransformedVariable]) -> bool:
    """Return True if the variable of `block` may set the prior dispersion of another latent variable."""
    node = block.variable.node
    for other in blocks:
        if other is not block and node in other.variable.parents:
            location_scale = other.variable.distribution.get_location_scale()
            if block.transform.value is not block.coordinate or (
                location_scale and node in location_scale[1].placeholders
            ):
                return True
    return False


def _has_nonmonotonic_effect(unconstrained: UnconstrainedProblem, block: TransformedVariable) -> bool:
    """Return True if a variable enters a periodic function, a mixture, or an even function of a signed expression.

    A scale or a dispersion does not: it divides a residual without changing its sign. Its own prior is ignored unless
    that is a mixture, and so is the quadratic form of a Gaussian prior whose correlation it sets.
    """
    variable = block.variable
    prior_nodes = set(walk_graph([variable.distribution.log_density(variable.node)]))
    for other in unconstrained.problem.variables:
        if variable.node in other.parents and isinstance(other.distribution, (Normal, MultivariateNormal)):
            gaussian_nodes = set(walk_graph([other.distribution.log_density(other.node)]))
            prior_nodes |= gaussian_nodes - set(walk_graph(other.distribution.parameter_nodes))
    changes_sign: dict[Node, bool] = {}
    for node in walk_graph(unconstrained.problem.terms, lambda node: variable.node in node.placeholders):
        if variable.node not in node.placeholders:
            continue
        has_signed_argument = any(changes_sign.get(arg, False) for arg in node.args)
        if node not in prior_nodes or variable.distribution.inner_distributions:
            is_mixture = node.op == "max_elements" or (
                node.op == "logaddexp" and all(arg.placeholders for arg in node.args)
            )
            is_even = node.op in ("square", "abs", "power") and changes_sign.get(node.args[0], False)
            is_polynomial = node.op == "mul" and all(changes_sign.get(arg, False) for arg in node.args)
            if is_mixture or is_even or is_polynomial or node.traits.is_periodic:
                return True
        preserves_sign = bool(node.args) and (
            node.op in ("mul", "div", "neg", "multiply_no_nan") or OPERATIONS[node.op].is_linear
        )
        changes_sign[node] = not (node.bounds[0] >= 0 or node.bounds[1] <= 0) and (
            has_signed_argument or not preserves_sign
        )
    return False


def _is_group_lookup(node: Node, coordinate: Node) -> bool:
    """Return True if `node` selects one group of its first argument by an index that is data."""
    return node.op == ("gather" if coordinate.plate else "take") and not node.args[1].placeholders


def _build_grouped_variable(
    unconstrained: UnconstrainedProblem, log_density: Node, variable_index: int
) -> GroupedVariable | None:
    """Split the log density by the groups of one variable, or return None if the rows of a term couple its groups."""
    coordinate = unconstrained.coordinates[variable_index]
    group_terms, coupling_terms, pending_terms = [], [], [log_density]
    while pending_terms:
        term = pending_terms.pop()
        if coordinate not in term.placeholders:
            continue
        if term.op == "add":
            pending_terms += term.args
        elif (split_terms := _split_by_group(term, coordinate)) is not None:
            group_terms += split_terms
        elif any(
            node.plate not in (None, coordinate.plate) or node.op == "scan"
            for node in walk_graph([term])
            if coordinate in node.placeholders
        ):
            return None
        else:
            coupling_terms.append(term)
    if not group_terms:
        return None
    return GroupedVariable(
        variable_index,
        Program(group_terms, unconstrained.inputs),
        _build_hint_program(unconstrained, coordinate),
        Program([add_n(coupling_terms)], unconstrained.inputs) if coupling_terms else None,
    )


def _split_by_group(log_density: Node, coordinate: Node) -> list[Node] | None:
    """Return terms with one row per group of `coordinate` that sum to `log_density`, or None if it couples groups."""
    if not coordinate.plate and len(coordinate.shape) != 1:
        return None
    levels = make_plate_indices(coordinate.plate or make_element_plate(coordinate.size))
    # For each node that depends on one group per row or element, the index of that group; `levels` is the identity.
    group_indices = {coordinate: levels}
    group_sums: dict[Node, Node] = {}
    for node in walk_graph([log_density], lambda node: coordinate in node.placeholders):
        indices = {group_indices[arg] for arg in node.args if arg in group_indices}
        if not indices:
            continue
        if len(indices) > 1 or any(coordinate in arg.placeholders and arg not in group_indices for arg in node.args):
            return None
        index, operand = indices.pop(), node.args[0]
        is_vector = (
            index is levels
            and not coordinate.plate
            and any(arg in group_indices and not arg.plate for arg in node.args)
        )
        if (
            index is levels
            and _is_group_lookup(node, coordinate)
            and node.args[1].plate
            and (is_vector or coordinate.plate)
        ):
            group_indices[node] = node.args[1]
        elif is_vector and node.op == "sum_elements":
            group_sums[node] = to_rows(operand, levels)
        elif is_vector:
            is_aligned = OPERATIONS[node.op].is_elementwise and not node.plate and node.shape == coordinate.shape
            if not is_aligned and node.op != "to_rows":
                return None
            group_indices[node] = levels
        elif node.op == "sum_rows" and not node.shape:
            group_sums[node] = operand if index is levels else segment_sum(operand, index, levels)
        elif node.traits.is_row_local:
            group_indices[node] = index
        else:
            return None
    affine_form = extract_affine_form(log_density, list(group_sums)) if group_sums else None
    if affine_form is None:
        return None
    return [coefficient * term for coefficient, term in zip(affine_form.coefficients, group_sums.values())]


def _build_hint_program(unconstrained: UnconstrainedProblem, coordinate: Node) -> Program | None:
    """Solve the breakpoint hints of the rows for the one group effect on which each depends."""
    if coordinate.plate and coordinate.shape:
        return None
    outputs: list[Node] = []
    for hint in unconstrained.to_coordinates(
        [*unconstrained.problem.breakpoint_hints, *unconstrained.nonsmooth_points]
    ):
        if coordinate not in hint.placeholders or hint.shape or not hint.plate:
            continue
        lookups = [node for node in walk_graph([hint]) if node.args[:1] == (coordinate,)]
        if hint.plate == coordinate.plate:
            effect, index = coordinate, make_plate_indices(hint.plate)
        elif len(lookups) == 1 and (_is_group_lookup(lookups[0], coordinate) or lookups[0].op == "to_rows"):
            effect, index = lookups[0], lookups[0].args[1]
        else:
            continue
        unknown = make_placeholder("group effect", hint.plate)
        inverse = invert_expression(substitute(hint, {effect: unknown}), unknown, ZERO)
        if inverse and unknown not in inverse.value.placeholders:
            outputs += [broadcast(inverse.value, hint.plate, ()), broadcast(index, hint.plate, ())]
    return Program(outputs, unconstrained.inputs) if outputs else None
