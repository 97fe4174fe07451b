"""Adaptive refinement of trial points for piecewise and periodic densities.

A piece that lies between two trial points cannot be detected from density values, only from the smooth arguments of
non-smooth operations. A phase (the argument of a step or periodic function, in units of its monotone length) counts
the pieces that were skipped. A slack (an expression that is zero at a breakpoint) shows where it approaches zero.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.array_ops import reduce_max, reduce_sum
from posteriori.compiler.graph.elementwise import add_n
from posteriori.compiler.graph.inversion import invert_expression
from posteriori.compiler.graph.node import Node, walk_graph
from posteriori.compiler.runtime.program import Program
from posteriori.inference.target.target import Target
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.modeling.problem.problem import ZERO
from posteriori.numerics.adaptive_quadrature import MAX_LOG_MASS_GAP_NATS
from posteriori.utils.arrays import Array

# The most trial points per subproblem; bounds the time and memory of a refinement.
MAX_TRIAL_POINTS = 20_000
# The most trial points over all subproblems; bounds the memory of a batch.
MAX_TOTAL_TRIAL_POINTS = 2_000_000
# The most rounds of inserting trial points; bounds the time of a refinement.
MAX_REFINEMENT_ROUNDS = 9
MAX_SUBDIVISIONS = 64  # The phase change of an interval is clipped to this value in each refinement round.


class BreakpointDetector(NamedTuple):
    """A program whose outputs detect breakpoints between the trial points of one scalar variable."""

    # Outputs: the log density without its piecewise terms (the envelope), then the phases, then the slacks.
    program: Program
    phase_count: int


@lru_cache(64)
def _build_detector(unconstrained: UnconstrainedProblem, variable_index: int) -> BreakpointDetector | None:
    """Return the detector for a scalar variable, or None if every breakpoint has a closed form."""
    variable = unconstrained.transformed[variable_index].variable
    if not variable.is_scalar:
        return None

    def find_phases(terms: list[Node]) -> list[Node]:
        nodes = walk_graph(terms, lambda node: variable.node in node.placeholders)
        return [
            operation.args[0] / operation.traits.monotone_length
            for operation in nodes
            if operation.traits.monotone_length and variable.node in operation.placeholders
        ]

    phases = find_phases([*unconstrained.problem.terms, *unconstrained.indicator_constraints])
    slacks = [
        expression
        for expression in dict.fromkeys(unconstrained.nonsmooth_points)
        if variable.node in expression.placeholders and not expression.plate and not expression.shape
    ]
    # The zeros of x - floor(x) are already covered by the phase of floor.
    slacks = [
        expression
        for expression in slacks
        if not (
            expression.op == "sub"
            and expression.args[1].op == "floor"
            and expression.args[1].args[0] is expression.args[0]
        )
    ]
    if not phases and all(invert_expression(slack, variable.node, ZERO) for slack in slacks):
        return None
    smooth_terms = unconstrained.to_coordinates(
        [term for term in unconstrained.problem.terms if term.placeholders and not find_phases([term])]
    )
    envelope = add_n(
        [*smooth_terms, *(reduce_sum(other.transform.log_jacobian) for other in unconstrained.transformed)]
    )
    extremes = list(dict.fromkeys(extreme for phase in phases for extreme in (reduce_max(phase), -reduce_max(-phase))))
    return BreakpointDetector(
        Program([envelope, *unconstrained.to_coordinates([*extremes, *slacks])], unconstrained.inputs), len(extremes)
    )


# Trial points that each subproblem may use, however large the batch is.
MIN_TRIAL_POINT_BUDGET = 256


def refine_trial_points(
    target: Target, axis: int, position: Array, subproblem_indices: Array, abscissae: Array
) -> tuple[Array, bool]:
    """Insert trial points along `axis` until no interval can contain an undetected piece of the density.

    `position` has shape (dimension, column_count); outputs that depend on its NaN coordinates are ignored. `abscissae`
    is sorted, with shape (point_count, column_count). Return the refined abscissae, and False if the refinement stopped
    at the limit on the point count.
    """
    detector = _build_detector(target.unconstrained, target.get_variable_index(axis))
    max_point_count = min(
        MAX_TRIAL_POINTS, max(MAX_TOTAL_TRIAL_POINTS // max(len(subproblem_indices), 1), MIN_TRIAL_POINT_BUDGET)
    )
    for _ in range(MAX_REFINEMENT_ROUNDS if detector else 0):
        assert detector
        points = np.repeat(position[:, None], len(abscissae), 1)
        points[axis] = abscissae
        values = np.stack(
            [value[0] + 0 * abscissae for value in target.run_program(detector.program, points, subproblem_indices)]
        )
        # Estimate the mass with the unset coordinates at their prior location.
        if np.isnan(values[0]).all():
            points = np.where(np.isnan(points), target.prior_location_scale[0][:, None, subproblem_indices], points)
            values[0] = target.run_program(detector.program, points, subproblem_indices)[0][0]
        subdivision_counts = _count_subdivisions(
            abscissae, values[0], values[1 : 1 + detector.phase_count], values[1 + detector.phase_count :]
        )
        if (subdivision_counts == 1).all():
            break
        if subdivision_counts.sum(0).max() > max_point_count:
            return abscissae, False
        abscissae = _subdivide_intervals(abscissae, subdivision_counts)
    return abscissae, True


# An interval narrower than this fraction of its abscissa is at the limit of double precision.
MIN_RELATIVE_GAP = 1e-13
# An interval that spans more monotone pieces is split. Subdivision aims at 0.5, so the parts are not split again.
MAX_PHASE_CHANGE = 0.6
# Subintervals of an interval that may hold several breakpoints; trades points against rounds.
UNRESOLVED_SUBDIVISIONS = 5


def _count_subdivisions(abscissae: Array, envelope: Array, phases: Array, slacks: Array) -> Array:
    """Return the number of subintervals for each interval, with shape (point_count - 1, column_count)."""
    gaps, envelope = np.diff(abscissae, axis=0), np.where(envelope < np.inf, envelope, -np.inf)
    min_log_mass = np.minimum(envelope[1:], envelope[:-1]) + np.log(gaps)
    max_log_mass = np.maximum(envelope[1:], envelope[:-1]) + np.log(gaps)
    has_mass = max_log_mass > min_log_mass.max(0) - MAX_LOG_MASS_GAP_NATS
    is_refinable = has_mass & (gaps > MIN_RELATIVE_GAP * np.abs(abscissae[1:]))

    phase_change = np.nan_to_num(np.abs(np.diff(phases, axis=1))).max(0, initial=0.0)
    has_sign_change = slacks[:, 1:] * slacks[:, :-1] < 0
    step_count = np.nan_to_num(np.abs(np.diff(np.floor(phases), axis=1))).clip(0, 1).sum(0)

    # A pronounced local minimum of |slack| without a sign change may indicate a pair of roots.
    magnitude, is_minimum = np.abs(slacks), np.zeros(slacks.shape, bool)
    left, center, right = magnitude[:, :-2], magnitude[:, 1:-1], magnitude[:, 2:]
    is_pronounced = 5 * center < 4 * np.maximum(left, right)
    is_minimum[:, 1:-1] = (center <= np.minimum(left, right)) & is_pronounced & (center > 0)
    is_minimum[:, 1:-1] &= ~has_sign_change[:, 1:] & ~has_sign_change[:, :-1]
    has_several_breakpoints = step_count.clip(0, 1) + has_sign_change.sum(0) > 1
    is_unresolved = has_several_breakpoints | (is_minimum[:, 1:] | is_minimum[:, :-1]).any(0)

    phase_subdivisions = np.where(
        phase_change > MAX_PHASE_CHANGE, np.ceil(2 * phase_change.clip(0, MAX_SUBDIVISIONS)), 1
    )
    subdivision_counts = np.maximum(phase_subdivisions, np.where(is_unresolved, UNRESOLVED_SUBDIVISIONS, 1))
    return np.where(is_refinable, subdivision_counts, 1).astype(np.intp)


def _subdivide_intervals(abscissae: Array, subdivision_counts: Array) -> Array:
    """Split each interval evenly. Shorter columns are padded by repeating their last abscissa."""
    column_totals, flat_counts = subdivision_counts.sum(0), subdivision_counts.T.ravel()
    interval_indices = np.repeat(np.arange(flat_counts.size), flat_counts)
    column_indices = np.repeat(np.arange(len(column_totals)), column_totals)
    point_indices = np.arange(len(interval_indices))
    fraction = (point_indices - (np.cumsum(flat_counts) - flat_counts)[interval_indices]) / flat_counts[
        interval_indices
    ]
    refined = np.repeat(abscissae[-1:], column_totals.max() + 1, 0)
    refined[point_indices - (np.cumsum(column_totals) - column_totals)[column_indices], column_indices] = (
        abscissae[:-1].T.ravel()[interval_indices] + fraction * np.diff(abscissae, axis=0).T.ravel()[interval_indices]
    )
    return refined
