"""Tests that the conversion of amounts to float64 does not change their leading digits."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from posteriori import benford
from tests.analysis.benford.references import list_screened_digits


@pytest.mark.parametrize(
    ("values", "expected_digits"),
    [
        ([0.29, 0.57, 0.58, 7, -1e-7], [10, 29, 57, 58, 70]),
        (np.array([0.29, 0.7, 1.3], np.float32), [13, 29, 70]),
        (np.array([0.29, 1.3], ">f8"), [13, 29]),
        (np.array([0.29, 5, 1.3])[::2], [13, 29]),
        (pd.Series([0.29, None], dtype="Float32"), [29]),
        ([np.float32(0.29), Fraction(1, 3), None], [29, 33]),
        (np.array([10**18 - 1, -(2**63), 12]), [12, 92, 99]),
        ([10**30 - 1, 5], [50, 99]),
        ([Decimal("0.2" + "9" * 30), Decimal("1.10"), Decimal("NaN")], [11, 29]),
        (pa.array([Decimal("0.29"), None]), [29]),
        (["0.2" + "9" * 30, "9" * 25, "1e-5", "007"], [10, 29, 70, 99]),
        (["1,204.50", "(35.00)", "$12", 0.58], [12, 12, 35, 58]),
        (["1.204,50", "0,29", "9.999,999999999999999"], [12, 29, 99]),
        ((n * n for n in (3, 4)), [16, 90]),
    ],
)
def test_every_numeric_type_keeps_its_first_two_digits(values, expected_digits):
    assert list_screened_digits(benford(values, digits=2)) == expected_digits
