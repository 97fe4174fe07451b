"""Helpers that parse and build saved posterior files, written from docs/saved-format.md and not from the loader."""

import hashlib
import json
from pathlib import Path

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "saved"


def parse_saved_file(content):
    """Return the decoded JSON header of a saved file, and the bytes of its array blocks."""
    _, header_line, blocks = content.split(b"\n", 2)
    return json.loads(header_line), blocks


def build_saved_file(header, blocks):
    """Return the bytes of a file with valid sizes and checksum. `header` is a JSON value or its encoded bytes."""
    header_line = (header if isinstance(header, bytes) else json.dumps(header).encode()) + b"\n"
    checksum = hashlib.sha256(header_line + blocks).hexdigest()
    return f"posteriori 1 {len(header_line)} {len(blocks)} {checksum}\n".encode() + header_line + blocks
