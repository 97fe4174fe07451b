"""The options of the file readers, and a wrapper that pairs an unread source with them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from posteriori.errors import DataError

SummaryRowPolicy = Literal["skip", "keep"]
SUMMARY_ROW_POLICIES = ("skip", "keep")


@dataclass(frozen=True)
class ReadOptions:
    """The keywords of `read` that control how a file is parsed. With None, an ambiguous file raises `DataError`."""

    summary_rows: SummaryRowPolicy | None = None

    def __post_init__(self) -> None:
        if self.summary_rows not in (None, *SUMMARY_ROW_POLICIES):
            raise DataError(f'summary_rows is {self.summary_rows!r}, but it must be "skip", "keep" or None')


DEFAULT_OPTIONS = ReadOptions()


class SourceWithOptions(NamedTuple):
    """An unread path or stream with its options, so that a call can still read it in chunks."""

    source: Any
    options: ReadOptions


def split_options(source: Any, options: ReadOptions = DEFAULT_OPTIONS) -> SourceWithOptions:
    """Return the unwrapped source and its own options, or `options` if it has none."""
    return source if isinstance(source, SourceWithOptions) else SourceWithOptions(source, options)
