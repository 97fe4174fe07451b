"""Moments of an expression that depends on rare regions, by subset simulation (Au and Beck, 2001).

One run of `particle_system` for each region gives a stratified sample of the posterior that extends into that region.
The moments are weighted averages over the pooled strata, and their variance between replicates gives the error.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from posteriori.compiler.runtime.program import Program
from posteriori.inference.engines.base import DEFAULT_SAMPLING_TOLERANCE
from posteriori.inference.engines.cost_model import estimate_point_cost
from posteriori.inference.queries.conditional_moments import ConditionalMoments
from posteriori.inference.queries.particle_system import (
    EVALUATIONS_PER_LEVEL,
    REPLICATE_COUNT,
    ParticleSystem,
    SimulationResult,
    StopReason,
)
from posteriori.inference.queries.posterior_state import PosteriorState, build_unconstrained_problem
from posteriori.inference.queries.resolution import UnresolvedRegion
from posteriori.inference.queries.tilted_moments import TILTED_TOLERANCE_RATIO, run_samplers
from posteriori.inference.queries.weighted_points import ERROR_BOUND_STANDARD_ERRORS, WeightedPoints
from posteriori.utils.arrays import Array

# The number of particles per replicate in the first run, whose error determines the size of the next.
PILOT_PARTICLE_COUNT = 256
# The memory budget for the particles of all replicates, in array elements.
MAX_PARTICLE_ELEMENTS = 4_000_000
# The time budget of one run, in scalar operations of the density.
MAX_OPERATIONS = 2e10
# The cost of the proposal for one coordinate of one particle, in scalar operations.
PROPOSAL_OPERATIONS = 100
# The fraction of the tolerance below which the largest possible contribution of a region ends the simulation.
NEGLIGIBLE_FRACTION = 0.1
# The increment of the level, relative to the first, below which the region is only the boundary of the support.
BOUNDARY_RTOL = 1e-12


class SimulatedMoments(NamedTuple):
    """A mean, a variance, and their error in sds, which is NaN if the simulation did not reach a region."""

    mean: float
    variance: float
    error: float


def simulate_moments(
    state: PosteriorState,
    conditional: ConditionalMoments,
    regions: Sequence[UnresolvedRegion],
    batch_index: int,
    variance: float,
) -> SimulatedMoments | None:
    """Estimate the moments of one batch element. Return None if the regions prove negligible beside `variance`."""
    failure = SimulatedMoments(np.nan, np.nan, np.nan)
    tolerance = state.settings.tolerance or DEFAULT_SAMPLING_TOLERANCE
    problem = state.get_or_build(
        ("simulated_problem", *conditional.nodes),
        lambda: build_unconstrained_problem(
            replace(state.unconstrained.problem.extend(conditional.remaining_variables), is_proper=True)
        ),
    )
    data = state.data.select_batch(np.array([batch_index]))
    solution = run_samplers(state, problem, data, TILTED_TOLERANCE_RATIO * tolerance / 2)
    if solution.failures:
        return failure
    points, target = WeightedPoints(solution), solution.deduplicated_target
    outputs = (*conditional.nodes, *(unresolved.region.slack for unresolved in regions))
    program = problem.get_or_build(outputs, lambda: Program(problem.to_coordinates(outputs), problem.inputs))
    negligible_probabilities = [
        NEGLIGIBLE_FRACTION * tolerance * variance / unresolved.squared_change[0, batch_index] for unresolved in regions
    ]
    rng = np.random.default_rng([state.settings.seed, 3])
    step_cost = REPLICATE_COUNT * (estimate_point_cost(problem, data) + PROPOSAL_OPERATIONS * target.dimension)
    particle_count = PILOT_PARTICLE_COUNT
    while True:
        runs = []
        for index, min_probability in enumerate(negligible_probabilities):
            result = _simulate_region(points, program, index, particle_count, min_probability, rng)
            # A score that is constant from the first level gives no direction and no bound on the probability.
            is_uninformative = result.stop_reason is StopReason.CONSTANT_SCORE and len(result.levels) < 2
            if result.stop_reason is StopReason.LEVEL_LIMIT or (is_uninformative and not min_probability > 0):
                return failure
            runs.append(result)
        if not any((run.strata[-1].outputs[0] >= 0).any() for run in runs):
            return None
        moments = _pool_strata(runs)
        if not moments.error > TILTED_TOLERANCE_RATIO * tolerance:
            return moments._replace(error=tolerance) if np.isfinite(moments.error) else failure
        step_count = EVALUATIONS_PER_LEVEL * sum(len(run.strata) for run in runs)
        max_count = min(
            MAX_OPERATIONS / (step_cost * step_count), MAX_PARTICLE_ELEMENTS / (REPLICATE_COUNT * target.dimension)
        )
        growth = max((moments.error / (TILTED_TOLERANCE_RATIO * tolerance)) ** 2, 2)
        least_error = moments.error * np.sqrt(particle_count / max_count)
        if 2 * particle_count > max_count or least_error > 2 * tolerance:
            return moments._replace(error=tolerance) if moments.error <= tolerance else failure
        particle_count = int(min(particle_count * growth, max_count))


def _simulate_region(
    points: WeightedPoints,
    program: Program,
    region_index: int,
    particle_count: int,
    min_probability: float,
    rng: np.random.Generator,
) -> SimulationResult:
    """Run one simulation toward a region. The outputs of `program` are the mean, the variance, and each slack.

    The outputs of a stratum are the score of this region, the mean, the variance, and the score of each region.
    """
    solution, shape = points.solution, (particle_count, REPLICATE_COUNT)
    batch_indices = np.zeros(REPLICATE_COUNT, np.intp)
    coordinates, discrete_values = (
        array.reshape(len(array), *shape)
        for array in points.resample_coordinates(particle_count * REPLICATE_COUNT, rng, rejuvenate=False)
    )

    def compute_outputs(inputs: list[Array], _noise: Array) -> Array:
        mean, variance, *slacks = (output[0] for output in program(solution.target.data, inputs, batch_indices))
        scores = [slack - math.ulp(0.0) for slack in slacks]  # a region excludes a slack of exactly zero
        return np.stack([np.broadcast_to(output, shape) for output in (scores[region_index], mean, variance, *scores)])

    noise = np.empty((0, *shape))
    particles = ParticleSystem(
        solution.deduplicated_target, 0, coordinates, discrete_values, noise, compute_outputs, rng
    )
    particles.move_particles(-math.inf)  # decorrelates the duplicates that resampling produces
    return particles.run_levels(collect_strata=True, min_probability=min_probability, boundary_rtol=BOUNDARY_RTOL)


def _pool_strata(runs: Sequence[SimulationResult]) -> SimulatedMoments:
    """Combine the runs. Each counts the points at which it is the run with the deepest level, and so the densest."""
    stratum_weights, stratum_moments = [], []
    for run_index, run in enumerate(runs):
        for stratum in run.strata:
            depths = [
                np.searchsorted(other.levels, scores, "right") for other, scores in zip(runs, stratum.outputs[3:])
            ]
            stratum_weights.append(stratum.weights * (np.argmax(depths, 0) == run_index))
            stratum_moments.append(stratum.outputs[1:3])
    weights, (values, variances) = np.vstack(stratum_weights), np.hstack(stratum_moments)
    weights = weights / weights.sum(0)
    reference = np.median(values[0])  # keeps the rounding error of a constant part out of a tiny variance
    means = (weights * (values - reference)).sum(0)
    squares = (weights * (np.square(values - reference - means.mean()) + variances)).sum(0)
    variance = squares.mean()
    scatter = max(means.std(ddof=1) / np.sqrt(variance), squares.std(ddof=1) / (2 * variance)) if variance else 0.0
    error = ERROR_BOUND_STANDARD_ERRORS * scatter / np.sqrt(REPLICATE_COUNT)
    return SimulatedMoments(reference + means.mean(), variance, error)
