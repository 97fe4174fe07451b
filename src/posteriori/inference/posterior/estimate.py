"""Result containers and argument checks that several analyses share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

from posteriori.errors import ModelError, PosterioriError, suggest_name

MAX_ROW_COUNT = 10_000_000  # the largest hypothetical sample size, which bounds the memory of a simulation


class NamedResults(Mapping[Any, Any]):
    """A read-only mapping whose lookup of a missing key raises `ModelError` with the closest key.

    `key_description` completes the sentence "'x' is not ...".
    """

    def __init__(self, values: Mapping[Any, Any], key_description: str) -> None:
        self._values, self._key_description = dict(values), key_description

    def __getitem__(self, name: Any) -> Any:
        if name not in self:
            fix = suggest_name(name, self._values, f"They are: {', '.join(map(str, self._values))}.")
            raise ModelError(f"{name!r} is not {self._key_description}", fix=fix)
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return any(name == key for key in self._values)

    def get(self, name: Any, default: Any = None) -> Any:
        return next((value for key, value in self._values.items() if name == key), default)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


def validate_row_count(rows: Any) -> int:
    """Return the argument `rows` as an int, or raise if it is not an integer from 1 to `MAX_ROW_COUNT`."""
    if isinstance(rows, bool) or not isinstance(rows, Integral) or not 1 <= int(rows) <= MAX_ROW_COUNT:
        raise PosterioriError(f"rows is {rows!r}, but it must be an integer from 1 to {MAX_ROW_COUNT:,}")
    return int(rows)
