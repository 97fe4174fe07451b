"""The existence of a mean and a variance, decided by one rule for poles and for tails.

A moment that diverges only in a region of negligible probability is finite. Precisely, it is finite if the absolute
central moment is the same, within a tolerance, whether a region of probability 1e-15 or of probability 1e-30 around the
divergence is left out. The difference between those two regions is called the shell.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.node import Bounds
from posteriori.compiler.runtime.program import DataContext
from posteriori.inference.queries import poles
from posteriori.inference.queries.line_profile import RADIUS_COUNT, LineProfile
from posteriori.inference.queries.radial_profile import MAX_RAY_AXES, RayOrigins, find_ray_origins
from posteriori.inference.queries.tail_analysis import (
    MOMENT_OUTPUT_COUNT,
    SHELL_INNER_PROBABILITY,
    SHELL_OUTER_PROBABILITY,
    Existence,
    TailProgram,
)
from posteriori.inference.queries.weighted_points import WeightedPoints
from posteriori.utils.arrays import Array

# The largest fraction of an absolute moment that the shell may contribute, unless the sampling error is larger.
SHELL_RTOL = 1e-6
# The margin for the error of a measured pole order, when it is compared with the order at which a moment diverges.
ORDER_ATOL = 0.01
# The number of draws from which regression directions are estimated, for a single fit and for a large batch.
MAX_ENSEMBLE_SIZE, MIN_ENSEMBLE_SIZE = 2048, 128
# The memory budget for one output along the lines, in array elements. A larger batch is processed in chunks.
MAX_PROFILE_ELEMENTS = 4_000_000
# The orders of the mean and of the variance, shaped to broadcast with (row_count, origin_count).
_MOMENT_ORDERS = np.array([1.0, 2.0])[:, None, None]


class _Divergence(NamedTuple):
    """The divergences of one source. `log_shell` and `is_divergent` have a first axis for the two moments."""

    is_divergent: Array  # (2, row_count, origin_count)
    log_shell: Array  # the log of the contribution of the shell, where the moment diverges
    signs: Array  # whether the mean diverges upward, and whether downward


def assess_existence(
    points: WeightedPoints, data: DataContext, compiled: TailProgram, tails: Existence, bounds: Bounds
) -> Existence:
    """Add the poles to the divergent `tails`, and keep the divergences that are not negligible.

    `bounds` are those of the expression, which give the sign of an infinite mean.
    """
    target, origins = points.solution.deduplicated_target, find_ray_origins(points)
    axis_count = target.dimension + compiled.noise_dimension
    draw_count = np.clip(MAX_PROFILE_ELEMENTS // (axis_count * points.batch_size), MIN_ENSEMBLE_SIZE, MAX_ENSEMBLE_SIZE)
    rng = np.random.default_rng(0)
    coordinates = points.resample_coordinates(int(draw_count), rng, rejuvenate=False)[0]
    noise = rng.standard_normal((compiled.noise_dimension, *coordinates.shape[1:]))
    ensemble = np.concatenate([coordinates, noise])

    result = Existence(*(field.copy() for field in tails))
    line_count = min(3**axis_count, 3 * MAX_RAY_AXES) if axis_count <= MAX_RAY_AXES else 3 * MAX_RAY_AXES
    chunk_size = max(MAX_PROFILE_ELEMENTS // (line_count * RADIUS_COUNT * max(len(tails.mean), axis_count)), 1)
    is_selected = tails.has_divergent_variance[:, origins.batch_indices].any(0) | bool(compiled.denominators)
    selected = np.flatnonzero(is_selected)
    for start in range(0, len(selected), chunk_size):
        indices = selected[start : start + chunk_size]
        chunk_origins = RayOrigins._make(field if field is None else field[..., indices] for field in origins)
        batch_indices = chunk_origins.batch_indices
        lines = LineProfile(target, data, compiled.line_program, chunk_origins, ensemble[..., batch_indices])
        rtol = np.where(points.is_sampled, np.fmax(points.error_bound, SHELL_RTOL), SHELL_RTOL)[batch_indices]
        chunk_tails = Existence(*(field[:, batch_indices] for field in tails))
        for field, chunk_field in zip(result, _assess_lines(lines, compiled, chunk_tails, rtol, bounds)):
            field[:, batch_indices] = chunk_field
    return result


def _assess_lines(
    lines: LineProfile, compiled: TailProgram, tails: Existence, rtol: Array, bounds: Bounds
) -> Existence:
    """Apply the existence rule of the module docstring to the batch elements of `lines`."""
    outputs = lines.evaluate_outputs(lines.radii)
    log_bulk, log_shell = _integrate_absolute_moments(lines, outputs, compiled.is_ill_conditioned)
    is_divergent = np.stack([tails.mean != 0, tails.has_divergent_variance])
    tail_signs = np.stack([~(tails.mean <= 0), ~(tails.mean >= 0)])
    sources = [_Divergence(is_divergent, log_shell, tail_signs)]
    needs_own_lines, has_distant_pole, has_zero = np.zeros((3, *tails.mean.shape), bool)

    output_index = MOMENT_OUTPUT_COUNT
    coarse_outputs = lines.evaluate_outputs(lines.coarse_radii) if compiled.denominators else []
    for denominator in compiled.denominators:
        term_indices = range(output_index, output_index + len(denominator.terms))
        output_index = term_indices.stop
        is_by_row = any(term.plate and term.plate is compiled.plate for term in denominator.terms)
        brackets = [poles.bracket_zeros(outputs[index]) for index in term_indices]
        has_near_zero, has_sign_change = np.ones((2, *tails.mean.shape), bool)
        for index, is_bracket in zip(term_indices, brackets):
            values = coarse_outputs[index]
            has_near_zero &= _reduce_to_rows(is_bracket, is_by_row, len(has_near_zero))
            changes_sign = (values > 0).any((1, 2), keepdims=True) & (values < 0)
            has_sign_change &= _reduce_to_rows(changes_sign, is_by_row, len(has_near_zero))
        has_distant_pole |= has_sign_change & ~has_near_zero
        if len(denominator.terms) > 1:
            scaled_moments = outputs[output_index : output_index + 2 * poles.MEASUREMENT_POINT_COUNT]
            output_index += len(scaled_moments)
            sources.append(_assess_isolated_pole(scaled_moments, len(denominator.terms), has_near_zero))
        elif is_by_row and len(has_near_zero) > 1:
            needs_own_lines |= has_near_zero
        elif has_near_zero.any():
            zeros = poles.locate_zeros(lines, term_indices.start, brackets[0])
            has_zero |= zeros.is_zero.any((0, 1))
            sources.append(_assess_pole(lines, term_indices.start, zeros, denominator.exponent))

    has_divergent_moment, signs = np.zeros((2, 2, *tails.mean.shape), bool)
    is_excluded = has_distant_pole
    for source in sources:
        is_significant = source.is_divergent & ~(source.log_shell <= log_bulk + np.log(rtol))
        has_divergent_moment |= is_significant
        signs |= source.signs & is_significant[0]
        is_excluded = is_excluded | (source.is_divergent & ~is_significant).any(0)
    if bounds[0] > -np.inf or bounds[1] < np.inf:
        signs = np.stack(
            [has_divergent_moment[0] & (bounds[0] > -np.inf), has_divergent_moment[0] & (bounds[1] < np.inf)]
        )
    mean = np.where(signs[0], np.inf, 0.0) - np.where(signs[1], np.inf, 0.0)
    has_divergent_variance = has_divergent_moment.any(0)
    return Existence(mean, has_divergent_variance, is_excluded & ~has_divergent_moment[0], has_zero, needs_own_lines)


def _reduce_to_rows(mask: Array, is_by_row: bool, row_count: int) -> Array:
    """Reduce a mask of shape (element_count, line_count, radius_count, origin_count) to the rows and origins."""
    return mask.max((1, 2)).reshape(-1, row_count if is_by_row else 1, mask.shape[-1]).max(0)


def _integrate_absolute_moments(
    lines: LineProfile, outputs: list[Array], is_ill_conditioned: bool
) -> tuple[Array, Array]:
    """Return the largest log contributions of any line to the absolute central moments, from the bulk and the shell."""
    mean, variance, log_abs_mean, log_abs_variance = outputs[:MOMENT_OUTPUT_COUNT]
    center = np.nan_to_num(mean[:, :1, 1:2], posinf=0.0, neginf=0.0)
    log_deviation = np.where(np.isfinite(mean), np.log(np.abs(mean - center)), log_abs_mean)
    log_variance = np.where(np.isfinite(variance), np.log(np.abs(variance)), log_abs_variance)
    log_deviation, log_variance = (
        np.where(np.isnan(values), -np.inf if is_ill_conditioned else np.inf, values)
        for values in np.broadcast_arrays(log_deviation, log_variance)
    )
    # An infinite conditional variance leaves the mean finite.
    log_sd = np.where(log_variance < np.inf, log_variance / 2, -np.inf)
    log_magnitudes = np.stack([np.logaddexp(log_deviation, log_sd), np.logaddexp(2 * log_deviation, log_variance)])
    log_terms = np.where(lines.log_mass > -np.inf, log_magnitudes + lines.log_mass, -np.inf)
    is_in_bulk = (lines.tail_probability > SHELL_OUTER_PROBABILITY) & ~lines.is_last_radius
    is_in_shell = ~is_in_bulk & (lines.tail_probability > SHELL_INNER_PROBABILITY)
    log_bulk, log_shell = (
        np.logaddexp.reduce(np.where(mask, log_terms, -np.inf), 3).max(2) for mask in (is_in_bulk, is_in_shell)
    )
    return np.where(log_bulk < np.inf, log_bulk, np.nan), log_shell


def _assess_pole(lines: LineProfile, output_index: int, zeros: poles.Zeros, exponent: float) -> _Divergence:
    """Measure the order on each side of `zeros`, and integrate the leading term over the shell in closed form."""
    distances = poles.choose_measurement_distances(lines, output_index, zeros, exponent)
    log_density = lines.evaluate_log_density(zeros.radius) - lines.log_normalizer
    log_outer, log_inner = (
        np.minimum(np.log(probability / 2) - log_density, np.log(zeros.bracket_width))
        for probability in (SHELL_OUTER_PROBABILITY, SHELL_INNER_PROBABILITY)
    )
    moment_orders = _MOMENT_ORDERS[..., None, None]
    parts = []
    for side in (-1, 1):
        mean, variance = poles.evaluate_near_zeros(lines, zeros.radius[:, :, None] + side * distances)[:2]
        mean, sd = np.broadcast_arrays(mean, np.sqrt(np.where(variance < np.inf, variance, 0.0)))
        for values, is_signed in ((mean, True), (sd, False)):
            order, leading_term = poles.measure_order(values)
            is_divergent = zeros.is_zero & (log_density > -np.inf) & ((order + ORDER_ATOL) * moment_orders >= 1)
            # The integrand is |leading_term|^p (distance / last distance)^-(excess + 1), for the moment of order p.
            excess = np.maximum(order * moment_orders - 1, np.finfo(float).eps)
            log_integral = np.log(-np.expm1(-excess * (log_outer - log_inner)) / excess) - excess * log_inner
            log_coefficient = moment_orders * np.log(np.abs(leading_term)) + (excess + 1) * np.log(distances[:, :, -1])
            log_shell = np.log(2) + log_density + log_coefficient + log_integral
            log_shell = np.where(is_divergent & (log_outer > log_inner), log_shell, -np.inf)
            signs = is_divergent[0] & (np.stack([leading_term > 0, leading_term < 0]) | (not is_signed))
            parts.append((is_divergent.any((2, 3)), log_shell.max((2, 3)), signs.any((2, 3))))
    return _Divergence(*(np.max(field, 0) for field in zip(*parts)))


def _assess_isolated_pole(scaled_moments: list[Array], term_count: int, has_near_zero: Array) -> _Divergence:
    """Assess the common zero of `term_count` squares, from the moments with all the terms scaled toward zero.

    It counts as negligible only if some term has no zero on any line.
    """
    at_origin = np.stack(np.broadcast_arrays(*(output[:, 0, 1] for output in scaled_moments)), 1)
    mean_order, leading_term = poles.measure_order(at_origin[:, 0::2])
    sd_order, _ = poles.measure_order(np.sqrt(np.where(at_origin < np.inf, at_origin, 0.0)[:, 1::2]))
    # A sum of n squares is near zero with the same probability as the power 2 / n of one term.
    is_divergent = has_near_zero & ((np.maximum(mean_order, sd_order) / term_count + ORDER_ATOL) * _MOMENT_ORDERS >= 1)
    signs = np.stack([leading_term > 0, leading_term < 0]) | (sd_order / term_count + ORDER_ATOL >= 1)
    return _Divergence(is_divergent, np.full(is_divergent.shape, np.inf), signs)
