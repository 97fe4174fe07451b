"""Tests of which rows of a file are kept, and of the notes about those that are skipped."""

from datetime import date

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.data.builders import CLEAN_CSV, make_workbook


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        pytest.param("x\n1,5\n2,25\n", [1.5, 2.25], id="decimal commas in one column"),
        pytest.param("x\n1\n\n3\n\n", [1, np.nan, 3], id="empty line between values"),
        pytest.param("x\n", [], id="no rows"),
        pytest.param("g\tx\na\t1.234\n", [1.234], id="one row"),
        pytest.param(",x\n0,5\n1,6\n", [5, 6], id="unnamed index column"),
        pytest.param("g,x\na,1\nTotal,50\nb,2\n", [1, 50, 2], id="company named Total"),
        pytest.param("g,x\nmean,1\nmedian,2\nmean,7\nmedian,4\n", [1, 2, 7, 4], id="statistics as labels"),
        pytest.param(make_workbook([["x"], [date(1970, 1, 3)]]), [2], id="date in a workbook"),
    ],
)
def test_data_rows_are_kept(content, expected, read_as_file):
    assert_array_equal(read_as_file(content).numbers("x"), expected)


def test_skipped_title_and_total_get_notes_with_their_line_numbers(read_as_file):
    table = read_as_file("Sales\n\n" + CLEAN_CSV + "Total,1243,1169.25\n")
    assert table.notes == [
        "skipped line 1 of shops.csv, above the header",
        "skipped line 7 of shops.csv: a total or average of other rows",
    ]


def test_header_without_rows_gets_a_note(read_as_file):
    assert read_as_file("g,x\n").notes == ["shops.csv has a header, but no rows"]
