"""Interval branch and bound over a wide discrete range, which finds peaks that a grid search would miss."""

from __future__ import annotations

import numpy as np

from posteriori.compiler.runtime.program import Program
from posteriori.inference.target.density_bounds import bound_log_density, choose_split_count, get_search_region
from posteriori.inference.target.target import Target
from posteriori.numerics.branch_and_bound import BoxProblem, locate_mass
from posteriori.numerics.segments import EPSILON, max_segments
from posteriori.utils.arrays import Array

# The outermost values are reported for each of these gaps below the largest mass of a box. The largest gap is twice
# that of a truncation window, since a distant peak affects the variance more than the mass.
REPORTED_GAPS_NATS = (0.0, 10.0, 20.0, 30.0, 40.0, 50.0, 60.0)


def locate_discrete_mass(prefixes: Target, program: Program, value_range: Array) -> Array:
    """Return values of the next discrete variable that enclose the mass, with shape (hint_count, prefix_count).

    Each subproblem of `prefixes` assigns only the earlier discrete variables, and `value_range` holds the finite bounds
    of the next, with shape (2, prefix_count). The search also runs over the later discrete variables and the continuous
    ones, with the bound that `program` computes. It returns no values if there are too many variables.
    """
    unconstrained, prefix_count = prefixes.unconstrained, prefixes.subproblem_count
    later_nodes = unconstrained.discrete_nodes[len(prefixes.discrete_values) + 1 :]
    integer_count = 1 + len(later_nodes)
    split_count = choose_split_count(prefixes, program, integer_count + prefixes.dimension)
    if not split_count:
        return np.zeros((0, prefix_count))
    later_ranges = [
        np.tile(np.clip(node.bounds, -1 / EPSILON, 1 / EPSILON), (prefix_count, 1)).T for node in later_nodes
    ]
    lower, upper = np.stack([value_range, *later_ranges], 1)
    location, scale = np.clip(0, np.ceil(lower), np.floor(upper)), np.ones(lower.shape)
    lower, upper = np.ceil(lower), np.floor(upper) + 1

    def assign_integers(integers: Array, prefix_indices: Array) -> Target:
        values = np.vstack([prefixes.discrete_values[:, prefix_indices], integers])
        return Target(unconstrained, prefixes.data, prefixes.settings, prefixes.batch_indices[prefix_indices], values)

    def evaluate(points: Array, prefix_indices: Array) -> Array:
        completed = assign_integers(points[:integer_count], prefix_indices)
        return completed.log_density(points[integer_count:, None], np.arange(len(prefix_indices)))[0]

    def compute_upper_bound(box_lower: Array, box_upper: Array, prefix_indices: Array) -> Array:
        fixed_values = prefixes.discrete_values[:, prefix_indices]
        box_lower, box_upper = np.vstack([fixed_values, box_lower]), np.vstack([fixed_values, box_upper])
        return bound_log_density(prefixes, program, box_lower, box_upper, prefixes.batch_indices[prefix_indices])

    if prefixes.dimension:
        reference = assign_integers(location, np.arange(prefix_count))
        lower, upper, location, scale = map(
            np.vstack,
            zip((lower, upper, location, scale), (*get_search_region(reference), *reference.prior_location_scale)),
        )
    problem = BoxProblem(evaluate, compute_upper_bound, location, scale, np.arange(len(lower))[:, None] < integer_count)
    initial_log_bounds = np.full(prefix_count, -np.inf)
    boxes = locate_mass(
        problem, lower, upper, initial_log_bounds, initial_log_bounds, split_count, REPORTED_GAPS_NATS[-1]
    )
    log_mass = boxes.value + boxes.log_volume
    gap = max_segments(log_mass, boxes.function_indices, prefix_count)[boxes.function_indices] - log_mass
    hints = [
        sign
        * max_segments(np.where(gap <= max_gap, sign * boxes.center[0], -np.inf), boxes.function_indices, prefix_count)
        for max_gap in REPORTED_GAPS_NATS
        for sign in (-1, 1)
    ]
    return np.clip(hints, *value_range)
