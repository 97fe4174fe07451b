"""The `Binding` class, which evaluates a plan's shape queries and computes the values of its data leaves.

A plan depends on the data only through a few queries (names, ranks, which lengths are equal), so it is valid for all
data that give the same results. The `InputKey` of a leaf specifies how to compute its value.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from posteriori.compiler.graph.node import Node
from posteriori.compiler.graph.plates import Plate, PlateKind, Scope
from posteriori.compiler.runtime.program import DataContext, LazyDict
from posteriori.data import Labels
from posteriori.errors import DataError, NotBatchableError, ResourceErrorGuard, suggest_name
from posteriori.modeling.binding.columns import BoundColumn
from posteriori.modeling.binding.input_keys import GroupingFactor, InputKey, InputKind, LevelIndex
from posteriori.utils.arrays import Array

Guard = tuple[Any, ...]  # a shape query of `Binding`, followed by its arguments
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# The maximum number of values, each with its own guards, that `GuardedCache` stores per key. A lookup checks the guards
# of each in turn, so the limit trades lookup time against rebuilds.
MAX_VARIANTS_PER_KEY = 8


class ColumnLayout(NamedTuple):
    """The metadata of a column that a plan uses: its plate, the shape of one row, and whether values are missing."""

    plate: Plate | None
    shape: tuple[int, ...]
    has_missing: bool


class GroupBatch(NamedTuple):
    """The rows of several groups, arranged along the batch axis.

    `row_indices` and `present_mask` have shape (row_count, batch_size). A shorter group is padded by repeating one of
    its rows, where `present_mask` is zero. The mask is None if no group is padded.
    """

    table_length: int  # the length of the columns that are split into groups
    row_indices: Array
    present_mask: Array | None


def make_level_plate(scope: Scope, factor: GroupingFactor) -> Plate:
    """Return the plate of the levels of `factor`, which is named after its columns."""
    return Plate(PlateKind.LEVELS, ", ".join(" | ".join(axis) for axis in factor), scope)


def _record_guard(
    query: Callable[Concatenate[Binding, _Parameters], _Result],
) -> Callable[Concatenate[Binding, _Parameters], _Result]:
    """Make a shape query record its result as a guard, as TorchDynamo does.

    A cached plan is reused only for data on which every query that was made while building it has the same result.
    """

    def record_query(binding: Binding, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        assert not kwargs, "a guard records positional arguments only"
        binding.guards[(query, *args)] = result = query(binding, *args, **kwargs)
        return result

    return record_query


class Binding:
    """The data of one fit or prediction, bound to the leaves of a graph.

    The `load_` methods return arrays with shape (*elements, plate, 1, batch), in which an axis may have length one.

    Parameters
    ----------
    columns
        The scalars, columns and matrices, by their names in the model.
    counts_column
        The name of the column of frequency weights.
    frozen_aggregates
        Earlier values of data aggregates such as `mean(x)`, by expression text.
    batch
        The groups of a fit with `by=`.
    fitted, fitted_data
        For the new rows of a prediction, the binding and the data context of the fit.
    """

    has_rows = True  # False if only sufficient statistics are stored
    data_class = DataContext

    def __init__(
        self,
        columns: Mapping[str, BoundColumn],
        counts_column: str | None = None,
        frozen_aggregates: Mapping[str, Array] | None = None,
        batch: GroupBatch | None = None,
        fitted: Binding | None = None,
        fitted_data: DataContext | None = None,
    ) -> None:
        self.columns = dict(columns)
        self.counts_column = counts_column
        self.batch = batch
        self.fitted = fitted
        self.frozen_aggregates = dict(frozen_aggregates or {})
        self.unused_names: Sequence[str] = ()  # the unused column names, for suggestions in error messages
        self.row_names: Collection[str] = ()  # the names that the plan uses as columns, and not as vectors
        self.scope = Scope.PREDICTED if fitted else Scope.FITTED
        self.guards: dict[Guard, Any] = {}
        self.plates_by_length: dict[int, Plate] = {}
        self.layouts: dict[str, ColumnLayout] = {}
        self.row_counts: dict[Plate, int] = {}  # the length of each row plate
        for name, column in columns.items():
            plate = None
            if column.shape:
                length = column.shape[0]
                plate = self.plates_by_length.setdefault(
                    length, Plate(PlateKind.ROWS, len(self.plates_by_length), self.scope)
                )
                self.row_counts[plate] = len(batch.row_indices) if batch and batch.table_length == length else length
            self.layouts[name] = ColumnLayout(plate, column.shape[1:], column.has_missing)
        self._levels: dict[GroupingFactor, Sequence[Any]] = {}
        self.factors: dict[Plate | None, GroupingFactor] = {}
        self._batch_size = batch.row_indices.shape[1] if batch else fitted_data.batch_size if fitted_data else 1
        self._fitted_data = fitted_data
        self.value_cache = dict(fitted_data.cache) if fitted_data else {}
        self._data_reference: Callable[[], DataContext | None] = lambda: None
        # The last value of each scalar input that an update has converted to a column.
        self.last_scalar_values: dict[str, BoundColumn] = {}

    @property
    def data(self) -> DataContext:
        """The data context that evaluates expressions on these data.

        The context refers to this binding for its leaves, so the binding holds it weakly: a reference cycle would keep
        the arrays of a discarded posterior alive until garbage collection. Computed values are stored in `value_cache`,
        which outlives the context.
        """
        data = self._data_reference()
        if data is None:
            data = self.data_class(LazyDict(self.compute_leaf), LazyDict(self.get_unguarded_length), self._batch_size)
            data.cache = self.value_cache
            self._data_reference = weakref.ref(data)
        return data

    def detach(self) -> None:
        """Copy the columns, so that the binding shares no memory with the caller's data."""
        for column in self.columns.values():
            column.detach()
        if data := self._data_reference():
            data.leaves.clear()  # type: ignore[attr-defined]

    @property
    def value_count(self) -> int:
        """The total number of values in all columns."""
        return sum(math.prod(column.shape) for column in self.columns.values())

    def require_rows(self, node: Node) -> None:
        """Raise DataError if `node` needs rows that were not stored. This class stores all rows."""

    def count_values(self, name: str) -> tuple[int, int]:
        """Return the numbers of present and of missing values in a column."""
        column = self.columns[name]
        return math.prod(column.shape) - column.missing_count, column.missing_count

    def count_values_by_name(self, names: Iterable[str]) -> dict[str, tuple[int, int]]:
        """Return the result of `count_values` for each of `names` that is in the data."""
        return {name: self.count_values(name) for name in names if name in self.layouts}

    @property
    def signature(self) -> Hashable:
        """The layout of the data, which is part of the key of a cached plan."""
        return (
            *self.layouts.items(),
            self.counts_column,
            self.batch and (self.plates_by_length[self.batch.table_length], self.batch.present_mask is None),
        )

    def check_guards(self, guards: Mapping[Guard, Any]) -> bool:
        """Return True if every recorded query gives its recorded result on these data."""
        return all(guard[0](self, *guard[1:]) == expected for guard, expected in guards.items())

    def compute_leaf(self, key: InputKey) -> Array:
        """Return the value of the data leaf that `key` identifies."""
        if key.scope is not self.scope:
            assert self._fitted_data
            return self._fitted_data.leaves[key]
        match key.kind:
            case InputKind.COLUMN:
                return self.load_column(key.name)
            case InputKind.FILLED_COLUMN:
                return self.load_filled_column(key.name)
            case InputKind.PRESENCE_MASK:
                return self.load_present_mask(key.name)
            case InputKind.LABEL_MATCH:
                return self.load_label_mask(key.name, key.labels[0])
            case InputKind.OUTCOME_INDEX:
                return self.load_outcome_codes(key.name, key.labels, key.allows_missing)
            case InputKind.ROW_WEIGHT:
                return self.load_weights(key.plate)
            case InputKind.AGGREGATE:
                assert key.node
                return self.load_aggregate(key.name, key.node)
            case InputKind.LEVEL_INDEX:
                return self.load_level_codes(key.factor, key.level_index)
            case InputKind.FITTED_LEVEL_INDEX:
                return self.load_fitted_codes(key.factor, key.level_index)
            case InputKind.LEVEL_VALUE:
                assert key.node
                return self.load_level_values(key.factor, key.node, key.name)
            case InputKind.SUPPLIED:
                return self.get_supplied_input(key.name, key.plate)

    def get_supplied_input(self, name: str, plate: Plate | None) -> Array:
        """Return the value of an input of the kind `SUPPLIED`. A subclass that uses such inputs overrides this."""
        raise KeyError(name)

    def get_unguarded_length(self, plate: Plate) -> int:
        """Return the length of `plate` without recording a guard. A plan must use `get_plate_length` instead."""
        if plate in self.row_counts:
            return self.row_counts[plate]
        if plate.fixed_length is not None:
            return plate.fixed_length
        if plate in self.factors:
            return len(self.get_levels(self.factors[plate]))
        assert self.fitted
        return self.fitted.get_unguarded_length(plate)

    def _to_graph_layout(self, values: Array) -> Array:
        """Rearrange `values` from (row_count, *elements) to (*elements, plate, 1, batch)."""
        if not values.ndim:
            return values.reshape(1, 1, 1)
        if self.batch and len(values) == self.batch.table_length:
            return np.moveaxis(values[self.batch.row_indices], (0, 1), (-2, -1))[..., None, :]
        return np.moveaxis(values, 0, -1)[..., None, None] if values.ndim > 1 else values[:, None, None]

    def is_grouped(self, plate: Plate | None) -> bool:
        """Return True if the rows of `plate` are split into groups, so that a plan may not use its length."""
        return self.batch is not None and plate == self.plates_by_length[self.batch.table_length]

    def is_weighted(self, plate: Plate | None) -> bool:
        """Return True if the rows of `plate` have frequency weights or padding."""
        is_padded = self.batch is not None and self.batch.present_mask is not None and self.is_grouped(plate)
        return is_padded or self.has_counts(plate)

    def has_counts(self, plate: Plate | None) -> bool:
        """Return True if the rows of `plate` have frequency weights."""
        return self.counts_column is not None and self.layouts[self.counts_column].plate == plate

    def format_location(self, plate: Plate | None, row_index: int, batch_index: int = 0) -> str:
        """Return the location of a row, level or element, for a message to the user."""
        if plate in self.factors:
            return f"level {self.get_levels(self.factors[plate])[row_index]!r}"
        column = next(
            (self.columns[name] for name, layout in self.layouts.items() if plate and layout.plate == plate), None
        )
        if column is None:
            return f"element {row_index}"
        return column.format_location(
            int(self.batch.row_indices[row_index, batch_index]) if self.batch and self.is_grouped(plate) else row_index
        )

    # Shape queries, which record guards

    @_record_guard
    def get_plate_length(self, plate: Plate) -> int:
        """Return the length of `plate`. Raise NotBatchableError if it may differ between groups."""
        if self.is_grouped(plate):
            raise NotBatchableError
        return self.get_unguarded_length(plate)

    @_record_guard
    def has_length(self, plate: Plate, length: int) -> bool:
        return not self.is_grouped(plate) and self.get_unguarded_length(plate) == length

    @_record_guard
    def get_scalar(self, name: str) -> float:
        return float(self.columns[name].numbers)

    @_record_guard
    def register_factor(self, factor: GroupingFactor) -> bool:
        """Define the level plate of `factor`. This is a guard so that reusing a plan defines the plate too."""
        if any(self.is_grouped(self.layouts[name].plate) for axis in factor for name in axis):
            raise NotBatchableError
        self.factors[make_level_plate(self.scope, factor)] = factor
        return True

    @_record_guard
    def has_one_row_per_level(self, factor: GroupingFactor, level_index: LevelIndex) -> bool:
        """Return True if `level_index` selects each level of `factor` once, in their order."""
        codes = self.load_level_codes(factor, level_index).ravel()
        return np.array_equal(codes, np.arange(len(self.get_levels(factor))))

    @_record_guard
    def find_level_index(self, factor: GroupingFactor, label: Any) -> int | None:
        """Return the index of `label` among the levels of `factor`, or None if it is absent."""
        levels = list(self.get_levels(factor))
        return levels.index(label) if label in levels else None

    @_record_guard
    def check_fitted_levels(self, factor: GroupingFactor, level_index: LevelIndex) -> tuple[bool, bool]:
        """Return whether any, and whether all, of the new rows have a level that was fitted."""
        is_fitted = self.load_fitted_codes(factor, level_index) >= 0
        return bool(is_fitted.any()), bool(is_fitted.all())

    # Values of the data leaves

    def load_column(self, name: str) -> Array:
        """Return the numbers in a column. Raise DataError if one is missing."""
        values = self.columns[name].numbers
        self.columns[name].require_complete()
        return self._to_graph_layout(values)

    def load_filled_column(self, name: str) -> Array:
        """Return a column with its missing values, which the presence mask excludes, replaced by a valid one."""
        values = self.columns[name].numbers
        missing_mask = self.columns[name].missing_mask
        return self._to_graph_layout(
            np.where(missing_mask, 1.0 if missing_mask.all() else values[~missing_mask][0], values)
        )

    def load_present_mask(self, name: str) -> Array:
        return self._to_graph_layout(np.asarray(1.0 - self.columns[name].missing_mask))

    def load_weights(self, plate: Plate | None) -> Array:
        """Return the frequency weight of each row of `plate`, which is zero for padding."""
        if self.batch is not None and self.batch.present_mask is not None and self.is_grouped(plate):
            weights = self.batch.present_mask[:, None]
        else:
            weights = np.ones((1, 1, 1))
        if self.counts_column and self.layouts[self.counts_column].plate == plate:
            return weights * self.load_column(self.counts_column)
        return weights

    def load_aggregate(self, text: str, node: Node) -> Array:
        """Return the value of the data aggregate `node`, which is frozen under `text` when first computed."""
        if text not in self.frozen_aggregates:
            self.frozen_aggregates[text] = self.data.evaluate(node)
        return self.frozen_aggregates[text]

    def load_label_mask(self, name: str, label: str) -> Array:
        """Return 1 where the column equals `label`. Raise DataError if it matches only up to case or whitespace."""
        self.columns[name].require_complete()
        codes, levels = self.columns[name].labels
        near_matches = [str(level) for level in levels if str(level).strip().casefold() == label.strip().casefold()]
        if near_matches and label not in near_matches:
            raise DataError(
                f'{name} never equals "{label}", but it contains "{near_matches[0]}"',
                fix="Use the same spelling in both.",
            )
        return self._to_graph_layout(np.array([str(level) == label for level in levels], float)[codes, ...])

    def load_outcome_codes(self, name: str, outcomes: tuple[str, ...], allows_missing: bool) -> Array:
        """Return the index of each row's label in `outcomes`, and 0 for a missing label."""
        column = self.columns[name]
        if not allows_missing:
            column.require_complete()
        codes, levels = column.labels
        for code, level in enumerate(levels):
            if str(level) not in outcomes:
                location = f" in {column.format_location(int(np.argmax(codes == code)))}" if column.shape else ""
                fix = suggest_name(level, outcomes, f"They are: {', '.join(outcomes)}.")
                raise DataError(f"{name} is {level!r}{location}, which is not one of the named outcomes", fix=fix)
        return self._to_graph_layout(
            np.array([*(outcomes.index(str(level)) for level in levels), 0], float)[codes, ...]
        )

    def load_level_codes(self, factor: GroupingFactor, level_index: LevelIndex) -> Array:
        """Return the index of each row's level. Raise DataError if a label is not a level of `factor`."""
        codes = self._find_level_codes(self.get_levels(factor), level_index)
        if (codes < 0).any():
            name = next(name for is_column, name in level_index if is_column)
            location = self.columns[name].format_location(int(np.argmax(codes < 0)))
            raise DataError(f"{name} in {location} is not among the {make_level_plate(Scope.FITTED, factor)}")
        return self._to_graph_layout(codes)

    def load_fitted_codes(self, factor: GroupingFactor, level_index: LevelIndex) -> Array:
        """Return the index of each new row's level among the fitted levels, and -1 for a new level."""
        assert self.fitted
        return self._to_graph_layout(self._find_level_codes(self.fitted.get_levels(factor), level_index))

    def load_level_values(self, factor: GroupingFactor, node: Node, variable_name: str) -> Array:
        """Return one value of the row input `node` for each level. Raise DataError if it varies within a level."""
        codes = self.load_level_codes(factor, tuple((True, axis[0]) for axis in factor)).ravel().astype(np.intp)
        first_rows = np.zeros(len(self.get_levels(factor)), np.intp)
        first_rows[codes[::-1]] = np.arange(len(codes))[::-1]
        values = self.data.evaluate(node)
        is_different = np.moveaxis(values != values[..., first_rows[codes], :, :], -3, 0).reshape(len(codes), -1).any(1)
        if is_different.any():
            row_index = int(is_different.argmax())
            key = node.attr
            first_location = self.format_location(node.plate, int(first_rows[codes[row_index]]))
            name = key.name or ", ".join(str(name) for _, name in key.level_index)
            factor_name = ", ".join(axis[0] for axis in factor)
            raise DataError(
                f"{name} varies within {factor_name} {self.get_levels(factor)[codes[row_index]]!r} "
                f"({first_location} and {self.format_location(node.plate, row_index)}), "
                f"but the prior of {variable_name} needs one value for each {factor_name}",
                fix=f"Correct the data; or, if distinct groups have one label, index {variable_name} by both columns.",
            )
        return values[..., first_rows, :, :]

    # Levels of grouping factors

    def get_levels(self, factor: GroupingFactor) -> Sequence[Any]:
        """Return the levels of `factor` in order of first appearance, as tuples if it has several axes."""
        if factor not in self._levels:
            if len(factor) == 1 and len(factor[0]) == 1:
                levels = self._get_joint_labels(((True, factor[0][0]),)).levels
            elif len(factor) == 1:
                levels = list(
                    dict.fromkeys(
                        level for name in factor[0] for level in self._get_joint_labels(((True, name),)).levels
                    )
                )
            else:
                levels = self._get_joint_labels(tuple((True, axis[0]) for axis in factor)).levels
            self._levels[factor] = levels
        return self._levels[factor]

    def _get_joint_labels(self, level_index: LevelIndex) -> Labels:
        """Return the joint labels of the columns and literals in `level_index`, in order of first appearance."""
        axis_labels = []
        for is_column, name in level_index:
            if is_column:
                self.columns[name].require_complete()
            axis_labels.append(self.columns[name].labels if is_column else Labels(np.zeros((), np.intp), [name]))
        if len(axis_labels) == 1:
            return axis_labels[0]
        level_counts = [len(labels.levels) for labels in axis_labels]
        joint_codes = np.asarray(
            np.ravel_multi_index(np.broadcast_arrays(*(labels.codes for labels in axis_labels)), level_counts)
        )
        distinct_codes, first_rows, codes = np.unique(joint_codes, return_index=True, return_inverse=True)
        order = np.argsort(first_rows)
        level_coordinates = zip(*np.unravel_index(distinct_codes[order], level_counts))
        levels = [
            tuple(labels.levels[int(code)] for labels, code in zip(axis_labels, coordinates))
            for coordinates in level_coordinates
        ]
        return Labels(np.argsort(order)[codes].reshape(joint_codes.shape), levels)

    def _find_level_codes(self, levels: Sequence[Any], level_index: LevelIndex) -> Array:
        """Return the index in `levels` of each row's label, and -1 where it is absent."""
        codes, row_levels = self._get_joint_labels(level_index)
        if row_levels is levels:
            return codes.astype(float)
        code_by_label = {label: code for code, label in enumerate(levels)}
        # Labels also match as text, because the label 7 in a file may be "7" in a mapping.
        code_by_text = {str(label): code for label, code in code_by_label.items()}
        return np.array([code_by_label.get(label, code_by_text.get(str(label), -1)) for label in row_levels], float)[
            codes, ...
        ]


class GuardedCache:
    """A bounded cache whose values are valid only for bindings that pass the guards recorded while building them."""

    def __init__(self, size: int) -> None:
        self._max_size = size
        self._entries: dict[Hashable, list[tuple[list[dict[Guard, Any]], Any]]] = {}

    def get_or_build(self, key: Hashable, bindings: Sequence[Binding], build: Callable[[], Any]) -> Any:
        """Return a cached value for `key` whose guards hold on `bindings`, or else call `build` and cache its result.

        When the cache is full, the older half of its keys is evicted.
        """
        for recorded_guards, value in self._entries.get(key, ()):
            if all(binding.check_guards(guards) for binding, guards in zip(bindings, recorded_guards)):
                return value
        for binding in bindings:
            binding.guards = {}
        with ResourceErrorGuard():
            value = build()
        if len(self._entries) >= self._max_size:
            self._entries = dict(list(self._entries.items())[self._max_size // 2 :])
        older_variants = self._entries.get(key, ())[: MAX_VARIANTS_PER_KEY - 1]
        self._entries[key] = [([dict(binding.guards) for binding in bindings], value), *older_variants]
        return value
