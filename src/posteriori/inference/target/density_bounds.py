"""Upper bounds on a log density over boxes, and the graph analysis that decides whether a search needs them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from posteriori.compiler.graph.analysis import classify_linearity
from posteriori.compiler.graph.node import OPERATIONS, Node, make_placeholder
from posteriori.compiler.runtime.program import Program
from posteriori.inference.target.target import Target
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.utils.arrays import Array


def _is_signed(node: Node) -> bool:
    return not (node.bounds[0] >= 0 or node.bounds[1] <= 0)


def _has_turning_point(node: Node, active_arguments: list[Node]) -> bool:
    """Return True if the operation of `node` can change direction as its latent arguments move along a line."""
    if node.op in ("square", "abs", "power"):
        return node.args[0] in active_arguments and _is_signed(node.args[0])
    if node.op in ("minimum", "maximum"):
        return len(active_arguments) > 1
    return node.traits.is_bilinear and len(active_arguments) > 1 and all(map(_is_signed, active_arguments))


def _is_nonlinear(node: Node, active_arguments: list[Node]) -> bool:
    """Return True if `node` is a function other than a sum, a product, a selection or a division by its argument."""
    if node.op == "div":
        return node.args[1] in active_arguments
    return not (
        node.traits.is_additive or node.traits.is_bilinear or OPERATIONS[node.op].is_linear or node.op == "where"
    )


def _is_location(node: Node, active_arguments: list[Node]) -> bool:
    """Return True if `node` is a signed variable, or gives a sign to latent values by a shift or a logarithm.

    The matrix factorizations of a Gaussian marginalization, which only scale and rotate, have no such node.
    """
    is_shift = node.op in ("add", "sub") and not any(map(_is_signed, active_arguments))
    return _is_signed(node) and (is_shift or not active_arguments or node.op in ("log", "log1p"))


def may_have_isolated_modes(
    terms: Sequence[Node], variables: Sequence[Node], ignores_heavy_tails: bool = False
) -> bool:
    """Return True if the sum of `terms` can have a peak toward which its gradient elsewhere does not point.

    That requires a mixture, a periodic function, or a nonlinear function of a value that is not monotone in the
    `variables`: a squared residual of such a value, or a peak that levels off, as each row of a Student-t likelihood
    does. A single peak with one such function, as in a Cauchy prior, does not count. With `ignores_heavy_tails`, the
    `log1p` of a Student-t density does not count either.
    """
    is_affine = classify_linearity(terms, variables)
    # For each value with a turning point, the number of nonlinear functions that were applied after it.
    nonlinear_depths: dict[Node, int] = {}
    # Values in which a variable occurs more than once, so that they need not be monotone in it.
    composite_nodes: set[Node] = set()
    location_nodes: set[Node] = set()
    for node in is_affine:
        active_arguments = [arg for arg in node.args if arg in is_affine]
        if _is_location(node, active_arguments) or not location_nodes.isdisjoint(active_arguments):
            location_nodes.add(node)
        if is_affine[node]:
            continue
        if node.traits.is_periodic or node.op in ("logaddexp", "max_elements"):
            return True
        depths = [nonlinear_depths[arg] for arg in active_arguments if arg in nonlinear_depths]
        is_composite = not composite_nodes.isdisjoint(active_arguments)
        if node in location_nodes and _has_turning_point(node, active_arguments):
            if depths or (is_composite and not node.traits.is_bilinear):
                return True
            nonlinear_depths[node] = 0
        elif depths:
            is_nonlinear = _is_nonlinear(node, active_arguments) and not (ignores_heavy_tails and node.op == "log1p")
            if is_nonlinear and (node.plate or max(depths)):
                return True
            nonlinear_depths[node] = max(depths) + is_nonlinear
        has_repeated_variable = sum(len(arg.placeholders) for arg in active_arguments) > len(node.placeholders)
        if is_composite or has_repeated_variable or (node.op == "where" and node.args[0] in is_affine):
            composite_nodes.add(node)
    return False


def has_only_heavy_tailed_modes(unconstrained: UnconstrainedProblem) -> bool:
    """Return True if heavy tails are the only source of isolated modes, so that nearby modes have similar widths."""
    terms = [*unconstrained.problem.terms, *unconstrained.indicator_constraints]
    variables = [block.variable.node for block in unconstrained.transformed]
    return unconstrained.get_or_build(
        "only_heavy_tailed_modes", lambda: not may_have_isolated_modes(terms, variables, ignores_heavy_tails=True)
    )


def _build_bound_program(unconstrained: UnconstrainedProblem, is_discrete_fixed: bool) -> Program | None:
    problem = unconstrained.problem
    variables = [block.variable.node for block in unconstrained.transformed]
    variables += [] if is_discrete_fixed else unconstrained.discrete_nodes
    if not may_have_isolated_modes([*problem.terms, *unconstrained.indicator_constraints], variables):
        return None
    from posteriori.compiler.graph.interval_extension import Interval, build_interval_extension

    lower_inputs = unconstrained.inputs
    upper_inputs = [
        make_placeholder(("upper", node.attr), node.plate, node.shape, node.bounds) for node in lower_inputs
    ]
    first_index = len(unconstrained.discrete_nodes) if is_discrete_fixed else 0
    box = {lower: Interval(lower, upper) for lower, upper in list(zip(lower_inputs, upper_inputs))[first_index:]}
    interval = build_interval_extension(unconstrained.log_density, box)
    return None if interval is None else Program([interval.upper], [*lower_inputs, *upper_inputs])


def get_bound_program(unconstrained: UnconstrainedProblem, is_discrete_fixed: bool) -> Program | None:
    """Return the program that bounds the log density from above, given the lower and then the upper inputs.

    Return None if the graph shows no source of isolated modes, or has an operation without an interval rule.
    """
    return unconstrained.get_or_build(
        ("density_bound", is_discrete_fixed), lambda: _build_bound_program(unconstrained, is_discrete_fixed)
    )


def bound_log_density(target: Target, program: Program, lower: Array, upper: Array, batch_indices: Array) -> Array:
    """Return an upper bound on the log density in each box, or NaN where none is known.

    `lower` and `upper` have one column per box, which holds the discrete values and then the coordinates.
    """
    target.settings.check_deadline("searching")
    discrete_count = len(target.unconstrained.discrete_nodes)
    inputs = [
        value
        for corner in (lower, upper)
        for value in target.build_inputs(corner[discrete_count:, None], corner[:discrete_count, None])
    ]
    return np.broadcast_to(program(target.data, inputs, batch_indices)[0][0, 0], len(batch_indices))


# The most boxes that are split per function, by dimension. A search usually ends earlier, with every box resolved.
MAX_SPLIT_COUNTS = {1: 256, 2: 384, 3: 768}
# Scalar operations of bounding one box per split, summed over the splits of one function; bounds the time per function.
MAX_FUNCTION_SPLIT_COST = 1e7
# The same sum over all functions; bounds the time for a large batch.
MAX_TOTAL_SPLIT_COST = 1e8
# The fixed overhead per box, in scalar operations.
BOX_OVERHEAD_COST = 200
# With fewer splits per axis, a search would not get below the scale of the prior, so it is skipped.
MIN_SPLITS_PER_AXIS = 8


def choose_split_count(target: Target, program: Program, dimension: int) -> int:
    """Return the number of splits that a search may spend on each subproblem, or 0 if it is too expensive to run."""
    budget = min(MAX_FUNCTION_SPLIT_COST, MAX_TOTAL_SPLIT_COST / max(target.subproblem_count, 1))
    split_count = int(budget / (program.estimate_cost(target.data) + BOX_OVERHEAD_COST))
    split_count = min(split_count, MAX_SPLIT_COUNTS.get(dimension, 0))
    return split_count if split_count >= MIN_SPLITS_PER_AXIS * dimension else 0


# The search extends this many prior scales from the prior location along an untransformed axis.
MAX_SEARCH_RADIUS_SCALES = 1e16
# The search extends this far from the prior location along a log or logit axis, which is a factor of about 1e17.
MAX_LOG_SEARCH_RADIUS = 40.0


def get_search_region(target: Target) -> tuple[Array, Array]:
    """Return the lower and upper coordinates of a search, each with shape (dimension, subproblem_count)."""
    location, scale = target.prior_location_scale
    radius = np.where(target.is_logarithmic[:, None], MAX_LOG_SEARCH_RADIUS, MAX_SEARCH_RADIUS_SCALES * scale)
    lowest, highest = target.coordinate_bounds.T[..., None]
    return (location - radius).clip(lowest, highest), (location + radius).clip(lowest, highest)
