"""Read the rows of an update, validate them against the fitted data, and append them to the stored rows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from posteriori.data import read
from posteriori.errors import DataError
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.columns import BoundColumn, select_columns
from posteriori.modeling.binding.prediction import filter_constant_names, make_columns, require_unchanged
from posteriori.modeling.notation.symbol_table import ParsedModel
from posteriori.utils.arrays import Array


class UpdateBatch(NamedTuple):
    """The validated data of one update."""

    columns: dict[str, BoundColumn]  # the given columns and the inherited scalars, without the fixed inputs
    counts_column: str | None  # the name of the frequency weights, in this update or in the earlier rows
    last_scalar_values: dict[str, BoundColumn]  # the scalars that the next update inherits
    fixed_inputs: Collection[str] = ()  # the names whose values cannot change after the fit
    inherited_names: tuple[str, ...] = ()  # the names that were not given, and keep their earlier values
    unused_names: tuple[str, ...] = ()
    dropped_row_count: int = 0
    notes: Collection[str] = ()


def find_fixed_inputs(parsed_model: ParsedModel, binding: Binding, fixed_names: Collection[str]) -> list[str]:
    """Return the names of the data that are not indexed by row: the inputs of the priors, and the vectors."""
    array_inputs = [
        name for name, layout in binding.layouts.items() if layout.plate and name not in parsed_model.statements
    ]
    constant_names = filter_constant_names(binding, {*fixed_names, *array_inputs})
    return [name for name in binding.layouts if name in constant_names]


def read_update_batch(
    parsed_model: ParsedModel,
    old_binding: Binding,
    source: Any,
    constants: Mapping[str, Any],
    fixed_names: Collection[str],
    drop_blank_rows: bool,
    by: str | None = None,
) -> UpdateBatch:
    """Read an update from `source` and `constants`, and validate it against `old_binding`.

    `constants` may hold the option `counts`. Raise DataError if the update has no observation, changes a fixed input,
    or names the frequency weights inconsistently.
    """
    constants = dict(constants)
    given_counts_column = constants.pop("counts") if isinstance(constants.get("counts"), str) else None
    table = read(source, constants)
    given_counts_column = given_counts_column or (
        old_binding.counts_column if old_binding.counts_column and table.find_name(old_binding.counts_column) else None
    )
    new_columns, unused_names, dropped_row_count = select_columns(
        parsed_model, table, constants, {"by": by, "counts": given_counts_column}, drop_blank_rows
    )
    counts_column = old_binding.counts_column or given_counts_column
    if given_counts_column and counts_column and given_counts_column != counts_column:
        if given_counts_column in parsed_model.names or counts_column in parsed_model.names:
            raise DataError(
                f"the earlier rows were counted by {counts_column}, not {given_counts_column}",
                fix=f"Name the counts {counts_column}.",
            )
        new_columns[counts_column] = new_columns.pop(given_counts_column)
    elif given_counts_column and not old_binding.counts_column and given_counts_column in old_binding.layouts:
        fix = "Put the counts in a separate column."
        raise DataError(f"{given_counts_column} did not count the earlier rows, so it cannot count these", fix=fix)
    fixed_inputs = find_fixed_inputs(parsed_model, old_binding, fixed_names)
    require_unchanged(old_binding.columns, new_columns, fixed_inputs)
    given_columns = {name: column for name, column in new_columns.items() if name not in fixed_inputs}
    if not any(name in parsed_model.statements for name in given_columns):
        raise DataError("the update contains no observation", fix="Give new values of an observed variable.")
    columns = (
        collect_scalar_inputs(parsed_model, old_binding.columns, counts_column, fixed_inputs)
        | old_binding.last_scalar_values
    )
    if drop_blank_rows:
        given_columns, incomplete_row_count = _drop_rows_for_missing_scalars(parsed_model, given_columns, columns)
        dropped_row_count += incomplete_row_count
    columns |= given_columns
    inherited_names = tuple(
        name for name in old_binding.layouts if name not in new_columns and (name in fixed_inputs or name in columns)
    )
    last_scalar_values = collect_scalar_inputs(parsed_model, columns, counts_column)
    return UpdateBatch(
        columns,
        counts_column,
        last_scalar_values,
        fixed_inputs,
        inherited_names,
        tuple(unused_names),
        dropped_row_count,
        table.notes,
    )


def _drop_rows_for_missing_scalars(
    parsed_model: ParsedModel, given_columns: dict[str, BoundColumn], inherited_names: Collection[str]
) -> tuple[dict[str, BoundColumn], int]:
    """Drop all rows if a required scalar is missing, and return the columns and the number of rows dropped.

    A missing scalar is missing in every row. Later updates do not inherit it.
    """
    required_names = parsed_model.find_ancestors(
        dependency for name in given_columns for dependency in parsed_model.dependencies.get(name, ())
    )
    if not any(
        name in required_names and not column.shape and column.has_missing for name, column in given_columns.items()
    ):
        return given_columns, 0
    row_shapes = infer_row_shapes(parsed_model, given_columns)
    row_count = max(
        column.shape[0] if column.shape != row_shapes[name] else 1 for name, column in given_columns.items()
    )
    scalar_columns = {
        name: column for name, column in given_columns.items() if name in inherited_names and not column.shape
    }
    empty_columns = make_columns(
        {name: np.empty((0, *row_shapes[name])) for name in given_columns if name not in scalar_columns}
    )
    return empty_columns | {
        name: column for name, column in scalar_columns.items() if not column.has_missing
    }, row_count


def collect_scalar_inputs(
    parsed_model: ParsedModel,
    columns: Mapping[str, BoundColumn],
    counts_column: str | None,
    excluded_names: Collection[str] = (),
) -> dict[str, BoundColumn]:
    """Return the scalar inputs among `columns`, detached from the caller's memory."""
    scalar_columns = {
        name: column
        for name, column in columns.items()
        if not column.shape
        and name not in parsed_model.statements
        and name != counts_column
        and name not in excluded_names
    }
    for column in scalar_columns.values():
        column.detach()
    return scalar_columns


def is_unchanged(old: BoundColumn, new: BoundColumn) -> bool:
    """Return True if both are the same column, or are scalars with equal values."""
    return old is new or (
        not old.shape and not new.shape and bool(np.array_equal(old.copy_values(), new.copy_values()))
    )


def group_names_by_table(
    parsed_model: ParsedModel, names: Collection[str], counts_column: str | None
) -> list[list[str]]:
    """Group the names that share rows: each observed variable with the data on which it depends."""
    tables: list[set[str]] = []
    for name in names:
        if name in parsed_model.statements:
            related_names = parsed_model.find_ancestors([name]).intersection([*names, *parsed_model.state_names]) | (
                {counts_column} if counts_column else set()
            )
            overlapping_tables = [table for table in tables if table & related_names]
            tables = [
                *(table for table in tables if table not in overlapping_tables),
                related_names.union(*overlapping_tables),
            ]
    return [[name for name in dict.fromkeys([*names, counts_column or ""]) if name in table] for table in tables]


def infer_row_shapes(parsed_model: ParsedModel, columns: Mapping[str, BoundColumn]) -> dict[str, tuple[int, ...]]:
    """Return the shape of one row of each column. A 1-D column of a multivariate variable is one row."""
    return {
        name: column.shape[1:] or (column.shape if name in parsed_model.multivariate_names else ())
        for name, column in columns.items()
    }


def align_columns(
    parsed_model: ParsedModel,
    columns: Mapping[str, BoundColumn],
    row_shapes: Mapping[str, tuple[int, ...]],
    counts_column: str | None,
) -> dict[str, BoundColumn]:
    """Return columns of equal length for the names in `row_shapes`, with scalars broadcast.

    An observation that is not given is missing, and a count that is not given is 1.
    """
    given_columns = {name: columns[name] for name in row_shapes if name in columns}
    row_count = next(
        (column.shape[0] for name, column in given_columns.items() if len(column.shape) > len(row_shapes[name])), 1
    )
    aligned_columns: dict[str, BoundColumn] = {}
    for name, row_shape in row_shapes.items():
        shape = (row_count, *row_shape)
        column = given_columns.get(name)
        if column is None and name != counts_column and name not in parsed_model.statements:
            fix = f"Add {name} to the update."
            raise DataError(f"{name} is a column, so it must be given again for the new rows", fix=fix)
        if column is None:
            aligned_columns |= make_columns({name: np.broadcast_to(1.0 if name == counts_column else np.nan, shape)})
        elif column.shape == shape:
            aligned_columns[name] = column
        elif column.shape == row_shape and (row_count == 1 or not (row_shape or name in parsed_model.statements)):
            aligned_columns |= make_columns({name: np.broadcast_to(copy_cells(parsed_model, name, column), shape)})
        else:
            raise DataError(
                f"{name} has shape {column.shape} in the update, but the other data require {shape}",
                fix="Give one value of each column for each new row, with as many elements as before.",
            )
    return aligned_columns


def copy_cells(parsed_model: ParsedModel, name: str, column: BoundColumn, as_labels: bool = False) -> Array:
    """Return a copy of the values of `column` that preserves the spelling of labels such as 007."""
    if len(column.shape) < 2 and (
        as_labels or name in parsed_model.index_columns or name in parsed_model.labeled_names
    ):
        _ = column.labels  # `copy_values` uses the labels only if they are cached
    return column.copy_values()


class ConcatenatedColumn(BoundColumn):
    """The old rows of a column followed by the new ones.

    Until the column is detached, error messages report a new row by its index in the update.
    """

    def __init__(
        self, name: str, arrays: Iterable[Array], first_new_row: int, format_new_location: Callable[[int], str]
    ) -> None:
        super().__init__(name, read({name: np.concatenate(list(arrays))}))
        self._first_new_row = first_new_row
        self._format_new_location: Callable[[int], str] | None = format_new_location
        self.owns_memory = True
        if len(self.shape) < 2 and self.table.has_text_cells(name):
            _ = self.labels  # caching the labels preserves their spelling through later updates

    def format_location(self, row_index: int) -> str:
        if self._format_new_location and row_index >= self._first_new_row:
            return self._format_new_location(row_index - self._first_new_row)
        return super().format_location(row_index)

    def detach(self) -> None:
        self._format_new_location = None


def _merge_synchronized_tables(
    parsed_model: ParsedModel,
    tables: list[list[str]],
    row_shapes: Mapping[str, tuple[int, ...]],
    old_columns: Mapping[str, BoundColumn],
    new_columns: Mapping[str, BoundColumn],
) -> list[list[str]]:
    """Merge tables of equal length if the model depends on row order, since each row is then one shared time step."""
    if len(tables) < 2 or not parsed_model.find_calls(["prev", "cumsum"]):
        return tables

    def get_row_counts(names: list[str], columns: Mapping[str, BoundColumn]) -> set[int]:
        observed_names = [name for name in names if name in columns and name in parsed_model.statements]
        return {
            columns[name].shape[0] if len(columns[name].shape) > len(row_shapes[name]) else 1 for name in observed_names
        }

    merged_tables: list[list[str]] = []
    for names in tables:
        for merged_names in merged_tables:
            combined_names = [*merged_names, *names]
            has_inputs = all(name in old_columns or name in parsed_model.statements for name in combined_names)
            if (
                has_inputs
                and len(get_row_counts(combined_names, old_columns)) < 2
                and len(get_row_counts(combined_names, new_columns)) < 2
            ):
                merged_names += names
                break
        else:
            merged_tables.append(names)
    return merged_tables


def append_update_batch(
    parsed_model: ParsedModel, old_binding: Binding, update: UpdateBatch, frozen_aggregates: Mapping[str, Array]
) -> Binding:
    """Return a binding of the old rows followed by the new. A scalar becomes a column once its value changes."""
    columns = old_binding.columns | update.columns
    constant_names = {
        name
        for name in update.last_scalar_values
        if name not in old_binding.columns or is_unchanged(old_binding.columns[name], update.columns[name])
    }
    constant_names.update(update.fixed_inputs)
    row_shapes = infer_row_shapes(parsed_model, update.columns | old_binding.columns)
    tables = group_names_by_table(
        parsed_model, [name for name in columns if name not in constant_names], update.counts_column
    )
    for names in _merge_synchronized_tables(parsed_model, tables, row_shapes, old_binding.columns, update.columns):
        table_shapes = {name: row_shapes.get(name, ()) for name in names}
        sources = [
            source
            for source in (old_binding.columns, update.columns)
            if any(name in source and name in parsed_model.statements for name in names)
        ]
        if sources[0] is update.columns:
            continue  # these are the first rows of this table, so there is nothing to align them with
        aligned_sources = [
            align_columns(parsed_model, source, table_shapes, update.counts_column) for source in sources
        ]
        location_column = next(
            (update.columns[name] for name in names if name in update.columns and update.columns[name].shape), None
        )
        for name in names:
            old_values = copy_cells(parsed_model, name, aligned_sources[0][name])
            arrays = [
                old_values,
                *(
                    copy_cells(parsed_model, name, source[name], old_values.dtype == object)
                    for source in aligned_sources[1:]
                ),
            ]
            columns[name] = ConcatenatedColumn(
                name,
                arrays,
                len(old_values) * (len(arrays) - 1),
                (location_column or aligned_sources[-1][name]).format_location,
            )
            if columns[name].conversion_error and not aligned_sources[0][name].conversion_error:
                # This error numbers the rows from the start of the update.
                columns[name].conversion_error = aligned_sources[-1][name].conversion_error
    binding = Binding(columns, update.counts_column, frozen_aggregates)
    binding.last_scalar_values = {
        name: column for name, column in update.last_scalar_values.items() if columns[name].shape
    }
    return binding
