"""The facade of a posterior, which `Model.posterior` returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Never, Self

from posteriori.api.base import Picklable, Result
from posteriori.api.marginal import Marginal
from posteriori.errors import InferenceError
from posteriori.inference.posterior import posterior as core
from posteriori.utils.arrays import Array, FloatOrArray, OutcomeOrArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from numpy.typing import ArrayLike

    from posteriori.api.bayes_action import Decision
    from posteriori.api.checks import LeaveOneOut, PredictiveCheck, PriorSensitivity
    from posteriori.api.summary import Summary
    from posteriori.data.type_aliases import DataSource, DataValue
    from posteriori.presentation.description import Description


def wrap_attempt(error: BaseException | None) -> None:
    """Replace the core posterior in the `attempt` of an `InferenceError` with its facade."""
    if isinstance(error, InferenceError) and isinstance(error.attempt, core.Posterior):
        error.attempt = Posterior(error.attempt)


class AttemptWrapper:
    """A context manager that applies `wrap_attempt` to any exception that propagates through it."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        wrap_attempt(error)


class Posterior(Result, Picklable):
    """The posterior of a model given data. Index it with any expression for that expression's marginal."""

    def __init__(self, result: core.Posterior) -> None:
        self._core = result

    @classmethod
    def from_core(cls, result: Any) -> Self:
        """Return a facade that wraps `result`. @private"""
        return cls(result)

    def to_core(self) -> core.Posterior:
        """Return the wrapped core object. @private"""
        return self._core

    @cached_property
    def _fitted(self) -> core.Posterior:
        """The core posterior, after running the fit that an update or a load has deferred."""
        with AttemptWrapper():
            _ = self._core.method
        return self._core

    # Properties of the fit

    @property
    def method(self) -> str:
        """The inference method: "exact", "quadrature", "importance" or "nuts"."""
        return self._fitted.method

    @property
    def error(self) -> float:
        """A 95% bound on the numerical error of each mean and sd separately, in posterior standard deviations."""
        return self._fitted.error

    @property
    def is_reliable(self) -> bool:
        """Whether the fit met its tolerance. It is False only for the `attempt` of an `InferenceError`."""
        return self._fitted.is_reliable

    @property
    def steps(self) -> list[str]:
        """A description of each step of the fit: what was marginalized exactly, and what was computed numerically."""
        with AttemptWrapper():
            return self._fitted.steps

    @property
    def unknowns(self) -> list[str]:
        """The names of the latent variables, in the order of the model."""
        return self._core.unknowns

    @property
    def derived_names(self) -> list[str]:
        """The names of the deterministic variables that depend on latent variables."""
        return self._core.derived_names

    @property
    def observed(self) -> dict[str, tuple[int, int]]:
        """The number of used values and the number of missing values of each observed variable, by name."""
        return self._core.observed

    @property
    def inputs(self) -> dict[str, float | str | tuple[int, ...]]:
        """The constants and predictors by name: the value of a scalar, or the shape of an array."""
        return self._core.inputs

    @property
    def data_report(self) -> core.DataReport:
        """The unused columns, the dropped rows and the reader's notes."""
        return self._core.data_report

    @property
    def keeps_rows(self) -> bool:
        """Whether the rows are stored. It is False if only their sufficient statistics are."""
        return self._core.keeps_rows

    # Queries

    def __getitem__(self, expression: str) -> Marginal:
        """Return the marginal posterior of `expression`, such as "theta" or "a - b"."""
        with AttemptWrapper():
            return Marginal.from_core(self._fitted[expression])

    def prob(self, condition: str) -> FloatOrArray:
        """Return the posterior probability of a condition.

        Parameters
        ----------
        condition
            A Boolean expression, such as "a > b".

        Returns
        -------
        float or numpy.ndarray
            The probability, elementwise for a vector condition.

        Raises
        ------
        ModelError
            If the model or an expression is invalid.
        InferenceError
            If the result cannot be computed to the tolerance.
        """
        with AttemptWrapper():
            return self._fitted.prob(condition)

    def cov(self, a: str, b: str) -> FloatOrArray:
        """Return the posterior covariance of two expressions.

        Parameters
        ----------
        a, b
            Two expressions in the model's variables.

        Returns
        -------
        float or numpy.ndarray
            The covariance, elementwise for vectors.

        Raises
        ------
        ModelError
            If the model or an expression is invalid.
        InferenceError
            If the result cannot be computed to the tolerance.
        """
        with AttemptWrapper():
            return self._fitted.cov(a, b)

    def map(self) -> dict[str, OutcomeOrArray]:
        """Return the joint posterior mode (MAP estimate), by variable name.

        The density is that of the variables as declared, with no Jacobian. The mode may lie on a boundary.
        """
        with AttemptWrapper():
            return self._fitted.map()

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood of all data so far, with every constant. It requires proper priors."""
        with AttemptWrapper():
            return self._fitted.log_evidence

    @property
    def log_evidence_error(self) -> float:
        """A bound on the absolute error of `log_evidence`, in nats."""
        with AttemptWrapper():
            return self._fitted.log_evidence_error

    def predict(self, expression: str, new: DataSource | None = None, **constants: DataValue) -> Marginal:
        """Return the posterior predictive distribution of an expression for new rows.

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
        Marginal
            Its results have one element for each new row.

        Raises
        ------
        ModelError
            If the model or an expression is invalid.
        DataError
            If the data do not match the model.
        InferenceError
            If the result cannot be computed to the tolerance.
        """
        with AttemptWrapper():
            return Marginal.from_core(self._fitted.predict(expression, new, **constants))

    def sample(self, n: int, seed: int | None = None) -> dict[str, Array]:
        """Draw from the joint posterior of the latent and derived variables.

        Parameters
        ----------
        n
            The number of draws.
        seed
            The seed of the random draws.

        Returns
        -------
        dict of str to numpy.ndarray
            The draws of each variable, along the first axis.

        Raises
        ------
        PosterioriError
            If `n` is not a valid number of draws.
        """
        with AttemptWrapper():
            return self._fitted.sample(n, seed)

    def decide(self, losses: Mapping[str, str | float]) -> Decision:
        """Return the Bayes action, which minimizes the posterior expected loss.

        Parameters
        ----------
        losses
            The loss of each action by name: a number, or an expression in the model's variables.

        Returns
        -------
        Decision
            The best action, and the expected loss of every action.

        Raises
        ------
        ModelError
            If the model or an expression is invalid.
        InferenceError
            If the result cannot be computed to the tolerance.
        """
        from posteriori.api.bayes_action import Decision

        with AttemptWrapper():
            return Decision(self._fitted, losses)

    # Model checks

    def check(
        self,
        name: str | None = None,
        data: DataSource | None = None,
        *,
        statistics: Mapping[str, Callable[[Array], float]] | None = None,
    ) -> PredictiveCheck:
        """Run a posterior predictive check of an observed variable.

        Parameters
        ----------
        name
            The observed variable. It may be omitted if there is only one.
        data
            The fitted rows. They are needed only if `keeps_rows` is False.
        statistics
            Further test statistics by name, as functions of the values, such as `{"median": np.median}`.

        Returns
        -------
        PredictiveCheck
            Each observed statistic, with its tail probability among replicated data sets.

        Raises
        ------
        PosterioriError
            If the rows were not kept and `data` does not supply them.
        """
        from posteriori.analysis.checking.predictive import run_predictive_check
        from posteriori.api.checks import PredictiveCheck

        with AttemptWrapper():
            return PredictiveCheck.from_core(run_predictive_check(self._core, name, data, statistics))

    def loo(
        self, data: DataSource | None = None, *, name: str | None = None, refits: int | Literal["all"] | None = None
    ) -> LeaveOneOut:
        """Estimate predictive accuracy by leave-one-out cross-validation.

        Parameters
        ----------
        data
            The fitted rows. They are needed only if `keeps_rows` is False.
        name
            An observed variable, to leave out only its value in each row.
        refits
            The maximum number of rows to refit where importance reweighting fails, or "all" to refit for every row.

        Returns
        -------
        LeaveOneOut
            The score and its standard error.

        Raises
        ------
        PosterioriError
            If the rows were not kept and `data` does not supply them.
        """
        from posteriori.analysis.checking.loo import compute_loo
        from posteriori.api.checks import LeaveOneOut

        with AttemptWrapper():
            return LeaveOneOut.from_core(compute_loo(self._core, data, name, refits))

    def prior_sensitivity(self, *expressions: str) -> PriorSensitivity:
        """Measure the sensitivity of the posterior to the priors, by power scaling.

        Parameters
        ----------
        *expressions
            The expressions to examine. The default is the latent variables.

        Returns
        -------
        PriorSensitivity
            The influence of the priors on each expression.

        Raises
        ------
        ModelError
            If the model or an expression is invalid.
        InferenceError
            If the result cannot be computed to the tolerance.
        """
        from posteriori.analysis.checking.sensitivity import compute_prior_sensitivity
        from posteriori.api.checks import PriorSensitivity

        with AttemptWrapper():
            return PriorSensitivity.from_core(compute_prior_sensitivity(self._fitted, expressions))

    # New posteriors

    def given(self, condition: str) -> Posterior:
        """Return this posterior conditioned on an event.

        Parameters
        ----------
        condition
            A Boolean expression, such as "a > b".

        Returns
        -------
        Posterior
            A new posterior, in which `condition` holds.

        Raises
        ------
        ModelError
            If the model or an expression is invalid.
        InferenceError
            If the result cannot be computed to the tolerance.
        """
        with AttemptWrapper():
            return Posterior(self._core.given(condition))

    def update(self, more: DataSource | None = None, /, **constants: DataValue) -> Posterior:
        """Return the posterior given further rows. This object is unchanged.

        Parameters
        ----------
        more
            The new rows, in any form that `Model.posterior` accepts.
        **constants
            Further data, by name. `counts="column"` names a column of frequency weights for the new rows.

        Returns
        -------
        Posterior
            The same posterior as a fit to all rows at once. Its fit may be deferred until the first query.

        Raises
        ------
        DataError
            If the data do not match the model.
        """
        if buffered_posterior := self._core.try_buffer_row(more, constants):
            return Posterior(buffered_posterior)
        from posteriori.inference.updating.dispatch import update_posterior

        with AttemptWrapper():
            return Posterior(update_posterior(self._core, more, constants))

    # Export

    def save(self, path: str | os.PathLike[str], *, rows: bool | None = None) -> None:
        """Write a file for `posteriori.load`, atomically.

        Parameters
        ----------
        path
            The file to write.
        rows
            By default the file holds sufficient statistics if the model has them, and otherwise the rows. True always
            stores the rows, and False never does.

        Raises
        ------
        DataError
            If the file cannot be written.
        PosterioriError
            If `rows` cannot be satisfied, the model calls Python functions, or the fit is unreliable.
        """
        from posteriori.saving.store import save_result

        with AttemptWrapper():
            save_result(self._core, path, rows)

    def to_arviz(self, data: DataSource | None = None, *, draws: int = 1000, chains: int = 4, rows: bool = True) -> Any:
        """Export joint draws to ArviZ, with labeled coordinates.

        Parameters
        ----------
        data
            The fitted rows. They are needed only if `keeps_rows` is False.
        draws
            The number of draws in each chain.
        chains
            The number of chains into which the draws are divided.
        rows
            Whether to include the data, their pointwise log likelihood and posterior predictive replicates.

        Returns
        -------
        arviz.InferenceData or xarray.DataTree
            A `DataTree` from ArviZ 1.0 on.

        Raises
        ------
        PosterioriError
            If ArviZ is not installed, the rows are unavailable, or the draws exceed the memory limit.
        """
        from posteriori.interop.arviz import to_arviz

        with AttemptWrapper():
            return to_arviz(self._core, data, draws, chains, rows)

    def plot(
        self,
        *names: str,
        ax: Axes | Sequence[Axes] | Array | None = None,
        against: str | ArrayLike | None = None,
        new: DataSource | None = None,
        **unsupported: Never,
    ) -> Axes | Array:
        """Plot marginals, a joint distribution or a fitted curve with Matplotlib.

        Parameters
        ----------
        *names
            The expressions to plot; two give their joint plot. The default is every latent variable.
        ax
            The axes to draw on, one for each panel. The default is a new figure.
        against
            The horizontal axis of a curve: the name of a column, or one value for each row.
        new
            New rows, to plot predictions for.
        **unsupported
            Any other keyword raises an error that lists the valid ones.

        Returns
        -------
        Axes or numpy.ndarray
            The axes, as an array if there are several panels.
        """
        return self._plot(names, ax, unsupported, against=against, new=new)

    def explain(self) -> Summary:
        """Return the derivation: the elimination rules that applied, their closed forms, and the numerical steps."""
        from posteriori.api.summary import Summary
        from posteriori.presentation.explanation import explain_result

        with AttemptWrapper():
            return Summary.from_description(explain_result(self._fitted))

    def _describe(self) -> Description:
        """Return the observed, latent and unused names, the method and its error, and a table of the marginals."""
        from posteriori.presentation.posteriors import describe_posterior

        with AttemptWrapper():
            return describe_posterior(self._fitted)
