"""Maximum likelihood estimation for one data set, with standard errors from the observed Fisher information."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np

from posteriori.analysis.likelihood.collapse import avoid_scale_collapse
from posteriori.analysis.likelihood.multistart import maximize_with_multistart
from posteriori.analysis.likelihood.problem import count_free_parameters, get_likelihood_problem
from posteriori.analysis.likelihood.regularity import (
    compute_constant_terms,
    diagnose_maximum,
    make_unbounded_error,
    replace_infinite_coordinates,
)
from posteriori.compiler.graph.analysis import classify_linearity
from posteriori.compiler.graph.array_ops import reduce_max
from posteriori.compiler.graph.node import SMALLEST_POSITIVE, Node, substitute
from posteriori.compiler.runtime.program import Program
from posteriori.data import read
from posteriori.distributions import Normal
from posteriori.errors import DataError, InferenceError, ModelError
from posteriori.inference.optimization.maximize import MAXIMUM_TOLERANCE_SDS
from posteriori.inference.optimization.mode_search import find_modes
from posteriori.inference.posterior.fitting import Planner, find_validation_errors
from posteriori.inference.posterior.plan import PlanOptions
from posteriori.inference.posterior.posterior import DataReport
from posteriori.inference.queries.marginal import label_outcomes
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.columns import select_columns
from posteriori.modeling.notation.parser import parse_expression
from posteriori.modeling.problem.problem import make_support_constraints
from posteriori.numerics.segments import EPSILON
from posteriori.options import Settings
from posteriori.utils.arrays import Array, FloatOrArray, OutcomeOrArray
from posteriori.utils.validation import validate_probability

# Maximum number of array elements in one chunk of finite differences; bounds memory.
MAX_DIFFERENCE_ELEMENTS = 20_000_000


def fit_likelihood(
    planner: Planner, data: Any, counts: str | None, drop_blank_rows: bool, constants: Mapping[str, Any]
) -> MaximumLikelihood:
    """Read `data`, bind its columns to the model and maximize the likelihood."""
    table = read(data, constants)
    columns, unused_names, dropped_rows = select_columns(
        planner.parsed_model, table, constants, {"counts": counts}, drop_blank_rows
    )
    if not any(name in planner.parsed_model.statements for name in columns):
        outcome_names = " or ".join(planner.parsed_model.outcome_names[:5])
        raise DataError("nothing is observed, so there is no likelihood", fix=f"Give data for {outcome_names}.")
    observed_names = [name for name in columns if name in planner.parsed_model.statements]
    if all(columns[name].missing_count == math.prod(columns[name].shape) for name in observed_names):
        raise DataError(f"{', '.join(observed_names)} has no rows with a value, so there is no likelihood")
    for column in columns.values():
        column.detach()
    binding = Binding(columns, counts)
    binding.unused_names = unused_names
    with np.errstate(all="ignore"):
        return MaximumLikelihood(
            planner, binding, DataReport(tuple(unused_names), dropped_rows, table.notes, drop_blank_rows)
        )


class _ExpressionMapping(Mapping[str, Any]):
    """A mapping whose keys are the parameter names, but which can be indexed by any expression of the parameters."""

    def __init__(self, names: list[str], evaluate: Callable[[str], Any]) -> None:
        self._names = names
        self._evaluate = evaluate

    def __getitem__(self, expression: str) -> Any:
        return self._evaluate(expression)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return repr(dict(self))


EXACT_FIT_EPSILONS = 8  # an sd below this many machine epsilons of the largest observation is rounding error
# Lower bound on the reported relative error of the standard errors.
MIN_REPORTED_ERROR = 1e-7
EQUAL_MAXIMA_RTOL = 1e-8  # maxima whose log likelihoods agree to this tolerance are reported as tied
# Finite-difference step of the delta method, in standard errors; trades truncation error against rounding error.
DIFFERENCE_STEP_SDS = 1e-3
# Finite-difference step for a linear expression, in standard errors; large, because there is no truncation error.
LINEAR_DIFFERENCE_STEP_SDS = 64.0


class MaximumLikelihood:
    """A maximum likelihood fit. Index it with an expression of the parameters to get that expression's estimate."""

    def __init__(self, planner: Planner, binding: Binding, data_report: DataReport) -> None:
        self.planner = planner
        self.data_report = data_report
        plan, binding = planner.get_unbatched_plan(binding, PlanOptions(skip_elimination=True))
        self.plan, self.binding = plan, binding
        if errors := find_validation_errors(binding, plan.validator):
            raise errors[0]
        self.likelihood = likelihood = get_likelihood_problem(plan, binding)
        maximum = diagnose_maximum(likelihood, maximize_with_multistart(likelihood, binding.data, Settings()))
        self.maximum, self._collapsing_scale = avoid_scale_collapse(likelihood, plan.translator.observations, maximum)
        if self.maximum.failures:
            raise self.maximum.failures[0]
        self._check_exact_fit()
        self.log_likelihood = float(self.maximum.optimum.value[0] + compute_constant_terms(likelihood, binding.data)[0])

    def get_reduce_value(self) -> tuple[Any, ...]:
        """Return the constructor and the arguments that rebuild this fit."""
        return MaximumLikelihood, (self.planner, self.binding, self.data_report)

    def _check_exact_fit(self) -> None:
        """Raise InferenceError if a Normal model interpolates the data, so that its sd is only rounding error."""
        for observation in self.plan.translator.observations:
            sd = observation.distribution.parameters["sd"] if isinstance(observation.distribution, Normal) else None
            if (
                sd
                and sd.placeholders
                and sd.placeholders | observation.value.placeholders <= self.likelihood.parameter_nodes
            ):
                observed = self.plan.translator.values[observation.name]
                max_sd, max_observed, max_negated = self.maximum.evaluate_nodes(
                    self.likelihood, [reduce_max(node) for node in (sd, observed, -observed)]
                )
                if max_sd.item() <= EXACT_FIT_EPSILONS * EPSILON * max(max_observed.item(), max_negated.item()):
                    raise make_unbounded_error(
                        next(
                            parameter.name
                            for parameter in self.likelihood.parameters
                            if parameter.node in sd.placeholders
                        )
                    )

    @property
    def parameters(self) -> list[str]:
        """The names of the estimated parameters, in the order of the model."""
        names = {parameter.name for parameter in self.likelihood.parameters}
        return [name for name in self.plan.translator.parsed_model.statements if name in names]

    @property
    def integrated_names(self) -> list[str]:
        """The names of the random effects and noise terms that were integrated out."""
        return list(self.likelihood.integrated_names)

    @property
    def observed(self) -> dict[str, tuple[int, int]]:
        """The counts of used and of missing values, for each observed variable."""
        return self.binding.count_values_by_name(self.planner.parsed_model.statements)

    @property
    def degrees_of_freedom(self) -> int:
        """The number of free scalar parameters."""
        return sum(
            count_free_parameters(parameter, self.binding.data.plate_lengths)
            for parameter in self.likelihood.parameters
        )

    @property
    def error(self) -> float:
        """The numerical error of the standard errors, relative to their size."""
        curvature_error = float(self.maximum.curvature_error[0])
        return max(curvature_error, MIN_REPORTED_ERROR) if curvature_error < np.inf else MIN_REPORTED_ERROR

    @cached_property
    def note(self) -> str:
        """A description of other points with an equal or higher likelihood, or an empty string if none is known."""
        if not self._collapsing_scale:
            return self._describe_equal_maxima()
        return (
            f"The likelihood grows without limit as {self._collapsing_scale} collapses onto an observation. "
            f"The estimate is the highest regular maximum. {self._describe_equal_maxima()}"
        ).strip()

    def _describe_equal_maxima(self) -> str:
        """Describe a plateau or a tied maximum; return "" if the maximum appears unique."""
        target = self.maximum.optimum.target
        flat_intervals = [
            (target.get_variable_name(axis), lower, upper)
            for axis, (lower, upper) in enumerate(self.maximum.flat_intervals[..., 0].T)
            if lower < upper
        ]
        if flat_intervals:
            description = ", and ".join(
                f"{name} from {lower:.10g} to {upper:.10g}" for name, lower, upper in flat_intervals
            )
            return (
                f"The maximum is not unique: the likelihood is as high for {description}. The estimate is the midpoint."
            )
        if not target.dimension or target.is_concave or self.likelihood.random_effects:
            return ""
        return self._describe_tied_maximum()

    def _describe_tied_maximum(self) -> str:
        """Search for a separate mode with the same likelihood, and describe it; return "" if none is found."""
        target, position, value = self.maximum.optimum
        with np.errstate(all="ignore"):
            modes = find_modes(target, MAXIMUM_TOLERANCE_SDS)
            clipped_position = replace_infinite_coordinates(position)
            subproblem_index = np.zeros(1, np.intp)
            tolerance = EQUAL_MAXIMA_RTOL * (1 + abs(value[0]))
            for other_position in np.hstack([modes.best_mode.position, modes.secondary_modes.position]).T[..., None]:
                midpoint_value, other_value = target.log_density(
                    np.stack([(clipped_position + other_position) / 2, other_position], 1), subproblem_index
                )[:, 0]
                if abs(other_value - value[0]) < tolerance and midpoint_value < value[0] - 2 * tolerance:
                    other_maximum = self.maximum._replace(
                        optimum=self.maximum.optimum._replace(position=other_position)
                    )
                    parameters = self.likelihood.parameters
                    nodes = [parameter.node for parameter in parameters]
                    estimates = zip(parameters, other_maximum.evaluate_nodes(self.likelihood, nodes))
                    description = ", ".join(
                        f"{parameter.name} = {np.array2string(estimate.squeeze(), precision=6)}"
                        for parameter, estimate in estimates
                    )
                    return f"The maximum is not unique: the likelihood is as high at {description}."
        return ""

    def get_labels(self, expression: str) -> list[Any] | None:
        """Return the factor levels along the first axis of `expression`, or None if it has none."""
        factor = self.binding.factors.get(self._translate_expression(expression).plate)
        return list(self.binding.get_levels(factor)) if factor else None

    def _translate_expression(self, text: str) -> Node:
        """Return the graph node of `text`, which must not depend on any latent variable but the parameters."""
        if not isinstance(text, str):
            raise ModelError(f'a fit is indexed by the text of an expression, as in fit["mu"], not by {text!r}')
        translator = self.plan.translator.copy_with_binding(self.binding)
        if text in self.observed:
            raise ModelError(f"{text} is observed, so it has no estimate")
        with np.errstate(all="ignore"):
            node = translator.translate_query(parse_expression(translator.parsed_model.quote_name(text)))
        for variable in translator.variables:
            if variable.node in node.placeholders - self.likelihood.parameter_nodes:
                reason = "is integrated out" if variable.name in self.integrated_names else "does not affect the data"
                raise ModelError(
                    f"{variable.name} {reason}, so it has no maximum-likelihood estimate",
                    fix=f"The parameters are {', '.join(self.parameters)}; posterior() gives the others.",
                )
        return node

    @staticmethod
    def _to_user_shape(node: Node, values: Array) -> Any:
        """Drop the row axis of `values` if `node` has no plate, and convert a scalar to float."""
        values = values if node.plate else values[0]
        return values if values.ndim else float(values)

    def get_numeric_estimate(self, expression: str) -> FloatOrArray:
        """Return the estimate of `expression`, with numeric codes in place of outcome labels."""
        node = self._translate_expression(expression)
        values = self.maximum.evaluate_nodes(self.likelihood, [node])[0][0]
        if np.isnan(values).any():
            raise InferenceError(f"{expression} is not defined at the estimate")
        return self._to_user_shape(node, values)

    def __getitem__(self, expression: str) -> OutcomeOrArray:
        return label_outcomes(
            self.get_numeric_estimate(expression),
            self.plan.translator.labels.get(self._translate_expression(expression)),
        )

    @property
    def standard_error(self) -> Mapping[str, FloatOrArray]:
        """The standard errors by expression, from the observed Fisher information."""
        return _ExpressionMapping(self.parameters, self._compute_standard_error)

    def interval(self, expression: str, mass: float = 0.95) -> tuple[FloatOrArray, FloatOrArray]:
        """Return the Wald confidence interval of `expression`, clipped to the range of the expression.

        Parameters
        ----------
        expression : str
            An expression of the parameters.
        mass : float
            The confidence level.

        Returns
        -------
        lower, upper : float or ndarray
            The estimate minus and plus a normal quantile times the standard error.

        Raises
        ------
        InferenceError
            If `expression` has no standard error.
        """
        half_width = NormalDist().inv_cdf(
            0.5 + validate_probability(mass, "the mass of an interval", 0.05) / 2
        ) * self._compute_standard_error(expression)
        low, high = self._translate_expression(expression).bounds
        endpoints = np.clip(
            [self[expression] - half_width, self[expression] + half_width],
            0.0 if low == SMALLEST_POSITIVE else low,
            high,
        )
        return (endpoints[0], endpoints[1]) if endpoints.ndim > 1 else (float(endpoints[0]), float(endpoints[1]))

    def find_irregularity(self, expression: str) -> str | None:
        """Return the reason why asymptotic normality fails for `expression`, or None if it holds. @private"""
        node = self._translate_expression(expression)
        unconstrained = self.likelihood.compiled.unconstrained
        target, position, _ = self.maximum.optimum
        if not node.placeholders:
            return "it is computed from the data and depends on no parameter"
        for parameter in self.likelihood.parameters:
            if parameter.node in node.placeholders and parameter.distribution.is_discrete:
                return f"{parameter.name} is discrete"
        coordinates = unconstrained.to_coordinates([node])[0].placeholders
        for transformed, axis_slice in zip(unconstrained.transformed, target.slices):
            if transformed.coordinate in coordinates and np.isinf(position[axis_slice]).any():
                return f"the maximum lies on the boundary of the range of {transformed.variable.name}"
        if np.isfinite(self.maximum.flat_intervals).any():
            return "the likelihood is flat at its maximum"
        reason = "the likelihood is not differentiable at its maximum, or the maximum is near the boundary of a range"
        return reason if np.isinf(self.maximum.curvature_error[0]) else None

    def find_support_parameter(self) -> str | None:
        """Return the name of a parameter on which the support of the data depends, or None."""
        observations = [observation for observation in self.plan.translator.observations if observation.distribution]
        slacks = [
            constraint.slack
            for observation in observations
            if observation.distribution
            for constraint in make_support_constraints(observation.distribution, observation.value)
        ]
        return next(
            (
                parameter.name
                for parameter in self.likelihood.parameters
                if any(parameter.node in slack.placeholders for slack in slacks)
            ),
            None,
        )

    def _compute_standard_error(self, expression: str) -> Any:
        """Compute the standard error of `expression` by the delta method, with five-point central differences.

        The directions are the whitened axes of the numerical search, then the standard normal noise of the linear
        parameters.
        """
        if reason := self.find_irregularity(expression):
            raise InferenceError(
                f"{expression} has no standard error: {reason}", fix="Use posterior() for an interval."
            )
        likelihood = self.likelihood
        target, position, _ = self.maximum.optimum
        node = self._translate_expression(expression)
        unconstrained = likelihood.compiled.unconstrained
        plate_lengths = target.data.plate_lengths
        root = unconstrained.to_coordinates([substitute(node, likelihood.linear_parameter_expansions)])[0]
        program = Program([root], [*unconstrained.inputs, *likelihood.noise])
        noise_shapes = [
            (*noise_node.shape, plate_lengths[noise_node.plate] if noise_node.plate else 1)
            for noise_node in likelihood.noise
        ]
        block_ends = np.cumsum([target.dimension, *map(np.prod, noise_shapes)])
        row_count = plate_lengths[node.plate] if node.plate else 1
        is_linear = classify_linearity([root], likelihood.noise).get(root, True)
        center = replace_infinite_coordinates(position)

        def evaluate_displaced(directions: Array, step: float) -> Array:
            offsets = np.zeros((block_ends[-1], len(directions), 1))
            offsets[directions, np.arange(len(directions))] = step
            u = center[:, None] + (self.maximum.scale_factor[..., 0] @ offsets[: block_ends[0], :, 0])[..., None]
            noise = [
                offsets[block_start:block_end].reshape(*shape, -1, 1)
                for block_start, block_end, shape in zip(block_ends, block_ends[1:], noise_shapes)
            ]
            values = program(target.data, [*target.build_inputs(u, target.discrete_values[:, None]), *noise])[0]
            return np.broadcast_to(values, (*node.shape, row_count, len(directions), 1))[..., 0]

        variance = np.zeros((*node.shape, row_count))
        chunk_size = max(MAX_DIFFERENCE_ELEMENTS // (variance.size + int(block_ends[-1])), 1)
        with np.errstate(all="ignore"):
            # The step sizes are large, because a standard error may be near the rounding error of its estimate.
            for first, last, step_size in (
                (0, block_ends[0], DIFFERENCE_STEP_SDS),
                (block_ends[0], block_ends[-1], LINEAR_DIFFERENCE_STEP_SDS if is_linear else DIFFERENCE_STEP_SDS),
            ):
                for start in range(first, last, chunk_size):
                    chunk = np.arange(start, min(start + chunk_size, last))
                    near_difference, far_difference = (
                        evaluate_displaced(chunk, k * step_size) - evaluate_displaced(chunk, -k * step_size)
                        for k in (1, 2)
                    )
                    variance += np.square((8 * near_difference - far_difference) / (12 * step_size)).sum(-1)
        if not np.isfinite(variance).all():
            raise InferenceError(f"{expression} has no standard error: it is not differentiable at the estimate")
        return self._to_user_shape(node, np.moveaxis(np.sqrt(variance), -1, 0))
