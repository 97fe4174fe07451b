"""The `posteriori mle` command, which computes the maximum-likelihood fit."""

from __future__ import annotations

import argparse

from posteriori.cli import options
from posteriori.presentation.description import Description
from posteriori.presentation.likelihood import describe_fit

EXAMPLES = """
  posteriori mle -e "rate ~ HalfFlat(); y ~ Poisson(rate)" --set y=[3,5,2,6]
  posteriori mle curve.model points.csv --ask "log(2) / decay"
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_input_arguments(parser)
    help_text = "an expression in the parameters, for its estimate; may be repeated"
    parser.add_argument("--ask", metavar="EXPRESSION", action="append", default=[], help=help_text)
    options.add_row_arguments(parser)


def run_command(arguments: argparse.Namespace) -> Description:
    options.check_standard_input(arguments.model, arguments.data)
    model = options.read_model(arguments)
    data, constants = options.read_data(arguments, model.mle)
    fit = model.mle(data, counts=arguments.counts, drop_blank_rows=arguments.drop_blank_rows, **constants)
    return describe_fit(fit, list(dict.fromkeys(arguments.ask)))
