"""Evaluation of graphs. Data-only subexpressions are computed once per fit, and the remainder at any number of points.

`Interpreter` evaluates with NumPy, `DataContext` holds and memoizes the data, and `Program` switches to native code
once the accumulated work amortizes the compilation.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from posteriori.compiler.graph.array_ops import PLATE_AXIS, ensure_trailing_axes
from posteriori.compiler.graph.node import OPERATIONS, Node, PlateIndicesKey, find_data_subexpressions, walk_graph
from posteriori.compiler.graph.plates import Plate
from posteriori.utils.arrays import Array
from posteriori.utils.threads import WORKER_COUNT, parallel_map

if TYPE_CHECKING:
    from posteriori.compiler.codegen import Kernel
    from posteriori.compiler.codegen.runner import PackedInputs

# Number of elements in the largest temporary array of one NumPy pass, chosen to fit the CPU cache.
CHUNK_SIZE = 1 << 15
# Maximum number of elements in a temporary array for which chunking costs more time than it saves.
MAX_UNCHUNKED_SIZE = 2 * CHUNK_SIZE
# Minimum number of evaluation points per NumPy pass. With fewer, vectorizing over the rows of one point is faster.
MIN_CHUNK_POINTS = 12
# Preferred number of batch elements per tile. The batch axis is contiguous, so NumPy's inner loop runs along it.
PREFERRED_TILE_BATCH_SIZE = 256
# Number of tiles per worker thread that amortizes the cost of waking the thread.
TILES_PER_WORKER = 4
# Number of scalar operations for which NumPy takes about as long as LLVM takes to load and compile.
JIT_THRESHOLD_OPERATIONS = 2e7
# Number of topological orders in the LRU cache. It trades memory against repeated graph traversals.
TRAVERSAL_CACHE_SIZE = 512

# Freeing one large block raises glibc's dynamic mmap threshold. Otherwise every large temporary is returned to the
# operating system and causes page faults when it is allocated again.
np.empty(16 << 20, np.uint8)


class Interpreter:
    """Evaluates `outputs` from the values of `inputs` with NumPy, freeing each temporary after its last use."""

    def __init__(self, outputs: Sequence[Node], inputs: Sequence[Node]) -> None:
        slots = {node: slot for slot, node in enumerate(inputs)}
        self.nodes = [node for node in walk_graph(outputs, lambda node: node not in slots) if node not in slots]
        slots.update({node: slot for slot, node in enumerate(self.nodes, len(inputs))})
        unbound_leaves = [node for node in self.nodes if node.op in ("data", "placeholder")]
        assert not unbound_leaves, f"no value for {unbound_leaves}"
        self._constants = [node.attr if node.op == "constant" else None for node in self.nodes]
        self._output_slots = [slots[node] for node in outputs]
        live_slots = set(self._output_slots)
        self._instructions = []
        for node in reversed(self.nodes):
            if node.args:
                args = [slots[arg] for arg in node.args]
                static_args = () if node.attr is None else (node.attr,)
                self._instructions.append(
                    (OPERATIONS[node.op].evaluate, args, static_args, slots[node], set(args) - live_slots)
                )
                live_slots.update(args)
        self._instructions.reverse()

    def __call__(self, inputs: Iterable[Any]) -> list[Array]:
        values = [*inputs, *self._constants]
        read = values.__getitem__
        for function, args, static_args, slot, dead_slots in self._instructions:
            values[slot] = function(*map(read, args), *static_args)
            for index in dead_slots:
                values[index] = None
        return [ensure_trailing_axes(values[slot]) for slot in self._output_slots]


class LazyDict(dict[Any, Any]):
    """A dictionary that computes and stores the value of a missing key on first access."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self.compute = compute

    def __missing__(self, key: Any) -> Any:
        self[key] = value = self.compute(key)
        return value


@lru_cache(TRAVERSAL_CACHE_SIZE)
def _list_nodes_from_roots(roots: tuple[Node, ...]) -> list[Node]:
    """Return the nodes in reverse topological order. It is cached because every refit evaluates the same roots."""
    return walk_graph(roots)[::-1]


class DataContext:
    """The values of the data leaves for a batch of data sets, with a cache of the nodes computed from them."""

    def __init__(
        self, leaves: Mapping[Hashable, Array], plate_lengths: Mapping[Plate, int], batch_size: int = 1
    ) -> None:
        self.leaves = leaves
        self.plate_lengths = plate_lengths
        self.batch_size = batch_size
        self.cache: dict[Node, Array] = {}
        # For each program, its data inputs and their packed form for native code.
        self.packed_inputs: dict[Program, tuple[list[Array], PackedInputs]] = {}
        self.source_indices: Array | None = None  # set by `select_batch`: the batch indices in the source context

    def bind_value(self, leaf: Node, value: Array) -> None:
        """Set the value of a data leaf that a query introduces. It must not have been evaluated yet."""
        self.leaves[leaf.attr] = value  # type: ignore[index]

    def get_leaf(self, node: Node) -> Array:
        """Return the value of a data leaf. Row indices are generated from the plate length."""
        if isinstance(node.attr, PlateIndicesKey):
            return np.arange(self.plate_lengths[node.attr.plate], dtype=float).reshape(-1, 1, 1)
        return self.leaves[node.attr]

    def evaluate_all(self, nodes: Sequence[Node]) -> list[Array]:
        """Return the values of data-only `nodes`, caching them and every intermediate result that has no plate."""
        cache = self.cache
        requested_nodes = [node for node in nodes if node not in cache]
        if requested_nodes:
            order, last_use = [], dict.fromkeys(requested_nodes)
            for node in _list_nodes_from_roots(tuple(requested_nodes)):
                if node in last_use and node not in cache:
                    order.append(node)
                    for arg in node.args:
                        last_use.setdefault(arg, node)
            values: dict[Node, Any] = {}
            with np.errstate(all="ignore"):
                for node in reversed(order):
                    values[node] = self.compute_node(node, values)
                    # These results are small or expensive, and are likely to be requested again.
                    if node.args and (not node.plate or node.op == "scan"):
                        cache[node] = ensure_trailing_axes(values[node])
                    for arg in node.args:
                        if last_use[arg] is node:
                            values.pop(arg, None)
            cache.update({node: ensure_trailing_axes(values[node]) for node in requested_nodes})
        return [cache[node] for node in nodes]

    def compute_node(self, node: Node, values: dict[Node, Any]) -> Any:
        """Compute one node from its arguments, which must be in `values` or in the cache."""
        if not node.args:
            return node.attr if node.op == "constant" else self.get_leaf(node)
        if node.op == "broadcast_plate":  # uses the plate length instead of the row indices
            value = ensure_trailing_axes(values.get(node.args[0], self.cache.get(node.args[0])))
            return np.broadcast_to(
                value, (*value.shape[:PLATE_AXIS], self.plate_lengths[node.required_plate], *value.shape[-2:])
            )
        args = [values[arg] if arg in values else self.cache[arg] for arg in node.args]
        return OPERATIONS[node.op].evaluate(*args, *(() if node.attr is None else (node.attr,)))

    def evaluate(self, node: Node, memoize: bool = True) -> Array:
        """Return the value of a data-only `node`. If `memoize` is false, the value is not added to the cache."""
        should_evict = not memoize and node not in self.cache
        value = self.evaluate_all([node])[0]
        return self.cache.pop(node) if should_evict else value

    def select_batch(self, batch_indices: Array) -> DataContext:
        """Return the context of the batch elements at `batch_indices`, which may repeat."""
        selection = DataContext(
            LazyDict(lambda name: select_batch(self.leaves[name], batch_indices)),
            self.plate_lengths,
            len(batch_indices),
        )
        selection.cache = {node: select_batch(value, batch_indices) for node, value in self.cache.items()}
        selection.source_indices = batch_indices
        return selection


def select_batch(value: Array, batch_indices: Array | slice) -> Array:
    """Index the batch axis of `value`, unless that axis has length 1 and therefore broadcasts."""
    return value if value.shape[-1] == 1 else value[..., batch_indices]


class Program:
    """Evaluates `outputs` as a function of `placeholders`, with just-in-time compilation.

    A program holds no data, so a plan reuses it from one fit to the next.
    """

    def __init__(self, outputs: Sequence[Node], placeholders: Sequence[Node]) -> None:
        self.outputs = tuple(outputs)
        self.placeholders = tuple(placeholders)
        self.data_inputs = find_data_subexpressions(outputs)
        self.interpreter = Interpreter(outputs, [*self.data_inputs, *placeholders])
        # For each plate, the elements per row of the largest node and of all nodes together.
        self._sizes_by_plate: dict[Plate | None, list[int]] = {}
        for node in self.interpreter.nodes:
            if node.placeholders:
                sizes = self._sizes_by_plate.setdefault(node.plate, [1, 0])
                sizes[:] = max(sizes[0], node.size), sizes[1] + max(arg.size for arg in (node, *node.args))
        self._operation_count = 0.0
        self._kernel: Kernel | None = None
        # Used if only a subgraph compiles. Each stage also takes the outputs of the earlier stages.
        self._stages: list[Program] = []

    def estimate_cost(self, data: DataContext) -> int:
        """Return the approximate number of scalar operations for one evaluation point."""
        return sum(
            total_size * (data.plate_lengths[plate] if plate else 1)
            for plate, (_, total_size) in self._sizes_by_plate.items()
        )

    def _compile_if_worthwhile(self, operation_count: float) -> Kernel | None:
        """Record `operation_count` and return the kernel, if any. It is compiled at the JIT threshold."""
        previous_count, self._operation_count = self._operation_count, self._operation_count + operation_count
        if previous_count < JIT_THRESHOLD_OPERATIONS <= self._operation_count:
            from posteriori.compiler.codegen import compile_kernel, partition_graph

            self._kernel = compile_kernel(self.outputs, self.data_inputs, self.placeholders)
            if self._kernel is None and (stages := partition_graph(self.outputs, self.interpreter.nodes)):
                self._stages = [
                    Program(
                        stage, [*self.placeholders, *(node for earlier_stage in stages[:i] for node in earlier_stage)]
                    )
                    for i, stage in enumerate([*stages, self.outputs])
                ]
        return self._kernel

    def __call__(
        self, data: DataContext, placeholder_values: Sequence[Array], batch_indices: Array | None = None
    ) -> list[Array]:
        """Return the outputs at `placeholder_values`, each of shape (*shape, row_count, point_count, batch_size).

        The last axis runs over `batch_indices`, or by default over the whole batch of `data`. The caller is responsible
        for suppressing floating-point warnings.
        """
        inputs = data.evaluate_all(self.data_inputs)
        if batch_indices is not None and data.batch_size > 1:
            inputs = [select_batch(value, batch_indices) for value in inputs]
        elif self._kernel:
            packed_values, packed = data.packed_inputs.get(self, ((), None))
            if packed is None or not all(map(operator.is_, packed_values, inputs)):
                data.packed_inputs[self] = _, packed = inputs, self._kernel.pack_inputs(inputs)
            return self._kernel(packed, placeholder_values)
        point_count = max([value.shape[-2] for value in placeholder_values], default=1)
        batch_size = max([value.shape[-1] for value in (*placeholder_values, *inputs)], default=1)
        max_elements_per_point = max(
            [
                max_size * (data.plate_lengths[plate] if plate else 1)
                for plate, (max_size, _) in self._sizes_by_plate.items()
            ],
            default=1,
        )
        kernel = self._compile_if_worthwhile(self.estimate_cost(data) * point_count * batch_size)
        if kernel:
            return kernel(inputs, placeholder_values)
        if self._stages:
            for stage in self._stages[:-1]:
                placeholder_values = [*placeholder_values, *stage(data, placeholder_values, batch_indices)]
            return self._stages[-1](data, placeholder_values, batch_indices)
        values = [*inputs, *placeholder_values]
        if max_elements_per_point * point_count * batch_size <= MAX_UNCHUNKED_SIZE:
            return self.interpreter(values)
        tile_size = CHUNK_SIZE // max_elements_per_point
        return self._evaluate_in_tiles(
            values, point_count, batch_size, tile_size if tile_size >= MIN_CHUNK_POINTS else 1
        )

    def _evaluate_in_tiles(self, values: list[Array], point_count: int, batch_size: int, tile_size: int) -> list[Array]:
        """Interpret the graph in parallel, in tiles of at most `tile_size` (point, batch element) pairs."""
        tile_batch_size = min(batch_size, max(tile_size // point_count, min(tile_size, PREFERRED_TILE_BATCH_SIZE)))
        tile_point_count = max(tile_size // tile_batch_size, 1)
        tiles = [
            (slice(point_start, point_start + tile_point_count), slice(batch_start, batch_start + tile_batch_size))
            for batch_start in range(0, batch_size, tile_batch_size)
            for point_start in range(0, point_count, tile_point_count)
        ]

        def slice_tile(value: Array, point_slice: slice, batch_slice: slice) -> Array:
            return select_batch(value if value.shape[-2] == 1 else value[..., point_slice, :], batch_slice)

        first_outputs = self.interpreter(slice_tile(value, *tiles[0]) for value in values)
        results = [np.empty((*value.shape[:-2], point_count, batch_size)) for value in first_outputs]

        def store_tile(tile: tuple[slice, slice], outputs: list[Array]) -> None:
            for result, value in zip(results, outputs):
                result[..., tile[0], tile[1]] = value

        def evaluate_tiles(assigned_tiles: list[tuple[slice, slice]]) -> None:
            for tile in assigned_tiles:
                store_tile(tile, self.interpreter(slice_tile(value, *tile) for value in values))

        store_tile(tiles[0], first_outputs)
        worker_count = min(WORKER_COUNT, math.ceil(len(tiles) / TILES_PER_WORKER))
        parallel_map(evaluate_tiles, [tiles[1 + start :: worker_count] for start in range(worker_count)])
        return results


def evaluate(node: Node, values: Mapping[Node, Any] | None = None) -> Array:
    """Evaluate `node` once, with nothing cached. `values` maps its leaves to arrays that broadcast together."""
    leaf_values = values or {}
    with np.errstate(all="ignore"):
        return Interpreter([node], list(leaf_values))(np.asarray(value, dtype=float) for value in leaf_values.values())[
            0
        ]
