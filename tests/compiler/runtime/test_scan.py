"""Tests of the scan operation and its gradient against an explicit Python loop."""

import numpy as np
from numpy.testing import assert_allclose

from posteriori.compiler.codegen import compile_kernel
from posteriori.compiler.graph.array_ops import sum_rows
from posteriori.compiler.graph.autodiff import differentiate
from posteriori.compiler.graph.elementwise import square, tanh
from posteriori.compiler.graph.node import find_data_subexpressions, make_data_leaf, make_placeholder
from posteriori.compiler.runtime.program import DataContext, Program
from posteriori.compiler.runtime.scan import Carry, lag, resolve_recurrences
from tests.support.models import RANDOM_WALK
from tests.support.plates import ROW_PLATE


def test_scan_value_and_gradient_match_a_python_loop_in_numpy_and_native_code():
    """The reference gradient is the complex-step derivative of the loop."""

    def run_python_loop(a, initial, y):
        p, q, previous, total = initial, 0.0, a, 0.0
        for value in y:
            total += (p * q + previous) ** 2
            p, q, previous = np.tanh(a * p + value * q), p - a * q, p
        return total

    a = make_placeholder("a")
    initial = make_placeholder("first")
    y = make_data_leaf("y", ROW_PLATE)
    p, q = make_placeholder("p", ROW_PLATE), make_placeholder("q", ROW_PLATE)
    state = resolve_recurrences({p: Carry(tanh(a * p + y * q), initial), q: Carry(p - a * q, 0 * initial)}, ROW_PLATE)
    total = sum_rows(square(state[p] * state[q] + lag(state[p], a)))
    outputs = [total, *differentiate(total, [a, initial])]
    data_context = DataContext({"y": RANDOM_WALK[:9, None, None]}, {ROW_PLATE: 9})
    inputs = [np.full((1, 1, 1), x) for x in (0.6, -0.3)]
    expected = [
        run_python_loop(0.6, -0.3, RANDOM_WALK[:9]),
        *(run_python_loop(0.6 + h, -0.3 + k, RANDOM_WALK[:9]).imag * 1e20 for h, k in np.eye(2) * 1e-20j),
    ]
    kernel = compile_kernel(outputs, find_data_subexpressions(outputs), [a, initial])
    assert_allclose(np.ravel(Program(outputs, [a, initial])(data_context, inputs)), expected, rtol=1e-12)
    assert_allclose(
        np.ravel(kernel(data_context.evaluate_all(find_data_subexpressions(outputs)), inputs)), expected, rtol=1e-12
    )
