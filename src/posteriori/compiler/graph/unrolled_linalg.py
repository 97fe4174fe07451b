"""Factorizations of very small matrices, unrolled into scalar operations that can be differentiated and compiled."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from posteriori.compiler.graph.elementwise import add_n, sqrt, square
from posteriori.compiler.graph.node import SMALLEST_POSITIVE, Node, constant
from posteriori.compiler.graph.plates import Plate
from posteriori.compiler.graph.scalarization import sparse_multiply, stack_on_plate, to_node_array

# Maximum rows * columns**2 of an unrolled factorization. It trades graph size and compile time against speed.
MAX_UNROLLED_COST = 150
# Offset that prevents division by zero in a Givens rotation of two zero elements.
_ROTATION_EPSILON = 1e-150


def can_unroll(matrix: Node) -> bool:
    """Return True if `matrix` depends on a placeholder and is small enough to unroll."""
    return bool(matrix.placeholders) and matrix.shape[0] * matrix.shape[1] ** 2 <= MAX_UNROLLED_COST


def apply_givens_rotations(matrix: Node, column_count: int) -> Node:
    """Return `matrix` with its first `column_count` columns made upper triangular by Givens rotations."""
    rows = to_node_array(matrix).copy()
    for j in range(min(column_count, len(rows))):
        for i in range(j + 1, len(rows)):
            pivot, subdiagonal = rows[j, j], rows[i, j]
            if subdiagonal.scalar_value != 0:
                norm = sqrt(square(pivot) + square(subdiagonal) + _ROTATION_EPSILON**2)
                cosine, sine = (pivot + _ROTATION_EPSILON) / norm, subdiagonal / norm
                for k, (a, b) in enumerate(zip(rows[j, j + 1 :].copy(), rows[i, j + 1 :].copy()), j + 1):
                    rows[j, k], rows[i, k] = (
                        sparse_multiply(cosine, a) + sparse_multiply(sine, b),
                        sparse_multiply(cosine, b) - sparse_multiply(sine, a),
                    )
                rows[j, j], rows[i, j] = norm, constant(0)
    return stack_on_plate(rows, matrix.plate)


def apply_gram_schmidt(matrix: Node, reduce_rows: Callable[[Node], Node], plate: Plate | None) -> Node:
    """Return the R factor of `matrix` on `plate`, by modified Gram-Schmidt.

    `reduce_rows` is applied to each inner product: a sum over the plate for a stacked QR, and otherwise the identity.
    """
    columns = [list(column) for column in to_node_array(matrix).T]
    upper = np.full((len(columns),) * 2, constant(0), object)
    for j, column in enumerate(columns):
        squared_norm = reduce_rows(add_n([square(x) for x in column]))
        upper[j, j] = sqrt(squared_norm)
        for k in range(j + 1, len(columns)):
            coefficient = reduce_rows(add_n(list(map(sparse_multiply, column, columns[k])))) / (
                squared_norm + SMALLEST_POSITIVE
            )
            upper[j, k], columns[k] = (
                coefficient * upper[j, j],
                [y - sparse_multiply(coefficient, x) for x, y in zip(column, columns[k])],
            )
    return stack_on_plate(upper, plate)


def invert_upper_triangular(matrix: Node) -> Node:
    """Return the inverse of an upper triangular matrix, by back substitution."""
    upper = to_node_array(matrix)
    inverse = np.full(upper.shape, constant(0), object)
    for i in reversed(range(len(upper))):
        inverse[i, i] = 1 / upper[i, i]
        for k in range(i + 1, len(upper)):
            inverse[i, k] = -add_n([upper[i, j] * inverse[j, k] for j in range(i + 1, k + 1)]) * inverse[i, i]
    return stack_on_plate(inverse, matrix.plate)
