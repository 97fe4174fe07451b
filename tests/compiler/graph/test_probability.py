"""The stable logarithms of probabilities, compared with 1,000-digit decimal arithmetic."""

from decimal import Decimal, localcontext
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from posteriori.compiler.graph import elementwise
from posteriori.compiler.graph.analysis import prove_concavity
from posteriori.compiler.graph.autodiff import differentiate
from posteriori.compiler.graph.node import make_placeholder
from posteriori.compiler.graph.probability import log_complement, log_probability
from posteriori.compiler.runtime.program import Interpreter

T = make_placeholder("t")
G = make_placeholder("g", bounds=(5e-324, 1.0))
DECIMAL_FUNCTIONS = SimpleNamespace(
    exp=Decimal.exp, logistic=lambda t: 1 / (1 + (-t).exp()), tanh=lambda t: 1 - 2 / (1 + (2 * t).exp())
)
WIDE, MODERATE = (-800, -45, -1, 0.3, 45, 800), (-100, -45, -1, 0.3, 45, 100)
CASES = {
    "reciprocal": (lambda f, t, g: 1 / (1 + f.exp(-t)), WIDE),
    "ratio": (lambda f, t, g: f.exp(t) / (f.exp(t) + f.exp(g)), WIDE),
    "softmax": (lambda f, t, g: f.exp(t) / (1 + f.exp(t) + f.exp(g * t)), WIDE),
    "hill": (lambda f, t, g: g * f.exp(t) / (3 + g * f.exp(t)), WIDE),
    "tanh": (lambda f, t, g: (1 + f.tanh(t / 2)) / 2, WIDE),
    "tanh of a positive argument": (lambda f, t, g: f.tanh(f.exp(t)), (-100, -1, 2, 5)),
    "cloglog": (lambda f, t, g: 1 - f.exp(-f.exp(t)), (-800, -45, -1, 0.3, 6)),
    "loglog": (lambda f, t, g: f.exp(-g * f.exp(t)), (-800, -45, -1, 0.3, 7)),
    "guessing rate": (lambda f, t, g: g + (1 - g) / (1 + f.exp(-t)), WIDE),
    "guessing rate with cloglog": (lambda f, t, g: g + (1 - g) * (1 - f.exp(-f.exp(t))), (-800, -1, 6)),
    "product": (lambda f, t, g: f.logistic(t) * f.logistic(t + g), WIDE),
    "noisy or": (lambda f, t, g: 1 - (1 - f.logistic(t)) * (1 - f.logistic(t - g)), WIDE),
    "inclusion-exclusion": (
        lambda f, t, g: f.logistic(t) + f.logistic(t - g) - f.logistic(t) * f.logistic(t - g),
        WIDE,
    ),
    "mixture": (lambda f, t, g: g * f.logistic(t) + (1 - g) * f.logistic(t + 2), WIDE),
    "power": (lambda f, t, g: f.logistic(t) ** g, MODERATE),
    "square": (lambda f, t, g: f.logistic(t) ** 2, WIDE),
    "pooled test": (lambda f, t, g: 1 - (1 - f.logistic(t)) ** 5, MODERATE),
    "difference": (lambda f, t, g: f.logistic(t + g) - f.logistic(t), WIDE),
}


def evaluate_node(node, t):
    with np.errstate(all="ignore"):
        return Interpreter([node], [T, G])([np.full((1, 1, 1), float(t)), np.full((1, 1, 1), 0.25)])[0].item()


@pytest.mark.parametrize("is_complement", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_logarithm_and_derivative_match_decimal_arithmetic(name, is_complement):
    formula, arguments = CASES[name]
    node = (log_complement if is_complement else log_probability)(formula(elementwise, T, G))
    (derivative,) = differentiate(node, [T])
    step = Decimal("1e-20")
    for t in arguments:
        with localcontext(prec=900 if abs(t) > 100 else 300):
            values = [formula(DECIMAL_FUNCTIONS, Decimal(t) + offset, Decimal("0.25")) for offset in (0, step)]
            values = [1 - p if is_complement else p for p in values]
        with localcontext(prec=50):
            expected, shifted = ((+value).ln() for value in values)
        assert_allclose(evaluate_node(node, t), float(expected), rtol=1e-12, atol=1e-12)
        assert_allclose(evaluate_node(derivative, t), float((shifted - expected) / step), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", ["reciprocal", "tanh", "cloglog"])
def test_link_is_proved_log_concave(name):
    p = CASES[name][0](elementwise, T, G)
    assert prove_concavity(log_probability(p) + log_complement(p), [T]) == []


def test_complement_of_a_small_probability_keeps_relative_accuracy():
    p = G * elementwise.logistic(T)
    assert_allclose(evaluate_node(log_complement(p), -60), -0.25 * np.exp(-60), rtol=1e-12)
