"""The `posteriori infer` command, which computes the posterior of a model given data."""

from __future__ import annotations

import argparse
import os
from typing import Any

from posteriori.api.model import Model
from posteriori.cli import options, output
from posteriori.data.chunking import is_large_file
from posteriori.errors import InferenceError
from posteriori.presentation.description import Description
from posteriori.presentation.posteriors import describe_groups, describe_posterior

EXAMPLES = """
  posteriori infer -e "p ~ Beta(1, 1); k ~ Binomial(10, p)" --set k=7 --ask "p > 0.5"
  posteriori infer line.model points.csv --predict new_points.csv
  posteriori infer rate.model visits.csv --by shop --format csv
"""


def _parse_action(text: str) -> tuple[str, str]:
    name, _, loss = (field.strip() for field in text.partition("="))
    if not name or not loss:
        raise argparse.ArgumentTypeError(f'{text!r} is not ACTION=LOSS, such as "ship=cost - gain" or hold=0')
    return name, loss


def _is_valid_save_path(path: str) -> bool:
    return path not in ("", "-") and os.path.isdir(os.path.dirname(path) or ".") and not os.path.isdir(path)


def _check_saving_and_cluster(arguments: argparse.Namespace) -> None:
    """Raise `UsageError` if `--save`, `--keep-rows` or `--scheduler` conflicts with another argument."""
    inputs = [path for path in (arguments.model, arguments.data, arguments.predict) if path and os.path.exists(path)]
    if (
        arguments.save
        and os.path.exists(arguments.save)
        and any(os.path.samefile(arguments.save, path) for path in inputs)
    ):
        raise options.UsageError(f"--save would overwrite {arguments.save}, which is an input")
    if arguments.keep_rows and not arguments.save:
        raise options.UsageError("--keep-rows is for --save")
    if arguments.scheduler and arguments.data in (None, options.STANDARD_INPUT):
        raise options.UsageError("--scheduler needs DATA: a Parquet file, or a directory of them")
    if arguments.scheduler and arguments.by is not None and (arguments.save or arguments.plot or arguments.report):
        raise options.UsageError("with --scheduler, the groups stay on the workers: omit --save, --plot and --report")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_input_arguments(parser)
    options.add_query_arguments(parser)
    help_text = 'an action and its loss ("ship=cost - gain"); repeat it for each action, and the best is chosen'
    parser.add_argument(
        "--decide", metavar="ACTION=LOSS", type=_parse_action, action="append", default=[], help=help_text
    )
    parser.add_argument("--by", metavar="COLUMN", help="one posterior for each label in this column")
    parse_save_path = options.make_argument_type(str, _is_valid_save_path, "a file in an existing directory")
    parser.add_argument(
        "--save", metavar="FILE", type=parse_save_path, help="write the posterior, for posteriori update"
    )
    parser.add_argument("--keep-rows", action="store_true", help="save the rows, even if sufficient statistics exist")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="work on this Dask cluster; DATA is Parquet files")
    options.add_fit_arguments(parser)


def run_command(arguments: argparse.Namespace) -> Description:
    options.check_standard_input(arguments.model, arguments.data, arguments.predict)
    losses = options.collect_assignments(arguments.decide, "--decide")
    if losses and arguments.by is not None:
        raise options.UsageError("--decide is for one posterior, so it cannot be used with --by")
    _check_saving_and_cluster(arguments)
    model = options.read_model(arguments)
    if not arguments.scheduler:
        is_out_of_core = is_large_file(arguments.data) and not arguments.keep_rows
        lazy_source = options.make_source(arguments, arguments.data) if is_out_of_core else None
        return _fit_and_describe(arguments, model, losses, lazy_source)
    from posteriori.cluster.frames import open_cluster_frame

    with open_cluster_frame(arguments.scheduler, arguments.data, model, [arguments.by, arguments.counts]) as frame:
        return _fit_and_describe(arguments, model, losses, frame)


def _fit_and_describe(
    arguments: argparse.Namespace, model: Model, losses: dict[str, str], lazy_source: Any
) -> Description:
    """Fit the model, save it if requested, and describe it. `lazy_source` is as in `options.read_data`.

    If the fit raises an `InferenceError` that has an `attempt`, print the error and describe that unreliable posterior.
    """
    data, constants = options.read_data(arguments, model.posterior, lazy_source)
    prediction_rows = None if arguments.predict is None else options.read_table(arguments, arguments.predict)
    keywords = options.get_fit_options(arguments) | constants
    for_display = arguments.format == "table"
    if arguments.by is not None and arguments.scheduler:
        from posteriori.cluster.groups import describe_by_group

        return describe_by_group(model, data, arguments.by, arguments.ask, prediction_rows, **keywords)
    if arguments.by is not None:
        groups = model.posterior(data, by=str(arguments.by), **keywords)
        if arguments.save:
            groups.save(arguments.save)
        return describe_groups(groups.to_core(), arguments.ask, prediction_rows, for_display=for_display)
    try:
        posterior = model.posterior(data, by=None, **keywords)
    except InferenceError as error:
        if error.attempt is None:
            raise
        output.print_error(error)
        posterior = error.attempt
    else:
        if arguments.save:
            posterior.save(arguments.save, rows=arguments.keep_rows or None)
    description = describe_posterior(posterior.to_core(), arguments.ask, prediction_rows, for_display=for_display)
    if not losses:
        return description
    from posteriori.presentation.decisions import append_decision

    return append_decision(description, posterior.decide(losses))
