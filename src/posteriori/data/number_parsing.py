"""Parsing of text columns to numbers: numeric literals, accounting amounts, percentages, booleans and dates.

The decimal mark and the unit are inferred for a whole column. A column that has two interpretations is an error.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from posteriori.data.cell_values import EXACT_INTEGER_LIMIT, MISSING_MARKERS, InvalidCellError, NoteFn, is_missing_text
from posteriori.data.column_storage import take_cells

# The value of `TextFormat.separator` for cells that come from a workbook.
WORKBOOK_SEPARATOR = "sheet"
BOOLEAN_VALUES = {"yes": 1.0, "no": 0.0, "true": 1.0, "false": 0.0, "y": 1.0, "n": 0.0}
CREDIT_DEBIT_SIGNS = {"CR": "-", "DR": "+"}
CURRENCY = r"(?:[A-Z]{1,2}\$|[$€£¥₹₩₽₺₪₫₱฿]|USD|EUR|GBP|CHF|JPY|CAD|AUD|CNY|INR|SEK|NOK|DKK|PLN|zł|kr\.?)"
# A `str.translate` table that maps Unicode minus signs, spaces, apostrophes and full-width forms to ASCII.
ASCII_EQUIVALENTS = {
    0x2212: "-",
    0x2013: "-",
    0xA0: " ",
    0x2009: " ",
    0x202F: " ",
    0x2019: "'",
    0x200B: None,
    0xFEFF: None,
}
ASCII_EQUIVALENTS |= {full_width: chr(full_width - 0xFEE0) for full_width in range(0xFF01, 0xFF5F)}
# The number of non-numeric cells tested to decide whether a column contains dates.
DATE_SAMPLE_CELL_COUNT = 20


class TextFormat(NamedTuple):
    """File-level information for parsing the text in cells."""

    separator: str = ""  # the field separator; empty for sources whose values have types, such as data frames
    # Returns the decimal mark of the file's other columns. It is called only if a column is ambiguous by itself.
    infer_decimal_mark: Callable[[], str | None] = lambda: None


class ParsedNumber(NamedTuple):
    """The possible interpretations of one formatted number."""

    literals: dict[str, str]  # the Python literal for each decimal mark under which the text is valid
    unit: str  # a currency, "%" or ""
    credit_debit_sign: str = ""  # "-" for a CR suffix, "+" for a DR suffix


@cache
def _compile_patterns() -> tuple[re.Pattern[str], dict[str, re.Pattern[str]]]:
    """Return the pattern for the signs and units around a number, and a pattern for its digits per decimal mark.

    Digits are ungrouped, grouped in threes, or grouped in the Indian system (1,23,456).
    """
    affixes = (
        rf"(\(?) ?([-+]?) ?({CURRENCY}?) ?([-+(]?) ?([\d.,][\d.,' ]*?)([eE][-+]?\d+)? ?(\)?) ?({CURRENCY}|%|) ?([-)]?)"
    )
    # G stands for the group separator and M for the decimal mark.
    template = r"(\d*|[1-9]\d{0,2}(?:([G' ])\d{3})(?:\2\d{3})*|[1-9]\d?(?:[G]\d\d)+[G]\d{3})(?:[M](\d*))?"
    digit_patterns = {
        decimal_mark: re.compile(template.replace("G", group_separator).replace("M", decimal_mark))
        for decimal_mark, group_separator in (".,", ",.")
    }
    return re.compile(affixes), digit_patterns


def parse_number(cell: str) -> ParsedNumber | None:
    """Return every interpretation of `cell` as a number, or None if it has none."""
    affix_pattern, digit_patterns = _compile_patterns()
    cell = (cell if cell.isascii() else cell.translate(ASCII_EQUIVALENTS)).strip().removeprefix("'")
    credit_debit_sign = CREDIT_DEBIT_SIGNS.get(cell.removesuffix(".")[-2:].upper())
    match = affix_pattern.fullmatch(cell.removesuffix(".")[:-2].rstrip() if credit_debit_sign else cell)
    if not match:
        return None
    (
        opening_parenthesis,
        outer_sign,
        unit_prefix,
        inner_sign,
        digits,
        exponent,
        closing_parenthesis,
        unit_suffix,
        end_sign,
    ) = match.groups("")
    sign = opening_parenthesis + outer_sign + inner_sign + closing_parenthesis + end_sign
    if sign not in ("", "+", "-", "()") or (unit_prefix and unit_suffix):
        return None
    if credit_debit_sign and (sign or unit_suffix == "%"):
        return None
    minus = "-" if (credit_debit_sign or sign) in ("-", "()") else ""
    literals = {}
    for decimal_mark, pattern in digit_patterns.items():
        if (digit_match := pattern.fullmatch(digits)) and (digit_match[1] or digit_match[3]):
            integer_digits = digit_match[1] if digit_match[1].isdigit() else re.sub(r"\D", "", digit_match[1])
            fraction = "" if digit_match[3] is None else f".{digit_match[3]}"
            literals[decimal_mark] = f"{minus}{integer_digits}{fraction}{exponent}"
    return ParsedNumber(literals, unit_prefix or unit_suffix, credit_debit_sign or "") if literals else None


def detect_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that the unambiguous cells require, or None if there are none or they disagree."""
    marks = {
        mark
        for cell in cells
        if (number := parse_number(cell)) and len(number.literals) == 1
        for mark in number.literals
    }
    return marks.pop() if len(marks) == 1 else None


def find_matching_rows(column: Any, pattern: str) -> np.ndarray:
    """Return the indices of the text cells that contain a match of `pattern`, in a list or an Arrow text array."""
    if isinstance(column, list):
        search = re.compile(pattern).search
        return np.array([index for index, cell in enumerate(column) if isinstance(cell, str) and search(cell)], np.intp)
    import pyarrow.compute as pc

    from posteriori.data import arrow

    return arrow.find_true_indices(pc.match_substring_regex(column, pattern))


def find_word_rows(column: Any, pattern: str) -> dict[int, str]:
    """Return, by row index, the cells that match `pattern`, every match of which must contain an ASCII letter."""
    if not isinstance(column, list):
        from posteriori.data import arrow

        if not arrow.may_have_letters(column):
            return {}
    row_indices = find_matching_rows(column, pattern).tolist()
    return dict(zip(row_indices, take_cells(column, row_indices))) if row_indices else {}


def find_empty_rows(column: Any) -> np.ndarray:
    """Return the indices of the cells that are empty or only whitespace, in a list or an Arrow text array."""
    if isinstance(column, list):
        return np.flatnonzero([isinstance(cell, str) and not cell.strip() for cell in column])
    import pyarrow.compute as pc

    from posteriori.data import arrow

    is_empty = arrow.to_numpy(pc.binary_length(column)) == 0
    is_empty[arrow.find_true_indices(pc.ascii_is_space(column))] = True
    return np.flatnonzero(is_empty)


def is_word(cell: str) -> bool:
    """Return True if `cell` is not a missing-value marker, a number or a date."""
    if is_missing_text(cell) or parse_number(cell):
        return False
    if not any(map(str.isdigit, cell)):
        return True
    from posteriori.data import dates

    return not dates.is_date(cell)


def is_point_decimal_mark(cells: Iterable[str], text_format: TextFormat) -> bool:
    """Return True if `float` interprets `cells` correctly, given that it parses all of them.

    The result is False if the point in a cell such as 1.234 may be a thousands separator.
    """
    if not text_format.separator:
        return True
    is_ambiguous = False
    for cell in cells:
        if "." in cell:
            if not ((number := parse_number(cell)) and "," in number.literals):
                return True
            is_ambiguous = True
    default_mark = "," if text_format.separator == ";" else "."
    return not is_ambiguous or (text_format.infer_decimal_mark() or default_mark) == "."


def parse_text_column(cells: Sequence[str], text_format: TextFormat, add_note: NoteFn) -> np.ndarray:
    """Parse a text column to float64, with NaN for missing cells. One decimal mark and one unit must fit all cells."""
    literal_values = _try_parse_literals(cells)
    if literal_values is not None and is_point_decimal_mark(cells, text_format):
        return literal_values

    values = np.full(len(cells), np.nan)
    numbers: dict[int, ParsedNumber] = {}
    boolean_indices = []
    unparsed_indices = []
    for index, cell in enumerate(cells):
        normalized = cell.strip().lower()
        if normalized in BOOLEAN_VALUES:
            values[index] = BOOLEAN_VALUES[normalized]
            boolean_indices.append(index)
        elif normalized not in MISSING_MARKERS:
            if number := parse_number(cell):
                numbers[index] = number
            else:
                unparsed_indices.append(index)
    if unparsed_indices:
        from posteriori.data import dates

        is_mostly_numeric = len(numbers) + len(boolean_indices) > len(unparsed_indices)
        sample = (cells[index] for index in unparsed_indices[:DATE_SAMPLE_CELL_COUNT])
        if is_mostly_numeric or not any(map(dates.is_date, sample)):
            raise _make_non_numeric_error(unparsed_indices[0], cells[unparsed_indices[0]])
        return dates.parse_date_column(cells, add_note)

    decimal_mark = _resolve_decimal_mark(cells, numbers, text_format, add_note)
    _check_units(cells, numbers)
    for index, number in numbers.items():
        values[index] = _convert_literal(index, cells[index], number.literals[decimal_mark], number.unit == "%")
    if boolean_indices and not np.isin(values[list(numbers)], (0, 1)).all():
        raise _make_non_numeric_error(boolean_indices[0], cells[boolean_indices[0]])
    if signs := {number.credit_debit_sign for number in numbers.values()} - {""}:
        _check_credit_debit_signs(cells, numbers, signs, values)
        add_note("amounts marked CR are read as negative, and those marked DR as positive")
    if any(number.unit == "%" for number in numbers.values()):
        add_note("percentages are read as fractions, 12% as 0.12")
    return values


def _try_parse_literals(cells: Sequence[str]) -> np.ndarray | None:
    """Parse the cells with `float`, which is the fast path. Return None if any cell needs the full parser."""
    try:
        values = np.array([float(cell or "nan") for cell in cells])
    except ValueError:
        return None
    text = "".join(cells).lower()
    # `float` accepts underscores, rounds large integers and underflows to zero, all without an error.
    if "_" in text or (np.abs(values) >= EXACT_INTEGER_LIMIT).any() or ("e-" in text and not values.all()):
        return None
    return values


def _resolve_decimal_mark(
    cells: Sequence[str], numbers: dict[int, ParsedNumber], text_format: TextFormat, add_note: NoteFn
) -> str:
    """Return the column's decimal mark, inferred from its unambiguous cells or else from the file's format."""
    first_index_by_mark: dict[str, int] = {}
    for index, number in numbers.items():
        if len(number.literals) == 1:
            first_index_by_mark.setdefault(next(iter(number.literals)), index)
    if len(first_index_by_mark) == 2:
        first_index, second_index = first_index_by_mark.values()
        reason = f"has a different decimal mark from {cells[first_index].strip()!r} above it"
        raise InvalidCellError(second_index, cells[second_index], reason, "Use one decimal mark throughout the column.")
    if first_index_by_mark:
        return next(iter(first_index_by_mark))

    ambiguous_indices = [index for index, number in numbers.items() if number.literals["."] != number.literals[","]]
    if not ambiguous_indices:
        return "."
    cell = cells[ambiguous_indices[0]].strip()
    literals = numbers[ambiguous_indices[0]].literals
    punctuation = {"," if "," in cells[index] else "." for index in ambiguous_indices}
    if len(punctuation) == 1:
        decimal_mark = text_format.infer_decimal_mark()
        if not decimal_mark and punctuation == {"."} and text_format.separator != ";":
            return "."
        if decimal_mark == "," and punctuation == {"."} and text_format.separator not in ";\t":
            decimal_mark = None  # Other columns are insufficient evidence that "." is a thousands separator.
        # Three decimals would appear in every row, so unpunctuated three-digit numbers imply thousands separators.
        unpunctuated = [
            number.literals["."].lstrip("-")
            for number in numbers.values()
            if number.literals["."] == number.literals[","]
        ]
        if not decimal_mark and text_format.separator == "," and unpunctuated and max(map(len, unpunctuated)) == 3:
            decimal_mark = "."
        if decimal_mark:
            add_note(f"{cell} is read as {literals[decimal_mark]}")
            return decimal_mark
    as_integer, as_decimal = sorted(literals.values(), key=len)
    fix = f"Save the numbers without thousands separators ({as_integer}), or with a fourth decimal ({as_decimal}0)."
    raise InvalidCellError(ambiguous_indices[0], cell, f"is ambiguous: it may mean {as_integer} or {as_decimal}", fix)


def _check_units(cells: Sequence[str], numbers: dict[int, ParsedNumber]) -> None:
    """Raise `InvalidCellError` if the column mixes units.

    Rows may omit a currency but not a percent sign, because 12 among percentages may mean 12% or 1200%.
    """
    first_index_by_unit: dict[str, int] = {}
    for index, number in numbers.items():
        if number.unit or float(next(iter(number.literals.values()))):
            first_index_by_unit.setdefault(number.unit, index)
    if "%" not in first_index_by_unit:
        first_index_by_unit.pop("", None)
    if len(first_index_by_unit) > 1:
        first_index, second_index, *_ = first_index_by_unit.values()
        reason = f"has a different unit from {cells[first_index].strip()!r} above it"
        raise InvalidCellError(second_index, cells[second_index], reason, "Use one unit throughout the column.")


def _check_credit_debit_signs(
    cells: Sequence[str], numbers: dict[int, ParsedNumber], signs: set[str], values: np.ndarray
) -> None:
    """Raise `InvalidCellError` for a positive amount without a suffix in a column whose only suffix is DR.

    On a bank statement such amounts are credits, but they would be parsed with the same sign as the debits.
    """
    unmarked_indices = (
        index for index, number in numbers.items() if not number.credit_debit_sign and values[index] > 0
    )
    index = next(unmarked_indices, None)
    if index is not None and signs == {"+"}:
        reason = "has no CR or DR, among amounts marked DR, so its sign is unknown"
        raise InvalidCellError(index, cells[index], reason, "Mark the credits CR, or use signs instead of CR and DR.")


def _convert_literal(index: int, cell: str, literal: str, is_percentage: bool) -> float:
    """Convert `literal` to a float, and raise `InvalidCellError` on overflow, underflow or a rounded integer."""
    significand, _, exponent = literal.lower().partition("e")
    value = float(literal)
    if math.isinf(value) or (value == 0 and float(significand)):
        raise InvalidCellError(index, cell, "is beyond the range of a double")
    if abs(value) >= EXACT_INTEGER_LIMIT and literal.lstrip("-").isdigit() and int(literal) != int(value):
        raise make_precision_error(index, cell)
    # Shifting the exponent rounds once, whereas dividing by 100 would round twice.
    return float(f"{significand}e{int(exponent or 0) - 2}") if is_percentage and value else value


def make_precision_error(index: int, value: object) -> InvalidCellError:
    """Return the error for an integer that float64 cannot represent exactly."""
    fix = "Subtract a common offset from the column, or round it to floats yourself."
    return InvalidCellError(index, value, "has more digits than double precision can represent", fix)


def _make_non_numeric_error(index: int, cell: str) -> InvalidCellError:
    normalized = cell.strip().lower()
    if normalized.lstrip("+-") in ("inf", "infinity", "∞"):
        return InvalidCellError(index, cell, "is infinite", "Correct it, or leave it blank.")
    if normalized.startswith("#"):
        fix = "Correct the formula, or leave it blank."
        return InvalidCellError(index, cell, "is a spreadsheet error, not a number", fix)
    fix = "Correct it, leave it blank, or remove the row if it is not data."
    return InvalidCellError(index, cell, "is not a number", fix)
