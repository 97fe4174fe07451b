"""Tests of the Metropolis moves and the stagnation test of subset simulation."""

import numpy as np
import pytest
from scipy import stats

from posteriori import Model
from posteriori.inference.queries.particle_system import has_stagnated


def test_probability_in_a_power_law_tail_is_within_its_error():
    model = Model("m ~ StudentT(4, 0, 1); b[4] ~ Normal(0, 1); y ~ Logistic(sum(b) + 1e-12 * m, 1)")
    probability, expected = model.posterior(y=0).prob("m + m^3 > 50 + 50^3"), stats.t(4).sf(50)
    assert abs(probability - expected) <= 1.5 * probability.error < 0.6 * expected


@pytest.mark.parametrize(
    ("levels", "boundary_rtol", "expected"),
    [
        (-1 - 0.5 ** np.arange(12), 0.0, True),
        (np.arange(-1000.0, -990.0), 0.0, False),
        (-(0.5 ** np.arange(50)), 0.0, False),
        (-(0.5 ** np.arange(50)), 1e-12, True),
    ],
)
def test_only_converged_levels_have_stagnated(levels, boundary_rtol, expected):
    assert has_stagnated(levels.tolist(), boundary_rtol) is expected
