"""A fit of a Dask data frame matches the local fit.

The cluster tests use real worker processes on the loopback interface. All data are simulated.
"""

import json
import logging
import os
import signal
import socket
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from posteriori import DataError, Model, ModelError, PosterioriError
from posteriori.cli import main
from posteriori.cluster import by_group

dask = pytest.importorskip("dask")
dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")

BETA_BINOMIAL = "p ~ Beta(2, 3); k ~ Binomial(n, p)"
REGRESSION = "a ~ Normal(0, 10); b ~ Normal(0, 10); s ~ HalfNormal(2); y ~ Normal(a + b * (x - mean(x)) / std(x), s)"
CAUCHY_LOCATION = "m ~ Normal(0, 1); y ~ Cauchy(m, 1)"  # This model has no sufficient statistics.


@pytest.fixture(autouse=True)
def use_threaded_scheduler():
    with dask.config.set({"scheduler": "threads", "dataframe.shuffle.method": "tasks"}):
        yield


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(
            n_workers=3,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def use_cluster(client):
    with dask.config.set({"scheduler": client, "dataframe.shuffle.method": "p2p"}):
        yield


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    x = np.sort(rng.normal(5, 2, 600))
    n = rng.integers(1, 20, 600)
    shop = rng.choice([f"shop {index}" for index in range(40)], 600)
    y = np.where(rng.random(600) < 0.1, np.nan, rng.normal(2 * x))
    return pd.DataFrame({"shop": shop, "x": x, "y": y, "n": n, "k": rng.binomial(n, 0.3)})


def partition_table(table, partition_count=4):
    return dd.from_pandas(table, npartitions=partition_count, sort=False)


def assert_groups_match(lazy_frame, local_groups, latent_name):
    """Compute `lazy_frame`, compare it with the local grouped fit, and return the computed frame."""
    frame = lazy_frame.compute().sort_index()
    assert list(frame[local_groups.by]) == list(local_groups.groups)
    assert list(frame["rows"]) == list(local_groups.rows)
    assert list(frame["method"]) == list(local_groups.method)
    assert_allclose(frame[f"{latent_name}.mean"], local_groups[latent_name].mean(), rtol=1e-10)
    assert_allclose(frame[f"{latent_name}.upper"], local_groups[latent_name].ppf(0.975), rtol=1e-8)
    assert_allclose(frame["log_evidence"], local_groups.log_evidence, rtol=1e-10)
    return frame


def inject_worker_crash(frame, marker_path):
    """Return `frame` with a step that kills the first worker to process partition 2, and creates `marker_path`."""

    def crash_once(rows, partition_info=None):
        if partition_info and partition_info["number"] == 2 and not marker_path.exists():
            marker_path.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return rows

    return frame.map_partitions(crash_once, meta=frame._meta)


def test_statistics_merged_on_workers_match_the_local_fit(use_cluster, table):
    model = Model.parse(REGRESSION)
    remote = model.posterior(partition_table(table))
    local = model.posterior(table)
    assert not remote.keeps_rows
    assert remote.observed == local.observed
    assert remote.data_report.unused_names == ("shop", "n", "k")
    for name in ("a", "b", "s"):
        assert remote[name].mean() == pytest.approx(local[name].mean(), abs=2e-6 * local[name].std())
    assert remote.log_evidence == pytest.approx(local.log_evidence, abs=2e-6)
    assert remote.predict("y", x=3).mean() == pytest.approx(local.predict("y", x=3).mean())


def test_worker_crash_does_not_change_the_result(use_cluster, table, tmp_path):
    model = Model.parse(BETA_BINOMIAL)
    pooled_marker, grouped_marker = tmp_path / "pooled", tmp_path / "grouped"
    pooled = model.posterior(inject_worker_crash(partition_table(table), pooled_marker))
    assert pooled["p"].mean() == pytest.approx((2 + table.k.sum()) / (5 + table.n.sum()), rel=1e-13)
    lazy_frame = model.posterior(inject_worker_crash(partition_table(table), grouped_marker), by="shop")
    assert isinstance(lazy_frame, dd.DataFrame)
    assert not grouped_marker.exists()
    assert_groups_match(lazy_frame, model.posterior(table, by="shop"), "p")
    assert pooled_marker.exists()
    assert grouped_marker.exists()


def test_error_on_a_worker_names_the_row_and_partition(use_cluster, table):
    table.loc[302, "k"] = -1
    with pytest.raises(DataError, match="k is -1 in row 3 of partition 2"):
        Model.parse(BETA_BINOMIAL).posterior(partition_table(table))


def test_by_group_preserves_row_order_and_evaluates_queries(table):
    model = Model.parse("b ~ Normal(0, 1); y ~ Normal(b * cumsum(x), s)")
    table = table[table.shop < "shop 2"]
    local = model.posterior(table, by="shop", s=30)
    frame = assert_groups_match(by_group(model, partition_table(table), "shop", ask=["b > 0.2"], s=30), local, "b")
    assert_allclose(frame["b > 0.2.probability"], local.prob("b > 0.2"))


def test_failed_groups_are_listed_when_they_fill_a_partition():
    table = pd.DataFrame({"g": np.arange(12), "k": [9] * 10 + [1, 2]})
    model = Model.parse(BETA_BINOMIAL)
    lazy_frame = model.posterior(partition_table(table), by="g", n=5)
    frame = assert_groups_match(lazy_frame, model.posterior(table, by="g", n=5), "p")
    assert "k is 9 in row 2 of partition 1" in frame["note"].iloc[4]
    assert frame["note"].isna().sum() == 2


def test_keyword_vector_with_the_length_of_a_partition_is_not_a_column():
    model = Model.parse("b ~ Normal(w[0], 1); y ~ Normal(b, w[1])")
    table = pd.DataFrame({"g": [1, 2], "y": [3, 5]})
    frame = model.posterior(partition_table(table, 1), by="g", w=[7, 1]).compute()
    assert list(frame["b.mean"]) == pytest.approx([5, 6])  # (7 + y) / 2


def test_empty_partitions_named_outcomes_counts_and_grouping_by_the_index(table):
    table["c"] = np.where(table.k > 3, "H", "T")
    model = Model.parse('p ~ Beta(1, 1); c ~ Categorical({"H": p, "T": 1 - p})')
    frame = partition_table(table, 20)
    selected = table[table.x > 5]  # x is sorted, so this filter empties the first partitions.
    posterior = model.posterior(frame[frame.x > 5], counts="n")
    assert posterior["p"].mean() == pytest.approx((1 + selected.n[selected.c == "H"].sum()) / (2 + selected.n.sum()))
    assert posterior.update(frame).observed == {"c": (len(selected) + 600, 0)}
    indexed = table.set_index("shop")
    assert_groups_match(model.posterior(partition_table(indexed), by="shop"), model.posterior(indexed, by="shop"), "p")


def test_decimal_separator_is_consistent_across_partitions():
    frame = partition_table(pd.DataFrame({"x": ["1,5", "2,5", "1,250", "3,250"]}), 2)
    assert Model.parse("m ~ Flat(); x ~ Normal(m, 1)").posterior(frame)["m"].mean() == pytest.approx(8.5 / 4)


@pytest.mark.parametrize(
    ("model_text", "options", "error_type", "pattern"),
    [
        (CAUCHY_LOCATION, {}, PosterioriError, "in memory: it has no sufficient statistics"),
        ("m ~ Normal(0, 1); y ~ Normal(m, 1); u ~ Normal(m, 1)", {"u": 1}, PosterioriError, "u is passed separately"),
        (BETA_BINOMIAL, {"by": "shops"}, DataError, "Did you mean shop"),
        (BETA_BINOMIAL, {"by": "y"}, DataError, "y is blank in row"),
        (BETA_BINOMIAL, {"by": "shop", "sed": 1}, DataError, "Did you mean seed"),
        ("p ~ Beta(1, 1); k ~ Binomial(n, p, 3)", {"by": "shop"}, ModelError, "Binomial"),
        ("p ~ Beta(1, 1); x ~ Binomial(n, p)", {"by": "shop"}, DataError, "row 1 of partition 0.*support"),
    ],
)
def test_unsupported_or_invalid_fit_raises_with_the_cause(table, model_text, options, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        Model.parse(model_text).posterior(partition_table(table[:12], 2), **options)


def test_update_that_needs_all_rows_in_one_process_raises(table):
    model = Model.parse(CAUCHY_LOCATION)
    for posterior in (model.posterior(), model.posterior(y=1)):
        with pytest.raises(DataError, match="all its rows at once"):
            posterior.update(partition_table(table))


@pytest.mark.parametrize("by_arguments", [[], ["--by", "shop"]])
def test_cli_output_with_a_scheduler_matches_the_local_output(client, table, tmp_path, capsys, by_arguments):
    table.loc[5, "n"] = None
    table = table.rename(columns={"k": "K"})
    partition_table(table).to_parquet(tmp_path / "partitions")
    table.to_parquet(tmp_path / "table.parquet")
    (tmp_path / "new.csv").write_text("n\n3\n")
    arguments = ["infer", "-e", BETA_BINOMIAL, *by_arguments, "--ask", "p > 0.3", "--drop-blank-rows"]
    arguments += ["--format", "json", "--predict", str(tmp_path / "new.csv")]

    def run_infer(*source_arguments):
        assert main([*arguments, *map(str, source_arguments)]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out, parse_float=lambda text: f"{float(text):.8f}")

    remote = run_infer(tmp_path / "partitions", "--scheduler", client.scheduler.address)
    local = run_infer(tmp_path / "table.parquet")
    assert remote == local
    assert remote["dropped_rows"] == 1
    assert list(remote.get("groups", ())) == list(local.get("groups", ()))


def test_cli_prints_the_install_command_when_dask_is_missing(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert main(["infer", "-e", BETA_BINOMIAL, "rows.parquet", "--scheduler", "unused"]) == 1
    assert 'pip install ".[dask]"' in capsys.readouterr().err


def test_cli_names_an_unreachable_scheduler_address(table, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("posteriori.cluster.frames.CONNECT_TIMEOUT_SECONDS", 0.2)
    table.to_parquet(tmp_path / "rows.parquet")
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))  # The port is bound but not listening, so connections fail.
        address = f"tcp://127.0.0.1:{reserved_socket.getsockname()[1]}"
        assert main(["infer", "-e", BETA_BINOMIAL, str(tmp_path / "rows.parquet"), "--scheduler", address]) == 1
    assert f"no Dask scheduler responds at {address}" in capsys.readouterr().err


def test_cli_with_a_scheduler_rejects_a_file_that_is_not_parquet(client, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("k,n\n1,2\n")
    assert (
        main(["infer", "-e", BETA_BINOMIAL, str(tmp_path / "rows.csv"), "--scheduler", client.scheduler.address]) == 1
    )
    assert "rows.csv cannot be read as Parquet" in capsys.readouterr().err
