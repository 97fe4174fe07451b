"""The sample space of the data: coordinates for continuous elements, and enumeration of discrete ones."""

from __future__ import annotations

import math
from itertools import combinations_with_replacement

import numpy as np

from posteriori.analysis.decisions.experiment import SamplingModel
from posteriori.compiler.graph.analysis import varies_continuously
from posteriori.compiler.graph.node import Bounds
from posteriori.utils.arrays import Array

PILOT_DRAW_COUNT = 512  # prior predictive draws that locate the bulk of the data
# Offsets of the trial points in the tails beyond the pilot draws, in units of the scale of those draws.
_TAIL_OFFSETS = np.array([1.0, 2.5, 6.0, 15.0, 40.0, 150.0, 1e3])
# Upper bound on the argument of `exp`, just below float64 overflow.
MAX_EXP_ARGUMENT = 700
# Lower bound on the scale of the pilot draws, which keeps the trial points distinct when the draws coincide.
MIN_BULK_SCALE = 1e-9
# Magnitude of the unconstrained data coordinate at which the quadrature truncates the tails.
COORDINATE_LIMIT = 45
# Magnitude at which the unconstrained coordinate of bounded data is truncated if the posteriors are multivariate,
# because those are expensive near a bound.
EXPENSIVE_COORDINATE_LIMIT = 20


class DataAxis:
    """An unconstrained coordinate for one continuous element, with `trial_points` that initialize the quadrature.

    The transform is arcsinh, log or logit, for 0, 1 or 2 finite bounds, so that the tails of a density decay quickly.
    """

    def __init__(self, support: Bounds, draws: Array, is_expensive: bool) -> None:
        self.lower, self.upper = support
        lower_quartile, self._center, upper_quartile = np.quantile(draws, [0.25, 0.5, 0.75])
        self._scale = 2 * (upper_quartile - lower_quartile) or 1.0
        bulk_points = self.to_coordinate(np.quantile(draws, np.linspace(0.004, 0.996, 7))).clip(
            -MAX_EXP_ARGUMENT, MAX_EXP_ARGUMENT
        )
        bulk_scale = max(bulk_points[-2] - bulk_points[1], MIN_BULK_SCALE) / 2
        # Where the distance to a bound is below rounding error, a multivariate posterior needs millions of points.
        limits = np.array([-1.0, 1.0]) * (
            EXPENSIVE_COORDINATE_LIMIT if is_expensive and self._finite_bound_count else COORDINATE_LIMIT
        ) + (bulk_points[[0, -1]] if self._finite_bound_count == 1 else 0.0)
        tail_points = [bulk_points[0] - bulk_scale * _TAIL_OFFSETS, bulk_points[-1] + bulk_scale * _TAIL_OFFSETS]
        self.trial_points = np.unique(np.concatenate([bulk_points, *tail_points, limits]).clip(*limits))

    @property
    def _finite_bound_count(self) -> int:
        return math.isfinite(self.lower) + math.isfinite(self.upper)

    def to_coordinate(self, x: Array) -> Array:
        if not self._finite_bound_count:
            return np.arcsinh((x - self._center) / self._scale)
        log_lower_gap, log_upper_gap = (
            np.log(gap) if np.isfinite(gap).all() else 0.0 for gap in (x - self.lower, self.upper - x)
        )
        return np.asarray(log_lower_gap - log_upper_gap)

    def from_coordinate(self, u: Array) -> tuple[Array, Array]:
        """Return the data value at the coordinate `u`, and the absolute value of its derivative."""
        if not self._finite_bound_count:
            return self._center + self._scale * np.sinh(u), self._scale * np.cosh(u)
        if self._finite_bound_count == 1:
            gap = np.exp(u if math.isfinite(self.lower) else -u)
            return self.lower + gap if math.isfinite(self.lower) else self.upper - gap, gap
        width = self.upper - self.lower
        fraction = 1 / (1 + np.exp(np.abs(u)))
        return np.where(u < 0, self.lower + width * fraction, self.upper - width * fraction), width * fraction * (
            1 - fraction
        )


# Maximum number of data values over all pilot draws; bounds memory.
MAX_PILOT_ELEMENTS = 2_000_000
# Minimum number of pilot draws, enough for approximate quantiles of the data.
MIN_PILOT_DRAW_COUNT = 16
# Number of draws used to find the noninteger values of discrete data, at the first expansion level.
SUPPORT_DRAW_COUNT = 2000
# A discrete support that spans more integers than this is truncated around the pilot draws.
MAX_UNTRUNCATED_WIDTH = 5000
# Maximum number of rows for which data sets are enumerated as multisets; bounds the run time of a Python loop.
MAX_MULTISET_ROWS = 1000
# Maximum number of enumerated multisets times rows; bounds the run time of a Python loop.
MAX_MULTISET_ELEMENTS = 5e6


class SampleSpace:
    """The elements of one data set, divided into continuous and discrete ones, with pilot draws."""

    def __init__(self, sampling_model: SamplingModel) -> None:
        self.sampling_model = sampling_model
        self.pilot_draws = sampling_model.simulate_datasets(
            max(min(PILOT_DRAW_COUNT, MAX_PILOT_ELEMENTS // sampling_model.dataset_size), MIN_PILOT_DRAW_COUNT)
        )[0]
        continuous_nodes = frozenset(
            variable.node
            for variable in sampling_model.prior_translator.variables
            if not variable.distribution.is_discrete
        )
        self._variable_indices = np.repeat(np.arange(len(sampling_model.data_nodes)), np.diff(sampling_model.offsets))
        self._supports = [sampling_model.compute_bounds(node) for node in sampling_model.data_nodes]
        is_continuous = np.array([varies_continuously(node, continuous_nodes) for node in sampling_model.data_nodes])[
            self._variable_indices
        ]
        self.continuous_indices = np.flatnonzero(is_continuous)
        self.discrete_indices = np.flatnonzero(~is_continuous)

    def build_axis(self, element_index: int) -> DataAxis:
        return DataAxis(
            self._supports[self._variable_indices[element_index]],
            self.pilot_draws[:, element_index],
            self.sampling_model.dimension > 1,
        )

    def _enumerate_values(self, element_index: int, expansion_level: int, max_count: int) -> Array | None:
        """Return the values of a discrete element, or None if there are more than `max_count`.

        A wide support is truncated around the pilot draws, and noninteger values are found by simulation. Both cover
        more as `expansion_level` grows.
        """
        low, high = self._supports[self._variable_indices[element_index]]
        draws = self.pilot_draws[:, element_index]
        if (draws % 1).any():
            return np.unique(
                self.sampling_model.simulate_datasets(SUPPORT_DRAW_COUNT * 4 ** min(expansion_level, 3), 1)[0][
                    :, element_index
                ]
            )
        if high - low > min(max_count, MAX_UNTRUNCATED_WIDTH):
            lower_quantile, upper_quantile = np.quantile(draws, [0.02, 0.98])
            margin = (upper_quantile - lower_quantile + 8) * 4.0**expansion_level
            low = max(low, lower_quantile - margin)
            high = min(high, upper_quantile + margin)
        return np.arange(math.ceil(low), math.floor(high) + 1.0) if high - low < max_count else None

    def enumerate_datasets(
        self, expansion_level: int, max_count: int, is_order_invariant: bool
    ) -> tuple[Array, Array] | None:
        """Return data sets that cover the discrete elements, and their multiplicities; None if they exceed `max_count`.

        If the order of the rows is irrelevant, each multiset appears once, with its multinomial coefficient.
        """
        sampling_model = self.sampling_model
        row_count = self.sampling_model.experiment.row_count
        if (
            is_order_invariant
            and sampling_model.is_exchangeable
            and sampling_model.dataset_size == row_count
            and len(self.discrete_indices)
        ):
            values = self._enumerate_values(0, expansion_level, max_count)
            if (
                values is None
                or row_count > MAX_MULTISET_ROWS
                or math.comb(row_count + len(values) - 1, row_count) > min(max_count, MAX_MULTISET_ELEMENTS / row_count)
            ):
                return None
            multisets = np.array(list(combinations_with_replacement(range(len(values)), row_count)))
            log_factorials = np.append(0.0, np.cumsum(np.log(np.arange(1, row_count + 1))))
            log_tie_permutations = sum(log_factorials[(multisets == k).sum(1)] for k in range(len(values)))
            return values[multisets], np.exp(log_factorials[-1] - log_tie_permutations)
        value_lists: list[Array] = []
        for element_index in self.discrete_indices.tolist():
            values = self._enumerate_values(element_index, expansion_level, max_count)
            if values is None or math.prod(map(len, value_lists)) * len(values) > max_count:
                return None
            value_lists.append(values)
        datasets = np.zeros((math.prod(map(len, value_lists)), sampling_model.dataset_size))
        for element_index, grid in zip(self.discrete_indices.tolist(), np.meshgrid(*value_lists, indexing="ij")):
            datasets[:, element_index] = grid.ravel()
        return datasets, np.ones(len(datasets))
