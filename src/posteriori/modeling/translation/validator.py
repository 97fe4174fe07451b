"""Evaluation of the checks of a model.

A check on the data alone is evaluated directly. A check that involves latent variables is proved by interval
arithmetic if possible; otherwise its prior probability of failure is estimated by importance sampling.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.analysis import is_integer_valued
from posteriori.compiler.graph.elementwise import where
from posteriori.compiler.graph.linalg import cholesky, identity
from posteriori.compiler.graph.node import (
    OPERATIONS,
    Bounds,
    Node,
    as_node,
    find_data_subexpressions,
    make_placeholder,
    substitute,
    substitute_all,
    walk_graph,
)
from posteriori.compiler.graph.plates import Plate
from posteriori.compiler.graph.probability import stabilize_expression
from posteriori.compiler.runtime.data_bounds import propagate_bounds
from posteriori.compiler.runtime.program import DataContext, Interpreter
from posteriori.distributions import Beta, Gamma, InverseGamma
from posteriori.distributions.base import Distribution
from posteriori.errors import ModelError, PosterioriError
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.problem.problem import Constraint, Variable
from posteriori.modeling.state_space.simulation import build_generative_form
from posteriori.modeling.state_space.transition import find_ancestors
from posteriori.modeling.translation.checks import Check
from posteriori.utils.arrays import Array

# The maximum prior probability with which a check on latent variables may fail in a valid model.
MAX_FAILURE_PROBABILITY = 1e-9
# The factor by which the scale of the prior is multiplied in half of the importance draws, to sample its far tails.
SCALE_INFLATION = 3.0
# The log-scale standard deviation of the log-normal that replaces a flat prior, to cover many orders of magnitude.
FLAT_PRIOR_LOG_SD = 5

# The memory budget of a sampled check, in array elements of its largest node over all draws. It sets the draw count.
MAX_SAMPLE_ELEMENTS = 2_000_000
# The maximum number of prior draws per check, which trades the probability of finding a failure against time.
MAX_DRAWS = 4096
# The minimum number of prior draws per check, which applies even if they exceed `MAX_SAMPLE_ELEMENTS`.
MIN_DRAWS = 16
# The number of prior draws for a structural check, which holds for all draws or almost none.
STRUCTURAL_CHECK_DRAWS = 32
# The minimum number of draws for importance sampling with an inflated scale. Smaller samples use the prior itself.
MIN_DRAWS_FOR_INFLATION = 64

# The bound on the absolute logarithm of a draw, which keeps the draw positive and finite in float64.
MAX_LOG_MAGNITUDE = 690
# The upper bound on the logit of a draw in (0, 1), which keeps the draw below 1 in float64.
MAX_LOG_ODDS = 34
# The bound on the absolute median, on the log or logit scale, about which draws are inflated.
MAX_LOG_CENTER = MAX_LOG_MAGNITUDE / SCALE_INFLATION
# The minimum distance of a uniform draw from 0 and 1, which keeps its quantile strictly inside the support.
MIN_TAIL_PROBABILITY = 1e-15

# A matrix is singular to within rounding error if this relative change of its diagonal changes whether it is positive
# definite. The value exceeds the backward error of a Cholesky factorization with thousands of rows.
SINGULAR_MATRIX_RTOL = 1e-11
_SINGULAR_MATRIX_CAUSE = (
    "the covariance or precision matrix is singular to within rounding error, but it must be positive definite"
)
_SINGULAR_MATRIX_FIX = "Add a noise variance to its diagonal, or remove an element that the others determine."


class _Bijector(NamedTuple):
    """A map from a support to the real line. `log_jacobian(x)` is log |dx/du| at u = forward(x)."""

    forward: Callable[[Array], Array]
    inverse: Callable[[Array], Array]
    log_jacobian: Callable[[Array], Array]


_LOG = _Bijector(np.log, lambda u: np.exp(u.clip(-MAX_LOG_MAGNITUDE, MAX_LOG_MAGNITUDE)), np.log)
_LOGIT = _Bijector(
    lambda x: np.log(x) - np.log1p(-x),
    lambda u: 1 / (1 + np.exp(-u.clip(-MAX_LOG_MAGNITUDE, MAX_LOG_ODDS))),
    lambda x: np.log(x) + np.log1p(-x),
)
# Families with an expensive quantile function are inflated on an unconstrained scale, and not on the z-score scale.
_INFLATION_BIJECTORS: dict[type[Distribution], _Bijector] = {Gamma: _LOG, InverseGamma: _LOG, Beta: _LOGIT}


def _is_implied_by_bounds(check: Check, bounds: Bounds) -> bool:
    return as_node(check.low).bounds[1] <= bounds[0] and bounds[1] <= as_node(check.high).bounds[0]


class Validator:
    """Runs the checks that the static bounds of the graph do not prove, under the prior and the model's constraints."""

    def __init__(
        self, checks: Sequence[Check], variables: Sequence[Variable], constraints: Sequence[Constraint]
    ) -> None:
        self.variables = variables
        self.constraints = constraints
        self.data_checks: dict[Node, Check] = {}  # checks on the data alone, by their masked indicator
        self.latent_checks: list[Check] = []  # checks that involve latent variables
        self._distributions = {variable.node: variable.distribution for variable in variables}
        self._integer_nodes = {
            variable.node
            for variable in variables
            if variable.distribution.is_discrete and not variable.distribution.inner_distributions
        }
        self._passed_check_indices: set[int] = set()  # latent checks that passed and do not depend on the data
        for check in checks:
            value = check.value
            is_in_bounds = _is_implied_by_bounds(check, value.bounds)
            if value.placeholders:
                is_proved = is_in_bounds and (not check.is_integer or is_integer_valued(value, self._integer_nodes))
                if not is_proved and not (check.is_structural and self._is_simplex_sum(value)):
                    self.latent_checks.append(check)
            elif check.indicator.bounds[0] != 1 and (check.is_integer or not is_in_bounds):
                self.data_checks.setdefault(where(check.mask, check.indicator, 1), check)

    def _is_simplex_sum(self, node: Node) -> bool:
        """Return True if `node` sums the elements of a variable whose support is the simplex."""
        operand = node.args[0]
        while operand.op in ("gather", "take"):
            operand = operand.args[0]
        return node.op == "sum_elements" and operand in self._distributions and self._distributions[operand].is_simplex

    def find_errors(self, binding: Binding, data: DataContext) -> dict[int, PosterioriError]:
        """Return the first data error of each batch index that has one. Raise ModelError if a latent check fails."""
        errors: dict[int, PosterioriError] = {}
        for indicator, check in self.data_checks.items():
            is_valid = data.evaluate(indicator, memoize=False)
            if not is_valid.all():
                values = np.broadcast_to(data.evaluate(check.value), (*is_valid.shape[:-1], data.batch_size))
                is_invalid = np.broadcast_to(is_valid == 0, values.shape)
                is_singular = _find_singular_batch_elements(indicator, data)
                for batch_index in np.flatnonzero(is_invalid.reshape(-1, data.batch_size).any(0)).tolist():
                    error = (
                        check.error_type(_SINGULAR_MATRIX_CAUSE, at=check.span, fix=_SINGULAR_MATRIX_FIX)
                        if is_singular[batch_index]
                        else _make_data_error(check, indicator.plate, binding, values, is_invalid, batch_index)
                    )
                    errors.setdefault(batch_index, error)
        for check_index, check in enumerate(self.latent_checks):
            if (
                check_index in self._passed_check_indices
                or len(errors) >= data.batch_size
                or self._is_proved(check, data)
            ):
                continue
            valid_indices = np.delete(np.arange(data.batch_size), list(errors))
            self._check_by_sampling(check, data.select_batch(valid_indices) if errors else data)
            if not find_data_subexpressions(self._collect_ancestors([check.value])[1]):
                self._passed_check_indices.add(check_index)
        return errors

    def _collect_ancestors(self, roots: list[Node]) -> tuple[list[Variable], list[Node]]:
        """Return the variables on which `roots` depend, and `roots` followed by the parameters of those variables."""
        ancestor_nodes = find_ancestors(self.variables, frozenset().union(*(root.placeholders for root in roots)))
        ancestors = [variable for variable in self.variables if variable.node in ancestor_nodes]
        return ancestors, roots + [node for variable in ancestors for node in variable.distribution.parameter_nodes]

    def _is_proved(self, check: Check, data: DataContext) -> bool:
        """Return True if interval arithmetic proves `check`, given the actual bounds of the data."""
        bounds: dict[Node, Bounds] = {}

        def get_placeholder_bounds(node: Node) -> Bounds:
            lower, upper = (bounds.get(limit, limit.bounds) for limit in self._distributions[node].support())
            return max(node.bounds[0], lower[0]), min(node.bounds[1], upper[1])

        for variable in self._collect_ancestors([check.value])[0]:
            for limit in variable.distribution.support():
                propagate_bounds(limit, data, get_placeholder_bounds, bounds)
        if not _is_implied_by_bounds(check, propagate_bounds(check.value, data, get_placeholder_bounds, bounds)):
            return False
        if not check.is_integer:
            return True
        data_values = {node: data.evaluate(node) for node in bounds if not node.placeholders}
        integer_data_nodes = {node for node, value in data_values.items() if (value == np.floor(value)).all()}
        return is_integer_valued(check.value, self._integer_nodes | integer_data_nodes)

    def _check_by_sampling(self, check: Check, data: DataContext) -> None:
        """Raise ModelError if the estimated prior probability that `check` fails exceeds MAX_FAILURE_PROBABILITY."""
        roots = [
            where(check.mask, check.indicator, 1),
            check.value,
            *(constraint.indicator for constraint in self.constraints),
        ]
        variables, nodes = self._collect_ancestors(roots)
        variables, definitions = build_generative_form(variables)
        roots = substitute_all(roots, definitions) if definitions else roots
        roots[0] = stabilize_expression(roots[0])  # a ratio of exponentials is valid where both overflow
        max_node_size = max(node.size * (data.plate_lengths[node.plate] if node.plate else 1) for node in nodes)
        if check.is_structural:
            draw_count = STRUCTURAL_CHECK_DRAWS
        else:
            draw_count = min(MAX_DRAWS, max(MIN_DRAWS, MAX_SAMPLE_ELEMENTS // (max_node_size * data.batch_size)))

        draws, weights = _sample_inflated_prior(variables, data, draw_count)
        is_valid, values, *constraint_masks = _evaluate_nodes(roots, data, draws)
        for mask in constraint_masks:
            weights = weights * np.broadcast_to(mask.reshape(-1, *mask.shape[-2:]).all(0), weights.shape)
        failure_probability = _estimate_failure_probability(is_valid, weights)
        if failure_probability <= MAX_FAILURE_PROBABILITY:
            return

        names = ", ".join(variable.name for variable in self.variables if variable.node in check.value.placeholders)
        if matrices := _find_factorized_matrices(roots[0]):
            is_semidefinite, is_definite = _evaluate_nodes(
                [_shift_diagonals(roots[0], sign) for sign in (1, -1)], data, draws
            )
            if _estimate_failure_probability(is_semidefinite, weights) <= MAX_FAILURE_PROBABILITY:
                # A sum such as a kernel plus `sigma^2 * I` is singular only by rounding, where one term is negligible.
                if all(map(_is_matrix_sum, matrices)) and _estimate_failure_probability(is_definite, weights) < 1:
                    return
                cause = f"for some values of {names}, {_SINGULAR_MATRIX_CAUSE}"
                raise ModelError(cause, at=check.span, fix=_SINGULAR_MATRIX_FIX)
        values, is_valid = np.broadcast_arrays(values, is_valid)
        invalid_value_text = _format_number(values[is_valid == 0].flat[0])
        cause = (
            f"{check.subject} can be {invalid_value_text}, but {check.requirement}"
            if check.subject
            else check.requirement
        )
        cause += f"; some values of {names} violate this"
        if all(variable.distribution.is_proper for variable in variables):
            cause += f" (prior probability about {failure_probability:.1g})"
        fix = f"Restrict {names} with Truncated or require, or change the formula so that it cannot happen."
        raise ModelError(cause, at=check.span, fix=check.fix or fix)


def _estimate_failure_probability(is_valid: Array, weights: Array) -> float:
    """Return the weighted fraction of the draws that fail in any row or element, maximized over the batch."""
    has_failure = (is_valid == 0).reshape(-1, *is_valid.shape[-2:]).any(0)
    return float(np.nan_to_num((weights * has_failure).sum(0) / weights.sum(0)).max())


def _find_factorized_matrices(indicator: Node) -> list[Node]:
    """Return the matrices whose Cholesky factors `indicator` depends on."""
    return [node.args[0] for node in walk_graph([indicator]) if node.op == "cholesky"]


def _shift_diagonals(indicator: Node, sign: int) -> Node:
    """Return `indicator` with the diagonal of each factorized matrix scaled by `1 + sign * SINGULAR_MATRIX_RTOL`."""
    shifted: dict[Node, Node] = {}
    for matrix in _find_factorized_matrices(indicator):
        scale = 1 + sign * SINGULAR_MATRIX_RTOL * identity(matrix.shape[0])
        shifted[cholesky(matrix)] = cholesky(substitute(matrix, shifted) * scale)
    return substitute(indicator, shifted)


def _is_matrix_sum(matrix: Node) -> bool:
    """Return True if `matrix` is a sum of matrices, up to scaling."""
    nodes = walk_graph(
        [matrix], lambda node: node.op in ("mul", "div") or (node.args and OPERATIONS[node.op].is_linear)
    )
    return any(node.op == "add" and all(arg.shape for arg in node.args) for node in nodes)


def _find_singular_batch_elements(indicator: Node, data: DataContext) -> Array:
    """Return a mask of the batch elements in which the data check `indicator` can fail only by a singular matrix."""
    if not _find_factorized_matrices(indicator):
        return np.zeros(data.batch_size, bool)
    is_valid = data.evaluate(_shift_diagonals(indicator, 1), memoize=False)
    return np.broadcast_to(np.reshape(is_valid, (-1, is_valid.shape[-1])).all(0), data.batch_size)


def _evaluate_nodes(nodes: list[Node], data: DataContext, draws: dict[Node, Array]) -> list[Array]:
    data_nodes = find_data_subexpressions(nodes)
    return Interpreter(nodes, [*data_nodes, *draws])([*data.evaluate_all(data_nodes), *draws.values()])


def _sample_inflated_prior(
    variables: list[Variable], data: DataContext, draw_count: int
) -> tuple[dict[Node, Array], Array]:
    """Draw from an equal mixture of the prior and a scale-inflated prior (defensive importance sampling).

    Return the draws of each variable, of shape (*element_shape, row_count, draw_count, batch_size), and the
    importance weights, of shape (draw_count, batch_size).
    """
    rng = np.random.default_rng(0)
    draws: dict[Node, Array] = {}
    is_inflated = np.arange(draw_count)[:, None] % 2
    inflation = np.where(is_inflated, SCALE_INFLATION, 1.0)
    log_density_ratio = np.zeros((draw_count, data.batch_size))  # of the inflated prior to the prior
    probability = make_placeholder("uniform draw")

    def evaluate_parameter(parameter: Node) -> Array:
        return _evaluate_nodes([parameter], data, draws)[0]

    for variable in variables:
        node, distribution = variable.node, variable.distribution
        size = (*node.shape, data.plate_lengths[node.plate] if node.plate else 1, draw_count, data.batch_size)
        is_proper_scalar = distribution.is_proper and not node.plate and not node.shape
        quantile = distribution.quantile(probability) if is_proper_scalar else None
        if not distribution.is_proper:
            lower, upper = _evaluate_nodes(list(distribution.support()), data, draws)
            magnitude = np.exp(FLAT_PRIOR_LOG_SD * rng.standard_normal(size))
            signed_magnitude = magnitude * rng.choice([-1, 1], size)
            draws[node] = np.where(
                lower > -np.inf, lower + magnitude, np.where(upper < np.inf, upper - magnitude, signed_magnitude)
            )
        elif quantile is None or draw_count < MIN_DRAWS_FOR_INFLATION:
            draws[node] = distribution.sample(rng, evaluate_parameter, size)
        elif bijector := _INFLATION_BIJECTORS.get(type(distribution)):
            unconstrained = bijector.forward(distribution.sample(rng, evaluate_parameter, size))
            median = np.sort(unconstrained, -2)[..., draw_count // 2, None, :].clip(-MAX_LOG_CENTER, MAX_LOG_CENTER)
            draws[node] = bijector.inverse(median + (unconstrained - median) * inflation)
            deflated = bijector.inverse(median + (bijector.forward(draws[node]) - median) / SCALE_INFLATION)
            log_density, deflated_log_density = (
                _evaluate_nodes([distribution.log_density(node)], data, draws | {node: x})[0] + bijector.log_jacobian(x)
                for x in (draws[node], deflated)
            )
            log_density_ratio += (deflated_log_density - log_density - math.log(SCALE_INFLATION))[0]
        else:
            z = rng.standard_normal(size) * inflation
            log_density_ratio += (z * z * (1 - SCALE_INFLATION**-2) / 2 - math.log(SCALE_INFLATION))[0]
            uniforms = np.exp(OPERATIONS["log_ndtr"].evaluate(z)).clip(MIN_TAIL_PROBABILITY, 1 - MIN_TAIL_PROBABILITY)
            draws[node] = _evaluate_nodes([quantile], data, draws | {probability: uniforms})[0]
    return draws, 1 / (1 + np.exp(log_density_ratio))


def _format_number(value: float) -> str:
    return "undefined" if math.isnan(value) else f"{value:.12g}"


def _make_data_error(
    check: Check, plate: Plate | None, binding: Binding, values: Array, is_invalid: Array, batch_index: int
) -> PosterioriError:
    """Return the error for the first invalid value at `batch_index`, with its row and element."""
    *element_indices, row_index, _ = np.argwhere(is_invalid[..., batch_index])[0].tolist()
    locations = [binding.format_location(plate, row_index, batch_index)] if plate else []
    locations += [f"element {index}" for index in element_indices]
    location = f" in {', '.join(locations)}" if locations else ""
    if check.subject:
        value = _format_number(float(values[(*element_indices, row_index, 0, batch_index)]))
        cause = f"{check.subject} is {value}{location}, but {check.requirement}"
    else:
        cause = f"{check.requirement}{location}"
    error_type = ModelError if check.value.op == "constant" else check.error_type
    return error_type(cause, at=check.span, fix=check.fix)
