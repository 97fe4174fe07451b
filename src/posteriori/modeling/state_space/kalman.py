"""Kalman filtering and smoothing, by a backward square-root information filter (Bierman, 1977).

The filter runs from the last row to the first. It carries an upper triangular R such that the later rows have the
likelihood exp(-|R [state, 1]|^2 / 2), and updates R by Givens rotations alone. It needs neither an initial prior nor
noise in every state. The latent variables of each row are then Gaussian given the previous state, so the smoother is
one forward substitution.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from posteriori.compiler.graph.array_ops import broadcast, sum_rows
from posteriori.compiler.graph.elementwise import add_n, log, sqrt, square, where
from posteriori.compiler.graph.node import SMALLEST_POSITIVE, Node, make_placeholder
from posteriori.compiler.graph.plates import Plate
from posteriori.compiler.graph.scalarization import sparse_dot, sparse_multiply
from posteriori.compiler.runtime.scan import Carry, build_scan, flip_all, resolve_recurrences, take_last_row
from posteriori.modeling.problem.problem import ONE, ZERO

NodeMatrix = list[list[Node]]
# The factor that tests a squared norm for underflow: if their product is zero, the norm is too imprecise for a Givens
# rotation. The test is a product because a comparison would be treated as a discontinuity of the density.
UNDERFLOW_TEST_FACTOR = 1e-33


class FilterResult(NamedTuple):
    """The output of `run_information_filter`.

    Attributes
    ----------
    log_kernel
        Minus half the minimum sum of squared residuals.
    log_jacobian
        The log determinant of the map from standard noise to the latent variables.
    initial_factor
        The triangular factor R for the state before the first row.
    conditional_residuals
        In each row, a matrix with the columns [latent variables of the row, previous state, 1]. Its residuals are
        standard normal given the previous state.
    """

    log_kernel: Node
    log_jacobian: Node
    initial_factor: NodeMatrix
    conditional_residuals: NodeMatrix


def triangularize(matrix: NodeMatrix, column_count: int) -> tuple[NodeMatrix, NodeMatrix]:
    """Triangularize the first `column_count` columns of `matrix` by Givens rotations, which preserve A'A.

    Return the `column_count` upper triangular rows, and the remaining rows, which are zero in those columns.
    """
    upper_rows = []
    remaining_rows = matrix
    for j in range(column_count):
        pivot_row, *nonzero_rows = [row for row in remaining_rows if row[j].scalar_value != 0] or [
            [ZERO] * len(matrix[0])
        ]
        remaining_rows = [row for row in remaining_rows if row[j].scalar_value == 0]
        for other_row in nonzero_rows:
            squared_norm = square(pivot_row[j]) + square(other_row[j])
            is_representable = squared_norm * UNDERFLOW_TEST_FACTOR
            squared_norm = where(is_representable, squared_norm, 1)
            inverse_norm = sqrt(squared_norm) / squared_norm  # NaN rather than zero if the squares overflow
            cosine = where(is_representable, pivot_row[j] * inverse_norm, 1)
            sine = other_row[j] * inverse_norm
            rotated_row = [sparse_multiply(cosine, b) - sparse_multiply(sine, a) for a, b in zip(pivot_row, other_row)]
            remaining_rows.append([ZERO] * (j + 1) + rotated_row[j + 1 :])
            norm = where(is_representable, sqrt(squared_norm), pivot_row[j])
            pivot_row = [
                *pivot_row[:j],
                norm,
                *(
                    sparse_multiply(cosine, a) + sparse_multiply(sine, b)
                    for a, b in zip(pivot_row[j + 1 :], other_row[j + 1 :])
                ),
            ]
        upper_rows.append(pivot_row)
    return upper_rows, remaining_rows


def make_triangular_placeholders(name: str, row_count: int, column_count: int, plate: Plate) -> NodeMatrix:
    """Return a matrix with placeholders on and above the diagonal, and zeros below it."""
    return [
        [make_placeholder((name, i, j), plate) if j >= i else ZERO for j in range(column_count)]
        for i in range(row_count)
    ]


def multiply_matrices(left: NodeMatrix, right: NodeMatrix) -> NodeMatrix:
    return [[sparse_dot(row, column) for column in zip(*right)] for row in left]


def _flip_matrix(matrix: NodeMatrix, plate: Plate) -> NodeMatrix:
    """Reverse every element of `matrix` along `plate`."""
    return [flip_all(row, plate) for row in matrix]


def run_information_filter(
    residuals: NodeMatrix, transition: NodeMatrix, latent_size: int, plate: Plate
) -> FilterResult:
    """Run the backward square-root information filter along `plate`.

    Both matrices have the columns [`latent_size` latent variables of the row, previous state, 1]. `residuals` gives the
    standardized residuals of a row, and `transition` gives the next state.
    """
    state_size = len(transition)
    information_factor = make_triangular_placeholders("information", state_size, state_size + 1, plate)
    augmented_transition = [*_flip_matrix(transition, plate), [ZERO] * (latent_size + state_size) + [ONE]]
    upper_rows, remaining_rows = triangularize(
        [*multiply_matrices(information_factor, augmented_transition), *_flip_matrix(residuals, plate)],
        latent_size + state_size,
    )
    carries = {
        key: Carry(value, ZERO)
        for keys, row in zip(information_factor, upper_rows[latent_size:])
        for key, value in zip(keys, row[latent_size:])
        if key is not ZERO
    }
    squared_residual = add_n([square(row[-1]) for row in remaining_rows])
    log_squared_pivots = add_n(
        [log(square(row[j]) + SMALLEST_POSITIVE) for j, row in enumerate(upper_rows[:latent_size])]
    )
    # Constant elements need no scan. The triangular factor of the state is needed only from the last step.
    row_outputs = [
        element
        for element in (
            squared_residual,
            log_squared_pivots,
            *(element for row in upper_rows[:latent_size] for element in row),
        )
        if element.scalar_value is None
    ]
    outputs = row_outputs + [
        element for row in upper_rows[latent_size:] for element in row if element.scalar_value is None
    ]
    scan_outputs = dict(zip(outputs, build_scan(carries, outputs, plate, len(row_outputs))))
    squared_residual, log_squared_pivots = (
        sum_rows(broadcast(scan_outputs.get(element, element), plate, ()))
        for element in (squared_residual, log_squared_pivots)
    )
    return FilterResult(
        -0.5 * squared_residual,
        -0.5 * log_squared_pivots,
        [
            [take_last_row(scan_outputs.get(element, element), plate) for element in row[latent_size:]]
            for row in upper_rows[latent_size:]
        ],
        _flip_matrix(
            [[scan_outputs.get(element, element) for element in row] for row in upper_rows[:latent_size]], plate
        ),
    )


def run_smoother(
    filter_result: FilterResult,
    transition: NodeMatrix,
    carries: Mapping[Node, Carry],
    static_state: Sequence[Node],
    noise: Sequence[Node],
    plate: Plate,
) -> tuple[list[Node], dict[Node, Node]]:
    """Solve for the latent variables of a row that make its conditional residuals equal `noise`.

    Return them as expressions in the previous state, and the forward recurrence that computes that state. The state
    consists of the keys of `carries`, followed by `static_state`, which is the same in every row.
    """
    values = [*carries, *static_state, ONE]
    for j, row in reversed(list(enumerate(filter_result.conditional_residuals))):
        # Multiply by the reciprocal, because a query would split a quotient into cases by the sign of the pivot.
        values.insert(0, (noise[j] - sparse_dot(row[j + 1 :], values)) * (1 / row[j]))
    smoothed_carries = {
        key: Carry(sparse_dot(row, values), carry.initial_value)
        for (key, carry), row in zip(carries.items(), transition)
    }
    return values[: len(filter_result.conditional_residuals)], resolve_recurrences(smoothed_carries, plate)


def propagate_moments(
    transition: NodeMatrix, initial_mean: NodeMatrix, initial_factor: NodeMatrix, noise_size: int, plate: Plate
) -> tuple[NodeMatrix, NodeMatrix]:
    """Return the mean of the state before each row, and an upper triangular U such that U'U is its covariance.

    The columns of `transition` are the `noise_size` standard normal variables of a row, the state, and the terms that
    the columns of `initial_mean` and of the returned mean multiply. Before the first row, the covariance is
    `initial_factor` times its transpose.
    """
    state_size = len(transition)
    mean = [[make_placeholder(("mean", i, j), plate) for j in range(len(row))] for i, row in enumerate(initial_mean)]
    factor = make_triangular_placeholders("factor", state_size, state_size, plate)
    columns = [list(column) for column in zip(*transition)]
    propagated_mean = multiply_matrices([row[noise_size : noise_size + state_size] for row in transition], mean)
    next_factor = triangularize(
        [*multiply_matrices(factor, columns[noise_size : noise_size + state_size]), *columns[:noise_size]], state_size
    )[0]
    carries = {
        key: Carry(element + offset, initial_value)
        for i, row in enumerate(transition)
        for key, element, offset, initial_value in zip(
            mean[i], propagated_mean[i], row[noise_size + state_size :], initial_mean[i]
        )
    }
    initial_upper_factor = triangularize([*map(list, zip(*initial_factor)), [ZERO] * state_size], state_size)[0]
    if noise_size or initial_factor[0]:
        carries |= {
            factor[i][j]: Carry(next_factor[i][j], initial_upper_factor[i][j])
            for i in range(state_size)
            for j in range(i, state_size)
        }
    scan_outputs = dict(zip(carries, build_scan(carries, list(carries), plate)))
    return [[scan_outputs[element] for element in row] for row in mean], [
        [scan_outputs.get(element, ZERO) for element in row] for row in factor
    ]
