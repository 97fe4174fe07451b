"""Scalarization: the expansion of array-valued nodes into NumPy object arrays of scalar nodes.

Scan bodies and unrolled factorizations are built from scalars. Structural zeros are preserved.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from posteriori.compiler.graph.array_ops import broadcast, list_elements, stack
from posteriori.compiler.graph.elementwise import add_n, equal, maximum, multiply_no_nan, where
from posteriori.compiler.graph.node import OPERATIONS, Node, constant, rebuild_node, walk_graph
from posteriori.compiler.graph.plates import Plate
from posteriori.utils.arrays import Array


def strip_plate_broadcast(node: Node) -> Node:
    """Return `node` without an outer broadcast along a plate, so that a constant is recognized as one."""
    return node.args[0] if node.op == "broadcast_plate" else node


def sparse_multiply(a: Node, b: Node) -> Node:
    """Return a * b, or the constant 0 if either factor is a structural zero."""
    return constant(0) if a.scalar_value == 0 or b.scalar_value == 0 else a * b


def sparse_dot(a: Sequence[Node], b: Sequence[Node]) -> Node:
    """Return the inner product of two sequences of scalars, skipping structural zeros."""
    return add_n(list(map(sparse_multiply, a, b)))


def select_by_index(choices: Sequence[Node], index: Node) -> Node:
    """Return `choices[index]` as a chain of `where` nodes. An index that is out of range selects the last choice."""
    selected = choices[-1]
    for choice_index in reversed(range(len(choices) - 1)):
        selected = where(equal(index, choice_index), choices[choice_index], selected)
    return selected


def make_node_array(nodes: Any, shape: tuple[int, ...]) -> Array:
    """Return a flat sequence of nodes as an object array of the given `shape`."""
    return np.array(nodes, object).reshape(shape)


def stack_node_array(elements: Array) -> Node:
    """Return the node whose elements are those of the object array `elements`."""
    if not elements.ndim:
        return elements.item()
    return stack(*(stack_node_array(elements[i, ...]) for i in range(len(elements))))


def stack_on_plate(elements: Array, plate: Plate | None) -> Node:
    """Return the node with these `elements`, broadcast along `plate`."""
    node = stack_node_array(elements)
    return broadcast(node, plate, node.shape)


def to_node_array(node: Node) -> Array:
    """Return the elements of `node`, expanding only the operations that assemble or scale a matrix.

    Unlike `scalarize`, this leaves other operations array-valued and keeps the plate broadcasts of non-constants.
    """
    if node.op == "broadcast_plate" and node.args[0].op == "constant":
        return to_node_array(node.args[0])
    if node.placeholders and node.shape:
        if node.op in ("concatenate", "stack"):
            return (np.concatenate if node.op == "concatenate" else np.stack)([to_node_array(arg) for arg in node.args])
        if node.op == "reshape":
            return to_node_array(node.args[0]).reshape(node.shape)
        if node.op == "slice_block":
            return to_node_array(node.args[0])[tuple(slice(*pair) for pair in node.attr)]
        if node.op == "mul":
            return np.frompyfunc(sparse_multiply, 2, 1)(*map(to_node_array, node.args))
    return make_node_array(list_elements(node), node.shape)


def _map_elements(build: Callable[..., Node], *args: Array) -> Array:
    """Apply the constructor `build` to corresponding elements of the broadcast object arrays."""
    broadcast_args = np.broadcast(*args)
    return make_node_array(
        [strip_plate_broadcast(build(*elements)) for elements in broadcast_args], broadcast_args.shape
    )


def _reduce_last_axis(combine: Callable[[list[Node]], Node], x: Array) -> Array:
    return make_node_array(
        [strip_plate_broadcast(combine(list(row))) for row in x.reshape(-1, x.shape[-1])], x.shape[:-1]
    )


def _scalarize_take(node: Node, x: Array, index_array: Array) -> Array:
    index = index_array.item()
    if index.scalar_value is not None and 0 <= index.scalar_value < len(x):
        return x[int(index.scalar_value), ...]
    return _reduce_last_axis(lambda choices: select_by_index(choices, index), np.moveaxis(x, 0, -1))


_SCALARIZATION_RULES: dict[str, Callable[..., Array]] = {
    "broadcast_plate": lambda node, x, rows: x,
    "broadcast_shape": lambda node, x: np.broadcast_to(x, node.shape),
    "reshape": lambda node, x: x.reshape(node.shape),
    "transpose": lambda node, x: x.swapaxes(-1, -2),
    "stack": lambda node, *arrays: np.stack(arrays),
    "take": _scalarize_take,
    "sum_elements": lambda node, x: _reduce_last_axis(add_n, x),
    "max_elements": lambda node, x: _reduce_last_axis(lambda row: reduce(maximum, row), x),
    "dot": lambda node, a, b: _reduce_last_axis(add_n, _map_elements(sparse_multiply, a, b)),
    "multiply_no_nan": lambda node, a, b: _map_elements(multiply_no_nan, a, b),
}


def scalarize(
    roots: Sequence[Node], enter: Callable[[Node], Any], map_leaf: Callable[[Node], Node] = strip_plate_broadcast
) -> list[Array]:
    """Return each root as an object array of scalar nodes.

    Nodes for which `enter` is true are expanded. `map_leaf` is applied to the elements of leaves and of all other
    nodes.
    """
    arrays: dict[Node, Array] = {}
    for node in walk_graph(roots, enter):
        if not node.args or not enter(node):
            arrays[node] = make_node_array([map_leaf(element) for element in list_elements(node)], node.shape)
            continue
        args = [arrays[arg] for arg in node.args]
        if node.op in _SCALARIZATION_RULES:
            arrays[node] = _SCALARIZATION_RULES[node.op](node, *args)
        elif OPERATIONS[node.op].is_elementwise:
            arrays[node] = _map_elements(OPERATIONS[node.op].build, *args)
        else:
            arrays[node] = make_node_array(list_elements(rebuild_node(node, map(stack_node_array, args))), node.shape)
    return [arrays[root] for root in roots]


def flatten_to_scalars(*roots: Node) -> list[Node]:
    """Return the scalar elements of all `roots` as one list, in row-major order."""

    def should_enter(node: Node) -> bool:
        is_vector = bool(node.shape) or any(arg.shape for arg in node.args)
        return (is_vector or node.op == "broadcast_plate") and (
            node.op in _SCALARIZATION_RULES or OPERATIONS[node.op].is_elementwise
        )

    return [element for array in scalarize(roots, should_enter) for element in array.flat]
