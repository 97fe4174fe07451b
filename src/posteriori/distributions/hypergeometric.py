"""The beta-binomial and hypergeometric distributions, whose tails have no closed form and are sums or integrals."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from posteriori.compiler.graph.elementwise import NodeBuilder, floor, maximum, minimum, register_elementwise, sqrt
from posteriori.compiler.graph.node import Node, Shape
from posteriori.compiler.graph.special import central_difference, log_choose, log_rising
from posteriori.compiler.graph.traits import SMOOTH_POLYNOMIAL
from posteriori.distributions.base import ParameterCondition
from posteriori.distributions.discrete import DiscreteFamily, draw_binomial
from posteriori.distributions.family import NONNEGATIVE_INTEGER, POSITIVE, ZERO
from posteriori.distributions.numeric_ops import MAX_SUM_TERMS, make_log_sum
from posteriori.errors import InferenceError
from posteriori.numerics.gamma_functions import apply_in_chunks
from posteriori.numerics.incomplete_gamma_beta import log_beta_cdf
from posteriori.utils.arrays import Array

# Number of standard deviations beyond both x and the mean after which a hypergeometric tail sum is truncated.
TAIL_WINDOW_SDS = 12
# Number of terms by which a hypergeometric tail sum is extended, so that it is accurate for a small variance too.
TAIL_WINDOW_EXTRA_TERMS = 50
# The limit on the population size in NumPy's hypergeometric generator.
MAX_NUMPY_POPULATION = 1e9
# The number of terms above which a beta-binomial tail is computed as an integral, which is then faster than the sum.
MAX_SUMMED_TAIL_TERMS = 100_000
# The distance in log odds within which the mode of the integrand of a beta-binomial tail is searched for.
MAX_MODE_OFFSET = 64.0
# The nodes of the trapezoidal rule before the sinh substitution. They span 100 sds on each side of the mode.
_TRAPEZOID_NODES = np.linspace(-5.3, 5.3, 213)[:, None]


class BetaBinomial(DiscreteFamily):
    """The beta-binomial distribution: Binomial(n, p) with p ~ Beta(a, b)."""

    name = "BetaBinomial"
    domains = {"n": NONNEGATIVE_INTEGER, "a": POSITIVE, "b": POSITIVE}
    n: Node
    a: Node
    b: Node

    def support(self) -> tuple[Node, Node]:
        return ZERO, self.n

    def log_density(self, x: Node) -> Node:
        n, a, b = self.n, self.a, self.b
        return log_rising(a, x) + log_rising(b, n - x) - log_rising(a + b, n) + log_choose(n, x)

    def log_cdf(self, x: Node) -> Node:
        return _beta_binomial_sum(0, minimum(x, self.n), self.n, self.a, self.b)

    def log_sf(self, x: Node) -> Node:
        return _beta_binomial_sum(maximum(x + 1, 0), self.n, self.n, self.a, self.b)

    def expectation(self) -> Node:
        return self.n * (self.a / (self.a + self.b))

    def variance(self) -> Node:
        concentration = self.a + self.b
        return self.expectation() * (self.b / concentration) * ((concentration + self.n) / (concentration + 1))

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        n, a, b = parameters
        return draw_binomial(rng, size, n, rng.beta(a, b, size))


class Hypergeometric(DiscreteFamily):
    """The distribution of the number of successes in `draws` items sampled without replacement.

    The `population` contains `successes` items that count as a success.
    """

    name = "Hypergeometric"
    domains = {"population": NONNEGATIVE_INTEGER, "successes": NONNEGATIVE_INTEGER, "draws": NONNEGATIVE_INTEGER}
    population: Node
    successes: Node
    draws: Node

    def get_conditions(self) -> list[ParameterCondition]:
        return [
            ParameterCondition(self.population - node, f"{name} at most population", False, is_enforced_by_data=True)
            for name, node in (("successes", self.successes), ("draws", self.draws))
        ]

    def support(self) -> tuple[Node, Node]:
        return maximum(self.draws + self.successes - self.population, 0), minimum(self.successes, self.draws)

    def log_density(self, x: Node) -> Node:
        # The mass is symmetric in successes and draws. Using the smaller as the draws keeps the coefficients small.
        min_count, max_count = minimum(self.successes, self.draws), maximum(self.successes, self.draws)
        return (
            log_choose(max_count, x)
            + log_choose(self.population - max_count, min_count - x)
            - log_choose(self.population, min_count)
        )

    def _compute_tail_window(self) -> Node:
        """Return the distance beyond both x and the mean at which the log-concave masses become negligible."""
        return TAIL_WINDOW_SDS * sqrt(self.variance()) + TAIL_WINDOW_EXTRA_TERMS

    def log_cdf(self, x: Node) -> Node:
        (low, high), mean = self.support(), self.expectation()
        first, last = (
            floor(minimum(x, mean) - self._compute_tail_window()),
            minimum(x, floor(mean + self._compute_tail_window())),
        )
        return _hypergeometric_sum(maximum(first, low), minimum(last, high), *self.parameters.values())

    def log_sf(self, x: Node) -> Node:
        (low, high), mean = self.support(), self.expectation()
        first, last = (
            maximum(x + 1, floor(mean - self._compute_tail_window())),
            floor(maximum(x, mean) + self._compute_tail_window()),
        )
        return _hypergeometric_sum(maximum(first, low), minimum(last, high), *self.parameters.values())

    def expectation(self) -> Node:
        return self.draws * self.successes / maximum(self.population, 1)

    def variance(self) -> Node:
        failure_fraction = (self.population - self.successes) / maximum(self.population, 1)
        return self.expectation() * failure_fraction * (self.population - self.draws) / maximum(self.population - 1, 1)

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array | None:
        if parameters[0].max() >= MAX_NUMPY_POPULATION:
            return None
        population, successes, draws = (x.astype(np.int64) for x in parameters)
        return rng.hypergeometric(successes, population - successes, draws, size)


def _integrate_beta_comparison(a: Array, b: Array, other_a: Array, other_b: Array) -> Array:
    """Return log E[P(Beta(other_a, other_b) < X)] for X ~ Beta(a, b), which must be the more concentrated one.

    The integrand is log-concave in the logit of X. Its mode is located by iterative grid search, and the trapezoidal
    rule is applied around it after a sinh substitution. The arguments are 1-D arrays.
    """
    scale = np.sqrt(1 / a + 1 / b)

    def compute_log_kernel(offset: Array) -> Array:
        # The kernel is written in terms of min(a, b) to avoid cancellation.
        min_shape, signed_offset = np.minimum(a, b), np.where(a < b, offset, -offset)
        return min_shape * signed_offset - (a + b) * np.log1p(min_shape / (a + b) * np.expm1(signed_offset))

    def compute_log_integrand(offset: Array) -> Array:
        log_cdf = apply_in_chunks(log_beta_cdf, other_a, other_b, np.log(a / b) + offset)
        return compute_log_kernel(offset) + log_cdf

    mode, radius = np.zeros_like(a), MAX_MODE_OFFSET
    while radius > scale.min():
        grid = mode + radius * np.linspace(-1, 1, 9)[:, None]
        mode, radius = grid[compute_log_integrand(grid).argmax(0), np.arange(len(a))], radius / 4
    offsets, log_weights = scale * np.sinh(_TRAPEZOID_NODES), np.log(np.cosh(_TRAPEZOID_NODES))
    log_normalizer = np.logaddexp.reduce(compute_log_kernel(offsets) + log_weights)
    return np.minimum(np.logaddexp.reduce(compute_log_integrand(mode + offsets) + log_weights) - log_normalizer, 0)


def _integrate_beta_binomial_tail(first: Array, last: Array, n: Array, a: Array, b: Array) -> Array:
    """Return the log mass from `first` to `last`, one of which is a bound of the support, by a 1-D integral.

    The count is at most k exactly if its success probability is below the (k + 1)-th smallest of n uniform variables,
    which has the distribution Beta(k + 1, n - k). An upper tail is a lower tail of the number of failures.
    """
    k, (a, b) = last - first, np.where(first > 0, (b, a), (a, b))
    rank, remainder = k + 1, np.maximum(n - k, 1)
    is_rank_narrower = 1 / rank + 1 / remainder < 1 / a + 1 / b
    parameters = np.where(is_rank_narrower, (rank, remainder, a, b), (b, a, remainder, rank))
    return np.where(k < n, _integrate_beta_comparison(*parameters), 0.0)


def _evaluate_beta_binomial_sum(*arguments: Array) -> Array:
    """Sum a short tail term by term, and integrate a long one."""
    is_long = arguments[1] - arguments[0] > MAX_SUMMED_TAIL_TERMS
    log_masses = np.empty(is_long.shape)
    for mask, evaluate in ((~is_long, _sum_beta_binomial_terms), (is_long, _integrate_beta_binomial_tail)):
        if mask.any():
            log_masses[mask] = evaluate(*(argument[mask] for argument in arguments))
    return log_masses


def _evaluate_hypergeometric_sum(first: Array, last: Array, *parameters: Array) -> Array:
    """Sum a tail term by term, and raise an error if it is too long."""
    if np.any(last - first >= MAX_SUM_TERMS):
        raise InferenceError(
            f"a tail of this Hypergeometric is a sum of more than {MAX_SUM_TERMS:,.0f} terms",
            fix="Use a Normal with the same mean and sd, which is accurate for counts of this size.",
        )
    return np.asarray(_sum_hypergeometric_terms(first, last, *parameters))


_sum_beta_binomial_terms = make_log_sum("beta_binomial", lambda k, *values: BetaBinomial(*values).log_density(k), 3)
_sum_hypergeometric_terms = make_log_sum("hypergeometric", lambda k, *values: Hypergeometric(*values).log_density(k), 3)
_beta_binomial_sum: NodeBuilder = register_elementwise(
    "beta_binomial_sum",
    partial(apply_in_chunks, _evaluate_beta_binomial_sum),
    lambda y, first, last, n, a, b: (
        *(0, 0, 0),
        central_difference(lambda a: _beta_binomial_sum(first, last, n, a, b), a),
        central_difference(lambda b: _beta_binomial_sum(first, last, n, a, b), b),
    ),
    lambda *_: (-np.inf, 0.0),
    traits=SMOOTH_POLYNOMIAL,
)
_hypergeometric_sum: NodeBuilder = register_elementwise(
    "hypergeometric_sum",
    _evaluate_hypergeometric_sum,
    lambda *_: (0,) * 5,
    lambda *_: (-np.inf, 0.0),
    traits=SMOOTH_POLYNOMIAL,
)
