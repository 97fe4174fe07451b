"""Tests of the `posteriori benford` command."""

import csv
import io
import json
from pathlib import Path

import pytest

from posteriori.cli import main
from posteriori.examples import ledger
from tests.analysis.benford.references import LEDGER_PATH


@pytest.fixture
def run_command(capsys):
    """Return a function that screens the example ledger by vendor with further arguments, and returns the output."""

    def run(*arguments):
        assert main(["benford", LEDGER_PATH, "--column", "amount", "--by", "vendor", *arguments]) == 0
        return capsys.readouterr().out

    return run


def test_text_output_names_the_departing_vendor(run_command):
    assert f"departs: {ledger.ANOMALOUS_VENDOR};" in run_command()


def test_json_output_has_the_ranking_and_the_counts(run_command):
    output = json.loads(run_command("--format", "json"))
    assert output["groups"][0]["group"] == ledger.ANOMALOUS_VENDOR
    assert sum(digit["count"] for digit in output["digits"].values()) == output["n"] == 3000


def test_csv_output_has_sections_for_digits_and_groups(run_command):
    rows = csv.DictReader(io.StringIO(run_command("--format", "csv")))
    assert {row["section"] for row in rows} >= {"digits", "groups"}


def test_exported_rows_have_their_line_numbers_in_the_file(run_command):
    output = run_command("--digits", "2", "--group", ledger.ANOMALOUS_VENDOR, "--rows", "excess", "--format", "csv")
    rows = list(csv.DictReader(io.StringIO(output)))
    lines = Path(LEDGER_PATH).read_text().splitlines()
    assert len(rows) >= 80
    assert all(lines[int(row["line"]) - 1].startswith(f"{row['invoice']},{ledger.ANOMALOUS_VENDOR},4") for row in rows)
