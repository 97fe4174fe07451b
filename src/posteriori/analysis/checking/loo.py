"""Leave-one-out cross-validation (LOO): the sum over rows of each row's log predictive density given the others.

If refits are cheap, every row is refitted. Otherwise posterior draws are reweighted by the reciprocal of each row's
likelihood (importance-sampling LOO), and rows that fail the Pareto k diagnostic of PSIS-LOO (Vehtari, Gelman and Gabry,
2017) are refitted. Unlike in PSIS-LOO, the importance ratios are not smoothed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from posteriori.analysis.checking import refits
from posteriori.analysis.checking.draws import JointDraws, limit_draw_count
from posteriori.analysis.checking.pointwise import PointwiseLikelihood, build_pointwise_likelihoods, find_distinct_rows
from posteriori.analysis.checking.rows import resolve_observed_name, restore_rows
from posteriori.errors import DataError, InferenceError, PosterioriError
from posteriori.inference.engines.sampling.diagnostics import pareto_shape
from posteriori.inference.posterior.posterior import Posterior
from posteriori.utils.arrays import Array

# Posterior draws for importance-sampling LOO; trades Monte Carlo error against run time.
DRAW_COUNT = 4000
# A row whose Pareto k exceeds this value is refitted (Vehtari, Gelman and Gabry, 2017).
MAX_PARETO_K = 0.7
# Margin added to Pareto k in the error bound, because k is underestimated when a tail is undersampled.
PARETO_K_MARGIN = 0.2
# Minimum effective sample size per draw of a row's importance ratios; detects heavy tails that Pareto k does not.
MIN_RELATIVE_ESS = 0.2
# If a larger fraction of the rows fails the importance-sampling diagnostics, all rows are refitted.
MAX_FAILED_ROW_FRACTION = 0.1
EXACT_LOO_OPERATION_BUDGET = 2e8  # every row is refitted if that takes at most this many scalar operations
# Budget of scalar operations over all refits, which sets the default maximum number of refits.
MAX_REFIT_OPERATIONS = 3e10
# Default maximum number of refits of a sampled posterior, each of which takes as long as the original fit.
MAX_SAMPLED_REFITS = 20
# Number of rows that may always fail the diagnostics, so that outliers in a small data set do not force all refits.
MIN_TOLERATED_FAILURE_COUNT = 2
# Number of lowest-scoring rows reported in `LeaveOneOut.worst`.
WORST_ROW_COUNT = 5
# Monte Carlo standard errors in the 95% error bound of the LOO score.
ERROR_Z_SCORE = 2.5


class LooDifference(NamedTuple):
    """The difference of two LOO scores, with its paired standard error over rows and its numerical `error`."""

    score: float
    standard_error: float
    error: float


@dataclass(frozen=True, repr=False, eq=False)
class LeaveOneOut:
    """The result of leave-one-out cross-validation.

    Arrays have one element per row; variables on different plates are concatenated. A missing row is NaN in
    `pointwise`.
    """

    names: tuple[str, ...]
    pointwise: Array
    counts: Array  # number of occurrences of each row
    pareto_k: Array  # Pareto shape of each row's importance ratios; NaN where they were not computed
    refitted: Array
    error: float  # 95% bound on the numerical error of `score`
    worst: dict[str, float]  # the lowest scores, keyed by row location
    _observed: tuple[Array, ...]

    @property
    def n(self) -> int:
        """The number of observations, including repeated occurrences."""
        return int(self.counts.sum())

    def _sum_with_standard_error(self, values: Array) -> tuple[float, float]:
        """Return the count-weighted sum of per-row `values` and its standard error."""
        counts = self.counts[self.counts > 0]
        values = values[self.counts > 0]
        total = float(counts @ values)
        with np.errstate(all="ignore"):
            return total, float(np.sqrt(counts @ np.square(values - total / self.n) * self.n / (self.n - 1)))

    @property
    def score(self) -> float:
        """The expected log predictive density, which ArviZ calls `elpd_loo`. Higher is better."""
        return self._sum_with_standard_error(self.pointwise)[0]

    @property
    def standard_error(self) -> float:
        """The standard error of `score` over data sets of the same size; NaN for a single row."""
        return self._sum_with_standard_error(self.pointwise)[1]

    def __sub__(self, other: LeaveOneOut) -> LooDifference:
        """Return the paired difference, whose standard error is usually far smaller than that of either score."""
        if not isinstance(other, LeaveOneOut):
            return NotImplemented
        left_data = (self.counts, *self._observed)
        right_data = (other.counts, *other._observed)
        if len(left_data) != len(right_data) or not all(np.array_equal(a, b) for a, b in zip(left_data, right_data)):
            fix = "Fit both models to the same observations, on the same scale and in the same order."
            raise DataError("these scores are of different data, so they cannot be compared", fix=fix)
        with np.errstate(invalid="ignore"):
            return LooDifference(
                *self._sum_with_standard_error(self.pointwise - other.pointwise), self.error + other.error
            )


class _RowScores:
    """The LOO scores and diagnostics of the distinct rows of one pointwise likelihood."""

    def __init__(self, posterior: Posterior, likelihood: PointwiseLikelihood) -> None:
        self.likelihood = likelihood
        self.present_indices = np.flatnonzero(likelihood.counts)
        self.rows, self.inverse_indices = find_distinct_rows(likelihood, posterior.state.data)
        self.counts = np.bincount(self.inverse_indices, likelihood.counts[self.present_indices])
        self.values, self.pareto_k = np.full((2, len(self.rows)), np.nan)
        self.refit_mask = np.ones(len(self.rows), bool)

    def score_by_importance_sampling(self, draws: JointDraws) -> tuple[Array, float]:
        """Score the rows by importance sampling, and mark those that fail the diagnostics for a refit.

        Return each draw's influence on the total score, with shape (draw_count,), and a bound on the bias from the
        unsampled tail of the ratios.
        """
        influence = np.zeros(draws.draw_count)
        tail_bound = 0.0
        for chunk, log_likelihoods in draws.evaluate_in_chunks(self.likelihood.log_likelihood, self.rows):
            min_log_likelihood = log_likelihoods.min(1)
            ratios = np.exp(min_log_likelihood[:, None] - log_likelihoods)
            mean_ratio = ratios.mean(1)
            ratios /= mean_ratio[:, None]
            self.values[chunk] = min_log_likelihood - np.log(mean_ratio)
            self.pareto_k[chunk] = pareto_k = np.array([pareto_shape(row_ratios) for row_ratios in ratios])
            is_reliable = (pareto_k <= MAX_PARETO_K) & (MIN_RELATIVE_ESS * np.square(ratios).mean(1) <= 1)
            self.refit_mask[chunk] = ~is_reliable
            counts = self.counts[chunk][is_reliable]
            pareto_k = (pareto_k[is_reliable] + PARETO_K_MARGIN).clip(0)
            influence += counts @ (ratios[is_reliable] - 1)
            tail_bound += counts @ ((1 / mean_ratio[is_reliable] - 1) * pareto_k / (1 - pareto_k)) / draws.draw_count
        max_failed_count = max(MAX_FAILED_ROW_FRACTION * len(self.rows), MIN_TOLERATED_FAILURE_COUNT)
        if self.refit_mask.sum() > max_failed_count:  # the other rows may have passed by chance
            self.refit_mask[:] = True
            return np.zeros(draws.draw_count), 0.0
        return influence, tail_bound

    def expand_to_rows(self, values: Array, fill_value: Any) -> Array:
        """Map `values` from distinct rows to all rows, with `fill_value` at missing rows."""
        expanded = np.full(len(self.likelihood.counts), fill_value)
        expanded[self.present_indices] = values[self.inverse_indices]
        return expanded


def _choose_refit_policy(
    posterior: Posterior, requested_refits: int | str | None, distinct_row_count: int
) -> tuple[bool, float]:
    """Return whether to refit every row, and the maximum number of refits."""
    if requested_refits == "all":
        return True, math.inf
    if requested_refits is not None:
        if (
            isinstance(requested_refits, bool)
            or not isinstance(requested_refits, Integral)
            or int(requested_refits) < 0
        ):
            raise PosterioriError(f'refits is {requested_refits!r}, but it must be "all" or a nonnegative integer')
        return False, int(requested_refits)
    if posterior.state.points.is_sampled.any():
        return False, MAX_SAMPLED_REFITS
    refit_cost = refits.estimate_refit_cost(posterior)
    return distinct_row_count * refit_cost <= EXACT_LOO_OPERATION_BUDGET, max(
        MAX_REFIT_OPERATIONS // refit_cost, MAX_SAMPLED_REFITS
    )


def compute_loo(posterior: Posterior, data: Any, name: str | None, max_refits: int | str | None) -> LeaveOneOut:
    """Compute the LOO score of the observed variable `name`, or of all observed variables if it is None."""
    names = (
        list(posterior.observed) if name is None and posterior.observed else [resolve_observed_name(posterior, name)]
    )
    posterior = restore_rows(posterior, data, "post.loo(data)")
    with np.errstate(all="ignore"):
        row_scores = [_RowScores(posterior, likelihood) for likelihood in build_pointwise_likelihoods(posterior, names)]
        if not (distinct_row_count := sum(len(scores.rows) for scores in row_scores)):
            raise DataError(f"every value of {', '.join(names)} is missing, so there is nothing to leave out")
        is_exact, refit_limit = _choose_refit_policy(posterior, max_refits, distinct_row_count)
        error = (
            0.0
            if is_exact
            else _run_importance_sampling(
                posterior, [scores for scores in row_scores if not scores.likelihood.can_restrict_support]
            )
        )
        if (refit_count := sum(int(scores.refit_mask.sum()) for scores in row_scores)) > refit_limit:
            first_failed = next(scores for scores in row_scores if scores.refit_mask.any())
            location = refits.format_row_location(
                posterior, first_failed.likelihood, int(first_failed.rows[first_failed.refit_mask].min())
            )
            raise InferenceError(
                f"{refit_count:,} of the rows, such as {location}, are too influential for importance sampling "
                f"and need a refit each, and the limit is {refit_limit:,.0f}",
                fix=f"Allow them with refits={refit_count}; each takes about as long as the fit did.",
            )
        for scores in row_scores:
            scores.values[scores.refit_mask], errors = refits.score_rows_by_refitting(
                posterior, scores.likelihood, scores.rows[scores.refit_mask]
            )
            error += float(scores.counts[scores.refit_mask] @ errors)
    lowest_scores = [
        (scores.values[index], scores.likelihood, scores.rows[index])
        for scores in row_scores
        for index in scores.values.argsort()[:WORST_ROW_COUNT]
    ]
    return LeaveOneOut(
        tuple(names),
        np.concatenate([scores.expand_to_rows(scores.values, np.nan) for scores in row_scores]),
        np.concatenate([scores.likelihood.counts for scores in row_scores]),
        np.concatenate([scores.expand_to_rows(scores.pareto_k, np.nan) for scores in row_scores]),
        np.concatenate([scores.expand_to_rows(scores.refit_mask, False) for scores in row_scores]),
        error,
        {
            refits.format_row_location(posterior, likelihood, int(row)): float(score)
            for score, likelihood, row in sorted(lowest_scores, key=lambda item: item[0])[:WORST_ROW_COUNT]
        },
        tuple(_normalize_missing_values(posterior.binding.columns[name].copy_values()) for name in sorted(names)),
    )


def _normalize_missing_values(values: Array) -> Array:
    """Convert observed values so that `np.array_equal` treats missing values as equal."""
    return values.astype(str) if values.dtype == object else np.nan_to_num(values, nan=np.inf)


def _run_importance_sampling(posterior: Posterior, row_scores: list[_RowScores]) -> float:
    """Score `row_scores` from one shared set of draws, and return the error bound of their total."""
    if not row_scores:
        return 0.0
    state = posterior.state
    draws = JointDraws(
        state, [scores.likelihood.log_likelihood for scores in row_scores], limit_draw_count(state, DRAW_COUNT)
    )
    influences, tail_bounds = zip(*(scores.score_by_importance_sampling(draws) for scores in row_scores))
    return float(
        np.sum(influences, 0).std() * (ERROR_Z_SCORE / math.sqrt(draws.draw_count) + state.points.error_bound[0])
        + sum(tail_bounds)
    )
