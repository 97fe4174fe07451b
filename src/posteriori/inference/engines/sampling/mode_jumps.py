"""Metropolis moves between separate modes, which sample each in proportion to its mass, and notes that list them.

Every move leaves the posterior invariant whatever the quality of the approximations. The weights are therefore
estimated by the chains, and the variance between chains covers their error. Points have shape (dimension, point_count).
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from posteriori.compiler.runtime.program import Program
from posteriori.inference.engines.sampling.monte_carlo_error import ReplicatedSample, compute_error_bound
from posteriori.inference.engines.sampling.proposal import MixtureProposal, ProposalComponent
from posteriori.inference.engines.sampling.structured_modes import StructuredModeSearch
from posteriori.inference.optimization.group_scan import GroupDensity, scan_groups
from posteriori.inference.target.marginal_density import ContinuousDensity
from posteriori.inference.target.target import Target
from posteriori.utils.arrays import Array

# A coordinate separates two modes if their centers differ by this multiple of the sum of their sds.
MIN_SEPARATION_SDS = 2.0
# The degrees of freedom of the Student's t kernels that assign points to modes and that propose group effects.
KERNEL_DEGREES_OF_FREEDOM = 3
# Proposals per group in one move; more raise the probability of reaching a narrow mode.
GROUP_PROPOSAL_COUNT = 4
# The chains at whose positions the groups are scanned, so that the proposals cover the range of the shared variables.
GROUP_ANCHOR_COUNT = 6
# A group needs jumps if a second conditional mode is within this many nats of the first, after its mass is multiplied
# by 1 + (distance in sds)^2.
MAX_GROUP_MASS_GAP_NATS = 16.0
# The smallest weight of a group's conditional mode in the proposal, relative to its largest mode.
MIN_GROUP_PROPOSAL_WEIGHT = 0.2
# A mode with a smaller estimated probability is oversampled if it affects a variance.
MAX_RARE_MODE_PROBABILITY = 0.01
# The fraction of some variance from which a rare mode is oversampled. It is low, because the estimate is rough.
MIN_RARE_MODE_VARIANCE_FRACTION = 1e-3
# The intended fraction of the draws in all oversampled modes together.
OVERSAMPLED_FRACTION = 0.2


def _compute_log_kernel(standardized: Array) -> Array:
    return -(KERNEL_DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(np.square(standardized) / KERNEL_DEGREES_OF_FREEDOM)


class ModePartition:
    """An assignment of points to modes, by heavy-tailed kernels in the coordinates that separate the modes."""

    def __init__(self, modes: MixtureProposal) -> None:
        self.centers = np.array([component.center for component in modes.components])
        self.sds = np.array([component.preconditioner.marginal_sds for component in modes.components])
        self.separation = np.zeros(self.centers.shape[1])
        self.is_separating = np.zeros(self.centers.shape[1], bool)
        for first, second in combinations(range(len(self.centers)), 2):
            separation = np.abs(self.centers[first] - self.centers[second]) / (self.sds[first] + self.sds[second])
            self.is_separating |= separation >= min(MIN_SEPARATION_SDS, separation.max())
            self.separation = np.maximum(self.separation, separation)

    def assign_points(self, points: Array) -> Array:
        """Return the mode index of each point."""
        mask = self.is_separating
        log_kernels = [
            _compute_log_kernel((points[mask] - center[mask, None]) / sds[mask, None]).sum(0) - np.log(sds[mask]).sum()
            for center, sds in zip(self.centers, self.sds)
        ]
        return np.argmax(log_kernels, 0)


class GroupJump:
    """Iterated sampling-importance-resampling of each multimodal group, from kernels at its conditional modes."""

    def __init__(self, density: GroupDensity, anchors: Array, discrete_values: Array) -> None:
        self.density, modes = density, scan_groups(density, anchors, discrete_values)
        squared_distance = np.square((modes.position - modes.position[0]) / modes.width[0])
        is_relevant = modes.log_mass + np.log1p(squared_distance) > -MAX_GROUP_MASS_GAP_NATS
        self.group_indices = np.flatnonzero(np.isfinite(modes.log_mass[1:]).any((0, 2)) & is_relevant[1:].any((0, 2)))
        weights = is_relevant * np.maximum(np.exp(modes.log_mass), MIN_GROUP_PROPOSAL_WEIGHT)
        # Each has shape (kernel_count, multimodal_group_count).
        self._centers, self._widths, weights = (
            np.vstack(list(field.transpose(2, 0, 1)))[:, self.group_indices]
            for field in (modes.position, modes.width, weights)
        )
        self._weights = weights / weights.sum(0)

    def apply(self, points: Array, discrete_values: Array, rng: np.random.Generator) -> Array:
        """Return `points` after one move of every multimodal group."""
        groups, indices = self.group_indices, self.density.coordinate_indices
        shape = GROUP_PROPOSAL_COUNT, len(groups), points.shape[1]
        kernel_indices = (self._weights.cumsum(0)[:-1, None, :, None] < rng.random(shape)).sum(0)
        selection = kernel_indices, np.arange(len(groups))[:, None]
        abscissae = np.repeat(points[None, indices], GROUP_PROPOSAL_COUNT + 1, 0)
        abscissae[1:, groups] = self._centers[selection] + self._widths[selection] * rng.standard_t(
            KERNEL_DEGREES_OF_FREEDOM, shape
        )
        candidates = abscissae[:, groups]
        centers, widths, weights = (field[:, None, :, None] for field in (self._centers, self._widths, self._weights))
        proposal_density = (weights / widths * np.exp(_compute_log_kernel((candidates - centers) / widths))).sum(0)
        log_weights = self.density(points, discrete_values, abscissae)[:, groups] - np.log(proposal_density)
        selected_indices = (log_weights + rng.gumbel(size=log_weights.shape)).argmax(0)
        proposals = points.copy()
        proposals[indices[groups]] = np.take_along_axis(candidates, selected_indices[None], 0)[0]
        if not (program := self.density.variable.coupling_program):
            return proposals
        # The move is reversible for the separable terms, so a Metropolis step on the others corrects it.
        target = self.density.target
        current_values, proposal_values = (
            program(target.data, target.build_inputs(values[..., None], discrete_values[..., None]))[0].ravel()
            for values in (points, proposals)
        )
        return np.where(np.log(rng.random(points.shape[1])) < proposal_values - current_values, proposals, points)


class ModeJumps:
    """The moves for the result of a structured search: between its modes, by sign flips, and within single groups.

    A rare and distant mode can dominate a variance, so it is oversampled, as in umbrella sampling: the chains
    target the posterior times a bias that is constant in each mode. `modes` has the weights under that bias.
    """

    def __init__(self, search: StructuredModeSearch, rng: np.random.Generator) -> None:
        self._search, self._density, self._rng = search, search.density, rng
        weights = np.exp([mode.log_mass - search.modes[0].log_mass for mode in search.modes])
        self.modes = MixtureProposal(
            [ProposalComponent.from_gaussian(mode.center, mode.preconditioner) for mode in search.modes],
            weights / weights.sum(),
        )
        self._partition = partition = ModePartition(self.modes)
        weights = self.modes.weights
        variances = weights[:, None] * (np.square(partition.centers - weights @ partition.centers) + partition.sds**2)
        is_oversampled = (weights < MAX_RARE_MODE_PROBABILITY) & (
            variances > MIN_RARE_MODE_VARIANCE_FRACTION * variances.sum(0)
        ).any(1)
        sampled_weights = np.maximum(weights, is_oversampled * OVERSAMPLED_FRACTION / max(is_oversampled.sum(), 1))
        self._log_biases = np.log(sampled_weights / weights)
        self.modes = MixtureProposal(self.modes.components, sampled_weights / sampled_weights.sum())
        self._flip_masks = search.find_sign_flips(search.modes[0].center)
        self.group_jumps: list[GroupJump] = []
        self.adapt_to_chains(self._partition.centers[:1].T)

    @property
    def has_moves(self) -> bool:
        return len(self.modes.components) > 1 or bool(self.group_jumps or self._flip_masks.size)

    @property
    def has_bias(self) -> bool:
        return bool(self._log_biases.any())

    def compute_log_bias(self, points: Array) -> Array:
        """Return the log of the oversampling factor at `points`, which have shape (dimension, ...)."""
        if not self.has_bias:
            return np.zeros(points.shape[1:])
        return self._log_biases[self._partition.assign_points(points.reshape(len(points), -1))].reshape(
            points.shape[1:]
        )

    def accept_under_bias(self, points: Array, proposals: Array) -> Array:
        """Return a mask of the moves to accept, which corrects a move that is reversible for the unbiased posterior."""
        return np.log(self._rng.random(points.shape[1])) < self.compute_log_bias(proposals) - self.compute_log_bias(
            points
        )

    def adapt_to_chains(self, points: Array) -> None:
        """Rebuild the group proposals from scans at some of the `points` and at the largest modes."""
        anchors = np.hstack([points[:, :GROUP_ANCHOR_COUNT], self._partition.centers[:GROUP_ANCHOR_COUNT].T])
        discrete_values = self._density.sample_discrete_values(anchors, self._rng)
        jumps = [GroupJump(density, anchors, discrete_values) for density in self._search.group_densities]
        self.group_jumps = [jump for jump in jumps if len(jump.group_indices)]

    def _accept_proposals(self, points: Array, proposals: Array, log_correction: Array | float) -> Array:
        pairs = np.stack([points, proposals], 1)
        current_values, proposal_values = self._density(pairs) + self.compute_log_bias(pairs)
        log_ratio = proposal_values - current_values + log_correction
        return np.where(np.log(self._rng.random(points.shape[1])) < log_ratio, proposals, points)

    def _jump_between_modes(self, points: Array, is_whitened: bool) -> Array:
        """Map each point to another mode, by whitening or else by translating only the separating coordinates."""
        partition, components = self._partition, self.modes.components
        probabilities = self.modes.flatten_weights().weights
        origins = partition.assign_points(points)
        destinations = probabilities.cumsum()[:-1].searchsorted(self._rng.random((points.shape[1],)))
        log_correction = np.log(probabilities[origins] / probabilities[destinations])
        proposals = (
            points + ((partition.centers[destinations] - partition.centers[origins]) * partition.is_separating).T
        )
        if is_whitened:
            whitened = np.empty(points.shape)
            for index in set(origins.tolist()):
                whitened[:, origins == index] = components[index].whiten(points[:, origins == index])
            for index in set(destinations.tolist()):
                offsets = components[index].preconditioner(whitened[:, destinations == index])
                proposals[:, destinations == index] = components[index].center[:, None] + offsets
            log_volumes = np.array([component.preconditioner.log_determinant for component in components])
            log_correction += log_volumes[destinations] - log_volumes[origins]
        is_reversible = (partition.assign_points(proposals) == destinations) & (destinations != origins)
        return self._accept_proposals(points, proposals, np.where(is_reversible, log_correction, -np.inf))

    def apply(self, points: Array) -> Array:
        """Return `points` after one move of each kind."""
        rng = self._rng
        if len(self.modes.components) > 1:
            points = self._jump_between_modes(self._jump_between_modes(points, True), False)
        if self._flip_masks.size:
            # Half of the chains propose no flip; otherwise equal modes would be visited in strict alternation.
            masks = self._flip_masks[:, rng.integers(self._flip_masks.shape[1], size=points.shape[1])]
            points = self._accept_proposals(
                points, np.where(masks & (rng.random(points.shape[1]) < 0.5), -points, points), 0.0
            )
        for jump in self.group_jumps:
            proposals = jump.apply(points, self._density.sample_discrete_values(points, rng), rng)
            points = np.where(self.accept_under_bias(points, proposals), proposals, points)
        return points


# A mode with a smaller probability is not named in a note.
MIN_REPORTED_PROBABILITY = 0.001
# The most modes that a note lists.
MAX_REPORTED_MODES = 8
# The most coordinates by which a note locates a mode.
MAX_REPORTED_COORDINATES = 2


def describe_modes(density: ContinuousDensity, modes: MixtureProposal | None, sample: ReplicatedSample) -> list[str]:
    """Return a note that locates each separate mode and gives its probability in `sample`, or no note for one mode."""
    if modes is None or len(modes.components) < 2:
        return []
    target, partition = density.target, ModePartition(modes)
    if partition.separation.max() < MIN_SEPARATION_SDS:
        return []
    points = sample.points.reshape(density.dimension, -1)
    assignments = partition.assign_points(points).reshape(sample.weights.shape)
    masses = np.array([(sample.weights * (assignments == index)).sum(0) for index in range(len(modes.components))])
    probabilities = masses.sum(1)
    errors = compute_error_bound(masses - probabilities[:, None] * sample.weights.sum(0))
    order = [index for index in np.argsort(-probabilities).tolist() if probabilities[index] >= MIN_REPORTED_PROBABILITY]
    if len(order) < 2:
        return []
    coordinates = np.argsort(-partition.separation)[: min(partition.is_separating.sum(), MAX_REPORTED_COORDINATES)]
    locations = _format_locations(target, partition.centers.T, sorted(coordinates.tolist()))
    descriptions = [
        f"{locations[index]} (probability {probabilities[index]:.3f} ± {max(errors[index], 0.001):.3f})"
        for index in order[:MAX_REPORTED_MODES]
    ]
    if len(order) > MAX_REPORTED_MODES:
        descriptions.append(f"{len(order) - MAX_REPORTED_MODES} more")
    return [f"the posterior has {len(order)} separate modes, near " + "; ".join(descriptions)]


def _format_locations(target: Target, centers: Array, coordinates: Sequence[int]) -> list[str]:
    """Return, for each column of `centers`, the declared values of the variables at these coordinates as text."""
    unconstrained, columns = target.unconstrained, []
    program = unconstrained.get_or_build(
        "declared values",
        lambda: Program([block.transform.value for block in unconstrained.transformed], unconstrained.inputs),
    )
    values = target.run_program(program, centers[..., None], np.zeros(1, np.intp))
    for coordinate in coordinates:
        variable_index = target.get_variable_index(coordinate)
        variable = unconstrained.transformed[variable_index].variable
        offset = coordinate - target.slices[variable_index].start
        name = variable.name if variable.is_scalar else f"element {offset} of {variable.name}"
        columns.append(
            [f"{name} = {value:.4g}" for value in values[variable_index].reshape(-1, centers.shape[1])[offset]]
        )
    return [", ".join(row) for row in zip(*columns)]
