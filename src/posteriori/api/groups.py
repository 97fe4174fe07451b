"""The facades of the per-group posteriors, which `Model.posterior` returns when `by` is given."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Self

from posteriori.api.base import Picklable, Plottable, Result
from posteriori.api.posterior import AttemptWrapper, Posterior, wrap_attempt
from posteriori.errors import PosterioriError
from posteriori.inference.posterior import groups as core
from posteriori.inference.posterior.posterior import DataReport
from posteriori.utils.arrays import Array

if TYPE_CHECKING:
    from posteriori.api.summary import Summary
    from posteriori.data.type_aliases import DataSource, DataValue
    from posteriori.presentation.description import Description


class GroupMarginal(core.GroupMarginal, Plottable, Picklable):
    """The marginal posterior of one expression in every group. Results have the groups on their first axis."""


class Groups(Result, Picklable):
    """One independent posterior for each label in a column. Index it with an expression for a `GroupMarginal`.

    Results are arrays whose first axis follows `groups`. A group in `failures` has NaN in every result.
    """

    def __init__(self, result: core.Groups) -> None:
        self._core = result
        self.groups: Sequence[Any] = result.groups
        """The labels, in order of first appearance."""
        self.by: str = result.by
        """The name of the column that holds the labels."""
        self.data_report: DataReport = result.data_report
        """The unused columns, the dropped rows and the reader's notes."""

    @classmethod
    def from_core(cls, result: Any) -> Self:
        """Return a facade that wraps `result`. @private"""
        return cls(result)

    def to_core(self) -> core.Groups:
        """Return the wrapped core object. @private"""
        return self._core

    def __len__(self) -> int:
        return len(self._core)

    def group(self, label: Hashable) -> Posterior:
        """Return the posterior of one group, which supports every query.

        Parameters
        ----------
        label
            An element of `groups`.

        Returns
        -------
        Posterior
            The model fitted to the rows of that group.

        Raises
        ------
        DataError
            If there is no such group.
        InferenceError
            If the result cannot be computed to the tolerance.
        """
        with AttemptWrapper():
            return Posterior(self._core.group(label))

    @property
    def failures(self) -> dict[Any, PosterioriError]:
        """The error of each group whose fit or query failed, by label."""
        errors = self._core.failures
        for error in errors.values():
            wrap_attempt(error)
        return errors

    @property
    def rows(self) -> Array:
        """The number of rows in each group."""
        return self._core.rows

    @property
    def method(self) -> Array:
        """The inference method of each group, as in `Posterior.method`."""
        return self._core.method

    @property
    def error(self) -> Array:
        """The error bound of each group, in posterior standard deviations, as in `Posterior.error`."""
        return self._core.error

    @property
    def log_evidence(self) -> Array:
        """The log marginal likelihood of each group."""
        return self._core.log_evidence

    def __getitem__(self, expression: str) -> GroupMarginal:
        """Return the marginal posterior of `expression` in every group."""
        return GroupMarginal.from_core(self._core[expression])

    def predict(self, expression: str, new: DataSource | None = None, **constants: DataValue) -> GroupMarginal:
        """Return the posterior predictive distribution of an expression in every group, for the same new rows.

        Parameters
        ----------
        expression
            An expression in the model's variables.
        new
            The predictors of the new rows, in any form that `Model.posterior` accepts.
        **constants
            Further data, by name.

        Returns
        -------
        GroupMarginal
            Its results have one entry for each group and new row.

        Raises
        ------
        ModelError
            If the model or an expression is invalid.
        DataError
            If the data do not match the model.
        """
        return GroupMarginal.from_core(self._core.predict(expression, new, **constants))

    def prob(self, condition: str) -> Array:
        """Return the posterior probability of a condition in every group.

        Parameters
        ----------
        condition
            A Boolean expression, such as "a > b".

        Returns
        -------
        numpy.ndarray
            The probabilities, with the groups on the first axis.

        Raises
        ------
        ModelError
            If the model or an expression is invalid.
        """
        return self._core.prob(condition)

    def cov(self, a: str, b: str) -> Array:
        """Return the posterior covariance of two expressions in every group.

        Parameters
        ----------
        a, b
            Two expressions in the model's variables.

        Returns
        -------
        numpy.ndarray
            The covariances, with the groups on the first axis.

        Raises
        ------
        ModelError
            If the model or an expression is invalid.
        """
        return self._core.cov(a, b)

    def map(self) -> dict[str, Array]:
        """Return the joint posterior mode (MAP estimate) of each group, by variable name."""
        return self._core.map()

    def update(self, more: DataSource | None = None, /, **constants: DataValue) -> Groups:
        """Return the posteriors given further rows. This object is unchanged.

        Parameters
        ----------
        more
            The new rows, with the column `by`. A new label adds a group.
        **constants
            Further data, by name.

        Returns
        -------
        Groups
            The posteriors given all rows so far.

        Raises
        ------
        DataError
            If the data do not match the model.
        """
        from posteriori.inference.updating.groups import update_groups

        with AttemptWrapper():
            return Groups(update_groups(self._core, more, constants))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `posteriori.load`, atomically. The file holds the rows.

        Parameters
        ----------
        path
            The file to write.

        Raises
        ------
        DataError
            If the file cannot be written.
        PosterioriError
            If the model calls Python functions.
        """
        from posteriori.saving.store import save_result

        save_result(self._core, path)

    def explain(self) -> Summary:
        """Return the derivation for the first group whose fit succeeded."""
        from posteriori.api.summary import Summary
        from posteriori.presentation.explanation import explain_result

        with AttemptWrapper():
            return Summary.from_description(explain_result(self._core))

    def _describe(self) -> Description:
        from posteriori.presentation.posteriors import describe_groups

        return describe_groups(self._core)


def wrap_result(result: core.Posterior | core.Groups) -> Posterior | Groups:
    """Return the facade of a core posterior, or of core groups."""
    return Groups(result) if isinstance(result, core.Groups) else Posterior(result)
