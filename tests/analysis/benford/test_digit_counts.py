"""Tests of the counts of rows that are not screened."""

import numpy as np
import pyarrow as pa
import pytest

from posteriori import benford
from tests.analysis.benford.references import list_screened_digits


@pytest.mark.parametrize("copy_count", [1, 3000])  # With 3000 copies, the column stays in Arrow.
def test_skipped_rows_are_counted_by_reason(copy_count):
    cells = ["25", "310.5", "0.00", "", "n/a", "void", "(40)", "3", "yes"] * copy_count
    result = benford(pa.array(cells), sign="positive", minimum=25)
    skipped_per_copy = {reason: count / copy_count for reason, count in result.skipped.items() if count}
    assert skipped_per_copy == {"zero": 1, "blank": 2, "unreadable": 2, "negative": 1, "below minimum": 1}
    assert result.n == 2 * copy_count
    assert "'void' in row 6" in result.notes[-1]


def test_negative_sign_option_skips_positive_infinite_and_zero_amounts():
    result = benford([-3.0, 2.0, np.inf, -np.inf, -0.0], sign="negative")
    assert list_screened_digits(result) == [3]
    assert [result.skipped[reason] for reason in ("positive", "infinite", "zero")] == [1, 2, 1]
