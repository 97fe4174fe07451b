"""The joint plot of two scalars: a scatter of draws with highest-density contours."""

from __future__ import annotations

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from posteriori.errors import PosterioriError
from posteriori.inference.posterior.posterior import Posterior
from posteriori.presentation.plots.chart import BLUE, DARK_GRAY, Chart, format_plot_label, label_axes
from posteriori.utils.arrays import Array

# Posterior draws for a joint plot; trades smooth contours for time.
DRAW_COUNT = 10_000
# Posterior draws for a joint plot when each draw needs a back-substitution.
REDUCED_DRAW_COUNT = 4000
# Number of draws shown as points; more would overlap.
SCATTER_POINT_COUNT = 2500
# Bins per axis of the binned kernel density estimate.
HISTOGRAM_BIN_COUNT = 100
# Largest jitter of a discrete draw, as a fraction of the spacing of its values.
JITTER_FRACTION = 0.3
# Relative range of the regression residuals below which draws are collinear and get no contours.
COLLINEARITY_RTOL = 1e-9


def build_joint_chart(posterior: Posterior, x_name: str, y_name: str) -> Chart:
    """Return the joint panel of two scalar expressions."""
    for text in (x_name, y_name):
        if posterior[text].shape:
            raise PosterioriError(f"{text} has several elements", fix="A joint plot takes two scalars.")
    return Chart(
        f"{x_name}, {y_name}",
        f"Draws of {x_name} and {y_name} together.",
        partial(_draw_joint, posterior, x_name, y_name),
    )


def _draw_joint(posterior: Posterior, x_name: str, y_name: str, ax: Axes) -> None:
    marginals = (posterior[x_name], posterior[y_name])
    rng = np.random.default_rng(0)
    needs_back_substitution = posterior.state.reduced.back_substitutions and posterior.state.unconstrained.inputs
    draw_count = REDUCED_DRAW_COUNT if needs_back_substitution else DRAW_COUNT
    x, y = draws = np.array(
        posterior[f"[{posterior.quote_name(x_name)}, {posterior.quote_name(y_name)}]"].sample(draw_count), float
    ).T
    points = draws[:, :SCATTER_POINT_COUNT].copy()
    limits = []
    for marginal, values, coordinates, axis in zip(marginals, draws, points, (ax.xaxis, ax.yaxis)):
        if marginal.is_discrete:  # jitter keeps the points from overlapping
            coordinates += np.diff(np.unique(values)).min(initial=1) * rng.uniform(
                -JITTER_FRACTION, JITTER_FRACTION, SCATTER_POINT_COUNT
            )
        if marginal.outcomes:
            axis.set_ticks(
                range(len(marginal.outcomes)), [format_plot_label(outcome, 16) for outcome in marginal.outcomes]
            )
        low, high = np.quantile(coordinates, [0.004, 0.996])
        margin = 0.15 * (high - low) or 0.5
        limits.append((low - margin, high + margin))
    ax.scatter(points[0], points[1], s=5, color=BLUE, alpha=0.25, linewidths=0, rasterized=True, label="draws")
    if not any(marginal.is_discrete for marginal in marginals):
        _draw_contours(ax, x, y, limits[0])
    ax.set(xlim=limits[0], ylim=limits[1])
    if not marginals[0].outcomes:
        ax.locator_params(axis="x", nbins=5)
    label_axes(ax, x_name, y_name, 3)


def _draw_contours(ax: Axes, x: Array, y: Array, x_limits: tuple[float, float]) -> None:
    """Draw the 50% and 95% highest-density contours of a binned kernel density estimate.

    The linear trend is removed before smoothing, so that correlated draws are not oversmoothed.
    """
    from scipy.ndimage import gaussian_filter

    is_inside = (x > x_limits[0]) & (x < x_limits[1])
    center = np.median(x)
    if not np.ptp(x[is_inside]):
        return
    slope = np.polyfit(x[is_inside] - center, y[is_inside] - np.median(y), 1)[0]
    residuals = y - slope * (x - center)
    low, high = np.quantile(residuals, [0.002, 0.998])
    if high - low <= COLLINEARITY_RTOL * np.ptp(y):
        return
    margin = 0.15 * (high - low)
    counts, *edges = np.histogram2d(x, residuals, HISTOGRAM_BIN_COUNT, [x_limits, (low - margin, high + margin)])
    density = gaussian_filter(counts, 12 * len(np.unique(x)) ** (-1 / 6))
    grid_x, grid_y = np.meshgrid(*((axis_edges[1:] + axis_edges[:-1]) / 2 for axis_edges in edges), indexing="ij")
    grid_y += slope * (grid_x - center)
    # Truncate the smoothed density to the range of the draws.
    density[(grid_x < x.min()) | (grid_x > x.max()) | (grid_y < y.min()) | (grid_y > y.max())] = 0
    order = np.argsort(density, axis=None)[::-1]
    cumulative_mass = np.cumsum(counts.ravel()[order]) / len(x)
    for mass, line_style in ((0.5, "-"), (0.95, "--")):
        if cumulative_mass[-1] > mass:
            level = density.ravel()[order[cumulative_mass.searchsorted(mass)]]
            ax.contour(grid_x, grid_y, density, [level], colors=DARK_GRAY, linewidths=1, linestyles=line_style)
            ax.plot([], [], line_style, color=DARK_GRAY, linewidth=1, label=f"densest {mass:.0%}")
