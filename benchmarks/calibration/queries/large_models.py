"""Generators of problems with up to 300 latent variables, which are independent or Gaussian given one of them.

The conventions are those of `small_models`.
"""

import numpy as np
from scipy import special, stats

from .problem import Problem, Reference, Spelling, choose_option, draw_log_uniform
from .references import (
    ContinuousMarginal,
    compute_normal_log_density,
    make_edges,
    make_normal_mixture,
    make_pair_maximum,
)
from .small_models import LINK_SPELLINGS, compute_glm_log_likelihood, compute_log_density, make_rows

# The largest vector that is also spelled with a name for each element.
MAX_NAMED_ELEMENT_COUNT = 8
# Maps a prior of a scale, as a format string, to its distribution at a scale of 1.
SCALE_PRIORS = {
    "HalfNormal({})": stats.halfnorm,
    "HalfCauchy({})": stats.halfcauchy,
    "Exponential(mean={})": stats.expon,
}


def _draw_element_count(rng, min_count, max_count):
    """Return a count that is small for half of the draws, log-uniform for most others, and else `max_count`."""
    small_count = int(rng.integers(min_count, MAX_NAMED_ELEMENT_COUNT + 1))
    large_count = int(draw_log_uniform(rng, MAX_NAMED_ELEMENT_COUNT, max_count))
    return choose_option(rng, *[small_count] * 4, *[large_count] * 3, max_count)


def _compute_pair_probability(weights, means, covariances):
    """Return the probability that the first element of a mixture of bivariate Gaussians exceeds the second."""
    variances = covariances[:, 0, 0] + covariances[:, 1, 1] - 2 * covariances[:, 0, 1]
    return float(weights @ special.ndtr((means[:, 0] - means[:, 1]) / np.sqrt(variances)))


def generate_variants(rng):
    """Generate independent proportions or rates with conjugate priors, for queries about their maximum."""
    element_count, is_binomial = _draw_element_count(rng, 2, 300), rng.random() < 0.5
    n = (draw_log_uniform(rng, 20, 1e5) * rng.uniform(1, 2, element_count)).astype(int)
    rates = rng.uniform(0.1, 0.4) * np.exp(rng.normal(size=element_count) / np.sqrt(n))
    y = rng.binomial(n, rates) if is_binomial else rng.poisson(n * rates)
    posteriors = stats.beta(2 + y, 3 + n - y) if is_binomial else stats.gamma(2 + y, scale=1 / (3 + n))

    def build_spelling(variant, unit):
        unit = 1.0 if is_binomial else unit
        prior = "Beta(2, 3)" if is_binomial else f"Gamma(2, {3 / unit})"
        likelihood = "Binomial({}, {})" if is_binomial else "Poisson({} * {})"
        exposures = n if is_binomial else n / unit
        if variant == "names":
            names = [f"p{index}" for index in range(element_count)]
            text = f"p0 ~ {prior}; y ~ {likelihood.format('n', 'p0')}; " + "; ".join(
                f"{name} ~ {prior}; y{name} ~ {likelihood.format(exposure, name)}"
                for name, exposure in zip(names[1:], exposures[1:])
            )
            data = {"n": exposures[:1], "y": y[:1]} | {f"y{name}": int(k) for name, k in zip(names[1:], y[1:])}
            new_row = {"n": [10 / unit]}
            maximum = "".join(f"max({name}, " for name in names[:-1]) + names[-1] + ")" * (element_count - 1)
            is_best = " and ".join(f"p0 > {name}" for name in names[1:])
        else:
            names, maximum, is_best = ["p[0]"], "max(p)", "p[0] >= max(p)"
            text = f"p[g] ~ {prior}; y ~ {likelihood.format('n', 'p[g]')}"
            data, new_row = {"g": np.arange(element_count), "n": exposures, "y": y}, {"g": [0], "n": [10 / unit]}
        expressions = {"first": names[0], "maximum": maximum, "is_best": is_best}
        return Spelling(text, data, expressions, {"first": unit, "maximum": unit}, new_row=new_row)

    def compute_log_terms(x):
        """Return, for each element, the log density that it equals x and is the largest."""
        log_cdfs = np.log(posteriors.cdf(x[:, None]))
        return posteriors.logpdf(x[:, None]) + log_cdfs.sum(1, keepdims=True) - log_cdfs

    def compute_reference(order):
        edges = make_edges(posteriors.mean().max(), posteriors.std().min(), 0, 1 if is_binomial else np.inf)
        first_posterior = (
            stats.beta(2 + y[0], 3 + n[0] - y[0]) if is_binomial else stats.gamma(2 + y[0], 0, 1 / (3 + n[0]))
        )
        first = ContinuousMarginal(first_posterior.logpdf, edges, order)
        maximum = ContinuousMarginal(lambda x: special.logsumexp(compute_log_terms(x), 1), edges, order)
        first_and_largest = ContinuousMarginal(lambda x: compute_log_terms(x)[:, 0], edges, order)
        prior_predictive = stats.betabinom(n, 2, 3) if is_binomial else stats.nbinom(2, 3 / (3 + n))
        return Reference(
            {"first": first, "maximum": maximum},
            prior_predictive.logpmf(y).sum(),
            {"first": first.mode()},
            10 * first.mean(),
            first.compute_expectation(lambda p: stats.binom.cdf(2, 10, p) if is_binomial else special.pdtr(2, 10 * p)),
            np.exp(first_and_largest.log_normalizer),
        )

    variants = ["vector", "names"] if element_count <= MAX_NAMED_ELEMENT_COUNT else ["vector"]
    return Problem(variants, build_spelling, compute_reference, "none", element_count, 2, "{is_best}")


def generate_normal_hierarchy(rng):
    """Generate group means with known standard errors, an unknown population mean and an unknown population sd."""
    group_count, prior = _draw_element_count(rng, 7, 298), choose_option(rng, *SCALE_PRIORS)
    stress = choose_option(rng, "none", "far group", "prior conflict", "flat prior")
    standard_errors = rng.uniform(0.5, 2, group_count).round(2)
    y = (rng.normal(0, draw_log_uniform(rng, 0.1, 3), group_count) + rng.normal(0, standard_errors)).round(2)
    y[0] += draw_log_uniform(rng, 10, 300) if stress == "far group" else 0
    y += draw_log_uniform(rng, 20, 100) if stress == "prior conflict" else 0
    is_flat, threshold = stress == "flat prior", round(y[1], 1)

    def build_spelling(variant, unit):
        text = f"m ~ {'Flat()' if is_flat else f'Normal(0, {5 * unit})'}; s ~ {prior.format(2 * unit)}; "
        text += {
            "centered": "t[g] ~ Normal(m, s); y ~ Normal(t[g], e)",
            "non-centered": "z[g] ~ Normal(0, 1); y ~ Normal(m + s * z[g], e)",
            "rows": "t[row] ~ Normal(m, s); y ~ Normal(t, e)",
            "variance": "t[g] ~ Normal(m, var=s^2); y ~ Normal(t[g], precision=1 / e^2)",
        }[variant]
        first, second = (f"(m + s * z[{index}])" if variant == "non-centered" else f"t[{index}]" for index in (0, 1))
        expressions = {"m": "m", "s": "s", "first": first, "second": second, "maximum": f"max({first}, {second})"}
        data = {"g": np.arange(group_count), "e": standard_errors * unit, "y": y * unit}
        scales, new_row = dict.fromkeys([*expressions, "y"], unit), {"g": [group_count], "e": [unit]}
        return Spelling(text, data, expressions, scales, group_count * np.log(unit), new_row)

    def condition_on_sd(s):
        """Return the log likelihood of each s, and the conditional mean and variance of m."""
        variances = standard_errors**2 + s[:, None] ** 2
        variance = 1 / ((1 / variances).sum(1) + (0 if is_flat else 1 / 5**2))
        mean = variance * (y / variances).sum(1)
        log_likelihood = compute_normal_log_density(y, mean[:, None], variances**0.5).sum(1)
        log_prior = 0 if is_flat else compute_normal_log_density(mean, 0, 5)
        return log_likelihood + log_prior + np.log(2 * np.pi * variance) / 2, mean, variance

    def compute_reference(order):
        s = ContinuousMarginal(
            lambda x: condition_on_sd(x)[0] + SCALE_PRIORS[prior].logpdf(x, 0, 2), make_edges(0, 0.05, 0), order
        )
        _, mean, variance = condition_on_sd(s.nodes)
        shrinkage = standard_errors[:2] ** 2 / (standard_errors[:2] ** 2 + s.nodes[:, None] ** 2)
        means = shrinkage * mean[:, None] + (1 - shrinkage) * y[:2]
        covariances = variance[:, None, None] * shrinkage[:, :, None] * shrinkage[:, None]
        covariances += np.eye(2) * (shrinkage * s.nodes[:, None] ** 2)[:, None]
        marginals = {
            "s": s,
            "m": make_normal_mixture(s.weights, mean, variance**0.5, order),
            "first": make_normal_mixture(s.weights, means[:, 0], covariances[:, 0, 0] ** 0.5, order),
            "maximum": make_pair_maximum(s.weights, means, covariances, order),
        }
        return Reference(
            marginals,
            None if is_flat else s.log_normalizer,
            prediction_mean=s.weights @ mean,
            prediction_cdf=s.weights @ stats.norm.cdf(threshold, mean, np.sqrt(variance + s.nodes**2 + 1)),
            condition_probability=_compute_pair_probability(s.weights, means, covariances),
        )

    variants = ["centered", "non-centered", "rows", "variance"]
    return Problem(
        variants, build_spelling, compute_reference, stress, group_count + 2, threshold, "{first} > {second}"
    )


def generate_linear_regression(rng):
    """Generate a regression on correlated predictors with an unknown noise sd."""
    predictor_count, prior = _draw_element_count(rng, 2, 59), choose_option(rng, *SCALE_PRIORS)
    stress = choose_option(rng, "none", "outlier", "prior conflict")
    row_count = predictor_count + int(rng.integers(8, 40))
    predictors = rng.normal(size=(row_count + 1, predictor_count)) + choose_option(rng, 0, 3) * rng.normal(
        size=(row_count + 1, 1)
    )
    predictors, new_predictors = predictors[1:].round(2), predictors[0].round(2)
    coefficients = rng.normal(0, 10 if stress == "prior conflict" else 1, predictor_count)
    y = (predictors @ coefficients + rng.normal(size=row_count)).round(2)
    y[0] += draw_log_uniform(rng, 10, 1000) if stress == "outlier" else 0
    threshold = round(new_predictors @ coefficients, 1)

    def build_spelling(variant, unit):
        if variant == "names":
            names = [f"b{index}" for index in range(predictor_count)]
            text = "; ".join(f"{name} ~ Normal(0, {unit})" for name in names)
            mean = " + ".join(f"{name} * x{name}" for name in names)
            data = {f"x{name}": column for name, column in zip(names, predictors.T)}
            new_row = {f"x{name}": [value] for name, value in zip(names, new_predictors)}
        else:
            names, text, mean = ["b[0]", "b[1]"], f"b[{predictor_count}] ~ Normal(0, {unit})", "X @ b"
            data, new_row = {"X": predictors}, {"X": new_predictors[None]}
        likelihood = f"y = {mean} + Normal(0, s)" if variant == "noise" else f"y ~ Normal({mean}, s)"
        expressions = {"s": "s", "first": names[0], "second": names[1], "maximum": f"max({names[0]}, {names[1]})"}
        text, scales = f"{text}; s ~ {prior.format(2 * unit)}; {likelihood}", dict.fromkeys([*expressions, "y"], unit)
        return Spelling(text, data | {"y": y * unit}, expressions, scales, row_count * np.log(unit), new_row)

    def compute_reference(order):
        left_vectors, singular_values, right_vectors = np.linalg.svd(predictors)
        rotated_y, eigenvalues = left_vectors.T @ y, np.r_[singular_values**2, np.zeros(row_count - predictor_count)]

        def compute_log_joint(s):
            log_likelihood = compute_normal_log_density(rotated_y, 0, np.sqrt(eigenvalues + s[:, None] ** 2)).sum(1)
            return log_likelihood + SCALE_PRIORS[prior].logpdf(s, 0, 2)

        s = ContinuousMarginal(compute_log_joint, make_edges(0, 0.05, 0), order)
        denominators = singular_values**2 + s.nodes[:, None] ** 2
        projections = np.c_[
            right_vectors[:, :2], right_vectors @ new_predictors
        ]  # onto b[0], b[1] and the new row's mean
        means = (singular_values * rotated_y[:predictor_count] / denominators) @ projections
        covariances = np.einsum("sk,ki,kj->sij", s.nodes[:, None] ** 2 / denominators, projections, projections)
        bivariate_mixture = s.weights, means[:, :2], covariances[:, :2, :2]
        first = make_normal_mixture(s.weights, means[:, 0], covariances[:, 0, 0] ** 0.5, order)
        prediction_sds = np.sqrt(covariances[:, 2, 2] + s.nodes**2)
        return Reference(
            {"s": s, "first": first, "maximum": make_pair_maximum(*bivariate_mixture, order)},
            s.log_normalizer,
            prediction_mean=s.weights @ means[:, 2],
            prediction_cdf=s.weights @ stats.norm.cdf(threshold, means[:, 2], prediction_sds),
            condition_probability=_compute_pair_probability(*bivariate_mixture),
        )

    variants = ["vector", "noise", *["names"] * (2 * (predictor_count <= MAX_NAMED_ELEMENT_COUNT))]
    return Problem(
        variants, build_spelling, compute_reference, stress, predictor_count + 1, threshold, "{first} > {second}"
    )


def generate_group_effects(rng):
    """Generate group effects of known sd around an unknown mean, with Student noise, binary outcomes or counts."""
    count, link = _draw_element_count(rng, 3, 299), choose_option(rng, "identity", "identity", "logit", "log")
    is_student = link == "identity"
    stress = choose_option(rng, "none", "far group") if is_student else "none"
    effect_sd = draw_log_uniform(rng, 1, 5) if is_student else draw_log_uniform(rng, 0.4, 1.2)
    rows_per_group = int(rng.integers(1, 5))
    groups, effects = np.repeat(np.arange(count), rows_per_group), rng.normal(0, effect_sd, count)
    effects[0] += effect_sd * rng.uniform(4, 10) if stress == "far group" else 0
    if is_student:
        y = (effects[groups] + rng.standard_t(4, len(groups))).round(2)
    else:
        y = rng.poisson(np.exp(effects[groups])) if link == "log" else rng.binomial(1, special.expit(effects[groups]))
    counts = rng.integers(1, 3, len(y))

    def build_spelling(variant, unit):
        unit = unit if is_student else 1.0
        if variant == "non-centered":
            text, first = (
                f"z[g] ~ Normal(0, 1); eta = m + {effect_sd * unit} * z[g]",
                f"(m + {effect_sd * unit} * z[0])",
            )
        else:
            text, first = f"t[g] ~ Normal(m, {effect_sd * unit}); eta = t[g]", "t[0]"
        spellings = {"plain": f"StudentT(4, eta, {unit})"} if is_student else LINK_SPELLINGS[link]
        text = f"m ~ Normal(0, {2 * unit}); {text}; y ~ {spellings.get(variant, spellings['plain'])}"
        data, weights = make_rows({"g": groups, "y": y * unit}, counts, variant)
        scales, log_jacobian = dict.fromkeys(["m", "first", "y"], unit), counts.sum() * np.log(unit)
        return Spelling(text, data, {"m": "m", "first": first}, scales, log_jacobian, {"g": [0]}, weights)

    def compute_log_likelihoods(t, group_count):
        """Return the log likelihood of each of the first groups at each effect, with shape (group_count, len(t))."""
        row_count = group_count * rows_per_group
        rows = y[:row_count, None]
        terms = (
            compute_log_density("StudentT(4, ", rows, t, 1) if is_student else compute_glm_log_likelihood(link, rows, t)
        )
        return (counts[:row_count, None] * terms).reshape(group_count, rows_per_group, -1).sum(1)

    def compute_reference(order):
        step, half_range = (3 if is_student else 1) / order, 20 + 16 * effect_sd
        grid = np.arange(-half_range, half_range, step)
        likelihoods = step * np.exp(compute_log_likelihoods(grid, count))

        def integrate_effects(m):
            return np.log(likelihoods @ np.exp(compute_normal_log_density(grid[:, None], m, effect_sd)))

        m = ContinuousMarginal(
            lambda x: integrate_effects(x).sum(0) + compute_normal_log_density(x, 0, 2), make_edges(0, 0.5), order
        )
        cavity_weights = m.weights / np.exp(integrate_effects(m.nodes)[0])  # the posterior of m without group 0

        def compute_first_log_density(t):
            prior = np.exp(compute_normal_log_density(t[:, None], m.nodes, effect_sd)) @ cavity_weights
            return np.log(prior) + compute_log_likelihoods(t, 1)[0]

        edges = make_edges(0, 0.5, breakpoints=make_edges(y[0], 0.5) if is_student else ())
        first = ContinuousMarginal(compute_first_log_density, edges, order)
        inverse_link = {"identity": np.positive, "logit": special.expit, "log": np.exp}[link]
        return Reference(
            {"m": m, "first": first},
            m.log_normalizer,
            prediction_mean=first.compute_expectation(inverse_link),
            prediction_cdf=first.compute_expectation(
                lambda t: stats.t.cdf(-t, 4) if is_student else np.exp(compute_glm_log_likelihood(link, 0, t))
            ),
        )

    variants = [*(["plain"] if is_student else LINK_SPELLINGS[link]), "non-centered", "counts"]
    return Problem(variants, build_spelling, compute_reference, stress, count + 1)
