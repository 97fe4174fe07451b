"""Inference of the row plate to which a statement belongs, when its own expression does not determine one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from posteriori.compiler.graph.plates import Plate
from posteriori.modeling.notation.parser import Statement

if TYPE_CHECKING:
    from posteriori.modeling.translation.translator import Translator


def infer_row_plate(translator: Translator, name: str) -> Plate | None:
    """Return the row plate of the observations that depend on `name`, or else that of the columns it uses."""
    layouts, parsed_model = translator.binding.layouts, translator.parsed_model
    candidates = [
        column
        for column in layouts
        if column in parsed_model.statements and name in parsed_model.find_ancestors([column])
    ]
    if not candidates:
        ancestors = parsed_model.find_ancestors([name])
        candidates = [column for column in layouts if column in ancestors]
    if parsed_model.is_recursive:
        candidates += layouts  # a recurrence has rows even if it uses no column
    return next((layouts[column].plate for column in candidates if is_row_column(translator, column)), None)


def is_row_column(translator: Translator, name: str) -> bool:
    """Return True if the input `name` has one value for each row of a table.

    The transition or covariance matrix of a vector recurrence does not: its rows are not time steps.
    """
    layout, parsed_model = translator.binding.layouts[name], translator.parsed_model
    if not layout.plate or len(layout.shape) != 1 or not parsed_model.is_recursive:
        return bool(layout.plate)
    calls = [parsed_model.statements[variable_name].expression for variable_name in parsed_model.multivariate_names]
    matrices = [product.args[0] for call in calls for product in call.walk() if product.kind == "@"]
    matrices += [call.args[-1] for call in calls if call.value == "MultivariateNormal" and call.args]
    is_used_as_matrix = any(matrix.kind == "name" and matrix.value == name for matrix in matrices)
    return not (is_used_as_matrix and translator.binding.has_length(layout.plate, layout.shape[0]))


def find_observed_plate(translator: Translator, statement: Statement | None) -> Plate | None:
    """Return the row plate of the observations, preferring those that depend on `statement`."""
    layouts, parsed_model = translator.binding.layouts, translator.parsed_model
    observed_names = [name for name in layouts if name in parsed_model.statements]
    if not observed_names:
        return infer_row_plate(translator, statement.name) if statement else None
    descendants = [
        name for name in observed_names if statement and statement.name in parsed_model.find_ancestors([name])
    ]
    return next(filter(None, (layouts[name].plate for name in descendants or observed_names)), None)
