"""Keys of the data leaves of a model's graph. A key specifies how a `Binding` computes the value of its leaf."""

from __future__ import annotations

from enum import StrEnum, auto
from typing import Any, NamedTuple

from posteriori.compiler.graph.node import Node
from posteriori.compiler.graph.plates import Plate, Scope

# For each axis of a variable's levels, the names of the columns whose labels it pools.
GroupingFactor = tuple[tuple[str, ...], ...]
# For each axis of a level lookup, (True, column name) or (False, literal label).
LevelIndex = tuple[tuple[bool, Any], ...]


class InputKind(StrEnum):
    """How an input is computed. Each comment names the fields of `InputKey` that the kind uses."""

    COLUMN = auto()  # the numbers in column `name`; a missing value raises
    FILLED_COLUMN = auto()  # the numbers in column `name`, with missing values replaced by a valid value
    PRESENCE_MASK = auto()  # 1 where column `name` is not missing
    LABEL_MATCH = auto()  # 1 where column `name` equals `labels[0]`
    OUTCOME_INDEX = auto()  # the index in `labels` of each value of column `name`; see `allows_missing`
    ROW_WEIGHT = auto()  # the frequency weight of each row of `plate`; 0 for padding rows
    AGGREGATE = auto()  # the value of `node`, such as mean(x), frozen under the expression text `name`
    LEVEL_INDEX = auto()  # the level of `factor` that `level_index` selects in each row
    FITTED_LEVEL_INDEX = auto()  # the fitted level of `factor` that `level_index` selects in each row; -1 if new
    LEVEL_VALUE = auto()  # one value of the row input `node` for each level of `factor`, for the prior of `name`
    SUPPLIED = auto()  # an array that a subclass of `Binding` supplies for `name` and `plate`


# The kinds whose `name` is a column of the data.
COLUMN_KINDS = frozenset(
    {
        InputKind.COLUMN,
        InputKind.FILLED_COLUMN,
        InputKind.PRESENCE_MASK,
        InputKind.LABEL_MATCH,
        InputKind.OUTCOME_INDEX,
    }
)


class InputKey(NamedTuple):
    """The `attr` of a data leaf whose value a `Binding` computes."""

    kind: InputKind
    name: str = ""
    scope: Scope = Scope.FITTED
    labels: tuple[str, ...] = ()
    allows_missing: bool = False
    plate: Plate | None = None
    factor: GroupingFactor = ()
    level_index: LevelIndex = ()
    node: Node | None = None

    @property
    def column_names(self) -> list[str]:
        """The data columns that this input reads directly."""
        if self.kind in COLUMN_KINDS:
            return [self.name]
        return [name for is_column, name in self.level_index if is_column]


def get_input_kind(node: Node) -> InputKind | None:
    """Return the kind of a leaf that a `Binding` computes, or None for any other node."""
    return node.attr.kind if isinstance(node.attr, InputKey) else None
