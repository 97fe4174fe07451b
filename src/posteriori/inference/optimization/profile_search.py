"""The mode search on a few variables, with the other coordinates maximized out.

`find_modes` runs on the profile density of the searched variables, so its cost does not grow with the square or the
cube of the total dimension.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable

import numpy as np

from posteriori.compiler.graph.array_ops import reduce_sum
from posteriori.compiler.graph.node import Node, make_data_leaf, substitute_all
from posteriori.compiler.runtime.program import DataContext
from posteriori.distributions import Normal
from posteriori.inference.optimization.mode_search import find_modes
from posteriori.inference.target.marginal_density import ContinuousDensity
from posteriori.inference.target.target import Target
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.modeling.problem.problem import Problem, make_variable
from posteriori.numerics.segments import zero_nonfinite
from posteriori.utils.arrays import Array

# An ascent stops when the predicted gain in log density is below this.
MIN_ASCENT_GAIN_NATS = 0.005
# An ascent also stops when the predicted gain is below this fraction of the gap to a reference log density.
MIN_GAIN_GAP_FRACTION = 1e-3
# The factor on the step length after a step that lowers the objective.
BACKTRACKING_FACTOR = 0.1
# The largest factor by which the step length grows in one iteration.
MAX_STEP_GROWTH = 10.0
# The most gradient steps that maximize out the other coordinates at one point of the profile density.
MAX_PROFILE_STEPS = 10
# The tolerance of a mode of the profile density, in sds. It is loose, because the caller refines every mode.
PROFILE_TOLERANCE_SDS = 0.3


def ascend_gradient(
    value_and_gradient: Callable[[Array], tuple[Array, Array]],
    multiply_covariance: Callable[[Array], Array],
    start: Array,
    max_steps: int,
    reference_value: float = -np.inf,
) -> tuple[Array, Array, Array]:
    """Ascend from each column of `start` by preconditioned gradient steps of Barzilai-Borwein length.

    `multiply_covariance` maps gradients to steps, and is zero for the coordinates that stay fixed. Return the points,
    their values and their gradients.
    """
    points, step_lengths = start.copy(), np.ones(start.shape[1])
    values, gradients = (np.array(array) for array in value_and_gradient(points))
    active_indices = np.flatnonzero(np.isfinite(values))
    for _ in range(max_steps):
        if not len(active_indices):
            break
        directions = multiply_covariance(zero_nonfinite(gradients[:, active_indices]))
        slopes = (directions * zero_nonfinite(gradients[:, active_indices])).sum(0)
        is_active = slopes > 2 * np.maximum(
            MIN_ASCENT_GAIN_NATS, MIN_GAIN_GAP_FRACTION * (reference_value - values[active_indices])
        )
        active_indices, directions, slopes = active_indices[is_active], directions[:, is_active], slopes[is_active]
        if not len(active_indices):
            break
        trial_points = points[:, active_indices] + step_lengths[active_indices] * directions
        trial_values, trial_gradients = value_and_gradient(trial_points)
        slope_decrease = 1 - (directions * zero_nonfinite(trial_gradients)).sum(0) / slopes
        is_improved = trial_values > values[active_indices]
        step_lengths[active_indices] *= np.where(
            is_improved, 1 / np.fmax(slope_decrease, 1 / MAX_STEP_GROWTH), BACKTRACKING_FACTOR
        )
        improved_indices = active_indices[is_improved]
        points[:, improved_indices], values[improved_indices] = trial_points[:, is_improved], trial_values[is_improved]
        gradients[:, improved_indices] = trial_gradients[:, is_improved]
    return points, values, gradients


def _make_leaf(role: str, node: Node) -> Node:
    return make_data_leaf((role, node.attr), node.plate, node.shape)


def _build_conditional_problem(
    unconstrained: UnconstrainedProblem, variable_indices: list[int]
) -> UnconstrainedProblem:
    """Return the problem over the coordinates of these variables, with every other input as a data leaf."""
    replacements = {node: _make_leaf("anchor", node) for node in unconstrained.inputs}
    variables = []
    for index in variable_indices:
        node, name = unconstrained.coordinates[index], unconstrained.transformed[index].variable.name
        # The distribution only disperses the starts of the search, and adds no term to the density.
        start_distribution = Normal(_make_leaf("start location", node), _make_leaf("start scale", node))
        variables.append(make_variable(name, ("profile", node.attr), start_distribution, node.plate, node.shape))
        replacements[node] = variables[-1].node
    terms = unconstrained.to_coordinates([*unconstrained.problem.terms, *unconstrained.indicator_constraints])
    terms += [reduce_sum(unconstrained.transformed[index].transform.log_jacobian) for index in variable_indices]
    hints = substitute_all(unconstrained.to_coordinates(unconstrained.problem.breakpoint_hints), replacements)
    return UnconstrainedProblem(
        Problem(
            tuple(variables),
            tuple(term for term in substitute_all(terms, replacements) if term.placeholders),
            (),
            breakpoint_hints=tuple(hint for hint in hints if hint.placeholders),
        )
    )


class ProfileTarget(Target):
    """The log density of the searched variables, with the other coordinates maximized out from `anchor`.

    Its graph is the density conditional on `anchor`, which supplies the breakpoint hints and the prior dispersion.
    """

    def __init__(
        self,
        density: ContinuousDensity,
        variable_indices: list[int],
        anchor: Array,
        multiply_covariance: Callable[[Array], Array],
    ) -> None:
        target, unconstrained = density.target, density.target.unconstrained
        conditional = unconstrained.get_or_build(
            ("conditional problem", *variable_indices),
            lambda: _build_conditional_problem(unconstrained, variable_indices),
        )
        location, scale = target.prior_location_scale
        leaves: dict[Hashable, Array] = {}
        for role, point in ("anchor", anchor), ("start location", location[:, 0]), ("start scale", scale[:, 0]):
            inputs = target.build_inputs(point[:, None, None], target.discrete_values[:, None, :1])
            leaves |= {_make_leaf(role, node).attr: value for node, value in zip(unconstrained.inputs, inputs)}
        data = DataContext(ChainMap(leaves, target.data.leaves), target.data.plate_lengths)  # type: ignore[arg-type]
        super().__init__(conditional, data, target.settings)
        self.is_concave = False  # a proof for the conditional density does not hold for the profile density
        self._density, self._anchor, self._multiply_covariance = density, anchor, multiply_covariance
        self._anchor_value = float(density(anchor[:, None])[0])
        self._coordinate_indices = np.concatenate(
            [np.arange(target.dimension)[target.slices[index]] for index in variable_indices]
        )

    @property
    def warm_start(self) -> tuple[Array, Array]:
        return self._anchor[self._coordinate_indices, None], np.zeros(1, np.intp)

    def complete_points(self, points: Array) -> tuple[Array, Array, Array]:
        """Maximize out the other coordinates, and return the full points, their log densities and their gradients."""
        start = np.repeat(self._anchor[:, None], points[0].size, 1)
        start[self._coordinate_indices] = points.reshape(self.dimension, -1)
        if not points.size:
            return start, start[0], start
        return ascend_gradient(
            self._density.value_and_gradient, self._multiply_covariance, start, MAX_PROFILE_STEPS, self._anchor_value
        )

    def log_density(self, points: Array, subproblem_indices: Array) -> Array:
        return self.value_and_gradient(points, subproblem_indices)[0]

    def value_and_gradient(self, points: Array, subproblem_indices: Array) -> tuple[Array, Array]:
        # By the envelope theorem, the gradient of the profile density is the partial gradient at the maximum.
        _, values, gradients = self.complete_points(points)
        return values.reshape(points.shape[1:]), gradients[self._coordinate_indices].reshape(points.shape)


def find_profile_modes(target: ProfileTarget, extra_start_count: int) -> Array:
    """Return the distinct modes of a profile density as full points (dimension, mode_count), by decreasing height."""
    search = find_modes(target, PROFILE_TOLERANCE_SDS, extra_start_count=extra_start_count)
    maxima = search.best_mode.concatenate(search.secondary_modes)
    widths = np.sqrt(np.square(maxima.scale_factor).sum(1))
    distinct_indices: list[int] = []
    for index in np.argsort(-maxima.value).tolist():
        offsets = np.abs(maxima.position[:, distinct_indices] - maxima.position[:, [index]])
        if (offsets > np.minimum(widths[:, distinct_indices], widths[:, [index]])).any(0).all():
            distinct_indices.append(index)
    return target.complete_points(maxima.position[:, distinct_indices])[0]
