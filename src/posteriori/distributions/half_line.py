"""Symmetric distributions folded at zero, and the improper flat distributions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from posteriori.compiler.graph.elementwise import (
    atan,
    exp,
    less,
    log,
    log1mexp,
    log1p,
    logistic,
    maximum,
    minimum,
    softplus,
    sqrt,
    square,
    tan,
    where,
)
from posteriori.compiler.graph.node import Node, Shape
from posteriori.compiler.graph.special import log_beta_cdf, log_ndtr, log_rising, normal_quantile
from posteriori.distributions.family import INFINITY, LOG_TWO, ONE, POSITIVE, ZERO, Family, broadcast_like
from posteriori.distributions.location_scale import student_abs_isf, student_log_density, student_logit
from posteriori.numerics.gamma_functions import LOG_SQRT_TWO_PI, polyval
from posteriori.utils.arrays import Array

# For x / sd below this value, the HalfNormal cdf uses a Taylor series to avoid cancellation.
MAX_CDF_SERIES_Z = 0.05
# For quantile / sd below this value, the HalfNormal quantile uses a Taylor series to avoid cancellation.
MAX_QUANTILE_SERIES_Z = 4e-3


class NonnegativeFamily(Family):
    """A continuous family whose support is [0, infinity)."""

    needs_tail_variance_check = False

    def support(self) -> tuple[Node, Node]:
        return ZERO, INFINITY


class HalfNormal(NonnegativeFamily):
    """The distribution of |X| for X ~ Normal(0, sd)."""

    name = "HalfNormal"
    domains = {"sd": POSITIVE}
    sd: Node

    def log_density(self, x: Node) -> Node:
        return -0.5 * square(x / self.sd) - (log(self.sd) + (LOG_SQRT_TWO_PI - LOG_TWO))

    def log_cdf(self, x: Node) -> Node:
        z = x / self.sd
        series = math.sqrt(2 / math.pi) * polyval((1 / 3456, -1 / 336, 1 / 40, -1 / 6, 1), square(z))
        return where(less(z, MAX_CDF_SERIES_Z), log(z) + log(series), log1mexp(self.log_sf(x)))

    def log_sf(self, x: Node) -> Node:
        return log_ndtr(-x / self.sd) + LOG_TWO

    def quantile_from_logit(self, log_odds: Node) -> Node:
        first_order_z = math.sqrt(math.pi / 2) * logistic(log_odds)
        series = first_order_z * polyval((7 / 120, 1 / 6, 1), square(first_order_z))
        return self.sd * where(
            less(first_order_z, MAX_QUANTILE_SERIES_Z), series, normal_quantile(softplus(log_odds + LOG_TWO))
        )

    def expectation(self) -> Node:
        return math.sqrt(2 / math.pi) * self.sd

    def variance(self) -> Node:
        return (1 - 2 / math.pi) * square(self.sd)

    def get_location_scale(self) -> tuple[Node, Node]:
        return 0.7 * self.sd, 0.6 * self.sd

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        return parameters[0] * np.abs(rng.standard_normal(size))


class HalfStudentT(NonnegativeFamily):
    """The distribution of |X| for X ~ StudentT(df, 0, scale)."""

    name = "HalfStudentT"
    domains = {"df": POSITIVE, "scale": POSITIVE}
    df: Node
    scale: Node

    @property
    def needs_tail_variance_check(self) -> bool:  # type: ignore[override]
        """Whether the fourth moment may be infinite, so that the sample variance has no finite standard error."""
        return not self.df.bounds[0] > 4

    def log_density(self, x: Node) -> Node:
        return student_log_density(self.df, x / self.scale) - (log(self.scale) - LOG_TWO)

    def log_cdf(self, x: Node) -> Node:
        return log_beta_cdf(0.5, 0.5 * self.df, -student_logit(self.df, x / self.scale))

    def log_sf(self, x: Node) -> Node:
        return log_beta_cdf(0.5 * self.df, 0.5, student_logit(self.df, x / self.scale))

    def quantile_from_logit(self, log_odds: Node) -> Node:
        return self.scale * student_abs_isf(self.df, -log_odds)

    def expectation(self) -> Node:
        standard_mean = sqrt(self.df / math.pi) * exp(-log_rising(0.5 * (self.df - 1), 0.5))
        return self.scale * where(less(1, self.df), standard_mean, math.inf)

    def variance(self) -> Node:
        finite_variance = square(self.scale) * (self.df / (self.df - 2)) - square(self.expectation())
        return where(less(2, self.df), finite_variance, math.inf)

    def get_location_scale(self) -> tuple[Node, Node]:
        return self.scale, self.scale

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        df, scale = parameters
        return scale * np.abs(rng.standard_t(df, size))


class HalfCauchy(NonnegativeFamily):
    """The distribution of |X| for X ~ Cauchy(0, scale). Its median is `scale`."""

    name = "HalfCauchy"
    domains = {"scale": POSITIVE}
    scale: Node
    needs_tail_variance_check = True

    def log_density(self, x: Node) -> Node:
        return -log1p(square(x / self.scale)) - (log(self.scale) + math.log(math.pi / 2))

    def log_cdf(self, x: Node) -> Node:
        return log(atan(x / self.scale) / (math.pi / 2))

    def log_sf(self, x: Node) -> Node:
        log_sf_near_zero = log1p(-atan(x / self.scale) / (math.pi / 2))
        return where(less(x, self.scale), log_sf_near_zero, log(atan(self.scale / x) / (math.pi / 2)))

    def quantile_from_logit(self, log_odds: Node) -> Node:
        lower_tangent, upper_tangent = (
            tan(math.pi / 2 * logistic(signed_log_odds)) for signed_log_odds in (log_odds, -log_odds)
        )
        return self.scale * where(less(log_odds, 0), lower_tangent, 1 / upper_tangent)

    def expectation(self) -> Node:
        return INFINITY

    def variance(self) -> Node:
        return INFINITY

    def get_location_scale(self) -> tuple[Node, Node]:
        return self.scale, self.scale


class Flat(Family):
    """The improper distribution with density 1 on the real line. It has no cdf or moments, and its draws are NaN."""

    name = "Flat"
    is_proper = False
    needs_tail_variance_check = False
    is_gaussian_or_flat = True

    def log_density(self, x: Node) -> Node:
        return broadcast_like(ZERO, x)

    def get_location_scale(self) -> tuple[Node, Node]:
        return ZERO, ONE

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        return np.full(size, np.nan)

    def log_interval_mass(self, lower: Node, upper: Node, exclusive: Node | float = 0) -> Node:
        """Return the log length of the intersection of [lower, upper] with the support."""
        low, high = self.support()
        return log(maximum(minimum(upper, high) - maximum(lower, low), 0))


class HalfFlat(NonnegativeFamily, Flat):
    """The improper distribution with density 1 on [0, infinity)."""

    name = "HalfFlat"
    is_gaussian_or_flat = False

    def get_location_scale(self) -> tuple[Node, Node]:
        return ONE, ONE
