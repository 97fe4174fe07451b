"""Convert expressions with recurrences to transition form, in which a row depends only on itself and a state."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from posteriori.compiler.graph.analysis import extract_affine_form
from posteriori.compiler.graph.array_ops import broadcast
from posteriori.compiler.graph.node import Node, constant, make_placeholder, rebuild_node, substitute_all, walk_graph
from posteriori.compiler.graph.plates import Plate
from posteriori.compiler.graph.scalarization import flatten_to_scalars
from posteriori.compiler.graph.traits import RowAccess
from posteriori.compiler.runtime.scan import Carry, assemble_from_scalars, find_reachable
from posteriori.modeling.problem.problem import Variable


class TransitionForm(NamedTuple):
    """Expressions for one row, in which scalar state placeholders replace all references to earlier rows."""

    roots: list[Node]
    carries: dict[Node, Carry]  # the next and initial values, keyed by the placeholder of each state element
    recurrences: dict[Node, Node]  # each `scan`, `lag` or `cumsum_rows` node, as an expression in the state


def find_recurrences(roots: Iterable[Node], latent_nodes: Collection[Node]) -> list[Node]:
    """Return the nodes under `roots` that read earlier rows of a value that depends on `latent_nodes`."""

    def is_dependent(node: Node) -> bool:
        return not node.placeholders.isdisjoint(latent_nodes)

    return [
        node
        for node in walk_graph(roots, is_dependent)
        if node.traits.row_access is RowAccess.EARLIER_ROWS and is_dependent(node)
    ]


def extract_transition(roots: Sequence[Node], latent_nodes: Collection[Node], plate: Plate) -> TransitionForm | None:
    """Return the transition form of `roots`, expanding the recurrences on `plate` that depend on `latent_nodes`.

    Return None if a row depends on those variables in other rows by any means other than a recurrence.
    """
    row_nodes = {node for node in latent_nodes if node.plate == plate}
    rewritten: dict[Node, Node] = {}
    form = TransitionForm([], {}, {})

    def is_dependent(node: Node) -> bool:
        return node.plate == plate and not node.placeholders.isdisjoint(latent_nodes)

    def make_state_placeholders(initial_values: Sequence[Node]) -> list[Node]:
        return [make_placeholder(("state", len(form.carries) + i), plate) for i in range(len(initial_values))]

    for node in walk_graph(roots, is_dependent):
        if node.plate != plate and not node.placeholders.isdisjoint(row_nodes):
            return None
        if not is_dependent(node) or not node.args:
            continue
        args = [rewritten.get(arg, arg) for arg in node.args]
        if node.op == "scan":
            initial_values = args[: node.attr.state_count]
            state = make_state_placeholders(initial_values)
            arguments = dict(zip(node.attr.leaves, [*state, *args[len(state) : -1]]))
            next_values = outputs = substitute_all(node.attr.outputs, arguments)
        elif node.op == "lag":
            initial_values = flatten_to_scalars(broadcast(args[1], None, node.shape))
            next_values = flatten_to_scalars(args[0])
            outputs = state = make_state_placeholders(initial_values)
        elif node.op == "cumsum_rows":
            initial_values = [constant(0)] * node.size
            state = make_state_placeholders(initial_values)
            next_values = outputs = [
                running_sum + increment for running_sum, increment in zip(state, flatten_to_scalars(args[0]))
            ]
        elif node.traits.crosses_rows and node.args[0].plate == plate and is_dependent(node.args[0]):
            return None
        else:
            rewritten[node] = rebuild_node(node, args)
            continue
        form.carries.update(zip(state, map(Carry, next_values, initial_values)))
        rewritten[node] = form.recurrences[node] = broadcast(
            assemble_from_scalars(iter(outputs), node.shape), plate, node.shape
        )
    return form._replace(roots=[rewritten.get(root, root) for root in roots])


def extract_coefficient_rows(nodes: Sequence[Node], basis_variables: Sequence[Node]) -> list[list[Node]] | None:
    """Return the matrix of an affine map from `basis_variables` to the scalars `nodes`, or None if it is not affine.

    Each row holds a coefficient for each element of `basis_variables`, followed by the offset.
    """
    forms = [extract_affine_form(node, basis_variables, by_row=True) for node in nodes]
    rows = [flatten_to_scalars(*form.coefficients, form.offset) for form in forms if form]
    return rows if len(rows) == len(forms) else None


def find_ancestors(variables: Sequence[Variable], nodes: Collection[Node]) -> set[Node]:
    """Return `nodes` together with their ancestors in the dependency graph of `variables`, which may have cycles."""
    parents = {variable.node: variable.parents for variable in variables}
    return find_reachable(nodes, lambda node: parents.get(node, ()))


def group_by_recurrence(variables: Sequence[Variable]) -> list[list[Variable]]:
    """Return the strongly connected components of the dependency graph, parents first.

    Variables that depend on one another's earlier rows form one component, and keep their order within it.
    """
    ungrouped_nodes = {variable.node for variable in variables}
    groups = []
    ancestors = {variable.node: find_ancestors(variables, [variable.node]) & ungrouped_nodes for variable in variables}
    for variable in variables:
        while variable.node in ungrouped_nodes:
            # The smallest set of ungrouped ancestors has no parent outside itself, so it is the next component.
            candidates = (
                ancestors[other.node] & ungrouped_nodes
                for other in variables
                if other.node in ancestors[variable.node] & ungrouped_nodes
            )
            component = min(candidates, key=len)
            groups.append([other for other in variables if other.node in component])
            ungrouped_nodes -= component
    return groups


def is_recurrent(group: Sequence[Variable]) -> bool:
    """Return True if a component from `group_by_recurrence` depends on its own earlier rows."""
    return len(group) > 1 or group[0].node in group[0].parents
