"""The canonical form of a queried expression, under which its plans are cached."""

from __future__ import annotations

from collections.abc import Sequence

from posteriori.compiler.graph.array_ops import sum_elements, to_vector
from posteriori.compiler.graph.elementwise import equal
from posteriori.compiler.graph.node import Node, rebuild_node, walk_graph
from posteriori.compiler.runtime.program import DataContext
from posteriori.modeling.problem.problem import Variable

# The maximum length of a plate whose rows can become separate terms of a sum. Each length has its own query plan.
MAX_UNROLLED_PLATE_LENGTH = 256


def _is_maximum_over(extreme: Node, element: Node) -> bool:
    """Return True if `extreme` is the maximum of `element`, or of the vector or column that `element` indexes."""
    if extreme.op not in ("max_rows", "max_elements") or extreme.shape or extreme.plate:
        return False
    if element.op == "neg" and extreme.args[0].op == "neg":
        operand, element = extreme.args[0].args[0], element.args[0]
    else:
        operand = extreme.args[0]
    return element is operand or (element.op in ("gather", "take") and element.args[0] is operand)


def _is_ordered_pair(larger: Node, smaller: Node) -> bool:
    """Return True if `larger` is a maximum over `smaller`, or `smaller` is a minimum over `larger`."""
    return _is_maximum_over(larger, smaller) or (smaller.op == "neg" and _is_maximum_over(smaller.args[0], -larger))


def canonicalize_query(root: Node, variables: Sequence[Variable], data: DataContext) -> Node:
    """Rewrite `root` so that equivalent expressions in the eliminated `variables` have the same query plan.

    `x >= max(x)` becomes `x == max(x)`. A sum over a short plate becomes the sum of a vector, whose static shape
    gives the length to later rewrites, which have no access to `data`.
    """
    if not variables or not root.args:
        return root
    plates = {variable.node.plate for variable in variables} - {None}
    rewritten: dict[Node, Node] = {}
    for node in walk_graph([root], lambda node: node.placeholders):
        args = tuple(rewritten.get(arg, arg) for arg in node.args)
        is_variable_sum = node.op == "sum_rows" and node.placeholders and not node.shape and args[0].plate in plates
        length = data.plate_lengths[args[0].required_plate] if is_variable_sum else 0
        if 0 < length <= MAX_UNROLLED_PLATE_LENGTH:
            rewritten[node] = sum_elements(to_vector(args[0], length))
        elif node.op == "less_equal" and _is_ordered_pair(*args):
            rewritten[node] = equal(*args)
        elif node.op == "less" and _is_ordered_pair(args[1], args[0]):
            rewritten[node] = 1 - equal(*args)
        elif args != node.args:
            rewritten[node] = rebuild_node(node, args)
    return rewritten.get(root, root)
