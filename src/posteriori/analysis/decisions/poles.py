"""Detection of poles: data at which a rule is infinite, so that its mean squared error is infinite too."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from posteriori.analysis.decisions.batch_evaluation import evaluate_rule
from posteriori.analysis.decisions.batch_posterior import BatchPosterior
from posteriori.analysis.decisions.estimator_rules import EstimatorRule
from posteriori.analysis.decisions.experiment import SamplingModel
from posteriori.analysis.decisions.sample_space import SampleSpace
from posteriori.errors import InferenceError, ModelError
from posteriori.utils.arrays import Array

# Shifts of a typical data set at which a rule is probed for poles, in interquartile ranges of the data.
_SHIFTS = np.sinh(np.linspace(-12, 12, 481))
MAX_UNIT_SHIFT = 200  # for integer data, every shift up to this magnitude is probed
# Maximum number of values in a data set that is probed for poles; bounds run time.
MAX_DATASET_SIZE = 20_000


def check_for_poles(rule: EstimatorRule, sampling_model: SamplingModel) -> None:
    """Raise InferenceError if `rule` has a pole at data of positive density.

    The search starts from a typical data set, and shifts all values of one variable together.
    """
    if sampling_model.dataset_size > MAX_DATASET_SIZE:
        return
    sample_space = SampleSpace(sampling_model)
    for variable_index, name in enumerate(sampling_model.shapes):
        dataset = _find_pole(rule, sample_space, variable_index)
        if dataset is not None and _has_positive_density(sampling_model, dataset):
            statistic = sampling_model.statistic_model.formulas[name] if sampling_model.statistic_model else name
            value = dataset[
                0, sampling_model.offsets[variable_index] : sampling_model.offsets[variable_index + 1]
            ].mean()
            raise InferenceError(
                f"the mean squared error is infinite: the estimate is unbounded where {statistic} is about "
                f"{round(value, 6) + 0.0:.4g}, which the model can generate",
                fix='Use a rule that is bounded there, such as a formula with max(), or rule="median".',
            )


def _has_positive_density(sampling_model: SamplingModel, dataset: Array) -> bool:
    try:
        return bool(BatchPosterior(sampling_model, dataset).log_evidence[0] > -np.inf)
    except ModelError:  # the data have no tractable density
        return False


# An infinite estimate whose neighboring probes exceed this magnitude is attributed to overflow, not to a pole.
MAX_NEIGHBOR_MAGNITUDE = 1e30
# Number of largest local maxima of the estimate's magnitude that are examined for a pole.
MAX_REFINED_PEAKS = 3


def _find_pole(rule: EstimatorRule, sample_space: SampleSpace, variable_index: int) -> Array | None:
    """Return a data set (1, dataset_size) at a pole along the shifts of one variable, or None."""
    sampling_model = sample_space.sampling_model
    columns = slice(*sampling_model.offsets[variable_index : variable_index + 2])
    low, high = sampling_model.compute_bounds(sampling_model.data_nodes[variable_index])
    interquartile_range = float(np.ptp(np.quantile(sample_space.pilot_draws[:, columns], [0.25, 0.75]))) or 1.0

    def shift_dataset(shifts: Array) -> Array:
        datasets = np.repeat(sample_space.pilot_draws[:1], len(shifts), 0)
        datasets[:, columns] = (datasets[:, columns] + shifts[:, None]).clip(low, high)
        return datasets

    def compute_magnitudes(shifts: Array) -> Array:
        return np.asarray(np.abs(evaluate_rule(rule, shift_dataset(shifts), rule.cost_dimension)[0]).max(1))

    is_integer = columns.start in sample_space.discrete_indices
    if is_integer and (sample_space.pilot_draws[:, columns] % 1).any():
        return None
    shifts = (
        np.union1d(np.rint(interquartile_range * _SHIFTS), np.arange(-MAX_UNIT_SHIFT, MAX_UNIT_SHIFT + 1))
        if is_integer
        else interquartile_range * _SHIFTS
    )
    magnitudes = compute_magnitudes(shifts)
    if is_integer:  # an overflow has large neighboring values, whereas a division by zero does not
        neighbor_magnitudes = np.fmin(np.append(np.inf, magnitudes[:-1]), np.append(magnitudes[1:], np.inf))
        pole_shifts = shifts[np.isinf(magnitudes) & (neighbor_magnitudes < MAX_NEIGHBOR_MAGNITUDE)]
        return shift_dataset(pole_shifts[:1]) if len(pole_shifts) else None
    peak_indices = 1 + np.flatnonzero((magnitudes[1:-1] > magnitudes[:-2]) & (magnitudes[1:-1] > magnitudes[2:]))
    for peak_index in peak_indices[np.argsort(-magnitudes[peak_indices])[:MAX_REFINED_PEAKS]].tolist():
        if (
            pole_shift := _locate_singularity(compute_magnitudes, shifts[peak_index - 1], shifts[peak_index + 1])
        ) is not None:
            datasets = shift_dataset(np.array([pole_shift]))
            if ((datasets[:, columns] > low) & (datasets[:, columns] < high)).all():
                return datasets
    return None


# Iterations of the grid search around a candidate pole; each shrinks the bracket by a factor of 16.
GRID_REFINEMENT_COUNT = 6
# Minimum growth factor of the estimate per tenfold decrease in the distance to a pole. It is just under sqrt(10), the
# growth of |x|^(-1/2), whose square is not integrable.
MIN_GROWTH_PER_DECADE = 3.1
# Minimum ratio of the estimate's magnitudes at the two probes nearest a pole; less is attributed to numerical noise.
MIN_MAGNITUDE_RATIO = 1.01


def _locate_singularity(compute_magnitudes: Callable[[Array], Array], low: float, high: float) -> float | None:
    """Find a point in [low, high] where the magnitude is not square integrable, by iterative grid search, or None."""
    width = high - low
    for _ in range(GRID_REFINEMENT_COUNT):
        grid = np.linspace(low, high, 33)
        peak_index = int(np.nan_to_num(compute_magnitudes(grid), posinf=np.inf).argmax())
        low = grid[max(peak_index - 1, 0)]
        high = grid[min(peak_index + 1, 32)]
    far_magnitudes, near_magnitudes, nearest_magnitudes = compute_magnitudes(
        grid[peak_index] + width * np.outer([1e-2, 1e-3, 1e-4], [-1, 1]).ravel()
    ).reshape(3, 2)
    is_divergent = (
        (near_magnitudes > far_magnitudes)
        & (nearest_magnitudes - near_magnitudes > MIN_GROWTH_PER_DECADE * (near_magnitudes - far_magnitudes))
        & (nearest_magnitudes > MIN_MAGNITUDE_RATIO * near_magnitudes)
    )
    return float(grid[peak_index]) if is_divergent.any() else None
