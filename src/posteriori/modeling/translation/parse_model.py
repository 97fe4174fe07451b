"""Parsing of a model's text against the names it may call: distributions, built-in functions and user functions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from posteriori.distributions.registry import CUSTOM_DENSITY_NAME, FAMILIES
from posteriori.modeling.notation.symbol_table import ParsedModel
from posteriori.modeling.translation.functions import BUILTINS


def parse_model(text: str, functions: Mapping[str, Any] | None = None) -> ParsedModel:
    """Parse and check `text`, and trace the Python `functions` that it may call."""
    distribution_names = {*FAMILIES, CUSTOM_DENSITY_NAME}
    if functions is None:
        return ParsedModel(text, distribution_names, tuple(BUILTINS))
    from posteriori.modeling.translation.tracing import trace_model_functions, validate_function_names

    user_function_names = validate_function_names(functions, [*distribution_names, *BUILTINS])
    parsed_model = ParsedModel(text, distribution_names, (*BUILTINS, *user_function_names))
    parsed_model.traced_functions = trace_model_functions(parsed_model, functions)
    return parsed_model
