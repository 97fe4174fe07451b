"""The mode, the shortest interval and the highest-density regions of a scalar marginal.

Arrays have shape (point_count, row_count, batch_size), or (row_count, batch_size) for one value per marginal.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from posteriori.inference.queries.estimate import Estimate, ValueWithError, combine_methods, is_sampling_method
from posteriori.inference.queries.quantiles import compute_quantiles, estimate_quantiles
from posteriori.inference.queries.scalar_marginal import ScalarMarginal
from posteriori.numerics.segments import EPSILON, zero_nonfinite
from posteriori.utils.arrays import Array

# The size of the search grid for a mode or a shortest interval when a low resolution suffices.
COARSE_GRID_SIZE = 17
# The size of the high-resolution search grid: for the mode of a single or discrete marginal, and for a shortest
# interval
# that root finding cannot refine.
FINE_GRID_SIZE = 129
# The size of the grid that brackets the bounds of a continuous highest-density region.
REGION_GRID_SIZE = 257
# The number of quantiles that supply candidate values for a discrete highest-density region.
DISCRETE_REGION_GRID_SIZE = 4001
# The iteration limit of the grid search for the mode of an integer-valued marginal.
MAX_INTEGER_MODE_ITERATIONS = 12
# The iteration limit of the grid search for the mode of a continuous marginal.
MAX_MODE_ITERATIONS = 14
# The iteration limit of the Illinois root-finding method.
MAX_ROOT_ITERATIONS = 40
# The widest range of integers that is enumerated. A wider range is represented by its quantiles.
MAX_ENUMERATED_RANGE = 1e5
# The half-width at which a grid of `COARSE_GRID_SIZE` points has unit spacing, and so skips no integer.
INTEGER_GRID_HALF_WIDTH = COARSE_GRID_SIZE // 2
# The grid size per iteration of the search for a continuous mode. Each iteration keeps two of the eight intervals.
MODE_GRID_SIZE = 9

# The probability that a quantile grid omits from each tail when the density is computed deterministically.
SMOOTH_TAIL_PROBABILITY = 1e-3
# The probability that a quantile grid omits from each tail of a sampled marginal, whose extreme quantiles are noisy.
SAMPLED_TAIL_PROBABILITY = 5e-3
# The probability that the shortest-interval search omits from each tail of a sampled marginal, if `mass` allows it.
SAMPLED_INTERVAL_TAIL_PROBABILITY = 0.004
# The probability omitted from each tail when listing candidate values for a discrete highest-density region.
DISCRETE_TAIL_PROBABILITY = 1e-9
# The grid for a highest-density region extends to the tail probability (1 - mass) / EXCLUDED_MASS_DIVISOR.
EXCLUDED_MASS_DIVISOR = 1e3

# The smallest probability at which a point mass of a mixed distribution is reported as the mode.
MIN_ATOM_PROBABILITY = 2e-3
# The relative tolerance within which two densities are treated as equal.
DENSITY_RTOL = 1e-6
# The absolute tolerance for rounding error in a sum of probabilities.
PROBABILITY_ATOL = 1e-12
# The absolute residual at which the Illinois root-finding method stops.
ROOT_ATOL = 1e-9
# The number of steps at each edge of the grid of candidate intervals. The range of the endpoints over these steps
# bounds the error if the shortest interval lies beyond the grid.
EDGE_GRID_STEPS = 24
# The error of a bound of a highest-density region, as a multiple of the error bound times the scale, for a
# deterministic density. It is twice the relative error that is assumed for an interpolated density.
REGION_ERROR_RATIO = 20
# The same multiple for a sampled marginal, where the density near a bound has a relative error of about a third.
SAMPLED_REGION_ERROR_RATIO = 10


def find_marginal_mode(marginal: ScalarMarginal) -> Estimate:
    """Locate the largest density or probability on a grid, and refine it where the marginal is accurate enough."""
    grid_size = FINE_GRID_SIZE if marginal.shape == (1, 1) or marginal.is_discrete else COARSE_GRID_SIZE
    grid, densities = _evaluate_on_grid(marginal, grid_size)
    max_indices = densities.value.argmax(0)
    mode, method = _take_along_first_axis(grid, max_indices), combine_methods(marginal.cdf_method, densities.method)
    if marginal.has_atoms and not marginal.is_discrete:  # a point mass exceeds any finite density
        masses = marginal.estimate_pmf(grid, approximate=True)
        if (masses.value.max(0) > MIN_ATOM_PROBABILITY).all():
            mode = _take_along_first_axis(grid, masses.value.argmax(0))
            return Estimate(mode, _compute_mode_error(grid, masses, mode) * is_sampling_method(method), method)
    if marginal.is_integer:
        mode = _refine_integer_mode(marginal, grid, mode)
    if is_sampling_method(method):
        spacing = 0.0 if marginal.is_discrete else _take_along_first_axis(np.gradient(grid, axis=0), max_indices)
        return Estimate(mode, _compute_mode_error(grid, densities, mode) + 2 * spacing, method)
    if marginal.is_discrete:
        return Estimate(mode, np.zeros(mode.shape), method)
    mode = _refine_continuous_mode(marginal, grid, mode, _take_along_first_axis(densities.value, max_indices))
    # A relative error e in the density can move a smooth maximum by sqrt(e) times the scale.
    return Estimate(mode, np.sqrt(marginal.error_bound) * marginal.location_scale[1] + EPSILON * np.abs(mode), method)


def _compute_mode_error(grid: Array, densities: Estimate, mode: Array) -> Array:
    """Return the distance from `mode` to the farthest grid point that may be the maximum within the errors."""
    is_candidate = densities.value + densities.error >= (densities.value - densities.error).max(0)
    return np.where(is_candidate, np.abs(grid - mode), 0.0).max(0)


def _refine_integer_mode(marginal: ScalarMarginal, grid: Array, mode: Array) -> Array:
    """Refine `mode` by iterative grid search, because a grid of quantiles may skip integers."""
    grid = np.concatenate([mode[None], grid])
    for _ in range(MAX_INTEGER_MODE_ITERATIONS):
        if len(grid) > COARSE_GRID_SIZE:
            half_width = np.diff(np.sort(grid, axis=0), axis=0).max(0).clip(INTEGER_GRID_HALF_WIDTH)
        else:
            half_width = np.ptp(grid, axis=0).clip(INTEGER_GRID_HALF_WIDTH**2) / INTEGER_GRID_HALF_WIDTH
        grid = np.rint(mode + np.linspace(-1, 1, COARSE_GRID_SIZE)[:, None, None] * half_width)
        mode = _take_along_first_axis(grid, marginal.pmf(grid, approximate=True).argmax(0))
        if (half_width <= INTEGER_GRID_HALF_WIDTH).all():
            break
    return mode


def _refine_continuous_mode(marginal: ScalarMarginal, grid: Array, mode: Array, mode_density: Array) -> Array:
    """Narrow a bracket around `mode` by iterative grid search, and then apply parabolic interpolation."""
    lower = np.where(grid < mode, grid, grid[0]).max(0)
    upper = np.where(grid > mode, grid, grid[-1]).min(0)
    for _ in range(MAX_MODE_ITERATIONS):
        grid = np.linspace(lower, upper, MODE_GRID_SIZE)
        densities = np.nan_to_num(marginal.pdf(grid, approximate=True), posinf=np.inf)
        max_indices = densities.argmax(0)
        center_indices = max_indices.clip(1, MODE_GRID_SIZE - 2)
        left, center, right = (_take_along_first_axis(densities, center_indices + step) for step in (-1, 0, 1))
        # Once three neighbors agree to several digits, a parabola locates the maximum better than comparisons can.
        curvature = 2 * center - left - right
        is_converged = (curvature < DENSITY_RTOL * center) & (max_indices == center_indices)
        vertex_offset = np.where(curvature > 0, (right - left) / (2 * curvature), 0.0)
        vertex = _take_along_first_axis(grid, center_indices) + (grid[1] - grid[0]) * vertex_offset
        is_improved = _take_along_first_axis(densities, max_indices) >= mode_density * (1 - DENSITY_RTOL)
        mode = np.where(
            is_improved & (upper > lower),
            np.where(is_converged, vertex, _take_along_first_axis(grid, max_indices)),
            mode,
        )
        lower, upper = (
            np.where(is_converged, mode, _take_along_first_axis(grid, (max_indices + step).clip(0, MODE_GRID_SIZE - 1)))
            for step in (-1, 1)
        )
        if not (upper > lower).any():
            break
    return mode


def find_shortest_interval(marginal: ScalarMarginal, mass: float) -> Estimate:
    """Return the bounds of the shortest interval of probability `mass`, shape (2, row_count, batch_size).

    A grid search over the probability of the lower tail is refined by solving for equal density at both bounds.
    """

    def compute_bounds(lower_tails: Array) -> Array:
        probabilities = np.concatenate([lower_tails, np.minimum(lower_tails + mass, 1)])
        return compute_quantiles(marginal, probabilities).reshape(2, len(lower_tails), *marginal.shape)

    def compute_density_difference(bounds: Array) -> Array:
        lower, upper = marginal.pdf(bounds.reshape(-1, *marginal.shape), approximate=True).reshape(bounds.shape)
        return np.nan_to_num((lower - upper) / (lower + upper), nan=0.0) + np.isinf(lower) - np.isinf(upper)

    is_accurate = _has_accurate_density(marginal)
    if is_accurate:
        min_tail = 0.0
    else:
        min_tail = PROBABILITY_ATOL if marginal.is_discrete else min(SAMPLED_INTERVAL_TAIL_PROBABILITY, (1 - mass) / 2)
    grid_size = COARSE_GRID_SIZE if is_accurate else FINE_GRID_SIZE
    lower_tails = np.linspace(min_tail, 1 - mass - min_tail, grid_size)[:, None, None] + np.zeros(marginal.shape)
    if marginal.is_discrete:
        bounds = _find_shortest_discrete_interval(marginal, mass, compute_quantiles(marginal, lower_tails))
        return _attach_bound_errors(marginal, bounds)
    bounds = compute_bounds(lower_tails)
    best_indices = np.nan_to_num(bounds[1] - bounds[0], nan=np.inf, posinf=np.inf).argmin(0)
    if not is_accurate:
        best_tail = _take_along_first_axis(lower_tails, best_indices)
        best, errors, method = estimate_quantiles(marginal, np.stack([best_tail, best_tail + mass]))
        # Any interval whose width is within the error of the shortest may be the true one, as may one beyond the grid.
        is_candidate = bounds[1] - bounds[0] <= best[1] - best[0] + errors.max(0)
        shifts = np.where(is_candidate, np.abs(bounds - best[:, None]), 0.0).max(1)
        edge_shifts = np.abs(bounds[:, [0, -1]] - bounds[:, [EDGE_GRID_STEPS, -1 - EDGE_GRID_STEPS]])
        return Estimate(best, errors + shifts + (edge_shifts * is_candidate[[0, -1]]).max(1), method)

    differences = compute_density_difference(bounds)
    f_a = _take_along_first_axis(differences, best_indices)
    neighbor_indices = (best_indices + np.where(f_a > 0, -1, 1)).clip(0, len(lower_tails) - 1)
    f_b = _take_along_first_axis(differences, neighbor_indices)
    a, b = _take_along_first_axis(lower_tails, best_indices), _take_along_first_axis(lower_tails, neighbor_indices)
    root = _find_root(lambda p: compute_density_difference(compute_bounds(p[None]))[0], a, b, f_a, f_b)
    return _attach_bound_errors(marginal, compute_bounds(np.where(f_a * f_b < 0, root, a)[None])[:, 0])


def _attach_bound_errors(marginal: ScalarMarginal, bounds: Array) -> Estimate:
    """Return the bounds of a highest-density region, with errors that follow from those of the density and the cdf."""
    method, scale = marginal.cdf_method, marginal.location_scale[1]
    if is_sampling_method(method):
        errors = SAMPLED_REGION_ERROR_RATIO * marginal.error_bound * scale
        errors = np.ceil(errors) if marginal.is_integer else errors
    else:
        errors = REGION_ERROR_RATIO * marginal.error_bound * scale * (not marginal.is_discrete)
    return Estimate(bounds, errors + EPSILON * zero_nonfinite(np.abs(bounds)) * (not marginal.is_discrete), method)


def _find_shortest_discrete_interval(marginal: ScalarMarginal, mass: float, lower_bounds: Array) -> Array:
    """Return the shortest interval that starts at one of `lower_bounds`, breaking ties by the larger probability."""
    # An interval contains all of the probability of its lower bound.
    cdf = marginal.tail_probability(lower_bounds, False, approximate=True)
    lower_tails = (cdf - marginal.pmf(lower_bounds, approximate=True)).clip(0)
    bounds = np.stack([lower_bounds, compute_quantiles(marginal, np.minimum(lower_tails + mass, 1 - PROBABILITY_ATOL))])
    coverage = marginal.tail_probability(bounds[1], False, approximate=True) - lower_tails
    widths = bounds[1] - bounds[0]
    best_indices = np.where(widths <= widths.min(0), coverage, -1).argmax(0)
    return np.stack([_take_along_first_axis(bound, best_indices) for bound in bounds])


def find_highest_density_regions(marginal: ScalarMarginal, mass: float) -> list[tuple[float, float]]:
    """Return the intervals on which the density exceeds the threshold that encloses `mass`; for shape (1, 1) only."""
    regions = (_find_discrete_regions if marginal.is_discrete else _find_continuous_regions)(marginal, mass)
    bounds, errors, method = _attach_bound_errors(marginal, np.reshape(regions, (-1, 1, 1)))
    values = [ValueWithError(bound, error, method) for bound, error in zip(bounds.ravel(), errors.ravel())]
    return list(zip(values[::2], values[1::2]))


def _find_continuous_regions(marginal: ScalarMarginal, mass: float) -> list[tuple[float, float]]:
    """Solve for the density threshold at which the intervals above it have the probability `mass`."""
    grid, (densities, _, _) = _evaluate_on_grid(marginal, REGION_GRID_SIZE)
    if _has_accurate_density(marginal):
        tail = (1 - mass) / EXCLUDED_MASS_DIVISOR
        grid = np.sort(
            np.concatenate([grid, compute_quantiles(marginal, np.array([tail, 1 - tail])[:, None, None])]), axis=0
        )
        densities = np.nan_to_num(marginal.pdf(grid, approximate=True))

    def find_bounds(threshold: Array) -> Array:
        crossings = np.flatnonzero(np.diff(densities.ravel() > threshold.item(), prepend=False, append=False))
        left, right = (crossings - 1).clip(0, len(grid) - 1), crossings.clip(0, len(grid) - 1)
        residuals = densities / threshold - 1
        return _find_root(
            lambda x: marginal.pdf(x, approximate=True) / threshold - 1,
            grid[left],
            grid[right],
            residuals[left],
            residuals[right],
        )

    def compute_excess_mass(log_threshold: Array) -> Array:
        bounds = find_bounds(np.exp(log_threshold))
        cdf = marginal.tail_probability(bounds, False, approximate=True).ravel() if len(bounds) else np.zeros(0)
        return np.array(cdf[1::2].sum() - cdf[::2].sum() - mass)

    upper = np.log(np.array(densities[np.isfinite(densities)].max()))
    lower = np.log(np.array(densities[densities > 0].min())) - 1
    if upper - lower < 1 + DENSITY_RTOL:  # every interval of a uniform density qualifies, so return the central one
        return [tuple(compute_quantiles(marginal, np.array([1 - mass, 1 + mass])[:, None, None] / 2).ravel().tolist())]
    log_threshold = _find_root(compute_excess_mass, lower, upper, compute_excess_mass(lower), np.array(-mass))
    bounds = find_bounds(np.exp(log_threshold)).ravel().tolist()
    return list(zip(bounds[::2], bounds[1::2]))


def _find_discrete_regions(marginal: ScalarMarginal, mass: float) -> list[tuple[float, float]]:
    """Take values in order of decreasing probability until they reach `mass`, and return their consecutive runs."""
    probabilities = np.linspace(DISCRETE_TAIL_PROBABILITY, 1 - DISCRETE_TAIL_PROBABILITY, DISCRETE_REGION_GRID_SIZE)
    values = np.unique(compute_quantiles(marginal, probabilities[:, None, None]))
    if marginal.is_integer and values[-1] - values[0] < MAX_ENUMERATED_RANGE:
        values = np.arange(values[0], values[-1] + 1)
    masses = marginal.pmf(values[:, None, None], approximate=True).ravel()
    order = np.argsort(-masses, kind="stable")
    is_included = np.zeros(len(values), bool)
    is_included[order[: np.searchsorted(np.cumsum(masses[order]), mass - PROBABILITY_ATOL) + 1]] = True
    run_bounds = np.flatnonzero(np.diff(is_included, prepend=False, append=False))
    return list(zip(values[run_bounds[::2]].tolist(), values[run_bounds[1::2] - 1].tolist()))


def _take_along_first_axis(values: Array, indices: Array) -> Array:
    """Select one value along the first axis for each row and batch element."""
    return np.take_along_axis(values, indices[None], 0)[0]


def _has_accurate_density(marginal: ScalarMarginal) -> bool:
    """Return True if the density comes from a deterministic method, so that it is accurate enough for root finding."""
    return not marginal.is_discrete and not is_sampling_method(marginal.cdf_method)


def _evaluate_on_grid(marginal: ScalarMarginal, grid_size: int) -> tuple[Array, Estimate]:
    """Return a sorted grid of quantiles, plus evenly spaced values if continuous, and the density or mass on it."""
    is_accurate = _has_accurate_density(marginal)
    tail = SMOOTH_TAIL_PROBABILITY if is_accurate else SAMPLED_TAIL_PROBABILITY
    quantiles = compute_quantiles(marginal, np.linspace(tail, 1 - tail, grid_size)[:, None, None])
    if marginal.is_discrete:
        return quantiles, marginal.estimate_pmf(quantiles, approximate=True)
    support = compute_quantiles(marginal, np.array([0.0, 1.0])[:, None, None]) if is_accurate else quantiles[[0, -1]]
    endpoints = np.where(np.isfinite(support), support, quantiles[[0, -1]])
    uniform_grid = np.linspace(quantiles[0], quantiles[-1], grid_size)[1:-1]
    grid = np.sort(np.concatenate([quantiles, uniform_grid, endpoints]), axis=0)
    densities = marginal.estimate_density(grid, approximate=True)
    return grid, densities._replace(value=np.nan_to_num(densities.value, posinf=np.inf))


def _find_root(f: Callable[[Array], Array], a: Array, b: Array, f_a: Array, f_b: Array) -> Array:
    """Find a root of `f` in [a, b] by the Illinois method. Without a sign change, return the end with smaller |f|."""
    is_bracketed = f_a * f_b < 0
    best_endpoint = np.where(np.abs(f_a) <= np.abs(f_b), a, b)
    for _ in range(MAX_ROOT_ITERATIONS):
        x = b - f_b * (b - a) / (f_b - f_a)
        x = np.where(np.isfinite(x) & np.isfinite(f_a + f_b), x, (a + b) / 2)
        f_x = f(x)
        has_sign_change = f_x * f_b < 0
        a, f_a = np.where(has_sign_change, b, a), np.where(has_sign_change, f_b, f_a / 2)
        b, f_b = x, f_x
        if not (is_bracketed & (np.abs(f_x) > ROOT_ATOL)).any():
            break
    return np.where(is_bracketed, b, best_endpoint)
