"""The `posteriori simulate` command, which draws from the prior predictive distribution of a model."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

from posteriori.api.model import Model
from posteriori.cli import options
from posteriori.data import Table, read
from posteriori.modeling.notation.parser import parse_statements
from posteriori.presentation.description import Description
from posteriori.presentation.draws import describe_draws

EXAMPLES = """
  posteriori simulate -e "theta ~ Uniform(0, 1); x ~ Uniform(0, theta)" -n 5
  posteriori simulate line.model inputs.csv --set slope=2 -n 1000 --format csv
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_input_arguments(parser)
    parse_draw_count = options.make_argument_type(int, lambda count: count > 0, "a positive integer")
    parser.add_argument(
        "-n", "--draws", metavar="N", type=parse_draw_count, default=10, help="the number of draws (default: 10)"
    )
    options.add_seed_argument(parser)


def _find_factor_levels(model: Model, data: Table) -> dict[str, Sequence[Any]]:
    """Return the levels of each indexed variable, such as `a[county]`, in the order of its draws."""
    axes = {statement.name: statement.axes[0] for statement in parse_statements(model.text) if statement.axes}
    labels_by_name = {
        name: data.labels(axis.value)
        for name, axis in axes.items()
        if axis.kind == "name" and data.find_name(axis.value)
    }
    return {name: labels.levels for name, labels in labels_by_name.items() if labels.codes.ndim}


def run_command(arguments: argparse.Namespace) -> Description:
    options.check_standard_input(arguments.model, arguments.data)
    model = options.read_model(arguments)
    data, constants = options.read_data(arguments, model.simulate)
    draws = model.simulate(arguments.draws, data, seed=arguments.seed, **constants)
    levels = _find_factor_levels(model, read(data, constants))
    return describe_draws(draws, arguments.draws, levels, data.notes).attach_subject(None, model.text)
