"""The marginal posterior of one scalar, or of one scalar for each row of a plate.

Results have shape (row_count, batch_size), with a leading axis for the arguments of methods such as `pdf`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from posteriori.compiler.graph.analysis import extract_affine_form, is_integer_valued, varies_continuously
from posteriori.compiler.graph.elementwise import absolute, less, less_equal
from posteriori.compiler.graph.node import Node, constant, make_data_leaf, walk_graph
from posteriori.compiler.graph.plates import is_element_plate
from posteriori.distributions import Distribution, Normal
from posteriori.distributions.mixture import Mixture
from posteriori.errors import InferenceError
from posteriori.inference.engines.registry import QUADRATURE
from posteriori.inference.queries import rare_events
from posteriori.inference.queries.canonical_query import canonicalize_query
from posteriori.inference.queries.conditional_moments import derive_conditional_moments
from posteriori.inference.queries.estimate import DIRECT_SAMPLING, Estimate, combine_methods, is_sampling_method
from posteriori.inference.queries.integrand import THRESHOLD
from posteriori.inference.queries.moments import compute_element_moments, compute_moments, compute_unchecked_moments
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.inference.queries.rewrites import SimplifiedQuery, is_standard_normal, select_row
from posteriori.inference.queries.simplification import simplify_query
from posteriori.inference.queries.tilted_moments import Moments
from posteriori.inference.target.unconstrained import MAX_SCALARIZED_ELEMENTS
from posteriori.modeling.problem.conditions import cast_to_indicator
from posteriori.modeling.problem.problem import ZERO
from posteriori.numerics.segments import EPSILON, zero_nonfinite
from posteriori.utils.arrays import Array
from posteriori.utils.lazy_import import LazyModule

if TYPE_CHECKING:
    from posteriori.inference.queries import density_interpolant, finite_difference_density, probabilities
else:
    finite_difference_density = LazyModule("posteriori.inference.queries.finite_difference_density")
    probabilities = LazyModule("posteriori.inference.queries.probabilities")
    density_interpolant = LazyModule("posteriori.inference.queries.density_interpolant")

# The error bound, in posterior sds, above which a result is treated as a Monte Carlo estimate.
MAX_DETERMINISTIC_ERROR = 1e-3
# The smallest tail probability taken from the density interpolant, which lacks relative accuracy in the far tails.
MIN_INTERPOLATED_PROBABILITY = 2e-4
# The smallest density, in units of 1 / scale, taken from the interpolant, which lacks relative accuracy below it.
MIN_INTERPOLATED_DENSITY = 1e-3
# The ratio of the relative error of an interpolated density to the error bound of its integrals, which is smaller
# because integration averages the oscillating interpolation error.
INTERPOLATED_DENSITY_ERROR_RATIO = 10
# The largest sampled probability for which the threshold is checked against the rounding error of the expression.
MAX_ROUNDING_PROBABILITY = 1e-6
# The number of resampled points for an approximate cdf that is only plotted.
PLOT_POINT_COUNT = 400
# The maximum batch size when rows are computed as batch elements, which limits memory use.
MAX_ROW_BLOCK_BATCH_SIZE = 256
# The memory budget, in array elements, for the points of a block of rows and for the draws of a scale estimate.
MAX_WORKING_ELEMENTS = 1_000_000
# The minimum number of draws for a scale estimate, which takes precedence over `MAX_WORKING_ELEMENTS`.
MIN_SCALE_DRAW_COUNT = 16
# The maximum number of draws for a scale estimate, which only initializes searches and so needs little accuracy.
MAX_SCALE_DRAW_COUNT = 256
# The lower bound on the fallback scale estimate, which keeps it positive if all draws are zero.
MIN_FALLBACK_SCALE = 1e-3
# The relative rounding error of a posterior mean.
MEAN_ROUNDING_RTOL = 4 * EPSILON
# The relative tolerance for comparing discrete values, so that 0.1 + 0.2 compares equal to 0.3.
DISCRETE_VALUE_RTOL = 1e-13
# A finite substitute for infinity, to which a relative tolerance cannot be applied.
LARGE_FINITE_VALUE = 1e308

# "true" is the event that the expression, a condition, holds. The others compare the expression with a threshold.
EventKind = Literal["true", "less_equal", "greater", "equal"]
_ROW_INDEX = make_data_leaf(("row",), bounds=(0.0, math.inf))


class ScalarMarginal:
    """The marginal of `node`, which error messages call `text`. Its `shape` is (row_count, batch_size)."""

    def __init__(self, state: PosteriorState, node: Node, text: str) -> None:
        node = canonicalize_query(node, state.eliminated_variables, state.data) if node.args else node
        self.state, self.node, self.text = state, node, text
        self.shape = (state.data.plate_lengths[node.plate] if node.plate else 1, state.batch_size)
        self._row_blocks: dict[tuple[int, int], ScalarMarginal] = {}
        # The elements of a short vector can be separate variables.
        self._is_short_vector = is_element_plate(node.plate) and self.shape[0] <= MAX_SCALARIZED_ELEMENTS
        self.error_bound = state.points.error_bound  # the maximum over all points used for probabilities so far

    def select_rows(self, start: int, stop: int) -> ScalarMarginal:
        """Return rows `start` to `stop` as batch elements, so that each row can be integrated with separate points."""
        if not self.node.plate:
            return self
        if (start, stop) not in self._row_blocks:
            if stop - start == 1 and self.state.points.is_sampled.any():  # one row can reuse the refined samples
                state, row_index = self.state, constant(start)
            else:
                state, row_index = (
                    self.state.tile_batch(stop - start),
                    constant(start) if self._is_short_vector else _ROW_INDEX,
                )
                state.data.bind_value(
                    _ROW_INDEX, np.repeat(np.arange(start, stop, 1.0), self.state.batch_size)[None, None]
                )
            node = self.state.get_or_build(
                ("row", self.node, row_index), lambda: select_row(self.state.rewrite_nodes([self.node])[0], row_index)
            )
            self._row_blocks[start, stop] = ScalarMarginal(state, node, self.text)
        return self._row_blocks[start, stop]

    def _iterate_row_blocks(self, row_mask: ArrayLike, was_attempted: bool) -> Iterator[tuple[slice, ScalarMarginal]]:
        """Yield blocks of rows that cover `row_mask`, and collect the error bound and failures of each after its use.

        Rows for which sampled points have failed are yielded singly, since each row of a block would be sampled again.
        """
        point_count = sum(block.weights.size for block in self.state.points.point_blocks)
        use_single_rows = self._is_short_vector or (was_attempted and self.state.points.is_sampled.any())
        block_size = (
            1
            if use_single_rows
            else max(
                min(MAX_ROW_BLOCK_BATCH_SIZE // self.state.batch_size, MAX_WORKING_ELEMENTS // max(point_count, 1)), 1
            )
        )
        for start in np.unique(np.flatnonzero(row_mask) // block_size * block_size).tolist():
            stop = min(start + block_size, self.shape[0])
            yield slice(start, stop), (block := self.select_rows(start, stop))
            self.error_bound = np.fmax(self.error_bound, block.error_bound.reshape(-1, self.state.batch_size).max(0))
            for batch_index, error in (block.state.failures or {}).items():
                self.state.record_error(batch_index % self.state.batch_size, error)

    @cached_property
    def simplified_query(self) -> SimplifiedQuery:
        return self.state.get_or_build(
            ("simplified_query", self.node),
            lambda: simplify_query(self.state.rewrite_nodes([self.node]), self.state.eliminated_variables),
        )

    @cached_property
    def is_discrete(self) -> bool:
        return not varies_continuously(self.state.rewrite_nodes([self.node])[0], self.state.continuous_nodes)

    @property
    def has_atoms(self) -> bool:
        """Whether an expression that is not discrete may have point masses."""
        roots, variables = self.simplified_query
        atomless_nodes = self.state.continuous_nodes | {
            variable.node
            for variable in variables
            if not variable.distribution.is_discrete and not variable.distribution.has_atoms
        }
        return not roots[0].placeholders <= atomless_nodes or any(
            term.traits.has_flat_regions and term.placeholders for term in walk_graph([self.node])
        )

    @cached_property
    def is_integer(self) -> bool:
        """Whether the expression takes only integer values."""
        variables = (*self.state.unconstrained.problem.variables, *self.simplified_query.eliminated_variables)
        integer_nodes = {
            variable.node
            for variable in variables
            if variable.distribution.is_discrete and not isinstance(variable.distribution, Mixture)
        }
        return is_integer_valued(self.simplified_query.roots[0], integer_nodes)

    @cached_property
    def moments(self) -> Moments:
        """The mean, the variance and their error bound. Rows that fail together are computed separately."""
        if element_moments := compute_element_moments(self.state, self.node):
            return element_moments
        joint_moments = compute_moments(self.state, self.node, self.text)
        moments = joint_moments or Moments(*np.full((3, *self.shape), np.nan))
        if self.node.plate:
            for rows, block in self._iterate_row_blocks(
                (np.isnan(moments.error) & self.state.valid_mask).any(1), bool(joint_moments)
            ):
                for field, block_field in zip(moments, block.moments):
                    field[rows] = block_field.reshape(-1, self.state.batch_size)
        elif (moments.error > MAX_DETERMINISTIC_ERROR).any():
            return rare_events.correct_for_rare_events(
                self.state, self.node, self.text, moments, self._compute_condition_probability
            )
        return moments

    @property
    def error(self) -> Array:
        """The error bound of the mean and the sd, in sds, including floating-point rounding."""
        return np.fmax(np.fmax(self.moments.error, self.state.points.error_bound), self.rounding_error)

    @cached_property
    def _moment_method(self) -> str:
        points, error = self.state.points, self.moments.error
        if (error > np.fmax(points.error_bound, MAX_DETERMINISTIC_ERROR)).any():
            return combine_methods(points.method, DIRECT_SAMPLING)
        return combine_methods(points.method, QUADRATURE.name) if (error > points.error_bound).any() else points.method

    def estimate_mean(self) -> Estimate:
        """Return the mean. If there is no sd, the error of `moments` is relative to a robust scale."""
        mean, variance, error = self.moments[:3]
        scale = np.sqrt(variance)
        if (np.isinf(scale) & np.isfinite(mean)).any():
            scale = np.where(np.isinf(scale), 2 * self.location_scale[1], scale)
        errors = zero_nonfinite(error * scale) + MEAN_ROUNDING_RTOL * zero_nonfinite(np.abs(mean))
        return Estimate(mean, errors, self._moment_method)

    def estimate_sd(self) -> Estimate:
        mean, variance, error = self.moments[:3]
        sd = np.sqrt(variance)
        return Estimate(
            sd, zero_nonfinite(error * sd + MEAN_ROUNDING_RTOL * np.abs(mean) * (sd > 0)), self._moment_method
        )

    def estimate_variance(self) -> Estimate:
        sd, error, method = self.estimate_sd()
        return Estimate(self.moments.variance, zero_nonfinite(error * (2 * sd + error)), method)

    @property
    def rounding_error(self) -> Array:
        """The floating-point resolution of the mean, in sds."""
        mean, variance = compute_unchecked_moments(self.state, self.node)
        return np.where(variance > 0, MEAN_ROUNDING_RTOL * np.abs(mean) / np.sqrt(variance), 0.0)

    # Probabilities and densities

    def _sum_integrals(
        self,
        integrals: list[probabilities.RegionIntegral],
        x: Array,
        evaluate_block: Callable[[ScalarMarginal, Array], Estimate],
        **options: bool,
    ) -> Estimate:
        """Sum `integrals` at the thresholds `x`, and call `evaluate_block` for rows that need separate points."""
        x = np.broadcast_to(x, (len(x), *self.shape))
        values, errors, method = Estimate.from_exact(np.where(np.isnan(x), np.nan, 0.0))
        is_unresolved = np.zeros(x.shape, bool)
        for integral in integrals:
            if not integral.is_rowwise:
                is_unresolved = ~np.isnan(x)
                continue
            term, is_term_unresolved, error_bound = probabilities.evaluate_integral(
                self.state, integral, x, self.text, **options
            )
            values, errors, method = values + term.value, errors + term.error, combine_methods(method, term.method)
            is_unresolved |= is_term_unresolved
            self.error_bound = np.fmax(self.error_bound, error_bound)
        was_attempted = all(integral.is_rowwise for integral in integrals)
        for rows, block in self._iterate_row_blocks(is_unresolved.any((0, 2)), was_attempted):
            term = evaluate_block(block, np.where(is_unresolved, x, np.nan)[:, rows].reshape(len(x), 1, -1))
            method = combine_methods(method, term.method)
            for field, block_field in ((values, term.value), (errors, term.error)):
                block_field = block_field.reshape(len(x), -1, self.state.batch_size)
                field[:, rows] = np.where(is_unresolved[:, rows], block_field, field[:, rows])
        return Estimate(values, errors, method)

    def _get_event_integrals(self, kind: EventKind) -> list[probabilities.RegionIntegral]:
        """Return the cached integrals whose sum is the probability of the event."""

        def build_integrals() -> list[probabilities.RegionIntegral]:
            x, threshold = self.node, THRESHOLD
            tolerance = DISCRETE_VALUE_RTOL * absolute(threshold) if self.is_discrete else ZERO
            events = {
                "true": cast_to_indicator(x),
                "less_equal": less_equal(x, threshold + tolerance),
                "greater": less(threshold + tolerance, x),
            }
            return probabilities.build_event_integrals(
                self.state,
                events.get(kind) or less_equal(threshold - tolerance, x) * less_equal(x, threshold + tolerance),
            )

        return self.state.get_or_build((kind, self.node), build_integrals)

    def estimate_event(self, kind: EventKind, x: Array, approximate: bool = False, with_error: bool = True) -> Estimate:
        """Integrate the probability of an event at the thresholds `x`. The options are those of `evaluate_integral`."""

        def evaluate_block(block: ScalarMarginal, block_x: Array) -> Estimate:
            if kind in ("greater", "less_equal"):
                return block.estimate_tail(block_x, kind == "greater", approximate, with_error)
            return block.estimate_event(kind, block_x, approximate, with_error)

        estimate = self._sum_integrals(
            self._get_event_integrals(kind), x, evaluate_block, approximate=approximate, with_error=with_error
        )
        # A sampled value of this size is the frequency with which the difference in the expression rounds to zero.
        may_be_rounding_error = estimate.value <= (
            MAX_ROUNDING_PROBABILITY if is_sampling_method(estimate.method) else 0
        )
        if not approximate and may_be_rounding_error.any():
            self._check_threshold_resolution(kind, np.where(may_be_rounding_error, x, np.nan))
        return estimate._replace(value=estimate.value.clip(0, 1))

    def _check_threshold_resolution(self, kind: EventKind, x: Array) -> None:
        """Record an error where a threshold in `x` is below the rounding error and there is mass at that scale."""
        from posteriori.inference.queries.threshold_resolution import check_threshold_resolution

        quantity, upper = self, kind == "greater"
        if kind == "true" and self.node.op in ("less", "less_equal"):
            upper = self.node.args[0].scalar_value is not None
            threshold, operand = self.node.args if upper else self.node.args[::-1]
            if threshold.scalar_value is None:
                return
            quantity, x = ScalarMarginal(self.state, operand, self.text), x + threshold.scalar_value
        elif kind not in ("greater", "less_equal"):
            return
        check_threshold_resolution(
            self.state, quantity.node, self.text, x, upper, lambda x: quantity.tail_probability(x, upper)
        )

    def approximate_cdf(self, x: Array) -> Array:
        """Return the cdf with an error of about 0.01, for plots."""
        points = self.state.points
        should_resample = (
            sum(block.weights.size for block in points.point_blocks) > 2 * PLOT_POINT_COUNT * points.batch_size
        )
        if should_resample and self.simplified_query.eliminated_variables:
            integrals, resampled = self._get_event_integrals("less_equal"), points.resample_points(PLOT_POINT_COUNT)
            if integrals and all(
                integral.is_rowwise and not integral.eliminated_variables and not integral.constraints
                for integral in integrals
            ):
                return np.sum(
                    [
                        integral.average_over_points(resampled, self.state, x, with_error=False)[0]
                        for integral in integrals
                    ],
                    0,
                )
        return self.tail_probability(x, False, approximate=True)

    @cached_property
    def cdf_method(self) -> str:
        """The method that computes the cdf in the bulk of the distribution. Finding it also updates `error_bound`."""
        return self.estimate_tail(self.location_scale[0][None], False, approximate=True, with_error=False).method

    def estimate_probability(self, approximate: bool = False) -> Estimate:
        """Return the probability that the expression, a condition, is true."""
        values, errors, method = self.estimate_event("true", np.zeros((1, 1, 1)), approximate, not approximate)
        return Estimate(values[0], errors[0], method)

    def _compute_condition_probability(self, condition: Node, approximate: bool = False) -> Array:
        return ScalarMarginal(self.state, condition, self.text).estimate_probability(approximate).value

    def check_domain(self) -> None:
        """Record an error if the expression is undefined with non-negligible probability."""
        conditions = self.state.get_or_build(
            ("domain_violations", self.node), lambda: rare_events.find_domain_violations(self.node)
        )
        rare_events.check_domain_violations(
            self.state, conditions, self.text, partial(self._compute_condition_probability, approximate=True)
        )

    def estimate_pmf(self, x: Array, approximate: bool = False, with_error: bool = True) -> Estimate:
        if not self.is_discrete and not self.has_atoms:
            return Estimate.from_exact(np.where(np.isnan(x), np.nan, np.zeros(self.shape)))
        return self.estimate_event("equal", np.where(np.isinf(x), LARGE_FINITE_VALUE, x), approximate, with_error)

    def pmf(self, x: Array, approximate: bool = False) -> Array:
        return self.estimate_pmf(x, approximate, with_error=False).value

    def estimate_tail(self, x: Array, upper: bool, approximate: bool = False, with_error: bool = True) -> Estimate:
        """Return the survival function at `x` if `upper`, and otherwise the cdf. NaN arguments are skipped."""
        x = np.broadcast_to(x, (len(x), *self.shape))
        lower_bound, upper_bound = self.node.bounds
        is_above, is_below = (x > upper_bound) | (x == np.inf), (x < lower_bound) | (x == -np.inf)
        # A discrete value is compared with a tolerance, so a threshold just beyond a bound may equal it.
        is_outside = np.isinf(x) if self.is_discrete else is_above | is_below
        estimate = Estimate.from_exact(np.where(is_outside, is_above != upper, np.nan))
        if self._interpolant:
            cdf = self._interpolant.compute_pdf_and_cdf(x)[1].clip(0, 1)
            tail = 1 - cdf if upper else cdf
            error = 2 * self.state.points.error_bound * np.sqrt(np.fmax(cdf * (1 - cdf), MIN_INTERPOLATED_PROBABILITY))
            is_accurate = np.isfinite(x) & (approximate | (tail > MIN_INTERPOLATED_PROBABILITY))
            estimate = estimate.merge(is_accurate, Estimate(tail, error, QUADRATURE.name))
        is_remaining = np.isnan(estimate.value) & ~np.isnan(x)
        if not is_remaining.any():
            return estimate
        kind: EventKind = "greater" if upper else "less_equal"
        return estimate.merge(
            is_remaining, self.estimate_event(kind, np.where(is_remaining, x, np.nan), approximate, with_error)
        )

    def tail_probability(self, x: Array, upper: bool, approximate: bool = False) -> Array:
        return self.estimate_tail(x, upper, approximate, with_error=False).value

    def estimate_density(self, x: Array, approximate: bool = False) -> Estimate:
        """Return the density from the interpolant, by a change of variables, or else by finite differences.

        With `approximate`, the error is small relative to the maximum density, not to each value.
        """
        x = np.broadcast_to(x, (len(x), *self.shape))
        estimate = Estimate.from_exact(np.where(np.isinf(x), 0.0, np.nan))
        if self._interpolant:
            density, cdf = self._interpolant.compute_pdf_and_cdf(x)
            is_accurate = np.isfinite(density)
            scale = self.location_scale[1]
            if not approximate:
                is_accurate &= np.minimum(cdf, 1 - cdf) > MIN_INTERPOLATED_PROBABILITY
                is_accurate &= density * scale > MIN_INTERPOLATED_DENSITY
            error = self.state.points.error_bound * (INTERPOLATED_DENSITY_ERROR_RATIO * np.abs(density) + 1 / scale)
            estimate = estimate.merge(is_accurate, Estimate(np.maximum(density, 0), error, QUADRATURE.name))
        remaining_x = np.where(np.isnan(estimate.value), x, np.nan)
        if np.isnan(remaining_x).all():
            return estimate
        computed = self._integrate_density(remaining_x, approximate, allow_pivot=not self.state.points.is_sampled.any())
        return estimate.merge(np.isnan(estimate.value), computed or self._differentiate_cdf(remaining_x, approximate))

    def pdf(self, x: Array, approximate: bool = False) -> Array:
        return self.estimate_density(x, approximate).value

    def _integrate_density(self, x: Array, approximate: bool, allow_pivot: bool) -> Estimate | None:
        """Return the density by a change of variables, or None if the expression allows none."""
        integral = self.state.get_or_build(
            ("density", self.node, allow_pivot),
            lambda: probabilities.build_density_integral(self.state, self.node, allow_pivot),
        )
        if not integral:
            return None
        return self._sum_integrals(
            [integral],
            x,
            lambda block, block_x: block.estimate_density(block_x, approximate),
            approximate=approximate,
        )

    def _differentiate_cdf(self, x: Array, approximate: bool) -> Estimate:
        """Return the density by finite differences. Where a sample has too few draws, integrate it for that value."""
        query = self.simplified_query
        points = self.state.get_points_for(query.eliminated_variables, query.roots)
        support = self.compute_support_bound(False), self.compute_support_bound(True)
        estimate = finite_difference_density.differentiate_cdf(self, x, points.is_sampled, support, approximate)
        is_unresolved = points.is_sampled & (estimate.error > probabilities.SAMPLING_RTOL * estimate.value)
        if approximate or not is_unresolved.any():
            return estimate
        if integrated := self._integrate_density(np.where(is_unresolved, x, np.nan), False, allow_pivot=True):
            return estimate.merge(is_unresolved, integrated)
        is_unsampled = is_unresolved & (estimate.value == 0)
        for batch_index in np.flatnonzero(is_unsampled.any((0, 1))).tolist():
            value = x[..., batch_index][is_unsampled[..., batch_index]][0]
            error = InferenceError(
                f"the density of {self.text} at {value:g} could not be estimated: no draw lies near that value",
                fix="Use values within interval(0.99), or fit with a smaller tolerance.",
            )
            estimate.value[..., batch_index] = self.state.record_error(batch_index, error)
        return estimate

    @cached_property
    def _interpolant(self) -> density_interpolant.DensityInterpolant | None:
        return (
            None
            if self.simplified_query.eliminated_variables
            else density_interpolant.DensityInterpolant.build(
                self.state, self.simplified_query.roots[0], self._estimate_location_scale
            )
        )

    # Location, scale and support

    @cached_property
    def location_scale(self) -> tuple[Array, Array]:
        """An approximate location and scale, which initialize searches."""
        return self._estimate_location_scale(self.simplified_query.roots[0])

    def _estimate_location_scale(self, node: Node) -> tuple[Array, Array]:
        """Return the median of a few draws of `node`, and half of the range of their central two thirds."""
        state, variables = self.state, self.simplified_query.eliminated_variables
        draw_count = max(MIN_SCALE_DRAW_COUNT, min(MAX_SCALE_DRAW_COUNT, MAX_WORKING_ELEMENTS // math.prod(self.shape)))
        rng = np.random.default_rng(0)
        points = state.points.draw_variables(variables, state.data, rng, (draw_count, 1), rejuvenate=False)
        chunk_draws = [
            np.broadcast_to(values, (self.shape[0], *chunk.weights.shape))
            for chunk, (values,) in points.evaluate_nodes([node], state.data)
        ]
        draws = np.sort(np.nan_to_num(np.concatenate(chunk_draws, -1)), axis=1)
        lower, median, upper = draws[:, [draw_count // 6, draw_count // 2, -1 - draw_count // 6]].swapaxes(0, 1)
        return median, np.where(upper > lower, upper / 2 - lower / 2, np.abs(median) + MIN_FALLBACK_SCALE)

    @cached_property
    def closed_form(self) -> Distribution | None:
        """The distribution in closed form, with parameters that depend only on the data, or None."""
        roots, variables = self.simplified_query
        if (
            self.state.unconstrained.inputs
            and not roots[0].placeholders.union(*(variable.parents for variable in variables))
            <= self.simplified_query.variable_nodes
        ):
            return None
        if len(variables) != 1 or variables[0].node.shape or not self.simplified_query.is_rowwise:
            return None
        if roots[0] is variables[0].node:
            return variables[0].distribution
        if (
            not is_standard_normal(variables[0])
            or extract_affine_form(roots[0], [variables[0].node], bool(self.node.plate)) is None
        ):
            return None
        conditional = derive_conditional_moments(self.state, self.node)
        return None if conditional.remaining_variables else Normal(conditional.mean, conditional.variance**0.5)

    def compute_support_bound(self, upper: bool) -> Array:
        """Return a bound of the support: exact if the density is interpolated, and otherwise by interval arithmetic."""
        if self._interpolant:
            return self._interpolant.compute_support_bound(upper)
        bound = self.simplified_query.roots[0].bounds[upper]
        return np.full(self.shape, (math.inf if upper else -math.inf) if math.isnan(bound) else bound)
