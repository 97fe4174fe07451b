"""Tests of graph simplification against NumPy, and of reverse-mode differentiation against finite differences."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

from posteriori.compiler.graph import elementwise
from posteriori.compiler.graph.autodiff import differentiate
from posteriori.compiler.graph.node import constant, make_placeholder
from posteriori.compiler.graph.special import lgamma
from posteriori.compiler.runtime.program import evaluate

X = make_placeholder("x", bounds=(0.2, 3.0))
Y = make_placeholder("y", bounds=(-2.0, 2.0))
# Each entry pairs a function of graph nodes with the same function of NumPy arrays.
UNARY_OPERATIONS = [
    (lambda a: elementwise.exp(0.1 * a), lambda a: np.exp(0.1 * a)),
    (lambda a: elementwise.log(1 + elementwise.square(a)), lambda a: np.log(1 + a * a)),
    (lambda a: elementwise.log(elementwise.logistic(a)), special.log_expit),
    (lambda a: elementwise.log(elementwise.exp(a) * 3), lambda a: a + np.log(3)),
    (lambda a: elementwise.sqrt(2 + a**2), lambda a: np.sqrt(2 + a * a)),
    (lambda a: lgamma(1 + elementwise.softplus(a)), lambda a: special.gammaln(1 + np.logaddexp(0, a))),
    (lambda a: -a,) * 2,
]
BINARY_OPERATIONS = [
    (lambda a, b: a + b,) * 2,
    (lambda a, b: a - b,) * 2,
    (lambda a, b: a * b,) * 2,
    (lambda a, b: a / (1 + b * b),) * 2,
    (elementwise.logaddexp, np.logaddexp),
]
# Random expressions, each a pair of a graph node and a NumPy function of (x, y).
EXPRESSIONS = st.recursive(
    st.sampled_from([(X, lambda x, y: x), (Y, lambda x, y: y), (constant(0.7), lambda x, y: 0.7 + 0 * x)]),
    lambda operands: (
        st.builds(
            lambda operation, a: (operation[0](a[0]), lambda x, y: operation[1](a[1](x, y))),
            st.sampled_from(UNARY_OPERATIONS),
            operands,
        )
        | st.builds(
            lambda operation, a, b: (operation[0](a[0], b[0]), lambda x, y: operation[1](a[1](x, y), b[1](x, y))),
            st.sampled_from(BINARY_OPERATIONS),
            operands,
            operands,
        )
    ),
    max_leaves=7,
)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(EXPRESSIONS)
def test_value_bounds_and_gradient_of_random_expressions_match_numpy(expression):
    node, numpy_function = expression
    x, y = np.linspace(0.3, 2.9, 7), np.linspace(1.9, -1.9, 7)
    inputs = {X: x[None, None], Y: y[None, None]}
    expected = numpy_function(x, y)
    assert_allclose(evaluate(node, inputs).ravel() + 0 * x, expected, rtol=1e-11, atol=1e-13)
    assert not (expected < node.bounds[0] - 1e-12).any()
    assert not (expected > node.bounds[1] + 1e-12).any()
    for derivative, (dx, dy) in zip(differentiate(node, [X, Y]), 1e-6 * np.eye(2)):
        central_difference = (numpy_function(x + dx, y + dy) - numpy_function(x - dx, y - dy)) / 2e-6
        assert_allclose(evaluate(derivative, inputs).ravel() + 0 * x, central_difference, rtol=1e-5, atol=1e-7)
