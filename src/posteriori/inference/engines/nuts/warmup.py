"""NUTS warm-up: moves dispersed chains into the typical set, and adapts the coordinates, preconditioner and step size.

Draws have shape (dimension, draw_count, chain_count).
"""

from __future__ import annotations

import math

import numpy as np

from posteriori.inference.engines.nuts.chains import CHAIN_COUNT, NutsChains
from posteriori.inference.engines.sampling.laplace_mixture import jump_between_modes
from posteriori.inference.engines.sampling.mode_jumps import ModeJumps
from posteriori.inference.engines.sampling.preconditioner import Preconditioner, estimate_diagonal_scale
from posteriori.inference.engines.sampling.proposal import MixtureProposal
from posteriori.inference.engines.sampling.reparameterization import Reparameterization
from posteriori.inference.target.marginal_density import ContinuousDensity
from posteriori.numerics.segments import zero_nonfinite
from posteriori.utils.arrays import Array

# Draws per chain in each window of the initial phase, in which every chain adapts separately.
INITIAL_WINDOW_DRAWS = 5
# The most windows in the initial phase; bounds its time if the log densities keep rising.
MAX_INITIAL_WINDOWS = 60
# The (draw count, maximum tree depth) of each window after the initial phase, in which all chains adapt together.
ADAPTATION_WINDOWS = ((8, 6), (12, 7), (24, 8), (48, 10), (96, 10), (192, 10))
# A window whose draws have more array elements is thinned before the preconditioner is fitted.
MAX_ADAPTATION_ELEMENTS = 1 << 22


def _subtract_mean(values: Array, axis: int | tuple[int, int]) -> Array:
    return values - values.mean(axis, keepdims=True)


# Each chain starts at the best of three candidates: from the prior, from the prior narrowed by this factor, and uniform
# on (-2, 2), as in Stan.
NARROW_START_SCALE = 0.3
# Rounds of further prior draws when no start has a finite density and gradient.
MAX_INITIALIZATION_ATTEMPTS = 20
# Prior draws per chain in each repeated attempt to find a start with a finite density and gradient.
RETRY_CANDIDATES_PER_CHAIN = 16
# The number of leading adaptation windows in which the step size adapts quickly and stuck chains are identified against
# the median chain.
EARLY_WINDOW_COUNT = 2
# The gain of the Robbins-Monro update of the log step size in the initial phase. A high gain is fast but noisy.
INITIAL_ADAPTATION_RATE = 2.0
# The Robbins-Monro gain for the log step size in the first EARLY_WINDOW_COUNT windows and at the start of
# `tune_step_size`.
FAST_ADAPTATION_RATE = 1.5
# The Robbins-Monro gain for the log step size after the first EARLY_WINDOW_COUNT windows; it is low to reduce noise.
SLOW_ADAPTATION_RATE = 0.7
# A window with fewer draws per chain has noisy chain means, so MAX_SHORT_VARIANCE_RATIO applies to it.
SHORT_WINDOW_DRAWS = 20
# The ratio of between-chain to within-chain variance below which chains have mixed, in a window of fewer than
# SHORT_WINDOW_DRAWS draws.
MAX_SHORT_VARIANCE_RATIO = 0.8
# The ratio of between-chain to within-chain variance below which chains have mixed, in a window of at least
# SHORT_WINDOW_DRAWS draws.
MAX_VARIANCE_RATIO = 0.3
# From this target acceptance probability on, rejections are rare, so step size tuning uses more draws.
HIGH_ACCEPT_RATE = 0.9
# The initial phase ends when the log density of this fraction of the chains has stopped rising.
MIN_STATIONARY_FRACTION = 0.6
# Rounds of Metropolis moves between the modes before each adaptation window.
JUMPS_PER_WINDOW = 6


class Warmup:
    """Adapts `chains`, which move in the coordinates of `reparameterization`. `modes` is in the original ones."""

    def __init__(
        self,
        original: ContinuousDensity,
        modes: MixtureProposal | None,
        rng: np.random.Generator,
        jumps: ModeJumps | None = None,
    ) -> None:
        self.jumps = jumps
        self.original_density, self.modes, self._rng = original, modes, rng
        assert original.target.unconstrained.gradient_program
        # Cache the data expressions once, for every reparameterization to share.
        original.target.data.evaluate_all(original.target.unconstrained.gradient_program.data_inputs)
        self.reparameterization = Reparameterization(original.target)
        self.density = ContinuousDensity(self.reparameterization.target, "warming up")
        self.start_indices = np.arange(CHAIN_COUNT)  # the index of the initial point of each chain
        # An upper bound, in nats, on the log density difference between chains in the same typical set.
        self._max_log_density_gap = 15 + 3 * math.sqrt(original.dimension)
        self._initial_step_size = 0.7 * original.dimension**-0.25

    def initialize_chains(self) -> bool:
        """Choose the initial positions and scales. Return False if no point has a finite density and gradient."""
        rng = self._rng
        dimension = self.density.dimension
        is_reparameterized = self.reparameterization.reparameterized_mask
        prior_points = self.original_density.sample_initial_points(rng, CHAIN_COUNT)
        prior_scale = np.clip(zero_nonfinite(prior_points.std(1)), 1e-100, 1e100)
        candidates = [
            prior_points,
            self.original_density.sample_initial_points(rng, CHAIN_COUNT, NARROW_START_SCALE),
            rng.uniform(-2, 2, (dimension, CHAIN_COUNT)),
        ]
        for points in candidates:
            points[is_reparameterized] = rng.uniform(-1, 1, points[is_reparameterized].shape)
            prior_scale[is_reparameterized] = 1.0
        candidate_log_densities = self.density(np.stack(candidates, 1))
        position = np.stack(candidates, 1)[:, candidate_log_densities.argmax(0), np.arange(CHAIN_COUNT)]
        scale = np.repeat(prior_scale[:, None], CHAIN_COUNT, 1)
        # Every second chain starts near a known mode.
        if self.modes:
            mode_points = self.modes.flatten_weights().transform_uniforms(
                rng.random((dimension + 1, CHAIN_COUNT // 2)).clip(1e-9)
            )
            if self.jumps:
                # The prior scales have no fitted sd, so independent draws of them would not match their effects.
                centers = np.array([component.center for component in self.modes.components]).T
                mode_indices = rng.choice(centers.shape[1], CHAIN_COUNT // 2, p=self.modes.flatten_weights().weights)
                mode_points = centers[:, mode_indices]
            position[:, ::2] = self.reparameterization.from_original(mode_points)
        for _ in range(MAX_INITIALIZATION_ATTEMPTS):
            log_densities, gradients = self.density.value_and_gradient(position)
            is_usable = np.isfinite(log_densities) & np.isfinite(gradients).all(0)
            if is_usable.any():
                break
            retry_points = self.reparameterization.from_original(
                self.original_density.sample_initial_points(rng, RETRY_CANDIDATES_PER_CHAIN * CHAIN_COUNT)
            )
            position = retry_points[:, np.argsort(-self.density(retry_points))[:CHAIN_COUNT]]
        else:
            return False
        source_indices = np.where(is_usable, np.arange(CHAIN_COUNT), rng.choice(np.flatnonzero(is_usable), CHAIN_COUNT))
        scale = scale / np.sqrt(1 + np.abs(gradients[:, source_indices]) * scale)
        self.chains = NutsChains(self.density, position[:, source_indices], scale, rng)
        return True

    def adapt_chains(self) -> None:
        """Run the initial phase, then adapt in growing windows until the chains mix with short trajectories."""
        self._run_initial_phase()
        chains = self.chains
        chains.scale, chains.preconditioner = (
            np.ones(chains.scale.shape),
            self._make_diagonal_preconditioner(np.median(chains.scale, 1)),
        )
        chains.step_size[:] = self._initial_step_size
        for window_index, (draw_count, max_tree_depth) in enumerate(ADAPTATION_WINDOWS):
            is_early = window_index < EARLY_WINDOW_COUNT
            self._equilibrate_modes()
            window = chains.advance(
                draw_count, max_tree_depth, adaptation_rate=FAST_ADAPTATION_RATE if is_early else SLOW_ADAPTATION_RATE
            )
            # Early windows compare with the median chain. With the best chain as the reference, all chains would be
            # replaced by its copies, and any other mode would be lost.
            reference_rank = CHAIN_COUNT // 2 if is_early else 0
            draws, gradients = self._replace_stuck_chains(
                *self._refit_reparameterization(window.draws[:, draw_count // 4 :]), reference_rank
            )
            within_variance = draws.var(1).mean(1)
            max_variance_ratio = MAX_SHORT_VARIANCE_RATIO if draw_count < SHORT_WINDOW_DRAWS else MAX_VARIANCE_RATIO
            has_mixed = self.has_several_modes or np.max(draws.mean(1).var(1) / within_variance) < max_variance_ratio
            self._update_preconditioner(draws, gradients)
            chains.step_size[:] = np.exp(np.log(chains.step_size).mean())
            # Long trajectories show that the preconditioner is poor, so that another window justifies its cost.
            max_gradient_count = draw_count * CHAIN_COUNT * draw_count * max(self.density.dimension**0.25 / 2, 1)
            if window_index and has_mixed and window.gradient_count < max_gradient_count:
                break
        if self.jumps:
            self.jumps.adapt_to_chains(self.reparameterization.to_original(chains.position))
            self._equilibrate_modes()

    def jump_chains(self) -> None:
        """Apply the Metropolis moves between the modes to every chain."""
        positions = self.reparameterization.to_original(self.chains.position)
        if self.jumps:
            new_positions = self.jumps.apply(positions)
        else:
            assert self.modes
            new_positions = jump_between_modes(self.original_density, self.modes, positions, self._rng)
        self.chains.position = np.where(
            (new_positions != positions).any(0),
            self.reparameterization.from_original(new_positions),
            self.chains.position,
        )

    def _equilibrate_modes(self) -> None:
        """Apply mode jumps, so that adaptation uses chains distributed according to the masses of the modes."""
        for _ in range(JUMPS_PER_WINDOW if self.jumps and self.jumps.has_moves else 0):
            self.jump_chains()

    def tune_step_size(self, target_accept_rate: float) -> None:
        """Find one step size for all chains at which the mean acceptance probability is `target_accept_rate`."""
        chains = self.chains
        chains.advance(4, 6, target_accept_rate, FAST_ADAPTATION_RATE)
        for draw_count in (4, 6) if target_accept_rate < HIGH_ACCEPT_RATE else (10, 20, 20):
            chains.step_size[:] = np.exp(np.log(chains.step_size).mean())
            reject_rate = 1 - chains.advance(draw_count).accept_rate
            # The rejection rate grows as the square of the step size. The correction is clipped and damped against
            # noise.
            chains.step_size *= np.clip(math.sqrt((1 - target_accept_rate) / max(reject_rate, 1e-9)), 0.4, 1.3) ** 0.8

    @property
    def has_several_modes(self) -> bool:
        if self.jumps:
            return self.jumps.has_moves
        return self.modes is not None and len(self.modes.components) > 1

    def _make_diagonal_preconditioner(self, scale: Array) -> Preconditioner:
        return Preconditioner.from_diagonal(self.density.target, scale)

    def _run_initial_phase(self) -> None:
        """Run until the log density of most chains stops increasing. Each chain adapts its own diagonal scale."""
        chains, log_density = self.chains, np.full(CHAIN_COUNT, -np.inf)
        for window_index in range(MAX_INITIAL_WINDOWS):
            chains.step_size[:] = self._initial_step_size
            window = chains.advance(
                INITIAL_WINDOW_DRAWS, min(4 + window_index // 4, 7), adaptation_rate=INITIAL_ADAPTATION_RATE
            )
            draws, _, gradients = self._refit_reparameterization(window.draws)
            # A chain that never moved gives no estimate, so its scale shrinks with its step size.
            fallback_scale = chains.scale * np.minimum(chains.step_size / self._initial_step_size, 1.0)
            has_moved = (draws[:, 0] != draws[:, -1]).any(0)
            chains.scale = np.where(
                has_moved,
                estimate_diagonal_scale(_subtract_mean(draws, 1), _subtract_mean(gradients, 1), fallback_scale),
                fallback_scale,
            )
            previous_log_density = log_density
            log_density = self.original_density(self.reparameterization.to_original(chains.position))
            is_stationary = (log_density - previous_log_density < 2 + math.sqrt(len(draws))) & has_moved
            if window_index >= 2 and is_stationary.mean() > MIN_STATIONARY_FRACTION:
                return

    def _refit_reparameterization(self, draws: Array) -> tuple[Array, Array, Array]:
        """Refit the coordinates. Return thinned draws in the new ones, with their log densities and gradients."""
        draws = draws[:, :: min(max(draws.size // MAX_ADAPTATION_ELEMENTS, 1), draws.shape[1] // 4 or 1)]
        if self.reparameterization.plan.blocks:
            log_density = self.density(self.chains.position)
            typical_draws = draws[..., log_density >= np.median(log_density) - self._max_log_density_gap]
            reparameterization = self.reparameterization.refit(
                typical_draws, self.density.sample_discrete_values(typical_draws, self._rng)
            )
            new_points = reparameterization.from_original(
                self.reparameterization.to_original(np.concatenate([draws, self.chains.position[:, None]], 1))
            )
            density = ContinuousDensity(reparameterization.target, self.density.stage)
            if np.isfinite(density(new_points[:, -1])).all():
                self.reparameterization, self.density = reparameterization, density
                draws, self.chains.position = new_points[:, :-1], new_points[:, -1]
                self.chains.set_density(density)
        log_densities, gradients = self.density.value_and_gradient(draws)
        return draws, log_densities, zero_nonfinite(gradients)

    def _replace_stuck_chains(
        self, draws: Array, log_densities: Array, gradients: Array, reference_rank: int
    ) -> tuple[Array, Array]:
        """Resample the chains whose density and local mass are both negligible relative to the reference chain's.

        The reference has `reference_rank` by mass. Return the draws and gradients after the replacement.
        """
        log_density, chains = log_densities.mean(0), self.chains
        # The gradient variance estimates the local precision, which gives a Laplace estimate of each chain's mass.
        log_mass = log_density - 0.5 * np.log(np.square(gradients).mean(1)).clip(-200, 1500).sum(0)
        reference_index = np.argsort(-log_mass)[reference_rank]
        is_kept = (log_density >= log_density[reference_index] - self._max_log_density_gap) | (
            log_mass >= log_mass[reference_index] - self._max_log_density_gap
        )
        source_indices = np.where(
            is_kept, np.arange(CHAIN_COUNT), self._rng.choice(np.flatnonzero(is_kept), CHAIN_COUNT)
        )
        chains.position = chains.position[:, source_indices]
        chains.step_size = chains.step_size[source_indices]
        self.start_indices = self.start_indices[source_indices]
        return draws[..., source_indices], gradients[..., source_indices]

    def _update_preconditioner(self, draws: Array, gradients: Array) -> None:
        """Fit the preconditioner to the draws and gradients of one window."""
        axis = 1 if self.has_several_modes else (1, 2)  # exclude the variance between modes
        offsets, gradients = (_subtract_mean(array, axis).reshape(len(array), -1) for array in (draws, gradients))
        preconditioner = self._make_diagonal_preconditioner(
            estimate_diagonal_scale(offsets, gradients, self.chains.preconditioner.marginal_sds)
        )
        if preconditioner.local_indices.size:
            # Draws cannot estimate the coupling of many groups to the shared coordinates, because their noise
            # accumulates.
            preconditioner = preconditioner.adapt_to_curvature(self.density, self.chains.position[:, ::2], self._rng)
        self.chains.preconditioner = preconditioner.adapt_to_draws(offsets, gradients)
