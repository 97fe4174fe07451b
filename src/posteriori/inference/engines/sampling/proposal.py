"""Mixtures of skewed Gaussians with polynomial tails, and their adaptation to weighted points.

Points have shape (dimension, point_count), and their weights sum to 1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from posteriori.inference.engines.sampling.preconditioner import Preconditioner
from posteriori.inference.engines.sampling.qmc import uniform_to_normal
from posteriori.inference.target.marginal_density import logsumexp_array
from posteriori.utils.arrays import Array

DEFENSIVE_WEIGHT = 1 / 8  # the mixture weight of the wide components that bound the importance weights
# The largest magnitude of the parameter of `apply_skew`; a larger one would make the short tail too light.
MAX_SKEW = 0.3


def apply_skew(values: Array, skew: Array) -> tuple[Array, Array]:
    """Return the skew transform of `values`, and its derivative.

    It is y + skew * y^2 on the side that this stretches, and the inverse of y - skew * y^2 on the other. The long tail
    of a transformed normal is exponential. The transform with `-skew` is the inverse.
    """
    product = skew * values
    stretch = np.maximum(product, 0.0)
    root = np.sqrt(0.25 + (stretch - product))  # equals 0.5 on the stretched side
    return values * (1 + stretch) / (0.5 + root), (0.5 + stretch) / root


@cache
def _tabulate_skew_moments() -> tuple[Array, Array, Array, Array]:
    """Return a grid of skew parameters, with the mean, sd and skewness of a standard normal under each."""
    skews, z_scores = np.linspace(-MAX_SKEW, MAX_SKEW, 31), np.linspace(-6, 6, 49)
    skewed = apply_skew(z_scores, skews[:, None])[0]
    weights = np.exp(-z_scores * z_scores / 2) / np.exp(-z_scores * z_scores / 2).sum()
    deviations = skewed - (skewed @ weights)[:, None]
    sd = np.sqrt(deviations**2 @ weights)
    return skews, skewed @ weights, sd, deviations**3 @ weights / sd**3


# The constant term in the degrees of freedom of a component's Student's t tails.
BASE_DEGREES_OF_FREEDOM = 24.0
# The Student's t degrees of freedom added per dimension, which keeps the efficiency lost to heavy tails bounded.
DEGREES_OF_FREEDOM_PER_DIMENSION = 4
# The eigenvalues of a refitted whitened covariance are clipped at this value to keep it positive definite.
MIN_EIGENVALUE = 1e-6


@dataclass(frozen=True)
class ProposalComponent:
    """A skewed elliptical distribution with the tails of Student's t, sampled from normal scores alone.

    The radius of a normal vector z is stretched to |z| sqrt(expm1(c) / c), with c = |z|^2 / degrees_of_freedom. The
    result is rescaled to preserve the typical radius, skewed along each axis, and mapped by the preconditioner.
    """

    center: Array
    preconditioner: Preconditioner
    degrees_of_freedom: float
    skew: Array | None = None

    @classmethod
    def from_gaussian(cls, center: Array, preconditioner: Preconditioner) -> ProposalComponent:
        return cls(center, preconditioner, BASE_DEGREES_OF_FREEDOM + DEGREES_OF_FREEDOM_PER_DIMENSION * len(center))

    def inflate_scale(self) -> ProposalComponent:
        """Return a slightly wider component, since sds and tail quantiles depend on points in the tails."""
        return replace(
            self,
            preconditioner=Preconditioner.from_dense(
                self.preconditioner.dense_block * (1 + 0.5 * len(self.center) ** -0.65)
            ),
        )

    @property
    def coordinate_directions(self) -> Array:
        """A matrix whose column i is the whitened unit vector that changes coordinate i most."""
        return self.preconditioner.dense_block.T / self.preconditioner.marginal_sds

    def make_defensive_component(self, tail_extent: Array) -> ProposalComponent:
        """Return a much wider component that bounds the weights, extended by `tail_extent` sds in each coordinate."""
        dimension = len(self.center)
        whitened_covariance = (1 + 1.2 / math.sqrt(dimension)) ** 2 * np.eye(
            dimension
        ) + self.coordinate_directions * tail_extent**2 @ self.coordinate_directions.T
        return ProposalComponent(
            self.center,
            Preconditioner.from_dense(self.preconditioner.dense_block @ np.linalg.cholesky(whitened_covariance)),
            2 + dimension / 2,
        )

    @property
    def _squared_radius_scale(self) -> float:
        """The factor on the squared radius that leaves the typical radius, sqrt(dimension), unchanged."""
        typical_exponent = len(self.center) / self.degrees_of_freedom
        return typical_exponent / math.expm1(typical_exponent)

    def transform_normals(self, z_scores: Array) -> Array:
        """Map standard normal scores to draws from this component."""
        exponent = np.einsum("ij,ij->j", z_scores, z_scores) / self.degrees_of_freedom + 1e-300
        whitened = z_scores * np.sqrt(self._squared_radius_scale * np.expm1(exponent) / exponent)
        return self.center[:, None] + self.preconditioner(
            whitened if self.skew is None else apply_skew(whitened, self.skew[:, None])[0]
        )

    def whiten(self, points: Array) -> Array:
        return self.preconditioner.inverse(points - self.center[:, None])

    def compute_squared_mahalanobis(self, points: Array) -> Array:
        """Return the squared Mahalanobis distance of each point from the center."""
        return np.square(self.whiten(points)).sum(0)

    def log_density(self, points: Array) -> Array:
        dimension, whitened = len(self.center), self.whiten(points)
        log_normalizer = -self.preconditioner.log_determinant - dimension / 2 * math.log(
            2 * math.pi * self._squared_radius_scale
        )
        if self.skew is not None:
            whitened, derivative = apply_skew(whitened, -self.skew[:, None])
            log_normalizer = log_normalizer + np.log(derivative).sum(0)
        scaled_squared_radius = (
            np.einsum("ij,ij->j", whitened, whitened) / (self._squared_radius_scale * self.degrees_of_freedom) + 1e-300
        )
        exponent = np.log1p(scaled_squared_radius)
        return (
            (dimension / 2 - 1) * np.log(exponent / scaled_squared_radius)
            - (self.degrees_of_freedom / 2 + 1) * exponent
            + log_normalizer
        )

    def refit(self, points: Array, weights: Array) -> ProposalComponent:
        """Match the mean, covariance and skewness of the weighted points.

        Covariance shrinkage toward the current one, with a prior sample size of dimension + 2, keeps full rank.
        """
        dimension, inverse_ess = len(points), weights @ weights
        sample_fraction, mean = 1 / (1 + (dimension + 2) * inverse_ess), points @ weights
        offsets = points - mean[:, None]
        whitened = self.preconditioner.inverse(offsets)
        eigenvalues, eigenvectors = np.linalg.eigh(
            sample_fraction * (whitened * weights) @ whitened.T + (1 - sample_fraction) * np.eye(dimension)
        )
        scale_factor = self.preconditioner.dense_block @ (eigenvectors * np.sqrt(eigenvalues.clip(MIN_EIGENVALUE)))
        # Skewness mostly belongs to single coordinates, so the factor is made triangular with the most skewed first.
        order = np.argsort(
            -np.abs(_estimate_skewness(offsets / np.linalg.norm(scale_factor, axis=1)[:, None], weights))
        )
        scale_factor[order] = np.linalg.qr(scale_factor[order].T).R.T
        skewness = _estimate_skewness(Preconditioner.from_dense(scale_factor).inverse(offsets), weights)
        skews, means, sds, skewnesses = _tabulate_skew_moments()
        # Shrink the skewness toward zero by its sampling variance, which is 6 / ESS.
        skew = np.interp(skewness**3 / (skewness**2 + 6 * inverse_ess), skewnesses, skews)
        scale_factor /= np.interp(skew, skews, sds)
        return ProposalComponent(
            mean - scale_factor @ np.interp(skew, skews, means),
            Preconditioner.from_dense(scale_factor),
            self.degrees_of_freedom,
            skew,
        )


# Points are clipped at this many sds, so that one outlier cannot determine the estimated skewness.
MAX_SKEWNESS_SDS = 8


def _estimate_skewness(standardized: Array, weights: Array) -> Array:
    standardized = standardized.clip(-MAX_SKEWNESS_SDS, MAX_SKEWNESS_SDS)
    return standardized * standardized * standardized @ weights


# `flatten_weights` adds this total weight in proportion to the square roots of the mixture weights. A larger value
# covers small modes better and lowers the efficiency.
WEIGHT_FLATTENING = 0.3
# A component with a smaller total responsibility has effectively no points, so it is not refitted.
MIN_COMPONENT_MASS = 1e-100
# The coefficient of the refitted mixture weights in their weighted average with the previous ones.
REFIT_WEIGHT_FRACTION = 0.98
# The coefficient of the previous mixture weights in a refit, 1 - REFIT_WEIGHT_FRACTION; it keeps every weight positive.
RETAINED_WEIGHT_FRACTION = 0.02
# The distance, in sds, of each half of a split component from the original center.
SPLIT_OFFSET_SDS = 0.6
# The relative reduction of the sd along the split direction, 1 - sqrt(1 - SPLIT_OFFSET_SDS^2), which preserves the
# total variance of a split component.
SPLIT_SCALE_REDUCTION = 0.2


@dataclass(frozen=True)
class MixtureProposal:
    """A finite mixture of proposal components, whose `weights` sum to 1."""

    components: Sequence[ProposalComponent]
    weights: Array

    @classmethod
    def from_component(cls, component: ProposalComponent) -> MixtureProposal:
        return cls([component], np.ones(1))

    def inflate_scale(self, tail_extent: Array | None) -> MixtureProposal:
        """Return a slightly wider mixture, with defensive components (Hesterberg, 1995) given a `tail_extent`."""
        inflated = [component.inflate_scale() for component in self.components]
        if tail_extent is None:
            return MixtureProposal(inflated, self.weights)
        defensive = [component.make_defensive_component(tail_extent) for component in self.components]
        return MixtureProposal(
            [*inflated, *defensive], np.outer([1 - DEFENSIVE_WEIGHT, DEFENSIVE_WEIGHT], self.weights).ravel()
        )

    def flatten_weights(self) -> MixtureProposal:
        """Raise the small weights, because a distant component contributes more to an sd than to the mass."""
        flattened = self.weights + WEIGHT_FLATTENING * np.sqrt(self.weights) / np.sqrt(self.weights).sum()
        return replace(self, weights=flattened / flattened.sum())

    def transform_uniforms(self, uniforms: Array) -> Array:
        """Map uniforms with shape (1 + dimension, point_count) to draws. The first row selects the component."""
        z_scores = uniform_to_normal(uniforms[1:])
        if len(self.components) == 1:
            return self.components[0].transform_normals(z_scores)
        assignments = np.searchsorted(self.weights.cumsum()[:-1], uniforms[0])
        for component_index, component in enumerate(self.components):
            point_indices = np.flatnonzero(assignments == component_index)
            z_scores[:, point_indices] = component.transform_normals(z_scores[:, point_indices])
        return z_scores

    def sample_with_log_density(self, uniforms: Array) -> tuple[Array, Array]:
        """Return the points of `transform_uniforms`, and their log density."""
        points = self.transform_uniforms(uniforms)
        return points, self.log_density(points)

    def component_log_densities(self, points: Array) -> Array:
        """Return the weighted log density of each component, with shape (component_count, point_count)."""
        return (
            np.array([component.log_density(points) for component in self.components]) + np.log(self.weights)[:, None]
        )

    def log_density(self, points: Array) -> Array:
        return logsumexp_array(self.component_log_densities(points), 0)

    def _compute_weighted_responsibilities(self, points: Array, weights: Array) -> Array:
        """Return the weights times the responsibilities, with shape (component_count, point_count)."""
        if len(self.components) == 1:
            return weights[None]
        log_densities = self.component_log_densities(points)
        return np.nan_to_num(np.exp(log_densities - logsumexp_array(log_densities, 0))) * weights

    def refit(self, points: Array, weights: Array) -> MixtureProposal:
        """Apply one step of weighted expectation-maximization, by moment matching."""
        component_weights = self._compute_weighted_responsibilities(points, weights)
        masses = component_weights.sum(1)
        components = [
            component.refit(points, point_weights / mass) if mass > MIN_COMPONENT_MASS else component
            for component, point_weights, mass in zip(self.components, component_weights, masses)
        ]
        return MixtureProposal(
            components, REFIT_WEIGHT_FRACTION * masses / masses.sum() + RETAINED_WEIGHT_FRACTION * self.weights
        )

    def split_worst_component(self, points: Array, weights: Array) -> MixtureProposal:
        """Split the component with the most variable weights, along the direction of its largest skewness."""
        component_weights = self._compute_weighted_responsibilities(points, weights)
        worst_index = int((component_weights @ weights).argmax())
        worst = self.components[worst_index]
        whitened = worst.whiten(points)
        third_moment = whitened @ (
            component_weights[worst_index] * np.minimum(np.square(whitened).sum(0), 10 * len(whitened))
        )
        direction = third_moment / (np.linalg.norm(third_moment) + 1e-300)
        shift = worst.preconditioner.dense_block @ direction
        preconditioner = Preconditioner.from_dense(
            worst.preconditioner.dense_block - SPLIT_SCALE_REDUCTION * np.outer(shift, direction)
        )
        halves = [
            replace(worst, center=worst.center + offset * shift, preconditioner=preconditioner)
            for offset in (-SPLIT_OFFSET_SDS, SPLIT_OFFSET_SDS)
        ]
        others = [component for component in self.components if component is not worst]
        return MixtureProposal(
            [*others, *halves], np.append(np.delete(self.weights, worst_index), [self.weights[worst_index] / 2] * 2)
        )
