"""The summary of a result, with a method for each output format. Each renderer is imported on first use."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Self

from posteriori.presentation.description import Description

if TYPE_CHECKING:
    import pandas
    import polars


class Summary(Description):
    """The facts, tables and notes of a result. `str` returns them as text, and a notebook displays them as HTML."""

    @classmethod
    def from_description(cls, description: Description) -> Self:
        """Return a summary with the same fields as `description`. @private"""
        return cls(**vars(description))

    def to_text(self, *, unicode: bool = True, notes: bool = True) -> str:
        """Render as text, rounded to the digits that the numerical error supports, with long tables truncated.

        Parameters
        ----------
        unicode
            Whether sparklines may use characters outside ASCII.
        notes
            Whether to append the notes.

        Returns
        -------
        str
            The text, as `print` shows it.
        """
        from posteriori.presentation.text import render_text

        return render_text(self, unicode, notes)

    def to_json(self) -> str:
        """Render as JSON, at full precision. A number that is not finite becomes `null`."""
        from posteriori.presentation.json_csv import render_json

        return render_json(self)

    def to_csv(self) -> str:
        """Render the rows of all tables as CSV, at full precision, under one header."""
        from posteriori.presentation.json_csv import render_csv

        return render_csv(self)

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
        from posteriori.presentation.dataframes import to_pandas

        return to_pandas(self, table)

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
        from posteriori.presentation.dataframes import to_polars

        return to_polars(self, table)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained HTML page with the model, the data used, the results, plots and checks.

        Parameters
        ----------
        path
            The file to write. An existing file is replaced.
        """
        from posteriori.presentation.report import write_report

        write_report(self, path)

    def _repr_html_(self) -> str:
        from posteriori.presentation.html import render_html

        return render_html(self)

    def __repr__(self) -> str:
        return self.to_text()
