"""Generation of a static shell completion script, so that pressing Tab does not start Python."""

from __future__ import annotations

import argparse

import shtab

from posteriori.cli import commands

PATH_METAVARS = ("FILE", "FILE.html", "MODEL", "DATA", "SAVED")  # the arguments, as the help names them, that are paths


def build_completion_script(root_parser: argparse.ArgumentParser, shell: str) -> str:
    """Add every command to `root_parser`, and return its completion script for `shell`."""
    subparsers = root_parser.add_subparsers(prog=root_parser.prog)
    for name, help_text in commands.COMMANDS.items():
        command_parser = subparsers.add_parser(name, help=help_text)
        commands.configure_parser(command_parser, name)
        for action in command_parser._actions:  # noqa: SLF001  # argparse has no public list of arguments
            if action.metavar in PATH_METAVARS:
                action.complete = shtab.FILE  # type: ignore[attr-defined]
    return str(shtab.complete(root_parser, shell))
