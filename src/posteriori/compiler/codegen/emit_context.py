"""The interface between lowering rules and the loop that they emit into, and helpers for element indices."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from posteriori.compiler.codegen.ir import Function, IntegerOperand, Operand, Value
from posteriori.compiler.graph.node import Node, Shape
from posteriori.compiler.graph.plates import Plate

# Maximum trip count of a loop over elements that is unrolled, since compile time grows with code size.
MAX_UNROLLED_STEPS = 16

ElementIndex = tuple[IntegerOperand, ...]


class EmitContext(Protocol):
    """The methods that a fused loop provides to a lowering rule."""

    function: Function

    def read(self, node: Node, index: ElementIndex, row: IntegerOperand) -> Value:
        """Return one element of `node` in one row."""

    def write(self, node: Node, index: ElementIndex, row: IntegerOperand, value: Operand) -> None:
        """Store one element of `node`, which must have a buffer."""

    def get_plate_length(self, plate: Plate | None) -> IntegerOperand:
        """Return the row count of `plate`, or 1 for None."""


def iterate_indices(function: Function, shape: Shape, step_count: int) -> Iterator[ElementIndex]:
    """Yield the element indices of `shape`: unrolled if `step_count` is small, and otherwise as loop counters."""
    if not shape:
        yield ()
        return
    for first_index in (
        range(shape[0]) if step_count <= MAX_UNROLLED_STEPS or shape[0] == 1 else function.emit_loop(0, shape[0])
    ):
        for remaining_indices in iterate_indices(function, shape[1:], step_count):
            yield (first_index, *remaining_indices)


def ravel_index(index: ElementIndex, shape: Shape) -> IntegerOperand:
    """Return the row-major flat index of `index` in `shape`."""
    flat_index: IntegerOperand = 0
    for axis_index, length in zip(index, shape, strict=True):
        flat_index = flat_index * length + axis_index
    return flat_index
