"""Joint posterior draws at which any number of expressions can be evaluated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from posteriori.compiler.graph.node import Node, find_data_subexpressions, make_data_leaf
from posteriori.compiler.graph.plates import make_element_plate
from posteriori.compiler.runtime.program import DataContext
from posteriori.errors import InferenceError
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.inference.queries.rewrites import find_required_variables, select_row
from posteriori.inference.queries.weighted_points import PointChunk
from posteriori.utils.arrays import Array

# Number of values of one expression evaluated per chunk; trades memory against call overhead.
CHUNK_ELEMENTS = 2_000_000
# Maximum number of latent elements times draws held in memory, which is 400 MB of float64.
MAX_DRAWN_ELEMENTS = 50_000_000


def count_elements(nodes: Sequence[Node], data: DataContext) -> int:
    """Return the total number of scalar elements in `nodes`, over all rows of their plates."""
    return sum(node.size * (data.plate_lengths[node.plate] if node.plate else 1) for node in nodes)


def limit_draw_count(state: PosteriorState, draw_count: int) -> int:
    """Cap `draw_count` at the sample size of a sampled fit, since further draws would repeat its points."""
    point_count = sum(block.weights.size for block in state.points.point_blocks)
    return min(draw_count, point_count) if state.points.is_sampled.any() else draw_count


class JointDraws:
    """Joint posterior draws of all latent variables that `nodes` depend on.

    Use it inside `np.errstate(all="ignore")`. Different values of `stream` give independent random streams.
    """

    def __init__(self, state: PosteriorState, nodes: Sequence[Node], draw_count: int, stream: int = 0) -> None:
        variables = find_required_variables(state.rewrite_nodes(nodes), state.eliminated_variables)
        if (
            element_count := count_elements([variable.node for variable in variables], state.data)
        ) * draw_count > MAX_DRAWN_ELEMENTS:
            cause = f"{draw_count:,} draws of {element_count:,} latent elements would not fit in memory"
            raise InferenceError(cause, fix="Fit and check a subset of the data.")
        rng = np.random.default_rng([state.settings.seed, 3, stream])
        self._state = state
        self.draw_count = draw_count
        self._points = points = state.points.draw_variables(
            variables, state.data, rng, (draw_count, 1), not state.points.is_sampled.all()
        )
        self._chunk = PointChunk(points, points.point_blocks[0], slice(None), points.drawn_values[0])

    def _evaluate_rewritten(self, rewritten: Node, data: DataContext) -> Array:
        """Evaluate a node that `PosteriorState.rewrite_nodes` returned."""
        [values] = self._points.evaluate_chunk(self._chunk, [rewritten], data)
        row_count = data.plate_lengths[rewritten.plate] if rewritten.plate else 1
        return np.broadcast_to(values, (*rewritten.shape, row_count, self.draw_count, 1))[..., 0]

    def evaluate_node(self, node: Node) -> Array:
        """Return the values of `node`, with shape (*node.shape, row_count, draw_count)."""
        return self._evaluate_rewritten(self._state.rewrite_nodes([node])[0], self._state.data)

    def evaluate_in_chunks(self, node: Node, row_indices: Array) -> Iterator[tuple[slice, Array]]:
        """Evaluate a scalar node at `row_indices` of its plate, one chunk of rows at a time.

        Yield each chunk's slice of `row_indices` and its values, with shape (chunk_size, draw_count).
        """
        data = self._state.data
        chunk_size = max(CHUNK_ELEMENTS // self.draw_count, 1)
        if count_elements([node], data) <= chunk_size:
            yield slice(None), self.evaluate_node(node)[row_indices]
            return
        [rewritten] = self._state.rewrite_nodes([node])
        data.evaluate_all(find_data_subexpressions([rewritten]))  # cached, so that all chunks reuse them
        for start in range(0, len(row_indices), chunk_size):
            chunk_rows = row_indices[start : start + chunk_size]
            chunk_data = data.select_batch(np.zeros(1, np.intp))
            index = make_data_leaf(("block",), make_element_plate(len(chunk_rows)), (), (0.0, np.inf))
            chunk_data.cache[index] = chunk_rows.astype(float)[:, None, None]
            values = self._evaluate_rewritten(select_row(rewritten, index), chunk_data)
            yield slice(start, start + chunk_size), np.broadcast_to(values, (len(chunk_rows), self.draw_count))
