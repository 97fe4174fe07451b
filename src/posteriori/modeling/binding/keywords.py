"""Resolution of keyword arguments whose names are both options of a fit and names in the model."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

from posteriori.data import read
from posteriori.data.chunking import is_dask_frame, is_large_file
from posteriori.modeling.notation.symbol_table import ParsedModel

# The options whose value is the name of a column.
COLUMN_OPTION_NAMES = ("by", "counts")


def merge_data_keywords(parsed_model: ParsedModel, data: Any, options: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """Return `data` with those of `options` added that are data for the model, and the names of those options.

    A keyword that the model uses as a name is data, unless `data` already holds that name. It remains an option if it
    names a column for `by` or `counts`, or if it is a scalar and the model's name is a parameter, not an outcome.
    """

    def is_data_value(name: str, value: Any) -> bool:
        if isinstance(value, str) and name in COLUMN_OPTION_NAMES:
            return False
        is_parameter = name in parsed_model.statements and name not in parsed_model.outcome_names
        return name in COLUMN_OPTION_NAMES or not (is_parameter and isinstance(value, Real | str))

    values = {
        name: value
        for name, value in options.items()
        if value is not None and name in parsed_model.names and is_data_value(name, value)
    }
    if not values or is_dask_frame(data) or is_large_file(data):
        return data, []
    table = read(data, {})
    values = {name: value for name, value in values.items() if table.find_name(name) is None}
    return read(table, values), list(values)
