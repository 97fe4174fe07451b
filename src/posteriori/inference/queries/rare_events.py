"""Checks for events that contain few or no points: rare indicators, and arguments outside a function's domain."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from posteriori.compiler.graph.array_ops import remove_element_axes
from posteriori.compiler.graph.elementwise import less
from posteriori.compiler.graph.node import Node, constant, substitute, walk_graph
from posteriori.errors import InferenceError, ModelError
from posteriori.inference.queries.moments import can_simulate_rare_regions, compute_unchecked_moments
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.inference.queries.resolution import RARE_EVENT_PROBABILITY
from posteriori.inference.queries.tilted_moments import Moments
from posteriori.inference.queries.weighted_points import ZERO_VARIANCE_RTOL
from posteriori.utils.arrays import Array

# The largest posterior probability with which an expression may be undefined before a query on it raises an error.
MAX_UNDEFINED_PROBABILITY = 1e-9
ProbabilityFunction = Callable[[Node], Array]  # maps a condition to probabilities of shape (row_count, batch_size)


def correct_for_rare_events(
    state: PosteriorState, node: Node, text: str, moments: Moments, compute_probability: ProbabilityFunction
) -> Moments:
    """Check sampled moments against an accurate probability for each rare indicator in `node`.

    An expression with only two values is corrected exactly. For any other that subset simulation does not cover, an
    error is recorded if the difference between the probability and the sampled frequency would change the moments by
    more than their error bound.
    """
    indicators = [
        term
        for term in walk_graph([node], lambda term: term.placeholders)
        if term.op in ("less", "less_equal") and term.placeholders
    ]
    message = f"the mean and sd of {text} depend on an event that is too rare to estimate by sampling"
    for indicator in indicators:
        if indicator.plate or indicator.shape:
            continue
        if_false, if_true = (substitute(node, {indicator: constant(value)}) for value in (0, 1))
        is_two_valued = not if_false.placeholders and not if_true.placeholders
        if not is_two_valued and can_simulate_rare_regions(state, node):
            continue
        frequency = compute_unchecked_moments(state, indicator)[0]
        jump_mean, jump_variance = compute_unchecked_moments(state, if_true - if_false)
        mean_squared_jump = jump_mean**2 + jump_variance
        max_variance_error = 2 * moments.error * moments.variance
        is_rare = np.minimum(frequency, 1 - frequency) < RARE_EVENT_PROBABILITY
        needs_check = is_rare & (RARE_EVENT_PROBABILITY * mean_squared_jump > max_variance_error)
        if not needs_check.any():
            continue
        probability = np.where(frequency > 0.5, 1 - compute_probability(1 - indicator), compute_probability(indicator))
        if is_two_valued:
            mean = state.data.evaluate(if_false)[:, 0] + probability * jump_mean
            return Moments(mean, probability * (1 - probability) * mean_squared_jump, moments.error)
        is_biased = needs_check & (np.abs(probability - frequency) * mean_squared_jump > max_variance_error)
        for batch_index in np.flatnonzero(is_biased.any(0)).tolist():
            error = InferenceError(message, fix="Query the probability of that event, and use given() for each case.")
            moments.mean[:, batch_index] = moments.variance[:, batch_index] = state.record_error(batch_index, error)
    if any(indicator.plate or indicator.shape for indicator in indicators) and node.bounds[0] < node.bounds[1]:
        # Zero variance in an expression that is not constant means that the sample never contained the event.
        has_zero_variance = moments.variance[0] <= np.square(ZERO_VARIANCE_RTOL * moments.mean[0])
        for batch_index in np.flatnonzero(has_zero_variance).tolist():
            error = InferenceError(message, fix="Query the probability of the condition in each element or row.")
            moments.mean[:, batch_index] = moments.variance[:, batch_index] = state.record_error(batch_index, error)
    return moments


def find_domain_violations(node: Node) -> list[Node]:
    """Return the scalar conditions under which a root, power or logarithm in `node` is undefined.

    The arguments of `where` are not searched, because its condition guards them.
    """
    conditions = []
    for term in walk_graph([node], lambda term: term.placeholders and term.op != "where"):
        is_fractional_power = term.op == "power" and (term.args[1].scalar_value or 0) % 1
        if term.placeholders and (is_fractional_power or term.traits.domain_minimum is not None):
            conditions.append(less(term.args[0], term.traits.domain_minimum or 0))
    return [element for condition in conditions if condition.placeholders for element in remove_element_axes(condition)]


def check_domain_violations(
    state: PosteriorState, conditions: list[Node], text: str, compute_probability: ProbabilityFunction
) -> None:
    """Record a `ModelError` for each batch element in which one of `conditions` has a non-negligible probability."""
    for condition in conditions:
        probability = compute_probability(condition).max(0)
        for batch_index in np.flatnonzero(probability > MAX_UNDEFINED_PROBABILITY).tolist():
            error = ModelError(
                f"{text} takes a root or logarithm of a negative number, "
                f"with probability {probability[batch_index]:.2g}",
                fix="Exclude that case with given(), or guard it with where().",
            )
            state.record_error(batch_index, error)
