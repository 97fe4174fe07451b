"""One layout for all rows of a stream, so that all chunks share one plan and one set of sufficient statistics.

Every row input is a column on one plate, every observation may be missing, and every row has a frequency weight.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from posteriori.compiler.graph.node import Node, walk_graph
from posteriori.compiler.graph.plates import Plate, PlateKind
from posteriori.compiler.runtime.program import DataContext
from posteriori.errors import DataError
from posteriori.modeling.binding.binding import Binding, ColumnLayout
from posteriori.modeling.binding.columns import BoundColumn
from posteriori.modeling.binding.input_keys import COLUMN_KINDS, InputKey, InputKind, get_input_kind
from posteriori.modeling.binding.prediction import make_columns
from posteriori.utils.arrays import Array

STREAM_PLATE = Plate(PlateKind.ROWS, "the stream")


class StreamSchema(NamedTuple):
    """The properties of a stream that determine its plan."""

    constants: Mapping[str, BoundColumn]
    row_shapes: Mapping[str, tuple[int, ...]]  # the shape of one row of each row input
    observed_names: tuple[str, ...]  # the row inputs that are observed variables
    frozen_aggregates: Mapping[str, Array]


def make_rows_not_stored_error() -> DataError:
    return DataError(
        "this needs the fitted rows, which were not kept: only their sufficient statistics were stored",
        fix="Pass the rows of interest to predict() instead.",
    )


def find_row_leaves(roots: Iterable[Node]) -> list[Node]:
    """Return the leaves under `roots` that read a column of the stream."""
    return [node for node in walk_graph(roots) if node.plate == STREAM_PLATE and get_input_kind(node) in COLUMN_KINDS]


class ChunkBinding(Binding):
    """The binding of one chunk of a stream. The chunk need not hold every column of the schema."""

    def __init__(
        self, schema: StreamSchema, row_columns: Mapping[str, BoundColumn], counts_column: str | None = None
    ) -> None:
        super().__init__(schema.constants, None, schema.frozen_aggregates)
        self.schema = schema
        self.counts_column = counts_column
        self.row_columns = dict(row_columns)
        self.plates_by_length[-1] = STREAM_PLATE
        self.layouts |= {
            name: ColumnLayout(STREAM_PLATE, shape, name in schema.observed_names)
            for name, shape in schema.row_shapes.items()
        }
        self.layouts |= {counts_column: ColumnLayout(STREAM_PLATE, (), False)} if counts_column else {}
        self.columns |= self.row_columns
        self.row_counts[STREAM_PLATE] = next((column.shape[0] for column in self.row_columns.values()), 1)

    @property
    def signature(self) -> Any:
        return tuple(sorted(self.layouts.items()))

    def is_grouped(self, plate: Plate | None) -> bool:
        """Return True for the stream's plate, because the plan must not depend on the length of a chunk."""
        return plate == STREAM_PLATE

    def is_weighted(self, plate: Plate | None) -> bool:
        return plate == STREAM_PLATE

    def format_location(self, plate: Plate | None, row_index: int, batch_index: int = 0) -> str:
        if plate != STREAM_PLATE:
            return super().format_location(plate, row_index, batch_index)
        return next(
            column for name, column in self.row_columns.items() if name in self.schema.observed_names
        ).format_location(row_index)

    def _make_ones(self, shape: tuple[int, ...] = ()) -> Array:
        """Return a read-only array of ones with shape (*shape, row_count, 1, 1)."""
        return np.broadcast_to(1.0, (*shape, self.row_counts[STREAM_PLATE], 1, 1))

    def load_weights(self, plate: Plate | None) -> Array:
        return self.load_column(self.counts_column) if self.counts_column else self._make_ones()

    def load_filled_column(self, name: str) -> Array:
        return super().load_filled_column(name) if self.columns[name].has_missing else self.load_column(name)

    def load_present_mask(self, name: str) -> Array:
        return (
            super().load_present_mask(name)
            if self.columns[name].has_missing
            else self._make_ones(self.layouts[name].shape)
        )


class _StatisticsContext(DataContext):
    """A data context in which every reduction over the stream must already be in the cache."""

    def compute_node(self, node: Node, values: dict[Node, Any]) -> Any:
        if node.plate != STREAM_PLATE and any(arg.plate == STREAM_PLATE for arg in node.args):
            raise make_rows_not_stored_error()
        return super().compute_node(node, values)


class RowlessBinding(ChunkBinding):
    """The binding of a stream of which only the sufficient statistics were stored.

    The values of a row evaluate to NaN, which the mode search ignores.
    """

    has_rows = False
    data_class = _StatisticsContext

    def __init__(
        self, schema: StreamSchema, statistics: Mapping[Node, Array], value_counts: Mapping[str, tuple[int, int]]
    ) -> None:
        super().__init__(
            schema, make_columns({name: np.full((1, *shape), np.nan) for name, shape in schema.row_shapes.items()})
        )
        self.value_cache = dict(statistics)
        self._value_counts = value_counts

    def count_values(self, name: str) -> tuple[int, int]:
        return self._value_counts[name] if name in self._value_counts else super().count_values(name)

    def compute_leaf(self, key: InputKey) -> Array:
        if key.kind is InputKind.ROW_WEIGHT:
            return self._make_ones() * math.nan
        if key.kind in COLUMN_KINDS and key.name in self.schema.row_shapes:
            return self._make_ones(self.schema.row_shapes[key.name]) * math.nan
        return super().compute_leaf(key)

    def require_rows(self, node: Node) -> None:
        if any(subexpression.plate == STREAM_PLATE for subexpression in walk_graph([node])):
            raise make_rows_not_stored_error()
