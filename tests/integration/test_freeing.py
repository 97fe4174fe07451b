"""Tests that reference counting alone frees a posterior and its data, with no garbage collection.

All data are simulated.
"""

import gc
import weakref

import numpy as np
import pytest

from posteriori import Model
from posteriori.compiler.graph.node import make_data_leaf
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.input_keys import InputKey, InputKind
from posteriori.modeling.binding.prediction import make_columns
from tests.support.plates import ROW_PLATE

X, NOISE = np.random.default_rng(0).normal(size=(2, 30))
DATA = {"x": X, "y": X + NOISE, "g": ["a", "b", "c"] * 10}
ROW = {"x": 1.0, "y": 2.0, "g": "a"}
REGRESSION_MODEL = "s ~ HalfNormal(2); b ~ Normal(0, 2); y ~ Normal(b * x, s)"
MODELS = {
    "regression": REGRESSION_MODEL,
    "levels": "b ~ Normal(0, 2); a[g] ~ Normal(0, 1); y ~ StudentT(4, a[g] + b * (x - mean(x)), 1)",
    "state space": "z[row] ~ Normal(prev(z, 0) + x, 1); y ~ Normal(z, 1); b = z[-1]",
}


@pytest.fixture(autouse=True)
def disable_garbage_collector():
    gc.disable()
    yield
    gc.enable()


def test_binding_and_its_columns_live_exactly_as_long_as_its_data_context():
    binding = Binding(make_columns(DATA))
    weak_references = [weakref.ref(item) for item in (binding, *binding.columns.values())]
    data_context = binding.data
    del binding
    assert (data_context.evaluate(make_data_leaf(InputKey(InputKind.COLUMN, "x"), ROW_PLATE)).ravel() == X).all()
    del data_context
    assert not any(reference() for reference in weak_references)


@pytest.mark.parametrize("update_count", [0, 1, 3])
@pytest.mark.parametrize("text", MODELS.values(), ids=MODELS)
def test_posterior_is_freed_with_its_marginals(text, update_count):
    posterior = Model.parse(text).posterior(DATA)
    for _ in range(update_count):
        posterior = posterior.update(ROW)
    marginals = posterior["b"], posterior.predict("y", {"x": 1.0, "g": "b"})
    assert np.isfinite([marginal.mean() for marginal in marginals]).all()
    weak_references = [
        weakref.ref(item)
        for item in (posterior._core, posterior._core.binding, posterior._core.state.points, *marginals)
    ]
    del posterior, marginals
    assert not any(reference() for reference in weak_references)
