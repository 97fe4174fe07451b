"""The interval extension of each kind of operation contains the values at points of the box."""

import numpy as np
import pytest

from posteriori.compiler.graph import array_ops, special
from posteriori.compiler.graph import elementwise as ops
from posteriori.compiler.graph.interval_extension import Interval, build_interval_extension
from posteriori.compiler.graph.node import make_placeholder
from posteriori.compiler.runtime.program import evaluate

X, Y, X_UPPER, Y_UPPER = (make_placeholder(name) for name in ("x", "y", "x_upper", "y_upper"))
EXPRESSIONS = {
    "product": X * Y - 3 * X * ops.exp(Y) + -ops.exp(X) * Y,
    "quotient": X / Y + 1 / ops.exp(X),
    "powers": X**3 + Y**4 + X**-3 + ops.exp(X) ** Y + ops.absolute(X) ** Y,
    "kinks": ops.absolute(X - 1) - ops.maximum(X, Y) + ops.minimum(ops.square(X), Y) + ops.floor(X),
    "domains": ops.log(X) + ops.sqrt(Y) + ops.log1p(X * Y),
    "sinusoids": ops.sin(3 * X) - ops.cos(X * Y),
    "links": ops.logistic(X) - ops.tanh(Y) + ops.softplus(X) - ops.logaddexp(X, Y) + special.log_ndtr(Y),
    "conditions": ops.where(ops.less(X, Y), X, 2 - Y) + ops.equal(ops.floor(X), 1),
    "gamma": special.lgamma(ops.exp(X)) - special.log_rising(ops.exp(Y), ops.square(X)),
    "cdfs": special.log_gamma_sf(ops.exp(X), ops.exp(Y)) + special.log_beta_cdf(ops.exp(X), ops.exp(Y), X),
    "vectors": array_ops.logsumexp(array_ops.stack(X, Y)) + array_ops.dot(array_ops.stack(X, Y), array_ops.stack(Y, 2)),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_interval_contains_the_values_and_shrinks_to_them(name):
    rng, expression = np.random.default_rng(0), EXPRESSIONS[name]
    interval = build_interval_extension(expression, {X: Interval(X, X_UPPER), Y: Interval(Y, Y_UPPER)})
    point = rng.normal(0, 1.5, (2, 1, 1, 2000))
    value = evaluate(expression, {X: point[0], Y: point[1]})
    is_defined = np.isfinite(value)

    def evaluate_endpoints(width):
        lower, upper = point - width * rng.random(point.shape), point + width * rng.random(point.shape)
        box = {X: lower[0], Y: lower[1], X_UPPER: upper[0], Y_UPPER: upper[1]}
        return [evaluate(endpoint, box)[is_defined] for endpoint in interval[:2]]

    for width in (0.01, 0.3, 3.0):
        lower, upper = evaluate_endpoints(width)
        assert not (lower > value[is_defined] + 1e-9).any()
        assert not (upper < value[is_defined] - 1e-9).any()
    for endpoint in evaluate_endpoints(0.0):
        np.testing.assert_allclose(endpoint, value[is_defined], rtol=1e-9, atol=1e-9)
