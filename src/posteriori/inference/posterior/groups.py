"""One posterior for each group of rows. Groups of similar size are padded and fitted as one batch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from posteriori.errors import DataError, ModelError, NotBatchableError, PosterioriError, suggest_name
from posteriori.inference.posterior.fit_checks import check_priors
from posteriori.inference.posterior.fitting import Planner, run_plan
from posteriori.inference.posterior.plan import PlanOptions
from posteriori.inference.posterior.posterior import (
    DataReport,
    FittedPosterior,
    Posterior,
    PosteriorMarginal,
    fit_posterior,
)
from posteriori.inference.queries.estimate import attach_error, combine_methods
from posteriori.inference.queries.marginal import MarginalBase, validate_draw_count
from posteriori.inference.queries.scalar_marginal import ScalarMarginal
from posteriori.modeling.binding.binding import Binding, GroupBatch
from posteriori.modeling.binding.columns import BoundColumn
from posteriori.options import Settings
from posteriori.utils.arrays import Array

# The maximum number of groups in one batched fit, which bounds the size of temporary arrays.
MAX_BATCH_SIZE = 1 << 17
# The number of size classes per doubling of a group's row count. Groups in one class share a batch; their sizes differ
# by a factor below 2^(1/3), so at most 21% of its rows are padding.
SIZE_CLASSES_PER_DOUBLING = 3


def fit_groups(
    planner: Planner,
    columns: Mapping[str, BoundColumn],
    by: str,
    counts_column: str | None,
    plan_options: PlanOptions,
    settings: Settings,
    data_report: DataReport,
) -> Groups:
    """Fit the model separately to the rows of each label in the column `by`."""
    if len(columns[by].shape) != 1 or not columns[by].shape[0]:
        raise DataError(f"{by} must be a column with at least one row, to define the groups")
    columns[by].require_complete()
    for column in columns.values():
        column.detach()
    with np.errstate(all="ignore"):
        return Groups(planner, columns, by, counts_column, plan_options, settings, data_report)


class Groups:
    """The posteriors of all groups, which the constructor fits. Users hold the facade `api.groups.Groups`.

    `batches` pairs an array of group indices with their posterior: a batch, or a single posterior for one group.
    Query results have the groups on their first axis, and NaN for a group that failed.
    """

    def __init__(
        self,
        planner: Planner,
        columns: Mapping[str, BoundColumn],
        by: str,
        counts_column: str | None,
        plan_options: PlanOptions,
        settings: Settings,
        data_report: DataReport,
    ) -> None:
        self.planner, self.plan_options, self.settings = planner, plan_options, settings
        self.by, self.counts_column, self.data_report, self.input_columns = by, counts_column, data_report, columns
        # The last value of each scalar input that updates have turned into a column.
        self.last_scalar_values: dict[str, BoundColumn] = {}
        codes, self.groups = columns[by].labels
        self._row_count = len(codes)
        self._columns = {
            name: column for name, column in columns.items() if name != by or name in planner.parsed_model.names
        }
        # The rows of group g are `_row_order[_group_starts[g] : _group_starts[g] + _group_sizes[g]]`.
        self._group_sizes = np.bincount(codes, minlength=len(self.groups))
        self._group_starts = np.cumsum(self._group_sizes) - self._group_sizes
        is_sorted = (codes[1:] >= codes[:-1]).all()
        self._row_order = np.arange(len(codes)) if is_sorted else np.argsort(codes, kind="stable")
        self.batches: list[tuple[Array, Posterior]] = []
        self._errors: dict[int, PosterioriError] = {}
        statements = planner.parsed_model.statements
        if not any(self._is_split(column) and name in statements for name, column in self._columns.items()):
            raise DataError(
                f"no observed column is as long as {by} ({self._row_count} rows), so there is nothing to split"
            )
        self._fit_all()

    def _is_split(self, column: BoundColumn) -> bool:
        """Return True if `column` has one value for each row, and so is divided among the groups."""
        return column.shape[:1] == (self._row_count,)

    def _find_incomplete_groups(self) -> Array:
        """Return a mask of the groups that have a missing value in a column on which an observation depends."""
        parsed_model = self.planner.parsed_model
        observed_names = [name for name in self._columns if name in parsed_model.statements]
        dependencies = (dependency for name in observed_names for dependency in parsed_model.dependencies[name])
        required_names = parsed_model.find_ancestors(dependencies) | {self.counts_column}
        is_incomplete = np.zeros(len(self.groups), bool)
        for name, column in self._columns.items():
            if name in required_names and column.has_missing and self._is_split(column):
                is_incomplete |= np.add.reduceat(column.missing_row_mask[self._row_order], self._group_starts) > 0
        return is_incomplete

    def _fit_all(self) -> None:
        """Fit the groups in batches where possible, and the remaining ones one at a time."""
        # A missing value fails a whole batch, so the groups that have one are fitted separately.
        is_incomplete, is_pending = self._find_incomplete_groups(), np.ones(len(self.groups), bool)
        sizes = self._group_sizes
        size_classes = np.ceil(SIZE_CLASSES_PER_DOUBLING * np.log2(sizes)) if np.ptp(sizes) else sizes
        try:
            for size_class in np.unique(size_classes) if np.ptp(size_classes) else size_classes[:1]:
                group_indices = np.flatnonzero((size_classes == size_class) & ~is_incomplete)
                for start in range(0, len(group_indices), MAX_BATCH_SIZE):
                    batch_indices = group_indices[start : start + MAX_BATCH_SIZE]
                    is_pending[batch_indices] = self._fit_batch(batch_indices)
        except (NotBatchableError, PosterioriError):
            pass  # the graph or the error depends on the group, so each group is fitted separately below
        for finished_count, group_index in enumerate(np.flatnonzero(is_pending).tolist()):
            if self.settings.report_progress:
                self.settings.report_progress("fitting groups", finished_count / is_pending.sum())
            try:
                self.batches.append((np.array([group_index]), self._fit_single(group_index, self.settings)))
            except PosterioriError as error:
                if isinstance(error, ModelError) and not self.batches:
                    raise
                self._errors[group_index] = error
        if len(self._errors) == len(self.groups):
            raise self._errors[0]

    def _fit_batch(self, group_indices: Array) -> Array:
        """Fit the given groups together, and return a mask of those that need a separate fit with its own windows.

        A shorter group is padded with copies of its last row, at weight zero.
        """
        sizes = self._group_sizes[group_indices]
        offsets = np.arange(sizes.max())[:, None]
        presence_mask = None if sizes.min() == len(offsets) else (offsets < sizes).astype(float)
        row_indices = self._row_order[self._group_starts[group_indices] + np.minimum(offsets, sizes - 1)]
        batch = GroupBatch(self._row_count, row_indices, presence_mask)
        binding = Binding(self._columns, self.counts_column, batch=batch)
        binding.unused_names = self.data_report.unused_names
        plan = self.planner.get_plan(binding, self.plan_options)
        check_priors(plan)
        fitted_batches, errors = run_plan(plan, binding, self.settings)
        needs_refit = np.zeros(len(group_indices), bool)
        if plan.compiled.reduced.truncated_sums:
            from posteriori.inference.posterior.count_windows import find_distant_counts

            needs_refit = find_distant_counts(plan, binding.data)
            for local_index in list(errors):
                needs_refit[local_index] = True
                del errors[local_index]
        self._errors |= {int(group_indices[local_index]): error for local_index, error in errors.items()}
        self.batches += [
            (group_indices[local_indices], FittedPosterior(self.planner, plan, binding, state, self.data_report))
            for local_indices, state in fitted_batches
            if not needs_refit[local_indices].all()
        ]
        return needs_refit

    def _fit_single(self, group_index: int, settings: Settings) -> Posterior:
        start = self._group_starts[group_index]
        row_indices = self._row_order[start : start + self._group_sizes[group_index]]
        columns = {
            name: column.select_rows(row_indices) if self._is_split(column) else column
            for name, column in self._columns.items()
        }
        binding = Binding(columns, self.counts_column)
        return fit_posterior(self.planner, binding, self.plan_options, settings, self.data_report)

    def group(self, label: Any) -> Posterior:
        """Fit and return the posterior of one group."""
        if not isinstance(label, Hashable) or label not in self._indices_by_label:
            raise DataError(f"{label!r} is not a group of {self.by}", fix=suggest_name(label, self.groups))
        settings = Settings(self.settings.tolerance, self.settings.seed, self.settings.method)
        return self._fit_single(self._indices_by_label[label], settings)

    @cached_property
    def _indices_by_label(self) -> dict[Any, int]:
        return {label: group_index for group_index, label in enumerate(self.groups)}

    @property
    def failures(self) -> dict[Any, PosterioriError]:
        """The error of each group that failed in the fit or in a query, by label."""
        errors: dict[int, PosterioriError] = {}
        for group_indices, posterior in self.batches:
            for group_index in group_indices.tolist() if errors else ():
                errors.pop(group_index, None)  # a later stage has refitted this group
            errors |= {
                int(group_indices[local_index]): error
                for local_index, error in (posterior.state.failures or {}).items()
            }
        return {self.groups[group_index]: error for group_index, error in sorted((errors | self._errors).items())}

    def _collect_estimates(self, query: Callable[[Posterior], Any]) -> Array:
        """Apply `collect_values` to a query whose results carry errors, and keep those errors."""
        methods = []

        def stack_value_and_error(posterior: Posterior) -> Array:
            result = query(posterior)
            methods.append(result.method)
            return np.stack([result, result.error], -1)

        stacked = self.collect_values(stack_value_and_error)
        return attach_error(stacked[..., 0], stacked[..., 1], combine_methods(*methods))

    def collect_values(self, query: Callable[[Posterior], Any], fill_value: Any = np.nan) -> Array:
        """Apply `query` to every batch, and return the results by group, with `fill_value` for a group that failed."""
        results = None
        for group_indices, posterior in self.batches:
            try:
                values = np.asarray(query(posterior))
            except PosterioriError as error:
                if posterior.is_batch or len(self.batches) == 1 or isinstance(error, ModelError):
                    raise
                self._errors[int(group_indices[0])] = error
                continue
            values = values if posterior.is_batch else values[None]
            if results is None:
                dtype = object if values.dtype.kind in "UO" else float
                results = np.full((len(self.groups), *values.shape[1:]), fill_value, dtype)
            if values.shape[1:] != results.shape[1:]:
                raise _make_ragged_error()
            results[group_indices] = values
        if results is None:
            raise next(iter(self._errors.values()))
        results[list(self._errors)] = fill_value
        return results

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, expression: str) -> GroupMarginal:
        return GroupMarginal(self, lambda posterior: posterior[expression])

    def predict(self, expression: str, new: Any = None, **constants: Any) -> GroupMarginal:
        return GroupMarginal(self, lambda posterior: posterior.predict(expression, new, **constants))

    def prob(self, condition: str) -> Array:
        return self._collect_estimates(lambda posterior: posterior.prob(condition))

    def cov(self, a: str, b: str) -> Array:
        return self._collect_estimates(lambda posterior: posterior.cov(a, b))

    def map(self) -> dict[str, Array]:
        modes = {id(posterior): posterior.map() for _, posterior in self.batches}

        def collect_modes(name: str) -> Array:
            return self.collect_values(lambda posterior: modes[id(posterior)][name])

        return {name: collect_modes(name) for name in next(iter(modes.values()))}

    @property
    def method(self) -> Array:
        return self.collect_values(lambda posterior: posterior.method, "failed")

    @property
    def error(self) -> Array:
        return self.collect_values(lambda posterior: posterior.error)

    @property
    def log_evidence(self) -> Array:
        return self.collect_values(lambda posterior: posterior.log_evidence)

    @property
    def rows(self) -> Array:
        """The row count of each group."""
        return self._group_sizes.copy()

    @property
    def representative_posterior(self) -> Posterior:
        """A posterior from which the variable names and the elimination steps of all groups can be read."""
        return self.batches[0][1]


def _make_ragged_error() -> PosterioriError:
    return PosterioriError(
        "the shape of the result depends on each group's rows or levels", fix="Use .group(label) first."
    )


class GroupMarginal(MarginalBase):
    """The marginal of one expression in every group. `shape` is (group_count, *element_shape)."""

    def __init__(self, groups: Groups, get_marginal: Callable[[Posterior], PosteriorMarginal]) -> None:
        self.groups = groups
        self.batch_marginals = {
            id(posterior): (group_indices, get_marginal(posterior)) for group_indices, posterior in groups.batches
        }
        self.first_marginal = next(iter(self.batch_marginals.values()))[1]
        if self.first_marginal.is_group_specific:
            raise _make_ragged_error()
        self.text, self.outcomes = self.first_marginal.text, self.first_marginal.outcomes
        self.shape = (len(groups), *self.first_marginal.element_shape)

    @property
    def is_discrete(self) -> bool:  # type: ignore[override]
        """Whether the expression has a discrete distribution."""
        return self.first_marginal.is_discrete

    def _collect_stacked(self, query: Callable[[Array, PosteriorMarginal], Array]) -> Array:
        """Collect results that have a leading axis of their own, into shape (count, group_count, *element_shape)."""

        def query_batch(posterior: Posterior) -> Array:
            values = query(*self.batch_marginals[id(posterior)])
            return values.swapaxes(0, 1) if posterior.is_batch else values

        return self.groups.collect_values(query_batch).swapaxes(0, 1)

    def apply_to_scalars(self, query: Callable[[ScalarMarginal, Array], Array], arguments: Array) -> Array:
        return self._collect_stacked(
            lambda group_indices, marginal: marginal.apply_to_scalars(
                query, arguments[:, group_indices].reshape(len(arguments), *marginal.shape)
            )
        )

    def sample(self, n: int, seed: int | None = None) -> Array:
        """Return `n` draws for each group. Every batch gets a distinct seed."""
        return self._collect_stacked(
            lambda group_indices, marginal: marginal.sample(
                validate_draw_count(n), (seed or 0) * len(self.groups) + int(group_indices[0])
            )
        )

    def __repr__(self) -> str:
        means = np.array2string(self.mean(), threshold=8, precision=6)
        return f"{self.text} for each of {len(self.groups)} groups: mean {means}"
