"""The critical value of a Neyman-Pearson test: the posterior log odds above which the null hypothesis is rejected."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from posteriori.analysis.decisions.data_expectation import ERROR_BOUND_STANDARD_ERRORS
from posteriori.numerics import root_finding
from posteriori.utils.arrays import Array

# Finite substitute for infinite log odds; its exponential is beyond the range of float64.
MAX_LOG_ODDS = 800.0
UNDERFLOW_LOG_ODDS = 600.0  # log odds beyond which a probability is close to underflow


class CriticalValue(NamedTuple):
    """A rejection threshold on the log odds. Log odds within `tie_tolerance` of it are tied, and are accepted.

    If a whole interval of a scalar statistic is tied, all subsets of equal size have the same power. Tied data are
    then rejected where `tie_break_sign` times the statistic exceeds `tie_break_threshold`.
    """

    log_odds: float
    tie_tolerance: float
    tie_break_sign: float = 0.0
    tie_break_threshold: float = 0.0
    false_alarm_error: float = 0.0  # the Monte Carlo error of the false-alarm rate, if the threshold was simulated

    def is_rejected(self, datasets: Array, log_odds: Array) -> Array:
        excess = log_odds - self.log_odds
        return (excess > self.tie_tolerance) | (
            (excess >= -self.tie_tolerance) & (self.tie_break_sign * datasets[:, 0] > self.tie_break_threshold)
        )


def compute_log_odds(probabilities: Array) -> Array:
    """Return the clipped log odds of the second hypothesis, from `probabilities` of shape (dataset_count, 2)."""
    return np.asarray(np.log(probabilities[:, 1]) - np.log(probabilities[:, 0])).clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)


def compress_log_odds(log_odds: Array) -> Array:
    """Map log odds of any magnitude monotonically to within MAX_LOG_ODDS, changing only those that would underflow."""
    magnitude = np.abs(log_odds)
    return np.where(
        magnitude > UNDERFLOW_LOG_ODDS,
        np.sign(log_odds) * (UNDERFLOW_LOG_ODDS + 5 * np.log(magnitude / UNDERFLOW_LOG_ODDS)),
        log_odds,
    ).clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)


def compute_exceedance_rates(log_odds: Array, masses: Array, tie_tolerance: float) -> tuple[Array, Array]:
    """Return the distinct log odds in decreasing order, and the fraction of each column of `masses` above each.

    The fractions have one extra row, of ones, for a threshold below all the log odds.
    """
    order = np.argsort(-log_odds, kind="stable")
    starts = np.flatnonzero(np.diff(log_odds[order], prepend=np.inf) < -tie_tolerance)
    cumulative_masses = np.vstack([0 * masses[:1], np.cumsum(masses[order], axis=0)])
    return log_odds[order][starts], cumulative_masses[np.append(starts, len(log_odds))] / cumulative_masses[-1]


# Factor that widens the tie tolerance on the log odds, so that rounding error does not separate equal values.
TIE_TOLERANCE_FACTOR = 64
# Relative amount by which a false-alarm rate may exceed the requested one; allows for rounding error.
FALSE_ALARM_RTOL = 1e-12
# Number of distinct log odds on each side of the empirical critical value that set the root search's initial scale.
SCALE_NEIGHBOR_COUNT = 8
# Lower bound, in log odds, that keeps the initial scale of the root search for the critical value positive.
MIN_SEARCH_SCALE = 1e-3
# Minimum number of data sets tied at the critical value that indicates an interval of constant log odds.
MIN_TIED_COUNT = 4
Z_SCORE_ATOL = 1e-8  # the accuracy of the false-alarm rate, on the scale of its normal quantile


class CriticalValueSearch:
    """The search for the most powerful test whose false-alarm rate is at most `false_alarm`, from weighted data
    sets.
    """

    def __init__(
        self,
        datasets: Array,
        weights: Array,
        probabilities: Array,
        log_odds: Array,
        false_alarm: float,
        tie_tolerance: float,
    ) -> None:
        self._statistics = datasets[:, 0]
        self._log_odds = log_odds
        self._false_alarm = false_alarm
        self._tie_tolerance = tie_tolerance
        self._null_weights = weights * probabilities[:, 0] / (weights @ probabilities[:, 0])
        distinct_log_odds, exceedance_rates = compute_exceedance_rates(
            self._log_odds, self._null_weights[:, None], TIE_TOLERANCE_FACTOR * tie_tolerance
        )
        index = min(
            int(np.searchsorted(exceedance_rates[:, 0], false_alarm * (1 + FALSE_ALARM_RTOL), "right")) - 1,
            len(distinct_log_odds) - 1,
        )
        self.empirical_value = CriticalValue(float(distinct_log_odds[index]), TIE_TOLERANCE_FACTOR * tie_tolerance)
        self._search_scale = max(
            float(
                distinct_log_odds[max(index - SCALE_NEIGHBOR_COUNT, 0)]
                - distinct_log_odds[min(index + SCALE_NEIGHBOR_COUNT, len(distinct_log_odds) - 1)]
            ),
            MIN_SEARCH_SCALE,
        )

    def add_simulation_error(self) -> CriticalValue:
        """Return the empirical critical value with the Monte Carlo error of its false-alarm rate."""
        deviations = self._null_weights * ((self._log_odds > self.empirical_value.log_odds) - self._false_alarm)
        return self.empirical_value._replace(
            false_alarm_error=ERROR_BOUND_STANDARD_ERRORS * float(np.sqrt(deviations @ deviations))
            + self._null_weights.max()
        )

    def refine_critical_value(
        self, compute_size: Callable[[CriticalValue], float], has_scalar_statistic: bool
    ) -> CriticalValue:
        """Refine the empirical value for continuous data, by root finding on the false-alarm rate `compute_size`."""
        start = self.empirical_value
        is_tied = np.abs(self._log_odds - start.log_odds) <= start.tie_tolerance
        if is_tied.sum() < MIN_TIED_COUNT or not compute_size(start) <= self._false_alarm < compute_size(
            start._replace(tie_tolerance=-start.tie_tolerance)
        ):
            log_odds = self._solve_threshold(
                lambda threshold: compute_size(CriticalValue(threshold, self._tie_tolerance)),
                start.log_odds,
                self._search_scale,
            )
            return CriticalValue(log_odds, self._tie_tolerance)
        if not has_scalar_statistic or start.log_odds == -MAX_LOG_ODDS:
            return start
        tied_statistics = self._statistics[is_tied]
        other_statistics = self._statistics[~is_tied]
        concordance = np.sign(other_statistics - np.median(tied_statistics)) @ np.sign(
            self._log_odds[~is_tied] - start.log_odds
        )
        sign = -1.0 if concordance < 0 else 1.0  # makes the rejected ties adjacent to the data with higher odds
        order = np.argsort(-sign * tied_statistics)
        cumulative_size = self._null_weights[self._log_odds > start.log_odds + start.tie_tolerance].sum() + np.cumsum(
            self._null_weights[is_tied][order]
        )
        thresholds = (
            sign
            * tied_statistics[order][
                np.searchsorted(cumulative_size, self._false_alarm * np.array([1, 1.5])).clip(
                    max=len(tied_statistics) - 1
                )
            ]
        )
        search_scale = thresholds[0] - thresholds[1] or float(np.ptp(tied_statistics)) / 10
        tie_break_threshold = self._solve_threshold(
            lambda threshold: compute_size(start._replace(tie_break_sign=sign, tie_break_threshold=threshold)),
            thresholds[0],
            search_scale,
        )
        return start._replace(tie_break_sign=sign, tie_break_threshold=tie_break_threshold)

    def _solve_threshold(self, compute_size: Callable[[float], float], start: float, search_scale: float) -> float:
        """Return the threshold at which the decreasing function `compute_size` equals the false-alarm rate."""
        false_alarm = np.array([self._false_alarm])
        center = start + search_scale * root_finding.approximate_z_score(false_alarm)

        def compute_tail(threshold: Array) -> Array:
            return np.array([compute_size(float(threshold[0]))])

        return float(
            root_finding.solve_quantile(
                compute_tail,
                false_alarm,
                True,
                center,
                np.array([search_scale]),
                False,
                lambda: np.array([Z_SCORE_ATOL]),
            )[0]
        )
