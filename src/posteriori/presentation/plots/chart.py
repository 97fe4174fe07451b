"""Shared plotting utilities: the `Chart` type, colors, label escaping and axis styling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from posteriori.inference.queries.marginal import Marginal
from posteriori.presentation.formatting import escape_unprintable, format_label

# The Okabe-Ito palette, which is distinguishable with color blindness.
BLUE = "#0072b2"
ORANGE = "#d55e00"
SKY_BLUE = "#56b4e9"
PALETTE = BLUE, ORANGE, "#009e73", "#cc79a7", "#e69f00", SKY_BLUE
GRAY = "#8a8a8a"
DARK_GRAY = "#222222"
LINE_STYLES = ("-", "--", "-.", ":")
PANEL_WIDTH_INCHES = 4.6
PANEL_HEIGHT_INCHES = 3.3
# Characters of legend text that fit across one panel.
MAX_LEGEND_CHARACTERS = 60
# Number of row labels that fit on the vertical axis of one panel.
MAX_LABEL_COUNT = 40
# Magnitude above which a label uses scientific notation.
MAX_FIXED_NOTATION = 1e7
ZERO_DISPLAY_RTOL = 1e-5  # values below this fraction of their scale are displayed as 0
# Fewest histogram bins; the count otherwise follows the square-root rule.
MIN_BIN_COUNT = 5
# Most histogram bins; the count otherwise follows the square-root rule.
MAX_BIN_COUNT = 40


class Chart(NamedTuple):
    """One panel that has not been drawn yet. Users select it by `name`; `height` is in inches."""

    name: str
    caption: str
    draw: Callable[[Axes], None]
    height: float = PANEL_HEIGHT_INCHES


def get_color(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def compute_panel_height(row_count: int) -> float:
    """Return the height in inches of a panel with `row_count` labeled rows."""
    return PANEL_HEIGHT_INCHES if row_count > MAX_LABEL_COUNT else 1.5 + 0.17 * max(row_count, 3)


def format_plot_label(value: Any, max_length: int = 48) -> str:
    """Shorten a label to `max_length` with a central ellipsis, and escape it for Matplotlib's mathtext."""
    text = escape_unprintable(format_label(value))
    if len(text) > max_length:
        text = f"{text[: max_length - max_length // 3 - 1]}…{text[-(max_length // 3) :]}"
    return text.replace("$", r"\$")


def format_short_number(value: float, scale: float = 0.0) -> str:
    """Format `value` with three significant digits, or as many as resolve a tenth of `scale`."""
    if not np.isfinite(value) or (value % 1 == 0 and abs(value) < MAX_FIXED_NOTATION):
        return format_label(float(value) + 0.0)
    digit_count = int(np.clip(np.ceil(np.log10(abs(value) / scale)) + 2, 3, 16)) if 0 < scale < np.inf else 3
    if abs(value) < ZERO_DISPLAY_RTOL * scale < np.inf:
        return "0"
    return f"{value:.0f}" if 10**digit_count <= abs(value) < MAX_FIXED_NOTATION else f"{value:.{digit_count}g}"


def sample_for_plot(marginal: Marginal, draw_count: int) -> np.ndarray:
    """Return draws whose quantiles are accurate enough for a plot.

    Rejuvenating resampled quadrature nodes costs about a dozen density evaluations per draw. It is skipped if variables
    were eliminated, since the density is then expensive and their conditional draws fill the gaps between nodes, and if
    the points are already samples.
    """
    state = marginal.state
    return state.sample(
        [marginal.node],
        draw_count,
        None,
        rejuvenate=not state.reduced.back_substitutions and not state.points.is_sampled.all(),
    )[0]


def compute_bin_edges(values: np.ndarray) -> list[float]:
    """Return histogram bin edges that cover the central 99% of the finite `values`."""
    finite_values = values[np.isfinite(values)].clip(-1e300, 1e300)
    low, high = np.quantile(finite_values, [0.005, 0.995], method="inverted_cdf") if len(finite_values) else (0, 0)
    margin = 0 if high - low > 1e-13 * abs(high) else max(0.5, 1e-12 * abs(high))
    return list(
        np.linspace(
            low - margin, high + margin, int(np.clip(len(finite_values) ** 0.5, MIN_BIN_COUNT, MAX_BIN_COUNT)) + 1
        )
    )


def label_axes(ax: Axes, x_label: str = "", y_label: str = "", legend_column_count: int = 2) -> None:
    """Label the axes, and place the legend above them so that it does not cover the data."""
    ax.set(xlabel=format_plot_label(x_label), ylabel=format_plot_label(y_label, 34))
    if isinstance(locator := ax.xaxis.get_major_locator(), AutoDateLocator):
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    ax.yaxis.set_offset_position("right")  # away from the legend
    ax.spines[["top", "right"]].set_visible(False)
    if label_lengths := [len(text) + 6 for text in ax.get_legend_handles_labels()[1]]:
        while (
            legend_column_count > 1
            and sum(
                column_lengths.max(initial=0) for column_lengths in np.array_split(label_lengths, legend_column_count)
            )
            > MAX_LEGEND_CHARACTERS
        ):
            legend_column_count -= 1
        options = {"fontsize": "small", "handlelength": 1.6, "columnspacing": 1.2, "borderaxespad": 0.2}
        ax.legend(
            loc="lower left", bbox_to_anchor=(0, 1), ncols=legend_column_count, frameon=False, borderpad=0, **options
        )


def label_rows(ax: Axes, names: Sequence[Any]) -> None:
    """Label the vertical positions 0, 1, ... from the top down."""
    ax.set_yticks(range(len(names)), [format_plot_label(name, 22) for name in names], fontsize="small")
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)


def draw_probability_bars(ax: Axes, names: Sequence[Any], probabilities: Any, title: str | None = None) -> None:
    """Draw a horizontal bar for each name, annotated with its probability."""
    bars = ax.barh(range(len(names)), probabilities, 0.62, color=BLUE, label=title)
    ax.bar_label(
        bars,
        [format_short_number(probability, 1 - probability) for probability in probabilities],
        padding=3,
        fontsize="small",
    )
    label_rows(ax, names)
    ax.set_xlim(0, 1.18 * ax.dataLim.x1)
    ax.set_xticks([tick for tick in ax.get_xticks() if tick <= min(1.0001, ax.get_xlim()[1])])
