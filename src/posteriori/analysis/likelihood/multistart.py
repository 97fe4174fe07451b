"""Multistart optimization of a likelihood, whose flat or vague priors give no good initial points."""

from __future__ import annotations

import numpy as np

from posteriori.analysis.likelihood.problem import LikelihoodProblem
from posteriori.analysis.likelihood.regularity import find_likelihood_optimum
from posteriori.compiler.runtime.program import DataContext
from posteriori.inference.optimization.maximize import MAXIMUM_TOLERANCE_SDS, GlobalMaximum, snap_to_boundaries
from posteriori.inference.optimization.mode_search import find_modes
from posteriori.inference.target.target import Target
from posteriori.numerics.newton import LocalMaxima, maximize_newton
from posteriori.options import Settings
from posteriori.utils.arrays import Array

# Maximum number of elementwise operations in one Newton iteration over all starting points.
OPERATION_BUDGET = 3e7
# Maximum number of starting points; trades run time against the risk of missing the global maximum.
MAX_START_COUNT = 192
# Number of random candidates per starting point, of which the one with the highest likelihood is used.
CANDIDATES_PER_START = 16
REFINED_START_COUNT = 6  # coarse optima that are refined to full accuracy
EXTRA_EVALUATIONS_PER_ITERATION = 14  # estimated evaluations in a Newton iteration, in addition to one per dimension
MAX_LOG_COORDINATE_SCALE = 3.0  # limits the Newton scale along logarithmic coordinates
# Convergence tolerance of the coarse Newton searches, in standard errors; sufficient to rank the local optima.
COARSE_TOLERANCE_SDS = 1e-2
# Minimum relative gain in log likelihood for an optimum to replace that of the default search.
MIN_RELATIVE_IMPROVEMENT = 1e-9


def maximize_with_multistart(likelihood: LikelihoodProblem, data: DataContext, settings: Settings) -> GlobalMaximum:
    """Run the default search, then coarse Newton searches from draws that span many orders of magnitude.

    The extra searches are skipped if the log likelihood is provably concave or too expensive.
    """
    optimum = find_likelihood_optimum(likelihood, data, settings)
    target = optimum.target
    if likelihood.random_effects or target.dimension < 2 or target.is_concave or not target.subproblem_count:
        return optimum
    cost = target.unconstrained.density_program.estimate_cost(data) * (
        target.dimension + EXTRA_EVALUATIONS_PER_ITERATION
    )
    start_count = int(min(MAX_START_COUNT, OPERATION_BUDGET / cost))
    if start_count < REFINED_START_COUNT:
        return optimum
    start = draw_dispersed_starts(target, start_count, np.random.default_rng(settings.seed))
    coarse_optima = find_coarse_optima(target, start, 0.1 * np.abs(start) + 1e-12)
    best_indices = np.argsort(-coarse_optima.value)[:REFINED_START_COUNT]
    if coarse_optima.value[best_indices[0]] <= optimum.value[0] + MIN_RELATIVE_IMPROVEMENT * (
        1 + abs(optimum.value[0])
    ):
        return optimum
    best_mode = find_modes(
        target, MAXIMUM_TOLERANCE_SDS, (coarse_optima.position[:, best_indices], np.zeros(REFINED_START_COUNT, np.intp))
    ).best_mode
    return GlobalMaximum(target, *snap_to_boundaries(target, best_mode.position, best_mode.value))


def draw_dispersed_starts(target: Target, start_count: int, rng: np.random.Generator) -> Array:
    """Return starting points of shape (dimension, start_count), which span many orders of magnitude."""
    subproblem_index = np.zeros(1, np.intp)
    shape = (target.dimension, start_count * CANDIDATES_PER_START)
    is_logarithmic = target.is_logarithmic[:, None]
    draw_scales = np.where(is_logarithmic, rng.choice([1.0, 3.0], shape[1]), np.exp(4 * rng.standard_normal(shape)))
    draws = target.make_initial_points(rng.standard_normal(shape) * draw_scales, subproblem_index)[..., 0]
    log_densities = target.log_density(draws[..., None], subproblem_index)[:, 0]
    # Take the best candidate of each group: the best overall would cluster in one basin of attraction.
    return draws[:, log_densities.reshape(start_count, -1).argmax(1) + CANDIDATES_PER_START * np.arange(start_count)]


def find_coarse_optima(target: Target, start: Array, linear_scale: Array) -> LocalMaxima:
    """Run a coarse Newton search from each column of `start`, with `linear_scale` along the untransformed axes."""
    return maximize_newton(
        lambda u, start_indices: target.log_density(u, 0 * start_indices),
        (lambda u, start_indices: target.value_and_gradient(u, 0 * start_indices))
        if target.unconstrained.gradient_program
        else None,
        start,
        np.where(target.is_logarithmic[:, None], 0.3, linear_scale),
        np.where(target.is_logarithmic, MAX_LOG_COORDINATE_SCALE, np.inf),
        COARSE_TOLERANCE_SDS,
    )
