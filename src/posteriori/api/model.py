"""The public `Model` class, from which posteriors, simulations and decision rules are computed."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Never, overload

from posteriori.api.posterior import AttemptWrapper, Posterior
from posteriori.data import read
from posteriori.data.chunking import is_dask_frame, is_large_file
from posteriori.errors import ModelError, check_option, validate_seed
from posteriori.inference.engines.registry import ENGINES
from posteriori.inference.posterior import posterior as core
from posteriori.inference.posterior.fitting import Planner
from posteriori.inference.posterior.plan import PlanOptions
from posteriori.inference.posterior.posterior import DataReport, fit_posterior
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.columns import select_columns
from posteriori.modeling.binding.keywords import merge_data_keywords
from posteriori.modeling.translation.parse_model import parse_model
from posteriori.options import Settings
from posteriori.utils.arrays import Array
from posteriori.utils.progress import ProgressBar

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from posteriori.api.decisions import Estimator, Estimators, HypothesisTest
    from posteriori.api.groups import Groups
    from posteriori.api.likelihood import MaximumLikelihood
    from posteriori.data.type_aliases import DataSource, DataValue
    from posteriori.inference.updating.out_of_core import MapReduceJob

# Above this many data values, a model with sufficient statistics stores only those, which avoids a copy of the rows.
MAX_RETAINED_ELEMENTS = 4_000_000


class Model:
    """A parsed probabilistic model, which may be fitted any number of times.

    Create one with `Model.parse(text)` or `Model.read(path)`.

    Parameters
    ----------
    text
        The statements of the model, separated by newlines or semicolons.
    functions
        Python functions that the model may call, by name. Each is traced once to record its NumPy operations.
    """

    def __init__(self, text: str, functions: Mapping[str, Callable[..., Any]] | None = None) -> None:
        if not isinstance(text, str):
            raise ModelError(
                f"the model must be a string, not {type(text).__name__}", fix="For a file, use Model.read(path)."
            )
        self.text = text
        """The source text of the model."""
        self.planner = Planner(parse_model(text, functions))
        """The parsed model and its cache of compiled plans. @private"""

    @classmethod
    def parse(cls, text: str, functions: Mapping[str, Callable[..., Any]] | None = None) -> Model:
        """Parse a model from text.

        Parameters
        ----------
        text
            The statements of the model, separated by newlines or semicolons.
        functions
            Python functions that the model may call, by name. Each is traced once to record its NumPy operations.

        Returns
        -------
        Model
            The parsed model.

        Raises
        ------
        ModelError
            If the text is not a valid model.
        """
        return cls(text, functions)

    @classmethod
    def read(cls, path: str | os.PathLike[str], functions: Mapping[str, Callable[..., Any]] | None = None) -> Model:
        """Read and parse a model file.

        Parameters
        ----------
        path
            A UTF-8 text file.
        functions
            Python functions that the model may call, by name. Each is traced once to record its NumPy operations.

        Returns
        -------
        Model
            The parsed model.

        Raises
        ------
        ModelError
            If the file cannot be read, or is not a valid model.
        """
        try:
            return cls(Path(path).read_text(encoding="utf-8-sig"), functions)
        except OSError as error:
            raise ModelError(f"cannot read the model {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ModelError(f"the model {path} is not UTF-8 text", fix="Save it as UTF-8.") from None

    def __repr__(self) -> str:
        return f"Model.parse({self.text!r})"

    def _repr_html_(self) -> str:
        from posteriori.presentation.html import render_fragment
        from posteriori.presentation.mathml import render_mathml

        return render_fragment(render_mathml(self.text))

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.text, self.planner.parsed_model.traced_functions or None)

    @overload
    def posterior(
        self,
        data: DataSource | None = None,
        *,
        by: str,
        counts: str | None = None,
        drop_blank_rows: bool = False,
        tolerance: float | None = None,
        time_limit: float | None = None,
        seed: int | None = None,
        method: str | None = None,
        progress: bool | None = None,
        **constants: DataValue,
    ) -> Groups: ...

    @overload
    def posterior(
        self,
        data: DataSource | None = None,
        *,
        by: None = None,
        counts: str | None = None,
        drop_blank_rows: bool = False,
        tolerance: float | None = None,
        time_limit: float | None = None,
        seed: int | None = None,
        method: str | None = None,
        progress: bool | None = None,
        **constants: DataValue,
    ) -> Posterior: ...

    def posterior(
        self,
        data: DataSource | None = None,
        *,
        by: str | None = None,
        counts: str | None = None,
        drop_blank_rows: bool = False,
        tolerance: float | None = None,
        time_limit: float | None = None,
        seed: int | None = None,
        method: str | None = None,
        progress: bool | None = None,
        **constants: DataValue,
    ) -> Posterior | Groups:
        """Compute the posterior given the data, or the prior if there are no data.

        Parameters
        ----------
        data
            A mapping of names to values, a data frame, or the path of a data file. A Dask frame is processed on its
            workers.
        by
            The name of a column of labels. Each label gets an independent posterior.
        counts
            The name of a column of frequency weights: each row counts that many times.
        drop_blank_rows
            Whether to drop the rows that have a missing predictor, instead of raising `DataError`.
        tolerance
            The allowed numerical error of each mean and sd, in posterior standard deviations, between 0 and 1.
        time_limit
            A timeout for the fit, in seconds.
        seed
            The seed of the random draws. The default is 0.
        method
            "quadrature", "importance" or "nuts", to run only that engine, with no continuous variable marginalized
            exactly. Use it as a cross-check.
        progress
            Whether to show a progress bar. By default a long fit shows one in a terminal or a notebook.
        **constants
            Further data, by name.

        Returns
        -------
        Posterior or Groups
            `Groups` if `by` is given. With `by` and a Dask frame, a lazy Dask frame with one row for each group.

        Raises
        ------
        ModelError
            If the model or an expression is invalid.
        DataError
            If the data do not match the model.
        InferenceError
            If the posterior is improper, or no engine meets the tolerance in time. Its `attempt` may hold the
            unreliable result.
        """
        options: dict[str, Any] = {"by": by, "counts": counts, "tolerance": tolerance, "time_limit": time_limit}
        options |= {"seed": seed, "method": method, "progress": progress, "drop_blank_rows": drop_blank_rows or None}
        data, data_names = merge_data_keywords(self.planner.parsed_model, data, options)
        if data_names:
            options = {name: value for name, value in options.items() if value is not None and name not in data_names}
            options |= constants
            posterior: Posterior | Groups = self.posterior(data, **options)
            return posterior
        settings = _make_settings(tolerance, time_limit, seed, method)
        plan_options = PlanOptions(skip_elimination=method is not None)
        if by is not None and is_dask_frame(data):
            from posteriori.cluster import by_group

            # The overloads describe local data. For a Dask frame the result is a Dask frame, so both are untyped.
            frame: Any = data
            table_by_group: Any = by_group(
                self,
                frame,
                by,
                (),
                None,
                counts=counts,
                drop_blank_rows=drop_blank_rows,
                tolerance=tolerance,
                time_limit=time_limit,
                seed=seed,
                method=method,
                **constants,
            )
            return table_by_group
        if by is None and (is_dask_frame(data) or is_large_file(data)):
            from posteriori.inference.updating.out_of_core import MapReduceJob

            with ProgressBar(settings, progress), AttemptWrapper():
                job = MapReduceJob(self.planner, constants, counts, drop_blank_rows, plan_options)
                if fitted := _fit_out_of_core(job, data, settings):
                    return Posterior(fitted)
        table = read(data, constants)
        columns, unused_names, dropped_row_count = select_columns(
            self.planner.parsed_model, table, constants, {"by": by, "counts": counts}, drop_blank_rows
        )
        data_report = DataReport(tuple(unused_names), dropped_row_count, table.notes, drop_blank_rows)
        with ProgressBar(settings, progress), AttemptWrapper():
            if by is not None:
                from posteriori.api.groups import Groups
                from posteriori.inference.posterior.groups import fit_groups

                return Groups(fit_groups(self.planner, columns, by, counts, plan_options, settings, data_report))
            binding = Binding(columns, counts)
            if binding.value_count > MAX_RETAINED_ELEMENTS:
                from posteriori.inference.updating.update import LazyPosterior, compress_to_statistics

                unfitted = LazyPosterior(self.planner, binding, plan_options, settings, data_report)
                binding = (compress_to_statistics(unfitted) or unfitted).binding
            return Posterior(fit_posterior(self.planner, binding, plan_options, settings, data_report))

    def simulate(
        self, n: int = 1, data: DataSource | None = None, *, seed: int | None = None, **constants: DataValue
    ) -> dict[str, Array]:
        """Draw from the joint prior predictive distribution of the model.

        Parameters
        ----------
        n
            The number of independent draws.
        data
            Constants and predictors. A random variable that is in the data is fixed at that value.
        seed
            The seed of the random draws. The default is 0.
        **constants
            Further data, by name.

        Returns
        -------
        dict of str to numpy.ndarray
            The draws of each variable, along the first axis.

        Raises
        ------
        ModelError
            If the model or an expression is invalid.
        DataError
            If the data do not match the model.
        """
        parsed_model = self.planner.parsed_model
        data, data_names = merge_data_keywords(parsed_model, data, {"seed": seed})
        table = read(data, constants)
        columns = select_columns(parsed_model, table, constants, {}, False, requires_observations=False).columns
        settings = _make_settings(None, None, None if data_names else seed, None)
        data_report = DataReport(tuple(table.names))
        with AttemptWrapper():
            prior = fit_posterior(self.planner, Binding(columns), PlanOptions(fix_observed=True), settings, data_report)
        for name in parsed_model.topological_order:
            if name not in columns:
                prior[name]  # raises if the variable needs a column that is not in the data
        return prior.sample(n)

    @overload
    def estimator(
        self,
        target: str,
        given: str | Sequence[str],
        rule: str = "lms",
        *,
        rows: int = 1,
        data: DataSource | None = None,
        seed: int | None = None,
    ) -> Estimator: ...

    @overload
    def estimator(
        self,
        target: str,
        given: str | Sequence[str],
        rule: list[str],
        *,
        rows: int = 1,
        data: DataSource | None = None,
        seed: int | None = None,
    ) -> Estimators: ...

    def estimator(
        self,
        target: str,
        given: str | Sequence[str],
        rule: str | list[str] = "lms",
        *,
        rows: int = 1,
        data: DataSource | None = None,
        seed: int | None = None,
        **unsupported: Never,
    ) -> Estimator | Estimators:
        """Derive an estimator as a function of future data, with its risk.

        Parameters
        ----------
        target
            The expression to estimate.
        given
            The name or names of the variables that will be observed.
        rule
            "lms" (the posterior mean), "map", "median", "linear", "mle", a formula in the data, or a list of these.
        rows
            The number of independent rows of `given`.
        data
            The constants and predictors that the model needs, without the observations.
        seed
            The seed of the random draws. The default is 0.
        **unsupported
            Any other keyword raises an error that lists the valid ones.

        Returns
        -------
        Estimator or Estimators
            `Estimators` if `rule` is a list.

        Raises
        ------
        ModelError
            If the model or an expression is invalid.
        DataError
            If the data do not match the model.
        InferenceError
            If the result cannot be computed to the tolerance.
        """
        from posteriori.analysis.decisions.estimator import build_estimators
        from posteriori.api.decisions import Estimator, Estimators

        options = {"rows": rows, "data": data, "seed": seed, **unsupported}
        facade_type = Estimator if isinstance(rule, str) else Estimators
        return facade_type.from_core(build_estimators(self.planner, target, given, rule, options))

    def test(
        self,
        hypothesis: str,
        given: str | Sequence[str],
        *,
        loss: ArrayLike | None = None,
        false_alarm: float | None = None,
        rows: int = 1,
        data: DataSource | None = None,
        seed: int | None = None,
        **unsupported: Never,
    ) -> HypothesisTest:
        """Derive a hypothesis test as a function of future data, with its error rates.

        By default the test chooses the most probable hypothesis.

        Parameters
        ----------
        hypothesis
            A discrete latent variable, or a condition.
        given
            The name or names of the variables that will be observed.
        loss
            A matrix indexed as `loss[truth][decision]`. The test then minimizes the expected loss.
        false_alarm
            A type I error rate. The test is then the Neyman-Pearson test, with the first value as the null hypothesis.
        rows
            The number of independent rows of `given`.
        data
            The constants and predictors that the model needs, without the observations.
        seed
            The seed of the random draws. The default is 0.
        **unsupported
            Any other keyword raises an error that lists the valid ones.

        Returns
        -------
        HypothesisTest
            The decision rule, which can be called on data.

        Raises
        ------
        ModelError
            If the model or an expression is invalid.
        DataError
            If the data do not match the model.
        InferenceError
            If the result cannot be computed to the tolerance.
        """
        from posteriori.analysis.decisions.experiment import build_experiment
        from posteriori.api.decisions import HypothesisTest

        options = {"rows": rows, "data": data, "seed": seed, **unsupported}
        return HypothesisTest(build_experiment(self.planner, hypothesis, given, options), loss, false_alarm)

    def mle(
        self,
        data: DataSource | None = None,
        *,
        counts: str | None = None,
        drop_blank_rows: bool = False,
        **constants: DataValue,
    ) -> MaximumLikelihood:
        """Compute the maximum-likelihood fit.

        A prior supplies only the support of its parameter. Group-level effects are marginalized.

        Parameters
        ----------
        data
            A mapping of names to values, a data frame, or the path of a data file.
        counts
            The name of a column of frequency weights: each row counts that many times.
        drop_blank_rows
            Whether to drop the rows that have a missing predictor, instead of raising `DataError`.
        **constants
            Further data, by name.

        Returns
        -------
        MaximumLikelihood
            The estimates and their standard errors.

        Raises
        ------
        ModelError
            If the model or an expression is invalid.
        DataError
            If the data do not match the model.
        InferenceError
            If the likelihood has no unique maximum.
        """
        from posteriori.analysis.likelihood.fit import fit_likelihood
        from posteriori.api.likelihood import MaximumLikelihood

        data, data_names = merge_data_keywords(self.planner.parsed_model, data, {"counts": counts})
        counts = None if data_names else counts
        return MaximumLikelihood.from_core(fit_likelihood(self.planner, data, counts, drop_blank_rows, constants))


def _fit_out_of_core(job: MapReduceJob, data: Any, settings: Settings) -> core.Posterior | None:
    """Fit a Dask frame or a large file from sufficient statistics. None means that the file must be read in full."""
    if is_dask_frame(data):
        from posteriori.cluster.statistics import merge_statistics

        return merge_statistics(job, data, settings)
    from posteriori.inference.updating.out_of_core import fit_file_in_chunks

    return fit_file_in_chunks(job, data, settings)


def _make_settings(tolerance: Any, time_limit: Any, seed: Any, method: Any) -> Settings:
    """Validate the options of a fit, and convert `time_limit` to a deadline."""
    if tolerance is not None:
        is_fraction = isinstance(tolerance, Real) and 0 < float(tolerance) < 1
        check_option("tolerance", tolerance, is_fraction, "a number between 0 and 1")
    if time_limit is not None:
        is_positive = isinstance(time_limit, Real) and float(time_limit) > 0
        check_option("time_limit", time_limit, is_positive, "a positive number of seconds")
    if method is not None:
        check_option("method", method, isinstance(method, str) and method in ENGINES, f"one of {', '.join(ENGINES)}")
    return Settings(tolerance, validate_seed(seed), method, time.monotonic() + (time_limit or math.inf), time_limit)
