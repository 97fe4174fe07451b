"""Formatting of numbers and labels for display."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

# Finest displayed digit, relative to a value's scale; finer digits are omitted even if accurate.
DISPLAY_RESOLUTION = 1e-4
# Floor on the relative error used for rounding; limits a value to about six significant digits.
MIN_DISPLAY_RELATIVE_ERROR = 3e-6
# Most names printed in a comma-separated list; a longer list ends in "and N more".
MAX_LISTED_NAMES = 12
# Control characters, line separators, direction overrides and lone surrogates.
UNSAFE_CHARACTER_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Magnitude below which an integer is printed in full; float64 represents all such integers exactly.
MAX_PLAIN_INTEGER = 1e15
# Largest power of ten to which a value is rounded; a larger one can overflow.
MAX_ROUNDING_EXPONENT = 300


def escape_unprintable(text: str) -> str:
    """Replace characters that could control a terminal with their escape sequences."""
    return text if text.isprintable() else UNSAFE_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_unprintable_lines(text: str) -> str:
    return "\n".join(map(escape_unprintable, text.split("\n")))


def format_label(value: Any) -> str:
    """Format a factor level or a constant at full precision, with no ".0" on an integer."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: Sequence[str]) -> str:
    """Join up to `MAX_LISTED_NAMES` names with commas, and count the remainder."""
    omitted_count = len(names) - MAX_LISTED_NAMES
    return ", ".join(names[:MAX_LISTED_NAMES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def _safe_log10(magnitude: float) -> float:
    return math.log10(max(magnitude, math.ulp(0)))


def format_number(value: float, error: float = 0.0, scale: float = 0.0) -> str:
    """Round `value` to its first uncertain digit given `error`, or to `DISPLAY_RESOLUTION * scale` if that is coarser.

    If both are zero, use six significant digits.
    """
    if not math.isfinite(value):
        return "undefined" if math.isnan(value) else "infinite" if value > 0 else "-infinite"
    error, scale = (magnitude if math.isfinite(magnitude) else 0.0 for magnitude in (error, scale))
    if error <= 0 and scale <= 0:
        return format_label(value) if value.is_integer() and abs(value) < MAX_PLAIN_INTEGER else f"{value:.6g}"
    last_digit_exponent = max(
        round(_safe_log10(max(error, math.ulp(value)))), math.floor(_safe_log10(DISPLAY_RESOLUTION * scale) + 1e-9)
    )
    if error < abs(value) / 100:  # an accurate value keeps three digits, even if it is far below `scale`
        last_digit_exponent = min(last_digit_exponent, math.floor(_safe_log10(abs(value))) - 2)
    rounded = round(value, -last_digit_exponent) if last_digit_exponent < MAX_ROUNDING_EXPONENT else value
    if not rounded:
        return f"{0:.{-last_digit_exponent}f}" if -8 <= last_digit_exponent < 0 else "0"
    exponent = math.floor(math.log10(abs(rounded)))
    if exponent < -4 or exponent > 15 or last_digit_exponent > 2:
        return f"{rounded:.{max(exponent - last_digit_exponent, 0)}e}"
    return f"{rounded:.{max(-last_digit_exponent, 0)}f}"
