"""Tests of the factorization of columns into codes and levels."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import nan
from numpy.testing import assert_array_equal

from posteriori.data import read

CASES = [
    ("a", 0, ["a"]),
    (["b", "a", None, "b", "", "NA", "7"], [0, 1, -1, 0, -1, 2, 3], ["b", "a", "NA", "7"]),
    ([7, 7.0, np.int8(7), 2.5, nan], [0, 0, 0, 1, -1], [7, 2.5]),
    (np.array([7.0, nan, -0.0, 0.0]), [0, -1, 1, 1], [7, 0]),
    (np.array([[3.0], [1.0]]), [0, 1], [3, 1]),
    (np.array([2**64 - 1, 1], np.uint64), [0, 1], [2**64 - 1, 1]),
    ([2**63, 2**63 + 1, -1], [0, 1, 2], [2**63, 2**63 + 1, -1]),
    (np.array([True, False]), [0, 1], [True, False]),
    (np.array([2, 1], np.float16), [0, 1], [2, 1]),
    (np.array(["2024-01-02", "NaT"], "M8[ns]"), [0, -1], ["2024-01-02"]),
    (pd.Series(pd.Categorical(["b", None, "a"], ["a", "b", "c"])), [0, -1, 1], ["b", "a"]),
    (pa.chunked_array([["b", None], ["a", "b"], []]), [0, -1, 1, 0], ["b", "a"]),
    (pa.array([2**60 + 1, None, 2**60]), [0, -1, 1], [2**60 + 1, 2**60]),
    (np.array([]), [], []),
]


@pytest.mark.parametrize(("value", "expected_codes", "expected_levels"), CASES)
def test_values_convert_to_the_expected_codes_and_levels(value, expected_codes, expected_levels, reader_backend):
    labels = read({"x": value}).labels("x")
    assert_array_equal(labels.codes, np.array(expected_codes, np.intp), strict=True)
    assert repr(list(labels.levels)) == repr(expected_levels)  # `repr` distinguishes 1, 1.0 and True.


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(-5, 5)) | st.lists(st.integers(-(2**63), 2**63 - 1)), st.booleans())
def test_integer_labels_match_pandas_factorize(ids, is_sorted):
    ids = np.array(sorted(ids * 2) if is_sorted else ids + ids[::2], np.int64)
    expected_codes, expected_levels = pd.factorize(ids)
    labels = read({"x": ids}).labels("x")
    assert labels.codes.tolist() == expected_codes.tolist()
    assert list(labels.levels) == expected_levels.tolist()


@pytest.mark.parametrize(
    ("cells", "expected_levels"),
    [("7 7.0 007 1.10 1.1 NA none", [7, "007", "1.10", 1.1, "none"]), ("7 07 +7", [7, "07", "+7"]), ("3 -1", [3, -1])],
)
def test_file_labels_become_numbers_only_if_that_is_lossless(cells, expected_levels, read_as_file):
    table = read_as_file("x\n" + cells.replace(" ", "\n"))
    assert repr(list(table.labels("x").levels)) == repr(expected_levels)


@pytest.mark.parametrize("variant", ["NORTH", "North.", "Ｎｏｒｔｈ"])
def test_similar_labels_stay_distinct_with_a_note(variant, read_as_file):
    table = read_as_file(f"g,x\nNorth,1\n{variant},2\n")
    assert list(table.labels("g").levels) == ["North", variant]
    assert f"'North' and {variant!r} are read as two labels" in table.notes[0]
