"""The probability of a rare region by subset simulation (Au and Beck, 2001), in any dimension.

This module defines the score of the region for `particle_system`. Eliminated variables are written as their quantile
functions of standard normal noise, so that every proposal is valid.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.array_ops import reduce_max
from posteriori.compiler.graph.elementwise import where
from posteriori.compiler.graph.node import Node, make_placeholder, substitute_all
from posteriori.compiler.graph.special import log_ndtr
from posteriori.compiler.runtime.program import Program
from posteriori.inference.queries.integrand import THRESHOLD
from posteriori.inference.queries.particle_system import REPLICATE_COUNT, ParticleSystem, StopReason
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.inference.queries.rewrites import is_standard_normal
from posteriori.inference.queries.weighted_points import ERROR_BOUND_STANDARD_ERRORS, UNSAMPLED_DRAW_COUNT
from posteriori.modeling.problem.problem import ZERO, Constraint, Variable
from posteriori.utils.arrays import Array

METHOD_NAME = "subset simulation"
# The number of particles per replicate, in a first run and in a second one if that is too inaccurate. The first gives
# a relative error of about 0.2 for a probability of 1e-10.
PARTICLE_COUNTS = (512, 2048)
# The maximum number of coordinates and noise values per particle, which limits run time and memory use.
MAX_DIMENSION = 500


class ScoreProgram(NamedTuple):
    """A program whose outputs are all non-negative exactly in the region, and the noise nodes that it takes."""

    program: Program
    noise_nodes: list[Node]


class RareProbability(NamedTuple):
    """The result of a run. If the region was not reached, `value` is 0 and `error` bounds its probability."""

    value: float
    error: float
    is_unreachable: bool = False  # the score converged to a value outside the region
    is_approaching: bool = False  # the score was still rising at the last level


def build_score_program(
    state: PosteriorState, log_factor: Node, constraints: Sequence[Constraint], variables: Sequence[Variable]
) -> ScoreProgram | None:
    """Compile the scores of the region, or return None if one of `variables` has no quantile function."""
    values: dict[Node, Node] = {}
    noise_nodes = []
    for variable in variables:
        noise = make_placeholder(("subset noise", variable.node), variable.node.plate, variable.node.shape)
        distribution = variable.distribution.substitute(values)
        if distribution.event_shape or distribution.is_sequential:
            return None
        log_odds = log_ndtr(noise) - log_ndtr(-noise)
        value = noise if is_standard_normal(variable) else distribution.quantile_from_logit(log_odds)
        if value is None:
            return None
        values[variable.node] = value
        noise_nodes.append(noise)
    scores = [-reduce_max(where(constraint.mask, -constraint.slack, -math.inf)) for constraint in constraints]
    # A strict inequality excludes a score of exactly zero, which a discrete variable can attain.
    scores = [score - math.ulp(0.0) * constraint.is_strict for score, constraint in zip(scores, constraints)]
    if log_factor is not ZERO:  # a probability is the chance that a uniform variable lies below it
        noise_nodes.append(make_placeholder("subset uniform"))
        scores.append(log_factor - log_ndtr(noise_nodes[-1]))
    scores = substitute_all(substitute_all(scores, values), state.unconstrained.definitions)
    inputs = [*state.unconstrained.inputs, *noise_nodes, THRESHOLD]
    return ScoreProgram(Program(scores, inputs), noise_nodes)


def estimate_rare_probability(
    state: PosteriorState, scores: ScoreProgram, threshold: float, batch_index: int, rtol: float
) -> RareProbability:
    """Return the probability that all `scores` are non-negative at `threshold`, for one batch element."""
    noise_count = sum(
        node.size * (state.data.plate_lengths[node.plate] if node.plate else 1) for node in scores.noise_nodes
    )
    if noise_count + state.points.solution.target.dimension > MAX_DIMENSION:
        return RareProbability(0.0, 1.0)
    for particle_count in PARTICLE_COUNTS:
        result = _simulate_probability(state, scores, threshold, batch_index, particle_count)
        if not result.value or result.error <= rtol * result.value:
            break
    return result


def _build_particle_system(
    state: PosteriorState, scores: ScoreProgram, threshold: float, batch_index: int, particle_count: int
) -> ParticleSystem:
    """Draw particles from the posterior. Their score is the smallest scaled output of `scores`."""
    target, batch_indices = state.points.solution.deduplicated_target, np.full(REPLICATE_COUNT, batch_index)
    rng, shape = np.random.default_rng([state.settings.seed, 3]), (particle_count, REPLICATE_COUNT)
    noise_shapes = [
        (*node.shape, state.data.plate_lengths[node.plate] if node.plate else 1) for node in scores.noise_nodes
    ]
    noise_sizes = [math.prod(noise_shape) for noise_shape in noise_shapes]
    initial_noise = rng.standard_normal((sum(noise_sizes), *shape))
    coordinates, discrete_values = (
        array[..., batch_index].reshape(len(array), *shape)
        for array in state.points.resample_coordinates(math.prod(shape), rng, rejuvenate=True)
    )

    def evaluate_outputs(inputs: list[Array], noise: Array) -> Array:
        blocks = np.split(noise, np.cumsum(noise_sizes))
        noise_inputs = [block.reshape(*noise_shape, *shape) for block, noise_shape in zip(blocks, noise_shapes)]
        outputs = scores.program(state.data, [*inputs, *noise_inputs, np.full((1, 1, 1), threshold)], batch_indices)
        stacked = np.stack([np.broadcast_to(output[0], shape) for output in outputs])
        return np.where(np.isnan(stacked), -np.inf, stacked)

    # Each output is divided by its interquartile range, so that the smallest one is a meaningful distance.
    initial_outputs = evaluate_outputs(target.build_inputs(coordinates, discrete_values), initial_noise)
    ranges = np.ptp(np.quantile(initial_outputs, [0.25, 0.75], axis=(1, 2), method="nearest"), axis=0)
    output_scales = np.where(np.isfinite(ranges) & (ranges > 0), ranges, 1.0).clip(max=1e300)[:, None, None]

    def compute_scores(inputs: list[Array], noise: Array) -> Array:
        outputs = evaluate_outputs(inputs, noise)
        scaled = outputs / output_scales
        return np.where(outputs < 0, np.minimum(scaled, -math.ulp(0.0)), scaled).min(0, keepdims=True)

    return ParticleSystem(target, batch_index, coordinates, discrete_values, initial_noise, compute_scores, rng)


def _simulate_probability(
    state: PosteriorState, scores: ScoreProgram, threshold: float, batch_index: int, particle_count: int
) -> RareProbability:
    """Run one simulation with `particle_count` particles per replicate."""
    result = _build_particle_system(state, scores, threshold, batch_index, particle_count).run_levels()
    probability = float(result.probabilities.mean())
    if result.stop_reason is StopReason.REACHED:
        standard_error = result.probabilities.std(ddof=1) / math.sqrt(REPLICATE_COUNT)
        # The first particles are resampled from the fit, whose error the replicates therefore share.
        shared_error = 2 * state.points.error_bound[batch_index] * probability
        return RareProbability(probability, float(ERROR_BOUND_STANDARD_ERRORS * standard_error + shared_error))
    if result.stop_reason is StopReason.CONSTANT_SCORE:
        # A constant score gives no direction, so all that is known is that no particle is in the region.
        live_count = particle_count * int(np.count_nonzero(result.probabilities))
        return RareProbability(0.0, probability * UNSAMPLED_DRAW_COUNT / live_count)
    is_unreachable = result.stop_reason is StopReason.STAGNATED
    return RareProbability(0.0, probability, is_unreachable=is_unreachable, is_approaching=not is_unreachable)
