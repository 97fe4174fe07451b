"""Location of the windows over which counts with one value for each row or level are summed.

A window is fixed during a fit, so the log density stays smooth. It is located by a search of each count's conditional
distribution: first at draws from the prior, and then at draws from each fit that omitted too much mass.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.node import Node, substitute
from posteriori.compiler.runtime.program import DataContext, Program
from posteriori.errors import PosterioriError
from posteriori.inference.elimination.reduced_problem import TruncatedSum
from posteriori.inference.posterior.fit_checks import TruncatedSumError, find_validation_errors
from posteriori.inference.posterior.fitting import FittedBatch, Planner, run_plan
from posteriori.inference.posterior.plan import DEFAULT_TRUNCATION_LENGTH, Plan, PlanOptions
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.state_space.simulation import build_generative_form
from posteriori.modeling.state_space.transition import find_ancestors
from posteriori.options import Settings
from posteriori.utils.arrays import Array

DRAW_COUNT = 32  # values of the other variables at which the conditional distributions are searched
# The distances from the minimum value at which the search starts, and from the mode at which it tests for the
# endpoints.
GEOMETRIC_OFFSETS = np.concatenate([[0.0], 2.0 ** np.arange(41)])
END_OFFSETS = np.unique(np.round(2.0 ** np.arange(0, 14.5, 0.5)))
ZOOM_FRACTIONS = (-0.5, 0.5)  # the trial steps of the pattern search for the mode, as fractions of the previous step
# A term this many nats below the largest of its sum is negligible, even when weighted by its squared distance.
NEGLIGIBLE_TERM_NATS = 32.0
# The default window is tried first if a prior draw within this many nats of the best one has its modes inside.
COMPARABLE_DRAW_NATS = 5.0
# The margin on each side of a window, in ranges of the modes over the draws. The draws span about 4 of the 14 posterior
# sds over which the fit has to be accurate.
MARGIN_MODE_RANGES = 1.25
# The maximum product of window length and row count for windows longer than `MIN_LENGTH_LIMIT`. It bounds memory use.
MAX_WINDOW_ELEMENTS = 2_000_000
MIN_LENGTH_LIMIT = 256  # windows up to this length are allowed for any number of rows
FLAT_PRIOR_LOG_SD = 3.0  # the log-scale sd of the log-normal that replaces a flat prior in the first search

Draws = dict[Node, Array]  # each value has shape (*element_shape, row_count, draw_count, batch_size)


class CountRange(NamedTuple):
    """The values that have conditional mass, for one count. Each array has shape (row_count, draw_count)."""

    mode: Array
    lower: Array
    upper: Array


class CountSearch:
    """The conditional distribution of one count, at each of several draws of the other variables."""

    def __init__(self, plan: Plan, truncated_sum: TruncatedSum, data: DataContext, draws: Draws) -> None:
        node = truncated_sum.variable.node
        self._program: Program = plan.query_cache.get_or_build(
            ("count summand", node), [], lambda: Program([truncated_sum.log_density], [node, *draws])
        )
        self._data, self._inputs = data, [draws[other] for other in self._program.placeholders[1:]]
        shape = (data.plate_lengths[node.required_plate], DRAW_COUNT, data.batch_size)
        self.minimum_value = np.broadcast_to(data.evaluate(truncated_sum.minimum_value), shape)
        self.mode, self.log_maximum = self.minimum_value, np.full(shape, -np.inf)

        # A geometric grid brackets the mode, and a pattern search with a halving step refines it.
        self._grid_log_densities = [self._try_values(self.minimum_value + offset) for offset in GEOMETRIC_OFFSETS]
        step = 2 * (self.mode - self.minimum_value)
        while step.max(initial=0) > 1:
            center = self.mode
            for fraction in ZOOM_FRACTIONS:
                self._try_values(np.maximum(center + np.round(fraction * step), self.minimum_value))
            step = step / 2

    def _evaluate(self, values: Array) -> Array:
        log_density = self._program(self._data, [values, *self._inputs])[0]
        return np.broadcast_to(np.where(log_density < np.inf, log_density, -np.inf), values.shape)

    def _try_values(self, values: Array) -> Array:
        """Move the mode to `values` where the log density is higher there, and return that log density."""
        log_density = self._evaluate(values)
        self.mode = np.where(log_density > self.log_maximum, values, self.mode)
        self.log_maximum = np.maximum(log_density, self.log_maximum)
        return log_density

    def find_range(self) -> CountRange:
        """Return bounds on the terms that are not negligible, for the first batch element."""
        threshold = self.log_maximum - NEGLIGIBLE_TERM_NATS
        endpoints = []
        for sign in (-1, 1):
            distance = np.ones(self.mode.shape)
            for offset, next_offset in zip(END_OFFSETS, END_OFFSETS[1:]):
                values = self.mode + sign * offset
                has_mass = (values >= self.minimum_value) & (self._evaluate(values) > threshold)
                distance[has_mass] = next_offset
            endpoints.append(np.maximum(self.mode + sign * distance, self.minimum_value))
        lower, upper = endpoints
        for offset, log_density in zip(GEOMETRIC_OFFSETS, self._grid_log_densities):  # detects a second mode
            values = np.where(log_density > threshold, self.minimum_value + offset, self.mode)
            lower, upper = np.minimum(lower, values), np.maximum(upper, values)
        return CountRange(self.mode[..., 0], lower[..., 0], upper[..., 0])


def run_with_count_windows(
    planner: Planner, plan: Plan, binding: Binding, settings: Settings
) -> tuple[Plan, list[FittedBatch], dict[int, PosterioriError]]:
    """Fit one data set with windows that contain the mass of its counts. Return the last plan and its result."""
    data = binding.data
    if errors := find_validation_errors(binding, plan.validator, plan.data_aggregates):
        return plan, [], errors
    truncated_sums = plan.compiled.reduced.truncated_sums
    max_length = min(
        *(truncated_sum.max_length for truncated_sum in truncated_sums),
        max(MIN_LENGTH_LIMIT, MAX_WINDOW_ELEMENTS // max(1, *binding.row_counts.values(), 1)),
    )
    searches = _search_at_prior_draws(plan, data)
    if any(_has_distant_mode(search)[0] for search in searches):
        best_draws = [_select_draw(search) for search in searches]
        ranges = [
            CountRange(*(values[:, best_draw] for values in search.find_range()))
            for search, best_draw in zip(searches, best_draws)
        ]
        plan = planner.get_plan(binding, _make_window_options(plan, data, ranges, 0, max_length))
    while True:
        batches, errors = run_plan(plan, binding, settings)
        length = plan.options.truncation_length
        if not isinstance(errors.get(0), TruncatedSumError) or length >= max_length:
            return plan, batches, errors
        state = batches[-1].state
        ranges = [
            CountSearch(plan, truncated_sum, data, _sample_posterior(state, truncated_sum)).find_range()
            for truncated_sum in plan.compiled.reduced.truncated_sums
        ]
        plan = planner.get_plan(binding, _make_window_options(plan, data, ranges, 2 * length, max_length))


def find_distant_counts(plan: Plan, data: DataContext) -> Array:
    """Return a mask of the batch elements in which some count appears to lie beyond its default window."""
    return np.asarray(np.any([_has_distant_mode(search) for search in _search_at_prior_draws(plan, data)], 0))


def _select_draw(search: CountSearch) -> Array:
    """Return, for each batch element, the draw with the smallest modes among those of nearly the highest density."""
    log_densities = search.log_maximum.sum(0)
    is_comparable = log_densities >= log_densities.max(0) - COMPARABLE_DRAW_NATS
    distances = (search.mode - search.minimum_value).max(0, initial=0)
    return np.asarray(np.where(is_comparable, distances, np.inf).argmin(0))


def _has_distant_mode(search: CountSearch) -> Array:
    """Return a mask of the batch elements in which a mode at the selected draw is beyond the default window."""
    distances = (search.mode - search.minimum_value).max(0, initial=0)
    return np.asarray(np.take_along_axis(distances, _select_draw(search)[None], 0)[0] >= DEFAULT_TRUNCATION_LENGTH)


def _make_window_options(
    plan: Plan, data: DataContext, ranges: list[CountRange], min_length: int, max_length: int
) -> PlanOptions:
    """Return the options of a plan whose windows cover `ranges` with a margin. The length is a power of 2."""
    truncated_sums = plan.compiled.reduced.truncated_sums
    bounds = []
    for truncated_sum, (mode, lower, upper) in zip(truncated_sums, ranges):
        minimum_value = data.evaluate(truncated_sum.minimum_value)[:, 0, 0]
        margin = MARGIN_MODE_RANGES * np.ptp(mode, axis=1)
        bounds.append((minimum_value, np.maximum(lower.min(1) - margin, minimum_value), upper.max(1) + margin))
    width = max((upper - lower).max(initial=0) + 1 for _, lower, upper in bounds)
    length = min(max(2 ** math.ceil(math.log2(width)), min_length, DEFAULT_TRUNCATION_LENGTH), max_length)
    starts = []
    for truncated_sum, (minimum_value, lower, upper), count_range in zip(truncated_sums, bounds, ranges):
        # A range that is too wide for the window is truncated around its modes.
        center = np.where(upper - lower < length, (lower + upper) / 2, np.median(count_range.mode, axis=1))
        first_values = np.floor(center - length / 2)
        if (first_values > minimum_value).any():
            starts.append((truncated_sum.variable.name, tuple(first_values.tolist())))
    return plan.options._replace(truncation_length=length, truncation_starts=tuple(starts))


def _list_other_nodes(truncated_sum: TruncatedSum) -> list[Node]:
    return list(truncated_sum.log_density.placeholders - {truncated_sum.variable.node})


def _sample_posterior(state: PosteriorState, truncated_sum: TruncatedSum) -> Draws:
    """Return posterior draws of the other variables on which the terms of `truncated_sum` depend."""
    nodes = _list_other_nodes(truncated_sum)
    samples = state.sample(nodes, DRAW_COUNT, None, rejuvenate=False) if nodes else []
    return {
        node: np.moveaxis(sample if node.plate else sample[:, None], (0, 1), (-1, -2))[..., None]
        for node, sample in zip(nodes, samples)
    }


def _search_at_prior_draws(plan: Plan, data: DataContext) -> list[CountSearch]:
    """Search each count at draws from the prior, in which a flat prior is replaced by a wide log-normal."""
    truncated_sums, variables = plan.compiled.reduced.truncated_sums, plan.translator.variables
    nodes = frozenset(node for truncated_sum in truncated_sums for node in _list_other_nodes(truncated_sum))
    ancestors = find_ancestors(variables, nodes)
    variables, definitions = build_generative_form([variable for variable in variables if variable.node in ancestors])
    rng = np.random.default_rng(0)
    draws: Draws = {}

    def evaluate(expression: Node) -> Array:
        return (
            draws[expression] if expression in draws else Program([expression], list(draws))(data, [*draws.values()])[0]
        )

    for variable in variables:
        node, distribution = variable.node, variable.distribution
        size = (*node.shape, data.plate_lengths[node.plate] if node.plate else 1, DRAW_COUNT, data.batch_size)
        if distribution.is_proper:
            draws[node] = distribution.sample(rng, evaluate, size)
        else:
            lower, upper = map(evaluate, distribution.support())
            magnitude = np.exp(FLAT_PRIOR_LOG_SD * rng.standard_normal(size))
            unbounded = np.where(upper < np.inf, upper - magnitude, magnitude * rng.choice([-1, 1], size))
            draws[node] = np.where(lower > -np.inf, lower + magnitude, unbounded)
    return [
        CountSearch(
            plan,
            truncated_sum,
            data,
            {node: evaluate(substitute(node, definitions)) for node in _list_other_nodes(truncated_sum)},
        )
        for truncated_sum in truncated_sums
    ]
