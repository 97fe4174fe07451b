"""The schema of the JSON header for each kind of saved file, and its validation.

A schema is a dict of schemas by key, a list that holds the schema of every element, a type, or a predicate.
The keys are fixed by the file format; docs/saved-format.md gives their meaning.
"""

from __future__ import annotations

from typing import Any

from posteriori.inference.engines.registry import ENGINES
from posteriori.modeling.translation.expressions import MAX_ELEMENTS
from posteriori.saving.container import is_count, is_shape, require_valid_field

ANY_KEY = "*"  # in a schema, a wildcard that matches every key


def _is_optional_text(value: Any) -> bool:
    return value is None or isinstance(value, str)


COLUMNS_SCHEMA = {ANY_KEY: {"values": is_count, "labels": lambda value: value is None or is_count(value)}}
ARRAYS_SCHEMA = {ANY_KEY: is_count}
COMMON_SCHEMA: dict[str, Any] = {
    "keeps_rows": bool,
    "release": str,
    "model": str,
    "conditions": [str],
    "counts": _is_optional_text,
    "settings": {
        "tolerance": lambda value: value is None or (type(value) is float and 0 < value < 1),
        "seed": lambda value: type(value) is int and value >= 0,
        "method": lambda value: value is None or (isinstance(value, str) and value in ENGINES),
    },
    "intake": {
        "unused": [str],
        "dropped": is_count,
        "notes": [str],
        "drop_blank_rows": bool,
        "carried": [str],
        "pins_rows": bool,
    },
    "columns": COLUMNS_SCHEMA,
}
UNGROUPED_SCHEMA = {"latest": COLUMNS_SCHEMA, "held": ARRAYS_SCHEMA}
SCHEMAS_BY_KIND: dict[str, dict[str, Any]] = {
    "statistics": UNGROUPED_SCHEMA
    | {
        "shapes": {ANY_KEY: lambda value: is_shape(value, MAX_ELEMENTS) and all(value)},
        "tallies": {ANY_KEY: lambda value: isinstance(value, list) and len(value) == 2 and all(map(is_count, value))},
        "statistics": ARRAYS_SCHEMA,
    },
    "rows": UNGROUPED_SCHEMA | {"start": ARRAYS_SCHEMA, "mode": ARRAYS_SCHEMA},
    "groups": {"by": str},
}


def validate_header(header: dict[str, Any]) -> None:
    """Raise `FileFormatError` unless `header` matches its schema.

    Unknown keys are ignored, so that a later release may add keys.
    """
    kind = header.get("kind", "")
    require_valid_field(isinstance(kind, str) and kind in SCHEMAS_BY_KIND, "kind")
    _validate_field(header, COMMON_SCHEMA | SCHEMAS_BY_KIND[kind], "")
    _validate_field(header.get("latest", {}), COLUMNS_SCHEMA, "latest")  # optional in a file of groups
    require_valid_field(header["keeps_rows"] == (kind != "statistics"), "keeps_rows")


def _validate_field(value: Any, schema: Any, field_name: str) -> None:
    if isinstance(schema, dict):
        require_valid_field(isinstance(value, dict), field_name)
        for key in value if ANY_KEY in schema else schema:
            require_valid_field(key in value, key)
            _validate_field(value[key], schema[ANY_KEY if ANY_KEY in schema else key], key)
    elif isinstance(schema, list):
        require_valid_field(isinstance(value, list), field_name)
        for element in value:
            _validate_field(element, schema[0], field_name)
    else:
        require_valid_field(isinstance(value, schema) if isinstance(schema, type) else schema(value), field_name)
