"""Tests of the parsing of accounting formats."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from posteriori.errors import DataError
from tests.data.builders import convert_to_numbers, read_text


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(-(10**12), 10**12), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_formatted_amounts_round_trip_exactly(cents, group_and_decimal_marks):
    translation = str.maketrans(",.", group_and_decimal_marks)
    magnitudes = [f"{abs(amount) / 100:,.2f}".translate(translation) for amount in cents]
    cells = [f"(${magnitude})" if amount < 0 else magnitude for amount, magnitude in zip(cents, magnitudes)]
    assert convert_to_numbers(cells).tolist() == [amount / 100 for amount in cents]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('g,x\na,647.19 CR\nb,"$1,109.50Dr"\nc,3 cr.\n', [-647.19, 1109.5, -3]),
        ("g,x\na,647.19 CR\nb,109.5\n", [-647.19, 109.5]),
    ],
)
def test_credits_are_negative_and_debits_are_positive(content, expected, reader_backend):
    assert_array_equal(read_text(content).numbers("x"), expected)


@pytest.mark.parametrize(("cell", "message"), [("109.5", "sign is unknown"), ("-5 CR", "not a number")])
def test_amount_with_an_ambiguous_sign_raises(cell, message, reader_backend):
    with pytest.raises(DataError, match=message):
        read_text(f"g,x\na,647.19 DR\nb,{cell}\n").numbers("x")
