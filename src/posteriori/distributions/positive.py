"""Continuous distributions of positive quantities, such as waiting times, rates and sizes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from posteriori.compiler.graph.elementwise import (
    exp,
    expm1,
    less,
    log,
    log1mexp,
    log1p,
    minimum,
    softplus,
    sqrt,
    square,
    where,
    xlogy,
)
from posteriori.compiler.graph.node import Node, Shape
from posteriori.compiler.graph.special import (
    gamma_quantile,
    lgamma,
    log_gamma_cdf,
    log_gamma_sf,
    log_ndtr,
    normal_quantile,
)
from posteriori.distributions.base import GaussianForm
from posteriori.distributions.family import INFINITY, LOG_TWO, POSITIVE, REAL, Family, broadcast_like
from posteriori.distributions.half_line import NonnegativeFamily
from posteriori.distributions.location_scale import MIN_LINEAR_TAIL_NATS, log_inverse_cloglog
from posteriori.numerics.gamma_functions import LOG_SQRT_TWO_PI, polyval
from posteriori.utils.arrays import Array

# For an argument below this value, which is near underflow, the gamma cdf is the leading term of its power series.
MIN_GAMMA_ARGUMENT = 1e-290
# For a cumulative hazard rate * x below this value, the exponential cdf equals rate * x up to rounding error.
MAX_LINEAR_CDF_HAZARD = 1e-20
# Upper bound on mu in the approximate location and scale of a LogNormal, which keeps exp(mu) finite.
MAX_LOG_MEDIAN = 600
# For 1 / shape below this value, the Weibull variance uses a Taylor series to avoid cancellation.
MAX_SERIES_INVERSE_SHAPE = 5e-3

# The Riemann zeta function at 7, 6, ..., 2.
_ZETAS = (
    1.008349277381923,
    1.0173430619844492,
    1.03692775514337,
    1.0823232337111381,
    1.2020569031595942,
    math.pi**2 / 6,
)


def _log_gamma_tail(shape: Node, z: Node, log_z: Node, is_upper: bool) -> Node:
    """Return the log sf or log cdf of Gamma(shape, 1) at z.

    `log_z` is needed because, for a small shape, much of the mass lies where z underflows.
    """
    leading_log_cdf = shape * log_z - lgamma(shape + 1)
    return where(
        less(z, MIN_GAMMA_ARGUMENT),
        log1mexp(leading_log_cdf) if is_upper else leading_log_cdf,
        (log_gamma_sf if is_upper else log_gamma_cdf)(shape, z),
    )


def _log_exponential_quantile(log_odds: Node) -> Node:
    """Return the log of the quantile of Exponential(1) at probability `logistic(log_odds)`."""
    return where(less(log_odds, -MIN_LINEAR_TAIL_NATS), log_odds, log(softplus(log_odds)))


class Exponential(NonnegativeFamily):
    """The exponential distribution, with mean 1 / rate."""

    name = "Exponential"
    domains = {"rate": POSITIVE}
    rate: Node

    def log_density(self, x: Node) -> Node:
        return log(self.rate) - self.rate * x

    def log_cdf(self, x: Node) -> Node:
        return where(less(self.rate * x, MAX_LINEAR_CDF_HAZARD), log(self.rate) + log(x), log1mexp(self.log_sf(x)))

    def log_sf(self, x: Node) -> Node:
        return -(self.rate * x)

    def quantile_from_logit(self, log_odds: Node) -> Node:
        return softplus(log_odds) / self.rate

    def expectation(self) -> Node:
        return 1 / self.rate

    def variance(self) -> Node:
        return square(1 / self.rate)

    def get_location_scale(self) -> tuple[Node, Node]:
        return 1 / self.rate, 1 / self.rate

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        return rng.standard_exponential(size) / parameters[0]


class Gamma(NonnegativeFamily):
    """The gamma distribution, with mean shape / rate. SciPy's scale is 1 / rate."""

    name = "Gamma"
    domains = {"shape": POSITIVE, "rate": POSITIVE}
    shape: Node
    rate: Node

    def log_density(self, x: Node) -> Node:
        return xlogy(self.shape - 1, x) - self.rate * x + (self.shape * log(self.rate) - lgamma(self.shape))

    def log_cdf(self, x: Node) -> Node:
        return _log_gamma_tail(self.shape, self.rate * x, log(self.rate) + log(x), False)

    def log_sf(self, x: Node) -> Node:
        return _log_gamma_tail(self.shape, self.rate * x, log(self.rate) + log(x), True)

    def quantile_from_logit(self, log_odds: Node) -> Node:
        return gamma_quantile(self.shape, log_odds) / self.rate

    def expectation(self) -> Node:
        return self.shape / self.rate

    def variance(self) -> Node:
        return self.shape / self.rate / self.rate

    def get_location_scale(self) -> tuple[Node, Node]:
        return self.shape / self.rate, sqrt(self.shape) / self.rate

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        shape, rate = parameters
        return rng.standard_gamma(shape, size) / rate


class InverseGamma(NonnegativeFamily):
    """The distribution of 1 / X for X ~ Gamma(shape, rate=scale). Its mean is scale / (shape - 1)."""

    name = "InverseGamma"
    domains = {"shape": POSITIVE, "scale": POSITIVE}
    is_open_below = True
    shape: Node
    scale: Node

    def log_density(self, x: Node) -> Node:
        return -xlogy(self.shape + 1, x) - self.scale / x + (self.shape * log(self.scale) - lgamma(self.shape))

    def log_cdf(self, x: Node) -> Node:
        return _log_gamma_tail(self.shape, self.scale / x, log(self.scale) - log(x), True)

    def log_sf(self, x: Node) -> Node:
        return _log_gamma_tail(self.shape, self.scale / x, log(self.scale) - log(x), False)

    def quantile_from_logit(self, log_odds: Node) -> Node:
        return self.scale / gamma_quantile(self.shape, -log_odds)

    def expectation(self) -> Node:
        return where(less(1, self.shape), self.scale / (self.shape - 1), math.inf)

    def variance(self) -> Node:
        return where(less(2, self.shape), square(self.scale / (self.shape - 1)) / (self.shape - 2), math.inf)

    def get_location_scale(self) -> tuple[Node, Node]:
        return self.scale / self.shape, self.scale / self.shape / sqrt(self.shape)

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        shape, scale = parameters
        return scale / rng.standard_gamma(shape, size)


class LogNormal(NonnegativeFamily):
    """The distribution of exp(X) for X ~ Normal(mu, sigma)."""

    name = "LogNormal"
    domains = {"mu": REAL, "sigma": POSITIVE}
    is_open_below = True
    mu: Node
    sigma: Node

    def get_gaussian_form(self, x: Node) -> GaussianForm:
        residual = (log(x) - self.mu) / self.sigma
        return GaussianForm(residual, broadcast_like(-log(x) - (log(self.sigma) + LOG_SQRT_TWO_PI), residual))

    def log_density(self, x: Node) -> Node:
        return -0.5 * square(self.get_gaussian_form(x).residual) - log(x) - (log(self.sigma) + LOG_SQRT_TWO_PI)

    def log_cdf(self, x: Node) -> Node:
        return log_ndtr(self.get_gaussian_form(x).residual)

    def log_sf(self, x: Node) -> Node:
        return log_ndtr(-self.get_gaussian_form(x).residual)

    def quantile_from_logit(self, log_odds: Node) -> Node:
        return exp(self.mu + self.sigma * normal_quantile(log_odds))

    def expectation(self) -> Node:
        return exp(self.mu + 0.5 * square(self.sigma))

    def variance(self) -> Node:
        return expm1(square(self.sigma)) * exp(2 * self.mu + square(self.sigma))

    def get_location_scale(self) -> tuple[Node, Node]:
        median = exp(minimum(self.mu, MAX_LOG_MEDIAN))
        return median, median * self.sigma

    def get_breakpoint_hints(self, x: Node) -> list[Node]:
        return [log(x) - self.mu]

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        mu, sigma = parameters
        return np.exp(mu + sigma * rng.standard_normal(size))


class Weibull(NonnegativeFamily):
    """The Weibull distribution, with P(X > x) = exp(-(x / scale)^shape)."""

    name = "Weibull"
    domains = {"shape": POSITIVE, "scale": POSITIVE}
    shape: Node
    scale: Node

    def _log_cumulative_hazard(self, x: Node) -> Node:
        return self.shape * (log(x) - log(self.scale))

    def log_density(self, x: Node) -> Node:
        return xlogy(self.shape - 1, x) + (log(self.shape) - self.shape * log(self.scale)) + self.log_sf(x)

    def log_cdf(self, x: Node) -> Node:
        return log_inverse_cloglog(self._log_cumulative_hazard(x))

    def log_sf(self, x: Node) -> Node:
        return -exp(self._log_cumulative_hazard(x))

    def quantile_from_logit(self, log_odds: Node) -> Node:
        return self.scale * exp(_log_exponential_quantile(log_odds) / self.shape)

    def expectation(self) -> Node:
        return self.scale * exp(lgamma(1 + 1 / self.shape))

    def variance(self) -> Node:
        inverse_shape = 1 / self.shape
        # For a large shape the two log gammas cancel to first order; the series of their difference does not.
        terms = [(-1) ** k * (2**k - 2) / k * zeta for k, zeta in zip(range(7, 1, -1), _ZETAS)]
        log_moment_ratio = where(
            less(inverse_shape, MAX_SERIES_INVERSE_SHAPE),
            square(inverse_shape) * polyval(terms, inverse_shape),
            lgamma(1 + 2 * inverse_shape) - 2 * lgamma(1 + inverse_shape),
        )
        return square(self.expectation()) * expm1(log_moment_ratio)

    def get_location_scale(self) -> tuple[Node, Node]:
        return self.scale, self.scale / self.shape


class Rayleigh(NonnegativeFamily):
    """The Rayleigh distribution: the norm of a vector of two independent Normal(0, scale) elements."""

    name = "Rayleigh"
    domains = {"scale": POSITIVE}
    scale: Node

    def log_density(self, x: Node) -> Node:
        return log(x) - 2 * log(self.scale) + self.log_sf(x)

    def log_cdf(self, x: Node) -> Node:
        return log_inverse_cloglog(2 * log(x / self.scale) - LOG_TWO)

    def log_sf(self, x: Node) -> Node:
        return -0.5 * square(x / self.scale)

    def quantile_from_logit(self, log_odds: Node) -> Node:
        return self.scale * exp(0.5 * (_log_exponential_quantile(log_odds) + LOG_TWO))

    def expectation(self) -> Node:
        return math.sqrt(math.pi / 2) * self.scale

    def variance(self) -> Node:
        return (2 - math.pi / 2) * square(self.scale)

    def get_location_scale(self) -> tuple[Node, Node]:
        return self.scale, 0.7 * self.scale


class Pareto(Family):
    """The Pareto distribution, with P(X > x) = (minimum / x)^shape for x >= minimum."""

    name = "Pareto"
    domains = {"shape": POSITIVE, "minimum": POSITIVE}
    shape: Node
    minimum: Node
    needs_tail_variance_check = False

    def support(self) -> tuple[Node, Node]:
        return self.minimum, INFINITY

    def log_density(self, x: Node) -> Node:
        return log(self.shape) + self.shape * log(self.minimum) - xlogy(self.shape + 1, x)

    def log_cdf(self, x: Node) -> Node:
        return log1mexp(-self.shape * log1p((x - self.minimum) / self.minimum))

    def log_sf(self, x: Node) -> Node:
        return -self.shape * log(x / self.minimum)

    def quantile_from_logit(self, log_odds: Node) -> Node:
        return self.minimum * exp(softplus(log_odds) / self.shape)

    def expectation(self) -> Node:
        return where(less(1, self.shape), self.minimum * self.shape / (self.shape - 1), math.inf)

    def variance(self) -> Node:
        finite_variance = square(self.minimum / (self.shape - 1)) * self.shape / (self.shape - 2)
        return where(less(2, self.shape), finite_variance, math.inf)

    def get_location_scale(self) -> tuple[Node, Node]:
        return self.minimum + self.minimum / self.shape, self.minimum / self.shape
