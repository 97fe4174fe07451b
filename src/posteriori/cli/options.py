"""The arguments that commands share: the model, the data and the settings of a fit."""

from __future__ import annotations

import argparse
import inspect
import json
import math
import os
import re
import sys
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from posteriori.api.model import Model
from posteriori.data import Table, read
from posteriori.data.options import SUMMARY_ROW_POLICIES, ReadOptions, SourceWithOptions
from posteriori.errors import ModelError
from posteriori.inference.engines.registry import ENGINES

STANDARD_INPUT = "-"
# A MODEL argument that has one of these extensions and does not parse is reported as a misplaced data file.
DATA_FILE_EXTENSIONS = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".xlsm", ".xls", ".ods", ".gz")


class UsageError(Exception):
    """The arguments contradict each other."""


def make_argument_type(
    convert: Callable[[str], Any], is_valid: Callable[[Any], bool], requirement: str
) -> Callable[[str], Any]:
    """Return an argparse type that converts and validates text. Its error is "TEXT is not `requirement`"."""

    def parse_argument(text: str) -> Any:
        try:
            if is_valid(value := convert(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {requirement}")

    return parse_argument


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parse NAME=VALUE. The value is decoded as JSON if possible, and otherwise kept as text."""
    name, _, value = (field.strip() for field in text.partition("="))
    if not name or not value:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE, such as x=0.5 or x=[1,2,3]")
    try:
        return name, json.loads(value)
    except (ValueError, RecursionError):
        if value.startswith("[") or re.fullmatch(r"[-+.\deE ]*,[-+.,\deE ]*", value):  # 1,2 could be 1.2 or [1,2]
            raise argparse.ArgumentTypeError(
                f'{value!r} is not a number such as 0.5, nor a list such as [1,0.5] or ["a","b"]'
            ) from None
        return name, value  # the data reader later parses the text as a label or a number


def collect_assignments(pairs: list[tuple[str, Any]], option: str) -> dict[str, Any]:
    """Return the values of the repeated `option` by name, and raise `UsageError` for a duplicate name."""
    values_by_name: dict[str, Any] = {}
    for name, value in pairs:
        if name in values_by_name:
            raise UsageError(f"{option} gives {name!r} twice")
        values_by_name[name] = value
    return values_by_name


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-e] MODEL [DATA] [options]"
    add_argument = parser.add_argument
    add_argument("model", metavar="MODEL", help="a model file, or - for standard input")
    add_argument(
        "data", metavar="DATA", nargs="?", help="a CSV, TSV, JSON, Parquet or Excel file, or - for standard input"
    )
    add_inline_arguments(parser)


def add_inline_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "-e", dest="is_text", action="store_true", help="MODEL is the text of the model, with ; between statements"
    )
    add_set_argument(parser)
    add_read_arguments(parser)


def add_set_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        metavar="NAME=VALUE",
        type=parse_assignment,
        action="append",
        default=[],
        help="add a number, a label or a [list] to the data; may be repeated",
    )


def add_read_arguments(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each field of `ReadOptions`. The flags apply to every data file that the command reads."""
    parser.add_argument(
        "--summary-rows", choices=SUMMARY_ROW_POLICIES, help="how to handle a row that may be a total or an average"
    )


def add_query_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ask",
        metavar="QUERY",
        action="append",
        default=[],
        help='a condition ("a > b") for its probability, or an expression ("a - b"); may be repeated',
    )
    parser.add_argument("--predict", metavar="FILE", help="predict the observed variables for the rows of this file")


def add_seed_argument(parser: argparse.ArgumentParser) -> None:
    parse_seed = make_argument_type(int, lambda seed: seed >= 0, "a nonnegative integer")
    parser.add_argument("--seed", metavar="N", type=parse_seed, help="for random draws (default: 0)")


def add_row_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("--counts", metavar="COLUMN", help="a column with a frequency weight for each row")
    add_argument("--drop-blank-rows", action="store_true", help="drop rows with a missing predictor, and count them")


def add_fit_arguments(parser: argparse.ArgumentParser) -> None:
    add_row_arguments(parser)
    add_argument = parser.add_argument
    parse_tolerance = make_argument_type(float, lambda tolerance: 0 < tolerance < 1, "a number between 0 and 1")
    add_argument("--tolerance", metavar="SDS", type=parse_tolerance, help="the error allowed, in posterior sds")
    parse_seconds = make_argument_type(float, lambda limit: 0 < limit < math.inf, "a positive number of seconds")
    add_argument("--time-limit", metavar="SECONDS", type=parse_seconds, help="a timeout for the fit")
    add_argument("--method", choices=ENGINES, help="run only this engine, as a cross-check")
    add_seed_argument(parser)


def get_fit_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `Model.posterior` that `add_fit_arguments` defines."""
    names = ["counts", "drop_blank_rows", "tolerance", "time_limit", "method", "seed"]
    return {name: getattr(arguments, name) for name in names}


def check_standard_input(*paths: str | None) -> None:
    """Raise `UsageError` if several `paths` name standard input, or if one does and it is closed."""
    if paths.count(STANDARD_INPUT) > 1:
        raise UsageError("only one input can be -, since standard input is read once")
    if STANDARD_INPUT in paths and sys.stdin is None:
        raise UsageError("an input is -, but standard input is closed")


def read_model(arguments: argparse.Namespace) -> Model:
    """Parse the MODEL argument, which is inline text, standard input or a path."""
    if arguments.is_text:
        return Model.parse(arguments.model)
    if arguments.model == STANDARD_INPUT:
        try:
            return Model.parse(sys.stdin.buffer.read().decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise ModelError("the model on standard input is not UTF-8 text") from None
    if "~" in arguments.model[1:] and not os.path.exists(arguments.model):
        raise ModelError(f"there is no file {arguments.model!r}", fix="If that is the model itself, put -e before it.")
    try:
        return Model.read(arguments.model)
    except ModelError:
        if not arguments.model.lower().endswith(DATA_FILE_EXTENSIONS):
            raise
        raise ModelError(
            f"{arguments.model} is a data file, but the first argument must be the model",
            fix=f'Give the model first: MODEL {arguments.model}, or -e "TEXT" {arguments.model}.',
        ) from None


def make_source(arguments: argparse.Namespace, path: str) -> SourceWithOptions:
    """Return the unread file or standard input, with the options that `add_read_arguments` defines."""
    read_options = ReadOptions(**{field.name: getattr(arguments, field.name) for field in fields(ReadOptions)})
    return SourceWithOptions(sys.stdin if path == STANDARD_INPUT else path, read_options)


def read_table(arguments: argparse.Namespace, path: str | None) -> Table:
    return read(None if path is None else make_source(arguments, path))


def read_data(
    arguments: argparse.Namespace, function: Callable[..., Any], lazy_source: Any = None
) -> tuple[Any, dict[str, Any]]:
    """Return the data, and the `--set` constants to pass to `function` as keyword arguments.

    A constant with the name of a parameter of `function` is added to the table instead. `lazy_source`, a Dask frame or
    an unread large file, is returned without being read.
    """
    constants = collect_assignments(arguments.set, "--set")
    reserved_constants = {
        name: constants.pop(name) for name in ("self", *inspect.signature(function).parameters) if name in constants
    }
    if lazy_source is not None and reserved_constants:
        raise UsageError(
            f"--set cannot define {', '.join(reserved_constants)} for data that are read in chunks: use another name"
        )
    return read(
        read_table(arguments, arguments.data), reserved_constants
    ) if lazy_source is None else lazy_source, constants
