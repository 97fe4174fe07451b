"""A source of amounts that can be read repeatedly: once to count the digits, and again to retrieve records."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from posteriori.analysis.benford.digit_counts import AmountChunk, CountingOptions, DigitCounts
from posteriori.data import Table, chunks, read
from posteriori.data.chunking import is_dask_frame, tree_reduce_delayed
from posteriori.data.column_storage import get_frame_library, take_cells
from posteriori.data.options import SourceWithOptions, split_options
from posteriori.data.table import MAX_LISTED_NAME_COUNT
from posteriori.errors import DataError

DEFAULT_COLUMN_NAME = "amount"
# A stream is copied to a temporary file in blocks of this size, which bounds the memory in use.
COPY_BUFFER_BYTES = 1 << 20


class AmountSource:
    """A sequence of amounts, a table, a Dask frame, a path or a stream, with the name of its column of amounts."""

    def __init__(self, source: Any, column: str | None) -> None:
        self._cached_table: Table | None = None  # A file that fits in one chunk is not read again.
        source, read_options = split_options(source)
        if is_dask_frame(source):
            source = source if source.ndim == 2 else source.to_frame(column or str(source.name or DEFAULT_COLUMN_NAME))
        elif isinstance(source, str | os.PathLike):
            source = os.path.abspath(path) if os.path.exists(path := os.path.expanduser(source)) else source
        elif hasattr(source, "read") and not get_frame_library(source):
            source = self._spool_stream(source)
        elif not _has_columns(source):
            name = column or (source.name if isinstance(getattr(source, "name", None), str) else DEFAULT_COLUMN_NAME)
            source = {name: list(source) if isinstance(source, Iterator) else source}
        self._source: Any = SourceWithOptions(source, read_options) if isinstance(source, str | os.PathLike) else source
        self.column = self._infer_column_name() if column is None else column

    def _spool_stream(self, stream: Any) -> str:
        """Copy a stream, which can be read only once, to a file that is deleted with this object. Return its path."""
        from posteriori.data.file_formats import open_stream

        directory = tempfile.mkdtemp(prefix="posteriori-")
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        with open_stream(stream) as (file_name, source), open(os.path.join(directory, file_name), "wb") as copy:
            while block := source.read(COPY_BUFFER_BYTES):
                copy.write(block.encode() if isinstance(block, str) else block)
        return copy.name

    def _infer_column_name(self) -> str:
        """Return the name of the source's only column, or raise `DataError` if it does not have exactly one."""
        source = self._source
        names = read(source._meta).names if is_dask_frame(source) else next(chunks(source)).names  # noqa: SLF001
        if len(names) != 1:
            listed_names = ", ".join(names[:MAX_LISTED_NAME_COUNT]) or "none"
            fix = f"Name it with column= (--column on the command line). There are: {listed_names}."
            raise DataError("the column of amounts is not named", fix=fix)
        return names[0]

    def _iterate_chunks(self, options: CountingOptions, read_all_columns: bool = False) -> Iterator[AmountChunk]:
        if self._cached_table:
            yield AmountChunk(self._cached_table, options)
            return
        required_columns = _get_required_columns(options)
        single_chunk_table = None
        for index, table in enumerate(chunks(self._source, columns=None if read_all_columns else required_columns)):
            single_chunk_table = table if index == 0 and table.is_from_file else None
            yield AmountChunk(table, options)
        # A table that has columns beyond the required ones is known to have all of them.
        self._cached_table = (
            single_chunk_table if single_chunk_table and len(single_chunk_table.names) > len(required_columns) else None
        )

    def count_digits(self, options: CountingOptions) -> DigitCounts:
        """Count the digits of every chunk and merge the counts."""
        source = self._source
        # A Dask column of text is read sequentially instead, so that one decimal mark applies to all partitions.
        if is_dask_frame(source) and options.column in source.columns and source.dtypes[options.column].kind in "fiu":
            return _count_digits_on_workers(source, options)
        return reduce(DigitCounts.merge, (chunk.count_digits() for chunk in self._iterate_chunks(options)))

    def _iterate_matches(
        self,
        options: CountingOptions,
        digit_indices: Sequence[int],
        expected_counts: np.ndarray,
        read_all_columns: bool,
    ) -> Iterator[tuple[AmountChunk, np.ndarray, np.ndarray]]:
        """Yield each chunk, the indices of its rows that have one of `digit_indices`, and those rows' digit indices.

        After the last chunk, raise `DataError` if the digit counts differ from `expected_counts`.
        """
        counts = np.zeros_like(expected_counts)
        for chunk in self._iterate_chunks(options, read_all_columns):
            row_digit_indices = chunk.compute_digit_indices()
            counts += np.bincount(row_digit_indices + 1, minlength=len(counts) + 1)[1:]
            row_indices = np.flatnonzero(np.isin(row_digit_indices, digit_indices))
            yield chunk, row_indices, row_digit_indices[row_indices]
        if (counts != expected_counts).any():
            raise DataError("the data have changed since they were screened", fix="Screen them again.")

    def select_records(
        self, options: CountingOptions, digit_indices: Sequence[int], expected_counts: np.ndarray
    ) -> list[dict[str, Any]]:
        """Return the rows that have one of `digit_indices`, each with its line or row number and all its columns."""
        records: list[dict[str, Any]] = []
        for chunk, row_indices, _ in self._iterate_matches(
            options, digit_indices, expected_counts, read_all_columns=True
        ):
            table = chunk.table
            location_key = table.format_location(0).split()[0]  # This is "line" or "row".
            while location_key in table.names:
                location_key = f"_{location_key}"
            columns = {location_key: table.get_row_numbers(row_indices).tolist()}
            for name in table.names:
                cells, shape = table.get_cells(name)
                if shape == chunk.values.shape:
                    columns[name] = take_cells(
                        chunk.values if name == table.find_name(options.column) else cells, row_indices
                    )
            records += (dict(zip(columns, record)) for record in zip(*columns.values()))
        return records

    def count_amounts(
        self, options: CountingOptions, digit_indices: Sequence[int], expected_counts: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the sorted distinct amounts and their frequencies for each of `digit_indices`."""
        histograms = {digit_index: (np.empty(0), np.empty(0, np.int64)) for digit_index in digit_indices}
        matches = self._iterate_matches(options, digit_indices, expected_counts, read_all_columns=False)
        for chunk, row_indices, row_digit_indices in matches:
            for digit_index, (amounts, frequencies) in histograms.items():
                values = chunk.values[row_indices[row_digit_indices == digit_index]]
                new_amounts, new_frequencies = np.unique(values, return_counts=True)
                merged_amounts, codes = np.unique(np.append(amounts, new_amounts), return_inverse=True)
                merged_frequencies = np.bincount(codes, np.append(frequencies, new_frequencies)).astype(np.int64)
                histograms[digit_index] = merged_amounts, merged_frequencies
        return list(histograms.values())


def _has_columns(source: Any) -> bool:
    if get_frame_library(source):
        return any(hasattr(type(source), name) for name in ("columns", "collect"))
    return isinstance(source, Mapping | Table) or (isinstance(source, np.ndarray) and bool(source.dtype.names))


def _get_required_columns(options: CountingOptions) -> list[str]:
    return list(dict.fromkeys([options.column] if options.by is None else [options.column, options.by]))


def _count_digits_on_workers(frame: Any, options: CountingOptions) -> DigitCounts:
    """Count each partition of a Dask frame on the active scheduler, so that only the counts are transferred."""
    from dask import delayed

    _count_frame_digits(frame._meta, options)  # This reports an unknown column before any task is submitted.  # noqa: SLF001
    required_columns = _get_required_columns(options)
    if {*required_columns} <= {*frame.columns}:
        frame = frame[required_columns]
    count_partition = delayed(lambda partition: _count_frame_digits(partition, options))
    partition_counts = [count_partition(partition) for partition in frame.to_delayed()]
    counts: DigitCounts = tree_reduce_delayed(partition_counts, DigitCounts.merge)
    return counts


def _count_frame_digits(frame: Any, options: CountingOptions) -> DigitCounts:
    return AmountChunk(read(frame), options).count_digits()
