"""`infer --save` and `update` keep a saved posterior correct, also with concurrent and killed writers.

The model is Gamma-Poisson, so every expected mean is (2 + sum(k)) / (1 + row count).
"""

import json
import multiprocessing
import os
import subprocess
import sys
import time

import numpy as np
import pytest

from posteriori import Model, load, update_saved
from posteriori.cli import main

GAMMA_POISSON = "r ~ Gamma(2, 1); k ~ Poisson(r)"


@pytest.fixture
def saved_path(tmp_path, run_cli):
    path = tmp_path / "calls.posterior"
    assert run_cli("infer", "-e", GAMMA_POISSON, "--set", "k=[3, 4]", "--save", path).exit_code == 0
    return path


def parse_rate_mean(output):
    return json.loads(output)["variables"]["r"]["mean"]


def test_update_reads_rows_from_options_files_and_stdin(run_cli, saved_path, tmp_path):
    (tmp_path / "more.csv").write_text("K,times\n1,2\n")
    steps = [
        (["--set", "k=5"], 14 / 4),
        ([tmp_path / "more.csv", "--counts", "times"], 16 / 6),
        (["-"], 19 / 8),
        ([], 19 / 8),
    ]
    for arguments, expected_mean in steps:
        result = run_cli("update", saved_path, *arguments, "--format", "json", stdin=["k\n1\n", "2\n"])
        assert result.exit_code == 0
        assert parse_rate_mean(result.stdout) == pytest.approx(expected_mean)
        assert load(saved_path)["r"].mean() == pytest.approx(expected_mean)


def test_update_extends_existing_groups_and_adds_new_ones(run_cli, saved_path):
    run_cli("infer", "-e", GAMMA_POISSON, "-", "--by", "shop", "--save", saved_path, stdin=["shop,k\n007,1\n7,2\n"])
    result = run_cli("update", saved_path, "-", "--format", "json", stdin=["shop,k\n7,5\n8,0\n"])
    means = {label: group["variables"]["r"]["mean"] for label, group in json.loads(result.stdout)["groups"].items()}
    assert means == pytest.approx({"007": 3 / 2, "7": 9 / 3, "8": 2 / 2})


def test_keep_rows_persists_across_an_update(run_cli, saved_path):
    run_cli("infer", "-e", GAMMA_POISSON, "--set", "k=1", "--save", saved_path, "--keep-rows")
    assert run_cli("update", saved_path, "--set", "k=2").exit_code == 0
    assert load(saved_path).keeps_rows


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["--set", "k=-1"], 1, "k is -1"),
        (["--set", "k=1", "--ask", "rr > 1"], 1, "no row was added"),
        (["missing.csv"], 1, "no file missing.csv"),
        (["--follow"], 2, "give - for DATA"),
        (["-", "--follow", "--set", "k=1"], 2, "give it as a column"),
    ],
)
def test_failed_update_leaves_the_file_unchanged(run_cli, saved_path, arguments, exit_code, message):
    original_content = saved_path.read_bytes()
    result = run_cli("update", saved_path, *arguments, stdin=[])
    assert result.exit_code == exit_code
    assert message in result.stderr
    assert saved_path.read_bytes() == original_content


def test_data_file_is_never_overwritten(run_cli, tmp_path):
    data_path = tmp_path / "k.csv"
    data_path.write_text("k\n1\n")
    assert run_cli("infer", "-e", GAMMA_POISSON, data_path, "--save", data_path).exit_code == 2
    assert "k.csv is not a saved posterior" in run_cli("update", data_path, data_path).stderr
    assert data_path.read_text() == "k\n1\n"


@pytest.mark.parametrize(
    "chunks",
    [
        ["k\n", "1\n", "2\n1", "0\n", "5"],
        ["note;k\r", '\na;1\r\n"b\n', 'c";2\r\n', "\r\n", "d;10\r\n", "e;5\r\n"],
        ['{"k": 1}\n', '{"k": 2}\n\n{"k"', ": 10}\n", '{"k": 5}'],
    ],
)
def test_follow_applies_each_row_when_it_is_complete(run_cli, saved_path, chunks):
    result = run_cli("update", saved_path, "-", "--follow", "--format", "json", stdin=chunks)
    assert result.exit_code == 0, result.stderr
    assert list(map(parse_rate_mean, result.stdout.splitlines())) == pytest.approx([10 / 4, 12 / 5, 22 / 6, 27 / 7])
    assert load(saved_path).observed == {"k": (6, 0)}


def test_follow_prints_one_csv_header_and_reports_the_last_saved_line(run_cli, saved_path):
    result = run_cli("update", saved_path, "-", "--follow", "--format", "csv", stdin=["k\n1\n", "2\n", "3\n-4\n"])
    assert result.exit_code == 1
    assert "up to line 3" in result.stderr
    assert "line 5" in result.stderr
    assert [line.split(",")[0] for line in result.stdout.splitlines()] == ["name", "r", "r"]
    assert load(saved_path).observed == {"k": (4, 0)}


def test_follow_saves_and_releases_the_lock_while_the_pipe_is_open(saved_path):
    command = [sys.executable, "-m", "posteriori", "update", saved_path, "-", "--follow", "--format", "json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as child:
        child.stdin.write("k\n5\n")
        assert parse_rate_mean(child.stdout.readline()) == pytest.approx(14 / 4)
        assert update_saved(saved_path, k=1)["r"].mean() == pytest.approx(15 / 5)
        child.stdin.write("9\n")
        assert parse_rate_mean(child.stdout.readline()) == pytest.approx(24 / 6)
    assert child.returncode == 0


def run_updates(path, update_count, log_path):
    """Add the row k=1 to `path` repeatedly, and append one byte to `log_path` after each completed update."""
    with open(os.devnull, "w") as sys.stdout, open(log_path, "ab", buffering=0) as log:
        for _ in range(update_count):
            assert main(["update", path, "--set", "k=1", "--format", "csv"]) == 0
            log.write(b".")


@pytest.fixture(scope="module")
def process_context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["posteriori.cli.update", "pytest", "scipy.special"])
    return context


def test_concurrent_updates_lose_no_rows(process_context, saved_path, tmp_path):
    arguments = (str(saved_path), 15, tmp_path / "log")
    writers = [process_context.Process(target=run_updates, args=arguments) for _ in range(3)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert load(saved_path).observed["k"][0] >= 2  # A reader never sees a partially written file.
        time.sleep(0.02)
    assert [writer.exitcode for writer in writers] == [0, 0, 0]
    assert load(saved_path)["r"].mean() == pytest.approx((9 + 45) / (3 + 45))


def test_killed_writer_loses_no_completed_update(process_context, saved_path, tmp_path):
    row_count = 20_000
    Model.parse(GAMMA_POISSON).posterior(k=np.ones(row_count)).save(saved_path, rows=True)
    for trial, delay_seconds in enumerate(np.random.default_rng(0).uniform(0, 0.03, 8)):
        log_path = tmp_path / f"log {trial}"
        log_path.touch()
        writer = process_context.Process(target=run_updates, args=(str(saved_path), 10**6, log_path))
        writer.start()
        while writer.is_alive() and not log_path.stat().st_size:
            time.sleep(0.002)
        time.sleep(delay_seconds)
        writer.kill()
        writer.join()
        posterior = load(saved_path)
        logged_count = log_path.stat().st_size
        assert logged_count
        # The writer may be killed after it saves and before it logs.
        assert posterior.observed["k"][0] - row_count in (logged_count, logged_count + 1)
        row_count = posterior.observed["k"][0]
        assert posterior["r"].mean() == pytest.approx((2 + row_count) / (1 + row_count), rel=1e-12)
    update_saved(saved_path, k=1)
    assert not list(tmp_path.glob(".*"))  # The next update removes the temporary file of a killed writer.
