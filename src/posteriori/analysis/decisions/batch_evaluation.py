"""Parsing of the data sets that a user passes to a rule, and evaluation of the rule on large batches of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from posteriori.analysis.decisions.experiment import BatchFailures, Experiment, SamplingModel, raise_first_failure
from posteriori.errors import DataError
from posteriori.utils.arrays import Array

# Maps data sets of shape (dataset_count, dataset_size) to one row of values each, and the failures by row.
BatchFunction = Callable[[Array], tuple[Array, BatchFailures]]
# Data sets per chunk, by the dimension of each posterior's quadrature grid, which determines its memory.
BATCH_SIZE_BY_DIMENSION = (1 << 16, 1 << 13, 32, 4)
# Maximum number of data values in one chunk of data sets; bounds memory.
MAX_BATCH_ELEMENTS = 1 << 21
MAX_DIRECT_EVALUATIONS = 2000  # up to this many distinct inputs are evaluated without deduplication or interpolation
# Degree of the Chebyshev interpolant of a rule; trades evaluations per interval against the number of intervals.
CHEBYSHEV_DEGREE = 16
# Tolerance of the Chebyshev interpolant, relative to the smaller of the rule's magnitude and its range.
INTERPOLATION_RTOL = 1e-7
# Factor that tightens the interpolation tolerance, because the error is underestimated at a non-differentiable point.
KINK_TOLERANCE_FACTOR = 0.01
BOUNDARY_PROBE_FRACTIONS = (1e-2, 1e-7, 1e-8)  # relative distances from a boundary at which a limit is estimated

_CHEBYSHEV_NODES = np.cos(np.pi * np.arange(CHEBYSHEV_DEGREE, -1, -1) / CHEBYSHEV_DEGREE)
_VALUES_TO_COEFFICIENTS = np.linalg.inv(np.cos(np.outer(np.arccos(_CHEBYSHEV_NODES), np.arange(CHEBYSHEV_DEGREE + 1))))


def _parse_values(experiment: Experiment, name: str, value: Any) -> Array:
    """Convert the user's values of the variable `name` to floats, with outcome labels replaced by their codes."""
    outcomes = experiment.outcomes[name]
    try:
        if outcomes:
            labels, codes = np.unique(np.asarray(value, str), return_inverse=True)
            return np.array([outcomes.index(label) for label in labels], float)[codes].reshape(np.shape(value))
        values = np.asarray(value, float)
    except (TypeError, ValueError):
        expected = f"among {', '.join(outcomes)}" if outcomes else "numbers, in lists of equal length"
        raise DataError(f"the values of {name} must be {expected}") from None
    if not np.isfinite(values).all():
        raise DataError(
            f"{name} contains a blank or an infinite value", fix="A rule does not accept missing or infinite values."
        )
    return values


def parse_datasets(
    experiment: Experiment, args: tuple[Any, ...], keyword_args: Mapping[str, Any]
) -> tuple[Array, tuple[int, ...]]:
    """Return the data sets as an array of shape (dataset_count, dataset_size), and the shape of their batch.

    Several variables can be passed by position, by keyword, or as one mapping, data frame or nested list.
    """
    names = experiment.given
    single_arg = args[0] if len(args) == 1 and not keyword_args else None
    if isinstance(single_arg, Mapping) or (single_arg is not None and hasattr(single_arg, "columns")):
        args = ()
        keyword_args = {name: single_arg[name] for name in names if name in single_arg}
    elif single_arg is not None and len(names) > 1 and _is_rectangular(single_arg):
        stacked = np.asarray(single_arg, object if any(experiment.outcomes.values()) else None)
        axis = -1 - len(experiment.shapes[names[0]])
        if stacked.ndim >= -axis and stacked.shape[axis] == len(names):
            args = tuple(np.moveaxis(stacked, axis, 0))
    values = dict(zip(names, args)) | dict(keyword_args)
    if set(values) != set(names) or len(args) + len(keyword_args) != len(names):
        raise DataError(f"the rule takes {', '.join(names)}", fix="Give each once, in that order or by name.")
    arrays = []
    batch_shapes = []
    for name, shape in experiment.shapes.items():
        array = _parse_values(experiment, name, values[name])
        if array.shape[array.ndim - len(shape) :] != shape:
            sizes = [" by ".join(map(str, dimensions)) or "1" for dimensions in (shape, array.shape)]
            fix = "Put the rows of a data set on the last axis, and any batch axes before it."
            if len(shape) == 1 and array.ndim == 1 and not experiment.has_fixed_rows:
                fix = f"For that many rows, pass rows={len(array)} (--rows {len(array)}). {fix}"
            raise DataError(f"the rule takes {sizes[0]} values of {name}, but it was given {sizes[1]}", fix=fix)
        batch_shapes.append(array.shape[: array.ndim - len(shape)])
        arrays.append(array.reshape(*batch_shapes[-1], int(np.prod(shape))))
    try:
        batch_shape = np.broadcast_shapes(*batch_shapes)
    except ValueError:
        raise DataError(f"the batches of {', '.join(names)} differ in length") from None
    columns = [np.broadcast_to(array, (*batch_shape, array.shape[-1])).reshape(-1, array.shape[-1]) for array in arrays]
    return np.hstack(columns) if len(columns) > 1 else columns[0], batch_shape


def _is_rectangular(value: Any) -> bool:
    """Return True unless `value` is a ragged nested sequence."""
    try:
        np.shape(value)
    except ValueError:
        return False
    return True


def evaluate_in_batches(rule: BatchFunction, datasets: Array, dimension: int) -> tuple[Array, BatchFailures]:
    """Evaluate `rule` in chunks whose size suits a posterior of `dimension` numerical dimensions."""
    chunk_size = max(
        min(
            BATCH_SIZE_BY_DIMENSION[min(dimension, len(BATCH_SIZE_BY_DIMENSION) - 1)],
            MAX_BATCH_ELEMENTS // datasets.shape[1],
        ),
        1,
    )
    chunks = []
    failures: BatchFailures = {}
    for start in range(0, len(datasets), chunk_size):
        values, chunk_failures = rule(datasets[start : start + chunk_size])
        chunks.append(values)
        failures |= {start + batch_index: error for batch_index, error in chunk_failures.items()}
    return np.concatenate(chunks), failures


# Data sets are deduplicated, which costs a sort, if less than this fraction of a subsample is distinct.
MAX_DISTINCT_FRACTION = 0.75


def evaluate_rule(rule: BatchFunction, datasets: Array, dimension: int) -> tuple[Array, BatchFailures]:
    """Evaluate `rule`, deduplicating a large batch and interpolating a numerical rule of one continuous input."""
    if len(datasets) <= MAX_DIRECT_EVALUATIONS:
        return evaluate_in_batches(rule, datasets, dimension)
    sample = datasets[:: len(datasets) // MAX_DIRECT_EVALUATIONS]
    has_duplicates = len(np.unique(sample, axis=0)) < MAX_DISTINCT_FRACTION * len(sample)
    if not has_duplicates and (not dimension or datasets.shape[1] > 1):
        return evaluate_in_batches(rule, datasets, dimension)
    if datasets.shape[1] > 1:
        rows = np.ascontiguousarray(datasets).view(f"V{8 * datasets.shape[1]}").ravel()
        _, first_indices, inverse_indices = np.unique(rows, return_index=True, return_inverse=True)
        values, failures = evaluate_in_batches(rule, datasets[first_indices], dimension)
    else:
        distinct_inputs, inverse_indices = np.unique(datasets[:, 0], return_inverse=True)
        is_continuous = len(distinct_inputs) > MAX_DIRECT_EVALUATIONS and dimension and (distinct_inputs % 1).any()
        values, failures = (
            _interpolate_rule(rule, distinct_inputs, dimension)
            if is_continuous
            else evaluate_in_batches(rule, distinct_inputs[:, None], dimension)
        )
    failed_indices = np.flatnonzero(np.isin(inverse_indices, list(failures))).tolist() if failures else []
    return values[inverse_indices], {
        batch_index: failures[inverse_indices[batch_index]] for batch_index in failed_indices
    }


def evaluate_rule_or_raise(
    rule: BatchFunction, sampling_model: SamplingModel, datasets: Array, dimension: int
) -> Array:
    """Evaluate `rule` on data sets in the layout of `sampling_model`, and raise the first failure.

    A failure at a boundary of the support of scalar data is replaced by the rule's limit there, if that exists.
    """
    values, failures = evaluate_rule(rule, datasets, dimension)
    if failures and sampling_model.dataset_size == 1:
        low, high = sampling_model.compute_bounds(sampling_model.data_nodes[0])
        for boundary, opposite_boundary in ((low, high), (high, low)):
            boundary_indices = [
                index
                for index, error in failures.items()
                if datasets[index, 0] == boundary and not isinstance(error, DataError)
            ]
            limit = (
                _extrapolate_to_boundary(
                    rule, boundary, np.clip(opposite_boundary - boundary, -1 - abs(boundary), 1 + abs(boundary))
                )
                if boundary_indices
                else None
            )
            for batch_index in boundary_indices if limit is not None else ():
                values[batch_index] = limit
                del failures[batch_index]
    raise_first_failure(failures, len(datasets))
    return values


# A rule converges at a boundary if its change between the two nearest probes is at most this fraction of its change
# over all probes.
LIMIT_CONVERGENCE_RATIO = 1e-4
# Relative tolerance of the convergence test at a boundary; allows for rounding error in a locally constant rule.
LIMIT_RTOL = 1e-9


def _extrapolate_to_boundary(rule: BatchFunction, boundary: float, inward_step: float) -> Array | None:
    """Return the limit of `rule` at a boundary where the posterior may not exist, or None if it does not converge."""
    (far_value, near_value, nearest_value), failures = rule(
        boundary + inward_step * np.array(BOUNDARY_PROBE_FRACTIONS)[:, None]
    )
    is_converged = np.abs(near_value - nearest_value) <= LIMIT_CONVERGENCE_RATIO * np.abs(
        far_value - nearest_value
    ) + LIMIT_RTOL * np.abs(nearest_value)
    # Richardson extrapolation: the two nearest probe distances differ by a factor of 10.
    return nearest_value + (nearest_value - near_value) / 9 if is_converged.all() and not failures else None


# Initial number of interpolation intervals, each with the same number of inputs.
INITIAL_INTERVAL_COUNT = 16
MIN_RELATIVE_RANGE = 1e-6  # a rule whose range is a smaller fraction of its magnitude is treated as constant
# Absolute tolerance of the Chebyshev interpolant; allows for rounding error where the rule is zero.
INTERPOLATION_ATOL = 1e-14
# An interval with fewer inputs per polynomial degree is cheaper to evaluate directly than to subdivide.
MIN_INPUTS_PER_DEGREE = 8


def _interpolate_rule(rule: BatchFunction, inputs: Array, dimension: int) -> tuple[Array, BatchFailures]:
    """Evaluate `rule` at sorted scalar `inputs` by adaptive piecewise Chebyshev interpolation.

    An interval is split in four until its last coefficients are negligible, or it has few enough inputs to evaluate
    directly.
    """
    from numpy.polynomial.chebyshev import chebval

    edges = np.linspace(0, len(inputs), INITIAL_INTERVAL_COUNT + 1).astype(np.intp)
    intervals = list(zip(edges[:-1], edges[1:]))
    result = None
    value_range = None
    direct_indices: list[Array] = []
    is_noisy = False
    while intervals:
        low = inputs[[start for start, _ in intervals]]
        high = inputs[[stop - 1 for _, stop in intervals]]
        nodes = (low[:, None] + (high - low)[:, None] * (1 + _CHEBYSHEV_NODES) / 2).clip(low[:, None], high[:, None])
        values = evaluate_in_batches(rule, nodes.reshape(-1, 1), dimension)[0].reshape(
            len(intervals), CHEBYSHEV_DEGREE + 1, -1
        )
        if result is None or value_range is None:
            result = np.empty((len(inputs), values.shape[2]))
            center_values = np.sort(np.nan_to_num(values[:, CHEBYSHEV_DEGREE // 2]), axis=0)
            value_range = center_values[-3] - center_values[2]
        coefficients = _VALUES_TO_COEFFICIENTS @ values
        magnitude = np.abs(values).max(1)
        tolerance = (
            INTERPOLATION_RTOL
            * np.where(value_range > MIN_RELATIVE_RANGE * magnitude, np.minimum(magnitude, value_range), magnitude / 10)
            + INTERPOLATION_ATOL
        )
        error_ratio = (np.abs(coefficients[:, -3:]).sum(1) / tolerance).max(1)
        # At a kink the last coefficients understate the error, so the tolerance is tightened, unless most intervals
        # fail the tighter one, which indicates numerical noise in the rule itself.
        is_noisy = is_noisy or (
            len(intervals) >= INITIAL_INTERVAL_COUNT
            and ((error_ratio > KINK_TOLERANCE_FACTOR) & (error_ratio <= 1)).mean() > 0.5
        )
        is_accepted = error_ratio <= (1 if is_noisy else KINK_TOLERANCE_FACTOR)
        subintervals: list[tuple[Any, Any]] = []
        for (start, stop), is_interval_accepted, interval_coefficients in zip(intervals, is_accepted, coefficients):
            if is_interval_accepted:
                result[start:stop] = chebval(
                    2 * (inputs[start:stop] - inputs[start]) / (inputs[stop - 1] - inputs[start]) - 1,
                    interval_coefficients,
                ).T
            elif stop - start <= MIN_INPUTS_PER_DEGREE * CHEBYSHEV_DEGREE:
                direct_indices.append(np.arange(start, stop))
            else:
                split_indices = np.linspace(start, stop, 5).astype(np.intp)
                subintervals += zip(split_indices[:-1], split_indices[1:])
        intervals = subintervals
    assert result is not None
    if not direct_indices:
        return result, {}
    remaining_indices = np.concatenate(direct_indices)
    result[remaining_indices], failures = evaluate_in_batches(rule, inputs[remaining_indices, None], dimension)
    return result, {int(remaining_indices[batch_index]): error for batch_index, error in failures.items()}
