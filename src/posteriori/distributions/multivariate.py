"""Distributions over vectors and matrices."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from posteriori.compiler.graph.array_ops import (
    ELEMENT_AXIS,
    broadcast,
    dot,
    expand_dims,
    max_elements,
    reshape,
    sum_elements,
    take,
    transpose,
)
from posteriori.compiler.graph.elementwise import absolute, add_n, less, multiply_no_nan, sqrt, square, where, xlogy
from posteriori.compiler.graph.linalg import cholesky, diagonal, identity, log_determinant, upper_inverse
from posteriori.compiler.graph.node import OPERATIONS, SMALLEST_POSITIVE, Node, Shape, constant
from posteriori.compiler.graph.probability import log_probability
from posteriori.compiler.graph.special import lgamma, log_rising
from posteriori.distributions.base import Distribution, Domain, GaussianForm, ParameterCondition, SupportKind
from posteriori.distributions.bounded import Beta
from posteriori.distributions.discrete import Binomial, draw_binomial
from posteriori.distributions.family import NONNEGATIVE_INTEGER, ONE, POSITIVE, SIMPLEX, ZERO, Family, broadcast_like
from posteriori.distributions.location_scale import Normal
from posteriori.numerics.gamma_functions import LOG_SQRT_TWO_PI
from posteriori.utils.arrays import Array

# Relative tolerance of the symmetry check on a covariance or correlation matrix, which allows for rounding error.
SYMMETRY_RTOL = 1e-8


def _reduce_min(x: Node) -> Node:
    x = -x
    while x.shape:
        x = max_elements(x)
    return -x


class MultivariateFamily(Family):
    """A family whose draws are vectors or matrices, and which therefore has no cdf or quantile."""

    needs_tail_variance_check = False

    def guarded_log_density(self, x: Node) -> Node:
        return self.log_density(x)

    def is_atom(self, x: Node) -> Node:
        return ZERO

    def quantile_from_logit(self, log_odds: Node) -> None:
        return None

    def log_interval_mass(self, lower: Node, upper: Node, exclusive: Node | float = 0) -> None:
        return None


class Dirichlet(MultivariateFamily):
    """The Dirichlet distribution on the simplex, with mean proportional to `concentrations`.

    The density is with respect to all elements except the last.
    """

    name = "Dirichlet"
    domains = {"concentrations": Domain("a list of positive numbers", SMALLEST_POSITIVE, rank=1)}
    support_kind = SupportKind.SIMPLEX
    concentrations: Node

    @property
    def event_shape(self) -> Shape:
        return self.concentrations.shape

    def support(self) -> tuple[Node, Node]:
        return ZERO, ONE

    def log_density(self, x: Node) -> Node:
        a = self.concentrations
        return sum_elements(xlogy(a - 1, x)) + (lgamma(sum_elements(a)) - sum_elements(lgamma(a)))

    def expectation(self) -> Node:
        return self.concentrations / sum_elements(self.concentrations)

    def variance(self) -> Node:
        a = self.concentrations
        total_concentration = sum_elements(a)
        # Subtracting a dominant element from the total causes cancellation, so the others are summed directly.
        is_dominant = less(0.5 * total_concentration, a)
        other_concentration = where(is_dominant, sum_elements((1 - is_dominant) * a), total_concentration - a)
        return self.expectation() * (other_concentration / total_concentration) / (total_concentration + 1)

    def get_location_scale(self) -> tuple[Node, Node]:
        return self.expectation(), sqrt(self.variance())

    def get_element_marginal(self, index: int) -> Distribution:
        a = self.concentrations
        return Beta(take(a, index), sum_elements(constant(np.arange(a.size) != index) * a))

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        # Work in log space, because with small concentrations all the gamma draws may underflow.
        log_gammas = (
            np.log(rng.standard_gamma(parameters[0] + 1, size)) - rng.standard_exponential(size) / parameters[0]
        )
        weights = np.exp(log_gammas - log_gammas.max(ELEMENT_AXIS, keepdims=True))
        return weights / weights.sum(ELEMENT_AXIS, keepdims=True)


class Multinomial(MultivariateFamily):
    """The multinomial distribution of outcome counts in n trials. The caller checks that the counts sum to n."""

    name = "Multinomial"
    domains = {"n": NONNEGATIVE_INTEGER, "probabilities": SIMPLEX}
    is_discrete = True
    n: Node
    probabilities: Node

    @property
    def event_shape(self) -> Shape:
        return self.probabilities.shape

    def support(self) -> tuple[Node, Node]:
        return ZERO, self.n

    def log_density(self, x: Node) -> Node:
        log_kernel = sum_elements(multiply_no_nan(x, log_probability(self.probabilities)))
        return log_kernel + (lgamma(self.n + 1) - sum_elements(lgamma(x + 1)))

    def expectation(self) -> Node:
        return self.n * self.probabilities

    def variance(self) -> Node:
        return self.n * self.probabilities * (1 - self.probabilities)

    def get_location_scale(self) -> tuple[Node, Node]:
        return self.expectation(), sqrt(self.variance() + 0.25)

    def get_element_marginal(self, index: int) -> Distribution:
        return Binomial(self.n, take(self.probabilities, index))

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        remaining_trials, probabilities = parameters
        counts = []
        for p, remaining_probability in zip(probabilities, np.cumsum(probabilities[::-1], 0)[::-1]):
            counts.append(
                draw_binomial(
                    rng,
                    size[:ELEMENT_AXIS] + size[-3:],
                    remaining_trials,
                    np.where(remaining_probability > 0, p / remaining_probability, 0.0),
                )
            )
            remaining_trials = remaining_trials - counts[-1]
        return np.stack(counts, ELEMENT_AXIS)


def build_covariance(sd: Node, corr: Node) -> Node:
    """Return diag(sd) @ corr @ diag(sd), in the form from which `MultivariateNormal` recovers `sd` and `corr`."""
    sd = broadcast(sd, None, corr.shape[-1:])
    return corr * sd * expand_dims(sd)


class MultivariateNormal(MultivariateFamily):
    """The multivariate normal distribution. `mean` is a vector, or a scalar that all elements share."""

    name = "MultivariateNormal"
    domains = {"mean": Domain("a list of finite numbers", rank=1), "cov": Domain("a covariance matrix", rank=2)}
    mean: Node
    cov: Node
    is_gaussian_or_flat = True

    def __init__(self, mean: Node | float, cov: Node) -> None:
        super().__init__(mean, cov)
        self.mean = broadcast(self.mean, None, self.event_shape)

    @property
    def event_shape(self) -> Shape:
        return self.cov.shape[-1:]

    def _match_sd_and_corr(self) -> tuple[Node, Node] | None:
        """Return (sd, corr) if `cov` was built by `build_covariance`, and None otherwise."""
        if self.cov.op == "mul" and (scaled := self.cov.args[0]).op == "mul":
            corr, sd = scaled.args
            if corr.shape == self.cov.shape and sd.shape == self.event_shape and self.cov.args[1] is expand_dims(sd):
                return sd, corr
        return None

    @property
    def cholesky_factor(self) -> Node:
        """The upper triangular matrix U with U'U = cov."""
        sd_and_corr = self._match_sd_and_corr()
        return cholesky(sd_and_corr[1]) * sd_and_corr[0] if sd_and_corr else cholesky(self.cov)

    def get_conditions(self) -> list[ParameterCondition]:
        sd_and_corr = self._match_sd_and_corr()
        matrix, name = (sd_and_corr[1], "corr") if sd_and_corr else (self.cov, "cov")
        conditions = [ParameterCondition(_reduce_min(sd_and_corr[0]), "every sd positive")] if sd_and_corr else []
        if not matrix.placeholders:
            sd = sqrt(absolute(diagonal(matrix)))
            slack = SYMMETRY_RTOL * sd * expand_dims(sd) - absolute(matrix - transpose(matrix))
            conditions.append(ParameterCondition(_reduce_min(slack), f"a symmetric {name}", is_strict=False))
        return [*conditions, ParameterCondition(_reduce_min(diagonal(cholesky(matrix))), f"a positive definite {name}")]

    def get_gaussian_form(self, x: Node) -> GaussianForm:
        offset, size = x - self.mean, self.event_shape[0]
        rows = reshape(offset, (*offset.shape[:-1], 1, size)) if len(offset.shape) > 1 else offset
        residual = dot(transpose(upper_inverse(self.cholesky_factor)), rows)
        return GaussianForm(
            residual,
            broadcast_like(-log_determinant(self.cholesky_factor) - size * LOG_SQRT_TWO_PI, sum_elements(residual)),
        )

    def log_density(self, x: Node) -> Node:
        residual, log_normalizer = self.get_gaussian_form(x)
        return log_normalizer - 0.5 * sum_elements(square(residual))

    def expectation(self) -> Node:
        return self.mean

    def variance(self) -> Node:
        return diagonal(self.cov)

    def get_location_scale(self) -> tuple[Node, Node]:
        return self.mean, sqrt(self.variance())

    def get_breakpoint_hints(self, x: Node) -> list[Node]:
        return [x - self.mean]

    def get_element_marginal(self, index: int) -> Distribution:
        return Normal(take(self.mean, index), sqrt(take(self.variance(), index)))

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        mean, cov = parameters
        return mean + np.einsum(
            "ijnqb,...inqb->...jnqb", OPERATIONS["cholesky"].evaluate(cov), rng.standard_normal(size)
        )


class LKJ(MultivariateFamily):
    """The LKJ distribution of correlation matrices R, with density proportional to det(R)^(eta - 1).

    The density is with respect to the elements above the diagonal, and `size` is a constant. Sampling uses the vine
    method of Lewandowski, Kurowicka and Joe (2009).
    """

    name = "LKJ"
    domains = {"size": Domain("an integer, 2 or more", 2.0, is_integer=True), "eta": POSITIVE}
    size: Node
    eta: Node
    support_kind = SupportKind.CORRELATION_MATRIX

    @property
    def event_shape(self) -> Shape:
        return (int(self.size.attr),) * 2

    def support(self) -> tuple[Node, Node]:
        return -ONE, ONE

    def log_density(self, x: Node) -> Node:
        vine_levels = range(1, self.event_shape[0])
        log_normalizer = add_n(
            [j * (log_rising(self.eta + (j - 1) / 2, 0.5) - 0.5 * math.log(math.pi)) for j in vine_levels]
        )
        return multiply_no_nan(2 * (self.eta - 1), log_determinant(cholesky(x))) + log_normalizer

    def expectation(self) -> Node:
        return identity(self.event_shape[0])

    def variance(self) -> Node:
        return (1 - self.expectation()) / (2 * self.eta + self.size - 1)

    def get_location_scale(self) -> tuple[Node, Node]:
        return self.expectation(), sqrt(self.variance())

    def draw_samples(self, rng: np.random.Generator, size: Shape, *parameters: Any) -> Array:
        dimension = self.event_shape[0]
        batch_shape = size[: ELEMENT_AXIS - 1] + size[-3:]
        factor, remaining_variance = np.zeros((dimension, dimension, *batch_shape)), np.ones((dimension, *batch_shape))
        for i in range(dimension):
            factor[i, i] = np.sqrt(remaining_variance[i])
            if i < dimension - 1:
                concentration = parameters[1] + (dimension - 2 - i) / 2
                partial_correlations = 2 * rng.beta(concentration, concentration, (dimension - 1 - i, *batch_shape)) - 1
                factor[i, i + 1 :] = partial_correlations * np.sqrt(remaining_variance[i + 1 :])
                remaining_variance[i + 1 :] *= 1 - partial_correlations**2
        matrix = np.einsum("ki...,kj...->ij...", factor, factor)
        matrix[range(dimension), range(dimension)] = 1.0
        return np.moveaxis(matrix, (0, 1), (ELEMENT_AXIS - 1, ELEMENT_AXIS))
