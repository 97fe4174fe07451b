"""The memory layout of a kernel: the descriptor table of the input arrays, and the regions of SIMD vectors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from posteriori.compiler.codegen.schedule import FusedLoop, Schedule
from posteriori.compiler.graph.node import Node
from posteriori.compiler.graph.plates import Plate

# The descriptor table is an array of 64-bit words: a header, the length of each plate, and one record per input array.
# ALONG_BATCH_WORD is positive if the SIMD lanes run along the batch axis, and zero if they run along the point axis.
HEADER_WORDS = POINT_COUNT_WORD, BATCH_SIZE_WORD, ALONG_BATCH_WORD, RESULT_ADDRESS_WORD = range(4)
# Word offsets within the descriptor record of an input array, which holds an address, four lengths and four strides.
ADDRESS_OFFSET = 0
LENGTHS_OFFSET = 1
STRIDES_OFFSET = 5
RECORD_WORD_COUNT = 9
# Axis indices of an input array, whose axes are (element, row, point, batch).
RECORD_ELEMENT_AXIS = 0
RECORD_ROW_AXIS = 1
RECORD_BATCH_AXIS = 3

# A size or an offset that is linear in the plate lengths. It maps each plate to its number of vectors per row; the key
# None maps to the number of vectors that belong to no plate.
Extent = Mapping[Plate | None, int]


def count_vectors(extent: Extent, get_plate_length: Any) -> Any:
    """Return `extent` as a number of vectors. `get_plate_length` may return integers or IR values."""
    return sum(count * get_plate_length(plate) for plate, count in extent.items())


class MemoryRegion:
    """A contiguous region of SIMD vectors that holds one value after another, each with layout (element, row, lane)."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.extent: dict[Plate | None, int] = {}
        self.offsets = [self.reserve(node.size, node.plate) for node in nodes]

    def reserve(self, size: int, plate: Plate | None = None) -> Extent:
        """Reserve `size` vectors per row of `plate`, and return their offset."""
        start = dict(self.extent)
        self.extent[plate] = start.get(plate, 0) + size
        return start


class AccumulatorRange(NamedTuple):
    """The contiguous totals of the `sum_rows` nodes of one loop. Their subtotals follow in the same order."""

    start: int
    size: int


class MemoryLayout:
    """The offsets of all inputs, outputs and temporaries, expressed independently of the plate lengths."""

    def __init__(
        self, schedule: Schedule, inputs: Sequence[Node], outputs: Sequence[Node], plates: Sequence[Plate]
    ) -> None:
        self.plates = plates
        self.record_offsets = {
            node: len(HEADER_WORDS) + len(plates) + RECORD_WORD_COUNT * i for i, node in enumerate(inputs)
        }
        self.outputs, self.scratch = MemoryRegion(outputs), MemoryRegion()
        self.persistent_offsets: dict[Node, Extent] = {}
        self.accumulators = [self._reserve_accumulators(loop) for loop in schedule.loops]
        self.row_buffer_offsets = [
            {node: self.scratch.reserve(node.size) for node in loop.buffered_nodes} for loop in schedule.loops
        ]
        # Nodes without a plate come first, so that most offsets are compile-time constants.
        for node in sorted(schedule.persistent_nodes, key=lambda node: node.plate is not None):
            if node not in self.persistent_offsets:
                self.persistent_offsets[node] = self.scratch.reserve(node.size, node.plate)

    def _reserve_accumulators(self, loop: FusedLoop) -> AccumulatorRange:
        nodes = [node for node in loop.nodes if node.op == "sum_rows"]
        accumulators = AccumulatorRange(self.scratch.extent.get(None, 0), sum(node.size for node in nodes))
        self.persistent_offsets.update({node: self.scratch.reserve(node.size) for node in nodes})
        self.scratch.reserve(accumulators.size)
        return accumulators
