"""Tests of the progress line that long fits and queries write to standard error."""

import sys

import pytest
from scipy import stats

from posteriori import Model
from posteriori.options import Settings
from posteriori.utils import progress


@pytest.mark.parametrize(("destination", "is_shown"), [("terminal", True), ("notebook", True), ("pipe", False)])
def test_progress_bar_is_shown_only_in_a_terminal_or_notebook(destination, is_shown, monkeypatch, capsys):
    clock, options = [0.0], Settings()
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: destination == "terminal")
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    if destination == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    lines = []
    with progress.ProgressBar(options, None):
        for clock[0], fraction in ((0.0, None), (0.5, None), (2.0, 0.2), (6.0, 0.2)):
            options.check_deadline("sampling", fraction)
            lines.append(capsys.readouterr().err.rpartition("\r")[2])
    expected_bars = [
        "sampling [####                ] 20%, about 8 s left",
        "sampling [############        ] 60%, about 4 s left",
    ]
    assert lines == ["", "", *(expected_bars if is_shown else ["", ""])]


def test_query_that_samples_again_shows_its_progress(monkeypatch, capsys):
    posterior = Model.parse("z[5] ~ Logistic(0, 1); y ~ Logistic(sum(z), 1e3)").posterior({"y": 0}, progress=True)
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0.0)
    assert posterior.prob("z[0] > 12") == pytest.approx(stats.logistic.sf(12), rel=0.35)
    output = capsys.readouterr().err
    assert "0 s" in output and output.endswith(" \r")
