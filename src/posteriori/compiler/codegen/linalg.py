"""Lowering rules for matrix factorizations and triangular inversion, with one matrix in each SIMD lane."""

from __future__ import annotations

from collections.abc import Callable

from posteriori.compiler.codegen.emit_context import EmitContext, iterate_indices
from posteriori.compiler.codegen.ir import IntegerOperand, Operand, Value, call_intrinsic, multiply_add, select
from posteriori.compiler.graph.node import Node


def _subtract_products(
    context: EmitContext,
    initial: Operand,
    start: IntegerOperand,
    stop: IntegerOperand,
    read_factors: Callable[[Value], tuple[Value, Value]],
) -> Value:
    """Return `initial` minus the sum of the products of `read_factors(k)` for k in `range(start, stop)`."""
    return initial - context.function.emit_fold(
        start, stop, 0.0, lambda total, k: multiply_add(*read_factors(k), total)
    )


def emit_cholesky(context: EmitContext, node: Node, row: IntegerOperand) -> None:
    """Emit the upper Cholesky factor, row by row."""
    size = node.shape[0]

    def emit_schur_complement(i: Value, j: Value) -> Value:
        element = context.read(node.args[0], (i, j), row)
        return _subtract_products(
            context, element, 0, i, lambda k: (context.read(node, (k, i), row), context.read(node, (k, j), row))
        )

    for i in context.function.emit_loop(0, size):
        pivot = call_intrinsic("sqrt", emit_schur_complement(i, i))
        for j in context.function.emit_loop(0, i):
            context.write(node, (i, j), row, 0.0)
        for j in context.function.emit_loop(i, size):
            context.write(node, (i, j), row, emit_schur_complement(i, j) / pivot)


def emit_upper_inverse(context: EmitContext, node: Node, row: IntegerOperand) -> None:
    """Emit the inverse of an upper triangular matrix, by back substitution."""
    size, (upper,) = node.shape[0], node.args

    def emit_element(i: Value, j: Value) -> Value:
        identity_element = select(i.equals(j), 1.0, 0.0)
        stop = select(i.equals(j), j, size)
        numerator = _subtract_products(
            context,
            identity_element,
            i + 1,
            stop,
            lambda k: (context.read(upper, (i, k), row), context.read(node, (k, j), row)),
        )
        return numerator / context.read(upper, (i, i), row)

    for finished_count in context.function.emit_loop(0, size):
        i = size - 1 - finished_count
        for j in context.function.emit_loop(0, i):
            context.write(node, (i, j), row, 0.0)
        for j in context.function.emit_loop(i, size):
            context.write(node, (i, j), row, emit_element(i, j))


def _emit_givens_rotation(
    context: EmitContext,
    node: Node,
    row: IntegerOperand,
    j: Value,
    subdiagonal: Value,
    get_other_index: Callable[[Value], tuple[IntegerOperand, IntegerOperand]],
) -> None:
    """Emit the Givens rotation of matrix row `j` with a row whose element in column `j` is `subdiagonal`.

    Element k of that row is stored in `node` at `get_other_index(k)`.
    """
    function = context.function
    for is_needed in function.emit_branches(function.is_any_lane_set(~subdiagonal.equals(0))):
        if is_needed:
            pivot = context.read(node, (j, j), row)
            norm = call_intrinsic("sqrt", multiply_add(pivot, pivot, subdiagonal * subdiagonal))
            inverse_norm = select(norm.equals(0), 0.0, 1 / norm)
            cosine, sine = select(norm.equals(0), 1.0, pivot * inverse_norm), subdiagonal * inverse_norm
            context.write(node, (j, j), row, norm)
            for k in function.emit_loop(j + 1, node.shape[1]):
                a, b = context.read(node, (j, k), row), context.read(node, get_other_index(k), row)
                context.write(node, (j, k), row, multiply_add(cosine, a, sine * b))
                context.write(node, get_other_index(k), row, multiply_add(cosine, b, -(sine * a)))


def emit_partial_qr(context: EmitContext, node: Node, row: IntegerOperand) -> None:
    """Emit the Givens rotations that make the first `node.attr` columns upper triangular."""
    function, matrix_row_count = context.function, node.shape[0]
    for index in iterate_indices(function, node.shape, node.size):
        context.write(node, index, row, context.read(node.args[0], index, row))
    for j in function.emit_loop(0, min(node.attr, matrix_row_count - 1)):
        for i in function.emit_loop(j + 1, matrix_row_count):
            _emit_givens_rotation(context, node, row, j, context.read(node, (i, j), row), lambda k: (i, k))  # noqa: B023
            context.write(node, (i, j), row, 0.0)


def emit_qr_update(context: EmitContext, node: Node, row: IntegerOperand) -> None:
    """Update the R factor in `node` with each row of its argument, by Givens rotations.

    The unused elements of the first column, below the diagonal, buffer the incoming row.
    """
    function, (matrix,), size = context.function, node.args, node.shape[0]
    for i in function.emit_loop(0, matrix.shape[0]):
        for k in function.emit_loop(1, size):
            context.write(node, (k, 0), row, context.read(matrix, (i, k), row))
        first_element = function.as_value(context.read(matrix, (i, 0), row), is_vector=True)
        for j in function.emit_loop(0, size):
            _emit_givens_rotation(
                context, node, row, j, select(j > 0, context.read(node, (j, 0), row), first_element), lambda k: (k, 0)
            )
    for k in function.emit_loop(1, size):
        context.write(node, (k, 0), row, 0.0)


def emit_qr_r(context: EmitContext, node: Node, row: IntegerOperand) -> None:
    """Emit the R factor of a matrix, as a sequence of row updates of a zero factor."""
    for index in iterate_indices(context.function, node.shape, node.size):
        context.write(node, index, row, 0.0)
    emit_qr_update(context, node, row)
