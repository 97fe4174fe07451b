"""Probabilities, distribution functions and densities, all computed as the expectation of a factor over a region.

The cdfs and densities of eliminated variables are applied analytically (Rao-Blackwellization). The remaining integral
is averaged over the existing points if their estimated error is small enough for this integrand. Otherwise the engines
integrate again, with the region as the limits of integration.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.elementwise import less, log, logaddexp, where
from posteriori.compiler.graph.inversion import invert_expression
from posteriori.compiler.graph.node import Node, make_data_leaf
from posteriori.errors import InferenceError
from posteriori.inference.engines.base import Engine
from posteriori.inference.engines.dispatch import IMPOSSIBLE_DATA_FAILURE
from posteriori.inference.engines.registry import EXACT_TOLERANCE, GRID_QUADRATURE, IMPORTANCE_SAMPLING, QUADRATURE
from posteriori.inference.queries.estimate import Estimate, combine_methods
from posteriori.inference.queries.integrand import THRESHOLD, Integrand
from posteriori.inference.queries.posterior_state import (
    MAX_REFINEMENT_LEVEL,
    PosteriorState,
    build_unconstrained_problem,
)
from posteriori.inference.queries.rewrites import SimplifiedQuery, enumerate_outcomes, find_required_variables
from posteriori.inference.queries.simplification import simplify_query
from posteriori.inference.queries.weighted_points import UNSAMPLED_DRAW_COUNT, WeightedPoints
from posteriori.inference.target.enumeration import TRUNCATED_MASS_FRACTION
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.modeling.problem.conditions import relax_equalities, split_into_disjoint_cases
from posteriori.modeling.problem.problem import ZERO, Constraint, Variable, compute_constrained_log_mass
from posteriori.numerics.segments import max_segments, zero_nonfinite
from posteriori.utils.arrays import Array

# A log integral below this is so far below the log of the smallest double that it rounds to zero even if inaccurate.
LOG_UNDERFLOW_THRESHOLD = -900.0
# The probability below which an approximate query needs no relative accuracy.
NEGLIGIBLE_PROBABILITY = 1e-3
# The smallest probability or density for which the shared points are refined. A smaller one is integrated separately
# over its region.
MIN_REFINED_VALUE = 1e-6
# The relative tolerance for a small probability that is computed by quadrature.
QUADRATURE_RTOL = 1e-4
# The relative tolerance for a small probability that is estimated by sampling.
SAMPLING_RTOL = 0.35
# The safety factor by which the error estimate of an embedded quadrature rule must be below the tolerance.
QUADRATURE_ERROR_MARGIN = 4
# The relative error of an integral below which the error is attributed to floating-point rounding.
ROUNDING_RTOL = 1e-14
# The maximum number of variables for nested quadrature of an indicator function, which is too expensive for more.
MAX_NESTED_INDICATOR_VARIABLES = 2

# The factor on the between-replicate error of a sampled probability. The replicate means of an indicator are skewed, so
# that the plain t interval covers less than 95%.
SKEWNESS_ERROR_FACTOR = 1.25
# The ratio of the relative error of a small, deterministically computed probability to the error bound in sds.
RELATIVE_ERROR_RATIO = 100
# The largest batch for which subset simulation runs. Each run estimates one element but resamples the whole batch.
MAX_SIMULATED_BATCH_SIZE = 32

_THRESHOLD_LEAF = make_data_leaf(("threshold",))


class RegionIntegral(NamedTuple):
    """The expectation of exp(log_factor) times the indicators of `constraints`.

    It is taken over the weighted points and `eliminated_variables`. For a density, `pivot` may hold a latent variable
    and the expression that replaces it (a change of variables); that variable is then not integrated.
    """

    log_factor: Node
    constraints: list[Constraint]
    eliminated_variables: list[Variable]
    is_rowwise: bool  # all the rows of a plate can be evaluated together
    pivot: tuple[Node, Node] | None = None
    is_density: bool = False
    formula_rtol: float = EXACT_TOLERANCE  # the relative error of `log_factor` itself

    @property
    def is_random(self) -> bool:
        """Whether the integrand depends on any variable. If not, it is the result in closed form."""
        return bool(self.pivot) or any(node.placeholders - {THRESHOLD} for node in self.nodes)

    @property
    def nodes(self) -> list[Node]:
        return [self.log_factor, *(constraint.slack for constraint in self.constraints)]

    @property
    def cache_key(self) -> Hashable:
        variable_nodes = (
            node
            for variable in self.eliminated_variables
            for node in (variable.node, *variable.distribution.parameter_nodes)
        )
        return (self.log_factor, self.pivot, *self.constraints, *variable_nodes)

    def average_over_points(
        self, points: WeightedPoints, state: PosteriorState, thresholds: Array, with_error: bool
    ) -> tuple[Array, Array]:
        """Return the values and absolute errors, as `Integrand.average_over_points` does."""
        integrand = state.get_or_build(
            ("integrand", self.cache_key),
            lambda: Integrand(self.log_factor, self.constraints, keeps_nan=not (self.is_random or self.is_density)),
        )
        return integrand.average_over_points(points, state.data, thresholds, with_error)


# Construction


def build_event_integrals(state: PosteriorState, event: Node) -> list[RegionIntegral]:
    """Build one integral for each disjoint case of the condition `event`. Their sum is its probability."""
    integrals = []
    relaxed_event = relax_equalities(state.rewrite_nodes([event])[0], state.continuous_nodes)
    for case in split_into_disjoint_cases(relaxed_event, state.continuous_nodes):
        query = simplify_query([constraint.slack for constraint in case], state.eliminated_variables)
        constraints = [constraint._replace(slack=slack) for constraint, slack in zip(case, query.roots)]
        log_factor, variables = ZERO, query.eliminated_variables
        for variable in reversed(query.eliminated_variables):
            variable_constraints = [
                constraint for constraint in constraints if variable.node in constraint.slack.placeholders
            ]
            if not (variable_constraints and _can_integrate_analytically(variable, variables, log_factor)):
                continue
            log_mass = compute_constrained_log_mass(variable, variable_constraints)
            if log_mass is not None:
                log_factor = log_factor + log_mass
                variables = [other for other in variables if other is not variable]
                constraints = [constraint for constraint in constraints if constraint not in variable_constraints]
        variables = find_required_variables([log_factor, *(constraint.slack for constraint in constraints)], variables)
        has_plate = bool(event.plate)
        is_rowwise = _is_rowwise(query, variables, has_plate)
        integral = RegionIntegral(log_factor, constraints, variables, is_rowwise, formula_rtol=query.formula_rtol)
        by_row = has_plate and _has_only_discrete_constraints(constraints, query, state)
        integrals.append(_sum_out_categorical_variables(integral, query, by_row))
    return integrals


def build_density_integral(state: PosteriorState, node: Node, allow_pivot: bool) -> RegionIntegral | None:
    """Build the density of `node` at `THRESHOLD` by a change of variables.

    The change is in an eliminated variable or, with `allow_pivot`, in an integrated one, which needs a run per value.

    Return None if the equation node = THRESHOLD cannot be solved for any continuous variable.
    """
    query = simplify_query(state.rewrite_nodes([node]), state.eliminated_variables)
    integrated_variables = [
        variable for variable in state.unconstrained.problem.variables if variable.is_scalar and not node.plate
    ]
    for variable in (*reversed(query.eliminated_variables), *reversed(integrated_variables)):
        is_eliminated = variable in query.eliminated_variables
        if (
            variable.distribution.is_discrete
            or variable.node not in query.roots[0].placeholders
            or (is_eliminated and not _can_integrate_analytically(variable, query.eliminated_variables, ZERO))
        ):
            continue
        inverse = invert_expression(query.roots[0], variable.node, THRESHOLD)
        if inverse is None or not (is_eliminated or allow_pivot):
            continue
        log_density = variable.distribution.guarded_log_density(inverse.value) if is_eliminated else ZERO
        log_factor = inverse.log_jacobian + log_density
        for slack in inverse.slacks:
            log_factor = where(less(slack, 0), -math.inf, log_factor)
        variables = [other for other in query.eliminated_variables if other is not variable]
        pivot = None if is_eliminated else (variable.node, inverse.value)
        is_rowwise = _is_rowwise(query, variables, bool(node.plate))
        integral = RegionIntegral(log_factor, [], variables, is_rowwise, pivot, True, query.formula_rtol)
        return _sum_out_categorical_variables(integral, query, bool(node.plate))
    return None


def _can_integrate_analytically(variable: Variable, variables: list[Variable], log_factor: Node) -> bool:
    """Return True for a scalar without point masses on which neither `log_factor` nor any of `variables` depends."""
    if variable.node.shape or variable.distribution.has_atoms or variable.node in log_factor.placeholders:
        return False
    return not any(variable.node in other.parents for other in variables)


def _is_rowwise(query: SimplifiedQuery, remaining_variables: list[Variable], has_plate: bool) -> bool:
    return (
        not has_plate
        or query.is_sequential
        or (query.is_rowwise and not any(variable.node.plate for variable in remaining_variables))
    )


def _has_only_discrete_constraints(
    constraints: list[Constraint], query: SimplifiedQuery, state: PosteriorState
) -> bool:
    continuous_nodes = state.continuous_nodes | {
        variable.node for variable in query.eliminated_variables if not variable.distribution.is_discrete
    }
    return all(constraint.slack.placeholders.isdisjoint(continuous_nodes) for constraint in constraints)


def _sum_out_categorical_variables(integral: RegionIntegral, query: SimplifiedQuery, by_row: bool) -> RegionIntegral:
    """Sum over the categorical variables that belong to single rows, so that all rows can be evaluated together."""
    for variable in reversed(integral.eliminated_variables):
        log_integrand = integral.log_factor
        for constraint in integral.constraints:
            if variable.node in constraint.slack.placeholders:
                log_integrand = where(constraint.indicator, log_integrand, -math.inf)
        remaining = [other for other in integral.eliminated_variables if other is not variable]
        if any(variable.node in other.parents for other in remaining):
            continue
        if outcomes := enumerate_outcomes(variable, [log_integrand], by_row):
            integral = integral._replace(
                log_factor=reduce(logaddexp, [where(p, log(p) + x, -math.inf) for p, (x,) in outcomes]),
                constraints=[
                    constraint
                    for constraint in integral.constraints
                    if variable.node not in constraint.slack.placeholders
                ],
                eliminated_variables=remaining,
                is_rowwise=_is_rowwise(query, remaining, by_row),
            )
    return integral


# Evaluation


def evaluate_integral(
    state: PosteriorState,
    integral: RegionIntegral,
    thresholds: Array,
    text: str,
    *,
    approximate: bool = False,
    with_error: bool = True,
) -> tuple[Estimate, Array, Array]:
    """Evaluate `integral` at `thresholds` (threshold_count, row_count, batch_size), skipping those that are NaN.

    Each step handles the values that the previous ones left unresolved: the existing points, quadrature over the
    region, sampled points, importance sampling within the region, and subset simulation.
    With `approximate`, sampled values are accepted without an error check. If `with_error` is also False, their errors
    are not estimated.

    Return the estimate, a mask of those whose row must be computed separately, and the largest error bound of the
    points that were used, shape (batch_size,).
    """
    variables = integral.eliminated_variables
    evaluation = _IntegralEvaluation(state, integral, thresholds, approximate, with_error)
    was_requested = evaluation.is_unresolved.copy()
    can_use_quadrature = state.can_integrate(variables)
    if integral.pivot is None and not (evaluation.has_discontinuity and can_use_quadrature):
        evaluation.average_over_points(partial(state.get_points_for, variables, integral.nodes))
    if not integral.is_random:
        for batch_index in np.flatnonzero((np.isnan(evaluation.values) & was_requested).any((0, 1))).tolist():
            error = InferenceError(
                f"the probability for {text} could not be computed: its formula is numerically undefined for these "
                "values, or is a sum of too many terms",
                fix="Use less extreme parameters or values.",
            )
            state.record_error(batch_index, error)
    if any(node.plate for node in integral.nodes) or evaluation.is_complete:
        return evaluation.estimate, evaluation.is_unresolved, evaluation.error_bound

    if can_use_quadrature or (integral.pivot and not state.points.is_sampled.all()):
        if integral.cache_key not in state.failed_quadrature_keys:
            has_failed = bool(evaluation.integrate_over_region(QUADRATURE))
            if has_failed and state.batch_size == 1:  # a quantile search would otherwise repeat it at every step
                state.failed_quadrature_keys.add(integral.cache_key)
        if not evaluation.is_complete and not integral.pivot and not state.settings.tolerance:
            evaluation.average_over_points(partial(state.get_sampled_points, variables))
    failure_reasons = {} if evaluation.is_complete else evaluation.integrate_over_region(IMPORTANCE_SAMPLING)
    evaluation.simulate_subsets()
    for batch_index in np.flatnonzero(evaluation.is_unresolved.any((0, 1))).tolist():
        reason = failure_reasons.get(batch_index, f"the estimated relative error exceeds {SAMPLING_RTOL}")
        error = InferenceError(
            f"the {'density' if integral.is_density else 'probability'} for {text} could not be computed to the "
            f"tolerance: within the requested region, {reason}",
            fix="Query a less extreme value, or fit with another tolerance.",
        )
        evaluation.values[..., batch_index] = state.record_error(batch_index, error)
    return evaluation.estimate, np.zeros_like(evaluation.is_unresolved), evaluation.error_bound


class _IntegralEvaluation:
    """The values of one integral at many thresholds, and a mask of those that do not yet meet the error bound."""

    def __init__(
        self,
        state: PosteriorState,
        integral: RegionIntegral,
        thresholds: Array,
        approximate: bool,
        with_error: bool,
    ) -> None:
        self._state = state
        self._integral = integral
        self._thresholds = thresholds
        self._is_density = integral.is_density
        self._approximate = approximate
        self._with_error = with_error or not approximate
        variables = integral.eliminated_variables
        continuous_nodes = state.unconstrained.problem.continuous_nodes | {
            variable.node for variable in variables if not variable.distribution.is_discrete
        }
        self._is_exact_sum = all(node.placeholders.isdisjoint(continuous_nodes) for node in integral.nodes) and all(
            variable.distribution.is_discrete for variable in variables
        )
        # The error estimate of an embedded rule is not valid across a discontinuity.
        self.has_discontinuity = any(
            not constraint.slack.placeholders.isdisjoint(continuous_nodes) for constraint in integral.constraints
        )
        self._is_random = integral.is_random
        self.values = np.full(thresholds.shape, np.nan)
        self._errors = np.zeros(thresholds.shape)
        self._method = combine_methods()
        self._is_empty = np.zeros(thresholds.shape, bool)  # a sampler found no point in the region
        self.is_unresolved = ~np.isnan(thresholds) & state.valid_mask
        self.error_bound = state.points.error_bound

    @property
    def estimate(self) -> Estimate:
        rtol = self._integral.formula_rtol
        method = combine_methods(self._method, QUADRATURE.name) if rtol > EXACT_TOLERANCE else self._method
        return Estimate(self.values, self._errors + rtol * zero_nonfinite(self.values), method)

    @property
    def is_complete(self) -> bool:
        return not self.is_unresolved.any()

    def average_over_points(self, get_points: Callable[[int], WeightedPoints]) -> None:
        """Average over `get_points(refinement_level)`, refining while that can resolve further values."""
        for refinement_level in range(MAX_REFINEMENT_LEVEL + 1):
            points = get_points(refinement_level)
            values, errors = self._integral.average_over_points(
                points.bulk_points if self._approximate and not refinement_level else points,
                self._state,
                self._thresholds,
                with_error=self._with_error or not points.is_sampled.all(),
            )
            self.values[self.is_unresolved] = values[self.is_unresolved]
            is_accepted = self.is_unresolved & self._is_acceptable(points, values, errors)
            if is_accepted.any():
                self._errors[is_accepted] = self._bound_error(points, values, errors)[is_accepted]
                self._method = combine_methods(self._method, points.method if self._is_random else self._method)
                self.is_unresolved[is_accepted] = False
                self.error_bound = np.fmax(self.error_bound, points.error_bound * is_accepted.any((0, 1)))
            is_refinable = points.is_sampled | (points.is_expensive_to_rebuild and not self.has_discontinuity)
            if not (self.is_unresolved & is_refinable & (values > MIN_REFINED_VALUE)).any():
                break

    def integrate_over_region(self, engine: Engine) -> dict[int, str]:
        """Run `engine` for each unresolved value, and return the reasons for any failures by batch index."""
        threshold_indices, _, batch_indices = np.nonzero(self.is_unresolved)
        values, errors, is_empty, failure_reasons = _compute_evidence_ratio(
            self._state, self._integral, self._thresholds[threshold_indices, 0, batch_indices], batch_indices, engine
        )
        accepted = np.flatnonzero(errors <= SAMPLING_RTOL)
        indices = threshold_indices[accepted], 0, batch_indices[accepted]
        self.values[indices], self.is_unresolved[indices] = values[accepted], False
        self._errors[indices] = (values * np.expm1(errors))[accepted]
        if self.has_discontinuity and engine.is_stochastic:  # a sampler tries only a few starting points
            self._is_empty[indices] = is_empty[accepted]
        if len(accepted):
            self._method = combine_methods(self._method, self._state.points.method, engine.name)
        max_errors = max_segments(errors[accepted], batch_indices[accepted], self._state.batch_size)
        self.error_bound = np.fmax(self.error_bound, max_errors * engine.is_stochastic)
        return {int(batch_indices[index]): reason for index, reason in failure_reasons.items()}

    def simulate_subsets(self) -> None:
        """Run subset simulation for each unresolved probability, and for each region in which no point was found."""
        integral, state, is_pending = self._integral, self._state, self.is_unresolved | self._is_empty
        if integral.is_density or state.batch_size > MAX_SIMULATED_BATCH_SIZE or not is_pending.any():
            return
        from posteriori.inference.queries import subset_simulation

        scores = state.get_or_build(
            ("subset scores", integral.cache_key),
            lambda: subset_simulation.build_score_program(
                state, integral.log_factor, integral.constraints, integral.eliminated_variables
            ),
        )
        if scores is None:
            return
        for index in map(tuple, np.argwhere(is_pending).tolist()):
            result = subset_simulation.estimate_rare_probability(
                state, scores, self._thresholds[index], index[-1], SAMPLING_RTOL
            )
            if self._is_empty[index] and not (result.value or result.is_approaching):
                continue  # neither the sampler nor subset simulation found a point in the region
            self.is_unresolved[index] = not (result.is_unreachable or result.error <= SAMPLING_RTOL * result.value)
            self.values[index], self._errors[index] = result.value, result.error
            self._method = combine_methods(subset_simulation.METHOD_NAME, self._method)
            self.error_bound = np.where(np.arange(state.batch_size) == index[-1], SAMPLING_RTOL / 2, self.error_bound)

    def _bound_error(self, points: WeightedPoints, values: Array, errors: Array) -> Array:
        """Return the error bounds to report for averages over `points`, whose estimated errors are `errors`."""
        if not self._is_random:
            return np.zeros(values.shape)
        bound, finite_values = points.error_bound, zero_nonfinite(values)
        relative_bound = np.maximum(bound, np.minimum(QUADRATURE_RTOL, RELATIVE_ERROR_RATIO * bound))
        deterministic_errors = np.minimum(np.inf if self._is_density else bound, relative_bound * finite_values)
        sampled_errors = SKEWNESS_ERROR_FACTOR * errors + self._state.points.solution.error_bound**2 * finite_values
        if not self._is_density:
            # Where the complement is too rare for the sample, the variance between replicates misses its error.
            is_complement_rare = ~(errors < SAMPLING_RTOL * np.minimum(values, 1 - values))
            sampled_errors += is_complement_rare * compute_unsampled_probability(bound)
        return np.where(points.is_sampled, sampled_errors, np.fmax(errors, deterministic_errors))

    def _is_acceptable(self, points: WeightedPoints, values: Array, errors: Array) -> Array:
        """Return a mask of the averages that need no refinement."""
        has_valid_error = points.is_sampled | (not self.has_discontinuity)
        is_acceptable = _is_within_tolerance(points, values, errors, self._is_density) & has_valid_error
        is_acceptable |= np.where(points.is_sampled, self._approximate, self._is_exact_sum)
        is_acceptable |= not self._is_random
        if self._approximate and not self.has_discontinuity and not self._is_density:
            is_acceptable |= (values < NEGLIGIBLE_PROBABILITY) & (errors < points.error_bound)
        if points.solution.target.truncation_mask is not None:
            # The terms omitted from an infinite sum must be negligible relative to the value.
            is_truncation_negligible = values * points.error_bound >= TRUNCATED_MASS_FRACTION
            is_acceptable &= self._approximate | points.is_sampled | is_truncation_negligible
        return is_acceptable


def compute_unsampled_probability(error_bound: Array) -> Array:
    """Return a 95% bound on the probability of a region without draws, for a sample with this error bound in sds."""
    effective_draw_count = (2 / error_bound) ** 2
    return UNSAMPLED_DRAW_COUNT / effective_draw_count


def _is_within_tolerance(points: WeightedPoints, values: Array, errors: Array, is_density: bool) -> Array:
    """Return a mask of the values whose errors meet both the absolute and the relative tolerance.

    A zero fails, since the points may have missed the region. A sampled density has only a relative tolerance.
    """
    if is_density:
        max_errors = np.where(points.is_sampled, SAMPLING_RTOL, points.error_bound) * values
    else:
        indicator_sd = np.sqrt(np.abs(values * (1 - values)))
        atol = points.error_bound * np.where(points.is_sampled, 2 * indicator_sd, 1 / QUADRATURE_ERROR_MARGIN)
        rtol = np.where(points.is_sampled, SAMPLING_RTOL, QUADRATURE_RTOL / QUADRATURE_ERROR_MARGIN)
        max_errors = np.minimum(atol, rtol * values)
    return (errors <= max_errors + ROUNDING_RTOL * values) & (values > 0)


def _compute_evidence_ratio(
    state: PosteriorState, integral: RegionIntegral, thresholds: Array, batch_indices: Array, engine: Engine
) -> tuple[Array, Array, Array, dict[int, str]]:
    """Compute the integral as the ratio of the evidence with the factor and constraints to the evidence without.

    `thresholds` and `batch_indices` are parallel 1-D arrays. Return the ratios, their relative errors, a mask of
    the regions in which no point was found, and the reasons for any failures, keyed by index in those arrays.
    """

    def build_problem() -> UnconstrainedProblem:
        problem = state.unconstrained.problem.extend(
            integral.eliminated_variables, [integral.log_factor], integral.constraints
        )
        if integral.pivot:
            problem = problem.substitute(dict([integral.pivot]))
        return build_unconstrained_problem(replace(problem.substitute({THRESHOLD: _THRESHOLD_LEAF}), is_proper=True))

    data = state.data.select_batch(batch_indices)
    data.bind_value(_THRESHOLD_LEAF, thresholds[None, None])
    problem = state.get_or_build(("region", integral.cache_key), build_problem)
    requires_grid = (
        engine is QUADRATURE
        and problem.has_indicator_constraints
        and len(problem.transformed) > MAX_NESTED_INDICATOR_VARIABLES
    )
    solution = state.run_engines(problem, data, [GRID_QUADRATURE if requires_grid else engine])
    region_log_evidence, region_error = solution.compute_log_evidence()
    log_evidence, evidence_error = state.points.solution.compute_log_evidence()
    log_ratios = region_log_evidence - log_evidence[batch_indices]
    ratios, errors = np.exp(log_ratios), region_error + evidence_error[batch_indices]
    underflows = log_ratios < LOG_UNDERFLOW_THRESHOLD
    errors[underflows] = 0.0
    is_empty, failure_reasons = np.zeros(len(ratios), bool), {}
    for index, attempts in solution.failures.items():
        failure = attempts[-1][1]
        if failure is IMPOSSIBLE_DATA_FAILURE or underflows[index]:
            ratios[index] = errors[index] = 0.0
            is_empty[index] = failure is IMPOSSIBLE_DATA_FAILURE
        else:
            errors[index], failure_reasons[index] = np.inf, failure.reason
    return ratios, errors, is_empty, failure_reasons
