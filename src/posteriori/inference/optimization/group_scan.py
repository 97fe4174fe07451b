"""A scan for the conditional modes of all groups of an array at once, given the other variables."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from posteriori.inference.optimization.search_structure import GroupedVariable
from posteriori.inference.target.target import Target
from posteriori.utils.arrays import Array

# Offsets of the trial points in prior scales: evenly spaced near zero, and geometric up to 1e4.
TRIAL_OFFSETS = np.sinh(np.concatenate([np.arange(-10, -3), np.arange(-3, 3, 0.2), np.arange(3, 11)]))
# The most breakpoint hints among the trial points of one group. With more rows, they are quantiles of the hints.
MAX_HINTS_PER_GROUP = 16
# The most local maxima that are kept for one group.
MAX_MODES_PER_GROUP = 4
# The most steps of the pattern search that refines the position and the width of a local maximum.
MAX_PATTERN_STEPS = 30
# The pattern search ends when the mean drop in log density at one step from the maximum is in this interval.
MIN_STEP_DROP_NATS, MAX_STEP_DROP_NATS = 0.05, 1.0
# The smallest first step, as a fraction of the larger gap to a neighboring trial point, which may be a duplicate.
MIN_STEP_GAP_FRACTION = 1e-3
# Scalar operations between two deadline checks; also bounds memory.
MAX_CHUNK_COST = 2e7


class GroupDensity:
    """The conditional log density of each group, as a function of one coordinate per group.

    `coordinate_indices` has shape (group_count,), and gives the position of that coordinate in a point.
    """

    def __init__(self, target: Target, variable: GroupedVariable, coordinate_indices: Array) -> None:
        self.target, self.variable, self.coordinate_indices = target, variable, coordinate_indices

    def __call__(self, points: Array, discrete_values: Array, abscissae: Array) -> Array:
        """Return the log densities at `abscissae`, with shape (trial_count, group_count, point_count).

        The other variables are fixed at `points` (dimension, point_count) and at `discrete_values`.
        """
        target, program = self.target, self.variable.density_program
        chunk_size = max(int(MAX_CHUNK_COST / (program.estimate_cost(target.data) + 1) / points.shape[1]), 1)
        log_densities = np.empty(abscissae.shape)
        for start in range(0, len(abscissae), chunk_size):
            target.settings.check_deadline("searching")
            chunk = abscissae[start : start + chunk_size]
            trial_points = np.tile(points, len(chunk))
            trial_points[self.coordinate_indices] = np.hstack(list(chunk))
            inputs = target.build_inputs(trial_points[..., None], np.tile(discrete_values, len(chunk))[..., None])
            total = sum(program(target.data, inputs), np.zeros((chunk.shape[1], trial_points.shape[1], 1)))
            log_densities[start : start + chunk_size] = total.reshape(chunk.shape[1], len(chunk), -1).swapaxes(0, 1)
        return np.where(log_densities < np.inf, log_densities, -np.inf)

    def evaluate_hints(self, points: Array, discrete_values: Array) -> Array:
        """Return the breakpoint hints, with shape (hint_count, group_count, point_count). A missing one is NaN."""
        group_count, point_count = len(self.coordinate_indices), points.shape[1]
        tables = [np.empty((0, group_count, point_count))]
        if self.variable.hint_program:
            inputs = self.target.build_inputs(points[..., None], discrete_values[..., None])
            outputs = self.variable.hint_program(self.target.data, inputs)
            for roots, row_groups in zip(outputs[::2], outputs[1::2]):
                if not len(roots):
                    continue
                row_groups = row_groups[:, 0, 0].astype(np.intp).clip(0, group_count - 1)
                row_counts = np.bincount(row_groups, minlength=group_count)
                fractions = np.linspace(0, 1, min(row_counts.max(), MAX_HINTS_PER_GROUP))[:, None]
                ranks = (row_counts.cumsum() - row_counts + np.rint(fractions * (row_counts - 1))).astype(np.intp)
                row_indices = np.lexsort([roots[:, 0, 0], row_groups])[ranks.clip(0, len(roots) - 1)]
                tables.append(np.broadcast_to(roots[row_indices, :, 0], (len(ranks), group_count, point_count)))
        return np.concatenate(tables)


def list_group_densities(target: Target, variables: list[GroupedVariable]) -> list[GroupDensity]:
    """Return one conditional density for each coordinate of a group of each variable."""
    densities = []
    for variable in variables:
        node = target.unconstrained.coordinates[variable.variable_index]
        indices = np.arange(target.dimension)[target.slices[variable.variable_index]]
        if len(indices):
            densities += [
                GroupDensity(target, variable, row) for row in indices.reshape(node.size if node.plate else 1, -1)
            ]
    return densities


class GroupModes(NamedTuple):
    """Conditional modes by decreasing mass. Each field has shape (mode_count, group_count, point_count)."""

    position: Array
    width: Array
    log_mass: Array  # relative to the first mode; -inf where a group has fewer modes


def scan_groups(density: GroupDensity, points: Array, discrete_values: Array) -> GroupModes:
    """Find the local maxima of every group at each column of `points`, by a grid and a pattern search."""
    current = points[density.coordinate_indices]
    prior_location, prior_scale = (
        values[density.coordinate_indices, :1] for values in density.target.prior_location_scale
    )
    offsets = prior_scale * TRIAL_OFFSETS[:, None, None]
    abscissae = np.concatenate(
        [prior_location + offsets + 0 * current, current + offsets[::2], current[None]]
        + [density.evaluate_hints(points, discrete_values)]
    )
    abscissae = np.sort(np.where(np.isfinite(abscissae), abscissae, current), 0)
    values = density(points, discrete_values, abscissae)
    is_maximum = (values[1:-1] > values[:-2]) & (values[1:-1] >= values[2:])
    # A duplicate of a point on a slope is not a maximum, so each point is also compared with the next distinct one.
    is_distinct = np.concatenate([abscissae[1:] > abscissae[:-1], np.ones((1, *current.shape), bool)])
    trial_indices = np.arange(len(abscissae))[:, None, None]
    next_indices = np.minimum.accumulate(np.where(is_distinct, trial_indices + 1, len(abscissae))[::-1])[::-1]
    next_indices = next_indices.clip(0, len(abscissae) - 1)
    is_maximum &= (values >= np.take_along_axis(values, next_indices, 0))[1:-1]
    mode_count = min(max(is_maximum.sum(0).max(), 1), MAX_MODES_PER_GROUP)
    selected = np.argsort(np.where(is_maximum, -values[1:-1], np.inf), 0)[:mode_count]
    is_mode = np.take_along_axis(is_maximum, selected, 0)
    left, position, right, value = (
        np.take_along_axis(field, selected, 0)
        for field in (abscissae, abscissae[1:], np.take_along_axis(abscissae, next_indices, 0)[1:], values[1:])
    )
    gaps = np.stack([position - left, right - position])
    step = np.maximum(gaps.min(0), MIN_STEP_GAP_FRACTION * gaps.max(0))
    for _ in range(MAX_PATTERN_STEPS):
        lower_value, upper_value = np.split(
            density(points, discrete_values, np.concatenate([position - step, position + step])), 2
        )
        drop, has_moved = value - (lower_value + upper_value) / 2, np.maximum(lower_value, upper_value) > value
        width = step / np.sqrt(2 * np.nan_to_num(drop).clip(MIN_STEP_DROP_NATS, MAX_STEP_DROP_NATS))
        position = np.where(has_moved, np.where(upper_value > lower_value, position + step, position - step), position)
        value = np.maximum(value, np.maximum(lower_value, upper_value))
        is_too_short, is_too_long = drop < MIN_STEP_DROP_NATS, ~has_moved & (drop > MAX_STEP_DROP_NATS)
        if not (is_mode & (has_moved | is_too_short | is_too_long)).any():
            break
        step = step * np.where(is_too_short, 2.0, np.where(is_too_long, 0.3, 1.0))
    log_mass = np.where(is_mode, value + np.log(width), -np.inf)
    order = np.argsort(-log_mass, 0)
    position, width, log_mass = (np.take_along_axis(field, order, 0) for field in (position, width, log_mass))
    for index in range(1, mode_count):
        is_duplicate = (np.abs(position[:index] - position[index]) < width[:index] + width[index]).any(0)
        log_mass[index][is_duplicate] = -np.inf
    has_mode = np.isfinite(log_mass)
    log_mass = np.where(has_mode, log_mass - log_mass[0], -np.inf)
    log_mass[0] = 0.0
    return GroupModes(np.where(has_mode, position, current), np.where(has_mode, width, prior_scale), log_mass)
