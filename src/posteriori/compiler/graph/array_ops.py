"""Operations that broadcast, index, rearrange and reduce values along the element axes and the plate axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from posteriori.compiler.graph import intervals
from posteriori.compiler.graph.elementwise import equal, exp, log, multiply_no_nan
from posteriori.compiler.graph.node import (
    OPERATIONS,
    Bounds,
    Node,
    NodeLike,
    Operation,
    Shape,
    add_operation,
    as_node,
    constant,
    infer_plate,
    infer_shape,
    make_node,
    make_plate_indices,
    rebuild_node,
)
from posteriori.compiler.graph.plates import Plate, make_element_plate
from posteriori.compiler.graph.traits import (
    ADDITIVE,
    BILINEAR,
    DEFAULT_TRAITS,
    SELECTING,
    SMOOTH_CROSS_ROW,
    SMOOTH_POLYNOMIAL,
    RowAccess,
    Traits,
)
from posteriori.utils.arrays import Array

Builder = TypeVar("Builder", bound=Callable[..., Node])
# Index of the row axis of a value, whose shape is (*element_shape, row_count, point_count, batch_size).
PLATE_AXIS = -3
# Index of the last element axis of a value.
ELEMENT_AXIS = -4
# Traits of a max reduction, which is non-differentiable where two elements attain the maximum.
_MAXIMUM_TRAITS = SELECTING._replace(has_flat_regions=False, locate_break=lambda node: node.args[0] - node)


def register_operation(
    name: str,
    evaluate: Callable[..., Any],
    bounds_rule: Callable[..., Bounds] | None = None,
    pullback: Callable[[Node, Node, int], Node] | None = None,
    is_linear: bool = False,
    traits: Traits = DEFAULT_TRAITS,
) -> Callable[[Builder], Builder]:
    """Return a decorator that adds an operation to the operation table, with the decorated function as its constructor.

    The constructor takes the argument nodes, followed by the static attribute if there is one. It infers the plate and
    shape of the result and calls `make_node`, or returns a simpler equivalent node. An operation without a lowering
    rule in `codegen` is evaluated by NumPy.

    Parameters
    ----------
    name
        The unique name of the operation. It is hashed into the digests in saved files, so it must never change.
    evaluate
        The NumPy implementation. It takes arrays of shape `(*shape, row_count, point_count, batch_size)`, followed by
        the static attribute if there is one. A scalar constant is passed without any axes.
    bounds_rule
        Maps the `(lower, upper)` bounds of the arguments to those of the result. By default the result is unbounded.
    pullback
        `pullback(result, adjoint, argument_index)` returns the vector-Jacobian product as a node. Without it,
        differentiation raises `NoDerivativeError`.
    is_linear
        Whether the operation is linear in its first argument, and any other arguments are indices.
    traits
        The mathematical properties of the operation. The default declares none.

    Returns
    -------
    Callable
        A decorator that returns the constructor unchanged.

    Raises
    ------
    ValueError
        From the decorator, if `name` is already registered.
    """

    def register(build: Builder) -> Builder:
        add_operation(
            name, Operation(evaluate, build, bounds_rule, pullback=pullback, traits=traits, is_linear=is_linear)
        )
        return build

    return register


def _build_by_name(op: str, *args: Any) -> Node:
    """Build a node through the operation table, for a pullback that precedes the constructor that it needs."""
    return OPERATIONS[op].build(*args)


def ensure_trailing_axes(value: Any) -> Array:
    """Return `value` with the row, point and batch axes, which a scalar constant lacks."""
    return value if value.ndim >= 3 else np.reshape(value, (1, 1, 1))


def _evaluate_broadcast_plate(x: Array, rows: Array) -> Array:
    x = ensure_trailing_axes(x)
    return np.broadcast_to(x, (*x.shape[:PLATE_AXIS], rows.shape[PLATE_AXIS], *x.shape[-2:]))


@register_operation(
    "broadcast_plate",
    _evaluate_broadcast_plate,
    intervals.inherit_first,
    lambda result, adjoint, _: adjoint,
    is_linear=True,
    traits=SMOOTH_POLYNOMIAL,
)
def broadcast_plate(x: Node, rows: Node) -> Node:
    """Repeat `x` along the plate of `rows`, unless `x` already has a plate."""
    return x if x.plate else make_node("broadcast_plate", (x, rows), rows.plate, x.shape)


@register_operation(
    "broadcast_shape",
    lambda x, shape: np.broadcast_to(x, shape + ensure_trailing_axes(x).shape[PLATE_AXIS:]),
    intervals.inherit_first,
    lambda result, adjoint, _: adjoint,
    is_linear=True,
    traits=SMOOTH_POLYNOMIAL,
)
def broadcast_shape(x: Node, shape: Shape) -> Node:
    """Broadcast the element axes of `x` to `shape`."""
    return x if x.shape == shape else make_node("broadcast_shape", (x,), x.plate, shape, shape)


@register_operation("broadcast", lambda x: x, traits=SMOOTH_POLYNOMIAL)
def broadcast(x: NodeLike, plate: Plate | None, shape: Shape) -> Node:
    """Broadcast `x` to `shape` and, if it is not None, along `plate`."""
    x = broadcast_shape(as_node(x), shape)
    return broadcast_plate(x, make_plate_indices(plate)) if plate else x


@register_operation(
    "reshape",
    lambda x, shape: np.reshape(x, shape + ensure_trailing_axes(x).shape[PLATE_AXIS:]),
    intervals.inherit_first,
    lambda result, adjoint, _: _build_by_name("reshape", adjoint, result.args[0].shape),
    is_linear=True,
    traits=SMOOTH_POLYNOMIAL,
)
def reshape(x: Node, shape: Shape) -> Node:
    """Reshape the element axes of `x` in row-major order."""
    if x.op == "reshape":
        x = x.args[0]
    if x.op == "stack" and x.placeholders and len(shape) < 2 and x.shape != shape:
        return broadcast(stack(*list_elements(x)) if shape else list_elements(x)[0], x.plate, shape)
    return x if x.shape == shape else make_node("reshape", (x,), x.plate, shape, shape)


def expand_dims(x: Node) -> Node:
    """Append an element axis of length 1."""
    return reshape(x, (*x.shape, 1))


@register_operation(
    "transpose",
    lambda x: np.swapaxes(x, ELEMENT_AXIS, ELEMENT_AXIS - 1),
    intervals.inherit_first,
    lambda result, adjoint, _: _build_by_name("transpose", adjoint),
    is_linear=True,
    traits=SMOOTH_POLYNOMIAL,
)
def transpose(x: Node) -> Node:
    """Swap the last two element axes."""
    if x.op == "transpose":
        return x.args[0]
    return make_node("transpose", (x,), x.plate, (*x.shape[:-2], x.shape[-1], x.shape[-2]))


@register_operation(
    "stack",
    lambda *xs: np.stack(np.broadcast_arrays(*map(ensure_trailing_axes, xs))),
    intervals.union,
    lambda result, adjoint, i: _build_by_name("take", adjoint, i),
    traits=ADDITIVE,
)
def stack(*values: NodeLike) -> Node:
    """Broadcast `values` to one shape and stack them along a new first element axis."""
    nodes = [as_node(node) for node in values]
    shape = infer_shape(*nodes)
    return make_node(
        "stack", tuple(broadcast_shape(node, shape) for node in nodes), infer_plate(*nodes), (len(nodes), *shape)
    )


def _evaluate_take(x: Array, index: Array) -> Array:
    """Index the first axis of `x`. An index that is out of range is clipped, and NaN is read as 0."""
    if index.size == 1 and 0 <= index.item() < len(x):
        return x[int(index.item())]
    clipped_indices = np.nan_to_num(ensure_trailing_axes(index)).clip(0, len(x) - 1).astype(np.intp)
    return np.take_along_axis(x, clipped_indices.reshape((1,) * (x.ndim - 3) + clipped_indices.shape), 0)[0]


def _pull_back_take(result: Node, adjoint: Node, _: int) -> Node:
    x, index = result.args
    return multiply_no_nan(reshape(one_hot(index, x.shape[0]), (x.shape[0],) + (1,) * len(result.shape)), adjoint)


@register_operation(
    "take", _evaluate_take, intervals.inherit_first, _pull_back_take, is_linear=True, traits=SMOOTH_POLYNOMIAL
)
def take(x: Node, index: NodeLike) -> Node:
    """Return `x[index]` along the first element axis. The scalar `index` may vary by row or by point."""
    index = as_node(index)
    if index.scalar_value is not None and x.op == "stack" and 0 <= index.scalar_value < x.shape[0]:
        return broadcast(x.args[int(index.scalar_value)], x.plate, x.shape[1:])
    if x.op in ("exp", "logistic"):
        return rebuild_node(x, [take(x.args[0], index)])
    if index.scalar_value is not None and x.op in ("add", "sub", "neg") and any(arg.op == "stack" for arg in x.args):
        return rebuild_node(x, [take(broadcast_shape(arg, x.shape), index) for arg in x.args])
    if x.op == "broadcast_shape" and not x.args[0].shape:
        return broadcast(x.args[0], infer_plate(x, index), x.shape[1:])
    return make_node("take", (x, index), infer_plate(x, index), x.shape[1:])


def list_elements(x: Node) -> list[Node]:
    """Return the scalar elements of `x` in row-major order."""
    return [x] if not x.shape else [element for i in range(x.shape[0]) for element in list_elements(take(x, i))]


def remove_element_axes(x: Node) -> list[Node]:
    """Return nodes without element axes that together hold all the values of `x`.

    An array without a plate becomes one node on an element plate. An array on a plate becomes one node per element.
    """
    return (
        [to_rows(reshape(x, (x.size,)), make_plate_indices(make_element_plate(x.size)))]
        if x.shape and not x.plate
        else list_elements(x)
    )


def one_hot(index: Node, size: int) -> Node:
    """Return the vector of length `size` that is 1 at `index` and 0 elsewhere."""
    return equal(index, constant(np.arange(size)))


@register_operation(
    "sum_elements",
    lambda x: x.sum(ELEMENT_AXIS),
    intervals.sum_any_count,
    lambda result, adjoint, _: expand_dims(adjoint),
    is_linear=True,
    traits=SMOOTH_POLYNOMIAL,
)
def sum_elements(x: Node) -> Node:
    """Sum over the last element axis."""
    return make_node("sum_elements", (x,), x.plate, x.shape[:-1])


@register_operation(
    "max_elements",
    lambda x: x.max(ELEMENT_AXIS),
    intervals.inherit_first,
    lambda result, adjoint, _: _split_adjoint_among_ties(
        equal(result.args[0], expand_dims(result)), expand_dims(adjoint), True
    ),
    traits=_MAXIMUM_TRAITS,
)
def max_elements(x: Node) -> Node:
    """Return the maximum over the last element axis."""
    return make_node("max_elements", (x,), x.plate, x.shape[:-1])


def _split_adjoint_among_ties(is_maximum: Node, adjoint: Node, is_element_axis: bool) -> Node:
    """Divide the adjoint of a maximum equally among the elements or rows that attain it."""
    return multiply_no_nan(
        is_maximum, adjoint / (expand_dims(sum_elements(is_maximum)) if is_element_axis else sum_rows(is_maximum))
    )


@register_operation(
    "cumsum",
    lambda x: x.cumsum(ELEMENT_AXIS),
    intervals.sum_any_count,
    lambda result, adjoint, _: expand_dims(sum_elements(adjoint)) - _build_by_name("cumsum", adjoint) + adjoint,
    is_linear=True,
    traits=SMOOTH_POLYNOMIAL,
)
def cumsum(x: Node) -> Node:
    """Return the cumulative sum along the last element axis."""
    return make_node("cumsum", (x,), x.plate, x.shape)


def logsumexp(x: Node) -> Node:
    """Return log(sum(exp(x))) over the last element axis, shifted by the maximum to avoid overflow."""
    shift = max_elements(x)
    return shift + log(sum_elements(exp(x - expand_dims(shift))))


def _evaluate_dot(a: Array, b: Array) -> Array:
    """Compute the inner product, as one BLAS matrix product if a data matrix multiplies a vector without a plate."""
    for matrix, vector in ((a, b), (b, a)):
        if matrix.ndim == vector.ndim == 4 and matrix.shape[-2:] == (1, 1) and vector.shape[PLATE_AXIS] == 1:
            product = matrix[:, :, 0, 0].T @ vector.reshape(len(vector), -1)
            return product.reshape(-1, *vector.shape[-2:])
    return np.einsum("...knqb,...knqb->...nqb", a, b)


def _pull_back_dot(result: Node, adjoint: Node, arg_index: int) -> Node:
    return multiply_no_nan(expand_dims(adjoint) if adjoint.shape else adjoint, result.args[1 - arg_index])


@register_operation(
    "dot", _evaluate_dot, lambda a, b: intervals.sum_any_count(intervals.mul(a, b)), _pull_back_dot, traits=BILINEAR
)
def dot(a: Node, b: Node) -> Node:
    """Return the inner product over the last element axis, which must have equal lengths. The other axes broadcast."""
    return make_node("dot", (a, b), infer_plate(a, b), infer_shape(a, b)[:-1])


def matmul(a: Node, b: Node) -> Node:
    """Return the product of the matrix `a` and the vector or matrix `b`."""
    if len(b.shape) == 1:
        return dot(a, b)
    return dot(reshape(a, (*a.shape[:-1], 1, a.shape[-1])), transpose(b))


@register_operation(
    "sum_rows",
    lambda x: x.sum(PLATE_AXIS, keepdims=True),
    intervals.sum_any_count,
    lambda result, adjoint, _: adjoint,
    is_linear=True,
    traits=SMOOTH_CROSS_ROW,
)
def sum_rows(x: Node) -> Node:
    """Sum over the plate. A node without a plate is returned unchanged."""
    return make_node("sum_rows", (x,), None, x.shape) if x.plate else x


@register_operation(
    "max_rows",
    lambda x: x.max(PLATE_AXIS, keepdims=True, initial=-math.inf),
    intervals.inherit_first,
    lambda result, adjoint, _: _split_adjoint_among_ties(equal(result.args[0], result), adjoint, False),
    traits=_MAXIMUM_TRAITS._replace(row_access=RowAccess.ANY_ROW),
)
def max_rows(x: Node) -> Node:
    """Return the maximum over the plate. A node without a plate is returned unchanged."""
    return make_node("max_rows", (x,), None, x.shape) if x.plate else x


def count_rows(plate: Plate) -> Node:
    """Return the length of `plate` as a node."""
    return sum_rows(broadcast(1, plate, ()))


def reduce_sum(x: Node) -> Node:
    """Sum over the plate and all element axes."""
    while x.shape:
        x = sum_elements(x)
    return sum_rows(x)


def reduce_max(x: Node) -> Node:
    """Return the maximum over the plate and all element axes."""
    while x.shape:
        x = max_elements(x)
    return max_rows(x)


def _evaluate_gather(x: Array, index: Array) -> Array:
    if index.size == ensure_trailing_axes(index).shape[PLATE_AXIS]:
        return x.take(index.ravel().astype(np.intp), PLATE_AXIS)
    return np.take_along_axis(x, index.astype(np.intp).reshape((1,) * (x.ndim - 3) + index.shape), PLATE_AXIS)


def _pull_back_gather(result: Node, adjoint: Node, _: int) -> Node:
    rows = make_plate_indices(result.args[0].required_plate)
    return (
        segment_sum(adjoint, result.args[1], rows)
        if adjoint.plate
        else multiply_no_nan(equal(rows, result.args[1]), adjoint)
    )


@register_operation(
    "gather", _evaluate_gather, intervals.inherit_first, _pull_back_gather, is_linear=True, traits=SMOOTH_CROSS_ROW
)
def gather(x: Node, index: NodeLike) -> Node:
    """Return the rows of `x` at `index`. The result lies on the plate of `index`, if it has one."""
    index = as_node(index)
    if not x.plate:
        return broadcast(x, index.plate, x.shape)
    if x.op in ("exp", "logistic"):
        return rebuild_node(x, [gather(x.args[0], index)])
    if x.op == "to_rows":
        return take(x.args[0], index)
    return x if index is make_plate_indices(x.plate) else make_node("gather", (x, index), index.plate, x.shape)


def _evaluate_segment_sum(x: Array, index: Array, levels: Array) -> Array:
    """Sum by segment with a single `bincount`, in which each element, point and batch element has separate bins."""
    level_count, segment_ids = levels.shape[PLATE_AXIS], index.ravel().astype(np.intp)
    rows_last = np.moveaxis(x, PLATE_AXIS, -1)
    series = rows_last.reshape(math.prod(rows_last.shape[:-1]), len(segment_ids))
    bin_indices = (segment_ids + level_count * np.arange(len(series))[:, None]).ravel()
    sums = np.bincount(bin_indices, series.ravel(), level_count * len(series))
    return np.moveaxis(sums.reshape(*rows_last.shape[:-1], level_count), -1, PLATE_AXIS)


@register_operation(
    "segment_sum",
    _evaluate_segment_sum,
    intervals.sum_any_count,
    lambda result, adjoint, _: gather(adjoint, result.args[1]),
    is_linear=True,
    traits=SMOOTH_CROSS_ROW,
)
def segment_sum(x: Node, index: Node, levels: Node) -> Node:
    """Sum the rows of `x` by the level in `index`, which must be data and the same for every batch element."""
    return make_node("segment_sum", (broadcast(x, index.plate, x.shape), index, levels), levels.plate, x.shape)


@register_operation(
    "to_rows",
    lambda x, rows: np.moveaxis(x[..., 0, :, :], 0, PLATE_AXIS),
    intervals.inherit_first,
    lambda result, adjoint, _: _build_by_name("to_vector", adjoint, result.args[0].shape[0]),
    is_linear=True,
    traits=SMOOTH_POLYNOMIAL._replace(row_access=RowAccess.ELEMENTS),
)
def to_rows(x: Node, rows: Node) -> Node:
    """Convert the first element axis of `x` into the plate of `rows`, which has the same length."""
    if x.op == "to_vector" and x.args[0].plate == rows.plate:
        return x.args[0]
    return make_node("to_rows", (x, rows), rows.plate, x.shape[1:])


@register_operation(
    "to_vector",
    lambda x, size: np.moveaxis(x, PLATE_AXIS, 0)[..., None, :, :],
    intervals.inherit_first,
    lambda result, adjoint, _: to_rows(adjoint, make_plate_indices(result.args[0].required_plate)),
    is_linear=True,
    traits=SMOOTH_CROSS_ROW,
)
def to_vector(x: Node, size: int) -> Node:
    """Convert the plate of `x`, whose length is `size`, into a new first element axis."""
    return x.args[0] if x.op == "to_rows" else make_node("to_vector", (x,), None, (size, *x.shape), size)


@register_operation(
    "cumsum_rows",
    lambda x: x.cumsum(PLATE_AXIS),
    intervals.sum_any_count,
    lambda result, adjoint, _: sum_rows(adjoint) - _build_by_name("cumsum_rows", adjoint) + adjoint,
    is_linear=True,
    traits=SMOOTH_CROSS_ROW,
)
def cumsum_rows(x: Node) -> Node:
    """Return the cumulative sum along the plate."""
    return make_node("cumsum_rows", (x,), x.plate, x.shape)
