"""Panels built from a description's tables alone: draws, estimates, models and actions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from posteriori.presentation.plots.chart import (
    BLUE,
    DARK_GRAY,
    MAX_LABEL_COUNT,
    Chart,
    compute_bin_edges,
    compute_panel_height,
    draw_probability_bars,
    format_short_number,
    label_axes,
    label_rows,
)
from posteriori.presentation.tables import OutputTable
from posteriori.utils.arrays import Array

RANKED_COLUMN_LABELS = {
    "probability": "probability",
    "expected_loss": "expected loss",
    "log_likelihood": "log likelihood",
}
# Widest range of integer draws that gets one bar per value; a wider range is binned.
MAX_BAR_RANGE = 60


def build_table_charts(tables: Sequence[OutputTable]) -> Iterator[Chart]:
    """Yield panels for the tables of draws, of interval estimates, and of ranked models or actions."""
    for table in tables:
        columns = {column.key: np.asarray(column.values) for column in table.get_columns_for("export")}
        names = list(table.columns[0].values) if table.columns else []
        if table.key == "draws":
            for column in table.get_columns_for("display"):
                yield Chart(
                    column.key, f"Draws of {column.key}.", partial(_draw_histogram, column.key, columns[column.key])
                )
        elif "estimate" in columns and "lower" in columns:
            variable_names = [name.partition("[")[0] for name in names]
            for variable_name, group in groupby(range(len(names)), variable_names.__getitem__):
                row_indices = list(group)[:MAX_LABEL_COUNT]
                intervals = np.array([columns[key][row_indices] for key in ("lower", "estimate", "upper")])
                draw = partial(_draw_estimates, [names[row_index] for row_index in row_indices], intervals)
                yield Chart(
                    variable_name,
                    f"The estimate of {variable_name}, with its 95% interval.",
                    draw,
                    compute_panel_height(len(row_indices)),
                )
        elif key := next((key for key in RANKED_COLUMN_LABELS if key in columns), None):
            caption = f"The {RANKED_COLUMN_LABELS[key]} of each {table.columns[0].key}."
            yield Chart(
                table.key,
                caption,
                partial(_draw_ranked_values, names, columns[key], key),
                compute_panel_height(2 * len(names)),
            )


def _draw_histogram(name: str, values: Array, ax: Axes) -> None:
    unique_values, counts = np.unique(values, return_counts=True)
    if values.dtype.kind not in "fiu":
        draw_probability_bars(ax, list(unique_values[:MAX_LABEL_COUNT]), counts[:MAX_LABEL_COUNT] / len(values))
        return label_axes(ax, f"proportion of the draws of {name}")
    if values.dtype.kind != "f" and np.ptp(values) < MAX_BAR_RANGE:
        ax.bar(unique_values, counts, color=BLUE, alpha=0.75)
        ax.locator_params(axis="x", integer=True)
    else:
        ax.hist(values[np.isfinite(values)], compute_bin_edges(values), color=BLUE, alpha=0.75)
    ax.locator_params(axis="y", integer=True)
    label_axes(ax, name, "draws")


def _draw_estimates(names: Sequence[str], intervals: Array, ax: Axes) -> None:
    """Draw a forest plot of point estimates and intervals. The rows of `intervals` are lower, estimate and upper."""
    lower, estimate, upper = intervals
    rows = range(len(names))
    interval_width = float(upper[0] - lower[0])
    value_text = f" {format_short_number(estimate[0], interval_width)}" if len(names) == 1 else ""
    ax.plot(estimate, rows, "o", color=DARK_GRAY, markersize=4, label=f"estimate{value_text}", zorder=3)
    if np.isfinite(lower).any():
        interval_text = (
            f": {format_short_number(lower[0], interval_width)} to {format_short_number(upper[0], interval_width)}"
            if value_text
            else ""
        )
        ax.hlines(rows, lower, upper, BLUE, label=f"95%{interval_text}")
    label_rows(ax, names)
    ax.locator_params(axis="x", nbins=5)
    label_axes(ax)


def _draw_ranked_values(names: Sequence[Any], values: Array, key: str, ax: Axes) -> None:
    if key == "probability":
        draw_probability_bars(ax, names, values)
    else:
        ax.plot(values, range(len(names)), "o", color=BLUE)
        label_rows(ax, names)
        ax.grid(axis="y", alpha=0.25)
        ax.locator_params(axis="x", nbins=5)
    label_axes(ax, RANKED_COLUMN_LABELS[key])
