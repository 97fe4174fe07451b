"""Tests of the components that the samplers share, against ArviZ, SciPy and dense linear algebra."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from numpy.testing import assert_allclose
from scipy import integrate, signal, stats

from posteriori.inference.engines.sampling import diagnostics
from posteriori.inference.engines.sampling.monte_carlo_error import compute_error_bound
from posteriori.inference.engines.sampling.preconditioner import Preconditioner
from posteriori.inference.engines.sampling.proposal import ProposalComponent
from posteriori.inference.engines.sampling.qmc import MAX_SOBOL_DIMENSION, ScrambledSobol, uniform_to_normal
from posteriori.inference.engines.sampling.reparameterization import Reparameterization
from posteriori.inference.target.marginal_density import ContinuousDensity
from posteriori.inference.target.target import Target
from posteriori.options import Settings
from tests.support.sampling import build_funnel_case, build_gaussian_process_case, build_low_noise_groups_case


def simulate_ar1_chains(correlation, draw_count=500):
    """Return eight AR(1) chains, with shape (draw_count, 8)."""
    noise = np.random.default_rng(0).standard_normal((draw_count, 8))
    return signal.lfilter([1.0], [1.0, -correlation], noise, axis=0)


CHAINS = {
    "independent": simulate_ar1_chains(0.0),
    "autocorrelated": simulate_ar1_chains(0.9),
    "antithetic": simulate_ar1_chains(-0.4),
    "odd length": simulate_ar1_chains(0.5, 301),
    "one chain shifted": simulate_ar1_chains(0.3) + 2.0 * (np.arange(8) == 0),
    "one chain scaled": simulate_ar1_chains(0.3) * (1 + 3 * (np.arange(8) == 0)),
    "heavy-tailed": np.exp(2 * simulate_ar1_chains(0.6)),
    "tied": np.round(simulate_ar1_chains(0.6)),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chain_diagnostics_match_arviz(name):
    draws, axes = CHAINS[name], {"chain_axis": 1, "draw_axis": 0}
    assert_allclose(diagnostics.r_hat(draws), array_stats.rhat(draws, method="rank", **axes), rtol=1e-4)
    assert_allclose(diagnostics.effective_sample_size(draws), array_stats.ess(draws, method="mean", **axes), rtol=1e-3)
    assert_allclose(
        diagnostics.variance_effective_sample_size(draws), array_stats.ess(draws, method="sd", **axes), rtol=1e-3
    )


@pytest.mark.parametrize("shape", [0.2, 0.5, 0.9])
def test_pareto_shape_matches_arviz(shape):
    weights = stats.genpareto(shape).rvs(4000, random_state=1)
    expected = array_stats.pareto_khat(weights[None], chain_axis=0, draw_axis=1, r_eff=1.0, tail="right")
    assert diagnostics.pareto_shape(weights) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("replicate_count", [16, 32])
def test_error_bound_is_the_student_t_half_width(replicate_count):
    x = np.random.default_rng(0).standard_normal(replicate_count)
    assert compute_error_bound((x - x.mean()) / replicate_count) == pytest.approx(
        stats.t(replicate_count - 1).isf(0.025) * stats.sem(x), rel=2e-3
    )


def test_normal_quantiles_match_scipy():
    uniforms = np.concatenate([np.geomspace(1e-16, 0.5, 2000), np.linspace(0.001, 0.999, 2000)])
    assert_allclose(uniform_to_normal(uniforms), stats.norm.ppf(uniforms), atol=1e-6)


def test_every_axis_of_every_sobol_replicate_is_stratified():
    sequences = ScrambledSobol(np.random.default_rng(0), MAX_SOBOL_DIMENSION + 5, 4)
    first_block = sequences.generate_points(0, 64)
    assert (np.sort((first_block * 64).astype(int), 1) == np.arange(64)[:, None]).all()
    both_blocks = np.concatenate([first_block, sequences.generate_points(64, 64)], 1)[:MAX_SOBOL_DIMENSION]
    assert (np.sort((both_blocks * 128).astype(int), 1) == np.arange(128)[:, None]).all()
    assert len(set(map(tuple, (first_block[:2, :, 0].T * 8).astype(int)))) == 64


def test_one_sobol_point_is_uniform_over_the_replicates():
    uniforms = ScrambledSobol(np.random.default_rng(0), 3, 4000).generate_points(0, 8)[:, 5]
    cell_counts = np.histogramdd(uniforms.T, 4, [(0, 1)] * 3)[0]
    assert stats.chisquare(cell_counts.ravel()).pvalue > 1e-4


def test_proposal_component_draws_from_its_own_density():
    component = ProposalComponent(np.array([1.0]), Preconditioner.from_dense(np.array([[2.0]])), 4.0, np.array([0.2]))
    for z_score in (-2.5, -0.3, 0.8, 3.0):
        quantile = component.transform_normals(np.array([[z_score]])).item()
        mass = integrate.quad(lambda x: np.exp(component.log_density(np.array([[x]]))).item(), -np.inf, quantile)[0]
        assert mass == pytest.approx(stats.norm.cdf(z_score), abs=1e-7)


def build_target(case):
    return Target(case.unconstrained, case.data, Settings())


def test_block_arrow_preconditioner_whitens_the_dense_hessian():
    density = ContinuousDensity(build_target(build_low_noise_groups_case()), "")
    dimension, rng = density.dimension, np.random.default_rng(0)
    point = np.append([1.0, 0.0], rng.normal(1, 1, dimension - 2))[:, None]
    negative_hessian = (
        density.value_and_gradient(point)[1] - density.value_and_gradient(point + 1e-6 * np.eye(dimension))[1]
    ) / 1e-6
    preconditioner = Preconditioner.from_diagonal(density.target, np.full(dimension, 0.1)).adapt_to_curvature(
        density, point, rng
    )
    scale_factor = preconditioner(np.eye(dimension))
    assert preconditioner.local_indices.shape == (dimension - 2, 1)
    assert_allclose(scale_factor.T @ negative_hessian @ scale_factor, np.eye(dimension), atol=1e-3)
    assert_allclose(preconditioner.inverse(scale_factor), np.eye(dimension), atol=1e-10)
    assert_allclose(preconditioner.pull_back_gradient(np.eye(dimension)), scale_factor.T, atol=1e-12)
    assert preconditioner.log_determinant == pytest.approx(np.linalg.slogdet(scale_factor)[1])


@pytest.mark.parametrize("build_case", [build_funnel_case, build_gaussian_process_case])
def test_reparameterization_is_a_change_of_variables(build_case):
    original = build_target(build_case())
    rng = np.random.default_rng(0)
    dimension = original.dimension
    reparameterization = Reparameterization(original, rng.exponential(size=dimension), rng.normal(size=dimension))
    reparameterized_point = rng.normal(size=(dimension, 1))
    original_point = reparameterization.to_original(reparameterized_point)
    steps = 1e-4 * np.eye(dimension)
    jacobian = (
        reparameterization.to_original(reparameterized_point + steps)
        - reparameterization.to_original(reparameterized_point - steps)
    ) / 2e-4
    assert_allclose(reparameterization.from_original(original_point), reparameterized_point, atol=1e-7)
    expected = ContinuousDensity(original, "")(original_point) + np.linalg.slogdet(jacobian)[1]
    assert_allclose(ContinuousDensity(reparameterization.target, "")(reparameterized_point), expected, atol=1e-4)
