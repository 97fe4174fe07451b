"""The `posteriori compare` command, which compares models by their evidence or by a likelihood-ratio test."""

from __future__ import annotations

import argparse

from posteriori.api.comparison import compare, likelihood_ratio_test
from posteriori.cli import options
from posteriori.data import read
from posteriori.presentation.description import Description
from posteriori.presentation.likelihood import describe_likelihood_ratio

EXAMPLES = """
  posteriori compare line.model curve.model points.csv
  posteriori compare -e "k ~ Binomial(100, 0.5)" "p ~ Beta(1, 1); k ~ Binomial(100, p)" --set k=61
  posteriori compare line.model curve.model points.csv --likelihood-ratio
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-e] MODEL MODEL [MODEL ...] [DATA] [options]"
    help_text = "two or more models, and then the data; a last file is a model only if its name ends in .model"
    parser.add_argument("inputs", metavar="MODEL", nargs="+", help=help_text)
    options.add_inline_arguments(parser)
    help_text = "the significance test of the first model, as a special case of the second"
    parser.add_argument("--likelihood-ratio", action="store_true", help=help_text)
    options.add_fit_arguments(parser)


def run_command(arguments: argparse.Namespace) -> Description:
    *names, last_input = arguments.inputs
    is_last_input_model = "~" in last_input[1:] if arguments.is_text else last_input.endswith(".model")
    names, path = ([*names, last_input], None) if is_last_input_model else (names, last_input)
    if len(set(names)) < max(len(names), 2) or (arguments.likelihood_ratio and len(names) > 2):
        raise options.UsageError(f"give {'two' if arguments.likelihood_ratio else 'two or more'} different models")
    options.check_standard_input(*arguments.inputs)
    models = {name: options.read_model(argparse.Namespace(model=name, is_text=arguments.is_text)) for name in names}
    if arguments.is_text:
        models = {f"model {model_number}": model for model_number, model in enumerate(models.values(), 1)}
    data = read(options.read_table(arguments, path), options.collect_assignments(arguments.set, "--set"))
    if not arguments.likelihood_ratio:
        return compare(models, data, **options.get_fit_options(arguments)).summary()
    null_model, alternative_model = models.values()
    test = likelihood_ratio_test(
        null_model, alternative_model, data, counts=arguments.counts, drop_blank_rows=arguments.drop_blank_rows
    )
    return describe_likelihood_ratio(test, list(models))
