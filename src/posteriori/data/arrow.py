"""Operations on columns that are stored as Arrow arrays.

Buffers are read directly, because Arrow's conversions to NumPy import pandas.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pyarrow as pa

from posteriori.data import cell_values
from posteriori.data.cell_values import EXACT_INTEGER_LIMIT, MISSING_MARKERS

# The number of leading rows that are cast first, so that a cast fails quickly on a column of another type.
CAST_TRIAL_ROW_COUNT = 1000


def flatten_array(column: Any) -> tuple[Any, tuple[int, ...]] | None:
    """Return the cells and the shape of `column`, or None if it must be converted through a Python list.

    The cells are a NumPy array, except that long columns of text or of integers with nulls stay in Arrow.
    """
    data_type = column.type
    shape = (len(column),)
    if pa.types.is_dictionary(data_type):
        if pa.types.is_string_view(data_type.value_type):
            column = column.cast(pa.dictionary(data_type.index_type, pa.large_string()))
        return flatten_array(column.cast(column.type.value_type))
    if pa.types.is_floating(data_type) or (pa.types.is_integer(data_type) and not column.null_count):
        return to_numpy(column), shape
    if pa.types.is_timestamp(data_type):
        return _convert_times(column, f"M8[{data_type.unit}]"), shape
    if pa.types.is_duration(data_type):
        return _convert_times(column, f"m8[{data_type.unit}]"), shape
    if len(column) < cell_values.MIN_ARROW_CELL_COUNT:
        return None
    if pa.types.is_string_view(data_type):
        return column.cast(pa.large_string()), shape
    if is_text(column) or pa.types.is_integer(data_type):
        return column, shape
    if pa.types.is_date(data_type):
        return _convert_times(column.cast(pa.timestamp("s")), "M8[s]"), shape
    if pa.types.is_boolean(data_type) and not column.null_count:
        return to_numpy(column.cast(pa.uint8())).view(bool), shape
    if pa.types.is_fixed_size_list(data_type) or pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        return _flatten_lists(column)
    return None


def _flatten_lists(column: Any) -> tuple[Any, tuple[int, ...]] | None:
    """Flatten a column of lists as `flatten_array` does. Return None if it is ragged or has null rows."""
    import pyarrow.compute as pc

    lengths = pc.min_max(pc.list_value_length(column)).as_py()
    if column.null_count or lengths["min"] != lengths["max"]:
        return None
    flattened = flatten_array(pc.list_flatten(column))
    if flattened is None:
        return None
    cells, inner_shape = flattened
    shape = (len(column), lengths["min"], *inner_shape[1:])
    return cells.reshape(shape) if isinstance(cells, np.ndarray) else cells, shape


def is_text(column: Any) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def to_numpy(column: Any, fill_value: Any = np.nan) -> np.ndarray:
    """Convert a column of fixed-width numbers to NumPy, with `fill_value` for nulls.

    The result is a view if the column has one chunk and no nulls.
    """
    kind = "f" if pa.types.is_floating(column.type) else "u" if pa.types.is_unsigned_integer(column.type) else "i"
    dtype = np.dtype(f"{kind}{column.type.byte_width}")
    arrays = []
    for chunk in filter(len, getattr(column, "chunks", [column])):
        validity_bitmap, data = chunk.buffers()
        values = np.frombuffer(data, dtype, len(chunk), chunk.offset * dtype.itemsize)
        if chunk.null_count:
            is_valid = np.unpackbits(np.frombuffer(validity_bitmap, np.uint8), bitorder="little")
            values = np.where(is_valid[chunk.offset : chunk.offset + len(chunk)], values, fill_value)
        arrays.append(values)
    return arrays[0] if len(arrays) == 1 else np.concatenate([np.empty(0, dtype), *arrays])


def _convert_times(column: Any, dtype: str) -> np.ndarray:
    # NumPy represents NaT by the minimum int64.
    return to_numpy(column, fill_value=np.iinfo(np.int64).min).view(dtype)


def factorize(column: Any) -> tuple[np.ndarray, list[Any]]:
    """Return each row's index among the distinct values, and those values in order of first appearance."""
    encoded = column.dictionary_encode(null_encoding="encode")
    chunks = getattr(encoded, "chunks", [encoded])
    codes = to_numpy(pa.chunked_array([chunk.indices for chunk in chunks], pa.int32()))
    return codes.astype(np.intp), chunks[-1].dictionary.to_pylist()


def try_cast_to_floats(column: Any, decimal_mark: str = ".") -> np.ndarray | None:
    """Return `column` as float64 if every cell is missing or an unformatted number, and otherwise None.

    The result is also None if the cast may have changed a value by rounding an integer or by underflow.
    """
    import pyarrow.compute as pc

    if not is_text(column):
        floats = _try_cast(column, pa.float64())
        return None if floats is None else to_numpy(floats)
    if decimal_mark == ",":
        if has_substring(column, "."):
            return None
        column = pc.replace_substring(column, ",", ".")
    floats = _try_cast(column, pa.float64())
    if floats is None:
        column = pc.ascii_trim_whitespace(column)
        missing_mask = pc.match_substring_regex(column, f"(?i)^({'|'.join(map(re.escape, MISSING_MARKERS))})$")
        floats = _try_cast(pc.if_else(missing_mask, pa.nulls(1, column.type)[0], column), pa.float64())
    if floats is None:
        return None
    values = to_numpy(floats)
    if not values.all() and pc.any(pc.match_substring_regex(column, r"[eE]-\d{3}")).as_py():
        return None  # A zero may be an underflow.
    return None if (np.abs(values) >= EXACT_INTEGER_LIMIT).any() else values


def try_cast_to_integers(column: Any) -> np.ndarray | None:
    """Return a text column as int64 if every cell is an integer in canonical form (7, not 007), and otherwise None."""
    integers = None if column.null_count else _try_cast(column, pa.int64())
    if integers is None or not integers.cast(column.type).equals(column):
        return None
    return to_numpy(integers)


def _try_cast(column: Any, data_type: Any) -> Any:
    try:
        column.slice(0, CAST_TRIAL_ROW_COUNT).cast(data_type)
        return column.cast(data_type)
    except pa.ArrowInvalid:
        return None


def has_substring(column: Any, substring: str) -> bool:
    """Return True if any cell of a text column contains `substring`."""
    import pyarrow.compute as pc

    return bool(pc.any(pc.match_substring(column, substring)).as_py())


def may_have_letters(column: Any) -> bool:
    """Return False only if a text column has no letter. Scanning its buffers is much faster than a regex search."""
    buffers = (chunk.buffers()[2] for chunk in getattr(column, "chunks", [column]))
    return any(np.frombuffer(data, np.uint8).max() >= ord("A") for data in buffers if data)


def find_true_indices(mask: Any) -> np.ndarray:
    import pyarrow.compute as pc

    return to_numpy(pc.indices_nonzero(mask)).astype(np.intp)


def take_rows(column: Any, row_indices: np.ndarray) -> Any:
    indices = np.ascontiguousarray(row_indices, np.int64)
    return column.take(pa.Array.from_buffers(pa.int64(), len(indices), [None, pa.py_buffer(indices)]))
