"""Adaptive Clenshaw-Curtis quadrature of exp(f), for many one-dimensional integrals at once.

Refinement inspects the log integrand f, in which even a very narrow peak appears as a local maximum among distant
nodes. Every such maximum is refined until it is resolved, regardless of its sampled value. A panel is also split while
its last Chebyshev coefficients are significant.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from posteriori.numerics.segments import EPSILON, logsumexp_segments, sum_segments, zero_nonfinite
from posteriori.utils.arrays import Array
from posteriori.utils.threads import serial_matmul

# The polynomial degree of each panel's rule; trades evaluations per panel against the number of panels.
CHEBYSHEV_DEGREE = 16
MAX_LOG_MASS_GAP_NATS = 33.0  # a subinterval with a larger gap to the total log mass is not integrated
MAX_RESOLVED_DROP_NATS = 4.0  # a maximum is resolved once the drop to its neighboring nodes is at most this
# The relative rounding error of a log value; it increases MAX_RESOLVED_DROP_NATS for large values.
LOG_VALUE_RTOL = 1e-9
# The maximum number of rounds of panel splitting; bounds the time spent on an integrand that does not converge.
MAX_REFINEMENT_ROUNDS = 80
# The maximum number of panels per integral; bounds the memory spent on an integrand that does not converge.
MAX_PANELS = 4000
# A batch of fewer integrals shares a total budget of PANEL_BUDGET_INTEGRALS * MAX_PANELS panels.
PANEL_BUDGET_INTEGRALS = 16
MAX_TRUSTED_MAXIMA = 2  # more local maxima suggest an oscillation that the trial points undersample
# The log width assumed for a subinterval with an infinite mass bound, in the first estimate of the integral.
MAX_INITIAL_LOG_WIDTH = 60
PANEL_TOLERANCE_DIVISOR = 16  # one panel may contribute tolerance / 16, so that the errors of several can add up
# The smallest panel width, in units in the last place; the nodes of a narrower panel would coincide.
MIN_PANEL_WIDTH_ULPS = 32
ROUNDING_ERROR_ULPS = 8  # a safety factor on the rounding error of the integrand
OVERFLOW_ERROR_FACTOR = 10  # the mass lost to overflow is estimated as this multiple of the last finite density
RETAINED_MARGIN_NATS = 4  # integrated panels are retained this far beyond MAX_LOG_MASS_GAP_NATS
MAX_CONCENTRATED_NODES = 4  # a panel with at most this many non-negligible nodes is split at every node
QUANTILE_BISECTION_ITERATIONS = 30  # locates a quantile to about 1e-9 of the panel width
# The distance of the end nodes from the ends of a panel, as a fraction of its width.
ENDPOINT_OFFSET = 1e-12

_ANGLES = np.pi * np.arange(CHEBYSHEV_DEGREE, -1, -1) / CHEBYSHEV_DEGREE
_TO_CHEBYSHEV = np.linalg.inv(np.cos(np.outer(_ANGLES, np.arange(CHEBYSHEV_DEGREE + 1))))
_CHEBYSHEV_MEANS = np.array([0.0 if k % 2 else 1 / (1 - k * k) for k in range(CHEBYSHEV_DEGREE + 1)])
PANEL_WEIGHTS = _CHEBYSHEV_MEANS @ _TO_CHEBYSHEV
# The weights of Fejer's rule on the interior nodes divided by PANEL_WEIGHTS, from which queries estimate their error.
EMBEDDED_RULE_RATIO = (
    np.pad(_CHEBYSHEV_MEANS[:-2] @ np.linalg.inv(np.cos(np.outer(_ANGLES[1:-1], np.arange(CHEBYSHEV_DEGREE - 1)))), 1)
    / PANEL_WEIGHTS
)
# The end nodes lie slightly inside the panel, so that a jump at an endpoint is evaluated as a one-sided limit.
PANEL_NODES = np.clip((1 + np.cos(_ANGLES)) / 2, ENDPOINT_OFFSET, 1 - ENDPOINT_OFFSET)[:, None]

# Maps (abscissae, integral_indices) to the log integrand and the relative error of the integrand.
LogIntegrand = Callable[[Array, Array], tuple[Array, Array | float]]


class _Subintervals(NamedTuple):
    """Subintervals of many integrals, along the last axis. `log_mass` is an upper bound until one is integrated."""

    integral_indices: Array
    endpoints: Array  # (2, subinterval_count)
    is_peak: Array  # (2, subinterval_count): whether each endpoint is an unresolved local maximum
    log_mass: Array

    def select(self, selection: Array) -> _Subintervals:
        return _Subintervals(*(field[..., selection] for field in self))


def _concatenate_subintervals(*groups: _Subintervals) -> _Subintervals:
    return _Subintervals(*(np.concatenate(fields, -1) for fields in zip(*groups)))


def estimate_truncation_error(values: Array) -> Array:
    """Estimate the error of a panel's mean from its last three Chebyshev coefficients. Axis 0 indexes the nodes."""
    last_coefficients = serial_matmul(_TO_CHEBYSHEV[-3:], values.reshape(CHEBYSHEV_DEGREE + 1, -1))
    return np.abs(last_coefficients).sum(0).reshape(values.shape[1:])


def find_unresolved_maxima(values: Array, endpoint_mask: Array | None = None) -> Array:
    """Return a mask of the local maxima along axis 0 that exceed a neighbor by more than MAX_RESOLVED_DROP_NATS.

    The first and last values qualify only where `endpoint_mask`, of shape (2, ...), is True.
    """
    increments = np.diff(values, axis=0)
    is_steep = np.abs(increments) > MAX_RESOLVED_DROP_NATS + LOG_VALUE_RTOL * np.abs(
        np.maximum(values[1:], values[:-1])
    )
    is_unresolved = np.zeros(values.shape, bool)
    is_unresolved[1:-1] = (increments[:-1] >= 0) & (increments[1:] <= 0) & (is_steep[:-1] | is_steep[1:])
    if endpoint_mask is not None:
        is_unresolved[0], is_unresolved[-1] = (
            endpoint_mask[0] & is_steep[0] & (increments[0] < 0),
            endpoint_mask[1] & is_steep[-1] & (increments[-1] > 0),
        )
    return is_unresolved


def _build_subintervals(integral_indices: Array, abscissae: Array, values: Array, is_peak: Array) -> _Subintervals:
    """Return the subintervals between consecutive abscissae. Their mass bounds assume no interior maximum."""
    log_mass_bound = np.maximum(values[1:], values[:-1]) + np.log(np.diff(abscissae, axis=0))
    # The points may undersample an oscillation, so the bound between its maxima is infinite, forcing integration.
    peak_counts = np.cumsum(is_peak, axis=0)
    log_mass_bound[
        (peak_counts[1:] > 0)
        & (peak_counts[:-1] < peak_counts[-1])
        & (peak_counts[-1] > MAX_TRUSTED_MAXIMA)
        & (log_mass_bound > -np.inf)
    ] = np.inf
    is_retained = log_mass_bound > -np.inf
    return _Subintervals(
        np.broadcast_to(integral_indices, is_retained.shape)[is_retained],
        np.stack([abscissae[:-1][is_retained], abscissae[1:][is_retained]]),
        np.stack([is_peak[:-1][is_retained], is_peak[1:][is_retained]]),
        log_mass_bound[is_retained],
    )


class Panels:
    """The result of adaptive quadrature.

    `integral_indices` has shape (panel_count,), `endpoints` (2, panel_count), and `log_values` (CHEBYSHEV_DEGREE + 1,
    panel_count). `log_integral` and the relative `error` have shape (integral_count,).
    """

    def __init__(
        self, integral_indices: Array, endpoints: Array, log_values: Array, log_integral: Array, error: Array
    ) -> None:
        self.integral_indices = integral_indices
        self.endpoints = endpoints
        self.log_values = log_values
        self.log_integral = log_integral
        self.error = error

    @property
    def abscissae(self) -> Array:
        return self.endpoints[0] + PANEL_NODES * (self.endpoints[1] - self.endpoints[0])

    @property
    def log_weights(self) -> Array:
        return np.log(PANEL_WEIGHTS[:, None] * (self.endpoints[1] - self.endpoints[0]))

    @cached_property
    def _chebyshev_series(self) -> tuple[Array, Array]:
        """The Chebyshev coefficients of the normalized density on each panel, and those of its antiderivative."""
        from numpy.polynomial import chebyshev

        density = serial_matmul(_TO_CHEBYSHEV, np.exp(self.log_values - self.log_integral[self.integral_indices]))
        return density, chebyshev.chebint(density, lbnd=-1) * (self.endpoints[1] - self.endpoints[0]) / 2

    def compute_pdf_and_cdf(self, abscissae: Array) -> tuple[Array, Array]:
        """Return the normalized density and the cdf at `abscissae`, of shape (point_count, integral_count)."""
        density, integral = self._chebyshev_series
        x = 2 * (abscissae[:, self.integral_indices] - self.endpoints[0]) / (self.endpoints[1] - self.endpoints[0]) - 1
        point_indices, panel_indices = np.nonzero((x >= -1) & (x < 1))
        contributions = np.stack([np.zeros(x.shape), np.where(x >= 1, integral.sum(0), 0.0)])
        basis = np.cos(np.arange(CHEBYSHEV_DEGREE + 2)[:, None] * np.arccos(x[point_indices, panel_indices]))
        contributions[:, point_indices, panel_indices] = (
            (basis[:-1] * density[:, panel_indices]).sum(0),
            (basis * integral[:, panel_indices]).sum(0),
        )
        pdf, cdf = sum_segments(contributions, self.integral_indices, len(self.log_integral))
        return pdf, cdf

    def quantile(self, p: Array, integral_indices: Array) -> Array:
        """Return the quantile `p[i]` of the normalized integrand `integral_indices[i]`, by bisection within a panel."""
        order = np.lexsort((self.endpoints[0], self.integral_indices))
        integral = self._chebyshev_series[1][:, order]
        cumulative_mass = np.append(0.0, np.cumsum(integral.sum(0)))
        first_panel = np.searchsorted(self.integral_indices[order], integral_indices)
        last_panel = np.searchsorted(self.integral_indices[order], integral_indices, "right") - 1
        target_mass = cumulative_mass[first_panel] + p * (
            cumulative_mass[last_panel + 1] - cumulative_mass[first_panel]
        )
        panel_indices = (np.searchsorted(cumulative_mass, target_mass, "right") - 1).clip(first_panel, last_panel)
        angle, step = np.full(len(p), np.pi / 2), np.pi / 4
        for _ in range(QUANTILE_BISECTION_ITERATIONS):
            basis = np.cos(np.arange(CHEBYSHEV_DEGREE + 2)[:, None] * angle)
            partial_mass = (basis * integral[:, panel_indices]).sum(0)
            angle = angle + np.where(cumulative_mass[panel_indices] + partial_mass > target_mass, step, -step)
            step = step / 2
        low, high = self.endpoints[:, order[panel_indices]]
        return low + (high - low) * (1 + np.cos(angle)) / 2


def integrate_adaptively(
    log_integrand: LogIntegrand,
    trial_points: Array,
    tolerance: float,
    overflow_threshold: float = np.inf,
    offsets: Array | None = None,
) -> Panels:
    """Integrate `exp(log_integrand)` from the first to the last of the `trial_points` of each integral.

    `trial_points` has shape (point_count, integral_count) and is sorted along axis 0. If the integrand becomes zero at
    a magnitude above `overflow_threshold`, that is attributed to overflow and added to the error. An integrand that
    rounds its abscissa at a larger magnitude gives that magnitude in `offsets`, with shape (integral_count,).
    """
    integral_count = trial_points.shape[1]
    all_indices = np.arange(integral_count)
    max_panel_count = MAX_PANELS * max(1, PANEL_BUDGET_INTEGRALS // integral_count)
    trial_values, _ = log_integrand(trial_points, all_indices)
    pending = _build_subintervals(all_indices, trial_points, trial_values, find_unresolved_maxima(trial_values))
    log_integral = logsumexp_segments(
        np.minimum(pending.log_mass, trial_values.max(0)[pending.integral_indices] + MAX_INITIAL_LOG_WIDTH),
        pending.integral_indices,
        integral_count,
    )
    panels = pending.select(np.zeros(0, np.intp))
    values = np.zeros((CHEBYSHEV_DEGREE + 1, 0))
    error_terms = np.zeros((3, 0))  # the relative truncation, rounding and integrand errors of each panel
    for round_index in range(MAX_REFINEMENT_ROUNDS):
        is_significant = pending.log_mass > log_integral[pending.integral_indices] - MAX_LOG_MASS_GAP_NATS
        is_selected = pending.is_peak.any(0) | is_significant
        new_panels, pending = pending.select(is_selected), pending.select(~is_selected)
        if len(new_panels.integral_indices):
            new_panels, new_values, new_error_terms = _integrate_panels(log_integrand, new_panels, offsets)
            panels = _concatenate_subintervals(panels, new_panels)
            values, error_terms = np.hstack([values, new_values]), np.hstack([error_terms, new_error_terms])
        log_integral = logsumexp_segments(panels.log_mass, panels.integral_indices, integral_count)
        mass_fraction = np.exp(panels.log_mass - log_integral[panels.integral_indices])
        is_peak = find_unresolved_maxima(values, panels.is_peak)
        is_inaccurate = mass_fraction * error_terms[0] > tolerance / PANEL_TOLERANCE_DIVISOR
        # Splitting reduces only the truncation error, so it helps only where that term dominates.
        is_improvable = error_terms[0] > error_terms[1] + 2 * error_terms[2]
        needs_split = is_peak.any(0) | (is_inaccurate & is_improvable)
        min_width = MIN_PANEL_WIDTH_ULPS * EPSILON * np.abs(panels.endpoints).max(0)
        needs_split &= panels.endpoints[1] - panels.endpoints[0] > min_width
        has_panel_budget = np.bincount(panels.integral_indices, minlength=integral_count) < max_panel_count
        is_within_budget = has_panel_budget[panels.integral_indices] & (round_index < MAX_REFINEMENT_ROUNDS - 1)
        is_unresolved = needs_split & ~is_within_budget & is_peak.any(0)
        needs_split = needs_split & is_within_budget
        if needs_split.any():
            pending = _concatenate_subintervals(
                pending, *_split_panels(panels.select(needs_split), values[:, needs_split], is_peak[:, needs_split])
            )
            panels = panels.select(~needs_split)
            values, error_terms = values[:, ~needs_split], error_terms[:, ~needs_split]
        elif not (pending.log_mass > log_integral[pending.integral_indices] - MAX_LOG_MASS_GAP_NATS).any():
            break
    mass_fraction = zero_nonfinite(np.exp(panels.log_mass - log_integral[panels.integral_indices]))
    error = mass_fraction * (error_terms[0] + error_terms[2]) + is_unresolved
    is_overflowed = (
        np.isinf(values).any(0) & (np.abs(panels.endpoints).min(0) > overflow_threshold) & (mass_fraction > 0)
    )
    overflowed_values = values[:, is_overflowed]
    last_finite_value = np.where(np.isinf(overflowed_values), np.inf, overflowed_values).min(0, initial=np.inf)
    error[is_overflowed] += np.minimum(
        OVERFLOW_ERROR_FACTOR * np.exp(last_finite_value - log_integral[panels.integral_indices[is_overflowed]]), 1
    )
    is_retained = mass_fraction > np.exp(-MAX_LOG_MASS_GAP_NATS - RETAINED_MARGIN_NATS)
    return Panels(
        panels.integral_indices[is_retained],
        panels.endpoints[:, is_retained],
        values[:, is_retained],
        log_integral,
        sum_segments(error, panels.integral_indices, integral_count),
    )


def _integrate_panels(
    log_integrand: LogIntegrand, panels: _Subintervals, offsets: Array | None
) -> tuple[_Subintervals, Array, Array]:
    """Return the panels with their log masses, the log integrand at their nodes, and their three error terms."""
    width = panels.endpoints[1] - panels.endpoints[0]
    values, integrand_error = log_integrand(panels.endpoints[0] + PANEL_NODES * width, panels.integral_indices)
    shift = zero_nonfinite(values.max(0))
    integrand = np.exp(values - shift)
    mass = np.einsum("q,qi->i", PANEL_WEIGHTS, integrand)
    truncation_error = estimate_truncation_error(integrand) / mass
    total_variation = np.abs(np.diff(integrand, axis=0)).sum(0) / mass
    magnitude = np.abs(panels.endpoints).max(0) + (0.0 if offsets is None else offsets[panels.integral_indices])
    rounding_error = ROUNDING_ERROR_ULPS * EPSILON * (np.abs(shift) + total_variation * magnitude / width)
    propagated_error = np.einsum("q,qi->i", PANEL_WEIGHTS, integrand * integrand_error) / mass
    error_terms = zero_nonfinite(np.stack([truncation_error, rounding_error, propagated_error]))
    return panels._replace(log_mass=shift + np.log(mass * width)), values, error_terms


def _split_panels(panels: _Subintervals, values: Array, is_peak: Array) -> list[_Subintervals]:
    """Split a panel at every node if it has an unresolved maximum or concentrated mass, and otherwise bisect it."""
    low, high = panels.endpoints
    is_steep = is_peak.any(0) | ((values > values.max(0) - MAX_LOG_MASS_GAP_NATS).sum(0) <= MAX_CONCENTRATED_NODES)
    abscissae = low + PANEL_NODES * (high - low)
    abscissae[0], abscissae[-1] = low, high
    node_intervals = _build_subintervals(
        panels.integral_indices[is_steep], abscissae[:, is_steep], values[:, is_steep], is_peak[:, is_steep]
    )
    smooth_panels, midpoints = panels.select(~is_steep), abscissae[CHEBYSHEV_DEGREE // 2, ~is_steep]
    smooth_panels = smooth_panels._replace(
        is_peak=np.zeros_like(smooth_panels.is_peak), log_mass=np.full(len(midpoints), np.inf)
    )
    halves = [
        smooth_panels._replace(endpoints=np.stack(endpoints))
        for endpoints in ((smooth_panels.endpoints[0], midpoints), (midpoints, smooth_panels.endpoints[1]))
    ]
    return [node_intervals, *halves]
