"""`posteriori example` lists and runs the built-in examples."""

import math
import os
import shlex

import pytest

from posteriori.examples import CATALOG


@pytest.mark.parametrize("name", CATALOG)
def test_example_prints_a_command_that_reproduces_its_output(run_cli, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run_cli("example", name)
    assert result.exit_code == 0
    assert not result.stderr or name == "travel"  # With five observations, "travel" warns about its intervals.
    assert not os.listdir()
    commands = [shlex.split(line) for line in result.stdout.splitlines() if line.startswith("  posteriori ")]
    outputs = [run_cli(*command[1:]).stdout for command in commands]
    assert outputs[-1]
    assert result.stdout.endswith(outputs[-1])


def test_examples_are_listed_and_the_first_is_the_default(run_cli_json):
    assert list(run_cli_json("example", "--list")["examples"]) == list(CATALOG)
    # In the first example, theta has density 1 / (theta log 2) on [0.5, 1].
    assert run_cli_json("example")["variables"]["theta"]["mean"] == pytest.approx(0.5 / math.log(2))
