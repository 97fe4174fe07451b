"""The `posteriori estimator` command, which derives an estimator as a function of future data, and its risk."""

from __future__ import annotations

import argparse

from posteriori.cli import design, options
from posteriori.presentation.decisions import describe_estimators
from posteriori.presentation.description import Description

EXAMPLES = """
  posteriori estimator -e "theta ~ Uniform(0, 1); x ~ Uniform(0, theta)" --target theta --given x --rule linear
  posteriori estimator meeting.model --target theta --given x --rule lms --rule "2 * mean(x)" --rows 5 --at theta=0.6
  posteriori estimator meeting.model --target theta --given x --against-rows 1 10 100
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("--target", metavar="EXPRESSION", required=True, help="the variable or formula to estimate")
    design.add_experiment_arguments(parser)
    add_argument(
        "--rule", action="append", help="lms (the default), map, median, linear, mle or a formula; may be repeated"
    )
    help_text = "also report the bias and variance at this true value; may be repeated for other latent variables"
    add_argument(
        "--at", metavar="NAME=VALUE", type=options.parse_assignment, action="append", default=[], help=help_text
    )
    help_text = "also report the error for each of these row counts"
    add_argument("--against-rows", metavar="N", type=design.parse_row_count, nargs="+", default=[], help=help_text)


def run_command(arguments: argparse.Namespace) -> Description:
    true_values = options.collect_assignments(arguments.at, "--at")
    data = options.collect_assignments(arguments.apply, "--apply")
    model, keywords = design.read_experiment(arguments)
    estimators = model.estimator(arguments.target, rule=list(dict.fromkeys(arguments.rule or ["lms"])), **keywords)
    return describe_estimators(list(estimators), true_values or None, arguments.against_rows, data)
