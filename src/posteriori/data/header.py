"""Detection of the header row of a worksheet or a delimited text file.

Cells are classified as missing, as *values* (numbers and dates) or as *words* (all other text).
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from posteriori.data import number_parsing
from posteriori.data.cell_values import is_missing_text

# The number of leading rows from which the separator and the header are inferred.
LAYOUT_SAMPLE_ROW_COUNT = 100
# The maximum number of non-empty rows considered as the header. A higher limit would allow longer preambles but risk
# choosing a data row.
MAX_HEADER_CANDIDATE_COUNT = 12
# The number of rows below a later header candidate that are searched for a number or a date. The candidate replaces the
# current header only if one is found.
VALUE_LOOKAHEAD_ROW_COUNT = 3

Row = Sequence[Any]


def get_nonempty_cells(row: Row) -> list[Any]:
    return [cell for cell in row if not isinstance(cell, str) or cell.strip()]


def get_trimmed_length(row: Row) -> int:
    """Return the length of `row` without its trailing empty cells."""
    length = len(row)
    while length and isinstance(row[length - 1], str) and not row[length - 1].strip():
        length -= 1
    return length


def is_word_cell(cell: Any) -> bool:
    """Return True if `cell` is text other than a missing-value marker, a number or a date."""
    return isinstance(cell, str) and number_parsing.is_word(cell)


def is_value_cell(cell: Any) -> bool:
    """Return True if `cell` is a number or a date, as text or as a typed value."""
    return not isinstance(cell, str) or not (is_missing_text(cell) or number_parsing.is_word(cell))


def _is_comment_row(nonempty_cells: list[Any], table_width: int) -> bool:
    """Return True for a `#` comment, a `key: value` line or a title in a single cell."""
    first_cell = str(nonempty_cells[0]).strip()
    is_title = len(nonempty_cells) == 1 and (table_width > 1 or first_cell.count(" ") > 1)
    return bool(re.match(r"#.|.*:( |$)", first_cell)) or is_title


def find_header(rows: Sequence[Row]) -> int | None:
    """Return the index of the first row that spans the table and is not a title or a comment.

    Return None if that row has no words, or if all rows are empty.
    """
    row_indices = [index for index, row in enumerate(rows) if get_trimmed_length(row)]
    if not row_indices:
        return None
    # The table's width is the most frequent length in the lower half, which is the least likely to contain titles.
    length_counts = Counter(get_trimmed_length(rows[index]) for index in row_indices[len(row_indices) // 2 :])
    table_width = max((count, length) for length, count in length_counts.items())[1]
    title_count = next(
        offset
        for offset, index in enumerate(row_indices)
        if len(get_nonempty_cells(rows[index])) > 1 or get_trimmed_length(rows[index]) >= table_width
    )
    row_indices = row_indices[title_count:]

    header_index = row_indices[0]
    max_width_above = 0
    has_only_comments_above = True
    for offset, (previous_index, index) in enumerate(zip(row_indices, row_indices[1:MAX_HEADER_CANDIDATE_COUNT]), 1):
        previous_cells = get_nonempty_cells(rows[previous_index])
        candidate = get_nonempty_cells(rows[index])
        # A single empty cell counts toward the width, because a header may leave its index column unnamed.
        has_one_empty_cell = get_trimmed_length(rows[previous_index]) == len(previous_cells) + 1
        max_width_above = max(max_width_above, len(previous_cells) + has_one_empty_cell)
        has_only_comments_above &= _is_comment_row(previous_cells, table_width)
        if len(candidate) >= max_width_above and all(map(is_word_cell, candidate)):
            is_below_preamble = (offset == 1 and index > previous_index + 1) or has_only_comments_above
            indices_below = row_indices[offset + 1 : offset + 1 + VALUE_LOOKAHEAD_ROW_COUNT]
            has_values_below = any(is_value_cell(cell) for index_below in indices_below for cell in rows[index_below])
            if has_values_below and (is_below_preamble or len(candidate) > max_width_above):
                header_index = index
                max_width_above = len(candidate)
                has_only_comments_above = False
    has_names = any(isinstance(cell, str) and cell.strip() and not is_value_cell(cell) for cell in rows[header_index])
    return header_index if has_names else None
