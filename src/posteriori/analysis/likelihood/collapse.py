"""The highest regular maximum of a likelihood that is unbounded because a scale can collapse onto observations.

A mixture whose components have separate scales is the standard example (Day, 1969). Its consistent estimator is a local
maximum in the interior of the parameter space (Peters and Walker, 1978).
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from posteriori.analysis.likelihood.multistart import (
    MAX_START_COUNT,
    OPERATION_BUDGET,
    draw_dispersed_starts,
    find_coarse_optima,
)
from posteriori.analysis.likelihood.problem import LikelihoodProblem
from posteriori.analysis.likelihood.regularity import (
    LikelihoodMaximum,
    diagnose_maximum,
    make_unbounded_error,
    replace_infinite_coordinates,
)
from posteriori.compiler.graph.elementwise import add_n
from posteriori.compiler.graph.node import Node
from posteriori.compiler.runtime.program import Program
from posteriori.distributions import Distribution
from posteriori.inference.optimization.maximize import GlobalMaximum
from posteriori.inference.target.target import Target
from posteriori.modeling.problem.observation import Observation
from posteriori.modeling.problem.problem import ZERO, Variable
from posteriori.utils.arrays import Array

SCALE_PARAMETER_NAMES = ("sd", "scale", "sigma")  # the names that the location-scale families give their scale
# Maximum number of (location, scale, observation) triples that are tested for a collapse; bounds run time.
MAX_COLLAPSE_TRIALS = 800
# The two values of the log scale at which a trial is evaluated. A collapse gains at most their difference in nats.
TRIAL_LOG_SCALES = (-100.0, -200.0)
# The gain in log likelihood between the two trial scales that shows a collapse; a quarter of that of one observation.
MIN_COLLAPSE_GAIN_NATS = 25.0
# A scale below this fraction of the range of the observations counts as collapsed.
COLLAPSED_SCALE_FRACTION = 1e-9
MIN_START_COUNT = 24  # starting points that are used even if they exceed the operation budget
# Maximum number of distinct local optima that are tested for regularity; bounds run time.
MAX_DIAGNOSED_OPTIMA = 12
# Coarse optima whose log likelihoods differ by less than this, in nats, count as one.
DISTINCT_OPTIMA_NATS = 1e-3


def avoid_scale_collapse(
    likelihood: LikelihoodProblem, observations: Sequence[Observation], maximum: LikelihoodMaximum
) -> tuple[LikelihoodMaximum, str | None]:
    """Return `maximum` and None, or the highest regular maximum and the name of a scale that can collapse.

    Raise InferenceError if a scale can collapse and no regular maximum is found.
    """
    target = maximum.optimum.target
    distributions = [observation.distribution for observation in observations if observation.distribution]
    scale_nodes = frozenset().union(*map(_find_scale_placeholders, distributions))
    variables = likelihood.compiled.reduced.problem.variables
    scales = [variable for variable in variables if variable.node in scale_nodes and variable.node.bounds[0] >= 0]
    value_nodes = [observation.value for observation in observations if not observation.value.placeholders]
    if not scales or not value_nodes or target.subproblem_count != 1 or likelihood.random_effects:
        return maximum, None
    observed_values = np.concatenate([value.ravel() for value in target.data.evaluate_all(value_nodes)])

    def find_collapsed_scale(candidate: LikelihoodMaximum) -> str | None:
        values = candidate.evaluate_nodes(likelihood, [scale.node for scale in scales])
        threshold = COLLAPSED_SCALE_FRACTION * np.ptp(observed_values)
        return next((scale.name for scale, value in zip(scales, values) if value.min() <= threshold), None)

    is_regular = not maximum.failures and np.isfinite(maximum.curvature_error[0])
    name = _find_collapsible_scale(likelihood, maximum, scales, observed_values)
    # The trials do not cover a location that is a formula, but the optimizer may have converged to the singularity.
    name = name or (None if is_regular else find_collapsed_scale(maximum))
    if name is None:
        return maximum, None
    candidates = [maximum]
    for optimum in _find_distinct_optima(target, observed_values):
        if len(candidates) > MAX_DIAGNOSED_OPTIMA:
            break
        if not find_collapsed_scale(maximum._replace(optimum=optimum)):
            candidates.append(diagnose_maximum(likelihood, optimum))
    candidates = [other for other in candidates if not other.failures and not find_collapsed_scale(other)]
    if candidates:
        return max(candidates, key=lambda candidate: candidate.optimum.value[0]), name
    if not _find_collapsible_scale(likelihood, maximum, scales, observed_values):
        return maximum, None  # a bounded likelihood may have its maximum at a scale of zero
    raise make_unbounded_error(name)


def _find_scale_placeholders(distribution: Distribution) -> frozenset[Node]:
    """Return the latent variables on which the scale of `distribution` or of an inner distribution depends."""
    parameters = distribution.parameters
    return frozenset().union(
        *(parameters[name].placeholders for name in SCALE_PARAMETER_NAMES if name in parameters),
        *map(_find_scale_placeholders, distribution.inner_distributions),
    )


def _find_collapsible_scale(
    likelihood: LikelihoodProblem, maximum: LikelihoodMaximum, scales: Sequence[Variable], observed_values: Array
) -> str | None:
    """Return the name of a scale that makes the likelihood unbounded, or None if no trial detects one.

    A local search would not find the singularity, so each trial moves one location to an observed value and one scale
    toward zero. The locations are the extreme observations, which satisfy an ordering constraint, and their logarithms.
    """
    problem, optimum = likelihood.compiled.reduced.problem, maximum.optimum
    nodes = [variable.node for variable in problem.variables]
    finite_maximum = maximum._replace(optimum=optimum._replace(position=replace_infinite_coordinates(optimum.position)))
    estimates = [np.moveaxis(value[0], 0, -1) for value in finite_maximum.evaluate_nodes(likelihood, nodes)]
    offsets = np.cumsum([0, *(estimate.size for estimate in estimates)])
    scale_names = {
        index: scale.name
        for scale in scales
        for index in range(*offsets[nodes.index(scale.node) : nodes.index(scale.node) + 2])
    }
    extremes = np.array([observed_values.min(), observed_values.max()])
    trials = [
        (location_index, scale_index, location)
        for location in (*extremes, *np.log(extremes[extremes > 0]))
        for location_index in range(offsets[-1])
        if location_index not in scale_names
        for scale_index in scale_names
    ][:MAX_COLLAPSE_TRIALS]
    if not trials:
        return None
    points = np.tile(np.concatenate([estimate.ravel() for estimate in estimates])[:, None, None], (1, len(trials), 2))
    for trial_index, (location_index, scale_index, location) in enumerate(trials):
        points[location_index, trial_index], points[scale_index, trial_index] = location, np.exp(TRIAL_LOG_SCALES)
    inputs = [
        block.reshape(*estimate.shape, -1, 1) for block, estimate in zip(np.split(points, offsets[1:-1]), estimates)
    ]
    log_likelihood = add_n([ZERO, *problem.terms, *(constraint.log_indicator for constraint in problem.constraints)])
    values = Program([log_likelihood], nodes)(optimum.target.data, inputs)[0]
    small_scale_values, smaller_scale_values = np.broadcast_to(values.ravel(), 2 * len(trials)).reshape(-1, 2).T
    is_unbounded = np.isfinite(small_scale_values) & (
        smaller_scale_values > small_scale_values + MIN_COLLAPSE_GAIN_NATS
    )
    for node, value in zip(nodes, inputs):  # interval arithmetic may have removed the support constraints
        is_in_bounds = ((node.bounds[0] <= value) & (value <= node.bounds[1])).reshape(-1, len(trials), 2)
        is_unbounded &= is_in_bounds.all((0, 2))
    return scale_names[trials[int(is_unbounded.argmax())][1]] if is_unbounded.any() else None


def _find_distinct_optima(target: Target, observed_values: Array) -> list[GlobalMaximum]:
    """Return local optima in decreasing order, from dispersed starts and from starts on the scale of the data."""
    rng = np.random.default_rng(0)
    cost = target.unconstrained.density_program.estimate_cost(target.data) * target.dimension
    start_count = int(np.clip(OPERATION_BUDGET / cost, MIN_START_COUNT, MAX_START_COUNT))
    dispersed_starts = draw_dispersed_starts(target, start_count, rng)
    observed_sd = observed_values.std()
    data_scaled_starts = np.where(
        target.is_logarithmic[:, None],
        rng.standard_normal(dispersed_starts.shape),
        rng.choice(observed_values, dispersed_starts.shape),
    )
    for transformed, axes in zip(target.unconstrained.transformed, target.slices):
        if transformed.variable.node.bounds[1] == np.inf and target.is_logarithmic[axes].all():
            data_scaled_starts[axes] += np.log(observed_sd) - 1
    linear_scale = np.hstack(
        [0.1 * np.abs(dispersed_starts) + 1e-12, np.full(dispersed_starts.shape, 0.1 * observed_sd)]
    )
    optima = find_coarse_optima(target, np.hstack([dispersed_starts, data_scaled_starts]), linear_scale)
    order = np.argsort(-optima.value)
    order = order[np.isfinite(optima.value[order])]
    order = order[-np.diff(optima.value[order], prepend=np.inf) > DISTINCT_OPTIMA_NATS]
    return [GlobalMaximum(target, optima.position[:, [index]], optima.value[[index]]) for index in order]
