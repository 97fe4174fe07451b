"""Plots of a Benford screening: digit proportions, the posterior of the deviation, and the ranking of groups."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from posteriori.analysis.benford.deviation import CONFORMS, DEPARTS, UNDECIDED
from posteriori.analysis.benford.screening import Screening
from posteriori.presentation.plots.chart import (
    BLUE,
    DARK_GRAY,
    GRAY,
    ORANGE,
    SKY_BLUE,
    Chart,
    compute_panel_height,
    label_axes,
    label_rows,
)

# Number of highest-ranked groups that are plotted.
MAX_GROUP_COUNT = 20
DEVIATION_AXIS_LABEL = "true mean absolute deviation"


def build_screening_charts(result: Screening) -> Iterator[Chart]:
    """Yield the panels `digits`, `departure` and, for a grouped screening, `groups`."""
    yield Chart("digits", "The proportion of each digit, beside Benford's law.", partial(_draw_digits, result))
    yield Chart("departure", "How far the true proportions are from Benford's law.", partial(_draw_departure, result))
    if result.options.by is not None and not result.options.selected_groups:
        height = compute_panel_height(min(len(result.ranking), MAX_GROUP_COUNT))
        yield Chart("groups", "Each group's departure, with its 95% interval.", partial(_draw_groups, result), height)


def _draw_digits(result: Screening, ax: Axes) -> None:
    digits = np.array(result.digits)
    proportions = result.counts / result.n
    is_excess = np.isin(digits, result.excess)
    is_single_digit = len(digits) <= 10
    for mask, color, label in ((~is_excess, SKY_BLUE, "observed"), (is_excess, ORANGE, "credibly in excess")):
        if mask.any():
            ax.bar(digits[mask], proportions[mask], 0.75 if is_single_digit else 0.9, color=color, label=label)
    ax.plot(
        digits,
        result.expected,
        "o-" if is_single_digit else "-",
        color=DARK_GRAY,
        markersize=4,
        linewidth=1,
        label="Benford",
    )
    ax.set_xticks(digits if is_single_digit else digits[::10])
    ax.yaxis.set_major_formatter(lambda proportion, _: f"{100 * proportion:g}%")
    label_axes(ax, f"{result.options.test.name} of {result.options.column}", f"proportion of {result.n:,} amounts", 3)


def _draw_threshold(result: Screening, ax: Axes) -> None:
    ax.axvline(
        result.threshold, color=DARK_GRAY, linestyle="--", linewidth=1, label=f"matters above {result.threshold:g}"
    )
    ax.set_xlim(left=0)
    ax.locator_params(axis="x", nbins=5)


def _draw_departure(result: Screening, ax: Axes) -> None:
    low, high = result.departure.ppf([0.002, 0.998])
    edges = np.linspace(low, high, 31)
    densities = np.diff(result.departure.cdf(edges)) / np.diff(edges)
    ax.stairs(densities, edges, fill=True, color=BLUE, alpha=0.6, label=f"posterior: {result.verdict}")
    _draw_threshold(result, ax)
    label_axes(ax, DEVIATION_AXIS_LABEL, "density")


def _draw_groups(result: Screening, ax: Axes) -> None:
    ranking = result.ranking[:MAX_GROUP_COUNT]
    for verdict, color in ((DEPARTS, ORANGE), (UNDECIDED, GRAY), (CONFORMS, BLUE)):
        intervals = [
            (row, group.lower, group.departure, group.upper)
            for row, group in enumerate(ranking)
            if group.verdict == verdict
        ]
        if intervals:
            rows, lower, means, upper = zip(*intervals)
            ax.hlines(rows, lower, upper, color)
            ax.plot(means, rows, "o", color=color, markersize=4, label=verdict)
    label_rows(ax, ["(blank)" if group.label is None else group.label for group in ranking])
    _draw_threshold(result, ax)
    truncation_suffix = (
        f", first {len(ranking)} of {len(result.ranking):,}" if len(ranking) < len(result.ranking) else ""
    )
    label_axes(ax, DEVIATION_AXIS_LABEL, f"{result.options.by}{truncation_suffix}")
