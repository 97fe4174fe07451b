"""Factorization of cells into categorical labels: an integer code per row, and the levels in order of appearance."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from posteriori.data.cell_values import EXACT_INTEGER_LIMIT, MISSING_MARKERS, InvalidCellError, NoteFn, is_missing_text
from posteriori.data.column_storage import is_missing
from posteriori.data.number_parsing import TextFormat

# The maximum number of levels in a column that is checked for similar spellings, which bounds the cost of the check.
MAX_COMPARED_LEVEL_COUNT = 10_000
# The maximum size, in slots per row, of a direct-address table for integer keys. A wider key range uses a hash table.
MAX_DIRECT_SLOTS_PER_ROW = 4
# The multiplier of Knuth's multiplicative (Fibonacci) hash: 2**64 divided by the golden ratio.
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

SPREADSHEET_ERROR_PATTERN = r"#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!|UNCALCULATED!|#{2,})"
# A number in canonical form. The groups are an integer without leading zeros, the decimal mark and the fractional
# digits.
CANONICAL_NUMBER_PATTERN = r"(-?(?:0|[1-9][0-9]{0,99}))(?:([.,])([0-9]+))?"


class Labels(NamedTuple):
    """A categorical column. The label of row `i` is `levels[codes[i]]`, and a code of -1 is a missing value."""

    codes: np.ndarray
    levels: Sequence[Any]


class ArrayLevels(Sequence[Any]):
    """A sequence of levels that is stored as an array and converted to Python values on access."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Any:
        return self.array[index].tolist()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.array.tolist())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array, dtype, copy=copy)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


def convert_to_labels(cells: Any, text_format: TextFormat, add_note: NoteFn) -> Labels:
    """Convert the output of `flatten_cells` to labels with one-dimensional codes.

    Text is parsed only if it comes from an untyped source, that is, a text file or a workbook.
    """
    is_untyped = bool(text_format.separator)
    if not isinstance(cells, np.ndarray) and (integers := _try_convert_to_integers(cells, is_untyped)) is not None:
        cells = integers
    if isinstance(cells, np.ndarray):
        cells = cells.reshape(-1)
        if cells.dtype.kind == "f" and cells.size and float(np.abs(cells).max()) < EXACT_INTEGER_LIMIT:
            truncated = cells.astype(np.int64)
            cells = truncated if (truncated == cells).all() else cells
        if cells.dtype.kind in "iub":
            codes, first_indices = _factorize_integers(cells.astype(np.int64, copy=False))
            return Labels(codes, ArrayLevels(cells[first_indices]))

    codes, values = factorize_cells(cells)
    if {*map(type, values)} == {str} and (_is_normalized_text(values) if is_untyped else all(map(str.strip, values))):
        if is_untyped:
            _note_similar_levels(values, add_note)
        return Labels(codes, values)

    # Distinct values may normalize to the same label, such as 7 and 7.0.
    code_by_label: dict[Any, int] = {}
    merged_codes = np.empty(len(values), np.intp)
    for index, value in enumerate(values):
        try:
            if is_untyped and isinstance(value, str):
                label = _parse_label(value, text_format, add_note)
            else:
                label = _normalize_label(value)
        except InvalidCellError as error:
            error.index = int(np.argmax(codes == index))
            raise
        merged_codes[index] = -1 if label is None else code_by_label.setdefault(label, len(code_by_label))
    if is_untyped:
        _note_similar_levels(list(code_by_label), add_note)
    return Labels(merged_codes[codes], list(code_by_label))


def _note_similar_levels(levels: list[Any], add_note: NoteFn) -> None:
    """Report the first two levels that differ only in case, width, spacing or a final period, as a likely typo."""
    if len(levels) > MAX_COMPARED_LEVEL_COUNT:
        return
    level_by_key: dict[str, str] = {}
    for level in levels:
        if isinstance(level, str):
            key = " ".join(unicodedata.normalize("NFKC", level).casefold().rstrip(".").split())
            if level_by_key.setdefault(key, level) != level:
                add_note(
                    f"{level_by_key[key]!r} and {level!r} are read as two labels; use one spelling if they are the same"
                )
                return


def _try_convert_to_integers(cells: Any, is_untyped: bool) -> np.ndarray | None:
    """Return an int64 array if all cells are integers or, if `is_untyped`, integers in canonical form (7, not 007)."""
    if not isinstance(cells, list):
        from posteriori.data import arrow

        return arrow.try_cast_to_integers(cells) if is_untyped else None
    cell_types = {*map(type, cells)} if cells and (is_untyped or type(cells[0]) is int) else None
    try:
        if cell_types == {int}:
            return np.array(cells, np.int64)
        if cell_types == {str} and list(map(str, integers := list(map(int, cells)))) == cells:
            return np.array(integers, np.int64)
    except (OverflowError, ValueError):
        pass
    return None


def _is_normalized_text(cells: list[str]) -> bool:
    """Return True if `_parse_label` would return every cell unchanged."""
    text = "\n" + "\n".join(cells) + "\n"
    if not text.isascii() or re.search(r"\n(?:#|-?[\d.,]*\n)", text) or list(map(str.strip, cells)) != cells:
        return False
    return MISSING_MARKERS.isdisjoint(text[1:-1].lower().split("\n"))


def factorize_cells(cells: Any) -> tuple[np.ndarray, list[Any]]:
    """Return each cell's index among the distinct values, and those values in order of first appearance."""
    if isinstance(cells, np.ndarray):
        is_float = cells.dtype.kind == "f"
        codes, first_indices = _factorize_integers((cells.astype(np.float64) if is_float else cells).view(np.int64))
        return codes, cells[first_indices].tolist() if is_float else list(cells[first_indices])
    if not isinstance(cells, list):
        from posteriori.data import arrow

        return arrow.factorize(cells)
    first_index_by_value: dict[Any, int] = {}
    try:
        first_occurrences = np.fromiter(map(first_index_by_value.setdefault, cells, count()), np.intp, len(cells))
    except TypeError:  # A cell is unhashable. The caller then validates each cell and reports that one.
        return np.arange(len(cells)), cells
    return _assign_codes(first_occurrences)[0], list(first_index_by_value)


def _factorize_integers(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return codes for int64 keys, and the index of each distinct key's first occurrence, in linear time.

    Sorted keys use run lengths, keys in a narrow range use a direct-address table, and others use a hash table.
    """
    row_count = len(keys)
    if not np.count_nonzero(keys[1:] < keys[:-1]):
        is_run_start = np.ones(row_count, bool)
        np.not_equal(keys[1:], keys[:-1], out=is_run_start[1:])
        run_starts = np.flatnonzero(is_run_start)
        if len(run_starts) == row_count:
            return run_starts, run_starts
        return np.arange(len(run_starts)).repeat(np.diff(run_starts, append=row_count)), run_starts

    row_indices = np.arange(row_count)
    min_key, max_key = int(keys.min()), int(keys.max())
    if max_key - min_key < MAX_DIRECT_SLOTS_PER_ROW * row_count:
        return _assign_codes(_find_first_row_in_slot(keys - min_key, max_key - min_key + 1, row_indices))

    # Each pass resolves the first key in every slot. Rows that collide with a different key are rehashed.
    first_occurrences = np.empty(row_count, np.intp)
    hashes = keys.view(np.uint64)
    while len(row_indices):
        bit_count = len(row_indices).bit_length() + 1
        hashes = (hashes ^ (hashes >> np.uint64(32))) * HASH_MULTIPLIER
        slots = (hashes >> np.uint64(64 - bit_count)).view(np.int64)
        first_in_slot = _find_first_row_in_slot(slots, 1 << bit_count, row_indices)
        first_occurrences[row_indices] = first_in_slot
        collisions = np.flatnonzero(
            keys[first_in_slot] != (keys if len(row_indices) == row_count else keys[row_indices])
        )
        row_indices, hashes = row_indices[collisions], hashes[collisions]
    return _assign_codes(first_occurrences)


def _find_first_row_in_slot(slots: np.ndarray, slot_count: int, row_indices: np.ndarray) -> np.ndarray:
    """Return, for each of the ascending `row_indices`, the smallest of them that has the same slot."""
    dtype = np.min_scalar_type(row_indices[-1])  # A narrow dtype keeps the table in the CPU cache.
    table = np.full(slot_count, row_indices[-1], dtype)
    np.minimum.at(table, slots, row_indices.astype(dtype))
    return table[slots].astype(np.intp)


def _assign_codes(first_occurrences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return consecutive codes and the first index of each, given the index where each row's value first occurs."""
    codes = np.arange(len(first_occurrences))
    first_indices = np.flatnonzero(first_occurrences == codes)
    if len(first_indices) == len(codes):
        return codes, first_indices
    codes[first_indices] = np.arange(len(first_indices))
    return codes[first_occurrences], first_indices


def _normalize_label(value: Any) -> Any:
    """Return `value` as a built-in str, int, float or bool, or None if it is missing."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return str.__str__(value) if value.strip() else None
    if is_missing(value):
        return None
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.kind}8[us]").item()
    if hasattr(value, "isoformat") or hasattr(value, "total_seconds"):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, int | np.integer):
        return int(value)
    if type(value).__name__ in ("UUID", "Period", "Interval"):
        return str(value)
    if not hasattr(type(value), "__float__") or isinstance(value, np.complexfloating | np.flexible):
        raise InvalidCellError(None, value, f"is a {type(value).__name__}, not a label", "Use text or numbers.")
    if math.isinf(value):
        raise InvalidCellError(None, value, "is infinite", "Correct it, or leave it blank.")
    if math.isnan(value):
        return None
    return int(value) if value == int(value) else float(value)


def _parse_label(cell: str, text_format: TextFormat, add_note: NoteFn) -> Any:
    """Parse a file's cell to a label. It becomes a number only if that is lossless, so 007 and 1.10 stay text."""
    if not cell.isascii():  # Strings that render identically must be one label.
        cell = unicodedata.normalize("NFC", cell).translate({0xA0: " ", 0x200B: None, 0xFEFF: None})
    cell = cell.strip()
    if is_missing_text(cell):
        if cell:
            add_note(f"{cell} is read as a blank")
        return None
    if cell[0] == "#" and re.fullmatch(SPREADSHEET_ERROR_PATTERN, cell):
        fix = "Correct the formula, or leave it blank."
        raise InvalidCellError(None, cell, "is a spreadsheet error, not a label", fix)
    if cell[-1].isdigit() and (match := re.fullmatch(CANONICAL_NUMBER_PATTERN, cell)):
        integer_digits, decimal_mark, fraction = match.groups("")
        if not decimal_mark:
            return int(integer_digits)
        if decimal_mark == (text_format.infer_decimal_mark() or ("" if text_format.separator == ";" else ".")):
            if not fraction.strip("0"):
                return int(integer_digits)
            literal = f"{integer_digits}.{fraction}"
            if repr(value := float(literal)) == literal:
                return value
    return cell
