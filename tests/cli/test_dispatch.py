"""Behavior that all commands have in common: usage errors, exit codes, help, signals and output encoding."""

import os
import subprocess
import sys

import pytest

from posteriori import Model
from posteriori.cli.commands import COMMANDS

UNIFORM_BOUND = "theta ~ Uniform(0, 1); x ~ Uniform(0, theta)"
BETA_BINOMIAL = "p ~ Beta(1, 1); k ~ Binomial(n, p)"
EXAMPLE_COMMAND = [sys.executable, "-m", "posteriori", "example"]


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ([], 2, "infer"),
        (["infre"], 2, "Did you mean infer?"),
        (["infer", "-e", BETA_BINOMIAL, "--set", "k"], 2, "NAME=VALUE"),
        (["infer", "-e", BETA_BINOMIAL, "--set", "k=1", "--set", "k=2"], 2, "twice"),
        (["infer", "-e", BETA_BINOMIAL, "--tolerance", "nan"], 2, "between 0 and 1"),
        (["infer", "-e", BETA_BINOMIAL, "--set", "k=1,2"], 2, "a list such as"),
        (["infer", "-", "-"], 2, "read once"),
        (["example", "coins"], 2, "Did you mean coin?"),
        (["infer", BETA_BINOMIAL], 1, "-e"),
        (["infer", "absent.model"], 1, "absent.model"),
        (["infer", "-e", BETA_BINOMIAL, "absent.csv"], 1, "absent.csv"),
        (["infer", "-e", "p ~ Beta(1,"], 1, "line 1"),
        (["infer", "-e", UNIFORM_BOUND, "--set", "x=0.5", "--set", "z=1"], 1, "z is"),
    ],
)
def test_invalid_input_sets_the_exit_code_and_prints_the_cause(run_cli, arguments, exit_code, message):
    result = run_cli(*arguments)
    assert (result.exit_code, result.stdout) == (exit_code, "")
    assert message in result.stderr
    assert "internal error" not in result.stderr


def test_keyboard_interrupt_exits_without_a_traceback(run_cli, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Model, "posterior", raise_interrupt)
    assert run_cli("infer", "-e", UNIFORM_BOUND) == (130, "", "interrupted\n")  # 128 + SIGINT


@pytest.mark.parametrize("command", COMMANDS)
def test_help_includes_an_example(run_cli, command):
    result = run_cli(command, "--help")
    assert result.exit_code == 0
    assert f"examples:\n  posteriori {command}" in result.stdout


def test_version_option_prints_the_version(run_cli):
    assert run_cli("--version").stdout.startswith("posteriori 0.")


def test_ascii_terminal_gets_ascii_sparklines():
    process = subprocess.run(EXAMPLE_COMMAND, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert process.returncode == 0
    assert process.stdout.isascii()
    assert b"#***" in process.stdout


def test_broken_pipe_exits_without_a_traceback():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    process = subprocess.run(EXAMPLE_COMMAND, stdout=write_descriptor, stderr=subprocess.PIPE)
    os.close(write_descriptor)
    assert (process.returncode, process.stderr) == (141, b"")  # 128 + SIGPIPE


@pytest.mark.parametrize("command", COMMANDS)
def test_examples_section_of_the_help_uses_the_command(run_cli, command):
    result = run_cli(command, "--help")
    assert result.exit_code == 0
    assert f"posteriori {command}" in result.stdout.partition("examples:")[2]


def test_command_without_plots_imports_no_plotting_or_completion_module():
    script = (
        "import sys; from posteriori.cli import main; main(['example'])\n"
        "lazy_modules = ('matplotlib', 'shtab', 'plots', 'explanation')\n"
        "sys.exit([name for name in sys.modules if name.endswith(lazy_modules)] or 0)"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
