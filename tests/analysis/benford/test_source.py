"""Tests that files, streams and data frames give the counts and the records of known amounts."""

import gzip
import io
import json
from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from posteriori import PosterioriError, benford
from posteriori.cli import main
from posteriori.data import chunks
from posteriori.examples import ledger
from tests.analysis.benford.references import (
    BENFORD_PROBABILITIES,
    MILD_DEVIATION_COUNTS,
    get_first_two_digits,
    list_screened_digits,
)

CHUNK_BYTES = 1 << 14


@pytest.fixture(scope="module")
def invoices():
    return ledger.simulate(rows=4000, vendors=20)


@pytest.fixture(params=["pandas", "gzip", "stream", "parquet", "dask", "dask text"])
def source(request, invoices, tmp_path, monkeypatch):
    """Return the invoices as each type of source. Files and streams are read in several chunks."""
    monkeypatch.setattr("posteriori.analysis.benford.source.chunks", partial(chunks, size=CHUNK_BYTES))
    frame = pd.DataFrame(invoices)
    if request.param == "pandas":
        return frame
    if request.param == "dask":
        return pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=18)
    if request.param == "dask text":
        return pytest.importorskip("dask.dataframe").from_pandas(frame.astype({"amount": str}), npartitions=3)
    csv_bytes = ledger.format_csv(invoices).encode()
    if request.param == "stream":
        return io.BytesIO(csv_bytes)
    path = tmp_path / "ledger"
    if request.param == "parquet":
        frame.to_parquet(path)
    else:
        path.write_bytes(gzip.compress(csv_bytes))
    return path


def test_every_source_gives_the_expected_counts_rows_and_repeated_amounts(source, invoices):
    result = benford(source, "amount", digits=2, by="vendor")
    digit_pairs = np.array(list(map(get_first_two_digits, invoices["amount"])))
    assert list_screened_digits(result) == sorted(digit_pairs)
    assert {group.label: group.n for group in result.ranking} == Counter(invoices["vendor"].tolist())
    rows = result.rows(49)
    expected_indices = np.flatnonzero(digit_pairs == 49)
    assert [row["amount"] for row in rows] == invoices["amount"][expected_indices].tolist()
    assert [row.get("row") or row["line"] - 1 for row in rows] == (expected_indices + 1).tolist()
    assert result.repeated(49)[0].times == max(Counter(invoices["amount"][expected_indices]).values())


def test_dask_series_needs_no_column_name():
    series = pytest.importorskip("dask.dataframe").from_pandas(pd.Series([12.0, 0.29, 7]), npartitions=2)
    assert list_screened_digits(benford(series, digits=2)) == [12, 29, 70]


def test_rows_raises_if_the_data_have_changed():
    amounts = np.array([12.0, 25.0])
    result = benford(amounts)
    amounts[0] = 31
    with pytest.raises(PosterioriError, match="have changed"):
        result.rows(1)


def test_credits_and_debits_are_counted_across_chunks(tmp_path, monkeypatch, capsys):
    expected_counts = 4 * np.array(MILD_DEVIATION_COUNTS)
    digits = np.random.default_rng(0).permutation(np.repeat(np.arange(1, 10), expected_counts))
    lines = [f"v{index % 3},{digit}47.19 {'CR' if index % 2 else 'DR'}\n" for index, digit in enumerate(digits)]
    path = tmp_path / "ledger.csv"
    path.write_text("vendor,amount\n" + "".join(lines))
    monkeypatch.setitem(chunks.__kwdefaults__, "size", CHUNK_BYTES)
    assert len(list(chunks(path))) > 2

    result = benford(path, "amount", by="vendor")
    assert result.counts.tolist() == expected_counts.tolist()
    assert sorted(group.n for group in result.ranking) == [1333, 1333, 1334]
    assert [row["line"] for row in result.rows(9)] == (np.flatnonzero(digits == 9) + 2).tolist()
    assert benford(path, "amount", sign="negative").counts.tolist() == np.bincount(digits[1::2])[1:].tolist()

    assert main(["benford", str(path), "--column", "amount", "--format", "json"]) == 0
    differences = [digit["difference"] for digit in json.loads(capsys.readouterr().out)["digits"].values()]
    assert_allclose(differences, result.counts - 4000 * BENFORD_PROBABILITIES)
