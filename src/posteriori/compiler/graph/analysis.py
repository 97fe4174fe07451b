"""Static analyses of graphs: linearity, concavity, smoothness and integrality.

An argument is active if it depends on the variables under analysis.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from posteriori.compiler.graph.array_ops import broadcast
from posteriori.compiler.graph.autodiff import differentiate
from posteriori.compiler.graph.node import OPERATIONS, Node, constant, rebuild_node, walk_graph
from posteriori.compiler.graph.traits import Smoothness


class AffineForm(NamedTuple):
    """The expression `offset + sum(coefficients[i] * variables[i])`."""

    offset: Node
    coefficients: list[Node]


def _is_affine_in_active_arguments(node: Node, is_active: list[bool]) -> bool:
    """Return True if the operation of `node` is jointly affine in the arguments that `is_active` marks."""
    if node.traits.is_bilinear:
        return sum(is_active) == 1
    if node.op == "where":
        return not is_active[0]
    if node.op == "scan":
        return _is_affine_scan(node, is_active)
    return node.traits.is_additive or ((node.op == "div" or OPERATIONS[node.op].is_linear) and not any(is_active[1:]))


def _is_affine_scan(node: Node, is_active: list[bool]) -> bool:
    """Return True if a scan body is affine in its active inputs and in every state that they influence."""
    outputs, leaves, state_count, _ = node.attr
    variables = {leaf for leaf, is_leaf_active in zip(leaves, is_active) if is_leaf_active}
    while (
        new_variables := {
            leaf for leaf, output in zip(leaves[:state_count], outputs) if not output.placeholders.isdisjoint(variables)
        }
        - variables
    ):
        variables |= new_variables
    return all(classify_linearity(outputs, variables).values())


def classify_linearity(roots: Iterable[Node], variables: Collection[Node]) -> dict[Node, bool]:
    """Map each node that depends on `variables` to whether it is affine in them, in topological order."""
    placeholders = frozenset().union(*(variable.placeholders for variable in variables))
    is_affine = dict.fromkeys(variables, True)
    for node in walk_graph(
        roots, lambda node: node not in is_affine and not node.placeholders.isdisjoint(placeholders)
    ):
        is_active = [arg in is_affine for arg in node.args]
        if node not in is_affine and any(is_active):
            is_affine[node] = all(is_affine.get(arg, True) for arg in node.args) and _is_affine_in_active_arguments(
                node, is_active
            )
    return is_affine


def extract_affine_form(node: Node, variables: Sequence[Node], by_row: bool = False) -> AffineForm | None:
    """Return the scalar `node` as an affine form in `variables`, or None if it is not affine.

    `by_row` has the same meaning as in `differentiate`.
    """
    is_affine = classify_linearity([node], variables)
    if not is_affine.get(node, True):
        return None
    offsets: dict[Node, Node | None] = dict.fromkeys(variables)  # None represents a zero offset
    for subexpression in is_affine:
        if subexpression in offsets:
            continue
        if by_row and subexpression.traits.crosses_rows:
            return None
        args = [offsets.get(arg, arg) for arg in subexpression.args]
        has_zero_offset = (
            all(arg is None for arg in args)
            if subexpression.traits.is_additive or subexpression.op in ("where", "scan")
            else None in args
        )
        broadcasts_zero = subexpression.traits.is_additive and OPERATIONS[subexpression.op].is_elementwise
        zeros = [constant(0) if broadcasts_zero else broadcast(0, arg.plate, arg.shape) for arg in subexpression.args]
        offset_args = [zero if arg is None else arg for arg, zero in zip(args, zeros)]
        offsets[subexpression] = (
            None
            if has_zero_offset
            else broadcast(rebuild_node(subexpression, offset_args), subexpression.plate, subexpression.shape)
        )
    return AffineForm(offsets.get(node, node) or constant(0), differentiate(node, variables, by_row))


def prove_concavity(root: Node, variables: Collection[Node]) -> list[Node] | None:
    """Prove `root` concave in `variables` by the composition rules of disciplined convex programming.

    Return the data expressions that the proof assumes to be nonnegative, or None if the rules give no proof.
    """
    is_affine = classify_linearity([root], variables)
    convexity: dict[Node, int] = {}  # 1 convex, -1 concave; affine nodes are absent
    assumed_nonnegative: list[Node] = []
    for node, is_node_affine in is_affine.items():
        if is_node_affine:
            continue
        is_active = [arg in is_affine for arg in node.args]
        signs = [convexity.get(arg, 0) for arg in node.args]
        if node.traits.increasing_convexity:
            signs.append(node.traits.increasing_convexity)
        elif node.op in ("square", "abs") and not signs[0]:
            signs = [1]
        elif node.op == "scan" or not _is_affine_in_active_arguments(node, is_active):
            return None
        elif node.op in ("neg", "sub"):
            signs[-1] *= -1
        elif node.traits.is_bilinear or node.op == "div":
            factor = node.args[is_active.index(False)]
            if factor.bounds[1] <= 0:
                signs = [-sign for sign in signs]
            elif not factor.bounds[0] >= 0:
                if factor.placeholders:
                    return None
                assumed_nonnegative.append(factor)
        if min(signs) < 0 < max(signs):
            return None
        convexity[node] = min(signs) or max(signs)
    return assumed_nonnegative if convexity.get(root, 0) <= 0 else None


def _has_nonsmooth_step(scan_node: Node) -> bool:
    """Return True if the body of a scan has a kink or a jump. Its equality tests only select by data."""
    return any(
        node.traits.smoothness is not Smoothness.SMOOTH and node.op != "equal"
        for node in scan_node.attr.operation_nodes
    )


def find_nonsmooth_points(roots: Iterable[Node], continuous: frozenset[Node]) -> list[Node]:
    """Return expressions that are zero where a root has a kink or a jump in the `continuous` placeholders."""
    break_expressions = []
    for node in walk_graph(roots, lambda node: not node.placeholders.isdisjoint(continuous)):
        if node.placeholders.isdisjoint(continuous):
            continue
        if node.traits.locate_break:
            break_expressions.append(node.traits.locate_break(node))
        elif node.traits.smoothness is not Smoothness.SMOOTH or (node.op == "scan" and _has_nonsmooth_step(node)):
            break_expressions.append(node)  # the location of the kink or jump is unknown
    return break_expressions


def find_peak_hints(terms: Iterable[Node], slacks: Iterable[Node]) -> list[Node]:
    """Return expressions that are zero at the center of a peak or of an elliptical constraint region.

    These are the squared subexpressions in `terms` such as exp(-x^2) and 1 / (1 + x^2), and in the constraint `slacks`.
    """

    def has_placeholders(node: Node) -> bool:
        return bool(node.placeholders)

    peak_arguments = [
        node.args[-1] for node in walk_graph(terms, has_placeholders) if node.op in ("exp", "div") and node.placeholders
    ]
    return [
        node.args[0]
        for node in walk_graph([*peak_arguments, *slacks], has_placeholders)
        if node.op == "square" and node.placeholders
    ]


def varies_continuously(root: Node, continuous: frozenset[Node]) -> bool:
    """Return True if `root` depends on a `continuous` placeholder other than through comparisons and rounding."""
    return any(
        node in continuous
        for node in walk_graph([root], lambda node: node.placeholders and node.traits.smoothness is not Smoothness.STEP)
    )


def is_integer_valued(root: Node, integer_leaves: Collection[Node]) -> bool:
    """Return True if `root` is provably an integer whenever `integer_leaves` are."""
    is_integer: dict[Node, bool] = {}
    for node in walk_graph([root]):
        is_integer_arg = [is_integer[arg] for arg in node.args]
        if node.op == "constant":
            is_integer[node] = bool((node.attr == node.attr.round()).all())
        elif node in integer_leaves or node.traits.smoothness is Smoothness.STEP:
            is_integer[node] = True
        elif node.op == "where":
            is_integer[node] = all(is_integer_arg[1:])
        else:
            is_integer[node] = bool(is_integer_arg) and (
                is_integer_arg[0]
                if OPERATIONS[node.op].is_linear
                else node.traits.preserves_integers and all(is_integer_arg)
            )
    return is_integer[root]
