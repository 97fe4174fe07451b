"""Emission of each fused loop of a schedule as an LLVM function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from posteriori.compiler.codegen.emit_context import ElementIndex, iterate_indices, ravel_index
from posteriori.compiler.codegen.ir import (
    INTEGER,
    POINTER,
    WORD_BYTES,
    Function,
    IntegerOperand,
    Module,
    Operand,
    Value,
    call_intrinsic,
    select,
)
from posteriori.compiler.codegen.linalg import emit_qr_update
from posteriori.compiler.codegen.lowering_rules import (
    BUFFER_RULES,
    ELEMENTWISE_RULES,
    FORMULA_RULES,
    ROW_REDUCTION_RULES,
    VIEW_RULES,
    count_element_steps,
    emit_row_index,
)
from posteriori.compiler.codegen.memory import (
    ADDRESS_OFFSET,
    HEADER_WORDS,
    LENGTHS_OFFSET,
    RECORD_BATCH_AXIS,
    RECORD_ELEMENT_AXIS,
    RECORD_ROW_AXIS,
    STRIDES_OFFSET,
    Extent,
    MemoryLayout,
    count_vectors,
)
from posteriori.compiler.codegen.schedule import FusedLoop
from posteriori.compiler.graph.node import Node
from posteriori.compiler.graph.plates import Plate

# Block size, in rows, of blocked summation, whose rounding error grows far more slowly than the row count.
ROWS_PER_SUBTOTAL = 1024
# Memory operations needed to add one subtotal to its total: two loads and two stores.
SUBTOTAL_FLUSH_STEPS = 4

# The parameters of a loop function: placeholders, outputs, descriptor table, shared scratch, thread scratch, batch
# index, start row and stop row.
# A loop writes its reductions and row buffers to the thread scratch, which is the shared scratch unless threads divide
# the rows.
LOOP_PARAMETERS = [(POINTER, False)] * 5 + [(INTEGER, False)] * 3


def load_stride(function: Function, table: Value, record_offset: int, axis: int) -> Value:
    """Return the stride of an input axis in bytes. It is 0 for an axis of length 1, which broadcasts."""
    length = function.load_word(table, record_offset + LENGTHS_OFFSET + axis)
    stride = function.load_word(table, record_offset + STRIDES_OFFSET + axis)
    return select(length.equals(1), 0, stride) if axis != RECORD_ELEMENT_AXIS else stride


def load_plate_length(table: Value, plates: Sequence[Plate], plate: Plate | None) -> IntegerOperand:
    """Return the row count of `plate` from the descriptor table, or 1 for None."""
    return 1 if plate is None else table.function.load_word(table, len(HEADER_WORDS) + plates.index(plate))


def compute_vector_address(base: Value, offset: IntegerOperand) -> Value:
    """Return the address of the vector at `offset` from `base`, or per-lane addresses if `offset` is a vector."""
    function = base.function
    address = base.offset_by(offset * (WORD_BYTES * function.module.lane_count))
    return address.offset_by(function.make_lane_indices() * WORD_BYTES) if address.is_vector else address


class _Slot(NamedTuple):
    """The storage of a node: a base pointer and an offset from it."""

    base: Value
    start: Extent
    plate: Plate | None  # also None if only the current row of a value is stored


class LoopEmitter:
    """Emits one fused loop, and serves as the `EmitContext` of its lowering rules."""

    def __init__(
        self, module: Module, loop_index: int, memory: MemoryLayout, lane_input_offsets: Mapping[Node, Extent]
    ) -> None:
        self.function = module.define_function(f"loop.{loop_index}", *LOOP_PARAMETERS, is_exported=True)
        (
            placeholders,
            self._outputs,
            self._table,
            self._scratch,
            self._thread_scratch,
            self._batch_index,
            *self._row_range,
        ) = self.function.parameters
        self._memory = memory
        self._accumulators = memory.accumulators[loop_index]
        self._row_buffer_offsets = memory.row_buffer_offsets[loop_index]
        self._slots = {node: _Slot(placeholders, start, node.plate) for node, start in lane_input_offsets.items()}
        self._constant_arrays: dict[Node, Value] = {}

    def emit(self, loop: FusedLoop, outputs: Sequence[Node]) -> Function:
        """Emit the initialization of the reductions and the loop over rows, and return the function."""
        for node in self._memory.persistent_offsets.keys() - set(loop.nodes):
            self._slots[node] = _Slot(self._scratch, self._memory.persistent_offsets[node], node.plate)
        if loop.plate is None:
            self._emit_row(loop, outputs, 0)
            return self.function
        function, accumulators = self.function, self._accumulators
        start, stop = self._row_range
        self._fill_scratch(accumulators.start, 2 * accumulators.size, 0.0)
        for node in loop.reductions:
            if node.op != "sum_rows":
                offset = count_vectors(self._memory.persistent_offsets[node], self.get_plate_length)
                identity = 0.0 if node.op == "stacked_qr_r" else ROW_REDUCTION_RULES[node.op].identity
                self._fill_scratch(offset, node.size * self.get_plate_length(node.plate), identity)
        for block_start in function.emit_loop(start, stop, ROWS_PER_SUBTOTAL):
            for row in function.emit_loop(block_start, call_intrinsic("smin", block_start + ROWS_PER_SUBTOTAL, stop)):
                self._emit_row(loop, outputs, row)
            for (i,) in iterate_indices(function, (accumulators.size,), SUBTOTAL_FLUSH_STEPS * accumulators.size):
                total = compute_vector_address(self._thread_scratch, accumulators.start + i)
                subtotal = compute_vector_address(self._thread_scratch, accumulators.start + accumulators.size + i)
                function.store(total, function.load(total, True) + function.load(subtotal, True))
                function.store(subtotal, 0.0)
        return function

    def get_plate_length(self, plate: Plate | None) -> IntegerOperand:
        return load_plate_length(self._table, self._memory.plates, plate)

    def read(self, node: Node, index: ElementIndex, row: IntegerOperand) -> Value:
        """Return one element of `node`. `index` may refer to a larger shape to which `node` is broadcast."""
        trailing_index = index[len(index) - len(node.shape) :]
        index = tuple(0 if length == 1 else axis_index for axis_index, length in zip(trailing_index, node.shape))
        key = (node, index, row if node.plate else 0)
        if key not in self.function.available_values:
            self.function.available_values[key] = self._emit_element(*key)
        return self.function.available_values[key]

    def write(self, node: Node, index: ElementIndex, row: IntegerOperand, value: Operand) -> None:
        self.function.store(self._compute_address(self._slots[node], node, index, row), value)

    def _emit_element(self, node: Node, index: ElementIndex, row: IntegerOperand) -> Value:
        """Load an element from memory if it is stored, and otherwise compute it with the operation's lowering rule."""
        function = self.function
        if node in self._slots:
            return function.load(self._compute_address(self._slots[node], node, index, row), True)
        if node.op == "constant":
            return self._load_constant(node, ravel_index(index, node.shape))
        if node in self._memory.record_offsets:
            record = self._memory.record_offsets[node]
            address = function.load_word(self._table, record + ADDRESS_OFFSET, POINTER)
            for axis, axis_index in (
                (RECORD_BATCH_AXIS, self._batch_index),
                (RECORD_ROW_AXIS, row),
                (RECORD_ELEMENT_AXIS, ravel_index(index, node.shape)),
            ):
                if axis_index != 0:
                    address = address.offset_by(axis_index * load_stride(function, self._table, record, axis))
            return function.load(address)
        if node.op in ELEMENTWISE_RULES:
            args = function.promote_operands(*(self.read(arg, index, row) for arg in node.args), is_vector=True)
            return ELEMENTWISE_RULES[node.op].emit(*args)
        return (VIEW_RULES.get(node.op) or FORMULA_RULES[node.op])(self, node, index, row)

    def _load_constant(self, node: Node, flat_index: IntegerOperand) -> Value:
        if isinstance(flat_index, int):
            return self.function.as_value(float(node.attr.flat[flat_index]))
        if node not in self._constant_arrays:
            name = self.function.module.define_array(node.attr.ravel().tolist())
            self._constant_arrays[node] = Value(self.function, name, POINTER, False)
        return self.function.load(self._constant_arrays[node].offset_by(flat_index * WORD_BYTES))

    def _compute_address(self, slot: _Slot, node: Node, index: ElementIndex, row: IntegerOperand) -> Value:
        flat_index = ravel_index(index, node.shape)
        offset = (
            flat_index
            if slot.plate is None
            else row + (flat_index * self.get_plate_length(slot.plate) if flat_index != 0 else 0)
        )
        return compute_vector_address(slot.base, count_vectors(slot.start, self.get_plate_length) + offset)

    def _fill_scratch(self, start: IntegerOperand, size: IntegerOperand, fill_value: float) -> None:
        if size != 0:
            for i in self.function.emit_loop(0, size):
                self.function.store(compute_vector_address(self._thread_scratch, start + i), fill_value)

    def _emit_row(self, loop: FusedLoop, outputs: Sequence[Node], row: IntegerOperand) -> None:
        """Emit the loop body: compute the nodes of `loop` for one row, and write its outputs."""
        for node in loop.nodes:
            if node.op in ROW_REDUCTION_RULES:
                self._accumulate(node, row)
            elif node.op == "stacked_qr_r":
                self._slots[node] = _Slot(self._thread_scratch, self._memory.persistent_offsets[node], None)
                emit_qr_update(self, node, row)
            elif node in self._memory.persistent_offsets:
                self._materialize(node, _Slot(self._scratch, self._memory.persistent_offsets[node], node.plate), row)
            elif node in self._row_buffer_offsets:
                self._materialize(node, _Slot(self._thread_scratch, self._row_buffer_offsets[node], None), row)
            elif node.op not in VIEW_RULES and node not in loop.inlined_nodes:
                for index in iterate_indices(self.function, node.shape, node.size):
                    self.read(node, index, row)  # hoists the value out of later loops over elements
        for output_index in loop.output_indices:
            node = outputs[output_index]
            self._copy_to_slot(node, _Slot(self._outputs, self._memory.outputs.offsets[output_index], node.plate), row)

    def _copy_to_slot(self, node: Node, slot: _Slot, row: IntegerOperand) -> None:
        for index in iterate_indices(
            self.function, node.shape, node.size if node in self._slots else count_element_steps(node)
        ):
            self.function.store(self._compute_address(slot, node, index, row), self.read(node, index, row))

    def _materialize(self, node: Node, slot: _Slot, row: IntegerOperand) -> None:
        """Compute one row of `node` into `slot`, from which later reads load it."""
        if node.op not in BUFFER_RULES:
            self._copy_to_slot(node, slot, row)
        self._slots[node] = slot
        if node.op in BUFFER_RULES:
            BUFFER_RULES[node.op](self, node, row)

    def _accumulate(self, node: Node, row: IntegerOperand) -> None:
        """Combine one row into the reduction `node`. A `sum_rows` accumulates into its subtotal."""
        function, start = self.function, self._memory.persistent_offsets[node]
        if node.op == "sum_rows":
            start = {None: start.get(None, 0) + self._accumulators.size}
        level_index = emit_row_index(self, node.args[1], row, node.plate) if node.plate else 0
        for index in iterate_indices(function, node.shape, node.size):
            term = function.as_value(self.read(node.args[0], index, row), is_vector=True)
            address = self._compute_address(_Slot(self._thread_scratch, start, node.plate), node, index, level_index)
            function.store(address, ROW_REDUCTION_RULES[node.op].step(function.load(address, True), term))
