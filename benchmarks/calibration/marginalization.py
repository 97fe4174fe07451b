"""Integrate out blocks of latent variables, so that the reference has at most three dimensions left.

Each public function sets `model.marginalize` to a function of `(values, point_count)`, where `values` holds the
remaining variables at each point. That function returns the log marginal likelihood up to a constant, with shape
(point_count,), and the conditional (mean, variance) of each marginalized variable, by name.
"""

import numpy as np
from scipy import special

from .reference import make_sinh_rule
from .scipy_distributions import log_density
from .simulated_model import Role, evaluate_formula

# Lower clip on an sd, relative to the model's scale; keeps the least-squares system finite.
MIN_RELATIVE_SD = 1e-12
# Upper clip on an sd; keeps the least-squares system finite at extreme quadrature nodes.
MAX_SD = 1e100

# Group effects are summed on a fine grid in t, where the effect is 2 sinh(t). Coarse cells extend it far in both
# directions, so that the mass of a prior that is centered far away is not renormalized onto the fine grid.
FINE_STEP = 0.008
FINE_MAX_T = 2.6
COARSE_STEP = 0.08
COARSE_MIN_T = 2.644  # half a fine step and half a coarse step beyond FINE_MAX_T
COARSE_MAX_T = 12
# Largest fraction of a group's likelihood in one grid cell; above it, the grid is too coarse.
MAX_CELL_LIKELIHOOD_FRACTION = 0.3


def _linearize_residuals(model, names, normal_statements, origin, prior_sds):
    """Return the residuals `value - mean` of each Normal statement as an affine function of the variables `names`.

    Each matrix has shape (row_count, element_count + 1). Its columns are the change for a step of one prior sd in each
    element, followed by the residuals at `origin`.
    """
    sizes = [model.true_values[name].size for name in names]
    points = origin[:, None] + np.hstack([np.diag(prior_sds), np.zeros((len(prior_sds), 1))])
    values = dict(model.values)
    for name, block in zip(names, np.split(points, np.cumsum(sizes))):
        values[name] = block.reshape(*model.true_values[name].shape, -1)
    for name, formula, role in model.statements:
        if role is Role.DERIVED:
            values[name] = evaluate_formula(formula, values)
    matrices = []
    for name, formula, _ in normal_statements:
        residuals = np.atleast_2d(values[name] - evaluate_formula(formula, values).args[0])
        matrices.append(np.hstack([residuals[:, :-1] - residuals[:, -1:], residuals[:, -1:]]))
    return matrices


def marginalize_gaussian(model, names):
    """Integrate out Normal variables that enter Normal means linearly, by dense QR least squares."""
    split_indices = np.cumsum([model.true_values[name].size for name in names])
    prior_sds = np.concatenate(
        [
            np.broadcast_to(evaluate_formula(formula, model.values).std(), model.values[name].shape).ravel()
            for name, formula, _ in model.statements
            if name in names
        ]
    )
    element_count = len(prior_sds)
    origin = np.concatenate([model.true_values[name].ravel() for name in names])
    normal_statements = [
        statement for statement in model.statements if statement.role is Role.OBSERVED or statement.name in names
    ]
    residual_matrices = _linearize_residuals(model, names, normal_statements, origin, prior_sds)

    def compute_marginal(values, point_count):
        blocks = []
        log_normalizer = 0.0
        for statement, matrix in zip(normal_statements, residual_matrices):
            sd = np.atleast_2d(evaluate_formula(statement.formula, values).args[1] * np.ones(point_count))
            sd = sd.clip(MIN_RELATIVE_SD * model.scale, MAX_SD)
            log_normalizer = log_normalizer - np.log(sd).mean(0) * len(matrix)
            # Rows that have a common sd can be replaced by their R factor.
            compressed_matrix = np.linalg.qr(matrix, mode="r") if len(sd) == 1 else matrix
            blocks.append(compressed_matrix / sd.T[..., None])
        system = np.concatenate([*blocks, np.zeros((point_count, 1, element_count + 1))], 1)
        # Householder QR needs the largest rows first when their norms differ by many orders of magnitude.
        system = np.take_along_axis(system, np.argsort(-np.abs(system).max(2), 1)[..., None], 1)
        r_factor = np.linalg.qr(system, mode="r")
        diagonal = np.abs(np.diagonal(r_factor, axis1=1, axis2=2))
        is_invertible = diagonal[:, :-1].all(1)[:, None, None]
        r_inverse = np.linalg.inv(np.where(is_invertible, r_factor[:, :-1, :-1], np.eye(element_count)))
        means = origin - prior_sds * (r_inverse @ r_factor[:, :-1, -1:])[..., 0]
        variances = prior_sds**2 * np.square(r_inverse).sum(2)
        moments = zip(np.split(means.T, split_indices), np.split(variances.T, split_indices))
        log_likelihood = log_normalizer - np.log(diagonal[:, :-1]).sum(1) - diagonal[:, -1] ** 2 / 2
        return log_likelihood, dict(zip(names, moments))

    model.marginalized_names = names
    model.marginalize = compute_marginal


def marginalize_conjugate(model, name, compute_posterior):
    """Integrate out the conjugate variable `name`.

    `compute_posterior(values)` returns the log marginal likelihood and the variable's conditional SciPy distribution.
    """

    def compute_marginal(values, point_count):
        log_likelihood, distribution = compute_posterior(values)
        return log_likelihood, {name: distribution.stats("mv")}

    model.marginalized_names = (name,)
    model.marginalize = compute_marginal


def marginalize_group_effects(model, name, group_column):
    """Integrate out each group's effect by 1-D quadrature on one fixed grid.

    The effects must be of order 1, and the likelihood of `y` must depend on no other latent variable.
    """
    formulas = {statement.name: statement.formula for statement in model.statements}
    fine_nodes, fine_log_weights = make_sinh_rule(FINE_STEP, -FINE_MAX_T, FINE_MAX_T)
    coarse_nodes, coarse_log_weights = make_sinh_rule(COARSE_STEP, COARSE_MIN_T, COARSE_MAX_T)
    coarse_log_weights = coarse_log_weights + np.log(COARSE_STEP / FINE_STEP)
    nodes = np.r_[-coarse_nodes, fine_nodes, coarse_nodes]
    log_weights = np.r_[coarse_log_weights, fine_log_weights, coarse_log_weights]

    grid_values = model.values | {name: np.tile(nodes, (len(model.true_values[name]), 1))}
    grid_values |= {
        statement.name: evaluate_formula(statement.formula, grid_values)
        for statement in model.statements
        if statement.role is Role.DERIVED
    }
    row_log_likelihoods = log_density(evaluate_formula(formulas["y"], grid_values), grid_values["y"])
    group_log_likelihoods = np.zeros(grid_values[name].shape)
    np.add.at(group_log_likelihoods, model.data[group_column], row_log_likelihoods)
    likelihoods = special.softmax(np.nan_to_num(group_log_likelihoods, nan=-np.inf), 1)
    model.has_density &= bool(likelihoods.max() < MAX_CELL_LIKELIHOOD_FRACTION)

    def compute_marginal(values, point_count):
        prior = evaluate_formula(formulas[name], values)
        prior_weights = special.softmax(prior.logpdf(nodes[:, None]) + log_weights[:, None], 0)
        mass, first_moment, second_moment = (likelihoods * nodes**power @ prior_weights for power in range(3))
        mean = first_moment / mass
        return np.log(mass).sum(0), {name: (mean, (second_moment / mass - mean**2).clip(0))}

    model.marginalized_names = (name,)
    model.marginalize = compute_marginal
