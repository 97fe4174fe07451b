"""Reverse-mode automatic differentiation. Derivatives are graph nodes, so they can be differentiated and compiled."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from posteriori.compiler.graph.array_ops import broadcast, reshape, sum_elements, sum_rows, transpose
from posteriori.compiler.graph.elementwise import multiply_no_nan
from posteriori.compiler.graph.node import OPERATIONS, Node, as_node, constant, walk_graph


class NoDerivativeError(Exception):
    """The expression contains an operation that has no derivative rule. The argument is the operation's name."""


def _unbroadcast(adjoint: Node, result: Node, arg: Node, by_row: bool) -> Node:
    """Sum `adjoint` over the axes along which `arg` was broadcast to form `result`."""
    if not by_row:
        adjoint = broadcast(adjoint, arg.plate or (result.plate if result.op != "to_rows" else None), adjoint.shape)
        adjoint = adjoint if arg.plate else sum_rows(adjoint)
    shape = np.broadcast_shapes(adjoint.shape, arg.shape)
    adjoint = broadcast(adjoint, adjoint.plate, shape)
    padded_shape = (1,) * (len(shape) - len(arg.shape)) + arg.shape
    for axis, (length, arg_length) in enumerate(zip(shape, padded_shape)):
        if length != arg_length:
            leading_size, trailing_size = int(np.prod(padded_shape[:axis])), int(np.prod(shape[axis + 1 :]))
            if trailing_size == 1:
                adjoint = sum_elements(reshape(adjoint, (*padded_shape[:axis], length)))
            else:
                adjoint = sum_elements(transpose(reshape(adjoint, (leading_size, length, trailing_size))))
    return reshape(adjoint, arg.shape)


def differentiate(output: Node, inputs: Sequence[Node], by_row: bool = False) -> list[Node]:
    """Return the gradient of the scalar `output` with respect to each of `inputs`, by reverse accumulation.

    An input may be any node, and is treated as a leaf. With `by_row`, `output` may lie on a plate, and the derivative
    with respect to an input that all rows share is returned per row instead of summed. Raise `NoDerivativeError` if an
    operation between an input and `output` has no derivative rule.
    """
    targets = set(inputs)
    placeholders = frozenset().union(*(node.placeholders for node in inputs))
    order = walk_graph([output], lambda node: node not in targets and not node.placeholders.isdisjoint(placeholders))
    active_nodes = set(targets)
    for node in order:
        if any(arg in active_nodes for arg in node.args):
            active_nodes.add(node)
    adjoints = {output: constant(1)}
    for node in reversed(order):
        if node in targets or node not in adjoints or node not in active_nodes:
            continue
        operation, adjoint = OPERATIONS[node.op], adjoints.pop(node)
        partials = operation.partials(node, *node.args) if operation.partials else None
        for arg_index, arg in enumerate(node.args):
            if arg not in active_nodes or (operation.is_linear and arg_index):
                continue
            if partials and (partial := partials[arg_index]) is not None:
                if as_node(partial).scalar_value == 0:
                    continue
                # A masked row or a branch not taken has a zero factor, which must override a NaN in the other factor.
                is_mask = node.op == "where" or (node.op == "multiply_no_nan" and arg_index == 1)
                contribution = multiply_no_nan(partial, adjoint) if is_mask else multiply_no_nan(adjoint, partial)
            elif pullback := OPERATIONS["take"].pullback if by_row and node.op == "to_rows" else operation.pullback:
                contribution = pullback(
                    node, adjoint if by_row else broadcast(adjoint, node.plate, node.shape), arg_index
                )
            else:
                raise NoDerivativeError(node.op)
            contribution = _unbroadcast(contribution, node, arg, by_row)
            adjoints[arg] = adjoints[arg] + contribution if arg in adjoints else contribution
    gradients = [adjoints.get(node, constant(0)) for node in inputs]
    return [
        broadcast(gradient, None if by_row else node.plate, node.shape) for gradient, node in zip(gradients, inputs)
    ]
