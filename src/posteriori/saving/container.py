"""The binary container of a saved file.

The first line holds the format version, two sizes and a SHA-256 checksum. One line of JSON, the header, follows, and
then the data blocks. A block is an array of little-endian float64 values or a list of labels in JSON Lines.
"""

from __future__ import annotations

import hashlib
import io
import json
import math
import re
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from posteriori.utils.arrays import Array

MAGIC_PREFIX = b"posteriori "
FORMAT_VERSION = 1
FIRST_LINE_PATTERN = re.compile(rb"posteriori 1 (\d{1,19}) (\d{1,19}) ([0-9a-f]{64})\n")
FLOAT_BYTES = 8

# Maximum size of the first line. Each size limit bounds the memory that an untrusted file can make a reader allocate.
MAX_FIRST_LINE_BYTES = 128
MAX_HEADER_BYTES = 1 << 22
# Maximum total size of all data blocks in a file.
MAX_BLOCK_BYTES = 1 << 32
# Maximum total size of all label blocks in a file.
MAX_LABEL_BYTES = 1 << 26
MAX_ARRAY_RANK = 8
# Maximum value of a count in the header, which is the largest int64.
MAX_COUNT = (1 << 63) - 1

# Maximum length of a header field name quoted in an error message, because the name comes from an untrusted file.
MAX_QUOTED_FIELD_CHARACTERS = 100

BlockEntry = list[int] | int  # in the header: the shape of an array block, or the size in bytes of a label block


class FileFormatError(Exception):
    """An invalid or oversized file. The arguments are the text that follows the file's name, and optionally a fix."""


def make_corruption_error(detail: str) -> FileFormatError:
    return FileFormatError(f"is damaged: {detail}", "Restore it from a copy, or fit the model again.")


def require_valid_field(is_valid: object, field_name: str) -> None:
    """Raise `FileFormatError`, naming the header field, unless `is_valid` is true."""
    if not is_valid:
        raise make_corruption_error(f"its entry for {field_name[:MAX_QUOTED_FIELD_CHARACTERS]} is not valid")


def _check_size_limits(header_bytes: int, block_bytes: int, label_bytes: int = 0) -> None:
    for section, size, max_size in (
        ("header", header_bytes, MAX_HEADER_BYTES),
        ("data", block_bytes, MAX_BLOCK_BYTES),
        ("labels", label_bytes, MAX_LABEL_BYTES),
    ):
        if size > max_size:
            raise FileFormatError(f"is too large: {size:,} bytes of {section}, where the format allows {max_size:,}")


def _count_label_bytes(entries: Sequence[BlockEntry]) -> int:
    return sum(entry for entry in entries if isinstance(entry, int))


class ContainerWriter:
    """A builder of a container. Adding a block returns its index, by which the header refers to it."""

    def __init__(self) -> None:
        self._entries: list[BlockEntry] = []
        self._blocks: list[bytes | Array] = []

    def _add_block(self, entry: BlockEntry, block: bytes | Array) -> int:
        self._entries.append(entry)
        self._blocks.append(block)
        return len(self._blocks) - 1

    def add_array(self, values: Array) -> int:
        return self._add_block(list(values.shape), np.ascontiguousarray(values, "<f8").reshape(-1).view(np.uint8))

    def add_labels(self, levels: Sequence[Any]) -> int:
        block = "".join(json.dumps(level) + "\n" for level in levels).encode()
        return self._add_block(len(block), block)

    def serialize(self, header: dict[str, Any]) -> list[bytes | Array]:
        """Return the buffers of the file in order: the first line, `header` and the blocks."""
        header_line = json.dumps(header | {"blocks": self._entries}, allow_nan=False).encode() + b"\n"
        block_bytes = sum(map(len, self._blocks))
        digest = hashlib.sha256(header_line)
        _check_size_limits(len(header_line), block_bytes, _count_label_bytes(self._entries))
        for block in self._blocks:
            digest.update(block)  # type: ignore[arg-type]  # NumPy's stubs omit the buffer protocol before Python 3.12
        first_line = MAGIC_PREFIX + f"{FORMAT_VERSION} {len(header_line)} {block_bytes} {digest.hexdigest()}\n".encode()
        return [first_line, header_line, *self._blocks]


class ContainerReader:
    """A reader of a container, which verifies the sizes and the checksum before it parses or allocates anything."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        header_bytes, block_bytes = self._verify_checksum()
        self.header = _parse_json(file.read(header_bytes), "header")
        require_valid_field(isinstance(self.header, dict) and isinstance(self.header.get("blocks"), list), "blocks")
        self._unread_blocks: dict[int, tuple[int, BlockEntry]] = {}  # the file offset and the entry, by block index
        start = offset = file.tell()
        for block_index, entry in enumerate(self.header["blocks"]):
            require_valid_field(is_count(entry) or is_shape(entry, MAX_BLOCK_BYTES // FLOAT_BYTES), "blocks")
            self._unread_blocks[block_index] = offset, entry
            offset += entry if isinstance(entry, int) else FLOAT_BYTES * math.prod(entry)
        require_valid_field(offset - start == block_bytes, "blocks")
        _check_size_limits(header_bytes, block_bytes, _count_label_bytes(self.header["blocks"]))

    def _verify_checksum(self) -> tuple[int, int]:
        """Verify the file against its first line, seek to the header, and return the header and block sizes."""
        file = self._file
        first_line = file.readline(MAX_FIRST_LINE_BYTES)
        file_size = file.seek(0, io.SEEK_END)
        if not (match := FIRST_LINE_PATTERN.fullmatch(first_line)):
            raise _make_first_line_error(first_line, file_size)
        header_bytes, block_bytes = int(match[1]), int(match[2])
        _check_size_limits(header_bytes, block_bytes)
        expected_size = len(first_line) + header_bytes + block_bytes
        if file_size != expected_size:
            defect = "truncated" if file_size < expected_size else "too long"
            raise make_corruption_error(f"it is {defect}, with {file_size:,} bytes instead of {expected_size:,}")
        file.seek(len(first_line))
        if hashlib.file_digest(file, "sha256").hexdigest() != match[3].decode():  # type: ignore[call-overload]
            raise make_corruption_error("its contents do not match its checksum")
        file.seek(len(first_line))
        return header_bytes, block_bytes

    def _seek_block(self, block_index: int, entry_type: type) -> Any:
        """Seek to a block and return its entry, which must be an instance of `entry_type`.

        Each block can be read only once, so that a small file cannot cause a large allocation by repeated references.
        """
        offset, entry = self._unread_blocks.pop(block_index, (0, None))
        require_valid_field(isinstance(entry, entry_type), f"block {block_index}")
        self._file.seek(offset)
        return entry

    def read_array(self, block_index: int) -> Array:
        shape = self._seek_block(block_index, list)
        return np.fromfile(self._file, "<f8", math.prod(shape)).astype(float, copy=False).reshape(shape)

    def read_labels(self, block_index: int) -> list[Any]:
        """Return the labels in a block. Each must be a JSON string, number or Boolean."""
        lines = io.BytesIO(self._file.read(self._seek_block(block_index, int)))
        levels = [_parse_json(line, "labels") if re.match(rb'["\dtf-]', line) else None for line in lines]
        require_valid_field(None not in levels, "labels")
        return levels


def _make_first_line_error(line: bytes, file_size: int) -> FileFormatError:
    """Return the error for an invalid first line: a newer version, another file type, truncation or corruption."""
    if (match := re.match(rb"posteriori (\d+) ", line)) and int(match[1]) > FORMAT_VERSION:
        cause = (
            f"is in version {int(match[1])} of the saved format, and this release reads up to version {FORMAT_VERSION}"
        )
        return FileFormatError(cause, "Upgrade posteriori.")
    if not MAGIC_PREFIX.startswith(line[: len(MAGIC_PREFIX)]):
        return FileFormatError("is not a saved posterior", "Make one with post.save(path) or posteriori infer --save.")
    is_truncated = len(line) == file_size and not line.endswith(b"\n")
    return make_corruption_error(
        f"it is truncated, with {file_size} bytes" if is_truncated else "its first line is not valid"
    )


def _parse_json(text: bytes, section: str) -> Any:
    try:
        return json.loads(text.decode())
    except (ValueError, RecursionError):
        raise make_corruption_error(f"the JSON of its {section} is not valid") from None


def is_count(value: Any) -> bool:
    """Return True if `value` is a nonnegative integer that fits in an int64. A Boolean is not a count."""
    return type(value) is int and 0 <= value <= MAX_COUNT


def is_shape(value: Any, max_elements: int) -> bool:
    """Return True if `value` is a list of axis lengths whose product is at most `max_elements`.

    Empty axes are excluded from the product, because an update may add rows along them.
    """
    if not (isinstance(value, list) and len(value) <= MAX_ARRAY_RANK and all(map(is_count, value))):
        return False
    return math.prod(filter(None, value)) <= max_elements
