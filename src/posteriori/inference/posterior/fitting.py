"""Execution of a plan on data: validation, then the engines stage by stage."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from posteriori.errors import (
    EngineFailure,
    InferenceError,
    PosterioriError,
    WeightedLatentError,
    ZeroLikelihoodError,
)
from posteriori.inference.engines.dispatch import IMPOSSIBLE_DATA_FAILURE, BatchSolution, solve_batch
from posteriori.inference.engines.selection import select_stages
from posteriori.inference.posterior.fit_checks import (
    find_propriety_errors,
    find_truncation_errors,
    find_validation_errors,
    reject_singular_correlations,
)
from posteriori.inference.posterior.plan import DEFAULT_TRUNCATION_LENGTH, Plan, PlanOptions
from posteriori.inference.posterior.rounding_checks import check_rounding
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.inference.queries.weighted_points import WeightedPoints
from posteriori.modeling.binding.binding import Binding, GuardedCache
from posteriori.modeling.binding.repeated_rows import can_repeat_rows, repeat_rows
from posteriori.modeling.notation.symbol_table import ParsedModel
from posteriori.modeling.translation.parse_model import parse_model
from posteriori.options import Settings
from posteriori.utils.arrays import Array

# The maximum number of plans cached per model. Each plan holds its graph and machine code in memory.
MAX_CACHED_PLANS = 32


class Planner:
    """A parsed model with a cache of the plans that have been built from it."""

    def __init__(self, parsed_model: ParsedModel) -> None:
        self.parsed_model, self._plans = parsed_model, GuardedCache(MAX_CACHED_PLANS)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model's text and traced functions; the receiving process builds its own plans."""
        return _parse_planner, (self.parsed_model.source, self.parsed_model.traced_functions or None)

    def get_plan(self, binding: Binding, plan_options: PlanOptions) -> Plan:
        """Return the plan for the schema of `binding`, and record in `binding` how the plan uses its columns."""
        plan: Plan = self._plans.get_or_build(
            (binding.signature, plan_options), [binding], lambda: Plan(self.parsed_model, binding, plan_options)
        )
        binding.row_names, binding.factors = plan.row_names, dict(plan.factors)
        return plan

    def get_unbatched_plan(self, binding: Binding, plan_options: PlanOptions) -> tuple[Plan, Binding]:
        """Return the plan for a single data set, and the binding to which it applies.

        That is `binding`, or its repeated rows if each occurrence of a counted row has its own latent variable.
        Sums over counts get their default windows, because those in `plan_options` were located for other data.
        """
        if plan_options.truncation_starts or plan_options.truncation_length != DEFAULT_TRUNCATION_LENGTH:
            plan_options = plan_options._replace(truncation_length=DEFAULT_TRUNCATION_LENGTH, truncation_starts=())
        try:
            return self.get_plan(binding, plan_options), binding
        except WeightedLatentError:
            if not can_repeat_rows(binding, self.parsed_model):
                raise
        repeated = repeat_rows(binding)
        return self.get_plan(repeated, plan_options), repeated


def _parse_planner(text: str, functions: Mapping[str, Any] | None) -> Planner:
    return Planner(parse_model(text, functions))


class FittedBatch(NamedTuple):
    """The result of one engine stage, for the batch elements that reached it."""

    batch_indices: Array
    state: PosteriorState


def run_plan(plan: Plan, binding: Binding, settings: Settings) -> tuple[list[FittedBatch], dict[int, PosterioriError]]:
    """Fit every batch element, and return the result of each stage and the error of each element that failed.

    A stage's result may hold the unreliable points of an element that failed in it.
    """
    data = binding.data
    errors = find_validation_errors(binding, plan.validator, plan.data_aggregates) if binding.has_rows else {}
    query_settings = settings.clear_deadline()
    batches: list[FittedBatch] = []
    failure_history: dict[int, list[tuple[str, EngineFailure]]] = {}
    pending_indices = np.delete(np.arange(data.batch_size), list(errors)) if errors else np.arange(data.batch_size)
    for stage in select_stages(plan.compiled.unconstrained, data, settings):
        if not len(pending_indices):
            break
        compiled = plan.differentiable_problem if stage.requires_gradient else plan.compiled
        stage_data = data if len(pending_indices) == data.batch_size else data.select_batch(pending_indices)
        if not batches and (propriety_errors := find_propriety_errors(plan, stage_data, settings)):
            errors |= {int(pending_indices[local_index]): error for local_index, error in propriety_errors.items()}
            pending_indices = np.delete(pending_indices, list(propriety_errors))
            if not len(pending_indices):
                break
            stage_data = data.select_batch(pending_indices)

        solution = solve_batch(compiled.unconstrained, stage_data, settings, stage.engines)
        solution.target.settings = query_settings
        reject_singular_correlations(solution)
        check_rounding(solution, compiled.reduced.conditioning)
        stage_errors: dict[int, PosterioriError] = {}  # keyed by index in `pending_indices`
        for local_index, batch_index in (
            enumerate(pending_indices.tolist()) if solution.failures or failure_history else ()
        ):
            errors.pop(batch_index, None)
            if local_index in solution.failures:
                history = failure_history.get(batch_index, []) + solution.failures[local_index]
                solution.failures[local_index] = failure_history[batch_index] = history
                errors[batch_index] = stage_errors[local_index] = _make_fit_error(solution, local_index, plan)

        recorded_errors = stage_errors if binding.batch else None
        state = PosteriorState(compiled.reduced, WeightedPoints(solution), stage_data, query_settings, recorded_errors)
        batches.append(FittedBatch(pending_indices, state))
        for local_index, truncation_error in find_truncation_errors(state, plan.options.truncation_length).items():
            errors[int(pending_indices[local_index])] = stage_errors[local_index] = truncation_error
        pending_indices = pending_indices[
            [
                local_index
                for local_index, history in solution.failures.items()
                if not (history and history[-1][1].is_final)
            ]
        ]
    return batches, errors


def _make_fit_error(solution: BatchSolution, batch_index: int, plan: Plan) -> InferenceError:
    """Return the error for a failed batch element. For impossible data, it names the data and the conditions."""
    if solution.failures[batch_index][-1][1] is not IMPOSSIBLE_DATA_FAILURE:
        error = solution.make_error(batch_index)
        flat_names = [variable.name for variable in plan.translator.variables if not variable.distribution.is_proper]
        if not flat_names:
            return error
        hint = f"The posterior may be improper, since the prior of {', '.join(flat_names)} is flat."
        return InferenceError(error.cause, fix=f"{error.fix or ''} {hint}".lstrip())
    names = ", ".join(observation.name for observation in plan.translator.observations)
    conditions = " and ".join([*plan.options.conditions, *["the require conditions"] * bool(plan.prior_constraints)])
    subject = " together with ".join(filter(None, [f"the data ({names})" if names else "", conditions])) or "the model"
    return ZeroLikelihoodError(
        f"{subject}: impossible, with zero probability at every value of the unknowns that was tried",
        fix="Check the values against the ranges that the priors and the supports allow.",
    )
