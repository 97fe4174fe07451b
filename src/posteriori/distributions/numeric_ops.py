"""Graph operations that evaluate a formula repeatedly: root finding by bisection, and summation over integers."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from posteriori.compiler.graph.array_ops import ensure_trailing_axes
from posteriori.compiler.graph.node import (
    Node,
    Operation,
    add_operation,
    infer_plate,
    make_node,
    make_placeholder,
    walk_graph,
)
from posteriori.compiler.graph.traits import SMOOTH
from posteriori.compiler.runtime.program import Interpreter
from posteriori.numerics.gamma_functions import apply_in_chunks
from posteriori.numerics.incomplete_gamma_beta import bisect
from posteriori.utils.arrays import Array

# Maximum number of terms in a sum over integers. A longer sum would take minutes, so it evaluates to NaN.
MAX_SUM_TERMS = 1e8
# Number of terms of a sum evaluated at once. It trades the size of temporary arrays against interpreter overhead.
_TERMS_PER_CHUNK = 1 << 15
# Lower bound on the log-sum-exp shift, which keeps it finite when every term is minus infinity.
_MIN_LOG_SHIFT = -1e300


class BisectionProblem(NamedTuple):
    """The equation `residual = 0`, to be solved for the placeholder `variable`."""

    residual: Node
    variable: Node
    inputs: tuple[Node, ...]  # the maximal subexpressions of `residual` that do not depend on `variable`
    is_integer: bool


def _evaluate_bisection(low: Array, high: Array, *arguments: Any) -> Array:
    *values, problem = arguments
    interpreter = Interpreter([problem.residual], [*problem.inputs, problem.variable])
    low = ensure_trailing_axes(low) + np.zeros((*problem.variable.shape, 1, 1, 1))
    low, high, _ = np.broadcast_arrays(low, high, interpreter([*values, low])[0])
    return bisect(lambda x: interpreter([*values, x])[0], low, high, problem.is_integer)


def _make_bisection_node(low: Node, high: Node, *arguments: Any) -> Node:
    *args, problem = arguments
    broadcast_shapes = [arg.shape for arg, original in zip(args, problem.inputs) if not original.shape]
    shape = np.broadcast_shapes(problem.variable.shape, low.shape, high.shape, *broadcast_shapes)
    return make_node("bisection", (low, high, *args), infer_plate(low, high, *args), shape, problem)


add_operation(
    "bisection",
    Operation(_evaluate_bisection, _make_bisection_node, lambda low, high, *_: (low[0], high[1]), traits=SMOOTH),
)


def build_bisection(
    build_residual: Callable[[Node], Node | None], low: Node, high: Node, is_integer: bool = False
) -> Node | None:
    """Return a node for the smallest x in [low, high] at which the increasing `build_residual(x)` is nonnegative.

    The search is over the integers if `is_integer`. The result is None if `build_residual` returns None.
    """
    variable = make_placeholder("sought")
    formula = build_residual(variable)
    if formula is not None and (formula.shape or formula.plate):
        variable = make_placeholder("sought", formula.plate, formula.shape)
        formula = build_residual(variable)
    if formula is None:
        return None
    subexpressions = walk_graph([formula], lambda node: variable in node.placeholders)
    inputs = tuple(node for node in subexpressions if variable not in node.placeholders and node.op != "constant")
    return _make_bisection_node(low, high, *inputs, BisectionProblem(formula, variable, inputs, is_integer))


def make_log_sum(name: str, build_term: Callable[..., Node], parameter_count: int) -> Callable[..., Array]:
    """Return the function (first, last, *parameters) -> logsumexp of `build_term(k, *parameters)`, k = first..last.

    The terms are log probabilities, so the result is clipped at 0.
    """

    @cache
    def get_interpreter() -> Interpreter:
        placeholders = [make_placeholder((name, i)) for i in range(parameter_count + 1)]
        return Interpreter([build_term(*placeholders)], placeholders)

    def evaluate_sum(first: Array, last: Array, *parameters: Array) -> Array:
        lengths = last - first + 1
        log_sums = np.where(lengths <= MAX_SUM_TERMS, -math.inf, math.nan)
        summed_count = 0
        while (active_indices := np.flatnonzero((lengths > summed_count) & ~np.isnan(log_sums))).size:
            chunk_size = int(
                min(max(_TERMS_PER_CHUNK // active_indices.size, 1), lengths[active_indices].max() - summed_count)
            )
            k = first[active_indices] + np.arange(summed_count, summed_count + chunk_size).reshape(-1, 1, 1)
            terms = np.where(
                k <= last[active_indices],
                get_interpreter()([k, *(p[active_indices] for p in parameters)])[0],
                -math.inf,
            )
            shift = np.maximum(terms.max(0), _MIN_LOG_SHIFT)
            log_sums[active_indices] = np.logaddexp(
                log_sums[active_indices], (shift + np.log(np.exp(terms - shift).sum(0)))[0]
            )
            summed_count += chunk_size
        return np.minimum(log_sums, 0.0)

    return partial(apply_in_chunks, evaluate_sum)
