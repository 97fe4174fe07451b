"""Enumeration of the joint values of the discrete latent variables.

Each pair of a batch element and a joint value is a subproblem, over which the continuous variables are integrated. A
range that is too wide to enumerate is truncated to the window that holds its mass.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from posteriori.compiler.runtime.program import DataContext
from posteriori.errors import InferenceError
from posteriori.inference.target.density_bounds import get_bound_program
from posteriori.inference.target.target import Target
from posteriori.inference.target.unconstrained import EnumeratedVariable, UnconstrainedProblem
from posteriori.options import Settings
from posteriori.utils.arrays import Array

# The most joint values of the discrete variables that are enumerated; bounds the memory of their table.
MAX_JOINT_VALUES = 30_000_000
# The most joint values that are enumerated if continuous variables remain, because each value needs an integral.
MAX_CONTINUOUS_SUBPROBLEMS = 200_000
MAX_UNTRUNCATED_RANGE = 4096  # a variable with a wider range is truncated to the window that holds its mass
# A range of at most this many integers is never truncated, even if each value needs an integral.
MAX_NARROW_RANGE = 256
MAX_EXACT_INTEGER = 2.0**52  # doubles represent every integer up to this
TRUNCATION_GAP_NATS = 30.0  # a value is omitted this far below the peak of both the mass and its second moment
TRUNCATED_MASS_FRACTION = math.exp(-TRUNCATION_GAP_NATS)  # approximate fraction of the mass outside a window

LogMassFn = Callable[[Target], Array]


def enumerate_discrete_values(
    unconstrained: UnconstrainedProblem, data: DataContext, settings: Settings, log_mass_fn: LogMassFn
) -> Target:
    """Return a target with one subproblem per batch element and joint discrete value.

    `log_mass_fn` returns the log integral of each subproblem of a target. It is called only to truncate a wide range.
    """
    # Each entry holds the index of a variable and the window ends at which it was truncated.
    truncations: list[tuple[int, Array]] = []

    batch_indices, discrete_values, _ = _enumerate_completions(
        unconstrained,
        data,
        settings,
        log_mass_fn,
        truncations,
        np.arange(data.batch_size),
        np.zeros((0, data.batch_size)),
    )
    target = Target(unconstrained, data, settings, batch_indices, discrete_values)
    if truncations:
        target.truncation_mask = np.any(
            [np.isin(discrete_values[variable_index], window_ends) for variable_index, window_ends in truncations],
            axis=0,
        )
    return target


# The absolute tolerance for rounding a bound to an integer, so that rounding error does not exclude an endpoint.
INTEGER_BOUND_ATOL = 1e-9
# Joint values that each batch element may always have, even if the batch total exceeds the enumeration limit.
MIN_VALUES_PER_BATCH_ELEMENT = 64
# An error message lists at most this many variable names.
MAX_LISTED_NAMES = 8


def _enumerate_completions(
    unconstrained: UnconstrainedProblem,
    data: DataContext,
    settings: Settings,
    log_mass_fn: LogMassFn,
    truncations: list[tuple[int, Array]],
    batch_indices: Array,
    discrete_values: Array,
) -> tuple[Array, Array, Array]:
    """Extend partial assignments recursively over the remaining discrete variables.

    `discrete_values` has shape (assigned_variable_count, prefix_count). Return the batch index of each complete
    assignment, its values, and the index of the prefix that it extends.
    """
    if len(discrete_values) == len(unconstrained.enumerated):
        return batch_indices, discrete_values, np.arange(len(batch_indices))
    enumerated = unconstrained.enumerated[len(discrete_values)]
    complete_values = partial(_enumerate_completions, unconstrained, data, settings, log_mass_fn, truncations)
    # Each joint value takes one table element per variable.
    max_joint_values = 2 * MAX_JOINT_VALUES // max(len(unconstrained.enumerated), 2)
    max_term_count = MAX_CONTINUOUS_SUBPROBLEMS if unconstrained.transformed else max_joint_values
    lower, upper = (
        np.broadcast_to(bound[0, 0], len(batch_indices))
        for bound in enumerated.bounds_program(data, list(discrete_values[:, None, None]), batch_indices)
    )
    lower, upper = np.ceil(lower - INTEGER_BOUND_ATOL), np.floor(upper + INTEGER_BOUND_ATOL)
    wide_indices = np.flatnonzero(
        upper - lower > (MAX_UNTRUNCATED_RANGE if not unconstrained.transformed else MAX_NARROW_RANGE)
    )

    def compute_log_masses(values: Array) -> Array:
        prefix_indices = np.tile(wide_indices, len(values))
        completed_batch_indices, completed_values, origin_indices = complete_values(
            batch_indices[prefix_indices], np.vstack([discrete_values[:, prefix_indices], values.ravel()])
        )
        log_masses = np.full(values.size, -np.inf)
        np.logaddexp.at(
            log_masses,
            origin_indices,
            log_mass_fn(Target(unconstrained, data, settings, completed_batch_indices, completed_values)),
        )
        return log_masses.reshape(values.shape)

    if len(wide_indices):
        full_range = np.stack([lower[wide_indices], upper[wide_indices]])
        hints = np.zeros((0, len(wide_indices)))
        if program := get_bound_program(unconstrained, is_discrete_fixed=False):
            from posteriori.inference.target.discrete_search import locate_discrete_mass

            prefixes = Target(
                unconstrained, data, settings, batch_indices[wide_indices], discrete_values[:, wide_indices]
            )
            hints = locate_discrete_mass(prefixes, program, full_range.clip(-MAX_EXACT_INTEGER, MAX_EXACT_INTEGER))
        lower[wide_indices], upper[wide_indices] = window = np.stack(
            _find_truncation_window(compute_log_masses, full_range[0], full_range[1], hints, enumerated.variable.name)
        )
        truncations.append((len(discrete_values), window[window != full_range]))
    value_counts = np.nan_to_num(upper - lower + 1).clip(0)
    term_count = value_counts.sum() * _count_guaranteed_values(unconstrained.enumerated[len(discrete_values) + 1 :])
    if term_count > max(max_term_count, MIN_VALUES_PER_BATCH_ELEMENT * data.batch_size):
        names = ", ".join(other.variable.name for other in unconstrained.enumerated[:MAX_LISTED_NAMES]) + ", ..." * (
            len(unconstrained.enumerated) > MAX_LISTED_NAMES
        )
        raise InferenceError(
            f"the sum over {names} has {term_count:.3g} or more non-negligible terms, "
            f"and the limit is {max_term_count:,}",
            fix=f"Narrow the prior of {enumerated.variable.name}, or replace it with a continuous variable.",
        )
    parent_indices = np.repeat(np.arange(len(batch_indices)), value_counts.astype(np.intp))
    values = np.arange(len(parent_indices)) + (lower - np.cumsum(value_counts) + value_counts)[parent_indices]
    completed_batch_indices, completed_values, origin_indices = complete_values(
        batch_indices[parent_indices], np.vstack([discrete_values[:, parent_indices], values])
    )
    return completed_batch_indices, completed_values, parent_indices[origin_indices]


def _count_guaranteed_values(variables: Sequence[EnumeratedVariable]) -> float:
    """Return the joint value count if all bounds are constant and narrow, and 1 otherwise.

    This lower bound lets an oversized sum raise an error before it is enumerated.
    """
    bounds = [[bound.scalar_value for bound in variable.bounds_program.outputs] for variable in variables]
    widths = [math.inf if low is None or high is None else high - low for low, high in bounds]
    return math.prod(max(width // 1 + 1, 0) for width in widths) if max(widths, default=0) <= MAX_NARROW_RANGE else 1.0


# The grid search for a truncation window is refined at most this many times.
MAX_GRID_REFINEMENTS = 12
# Geometrically spaced points in the search for a truncation window. More find narrower peaks, at one mass evaluation
# each.
GEOMETRIC_GRID_POINT_COUNT = 160
# Evenly spaced points in the search for a truncation window, since geometric points are sparse at the upper end.
UNIFORM_GRID_POINT_COUNT = 64
# The largest distance from the peak to which the second moment widens a truncation window, so that it stays enumerable.
MAX_SECOND_MOMENT_DISTANCE = MAX_JOINT_VALUES / 8


def _find_truncation_window(
    log_mass_fn: Callable[[Array], Array], lower: Array, upper: Array, hints: Array, name: str
) -> tuple[Array, Array]:
    """Return the bounds of the values that hold the mass, each with shape (column_count,).

    This is an iteratively refined grid search: each iteration removes the ends of the range that have negligible mass.
    Every grid includes the `hints`, values with shape (hint_count, column_count) at which a peak may lie.
    """
    columns, is_unbounded = np.arange(len(lower)), np.isinf(upper)
    lower, upper = np.maximum(lower, -MAX_EXACT_INTEGER), np.minimum(upper, MAX_EXACT_INTEGER)
    for _ in range(MAX_GRID_REFINEMENTS):
        width = upper - lower
        geometric_offsets = np.expm1(np.linspace(0, 1, GEOMETRIC_GRID_POINT_COUNT)[:, None] * np.log1p(width))
        offsets = np.vstack([geometric_offsets, np.linspace(0, 1, UNIFORM_GRID_POINT_COUNT)[:, None] * width])
        values = np.sort(np.vstack([np.rint(lower + offsets), hints.clip(lower, upper)]), axis=0)
        log_masses = log_mass_fn(values)
        peak = values[log_masses.argmax(0), columns]
        gaps = np.gradient(values, axis=0) + 1
        is_significant = log_masses > log_masses.max(0) - TRUNCATION_GAP_NATS
        log_second_moment = log_masses + np.log(gaps) + 2 * np.log1p(np.abs(values - peak))
        affects_variance = (log_second_moment > log_second_moment.max(0) - TRUNCATION_GAP_NATS) & (
            np.abs(values - peak) < MAX_SECOND_MOMENT_DISTANCE
        )
        is_significant |= affects_variance | (
            log_masses + np.log(gaps) > (log_masses + np.log(gaps)).max(0) - TRUNCATION_GAP_NATS
        )
        if (is_unbounded & is_significant[-1] & (upper == MAX_EXACT_INTEGER)).any():
            raise InferenceError(
                f"the sum over {name} does not converge: its tail is too heavy to truncate, or its mass is infinite",
                fix=f"Give {name} an upper bound.",
            )
        first = np.where(is_significant, values, np.inf).min(0)
        last = np.where(is_significant, values, -np.inf).max(0)
        narrowed_bounds = np.where(values < first, values, lower).max(0), np.where(values > last, values, upper).min(0)
        is_empty = ~is_significant.any(0)
        lower, upper = (
            np.where(is_empty, lower, narrowed_bounds[0]),
            np.where(is_empty, np.minimum(lower + MAX_UNTRUNCATED_RANGE, upper), narrowed_bounds[1]),
        )
        if (upper - lower > width / 2).all() or (upper - lower <= MAX_NARROW_RANGE).all():
            break
    return lower, upper
