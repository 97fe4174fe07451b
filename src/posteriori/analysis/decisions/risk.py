"""The risk of an estimator under squared error: from moments where possible, and otherwise averaged over the data."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from posteriori.analysis.decisions.batch_evaluation import evaluate_rule
from posteriori.analysis.decisions.batch_posterior import BatchPosterior
from posteriori.analysis.decisions.data_expectation import (
    ExpectationTask,
    SimulatedDatasets,
    compute_data_expectation,
    integrate_over_data,
)
from posteriori.analysis.decisions.estimator_rules import EstimatorRule, FormulaRule, PosteriorMeanRule
from posteriori.analysis.decisions.experiment import BatchFailures, Experiment, SamplingModel
from posteriori.analysis.decisions.joint_grid import integrate_posterior_variance
from posteriori.analysis.decisions.linear_estimator import (
    LinearCombinations,
    PriorMoments,
    compute_prior_moments,
    concatenate_moments,
    count_numerical_dimensions,
    split_into_scalars,
)
from posteriori.analysis.decisions.poles import check_for_poles
from posteriori.errors import InferenceError
from posteriori.modeling.notation.parser import parse_expression
from posteriori.utils.arrays import Array


class Risk(NamedTuple):
    """The moments of the estimate minus the target, as pairs of values and numerical errors of shape (target_size,)."""

    bias: tuple[Array, Array]
    variance: tuple[Array, Array]
    mse: tuple[Array, Array]
    method: str


# A risk is reported as exact if the numerical error of its moments is below this many sds.
MAX_EXACT_ERROR_SDS = 1e-10
# A risk is reported as simulated if the numerical error of its moments is above this many sds.
MAX_QUADRATURE_ERROR_SDS = 1e-3


def compute_risk_from_moments(moments: PriorMoments) -> Risk:
    """Return the risk from the moments of the estimation error. The reported method is inferred from their accuracy."""
    mean, variance, error = moments
    mse = np.where(np.isnan(mean), np.inf, variance + mean * mean)
    bias_error = np.nan_to_num(error * np.sqrt(variance), posinf=0)
    variance_error = np.nan_to_num(2 * error * variance, posinf=0)
    method = (
        "exact" if error <= MAX_EXACT_ERROR_SDS else "quadrature" if error <= MAX_QUADRATURE_ERROR_SDS else "simulation"
    )
    return Risk(
        (mean, bias_error),
        (variance, variance_error),
        (mse, variance_error + np.nan_to_num(2 * np.abs(mean) * bias_error)),
        method,
    )


# Maximum dimension in which the error moments of a formula rule are integrated directly, not averaged over the data.
MAX_FORMULA_DIMENSION = 2


class RiskEvaluator:
    """Computes and caches the risk of one rule, over the prior or with some latent variables fixed."""

    def __init__(self, experiment: Experiment, rule: EstimatorRule) -> None:
        self._experiment = experiment
        self._rule = rule
        self._target_size = int(np.prod(experiment.get_sampling_model().target_shape))
        self._risk_cache: dict[str, Risk] = {}
        self.methods: set[str] = set()  # the methods used so far: exact, quadrature or simulation

    def _make_task(
        self, compute_features: Any, control_feature_count: int, sampling_model: SamplingModel
    ) -> ExpectationTask:
        rule = self._rule
        return ExpectationTask(
            compute_features,
            control_feature_count,
            rule.dimension,
            rule.is_bayes and not sampling_model.fixed_values,
            rule.is_order_invariant,
            relative_error=rule.relative_error,
        )

    def _compute_estimates(self, posteriors: BatchPosterior | SimulatedDatasets) -> tuple[Array, BatchFailures]:
        """Apply the rule, reusing `posteriors` if they belong to the rule's sampling model."""
        if isinstance(posteriors, BatchPosterior) and posteriors.sampling_model is self._rule.sampling_model:
            return self._rule(posteriors.datasets, posteriors)
        return evaluate_rule(self._rule, posteriors.datasets, self._rule.cost_dimension)

    def _compute_error_moments(self, fixed_values: Mapping[str, Any]) -> PriorMoments | None:
        """Return the moments of the estimation error if it is linear or a low-dimensional formula, and otherwise
        None.
        """
        rule = self._rule
        if rule.linear_coefficients is not None:
            return LinearCombinations(
                self._experiment.get_sampling_model(fixed_values=fixed_values)
            ).compute_error_moments(*rule.linear_coefficients)
        if not isinstance(rule, FormulaRule):
            return None
        sampling_model = self._experiment.get_sampling_model(fixed_values=fixed_values)
        estimate = sampling_model.prior_translator.translate_query(parse_expression(rule.text))
        nodes = [
            estimate_element - target_element
            for estimate_element, target_element in zip(
                split_into_scalars(sampling_model, estimate),
                split_into_scalars(sampling_model, sampling_model.prior_target),
            )
        ]
        if any(count_numerical_dimensions(sampling_model, node) > MAX_FORMULA_DIMENSION for node in nodes):
            return None
        moments = concatenate_moments([compute_prior_moments(sampling_model, node) for node in nodes])
        return moments if moments.error < MAX_QUADRATURE_ERROR_SDS else None

    def _compute_risk(self, fixed_values: Mapping[str, Any]) -> Risk:
        """Compute the risk by the cheapest method that applies: moments, a joint grid, or an average over the data."""
        moments = self._compute_error_moments(fixed_values)
        sampling_model = self._experiment.get_sampling_model(self._rule.sampling_model.uses_statistics, fixed_values)
        if self._rule.may_have_poles and (not moments or np.isfinite(moments.variance).all()):
            check_for_poles(self._rule, sampling_model)
        if moments:
            return compute_risk_from_moments(moments)
        if (
            isinstance(self._rule, PosteriorMeanRule)
            and not fixed_values
            and (grid_result := integrate_posterior_variance(sampling_model))
        ):
            residual_variance = np.array(grid_result[:1]), np.array(grid_result[1:])
            return Risk((np.zeros(1), np.zeros(1)), residual_variance, residual_variance, "quadrature")

        def compute_features(posteriors: BatchPosterior | SimulatedDatasets) -> tuple[Array, BatchFailures]:
            estimate, failures = self._compute_estimates(posteriors)
            mean, variance = posteriors.moments
            return np.hstack([np.square(estimate - mean) + variance, estimate - mean]), failures

        expectation = compute_data_expectation(
            sampling_model, self._make_task(compute_features, self._target_size, sampling_model)
        )
        mse, bias = np.split(expectation.values, 2)
        mse_error, bias_error = np.split(expectation.errors, 2)
        variance = np.maximum(mse - bias * bias, 0), mse_error + 2 * np.abs(bias) * bias_error
        return Risk((bias, bias_error), variance, (mse, mse_error), expectation.method)

    def _check_within_prior_support(self, fixed_values: Mapping[str, Any]) -> None:
        """Raise InferenceError if a fixed value lies outside the support of its prior."""
        sampling_model = self._experiment.get_sampling_model()
        for name, value in fixed_values.items():
            if name in sampling_model.prior_translator.values and np.asarray(value).dtype.kind in "fiu":
                low, high = sampling_model.compute_bounds(sampling_model.prior_translator.values[name])
                if np.min(value) < low or np.max(value) > high:
                    raise InferenceError(
                        f"{name} is fixed at {value}, outside the range of its prior ({low:g} to {high:g}), "
                        "and the rule is undefined for some data that this value generates",
                        fix="Fix it inside that range, or widen the prior.",
                    ) from None

    def compute_bias(self, fixed_values: Mapping[str, Any]) -> tuple[Array, Array] | None:
        """Return the bias and its error by summation or quadrature, or None if neither applies.

        The bias can be finite where the mean squared error is not, and then simulation cannot bound its error.
        """
        sampling_model = self._experiment.get_sampling_model(self._rule.sampling_model.uses_statistics, fixed_values)
        target_size = self._target_size

        def compute_features(posteriors: BatchPosterior | SimulatedDatasets) -> tuple[Array, BatchFailures]:
            estimate, failures = self._compute_estimates(posteriors)
            estimation_error = estimate - posteriors.moments[0]
            return np.hstack([np.abs(estimation_error), estimation_error]), failures

        with np.errstate(all="ignore"):
            if self._rule.may_have_poles:
                check_for_poles(self._rule, sampling_model)
            expectation = integrate_over_data(
                sampling_model, self._make_task(compute_features, target_size, sampling_model)
            )
        self.methods |= {expectation.method} if expectation else set()
        return (expectation.values[target_size:], expectation.errors[target_size:]) if expectation else None

    def get_risk(self, fixed_values: Mapping[str, Any]) -> Risk:
        """Return the risk at `fixed_values`, which is computed on first use."""
        key = repr({name: np.asarray(value).tolist() for name, value in fixed_values.items()})
        if key not in self._risk_cache:
            with np.errstate(all="ignore"):
                try:
                    self._risk_cache[key] = self._compute_risk(fixed_values)
                except InferenceError:
                    self._check_within_prior_support(fixed_values)
                    raise
        self.methods.add(self._risk_cache[key].method)
        return self._risk_cache[key]

    @cached_property
    def prior_moments(self) -> PriorMoments:
        """The prior moments of the target."""
        sampling_model = self._experiment.get_sampling_model(use_statistics=True)
        with np.errstate(all="ignore"):
            return concatenate_moments(
                [
                    compute_prior_moments(sampling_model, node)
                    for node in split_into_scalars(sampling_model, sampling_model.prior_target)
                ]
            )

    def compute_explained_variance(self) -> tuple[Array, Array]:
        """Return the variance of the estimate over the data, and its numerical error."""
        rule = self._rule
        center = self.prior_moments.mean

        def compute_features(posteriors: BatchPosterior | SimulatedDatasets) -> tuple[Array, BatchFailures]:
            estimate, failures = self._compute_estimates(posteriors)
            return np.hstack([np.square(estimate - center), estimate - center]), failures

        with np.errstate(all="ignore"):
            if rule.linear_coefficients is not None:
                weights = np.hstack([np.zeros((len(center),) * 2), rule.linear_coefficients[0]])
                return compute_risk_from_moments(
                    LinearCombinations(self._experiment.get_sampling_model()).compute_moments(weights)
                ).variance
            expectation = compute_data_expectation(
                rule.sampling_model, self._make_task(compute_features, len(center), rule.sampling_model)
            )
            mean_square, mean = np.split(expectation.values, 2)
            mean_square_error, mean_error = np.split(expectation.errors, 2)
            return mean_square - mean * mean, mean_square_error + 2 * np.abs(mean) * mean_error
