"""Tests of the conversion of in-memory values to float64."""

import tracemalloc
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from posteriori.errors import DataError
from tests.data.builders import convert_to_numbers

VALID_CASES = [
    (3, 3),
    (None, nan),
    ("2.5", 2.5),
    (np.float32(0.5), 0.5),
    (np.array(2), 2),
    ([], []),
    (range(2), [0, 1]),
    ([1, None, nan, pd.NA, np.ma.masked, "n/a", " ", True], [1, nan, nan, nan, nan, nan, nan, 1]),
    ([[1], [2]], [1, 2]),
    ([[1, 2], np.array([3, 4]), None], [[1, 2], [3, 4], [nan, nan]]),
    (np.ma.array([1, 2], mask=[0, 1]), [1, nan]),
    (np.ma.array([1.0, np.inf], mask=[0, 1]), [1, nan]),
    (np.array([2**60, -(2**63)]), [2.0**60, -(2.0**63)]),
    ([Decimal("0.1"), 2**70], [0.1, 2.0**70]),
    (["Yes", "no", "TRUE", ""], [1, 0, 1, nan]),
    (["1,204.50", "(35.00)", "$12", "-$1,000", "7-", "1,23,456"], [1204.5, -35, 12, -1000, -7, 123456]),
    (["1.204,50", "1.204", "−3,5 €", "1\xa0000", "（２）"], [1204.5, 1204, -3.5, 1000, -2]),
    (["1.1%", "0"], [0.011, 0]),
    (["1.234"], [1.234]),
    ([date(1970, 1, 3), datetime(1970, 1, 1, 6, tzinfo=UTC), pd.NaT], [2, 0.25, nan]),
    (["1970-01-02T00:00+06:00", "3 Jan 1970", "January 4, 1970 6:00 PM"], [0.75, 2, 3.75]),
    (["01/02/1970", "13/01/1970"], [31, 12]),
    (["01/02/1970", "01/13/1970"], [1, 12]),
    (np.array(["1970-02", "NaT"], "M8[M]"), [31, nan]),
    ([timedelta(hours=12)], [0.5]),
    (pd.Series([1, None], dtype="Int64"), [1, nan]),
    (pd.Series([True, None], dtype="boolean"), [1, nan]),
    (pd.Series(["1.5", None, "NA"]), [1.5, nan, nan]),
    (pd.Series([10, 20], dtype="category"), [10, 20]),
    (pd.Series(pd.to_datetime(["1970-01-02 12:00+00:00", None])), [1.5, nan]),
    (pd.DataFrame({"a": [1, 2], "b": [0.5, None]}), [[1, 0.5], [2, nan]]),
    (pa.chunked_array([[1.0, None], [], [3.0]])[1:], [nan, 3]),
    (pa.array([[0, 0], [1, 2], [3, None]])[1:], [[1, 2], [3, nan]]),
    (pa.array([date(1970, 1, 5), None]), [4, nan]),
    (pa.array([True, False]), [1, 0]),
]


@pytest.mark.parametrize(("value", "expected"), VALID_CASES)
def test_valid_values_convert_to_the_expected_floats(value, expected, reader_backend):
    assert_array_equal(convert_to_numbers(value), np.array(expected, float), strict=True)


INVALID_CASES = [
    ([1, np.inf], "x, row 2: inf is infinite"),
    (np.array([[1, 2], [3, -np.inf]]), "row 2, entry 2: -inf is infinite"),
    (["1", "inf"], "row 2: 'inf' is infinite"),
    (["1", "1e999"], "row 2: '1e999' is beyond"),
    (pa.array(["1", "1e-999"]), "row 2: '1e-999' is beyond"),
    ([[1, 2], [3]], r"row 2: \[3\] is not a list of length 2"),
    (pa.array([[1, 2], [3]]), r"row 2: \[3\] is not a list of length 2"),
    ([1, "two"], "row 2: 'two' is not a number"),
    (pa.array(["1", "1", "1_0"]), "row 3: '1_0' is not a number"),
    (["2.5", "no"], "row 2: 'no' is not a number"),
    ([2.5, "no"], "row 2: 'no' is not a number"),
    ([1, 2j], "row 2: 2j is a complex"),
    ([0.5, 2**53 + 1], "row 2: 9007199254740993 has more digits"),
    (np.array([1, 2**64 - 1], np.uint64), "row 2: 18446744073709551615 has more digits"),
    (pd.Series([None, 2**53 + 1], dtype="Int64"), "row 2: 9007199254740993 has more digits"),
    (["9007199254740993"], "more digits"),
    ([10**5000], "5001 digits"),
    ({"a": 1}, "is a dict"),
    (["1,234"], "may mean 1234 or 1.234"),
    (["1,5", "2.5"], "different decimal mark"),
    (["$1", "€1"], "different unit"),
    (["5%", "5"], "different unit"),
    (["(5"], "not a number"),
    (["01/02/2024"], "may mean 2024-02-01 or 2024-01-02"),
    (["2024-01-01", "2024-02-30"], "row 2: '2024-02-30' is not a date"),
    ([date(2024, 1, 1), 45000], "row 2: 45000 .* only one is a date"),
]


@pytest.mark.parametrize(("value", "message"), INVALID_CASES, ids=[message for _, message in INVALID_CASES])
def test_invalid_values_raise_with_the_row_and_the_value(value, message, reader_backend):
    with pytest.raises(DataError, match=message):
        convert_to_numbers(value)


def test_large_array_is_validated_without_a_copy_or_a_mask():
    matrix = np.ones((400_000, 10))
    tracemalloc.start()
    values = convert_to_numbers(matrix[:, ::2])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.shares_memory(values, matrix)
    assert peak_bytes < 1e6

    matrix[-1, 2] = np.inf
    with pytest.raises(DataError, match="row 400000, entry 3"):
        convert_to_numbers(matrix)
