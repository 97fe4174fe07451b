"""Expectations over the sampling distribution of the data, by summation, adaptive quadrature or Monte Carlo.

Summation and quadrature apply to data of low dimension. The density of the data must integrate to 1, which detects
missing mass in either method.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from posteriori.analysis.decisions.batch_evaluation import evaluate_in_batches
from posteriori.analysis.decisions.batch_posterior import BatchPosterior
from posteriori.analysis.decisions.experiment import BatchFailures, SamplingModel
from posteriori.analysis.decisions.sample_space import SampleSpace
from posteriori.errors import InferenceError, ModelError
from posteriori.inference.engines.registry import QUADRATURE
from posteriori.numerics import adaptive_quadrature
from posteriori.numerics.segments import sum_segments, zero_nonfinite
from posteriori.utils.arrays import Array

SIMULATION_RTOL = 0.003  # the relative error at which a simulation stops
MAX_SIMULATION_RELATIVE_ERROR = 0.02  # if SIMULATION_RTOL is unattainable, the largest error of a reported MSE
ERROR_BOUND_STANDARD_ERRORS = 2.5  # Monte Carlo standard errors in a reported error bound
# Limits on the number of data sets, by the number of dimensions that each posterior integrates numerically.
DATASET_BUDGETS = (12_000_000, 800_000, 12_000, 800, 100)
# Factor by which the data set budget grows if that lets a simulated mean squared error reach SIMULATION_RTOL.
MSE_BUDGET_MULTIPLIER = 10
# Maximum number of values in an enumeration of discrete data sets; bounds memory.
MAX_ENUMERATED_ELEMENTS = 8_000_000
# Maximum dimension of a posterior computed by quadrature; a larger one is sampled and has Monte Carlo error.
MAX_POSTERIOR_DIMENSION = QUADRATURE.max_dimension


class SimulatedDatasets(NamedTuple):
    """Simulated data sets with the target values that generated them, usable in place of a `BatchPosterior`."""

    datasets: Array
    true_targets: Array

    @property
    def moments(self) -> tuple[Array, Array]:
        """The mean and variance of a point mass at each true target."""
        return self.true_targets, np.zeros_like(self.true_targets)


@dataclass
class ExpectationTask:
    """The functions of the data (features) whose expectations are required, with hints for computing them.

    `compute_features` returns shape (dataset_count, feature_count). The first `control_feature_count` features are
    nonnegative, and control the adaptive refinement and the stopping rule.
    """

    compute_features: Callable[[BatchPosterior | SimulatedDatasets], tuple[Array, BatchFailures]]
    control_feature_count: int
    dimension: int  # the number of dimensions that the rule itself integrates for each data set
    needs_posterior: bool  # False if a simulation can use the drawn target in place of the posterior
    is_order_invariant: bool = True  # whether the features are invariant to permutations of the rows
    absolute_scale: float | None = None  # the magnitude of the features, if the tolerance is absolute
    relative_error: float = 0.0  # the numerical error of the features themselves
    breakpoints: Sequence[float] = ()  # discontinuities of the features along the only continuous element
    keeps_points: bool = False  # whether to return the weighted data sets
    typical_scale: float | None = None  # the magnitude of the control features' mean, if pilot draws would miss it
    stopping_threshold: float | None = None  # a simulation stops once its first mean is clearly above or below this


class DataExpectation(NamedTuple):
    """The expectation of each feature, with its absolute error and the method that computed it."""

    values: Array
    errors: Array
    method: str
    points: tuple[Array, Array, Array] | None = None  # the data sets, their weights and their features


class _BudgetExceededError(Exception):
    """The integration needs more data sets than its budget allows."""


def _get_dataset_budget(dimension: int) -> int:
    return DATASET_BUDGETS[min(dimension, len(DATASET_BUDGETS) - 1)]


def compute_data_expectation(sampling_model: SamplingModel, task: ExpectationTask) -> DataExpectation:
    """Integrate over the data if possible, and otherwise simulate. Call this inside `np.errstate(all="ignore")`."""
    return integrate_over_data(sampling_model, task) or simulate_expectation(sampling_model, task)


# Maximum number of data sets that quadrature evaluates before falling back to simulation; bounds run time.
MAX_INTEGRATION_DATASETS = 1_500_000


def integrate_over_data(sampling_model: SamplingModel, task: ExpectationTask) -> DataExpectation | None:
    """Sum or integrate over the data. Return None if they have too many dimensions or the result is inaccurate."""
    try:
        dimension = max(sampling_model.dimension, task.dimension)
    except ModelError:  # the data have no tractable density, but they can be simulated
        return None
    sample_space = SampleSpace(sampling_model)
    if dimension > MAX_POSTERIOR_DIMENSION or len(sample_space.continuous_indices) > (2 if dimension < 2 else 1):
        return None
    budget = min(_get_dataset_budget(dimension) // 4, MAX_INTEGRATION_DATASETS)
    try:
        return _DataIntegrator(sample_space, task, budget).integrate()
    except _BudgetExceededError:
        return None


# Number of pilot data sets, enough to estimate the order of magnitude of each control feature.
PILOT_DATASET_COUNT = 32
# A sum over data sets is reported as exact if the absolute error of its total probability is below this value.
MAX_EXACT_ERROR = 1e-9
# An integral over the data is rejected if its total probability differs from 1 by more than this value.
MAX_MISSING_MASS = 1e-5
# Estimated number of integrand evaluations in one integral over the continuous elements of the data.
EVALUATIONS_PER_INTEGRAL = 300
# Maximum number of times that the enumerated range of discrete data is widened, each time about fourfold.
MAX_EXPANSION_COUNT = 10
# The enumeration of discrete data has converged when widening its range changes the sums by this relative amount.
ENUMERATION_RTOL = 1e-10
# Absolute tolerance within which the probabilities of the enumerated data sets must sum to 1 for convergence.
ENUMERATION_MASS_ATOL = 1e-11
# Relative tolerance of the quadrature over data with one continuous element; tight, because it is not nested.
SINGLE_AXIS_RTOL = 1e-9
# Relative tolerance of the inner integral of a nested quadrature; below OUTER_AXIS_RTOL, so that the inner error does
# not drive the outer refinement.
INNER_AXIS_RTOL = 2e-7
# Relative tolerance of the outer integral of a nested quadrature; trades accuracy against run time.
OUTER_AXIS_RTOL = 1e-6
# Minimum density of a recorded data set; dividing by a smaller, possibly subnormal one gives inaccurate features.
MIN_RECORDED_DENSITY = 1e-300
# Distance from the outermost trial point, in axis coordinates, within which a quadrature node is an endpoint.
ENDPOINT_ATOL = 1e-6
TRUNCATION_ERROR_FACTOR = 10  # multiplies the integrand at a truncation point, to bound the omitted tail


class _DataIntegrator:
    """Enumeration of the discrete elements of the data, with nested adaptive quadrature over the continuous ones.

    In the totals and their errors, column 0 is the density, and the others are the density times each feature.
    """

    def __init__(self, sample_space: SampleSpace, task: ExpectationTask, budget: int) -> None:
        self.sample_space = sample_space
        self.sampling_model = sample_space.sampling_model
        self.task = task
        self.budget = budget
        self.axes = [
            sample_space.build_axis(element_index) for element_index in sample_space.continuous_indices.tolist()
        ]
        self.control_scales = np.ones(0)
        self.points: list[tuple[Array, Array, Array]] = []

    def _evaluate_integrand(self, datasets: Array) -> tuple[Array, Array]:
        """Return the integrand at each data set and its absolute error, with NaN where the computation failed.

        Each posterior's error is weighted by the density, because it can be arbitrarily large at improbable data.
        """

        def evaluate_chunk(chunk: Array) -> tuple[Array, BatchFailures]:
            posteriors = BatchPosterior(self.sampling_model, chunk)
            density = np.exp(posteriors.log_evidence)[:, None]
            values = self.task.compute_features(posteriors)[0]
            relative_errors = np.minimum(posteriors.errors + self.task.relative_error, 1.0)[:, None]
            return np.hstack([relative_errors, density, np.where(density == 0, 0.0, density * values)]), {}

        self.budget -= len(datasets)
        if self.budget < 0:
            raise _BudgetExceededError
        relative_errors, terms = np.hsplit(
            evaluate_in_batches(evaluate_chunk, datasets, self.sampling_model.dimension)[0], [1]
        )
        return terms, 2 * relative_errors * np.abs(terms)

    def integrate(self) -> DataExpectation | None:
        """Return the expectations, or None if mass is missing or the error exceeds SIMULATION_RTOL."""
        control_count = self.task.control_feature_count
        absolute_scale = self.task.absolute_scale
        if self.axes:
            pilot_terms = self._evaluate_integrand(self.sample_space.pilot_draws[:PILOT_DATASET_COUNT])[0]
            pilot_means = zero_nonfinite(pilot_terms[:, 1 : 1 + control_count] / pilot_terms[:, :1]).mean(0)
            known_scale = absolute_scale or self.task.typical_scale
            magnitudes = (
                np.full(control_count, known_scale) if known_scale else np.where(pilot_means > 0, pilot_means, 1.0)
            )
            # Golden-ratio weights prevent kinks from cancelling in the control sum, as in a sum of probabilities.
            self.control_scales = np.append(1.0, magnitudes * (1 + np.arange(control_count) * 0.618034 % 1))
        if (result := self._enumerate_until_converged()) is None:
            return None
        totals, errors = result
        magnitudes = np.maximum(np.abs(totals), absolute_scale or 0.0)
        missing_mass = abs(totals[0] - 1)
        if not absolute_scale:  # the other features are differences, whose squares are the control features
            magnitudes[1 + control_count :] = np.maximum(
                magnitudes[1 + control_count :], np.sqrt(magnitudes[1 : 1 + control_count])
            )
            errors[1 + control_count :] += errors[0] * magnitudes[1 + control_count :]
        is_exact = not self.axes and errors[0] < MAX_EXACT_ERROR
        is_normalized = missing_mass < MAX_MISSING_MASS + errors[0]
        errors = errors + magnitudes * (4 * missing_mass + 1e-14)
        if not is_normalized or not (errors <= SIMULATION_RTOL * magnitudes)[: 1 + control_count].all():
            return None
        points = tuple(map(np.concatenate, zip(*self.points))) if self.points else None
        return DataExpectation(totals[1:], errors[1:], "exact" if is_exact else "quadrature", points)  # type: ignore[arg-type]

    def _enumerate_until_converged(self) -> tuple[Array, Array] | None:
        """Sum over growing ranges of the discrete elements, and count the last increment as error."""
        result = None
        dataset_count = 0
        totals = np.zeros(1)
        errors = np.zeros(1)
        max_count = min(
            self.budget // (EVALUATIONS_PER_INTEGRAL if self.axes else 1),
            MAX_ENUMERATED_ELEMENTS // self.sampling_model.dataset_size,
        )
        for expansion_level in range(MAX_EXPANSION_COUNT):
            enumeration = self.sample_space.enumerate_datasets(expansion_level, max_count, self.task.is_order_invariant)
            if enumeration and len(enumeration[0]) == dataset_count:
                return totals, errors
            if enumeration is None or len(enumeration[0]) > self.budget:
                break
            dataset_count = len(enumeration[0])
            previous_totals = totals
            self.points = []
            totals, errors = self._integrate_datasets(enumeration[0]) if self.axes else self._sum_datasets(*enumeration)
            increment = np.abs(totals - previous_totals)
            result = totals, errors + increment
            is_converged = increment <= errors + ENUMERATION_RTOL * np.maximum(totals, self.task.absolute_scale or 0.0)
            if (
                abs(totals[0] - 1) < ENUMERATION_MASS_ATOL + errors[0]
                and is_converged[: 1 + self.task.control_feature_count].all()
            ):
                break
        return result

    def _record_points(self, datasets: Array, terms: Array, weights: Array) -> None:
        """Store the data sets of positive density with their weights and features, if `task.keeps_points` is set."""
        if self.task.keeps_points:
            is_positive = terms[:, 0] > MIN_RECORDED_DENSITY
            self.points.append(
                (
                    datasets[is_positive],
                    (terms[:, 0] * weights)[is_positive],
                    terms[is_positive, 1:] / terms[is_positive, :1],
                )
            )

    def _sum_datasets(self, datasets: Array, multiplicities: Array) -> tuple[Array, Array]:
        terms, errors = self._evaluate_integrand(datasets)
        is_failed = np.isnan(terms).any(1)
        terms[is_failed] = errors[is_failed] = 0.0
        self._record_points(datasets, terms, multiplicities)
        return multiplicities @ terms, multiplicities @ errors

    def _integrate_datasets(self, datasets: Array) -> tuple[Array, Array]:
        totals, errors = self._integrate_axis(datasets, 0)
        return totals.sum(0), errors.sum(0)

    def _integrate_axis(self, datasets: Array, depth: int) -> tuple[Array, Array]:
        """Integrate each data set over the continuous elements from index `depth` on; return totals and errors."""
        axis = self.axes[depth]
        element_index = self.sample_space.continuous_indices[depth]
        panel_values = {}
        is_innermost = depth == len(self.axes) - 1

        def build_datasets(u: Array, integral_indices: Array) -> tuple[Array, Array]:
            full_datasets = np.tile(datasets[integral_indices], (len(u), 1))
            full_datasets[:, element_index], jacobian = axis.from_coordinate(u.ravel())
            return full_datasets, jacobian

        def compute_log_control(u: Array, integral_indices: Array) -> tuple[Array, Array | float]:
            full_datasets, jacobian = build_datasets(u, integral_indices)
            is_in_support = (full_datasets[:, element_index] > axis.lower) & (
                full_datasets[:, element_index] < axis.upper
            )
            inner_results = (
                self._evaluate_integrand(full_datasets[is_in_support])
                if is_innermost
                else self._integrate_axis(full_datasets[is_in_support], depth + 1)
            )
            stacked = np.zeros((2, len(full_datasets), inner_results[0].shape[1]))
            stacked[:, is_in_support] = np.stack(inner_results) * jacobian[is_in_support, None]
            terms, errors = stacked.reshape(2, *u.shape, -1)
            is_failed = ~np.isfinite(terms).all(2)
            terms[is_failed] = errors[is_failed] = 0.0
            # The integrand next to a failure or at an end of the axis estimates the part that is omitted.
            is_truncated = np.isclose(u[..., None], axis.trial_points[[0, -1]], rtol=0, atol=ENDPOINT_ATOL).any(2)
            is_truncated[1:] |= is_failed[:-1]
            is_truncated[:-1] |= is_failed[1:]
            panel_values.update(
                {
                    (integral_index, *u[[0, -1], i]): (terms[:, i], errors[:, i], is_truncated[:, i])
                    for i, integral_index in enumerate(integral_indices)
                }
            )
            control = terms[..., : len(self.control_scales)] @ (1 / self.control_scales)
            relative_error = zero_nonfinite(
                errors[..., : len(self.control_scales)] @ (1 / self.control_scales) / control
            )
            return np.log(np.maximum(control, 0)), relative_error / 8

        breakpoints = axis.to_coordinate(np.array(self.task.breakpoints, float)).clip(*axis.trial_points[[0, -1]])
        probes = np.repeat(np.union1d(axis.trial_points, breakpoints)[:, None], len(datasets), 1)
        panels = adaptive_quadrature.integrate_adaptively(
            compute_log_control,
            probes,
            SINGLE_AXIS_RTOL if len(self.axes) == 1 else INNER_AXIS_RTOL if is_innermost else OUTER_AXIS_RTOL,
        )
        u = panels.abscissae
        width = (panels.endpoints[1] - panels.endpoints[0])[:, None]
        if not len(panels.integral_indices):
            return np.zeros((2, len(datasets), next(iter(panel_values.values()))[0].shape[1]))  # type: ignore[return-value]
        terms, inner_errors, is_truncated = (
            np.stack(arrays, 1)
            for arrays in zip(
                *(
                    panel_values[integral_index, *u[[0, -1], i]]
                    for i, integral_index in enumerate(panels.integral_indices)
                )
            )
        )
        totals, errors = (
            np.tensordot(adaptive_quadrature.PANEL_WEIGHTS, values, 1) * width for values in (terms, inner_errors)
        )
        errors += adaptive_quadrature.estimate_truncation_error(terms) * width + TRUNCATION_ERROR_FACTOR * (
            np.abs(terms) * is_truncated[..., None]
        ).max(0)
        if len(self.axes) == 1:
            full_datasets, jacobian = build_datasets(u, panels.integral_indices)
            self._record_points(
                full_datasets, terms.reshape(len(full_datasets), -1), np.exp(panels.log_weights).ravel()
            )
        segment_ids = panels.integral_indices
        count = len(datasets)
        return sum_segments(totals.T, segment_ids, count).T, sum_segments(errors.T, segment_ids, count).T


# Maximum number of data values in one simulation; bounds the run time for long data sets.
MAX_SIMULATED_ELEMENTS = 200_000_000
# Maximum number of data values in one chunk of a simulation; bounds memory.
MAX_CHUNK_ELEMENTS = 4_000_000
CLOSED_FORM_CHUNK_SIZE = 1 << 16  # data sets between convergence checks, if each posterior has a closed form
# Simulated data sets between convergence checks, if each posterior needs numerical integration.
NUMERICAL_CHUNK_SIZE = 1 << 12
# Minimum number of simulated data sets per chunk, regardless of their size.
MIN_CHUNK_SIZE = 16
# Number of simulated data sets after which a draw above DOMINANT_DRAW_FRACTION stops the simulation.
MIN_COUNT_FOR_EARLY_EXIT = 100_000
# A draw that contributes more than this fraction of a control feature's Monte Carlo sum dominates the estimate.
DOMINANT_DRAW_FRACTION = 0.3
# A draw that contributes more than this fraction of a control feature's Monte Carlo sum indicates a heavy tail.
MAX_DRAW_FRACTION = 0.01
# A draw indicates a heavy tail only above this multiple of the mean, which matters in short simulations.
MAX_DRAW_TO_MEAN_RATIO = 60


def simulate_expectation(
    sampling_model: SamplingModel, task: ExpectationTask, max_count: int | None = None
) -> DataExpectation:
    """Estimate the expectations by Monte Carlo, until the control features reach SIMULATION_RTOL or the budget is used.

    Raise InferenceError if a relative tolerance applies and the features are heavy-tailed or too imprecise.
    """

    def compute_errors_and_features(datasets: Array) -> tuple[Array, BatchFailures]:
        posteriors = BatchPosterior(sampling_model, datasets)
        values, failures = task.compute_features(posteriors)
        return np.column_stack([np.minimum(posteriors.errors, 1), values]), failures

    dimension = max(task.dimension, sampling_model.dimension if task.needs_posterior else 0)
    budget = _get_dataset_budget(dimension) // (3 if task.needs_posterior and not dimension else 1)
    max_count = min(max_count or budget, budget, MAX_SIMULATED_ELEMENTS // sampling_model.dataset_size)
    dataset_count = 0
    feature_error = task.relative_error
    power_sums = 0.0
    max_features = 0.0
    recorded_points = []
    chunk_size = max(
        min(
            max_count // 4,
            NUMERICAL_CHUNK_SIZE if dimension else CLOSED_FORM_CHUNK_SIZE,
            MAX_CHUNK_ELEMENTS // sampling_model.dataset_size,
        ),
        MIN_CHUNK_SIZE,
    )
    max_count *= MSE_BUDGET_MULTIPLIER if task.absolute_scale is None else 1
    # Streams 0 and 1 are those of the pilot draws and of the enumeration of discrete values.
    for stream in range(2, max(max_count // chunk_size, 2) + 2):
        datasets, true_targets = sampling_model.simulate_datasets(chunk_size, stream)
        if task.needs_posterior:
            columns, failures = evaluate_in_batches(compute_errors_and_features, datasets, sampling_model.dimension)
            values = columns[:, 1:]
            feature_error = max(feature_error, float(columns[:, 0].mean()))
        else:
            values, failures = task.compute_features(SimulatedDatasets(datasets, true_targets))
        if failures:
            error = next(iter(failures.values()))
            raise InferenceError(
                f"the rule fails for some data that the model can generate: {error.cause}", fix=error.fix
            )
        dataset_count = dataset_count + chunk_size
        power_sums = power_sums + np.stack([values.sum(0), np.square(values).sum(0)])
        max_features = np.maximum(max_features, values[:, : task.control_feature_count].max(0))
        recorded_points += [(datasets, np.ones(chunk_size), values)] * task.keeps_points
        mean, mean_square = np.asarray(power_sums) / dataset_count
        errors = ERROR_BOUND_STANDARD_ERRORS * np.sqrt(np.maximum(mean_square - mean * mean, 0) / (dataset_count - 1))
        if task.absolute_scale:
            errors += 3 * task.absolute_scale / dataset_count  # the rule of three, for events that occur in no draw
        control_slice = slice(1 if task.absolute_scale else task.control_feature_count)
        if not np.isfinite(mean).all() or (
            stream > 2 and (errors[control_slice] <= SIMULATION_RTOL * mean[control_slice]).all()
        ):
            break
        if (
            task.absolute_scale is None
            and dataset_count > MIN_COUNT_FOR_EARLY_EXIT
            and (max_features > DOMINANT_DRAW_FRACTION * dataset_count * mean[: task.control_feature_count]).any()
        ):
            break
        if (
            task.absolute_scale is None
            and stream > 4
            and (dataset_count * errors**2 > 2 * max_count * (SIMULATION_RTOL * mean) ** 2)[control_slice].any()
        ):
            break  # SIMULATION_RTOL is unattainable within the budget
        if task.stopping_threshold is not None and abs(mean[0] - task.stopping_threshold) > 2 * errors[0]:
            break
    max_fraction = max(MAX_DRAW_FRACTION, MAX_DRAW_TO_MEAN_RATIO / dataset_count)
    draw_limits = max_fraction * dataset_count * mean[: task.control_feature_count]
    is_heavy_tailed = task.absolute_scale is None and (max_features > draw_limits).any()
    if is_heavy_tailed or not np.isfinite(mean).all():
        raise InferenceError(
            "the mean squared error is infinite, or depends on data too rare to simulate: a few draws dominate the sum",
            fix="Use a rule that is bounded, more rows, or priors with lighter tails.",
        )
    if (
        task.absolute_scale is None
        and (errors[control_slice] > MAX_SIMULATION_RELATIVE_ERROR * mean[control_slice]).any()
    ):
        worst_index = int(np.nanargmax(errors[control_slice] / mean[control_slice]))
        raise InferenceError(
            f"the mean squared error cannot be simulated to {MAX_SIMULATION_RELATIVE_ERROR:.0%} in a reasonable time: "
            f"{dataset_count:,} data sets give {mean[worst_index]:.3g} with an error of {errors[worst_index]:.2g}, "
            "if it is finite",
            fix='Fix the unknowns with at=, or use rule="linear" or a formula, which need no posterior.',
        )
    points = None
    if recorded_points:
        datasets, weights, values = map(np.concatenate, zip(*recorded_points))
        points = datasets, weights / dataset_count, values
    # The errors of sampled posteriors are independent between data sets, so the sample variance includes them.
    return DataExpectation(
        mean, errors + 2 * min(feature_error, max(feature_error**2, 1e-4)) * np.abs(mean), "simulation", points
    )
