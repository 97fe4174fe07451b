"""Helpers that evaluate the formulas of a distribution on arrays."""

import numpy as np

from posteriori import distributions
from posteriori.compiler.graph.node import make_placeholder
from posteriori.compiler.runtime.program import evaluate

X = make_placeholder("x")


def get_case_id(case):
    """Return the family name as the pytest id of a distribution, and an empty id for any other parameter."""
    return case.name if isinstance(case, distributions.Distribution) else ""


def evaluate_formula(formula, x, other_inputs=None):
    """Return `formula(X)` at each value of `x` as a flat array. `other_inputs` maps other leaves to values."""
    inputs = {leaf: np.reshape(value, (1, -1, 1)) for leaf, value in {X: x, **(other_inputs or {})}.items()}
    return np.broadcast_to(evaluate(formula(X), inputs).ravel(), np.size(x))


def evaluate_scalar(node):
    return evaluate(node).item()


def draw_samples(distribution, draw_count=20_000):
    return distribution.sample(np.random.default_rng(1), evaluate, (1, draw_count, 1)).ravel()
