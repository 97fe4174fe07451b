"""Loop fusion: the division of a graph into loops, each a single pass over the rows of one plate, or over no plate.

A loop ends only where a result needs all rows. A per-row value is recomputed in each loop that needs it unless another
row reads it, so memory does not grow with the row count of the data.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from posteriori.compiler.codegen.emit_context import MAX_UNROLLED_STEPS
from posteriori.compiler.codegen.lowering_rules import (
    BUFFER_RULES,
    ELEMENTWISE_RULES,
    FORMULA_RULES,
    ROW_REDUCTION_OPS,
    ROW_REDUCTION_RULES,
    VIEW_RULES,
    count_element_steps,
    estimate_node_cost,
    get_value_operands,
)
from posteriori.compiler.graph.node import Node
from posteriori.compiler.graph.plates import Plate, get_sort_key

# Maximum nesting depth of the nodes inlined into one loop over elements. It bounds the recursion of the emitter.
MAX_INLINE_DEPTH = 32

LoopKey = tuple[int, Plate | None]  # (stage, plate); within a stage, the loop without a plate runs first


@dataclass(frozen=True)
class FusedLoop:
    """The nodes that one pass over the rows of `plate` computes."""

    plate: Plate | None
    nodes: list[Node]  # in topological order
    output_indices: list[int]  # the kernel outputs that this loop writes
    buffered_nodes: list[Node]  # stored for one row, because a loop over elements computes or reads them
    inlined_nodes: set[Node]  # computed inside the element loop of their only reader

    @property
    def reductions(self) -> list[Node]:
        return [node for node in self.nodes if node.op in ROW_REDUCTION_OPS]

    @cached_property
    def cost(self) -> int:
        """The approximate cost of one row at one point, in additions."""
        return sum(map(estimate_node_cost, self.nodes)) + len(self.output_indices)

    @property
    def is_parallelizable(self) -> bool:
        """Whether ranges of rows can run on separate threads."""
        # A view reads rows that an earlier loop stored, and a reduction rule can merge the results of row ranges.
        return self.plate is not None and all(
            not node.traits.crosses_rows or node.op in VIEW_RULES or node.op in ROW_REDUCTION_RULES
            for node in self.nodes
        )


@dataclass(frozen=True)
class Schedule:
    """The fused loops of a kernel, in execution order."""

    loops: list[FusedLoop]
    persistent_nodes: list[Node]  # stored for all rows, because later loops read them


def build_schedule(outputs: Sequence[Node], nodes_to_compute: Sequence[Node]) -> Schedule:
    """Assign each of `nodes_to_compute`, given in topological order, to the earliest stage at which it can run.

    Every other node is an input or a constant, and is available from the start.
    """
    loop_keys: dict[Node, LoopKey] = {}
    ready_stages: dict[Node, int] = defaultdict(int)
    persistent_nodes: dict[Node, None] = {}
    for node in nodes_to_compute:
        args = get_value_operands(node)
        stage = max(ready_stages[arg] for arg in args)
        if node.traits.crosses_rows and node.op in VIEW_RULES and args[0] in loop_keys:
            persistent_nodes[args[0]] = None
            stage = max(stage, loop_keys[args[0]][0] + 1)
        is_reduction = node.op in ROW_REDUCTION_OPS
        loop_keys[node], ready_stages[node] = (
            (stage, args[0].plate if is_reduction else node.plate),
            stage + is_reduction,
        )
        if is_reduction:
            persistent_nodes[node] = None
        persistent_nodes.update(
            {arg: None for arg in args if not arg.plate and loop_keys.get(arg, loop_keys[node]) != loop_keys[node]}
        )

    output_keys = [(ready_stages[node], node.plate) for node in outputs]
    loops = []
    for loop_key in sorted(
        {*output_keys, *(loop_keys[node] for node in persistent_nodes)},
        key=lambda loop_key: (loop_key[0], get_sort_key(loop_key[1])),
    ):
        output_indices = [output_index for output_index, output_key in enumerate(output_keys) if output_key == loop_key]
        output_nodes = [outputs[output_index] for output_index in output_indices]
        required_nodes, nodes = {*output_nodes, *(node for node in persistent_nodes if loop_keys[node] == loop_key)}, []
        for node in reversed(nodes_to_compute):
            if node in required_nodes and (node not in persistent_nodes or loop_keys[node] == loop_key):
                nodes.append(node)
                required_nodes.update(get_value_operands(node))
        nodes.reverse()
        loops.append(
            FusedLoop(loop_key[1], nodes, output_indices, *_choose_storage(nodes, output_nodes, persistent_nodes))
        )
    return Schedule(loops, list(persistent_nodes))


def _choose_storage(
    nodes: list[Node], output_nodes: list[Node], persistent_nodes: dict[Node, None]
) -> tuple[list[Node], set[Node]]:
    """Return the nodes to buffer and the nodes to inline. The others have few elements, and stay in registers."""
    readers: dict[Node, set[Node]] = defaultdict(set)
    dynamically_indexed_nodes: set[Node] = set()  # nodes that are read at run-time element indices
    inline_depths: dict[Node, int] = {}
    buffered_nodes = []
    for node in reversed(nodes):
        has_element_loop = count_element_steps(node) > MAX_UNROLLED_STEPS
        if (
            has_element_loop
            or node.op in BUFFER_RULES.keys() - FORMULA_RULES.keys()
            or (node.op in VIEW_RULES and node in dynamically_indexed_nodes)
        ):
            dynamically_indexed_nodes.update(get_value_operands(node))
        elif node.op == "to_rows" or (node.op == "take" and node.args[1].scalar_value is None):
            dynamically_indexed_nodes.add(node.args[0])
        for arg in get_value_operands(node):
            readers[arg].add(node)
        if node in persistent_nodes or node.op in VIEW_RULES:
            continue
        depth = 1 + max((inline_depths.get(reader, 0) for reader in readers[node]), default=0)
        if (
            has_element_loop
            and node not in output_nodes
            and depth < MAX_INLINE_DEPTH
            and _is_read_once(node, readers[node])
        ):
            inline_depths[node] = depth
        elif node.op not in ELEMENTWISE_RULES | FORMULA_RULES or (
            node.size > 1 and (has_element_loop or node in dynamically_indexed_nodes)
        ):
            buffered_nodes.append(node)
    return buffered_nodes, set(inline_depths)


def _is_read_once(node: Node, readers: set[Node]) -> bool:
    """Return True if `node` has one reader, which reads each element once, so that inlining repeats no work."""
    if len(readers) != 1 or node.op in BUFFER_RULES:
        return False
    (reader,) = readers
    return reader.op not in VIEW_RULES | BUFFER_RULES and count_element_steps(reader) == node.size > 1
