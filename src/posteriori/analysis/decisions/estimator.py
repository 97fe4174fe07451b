"""Point estimators as functions of data not yet observed, with their bias, variance and mean squared error."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from posteriori.analysis.decisions.batch_evaluation import evaluate_rule_or_raise, parse_datasets
from posteriori.analysis.decisions.batch_posterior import BatchPosterior
from posteriori.analysis.decisions.estimator_rules import LinearRule, PosteriorMeanRule, make_rule
from posteriori.analysis.decisions.experiment import BatchFailures, Experiment, build_experiment
from posteriori.analysis.decisions.risk import Risk, RiskEvaluator, compute_risk_from_moments
from posteriori.errors import DataError, InferenceError, ModelError, PosterioriError
from posteriori.inference.posterior.estimate import NamedResults
from posteriori.inference.posterior.fitting import Planner
from posteriori.inference.queries.estimate import ValueWithError, attach_error
from posteriori.inference.queries.marginal import label_outcomes
from posteriori.modeling.binding.columns import make_missing_name_error
from posteriori.utils.arrays import Array, FloatOrArray, OutcomeOrArray

if TYPE_CHECKING:
    from posteriori.data.type_aliases import DataSource, DataValue


def build_estimators(
    planner: Planner, target: Any, given: Any, rule: Any, options: Mapping[str, Any]
) -> Estimator | EstimatorSet:
    """Return one estimator if `rule` is a string, and a set that shares one experiment if it is a list."""
    rules = [rule] if isinstance(rule, str) else rule
    if not isinstance(rules, list | tuple) or not rules or not all(isinstance(name, str) for name in rules):
        raise ModelError(f"rule is {rule!r}, but it must be a name or a formula as text, or a list of them")
    experiment = build_experiment(planner, target, given, options)
    return (
        Estimator(experiment, rule)
        if isinstance(rule, str)
        else EstimatorSet([Estimator(experiment, name) for name in rules])
    )


class VarianceDecomposition(NamedTuple):
    """The prior variance of the target, the variance of the estimate, and the mean squared error."""

    prior: Any
    explained: Any
    left: Any


class Estimator:
    """An estimator and its risk. Call it on data for the estimate. Each scalar risk has a numerical `error`."""

    def __init__(self, experiment: Experiment, rule: str) -> None:
        self.experiment = experiment
        self.rule = rule
        self.target = experiment.target
        self.given = list(experiment.given)
        self.rows = experiment.row_count
        with np.errstate(all="ignore"):
            self._rule = make_rule(experiment, rule)
            self.shape = experiment.get_sampling_model().target_shape
        self.labels = experiment.get_sampling_model().labels
        self._risk_evaluator = RiskEvaluator(experiment, self._rule)
        self._error: float | None = None
        self.methods = self._risk_evaluator.methods  # the methods used so far: exact, quadrature or simulation

    def get_reduce_value(self) -> tuple[Any, ...]:
        """Return the constructor and the arguments that rebuild this estimator."""
        return Estimator, (self.experiment, self.rule)

    # Quantities conditional on the data

    def _to_user_shape(self, values: Array, batch_shape: tuple[int, ...]) -> Any:
        values = values.reshape(batch_shape + self.shape)
        return values if values.ndim else float(values)

    def _apply_rule(self, datasets: Array) -> Array:
        sampling_model = self._rule.sampling_model
        return evaluate_rule_or_raise(
            self._rule, sampling_model, sampling_model.compute_statistics(datasets), self._rule.cost_dimension
        )

    def compute_estimates(self, *data: DataValue | DataSource, **by_name: DataValue) -> FloatOrArray:
        """Return the estimates, with numeric codes in place of outcome labels."""
        datasets, batch_shape = parse_datasets(self.experiment, data, by_name)
        if not len(datasets):
            return np.zeros(batch_shape + self.shape)
        with np.errstate(all="ignore"):
            return self._to_user_shape(self._apply_rule(datasets), batch_shape)

    def __call__(self, *data: DataValue | DataSource, **by_name: DataValue) -> OutcomeOrArray:
        """Return the estimate of the target.

        Parameters
        ----------
        *data, **by_name
            The values of the given variables, by position or by name. Any leading axes are batch axes.

        Returns
        -------
        float, str or ndarray
            The estimates, with the batch axes first.
        """
        values = self.compute_estimates(*data, **by_name)
        sampling_model = self.experiment.get_sampling_model()
        return (
            label_outcomes(values, sampling_model.prior_translator.get_outcome_labels(sampling_model.prior_target))
            if self.rule in ("map", "mle")
            else values
        )

    def conditional_mse(self, *data: DataValue | DataSource, **by_name: DataValue) -> FloatOrArray:
        """Return the posterior expected squared error of the estimate.

        Parameters
        ----------
        *data, **by_name
            The values of the given variables, as for a call of the estimator.

        Returns
        -------
        float or ndarray
        """
        datasets, batch_shape = parse_datasets(self.experiment, data, by_name)
        if not len(datasets):
            return np.zeros(batch_shape + self.shape)

        def compute_moments(chunk: Array) -> tuple[Array, BatchFailures]:
            posteriors = BatchPosterior(sampling_model, chunk)
            return np.hstack(posteriors.moments), posteriors.failures

        with np.errstate(all="ignore"):
            sampling_model = self.experiment.get_sampling_model(use_statistics=True)
            mean, variance = np.hsplit(
                evaluate_rule_or_raise(
                    compute_moments,
                    sampling_model,
                    sampling_model.compute_statistics(datasets),
                    sampling_model.dimension,
                ),
                2,
            )
            if isinstance(self._rule, PosteriorMeanRule):
                return self._to_user_shape(variance, batch_shape)
            estimate = self._apply_rule(datasets)
            return self._to_user_shape(
                np.where(np.isnan(mean), np.inf, variance + np.square(estimate - mean)), batch_shape
            )

    # Quantities averaged over the data

    def validate_fixed_values(self, at: Any) -> dict[str, Any]:
        """Return `at` as a mapping from latent variables to values. A bare value refers to the target. @private"""
        parsed_model = self.experiment.parsed_model
        if at is None:
            return {}
        if not isinstance(at, Mapping):
            if self.target not in parsed_model.statements:
                fix = 'Fix the unknowns by name, as in at={"a": 1, "b": 2}.'
                raise ModelError(
                    f"{self.target} is a formula, so a single value of at= does not identify the unknown to fix",
                    fix=fix,
                )
            at = {self.target: at}
        latent_names = [
            name for name in parsed_model.random_names if name not in (*self.given, *self.experiment.columns)
        ]
        for name, value in at.items():
            if name not in latent_names:
                raise make_missing_name_error(
                    str(name), latent_names, f"{name} is not an unknown of the model, so it cannot be fixed"
                )
            shape = self.experiment.get_latent_shape(name)
            if shape is not None and np.shape(np.array(value, object)) != shape:
                expected = f"{' by '.join(map(str, shape))} values" if shape else "one value"
                raise DataError(
                    f"{name} is fixed at {value!r}, but it has {expected}", fix="Make one call for each value."
                )
        return dict(at)

    def get_risk(self, at: Any) -> Risk:
        """Return the bias, variance and MSE at the true values `at`, or over the prior if None. @private"""
        return self._risk_evaluator.get_risk(self.validate_fixed_values(at))

    def _report_value(self, values: Array, errors: Array) -> Any:
        """Reshape `values` to the target's shape, attach their largest error, and record it for `error`."""
        self._error = max(self._error or 0.0, float(np.max(errors)))
        return attach_error(values.reshape(self.shape), np.max(errors))

    def mse(
        self, at: DataValue | Mapping[str, DataValue] = None, rows: int | Sequence[int] | None = None
    ) -> ValueWithError | Array:
        """Return the mean squared error.

        Parameters
        ----------
        at : value or mapping, optional
            The true value of the target, or a mapping of unknowns to true values. The default averages over the prior.
        rows : int or sequence of int, optional
            Another sample size. A sequence adds a first axis to the result.

        Returns
        -------
        ValueWithError or ndarray

        Raises
        ------
        InferenceError
            If the mean squared error cannot be computed, as when the rule has a pole.
        """
        if rows is None:
            return self._report_value(*self.get_risk(at).mse)
        if np.ndim(rows):
            return np.array([self.mse(at, row_count) for row_count in rows])  # type: ignore[union-attr]
        risk = self.replace_row_count(rows).get_risk(at)  # type: ignore[arg-type]
        self.methods.add(risk.method)
        return self._report_value(*risk.mse)

    def bias(self, at: DataValue | Mapping[str, DataValue] = None) -> ValueWithError | Array:
        """Return the mean of the estimate minus the target.

        Parameters
        ----------
        at : value or mapping, optional
            As in `mse`.

        Returns
        -------
        ValueWithError or ndarray
        """
        try:
            return self._report_value(*self.get_risk(at).bias)
        except InferenceError:
            if bias_and_error := self._risk_evaluator.compute_bias(self.validate_fixed_values(at)):
                return self._report_value(*bias_and_error)
            raise

    def variance(self, at: DataValue | Mapping[str, DataValue] = None) -> ValueWithError | Array:
        """Return the variance of the estimate minus the target, so that `mse` is this plus the square of `bias`.

        Parameters
        ----------
        at : value or mapping, optional
            As in `mse`.

        Returns
        -------
        ValueWithError or ndarray
        """
        return self._report_value(*self.get_risk(at).variance)

    def replace_row_count(self, rows: int) -> Self:
        """Return the same estimator for a sample of `rows` rows."""
        resized_experiment = self.experiment.replace_row_count(rows)
        return self if resized_experiment is self.experiment else type(self)(resized_experiment, self.rule)

    @property
    def prior_variance(self) -> ValueWithError | Array:
        """The prior variance of the target, which is the mean squared error of the prior mean."""
        return attach_error(
            self._risk_evaluator.prior_moments.variance.reshape(self.shape),
            np.max(compute_risk_from_moments(self._risk_evaluator.prior_moments).variance[1]),
        )

    @cached_property
    def split(self) -> VarianceDecomposition:
        """The prior variance, the variance of the estimate and the mean squared error, computed independently.

        For "lms" and "linear" the first is the sum of the other two (the law of total variance).
        """
        explained_variance = self._risk_evaluator.compute_explained_variance()
        return VarianceDecomposition(
            self.prior_variance,
            attach_error(explained_variance[0].reshape(self.shape), explained_variance[1].max()),
            self.mse(),
        )

    @property
    def max_reported_error(self) -> float:
        """The largest numerical error of the risks returned so far, or 0 if there are none."""
        return self._error or 0.0

    @property
    def error(self) -> float:
        """The largest numerical error of the risks returned so far, or that of the overall MSE if there are none."""
        if self._error is None:
            self.mse()
        return self.max_reported_error

    # Linear rules

    def _require_linear_rule(self, attribute_description: str) -> LinearRule:
        if not isinstance(self._rule, LinearRule):
            raise PosterioriError(f"only a linear rule has {attribute_description}", fix='Pass rule="linear".')
        return self._rule

    @property
    def coefficients(self) -> list[float] | list[list[float]]:
        """The coefficient of each data value, in the order of `given`. A vector target has one list per element."""
        return list(self._require_linear_rule("coefficients").coefficients.reshape(*self.shape, -1).tolist())

    @property
    def terms(self) -> dict[str, FloatOrArray]:
        """The slopes, keyed by the input that each multiplies. Exchangeable rows enter through their mean."""
        slopes = self._require_linear_rule("terms").slopes
        names = []
        for name, shape in self.experiment.shapes.items():
            if self.experiment.get_sampling_model().is_exchangeable:
                names += [f"mean({name}{list(index) or ''})" for index in np.ndindex(shape[1:])]
            else:
                names += [f"{name}{list(index) or ''}" for index in np.ndindex(shape)]
        return {name: self._to_user_shape(column, ()) for name, column in zip(names, slopes.T)}

    @property
    def intercept(self) -> FloatOrArray:
        """The constant term of the linear estimator."""
        return self._to_user_shape(self._require_linear_rule("an intercept").intercept, ())

    @property
    def correlation(self) -> FloatOrArray:
        """The correlation of the target with the only input, or else with the estimate.

        The mean squared error is (1 - correlation^2) times the prior variance.
        """
        slopes = self._require_linear_rule("a correlation").slopes
        with np.errstate(all="ignore"):
            magnitude = np.sqrt(
                np.nan_to_num(np.ravel(self.split.explained) / self._risk_evaluator.prior_moments.variance).clip(0, 1)
            )
        return self._to_user_shape(magnitude * (np.sign(slopes[:, 0]) if slopes.shape[1] == 1 else 1), ())

    @property
    def note(self) -> str:
        """Any caveat about the definition of the rule for this model."""
        return self._rule.note


EstimatorT = TypeVar("EstimatorT", bound=Estimator)


class EstimatorSet(Generic[EstimatorT]):
    """Several estimators of one target, indexed by rule or by position. Results have the rules on their first axis."""

    def __init__(self, estimators: Sequence[EstimatorT]) -> None:
        self._estimators = list(estimators)
        self.rules = [estimator.rule for estimator in estimators]

    def __getitem__(self, rule: str | int) -> EstimatorT:
        by_position = {i - shift: estimator for i, estimator in enumerate(self._estimators) for shift in (0, len(self))}
        choices = NamedResults(by_position if isinstance(rule, int) else dict(zip(self.rules, self)), "a rule here")
        selected: EstimatorT = choices[rule]
        return selected

    def __iter__(self) -> Iterator[EstimatorT]:
        return iter(self._estimators)

    def __len__(self) -> int:
        return len(self._estimators)

    def __call__(self, *data: DataValue | DataSource, **by_name: DataValue) -> Array:
        return np.array([estimator(*data, **by_name) for estimator in self])

    def conditional_mse(self, *data: DataValue | DataSource, **by_name: DataValue) -> Array:
        """Return `Estimator.conditional_mse` for each rule."""
        return np.array([estimator.conditional_mse(*data, **by_name) for estimator in self])

    def mse(self, at: DataValue | Mapping[str, DataValue] = None, rows: int | Sequence[int] | None = None) -> Array:
        """Return `Estimator.mse` for each rule."""
        return np.array([estimator.mse(at, rows) for estimator in self])

    def bias(self, at: DataValue | Mapping[str, DataValue] = None) -> Array:
        """Return `Estimator.bias` for each rule."""
        return np.array([estimator.bias(at) for estimator in self])

    def variance(self, at: DataValue | Mapping[str, DataValue] = None) -> Array:
        """Return `Estimator.variance` for each rule."""
        return np.array([estimator.variance(at) for estimator in self])

    @property
    def error(self) -> float:
        """The numerical error of the rules, as in `Estimator.error`."""
        return max(estimator.error for estimator in self)
