"""Reading of paths and streams: decompression, text decoding, format detection, and the Parquet and JSON readers.

The format is detected from the content, because file names are unreliable and streams often have none.
"""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from posteriori.data.options import ReadOptions
from posteriori.data.table import Table
from posteriori.errors import DataError, find_closest_name

GZIP_SIGNATURE = b"\x1f\x8b"
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # ZIP (.xlsx) and OLE2 (.xls or encrypted)
# The number of leading bytes from which the file format is detected.
FORMAT_SAMPLE_BYTES = 4096
# The candidate text encodings, in order of preference. UTF-16 and UTF-32 are detected only with a byte-order mark.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# The maximum "mess ratio", charset-normalizer's score for implausible decoded text. It is far above the library's
# default of 0.2, so that text that does not resemble prose is accepted.
MAX_MESS_RATIO = 10.0
# The maximum length of a path in an error message, in characters. A longer string may be the content of a file that was
# passed by mistake.
MAX_DISPLAYED_PATH_CHARACTERS = 200


def read_file(source: Any, options: ReadOptions) -> Table:
    """Read a path or a stream to its end and parse it."""
    with open_stream(source) as (file_name, stream):
        data = stream.read()
    return read_bytes(data.encode() if isinstance(data, str) else data, file_name, options)


def is_parquet(data: bytes) -> bool:
    # The NUL byte distinguishes Parquet from text that begins with "PAR1".
    return data.startswith(b"PAR1") and b"\0" in data[:FORMAT_SAMPLE_BYTES] + data[-8:]


def is_json(data: bytes, file_name: str) -> bool:
    """Return True if the file has a JSON extension, or begins like a JSON object or an array of objects or strings."""
    head = data[:FORMAT_SAMPLE_BYTES].lstrip()
    has_json_extension = file_name.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson"))
    return has_json_extension or (head[:1] in (b"{", b"[") and head[1:].lstrip()[:1] in (b"{", b'"'))


def read_bytes(data: bytes, file_name: str, options: ReadOptions) -> Table:
    """Detect the format of a file's contents and parse them."""
    if data.startswith(GZIP_SIGNATURE):
        data = _decompress_gzip(data, file_name)
    if is_parquet(data):
        return _read_parquet(data, file_name)
    if data.startswith(WORKBOOK_SIGNATURES):
        from posteriori.data.workbook import read_workbook

        return read_workbook(data, file_name, options)
    data, notes = transcode_to_utf8(data, file_name)
    if is_json(data, file_name):
        return _read_json(data, file_name, notes)
    from posteriori.data.delimited import read_delimited

    return read_delimited(data, file_name, notes, options)


@contextmanager
def open_stream(source: Any) -> Iterator[tuple[str, Any]]:
    """Yield the display name and the stream of a path or a stream. Read errors in the block become `DataError`."""
    if not isinstance(source, str | os.PathLike):
        file_name = _get_stream_name(source)
        try:
            yield file_name, getattr(source, "buffer", source)
        except (OSError, ValueError) as error:
            raise DataError(f"{file_name} cannot be read: {error}") from None
        return
    path = os.path.expanduser(os.fsdecode(source))
    directory, file_name = os.path.split(path)
    try:
        with open(path, "rb") as file:
            yield file_name, file
    except FileNotFoundError:
        is_listable = os.access(directory or ".", os.R_OK)
        similar_name = find_closest_name(file_name, os.listdir(directory or ".")) if is_listable else None
        fix = f"Did you mean {os.path.join(directory, similar_name)}?" if similar_name else None
        raise DataError(f"there is no file {path}", fix=fix) from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise DataError(f"{path[:MAX_DISPLAYED_PATH_CHARACTERS]} cannot be read: {reason}") from None


def _get_stream_name(stream: Any) -> str:
    name = getattr(stream, "name", None)
    if name == "<stdin>":
        return "standard input"
    return os.path.basename(name) if isinstance(name, str) else "the input"


def _decompress_gzip(data: bytes, file_name: str) -> bytes:
    import gzip
    import zlib

    try:
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{file_name} is a damaged gzip file: {error}") from None


def transcode_to_utf8(data: bytes, file_name: str, first_line_number: int = 1) -> tuple[bytes, list[str]]:
    """Return `data` as UTF-8 without a byte-order mark, and a note if another encoding had to be assumed."""
    from charset_normalizer import from_bytes

    # The library's ranking assumes prose and classifies short UTF-8 tables as Windows-1252, so it is not used.
    matches = from_bytes(data, cp_isolation=ENCODINGS, threshold=MAX_MESS_RATIO, preemptive_behaviour=False)
    match = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    fix = "Save it as CSV in UTF-8, or as Excel, Parquet or JSON."
    if match is None:
        raise DataError(f"{file_name} is not text in a known encoding, nor a known kind of data file", fix=fix)
    if (nul_index := str(match).find("\0")) >= 0:
        line_number = str(match).count("\n", 0, nul_index) + first_line_number
        raise DataError(f"line {line_number} of {file_name} contains a NUL character, so it is not plain text", fix=fix)
    if match.encoding == "utf_8":
        return data.removeprefix(b"\xef\xbb\xbf"), []
    return str(match).encode(), [] if match.bom else [f"{file_name} is read as {match.encoding} text"]


def _read_parquet(data: bytes, file_name: str) -> Table:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    def fetch_column(name: str) -> Any:
        try:
            return file.read([name]).column(0)
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"column {name} of {file_name} cannot be read: {error}") from None

    try:
        file = ParquetFile(pa.BufferReader(data))
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{file_name} is a damaged Parquet file: {error}") from None
    names = file.schema_arrow.names
    return Table(zip(names, names), fetch=fetch_column, file=file_name)


def _read_json(data: bytes, file_name: str, notes: list[str]) -> Table:
    """Read an object of columns and constants, an array of records, or JSON Lines."""
    content = _parse_json(data, file_name)
    if isinstance(content, dict):
        columns = ((key, _remove_pandas_index(value)) for key, value in content.items())
        return Table(columns, file=file_name, notes=notes)
    if not isinstance(content, list) or not all(isinstance(record, dict) for record in content):
        fix = 'Write an object of columns, {"x": [1, 2]}, or a list of records, [{"x": 1}, {"x": 2}].'
        raise DataError(f"{file_name} has no column names", fix=fix)
    keys = {key: key for record in content for key in record}
    first_spellings: dict[str, str] = {}
    for key in keys:
        first_spelling = first_spellings.setdefault(key.strip().casefold(), key)
        if first_spelling != key and not any(key in record and first_spelling in record for record in content):
            cause = f"some records of {file_name} have {first_spelling!r} and others {key!r}"
            raise DataError(cause, fix="Use one spelling.")
    return Table(keys.items(), fetch=lambda key: [record.get(key) for record in content], file=file_name, notes=notes)


def _parse_json(data: bytes, file_name: str) -> Any:
    """Parse one JSON document, or JSON Lines to a list. Raise `DataError` for invalid syntax or a duplicate key."""
    import json

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        json_object = dict(pairs)
        if len(json_object) < len(pairs):
            keys = [key for key, _ in pairs]
            raise DataError(
                f"{file_name} gives {max(keys, key=keys.count)} twice in one object", fix="Remove one of them."
            )
        return json_object

    line_offset = 0
    try:
        try:
            return json.loads(data, object_pairs_hook=build_object)
        except json.JSONDecodeError as error:
            # In JSON Lines, the first document occupies a single line and more data follow it.
            if error.msg != "Extra data" or b"\n" in data[: error.pos].strip():
                raise
        records = []
        for line in io.BytesIO(data):
            if line.strip():
                records.append(json.loads(line.rstrip(), object_pairs_hook=build_object))
            line_offset += 1
        return records
    except json.JSONDecodeError as error:
        raise DataError(f"line {line_offset + error.lineno} of {file_name} is not valid JSON: {error.msg}") from None
    except (RecursionError, ValueError) as error:
        raise DataError(f"{file_name} is not valid JSON: {error}") from None


def _remove_pandas_index(value: Any) -> Any:
    """Convert a column that pandas wrote as {"0": ..., "1": ...} to a list, and return other values unchanged."""
    if isinstance(value, dict) and value and list(value) == list(map(str, range(len(value)))):
        return list(value.values())
    return value
