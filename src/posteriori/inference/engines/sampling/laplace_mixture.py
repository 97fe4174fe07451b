"""A mixture of Laplace approximations at all non-negligible modes, with checks for multimodality."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.node import walk_graph
from posteriori.errors import EngineFailure
from posteriori.inference.engines.base import make_improper_failure
from posteriori.inference.engines.sampling.preconditioner import Preconditioner
from posteriori.inference.engines.sampling.proposal import MixtureProposal, ProposalComponent
from posteriori.inference.engines.sampling.reparameterization import get_reparameterization_plan
from posteriori.inference.engines.sampling.structured_modes import StructuredModeSearch
from posteriori.inference.optimization.coordinate_scan import may_have_sign_symmetry
from posteriori.inference.optimization.mode_search import (
    find_modes,
)
from posteriori.inference.optimization.search_structure import get_search_structure
from posteriori.inference.target.marginal_density import ContinuousDensity
from posteriori.inference.target.unconstrained import MAX_QUADRATURE_DIMENSION, UnconstrainedProblem
from posteriori.numerics.newton import LocalMaxima, maximize_newton
from posteriori.utils.arrays import Array

# The largest dimension of a mixture with dense covariances; beyond it, their estimation needs too many points.
MAX_DENSE_DIMENSION = 48
# Below this dimension a dense mixture is cheap, so it is tried even for a hierarchical model.
MIN_HIERARCHICAL_DIMENSION = 8
# The tolerance of a mode's position, in sds; it is loose because a proposal needs only an approximate center.
MODE_TOLERANCE_SDS = 0.2
MAX_MODE_MASS_GAP_NATS = 16.0  # a mode this far below the largest in mass is omitted, unless it affects the variance
# Random restarts in each round of the mode search; trades the probability of missing a mode against time.
RESTARTS_PER_ROUND = 48
# The most rounds of random restarts; bounds the time of a search that keeps finding new modes.
MAX_RESTART_ROUNDS = 24
# The most modes in a Laplace mixture; enough for the 120 permutations of five labels.
MAX_MODES = 130
MIN_RIDGE_MODES = 4  # fewer overlapping modes are not treated as a ridge
# The mean number of restarts that must converge to each known mode. A mode with an equally large basin of attraction is
# then missed with probability 3e-4.
MIN_VISITS_PER_MODE = 8
MULTIMODALITY_FIX = (
    "If labels can be exchanged, put them in order with `require`; otherwise narrow the priors to one mode."
)


class LaplaceMixtureResult(NamedTuple):
    modes: MixtureProposal | None  # None if no maximization converged, or if the maxima form a ridge
    failure: EngineFailure | None = None  # set if no sampler should continue


def is_hierarchical(density: ContinuousDensity) -> bool:
    """Return True if many effects have a latent scale, so that the joint mode lies in the neck of a funnel."""
    target = density.target
    unconstrained = target.unconstrained
    return (
        target.dimension >= MIN_HIERARCHICAL_DIMENSION
        and target.subproblem_count == 1
        and any(node.plate for node in get_reparameterization_plan(unconstrained).coordinates)
        and unconstrained.gradient_program is not None
    )


def can_use_dense_mixture(density: ContinuousDensity) -> bool:
    """Return True if dense Laplace approximations at the joint modes are cheap enough and informative.

    Otherwise the modes come from `StructuredModeSearch`. Only the dense search detects a divergent integral.
    """
    return density.dimension <= MAX_DENSE_DIMENSION and (
        not is_hierarchical(density)
        or not density.target.unconstrained.problem.is_proper
        or may_have_label_switching(density)
    )


def has_multimodal_groups(density: ContinuousDensity, modes: MixtureProposal | None) -> bool:
    """Return True if a group has several conditional modes, whose combinations a mixture cannot enumerate."""
    target = density.target
    if target.is_concave or target.dimension <= MAX_QUADRATURE_DIMENSION or not target.unconstrained.gradient_program:
        return False
    if all(block.variable.is_scalar for block in target.unconstrained.transformed):
        return False
    if not get_search_structure(target.unconstrained).grouped_variables:
        return False
    center = modes.components[0].center if modes else target.prior_location_scale[0][:, 0]
    return bool(StructuredModeSearch(density, np.random.default_rng(0)).find_group_starts(center).size)


# The first search has at most this many restarts per coordinate, which saves time in low dimensions.
RESTARTS_PER_DIMENSION = 8


def build_laplace_mixture(density: ContinuousDensity, rng: np.random.Generator) -> LaplaceMixtureResult:
    """Search for modes, restarting until no new one appears, and return their Laplace mixture or a failure."""
    target = density.target
    may_switch_labels = not target.is_concave and may_have_label_switching(density)
    # With one subproblem, the first restarts can run together with the starts of the search.
    extra_start_count = (
        min(RESTARTS_PER_ROUND, RESTARTS_PER_DIMENSION * target.dimension)
        if may_switch_labels and target.subproblem_count == 1 and target.dimension > 1
        else 0
    )
    search = find_modes(target, MODE_TOLERANCE_SDS, extra_start_count=extra_start_count)
    if (search.divergent_axis >= 0).any():
        return LaplaceMixtureResult(None, make_improper_failure(target, int(search.divergent_axis.max())))
    maxima = search.best_mode.concatenate(search.secondary_modes)
    modes, _ = _merge_maxima(maxima)
    if (len(search.secondary_subproblems) or may_switch_labels) and not (
        extra_start_count and _count_modes(modes) == 1
    ):
        # Labels may have more permutations than the first search has starts.
        for _ in range(MAX_RESTART_ROUNDS):
            previous_count = _count_modes(modes)
            maxima = maxima.concatenate(_maximize_from_prior_draws(density, rng))
            modes, converged_start_count = _merge_maxima(maxima)
            if _count_modes(modes) > MAX_MODES:
                break
            if _count_modes(modes) == previous_count and (
                converged_start_count >= MIN_VISITS_PER_MODE * previous_count or previous_count == 1
            ):
                return LaplaceMixtureResult(modes)
        if modes and find_ridge_coordinate(density, modes) is None:
            return LaplaceMixtureResult(modes, make_multimodality_failure(density, modes))
        return LaplaceMixtureResult(None)  # the maxima lie along one ridge, which chains can follow
    return LaplaceMixtureResult(modes)


def make_multimodality_failure(density: ContinuousDensity, modes: MixtureProposal) -> EngineFailure:
    """Return a failure that names the variable in which the modes differ most."""
    centers = np.array([component.center for component in modes.components])
    name = density.target.get_variable_name(
        int((centers.std(0) / modes.components[0].preconditioner.marginal_sds).argmax())
    )
    return EngineFailure(
        f"the posterior has too many separate modes in {name}: the search found {len(modes.components)} and did not "
        "finish",
        MULTIMODALITY_FIX,
    )


def _count_modes(modes: MixtureProposal | None) -> int:
    return len(modes.components) if modes else 0


def may_have_label_switching(density: ContinuousDensity) -> bool:
    """Return True if the graph has a mixture or a product of signed variables, so that modes may be symmetric."""
    return _has_symmetric_structure(density.target.unconstrained)


@lru_cache(64)
def _has_symmetric_structure(unconstrained: UnconstrainedProblem) -> bool:
    nodes = walk_graph([unconstrained.log_density], lambda node: node.placeholders)
    return any(
        node.op in ("logaddexp", "max_elements") and node.placeholders for node in nodes
    ) or may_have_sign_symmetry(unconstrained)


# Prior draws per restart; those with the highest density become the starts.
CANDIDATES_PER_RESTART = 4
# The most Newton iterations per restart; a slower restart is discarded, since there are many others.
MAX_RESTART_ITERATIONS = 60


def _maximize_from_prior_draws(density: ContinuousDensity, rng: np.random.Generator) -> LocalMaxima:
    """Maximize the marginal density from the highest of a set of prior draws."""
    draws = density.sample_initial_points(rng, CANDIDATES_PER_RESTART * RESTARTS_PER_ROUND)
    start = draws[:, np.argsort(-density(draws))[:RESTARTS_PER_ROUND]]
    max_scales = density.target.max_scales
    scale = np.broadcast_to(np.clip(draws.std(1), 1e-300, max_scales)[:, None], start.shape)
    gradient = (
        (lambda points, _: density.value_and_gradient(points))
        if density.target.unconstrained.gradient_program
        else None
    )
    return maximize_newton(
        lambda points, _: density(points),
        gradient,
        start,
        scale,
        max_scales,
        MODE_TOLERANCE_SDS,
        MAX_RESTART_ITERATIONS,
    )


def _align_with_coordinates(scale_factor: Array) -> Preconditioner:
    """Rotate a covariance factor toward the coordinate axes, so that stratified scores give stratified marginals."""
    left, _, right = np.linalg.svd(scale_factor / np.abs(scale_factor).sum(1, keepdims=True))
    return Preconditioner.from_dense(scale_factor @ right.T @ left.T)


# Maxima within this squared Mahalanobis distance of a mode are merged into it.
MAX_SAME_MODE_SQUARED_DISTANCE = 2.0


def _merge_maxima(maxima: LocalMaxima) -> tuple[MixtureProposal | None, int]:
    """Return the distinct non-negligible modes in order of decreasing mass, and the number of maxima at them."""
    log_mass = maxima.value + np.linalg.slogdet(maxima.scale_factor.T)[1]
    remaining: Array = np.flatnonzero(maxima.converged & np.isfinite(log_mass))
    remaining = remaining[np.argsort(-log_mass[remaining])]
    components: list[ProposalComponent] = []
    log_masses, converged_start_count = [], 0
    while len(remaining) and len(components) <= MAX_MODES:
        mode = ProposalComponent.from_gaussian(
            maxima.position[:, remaining[0]], _align_with_coordinates(maxima.scale_factor[..., remaining[0]])
        )
        squared_distance = mode.compute_squared_mahalanobis(maxima.position[:, remaining])
        is_same_mode = ~(squared_distance > MAX_SAME_MODE_SQUARED_DISTANCE)
        components.append(mode)
        log_masses.append(log_mass[remaining[0]])
        converged_start_count += int(is_same_mode.sum())
        is_relevant = (
            len(components) > 1
            or log_mass[remaining] + np.log1p(squared_distance) > log_masses[0] - MAX_MODE_MASS_GAP_NATS
        )
        remaining = remaining[~is_same_mode & is_relevant]
    if not components:
        return None, 0
    weights = np.exp(np.array(log_masses) - log_masses[0])
    return MixtureProposal(components, weights / weights.sum()), converged_start_count


# Two modes overlap in a coordinate if their intervals of this many sds intersect.
RIDGE_OVERLAP_SDS = 2
# The drop in log density at the midpoint of two overlapping modes that indicates a curved ridge.
MIN_RIDGE_BARRIER_NATS = 2


def find_ridge_coordinate(density: ContinuousDensity, modes: MixtureProposal) -> int | None:
    """Return the coordinate in which the modes along a thin curved ridge differ most, or None if there is no ridge.

    Newton's method converges all along such a ridge, to points that overlap in every marginal and yet have a barrier
    between them.
    """
    if len(modes.components) < MIN_RIDGE_MODES:
        return None
    centers = np.array([component.center for component in modes.components])
    marginal_sds = np.array([component.preconditioner.marginal_sds for component in modes.components])
    pairs = np.array(
        np.triu(
            (np.abs(centers[:, None] - centers) < RIDGE_OVERLAP_SDS * (marginal_sds[:, None] + marginal_sds)).all(-1)
        ).nonzero()
    )
    is_separated = density(centers[pairs].mean(0).T) < density(centers.T)[pairs].min(0) - MIN_RIDGE_BARRIER_NATS
    if len(np.unique(pairs[:, is_separated])) < MIN_RIDGE_MODES:
        return None
    return int((centers.std(0) / marginal_sds.min(0)).argmax())


def find_min_relevant_weight(modes: MixtureProposal, tolerance: float) -> float:
    """Return the smallest weight of a mode whose omission would change an sd by half the tolerance."""
    centers = np.array([component.center for component in modes.components])
    marginal_sds = np.array([component.preconditioner.marginal_sds for component in modes.components])
    variance_contributions = modes.weights[:, None] * (
        np.square(centers - modes.weights @ centers) + np.square(marginal_sds)
    )
    return float(
        modes.weights[(variance_contributions > tolerance * variance_contributions.sum(0)).any(1)].min(initial=1.0)
    )


def jump_between_modes(
    density: ContinuousDensity, modes: MixtureProposal, points: Array, rng: np.random.Generator
) -> Array:
    """Apply one Metropolis-Hastings step that maps each point to the same whitened position in another mode.

    This gives each mode its correct weight. `points` and the result have shape (dimension, point_count).
    """
    components, point_count = modes.components, points.shape[1]
    origin_indices = modes.component_log_densities(points).argmax(0)
    # A chain may propose its current mode; otherwise equal modes would be visited in strict alternation.
    probabilities = modes.flatten_weights().weights
    destination_indices = probabilities.cumsum()[:-1].searchsorted(rng.random((point_count,)))
    proposals, log_jacobians = np.empty(points.shape), np.empty(point_count)
    for i, (source, destination) in enumerate(
        (components[origin_index], components[destination_index])
        for origin_index, destination_index in zip(origin_indices, destination_indices)
    ):
        proposals[:, i] = destination.center + destination.preconditioner.dense_block @ (
            source.preconditioner.inverse.dense_block @ (points[:, i] - source.center)
        )
        log_jacobians[i] = destination.preconditioner.log_determinant - source.preconditioner.log_determinant
    is_reversible = (modes.component_log_densities(proposals).argmax(0) == destination_indices) & (
        destination_indices != origin_indices
    )
    log_proposal_ratio = np.log(probabilities[origin_indices] / probabilities[destination_indices])
    log_density, proposal_log_density = density(np.stack([points, proposals], 1))
    return np.where(
        is_reversible
        & (np.log(rng.random(point_count)) < proposal_log_density - log_density + log_jacobians + log_proposal_ratio),
        proposals,
        points,
    )
