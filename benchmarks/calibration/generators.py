"""Generate random models with simulated data.

Each `build_*` function fills an empty `SimulatedModel` with one kind of model. It draws its own sizes, priors,
likelihood family and link function. Its numeric literals are the ranges of those draws.

A seed identifies a model, so changing the order or the number of random draws changes the benchmark.
"""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

from .marginalization import marginalize_conjugate, marginalize_gaussian, marginalize_group_effects
from .simulated_model import SimulatedModel

MAX_BETA_CONCENTRATION = 1e9  # Above this, a difference of log beta functions is dominated by rounding error.


def _add_groups(model, min_level_count, max_level_count, max_extra_rows_per_level=8):
    """Set the row count and add the group column `g`."""
    level_count = model.draw_count(min_level_count, max_level_count)
    model.row_count = level_count + model.draw_count(1, max_extra_rows_per_level * level_count)
    model.add_group_column("g", level_count)


def _sum_by_group(model, values):
    """Return the sum of a scalar or a column within each level of `g`, with shape (level_count, 1)."""
    return np.bincount(model.data["g"], np.broadcast_to(values, model.row_count))[:, None]


def _add_predictors(model, predictor_count, effect_size):
    """Add a matrix `X` of possibly correlated predictors in a random unit.

    Return the coefficient scale at which `X @ b` has an sd of about `effect_size`.
    """
    unit = model.draw_log_uniform(1e-3, 1e3)
    factor_loading = model.choose(0, 0, 1, 3)
    independent_terms = model.rng.normal(size=(model.row_count, predictor_count))
    predictors = independent_terms + factor_loading * model.rng.normal(size=(model.row_count, 1))
    model.add_column("X", unit * predictors / np.hypot(1, factor_loading))
    return effect_size / (unit * np.sqrt(predictor_count))


def _add_normal_coefficients(model, predictor_count, effect_size):
    """Add the predictors `X`, and their coefficients `b` with a Normal prior."""
    coefficient_scale = _add_predictors(model, predictor_count, effect_size)
    model.add_latent("b", f"Normal(0, {coefficient_scale:.3g})", predictor_count)


def _add_glm_outcome(model, allow_dispersion=True):
    """Add an outcome `y` with a random family and link, given a linear predictor `eta` of order 1.

    With `allow_dispersion`, the family may have a latent shape or dispersion parameter `k`.
    """
    base_rate = model.draw_log_uniform(0.5, 100)
    likelihoods = [
        "Bernoulli(logistic(eta))",
        "Binomial(n, logistic(eta))",
        "Bernoulli(-expm1(-exp(eta)))",
        f"Poisson({base_rate} * exp(eta))",
        f"Poisson({base_rate} * log1p(exp(eta)))",
        f"Exponential(exp(-eta) / {model.scale})",
    ]
    dispersion_likelihoods = [
        f"NegativeBinomial({base_rate} * exp(eta), k)",
        f"Gamma(k, k * exp(-eta) / {model.scale})",
        f"Weibull(k, {model.scale} * exp(eta))",
        f"StudentT(4, {model.center} + {model.scale} * eta, {model.scale} / k)",
        f"Logistic({model.center} + {model.scale} * eta, {model.scale} / k)",
        "BetaBinomial(n, 3 * k * logistic(eta), 3 * k * logistic(-eta))",
    ]
    if allow_dispersion:
        likelihoods += dispersion_likelihoods
    likelihood = model.choose(*likelihoods)
    if "(n," in likelihood:
        model.add_column("n", model.rng.integers(1, model.draw_count(3, 100), model.row_count))
    if likelihood in dispersion_likelihoods:
        model.add_latent("k", model.choose_shape_prior(2.5))
    model.add_observed("y", likelihood)


def _add_group_effects(model):
    """Add groups `g` and their effects `u`, with a latent location `a` and scale `tau`."""
    _add_groups(model, 3, 25, 4)
    model.add_latent("a", model.choose_real_prior(0, 0.7))
    model.add_latent("tau", model.choose_positive_prior(0.6, allow_heavy_tails=False))
    prior = model.choose("Normal(a, tau)", "Normal(a, tau)", "StudentT(7, a, tau)", "Laplace(a, tau / 2)")
    model.add_latent("u", prior, "g")


# Conjugate and discrete models


def build_beta_proportions(model, hierarchical=False):
    """Build one Beta probability per group, with a latent mean and concentration if `hierarchical`."""
    _add_groups(model, 3 if hierarchical else 1, 28)
    if hierarchical:
        model.add_latent("m", "Beta(4, 5)")
        model.add_latent("k", model.choose_shape_prior(model.draw_log_uniform(6, 40)))
        model.add_latent("p", "Beta(m * k, (1 - m) * k)", "g")
    else:
        fixed_prior = model.draw_log_uniform(0.7, 20), model.draw_log_uniform(0.7, 20)
        model.add_latent("p", f"Beta({fixed_prior[0]}, {fixed_prior[1]})", "g")
    max_trial_count = model.draw_count(2, 300 if hierarchical else 1e6)
    model.add_column("n", model.rng.integers(1, max_trial_count + 1, model.row_count))
    if hierarchical:
        likelihood = "Binomial(n, p[g])"
    else:
        likelihood = model.choose("Binomial(n, p[g])", "Bernoulli(p[g])", "Geometric(p[g])")
    model.add_observed("y", likelihood)
    if "Geometric" in likelihood:
        successes, trials = 1, model.data["y"]
    else:
        successes, trials = model.data["y"], model.data["n"] if "Binomial" in likelihood else 1

    def compute_posterior(values):
        prior_a, prior_b = (values["m"] * values["k"], (1 - values["m"]) * values["k"]) if hierarchical else fixed_prior
        a = prior_a + _sum_by_group(model, successes)
        b = prior_b + _sum_by_group(model, trials - successes)
        log_likelihood = (special.betaln(a, b) - special.betaln(prior_a, prior_b)).sum(0)
        return np.where(prior_a + prior_b < MAX_BETA_CONCENTRATION, log_likelihood, -np.inf), stats.beta(a, b)

    marginalize_conjugate(model, "p", compute_posterior)


def build_gamma_rates(model, hierarchical=False):
    """Build one Gamma rate per group for counts or waiting times, with a latent prior rate if `hierarchical`."""
    _add_groups(model, 3 if hierarchical else 1, 29)
    prior_shape = model.draw_log_uniform(0.8, 20)
    if hierarchical:
        model.add_latent("c", model.choose_positive_prior(prior_shape * model.scale, allow_heavy_tails=False))
    prior_rate_text = "c" if hierarchical else f"{prior_shape * model.scale:.3g}"
    model.add_latent("rate", f"Gamma({prior_shape}, {prior_rate_text})", "g")
    kind = model.choose("counts", "waiting times", "censored")
    if kind == "counts":
        typical_exposure = model.scale * model.draw_log_uniform(0.3, 300)
        model.add_column("hours", typical_exposure * model.rng.uniform(0.5, 2, model.row_count))
        model.add_observed("y", "Poisson(rate[g] * hours)")
        events, exposure = model.data["y"], model.data["hours"]
    elif kind == "censored":
        model.add_censored("y", "Exponential(rate[g])", model.scale)
        events, exposure = 1 - model.data["alive"], model.data["y"]
    else:
        model.add_observed("y", "Exponential(rate[g])")
        events, exposure = 1, model.data["y"]

    def compute_posterior(values):
        prior_rate = values["c"] if hierarchical else float(prior_rate_text)
        shape = prior_shape + _sum_by_group(model, events)
        rate = prior_rate + _sum_by_group(model, exposure)
        return (prior_shape * np.log(prior_rate) - shape * np.log(rate)).sum(0), stats.gamma(shape, scale=1 / rate)

    marginalize_conjugate(model, "rate", compute_posterior)


def build_hierarchical_conjugate(model):
    build = model.choose(build_beta_proportions, build_gamma_rates)
    build(model, hierarchical=True)


def build_conjugate_pair(model):
    """Build an inverse-gamma/normal, Pareto/uniform or Dirichlet/categorical model."""
    model.row_count = model.draw_count(1, 300)
    shape = model.draw_log_uniform(2.5, 9)
    kind = model.choose("variance", "upper bound", "probabilities")
    if kind == "variance":
        name = "v"
        prior_scale = float(f"{model.scale**2:.3g}")
        model.add_latent(name, f"InverseGamma({shape}, {prior_scale})")
        model.add_observed("y", f"Normal({model.center}, sqrt(v))")
        sum_of_squares = np.square(model.data["y"] - model.center).sum()
        posterior = stats.invgamma(shape + model.row_count / 2, scale=prior_scale + sum_of_squares / 2)
    elif kind == "upper bound":
        name = "top"
        model.add_latent(name, f"Pareto({shape}, {model.scale})")
        model.add_observed("y", "Uniform(0, top)")
        posterior = stats.pareto(shape + model.row_count, scale=max(model.scale, model.data["y"].max()))
    else:
        name = "p"
        category_count = model.draw_count(2, 12)
        prior = np.array([model.draw_log_uniform(0.5, 5) for _ in range(category_count)])
        model.add_latent_with_value(f"p ~ Dirichlet({prior.tolist()})", model.rng.dirichlet(prior)[:, None])
        categories = model.rng.choice(category_count, model.row_count, p=model.true_values["p"])
        model.add_observed("y", "Categorical(p)", categories)
        concentration = (prior + np.bincount(model.data["y"], minlength=category_count))[:, None]
        posterior = stats.beta(concentration, concentration.sum() - concentration)  # the marginals of the Dirichlet
    marginalize_conjugate(model, name, lambda _: (0.0, posterior))


def build_discrete_parameters(model):
    """Build a model whose latent variables are all integers: a population size, or a change point and its shift."""
    model.row_count = model.draw_count(1, 12)
    kind = model.choose("binomial trials", "capture-recapture", "serial numbers", "change point")
    size = model.draw_count(10, 1000)
    if kind == "change point":
        model.row_count = model.draw_count(10, 100)
        model.add_column("t", np.arange(model.row_count))
        model.add_latent("k", f"DiscreteUniform(1, {model.row_count - 1})")
        model.add_latent("rise", "DiscreteUniform(1, 4)")
        model.add_observed(
            "y", f"Normal({model.center} + where(t < k, 0, rise * {model.scale / 4:.3g}), {model.scale})"
        )
        return
    prior = f"DiscreteUniform({size}, {8 * size})"
    if kind == "binomial trials":
        prior = model.choose(f"Poisson({size})", f"NegativeBinomial({size}, 5)", prior)
    model.add_latent("N", prior)
    model.values["N"] = model.values["N"].astype(int)
    likelihoods = {
        "binomial trials": f"Binomial(N, {model.draw_log_uniform(0.02, 0.8)})",
        "capture-recapture": f"Hypergeometric(N, {size // 2}, {size // 3})",
        "serial numbers": "DiscreteUniform(1, N)",
    }
    model.add_observed("y", likelihoods[kind])


# Linear Gaussian models


def build_linear_regression(model, known_scales=False):
    """Build a Gaussian regression with zero, one or two crossed grouping factors."""

    def add_scale(name):
        """Return the formula of an sd, which is a constant if `known_scales` and otherwise a new latent variable."""
        if known_scales:
            return f"{model.scale * model.draw_log_uniform(0.1, 3):.3g}"
        model.add_latent(name, model.choose_positive_prior(model.scale))
        return name

    factor_count = model.choose(0, 1, 1, 2)
    predictor_count = model.draw_count(1, 3 if factor_count else 28)
    model.row_count = predictor_count + model.draw_count(3, 200)
    if factor_count:
        _add_groups(model, 3, 24 // factor_count, 5)
    model.add_latent("a", f"Normal({model.center}, {model.scale * model.draw_log_uniform(1, 100):.3g})")
    _add_normal_coefficients(model, predictor_count, 3 * model.scale)
    if factor_count == 2:
        model.add_group_column("h", min(model.draw_count(2, 10), model.row_count))
        model.data["h"] = model.values["h"] = model.rng.permutation(model.data["h"])
        model.add_latent("w", f"Normal(0, {model.scale})", "h")
    if factor_count:
        model.add_latent("u", f"Normal(0, {add_scale('tau')})", "g")
    model.add_derived("mu", " + ".join(["a", "X @ b", "u[g]", "w[h]"][: 2 + factor_count]))
    model.add_observed("y", f"Normal(mu, {add_scale('sigma')})")
    marginalize_gaussian(model, [name for name in ("a", "b", "w", "u") if name in model.true_values])


def build_known_variance_regression(model):
    build_linear_regression(model, known_scales=True)


def build_meta_analysis(model):
    """Build a normal random-effects model with known standard errors."""
    model.row_count = model.draw_count(3, 28)
    model.add_group_column("g", model.row_count)
    model.add_column("se", model.scale * model.draw_log_uniform(0.2, 5) * model.rng.uniform(0.5, 2, model.row_count))
    model.add_latent("m", f"Normal({model.center}, {5 * model.scale:.3g})")
    model.add_latent("tau", model.choose_positive_prior(model.scale))
    model.add_latent("u", "Normal(m, tau)", "g")
    model.add_observed("y", "Normal(u[g], se)")
    marginalize_gaussian(model, ["m", "u"])


# Models of one sample


def build_location_scale(model):
    """Build a sample with a latent location, and possibly a latent scale and degrees of freedom."""
    model.row_count = model.draw_count(2, 60)
    family = model.choose("Normal", "StudentT", "Cauchy", "Laplace", "Logistic", "Gumbel")
    model.add_latent("m", model.choose_real_prior(model.center, model.scale * model.draw_log_uniform(1, 100)))
    scale = model.choose("s", "s", model.scale)
    df = model.choose("4", "nu")
    if scale == "s":
        model.add_latent("s", model.choose_positive_prior(model.scale))
    if family == "StudentT":
        if df == "nu":
            model.add_latent("nu", model.choose_shape_prior(5))
        model.add_observed("y", f"StudentT({df}, m, {scale})")
    else:
        model.add_observed("y", f"{family}(m, {scale})")
    if family == "Laplace":
        model.breakpoints = model.data["y"]


def build_lifetimes(model):
    """Build a sample of positive values with a latent scale, and possibly a latent shape and right censoring."""
    model.row_count = model.draw_count(2, 60)
    model.add_latent("s", model.choose_positive_prior(model.scale))
    likelihood = model.choose(
        "Weibull(k, s)",
        "Gamma(k, k / s)",
        "LogNormal(log(s), 1 / k)",
        "InverseGamma(k, s)",
        "Pareto(k, s)",
        "Rayleigh(s)",
        "HalfNormal(s)",
        "HalfCauchy(s)",
        "Exponential(1 / s)",
        "Uniform(0, s)",
    )
    if "k" in likelihood:
        model.add_latent("k", model.choose_shape_prior(2))
    if likelihood.startswith(("Weibull", "LogNormal", "Rayleigh", "Exponential")) and model.choose(True, False):
        model.add_censored("y", likelihood, model.scale)
    else:
        model.add_observed("y", likelihood)
    if likelihood.startswith(("Pareto", "Uniform")):
        model.breakpoints = [model.data["y"].min(), model.data["y"].max()]


def build_mixture(model):
    """Build a zero-inflated Poisson, a contaminated normal, or a mixture of two normals with a fixed weight."""
    model.row_count = model.draw_count(8, 60)
    kind = model.choose("zero-inflated", "contaminated", "two means")
    if kind == "two means":
        model.add_derived("w", model.choose("0.5", "0.3"))
        model.may_be_multimodal = True
    else:
        model.add_latent("w", model.choose("Beta(2, 2)", "Beta(2, 8)", "Uniform(0, 1)"))
    if kind == "zero-inflated":
        model.add_latent("rate", model.choose_positive_prior(model.draw_log_uniform(1, 20), allow_heavy_tails=False))
        model.add_observed("y", "Mixture([w, 1 - w], [0, Poisson(rate)])")
        return
    model.add_latent("m", f"Normal({model.center}, {3 * model.scale:.3g})")
    if kind == "two means":
        model.add_latent("other", f"Normal({model.center + model.scale}, {3 * model.scale:.3g})")
        first_component = f"Normal(other, {model.scale})"
    else:
        first_component = f"Normal(m, {10 * model.scale:.3g})"
    model.add_observed("y", f"Mixture([w, 1 - w], [{first_component}, Normal(m, {model.scale})])")


def build_label_switching(model):
    """Build a mixture of two exchangeable normal components, of which one may have no observations."""
    model.row_count = model.draw_count(8, 100)
    model.add_latent("w", model.choose("Beta(3, 3)", "Uniform(0, 1)"))
    model.add_latent("m", f"Normal({model.center}, {model.draw_log_uniform(1, 20) * model.scale:.3g})", 2)
    model.add_latent("s", model.choose_shape_prior(1), 2)
    components = f"Normal(m[0], {model.scale} * s[0]), Normal(m[1], {model.scale} * s[1])"
    model.add_observed("y", f"Mixture([w, 1 - w], [{components}])")


# Generalized linear models (GLMs) and nonlinear regressions


def build_glm(model, predictor_count=None):
    predictor_count = predictor_count or model.draw_count(3, 28)
    if predictor_count < 3:
        model.row_count = model.draw_count(10, 40)
    else:
        model.row_count = model.draw_count(15, model.choose(200, 200, 200, 2000))
    model.add_latent("a", model.choose_real_prior(0, 0.7))
    coefficient_scale = _add_predictors(model, predictor_count, 1.0)
    normal_prior = f"Normal(0, {coefficient_scale:.3g})"
    prior = model.choose(normal_prior, normal_prior, f"StudentT(5, 0, {coefficient_scale / 1.5:.3g})")
    model.add_latent("b", prior, predictor_count)
    model.add_derived("eta", "a + X @ b")
    _add_glm_outcome(model, allow_dispersion=predictor_count != 2)


def build_small_glm(model):
    """Build a GLM with at most three parameters, so that quadrature can compute its reference."""
    build_glm(model, model.choose(1, 1, 1, 2))


def build_nonlinear_regression(model):
    """Build a Michaelis-Menten, exponential decay or logistic curve, with non-Gaussian noise."""
    model.row_count = model.draw_count(8, 80)
    unit = model.draw_log_uniform(1e-3, 1e3)
    model.add_column("x", unit * model.rng.uniform(0, 4, model.row_count))
    model.add_latent("base", model.choose_real_prior(model.center, model.scale))
    model.add_latent("top", model.choose_positive_prior(3 * model.scale))
    model.add_latent("half", model.choose_positive_prior(unit))
    model.add_latent("sigma", model.choose_positive_prior(model.scale / 2))
    curve = model.choose("x / (half + x)", "exp(-x / half)", f"logistic((x - half) / {unit / 3:.3g})")
    likelihood_prefix = model.choose("Gumbel(", "StudentT(5, ", "Logistic(")
    model.add_observed("y", f"{likelihood_prefix}base + top * {curve}, sigma)")


def build_separation(model):
    """Build a logistic regression with wide priors and few rows, so the data bound a coefficient on one side only."""
    predictor_count = model.draw_count(1, 6)
    model.row_count = model.draw_count(7, 30)
    prior_prefix = model.choose("Normal(", "Normal(", "StudentT(5, ", "StudentT(3, ", "Logistic(")
    model.add_latent("a", f"{prior_prefix}0, 2.5)")
    coefficient_scale = _add_predictors(model, predictor_count, model.draw_log_uniform(2, 20))
    model.add_latent("b", f"{prior_prefix}0, {coefficient_scale:.3g})", predictor_count)
    model.add_observed("y", "Bernoulli(logistic(a + X @ b))")


def build_nonidentifiable(model):
    """Build a regression whose parameters are identified only in combination, or only up to a sign or a period."""
    model.row_count = model.draw_count(5, 60)
    model.may_be_multimodal = True
    model.add_column("x", model.rng.uniform(0, 3, model.row_count))
    for name in ("p", "q"):
        model.add_latent(name, model.choose_real_prior(model.choose(0, 1), 1))
    curve = model.choose(
        "p * q * x", "sqrt(p * p + q * q) * x", "p * p + q * x", "p * sin(2 * q * x)", "p * x + exp(q / 2) * x"
    )
    typical_noise_scale = model.draw_log_uniform(0.1, 1) * model.scale
    if model.choose(True, False):
        model.add_latent("m", model.choose_real_prior(model.center, model.scale))
        model.add_latent("sigma", model.choose_positive_prior(typical_noise_scale))
        intercept, noise_scale = "m", "sigma"
    else:
        intercept, noise_scale = model.center, f"{typical_noise_scale:.3g}"
    model.add_observed("y", f"Logistic({intercept} + {model.scale} * ({curve}), {noise_scale})")


def build_change_point_glm(model):
    """Build a GLM with a discrete change point among its continuous parameters."""
    model.row_count = model.draw_count(10, 60)
    model.add_column("t", np.arange(model.row_count))
    model.add_latent(
        "k", model.choose(f"DiscreteUniform(1, {model.row_count - 1})", f"Binomial({model.row_count}, 0.4)")
    )
    _add_normal_coefficients(model, 3, 0.7)
    model.add_latent("rise", model.choose_real_prior(0, 1))
    model.add_derived("eta", "X @ b + where(t < k, 0, rise)")
    _add_glm_outcome(model, allow_dispersion=False)


def build_ordinal_regression(model):
    """Build an ordered logistic regression with three latent cutpoints."""
    model.row_count = model.draw_count(20, 150)
    _add_normal_coefficients(model, model.draw_count(2, 8), 1.5)
    cutpoints = np.sort(model.rng.normal(0, 2, (3, 1)), 0)
    for index, cutpoint in enumerate(cutpoints):
        model.add_latent_with_value(f"c{index} ~ Normal(0, 2)", cutpoint)
    model.lines.append("require c0 < c1 < c2")
    model.add_observed("y", "OrderedLogistic(X @ b, [c0, c1, c2])")
    model.has_density = False


# Hierarchical GLMs


def build_varying_intercepts(model):
    """Build a GLM with one intercept per group and a known offset."""
    _add_group_effects(model)
    model.add_column("offset", model.rng.normal(0, 0.5, model.row_count))
    model.add_derived("eta", "u[g] + offset")
    _add_glm_outcome(model, allow_dispersion=False)
    marginalize_group_effects(model, "u", "g")


def build_multilevel_glm(model):
    """Build a GLM with one intercept per group and two common coefficients."""
    _add_group_effects(model)
    _add_normal_coefficients(model, 2, 0.7)
    model.add_derived("eta", "u[g] + X @ b")
    _add_glm_outcome(model)


def build_shrinkage_regression(model):
    """Build a regression with a global-local shrinkage prior or a Bayesian lasso prior."""
    predictor_count = model.draw_count(3, 14)
    model.row_count = model.draw_count(10, 60)
    coefficient_scale = _add_predictors(model, predictor_count, 0.7)
    model.add_latent("tau", model.choose_positive_prior(coefficient_scale, allow_heavy_tails=False))
    if model.choose(True, False):
        model.add_latent("local", "HalfStudentT(5, 1)", predictor_count)
        model.add_latent("b", "Normal(0, tau * local)", predictor_count)
    else:
        model.add_latent("b", "Laplace(0, tau)", predictor_count)
    model.add_derived("eta", "X @ b")
    likelihood = model.choose("Bernoulli(logistic(eta))", f"StudentT(4, {model.scale} * eta, {model.scale})")
    model.add_observed("y", likelihood)


def build_varying_slopes(model):
    """Build a GLM with a correlated intercept and slope per group, under an LKJ prior."""
    _add_groups(model, 3, 12)
    group_indices = model.data["g"]
    concentration = model.choose(1, 2, 4)
    model.add_column("x", model.rng.normal(size=model.row_count))
    model.add_latent("tau", model.choose_positive_prior(0.7, allow_heavy_tails=False), 2)
    correlation = 2 * model.rng.beta(concentration, concentration) - 1
    correlation_matrix = np.array([[1, correlation], [correlation, 1]])
    model.add_latent_with_value(f"R ~ LKJ(2, {concentration})", correlation_matrix[..., None])
    effects = (
        model.rng.multivariate_normal([0, 0], correlation_matrix, group_indices.max() + 1) * model.true_values["tau"]
    )
    model.add_latent_with_value("u[g, 2] ~ MultivariateNormal([0, 0], sd=tau, corr=R)", effects[..., None])
    model.lines.append("eta = u[g, 0] + u[g, 1] * x")
    model.values["eta"] = effects[group_indices, :1] + effects[group_indices, 1:] * model.values["x"]
    _add_glm_outcome(model, allow_dispersion=False)
    model.has_density = False


# Consecutive seeds cycle through these slots, and successive cycles rotate through a slot's generators.
# Each slot also gives the method to force, or None to let the library choose.
SCHEDULE = [
    ([build_beta_proportions], None),
    ([build_gamma_rates], None),
    ([build_conjugate_pair], None),
    ([build_discrete_parameters], None),
    ([build_known_variance_regression], None),
    ([build_linear_regression], None),
    ([build_meta_analysis], None),
    ([build_location_scale], None),
    ([build_lifetimes], None),
    ([build_mixture], None),
    ([build_small_glm, build_hierarchical_conjugate], None),
    ([build_glm], None),
    ([build_glm], None),
    ([build_glm], None),
    ([build_nonlinear_regression], None),
    ([build_ordinal_regression, build_change_point_glm], None),
    ([build_separation, build_nonidentifiable, build_label_switching], None),
    ([build_varying_intercepts], None),
    ([build_varying_intercepts], None),
    ([build_multilevel_glm, build_varying_intercepts, build_shrinkage_regression, build_varying_slopes], None),
    ([build_linear_regression, build_meta_analysis], "nuts"),
    ([build_location_scale, build_lifetimes, build_mixture], "nuts"),
    ([build_known_variance_regression, build_hierarchical_conjugate, build_small_glm], "nuts"),
    ([build_location_scale, build_lifetimes, build_mixture, build_small_glm], "importance"),
]


class Case(NamedTuple):
    """A generated model with its data, and the value of `method=` to fit it with."""

    generator_name: str
    forced_method: str | None
    model: SimulatedModel


def generate_case(seed):
    cycle_index, slot_index = divmod(seed, len(SCHEDULE))
    generators, forced_method = SCHEDULE[slot_index]
    build = generators[cycle_index % len(generators)]
    model = SimulatedModel(np.random.default_rng(seed))
    with np.errstate(all="ignore"):
        build(model)
    return Case(build.__name__.removeprefix("build_"), forced_method, model)
