"""Exact leave-one-out scores: the predictive density of a row from a refit without it.

The row stays in the data with weight zero, so that factor levels, aggregates such as `mean(x)` and the compiled plan
are unchanged, and many refits run as one batch.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from posteriori.analysis.checking.draws import JointDraws, count_elements
from posteriori.analysis.checking.pointwise import PointwiseLikelihood
from posteriori.compiler.graph.node import Node, infer_plate, make_data_leaf
from posteriori.compiler.graph.plates import Plate
from posteriori.errors import InferenceError
from posteriori.inference.engines.registry import QUADRATURE
from posteriori.inference.posterior.fitting import FittedBatch, run_plan
from posteriori.inference.posterior.posterior import Posterior
from posteriori.inference.updating.update import get_frozen_aggregates
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.input_keys import InputKey, InputKind
from posteriori.modeling.binding.repeated_rows import RepeatedRowsBinding
from posteriori.modeling.notation.parser import Statement
from posteriori.modeling.translation.translator import Translator
from posteriori.utils.arrays import Array

# Maximum number of data values times refits in one batch; bounds memory.
MAX_BATCH_ELEMENTS = 1_000_000
MAX_BATCH_SIZE = 256  # refits per batch; trades memory for call overhead
# Maximum number of posterior draws per refit; trades Monte Carlo error against run time.
MAX_DRAW_COUNT = 16_000
# Maximum Monte Carlo error of one row's log predictive density, in nats; a larger error raises InferenceError.
MAX_LOG_DENSITY_ERROR = 0.5
# Minimum number of posterior draws per refit, regardless of the number of latent elements.
MIN_DRAW_COUNT = 1000
# Rounding error of a difference of two log evidences, in units in the last place of the full log evidence.
ROUNDING_ERROR_ULPS = 8


class _ReweightingTranslator(Translator):
    """A translator that scales the weight of each observation by the retained fraction that the binding supplies."""

    def translate_statement(self, statement: Statement) -> Node:
        node = super().translate_statement(statement)
        if self.is_data(statement.name):
            observation = self.observations[-1]
            plate = infer_plate(*observation.nodes)
            key = InputKey(InputKind.SUPPLIED, observation.name, self.binding.scope, plate=plate)
            fraction = make_data_leaf(key, plate, (), (0.0, 1.0))
            constraints = tuple(
                constraint._replace(mask=constraint.mask * fraction) for constraint in observation.constraints
            )
            self.observations[-1] = observation._replace(weight=observation.weight * fraction, constraints=constraints)
        return node


class _LeaveOneOutBinding(Binding):
    """A binding in which batch element `i` omits one occurrence of row `row_indices[i]`; -1 omits nothing."""

    def __init__(self, posterior: Posterior, likelihood: PointwiseLikelihood, row_indices: Array) -> None:
        binding = posterior.binding
        counts_column = None if isinstance(binding, RepeatedRowsBinding) else binding.counts_column
        super().__init__(binding.columns, counts_column, get_frozen_aggregates(posterior))
        self._batch_size = len(row_indices)
        self._names = likelihood.names
        is_left_out = np.arange(len(likelihood.counts))[:, None] == row_indices
        self._retained_fractions = (1 - is_left_out / np.maximum(likelihood.counts, 1)[:, None])[:, None]

    def get_supplied_input(self, name: str, plate: Plate | None) -> Array:
        return (
            self._retained_fractions
            if name in self._names
            else np.ones((self.get_unguarded_length(plate) if plate else 1, 1, 1))
        )


def estimate_refit_cost(posterior: Posterior) -> float:
    """Estimate the number of scalar operations in one refit by enumeration or quadrature."""
    state = posterior.state
    point_count = sum(block.weights.size for block in state.points.point_blocks)
    return (
        3 * point_count * (state.unconstrained.density_program.estimate_cost(state.data) + 20)
        + 30 * posterior.binding.value_count
        + 10_000
    )


def _refit_without_rows(
    posterior: Posterior, likelihood: PointwiseLikelihood, row_indices: Array, method: str | None
) -> list[FittedBatch]:
    """Fit one batch element per left-out row.

    Raise `InferenceError` if an element fails, unless a method other than `method` could still succeed.
    """
    binding = _LeaveOneOutBinding(posterior, likelihood, row_indices)
    plan = posterior.planner.get_plan(
        binding, posterior.plan_options._replace(translator_factory=_ReweightingTranslator)
    )
    batches, failures = run_plan(plan, binding, replace(posterior.settings, method=method))
    engine_failures = (
        batches[0].state.points.solution.failures
        if batches and len(batches[0].batch_indices) == len(row_indices)
        else {}
    )
    for batch_index, error in failures.items():
        if (
            method != posterior.settings.method
            and batch_index in engine_failures
            and not engine_failures[batch_index][-1][1].is_final
        ):
            continue
        raise InferenceError(
            f"without {format_row_location(posterior, likelihood, int(row_indices[batch_index]))}, {error.cause}",
            fix=error.fix,
        )
    return batches


def format_row_location(posterior: Posterior, likelihood: PointwiseLikelihood, row_index: int) -> str:
    """Return the variable names and the location of a row, such as "y in row 4"."""
    plate = likelihood.log_likelihood.plate
    return ", ".join(likelihood.names) + (f" in {posterior.binding.format_location(plate, row_index)}" if plate else "")


def score_rows_by_refitting(
    posterior: Posterior, likelihood: PointwiseLikelihood, row_indices: Array
) -> tuple[Array, Array]:
    """Return the LOO log densities of `row_indices` and their error bounds.

    With enumeration or quadrature, each is a difference of two log evidences. Other rows use Monte Carlo.
    """
    scores, errors = np.full((2, len(row_indices)), np.nan)
    batch_size = max(min(MAX_BATCH_ELEMENTS // posterior.binding.value_count, MAX_BATCH_SIZE), 1)
    for start in () if posterior.state.points.is_sampled.any() else range(0, len(row_indices), batch_size):
        batches = _refit_without_rows(
            posterior, likelihood, np.append(-1, row_indices[start : start + batch_size]), QUADRATURE.name
        )
        solution = batches[0].state.points.solution
        log_evidence, error = solution.compute_log_evidence()
        log_evidence[list(solution.failures)] = np.nan
        scores[start : start + batch_size] = log_evidence[0] - log_evidence[1:]
        errors[start : start + batch_size] = (
            error[0] + error[1:] + ROUNDING_ERROR_ULPS * np.spacing(abs(log_evidence[0]))
        )
    for index in np.flatnonzero(np.isnan(scores)).tolist():
        scores[index], errors[index] = _score_row_by_monte_carlo(posterior, likelihood, int(row_indices[index]))
    return scores, errors


def _score_row_by_monte_carlo(
    posterior: Posterior, likelihood: PointwiseLikelihood, row_index: int
) -> tuple[float, float]:
    """Return the log of the row's mean likelihood over draws from the fit without it, and its error bound."""
    state = _refit_without_rows(posterior, likelihood, np.array([row_index]), posterior.settings.method)[-1].state
    node = likelihood.log_likelihood
    latent_count = count_elements([variable.node for variable in state.eliminated_variables], state.data)
    draws = JointDraws(
        state,
        [node],
        min(MAX_DRAW_COUNT, max(20 * MAX_BATCH_ELEMENTS // (latent_count + 1), MIN_DRAW_COUNT)),
        row_index,
    )
    [(_, [log_likelihoods])] = draws.evaluate_in_chunks(node, np.array([row_index]))
    scaled_likelihoods = np.exp(log_likelihoods - log_likelihoods.max())
    error = (
        scaled_likelihoods.std()
        / scaled_likelihoods.mean()
        * (2 / math.sqrt(draws.draw_count) + state.points.error_bound[0])
    )
    if not error <= MAX_LOG_DENSITY_ERROR:
        raise InferenceError(
            f"{format_row_location(posterior, likelihood, row_index)} is so far from what the other rows predict "
            f"that its Monte Carlo error is {error:.2g} nats (maximum {MAX_LOG_DENSITY_ERROR})",
            fix="Check that value, or fit again with a smaller tolerance.",
        )
    return float(log_likelihoods.max() + np.log(scaled_likelihoods.mean())), float(error)
