"""Tests of name lookup, row locations and notes in `Table`."""

import pandas as pd
import pytest

from posteriori.data import read
from posteriori.errors import DataError
from tests.data.builders import CLEAN_CSV


def test_in_memory_table_has_case_sensitive_names_and_row_numbers():
    table = read({"x": [1]}, {"n": 5})
    assert table.find_name("X") is None
    assert table.format_location(2) == "row 3"
    assert table.is_from_file is False


def test_file_table_has_case_insensitive_names_and_line_numbers(read_as_file):
    table = read_as_file("Sales\n\n" + CLEAN_CSV + "Total,1243,1169.25\n")
    assert table.find_name("Shop") == "shop"
    assert table.find_name("none") is None
    assert table.format_location(0) == "line 4 of shops.csv"


def test_name_that_matches_two_headers_raises(read_as_file):
    table = read_as_file("Ab,aB\n1,2\n")
    with pytest.raises(DataError, match="matches both"):
        table.find_name("ab")


def test_duplicate_column_name_raises():
    with pytest.raises(DataError, match="two columns"):
        read(pd.DataFrame([[1, 2]], columns=["x", "x"])).numbers("x")


def test_serial_numbers_get_a_note_only_in_a_column_named_as_a_date(read_as_file):
    table = read_as_file("Order date,sales\n45292,45292\n")
    assert table.numbers("Order date") - 25569 == 19723
    assert table.numbers("sales") == 45292
    assert ["subtract 25569" in note for note in table.notes] == [True]
