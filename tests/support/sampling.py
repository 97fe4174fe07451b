"""Sampling problems with known moments and evidence, and helpers that run an engine on them.

The problems are built directly from distributions, so that no variable is eliminated before sampling.
"""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

from posteriori.compiler.graph.array_ops import gather, reduce_sum
from posteriori.compiler.graph.elementwise import square
from posteriori.compiler.graph.node import constant, make_data_leaf
from posteriori.compiler.runtime.program import DataContext, Program
from posteriori.distributions import (
    Beta,
    Binomial,
    Gamma,
    HalfNormal,
    LogNormal,
    Mixture,
    MultivariateNormal,
    Normal,
    StudentT,
)
from posteriori.inference.engines.registry import get_engine
from posteriori.inference.target.enumeration import enumerate_discrete_values
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.modeling.problem.problem import Problem, make_order_constraints, make_variable
from posteriori.options import Settings
from tests.support.plates import LEVEL_PLATE, ROW_PLATE

TOLERANCE = 0.05


class SamplingCase(NamedTuple):
    """A problem in unconstrained coordinates, with its data and its exact moments and log evidence."""

    unconstrained: UnconstrainedProblem
    data: DataContext
    moments: dict  # Maps the node of an expression to its exact means and sds.
    log_evidence: float | None = None


def make_scalar_variable(name, distribution):
    return make_variable(name, name, distribution, None, ())


def make_case(
    variables, terms, moments, log_evidence=None, columns=None, plate_lengths=None, constraints=(), is_proper=True
):
    """Build a case from variables and extra log density terms. `columns` maps each data leaf to its values."""
    leaves = {name: np.asarray(values, float).reshape(-1, 1, 1) for name, values in (columns or {}).items()}
    problem = Problem((), (), (), is_proper).extend(variables, terms, constraints)
    return SamplingCase(UnconstrainedProblem(problem), DataContext(leaves, plate_lengths or {}), moments, log_evidence)


def run_engine(method, case, tolerance=TOLERANCE, **options):
    """Run the engine named `method` on `case`, and return the target and the engine's result."""
    target = enumerate_discrete_values(case.unconstrained, case.data, Settings(**options), None)
    with np.errstate(all="ignore"):
        return target, get_engine(method).solve(target, tolerance)


def compute_standardized_errors(case, target, result):
    """Return the absolute error of every sampled mean and sd, in units of the exact sd."""
    (block,) = result.point_blocks
    inputs = target.build_inputs(block.get_coordinates(slice(None)), block.discrete_values)
    errors = []
    for node, (mean, sd) in case.moments.items():
        with np.errstate(all="ignore"):
            (values,) = Program(case.unconstrained.to_coordinates([node]), case.unconstrained.inputs)(case.data, inputs)
        values = values.reshape(-1, block.weights.size)
        weights = block.weights.ravel()
        sample_mean = values @ weights
        errors += [(sample_mean - mean) / sd, np.sqrt(np.square(values - sample_mean[:, None]) @ weights) / sd - 1]
    return np.abs(np.concatenate(errors))


def build_gamma_case():
    x = make_scalar_variable("x", Gamma(1.5, 2))
    return make_case([x], [], {x.node: (0.75, np.sqrt(1.5) / 2)}, 0.0)


def build_skewed_case():
    """Build five independent skewed or heavy-tailed variables whose scales span eleven orders of magnitude."""
    pairs = [
        (Gamma(2, 1e-6), stats.gamma(2, scale=1e6)),
        (Beta(2, 9), stats.beta(2, 9)),
        (HalfNormal(1e-5), stats.halfnorm(scale=1e-5)),
        (StudentT(8, 3, 2), stats.t(8, 3, 2)),
        (LogNormal(0, 0.5), stats.lognorm(0.5)),
    ]
    variables = [make_scalar_variable(f"x{i}", distribution) for i, (distribution, _) in enumerate(pairs)]
    return make_case(
        variables, [], {x.node: (reference.mean(), reference.std()) for x, (_, reference) in zip(variables, pairs)}, 0.0
    )


def build_narrow_ridge_case():
    a = make_scalar_variable("a", Normal(1e6, 1e3))
    b = make_scalar_variable("b", Normal(a.node * 1e-3, 1e-3))
    return make_case([a, b], [], {a.node: (1e6, 1e3), b.node - a.node * 1e-3: (0.0, 1e-3)}, 0.0)


def build_unequal_modes_case():
    x = make_scalar_variable("x", Mixture(constant([0.2, 0.8]), [Normal(-20, 0.3), Normal(10, 2)]))
    y = make_scalar_variable("y", Normal(x.node / 10, 1))
    variance = 0.2 * (400 + 0.09) + 0.8 * (100 + 4) - 16
    return make_case([x, y], [], {x.node: (4, np.sqrt(variance)), y.node: (0.4, np.sqrt(1 + variance / 100))}, 0.0)


def build_wide_component_case():
    """Build a mixture in which 1% of the mass lies outside a fitted Gaussian and holds most of the variance."""
    x = make_scalar_variable("x", Mixture(constant([0.99, 0.01]), [Normal(0, 1), Normal(0, 20)]))
    y = make_scalar_variable("y", Normal(0, 1))
    return make_case([x, y], [], {x.node: (0.0, np.sqrt(4.99)), y.node: (0.0, 1.0)}, 0.0)


def build_label_switching_case():
    """Build three clusters so far apart that each mean has a conjugate posterior, in any of six orders."""
    y = np.repeat([-6.0, 0.5, 7.0], 8) + np.tile(np.linspace(-0.5, 0.5, 8), 3)
    means = [make_scalar_variable(f"m{i}", Normal(0, 5)) for i in range(3)]
    distribution = Mixture(constant(np.full(3, 1 / 3)), [Normal(m.node, 0.5) for m in means])
    precision = 8 / 0.25 + 1 / 25
    cluster_means = y.reshape(3, 8).sum(1) / 0.25 / precision
    moments = {m.node: (cluster_means.mean(), np.sqrt(cluster_means.var() + 1 / precision)) for m in means}
    cluster_log_evidence = stats.multivariate_normal(np.zeros(8), 25 + 0.25 * np.eye(8)).logpdf(y.reshape(3, 8))
    log_evidence = cluster_log_evidence.sum() + np.log(6) - 24 * np.log(3)
    return make_case(
        means,
        [reduce_sum(distribution.log_density(make_data_leaf("y", ROW_PLATE)))],
        moments,
        log_evidence,
        {"y": y},
        {ROW_PLATE: 24},
    )


def build_discrete_latent_case():
    k = make_scalar_variable("k", Binomial(12, 0.3))
    x = make_scalar_variable("x", Normal(k.node, 1))
    s = make_scalar_variable("s", Gamma(3 + k.node, 1))
    moments = {k.node: (3.6, np.sqrt(2.52)), x.node: (3.6, np.sqrt(3.52)), s.node: (6.6, np.sqrt(9.12))}
    return make_case([k, x, s], [], moments | {x.node - k.node: (0.0, 1.0)}, 0.0)


def build_unit_disk_case():
    """Build a standard normal pair on the unit disk, where the squared radius is a truncated exponential."""
    a = make_scalar_variable("a", Normal(0, 1))
    b = make_scalar_variable("b", Normal(0, 1))
    constraints = make_order_constraints(square(a.node) + square(b.node), constant(1))
    sd = np.sqrt(stats.truncexpon(0.5, scale=2).mean() / 2)
    return make_case(
        [a, b], [], {a.node: (0.0, sd), b.node: (0.0, sd)}, np.log(-np.expm1(-0.5)), constraints=constraints
    )


def build_hierarchical_case(group_count, noise_sd):
    """Build a normal hierarchy with one observation per group.

    Given tau the model is Gaussian, so the reference is a midpoint sum over a fine grid of tau.
    """
    rng = np.random.default_rng(group_count)
    y = rng.normal(1, 1, group_count) + rng.normal(0, noise_sd, group_count)
    mu = make_scalar_variable("mu", Normal(0, 5))
    tau = make_scalar_variable("tau", HalfNormal(2))
    theta = make_variable("theta", "theta", Normal(mu.node, tau.node), LEVEL_PLATE, ())
    term = reduce_sum(
        Normal(gather(theta.node, make_data_leaf("group", ROW_PLATE)), noise_sd).log_density(
            make_data_leaf("y", ROW_PLATE)
        )
    )

    tau_grid = (np.arange(3000) + 0.5) * 12 / 3000
    marginal_variance = tau_grid**2 + noise_sd**2
    var_mu = 1 / (1 / 25 + group_count / marginal_variance)
    mean_mu = var_mu * y.sum() / marginal_variance
    log_weights = stats.halfnorm(scale=2).logpdf(tau_grid)
    log_weights += stats.norm(mean_mu, np.sqrt(marginal_variance)).logpdf(y[:, None]).sum(0)
    log_weights += stats.norm(0, 5).logpdf(mean_mu) + 0.5 * np.log(2 * np.pi * var_mu)
    weights = special.softmax(log_weights)
    shrinkage = noise_sd**2 / marginal_variance

    def mix_moments(means, variances):
        return means @ weights, np.sqrt((variances + means**2) @ weights - (means @ weights) ** 2)

    moments = {
        mu.node: mix_moments(mean_mu, var_mu),
        tau.node: mix_moments(tau_grid, 0.0),
        theta.node: mix_moments(
            shrinkage * mean_mu + (1 - shrinkage) * y[:, None], shrinkage * tau_grid**2 + shrinkage**2 * var_mu
        ),
    }
    log_evidence = special.logsumexp(log_weights) + np.log(12 / 3000)
    columns = {"y": y, "group": np.arange(group_count)}
    return make_case(
        [mu, tau, theta], [term], moments, log_evidence, columns, {ROW_PLATE: group_count, LEVEL_PLATE: group_count}
    )


def build_funnel_case():
    return build_hierarchical_case(8, 3.0)


def build_low_noise_groups_case():
    return build_hierarchical_case(150, 0.2)


def build_high_noise_groups_case():
    return build_hierarchical_case(150, 3.0)


def build_gaussian_process_case():
    """Build a Gaussian process prior with a nearly singular covariance and a latent scale."""
    x = np.linspace(0, 1, 8)
    kernel = np.exp(-np.square(x[:, None] - x)) + 1e-9 * np.eye(8)
    s = make_scalar_variable("s", Gamma(6, 3))
    f = make_variable("f", "f", MultivariateNormal(1.0, square(s.node) * constant(kernel)), None, (8,))
    return make_case([s, f], [], {s.node: (2, np.sqrt(6) / 3), f.node: (1.0, np.sqrt(42) / 3)}, 0.0)
