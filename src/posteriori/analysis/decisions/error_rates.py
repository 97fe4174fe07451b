"""The operating characteristics of a decision rule: its boundaries, critical value and error probabilities."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from posteriori.analysis.decisions.batch_evaluation import evaluate_in_batches
from posteriori.analysis.decisions.batch_posterior import BatchPosterior
from posteriori.analysis.decisions.data_expectation import (
    MAX_POSTERIOR_DIMENSION,
    ExpectationTask,
    compute_data_expectation,
    integrate_over_data,
    simulate_expectation,
)
from posteriori.analysis.decisions.decision_rule import DecisionRule
from posteriori.analysis.decisions.experiment import BatchFailures
from posteriori.analysis.decisions.neyman_pearson import (
    MAX_LOG_ODDS,
    UNDERFLOW_LOG_ODDS,
    CriticalValue,
    CriticalValueSearch,
)
from posteriori.analysis.decisions.regions import find_decision_boundaries
from posteriori.analysis.decisions.sample_space import SampleSpace
from posteriori.errors import InferenceError
from posteriori.inference.queries.estimate import ValueWithError
from posteriori.utils.arrays import Array

# Prior probability below which a hypothesis is rare: prior predictive draws may miss the data that it generates.
RARE_HYPOTHESIS_PROBABILITY = 0.05
# Number of data sets for a simulated ROC curve or critical value; trades accuracy against run time.
SIMULATED_DATASET_COUNT = 400_000
BULK_QUANTILES = (1e-6, 1 - 1e-6)  # outside these quantiles of the statistic, a near tie is not a decision boundary


class WeightedDatasets(NamedTuple):
    """Weighted data sets that cover every hypothesis, with the posterior probabilities of the hypotheses."""

    datasets: Array
    weights: Array
    probabilities: Array
    is_simulated: bool


class OverallRates(NamedTuple):
    """The error rates of a rule, averaged over the data."""

    confusion: Array  # (truth, decision); each row sums to 1
    confusion_errors: Array  # the absolute numerical error of each element
    error_probability: ValueWithError
    method: str


class _QuadratureFailedError(Exception):
    """Quadrature over the data failed, so the critical value must come from simulation."""


# Data sets simulated under each rare hypothesis, enough for approximate quantiles of the statistic.
RARE_HYPOTHESIS_DRAW_COUNT = 200
# Maximum probability under any hypothesis that simulated data sets may omit; large, to allow for Monte Carlo error.
MAX_SIMULATED_MISSING_MASS = 0.5
# Maximum probability under any hypothesis that summation or quadrature over the data may omit.
MAX_INTEGRATED_MISSING_MASS = 1e-3
# Maximum numerical error of a posterior, in posterior sds, for its decision to be used in the boundary search.
MAX_POSTERIOR_ERROR_SDS = 1e-3
# Multiple of the tie tolerance that a decision margin must exceed to be distinguishable from a tie.
CLEAR_MARGIN_TIE_FACTOR = 1e4
# Multiple of the posterior's numerical error that is added to the minimum margin of an unambiguous decision.
CLEAR_MARGIN_ERROR_FACTOR = 10
# Step of the grid search for decision boundaries, as a fraction of the gap between trial points.
SCAN_STEP_FRACTION = 0.125
# Approximate number of weighted data sets kept, by thinning, in the grid search for decision boundaries.
SCANNED_DATASET_COUNT = 4000
# Maximum number of recomputations of a small error probability. Refinement continues while the estimate grows
# tenfold, which shows that the scale of the tolerance was wrong.
MAX_REFINEMENT_COUNT = 3
MIN_VALUE_TO_ERROR_RATIO = 1e6  # an error probability with fewer than six accurate digits is refined
# Upper bound on the critical log odds before exponentiation, which keeps the likelihood ratio finite.
MAX_EXP_LOG_ODDS = 100.0


class ErrorRates:
    """Computes and caches the properties of a `DecisionRule` that are averages over the data."""

    def __init__(self, rule: DecisionRule) -> None:
        self.rule = rule
        self.sampling_model = rule.sampling_model

    def choose_hypotheses(
        self, datasets: Array, probabilities: Array, critical_value: CriticalValue | None = None
    ) -> Array:
        """Return the index of the chosen hypothesis for each data set, by default at the rule's critical value."""
        return self.rule.choose_hypotheses(datasets, probabilities, critical_value or self.critical_value)

    @property
    def statistic(self) -> str | None:
        """The formula of the scalar statistic on which the decision depends, or None if there is none."""
        if self.sampling_model.dataset_size > 1:
            return None
        statistic_model = self.sampling_model.statistic_model
        return statistic_model.formulas[self.rule.given[0]] if statistic_model else self.rule.given[0]

    @cached_property
    def decision_boundaries(self) -> tuple[Array, Array]:
        """The values of the statistic at which the decision changes, and the decision in each region."""
        if self.statistic is None:
            raise InferenceError(
                f"the data ({', '.join(self.rule.given)}) do not reduce to a scalar, so no thresholds exist",
                fix="Call the test on the data for its decision.",
            )
        if self.sampling_model.dimension > MAX_POSTERIOR_DIMENSION:
            raise InferenceError(
                "the posteriors are sampled, which is too imprecise to locate a threshold",
                fix="Call the test on the data for its decision.",
            )
        with np.errstate(all="ignore"):
            return self._find_boundaries()

    def _make_task(
        self, compute_features: Callable[[Array, Array], Array], control_feature_count: int, **options: Any
    ) -> ExpectationTask:
        """Return a task for `compute_features(datasets, probabilities)`, by default with an absolute tolerance."""

        def compute_from_posteriors(posteriors: Any) -> tuple[Array, BatchFailures]:
            return compute_features(
                posteriors.datasets, posteriors.compute_probabilities(self.rule.hypothesis_codes)
            ), posteriors.failures

        return ExpectationTask(
            compute_from_posteriors, control_feature_count, 0, True, **{"absolute_scale": 1.0, **options}
        )

    @cached_property
    def sample_space(self) -> SampleSpace:
        return SampleSpace(self.sampling_model)

    @property
    def has_continuous_statistic(self) -> bool:
        return self.sampling_model.dataset_size == 1 and len(self.sample_space.continuous_indices) == 1

    @cached_property
    def _rare_hypothesis_quantiles(self) -> Array:
        """Quantiles of the statistic under each rare hypothesis, used as breakpoints of the quadrature."""
        quantiles = [np.zeros(0)]
        if self.has_continuous_statistic and self.rule.hypothesis in self.rule.experiment.parsed_model.stochastic_names:
            for value in np.array(self.rule.values, object)[self.rule.prior < RARE_HYPOTHESIS_PROBABILITY]:
                draws = self.rule.experiment.get_sampling_model(True, {self.rule.hypothesis: value}).simulate_datasets(
                    RARE_HYPOTHESIS_DRAW_COUNT
                )[0]
                quantiles.append(np.quantile(draws, [0, 0.1, 0.5, 0.9, 1]))
        return np.concatenate(quantiles)

    def build_weighted_datasets(self, breakpoints: Any = ()) -> WeightedDatasets:
        """Return quadrature nodes, with panel edges at `breakpoints`, or simulated data sets if quadrature fails."""
        hypothesis_count = len(self.rule.values)
        breakpoints = np.append(self._rare_hypothesis_quantiles, breakpoints)
        task = self._make_task(
            lambda _, probabilities: probabilities / self.rule.prior,
            hypothesis_count,
            keeps_points=True,
            breakpoints=breakpoints,
        )
        expectation = (
            integrate_over_data(self.sampling_model, task) if len(self.sample_space.continuous_indices) < 2 else None
        )
        expectation = expectation or simulate_expectation(self.sampling_model, task, SIMULATED_DATASET_COUNT)
        assert expectation.points
        datasets, weights, likelihood_ratios = expectation.points
        self._check_hypothesis_coverage(
            expectation.values,
            MAX_SIMULATED_MISSING_MASS if expectation.method == "simulation" else MAX_INTEGRATED_MISSING_MASS,
        )
        return WeightedDatasets(
            datasets, weights, likelihood_ratios * self.rule.prior, expectation.method == "simulation"
        )

    def _check_hypothesis_coverage(self, masses: Array, max_missing_mass: float) -> None:
        """Raise InferenceError if the data sets omit more than `max_missing_mass` under some hypothesis."""
        if not (masses > 1 - max_missing_mass).all():
            raise InferenceError(
                f"{self.rule.hypothesis} is {self.rule.values[int(masses.argmin())]!r} too rarely "
                "to estimate the error rates under that hypothesis",
                fix="Make the prior more uniform, and put the imbalance in the loss.",
            )

    @cached_property
    def weighted_datasets(self) -> WeightedDatasets:
        return self.build_weighted_datasets()

    def _compute_decisions(self, statistics: Array, critical_value: CriticalValue | None) -> tuple[Array, Array]:
        """Return the decision at each value of the statistic, and whether its margin is well above the numerical error.

        The decision is -1 where the data are impossible or the posterior is inaccurate.
        """

        def decide_chunk(chunk: Array) -> tuple[Array, BatchFailures]:
            posteriors = BatchPosterior(self.sampling_model, chunk)
            probabilities = posteriors.compute_probabilities(self.rule.hypothesis_codes)
            choices = np.where(
                (posteriors.log_evidence > -np.inf) & (posteriors.errors < MAX_POSTERIOR_ERROR_SDS),
                self.choose_hypotheses(chunk, probabilities, critical_value),
                -1,
            )
            margin = self.rule.compute_decision_margin(chunk, probabilities, critical_value or self.critical_value)
            return np.column_stack(
                [
                    choices,
                    margin
                    > CLEAR_MARGIN_TIE_FACTOR * self.rule.tie_tolerance + CLEAR_MARGIN_ERROR_FACTOR * posteriors.errors,
                ]
            ), {}

        choices, is_unambiguous = evaluate_in_batches(decide_chunk, statistics[:, None], self.sampling_model.dimension)[
            0
        ].T
        return choices, is_unambiguous > 0

    def _find_boundaries(self, critical_value: CriticalValue | None = None) -> tuple[Array, Array]:
        """Scan the statistic, and return the points at which the decision changes and the decision in each region."""
        points = self.weighted_datasets.datasets[:, 0]
        low = -np.inf
        high = np.inf
        if self.has_continuous_statistic:
            axis = self.sample_space.build_axis(0)
            order = np.argsort(points)
            low, high = np.interp(BULK_QUANTILES, self.compute_cumulative_weights(order), points[order])
            u = np.interp(
                np.arange(0, len(axis.trial_points) - 1, SCAN_STEP_FRACTION),
                np.arange(len(axis.trial_points)),
                axis.trial_points,
            )
            points = np.append(points[:: max(len(points) // SCANNED_DATASET_COUNT, 1)], axis.from_coordinate(u)[0])
            points = points[(points > axis.lower) & (points < axis.upper)]
        points = np.unique(points)
        choices, is_unambiguous = self._compute_decisions(points, critical_value)
        # With heavy tails the odds converge to a limit. If it is a tie, tail decisions depend only on rounding error.
        choices[~is_unambiguous & ((points < low) | (points > high))] = -1
        return find_decision_boundaries(
            lambda statistics: self._compute_decisions(statistics, critical_value)[0],
            points,
            choices,
            self.has_continuous_statistic,
        )

    def compute_cumulative_weights(self, order: Array) -> Array:
        """Return the cdf of the weighted data sets in the given `order`, under equally probable hypotheses."""
        cumulative_weights = np.cumsum(
            (self.weighted_datasets.weights * (self.weighted_datasets.probabilities / self.rule.prior).mean(1))[order]
        )
        return cumulative_weights / cumulative_weights[-1]

    def _find_breakpoints(self, critical_value: CriticalValue | None = None) -> Array:
        """Return the values of a continuous statistic at which the quadrature must start a new panel."""
        if not self.has_continuous_statistic or self.sampling_model.dimension > MAX_POSTERIOR_DIMENSION:
            return np.zeros(0)
        return np.append(
            self._rare_hypothesis_quantiles,
            (self._find_boundaries(critical_value) if critical_value else self.decision_boundaries)[0],
        )

    def build_confusion_task(self, critical_value: CriticalValue | None = None, **options: Any) -> ExpectationTask:
        """Return a task whose features are the error probability, a control feature and the flat confusion matrix."""
        hypothesis_count = len(self.rule.values)

        def compute_features(datasets: Array, probabilities: Array) -> Array:
            is_chosen = self.choose_hypotheses(datasets, probabilities, critical_value)[:, None] == np.arange(
                hypothesis_count
            )
            joint = (probabilities / self.rule.prior)[:, :, None] * is_chosen[:, None]
            # A different weight for each decision makes the control feature discontinuous at every decision boundary.
            control = joint.sum(1) @ np.linspace(0.1, 1, hypothesis_count)
            return np.column_stack(
                [(probabilities * ~is_chosen).sum(1), control, joint.reshape(len(probabilities), -1)]
            )

        return self._make_task(compute_features, 2, breakpoints=self._find_breakpoints(critical_value), **options)

    @cached_property
    def critical_value(self) -> CriticalValue | None:
        """The threshold of a Neyman-Pearson rule, or None if the rule has no false-alarm rate."""
        if self.rule.false_alarm is None:
            return None
        datasets, weights, probabilities, is_simulated = self.weighted_datasets
        log_odds = self.rule.compute_log_odds(datasets, probabilities)
        search = CriticalValueSearch(
            datasets, weights, probabilities, log_odds, self.rule.false_alarm, self.rule.tie_tolerance
        )
        # Odds that decrease gradually to zero have underflowed, whereas a discontinuous drop to zero is exact.
        if (
            not self.rule.conditional_models
            and search.empirical_value.log_odds < -UNDERFLOW_LOG_ODDS
            and ((log_odds > -MAX_LOG_ODDS) & (log_odds < -UNDERFLOW_LOG_ODDS / 6)).any()
        ):
            raise InferenceError(
                f"the two sides of {self.rule.hypothesis} lie so far apart that the odds at the threshold underflow",
                fix="Use fewer rows or a smaller false_alarm, or make the hypothesis a variable of its own.",
            )

        def compute_size(candidate: CriticalValue) -> float:
            if expectation := integrate_over_data(self.sampling_model, self.build_confusion_task(candidate)):
                return float(expectation.values[3])  # confusion[0][1], after the two control features
            raise _QuadratureFailedError

        if len(self.sample_space.continuous_indices):
            with suppress(_QuadratureFailedError):
                return search.refine_critical_value(compute_size, self.has_continuous_statistic)
            is_simulated = True
        return search.add_simulation_error() if is_simulated else search.empirical_value

    def _refine_error_probability(self, error_probability: ValueWithError) -> ValueWithError:
        """Recompute a small error probability with a tolerance relative to its magnitude."""

        def compute_features(datasets: Array, probabilities: Array) -> Array:
            return (
                probabilities
                * (self.choose_hypotheses(datasets, probabilities)[:, None] != np.arange(len(self.rule.values)))
            ).sum(1, keepdims=True)

        breakpoints = self._find_breakpoints()
        for _ in range(MAX_REFINEMENT_COUNT):
            expectation = integrate_over_data(
                self.sampling_model,
                self._make_task(
                    compute_features,
                    1,
                    breakpoints=breakpoints,
                    absolute_scale=None,
                    typical_scale=float(error_probability),
                ),
            )
            if expectation is None or expectation.errors[0] > error_probability.error:
                break
            previous_probability = error_probability
            error_probability = ValueWithError(expectation.values[0], expectation.errors[0])
            if error_probability < 10 * previous_probability:
                break
        return error_probability

    @cached_property
    def overall_rates(self) -> OverallRates:
        """The confusion matrix and the error probability, with their numerical errors."""
        with np.errstate(all="ignore"):
            values, errors, method, _ = compute_data_expectation(self.sampling_model, self.build_confusion_task())
            error_probability = ValueWithError(values[0], errors[0])
            if method != "simulation" and 0 < error_probability < MIN_VALUE_TO_ERROR_RATIO * error_probability.error:
                error_probability = self._refine_error_probability(error_probability)
        confusion, confusion_errors = (array[2:].reshape(len(self.rule.values), -1) for array in (values, errors))
        mass = confusion.sum(1, keepdims=True)
        self._check_hypothesis_coverage(mass[:, 0], MAX_SIMULATED_MISSING_MASS)
        confusion_errors = np.maximum(confusion_errors, np.abs(mass - 1))
        if self.critical_value and self.critical_value.false_alarm_error:
            # An error in the threshold changes the miss rate by the likelihood ratio times the false-alarm error.
            likelihood_ratio = (
                np.exp(min(self.critical_value.log_odds, MAX_EXP_LOG_ODDS)) * self.rule.prior[0] / self.rule.prior[1]
            )
            rate_errors = np.minimum(self.critical_value.false_alarm_error * np.array([1.0, likelihood_ratio]), 1.0)
            confusion_errors = confusion_errors + rate_errors[:, None]
            method = "simulation"
            error_probability = ValueWithError(
                error_probability, error_probability.error + abs(self.rule.prior @ (rate_errors * [1, -1]))
            )
        return OverallRates(confusion / mass, confusion_errors, error_probability, method)
