"""Summary statistics of one marginal. A failed query records its error message and does not affect the others."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from posteriori.errors import ModelError, PosterioriError
from posteriori.inference.queries.estimate import is_sampling_method
from posteriori.inference.queries.marginal import MarginalBase
from posteriori.presentation.formatting import format_label
from posteriori.presentation.tables import OutputColumn

QUANTILE_PROBABILITIES = {"median": 0.5, "lower": 0.025, "upper": 0.975}
QUANTILE_HEADINGS = {"lower": "2.5%", "upper": "97.5%"}


def format_element_names(text: str, shape: Sequence[int], labels: Sequence[Any] | None = None) -> list[str]:
    """Return the name of each element in the model notation, such as `b[0]` or `a["north"]`."""
    if not shape:
        return [text]
    axes = [list(map(str, range(length))) for length in shape]
    if labels is not None and len(labels) == shape[0]:
        axes[0] = [
            json.dumps(label, ensure_ascii=False) if isinstance(label, str) else format_label(label) for label in labels
        ]
    stem = text if text.isidentifier() else f"({text})"
    return [f"{stem}[{', '.join(index)}]" for index in itertools.product(*axes)]


def format_error_reason(error: PosterioriError) -> str:
    return f"{error.cause}. {error.fix}" if error.fix else error.cause


@dataclass
class SummaryStatistics:
    """Statistics keyed by name, as flat arrays over the elements of a marginal. A failed statistic is absent."""

    size: int
    values: dict[str, np.ndarray] = field(default_factory=dict)
    errors: dict[str, np.ndarray] = field(default_factory=dict)  # the absolute error bound of each value
    sampled_keys: set[str] = field(default_factory=set)  # the statistics that were estimated by sampling
    error_messages: list[str] = field(default_factory=list)
    is_discrete: bool = False
    excludes_divergence: Any = False  # a mask of the moments that exclude a region of negligible probability

    def store(self, keys: Sequence[str], result: Any) -> None:
        """Store a result that carries its error. With several `keys`, its first axis indexes them."""
        self.values |= dict(zip(keys, np.reshape(np.asarray(result), (len(keys), self.size))))
        self.errors |= dict(zip(keys, np.reshape(result.error, (len(keys), self.size))))
        if is_sampling_method(result.method):
            self.sampled_keys.update(keys)

    def try_compute(self, keys: Sequence[str], compute: Callable[[], Any]) -> None:
        """Store the result of `compute` under `keys`, or record its error message."""
        try:
            self.store(keys, compute())
        except PosterioriError as error:
            if format_error_reason(error) not in self.error_messages:
                self.error_messages.append(format_error_reason(error))

    def _build_column(self, key: str, scale: np.ndarray) -> OutputColumn:
        return OutputColumn(
            key,
            self[key],
            QUANTILE_HEADINGS.get(key),
            self.errors.get(key, np.full(self.size, np.nan)),
            scale,
            missing_mask=np.full(self.size, key not in self.values),
            sampled_mask=np.full(self.size, key in self.sampled_keys),
        )

    def __getitem__(self, key: str) -> np.ndarray:
        return self.values[key] if key in self.values else np.full(self.size, np.nan)

    @property
    def is_integer(self) -> np.ndarray:
        return np.all([self[key] == np.rint(self[key]) for key in QUANTILE_PROBABILITIES], 0) & self.is_discrete

    def build_columns(self) -> list[OutputColumn]:
        """Build the columns of the mean, sd, median and central 95% interval."""
        sd = np.where(np.isfinite(self["sd"]), self["sd"], np.nan)
        lower_distance = self["median"] - self["lower"]
        upper_distance = self["upper"] - self["median"]
        # A long tail inflates the sd, which must not coarsen the rounding of the quantiles on the other side.
        quantile_distances = {
            "median": np.minimum(lower_distance, upper_distance),
            "lower": lower_distance,
            "upper": upper_distance,
        }
        scales = dict.fromkeys(("mean", "sd"), np.where(np.isnan(sd), quantile_distances["median"], sd))
        scales |= {
            key: np.where(self.is_integer, 0, np.fmin(sd, distance)) for key, distance in quantile_distances.items()
        }
        return [self._build_column(key, scale) for key, scale in scales.items()]

    def build_probability_column(self, key: str = "probability") -> OutputColumn:
        """Build a probability column whose rounding is relative to the distance from 0 or 1, whichever is nearer."""
        probability = self[key]
        boundary_distance = np.minimum(probability, 1 - probability)
        scale = np.where(probability > 0.5, np.minimum(100 * boundary_distance, 0.05), boundary_distance / 10)
        return replace(self._build_column(key, scale), heading=None)

    def describe_missing_moments(self) -> np.ndarray:
        """Return a note for each element whose mean or sd is not finite or excludes a divergence, or else None."""
        notes = np.full(self.size, None)
        notes[self.excludes_divergence] = "the mean and sd leave out a divergence of probability below 1e-15"
        for key, note in (("sd", "no sd exists"), ("mean", "no mean or sd exists")):
            if key in self.values:
                notes[~np.isfinite(self[key])] = f"{note}: use the median and the interval"
        return notes


def summarize_quantity(marginal: MarginalBase) -> SummaryStatistics:
    """Compute the mean, sd, median and central 95% interval of each element."""
    statistics = SummaryStatistics(math.prod(marginal.shape))
    statistics.is_discrete = marginal.is_discrete
    statistics.try_compute(["mean"], marginal.mean)
    if "mean" in statistics.values:
        statistics.try_compute(["sd"], marginal.std)
        statistics.excludes_divergence = np.ravel(marginal.excludes_negligible_divergence)
    probabilities = np.reshape(list(QUANTILE_PROBABILITIES.values()), (-1, *[1] * len(marginal.shape)))
    statistics.try_compute(list(QUANTILE_PROBABILITIES), lambda: marginal.ppf(probabilities))
    return statistics


def summarize_outcomes(marginal: MarginalBase) -> SummaryStatistics:
    """Compute the probability of each named outcome, keyed by its name."""
    statistics = SummaryStatistics(math.prod(marginal.shape))
    outcomes = marginal.outcomes or ()
    codes = np.arange(len(outcomes)).reshape(-1, *[1] * len(marginal.shape))
    statistics.try_compute(outcomes, lambda: marginal.pmf(codes))
    return statistics


def summarize_condition(marginal: MarginalBase, compute: Callable[[], Any]) -> SummaryStatistics | None:
    """Compute the probability of a condition, or return None if the expression is not a condition."""
    statistics = SummaryStatistics(math.prod(marginal.shape))
    try:
        statistics.store(["probability"], compute())
    except ModelError:
        return None
    except PosterioriError as error:
        statistics.error_messages.append(format_error_reason(error))
    return statistics
