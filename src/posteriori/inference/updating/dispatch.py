"""The choice of update method: in chunks, by state-space filtering, or by appending the rows or their statistics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from posteriori.data import chunks
from posteriori.data.chunking import is_dask_frame, is_large_file
from posteriori.errors import DataError
from posteriori.inference.posterior.posterior import Posterior
from posteriori.inference.updating.update import (
    apply_update_batch,
    get_accumulator_template,
    get_frozen_aggregates,
    get_single_row,
    read_batch_for_posterior,
)
from posteriori.modeling.translation.functions import AGGREGATE_FUNCTIONS


def update_posterior(posterior: Posterior, new_data: Any, constants: dict[str, Any]) -> Posterior:
    """Return the posterior given the additional rows in `new_data` and `constants`."""
    posterior = posterior.flush_rows()
    if is_dask_frame(new_data) or (is_large_file(new_data) and _can_update_in_chunks(posterior, constants)):
        return _update_in_chunks(posterior, new_data, constants)
    if posterior.planner.parsed_model.is_recursive:
        from posteriori.inference.updating.filtering import update_by_filtering

        if filtered := update_by_filtering(posterior, new_data, constants):
            return filtered
    updated = apply_update_batch(posterior, read_batch_for_posterior(posterior, new_data, constants))
    unused_names = updated.data_report.unused_names
    if not get_accumulator_template(updated):
        _ = updated.state  # force the lazy refit, so that this update raises its errors
    elif (row := get_single_row(new_data, constants)) and all(
        np.isscalar(value) or name in unused_names for name, value in row.items()
    ):
        updated.last_single_row = {name: None if name in unused_names else value for name, value in row.items()}
    return updated


def _can_update_in_chunks(posterior: Posterior, constants: Mapping[str, Any]) -> bool:
    """Return True if successive chunks give the same result as all the rows at once, and no rows must be stored."""
    parsed_model = posterior.planner.parsed_model
    if posterior.data_report.always_keep_rows or any(name in parsed_model.statements for name in constants):
        return False
    if any(np.ndim(value) for name, value in constants.items() if name not in posterior.fixed_inputs):
        return False
    calls = parsed_model.find_calls(AGGREGATE_FUNCTIONS)
    aggregates = {parsed_model.format_canonical(call) for call in calls if len(call.args) == 1}
    # An aggregate that is not yet frozen would take its value from the first chunk alone.
    if not aggregates <= get_frozen_aggregates(posterior).keys():
        return False
    return not posterior.observed or get_accumulator_template(posterior) is not None


def _update_in_chunks(posterior: Posterior, source: Any, constants: dict[str, Any]) -> Posterior:
    cause = "this update needs all its rows at once, and a Dask frame gives them in partitions"
    fix = "Load the rows into memory, for example with .compute()."
    if not _can_update_in_chunks(posterior, constants):
        raise DataError(cause, fix=fix)
    notes: dict[str, None] = {}  # an ordered set
    for table in chunks(source):
        posterior = apply_update_batch(posterior, read_batch_for_posterior(posterior, table, constants))
        if is_dask_frame(source) and not get_accumulator_template(posterior):
            raise DataError(cause, fix=fix)
        notes |= dict.fromkeys(posterior.data_report.notes)
    posterior.fit_inputs.data_report = posterior.data_report._replace(notes=tuple(notes))
    if posterior.keeps_rows:
        _ = posterior.state
    return posterior
