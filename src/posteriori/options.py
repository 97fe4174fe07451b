"""The options of a fit, which later queries follow too."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar, Token
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from posteriori.errors import DeadlineExceeded, InferenceError

# The deadline of the analysis or query that is running in this thread, on the clock of `time.monotonic`.
_active_deadline: ContextVar[float | None] = ContextVar("active_deadline", default=None)


def check_active_deadline() -> None:
    """Raise DeadlineExceeded if the deadline of the enclosing `TimeLimit` has passed."""
    deadline = _active_deadline.get()
    if deadline is not None and time.monotonic() > deadline:
        raise DeadlineExceeded


class TimeLimit:
    """A context in which work that runs for longer than `seconds` raises an `InferenceError` that names `activity`.

    It has no effect if `seconds` is None, or inside another such context.
    """

    def __init__(self, seconds: float | None, activity: str) -> None:
        self._seconds, self._activity = seconds, activity
        self._token: Token[float | None] | None = None

    def __enter__(self) -> None:
        if self._seconds is not None and _active_deadline.get() is None:
            self._token = _active_deadline.set(time.monotonic() + self._seconds)

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if self._token is not None:
            _active_deadline.reset(self._token)
            if isinstance(error, DeadlineExceeded):
                raise InferenceError(
                    f"the time limit passed during {self._activity} (time_limit={self._seconds:g})",
                    fix="Allow more time with time_limit=, or a larger tolerance.",
                ) from None


@dataclass
class Settings:
    """The options that the user passed to a fit. Queries on the resulting posterior use the same options."""

    tolerance: float | None = None
    seed: int = 0
    method: str | None = None
    deadline: float = np.inf  # on the clock of `time.monotonic`
    time_limit: float | None = None  # in seconds, for the analysis of the model and for each later query
    progress: bool | None = False  # None shows progress only in a terminal or a notebook
    report_progress: Callable[[str, float | None], None] | None = None
    previous_mode: Mapping[Any, Any] = field(default_factory=dict)  # by coordinate; the mode before the last update

    def check_deadline(self, stage: str, fraction: float | None = None) -> None:
        """Raise DeadlineExceeded if the deadline has passed, and otherwise report `fraction` of `stage` as complete."""
        if time.monotonic() > self.deadline:
            raise DeadlineExceeded
        check_active_deadline()
        if self.report_progress:
            self.report_progress(stage, fraction)

    def clear_deadline(self) -> Settings:
        """Return a copy without the deadline and the progress callback, for use after the call has returned."""
        return replace(self, deadline=np.inf, report_progress=None)
