"""Generators of problems with a few latent variables, and of improper ones.

Each takes a random generator. Its numeric literals are the ranges of its draws, and a seed identifies a problem, so
changing the order or the number of draws changes the benchmark.
"""

import itertools

import numpy as np
from scipy import special, stats

from .problem import Problem, Reference, Spelling, choose_option, draw_log_uniform
from .references import BivariatePosterior, ContinuousMarginal, DiscreteMarginal, make_edges

# Maps the start of a call in the notation to the standard form of that location-scale family.
LOCATION_FAMILIES = {
    "Normal(": stats.norm(),
    "StudentT(4, ": stats.t(4),
    "Logistic(": stats.logistic(),
    "Gumbel(": stats.gumbel_r(),
    "Cauchy(": stats.cauchy(),
    "Laplace(": stats.laplace(),
}


def compute_log_density(family, x, location, scale):
    z = (x - location) / scale
    # SciPy takes the logarithm of the Laplace density, which underflows in the tails.
    return (-np.abs(z) - np.log(2) if family == "Laplace(" else LOCATION_FAMILIES[family].logpdf(z)) - np.log(scale)


def make_rows(columns, counts, variant):
    """Return the data and the `counts` option: with frequency weights for the variant "counts", or else repeated."""
    if variant == "counts":
        return columns | {"weight": counts}, "weight"
    return {name: np.repeat(values, counts, axis=0) for name, values in columns.items()}, None


def generate_location(rng):
    """Generate one location under any pair of families, possibly with a bound or a flat prior."""
    family, prior = choose_option(rng, *LOCATION_FAMILIES), choose_option(rng, *LOCATION_FAMILIES, None)
    stress = choose_option(rng, "none", "outlier", "prior conflict", "vague prior")
    prior_scale = draw_log_uniform(rng, 1e3, 1e5) if stress == "vague prior" else draw_log_uniform(rng, 0.3, 10)
    center = prior_scale * rng.uniform(5, 25) if stress == "prior conflict" else rng.normal()
    y = (center + LOCATION_FAMILIES[family].rvs(rng.integers(5, 15), random_state=rng)).round(2)
    counts = rng.integers(1, 4, len(y))
    if stress == "outlier":
        y[0], counts[0] = y[0] + draw_log_uniform(rng, 10, 1000), 1
    lower = round(center + rng.normal(), 2) if prior and stress == "none" and rng.random() < 0.7 else -np.inf
    threshold = round(float(np.median(y)) + rng.normal(), 2)

    def build_spelling(variant, unit):
        prior_text = f"{prior}0, {prior_scale * unit})" if prior else "Flat()"
        if np.isfinite(lower) and variant == "require":
            prior_text += f"; require m > {lower * unit}"
        elif np.isfinite(lower):
            prior_text = f"Truncated({prior_text}, lower={lower * unit})"
        likelihood = f"y = m + {unit} * {family}0, 1)" if variant == "noise" else f"y ~ {family}m, {unit})"
        data, weights = make_rows({"y": y * unit}, counts, variant)
        scales, log_jacobian = {"m": unit, "y": unit}, counts.sum() * np.log(unit)
        return Spelling(f"m ~ {prior_text}; {likelihood}", data, {"m": "m"}, scales, log_jacobian, counts=weights)

    def compute_log_joint(m):
        log_likelihood = compute_log_density(family, y, m[:, None], 1) @ counts
        if not prior:
            return log_likelihood
        log_mass = LOCATION_FAMILIES[prior].logsf(lower / prior_scale)
        return log_likelihood + compute_log_density(prior, m, 0, prior_scale) - log_mass

    def compute_reference(order):
        breakpoints = np.r_[y, y - 1, y + 1, make_edges(0, prior_scale)]
        m = ContinuousMarginal(compute_log_joint, make_edges(np.median(y), 0.25, lower, np.inf, breakpoints), order)
        noise = LOCATION_FAMILIES[family]
        return Reference(
            {"m": m},
            m.log_normalizer if prior else None,
            {"m": m.mode()},
            None if family == "Cauchy(" else m.mean() + noise.mean(),
            m.compute_expectation(lambda x: noise.cdf(threshold - x), threshold),
        )

    variants = ["plain", "counts", "noise", *["require"] * (2 * int(np.isfinite(lower)))]
    return Problem(variants, build_spelling, compute_reference, stress, 1, threshold)


def generate_location_scale(rng):
    """Generate an unknown location and scale."""
    family = choose_option(rng, "Normal(", "StudentT(4, ", "Logistic(", "Gumbel(")
    stress = choose_option(rng, "none", "outlier", "prior conflict", "flat prior")
    y = (rng.normal() + LOCATION_FAMILIES[family].rvs(rng.integers(8, 14), random_state=rng)).round(3)
    counts = rng.integers(1, 3, len(y))
    if stress == "outlier":
        y[0], counts[0] = y[0] + draw_log_uniform(rng, 10, 100), 1
    scale_median = 0.05 if stress == "prior conflict" else 1.0
    is_flat, threshold = stress == "flat prior", round(rng.normal(), 2)

    def build_spelling(variant, unit):
        text = f"m ~ Normal(0, {10 * unit}); s ~ LogNormal(median={scale_median * unit}, sigma=0.5); "
        text = "m ~ Flat(); s ~ HalfFlat(); " if is_flat else text
        text += f"y = m + s * {family}0, 1)" if variant == "noise" else f"y ~ {family}m, s)"
        data, weights = make_rows({"y": y * unit}, counts, variant)
        scales = dict.fromkeys("msy", unit)
        return Spelling(text, data, {"m": "m", "s": "s"}, scales, counts.sum() * np.log(unit), counts=weights)

    def compute_log_joint(m, s):
        log_likelihood = compute_log_density(family, y, m[..., None], s[..., None]) @ counts
        log_prior = stats.norm.logpdf(m, 0, 10) + stats.lognorm.logpdf(s, 0.5, scale=scale_median)
        return log_likelihood if is_flat else log_likelihood + log_prior

    def compute_reference(order):
        joint = BivariatePosterior(compute_log_joint, [np.median(y), 0.0], order, is_second_positive=True)
        (m, s), noise = joint.marginals, LOCATION_FAMILIES[family]
        return Reference(
            {"m": m, "s": s},
            None if is_flat else m.log_normalizer,
            dict(zip("ms", joint.mode)),
            m.mean() + s.mean() * noise.mean(),
            joint.compute_expectation(lambda m, s: noise.cdf((threshold - m) / s)),
        )

    return Problem(["plain", "counts", "noise"], build_spelling, compute_reference, stress, 2, threshold)


# The equivalent likelihoods of each generalized linear model, in terms of its linear predictor `eta`.
LINK_SPELLINGS = {
    "logit": {
        "plain": "Bernoulli(logit=eta)",
        "logistic": "Bernoulli(logistic(eta))",
        "reciprocal": "Bernoulli(1 / (1 + exp(-eta)))",
        "odds": "Bernoulli(exp(eta) / (1 + exp(eta)))",
        "tanh": "Bernoulli((1 + tanh(eta / 2)) / 2)",
    },
    "cloglog": {"plain": "Bernoulli(-expm1(-exp(eta)))", "complement": "Bernoulli(1 - exp(-exp(eta)))"},
    "log": {"plain": "Poisson(exp(eta))", "product": "Poisson(exp(eta / 2)^2)", "quotient": "Poisson(1 / exp(-eta))"},
}
INVERSE_LINKS = {"logit": special.expit, "cloglog": lambda eta: -np.expm1(-np.exp(eta)), "log": np.exp}


def compute_glm_log_likelihood(link, y, eta):
    if link == "logit":
        return special.log_expit((2 * y - 1) * eta)
    if link == "cloglog":
        return np.where(y == 1, np.log(-np.expm1(-np.exp(eta))), -np.exp(eta))
    return y * eta - np.exp(eta) - special.gammaln(y + 1)


def generate_glm(rng):
    """Generate a regression of binary outcomes or counts on one predictor, whose unit varies."""
    link = choose_option(rng, "logit", "logit", "cloglog", "log")
    stress = choose_option(rng, "none", "outlier", "prior conflict")
    x = rng.normal(size=rng.integers(8, 16)).round(2)
    counts = rng.integers(1, choose_option(rng, 4, 30, 300), len(x))
    means = INVERSE_LINKS[link](rng.normal(0, 0.5) + rng.uniform(0.5, 1.5) * x)
    y = rng.poisson(means) if link == "log" else rng.binomial(1, means)
    if stress == "outlier":
        x[0], y[0], counts[0] = draw_log_uniform(rng, 5, 60 if link == "logit" else 10), 0, 1
    prior_mean, prior_sd = (-3, 0.3) if stress == "prior conflict" else (0, 2.5)
    new_x = round(rng.normal(0, 0.5), 2)

    def build_spelling(variant, unit):
        a, b = ("c[0]", "c[1]") if variant == "vector" else "ab"
        if variant == "vector":
            text = f"c[2] ~ Normal([0, {prior_mean / unit}], [2.5, {prior_sd / unit}]); eta = X @ c; "
            columns, new_row = {"X": np.c_[np.ones(len(x)), x * unit]}, {"X": [[1, new_x * unit]]}
        else:
            text = f"a ~ Normal(0, 2.5); b ~ Normal({prior_mean / unit}, {prior_sd / unit}); eta = a + b * x; "
            columns, new_row = {"x": x * unit}, {"x": [new_x * unit]}
        text += f"y ~ {LINK_SPELLINGS[link].get(variant, LINK_SPELLINGS[link]['plain'])}"
        data, weights = make_rows(columns | {"y": y}, counts, variant)
        return Spelling(text, data, {"a": a, "b": b}, {"b": 1 / unit}, new_row=new_row, counts=weights)

    def compute_log_joint(a, b):
        log_likelihood = compute_glm_log_likelihood(link, y, a[..., None] + b[..., None] * x) @ counts
        return log_likelihood + stats.norm.logpdf(a, 0, 2.5) + stats.norm.logpdf(b, prior_mean, prior_sd)

    def compute_reference(order):
        joint = BivariatePosterior(compute_log_joint, [0.0, 0.0], order)
        return Reference(
            dict(zip("ab", joint.marginals)),
            joint.marginals[0].log_normalizer,
            dict(zip("ab", joint.mode)),
            joint.compute_expectation(lambda a, b: INVERSE_LINKS[link](a + b * new_x)),
            joint.compute_expectation(lambda a, b: np.exp(compute_glm_log_likelihood(link, 0, a + b * new_x))),
        )

    return Problem([*LINK_SPELLINGS[link], "vector", "counts"], build_spelling, compute_reference, stress, 2)


def generate_ordered_rates(rng):
    """Generate two proportions whose prior is uniform on a < b."""
    stress = choose_option(rng, "none", "prior conflict")
    n = int(draw_log_uniform(rng, 10, 300))
    rates = np.sort(rng.uniform(0.2, 0.8, 2))
    k, y = np.clip(rng.binomial(n, rates[::-1] if stress == "prior conflict" else rates), 1, n - 1).tolist()
    priors = {
        "require": "a ~ Uniform(0, 1); b ~ Uniform(0, 1); require a < b",
        "lower given upper": "b ~ Beta(2, 1); a ~ Uniform(0, b)",
        "upper given lower": "a ~ Beta(1, 2); b ~ Uniform(a, 1)",
        "vector": "p[2] ~ Beta(1, 1); require p[0] < p[1]",
    }

    def build_spelling(variant, unit):
        a, b = ("p[0]", "p[1]") if variant == "vector" else "ab"
        text = f"{priors[variant]}; k ~ Binomial({n}, {a}); y ~ Binomial({n}, {b})"
        return Spelling(text, {"k": k, "y": y}, {"a": a, "b": b})

    def compute_reference(order):
        a_posterior, b_posterior = stats.beta(k + 1, n - k + 1), stats.beta(y + 1, n - y + 1)
        edges = np.linspace(0, 1, 21)
        a = ContinuousMarginal(lambda x: a_posterior.logpdf(x) + b_posterior.logsf(x), edges, order)
        b = ContinuousMarginal(lambda x: b_posterior.logpdf(x) + a_posterior.logcdf(x), edges, order)
        return Reference(
            {"a": a, "b": b},
            a.log_normalizer + np.log(2 / (n + 1) ** 2),
            {"a": k / n, "b": y / n} if k < y else {},
            n * b.mean(),
            b.compute_expectation(lambda x: stats.binom.cdf(y, n, x)),
        )

    return Problem(list(priors), build_spelling, compute_reference, stress, 2, y)


def generate_dice(rng):
    """Generate dice whose sum is observed with noise."""
    die_count, side_count = int(rng.integers(2, 7)), int(rng.integers(3, 8))
    noise_sd = draw_log_uniform(rng, 1.5, 10)
    y = round(rng.integers(1, side_count + 1, die_count).sum() + rng.normal(0, noise_sd), 2)

    def build_spelling(variant, unit):
        prior = f"DiscreteUniform(1, {side_count})"
        if variant == "names":
            names = [f"d{index}" for index in range(die_count)]
            text, total = "; ".join(f"{name} ~ {prior}" for name in names), " + ".join(names)
            maximum = "".join(f"max({name}, " for name in names[:-1]) + names[-1] + ")" * (die_count - 1)
        else:
            names, text, total, maximum = ["d[0]", "d[1]"], f"d[{die_count}] ~ {prior}", "sum(d)", "max(d)"
        text += f"; y ~ Normal({unit} * ({total}), {noise_sd * unit})"
        expressions = {"first": names[0], "second": names[1], "total": total, "maximum": maximum}
        return Spelling(text, {"y": y * unit}, expressions, {"y": unit}, np.log(unit))

    def compute_reference(order):
        dice = np.array(list(itertools.product(range(1, side_count + 1), repeat=die_count)))
        totals = dice.sum(1)
        likelihoods = stats.norm.pdf(y, totals, noise_sd)
        outcomes = {"first": dice[:, 0], "total": totals, "maximum": dice.max(1)}
        marginals = {key: DiscreteMarginal(values, likelihoods) for key, values in outcomes.items()}
        return Reference(
            marginals,
            np.log(likelihoods.mean()),
            prediction_mean=marginals["total"].mean(),
            prediction_cdf=marginals["total"].compute_expectation(lambda total: stats.norm.cdf(y, total, noise_sd)),
            condition_probability=np.average(dice[:, 0] > dice[:, 1], weights=likelihoods),
        )

    return Problem(["vector", "names"], build_spelling, compute_reference, "none", die_count, y, "{first} > {second}")


def generate_improper(rng):
    """Generate a posterior whose integral diverges. In each model, U stands for the unit."""
    row_count = choose_option(rng, 3, 8, 20, 100)
    x, y = rng.normal(size=(2, row_count)).round(2)
    x[x == 0] = 0.01
    groups, zeros = np.arange(row_count), np.zeros(row_count)
    family = choose_option(rng, *LOCATION_FAMILIES)
    link = choose_option(rng, *LINK_SPELLINGS["logit"].values())
    effects = "m ~ Normal(0, 5 * U); t[g] ~ Normal(m, s); y ~ Normal(t[g], U)"
    # Each entry has the model, the columns that have the unit, and the other columns.
    models = {
        "flat log scale": (f"v ~ Flat(); s = exp(v); {effects}", {"y": 2 * y}, {"g": groups}),
        "two groups": (f"s ~ HalfFlat(); {effects}".replace("Normal(0, 5 * U)", "Flat()"), {"y": y[:2]}, {"g": [0, 1]}),
        "separation": (f"m ~ Flat(); eta = m * x; y ~ {link}", {"x": x}, {"y": 1 * (x > 0)}),
        "one outcome": (
            f"m ~ Flat(); t[g] ~ Normal(m, 1); eta = t[g]; y ~ {link}",
            {},
            {"y": zeros, "g": groups},
        ),
        "zero counts": ("m ~ Flat(); y ~ Poisson(U * exp(m))", {}, {"y": zeros}),
        "ridge": (f"m ~ Flat(); b ~ Flat(); y ~ {family}m + b, U)", {"y": y}, {}),
        "product": ("m ~ Flat(); b ~ Flat(); y ~ Normal(m * b, U)", {"y": y + 3}, {}),
        "two rows": (f"m ~ Flat(); s ~ HalfFlat(); y ~ {family}m, s)", {"y": y[0] + np.arange(2)}, {}),
        "saturation": ("m ~ HalfFlat(); y ~ Normal(x / (m + x), 0.5)", {"x": abs(x)}, {"y": 0.5 + y / 2}),
        "contamination": ("m ~ Flat(); y ~ Mixture([0.9, 0.1], [Normal(m, U), Normal(0, 10 * U)])", {"y": y[:8]}, {}),
    }
    stress = choose_option(rng, *models)

    def build_spelling(variant, unit):
        text, scaled_columns, other_columns = models[stress]
        data = {name: values * unit for name, values in scaled_columns.items()} | other_columns
        return Spelling(text.replace("U", str(unit)), data, {"m": "m"})

    return Problem(["plain"], build_spelling, None, stress)
