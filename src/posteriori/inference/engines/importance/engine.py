"""Adaptive importance sampling with randomized quasi-Monte Carlo points.

The proposal starts from Laplace approximations at the modes or, in high dimensions, from a variational Gaussian. It
adapts by weighted expectation-maximization, and the sample then grows until its error meets the tolerance.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import product

import numpy as np

from posteriori.errors import DeadlineExceeded, EngineFailure
from posteriori.inference.engines.base import (
    DEFAULT_SAMPLING_TOLERANCE,
    EngineResult,
    PointBlock,
    make_coordinate_getter,
    make_timeout_failure,
)
from posteriori.inference.engines.importance import gaussian_vi
from posteriori.inference.engines.importance.conditional_proposal import ConditionalProposal
from posteriori.inference.engines.importance.zero_scale_check import find_missed_zero_scale_mass
from posteriori.inference.engines.sampling.diagnostics import pareto_shape
from posteriori.inference.engines.sampling.laplace_mixture import (
    MAX_DENSE_DIMENSION,
    build_laplace_mixture,
    can_use_dense_mixture,
    find_ridge_coordinate,
    has_multimodal_groups,
    may_have_label_switching,
)
from posteriori.inference.engines.sampling.mode_jumps import describe_modes
from posteriori.inference.engines.sampling.monte_carlo_error import (
    ReplicatedSample,
    SampleAccuracy,
    compute_error_bound,
    estimate_accuracy,
    extend_point_axis,
)
from posteriori.inference.engines.sampling.proposal import MixtureProposal
from posteriori.inference.engines.sampling.qmc import ScrambledSobol
from posteriori.inference.engines.sampling.reparameterization import find_funnel_variable
from posteriori.inference.engines.sampling.structured_modes import StructuredModeSearch
from posteriori.inference.optimization.search_structure import get_search_structure
from posteriori.inference.target.marginal_density import ContinuousDensity
from posteriori.inference.target.target import Target
from posteriori.numerics.segments import zero_nonfinite
from posteriori.utils.arrays import Array
from posteriori.utils.threads import limit_blas_threads, parallel_map

# The most rounds of proposal adaptation; each costs a new sample.
MAX_ADAPTATION_ROUNDS = 8
# The most splits of mixture components; each adds one component to evaluate at every point.
MAX_COMPONENT_SPLITS = 5
# The smallest acceptable relative ESS (effective sample size divided by sample size). Below it, the weights are
# uninformative about the regions that the points missed.
MIN_RELATIVE_ESS = 0.1
# Above this relative ESS, MAX_PARETO_K applies instead of MAX_PARETO_K_AT_LOW_ESS.
HIGH_RELATIVE_ESS = 0.4
# The largest Pareto k at which importance weights are reliable (Vehtari et al., 2024).
MAX_PARETO_K = 0.7
# The largest Pareto k at a low relative ESS; close to 0.5, where the variance of the weights becomes infinite.
MAX_PARETO_K_AT_LOW_ESS = 0.55
# Above this mode count, the modes may be segments of one thin ridge.
MANY_MODES_THRESHOLD = 8
# The relative ESS required above MANY_MODES_THRESHOLD modes; with a lower one, parts of a ridge may be uncovered.
MIN_ESS_MANY_MODES = 0.4
# The relative ESS required after rounds with a high Pareto k, when the proposal may cover only part of a ridge.
MIN_ESS_AFTER_HIGH_K = 0.6
# The relative ESS required in a funnel, as evidence that the conditional proposal covers its neck.
MIN_ESS_IN_FUNNEL = 0.4
# The largest sample size, as a multiple of the independent draws that the tolerance needs; beyond it, NUTS is cheaper.
MAX_SAMPLE_SIZE_RATIO = 64
# The most array elements in the sample; bounds its memory at about a gigabyte.
MAX_SAMPLE_ELEMENTS = 1.5e8
# Array elements of points per job in the thread pool.
CHUNK_SIZE = 1 << 17
# The number of points in the smallest useful Latin hypercube.
MIN_HYPERCUBE_POINTS = 32
# Offsets from the mode, in sds, at which the density is evaluated to detect heavy tails.
TAIL_OFFSETS_SDS = np.array([-60, -30, -15, -9, -6, 6, 9, 15, 30, 60.0])


# The number of independent randomizations of the quasi-Monte Carlo points, whose variance gives the error estimate.
REPLICATE_COUNT = 16
# The number of randomizations in high dimensions, where stratification gains little, so more replicates do not reduce
# the accuracy.
HIGH_DIMENSION_REPLICATE_COUNT = 32
# The reported error of the log evidence is at least the tolerance divided by this.
TOLERANCE_PER_EVIDENCE_ERROR = 5


class ImportanceSampler:
    """A growing sample from one proposal, with its diagnostics. Points are in the coordinates of `density`."""

    def __init__(
        self, density: ContinuousDensity, proposal: MixtureProposal | ConditionalProposal, rng: np.random.Generator
    ) -> None:
        self.density, self.proposal = density, proposal
        self.replicate_count = (
            REPLICATE_COUNT if density.dimension <= MAX_DENSE_DIMENSION else HIGH_DIMENSION_REPLICATE_COUNT
        )
        self._has_discrete_values = density.target.subproblem_count > 1
        self._sequences = ScrambledSobol(rng, density.dimension + 1 + self._has_discrete_values, self.replicate_count)
        shapes = (density.dimension,), (len(density.target.discrete_values),), ()
        # The points, the discrete values and the log weights.
        self._fields = [np.empty((*shape, 0, self.replicate_count)) for shape in shapes]
        self.accuracy = SampleAccuracy(math.inf, density.target.get_variable_name(0))

    def _draw_points(self, uniforms: Array) -> tuple[Array, Array, Array]:
        """Map uniforms to points, and return them with their discrete values and log importance weights."""
        dimension, proposal = self.density.dimension, self.proposal
        points, proposal_log_density = proposal.sample_with_log_density(
            uniforms[: dimension + 1].reshape(dimension + 1, -1)
        )
        points = points.reshape(dimension, *uniforms.shape[1:])
        proposal_log_density = proposal_log_density.reshape(uniforms.shape[1:])
        if isinstance(proposal, ConditionalProposal):
            log_density, discrete_values = proposal.approximation.density.evaluate_and_sample_discrete(
                points, uniforms[-1]
            )
            points = proposal.approximation.reparameterization.to_original(points)
        else:
            log_density, discrete_values = self.density.evaluate_and_sample_discrete(points, uniforms[-1])
        log_weights = np.where(np.isfinite(proposal_log_density), log_density - proposal_log_density, -np.inf)
        return points, discrete_values, log_weights

    def extend_sample(self, point_count: int) -> None:
        """Add `point_count` points to each replicate, and update the weights and their diagnostics."""
        chunk_size = max(1 << max(int(math.log2(CHUNK_SIZE / self.density.dimension)), 0), MIN_HYPERCUBE_POINTS)
        job_point_count = min(max(chunk_size // self.replicate_count, MIN_HYPERCUBE_POINTS), point_count)
        job_replicate_count = chunk_size // job_point_count
        points, discrete_values, log_weights = fields = [
            extend_point_axis(field, point_count) for field in self._fields
        ]

        def fill_chunk(job: tuple[int, int]) -> None:
            start, replicates = job[0], slice(job[1], job[1] + job_replicate_count)
            uniforms = self._sequences.generate_points(
                start, min(job_point_count, len(log_weights) - start), replicates
            )
            for field, values in zip(fields, self._draw_points(uniforms)):
                field[..., start : start + job_point_count, replicates] = values

        point_starts = range(len(log_weights) - point_count, len(log_weights), job_point_count)
        replicate_starts = range(0, self.replicate_count, job_replicate_count)
        parallel_map(fill_chunk, list(product(point_starts, replicate_starts)))
        self._fields = fields
        if log_weights.max() > -np.inf:
            weights = np.exp(log_weights - log_weights.max())
        else:  # every point has zero density, so one point is given weight 1 and the diagnostics fail
            weights = np.eye(log_weights.size, 1).reshape(log_weights.shape)
        self.log_mass = float(log_weights.max() + np.log(weights.mean()))
        self.sample = ReplicatedSample(points, discrete_values, weights / weights.sum())
        self.relative_ess = float(weights.mean() ** 2 / np.square(weights).mean())
        # If even the largest weight adds little to the error, the shape of the tail is irrelevant.
        self.pareto_k = pareto_shape(weights) if 1 / weights.mean() > math.sqrt(weights.size) / 8 else 0.0

    @property
    def points_per_replicate(self) -> int:
        return len(self.sample.weights)

    @property
    def max_pareto_k(self) -> float:
        return MAX_PARETO_K if self.relative_ess > HIGH_RELATIVE_ESS else MAX_PARETO_K_AT_LOW_ESS

    @property
    def passes_diagnostics(self) -> bool:
        return self.relative_ess > MIN_RELATIVE_ESS and self.pareto_k < self.max_pareto_k

    def estimate_kl_divergence(self, mixture: MixtureProposal) -> float:
        """Estimate KL(posterior || mixture), minus the divergence that the sampling noise of a refit would cause."""
        assert isinstance(self.proposal, MixtureProposal)
        dimension, weights = self.density.dimension, self.sample.weights.ravel()
        points = self.sample.points.reshape(dimension, -1)
        log_ratios = np.log(weights * weights.size) + self.proposal.log_density(points) - mixture.log_density(points)
        return float(weights @ zero_nonfinite(log_ratios) - dimension * dimension / 4 * (weights @ weights))

    def estimate_sample_size_ratio(self, tolerance: float) -> float:
        """Update `accuracy`, and return the factor by which a sample of independent draws would have to grow."""
        self.accuracy = estimate_accuracy(self.density.target, self.sample, tolerance, self.accuracy.heavy_tailed)
        return self.accuracy.estimate_sample_size_ratio(tolerance, self.replicate_count)

    def build_result(self, tolerance: float, failure: EngineFailure | None = None) -> EngineResult:
        """Return the current sample as a result. With a `failure`, it is a partial result."""
        points, discrete_values, weights = self.sample
        # A very small error comes mostly from tails that no replicate reached, so their variance understates it.
        replicate_error = float(compute_error_bound(weights.sum(0) - 1 / self.replicate_count))
        evidence = self.log_mass, max(replicate_error, tolerance / TOLERANCE_PER_EVIDENCE_ERROR)
        block = PointBlock(
            np.zeros(self.replicate_count, np.intp),
            weights,
            make_coordinate_getter(points),
            discrete_values=discrete_values,
        )
        log_mass, error, error_bound = np.array([[self.log_mass], [self.accuracy.error], [tolerance]])
        failures = {0: failure} if failure else {}
        return EngineResult(log_mass, error, error_bound, [block], failures, lambda: evidence, self.accuracy.notes)


# The fewest points per replicate in the first sample, which grows with the dimension and the number of modes.
MIN_INITIAL_POINTS = 64
# A Laplace mixture within this Kullback-Leibler divergence of the posterior is not adapted.
MAX_INITIAL_KL_NATS = 0.01


def solve(target: Target, tolerance: float) -> EngineResult:
    """Sample a target with one batch element until the error in posterior sds is within `tolerance`."""
    density = ContinuousDensity(target, "importance sampling")
    rng = np.random.default_rng([target.settings.seed, 1])
    proposal = _build_initial_proposal(density, rng)
    if isinstance(proposal, EngineFailure):
        return EngineResult.from_failure(1, proposal)
    if isinstance(proposal, ConditionalProposal):
        sampler = _adapt_conditional_proposal(density, proposal, tolerance, rng)
        failure = _check_zero_scale_mass(sampler, proposal, tolerance, rng)
    else:
        tail_extent = _estimate_tail_extent(density, proposal, tolerance)
        sampler = ImportanceSampler(density, proposal.flatten_weights().inflate_scale(tail_extent), rng)
        sampler.extend_sample(
            _round_up_to_power_of_two(max(MIN_INITIAL_POINTS, 4 * target.dimension * len(proposal.components) ** 0.5))
        )
        failure = None
    if failure := failure or _check_funnel(sampler):
        return EngineResult.from_failure(1, failure)
    try:
        sample_size_ratio = (
            sampler.estimate_sample_size_ratio(tolerance) if sampler.relative_ess > MIN_RELATIVE_ESS else math.inf
        )
        min_relative_ess = MIN_RELATIVE_ESS
        if isinstance(proposal, MixtureProposal):
            if len(proposal.components) > MANY_MODES_THRESHOLD:
                min_relative_ess = MIN_ESS_MANY_MODES
            if not (
                sampler.passes_diagnostics
                and (sample_size_ratio <= 1 or sampler.estimate_kl_divergence(proposal) < MAX_INITIAL_KL_NATS)
            ):
                sampler, high_k_round_count = _adapt_mixture(sampler, proposal, tail_extent, tolerance, rng)
                sample_size_ratio = sampler.estimate_sample_size_ratio(tolerance)
                if high_k_round_count > 1:
                    min_relative_ess = MIN_ESS_AFTER_HIGH_K
        result = sampler.build_result(
            tolerance, _sample_to_tolerance(sampler, sample_size_ratio, tolerance, min_relative_ess)
        )
        if isinstance(proposal, MixtureProposal):
            result.notes += describe_modes(density, proposal, sampler.sample)
        return result
    except DeadlineExceeded:
        return sampler.build_result(tolerance, make_timeout_failure())


def _check_zero_scale_mass(
    sampler: ImportanceSampler, proposal: ConditionalProposal, tolerance: float, rng: np.random.Generator
) -> EngineFailure | None:
    """Return a failure if the proposal misses mass near a zero group scale. Skip the check at a low ESS."""
    if not sampler.relative_ess > MIN_RELATIVE_ESS:
        return None
    coordinate = find_missed_zero_scale_mass(proposal, sampler.log_mass, tolerance, rng)
    if coordinate is None:
        return None
    name = sampler.density.target.get_variable_name(coordinate)
    return EngineFailure(f"the posterior of {name} has mass near zero, which the proposal does not cover")


def _check_funnel(sampler: ImportanceSampler) -> EngineFailure | None:
    """Return a failure if the sample shows a funnel whose neck the proposal may not cover."""
    if isinstance(sampler.proposal, ConditionalProposal) and sampler.relative_ess > MIN_ESS_IN_FUNNEL:
        return None
    name = find_funnel_variable(sampler.density.target, sampler.sample)
    if not name:
        return None
    return EngineFailure(f"funnel geometry: the proposal does not cover small values of the scale of {name}")


# Points per adaptation round of a conditional proposal, over all replicates.
CONDITIONAL_SAMPLE_SIZE = 1024
# Adaptation stops when a refit reduces the Kullback-Leibler divergence by less than this, net of overfitting.
MIN_REFIT_GAIN_NATS = 0.03


def _adapt_conditional_proposal(
    density: ContinuousDensity, proposal: ConditionalProposal, tolerance: float, rng: np.random.Generator
) -> ImportanceSampler:
    """Refit the mixture for the hyperparameters while it improves, and return the last sampler."""
    mixture, dimension = proposal.hyperparameter_proposal, len(proposal.hyperparameter_indices)
    tail_extent = _estimate_tail_extent(proposal.approximate_log_marginal, mixture, tolerance) if mixture else None
    tail_extent = np.zeros(dimension) if tail_extent is None else tail_extent
    for round_index in range(MAX_ADAPTATION_ROUNDS // 2):
        sampler = ImportanceSampler(
            density,
            proposal.replace_hyperparameter_proposal(mixture.inflate_scale(tail_extent)) if mixture else proposal,
            rng,
        )
        sampler.extend_sample(CONDITIONAL_SAMPLE_SIZE // sampler.replicate_count)
        if not mixture or (round_index and sampler.relative_ess < MIN_RELATIVE_ESS / 2):
            break
        points = sampler.sample.points[proposal.hyperparameter_indices].reshape(dimension, -1)
        weights = _temper_weights(sampler.sample.weights.ravel(), dimension)
        previous_mixture, mixture = mixture, mixture.refit(points, weights)
        gain = (
            weights @ (mixture.log_density(points) - previous_mixture.log_density(points))
            - dimension**2 * (weights @ weights) / 2
        )
        if gain < MIN_REFIT_GAIN_NATS and sampler.passes_diagnostics:
            break
    return sampler


def _round_up_to_power_of_two(count: float) -> int:
    return 1 << math.ceil(math.log2(count))


def _build_initial_proposal(
    density: ContinuousDensity, rng: np.random.Generator
) -> MixtureProposal | ConditionalProposal | EngineFailure:
    """Return a Laplace mixture where a dense one applies, and otherwise a conditional proposal, or a failure."""
    target = density.target
    if can_use_dense_mixture(density):
        modes, failure = build_laplace_mixture(density, rng)
        if modes and not failure and (ridge_coordinate := find_ridge_coordinate(density, modes)) is not None:
            return EngineFailure(
                f"the posterior of {target.get_variable_name(ridge_coordinate)} is concentrated near a curve, "
                "which a Gaussian mixture cannot approximate"
            )
        if not (failure and failure.is_final) and has_multimodal_groups(density, modes):
            return EngineFailure("single groups have several modes, whose combinations a mixture cannot enumerate")
        return failure or modes or EngineFailure("the search found no smooth mode at which to center a proposal")
    if (
        target.subproblem_count == 1
        and target.unconstrained.gradient_program
        and gaussian_vi.is_concave_given_scales(target.unconstrained)
    ):
        if get_search_structure(target.unconstrained).needs_search:
            search = StructuredModeSearch(density, rng)
            search.run(may_have_label_switching(density))
            if len(search.modes) > 1:
                return EngineFailure(f"the posterior has {len(search.modes)} separate modes, and the proposal has one")
            start = search.modes[0].center if search.modes else None
        else:
            start = None
        approximation = gaussian_vi.fit_gaussian_approximation(density, rng, start)
        if approximation:
            return ConditionalProposal.from_gaussian(approximation, rng)
    return EngineFailure(
        f"no single Gaussian approximates this posterior of dimension {target.dimension}, and a mixture is fitted "
        f"only to non-hierarchical models up to dimension {MAX_DENSE_DIMENSION}"
    )


# A tail needs a defensive component if its unnormalized variance exceeds this many tolerances.
MIN_TAIL_VARIANCE_RATIO = 10


def _estimate_tail_extent(density: Callable[[Array], Array], modes: MixtureProposal, tolerance: float) -> Array | None:
    """Return, per coordinate, half the distance in sds at which the tail contributes most to the variance.

    Return None if every tail is negligible, in which case no defensive component is needed.
    """
    dimension, component = len(modes.components[0].center), modes.components[0]
    if len(modes.components) > 1:
        return np.zeros(dimension)
    offsets = component.preconditioner(
        (component.coordinate_directions[..., None] * TAIL_OFFSETS_SDS).reshape(dimension, -1)
    )
    log_densities = density(component.center[:, None] + np.hstack([np.zeros((dimension, 1)), offsets]))
    tail_variance = np.exp(log_densities[1:] - log_densities[0]).reshape(dimension, -1) * np.abs(TAIL_OFFSETS_SDS) ** 3
    has_heavy_tail = tail_variance.max(1) > MIN_TAIL_VARIANCE_RATIO * tolerance
    return has_heavy_tail * np.abs(TAIL_OFFSETS_SDS[tail_variance.argmax(1)]) / 2 if has_heavy_tail.any() else None


# Expectation-maximization steps that separate the halves of a split component.
SPLIT_REFIT_COUNT = 4
# An adaptation round above HIGH_PARETO_K is counted only if its relative ESS is below this.
HIGH_K_MAX_RELATIVE_ESS = 0.3
# The Pareto k above which an adaptation round indicates poor coverage. It is well above MAX_PARETO_K, so that sampling
# noise alone rarely reaches it.
HIGH_PARETO_K = 0.85
# The most points per replicate in an adaptation round; the sample doubles in each round up to this size.
MAX_ADAPTATION_POINTS = 1024
# A round that improves the best relative ESS by a smaller factor has stalled.
MIN_ESS_GAIN_RATIO = 1.1
# Adaptation stops after this many consecutive rounds that improve the relative ESS by less than MIN_ESS_GAIN_RATIO.
MAX_STALLED_ROUNDS = 2
# Adaptation stops when the mixture is within this Kullback-Leibler divergence of the posterior.
MAX_ADAPTED_KL_NATS = 0.05
# Adaptation stops when growing the sample by this factor would meet the tolerance.
MAX_ADAPTED_SAMPLE_SIZE_RATIO = 3


def _adapt_mixture(
    sampler: ImportanceSampler,
    mixture: MixtureProposal,
    tail_extent: Array | None,
    tolerance: float,
    rng: np.random.Generator,
) -> tuple[ImportanceSampler, int]:
    """Refit the mixture and split its components while the weights become more uniform.

    Return the best sampler, and the number of rounds with a high Pareto k.
    """
    density, best_sampler, stalled_count, high_k_round_count = sampler.density, sampler, 0, 0
    max_component_count = len(mixture.components) + MAX_COMPONENT_SPLITS
    for round_index in range(MAX_ADAPTATION_ROUNDS):
        points = sampler.sample.points.reshape(density.dimension, -1)
        weights = _temper_weights(sampler.sample.weights.ravel(), density.dimension)
        mixture = mixture.refit(points, weights)
        can_split = 1 / (weights @ weights) > 2 * (len(mixture.components) + 1) * density.dimension**2
        if round_index and can_split and len(mixture.components) < max_component_count:
            mixture = mixture.split_worst_component(points, weights)
            for _ in range(SPLIT_REFIT_COUNT):
                density.check_deadline()
                mixture = mixture.refit(points, weights)
        if tail_extent is None and not sampler.passes_diagnostics:
            tail_extent = np.zeros(density.dimension)
        point_count, previous_passed = sampler.points_per_replicate, sampler.passes_diagnostics
        high_k_round_count += sampler.relative_ess < HIGH_K_MAX_RELATIVE_ESS and sampler.pareto_k > HIGH_PARETO_K
        sampler = ImportanceSampler(density, mixture.flatten_weights().inflate_scale(tail_extent), rng)
        sampler.extend_sample(
            point_count * (2 if point_count < MAX_ADAPTATION_POINTS and (round_index or previous_passed) else 1)
        )
        stalled_count = (
            0 if sampler.relative_ess > MIN_ESS_GAIN_RATIO * best_sampler.relative_ess else stalled_count + 1
        )
        # A larger sample estimates its ESS more reliably, so its ESS counts double.
        weighted_ess = sampler.relative_ess * (1 + (sampler.points_per_replicate > best_sampler.points_per_replicate))
        if (sampler.passes_diagnostics, weighted_ess) > (best_sampler.passes_diagnostics, best_sampler.relative_ess):
            best_sampler = sampler
        if sampler.passes_diagnostics and (
            sampler.estimate_kl_divergence(mixture) < MAX_ADAPTED_KL_NATS
            or sampler.estimate_sample_size_ratio(tolerance) <= MAX_ADAPTED_SAMPLE_SIZE_RATIO
        ):
            return sampler, high_k_round_count
        if stalled_count == MAX_STALLED_ROUNDS or (
            round_index >= 2 and best_sampler.relative_ess < MIN_RELATIVE_ESS / 5
        ):
            break
    return best_sampler, high_k_round_count


# The most steps of weight tempering. After them the total exponent is below 0.06, and the weights are nearly uniform.
MAX_TEMPERING_STEPS = 8
# The power to which each tempering step raises the weights. A value closer to 1 overshoots less and takes more steps.
TEMPERING_EXPONENT = 0.7
# The effective sample size that a covariance estimate needs, per dimension.
MIN_ESS_PER_DIMENSION = 5
# A covariance estimate needs an effective sample size of MIN_BASE_ESS + MIN_ESS_PER_DIMENSION * dimension.
MIN_BASE_ESS = 20


def _temper_weights(weights: Array, dimension: int) -> Array:
    """Raise the weights to a power below 1 until their effective sample size suffices to estimate a covariance."""
    for _ in range(MAX_TEMPERING_STEPS):
        if 1 / (weights @ weights) > MIN_ESS_PER_DIMENSION * dimension + MIN_BASE_ESS:
            break
        weights = weights**TEMPERING_EXPONENT / (weights**TEMPERING_EXPONENT).sum()
    return weights


def _make_diagnostics_failure(sampler: ImportanceSampler, min_relative_ess: float) -> EngineFailure:
    return EngineFailure(
        f"the importance weights failed their diagnostics for {sampler.accuracy.variable_name}: "
        f"relative effective sample size {sampler.relative_ess:.3f} (minimum {min_relative_ess:.2f}), "
        f"Pareto k {sampler.pareto_k:.2f} (maximum {sampler.max_pareto_k:.2f})"
    )


# A sample that must grow by more than this factor is quadrupled, which saves an error estimate.
MIN_RATIO_TO_QUADRUPLE = 6


def _choose_extra_point_count(sampler: ImportanceSampler, sample_size_ratio: float, max_point_count: float) -> int:
    """Return the number of points to add to each replicate."""
    point_count = sampler.points_per_replicate
    if sampler.density.dimension <= MAX_DENSE_DIMENSION:
        # Doubling or quadrupling keeps the count a power of two, at which Sobol' points are balanced.
        return point_count * (
            3 if sample_size_ratio > MIN_RATIO_TO_QUADRUPLE and 4 * point_count <= max_point_count else 1
        )
    growth = min(max(sample_size_ratio - 0.9, 0.25), 3 if sampler.passes_diagnostics else 1)
    return MIN_HYPERCUBE_POINTS * math.ceil(point_count * growth / MIN_HYPERCUBE_POINTS)


# The failed diagnostic checks allowed while a sample from a conditional proposal grows, because Pareto k is noisy.
MAX_CONDITIONAL_FAILED_CHECKS = 1
# The failed diagnostic checks allowed while a sample from a mixture proposal grows, because Pareto k is noisy.
MAX_MIXTURE_FAILED_CHECKS = 2
# With more points BLAS is limited to one thread, because its threads would compete with those that evaluate the sample.
MAX_THREADED_BLAS_POINTS = 8192


def _sample_to_tolerance(
    sampler: ImportanceSampler, sample_size_ratio: float, tolerance: float, min_relative_ess: float
) -> EngineFailure | None:
    """Add points until the tolerance is met and return None, or return the reason that it cannot be met."""
    independent_draw_count = (2.5 / min(tolerance, DEFAULT_SAMPLING_TOLERANCE)) ** 2
    max_sample_size = min(
        MAX_SAMPLE_SIZE_RATIO * independent_draw_count, MAX_SAMPLE_ELEMENTS / (sampler.density.dimension + 4)
    )
    max_point_count = max_sample_size / sampler.replicate_count
    is_conditional = isinstance(sampler.proposal, ConditionalProposal)
    max_failed_checks = MAX_CONDITIONAL_FAILED_CHECKS if is_conditional else MAX_MIXTURE_FAILED_CHECKS
    failed_check_count = 0
    while True:
        failed_check_count += not sampler.passes_diagnostics
        if failed_check_count > max_failed_checks or sampler.relative_ess <= min_relative_ess:
            sampler.estimate_sample_size_ratio(tolerance)  # updates the accuracy that the failure and the result report
            return _make_diagnostics_failure(sampler, min_relative_ess)
        if sampler.passes_diagnostics and sample_size_ratio <= 1:
            return _check_funnel(sampler)
        # At best, quasi-Monte Carlo needs the square root of the growth that independent draws need.
        if sampler.points_per_replicate * max(math.sqrt(sample_size_ratio), 1.5) > max_point_count:
            return EngineFailure(
                f"the error of {sampler.accuracy.variable_name} is still {sampler.accuracy.error:.2g} sds after "
                f"{sampler.sample.weights.size:,} points; tolerance={tolerance:g} would need more than the maximum of "
                f"{max_sample_size:,.0f}",
                "Use a larger tolerance.",
            )
        sampler.density.progress_fraction = 1 / max(sample_size_ratio, 2)
        extra_count = _choose_extra_point_count(sampler, sample_size_ratio, max_point_count)
        with limit_blas_threads(
            (sampler.points_per_replicate + extra_count) * sampler.replicate_count > MAX_THREADED_BLAS_POINTS
        ):
            sampler.extend_sample(extra_count)
            sample_size_ratio = sampler.estimate_sample_size_ratio(tolerance)
