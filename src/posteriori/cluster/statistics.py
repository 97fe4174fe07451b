"""Fitting one posterior to a Dask frame, by a map-reduce of sufficient statistics over its partitions."""

from __future__ import annotations

from typing import Any

from posteriori.cluster.frames import get_global_row_indices, read_head, read_partition, select_frame_columns
from posteriori.data import Table, read
from posteriori.data.chunking import tree_reduce_delayed
from posteriori.inference.posterior.posterior import Posterior
from posteriori.inference.updating.out_of_core import (
    MapReduceJob,
    PartialAggregate,
    make_sequential_executor,
    run_map_reduce,
)
from posteriori.options import Settings


def _aggregate_partition(job: MapReduceJob, rows: Any, partition_index: int) -> PartialAggregate:
    return job.aggregate_chunk(read_partition(rows, get_global_row_indices(partition_index, len(rows))))


def merge_statistics(job: MapReduceJob, frame: Any, settings: Settings) -> Posterior:
    """Aggregate each partition on a worker, and fit the merged sufficient statistics in this process."""
    from dask import delayed

    def execute_on_workers(job: MapReduceJob) -> PartialAggregate:
        delayed_job = delayed(job, traverse=False)
        partitions = select_frame_columns(frame, job.headers).to_delayed()
        aggregates = [
            delayed(_aggregate_partition)(delayed_job, rows, partition_index)
            for partition_index, rows in enumerate(partitions)
        ]
        return tree_reduce_delayed(aggregates, PartialAggregate.merge)

    head = read_head(frame)
    # Partitions with numbers stored as text are read sequentially, so that all use the same decimal separator.
    used_names = {column.name for column in job.select_columns(read(head, job.constants)).columns.values()}
    has_numeric_text = any(
        frame.dtypes[name].kind in "OU" and _is_numeric_text(head, name) for name in used_names & {*frame.columns}
    )
    return run_map_reduce(
        job, head, make_sequential_executor(frame, settings) if has_numeric_text else execute_on_workers, settings
    )


def _is_numeric_text(table: Table, name: str) -> bool:
    """Return True if the column `name` is one-dimensional and holds numbers that are stored as text."""
    return len(table.get_cells(name)[1]) == 1 and table.has_text_cells(name) and not table.is_text(name)
