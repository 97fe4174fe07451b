"""Opening Dask frames on a cluster, and reading their partitions with global row indices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from posteriori.cluster.protocols import FittableModel
from posteriori.data import Table, read
from posteriori.errors import DataError, PosterioriError
from posteriori.utils.optional_dependencies import import_optional

# Number of leading rows of a Dask frame that are read to infer its schema.
HEAD_ROW_COUNT = 100
# Number of low bits of a global row index that hold the row offset; the higher bits hold the partition index.
ROW_INDEX_BITS = 40
# Timeout for connecting to the scheduler; trades tolerance of a slow scheduler against fast failure on a bad address.
CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def open_cluster_frame(
    address: str, path: str, model: FittableModel, columns: Sequence[str | None] = ()
) -> Iterator[Any]:
    """Connect to the scheduler at `address`, and yield the Parquet files at `path` as a Dask frame.

    Headers are matched to the model's names and to `columns` as those of a local file are.
    """
    for module in ("dask.dataframe", "distributed"):
        import_optional(module, "work on a cluster", "dask")
    from dask.dataframe import read_parquet
    from distributed import Client, KilledWorker

    try:
        frame = read_parquet(path)
    except (OSError, ValueError, TypeError) as error:
        fix = "With --scheduler, DATA is a Parquet file or a directory of them, at a path that every worker can read."
        raise DataError(f"{path} cannot be read as Parquet: {error}", fix=fix) from None
    parsed_model = model.planner.parsed_model
    headers = Table(zip(frame.columns, frame.columns), file=path)
    names_by_header = {
        headers.find_name(name): name
        for name in (*parsed_model.inputs, *parsed_model.outcome_names, *filter(None, columns))
    }
    with ExitStack() as stack:
        try:
            stack.enter_context(Client(address, timeout=CONNECT_TIMEOUT_SECONDS))
        except (OSError, ValueError) as error:
            fix = "Give the address that `dask scheduler` prints."
            raise PosterioriError(f"no Dask scheduler responds at {address}: {error}", fix=fix) from None
        try:
            yield frame.rename(columns={header: name for header, name in names_by_header.items() if header})
        except KilledWorker:
            fix = "If they ran out of memory, use smaller files or larger workers."
            raise PosterioriError("one task killed every worker that ran it", fix=fix) from None


def read_partition(rows: Any, global_row_indices: Any) -> Table:
    """Return the pandas frame `rows` as a table whose errors locate each row in the original Dask frame."""

    def format_location(row_index: int) -> str:
        partition_index, row_offset = divmod(int(global_row_indices[row_index]), 1 << ROW_INDEX_BITS)
        return f"row {row_offset + 1} of partition {partition_index}"

    table = read(rows)
    table.format_location = format_location  # type: ignore[method-assign]
    return table


def get_global_row_indices(partition_index: int, row_count: int) -> range:
    """Return indices that order the rows of all partitions, without needing the sizes of the other partitions."""
    return range(partition_index << ROW_INDEX_BITS, (partition_index << ROW_INDEX_BITS) + row_count)


def get_schema(frame: Any) -> Any:
    """Return an empty pandas frame with the columns and dtypes of the Dask `frame`."""
    return frame._meta  # noqa: SLF001  # Dask has no public accessor


def _take_head(rows: Any) -> Any:
    return rows.iloc[:HEAD_ROW_COUNT]


def read_head(frame: Any) -> Table:
    """Return the first rows of the first nonempty partition, or an empty table with the frame's columns."""
    if frame.ndim != 2:
        raise DataError("the data have no column names: they are a Dask series", fix="Use .to_frame(name).")
    for partition_index, partition in enumerate(frame.partitions):
        if len(rows := partition.map_partitions(_take_head, meta=get_schema(frame)).compute()):
            return read_partition(rows, get_global_row_indices(partition_index, len(rows)))
    return read(get_schema(frame))


def select_frame_columns(frame: Any, headers: Sequence[str]) -> Any:
    """Return the columns `headers` of `frame`. One of them may be its index."""
    frame = frame if {*headers} <= {*frame.columns} else frame.reset_index()
    return frame[list(dict.fromkeys(headers))]
