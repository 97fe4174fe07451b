"""The NUTS engine: runs the chains until they converge and the Monte Carlo error meets the tolerance."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from posteriori.errors import DeadlineExceeded, EngineFailure
from posteriori.inference.engines.base import (
    DEFAULT_SAMPLING_TOLERANCE,
    EngineResult,
    PointBlock,
    make_coordinate_getter,
    make_timeout_failure,
)
from posteriori.inference.engines.nuts import bridge_sampling
from posteriori.inference.engines.nuts.chains import CHAIN_COUNT, DEFAULT_TARGET_ACCEPT_RATE, ChainSegment
from posteriori.inference.engines.nuts.warmup import Warmup
from posteriori.inference.engines.sampling.diagnostics import (
    effective_sample_size,
    r_hat,
    variance_effective_sample_size,
)
from posteriori.inference.engines.sampling.laplace_mixture import (
    MULTIMODALITY_FIX,
    build_laplace_mixture,
    can_use_dense_mixture,
    find_min_relevant_weight,
    has_multimodal_groups,
    is_hierarchical,
    make_multimodality_failure,
    may_have_label_switching,
)
from posteriori.inference.engines.sampling.mode_jumps import ModeJumps, describe_modes
from posteriori.inference.engines.sampling.monte_carlo_error import (
    CHUNK_SIZE,
    ReplicatedSample,
    SampleAccuracy,
    estimate_accuracy,
    extend_point_axis,
)
from posteriori.inference.engines.sampling.proposal import MixtureProposal
from posteriori.inference.engines.sampling.structured_modes import MAX_STRUCTURED_MODES, StructuredModeSearch
from posteriori.inference.optimization.search_structure import get_search_structure
from posteriori.inference.target.marginal_density import ContinuousDensity
from posteriori.inference.target.target import Target
from posteriori.utils.arrays import Array

# The target acceptance probabilities, in order of use: excess divergences advance to the next.
TARGET_ACCEPT_RATES = DEFAULT_TARGET_ACCEPT_RATE, 0.93, 0.99
# The step size is reduced if the proportion of divergent transitions exceeds this multiple of the tolerance.
RETUNE_DIVERGENCE_RATIO = 0.04
# The engine fails if the proportion of divergent transitions at the smallest step size exceeds this multiple of the
# tolerance.
MAX_DIVERGENCE_RATIO = 0.2
# Divergences allowed beyond the limit on their proportion, so that a small sample does not fail by chance.
TOLERATED_DIVERGENCE_COUNT = 2
# The largest R-hat of converged chains. 64 half-chains give 1.016 by chance when the effective sample size is just
# sufficient.
MAX_R_HAT = 1.025
# Above this R-hat, the draws so far are discarded as warm-up.
RESTART_R_HAT = 1.15
# The number of quantities diagnosed when the chains must continue in any case; a small number saves time.
QUICK_CHECK_QUANTITY_COUNT = 2
# Draws per chain before the first convergence check.
INITIAL_DRAW_COUNT = 64
# Draws per chain after which a high R-hat is a failure.
MAX_UNCONVERGED_DRAWS = 1000
# The most array elements in the sample; bounds its memory at about a gigabyte.
MAX_SAMPLE_ELEMENTS = 1.2e8
# The most scalar operations in one run; bounds its time.
MAX_SAMPLING_COST = 5e12
# The fewest distinct initial points among the chains that warm-up keeps. The probability that this many all reach the
# same one of two symmetric modes is below 0.01.
MIN_DISTINCT_STARTS = 8
DRAWS_PER_MODE_JUMP = 2  # NUTS transitions between two Metropolis jumps
# The fewest expected draws in each relevant mode. With fewer, all chains may miss a low-mass mode and still agree.
MIN_DRAWS_PER_MODE = 60


# The most array elements of draws per call to `NutsChains.advance`; bounds temporary memory.
MAX_SEGMENT_ELEMENTS = 1 << 22
# The fewest draws per chain in a call to `NutsChains.advance`, which costs one extra gradient and leaves SIMD lanes
# idle at its end.
MIN_SEGMENT_DRAWS = 16
# Chains with more draws are thinned for R-hat, because rank normalization requires a sort.
MAX_R_HAT_DRAWS = 2048


class NutsSampler:
    """A growing sample from warmed-up chains, with its convergence diagnostics."""

    def __init__(self, warmup: Warmup, rng: np.random.Generator) -> None:
        self.warmup, self.target, self._rng = warmup, warmup.original_density.target, rng
        self.mode_mixture = warmup.modes if warmup.modes and len(warmup.modes.components) > 1 else None
        shapes = (self.target.dimension,), (len(self.target.discrete_values),), ()
        self._empty_sample = self.sample = ReplicatedSample(*(np.empty((*shape, 0, CHAIN_COUNT)) for shape in shapes))
        self.draws_per_chain = self.gradient_count = self.divergence_count = 0
        self.accuracy = SampleAccuracy(math.inf, self.target.get_variable_name(0))
        self.r_hat = math.inf
        self.worst_r_hat_name = ""

    def _run_segments(self, draw_count: int) -> list[ChainSegment]:
        """Advance every chain by `draw_count` draws, with Metropolis jumps between the modes if there are several."""
        chains = self.warmup.chains
        if not self.warmup.has_several_modes:
            segment_length = max((MAX_SEGMENT_ELEMENTS) // chains.position.size, MIN_SEGMENT_DRAWS)
            return [
                chains.advance(min(segment_length, draw_count - start))
                for start in range(0, draw_count, segment_length)
            ]
        segments = []
        for _ in range(draw_count // DRAWS_PER_MODE_JUMP):
            self.warmup.jump_chains()
            if self.warmup.jumps and self.warmup.jumps.has_bias:
                segments += [self._advance_under_bias(self.warmup.jumps) for _ in range(DRAWS_PER_MODE_JUMP)]
            else:
                segments.append(chains.advance(DRAWS_PER_MODE_JUMP))
        return segments

    def _advance_under_bias(self, jumps: ModeJumps) -> ChainSegment:
        """Take one draw from each chain, with a Metropolis correction for a trajectory that changes its mode."""
        chains, to_original = self.warmup.chains, self.warmup.reparameterization.to_original
        start = chains.position
        segment = chains.advance(1)
        is_accepted = jumps.accept_under_bias(to_original(start), to_original(chains.position))
        chains.position = np.where(is_accepted, chains.position, start)
        return segment._replace(draws=chains.position[:, None])

    def extend_sample(self, draw_count: int, discard_previous: bool = False) -> None:
        """Add `draw_count` draws to each chain.

        With `discard_previous` they replace the sample, but only once complete, so that a timeout keeps the old one.
        """
        segments = self._run_segments(draw_count)[::-1]
        previous = self._empty_sample if discard_previous else self.sample
        points = extend_point_axis(previous.points, draw_count)
        discrete_values = extend_point_axis(previous.discrete_values, draw_count)
        gradient_count = sum(segment.gradient_count for segment in segments)
        divergence_count = sum(segment.divergence_count for segment in segments)
        filled_count = len(previous.weights)
        while segments:  # popping frees each segment once it is copied
            draws = segments.pop().draws
            draw_slice = slice(filled_count, filled_count + draws.shape[1])
            filled_count = draw_slice.stop
            points[:, draw_slice] = self.warmup.reparameterization.to_original(draws)
            discrete_values[:, draw_slice] = self.warmup.original_density.sample_discrete_values(
                points[:, draw_slice], self._rng
            )
        if discard_previous:
            self.gradient_count = self.divergence_count = 0
            self.accuracy = self.accuracy._replace(heavy_tailed={})
        self.gradient_count += gradient_count
        self.divergence_count += divergence_count
        self.draws_per_chain = filled_count
        weights = np.full((filled_count, CHAIN_COUNT), 1 / (filled_count * CHAIN_COUNT))
        if self.warmup.jumps and self.warmup.jumps.has_bias:
            weights = np.exp(-self.warmup.jumps.compute_log_bias(points))
            weights /= weights.sum()
        self.sample = ReplicatedSample(points, discrete_values, weights)

    def has_excess_divergences(self, max_divergence_rate: float) -> bool:
        return (
            self.divergence_count
            > TOLERATED_DIVERGENCE_COUNT + max_divergence_rate * self.draws_per_chain * CHAIN_COUNT
        )

    def estimate_sample_size_ratio(self, tolerance: float) -> float:
        """Update `accuracy` and `r_hat`, and return the factor by which the chains must grow.

        The error is the larger of the estimates from the between-chain variance and from the autocorrelation.
        """
        has_group_modes = bool(self.warmup.jumps and self.warmup.jumps.group_jumps)
        self.accuracy = estimate_accuracy(
            self.target, self.sample, tolerance, self.accuracy.heavy_tailed, has_group_modes
        )
        self.r_hat = 1.0
        quantities = self.accuracy.worst_quantities
        chunk_size = max(CHUNK_SIZE // self.sample.weights.size, 1)
        if self.accuracy.estimate_sample_size_ratio(tolerance, CHAIN_COUNT) > 1:
            quantities = quantities[:QUICK_CHECK_QUANTITY_COUNT]
        for start in range(0, len(quantities), chunk_size):
            self.warmup.density.check_deadline()
            chunk = quantities[start : start + chunk_size]
            values = np.stack([quantity.values for quantity in chunk])
            errors = _estimate_autocorrelation_errors(values)
            r_hats = r_hat(values[:, :: self.draws_per_chain // MAX_R_HAT_DRAWS + 1])
            if errors.max() > self.accuracy.error:
                self.accuracy = self.accuracy._replace(
                    error=float(errors.max()), variable_name=chunk[int(errors.argmax())].name
                )
            if r_hats.max() > self.r_hat:
                self.r_hat = float(r_hats.max())
                self.worst_r_hat_name = chunk[int(r_hats.argmax())].name
        mode_coverage_ratio = (
            MIN_DRAWS_PER_MODE
            / (self.draws_per_chain * CHAIN_COUNT * find_min_relevant_weight(self.mode_mixture, tolerance))
            if self.mode_mixture
            else 0.0
        )
        return max(
            self.accuracy.estimate_sample_size_ratio(tolerance, CHAIN_COUNT),
            (self.r_hat - 1) / (MAX_R_HAT - 1),
            mode_coverage_ratio,
        )

    def build_result(self, tolerance: float, failure: EngineFailure | None) -> EngineResult:
        """Return the current sample as a result, whose evidence is estimated on demand by bridge sampling."""
        if not self.draws_per_chain:
            return EngineResult.from_failure(1, failure or make_timeout_failure())
        points, discrete_values, weights = self.sample
        reparameterization = self.warmup.reparameterization
        geometry = self.mode_mixture or self.warmup.chains.preconditioner
        seed = self.target.settings.seed

        @cache
        def estimate_evidence() -> tuple[float, float]:
            is_reparameterized = not isinstance(geometry, MixtureProposal)
            with np.errstate(all="ignore"):
                density = ContinuousDensity(
                    reparameterization.target if is_reparameterized else reparameterization.original_target,
                    "bridge sampling",
                )
                draws = reparameterization.from_original(points) if is_reparameterized else points
                rng = np.random.default_rng([seed, 3])
                return bridge_sampling.estimate_log_mass(density, draws, geometry, rng, weights)

        notes = self.accuracy.notes + describe_modes(self.warmup.original_density, self.mode_mixture, self.sample)
        if self.divergence_count:
            notes.append(f"{self.divergence_count} of {weights.size:,} trajectories diverged")
        block = PointBlock(
            np.zeros(CHAIN_COUNT, np.intp), weights, make_coordinate_getter(points), discrete_values=discrete_values
        )
        log_mass, error, error_bound = np.array([[np.nan], [self.accuracy.error], [tolerance]])
        return EngineResult(
            log_mass, error, error_bound, [block], {0: failure} if failure else {}, estimate_evidence, notes
        )


def _estimate_autocorrelation_errors(values: Array) -> Array:
    """Return the larger 95% error of the mean and the sd of each quantity, in sds, from the effective sample sizes."""
    squares = np.square(values - values.mean((1, 2), keepdims=True))
    variance = squares.mean((1, 2), keepdims=True)
    sd_error_variance = (squares / variance).var((1, 2)) / (4 * variance_effective_sample_size(values))
    errors = 1.96 * np.sqrt(np.fmax(1 / effective_sample_size(values), sd_error_variance))
    return np.where((variance > 0) & (variance < math.inf), errors[:, None, None], 0.0).ravel()


def _search_modes(
    density: ContinuousDensity, rng: np.random.Generator
) -> tuple[MixtureProposal | None, ModeJumps | None, EngineFailure | None]:
    """Return the modes, the moves between them if they come from a structured search, and any failure."""
    unconstrained = density.target.unconstrained
    has_funnel = is_hierarchical(density)
    if can_use_dense_mixture(density) and not (has_funnel and unconstrained.problem.is_proper):
        modes, failure = build_laplace_mixture(density, rng)
        has_structure = (
            get_search_structure(unconstrained).needs_search if has_funnel else has_multimodal_groups(density, modes)
        )
        if (failure and failure.is_final) or not has_structure:
            return modes, None, failure
    if not get_search_structure(unconstrained).needs_search:
        return None, None, None
    search = StructuredModeSearch(density, rng)
    search.run(may_have_label_switching(density))
    if not search.modes:
        return None, None, None
    jumps = ModeJumps(search, rng)
    failure = make_multimodality_failure(density, jumps.modes) if len(search.modes) > MAX_STRUCTURED_MODES else None
    return jumps.modes, jumps, failure


def solve(target: Target, tolerance: float) -> EngineResult:
    """Warm up and sample a target with one batch element, reducing the step size after excess divergences."""
    density = ContinuousDensity(target, "searching")
    rng = np.random.default_rng([target.settings.seed, 2])
    modes, jumps, failure = _search_modes(density, rng)
    if failure:
        return EngineResult.from_failure(1, failure)
    warmup = Warmup(density, modes, rng, jumps)
    if not warmup.initialize_chains():
        fix = "Check that the data are possible under the model, and that the priors cover the values that they need."
        return EngineResult.from_failure(1, EngineFailure("no starting point had a finite density and gradient", fix))
    warmup.adapt_chains()
    if modes is None and may_have_label_switching(density) and len(set(warmup.start_indices)) < MIN_DISTINCT_STARTS:
        reason = (
            f"only {len(set(warmup.start_indices))} of {CHAIN_COUNT} chains found the highest mode"
            f" (minimum {MIN_DISTINCT_STARTS}), so there may be other modes of equal mass"
        )
        return EngineResult.from_failure(1, EngineFailure(reason, MULTIMODALITY_FIX))
    sampler = NutsSampler(warmup, rng)
    try:
        for target_accept_rate in TARGET_ACCEPT_RATES:
            warmup.tune_step_size(target_accept_rate)
            density.stage = warmup.density.stage = "sampling"
            sampler.extend_sample(INITIAL_DRAW_COUNT, discard_previous=True)
            divergence_ratio = (
                MAX_DIVERGENCE_RATIO if target_accept_rate == TARGET_ACCEPT_RATES[-1] else RETUNE_DIVERGENCE_RATIO
            )
            max_divergence_rate = divergence_ratio * min(tolerance, DEFAULT_SAMPLING_TOLERANCE)
            failure = _sample_to_tolerance(sampler, tolerance, max_divergence_rate)
            if not sampler.has_excess_divergences(max_divergence_rate):
                break
        return sampler.build_result(tolerance, failure)
    except DeadlineExceeded:
        return sampler.build_result(tolerance, make_timeout_failure())


def _make_divergence_failure(sampler: NutsSampler, max_divergence_rate: float) -> EngineFailure:
    name = sampler.accuracy.variable_name
    divergence_rate = sampler.divergence_count / (sampler.draws_per_chain * CHAIN_COUNT)
    return EngineFailure(
        f"{divergence_rate:.1%} of the trajectories diverged even with a small step size "
        f"(maximum {100 * max_divergence_rate:.2g}%), so part of the posterior may have been missed; "
        f"{name} has the largest error",
        f"Give {name}, or the scale that it depends on, a prior that keeps it away from extreme values.",
    )


# An R-hat below MAX_R_HAT + SLOW_MIXING_DRAWS / draw_count may result from slow mixing alone, so it is not reported as
# separate modes.
SLOW_MIXING_DRAWS = 200
# Draws per chain that are always allowed, even if they exceed MAX_SAMPLE_ELEMENTS.
MIN_DRAW_BUDGET = 600
# Scalar operations of tree building per gradient.
GRADIENT_OVERHEAD_COST = 1000
# Gradient evaluations that are always allowed, even if they exceed MAX_SAMPLING_COST.
MIN_GRADIENT_BUDGET = 1e6
# Multiplies the estimate of the required sample size, which is biased upward because it uses the largest of many
# errors.
SAMPLE_SIZE_DISCOUNT = 0.85
# The smallest extension of the chains, as a fraction of their length; it amortizes the next convergence check.
MIN_GROWTH_FRACTION = 0.2
# A chain with fewer draws may quadruple in one extension; a longer one at most doubles.
SHORT_CHAIN_DRAWS = 256


def _sample_to_tolerance(sampler: NutsSampler, tolerance: float, max_divergence_rate: float) -> EngineFailure | None:
    """Add draws until the tolerance is met and return None, or return the reason that it cannot be met."""
    density = sampler.warmup.density
    while True:
        sample_size_ratio = sampler.estimate_sample_size_ratio(tolerance)
        if sampler.has_excess_divergences(max_divergence_rate):
            return _make_divergence_failure(sampler, max_divergence_rate)
        if sample_size_ratio <= 1:
            return None
        draw_count = sampler.draws_per_chain
        if draw_count >= MAX_UNCONVERGED_DRAWS and sampler.r_hat > 1 + SLOW_MIXING_DRAWS / draw_count + (MAX_R_HAT - 1):
            return EngineFailure(
                f"the chains disagree about {sampler.worst_r_hat_name} after {draw_count:,} draws each, which suggests "
                f"separate modes: R-hat {sampler.r_hat:.2f} (maximum {MAX_R_HAT})",
                MULTIMODALITY_FIX,
            )
        max_draw_count = max(MAX_SAMPLE_ELEMENTS / (CHAIN_COUNT * (density.dimension + 8)), MIN_DRAW_BUDGET)
        max_gradient_count = max(
            MAX_SAMPLING_COST / (density.cost_per_point + GRADIENT_OVERHEAD_COST), MIN_GRADIENT_BUDGET
        )
        exceeds_budget = (
            sample_size_ratio * draw_count > max_draw_count
            or sample_size_ratio * sampler.gradient_count > max_gradient_count
        )
        if exceeds_budget and draw_count >= 2 * INITIAL_DRAW_COUNT:
            return EngineFailure(
                f"the error of {sampler.accuracy.variable_name} is {sampler.accuracy.error:.2g} sds after "
                f"{draw_count * CHAIN_COUNT:,} draws; about {sample_size_ratio * draw_count * CHAIN_COUNT:.0e} "
                f"would be needed for tolerance={tolerance:g}, which exceeds the budget of memory or time",
                "Use a larger tolerance.",
            )
        density.progress_fraction = 1 / sample_size_ratio
        if sampler.r_hat > RESTART_R_HAT and draw_count < MAX_UNCONVERGED_DRAWS:
            sampler.extend_sample(2 * draw_count, discard_previous=True)
            continue
        growth = (
            1.0
            if exceeds_budget
            else min(
                max(SAMPLE_SIZE_DISCOUNT * sample_size_ratio - 1, MIN_GROWTH_FRACTION),
                3 if draw_count < SHORT_CHAIN_DRAWS else 1,
            )
        )
        sampler.extend_sample(DRAWS_PER_MODE_JUMP * math.ceil(growth * draw_count / DRAWS_PER_MODE_JUMP))
