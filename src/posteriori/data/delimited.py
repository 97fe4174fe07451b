"""The reader for delimited text such as CSV and TSV.

The `csv` module defines how a file is parsed. Arrow parses the body of a large file instead if every record is one
line. Small files do not use Arrow, because importing it would double their reading time.
"""

from __future__ import annotations

import csv
import io
from itertools import islice
from typing import Any

import numpy as np

from posteriori.data.header import LAYOUT_SAMPLE_ROW_COUNT, find_header, get_trimmed_length
from posteriori.data.options import ReadOptions
from posteriori.data.table import Table
from posteriori.data.table_cleanup import ENTIRE_FILE, ChunkPosition, RawTable
from posteriori.errors import DataError

# The candidate field separators, in order of preference. The comma is last, because a file with semicolons may have as
# many decimal commas.
SEPARATORS = "\t;|,"
# A file with one column is parsed with the ASCII unit separator, which does not occur in ordinary text.
SINGLE_COLUMN_SEPARATOR = "\x1f"
# The input size, in bytes, above which Arrow is the parser, because its speed then outweighs its import time.
ARROW_THRESHOLD_BYTES = 1 << 21
# The number of ragged rows (rows with another cell count) at which parsing falls back from Arrow to `csv`, because each
# must be reinserted separately into Arrow's result.
MAX_RAGGED_ROW_COUNT = 1000
# The number of leading bytes searched for line endings that were translated to CRLF twice.
LINE_ENDING_SAMPLE_BYTES = 1 << 16


def normalize_line_endings(data: bytes) -> bytes:
    """Remove a final DOS end-of-file character, and repair line endings that were translated to CRLF twice."""
    data = data.removesuffix(b"\x1a")
    return data.replace(b"\r\r\n", b"\n") if b"\r\r\n" in data[:LINE_ENDING_SAMPLE_BYTES] else data


def detect_separator(data: bytes) -> tuple[str, bytes]:
    """Return the separator, and `data` without Excel's `sep=` directive if it begins with one."""
    head_lines = list(islice(_iterate_lines(data), LAYOUT_SAMPLE_ROW_COUNT))
    if head_lines and head_lines[0].lower().startswith("sep="):
        declared_separator = head_lines[0][4:5]
        if declared_separator and declared_separator in SEPARATORS:
            return declared_separator, data[5:]
    return _infer_separator(head_lines), data


def extract_header_record(data: bytes, separator: str) -> bytes:
    """Return the unparsed lines of the header, which `data` must contain."""
    head_lines = list(islice(_iterate_lines(data), 2 * LAYOUT_SAMPLE_ROW_COUNT))
    reader = csv.reader(head_lines, delimiter=separator, skipinitialspace=True)
    rows, end_lines = zip(*((row, reader.line_num) for row in islice(reader, LAYOUT_SAMPLE_ROW_COUNT)))
    header_index = find_header(rows) or 0
    start_line = end_lines[header_index - 1] if header_index else 0
    return "".join(head_lines[start_line : end_lines[header_index]]).encode()


def read_delimited(data: bytes, file_name: str, notes: list[str], options: ReadOptions) -> Table:
    """Parse an entire file of UTF-8 text."""
    separator, data = detect_separator(normalize_line_endings(data))
    return parse_chunk(data, separator, file_name, notes, ENTIRE_FILE).build_table(options)


def parse_chunk(data: bytes, separator: str, file_name: str, notes: list[str], position: ChunkPosition) -> RawTable:
    """Parse complete records of UTF-8 text. Every chunk but the first must begin with a copy of the header."""
    is_large = len(data) > ARROW_THRESHOLD_BYTES
    if is_large and (raw_table := _try_parse_with_arrow(data, separator, file_name, notes, position)):
        return raw_table.drop_layout_rows()
    rows = []
    start_lines = [1]
    reader = csv.reader(_iterate_lines(data), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            rows.append(row)
            start_lines.append(reader.line_num + 1)
    except csv.Error as error:
        cause = f"line {start_lines[-1] + position.line_offset} of {file_name} cannot be read: {error}"
        raise DataError(cause, fix="Check its quotes.") from None
    if reader.line_num > len(rows):
        _check_quotes(data, separator, file_name, start_lines, position.line_offset)
    header_index = find_header(rows[:LAYOUT_SAMPLE_ROW_COUNT]) if position.is_first else 0
    return RawTable.from_rows(
        rows, start_lines[:-1], header_index, file_name, separator, notes, position
    ).drop_layout_rows()


def _iterate_lines(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


def _try_parse_lines(lines: list[str], separator: str) -> list[list[str]]:
    """Return the parsed rows, or an empty list if `csv` rejects the lines."""
    try:
        return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []


def _infer_separator(head_lines: list[str]) -> str:
    """Return the separator that splits the most rows and gives the most rows the same length as the header."""
    best_separator = SINGLE_COLUMN_SEPARATOR
    best_score = 0
    for separator in SEPARATORS:
        if not any(separator in line for line in head_lines):
            continue
        rows = _try_parse_lines(head_lines, separator)
        header_index = find_header(rows)
        if header_index is None or len(rows[header_index]) < 2:
            continue
        rows = [row for row in rows[header_index:] if get_trimmed_length(row)]
        header = rows[0]
        matching_row_count = sum(
            len(row) == len(header) or get_trimmed_length(row) == get_trimmed_length(header) for row in rows
        )
        split_row_count = sum(len(row) > 1 for row in rows)
        score = split_row_count + matching_row_count
        if 2 * split_row_count >= len(rows) and score > best_score:
            best_separator, best_score = separator, score
    return best_separator


def _check_quotes(data: bytes, separator: str, file_name: str, start_lines: list[int], line_offset: int) -> None:
    """Raise `DataError` if a multiline record is not strictly valid, since an unmatched quote merges later rows."""
    lines = list(_iterate_lines(data))
    for start, stop in zip(start_lines, start_lines[1:]):
        if stop - start > 1:
            try:
                list(csv.reader(lines[start - 1 : stop - 1], delimiter=separator, skipinitialspace=True, strict=True))
            except csv.Error:
                raise DataError(f"line {start + line_offset} of {file_name} opens a quote that is not closed") from None


def _try_parse_with_arrow(
    data: bytes, separator: str, file_name: str, notes: list[str], position: ChunkPosition
) -> RawTable | None:
    """Parse `data` to Arrow text columns, or return None if the result might differ from that of `csv`."""
    import pyarrow as pa
    from pyarrow import csv as arrow_csv

    head_lines = list(islice(_iterate_lines(data), LAYOUT_SAMPLE_ROW_COUNT))
    rows = _try_parse_lines(head_lines, separator)
    header_index = find_header(rows) if position.is_first else 0
    if header_index is None or len(rows) != len(head_lines):
        return None
    if b'"' in data and f'{separator} "'.encode() in data:  # Arrow has no equivalent of `skipinitialspace`.
        return None
    header_line = header_index + 1
    column_count = max(len(rows[header_index]), len(rows[len(rows) // 2]))
    raw_table = RawTable.from_rows(
        rows[:header_line], range(1, header_line + 1), header_index, file_name, separator, list(notes), position
    )
    names = [str(index) for index in range(column_count)]
    ragged_rows: list[Any] = []

    def collect_ragged_row(row: Any) -> str:
        ragged_rows.append(row)
        return "skip" if len(ragged_rows) < MAX_RAGGED_ROW_COUNT else "error"

    body_start = len("".join(head_lines[:header_line]).encode())
    try:
        body = arrow_csv.read_csv(
            pa.BufferReader(pa.py_buffer(data)[body_start:]),
            arrow_csv.ReadOptions(column_names=names, use_threads=False),  # With threads, row numbers are unknown.
            arrow_csv.ParseOptions(
                delimiter=separator, ignore_empty_lines=False, invalid_row_handler=collect_ragged_row
            ),
            arrow_csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    row_count = len(body) + len(ragged_rows)
    line_count = data.count(b"\n") + (not data.endswith(b"\n"))
    if header_line + row_count != line_count:
        return None
    raw_table.line_numbers = np.arange(header_line + 1, header_line + 1 + row_count)

    # Reinsert the ragged rows between slices of the body.
    slices = []
    start = 0
    for inserted_count, row in enumerate(ragged_rows):
        [cells] = _try_parse_lines([row.text], separator) or [[row.text]]
        cells = raw_table.resize_row(cells, header_line + row.number, column_count)
        stop = row.number - 1 - inserted_count
        slices += [body[start:stop], pa.table([[cell] for cell in cells], schema=body.schema)]
        start = stop
    raw_table.columns = pa.concat_tables([*slices, body[start:]]).columns
    return raw_table
