"""Tests that each file format and layout gives the same values, and that an invalid file raises with its cause."""

import gzip
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from posteriori.errors import DataError
from tests.data.builders import CLEAN_CSV, make_parquet, make_workbook, read_text

# COLUMNS, ROWS and RECORDS each hold the contents of CLEAN_CSV in a different layout.
COLUMNS = {"shop": ["Café", "Zürich", "007"], "visits": [1200, 35, 8], "amount": [1204.5, -35.25, None]}
ROWS = [list(COLUMNS), *zip(*COLUMNS.values())]
RECORDS = [dict(zip(COLUMNS, row)) for row in ROWS[1:]]

CONTENT_BY_VARIANT = {
    "clean": CLEAN_CSV,
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "decimal commas": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "thousands points": "shop;visits;amount\nCafé;1.200;1.204,50\nZürich;35;-35,25\n007;8;n/a\n",
    "thousands commas": 'shop,visits,amount\nCafé,"1,200","$1,204.50"\nZürich,35,(35.25)\n007,8,NA',
    "separator line": "sep=|\n" + CLEAN_CSV.replace(",", "|"),
    **{name: CLEAN_CSV.encode(name) for name in ["utf-8-sig", "utf-16", "cp1252"]},
    "mixed line ends": CLEAN_CSV.replace("\n", "\r\n", 1).replace("5\n", "5\r", 1),
    "titles": "Sales, by shop\nExported:,2024-01-01\n\n" + CLEAN_CSV,
    "padded title": "Sales,,\n,,\n" + CLEAN_CSV,
    "empty rows": "\n" + CLEAN_CSV.replace("\n", "\n\n,,\n"),
    "trailing separators": CLEAN_CSV.replace("\n", ",\n"),
    "some trailing separators": CLEAN_CSV.replace(".5\n", ".5,,\n"),
    "short row": CLEAN_CSV.replace("8,", "8"),
    "spaces and case": CLEAN_CSV.replace("visits", "VISITS").replace(",", " , "),
    "units": CLEAN_CSV.replace("amount\n", "amount\n,(count),[EUR]\n"),
    "total": CLEAN_CSV + "Total,1243,1169.25\n",
    "subtotal and mean": CLEAN_CSV.replace("007", "Subtotal,1235,1169.25\n007") + "\nAverage,414.3,584.63\n",
    "footnote": CLEAN_CSV + "\nSource: the tills\n",
    "repeated header": CLEAN_CSV.replace("007", "shop,visits,amount\n007"),
    "gzip": gzip.compress(CLEAN_CSV.encode(), mtime=0),
    "parquet": make_parquet(COLUMNS),
    "json columns": json.dumps(COLUMNS),
    "json records": json.dumps(RECORDS),
    "json lines": "\n".join(map(json.dumps, RECORDS)),
    "workbook": make_workbook([["About this file"]], [["Sales"], [], *ROWS, ["Total", 1243, "=SUM(C4:C6)"]]),
}


@pytest.mark.parametrize("variant", CONTENT_BY_VARIANT)
def test_every_format_and_layout_gives_the_same_values(variant, read_as_file):
    table = read_as_file(CONTENT_BY_VARIANT[variant])
    assert list(table.labels("shop").levels) == COLUMNS["shop"]
    assert_array_equal(table.numbers("visits"), COLUMNS["visits"])
    assert_array_equal(table.numbers("amount"), [1204.5, -35.25, np.nan])


INVALID_CASES = [
    ("", "shops.csv is empty"),
    ("1,2\n3,4\n", "no header"),
    ("g;x\na;1.234\nb;2.345\n", "line 2 of shops.csv: '1.234' is ambiguous"),
    ("g;x\na;1,234\nb;5\n", "'1,234' is ambiguous"),
    ('g,x\n"1,5",1.234\n', "'1.234' is ambiguous"),
    ("g,x\na,01/02/2024\n", "may mean 2024-02-01 or 2024-01-02"),
    ("Title\ng,x\n\na,1\nb,#DIV/0!\n", "line 5 of shops.csv: '#DIV/0!' is a spreadsheet error"),
    ("x\n1\n#DIV/0!\n", "line 3 .* spreadsheet error"),
    ('g,x\n"a\nb",1\nc,oops\n', "line 4 of shops.csv: 'oops' is not a number"),
    ("g,x\na,oops\nb,1\n", "line 2 of shops.csv: 'oops'"),
    ("g,x\n,kg\na,1\nb,2\n", "line 2 of shops.csv: 'kg'"),
    ("g,x,y\nname,kg,cm\na,1,2\n", "line 2 of shops.csv has words"),
    ("g,x\na,1\nb,2\nTotal,7\n", "line 4 of shops.csv is labelled 'Total'"),
    ("g,x\na,1\nb,2,5\nc,3\n", "line 3 of shops.csv has 3 cells"),
    ("g,x\na,1,5\nb,2,5\n", "line 2 of shops.csv has 3 cells"),
    ('x,g\n1,"a\n2,b\n', "line 2 of shops.csv opens a quote"),
    ("x,x\n1,2\n", "two columns"),
    ('{"x": [1, 2', "line 1 of shops.csv is not valid JSON"),
    ('{"x": 1, "x": 2}', "gives x twice"),
    (gzip.compress(b"x\n1\n")[:-5], "damaged gzip"),
    (make_parquet({"x": [1]})[:-9], "damaged Parquet"),
    (make_workbook([["x"], [1]])[:-30], "cannot be read as an Excel workbook"),
    (make_workbook([["x"], [1], ["#DIV/0!"]]), "row 3 of shops.csv: '#DIV/0!'"),
    (make_workbook([["x"], [1], ["=A2"]]), "row 3 of shops.csv: '#UNCALCULATED!'"),
]


@pytest.mark.parametrize(("content", "message"), INVALID_CASES, ids=[message for _, message in INVALID_CASES])
def test_invalid_file_raises_with_the_cause(content, message, read_as_file):
    with pytest.raises(DataError, match=message):
        read_as_file(content).numbers("x")


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.text('abéßø日ж;,"', min_size=1), st.floats(-1e15, 1e15)), min_size=1, max_size=8),
    st.sampled_from(",\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_delimited_stream_round_trips_exactly(rows, separator, encoding):
    lines = ['"{}"{}{!r}'.format(label.replace('"', '""'), separator, value) for label, value in rows]
    table = read_text("\n".join([f"g{separator}x", *lines]), encoding)
    codes, levels = table.labels("g")
    assert [(levels[code], value) for code, value in zip(codes, table.numbers("x"))] == rows
