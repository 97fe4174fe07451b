"""The applied models for NumPyro and PyMC. The function `define_NAME` defines the model NAME for either library.

The models are optimized in the peers' favor: discrete latent variables and beta-binomial rates are marginalized by
hand, duplicate rows are merged and weighted, each group effect is centered or non-centered to suit its data, and the
models in `DENSE_MASS_MODELS` adapt a dense mass matrix.

Each function takes a backend from time_peer.py, which provides:

    sample(name, family, *parameters, size)   Declare a latent variable.
    observe(value, family, *parameters)       Declare an observed variable. "Logit" is a Bernoulli on the logit scale.
    log_density(value, family, *parameters)   Return elementwise log densities.
    add_factor(log_densities)                 Add their sum to the joint log density.
    add_deterministic(name, value)            Record a derived value in the trace.
    xp, asarray, softplus, logsumexp, erfc    The library's array namespace and functions.
"""

import numpy as np
from applied_models import generate_network

DENSE_MASS_MODELS = {
    "zero_inflated",
    "repeated_counts",
    "hill_curve",
    "heating_threshold",
    "insurance_claims",
    "inspected_cracks",
}
ABUNDANCE_TERM_COUNT = 40  # The sum over a site's abundance starts at its largest count, and is truncated here.

# Row count that selects centered judge effects for the large crossed_ratings model.
CENTERED_JUDGES_ROW_THRESHOLD = 1000
# Clinic count that selects centered frailties for the large shared_frailty model.
CENTERED_FRAILTY_CLINIC_THRESHOLD = 30


def define_model(name, backend, data):
    globals()[f"define_{name}"](backend, data)


def deduplicate_rows(*columns):
    """Return the columns of the unique rows, followed by the multiplicity of each row."""
    rows, counts = np.unique(np.column_stack(columns), axis=0, return_counts=True)
    return *rows.T, counts


def sample_group_effects(backend, name, group_indices, mean, sd, centered):
    """Declare one normal effect per group, in the centered or the non-centered parameterization."""
    group_count = int(group_indices.max()) + 1
    if centered:
        return backend.sample(name, "Normal", mean, sd, size=group_count)
    return backend.add_deterministic(name, mean + sd * backend.sample(f"{name}_z", "Normal", 0, 1, size=group_count))


def define_insurance_claims(backend, data):
    design = np.column_stack([np.ones(len(data["age"])), data["age"], data["urban"], data["power"]])
    b = backend.sample("b", "Normal", 0, 2, size=4)
    mean = backend.xp.exp(np.log(data["years"]) + backend.xp.dot(design, b))
    backend.observe(data["claims"], "NegativeBinomial", mean, backend.sample("phi", "Gamma", 2, 0.5))


def define_zero_inflated(backend, data):
    xp = backend.xp
    children, party, camper, fish, counts = deduplicate_rows(
        data["children"], data["party"], data["camper"], data["fish"]
    )
    a = backend.sample("a", "Normal", 0, 1.5, size=2)
    b = backend.sample("b", "Normal", 0, 1.5, size=3)
    zero_log_odds = a[0] + a[1] * children
    log_rate = b[0] + b[1] * party + b[2] * camper
    log_poisson = log_rate * fish - xp.exp(log_rate)
    log_mixture = xp.where(fish == 0, xp.logaddexp(zero_log_odds, log_poisson), log_poisson)
    backend.add_factor(counts * (log_mixture - backend.softplus(zero_log_odds)))


def define_repeated_counts(backend, data):
    """Marginalize each site's abundance by a truncated sum, with the factorial terms precomputed."""
    from scipy.special import gammaln

    xp = backend.xp
    counts = np.stack([data["first"], data["second"], data["third"]])
    abundance = counts.max(0) + np.arange(float(ABUNDANCE_TERM_COUNT))[:, None]
    log_coefficients = 2 * gammaln(abundance + 1) - gammaln(abundance - counts[:, None] + 1).sum(0)
    log_rate = backend.sample("a", "Normal", 2, 1) + backend.sample("b", "Normal", 0, 1) * data["forest"]
    detection_probability = backend.sample("p", "Beta", 2, 2)
    log_miss_probability = xp.log1p(-detection_probability)
    backend.add_factor(
        backend.logsumexp(log_coefficients + abundance * (log_rate + 3 * log_miss_probability), 0)
        - xp.exp(log_rate)
        + counts.sum(0) * (xp.log(detection_probability) - log_miss_probability)
    )


def define_crossed_ratings(backend, data):
    sd_judge = backend.sample("sd_judge", "HalfNormal", 1)
    is_centered = len(data["judge"]) > CENTERED_JUDGES_ROW_THRESHOLD
    leniency = sample_group_effects(backend, "leniency", data["judge"], 0, sd_judge, centered=is_centered)
    mu = backend.sample("mu", "Normal", 5, 5)
    sd_wine = backend.sample("sd_wine", "HalfNormal", 2)
    quality = sample_group_effects(backend, "quality", data["wine"], mu, sd_wine, centered=True)
    mean = leniency[data["judge"]] + quality[data["wine"]]
    backend.observe(data["score"], "Normal", mean, backend.sample("sigma", "HalfNormal", 2))


def define_item_response(backend, data):
    correct = data["correct"].reshape(-1, 12)
    ability = backend.sample("ability", "Normal", 0, 1, size=len(correct))
    mean_difficulty = backend.sample("centre", "Normal", 0, 2)
    sd_difficulty = backend.sample("sd_difficulty", "HalfNormal", 2)
    difficulty = sample_group_effects(
        backend, "difficulty", data["item"], mean_difficulty, sd_difficulty, centered=True
    )
    discrimination = backend.sample("sharpness", "LogNormal", 0, 0.4, size=12)
    backend.observe(correct, "Logit", discrimination * (ability[:, None] - difficulty))


def define_nested_infections(backend, data):
    mu = backend.sample("mu", "Normal", 0, 2)
    b = backend.sample("b", "Normal", 0, 1)
    sd_hospital = backend.sample("sd_hospital", "HalfNormal", 1)
    hospital_effects = sample_group_effects(backend, "h", data["hospital"], mu, sd_hospital, centered=True)
    ward_means = hospital_effects[data["hospital"][::8]]
    sd_ward = backend.sample("sd_ward", "HalfNormal", 1)
    ward_effects = sample_group_effects(backend, "w", data["ward"], ward_means, sd_ward, centered=True)
    rate = backend.xp.exp(np.log(data["beds"]) + ward_effects[data["ward"]] + b * data["winter"])
    backend.observe(data["infections"], "Poisson", rate)


def define_return_rates(backend, data):
    mean = backend.sample("typical", "Beta", 1, 4)
    concentration = backend.sample("strength", "LogNormal", 3, 1.5)
    backend.observe(data["returned"], "BetaBinomial", mean * concentration, (1 - mean) * concentration, data["sold"])


def define_growth_curves(backend, data):
    """Sample each slope conditional on its intercept. Under LKJ(2, 2) the correlation is Beta(2, 2) on (-1, 1)."""
    start = backend.sample("start", "Normal", 25, 10)
    gain = backend.sample("gain", "Normal", 0, 5)
    sd = backend.sample("sd", "HalfNormal", 3, size=2)
    correlation = 2 * backend.sample("r", "Beta", 2, 2) - 1
    intercept = sample_group_effects(backend, "first", data["child"], start, sd[0], centered=True)
    slope_mean = gain + correlation * sd[1] / sd[0] * (intercept - start)
    slope_sd = sd[1] * backend.xp.sqrt(1 - correlation * correlation)
    slope = sample_group_effects(backend, "slope", data["child"], slope_mean, slope_sd, centered=True)
    mean = intercept[:, None] + slope[:, None] * np.arange(8.0)
    backend.observe(data["words"].reshape(-1, 8), "Normal", mean, backend.sample("sigma", "HalfNormal", 3))


def define_two_regressions(backend, data):
    xp = backend.xp
    weight = backend.sample("share", "Beta", 2, 2)
    base = backend.sample("base", "Normal", 0, 5, size=2)
    sigma = backend.sample("sigma", "LogNormal", 0, 0.5, size=2)
    gentle = backend.sample("gentle", "Normal", 0, 3)
    steep = backend.add_deterministic("steep", gentle + backend.sample("gap", "HalfFlat"))
    backend.add_factor(backend.log_density(steep, "Normal", 0, 3))
    gentle_log_density = backend.log_density(data["spend"], "Normal", base[0] + gentle * data["income"], sigma[0])
    steep_log_density = backend.log_density(data["spend"], "Normal", base[1] + steep * data["income"], sigma[1])
    backend.add_factor(xp.logaddexp(xp.log(weight) + gentle_log_density, xp.log1p(-weight) + steep_log_density))


def define_latent_class(backend, data):
    """Marginalize the class of each patient.

    Chains must start near the centers of the priors, because they do not mix between the label-switched modes.
    """
    xp = backend.xp
    *test_columns, counts = deduplicate_rows(*data.values())
    results = np.column_stack(test_columns).astype(float)
    prevalence = backend.sample("prevalence", "Beta", 1, 1)
    true_positive_rate = backend.sample("hit", "Beta", 8, 2, size=4)
    false_positive_rate = backend.sample("alarm", "Beta", 1, 9, size=4)
    ill_log_likelihood, healthy_log_likelihood = (
        xp.dot(results, xp.log(rate)) + xp.dot(1 - results, xp.log1p(-rate))
        for rate in (true_positive_rate, false_positive_rate)
    )
    log_mixture = xp.logaddexp(xp.log(prevalence) + ill_log_likelihood, xp.log1p(-prevalence) + healthy_log_likelihood)
    backend.add_factor(counts * log_mixture)


def define_shared_frailty(backend, data):
    xp = backend.xp
    shape = backend.sample("shape", "LogNormal", 0, 0.5)
    b = backend.sample("b", "Normal", 0, 1)
    mu = backend.sample("mu", "Normal", 2, 2)
    tau = backend.sample("tau", "HalfNormal", 1)
    is_centered = data["clinic"].max() > CENTERED_FRAILTY_CLINIC_THRESHOLD
    frailty = sample_group_effects(backend, "frailty", data["clinic"], mu, tau, centered=is_centered)
    log_cumulative_hazard = shape * (np.log(data["months"]) - frailty[data["clinic"]] - b * data["treated"])
    backend.add_factor((1 - data["alive"]) * (xp.log(shape) + log_cumulative_hazard) - xp.exp(log_cumulative_hazard))


def define_inspected_cracks(backend, data):
    a = backend.sample("a", "Normal", 3, 2)
    b = backend.sample("b", "Normal", 0, 1, size=2)
    sigma = backend.sample("sigma", "HalfNormal", 1)
    mean = a + b[0] * data["load"] + b[1] * data["coated"]
    lower, upper = ((np.log(data[column]) - mean) / (sigma * 2**0.5) for column in ("sound", "cracked"))
    sign = backend.xp.where(lower > 0, 1.0, -1.0)  # Subtracting in the nearer tail avoids cancellation.
    backend.add_factor(backend.xp.log(sign * (backend.erfc(sign * lower) - backend.erfc(sign * upper))))


def define_noisy_predictor(backend, data):
    intake_mean = backend.sample("centre", "Normal", 0, 3)
    intake_sd = backend.sample("spread", "HalfNormal", 2)
    intake = backend.sample("intake", "Normal", intake_mean, intake_sd, size=len(data["se"]))
    backend.observe(data["recalled"], "Normal", intake, data["se"])
    mean = backend.sample("a", "Normal", 0, 3) + backend.sample("b", "Normal", 0, 3) * intake
    backend.observe(data["pressure"], "Normal", mean, backend.sample("sigma", "HalfNormal", 2))


def define_hill_curve(backend, data):
    xp = backend.xp
    hill = backend.sample("hill", "LogNormal", 0, 0.5)
    ec50 = backend.sample("ec50", "LogNormal", 1, 1.5)
    exponent = hill * (xp.log(ec50) - np.log(data["dose"]))
    mean = backend.sample("bottom", "Normal", 0, 20) + backend.sample("span", "Normal", 100, 30) / (
        1 + xp.exp(exponent)
    )
    backend.observe(data["signal"], "Normal", mean, xp.sqrt(4 + (backend.sample("cv", "HalfNormal", 0.2) * mean) ** 2))


def define_pharmacokinetics(backend, data):
    """Define the one-compartment model.

    Chains must start near the centers of the priors, because a secondary mode swaps absorption and elimination.
    """
    xp = backend.xp

    def sample_subject_values(name, mean):
        sd = backend.sample(f"sd_{name}", "HalfNormal", 0.5)
        return xp.exp(sample_group_effects(backend, name, data["subject"], mean, sd, centered=True))[:, None]

    absorption = backend.sample("absorption", "LogNormal", 0.5, 0.4)
    mu_k = backend.sample("mu_k", "Normal", -2, 0.5)
    mu_v = backend.sample("mu_v", "Normal", 3, 1)
    elimination = sample_subject_values("k", mu_k)
    volume = sample_subject_values("v", mu_v)
    hours = data["hours"][:8]
    amplitude = 300 * absorption / (absorption - elimination) / volume
    concentration = (xp.exp(-elimination * hours) - xp.exp(-absorption * hours)) * amplitude
    backend.observe(
        data["measured"].reshape(-1, 8), "Normal", concentration, backend.sample("sigma", "HalfNormal", 0.5)
    )


def define_heating_threshold(backend, data):
    heating_degrees = backend.xp.maximum(backend.sample("balance", "Uniform", 5, 25) - data["temperature"], 0)
    mean = backend.sample("base", "Normal", 20, 10) + backend.sample("slope", "Normal", 0, 5) * heating_degrees
    backend.observe(data["energy"], "Normal", mean, backend.sample("sigma", "HalfNormal", 5))


def define_volatile_returns(backend, data):
    previous = np.concatenate([[0], data["change"][:-1]])
    mean = backend.sample("drift", "Normal", 0, 1) + backend.sample("phi", "Uniform", -1, 1) * previous
    variance = backend.sample("calm", "HalfNormal", 1) + backend.sample("alpha", "Uniform", 0, 1) * previous**2
    backend.observe(data["change"], "Normal", mean, backend.xp.sqrt(variance))


def define_drifting_counts(backend, data):
    step_sd = backend.sample("step", "HalfNormal", 0.3)
    log_rate = 3 + backend.sample("walk", "Flat", size=len(data["cases"]))
    backend.add_factor(backend.log_density(log_rate[0], "Normal", 3, step_sd))
    backend.add_factor(backend.log_density(log_rate[1:], "Normal", log_rate[:-1], step_sd))
    b = backend.sample("b", "Normal", 0, 1)
    backend.observe(data["cases"], "Poisson", backend.xp.exp(log_rate + b * data["holiday"]))


def define_switching_regimes(backend, data):
    """Run the forward algorithm as a pairwise tree product of 2x2 matrices, which needs no sequential scan."""
    xp = backend.xp
    onset = backend.sample("onset", "Beta", 1, 9)
    persist = backend.sample("persist", "Beta", 8, 2)
    quiet = backend.sample("quiet", "Gamma", 4, 2)
    extra = backend.sample("extra", "Gamma", 6, 1)
    calls = data["calls"]
    likelihood_ratio = xp.exp(calls * xp.log1p(extra / quiet) - extra)
    backend.add_factor(calls.sum() * xp.log(quiet) - len(calls) * quiet)

    # `elements` holds the four matrix elements in row-major order, each as a vector over time.
    # Identity matrices pad the length to a power of two.
    tree_depth = (len(calls) - 1).bit_length()
    padding_count = (1 << tree_depth) - len(calls)
    ones = np.ones(len(calls))
    elements = (1 - onset) * ones, onset * likelihood_ratio, (1 - persist) * ones, persist * likelihood_ratio
    elements = [
        xp.concatenate([element, np.full(padding_count, identity_element)])
        for element, identity_element in zip(elements, (1.0, 0.0, 0.0, 1.0))
    ]
    for _ in range(tree_depth):
        elements = [
            elements[i][::2] * elements[j][1::2] + elements[i + 1][::2] * elements[j + 2][1::2]
            for i in (0, 2)
            for j in (0, 1)
        ]
        normalizer = sum(elements)
        backend.add_factor(xp.log(normalizer))
        elements = [element / normalizer for element in elements]
    backend.add_factor(xp.log(elements[0] + elements[1]))


def define_fault_network(backend, data):
    """Keep the hidden nodes as discrete variables for Gibbs sampling, because their marginals are reported."""
    wear = backend.sample("wear", "Beta", 2, 5)
    nodes = [backend.sample(f"n{root_index}", "Bernoulli", wear) for root_index in (0, 1)]
    for node_index, (parents, table) in generate_network(3 * len(data)).items():
        name = f"n{node_index}"
        probability = backend.asarray(table)[tuple(nodes[parent] for parent in parents)]
        if name in data:
            backend.observe(data[name], "Bernoulli", probability)
            nodes.append(data[name])
        else:
            nodes.append(backend.sample(name, "Bernoulli", probability))
