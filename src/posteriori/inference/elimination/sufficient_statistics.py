"""Rewrite sums over rows so that the data enter through sufficient statistics, which are computed once per fit."""

from __future__ import annotations

from posteriori.compiler.graph.analysis import extract_affine_form
from posteriori.compiler.graph.array_ops import broadcast, dot, reduce_sum, reshape, take
from posteriori.compiler.graph.elementwise import add_n, equal, multiply_no_nan, sqrt
from posteriori.compiler.graph.linalg import least_squares_factor, slice_block
from posteriori.compiler.graph.node import Node, constant, infer_plate, infer_shape, walk_graph
from posteriori.distributions.base import Distribution
from posteriori.modeling.problem.problem import ONE, gaussian_log_kernel

# The maximum number of columns of a design matrix that is compressed by QR, whose cost is quadratic in the columns.
MAX_DESIGN_COLUMNS = 400
# The maximum number of categorical outcomes whose counts become statistics. Each count takes one pass over the rows.
MAX_COUNTED_OUTCOMES = 64


def build_log_density_terms(distribution: Distribution, value: Node, weight: Node = ONE) -> list[Node]:
    """Return scalar terms whose sum is the weighted log density of the independent draws in `value`."""
    gaussian_form = distribution.get_gaussian_form(value)
    if gaussian_form is None:
        log_density = distribution.log_density(value)
        return hoist_data_sums(broadcast(log_density, infer_plate(log_density, value), log_density.shape), weight)
    residual, log_normalizer = gaussian_form
    batch_shape = residual.shape[: len(residual.shape) - len(distribution.event_shape)]
    return [
        gaussian_log_kernel(compress_residual(multiply_no_nan(sqrt(weight), residual))),
        *hoist_data_sums(broadcast(log_normalizer, residual.plate, batch_shape), weight),
    ]


def hoist_data_sums(node: Node, weight: Node = ONE) -> list[Node]:
    """Return scalar terms that add up to the sum of `weight * node` over all rows and elements.

    Factors that do not vary by row are moved out of the sum, so that it involves only data where possible.
    """
    terms, row_terms = _distribute_sum(node, weight, True)
    if row_terms:  # the rows must be visited anyway, and a difference such as x - loc is more accurate if not expanded
        terms, row_terms = _distribute_sum(node, weight, False, _find_residuals(row_terms))
    return [*terms, reduce_sum(add_n(row_terms))] if row_terms else terms


def _find_residuals(row_terms: list[Node]) -> frozenset[Node]:
    """Return the differences between a data column and a latent value that `row_terms` compute in every row."""
    return frozenset(
        node
        for node in walk_graph(row_terms, lambda node: node.placeholders and node.plate)
        if node.op in ("add", "sub")
        and node.placeholders
        and any(arg.plate and not arg.placeholders for arg in node.args)
    )


def collect_terms(node: Node) -> Node:
    """Return an expression equal to `node` in each row, with the data coefficients of like terms added together."""
    terms = [
        sign * multiply_no_nan(coefficient, expression)
        for (expression, _, sign), coefficient in _collect_coefficients(node, ONE, False).items()
    ]
    return broadcast(add_n(sorted(terms, key=lambda term: bool(term.placeholders))), node.plate, node.shape)


def _collect_coefficients(
    node: Node, weight: Node, extract_latent_factors: bool, unexpanded: frozenset[Node] = frozenset()
) -> dict[tuple[Node, Node, int], Node]:
    """Expand `weight * node` into a sum of products `sign * shared_factor * coefficient * expression`.

    Return the coefficients, which depend only on data, keyed by (expression, shared_factor, sign). The shared factor
    is a scalar that depends on latent variables. It is one unless `extract_latent_factors` is set. The sums in
    `unexpanded` are kept whole.
    """
    coefficients: dict[tuple[Node, Node, int], Node] = {}
    pending = [(node, weight, ONE, 1)]
    while pending:
        expression, coefficient, shared_factor, sign = pending.pop()
        op = expression.op
        first, last = (expression.args[0], expression.args[-1]) if expression.args else (expression, expression)
        is_array = bool(expression.plate or expression.shape)
        if not expression.placeholders:
            expression, coefficient = ONE, multiply_no_nan(coefficient, expression)
        elif op in ("add", "sub", "neg") and expression not in unexpanded:
            pending.append((last, coefficient, shared_factor, sign if op == "add" else -sign))
            if op != "neg":
                pending.append((first, coefficient, shared_factor, sign))
            continue
        elif op in ("broadcast_plate", "broadcast_shape"):
            pending.append((first, coefficient, shared_factor, sign))
            continue
        elif is_array and op == "where" and not first.placeholders:
            pending += [
                (last, multiply_no_nan(coefficient, equal(first, 0)), shared_factor, sign),
                (expression.args[1], multiply_no_nan(coefficient, 1 - equal(first, 0)), shared_factor, sign),
            ]
            continue
        elif extract_latent_factors and not infer_shape(node, weight) and (outcomes := _expand_by_outcome(expression)):
            pending += [
                (element, multiply_no_nan(coefficient, row_weight), shared_factor, sign)
                for row_weight, element in outcomes
            ]
            continue
        elif is_array and op in ("mul", "multiply_no_nan", "div"):
            factorizations = [(first, 1 / last)] if op == "div" else [(first, last), (last, first)]
            data_splits = [
                (operand, multiply_no_nan(coefficient, multiplier), shared_factor, sign)
                for operand, multiplier in factorizations
                if not multiplier.placeholders
            ]
            scalar_splits = [
                (operand, coefficient, shared_factor * multiplier, sign)
                for operand, multiplier in factorizations
                if extract_latent_factors and not multiplier.plate and not multiplier.shape
            ]
            if data_splits or scalar_splits:
                pending.append((data_splits or scalar_splits)[0])
                continue
        key = (expression, shared_factor, sign)
        coefficients[key] = coefficients[key] + coefficient if key in coefficients else coefficient
    return coefficients


def _distribute_sum(
    node: Node, weight: Node, extract_latent_factors: bool, unexpanded: frozenset[Node] = frozenset()
) -> tuple[list[Node], list[Node]]:
    """Expand `weight * node`, and return the scalar terms with hoisted sums and the terms that still vary by row."""
    plate, shape = infer_plate(node, weight), infer_shape(node, weight)
    scalar_terms, row_terms = [], []
    for (expression, shared_factor, sign), coefficient in _collect_coefficients(
        node, weight, extract_latent_factors, unexpanded
    ).items():
        if expression.plate or expression.shape:
            row_terms.append(sign * shared_factor * broadcast(multiply_no_nan(coefficient, expression), plate, shape))
        else:
            data_sum = reduce_sum(broadcast(coefficient, plate, shape))
            scalar_terms.append(
                sign
                * (
                    multiply_no_nan(shared_factor, data_sum)
                    if expression is ONE
                    else multiply_no_nan(data_sum, shared_factor * expression)
                )
            )
    return scalar_terms, row_terms


def _expand_by_outcome(node: Node) -> list[tuple[Node, Node]]:
    """Expand an indexing of a shared vector by data, or its dot product with data, over the elements of the vector.

    Return a (weight in each row, element) pair for each element, or an empty list if `node` has neither form.
    """
    is_indexing = node.op == "take"
    if not (is_indexing or (node.op == "sum_elements" and node.args[0].op == "multiply_no_nan")):
        return []
    row_data, vector = node.args[::-1] if is_indexing else node.args[0].args
    if (
        row_data.placeholders
        or not row_data.plate
        or vector.plate
        or len(vector.shape) != 1
        or vector.size > MAX_COUNTED_OUTCOMES
    ):
        return []
    if not is_indexing and row_data.shape != vector.shape:
        return []
    return [
        (equal(row_data, index) if is_indexing else take(row_data, index), take(vector, index))
        for index in range(vector.size)
    ]


def split_data_factor(node: Node) -> tuple[Node, Node] | None:
    """Write `node` as the product of a data factor and a scalar that all rows share, or return None."""
    if not node.placeholders:
        return node, ONE
    if not node.plate and not node.shape:
        return ONE, node
    if node.op in ("broadcast_plate", "broadcast_shape"):
        return split_data_factor(node.args[0])
    if node.op not in ("mul", "div", "sqrt"):
        return None
    splits = [split_data_factor(arg) for arg in node.args]
    if splits[0] is None or splits[-1] is None:
        return None
    left_data, left_scale = splits[0]
    right_data, right_scale = splits[-1]
    if node.op == "mul":
        return left_data * right_data, left_scale * right_scale
    if node.op == "div":
        return left_data / right_data, left_scale / right_scale
    return sqrt(left_data), sqrt(left_scale)


def factor_residual(residual: Node, core_nodes: frozenset[Node] = frozenset()) -> tuple[Node, Node, Node]:
    """Return (core, weight, scale) whose product is `residual`.

    The weight depends only on data. The scale is a scalar that all rows share and that does not depend on `core_nodes`.
    """
    weight = scale = ONE
    while residual.op in ("mul", "multiply_no_nan", "div"):
        left, right = residual.args
        if residual.op == "div":
            core, multiplier = left, 1 / right
        elif residual.op == "multiply_no_nan":
            core, multiplier = right, left
        else:
            core, multiplier = left, right
        split = split_data_factor(multiplier) if multiplier.placeholders.isdisjoint(core_nodes) else None
        if split is None or (core.plate, core.shape) != (residual.plate, residual.shape):
            break
        residual = core
        weight = multiply_no_nan(weight, split[0])
        scale = scale * split[1]
    return residual, weight, scale


def compress_residual(residual: Node) -> Node:
    """Return a short vector with the same sum of squares as `residual`, from the R factor of its design matrix.

    `residual` is returned unchanged unless it is affine in expressions that all rows share, with data as coefficients.
    """
    if not residual.plate or residual.shape:
        return residual
    core, weight, scale = factor_residual(residual)
    subexpressions = walk_graph([core], lambda node: node.placeholders and node.plate)
    basis_variables = [node for node in subexpressions if node.placeholders and not node.plate]
    if any(
        node.op in ("placeholder", "to_rows", "gather", "take") and node.plate and node.placeholders
        for node in subexpressions
    ):
        return residual
    is_within_limits = sum(variable.size for variable in basis_variables) <= MAX_DESIGN_COLUMNS and all(
        len(variable.shape) < 2 for variable in basis_variables
    )
    # Negating the residual avoids a negated copy of the predictors.
    affine_form = extract_affine_form(-core, basis_variables, by_row=True) if is_within_limits else None
    if affine_form is None or any(coefficient.placeholders for coefficient in affine_form.coefficients):
        return residual
    r_factor = least_squares_factor(
        weight, *affine_form.coefficients, broadcast(affine_form.offset, residual.plate, ())
    )
    row_count = r_factor.shape[0]
    start = 0
    products = []
    for variable in (*basis_variables, constant(1)):
        columns = slice_block(r_factor, ((0, row_count), (start, start + variable.size)))
        products.append(dot(columns, variable) if variable.shape else reshape(columns, (row_count,)) * variable)
        start += variable.size
    return add_n(products) * scale
