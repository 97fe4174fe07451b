"""The inputs of a fit, which a posterior keeps so that it can be queried, updated, saved and fitted again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from posteriori.inference.posterior.fitting import Planner
from posteriori.inference.posterior.plan import Plan
from posteriori.modeling.binding.binding import Binding
from posteriori.options import Settings


class DataReport(NamedTuple):
    """A record of the preprocessing that was applied to the input data."""

    unused_names: tuple[str, ...] = ()
    dropped_row_count: int = 0  # rows with a missing predictor
    notes: Sequence[str] = ()
    drop_blank_rows: bool = False
    inherited_names: tuple[str, ...] = ()  # scalars that an update took from the earlier data
    always_keep_rows: bool = False  # saved with rows=True, so statistics never replace the rows


@dataclass
class FitInputs:
    """A model's planner, the plan for the data's schema, the data, and the options of the fit."""

    planner: Planner
    plan: Plan
    binding: Binding
    settings: Settings
    data_report: DataReport
