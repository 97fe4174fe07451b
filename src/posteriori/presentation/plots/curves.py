"""Plots of a fitted curve or a latent state over the data. Credible bands are quantiles of posterior draws."""

from __future__ import annotations

from datetime import date
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from posteriori.compiler.graph.analysis import extract_affine_form
from posteriori.compiler.graph.node import substitute, walk_graph
from posteriori.compiler.graph.plates import is_row_plate
from posteriori.data import read
from posteriori.errors import PosterioriError
from posteriori.inference.posterior.posterior import Posterior
from posteriori.inference.queries.marginal import Marginal
from posteriori.modeling.notation.parser import parse_expression
from posteriori.modeling.notation.symbol_table import find_names
from posteriori.presentation.formatting import format_label
from posteriori.presentation.plots.chart import (
    BLUE,
    DARK_GRAY,
    GRAY,
    ORANGE,
    PALETTE,
    Chart,
    format_plot_label,
    get_color,
    label_axes,
    sample_for_plot,
)
from posteriori.utils.arrays import Array

ROW_AXIS = "row"
BAND_PROBABILITIES = [0.025, 0.5, 0.975]
# Number of predictor values at which a fitted curve is evaluated.
GRID_POINT_COUNT = 61
# Most data points in a scatter plot; a larger data set is subsampled.
MAX_SCATTER_POINTS = 5000
# Most rows in an observed-against-fitted plot, where each has an interval; more are subsampled.
MAX_FITTED_ROWS = 400
# Fewest posterior draws for a credible band; enough for the 2.5% and 97.5% quantiles.
MIN_DRAW_COUNT = 400
# Most posterior draws for any band other than the predictive band of a curve.
REDUCED_DRAW_COUNT = 4000
# Most posterior draws for the predictive band of a curve; trades smoothness for time.
MAX_DRAW_COUNT = 12_000
# Upper limit on draws times rows for one band; bounds memory.
MAX_DRAWN_ELEMENTS = 4_000_000
MILLISECONDS_PER_DAY = 86_400_000  # date columns are stored as days since 1970
# Most scatter points drawn as vector graphics; more are rasterized to limit the file size.
MAX_VECTOR_POINTS = 300


def is_scalar_per_row(posterior: Posterior, text: str) -> bool:
    return is_row_plate(posterior[text].node.plate) and len(posterior[text].shape) == 1


def find_predictors(posterior: Posterior, text: str) -> list[str]:
    """Return the names of the per-row data columns that the expression `text` depends on."""
    parsed_model = posterior.planner.parsed_model
    binding = posterior.binding
    names = set(find_names(parse_expression(posterior.quote_name(text))))
    direct_dependencies = (
        {**parsed_model.dependencies, **parsed_model.uncensored_dependencies}.get(name, [name]) for name in names
    )
    ancestors = parsed_model.find_ancestors(
        (dependency for dependencies in direct_dependencies for dependency in dependencies), stop=posterior.observed
    )
    return [name for name in binding.columns if name in ancestors and name in binding.row_names]


def is_numeric_column(posterior: Posterior, name: str) -> bool:
    """Return whether a column has one number or date per row and is not used as a factor."""
    parsed_model = posterior.planner.parsed_model
    column = posterior.binding.columns[name]
    index_names = {
        subexpression.value
        for statement in parsed_model.statements.values()
        for axis in statement.axes
        for subexpression in axis.walk()
    }
    return (
        len(column.shape) == 1
        and (column.has_dates or column.copy_values().dtype != object)
        and name not in index_names
    )


def build_curve_chart(posterior: Posterior, text: str, against: Any, new: Any = None) -> Chart:
    """Return a panel of `text` against its only numeric predictor, by row index, or as observed against fitted.

    `against` is a column name, `ROW_AXIS`, or one coordinate per row, such as a date. A curve also shows the
    predictions for the rows of `new`.
    """
    binding = posterior.binding
    if not binding.has_rows:
        raise PosterioriError("only sufficient statistics were stored, so there are no data to draw a curve over")
    axis_names = [ROW_AXIS, *(name for name in binding.columns if is_numeric_column(posterior, name))]
    is_name_or_none = isinstance(against, str | None)
    if isinstance(against, str) and against not in axis_names:
        fix = f"Name one of {', '.join(axis_names)}; or give the values themselves, one for each row."
        raise PosterioriError(f"against is {against!r}, which is not a numeric column of the model", fix=fix)
    if not (is_numeric_column if text in posterior.observed else is_scalar_per_row)(posterior, text):
        raise PosterioriError(f"{text} is not a scalar for each row, so it cannot be plotted as a curve")
    predictor_names = find_predictors(posterior, text)
    numeric_names = [name for name in predictor_names if is_numeric_column(posterior, name)]
    factor_names = [name for name in predictor_names if name not in numeric_names]
    levels = [binding.columns[name].labels.levels for name in factor_names if len(binding.columns[name].shape) == 1]
    has_single_numeric_predictor = (
        len(numeric_names) == 1 and len(factor_names) == len(levels) <= 1 and sum(map(len, levels)) <= len(PALETTE)
    )
    if (
        has_single_numeric_predictor
        and is_name_or_none
        and against in (None, numeric_names[0])
        and not has_hidden_states(posterior, text)
    ):
        caption = f"{text} against {numeric_names[0]}, with central 95% bands."
        return Chart(
            text,
            caption,
            partial(_draw_curve, posterior, text, numeric_names[0], factor_names[0] if factor_names else None, new),
        )
    if text not in posterior.observed:
        caption = f"{text} by row, with its credible band."
        return Chart(text, caption, partial(_draw_latent_state, posterior, posterior[text], against))
    if has_hidden_states(posterior, text):  # predictions for new rows would have different latent states
        caption = f"The mean of {text} by row, with its credible band."
        return Chart(
            text, caption, partial(_draw_latent_state, posterior, _build_row_mean_marginal(posterior, text), against)
        )
    return Chart(
        text,
        f"The observed {text}, with its posterior predictive intervals.",
        partial(_draw_observed_against_fitted, posterior, text, against),
    )


def has_hidden_states(posterior: Posterior, text: str) -> bool:
    """Return whether `text` depends on a per-row latent variable or on earlier rows."""
    parsed_model = posterior.planner.parsed_model
    values = posterior.plan.translator.values
    ancestors = parsed_model.find_ancestors(find_names(parse_expression(posterior.quote_name(text))))
    subexpressions = [
        subexpression
        for name in ancestors & parsed_model.statements.keys()
        for subexpression in parsed_model.statements[name].expression.walk()
    ]
    has_lag = any(
        subexpression.kind == "call" and subexpression.value in ("prev", "cumsum") for subexpression in subexpressions
    )
    nodes = [
        node
        for observation in posterior.plan.translator.observations
        if observation.name == text
        for node in observation.nodes
    ]
    nodes += [values[name] for name in ancestors & values.keys()]
    has_row_aligned_vector = any(
        node.op == "to_rows" and node.placeholders and is_row_plate(node.plate) for node in walk_graph(nodes)
    )
    return (
        has_lag
        or has_row_aligned_vector
        or any(name in ancestors and is_row_plate(values[name].plate) for name in posterior.unknowns)
    )


def _build_row_mean_marginal(posterior: Posterior, name: str) -> Marginal:
    """Return the marginal of the conditional mean of the observed variable `name` at each fitted row."""
    distribution = next(
        observation.distribution for observation in posterior.plan.translator.observations if observation.name == name
    )
    mean = (
        distribution.expectation()
        if distribution and posterior.planner.parsed_model.statements[name].kind == "~"
        else None
    )
    if mean is None or not mean.plate or not mean.placeholders:
        raise PosterioriError(f"{name} has no conditional mean to plot by row", fix="Plot its latent state instead.")
    return Marginal(posterior.state, mean, name, None, None)


def _compute_band(marginal: Marginal, max_draw_count: int = MAX_DRAW_COUNT) -> Array:
    """Return the quantiles at `BAND_PROBABILITIES`, with shape (3, row_count)."""
    row_count = marginal.shape[0] if marginal.shape else 1
    draws = sample_for_plot(marginal, int(np.clip(MAX_DRAWN_ELEMENTS // row_count, MIN_DRAW_COUNT, max_draw_count)))
    return np.quantile(draws.reshape(len(draws), -1), BAND_PROBABILITIES, axis=0, method="inverted_cdf")


def _build_predictive_mean(prediction: Marginal) -> Marginal | None:
    """Return the conditional mean of a prediction, or None unless its noise enters linearly and has a mean."""
    node = prediction.node
    noise_means = {
        variable.node: variable.distribution.expectation()
        for variable in prediction.state.predictive_variables
        if variable.node in node.placeholders
    }
    defined_means = {
        noise_node: mean
        for noise_node, mean in noise_means.items()
        if mean is not None and not np.isnan(mean.bounds[0])
    }
    if (
        not noise_means
        or len(defined_means) < len(noise_means)
        or extract_affine_form(node, list(defined_means), by_row=True) is None
    ):
        return None
    return Marginal(prediction.state, substitute(node, defined_means), prediction.text, None, None)


def find_observed_column(posterior: Posterior, text: str) -> str | None:
    """Return the observed column that is `text` itself or `text` plus noise, or None if there is none."""
    values = posterior.plan.translator.values
    observations = posterior.plan.translator.observations
    if text in posterior.observed:
        return text if is_numeric_column(posterior, text) else None
    for observation in observations if text in values else ():
        statement = posterior.planner.parsed_model.statements.get(observation.name)
        if (
            statement
            and observation.distribution
            and observation.name in posterior.observed
            and is_numeric_column(posterior, observation.name)
        ):
            location = observation.distribution.parameters.get("loc") or observation.distribution.expectation()
            terms = statement.expression.args if statement.expression.kind == "+" else ()
            if location is values[text] or any(term.kind == "name" and term.value == text for term in terms):
                return observation.name
    return None


def _draw_data_points(ax: Axes, x: Array, y: Array, color: str, label: str | None) -> None:
    """Draw a scatter plot, with smaller and more transparent markers for more points."""
    if len(x) > MAX_SCATTER_POINTS:
        label = label and f"{label} ({MAX_SCATTER_POINTS:,} of {len(x):,})"
        indices = np.random.default_rng(0).choice(len(x), MAX_SCATTER_POINTS, replace=False)
        x = x[indices]
        y = y[indices]
    size = np.clip(1500 / max(len(x), 1), 3, 14)
    alpha = np.clip(150 / max(len(x), 1), 0.25, 0.85)
    ax.scatter(
        x,
        y,
        s=size,
        color=color,
        alpha=alpha,
        linewidths=0,
        label=label,
        zorder=2,
        rasterized=len(x) > MAX_VECTOR_POINTS,
    )


def _get_data_label(posterior: Posterior, name: str) -> str:
    return "data, some censored" if name in posterior.planner.parsed_model.uncensored_dependencies else "data"


def _predict_on_grid(
    posterior: Posterior, text: str, against: str, factor_levels: dict[str, Any], new_values: Array
) -> tuple[Array, Marginal]:
    """Return a grid over the column `against` and the prediction on it.

    If the model rejects fractional values, as for a count, the grid is rounded to integers.
    """

    def predict_at(grid: Array) -> tuple[Array, Marginal]:
        return grid, posterior.predict(
            text, {against: grid} | {name: [label] * len(grid) for name, label in factor_levels.items()}
        )

    x = np.r_[posterior.binding.columns[against].numbers, new_values]
    grid = np.linspace(np.nanmin(x), np.nanmax(x), GRID_POINT_COUNT)
    try:
        return predict_at(grid)
    except PosterioriError:
        if (x % 1 > 0).any():
            raise
        return predict_at(np.unique(grid.round()))


def _to_axis_values(posterior: Posterior, name: str, values: Array) -> Array:
    """Convert `values` to dates if the column `name` holds dates."""
    if not posterior.binding.columns[name].has_dates:
        return values
    return np.asarray(np.round(values * MILLISECONDS_PER_DAY).astype("m8[ms]") + np.datetime64("1970-01-01"))


def _draw_predictions(prediction: Marginal, x: Array, ax: Axes) -> None:
    lower, center, upper = np.broadcast_to(_compute_band(prediction, REDUCED_DRAW_COUNT), (3, len(x)))
    ax.vlines(x, lower, upper, GRAY if len(x) > GRID_POINT_COUNT else DARK_GRAY, linewidth=1, zorder=4)
    ax.plot(x, center, "D", color=ORANGE, markeredgecolor=DARK_GRAY, markersize=5, label="predicted, 95%", zorder=5)


def _draw_curve(posterior: Posterior, text: str, against: str, factor_name: str | None, new: Any, ax: Axes) -> None:
    """Draw the data, the fitted curve and its bands, in one color per level of `factor_name`."""
    columns = posterior.binding.columns
    observed_name = find_observed_column(posterior, text)
    x = _to_axis_values(posterior, against, columns[against].numbers)
    codes, levels = columns[factor_name].labels if factor_name else (np.zeros(len(x)), [None])
    new_values = np.empty(0)
    if new is not None and (table := read(new)).find_name(against):
        new_values = np.atleast_1d(table.numbers(against))
    for code, level in enumerate(levels):
        level_mask = codes == code
        color = get_color(code)
        grid, prediction = _predict_on_grid(
            posterior, text, against, {factor_name: level} if factor_name else {}, new_values
        )
        mean = _build_predictive_mean(prediction)
        predictive_band = np.broadcast_to(_compute_band(prediction), (3, len(grid)))
        mean_band = (
            np.broadcast_to(_compute_band(mean, REDUCED_DRAW_COUNT), predictive_band.shape) if mean else predictive_band
        )
        has_mean = mean is not None and np.isfinite(mean_band).all()
        (lower, center, upper), center_label = (mean_band, "mean") if has_mean else (predictive_band, "median")
        grid = _to_axis_values(posterior, against, grid)
        if observed_name:
            _draw_data_points(
                ax,
                x[level_mask],
                columns[observed_name].numbers[level_mask],
                color if factor_name else DARK_GRAY,
                None if factor_name else _get_data_label(posterior, observed_name),
            )
        ax.plot(
            grid,
            center,
            color=color,
            label=format_plot_label(f" {factor_name} = {format_label(level)}", 26) if factor_name else center_label,
        )
        band_label = "95% for the mean" if has_mean else "95% for a new row" if text in posterior.observed else "95%"
        ax.fill_between(
            grid, lower, upper, color=color, alpha=0.25, linewidth=0, label=None if factor_name else band_label
        )
        if has_mean and not factor_name and not (prediction.is_discrete and np.ptp(predictive_band) <= 1):
            step: Any = "mid" if prediction.is_discrete else None
            ax.fill_between(
                grid,
                predictive_band[0],
                predictive_band[2],
                color=color,
                alpha=0.1,
                linewidth=0,
                step=step,
                label="95% for a new row",
            )
    if len(new_values):
        _draw_predictions(posterior.predict(text, new), _to_axis_values(posterior, against, new_values), ax)
    label_axes(ax, against, text, 3 if factor_name else 2)


def _resolve_row_coordinates(posterior: Posterior, against: Any, row_count: int) -> tuple[Array, str]:
    """Return the horizontal coordinate of each row and the axis label."""
    if not isinstance(against, str):
        coordinates = np.asarray(against)
        name = str(getattr(against, "name", None) or "")
    else:
        coordinates = np.arange(1, row_count + 1)
        name = against
        if against != ROW_AXIS:
            coordinates = _to_axis_values(posterior, against, posterior.binding.columns[against].numbers)
    if coordinates.shape != (row_count,) or (
        coordinates.dtype.kind not in "fiuM" and not isinstance(coordinates[0], date)
    ):
        raise PosterioriError(
            f"against must have a number or a date for each of the {row_count:,} rows that are plotted"
        )
    return coordinates, name


def _draw_latent_state(posterior: Posterior, marginal: Marginal, against: Any, ax: Axes) -> None:
    """Draw a per-row marginal and its band, over the data if an observed column is on the same scale."""
    text = marginal.text
    observed_name = find_observed_column(posterior, marginal.text)
    x, axis_label = _resolve_row_coordinates(posterior, ROW_AXIS if against is None else against, marginal.shape[0])
    order = np.argsort(x, kind="stable")[:: len(x) // MAX_SCATTER_POINTS + 1]
    if len(x) * MIN_DRAW_COUNT > MAX_DRAWN_ELEMENTS:  # too many rows to sample, so use moments
        band = marginal.mean() + np.outer([-2, 0, 2], marginal.std())
        labels = ("mean", "2 sds")
    else:
        band = _compute_band(marginal, REDUCED_DRAW_COUNT)
        labels = ("mean", "95% for the mean") if text == observed_name else ("median", "95%")
    lower, center, upper = band[:, order]
    if observed_name:
        _draw_data_points(
            ax,
            x,
            posterior.binding.columns[observed_name].numbers,
            DARK_GRAY,
            _get_data_label(posterior, observed_name),
        )
    ax.plot(x[order], center, color=BLUE, linewidth=1.3, label=labels[0], zorder=3)
    ax.fill_between(x[order], lower, upper, color=BLUE, alpha=0.25, linewidth=0, label=labels[1])
    label_axes(ax, axis_label, text, 3)


def _draw_observed_against_fitted(posterior: Posterior, text: str, against: Any, ax: Axes) -> None:
    """Draw observed values with predictive intervals, against the fitted values or the coordinates `against`."""
    columns = posterior.binding.columns
    y = columns[text].numbers
    row_indices = np.flatnonzero(~np.isnan(y))
    label = _get_data_label(posterior, text) + (
        f" ({MAX_FITTED_ROWS} of {len(row_indices):,})" if len(row_indices) > MAX_FITTED_ROWS else ""
    )
    row_indices = np.sort(np.random.default_rng(0).permutation(row_indices)[:MAX_FITTED_ROWS])
    predictors = [predictor for predictor in find_predictors(posterior, text) if columns[predictor].shape[0] == len(y)]
    new: dict[str, Any] = {predictor: columns[predictor].copy_values()[row_indices] for predictor in predictors}
    prediction = posterior.predict(text, new)
    lower, center, upper = np.broadcast_to(_compute_band(prediction, REDUCED_DRAW_COUNT), (3, len(row_indices)))
    mean = _build_predictive_mean(prediction)
    if mean and np.isfinite(fitted_mean := _compute_band(mean, REDUCED_DRAW_COUNT)[1]).all():
        center = np.broadcast_to(fitted_mean, center.shape)
    x, axis_label = (
        (center, f"fitted {text}") if against is None else _resolve_row_coordinates(posterior, against, len(y))
    )
    x = x if against is None else x[row_indices]
    _draw_data_points(ax, x, y[row_indices], DARK_GRAY, label)
    ax.vlines(x, lower, upper, BLUE, alpha=np.clip(15 / len(x), 0.1, 0.4), label="95% for a new row", zorder=1)
    if against is None:
        ax.plot([x.min(), x.max()], [x.min(), x.max()], "--", color=GRAY, linewidth=1)
    else:
        ax.plot(x, center, "_", color=BLUE, label="fitted")
    label_axes(ax, axis_label, text)
