"""Exact extraction of the leading digits of float64 values, and the three digit tests that use them.

The shortest decimal form of a float is at least 0.29 if and only if the float is at least the one nearest to 0.29.
Digits therefore follow from comparisons with such boundaries, without any floating-point arithmetic. A *bin* is the
interval between consecutive boundaries: it identifies a decimal exponent and a pair of leading digits from 10 to 99.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

# The first bins hold values that are not screened. The order matters to `_build_offset_table`: the float after zero is
# subnormal and the bit pattern after infinity is NaN, so each of those bins must follow the other.
SKIP_REASONS = ("zero", "subnormal", "infinite", "blank", "unreadable", "negative", "positive", "below minimum")
(
    ZERO_BIN,
    SUBNORMAL_BIN,
    INFINITE_BIN,
    MISSING_BIN,
    UNREADABLE_BIN,
    NEGATIVE_BIN,
    POSITIVE_BIN,
    BELOW_MINIMUM_BIN,
) = range(len(SKIP_REASONS))
FIRST_DIGIT_BIN = len(SKIP_REASONS)

DIGIT_PAIRS = range(10, 100)
PAIR_COUNT = len(DIGIT_PAIRS)
# The decimal exponents of the smallest and the largest positive float64.
MIN_EXPONENT = -324
MAX_EXPONENT = 308
BIN_COUNT = FIRST_DIGIT_BIN + PAIR_COUNT * (MAX_EXPONENT - MIN_EXPONENT + 1)

# Right shift that reduces a float64 to a lookup key of its sign, its exponent and 7 bits of its fraction. Floats with
# the same key differ by under 1%, so at most one bin boundary lies among them.
KEY_SHIFT_BITS = 45
# Number of values binned per chunk, so that the buffers stay in the CPU cache.
CHUNK_SIZE = 1 << 15


@dataclass(frozen=True)
class DigitTest:
    """A test of the first digit, the first two digits or the second digit."""

    name: str
    min_digit: int
    digit_by_pair: tuple[int, ...]  # The tested digit for each of DIGIT_PAIRS.
    threshold: float  # Nigrini's nonconformity bound for the mean absolute deviation.

    @cached_property
    def digits(self) -> list[int]:
        return sorted(set(self.digit_by_pair))

    @cached_property
    def expected(self) -> np.ndarray:
        """The probability of each of `digits` under Benford's law."""
        pair_probabilities = np.log1p(1 / np.array(DIGIT_PAIRS)) / np.log(10)
        probabilities = np.bincount(np.subtract(self.digit_by_pair, self.min_digit), pair_probabilities)
        probabilities.flags.writeable = False
        return probabilities

    def get_digit_indices(self, bins: np.ndarray) -> np.ndarray:
        """Return the index in `digits` for each bin, or -1 for a bin of values that are not screened."""
        index_by_pair = np.subtract(self.digit_by_pair, self.min_digit)
        return np.where(bins < FIRST_DIGIT_BIN, -1, index_by_pair[(bins - FIRST_DIGIT_BIN) % PAIR_COUNT])

    def aggregate_histogram(self, histogram: np.ndarray) -> np.ndarray:
        """Return the count of each of `digits`, given the count of each bin."""
        pair_counts = histogram[FIRST_DIGIT_BIN:].reshape(-1, PAIR_COUNT).sum(0)
        counts = np.zeros(len(self.digits), np.int64)
        np.add.at(counts, self.get_digit_indices(FIRST_DIGIT_BIN + np.arange(PAIR_COUNT)), pair_counts)
        return counts


DIGIT_TESTS: dict[int | str, DigitTest] = {
    1: DigitTest("first digit", 1, tuple(pair // 10 for pair in DIGIT_PAIRS), threshold=0.015),
    2: DigitTest("first two digits", 10, tuple(DIGIT_PAIRS), threshold=0.0022),
    "second": DigitTest("second digit", 0, tuple(pair % 10 for pair in DIGIT_PAIRS), threshold=0.012),
}


def compute_log10_lower_bounds(bins: np.ndarray) -> np.ndarray:
    """Return the base-10 logarithm of the lower boundary of each bin."""
    exponent_indices, pair_indices = np.divmod(bins - FIRST_DIGIT_BIN, PAIR_COUNT)
    return np.asarray(exponent_indices + MIN_EXPONENT + np.log10(1 + pair_indices / 10))


@cache
def _build_offset_table() -> np.ndarray:
    """Return a uint64 table such that `(bits + table[bits >> KEY_SHIFT_BITS]) >> KEY_SHIFT_BITS` is a float's bin.

    The addition carries into the next bin if and only if the low bits reach those of the boundary that has that key.
    """
    keys = np.arange(1 << (63 - KEY_SHIFT_BITS))
    exponents = range(MIN_EXPONENT - 1, MAX_EXPONENT)
    boundaries = np.array([float(f"{pair}e{exponent}") for exponent in exponents for pair in DIGIT_PAIRS]).view(
        np.int64
    )
    bins = FIRST_DIGIT_BIN - 1 + np.searchsorted(boundaries, keys << KEY_SHIFT_BITS, side="right")
    carries = np.zeros(len(keys), np.int64)
    carries[boundaries >> KEY_SHIFT_BITS] = -boundaries % (1 << KEY_SHIFT_BITS)

    # The lowest binary exponent encodes zero and the subnormals, and the highest encodes infinity and NaN.
    keys_per_exponent = 1 << (52 - KEY_SHIFT_BITS)
    bins[:keys_per_exponent] = SUBNORMAL_BIN
    bins[-keys_per_exponent:] = MISSING_BIN
    carries[:keys_per_exponent] = 0
    bins[[0, -keys_per_exponent]] = ZERO_BIN, INFINITE_BIN
    carries[[0, -keys_per_exponent]] = (1 << KEY_SHIFT_BITS) - 1

    offsets = (((bins - keys) << KEY_SHIFT_BITS) + carries).view(np.uint64)
    return np.concatenate([offsets, offsets ^ np.uint64(1 << 63)])  # The second half also clears the sign bit.


def _compute_bin_by_formatting(value: float) -> int:
    digits, _, exponent = np.format_float_scientific(abs(value), min_digits=0).replace(".", "").partition("e")
    return FIRST_DIGIT_BIN + PAIR_COUNT * (int(exponent) - MIN_EXPONENT) + int(f"{digits}0"[:2]) - DIGIT_PAIRS.start


def iterate_bin_indices(values: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield (slice of `values`, bins) for chunks of a float64 vector. Each array of bins is overwritten by the next."""
    offsets = _build_offset_table()
    shift = np.uint64(KEY_SHIFT_BITS)
    buffers = np.empty((2, min(CHUNK_SIZE, len(values))), np.uint64)
    for start in range(0, len(values), CHUNK_SIZE):
        rows = slice(start, start + CHUNK_SIZE)
        bits = values[rows].view(np.uint64)
        keys, sums = buffers[:, : len(bits)]
        offsets.take(np.right_shift(bits, shift, out=keys).view(np.int64), out=sums, mode="wrap")
        sums += bits
        bins = np.right_shift(sums, shift, out=sums).view(np.int64)
        if bins.min() <= SUBNORMAL_BIN:  # Subnormals have too few bits for each boundary to be a distinct float.
            subnormal_indices = np.flatnonzero(bins == SUBNORMAL_BIN)
            bins[subnormal_indices] = [_compute_bin_by_formatting(value) for value in values[rows][subnormal_indices]]
        yield rows, bins
