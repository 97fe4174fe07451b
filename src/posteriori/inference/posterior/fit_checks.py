"""Validation of the data before a fit, and diagnostics on the weighted points after it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from posteriori.compiler.graph.array_ops import broadcast, reduce_max
from posteriori.compiler.graph.elementwise import less
from posteriori.compiler.graph.linalg import cholesky, diagonal
from posteriori.compiler.graph.node import Node, substitute
from posteriori.compiler.runtime.program import DataContext, Program
from posteriori.distributions import LogNormal, Normal
from posteriori.distributions.base import SupportKind
from posteriori.distributions.truncation import Truncated
from posteriori.errors import EngineFailure, InferenceError, PosterioriError
from posteriori.inference.engines.dispatch import BatchSolution
from posteriori.inference.posterior.plan import Plan
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.inference.queries.rewrites import find_required_variables
from posteriori.inference.queries.weighted_points import WeightedPoints
from posteriori.inference.target.target import Target
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.repeated_rows import find_invalid_counts
from posteriori.modeling.problem.problem import ONE
from posteriori.modeling.translation.validator import Validator
from posteriori.options import Settings
from posteriori.utils.arrays import Array

# The size of the subsample of points on which the omitted mass of a truncated sum is first estimated, to save time.
TRUNCATION_CHECK_POINT_COUNT = 64
# The omitted probability mass below which a truncated sum is accepted without a check on all the points.
NEGLIGIBLE_TRUNCATED_MASS = 1e-11
# A correlation matrix counts as singular if one variable's sd given the others is below this fraction of its own sd.
# Its square is about 1e-7, below which the Cholesky factorization loses half of its digits.
MIN_CONDITIONAL_SD_RATIO = 3e-4
# A design column counts as collinear if its relative distance from the span of the others is below this value.
COLLINEARITY_THRESHOLD = 1e-13
# The number of parameter values at which a design matrix is tested for collinearity.
COLLINEARITY_TEST_POINT_COUNT = 3


class TruncatedSumError(InferenceError):
    """The sum over a per-row count variable omitted terms that may matter."""


def find_validation_errors(
    binding: Binding, validator: Validator, required_nodes: Sequence[Node] = ()
) -> dict[int, PosterioriError]:
    """Return the first validation error of each batch element whose data are invalid.

    A missing value in a column that `required_nodes` read raises an error immediately.
    """
    count_errors = find_invalid_counts(binding, binding.counts_column) if binding.counts_column else {}
    binding.data.evaluate_all(required_nodes)
    return validator.find_errors(binding, binding.data) | count_errors


def find_propriety_errors(plan: Plan, data: DataContext, settings: Settings) -> dict[int, PosterioriError]:
    """Return an error for each batch element whose posterior is improper. Under proper priors there is none."""
    if all(variable.distribution.is_proper for variable in plan.translator.variables):
        return {}
    from posteriori.inference.optimization.divergence import find_improper_errors

    errors = _find_collinearity_errors(plan, data, settings)
    if len(errors) == data.batch_size:
        return errors
    return {**find_improper_errors(plan.compiled.unconstrained, data, settings), **errors}


def _find_collinearity_errors(plan: Plan, data: DataContext, settings: Settings) -> dict[int, PosterioriError]:
    """Return an error for each batch element whose data do not identify its flat-prior linear coefficients."""
    reduced, unconstrained = plan.compiled
    if not reduced.collinearity_check:
        return {}
    distance_node, names = reduced.collinearity_check
    if not distance_node.placeholders:
        distances = data.evaluate(distance_node)
    elif distance_node.placeholders.isdisjoint(unconstrained.discrete_nodes):
        distances = _maximize_over_test_points(distance_node, plan, data, settings)
    else:
        return {}
    is_collinear = ~(np.broadcast_to(distances[:, 0, 0], (len(names), data.batch_size)) > COLLINEARITY_THRESHOLD)
    errors: dict[int, PosterioriError] = {}
    for batch_index in np.flatnonzero(is_collinear.any(0)).tolist():
        column_index = int(is_collinear[:, batch_index].argmax())
        name, earlier_names = names[column_index], list(dict.fromkeys(names[:column_index]))
        qualifier = f" apart from {', '.join(earlier_names)}" if earlier_names and earlier_names != [name] else ""
        errors[batch_index] = InferenceError(
            f"the posterior is improper: the data do not determine {name}{qualifier}, and the prior is flat",
            fix=f"Give {name} a proper prior, remove a term that repeats others, or add data.",
        )
    return errors


def _maximize_over_test_points(node: Node, plan: Plan, data: DataContext, settings: Settings) -> Array:
    """Return the maximum of `node` over a few generic points, with shape (*node.shape, 1, 1, batch_size).

    Row weights do not change the rank of a design matrix, but unequal ones can lower its numerical rank. `node` is also
    evaluated with every latent sd set to 1, and at the origin of the coordinates.
    """
    unconstrained = plan.compiled.unconstrained
    discrete_values = np.ones((len(unconstrained.discrete_nodes), data.batch_size))
    target = Target(unconstrained, data, settings, discrete_values=discrete_values)

    def build_program() -> Program:
        distributions = [observation.distribution for observation in plan.translator.observations]
        distributions += [variable.distribution for variable in plan.translator.variables]
        sds = [item.parameter_nodes[1] for item in distributions if isinstance(item, Normal | LogNormal)]
        unweighted = substitute(node, {sd: broadcast(ONE, sd.plate, sd.shape) for sd in sds if sd.placeholders})
        return Program(unconstrained.to_coordinates([node, unweighted]), unconstrained.inputs)

    # Sines of integers are deterministic, and satisfy no special relation.
    z_scores = np.sin(1.0 + np.arange(COLLINEARITY_TEST_POINT_COUNT * target.dimension))
    points = target.make_initial_points(z_scores.reshape(-1, COLLINEARITY_TEST_POINT_COUNT), target.batch_indices)
    points = np.concatenate([points, 0 * points[:, :1]], 1)
    outputs = target.run_program(
        unconstrained.get_or_build("collinearity", build_program), points, target.batch_indices
    )
    return np.maximum(*(np.nan_to_num(output).max(-2, keepdims=True) for output in outputs))


def reject_singular_correlations(solution: BatchSolution) -> None:
    """Record a final failure for each batch element whose posterior concentrates on a singular correlation matrix.

    The density is unbounded there, but rounding error produces a spurious mode.
    """
    for variable in solution.unconstrained.source_problem.variables if solution.point_blocks else ():
        node = variable.node
        if variable.distribution.support_kind is not SupportKind.CORRELATION_MATRIX or node.plate:
            continue
        smallest_sd_ratio = -reduce_max(-diagonal(cholesky(node))) if len(node.shape) == 2 else ONE
        is_singular = less(smallest_sd_ratio, MIN_CONDITIONAL_SD_RATIO)
        probabilities = WeightedPoints(solution).average_nodes([is_singular], solution.target.data).mean[0]
        for batch_index in np.flatnonzero(probabilities > 0.5).tolist():
            reason = f"the posterior is not normalizable, or {variable.name} is singular to within rounding error"
            fix = "The data may lie exactly on a line. Remove a column that the others determine."
            solution.failures[batch_index] = [("", EngineFailure(reason, fix, is_final=True))]


def find_truncation_errors(state: PosteriorState, truncation_length: int) -> dict[int, TruncatedSumError]:
    """Return an error for each batch element in which a truncated sum omits more than the error bound allows."""
    errors = {}
    for truncated_sum in state.reduced.truncated_sums if state.points.point_blocks else ():
        name, nodes = truncated_sum.variable.name, state.rewrite_nodes([truncated_sum.omitted_mass])
        all_points = state.get_points_for(find_required_variables(nodes, state.eliminated_variables), nodes)
        subsamples = [] if all_points.drawn_variables else [all_points.resample_points(TRUNCATION_CHECK_POINT_COUNT)]
        for points in (*subsamples, all_points):
            omitted_mass = points.average_nodes(nodes, state.data).mean[0]
            if (omitted_mass < NEGLIGIBLE_TRUNCATED_MASS).all():
                break
        # The omitted mass enters the variance with the square of its distance.
        is_too_large = ~(omitted_mass * truncation_length**2 <= state.points.error_bound)
        for batch_index in np.flatnonzero(is_too_large).tolist():
            if batch_index not in state.points.solution.failures:
                errors[batch_index] = TruncatedSumError(
                    f"{name} has one value for each row or level, and some may need a sum of over "
                    f"{truncation_length} terms",
                    fix=f"Narrow the prior of {name}, or replace it by a continuous variable.",
                )
    return errors


def check_priors(plan: Plan) -> None:
    """Raise if the priors make the posterior improper for any data. Maximum likelihood does not need this check."""

    def check_truncated_observations() -> None:
        if any(isinstance(observation.distribution, Truncated) for observation in plan.translator.observations):
            from posteriori.modeling.translation.propriety import check_truncation_propriety

            constrained_nodes = frozenset().union(*(constraint.slack.placeholders for constraint in plan.constraints))
            check_truncation_propriety(plan.translator, constrained_nodes)

    plan.query_cache.get_or_build(("prior check",), [], check_truncated_observations)
