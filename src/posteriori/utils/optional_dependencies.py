"""Imports the packages that only some calls need, with an installation hint if one is missing."""

from importlib import import_module
from typing import Any

from posteriori.errors import PosterioriError


def import_optional(module: str, purpose: str, extra: str | None = None) -> Any:
    """Import `module`, or raise PosterioriError that names `purpose` and the pip `extra` (by default, `module`)."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        fix = f'In the checkout of posteriori, run: pip install ".[{extra or module}]"'
        raise PosterioriError(f"{purpose} needs {error.name}, which is not installed", fix=fix) from None
