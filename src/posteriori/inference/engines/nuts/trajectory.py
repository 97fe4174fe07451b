"""The No-U-Turn sampler (Hoffman and Gelman, 2014) as a state machine that consumes one gradient per step.

Chains can therefore share the lanes of one vectorized gradient without waiting for each other's trajectories. Draws are
multinomial (Betancourt, 2017), and U-turns are also checked across the junction of two subtrees, as in Stan. A chain
moves in whitened coordinates z, and its position is `origin + scale * preconditioner(z)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from posteriori.utils.arrays import Array

# The most doublings of a trajectory; Stan's default.
MAX_TREE_DEPTH = 10
# A larger error in the Hamiltonian is a divergence, as in Stan.
MAX_ENERGY_ERROR = 1000.0

# Row indices into a chain's `vectors`.
ENDPOINTS = 0  # position, momentum and gradient of the backward end, then of the forward end
CURRENT = 6  # position and gradient of the draw selected from the tree
PROPOSAL = 8  # position and gradient of the draw selected from the subtree under construction
MOMENTUM_SUM = 10  # sum of the momenta of the tree
JUNCTION_MOMENTUM = 11  # momentum at the end of the tree from which the new subtree grows
SUBTREE_MOMENTUM_SUM = 12  # sum of the momenta of the subtrees being merged
SUBTREES = 14  # for each depth: the momentum sum, first momentum and last momentum of a completed subtree
VECTOR_COUNT = SUBTREES + 3 * MAX_TREE_DEPTH

# Indices into a chain's `scalars`.
(
    STEP_SIZE,
    SIGNED_STEP,
    INITIAL_ENERGY,
    TREE_LOG_WEIGHT,
    SUBTREE_LOG_WEIGHT,
    CURRENT_LOG_DENSITY,
    PROPOSAL_LOG_DENSITY,
    TREE_DEPTH,
    LEAF_COUNT,
    LEAPFROG_COUNT,
    ACCEPT_PROBABILITY_SUM,
    DRAW_COUNT,
) = range(12)
# Indices into a chain's `scalars` of the statistics that are summed over all its draws.
ACCEPT_RATE_SUM, GRADIENT_COUNT, DIVERGENCE_COUNT, MAX_DEPTH_COUNT = range(12, 16)
SCALAR_COUNT = 16


class TrajectoryOptions(NamedTuple):
    """The settings that all chains share."""

    max_tree_depth: int
    target_accept_rate: float  # the mean acceptance probability to which each chain tunes its step size
    adaptation_rate: float  # the gain of the Robbins-Monro update of the log step size; zero keeps it fixed
    has_indicator_constraints: bool  # if so, a density of zero is a constraint violation, and not a divergence


class PackedPreconditioner(NamedTuple):
    """A preconditioner as arrays. Row j of `shared_columns` is its matrix column for coordinate `shared_indices[j]`."""

    shared_indices: Array
    shared_columns: Array
    local_indices: Array
    local_blocks: Array


class ChainStates(NamedTuple):
    """The mutable state of a group of chains. The first axis of each field runs over the chains."""

    origin: Array
    scale: Array
    vectors: Array
    scalars: Array
    seeds: Array
    position: Array  # where the next gradient must be evaluated
    log_density: Array
    gradient: Array
    draws: Array


class KernelBuffers(NamedTuple):
    """A bound kernel with one thread's buffers. If `function_address` is 0, the caller supplies each gradient."""

    function_address: int
    data_address: int
    discrete_values: Array
    inputs: Array
    outputs: Array
    scratch: Array


def _compile(function: Callable[..., Any]) -> Any:
    """Compile with Numba. Sums may be reordered, but NaN and infinity follow IEEE 754.

    The functions allocate nothing, so reference counting is disabled.
    """
    options: dict[str, Any] = {
        "nogil": True,
        "fastmath": {"reassoc", "contract"},
        "error_model": "numpy",
        "_nrt": False,
    }
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no cache directory is writable
        return numba.njit(**options)(function)


def _define_kernel_call(context: Any, address: Any, inputs: Any, outputs: Any, data: Any, scratch: Any) -> Any:
    """Define an intrinsic that calls machine code at an address argument, so that Numba can cache the caller."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [arg.type for arg in args[1:]])
        builder.call(builder.inttoptr(args[0], function_type.as_pointer()), args[1:])

    return numba.void(*[numba.intp] * 5), generate_code


_call_kernel: Any = intrinsic(_define_kernel_call)


@_compile
def _draw_uniform(seed: Array) -> float:
    """Return a uniform draw on [0, 1) by SplitMix64 (Steele, Lea and Flood, 2014), advancing `seed`."""
    seed[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = (seed[0] ^ seed[0] >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return ((bits ^ bits >> np.uint64(31)) >> np.uint64(11)) * 2.0**-53


@_compile
def _fill_normal(out: Array, seed: Array) -> None:
    """Fill `out` with standard normal draws by Marsaglia's polar method."""
    filled_count = 0
    while filled_count < len(out):
        a, b = 2 * _draw_uniform(seed) - 1, 2 * _draw_uniform(seed) - 1
        squared_radius = a * a + b * b
        if 0 < squared_radius < 1:
            factor = math.sqrt(-2 * math.log(squared_radius) / squared_radius)
            out[filled_count], out[min(filled_count + 1, len(out) - 1)] = a * factor, b * factor
            filled_count += 2


@_compile
def _dot(a: Array, b: Array) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@_compile
def _copy(out: Array, x: Array) -> None:
    for i in range(len(out)):
        out[i] = x[i]


@_compile
def _add_scaled(out: Array, factor: float, x: Array) -> None:
    for i in range(len(out)):
        out[i] += factor * x[i]


@_compile
def _unwhiten(out: Array, whitened: Array, preconditioner: PackedPreconditioner, origin: Array, scale: Array) -> None:
    """Write the position at whitened coordinates into `out`."""
    for i in range(len(out)):
        out[i] = 0.0
    for j in range(len(preconditioner.shared_indices)):
        _add_scaled(out, whitened[preconditioner.shared_indices[j]], preconditioner.shared_columns[j])
    for group in range(len(preconditioner.local_indices)):
        for i in range(preconditioner.local_indices.shape[1]):
            for j in range(preconditioner.local_indices.shape[1]):
                out[preconditioner.local_indices[group, i]] += (
                    preconditioner.local_blocks[group, i, j] * whitened[preconditioner.local_indices[group, j]]
                )
    for i in range(len(out)):
        out[i] = origin[i] + scale[i] * out[i]


@_compile
def _pull_back_gradient(out: Array, gradient: Array, preconditioner: PackedPreconditioner, scale: Array) -> None:
    """Write the gradient in whitened coordinates into `out`. This scales `gradient` in place."""
    for i in range(len(out)):
        gradient[i] *= scale[i]
    for j in range(len(preconditioner.shared_indices)):
        out[preconditioner.shared_indices[j]] = _dot(preconditioner.shared_columns[j], gradient)
    for group in range(len(preconditioner.local_indices)):
        for j in range(preconditioner.local_indices.shape[1]):
            total = 0.0
            for i in range(preconditioner.local_indices.shape[1]):
                total += preconditioner.local_blocks[group, i, j] * gradient[preconditioner.local_indices[group, i]]
            out[preconditioner.local_indices[group, j]] = total


@_compile
def _logaddexp(a: float, b: float) -> float:
    return max(a, b) + math.log1p(math.exp(-abs(a - b)))


@_compile
def _has_u_turn(
    momentum_sum: Array, first_momentum: Array, last_momentum: Array, new_sum: Array, new_first: Array, new_last: Array
) -> bool:
    """Return True if two adjacent subtrees meet the generalized U-turn criterion (Betancourt, 2013).

    Three spans are tested: both subtrees together, and each subtree extended by the adjacent point of the other.
    """
    # Each of the three spans gives two dot products: of its momentum sum with the momentum at either end.
    merged_first = merged_last = left_first = left_last = right_first = right_last = 0.0
    for i in range(len(momentum_sum)):
        merged_sum = momentum_sum[i] + new_sum[i]
        left_sum = momentum_sum[i] + new_first[i]
        right_sum = last_momentum[i] + new_sum[i]
        merged_first = merged_first + merged_sum * first_momentum[i]
        merged_last = merged_last + merged_sum * new_last[i]
        left_first = left_first + left_sum * first_momentum[i]
        left_last = left_last + left_sum * new_first[i]
        right_first = right_first + right_sum * last_momentum[i]
        right_last = right_last + right_sum * new_last[i]
    return not min(merged_first, merged_last, left_first, left_last, right_first, right_last) > 0


@_compile
def _get_active_endpoint(scalars: Array) -> int:
    """Return the row in `vectors` of the end from which the trajectory is growing."""
    return ENDPOINTS + 3 * int(scalars[SIGNED_STEP] > 0)


@_compile
def _start_subtree(vectors: Array, scalars: Array, seed: Array) -> None:
    """Choose a random direction for the next doubling of the tree."""
    scalars[SIGNED_STEP] = abs(scalars[SIGNED_STEP]) if _draw_uniform(seed) < 0.5 else -abs(scalars[SIGNED_STEP])
    scalars[LEAF_COUNT] = 0
    _copy(vectors[JUNCTION_MOMENTUM], vectors[_get_active_endpoint(scalars) + 1])


# The smallest random factor on the step size. Jitter of 15% either way prevents resonance with a periodic orbit.
MIN_STEP_JITTER = 0.85
# The random factor on the step size is uniform on [MIN_STEP_JITTER, MIN_STEP_JITTER + STEP_JITTER_WIDTH).
STEP_JITTER_WIDTH = 0.3


@_compile
def _start_trajectory(vectors: Array, scalars: Array, seed: Array) -> None:
    """Draw a momentum, and start a new tree at the current draw."""
    _fill_normal(vectors[MOMENTUM_SUM], seed)
    for endpoint in (ENDPOINTS, ENDPOINTS + 3):
        _copy(vectors[endpoint], vectors[CURRENT])
        _copy(vectors[endpoint + 1], vectors[MOMENTUM_SUM])
        _copy(vectors[endpoint + 2], vectors[CURRENT + 1])
    scalars[INITIAL_ENERGY] = 0.5 * _dot(vectors[MOMENTUM_SUM], vectors[MOMENTUM_SUM]) - scalars[CURRENT_LOG_DENSITY]
    scalars[TREE_LOG_WEIGHT] = scalars[TREE_DEPTH] = scalars[LEAPFROG_COUNT] = scalars[ACCEPT_PROBABILITY_SUM] = 0.0
    scalars[SIGNED_STEP] = scalars[STEP_SIZE] * (MIN_STEP_JITTER + STEP_JITTER_WIDTH * _draw_uniform(seed))
    _start_subtree(vectors, scalars, seed)


@_compile
def _add_leaf(vectors: Array, scalars: Array, seed: Array, log_density: float, options: TrajectoryOptions) -> bool:
    """Finish a leapfrog step and add its point to the tree. Return False if the trajectory ends."""
    endpoint = _get_active_endpoint(scalars)
    momentum = vectors[endpoint + 1]
    _add_scaled(momentum, scalars[SIGNED_STEP] / 2, vectors[endpoint + 2])
    log_weight = scalars[INITIAL_ENERGY] + log_density - 0.5 * _dot(momentum, momentum)
    scalars[GRADIENT_COUNT] += 1
    if not -MAX_ENERGY_ERROR < log_weight < math.inf:
        violates_constraint = options.has_indicator_constraints and not log_density > -math.inf
        scalars[DIVERGENCE_COUNT] += not violates_constraint
        scalars[LEAPFROG_COUNT] += not violates_constraint
        return False
    scalars[LEAPFROG_COUNT] += 1
    scalars[ACCEPT_PROBABILITY_SUM] += math.exp(min(log_weight, 0.0))
    leaf_count = int(scalars[LEAF_COUNT])
    scalars[SUBTREE_LOG_WEIGHT] = _logaddexp(scalars[SUBTREE_LOG_WEIGHT], log_weight) if leaf_count else log_weight
    if _draw_uniform(seed) < math.exp(log_weight - scalars[SUBTREE_LOG_WEIGHT]):
        _copy(vectors[PROPOSAL], vectors[endpoint])
        _copy(vectors[PROPOSAL + 1], vectors[endpoint + 2])
        scalars[PROPOSAL_LOG_DENSITY] = log_density

    # Merge completed subtrees of equal depth: one for each trailing 1 bit of the leaf count.
    momentum_sum, first_momentum, depth = vectors[SUBTREE_MOMENTUM_SUM], momentum, 0
    _copy(momentum_sum, momentum)
    while leaf_count >> depth & 1:
        subtree = SUBTREES + 3 * depth
        if _has_u_turn(
            vectors[subtree], vectors[subtree + 1], vectors[subtree + 2], momentum_sum, first_momentum, momentum
        ):
            return False
        _add_scaled(momentum_sum, 1.0, vectors[subtree])
        first_momentum, depth = vectors[subtree + 1], depth + 1
    scalars[LEAF_COUNT] += 1
    if depth < scalars[TREE_DEPTH]:
        _copy(vectors[SUBTREES + 3 * depth], momentum_sum)
        _copy(vectors[SUBTREES + 3 * depth + 1], first_momentum)
        _copy(vectors[SUBTREES + 3 * depth + 2], momentum)
        return True

    # The subtree is complete. Merge it into the tree by biased progressive sampling.
    if _draw_uniform(seed) < math.exp(scalars[SUBTREE_LOG_WEIGHT] - scalars[TREE_LOG_WEIGHT]):
        _copy(vectors[CURRENT], vectors[PROPOSAL])
        _copy(vectors[CURRENT + 1], vectors[PROPOSAL + 1])
        scalars[CURRENT_LOG_DENSITY] = scalars[PROPOSAL_LOG_DENSITY]
    scalars[TREE_LOG_WEIGHT] = _logaddexp(scalars[TREE_LOG_WEIGHT], scalars[SUBTREE_LOG_WEIGHT])
    scalars[TREE_DEPTH] += 1
    if _has_u_turn(
        vectors[MOMENTUM_SUM],
        vectors[2 * ENDPOINTS + 3 - endpoint + 1],
        vectors[JUNCTION_MOMENTUM],
        momentum_sum,
        first_momentum,
        momentum,
    ):
        return False
    if scalars[TREE_DEPTH] == options.max_tree_depth:
        scalars[MAX_DEPTH_COUNT] += 1
        return False
    _add_scaled(vectors[MOMENTUM_SUM], 1.0, momentum_sum)
    _start_subtree(vectors, scalars, seed)
    return True


@_compile
def _advance_chain(
    chains: ChainStates, lane: int, preconditioner: PackedPreconditioner, options: TrajectoryOptions
) -> None:
    """Consume the gradient at one chain's position, and move the position to the next leapfrog point."""
    vectors, scalars, seed = chains.vectors[lane], chains.scalars[lane], chains.seeds[lane]
    origin, scale = chains.origin[lane], chains.scale[lane]
    is_first_step = scalars[SIGNED_STEP] == 0
    _pull_back_gradient(
        vectors[CURRENT + 1 if is_first_step else _get_active_endpoint(scalars) + 2],
        chains.gradient[lane],
        preconditioner,
        scale,
    )
    if is_first_step:
        scalars[CURRENT_LOG_DENSITY] = chains.log_density[lane]
        _start_trajectory(vectors, scalars, seed)
    elif not _add_leaf(vectors, scalars, seed, chains.log_density[lane], options):
        accept_rate = scalars[ACCEPT_PROBABILITY_SUM] / max(scalars[LEAPFROG_COUNT], 1.0)
        scalars[ACCEPT_RATE_SUM] += accept_rate
        scalars[STEP_SIZE] *= math.exp(options.adaptation_rate * (accept_rate - options.target_accept_rate))
        _unwhiten(chains.draws[lane, int(scalars[DRAW_COUNT])], vectors[CURRENT], preconditioner, origin, scale)
        scalars[DRAW_COUNT] += 1
        if scalars[DRAW_COUNT] == chains.draws.shape[1]:
            return
        _start_trajectory(vectors, scalars, seed)
    endpoint = _get_active_endpoint(scalars)
    _add_scaled(vectors[endpoint + 1], scalars[SIGNED_STEP] / 2, vectors[endpoint + 2])
    _add_scaled(vectors[endpoint], scalars[SIGNED_STEP], vectors[endpoint + 1])
    _unwhiten(chains.position[lane], vectors[endpoint], preconditioner, origin, scale)


# In a log-sum-exp, a term this many nats below the partial sum is smaller than the rounding error.
MAX_TERM_GAP_NATS = 40


@_compile
def _evaluate_gradients(chains: ChainStates, buffers: KernelBuffers) -> None:
    """Compute the log density and gradient of every lane, summing over the discrete values."""
    inputs, outputs, discrete_count = buffers.inputs, buffers.outputs, len(buffers.discrete_values)
    lane_count, dimension = chains.position.shape
    for lane in range(lane_count):
        chains.log_density[lane] = -math.inf
        for i in range(dimension):
            inputs[discrete_count + i, lane] = chains.position[lane, i]
    for subproblem_index in range(buffers.discrete_values.shape[1]):
        for i in range(discrete_count):
            for lane in range(lane_count):
                inputs[i, lane] = buffers.discrete_values[i, subproblem_index]
        _call_kernel(
            buffers.function_address,
            inputs.ctypes.data,
            outputs.ctypes.data,
            buffers.data_address,
            buffers.scratch.ctypes.data,
        )
        for lane in range(lane_count):
            partial_sum = chains.log_density[lane]
            value = outputs[0, lane]
            gradient = chains.gradient[lane]
            if not partial_sum - MAX_TERM_GAP_NATS < value < math.inf:
                continue
            if partial_sum < value - MAX_TERM_GAP_NATS:
                chains.log_density[lane] = value
                for i in range(dimension):
                    gradient[i] = outputs[1 + i, lane]
            else:
                chains.log_density[lane] = _logaddexp(partial_sum, value)
                probability = math.exp(value - chains.log_density[lane])
                for i in range(dimension):
                    gradient[i] += probability * (outputs[1 + i, lane] - gradient[i])


@_compile
def advance_chains(
    chains: ChainStates,
    preconditioner: PackedPreconditioner,
    options: TrajectoryOptions,
    buffers: KernelBuffers,
    step_count: int,
) -> bool:
    """Advance each chain by at most `step_count` gradients. Return True once all have their draws."""
    for _ in range(step_count):
        if buffers.function_address:
            _evaluate_gradients(chains, buffers)
        is_finished = True
        for lane in range(len(chains.scalars)):
            if chains.scalars[lane, DRAW_COUNT] < chains.draws.shape[1]:
                _advance_chain(chains, lane, preconditioner, options)
                is_finished &= chains.scalars[lane, DRAW_COUNT] == chains.draws.shape[1]
        if is_finished:
            return True
    return False
