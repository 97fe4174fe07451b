"""Where a scale can collapse onto an observation, `mle` gives the highest regular maximum."""

import numpy as np
import pytest
from scipy import optimize, stats

from posteriori import InferenceError, Model

PRIORS = "w ~ Beta(1, 1); a ~ Flat(); b ~ Flat(); s ~ HalfFlat(); t ~ HalfFlat(); require a < b; "
MIXTURE = Model.parse(PRIORS + "y ~ Mixture([w, 1 - w], [Normal(a, s), Normal(b, t)])")


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (3000, 40)])
def test_mixture_has_its_regular_maximum(offset, scale):
    rng = np.random.default_rng(4)
    y = np.concatenate([rng.normal(0, 1, 50), rng.normal(7, 2, 30)])

    def compute_loss(parameters):
        w, a, s, b, t = parameters
        return -np.log(w * stats.norm.pdf(y, a, s) + (1 - w) * stats.norm.pdf(y, b, t)).sum()

    expected = optimize.minimize(compute_loss, [0.6, 0, 1, 7, 2], method="Nelder-Mead", tol=1e-8).x
    fit = MIXTURE.mle(y=offset + scale * y)
    assert [fit["w"], fit["s"] / scale, fit["t"] / scale] == pytest.approx(expected[::2], rel=1e-4)
    assert "highest regular maximum" in fit.note


def test_mixture_without_a_regular_maximum_raises():
    with pytest.raises(InferenceError, match="grows without limit"):
        MIXTURE.mle(y=[1, 2])


def test_mixture_with_one_scale_has_no_note():
    model = Model.parse(MIXTURE.text.replace("t ~ HalfFlat()", "t = s"))
    assert model.mle(y=[0.1, -0.4, 0.9, 5.2, 4.4, 6.1, 5.0]).note == ""


def test_large_coefficient_is_not_reported_as_a_tie():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(8), 4)
    model = Model.parse("a ~ Flat(); s ~ HalfFlat(); t ~ HalfFlat(); u[g] ~ Normal(0, t); y ~ Normal(a + u[g], s)")
    assert model.mle(g=groups, y=400 + rng.normal(0, 30, 8)[groups] + rng.normal(0, 10, 32)).note == ""
