"""Expansion of frequency weights into repeated rows, for models in which each occurrence has a latent variable."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from posteriori.compiler.graph.plates import Plate
from posteriori.errors import DataError, PosterioriError
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.prediction import make_columns
from posteriori.modeling.notation.symbol_table import ParsedModel

# The maximum number of rows after expansion, which bounds the memory of a fit that has a latent variable for each.
MAX_REPEATED_ROW_COUNT = 5_000_000


class RepeatedRowsBinding(Binding):
    """A binding whose frequency weights are all 1, so that its plan has none.

    It keeps the column of weights, so that an update can append rows that have other weights.
    """

    @property
    def signature(self) -> Hashable:
        return super().signature, RepeatedRowsBinding

    def has_counts(self, plate: Plate | None) -> bool:
        return False


def find_invalid_counts(binding: Binding, counts_column: str) -> dict[int, PosterioriError]:
    """Return an error for each batch element that has a negative or fractional frequency weight."""
    column, plate = binding.columns[counts_column], binding.layouts[counts_column].plate
    counts = binding.load_column(counts_column)
    if len(column.shape) > 1:
        raise DataError(f"{column.name} must be one column to be used as counts")
    is_invalid = np.broadcast_to((counts < 0) | (counts % 1 != 0), (len(counts), 1, binding.data.batch_size))
    errors: dict[int, PosterioriError] = {}
    for row, _, batch_index in np.argwhere(is_invalid)[::-1]:  # in reverse, so that the first row's error remains
        value = counts[row, 0, batch_index % counts.shape[-1]]
        location = f" in {binding.format_location(plate, row, batch_index)}" if plate else ""
        cause = f"{column.name} is {value:g}{location}, but counts must be non-negative integers"
        errors[int(batch_index)] = DataError(cause)
    return errors


def repeat_rows(binding: Binding) -> RepeatedRowsBinding:
    """Return the data of `binding` with each row repeated as often as its frequency weight specifies."""
    counts_column = binding.counts_column
    assert counts_column
    if errors := find_invalid_counts(binding, counts_column):
        raise errors[0]
    counts = binding.columns[counts_column].numbers
    if counts.sum() > MAX_REPEATED_ROW_COUNT:
        raise DataError(
            f"each counted row has its own latent variable, and {counts_column} sums to {counts.sum():,.0f}, "
            f"which exceeds the limit of {MAX_REPEATED_ROW_COUNT:,}",
            fix="Write the marginal distribution of the observations, without the latent variable of each row.",
        )
    row_indices = np.repeat(np.arange(len(counts)), counts.astype(np.intp))
    columns = {
        name: column.select_rows(row_indices) if column.shape[:1] == counts.shape else column
        for name, column in binding.columns.items()
    }
    columns |= make_columns({counts_column: np.ones(len(row_indices))})
    repeated = RepeatedRowsBinding(columns, counts_column, binding.frozen_aggregates)
    repeated.unused_names, repeated.last_scalar_values = binding.unused_names, binding.last_scalar_values
    return repeated


def can_repeat_rows(binding: Binding, parsed_model: ParsedModel) -> bool:
    """Return True if `binding` is one data set with a column of frequency weights that the model does not read."""
    if not binding.counts_column or binding.counts_column in parsed_model.names or binding.batch:
        return False
    plate = binding.layouts[binding.counts_column].plate
    return plate is not None and binding.has_rows and binding.has_counts(plate)
