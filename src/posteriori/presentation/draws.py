"""The description of draws from a model, with one row per draw and one column per element."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from posteriori.presentation.description import Description
from posteriori.presentation.formatting import format_count
from posteriori.presentation.summary_statistics import format_element_names
from posteriori.presentation.table_layout import MAX_DISPLAYED_ROWS
from posteriori.presentation.tables import Fact, OutputColumn, OutputTable

# Elements of one vector that get a column in the text table; limits its width.
MAX_DISPLAYED_ELEMENTS = 3


def _build_draw_column(name: str, values: np.ndarray, is_shown: bool) -> OutputColumn:
    """Build the column of one element, as integers if all its draws are integers."""
    scale = None
    if values.dtype.kind == "f":
        if (values == np.rint(values)).all() and np.abs(values).max() < 2**53:
            values = values.astype(np.int64)
        elif is_shown:
            # Scaling by the range keeps large, nearly equal draws distinct. Scaling by the magnitude keeps small
            # draws from being rounded to 0.
            value_range = np.ptp(values[:MAX_DISPLAYED_ROWS]) or np.inf
            scale = np.minimum(value_range, np.abs(values)) / 10
    return OutputColumn(name, values, scale=scale, output_kind="all" if is_shown else "export")


def describe_draws(
    draws: Mapping[str, np.ndarray], draw_count: int, levels: Mapping[str, Sequence[Any]], notes: Sequence[str] = ()
) -> Description:
    """Describe `draws`. `levels` has the labels of the variables that are indexed by a factor."""
    columns: list[OutputColumn] = []
    truncation_notes = []
    for name, values in draws.items():
        names = format_element_names(name, values.shape[1:], levels.get(name))
        with np.errstate(all="ignore"):
            elements = enumerate(zip(names, values.reshape(draw_count, len(names)).T))
            columns += [
                _build_draw_column(element_name, element_draws, index < MAX_DISPLAYED_ELEMENTS)
                for index, (element_name, element_draws) in elements
            ]
        if len(names) > MAX_DISPLAYED_ELEMENTS:
            truncation_notes.append(
                f"the first {MAX_DISPLAYED_ELEMENTS} elements of {name}; CSV and JSON have all {len(names):,}"
            )
    return Description(
        f"{format_count(draw_count, 'draw')} from the model",
        [Fact("", None, "shown", "\n".join(truncation_notes))],
        [OutputTable("draws", columns, index_column_count=0, row_groups=[(draw_count, "draws")])],
        notes,
    )
