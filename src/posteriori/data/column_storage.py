"""Normalization of a user's column to one of three forms: a NumPy array, a list of Python values or an Arrow array.

Throughout the package, a parameter named `cells` holds a column in one of these forms.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from posteriori.data import cell_values
from posteriori.data.cell_values import InvalidCellError

# The maximum depth of nested lists in a column. It also terminates the flattening of a list that contains itself.
MAX_NESTING_DEPTH = 8


def get_frame_library(value: Any) -> str:
    """Return "pandas", "polars" or "pyarrow" if it defines the class of `value` or a base class, and otherwise "".

    None of these libraries is imported.
    """
    packages = (base.__module__.partition(".")[0] for base in type(value).__mro__)
    return next((package for package in packages if package in ("pandas", "polars", "pyarrow")), "")


def is_missing(value: Any) -> bool:
    """Return True if a scalar is a missing-value marker of Python, NumPy or pandas."""
    if isinstance(value, float | np.floating | np.datetime64 | np.timedelta64):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant")


def flatten_cells(value: Any) -> tuple[Any, tuple[int, ...]]:
    """Return the cells of `value` and its shape.

    A NumPy array of numbers or times keeps its shape. Lists and Arrow arrays are flat, in row-major order.
    """
    if isinstance(value, np.ndarray):
        return _flatten_numpy(value)
    if isinstance(value, list | tuple):
        return _flatten_nested(value, (len(value),))
    if isinstance(value, int | float | str | bytes):
        return [value], ()
    if isinstance(value, range):
        return _flatten_nested(list(value), (len(value),))
    library = get_frame_library(value)
    if library == "pandas" and hasattr(value, "ndim"):
        return _flatten_pandas(value)
    if library == "polars" and hasattr(value, "to_arrow"):
        return _flatten_polars(value)
    if library == "pyarrow" and (hasattr(value, "type") or hasattr(value, "columns")):
        return _flatten_arrow(value)
    if hasattr(value, "__array__"):
        return _flatten_numpy(np.asarray(value))
    if isinstance(value, Sequence) or type(value).__name__ in ("dict_keys", "dict_values"):
        return flatten_cells(list(value))
    return [value], ()


def _flatten_numpy(array: np.ndarray) -> tuple[Any, tuple[int, ...]]:
    if type(array) is not np.ndarray:
        numpy_ma = sys.modules.get("numpy.ma")
        if numpy_ma and numpy_ma.is_masked(array):
            if array.dtype.kind == "f":
                return np.asarray(numpy_ma.filled(array, np.nan)), array.shape
            pairs = zip(np.asarray(array).flat, numpy_ma.getmaskarray(array).flat)
            return [None if is_masked else cell for cell, is_masked in pairs], array.shape
        array = np.asarray(array)
    if array.dtype.kind in "fiubmM":
        return array, array.shape
    cells = array.ravel().tolist()
    return _flatten_nested(cells, array.shape) if array.dtype.kind in "OV" else (cells, array.shape)


def _flatten_pandas(value: Any) -> tuple[Any, tuple[int, ...]]:
    if value.ndim == 2:
        if all(dtype == np.float64 for dtype in value.dtypes):
            return _flatten_numpy(value.to_numpy())
        return _stack_columns([column for _, column in value.items()])
    if isinstance(value.dtype, np.dtype):
        return _flatten_numpy(value.to_numpy())
    if value.dtype.kind == "f" and hasattr(value.dtype, "numpy_dtype"):
        # This keeps the precision of the dtype, whereas `tolist` would widen float32 to float64.
        return _flatten_numpy(value.to_numpy(value.dtype.numpy_dtype, na_value=np.nan))
    if len(value) >= cell_values.MIN_ARROW_CELL_COUNT:
        import pyarrow as pa

        try:
            return flatten_cells(pa.array(value))
        except (pa.ArrowException, TypeError):  # Sparse columns and mixed-type categories have no Arrow type.
            pass
    return flatten_cells(value.tolist())


def _flatten_polars(value: Any) -> tuple[Any, tuple[int, ...]]:
    if hasattr(value, "columns"):
        return _stack_columns(value.get_columns())
    if value.dtype.is_object() or str(value.dtype).endswith("Int128"):  # Neither NumPy nor Arrow has these types.
        return flatten_cells(value.to_list())
    if value.dtype.is_float() or (value.dtype.is_integer() and not value.null_count()):
        return _flatten_numpy(value.to_numpy())
    return flatten_cells(value.to_arrow())


def _flatten_arrow(value: Any) -> tuple[Any, tuple[int, ...]]:
    from posteriori.data import arrow

    if hasattr(value, "columns"):
        return _stack_columns(value.columns)
    if hasattr(value, "as_py"):
        return flatten_cells(value.as_py())
    return arrow.flatten_array(value) or flatten_cells(value.to_pylist())


def _stack_columns(columns: list[Any]) -> tuple[Any, tuple[int, ...]]:
    """Flatten the columns of a data frame as one matrix of shape (row_count, column_count)."""
    columns = [flatten_cells(column)[0] for column in columns]
    if columns and all(isinstance(column, np.ndarray) and column.dtype == columns[0].dtype for column in columns):
        return _flatten_numpy(np.column_stack(columns))
    sequences = (column.to_pylist() if get_frame_library(column) else column for column in columns)
    return flatten_cells(list(zip(*sequences)))


def _has_nested_cells(cells: Sequence[Any]) -> bool:
    return any(
        issubclass(cell_type, list | tuple | np.ndarray) or cell_type.__name__ == "Series"
        for cell_type in {*map(type, cells)}
    )


def _flatten_nested(cells: Sequence[Any], shape: tuple[int, ...]) -> tuple[list[Any], tuple[int, ...]]:
    """Unnest sequences one axis at a time. `np.array` would convert mixed types to text and round large integers."""
    while _has_nested_cells(cells):
        lengths = [
            len(cell) if isinstance(cell, list | tuple) or getattr(cell, "shape", ()) != () else None for cell in cells
        ]
        axis_length = next((length for length in lengths if length is not None), None)
        if axis_length is None:
            return [cell[()] if type(cell) is np.ndarray else cell for cell in cells], shape
        if len(shape) > MAX_NESTING_DEPTH:
            raise InvalidCellError(None, cells[0], "is nested too deeply")
        for index, (cell, length) in enumerate(zip(cells, lengths)):
            if length != axis_length and not is_missing(cell):
                row_index = index * shape[0] // len(cells) if shape else 0
                reason = f"is not a list of length {axis_length}, unlike another row"
                raise InvalidCellError(row_index, cell, reason, "Give every row the same length.")
        rows = ([None] * axis_length if length is None else cell for cell, length in zip(cells, lengths))
        cells = list(chain.from_iterable(rows))
        shape = (*shape, axis_length)
    return cells if isinstance(cells, list) else list(cells), shape


def take_cells(cells: Any, indices: Any) -> list[Any]:
    """Return the cells at the flat `indices` as Python values."""
    if isinstance(cells, list):
        return [cells[index] for index in indices]
    if isinstance(cells, np.ndarray):
        selected = cells.reshape(-1)[indices]
        return list(selected) if selected.dtype.kind in "mM" else list(selected.tolist())
    from posteriori.data import arrow

    return list(arrow.take_rows(cells, np.asarray(indices)).to_pylist())
