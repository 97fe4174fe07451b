"""The Python interface of a compiled graph: shape validation, specialization by shape, and calls."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from posteriori.compiler.codegen.driver import emit_module
from posteriori.compiler.codegen.lowering_rules import has_lowering_rule
from posteriori.compiler.codegen.memory import HEADER_WORDS, MemoryLayout, MemoryRegion, count_vectors
from posteriori.compiler.codegen.runner import (
    LANE_COPY_COST,
    KernelRunner,
    LaneTiling,
    LaunchConfig,
    PackedInputs,
    pack_table,
)
from posteriori.compiler.codegen.schedule import build_schedule
from posteriori.compiler.graph.node import Node, Shape, walk_graph
from posteriori.compiler.graph.plates import Plate, get_sort_key
from posteriori.utils.arrays import Array

if TYPE_CHECKING:
    from posteriori.compiler.codegen.jit import MachineCode

_FLOAT_DTYPE = np.dtype(float)
# Maximum number of entries in the cache of prepared calls, which is keyed by input shapes. It bounds memory use.
MAX_CACHED_CALLS = 64
# Minimum cost of a call, in additions, that amortizes compiling the kernel for a non-default lane count.
MIN_LANE_TUNING_COST = 4e9
# Factor by which copying into lanes is faster along the batch axis, which is contiguous and copied as whole vectors.
BATCH_AXIS_COPY_SPEEDUP = 3


def compile_kernel(
    outputs: Sequence[Node], data_inputs: Sequence[Node], placeholders: Sequence[Node], lane_count: int | None = None
) -> Kernel | None:
    """Return a kernel for `outputs`, or None if an operation has no lowering rule and NumPy must evaluate the graph.

    Compilation is deferred to the first call, whose shapes determine how the code is specialized.
    """
    inputs = {*data_inputs, *placeholders}
    nodes = [node for node in walk_graph(outputs, lambda node: node not in inputs) if node not in inputs]
    nodes_to_compute = [node for node in nodes if node.op != "constant"]
    return (
        Kernel(outputs, data_inputs, placeholders, nodes_to_compute, lane_count)
        if all(map(has_lowering_rule, nodes_to_compute))
        else None
    )


@dataclass(frozen=True, eq=False)
class BoundKernel:
    """A kernel bound to its data, for other native code to call. Its addresses are valid for this object's lifetime.

    `function_address` points to `void f(double *placeholders, double *outputs, void *data, double *scratch)`.
    Placeholders and outputs are each concatenated, with C-ordered layout (element, row, lane). Each thread needs a
    separate scratch buffer. Buffers need no alignment, but 64-byte alignment is fastest.
    """

    lane_count: int
    function_address: int
    data_address: int
    scratch_size: int  # in doubles
    placeholders_size: int  # in doubles
    outputs_size: int  # in doubles
    keep_alive: tuple[object, ...]


class _PreparedCall(NamedTuple):
    """The parts of a call that depend only on the shapes of its inputs."""

    runner: KernelRunner
    launch_config: LaunchConfig
    output_slices: list[tuple[slice, Shape]]  # for each output, its slice of the result array and its shape


class Kernel:
    """A compiled function of data values and placeholder values. It retains neither between calls."""

    def __init__(
        self,
        outputs: Sequence[Node],
        data_inputs: Sequence[Node],
        placeholders: Sequence[Node],
        nodes_to_compute: Sequence[Node],
        lane_count: int | None,
    ) -> None:
        if lane_count is not None and lane_count < 1:
            raise ValueError(f"lane_count must be at least 1, not {lane_count}")
        self._outputs = tuple(outputs)
        self._data_inputs = tuple(data_inputs)
        self._placeholders = tuple(placeholders)
        self._inputs = (*data_inputs, *placeholders)
        self._nodes = nodes_to_compute
        self._requested_lane_count = lane_count
        self._plates = sorted({node.plate for node in self._inputs if node.plate}, key=get_sort_key)
        self._schedule = build_schedule(outputs, nodes_to_compute)
        self._memory = MemoryLayout(self._schedule, self._inputs, outputs, self._plates)
        # Keyed by the lane count and by the data inputs that differ between lanes.
        self._runners: dict[tuple[int, tuple[Node, ...]], KernelRunner] = {}
        self._compile_lock = threading.Lock()  # makes concurrent first calls compile once
        self._calls: dict[tuple[Shape, ...], _PreparedCall] = {}

    @property
    def lane_count(self) -> int:
        from posteriori.compiler.codegen.jit import detect_host_processor

        return self._requested_lane_count or detect_host_processor().lane_count

    def emit_ir(self, lane_count: int, lane_data_inputs: Sequence[Node] = (), is_bound: bool = False) -> str:
        """Return the LLVM IR. The `lane_data_inputs` differ between lanes, as the placeholders do."""
        nodes = [*self._placeholders, *lane_data_inputs]
        offsets = dict(zip(nodes, MemoryRegion(nodes).offsets))
        return emit_module(self._schedule, self._memory, self._outputs, offsets, lane_count, is_bound)

    def pack_inputs(self, data_values: Sequence[Array]) -> PackedInputs:
        """Prepare `data_values` once for use in many calls."""
        arrays = _reshape_to_four_axes(self._data_inputs, data_values)
        return PackedInputs(arrays, tuple([array.shape for array in arrays]), pack_table((), arrays))

    def __call__(self, data_values: Sequence[Array] | PackedInputs, placeholder_values: Sequence[Array]) -> list[Array]:
        """Return the outputs, each of shape (*shape, row_count, point_count, batch_size)."""
        packed_data = data_values if isinstance(data_values, PackedInputs) else self.pack_inputs(data_values)
        placeholder_arrays = _reshape_to_four_axes(self._placeholders, placeholder_values)
        shapes = (*packed_data.shapes, *[array.shape for array in placeholder_arrays])
        runner, launch_config, output_slices = self._calls.get(shapes) or self._prepare_call(shapes)
        result = runner(packed_data, placeholder_arrays, launch_config)
        return [result[output_slice].reshape(shape) for output_slice, shape in output_slices]

    def bind(self, data_values: Sequence[Array], plate_lengths: Mapping[Plate, int] | None = None) -> BoundKernel:
        """Bind the data of one batch element. `plate_lengths` is required for a plate that no data input lies on."""
        arrays = _reshape_to_four_axes(self._data_inputs, data_values)
        if any(array.shape[-2:] != (1, 1) for array in arrays):
            raise ValueError("data_values can be bound only with point_count=1 and batch_size=1")
        row_counts = self._infer_plate_lengths(
            self._data_inputs, [array.shape for array in arrays], plate_lengths or {}
        )
        table = ctypes.create_string_buffer(
            pack_table([0] * len(HEADER_WORDS) + [*map(row_counts.get, self._plates)], arrays)
        )
        regions = self._memory.scratch, MemoryRegion(self._placeholders), self._memory.outputs
        scratch_size, placeholders_size, outputs_size = (
            self.lane_count * count_vectors(region.extent, row_counts.get) for region in regions
        )
        code = self._bound_code
        function_address, data_address = code.get_function_address("evaluate"), ctypes.addressof(table)
        return BoundKernel(
            self.lane_count,
            function_address,
            data_address,
            scratch_size,
            placeholders_size,
            outputs_size,
            (code, table, arrays),
        )

    @cached_property
    def _bound_code(self) -> MachineCode:
        from posteriori.compiler.codegen.jit import MachineCode

        return MachineCode(self.emit_ir(self.lane_count, is_bound=True))

    def _infer_plate_lengths(
        self, nodes: Sequence[Node], shapes: Sequence[Shape], known_lengths: Mapping[Plate, int]
    ) -> dict[Plate | None, int]:
        """Return the length of each plate, after the checks on which the memory safety of the native code relies."""
        candidate_lengths: dict[Plate | None, list[int]] = {plate: [length] for plate, length in known_lengths.items()}
        for node, shape in zip(nodes, shapes):
            candidate_lengths.setdefault(node.plate, []).append(shape[1])
        if missing_plates := [plate for plate in self._plates if plate not in candidate_lengths]:
            raise ValueError(
                f"no input or plate_lengths gives the length of the plates {list(map(str, missing_plates))}"
            )
        lengths = {
            plate: _broadcast_lengths(candidates, f"lengths of the plate {plate}")
            for plate, candidates in candidate_lengths.items()
        }
        if lengths.setdefault(None, 1) != 1:
            raise ValueError(f"an input without a plate has {lengths[None]} rows, expected 1")
        for node in self._nodes:
            source = node.args[0]
            if node.op in ("to_rows", "to_vector"):
                plate, size = (node.plate, source.shape[0]) if node.op == "to_rows" else (source.plate, node.shape[0])
                if lengths[plate] != size:
                    raise ValueError(f"the plate {plate} has {lengths[plate]} rows where {size} are expected")
            elif node.op in ("gather", "segment_sum"):
                plate = source.plate if node.op == "gather" else node.plate
                if not lengths[plate] and lengths[node.args[1].plate]:
                    raise IndexError(f"the plate {plate} is indexed, but is empty")
        return lengths

    def _prepare_call(self, shapes: tuple[Shape, ...]) -> _PreparedCall:
        """Validate `shapes`, choose a tiling, compile the code for it if necessary, and cache the result."""
        lengths = self._infer_plate_lengths(self._inputs, shapes, {})
        point_count = _broadcast_lengths([shape[2] for shape in shapes], "numbers of points")
        batch_size = _broadcast_lengths([shape[3] for shape in shapes], "batch sizes")
        if any(shape[2] != 1 for shape in shapes[: len(self._data_inputs)]):
            raise ValueError("data_values must have point_count=1, since data cannot vary between points")
        batch_varying_inputs = tuple(node for node, shape in zip(self._data_inputs, shapes) if shape[3] != 1)
        tiling = self._choose_tiling(lengths, batch_varying_inputs, point_count, batch_size)
        specialization = (tiling.lane_count, batch_varying_inputs if tiling.is_along_batch else ())
        with self._compile_lock:
            if specialization not in self._runners:
                lane_inputs = MemoryRegion([*self._placeholders, *specialization[1]])
                self._runners[specialization] = KernelRunner(
                    self.emit_ir(*specialization), tiling.lane_count, self._schedule, self._memory, lane_inputs
                )
        runner = self._runners[specialization]
        starts = [count_vectors(start, lengths.get) for start in self._memory.outputs.offsets]
        output_slices = [
            (
                slice(start, start + node.size * lengths[node.plate]),
                (*node.shape, lengths[node.plate], point_count, batch_size),
            )
            for node, start in zip(self._outputs, starts)
        ]
        if len(self._calls) >= MAX_CACHED_CALLS:
            self._calls.clear()
        call = self._calls[shapes] = _PreparedCall(runner, runner.configure_launch(lengths, tiling), output_slices)
        return call

    def _choose_tiling(
        self,
        lengths: Mapping[Plate | None, int],
        batch_varying_inputs: Sequence[Node],
        point_count: int,
        batch_size: int,
    ) -> LaneTiling:
        """Return the tiling of least estimated cost. Only an expensive call may use a non-default lane count."""
        compute_cost = sum(loop.cost * lengths[loop.plate] for loop in self._schedule.loops)
        transferred_size = sum(node.size * lengths[node.plate] for node in (*self._placeholders, *self._outputs))
        lane_data_size = sum(node.size * lengths[node.plate] for node in batch_varying_inputs)
        default_lane_count = self.lane_count
        is_lane_count_fixed = (
            self._requested_lane_count
            or compute_cost * batch_size * max(point_count, default_lane_count) < MIN_LANE_TUNING_COST
        )
        has_varying_segment_ids = any(
            node.op == "segment_sum" and node.args[1] in batch_varying_inputs for node in self._nodes
        )

        def estimate_cost(tiling: LaneTiling) -> float:
            copy_cost = (
                (lane_data_size + transferred_size) * LANE_COPY_COST / BATCH_AXIS_COPY_SPEEDUP
                if tiling.is_along_batch
                else transferred_size * LANE_COPY_COST
            )
            # Instruction latency adds about the time of one hardware vector, which is half the default lane count.
            return tiling.block_count * (tiling.lane_count + default_lane_count / 2) * (compute_cost + copy_cost)

        lane_counts = (
            [default_lane_count]
            if is_lane_count_fixed
            else [default_lane_count, default_lane_count // 2, 2 * default_lane_count]
        )
        along_batch_options = [False] if has_varying_segment_ids or batch_size == 1 else [False, True]
        return min(
            (
                LaneTiling(point_count, batch_size, is_along_batch, lane_count)
                for lane_count in lane_counts
                for is_along_batch in along_batch_options
            ),
            key=estimate_cost,
        )


def _broadcast_lengths(lengths: Sequence[int], description: str) -> int:
    """Return the length to which all `lengths` broadcast, or raise a `ValueError` that contains `description`."""
    distinct_lengths = set(lengths) - {1}
    if len(distinct_lengths) > 1:
        raise ValueError(f"the {description} differ: {sorted(distinct_lengths)}")
    return distinct_lengths.pop() if distinct_lengths else 1


def _reshape_to_four_axes(nodes: Sequence[Node], values: Sequence[Array]) -> list[Array]:
    """Return `values` as float arrays with axes (element, row, point, batch), copying only if strides require it."""
    arrays = []
    for node, value in zip(nodes, values, strict=True):
        if value.dtype is not _FLOAT_DTYPE:
            value = np.asarray(value, float)
        if value.ndim < 3 or value.shape[:-3] != node.shape:
            value = np.broadcast_to(value, node.shape + (1, 1, 1, *value.shape)[-3:])
        if value.ndim != 4:
            value = value[None] if value.ndim == 3 else value.reshape(node.size, *value.shape[-3:])
        arrays.append(value)
    return arrays
