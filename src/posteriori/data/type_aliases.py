"""Type aliases for the data that public calls accept. They are imported only for type checking."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import IO, Any, Protocol, TypeAlias

from posteriori.data import Table
from posteriori.utils.arrays import Array


class DataFrameLike(Protocol):
    """A pandas, Polars, Arrow or Dask table, matched structurally because those libraries are imported lazily."""

    @property
    def columns(self) -> Any: ...


class ArrayConvertible(Protocol):
    """An object that NumPy converts to an array, such as a pandas or Polars series."""

    def __array__(self) -> Any: ...


# The value of one variable: a scalar, a label, or a column of either, in which None is a missing value.
DataValue: TypeAlias = float | str | Sequence[Any] | ArrayConvertible | None

# Named columns: a mapping, a table, a structured array, the path of a file, or an open file.
DataSource: TypeAlias = Mapping[str, Any] | DataFrameLike | Table | Array | str | os.PathLike[str] | IO[Any]
