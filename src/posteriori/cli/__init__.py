"""The `posteriori` command."""

from collections.abc import Sequence

from posteriori.cli.exit_codes import EXIT_INTERRUPTED


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, and return the exit status: 0 for success, 1 for an error, 2 for invalid usage."""
    try:
        from posteriori.cli.dispatch import dispatch_command
    except KeyboardInterrupt:  # most of a short run is spent on imports
        return EXIT_INTERRUPTED
    return dispatch_command(argv)
