"""Tests of the types of source that `read` accepts."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from posteriori.data import read
from posteriori.errors import DataError


@pytest.mark.parametrize("frame_type", ["pandas", "polars", "arrow", "structured"])
def test_every_frame_type_gives_the_same_columns(frame_type, reader_backend):
    columns = {"shop": ["b", "a", "b"], "x": [1.5, 2.0, np.nan], "k": [1, 2, 3]}
    if frame_type == "polars":
        polars = pytest.importorskip("polars")
        frame = polars.DataFrame(columns).with_columns(polars.col("shop").cast(polars.Categorical))
    elif frame_type == "arrow":
        frame = pa.table(columns)
    else:
        frame = pd.DataFrame(columns).set_index("k")
    table = read(frame.to_records() if frame_type == "structured" else frame)
    assert sorted(table.names) == ["k", "shop", "x"]
    assert_array_equal(table.numbers("x"), columns["x"])
    assert_array_equal(table.numbers("k"), columns["k"])
    assert list(table.labels("shop").levels) == ["b", "a"]
    assert [table.is_text(name) for name in columns] == [True, False, False]


def test_constants_are_added_to_a_copy_of_the_table():
    original = read({"x": [1], "unused": [[1], object()]})
    table = read(original, {"n": 5})
    assert original.names == ["x", "unused"]
    assert table.names == ["x", "unused", "n"]
    assert table.numbers("n") == 5


def test_constant_with_the_name_of_a_column_raises():
    with pytest.raises(DataError, match="x is given twice"):
        read(read({"x": [1]}), {"x": 1})


def test_none_gives_an_empty_table():
    assert read(None).names == []


def test_source_without_column_names_raises():
    with pytest.raises(DataError, match="no column names"):
        read([1, 2])


def test_missing_file_raises():
    with pytest.raises(DataError, match="there is no file"):
        read("no such file.csv")


def test_reading_a_small_file_imports_no_large_library():
    code = (
        "import io, sys; from posteriori.data import read; read(io.BytesIO(b'x\\n1')).numbers('x');"
        "assert not {'pandas', 'polars', 'pyarrow', 'openpyxl'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
