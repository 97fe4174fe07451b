"""Plates: the axes of rows or levels along which a graph value varies.

A plate identifies an axis but not its length, which comes from the data. One graph therefore serves data sets of any
size.
"""

from __future__ import annotations

from enum import StrEnum, auto
from typing import NamedTuple


class PlateKind(StrEnum):
    """What the positions along a plate represent."""

    ROWS = auto()  # rows of the user's data
    LEVELS = auto()  # levels of a grouping factor
    ELEMENTS = auto()  # elements of a vector of fixed length
    INTERNAL = auto()  # an axis that an algorithm introduces, such as the distinct rows of a table


class Scope(StrEnum):
    """The data set to which a plate, an input or a variable belongs."""

    FITTED = auto()
    PREDICTED = auto()  # the new rows of a prediction


class Plate(NamedTuple):
    """An axis of rows or levels. Two plates are the same axis if all their fields are equal.

    `label` distinguishes plates of one kind. It is the length for `ELEMENTS`, and the column names for `LEVELS`.
    """

    kind: PlateKind
    label: str | int
    scope: Scope = Scope.FITTED

    def __str__(self) -> str:
        return f"{self.kind} of {self.label}"

    @property
    def fixed_length(self) -> int | None:
        """The length of a plate of vector elements, or None if the length depends on the data."""
        return int(self.label) if self.kind is PlateKind.ELEMENTS else None


def make_element_plate(length: int) -> Plate:
    """Return the plate along which the elements of a vector of this length are laid out as rows."""
    return Plate(PlateKind.ELEMENTS, int(length))


def make_internal_plate(label: str) -> Plate:
    """Return a plate for an axis that an algorithm introduces. The algorithm supplies its length."""
    return Plate(PlateKind.INTERNAL, label)


def is_row_plate(plate: Plate | None) -> bool:
    """Return True if `plate` is an axis of data rows, fitted or predicted."""
    return plate is not None and plate.kind is PlateKind.ROWS


def is_element_plate(plate: Plate | None) -> bool:
    """Return True if `plate` lays out the elements of a fixed-length vector."""
    return plate is not None and plate.kind is PlateKind.ELEMENTS


def get_sort_key(plate: Plate | None) -> tuple[str, ...]:
    """Return a key that orders plates reproducibly, with None first."""
    return () if plate is None else tuple(map(str, plate))
