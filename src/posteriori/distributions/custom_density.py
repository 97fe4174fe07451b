"""The distribution `Density(formula, lower, upper)`: an unnormalized density, normalized by adaptive quadrature."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from posteriori.compiler.graph.array_ops import ensure_trailing_axes
from posteriori.compiler.graph.elementwise import log
from posteriori.compiler.graph.node import (
    OPERATIONS,
    Node,
    Operation,
    Shape,
    add_operation,
    infer_plate,
    make_node,
    make_placeholder,
    substitute,
    walk_graph,
)
from posteriori.compiler.graph.traits import SMOOTH
from posteriori.compiler.runtime.program import Interpreter
from posteriori.distributions.base import Distribution, Domain, NodeEvaluator, ParameterCondition
from posteriori.distributions.family import EXTENDED_REAL
from posteriori.errors import InferenceError, ModelError, SourceSpan
from posteriori.numerics.adaptive_quadrature import Panels, integrate_adaptively
from posteriori.utils.arrays import Array

# Relative tolerance of the adaptive quadrature that computes the normalizing constant.
NORMALIZER_RTOL = 1e-9
# Maximum estimated relative error at which the quadrature of the normalizing constant counts as converged.
MAX_NORMALIZER_RELATIVE_ERROR = 1e-6
# Maximum magnitude of the unconstrained integration variable u, because exp(u) overflows near 710.
MAX_COORDINATE = 700
# Maximum magnitude of the integration variable at which a NaN density is an error. Beyond it, overflow may cause NaN.
MAX_VALIDATED_COORDINATE = 12
# Minimum magnitude of the integration variable at which a zero density is attributed to overflow.
MIN_OVERFLOW_COORDINATE = 25.0
# An integral is treated as divergent if it has non-negligible mass where the integration variable exceeds this
# magnitude.
MIN_DIVERGENT_COORDINATE = 480
# A log integrand more than this many nats below the log integral is negligible.
MAX_LOG_DENSITY_GAP_NATS = 25
# Maximum number of simultaneous integrals that start from the fine grid. Larger batches use a coarser, faster grid.
MAX_FINE_GRID_INTEGRALS = 16
# Number of integrals that are computed at once. It bounds the size of temporary arrays.
INTEGRALS_PER_CHUNK = 2000


class DensityFormula:
    """An unnormalized log density in `x`, with a placeholder for each subexpression that does not depend on `x`."""

    def __init__(self, log_density: Node, x: Node, placeholders: list[Node], span: SourceSpan) -> None:
        self.log_density, self.x, self.placeholders, self.span = log_density, x, placeholders, span
        self._interpreter = Interpreter([log_density], [x, *placeholders])

    def integrate(self, lower: Array, upper: Array, *values: Array) -> tuple[Panels, Callable[..., Any]]:
        """Integrate the density over an unconstrained coordinate u, for arguments of shape (integral_count,).

        Return the quadrature panels, and the function that maps (u, integral_indices) to x and its log Jacobian.
        """

        def constrain(u: Array, integral_indices: Array) -> tuple[Array, Array]:
            low, high = lower[integral_indices], upper[integral_indices]
            fraction, complement, exp_u = 1 / (1 + np.exp(-u)), 1 / (1 + np.exp(u)), np.exp(u)
            bounded_x = np.where(u < 0, low + (high - low) * fraction, high - (high - low) * complement)
            bound_masks = [np.isfinite(high - low), np.isfinite(low), np.isfinite(high)]
            jacobian = np.select(bound_masks, [(high - low) * fraction * complement, exp_u, 1 / exp_u], np.cosh(u))
            return np.select(bound_masks, [bounded_x, low + exp_u, high - 1 / exp_u], np.sinh(u)), np.log(jacobian)

        def log_integrand(u: Array, integral_indices: Array) -> tuple[Array, float]:
            x, log_jacobian = constrain(u, integral_indices)
            log_values = (
                self._interpreter([x[None], *(value[None, None, integral_indices] for value in values)])[0][0]
                + log_jacobian
            )
            if np.isnan(log_values[np.abs(u) < MAX_VALIDATED_COORDINATE]).any() and len(lower) == 1:
                raise ModelError(
                    "the formula of this Density is negative or undefined between its limits", at=self.span
                )
            return np.where(log_values < np.inf, log_values, -np.inf), 0.0

        offsets = np.concatenate(
            [
                np.arange(0.25, 4, 0.5 if len(lower) > MAX_FINE_GRID_INTEGRALS else 0.125),
                np.geomspace(4, MAX_COORDINATE, 15),
            ]
        )
        trial_points = np.concatenate([-offsets[::-1], offsets])[:, None] + np.zeros(len(lower))
        panels = integrate_adaptively(log_integrand, trial_points, NORMALIZER_RTOL, MIN_OVERFLOW_COORDINATE)
        is_extreme = np.abs(panels.endpoints).max(0) > MIN_DIVERGENT_COORDINATE
        has_mass = panels.log_values.max(0) > panels.log_integral[panels.integral_indices] - MAX_LOG_DENSITY_GAP_NATS
        panels.error[panels.integral_indices[is_extreme & has_mass]] = 1.0
        if (
            len(lower) == 1
            and np.isfinite(panels.log_integral[0])
            and not panels.error[0] <= MAX_NORMALIZER_RELATIVE_ERROR
        ):
            raise InferenceError(
                "the formula of this Density is not normalizable: its integral does not converge within the range of "
                "numbers",
                at=self.span,
            )
        return panels, constrain


def _evaluate_log_integral(*arguments: Any) -> Array:
    """Return the log normalizer for (lower, upper, *placeholder values, formula), or NaN where it did not converge."""
    *parameter_values, formula = arguments
    arrays = np.broadcast_arrays(*map(ensure_trailing_axes, parameter_values))
    flat_arrays, log_integrals = [array.ravel() for array in arrays], []
    for start in range(0, len(flat_arrays[0]), INTEGRALS_PER_CHUNK):
        panels = formula.integrate(*(array[start : start + INTEGRALS_PER_CHUNK] for array in flat_arrays))[0]
        log_integrals.append(np.where(panels.error <= MAX_NORMALIZER_RELATIVE_ERROR, panels.log_integral, np.nan))
    return np.concatenate(log_integrals).reshape(arrays[0].shape)


add_operation(
    "log_integral",
    Operation(
        _evaluate_log_integral,
        lambda *args: make_node("log_integral", args[:-1], infer_plate(*args[:-1]), (), args[-1]),
        traits=SMOOTH,
    ),
)


class Density(Distribution):
    """A distribution on [lower, upper] whose density is proportional to a formula in the model."""

    name = "Density"
    needs_tail_variance_check = False
    domains = {"lower": EXTENDED_REAL, "upper": EXTENDED_REAL}
    lower: Node
    upper: Node
    formula: DensityFormula

    @classmethod
    def from_expression(cls, density: Node, x: Node, lower: Node, upper: Node, at: SourceSpan) -> Self:
        """Build the distribution proportional to `density`; its subexpressions that are free of x become parameters."""
        log_density = log(density)
        subexpressions = [
            node
            for node in walk_graph([log_density], lambda node: x in node.placeholders)
            if x not in node.placeholders and node.op != "constant"
        ]
        if any(node.shape for node in subexpressions):
            raise ModelError("the formula of a Density cannot pass its own variable through a vector", at=at)
        placeholders = [make_placeholder(("formula", i), bounds=node.bounds) for i, node in enumerate(subexpressions)]
        distribution = cls(lower, upper)
        distribution.formula = DensityFormula(
            substitute(log_density, dict(zip(subexpressions, placeholders))), x, placeholders, at
        )
        distribution.domains = cls.domains | {  # type: ignore[misc]
            f"term {i + 1}": Domain("a number", allows_infinity=True) for i in range(len(subexpressions))
        }
        for i, node in enumerate(subexpressions):
            setattr(distribution, f"term {i + 1}", node)
        return distribution

    def support(self) -> tuple[Node, Node]:
        return self.lower, self.upper

    def get_conditions(self) -> list[ParameterCondition]:
        return [
            ParameterCondition(self.upper - self.lower, "its lower limit below its upper", is_enforced_by_data=True)
        ]

    def log_density(self, x: Node) -> Node:
        formula = self.formula
        unnormalized = substitute(
            formula.log_density, {formula.x: x, **dict(zip(formula.placeholders, self.parameter_nodes[2:]))}
        )
        return unnormalized - OPERATIONS["log_integral"].build(*self.parameter_nodes, formula)

    def sample(self, rng: np.random.Generator, evaluate_node: NodeEvaluator, size: Shape) -> Array:
        parameter_values = np.broadcast_arrays(
            *(ensure_trailing_axes(evaluate_node(node)) for node in self.parameter_nodes)
        )
        flat_indices = np.arange(parameter_values[0].size).reshape(parameter_values[0].shape)
        parameter_indices = np.broadcast_to(flat_indices, size).ravel()
        draws = np.empty(math.prod(size))
        for start in range(0, parameter_values[0].size, INTEGRALS_PER_CHUNK):
            panels, constrain = self.formula.integrate(
                *(array.ravel()[start : start + INTEGRALS_PER_CHUNK] for array in parameter_values)
            )
            if not np.isfinite(panels.log_integral).any():  # every integral is zero, which model validation reports
                draws[(parameter_indices >= start) & (parameter_indices < start + INTEGRALS_PER_CHUNK)] = np.nan
                continue
            draw_indices = np.flatnonzero(
                (parameter_indices >= start) & (parameter_indices < start + INTEGRALS_PER_CHUNK)
            )
            integral_indices = parameter_indices[draw_indices] - start
            draws[draw_indices] = constrain(
                panels.quantile(rng.random(len(draw_indices)), integral_indices), integral_indices
            )[0]
        return draws.reshape(size)
