"""The limit that floating-point spacing places on the accuracy of quadrature."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from posteriori.compiler.graph.elementwise import absolute, exp
from posteriori.compiler.runtime.program import Program
from posteriori.errors import EngineFailure
from posteriori.inference.engines.base import PointBlock
from posteriori.inference.target.target import Target
from posteriori.inference.target.transforms import has_joint_constraint
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.modeling.problem.problem import ZERO
from posteriori.numerics.segments import EPSILON, sum_segments, zero_nonfinite
from posteriori.utils.arrays import Array

# The largest ratio of floating-point spacing to posterior spread. Above it, too few doubles resolve the posterior.
MAX_RELATIVE_SPACING = 0.75


def _build_offset_program(unconstrained: UnconstrainedProblem) -> Program | None:
    offsets = [
        ZERO
        if transform.value.op in ("placeholder", "exp", "logistic") or has_joint_constraint(variable.distribution)
        else absolute(transform.value) * exp(-transform.log_jacobian)
        for variable, transform in unconstrained.transformed
    ]
    return Program(offsets, unconstrained.inputs) if any(offset is not ZERO for offset in offsets) else None


def compute_coordinate_offsets(target: Target, position: Array, subproblem_indices: Array) -> Array:
    """Return the magnitude of each variable at `position` (dimension, column_count), in units of its coordinate.

    A variable `bound + exp(u)` is rounded at the magnitude of the bound, as if this offset were added to `u`.
    """
    unconstrained = target.unconstrained
    program = unconstrained.get_or_build("coordinate_offsets", lambda: _build_offset_program(unconstrained))
    if program is None:
        return np.zeros(position.shape)
    offsets = target.run_program(program, position[:, None], subproblem_indices)
    return zero_nonfinite(target.flatten_blocks(offsets, (1, len(subproblem_indices)))[:, 0])


def measure_relative_spacing(target: Target, blocks: list[PointBlock], offsets: Array) -> Array:
    """Return the spacing of doubles at the mean of each coordinate, divided by its mean absolute deviation.

    `offsets` and the result have shape (dimension, subproblem_count).
    """

    def compute_average(transform: Callable[[Array, Array], Array]) -> Array:
        total = np.zeros(offsets.shape)
        for block in blocks:
            values = transform(block.get_coordinates(slice(None)), block.segment_ids)
            total += sum_segments((block.weights * values).sum(1), block.segment_ids, target.subproblem_count)
        return total

    mean = compute_average(lambda points, segment_ids: points)
    deviation = compute_average(lambda points, segment_ids: np.abs(points - mean[:, None, segment_ids]))
    # Without any mass the ratio is undefined, and the offset is meaningless.
    return EPSILON * np.nan_to_num((np.abs(mean) + offsets * (deviation > 0)) / deviation)


def make_resolution_failure(target: Target, axis: int) -> EngineFailure:
    """Return the failure for a posterior that is too narrow along `axis` for the spacing of doubles there."""
    name = target.get_variable_name(axis)
    return EngineFailure(
        f"the posterior of {name} is too narrow for double precision at its distance from zero",
        f"Subtract a nearby constant from the data, and let {name} be the offset from that constant.",
        is_final=not target.unconstrained.discrete_nodes,  # one discrete value may have negligible mass
    )
