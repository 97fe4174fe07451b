"""The registry of commands, and the code that runs one and writes its outputs. Commands are imported lazily."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from posteriori.api.summary import Summary
from posteriori.cli import output
from posteriori.cli.options import UsageError, make_argument_type
from posteriori.presentation.description import Description
from posteriori.utils.lazy_import import import_without_collection

# Each command is a module of this package that defines EXAMPLES (text for its help), add_arguments(parser), and
# run_command(arguments), which returns a Description.
COMMANDS = {
    "infer": "find the posterior of a model, given data",
    "update": "add rows to a saved posterior",
    "estimator": "derive the rule that estimates a latent variable, and its error",
    "test": "derive the rule that chooses among hypotheses, and its error",
    "mle": "find the maximum-likelihood fit",
    "compare": "compare models by their evidence, or by a likelihood-ratio test",
    "simulate": "draw from a model",
    "benford": "screen a column of amounts against Benford's law",
    "example": "run a bundled example, or list them",
}
EXPLAINABLE_COMMANDS = ("infer", "update", "example")  # the commands that return a posterior
REPORT_EXTENSIONS = (".html", ".htm")
PLOT_EXTENSIONS = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")


def _make_output_path_type(extensions: tuple[str, ...]) -> Any:
    """Return an argparse type for an output path, so that the path is validated before the command runs.

    No input file has one of these extensions, so a typo cannot overwrite an input.
    """

    def is_valid(path: str) -> bool:
        return os.path.splitext(path)[1].lower() in extensions and os.path.isdir(os.path.dirname(path) or ".")

    return make_argument_type(
        str, is_valid, f"a file in an existing directory, with one of the extensions {' '.join(extensions)}"
    )


def configure_parser(parser: argparse.ArgumentParser, name: str) -> None:
    """Add the arguments of the command `name`, and the output options that all commands share."""
    command = import_without_collection(f"{__package__}.{name}")
    parser.description = f"{COMMANDS[name][0].upper()}{COMMANDS[name][1:]}."
    parser.epilog = f"examples:{command.EXAMPLES}"
    command.add_arguments(parser)
    parser.set_defaults(run=command.run_command, explain=False)
    add_argument = parser.add_argument_group("output").add_argument
    add_argument("--format", choices=["table", "json", "csv"], default="table", help="default: table")
    add_argument(
        "--plot",
        metavar="FILE",
        type=_make_output_path_type(PLOT_EXTENSIONS),
        help="plot the result to a PNG, SVG or PDF file",
    )
    add_argument(
        "--report",
        metavar="FILE.html",
        type=_make_output_path_type(REPORT_EXTENSIONS),
        help="write a page with results, plots and checks",
    )
    if name in EXPLAINABLE_COMMANDS:
        add_argument("--explain", action="store_true", help="show the derivation")


def run_command(argv: Sequence[str]) -> tuple[Summary, argparse.Namespace]:
    """Run the command that `argv[0]` names, and return its summary and its parsed arguments."""
    name, *command_argv = argv
    parser = argparse.ArgumentParser(
        prog=f"posteriori {name}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # a new option could make a script's abbreviation ambiguous
    )
    configure_parser(parser, name)
    arguments = parser.parse_intermixed_args(command_argv)
    try:
        return Summary.from_description(arguments.run(arguments)), arguments
    except UsageError as error:
        parser.error(str(error))


def _build_derivation(description: Description) -> Summary | None:
    """Return the derivation of the described result, or None if it is not a posterior."""
    from posteriori.api.groups import wrap_result
    from posteriori.inference.posterior.groups import Groups
    from posteriori.inference.posterior.posterior import Posterior

    subject = description.subject
    return wrap_result(subject).explain() if isinstance(subject, Posterior | Groups) else None


def write_outputs(description: Summary, arguments: argparse.Namespace) -> None:
    """Print the result, then write any report and plot, so that a failed write does not lose the result."""
    derivation = _build_derivation(description) if arguments.explain else None
    if derivation and arguments.format == "json":
        output.print_description(replace(description, facts=[*description.facts, *derivation.facts]), "json")
    else:
        output.print_description(description, arguments.format)
        if derivation:
            (print if arguments.format == "table" else output.print_to_stderr)(f"\n{derivation}")
    if arguments.explain and not derivation:
        output.print_to_stderr("note: only a posterior has a derivation to show")
    if arguments.report:
        description.report(arguments.report)
    if arguments.plot:
        from posteriori.presentation.plots import save_plots

        for note in save_plots(description, arguments.plot):
            output.print_to_stderr(f"note: {note}")
