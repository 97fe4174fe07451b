"""Recurrences along a plate: `lag` shifts by one row, and `scan` is a loop whose body is a scalar graph, as in JAX.

Filters, smoothers and recursions in a model are all scans, so they are differentiated and compiled with the rest of the
log density.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from posteriori.compiler.graph import intervals
from posteriori.compiler.graph.array_ops import (
    PLATE_AXIS,
    broadcast,
    count_rows,
    ensure_trailing_axes,
    gather,
    register_operation,
    stack,
    sum_rows,
    take,
)
from posteriori.compiler.graph.autodiff import differentiate
from posteriori.compiler.graph.elementwise import add_n, equal, minimum, multiply_no_nan
from posteriori.compiler.graph.node import (
    OPERATIONS,
    Node,
    constant,
    make_data_leaf,
    make_node,
    make_placeholder,
    make_plate_indices,
    rebuild_node,
    substitute_all,
    walk_graph,
)
from posteriori.compiler.graph.plates import Plate, make_internal_plate
from posteriori.compiler.graph.scalarization import flatten_to_scalars, scalarize, strip_plate_broadcast
from posteriori.compiler.graph.traits import ADDITIVE, SMOOTH, SMOOTH_CROSS_ROW, RowAccess
from posteriori.compiler.runtime.program import Interpreter
from posteriori.utils.arrays import Array

if TYPE_CHECKING:
    from posteriori.compiler.codegen import Kernel

# Number of elements per call of a compiled scan, chosen so that its buffers fit the CPU cache.
CHUNK_SIZE = 1 << 18
# Minimum number of rows per call of a compiled scan, which amortizes the call overhead.
MIN_CHUNK_ROWS = 256
# Minimum number of evaluation points for SIMD code. With fewer, most lanes would be idle, so scalar code is compiled.
MIN_VECTORIZED_POINTS = 4
JIT_THRESHOLD_CALLS = 30_000  # this many NumPy calls take about as long as LLVM takes to load and compile
# Number of scan bodies whose compiled code is kept in the LRU cache.
EVALUATOR_CACHE_SIZE = 128
# Number of backward scans that are cached, so that the pullbacks of all arguments of a scan share the result.
ADJOINT_CACHE_SIZE = 8
_LOOP_PLATE = make_internal_plate("loop")


class Carry(NamedTuple):
    """The state that one row passes to the next, and its value before the first row."""

    next_value: Node
    initial_value: Node


class ScanBody(NamedTuple):
    """One iteration of a scan, in scalars. The first `state_count` outputs become the first leaves of the next row."""

    outputs: tuple[Node, ...]
    leaves: tuple[Node, ...]
    state_count: int
    # The outputs that are stored for every row. Only the last row of the other outputs is valid.
    per_row_output_indices: tuple[int, ...]

    @property
    def operation_nodes(self) -> list[Node]:
        """The nodes of the body other than leaves and constants, in topological order."""
        return [node for node in walk_graph(self.outputs) if node.args]


def build_last_row_index(plate: Plate) -> Node:
    return count_rows(plate) - 1


def take_last_row(x: Node, plate: Plate) -> Node:
    """Return the last row of `x`. It is written as a masked sum, so that no other row has to be stored."""
    return sum_rows(multiply_no_nan(equal(make_plate_indices(plate), build_last_row_index(plate)), x)) if x.plate else x


@register_operation(
    "flip",
    lambda x: x[..., ::-1, :, :],
    intervals.inherit_first,
    lambda result, adjoint, _: OPERATIONS["flip"].build(adjoint),
    is_linear=True,
    traits=SMOOTH_CROSS_ROW,
)
def flip(x: Node) -> Node:
    """Reverse the order of the rows."""
    if not x.plate or x.op == "broadcast_plate":
        return x
    return x.args[0] if x.op == "flip" else make_node("flip", (x,), x.plate, x.shape)


def flip_all(nodes: Sequence[Node], plate: Plate) -> list[Node]:
    """Reverse the rows of `nodes`, pushing the reversal toward the leaves so that data are reversed once per fit."""
    flipped: dict[Node, Node] = {}

    def should_enter(node: Node) -> bool:
        return node.plate == plate and bool(node.placeholders and node.args) and OPERATIONS[node.op].is_elementwise

    for node in walk_graph(nodes, should_enter):
        flipped[node] = rebuild_node(node, [flipped[arg] for arg in node.args]) if should_enter(node) else flip(node)
    return [flipped[node] for node in nodes]


def _evaluate_lag(x: Array, initial_value: Array) -> Array:
    shifted = np.empty(
        np.broadcast_shapes(x.shape, ensure_trailing_axes(initial_value).shape) if x.shape[PLATE_AXIS] else x.shape
    )
    shifted[..., :1, :, :], shifted[..., 1:, :, :] = initial_value, x[..., :-1, :, :]
    return shifted


def _pull_back_lag(result: Node, adjoint: Node, arg_index: int) -> Node:
    rows, last_index = make_plate_indices(result.required_plate), build_last_row_index(result.required_plate)
    if arg_index:
        return multiply_no_nan(equal(rows, 0), adjoint)
    return multiply_no_nan(1 - equal(rows, last_index), gather(adjoint, minimum(rows + 1, last_index)))


@register_operation(
    "lag", _evaluate_lag, intervals.union, _pull_back_lag, traits=ADDITIVE._replace(row_access=RowAccess.EARLIER_ROWS)
)
def lag(x: Node, initial_value: Node) -> Node:
    """Shift `x` down by one row. The first row becomes `initial_value`, which must have no plate."""
    return make_node("lag", (x, initial_value), x.plate, x.shape)


class _ScanEvaluator:
    """Evaluates a scan body row by row with NumPy, and compiles it after `JIT_THRESHOLD_CALLS` NumPy calls."""

    def __init__(self, body: ScanBody) -> None:
        self._body = body
        self._interpreter = Interpreter(body.outputs, body.leaves)
        self._numpy_call_count = 0
        self._kernels: dict[Any, Kernel | None] = {}

    def _get_or_compile_kernel(
        self, row_mask: tuple[bool, ...], shared_mask: tuple[bool, ...], is_scalar: bool
    ) -> Kernel | None:
        """Return the kernel for arguments that vary by row as in `row_mask` and are data as in `shared_mask`."""
        from posteriori.compiler.codegen import compile_kernel

        if (row_mask, shared_mask, is_scalar) not in self._kernels:
            args = [
                (make_data_leaf if is_shared else make_placeholder)(("argument", i), _LOOP_PLATE if has_rows else None)
                for i, (has_rows, is_shared) in enumerate(zip(row_mask, shared_mask))
            ]
            data_inputs = [arg for arg in args if arg.op == "data"]
            varying_inputs = [arg for arg in args if arg.op == "placeholder"]
            kernel = compile_kernel([scan(*args, self._body)], data_inputs, varying_inputs, 1 if is_scalar else None)
            self._kernels[row_mask, shared_mask, is_scalar] = kernel
        return self._kernels[row_mask, shared_mask, is_scalar]

    def __call__(self, args: list[Array]) -> Array:
        """Return the outputs, of shape (output_count, row_count, point_count, batch_size)."""
        body, row_count = self._body, len(args[-1])
        batch_shape = np.broadcast_shapes(*(arg.shape[1:] for arg in args))
        shared_mask = [i >= body.state_count and arg.shape[1:] == (1, 1) for i, arg in enumerate(args)]
        self._numpy_call_count += row_count * (len(self._interpreter.nodes) + len(body.outputs))
        kernel = None
        if self._numpy_call_count > JIT_THRESHOLD_CALLS and row_count > 1:
            kernel = self._get_or_compile_kernel(
                tuple(len(arg) > 1 for arg in args), tuple(shared_mask), math.prod(batch_shape) < MIN_VECTORIZED_POINTS
            )
        chunk_row_count = (
            max(CHUNK_SIZE // (len(body.outputs) * math.prod(batch_shape)), MIN_CHUNK_ROWS) if kernel else 1
        )
        result, state = np.zeros((len(body.outputs), row_count, *batch_shape)), args[: body.state_count]
        for start in range(0, row_count, chunk_row_count):
            chunk_args = [
                *state,
                *(x[start : start + chunk_row_count] if len(x) > 1 else x for x in args[body.state_count :]),
            ]
            if kernel:
                data_inputs = [x for x, is_shared in zip(chunk_args, shared_mask) if is_shared]
                varying_inputs = [x for x, is_shared in zip(chunk_args, shared_mask) if not is_shared]
                outputs = list(kernel(data_inputs, varying_inputs)[0])
            else:
                outputs = self._interpreter(chunk_args[:-1])
            for j in body.per_row_output_indices:
                result[j, start : start + chunk_row_count] = outputs[j]
            state = [x[-1:] for x in outputs[: body.state_count]]
        for column, x in zip(result, outputs if row_count else ()):
            column[-1] = x[-1]
        return result


_get_scan_evaluator = lru_cache(EVALUATOR_CACHE_SIZE)(_ScanEvaluator)


def _evaluate_scan(*args: Any) -> Array:
    return _get_scan_evaluator(args[-1])([ensure_trailing_axes(np.asarray(arg)) for arg in args[:-1]])


@lru_cache(ADJOINT_CACHE_SIZE)
def _build_leaf_adjoints(result: Node, adjoint: Node) -> list[Node]:
    """Return the adjoint of each leaf of the body in each row, by backpropagation through time.

    The adjoints of the states are a second scan, from the last row to the first.
    """
    body: ScanBody = result.attr
    plate, states = result.required_plate, body.leaves[: body.state_count]
    output_adjoints = flatten_to_scalars(adjoint)
    seeds = [
        element if element.scalar_value == 0 else make_placeholder(("seed", j))
        for j, element in enumerate(output_adjoints)
    ]
    state_adjoints = [make_placeholder(("adjoint", k)) for k in range(body.state_count)]
    leaf_adjoints = differentiate(
        add_n(
            [multiply_no_nan(weight, x) for weight, x in zip([*seeds, *state_adjoints], [*body.outputs, *body.outputs])]
        ),
        body.leaves,
    )
    stored_indices = {body.outputs[j]: j for j in body.per_row_output_indices}
    previous_states = [
        take(result, stored_indices[leaf]) if leaf in stored_indices else lag(take(result, k), result.args[k])
        for k, leaf in enumerate(states)
    ]
    replacements = dict(
        zip([*body.leaves, *seeds], [*previous_states, *result.args[body.state_count : -1], *output_adjoints])
    )
    backward_updates = substitute_all(
        leaf_adjoints[: body.state_count], dict(zip(replacements, flip_all(list(replacements.values()), plate)))
    )
    resolved_adjoints = resolve_recurrences(
        {leaf: Carry(x, constant(0)) for leaf, x in zip(state_adjoints, backward_updates)}, plate
    )
    return substitute_all(
        leaf_adjoints,
        replacements | dict(zip(state_adjoints, flip_all([resolved_adjoints[leaf] for leaf in state_adjoints], plate))),
    )


def _pull_back_scan(result: Node, adjoint: Node, arg_index: int) -> Node:
    leaf_adjoint = _build_leaf_adjoints(result, adjoint)[arg_index]
    return (
        multiply_no_nan(equal(make_plate_indices(result.required_plate), 0), leaf_adjoint)
        if arg_index < result.attr.state_count
        else leaf_adjoint
    )


@register_operation(
    "scan", _evaluate_scan, pullback=_pull_back_scan, traits=SMOOTH._replace(row_access=RowAccess.EARLIER_ROWS)
)
def scan(*arguments: Any) -> Node:
    """Return the vector of the body's outputs in each row.

    The `arguments` are the initial states, the inputs, the row indices of the plate and the `ScanBody`.
    """
    *args, body = arguments
    return make_node("scan", tuple(args), args[-1].plate, (len(body.outputs),), body)


def build_scan(
    carries: Mapping[Node, Carry], outputs: Sequence[Node], plate: Plate, per_row_output_count: int | None = None
) -> list[Node]:
    """Return the value of `outputs` in each row of a scan along `plate`.

    The keys of `carries` are placeholders for the states, in terms of which `outputs` and the next values are written.
    Only the last row is valid for the scalar outputs after the first `per_row_output_count`.
    """
    states = [element for placeholder in carries for element in flatten_to_scalars(placeholder)]
    slots = {element: make_placeholder(("slot", i)) for i, element in enumerate(states)}

    def get_slot(element: Node) -> Node:
        element = strip_plate_broadcast(element)
        return (
            element if element.op == "constant" else slots.setdefault(element, make_placeholder(("slot", len(slots))))
        )

    def should_enter(node: Node) -> bool:
        return node.op == "broadcast_plate" or not node.placeholders.isdisjoint(carries)

    next_values = [broadcast(carry.next_value, None, key.shape) for key, carry in carries.items()]
    scalars = [
        element for array in scalarize([*next_values, *outputs], should_enter, get_slot) for element in array.flat
    ]
    next_states, output_scalars = scalars[: len(states)], scalars[len(states) :]
    results = (*next_states, *(x for x in dict.fromkeys(output_scalars) if x not in next_states))
    used_slots = frozenset().union(*(x.placeholders for x in results))
    inputs = [element for element in list(slots)[len(states) :] if slots[element] in used_slots]
    initial_states = flatten_to_scalars(
        *(broadcast(carry.initial_value, None, key.shape) for key, carry in carries.items())
    )
    leaves = tuple(slots[element] for element in (*states, *inputs))
    stored_indices = [j for j, x in enumerate(results) if x in output_scalars[:per_row_output_count]]
    # The backward scan needs every state, either before or after each row.
    if any(x.placeholders for x in (*initial_states, *inputs)):
        stored_indices += [
            j
            for j in range(len(states))
            if j not in stored_indices and leaves[j] not in output_scalars[:per_row_output_count]
        ]
    body = ScanBody(results, leaves, len(states), tuple(stored_indices))
    scan_node = scan(*initial_states, *inputs, make_plate_indices(plate), body)
    output_nodes = iter(take(scan_node, results.index(x)) for x in output_scalars)
    return [assemble_from_scalars(output_nodes, output.shape) for output in outputs]


def assemble_from_scalars(scalars: Iterator[Node], shape: tuple[int, ...]) -> Node:
    """Return a node of the given `shape` whose elements are the next items of `scalars`, in row-major order."""
    if not shape:
        return next(scalars)
    return stack(*(assemble_from_scalars(scalars, shape[1:]) for _ in range(shape[0])))


def find_reachable(start_nodes: Collection[Node], get_neighbors: Callable[[Node], Collection[Node]]) -> set[Node]:
    """Return `start_nodes` and all nodes that are reachable from them through `get_neighbors`."""
    reachable, pending = set(start_nodes), list(start_nodes)
    while pending:
        new_nodes = set(get_neighbors(pending.pop())) - reachable
        reachable |= new_nodes
        pending += new_nodes
    return reachable


def resolve_recurrences(carries: Mapping[Node, Carry], plate: Plate) -> dict[Node, Node]:
    """Map each state placeholder in `carries` to a node for its value before each row.

    Strongly connected components are resolved in dependency order. A cyclic one becomes a `scan`, and any other a
    `lag`.
    """
    unresolved, resolved = dict(carries), dict[Node, Node]()
    while unresolved:
        dependencies = {
            key: carry.next_value.placeholders.intersection(unresolved) for key, carry in unresolved.items()
        }
        component = min((find_reachable([key], dependencies.__getitem__) for key in unresolved), key=len)
        component_carries = {key: unresolved.pop(key) for key in list(unresolved) if key in component}
        if any(dependencies[key] for key in component_carries):
            component_values = dict(
                zip(component_carries, build_scan(component_carries, list(component_carries), plate))
            )
        else:
            component_values = {
                key: lag(broadcast(carry.next_value, plate, key.shape), carry.initial_value)
                for key, carry in component_carries.items()
            }
        resolved |= component_values
        next_values = substitute_all([carry.next_value for carry in unresolved.values()], component_values)
        unresolved = {key: carry._replace(next_value=x) for (key, carry), x in zip(unresolved.items(), next_values)}
    return resolved
