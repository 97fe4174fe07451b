"""Tests that a file read in chunks gives the values that were written, and the same errors as the entire file."""

import csv
import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from posteriori import DataError
from posteriori.data import chunks

CHUNK_BYTES = 1 << 14


def read_amounts_in_chunks(data, chunk_bytes=CHUNK_BYTES):
    return np.concatenate([table.numbers("amount") for table in chunks(io.BytesIO(data), size=chunk_bytes)])


@pytest.mark.parametrize("seed", range(12))
def test_chunks_preserve_values_labels_and_line_numbers(seed):
    rng = np.random.default_rng(seed)
    amounts = np.round(rng.lognormal(5, 2, 4000), 2)
    memos = rng.choice(["plain", "a, b; c", 'say "x"', "two\nlines", "Müller"], len(amounts)).tolist()
    text = io.StringIO()
    text.write("Ledger for the year\n\n")
    writer = csv.writer(text, delimiter=",;\t"[seed % 3], lineterminator=["\n", "\r\n"][seed % 2])
    writer.writerows([("memo", "amount"), *zip(memos, (f"{amount:,.2f}" for amount in amounts))])
    data = (text.getvalue() + "\nSource: simulated\n").encode(["utf-8", "utf-8-sig", "utf-16", "cp1252"][seed % 4])

    tables = list(chunks(io.BytesIO(gzip.compress(data) if seed > 5 else data), {"n": 3}, size=CHUNK_BYTES))

    assert len(tables) > 2
    assert tables[-1].numbers("n") == 3
    chunk_values = [table.numbers("amount") for table in tables]
    assert_array_equal(np.concatenate(chunk_values), amounts)
    chunk_labels = [table.labels("memo") for table in tables]
    assert [levels[code] for codes, levels in chunk_labels for code in codes] == memos
    line_numbers = [table.get_row_numbers(np.arange(len(values))) for table, values in zip(tables, chunk_values)]
    expected_line_numbers = 4 + np.cumsum([0] + [1 + memo.count("\n") for memo in memos[:-1]])
    assert_array_equal(np.concatenate(line_numbers), expected_line_numbers)


def test_quote_inside_a_cell_is_literal_in_chunks_parsed_by_arrow():
    values = read_amounts_in_chunks(b"id,amount\n" + b'5" pipe,12.25\n' * 400_000, chunk_bytes=2_500_000)
    assert len(values) == 400_000
    assert (values == 12.25).all()


def test_empty_lines_of_a_single_column_are_kept_at_chunk_boundaries():
    values = read_amounts_in_chunks(b"amount\n" + b"1\n\n\n" * 20_000 + b"1\n")
    assert len(values) == 60_001
    assert np.isnan(values).sum() == 40_000


def test_earlier_chunk_determines_the_decimal_mark():
    assert read_amounts_in_chunks(b"id;amount\na;1,5\n" + b"a;1.234\n" * 9000)[-1] == 1234


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"id,amount\n" + b"a,1\n" * 9000 + b"a,oops\n", "line 9002 .* not a number"),
        (b"id,amount\n" + b"a,1\n" * 9000 + b"a,1,2\n", "line 9002 .* 3 cells"),
        (b"id;amount\na;1.5\n" + b"a;1\n" * 9000 + b"a;1,5\n", "line 9003 .* different decimal mark"),
        (b"id,amount\na,$1\n" + b"a,1\n" * 9000 + b"a,EUR 1\n", "different unit"),
        (b"id\tamount\na\t1.234\n" + b"a\t1\n" * 9000 + b"a\t1,5\n", "later rows show"),
        (b"id,amount\n" + b"a,1\n" * 9000 + b"Total,8000\n", "line 9002 .* not the sum"),
        (b"id,amount\n" + b"a,1\n" * 9000 + b'"a,1\n' + b"a,1\n" * 9000, "line 9002 .* quote"),
        (gzip.compress(b"id,amount\n" + b"a,1\n" * 90_000)[:-20], "damaged gzip"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_raises_when_read_in_chunks(data, message):
    with pytest.raises(DataError, match=message):
        read_amounts_in_chunks(data)


def test_parquet_is_read_in_batches_with_row_numbers_of_the_entire_file(tmp_path):
    path = tmp_path / "a.parquet"
    values = np.random.default_rng(0).random(9000)
    pq.write_table(pa.table({"Amount": values, "other": np.append(values[1:], np.inf)}), path)
    tables = list(chunks(path, columns=["amount"], size=CHUNK_BYTES))
    assert len(tables) > 2
    assert tables[0].names == ["Amount"]
    assert_array_equal(np.concatenate([table.numbers("amount") for table in tables]), values)
    with pytest.raises(DataError, match="row 9000 of a.parquet"):
        [table.numbers("other") for table in chunks(path, size=CHUNK_BYTES)]


def test_mapping_is_one_chunk():
    assert [table.numbers("x").tolist() for table in chunks({"x": [1, 2]})] == [[1, 2]]
