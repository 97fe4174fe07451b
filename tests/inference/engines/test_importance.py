"""Tests of adaptive importance sampling on funnels and ridges. All data are simulated."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from posteriori import Model
from tests.support import regression_cases
from tests.support.sampling import (
    TOLERANCE,
    build_funnel_case,
    build_high_noise_groups_case,
    compute_standardized_errors,
    run_engine,
)


@pytest.mark.parametrize("build_case", [build_funnel_case, build_high_noise_groups_case])
def test_funnel_is_sampled_accurately_or_reported_as_a_failure(build_case):
    case = build_case()
    runs = [run_engine("importance", case, seed=seed) for seed in range(12)]
    errors = np.concatenate(
        [compute_standardized_errors(case, target, result) for target, result in runs if not result.failures]
    )
    assert errors.max() < 2 * TOLERANCE and (errors > TOLERANCE).mean() < 0.05


@pytest.mark.parametrize("seed", [1, 2, 328])
def test_thin_ring_is_not_approximated_by_a_gaussian_mixture(seed):
    """The data fix the radius, so the reference is the prior on a circle of that radius."""
    case = regression_cases.THIN_RING
    assert case.text.splitlines()[:2] == ["p ~ Gumbel(0, 1)", "q ~ Logistic(1, 0.5)"]
    assert "sqrt(p * p + q * q)" in case.text
    posterior = Model.parse(case.text).posterior(case.data, seed=seed)
    angle = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    radius = posterior["sqrt(p * p + q * q)"].mean()
    p, q = radius * np.cos(angle), radius * np.sin(angle)
    weights = special.softmax(stats.gumbel_r.logpdf(p) + stats.logistic.logpdf(q, 1, 0.5))
    sd = np.sqrt(weights @ (q - weights @ q) ** 2)
    assert_allclose([posterior["q"].mean(), posterior["q"].std()], [weights @ q, sd], atol=posterior.error * sd)


@pytest.mark.parametrize("seed", [0, 4])
def test_mass_near_a_zero_group_scale_is_not_missed(seed):
    """The reference integrates each group effect by Gauss-Hermite quadrature, on a grid of mu and s."""
    rng = np.random.default_rng(4)
    z, hermite_weights = np.polynomial.hermite_e.hermegauss(80)
    k = rng.poisson(10 * np.exp(rng.normal(0, 0.4, 20)))
    s = np.geomspace(1e-6, 10, 401)[1::2]
    mu = np.linspace(-1.5, 1, 61)
    rates = 10 * np.exp(np.minimum(mu[:, None, None] + s[:, None] * z, 30))
    log_weights = sum(np.log(stats.poisson.pmf(count, rates) @ hermite_weights + 1e-300) for count in k)
    weights = special.softmax(log_weights + stats.norm.logpdf(mu, 0, 3)[:, None]).sum(0)
    model = Model.parse(
        "mu ~ Normal(0, 3); s ~ LogUniform(1e-6, 10); a[g] ~ Normal(mu, s); k ~ Poisson(10 * exp(a[g]))"
    )
    posterior = model.posterior({"g": np.arange(20), "k": k}, seed=seed)
    sd = np.sqrt(weights @ (s - weights @ s) ** 2)
    assert_allclose([posterior["s"].mean(), posterior["s"].std()], [weights @ s, sd], atol=posterior.error * sd)


def test_proposal_that_covers_only_part_of_a_ridge_is_rejected():
    case = regression_cases.SATURATION_CURVE
    posterior = Model.parse(case.text).posterior(case.data, seed=144160)
    # The reference is from NUTS, confirmed by a run 20 times longer.
    assert posterior["top"].std() == pytest.approx(0.0231, rel=posterior.error)
