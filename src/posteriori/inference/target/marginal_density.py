"""The log density of one batch element in its continuous coordinates, with the discrete variables summed out."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from posteriori.compiler.runtime.program import Program
from posteriori.inference.target.target import Target
from posteriori.numerics.segments import zero_nonfinite
from posteriori.utils.arrays import Array

MAX_CHUNK_COST = 5e7  # scalar operations between two deadline checks
MAX_CHUNK_ELEMENTS = 1 << 21  # coordinate values per chunk; bounds memory
# The fewest points per chunk; fewer would leave SIMD lanes or threads idle.
MIN_CHUNK_POINTS = 32


def logsumexp_array(log_values: Array, axis: int = -1) -> Array:
    """Compute log(sum(exp(log_values))) along `axis` without overflow."""
    if log_values.shape[axis] == 1:
        return log_values.squeeze(axis)
    shift = zero_nonfinite(log_values.max(axis, keepdims=True))
    return np.log(np.exp(log_values - shift).sum(axis)) + shift.squeeze(axis)


class ContinuousDensity:
    """The marginal log density of a target with one batch element, summed over its subproblems.

    Points have shape (dimension, ...), and results have the same trailing axes. `stage` and `progress_fraction` are
    shown in progress reports.
    """

    def __init__(self, target: Target, stage: str) -> None:
        self.target, self.dimension = target, target.dimension
        self.stage = stage
        self.progress_fraction: float | None = None
        self._subproblem_indices = np.arange(target.subproblem_count)

    @property
    def cost_per_point(self) -> int:
        """The number of scalar operations that one point takes."""
        return self.target.unconstrained.density_program.estimate_cost(self.target.data) * self.target.subproblem_count

    def check_deadline(self) -> None:
        self.target.settings.check_deadline(self.stage, self.progress_fraction)

    def _evaluate_chunks(self, program: Program, points: Array) -> Iterator[tuple[Array, list[Array]]]:
        """Yield each chunk's log density, with shape (point_count, subproblem_count), and the other outputs."""
        points = points.reshape(self.dimension, -1, 1)
        subproblem_count = self.target.subproblem_count
        max_point_count = (
            min(MAX_CHUNK_COST / (program.estimate_cost(self.target.data) + 1), MAX_CHUNK_ELEMENTS / self.dimension)
            / subproblem_count
        )
        chunk_size = max(
            int(max_point_count) // MIN_CHUNK_POINTS * MIN_CHUNK_POINTS or int(max_point_count),
            -(-MIN_CHUNK_POINTS // subproblem_count),
        )
        for start in range(0, points.shape[1], chunk_size):
            self.check_deadline()
            chunk = points[:, start : start + chunk_size]
            value, *other_outputs = self.target.run_program(program, chunk, self._subproblem_indices)
            yield (
                np.broadcast_to(np.where(value[0] < np.inf, value[0], -np.inf), (chunk.shape[1], subproblem_count)),
                other_outputs,
            )

    def __call__(self, points: Array) -> Array:
        chunks = self._evaluate_chunks(self.target.unconstrained.density_program, points)
        return np.concatenate([logsumexp_array(log_densities) for log_densities, _ in chunks]).reshape(points.shape[1:])

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        """Return the log density, with shape (...), and its gradient, with shape (dimension, ...)."""
        assert self.target.unconstrained.gradient_program
        values, gradients = [], []
        for log_densities, blocks in self._evaluate_chunks(self.target.unconstrained.gradient_program, points):
            values.append(logsumexp_array(log_densities))
            subproblem_gradients = self.target.flatten_blocks(blocks, log_densities.shape)
            if self.target.subproblem_count > 1:
                probabilities = np.exp(log_densities - values[-1][:, None])
                subproblem_gradients = np.where(probabilities > 0, probabilities * subproblem_gradients, 0.0).sum(
                    -1, keepdims=True
                )
            gradients.append(subproblem_gradients[..., 0])
        return np.concatenate(values).reshape(points.shape[1:]), np.hstack(gradients).reshape(points.shape)

    def evaluate_and_sample_discrete(self, points: Array, uniform: Array) -> tuple[Array, Array]:
        """Return the log density and a conditional draw of the discrete variables, by inverting `uniform`."""
        log_densities, sampled_indices, offset = [], [], 0
        for subproblem_log_densities, _ in self._evaluate_chunks(self.target.unconstrained.density_program, points):
            log_densities.append(logsumexp_array(subproblem_log_densities))
            cdf = np.exp(subproblem_log_densities[:, :-1] - log_densities[-1][:, None]).cumsum(1)
            sampled_indices.append((cdf <= uniform.ravel()[offset : offset + len(cdf), None]).sum(1))
            offset += len(cdf)
        return np.concatenate(log_densities).reshape(points.shape[1:]), self.target.discrete_values[
            :, np.concatenate(sampled_indices).reshape(points.shape[1:])
        ]

    def sample_discrete_values(self, points: Array, rng: np.random.Generator) -> Array:
        """Draw the discrete variables given each point. The result has shape (discrete_count, ...)."""
        if self.target.subproblem_count == 1:
            return self.target.discrete_values[:, np.zeros(points.shape[1:], np.intp)]
        return self.evaluate_and_sample_discrete(points, rng.random(points.shape[1:]))[1]

    def sample_initial_points(self, rng: np.random.Generator, point_count: int, scale: float = 1.0) -> Array:
        """Draw points with shape (dimension, point_count), dispersed roughly `scale` times as widely as the prior."""
        z_scores = scale * rng.standard_normal((self.dimension, point_count))
        return self.target.make_initial_points(z_scores, rng.integers(self.target.subproblem_count, size=1))[..., 0]
