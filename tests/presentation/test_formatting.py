"""Numbers are printed with the digits that their error supports."""

import math

import pytest

from posteriori.presentation.formatting import format_number


@pytest.mark.parametrize(
    ("value", "error", "scale", "expected"),
    [
        (2 / 3, 1e-7, 0.13, "0.66667"),
        (2 / 3, 0.05 * 0.26, 0.26, "0.67"),
        (1e12 + 0.51, 1e-3, 0.007, "1000000000000.510"),
        (-1e-17, 1e-6, 1.0, "0.0000"),
        (0.000394, 1e-6, 100.0, "0.000394"),
        (123456.0, 1000.0, 2e4, "1.23e+05"),
        (1.23456789e-9, 1e-16, 1e-10, "1.23457e-09"),
        (1891.0, 0.0, 0.0, "1891"),
        (math.inf, 0.0, 0.0, "infinite"),
        (math.nan, 0.0, 0.0, "undefined"),
    ],
)
def test_number_is_rounded_according_to_its_error_and_scale(value, error, scale, expected):
    assert format_number(value, error, scale) == expected
