"""Detection of the poles of an expression, such as the zero of `t` in `1 / t`.

The graph supplies the denominators that may vanish. Their zeros are located along the lines of a `LineProfile`, and the
order of the singularity is measured from the growth of the whole expression there. That finds a double zero of an
expanded square, and gives order 0 for a removable singularity however it is written. If the posterior density is
positive at a pole of order k, the moments of order 1 / k and above diverge.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from posteriori.compiler.graph.node import OPERATIONS, Node, walk_graph
from posteriori.utils.arrays import Array

if TYPE_CHECKING:
    from posteriori.inference.queries.line_profile import LineProfile

# The maximum number of zeros of one denominator that are examined on each line, nearest first.
MAX_ZEROS_PER_LINE = 3
# The number of points per iteration of the grid search for a zero. Each narrows the bracket by a factor of 8.
SEARCH_POINT_COUNT = 17
# The number of iterations of the grid search, which locates a zero to about 1e-11 of its first bracket.
SEARCH_STEP_COUNT = 12
# The fraction of its value at the ends of the bracket below which a denominator counts as zero.
ZERO_DENOMINATOR_RTOL = 1e-12
# The number of times that the distance from a zero is halved in search of the range where the order is measured.
HALVING_COUNT = 28
# The factor by which a denominator has decreased where the order is measured. It is small enough for the leading term
# to
# dominate, and large enough for cancellation to leave most digits.
MEASUREMENT_SHRINKAGE = 1e-6
# The number of successive halvings of the distance from which an order is measured.
MEASUREMENT_POINT_COUNT = 4
# The largest difference between successive estimates of an order. Rounding noise gives inconsistent estimates.
MAX_ORDER_DISCREPANCY = 0.2
# The relative change of an expression between two distances below which the change is attributed to rounding.
MIN_RELATIVE_GROWTH = 1e-6
# The order assigned to a singularity at which the expression overflows, such as that of exp(1 / t).
OVERFLOW_ORDER = 100.0

# The operations that are products of powers of their arguments, up to sign.
_ARGUMENT_EXPONENTS: dict[str, tuple[float, ...]] = {
    "mul": (1, 1),
    "multiply_no_nan": (1, 1),
    "div": (1, -1),
    "square": (2,),
    "sqrt": (0.5,),
    "abs": (1,),
    "neg": (1,),
}


class Denominator(NamedTuple):
    """A factor with the given negative `exponent`, which vanishes where all of its `terms` do.

    There are several terms only for a sum of squares.
    """

    terms: tuple[Node, ...]
    exponent: float


class Zeros(NamedTuple):
    """The zeros of a denominator along lines. Each array has shape (line_count, zero_count, origin_count)."""

    is_zero: Array
    radius: Array
    bracket_width: Array
    element_index: Array


def find_denominators(roots: list[Node], continuous_nodes: frozenset[Node]) -> list[Denominator]:
    """Find the factors that may vanish under an unbounded part of `roots`, by tracking the power of each node."""
    exponents_by_terms: dict[tuple[Node, ...], float] = {}
    pending, visited = [(root, 1.0) for root in roots], set()
    while pending:
        node, power = pending.pop()
        is_bounded = math.isfinite(node.bounds[1] - node.bounds[0])
        if (node, power) in visited or node.placeholders.isdisjoint(continuous_nodes) or (power > 0 and is_bounded):
            continue
        visited.add((node, power))
        exponents = _ARGUMENT_EXPONENTS.get(node.op)
        if node.op == "power" and node.args[1].scalar_value is not None:
            exponents = (node.args[1].scalar_value,)
        terms = None
        if exponents:
            pending += [(arg, power * exponent) for arg, exponent in zip(node.args, exponents)]
        elif power < 0:
            terms = _match_sum_of_squares(node) or ((node,) if _may_vanish(node) else None)
        elif node.op == "tan":
            terms = (OPERATIONS["cos"].build(node.args[0]),)
        elif node.args and not node.traits.is_factorization and node.op not in ("log", "log1p", "scan"):
            pending += [(arg, power) for arg in node.args]
        # The diagonal of a triangular factor has an arbitrary sign, but never vanishes.
        if terms and not any(term.traits.is_factorization for term in walk_graph(terms, lambda x: x.placeholders)):
            exponents_by_terms[terms] = max(exponents_by_terms.get(terms, 0.0), abs(power))
    return [Denominator(terms, -exponent) for terms, exponent in exponents_by_terms.items()]


def _may_vanish(node: Node) -> bool:
    """Return True if `node` may change sign, or may be zero at a stationary point, as 1 - cos(t) does."""
    if 0 not in node.bounds:
        return not (node.bounds[0] > 0 or node.bounds[1] < 0)
    return any(
        term.placeholders and (term.traits.is_periodic or (term.op in ("square", "abs") and term.args[0].bounds[0] < 0))
        for term in walk_graph([node], lambda term: term.placeholders)
    )


def _match_sum_of_squares(node: Node) -> tuple[Node, ...] | None:
    """Return the squared terms if `node` is a sum of squares that can reach zero independently, and otherwise None."""
    summands = [term for term in walk_graph([node], lambda term: term.op == "add") if term.op != "add"]
    terms = [summand.args[0] for summand in summands if summand.op == "square" and not summand.shape]
    terms.sort(key=lambda term: len(term.placeholders))
    are_independent = all(
        term.placeholders.difference(*(earlier.placeholders for earlier in terms[:index]))
        for index, term in enumerate(terms)
    )
    can_be_zero = all(term.placeholders and term.bounds[0] < 0 < term.bounds[1] for term in terms)
    return tuple(terms) if len(terms) == len(summands) > 1 and are_independent and can_be_zero else None


def bracket_zeros(values: Array) -> Array:
    """Return a mask of the radii whose two neighbors may enclose a zero: a sign change, or a local minimum near zero.

    `values` and the result have shape (element_count, line_count, radius_count, origin_count).
    """
    left, center, right = values[:, :, :-2], values[:, :, 1:-1], values[:, :, 2:]
    is_minimum = (np.abs(center) <= np.abs(left)) & (np.abs(center) <= np.abs(right))
    is_pronounced = 2 * np.abs(center) < np.maximum(np.abs(left), np.abs(right))
    is_bracket = (
        (center * right < 0) | (is_minimum & is_pronounced & (left * right > 0)) | ((center == 0) & (left != 0))
    )
    return np.pad(is_bracket, ((0, 0), (0, 0), (1, 1), (0, 0)))


def locate_zeros(lines: LineProfile, output_index: int, is_bracket: Array) -> Zeros:
    """Locate the nearest zeros of an output per line by iterative grid search, given the mask from `bracket_zeros`."""
    has_bracket = is_bracket.any(0)
    zero_count = min(int(has_bracket.sum(1).max()), MAX_ZEROS_PER_LINE)
    indices = np.argsort(~has_bracket, 1, kind="stable")[:, :zero_count]
    element_index = np.take_along_axis(is_bracket.argmax(0), indices, 1)
    lower, upper = (np.take_along_axis(lines.radii, (indices + shift).clip(0), 1) for shift in (-1, 1))
    center, half_width = (lower + upper) / 2, (upper - lower) / 2
    grid = np.linspace(-1, 1, SEARCH_POINT_COUNT)[:, None]
    is_zero, threshold = np.zeros(center.shape, bool), None
    for _ in range(SEARCH_STEP_COUNT):
        radii = center[:, :, None] + half_width[:, :, None] * grid
        values = _select_element(evaluate_near_zeros(lines, radii)[output_index], element_index)
        magnitude = np.where(np.isnan(values), np.inf, np.abs(values))
        threshold = ZERO_DENOMINATOR_RTOL * magnitude[:, :, [0, -1]].max(2) if threshold is None else threshold
        is_zero |= (magnitude.min(2) <= threshold) | ((values < 0).any(2) & (values > 0).any(2))
        center = np.take_along_axis(radii, magnitude.argmin(2)[:, :, None], 2)[:, :, 0]
        half_width = half_width * 2 / (SEARCH_POINT_COUNT - 1)
    return Zeros(is_zero & np.take_along_axis(has_bracket, indices, 1), center, (upper - lower) / 2, element_index)


def choose_measurement_distances(lines: LineProfile, output_index: int, zeros: Zeros, exponent: float) -> Array:
    """Return repeatedly halved distances from each zero, shape (line_count, zero_count, point_count, origin_count)."""
    distances = zeros.bracket_width[:, :, None] * 0.5 ** np.arange(1, HALVING_COUNT)[:, None]
    values = evaluate_near_zeros(lines, zeros.radius[:, :, None] + distances)[output_index]
    magnitude = np.abs(_select_element(values, zeros.element_index))
    is_small_enough = (magnitude / magnitude[:, :, :1]) ** max(-exponent, 1) <= MEASUREMENT_SHRINKAGE
    is_small_enough[:, :, -1] = True
    first_distance = np.take_along_axis(distances, is_small_enough.argmax(2)[:, :, None], 2)
    return first_distance * 0.5 ** np.arange(MEASUREMENT_POINT_COUNT)[:, None]


def evaluate_near_zeros(lines: LineProfile, radii: Array) -> list[Array]:
    """Return the outputs of `lines` at `radii` of shape (line_count, zero_count, point_count, origin_count)."""
    outputs = lines.evaluate_outputs(radii.reshape(len(radii), -1, radii.shape[-1]))
    return [output.reshape(-1, *radii.shape) for output in outputs]


def _select_element(values: Array, element_index: Array) -> Array:
    return np.take_along_axis(values, element_index[None, :, :, None], 0)[0]


def measure_order(values: Array) -> tuple[Array, Array]:
    """Return the order of a singularity, or 0 if there is none, and the signed size of its term at the last distance.

    The second-to-last axis of `values` indexes successively halved distances. Differences remove the regular part.
    """
    differences = np.diff(values, axis=-2)
    orders = np.log2(differences[..., 1:, :] / differences[..., :-1, :])
    order, last_value, last_difference = orders[..., -1, :], values[..., -1, :], differences[..., -1, :]
    is_singular = (
        (order > 0)
        & (np.abs(order - orders[..., 0, :]) <= MAX_ORDER_DISCREPANCY * np.maximum(order, 1))
        & (np.abs(last_difference) > MIN_RELATIVE_GROWTH * np.abs(last_value))
    )
    overflows = np.isinf(last_value) | (orders > OVERFLOW_ORDER).all(-2)
    leading_term = np.where(overflows, last_value, last_difference / (1 - 0.5**order))
    return np.where(overflows, OVERFLOW_ORDER, np.where(is_singular, order, 0.0)), leading_term
