"""Discrete distributions on the integers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from posteriori.compiler.graph.elementwise import (
    floor,
    less,
    less_equal,
    log,
    log1mexp,
    log1p,
    logistic,
    maximum,
    multiply_no_nan,
    softplus,
    sqrt,
    square,
    where,
    xlogy,
)
from posteriori.compiler.graph.node import SMALLEST_POSITIVE, Node, Shape, walk_graph
from posteriori.compiler.graph.probability import log_complement, log_probability
from posteriori.compiler.graph.special import lgamma, log_beta_cdf, log_choose, log_gamma_cdf, log_gamma_sf, log_rising
from posteriori.distributions.base import DISCRETE_QUANTILE_ATOL, Domain, ParameterCondition
from posteriori.distributions.family import (
    INFINITY,
    INTEGER,
    NONNEGATIVE,
    NONNEGATIVE_INTEGER,
    ONE,
    POSITIVE,
    PROBABILITY,
    ZERO,
    Family,
    broadcast_like,
    logit,
)
from posteriori.utils.arrays import Array

# Maximum rate passed to NumPy's Poisson generator, which uses 64-bit integers. Above this rate, the normal
# approximation is accurate to 1e-7.
MAX_EXACT_POISSON_RATE = 1e15
# Maximum number of trials passed to NumPy's binomial generator, which requires a 64-bit integer.
MAX_EXACT_BINOMIAL_TRIALS = 1e18
# A binomial with too many trials for NumPy is sampled by the Poisson approximation if n * min(p, 1 - p) is below this
# value, and by the normal approximation otherwise.
MAX_POISSON_LIMIT_MEAN = 1e9


def _ceiling(x: Node) -> Node:
    return -floor(-x)


def _may_be_infinite(log_odds: Node) -> bool:
    """Return True if `log_odds` has a logarithm of, or a division by, a data column, which may be zero in some row."""
    return any(
        node.op in ("log", "div") and node.args[-1].plate and not node.args[-1].placeholders
        for node in walk_graph([log_odds])
    )


def draw_poisson(rng: np.random.Generator, size: Shape, rate: Array) -> Array:
    """Draw Poisson samples as floats, with a normal approximation for rates too large for NumPy."""
    is_exact = rate < MAX_EXACT_POISSON_RATE
    draws = rng.poisson(np.where(is_exact, rate, 0), size).astype(float)
    return (
        draws
        if is_exact.all()
        else np.where(is_exact, draws, np.rint(rate * (1 + rng.standard_normal(size) / rate**0.5)))
    )


def draw_binomial(rng: np.random.Generator, size: Shape, n: Array, p: Array) -> Array:
    """Draw binomial samples as floats, with a Poisson or normal approximation for n too large for NumPy."""
    is_exact = n < MAX_EXACT_BINOMIAL_TRIALS
    draws = rng.binomial(np.where(is_exact, n, 0).astype(np.int64), p, size).astype(float)
    if is_exact.all():
        return draws
    minority_p = np.minimum(p, 1 - p)
    normal_draws = np.rint(n * minority_p + np.sqrt(n * p * (1 - p)) * rng.standard_normal(size))
    minority_count = np.where(
        n * minority_p < MAX_POISSON_LIMIT_MEAN, draw_poisson(rng, size, n * minority_p), normal_draws
    )
    return np.where(is_exact, draws, np.where(p < 0.5, minority_count, n - minority_count))


class DiscreteFamily(Family):
    """A family on the integers, nonnegative by default, that has formulas for its mean and variance."""

    is_discrete = True
    needs_tail_variance_check = False

    def support(self) -> tuple[Node, Node]:
        return ZERO, INFINITY

    def expectation(self) -> Node:
        raise NotImplementedError

    def variance(self) -> Node:
        raise NotImplementedError

    def get_location_scale(self) -> tuple[Node, Node]:
        return self.expectation(), sqrt(self.variance() + 0.25)


class Bernoulli(DiscreteFamily):
    """The Bernoulli distribution: 1 with probability p, and 0 otherwise."""

    name = "Bernoulli"
    domains = {"p": PROBABILITY}
    p: Node

    def support(self) -> tuple[Node, Node]:
        return ZERO, ONE

    def log_density(self, x: Node) -> Node:
        if self.p.op == "logistic":
            return -softplus((1 - 2 * x) * self.p.args[0])
        return multiply_no_nan(x, log_probability(self.p)) + multiply_no_nan(1 - x, log_complement(self.p))

    def log_cdf(self, x: Node) -> Node:
        return where(less(x, 1), log_complement(self.p), 0)

    def log_sf(self, x: Node) -> Node:
        return where(less(x, 1), log_probability(self.p), -math.inf)

    def quantile_from_logit(self, log_odds: Node) -> Node:
        return less(DISCRETE_QUANTILE_ATOL - logit(self.p), log_odds)

    def expectation(self) -> Node:
        return self.p

    def variance(self) -> Node:
        return self.p * (1 - self.p)

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        return rng.random(size) < parameters[0]


class Binomial(DiscreteFamily):
    """The binomial distribution of the number of successes in n independent trials, each with probability p."""

    name = "Binomial"
    domains = {"n": NONNEGATIVE_INTEGER, "p": PROBABILITY}
    n: Node
    p: Node

    def support(self) -> tuple[Node, Node]:
        return ZERO, self.n

    def log_density(self, x: Node) -> Node:
        if self.p.op == "logistic" and not _may_be_infinite(self.p.args[0]):
            return x * self.p.args[0] - self.n * softplus(self.p.args[0]) + log_choose(self.n, x)
        log_successes = multiply_no_nan(x, log_probability(self.p))
        return log_successes + multiply_no_nan(self.n - x, log_complement(self.p)) + log_choose(self.n, x)

    def log_cdf(self, x: Node) -> Node:
        return where(less_equal(self.n, x), 0, log_beta_cdf(self.n - x, x + 1, -logit(self.p)))

    def log_sf(self, x: Node) -> Node:
        return where(less_equal(self.n, x), -math.inf, log_beta_cdf(x + 1, self.n - x, logit(self.p)))

    def expectation(self) -> Node:
        return self.n * self.p

    def variance(self) -> Node:
        return self.n * self.p * (1 - self.p)

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        return draw_binomial(rng, size, *parameters)


class Poisson(DiscreteFamily):
    """The Poisson distribution, with mean and variance `rate`."""

    name = "Poisson"
    domains = {"rate": NONNEGATIVE}
    rate: Node

    def log_density(self, x: Node) -> Node:
        return xlogy(x, self.rate) - self.rate - lgamma(x + 1)

    def log_cdf(self, x: Node) -> Node:
        return -self.rate if x.scalar_value == 0 else log_gamma_sf(x + 1, self.rate)

    def log_sf(self, x: Node) -> Node:
        return log1mexp(-self.rate) if x.scalar_value == 0 else log_gamma_cdf(x + 1, self.rate)

    def expectation(self) -> Node:
        return self.rate

    def variance(self) -> Node:
        return self.rate

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        return draw_poisson(rng, size, *parameters)


class Geometric(DiscreteFamily):
    """The geometric distribution of the number of trials up to and including the first success: 1, 2, ..."""

    name = "Geometric"
    domains = {"p": Domain("above 0 and at most 1", SMALLEST_POSITIVE, 1.0)}
    p: Node

    def support(self) -> tuple[Node, Node]:
        return ONE, INFINITY

    def log_density(self, x: Node) -> Node:
        return log_probability(self.p) + multiply_no_nan(x - 1, log_complement(self.p))

    def log_cdf(self, x: Node) -> Node:
        return log1mexp(self.log_sf(x))

    def log_sf(self, x: Node) -> Node:
        return multiply_no_nan(x, log_complement(self.p))

    def quantile_from_logit(self, log_odds: Node) -> Node:
        return maximum(_ceiling(softplus(log_odds - DISCRETE_QUANTILE_ATOL) / -log_complement(self.p)), 1)

    def expectation(self) -> Node:
        return 1 / self.p

    def variance(self) -> Node:
        return (1 - self.p) / square(self.p)

    def get_location_scale(self) -> tuple[Node, Node]:
        return 1 / self.p, 1 / self.p


class NegativeBinomial(DiscreteFamily):
    """The negative binomial (gamma-Poisson) distribution, with variance mean + mean^2 / dispersion."""

    name = "NegativeBinomial"
    domains = {"mean": NONNEGATIVE, "dispersion": POSITIVE}
    mean: Node
    dispersion: Node

    def log_density(self, x: Node) -> Node:
        r = self.dispersion
        return xlogy(x, self.mean) + (log_rising(r, x) - x * log(r)) - (r + x) * log1p(self.mean / r) - lgamma(x + 1)

    def log_cdf(self, x: Node) -> Node:
        if x.scalar_value == 0:
            return self.log_density(x)
        return log_beta_cdf(self.dispersion, x + 1, log(self.dispersion) - log(self.mean))

    def log_sf(self, x: Node) -> Node:
        if x.scalar_value == 0:
            return log1mexp(self.log_density(x))
        return log_beta_cdf(x + 1, self.dispersion, log(self.mean) - log(self.dispersion))

    def expectation(self) -> Node:
        return self.mean

    def variance(self) -> Node:
        return self.mean + square(self.mean) / self.dispersion

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        mean, dispersion = parameters
        return draw_poisson(rng, size, mean * (rng.standard_gamma(dispersion, size) / dispersion))


class DiscreteUniform(DiscreteFamily):
    """The uniform distribution on the integers from `lower` to `upper`, inclusive."""

    name = "DiscreteUniform"
    domains = {"lower": INTEGER, "upper": INTEGER}
    lower: Node
    upper: Node

    @property
    def value_count(self) -> Node:
        return self.upper - self.lower + 1

    def get_conditions(self) -> list[ParameterCondition]:
        return [ParameterCondition(self.upper - self.lower, "lower at most upper", False, is_enforced_by_data=True)]

    def support(self) -> tuple[Node, Node]:
        return self.lower, self.upper

    def log_density(self, x: Node) -> Node:
        return broadcast_like(-log(self.value_count), x)

    def log_cdf(self, x: Node) -> Node:
        return log((x - self.lower + 1) / self.value_count)

    def log_sf(self, x: Node) -> Node:
        return log((self.upper - x) / self.value_count)

    def quantile_from_logit(self, log_odds: Node) -> Node:
        return self.lower + maximum(_ceiling(self.value_count * logistic(log_odds - DISCRETE_QUANTILE_ATOL)) - 1, 0)

    def expectation(self) -> Node:
        return 0.5 * (self.lower + self.upper)

    def variance(self) -> Node:
        return (square(self.value_count) - 1) / 12

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        lower, upper = parameters
        return lower + np.floor((upper - lower + 1) * rng.random(size))
