"""Evaluation of a factor times the indicator of a region, averaged over weighted points at many thresholds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from posteriori.compiler.graph.elementwise import exp, where
from posteriori.compiler.graph.node import OPERATIONS, Node, make_placeholder, substitute, walk_graph
from posteriori.compiler.graph.plates import make_internal_plate
from posteriori.compiler.runtime.program import DataContext, Interpreter, Program, select_batch
from posteriori.inference.queries.weighted_points import PointChunk, WeightedPoints
from posteriori.modeling.problem.problem import Constraint
from posteriori.numerics.segments import sum_segments
from posteriori.utils.arrays import Array

THRESHOLD = make_placeholder("threshold")  # the argument of a cdf, a density or a quantile function
# The minimum number of values per call that amortizes the overhead of a compiled program.
MIN_COMPILED_ELEMENTS = 2000
_ROW_PLATE = make_internal_plate("integrand rows")


class Integrand:
    """exp(log_factor) within the constraints and zero outside, as a function of `THRESHOLD`.

    Subexpressions that do not depend on the threshold are evaluated once and reused for every threshold.
    """

    def __init__(self, log_factor: Node, constraints: Sequence[Constraint], keeps_nan: bool) -> None:
        self._keeps_nan = keeps_nan
        root = exp(log_factor)
        for constraint in constraints:
            root = where(constraint.indicator, root, 0)
        nodes = walk_graph([root], lambda node: THRESHOLD in node.placeholders)
        self._invariants = [node for node in nodes if THRESHOLD not in node.placeholders and node.op != "constant"]
        inputs = [*self._invariants, THRESHOLD]
        self._interpreter = Interpreter([root], inputs)
        self._program: Program | None = None
        self._has_element_axes = any(node.shape for node in nodes)
        operations = [node for node in self._interpreter.nodes if node.args]
        if not self._has_element_axes and all(OPERATIONS[node.op].is_elementwise for node in operations):
            placeholders = [
                make_placeholder(("integrand", index), _ROW_PLATE, (), node.bounds) for index, node in enumerate(inputs)
            ]
            self._program = Program([substitute(root, dict(zip(inputs, placeholders)))], placeholders)

    def _evaluate(self, invariants: list[Array], thresholds: Array) -> Array:
        """Return values that broadcast to (threshold_count, row_count, point_count, column_count)."""
        shape = np.broadcast_shapes(thresholds.shape[1:], *(values.shape[-3:] for values in invariants))
        if self._program and shape[0] == 1 and len(thresholds) * math.prod(shape) >= MIN_COMPILED_ELEMENTS:
            data = DataContext({}, {_ROW_PLATE: len(thresholds)})  # the thresholds use the otherwise empty row axis
            return self._program(data, [*invariants, thresholds[:, 0]])[0][:, None]
        if self._program and math.prod(shape) >= MIN_COMPILED_ELEMENTS:
            data = DataContext({}, {_ROW_PLATE: shape[0]})
            return np.stack([self._program(data, [*invariants, threshold])[0] for threshold in thresholds])
        if self._has_element_axes:
            return np.stack([self._interpreter([*invariants, threshold])[0] for threshold in thresholds])
        return self._interpreter([*invariants, thresholds])[0]

    def average_over_points(
        self, points: WeightedPoints, data: DataContext, thresholds: Array, with_error: bool
    ) -> tuple[Array, Array]:
        """Return the weighted averages and their absolute errors, which are zero unless `with_error`.

        `thresholds` and both results have shape (threshold_count, row_count, batch_size). Unless `keeps_nan`, NaN
        values count as zero.
        """
        threshold_count, row_count, _ = thresholds.shape

        def evaluate_chunks() -> Iterator[tuple[PointChunk, list[Array]]]:
            for chunk, invariants in points.evaluate_nodes(self._invariants, data, threshold_count):
                values = self._evaluate(invariants, select_batch(thresholds[:, :, None], chunk.batch_indices))
                if not self._keeps_nan and values.size and np.isnan(values.min()):
                    values = np.where(np.isnan(values), 0.0, values)
                chunk_shape = values.shape[-2:]
                values = np.broadcast_to(values, (threshold_count, row_count, *chunk_shape))
                yield chunk, [values.reshape(threshold_count * row_count, *chunk_shape)]

        if with_error:
            mean, _, error, *_ = points.average_values(evaluate_chunks())
        else:
            mean, error = np.zeros((2, threshold_count * row_count, points.batch_size))
            for chunk, (values,) in evaluate_chunks():
                values = values if chunk.weights.all() else np.where(chunk.weights > 0, values, 0.0)
                column_sums = np.einsum("qi,nqi->ni", chunk.weights, values)
                mean += sum_segments(column_sums, chunk.batch_indices, points.batch_size)
        return mean.reshape(threshold_count, row_count, -1), error.reshape(threshold_count, row_count, -1)
