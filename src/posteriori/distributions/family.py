"""The base class of distribution families, and the common domains of their parameters."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from posteriori.compiler.graph.array_ops import ELEMENT_AXIS, broadcast, ensure_trailing_axes
from posteriori.compiler.graph.node import SMALLEST_POSITIVE, Node, Shape, constant
from posteriori.compiler.graph.probability import log_complement, log_probability
from posteriori.compiler.runtime.program import Interpreter
from posteriori.distributions.base import Distribution, Domain, NodeEvaluator
from posteriori.utils.arrays import Array

# Absolute tolerance between 1 and the sum of a probability vector, which allows for rounded input.
SIMPLEX_SUM_ATOL = 1e-6

REAL = Domain("a finite number")
EXTENDED_REAL = Domain("a number", allows_infinity=True)
POSITIVE = Domain("positive", SMALLEST_POSITIVE)
NONNEGATIVE = Domain("non-negative", 0.0)
PROBABILITY = Domain("between 0 and 1", 0.0, 1.0)
INTEGER = Domain("an integer", is_integer=True)
NONNEGATIVE_INTEGER = Domain("a non-negative integer", 0.0, is_integer=True)
BINARY = Domain("0 or 1", 0.0, 1.0, is_integer=True)
SIMPLEX = Domain("a list of probabilities that sum to 1", 0.0, 1.0, rank=1, is_simplex=True)

ZERO, ONE, INFINITY = constant(0), constant(1), constant(math.inf)
LOG_TWO = math.log(2)


def logit(p: Node) -> Node:
    """Return log(p / (1 - p)), exactly if p is the logistic function of another node."""
    return p.args[0] if p.op == "logistic" else log_probability(p) - log_complement(p)


def broadcast_like(term: Node, x: Node) -> Node:
    """Broadcast `term`, which does not depend on x, over the plate and the shape of x."""
    return broadcast(term, term.plate or x.plate, np.broadcast_shapes(term.shape, x.shape))


def _is_in_domain(domain: Domain, x: Array) -> Array:
    """Return a mask of the values of x that lie in `domain`, reduced over the parameter's `domain.rank` axes."""
    is_valid = (domain.low <= x) & (x <= domain.high) & (domain.allows_infinity | np.isfinite(x))
    if domain.is_integer:
        is_valid &= x == np.floor(x)
    if domain.is_simplex:
        is_valid &= np.abs(x.sum(ELEMENT_AXIS, keepdims=True) - 1) < SIMPLEX_SUM_ATOL
    return np.asarray(is_valid.all(tuple(range(-3 - domain.rank, -3))))


class Family(Distribution):
    """The base class for a distribution family, whose samples are NaN where its parameters are invalid.

    A subclass defines `name`, `domains`, `log_density`, `support` unless that is the real line, and at least one way to
    draw: `draw_samples`, `quantile_from_logit`, or both `log_cdf` and `log_sf`. Truncation and censoring need `log_cdf`
    and `log_sf`. Formulas use the functions of `posteriori.distributions.functions`.

    Parameters
    ----------
    *values : Node or float
        The parameters, in the order of `domains`. Each becomes an attribute of the same name.

    See Also
    --------
    Distribution : The attributes and the optional formulas.
    register_distribution : Make a family available to models.
    """

    def quantile(self, p: Node) -> Node | None:
        return None if self.event_shape else self.quantile_from_logit(logit(p))

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array | None:
        """Draw samples with NumPy.

        Parameters
        ----------
        rng : numpy.random.Generator
            The only source of randomness that the method may use.
        size : tuple of int
            The shape of the result.
        *parameters : numpy.ndarray
            Valid parameter values, in the order of `domains`. Scalar parameters broadcast to `size`.

        Returns
        -------
        numpy.ndarray or None
            The samples, or None to use inverse transform sampling.
        """
        return None

    def compute_valid_mask(self, evaluate_node: NodeEvaluator) -> Array:
        """Return a mask that is True where the parameters satisfy their domains and conditions."""
        is_valid = np.ones((1, 1, 1), dtype=bool)
        for name, node in self.parameters.items():
            is_valid = is_valid & _is_in_domain(self.domains[name], evaluate_parameter(node, evaluate_node))
        if type(self).get_conditions is not Distribution.get_conditions:
            detached, parameter_values = self.detach_parameters(evaluate_node)
            conditions = detached.get_conditions()
            for condition, slack in zip(
                conditions,
                Interpreter([condition.slack for condition in conditions], list(parameter_values))(
                    parameter_values.values()
                ),
            ):
                is_valid = is_valid & (slack > 0 if condition.is_strict else slack >= 0)
        return is_valid

    def sample(self, rng: np.random.Generator, evaluate_node: NodeEvaluator, size: Shape) -> Array:
        with np.errstate(all="ignore"):
            is_valid = self.compute_valid_mask(evaluate_node)
            parameters = [evaluate_parameter(node, evaluate_node) for node in self.parameters.values()]
            if not is_valid.all():  # One invalid element makes NumPy's generators raise, so substitute valid values.
                parameters = [np.where(is_valid, x, 1 / len(x) if x.ndim > is_valid.ndim else 1.0) for x in parameters]
            draws = self.draw_samples(rng, size, *parameters)
            return np.where(is_valid, super().sample(rng, evaluate_node, size) if draws is None else draws, np.nan)


def evaluate_parameter(node: Node, evaluate_node: NodeEvaluator) -> Array:
    """Return the value of a parameter as a float array that ends in the graph's three trailing axes."""
    return ensure_trailing_axes(np.asarray(node.attr if node.op == "constant" else evaluate_node(node), dtype=float))
