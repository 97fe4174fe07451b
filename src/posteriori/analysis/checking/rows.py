"""Validation and restoration of the fitted rows, which predictive checks and cross-validation require."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from posteriori.data import read
from posteriori.errors import DataError, InferenceError, ModelError, suggest_name
from posteriori.inference.posterior.posterior import Posterior, fit_posterior
from posteriori.inference.updating.update import get_frozen_aggregates
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.columns import BoundColumn, select_columns

# Maximum number of rows after each is repeated by its count; bounds memory.
MAX_EXPANDED_ROWS = 5_000_000
EVIDENCE_ERROR_FACTOR = 3  # log evidences of the same data agree within this multiple of their errors
# Relative tolerance for rounding error when the log evidence of a refit is compared with the original.
EVIDENCE_RTOL = 1e-9


def require_reliable(posterior: Posterior) -> None:
    """Raise `InferenceError` if `posterior` did not meet its tolerance."""
    if not posterior.is_reliable:
        fix = "Apply the fix that its InferenceError suggests."
        raise InferenceError("this is an unreliable best attempt, so its draws may not be the posterior's", fix=fix)


def resolve_observed_name(posterior: Posterior, name: str | None) -> str:
    """Validate that `name` is observed and return it. If it is None, return the only observed name."""
    names = list(posterior.observed)
    if not names:
        raise DataError("nothing is observed, so there are no data to check against", fix="Fit the model to data.")
    if name is None and len(names) > 1:
        raise ModelError(f"{', '.join(names)} are all observed", fix="Name one of them.")
    if name is not None and name not in names:
        fix = suggest_name(name, names, f"Observed: {', '.join(names)}.")
        raise ModelError(f"{repr(name)[:60]} is not an observed variable", fix=fix)
    return name or names[0]


def _refit_with_columns(
    posterior: Posterior, columns: Mapping[str, BoundColumn], counts_column: str | None
) -> Posterior:
    """Fit the same model to `columns`, with data aggregates frozen at their original values."""
    return fit_posterior(
        posterior.planner,
        Binding(columns, counts_column, get_frozen_aggregates(posterior)),
        posterior.plan_options,
        posterior.settings,
        posterior.data_report,
    )


def restore_rows(posterior: Posterior, data: Any, example_call: str) -> Posterior:
    """Return an equivalent posterior that stores its rows, refitting to `data` if it is given.

    The refit must reproduce the log evidence. `example_call` appears in the error raised if no rows are stored.
    """
    require_reliable(posterior)
    binding = posterior.binding
    if data is None:
        if not binding.has_rows:
            fix = f"Give all the fitted rows again, as in {example_call}."
            raise DataError("the rows were not kept: only sufficient statistics were stored", fix=fix)
        return posterior
    options = {"counts": binding.counts_column}
    supplied_columns = select_columns(
        posterior.planner.parsed_model, read(data), (), options, posterior.data_report.drop_blank_rows
    ).columns
    fixed_inputs = {
        name: column
        for name, column in binding.columns.items()
        if not binding.layouts[name].plate or name not in binding.row_names
    }
    refitted = _refit_with_columns(
        posterior,
        {name: column for name, column in fixed_inputs.items() if name not in posterior.observed} | supplied_columns,
        binding.counts_column,
    )
    with np.errstate(all="ignore"):
        (log_evidence, error), (refit_log_evidence, refit_error) = (
            fit.state.points.solution.compute_log_evidence() for fit in (posterior, refitted)
        )
    if not abs(log_evidence - refit_log_evidence) <= EVIDENCE_ERROR_FACTOR * (
        error + refit_error
    ) + EVIDENCE_RTOL * abs(log_evidence):
        fix = "Give all the rows that were fitted, those of every update included, and no others."
        raise DataError("these are not the data that the posterior was fitted to", fix=fix)
    return refitted


def expand_counted_rows(posterior: Posterior) -> Posterior:
    """Return an equivalent posterior in which each row is repeated according to its count."""
    binding = posterior.binding
    if not binding.counts_column:
        return posterior
    counts = binding.columns[binding.counts_column].numbers
    if counts.sum() > MAX_EXPANDED_ROWS:
        cause = f"{binding.counts_column} sums to {counts.sum():,.0f} rows; the maximum is {MAX_EXPANDED_ROWS:,}"
        raise DataError(cause, fix="Use loo(), which supports counted rows, or check a sample of the rows.")
    if not counts.shape:
        raise DataError(
            f"{binding.counts_column} is a scalar", fix="Give the observations and their counts as columns."
        )
    row_indices = np.repeat(np.arange(len(counts)), counts.astype(np.intp))
    columns = {
        name: column.select_rows(row_indices) if column.shape[:1] == counts.shape else column
        for name, column in binding.columns.items()
    }
    return _refit_with_columns(posterior, columns, None)
