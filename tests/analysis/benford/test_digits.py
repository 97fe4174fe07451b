"""Tests of digit extraction against `decimal`, and of Benford's probabilities against published values."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from posteriori import benford
from posteriori.analysis.benford.digits import DIGIT_TESTS, iterate_bin_indices
from tests.analysis.benford.references import get_first_two_digits, list_screened_digits


def test_digits_match_decimal_at_every_boundary_its_neighbors_and_random_floats():
    rng = np.random.default_rng(0)
    boundaries = np.array([float(f"{pair}e{exponent}") for exponent in range(-325, 308) for pair in range(10, 100)])
    bits = np.concatenate([*(boundaries.view(np.int64) + step for step in (-1, 0, 1)), rng.integers(0, 2**63, 50_000)])
    values = bits.view(float)[np.isfinite(bits.view(float))]
    values = values[values != 0] * rng.choice([-1, 1], np.count_nonzero(values))
    digit_pairs = np.concatenate(
        [10 + DIGIT_TESTS[2].get_digit_indices(bins) for _, bins in iterate_bin_indices(values)]
    )
    assert_array_equal(digit_pairs, list(map(get_first_two_digits, values.tolist())))


def test_first_digit_test_has_the_published_probabilities():
    result = benford([7, 0.29, 105], digits=1)
    assert list_screened_digits(result) == [1, 2, 7]
    assert result.expected[[0, 8]] == pytest.approx([0.30103, 0.04576], abs=5e-6)


def test_second_digit_test_has_the_published_probabilities():
    result = benford([7, 0.29, 105], digits="second")
    assert list_screened_digits(result) == [0, 0, 9]
    assert result.expected[[0, 9]] == pytest.approx([0.11968, 0.08500], abs=5e-6)
