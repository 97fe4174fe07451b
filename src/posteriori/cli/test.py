"""The `posteriori test` command, which derives a hypothesis test for future data, and its error rates."""

from __future__ import annotations

import argparse
import json

from posteriori.cli import design, options
from posteriori.presentation.decisions import describe_test
from posteriori.presentation.description import Description

EXAMPLES = """
  posteriori test -e "bit ~ Bernoulli(0.3); x ~ Normal(bit, 0.5)" --hypothesis bit --given x
  posteriori test signal.model --hypothesis bit --given x --loss "[[0,1],[10,0]]" --apply x=0.2
  posteriori test coins.model --hypothesis coin --given head --rows 50 --error 0.05
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--hypothesis", metavar="NAME", required=True, help="a discrete latent variable, or a condition"
    )
    design.add_experiment_arguments(parser)
    parse_probability = options.make_argument_type(float, lambda p: 0 < p < 1, "a number between 0 and 1")
    parse_matrix = options.make_argument_type(
        json.loads, lambda rows: isinstance(rows, list), "a matrix such as [[0,1],[10,0]]"
    )
    rule_options = parser.add_mutually_exclusive_group()
    rule_options.add_argument(
        "--loss", metavar="MATRIX", type=parse_matrix, help="a row for each true hypothesis, a column for each decision"
    )
    rule_options.add_argument(
        "--false-alarm", metavar="RATE", type=parse_probability, help="the Neyman-Pearson test of the first value"
    )
    parser.add_argument(
        "--error", metavar="P", type=parse_probability, help="also the fewest rows with this error probability"
    )


def run_command(arguments: argparse.Namespace) -> Description:
    data = options.collect_assignments(arguments.apply, "--apply")
    model, keywords = design.read_experiment(arguments)
    test = model.test(arguments.hypothesis, loss=arguments.loss, false_alarm=arguments.false_alarm, **keywords)
    return describe_test(test, arguments.error, data)
