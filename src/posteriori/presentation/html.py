"""Rendering of a description as HTML fragments. Every string is escaped."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from posteriori.presentation.description import Description
from posteriori.presentation.formatting import escape_unprintable_lines
from posteriori.presentation.table_layout import MAX_DISPLAYED_ROWS, FormattedTable, format_table
from posteriori.presentation.tables import Fact

LEFT_ALIGNED_STYLE = "text-align:left;white-space:pre-wrap"
RIGHT_ALIGNED_STYLE = "text-align:right"
SPARKLINE_STYLE = "text-align:left;white-space:pre;font-family:monospace"
# Without these classes, a notebook would typeset the text between two $ signs as mathematics.
MATHJAX_IGNORE_CLASSES = "tex2jax_ignore mathjax_ignore"


def render_element(tag: str, text: str, style: str = LEFT_ALIGNED_STYLE, column_span: int = 1) -> str:
    """Render `text`, escaped, inside an element with an inline `style`."""
    span_attribute = f' colspan="{column_span}"' if column_span > 1 else ""
    return f'<{tag} style="{style}"{span_attribute}>{escape(escape_unprintable_lines(text))}</{tag}>'


def _render_table(formatted: FormattedTable) -> str:
    styles = [
        SPARKLINE_STYLE if column.is_sparkline else RIGHT_ALIGNED_STYLE if column.is_numeric else LEFT_ALIGNED_STYLE
        for column in formatted.columns
    ]

    def render_row(tag: str, cells: list[str] | str) -> str:
        if isinstance(cells, str):
            return f"<tr>{render_element(tag, cells, column_span=len(styles))}</tr>"
        return f"<tr>{''.join(render_element(tag, cell, style) for cell, style in zip(cells, styles))}</tr>"

    title = (
        render_element("p", formatted.title, f"{LEFT_ALIGNED_STYLE};font-weight:600;margin:.8em 0 0")
        if formatted.title
        else ""
    )
    body = "".join(render_row("td", cells) for cells in formatted.rows)
    table = f"<table><thead>{render_row('th', formatted.headings)}</thead><tbody>{body}</tbody></table>"
    return f'{title}<div style="overflow-x:auto">{table}</div>'


def render_tables(description: Description, max_rows: int = MAX_DISPLAYED_ROWS) -> list[str]:
    return [_render_table(formatted) for table in description.tables for formatted in format_table(table, max_rows)]


def render_facts(facts: Sequence[Fact]) -> str:
    """Render the facts that have display text as a two-column table."""
    rows = "".join(
        f"<tr>{render_element('th', fact.label)}{render_element('td', fact.text)}</tr>" for fact in facts if fact.text
    )
    return f'<table class="facts">{rows}</table>' if rows else ""


def render_notes(texts: Sequence[str]) -> list[str]:
    return [render_element("p", f"Note: {text}") for text in texts]


def render_warning(description: Description) -> str:
    return render_element("p", description.warning, "color:#c00;font-weight:bold") if description.warning else ""


def render_fragment(*elements: str) -> str:
    """Wrap the nonempty `elements` in a container that MathJax ignores."""
    return "\n".join([f'<div class="posteriori {MATHJAX_IGNORE_CLASSES}">', *filter(None, elements), "</div>"])


def render_html(description: Description) -> str:
    """Render a whole description as one fragment, for display in a notebook."""
    head = render_warning(description), render_element("h4", description.title), render_facts(description.facts)
    return render_fragment(*head, *render_tables(description), *render_notes(description.notes))
