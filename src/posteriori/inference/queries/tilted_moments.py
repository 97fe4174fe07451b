"""Moments of heavy-tailed expressions by tilting: importance sampling or quadrature adapted to the integrand.

With z the standardized expression, the engines integrate the posterior density times the tilt 1 + z + z^2, or times
its square root if the variance is infinite. The points then cover the region that dominates the moments. Dividing
their weights by the tilt recovers the posterior, and each weighted term of the moments is bounded.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.elementwise import log, log1p, maximum, minimum, square
from posteriori.compiler.graph.node import Node, make_data_leaf
from posteriori.compiler.runtime.program import DataContext
from posteriori.errors import InferenceError
from posteriori.inference.engines.base import DEFAULT_SAMPLING_TOLERANCE
from posteriori.inference.engines.dispatch import BatchSolution
from posteriori.inference.engines.registry import get_engine
from posteriori.inference.engines.selection import get_samplers
from posteriori.inference.queries.conditional_moments import ConditionalMoments
from posteriori.inference.queries.posterior_state import PosteriorState, build_unconstrained_problem
from posteriori.inference.queries.resolution import find_unresolved_regions
from posteriori.inference.queries.weighted_points import PointChunk, WeightedMoments, WeightedPoints
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.modeling.problem.problem import ZERO
from posteriori.utils.arrays import Array

# The tolerance, in sds, of the short pilot run that only detects variance beyond the range of the points.
PILOT_TOLERANCE = 0.1
# The tolerance of a tilted run as a fraction of the required one, since reweighting reduces the effective sample size.
TILTED_TOLERANCE_RATIO = 0.7
# The upper limit of the log tilt, in nats. The square of a larger tilt is close to overflow.
MAX_LOG_TILT_NATS = 340.0
# The log tilt, in nats, that some point must exceed for the tilted integral to be treated as truncated by overflow.
MIN_EXTRAPOLATED_LOG_TILT_NATS = 40
# The upper bound on the common ratio of the geometric series that extrapolates a tail, which keeps its sum finite.
MAX_DECAY_RATIO = 1 - 1e-12
# The log tilt, in nats, above which a point counts as a deviation of an otherwise nearly constant expression.
MIN_DEVIATION_LOG_TILT_NATS = 1
# The largest fraction of the tilted integral that may lie beyond the floating-point range and be ignored.
MAX_TRUNCATED_FRACTION = 1e-9
# The log of the mean tilt, in nats, above which the standardizing scale is too small. The mean tilt is about 2 when
# that scale is the posterior sd.
MAX_LOG_MEAN_TILT_NATS = 8
# The deviation, in units of the scale, at which the tilt is capped if the moments diverge in a negligible region. A
# region of probability 1e-30 then contributes 1e-8 of the variance.
MAX_TILT_DEVIATION = 1e11
# The fraction of a tilted integral at the cap above which the divergence counts as significant.
MAX_CAPPED_FRACTION = 1e-6
# The weight of the node nearest to a peak below which the peak lies beyond the nodes rather than between them.
MIN_PEAK_PROBABILITY = 1e-12

ChunkLogTilts = list[tuple[PointChunk, Array]]  # each array has shape (point_count, column_count)


class _MomentFields(NamedTuple):
    mean: Array
    variance: Array
    error: Array
    excludes_negligible_divergence: Array


class Moments(_MomentFields):
    """A mean, a variance and an error bound in sds, each of shape (row_count, batch_size).

    A NaN error marks a value that is unresolved and must be computed separately. `excludes_negligible_divergence` marks
    the values that are finite only because a region of negligible probability is left out; by default, none are.
    """

    __slots__ = ()

    def __new__(
        cls, mean: Array, variance: Array, error: Array, excludes_negligible_divergence: Array | None = None
    ) -> Moments:
        if excludes_negligible_divergence is None:
            excludes_negligible_divergence = np.zeros(mean.shape, bool)
        return super().__new__(cls, mean, variance, error, excludes_negligible_divergence)


def refine_moments_by_tilting(
    state: PosteriorState,
    conditional: ConditionalMoments,
    batch_indices: Array,
    scale: Array,
    has_finite_variance: bool,
    is_sampled: bool,
    moments: Moments,
    may_rescale: bool = True,
) -> None:
    """Update `moments` in place at `batch_indices` from a tilted integral. Where that fails, the error stays NaN.

    The tilt is centered at the current mean, and `scale` has one value per batch index. Since the weighted terms are
    bounded, the variance between replicates is a reliable error estimate for sampled points.
    """
    location = moments.mean[0, batch_indices]
    is_capped = bool(moments.excludes_negligible_divergence[0, batch_indices].any())
    problem, data, log_tilt = _build_tilted_problem(
        state, conditional, batch_indices, location, scale, has_finite_variance, is_capped
    )
    tolerance = state.settings.tolerance or DEFAULT_SAMPLING_TOLERANCE
    if is_sampled:
        solution = run_samplers(state, problem, data, TILTED_TOLERANCE_RATIO * tolerance)
        solution.error_bound[:] = tolerance
    else:
        try:
            solution = state.run_engines(problem, data)
        except InferenceError:  # a discrete sum diverges, or has too many terms to enumerate
            return

    points = WeightedPoints(solution)
    variance_node = conditional.variance if has_finite_variance else ZERO
    chunks = list(points.evaluate_nodes([conditional.mean, variance_node, log_tilt], data))
    log_tilts = [(chunk, values[-1][0]) for chunk, values in chunks]
    may_be_nearly_constant = not conditional.is_smooth or not problem.coordinates or bool(conditional.regions)
    truncated_fraction = _estimate_truncated_fraction(
        _subtract_typical_deviation(log_tilts, points.batch_size) if may_be_nearly_constant else log_tilts,
        points.batch_size,
    )
    if conditional.is_bounded:
        truncated_fraction[:] = 0.0
    elif is_capped:
        truncated_fraction = _remove_capped_points(log_tilts, points.batch_size)
    _remove_tilt_from_weights(log_tilts, points.batch_size)
    average = points.average_values((chunk, values[:2]) for chunk, values in chunks)

    converges_slowly, is_divergent, has_failed = _classify_convergence(solution, truncated_fraction, is_sampled)
    solution.error_bound = np.fmax(solution.error_bound, np.where(converges_slowly, 2 * truncated_fraction, 0.0))
    if is_sampled:
        # The weighted terms are bounded, so the error needs no inflation for kurtosis.
        uninflated = average._replace(kurtosis=np.zeros(1))
        error = uninflated.error[0] if has_finite_variance else average.mean_error[0] / scale
        has_failed |= ~(error <= tolerance) | (truncated_fraction > MAX_TRUNCATED_FRACTION)
    elif has_finite_variance:  # the new points may miss a peak as well
        for unresolved in find_unresolved_regions(points, data, conditional.regions, average.variance):
            # The mode search starts at a single center, so such a peak beyond the new points has underflowed.
            has_underflowed = (unresolved.probability[0] < MIN_PEAK_PROBABILITY) & (len(unresolved.region.centers) == 1)
            has_failed |= unresolved.mask[0] & ~is_divergent & ~has_underflowed
    is_resolved = ~is_divergent & ~has_failed

    if not is_sampled and may_rescale:
        # If the scale is far too small, the quadrature drops the bulk of the posterior as negligible.
        log_mean_tilt = (
            solution.compute_log_evidence()[0] - state.points.solution.compute_log_evidence()[0][batch_indices]
        )
        needs_rescale = is_resolved & (log_mean_tilt > MAX_LOG_MEAN_TILT_NATS)
        if needs_rescale.any():
            tilt_degree = 2 if has_finite_variance else 1
            new_scale = (scale * np.exp(log_mean_tilt / tilt_degree))[needs_rescale]
            indices = batch_indices[needs_rescale]
            refine_moments_by_tilting(
                state, conditional, indices, new_scale, has_finite_variance, is_sampled, moments, may_rescale=False
            )
            is_resolved, has_failed = is_resolved & ~needs_rescale, has_failed | needs_rescale

    moments.mean[0, batch_indices[is_resolved]] = average.mean[0, is_resolved]
    moments.error[0, batch_indices[is_resolved]] = solution.error_bound[is_resolved]
    if has_finite_variance:
        variance = np.where(is_divergent, np.inf, average.variance[0])
        moments.variance[0, batch_indices[~has_failed]] = variance[~has_failed]
    else:
        moments.mean[0, batch_indices[is_divergent]] = np.inf if conditional.mean.bounds[0] >= 0 else np.nan
        moments.error[0, batch_indices[is_divergent]] = 0.0


def has_negligible_tail_variance(
    state: PosteriorState, conditional: ConditionalMoments, points: WeightedPoints, average: WeightedMoments
) -> bool:
    """Return True if a tilted pilot run finds negligible variance beyond the range of `points` (batch size 1 only)."""
    problem, data, _ = _build_tilted_problem(
        state, conditional, np.zeros(1, np.intp), average.mean[0], np.sqrt(average.variance[0]), True
    )
    solution = run_samplers(state, problem, data, PILOT_TOLERANCE)
    if solution.failures:
        return False
    sampled_values = [values[0] for _, (values,) in points.evaluate_nodes([conditional.mean], state.data)]
    # Use the median range of the replicates: outliers in one replicate do not show that their region is well sampled.
    lower, upper = (
        np.median(np.concatenate([extremum(values, 0) for values in sampled_values])) for extremum in (np.min, np.max)
    )
    outside_mass = sum(
        (chunk.weights * ((values < lower) | (values > upper))).sum()
        for chunk, (values,) in WeightedPoints(solution).evaluate_nodes([conditional.mean], data)
    )
    # Half of the tilted mass corresponds to the variance, and the sd is the square root of the variance.
    return bool(outside_mass < points.error_bound[0] / 2)


def _build_tilted_problem(
    state: PosteriorState,
    conditional: ConditionalMoments,
    batch_indices: Array,
    location: Array,
    scale: Array,
    has_finite_variance: bool,
    is_capped: bool = False,
) -> tuple[UnconstrainedProblem, DataContext, Node]:
    """Return the tilted problem, its data for `batch_indices`, and the expression for the log of the tilt."""
    location_leaf, scale_leaf = make_data_leaf(("tilt", "location")), make_data_leaf(("tilt", "scale"))
    z = (conditional.mean - location_leaf) / scale_leaf
    relative_variance = conditional.variance / square(scale_leaf)
    if is_capped:
        cap = MAX_TILT_DEVIATION if has_finite_variance else MAX_TILT_DEVIATION**2
        z, relative_variance = minimum(maximum(z, -cap), cap), minimum(relative_variance, cap**2)
    log_tilt = log1p(z + square(z) + relative_variance) if has_finite_variance else 0.5 * log(1 + z + square(z))

    def build_problem() -> UnconstrainedProblem:
        problem = state.unconstrained.problem.extend(conditional.remaining_variables, [log_tilt])
        hints = (*problem.breakpoint_hints, *(center for region in conditional.regions for center in region.centers))
        problem = replace(problem, is_proper=conditional.is_bounded, breakpoint_hints=hints)
        return build_unconstrained_problem(problem, log_tilt.placeholders)

    data = state.data.select_batch(batch_indices)
    data.bind_value(location_leaf, location[None, None])
    data.bind_value(scale_leaf, scale[None, None])
    return state.get_or_build(("tilted", log_tilt), build_problem), data, log_tilt


def run_samplers(
    state: PosteriorState, problem: UnconstrainedProblem, data: DataContext, tolerance: float
) -> BatchSolution:
    """Run the sampler that the user requested, or the default samplers if there is none."""
    requested_engines = [get_engine(state.settings.method)] if state.settings.method else []
    samplers = [engine for engine in requested_engines if engine.is_stochastic] or get_samplers()
    return state.run_engines(problem, data, samplers, tolerance)


def _remove_capped_points(log_tilts: ChunkLogTilts, batch_size: int) -> Array:
    """Set the weights to zero where the tilt is at its cap, and return their total where it is not negligible."""
    capped_mass = np.zeros(batch_size)
    for chunk, log_tilt in log_tilts:
        is_capped = ~(log_tilt < 2 * np.log(MAX_TILT_DEVIATION) - 1)
        np.add.at(capped_mass, chunk.batch_indices, (chunk.weights * is_capped).sum(0))
        chunk.weights = np.where(is_capped, 0.0, chunk.weights)
    return np.where(capped_mass > MAX_CAPPED_FRACTION, 1.0, 0.0)


def _remove_tilt_from_weights(log_tilts: ChunkLogTilts, batch_size: int) -> None:
    """Divide the weights of each chunk by the tilt and normalize them again (self-normalized importance weights)."""
    total_weight = np.zeros(batch_size)
    for chunk, log_tilt in log_tilts:
        chunk.weights = np.where(chunk.weights > 0, chunk.weights * np.exp(-log_tilt), 0.0)
        np.add.at(total_weight, chunk.batch_indices, chunk.weights.sum(0))
    for chunk, _ in log_tilts:
        chunk.weights = chunk.weights / total_weight[chunk.batch_indices]


def _classify_convergence(
    solution: BatchSolution, truncated_fraction: Array, is_sampled: bool
) -> tuple[Array, Array, Array]:
    """Return masks of the tilted integrals that converge slowly, that diverge, and that the engines failed on.

    Only quadrature can establish slow convergence or divergence: the failure of a sampler proves neither.
    """
    batch_indices = np.arange(len(truncated_fraction))
    has_final_failure = np.isin(
        batch_indices, [index for index, attempts in solution.failures.items() if attempts[-1][1].is_final]
    )
    converges_slowly = (
        (truncated_fraction > 0) & (truncated_fraction < DEFAULT_SAMPLING_TOLERANCE / 2) & (not is_sampled)
    )
    is_truncated = (truncated_fraction > MAX_TRUNCATED_FRACTION) | has_final_failure
    is_divergent = is_truncated & ~converges_slowly & (not is_sampled)
    has_failure = np.isin(batch_indices, list(solution.failures))
    return converges_slowly, is_divergent, has_failure & ~is_divergent & ~(has_final_failure & converges_slowly)


def _estimate_truncated_fraction(log_tilts: ChunkLogTilts, batch_size: int) -> Array:
    """Estimate the fraction of the tilted integral that lies beyond the floating-point range, shape (batch_size,).

    The range of the log tilt is divided into thirds, and the decay of the mass from the second to the third is
    extrapolated as a geometric series. The result is 1 or more if the mass does not decay.
    """
    max_log_tilt = np.zeros(batch_size)
    bin_masses = np.zeros((3, batch_size))  # in the second third, in the last third, and beyond it
    for chunk, log_tilt in log_tilts:
        np.maximum.at(max_log_tilt, chunk.batch_indices, np.where(chunk.weights > 0, log_tilt, 0.0).max(0))
    max_log_tilt = np.minimum(max_log_tilt, MAX_LOG_TILT_NATS)
    for chunk, log_tilt in log_tilts:
        bin_indices = np.floor(3 * log_tilt / max_log_tilt[chunk.batch_indices]).clip(0, 3)
        for bin_index, bin_mass in enumerate(bin_masses, 1):
            np.add.at(bin_mass, chunk.batch_indices, (chunk.weights * (bin_indices == bin_index)).sum(0))
    decay_ratio = np.fmin(bin_masses[1] / bin_masses[0], MAX_DECAY_RATIO)
    extrapolated_mass = np.fmax(bin_masses[1] * decay_ratio / (1 - decay_ratio), bin_masses[2])
    return np.where(max_log_tilt > MIN_EXTRAPOLATED_LOG_TILT_NATS, extrapolated_mass, 0.0)


def _subtract_typical_deviation(log_tilts: ChunkLogTilts, batch_size: int) -> ChunkLogTilts:
    """Measure the log tilt from its posterior mean among the points that deviate from the center.

    An expression that is constant with high probability has a tiny sd. Relative to that sd, its ordinary deviations
    would resemble a divergent tail.
    """
    sums = np.zeros((2, batch_size))  # of the weights, and of the weighted log tilts
    for chunk, log_tilt in log_tilts:
        is_deviation = (chunk.weights > 0) & (log_tilt > MIN_DEVIATION_LOG_TILT_NATS)
        weights = np.where(is_deviation, chunk.weights * np.exp(-log_tilt), 0.0)
        terms = np.stack([weights, np.where(is_deviation, weights * log_tilt, 0.0)])
        np.add.at(sums.T, chunk.batch_indices, terms.sum(1).T)
    typical_log_tilt = np.where(sums[0] > 0, sums[1] / sums[0], 0.0)
    return [(chunk, np.maximum(log_tilt - typical_log_tilt[chunk.batch_indices], 0.0)) for chunk, log_tilt in log_tilts]
