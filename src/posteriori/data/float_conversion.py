"""Conversion of cells to float64. An infinite value, or an integer that would be rounded, is an error."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from posteriori.data import number_parsing
from posteriori.data.cell_values import DATES_NOTE, DURATIONS_NOTE, EXACT_INTEGER_LIMIT, InvalidCellError, NoteFn
from posteriori.data.column_storage import is_missing
from posteriori.data.labels import factorize_cells
from posteriori.data.number_parsing import TextFormat, make_precision_error, parse_text_column

# The number of array elements checked for infinities at a time, so that no large mask is allocated.
FINITE_CHECK_CHUNK_SIZE = 1 << 16
# The number of leading rows of a text column from which the decimal mark is detected.
DECIMAL_MARK_SAMPLE_ROW_COUNT = 200
# The cell types that `np.array(cells, np.float64)` converts directly. None becomes NaN.
DIRECTLY_CONVERTIBLE_TYPES = {float, int, bool, np.float64, type(None)}


def convert_to_floats(cells: Any, text_format: TextFormat, add_note: NoteFn) -> np.ndarray:
    """Convert the output of `flatten_cells` to float64, with NaN for missing cells, or raise `InvalidCellError`."""
    if isinstance(cells, np.ndarray):
        return _require_finite(cells if cells.dtype == np.float64 else _convert_numpy(cells, add_note))
    if isinstance(cells, list):
        return _require_finite(_convert_list(cells, text_format, add_note))
    return _convert_arrow(cells, text_format, add_note)


def _require_finite(values: np.ndarray) -> np.ndarray:
    """Return `values`, or raise `InvalidCellError` at the first infinity. NaN is allowed."""
    if values.size <= FINITE_CHECK_CHUNK_SIZE:
        has_infinity = bool(np.count_nonzero(np.isinf(values)))
    else:
        chunks: Any = np.nditer(values, ("external_loop", "buffered"), buffersize=FINITE_CHECK_CHUNK_SIZE)
        has_infinity = any(np.isinf(chunk).any() for chunk in chunks)
    if has_infinity:
        index = int(np.isinf(values).argmax())
        raise InvalidCellError(index, values.flat[index], "is infinite", "Correct it, or leave it blank.")
    return values


def _convert_numpy(array: np.ndarray, add_note: NoteFn) -> np.ndarray:
    if array.dtype.kind in "mM":
        return _convert_times_to_days(array, add_note)
    if array.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return array.astype(np.float64)
    values = array.astype(np.float64)
    has_int64_values = array.itemsize == 8 and array.size
    if has_int64_values and (values.max() >= EXACT_INTEGER_LIMIT or values.min() <= -EXACT_INTEGER_LIMIT):
        for index in np.flatnonzero(np.abs(values) >= EXACT_INTEGER_LIMIT).tolist():
            if int(values.flat[index]) != int(array.flat[index]):
                raise make_precision_error(index, array.flat[index])
    return values


def _convert_times_to_days(array: np.ndarray, add_note: NoteFn) -> np.ndarray:
    if array.dtype.kind == "M":
        add_note(DATES_NOTE)
        return np.asarray((array - np.datetime64("1970-01-01")) / np.timedelta64(1, "D"))
    if np.datetime_data(array.dtype)[0] in ("Y", "M", "generic"):
        raise InvalidCellError(
            None, array.dtype, "has no fixed length in days", "Give the durations as numbers of days."
        )
    add_note(DURATIONS_NOTE)
    return np.asarray(array / np.timedelta64(1, "D"))


def _convert_list(cells: list[Any], text_format: TextFormat, add_note: NoteFn) -> np.ndarray:
    cell_types = {*map(type, cells)}
    if cell_types <= DIRECTLY_CONVERTIBLE_TYPES:
        try:
            values = np.array(cells, np.float64)
            if int not in cell_types or not np.count_nonzero(np.abs(values) >= EXACT_INTEGER_LIMIT):
                return values
        except OverflowError:  # The conversion of single cells below reports which one overflows.
            pass
    if cell_types == {str}:
        return parse_text_column(cells, text_format, add_note)
    text_cells = [cell if isinstance(cell, str) else "" for cell in cells]
    values = parse_text_column(text_cells, text_format, add_note)
    typed_indices = [index for index, cell in enumerate(cells) if not isinstance(cell, str) and not is_missing(cell)]
    values[typed_indices] = [_convert_scalar(index, cells[index], add_note) for index in typed_indices]
    _check_compatible_kinds(cells, np.flatnonzero(~np.isnan(values)).tolist())
    return values


def _classify_cell(cell: Any) -> str:
    """Return the kind of a convertible cell: "boolean" (as text), "binary" (0 or 1), "number" or "date"."""
    if isinstance(cell, str):
        if cell.strip().lower() in number_parsing.BOOLEAN_VALUES:
            return "boolean"
        return "number" if number_parsing.parse_number(cell) else "date"
    if hasattr(cell, "toordinal") or isinstance(cell, np.datetime64):
        return "date"
    return "binary" if cell in (0, 1) else "number"


def _check_compatible_kinds(cells: list[Any], present_indices: list[int]) -> None:
    """Raise `InvalidCellError` for a number among dates or a "yes" among measurements, which are data entry errors."""
    first_index_by_kind: dict[str, int] = {}
    for index in present_indices:
        first_index_by_kind.setdefault(_classify_cell(cells[index]), index)
    if "date" in first_index_by_kind and len(first_index_by_kind) > 1:
        first_index, second_index, *_ = first_index_by_kind.values()
        index = max(first_index_by_kind["date"], second_index)
        reason = f"is inconsistent with {cells[first_index]} above it: only one is a date"
        raise InvalidCellError(index, cells[index], reason)
    has_typed_number = "number" in first_index_by_kind and not isinstance(cells[first_index_by_kind["number"]], str)
    if "boolean" in first_index_by_kind and has_typed_number:
        index = first_index_by_kind["boolean"]
        raise InvalidCellError(index, cells[index], "is not a number", "Correct it, or leave it blank.")


def _convert_scalar(index: int, cell: Any, add_note: NoteFn) -> float:
    if isinstance(cell, float):
        return cell
    if isinstance(cell, np.datetime64 | np.timedelta64):
        return float(_convert_times_to_days(np.asarray(cell), add_note))
    if hasattr(cell, "toordinal") or hasattr(cell, "total_seconds"):
        from posteriori.data.dates import convert_to_days

        add_note(DATES_NOTE if hasattr(cell, "toordinal") else DURATIONS_NOTE)
        return convert_to_days(cell)
    if isinstance(cell, complex | np.complexfloating):
        raise InvalidCellError(index, cell, "is a complex number", "Give the real and imaginary parts as two columns.")
    if not hasattr(cell, "__float__") or isinstance(cell, np.flexible):
        raise InvalidCellError(index, cell, f"is a {type(cell).__name__}, not a number")
    try:
        value = float(cell)
    except (OverflowError, TypeError, ValueError):
        raise InvalidCellError(index, cell, "cannot be represented in double precision") from None
    if EXACT_INTEGER_LIMIT <= abs(value) < math.inf and cell == int(cell) != int(value):
        raise make_precision_error(index, cell)
    return value


def _convert_arrow(column: Any, text_format: TextFormat, add_note: NoteFn) -> np.ndarray:
    """Convert with Arrow's cast if that is unambiguous, and otherwise parse each distinct value once in Python."""
    from posteriori.data import arrow

    decimal_mark: str | None = "."
    if arrow.is_text(column):
        sample = column.slice(0, DECIMAL_MARK_SAMPLE_ROW_COUNT).to_pylist()
        decimal_mark = number_parsing.detect_decimal_mark(filter(None, sample))
    values = arrow.try_cast_to_floats(column, decimal_mark or ".")
    # "1.234" is a representative cell whose point may be a decimal mark or a thousands separator.
    if values is not None and (
        decimal_mark
        or not arrow.has_substring(column, ".")
        or number_parsing.is_point_decimal_mark(["1.234"], text_format)
    ):
        return values
    codes, distinct_cells = factorize_cells(column)
    if arrow.is_text(column):
        distinct_cells = [cell or "" for cell in distinct_cells]
    try:
        return _convert_list(distinct_cells, text_format, add_note)[codes]
    except InvalidCellError as error:
        error.index = int(np.argmax(codes == error.index))
        raise
