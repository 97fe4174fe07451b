"""Conversion of dates to days since 1970-01-01, in UTC if a time zone is given."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta

import numpy as np

from posteriori.data.cell_values import DATES_NOTE, InvalidCellError, NoteFn, is_missing_text

EPOCH = datetime(1970, 1, 1)
ONE_DAY = timedelta(days=1)
# The smallest two-digit year that is read as 19xx rather than 20xx, as in POSIX `strptime`.
TWO_DIGIT_YEAR_PIVOT = 69

MONTH_NAMES = "january february march april may june july august september october november december"
# The number of each month (1 to 12), keyed by its full name and its abbreviations of three and four letters.
MONTH_NUMBERS = {name[:length]: number for number, name in enumerate(MONTH_NAMES.split(), 1) for length in (3, 4, 9)}

ISO_PATTERN = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d.*)?")
WEEKDAY_PATTERN = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +")
TIME_PATTERN = re.compile(r",? +(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([ap]m)?$")

YEAR = r"(?P<year>\d{4}|\d\d)"
MONTH = r"(?P<month>\d\d?)"
MONTH_NAME = r"(?P<month>[a-z]{3,9})\.?"
DAY = r"(?P<day>\d\d?)"

# The two field orders of a numeric date: 01/02/2024 is 1 February if day-first, and 2 January if month-first.
DAY_FIRST, MONTH_FIRST = 0, 1
FIELD_ORDERS = (DAY_FIRST, MONTH_FIRST)
# The supported date formats, each a regular expression and the field orders under which it applies.
DATE_FORMATS = [
    (re.compile(pattern), field_orders)
    for pattern, field_orders in [
        (rf"(?P<year>\d{{4}})([-/.]){MONTH}\2{DAY}", FIELD_ORDERS),
        (r"(?P<year>\d{4})-(?P<month>\d\d)", FIELD_ORDERS),
        (rf"{DAY}([-/.]) ?{MONTH}\2 ?{YEAR}", (DAY_FIRST,)),
        (rf"{MONTH}([-/]){DAY}\2{YEAR}", (MONTH_FIRST,)),
        (rf"{DAY}(?:st|nd|rd|th|\.)?[- /]?{MONTH_NAME},?[- /]?{YEAR}", FIELD_ORDERS),
        (rf"{MONTH_NAME} {DAY}(?:st|nd|rd|th)?,? {YEAR}", FIELD_ORDERS),
        (rf"{MONTH_NAME}[- ](?P<year>\d{{4}})", FIELD_ORDERS),
    ]
]


def convert_to_days(value: date | timedelta) -> float:
    """Return the days from the epoch to a date or time, or the length of a duration in days."""
    if isinstance(value, timedelta):
        return value / ONE_DAY
    if not isinstance(value, datetime):
        return float(value.toordinal() - EPOCH.toordinal())
    return (value - (EPOCH.replace(tzinfo=UTC) if value.tzinfo else EPOCH)) / ONE_DAY


def is_date(cell: str) -> bool:
    return _parse_date(cell, DAY_FIRST) is not None or _parse_date(cell, MONTH_FIRST) is not None


def parse_date_column(cells: Sequence[str], add_note: NoteFn) -> np.ndarray:
    """Parse a column of dates to days since the epoch, with NaN for missing cells.

    Raise `InvalidCellError` if neither order of day and month fits every cell, or if both fit and disagree.
    """
    interpretations = []
    failed_indices = []
    for field_order in FIELD_ORDERS:
        values = np.full(len(cells), np.nan)
        for index, cell in enumerate(cells):
            if not is_missing_text(cell):
                if (value := _parse_date(cell, field_order)) is None:
                    failed_indices.append(index)
                    break
                values[index] = value
        else:
            interpretations.append(values)
            if all(ISO_PATTERN.match(cell) or not cell for cell in cells):
                break
    fix = "Write dates as year-month-day, such as 2024-02-01."
    if not interpretations:
        index = max(failed_indices)
        has_mixed_orders = is_date(cells[index])
        reason = "has day and month in another order than the dates above it" if has_mixed_orders else "is not a date"
        raise InvalidCellError(index, cells[index], reason, fix)
    ambiguous_indices = np.flatnonzero(np.abs(interpretations[0] - interpretations[-1]) > 0)
    if len(ambiguous_indices):
        index = int(ambiguous_indices[0])
        day_first, month_first = (f"{EPOCH + values[index] * ONE_DAY:%Y-%m-%d}" for values in interpretations)
        raise InvalidCellError(index, cells[index], f"is ambiguous: it may mean {day_first} or {month_first}", fix)
    add_note(DATES_NOTE)
    if not all(re.search(r"\d{4}", cell) or is_missing_text(cell) for cell in cells):
        add_note("years of two digits are read as 1969 to 2068")
    return interpretations[0]


def _parse_date(cell: str, field_order: int) -> float | None:
    """Return the days since the epoch, or None if `cell` is not a valid date under `field_order`."""
    cell = " ".join(cell.split())
    try:
        if ISO_PATTERN.fullmatch(cell) and not cell.lower().endswith("m"):
            return convert_to_days(datetime.fromisoformat(cell.replace(" UTC", "Z")))
        cell = WEEKDAY_PATTERN.sub("", cell.lower())
        time_of_day = timedelta()
        if time_match := TIME_PATTERN.search(cell):
            hour, minute, second = int(time_match[1]), int(time_match[2]), float(time_match[3] or 0)
            meridiem = time_match[4]
            if hour > (12 if meridiem else 23) or minute > 59 or second >= 60:
                return None
            if meridiem:
                hour = hour % 12 + 12 * (meridiem == "pm")
            cell = cell[: time_match.start()]
            time_of_day = timedelta(hours=hour, minutes=minute, seconds=second)
        for pattern, field_orders in DATE_FORMATS:
            if field_order in field_orders and (match := pattern.fullmatch(cell)):
                year = int(match["year"])
                if len(match["year"]) == 2:
                    year += 1900 if year >= TWO_DIGIT_YEAR_PIVOT else 2000
                month = MONTH_NUMBERS.get(match["month"]) or int(match["month"])
                day = int(match.groupdict().get("day", 1))
                return convert_to_days(datetime(year, month, day) + time_of_day)
    except ValueError:  # The month or the day does not exist.
        pass
    return None
