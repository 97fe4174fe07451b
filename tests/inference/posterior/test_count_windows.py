"""A count with one value for each row or level is summed out wherever its mass lies."""

import pickle

import numpy as np
import pytest
from scipy import stats

from posteriori import Model

# Thinning gives y ~ Poisson(0.4 * rate), so the posterior of the rate is a Gamma distribution.
THINNED = "rate ~ Gamma(2, 0.01); n[{axis}] ~ Poisson(rate); y ~ Binomial(n[{axis}], 0.4)"


def make_expected_rate(y):
    return stats.gamma(2 + sum(y), scale=1 / (0.01 + 0.4 * len(y)))


@pytest.mark.parametrize("axis", ["row", "site"])
@pytest.mark.parametrize("y", [[1, 0, 3], [45, 52, 38], [410, 380, 395]])
def test_thinned_counts_match_the_conjugate_posterior(axis, y):
    posterior = Model.parse(THINNED.format(axis=axis)).posterior({"y": y, "site": list("abc")})
    expected = make_expected_rate(y)
    assert [posterior["rate"].mean(), posterior["rate"].std()] == pytest.approx([expected.mean(), expected.std()])
    assert posterior["n"].mean() == pytest.approx(np.add(y, 0.6 * expected.mean()))


def test_count_far_from_its_minimum_has_the_right_probabilities():
    posterior = Model.parse("n[site] ~ Poisson(3000); y ~ Normal(n[site], 2)").posterior(y=[3050, 3053], site=[0, 0])
    values = np.arange(3000, 3100)
    weights = stats.poisson.pmf(values, 3000) * stats.norm.pdf([[3050], [3053]], values, 2).prod(0)
    assert posterior.prob("n[0] == 3052") == pytest.approx(weights[52] / weights.sum())
    assert posterior.log_evidence == pytest.approx(np.log(weights.sum()))
    assert posterior.map()["n"] == [values[weights.argmax()]]


def test_each_group_gets_its_own_windows():
    y = [2, 1, 300, 280, 0, 4]
    groups = Model.parse(THINNED.format(axis="row")).posterior({"y": y, "g": list("aabbcc")}, by="g")
    assert groups["rate"].mean() == pytest.approx([make_expected_rate(y[i : i + 2]).mean() for i in (0, 2, 4)])
    assert not groups.failures


def test_update_relocates_the_windows_and_can_be_pickled():
    posterior = Model.parse(THINNED.format(axis="row")).posterior(y=[200, 210]).update(y=[150])
    expected = make_expected_rate([200, 210, 150]).mean()
    assert posterior["rate"].mean() == pytest.approx(expected)
    assert pickle.loads(pickle.dumps(posterior))["rate"].mean() == pytest.approx(expected)


def test_narrow_support_is_found_by_level():
    model = Model.parse("n[site] ~ Poisson(700); y ~ DiscreteUniform(n[site] - 1, n[site] + 1)")
    assert model.posterior(y=[690, 692, 745, 747], site=list("aabb"))["n"].mean() == pytest.approx([691, 746])


@pytest.mark.parametrize(
    "priors", ["z[g] ~ Bernoulli(0.7); n[g] ~ Poisson(80)", "n[g] ~ Poisson(80); z[g] ~ Bernoulli(0.7)"]
)
def test_indicator_and_count_of_the_same_levels_are_both_summed_out(priors):
    y, values = np.array([[41, 44], [0, 0]]), np.arange(300)
    posterior = Model.parse(f"{priors}; y ~ Binomial(z[g] * n[g], 0.5)").posterior(y=y.ravel(), g=[0, 0, 1, 1])
    occupied = 0.7 * stats.binom.pmf(y[..., None], values, 0.5).prod(1) @ stats.poisson.pmf(values, 80)
    assert posterior.log_evidence == pytest.approx(np.log(occupied + 0.3 * ~y.any(1)).sum())
