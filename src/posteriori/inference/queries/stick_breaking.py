"""Representation of a few elements of a Dirichlet or LKJ variable by independent Betas, which quadrature supports."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from posteriori.compiler.graph.array_ops import broadcast, sum_elements, take
from posteriori.compiler.graph.node import Node, constant, walk_graph
from posteriori.distributions import Beta
from posteriori.distributions.multivariate import LKJ, Dirichlet
from posteriori.modeling.problem.problem import ONE, Variable, make_variable

# The maximum number of Beta variables in a stick-breaking decomposition. Each adds a dimension to the quadrature.
MAX_BETA_COUNT = 3
BetaDecomposition = tuple[list[Variable], dict[Node, Node]]
ElementIndices = dict[Node, tuple[int, ...]]  # the index of the element that each node selects


def decompose_into_betas(variable: Variable, nodes: Sequence[Node]) -> BetaDecomposition | None:
    """Return Beta variables, and a substitution for each element of `variable` that `nodes` use.

    Return None unless `nodes` use only a few elements, at constant indices.
    """
    distribution = variable.distribution
    if not isinstance(distribution, Dirichlet | LKJ) or variable.node.shape != distribution.event_shape:
        return None
    graph = walk_graph(nodes, lambda node: variable.node in node.placeholders)
    selections: ElementIndices = {variable.node: ()}
    for _ in variable.node.shape:
        consumers = [node for node in graph if not selections.keys().isdisjoint(node.args)]
        if not selections.keys().isdisjoint(nodes) or any(
            node.op != "take" or node.args[1].scalar_value is None for node in consumers
        ):
            return None
        selections = {
            node: (*selections[node.args[0]], int(node.args[1].attr) % variable.node.shape[0]) for node in consumers
        }
    return (_decompose_dirichlet if isinstance(distribution, Dirichlet) else _decompose_lkj)(variable, selections)


def _make_beta(variable: Variable, index: tuple[int, ...], a: Node, b: Node) -> Variable:
    key = ("stick_breaking", variable.node.attr, index)
    return make_variable(variable.name, key, Beta(a, b), variable.node.plate, ())


def _decompose_dirichlet(variable: Variable, selections: ElementIndices) -> BetaDecomposition | None:
    """Apply the stick-breaking construction, with the selected elements first."""
    concentrations = variable.distribution.parameters["concentrations"]
    indices = sorted(set(selections.values()))
    if min(len(indices), concentrations.size - 1) > MAX_BETA_COUNT:
        return None
    betas, elements = [], {}
    remaining_length, remaining_mask = ONE, np.ones(concentrations.size)
    for index in indices:
        remaining_mask[index] = 0.0
        elements[index] = remaining_length
        if remaining_mask.any():
            a = take(concentrations, index[0])
            b = sum_elements(constant(remaining_mask.copy()) * concentrations)
            betas.append(_make_beta(variable, index, a, b))
            elements[index] = remaining_length * betas[-1].node
            remaining_length = remaining_length * (1 - betas[-1].node)
    return betas, {node: elements[index] for node, index in selections.items()}


def _decompose_lkj(variable: Variable, selections: ElementIndices) -> BetaDecomposition | None:
    """Express a single correlation by its marginal, a symmetric Beta on (-1, 1) (Lewandowski et al., 2009)."""
    if len({frozenset(index) for index in selections.values() if index[0] != index[1]}) > 1:
        return None
    shape = variable.distribution.parameters["eta"] + (variable.node.shape[0] - 2) / 2
    beta = _make_beta(variable, (), shape, shape)
    one = broadcast(ONE, variable.node.plate, ())
    return [beta], {node: one if row == column else 2 * beta.node - 1 for node, (row, column) in selections.items()}
