"""The arguments that `estimator` and `test` share: the variables to be observed, and the constants."""

from __future__ import annotations

import argparse
from typing import Any

from posteriori.api.model import Model
from posteriori.cli import options
from posteriori.data import read

parse_row_count = options.make_argument_type(int, lambda rows: rows > 0, "a positive integer")


def add_experiment_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_input_arguments(parser)
    add_argument = parser.add_argument
    add_argument(
        "--given", metavar="NAME", action="append", required=True, help="a variable to be observed; may be repeated"
    )
    add_argument(
        "--rows", metavar="N", type=parse_row_count, default=1, help="the number of independent rows (default: 1)"
    )
    help_text = "apply the rule to this value, or [list] of rows, of a given variable; may be repeated"
    add_argument(
        "--apply", metavar="NAME=VALUE", type=options.parse_assignment, action="append", default=[], help=help_text
    )
    options.add_seed_argument(parser)


def read_experiment(arguments: argparse.Namespace) -> tuple[Model, dict[str, Any]]:
    """Return the model, and the keyword arguments for `Model.estimator` or `Model.test`."""
    options.check_standard_input(arguments.model, arguments.data)
    model = options.read_model(arguments)
    data = read(options.read_table(arguments, arguments.data), options.collect_assignments(arguments.set, "--set"))
    return model, {"given": arguments.given, "rows": arguments.rows, "data": data, "seed": arguments.seed}
