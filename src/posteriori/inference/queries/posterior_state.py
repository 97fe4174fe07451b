"""The state that every query starts from: a reduced problem, its weighted points, and caches of refined points."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from posteriori.compiler.graph.node import Node, substitute_all
from posteriori.compiler.runtime.program import DataContext
from posteriori.errors import InferenceError, PosterioriError
from posteriori.inference.elimination import discrete
from posteriori.inference.elimination.reduced_problem import ReducedProblem
from posteriori.inference.engines.base import DEFAULT_SAMPLING_TOLERANCE, Engine
from posteriori.inference.engines.cost_model import estimate_point_cost
from posteriori.inference.engines.dispatch import BatchSolution, solve_batch
from posteriori.inference.engines.registry import EXACT, QUADRATURE, get_engine
from posteriori.inference.queries.rewrites import bound_binomial_trials, find_required_variables
from posteriori.inference.queries.weighted_points import (
    CachedValue,
    PointChunk,
    WeightedMoments,
    WeightedPoints,
    get_or_build,
)
from posteriori.inference.target.transforms import count_coordinates
from posteriori.inference.target.unconstrained import MAX_QUADRATURE_DIMENSION, UnconstrainedProblem
from posteriori.modeling.problem.problem import Problem, Variable
from posteriori.options import Settings, TimeLimit, check_active_deadline
from posteriori.utils.arrays import Array
from posteriori.utils.progress import ProgressBar

# The maximum number of times that a query refines sampled points. Each refinement halves the sampler's tolerance.
MAX_REFINEMENT_LEVEL = 2
# Quadrature is refined once, with a tolerance of its achieved error divided by this factor.
QUADRATURE_REFINEMENT_FACTOR = 100
# The lower bound on the tolerance of refined quadrature, which keeps it above rounding error.
MIN_REFINED_ERROR = 1e-10
# The cost of one density evaluation, in operations, above which sampling replaces quadrature of the maximum dimension.
MAX_OPERATIONS_PER_POINT = 6_000
# The number of independent groups of draws. The variance between them estimates the Monte Carlo error.
REPLICATE_COUNT = 32
# The default number of draws per replicate. The tolerance can raise it, and the memory budget can lower it.
DEFAULT_POINTS_PER_REPLICATE = 2048
# The minimum number of draws per replicate, which takes precedence over `MAX_DRAWN_ELEMENTS`.
MIN_POINTS_PER_REPLICATE = 128
# The error bound of an average of independent draws, in Monte Carlo standard errors.
DRAW_STANDARD_ERRORS = 3
# The memory budget for the draws of one query, in array elements.
MAX_DRAWN_ELEMENTS = 30_000_000
# The number of drawn array elements above which a query raises an error instead of allocating them.
DRAWN_ELEMENTS_HARD_LIMIT = 10 * MAX_DRAWN_ELEMENTS


def build_unconstrained_problem(
    problem: Problem, retained_nodes: frozenset[Node] = frozenset()
) -> UnconstrainedProblem:
    """Sum out the discrete variables other than `retained_nodes`, and transform the problem to unconstrained space."""
    return UnconstrainedProblem(discrete.marginalize_discrete(problem, retained_nodes))


class PosteriorState:
    """A fitted posterior for a batch of data sets.

    `points` cover the variables that were integrated numerically. `eliminated_variables` have known distributions
    conditional on those. If `failures` is a dictionary, the error of a batch element is recorded there and its results
    are NaN. If it is None, errors are raised.
    """

    def __init__(
        self,
        reduced: ReducedProblem,
        points: WeightedPoints,
        data: DataContext,
        settings: Settings,
        failures: dict[int, PosterioriError] | None = None,
        predictive_variables: Sequence[Variable] = (),
    ) -> None:
        self.reduced = reduced
        self.points = points
        self.data = data
        self.settings = settings
        self.failures = failures
        self.unconstrained = points.unconstrained
        self.batch_size = points.batch_size
        self.predictive_variables = tuple(predictive_variables)
        self._predictive_key = tuple(
            node
            for variable in predictive_variables
            for node in (variable.node, *variable.distribution.parameter_nodes)
        )
        self.failed_quadrature_keys: set[Hashable] = set()
        self.average_cache: dict[Hashable, WeightedMoments] = {}
        self.element_moment_cache: dict[Node, Any] = {}  # maps a vector to the moments of its elements
        self._points_cache: dict[Hashable, WeightedPoints] = {}

    def add_predictive_variables(self, predictive_variables: Sequence[Variable], data: DataContext) -> PosteriorState:
        """Return the state with new `data`, and with further variables that no observation depends on."""
        predictive_variables = [bound_binomial_trials(variable, data) for variable in predictive_variables]
        return (
            PosteriorState(self.reduced, self.points, data, self.settings, self.failures, predictive_variables)
            if predictive_variables or data is not self.data
            else self
        )

    def tile_batch(self, copy_count: int) -> PosteriorState:
        """Return the state with its batch repeated, so that each copy can evaluate a different row."""
        data = self.data.select_batch(np.tile(np.arange(self.batch_size), copy_count))
        failures = self.failures and {
            batch_index + self.batch_size * copy_index: error
            for batch_index, error in self.failures.items()
            for copy_index in range(copy_count)
        }
        points = WeightedPoints(self.points.solution.tile_batch(copy_count, data))
        return PosteriorState(
            self.reduced,
            points,
            data,
            self.settings,
            None if failures is None else dict(failures),
            self.predictive_variables,
        )

    def get_or_build(self, key: Hashable, build: Callable[[], CachedValue]) -> CachedValue:
        """Return the value cached for `key` and these predictive variables, calling `build` on first use."""
        return get_or_build(self.unconstrained, (key, self._predictive_key), build)

    def rewrite_nodes(self, nodes: Sequence[Node]) -> list[Node]:
        """Rewrite expressions in the declared variables in terms of the integrated and the eliminated variables."""
        return substitute_all(
            substitute_all(nodes, self.reduced.back_substitutions), self.unconstrained.scalarized_vectors
        )

    @property
    def eliminated_variables(self) -> list[Variable]:
        """The eliminated and predictive variables with their conditional distributions, in topological order."""

        def build_variables() -> list[Variable]:
            variables = [*self.reduced.eliminated_variables, *self.predictive_variables]
            nodes = [node for variable in variables for node in variable.distribution.parameter_nodes]
            get_replacement = dict(zip(nodes, self.rewrite_nodes(nodes))).__getitem__
            return [
                variable._replace(distribution=variable.distribution.map_parameters(get_replacement))
                for variable in variables
            ]

        return self.get_or_build("eliminated_variables", build_variables)

    @property
    def continuous_nodes(self) -> frozenset[Node]:
        return self.unconstrained.problem.continuous_nodes | {
            variable.node for variable in self.eliminated_variables if not variable.distribution.is_discrete
        }

    @property
    def valid_mask(self) -> Array:
        """A mask of shape (batch_size,) of the batch elements that have not failed."""
        is_valid = np.ones(self.batch_size, bool)
        is_valid[list(self.failures or ())] = False
        return is_valid

    def record_error(self, batch_index: int, error: PosterioriError) -> float:
        """Record `error` for a batch element and return NaN, or raise it if failures are not being collected."""
        if self.failures is None:
            raise error
        self.failures.setdefault(batch_index, error)
        return np.nan

    def get_points_for(
        self, variables: Sequence[Variable], nodes: Sequence[Node], refinement_level: int = 0
    ) -> WeightedPoints:
        """Return cached points that also cover the eliminated `variables`, which `nodes` depend on.

        A higher `refinement_level` gives more accurate points.
        """
        retained_nodes = (
            frozenset().union(*(node.placeholders for node in nodes))
            if any(variable.distribution.is_discrete for variable in variables)
            else frozenset()
        )
        key = (
            *(node for variable in variables for node in (variable.node, *variable.distribution.parameter_nodes)),
            retained_nodes,
        )
        if (key, refinement_level) not in self._points_cache:
            if refinement_level:
                previous_points = self.get_points_for(variables, nodes, refinement_level - 1)
                points = (
                    self.get_sampled_points(variables, refinement_level)
                    if previous_points.drawn_variables
                    else self._refine_points(previous_points, refinement_level)
                )
            else:
                points = self._extend_points(variables, retained_nodes, key) if variables else self.points
            self._points_cache[key, refinement_level] = points
        return self._points_cache[key, refinement_level]

    def _refine_points(self, points: WeightedPoints, refinement_level: int) -> WeightedPoints:
        """Run the same engine with a smaller tolerance. Return `points` unchanged if that is not possible or fails."""
        methods = tuple(set(points.solution.method[self.valid_mask].tolist()))
        if self.warning_prefix or len(methods) != 1:
            return points
        engine = get_engine(methods[0])
        if engine is EXACT or (not engine.is_stochastic and refinement_level > 1):
            return points
        if not engine.is_stochastic:
            tolerance = float(np.nanmin(points.solution.error.clip(MIN_REFINED_ERROR))) / QUADRATURE_REFINEMENT_FACTOR
        else:
            tolerance = (self.settings.tolerance or DEFAULT_SAMPLING_TOLERANCE) / 2**refinement_level
        solution = self.run_engines(
            points.unconstrained, points.solution.target.data, [engine.refinement_engine or engine], tolerance
        )
        if self.valid_mask[list(solution.failures)].any():
            return points
        refined_points = WeightedPoints(solution)
        refined_points.error_bound = points.error_bound
        return refined_points

    def can_integrate(self, variables: Sequence[Variable]) -> bool:
        """Return True if enumeration and quadrature can cover `variables` together with the integrated variables."""
        dimension = sum(map(count_coordinates, variables))
        requires_sampling = any(
            variable.node.plate
            or variable.distribution.has_atoms
            or (variable.distribution.is_discrete and variable.node.shape)
            for variable in variables
        )
        available_dimension = MAX_QUADRATURE_DIMENSION - self.points.solution.target.dimension
        if (
            dimension == available_dimension > 0
            and not self.settings.tolerance
            and estimate_point_cost(self.unconstrained, self.data) > MAX_OPERATIONS_PER_POINT
        ):
            return False
        return not requires_sampling and not self.points.is_sampled.any() and dimension <= available_dimension

    def _extend_points(
        self, variables: Sequence[Variable], retained_nodes: frozenset[Node], key: Hashable
    ) -> WeightedPoints:
        """Return points that also cover `variables`, by quadrature if possible and otherwise by sampling."""
        if self.can_integrate(variables):
            try:
                problem = self.get_or_build(
                    ("extended_problem", key),
                    lambda: build_unconstrained_problem(self.unconstrained.problem.extend(variables), retained_nodes),
                )
                solution = self.run_engines(problem, self.data)
                if not self.valid_mask[list(solution.failures)].any():
                    return WeightedPoints(solution)
            except InferenceError:
                pass  # there are too many discrete values to enumerate, so use sampling
        return self.get_sampled_points(variables, 0)

    def get_sampled_points(self, variables: Sequence[Variable], refinement_level: int) -> WeightedPoints:
        """Return cached points at which `variables` are drawn from their conditional distributions."""
        key = (
            "drawn",
            refinement_level,
            *(node for variable in variables for node in (variable.node, *variable.distribution.parameter_nodes)),
        )
        if key not in self._points_cache:
            self._points_cache[key] = self._draw_points(variables, refinement_level)
        return self._points_cache[key]

    def _draw_points(self, variables: Sequence[Variable], refinement_level: int) -> WeightedPoints:
        """Draw `variables` at the sampled points, or at points resampled from the quadrature nodes."""
        rng = np.random.default_rng([self.settings.seed, refinement_level, 1])
        if self.points.is_sampled.all():
            return self.get_points_for((), (), refinement_level).draw_variables(variables, self.data, rng, None)
        element_count = sum(
            variable.node.size * (self.data.plate_lengths[variable.node.plate] if variable.node.plate else 1)
            for variable in variables
        )
        # All of these counts are per replicate.
        tolerance_count = (DRAW_STANDARD_ERRORS / (self.settings.tolerance or 1)) ** 2 / REPLICATE_COUNT
        requested_count = max(DEFAULT_POINTS_PER_REPLICATE, tolerance_count) * 4**refinement_level
        max_count = MAX_DRAWN_ELEMENTS / (REPLICATE_COUNT * max(element_count, 1) * self.batch_size)
        point_count = int(min(requested_count, max(max_count, MIN_POINTS_PER_REPLICATE)))
        total_elements = REPLICATE_COUNT * point_count * element_count * self.batch_size
        if total_elements > DRAWN_ELEMENTS_HARD_LIMIT:
            raise InferenceError(
                f"this query needs thousands of joint draws of {element_count:,} latent variables: "
                f"{total_elements:,} values, which exceeds the memory limit of {DRAWN_ELEMENTS_HARD_LIMIT:,}",
                fix="Query single rows, or compute it from a few draws made with sample().",
            )
        points = self.points.draw_variables(variables, self.data, rng, (point_count, REPLICATE_COUNT))
        # Refinement adds draws in order to meet the bound of level 0, not to tighten it.
        unrefined_count = max(point_count / 4**refinement_level, MIN_POINTS_PER_REPLICATE)
        draw_error = min(DRAW_STANDARD_ERRORS / np.sqrt(REPLICATE_COUNT * unrefined_count), DEFAULT_SAMPLING_TOLERANCE)
        points.error_bound = np.fmax(self.points.error_bound, self.settings.tolerance or draw_error)
        return points

    @property
    def warning_prefix(self) -> str:
        """The prefix for any display of a fit that failed its diagnostics, and otherwise an empty string."""
        return "UNRELIABLE: " if self.failures is None and self.points.solution.failures else ""

    def sample(self, nodes: Sequence[Node], draw_count: int, seed: int | None, rejuvenate: bool = True) -> list[Array]:
        """Return joint draws of `nodes`, each of shape (draw_count, batch_size, row_count, *element_shape).

        The batch axis is omitted for a single fit, and the row axis for a node without a plate.
        """
        rng = np.random.default_rng([self.settings.seed if seed is None else seed, 2])
        rewritten = self.rewrite_nodes(nodes)
        with np.errstate(all="ignore"):
            points = self.points.draw_variables(
                find_required_variables(rewritten, self.eliminated_variables),
                self.data,
                rng,
                (draw_count, 1),
                rejuvenate,
            )
            values = points.evaluate_chunk(
                PointChunk(points, points.point_blocks[0], slice(None), points.drawn_values[0]), rewritten, self.data
            )
        samples = []
        for node, value in zip(nodes, values):
            row_count = self.data.plate_lengths[node.plate] if node.plate else 1
            draws = np.moveaxis(
                np.broadcast_to(value, (*node.shape, row_count, draw_count, self.batch_size)), (-2, -1, -3), (0, 1, 2)
            ).copy()
            draws[:, ~self.valid_mask] = np.nan
            samples.append(draws[:, 0 if self.failures is None else slice(None), slice(None) if node.plate else 0])
        return samples

    def run_engines(
        self,
        problem: UnconstrainedProblem,
        data: DataContext,
        engines: Sequence[Engine] = (QUADRATURE,),
        tolerance: float | None = None,
    ) -> BatchSolution:
        """Solve a problem derived from this one, with the settings of the fit unless `tolerance` is given."""
        settings = replace(self.settings, tolerance=tolerance or self.settings.tolerance)
        with ProgressBar(settings, settings.progress):
            solution = solve_batch(problem, data, settings, engines)
        check_active_deadline()  # a timeout must not be cached as a failure of the engines
        return solution

    def limit_time(self, text: str) -> TimeLimit:
        """Return the time limit for the query `text`. An unreliable attempt has none, so that it can be displayed."""
        return TimeLimit(None if self.warning_prefix else self.settings.time_limit, f"the query of {text}")
