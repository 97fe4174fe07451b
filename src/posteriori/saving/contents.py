"""Conversion between a result and the header and blocks of its file.

A file holds the inputs of a fit: the model, the options, and either the rows or their sufficient statistics.
The posterior is computed again after loading.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np

from posteriori.compiler.graph.node import Node
from posteriori.data import read
from posteriori.errors import ModelError, PosterioriError
from posteriori.inference.posterior.fitting import Planner
from posteriori.inference.posterior.groups import Groups, fit_groups
from posteriori.inference.posterior.plan import PlanOptions
from posteriori.inference.posterior.posterior import DataReport, Posterior
from posteriori.inference.updating.accumulator import StatisticsAccumulator, StatisticsBinding
from posteriori.inference.updating.node_digests import index_by_digest
from posteriori.inference.updating.statistics import STATISTIC_KINDS
from posteriori.inference.updating.update import (
    LazyPosterior,
    accumulate_statistics,
    get_frozen_aggregates,
    get_last_mode,
)
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.columns import BoundColumn
from posteriori.modeling.binding.update_batch import copy_cells
from posteriori.modeling.notation.symbol_table import ParsedModel
from posteriori.modeling.translation.expressions import MAX_ELEMENTS
from posteriori.modeling.translation.parse_model import parse_model
from posteriori.options import Settings
from posteriori.saving.container import ContainerReader, ContainerWriter, FileFormatError, require_valid_field
from posteriori.saving.header import validate_header
from posteriori.utils.arrays import Array

# Size of the planner cache; trades memory against recompilation when a process alternates between files.
MAX_CACHED_PLANNERS = 4
# Maximum length of a release number quoted in an error message, because it comes from an untrusted file.
MAX_QUOTED_RELEASE_CHARACTERS = 40


@cache
def _get_release() -> str:
    from importlib.metadata import version

    return version("posteriori")


@lru_cache(MAX_CACHED_PLANNERS)
def _get_planner(model_source: str) -> Planner:
    """Return a cached planner, so that a file that is updated repeatedly is planned and compiled once."""
    return Planner(parse_model(model_source))


def encode_result(result: Posterior | Groups, rows: bool | None) -> list[bytes | Array]:
    """Return the buffers of the file for `result`.

    `rows=True` stores the rows, and `rows=False` raises an error if they are needed. With None, sufficient statistics
    are stored if the model has them, unless the result was loaded from a file that was saved with `rows=True`.
    """
    writer = ContainerWriter()
    parsed_model, settings, data_report = result.planner.parsed_model, result.settings, result.data_report
    try:
        _get_planner(parsed_model.source)
    except ModelError:
        fix = "Write the function in the model notation."
        raise PosterioriError("this model calls Python functions, and a saved file contains no code", fix=fix) from None
    if rows is not None:
        data_report = data_report._replace(always_keep_rows=rows)
    if isinstance(result, Groups):
        if rows is False:
            raise PosterioriError("the posteriors of by= are saved with their rows", fix="Omit rows=False.")
        data_fields = _encode_groups(writer, result)
    else:
        data_fields = _encode_posterior(writer, result, data_report.always_keep_rows or rows)
    common_fields = {
        "kind": data_fields["kind"],
        "keeps_rows": data_fields["kind"] != "statistics",
        "release": _get_release(),
        "model": parsed_model.source,
        "conditions": result.plan_options.conditions,
        "settings": {
            "tolerance": settings.tolerance and float(settings.tolerance),
            "seed": settings.seed,
            "method": settings.method,
        },
        "intake": _encode_data_report(data_report),
    }
    return writer.serialize(common_fields | data_fields)


def _encode_data_report(report: DataReport) -> dict[str, Any]:
    """Return the header entry for `report`. The keys are fixed by the file format."""
    return {
        "unused": report.unused_names,
        "dropped": report.dropped_row_count,
        "notes": report.notes,
        "drop_blank_rows": bool(report.drop_blank_rows),
        "carried": report.inherited_names,
        "pins_rows": report.always_keep_rows,
    }


def _decode_data_report(entry: Mapping[str, Any]) -> DataReport:
    """Return the data report that `_encode_data_report` stored in a header."""
    return DataReport(
        tuple(entry["unused"]),
        entry["dropped"],
        entry["notes"],
        entry["drop_blank_rows"],
        tuple(entry["carried"]),
        entry["pins_rows"],
    )


def _encode_groups(writer: ContainerWriter, groups: Groups) -> dict[str, Any]:
    """Write the rows of all groups, and return the header fields that refer to them."""
    parsed_model = groups.planner.parsed_model
    return {
        "kind": "groups",
        "by": groups.by,
        "counts": groups.counts_column,
        "columns": _write_columns(writer, parsed_model, groups.input_columns, groups.by),
        "latest": _write_columns(writer, parsed_model, groups.last_scalar_values),
    }


def _encode_posterior(writer: ContainerWriter, posterior: Posterior, rows: bool | None) -> dict[str, Any]:
    """Write the sufficient statistics or the rows of `posterior`, and return the header fields that refer to them."""
    parsed_model, binding = posterior.planner.parsed_model, posterior.binding
    if posterior.is_fitted and not posterior.is_reliable:
        fix = "First apply the fix that its InferenceError suggests."
        raise PosterioriError("an unreliable attempt cannot be saved", fix=fix)
    accumulator = accumulate_statistics(posterior) if posterior.observed and not rows else None
    if accumulator:
        return _encode_statistics(writer, parsed_model, accumulator)
    if not binding.has_rows:
        cause = "the rows cannot be saved: they were not kept, as only sufficient statistics were stored"
        raise PosterioriError(cause, fix="Omit rows=True.")
    if rows is False and posterior.observed:
        fix = "Omit rows=False, and protect the file as you would the data."
        raise PosterioriError("this model has no sufficient statistics, so its file must keep the rows", fix=fix)
    start_mode, last_mode = posterior.settings.previous_mode, get_last_mode(posterior)
    return {
        "kind": "rows",
        "counts": binding.counts_column,
        "columns": _write_columns(writer, parsed_model, binding.columns),
        "latest": _write_columns(writer, parsed_model, binding.last_scalar_values),
        "held": _write_arrays(writer, get_frozen_aggregates(posterior)),
        "start": _write_mode(writer, start_mode),
        "mode": _write_mode(writer, last_mode),
    }


def _encode_statistics(
    writer: ContainerWriter, parsed_model: ParsedModel, accumulator: StatisticsAccumulator
) -> dict[str, Any]:
    """Write each sufficient statistic under the digest of its expression, and return the header fields."""
    values_by_digest = {
        digest: STATISTIC_KINDS[node.op].anonymize(accumulator.values[node])
        for digest, node in index_by_digest(accumulator.statistics).items()
        if node in accumulator.values
    }
    return {
        "kind": "statistics",
        "counts": accumulator.counts_column,
        "columns": _write_columns(writer, parsed_model, accumulator.constants),
        "latest": _write_columns(writer, parsed_model, accumulator.last_scalar_values),
        "held": _write_arrays(writer, accumulator.frozen_aggregates),
        "shapes": accumulator.shapes,
        "tallies": accumulator.value_counts,
        "statistics": _write_arrays(writer, values_by_digest),
    }


def _write_arrays(writer: ContainerWriter, arrays: Mapping[str, Array]) -> dict[str, int]:
    """Add each array as a block, and return the block indices by name."""
    return {name: writer.add_array(values) for name, values in arrays.items()}


def _write_mode(writer: ContainerWriter, mode: Mapping[Node, Array]) -> dict[str, int]:
    """Add the value of each coordinate as a block, and return the block indices by the digest of its node."""
    return _write_arrays(writer, {digest: mode[node] for digest, node in index_by_digest(mode).items()})


def _write_columns(
    writer: ContainerWriter, parsed_model: ParsedModel, columns: Mapping[str, BoundColumn], by: str = ""
) -> dict[str, Any]:
    """Add `columns` as blocks, and return their header entries. Text and the column `by` are dictionary-encoded."""
    entries = {}
    for name, column in columns.items():
        values = copy_cells(parsed_model, name, column, name == by)
        labels_index = None
        if values.dtype == object or name == by:
            values = column.labels.codes
            labels_index = writer.add_labels(column.labels.levels)
        entries[name] = {"values": writer.add_array(values), "labels": labels_index}
    return entries


def decode_result(reader: ContainerReader) -> Posterior | Groups:
    """Validate a file and return its result. Groups are fitted now, and a single posterior on first use."""
    header = reader.header
    validate_header(header)
    try:
        planner = _get_planner(header["model"])
    except ModelError as error:
        if "is not a known distribution" not in error.cause:
            raise
        fix = "If this is your own family, call posteriori.register_distribution on it before you load the file."
        raise ModelError(error.cause, at=error.at, fix=fix) from None
    stored_settings, counts_column = header["settings"], header["counts"]
    settings = Settings(stored_settings["tolerance"], stored_settings["seed"], stored_settings["method"])
    plan_options = PlanOptions(tuple(header["conditions"]), skip_elimination=settings.method is not None)
    data_report = _decode_data_report(header["intake"])
    by = header["by"] if header["kind"] == "groups" else None

    columns = _read_columns(reader, header["columns"], {*planner.parsed_model.names, counts_column, by})
    if header["keeps_rows"]:
        require_valid_field({counts_column, by} <= {*columns, None}, "columns")
    last_scalar_values = _read_columns(reader, header.get("latest", {}), {*planner.parsed_model.inputs})
    require_valid_field(not any(column.shape for column in last_scalar_values.values()), "latest")
    if by is not None:
        require_valid_field(last_scalar_values.keys() <= columns.keys(), "latest")
        groups = fit_groups(planner, columns, by, counts_column, plan_options, settings, data_report)
        groups.last_scalar_values = last_scalar_values
        return groups

    frozen_aggregates = _read_arrays(reader, header["held"])
    require_valid_field(all(value.shape == (1, 1, 1) for value in frozen_aggregates.values()), "held")
    if header["kind"] == "statistics":
        empty_accumulator = StatisticsAccumulator(
            planner, plan_options, columns, frozen_aggregates, counts_column, last_scalar_values
        )
        accumulator = _read_statistics(reader, empty_accumulator)
        return LazyPosterior(planner, StatisticsBinding(accumulator), plan_options, settings, data_report)

    require_valid_field(last_scalar_values.keys() <= columns.keys(), "latest")
    binding = Binding(columns, counts_column, frozen_aggregates)
    binding.last_scalar_values = last_scalar_values
    posterior = LazyPosterior(planner, binding, plan_options, settings, data_report)
    posterior.check_rows()
    start_mode = _restore_mode(posterior, _read_arrays(reader, header["start"]))
    last_mode = _restore_mode(posterior, _read_arrays(reader, header["mode"]))
    settings.previous_mode, posterior.saved_mode = start_mode, last_mode
    return posterior


def _read_arrays(reader: ContainerReader, block_indices: Mapping[str, int]) -> dict[str, Array]:
    return {name: reader.read_array(block_index) for name, block_index in block_indices.items()}


def _read_columns(
    reader: ContainerReader, entries: Mapping[str, Any], allowed_names: set[str | None]
) -> dict[str, BoundColumn]:
    """Read and validate the columns that `_write_columns` stored. A label code of -1 is a missing value."""
    columns = {}
    for name, entry in entries.items():
        values = reader.read_array(entry["values"])
        element_shape = values.shape[1:]
        require_valid_field(
            name in allowed_names and all(element_shape) and math.prod(element_shape) <= MAX_ELEMENTS, name
        )
        if entry["labels"] is not None:
            levels = reader.read_labels(entry["labels"])
            require_valid_field(values.ndim < 2 and np.isin(values, np.arange(-1, len(levels))).all(), name)
            values = np.array([*levels, None], object)[values.astype(np.intp), ...]
        columns[name] = column = BoundColumn(name, read({name: values}))
        if entry["labels"] is not None:
            _ = column.labels  # caches the labels, so that a label such as "007" is not converted to a number
        column.owns_memory = True
    return columns


def _read_statistics(reader: ContainerReader, accumulator: StatisticsAccumulator) -> StatisticsAccumulator:
    """Return a copy of the empty `accumulator` that holds the file's shapes, value counts and statistics."""
    header, parsed_model = reader.header, accumulator.planner.parsed_model
    shapes = {name: tuple(shape) for name, shape in header["shapes"].items()}
    require_valid_field(shapes.keys() <= parsed_model.names - accumulator.constants.keys(), "shapes")
    require_valid_field(sum(map(math.prod, shapes.values())) <= MAX_ELEMENTS, "shapes")
    observed_names = shapes.keys() & parsed_model.statements.keys()
    require_valid_field(observed_names and header["tallies"].keys() == observed_names, "tallies")
    value_counts = {name: tuple(counts) for name, counts in header["tallies"].items()}
    accumulator = replace(accumulator, shapes=shapes, value_counts=value_counts)
    block_indices = header["statistics"]
    values = {
        node: reader.read_array(block_indices[digest])
        for digest, node in index_by_digest(accumulator.statistics).items()
        if digest in block_indices
    }
    for node, value in values.items():
        expected_shape = (*STATISTIC_KINDS[node.op].get_stored_shape(node.shape), 1, 1, 1)
        require_valid_field(value.shape == expected_shape, "statistics")
    accumulator = replace(accumulator, values=values)
    if [schema.row_shapes for schema, _ in accumulator.get_complete_plans()[:1]] != [shapes]:
        release = header["release"][:MAX_QUOTED_RELEASE_CHARACTERS]
        raise FileFormatError(
            "does not contain the statistics that this release needs for its model",
            f"Open it with posteriori {release}, which wrote it, or fit the model again.",
        )
    return accumulator


def _restore_mode(posterior: Posterior, values_by_digest: Mapping[str, Array]) -> dict[Node, Array]:
    """Match stored values to the posterior's coordinates.

    The mode is only a warm start, so a value with an unknown digest, a wrong shape or a non-finite element is dropped.
    """
    values_by_node = {
        node: values_by_digest[digest]
        for digest, node in index_by_digest(posterior.plan.compiled.unconstrained.coordinates).items()
        if digest in values_by_digest
    }
    return {
        node: value
        for node, value in values_by_node.items()
        if value.ndim and value.shape[:-1] == node.shape and np.isfinite(value).all()
    }
