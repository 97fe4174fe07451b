"""Projection of many standard normal variables onto the few linear combinations through which a query uses them."""

from __future__ import annotations

from posteriori.compiler.graph.analysis import AffineForm, classify_linearity, extract_affine_form
from posteriori.compiler.graph.array_ops import broadcast, dot, list_elements, reduce_sum, reshape, stack, sum_elements
from posteriori.compiler.graph.elementwise import add_n, equal, maximum, multiply_no_nan, sqrt, square, where
from posteriori.compiler.graph.node import Node, make_plate_indices, walk_graph
from posteriori.distributions import Normal
from posteriori.inference.queries.rewrites import SimplifiedQuery, is_standard_normal, push_down_indexing
from posteriori.modeling.problem.problem import ZERO, make_variable

# The maximum number of linear combinations to project onto. The size of their symbolic Cholesky factorization is cubic
# in that number.
MAX_PROJECTION_COUNT = 6


def project_gaussian_noise(query: SimplifiedQuery, by_row: bool) -> SimplifiedQuery:
    """Replace the standard normal variables of `query` by one for each linear combination that it uses."""
    noise_variables = [variable for variable in query.eliminated_variables if is_standard_normal(variable)]
    if len(noise_variables) < 2 and all(variable.is_scalar for variable in noise_variables):
        return query
    basis = [variable.node for variable in noise_variables]
    noise_nodes = frozenset(basis)
    combinations = _find_linear_combinations(query, basis)
    if sum(node.size for node in combinations) > MAX_PROJECTION_COUNT or (
        not by_row and any(node.plate for node in combinations)
    ):
        return query
    scalars = push_down_indexing([element for node in combinations for element in list_elements(node)], noise_nodes)
    if by_row:
        basis += [
            node
            for node in walk_graph(scalars, lambda node: node.placeholders)
            if node.op == "gather" and node.args[0] in noise_nodes
        ]
    forms = [extract_affine_form(scalar, basis, by_row) for scalar in scalars]
    if None in forms:
        return query
    projections = [
        make_variable(noise_variables[0].name, ("projection", index), Normal(0, 1), None, ())
        for index in range(len(scalars))
    ]
    projection_nodes = [variable.node for variable in projections]
    values = iter(build_correlated_normals([form for form in forms if form], basis, projection_nodes, by_row))
    substitutions = {}
    for node in combinations:
        value = reshape(stack(*(next(values) for _ in range(node.size))), node.shape) if node.shape else next(values)
        substitutions[node] = broadcast(value, node.plate, node.shape)
    other_variables = [variable for variable in query.eliminated_variables if variable not in noise_variables]
    return SimplifiedQuery(query.roots, [*projections, *other_variables]).substitute(substitutions)


def _find_linear_combinations(query: SimplifiedQuery, noise: list[Node]) -> list[Node]:
    """Return the maximal subexpressions of `query` that are affine in `noise`, without outer shifts and factors."""
    nodes, noise_nodes = query.nodes, frozenset(noise)
    descendants: frozenset[Node] = frozenset()  # a variable that depends on the noise cannot be a coefficient of it
    for variable in query.eliminated_variables:
        if not variable.parents.isdisjoint(noise_nodes | descendants):
            descendants = descendants | {variable.node}
    is_linear = {
        node: is_affine and node.placeholders.isdisjoint(descendants)
        for node, is_affine in classify_linearity(nodes, noise).items()
    }
    maximal_nodes = [node for node in nodes if is_linear.get(node)] + [
        arg for node, is_affine in is_linear.items() if not is_affine for arg in node.args if is_linear.get(arg)
    ]

    def strip_shifts_and_factors(node: Node) -> Node:
        # The two endpoints of an interval then share exactly one combination.
        while node.op in ("add", "sub", "neg", "mul", "div"):
            active_args = [arg for arg in node.args if arg in is_linear]
            if len(active_args) != 1 or active_args[0].shape != node.shape:
                break
            node = active_args[0]
        return node

    return list(dict.fromkeys(map(strip_shifts_and_factors, maximal_nodes)))


def build_correlated_normals(forms: list[AffineForm], basis: list[Node], noise: list[Node], by_row: bool) -> list[Node]:
    """Express affine forms in the standard normal `basis` in terms of `noise`, by a Cholesky factorization.

    `noise` has one standard normal scalar per form. With `by_row`, the covariance is computed within each row.
    """

    def get_variable_and_row(node: Node) -> tuple[Node, Node | None]:
        return (
            (node.args[0], node.args[1])
            if node.args
            else (node, make_plate_indices(node.plate) if node.plate else None)
        )

    def build_covariance(left: AffineForm, right: AffineForm) -> Node:
        terms = []
        for left_node, x in zip(basis, left.coefficients):
            for right_node, y in zip(basis, right.coefficients):
                left_variable, left_row = get_variable_and_row(left_node)
                right_variable, right_row = get_variable_and_row(right_node)
                if left_variable is right_variable and x.bounds != (0, 0) and y.bounds != (0, 0):
                    product = dot(x, y) if x.shape else x * y
                    while product.shape:
                        product = sum_elements(product)
                    if not by_row:
                        product = reduce_sum(product)
                    elif left_node is not right_node:
                        product = multiply_no_nan(equal(left_row, right_row), product)
                    terms.append(product)
        return add_n(terms)

    cholesky_rows: list[list[Node]] = []
    for form in forms:
        row: list[Node] = []
        for earlier_form, earlier_row in zip(forms, cholesky_rows):
            residual = build_covariance(form, earlier_form) - add_n([a * b for a, b in zip(row, earlier_row)])
            row.append(where(earlier_row[-1], residual / earlier_row[-1], ZERO))
        cholesky_rows.append([*row, sqrt(maximum(build_covariance(form, form) - add_n(list(map(square, row))), 0))])
    return [form.offset + add_n([a * z for a, z in zip(row, noise)]) for form, row in zip(forms, cholesky_rows)]
