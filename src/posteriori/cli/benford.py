"""The `posteriori benford` command, which screens a column of amounts against Benford's law."""

from __future__ import annotations

import argparse
import math

from posteriori.analysis.benford.digits import DIGIT_TESTS
from posteriori.analysis.benford.screening import SIGNS
from posteriori.api.benford import benford
from posteriori.cli import options
from posteriori.presentation.benford import describe_rows
from posteriori.presentation.description import Description

EXAMPLES = """
  posteriori benford ledger.csv --column amount --by vendor
  posteriori benford ledger.csv.gz --column amount --digits 2 --sign positive --minimum 10
  posteriori benford ledger.csv --column amount --digits 2 --rows 48,49 --format csv
"""
EXCESS_KEYWORD = "excess"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [--column NAME] [--by COLUMN] [options]"
    add_argument = parser.add_argument
    add_argument("file", metavar="FILE", help="a CSV, TSV, JSON, Parquet or Excel file, or - for standard input")
    add_argument("--column", metavar="NAME", help="the column of amounts; needed unless it is the only one")
    add_argument("--by", metavar="COLUMN", help="rank the labels of this column, such as vendors, by departure")
    add_argument("--group", metavar="LABEL", help="screen only this label of --by")
    add_argument(
        "--digits", choices=list(map(str, DIGIT_TESTS)), default="1", help="the first, first two or second (default: 1)"
    )
    add_argument("--sign", choices=SIGNS, default="both", help="the amounts to keep (default: both)")
    parse_minimum = options.make_argument_type(float, lambda minimum: 0 <= minimum < math.inf, "a non-negative number")
    add_argument(
        "--minimum", metavar="AMOUNT", type=parse_minimum, default=0.0, help="omit amounts of smaller absolute value"
    )
    parse_threshold = options.make_argument_type(float, lambda threshold: 0 < threshold < 1, "a number between 0 and 1")
    defaults = ", ".join(str(test.threshold) for test in DIGIT_TESTS.values())
    add_argument(
        "--threshold",
        metavar="MAD",
        type=parse_threshold,
        help=f"the true deviation that counts as a departure (by test: {defaults})",
    )
    parse_digits = options.make_argument_type(
        _parse_digits, lambda _: True, f"a list of digits such as 48,49, nor the word {EXCESS_KEYWORD}"
    )
    add_argument(
        "--rows",
        metavar="DIGITS",
        type=parse_digits,
        help=f"list the rows with these digits, such as 48,49, or in {EXCESS_KEYWORD}",
    )
    options.add_read_arguments(parser)
    options.add_seed_argument(parser)


def _parse_digits(text: str) -> list[int] | str:
    return text if text == EXCESS_KEYWORD else [int(digit) for digit in text.split(",")]


def run_command(arguments: argparse.Namespace) -> Description:
    options.check_standard_input(arguments.file)
    if arguments.group is not None and arguments.by is None:
        raise options.UsageError("--group needs --by, to name the column that the label is in")
    result = benford(
        options.make_source(arguments, arguments.file),
        arguments.column,
        digits=next(key for key in DIGIT_TESTS if str(key) == arguments.digits),
        **{name: getattr(arguments, name) for name in ("by", "sign", "minimum", "threshold", "seed")},
    )
    if arguments.group is not None:
        result = result.group(arguments.group)
    if arguments.rows is None:
        return result.summary()
    return describe_rows(result, None if arguments.rows == EXCESS_KEYWORD else arguments.rows)
