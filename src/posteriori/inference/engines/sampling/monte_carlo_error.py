"""Monte Carlo error of a sample's means, sds and tail quantiles, from the variance between independent replicates."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from posteriori.compiler.runtime.program import Program
from posteriori.inference.target.target import Target
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.numerics.segments import EPSILON
from posteriori.utils.arrays import Array
from posteriori.utils.threads import parallel_map

# The probabilities of the quantiles whose Monte Carlo error is monitored: the ends of a central 95% interval.
TAIL_PROBABILITIES = np.array([0.025, 0.975])
# The probabilities 0.3 in z-score below and above TAIL_PROBABILITIES, between which the density is estimated.
TAIL_BAND_PROBABILITIES = np.array([[0.0119, 0.9515], [0.0485, 0.9881]])
# The approximate probability between TAIL_BAND_PROBABILITIES: the z-score width times the normal density at 1.96.
TAIL_BAND_MASS = 0.6 * 0.05845
# The error of a tail quantile is divided by this before comparison with the tolerance. Quantiles are documented as
# accurate to three tolerances. The ratio is a quarter larger, because the largest of many error estimates is biased
# upward.
QUANTILE_TOLERANCE_RATIO = 3.75
WORST_QUANTITY_COUNT = 16  # only this many of the least accurate quantities are sorted for quantiles and ranks
# Above this Pareto shape, an sd converges too slowly to have an error estimate, if it exists at all.
HEAVY_TAIL_PARETO_K = 0.3
# A heavy-tailed sd is exempt from the tolerance once its squared error times the sample size exceeds this. For the
# mean of a normal, that product is 4.
MAX_SCALED_SD_ERROR = 200
# The fewest points for the heavy-tail test, which needs several beyond the 0.999 quantile.
MIN_TAIL_SAMPLE_SIZE = 4000
# Array elements of monitored values that are processed at once; bounds memory.
CHUNK_SIZE = 1 << 18


class ReplicatedSample(NamedTuple):
    """A weighted sample. Each field ends in the axes (point_count, replicate_count), and the weights sum to 1."""

    points: Array
    discrete_values: Array
    weights: Array


class MonitoredQuantity(NamedTuple):
    """Values of a variable or of its coordinates, whose Monte Carlo error is monitored."""

    name: str
    values: Array
    is_declared: bool  # the tolerance applies to declared variables, and not to their coordinates
    is_discrete: bool = False


# Sampling aims for tolerance * (1 - STOPPING_MARGIN / replicate_count), which offsets the bias of optional stopping.
STOPPING_MARGIN = 3.2


class SampleAccuracy(NamedTuple):
    """The error estimate of a sample, and the quantities that determine it."""

    error: float  # a 95% bound for the worst quantity, in its sds
    variable_name: str  # the name of the quantity with the largest error
    # Maps the index of each quantity whose sd is exempt to its name, or to None if it is not declared.
    heavy_tailed: Mapping[int, str | None] = {}
    worst_quantities: Sequence[MonitoredQuantity] = ()  # the quantities with the largest errors

    def estimate_sample_size_ratio(self, tolerance: float, replicate_count: int) -> float:
        """Return the factor by which a sample of independent draws must grow to meet `tolerance`.

        The goal is below the tolerance, because the error is an estimate and sampling stops when it happens to be low.
        """
        return (self.error / (tolerance * (1 - STOPPING_MARGIN / replicate_count))) ** 2

    @property
    def notes(self) -> list[str]:
        names = dict.fromkeys(filter(None, self.heavy_tailed.values()))
        return [f"{name} is heavy-tailed; its sd is estimated by a separate run" for name in names]


def extend_point_axis(field: Array, extra_count: int) -> Array:
    """Return a copy with uninitialized capacity for more points, which avoids holding a large sample twice."""
    extended = np.empty((*field.shape[:-2], field.shape[-2] + extra_count, field.shape[-1]))
    extended[..., : field.shape[-2], :] = field
    return extended


def compute_error_bound(influence: Array) -> Array:
    """Return the 95% half-width for a sum of independent contributions, which are centered along the last axis."""
    replicate_count = influence.shape[-1]
    # The Cornish-Fisher expansion of the 0.975 quantile of Student's t, with rounded coefficients.
    t_quantile = 1.96 + 2.4 / (replicate_count - 1) + 3 / (replicate_count - 1) ** 2
    return t_quantile * np.sqrt(np.square(influence).sum(-1) * replicate_count / (replicate_count - 1))


@lru_cache(16)
def _build_declared_value_program(unconstrained: UnconstrainedProblem) -> tuple[list[int], Program]:
    """Return the indices of the variables that differ from their coordinates, and a program for their values."""
    constrained_indices = [
        index for index, block in enumerate(unconstrained.transformed) if block.transform.value is not block.coordinate
    ]
    return constrained_indices, Program(
        [unconstrained.transformed[index].transform.value for index in constrained_indices], unconstrained.inputs
    )


def _iterate_quantities(target: Target, sample: ReplicatedSample) -> Iterator[MonitoredQuantity]:
    """Yield the declared variables and their coordinates, in chunks of elements."""
    unconstrained, sample_shape = target.unconstrained, sample.weights.shape
    constrained_indices, program = _build_declared_value_program(unconstrained)
    inputs = target.build_inputs(sample.points, sample.discrete_values)
    declared_values = program(target.data, inputs) if constrained_indices else []
    for enumerated, values in zip(unconstrained.enumerated, sample.discrete_values):
        yield MonitoredQuantity(enumerated.variable.name, values[None], is_declared=True, is_discrete=True)
    for output_index, (variable_index, values) in enumerate(
        [*zip(constrained_indices, declared_values), *enumerate(inputs[len(unconstrained.discrete_nodes) :])]
    ):
        values = np.broadcast_to(values, (*values.shape[:-2], *sample_shape)).reshape(-1, *sample_shape)
        name = unconstrained.transformed[variable_index].variable.name
        chunk_size = max(CHUNK_SIZE // sample.weights.size, 1)
        for start in range(0, len(values), chunk_size):
            yield MonitoredQuantity(
                name,
                values[start : start + chunk_size],
                output_index < len(constrained_indices) or variable_index not in constrained_indices,
            )


# Replaces an infinite or undefined error, so that later arithmetic stays finite.
MAX_REPORTED_ERROR = 1e9


def _estimate_moment_errors(values: Array, weights: Array) -> tuple[Array, Array]:
    """Return the larger of the errors of the mean and the sd, in sds, and the kurtosis of each quantity.

    `values` has shape (quantity_count, point_count, replicate_count).
    """
    reference = values[:, weights[:, 0].argmax(), 0]
    deviations = values - reference[:, None, None]
    if not weights.all():
        deviations[:, weights == 0] = 0.0
    deviations -= np.einsum("qnr,nr->q", deviations, weights)[:, None, None]
    squares = np.square(deviations)
    first_moments = np.einsum("qnr,nr->qr", deviations, weights)
    second_moments = np.einsum("qnr,nr->qr", squares, weights)
    variance = second_moments.sum(1)
    errors = np.maximum(
        compute_error_bound(first_moments) / np.sqrt(variance),
        compute_error_bound(second_moments / variance[:, None] - weights.sum(0)) / 2,
    )
    kurtosis = np.einsum("qnr,qnr,nr->q", squares, squares, weights) / variance**2
    # A quantity that is constant up to rounding, such as the diagonal of a correlation matrix, has no error.
    is_varying = ~(np.sqrt(variance) <= 8 * EPSILON * np.abs(reference))
    return np.where(np.isnan(errors), np.inf, errors).clip(0, MAX_REPORTED_ERROR) * is_varying, np.where(
        is_varying, kurtosis, 0.0
    )


def _compute_weighted_quantiles(values: Array, weights: Array, probabilities: Array) -> Array:
    order = values.argsort(None)
    return values.ravel()[order[np.searchsorted(weights.ravel()[order].cumsum()[:-1], probabilities)]]


def _estimate_tail_quantile_error(values: Array, weights: Array) -> float:
    """Return the error of the tail quantiles in sds, from the error of the cdf at them (Woodruff, 1952)."""
    order = values.argsort(None)
    sorted_values, sorted_weights = values.ravel()[order], weights.ravel()[order]
    cdf = sorted_weights.cumsum()[:-1]
    replicate_probabilities = (
        (values <= sorted_values[np.searchsorted(cdf, TAIL_PROBABILITIES)][:, None, None]) * weights
    ).sum(1)
    probability_error = compute_error_bound(
        replicate_probabilities - replicate_probabilities.sum(1, keepdims=True) * weights.sum(0)
    )
    band_width = np.diff(sorted_values[np.searchsorted(cdf, TAIL_BAND_PROBABILITIES)], axis=0)
    sorted_values = np.where(sorted_weights > 0, sorted_values - sorted_values[len(sorted_values) // 2], 0.0)
    sd = math.sqrt(np.square(sorted_values - sorted_values @ sorted_weights) @ sorted_weights)
    return float((probability_error * band_width).max() / (TAIL_BAND_MASS * sd)) if 0 < sd < math.inf else 0.0


def _is_heavy_tailed(values: Array, weights: Array) -> bool:
    """Return True if a Pickands estimate of the Pareto shape exceeds `HEAVY_TAIL_PARETO_K`.

    The estimate uses the 0.9, 0.99 and 0.999 quantiles of the distance from the median. Also return True if at least
    99% of the weight is on the median, as for a count that is almost always zero.
    """
    distance = np.abs(values - _compute_weighted_quantiles(values, weights, np.array(0.5)))
    quantile_90, quantile_99, quantile_999 = _compute_weighted_quantiles(
        distance, weights, np.array([0.9, 0.99, 0.999])
    )
    return bool(
        quantile_99 == 0
        or (
            quantile_90 < quantile_99
            and not quantile_999 - quantile_99 <= 10**HEAVY_TAIL_PARETO_K * (quantile_99 - quantile_90)
        )
    )


def _compress_tails(values: Array, weights: Array) -> Array:
    """Return the robustly standardized values on an asinh scale, which is logarithmic in the tails."""
    low, median, high = _compute_weighted_quantiles(values, weights, np.array([0.16, 0.5, 0.84]))
    return np.arcsinh((values - median) / (high - low)).clip(-700, 700) if low < high else np.zeros(values.shape)


# A quantity with a lower kurtosis than this, that of an exponential distribution, is not tested for heavy tails.
MIN_HEAVY_TAIL_KURTOSIS = 9


def estimate_accuracy(
    target: Target,
    sample: ReplicatedSample,
    tolerance: float,
    known_heavy_tailed: Mapping[int, str | None],
    has_rare_modes: bool = False,
) -> SampleAccuracy:
    """Return the largest error over the means, sds and tail quantiles of all monitored quantities.

    Quantities in `known_heavy_tailed` stay heavy-tailed, because the test depends on single extreme points. With
    `has_rare_modes` a slowly converging sd needs no test, since the quantiles do not reach a rare and distant mode.
    """
    weights, heavy_tailed, offset = sample.weights, dict(known_heavy_tailed), 0
    worst: list[tuple[float, MonitoredQuantity]] = []
    max_sd_error = (
        max(tolerance / 2, math.sqrt(MAX_SCALED_SD_ERROR / weights.size))
        if weights.size >= MIN_TAIL_SAMPLE_SIZE
        else math.inf
    )

    def estimate_chunk_errors(chunk: MonitoredQuantity) -> tuple[Array, Array]:
        target.settings.check_deadline("checking")
        return _estimate_moment_errors(chunk.values, weights)

    chunks = list(_iterate_quantities(target, sample))
    for chunk, (errors, kurtosis) in zip(
        chunks,
        parallel_map(estimate_chunk_errors, chunks)
        if sample.points.size > CHUNK_SIZE
        else map(estimate_chunk_errors, chunks),
    ):
        rows = list(chunk.values)
        for row in np.flatnonzero(~(kurtosis < MIN_HEAVY_TAIL_KURTOSIS) & (errors > max_sd_error)).tolist():
            if (
                has_rare_modes
                or offset + row in heavy_tailed
                or not chunk.is_declared
                or _is_heavy_tailed(rows[row], weights)
            ):
                heavy_tailed[offset + row] = chunk.name if chunk.is_declared else None
        for row in [index - offset for index in heavy_tailed if offset <= index < offset + len(rows)]:
            rows[row] = _compress_tails(rows[row], weights)
            errors[row] = _estimate_moment_errors(rows[row][None], weights)[0][0]
        offset += len(rows)
        worst += [
            (float(errors[row]), chunk._replace(values=rows[row])) for row in np.argsort(-errors)[:WORST_QUANTITY_COUNT]
        ]
        worst = sorted(worst, key=lambda entry: -entry[0])[:WORST_QUANTITY_COUNT]
    candidates = [(worst[0][0], worst[0][1].name)]
    for error, quantity in worst:
        # Far from the tolerance, the quantile errors do not justify the cost of a sort.
        if quantity.is_declared and not quantity.is_discrete and error and candidates[0][0] < 2 * tolerance:
            target.settings.check_deadline("checking")
            candidates.append(
                (_estimate_tail_quantile_error(quantity.values, weights) / QUANTILE_TOLERANCE_RATIO, quantity.name)
            )
    return SampleAccuracy(*max(candidates), heavy_tailed, [quantity for error, quantity in worst if error])
