"""Runs the engines in order on a batch. A batch element moves to the next engine only if the previous one fails."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from posteriori.compiler.runtime.program import DataContext
from posteriori.errors import DeadlineExceeded, EngineFailure, InferenceError
from posteriori.inference.engines.base import Engine, EngineResult, PointBlock, make_timeout_failure
from posteriori.inference.engines.registry import EXACT, EXACT_TOLERANCE, get_automatic_engines
from posteriori.inference.optimization.mode_search import find_modes
from posteriori.inference.target.enumeration import enumerate_discrete_values
from posteriori.inference.target.row_deduplication import deduplicate_rows
from posteriori.inference.target.target import Target
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.numerics.segments import EPSILON, logsumexp_segments, sum_segments, zero_nonfinite
from posteriori.options import Settings
from posteriori.utils.arrays import Array
from posteriori.utils.threads import limit_blas_threads

# The most coordinates that a sampler accepts; with more, even the smallest sample takes gigabytes.
MAX_SAMPLING_DIMENSION = 200_000
IMPOSSIBLE_DATA_FAILURE = EngineFailure(
    "the data are impossible under the model: they have zero probability at every value tried", is_final=True
)


@dataclass
class BatchSolution:
    """The weighted points, method and error of each batch element.

    In these point blocks, `segment_ids` are batch indices, the weights sum to 1 over a batch element, and
    `discrete_values` is always set.
    """

    unconstrained: UnconstrainedProblem
    target: Target
    point_blocks: list[PointBlock]
    method: Array  # the name of the engine that gave the points
    is_sampled: Array  # whether that engine is stochastic
    log_mass: Array  # without the terms that depend on the data alone
    error: Array
    error_bound: Array
    # For each failed batch element, the name and the failure of every engine that was tried.
    failures: dict[int, list[tuple[str, EngineFailure]]] = field(default_factory=dict)
    evidence_estimators: dict[int, Callable[[], tuple[float, float]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    subproblem_weights: Array | float = 1.0  # each subproblem's fraction of the mass of its batch element

    @cached_property
    def deduplicated_target(self) -> Target:
        """The target with duplicate rows merged, where that is possible."""
        return (
            deduplicate_rows(self.target) if self.target.data.batch_size == 1 and self.target.dimension else self.target
        )

    def compute_log_evidence(self) -> tuple[Array, Array]:
        """Return the log marginal likelihood and its error, each with shape (batch_size,)."""
        log_mass, errors = self.log_mass.copy(), self.error_bound.copy()
        for batch_index, estimate_evidence in self.evidence_estimators.items():
            log_mass[batch_index], errors[batch_index] = estimate_evidence()
        constant, magnitude = self.target.data.evaluate_all(
            [self.unconstrained.constant_term, self.unconstrained.constant_magnitude]
        )
        return log_mass + constant[0, 0], np.fmax(errors, 4 * EPSILON * zero_nonfinite(magnitude[0, 0]))

    def tile_batch(self, copy_count: int, data: DataContext) -> BatchSolution:
        """Return this solution repeated `copy_count` times along the batch axis, bound to the tiled `data`."""
        batch_size, target = len(self.method), self.target

        def tile_indices(batch_indices: Array) -> Array:
            return (batch_indices + batch_size * np.arange(copy_count)[:, None]).ravel()

        tiled_target = Target(
            self.unconstrained,
            data,
            target.settings,
            tile_indices(target.batch_indices),
            np.tile(target.discrete_values, copy_count),
        )
        tiled_target.truncation_mask = (
            None if target.truncation_mask is None else np.tile(target.truncation_mask, copy_count)
        )
        return BatchSolution(
            self.unconstrained,
            tiled_target,
            [
                replace(
                    block.select_columns(np.tile(np.arange(len(block.segment_ids)), copy_count)),
                    segment_ids=tile_indices(block.segment_ids),
                )
                for block in self.point_blocks
            ],
            np.tile(self.method, copy_count),
            np.tile(self.is_sampled, copy_count),
            np.tile(self.log_mass, copy_count),
            np.tile(self.error, copy_count),
            np.tile(self.error_bound, copy_count),
            evidence_estimators={
                batch_index + batch_size * copy_index: estimator
                for batch_index, estimator in self.evidence_estimators.items()
                for copy_index in range(copy_count)
            },
            subproblem_weights=np.tile(self.subproblem_weights, copy_count)
            if np.ndim(self.subproblem_weights)
            else self.subproblem_weights,
        )

    def make_error(self, batch_index: int) -> InferenceError:
        """Return the error for a failed batch element, with the reason from each engine."""
        attempts = self.failures[batch_index]
        last_failure = attempts[-1][1]
        if last_failure.is_final and len(attempts) == 1:
            return InferenceError(last_failure.reason, fix=last_failure.fix)
        reasons = [f"  {engine_name}: {failure.reason}" for engine_name, failure in attempts]
        fixes = dict.fromkeys(failure.fix for _, failure in attempts if failure.fix)
        fix = " ".join(fixes) or "Try more informative priors, or a larger tolerance."
        return InferenceError("\n".join(["no method met the tolerance:", *reasons]), fix=fix)


def _run_engine(engine: Engine, target: Target, result_count: int) -> EngineResult:
    """Run `engine` if the target meets its declared requirements, and report a timeout as a failure."""
    if target.dimension > engine.max_dimension:
        reason = f"{target.dimension} continuous coordinates remain, and the maximum is {engine.max_dimension}"
        return EngineResult.from_failure(result_count, EngineFailure(reason))
    if engine.requires_gradient and target.unconstrained.gradient_program is None:
        return EngineResult.from_failure(result_count, EngineFailure("the density has no gradient"))
    try:
        return engine.solve(target, target.settings.tolerance or engine.get_default_tolerance(target.dimension))
    except DeadlineExceeded:
        return EngineResult.from_failure(result_count, make_timeout_failure())


def _approximate_log_mass(target: Target) -> Array:
    """Return the Laplace approximation of each subproblem's log mass, up to a constant."""
    if not target.dimension:
        return EXACT.solve(target, EXACT_TOLERANCE).log_mass
    best_mode = find_modes(target).best_mode
    return np.nan_to_num(best_mode.value + np.linalg.slogdet(best_mode.scale_factor.T)[1], nan=-np.inf, neginf=-np.inf)


def solve_batch(
    unconstrained: UnconstrainedProblem, data: DataContext, settings: Settings, engines: Sequence[Engine] | None = None
) -> BatchSolution:
    """Run `engines` in turn, by default the automatic ones. Call inside `np.errstate(all="ignore")`."""
    target = enumerate_discrete_values(unconstrained, data, settings, _approximate_log_mass)
    batch_size = data.batch_size
    engines = (engines or get_automatic_engines()) if target.dimension else [EXACT]
    method_names = np.full(batch_size, "", f"U{max(len(engine.name) for engine in engines)}")
    solution = BatchSolution(
        unconstrained, target, [], method_names, np.zeros(batch_size, bool), *np.full((3, batch_size), np.nan)
    )
    if engines[0].is_stochastic:
        solution.failures = {batch_index: [] for batch_index in range(batch_size)}
    else:
        _merge_subproblem_results(
            solution, engines[0], _run_engine(engines[0], solution.deduplicated_target, target.subproblem_count)
        )
    for engine in engines:
        if engine.is_stochastic:
            _sample_failed_elements(solution, engine)
    solution.log_mass = np.where(data.evaluate(unconstrained.fallible_term)[0, 0] > -np.inf, solution.log_mass, -np.inf)
    for batch_index in np.flatnonzero(solution.log_mass == -np.inf).tolist():
        solution.failures[batch_index] = [("", IMPOSSIBLE_DATA_FAILURE)]
    return solution


# A subproblem with a smaller posterior probability changes a result only at the level of rounding.
NEGLIGIBLE_SUBPROBLEM_PROBABILITY = 1e-14
# Multiplies the error weight at the ends of a truncated discrete range, to account for the omitted tail.
TRUNCATION_ERROR_FACTOR = 10.0


def _merge_subproblem_results(solution: BatchSolution, engine: Engine, result: EngineResult) -> None:
    """Store a deterministic engine's result in `solution`, summing over the discrete values of each batch element."""
    target, batch_size = solution.target, len(solution.method)
    batch_indices, probabilities = target.batch_indices, None
    solution.method[:], solution.notes = engine.name, result.notes
    if target.unconstrained.discrete_nodes:
        solution.log_mass = logsumexp_segments(result.log_mass, batch_indices, batch_size)
        probabilities = zero_nonfinite(np.exp(result.log_mass - solution.log_mass[batch_indices]))
        solution.subproblem_weights = probabilities
        solution.error = sum_segments(probabilities * zero_nonfinite(result.error), batch_indices, batch_size)
        solution.error_bound = np.maximum(
            sum_segments(probabilities * result.error_bound, batch_indices, batch_size),
            result.error_bound.min(initial=1.0),
        )
    else:
        solution.log_mass = result.log_mass.copy()
        solution.error = result.error
        solution.error_bound = result.error_bound
    for subproblem_index, failure in result.failures.items():
        # A failed subproblem is ignored if its partial result shows that its mass is negligible.
        if (
            probabilities is None
            or failure.is_final
            or not (
                probabilities[subproblem_index] < NEGLIGIBLE_SUBPROBLEM_PROBABILITY
                and np.isfinite(solution.log_mass[batch_indices[subproblem_index]])
            )
        ):
            solution.failures.setdefault(int(batch_indices[subproblem_index]), [(engine.name, failure)])
    for block in result.point_blocks:
        weights = block.weights if probabilities is None else block.weights * probabilities[block.segment_ids]
        discrete_values = target.discrete_values[:, None, block.segment_ids]
        embedded_rule_ratio = block.embedded_rule_ratio
        # An integrand that is still large at the end of the window must be reflected in the error estimate.
        if target.truncation_mask is not None:
            embedded_rule_ratio = (
                1.0 if embedded_rule_ratio is None else embedded_rule_ratio
            ) + TRUNCATION_ERROR_FACTOR * target.truncation_mask[None, block.segment_ids]
        solution.point_blocks.append(
            replace(
                block,
                segment_ids=batch_indices[block.segment_ids],
                weights=weights,
                discrete_values=discrete_values,
                embedded_rule_ratio=embedded_rule_ratio,
            )
        )


def _select_batch_element(solution: BatchSolution, batch_index: int) -> Target:
    """Return the deduplicated target of one batch element, with all its subproblems."""
    target = solution.target
    if target.data.batch_size == 1:
        return solution.deduplicated_target
    subproblem_indices = np.arange(*np.searchsorted(target.batch_indices, [batch_index, batch_index + 1]))
    data = target.data.select_batch(np.array([batch_index]))
    batch_indices = np.zeros(len(subproblem_indices), np.intp)
    discrete_values = target.discrete_values[:, subproblem_indices]
    return deduplicate_rows(Target(target.unconstrained, data, target.settings, batch_indices, discrete_values))


def _sample_failed_elements(solution: BatchSolution, engine: Engine) -> None:
    """Run a stochastic engine on each batch element whose failure is not final, and update `solution` in place."""
    pending_indices = [
        batch_index
        for batch_index, attempts in solution.failures.items()
        if not (attempts and attempts[-1][1].is_final)
    ]
    if not pending_indices:
        return
    if solution.target.dimension > MAX_SAMPLING_DIMENSION:
        raise InferenceError(
            f"{solution.target.dimension:,} coordinates remain to sample, and the limit is {MAX_SAMPLING_DIMENSION:,}",
            fix="Use fewer levels or shorter vectors, or fit independent parts one at a time with by=.",
        )
    target = solution.target
    is_replaced, new_blocks = np.zeros(len(solution.method), bool), []
    for batch_index in pending_indices:
        element_target = _select_batch_element(solution, batch_index)
        with limit_blas_threads(target.dimension > engine.max_threaded_blas_dimension):
            result = _run_engine(engine, element_target, 1)
        if result.failures:
            solution.failures[batch_index].append((engine.name, result.failures[0]))
        else:
            del solution.failures[batch_index]
        if result.point_blocks:
            is_replaced[batch_index] = True
            solution.method[batch_index] = engine.name
            solution.notes = result.notes
            solution.is_sampled[batch_index] = True
            solution.log_mass[batch_index] = result.log_mass[0]
            solution.error[batch_index] = result.error[0]
            solution.error_bound[batch_index] = max(result.error_bound[0], result.error[0])
            if result.estimate_evidence:
                solution.evidence_estimators[batch_index] = result.estimate_evidence
            for block in result.point_blocks:
                discrete_values = (
                    element_target.discrete_values[:, None, block.segment_ids]
                    if block.discrete_values is None
                    else block.discrete_values
                )
                new_blocks.append(
                    replace(
                        block, segment_ids=np.full(len(block.segment_ids), batch_index), discrete_values=discrete_values
                    )
                )
    kept_blocks = [
        block.select_columns(np.flatnonzero(~is_replaced[block.segment_ids])) for block in solution.point_blocks
    ]
    solution.point_blocks = [block for block in kept_blocks if len(block.segment_ids)] + new_blocks
