"""Printing of results to standard output, and of notes and errors to standard error."""

from __future__ import annotations

import io
import os
import sys
from contextlib import suppress

from posteriori.api.summary import Summary
from posteriori.errors import PosterioriError
from posteriori.presentation import text
from posteriori.presentation.formatting import escape_unprintable_lines
from posteriori.presentation.sparklines import BLOCK_CHARACTERS


def configure_stdout() -> None:
    """Make standard output escape the characters that it cannot encode, instead of raising an error."""
    if sys.stdout is None:
        sys.stdout = io.StringIO()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def discard_stdout() -> None:
    """Redirect standard output to the null device, so that the flush at exit does not fail a second time."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_to_stderr(message: str) -> None:
    if sys.stderr:
        with suppress(OSError):
            print(escape_unprintable_lines(message), file=sys.stderr)


def print_error(error: PosterioriError) -> None:
    print_to_stderr(f"error: {error}")


def can_encode_sparklines() -> bool:
    try:
        BLOCK_CHARACTERS.encode(sys.stdout.encoding or "utf-8")
    except UnicodeEncodeError:
        return False
    return True


def print_description(description: Summary, output_format: str) -> None:
    """Print a result as "table", "json" or "csv", and its notes to standard error."""
    if output_format == "table":
        print(description.to_text(unicode=can_encode_sparklines(), notes=False), flush=True)
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # labels must reach another program unchanged
        print(description.to_json() if output_format == "json" else description.to_csv(), flush=True)
    if description.notes:
        print_to_stderr("\n" * (output_format == "table") + "\n".join(map(text.format_note, description.notes)))
