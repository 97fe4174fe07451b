"""Updates of a state-space model with known parameters, at a cost that does not grow with the earlier rows.

Later rows depend on earlier ones only through the filtered state. With its distribution as the initial value of each
`prev`, the new rows are fitted alone. A query about earlier rows triggers a fit to all the rows.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from posteriori.compiler.graph.node import walk_graph
from posteriori.compiler.graph.plates import is_row_plate
from posteriori.compiler.graph.traits import RowAccess
from posteriori.errors import PosterioriError
from posteriori.inference.posterior.fit_inputs import DataReport, FitInputs
from posteriori.inference.posterior.fitting import Planner
from posteriori.inference.posterior.plan import PlanOptions, list_parameter_nodes
from posteriori.inference.posterior.posterior import Posterior, PosteriorMarginal, fit_posterior
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.inference.updating.filtered_state import (
    CROSS_ROW_FUNCTIONS,
    FilterBinding,
    compute_filtered_state,
    reads_all_rows,
)
from posteriori.inference.updating.update import apply_update_batch, update_data_report
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.columns import BoundColumn
from posteriori.modeling.binding.update_batch import (
    UpdateBatch,
    align_columns,
    copy_cells,
    group_names_by_table,
    infer_row_shapes,
    read_update_batch,
)
from posteriori.modeling.notation.parser import Expression, parse_expression
from posteriori.modeling.notation.symbol_table import ParsedModel
from posteriori.options import Settings
from posteriori.utils.arrays import Array


class UpdateHistory(NamedTuple):
    """A linked list of updates, newest first, each with its columns as plain arrays."""

    values: dict[str, Array]
    row_count: int
    previous: UpdateHistory | None


def _is_markov_plan(posterior: Posterior, binding: FilterBinding, plan_options: PlanOptions) -> bool:
    """Return True if the new rows in `binding` depend on the earlier rows only through the filtered state."""
    try:
        plan = posterior.planner.get_plan(binding, plan_options)
    except PosterioriError:
        return False  # e.g. u[5] is out of range for this batch; the full refit raises any error in the model or data

    def analyze_plan() -> bool:
        translator = plan.translator
        roots = [*translator.values.values(), *list_parameter_nodes(translator.variables)]
        nodes = walk_graph([*roots, *(node for observation in translator.observations for node in observation.nodes)])
        plates = {node.plate for node in nodes if node.plate and node.op != "data"}
        has_cross_row_access = any(node.traits.row_access in (RowAccess.ANY_ROW, RowAccess.ELEMENTS) for node in nodes)
        # The first variable is the initial state.
        has_only_row_variables = all(is_row_plate(variable.node.plate) for variable in translator.variables[1:])
        return has_only_row_variables and len(plates) == 1 and not has_cross_row_access

    return bool(plan.query_cache.get_or_build(("is Markov",), [], analyze_plan))


def _align_new_rows(parsed_model: ParsedModel, old_binding: Binding, batch: UpdateBatch) -> dict[str, BoundColumn]:
    """Return the per-row columns of `batch`, all of one length, with missing observations filled in."""
    row_columns = {
        name: column
        for name, column in (old_binding.columns | batch.columns).items()
        if name not in batch.fixed_inputs and (column.shape or name in parsed_model.statements)
    }
    row_columns |= {
        name: column for name, column in old_binding.columns.items() if name in row_columns and column.shape
    }
    row_shapes = {
        name: shape
        for name, shape in infer_row_shapes(parsed_model, row_columns).items()
        if name in batch.columns or name in old_binding.row_names
    }
    return align_columns(parsed_model, batch.columns, row_shapes, None)


def update_by_filtering(posterior: Posterior, new_data: Any, constants: Mapping[str, Any]) -> Posterior | None:
    """Return the posterior after one filtering step, or None if all the rows must be fitted again."""
    latest_posterior = posterior.last_update_posterior if isinstance(posterior, FilteredPosterior) else posterior
    parsed_model, old_binding = latest_posterior.planner.parsed_model, latest_posterior.binding
    if (
        latest_posterior.plan_options.skip_elimination
        or old_binding.counts_column
        or not old_binding.plates_by_length
        or not latest_posterior.observed
    ):
        return None
    with np.errstate(all="ignore"):
        filtered_state = (
            None
            if latest_posterior.plan.compiled.unconstrained.coordinates
            else compute_filtered_state(latest_posterior)
        )
        if filtered_state is None:
            return None
        schema, state_parameters = filtered_state
        drop_blank_rows = posterior.data_report.drop_blank_rows
        batch = read_update_batch(
            parsed_model, old_binding, new_data, constants, latest_posterior.fixed_inputs, drop_blank_rows
        )
        rows = _align_new_rows(parsed_model, old_binding, batch)
        fixed_columns = {name: old_binding.columns[name] for name in batch.fixed_inputs}
        binding = FilterBinding(batch.columns | rows | fixed_columns, frozen_aggregates=old_binding.frozen_aggregates)
        binding.state_parameters, binding.unused_names = state_parameters, batch.unused_names
        binding.last_scalar_values = {name: column for name, column in batch.last_scalar_values.items() if name in rows}
        row_count = next(iter(rows.values())).shape[0]
        if batch.counts_column or not row_count or len(group_names_by_table(parsed_model, rows, None)) > 1:
            return None
        plan_options = latest_posterior.plan_options._replace(translator_factory=schema)
        if not _is_markov_plan(latest_posterior, binding, plan_options):
            return None
    data_report = update_data_report(posterior.data_report, batch)
    fitted = fit_posterior(
        latest_posterior.planner, binding, plan_options, latest_posterior.settings.clear_deadline(), data_report
    )
    values = {name: copy_cells(parsed_model, name, binding.columns[name]) for name in (*batch.columns, *rows)}
    return FilteredPosterior(posterior, fitted, values, row_count, batch)


class FilteredPosterior(Posterior):
    """The posterior after filtering updates. Reading `fit_inputs` or `state` concatenates and fits all the rows.

    Attributes
    ----------
    last_update_posterior
        The posterior of the last update's rows, given all the rows. Queries about the last row use it.
    pending_updates
        A posterior for the earlier rows, and the updates that have not yet been appended to it.
    initial_posterior, log_evidence_increment
        The posterior before the first filtering update, and the log evidence of all later rows given it.
    """

    def __init__(
        self, previous: Posterior, fitted: Posterior, values: dict[str, Array], row_count: int, batch: UpdateBatch
    ) -> None:
        self.last_update_posterior, self._last_scalar_values = fitted, batch.last_scalar_values
        self._plan_options = previous.plan_options
        self.initial_posterior: Posterior = previous
        self.log_evidence_increment: float = fitted.log_evidence
        base, history = previous, None
        if isinstance(previous, FilteredPosterior):
            base, history = previous.pending_updates
            self.initial_posterior = previous.initial_posterior
            self.log_evidence_increment += previous.log_evidence_increment
        self.pending_updates: tuple[Posterior, UpdateHistory | None] = base, UpdateHistory(values, row_count, history)

    def _join_all_rows(self) -> Posterior:
        """Append the pending updates to the earlier rows, and return the posterior of all the rows."""
        base, history = self.pending_updates
        if history:
            columns = _concatenate_updates(history)
            batch = read_update_batch(self.planner.parsed_model, base.binding, columns, {}, base.fixed_inputs, False)
            base = apply_update_batch(base, batch._replace(last_scalar_values=self._last_scalar_values))
            base.fit_inputs.data_report = self.data_report
            self.pending_updates = base, None
        return base

    @property
    def fit_inputs(self) -> FitInputs:
        return self._join_all_rows().fit_inputs

    @property
    def state(self) -> PosteriorState:
        return self._join_all_rows().state

    # The following members are available without concatenating the rows.

    @property
    def planner(self) -> Planner:
        return self.last_update_posterior.planner

    @property
    def plan_options(self) -> PlanOptions:
        return self._plan_options

    @property
    def settings(self) -> Settings:
        return self.last_update_posterior.settings

    @property
    def data_report(self) -> DataReport:
        return self.last_update_posterior.data_report

    @property
    def method(self) -> Any:
        return self.last_update_posterior.method

    @cached_property
    def log_evidence_with_error(self) -> tuple[Array, Array]:
        initial_log_evidence, error = self.initial_posterior.log_evidence_with_error
        return initial_log_evidence + self.log_evidence_increment, error

    def _concerns_only_last_row(self, text: str) -> bool:
        """Return True if the expression `text` has the same value in `last_update_posterior` as in the full fit."""
        plan, binding = self.last_update_posterior.plan, self.last_update_posterior.binding

        def analyze_expression() -> bool:
            expression, translator = parse_expression(text), plan.translator.copy_with_binding(binding)
            subexpressions = list(expression.walk())
            if _reads_earlier_rows(expression) or any(inner.kind == "@" for inner in subexpressions):
                return False
            if not {inner.value for inner in subexpressions if inner.kind == "name"} <= translator.values.keys():
                return False
            for base, *indices in (inner.args for inner in subexpressions if inner.kind == "index"):
                node = translator.translate_query(base)
                is_row_index = len(indices) > len(node.shape) or base.value in binding.layouts
                is_last_index = list(map(translator.parsed_model.format_canonical, indices)) == ["-1"]
                if is_row_plate(node.plate) and is_row_index and not is_last_index:
                    return False
            return not translator.translate_query(expression).plate

        return bool(plan.query_cache.get_or_build(("last row", text), [binding], analyze_expression))

    def build_marginal(self, text: str, new_rows: Binding | None = None) -> PosteriorMarginal:
        if new_rows or not self._concerns_only_last_row(text):
            return super().build_marginal(text, new_rows)
        return self._adopt_marginal(self.last_update_posterior.build_marginal(text))

    def predict(self, expression: str, new: Any = None, **constants: Any) -> PosteriorMarginal:
        if _reads_earlier_rows(parse_expression(self.quote_name(expression))):
            return super().predict(expression, new, **constants)
        return self._adopt_marginal(self.last_update_posterior.predict(expression, new, **constants))

    def _adopt_marginal(self, marginal: PosteriorMarginal) -> PosteriorMarginal:
        """Make this posterior the source of `marginal`, as `last_update_posterior` cannot be rebuilt alone."""
        marginal.prior_source = None
        marginal.query_source = marginal.query_source and (self.copy_without_marginals(), *marginal.query_source[1:])
        return marginal


def _concatenate_updates(newest: UpdateHistory) -> dict[str, Array]:
    """Return the columns of all updates, oldest first. An unchanged scalar stays one, and an absent column is NaN."""
    updates = [newest]
    while previous := updates[-1].previous:
        updates.append(previous)
    updates.reverse()
    columns = {}
    for name, last_value in {name: value for update in updates for name, value in update.values.items()}.items():
        values = [update.values.get(name, np.array(np.nan)) for update in updates]
        is_constant = not last_value.ndim and all(not value.ndim and value == last_value for value in values)
        shapes = [(update.row_count, *last_value.shape[1:]) for update in updates]
        columns[name] = last_value if is_constant else np.concatenate(list(map(np.broadcast_to, values, shapes)))
    return columns


def _reads_earlier_rows(expression: Expression) -> bool:
    return any(call.value == "prev" or reads_all_rows(call) for call in expression.find_calls(CROSS_ROW_FUNCTIONS))
