"""Exact marginalization of linear-Gaussian blocks by QR least squares.

A block consists of the latent variables with Normal or flat priors that enter Gaussian means linearly. All
factorizations are orthogonal, because the normal equations would square the condition number. The variables of one
grouping factor (the local variables) are eliminated level by level, at a cost linear in the number of levels. The other
variables of the block form one dense vector.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from posteriori.compiler.graph.analysis import classify_linearity, extract_affine_form
from posteriori.compiler.graph.array_ops import (
    broadcast,
    count_rows,
    dot,
    gather,
    list_elements,
    reduce_max,
    reshape,
    stack,
    sum_elements,
    sum_rows,
    to_rows,
    to_vector,
    transpose,
)
from posteriori.compiler.graph.elementwise import absolute, add_n, log, multiply_no_nan, sqrt, square
from posteriori.compiler.graph.linalg import (
    concatenate,
    diagonal,
    least_squares_factor,
    log_determinant,
    partial_qr,
    qr_r,
    segment_qr_r,
    slice_block,
    stacked_qr_r,
    upper_inverse,
)
from posteriori.compiler.graph.node import (
    SMALLEST_POSITIVE,
    Node,
    constant,
    make_placeholder,
    make_plate_indices,
    substitute_all,
    walk_graph,
)
from posteriori.compiler.graph.plates import Plate, is_element_plate, make_element_plate
from posteriori.compiler.graph.scalarization import to_node_array
from posteriori.distributions import Normal
from posteriori.inference.elimination.reduced_problem import ReducedProblem
from posteriori.inference.elimination.rule import EliminationContext, EliminationRule, register_rule
from posteriori.inference.elimination.sufficient_statistics import MAX_DESIGN_COLUMNS, factor_residual
from posteriori.modeling.problem.problem import (
    ONE,
    Problem,
    Variable,
    extract_residual,
    gaussian_log_kernel,
    make_variable,
)

# The memory budget for the design matrices at one evaluation point, in array elements.
MAX_DESIGN_ELEMENTS = 4e7
# The maximum number of columns of a design matrix that is unrolled into scalars, since unrolling enlarges the graph.
MAX_UNROLLED_COLUMNS = 4
LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)


class _ScaledMatrix(NamedTuple):
    """An augmented design matrix [coefficients, offset], and a scalar that multiplies all its elements."""

    matrix: Node
    scale: Node


def find_linear_block(problem: Problem, excluded_nodes: frozenset[Node] = frozenset()) -> list[Variable]:
    """Return unconstrained Normal or flat variables in which all Gaussian residuals are jointly linear.

    If not all candidates qualify together, they are chosen greedily: variables on a plate first, and then by size.
    """
    ineligible_nodes = excluded_nodes.union(
        *(constraint.slack.placeholders for constraint in problem.constraints),
        *(term.placeholders for term in problem.terms if not extract_residual(term)),
    )
    residuals = [residual for term in problem.terms if (residual := extract_residual(term))]
    candidates = [
        variable
        for variable in problem.variables
        if variable.distribution.is_gaussian_or_flat and variable.node not in ineligible_nodes
    ]

    def is_linear(variables: Sequence[Variable]) -> bool:
        return all(classify_linearity(residuals, [variable.node for variable in variables]).values())

    if is_linear(candidates):
        return candidates
    block: list[Variable] = []
    for variable in sorted(candidates, key=lambda candidate: (not candidate.node.plate, -candidate.node.size)):
        if is_linear([*block, variable]):
            block.append(variable)
    return block


def _find_level_index(residual: Node, local_nodes: Sequence[Node]) -> Node | None:
    """Return the level index of each row of `residual`, or None unless each row uses one level of `local_nodes`."""
    cross_row_nodes = [
        node
        for node in walk_graph([residual], lambda node: node.placeholders)
        if node.traits.crosses_rows and not node.placeholders.isdisjoint(local_nodes)
    ]
    if not cross_row_nodes:
        return make_plate_indices(local_nodes[0].required_plate)
    indices = {
        node.args[1] if node.op == "gather" and node.args[0] in local_nodes and node.plate else None
        for node in cross_row_nodes
    }
    index = indices.pop() if len(indices) == 1 and residual.plate != local_nodes[0].plate else None
    return None if index is None or index.placeholders else index


def _choose_local_variables(
    block: list[Variable], residuals: list[Node], get_length: Callable[[Plate], int]
) -> list[Variable]:
    """Return the variables on the longest plate of `block` that can be eliminated level by level."""
    candidate_groups = []
    for plate in dict.fromkeys(variable.node.plate for variable in block if variable.node.plate):
        group = [variable for variable in block if variable.node.plate == plate]
        nodes = [variable.node for variable in group]
        if all(
            _find_level_index(residual, nodes) for residual in residuals if not residual.placeholders.isdisjoint(nodes)
        ):
            candidate_groups.append(group)
    if len(candidate_groups) > 1:  # `get_length` records a guard on the plan, so it is called only if there is a choice
        return max(candidate_groups, key=lambda group: get_length(group[0].node.required_plate))
    return candidate_groups[0] if candidate_groups else []


def _extract_design_row(residual: Node, basis_variables: list[Node]) -> tuple[list[Node], Node, Node] | None:
    """Return one row of the augmented design matrix, or None if `residual` is not affine in `basis_variables`.

    The result holds the column blocks (the coefficients and then the offset, each a vector), the data weight of the
    row, and the scale that all rows share.
    """
    core, weight, scale = factor_residual(residual, frozenset().union(*(node.placeholders for node in basis_variables)))
    if core.shape:
        row_indices = make_plate_indices(make_element_plate(core.size))
        core, weight = (
            to_rows(reshape(broadcast(value, None, core.shape), (core.size,)), row_indices) for value in (core, weight)
        )
    affine_form = extract_affine_form(core, basis_variables, by_row=True)
    if affine_form is None:
        return None
    column_blocks = [
        reshape(column_block, (column_block.size,))
        for column_block in (*affine_form.coefficients, broadcast(affine_form.offset, core.plate, ()))
    ]
    return column_blocks, weight, scale


def _factorize_matrices(matrices: list[_ScaledMatrix]) -> _ScaledMatrix:
    """Return the R factor of the QR decomposition of the vertically stacked `matrices`, with its scale.

    Matrices with the same scale are factorized together, which happens once per fit if they depend only on data.
    """
    matrices_by_scale: dict[Node, list[Node]] = {}
    for matrix, scale in matrices:
        matrices_by_scale.setdefault(scale, []).append(matrix)
    if len(matrices_by_scale) == 1:
        return _ScaledMatrix(qr_r(concatenate(*(matrix for matrix, _ in matrices))), matrices[0].scale)
    stacked_by_scale = {scale: concatenate(*group) for scale, group in matrices_by_scale.items()}
    compressed = []
    for scale, matrix in stacked_by_scale.items():
        is_tall_data = matrix.shape[0] > matrix.shape[1] and not matrix.placeholders
        compressed.append((qr_r(matrix) if is_tall_data else matrix) * scale)
    return _ScaledMatrix(qr_r(concatenate(*compressed)), ONE)


def _estimate_condition_number(matrices: list[_ScaledMatrix], local_rows: list[Node], triangle: _ScaledMatrix) -> Node:
    """Return the largest ratio of the norm of a dense column to its distance from the span of the columns before it.

    `triangle` is the R factor of the dense columns of `matrices`, and `local_rows` are the parts of those columns that
    the local variables absorbed. The first row of each matrix is left out of the norms. It holds the offsets of the
    centered columns, and the factorization does not propagate its rounding error to the other rows.
    """
    blocks = [_ScaledMatrix(rows, ONE) for rows in local_rows] + [
        _ScaledMatrix(slice_block(matrix, ((1, matrix.shape[0]), (0, triangle.matrix.shape[0]))), scale)
        for matrix, scale in matrices
        if matrix.shape[0] > 1
    ]
    squared_norms = add_n(
        [
            sum_rows(sum_elements(square(transpose(block))))
            * (ONE if scale is triangle.scale else square(scale / triangle.scale))
            for block, scale in blocks
        ]
    )
    return sqrt(reduce_max(squared_norms / (square(diagonal(triangle.matrix)) + SMALLEST_POSITIVE)))


def build_conditioning(
    matrices: list[_ScaledMatrix], local_rows: list[Node], r_factor: _ScaledMatrix, residual_norm: Node
) -> tuple[Node, Node, Node]:
    """Return the condition number of the block, its standardized residual norm, and the condition number of its data.

    The condition number of the data is cheap, since it depends on no latent variable. It is infinite if the data do
    not bound the condition number of the block.
    """
    size = r_factor.matrix.shape[0] - 1
    dense_block = ((0, size), (0, size))
    triangle = r_factor._replace(matrix=slice_block(r_factor.matrix, dense_block))
    data_condition_number = constant(math.inf)
    data_matrices = [matrix for matrix, _ in matrices if not matrix.placeholders and matrix.shape[0] > size]
    if data_matrices and not local_rows:
        tallest = max(data_matrices, key=lambda matrix: matrix.shape[0])
        data_triangle = _ScaledMatrix(slice_block(qr_r(tallest), dense_block), ONE)
        data_condition_number = _estimate_condition_number([_ScaledMatrix(tallest, ONE)], [], data_triangle)
    condition_number = _estimate_condition_number(matrices, local_rows, triangle)
    return condition_number, absolute(residual_norm * r_factor.scale), data_condition_number


def _split_vector(vector: Node, shapes: Sequence[tuple[int, ...]]) -> list[Node]:
    """Split `vector` into consecutive arrays of the given shapes, by products with selection matrices."""
    arrays = []
    start = 0
    for shape in shapes:
        size = math.prod(shape)
        selection_matrix = [[float(j == start + i) for j in range(vector.size)] for i in range(size)]
        arrays.append(reshape(vector if size == vector.size else dot(constant(selection_matrix), vector), shape))
        start += size
    return arrays


def eliminate_linear_gaussian(reduced: ReducedProblem, context: EliminationContext) -> ReducedProblem:
    """Integrate out the linear-Gaussian block of the problem, or set it to its conditional mode.

    With the R factor [[R, b], [0, r]] of the augmented design matrix, the block x has the residuals R x + b and r.
    Therefore x = inverse(R) (noise - b) for standard normal noise, and the log marginal is -r^2 / 2 - log |det R| plus
    a constant.
    """
    problem, get_length, maximize = reduced.problem, context.get_length, context.maximize
    block = find_linear_block(problem, context.excluded_nodes)
    if not block or any(
        variable.node.plate and not variable.distribution.is_discrete and variable not in block
        for variable in problem.variables
    ):
        return reduced  # a sampler must handle the remaining plate, and gains more from gradients than from elimination
    block_nodes = frozenset(variable.node for variable in block)
    block_terms = [term for term in problem.terms if not term.placeholders.isdisjoint(block_nodes)]
    residuals = [residual for term in block_terms if (residual := extract_residual(term))]
    local_variables = _choose_local_variables(block, residuals, get_length)
    dense_variables = [variable for variable in block if variable not in local_variables]

    # The variables of the other grouping factors join the dense vector, with their levels as an array axis.
    level_vectors = {}
    for variable in dense_variables:
        node = variable.node
        if node.plate:
            level_vectors[node] = make_placeholder(("flat", node.attr), None, (get_length(node.plate), *node.shape))
    dense_nodes = [level_vectors.get(variable.node, variable.node) for variable in dense_variables]
    dense_size = sum(node.size for node in dense_nodes)
    local_size = sum(variable.node.size for variable in local_variables)
    if dense_size > MAX_DESIGN_COLUMNS:
        return reduced
    if level_vectors and _is_design_too_large(residuals, local_variables, dense_size, get_length):
        return reduced

    residuals = substitute_all(
        residuals,
        {node: to_rows(vector, make_plate_indices(node.required_plate)) for node, vector in level_vectors.items()},
    )
    row_residuals = [
        element for residual in residuals for element in (list_elements(residual) if residual.plate else [residual])
    ]
    design = _build_design_matrices(row_residuals, local_variables, dense_nodes)
    if design is None:
        return reduced
    matrices, level_matrices = design

    column_count = dense_size + 1
    log_normalizers = []
    if local_variables:
        if sum(matrix.shape[0] for matrix in level_matrices) < local_size:
            return reduced
        # Triangularize the local columns within each level. The rows below the triangle involve only dense variables.
        level_factor = partial_qr(concatenate(*level_matrices), local_size)
        local_plate = local_variables[0].node.required_plate
        if level_factor.shape[0] > local_size:
            dense_rows = slice_block(
                level_factor, ((local_size, level_factor.shape[0]), (local_size, local_size + column_count))
            )
            matrices.append(_ScaledMatrix(stacked_qr_r(dense_rows), ONE))
        local_triangle = slice_block(level_factor, ((0, local_size), (0, local_size)))
        log_normalizers += [
            -sum_rows(log_determinant(local_triangle)),
            local_size * LOG_SQRT_TWO_PI * count_rows(local_plate),
        ]
    r_factor, scale = _factorize_matrices(matrices or [_ScaledMatrix(constant([[0.0] * column_count]), ONE)])

    noise_variables: list[Variable] = []
    back_substitutions = {}
    dense_value = constant([0.0])
    collinearity_check = None

    def make_noise(name: str, plate: Plate | None, size: int) -> Node:
        """Add a standard normal vector to `noise_variables` and return it, or return its mode when maximizing."""
        key = ("standard", block[0].node.attr, plate)
        noise_variables.append(make_variable(name, key, Normal(0, 1), plate, (size,)))
        return constant(0) if maximize else noise_variables[-1].node

    if dense_size:
        dense_triangle = slice_block(r_factor, ((0, dense_size), (0, dense_size)))
        offset = reshape(slice_block(r_factor, ((0, dense_size), (dense_size, column_count))), (dense_size,))
        dense_value = dot(
            upper_inverse(dense_triangle),
            multiply_no_nan(make_noise(dense_variables[0].name, None, dense_size), 1 / scale) - offset,
        )
        log_normalizers += [-log_determinant(dense_triangle), dense_size * (LOG_SQRT_TWO_PI - log(absolute(scale)))]
        for variable, value in zip(dense_variables, _split_vector(dense_value, [node.shape for node in dense_nodes])):
            plate = variable.node.plate
            back_substitutions[variable.node] = to_rows(value, make_plate_indices(plate)) if plate else value
        if not all(variable.distribution.is_proper for variable in dense_variables):
            relative_pivots = absolute(diagonal(dense_triangle)) / sqrt(sum_elements(square(transpose(dense_triangle))))
            column_names = [
                variable.name for variable, node in zip(dense_variables, dense_nodes) for _ in range(node.size)
            ]
            collinearity_check = relative_pivots, column_names
    if local_variables:
        dense_end = local_size + dense_size
        offset = reshape(slice_block(level_factor, ((0, local_size), (dense_end, dense_end + 1))), (local_size,))
        if dense_size:
            offset = offset + dot(slice_block(level_factor, ((0, local_size), (local_size, dense_end))), dense_value)
        local_value = dot(
            upper_inverse(local_triangle), make_noise(local_variables[0].name, local_plate, local_size) - offset
        )
        local_nodes = [variable.node for variable in local_variables]
        back_substitutions |= dict(zip(local_nodes, _split_vector(local_value, [node.shape for node in local_nodes])))

    residual_norm = reshape(slice_block(r_factor, ((dense_size, column_count), (dense_size, column_count))), ())
    log_kernel = gaussian_log_kernel(residual_norm * scale)
    other_terms = [term for term in problem.terms if term not in block_terms]
    marginal_problem = replace(
        problem,
        variables=tuple(variable for variable in problem.variables if variable not in block),
        terms=(*other_terms, log_kernel, *([] if maximize else log_normalizers)),
        breakpoint_hints=tuple(hint for hint in problem.breakpoint_hints if hint.placeholders.isdisjoint(block_nodes)),
    )
    step = f"{', '.join(dict.fromkeys(variable.name for variable in block))} integrated out (linear-Gaussian)"
    reduced = reduced.apply_step(marginal_problem, [] if maximize else noise_variables, back_substitutions, step)
    is_local_prior_fixed = local_variables and not any(variable.parents for variable in local_variables)
    if dense_size > 1 or (dense_size and is_local_prior_fixed):
        dense_columns = ((0, local_size), (local_size, local_size + dense_size))
        local_rows = [slice_block(level_factor, dense_columns)] if is_local_prior_fixed else []
        conditioning = build_conditioning(matrices, local_rows, _ScaledMatrix(r_factor, scale), residual_norm)
        reduced = replace(reduced, conditioning=conditioning)
    return replace(reduced, collinearity_check=collinearity_check)


def _is_design_too_large(
    residuals: list[Node], local_variables: list[Variable], dense_size: int, get_length: Callable[[Plate], int]
) -> bool:
    """Return True if a design matrix, or the R factors of all levels together, would exceed `MAX_DESIGN_ELEMENTS`."""
    plates = dict.fromkeys(residual.plate for residual in residuals if residual.plate)
    if any(get_length(plate) * dense_size > MAX_DESIGN_ELEMENTS for plate in plates):
        return True
    if not local_variables:
        return False
    return get_length(local_variables[0].node.required_plate) * dense_size**2 > MAX_DESIGN_ELEMENTS


def _build_design_matrices(
    residuals: list[Node], local_variables: list[Variable], dense_nodes: list[Node]
) -> tuple[list[_ScaledMatrix], list[Node]] | None:
    """Build the augmented design matrices of `residuals`, or return None if one of them is not affine.

    The first list holds matrices with the columns [dense variables, offset]. The second holds matrices on the plate of
    the local variables, with the columns [local variables, dense variables, offset].
    """
    local_nodes = [variable.node for variable in local_variables]
    local_size = sum(node.size for node in local_nodes)
    column_count = sum(node.size for node in dense_nodes) + 1
    matrices, level_matrices = [], []
    for residual in residuals:
        level_index = (
            None if residual.placeholders.isdisjoint(local_nodes) else _find_level_index(residual, local_nodes)
        )
        design_row = _extract_design_row(
            residual, [*(gather(node, level_index) for node in local_nodes if level_index), *dense_nodes]
        )
        if design_row is None:
            return None
        column_blocks, weight, scale = design_row
        row = multiply_no_nan(weight, concatenate(*column_blocks))
        plate = column_blocks[-1].plate
        if level_index is None:
            if plate and not is_element_plate(plate) and row.placeholders and column_count <= MAX_UNROLLED_COLUMNS:
                # This matrix is factorized at every point. Unrolling lets it be compiled and differentiated.
                elements = [
                    multiply_no_nan(weight, element)
                    for column_block in column_blocks
                    for element in to_node_array(column_block)
                ]
                matrix = stacked_qr_r(broadcast(stack(stack(*elements)), plate, (1, column_count)))
            elif plate and not is_element_plate(plate):
                matrix = least_squares_factor(weight, *column_blocks)
            else:
                matrix = to_vector(row, plate.fixed_length or 0) if plate else reshape(row, (1, column_count))
            matrices.append(_ScaledMatrix(matrix, scale))
        elif plate == local_nodes[0].plate:
            level_matrices.append(reshape(row, (1, local_size + column_count)) * scale)
        else:
            level_factor = segment_qr_r(row, level_index, make_plate_indices(local_nodes[0].required_plate))
            level_matrices.append(slice_block(level_factor, ((0, local_size), (0, local_size + column_count))) * scale)
            matrix = stacked_qr_r(slice_block(level_factor, ((local_size, local_size + column_count),) * 2))
            matrices.append(_ScaledMatrix(matrix, scale))
    return matrices, level_matrices


LINEAR_GAUSSIAN = register_rule(
    EliminationRule("linear-Gaussian", eliminate_linear_gaussian, order=20, supports_maximization=True)
)
