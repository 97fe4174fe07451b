"""Plots of one marginal: its density or mass function beside the prior, or a forest plot of its elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from posteriori.errors import PosterioriError
from posteriori.inference.posterior.groups import GroupMarginal
from posteriori.inference.posterior.posterior import PosteriorMarginal
from posteriori.inference.queries.marginal import Marginal, MarginalBase
from posteriori.presentation.formatting import format_label
from posteriori.presentation.plots.chart import (
    BLUE,
    DARK_GRAY,
    GRAY,
    MAX_LABEL_COUNT,
    ORANGE,
    SKY_BLUE,
    Chart,
    compute_panel_height,
    draw_probability_bars,
    format_plot_label,
    format_short_number,
    get_color,
    label_axes,
    label_rows,
    sample_for_plot,
)
from posteriori.presentation.priors import compute_prior_marginal
from posteriori.presentation.summary_statistics import format_element_names
from posteriori.utils.arrays import Array

# The quantiles at these probabilities determine where a density is evaluated.
GRID_PROBABILITIES = np.r_[0.005, np.linspace(0.025, 0.975, 39), 0.995]
INTERVAL_PROBABILITIES = np.array([0.025, 0.25, 0.5, 0.75, 0.975])
# Posterior draws from which plot quantiles are estimated; trades accuracy for time.
DRAW_COUNT = 4000
# Most bars in the plot of a mass function; a wider integer range is thinned.
MAX_BAR_COUNT = 120
# Most intervals in a forest plot; more are thinned.
MAX_INTERVAL_COUNT = 500
# Most elements of a per-group vector that get their own panel.
MAX_PANEL_COUNT = 12
# Ratio of the 99.5% quantile to the median above which a density gets a log axis.
LOG_AXIS_RATIO = 40
# Number of evenly spaced points in a density curve.
CURVE_POINT_COUNT = 200
# Offset of the points on either side of a support bound, as a fraction of the axis range.
SUPPORT_GAP_FRACTION = 1e-4
# Ratio of the maximum density to the typical density above which the vertical axis is clipped.
MAX_PEAK_RATIO = 15
# Upper limit of a clipped density axis, as a multiple of the typical density.
CLIPPED_PEAK_RATIO = 6
# Most point masses that are drawn on a density plot.
MAX_ATOM_COUNT = 4
# Smallest probability for which a point mass is drawn.
MIN_ATOM_PROBABILITY = 1e-3
# Width of an integer support below which the whole support is drawn.
MAX_FULL_SUPPORT_WIDTH = 25
# Number of named outcomes that fit in a legend.
MAX_LEGEND_OUTCOMES = 6


def build_marginal_charts(marginal: MarginalBase) -> list[Chart]:
    """Return the panels for `marginal`, selected by its shape and support."""
    text = marginal.text
    shape = marginal.shape
    if isinstance(marginal, GroupMarginal):
        groups = marginal.groups
        names = format_element_names(text, shape[1:])
        return [
            _build_element_chart(marginal, name, groups.groups, groups.by, slice(index, None, len(names)))
            for index, name in enumerate(names[:MAX_PANEL_COUNT])
        ]
    assert isinstance(marginal, Marginal)
    if shape:
        is_indexed_by_factor = marginal.labels is not None and len(shape) == 1
        names = (
            list(marginal.labels or ()) if is_indexed_by_factor else format_element_names(text, shape, marginal.labels)
        )
        return [_build_element_chart(marginal, text, names, "", slice(None))] if names else []
    if marginal.outcomes:
        height = compute_panel_height(min(len(marginal.outcomes), MAX_LABEL_COUNT) + 2)
        return [Chart(text, f"The probability of each outcome of {text}.", partial(_draw_outcomes, marginal), height)]
    if marginal.is_discrete:
        return [Chart(text, f"The probability of each value of {text}.", partial(_draw_mass_function, marginal))]
    return [Chart(text, f"The density of {text}, with its central 95% shaded.", partial(_draw_density, marginal))]


def _get_legend_label(marginal: Marginal) -> str:
    if not isinstance(marginal, PosteriorMarginal) or marginal.prior_source is None:
        return "prediction"
    planner, binding = marginal.prior_source
    return "posterior" if any(name in planner.parsed_model.statements for name in binding.layouts) else "prior"


def _estimate_quantiles(marginal: Marginal) -> Array:
    """Estimate quantiles from draws. They only set the plot range, and exact ones can cost several integrals each."""
    return np.quantile(sample_for_plot(marginal, DRAW_COUNT), GRID_PROBABILITIES, method="inverted_cdf")


def _approximate_density(marginal: Marginal, x: Array) -> Array:
    """Return the density at `x`, accurate to a small fraction of its maximum."""
    return np.asarray(marginal.evaluate_at(lambda quantity, values: quantity.pdf(values, approximate=True), x))


def _choose_density_grid(quantiles: Array, bounds: tuple[float, float], has_atoms: bool) -> tuple[Array, bool]:
    """Return the points at which to evaluate the density, and whether to use a log axis."""
    low, first_quartile, median, third_quartile, high = quantiles[[0, 10, 20, 30, -1]]
    if low >= 0 and high > LOG_AXIS_RATIO * median and not has_atoms:
        low = max(low, high * 1e-60, 1e-300)
        return np.geomspace(low, high * (high / low) ** 0.04, CURVE_POINT_COUNT), True
    # Trim long tails, which would otherwise take up most of the axis.
    if third_quartile > first_quartile and quantiles[-2] - quantiles[1] < 0.6 * (high - low):
        low = max(low, 1.5 * quantiles[1] - 0.5 * median)
        high = min(high, 1.5 * quantiles[-2] - 0.5 * median)
    margin = 0.12 * ((high - low) or abs(high) or 1.0)
    if 2.5 * (high - low) > bounds[1] - bounds[0] > 0:  # show the whole support if it is not much wider
        (low, high) = bounds
        margin = 0.03 * (bounds[1] - bounds[0])
    interpolated_quantiles = np.interp(
        np.arange(0, len(GRID_PROBABILITIES) - 1, 0.25), np.arange(len(GRID_PROBABILITIES)), quantiles
    ).clip(low, high)
    return np.union1d(np.linspace(low - margin, high + margin, CURVE_POINT_COUNT), interpolated_quantiles), False


def _add_support_bounds(marginal: Marginal, x: Array) -> Array:
    """Add a point on either side of each support bound, so that a discontinuity is drawn vertically."""
    bounds = np.array([bound for bound in marginal.ppf([0, 1]) if x[0] < bound < x[-1]])
    offset = SUPPORT_GAP_FRACTION * (x[-1] - x[0])
    return np.union1d(
        x[np.abs(x[:, None] - bounds).min(1, initial=np.inf) > offset], np.r_[bounds - offset, bounds + offset]
    )


def _draw_density(marginal: Marginal, ax: Axes) -> None:
    """Draw the density with its prior, central 95% interval, mean, mode and point masses."""
    quantiles = _estimate_quantiles(marginal)
    (lower, upper) = marginal.interval()
    atoms = _find_point_masses(marginal)
    x, is_log = _choose_density_grid(quantiles, marginal.node.bounds, bool(atoms))
    x = np.union1d(x if is_log else _add_support_bounds(marginal, x), np.clip([lower, upper], x[0], x[-1]))
    x = x[np.abs(x[:, None] - list(atoms)).min(1, initial=np.inf) > 1e-6 * (x[-1] - x[0])]
    jacobian = x * math.log(10) if is_log else 1.0
    y = np.nan_to_num(_approximate_density(marginal, x) * jacobian, posinf=np.nan)
    is_in_interval = (x >= lower) & (x <= upper)
    ax.plot(x, y, color=BLUE, label=_get_legend_label(marginal))
    with suppress(PosterioriError):
        if prior := compute_prior_marginal(marginal):
            prior_grid = x if is_log else _add_support_bounds(prior, x)
            ax.plot(
                prior_grid,
                _approximate_density(prior, prior_grid) * jacobian,
                "--",
                color=GRAY,
                linewidth=1.2,
                label="prior",
                zorder=1,
            )
    bound_texts = (format_short_number(bound, 0 if is_log else upper - lower) for bound in (lower, upper))
    ax.fill_between(
        x, y, where=is_in_interval, color=BLUE, alpha=0.18, linewidth=0, label="95%: {} to {}".format(*bound_texts)
    )
    has_flat_maximum = np.ptp(x[y >= np.nanmax(y) * (1 - 1e-7)]) > 0.05 * np.ptp(x)  # a flat maximum has no unique mode
    _draw_mean_and_mode(
        ax, marginal, x[0], x[-1], 0 if is_log else upper - lower, has_mode=not (atoms or has_flat_maximum)
    )
    y_max = np.nanmax(y) or 1.0
    typical_density = np.nanquantile(np.interp(quantiles, x, y), 0.4)
    if y_max > MAX_PEAK_RATIO * typical_density > 0:
        y_max = CLIPPED_PEAK_RATIO * typical_density
    for location, mass in atoms.items():
        ax.annotate(
            "", (location, y_max), (location, 0), arrowprops={"arrowstyle": "-|>", "color": BLUE, "linewidth": 2}
        )
        ax.plot(
            [],
            [],
            "^",
            color=BLUE,
            label=f"P({format_short_number(location, upper - lower)}) = {format_short_number(mass, 1 - mass)}",
        )
    ax.set(xscale="log" if is_log else "linear", xlim=(x[0], x[-1]), ylim=(0, 1.08 * y_max))
    if not is_log:
        ax.locator_params(axis="x", nbins=5)
    label_axes(ax, marginal.text, "density per power of ten" if is_log else "density")


def _find_point_masses(marginal: Marginal) -> dict[float, float]:
    """Return the largest point masses, keyed by location."""
    if not marginal.scalar_marginals[0].has_atoms:
        return {}
    locations, counts = np.unique(marginal.sample(DRAW_COUNT), return_counts=True)
    locations = locations[np.argsort(-counts)[:MAX_ATOM_COUNT]]
    return {
        location: mass
        for location, mass in zip(locations.tolist(), marginal.pmf(locations).tolist())
        if mass > MIN_ATOM_PROBABILITY
    }


def _draw_mean_and_mode(
    ax: Axes, marginal: Marginal, low: float, high: float, scale: float, has_mode: bool = True
) -> None:
    """Mark the mean and the mode, if they exist and can be computed."""
    markers = [("mean", marginal.mean, DARK_GRAY, "-"), *[("MAP", marginal.mode, ORANGE, (0, (2, 2)))] * has_mode]
    for name, compute, color, line_style in markers:
        with suppress(PosterioriError):
            if np.isfinite(location := compute()):
                x = [location, location] if low <= location <= high else [np.nan] * 2
                style: Any = {
                    "color": color,
                    "linestyle": line_style,
                    "linewidth": 1.3,
                    "scalex": False,
                    "scaley": False,
                }
                ax.plot(
                    x,
                    [0, 1],
                    transform=ax.get_xaxis_transform(),
                    label=f"{name} {format_short_number(location, scale)}",
                    **style,
                )


def _draw_mass_function(marginal: Marginal, ax: Axes) -> None:
    quantiles = _estimate_quantiles(marginal)
    (lower, upper) = marginal.interval()
    prior = compute_prior_marginal(marginal)
    is_integer = marginal.scalar_marginals[0].is_integer
    if is_integer:
        low, high = quantiles[[0, -1]]
        support_min, support_max = marginal.ppf([0, 1])
        low, high = (
            (support_min, support_max)
            if support_max - support_min < MAX_FULL_SUPPORT_WIDTH
            else (max(low - 2, support_min), min(high + 2, support_max))
        )
        step = math.ceil((high - low + 1) / MAX_BAR_COUNT)
        x = np.arange(low, high + step, step)
    else:
        x = np.union1d(quantiles, marginal.sample(DRAW_COUNT))
        x = x[:: math.ceil(len(x) / (10 * MAX_BAR_COUNT))]
    masses = marginal.pmf(x)
    is_in_interval = (x >= lower) & (x <= upper)
    bar_width = 0.8 * (step if is_integer else max(np.diff(x).min(initial=np.ptp(x) / 10 or 1), np.ptp(x) / 150))
    bounds_text = " to ".join(format_short_number(bound, upper - lower) for bound in (lower, upper))
    label = f"{_get_legend_label(marginal)}, 95%: {bounds_text}"
    ax.bar(x[is_in_interval], masses[is_in_interval], bar_width, color=SKY_BLUE, label=label)
    ax.bar(x[~is_in_interval], masses[~is_in_interval], bar_width, color=SKY_BLUE, alpha=0.35)
    if prior:
        with suppress(PosterioriError):
            ax.plot(x, prior.pmf(x), "o", color="#555555", markersize=5 if len(x) < 30 else 2, label="prior")
    _draw_mean_and_mode(ax, marginal, x[0], x[-1], upper - lower)
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=is_integer))
    label_axes(ax, marginal.text, "probability")


def _draw_outcomes(marginal: Marginal, ax: Axes) -> None:
    names = np.array(marginal.outcomes, object)
    masses = marginal.pmf(np.arange(len(names)))
    indices = np.sort(np.argsort(-masses, kind="stable")[:MAX_LABEL_COUNT])
    if prior := compute_prior_marginal(marginal):
        ax.barh(np.arange(len(indices)) + 0.39, prior.pmf(indices), 0.16, color=GRAY, label="prior")
    draw_probability_bars(ax, list(names[indices]), masses[indices], _get_legend_label(marginal))
    label_axes(
        ax, f"probability of {marginal.text}" + (", the most probable outcomes" if len(indices) < len(names) else "")
    )


def _build_element_chart(
    marginal: MarginalBase, text: str, names: Sequence[Any], group_name: str, element_slice: slice
) -> Chart:
    """Return a panel with one row per element or group. `group_name` is empty for the elements of a vector."""

    def evaluate_elements(function: Callable[[Array], Any], values: Array) -> Array:
        return np.asarray(
            function(values.reshape(-1, *[1] * len(marginal.shape))).reshape(len(values), -1)[:, element_slice]
        )

    def draw_panel(ax: Axes) -> None:
        if marginal.outcomes or marginal.is_discrete and _is_binary(marginal):
            outcomes = marginal.outcomes or ("0", "1")
            _draw_stacked_probabilities(
                ax, names, evaluate_elements(marginal.pmf, np.arange(len(outcomes))), outcomes, text, group_name
            )
        else:
            draw_forest_plot(
                ax,
                names,
                evaluate_elements(marginal.ppf, INTERVAL_PROBABILITIES),
                text,
                group_name,
                is_ranked=bool(group_name) or _has_factor_levels(marginal),
            )

    return Chart(
        text,
        f"The posterior of {text} for each {group_name or 'element'}.",
        draw_panel,
        compute_panel_height(len(names)),
    )


def _has_factor_levels(marginal: MarginalBase) -> bool:
    return isinstance(marginal, Marginal) and marginal.labels is not None


def _is_binary(marginal: MarginalBase) -> bool:
    representative = marginal.first_marginal if isinstance(marginal, GroupMarginal) else marginal
    assert isinstance(representative, Marginal)
    node = representative.node
    return bool(node.bounds == (0, 1) and np.allclose(np.nan_to_num(marginal.pmf(0) + marginal.pmf(1), nan=1), 1))


def _draw_stacked_probabilities(
    ax: Axes, names: Sequence[Any], masses: Array, outcomes: Sequence[str], text: str, group_name: str
) -> None:
    """Draw stacked bars of `masses`, which has shape (outcome_count, len(names))."""
    edges = np.unique(np.linspace(0, len(names), MAX_INTERVAL_COUNT + 1).round().astype(int))
    masses = np.add.reduceat(masses, edges[:-1], 1) / np.diff(edges)  # average adjacent rows if there are many
    starts = masses.cumsum(0) - masses
    rows = np.arange(len(names))
    for index, outcome in enumerate(outcomes):
        style: Any = {
            "color": get_color(index),
            "label": format_plot_label(f"{text} = {outcome}", 24) if index < MAX_LEGEND_OUTCOMES else None,
        }
        if len(names) > MAX_LABEL_COUNT:
            ax.stairs(starts[index] + masses[index], edges, baseline=starts[index], fill=True, **style)
        else:
            ax.barh(rows, masses[index], 0.8, starts[index], **style)
    if len(names) > MAX_LABEL_COUNT:
        ax.margins(0)
        label_axes(ax, f"{group_name or 'element'}, in order", "probability")
    else:
        label_rows(ax, names)
        label_axes(ax, "probability", group_name)


def draw_forest_plot(
    ax: Axes, names: Sequence[Any], quantiles: Array, text: str, group_name: str, is_ranked: bool
) -> None:
    """Draw medians with 50% and 95% intervals, from `quantiles` at `INTERVAL_PROBABILITIES` with shape (5, len(names)).

    If there are too many rows to label, the intervals are vertical, and are sorted by median if `is_ranked`.
    """
    valid_indices = np.flatnonzero(~np.isnan(quantiles[2]))
    if len(names) <= MAX_LABEL_COUNT:
        rows = np.arange(len(names))
        (lower, first_quartile, median, third_quartile, upper) = quantiles
        ax.plot(median, rows, "o", color=DARK_GRAY, markersize=3.5, label="median", zorder=3)
        ax.hlines(rows, first_quartile, third_quartile, BLUE, linewidth=4, label="50%")
        ax.hlines(rows, lower, upper, BLUE, linewidth=1.2, label="95%")
        label_rows(
            ax, [name if row in valid_indices else f"{format_label(name)} (failed)" for row, name in enumerate(names)]
        )
        ax.grid(axis="x", alpha=0.25)
        ax.locator_params(axis="x", nbins=5)
        return label_axes(ax, text, group_name, 3)
    order = valid_indices[np.argsort(quantiles[2, valid_indices])] if is_ranked else valid_indices
    rows = np.unique(np.linspace(0, len(order) - 1, MAX_INTERVAL_COUNT).round().astype(int))
    (lower, first_quartile, median, third_quartile, upper) = quantiles[:, order[rows]]
    line_width = min(200 / len(rows), 3)
    rows = rows + 1 if is_ranked else order[rows]
    ax.plot(rows, median, ".", color=DARK_GRAY, markersize=2.5, label="median", zorder=3)
    ax.vlines(rows, first_quartile, third_quartile, BLUE, linewidth=line_width, label="50%")
    ax.vlines(rows, lower, upper, BLUE, linewidth=line_width, alpha=0.3, label="95%")
    truncation_suffix = f" ({len(rows):,} of {len(order):,} shown)" if len(rows) < len(order) else ""
    label_axes(ax, (f"{group_name or 'level'}, by rank" if is_ranked else "element") + truncation_suffix, text, 3)
