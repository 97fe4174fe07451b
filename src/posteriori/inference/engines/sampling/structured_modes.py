"""The separate modes of a hierarchical or high-dimensional posterior, each with a block-arrow Gaussian approximation.

Starts come from the profile search, from the group scans and from sign flips. The joint density of a hierarchical model
peaks in the neck of its funnel, so the prior scales are fitted by expectation-maximization instead of being maximized.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from posteriori.inference.engines.sampling.preconditioner import Preconditioner
from posteriori.inference.optimization.coordinate_scan import find_sign_symmetric_modes, may_have_sign_symmetry
from posteriori.inference.optimization.group_scan import list_group_densities, scan_groups
from posteriori.inference.optimization.profile_search import ProfileTarget, ascend_gradient, find_profile_modes
from posteriori.inference.optimization.search_structure import get_search_structure
from posteriori.inference.target.marginal_density import ContinuousDensity
from posteriori.utils.arrays import Array

# The most rounds of expectation-maximization from one start. A jump needs only an approximate center.
MAX_FIT_ROUNDS = 20
# Gradient steps per round, for the prior scales and for the other coordinates.
STEPS_PER_FIT_ROUND = 8
# Antithetic pairs of points over which the gradient of the prior scales is averaged.
EXPECTATION_PAIR_COUNT = 4
# A fit has converged when a round moves no coordinate by more than this many conditional sds.
FIT_TOLERANCE_SDS = 0.1
# The sds at which a curvature estimate starts are at most this multiple of the prior scale, even in a flat direction.
MAX_SD_PRIOR_RATIO = 10.0
# The offsets of the log prior scales at which the groups are scanned. A distant mode requires a wider prior.
GROUP_SCAN_LOG_SCALE_OFFSETS = np.array([0.0, -2.0, 1.0, 2.0, 3.0, 5.0, 9.0])
# The offset of the log prior scales in the second profile search, which decouples the searched variables from groups.
PROFILE_LOG_SCALE_OFFSET = 3.0
# The quantiles of the group effects at which all groups start together, in case the others are outliers there.
COMMON_START_QUANTILES = np.array([0.0, 0.25, 0.75, 1.0])
# A longer array of coupled elements is maximized out from dispersed starts, since a Newton step has a cubic cost.
MAX_PROFILE_ARRAY_SIZE = 24
# Starts drawn from the prior when such an array is not provably concave.
DISPERSED_START_COUNT = 3
# Extra starts per coordinate of the profile search, when labels or signs may be exchangeable.
SYMMETRY_STARTS_PER_DIMENSION = 8
# A mode whose estimated mass is this far below the largest is omitted. The estimates are rough, so the gap is wide.
MAX_MASS_GAP_NATS = 20.0
# The most modes; with more, the chains cannot visit each often enough to weight it.
MAX_STRUCTURED_MODES = 32
# The most modes around which the search is repeated.
MAX_EXPANDED_MODES = 3
# Two fits are separate modes if the log density between them is lower than at both by this much.
MIN_SEPARATION_NATS = 1.0
# Two fits are one mode if exchanging their group effects lowers neither log density by more than this.
MAX_EXCHANGE_DROP_NATS = 2.0
# The positions along the segment between two fits at which the log density is compared.
SEGMENT_FRACTIONS = np.array([0.0, 1.0, 0.1, 0.3, 0.5, 0.7, 0.9])


class LocalGaussian(NamedTuple):
    """A Laplace approximation at one mode, conditional on the prior scales, which have unit sds in `preconditioner`."""

    center: Array
    preconditioner: Preconditioner
    log_mass: float  # up to a constant that all modes share


class _ConditionalDensity(ContinuousDensity):
    """A density in which the coordinates of `is_fixed` are replaced by independent unit normals at `center`."""

    def __init__(self, density: ContinuousDensity, center: Array, is_fixed: Array) -> None:
        super().__init__(density.target, density.stage)
        self._center, self._is_fixed = center[is_fixed], is_fixed

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        center, clamped = self._center.reshape(-1, *[1] * (points.ndim - 1)), points.copy()
        clamped[self._is_fixed] = center
        values, gradients = super().value_and_gradient(clamped)
        gradients[self._is_fixed] = center - points[self._is_fixed]
        return values, gradients


def _to_cholesky_form(preconditioner: Preconditioner) -> Preconditioner:
    """Return the triangular factor of the same covariance, so that whitened coordinates correspond between modes."""

    def find_rotation(factors: Array) -> Array:
        rotation, triangle = np.linalg.qr(factors.swapaxes(-1, -2))
        return rotation * np.where(np.diagonal(triangle, 0, -2, -1) < 0, -1.0, 1.0)[..., None, :]

    rotation = find_rotation(preconditioner.dense_block)
    return replace(
        preconditioner,
        dense_block=preconditioner.dense_block @ rotation,
        coupling=preconditioner.coupling @ rotation,
        local_blocks=preconditioner.local_blocks @ find_rotation(preconditioner.local_blocks),
    )


class StructuredModeSearch:
    """The search for the separate modes of one density. `modes` holds those found so far, by decreasing mass."""

    def __init__(self, density: ContinuousDensity, rng: np.random.Generator) -> None:
        self.density, self._rng, target = density, rng, density.target
        structure = get_search_structure(target.unconstrained)
        self.group_densities = list_group_densities(target, structure.grouped_variables)
        self._profile_indices = [
            index
            for index in structure.searched_indices
            if 0 < math.prod(target.shapes[index]) <= MAX_PROFILE_ARRAY_SIZE
        ]
        self._has_long_array = len(self._profile_indices) < len(structure.searched_indices)
        self._is_scale = self._make_mask(structure.scale_indices)
        self._is_grouped = self._make_mask([variable.variable_index for variable in structure.grouped_variables])
        self._is_profiled = self._make_mask(self._profile_indices)
        self._prior_location, self._prior_scale = (values[:, 0] for values in target.prior_location_scale)
        # All fits use the same scores, so that their Monte Carlo errors cancel in a jump between them.
        signs = rng.choice([-1.0, 1.0], (density.dimension, EXPECTATION_PAIR_COUNT))
        self._z_scores = np.hstack([signs, -signs])
        self.modes: list[LocalGaussian] = []

    def _make_mask(self, variable_indices: list[int]) -> Array:
        target = self.density.target
        return target.expand_to_coordinates([index in variable_indices for index in range(len(target.slices))])

    def _fit_curvature(self, center: Array, sds: Array, is_fixed: Array) -> Preconditioner:
        """Return the Laplace covariance factor at `center`, conditional on the coordinates of `is_fixed`."""
        sds = np.minimum(sds, MAX_SD_PRIOR_RATIO * np.maximum(self._prior_scale, np.abs(center)))
        diagonal = Preconditioner.from_diagonal(self.density.target, np.where(is_fixed, 1.0, sds))
        conditional = _ConditionalDensity(self.density, center, is_fixed)
        return diagonal.adapt_to_curvature(conditional, center[:, None], np.random.default_rng(0))

    def _maximize_conditional(self, center: Array, preconditioner: Preconditioner, is_fixed: Array) -> Array:
        return ascend_gradient(
            self.density.value_and_gradient,
            lambda gradients: _multiply_covariance(preconditioner, is_fixed, gradients),
            center[:, None],
            STEPS_PER_FIT_ROUND,
        )[0][:, 0]

    def _update_scales(self, center: Array, preconditioner: Preconditioner) -> Array:
        """Update the prior scales to increase the expected log density under the Laplace approximation (the M step)."""
        offsets = preconditioner(self._z_scores) * ~self._is_scale[:, None]

        def evaluate_expectation(points: Array) -> tuple[Array, Array]:
            values, gradients = self.density.value_and_gradient(points + offsets)
            return values.mean(keepdims=True), gradients.mean(1, keepdims=True)

        def scale_gradient(gradients: Array) -> Array:
            # The curvature in a log scale is about twice the number of its effects, plus twice its gradient.
            return self._is_scale[:, None] * gradients / (len(center) / self._is_scale.sum() + np.abs(gradients))

        return ascend_gradient(evaluate_expectation, scale_gradient, center[:, None], STEPS_PER_FIT_ROUND)[0][:, 0]

    def _fit_gaussian(self, center: Array) -> LocalGaussian | None:
        """Fit the local Gaussian from a start, or return None if its density is not finite."""
        if not np.isfinite(self.density(center[:, None])[0]):
            return None
        sds = self.modes[0].preconditioner.marginal_sds if self.modes else np.minimum(self._prior_scale, 1.0)
        # The first round fixes the searched coordinates, so that the others adapt and the fit stays near the start.
        is_fixed = self._is_scale | self._is_profiled | self._is_grouped
        if not is_fixed.all():
            center = self._maximize_conditional(center, self._fit_curvature(center, sds, is_fixed), is_fixed)
        for _ in range(MAX_FIT_ROUNDS):
            previous_center, preconditioner = center, self._fit_curvature(center, sds, self._is_scale)
            sds = preconditioner.marginal_sds
            center = self._maximize_conditional(center, preconditioner, self._is_scale)
            if self._is_scale.any():
                center = self._update_scales(center, preconditioner)
            tolerances = FIT_TOLERANCE_SDS * np.where(self._is_scale, len(center) ** -0.5, sds)
            if (np.abs(center - previous_center) <= tolerances).all():
                break
        preconditioner = self._fit_curvature(center, sds, self._is_scale)
        log_mass = float(self.density(center[:, None])[0]) + preconditioner.log_determinant
        return LocalGaussian(center, _to_cholesky_form(preconditioner), log_mass) if math.isfinite(log_mass) else None

    def _is_same_mode(self, first: Array, second: Array) -> bool:
        """Return True if no barrier separates two points, or if jumps of single groups connect them."""
        segment = first[:, None] + (second - first)[:, None] * SEGMENT_FRACTIONS
        values = self.density(
            np.hstack([segment, np.where(self._is_grouped[:, None], segment[:, :2], segment[:, 1::-1])])
        )
        return bool(
            values[2:-2].min() > values[:2].min() - MIN_SEPARATION_NATS
            or (self._is_grouped.any() and (values[-2:] > values[:2] - MAX_EXCHANGE_DROP_NATS).all())
        )

    def add_starts(self, starts: Array) -> None:
        """Fit a Gaussian from each column of `starts`, and keep the distinct modes that have non-negligible mass."""
        for start in starts.T:
            if len(self.modes) > MAX_STRUCTURED_MODES or not (mode := self._fit_gaussian(start)):
                continue
            is_same = [self._is_same_mode(mode.center, other.center) for other in self.modes]
            if any(
                same and other.log_mass > mode.log_mass - MIN_SEPARATION_NATS
                for same, other in zip(is_same, self.modes)
            ):
                continue
            modes = [mode, *(other for same, other in zip(is_same, self.modes) if not same)]
            modes.sort(key=lambda mode: -mode.log_mass)
            self.modes = [mode for mode in modes if mode.log_mass > modes[0].log_mass - MAX_MASS_GAP_NATS]

    def _offset_scales(self, center: Array, log_offsets: Array) -> Array:
        return center[:, None] + self._is_scale[:, None] * (log_offsets if self._is_scale.any() else log_offsets[:1])

    def find_group_starts(self, center: Array) -> Array:
        """Return starts with every group at its largest conditional mode, under a range of prior scales.

        The result has no columns if every group has one conditional mode under each of those scales.
        """
        anchors = self._offset_scales(center, GROUP_SCAN_LOG_SCALE_OFFSETS)
        discrete_values = self.density.sample_discrete_values(anchors, self._rng)
        patterns, common_starts = [], []
        for group_density in self.group_densities:
            modes, indices = scan_groups(group_density, anchors, discrete_values), group_density.coordinate_indices
            is_multimodal = np.isfinite(modes.log_mass[1:]).any(0)
            anchors[indices] = modes.position[0]
            if is_multimodal.any():
                is_other_mode = np.isfinite(modes.log_mass[1:]) & (modes.position[1:] < modes.position[0])
                has_moved = np.abs(modes.position[0] - center[indices, None]) > 3 * modes.width[0]
                patterns += [has_moved, has_moved & is_other_mode.any(0)]
                for value in (
                    np.quantile(modes.position[0, :, -1], COMMON_START_QUANTILES)
                    if self._is_scale.any() or not self._is_grouped.all()
                    else ()
                ):
                    common_starts.append(center.copy())
                    common_starts[-1][indices] = value
        if not patterns:
            return anchors[:, :0]
        distinct_columns = {pattern.tobytes(): index for index, pattern in enumerate(np.vstack(patterns).T)}
        return np.column_stack([anchors[:, list(distinct_columns.values())], *common_starts])

    def _find_profile_starts(self, mode: LocalGaussian, is_symmetric: bool) -> Array:
        """Return the modes of the profile density, at the prior scales of `mode` and at wider ones."""
        is_fixed, starts = self._is_scale | self._is_profiled, []
        extra_start_count = SYMMETRY_STARTS_PER_DIMENSION * min(int(self._is_profiled.sum()), 6) * is_symmetric
        for anchor in self._offset_scales(mode.center, np.array([0.0, PROFILE_LOG_SCALE_OFFSET])).T:
            preconditioner = self._fit_curvature(anchor, mode.preconditioner.marginal_sds, is_fixed)
            multiply_covariance = partial(_multiply_covariance, preconditioner, is_fixed)
            target = ProfileTarget(self.density, self._profile_indices, anchor, multiply_covariance)
            starts.append(find_profile_modes(target, extra_start_count))
        points = np.hstack(starts)
        offsets = np.abs(points - mode.center[:, None]) / mode.preconditioner.marginal_sds[:, None]
        return points[:, (offsets[self._is_profiled] > 1).any(0)]

    def find_sign_flips(self, point: Array) -> Array:
        """Return the masks (dimension, flip_count) of the sign flips of `point` that lead to a comparable mode."""
        target = self.density.target
        if not may_have_sign_symmetry(target.unconstrained):
            return np.zeros((len(point), 0), bool)
        symmetric_modes = find_sign_symmetric_modes(
            target, point[:, None].repeat(target.subproblem_count, 1), np.arange(target.subproblem_count)
        )
        order = np.argsort(-symmetric_modes.value)[:MAX_STRUCTURED_MODES]
        order = order[
            symmetric_modes.value[order] > self.density(point[:, None])[0] - MAX_MASS_GAP_NATS - len(point) ** 0.5
        ]
        return symmetric_modes.position[:, order] != point[:, None]

    def run(self, is_symmetric: bool) -> None:
        """Search from the prior location, and again around the largest modes, until no new one appears."""
        # A product of signed variables has a saddle point at the prior location, so it also needs dispersed starts.
        start_count = DISPERSED_START_COUNT if self._has_long_array or is_symmetric else 0
        starts = self._prior_location[:, None]
        if start_count:
            starts = np.hstack([self.density.sample_initial_points(self._rng, start_count), starts])
        self.add_starts(starts)
        expanded_modes: list[LocalGaussian] = []
        while len(expanded_modes) < MAX_EXPANDED_MODES and len(self.modes) <= MAX_STRUCTURED_MODES:
            mode = next((mode for mode in self.modes if not any(mode is other for other in expanded_modes)), None)
            if mode is None:
                break
            expanded_modes.append(mode)
            if self.group_densities:
                self.add_starts(self.find_group_starts(mode.center))
            if self._profile_indices and (len(expanded_modes) == 1 or mode is self.modes[0]):
                self.add_starts(self._find_profile_starts(mode, is_symmetric))
            self.add_starts(mode.center[:, None] * (1 - 2 * self.find_sign_flips(mode.center)))


def _multiply_covariance(preconditioner: Preconditioner, is_fixed: Array, gradients: Array) -> Array:
    """Return the Newton steps for `gradients`, which are zero in the coordinates of `is_fixed`."""
    is_free = ~is_fixed[:, None]
    return preconditioner(preconditioner.pull_back_gradient(gradients * is_free)) * is_free
