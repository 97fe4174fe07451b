"""The particle system of subset simulation (Au and Beck, 2001), which samples a rare region in any dimension.

A score measures how near a point is to the region, where it is non-negative. Each level keeps the particles with the
highest scores, and moves their copies by Metropolis steps under that condition. The probability of a level is the
product of the kept fractions. The discarded particles represent one stratum of the posterior, so the strata together
are a weighted sample that extends into the region.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from posteriori.inference.target.target import Target
from posteriori.utils.arrays import Array

# The number of replicates, which share their levels but no particles. Their variance gives the error.
REPLICATE_COUNT = 16
# The fraction of the particles that each level keeps.
KEPT_FRACTION = 0.3
# The maximum number of levels, which reaches a probability of about 1e-50.
MAX_LEVEL_COUNT = 100
# The number of Metropolis sweeps at each level, which trades run time against correlation between particles.
SWEEP_COUNT = 6
# The number of evaluations of the density for each particle at each level.
EVALUATIONS_PER_LEVEL = 3 * SWEEP_COUNT
# The sd of the log of a dilation, in interquartile ranges of the log distance that it multiplies.
DILATION_STEP_RANGES = 2.0
# The Crank-Nicolson step size before adaptation. A size of 1 proposes independent draws.
INITIAL_STEP_SIZE = 0.6
# The acceptance rate to which the Crank-Nicolson step sizes adapt.
TARGET_ACCEPTANCE_RATE = 0.35
# The levels have converged to the maximum of the score if their increment has shrunk by this factor. In a Gaussian tail
# it shrinks by about 10 within `MAX_LEVEL_COUNT` levels.
CONVERGED_INCREMENT_RATIO = 50
# Converged levels cannot reach a region that is more than this many increments away.
MAX_REMAINING_INCREMENT_COUNT = 100
# The floor on the sd of a coordinate, which keeps its reciprocal finite.
MIN_COORDINATE_SD = 1e-150


class StopReason(Enum):
    """The reason why the level loop ended."""

    REACHED = auto()  # the last level is in the region
    NEGLIGIBLE = auto()  # the probability of the last level is below `min_probability`
    STAGNATED = auto()  # the levels converged to a score outside the region
    CONSTANT_SCORE = auto()  # no particle has a score above the last level
    LEVEL_LIMIT = auto()  # the levels were still increasing after `MAX_LEVEL_COUNT` of them


class Stratum(NamedTuple):
    """The particles of one level. Those that the next level keeps have a weight of zero."""

    outputs: Array  # (output_count, particle_count, replicate_count)
    weights: Array  # (particle_count, replicate_count)


class SimulationResult(NamedTuple):
    """The result of the level loop."""

    stop_reason: StopReason
    levels: list[float]
    probabilities: Array  # of the last level, by replicate
    strata: list[Stratum]  # empty unless `collect_strata` is True


class _Dilation(NamedTuple):
    """The axis and the scale of a dilation proposal. The dot product of `direction` and `projection` is 1."""

    direction: Array
    projection: Array
    step_size: float


class ParticleSystem:
    """The particles of one batch element. Every array ends in the axes (particle_count, replicate_count).

    A particle consists of the coordinates and discrete values of `target`, and of standard normal noise.
    `compute_outputs` maps the inputs of `target` and the noise to stacked outputs, of which the first is the score.
    """

    def __init__(
        self,
        target: Target,
        batch_index: int,
        coordinates: Array,
        discrete_values: Array,
        noise: Array,
        compute_outputs: Callable[[list[Array], Array], Array],
        rng: np.random.Generator,
    ) -> None:
        self._target, self._batch_indices = target, np.full(REPLICATE_COUNT, batch_index)
        self._coordinates, self._discrete_values, self._noise = coordinates, discrete_values, noise
        self._compute_outputs, self._rng = compute_outputs, rng
        self._log_density = self._compute_log_density(coordinates)
        self._outputs = self._evaluate_outputs(coordinates, noise)
        self._posterior_mean = coordinates.mean((1, 2), keepdims=True)
        self._posterior_factor = _factor_covariance(coordinates.reshape(len(coordinates), self._log_density.size))
        self._whitening = np.linalg.inv(self._posterior_factor)
        self._noise_step_size = self._coordinate_step_size = INITIAL_STEP_SIZE

    def run_levels(
        self, *, collect_strata: bool = False, min_probability: float = 0.0, boundary_rtol: float = 0.0
    ) -> SimulationResult:
        """Raise the level until a `StopReason` applies. See `has_stagnated` for `boundary_rtol`.

        Without `collect_strata`, the last level of a region that is reached is exactly zero, so that its probability
        is that of the region. With it, the last level may be positive, and its particles are the last stratum.
        """
        probabilities, particle_count = np.ones(REPLICATE_COUNT), len(self._log_density)
        levels: list[float] = []
        strata: list[Stratum] = []
        stop_reason = None
        while stop_reason is None:
            self._target.settings.check_deadline("sampling a rare region")
            live_scores = self._outputs[0][:, probabilities > 0]
            # Only scores above the previous level count, so that a level also advances through tied scores.
            candidates = live_scores[live_scores > (levels[-1] if levels else -math.inf)]
            if not len(candidates):
                stop_reason = StopReason.CONSTANT_SCORE
                break
            level = float(np.quantile(candidates, 1 - KEPT_FRACTION, method="lower"))
            levels.append(level if collect_strata else min(level, 0.0))
            is_kept = self._outputs[0] >= levels[-1]
            if collect_strata:
                strata.append(Stratum(self._outputs, ~is_kept * probabilities / particle_count))
            probabilities = probabilities * is_kept.mean(0)
            if level >= 0:
                stop_reason = StopReason.REACHED
            elif probabilities.mean() < min_probability:
                stop_reason = StopReason.NEGLIGIBLE
            elif has_stagnated(levels, boundary_rtol):
                stop_reason = StopReason.STAGNATED
            elif len(levels) == MAX_LEVEL_COUNT:
                stop_reason = StopReason.LEVEL_LIMIT
            if stop_reason is None or collect_strata:
                self._resample_particles(is_kept)
                self.move_particles(levels[-1])
        if collect_strata:
            strata.append(Stratum(self._outputs, np.tile(probabilities / particle_count, (particle_count, 1))))
        return SimulationResult(stop_reason, levels, probabilities, strata)

    def move_particles(self, level: float) -> None:
        """Apply the Metropolis sweeps of one level, under the condition that the score is at least `level`."""
        dilation = self._fit_dilation() if len(self._coordinates) else None
        for _ in range(SWEEP_COUNT):
            if len(self._noise):
                self._move_noise(level)
            if dilation:
                is_accepted = self._move_coordinates(level, *self._propose_from_gaussian())
                self._coordinate_step_size = _adapt_step_size(self._coordinate_step_size, is_accepted)
                self._move_coordinates(level, *self._propose_dilation(dilation))
                self._move_coordinates(level, self._coordinates + self._draw_differences(), 0.0)

    def _evaluate_outputs(self, coordinates: Array, noise: Array) -> Array:
        outputs = self._compute_outputs(self._target.build_inputs(coordinates, self._discrete_values), noise)
        outputs[0, np.isnan(outputs[0])] = -np.inf
        return outputs

    def _compute_log_density(self, coordinates: Array) -> Array:
        if not len(coordinates):
            return np.zeros(coordinates.shape[1:])
        inputs = self._target.build_inputs(coordinates, self._discrete_values)
        outputs = self._target.unconstrained.density_program(self._target.data, inputs, self._batch_indices)
        return np.broadcast_to(outputs[0][0], coordinates.shape[1:])

    def _resample_particles(self, is_kept: Array) -> None:
        """Replace the particles of each replicate by copies of its kept ones, in nearly equal numbers."""
        order = np.argsort(np.where(is_kept, self._rng.random(is_kept.shape), 2), axis=0)
        columns = np.arange(REPLICATE_COUNT)
        rows = order[np.arange(len(is_kept))[:, None] % is_kept.sum(0).clip(1), columns]
        self._noise, self._coordinates, self._discrete_values, self._log_density, self._outputs = (
            array[..., rows, columns]
            for array in (self._noise, self._coordinates, self._discrete_values, self._log_density, self._outputs)
        )

    def _propose_crank_nicolson(self, standardized: Array, step_size: float) -> Array:
        """Return a preconditioned Crank-Nicolson proposal, which preserves the standard normal distribution."""
        steps = step_size * self._rng.uniform(0.2, 1, standardized.shape[1:])
        return np.sqrt(1 - steps**2) * standardized + steps * self._rng.standard_normal(standardized.shape)

    def _propose_from_gaussian(self) -> tuple[Array, Array]:
        """Return coordinates that preserve a Gaussian fitted to all the particles, and the log Hastings correction.

        The Gaussian is in no direction narrower than the posterior. A narrower one would rarely propose the tail beyond
        the level, and the probability would be biased downward.
        """
        flat = self._coordinates.reshape(len(self._coordinates), -1)
        mean = flat.mean(1, keepdims=True)
        whitened = self._whitening @ (flat - mean)
        eigenvalues, eigenvectors = np.linalg.eigh(whitened @ whitened.T / flat.shape[1])
        sds = np.sqrt(eigenvalues.clip(1))[:, None]
        standardized = eigenvectors.T @ whitened / sds
        moved = self._propose_crank_nicolson(standardized, self._coordinate_step_size)
        proposal = mean + self._posterior_factor @ eigenvectors @ (sds * moved)
        log_correction = 0.5 * (np.square(moved) - np.square(standardized)).sum(0)
        return proposal.reshape(self._coordinates.shape), log_correction.reshape(self._log_density.shape)

    def _fit_dilation(self) -> _Dilation:
        """Fit a dilation along the regression of the coordinates on the rank of the score, which resists outliers."""
        ranks = self._outputs[0].ravel().argsort().argsort()
        deviations = (self._coordinates - self._posterior_mean).reshape(len(self._coordinates), -1)
        whitened_direction = self._whitening @ (deviations @ (ranks - ranks.mean()))
        whitened_direction /= np.linalg.norm(whitened_direction)
        projection = whitened_direction @ self._whitening
        log_range = np.ptp(np.quantile(np.log(np.abs(projection @ deviations)), [0.25, 0.75]))
        return _Dilation(self._posterior_factor @ whitened_direction, projection, DILATION_STEP_RANGES * log_range)

    def _propose_dilation(self, dilation: _Dilation) -> tuple[Array, Array]:
        """Return coordinates whose distance from the posterior mean along one axis is rescaled, and the log Jacobian.

        This is a random walk in the log of the distance. It samples a power-law tail, which additive steps undersample.
        """
        distances = np.tensordot(dilation.projection, self._coordinates - self._posterior_mean, 1)
        log_factors = dilation.step_size * self._rng.standard_normal(distances.shape)
        return self._coordinates + dilation.direction[:, None, None] * distances * np.expm1(log_factors), log_factors

    def _draw_differences(self) -> Array:
        """Return differential evolution steps from an adjacent replicate, which connect disjoint parts of a region."""
        dimension, particle_count, _ = self._coordinates.shape
        first, second = (self._coordinates[:, self._rng.permutation(particle_count)] for _ in range(2))
        sizes = np.exp(-self._rng.standard_exponential(self._log_density.shape)) * min(2 / math.sqrt(dimension), 1)
        return sizes * np.roll(first - second, 1, 2)

    def _move_noise(self, level: float) -> None:
        """Apply one Crank-Nicolson step to the noise."""
        proposal = self._propose_crank_nicolson(self._noise, self._noise_step_size)
        outputs = self._evaluate_outputs(self._coordinates, proposal)
        is_accepted = outputs[0] >= level
        self._noise = np.where(is_accepted, proposal, self._noise)
        self._outputs = np.where(is_accepted, outputs, self._outputs)
        self._noise_step_size = _adapt_step_size(self._noise_step_size, is_accepted)

    def _move_coordinates(self, level: float, proposal: Array, log_correction: Array | float) -> Array:
        """Apply the Metropolis test to `proposal`, and return the mask of the accepted particles."""
        log_density, outputs = self._compute_log_density(proposal), self._evaluate_outputs(proposal, self._noise)
        log_ratio = log_density - self._log_density + log_correction
        is_accepted = (outputs[0] >= level) & (log_ratio > -self._rng.standard_exponential(log_ratio.shape))
        is_accepted &= log_density < np.inf
        self._coordinates = np.where(is_accepted, proposal, self._coordinates)
        self._log_density = np.where(is_accepted, log_density, self._log_density)
        self._outputs = np.where(is_accepted, outputs, self._outputs)
        return is_accepted


def has_stagnated(levels: Sequence[float], boundary_rtol: float) -> bool:
    """Return True if the negative `levels` have converged without reaching the region.

    Levels that converge to zero itself count only once their increment is below `boundary_rtol` times the first one.
    The region is then the boundary of the support.
    """
    if len(levels) < 3:
        return False
    increments = np.diff(levels)
    max_increment = min(increments.max() / CONVERGED_INCREMENT_RATIO, -levels[-1] / MAX_REMAINING_INCREMENT_COUNT)
    return bool(increments[-1] < max(max_increment, boundary_rtol * increments[0]))


def _factor_covariance(points: Array) -> Array:
    """Return a Cholesky factor of the covariance of `points` (dimension, point_count), with shrunken correlations."""
    deviations = points - points.mean(1, keepdims=True)
    sds = deviations.std(1, keepdims=True).clip(MIN_COORDINATE_SD)
    correlation = (deviations / sds) @ (deviations / sds).T / points.shape[1]
    shrinkage = (len(points) / points.shape[1]) ** 2  # keeps the matrix positive definite in high dimensions
    return sds * np.linalg.cholesky(correlation + shrinkage * np.eye(len(points)))


def _adapt_step_size(step_size: float, is_accepted: Array) -> float:
    return min(step_size * math.exp(2 * (is_accepted.mean() - TARGET_ACCEPTANCE_RATE)), 1.0)
