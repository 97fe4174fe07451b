"""Weighted points (quadrature nodes or samples): evaluation of expressions, averages with errors, and resampling.

Points are stored in blocks of shape (point_count, column_count), and each column belongs to one batch element. The
error of a quadrature average is its difference from an embedded coarser rule. For samples, the columns are independent
replicates, and the error comes from the variance between them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from posteriori.compiler.graph.node import Node, walk_graph
from posteriori.compiler.runtime.program import DataContext, Program, select_batch
from posteriori.inference.engines.base import PointBlock, make_coordinate_getter
from posteriori.inference.engines.dispatch import BatchSolution
from posteriori.inference.queries.estimate import DIRECT_SAMPLING, combine_methods
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.modeling.problem.problem import Variable
from posteriori.numerics.segments import EPSILON, sum_segments, zero_nonfinite
from posteriori.options import check_active_deadline
from posteriori.utils.arrays import Array
from posteriori.utils.threads import parallel_map

CachedValue = TypeVar("CachedValue")
# The number of values of one expression that are evaluated at a time, which bounds memory use.
CHUNK_ELEMENTS = 1 << 19
# The maximum number of points whose chunks are cached. The chunks of a larger set are rebuilt on each pass.
MAX_CACHED_POINT_COUNT = 2 * CHUNK_ELEMENTS
# The memory budget of `enumerated_points`, in array elements.
MAX_ENUMERATED_ELEMENTS = 4 * CHUNK_ELEMENTS
# The maximum number of entries that `get_or_build` caches per problem. A full cache is cleared.
MAX_CACHE_SIZE = 512
# The operations whose results are small but expensive to compute, and so are cached per chunk.
EXPENSIVE_OPS = ("qr_r", "upper_inverse", "sum_rows")
# The maximum size of one cached result of `EXPENSIVE_OPS`, in array elements per point.
MAX_CACHED_NODE_SIZE = 1024
# The memory budget for all cached results of `EXPENSIVE_OPS`, in array elements per chunk.
MAX_CACHED_ELEMENTS = 16 * CHUNK_ELEMENTS
# The largest batch size that is averaged in a single thread. A larger batch uses several threads.
MAX_SERIAL_BATCH_SIZE = 1000
# The normalized weight below which `trimmed_points` drops a quadrature node.
MIN_WEIGHT = 1e-12
# The normalized weight below which `trimmed_points` adds a node's entire contribution to the error estimate.
MARGINAL_WEIGHT = 10 * MIN_WEIGHT
# The minimum number of quadrature nodes for `bulk_points` to prune a grid. Pruning a smaller grid saves too little.
MIN_PRUNED_POINT_COUNT = 1000
# The total weight that `bulk_points` drops, as a fraction of the error bound.
PRUNED_ERROR_FRACTION = 1e-4
# The ratio of sd to |mean| below which the sd may be only the rounding error of a constant.
ZERO_VARIANCE_RTOL = 1e-12
# The ratio of an estimated error to |mean| below which the error is attributed to floating-point rounding.
MEAN_ROUNDING_RTOL = 16 * EPSILON
# Above this kurtosis, the variance between replicates underestimates the error of an sd. An exponential has 9.
MAX_UNINFLATED_KURTOSIS = 12.0
# The maximum factor by which high kurtosis inflates the error of an sd. It limits the run time for heavy tails.
MAX_ERROR_INFLATION = 2.5
# The error bound in Monte Carlo standard errors: Student's t quantile for 95% confidence with 16 or more replicates.
ERROR_BOUND_STANDARD_ERRORS = 2.1
# The maximum dimension for resample-move steps, because random-walk Metropolis mixes poorly in high dimensions.
MAX_REJUVENATED_DIMENSION = 12
# The relative proposal scale of each random-walk Metropolis step. The small final steps move the samples for which
# every full-size proposal was rejected.
METROPOLIS_STEP_SCALES = (1.0,) * 8 + (0.1, 0.01, 1e-4)
# With n effective draws, a region that none of them reached has a probability below this constant divided by n, with
# 95% confidence (the rule of three).
UNSAMPLED_DRAW_COUNT = 3

ChunkKey = tuple[int, int, int]  # the index of a block, the first column, and the number of columns


def get_or_build(problem: UnconstrainedProblem, key: Hashable, build: Callable[[], CachedValue]) -> CachedValue:
    """Return the value cached on `problem` for `key`, calling `build` on first use. Later fits reuse the cache."""
    entry = problem.cache.get(key)
    if entry is None:
        if len(problem.cache) >= MAX_CACHE_SIZE:
            problem.cache = {}
        entry = problem.cache[key] = (build(),)
    return entry[0]


class PointChunk:
    """Some columns of a point block, with the program inputs at those points.

    `weights` has shape (point_count, column_count), `batch_indices` (column_count,), and `coordinates`
    (dimension, point_count, column_count).
    """

    def __init__(
        self, points: WeightedPoints, block: PointBlock, columns: slice, drawn_values: Sequence[Array]
    ) -> None:
        self.batch_indices, self.weights = block.segment_ids[columns], block.weights[:, columns]
        assert block.discrete_values is not None
        self.coordinates, self.discrete_values = block.get_coordinates(columns), block.discrete_values[..., columns]
        self.inputs = [
            *points.solution.target.build_inputs(self.coordinates, self.discrete_values),
            *(value[..., columns] for value in drawn_values),
        ]
        self.value_cache: dict[Node, Array] = {}
        self.is_sampled = bool(points.is_sampled.any())
        self.error_weights: Array | None = None  # the weights of the embedded rule minus `weights`
        if block.embedded_rule_ratio is not None:
            self.error_weights = self.weights * (select_batch(block.embedded_rule_ratio, columns) - 1)


class WeightedMoments(NamedTuple):
    """Weighted moments with their absolute errors, each of shape (row_count, batch_size)."""

    mean: Array
    variance: Array
    mean_error: Array
    variance_error: Array
    kurtosis: Array  # 0 unless the points are sampled

    @property
    def error_inflation(self) -> Array:
        """The factor on the error of the sd. Too few extreme draws bias both the sd and its error downward."""
        return np.fmin(np.fmax(self.kurtosis / MAX_UNINFLATED_KURTOSIS, 1.0), MAX_ERROR_INFLATION)

    @property
    def error(self) -> Array:
        """The larger of the errors of the mean and of the sd, in sds, or 0 if it is within rounding error."""
        sd = np.sqrt(self.variance)
        error = np.maximum(
            self.mean_error, np.where(sd > 0, self.error_inflation * self.variance_error / (2 * sd), 0.0)
        )
        return np.where(error <= MEAN_ROUNDING_RTOL * np.abs(self.mean), 0.0, error / sd)


class WeightedPoints:
    """The points of a solution, optionally with draws of further `variables`.

    `drawn_values` holds one array per block and variable. `is_sampled` and `error_bound` have shape (batch_size,).
    """

    def __init__(
        self,
        solution: BatchSolution,
        blocks: Sequence[PointBlock] | None = None,
        variables: Sequence[Variable] = (),
        drawn_values: Sequence[Sequence[Array]] = (),
    ) -> None:
        self.solution = solution
        self.unconstrained = solution.unconstrained
        self.drawn_variables = tuple(variables)
        self.point_blocks = solution.point_blocks if blocks is None else blocks
        self.drawn_values = drawn_values or [()] * len(self.point_blocks)
        self.batch_size = len(solution.method)
        self.is_sampled, self.error_bound = solution.is_sampled, solution.error_bound
        self.inputs = [*self.unconstrained.inputs, *(variable.node for variable in variables)]
        self.cache: dict[Hashable, Any] = {}  # values that queries derive from these points
        self._chunk_cache: dict[ChunkKey, PointChunk] = {}
        self._caches_chunks = sum(block.weights.size for block in self.point_blocks) <= MAX_CACHED_POINT_COUNT

    @cached_property
    def method(self) -> str:
        """The least exact method by which the points of a batch element were computed."""
        method = combine_methods(*filter(None, dict.fromkeys(self.solution.method.tolist())))
        return combine_methods(method, DIRECT_SAMPLING) if self.is_sampled.any() else method

    @property
    def is_expensive_to_rebuild(self) -> bool:
        """Whether refining one grid for all queries is cheaper than a separate integral for each."""
        return self.solution.target.dimension > 1

    @property
    def bulk_points(self) -> WeightedPoints:
        """The grid without its nodes of negligible total weight, for approximate queries."""
        return self._pruned_points or self  # caching `self` would create a reference cycle

    @cached_property
    def _pruned_points(self) -> WeightedPoints | None:
        """The value of `bulk_points`, or None unless the points are a single large grid."""
        block = self.point_blocks[0]
        if (
            len(self.point_blocks) > 1
            or len(block.segment_ids) > 1
            or len(block.weights) < MIN_PRUNED_POINT_COUNT
            or block.embedded_rule_ratio is None
        ):
            return None
        order = np.argsort(block.weights[:, 0])
        kept_indices = np.sort(order[block.weights[order, 0].cumsum() > PRUNED_ERROR_FRACTION * self.error_bound[0]])
        get_coordinates = make_coordinate_getter(block.get_coordinates(slice(None))[:, kept_indices])
        pruned_block = PointBlock(
            block.segment_ids,
            block.weights[kept_indices],
            get_coordinates,
            block.embedded_rule_ratio[kept_indices],
            block.discrete_values,
        )
        points = WeightedPoints(self.solution, [pruned_block])
        points.error_bound = self.error_bound
        return points

    @cached_property
    def enumerated_points(self) -> WeightedPoints:
        """The first sampled points, each combined with every joint value of the discrete variables.

        The weights include the conditional probabilities of those values (Rao-Blackwellization). The batch size is 1.
        """
        target, (block,) = self.solution.deduplicated_target, self.point_blocks
        point_count = max(
            MAX_ENUMERATED_ELEMENTS
            // (target.subproblem_count * len(block.segment_ids) * (target.dimension + len(target.discrete_values))),
            1,
        )
        coordinates, weights = block.get_coordinates(slice(None))[:, :point_count], block.weights[:point_count]
        tiled_coordinates = np.broadcast_to(
            coordinates.reshape(len(coordinates), -1, 1), (len(coordinates), weights.size, target.subproblem_count)
        )
        log_densities = target.log_density(tiled_coordinates, np.arange(target.subproblem_count)).T.reshape(
            -1, *weights.shape
        )
        joint_weights = zero_nonfinite(np.exp(log_densities - log_densities.max(0)))
        joint_weights = (weights * zero_nonfinite(joint_weights / joint_weights.sum(0))).reshape(
            -1, len(block.segment_ids)
        )
        discrete_values = np.broadcast_to(
            target.discrete_values.repeat(len(weights), 1)[..., None],
            (len(target.discrete_values), *joint_weights.shape),
        )
        enumerated_block = PointBlock(
            block.segment_ids,
            joint_weights / joint_weights.sum(),
            make_coordinate_getter(np.tile(coordinates, (1, target.subproblem_count, 1))),
            discrete_values=discrete_values,
        )
        return WeightedPoints(self.solution, [enumerated_block])

    def resample_points(self, point_count: int) -> WeightedPoints:
        """Return `point_count` equally weighted points without an error estimate, for plots."""
        coordinates, discrete_values = self.resample_coordinates(
            point_count, np.random.default_rng(0), rejuvenate=False
        )
        weights = np.full((point_count, self.batch_size), 1 / point_count)
        return WeightedPoints(
            self.solution,
            [
                PointBlock(
                    np.arange(self.batch_size),
                    weights,
                    make_coordinate_getter(coordinates),
                    discrete_values=discrete_values,
                )
            ],
        )

    @property
    def trimmed_points(self) -> WeightedPoints:
        """The quadrature nodes without those of negligible weight, where an ill-conditioned integrand is inaccurate.

        The nodes just above the cut-off count fully toward the error, so an integrand that is large there is detected.
        """
        return self._trimmed_points or self

    @cached_property
    def _trimmed_points(self) -> WeightedPoints | None:
        """The value of `trimmed_points`, or None if any points are sampled."""
        blocks = [
            replace(
                block,
                weights=np.where(block.weights < MIN_WEIGHT, 0.0, block.weights),
                embedded_rule_ratio=block.embedded_rule_ratio + (block.weights < MARGINAL_WEIGHT),
            )
            for block in self.point_blocks
            if block.embedded_rule_ratio is not None
        ]
        if len(blocks) < len(self.point_blocks) or self.drawn_variables:
            return None
        points = WeightedPoints(self.solution, blocks)
        points.cache = self.cache
        return points

    def _list_chunk_keys(self, elements_per_point: int) -> list[ChunkKey]:
        """Divide the blocks into chunks of about `CHUNK_ELEMENTS` values."""
        shapes = [block.weights.shape for block in self.point_blocks]
        chunk_sizes = [
            max(min(CHUNK_ELEMENTS // (elements_per_point * point_count), column_count), 1)
            for point_count, column_count in shapes
        ]
        return [
            (block_index, start, chunk_size)
            for block_index, chunk_size in enumerate(chunk_sizes)
            for start in range(0, shapes[block_index][1], chunk_size)
        ]

    def _get_chunk(self, chunk_key: ChunkKey) -> PointChunk:
        block_index, start, chunk_size = chunk_key
        block = self.point_blocks[block_index]
        chunk = self._chunk_cache.get(chunk_key) or PointChunk(
            self, block, slice(start, start + chunk_size), self.drawn_values[block_index]
        )
        if self._caches_chunks and chunk_size == len(block.segment_ids):
            self._chunk_cache[chunk_key] = chunk
        return chunk

    def iterate_chunks(self, elements_per_point: int = 1) -> Iterator[PointChunk]:
        return map(self._get_chunk, self._list_chunk_keys(elements_per_point))

    def _build_program(self, nodes: tuple[Node, ...]) -> tuple[Program, tuple[Node, ...]]:
        """Compile `nodes`, and return the expensive subexpressions that the program takes as additional inputs."""

        def is_expensive(node: Node) -> bool:
            return (
                node.op in EXPENSIVE_OPS
                and bool(node.placeholders)
                and not node.plate
                and node.size <= MAX_CACHED_NODE_SIZE
            )

        outputs = self.unconstrained.to_coordinates(nodes)
        expensive_nodes = tuple(
            filter(is_expensive, walk_graph(outputs, lambda node: node.placeholders and not is_expensive(node)))
        )
        return Program(outputs, [*self.inputs, *expensive_nodes]), expensive_nodes

    def evaluate_chunk(self, chunk: PointChunk, nodes: Sequence[Node], data: DataContext) -> list[Array]:
        """Return arrays for `nodes` that broadcast to (*element_shape, row_count, point_count, column_count)."""
        program, expensive_nodes = get_or_build(
            self.unconstrained, (tuple(nodes), *self.inputs), lambda: self._build_program(tuple(nodes))
        )
        can_cache = (
            data is self.solution.target.data
            and chunk.weights.size * sum(node.size for node in expensive_nodes) <= MAX_CACHED_ELEMENTS
        )
        cache = chunk.value_cache if can_cache else {}
        if uncached_nodes := tuple(node for node in expensive_nodes if node not in cache):
            expensive_program = get_or_build(
                self.unconstrained,
                ("expensive_nodes", uncached_nodes, *self.inputs),
                lambda: Program(uncached_nodes, self.inputs),
            )
            cache.update(zip(uncached_nodes, expensive_program(data, chunk.inputs, chunk.batch_indices)))
        return program(data, [*chunk.inputs, *(cache[node] for node in expensive_nodes)], chunk.batch_indices)

    def evaluate_nodes(
        self, nodes: Sequence[Node], data: DataContext, copy_count: int = 1
    ) -> Iterator[tuple[PointChunk, list[Array]]]:
        """Yield each chunk with the values of `nodes`, in chunks small enough for `copy_count` copies of them."""
        for chunk in self.iterate_chunks(_count_elements_per_point(nodes, data) * copy_count):
            check_active_deadline()
            yield chunk, self.evaluate_chunk(chunk, nodes, data)

    def average_nodes(self, nodes: Sequence[Node], data: DataContext) -> WeightedMoments:
        """Apply `average_values` to expressions for a conditional mean and, optionally, a conditional variance."""

        def summarize_chunk(chunk_key: ChunkKey) -> tuple[Array, Array]:
            chunk = self._get_chunk(chunk_key)
            return chunk.batch_indices, _compute_column_statistics(chunk, *self.evaluate_chunk(chunk, nodes, data))

        is_coordinate = [self.unconstrained.definitions.get(node) for node in nodes] == self.inputs
        if is_coordinate and all(block.moments is not None for block in self.point_blocks):
            return self._pool_columns(
                [(block.segment_ids, _get_precomputed_statistics(block)) for block in self.point_blocks]
            )
        chunk_keys = self._list_chunk_keys(_count_elements_per_point(nodes, data))
        return self._pool_columns(
            parallel_map(summarize_chunk, chunk_keys)
            if self.batch_size > MAX_SERIAL_BATCH_SIZE
            else list(map(summarize_chunk, chunk_keys))
        )

    def average_values(self, chunks: Iterator[tuple[PointChunk, Sequence[Array]]]) -> WeightedMoments:
        """Return the moments of a quantity from its conditional mean, and optionally variance, at each point."""
        return self._pool_columns(
            [(chunk.batch_indices, _compute_column_statistics(chunk, *values)) for chunk, values in chunks]
        )

    def _pool_columns(self, chunk_statistics: list[tuple[Array, Array]]) -> WeightedMoments:
        """Pool the statistics of the columns of each batch element by the law of total variance.

        Each pair holds the batch indices of a chunk and its result from `_compute_column_statistics`.
        """
        if not chunk_statistics:
            return WeightedMoments(*np.full((5, 1, self.batch_size), np.nan))
        segment_ids = np.concatenate([batch_indices for batch_indices, _ in chunk_statistics])
        arrays = [statistics for _, statistics in chunk_statistics]
        # e0, e1 and e2 are the errors of the quadrature rule in the moments of order 0, 1 and 2 about the column mean.
        mass, column_mean, squares, e0, e1, e2, fourth_powers = (
            arrays[0] if len(arrays) == 1 else np.concatenate(arrays, -1)
        )
        has_samples = self.is_sampled.any()
        if (
            len(segment_ids) == self.batch_size
            and not has_samples
            and (self.batch_size == 1 or (np.diff(segment_ids) > 0).all())
        ):
            return WeightedMoments(column_mean, squares, np.abs(e1), np.abs(e2 - squares * e0), fourth_powers)

        def sum_columns(values: Array) -> Array:
            return sum_segments(values, segment_ids, self.batch_size)

        mean = sum_columns(mass * column_mean)
        offset = np.where(mass > 0, column_mean - mean[:, segment_ids], 0.0)
        if has_samples:
            # Corrected two-pass mean: the masses sum to 1 only up to rounding, which would give a constant sd > 0.
            correction = zero_nonfinite(sum_columns(mass * offset))
            mean, offset = mean + correction, offset - correction[:, segment_ids]
        squares = squares + mass * offset * offset
        variance = sum_columns(squares)

        # The error of quadrature is the difference from the embedded rule.
        mean_errors = e1 + e0 * offset
        variance_errors = e2 + offset * (2 * e1 + e0 * offset) - e0 * variance[:, segment_ids]
        errors = np.abs(sum_columns(np.stack([mean_errors, variance_errors])))
        if has_samples:  # the error of sampling is a multiple of the standard error between replicates
            residuals = np.stack([mass * offset, squares - mass * variance[:, segment_ids]])
            replicate_count = np.bincount(segment_ids, minlength=self.batch_size)
            squared_standard_errors = sum_columns(np.square(residuals)) * replicate_count / (replicate_count - 1)
            errors = np.where(self.is_sampled, ERROR_BOUND_STANDARD_ERRORS * np.sqrt(squared_standard_errors), errors)
        return WeightedMoments(mean, variance, errors[0], errors[1], sum_columns(fourth_powers) / variance**2)

    def resample_coordinates(
        self, sample_count: int, rng: np.random.Generator, rejuvenate: bool
    ) -> tuple[Array, Array]:
        """Draw equally weighted points for each batch element by stratified resampling.

        Return coordinates (dimension, sample_count, batch_size) and discrete values (discrete_count, sample_count,
        batch_size).
        """
        target = self.solution.target
        coordinates, discrete_values = (
            np.zeros((target.dimension, sample_count, self.batch_size)),
            np.zeros((len(self.unconstrained.discrete_nodes), sample_count, self.batch_size)),
        )
        if not self.unconstrained.inputs or not self.point_blocks:
            return coordinates, discrete_values
        segment_ids = np.concatenate([np.tile(block.segment_ids, len(block.weights)) for block in self.point_blocks])
        order = np.argsort(segment_ids, kind="stable")
        cumulative_weights = np.cumsum(
            np.nan_to_num(np.concatenate([block.weights.ravel() for block in self.point_blocks])[order])
        )
        segment_bounds = np.append(0.0, cumulative_weights)[
            np.searchsorted(segment_ids[order], np.arange(self.batch_size + 1))
        ]
        # Stratified resampling: one uniform draw per stratum, then shuffled, keeps counts close to the weights.
        uniforms = rng.permuted(
            (np.arange(sample_count)[:, None] + rng.random((sample_count, self.batch_size))) / sample_count, axis=0
        )
        flat_indices = order[
            np.searchsorted(cumulative_weights, segment_bounds[:-1] + np.diff(segment_bounds) * uniforms, "right").clip(
                max=len(order) - 1
            )
        ]
        for block in self.point_blocks:
            is_in_block = (flat_indices >= 0) & (flat_indices < block.weights.size)
            point_indices, column_indices = np.divmod(flat_indices[is_in_block], len(block.segment_ids))
            unique_columns, inverse_indices = np.unique(column_indices, return_inverse=True)
            assert block.discrete_values is not None
            coordinates[:, is_in_block] = block.get_coordinates(unique_columns)[:, point_indices, inverse_indices]
            discrete_values[:, is_in_block] = block.discrete_values[
                :, point_indices % block.discrete_values.shape[1], column_indices
            ]
            flat_indices = flat_indices - block.weights.size
        return (
            self._rejuvenate_samples(coordinates, discrete_values, rng)
            if rejuvenate and 0 < target.dimension <= MAX_REJUVENATED_DIMENSION
            else coordinates
        ), discrete_values

    def _rejuvenate_samples(self, samples: Array, discrete_values: Array, rng: np.random.Generator) -> Array:
        """Apply random-walk Metropolis steps to resampled points (resample-move; Gilks and Berzuini, 2001).

        Resampling quadrature nodes repeats values. These steps separate them and preserve the target distribution.
        `samples` and the result have shape (dimension, sample_count, batch_size).
        """
        target, batch_indices = self.solution.deduplicated_target, np.arange(self.batch_size)

        def compute_log_density(coordinates: Array) -> Array:
            inputs = target.build_inputs(coordinates, discrete_values)
            return target.unconstrained.density_program(target.data, inputs, batch_indices)[0][0]

        deviations = samples - samples.mean(1, keepdims=True)
        covariance = np.nan_to_num(np.einsum("iqb,jqb->bij", deviations, deviations) / samples.shape[1])
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        proposal_factor = eigenvectors * np.sqrt(eigenvalues.clip(0) / len(samples))[:, None]
        log_density = compute_log_density(samples)
        for step_scale in METROPOLIS_STEP_SCALES:
            proposal = samples + step_scale * np.einsum(
                "bij,jqb->iqb", proposal_factor, rng.standard_normal(samples.shape)
            )
            proposal_log_density = compute_log_density(proposal)
            log_uniform = -rng.standard_exponential(samples.shape[1:])
            is_accepted = (proposal_log_density - log_density > log_uniform) & (proposal_log_density < np.inf)
            samples, log_density = (
                np.where(is_accepted, proposal, samples),
                np.where(is_accepted, proposal_log_density, log_density),
            )
        return samples

    def draw_variables(
        self,
        variables: Sequence[Variable],
        data: DataContext,
        rng: np.random.Generator,
        shape: tuple[int, int] | None,
        rejuvenate: bool = True,
    ) -> WeightedPoints:
        """Return points with `variables` drawn from their conditional distributions (ancestral sampling).

        If `shape` is (point_count, replicate_count), that many points are first resampled for each batch element. If it
        is None, the existing points are used.
        """
        blocks: Sequence[PointBlock] = self.point_blocks
        if shape:
            coordinates, discrete_values = (
                array.reshape(len(array), shape[0], shape[1] * self.batch_size)
                for array in self.resample_coordinates(shape[0] * shape[1], rng, rejuvenate)
            )
            segment_ids = np.tile(np.arange(self.batch_size), shape[1])
            blocks = [
                PointBlock(
                    segment_ids,
                    np.full((shape[0], len(segment_ids)), 1 / (shape[0] * shape[1])),
                    make_coordinate_getter(coordinates),
                    discrete_values=discrete_values,
                )
            ]
        drawn_values: list[list[Array]] = [[] for _ in blocks]
        for index, variable in enumerate(variables):
            parent_points = WeightedPoints(self.solution, blocks, variables[:index], drawn_values)
            row_count = data.plate_lengths[variable.node.plate] if variable.node.plate else 1
            for block, values in zip(blocks, drawn_values):
                chunk, nodes = (
                    PointChunk(parent_points, block, slice(None), values),
                    variable.distribution.parameter_nodes,
                )
                parameters = dict(zip(nodes, parent_points.evaluate_chunk(chunk, nodes, data)))
                values.append(
                    variable.distribution.sample(
                        rng, parameters.__getitem__, (*variable.node.shape, row_count, *block.weights.shape)
                    )
                )
        points = WeightedPoints(self.solution, blocks, variables, drawn_values)
        if shape:
            points.is_sampled = np.ones(self.batch_size, bool)
        return points


def _count_elements_per_point(nodes: Sequence[Node], data: DataContext) -> int:
    return max([1, *(node.size * (data.plate_lengths[node.plate] if node.plate else 1) for node in nodes)])


def _compute_column_statistics(chunk: PointChunk, values: Array, variance: Array | None = None) -> Array:
    """Summarize each column of `values`, whose conditional variance is `variance`; shape (7, row_count, column_count).

    The statistics are the total weight (0), the mean (1), the weighted sum of squared deviations (2), the error of the
    quadrature rule in the central moments of order 0 to 2 (3 to 5), and for samples the sum of fourth powers (6).
    """
    weights = chunk.weights
    row_count = max(len(values), 1 if variance is None else len(variance))
    statistics = np.zeros((7, row_count, weights.shape[1]))
    statistics[0] = mass = weights.sum(0)
    for is_retry in (False, True):
        if is_retry:  # the expression may be undefined at a point of zero weight
            values = np.where(weights > 0, values, 0.0)
            variance = None if variance is None else np.where(weights > 0, variance, 0.0)
        if values.shape[1] == 1:
            statistics[1] = values[:, 0]
            deviations = np.zeros((1, 1, 1))
        else:
            statistics[1] = _compute_weighted_sum(weights, values) / np.where(mass > 0, mass, 1.0)
            deviations = values - statistics[1][: len(values), None]
        squares = deviations * deviations if variance is None else deviations * deviations + variance
        statistics[2] = _compute_weighted_sum(weights, squares)
        if chunk.is_sampled:
            statistics[6] = np.einsum("qi,nqi,nqi->ni", weights, squares, squares)
        if chunk.error_weights is not None:
            statistics[3] = chunk.error_weights.sum(0)
            statistics[4] = _compute_weighted_sum(chunk.error_weights, deviations)
            statistics[5] = _compute_weighted_sum(chunk.error_weights, squares)
        if np.isfinite(statistics[1:3]).all():
            break
    return statistics


def _get_precomputed_statistics(block: PointBlock) -> Array:
    """Return the result of `_compute_column_statistics` from the moments that the engine has already computed."""
    assert block.moments is not None
    (mass, mean, squares), embedded_moments = block.moments
    errors = (
        embedded_moments[0] - mass,
        embedded_moments[0] * (embedded_moments[1] - mean),
        embedded_moments[2] - squares,
    )
    return np.stack([mass, mean, squares, *errors, 0 * mass])[:, None]


def _compute_weighted_sum(weights: Array, values: Any) -> Array:
    """Sum `values` (row_count, point_count, column_count) over the points."""
    return np.einsum("qi,nqi->ni", weights, values)
