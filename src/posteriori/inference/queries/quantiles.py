"""The quantiles of a scalar marginal and their errors. Arrays have shape (argument_count, row_count, batch_size)."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from posteriori.compiler.graph.elementwise import less, log, log1p, where
from posteriori.compiler.graph.inversion import invert_expression
from posteriori.compiler.graph.node import substitute
from posteriori.compiler.runtime.program import Program
from posteriori.inference.queries.estimate import Estimate, combine_methods
from posteriori.inference.queries.integrand import THRESHOLD
from posteriori.inference.queries.scalar_marginal import MAX_DETERMINISTIC_ERROR, ScalarMarginal
from posteriori.modeling.problem.problem import ZERO
from posteriori.numerics.root_finding import solve_quantile
from posteriori.numerics.segments import EPSILON, zero_nonfinite
from posteriori.utils.arrays import Array

# The positive substitute for a probability of zero when the empirical cdf is inverted.
MIN_QUANTILE_PROBABILITY = 1e-300
# The relative tolerance for rounding error in a cumulative sum of weights.
CUMULATIVE_WEIGHT_RTOL = 1e-12
# The tail probability below which an empirical quantile is too noisy, so the quantile is found by root finding.
EXTREME_TAIL_PROBABILITY = 0.004
# The ratio of a deterministic cdf's error bound to the root-finding tolerance, so that inversion adds little error.
DETERMINISTIC_QUANTILE_DIVISOR = 100
# The ratio of a sampled cdf's error bound to the root-finding tolerance, for a quantile with `approximate=True`.
APPROXIMATE_QUANTILE_DIVISOR = 50
# The first half-width of the bracket that bounds the error of a quantile, as a multiple of the error bound in sds. It
# suffices for the 2.5% quantile of a normal distribution.
INITIAL_BRACKET_ERROR_BOUNDS = 8
# The factor by which a bracket grows until it contains the true quantile.
BRACKET_GROWTH_FACTOR = 3
# The number of bracket expansions after which the error of a quantile is reported as infinite.
MAX_BRACKET_ITERATIONS = 40


def _build_quantile_program(marginal: ScalarMarginal) -> Program | None:
    """Compile the quantile function if the expression is monotonic in one variable with a known marginal."""
    (root,), variables = marginal.simplified_query
    if (
        len(variables) != 1
        or variables[0].parents
        or root.placeholders != {variables[0].node}
        or variables[0].node.shape
        or not marginal.simplified_query.is_rowwise
    ):
        return None
    variable, inverse = variables[0], invert_expression(root, variables[0].node, ZERO)
    if inverse is None or (variable.distribution.is_discrete and inverse.direction.scalar_value != 1):
        return None
    log_odds = log(THRESHOLD) - log1p(-THRESHOLD)
    value = variable.distribution.quantile_from_logit(where(less(0, inverse.direction), log_odds, -log_odds))
    return Program([substitute(root, {variable.node: value})], [THRESHOLD]) if value else None


def _evaluate_closed_form(marginal: ScalarMarginal, p: Array) -> Array | None:
    """Return the quantiles from a closed form, or None if there is none or `p` differs between rows."""
    state = marginal.state
    program = state.get_or_build(("quantile", marginal.node), partial(_build_quantile_program, marginal))
    if not program or (p != p[:, :1]).any():
        return None
    (quantiles,) = program(state.data, [p[None, :, 0]])
    return np.broadcast_to(quantiles, (marginal.shape[0], len(p), state.batch_size)).swapaxes(0, 1)


def _iterate_tail_groups(marginal: ScalarMarginal, p: Array) -> Iterator[tuple[Array, bool, bool]]:
    """Yield a mask of the probabilities that share the `upper` and `approximate` options of their tail probability.

    A sample determines a central quantile. An extreme one needs the error-checked tail probability.
    """
    is_extreme = np.minimum(p, 1 - p) < EXTREME_TAIL_PROBABILITY
    is_interior = (p > 0) & (p < 1) & marginal.state.valid_mask
    for upper, approximate in ((False, True), (True, True), (False, False), (True, False)):
        yield ((p > 0.5) == upper) & (is_extreme != approximate) & is_interior, upper, approximate


def compute_quantiles(marginal: ScalarMarginal, p: Array) -> Array:
    """Return quantiles from a closed form, from the sorted points, or else by root finding on the cdf."""
    p = np.broadcast_to(p, (len(p), *marginal.shape))
    if (quantiles := _evaluate_closed_form(marginal, p)) is not None:
        return quantiles
    state, query = marginal.state, marginal.simplified_query
    is_sampled = state.points.is_sampled.all()
    if not query.eliminated_variables and (
        is_sampled or query.roots[0].placeholders.isdisjoint(state.continuous_nodes)
    ):
        quantiles = _compute_empirical_quantile(marginal, p.clip(MIN_QUANTILE_PROBABILITY, 1 - EPSILON / 2))
        if not is_sampled or marginal.is_discrete:
            return quantiles
    else:
        quantiles = np.full(p.shape, np.nan)
    for group_mask, upper, approximate in _iterate_tail_groups(marginal, p):
        solve_mask = group_mask & np.isnan(quantiles) if approximate else group_mask
        argument_mask = solve_mask.any((1, 2))
        if argument_mask.any():
            solutions = solve_quantile(
                partial(marginal.tail_probability, upper=upper, approximate=approximate),
                np.where(solve_mask, 1 - p if upper else p, np.nan)[argument_mask],
                upper,
                *marginal.location_scale,
                marginal.is_integer,
                partial(_get_root_tolerance, marginal, approximate),
            )
            quantiles[argument_mask] = np.where(solve_mask[argument_mask], solutions, quantiles[argument_mask])
    for endpoint in (0, 1):
        if (p == endpoint).any():
            quantiles = np.where(p == endpoint, marginal.compute_support_bound(upper=bool(endpoint)), quantiles)
    return quantiles


def _get_root_tolerance(marginal: ScalarMarginal, approximate: bool) -> Array:
    sampled_divisor = APPROXIMATE_QUANTILE_DIVISOR if approximate else 1
    is_sampled = marginal.error_bound > MAX_DETERMINISTIC_ERROR
    return marginal.error_bound / np.where(is_sampled, sampled_divisor, DETERMINISTIC_QUANTILE_DIVISOR)


def _compute_empirical_quantile(marginal: ScalarMarginal, p: Array) -> Array:
    """Invert the weighted empirical cdf of the points, for each row and batch element."""
    points, row_count = marginal.state.points, marginal.shape[0]
    chunks = [
        (chunk, np.broadcast_to(x, (row_count, *chunk.weights.shape)))
        for chunk, (x,) in points.evaluate_nodes(marginal.simplified_query.roots, marginal.state.data)
    ]
    values = np.concatenate([x.reshape(row_count, -1) for _, x in chunks], 1)
    weights = np.nan_to_num(np.concatenate([chunk.weights.ravel() for chunk, _ in chunks]))
    segment_ids = np.concatenate([np.tile(chunk.batch_indices, len(chunk.weights)) for chunk, _ in chunks])
    values, segment_ids, weights = values[:, weights > 0], segment_ids[weights > 0], weights[weights > 0]
    segment_bounds = np.searchsorted(np.sort(segment_ids), np.arange(points.batch_size + 1))
    quantiles = np.empty(p.shape)
    for row, x in enumerate(values):
        order = np.lexsort((x, segment_ids))
        cumulative_weights = np.append(0.0, np.cumsum(weights[order]))
        start, mass = cumulative_weights[segment_bounds[:-1]], np.diff(cumulative_weights[segment_bounds])
        indices = np.searchsorted(cumulative_weights[1:], start + mass * p[:, row] * (1 - CUMULATIVE_WEIGHT_RTOL)).clip(
            segment_bounds[:-1], segment_bounds[1:] - 1
        )
        quantiles[:, row] = np.where(np.isnan(p[:, row]), np.nan, x[order[indices]])
    return quantiles


def estimate_quantiles(marginal: ScalarMarginal, p: Array) -> Estimate:
    """Return the quantiles with the errors that the errors of the cdf imply."""
    p = np.broadcast_to(p, (len(p), *marginal.shape))
    shift = 0.0 if marginal.is_discrete else marginal.simplified_query.formula_rtol * np.minimum(p, 1 - p)
    if (closed_forms := _evaluate_closed_form(marginal, np.concatenate([p, p - shift, p + shift]))) is not None:
        quantiles, lower, upper = closed_forms.reshape(3, *p.shape)
        rounding = 0.0 if marginal.is_discrete else 4 * EPSILON * np.abs(quantiles)
        return Estimate(quantiles, zero_nonfinite(np.abs(upper - lower) + rounding))
    quantiles = compute_quantiles(marginal, p)
    errors, method = np.zeros(p.shape), marginal.state.points.method
    if marginal.is_discrete and (marginal.error_bound <= MAX_DETERMINISTIC_ERROR).all():
        return Estimate(quantiles, errors, method)
    for group_mask, is_upper, approximate in _iterate_tail_groups(marginal, p):
        if (argument_mask := group_mask.any((1, 2))).any():
            x = np.where(group_mask & np.isfinite(quantiles), quantiles, np.nan)[argument_mask]
            group = _bracket_quantiles(marginal, x, (1 - p if is_upper else p)[argument_mask], is_upper, approximate)
            errors[argument_mask] += group.error
            method = combine_methods(method, group.method)
    return Estimate(quantiles, errors, method)


def _bracket_quantiles(marginal: ScalarMarginal, x: Array, tail: Array, upper: bool, approximate: bool) -> Estimate:
    """Widen a bracket around each `x` until the tail probability at both ends differs from `tail` by its error.

    This inverts the confidence band of the cdf (Woodruff, 1952). Elements of `x` that are NaN get an error of zero.
    """
    sides = np.array([-1.0, 1.0])[:, None, None, None]
    rounding = 4 * EPSILON * np.abs(x)
    half_width = np.fmax(INITIAL_BRACKET_ERROR_BOUNDS * marginal.error_bound * marginal.location_scale[1], rounding)
    if marginal.is_integer:
        half_width = np.full(x.shape, 0.5)
    errors, is_pending, method = np.where(np.isnan(x), 0.0, np.inf), ~np.isnan(x), combine_methods()
    for _ in range(MAX_BRACKET_ITERATIONS):
        endpoints = np.where(is_pending, x + sides * half_width, np.nan)
        estimate = marginal.estimate_tail(endpoints.reshape(-1, *marginal.shape), upper, approximate)
        method = combine_methods(method, estimate.method)
        gaps = (-sides if upper else sides) * (estimate.value.reshape(endpoints.shape) - tail)
        fractions = np.where(gaps > 0, estimate.error.reshape(endpoints.shape) / gaps, np.inf).max(0)
        if marginal.is_discrete:
            bracket_errors = np.floor(half_width) if marginal.is_integer else half_width
        else:
            bracket_errors = fractions * half_width + rounding  # the cdf is interpolated linearly within the bracket
        errors = np.where(is_pending & (fractions <= 1), bracket_errors, errors)
        is_pending &= (fractions > 1) & marginal.state.valid_mask
        if not is_pending.any():
            break
        half_width = half_width * BRACKET_GROWTH_FACTOR
    return Estimate(x, errors, method)
