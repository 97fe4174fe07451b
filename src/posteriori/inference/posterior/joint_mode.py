"""The joint mode (MAP estimate) of the latent variables, in the parameterization in which they were declared."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from posteriori.compiler.graph.node import Node, substitute_all
from posteriori.compiler.runtime.program import DataContext, Program
from posteriori.inference.optimization.maximize import GlobalMaximum, find_global_maximum
from posteriori.inference.posterior.plan import CompiledProblem
from posteriori.inference.queries.weighted_points import get_or_build
from posteriori.options import Settings
from posteriori.utils.arrays import Array

# The lower bound on an unconstrained coordinate at the mode. An eliminated variable can be undefined where a scale
# parameter is exactly zero, so that scale is evaluated at exp(-100) instead.
MIN_BOUNDARY_COORDINATE = -100


def find_joint_mode(
    compiled: CompiledProblem, data: DataContext, settings: Settings, nodes: Sequence[Node]
) -> tuple[list[Array], Array]:
    """Search for the joint mode, and return the result of `evaluate_at_maximum` there."""
    return evaluate_at_maximum(compiled, find_global_maximum(compiled.unconstrained, data, settings), nodes)


def evaluate_at_maximum(
    compiled: CompiledProblem, maximum: GlobalMaximum, nodes: Sequence[Node]
) -> tuple[list[Array], Array]:
    """Return the values of `nodes` at `maximum`, and the log density there including its constant terms.

    Each value has shape (batch_size, row_count, *node.shape), and the log density has shape (batch_size,).
    """
    (target, position, log_density), unconstrained = maximum, compiled.unconstrained
    data, subproblem_indices = target.data, np.arange(target.subproblem_count)

    def build_program() -> Program:
        outputs = unconstrained.to_coordinates(substitute_all(nodes, compiled.reduced.back_substitutions))
        return Program(outputs, unconstrained.inputs)

    with np.errstate(all="ignore"):
        program, points = get_or_build(unconstrained, ("mode", *nodes), build_program), position[:, None]
        values = target.run_program(program, points, subproblem_indices)
        if any(np.isnan(value).any() for value in values):
            limits = target.run_program(program, points.clip(MIN_BOUNDARY_COORDINATE, None), subproblem_indices)
            values = [np.where(np.isnan(value), limit, value) for value, limit in zip(values, limits)]
    results = []
    for node, value in zip(nodes, values):
        result = np.full((*node.shape, data.plate_lengths[node.plate] if node.plate else 1, data.batch_size), np.nan)
        result[..., target.batch_indices] = value[..., 0, :]
        results.append(np.moveaxis(result, (-1, -2), (0, 1)))
    batch_log_density = np.full(data.batch_size, np.nan)
    batch_log_density[target.batch_indices] = log_density
    return results, batch_log_density + data.evaluate(unconstrained.constant_term)[0, 0]
