"""The decision regions of a test along a scalar statistic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from posteriori.compiler.graph.node import Bounds
from posteriori.errors import InferenceError
from posteriori.utils.arrays import Array

# Maximum number of decision boundaries; more would be too expensive to refine and too many to list.
MAX_BOUNDARY_COUNT = 500
# Relative positions that subdivide a bracket; one batch of 63 posteriors is far cheaper than six bisection steps.
_SUBDIVISION_FRACTIONS = np.linspace(0, 1, 65)


class DecisionRegion(NamedTuple):
    """An interval of the statistic on which the test chooses `decision`."""

    lower: float
    upper: float
    decision: Any


# Maximum number of multisection steps per decision boundary; each shrinks its bracket by a factor of 64.
MAX_MULTISECTION_ITERATIONS = 8
# Relative tolerance on the location of a decision boundary, near the resolution of float64.
BOUNDARY_RTOL = 1e-13


def find_decision_boundaries(
    decide: Callable[[Array], Array], points: Array, choices: Array, is_continuous: bool
) -> tuple[Array, Array]:
    """Return the last point before each change of decision, and the decision in each region, by multisection.

    `choices` holds the decisions at the sorted `points`, with -1 where the data are impossible.
    """
    for is_last_pass in (False, False, True):  # a narrow region may lie between two others
        points = points[choices >= 0]
        choices = choices[choices >= 0]
        change_indices = np.flatnonzero(np.diff(choices))
        low = points[change_indices]
        high = points[change_indices + 1]
        decisions = choices[np.append(0, change_indices + 1)]
        if not is_continuous or not len(change_indices):
            return low, decisions
        if len(change_indices) > MAX_BOUNDARY_COUNT:
            raise InferenceError(
                f"the decision changes more than {MAX_BOUNDARY_COUNT} times, too often to list the regions",
                fix="Call the test on the data for its decision.",
            )
        if not is_last_pass:
            interior_points = _subdivide_brackets(low, high)[:, 1:-1].ravel()
            points, first_indices = np.unique(np.append(points, interior_points), return_index=True)
            choices = np.append(choices, decide(interior_points))[first_indices]
    bracket_indices = np.arange(len(low))
    for _ in range(MAX_MULTISECTION_ITERATIONS):
        if (high - low <= BOUNDARY_RTOL * np.abs(high)).all():
            break
        grid = _subdivide_brackets(low, high)
        is_past_boundary = np.ones(grid[:, 1:].shape, bool)
        is_past_boundary[:, :-1] = decide(grid[:, 1:-1].ravel()).reshape(len(low), -1) != decisions[:-1, None]
        low = grid[bracket_indices, is_past_boundary.argmax(1)]
        high = grid[bracket_indices, is_past_boundary.argmax(1) + 1]
    return low, decisions


def _subdivide_brackets(low: Array, high: Array) -> Array:
    """Return equally spaced points in each bracket, endpoints included, with shape (bracket_count, 65)."""
    return low[:, None] + (high - low)[:, None] * _SUBDIVISION_FRACTIONS


def build_decision_regions(
    boundaries: Array, decisions: Sequence[Any], support: Bounds, atoms: Array | None
) -> list[DecisionRegion]:
    """Return the regions between `boundaries`. For a discrete statistic, each starts at the next value in `atoms`."""
    starts = boundaries if atoms is None else atoms[np.searchsorted(atoms, boundaries) + 1]
    return list(map(DecisionRegion, [support[0], *starts.tolist()], [*boundaries.tolist(), support[1]], decisions))
