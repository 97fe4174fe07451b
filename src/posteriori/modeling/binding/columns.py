"""Select the columns that a model uses from a table, and check their names for typos."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from posteriori.data import Labels, Table, read
from posteriori.data.cell_values import EXACT_INTEGER_LIMIT
from posteriori.data.column_storage import is_missing
from posteriori.errors import DataError, find_closest_name, suggest_name
from posteriori.modeling.notation.symbol_table import ROW, ParsedModel
from posteriori.utils.arrays import Array

# The keywords of `Model.posterior` that are not constants of the model.
FIT_OPTION_NAMES = ("by", "counts", "drop_blank_rows", "tolerance", "time_limit", "seed", "method", "progress")

# The minimum string similarity (0 to 1) between an unused column name and a missing name that is reported as a typo.
MIN_TYPO_SIMILARITY = 0.8

# The maximum number of column names listed in the error for a missing name.
MAX_LISTED_NAME_COUNT = 30
# The maximum number of unused column names listed in the error for a model with no observation.
MAX_LISTED_UNUSED_NAME_COUNT = 10
# The maximum number of outcome variables suggested in the error for a model with no observation.
MAX_LISTED_OUTCOME_COUNT = 5


class BoundColumn:
    """A scalar, column or matrix from a table, or the rows `row_indices` of the column `parent`.

    Values that are not numbers may still be labels, so a conversion error is raised only when `numbers` is read.
    """

    def __init__(
        self, name: str, table: Table, row_indices: Array | None = None, parent: BoundColumn | None = None
    ) -> None:
        self.name = name
        self.table = table
        self.parent_row_indices = row_indices
        self.parent = parent
        self.cached_labels: Labels | None = None
        self.owns_memory: bool = parent is not None and parent.owns_memory
        self.conversion_error: DataError | None = parent.conversion_error if parent else None
        if parent:
            self.numeric_values: Array | None = (
                None if parent.numeric_values is None else parent.numeric_values[row_indices]
            )
        else:
            try:
                self.numeric_values = table.numbers(name)
            except DataError as error:
                # A copy is stored, because the traceback of the original would form a reference cycle.
                self.numeric_values = None
                self.conversion_error = DataError(error.cause, fix=error.fix)
        try:
            self.shape: tuple[int, ...] = (
                self.labels.codes.shape if self.numeric_values is None else self.numeric_values.shape
            )
        except DataError:
            raise self.conversion_error or AssertionError from None
        self._has_dates = table.has_dates(name)
        values = self.numeric_values
        self.has_missing = bool(
            (self.labels.codes < 0).any() if values is None else values.size and np.isnan(values.min())
        )
        self.missing_count = int(self.missing_mask.sum()) if self.has_missing else 0

    @property
    def numbers(self) -> Array:
        """The values as float64, with NaN where missing. Reading this raises DataError if they are not numbers."""
        if self.numeric_values is None:
            assert self.conversion_error
            raise DataError(self.conversion_error.cause, fix=self.conversion_error.fix)
        return self.numeric_values

    @property
    def labels(self) -> Labels:
        """The values as categorical labels, with the levels that occur in these rows in order of appearance."""
        if self.cached_labels is None and self.parent:
            codes, levels = self.parent.labels
            selected_codes = codes[self.parent_row_indices]
            new_codes, parent_codes = read({"codes": np.where(selected_codes < 0, np.nan, selected_codes)}).labels(
                "codes"
            )
            self.cached_labels = Labels(new_codes, [levels[code] for code in parent_codes])
        elif self.cached_labels is None:
            self.cached_labels = self.table.labels(self.name)
        return self.cached_labels

    @property
    def has_dates(self) -> bool:
        return self.parent.has_dates if self.parent else self._has_dates

    @property
    def missing_mask(self) -> Array:
        return self.labels.codes < 0 if self.numeric_values is None else np.isnan(self.numeric_values)

    @property
    def missing_row_mask(self) -> Array:
        return np.asarray(self.missing_mask.reshape(self.shape[0], -1).any(1))

    def format_location(self, row_index: int) -> str:
        if self.parent and self.parent_row_indices is not None:
            return self.parent.format_location(int(self.parent_row_indices[row_index]))
        return self.table.format_location(row_index)

    def select_rows(self, row_indices: Array) -> BoundColumn:
        return BoundColumn(self.name, self.table, row_indices, self)

    def detach(self) -> None:
        """Copy the values, so that the column shares no memory with the caller's data."""
        if self.owns_memory:
            return
        values = np.array(self.numeric_values) if self.numeric_values is not None else None
        if not self.table.is_from_file:
            if not self.parent:
                # Labels that cannot be recovered from the numbers are computed before the table is replaced.
                if (
                    values is None
                    or self.cached_labels
                    or (len(self.shape) < 2 and self.table.has_text_cells(self.name))
                ):
                    self.cached_labels = self.labels
                dates = self._copy_temporal_cells()
                self.table = read({self.name: values if dates is None else dates})
            self.numeric_values = values
        self.owns_memory = True

    def _copy_temporal_cells(self) -> Any:
        """Return a copy of the cells if they are dates or durations, whose labels are lost in numeric form."""
        if not self.table.notes:  # converting dates or durations to numbers always adds a note
            return None
        cells, shape = self.table.get_cells(self.name)
        if isinstance(cells, np.ndarray):
            return cells.copy() if cells.dtype.kind in "mM" else None
        first_cell = next((cell for cell in cells if not is_missing(cell)), None) if isinstance(cells, list) else None
        is_temporal = hasattr(first_cell, "isoformat") or hasattr(first_cell, "total_seconds")
        is_temporal |= isinstance(first_cell, np.datetime64 | np.timedelta64)
        return np.array(cells, object).reshape(shape) if is_temporal else None

    def copy_values(self) -> Array:
        """Return a copy of the values from which `read` recovers the same numbers and labels."""
        if self.numeric_values is not None and (
            self.cached_labels is None
            or not any(
                isinstance(level, str) or abs(level) >= EXACT_INTEGER_LIMIT for level in self.cached_labels.levels
            )
        ):
            return np.array(self.numeric_values)
        codes, levels = self.labels
        return np.array([*levels, None], dtype=object)[codes, ...]

    def require_complete(self) -> None:
        """Raise DataError, with the location of the first missing value, if there is one."""
        if self.has_missing:
            location = f" in {self.format_location(int(np.argwhere(self.missing_mask)[0, 0]))}" if self.shape else ""
            fix = "Fill it in, or leave such rows out with drop_blank_rows=True (--drop-blank-rows)."
            raise DataError(f"{self.name} is blank{location}, and the model needs its value", fix=fix)


class ColumnSelection(NamedTuple):
    """The columns that a model uses, the other names in the table, and the number of incomplete rows dropped."""

    columns: dict[str, BoundColumn]
    unused_names: list[str]
    dropped_row_count: int


def select_columns(
    parsed_model: ParsedModel,
    table: Table,
    constants: Collection[str],
    options: Mapping[str, Any],
    drop_blank_rows: bool,
    requires_observations: bool = True,
) -> ColumnSelection:
    """Return the columns of `table` that the model uses, by their names in the model.

    `options` maps options such as `by` to column names. With `drop_blank_rows`, rows that lack a required
    input are dropped. Raise DataError for a name that is probably a typo, and if nothing is observed although
    `requires_observations` is set.
    """
    headers = {name: table.find_name(name) for name in (*parsed_model.inputs, *parsed_model.outcome_names)}
    table_names = set(table.names)
    headers |= {name: name for name in parsed_model.statements if name in table_names}
    for option, name in options.items():
        if name is not None:
            if not isinstance(name, str):
                fix = f'Put the values in the data, and pass the name of their column, as in {option}="name".'
                raise DataError(f"{option}= must be the name of a column, not {type(name).__name__}", fix=fix)
            headers[name] = table.find_name(name)
            if headers[name] is None:
                raise make_missing_name_error(name, table.names, f"{option}= names {name}, which is not in the data")
    columns = {name: BoundColumn(header, table) for name, header in headers.items() if header is not None}
    used_headers = set(headers.values())
    unused_names = [name for name in table.names if name not in used_headers]
    if unused_names:
        _check_unused_names(parsed_model, columns, unused_names, constants, requires_observations)
    if parsed_model.is_recursive and not requires_observations:
        columns = _add_forecast_steps(parsed_model, columns, table, unused_names)
    observed_names = [name for name in columns if name in parsed_model.statements]
    if drop_blank_rows:
        required_names = parsed_model.find_ancestors(
            dependency for name in observed_names for dependency in parsed_model.dependencies[name]
        ) | set(options.values())
        columns, dropped_row_count = _drop_incomplete_rows(columns, required_names.__contains__)
        return ColumnSelection(columns, unused_names, dropped_row_count)
    return ColumnSelection(columns, unused_names, 0)


def _add_forecast_steps(
    parsed_model: ParsedModel, columns: dict[str, BoundColumn], table: Table, unused_names: list[str]
) -> dict[str, BoundColumn]:
    """Add a row index if the model has no input column, and drop observed columns that are entirely missing.

    A recurrence may need no input, so any column, even an entirely missing one, sets the number of forecast steps.
    """
    if not any(column.shape for name, column in columns.items() if name not in parsed_model.statements):
        shapes = chain(
            (column.shape for column in columns.values()), (_get_column_shape(name, table) for name in unused_names)
        )
        if shape := next(filter(None, shapes), ()):
            columns = columns | {ROW: BoundColumn(ROW, read({ROW: np.arange(shape[0])}))}
    return {
        name: column
        for name, column in columns.items()
        if name not in parsed_model.statements or column.missing_count < math.prod(column.shape)
    }


def _get_column_shape(name: str, table: Table) -> tuple[int, ...]:
    """Return the shape of a column, or () if it cannot be read."""
    try:
        return BoundColumn(name, table).shape
    except DataError:
        return ()


def make_missing_name_error(name: str, names: Collection[str], cause: str) -> DataError:
    """Return an error with `cause` whose fix suggests the closest of `names`, or lists them."""
    listed_names = ", ".join(list(names)[:MAX_LISTED_NAME_COUNT])
    return DataError(cause, fix=suggest_name(name, names, f"The data contain: {listed_names}."))


def _check_unused_names(
    parsed_model: ParsedModel,
    columns: Collection[str],
    unused_names: list[str],
    constants: Collection[str],
    requires_observations: bool,
) -> None:
    """Raise DataError for an unused constant, or for unused columns in a fit that observes nothing.

    Without `requires_observations`, raise it for an unused column that resembles a missing input.
    """
    model_names = [*parsed_model.inputs, *parsed_model.statements]
    for name in constants:
        if name in unused_names:
            fix = suggest_name(name, [*model_names, *FIT_OPTION_NAMES], "Omit it, or use it in the model.")
            raise DataError(f"{name} is neither an option nor a name in the model", fix=fix)
    if requires_observations and any(name in parsed_model.statements for name in columns):
        return
    for name in parsed_model.outcome_names if requires_observations else parsed_model.inputs:
        similar_name = None if name in columns else find_closest_name(name, unused_names, MIN_TYPO_SIMILARITY)
        if similar_name:
            fix = f"Rename one to match the other; or, if they differ on purpose, leave {similar_name} out of the data."
            raise DataError(f"the data contain {similar_name}, which the model does not use, but not {name}", fix=fix)
    if requires_observations:
        expected_names = " or ".join(
            name for name in parsed_model.outcome_names[:MAX_LISTED_OUTCOME_COUNT] if name != ROW
        )
        listed_names = ", ".join(unused_names[:MAX_LISTED_UNUSED_NAME_COUNT])
        raise DataError(
            f"nothing is observed: the data contain {listed_names}, which the model does not use",
            fix=f"Name the observed column {expected_names}, or rename that variable after its column.",
        )


def _drop_incomplete_rows(
    columns: dict[str, BoundColumn], is_required: Callable[[str], bool]
) -> tuple[dict[str, BoundColumn], int]:
    """Drop the rows in which a required column is missing, and return the columns and the number of rows dropped.

    Columns of equal length are treated as one table.
    """
    missing_by_length: dict[int, Array] = {}
    for name, column in columns.items():
        if column.shape and column.has_missing and is_required(name):
            missing_by_length[column.shape[0]] = missing_by_length.get(column.shape[0], False) | column.missing_row_mask
    rows_by_length = {length: np.flatnonzero(~missing_mask) for length, missing_mask in missing_by_length.items()}
    columns = {
        name: column.select_rows(rows_by_length[column.shape[0]])
        if column.shape and column.shape[0] in rows_by_length
        else column
        for name, column in columns.items()
    }
    return columns, sum(int(missing_mask.sum()) for missing_mask in missing_by_length.values())
