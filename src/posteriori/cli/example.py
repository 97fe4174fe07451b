"""The `posteriori example` command, which prints a bundled model with its data and command, and runs it."""

from __future__ import annotations

import argparse
import os
import shlex
import textwrap
from contextlib import ExitStack
from importlib.resources import as_file
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from posteriori import examples
from posteriori.cli import commands, output
from posteriori.cli.options import UsageError
from posteriori.errors import suggest_name
from posteriori.presentation.description import Description
from posteriori.presentation.tables import OutputColumn, OutputTable

EXAMPLES = """
  posteriori example
  posteriori example --list
  posteriori example regression
"""
PREVIEW_LINE_COUNT = 6  # lines of each data file to print, including the header


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [NAME] [--list] [options]"
    parser.add_argument("name", metavar="NAME", nargs="?", help=f"{', '.join(examples.CATALOG)} (default: the first)")
    parser.add_argument("--list", action="store_true", help="list the examples")


def _describe_catalog() -> Description:
    titles = [example.title for example in examples.CATALOG.values()]
    table = OutputTable("examples", [OutputColumn("name", list(examples.CATALOG)), OutputColumn("about", titles)])
    return Description("Run one with: posteriori example NAME", tables=[table])


def _format_relative_path(path: Path) -> str:
    """Return `path` relative to the working directory if it is inside it, and otherwise unchanged."""
    working_directory = Path.cwd()
    return os.fspath(path.relative_to(working_directory) if path.is_relative_to(working_directory) else path)


def _format_introduction(example: examples.Example, command_lines: list[list[str]]) -> str:
    """Return the example's title, model, first data rows and `command_lines` as text."""
    model_files = [name for name in example.files if name.endswith(".model")]
    text_by_heading = {
        f"Model in {name}": examples.get_example_file(name).read_text(encoding="utf-8").rstrip() for name in model_files
    }
    for name in example.files[len(model_files) :]:
        lines = examples.get_example_file(name).read_text(encoding="utf-8").splitlines()
        omission_note = [f"... {len(lines) - PREVIEW_LINE_COUNT} more rows"] if len(lines) > PREVIEW_LINE_COUNT else []
        text_by_heading[f"Data in {name} (simulated)"] = "\n".join(lines[:PREVIEW_LINE_COUNT] + omission_note)
    if assignments := [value for option, value in pairwise(command_lines[0]) if option == "--set"]:
        text_by_heading["Data"] = "\n".join(assignments)
    text_by_heading["Commands" if example.follow_up_command else "Command"] = "\n".join(
        shlex.join(["posteriori", *argv]) for argv in command_lines
    )
    sections = [f"{heading}\n{textwrap.indent(text, '  ')}" for heading, text in text_by_heading.items()]
    return "\n\n".join([example.title, *sections]) + "\n"


def run_command(arguments: argparse.Namespace) -> Description:
    if arguments.list:
        if arguments.name:
            raise UsageError("give a NAME or --list, not both")
        return _describe_catalog()
    name = arguments.name or next(iter(examples.CATALOG))
    if name not in examples.CATALOG:
        fix = suggest_name(name, examples.CATALOG, f"They are: {', '.join(examples.CATALOG)}.")
        raise UsageError(f"{name!r} is not an example. {fix}")
    example, is_table = examples.CATALOG[name], arguments.format == "table"
    with ExitStack() as stack:
        paths = {
            file_name: _format_relative_path(stack.enter_context(as_file(examples.get_example_file(file_name))))
            for file_name in example.files
        }
        command_lines = [[paths.get(argument, argument) for argument in argv] for argv in example.commands]
        command_lines[-1] += [] if is_table else ["--format", arguments.format]
        print_message = print if is_table else output.print_to_stderr
        print_message(_format_introduction(example, command_lines))
        if example.follow_up_command:  # save to a temporary directory, to leave no file behind
            directory = stack.enter_context(TemporaryDirectory())
            command_lines = [
                [
                    os.path.join(directory, argument) if argument.endswith(".posterior") else argument
                    for argument in argv
                ]
                for argv in command_lines
            ]
            print_message(
                f"{commands.run_command(command_lines[0])[0].to_text(unicode=output.can_encode_sparklines())}\n"
            )
        return commands.run_command(command_lines[-1])[0]
