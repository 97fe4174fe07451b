"""Row deduplication: rows with identical data are evaluated once and weighted by their count."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.array_ops import PLATE_AXIS, broadcast, sum_rows
from posteriori.compiler.graph.elementwise import multiply_no_nan
from posteriori.compiler.graph.node import (
    Node,
    make_data_leaf,
    make_plate_indices,
    rebuild_node,
    substitute,
    walk_graph,
)
from posteriori.compiler.graph.plates import Plate, make_internal_plate
from posteriori.compiler.runtime.program import DataContext
from posteriori.inference.target.target import Target
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.numerics.segments import sorted_unique
from posteriori.utils.arrays import Array

# With fewer rows, deduplication does not amortize a sort and a second compilation.
MIN_DEDUPLICATION_ROWS = 100
# With a larger proportion of distinct rows, deduplication does not amortize a sort and a second compilation.
MAX_DISTINCT_FRACTION = 0.5


class DeduplicatedSum(NamedTuple):
    """A sum whose terms depend on their row only through `columns`, and the equal weighted sum over distinct rows."""

    node: Node
    columns: list[Node]
    weighted_sum: Node
    leaves: list[Node]  # one data leaf per column, followed by the leaf of the counts


def _build_deduplicated_sum(row_sum: Node, plate: Plate) -> DeduplicatedSum | None:
    """Rebuild `row_sum` over the `plate` of distinct rows, or return None if a term is not local to its row."""
    body = row_sum.args[0]
    columns: list[Node] = []
    replacements: dict[Node, Node] = {}
    for node in walk_graph(
        [body], lambda node: node.plate == body.plate and node.placeholders and node.op != "broadcast_plate"
    ):
        if node.plate != body.plate:
            continue
        if node.op == "broadcast_plate":
            replacements[node] = broadcast(node.args[0], plate, node.shape)
        elif not node.placeholders:
            replacements[node] = make_data_leaf((plate, len(columns)), plate, node.shape, node.bounds)
            columns.append(node)
        elif node.op == "gather" and node.args[0].plate != body.plate:
            replacements[node] = rebuild_node(node, [node.args[0], replacements[node.args[1]]])
        elif node.args and node.traits.is_row_local:
            replacements[node] = rebuild_node(node, [replacements.get(arg, arg) for arg in node.args])
        else:
            return None
    if not columns or make_plate_indices(body.required_plate) in columns:
        return None
    counts = make_data_leaf((plate, "counts"), plate, (), (1.0, np.inf))
    return DeduplicatedSum(
        row_sum,
        columns,
        sum_rows(multiply_no_nan(counts, replacements[body])),
        [*map(replacements.__getitem__, columns), counts],
    )


def _find_deduplicated_sums(unconstrained: UnconstrainedProblem) -> list[DeduplicatedSum]:
    """Return the sums over rows in the log density that can be deduplicated."""
    nodes = walk_graph([unconstrained.log_density], lambda node: node.placeholders and not node.plate)
    row_sums = [node for node in nodes if node.op == "sum_rows" and node.placeholders]
    candidates = [
        _build_deduplicated_sum(node, make_internal_plate(f"distinct rows {index}"))
        for index, node in enumerate(row_sums)
    ]
    return [candidate for candidate in candidates if candidate]


# Before the full sort, this many rows of the first few columns are screened for duplicates.
SCREENING_ROW_COUNT = 4096
# Columns screened for duplicates before the full sort. More reject more tables early, at one small sort each.
SCREENING_COLUMN_COUNT = 8
# The row count to which MAX_DISTINCT_FRACTION applies in screening is capped at this, so that a large table is
# rejected only if more than 4,000 of the 4,096 screened values are distinct.
MAX_SCREENING_DENOMINATOR = 8000


def _find_distinct_rows(columns: list[Array], row_count: int) -> tuple[Array, Array] | None:
    """Return an index and a count for each distinct row, or None if there are too few duplicates."""
    sort_keys = [
        key for column in columns for key in column.reshape(-1, column.shape[PLATE_AXIS]) if len(key) == row_count
    ]
    if not sort_keys or any(
        len(sorted_unique(key[:SCREENING_ROW_COUNT]))
        > MAX_DISTINCT_FRACTION * min(row_count, MAX_SCREENING_DENOMINATOR)
        for key in sort_keys[:SCREENING_COLUMN_COUNT]
    ):
        return None
    order = np.lexsort(sort_keys)
    is_new_row = np.zeros(row_count - 1, bool)
    for key in sort_keys:
        ordered = key[order]
        is_new_row |= ordered[1:] != ordered[:-1]
    starts = np.flatnonzero(np.append(True, is_new_row))
    return (
        (order[starts], np.diff(starts, append=row_count)) if len(starts) <= MAX_DISTINCT_FRACTION * row_count else None
    )


def deduplicate_rows(target: Target) -> Target:
    """Return a target with the same density and coordinates that merges duplicate rows. The batch size must be 1."""
    unconstrained, data = target.unconstrained, target.data
    leaves: dict[Hashable, Array] = {}
    replacements: dict[Node, Node] = {}
    plate_lengths = {}
    for row_sum in unconstrained.get_or_build("deduplicated sums", lambda: _find_deduplicated_sums(unconstrained)):
        row_count = data.plate_lengths[row_sum.node.args[0].required_plate]
        if row_count < MIN_DEDUPLICATION_ROWS:
            continue
        columns = data.evaluate_all(row_sum.columns)
        distinct_rows = _find_distinct_rows(columns, row_count)
        if distinct_rows is None:
            continue
        row_indices, counts = distinct_rows
        values = [column.take(row_indices, PLATE_AXIS, mode="clip") for column in columns]
        values.append(counts.astype(float)[:, None, None])
        leaves |= {leaf.attr: value for leaf, value in zip(row_sum.leaves, values)}
        replacements[row_sum.node] = row_sum.weighted_sum
        plate_lengths[row_sum.leaves[0].required_plate] = len(row_indices)
    if not replacements:
        return target

    def build_deduplicated_problem() -> UnconstrainedProblem:
        problem = unconstrained.replace_density(substitute(unconstrained.log_density, replacements))
        # The density is the same function, so the concavity conditions of the original graph still apply.
        problem.concavity_conditions = unconstrained.concavity_conditions
        return problem

    deduplicated = unconstrained.get_or_build(("deduplicated problem", *replacements), build_deduplicated_problem)
    extended_data = DataContext(ChainMap(leaves, data.leaves), ChainMap(plate_lengths, data.plate_lengths))  # type: ignore[arg-type]
    extended_data.cache = dict(data.cache)
    return Target(deduplicated, extended_data, target.settings, target.batch_indices, target.discrete_values)
