"""Functions that build file contents and tables for the tests of the readers."""

import io

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from posteriori.data import read

CLEAN_CSV = "shop,visits,amount\nCafé,1200,1204.5\nZürich,35,-35.25\n007,8,\n"


def make_workbook(*sheets):
    """Return the bytes of an .xlsx file. Each argument is the list of rows of one sheet."""
    workbook = openpyxl.Workbook()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    stream = io.BytesIO()
    workbook.save(stream)
    return stream.getvalue()


def make_parquet(columns):
    stream = io.BytesIO()
    pq.write_table(pa.table(columns), stream)
    return stream.getvalue()


def read_text(content, encoding="utf-8"):
    """Read `content` as a binary stream."""
    return read(io.BytesIO(content.encode(encoding)))


def convert_to_numbers(value):
    """Read `value` as the in-memory column x, and return its numbers."""
    return read({"x": value}).numbers("x")
