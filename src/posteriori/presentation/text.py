"""Rendering of a description as text for a terminal."""

from __future__ import annotations

import textwrap
import unicodedata

from posteriori.presentation.description import Description
from posteriori.presentation.formatting import escape_unprintable, escape_unprintable_lines
from posteriori.presentation.sparklines import TO_ASCII
from posteriori.presentation.table_layout import FormattedTable, format_table

# Width, in characters, at which prose is wrapped. Tables are not wrapped.
TEXT_WIDTH = 100


def _measure_width(text: str) -> int:
    """Return the width of `text` in terminal columns, allowing for combining and wide characters."""
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(character) else 2 if unicodedata.east_asian_width(character) in "WF" else 1
        for character in text
    )


def _render_table(formatted: FormattedTable, use_unicode: bool) -> str:
    rows = [formatted.headings, *formatted.rows]
    widths = [max(map(_measure_width, cells)) for cells in zip(*(row for row in rows if not isinstance(row, str)))]

    def render_row(cells: list[str]) -> str:
        padded = []
        for column, cell, width in zip(formatted.columns, cells, widths):
            padding = " " * (width - _measure_width(cell))
            cell = cell.translate(TO_ASCII) if column.is_sparkline and not use_unicode else cell
            padded.append(padding + cell if column.is_numeric else cell + padding)
        return "  ".join(padded).rstrip()

    lines = [f"  {row if isinstance(row, str) else render_row(row)}" for row in rows]
    return "\n".join([formatted.title, *lines] if formatted.title else lines)


def _wrap_with_prefix(prefix: str, text: str) -> str:
    """Wrap `text` after `prefix`, with a hanging indent."""
    lines = [
        wrapped_line
        for line in escape_unprintable_lines(text).split("\n")
        for wrapped_line in textwrap.wrap(
            line, TEXT_WIDTH - len(prefix), break_long_words=False, break_on_hyphens=False
        )
    ]
    return prefix + f"\n{' ' * len(prefix)}".join(lines)


def format_note(text: str) -> str:
    return _wrap_with_prefix("note: ", text)


def render_text(description: Description, use_unicode: bool, include_notes: bool) -> str:
    """Render a description. Without `use_unicode`, sparklines use ASCII characters."""
    facts = [fact for fact in description.facts if fact.text]
    label_width = max((len(fact.label) for fact in facts), default=0)
    header_lines = [
        escape_unprintable(description.title),
        *(_wrap_with_prefix(f"  {fact.label:<{label_width}}  ", fact.text) for fact in facts),
    ]
    parts = [
        escape_unprintable(description.warning),
        "\n".join(header_lines),
        *(_render_table(block, use_unicode) for table in description.tables for block in format_table(table)),
        "\n".join(map(format_note, description.notes)) if include_notes else "",
    ]
    return "\n\n".join(filter(None, parts))
