"""The `posteriori update` command, which adds rows to a saved posterior."""

from __future__ import annotations

import argparse
import json
from dataclasses import replace
from typing import Any

from posteriori.api.groups import wrap_result
from posteriori.api.summary import Summary
from posteriori.cli import options, output
from posteriori.data import Table, read
from posteriori.data.chunking import read_incrementally
from posteriori.errors import PosterioriError
from posteriori.inference.posterior.groups import Groups
from posteriori.inference.posterior.posterior import Posterior
from posteriori.presentation.description import Description
from posteriori.presentation.posteriors import describe_groups, describe_posterior
from posteriori.saving.store import load_result, open_transaction

EXAMPLES = """
  posteriori update rate.posterior tuesday.csv
  posteriori update rate.posterior --set k=5
  tail -n +1 -f calls.csv | posteriori update rate.posterior - --follow --format json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s SAVED [DATA] [options]"
    add_argument = parser.add_argument
    add_argument(
        "saved", metavar="SAVED", help="a file from infer --save, which is replaced; with no rows, it is only shown"
    )
    add_argument("data", metavar="DATA", nargs="?", help="a file of further rows, or - for standard input")
    options.add_set_argument(parser)
    options.add_read_arguments(parser)
    add_argument("--counts", metavar="COLUMN", help="a column with a frequency weight for each new row")
    add_argument(
        "--follow", action="store_true", help="save and show the result whenever rows arrive on standard input"
    )
    options.add_query_arguments(parser)


def run_command(arguments: argparse.Namespace) -> Description:
    options.check_standard_input(arguments.data, arguments.predict)
    if arguments.saved == options.STANDARD_INPUT:
        raise options.UsageError("SAVED must be a file, since it is replaced")
    if arguments.follow and arguments.data != options.STANDARD_INPUT:
        raise options.UsageError("--follow reads standard input, so give - for DATA")
    if arguments.follow and (arguments.plot or arguments.report or arguments.explain):
        raise options.UsageError("--follow gives many results, so it cannot be used with --plot, --report or --explain")
    constants = options.collect_assignments(arguments.set, "--set")
    if arguments.counts:
        if "counts" in constants:
            raise options.UsageError("--set counts= cannot be used with --counts")
        constants["counts"] = arguments.counts
    prediction_rows = None if arguments.predict is None else options.read_table(arguments, arguments.predict)
    if arguments.follow:
        _follow_standard_input(arguments, constants, prediction_rows)
        raise SystemExit(0)
    if arguments.data is None and not constants:
        return _describe_result(load_result(arguments.saved), arguments, prediction_rows)
    update_rows: Any = None if arguments.data is None else options.make_source(arguments, arguments.data)
    # A slow pipe is read to its end before the lock is taken, so that it does not block other writers.
    if arguments.data == options.STANDARD_INPUT:
        update_rows = read(update_rows)
    return _update_file(arguments, update_rows, constants, prediction_rows)


def _describe_result(
    result: Posterior | Groups, arguments: argparse.Namespace, prediction_rows: Table | None
) -> Description:
    for_display = arguments.format == "table"
    if isinstance(result, Groups):
        return describe_groups(result, arguments.ask, prediction_rows, for_display=for_display)
    return describe_posterior(result, arguments.ask, prediction_rows, for_display=for_display)


def _update_file(
    arguments: argparse.Namespace, update_rows: Any, constants: dict[str, Any], prediction_rows: Table | None
) -> Description:
    """Add rows and describe the result. Any error, even in a query, leaves the file unchanged for a retry."""
    with open_transaction(arguments.saved) as transaction:
        result = wrap_result(transaction.result).update(update_rows, **constants).to_core()
        description = _describe_result(result, arguments, prediction_rows)
        if not description.is_complete:
            return replace(description, notes=[*description.notes, "no row was added"])
        transaction.result = result
    return description


def _follow_standard_input(
    arguments: argparse.Namespace, constants: dict[str, Any], prediction_rows: Table | None
) -> None:
    """Update the file and print the result for each chunk of rows that arrives, until standard input ends."""
    # Load the file first, so that an invalid path is reported before the command blocks on standard input.
    parsed_model = load_result(arguments.saved).planner.parsed_model
    if repeated_names := constants.keys() & parsed_model.statements.keys():
        raise options.UsageError(
            f"--set would add {min(repeated_names)} again whenever rows arrive: give it as a column"
        )
    saved_line_count = 0
    previous_header = None
    try:
        for rows, line_count in read_incrementally(options.make_source(arguments, arguments.data)):
            description = Summary.from_description(_update_file(arguments, rows, constants, prediction_rows))
            if not description.is_complete:
                raise PosterioriError("\n".join(description.notes[:-1]))
            saved_line_count = line_count
            if arguments.format == "json":
                print(json.dumps(json.loads(description.to_json())), flush=True)
            elif arguments.format == "csv":
                header, _, body = description.to_csv().partition("\n")
                print(body if header == previous_header else f"{header}\n{body}", flush=True)
                previous_header = header
            else:
                print(description.to_text(unicode=output.can_encode_sparklines(), notes=False), end="\n\n", flush=True)
            for note in description.notes:
                output.print_to_stderr(f"note: {note}")
    except (PosterioriError, KeyboardInterrupt):
        output.print_to_stderr(
            f"note: the rows up to line {saved_line_count:,} are in {arguments.saved}"
            if saved_line_count
            else "note: no row was added"
        )
        raise
