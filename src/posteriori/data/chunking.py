"""Out-of-core reading: a source is read as a sequence of tables, so that one chunk is in memory at a time."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from posteriori.data.cell_values import InvalidCellError, NoteFn
from posteriori.data.column_storage import get_frame_library
from posteriori.data.float_conversion import convert_to_floats
from posteriori.data.number_parsing import TextFormat, find_matching_rows
from posteriori.data.options import ReadOptions, SummaryRowPolicy, split_options
from posteriori.data.sources import read
from posteriori.data.table import Table
from posteriori.errors import DataError

# The default chunk size, in bytes, which trades peak memory against the overhead per chunk.
DEFAULT_CHUNK_BYTES = 1 << 25
# The minimum chunk size, in bytes. The first chunk must have enough rows to infer the layout of the file.
MIN_CHUNK_BYTES = 1 << 14
# The file size, in bytes, above which a file is read in chunks if the model allows it.
LARGE_FILE_BYTES = 1 << 26
# The number of results that one Dask task merges, which trades the number of tasks against parallelism.
REDUCTION_FAN_IN = 16
# One-character regular expressions for the cells that may determine a decimal mark, a unit or a date format.
FORMAT_PATTERNS = (r"\.", ",", r"[^-\d., ]")
# The maximum number of sample cells stored per column and format pattern. They are parsed again with every later chunk.
MAX_FORMAT_SAMPLE_COUNT = 100


def chunks(
    source: Any,
    constants: Mapping[str, Any] | None = None,
    *,
    columns: Sequence[str] | None = None,
    size: int = DEFAULT_CHUNK_BYTES,
    summary_rows: SummaryRowPolicy | None = None,
) -> Iterator[Table]:
    """Read a data source as one or more tables, each with the checks of `read`.

    Parameters
    ----------
    source : object
        A source that `read` accepts, or a Dask frame. Delimited text and Parquet are split by size and a Dask frame
        by partition. Any other source is one table.
    constants : mapping, optional
        Named values to add to every table.
    columns : sequence of str, optional
        The columns that will be used. Others may be omitted.
    size : int, optional
        The approximate number of bytes of a file per table.
    summary_rows : {"skip", "keep"}, optional
        As for `read`. The same rows are skipped whatever the `size`.

    Yields
    ------
    Table
        The next rows. Label codes and notes are not shared between tables.

    Raises
    ------
    DataError
        If `size` is not an integer of at least 16,384, or the source cannot be read.
    """
    if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < MIN_CHUNK_BYTES:
        raise DataError(f"size is {size!r}, but it must be an integer number of bytes, {MIN_CHUNK_BYTES:,} or more")
    source, options = split_options(source, ReadOptions(summary_rows=summary_rows))
    if is_dask_frame(source):
        offsets_and_tables = _read_partitions(source, columns)
    elif isinstance(source, str | os.PathLike) or (hasattr(source, "read") and not get_frame_library(source)):
        from posteriori.data.chunk_readers import read_file_chunks

        offsets_and_tables = read_file_chunks(source, columns, int(size), options)
    else:
        yield read(source, constants)
        return
    format_samples = FormatSamples()
    for row_offset, table in offsets_and_tables:
        table.set_chunk_context(row_offset, format_samples.convert_column)
        yield read(table, constants)


def read_incrementally(stream: Any) -> Iterator[tuple[Table, int]]:
    """Yield the rows of a pipe as soon as their lines are complete, with the total number of lines read."""
    from posteriori.data.chunk_readers import read_pipe_chunks

    format_samples = FormatSamples()
    for table, line_count in read_pipe_chunks(*split_options(stream)):
        table.set_chunk_context(0, format_samples.convert_column)
        yield table, line_count


def is_large_file(source: Any) -> bool:
    """Return True if `source` is the path of a file that is large enough to be read in chunks."""
    source = split_options(source).source
    if not isinstance(source, str | os.PathLike):
        return False
    path = os.path.expanduser(source)
    return os.path.isfile(path) and os.path.getsize(path) > LARGE_FILE_BYTES


def is_dask_frame(source: Any) -> bool:
    """Return True if `source` is a Dask DataFrame or Series. Dask is not imported."""
    return hasattr(type(source), "__dask_graph__") and hasattr(source, "map_partitions")


def tree_reduce_delayed(delayed_results: list[Any], merge: Callable[[Any, Any], Any]) -> Any:
    """Merge Dask delayed values in order by a tree reduction on the workers, and return the computed result."""
    from dask import delayed

    while len(delayed_results) > 1:
        starts = range(0, len(delayed_results), REDUCTION_FAN_IN)
        delayed_results = [
            delayed(reduce)(merge, delayed_results[start : start + REDUCTION_FAN_IN]) for start in starts
        ]
    return delayed_results[0].compute()


def _read_partitions(frame: Any, columns: Sequence[str] | None) -> Iterator[tuple[int, Table]]:
    """Compute the partitions of a Dask frame one at a time, and yield (row offset, table)."""
    if columns and {*columns} <= {*getattr(frame, "columns", ())}:
        frame = frame[list(dict.fromkeys(columns))]
    row_offset = 0
    for partition in frame.partitions:
        rows = partition.compute()
        yield row_offset, read(rows)
        row_offset += len(rows)


class FormatSamples:
    """Text cells from earlier chunks, which are prepended to later ones so that one format must fit a whole column."""

    def __init__(self) -> None:
        # `_samples[column name][pattern][cell]` is the value to which the cell was converted.
        self._samples: dict[str, dict[str, dict[str, float]]] = {}

    def convert_column(self, name: str, cells: Any, text_format: TextFormat, add_note: NoteFn) -> np.ndarray:
        """Convert a chunk's column to float64, and raise `InvalidCellError` if it contradicts an earlier chunk."""
        if not _has_text(cells):
            return convert_to_floats(cells, text_format, add_note)
        samples_by_pattern = self._samples.setdefault(name, {pattern: {} for pattern in FORMAT_PATTERNS})
        earlier_values = {cell: value for samples in samples_by_pattern.values() for cell, value in samples.items()}
        sample_count = len(earlier_values)
        try:
            values = convert_to_floats(_prepend_cells(list(earlier_values), cells), text_format, add_note)
        except InvalidCellError as error:
            error.index = (
                error.index - sample_count if error.index is not None and error.index >= sample_count else None
            )
            raise
        for (cell, earlier_value), value in zip(earlier_values.items(), values.tolist()):
            if value != earlier_value:
                reason = f"was read as {earlier_value:g}, but later rows show that it means {value:g}"
                raise InvalidCellError(None, cell, reason, "Save the numbers without thousands separators.")
        values = values[sample_count:]
        for pattern, samples in samples_by_pattern.items():
            if len(samples) < MAX_FORMAT_SAMPLE_COUNT and _may_match(cells, pattern):
                row_indices = find_matching_rows(cells, pattern)
                row_indices = row_indices[~np.isnan(values[row_indices])]
                stride = len(row_indices) // (MAX_FORMAT_SAMPLE_COUNT - len(samples)) + 1
                for index in row_indices[::stride].tolist():
                    samples[cells[index] if isinstance(cells, list) else cells[index].as_py()] = float(values[index])
        return values


def _has_text(cells: Any) -> bool:
    if isinstance(cells, list | np.ndarray):
        return isinstance(cells, list) and str in {*map(type, cells)}
    from posteriori.data import arrow

    return arrow.is_text(cells)


def _may_match(cells: Any, pattern: str) -> bool:
    """Return False only if no cell matches `pattern`, which is one of `FORMAT_PATTERNS`.

    A scan of Arrow's data buffers without their digits is many times faster than a search of each cell.
    """
    if isinstance(cells, list):
        return True
    chunk_buffers = [chunk.buffers() for chunk in getattr(cells, "chunks", [cells])]
    if any(len(buffers) != 3 for buffers in chunk_buffers):  # The standard layout is validity, offsets and data.
        return True
    return any(
        re.search(pattern.encode(), bytes(data).translate(None, b"-0123456789")) for *_, data in chunk_buffers if data
    )


def _prepend_cells(prefix: list[str], cells: Any) -> Any:
    if not prefix:
        return cells
    if isinstance(cells, list):
        return prefix + cells
    import pyarrow as pa

    return pa.chunked_array([pa.array(prefix, cells.type), *getattr(cells, "chunks", [cells])])
