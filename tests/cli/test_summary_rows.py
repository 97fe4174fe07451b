"""Every command that reads a data file passes `--summary-rows` to the reader."""

import pytest

from posteriori import load
from posteriori.data import chunking

MODEL = "m ~ Normal(0, 1); y ~ Normal(m, 1)"
RATINGS = "rating,y\nPoor,2\nGood,6\nAverage,7\n"
# Pairs of a `--summary-rows` value and the expected posterior mean, sum(y) / (1 + row count).
EXPECTED_MEANS = [("skip", 8 / 3), ("keep", 15 / 4)]


@pytest.fixture
def ratings_path(tmp_path):
    path = tmp_path / "ratings.csv"
    path.write_text(RATINGS)
    return path


@pytest.mark.parametrize(
    "arguments",
    [
        ["infer", "-e", MODEL],
        ["infer", "-e", "m ~ Normal(0, 1); z ~ Normal(m + y, 1)", "--predict"],
        ["mle", "-e", MODEL],
        ["compare", "-e", MODEL, "y ~ Normal(0, 1)"],
        ["simulate", "-e", "z ~ Normal(y, 1)"],
        ["estimator", "--target", "m", "--given", "z", "-e", "m ~ Normal(sum(y), 1); z ~ Normal(m, 1)"],
        ["test", "--hypothesis", "h", "--given", "z", "-e", "h ~ Bernoulli(0.5); z ~ Normal(h * mean(y), 1)"],
        ["benford", "--column", "y"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_ambiguous_row_is_an_error_without_the_flag(run_cli, ratings_path, arguments):
    result = run_cli(*arguments, ratings_path)
    assert result.exit_code == 1
    assert "line 4 of ratings.csv" in result.stderr
    assert "--summary-rows" in result.stderr
    result = run_cli(*arguments, ratings_path, "--summary-rows", "skip")
    assert result.exit_code == 0, result.stderr


@pytest.mark.parametrize(("policy", "expected_mean"), EXPECTED_MEANS)
@pytest.mark.parametrize("route", ["file", "large file", "stdin"])
def test_infer_applies_the_flag(run_cli_json, ratings_path, monkeypatch, route, policy, expected_mean):
    if route == "large file":
        monkeypatch.setattr(chunking, "LARGE_FILE_BYTES", 0)
    data = "-" if route == "stdin" else ratings_path
    output = run_cli_json("infer", "-e", MODEL, data, "--summary-rows", policy, stdin=RATINGS)
    assert output["variables"]["m"]["mean"] == pytest.approx(expected_mean)


@pytest.mark.parametrize(("policy", "expected_mean"), EXPECTED_MEANS)
@pytest.mark.parametrize("route", ["file", "large file", "stdin", "follow"])
def test_update_applies_the_flag(run_cli, ratings_path, tmp_path, monkeypatch, route, policy, expected_mean):
    saved_path = tmp_path / "m.posterior"
    assert run_cli("infer", "-e", MODEL, "--save", saved_path).exit_code == 0
    if route == "large file":
        monkeypatch.setattr(chunking, "LARGE_FILE_BYTES", 0)
    data = {"stdin": ["-"], "follow": ["-", "--follow"]}.get(route, [ratings_path])
    result = run_cli("update", saved_path, *data, "--summary-rows", policy, stdin=RATINGS.splitlines(keepends=True))
    assert result.exit_code == 0, result.stderr
    assert load(saved_path)["m"].mean() == pytest.approx(expected_mean)


def test_grouped_update_applies_the_flag(run_cli, run_cli_json, ratings_path, tmp_path):
    saved_path = tmp_path / "m.posterior"
    flag = ["--summary-rows", "keep"]
    assert run_cli("infer", "-e", MODEL, ratings_path, "--by", "rating", "--save", saved_path, *flag).exit_code == 0
    output = run_cli_json("update", saved_path, ratings_path, *flag)
    assert output["groups"]["Average"]["variables"]["m"]["mean"] == pytest.approx(14 / 3)
