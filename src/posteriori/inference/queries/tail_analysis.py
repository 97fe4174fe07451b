"""Diagnostics for the existence of a mean and a variance, and for variance that a sample has missed.

Points chosen for the bulk of the posterior give a plausible finite average even if a moment diverges. These
diagnostics evaluate the expression along the rays of a `RadialProfile`. If a tail diverges or a denominator may vanish,
`moment_existence` decides whether the moment is finite.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from posteriori.compiler.graph.array_ops import broadcast
from posteriori.compiler.graph.elementwise import absolute, log, maximum
from posteriori.compiler.graph.node import Bounds, Node, make_placeholder, substitute_all, walk_graph
from posteriori.compiler.graph.plates import Plate
from posteriori.compiler.graph.special import log_ndtr
from posteriori.compiler.runtime.program import DataContext, Program
from posteriori.inference.queries.poles import MEASUREMENT_POINT_COUNT, Denominator, find_denominators
from posteriori.inference.queries.radial_profile import RadialProfile
from posteriori.inference.queries.rewrites import is_standard_normal
from posteriori.inference.queries.weighted_points import WeightedPoints, get_or_build
from posteriori.modeling.problem.problem import Variable
from posteriori.utils.arrays import Array

# The probability mass below which a ray point is omitted from the estimate of the unsampled variance.
MIN_UNSAMPLED_MASS = 1e-30
# The probability of the larger of the two regions around a divergence that are left out to test whether it is
# negligible.
SHELL_OUTER_PROBABILITY = 1e-15
# The probability of the smaller of those regions. A moment is finite if it is the same without either of them.
SHELL_INNER_PROBABILITY = 1e-30
# The number of outputs of a tail program that precede the denominators: the moments and their log magnitudes.
MOMENT_OUTPUT_COUNT = 4
# The first factor by which the terms of a sum of squares are scaled to measure the order of a pole at their zero.
ISOLATED_POLE_SCALING = 1e-3
# The operations whose log magnitude is approximated from the log magnitudes of their arguments.
_ARITHMETIC_OPS = ("add", "sub", "neg", "mul", "multiply_no_nan", "square", "div")


class TailProfile(NamedTuple):
    """An expression evaluated along rays. Each array has shape (row_count, *radial_profile.shape)."""

    radial_profile: RadialProfile
    mean: Array
    variance: Array
    log_abs_mean: Array  # approximate, for use where `mean` overflows
    log_abs_variance: Array


class Existence(NamedTuple):
    """The moments that do not exist, and related findings. Each array has shape (row_count, batch_size)."""

    mean: Array  # infinite or NaN where the mean does not exist, and 0 elsewhere
    has_divergent_variance: Array
    has_negligible_divergence: Array  # a moment is finite only without a region of negligible probability
    has_vanishing_denominator: Array  # at a pole or at a removable singularity
    needs_own_lines: Array  # the row has a denominator of its own that may vanish, so it must be assessed separately


class TailProgram(NamedTuple):
    """The conditional moments of an expression as functions of the coordinates and of standard normal z-scores."""

    program: Program  # computes the arrays of a `TailProfile`, in order
    # Also computes the terms of each denominator. A sum of squares is followed by the moments at scaled terms.
    line_program: Program
    noise_dimension: int
    may_grow_exponentially: bool
    is_ill_conditioned: bool
    plate: Plate | None
    denominators: list[Denominator]


def get_tail_program(
    points: WeightedPoints, mean: Node, variance: Node, is_ill_conditioned: bool
) -> TailProgram | None:
    """Return the cached program for the conditional `mean` and `variance`, or None if there are no tails to examine."""
    problem = points.unconstrained
    if not (problem.coordinates or points.drawn_variables) or not points.point_blocks:
        return None
    return get_or_build(
        problem,
        ("tails", mean, variance, *points.inputs),
        lambda: _build_tail_program(points, mean, variance, is_ill_conditioned),
    )


def compute_tail_profile(points: WeightedPoints, data: DataContext, compiled: TailProgram) -> TailProfile | None:
    """Evaluate the conditional moments along rays, or return None if the tails are known to be light."""
    if not compiled.may_grow_exponentially and points.solution.target.is_concave:
        return None  # a log-concave density decays at least exponentially, so all polynomial moments exist
    key = ("radial_profile", compiled.noise_dimension)
    rays = points.cache[key] = points.cache.get(key) or RadialProfile(points, compiled.noise_dimension)
    zeros = np.zeros((rays.shape[0] * rays.shape[1], rays.shape[2]))
    means, variances, log_abs_means, log_abs_variances = (
        (output + zeros).reshape(-1, *rays.shape) for output in compiled.program(data, rays.inputs, rays.batch_indices)
    )
    if compiled.is_ill_conditioned:  # such a mean is rounding noise where a scale parameter is nearly zero
        means[:, rays.has_vanishing_scale] = log_abs_means[:, rays.has_vanishing_scale] = np.nan
    return TailProfile(rays, means, variances, log_abs_means, log_abs_variances)


def estimate_unsampled_variance(tails: TailProfile, mean: Array) -> Array:
    """Estimate the variance beyond the range of the sample, as twice the largest contribution of any ray.

    `mean` and the result have shape (row_count, batch_size).
    """
    rays, unsampled_variance = tails.radial_profile, np.zeros(mean.shape)
    ray_indices, radius_indices = np.nonzero((rays.unsampled_mass > MIN_UNSAMPLED_MASS).any(-1))
    if len(ray_indices):
        deviations = tails.mean[:, ray_indices, radius_indices] - mean[:, None, rays.batch_indices]
        squares = np.square(deviations) + tails.variance[:, ray_indices, radius_indices]
        terms = rays.unsampled_mass[ray_indices, radius_indices] * squares
        ray_starts = np.unique(ray_indices, return_index=True)[1]
        variance_by_ray = np.add.reduceat(np.where(np.isfinite(terms), terms, 0.0), ray_starts, 1)
        unsampled_variance[:, rays.batch_indices] = 2 * variance_by_ray.max(1)
    return unsampled_variance


def find_divergent_moments(
    points: WeightedPoints,
    data: DataContext,
    compiled: TailProgram,
    tails: TailProfile | None,
    lacks_average: Array,
    bounds: Bounds,
) -> Existence | None:
    """Find the moments that diverge in a tail or at a pole. Return None if there is no divergence and no denominator.

    `lacks_average` (row_count, batch_size) marks where the variance over the points is not finite, and `bounds` are
    those of the expression.
    """
    mean, variance_diverges = np.zeros(lacks_average.shape), lacks_average.copy()
    if tails:
        rays = tails.radial_profile
        log_abs_mean, log_abs_variance = (
            np.where(np.isfinite(values), np.log(np.abs(values)), approximation)
            for values, approximation in ((tails.mean, tails.log_abs_mean), (tails.variance, tails.log_abs_variance))
        )
        is_divergent: Any = rays.is_divergent(log_abs_mean, 2).any(1)
        if compiled.program.outputs[1].placeholders:
            is_divergent = is_divergent | rays.is_divergent(log_abs_variance, 1).any(1)
        if is_divergent.any():
            variance_diverges[:, rays.batch_indices] |= is_divergent
            mean_diverges = rays.is_divergent(log_abs_mean, 1)
            is_negative = np.nan_to_num(tails.mean).sum(2) < 0
            positive_part = np.where((mean_diverges & ~is_negative).any(1), np.inf, 0.0)
            negative_part = np.where((mean_diverges & is_negative).any(1), np.inf, 0.0)
            mean[:, rays.batch_indices] = positive_part - negative_part  # NaN if both diverge
    if not variance_diverges.any() and not compiled.denominators:
        return None
    from posteriori.inference.queries.moment_existence import assess_existence

    is_negligible, has_zero, needs_own_lines = np.zeros((3, *mean.shape), bool)
    divergent_tails = Existence(mean, variance_diverges, is_negligible, has_zero, needs_own_lines)
    return assess_existence(points, data, compiled, divergent_tails, bounds)


def _build_tail_program(
    points: WeightedPoints, mean: Node, variance: Node, is_ill_conditioned: bool
) -> TailProgram | None:
    """Compile the moments as functions of the ray coordinates. Return None if bounded or independent of them."""
    if all(math.isfinite(node.bounds[1] - node.bounds[0]) for node in (mean, variance)):
        return None
    problem = points.unconstrained
    substitutions, z_scores = _express_by_z_scores(points.drawn_variables)
    moments = problem.to_coordinates(substitute_all([mean, variance], substitutions))
    ray_axes = frozenset([*problem.coordinates, *z_scores])
    if not all(node.placeholders <= {*ray_axes, *problem.discrete_nodes} for node in moments):
        return None
    if all(node.placeholders.isdisjoint(ray_axes) for node in moments):
        return None
    may_grow_exponentially = bool(z_scores) or any(
        not node.traits.has_polynomial_growth and node.placeholders
        for node in walk_graph(moments, lambda node: node.placeholders)
    )
    denominators = find_denominators([moments[0], moments[1] ** 0.5], ray_axes)
    inputs, outputs = [*problem.inputs, *z_scores], [*moments, *map(_build_log_magnitude, moments)]
    program = Program(outputs, inputs)
    for terms, _ in denominators:
        outputs += terms
        for index in range(MEASUREMENT_POINT_COUNT if len(terms) > 1 else 0):
            outputs += substitute_all(moments, {term: term * (ISOLATED_POLE_SCALING / 2**index) for term in terms})
    line_program = Program(outputs, inputs) if denominators else program
    return TailProgram(
        program, line_program, len(z_scores), may_grow_exponentially, is_ill_conditioned, mean.plate, denominators
    )


def _build_log_magnitude(root: Node) -> Node:
    """Build an approximation to log |root| that ignores cancellation and stays finite where `root` overflows."""
    log_magnitudes: dict[Node, Node] = {}
    for node in walk_graph([root], lambda node: node.placeholders and node.op in _ARITHMETIC_OPS):
        operands = [log_magnitudes[arg] for arg in node.args if arg in log_magnitudes]
        if node.op == "expm1":
            log_magnitudes[node] = maximum(node.args[0], 0)
        elif len(operands) < len(node.args) or not operands or node.op not in _ARITHMETIC_OPS:
            log_magnitudes[node] = log(absolute(node))
        elif node.op in ("add", "sub", "neg"):
            log_magnitudes[node] = reduce(maximum, operands)
        else:
            log_magnitudes[node] = operands[0] - operands[1] if node.op == "div" else operands[0] + operands[-1]
    return log_magnitudes[root]


def _express_by_z_scores(variables: Sequence[Variable]) -> tuple[dict[Node, Node], list[Node]]:
    """Express each variable by inverse transform of one standard normal z-score, shared by all its elements.

    Return the substitutions and the z-scores. A variable without a quantile formula is replaced by its mean.
    """
    substitutions: dict[Node, Node] = {}
    z_scores = []
    for variable in variables:
        z = make_placeholder(("z_score", variable.node.attr))
        distribution = variable.distribution.substitute(substitutions)
        if is_standard_normal(variable):
            value: Node | None = z
        elif distribution.event_shape or distribution.is_discrete:
            value = None
        else:
            value = distribution.quantile_from_logit(log_ndtr(z) - log_ndtr(-z))
        if value:
            z_scores.append(z)
        if value := value or distribution.expectation():
            substitutions[variable.node] = broadcast(value, variable.node.plate, variable.node.shape)
    return substitutions, z_scores
