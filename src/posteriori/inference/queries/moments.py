"""Posterior means and variances, with an error bound that is verified for each expression.

The Rao-Blackwellized moments are averaged over the weighted points. The points were chosen for the posterior density,
not for this expression, so diagnostics estimate the error of the average. While it exceeds the bound, the computation
escalates: refined points, then a tilted integral, then sampled points, and finally an `InferenceError`. A region that
the points miss gets a tilted integral under quadrature, and subset simulation under sampling.

Arrays have shape (row_count, batch_size). Errors are in posterior standard deviations (sds).
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.analysis import varies_continuously
from posteriori.compiler.graph.array_ops import to_rows
from posteriori.compiler.graph.node import Node, make_plate_indices, walk_graph
from posteriori.compiler.graph.plates import make_element_plate
from posteriori.errors import InferenceError
from posteriori.inference.engines.base import DEFAULT_SAMPLING_TOLERANCE
from posteriori.inference.queries.conditional_moments import ConditionalMoments, derive_conditional_moments
from posteriori.inference.queries.posterior_state import MAX_REFINEMENT_LEVEL, PosteriorState
from posteriori.inference.queries.resolution import RegionKind, UnresolvedRegion, find_unresolved_regions
from posteriori.inference.queries.singular_nodes import (
    average_without_negligible_nodes,
    interpolate_singular_nodes,
    merge_averages,
)
from posteriori.inference.queries.tail_analysis import (
    Existence,
    TailProfile,
    compute_tail_profile,
    estimate_unsampled_variance,
    find_divergent_moments,
    get_tail_program,
)
from posteriori.inference.queries.tilted_moments import Moments, has_negligible_tail_variance, refine_moments_by_tilting
from posteriori.inference.queries.weighted_points import ZERO_VARIANCE_RTOL, WeightedMoments, WeightedPoints
from posteriori.inference.target.transforms import count_coordinates
from posteriori.modeling.problem.problem import ZERO
from posteriori.numerics.segments import EPSILON, zero_nonfinite
from posteriori.utils.arrays import Array

# Up to this posterior dimension, tilted importance sampling is cheap, so it is always used for a variable whose prior
# has a polynomial tail.
MAX_ALWAYS_TILTED_DIMENSION = 6
# The sample kurtosis above which a variable with a heavy-tailed prior requires tilting. A normal has kurtosis 3.
HEAVY_TAIL_KURTOSIS = 4.5
# The number of sampled points above which a short pilot run first decides whether a full tilted run is needed.
LONG_RUN_POINT_COUNT = 30_000
# The maximum length of a vector whose elements are all averaged in one pass over the points.
MAX_SHARED_ELEMENTS = 32
# The maximum number of heavy-tailed values that get a tilted run each. A larger number share one longer untilted run.
MAX_TILTED_QUERIES = 6
# The lower bound on the scale that standardizes an expression for tilting. It prevents division by zero.
MIN_TILT_SCALE = 1e-120
# The cdf of a normal distribution at one sd below and one sd above its mean.
ONE_SD_QUANTILES = (0.16, 0.84)
# The maximum dimension for subset simulation, whose Metropolis steps mix too slowly in more.
MAX_SIMULATED_DIMENSION = 64
# The fraction of the range of a bounded quantity that serves as the unit of its tolerance if its sd is smaller.
MIN_BOUNDED_SCALE_FRACTION = 0.1
# The factor on the estimated error of a nearly constant bounded quantity, whose sd depends on a few extreme points.
BOUNDED_ERROR_INFLATION = 2


class _Estimate(NamedTuple):
    """Moments with their estimated error, as they pass through the diagnostics."""

    mean: Array
    variance: Array
    error: Array
    is_heavy_tailed: Array  # more sampled points would reduce the error too slowly, so tilting is preferred
    excludes_negligible_divergence: Array


def compute_moments(state: PosteriorState, node: Node, text: str) -> Moments | None:
    """Compute the mean and variance of `node`, which error messages call `text`.

    Return None if the rows of a plate must be computed separately. A NaN error marks an individual such row.
    """
    conditional = _get_conditional_moments(state, node)
    if not conditional.is_rowwise:
        return None
    if not conditional.mean.placeholders and not conditional.variance.placeholders:
        mean, variance = compute_unchecked_moments(state, node)
        return Moments(mean, variance, np.zeros(mean.shape) + np.fmax(state.points.error_bound, 0))

    variables = conditional.remaining_variables
    can_sample = not any(variable.distribution.is_discrete or variable.distribution.has_atoms for variable in variables)
    can_tilt = can_sample and not conditional.has_elementwise_jumps  # gradients carry no information on jumps
    get_points = partial(state.get_points_for, variables, conditional.nodes)
    moments, points = _compute_checked_moments(state, conditional, text, get_points, MAX_TILTED_QUERIES * can_tilt)
    if node.plate or not np.isnan(moments.error).any():
        return moments

    _retry_with_tilting(state, conditional, points, moments, can_tilt)
    # Sampling replaces a failed quadrature only if the user has not requested a tolerance.
    may_use_sampling = ~points.is_sampled & (not state.settings.tolerance)
    _retry_with_points(
        state, conditional, text, partial(state.get_sampled_points, variables), moments, may_use_sampling
    )
    # The first attempt skipped refinement in favor of tilting, so refine where tilting has failed.
    _retry_with_points(state, conditional, text, get_points, moments, points.is_sampled & can_tilt)
    for batch_index in np.flatnonzero(np.isnan(moments.error[0])).tolist():
        error = _make_tolerance_error(conditional, text)
        moments.mean[0, batch_index] = moments.variance[0, batch_index] = state.record_error(batch_index, error)
    return moments


def _make_tolerance_error(conditional: ConditionalMoments, text: str) -> InferenceError:
    """Return the error for moments that no set of points resolves. The message depends on `is_bounded`."""
    message = f"the mean and sd of {text} could not be computed to the tolerance"
    if conditional.is_bounded:
        return InferenceError(
            f"{message}: it varies mostly in a region that too few points reach",
            fix="Fit with a larger tolerance, or query the probability that it exceeds a threshold.",
        )
    return InferenceError(
        f"{message}: its tails may be too heavy",
        fix="Query its median or an interval, or give the model priors with lighter tails.",
    )


def compute_unchecked_moments(state: PosteriorState, node: Node) -> tuple[Array, Array]:
    """Return the weighted mean and variance without diagnostics. They may not exist, so use them only as a scale."""
    conditional = _get_conditional_moments(state, node)
    if not conditional.is_rowwise:
        mean, variance = np.zeros((2, state.data.plate_lengths[node.required_plate], state.batch_size))
        return mean, variance
    points = state.get_points_for(conditional.remaining_variables, conditional.nodes)
    return _average_over_points(points, state, conditional)[:2]


def compute_element_moments(state: PosteriorState, node: Node) -> Moments | None:
    """Return the moments of an element such as `b[2]`, from one cached pass over all the elements of a short `b`.

    Return None if `node` is not such an element, or if the shared pass does not meet the error bound for it.
    """
    if node.op != "take" or node.args[0].op != "placeholder" or node.args[1].scalar_value is None or node.plate:
        return None
    vector, index = node.args[0], int(node.args[1].attr)
    if vector.size > MAX_SHARED_ELEMENTS or state.batch_size > 1:
        return None
    if vector not in state.element_moment_cache:
        rows = state.get_or_build(
            ("elements_as_rows", vector), lambda: to_rows(vector, make_plate_indices(make_element_plate(vector.size)))
        )
        conditional = _get_conditional_moments(state, rows)
        can_share = conditional.is_rowwise and not conditional.remaining_variables
        state.element_moment_cache[vector] = compute_moments(state, rows, "") if can_share else None
    moments = state.element_moment_cache[vector]
    if moments is None or np.isnan(moments.error[index]).any():
        return None
    return Moments(*(field[index : index + 1] for field in moments))


def _get_conditional_moments(state: PosteriorState, node: Node) -> ConditionalMoments:
    return state.get_or_build(("moments", node), lambda: derive_conditional_moments(state, node))


# Escalation


def _retry_with_tilting(
    state: PosteriorState, conditional: ConditionalMoments, points: WeightedPoints, moments: Moments, can_tilt: bool
) -> None:
    """Update the unresolved batch elements of `moments` in place, from tilted integrals.

    Quadrature is always tilted, and sampling only if `can_tilt`.
    """
    for is_sampled, has_finite_variance in product((False, True) if can_tilt else (False,), (True, False)):
        batch_indices = np.flatnonzero(
            np.isnan(moments.error[0])
            & (points.is_sampled == is_sampled)
            & (np.isfinite(moments.variance[0]) == has_finite_variance)
        )
        if not len(batch_indices):
            continue
        if has_finite_variance:
            scale = np.sqrt(moments.variance)
        else:
            scale = _estimate_robust_scale(points, state, conditional, moments.mean)
        scale = np.where(scale > 0, scale, MIN_TILT_SCALE)[0, batch_indices]
        refine_moments_by_tilting(state, conditional, batch_indices, scale, has_finite_variance, is_sampled, moments)
        # A variance that proved infinite leaves the mean unresolved, for the next iteration to compute.
        was_tilted = np.isin(np.arange(state.batch_size), batch_indices)
        moments.error[0, np.isinf(moments.variance[0]) & has_finite_variance & was_tilted] = np.nan


def _retry_with_points(
    state: PosteriorState,
    conditional: ConditionalMoments,
    text: str,
    get_points: Callable[[int], WeightedPoints],
    moments: Moments,
    eligible_mask: Array,
) -> None:
    """Update the eligible unresolved values of `moments` in place from other points. Infinite moments are kept."""
    retry_mask = eligible_mask & np.isnan(moments.error)
    if retry_mask.any():
        for field, retried in zip(moments, _compute_checked_moments(state, conditional, text, get_points)[0]):
            field[retry_mask] = np.where(np.isinf(field), field, retried)[retry_mask]


def _compute_checked_moments(
    state: PosteriorState,
    conditional: ConditionalMoments,
    text: str,
    get_points: Callable[[int], WeightedPoints],
    max_tilted_count: int = 0,
) -> tuple[Moments, WeightedPoints]:
    """Average over `get_points(refinement_level)`, refining until the estimated error is within the bound.

    Return the moments, with a NaN error where the bound is not met, and the last points used. Refinement stops early
    if at most `max_tilted_count` values remain and all are heavy-tailed, since they would need far more points.
    """
    for refinement_level in range(MAX_REFINEMENT_LEVEL + 1):
        points = get_points(refinement_level)
        estimate = _estimate_moments(state, conditional, points, check_prior_tail=max_tilted_count > 0)
        error_bound = _get_error_bound(state, points, estimate.error, refinement_level)
        if conditional.is_bounded and (conditional.mean.plate or not max_tilted_count):
            error_bound = _relax_bound_for_small_sd(conditional, points, estimate, error_bound)
        regions = _check_resolution(state, conditional, points, estimate.variance)
        is_missed = np.logical_or.reduce([np.zeros(estimate.error.shape, bool), *(region.mask for region in regions)])
        is_unresolved = ~(estimate.error <= error_bound) & state.valid_mask
        is_refinable = is_unresolved & (points.is_sampled | (conditional.is_smooth and points.is_expensive_to_rebuild))
        is_refinable &= ~(np.isnan(estimate.error) & bool(conditional.mean.plate))  # these rows are computed separately
        is_refinable &= ~is_missed
        prefers_tilting = estimate.is_heavy_tailed & points.is_sampled
        if not (is_refinable & ~prefers_tilting).any() and is_refinable.sum() <= max_tilted_count:
            break
    if not conditional.is_smooth:  # the error estimate of an embedded rule assumes a smooth integrand
        is_unresolved |= ~points.is_sampled & np.isfinite(estimate.mean) & state.valid_mask
    is_missed &= state.valid_mask
    is_simulated = is_missed & points.is_sampled & (not conditional.mean.plate)
    error = np.where(is_unresolved | (is_missed & ~is_simulated), np.nan, error_bound)
    moments = Moments(estimate.mean, estimate.variance, error, estimate.excludes_negligible_divergence)
    for batch_index in np.flatnonzero(is_simulated[0]).tolist():
        _resolve_rare_regions(state, conditional, text, regions, moments, batch_index)
    return moments, points


def _check_resolution(
    state: PosteriorState, conditional: ConditionalMoments, points: WeightedPoints, variance: Array
) -> list[UnresolvedRegion]:
    """Return the regions that the points miss, other than those that are checked against an event probability."""
    if not conditional.regions or state.warning_prefix:
        return []
    mean = conditional.mean
    comparisons = [term for term in walk_graph([mean]) if term.op in ("less", "less_equal") and term.placeholders]
    has_one_scalar_comparison = len(comparisons) == 1 and not comparisons[0].shape and not comparisons[0].plate
    if not varies_continuously(mean, mean.placeholders) and (mean.plate or has_one_scalar_comparison):
        return []
    # A simulation for every row would take minutes, so sampled rows are resolved on the scale of the widest row.
    variance = np.where(points.is_sampled, np.maximum(variance, zero_nonfinite(variance).max(0)), variance)
    regions = find_unresolved_regions(points, state.data, conditional.regions, variance)
    if _can_simulate(state, conditional):
        return regions
    return [
        unresolved._replace(mask=unresolved.mask & (unresolved.frequency == 0))
        for unresolved in regions
        if unresolved.region.kind is not RegionKind.JUMP
    ]


def can_simulate_rare_regions(state: PosteriorState, node: Node) -> bool:
    """Return True if the moments of `node` use subset simulation wherever a rare region is significant."""
    return _can_simulate(state, _get_conditional_moments(state, node))


def _can_simulate(state: PosteriorState, conditional: ConditionalMoments) -> bool:
    variables = conditional.remaining_variables
    dimension = state.points.solution.target.dimension + sum(
        count_coordinates(variable) * (state.data.plate_lengths[variable.node.plate] if variable.node.plate else 1)
        for variable in variables
    )
    has_atoms = any(variable.distribution.is_discrete or variable.distribution.has_atoms for variable in variables)
    return dimension <= MAX_SIMULATED_DIMENSION and not has_atoms and not state.unconstrained.discrete_nodes


def _resolve_rare_regions(
    state: PosteriorState,
    conditional: ConditionalMoments,
    text: str,
    regions: list[UnresolvedRegion],
    moments: Moments,
    batch_index: int,
) -> None:
    """Update one sampled batch element of `moments` in place by subset simulation, or record an error."""
    from posteriori.inference.queries.simulated_moments import SimulatedMoments, simulate_moments

    regions = [region for region in regions if region.mask[0, batch_index]]
    simulated: SimulatedMoments | None = SimulatedMoments(np.nan, np.nan, np.nan)
    if _can_simulate(state, conditional):
        variance = max(moments.variance[0, batch_index], EPSILON * moments.mean[0, batch_index] ** 2)
        simulated = simulate_moments(state, conditional, regions, batch_index, variance)
    if simulated and np.isnan(simulated.error):
        error = InferenceError(
            f"the mean and sd of {text} depend on a region that is too rare to estimate by sampling",
            fix="Query the probability of that region, and use given() for the mean within it.",
        )
        state.record_error(batch_index, error)
        simulated = simulated._replace(error=0.0)
    for field, value in zip(moments, simulated or ()):
        field[0, batch_index] = value


def _relax_bound_for_small_sd(
    conditional: ConditionalMoments, points: WeightedPoints, estimate: _Estimate, error_bound: Array
) -> Array:
    """Accept and report a larger error in sds for a sampled bounded quantity, if it is small relative to the range.

    The sd of a label that is almost certain is tiny, and no practical sample size determines it to a few percent.
    """
    error = BOUNDED_ERROR_INFLATION * estimate.error
    atol = error_bound * MIN_BOUNDED_SCALE_FRACTION * (conditional.bounds[1] - conditional.bounds[0])
    is_accepted = points.is_sampled & (estimate.error > error_bound) & (error * np.sqrt(estimate.variance) <= atol)
    return np.where(is_accepted, error, error_bound)


def _get_error_bound(state: PosteriorState, points: WeightedPoints, error: Array, refinement_level: int) -> Array:
    """Return the bound that `error` must meet, which is also the error that is reported."""
    error_bound = np.fmax(points.error_bound, 0)
    if refinement_level == MAX_REFINEMENT_LEVEL and not state.settings.tolerance:
        # Sampled points target a smaller error than the default tolerance, which is all that is required.
        exceeds_bound = points.is_sampled & (error > error_bound)
        error_bound = np.where(exceeds_bound, np.fmax(error_bound, DEFAULT_SAMPLING_TOLERANCE), error_bound)
    if state.warning_prefix:  # a failed fit is reported unchanged, without repeating the work that was interrupted
        error_bound = np.fmax(error_bound, error)
    return error_bound


# Diagnostics


def _estimate_moments(
    state: PosteriorState, conditional: ConditionalMoments, points: WeightedPoints, check_prior_tail: bool
) -> _Estimate:
    """Average over one set of points, and apply each diagnostic to the error in turn."""
    is_deterministic = not points.is_sampled.any()
    average = _average_over_points(points, state, conditional)
    if conditional.is_ill_conditioned and is_deterministic and not (average.error <= points.error_bound).all():
        average = _average_over_points(points.trimmed_points, state, conditional)
    is_excluded = np.zeros(average.mean.shape, bool)
    can_interpolate = is_deterministic and bool(points.unconstrained.coordinates)
    if is_deterministic and not np.isfinite(average.variance).all():
        if can_interpolate:
            average = merge_averages(average, interpolate_singular_nodes(points, state, conditional))
        is_excluded = ~np.isfinite(average.variance)
        average = merge_averages(average, average_without_negligible_nodes(points, state, conditional))
        is_excluded &= np.isfinite(average.variance)

    compiled = get_tail_program(points, *conditional.nodes, conditional.is_ill_conditioned)
    tails = compute_tail_profile(points, state.data, compiled) if compiled else None
    existence = compiled and find_divergent_moments(
        points, state.data, compiled, tails, is_excluded, conditional.bounds
    )
    if existence:
        is_excluded = existence.has_negligible_divergence
        if is_deterministic and is_excluded.any():
            trimmed = average_without_negligible_nodes(points, state, conditional)
            average = merge_averages(average, trimmed, is_excluded)
        may_be_rounding_error = existence.has_vanishing_denominator & ~existence.has_divergent_variance
        if can_interpolate and may_be_rounding_error.any():
            interpolated = interpolate_singular_nodes(points, state, conditional)
            average = merge_averages(average, interpolated, may_be_rounding_error & ~is_excluded)

    estimate = _Estimate(average.mean, average.variance, average.error, average.error_inflation > 1, is_excluded)
    if tails and not is_deterministic:
        estimate = _add_unsampled_variance_error(estimate, points, tails)
    if check_prior_tail:
        estimate = _flag_heavy_prior_tail(estimate, state, conditional, points, average)
    estimate = _mark_divergent_moments(estimate, state, conditional, points, average, existence)
    if existence:
        estimate = estimate._replace(error=np.where(existence.needs_own_lines, np.nan, estimate.error))
    return estimate


def _add_unsampled_variance_error(estimate: _Estimate, points: WeightedPoints, tails: TailProfile) -> _Estimate:
    """Add the relative bias of the sd that is due to variance beyond the range of the sampled points."""
    # The bias is half of the missing fraction of the variance. The divisor is 3 rather than 2 because that fraction
    # is known only to a factor of two.
    sd_bias = np.where(
        points.is_sampled & (estimate.variance > 0),
        estimate_unsampled_variance(tails, estimate.mean) / (3 * estimate.variance),
        0.0,
    )
    return estimate._replace(
        error=estimate.error + sd_bias, is_heavy_tailed=estimate.is_heavy_tailed | (sd_bias > points.error_bound / 2)
    )


def _flag_heavy_prior_tail(
    estimate: _Estimate,
    state: PosteriorState,
    conditional: ConditionalMoments,
    points: WeightedPoints,
    average: WeightedMoments,
) -> _Estimate:
    """Require a tilted run, by an infinite error, where a heavy prior tail may persist in the sampled posterior.

    If the likelihood is asymptotically flat along a curved ridge, the tail of the prior reappears far from every
    point, where the straight rays of the tail profile do not detect it.
    """
    target = state.points.solution.target
    if not (conditional.has_polynomial_tail or conditional.has_lognormal_tail) or target.is_concave:
        return estimate
    is_tilting_cheap = target.dimension <= MAX_ALWAYS_TILTED_DIMENSION
    needs_tilting = points.is_sampled & (
        (is_tilting_cheap and conditional.has_polynomial_tail) | (average.kurtosis > HEAVY_TAIL_KURTOSIS)
    )
    is_long_run = estimate.error.size == 1 and points.point_blocks[0].weights.size > LONG_RUN_POINT_COUNT
    if (
        is_long_run
        and not is_tilting_cheap
        and (needs_tilting & (estimate.error <= points.error_bound) & (estimate.variance > 0)).all()
    ):
        needs_tilting &= not has_negligible_tail_variance(state, conditional, points, average)
    return estimate._replace(
        error=np.where(needs_tilting, np.inf, estimate.error), is_heavy_tailed=estimate.is_heavy_tailed | needs_tilting
    )


def _mark_divergent_moments(
    estimate: _Estimate,
    state: PosteriorState,
    conditional: ConditionalMoments,
    points: WeightedPoints,
    average: WeightedMoments,
    divergent: Existence | None,
) -> _Estimate:
    """Set moments that do not exist to infinity or NaN. Without an sd, the error is relative to a robust scale."""
    has_divergent_variance = ~np.isfinite(estimate.variance)
    if divergent:
        has_divergent_variance = has_divergent_variance | divergent.has_divergent_variance
    if not has_divergent_variance.any():
        return estimate
    mean = np.where(divergent.mean == 0, estimate.mean, divergent.mean) if divergent else estimate.mean
    robust_scale = _estimate_robust_scale(points, state, conditional, mean)
    error = np.where(
        has_divergent_variance, average.error_inflation * average.mean_error / robust_scale, estimate.error
    )
    error = np.where((np.isfinite(mean) & (average.mean_error > 0)) | ~has_divergent_variance, error, 0.0)
    variance = np.where(has_divergent_variance, np.where(np.isnan(mean), np.nan, np.inf), estimate.variance)
    return estimate._replace(mean=mean, variance=variance, error=error)


# Averages


def _average_over_points(
    points: WeightedPoints, state: PosteriorState, conditional: ConditionalMoments
) -> WeightedMoments:
    """Return the weighted average of the conditional moments, as a copy of the cached result."""
    nodes = [conditional.mean] if conditional.variance is ZERO else [conditional.mean, conditional.variance]
    if not any(node.placeholders for node in nodes):
        mean, variance = state.data.evaluate_all([conditional.mean, conditional.variance])
        zeros = np.zeros((len(mean), points.batch_size))
        return WeightedMoments(mean[:, 0] + zeros, variance[:, 0] + zeros, zeros, zeros, zeros)
    cache = state.average_cache
    if (points, *nodes) not in cache:
        average = points.average_nodes(nodes, state.data)
        has_sampled_discrete_values = (
            points.batch_size == 1
            and points.is_sampled[0]
            and not points.drawn_variables
            and points.solution.target.subproblem_count > 1
        )
        has_zero_variance = (average.variance <= np.square(ZERO_VARIANCE_RTOL * average.mean)).all()
        if (
            has_sampled_discrete_values
            and has_zero_variance
            and not conditional.mean.placeholders.isdisjoint(points.unconstrained.discrete_nodes)
        ):
            # The sampler drew only one value of the discrete variables, so sum over all of their values instead.
            average = points.enumerated_points.average_nodes(nodes, state.data)
        cache[points, *nodes] = average
    return WeightedMoments(*(field.copy() for field in cache[points, *nodes]))


def _estimate_robust_scale(
    points: WeightedPoints, state: PosteriorState, conditional: ConditionalMoments, mean: Array
) -> Array:
    """Return a scale that exists even if the sd does not.

    It is half of the central 68% interval for one sampled value, and otherwise E[|x - mean|^(1/4)]^4.
    """
    chunks = points.evaluate_nodes(conditional.nodes, state.data)
    if mean.size == 1 and points.is_sampled.all() and conditional.variance is ZERO:
        values, weights = np.hstack(
            [np.reshape(np.broadcast_arrays(x[0], chunk.weights), (2, -1)) for chunk, (x, _) in chunks]
        )
        lower, upper = np.quantile(
            values[weights > 0], ONE_SD_QUANTILES, weights=weights[weights > 0], method="inverted_cdf"
        )
        if lower < upper:
            return np.full(mean.shape, (upper - lower) / 2)
        chunks = points.evaluate_nodes(conditional.nodes, state.data)
    fourth_roots = (
        (chunk, [(np.square(zero_nonfinite(x - mean[:, None, chunk.batch_indices])) + zero_nonfinite(v)) ** 0.125])
        for chunk, (x, v) in chunks
    )
    return points.average_values(fourth_roots).mean ** 4
