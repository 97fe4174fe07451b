"""Tests of the segment reductions against NumPy and SciPy applied to one segment at a time."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from posteriori.numerics.segments import (
    argmax_segments,
    logsumexp_segments,
    max_segments,
    rank_within_segments,
    sorted_unique,
    sum_segments,
    zero_nonfinite,
)


@st.composite
def draw_segments(draw):
    """Draw values, their segment ids and the segment count. Segments may be empty, and values may repeat."""
    segment_count = draw(st.integers(1, 5))
    elements = st.tuples(st.floats(-1000, 1000), st.integers(0, segment_count - 1))
    values, segment_ids = zip(*draw(st.lists(elements, min_size=1, max_size=20)))
    return np.array(values), np.array(segment_ids), segment_count


seeded_settings = settings(max_examples=50, deadline=None, derandomize=True, database=None)


@seeded_settings
@given(draw_segments())
def test_segment_sums_and_maxima_match_numpy(segments):
    values, segment_ids, segment_count = segments
    groups = [values[segment_ids == index] for index in range(segment_count)]
    assert_allclose(sum_segments(*segments), [group.sum() for group in groups], rtol=0, atol=1e-10)
    assert_array_equal(max_segments(*segments), [group.max(initial=-np.inf) for group in groups])


@pytest.mark.parametrize("segment_count", [1, 4])
def test_segment_sums_reduce_only_the_last_axis(segment_count):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(2, 3, 10))
    segment_ids = rng.integers(segment_count, size=10)
    expected = values @ np.eye(segment_count)[segment_ids]
    assert_allclose(sum_segments(values, segment_ids, segment_count), expected, rtol=0, atol=1e-14)


@seeded_settings
@given(draw_segments())
def test_segment_logsumexp_matches_scipy_beyond_overflow(segments):
    values, segment_ids, segment_count = segments
    actual = logsumexp_segments(*segments)
    expected = [special.logsumexp([-np.inf, *values[segment_ids == index]]) for index in range(segment_count)]
    assert_allclose(actual, expected, rtol=1e-13, atol=1e-13)


@seeded_settings
@given(draw_segments())
def test_segment_argmax_returns_the_first_maximum_of_each_nonempty_segment(segments):
    values, segment_ids, _ = segments
    expected = [np.where(segment_ids == index, values, -np.inf).argmax() for index in np.unique(segment_ids)]
    assert_array_equal(argmax_segments(values, segment_ids), expected)


@seeded_settings
@given(draw_segments())
def test_segment_ranks_match_descending_ordinal_ranks(segments):
    values, segment_ids, _ = segments
    actual = rank_within_segments(values, segment_ids)
    for index in np.unique(segment_ids):
        segment_mask = segment_ids == index
        assert_array_equal(actual[segment_mask], stats.rankdata(-values[segment_mask], "ordinal") - 1)


@seeded_settings
@given(st.lists(st.integers(-5, 5)))
def test_sorted_unique_values_match_numpy(values):
    assert_array_equal(sorted_unique(np.array(values)), np.unique(values))


def test_nonfinite_values_are_replaced_by_zero():
    assert_array_equal(zero_nonfinite(np.array([-np.inf, -2.5, np.nan, 1e308, np.inf])), [0, -2.5, 0, 1e308, 0])
