"""Plots of a posterior predictive check: the observed data beside replicated data."""

from __future__ import annotations

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from posteriori.analysis.checking.predictive import PredictiveCheck
from posteriori.presentation.plots.chart import (
    BLUE,
    DARK_GRAY,
    MAX_LABEL_COUNT,
    Chart,
    compute_panel_height,
    label_axes,
    label_rows,
)

# Most replicated data sets whose empirical CDF is drawn; more would obscure the observed one.
MAX_REPLICATE_CURVES = 40
# Most steps in one empirical CDF curve; limits the size of the figure.
MAX_ECDF_STEPS = 200


def build_check_charts(check: PredictiveCheck) -> list[Chart]:
    """Return one panel: intervals for named outcomes or single values, and empirical CDFs otherwise."""
    caption = f"The observed {check.name} beside replicates from the fitted model."
    if names := list(check.exhaustive_statistics[:MAX_LABEL_COUNT]):
        return [
            Chart(
                check.name, caption, partial(_draw_statistic_intervals, check, names), compute_panel_height(len(names))
            )
        ]
    return [Chart(check.name, caption, partial(_draw_ecdfs, check))]


def _draw_statistic_intervals(check: PredictiveCheck, names: list[str], ax: Axes) -> None:
    observed, lower, _, upper = np.array([check[name][:4] for name in names]).T
    ax.plot(observed, range(len(names)), "o", color=DARK_GRAY, label="observed", zorder=3)
    ax.hlines(range(len(names)), lower, upper, BLUE, linewidth=6, alpha=0.4, label="95% of replicates")
    label_rows(ax, names)
    label_axes(ax, check.name)


def _draw_ecdfs(check: PredictiveCheck, ax: Axes) -> None:
    """Draw the empirical CDFs of the data and of replicates. They need no binning and also apply to counts."""
    present_mask = ~np.isnan(check.observed)
    values = np.sort(
        [dataset[present_mask] for dataset in (check.observed, *check.replicated_values[:MAX_REPLICATE_CURVES])]
    )
    value_count = values.shape[1]
    ranks = np.unique(np.linspace(0, value_count - 1, MAX_ECDF_STEPS).round().astype(int))
    x = values[:, np.r_[0, ranks]]
    y = np.r_[0, ranks + 1] / value_count
    ax.step(x[0], y, where="post", color=DARK_GRAY, label="observed", zorder=3)
    ax.step(x[1:].T, y, where="post", color=BLUE, alpha=0.2, linewidth=0.8)
    ax.plot([], [], color=BLUE, alpha=0.5, linewidth=0.8, label=f"{len(x) - 1} replicates")
    low = min(x[0, 0], np.median(x[1:, 0]))
    high = max(x[0, -1], np.median(x[1:, -1]))
    if np.isfinite(margin := 0.1 * (high - low)) and margin:
        ax.set_xlim(low - margin, high + margin)
    label_axes(ax, check.name, "cumulative proportion")
