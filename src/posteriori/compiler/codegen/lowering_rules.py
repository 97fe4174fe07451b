"""The tables of lowering rules, which translate each graph operation to LLVM IR.

A graph that contains an operation with no rule is not compiled, and NumPy evaluates that operation.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from posteriori.compiler.codegen import elementary, linalg, special
from posteriori.compiler.codegen.emit_context import (
    MAX_UNROLLED_STEPS,
    ElementIndex,
    EmitContext,
    iterate_indices,
    ravel_index,
)
from posteriori.compiler.codegen.ir import (
    INTEGER,
    IntegerOperand,
    Value,
    call_intrinsic,
    multiply_add,
    select,
    wrap_c_function,
)
from posteriori.compiler.graph.linalg import MAX_NATIVE_QR_COLUMNS
from posteriori.compiler.graph.node import Node
from posteriori.compiler.graph.plates import Plate

_GIVENS_OPS = ("partial_qr", "qr_r", "stacked_qr_r")
# A scan state below this magnitude is flushed to zero, because arithmetic on subnormal numbers is very slow.
MIN_SCAN_STATE_MAGNITUDE = 1e-300


def get_value_operands(node: Node) -> tuple[Node, ...]:
    """Return the arguments whose values are read, omitting one that only identifies a plate."""
    return node.args[:-1] if node.op in ("broadcast_plate", "to_rows", "segment_sum", "scan") else node.args


def count_element_steps(node: Node) -> int:
    """Return the number of iterations over elements that one row of `node` takes."""
    if node.op in ("dot", "sum_elements", "max_elements"):
        return node.size * node.args[0].shape[-1]
    if node.op in _GIVENS_OPS:
        return 2 * node.args[0].size * (node.attr or node.shape[1]) + MAX_UNROLLED_STEPS  # always a loop
    return node.size * node.shape[0] if node.op in ("cholesky", "upper_inverse") else node.size


def _emit_minimum(a: Value, b: Value) -> Value:
    """Return the minimum, propagating NaN from either argument as NumPy does."""
    return select(b.is_nan(), b, elementary.clamp_max(a, b))


def _emit_maximum(a: Value, b: Value) -> Value:
    """Return the maximum, propagating NaN from either argument as NumPy does."""
    return select(b.is_nan(), b, elementary.clamp_min(a, b))


class ElementwiseRule(NamedTuple):
    """The emitter of an elementwise operation, which takes and returns vectors, and its cost."""

    emit: Callable[..., Value]
    cost: int = 1  # approximate, in additions; it determines how work is divided among threads


ELEMENTWISE_RULES = {
    "add": ElementwiseRule(operator.add),
    "sub": ElementwiseRule(operator.sub),
    "mul": ElementwiseRule(operator.mul),
    "div": ElementwiseRule(operator.truediv, 5),
    "neg": ElementwiseRule(operator.neg),
    "multiply_no_nan": ElementwiseRule(lambda weight, x: select(weight.equals(0), 0.0, weight * x), 2),
    "power": ElementwiseRule(special.power, 35),
    "square": ElementwiseRule(lambda x: x * x),
    "sqrt": ElementwiseRule(lambda x: call_intrinsic("sqrt", x), 8),
    "exp": ElementwiseRule(elementary.exp, 12),
    "log": ElementwiseRule(elementary.log, 15),
    "expm1": ElementwiseRule(elementary.expm1, 12),
    "log1p": ElementwiseRule(elementary.log1p, 20),
    "logistic": ElementwiseRule(elementary.logistic, 15),
    "softplus": ElementwiseRule(elementary.softplus, 25),
    "logaddexp": ElementwiseRule(elementary.logaddexp, 25),
    "log_exponential_cdf": ElementwiseRule(elementary.log_exponential_cdf, 70),
    "log_near_one": ElementwiseRule(elementary.log_near_one, 20),
    "abs": ElementwiseRule(abs),
    "floor": ElementwiseRule(lambda x: call_intrinsic("floor", x)),
    "sin": ElementwiseRule(wrap_c_function("sin"), 200),
    "cos": ElementwiseRule(wrap_c_function("cos"), 200),
    "tan": ElementwiseRule(wrap_c_function("tan"), 200),
    "atan": ElementwiseRule(wrap_c_function("atan"), 200),
    "tanh": ElementwiseRule(elementary.tanh, 20),
    "minimum": ElementwiseRule(_emit_minimum),
    "maximum": ElementwiseRule(_emit_maximum),
    "less": ElementwiseRule(lambda a, b: select(a < b, 1.0, 0.0)),
    "less_equal": ElementwiseRule(lambda a, b: select(a <= b, 1.0, 0.0)),
    "equal": ElementwiseRule(lambda a, b: select(a.equals(b), 1.0, 0.0)),
    "where": ElementwiseRule(lambda condition, if_true, if_false: select(condition.equals(0), if_false, if_true)),
    "lgamma": ElementwiseRule(special.lgamma, 70),
    "digamma": ElementwiseRule(special.digamma, 70),
    "trigamma": ElementwiseRule(special.trigamma, 70),
    "log_rising": ElementwiseRule(special.log_rising, 200),
    "log_ndtr": ElementwiseRule(special.log_ndtr, 60),
}


def emit_row_index(context: EmitContext, index: Node, row: IntegerOperand, plate: Plate | None) -> Value:
    """Return `index` as a valid row of the nonempty `plate`. Negative values count from the end; others are clamped."""
    length = context.get_plate_length(plate)
    row_index = context.read(index, (), row).truncate_to_integer()
    return call_intrinsic("umin", select(row_index < 0, row_index + length, row_index), length - 1)


def _emit_take(context: EmitContext, node: Node, index: ElementIndex, row: IntegerOperand) -> Value:
    """Read the indexed element, clamping the index as the NumPy implementation does."""
    x, index_node = node.args
    last_index = x.shape[0] - 1
    if index_node.scalar_value is not None:
        return context.read(
            x, (int(min(index_node.scalar_value, last_index)) if index_node.scalar_value > 0 else 0, *index), row
        )
    index_value = context.read(index_node, (), row)
    return context.read(
        x,
        (elementary.clamp_max(select(index_value > 0, index_value, 0.0), last_index).cast("fptosi", INTEGER), *index),
        row,
    )


def _emit_reshape(context: EmitContext, node: Node, index: ElementIndex, row: IntegerOperand) -> Value:
    (x,) = node.args
    if [length for length in x.shape if length != 1] == [length for length in node.shape if length != 1]:
        nontrivial_indices = (axis_index for axis_index, length in zip(index, node.shape) if length != 1)
        return context.read(x, tuple(0 if length == 1 else next(nontrivial_indices) for length in x.shape), row)
    flat_index = ravel_index(index, node.shape)
    source_index = [flat_index // math.prod(x.shape[axis + 1 :]) % length for axis, length in enumerate(x.shape)]
    return context.read(x, tuple(source_index), row)


def _emit_slice_block(context: EmitContext, node: Node, index: ElementIndex, row: IntegerOperand) -> Value:
    return context.read(
        node.args[0], tuple(axis_index + start for axis_index, (start, _) in zip(index, node.attr)), row
    )


def _emit_lag(context: EmitContext, node: Node, index: ElementIndex, row: IntegerOperand) -> Value:
    x, initial_value = node.args
    if not isinstance(row, Value):
        return context.read(x, index, row - 1) if row else context.read(initial_value, index, 0)
    return select(
        row > 0, context.read(x, index, call_intrinsic("smax", row - 1, 0)), context.read(initial_value, index, 0)
    )


# A lowering rule that returns one element of a node in one row.
ElementRule = Callable[[EmitContext, Node, ElementIndex, IntegerOperand], Value]

# Operations that only map an index to an element of an argument, and need no storage.
VIEW_RULES: dict[str, ElementRule] = {
    "broadcast_plate": lambda context, node, index, row: context.read(node.args[0], index, row),
    "broadcast_shape": lambda context, node, index, row: context.read(node.args[0], index, row),
    "reshape": _emit_reshape,
    "transpose": lambda context, node, index, row: context.read(node.args[0], (*index[:-2], index[-1], index[-2]), row),
    "take": _emit_take,
    "slice_block": _emit_slice_block,
    "lag": _emit_lag,
    "flip": lambda context, node, index, row: context.read(
        node.args[0], index, context.get_plate_length(node.plate) - 1 - row
    ),
    "gather": lambda context, node, index, row: context.read(
        node.args[0], index, emit_row_index(context, node.args[1], row, node.args[0].plate)
    ),
    "to_rows": lambda context, node, index, row: context.read(node.args[0], (row, *index), 0),
    "to_vector": lambda context, node, index, row: context.read(node.args[0], index[1:], index[0]),
}


def _make_element_reduction_rule(
    identity: float, initialize: Callable[..., Value], step: Callable[..., Value]
) -> ElementRule:
    """Return the rule of a reduction over the last element axis.

    A short reduction is unrolled as `initialize(*terms)` followed by `step(*terms, accumulator)`. A long or empty one
    is a loop that starts from `identity`.
    """

    def emit_reduction(context: EmitContext, node: Node, index: ElementIndex, row: IntegerOperand) -> Value:
        def read_terms(k: IntegerOperand) -> list[Value]:
            return context.function.promote_operands(
                *(context.read(arg, (*index, k), row) for arg in node.args), is_vector=True
            )

        length = node.args[0].shape[-1]
        if not 0 < length <= MAX_UNROLLED_STEPS:
            return context.function.emit_fold(
                0, length, identity, lambda accumulator, k: step(*read_terms(k), accumulator)
            )
        result = initialize(*read_terms(0))
        for k in range(1, length):
            result = step(*read_terms(k), result)
        return result

    return emit_reduction


def _emit_stack_element(context: EmitContext, node: Node, index: ElementIndex, row: IntegerOperand) -> Value:
    assert isinstance(index[0], int), "a stack with a run-time index must be stored in a buffer"
    return context.read(node.args[index[0]], index[1:], row)


# Operations whose elements can be computed independently of each other.
FORMULA_RULES: dict[str, ElementRule] = {
    "sum_elements": _make_element_reduction_rule(0.0, lambda x: x, operator.add),
    "max_elements": _make_element_reduction_rule(-math.inf, lambda x: x, _emit_maximum),
    "dot": _make_element_reduction_rule(0.0, operator.mul, multiply_add),
    "stack": _emit_stack_element,
}


def _emit_stack(context: EmitContext, node: Node, row: IntegerOperand) -> None:
    for i, arg in enumerate(node.args):
        for index in iterate_indices(context.function, arg.shape, arg.size):
            context.write(node, (i, *index), row, context.read(arg, index, row))


def _emit_concatenate(context: EmitContext, node: Node, row: IntegerOperand) -> None:
    start = 0
    for arg in node.args:
        for index in iterate_indices(context.function, (arg.shape[0], *node.shape[1:]), node.size):
            context.write(node, (index[0] + start, *index[1:]), row, context.read(arg, index, row))
        start += arg.shape[0]


def _emit_cumsum(context: EmitContext, node: Node, row: IntegerOperand) -> None:
    for index in iterate_indices(context.function, node.shape[:-1], node.size):

        def emit_step(accumulator: Value, k: Value, index: ElementIndex = index) -> Value:
            total = accumulator + context.read(node.args[0], (*index, k), row)
            context.write(node, (*index, k), row, total)
            return total

        context.function.emit_fold(0, node.shape[-1], 0.0, emit_step)


def _emit_cumsum_rows(context: EmitContext, node: Node, row: IntegerOperand) -> None:
    """Add one row to the running sum. If only one row is buffered, the buffer still holds the previous total."""
    if isinstance(row, Value):
        has_previous_row, previous_row = row > 0, call_intrinsic("smax", row - 1, 0)
    for index in iterate_indices(context.function, node.shape, node.size):
        value = context.read(node.args[0], index, row)
        context.write(
            node,
            index,
            row,
            select(has_previous_row, context.read(node, index, previous_row), 0.0) + value if row else value,
        )


def _emit_scan(context: EmitContext, node: Node, row: IntegerOperand) -> None:
    """Emit one iteration of a scan. The state is read from the outputs of the previous row."""
    body, function = node.attr, context.function
    values = {leaf: context.read(arg, (), row) for leaf, arg in zip(body.leaves, node.args)}
    assert isinstance(row, Value), "a scan lies on a plate"
    for k, leaf in enumerate(body.leaves[: body.state_count]):
        state = context.read(node, (k,), call_intrinsic("smax", row - 1, 0))
        values[leaf] = select(row > 0, select(abs(state) < MIN_SCAN_STATE_MAGNITUDE, 0.0, state), values[leaf])

    def get_value(body_node: Node) -> Value:
        return values[body_node] if body_node in values else function.as_value(float(body_node.attr))

    for operation_node in body.operation_nodes:
        values[operation_node] = ELEMENTWISE_RULES[operation_node.op].emit(
            *function.promote_operands(*map(get_value, operation_node.args), is_vector=True)
        )
    for k, output in enumerate(body.outputs):
        context.write(node, (k,), row, get_value(output))


# Operations that write all the elements of one row to a buffer.
BUFFER_RULES: dict[str, Callable[[EmitContext, Node, IntegerOperand], None]] = {
    "stack": _emit_stack,
    "concatenate": _emit_concatenate,
    "cumsum": _emit_cumsum,
    "cumsum_rows": _emit_cumsum_rows,
    "scan": _emit_scan,
    "cholesky": linalg.emit_cholesky,
    "upper_inverse": linalg.emit_upper_inverse,
    "partial_qr": linalg.emit_partial_qr,
    "qr_r": linalg.emit_qr_r,
}


class ReductionRule(NamedTuple):
    """A reduction over rows: its identity element, its native step and its NumPy merge function."""

    identity: float
    step: Callable[[Value, Value], Value]
    merge: np.ufunc  # combines the results of two ranges of rows


ROW_REDUCTION_RULES = {
    "sum_rows": ReductionRule(0.0, operator.add, np.add),
    "max_rows": ReductionRule(-math.inf, _emit_maximum, np.maximum),
    "segment_sum": ReductionRule(0.0, operator.add, np.add),
}

ROW_REDUCTION_OPS = {*ROW_REDUCTION_RULES, "stacked_qr_r"}  # `stacked_qr_r` has no merge function

_SUPPORTED_OPS = {*ELEMENTWISE_RULES, *VIEW_RULES, *FORMULA_RULES, *BUFFER_RULES, *ROW_REDUCTION_OPS}


def has_lowering_rule(node: Node) -> bool:
    """Return True if `node` can be compiled with its particular arguments."""
    if node.op == "scan":
        return all(body_node.op in ELEMENTWISE_RULES for body_node in node.attr.operation_nodes)
    if node.op in _GIVENS_OPS:
        return node.shape[1] <= MAX_NATIVE_QR_COLUMNS
    if node.op in ("take", "gather", "segment_sum") and node.args[1].shape:
        return False
    return node.op in _SUPPORTED_OPS and not (node.op == "segment_sum" and node.args[1].placeholders)


def estimate_node_cost(node: Node) -> int:
    """Return the approximate cost of one row of `node` at one point, in additions."""
    if node.op == "scan":
        return sum(map(estimate_node_cost, node.attr.operation_nodes)) + node.size
    return count_element_steps(node) * (ELEMENTWISE_RULES[node.op].cost if node.op in ELEMENTWISE_RULES else 1)
