"""Tables of the distribution of a sum of independent variables, with relative accuracy far into both tails.

Masses are convolved directly, which adds only positive terms. A density is convolved by adaptive quadrature in log
space, and its logarithm is stored as a piecewise Chebyshev interpolant. Neither uses the FFT, whose absolute rounding
error would dominate every tail probability below 1e-16.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.polynomial import chebyshev, legendre

from posteriori.numerics.segments import EPSILON
from posteriori.utils.arrays import Array

Summand = TypeVar("Summand")

# The bound on the relative error of a tabulated density or tail. The total mass must be within it of 1.
DENSITY_TABLE_RTOL = 1e-6
# The tolerance for the last Chebyshev coefficients of the log density on a panel.
INTERPOLATION_ATOL = 3e-8
# The tolerance for the last Legendre coefficients of an integrand on a panel, relative to the whole integral.
INTEGRATION_RTOL = 1e-8
# The number of nodes per panel, for interpolation and for quadrature.
NODE_COUNT = 16
# The panel width at which bisection stops. Such a panel contains a kink or a singularity, and has negligible mass.
MIN_PANEL_WIDTH = 1e-7
# The maximum number of panels that are evaluated for one table.
MAX_PANEL_COUNT = 600
# The maximum average number of panels per integral in one round of bisection. A larger count indicates rounding noise.
MAX_PANELS_PER_INTEGRAL = 200
# The log density, in the coordinate of a table, below which a tail underflows and is extrapolated.
MIN_LOG_DENSITY = -760.0
# The distance in the logarithmic coordinate of a table beyond which a tail is extrapolated as a power law.
MAX_COORDINATE_DISTANCE = 230.0
# The smallest tabulated distance from a bound of the support, relative to that bound. Rounding dominates below it.
MIN_RELATIVE_BOUND_DISTANCE = 1e-10
# The maximum number of tracked breakpoints. A sum that has more is smooth enough for bisection to locate them.
MAX_BREAKPOINT_COUNT = 9
# The maximum variation of the log density over a cell that one Gauss-Legendre rule integrates.
MAX_CELL_VARIATION_NATS = 5.0
# The maximum number of multiplications in one convolution of masses, which takes a few seconds.
MAX_MASS_PRODUCTS = 1e10

_GAUSS_NODES, _GAUSS_WEIGHTS = legendre.leggauss(NODE_COUNT)
_LEGENDRE_TAIL = np.linalg.inv(legendre.legvander(_GAUSS_NODES, NODE_COUNT - 1))[-2:].T
_CHEBYSHEV_NODES = chebyshev.chebpts1(NODE_COUNT)
_CHEBYSHEV_TRANSFORM = np.linalg.inv(chebyshev.chebvander(_CHEBYSHEV_NODES, NODE_COUNT - 1)).T
# The initial panel edges in log distance from an anchor, relative to the far end and to the scale of the density.
_EDGES_FROM_END = -np.array([0.0, 1.0, 3.0, 9.0, 30.0, 120.0, 650.0])
_EDGES_FROM_SCALE = np.array([-20.0, -5.0, -1.0, 1.5, 5.0, 20.0])
# The smallest log distance from an anchor at which an integrand is evaluated. It avoids subnormal numbers.
_MIN_LOG_DISTANCE = -650.0
# The log of the factor by which an integral over a half line extends beyond the largest scale of its integrand.
_LOG_HALF_LINE_TRUNCATION_FACTOR = 40.0


class ConvolutionError(ArithmeticError):
    """A table could not be computed to its tolerance or within its budget."""


def add_copies(summand: Summand, count: int, convolve: Callable[[Summand, Summand], Summand]) -> Summand:
    """Return the sum of `count` independent copies of `summand`, by repeated doubling."""
    total = summand
    for bit in f"{count:b}"[1:]:
        total = convolve(total, total)
        total = convolve(total, summand) if bit == "1" else total
    return total


def _select_accurate_tail(log_tail: Array, log_complement: Array) -> Array:
    """Return `log_tail`, computed from its complement where that is the smaller probability."""
    return np.where(log_complement < log_tail, np.log1p(-np.exp(np.minimum(log_complement, 0))), log_tail)


class MassTable:
    """The probability `masses` of the consecutive integers from `first`."""

    def __init__(self, first: float, masses: Array) -> None:
        nonzero = np.flatnonzero(masses > 0)
        if not len(nonzero) or not np.isfinite(masses).all():
            raise ConvolutionError("the masses of a term are not finite and positive")
        self.first = first + nonzero[0]
        self.masses = masses[nonzero[0] : nonzero[-1] + 1] / masses.sum()

    def convolve(self, other: MassTable) -> MassTable:
        """Return the distribution of the sum of independent draws from this table and `other`."""
        if len(self.masses) * len(other.masses) > MAX_MASS_PRODUCTS:
            raise ConvolutionError(f"its terms have {len(self.masses):,} and {len(other.masses):,} values")
        return MassTable(self.first + other.first, np.convolve(self.masses, other.masses))

    def _look_up(self, padded_values: Array, x: Array) -> Array:
        """Return the log of the entries for `x`, given values with one extra entry at each end."""
        indices = np.nan_to_num(np.floor(x) - self.first + 1).clip(0, len(self.masses) + 1).astype(np.intp)
        return np.where(np.isnan(x), np.nan, np.log(padded_values[indices]))

    def compute_log_density(self, x: Array) -> Array:
        return self._look_up(np.pad(self.masses, 1), x)

    def compute_log_tail(self, x: Array, upper: bool) -> Array:
        """Return log P(X > x) if `upper`, and otherwise log P(X <= x)."""
        log_cdf = self._look_up(np.cumsum(np.pad(self.masses, 1)), x)
        log_sf = self._look_up(np.cumsum(np.pad(self.masses, (0, 2))[::-1])[::-1], x)
        return _select_accurate_tail(log_sf, log_cdf) if upper else _select_accurate_tail(log_cdf, log_sf)


class Geometry(NamedTuple):
    """The support and the bulk of a density, and a coordinate that is logarithmic toward both ends of the support."""

    lower: float
    upper: float
    center: float
    scale: float
    breakpoints: tuple[float, ...]  # the finite bounds and the known non-smooth points

    def to_coordinate(self, x: Array) -> Array:
        if math.isinf(self.lower) and math.isinf(self.upper):
            return np.arcsinh((x - self.center) / self.scale)
        from_lower = np.log(x - self.lower) if math.isfinite(self.lower) else 0.0
        return np.asarray(from_lower - (np.log(self.upper - x) if math.isfinite(self.upper) else 0.0))

    def from_coordinate(self, v: Array) -> tuple[Array, Array]:
        """Return the values at the coordinates `v`, and the log Jacobian."""
        if math.isinf(self.lower) and math.isinf(self.upper):
            return self.center + self.scale * np.sinh(v), np.logaddexp(v, -v) + math.log(self.scale / 2)
        if math.isinf(self.upper):
            return self.lower + np.exp(v), v
        if math.isinf(self.lower):
            return self.upper - np.exp(-v), -v
        width = self.upper - self.lower
        distance = width / (1 + np.exp(np.abs(v)))
        log_jacobian = math.log(width) - np.logaddexp(0, v) - np.logaddexp(0, -v)
        return np.where(v < 0, self.lower + distance, self.upper - distance), log_jacobian


class LogDensity(NamedTuple):
    """A log density that accepts any array of values in the interior of its support."""

    geometry: Geometry
    evaluate: Callable[[Array], Array]


def _integrate_convolution(first: LogDensity, second: LogDensity, z: Array) -> Array:
    """Return the log of the integral of first(x) * second(z - x) over x, for each element of the 1-D array `z`.

    The range is split at anchors: the bounds, centers and breakpoints of both densities. Each half of an interval is
    integrated in the log distance from its anchor, which resolves singularities and peaks of very different widths.
    """
    f, g = first.geometry, second.geometry
    x_anchors, y_anchors = (np.unique([h.lower, h.upper, h.center, *h.breakpoints]) + 0 * z[:, None] for h in (f, g))
    # Both arguments of an anchor are stored, because z - (z - y) would round a small y to zero.
    x, y = np.hstack([x_anchors, z[:, None] - y_anchors]), np.hstack([z[:, None] - x_anchors, y_anchors])
    log_scales = np.log(np.repeat([f.scale, g.scale], [x_anchors.shape[1], y_anchors.shape[1]]))
    order = np.lexsort((-y, x))
    x, y, log_scales = np.take_along_axis(x, order, 1), np.take_along_axis(y, order, 1), log_scales[order]
    is_inside = (x[:, :-1] >= f.lower) & (x[:, 1:] <= f.upper) & (y[:, 1:] >= g.lower) & (y[:, :-1] <= g.upper)
    widths = np.where(np.abs(x[:, 1:]) < np.abs(y[:, 1:]), np.diff(x), -np.diff(y))
    rows, columns = np.nonzero(is_inside & (widths > 0))
    log_half_line_length = (
        np.log(np.abs(z - f.center - g.center) + f.scale + g.scale) + _LOG_HALF_LINE_TRUNCATION_FACTOR
    )
    ends = np.tile(
        np.where(np.isinf(widths[rows, columns]), log_half_line_length[rows], np.log(widths[rows, columns] / 2)), 2
    )
    signs = np.repeat([1.0, -1.0], len(rows))
    rows, columns = np.tile(rows, 2), np.concatenate([columns, columns + 1])
    x, y, log_scales = x[rows, columns], y[rows, columns], log_scales[rows, columns]

    edges = np.hstack([ends[:, None] + _EDGES_FROM_END, log_scales[:, None] + _EDGES_FROM_SCALE])
    edges = np.sort(np.minimum(np.maximum(edges, _MIN_LOG_DISTANCE), ends[:, None]))
    pieces, edge_indices = np.nonzero((np.diff(edges) > 0) & np.isfinite(x)[:, None])
    starts, stops = edges[pieces, edge_indices], edges[pieces, edge_indices + 1]

    def compute_log_integrand(pieces: Array, t: Array) -> Array:
        offsets = signs[pieces, None] * np.exp(t)
        log_values = t + _evaluate_in_support(first, x[pieces, None] + offsets)
        return np.asarray(log_values + _evaluate_in_support(second, y[pieces, None] - offsets))

    # Between an anchor and the first edge, the integrand is a power law, which can contain much of the mass near a
    # pole.
    finite_anchor_indices = np.flatnonzero(np.isfinite(x))
    log_first_values, log_second_values = compute_log_integrand(
        finite_anchor_indices, edges[finite_anchor_indices, :1] + np.arange(2)
    ).T
    log_remainders = np.where(
        log_second_values > log_first_values, log_first_values - np.log(log_second_values - log_first_values), -np.inf
    )
    log_totals = np.full(len(z), -np.inf)
    np.logaddexp.at(
        log_totals, rows[finite_anchor_indices], np.where(np.isnan(log_remainders), -np.inf, log_remainders)
    )
    while len(pieces):
        half_widths, panel_rows = (stops - starts) / 2, rows[pieces]
        t = (starts + half_widths)[:, None] + half_widths[:, None] * _GAUSS_NODES
        log_values = compute_log_integrand(pieces, t)
        shifts = np.maximum(log_values.max(1), -np.finfo(float).max)
        values = np.exp(log_values - shifts[:, None]) * half_widths[:, None]
        log_masses = shifts + np.log(values @ _GAUSS_WEIGHTS)
        log_errors = shifts + np.log(np.abs(values @ _LEGENDRE_TAIL).sum(1))
        log_estimates = log_totals.copy()
        np.logaddexp.at(log_estimates, panel_rows, log_masses)
        log_tolerances = np.maximum(log_estimates, 2 * MIN_LOG_DENSITY)[panel_rows] + math.log(INTEGRATION_RTOL)
        is_split = (log_errors > log_tolerances) & (half_widths > MIN_PANEL_WIDTH)
        is_split &= np.bincount(panel_rows, is_split, len(z))[panel_rows] < MAX_PANELS_PER_INTEGRAL
        np.logaddexp.at(log_totals, panel_rows[~is_split], log_masses[~is_split])
        starts, stops = _bisect_panels(starts[is_split], stops[is_split])
        pieces = np.tile(pieces[is_split], 2)
    return log_totals


def _evaluate_in_support(density: LogDensity, x: Array) -> Array:
    """Evaluate `density`, clipping values that were rounded to a bound to the interior of the support."""
    lower, upper = density.geometry[:2]
    values = density.evaluate(x.clip(np.nextafter(lower, upper), np.nextafter(upper, lower)))
    return np.where(values < np.inf, values, -np.inf)


def _bisect_panels(starts: Array, stops: Array) -> tuple[Array, Array]:
    middles = (starts + stops) / 2
    return np.concatenate([starts, middles]), np.concatenate([middles, stops])


def _make_initial_edges(geometry: Geometry) -> Array:
    """Return coordinates at the breakpoints, and at distances from the center that grow geometrically."""
    center = geometry.to_coordinate(np.array(geometry.center))
    step = min(float(geometry.scale / np.exp(geometry.from_coordinate(center)[1])), 1.0)
    if not (np.isfinite(center) and step > 0):
        raise ConvolutionError(f"its center {geometry.center:g} or its scale {geometry.scale:g} is degenerate")
    limits = center + np.array([-MAX_COORDINATE_DISTANCE, MAX_COORDINATE_DISTANCE])
    for side, (bound, direction) in enumerate(((geometry.lower, 1), (geometry.upper, -1))):
        if math.isfinite(bound) and bound:
            limits[side] = geometry.to_coordinate(
                np.array(bound + direction * MIN_RELATIVE_BOUND_DISTANCE * abs(bound))
            )
    distances = step * 2.0 ** np.arange(1, math.log2(MAX_COORDINATE_DISTANCE / step) + 1)
    breakpoints = geometry.to_coordinate(np.array(geometry.breakpoints))
    edges = np.concatenate([center - distances, [center], center + distances, breakpoints[np.isfinite(breakpoints)]])
    edges = np.unique(edges.clip(*limits))
    return edges[np.append(True, np.diff(edges) > MIN_PANEL_WIDTH)]


class DensityTable:
    """The distribution of the sum of independent draws from the densities `first` and `second`.

    The interpolated function is the log density of the coordinate that `Geometry` defines.
    """

    def __init__(self, first: LogDensity, second: LogDensity) -> None:
        f, g = first.geometry, second.geometry
        breakpoints = sorted({a + b for a in f.breakpoints for b in g.breakpoints})
        self.geometry = Geometry(
            f.lower + g.lower,
            f.upper + g.upper,
            f.center + g.center,
            math.hypot(f.scale, g.scale),
            tuple(breakpoints) if len(breakpoints) <= MAX_BREAKPOINT_COUNT else (),
        )
        self._fit_panels(first, second)
        self._accumulate_masses()

    def _fit_panels(self, first: LogDensity, second: LogDensity) -> None:
        """Bisect panels until the interpolant has converged on each, and drop those on which the density underflows."""

        def evaluate(v: Array) -> tuple[Array, Array]:
            z, log_jacobian = self.geometry.from_coordinate(v)
            log_density = _integrate_convolution(first, second, z.ravel()).reshape(z.shape) + log_jacobian
            return log_density, EPSILON * np.abs(z) / np.exp(log_jacobian)

        edges = _make_initial_edges(self.geometry)
        representable_indices = np.flatnonzero(evaluate(edges)[0] > MIN_LOG_DENSITY)
        if not len(representable_indices):
            raise ConvolutionError("its density is zero at its center")
        edges = edges[max(representable_indices[0] - 1, 0) : representable_indices[-1] + 2]
        starts, stops = edges[:-1], edges[1:]
        panels, panel_count = [], 0
        while len(starts):
            panel_count += len(starts)
            if panel_count > MAX_PANEL_COUNT:
                raise ConvolutionError(f"its density is not resolved by {MAX_PANEL_COUNT} panels")
            widths = stops - starts
            values, resolutions = evaluate(starts[:, None] + widths[:, None] * (_CHEBYSHEV_NODES + 1) / 2)
            coefficients = values @ _CHEBYSHEV_TRANSFORM
            rounding_errors = NODE_COUNT * resolutions.max(1) * (1 + np.ptp(values, axis=1) / widths)
            is_converged = np.abs(coefficients[:, -2:]).sum(1) <= INTERPOLATION_ATOL + rounding_errors
            is_converged = (is_converged | (widths < MIN_PANEL_WIDTH)) & np.isfinite(values).all(1)
            panels.append(np.column_stack([starts, stops, coefficients])[is_converged])
            is_split = ~is_converged & (values.max(1) > MIN_LOG_DENSITY)
            starts, stops = _bisect_panels(starts[is_split], stops[is_split])
        table = np.vstack(panels)
        table = table[np.argsort(table[:, 0])]
        representable_indices = np.flatnonzero(table[:, 2] + np.abs(table[:, 3:]).sum(1) > MIN_LOG_DENSITY)
        table = (
            table[representable_indices[0] : representable_indices[-1] + 1] if len(representable_indices) else table[:0]
        )
        if not len(table) or (table[1:, 0] != table[:-1, 1]).any():
            raise ConvolutionError("its density vanishes inside its support")
        self._edges, self._coefficients = np.append(table[:, 0], table[-1, 1]), table[:, 2:].T.copy()
        # The rates at which the log density decreases beyond the two ends.
        derivatives = chebyshev.chebder(self._coefficients) * 2 / np.diff(self._edges)
        self._decay_rates = np.array([chebyshev.chebval(-1, derivatives[:, 0]), -derivatives[:, -1].sum()])
        if not (self._decay_rates > 0).all():
            raise ConvolutionError("its density does not decrease in a tail")

    def _interpolate(self, v: Array) -> Array:
        """Return the log density of the coordinate by Clenshaw's recurrence, extrapolated beyond the panels."""
        edges = self._edges
        clipped = v.clip(edges[0], edges[-1])
        panel_indices = np.searchsorted(edges[1:-1], clipped)
        two_x = (clipped - edges[panel_indices]) * (4 / np.diff(edges))[panel_indices] - 2
        current, previous = self._coefficients[-1][panel_indices], 0.0
        for coefficients in self._coefficients[-2:0:-1]:
            current, previous = coefficients[panel_indices] + two_x * current - previous, current
        values = self._coefficients[0][panel_indices] + two_x / 2 * current - previous
        for side, excess in enumerate((clipped - v, v - clipped)):
            if (excess > 0).any():
                # An unbounded tail that underflows within the table continues as an exponential, not as a power law.
                is_light_tailed = (
                    math.isinf(self.geometry[:2][side]) and self._decay_rates[side] > -MIN_LOG_DENSITY / 100
                )
                values = values - self._decay_rates[side] * np.maximum(
                    np.expm1(excess) if is_light_tailed else excess, 0
                )
        return values

    def _integrate_cells(self, starts: Array, stops: Array) -> Array:
        """Return the log mass between coordinates that lie within one cell."""
        half_widths = (stops - starts) / 2
        log_values = self._interpolate((starts + half_widths)[..., None] + half_widths[..., None] * _GAUSS_NODES)
        shifts = log_values.max(-1)
        return shifts + np.log(np.exp(log_values - shifts[..., None]) @ _GAUSS_WEIGHTS * half_widths)

    def _accumulate_masses(self) -> None:
        """Tabulate both tails at the edges of small cells, check the total mass, and locate the bulk."""
        variations = 2 * np.arange(NODE_COUNT) @ np.abs(self._coefficients)
        cell_counts = np.ceil(np.minimum(variations, -4 * MIN_LOG_DENSITY) / MAX_CELL_VARIATION_NATS).astype(int) + 1
        cells = np.interp(np.arange(cell_counts.sum() + 1), np.append(0, np.cumsum(cell_counts)), self._edges)
        log_tail_masses = self._interpolate(cells[[0, -1]]) - np.log(self._decay_rates)
        log_masses = np.concatenate(
            [log_tail_masses[:1], self._integrate_cells(cells[:-1], cells[1:]), log_tail_masses[1:]]
        )
        log_total = np.logaddexp.reduce(log_masses)
        if not abs(log_total) <= DENSITY_TABLE_RTOL:
            raise ConvolutionError(f"its computed density integrates to {np.exp(log_total):.9g}")
        self._coefficients[0] -= log_total
        self._cells = cells
        self._log_cdf = np.logaddexp.accumulate(log_masses - log_total)[:-1]
        self._log_sf = np.logaddexp.accumulate(log_masses[::-1] - log_total)[-2::-1]
        quartiles = self.geometry.from_coordinate(np.interp([-1.1, 0, 1.1], self._log_cdf - self._log_sf, cells))[0]
        # The coordinate depends on `geometry`, so the measured bulk is kept separately for further convolutions.
        scale = (quartiles[2] - quartiles[0]) / 2
        measured_geometry = self.geometry._replace(center=quartiles[1], scale=scale)
        is_concentrated_at_pole = scale < MIN_RELATIVE_BOUND_DISTANCE * self.geometry.scale
        self._measured_geometry = self.geometry if is_concentrated_at_pole else measured_geometry

    def to_log_density(self) -> LogDensity:
        return LogDensity(self._measured_geometry, self.compute_log_density)

    def compute_log_density(self, x: Array) -> Array:
        v = self.geometry.to_coordinate(x)
        values = self._interpolate(v) - self.geometry.from_coordinate(v)[1]
        return np.where((x <= self.geometry.lower) | (x >= self.geometry.upper), -np.inf, values)

    def compute_log_tail(self, x: Array, upper: bool) -> Array:
        """Return log P(X > x) if `upper`, and otherwise log P(X <= x)."""
        cells, v = self._cells, self.geometry.to_coordinate(x.clip(*self.geometry[:2]))
        clipped = v.clip(cells[0], cells[-1])
        indices = np.searchsorted(cells[1:-1], clipped)
        log_cdf = np.logaddexp(self._log_cdf[indices], self._integrate_cells(cells[indices], clipped))
        log_sf = np.logaddexp(self._log_sf[indices + 1], self._integrate_cells(clipped, cells[indices + 1]))
        if (v != clipped).any():
            decay = self._interpolate(v) - self._interpolate(clipped)
            log_cdf, log_sf = log_cdf + np.where(v < clipped, decay, 0), log_sf + np.where(v > clipped, decay, 0)
        return _select_accurate_tail(log_sf, log_cdf) if upper else _select_accurate_tail(log_cdf, log_sf)


def convolve_masses(terms: Sequence[tuple[MassTable, int]]) -> MassTable:
    """Return the distribution of a sum that has the given number of independent copies of each term."""
    tables = [add_copies(table, count, MassTable.convolve) for table, count in terms]
    while len(tables) > 1:
        tables = [*tables[2:], tables[0].convolve(tables[1])]
    return tables[0]


def convolve_densities(terms: Sequence[tuple[LogDensity, int]]) -> DensityTable:
    """Return the distribution of a sum that has the given number of copies of each term, and at least two in all."""
    tables: list[DensityTable] = []

    def convolve(first: LogDensity, second: LogDensity) -> LogDensity:
        tables.append(DensityTable(first, second))
        return tables[-1].to_log_density()

    total, *others = [add_copies(density, count, convolve) for density, count in terms]
    for density in others:
        total = convolve(total, density)
    return tables[-1]
