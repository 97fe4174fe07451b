"""The density of an expression as a central finite difference of its cdf, for when no change of variables applies."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from posteriori.compiler.graph.node import SMALLEST_POSITIVE
from posteriori.errors import InferenceError
from posteriori.inference.queries.estimate import Estimate, combine_methods
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.inference.queries.probabilities import compute_unsampled_probability
from posteriori.utils.arrays import Array

# The maximum number of step size reductions. At smaller steps, the error of the cdf dominates the difference.
MAX_STEP_REFINEMENTS = 6
# The factor by which each refinement divides the step size.
STEP_REDUCTION_FACTOR = 8
# The relative tolerance between the second- and fourth-order central differences. The relative error of the fourth-
# order difference is about the square of this value.
DIFFERENCE_RTOL = 3e-4
# The initial step size, in units of the marginal's scale. It balances truncation error against the error of the cdf.
INITIAL_STEP_SCALES = 2e-3
# The minimum distance to a bound of the support, in steps. It keeps the stencil away from a singularity at the bound.
MIN_STEPS_TO_BOUNDARY = 16
# The density at a bound of the support is evaluated at this offset into the interior, in units of the marginal's scale.
BOUNDARY_OFFSET_SCALES = 1e-8
# The minimum offset from a bound of the support, relative to the bound's magnitude, so that rounding does not remove
# it.
BOUNDARY_OFFSET_RTOL = 1e-10
# The ratio of the two offsets from a bound of the support at which the density is evaluated to classify its limit.
BOUNDARY_OFFSET_RATIO = 100
# If the densities at two offsets from a bound of the support differ by a larger factor, the limit is infinite or zero.
MAX_BOUNDARY_DENSITY_RATIO = 1.1
# The half-widths, in units of the scale of the marginal, of the windows in which the draws of a sample are counted.
WINDOW_HALF_WIDTHS = 0.3 * 3.0 ** -np.arange(6)
# A window is too wide if its estimate differs from that of a narrower one by more than this many error bounds. The
# bounds are two standard errors, so a false positive has a probability below 1e-4.
MAX_WINDOW_DISCREPANCY = 2
# The ratio of the relative error of a finite difference of a deterministic cdf to the error bound in sds.
DIFFERENCE_ERROR_RATIO = 100
# The offsets of the fourth-order central difference, in steps.
_STENCIL = np.array([-2.0, -1.0, 1.0, 2.0])[:, None, None, None]


class TailFunction(Protocol):
    """The interface of a scalar marginal that a finite difference requires."""

    text: str
    state: PosteriorState
    shape: tuple[int, int]
    error_bound: Array

    @property
    def location_scale(self) -> tuple[Array, Array]: ...

    def estimate_tail(self, x: Array, upper: bool, approximate: bool, with_error: bool, /) -> Estimate: ...


def differentiate_cdf(
    marginal: TailFunction, x: Array, is_sampled: Array, support: tuple[Array, Array], approximate: bool
) -> Estimate:
    """Return the density at `x` (point_count, row_count, batch_size), as a one-sided limit at a bound of `support`."""
    is_outside = (x < support[0] - SMALLEST_POSITIVE) | (x > support[1])
    estimate = Estimate.from_exact(np.where(is_outside, 0.0, np.nan))
    is_inside = ~is_outside & ~np.isnan(x)
    if (uses_windows := is_inside & is_sampled).any():
        estimate = estimate.merge(
            uses_windows, _estimate_windowed_density(marginal, np.where(uses_windows, x, np.nan), support)
        )
    if not (uses_differences := is_inside & ~is_sampled).any():
        return estimate
    x = np.where(uses_differences, x, np.nan)
    is_at_lower, is_at_upper = (np.abs(x - bound) <= SMALLEST_POSITIVE for bound in support)
    direction = 1.0 * is_at_lower - is_at_upper
    offset = direction * np.maximum(
        BOUNDARY_OFFSET_SCALES * marginal.location_scale[1], BOUNDARY_OFFSET_RTOL * np.abs(x)
    )
    density, error, method = _differentiate_in_interior(marginal, x + offset, support, approximate)
    if direction.any():
        inner_x = np.where(direction, x + BOUNDARY_OFFSET_RATIO * offset, np.nan)
        inner_density = _differentiate_in_interior(marginal, inner_x, support, approximate).value
        diverges = density > MAX_BOUNDARY_DENSITY_RATIO * inner_density
        vanishes = MAX_BOUNDARY_DENSITY_RATIO * density < inner_density
        error = np.where(diverges | vanishes, 0.0, np.fmax(error, np.abs(density - inner_density)))
        density = np.where(diverges, np.inf, np.where(vanishes, 0.0, density))
    return estimate.merge(uses_differences, Estimate(density, error, method))


def _evaluate_shifted_cdf(marginal: TailFunction, x: Array, abscissae: Array, approximate: bool) -> tuple[Array, str]:
    """Return the cdf at `abscissae` (stencil_size, *x.shape) up to a constant for each `x`, and its method.

    The smaller tail is evaluated, because it has relative accuracy.
    """
    is_upper = x > marginal.location_scale[0]
    cdf, sf = (
        marginal.estimate_tail(
            np.where(is_upper == upper, abscissae, np.nan).reshape(-1, *marginal.shape), upper, approximate, False
        )
        for upper in (False, True)
    )
    values = np.where(is_upper, -sf.value.reshape(abscissae.shape), cdf.value.reshape(abscissae.shape))
    return values, combine_methods(cdf.method, sf.method)


def _estimate_windowed_density(marginal: TailFunction, x: Array, support: tuple[Array, Array]) -> Estimate:
    """Estimate the density from the sampled mass in a window, whose width is selected by Lepski's method.

    The window is the widest one that agrees with all narrower ones, so that a narrow peak is not oversmoothed.
    """
    offsets = WINDOW_HALF_WIDTHS[:, None, None, None] * marginal.location_scale[1]
    window_bounds = np.concatenate([x - offsets, x + offsets])
    cdf, method = _evaluate_shifted_cdf(marginal, x, window_bounds, approximate=True)
    # Only the width inside the support counts, or the density would be biased downward near a bound.
    (lower_cdf, upper_cdf), (lower, upper) = np.split(cdf, 2), np.split(window_bounds.clip(*support), 2)
    mass, bound = (upper_cdf - lower_cdf).clip(0), marginal.error_bound
    densities = mass / (upper - lower)
    errors = (bound * np.sqrt(mass) + compute_unsampled_probability(bound)) / (upper - lower)
    is_too_wide = np.stack(
        [
            (np.abs(densities[index + 1 :] - density) > MAX_WINDOW_DISCREPANCY * errors[index + 1 :]).any(0)
            for index, density in enumerate(densities)
        ]
    )
    selected = is_too_wide.argmin(0)[None]
    # The bias of a window is about its difference from the next narrower one, or for the last from the next wider one.
    differences = np.abs(np.diff(densities, axis=0))
    errors = errors + np.concatenate([differences, differences[-1:]])
    return Estimate(np.take_along_axis(densities, selected, 0)[0], np.take_along_axis(errors, selected, 0)[0], method)


def _differentiate_in_interior(
    marginal: TailFunction, x: Array, support: tuple[Array, Array], approximate: bool
) -> Estimate:
    """Reduce the step until the second- and fourth-order central differences agree."""
    boundary_distance = np.minimum(x - support[0], support[1] - x)
    step = np.minimum(INITIAL_STEP_SCALES * marginal.location_scale[1], boundary_distance / MIN_STEPS_TO_BOUNDARY)
    estimate = Estimate.from_exact(np.full(x.shape, np.nan))
    for _ in range(MAX_STEP_REFINEMENTS):
        (far_left, left, right, far_right), method = _evaluate_shifted_cdf(
            marginal, x, x + _STENCIL * step, approximate
        )
        density = ((8 * (right - left) - (far_right - far_left)) / (12 * step)).clip(0)
        difference = np.abs((right - left) / (2 * step) - density)
        error = difference + DIFFERENCE_ERROR_RATIO * marginal.error_bound * density
        estimate = estimate.merge(~np.isnan(x), Estimate(density, error, method))
        # If one side has no mass, x is a bound of the support that interval arithmetic did not find.
        inner_slope, outer_slope = (right - left) / step, (far_right - right + left - far_left) / step
        one_sided = Estimate(
            (1.5 * inner_slope - 0.5 * outer_slope).clip(0), error + np.abs(inner_slope - outer_slope), method
        )
        estimate = estimate.merge((left == far_left) != (right == far_right), one_sided)
        is_converged = approximate | ~(difference > DIFFERENCE_RTOL * density)
        x, step = np.where(is_converged, np.nan, x), step / STEP_REDUCTION_FACTOR
        if is_converged.all():
            return estimate
    message = (
        f"the density of {marginal.text} changes too quickly at {x[~is_converged][0]:g} "
        "for finite differences to converge: it may be infinite"
    )
    for batch_index in np.flatnonzero(~is_converged.all((0, 1))).tolist():
        failure = InferenceError(message, fix="Query its cdf instead.")
        estimate.value[..., batch_index] = marginal.state.record_error(batch_index, failure)
    return estimate
