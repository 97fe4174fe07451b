"""A large file is fitted chunk by chunk, and the result matches an in-memory fit. All data are simulated."""

import gc
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest

from posteriori import DataError, Model
from posteriori.data import chunking, chunks
from posteriori.inference.updating import dispatch, out_of_core, update

REGRESSION_TEMPLATE = "a ~ Normal(0, 10); b ~ Normal(0, 10); y ~ Normal(a + b * {}, s)"


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(chunking, "LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(out_of_core, "HEAD_SIZE_BYTES", chunking.MIN_CHUNK_BYTES)
    monkeypatch.setattr(update, "MAX_RETAINED_ELEMENTS", 100)
    for module in (out_of_core, dispatch):
        monkeypatch.setattr(module, "chunks", partial(chunks, size=chunking.MIN_CHUNK_BYTES))


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    x = np.sort(rng.normal(5, 2, 3000))  # Sorting makes every chunk unrepresentative of the table.
    y = np.where(rng.random(3000) < 0.1, np.nan, rng.normal(2 * x))
    return pd.DataFrame({"x": x, "y": y, "w": rng.integers(0, 3, 3000), "gap": np.where(x > 8, np.nan, x)})


@pytest.fixture
def csv_path(tmp_path):
    return tmp_path / "rows.csv"


@pytest.mark.parametrize(
    ("extension", "predictor", "options", "is_chunkable"),
    [
        ("csv", "x", {}, True),
        ("csv.gz", "gap", {"drop_blank_rows": True}, True),
        ("parquet", "(x - mean(x)) / std(x)", {"counts": "w"}, True),
        ("csv", "x / max(x - mean(x))", {}, True),
        ("csv", "cumsum(x) / 1e4", {}, False),
        ("parquet", "(x - mean(cumsum(x)) / 1e4)", {}, False),
        ("parquet", "sin(a * x / 1e3)", {}, False),
    ],
)
def test_fit_from_a_file_matches_the_in_memory_fit(tmp_path, table, extension, predictor, options, is_chunkable):
    path = tmp_path / f"rows.{extension}"
    if extension == "parquet":
        table.to_parquet(path)
    else:
        table.to_csv(path, index=False)
    model = Model.parse(REGRESSION_TEMPLATE.format(predictor))
    from_file = model.posterior(path, s=1.5, **options)
    in_memory = model.posterior(table, s=1.5, **options)
    assert from_file.keeps_rows != is_chunkable
    assert (from_file.observed, from_file.data_report.dropped_row_count) == (
        in_memory.observed,
        in_memory.data_report.dropped_row_count,
    )
    assert from_file.data_report.unused_names == in_memory.data_report.unused_names
    assert from_file["b"].mean() == pytest.approx(in_memory["b"].mean(), rel=1e-10)
    assert from_file.log_evidence == pytest.approx(in_memory.log_evidence, rel=1e-10)
    if is_chunkable:
        updated_means = [posterior.update(path)["b"].mean() for posterior in (from_file, in_memory)]
        assert updated_means == pytest.approx([in_memory.update(table)["b"].mean()] * 2, rel=1e-10)


def test_keyword_observation_is_counted_once_and_not_per_chunk(csv_path, table):
    table[["x"]].to_csv(csv_path, index=False)
    model = Model.parse("m ~ Normal(0, 1); x ~ Normal(m, 1); u ~ Normal(m, 0.1)")
    for posterior in (model.posterior(csv_path, u=1), model.posterior().update(csv_path, u=1)):
        # The precisions are 1 for the prior, 3000 for x and 100 for u.
        assert posterior["m"].mean() == pytest.approx((table.x.sum() + 100) / 3101)


def test_keyword_vector_is_aligned_with_all_rows_of_the_file(csv_path, table):
    table[["x"]].to_csv(csv_path, index=False)
    posterior = Model.parse("m ~ Flat(); x ~ Normal(m + shift, 1)").posterior(csv_path, shift=np.arange(3000))
    assert posterior["m"].mean() == pytest.approx(table.x.mean() - 2999 / 2)


def test_first_update_computes_data_aggregates_over_all_chunks(csv_path, table):
    table.to_csv(csv_path, index=False)
    model = Model.parse(REGRESSION_TEMPLATE.format("(x - mean(x))"))
    assert model.posterior().update(csv_path, s=1)["a"].mean() == pytest.approx(model.posterior(table, s=1)["a"].mean())


def test_error_in_a_later_chunk_gives_the_line_number_in_the_file(csv_path):
    csv_path.write_text("k\n" + "1\n" * 30_000 + "-2\n1\n")
    with pytest.raises(DataError, match="k is -2 in line 30002 of rows.csv"):
        Model.parse("r ~ Gamma(2, 1); k ~ Poisson(r)").posterior(csv_path)


def test_peak_memory_does_not_grow_with_the_file(csv_path):
    model = Model.parse("m ~ Normal(0, 1); x ~ Normal(m, 1)")
    peak_bytes = []
    for row_count in (4000, 4000, 40_000):  # The first fit fills the caches.
        csv_path.write_text("x\n" + "1.2500000000000000\n" * row_count)
        gc.disable()  # Full-size chunks allocate few objects, so freeing them must not depend on the cycle collector.
        tracemalloc.start()
        assert model.posterior(csv_path)["m"].mean() == pytest.approx(1.25 * row_count / (row_count + 1))
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        gc.enable()
    assert peak_bytes[2] < peak_bytes[1] + 200_000  # The values alone would take 320,000 bytes.
