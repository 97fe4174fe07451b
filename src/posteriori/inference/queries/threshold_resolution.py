"""Detection of a probability whose threshold is below the rounding error of the expression."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from posteriori.compiler.graph.node import Node, walk_graph
from posteriori.errors import InferenceError
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.numerics.segments import EPSILON
from posteriori.utils.arrays import Array

# The distance from a constant, relative to its magnitude, within which a difference from it is lost to rounding.
DIFFERENCE_RTOL = 16 * EPSILON


def check_threshold_resolution(
    state: PosteriorState, node: Node, text: str, x: Array, upper: bool, compute_tail: Callable[[Array], Array]
) -> None:
    """Record an error for each threshold in `x` that is too small for `node`, if it has mass at that resolution.

    `x` has shape (threshold_count, row_count, batch_size), and is NaN except where the probability must be checked. In
    `p - 1 < 1e-20`, for example, the threshold is absorbed when the inequality is solved for `p`.
    """
    constants = [
        abs(arg.scalar_value)
        for term in walk_graph([node], lambda term: term.placeholders)
        if term.op in ("add", "sub")
        for arg in term.args
        if arg.scalar_value is not None
    ]
    resolution = DIFFERENCE_RTOL * max(constants, default=0.0)
    is_absorbed = (np.abs(x) < resolution) & (x < 0 if upper else x > 0)
    if not is_absorbed.any():
        return
    has_mass = compute_tail(np.where(is_absorbed, -resolution if upper else resolution, np.nan)) > 0
    for batch_index in np.flatnonzero(has_mass.any((0, 1))).tolist():
        error = InferenceError(
            f"the threshold for {text} is below {resolution:.1g}, the rounding error of the difference in it",
            fix="Make that difference a variable of the model, or use a larger threshold.",
        )
        state.record_error(batch_index, error)
