"""Tests of how a program is partitioned into compiled and interpreted stages."""

import numpy as np
from numpy.testing import assert_allclose

from posteriori.compiler.graph import elementwise
from posteriori.compiler.graph.array_ops import dot, reduce_sum, sum_rows, take
from posteriori.compiler.graph.linalg import qr_r
from posteriori.compiler.graph.node import make_data_leaf, make_placeholder
from posteriori.compiler.runtime import program
from posteriori.compiler.runtime.program import DataContext, Program
from tests.support.plates import ROW_PLATE


def test_stage_between_two_uncompilable_operations_is_compiled(monkeypatch):
    monkeypatch.setattr(program, "JIT_THRESHOLD_OPERATIONS", 1)
    monkeypatch.setattr("posteriori.compiler.codegen.lowering_rules.MAX_NATIVE_QR_COLUMNS", 4)
    rng = np.random.default_rng(1)
    matrix = make_placeholder("table", shape=(9, 5))
    row_data = make_data_leaf("rows", ROW_PLATE, (5,))
    row_sum = sum_rows(elementwise.softplus(dot(row_data, take(qr_r(matrix), 0))))
    staged_program = Program([reduce_sum(qr_r(matrix * row_sum))], [matrix])
    x = rng.normal(size=(5, 50))
    matrices = rng.normal(size=(9, 5, 1, 3, 1))
    actual = staged_program(DataContext({"rows": x[..., None, None]}, {ROW_PLATE: 50}), [matrices])[0].ravel()
    upper_factors = [np.linalg.cholesky(values.T @ values).T for values in matrices[:, :, 0, :, 0].transpose(2, 0, 1)]
    assert_allclose(actual, [upper.sum() * np.logaddexp(0, upper[0] @ x).sum() for upper in upper_factors], rtol=1e-11)
    assert [stage._kernel is not None for stage in staged_program._stages] == [False, True, False]
