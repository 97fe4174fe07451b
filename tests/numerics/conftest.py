"""Fixtures for the tests of the numerical routines."""

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def ignore_floating_point_errors():
    """Silence NumPy's warnings, as the library's callers do: these routines compute with NaN and infinity."""
    with np.errstate(all="ignore"):
        yield
