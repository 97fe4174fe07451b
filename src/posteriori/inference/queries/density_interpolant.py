"""The marginal density of an expression as a piecewise Chebyshev interpolant, which makes quantiles cheap to compute.

By a change of variables, the expression replaces one integrated variable and becomes the outermost axis of a new
nested quadrature.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from posteriori.compiler.graph.elementwise import exp
from posteriori.compiler.graph.inversion import invert_expression
from posteriori.compiler.graph.node import Node, make_data_leaf, make_placeholder, substitute
from posteriori.compiler.runtime.program import Program
from posteriori.distributions import Normal
from posteriori.inference.engines.quadrature import engine as quadrature
from posteriori.inference.queries.integrand import THRESHOLD
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.inference.target.target import Target
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.modeling.problem.problem import Constraint, Problem, Variable
from posteriori.numerics.adaptive_quadrature import Panels
from posteriori.numerics.segments import logsumexp_segments, max_segments, sum_segments, zero_nonfinite
from posteriori.utils.arrays import Array

# Joint values of the discrete variables with a posterior probability below this are omitted from the mixture.
MIN_SUBPROBLEM_WEIGHT = 1e-13
# The relative rounding error allowed when the log evidence of the interpolant is compared with that of the fit.
LOG_EVIDENCE_RTOL = 1e-15
_LOCATION = make_data_leaf(("interpolant", "location"))
_SCALE = make_data_leaf(("interpolant", "scale"))


def _strip_monotonic_transforms(node: Node, continuous_nodes: frozenset[Node]) -> Node:
    """Return the innermost scalar that contains all the continuous variables and maps invertibly to `node`."""
    unbounded_argument = make_placeholder("monotonic_argument")
    while len(active_args := [arg for arg in node.args if not arg.placeholders.isdisjoint(continuous_nodes)]) == 1:
        argument = (
            make_placeholder("monotonic_argument", bounds=active_args[0].bounds)
            if not np.isnan(active_args[0].bounds[0])
            else unbounded_argument
        )
        if (
            active_args[0].plate
            or active_args[0].shape
            or not invert_expression(substitute(node, {active_args[0]: argument}), argument, THRESHOLD)
        ):
            break
        node = active_args[0]
    return node


def _change_variables(problem: Problem, expression: Node) -> tuple[Problem, Node] | None:
    """Return the problem with `expression` as a variable in place of an existing one, and the node of that variable.

    Return None if `expression` cannot be solved for any continuous variable. The simplest Jacobian is preferred.
    """
    if expression in problem.continuous_nodes:
        return problem, expression
    # The distribution of the new variable only initializes the search for the mode.
    new_variable = Variable("the expression", make_placeholder(("interpolant", expression)), Normal(_LOCATION, _SCALE))
    scalar_nodes = [
        variable.node
        for variable in problem.variables
        if variable.is_scalar and not variable.distribution.is_discrete and variable.node in expression.placeholders
    ]
    candidates = [
        (node, inverse) for node in scalar_nodes if (inverse := invert_expression(expression, node, new_variable.node))
    ]
    if not candidates:
        return None
    node, inverse = min(
        candidates, key=lambda pair: (len(pair[1].log_jacobian.placeholders), pair[1].log_jacobian.scalar_value is None)
    )
    constraints = [Constraint(new_variable.node - expression.bounds[0])] * (expression.bounds[0] > -np.inf) + [
        Constraint(slack) for slack in inverse.slacks
    ]
    transformed = problem.substitute({node: inverse.value}).extend((), [inverse.log_jacobian], constraints)
    return replace(transformed, variables=(new_variable, *transformed.variables), is_proper=True), new_variable.node


class DensityInterpolant:
    """The interpolated density of an expression, as a mixture over the joint values of the discrete variables.

    `coordinate_program` maps a value of the expression to the interpolated coordinate, the Jacobian and the direction
    of that map. `value_program` is the inverse map.
    """

    def __init__(self, target: Target, panels: Panels, coordinate_program: Program, value_program: Program) -> None:
        self._target = target
        self._panels = panels
        self._coordinate_program = coordinate_program
        self._value_program = value_program
        self.log_mass = logsumexp_segments(panels.log_integral, target.batch_indices, target.data.batch_size)
        self._subproblem_weights = zero_nonfinite(np.exp(panels.log_integral - self.log_mass[target.batch_indices]))

    @classmethod
    def build(
        cls, state: PosteriorState, node: Node, estimate_location_scale: Callable[[Node], tuple[Array, Array]]
    ) -> DensityInterpolant | None:
        """Interpolate the density of `node`, or return None if that is not possible or fails the evidence check.

        `estimate_location_scale` returns an approximate location and scale of an expression.
        """
        continuous_nodes, solution = state.unconstrained.problem.continuous_nodes, state.points.solution
        if node.plate or node.placeholders.isdisjoint(continuous_nodes) or state.points.is_sampled.any():
            return None

        def build_programs() -> tuple[Node, UnconstrainedProblem, Program, Program] | None:
            inner_node = _strip_monotonic_transforms(node, continuous_nodes)
            transformed = _change_variables(state.unconstrained.problem, inner_node)
            argument = make_placeholder("monotonic_argument", bounds=inner_node.bounds)
            outer_function = substitute(node, {inner_node: argument})
            inverse = invert_expression(outer_function, argument, THRESHOLD)
            if transformed is None or inverse is None or not outer_function.placeholders.isdisjoint(continuous_nodes):
                return None
            problem = state.get_or_build(
                ("outermost_axis", inner_node), lambda: UnconstrainedProblem(transformed[0], outermost=transformed[1])
            )
            transform = problem.transformed[0].transform
            coordinate = transform.inverse(inverse.value)
            jacobian = exp(
                inverse.log_jacobian - substitute(transform.log_jacobian, {transform.coordinate: coordinate})
            )
            value_program = Program(
                [substitute(outer_function, {argument: transform.value})],
                [*problem.discrete_nodes, transform.coordinate],
            )
            return (
                inner_node,
                problem,
                Program([coordinate, jacobian, inverse.direction], [*problem.discrete_nodes, THRESHOLD]),
                value_program,
            )

        programs = state.get_or_build(("interpolant", node), build_programs)
        if programs is None:
            return None
        inner_node, problem, coordinate_program, value_program = programs
        data = state.data.select_batch(np.arange(state.batch_size))
        if inner_node not in continuous_nodes:
            location, scale = estimate_location_scale(inner_node)
            data.bind_value(_LOCATION, location[None])
            data.bind_value(_SCALE, scale[None])
        subproblem_indices = np.flatnonzero(
            state.valid_mask[solution.target.batch_indices] & (solution.subproblem_weights > MIN_SUBPROBLEM_WEIGHT)
        )
        target = Target(
            problem,
            data,
            state.settings,
            solution.target.batch_indices[subproblem_indices],
            solution.target.discrete_values[:, subproblem_indices],
        )
        error_bound = state.points.error_bound[state.valid_mask]
        panels = quadrature.compute_marginal_density(target, float(error_bound.max()))
        if panels is None:
            return None
        interpolant = cls(target, panels, coordinate_program, value_program)
        # The evidence has now been integrated in two parameterizations. Agreement shows that neither has lost mass.
        log_evidence = solution.compute_log_evidence()[0]
        difference = interpolant.log_mass + data.evaluate(problem.constant_term)[0, 0] - log_evidence
        rounding_error = LOG_EVIDENCE_RTOL * (np.abs(log_evidence) + np.abs(solution.log_mass))[state.valid_mask]
        return interpolant if (np.abs(difference[state.valid_mask]) <= 2 * error_bound + rounding_error).all() else None

    def _evaluate(self, program: Program, values: Array) -> list[Array]:
        """Run `program` on `values` of shape (point_count, subproblem_count)."""
        target = self._target
        outputs = program(target.data, [*target.discrete_values[:, None, None], values[None]], target.batch_indices)
        return [np.broadcast_to(output[0], values.shape) for output in outputs]

    def compute_pdf_and_cdf(self, thresholds: Array) -> tuple[Array, Array]:
        """Return the density and the cdf at `thresholds`, all of shape (threshold_count, 1, batch_size)."""
        batch_indices, batch_size = self._target.batch_indices, self._target.data.batch_size
        coordinate, jacobian, direction = self._evaluate(self._coordinate_program, thresholds[:, 0, batch_indices])
        coordinate_pdf, coordinate_cdf = self._panels.compute_pdf_and_cdf(coordinate)
        terms = (
            np.stack([coordinate_pdf * jacobian, np.where(direction > 0, coordinate_cdf, 1 - coordinate_cdf)])
            * self._subproblem_weights
        )
        pdf, cdf = np.where(np.isnan(thresholds[:, 0]), np.nan, sum_segments(terms, batch_indices, batch_size))
        return pdf[:, None], cdf[:, None]

    def compute_support_bound(self, upper: bool) -> Array:
        """Return the upper or lower bound of the support, shape (1, batch_size)."""
        sign, target = 1 if upper else -1, self._target
        (values,) = self._evaluate(self._value_program, np.repeat([[-np.inf], [np.inf]], target.subproblem_count, 1))
        return sign * max_segments((sign * values).max(0), target.batch_indices, target.data.batch_size)[None]
