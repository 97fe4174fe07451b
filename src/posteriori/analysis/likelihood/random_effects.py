"""Numerical integration of random effects with no closed form, as in a mixed logistic model.

Given the parameters, the likelihood is a product of one-dimensional integrals, one per level. Each effect is written as
a function of a standard normal z-score. The trapezoid rule in that z-score, centered and scaled for each level and each
parameter value, converges exponentially, so the resulting likelihood is smooth.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.array_ops import broadcast, reduce_sum
from posteriori.compiler.graph.elementwise import add_n, multiply_no_nan, square
from posteriori.compiler.graph.node import Node, make_placeholder, substitute
from posteriori.compiler.graph.plates import Plate
from posteriori.compiler.graph.special import log_ndtr
from posteriori.compiler.runtime.program import DataContext, Program
from posteriori.distributions import Normal
from posteriori.errors import InferenceError
from posteriori.inference.elimination.discrete import build_row_log_density, tabulate_factor
from posteriori.inference.optimization.maximize import MAXIMUM_TOLERANCE_SDS, GlobalMaximum, snap_to_boundaries
from posteriori.inference.target.target import Target
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.modeling.problem.observation import Observation
from posteriori.modeling.problem.problem import ONE, Constraint, Problem, Variable, make_support_constraints
from posteriori.numerics.newton import maximize_newton
from posteriori.numerics.segments import argmax_segments, zero_nonfinite
from posteriori.options import Settings
from posteriori.utils.arrays import Array

# Node counts of the trapezoid rule, tried in order until two successive log likelihoods agree.
QUADRATURE_NODE_COUNTS = (41, 81, 161, 321, 641)
# Absolute tolerance, in nats, between the log likelihoods from successive quadrature rules.
LOG_LIKELIHOOD_ATOL = 1e-7
# Magnitude of the z-score at which the integral is truncated; the standard normal density is negligible beyond it.
MAX_Z_SCORE = 9.0
# Maximum number of array elements in one evaluation of the integrand; bounds memory.
CHUNK_ELEMENTS = 1 << 19
# Number of random candidates for the starting points of Newton's method.
CANDIDATE_COUNT = 16
# Number of highest-likelihood candidates from which Newton's method runs.
START_COUNT = 2


class RandomEffects(NamedTuple):
    """A random effect that is integrated numerically.

    `unconstrained` covers the parameters only. `program` takes their inputs and the z-scores, and returns the log
    integrand of each level.
    """

    name: str
    unconstrained: UnconstrainedProblem
    program: Program
    plate: Plate | None


def build_random_effects(
    effect: Variable,
    parameters: Sequence[Variable],
    observations: Sequence[Observation],
    constraints: Sequence[Constraint],
) -> RandomEffects | None:
    """Compile the per-level integrand, or return None unless `effect` is continuous and each row uses one level at
    most.
    """
    node = effect.node
    distribution = effect.distribution
    if (
        node.shape
        or distribution.is_discrete
        or distribution.has_atoms
        or any(parameter.distribution.is_discrete for parameter in parameters)
    ):
        return None
    z_score = make_placeholder(("score", node.attr), node.plate)
    if isinstance(distribution, Normal):
        value: Node | None = distribution.parameters["mean"] + distribution.parameters["sd"] * z_score
    else:
        value = distribution.quantile_from_logit(log_ndtr(z_score) - log_ndtr(-z_score))
    if value is None:
        return None
    level_terms = [-square(z_score) / 2]
    other_terms = []
    for observation in observations:
        row_log_density = build_row_log_density(observation)
        if node in row_log_density.placeholders and node.plate:
            if (terms_by_level := tabulate_factor(row_log_density, observation.weight, node, [value], None)) is None:
                return None
            level_terms += terms_by_level
        elif node in row_log_density.placeholders:
            level_terms.append(
                reduce_sum(multiply_no_nan(observation.weight or ONE, substitute(row_log_density, {node: value})))
            )
        else:
            other_terms.append(reduce_sum(multiply_no_nan(observation.weight or ONE, row_log_density)))
    support_constraints = [
        constraint
        for parameter in parameters
        for constraint in make_support_constraints(parameter.distribution, parameter.node)
    ]
    unconstrained = UnconstrainedProblem(
        Problem(tuple(parameters), tuple(other_terms), (*constraints, *support_constraints), True),
        include_jacobian=False,
    )
    unconstrained.gradient_program = unconstrained.concavity_conditions = (
        None  # the graph holds only part of the likelihood
    )
    log_integrands = unconstrained.to_coordinates([broadcast(add_n(level_terms), node.plate, ())])
    return RandomEffects(
        effect.name, unconstrained, Program(log_integrands, [*unconstrained.inputs, z_score]), node.plate
    )


MAX_MODE_ITERATIONS = 12  # iterations of the grid search for each level's mode
# Maximum second difference of the log integrand, in nats, at which the grid resolves a level's mode.
MAX_SECOND_DIFFERENCE_NATS = 6


class _MarginalLikelihoodTarget(Target):
    """A target whose log density includes the quadrature over the random effect."""

    def __init__(self, effects: RandomEffects, data: DataContext, settings: Settings, node_count: int) -> None:
        super().__init__(effects.unconstrained, data, settings)
        self._program = effects.program
        self._node_count = node_count
        self._level_count = data.plate_lengths[effects.plate] if effects.plate else 1

    def log_density(self, points: Array, subproblem_indices: Array) -> Array:
        flat_points = points.reshape(len(points), -1)
        point_subproblems = np.tile(subproblem_indices, points.shape[1])
        chunk_size = max(CHUNK_ELEMENTS // (self._node_count * max(self.data.plate_lengths.values(), default=1)), 1)
        chunks = [
            self._integrate_effects(flat_points[:, i : i + chunk_size], point_subproblems[i : i + chunk_size])
            for i in range(0, len(point_subproblems), chunk_size)
        ]
        return super().log_density(points, subproblem_indices) + np.concatenate(chunks).reshape(points.shape[1:])

    def _integrate_effects(self, u: Array, subproblem_indices: Array) -> Array:
        """Return the sum over levels of the log integrals at `u` (dimension, points), by the sinh-mapped trapezoid
        rule.
        """
        inputs = self.build_inputs(u[:, None], self.discrete_values[:, None, subproblem_indices])

        def compute_log_integrand(z_scores: Array) -> Array:
            values = self._program(self.data, [*inputs, z_scores], self.batch_indices[subproblem_indices])[0]
            return np.where(values < np.inf, values, -np.inf)

        # Locate each level's mode by iterative grid search, until adjacent points have a similar log integrand.
        center = np.zeros((self._level_count, 1, len(subproblem_indices)))
        step = np.full((self._level_count, 1, len(subproblem_indices)), 2.0)
        offsets = np.arange(-4.0, 5)[:, None]
        for _ in range(MAX_MODE_ITERATIONS):
            values = compute_log_integrand(center + step * offsets)
            max_index = values.argmax(1, keepdims=True).clip(1, len(offsets) - 2)
            below, middle, above = (np.take_along_axis(values, max_index + side, 1) for side in (-1, 0, 1))
            center = center + step * (max_index - 4)
            curvature = 2 * middle - below - above
            is_unresolved = (curvature > MAX_SECOND_DIFFERENCE_NATS) & (middle > -np.inf)
            if not is_unresolved.any():
                break
            step = np.where(is_unresolved, step / 4, step)
        center += step * zero_nonfinite((above - below) / (2 * curvature)).clip(-1, 1)
        scale = 3 * np.fmin(step / np.sqrt(curvature), 1.0)
        spacing = np.arcsinh(MAX_Z_SCORE / scale) / (self._node_count // 2)
        abscissae = spacing * (np.arange(self._node_count) - self._node_count // 2)[:, None]
        values = compute_log_integrand(center + scale * np.sinh(abscissae))
        log_shift = zero_nonfinite(values.max(1, keepdims=True))
        mass = (np.exp(values - log_shift) * np.cosh(abscissae)).sum(1, keepdims=True) * scale * spacing
        log_integrals = (log_shift + np.log(mass / math.sqrt(2 * math.pi))).sum((0, 1))
        return np.where(log_integrals < np.inf, log_integrals, -np.inf)


MAX_LOG_COORDINATE_SCALE = 3.0  # limits the Newton scale along logarithmic coordinates
# Relative tolerance between successive quadrature rules; allows for rounding error in a large log likelihood.
LOG_LIKELIHOOD_RTOL = 1e-13


def maximize_marginal_likelihood(effects: RandomEffects, data: DataContext, settings: Settings) -> GlobalMaximum:
    """Maximize the marginal likelihood, doubling the quadrature nodes until its value converges.

    Call this inside `np.errstate(all="ignore")`.
    """
    target = _MarginalLikelihoodTarget(effects, data, settings, QUADRATURE_NODE_COUNTS[0])
    subproblem_indices = np.arange(data.batch_size)
    z_scores = np.random.default_rng(settings.seed).standard_normal((target.dimension, CANDIDATE_COUNT))
    draws = target.make_initial_points(z_scores * np.linspace(0, 1.5, CANDIDATE_COUNT), subproblem_indices)
    best_indices = np.argsort(-target.log_density(draws, subproblem_indices), axis=0)[:START_COUNT]
    start = np.take_along_axis(draws, best_indices[None], 1).reshape(target.dimension, -1)
    start_subproblems = np.tile(subproblem_indices, START_COUNT)
    max_scales = np.where(target.is_logarithmic, MAX_LOG_COORDINATE_SCALE, np.inf)
    for node_count in QUADRATURE_NODE_COUNTS[1:]:
        optima = maximize_newton(
            lambda u, start_indices, target=target, start_subproblems=start_subproblems: target.log_density(
                u, start_subproblems[start_indices]
            ),  # type: ignore[misc]
            None,
            start,
            0.1 + 0.01 * np.abs(start),
            max_scales,
            MAXIMUM_TOLERANCE_SDS,
        )
        optima = optima.select(argmax_segments(optima.value, start_subproblems))
        start = optima.position
        start_subproblems = subproblem_indices
        target = _MarginalLikelihoodTarget(effects, data, settings, node_count)
        value = target.log_density(start[:, None], subproblem_indices)[0]
        if not (np.abs(value - optima.value) > LOG_LIKELIHOOD_ATOL + LOG_LIKELIHOOD_RTOL * np.abs(value)).any():
            return GlobalMaximum(target, *snap_to_boundaries(target, start, value))
    raise InferenceError(
        f"maximum likelihood must integrate out {effects.name}, and that integral does not converge "
        f"with {QUADRATURE_NODE_COUNTS[-1]} quadrature nodes",
        fix=f"The likelihood may be discontinuous or not differentiable in {effects.name}, "
        "or have no maximum. Use posterior().",
    )
