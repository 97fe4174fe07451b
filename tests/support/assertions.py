"""Reference calculations and assertions that several test modules share."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import special


def compute_grid_moments(x, log_density):
    """Return the mean and sd of the grid values `x` under the unnormalized `log_density`."""
    weights = special.softmax(log_density)
    mean = (weights * x).sum()
    return mean, np.sqrt((weights * (x - mean) ** 2).sum())


def assert_within_twice_the_error(posterior, name, expected_moments):
    """Assert that the mean and sd of `name` are within twice the reported error, about four standard errors."""
    assert_allclose(
        [posterior[name].mean(), posterior[name].std()],
        expected_moments,
        rtol=0,
        atol=2 * posterior.error * expected_moments[1],
    )
