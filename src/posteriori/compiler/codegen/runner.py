"""Execution of compiled code: buffer allocation, and the division of work into jobs for threads."""

from __future__ import annotations

import ctypes
import itertools
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from posteriori.compiler.codegen.ir import WORD_BYTES
from posteriori.compiler.codegen.lowering_rules import ROW_REDUCTION_RULES
from posteriori.compiler.codegen.memory import RESULT_ADDRESS_WORD, MemoryLayout, MemoryRegion, count_vectors
from posteriori.compiler.codegen.schedule import Schedule
from posteriori.compiler.graph.plates import Plate
from posteriori.utils.arrays import Array
from posteriori.utils.threads import WORKER_COUNT, parallel_map

# Minimum cost of a job that amortizes waking a thread, in additions per lane (about 0.1 ns each).
MIN_JOB_COST = 1.5e6
# Maximum cost of a job, in additions per lane. It bounds the latency of Ctrl-C, which waits for running jobs.
MAX_JOB_COST = 1e8
# Minimum cost of a loop, as a number of jobs, that amortizes dividing its rows among threads.
MIN_ROW_PARALLEL_JOBS = 10
# Number of jobs per worker thread. Several are needed for load balancing.
JOBS_PER_WORKER = 4
# Cost, in additions, of copying one value into or out of a SIMD lane.
LANE_COPY_COST = 10
CACHE_LINE_BYTES = 64

_POINTER = ctypes.c_void_p
_INTEGER = ctypes.c_int64


def _get_address(array: Array) -> int:
    return array.ctypes.data


def pack_table(header: Sequence[Any], arrays: Sequence[Array]) -> bytes:
    """Return the descriptor table of `arrays`, in the format that the `memory` module defines."""
    words = list(header)
    for array in arrays:
        words += (_get_address(array), *array.shape, *array.strides)
    return struct.pack(f"{len(words)}q", *words)


class PackedInputs(NamedTuple):
    """Data arrays with their descriptor records, packed once for all the calls that share them."""

    arrays: Sequence[Array]
    shapes: tuple[tuple[int, ...], ...]
    records: bytes


def _allocate_aligned(size: int) -> tuple[Array, int]:
    """Return a buffer for `size` doubles, and the first address in it that is aligned to a cache line."""
    buffer = np.empty(size + CACHE_LINE_BYTES // WORD_BYTES)
    return buffer, -(-_get_address(buffer) // CACHE_LINE_BYTES) * CACHE_LINE_BYTES


def _split_range(length: int, range_count: int) -> list[tuple[int, int]]:
    """Split `range(length)` into at most `range_count` nonempty (start, stop) pairs of nearly equal length."""
    range_count = min(range_count, length)
    return [(length * i // range_count, length * (i + 1) // range_count) for i in range(range_count)]


def _choose_job_count(cost: float) -> int:
    """Return the number of jobs for `cost`, rounded down to a multiple of the worker count if it exceeds that."""
    job_count = max(min(int(cost / MIN_JOB_COST), JOBS_PER_WORKER * WORKER_COUNT), math.ceil(cost / MAX_JOB_COST), 1)
    return job_count - job_count % WORKER_COUNT if job_count > WORKER_COUNT else job_count


class LaneTiling(NamedTuple):
    """The division of the (point, batch element) grid, along one of its two axes, into blocks of `lane_count` lanes."""

    point_count: int
    batch_size: int
    is_along_batch: bool
    lane_count: int

    @property
    def block_shape(self) -> tuple[int, int]:
        return (1, self.lane_count) if self.is_along_batch else (self.lane_count, 1)

    @property
    def block_starts(self) -> tuple[range, range]:
        return range(0, self.point_count, self.block_shape[0]), range(0, self.batch_size, self.block_shape[1])

    @property
    def block_count(self) -> int:
        return math.prod(map(len, self.block_starts))


class LaunchConfig(NamedTuple):
    """The buffer sizes and the division into jobs for one set of input shapes."""

    plate_lengths: Mapping[Plate | None, int]
    tiling: LaneTiling
    header: list[int]  # the header of the descriptor table, followed by the plate lengths
    placeholders_size: int  # in SIMD vectors
    outputs_size: int  # in SIMD vectors
    scratch_size: int  # in SIMD vectors
    block_ranges: list[tuple[int, int]]  # one range of blocks per job
    row_ranges: list[list[tuple[int, int]]] | None  # the row ranges of each loop, if jobs divide rows instead of blocks


class _Workspace(NamedTuple):
    """The memory of one job. It references the arrays it points to, since a job may still run after Ctrl-C."""

    pointers: tuple[int, int, bytes, int]  # placeholders, outputs, descriptor table and scratch
    buffer: Array
    keep_alive: object


class KernelRunner:
    """Compiles and runs one specialization of a kernel."""

    def __init__(
        self, ir_text: str, lane_count: int, schedule: Schedule, memory: MemoryLayout, lane_inputs: MemoryRegion
    ) -> None:
        from posteriori.compiler.codegen.jit import MachineCode

        self._lane_count = lane_count
        self._schedule = schedule
        self._memory = memory
        self._lane_inputs = lane_inputs
        self._code = MachineCode(ir_text)
        self._run = self._get_function("run", 4, 2)
        self._load = self._get_function("load", 2, 2)
        self._store = self._get_function("store", 2, 2)
        self._loop_functions = [self._get_function(f"loop.{i}", 5, 3) for i in range(len(schedule.loops))]

    def _get_function(self, name: str, pointer_count: int, integer_count: int) -> Any:
        """Return the exported function `name`, whose parameters are pointers followed by integers."""
        return ctypes.CFUNCTYPE(None, *[_POINTER] * pointer_count, *[_INTEGER] * integer_count)(
            self._code.get_function_address(name)
        )

    def configure_launch(self, plate_lengths: Mapping[Plate | None, int], tiling: LaneTiling) -> LaunchConfig:
        """Compute the buffer sizes, and divide the work by blocks, or by rows if the blocks are few or expensive."""
        regions = self._lane_inputs, self._memory.outputs, self._memory.scratch
        placeholders_size, outputs_size, scratch_size = (
            count_vectors(region.extent, plate_lengths.get) for region in regions
        )
        loops = self._schedule.loops
        loop_costs = [self._lane_count * loop.cost * plate_lengths[loop.plate] for loop in loops]
        block_cost = sum(loop_costs) + LANE_COPY_COST * self._lane_count * (2 + placeholders_size + outputs_size)
        row_ranges = None
        has_idle_workers = tiling.block_count < WORKER_COUNT
        if block_cost > MAX_JOB_COST or (
            has_idle_workers and max(loop_costs, default=0) > MIN_ROW_PARALLEL_JOBS * MIN_JOB_COST
        ):
            row_ranges = [
                _split_range(plate_lengths[loop.plate], _choose_job_count(loop_cost) if loop.is_parallelizable else 1)
                or [(0, 0)]
                for loop_cost, loop in zip(loop_costs, loops)
            ]
        header = [
            tiling.point_count,
            tiling.batch_size,
            tiling.is_along_batch,
            0,
            *(plate_lengths[plate] for plate in self._memory.plates),
        ]
        block_ranges = _split_range(tiling.block_count, _choose_job_count(block_cost * tiling.block_count))
        return LaunchConfig(
            plate_lengths, tiling, header, placeholders_size, outputs_size, scratch_size, block_ranges, row_ranges
        )

    def __call__(self, packed_data: PackedInputs, placeholder_arrays: Sequence[Array], config: LaunchConfig) -> Array:
        """Return the concatenated outputs, of shape (outputs_size, point_count, batch_size)."""
        result = np.empty((config.outputs_size, config.tiling.point_count, config.tiling.batch_size))
        header = config.header.copy()
        header[RESULT_ADDRESS_WORD] = _get_address(result)
        table = pack_table(header, ()) + packed_data.records + pack_table((), placeholder_arrays)
        arrays = (packed_data, placeholder_arrays)

        def run_blocks(block_range: tuple[int, int]) -> None:
            workspace = self._allocate_workspace(config, table, (arrays, result))
            self._run(*workspace.pointers, *block_range)

        if config.row_ranges is not None:
            self._run_row_parallel(self._allocate_workspace(config, table, (arrays, result)), config, config.row_ranges)
        elif len(config.block_ranges) == 1:
            run_blocks(config.block_ranges[0])
        else:
            parallel_map(run_blocks, config.block_ranges)
        return result

    def _allocate_workspace(self, config: LaunchConfig, table: bytes, keep_alive: object) -> _Workspace:
        buffer, placeholders_address = _allocate_aligned(
            self._lane_count * (config.placeholders_size + config.outputs_size + config.scratch_size)
        )
        outputs_address = placeholders_address + WORD_BYTES * self._lane_count * config.placeholders_size
        return _Workspace(
            (
                placeholders_address,
                outputs_address,
                table,
                outputs_address + WORD_BYTES * self._lane_count * config.outputs_size,
            ),
            buffer,
            keep_alive,
        )

    def _run_row_parallel(
        self, workspace: _Workspace, config: LaunchConfig, row_ranges: list[list[tuple[int, int]]]
    ) -> None:
        """Run the blocks one after another, dividing the rows of each loop among threads."""
        placeholders_address, outputs_address, table, _ = workspace.pointers
        for point_index, batch_index in itertools.product(*config.tiling.block_starts):
            self._load(placeholders_address, table, point_index, batch_index)
            for loop_index, ranges in enumerate(row_ranges):
                self._run_loop_in_parallel(loop_index, ranges, batch_index, workspace, config)
            self._store(outputs_address, table, point_index, batch_index)

    def _run_loop_in_parallel(
        self,
        loop_index: int,
        ranges: list[tuple[int, int]],
        batch_index: int,
        workspace: _Workspace,
        config: LaunchConfig,
    ) -> None:
        """Run one loop of one block. The reductions of later row ranges are merged into those of the first."""
        lane_count, reductions = self._lane_count, self._schedule.loops[loop_index].reductions
        offsets = [
            lane_count * count_vectors(self._memory.persistent_offsets[node], config.plate_lengths.get)
            for node in reductions
        ]

        def run_rows(row_range: tuple[int, int]) -> list[Array]:
            is_first_range = row_range == ranges[0]
            buffer, scratch_address = (
                (workspace.buffer, workspace.pointers[-1])
                if is_first_range
                else _allocate_aligned(lane_count * config.scratch_size)
            )
            self._loop_functions[loop_index](*workspace.pointers, scratch_address, batch_index, *row_range)
            scratch = buffer[(scratch_address - _get_address(buffer)) // WORD_BYTES :]
            return [
                scratch[offset : offset + lane_count * node.size * config.plate_lengths[node.plate]]
                for offset, node in zip(offsets, reductions)
            ]

        totals: list[Array] = []
        # Running the jobs in rounds bounds the memory of the partial results.
        for start in range(0, len(ranges), JOBS_PER_WORKER * WORKER_COUNT):
            partial_results = parallel_map(run_rows, ranges[start : start + JOBS_PER_WORKER * WORKER_COUNT])
            totals = totals if start else partial_results.pop(0)
            with np.errstate(all="ignore"):
                for partial_result in partial_results:
                    for node, total, increment in zip(reductions, totals, partial_result):
                        ROW_REDUCTION_RULES[node.op].merge(total, increment, out=total)
