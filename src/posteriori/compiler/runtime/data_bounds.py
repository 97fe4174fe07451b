"""Interval arithmetic on a graph, with the actual values of its data in place of their static bounds."""

from __future__ import annotations

from collections.abc import Callable

from posteriori.compiler.graph.node import Bounds, Node, infer_bounds, walk_graph
from posteriori.compiler.runtime.program import DataContext


def propagate_bounds(
    root: Node, data: DataContext, get_placeholder_bounds: Callable[[Node], Bounds], bounds: dict[Node, Bounds]
) -> Bounds:
    """Return bounds on every element of `root`, given the range of each placeholder.

    A subexpression without placeholders is evaluated on `data`. `bounds` is a cache: the nodes in it are not visited
    again, and every visited node is added to it.
    """
    for node in walk_graph([root], lambda node: node.placeholders and node not in bounds):
        if node in bounds:
            continue
        if not node.placeholders:
            values = data.evaluate(node)
            bounds[node] = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
        elif node.op == "placeholder":
            bounds[node] = get_placeholder_bounds(node)
        else:
            bounds[node] = infer_bounds(node.op, [bounds[arg] for arg in node.args])
    return bounds[root]
