"""The bundled examples. All their data are invented or simulated; each model's comments say how."""

from __future__ import annotations

import shlex
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import NamedTuple


class Example(NamedTuple):
    """A bundled example: its title, and the one or two commands that run it."""

    title: str
    command: str  # the arguments of `posteriori`, which name files in this package, with the model first
    follow_up_command: str = ""  # a second command, on the file that the first one saved

    @property
    def commands(self) -> list[list[str]]:
        """The argument list of each command."""
        return [shlex.split(command) for command in (self.command, self.follow_up_command) if command]

    @property
    def files(self) -> list[str]:
        """The names of the bundled files that the commands read."""
        return [argument for argv in self.commands for argument in argv if argument.endswith((".model", ".csv"))]


CATALOG = {
    "meeting": Example(
        "Romeo and Juliet: how late can she be?",
        "infer meeting.model --set x=0.5 --ask 'theta > 0.75'",
    ),
    "coin": Example(
        "A biased coin: how often does it land heads?",
        "infer coin.model --set tosses=10 --set heads=7 --ask 'p > 0.5'",
    ),
    "readings": Example(
        "Fusing measurements of unequal precision",
        "infer readings.model readings.csv",
    ),
    "stream": Example(
        "A stream of measurements: save the posterior, and update it as more arrive",
        "infer stream.model stream_first.csv --save stream.posterior",
        "update stream.posterior stream_later.csv --ask 'level > 12.5'",
    ),
    "regression": Example(
        "Linear regression on a CSV file, with predictions",
        "infer regression.model regression.csv --predict regression_new.csv --ask 'stretch > 2.4'",
    ),
    "hierarchical": Example(
        "A hierarchical model: partial pooling of fields with few plots",
        """infer hierarchical.model hierarchical.csv --ask 'level["A"] > level["B"]'""",
    ),
    "shops": Example(
        "Conversion rates, with one posterior for each shop",
        "infer shops.model shops.csv --by shop --ask 'rate > 0.05'",
    ),
    "gps": Example(
        "Tracking a cyclist from GPS fixes and a wheel sensor, through a tunnel with a forecast",
        "infer gps.model gps.csv --ask 'position[14]' --ask 'position[-1]' --ask 'speed[-1] > 3' --predict gps_new.csv",
    ),
    "estimators": Example(
        "Romeo and Juliet again: three estimators of theta from x, and their mean squared errors",
        "estimator meeting.model --target theta --given x --rule map --rule lms --rule linear --apply x=0.5",
    ),
    "signal": Example(
        "A uniform signal in uniform noise: the LMS estimator and the linear LMS estimator",
        "estimator signal.model --target signal --given reading --rule lms --rule linear --apply reading=4",
    ),
    "two-coins": Example(
        "Two biased coins: which one was picked, and how many tosses are needed?",
        "test two_coins.model --hypothesis coin --given head --rows 50 --error 0.05",
    ),
    "travel": Example(
        "Lognormal travel times: their mean and variance by maximum likelihood, and by sample moments",
        "mle travel.model --set time=[5,7,3,4,7] --ask mean_time --ask variance --ask 'mean(time)' --ask 'std(time)^2'",
    ),
    "shipping": Example(
        "An A/B test: is the new page worth the cost of shipping it?",
        "infer shipping.model --set old_sales=48 --set new_sales=61 --decide 'ship=cost - gain' --decide hold=0",
    ),
    "benford": Example(
        "Benford screening: which vendor's invoices are clustered below the approval limit of 5,000?",
        "benford ledger.csv --column amount --by vendor",
    ),
}


def get_example_file(name: str) -> Traversable:
    return files(__name__) / name
