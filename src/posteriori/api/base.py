"""The mixins that give facades their summaries, plots and pickling. Each imports its implementation on first use."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Never, Self

if TYPE_CHECKING:
    import pandas
    import polars
    from matplotlib.axes import Axes

    from posteriori.api.summary import Summary
    from posteriori.presentation.description import Description
    from posteriori.utils.arrays import Array


class Facade:
    """The conversions between a core result and its facade.

    These defaults are for a facade that subclasses its core class. A facade that wraps the core object overrides both.
    Both methods are internal: pdoc's private marker in their docstrings omits them from the API reference.
    """

    @classmethod
    def from_core(cls, result: Any) -> Self:
        """Return a facade that shares the attributes, and so the caches, of `result`. @private"""
        facade = object.__new__(cls)
        facade.__dict__ = result.__dict__
        return facade

    def to_core(self) -> object:
        """Return the object that the lower layers operate on. @private"""
        return self


class Picklable(Facade):
    """A facade that is pickled without its plans and machine code, which the receiving process rebuilds."""

    def __reduce__(self) -> tuple[Any, ...]:
        from posteriori.interop.pickling import reduce_result

        restore_core, arguments = reduce_result(self.to_core())
        return _restore_facade, (type(self), restore_core, arguments)


def _restore_facade(facade_type: type[Facade], restore_core: Callable[..., object], arguments: Sequence[Any]) -> Facade:
    return facade_type.from_core(restore_core(*arguments))


class Plottable(Facade):
    """A facade with a `plot` method.

    Here and in `Model`, `**unsupported: Never` lets a type checker reject an unknown keyword, while at run time the
    keyword raises an error that lists the valid ones.
    """

    def plot(self, *names: str, ax: Axes | Sequence[Axes] | Array | None = None, **unsupported: Never) -> Axes | Array:
        """Plot the result with Matplotlib.

        Parameters
        ----------
        *names
            The panels to draw, such as "roc", or expressions for the results of `by=`. The default is all panels.
        ax
            The axes to draw on, one for each panel. The default is a new figure.
        **unsupported
            Any other keyword raises an error that lists the valid ones.

        Returns
        -------
        Axes or numpy.ndarray
            The axes, as an array if there are several panels.
        """
        return self._plot(names, ax, unsupported)

    def _plot(
        self, names: Sequence[str], ax: object, unsupported: Mapping[str, object], **options: object
    ) -> Axes | Array:
        """Plot with the `options` that are not None. Any entry of `unsupported` raises an error."""
        from posteriori.presentation.plots import plot_result

        given_options = {name: value for name, value in options.items() if value is not None}
        return plot_result(self.to_core(), names, ax, {**given_options, **unsupported})


class Result(Plottable):
    """A facade with a summary, from which its text, HTML, data frames and report are rendered."""

    def _describe(self) -> Description:
        """Return the facts, tables and notes of the summary."""
        raise NotImplementedError

    def summary(self) -> Summary:
        """Return the result's facts, tables and notes, which can be printed or exported as JSON or CSV."""
        from posteriori.api.summary import Summary

        return Summary.from_description(self._describe())

    def to_pandas(self, table: str | None = None) -> pandas.DataFrame:
        """Return a table of the summary as a pandas data frame.

        Parameters
        ----------
        table
            The key of the table, as in the JSON output. The default is the first table.

        Returns
        -------
        pandas.DataFrame
            The values at full precision, indexed by row name.

        Raises
        ------
        PosterioriError
            If there is no such table, or pandas is not installed.
        """
        return self.summary().to_pandas(table)

    def to_polars(self, table: str | None = None) -> polars.DataFrame:
        """Return a table of the summary as a Polars data frame.

        Parameters
        ----------
        table
            The key of the table, as in the JSON output. The default is the first table.

        Returns
        -------
        polars.DataFrame
            The values at full precision, with the row names as a column.

        Raises
        ------
        PosterioriError
            If there is no such table, or Polars is not installed.
        """
        return self.summary().to_polars(table)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained HTML page with the model, the data used, the results, plots and checks.

        Parameters
        ----------
        path
            The file to write. An existing file is replaced.
        """
        self.summary().report(path)

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def __repr__(self) -> str:
        return str(self.summary())
