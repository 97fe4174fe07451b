"""Estimates of the cost of one density evaluation, which decide the order of the engines."""

from __future__ import annotations

from posteriori.compiler.graph.linalg import MAX_NATIVE_QR_COLUMNS
from posteriori.compiler.graph.node import OPERATIONS, Node, walk_graph
from posteriori.compiler.graph.traits import Smoothness
from posteriori.compiler.runtime.program import DataContext
from posteriori.inference.target.unconstrained import UnconstrainedProblem

# Quadrature is expensive for a density with more non-differentiable points, because each needs separate panels.
MAX_NONSMOOTH_POINTS = 100
# By dimension: the scalar operations per point at which grid quadrature takes 1 to 2 seconds.
MAX_QUADRATURE_COST = {2: 3_000_000, 3: 12_000}
# By dimension: the scalar operations per point above which sampling is preferred to a grid at a loose tolerance.
MAX_LOOSE_QUADRATURE_COST = {2: 3_000_000, 3: 500}
# Scalar operations in LAPACK QR factorizations above which it is cheaper to sample the variables that they eliminate.
MAX_LAPACK_QR_COST = 200_000
# Scalar operations in compiled QR factorizations above which it is cheaper to sample the variables that they eliminate.
MAX_NATIVE_QR_COST = 1_500_000


def _has_kink_per_row(node: Node) -> bool:
    return bool(node.plate) and node.traits.smoothness is Smoothness.KINKED and OPERATIONS[node.op].is_elementwise


def _find_cross_row_factorizations(unconstrained: UnconstrainedProblem) -> list[Node]:
    return [
        node
        for node in _get_expensive_nodes(unconstrained)
        if node.traits.is_factorization and node.traits.crosses_rows
    ]


def _get_expensive_nodes(unconstrained: UnconstrainedProblem) -> list[Node]:
    """Return the factorizations and the per-row kinks of the log density."""

    def find_nodes() -> list[Node]:
        nodes = [
            node
            for node in walk_graph([unconstrained.log_density], lambda node: node.placeholders)
            if node.placeholders
        ]
        # A discontinuous density has no smooth mode for a sampler, so quadrature is used regardless of the kinks.
        has_jumps = any(node.traits.smoothness is Smoothness.STEP and node.plate for node in nodes)
        return [node for node in nodes if node.traits.is_factorization or (_has_kink_per_row(node) and not has_jumps)]

    return unconstrained.get_or_build("expensive nodes", find_nodes)


def _count_rows(node: Node, data: DataContext) -> int:
    plate = next((candidate.plate for candidate in (node, *node.args) if candidate.plate), None)
    return data.plate_lengths[plate] if plate else 1


def _estimate_factorization_cost(nodes: list[Node], data: DataContext) -> int:
    """Return the scalar operations of these factorizations, at the cost of a Householder QR."""
    return sum(2 * _count_rows(node, data) * max(node.args[0].size, node.shape[-1]) * node.shape[-1] for node in nodes)


def estimate_point_cost(unconstrained: UnconstrainedProblem, data: DataContext) -> int:
    """Return the number of scalar operations in one evaluation of the log density."""
    return unconstrained.density_program.estimate_cost(data) + _estimate_factorization_cost(
        [node for node in _get_expensive_nodes(unconstrained) if node.traits.is_factorization], data
    )


def _can_be_sampled(unconstrained: UnconstrainedProblem) -> bool:
    return len(unconstrained.coordinates) > 1 and not unconstrained.discrete_nodes and unconstrained.problem.is_proper


def is_quadrature_expensive(unconstrained: UnconstrainedProblem, data: DataContext, is_loose: bool) -> bool:
    """Return True if a two- or three-dimensional density has a kink for each of many rows, or a high cost per point.

    With `is_loose`, the limits are lower, since the user does not need the extra digits of quadrature.
    """
    max_cost = (MAX_LOOSE_QUADRATURE_COST if is_loose else MAX_QUADRATURE_COST).get(
        sum(node.size for node in unconstrained.coordinates)
    )
    if not max_cost or not _can_be_sampled(unconstrained):
        return False
    kink_count = sum(_count_rows(node, data) for node in _get_expensive_nodes(unconstrained) if _has_kink_per_row(node))
    return kink_count > MAX_NONSMOOTH_POINTS * (not is_loose) or estimate_point_cost(unconstrained, data) > max_cost


def has_expensive_factorization(unconstrained: UnconstrainedProblem, data: DataContext) -> bool:
    """Return True if sampling is cheaper than the factorizations, as for two crossed factors with many levels."""
    factorizations = _find_cross_row_factorizations(unconstrained)
    is_native = all(node.op == "stacked_qr_r" and node.shape[1] <= MAX_NATIVE_QR_COLUMNS for node in factorizations)
    max_cost = MAX_NATIVE_QR_COST if is_native else MAX_LAPACK_QR_COST
    return _can_be_sampled(unconstrained) and _estimate_factorization_cost(factorizations, data) > max_cost
