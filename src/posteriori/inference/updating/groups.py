"""Updates of grouped posteriors: the new rows are appended to the kept rows, and the groups are fitted again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from posteriori.errors import DataError
from posteriori.inference.posterior.groups import Groups, fit_groups
from posteriori.inference.updating.update import update_data_report
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.update_batch import (
    ConcatenatedColumn,
    append_update_batch,
    copy_cells,
    read_update_batch,
)


def update_groups(groups: Groups, new_data: Any, constants: Mapping[str, Any]) -> Groups:
    """Return the posteriors given the additional rows in `new_data` and `constants`. A new label adds a group."""
    parsed_model, representative, by = groups.planner.parsed_model, groups.representative_posterior, groups.by
    if aggregates := representative.plan.data_aggregates:
        raise DataError(
            f"with by=, {aggregates[0].attr.name} cannot be fixed at each group's first value",
            fix="Fit all the rows at once, or update one .group(label).",
        )
    old_binding = Binding(groups.input_columns, groups.counts_column)
    # Every column with the length of `by` is split among the groups, even if each group then uses its rows as a vector.
    old_binding.row_names = {
        name for name, column in old_binding.columns.items() if column.shape[:1] == old_binding.columns[by].shape
    }
    old_binding.last_scalar_values = dict(groups.last_scalar_values)
    drop_blank_rows = groups.data_report.drop_blank_rows
    batch = read_update_batch(
        parsed_model, old_binding, new_data, constants, representative.fixed_inputs, drop_blank_rows, by
    )
    new_labels = batch.columns[by]
    new_labels.require_complete()
    combined = append_update_batch(parsed_model, old_binding, batch, {})
    columns, old_row_count = combined.columns, old_binding.columns[by].shape[0]
    new_row_counts = {columns[name].shape[0] - old_row_count for name in old_binding.row_names - {by}}
    if len(new_row_counts) > 1 or new_labels.shape not in ((), (*new_row_counts,)):
        raise DataError(
            f"the new rows and {by} differ in length", fix=f"Give one {by} for each row, or a single one for all rows."
        )
    label_arrays = [
        np.broadcast_to(copy_cells(parsed_model, by, column, as_labels=True), row_count)
        for column, row_count in ((old_binding.columns[by], old_row_count), (new_labels, new_row_counts.pop()))
    ]
    columns[by] = ConcatenatedColumn(by, label_arrays, old_row_count, new_labels.format_location)
    data_report, settings = update_data_report(groups.data_report, batch), groups.settings.clear_deadline()
    updated = fit_groups(groups.planner, columns, by, batch.counts_column, groups.plan_options, settings, data_report)
    updated.last_scalar_values = {name: column for name, column in combined.last_scalar_values.items() if name != by}
    return updated
