"""Traced Python functions match NumPy, and give the same fit as the equivalent formula in the model text."""

import math
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from posteriori import Model, ModelError
from posteriori.compiler.graph.node import make_placeholder
from posteriori.compiler.runtime.program import evaluate
from posteriori.modeling.translation.tracing import TRACEABLE_OPERATIONS, trace_function

DATA = {"t": [0.0, 1, 2, 3, 4], "y": [3.1, 1.7, 1.2, 0.6, 0.5]}
DECAY_TEMPLATE = "a ~ Normal(0, 5); k ~ HalfNormal(2); y ~ Normal({}, 0.2)"
UFUNC_ARGUMENTS = [[-3.5, -1, -0.4, -1e-9, 0, 1e-9, 0.3, 1, 2, 20], [2, -1, 3, 0, 0, 1, 0.3, -2.5, 0.5, 1]]


def trace_and_evaluate(function, *arguments):
    """Trace `function` into a graph, and evaluate the graph elementwise on one-dimensional `arguments`."""
    placeholders = [make_placeholder(("argument", index)) for index in range(len(arguments))]
    inputs = {placeholder: np.reshape(values, (-1, 1, 1)) for placeholder, values in zip(placeholders, arguments)}
    return evaluate(trace_function("f", function, (None,) * len(arguments))(*placeholders), inputs).ravel()


@pytest.mark.parametrize("name", sorted(TRACEABLE_OPERATIONS.keys() - {"where"}))
def test_traced_ufunc_matches_the_ufunc(name):
    ufunc = getattr(np, name, None) or getattr(special, name)
    arguments = UFUNC_ARGUMENTS[: ufunc.nin]
    atol = 1e-14 if name == "gammaln" else 0  # gammaln is zero at 1 and 2.
    with np.errstate(all="ignore"):
        assert_allclose(trace_and_evaluate(ufunc, *arguments), ufunc(*arguments), rtol=1e-12, atol=atol)


def test_where_loops_and_augmented_assignment_are_traced():
    def compute_piecewise(x):
        start = total = x
        for power in range(60):
            total += np.float64(0.01) * np.sin(total) ** power
        return np.where((x > 0) & ~(x > 2) | (x < -3), np.clip(total, None, 1.5), 2**start)

    x = np.linspace(-4, 4, 17)
    assert_allclose(trace_and_evaluate(compute_piecewise, x), [compute_piecewise(value) for value in x], rtol=1e-12)


def test_function_is_traced_once_and_fits_like_the_inline_formula(tmp_path):
    calls = []

    def compute_decay(t, size, rate=1.0):
        calls.append(t)
        return size * np.exp(-rate * t)

    path = tmp_path / "decay.model"
    path.write_text(DECAY_TEMPLATE.format("decay(t, a, rate=k)"))
    model = Model.read(path, functions={"decay": compute_decay, "half_life": lambda rate: np.log(2) / rate})
    traced = model.posterior(DATA)
    inline = Model.parse(DECAY_TEMPLATE.format("a * exp(-k * t)")).posterior(DATA)
    assert traced.steps == inline.steps
    assert traced.log_evidence == pytest.approx(inline.log_evidence)
    assert traced["half_life(k)"].median() == pytest.approx(inline["log(2) / k"].median())
    assert traced.predict("y", t=5).mean() == pytest.approx(inline.predict("y", t=5).mean())
    assert model.mle(DATA)["k"] == pytest.approx(traced.map()["k"], rel=0.01)
    assert len(calls) == 1
    with pytest.raises(ModelError, match=r"Call it as decay\(_, _, rate=_\)"):
        traced["decay(1, a)"]


def compute_log_or_zero(x):
    """Return log(x). The broad `except` clause must not hide the tracing error."""
    try:
        return math.log(x)
    except Exception:
        return 0.0


@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (lambda x: x if x > 0 else 0, "np.where"),
        (lambda x: max(x, 0), "np.maximum"),
        (lambda x: math.exp(x), "np.exp in place of math.exp"),
        (compute_log_or_zero, "np.exp in place of math.exp"),
        (lambda x: sum(range(x)), "fixed length"),
        (lambda x: np.asarray(x) ** 2, "elementwise"),
        (lambda x: x[0], "elementwise"),
        (lambda x: np.sum(x), "np.sum"),
        (np.add.reduce, "add.reduce"),
        (lambda x: np.exp(x, out=x), "out="),
        (special.j0, "j0, which cannot be traced"),
        (lambda x: ~x, "invert"),
        (lambda x: (x > 0) + (x > 1), r"a \| b"),
        (lambda x: x * np.ones(3), "pass columns"),
        (lambda x: (x, x), "returns a value of type tuple"),
        (lambda x: None, "returns None"),
        (lambda x: x.mean(), "AttributeError"),
        (lambda x, y: x, "missing 1 required"),
    ],
)
def test_untraceable_function_raises_with_the_line_and_the_fix(function, pattern):
    with pytest.raises(ModelError, match=f"(?s)line 2: the function f .*{pattern}"):
        Model.parse("m ~ Normal(0, 1)\ny ~ Normal(f(m), 1)", functions={"f": function})


def test_scipy_stats_call_raises_with_the_scipy_special_equivalent():
    with pytest.raises(ModelError, match=r"(?s)scipy.stats.*scipy.special: ndtr\(x\) for norm.cdf"):
        Model.parse(DECAY_TEMPLATE.format("a * f(k * t)"), functions={"f": lambda t: stats.norm.cdf(t)})


@pytest.mark.parametrize("functions", [[np.exp], {"exp": np.exp}, {"Normal": np.exp}, {"f": 3}, {"a b": np.exp}])
def test_invalid_functions_argument_raises(functions):
    with pytest.raises(ModelError):
        Model.parse("m ~ Normal(0, 1)", functions=functions)


def test_models_may_bind_the_same_name_to_different_functions():
    models = [Model.parse("m ~ Normal(1, 1); y = f(m)", {"f": partial(np.multiply, factor)}) for factor in (2, 3)]
    assert [model.posterior()["y"].mean() for model in models] == [2, 3]
