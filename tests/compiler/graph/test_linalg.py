"""Tests of the graph's matrix factorizations against closed forms and LAPACK."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from posteriori.compiler.graph.array_ops import stack
from posteriori.compiler.graph.autodiff import differentiate
from posteriori.compiler.graph.linalg import cholesky, compute_centered_factor, log_determinant, uncenter_factor
from posteriori.compiler.graph.node import constant, make_placeholder
from posteriori.compiler.runtime.program import evaluate

X = make_placeholder("x", bounds=(0.2, 3.0))
Y = make_placeholder("y", bounds=(-2.0, 2.0))


def test_gradient_of_log_determinant_through_cholesky_matches_closed_form():
    """The matrix [[x + 2, y], [y, 3]] has determinant 3 (x + 2) - y^2, which is 8.75 at (1, 0.5)."""
    half_log_det = log_determinant(cholesky(stack(stack(X + 2, Y), stack(Y, constant(3)))))
    derivatives = [evaluate(node, {X: [[[1.0]]], Y: [[[0.5]]]}).item() for node in differentiate(half_log_det, [X, Y])]
    assert_allclose(derivatives, [1.5 / 8.75, -0.5 / 8.75])


@pytest.mark.parametrize("column_separation", [1.0, 1e-2, 1e-3, 1e-9])
@pytest.mark.parametrize("scale", [1.0, 1e-170])
def test_least_squares_factor_of_ill_conditioned_tall_matrix_matches_lapack(column_separation, scale):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(30_000, 4))
    design[:, 1] = design[:, 0] + column_separation * design[:, 1]
    design[:, 2] *= scale
    factor = uncenter_factor(*compute_centered_factor(np.float64(1), design.T[..., None, None]))[..., 0, 0, 0]
    actual, expected = (np.abs(np.diagonal(np.linalg.qr(matrix, mode="r"))) for matrix in (factor, design))
    assert_allclose(actual, expected, rtol=1e-13 / column_separation)
