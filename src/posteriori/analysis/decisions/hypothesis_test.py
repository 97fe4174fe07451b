"""Hypothesis tests as functions of data not yet observed, with their error rates, thresholds and sample sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from posteriori.analysis.decisions.batch_evaluation import evaluate_rule_or_raise, parse_datasets
from posteriori.analysis.decisions.data_expectation import simulate_expectation
from posteriori.analysis.decisions.decision_rule import DecisionRule
from posteriori.analysis.decisions.error_rates import ErrorRates
from posteriori.analysis.decisions.experiment import Experiment
from posteriori.analysis.decisions.neyman_pearson import compute_exceedance_rates
from posteriori.analysis.decisions.regions import DecisionRegion, build_decision_regions
from posteriori.errors import InferenceError
from posteriori.inference.queries.estimate import ValueWithError
from posteriori.utils.arrays import Array, FloatOrArray, OutcomeOrArray
from posteriori.utils.validation import validate_probability

if TYPE_CHECKING:
    from posteriori.data.type_aliases import DataSource, DataValue

# Largest sample size that `rows_needed` tries if the data have a sufficient statistic.
MAX_ROWS_WITH_STATISTIC = 10_000_000
# Largest sample size that `rows_needed` tries without a sufficient statistic, where the cost grows with the rows.
MAX_ROWS_WITHOUT_STATISTIC = 2048


class RocCurve(NamedTuple):
    """The receiver operating characteristic: the detection probability at each false-alarm rate."""

    false_alarm: Array
    detection: Array


# Number of equally probable quadrature panels for a ROC curve; trades its smoothness against run time.
ROC_BREAKPOINT_COUNT = 200
# Relative amount by which an error probability may exceed the target of `rows_needed`; allows for rounding error.
ERROR_PROBABILITY_RTOL = 1e-9
# Maximum number of sample sizes that `rows_needed` checks by linear search below the result of its bisection.
MAX_RESCANNED_ROW_COUNTS = 500


class HypothesisTest:
    """A test among the `values` of a discrete unknown. Call it on data for the chosen value.

    Vectors and matrices over the hypotheses follow the order of `values`.
    """

    def __init__(self, experiment: Experiment, loss: Any, false_alarm: Any) -> None:
        self._rule = rule = DecisionRule(experiment, loss, false_alarm)
        self.error_rates = ErrorRates(rule)
        self.experiment = experiment
        self.sampling_model = rule.sampling_model
        self.hypothesis = rule.hypothesis
        self.hypothesis_codes = rule.hypothesis_codes
        self.values = rule.values
        self.given = rule.given
        self.rows = rule.rows
        self.loss = rule.loss
        self.false_alarm = rule.false_alarm

    @property
    def prior(self) -> Array:
        """The prior probability of each value."""
        return self._rule.prior

    @property
    def is_composite(self) -> bool:
        """Whether the data also depend on nuisance variables."""
        return self._rule.is_composite

    @property
    def statistic(self) -> str | None:
        """The scalar statistic on whose scale `thresholds` and `regions` lie, or None if there is none."""
        return self.error_rates.statistic

    def get_reduce_value(self) -> tuple[Any, ...]:
        """Return the constructor and the arguments that rebuild this test."""
        return HypothesisTest, (self.experiment, self.loss, self.false_alarm)

    # Quantities conditional on the data

    def _evaluate_datasets(
        self, data: tuple[Any, ...], by_name: dict[str, Any]
    ) -> tuple[Array, Array, tuple[int, ...]]:
        """Return the posterior probabilities, the indices of the chosen hypotheses and the batch shape."""
        datasets, batch_shape = parse_datasets(self.experiment, data, by_name)
        if not len(datasets):
            return np.zeros((0, len(self.values))), np.zeros(0, np.intp), batch_shape
        with np.errstate(all="ignore"):
            datasets = self.sampling_model.compute_statistics(datasets)
            probabilities = evaluate_rule_or_raise(
                self._rule.compute_posterior_probabilities, self.sampling_model, datasets, self.sampling_model.dimension
            ).clip(0, 1)
            return probabilities, self.error_rates.choose_hypotheses(datasets, probabilities), batch_shape

    def __call__(self, *data: DataValue | DataSource, **by_name: DataValue) -> OutcomeOrArray:
        """Return the chosen value. Ties go to the first value.

        Parameters
        ----------
        *data, **by_name
            The values of the given variables, by position or by name. Any leading axes are batch axes.

        Returns
        -------
        value or ndarray
            One of `values` for each data set.
        """
        _, choices, batch_shape = self._evaluate_datasets(data, by_name)
        return np.array(self.values)[choices].reshape(batch_shape) if batch_shape else self.values[choices[0]]

    def probabilities(self, *data: DataValue | DataSource, **by_name: DataValue) -> Array:
        """Return the posterior probability of each value.

        Parameters
        ----------
        *data, **by_name
            The values of the given variables, as for a call of the test.

        Returns
        -------
        ndarray
            The batch axes, then one axis over `values`.
        """
        probabilities, _, batch_shape = self._evaluate_datasets(data, by_name)
        return probabilities.reshape(*batch_shape, len(self.values))

    # Quantities averaged over the data

    def error_probability(self, *data: DataValue | DataSource, **by_name: DataValue) -> FloatOrArray:
        """Return the probability that the chosen value is wrong.

        Parameters
        ----------
        *data, **by_name
            The values of the given variables. Without them, the probability is averaged over the data.

        Returns
        -------
        float or ndarray
        """
        if not data and not by_name:
            return self.error_rates.overall_rates.error_probability
        probabilities, choices, batch_shape = self._evaluate_datasets(data, by_name)
        error_probabilities = (
            (probabilities * (choices[:, None] != np.arange(len(self.values)))).sum(1).reshape(batch_shape)
        )
        return error_probabilities if batch_shape else float(error_probabilities)

    @property
    def confusion(self) -> Array:
        """The probabilities `confusion[truth][decision]`, indexed by position in `values`. Each row sums to 1."""
        return self.error_rates.overall_rates.confusion.copy()

    @property
    def expected_loss(self) -> ValueWithError:
        """The Bayes risk of the test. Without a loss matrix, each wrong choice costs 1."""
        if self.loss is None:
            return self.error_rates.overall_rates.error_probability
        confusion, confusion_errors = self.error_rates.overall_rates[:2]
        return ValueWithError(
            self.prior @ (confusion * self.loss).sum(1), self.prior @ (confusion_errors * np.abs(self.loss)).sum(1)
        )

    @property
    def error(self) -> float:
        """A bound on the numerical error of the error probability and of each entry of the confusion matrix."""
        return max(
            self.error_rates.overall_rates.error_probability.error,
            float(self.error_rates.overall_rates.confusion_errors.max()),
        )

    @property
    def method(self) -> str:
        """The method that averaged over the data: `exact`, `quadrature` or `simulation`."""
        return self.error_rates.overall_rates.method

    @property
    def outcomes(self) -> tuple[str, ...] | None:
        """The labels of the values 0, 1, ... of the statistic, or None if it has none."""
        return self.experiment.outcomes[self.given[0]] if self.statistic == self.given[0] else None

    @property
    def thresholds(self) -> list[float]:
        """The values of the statistic at which the decision changes; for counts, the last value before each change."""
        boundaries = self.error_rates.decision_boundaries[0].tolist()
        return (
            boundaries
            if self.error_rates.has_continuous_statistic
            else [int(boundary) if boundary % 1 == 0 else boundary for boundary in boundaries]
        )

    @property
    def regions(self) -> list[DecisionRegion]:
        """The intervals of the statistic in increasing order, with their decisions. For counts, both endpoints are
        included.
        """
        boundaries, choices = self.error_rates.decision_boundaries
        atoms = (
            None
            if self.error_rates.has_continuous_statistic
            else np.unique(self.error_rates.weighted_datasets.datasets)
        )
        return build_decision_regions(
            boundaries,
            [self.values[i] for i in choices],
            self.sampling_model.compute_bounds(self.sampling_model.data_nodes[0]),
            atoms,
        )

    @property
    def resolution(self) -> float:
        """The smallest interquartile range of the statistic under a hypothesis, which sets a threshold's precision."""
        datasets, weights, probabilities, _ = self.error_rates.weighted_datasets
        order = np.argsort(datasets[:, 0])
        cumulative_masses = np.cumsum((weights[:, None] * probabilities)[order], axis=0).T
        return min(
            float(np.ptp(np.interp([0.25, 0.75], masses / masses[-1], datasets[order, 0])))
            for masses in cumulative_masses
        )

    def roc(self) -> RocCurve:
        """Return the ROC curve of the likelihood-ratio tests.

        Returns
        -------
        RocCurve
            The attainable false-alarm rates, and the detection probability at each.

        Raises
        ------
        ModelError
            Unless there are exactly two hypotheses.
        """
        self._rule.require_two_hypotheses("a ROC curve")
        with np.errstate(all="ignore"):
            datasets, weights, probabilities, is_simulated = self.error_rates.weighted_datasets
            if self.error_rates.has_continuous_statistic and not is_simulated:  # refine the quadrature grid
                order = np.argsort(datasets[:, 0])
                breakpoints = np.interp(
                    np.linspace(0, 1, ROC_BREAKPOINT_COUNT),
                    self.error_rates.compute_cumulative_weights(order),
                    datasets[order, 0],
                )
                datasets, weights, probabilities, _ = self.error_rates.build_weighted_datasets(breakpoints)
            return RocCurve(
                *compute_exceedance_rates(
                    self._rule.compute_log_odds(datasets, probabilities),
                    weights[:, None] * probabilities,
                    self._rule.tie_tolerance,
                )[1].T
            )

    def replace_row_count(self, rows: int) -> Self:
        """Return the same test for a sample of `rows` rows."""
        resized_experiment = self.experiment.replace_row_count(rows)
        return (
            self
            if resized_experiment is self.experiment
            else type(self)(resized_experiment, self.loss, self.false_alarm)
        )

    def rows_needed(self, error: float) -> int:
        """Return the smallest number of rows whose error probability is at most `error`.

        Parameters
        ----------
        error : float
            The largest acceptable error probability. A simulated probability must meet it with its numerical error
            added.

        Returns
        -------
        int

        Raises
        ------
        InferenceError
            If no number of rows within the search limit is sufficient.
        """
        max_error = validate_probability(error, "the error probability", 0.05)

        def meets_target(test: HypothesisTest) -> bool:
            if (
                test.false_alarm is not None
                or test.sampling_model.dataset_size == 1
                or not len(test.error_rates.sample_space.continuous_indices)
            ):
                probability = test.error_probability()
                return bool(
                    probability + probability.error * (test.method == "simulation")
                    <= max_error * (1 + ERROR_PROBABILITY_RTOL)
                )
            with np.errstate(all="ignore"):
                values, errors, *_ = simulate_expectation(
                    test.sampling_model, test.error_rates.build_confusion_task(stopping_threshold=max_error)
                )
            return bool(values[0] + errors[0] <= max_error)

        def find_min_row_count(is_sufficient: Callable[[int], bool], low: int) -> int:
            """Return the smallest sufficient row count above `low`, by doubling and then bisection."""
            high = low + 1
            while not is_sufficient(high):
                if high >= max_row_count:
                    raise InferenceError(
                        f"no number of rows up to {max_row_count:,} reduces the error probability to {max_error:g}",
                        fix="Allow a larger error; overlapping hypotheses or a fixed false-alarm rate set its minimum.",
                    )
                low = high
                high = min(2 * high, max_row_count)
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if is_sufficient(middle) else (middle, high)
            return high

        has_statistic = bool(self.experiment.replace_row_count(2).statistic_model)
        max_row_count = MAX_ROWS_WITH_STATISTIC if has_statistic else MAX_ROWS_WITHOUT_STATISTIC
        map_row_count = find_min_row_count(
            lambda rows: meets_target(HypothesisTest(self.experiment.replace_row_count(rows), None, None)), 0
        )
        if self.loss is None and self.false_alarm is None:
            return map_row_count
        # No rule needs fewer rows than the MAP rule. For discrete data, another rule's error is not monotone in rows.
        row_count = find_min_row_count(lambda rows: meets_target(self.replace_row_count(rows)), map_row_count - 1)
        smaller_counts = (
            range(max(map_row_count, row_count - MAX_RESCANNED_ROW_COUNTS), row_count)
            if not len(self.error_rates.sample_space.continuous_indices)
            else ()
        )
        return next((rows for rows in smaller_counts if meets_target(self.replace_row_count(rows))), row_count)
