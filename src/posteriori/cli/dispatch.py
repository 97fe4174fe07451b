"""Dispatch of the command line to a command, and the mapping of exceptions to exit statuses."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from posteriori.cli import commands, output
from posteriori.cli.commands import COMMANDS
from posteriori.cli.exit_codes import EXIT_BROKEN_PIPE, EXIT_FAILURE, EXIT_INTERRUPTED, EXIT_SUCCESS, EXIT_USAGE
from posteriori.errors import PosterioriError, suggest_name

# Similarity ratio from which a command is suggested for a typo; difflib's default cutoff.
MIN_COMMAND_SIMILARITY = 0.6


def _handle_global_options(argv: Sequence[str]) -> NoReturn:
    """Print the help, the version, a completion script or a usage error, and exit."""
    listing = "\n".join(f"  {name:<10}{help_text}" for name, help_text in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="posteriori",
        usage="%(prog)s COMMAND [options]",
        description=f"Bayesian inference from a textbook model.\n\ncommands:\n{listing}",
        epilog="To run an example:    posteriori example\nFor a command's help: posteriori infer --help",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    help_text = 'print a completion script, as in eval "$(posteriori --completion bash)"'
    parser.add_argument("--completion", choices=["bash", "zsh", "fish", "tcsh"], help=help_text)
    if not argv:
        parser.exit(EXIT_USAGE, parser.format_help())
    arguments = parser.parse_known_args(argv[: 1 + (argv[0] == "--completion")])[0]
    if arguments.completion:
        from posteriori.cli.completion import build_completion_script

        print(build_completion_script(parser, arguments.completion))
        parser.exit()
    if arguments.version:
        from importlib.metadata import version

        print(f"posteriori {version('posteriori')}")
        parser.exit()
    fix = suggest_name(argv[0], COMMANDS, f"They are: {', '.join(COMMANDS)}.", MIN_COMMAND_SIMILARITY)
    parser.error(f"{argv[0]!r} is not a command. {fix}")


def _run_command_line(argv: Sequence[str]) -> int:
    if not argv or argv[0] not in COMMANDS:
        _handle_global_options(argv)
    description, arguments = commands.run_command(argv)
    commands.write_outputs(description, arguments)
    return EXIT_SUCCESS if description.is_complete and not description.warning else EXIT_FAILURE


def dispatch_command(argv: Sequence[str] | None) -> int:
    """Run the command line, report any exception on standard error, and return the exit status."""
    output.configure_stdout()
    try:
        try:
            return _run_command_line(sys.argv[1:] if argv is None else argv)
        finally:
            sys.stdout.flush()
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    except KeyboardInterrupt:
        output.print_to_stderr("interrupted")
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        output.discard_stdout()
        return EXIT_BROKEN_PIPE
    except PosterioriError as error:
        output.print_error(error)
    except MemoryError:
        output.print_to_stderr("error: out of memory")
    except OSError as error:
        output.print_to_stderr(f"error: {error}")
        output.discard_stdout()
    except Exception as error:
        if os.environ.get("POSTERIORI_TRACEBACK"):
            raise
        output.print_to_stderr(f"internal error: {type(error).__name__}: {error}")
        output.print_to_stderr(
            "This is a bug in posteriori. Set POSTERIORI_TRACEBACK=1 for the traceback, and please report it."
        )
    return EXIT_FAILURE
