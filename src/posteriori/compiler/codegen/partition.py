"""Partitioning of a graph that cannot be compiled as a whole, so that its loops over rows are still compiled."""

from __future__ import annotations

from collections.abc import Sequence

from posteriori.compiler.codegen.lowering_rules import has_lowering_rule
from posteriori.compiler.graph.node import Node

# Maximum number of elements per evaluation point passed between stages. It bounds the cost of copying them.
MAX_STAGE_BOUNDARY_SIZE = 256


def partition_graph(outputs: Sequence[Node], nodes: Sequence[Node]) -> list[list[Node]]:
    """Return the outputs of each stage before the last, or an empty list if partitioning would not help.

    The first stage holds the uncompilable values that the row loops need, and the second holds the results of those
    loops. An empty stage is omitted. `nodes` lists the nodes between the inputs and `outputs` in topological order.
    """
    row_dependent_nodes: set[Node] = set()  # nodes that have a plate or depend on a node with a plate
    uncompilable_nodes: set[Node] = set()  # nodes that depend on rows through an operation with no lowering rule
    numpy_outputs = []
    for node in nodes:
        if node.args and (node.plate or not row_dependent_nodes.isdisjoint(node.args)):
            row_dependent_nodes.add(node)
            if not has_lowering_rule(node) or not uncompilable_nodes.isdisjoint(node.args):
                uncompilable_nodes.add(node)
        elif node.args and not has_lowering_rule(node):
            numpy_outputs.append(node)
    required_nodes = dict.fromkeys(
        [*(arg for node in nodes if node in uncompilable_nodes for arg in node.args), *outputs]
    )
    native_outputs = (
        [node for node in required_nodes if node in row_dependent_nodes and node not in uncompilable_nodes]
        if uncompilable_nodes
        else []
    )
    if (
        not row_dependent_nodes
        or (uncompilable_nodes and not native_outputs)
        or any(node.plate for node in native_outputs)
    ):
        return []
    stages = [stage for stage in (numpy_outputs, native_outputs) if stage]
    return stages if sum(node.size for stage in stages for node in stage) <= MAX_STAGE_BOUNDARY_SIZE else []
