"""Checks after a fit for floating-point rounding in the log density that an engine's error estimate cannot detect."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.array_ops import reduce_max, sum_elements
from posteriori.compiler.graph.elementwise import absolute, less, less_equal, maximum, square
from posteriori.compiler.graph.linalg import diagonal, upper_inverse
from posteriori.compiler.graph.node import SMALLEST_POSITIVE, Node, walk_graph
from posteriori.compiler.runtime.program import Program
from posteriori.errors import EngineFailure
from posteriori.inference.engines.dispatch import BatchSolution
from posteriori.inference.queries.weighted_points import WeightedPoints
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.numerics.segments import EPSILON
from posteriori.utils.arrays import Array

# A difference counts as lost to rounding if it is below this multiple of the rounding error of its operands.
MIN_ROUNDING_ERROR_MULTIPLE = 64
# The posterior probability of such a loss that is tolerated, as a fraction of the error bound of the fit.
MAX_ROUNDED_MASS_FRACTION = 0.1
# The number of resampled points at which a matrix is factorized again, which bounds the time of the check.
MATRIX_CHECK_POINT_COUNT = 64
# The backward error of a QR factorization relative to the column norms, with a margin for its growth with the rows.
QR_BACKWARD_ERROR = 2 * EPSILON
# The condition number of the data below which rounding is negligible relative to the tolerance of any numerical engine.
MAX_UNCHECKED_CONDITION_NUMBER = 1e3
# The error in posterior sds above which first-order perturbation theory no longer bounds a least-squares solution.
MAX_CONDITIONING_ERROR = 1.0

_ROUNDED_PROBABILITY_FAILURE = EngineFailure(
    "a probability in the likelihood rounds to 0 or 1 where the posterior has mass, and its formula has no known "
    "stable logarithm",
    "Write the probability with logistic, exp, products and complements, or rescale the outlying predictors.",
    is_final=True,
)
_SINGULAR_MATRIX_FAILURE = EngineFailure(
    "a covariance matrix is singular to within rounding error where the posterior has mass",
    "The data may have no noise. Add a small constant to the diagonal, or bound the noise sd away from 0.",
    is_final=True,
)
_ILL_CONDITIONED_FAILURE = EngineFailure(
    "some predictors are collinear, and the priors of their coefficients are too wide to separate them in double "
    "precision",
    "Remove a collinear term, or narrow the priors.",
    is_final=True,
)


class _RoundingIndicator(NamedTuple):
    """A scalar that is 1 at the points where a term of the log density has lost its precision to rounding."""

    node: Node
    failure: EngineFailure


def check_rounding(solution: BatchSolution, conditioning: tuple[Node, Node, Node] | None) -> None:
    """Widen `solution.error_bound` to cover rounding, and record a failure where no bound can cover it.

    `conditioning` is the result of `build_conditioning` for an eliminated linear-Gaussian block, if there is one.
    """
    if not solution.point_blocks:
        return
    unconstrained = solution.unconstrained
    for node, failure in unconstrained.get_or_build("rounding indicators", lambda: _build_indicators(unconstrained)):
        points = WeightedPoints(solution)
        if failure is _SINGULAR_MATRIX_FAILURE:
            points = points.resample_points(MATRIX_CHECK_POINT_COUNT)
        probabilities = points.average_nodes([node], solution.target.data).mean[0]
        _record_failures(solution, probabilities > MAX_ROUNDED_MASS_FRACTION * solution.error_bound, failure)
    if conditioning:
        condition_number, residual_norm, data_condition_number = conditioning
        if (
            condition_number.placeholders
            and data_condition_number.scalar_value is None
            and solution.target.data.evaluate(data_condition_number).max() < MAX_UNCHECKED_CONDITION_NUMBER
        ):
            return
        errors = _estimate_conditioning_error(condition_number, residual_norm, solution)
        solution.error_bound = np.fmax(solution.error_bound, errors)
        _record_failures(solution, errors > MAX_CONDITIONING_ERROR, _ILL_CONDITIONED_FAILURE)


def _record_failures(solution: BatchSolution, has_failed: Array, failure: EngineFailure) -> None:
    for batch_index in np.flatnonzero(has_failed).tolist():
        if failure is _ROUNDED_PROBABILITY_FAILURE or batch_index not in solution.failures:
            solution.failures[batch_index] = [("", failure)]


def _build_indicators(unconstrained: UnconstrainedProblem) -> list[_RoundingIndicator]:
    """Return an indicator for each weighted `log(1 - p)` that has no stable form, and for each factorized matrix."""
    nodes = [
        node for node in walk_graph([unconstrained.log_density], lambda node: node.placeholders) if node.placeholders
    ]
    weights = {node.args[1]: absolute(node.args[0]) for node in nodes if node.op == "multiply_no_nan"}
    log_weights = {node.args[0]: weight for node, weight in weights.items() if node.op == "log"}
    threshold = MIN_ROUNDING_ERROR_MULTIPLE * EPSILON
    indicators = []
    for node in nodes:
        if node.op == "log1p" and node.args[0].op == "neg" and node in weights:
            p = node.args[0].args[0]
            is_rounded = less(0, weights[node]) * less(1 - p, threshold)
            if p in log_weights:  # near 0, a sum cancels and any other form underflows
                limit = threshold if p.op in ("add", "sub") else SMALLEST_POSITIVE / EPSILON
                is_rounded = maximum(is_rounded, less(0, log_weights[p]) * less(p, limit))
            if is_rounded.placeholders:
                indicators.append(_RoundingIndicator(reduce_max(is_rounded), _ROUNDED_PROBABILITY_FAILURE))
        elif node.op == "cholesky" and node.args[0].op not in ("stack", "reshape"):
            # An element's variance times its precision is the ratio of its marginal to its conditional variance.
            variance_ratios = diagonal(node.args[0]) * sum_elements(square(upper_inverse(node)))
            is_regular = less_equal(variance_ratios, 1 / threshold)
            indicators.append(_RoundingIndicator(reduce_max(1 - is_regular), _SINGULAR_MATRIX_FAILURE))
    return indicators


def _estimate_conditioning_error(condition_number: Node, residual_norm: Node, solution: BatchSolution) -> Array:
    """Return the rounding error of a least-squares solution in posterior sds, with shape (batch_size,).

    The first-order bound is `backward_error * condition_number * (1 + residual_norm)` (Wedin, 1973). It is evaluated at
    the point of largest weight.
    """
    unconstrained, target = solution.unconstrained, solution.target

    def build_program() -> tuple[Node, Program | None]:
        remaining_nodes = {variable.node for variable in unconstrained.source_problem.variables}
        # A residual whose scale was integrated out has a norm of about the square root of the row count.
        has_scale = residual_norm.placeholders <= remaining_nodes
        node = condition_number * (1 + residual_norm) if has_scale else condition_number
        is_evaluable = node.placeholders and node.placeholders <= remaining_nodes
        program = Program(unconstrained.to_coordinates([node]), unconstrained.inputs) if is_evaluable else None
        return node, program

    node, program = unconstrained.get_or_build("conditioning", build_program)
    errors = np.zeros(len(solution.error_bound))
    if not node.placeholders:
        errors += target.data.evaluate(node).ravel()
    for block in solution.point_blocks if program else ():
        assert program and block.discrete_values is not None
        weight_order = np.argsort(-block.weights.max(0))
        batch_indices, first_indices = np.unique(block.segment_ids[weight_order], return_index=True)
        columns = weight_order[first_indices]
        point_indices = block.weights[:, columns].argmax(0)[None, None]
        coordinates = np.take_along_axis(block.get_coordinates(columns), point_indices, 1)
        discrete_values = block.discrete_values[..., columns]
        if discrete_values.shape[1] > 1:
            discrete_values = np.take_along_axis(discrete_values, point_indices, 1)
        (values,) = program(target.data, target.build_inputs(coordinates, discrete_values), batch_indices)
        errors[batch_indices] = np.fmax(errors[batch_indices], values.ravel())
    if node is condition_number:
        row_counts = [target.data.plate_lengths[leaf.plate] for leaf in walk_graph([node]) if leaf.plate]
        errors *= 1 + math.sqrt(max(row_counts, default=1))
    return QR_BACKWARD_ERROR * np.where(np.isfinite(errors), errors, 0.0)
