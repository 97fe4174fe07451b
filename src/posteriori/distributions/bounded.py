"""Continuous distributions on a bounded interval."""

from __future__ import annotations

from typing import Any

import numpy as np

from posteriori.compiler.graph.elementwise import (
    absolute,
    equal,
    exp,
    less,
    log,
    log1p,
    logistic,
    maximum,
    minimum,
    multiply_no_nan,
    softplus,
    sqrt,
    square,
    tanh,
    where,
    xlogy,
)
from posteriori.compiler.graph.node import SMALLEST_POSITIVE, Node, Shape
from posteriori.compiler.graph.special import beta_quantile, log_beta, log_beta_cdf
from posteriori.distributions.base import ParameterCondition
from posteriori.distributions.family import LOG_TWO, ONE, POSITIVE, REAL, ZERO, Family, broadcast_like, logit
from posteriori.numerics.gamma_functions import polyval
from posteriori.utils.arrays import Array

# For h = log(upper / lower) / 2 below this value, the LogUniform variance uses the Taylor series of h / tanh(h) - 1 to
# avoid cancellation.
MAX_SERIES_HALF_LOG_WIDTH = 0.05


class BoundedFamily(Family):
    """A family whose support is the interval between its parameters `lower` and `upper`."""

    lower: Node
    upper: Node
    needs_tail_variance_check = False

    @property
    def width(self) -> Node:
        return self.upper - self.lower

    def get_conditions(self) -> list[ParameterCondition]:
        return [ParameterCondition(self.width, "lower below upper", is_enforced_by_data=True)]

    def support(self) -> tuple[Node, Node]:
        return self.lower, self.upper


class Uniform(BoundedFamily):
    """The continuous uniform distribution on [lower, upper]."""

    name = "Uniform"
    domains = {"lower": REAL, "upper": REAL}

    def log_density(self, x: Node) -> Node:
        return broadcast_like(-log(self.width), x)

    def log_cdf(self, x: Node) -> Node:
        return log(x - self.lower) - log(self.width)

    def log_sf(self, x: Node) -> Node:
        return log(self.upper - x) - log(self.width)

    def quantile(self, p: Node) -> Node:
        return self.lower + self.width * p

    def get_logit_distribution(self) -> Family | None:
        return _LogitBeta(1, 1) if self.support() == (ZERO, ONE) else None

    def quantile_from_logit(self, log_odds: Node) -> Node:
        lower_offset, upper_offset = self.width * logistic(log_odds), self.width * logistic(-log_odds)
        return where(less(log_odds, 0), self.lower + lower_offset, self.upper - upper_offset)

    def log_interval_mass(self, lower: Node, upper: Node, exclusive: Node | float = 0) -> Node:
        return log(maximum(minimum(upper, self.upper) - maximum(lower, self.lower), 0)) - log(self.width)

    def expectation(self) -> Node:
        return 0.5 * (self.lower + self.upper)

    def variance(self) -> Node:
        return square(self.width) / 12

    def get_location_scale(self) -> tuple[Node, Node]:
        return self.expectation(), 0.3 * self.width


class LogUniform(BoundedFamily):
    """The log-uniform distribution, with density proportional to 1 / x on [lower, upper]."""

    name = "LogUniform"
    domains = {"lower": POSITIVE, "upper": POSITIVE}

    @staticmethod
    def _compute_log_ratio(numerator: Node, denominator: Node) -> Node:
        """Return log(numerator / denominator), through log1p if neither has a placeholder and the ratio is near 1."""
        if numerator.placeholders or denominator.placeholders:
            return log(numerator) - log(denominator)
        return where(
            less(numerator, 2 * denominator),
            log1p((numerator - denominator) / denominator),
            log(numerator) - log(denominator),
        )

    @property
    def log_width(self) -> Node:
        return self._compute_log_ratio(self.upper, self.lower)

    def log_density(self, x: Node) -> Node:
        return -log(x) - log(self.log_width)

    def log_cdf(self, x: Node) -> Node:
        return log(self._compute_log_ratio(x, self.lower)) - log(self.log_width)

    def log_sf(self, x: Node) -> Node:
        return log(self._compute_log_ratio(self.upper, x)) - log(self.log_width)

    def quantile_from_logit(self, log_odds: Node) -> Node:
        lower_factor, upper_factor = exp(self.log_width * logistic(log_odds)), exp(self.log_width * logistic(-log_odds))
        return where(less(log_odds, 0), self.lower * lower_factor, self.upper / upper_factor)

    def expectation(self) -> Node:
        return self.width / self.log_width

    def variance(self) -> Node:
        half_log_width = 0.5 * self.log_width
        series = square(half_log_width) * polyval((-1 / 4725, 2 / 945, -1 / 45, 1 / 3), square(half_log_width))
        return square(self.expectation()) * where(
            less(half_log_width, MAX_SERIES_HALF_LOG_WIDTH), series, half_log_width / tanh(half_log_width) - 1
        )

    def get_location_scale(self) -> tuple[Node, Node]:
        median = sqrt(self.lower) * sqrt(self.upper)
        return median, median * tanh(0.3 * self.log_width)


class Triangular(BoundedFamily):
    """The triangular distribution, whose density rises linearly from `lower` to `mode` and falls to `upper`."""

    name = "Triangular"
    domains = {"lower": REAL, "mode": REAL, "upper": REAL}
    mode: Node

    def get_conditions(self) -> list[ParameterCondition]:
        return [
            *super().get_conditions(),
            ParameterCondition(self.mode - self.lower, "mode at least lower", is_strict=False),
            ParameterCondition(self.upper - self.mode, "mode at most upper", is_strict=False),
        ]

    def log_density(self, x: Node) -> Node:
        left_ratio, right_ratio = (
            (x - self.lower) / (self.mode - self.lower),
            (self.upper - x) / (self.upper - self.mode),
        )
        log_relative_density = where(
            less(x, self.mode), log(left_ratio), where(equal(x, self.mode), 0, log(right_ratio))
        )
        return log_relative_density + (LOG_TWO - log(self.width))

    def _compute_log_tail(self, tail_width: Node, remaining_width: Node, near_width: Node, far_width: Node) -> Node:
        """Return the log mass within `tail_width` of one bound of the support.

        `near_width` and `far_width` are the distances from the mode to that bound and to the other one, and
        `remaining_width` is `width - tail_width`.
        """
        scaled_mass = near_width + (tail_width - near_width) * (1 + remaining_width / far_width)
        return where(
            less(near_width, tail_width),
            log(scaled_mass),
            2 * log(tail_width) - log(maximum(near_width, SMALLEST_POSITIVE)),
        ) - log(self.width)

    def log_cdf(self, x: Node) -> Node:
        return self._compute_log_tail(x - self.lower, self.upper - x, self.mode - self.lower, self.upper - self.mode)

    def log_sf(self, x: Node) -> Node:
        return self._compute_log_tail(self.upper - x, x - self.lower, self.upper - self.mode, self.mode - self.lower)

    def quantile_from_logit(self, log_odds: Node) -> Node:
        left_width, right_width = self.mode - self.lower, self.upper - self.mode
        scaled_cdf, scaled_sf = self.width * logistic(log_odds), self.width * logistic(-log_odds)

        sqrt_tail = exp(-0.5 * softplus(absolute(log_odds)))

        def compute_offset(mass: Node, remaining_mass: Node, near_width: Node, far_width: Node) -> Node:
            offset_past_mode = near_width + (mass - near_width) / (1 + sqrt(remaining_mass / far_width))
            return where(less(near_width, mass), offset_past_mode, sqrt(self.width * near_width) * sqrt_tail)

        lower_offset, upper_offset = (
            compute_offset(scaled_cdf, scaled_sf, left_width, right_width),
            compute_offset(scaled_sf, scaled_cdf, right_width, left_width),
        )
        return where(less(log_odds, 0), self.lower + lower_offset, self.upper - upper_offset)

    def expectation(self) -> Node:
        return (self.lower + self.mode + self.upper) / 3

    def variance(self) -> Node:
        return (square(self.width) - (self.mode - self.lower) * (self.upper - self.mode)) / 18

    def get_location_scale(self) -> tuple[Node, Node]:
        return self.expectation(), 0.2 * self.width

    def get_breakpoint_hints(self, x: Node) -> list[Node]:
        return [x - self.mode]


class _LogitBeta(Family):
    """The distribution of logit(X) for X ~ Beta(a, b), which keeps floating-point precision in both tails."""

    name = "LogitBeta"
    domains = {"a": POSITIVE, "b": POSITIVE}
    a: Node
    b: Node

    def log_density(self, x: Node) -> Node:
        return -self.a * softplus(-x) - self.b * softplus(x) - log_beta(self.a, self.b)

    def log_cdf(self, x: Node) -> Node:
        return log_beta_cdf(self.a, self.b, x)

    def log_sf(self, x: Node) -> Node:
        return log_beta_cdf(self.b, self.a, -x)


class Beta(Family):
    """The beta distribution, with density proportional to x^(a - 1) (1 - x)^(b - 1) and mean a / (a + b)."""

    name = "Beta"
    domains = {"a": POSITIVE, "b": POSITIVE}
    a: Node
    b: Node
    needs_tail_variance_check = False

    def support(self) -> tuple[Node, Node]:
        return ZERO, ONE

    def log_density(self, x: Node) -> Node:
        return xlogy(self.a - 1, x) + multiply_no_nan(self.b - 1, log1p(-x)) - log_beta(self.a, self.b)

    def log_cdf(self, x: Node) -> Node:
        return log_beta_cdf(self.a, self.b, logit(x))

    def log_sf(self, x: Node) -> Node:
        return log_beta_cdf(self.b, self.a, -logit(x))

    def get_logit_distribution(self) -> Family:
        return _LogitBeta(self.a, self.b)

    def quantile_from_logit(self, log_odds: Node) -> Node:
        return logistic(beta_quantile(self.a, self.b, log_odds))

    def expectation(self) -> Node:
        return self.a / (self.a + self.b)

    def variance(self) -> Node:
        return self.expectation() * (self.b / (self.a + self.b)) / (self.a + self.b + 1)

    def get_location_scale(self) -> tuple[Node, Node]:
        return self.expectation(), sqrt(self.variance())

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        a, b = parameters
        return rng.beta(a, b, size)
