"""Runs NUTS chains in the SIMD lanes of the compiled gradient, on threads, in time slices that can be interrupted."""

from __future__ import annotations

import math
import time
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from posteriori.compiler.codegen import Kernel, compile_kernel
from posteriori.compiler.codegen.jit import detect_host_processor
from posteriori.compiler.graph.node import walk_graph
from posteriori.compiler.runtime.program import Program
from posteriori.inference.engines.nuts import trajectory
from posteriori.inference.engines.nuts.trajectory import (
    MAX_TREE_DEPTH,
    ChainStates,
    KernelBuffers,
    PackedPreconditioner,
    TrajectoryOptions,
)
from posteriori.inference.engines.sampling.preconditioner import Preconditioner
from posteriori.inference.target.marginal_density import ContinuousDensity
from posteriori.utils.arrays import Array
from posteriori.utils.threads import WORKER_COUNT, parallel_map

# The number of chains. They are the independent replicates of the error estimate, and fill the SIMD lanes.
CHAIN_COUNT = 32
TIME_SLICE_SECONDS = 0.03  # the interval between deadline checks; it has no effect on the draws
# The mean acceptance probability to which the step size is tuned; Stan's default `adapt_delta`.
DEFAULT_TARGET_ACCEPT_RATE = 0.8


class ChainSegment(NamedTuple):
    """Consecutive draws of all chains, with their sampler statistics."""

    draws: Array  # (dimension, draw_count, chain_count)
    accept_rate: float
    gradient_count: int
    divergence_count: int
    max_depth_count: int  # trajectories that reached the maximum tree depth


# The fewest SIMD lanes per thread. Narrower vectors would lose more speed than the additional threads gain.
MIN_LANE_COUNT = 4


@lru_cache(16)
def compile_gradient_kernel(gradient_program: Program) -> Kernel | None:
    """Compile the gradient with one chain per SIMD lane, or return None if it cannot be compiled."""
    # Use fewer lanes where the full width would leave threads idle.
    chains_per_thread = CHAIN_COUNT >> (WORKER_COUNT.bit_length() - 1)
    lane_count = min(detect_host_processor().lane_count, max(chains_per_thread, MIN_LANE_COUNT))
    return compile_kernel(
        gradient_program.outputs, gradient_program.data_inputs, gradient_program.placeholders, lane_count
    )


@lru_cache(16)
def _contains_indicator_constraint(gradient_program: Program) -> bool:
    """Return True if the log density has a branch that is -inf."""
    nodes = walk_graph(gradient_program.outputs[:1], lambda node: node.placeholders)
    return any(node.op == "where" and node.placeholders and node.args[2].scalar_value == -math.inf for node in nodes)


def _allocate_aligned(size: int, lane_count: int) -> Array:
    """Return `size` zeros aligned to 64 bytes, with shape (size / lane_count, lane_count)."""
    buffer = np.zeros(size + 8)
    return buffer[-buffer.ctypes.data // 8 % 8 :][:size].reshape(-1, lane_count)


def _pack_preconditioner(preconditioner: Preconditioner) -> PackedPreconditioner:
    columns = np.empty((len(preconditioner.shared_indices), preconditioner.dimension))
    columns.T[preconditioner.shared_indices], columns.T[preconditioner.local_indices] = (
        preconditioner.dense_block,
        preconditioner.coupling,
    )
    return PackedPreconditioner(
        preconditioner.shared_indices,
        columns,
        preconditioner.local_indices,
        np.ascontiguousarray(preconditioner.local_blocks),
    )


# The largest factor by which the steps per time slice grow at once, because the timing of a short slice is noisy.
MAX_SLICE_GROWTH = 8


class NutsChains:
    """The state of all chains. The caller may change any public attribute between calls to `advance`.

    `position` and `scale` have shape (dimension, chain_count).
    """

    def __init__(self, density: ContinuousDensity, position: Array, scale: Array, rng: np.random.Generator) -> None:
        self.position, self.scale = position, scale
        self.preconditioner = Preconditioner.from_diagonal(density.target, np.ones(len(position)))
        self.step_size = np.ones(CHAIN_COUNT)
        self._seeds = rng.integers(1 << 64, size=(CHAIN_COUNT, 1), dtype=np.uint64)
        self._vectors = np.zeros((CHAIN_COUNT, trajectory.VECTOR_COUNT, len(position)))
        self._steps_per_slice = 1
        self.set_density(density)

    def set_density(self, density: ContinuousDensity) -> None:
        """Use `density` from now on, binding its compiled gradient to its data."""
        self.density, target = density, density.target
        gradient_program = target.unconstrained.gradient_program
        assert gradient_program
        kernel = compile_gradient_kernel(gradient_program)
        self._has_indicator_constraints = _contains_indicator_constraint(gradient_program)
        self._bound_kernel = (
            kernel.bind(target.data.evaluate_all(gradient_program.data_inputs), target.data.plate_lengths)
            if kernel
            else None
        )
        discrete_values = np.ascontiguousarray(target.discrete_values, float)
        if bound_kernel := self._bound_kernel:
            sizes = bound_kernel.placeholders_size, bound_kernel.outputs_size, bound_kernel.scratch_size
            self._kernel_buffers = [
                KernelBuffers(
                    bound_kernel.function_address,
                    bound_kernel.data_address,
                    discrete_values,
                    *(_allocate_aligned(size, bound_kernel.lane_count) for size in sizes),
                )
                for _ in range(CHAIN_COUNT // bound_kernel.lane_count)
            ]
        else:
            self._kernel_buffers = [KernelBuffers(0, 0, discrete_values, *np.zeros((3, 1, 1)))]

    def advance(
        self,
        draw_count: int,
        max_tree_depth: int = MAX_TREE_DEPTH,
        target_accept_rate: float = DEFAULT_TARGET_ACCEPT_RATE,
        adaptation_rate: float = 0.0,
    ) -> ChainSegment:
        """Take `draw_count` draws from each chain. A positive `adaptation_rate` tunes each chain's step size."""
        origin, scale = np.array(self.position.T, order="C"), np.array(self.scale.T, order="C")
        scalars = np.zeros((CHAIN_COUNT, trajectory.SCALAR_COUNT))
        draws = np.empty((CHAIN_COUNT, draw_count, len(self.position)))
        scalars[:, trajectory.STEP_SIZE] = self.step_size
        self._vectors[:, trajectory.CURRENT] = 0.0
        chain_states = ChainStates(
            origin,
            scale,
            self._vectors,
            scalars,
            self._seeds,
            position=origin.copy(),
            log_density=np.zeros(CHAIN_COUNT),
            gradient=np.zeros(origin.shape),
            draws=draws,
        )
        preconditioner = _pack_preconditioner(self.preconditioner)
        options = TrajectoryOptions(
            max_tree_depth, target_accept_rate, adaptation_rate, self._has_indicator_constraints
        )
        if self._bound_kernel:
            self._advance_in_threads(chain_states, preconditioner, options)
        else:
            is_finished = False
            while not is_finished:
                chain_states.log_density[:], chain_states.gradient.T[:] = self.density.value_and_gradient(
                    chain_states.position.T
                )
                is_finished = trajectory.advance_chains(
                    chain_states, preconditioner, options, self._kernel_buffers[0], 1
                )
        self.position = draws[:, -1].T.copy()
        self.step_size = scalars[:, trajectory.STEP_SIZE].copy()
        accept_rate_sum, *counts = scalars[:, trajectory.ACCEPT_RATE_SUM :].sum(0).tolist()
        return ChainSegment(draws.T, accept_rate_sum / (CHAIN_COUNT * draw_count), *map(int, counts))

    def _advance_in_threads(
        self, chain_states: ChainStates, preconditioner: PackedPreconditioner, options: TrajectoryOptions
    ) -> None:
        """Advance the chains with the compiled gradient, one group of lanes per job, until all have their draws."""
        lane_count = CHAIN_COUNT // len(self._kernel_buffers)
        # Each job references the kernel, which keeps the machine code alive if the job outlasts a KeyboardInterrupt.
        jobs = [
            (
                ChainStates(*(field[i * lane_count : (i + 1) * lane_count] for field in chain_states)),
                buffers,
                self._bound_kernel,
            )
            for i, buffers in enumerate(self._kernel_buffers)
        ]
        while jobs:
            self.density.check_deadline()
            start_time = time.perf_counter()
            finished = parallel_map(
                lambda job: trajectory.advance_chains(job[0], preconditioner, options, job[1], self._steps_per_slice),
                jobs,
            )
            if not any(finished):
                self._steps_per_slice = max(
                    int(
                        self._steps_per_slice
                        * min(TIME_SLICE_SECONDS / (time.perf_counter() - start_time), MAX_SLICE_GROWTH)
                    ),
                    1,
                )
            jobs = [job for job, is_finished in zip(jobs, finished) if not is_finished]
