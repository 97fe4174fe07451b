"""The pointwise log likelihood: one term per row, as leave-one-out cross-validation needs it.

Per-row discrete latent variables are marginalized by enumeration where possible.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.array_ops import broadcast, max_elements, sum_elements
from posteriori.compiler.graph.elementwise import add_n, equal, logaddexp, multiply_no_nan, where
from posteriori.compiler.graph.node import Node, constant, infer_plate, make_plate_indices, substitute, walk_graph
from posteriori.compiler.graph.plates import Plate, is_row_plate
from posteriori.compiler.runtime.program import DataContext
from posteriori.inference.posterior.posterior import Posterior
from posteriori.modeling.problem.observation import Observation
from posteriori.modeling.problem.problem import ZERO, Constraint, Variable, make_support_constraints
from posteriori.utils.arrays import Array

# Maximum support size of a per-row discrete variable that is marginalized; each value adds a copy of the likelihood to
# the graph.
MAX_ENUMERATED_VALUES = 64


class PointwiseLikelihood(NamedTuple):
    """The per-row log likelihood of the observed variables on one plate, or of one variable without a plate."""

    names: tuple[str, ...]
    log_likelihood: Node  # per occurrence of a row, conditional on all other variables
    counts: Array  # how often each row occurred; 0 for a missing row
    # Whether a row can exclude, or nearly exclude, latent values that the other rows allow. Posterior draws
    # then omit those values, which no diagnostic of the draws can detect.
    can_restrict_support: bool


def _find_latent_constraints(observation: Observation) -> list[Constraint]:
    """Return the constraints of `observation` that depend on latent variables and can be violated."""
    constraints = [
        *observation.constraints,
        *(make_support_constraints(observation.distribution, observation.value) if observation.distribution else ()),
    ]
    return [
        constraint
        for constraint in constraints
        if constraint.slack.placeholders and constraint.indicator.bounds[0] != 1
    ]


def _reduce_elements(node: Node, is_sum: bool) -> Node:
    """Reduce all element axes of `node`: by summation if `is_sum`, and otherwise by the maximum."""
    while node.shape:
        node = sum_elements(node) if is_sum else max_elements(node)
    return node


def build_pointwise_log_density(observation: Observation) -> Node:
    """Build the log density of each row. Missing values contribute zero."""
    is_present = 1 - equal(observation.weight, 0)
    node = (
        observation.distribution.log_density(observation.value) if observation.distribution else ZERO
    ) + observation.log_factor
    node = _reduce_elements(multiply_no_nan(is_present, node), True)
    for constraint in _find_latent_constraints(observation):
        node = where(_reduce_elements(multiply_no_nan(is_present, 1 - constraint.indicator), False), -math.inf, node)
    return broadcast(node, infer_plate(node, observation.value), ())


def _is_row_local(node: Node, latents: frozenset[Node]) -> bool:
    """Return whether each row of `node` depends on `latents` only through the same row and through data."""
    subexpressions = walk_graph([node], lambda subexpression: subexpression.plate == node.plate)
    return all(
        subexpression.traits.is_row_local
        or (subexpression.op == "gather" and subexpression.args[0].plate != node.plate)
        for subexpression in subexpressions
        if subexpression.plate == node.plate and not subexpression.placeholders.isdisjoint(latents)
    ) and not any(
        latent.plate == node.plate
        for subexpression in subexpressions
        if subexpression.plate != node.plate
        for latent in subexpression.placeholders & latents
    )


def _is_enumerable(variable: Variable, density: Node, shared_latents: frozenset[Node]) -> bool:
    """Return whether `variable` is a per-row discrete variable that can be summed out of `density` row by row.

    `shared_latents` are used elsewhere in the model, and so cannot be summed out here.
    """
    low, high = variable.node.bounds
    is_per_row = is_row_plate(variable.node.plate) and variable.node.plate == density.plate and not variable.node.shape
    has_small_support = (
        variable.distribution.is_discrete
        and high - low < MAX_ENUMERATED_VALUES
        and variable.node not in variable.parents
    )
    return (
        is_per_row
        and has_small_support
        and variable.node in density.placeholders - shared_latents
        and _is_row_local(density, variable.node.placeholders)
    )


def _marginalize_variable(density: Node, variable: Variable) -> Node:
    """Return the log `density` with `variable` summed out over its prior."""
    low, high = variable.node.bounds
    values = [constant(value) for value in range(math.ceil(low), math.floor(high) + 1)]
    return reduce(
        logaddexp,
        [variable.distribution.guarded_log_density(x) + substitute(density, {variable.node: x}) for x in values],
    )


def build_pointwise_likelihoods(posterior: Posterior, names: Sequence[str]) -> list[PointwiseLikelihood]:
    """Build one pointwise likelihood for each plate of the observed variables in `names`."""
    observations = posterior.plan.translator.observations
    groups = dict[Plate | str, list[Observation]]()
    for observation in observations:
        if observation.name in names:
            groups.setdefault(infer_plate(*observation.nodes) or observation.name, []).append(observation)
    return [_build_group_likelihood(posterior, group) for group in groups.values()]


def _build_group_likelihood(posterior: Posterior, group: list[Observation]) -> PointwiseLikelihood:
    """Build the log likelihood of `group`, conditional on the other observations in the same row."""
    translator = posterior.plan.translator
    plate = infer_plate(*group[0].nodes)
    other_observations = [observation for observation in translator.observations if observation not in group]
    same_plate_observations = [
        observation for observation in other_observations if plate and infer_plate(*observation.nodes) == plate
    ]
    node = add_n([build_pointwise_log_density(observation) for observation in group])
    conditioning_log_density = add_n([ZERO, *map(build_pointwise_log_density, same_plate_observations)])
    joint_log_density = node + conditioning_log_density
    external_nodes = [
        external_node
        for observation in other_observations
        if observation not in same_plate_observations
        for external_node in observation.nodes
    ]
    external_nodes += [constraint.slack for constraint in posterior.plan.constraints]
    shared_latents = frozenset().union(*(external_node.placeholders for external_node in external_nodes))
    for variable in reversed(translator.variables):
        if _is_enumerable(variable, joint_log_density, shared_latents):
            joint_log_density = _marginalize_variable(joint_log_density, variable)
            conditioning_log_density = _marginalize_variable(conditioning_log_density, variable)
            node = joint_log_density - conditioning_log_density
        elif variable.node in joint_log_density.placeholders | shared_latents:
            shared_latents |= variable.parents
    discrete_nodes = {variable.node for variable in translator.variables if variable.distribution.is_discrete}
    counts = [
        _reduce_elements(broadcast(observation.weight, plate, observation.weight.shape), False) for observation in group
    ]
    is_periodic = any(
        subexpression.traits.is_periodic and subexpression.placeholders for subexpression in walk_graph([node])
    )
    return PointwiseLikelihood(
        tuple(observation.name for observation in group),
        node,
        np.max(np.broadcast_arrays(*posterior.state.data.evaluate_all(counts)), 0).ravel(),
        any(map(_find_latent_constraints, group)) or is_periodic or not discrete_nodes.isdisjoint(node.placeholders),
    )


def find_distinct_rows(likelihood: PointwiseLikelihood, data: DataContext) -> tuple[Array, Array]:
    """Deduplicate the non-missing rows by the inputs of their likelihood.

    Return the index of one representative of each distinct row, and for each non-missing row the position of its
    representative, as in `np.unique`.
    """
    node = likelihood.log_likelihood
    row_indices = np.flatnonzero(likelihood.counts)
    if (
        not node.plate
        or any(latent.plate == node.plate for latent in node.placeholders)
        or not _is_row_local(node, node.placeholders)
    ):
        return row_indices, np.arange(len(row_indices))
    subexpressions = walk_graph(
        [node], lambda subexpression: subexpression.plate == node.plate and subexpression.placeholders
    )
    inputs = [
        subexpression
        for subexpression in subexpressions
        if subexpression.plate == node.plate and not subexpression.placeholders
    ]
    if not any(
        make_plate_indices(node.plate) in subexpression.args and subexpression.op != "broadcast_plate"
        for subexpression in subexpressions
        if subexpression.placeholders
    ):
        inputs = [
            subexpression for subexpression in inputs if subexpression is not make_plate_indices(node.plate)
        ]  # used only for the plate's length
    columns = [
        np.broadcast_to(column, (*column.shape[:-3], len(likelihood.counts), 1, 1))
        for column in data.evaluate_all(inputs)
    ]
    table = np.vstack(
        [np.zeros(len(likelihood.counts)), *(column.reshape(-1, len(likelihood.counts)) for column in columns)]
    ).T[row_indices]
    _, first_indices, inverse_indices = np.unique(
        table.view(f"V{8 * table.shape[1]}").ravel(), return_index=True, return_inverse=True
    )
    return row_indices[first_indices], inverse_indices
