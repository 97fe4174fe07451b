"""The facades of decision rules, which `Model.estimator` and `Model.test` derive before the data are observed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Never, Self

from posteriori.analysis.decisions import estimator, hypothesis_test
from posteriori.api.base import Picklable, Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from posteriori.api.summary import Summary
    from posteriori.data.type_aliases import DataValue
    from posteriori.presentation.description import Description
    from posteriori.utils.arrays import Array


class _EstimatorResult(Result, Picklable):
    """The summary and the plot that one estimator and a list of estimators have in common."""

    def _get_estimators(self) -> Sequence[estimator.Estimator]:
        raise NotImplementedError

    def summary(self, at: DataValue | Mapping[str, DataValue] = None, rows: Sequence[int] = ()) -> Summary:
        """Tabulate the mean squared error of each rule.

        Parameters
        ----------
        at
            A true value of the target, or a mapping of latent variables to true values, for the bias and variance.
        rows
            Sample sizes at which to add the mean squared error.

        Returns
        -------
        Summary
            One row for each rule.
        """
        from posteriori.api.summary import Summary
        from posteriori.presentation.decisions import describe_estimators

        return Summary.from_description(describe_estimators(self._get_estimators(), at, rows))

    def plot(
        self,
        *names: str,
        ax: Axes | Sequence[Axes] | Array | None = None,
        at: DataValue | Mapping[str, DataValue] = None,
        rows: Sequence[int] | None = None,
        **unsupported: Never,
    ) -> Axes | Array:
        """Plot the rules and their mean squared errors with Matplotlib.

        Parameters
        ----------
        *names
            The panels to draw. The default is all panels.
        ax
            The axes to draw on, one for each panel. The default is a new figure.
        at, rows
            As in `summary`.
        **unsupported
            Any other keyword raises an error that lists the valid ones.

        Returns
        -------
        Axes or numpy.ndarray
            The axes, as an array if there are several panels.
        """
        return self._plot(names, ax, unsupported, at=at, rows=rows)


class Estimator(estimator.Estimator, _EstimatorResult):
    """An estimator and its risk. Call it on data for the estimate. Each scalar risk has an `error`."""

    def _get_estimators(self) -> Sequence[estimator.Estimator]:
        return [self]


class Estimators(estimator.EstimatorSet[Estimator], _EstimatorResult):
    """Several estimators of one target, indexed by rule or by position. Results have the rules on their first axis."""

    @classmethod
    def from_core(cls, result: Any) -> Self:
        """Return a facade with an `Estimator` for each member of `result`. @private"""
        return cls([Estimator.from_core(member) for member in result])

    def _get_estimators(self) -> Sequence[estimator.Estimator]:
        return list(self)


class HypothesisTest(hypothesis_test.HypothesisTest, Result, Picklable):
    """A test among the `values` of a discrete latent variable, and its error rates. Call it on data to decide."""

    def _describe(self) -> Description:
        from posteriori.presentation.decisions import describe_test

        return describe_test(self)
