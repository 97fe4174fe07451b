"""Dispatch from a result to its panels, and layout of the panels in a figure."""

from __future__ import annotations

import math
import os
import textwrap
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from posteriori.analysis.benford.screening import Screening
from posteriori.analysis.checking.predictive import PredictiveCheck
from posteriori.analysis.decisions.estimator import Estimator, EstimatorSet
from posteriori.analysis.decisions.hypothesis_test import HypothesisTest
from posteriori.errors import PosterioriError
from posteriori.inference.posterior.groups import Groups
from posteriori.inference.posterior.posterior import Posterior
from posteriori.inference.queries.marginal import Marginal, MarginalBase
from posteriori.presentation.describe import describe_result
from posteriori.presentation.description import Description
from posteriori.presentation.plots.benford import build_screening_charts
from posteriori.presentation.plots.chart import PANEL_WIDTH_INCHES, Chart, format_plot_label
from posteriori.presentation.plots.checks import build_check_charts
from posteriori.presentation.plots.decisions import build_estimator_charts, build_hypothesis_charts
from posteriori.presentation.plots.marginals import build_marginal_charts
from posteriori.presentation.plots.posteriors import build_group_charts, build_posterior_charts, build_requested_charts
from posteriori.presentation.plots.tables import build_table_charts
from posteriori.presentation.summary_statistics import format_error_reason

# Most default panels in one figure; more would be too small to read.
MAX_PANEL_COUNT = 12
PLOT_OPTIONS = {Posterior: ("against", "new"), Estimator: ("at", "rows"), EstimatorSet: ("at", "rows")}
# Most columns in a figure's grid of panels.
MAX_COLUMN_COUNT = 3


def _iterate_default_charts(subject: Any, options: Mapping[str, Any]) -> Iterable[Chart]:
    match subject:
        case Description():
            if subject.subject is None:
                return build_table_charts(subject.tables)
            action_tables = [table for table in subject.tables if table.key == "actions"]
            return chain(
                build_table_charts(action_tables), _iterate_default_charts(subject.subject, subject.plot_options)
            )
        case Posterior():
            return build_posterior_charts(subject, **options)
        case Groups():
            return build_group_charts(subject, **options)
        case MarginalBase():
            return build_marginal_charts(subject)
        case Screening():
            return build_screening_charts(subject)
        case Estimator():
            return build_estimator_charts([subject], **options)
        case EstimatorSet() | list():
            return build_estimator_charts(list(subject), **options)
        case HypothesisTest():
            return build_hypothesis_charts(subject)
        case PredictiveCheck():
            return build_check_charts(subject)
    return build_table_charts(describe_result(subject).tables)


def build_charts(description: Description, max_count: int = MAX_PANEL_COUNT) -> tuple[list[Chart], list[str]]:
    """Return the first `max_count` panels of a result, and a note if there are more."""
    with np.errstate(all="ignore"):
        charts = list(islice(_iterate_default_charts(description, {}), max_count + 1))
    return charts[:max_count], [f"only the first {max_count} plots are drawn"] * (len(charts) > max_count)


def _select_charts(subject: Any, names: Sequence[str], options: Mapping[str, Any]) -> list[Chart]:
    """Validate `names` and `options`, and return the requested panels, or the default ones."""
    allowed_options = next(
        (option_names for result_type, option_names in PLOT_OPTIONS.items() if isinstance(subject, result_type)), ()
    )
    for option in options.keys() - allowed_options:
        raise PosterioriError(
            f"{option} is not an option of this plot", fix=f"It takes {', '.join(['ax', *allowed_options])}."
        )
    if not all(isinstance(name, str) for name in names):
        raise PosterioriError(
            "the expression to plot must be a string", fix='Write plot("theta"), and give axes as ax=.'
        )
    if isinstance(subject, Posterior) and (names or options):
        return build_requested_charts(subject, names, **options)
    if isinstance(subject, Groups) and names:
        return [chart for name in names for chart in build_marginal_charts(subject[name])]
    charts = {chart.name: chart for chart in _iterate_default_charts(subject, options)} if names else {}
    for name in names:
        if name not in charts:
            raise PosterioriError(f"there is no panel {name!r} here", fix=f"There are: {', '.join(charts)}.")
    return [charts[name] for name in names] or list(islice(_iterate_default_charts(subject, options), MAX_PANEL_COUNT))


def _draw_charts(charts: Sequence[Chart], axes: Sequence[Axes], is_unreliable: bool, must_succeed: bool) -> None:
    """Draw each chart on its axes. Unless `must_succeed`, a failed panel shows its error message instead of raising."""
    for chart, ax in zip(charts, axes):
        text_options: dict[str, Any] = {"transform": ax.transAxes, "ha": "center", "va": "center"}
        try:
            with np.errstate(all="ignore"):
                chart.draw(ax)
        except PosterioriError as error:
            if must_succeed:
                raise
            ax.clear()
            ax.set_axis_off()
            lines = textwrap.wrap(f"No plot of {chart.name}: {format_error_reason(error)}", 52, max_lines=8)
            ax.text(
                0.5, 0.5, "\n".join(format_plot_label(line, 200) for line in lines), fontsize="small", **text_options
            )
        if is_unreliable:
            ax.text(0.5, 0.5, "UNRELIABLE", color="#c00", alpha=0.6, fontsize=26, rotation=20, **text_options)


def _create_axes(create_figure: Callable[..., Figure], charts: Sequence[Chart]) -> list[Axes]:
    """Create a figure with a grid of axes, one per chart."""
    if not charts:
        raise PosterioriError("this result has nothing to plot")
    column_count = 2 if len(charts) == 4 else min(len(charts), MAX_COLUMN_COUNT)
    heights = [
        max(chart.height for chart in charts[start : start + column_count])
        for start in range(0, len(charts), column_count)
    ]
    figure = create_figure(figsize=(PANEL_WIDTH_INCHES * column_count, math.fsum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(heights), column_count, height_ratios=heights)
    return [figure.add_subplot(grid[index]) for index in range(len(charts))]


def plot_result(subject: Any, names: Sequence[str], ax: Any, options: Mapping[str, Any]) -> Any:
    """Plot `subject` on `ax`, or on a new pyplot figure. Return the axes, as an array if there are several."""
    with np.errstate(all="ignore"):
        charts = _select_charts(subject, names, options)
    if ax is None:
        from matplotlib import pyplot

        axes = _create_axes(pyplot.figure, charts)
    else:
        axes = list(np.ravel(np.array(ax, object)))
        if not axes or not all(isinstance(candidate, Axes) for candidate in axes):
            raise PosterioriError("ax must be Matplotlib axes, or a list of them", fix="Make them with plt.subplots().")
        if len(axes) < len(charts) and names:
            raise PosterioriError(f"the plot needs {len(charts)} axes, but ax has {len(axes)}")
        axes = axes[: len(charts)]
    is_unreliable = isinstance(subject, Posterior | Marginal) and bool(subject.state.warning_prefix)
    _draw_charts(charts, axes, is_unreliable, must_succeed=bool(names) or len(axes) == 1)
    return axes[0] if len(axes) == 1 else np.array(axes, object)


def build_figure(charts: Sequence[Chart], is_unreliable: bool) -> Figure:
    """Draw `charts` on a figure that is not registered with pyplot, so it needs no display and no cleanup."""
    axes = _create_axes(Figure, charts)
    _draw_charts(charts, axes, is_unreliable, must_succeed=False)
    return cast(Figure, axes[0].figure)


def save_plots(description: Description, path: str | os.PathLike[str]) -> list[str]:
    """Save the panels to one image file, and return notes on anything that could not be drawn."""
    charts, notes = build_charts(description)
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", UserWarning)
        build_figure(charts, bool(description.warning)).savefig(path, dpi=150)
    if any("Glyph" in str(warning.message) for warning in caught_warnings):
        notes.append("Matplotlib's font lacks some characters of the labels; a report shows them all")
    return notes
