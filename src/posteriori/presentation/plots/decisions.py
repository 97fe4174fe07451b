"""Plots of estimators and their errors, and of a hypothesis test's decision regions, ROC curve and confusion matrix."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from posteriori.analysis.decisions.batch_posterior import BatchPosterior
from posteriori.analysis.decisions.estimator import Estimator
from posteriori.analysis.decisions.hypothesis_test import HypothesisTest
from posteriori.errors import PosterioriError
from posteriori.presentation.formatting import format_label
from posteriori.presentation.plots.chart import (
    BLUE,
    DARK_GRAY,
    GRAY,
    LINE_STYLES,
    ORANGE,
    Chart,
    compute_bin_edges,
    format_plot_label,
    format_short_number,
    get_color,
    label_axes,
    label_rows,
)
from posteriori.utils.arrays import Array

# Number of data sets simulated for a plot; trades smoothness for time.
DRAW_COUNT = 4000
# Number of simulated points in a scatter plot; more would overlap.
SCATTER_POINT_COUNT = 500
# Number of points at which a curve is evaluated.
GRID_POINT_COUNT = 150
# Upper limit on the total number of simulated data values; bounds memory.
MAX_SIMULATED_ELEMENTS = 1_000_000
# Number of distinct values above which a discrete grid omits the tails.
MAX_UNTRIMMED_VALUES = 30
# Most points for which a curve is drawn with markers.
MAX_MARKER_COUNT = 30
# Maximum distance of a grid beyond the quartiles, in interquartile ranges; truncates heavy tails.
MAX_GRID_IQRS = 5
# Number of hypotheses that fit in a legend.
MAX_LEGEND_HYPOTHESES = 6
# Most hypotheses for which the cells of a confusion matrix show their probabilities.
MAX_ANNOTATED_HYPOTHESES = 8
# Most hypotheses for which the rows and columns of a confusion matrix are labeled.
MAX_LABELED_HYPOTHESES = 16


def _choose_grid(values: Array, tail_probability: float = 0.002) -> tuple[Array, bool]:
    """Return a grid that covers the bulk of `values`, and whether they are discrete."""
    low, first_quartile, third_quartile, high = np.quantile(
        values, [tail_probability, 0.25, 0.75, 1 - tail_probability], method="inverted_cdf"
    )
    unique_values = np.unique(values)
    if len(unique_values) < len(values) / 2 or not (values % 1).any():
        unique_values = (
            unique_values[(unique_values >= low) & (unique_values <= high)]
            if len(unique_values) > MAX_UNTRIMMED_VALUES
            else unique_values
        )
        return unique_values[:: len(unique_values) // GRID_POINT_COUNT + 1], True
    max_extension = MAX_GRID_IQRS * (third_quartile - first_quartile)
    return np.linspace(
        max(low, first_quartile - max_extension), min(high, third_quartile + max_extension), GRID_POINT_COUNT
    ), False


def _evaluate_where_defined(compute: Callable[[Array], Any], x: Array) -> Array:
    """Evaluate `compute` at `x`. If it raises, split `x` recursively, so that only the failing points are NaN."""
    try:
        return np.asarray(compute(x), float)
    except PosterioriError:
        if len(x) == 1:
            return np.full(1, np.nan)
        return np.concatenate([_evaluate_where_defined(compute, half) for half in np.array_split(x, 2)])


def _format_estimator_label(estimator: Estimator) -> str:
    return (
        estimator.rule.upper()
        if estimator.rule in ("lms", "map", "mle")
        else format_plot_label(f" {estimator.rule}", 26)
    )


def _draw_estimator_curves(
    ax: Axes, estimators: Sequence[Estimator], x: Array, is_discrete: bool, compute: Callable[[Estimator], Array]
) -> None:
    for index, estimator in enumerate(estimators):
        marker = "osD^"[index % 4] if is_discrete and len(x) <= MAX_MARKER_COUNT else ""
        style: Any = {
            "color": get_color(index),
            "linestyle": LINE_STYLES[index % 4],
            "marker": marker,
            "markersize": 4,
        }
        ax.plot(x, compute(estimator), label=_format_estimator_label(estimator), **style)


def build_estimator_charts(
    estimators: Sequence[Estimator], at: Any = None, rows: Sequence[int] = ()
) -> Iterator[Chart]:
    """Yield the panels that apply: sampling distribution at `at`, estimates, conditional MSE and MSE by row count."""
    target = estimators[0].target
    experiment = estimators[0].experiment
    if at is not None and not estimators[0].shape:
        yield Chart(
            "spread",
            f"The error in {target} over draws of the data, at the true value.",
            partial(_draw_sampling_distribution, estimators, at),
        )
    if at is None or all(
        variable.distribution.is_proper for variable in experiment.get_sampling_model().prior_translator.variables
    ):
        yield Chart(
            "estimate", f"The estimate of {target}, over draws from the model.", partial(_draw_estimates, estimators)
        )
        if not estimators[0].shape and experiment.get_sampling_model().dataset_size == 1:
            yield Chart(
                "error", "The mean squared error, given the observation.", partial(_draw_conditional_mse, estimators)
            )
    if rows or (experiment.row_count > 1 and not experiment.has_fixed_rows):
        row_counts = sorted(
            rows or {1, max(experiment.row_count // 3, 2), experiment.row_count, 3 * experiment.row_count}
        )
        yield Chart(
            "rows",
            "The mean squared error against the number of rows.",
            partial(_draw_mse_by_sample_size, estimators, at, row_counts),
        )


def _unflatten_datasets(estimator: Estimator, datasets: Array) -> dict[str, Array]:
    """Split `datasets`, with shape (dataset_count, dataset_size), into the named columns that `estimator` takes."""
    experiment = estimator.experiment
    offsets = estimator.experiment.get_sampling_model().offsets
    columns = {
        name: datasets[:, start:stop].reshape(len(datasets), *shape)
        for (name, shape), start, stop in zip(experiment.shapes.items(), offsets, offsets[1:])
    }
    return {
        name: np.array(experiment.outcomes[name])[column.astype(int)] if experiment.outcomes[name] else column
        for name, column in columns.items()
    }


def _draw_against_observation(
    estimators: Sequence[Estimator], ax: Axes, query: Callable[[Estimator, Any], Any]
) -> tuple[Array, Array]:
    """Draw `query` for each estimator against a scalar observation. Return simulated observations and true values."""
    datasets, true_values = estimators[0].experiment.get_sampling_model().simulate_datasets(DRAW_COUNT)
    grid, is_discrete = _choose_grid(datasets[:, 0])
    _draw_estimator_curves(
        ax,
        estimators,
        grid,
        is_discrete,
        lambda estimator: _evaluate_where_defined(
            lambda values: query(estimator, _unflatten_datasets(estimator, values[:, None])), grid
        ),
    )
    if outcomes := estimators[0].experiment.outcomes[estimators[0].given[0]]:
        ax.set_xticks(range(len(outcomes)), [format_plot_label(outcome, 14) for outcome in outcomes])
    elif is_discrete:
        ax.xaxis.set_major_locator(MaxNLocator(integer=not (grid % 1).any()))
    indices = np.flatnonzero((datasets[:, 0] >= grid[0]) & (datasets[:, 0] <= grid[-1]))[:SCATTER_POINT_COUNT]
    return datasets[indices, 0], true_values[indices, 0]


def _draw_estimates(estimators: Sequence[Estimator], ax: Axes) -> None:
    first_estimator = estimators[0]
    sampling_model = estimators[0].experiment.get_sampling_model()
    if sampling_model.dataset_size == 1 and not first_estimator.shape:
        points = _draw_against_observation(estimators, ax, Estimator.compute_estimates)
        ax.scatter(*points, s=5, color=GRAY, alpha=0.35, linewidths=0, label="draws of the true value", zorder=1)
        return label_axes(ax, first_estimator.given[0], first_estimator.target, 3)
    datasets, true_values = sampling_model.simulate_datasets(
        max(min(SCATTER_POINT_COUNT // 2, MAX_SIMULATED_ELEMENTS // sampling_model.dataset_size), 1)
    )
    for index, estimator in enumerate(estimators):
        estimates = np.reshape(estimator.compute_estimates(_unflatten_datasets(estimator, datasets)), true_values.shape)
        ax.scatter(
            true_values,
            estimates,
            s=7,
            color=get_color(index),
            alpha=0.5,
            linewidths=0,
            label=_format_estimator_label(estimator),
        )
    limits = [true_values.min(), true_values.max()]
    ax.plot(limits, limits, "--", color=DARK_GRAY, linewidth=1, label="no error")
    label_axes(ax, f"true {first_estimator.target}", "estimate", 3)


def _draw_sampling_distribution(estimators: Sequence[Estimator], at: Any, ax: Axes) -> None:
    sampling_model = estimators[0].experiment.get_sampling_model(fixed_values=estimators[0].validate_fixed_values(at))
    datasets, true_values = sampling_model.simulate_datasets(
        max(min(DRAW_COUNT // 2, MAX_SIMULATED_ELEMENTS // sampling_model.dataset_size), 1)
    )
    errors = np.array(
        [
            estimator.compute_estimates(_unflatten_datasets(estimator, datasets)) - true_values[:, 0]
            for estimator in estimators
        ]
    )
    for index, (estimator, estimator_errors) in enumerate(zip(estimators, errors)):
        style: Any = {"color": get_color(index), "linestyle": LINE_STYLES[index % 4], "linewidth": 1.5}
        ax.hist(
            estimator_errors,
            compute_bin_edges(errors),
            histtype="step",
            label=_format_estimator_label(estimator),
            **style,
        )
    ax.axvline(0, color=DARK_GRAY, linewidth=0.8)
    label_axes(ax, f"estimate minus {estimators[0].target}", f"draws, of {len(datasets):,}", 3)


def _draw_conditional_mse(estimators: Sequence[Estimator], ax: Axes) -> None:
    _draw_against_observation(estimators, ax, Estimator.conditional_mse)
    ax.set_ylim(0, 1.05 * ax.get_ylim()[1])
    label_axes(ax, estimators[0].given[0], "conditional mean squared error", 3)


def _draw_mse_by_sample_size(estimators: Sequence[Estimator], at: Any, row_counts: Sequence[int], ax: Axes) -> None:
    def compute_mse(estimator: Estimator) -> Array:
        return _evaluate_where_defined(
            lambda sizes: [np.sum(estimator.mse(at, int(size))) for size in sizes], np.array(row_counts)
        )

    _draw_estimator_curves(ax, estimators, np.array(row_counts), True, compute_mse)
    values = np.concatenate([line.get_ydata() for line in ax.lines])
    if not np.isfinite(values).any():
        estimators[0].mse(at, row_counts[0])  # raises the error that made every value NaN
    ax.set(xscale="log", yscale="log" if (values > 0).any() else "linear")
    ax.set_xticks(row_counts, [f"{count:,}" for count in row_counts])
    ax.set_xticks([], minor=True)
    label_axes(ax, "rows", "mean squared error" + (", summed" if estimators[0].shape else ""), 3)


def build_hypothesis_charts(test: HypothesisTest) -> Iterator[Chart]:
    """Yield the decision regions, and the ROC curve for two hypotheses or the confusion matrix for more."""
    if test.statistic:
        caption = (
            f"The distribution of {test.statistic} under each hypothesis, weighted by its prior; shading is the choice."
        )
        yield Chart("regions", caption, partial(_draw_decision_regions, test))
    if len(test.values) == 2:
        yield Chart(
            "roc", "ROC curve: the best detection rate at each false-alarm rate.", partial(_draw_roc_curve, test)
        )
    else:
        yield Chart(
            "confusion",
            "The probability of each decision, given the true hypothesis.",
            partial(_draw_confusion_matrix, test),
        )


def _draw_decision_regions(test: HypothesisTest, ax: Axes) -> None:
    """Draw the prior-weighted density of the statistic under each hypothesis, shaded by the decision."""
    sampling_model = test.sampling_model
    regions = test.regions
    grid, is_discrete = _choose_grid(sampling_model.simulate_datasets(5 * DRAW_COUNT)[0][:, 0], 0.0005)
    thresholds = np.array(test.thresholds, float)
    if is_discrete:  # a discrete threshold is the last value before the decision changes
        thresholds += np.diff(grid).min(initial=1) / 2
    else:
        nearby_thresholds = thresholds[np.abs(thresholds - grid.mean()) < 1.5 * np.ptp(grid)]
        margin = 0.05 * np.ptp(grid)
        grid = np.linspace(
            nearby_thresholds.min(initial=grid[0]) - margin,
            nearby_thresholds.max(initial=grid[-1]) + margin,
            2 * GRID_POINT_COUNT,
        )
    batch_posterior = BatchPosterior(sampling_model, grid[:, None])
    joint_densities = np.nan_to_num(
        batch_posterior.compute_probabilities(test.hypothesis_codes) * np.exp(batch_posterior.log_evidence)[:, None]
    )
    for index, value in enumerate(test.values):
        label = (
            format_plot_label(f" {test.hypothesis} = {format_label(value)}", 26)
            if index < MAX_LEGEND_HYPOTHESES
            else None
        )
        style = "-" if not is_discrete or len(grid) > 60 else "o-" if len(grid) > 8 else "o"
        ax.plot(
            grid,
            joint_densities[:, index],
            style,
            markersize=3 if "-" in style else 7,
            color=get_color(index),
            label=label,
        )
    ax.margins(x=0.4 / len(grid) if is_discrete else 0)
    low, high = ax.get_xlim()
    edges = np.r_[low, thresholds.clip(low, high), high]
    y_max = 1.22 * joint_densities.max()
    for region, start, end in zip(regions, edges, edges[1:]):
        color = get_color(test.values.index(region.decision))
        ax.axvspan(start, end, color=color, alpha=0.12, linewidth=0)
        if (max_label_length := int(50 * (end - start) / (high - low))) > 3:
            text = format_label(region.decision)
            text = f"choose {text}" if len(text) + 7 <= max_label_length else text
            ax.text(
                (start + end) / 2,
                0.97 * y_max,
                format_plot_label(text, max_label_length),
                ha="center",
                va="top",
                fontsize="small",
            )
    for threshold in thresholds[(thresholds > low) & (thresholds < high)]:
        ax.axvline(threshold, color=DARK_GRAY, linewidth=0.8)
    if 0 < len(thresholds) <= 3:
        threshold_text = ", ".join(format_short_number(threshold, np.ptp(grid)) for threshold in test.thresholds)
        ax.plot(
            [], [], color=DARK_GRAY, linewidth=0.8, label=f"changes {'after' if is_discrete else 'at'} {threshold_text}"
        )
    if outcomes := None if sampling_model.uses_statistics else test.experiment.outcomes[test.given[0]]:
        ax.set_xticks(range(len(outcomes)), [format_plot_label(outcome, 14) for outcome in outcomes])
    elif is_discrete:
        ax.xaxis.set_major_locator(MaxNLocator(integer=not (grid % 1).any()))
    ax.set(xlim=(low, high), ylim=(0, y_max))
    label_axes(ax, test.statistic or "", "prior × " + ("probability" if is_discrete else "density"))


def _draw_roc_curve(test: HypothesisTest, ax: Axes) -> None:
    ax.plot(*test.roc(), color=BLUE, label="likelihood-ratio tests")
    ax.plot([0, 1], [0, 1], ":", color=GRAY, label="guessing")
    with suppress(PosterioriError):
        false_alarm_rate, detection_rate = test.confusion[:, 1]
        detection_text = format_short_number(detection_rate, 1 - detection_rate)
        label = f"this test: {format_short_number(false_alarm_rate)}, {detection_text}"
        ax.plot(false_alarm_rate, detection_rate, "o", color=ORANGE, label=label, clip_on=False)
    ax.set(xlim=(-0.01, 1), ylim=(0, 1.01))
    label_axes(ax, f"false alarms (choosing {format_label(test.values[1])} wrongly)", "detections")


def _draw_confusion_matrix(test: HypothesisTest, ax: Axes) -> None:
    matrix = test.confusion
    ax.imshow(matrix, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), probability in np.ndenumerate(matrix) if len(matrix) <= MAX_ANNOTATED_HYPOTHESES else ():
        ax.text(
            column,
            row,
            f"{probability:.2f}",
            ha="center",
            va="center",
            color="white" if probability > 0.6 else DARK_GRAY,
        )
    if len(matrix) <= MAX_LABELED_HYPOTHESES:
        label_rows(ax, test.values)
        ax.set_xticks(
            range(len(matrix)), [format_plot_label(value, 48 // len(matrix)) for value in test.values], fontsize="small"
        )
    label_axes(ax, "choice", f"true {test.hypothesis}")
