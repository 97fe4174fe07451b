"""Deferred imports, so that a fit loads only the code that it runs."""

from __future__ import annotations

import gc
import sys
from importlib import import_module
from types import ModuleType
from typing import Any


def import_without_collection(name: str) -> ModuleType:
    """Import a module with the garbage collector paused. An import makes many long-lived objects and no garbage."""
    # If the collector is disabled or has frozen objects, the application manages it.
    if name in sys.modules or not gc.isenabled() or gc.get_freeze_count():
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        # This pair moves the new objects to the oldest generation without traversing them.
        gc.freeze()
        gc.unfreeze()
        gc.enable()


class LazyModule:
    """A lazy proxy for the module `name`. Import the real module under `TYPE_CHECKING` for type checking.

    Unlike `importlib.util.LazyLoader`, it is thread-safe on Python 3.11.
    """

    def __init__(self, name: str) -> None:
        self._module_name = name

    def __getattr__(self, attribute: str) -> Any:
        value = getattr(import_without_collection(self._module_name), attribute)
        setattr(self, attribute, value)
        return value
