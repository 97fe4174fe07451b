"""Bind new rows for prediction, and check that they are consistent with the fitted data."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from posteriori.compiler.runtime.program import DataContext
from posteriori.data import read
from posteriori.errors import DataError
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.columns import BoundColumn, select_columns
from posteriori.modeling.notation.symbol_table import ParsedModel
from posteriori.utils.arrays import Array

# The relative tolerance between a group-level predictor in new rows and its fitted value, which allows for rounding to
# single precision.
LEVEL_VALUE_RTOL = 1e-6


def make_columns(values: Mapping[str, Any]) -> dict[str, BoundColumn]:
    """Return a `BoundColumn` for each array or scalar in `values`."""
    table = read(values)
    return {name: BoundColumn(name, table) for name in values}


def require_unchanged(
    old_columns: Mapping[str, BoundColumn], new_columns: Mapping[str, BoundColumn], fixed_names: Collection[str]
) -> None:
    """Raise DataError if one of `fixed_names` has different values in `old_columns` and `new_columns`."""
    for name in fixed_names:
        if name in new_columns and not np.array_equal(old_columns[name].copy_values(), new_columns[name].copy_values()):
            fix = f"Leave {name} out, or refit the model with its new value."
            raise DataError(f"{name} is used by a prior, so it cannot change after the fit", fix=fix)


def filter_constant_names(binding: Binding, names: Collection[str]) -> list[str]:
    """Return those of `names` that the plan uses as scalars or vectors, rather than as one value per row."""
    return [name for name in names if not binding.layouts[name].plate or name not in binding.row_names]


def bind_prediction_data(
    parsed_model: ParsedModel,
    fitted: Binding,
    fitted_data: DataContext,
    source: Any,
    constants: Mapping[str, Any],
    requested_names: Collection[str],
    fixed_names: Collection[str],
) -> Binding:
    """Return the binding of the new rows in `source`, for predicting `requested_names`.

    Raise DataError if there are no rows, or if they set a latent variable, change one of `fixed_names` (the inputs of
    the priors), or change a predictor of a fitted level.
    """
    table = read(source, constants)
    query_inputs = {name: name for name in requested_names if name not in parsed_model.names and name in table.names}
    selection = select_columns(parsed_model, table, constants, query_inputs, False, requires_observations=False)
    columns = fitted.last_scalar_values | selection.columns
    if empty_names := [name for name, column in columns.items() if column.shape[:1] == (0,)]:
        raise DataError(f"{empty_names[0]} has no rows, so there is nothing to predict")
    require_unchanged(fitted.columns, columns, filter_constant_names(fitted, fixed_names))
    for name in columns:
        if name in parsed_model.statements and name not in fitted.layouts and name not in requested_names:
            raise DataError(f"{name} is a latent variable of the model, so new rows cannot set it", fix="Omit it.")
    skipped_names = {
        *filter_constant_names(fitted, fixed_names),
        *(name for name in requested_names if name in parsed_model.statements),
    }
    binding = Binding(
        {name: column for name, column in columns.items() if name not in skipped_names},
        fitted=fitted,
        fitted_data=fitted_data,
    )
    binding.unused_names = table.names
    for name in parsed_model.find_ancestors(requested_names) & parsed_model.statements.keys():
        _check_level_predictors(parsed_model, name, fitted, binding)
    binding.detach()
    return binding


def _check_level_predictors(
    parsed_model: ParsedModel, variable_name: str, fitted: Binding, new_binding: Binding
) -> None:
    """Raise DataError if a group-level predictor in a new row differs from its value for that level in the fit."""
    axes = [axis.value for axis in parsed_model.statements[variable_name].axes if axis.value in fitted.columns]
    factor = tuple((axis,) for axis in axes)
    if (
        factor not in fitted.factors.values()
        or not all(axis in new_binding.columns for axis in axes)
        or not new_binding.value_count
    ):
        return
    level_index = tuple((True, axis) for axis in axes)
    for name in sorted(
        parsed_model.find_ancestors([variable_name]).difference(axes)
        & new_binding.columns.keys()
        & fitted.columns.keys()
    ):
        fitted_column, new_column = fitted.columns[name], new_binding.columns[name]
        if (
            fitted_column.shape[:1] != fitted.columns[axes[0]].shape
            or fitted_column.shape[1:] != new_column.shape[1:]
            or new_column.has_missing
        ):
            continue
        if len({new_binding.columns[column_name].shape[:1] for column_name in (name, *axes)} - {()}) > 1:
            continue  # the translator reports which columns differ in length
        levels = fitted.get_levels(factor)
        fitted_codes = fitted.load_level_codes(factor, level_index).ravel().astype(np.intp)
        level_rows = np.zeros(len(levels), np.intp)
        level_rows[fitted_codes] = np.arange(len(fitted_codes))
        codes = new_binding.load_fitted_codes(factor, level_index).ravel().astype(np.intp)
        fitted_values, new_values = (
            _get_comparable_values(column, name in parsed_model.index_columns) for column in (fitted_column, new_column)
        )
        is_text = object in (fitted_values.dtype, new_values.dtype)
        is_equal = (
            fitted_values[level_rows[codes]] == new_values
            if is_text
            else np.isclose(fitted_values[level_rows[codes]], new_values, rtol=LEVEL_VALUE_RTOL, atol=0)
        )
        is_changed = (codes >= 0) & ~is_equal.all(1)
        if is_changed.any():
            row_index = int(is_changed.argmax())
            code = codes[row_index % len(codes)]
            factor_name = ", ".join(axes)
            fitted_text, new_text = (
                ", ".join(map(str, values))
                for values in (fitted_values[level_rows[code]], new_values[row_index % len(new_values)])
            )
            raise DataError(
                f"{factor_name} {levels[code]!r} was fitted with {name} {fitted_text}, "
                f"but new row {row_index + 1} gives it {name} {new_text}",
                fix=f"Correct {name}; or, if this is another {factor_name}, give it a distinct label.",
            )


def _get_comparable_values(column: BoundColumn, as_labels: bool) -> Array:
    """Return the values of `column` with shape (row_count, element_count), as strings if they are labels."""
    values = column.copy_values()
    if as_labels or values.dtype == object:
        values = np.array([*map(str, column.labels.levels), ""], object)[column.labels.codes, ...]
    return values.reshape(len(values) if values.ndim else 1, math.prod(values.shape[1:]))
