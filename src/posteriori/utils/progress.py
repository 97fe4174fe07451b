"""Displays a progress bar on standard error for calls that take longer than about a second."""

from __future__ import annotations

import sys
import threading
import time

from posteriori.options import Settings

# The delay before the bar first appears, so that a fast call prints nothing.
DISPLAY_DELAY_SECONDS = 1.0
# The interval between redraws of the bar; trades smooth updates against the volume of output.
REFRESH_INTERVAL_SECONDS = 0.2
# The width of the progress bar, in characters.
BAR_WIDTH = 20


class ProgressBar:
    """A context manager that installs a progress callback in `settings`.

    If `show` is None, the bar appears in a terminal or a notebook, but not when standard error is piped.
    """

    def __init__(self, settings: Settings, show: bool | None) -> None:
        self._settings, self._show = settings, show
        self._start_time = time.monotonic()
        self._next_refresh_time = self._start_time + DISPLAY_DELAY_SECONDS
        self._displayed_width = 0
        self._stage_start_times: dict[str, float] = {}
        self._last_report: tuple[str, float] | None = None  # the (stage, fraction) used for `_expected_seconds`
        self._expected_seconds = 0.0  # the estimated duration of that whole stage
        self._thread_id = threading.get_ident()

    def __enter__(self) -> None:
        self._settings.progress = self._show
        if self._show is not False:
            self._settings.report_progress = self._report_progress

    def __exit__(self, *_: object) -> None:
        self._settings.report_progress = None
        if self._displayed_width:
            self._write_line("")

    def _report_progress(self, stage: str, fraction: float | None) -> None:
        now = time.monotonic()
        stage_seconds = now - self._stage_start_times.setdefault(stage, now)
        # An engine updates its fraction only between iterations, so the bar is extrapolated from elapsed time.
        if fraction and (stage, fraction) != self._last_report:
            self._last_report, self._expected_seconds = (stage, fraction), stage_seconds / fraction
        if now < self._next_refresh_time or threading.get_ident() != self._thread_id:
            return
        self._next_refresh_time = now + REFRESH_INTERVAL_SECONDS
        if self._show or "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty()):
            line = f"{stage}: {now - self._start_time:.0f} s"
            if fraction and stage_seconds < self._expected_seconds:
                completed_fraction, remaining_seconds = (
                    stage_seconds / self._expected_seconds,
                    self._expected_seconds - stage_seconds,
                )
                bar = "#" * round(BAR_WIDTH * completed_fraction)
                line = f"{stage} [{bar:<{BAR_WIDTH}}] {completed_fraction:.0%}, about {remaining_seconds:.0f} s left"
            self._write_line(line)

    def _write_line(self, line: str) -> None:
        print(f"\r{line:<{self._displayed_width}}\r{line}", end="", file=sys.stderr, flush=True)
        self._displayed_width = len(line)
