"""QR and Cholesky factorizations of small matrices, one per evaluation point, and QR of tall data matrices.

A matrix value has shape (matrix_rows, matrix_columns, row_count, point_count, batch_size). "The R factor" of A is the
upper triangular R with a nonnegative diagonal and R'R = A'A.
"""

from __future__ import annotations

import math

import numpy as np

from posteriori.compiler.graph import unrolled_linalg
from posteriori.compiler.graph.array_ops import (
    PLATE_AXIS,
    broadcast,
    dot,
    ensure_trailing_axes,
    matmul,
    register_operation,
    reshape,
    sum_elements,
    sum_rows,
    transpose,
)
from posteriori.compiler.graph.elementwise import add_n, log, multiply_no_nan, sqrt, square
from posteriori.compiler.graph.node import SMALLEST_POSITIVE, Node, Shape, constant, infer_plate, make_node
from posteriori.compiler.graph.scalarization import stack_on_plate, to_node_array
from posteriori.compiler.graph.traits import SMOOTH, SMOOTH_CROSS_ROW, SMOOTH_POLYNOMIAL
from posteriori.utils.arrays import Array
from posteriori.utils.threads import MAX_SERIAL_MULTIPLICATIONS, limit_blas_threads, parallel_map

# Number of matrix elements per LAPACK QR call, small enough to fit the CPU cache and to run on one thread.
QR_BLOCK_SIZE = 4000
# Maximum column count of a QR factorization in native code. With more columns, the matrices of all SIMD lanes exceed
# the CPU cache, and LAPACK is as fast.
MAX_NATIVE_QR_COLUMNS = 64
# Maximum number of passes over the rows in an unrolled stacked QR factorization, which makes one per column.
MAX_UNROLLED_ROW_PASSES = 6
# Number of elements of a tall matrix that each thread holds in memory at once.
CHUNK_SIZE = 1 << 18
# Maximum column count at which vectorized Gram-Schmidt is faster than one LAPACK call per matrix.
MAX_GRAM_SCHMIDT_COLUMNS = 4
# Vectorized Gram-Schmidt is faster than LAPACK only if the matrix count exceeds this multiple of the column count.
MIN_GRAM_SCHMIDT_MATRICES_PER_COLUMN = 16
# Maximum row count at which rows are sorted by norm before Householder QR. It trades accuracy against sorting time.
MAX_SORTED_ROWS = 64
EXACT_FIT_RTOL = 1e-15  # a residual below this fraction of its column's norm is rounding error
# Minimum number of matrix elements that amortizes the setup cost of CholeskyQR2.
MIN_CHOLESKY_QR_ELEMENTS = 8 * QR_BLOCK_SIZE
# Minimum number of rows per block in CholeskyQR2, which amortizes the overhead of one matrix product.
MIN_CHOLESKY_QR_BLOCK_ROWS = 256
# Minimum column norm for CholeskyQR2, so that the squared norm does not underflow.
MIN_CHOLESKY_QR_COLUMN_NORM = 1e-100
# Maximum column norm for CholeskyQR2, so that the squared norm does not overflow.
MAX_CHOLESKY_QR_COLUMN_NORM = 1e100
# Minimum eigenvalue of the Gram matrix, scaled to a unit diagonal, for CholeskyQR2, which needs good conditioning.
MIN_CHOLESKY_QR_EIGENVALUE = 1e-7
# Minimum ratio of rows to columns in a block of tall-skinny QR, so that its square R factor is much smaller.
MIN_BLOCK_ROWS_PER_COLUMN = 4
# Minimum ratio of rows to columns in a chunk of a design matrix, so that its square R factor is much smaller.
MIN_CHUNK_ROWS_PER_COLUMN = 8
_FACTORIZATION = SMOOTH_POLYNOMIAL._replace(is_factorization=True)
_CROSS_ROW_FACTORIZATION = SMOOTH_CROSS_ROW._replace(is_factorization=True)


def _move_matrix_axes_last(x: Array) -> Array:
    return x.transpose(2, 3, 4, 0, 1)


def _move_matrix_axes_first(x: Array) -> Array:
    return x.transpose(3, 4, 0, 1, 2)


def _evaluate_partial_qr(matrix: Array, column_count: int) -> Array:
    """Triangularize the first `column_count` columns by Givens rotations, which keep rows of small norm accurate."""
    matrix = matrix.copy()
    for j in range(min(column_count, len(matrix) - 1)):
        for i in range(j + 1, len(matrix)):
            pivot_row, lower_row = matrix[j, j:], matrix[i, j:]
            if lower_row[0].any():
                norm = np.sqrt(pivot_row[0] * pivot_row[0] + lower_row[0] * lower_row[0])
                cosine, sine = (
                    np.where(norm == 0, 1.0, pivot_row[0] / norm),
                    np.where(norm == 0, 0.0, lower_row[0] / norm),
                )
                pivot_row[1:], lower_row[1:] = (
                    cosine * pivot_row[1:] + sine * lower_row[1:],
                    cosine * lower_row[1:] - sine * pivot_row[1:],
                )
                pivot_row[0], lower_row[0] = norm, 0.0
    return matrix


def _compute_r_by_gram_schmidt(matrix: Array) -> Array:
    """Compute the R factor by modified Gram-Schmidt, vectorized over the trailing axes."""
    columns, upper = list(matrix.swapaxes(0, 1)), np.zeros((matrix.shape[1], *matrix.shape[1:]))
    for j, column in enumerate(columns):
        squared_norm = np.einsum("i...,i...->...", column, column)
        upper[j, j], scale = np.sqrt(squared_norm), np.where(squared_norm == 0, 1.0, squared_norm)
        for k in range(j + 1, len(columns)):
            coefficient = np.einsum("i...,i...->...", column, columns[k]) / scale
            upper[j, k], columns[k] = coefficient * upper[j, j], columns[k] - coefficient * column
    return upper


def _is_gram_schmidt_faster(matrix: Array) -> bool:
    """Return True if LAPACK's overhead per matrix would outweigh its speed."""
    return (
        matrix.shape[1] <= MAX_GRAM_SCHMIDT_COLUMNS
        and math.prod(matrix.shape[2:]) > MIN_GRAM_SCHMIDT_MATRICES_PER_COLUMN * matrix.shape[1]
    )


def _sort_rows_by_norm(matrix: Array) -> Array:
    """Sort rows by decreasing norm, which keeps Householder QR accurate on badly scaled rows (Cox and Higham, 1998)."""
    if matrix.shape[0] > MAX_SORTED_ROWS or matrix.shape[1] < 2 or _is_gram_schmidt_faster(matrix):
        return matrix
    order = np.argsort(-np.abs(matrix[:, :-1]).max(1, keepdims=True), axis=0, kind="stable")
    return np.take_along_axis(matrix, order, 0)


def _compute_r_factor(matrix: Array) -> Array:
    """Compute the square R factor, padded with zero rows if `matrix` has fewer rows than columns."""
    row_count, column_count = matrix.shape[:2]
    zero_rows = np.zeros((max(column_count - row_count, 0), *matrix.shape[1:]))
    if _is_gram_schmidt_faster(matrix):
        return _compute_r_by_gram_schmidt(np.concatenate([matrix, zero_rows]) if len(zero_rows) else matrix)
    with limit_blas_threads(row_count * column_count > 2 * QR_BLOCK_SIZE):
        upper = np.asarray(np.linalg.qr(_move_matrix_axes_last(matrix), mode="r"))
    upper = _move_matrix_axes_first(upper * np.copysign(1.0, np.diagonal(upper, 0, -2, -1))[..., None])
    return np.concatenate([upper, zero_rows]) if len(zero_rows) else upper


def _evaluate_qr_r(matrix: Array) -> Array:
    """Compute the R factor, zeroing the residual of an exact fit so that rounding error is not treated as noise."""
    upper = _compute_r_factor(_sort_rows_by_norm(matrix))
    if matrix.shape[-2] == 1:
        upper[-1, -1] *= upper[-1, -1] > EXACT_FIT_RTOL * np.abs(upper[:, -1]).sum(0)
    return upper


@register_operation("qr_r", _evaluate_qr_r, traits=_FACTORIZATION)
def qr_r(matrix: Node) -> Node:
    """Return the square R factor of the QR factorization of `matrix`."""
    if unrolled_linalg.can_unroll(matrix):
        return unrolled_linalg.apply_gram_schmidt(matrix, lambda x: x, matrix.plate)
    return make_node("qr_r", (matrix,), matrix.plate, (matrix.shape[1],) * 2)


@register_operation("partial_qr", _evaluate_partial_qr, traits=SMOOTH_POLYNOMIAL)
def partial_qr(matrix: Node, column_count: int) -> Node:
    """Return Q'A for an orthogonal Q that makes the first `column_count` columns of A = `matrix` upper triangular."""
    if unrolled_linalg.can_unroll(matrix):
        return unrolled_linalg.apply_givens_rotations(matrix, column_count)
    return make_node("partial_qr", (matrix,), matrix.plate, matrix.shape, column_count)


def _evaluate_concatenate(*arrays: Array) -> Array:
    trailing_shape = np.broadcast_shapes(*(array.shape[1:] for array in arrays))
    result, start = np.empty((sum(map(len, arrays)), *trailing_shape)), 0
    for array in arrays:
        result[start : (start := start + len(array))] = array
    return result


@register_operation("concatenate", _evaluate_concatenate, traits=SMOOTH_POLYNOMIAL)
def concatenate(*nodes: Node) -> Node:
    """Concatenate `nodes` along the first element axis."""
    if len(nodes) == 1:
        return nodes[0]
    return make_node(
        "concatenate", nodes, infer_plate(*nodes), (sum(node.shape[0] for node in nodes), *nodes[0].shape[1:])
    )


@register_operation(
    "slice_block", lambda x, ranges: x[tuple(slice(*pair) for pair in ranges)], traits=SMOOTH_POLYNOMIAL
)
def slice_block(x: Node, ranges: tuple[tuple[int, int], ...]) -> Node:
    """Return the block of `x` given by one (start, stop) pair per element axis."""
    if x.op == "stack" and x.placeholders:
        return stack_on_plate(to_node_array(x)[tuple(slice(*pair) for pair in ranges)], x.plate)
    return make_node("slice_block", (x,), x.plate, tuple(stop - start for start, stop in ranges), ranges)


def _evaluate_stacked_qr_r(matrices: Array) -> Array:
    rows = np.moveaxis(matrices, 2, 0).reshape(-1, matrices.shape[1], 1, *matrices.shape[-2:])
    if len(matrices) > MAX_UNROLLED_ROW_PASSES:  # drop the zero rows of levels that have few observations
        rows = rows[np.append(True, rows[1:].any((1, 2, 3, 4)))[: len(rows)]]
    return _compute_r_factor(rows)


@register_operation("stacked_qr_r", _evaluate_stacked_qr_r, traits=_CROSS_ROW_FACTORIZATION)
def stacked_qr_r(matrix: Node) -> Node:
    """Return the R factor of the matrices of all rows of the plate, stacked vertically."""
    if matrix.plate and unrolled_linalg.can_unroll(matrix) and matrix.shape[1] <= MAX_UNROLLED_ROW_PASSES:
        return unrolled_linalg.apply_gram_schmidt(matrix, lambda x: sum_rows(broadcast(x, matrix.plate, ())), None)
    return make_node("stacked_qr_r", (matrix,), None, (matrix.shape[1],) * 2) if matrix.plate else matrix


def _compute_r_by_cholesky_qr(matrix: Array) -> Array | None:
    """Compute the R factor of a 2-D array by CholeskyQR2, or return None if it is ill-conditioned or badly scaled.

    The method is as accurate as Householder QR at the speed of matrix products (Yamamoto et al., 2015).
    """
    block_row_count = max(MAX_SERIAL_MULTIPLICATIONS // matrix.shape[1] ** 2, MIN_CHOLESKY_QR_BLOCK_ROWS)
    blocks = [matrix[start : start + block_row_count] for start in range(0, len(matrix), block_row_count)]
    gram = np.sum([block.T @ block for block in blocks], 0)
    column_norms = np.sqrt(np.diagonal(gram))
    nonzero_indices = np.flatnonzero(column_norms)  # centering makes a constant column zero
    scaled_gram = (
        gram[np.ix_(nonzero_indices, nonzero_indices)]
        / column_norms[nonzero_indices]
        / column_norms[nonzero_indices, None]
    )
    is_in_range = (
        len(nonzero_indices)
        and MIN_CHOLESKY_QR_COLUMN_NORM
        < column_norms[nonzero_indices].min()
        <= column_norms.max()
        < MAX_CHOLESKY_QR_COLUMN_NORM
        and not matrix[:, column_norms == 0].any()
    )
    if not (is_in_range and np.linalg.eigvalsh(scaled_gram)[0] > MIN_CHOLESKY_QR_EIGENVALUE):
        return None
    first_factor, inverse = (
        np.linalg.cholesky(scaled_gram, upper=True),
        np.zeros((len(column_norms), len(nonzero_indices))),
    )
    inverse[nonzero_indices] = np.linalg.inv(first_factor) / column_norms[nonzero_indices, None]
    gram = np.sum([(orthogonalized := inverse.T @ block.T) @ orthogonalized.T for block in blocks], 0)
    upper = np.zeros((len(column_norms),) * 2)
    upper[np.ix_(nonzero_indices, nonzero_indices)] = (
        np.linalg.cholesky(gram, upper=True) @ first_factor * column_norms[nonzero_indices]
    )
    return upper


def _compute_tall_r_factor(matrix: Array) -> Array:
    """Compute the R factor of an array of shape (rows, columns, point_count, batch_size) by tall-skinny QR (TSQR).

    The blocks fit the cache, and are too small for LAPACK to start its threads.
    """
    column_count = matrix.shape[1]
    if (
        matrix.size > MIN_CHOLESKY_QR_ELEMENTS
        and matrix.shape[2:] == (1, 1)
        and (upper := _compute_r_by_cholesky_qr(matrix[:, :, 0, 0])) is not None
    ):
        return upper[..., None, None, None]
    block_row_count = max(QR_BLOCK_SIZE // column_count, MIN_BLOCK_ROWS_PER_COLUMN * column_count)
    while (block_count := len(matrix) // block_row_count) > 1:
        stacked = np.moveaxis(
            matrix[: block_count * block_row_count].reshape(block_count, block_row_count, *matrix.shape[1:]), 0, 2
        )
        block_factors = np.moveaxis(_compute_r_factor(stacked), 2, 0).reshape(-1, *matrix.shape[1:])
        matrix = np.concatenate([block_factors, matrix[block_count * block_row_count :]])
    return _compute_r_factor(matrix[:, :, None])


def compute_centered_factor(weight: Array, *column_blocks: Array) -> tuple[Array, Array]:
    """Return the R factor of the matrix with rows `weight * [1, *(column_blocks - origin)]`, and `origin`.

    `origin` is the first row, of shape (column_count, 1, point_count, batch_size). The factor has `column_count + 1`
    rows and columns.
    """
    weight = ensure_trailing_axes(weight)
    columns = [
        column_block if column_block.ndim == 4 else ensure_trailing_axes(column_block)[None]
        for column_block in column_blocks
    ]
    row_count = max(value.shape[PLATE_AXIS] for value in (weight, *columns))
    batch_shape = np.broadcast_shapes(*(value.shape[-2:] for value in (weight, *columns)))
    column_count = sum(map(len, columns))
    if any(value.shape[PLATE_AXIS] == 0 for value in columns):
        return np.zeros((column_count + 1, column_count + 1, 1, *batch_shape)), np.zeros(
            (column_count, 1, *batch_shape)
        )
    origin = _evaluate_concatenate(
        *(value[:, :1] for value in columns)
    )  # centering preserves the precision of a column with a large offset
    chunk_row_count = max(
        CHUNK_SIZE // (column_count * batch_shape[0] * batch_shape[1]), MIN_CHUNK_ROWS_PER_COLUMN * column_count
    )

    def factorize_chunk(start: int) -> Array:
        def slice_rows(value: Array) -> Array:
            return value if value.shape[PLATE_AXIS] == 1 else value[..., start : start + chunk_row_count, :, :]

        matrix = np.empty((*batch_shape, 1 + column_count, min(chunk_row_count, row_count - start))).transpose(
            2, 3, 0, 1
        )
        matrix[0], column_index = 1.0, 1
        for value in columns:
            np.subtract(
                slice_rows(value),
                origin[column_index - 1 : column_index - 1 + len(value)],
                out=matrix[column_index : column_index + len(value)],
            )
            column_index += len(value)
        matrix *= slice_rows(weight)
        return _compute_tall_r_factor(matrix.swapaxes(0, 1))

    factors = parallel_map(factorize_chunk, range(0, row_count, chunk_row_count))
    return factors[0] if len(factors) == 1 else _compute_tall_r_factor(np.concatenate(factors)[:, :, 0]), origin


def uncenter_factor(centered_factor: Array, origin: Array) -> Array:
    """Undo the centering of `compute_centered_factor`, and drop its intercept column."""
    return centered_factor[:, 1:] + centered_factor[:, :1] * origin


@register_operation(
    "least_squares_factor",
    lambda *values: uncenter_factor(*compute_centered_factor(*values)),
    traits=_CROSS_ROW_FACTORIZATION,
)
def least_squares_factor(weight: Node, *column_blocks: Node) -> Node:
    """Return a small matrix with the same Gram matrix as the design matrix with rows `weight * [*column_blocks]`.

    It is the sufficient statistic of least squares, and has shape (column_count + 1, column_count). The design matrix
    is formed only in chunks, which bounds the memory use.
    """
    column_count = sum(block.size for block in column_blocks)
    return make_node("least_squares_factor", (weight, *column_blocks), None, (column_count + 1, column_count))


def _evaluate_segment_qr_r(rows: Array, index: Array, levels: Array) -> Array:
    segment_ids, level_count = index.ravel().astype(np.intp), levels.shape[PLATE_AXIS]
    counts, order = np.bincount(segment_ids, minlength=level_count), np.argsort(segment_ids, kind="stable")
    starts, column_count = np.cumsum(counts) - counts, len(rows)
    result = np.zeros((column_count, column_count, level_count, *rows.shape[-2:]))
    # Levels whose row counts are within a factor of 4 are padded to one size and factorized together.
    size_classes = np.ceil(np.log2(np.maximum(counts, 1)) / 2)
    for size_class in set(size_classes[counts > 0].tolist()):
        level_indices = np.flatnonzero((size_classes == size_class) & (counts > 0))
        row_offsets = np.arange(counts[level_indices].max())[:, None]
        is_present = row_offsets < counts[level_indices]
        matrix = (
            rows[:, order[np.where(is_present, starts[level_indices] + row_offsets, 0)]] * is_present[..., None, None]
        )
        result[:, :, level_indices] = _compute_r_factor(matrix.swapaxes(0, 1))
    return result


@register_operation("segment_qr_r", _evaluate_segment_qr_r, traits=SMOOTH_CROSS_ROW)
def segment_qr_r(rows: Node, index: Node, levels: Node) -> Node:
    """Return, for each level, the R factor of the matrix formed by the `rows` whose `index` is that level."""
    return make_node("segment_qr_r", (rows, index, levels), levels.plate, (rows.size, rows.size))


def _evaluate_upper_inverse(upper: Array) -> Array:
    """Invert an upper triangular matrix by back substitution."""
    inverse = np.zeros_like(upper)
    for i in reversed(range(len(upper))):
        inverse[i, i] = 1.0
        inverse[i, i + 1 :] = -np.einsum("k...,kj...->j...", upper[i, i + 1 :], inverse[i + 1 :, i + 1 :])
        inverse[i, i:] /= upper[i, i]
    return inverse


def _make_upper_mask(shape: Shape, diagonal: float = 1.0) -> Node:
    """Return the constant matrix with 1 above the diagonal, `diagonal` on it and 0 below it."""
    return constant(np.triu(np.ones(shape), 1) + diagonal * np.eye(shape[0]))


@register_operation(
    "upper_inverse",
    _evaluate_upper_inverse,
    pullback=lambda result, adjoint, _: multiply_no_nan(
        _make_upper_mask(result.shape), -matmul(matmul(transpose(result), adjoint), transpose(result))
    ),
    traits=SMOOTH,
)
def upper_inverse(upper: Node) -> Node:
    """Return the inverse of an upper triangular matrix."""
    if upper.op == "stack" and unrolled_linalg.can_unroll(upper):
        return unrolled_linalg.invert_upper_triangular(upper)
    return make_node("upper_inverse", (upper,), upper.plate, upper.shape)


def _evaluate_cholesky(matrix: Array) -> Array:
    upper = np.zeros(matrix.shape)
    for i in range(len(matrix)):
        row = matrix[i, i:] - np.einsum("k...,kj...->j...", upper[:i, i], upper[:i, i:])
        upper[i, i:] = row / np.sqrt(row[0])
    return upper


def _pull_back_cholesky(upper: Node, adjoint: Node, _: int) -> Node:
    """Return the adjoint of the matrix from that of its upper Cholesky factor (Murray, 2016)."""
    inverse = upper_inverse(upper)
    inner = multiply_no_nan(
        _make_upper_mask(upper.shape, 0.5),
        matmul(multiply_no_nan(_make_upper_mask(upper.shape), adjoint), transpose(upper)),
    )
    unsymmetrized = matmul(matmul(inverse, inner), transpose(inverse))
    return 0.5 * (unsymmetrized + transpose(unsymmetrized))


@register_operation("cholesky", _evaluate_cholesky, pullback=_pull_back_cholesky, traits=_FACTORIZATION)
def cholesky(matrix: Node) -> Node:
    """Return the upper triangular U with U'U = `matrix`. It contains NaN if `matrix` is not positive definite."""
    return make_node("cholesky", (matrix,), matrix.plate, matrix.shape)


def identity(size: int) -> Node:
    return constant(np.eye(size))


def diagonal(matrix: Node) -> Node:
    """Return the diagonal of a square matrix as a vector."""
    return dot(matrix, identity(matrix.shape[0])) if matrix.shape[0] > 1 else reshape(matrix, (1,))


def log_determinant(upper: Node) -> Node:
    """Return the log of the absolute determinant of a triangular matrix."""
    diagonal_nodes = np.diagonal(to_node_array(upper)) if upper.op == "stack" else [diagonal(upper)]
    # `absolute` is avoided because the analyses would report it as a kink.
    logs = [log(x if x.bounds[0] >= 0 else sqrt(square(x) + SMALLEST_POSITIVE)) for x in diagonal_nodes]
    return broadcast(add_n([sum_elements(x) if x.shape else x for x in logs]), upper.plate, ())
