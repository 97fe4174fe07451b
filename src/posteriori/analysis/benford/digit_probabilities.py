"""The posterior of the true digit probabilities under a Dirichlet-multinomial model centered on Benford's law.

The probabilities are integrated out to give the posterior of the concentration kappa. Given kappa they are
Dirichlet(kappa * benford + counts), so their posterior is a mixture of Dirichlets over fixed quadrature nodes of kappa.
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from posteriori.analysis.benford.digits import DigitTest
from posteriori.errors import InferenceError
from posteriori.inference.posterior.fitting import Planner
from posteriori.inference.posterior.groups import fit_groups
from posteriori.inference.posterior.plan import PlanOptions
from posteriori.inference.posterior.posterior import DataReport, Posterior, fit_posterior
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.prediction import make_columns
from posteriori.modeling.translation.parse_model import parse_model
from posteriori.options import Settings

# Upper bound of the prior on the concentration kappa, at which the digit probabilities are far closer to Benford's than
# any default threshold.
MAX_KAPPA = 1e6
MODEL_TEMPLATE = """
benford = {probabilities}
kappa ~ LogUniform(1, {max_kappa})
p ~ Dirichlet(kappa * benford)
counts ~ Multinomial(n, p)
"""
# Panels of the composite Gauss-Legendre rule in log(kappa): two per power of ten.
PANEL_COUNT = 12
# Gauss-Legendre nodes in each panel of the quadrature over log(kappa).
NODES_PER_PANEL = 12
# Absolute tolerance within which the quadrature must integrate the posterior density of kappa to 1.
MASS_TOLERANCE = 1e-3
# Maximum number of count vectors fitted in one batch; trades memory against call overhead.
MAX_BATCH_SIZE = 2000
# Maximum number of Gamma variates generated in one call; trades memory against call overhead.
MAX_RANDOM_VARIATE_COUNT = 1 << 20
# A mixture component is ignored if its weight is below this fraction of an interval's tail probability.
MIN_RELATIVE_WEIGHT = 1e-6
# Bisection steps per quantile of a digit probability; they shrink the initial bracket by a factor of about 1e6.
BISECTION_STEP_COUNT = 20


@cache
def _build_planner(test: DigitTest) -> Planner:
    return Planner(parse_model(MODEL_TEMPLATE.format(probabilities=test.expected.tolist(), max_kappa=MAX_KAPPA)))


@cache
def _build_quadrature_rule() -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and the weights for integrating over kappa, each of shape (PANEL_COUNT * NODES_PER_PANEL,)."""
    nodes, weights = np.polynomial.legendre.leggauss(NODES_PER_PANEL)
    panel_width = math.log(MAX_KAPPA) / PANEL_COUNT
    kappa = np.exp(panel_width * (np.arange(PANEL_COUNT)[:, None] + (nodes + 1) / 2)).ravel()
    return kappa, kappa * np.tile(weights * panel_width / 2, PANEL_COUNT)


def fit_digit_model(test: DigitTest, counts: np.ndarray) -> Posterior:
    """Fit the Dirichlet-multinomial model to `counts`, which has shape (digit_count,)."""
    binding = Binding(make_columns({"n": int(counts.sum()), "counts": counts}))
    return fit_posterior(_build_planner(test), binding, PlanOptions(), Settings(), DataReport())


def _compute_mixture_weights(densities: np.ndarray) -> np.ndarray:
    """Convert posterior densities at the nodes of kappa, of shape (batch_size, node_count), to normalized weights."""
    _, quadrature_weights = _build_quadrature_rule()
    weights = densities * quadrature_weights
    mass = weights.sum(-1, keepdims=True)
    mass_errors = np.abs(mass - 1)
    if not (mass_errors <= MASS_TOLERANCE).all():
        raise InferenceError(
            f"the posterior of the digit probabilities could not be integrated to tolerance {MASS_TOLERANCE:g} "
            f"(the error of its total mass is {mass_errors.max():.2g})",
            fix="Screen subsets of the data separately.",
        )
    return np.asarray(weights / mass)


class DigitProbabilityPosterior(NamedTuple):
    """A batch of posteriors of the digit probabilities, each a mixture of Dirichlets over the nodes of kappa."""

    test: DigitTest
    counts: np.ndarray  # (batch_size, digit_count)
    weights: np.ndarray  # (batch_size, node_count)

    @classmethod
    def from_posterior(cls, test: DigitTest, counts: np.ndarray, posterior: Posterior) -> DigitProbabilityPosterior:
        """Return a batch of size 1 from the result of `fit_digit_model(test, counts)`."""
        kappa, _ = _build_quadrature_rule()
        return cls(test, counts[None], _compute_mixture_weights(posterior["kappa"].pdf(kappa)[None]))

    @classmethod
    def fit_batch(cls, test: DigitTest, counts: np.ndarray) -> DigitProbabilityPosterior:
        """Fit the model independently to each row of `counts`, which has shape (batch_size, digit_count)."""
        kappa, _ = _build_quadrature_rule()
        weights = []
        for batch in np.array_split(counts, math.ceil(len(counts) / MAX_BATCH_SIZE)):
            if len(batch) == 1:
                weights.append(cls.from_posterior(test, batch[0], fit_digit_model(test, batch[0])).weights)
                continue
            columns = make_columns({"n": batch.sum(1), "counts": batch, "ledger": np.arange(len(batch))})
            posteriors = fit_groups(
                _build_planner(test), columns, "ledger", None, PlanOptions(), Settings(), DataReport()
            )
            weights.append(_compute_mixture_weights(posteriors["kappa"].pdf(kappa[:, None]).T))
        return cls(test, counts, np.concatenate(weights))

    def take(self, batch_indices: np.ndarray) -> DigitProbabilityPosterior:
        return DigitProbabilityPosterior(self.test, self.counts[batch_indices], self.weights[batch_indices])

    def sample_deviations(self, draw_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return independent draws of the true mean absolute deviation, with shape (batch_size, draw_count)."""
        expected = self.test.expected
        kappa, _ = _build_quadrature_rule()
        node_indices = np.stack([cdf.searchsorted(rng.random(draw_count) * cdf[-1]) for cdf in self.weights.cumsum(1)])
        node_indices = node_indices.ravel()
        deviations = np.empty(len(node_indices))
        chunk_size = MAX_RANDOM_VARIATE_COUNT // len(expected)
        for start in range(0, len(node_indices), chunk_size):
            draw_indices = np.arange(start, min(start + chunk_size, len(node_indices)))
            concentrations = (
                kappa[node_indices[draw_indices], None] * expected + self.counts[draw_indices // draw_count]
            )
            # Normalized Gamma variates are Dirichlet draws. The operations are in place to avoid temporary arrays.
            draws = rng.standard_gamma(concentrations)
            draws /= draws.sum(1, keepdims=True)
            draws -= expected
            deviations[draw_indices] = np.abs(draws, out=draws).mean(1)
        return deviations.reshape(-1, draw_count)

    def mean(self) -> np.ndarray:
        """Return the posterior mean of each digit's probability, with shape (batch_size, digit_count)."""
        kappa, _ = _build_quadrature_rule()
        scaled_weights = self.weights / (kappa + self.counts.sum(1, keepdims=True))
        prior_term = (scaled_weights @ kappa)[:, None] * self.test.expected
        return np.asarray(prior_term + scaled_weights.sum(1, keepdims=True) * self.counts)

    def compute_intervals(self, tail_probability: float) -> np.ndarray:
        """Return the equal-tailed interval of each digit's probability, with shape (2, digit_count).

        The batch size must be 1. The quantiles of each marginal, a mixture of Betas, are found by bisection.
        """
        from scipy.special import betainc

        [counts] = self.counts
        [weights] = self.weights
        kappa, _ = _build_quadrature_rule()
        is_significant = weights > MIN_RELATIVE_WEIGHT * tail_probability
        kappa, weights = kappa[is_significant], weights[is_significant]
        # Each component is Beta(a, total - a).
        total = (kappa + counts.sum())[:, None]
        a = kappa[:, None] * self.test.expected + counts
        mean = self.mean()[0]
        variance = weights @ (a * (total - a) / (total**2 * (total + 1)) + (a / total - mean) ** 2)
        half_width = np.sqrt(variance / tail_probability)  # By Chebyshev's inequality, this brackets both quantiles.
        lower, upper = np.clip([[mean - half_width] * 2, [mean + half_width] * 2], 0, 1)
        for _ in range(BISECTION_STEP_COUNT):
            midpoint = (lower + upper) / 2
            cdf = weights @ betainc(a, total - a, midpoint[:, None])
            is_below_quantile = cdf < [[tail_probability], [1 - tail_probability]]
            lower = np.where(is_below_quantile, midpoint, lower)
            upper = np.where(is_below_quantile, upper, midpoint)
        return np.array([lower[0], upper[1]])


def compute_benford_log_likelihood(test: DigitTest, counts: np.ndarray) -> float:
    """Return the multinomial log likelihood of `counts` if the digit probabilities are exactly Benford's."""
    log_coefficient = math.lgamma(counts.sum() + 1) - math.fsum(math.lgamma(count + 1) for count in counts.tolist())
    return log_coefficient + float(counts @ np.log(test.expected))
