"""The Monte Carlo posterior of the true mean absolute deviation from Benford's law, and the verdict based on it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from posteriori.analysis.benford.digit_probabilities import DigitProbabilityPosterior
from posteriori.errors import PosterioriError
from posteriori.inference.queries.marginal import validate_draw_count
from posteriori.utils.validation import validate_probability

CONFORMS = "conforms"
DEPARTS = "departs"
UNDECIDED = "too few to tell"

# A verdict other than UNDECIDED is wrong with at most this posterior probability.
MAX_ERROR_PROBABILITY = 0.05
# A verdict is stable if its estimated probability is this many standard errors from MAX_ERROR_PROBABILITY.
STABLE_VERDICT_Z_SCORE = 3.5
# Factor by which each sampling round multiplies the number of draws; quadrupling halves the standard error.
DRAW_GROWTH_FACTOR = 4
# Monte Carlo standard errors in `DeviationPosterior.error`, which bounds the errors of both the mean and the sd with
# probability 0.95.
ERROR_BOUND_Z_SCORE = 2.5


class DeviationPosterior:
    """The posterior of the true mean absolute deviation, represented by independent draws.

    It has the methods of a marginal distribution, which follow SciPy's conventions.
    """

    def __init__(self, digit_posterior: DigitProbabilityPosterior, draws: np.ndarray) -> None:
        self._digit_posterior = digit_posterior
        self._draws = np.sort(draws)

    def mean(self) -> float:
        """Return the posterior mean of the deviation."""
        return float(self._draws.mean())

    def var(self) -> float:
        """Return the posterior variance of the deviation."""
        return float(self._draws.var(ddof=1))

    def std(self) -> float:
        """Return the posterior standard deviation of the deviation."""
        return math.sqrt(self.var())

    @property
    def error(self) -> float:
        """A 95% bound on the Monte Carlo error of the mean and the sd, in units of the posterior sd."""
        kurtosis = float(np.mean((self._draws - self.mean()) ** 4)) / self.var() ** 2
        return ERROR_BOUND_Z_SCORE * math.sqrt(max(1, (kurtosis - 1) / 4) / len(self._draws))

    def median(self) -> float:
        """Return the posterior median of the deviation."""
        return float(self.ppf(0.5))

    def ppf(self, q: Any) -> Any:
        """Return the quantiles at the probability or array of probabilities `q`."""
        probabilities = _convert_to_array(q)
        if not ((probabilities >= 0) & (probabilities <= 1)).all():
            raise PosterioriError(f"{q!r} is not a probability between 0 and 1", fix="Write 95% as 0.95.")
        quantiles = np.quantile(self._draws, probabilities)
        return quantiles if probabilities.ndim else float(quantiles)

    def interval(self, mass: float = 0.95) -> tuple[float, float]:
        """Return the equal-tailed credible interval that has probability `mass`."""
        tail_probability = (1 - validate_probability(mass, "the mass of an interval")) / 2
        return self.ppf(tail_probability), self.ppf(1 - tail_probability)

    def hdi(self, mass: float = 0.95) -> tuple[float, float]:
        """Return the highest-density interval, which is the shortest that has probability `mass`."""
        draws = self._draws
        inside_count = int(validate_probability(mass, "the mass of an interval") * len(draws))
        start = int((draws[inside_count:] - draws[: len(draws) - inside_count]).argmin())
        return float(draws[start]), float(draws[start + inside_count])

    def sf(self, x: Any) -> Any:
        """Return the probability above `x`, to within `probability_error`. Above the largest draw it is not 0."""
        values = _convert_to_array(x)
        sample_count = len(self._draws)
        exceedance_counts = sample_count - self._draws.searchsorted(values, side="right")
        probabilities = np.where(values <= 0, 1.0, _estimate_probability(exceedance_counts, sample_count))
        return probabilities if values.ndim else float(probabilities)

    def cdf(self, x: Any) -> Any:
        """Return the posterior probability that the deviation is at most `x`."""
        return 1 - self.sf(x)

    def probability_error(self, x: float) -> float:
        """Return a 95% bound on the Monte Carlo error of `sf(x)` and `cdf(x)`."""
        probability = self.sf(x)
        sample_count = len(self._draws)
        return 2 * math.sqrt(probability * (1 - probability) / sample_count) + 2 / sample_count

    def sample(self, n: int, seed: int | None = None) -> np.ndarray:
        """Return `n` new independent draws. The default seed is 0."""
        draws = self._digit_posterior.sample_deviations(validate_draw_count(n), np.random.default_rng(seed or 0))
        return np.asarray(draws[0])

    def __repr__(self) -> str:
        return f"true mean absolute deviation: mean {self.mean():.3g}, sd {self.std():.2g}"


def _convert_to_array(x: Any) -> np.ndarray:
    try:
        values = np.asarray(x, float)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if np.isnan(values).any():
        raise PosterioriError(f"{x!r} is not a number")
    return values


def _estimate_probability(success_count: Any, sample_count: int) -> Any:
    """Return the posterior mean of a binomial probability under the Jeffreys prior, which is never 0 or 1."""
    return (success_count + 0.5) / (sample_count + 1)


def sample_until_verdicts_stable(
    digit_posterior: DigitProbabilityPosterior,
    threshold: float,
    min_draw_count: int,
    max_draw_count: int,
    rng: np.random.Generator,
) -> list[DeviationPosterior]:
    """Sample the deviation of each batch element, adding draws while Monte Carlo error could change its verdict."""
    draws = list(digit_posterior.sample_deviations(min_draw_count, rng))
    sample_count = min_draw_count
    unstable_indices = np.arange(len(draws))
    while sample_count * DRAW_GROWTH_FACTOR <= max_draw_count:
        exceedance_counts = np.array([(draws[index] > threshold).sum() for index in unstable_indices])
        probabilities = _estimate_probability(exceedance_counts, sample_count)
        distances = np.abs(np.minimum(probabilities, 1 - probabilities) - MAX_ERROR_PROBABILITY)
        standard_error = math.sqrt(MAX_ERROR_PROBABILITY * (1 - MAX_ERROR_PROBABILITY) / sample_count)
        unstable_indices = unstable_indices[distances < STABLE_VERDICT_Z_SCORE * standard_error]
        if not len(unstable_indices):
            break
        new_draws = digit_posterior.take(unstable_indices).sample_deviations(
            sample_count * (DRAW_GROWTH_FACTOR - 1), rng
        )
        for index, element_draws in zip(unstable_indices, new_draws):
            draws[index] = np.append(draws[index], element_draws)
        sample_count *= DRAW_GROWTH_FACTOR
    return [
        DeviationPosterior(digit_posterior.take(np.array([index])), element_draws)
        for index, element_draws in enumerate(draws)
    ]


def get_verdict(probability: float) -> str:
    """Return the verdict, given the posterior `probability` that the true deviation exceeds the threshold."""
    if probability >= 1 - MAX_ERROR_PROBABILITY:
        return DEPARTS
    return CONFORMS if probability <= MAX_ERROR_PROBABILITY else UNDECIDED
