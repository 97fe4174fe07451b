"""Separate modes beside group effects and in high dimensions, against sums on grids."""

import numpy as np
import pytest
from scipy import stats

from posteriori import Model
from posteriori.inference.engines.sampling.structured_modes import StructuredModeSearch

# Three times the default tolerance in posterior sds, which a correct sampler exceeds with probability below 1e-6.
MAX_ERROR_SDS = 0.15
COUNT_HIERARCHY = "s ~ HalfNormal(1); a[g] ~ Normal(1, s); k ~ Poisson(exp(a[g]))"


def simulate_counts(group_count):
    rng = np.random.default_rng(2)
    return {"g": np.arange(group_count), "k": rng.poisson(np.exp(rng.normal(1, 0.5, group_count)))}


def assert_moments_match(marginal, grid, weights):
    mean = np.average(grid, weights=weights)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
    assert (marginal.mean(), marginal.std()) == pytest.approx((mean, sd), abs=MAX_ERROR_SDS * sd)


@pytest.mark.parametrize("group_count", [12, 300])
def test_modes_of_a_shared_variable_are_weighted_and_named(group_count):
    model = Model(f"t ~ Normal(1.5, 1); z ~ Normal(t^2, 0.2); w ~ Normal(t, 1); {COUNT_HIERARCHY}")
    posterior = model.posterior(simulate_counts(group_count) | {"z": 9, "w": -1.7})
    grid = np.linspace(-6, 6, 6001)
    weights = stats.norm.pdf(grid, 1.5) * stats.norm.pdf(9, grid**2, 0.2) * stats.norm.pdf(-1.7, grid)
    assert_moments_match(posterior["t"], grid, weights)
    assert "2 separate modes, near t = -2.9" in " ".join(str(posterior).split())


def test_rare_mode_that_holds_most_of_the_variance_is_oversampled():
    model = Model(f"t ~ Normal(1.5, 1); z ~ Normal(t^2, 0.1); {COUNT_HIERARCHY}")
    posterior = model.posterior(simulate_counts(12) | {"z": 9})
    grid = np.linspace(-6, 6, 12001)
    assert_moments_match(posterior["t"], grid, stats.norm.pdf(grid, 1.5) * stats.norm.pdf(9, grid**2, 0.1))


@pytest.mark.parametrize(
    "leading_groups",
    [
        pytest.param([[20.0, 20.1, 19.9], [-22.0, -22.1, -21.9], [30.0, 30.1, 29.9]], id="distant groups"),
        pytest.param([[-1.5, 1.2]], id="bimodal group"),
    ],
)
def test_groups_under_student_noise_reach_all_their_modes(leading_groups):
    rng = np.random.default_rng(1)
    groups = [*map(np.array, leading_groups), *(rng.normal() + 0.1 * rng.normal(size=3) for _ in range(14))]
    data = {"g": np.repeat(np.arange(len(groups)), list(map(len, groups))), "y": np.concatenate(groups)}
    posterior = Model("s ~ HalfNormal(1); a[g] ~ Normal(0, s); y ~ StudentT(3, a[g], 0.1)").posterior(data)
    scales, effects = np.linspace(0.2, 10, 200), np.arange(-35, 35, 0.02)
    likelihoods = np.array([stats.t.pdf(values[:, None], 3, effects, 0.1).prod(0) for values in groups])
    priors = stats.norm.pdf(effects, 0, scales[:, None])
    group_masses = priors @ likelihoods.T
    scale_weights = stats.halfnorm.pdf(scales) * group_masses.prod(1)
    assert_moments_match(posterior["s"], scales, scale_weights)
    assert_moments_match(posterior["a[0]"], effects, (scale_weights / group_masses[:, 0]) @ priors * likelihoods[0])


def test_hierarchical_glm_is_not_searched(monkeypatch):
    monkeypatch.delattr(StructuredModeSearch, "run")
    assert Model(COUNT_HIERARCHY).posterior(simulate_counts(60))["s"].mean() > 0
