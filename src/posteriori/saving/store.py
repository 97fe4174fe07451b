"""Saving a result, loading it, and updating its file in a transaction. Every error about a file names it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import BinaryIO, TypeAlias

import numpy as np

from posteriori.errors import DataError, PosterioriError
from posteriori.inference.posterior.groups import Groups
from posteriori.inference.posterior.posterior import Posterior
from posteriori.saving import atomic
from posteriori.saving.container import ContainerReader, FileFormatError
from posteriori.saving.contents import decode_result, encode_result

FilePath: TypeAlias = "str | os.PathLike[str]"


def _resolve_path(path: FilePath) -> str:
    """Return the real path, so that the target of a symbolic link is locked and replaced, and the link remains."""
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"path must be a string or a path object, not {type(path).__name__}")
    try:
        return os.path.realpath(os.path.expanduser(os.fsdecode(path)))
    except ValueError:
        raise DataError(f"{path!r} is not a valid path") from None


@contextmanager
def _translate_file_errors(path: FilePath, action: str) -> Iterator[None]:
    """Convert format and I/O errors to a `DataError` that names `path`. `action` is a participle such as "read"."""
    try:
        yield
    except FileFormatError as error:
        cause, *fix = error.args
        raise DataError(f"{path} {cause}", fix=" ".join(fix)) from None
    except OSError as error:
        raise DataError(f"{path} cannot be {action}: {error.strerror or error}") from None


def _read_result(file: BinaryIO, path: FilePath) -> Posterior | Groups:
    with _translate_file_errors(path, "read"), np.errstate(all="ignore"):
        try:
            return decode_result(ContainerReader(file))
        except PosterioriError as error:
            raise DataError(f"{path} cannot be used: {error.cause}", at=error.at, fix=error.fix) from None


def save_result(result: Posterior | Groups, path: FilePath, rows: bool | None = None) -> None:
    """Write `result` to `path` atomically, under the lock of any existing file. `rows` is as in `encode_result`."""
    if rows is not None and not isinstance(rows, bool):
        raise PosterioriError(f"rows is {rows!r}, but it must be True, False or None")
    real_path = _resolve_path(path)
    with _translate_file_errors(path, "written"), ExitStack() as stack:
        buffers = encode_result(result, rows)
        is_locked = atomic.HAS_LOCKS and os.path.exists(real_path)
        if is_locked:
            stack.enter_context(atomic.lock_file(real_path))
        atomic.replace_file(real_path, buffers, is_locked)


def load_result(path: FilePath) -> Posterior | Groups:
    """Read a saved result. No lock is needed, because writers replace the file atomically."""
    with _translate_file_errors(path, "read"), atomic.open_regular_file(_resolve_path(path), "rb") as file:
        return _read_result(file, path)


@dataclass
class FileTransaction:
    """The contents of a locked file. Assigning `result` replaces the file when the transaction ends without error."""

    result: Posterior | Groups


@contextmanager
def open_transaction(path: FilePath) -> Iterator[FileTransaction]:
    """Lock the file for a read-modify-write cycle, in which other writers block and readers see the old contents."""
    real_path = _resolve_path(path)
    with ExitStack() as stack:
        with _translate_file_errors(path, "updated"):
            file = stack.enter_context(atomic.lock_file(real_path))
        original_result = _read_result(file, path)
        transaction = FileTransaction(original_result)
        yield transaction
        if transaction.result is not original_result:
            with _translate_file_errors(path, "written"):
                atomic.replace_file(real_path, encode_result(transaction.result, None), is_locked=True)
