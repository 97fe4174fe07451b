"""The `read` function, which dispatches on the type of a data source and returns a `Table`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from posteriori.data.column_storage import get_frame_library
from posteriori.data.options import DEFAULT_OPTIONS, ReadOptions, SourceWithOptions, SummaryRowPolicy
from posteriori.data.table import Table
from posteriori.errors import DataError


def read(
    source: Any, constants: Mapping[str, Any] | None = None, *, summary_rows: SummaryRowPolicy | None = None
) -> Table:
    """Read a data source as a table of named columns, each of which is converted only when it is used.

    Parameters
    ----------
    source : mapping, data frame, structured array, Table, path, stream or None
        A data frame is a pandas, Polars or Arrow table. A file holds delimited text, an Excel workbook, Parquet or
        JSON, and may be compressed with gzip.
    constants : mapping, optional
        Additional named values. They are added to a copy, so a `Table` given as `source` is not modified.
    summary_rows : {"skip", "keep"}, optional
        What to do with a row of a text file or a workbook that may be a total or an average, but may be data. By
        default such a row raises `DataError`. A labeled total that equals the sum of its rows is always skipped.

    Returns
    -------
    Table
        The columns and the constants. Every call that takes data accepts it.

    Raises
    ------
    DataError
        If the source cannot be read or has no column names, a row is ambiguous, or a constant has the name of a column.
    """
    options = DEFAULT_OPTIONS if summary_rows is None else ReadOptions(summary_rows=summary_rows)
    table = _open_source(source, options)
    return table.copy_with_constants(constants) if constants else table


def _open_source(source: Any, options: ReadOptions) -> Table:
    if isinstance(source, dict | Mapping):
        return Table(zip(map(str, source), source.values()))
    if source is None:
        return Table()
    if isinstance(source, Table):
        return source
    if isinstance(source, SourceWithOptions):
        return _open_source(*source)
    if isinstance(source, np.ndarray) and source.dtype.names:
        return Table((name, source[name]) for name in source.dtype.names)
    library = get_frame_library(source)
    if library == "pandas" and hasattr(source, "columns"):
        return _wrap_pandas_frame(source)
    if library == "polars" and hasattr(source, "collect"):
        return _open_source(source.collect(), options)
    if library == "polars" and hasattr(source, "columns"):
        return Table(zip(source.columns, source.columns), fetch=source.get_column)
    if library == "pyarrow" and hasattr(source, "column_names"):
        return Table(zip(source.column_names, source.columns))
    if isinstance(source, str | os.PathLike) or hasattr(source, "read"):
        from posteriori.data.file_formats import read_file

        return read_file(source, options)
    if hasattr(source, "map_partitions"):
        raise DataError(
            "this call needs all rows in memory, but the data are a Dask frame", fix="Use .compute() first."
        )
    raise DataError(
        f"the data have no column names: they are of type {type(source).__name__}",
        fix='Give a mapping such as {"x": values}, a pandas, Polars or Arrow table, or the path of a file.',
    )


def _wrap_pandas_frame(frame: Any) -> Table:
    """Return a table of the frame's columns and of the named index levels that no column shadows."""
    column_names = frame.columns.tolist()
    index_names = [name for name in frame.index.names if name is not None and name not in column_names]
    names = [*column_names, *index_names]
    return Table(
        zip(map(str, names), names),
        fetch=lambda name: frame.index.get_level_values(name) if name in index_names else frame[name],
    )
