"""Readers that split a file or a pipe into tables of complete rows."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import re
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np

from posteriori.data import delimited, file_formats
from posteriori.data.options import DEFAULT_OPTIONS, ReadOptions
from posteriori.data.summary_scan import SummaryRowScanner, find_summary_rows_in_chunks
from posteriori.data.table import Table
from posteriori.data.table_cleanup import ChunkPosition, RawTable
from posteriori.errors import DataError

# The text encoding for each byte-order mark (BOM). UTF-32 comes first, because its little-endian BOM begins with that
# of UTF-16.
ENCODING_BY_BOM = {
    codecs.BOM_UTF32_LE: "utf_32",
    codecs.BOM_UTF32_BE: "utf_32",
    codecs.BOM_UTF16_LE: "utf_16",
    codecs.BOM_UTF16_BE: "utf_16",
}
# The maximum size of one record, in bytes, which bounds the memory that an unclosed quote can consume.
MAX_RECORD_BYTES = 1 << 24
# The maximum number of bytes requested by one read from a pipe.
PIPE_READ_BYTES = 1 << 20
# The number of leading bytes of a file whose complete lines are used to detect the separator.
SEPARATOR_SAMPLE_BYTES = 1 << 20
# The minimum number of trailing bytes deferred to the next chunk, so that the last chunk has all the footnotes and
# totals.
DEFERRED_TAIL_BYTES = 1 << 12
# The size of Arrow's read buffer for a Parquet column, in bytes.
PARQUET_BUFFER_BYTES = 1 << 20
# The estimated size of a Parquet cell, in bytes, which converts a chunk size to a number of rows.
PARQUET_BYTES_PER_CELL = 16
# The sentinel value of `separator` for a stream in the JSON Lines format.
JSON_LINES = "JSON"


def read_file_chunks(
    source: Any, columns: Sequence[str] | None, chunk_bytes: int, options: ReadOptions
) -> Iterator[tuple[int, Table]]:
    """Yield (row offset, table) for each chunk of a file. The offset is 0 for tables that have line numbers.

    A workbook, a JSON file or a file smaller than `chunk_bytes` is one chunk.
    """
    with (
        file_formats.open_stream(source) as (file_name, source_stream),
        _make_seekable(source_stream, chunk_bytes) as stream,
    ):
        start_offset = stream.tell()
        blocks = _read_blocks(stream, chunk_bytes)
        head = next(blocks, b"")
        if file_formats.is_parquet(head) and len(head) >= chunk_bytes:
            yield from _read_parquet_chunks(stream, file_name, columns, chunk_bytes)
            return
        head, blocks, is_single_block = _decode_blocks(head, blocks, file_name, chunk_bytes)
        if is_single_block or not _is_delimited_text(head, file_name):
            yield 0, file_formats.read_bytes(b"".join([head, *blocks]), file_name, options)
            return
        scanner = SummaryRowScanner()
        findings = None
        for raw_table in _parse_delimited_chunks(head, blocks, file_name):
            # Classifying a row can depend on any other row, so the first candidate starts a pass over the file.
            if findings is None and scanner.search(raw_table):
                findings = find_summary_rows_in_chunks(_reparse_chunks(stream, start_offset, file_name, chunk_bytes))
            yield 0, raw_table.build_table(options, findings or [])


@contextmanager
def _make_seekable(stream: Any, block_bytes: int) -> Iterator[Any]:
    """Yield `stream` if it is seekable, and otherwise a temporary copy, which is on disk if it exceeds one block."""
    if getattr(stream, "seekable", bool)():
        yield stream
        return
    with tempfile.SpooledTemporaryFile(block_bytes) as temporary_file:
        for block in _read_blocks(stream, block_bytes):
            temporary_file.write(block)
        temporary_file.seek(0)
        yield temporary_file


def _decode_blocks(
    head: bytes, blocks: Iterator[bytes], file_name: str, block_bytes: int
) -> tuple[bytes, Iterator[bytes], bool]:
    """Decode gzip, UTF-16 and UTF-32. Return the first block, the others, and whether the file fits in one block."""
    if head.startswith(file_formats.GZIP_SIGNATURE):
        blocks = _decompress_blocks(chain([head], blocks), file_name, block_bytes)
        head = next(blocks, b"")
    is_single_block = len(head) < block_bytes
    encoding = next((encoding for bom, encoding in ENCODING_BY_BOM.items() if head.startswith(bom)), None)
    if encoding and not is_single_block:
        blocks = (block.encode() for block in codecs.iterdecode(chain([head], blocks), encoding))
        head = next(blocks)
    return head, blocks, is_single_block


def _reparse_chunks(stream: Any, start_offset: int, file_name: str, chunk_bytes: int) -> Iterator[RawTable]:
    """Yield every chunk of delimited text from `start_offset`, and then restore the position of the stream."""
    current_offset = stream.tell()
    stream.seek(start_offset)
    blocks = _read_blocks(stream, chunk_bytes)
    head, blocks, _ = _decode_blocks(next(blocks), blocks, file_name, chunk_bytes)
    yield from _parse_delimited_chunks(head, blocks, file_name)
    stream.seek(current_offset)


def _is_delimited_text(head: bytes, file_name: str) -> bool:
    if file_formats.is_parquet(head) or head.startswith(file_formats.WORKBOOK_SIGNATURES):
        return False
    return not file_formats.is_json(head[: file_formats.FORMAT_SAMPLE_BYTES].removeprefix(codecs.BOM_UTF8), file_name)


def _read_blocks(stream: Any, block_bytes: int) -> Iterator[bytes]:
    """Yield blocks of which only the last is shorter than `block_bytes`, even if the stream returns short reads."""
    block = b""
    while received := stream.read(block_bytes - len(block)):
        block += received.encode() if isinstance(received, str) else received
        if len(block) >= block_bytes:
            yield block
            block = b""
    if block:
        yield block


class _BlockStream:
    """A readable stream over blocks. It replaces a source that has been partly read and may not be seekable."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._current_block = io.BytesIO()

    def read(self, size: int) -> bytes:
        data = self._current_block.read(size)
        if len(data) < size:
            self._current_block = io.BytesIO(next(self._blocks, b""))
            data += self._current_block.read(size - len(data))
        return data


def _decompress_blocks(blocks: Iterator[bytes], file_name: str, block_bytes: int) -> Iterator[bytes]:
    stream: Any = _BlockStream(blocks)
    try:
        yield from _read_blocks(gzip.GzipFile(fileobj=stream, mode="rb"), block_bytes)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{file_name} is a damaged gzip file: {error}") from None


def _make_long_record_error(line_number: int, file_name: str) -> DataError:
    cause = f"the row on line {line_number} of {file_name} does not end within {MAX_RECORD_BYTES:,} bytes"
    return DataError(cause, fix="Check its quotes.")


def _parse_delimited_chunks(first_block: bytes, blocks: Iterator[bytes], file_name: str) -> Iterator[RawTable]:
    """Yield a table per block, split at record boundaries. Reading one block ahead identifies the last chunk."""
    sample = first_block[: _find_line_end(first_block, SEPARATOR_SAMPLE_BYTES)] or first_block
    sample = delimited.normalize_line_endings(file_formats.transcode_to_utf8(sample, file_name)[0])
    separator = delimited.detect_separator(sample)[0]
    buffer = first_block
    header = b""
    line_count = 0
    for next_block in chain(blocks, [b""]):
        end = _find_record_end(buffer, len(buffer) - DEFERRED_TAIL_BYTES, separator) if next_block else len(buffer)
        records = buffer[:end]
        buffer = buffer[end:] + next_block
        if not records:
            if len(buffer) - len(next_block) > MAX_RECORD_BYTES:
                raise _make_long_record_error(line_count + 1, file_name)
            continue
        records, notes = file_formats.transcode_to_utf8(records, file_name, line_count + 1)
        records = delimited.normalize_line_endings(records)
        position = ChunkPosition(line_count - _count_lines(header), is_first=not header, is_last=not next_block)
        line_count += _count_lines(records)
        if position.is_first:
            records = delimited.detect_separator(records)[1]
        yield delimited.parse_chunk(header + records, separator, file_name, notes, position)
        header = header or delimited.extract_header_record(records, separator)


def read_pipe_chunks(source: Any, options: ReadOptions) -> Iterator[tuple[Table, int]]:
    """Yield (table, total line count) as soon as complete records are available, without waiting for later lines.

    The input is JSON Lines, or delimited text whose first line is the header. A row that may be a summary is
    classified from the rows that have arrived so far.
    """
    with file_formats.open_stream(source) as (file_name, stream):
        buffer = b""
        header = b""
        separator = ""
        scanner = SummaryRowScanner()
        line_count = 0
        for received in chain(iter(lambda: stream.read1(PIPE_READ_BYTES), b""), [b""]):
            buffer += received
            if not received and not buffer.endswith(b"\n") and buffer.strip():
                buffer += b"\n"
            end = buffer.rfind(b"\n") + 1
            if not separator and file_formats.is_json(buffer[:end], ""):
                separator = JSON_LINES
            if not separator and b"\n" in buffer[:end].strip():
                separator = delimited.detect_separator(file_formats.transcode_to_utf8(buffer[:end], file_name)[0])[0]
            if received and separator and separator != JSON_LINES:
                end = _find_record_end(buffer, end, separator)
            if not (separator and buffer[:end].strip()):
                if len(buffer) > MAX_RECORD_BYTES:
                    raise _make_long_record_error(line_count + 1, file_name)
                continue
            records, notes = file_formats.transcode_to_utf8(buffer[:end], file_name, line_count + 1)
            buffer = buffer[end:]
            if separator == JSON_LINES:
                table = _read_json_lines(records, file_name, line_count)
            else:
                records = records if header else delimited.detect_separator(records)[1]
                position = ChunkPosition(line_count - _count_lines(header), is_first=not header, is_last=False)
                raw_table = delimited.parse_chunk(header + records, separator, file_name, notes, position)
                has_candidates = scanner.search(raw_table)
                scanner.add_sums(raw_table)
                findings = scanner.classify_rows() if has_candidates else []
                # Whether a total is the last one is unknown in a pipe, so rows may follow any total.
                table = raw_table.build_table(options, [finding for finding in findings if not finding.applies_below])
                header = header or delimited.extract_header_record(records, separator)
            line_count += _count_lines(records)
            yield table, line_count


def _read_json_lines(records: bytes, file_name: str, line_offset: int) -> Table:
    """Read JSON Lines as columns. The records are wrapped in an array, since a single object would give constants."""
    lines = {number: line for number, line in enumerate(records.splitlines(), line_offset + 1) if line.strip()}
    for line_number, line in lines.items():
        try:
            json.loads(line)
        except (ValueError, RecursionError):
            raise DataError(f"line {line_number} of {file_name} is not one JSON record") from None
    table = file_formats.read_bytes(b"[" + b",".join(lines.values()) + b"]", file_name, DEFAULT_OPTIONS)
    table.set_line_numbers(np.array(list(lines)))
    return table


def _count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def _find_line_end(data: bytes, limit: int) -> int:
    """Return the offset after the last line ending before `limit`, or 0. CR counts only if `data` has no LF."""
    return data.rfind(b"\n" if b"\n" in data else b"\r", 0, max(limit, 0)) + 1


def _find_record_end(data: bytes, limit: int, separator: str) -> int:
    """Return the offset after the last line ending before `limit` that is outside quotes, or 0.

    A quote opens only at the start of a cell, so the inch mark in `5" pipe` is ordinary text.
    """
    boundary = rf"[{re.escape(separator)}\r\n]"
    cell_start = rf"(?:\A|(?<={boundary})|(?<={boundary} ))"
    balanced_text = re.compile(rf'(?:[^"]++|{cell_start}"[^"]*+(?:""[^"]*+)*+"|(?!{cell_start})")*+'.encode())
    end = _find_line_end(data, limit)
    while b'"' in data and (match := balanced_text.match(data, 0, end)) and match.end() < end:
        end = _find_line_end(data, match.end())
    return end


def _read_parquet_chunks(
    stream: Any, file_name: str, columns: Sequence[str] | None, chunk_bytes: int
) -> Iterator[tuple[int, Table]]:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    try:
        file = ParquetFile(stream, buffer_size=PARQUET_BUFFER_BYTES, pre_buffer=False)
        names = file.schema_arrow.names
        schema = Table(zip(names, names), file=file_name)
        matched_names = [schema.find_name(name) for name in columns or ()]
        # If a requested column is absent, all are read, so that the error can list the available names.
        if matched_names and None not in matched_names:
            names = list(dict.fromkeys(matched_names))
        batch_size = max(chunk_bytes // (PARQUET_BYTES_PER_CELL * len(names)), 1)
        batches = file.iter_batches(batch_size, columns=names)
        row_offset = 0
        for batch in batches if file.metadata.num_rows else [file.read(names)]:
            yield row_offset, Table(zip(batch.column_names, batch.columns), file=file_name)
            row_offset += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{file_name} is a damaged Parquet file: {error}") from None
