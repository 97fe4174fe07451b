"""Location-scale families on the real line."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

from posteriori.compiler.graph.elementwise import (
    absolute,
    atan,
    exp,
    expm1,
    less,
    log,
    log1mexp,
    log1p,
    logistic,
    softplus,
    sqrt,
    square,
    tan,
    tanh,
    where,
)
from posteriori.compiler.graph.node import Node, Shape, constant
from posteriori.compiler.graph.special import beta_quantile, log_beta_cdf, log_ndtr, log_rising, normal_quantile
from posteriori.distributions.base import GaussianForm
from posteriori.distributions.family import LOG_TWO, POSITIVE, REAL, Family, broadcast_like
from posteriori.numerics.gamma_functions import LOG_SQRT_TWO_PI
from posteriori.utils.arrays import Array

# For a tail probability p with -log(p) above this many nats, 1 - exp(-p) and log1p(p) both round to p.
MIN_LINEAR_TAIL_NATS = 40
# For a standardized value below this magnitude, the Student t log cdf equals its tangent at 0 up to rounding error.
MAX_TANGENT_Z = 1e-9


def log_inverse_cloglog(t: Node) -> Node:
    """Return log(1 - exp(-exp(t))), accurately even where exp(t) underflows."""
    return where(less(t, -MIN_LINEAR_TAIL_NATS), t, log1mexp(-exp(t)))


def student_log_density(df: Node, z: Node) -> Node:
    """Return the log density of the standard Student t distribution at z."""
    return log_rising(0.5 * df, 0.5) - 0.5 * log(math.pi * df) - 0.5 * (df + 1) * log1p(square(z) / df)


def student_logit(df: Node, abs_t: Node) -> Node:
    """Return the logit of df / (df + T^2) at |T| = `abs_t`. That ratio is distributed as Beta(df / 2, 1 / 2)."""
    return log(df) - 2 * log(abs_t)


def student_abs_isf(df: Node, log_odds: Node) -> Node:
    """Return the value that |T| exceeds with probability `logistic(log_odds)`, for a standard Student t variable T."""
    return sqrt(df) * exp(-0.5 * beta_quantile(0.5 * df, 0.5, log_odds))


class LocationScaleFamily(Family):
    """The distribution of `loc + scale * Z`. A subclass defines Z through the `standard_*` methods."""

    domains = {"loc": REAL, "scale": POSITIVE}
    loc: Node
    scale: Node
    needs_tail_variance_check = False
    is_symmetric: ClassVar[bool] = True

    def standard_log_density(self, z: Node) -> Node:
        raise NotImplementedError

    def standard_log_cdf(self, z: Node) -> Node:
        raise NotImplementedError

    def standard_log_sf(self, z: Node) -> Node:
        """Return log P(Z > z). The default assumes that Z is symmetric about zero."""
        return self.standard_log_cdf(-z)

    def standard_quantile(self, log_odds: Node) -> Node:
        """Return the quantile of Z at probability `logistic(log_odds)`."""
        raise NotImplementedError

    def get_affine_parameters(self) -> tuple[Node, Node]:
        """Return the location and scale parameters, regardless of their names in `domains`."""
        return self.loc, self.scale

    def standardize(self, x: Node) -> Node:
        loc, scale = self.get_affine_parameters()
        return (x - loc) / scale

    def log_density(self, x: Node) -> Node:
        return self.standard_log_density(self.standardize(x)) - log(self.get_affine_parameters()[1])

    def log_cdf(self, x: Node) -> Node:
        return self.standard_log_cdf(self.standardize(x))

    def log_sf(self, x: Node) -> Node:
        return self.standard_log_sf(self.standardize(x))

    def quantile_from_logit(self, log_odds: Node) -> Node:
        loc, scale = self.get_affine_parameters()
        return loc + scale * self.standard_quantile(log_odds)

    def expectation(self) -> Node:
        return broadcast_like(*self.get_affine_parameters())

    def get_location_scale(self) -> tuple[Node, Node]:
        return self.get_affine_parameters()

    def get_breakpoint_hints(self, x: Node) -> list[Node]:
        return [x - self.get_affine_parameters()[0]]


class Normal(LocationScaleFamily):
    """The normal distribution, parameterized by its mean and standard deviation."""

    name = "Normal"
    domains = {"mean": REAL, "sd": POSITIVE}
    mean: Node
    sd: Node
    is_gaussian_or_flat = True

    def get_affine_parameters(self) -> tuple[Node, Node]:
        return self.mean, self.sd

    def get_gaussian_form(self, x: Node) -> GaussianForm:
        return GaussianForm(self.standardize(x), broadcast_like(-log(self.sd) - LOG_SQRT_TWO_PI, self.standardize(x)))

    def log_density(self, x: Node) -> Node:
        return -0.5 * square(self.standardize(x)) - (log(self.sd) + LOG_SQRT_TWO_PI)

    def standard_log_cdf(self, z: Node) -> Node:
        return log_ndtr(z)

    def standard_quantile(self, log_odds: Node) -> Node:
        return normal_quantile(log_odds)

    def variance(self) -> Node:
        return square(self.sd)

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        mean, sd = parameters
        return mean + sd * rng.standard_normal(size)


class StudentT(LocationScaleFamily):
    """Student's t distribution with `df` degrees of freedom. Its sd is `scale * sqrt(df / (df - 2))`."""

    name = "StudentT"
    domains = {"df": POSITIVE, "loc": REAL, "scale": POSITIVE}
    df: Node

    @property
    def needs_tail_variance_check(self) -> bool:  # type: ignore[override]
        """Whether the fourth moment may be infinite, so that the sample variance has no finite standard error."""
        return not self.df.bounds[0] > 4

    def standard_log_density(self, z: Node) -> Node:
        return student_log_density(self.df, z)

    def standard_log_cdf(self, z: Node) -> Node:
        tail = log_beta_cdf(0.5 * self.df, 0.5, student_logit(self.df, absolute(z))) - LOG_TWO
        # At the center the logit is infinite and not differentiable; the tangent line gives the correct derivative.
        tangent = 2 * exp(student_log_density(self.df, constant(0))) * z - LOG_TWO
        return where(less(absolute(z), MAX_TANGENT_Z), tangent, where(less(z, 0), tail, log1p(-exp(tail))))

    def standard_quantile(self, log_odds: Node) -> Node:
        abs_log_odds = absolute(log_odds)
        return where(less(log_odds, 0), -1, 1) * student_abs_isf(
            self.df, LOG_TWO - abs_log_odds - log(-expm1(-abs_log_odds))
        )

    def expectation(self) -> Node:
        return where(less(1, self.df), super().expectation(), math.nan)

    def variance(self) -> Node:
        nonfinite_variance = where(less(1, self.df), math.inf, math.nan)
        return square(self.scale) * where(less(2, self.df), self.df / (self.df - 2), nonfinite_variance)

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        df, loc, scale = parameters
        return loc + scale * rng.standard_t(df, size)


class Cauchy(LocationScaleFamily):
    """The Cauchy distribution, with quartiles `loc - scale` and `loc + scale`."""

    name = "Cauchy"
    needs_tail_variance_check = True

    def standard_log_density(self, z: Node) -> Node:
        return -log1p(square(z)) - math.log(math.pi)

    def standard_log_cdf(self, z: Node) -> Node:
        tail = atan(1 / absolute(z)) / math.pi
        return where(less(absolute(z), 1), log(0.5 + atan(z) / math.pi), where(less(z, 0), log(tail), log1p(-tail)))

    def standard_quantile(self, log_odds: Node) -> Node:
        tail = where(less(log_odds, 0), -1, 1) / tan(math.pi * logistic(-absolute(log_odds)))
        return where(less(absolute(log_odds), 1), tan(0.5 * math.pi * tanh(0.5 * log_odds)), tail)

    def expectation(self) -> Node:
        return constant(math.nan)

    def variance(self) -> Node:
        return constant(math.nan)


class Laplace(LocationScaleFamily):
    """The Laplace distribution, with density exp(-|x - loc| / scale) / (2 scale)."""

    name = "Laplace"

    def log_density(self, x: Node) -> Node:
        return -(absolute(x - self.loc) / self.scale) - (log(self.scale) + LOG_TWO)

    def standard_log_cdf(self, z: Node) -> Node:
        return where(less(z, 0), z - LOG_TWO, log1p(-0.5 * exp(-z)))

    def standard_quantile(self, log_odds: Node) -> Node:
        return where(less(log_odds, 0), LOG_TWO - softplus(-log_odds), softplus(log_odds) - LOG_TWO)

    def variance(self) -> Node:
        return 2 * square(self.scale)


class Logistic(LocationScaleFamily):
    """The logistic distribution, with cdf logistic((x - loc) / scale)."""

    name = "Logistic"

    def standard_log_density(self, z: Node) -> Node:
        return -softplus(z) - softplus(-z)

    def standard_log_cdf(self, z: Node) -> Node:
        return -softplus(-z)

    def standard_quantile(self, log_odds: Node) -> Node:
        return log_odds

    def variance(self) -> Node:
        return math.pi**2 / 3 * square(self.scale)


class Gumbel(LocationScaleFamily):
    """The Gumbel distribution of maxima, with cdf exp(-exp(-(x - loc) / scale))."""

    name = "Gumbel"
    is_symmetric = False

    def standard_log_density(self, z: Node) -> Node:
        return -z - exp(-z)

    def standard_log_cdf(self, z: Node) -> Node:
        return -exp(-z)

    def standard_log_sf(self, z: Node) -> Node:
        return log_inverse_cloglog(-z)

    def standard_quantile(self, log_odds: Node) -> Node:
        return where(less(MIN_LINEAR_TAIL_NATS, log_odds), log_odds, -log(softplus(-log_odds)))

    def expectation(self) -> Node:
        return self.loc + np.euler_gamma * self.scale

    def variance(self) -> Node:
        return math.pi**2 / 6 * square(self.scale)
