"""The result of one Benford screening. Users receive the subclass that `posteriori.api.benford` defines."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np

from posteriori.analysis.benford.deviation import (
    MAX_ERROR_PROBABILITY,
    DeviationPosterior,
    get_verdict,
    sample_until_verdicts_stable,
)
from posteriori.analysis.benford.digit_counts import CountingOptions
from posteriori.analysis.benford.digit_probabilities import (
    DigitProbabilityPosterior,
    compute_benford_log_likelihood,
    fit_digit_model,
)
from posteriori.analysis.benford.digits import FIRST_DIGIT_BIN, SKIP_REASONS, SUBNORMAL_BIN, compute_log10_lower_bounds
from posteriori.analysis.benford.ranking import RankedGroup, rank_groups
from posteriori.analysis.benford.source import AmountSource
from posteriori.errors import DataError, PosterioriError, check_option, suggest_name

SIGNS = ("both", "positive", "negative")
# Initial number of posterior draws of the mean absolute deviation; more are added while the verdict is unstable.
MIN_DRAW_COUNT = 3000
# Maximum number of posterior draws of the mean absolute deviation; trades Monte Carlo error against run time.
MAX_DRAW_COUNT = 192_000
# Minimum number of powers of ten that the amounts must span for Benford's law to be expected.
MIN_SPAN_DECADES = 2.0
# Quantiles of the amounts between which their span is measured, so that outliers do not widen it.
SPAN_QUANTILES = (0.01, 0.99)
# Maximum number of data reader notes that are listed, because each chunk of a large file may add some.
MAX_NOTE_COUNT = 20


class ExcessRecords(NamedTuple):
    """For each digit, the posterior of n times the difference between its true probability and Benford's.

    The intervals hold simultaneously with probability at least 0.95.
    """

    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class RepeatedAmount(NamedTuple):
    """An amount that has the tested digit `digit` and occurs `times` times."""

    digit: int
    amount: float
    times: int


class Screening:
    """The digit counts of a column of amounts, and the inference about their deviation from Benford's law.

    Attributes
    ----------
    digits : list of int
        The digits of the test. All arrays are indexed like this list.
    counts : ndarray
        The number of amounts that have each digit.
    expected : ndarray
        The probability of each digit under Benford's law.
    n : int
        The number of screened amounts.
    skipped : dict
        The number of rows that were not screened, by reason.
    threshold : float
        The true mean absolute deviation above which the amounts count as departing from Benford's law.
    """

    def __init__(self, source: AmountSource, options: CountingOptions, threshold: float, seed: int) -> None:
        self._source = source
        self._seed = seed
        self.options = options
        self.threshold = threshold
        self._digit_counts = source.count_digits(options)
        histogram = self._digit_counts.histogram
        self.digits = list(options.test.digits)
        self.expected = options.test.expected
        self.counts = options.test.aggregate_histogram(histogram)
        self.counts.flags.writeable = False
        self.n = int(self.counts.sum())
        self.skipped = dict(zip(SKIP_REASONS, histogram[:FIRST_DIGIT_BIN].tolist()))
        del self.skipped[SKIP_REASONS[SUBNORMAL_BIN]]  # Subnormal values are always moved to a digit bin.
        self._check_amounts()
        self._posterior = fit_digit_model(options.test, self.counts)
        self._digit_posterior = DigitProbabilityPosterior.from_posterior(options.test, self.counts, self._posterior)

    def _check_amounts(self) -> None:
        """Raise `DataError` if most of the non-missing cells are unreadable, or if no amount is screened."""
        column = self.options.column
        present_count = self.n + sum(self.skipped.values()) - self.skipped["blank"]
        if 2 * self.skipped["unreadable"] > present_count:
            example = self._digit_counts.first_unreadable_cell or "those of this group"
            cause = f"most cells of {column} are not amounts, such as {example}"
            raise DataError(cause, fix="Name a column of amounts, or correct the cells.")
        if not self.n:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.skipped.items() if count)
            fix = "Give nonzero amounts that the options sign and minimum do not exclude."
            raise DataError(f"{column} has no amounts to screen: {reasons or 'it is empty'}", fix=fix)

    @property
    def mad(self) -> float:
        """The mean absolute deviation of the observed proportions from Benford's, which sampling noise inflates."""
        return float(np.abs(self.counts / self.n - self.expected).mean())

    @property
    def chi_square(self) -> float:
        """Pearson's chi-square statistic for the counts under Benford's law."""
        return float(((self.counts - self.n * self.expected) ** 2 / (self.n * self.expected)).sum())

    @property
    def p_value(self) -> float:
        """The p-value of the chi-square test, which is accurate if every expected count is about five or more."""
        from scipy.special import chdtrc

        return float(chdtrc(len(self.digits) - 1, self.chi_square))

    @property
    def model_source(self) -> str:
        """The source text of the fitted Dirichlet-multinomial model."""
        return self._posterior.planner.parsed_model.source

    @property
    def log_bayes_factor(self) -> float:
        """The natural log of the Bayes factor for a deviation of any size against exactly Benford's probabilities."""
        return float(self._posterior.log_evidence) - compute_benford_log_likelihood(self.options.test, self.counts)

    @property
    def bayes_factor(self) -> float:
        """The exponential of `log_bayes_factor`, or infinity if that overflows."""
        with np.errstate(over="ignore"):
            return float(np.exp(self.log_bayes_factor))

    @cached_property
    def departure(self) -> DeviationPosterior:
        """The posterior of the true mean absolute deviation."""
        rng = np.random.default_rng(self._seed)
        [deviation] = sample_until_verdicts_stable(
            self._digit_posterior, self.threshold, MIN_DRAW_COUNT, MAX_DRAW_COUNT, rng
        )
        return deviation

    @property
    def probability(self) -> float:
        """The posterior probability that the true deviation exceeds `threshold`."""
        return float(self.departure.sf(self.threshold))

    @property
    def verdict(self) -> str:
        """The conclusion from `probability`, which is "conforms", "departs" or "too few to tell"."""
        return get_verdict(self.probability)

    @cached_property
    def excess_records(self) -> ExcessRecords:
        """The posterior mean and interval of each digit's number of records in excess of Benford's law."""
        tail_probability = MAX_ERROR_PROBABILITY / 2 / len(self.digits)  # This is the Bonferroni correction.
        lower, upper = self._digit_posterior.compute_intervals(tail_probability)
        mean = self._digit_posterior.mean()[0]
        return ExcessRecords(*(self.n * (probabilities - self.expected) for probabilities in (mean, lower, upper)))

    @property
    def excess(self) -> list[int]:
        """The digits whose interval in `excess_records` is above zero, by descending mean excess."""
        mean, lower, _ = self.excess_records
        return [self.digits[index] for index in np.argsort(-mean).tolist() if lower[index] > 0]

    @property
    def span(self) -> float:
        """The number of powers of ten that the middle 98% of the amounts cover."""
        cumulative_counts = self._digit_counts.histogram[FIRST_DIGIT_BIN:].cumsum()
        bins = FIRST_DIGIT_BIN + cumulative_counts.searchsorted([quantile * self.n for quantile in SPAN_QUANTILES])
        lower, upper = compute_log10_lower_bounds(bins)
        return float(upper - lower)

    @property
    def is_narrow(self) -> bool:
        """Whether `span` is too small for Benford's law to apply."""
        return self.span < MIN_SPAN_DECADES

    @property
    def notes(self) -> list[str]:
        """The reader's notes about what it skipped or assumed."""
        notes = self._digit_counts.notes[:MAX_NOTE_COUNT]
        if omitted_count := len(self._digit_counts.notes) - len(notes):
            notes.append(f"{omitted_count:,} more such notes are not shown")
        if cell := self._digit_counts.first_unreadable_cell:
            notes.append(f"{self.options.column}: unreadable cells are omitted; the first is {cell}")
        return notes

    def _resolve_digit_indices(self, digits: int | Sequence[int] | None) -> list[int]:
        """Validate the requested digits, which default to `excess`, and return their distinct indices in `digits`."""
        requested_digits: Any = self.excess if digits is None else digits
        requested_digits = (
            list(requested_digits)
            if isinstance(requested_digits, list | tuple | range) or np.ndim(requested_digits)
            else [requested_digits]
        )
        requirement = f"from {self.digits[0]} to {self.digits[-1]} in a test of the {self.options.test.name}"
        for digit in requested_digits:
            check_option("the digit", digit, isinstance(digit, Integral) and digit in self.digits, requirement)
        return [self.digits.index(digit) for digit in dict.fromkeys(requested_digits)]

    def rows(self, digit: int | Sequence[int] | None = None) -> list[dict[str, Any]]:
        """Read the data again, and return the records that have the given digits.

        Parameters
        ----------
        digit : int or sequence of int, optional
            One or more of `digits`. The default is `excess`.

        Returns
        -------
        list of dict
            Each record's line number or one-based row number, and then all its columns, with the amount as a number.

        Raises
        ------
        PosterioriError
            If a digit is not one of `digits`, or the data have changed since they were screened.
        """
        return self._source.select_records(self.options, self._resolve_digit_indices(digit), self.counts)

    def repeated(self, digit: int | Sequence[int] | None = None, max_count: int = 3) -> list[RepeatedAmount]:
        """Read the data again, and return the most frequent amounts that have the given digits.

        Parameters
        ----------
        digit : int or sequence of int, optional
            One or more of `digits`. The default is `excess`.
        max_count : int, optional
            The maximum number of amounts per digit.

        Returns
        -------
        list of RepeatedAmount
            For each digit in turn, the amounts that occur more than once, by descending frequency.

        Raises
        ------
        PosterioriError
            If an argument is invalid, or the data have changed since they were screened.
        """
        is_valid = isinstance(max_count, Integral) and max_count > 0
        check_option("max_count", max_count, is_valid, "a positive integer")
        digit_indices = self._resolve_digit_indices(digit)
        histograms = self._source.count_amounts(self.options, digit_indices, self.counts) if digit_indices else []
        return [
            RepeatedAmount(self.digits[digit_index], float(amounts[index]), int(frequencies[index]))
            for digit_index, (amounts, frequencies) in zip(digit_indices, histograms)
            for index in np.argsort(-frequencies, kind="stable")[:max_count]
            if frequencies[index] > 1
        ]

    @cached_property
    def ranking(self) -> list[RankedGroup]:
        """The groups of `by` that have amounts: those that depart first, then by the lower bound of the deviation."""
        if self._digit_counts.groups is None:
            raise PosterioriError("this screening has no groups", fix='Name their column, as in by="vendor".')
        rng = np.random.default_rng([self._seed, 1])
        return rank_groups(self._digit_counts.groups, self.options.test, self.threshold, rng)

    @property
    def groups(self) -> list[Any]:
        """The labels of the groups, in the order of `ranking`."""
        return [group.label for group in self.ranking]

    def group(self, label: Any) -> Self:
        """Screen one group separately, without pooling.

        Parameters
        ----------
        label : object
            A label of the column `by`, or None for the rows whose label is missing.

        Returns
        -------
        Screening
            The result for the rows of that group.

        Raises
        ------
        PosterioriError
            If the screening has no groups, or none has this label.
        """
        labels = self._digit_counts.groups.labels if self._digit_counts.groups else self.groups
        if isinstance(label, str) and label not in labels:  # The command line passes a numeric label as text.
            label = next((candidate for candidate in labels if str(candidate) == label), label)
        if np.ndim(label) or label not in labels:
            raise DataError(f"{label!r} is not a group of {self.options.by}", fix=suggest_name(label, labels))
        group_options = self.options._replace(selected_groups=(label,))
        return type(self)(self._source, group_options, self.threshold, self._seed)
