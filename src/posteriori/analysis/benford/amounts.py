"""Conversion of a column to float64 values whose shortest decimal forms keep the leading digits of the input.

Unlike `Table.numbers`, this conversion truncates long numbers and records unreadable cells instead of raising.
"""

from __future__ import annotations

import math
from decimal import MAX_EMAX, MIN_EMIN, ROUND_DOWN, Context, Decimal
from numbers import Rational
from typing import Any, NamedTuple

import numpy as np

from posteriori.data import Table
from posteriori.data.cell_values import EXACT_INTEGER_LIMIT, is_missing_text
from posteriori.data.column_storage import is_missing, take_cells
from posteriori.data.labels import factorize_cells
from posteriori.data.number_parsing import find_matching_rows, parse_number
from posteriori.errors import DataError

# Conversion to float64 preserves 15 significant digits, and truncation cannot round 0.2999... up to 0.3.
TRUNCATING_CONTEXT = Context(15, ROUND_DOWN, MIN_EMIN, MAX_EMAX, traps=[])
# Beyond this decimal exponent, float64 may overflow or lose digits.
MAX_DECIMAL_EXPONENT = 307
# Matches numeric text with a run of nines through which rounding could carry, or an integer too long for float64.
LONG_NUMBER_PATTERN = r"(9\D?){13}|^\D*(\d[,' ]?){16}"
# Number of leading cells of a text column that must be numeric or missing for the fast conversion to be tried.
FAST_PATH_SAMPLE_CELL_COUNT = 20
# `np.array(cells, np.float64)` converts these types directly. Booleans are excluded, because they are not amounts.
DIRECTLY_CONVERTIBLE_TYPES = {float, int, np.float64, type(None)}
NO_INDICES = np.empty(0, np.intp)


class Amounts(NamedTuple):
    """A converted column, and the sorted indices of its unreadable cells."""

    values: np.ndarray  # Missing and unreadable cells are NaN. This may be the caller's array, so it is never modified.
    unreadable_indices: np.ndarray = NO_INDICES


def read_amounts(table: Table, name: str) -> Amounts:
    """Convert the column `name`. Raise `DataError` if it is not one-dimensional or its number format is ambiguous."""
    cells, shape = table.get_cells(name)
    if len(shape) != 1:
        problem = f"has shape {shape}" if shape else "is a single value"
        raise DataError(f"{name} {problem}, but amounts must be one column", fix="Give a list or an array of numbers.")
    if isinstance(cells, np.ndarray):
        return _convert_numpy(cells.reshape(-1), name)
    if not isinstance(cells, list):
        from posteriori.data import arrow

        if arrow.is_text(cells):
            return _convert_text(cells, table, name)
        cells = cells.to_pylist()
    cell_types = {*map(type, cells)}
    if cell_types <= DIRECTLY_CONVERTIBLE_TYPES and not (int in cell_types and _has_large_integer(cells)):
        return Amounts(np.array(cells, np.float64))
    if cell_types == {str}:
        return _convert_text(cells, table, name)
    amounts = _convert_text([cell if isinstance(cell, str) else "" for cell in cells], table, name)
    typed_indices = [index for index, cell in enumerate(cells) if not isinstance(cell, str) and not is_missing(cell)]
    return _replace_rows(amounts, typed_indices, [cells[index] for index in typed_indices])


def _has_large_integer(cells: list[Any]) -> bool:
    return any(type(cell) is int and abs(cell) >= EXACT_INTEGER_LIMIT for cell in cells)


def _convert_numpy(cells: np.ndarray, name: str) -> Amounts:
    if cells.dtype.kind not in "fiu":
        content = "true and false" if cells.dtype.kind == "b" else "dates or times"
        raise DataError(f"{name} holds {content}, not amounts", fix="Name a column of amounts.")
    if cells.dtype.kind != "f":
        values = cells.astype(np.float64)
        large_indices = np.flatnonzero(np.abs(values) >= EXACT_INTEGER_LIMIT)
        return _replace_rows(Amounts(values), large_indices.tolist(), cells[large_indices].tolist())
    if cells.itemsize == 8:
        return Amounts(cells.astype(np.float64, copy=False))
    # Other float types are converted through their decimal form, because a cast turns the float32 0.29 into 0.28999999.
    distinct_values, codes = np.unique(cells, return_inverse=True)
    values = np.array([_truncate_to_float(value) for value in distinct_values])[codes]
    return Amounts(values, np.flatnonzero(np.isnan(values) & ~np.isnan(cells)))


def _replace_rows(amounts: Amounts, row_indices: list[int], cells: list[Any]) -> Amounts:
    """Return `amounts` with the values at `row_indices` replaced by the truncated `cells`."""
    if not row_indices:
        return amounts
    values = amounts.values.copy()
    values[row_indices] = [_truncate_to_float(cell) for cell in cells]
    missing_mask = np.array([isinstance(cell, Decimal) and cell.is_nan() for cell in cells])
    unreadable_indices = np.compress(np.isnan(values[row_indices]) & ~missing_mask, row_indices)
    return Amounts(values, np.union1d(amounts.unreadable_indices, unreadable_indices))


def _truncate_to_float(cell: Any) -> float:
    """Convert a number without rounding its leading digits. Return NaN for a non-number or an extreme exponent."""
    if isinstance(cell, float):
        return cell
    if isinstance(cell, np.floating):
        cell = Decimal(np.format_float_scientific(cell))
    elif isinstance(cell, Rational) and not isinstance(cell, bool | np.timedelta64):
        cell = TRUNCATING_CONTEXT.divide(int(cell.numerator), int(cell.denominator))
    if not isinstance(cell, Decimal) or cell.is_nan() or (cell and abs(cell.adjusted()) > MAX_DECIMAL_EXPONENT):
        return math.nan
    return float(TRUNCATING_CONTEXT.plus(cell))


def _convert_text(cells: Any, table: Table, name: str) -> Amounts:
    """Convert text with `Table.numbers`, after clearing the cells that it would round or reject individually."""
    long_numbers: dict[int, Decimal] = {}
    for index in find_matching_rows(cells, LONG_NUMBER_PATTERN).tolist():
        number = parse_number(take_cells(cells, [index])[0])
        if number and len(literals := {*number.literals.values()}) == 1:
            exponent = -2 if number.unit == "%" else 0
            long_numbers[index] = TRUNCATING_CONTEXT.create_decimal(literals.pop()).scaleb(exponent, TRUNCATING_CONTEXT)
    cells = _clear_cells(cells, np.array(list(long_numbers), np.intp))
    amounts = _try_convert_clean_text(cells, table, name)
    if amounts is None:
        codes, distinct_cells = factorize_cells(cells)
        is_unreadable = np.array([_is_unreadable(cell) for cell in distinct_cells])
        unreadable_indices = np.flatnonzero(is_unreadable[codes])
        amounts = Amounts(table.numbers(name, _clear_cells(cells, unreadable_indices)), unreadable_indices)
    return _replace_rows(amounts, list(long_numbers), list(long_numbers.values()))


def _is_unreadable(cell: str | None) -> bool:
    return cell is not None and not is_missing_text(cell) and not parse_number(cell)


def _try_convert_clean_text(cells: Any, table: Table, name: str) -> Amounts | None:
    """Convert a column that has no unreadable cells, which is the fast path. Return None for any other column.

    `Table.numbers` also accepts dates and booleans, so the leading cells and the first value are checked separately.
    """
    if any(map(_is_unreadable, take_cells(cells, range(min(len(cells), FAST_PATH_SAMPLE_CELL_COUNT))))):
        return None
    try:
        values = table.numbers(name, cells)
    except DataError:
        return None
    first_value_indices = np.flatnonzero(~np.isnan(values))[:1]
    return Amounts(values) if all(map(parse_number, take_cells(cells, first_value_indices))) else None


def _clear_cells(cells: Any, row_indices: np.ndarray) -> Any:
    """Return a text column in which the cells at `row_indices` are empty. `cells` is not modified."""
    if not len(row_indices):
        return cells
    clear_mask = np.zeros(len(cells), bool)
    clear_mask[row_indices] = True
    if isinstance(cells, list):
        return ["" if is_cleared else cell for cell, is_cleared in zip(cells, clear_mask.tolist())]
    import pyarrow.compute as pc

    return pc.if_else(clear_mask, "", cells)
