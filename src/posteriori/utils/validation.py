"""Checks of arguments that several public calls share."""

from __future__ import annotations

from typing import Any

import numpy as np

from posteriori.errors import PosterioriError


def validate_probability(value: Any, description: str, example: float = 0.95) -> float:
    """Return `value` as a float, or raise an error unless it is a number strictly between 0 and 1."""
    if np.ndim(value) or np.asarray(value).dtype.kind != "f" or not 0 < value < 1:
        raise PosterioriError(
            f"{description} is {value!r}, but it must lie between 0 and 1", fix=f"Write {example:.0%} as {example}."
        )
    return float(value)
