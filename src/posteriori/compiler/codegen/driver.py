"""The entry points of a compiled module: the loop over blocks, and the copies of a block into and out of SIMD lanes.

A block is either consecutive points of one batch element, or one point of consecutive batch elements. Blocks are
numbered with the batch index varying fastest, as it does in memory.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from posteriori.compiler.codegen.ir import INTEGER, POINTER, WORD_BYTES, Function, Module, Value, call_intrinsic, select
from posteriori.compiler.codegen.loop_emitter import LoopEmitter, compute_vector_address, load_plate_length, load_stride
from posteriori.compiler.codegen.memory import (
    ADDRESS_OFFSET,
    ALONG_BATCH_WORD,
    BATCH_SIZE_WORD,
    LENGTHS_OFFSET,
    POINT_COUNT_WORD,
    RECORD_ELEMENT_AXIS,
    RESULT_ADDRESS_WORD,
    Extent,
    MemoryLayout,
    count_vectors,
)
from posteriori.compiler.codegen.schedule import Schedule
from posteriori.compiler.graph.node import Node

# The (kind, is_vector) descriptor of a scalar pointer parameter.
_POINTER_PARAMETER = (POINTER, False)
# The (kind, is_vector) descriptor of a scalar integer parameter.
_INTEGER_PARAMETER = (INTEGER, False)


def emit_module(
    schedule: Schedule,
    memory: MemoryLayout,
    outputs: Sequence[Node],
    lane_input_offsets: Mapping[Node, Extent],
    lane_count: int,
    is_bound: bool,
) -> str:
    """Return the LLVM IR of a kernel.

    The module exports `loop.0`, `loop.1`, ... and either `evaluate`, if `is_bound`, or `load`, `store` and `run`.
    `lane_input_offsets` locates the inputs that differ between lanes.
    """
    module = Module(lane_count)
    loop_functions = [
        LoopEmitter(module, i, memory, lane_input_offsets).emit(loop, outputs) for i, loop in enumerate(schedule.loops)
    ]

    def emit_loop_calls(
        placeholders: Value, results: Value, table: Value, scratch: Value, batch_index: Value | int
    ) -> None:
        for loop, callee in zip(schedule.loops, loop_functions):
            row_count = load_plate_length(table, memory.plates, loop.plate)
            table.function.call(callee, placeholders, results, table, scratch, scratch, batch_index, 0, row_count)

    if is_bound:
        evaluate = module.define_function("evaluate", *[_POINTER_PARAMETER] * 4, is_exported=True)
        placeholders, results, table, scratch = evaluate.parameters
        emit_loop_calls(placeholders, results, table, scratch, 0)
        return str(module)
    load, store = _emit_load_function(module, memory, lane_input_offsets), _emit_store_function(module, memory)
    run = module.define_function(
        "run", *[_POINTER_PARAMETER] * 4, _INTEGER_PARAMETER, _INTEGER_PARAMETER, is_exported=True
    )
    placeholders, results, table, scratch, start, stop = run.parameters
    is_along_batch = run.load_word(table, ALONG_BATCH_WORD) > 0
    batch_step = select(is_along_batch, run.as_value(lane_count, INTEGER), 1)
    point_step = lane_count + 1 - batch_step
    blocks_per_point = (run.load_word(table, BATCH_SIZE_WORD) + batch_step - 1) // batch_step
    for block_index in run.emit_loop(start, stop):
        point_index, batch_index = (
            block_index // blocks_per_point * point_step,
            block_index % blocks_per_point * batch_step,
        )
        run.call(load, placeholders, table, point_index, batch_index)
        emit_loop_calls(placeholders, results, table, scratch, batch_index)
        run.call(store, results, table, point_index, batch_index)
    return str(module)


def _emit_lane_usage(table: Value, point_index: Value, batch_index: Value) -> tuple[Value, Value]:
    """Return whether the lanes run along the batch axis, and how many of them the block at these indices uses."""
    load_word = partial(table.function.load_word, table)
    is_along_batch = load_word(ALONG_BATCH_WORD) > 0
    remaining_count = select(
        is_along_batch, load_word(BATCH_SIZE_WORD) - batch_index, load_word(POINT_COUNT_WORD) - point_index
    )
    return is_along_batch, call_intrinsic("smin", remaining_count, table.function.module.lane_count)


def _emit_load_function(module: Module, memory: MemoryLayout, lane_input_offsets: Mapping[Node, Extent]) -> Function:
    """Emit `load`, which copies one block of the inputs into lanes.

    Unused lanes repeat the last used one, so that they hold no special values that would trigger slow paths.
    """
    copy_function = module.define_function("load.array", *[_POINTER_PARAMETER] * 3, *[_INTEGER_PARAMETER] * 3)
    target, table, record, point_index, batch_index, row_count = copy_function.parameters
    is_along_batch, used_lane_count = _emit_lane_usage(table, point_index, batch_index)
    element_stride, row_stride, point_stride, batch_stride = (
        load_stride(copy_function, record, 0, axis) for axis in range(4)
    )
    lane_stride = select(is_along_batch, batch_stride, point_stride)
    block_address = copy_function.load_word(record, ADDRESS_OFFSET, POINTER).offset_by(
        point_index * point_stride + batch_index * batch_stride
    )
    for element_index in copy_function.emit_loop(
        0, copy_function.load_word(record, LENGTHS_OFFSET + RECORD_ELEMENT_AXIS)
    ):
        for row in copy_function.emit_loop(0, row_count):
            source = block_address.offset_by(element_index * element_stride + row * row_stride)
            vector_address = compute_vector_address(target, element_index * row_count + row)
            for is_contiguous in copy_function.emit_branches(
                lane_stride.equals(WORD_BYTES) & used_lane_count.equals(module.lane_count)
            ):
                for lane in [0] if is_contiguous else copy_function.emit_loop(0, module.lane_count):
                    address = (
                        source
                        if is_contiguous
                        else source.offset_by(call_intrinsic("smin", lane, used_lane_count - 1) * lane_stride)
                    )
                    copy_function.store(
                        vector_address.offset_by(lane * WORD_BYTES),
                        copy_function.load(address, is_contiguous),
                        is_contiguous,
                    )

    load_function = module.define_function(
        "load", _POINTER_PARAMETER, _POINTER_PARAMETER, _INTEGER_PARAMETER, _INTEGER_PARAMETER, is_exported=True
    )
    placeholders, table, point_index, batch_index = load_function.parameters
    get_plate_length = partial(load_plate_length, table, memory.plates)
    for node, start in lane_input_offsets.items():
        target = compute_vector_address(placeholders, count_vectors(start, get_plate_length))
        record = table.offset_by(WORD_BYTES * memory.record_offsets[node])
        load_function.call(copy_function, target, table, record, point_index, batch_index, get_plate_length(node.plate))
    return load_function


def _emit_store_function(module: Module, memory: MemoryLayout) -> Function:
    """Emit `store`, which copies one block into a C-ordered array of shape (output_size, point_count, batch_size)."""
    store_function = module.define_function(
        "store", _POINTER_PARAMETER, _POINTER_PARAMETER, _INTEGER_PARAMETER, _INTEGER_PARAMETER, is_exported=True
    )
    results, table, point_index, batch_index = store_function.parameters
    is_along_batch, used_lane_count = _emit_lane_usage(table, point_index, batch_index)
    point_stride = store_function.load_word(table, BATCH_SIZE_WORD) * WORD_BYTES
    vector_stride = store_function.load_word(table, POINT_COUNT_WORD) * point_stride
    lane_stride = select(is_along_batch, WORD_BYTES, point_stride)
    block_address = store_function.load_word(table, RESULT_ADDRESS_WORD, POINTER).offset_by(
        point_index * point_stride + batch_index * WORD_BYTES
    )
    for i in store_function.emit_loop(
        0, count_vectors(memory.outputs.extent, partial(load_plate_length, table, memory.plates))
    ):
        target, vector_address = block_address.offset_by(i * vector_stride), compute_vector_address(results, i)
        for is_contiguous in store_function.emit_branches(
            lane_stride.equals(WORD_BYTES) & used_lane_count.equals(module.lane_count)
        ):
            for lane in [0] if is_contiguous else store_function.emit_loop(0, used_lane_count):
                address = target if is_contiguous else target.offset_by(lane * lane_stride)
                store_function.store(
                    address,
                    store_function.load(vector_address.offset_by(lane * WORD_BYTES), is_contiguous),
                    is_contiguous,
                )
    return store_function
