"""Twenty applied models, each with simulated data at a small and a large size.

The list was fixed before any model was timed. Simulation uses `RandomState`, whose streams are the same in every NumPy
release, so the peers' environment simulates the same values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from textwrap import dedent

import numpy as np

SIZE_NAMES = ("small", "large")


@dataclass(frozen=True)
class AppliedModel:
    """A benchmark model and its data simulator. Each simulator's second parameter is the size."""

    name: str
    source: str | Callable[[int], str]  # the model text, or a function from the size to the text
    simulator: Callable[[np.random.RandomState, int], dict]
    sizes: dict[str, int]
    parameters: list[str]  # the latent variables whose means and sds are timed and compared
    outcome: str  # the variable that is passed to `predict`

    def get_text(self, size):
        return self.source(size) if callable(self.source) else dedent(self.source).strip()

    def simulate_data(self, size):
        return self.simulator(np.random.RandomState(sum(self.name.encode())), size)


MODELS: dict[str, AppliedModel] = {}


def register_model(source, sizes, parameters, outcome):
    """Return a decorator that registers a function `simulate_NAME` as the model NAME.

    `sizes` is the pair (small, large), and `parameters` is a space-separated list of names.
    """

    def register_simulator(simulator):
        name = simulator.__name__.removeprefix("simulate_")
        MODELS[name] = AppliedModel(name, source, simulator, dict(zip(SIZE_NAMES, sizes)), parameters.split(), outcome)
        return simulator

    return register_simulator


def logistic(x):
    return 1 / (1 + np.exp(-x))


# Count regressions


@register_model(
    """
    b[4] ~ Normal(0, 2)
    phi ~ Gamma(2, 0.5)
    claims ~ NegativeBinomial(years * exp(b[0] + b[1] * age + b[2] * urban + b[3] * power), phi)
    """,
    sizes=(200, 3000),
    parameters="b[0] b[1] b[2] b[3] phi",
    outcome="claims",
)
def simulate_insurance_claims(rng, policy_count):
    """Simulate overdispersed claim counts with an exposure."""
    age = rng.normal(size=policy_count)
    power = rng.normal(size=policy_count)
    urban = rng.randint(2, size=policy_count)
    years = rng.uniform(0.5, 6, policy_count)
    mean = years * np.exp(-0.7 - 0.3 * age + 0.4 * urban + 0.2 * power)
    return {"age": age, "power": power, "urban": urban, "years": years, "claims": rng.poisson(rng.gamma(2, mean / 2))}


@register_model(
    """
    a[2] ~ Normal(0, 1.5)
    b[3] ~ Normal(0, 1.5)
    idle = logistic(a[0] + a[1] * children)
    fish ~ Mixture([idle, 1 - idle], [0, Poisson(exp(b[0] + b[1] * party + b[2] * camper))])
    """,
    sizes=(250, 4000),
    parameters="a[0] a[1] b[0] b[1] b[2]",
    outcome="fish",
)
def simulate_zero_inflated(rng, party_count):
    """Simulate zero-inflated fish catches. The predictors take few values, so there are duplicate rows."""
    children = rng.randint(3, size=party_count)
    party = rng.randint(4, size=party_count) - 1.5
    camper = rng.randint(2, size=party_count)
    has_fished = rng.uniform(size=party_count) > logistic(-1 + 0.9 * children)
    fish = has_fished * rng.poisson(np.exp(0.6 + 0.4 * party + 0.5 * camper))
    return {"children": children, "party": party, "camper": camper, "fish": fish}


@register_model(
    """
    a ~ Normal(2, 1)
    b ~ Normal(0, 1)
    p ~ Beta(2, 2)
    birds[row] ~ Poisson(exp(a + b * forest))
    first ~ Binomial(birds, p)
    second ~ Binomial(birds, p)
    third ~ Binomial(birds, p)
    """,
    sizes=(40, 200),
    parameters="a b p",
    outcome="first",
)
def simulate_repeated_counts(rng, site_count):
    """Simulate an N-mixture model: three imperfect counts of a latent number of birds at each site."""
    forest = rng.uniform(-1, 1, site_count)
    birds = rng.poisson(np.exp(1.5 + 0.6 * forest))
    return {"forest": forest} | {visit: rng.binomial(birds, 0.6) for visit in ("first", "second", "third")}


# Crossed and nested groups


@register_model(
    """
    mu ~ Normal(5, 5)
    sd_judge ~ HalfNormal(1)
    sd_wine ~ HalfNormal(2)
    sigma ~ HalfNormal(2)
    leniency[judge] ~ Normal(0, sd_judge)
    quality[wine] ~ Normal(0, sd_wine)
    score ~ Normal(mu + leniency[judge] + quality[wine], sigma)
    """,
    sizes=(200, 3000),
    parameters="mu sd_judge sd_wine sigma",
    outcome="score",
)
def simulate_crossed_ratings(rng, score_count):
    """Simulate about ten scores per wine, with crossed judge and wine effects."""
    judge_count = round(0.7 * score_count**0.5)
    wine_count = score_count // 10
    judge = rng.permutation(score_count) % judge_count
    wine = np.arange(score_count) % wine_count
    score = (
        6
        + rng.normal(0, 0.5, judge_count)[judge]
        + rng.normal(0, 1, wine_count)[wine]
        + rng.normal(0, 0.9, score_count)
    )
    return {"judge": judge, "wine": wine, "score": score}


@register_model(
    """
    sd_difficulty ~ HalfNormal(2)
    centre ~ Normal(0, 2)
    ability[pupil] ~ Normal(0, 1)
    difficulty[item] ~ Normal(centre, sd_difficulty)
    sharpness[item] ~ LogNormal(0, 0.4)
    correct ~ Bernoulli(logistic(sharpness[item] * (ability[pupil] - difficulty[item])))
    """,
    sizes=(40, 200),
    parameters="centre sd_difficulty difficulty[0] sharpness[0] ability[0]",
    outcome="correct",
)
def simulate_item_response(rng, pupil_count):
    """Simulate the two-parameter logistic item response model, with twelve items."""
    pupil, item = np.divmod(np.arange(12 * pupil_count), 12)
    log_odds = rng.lognormal(0, 0.3, 12)[item] * (rng.normal(size=pupil_count)[pupil] - rng.normal(0.2, 1, 12)[item])
    return {"pupil": pupil, "item": item, "correct": rng.binomial(1, logistic(log_odds))}


@register_model(
    """
    mu ~ Normal(0, 2)
    b ~ Normal(0, 1)
    sd_hospital ~ HalfNormal(1)
    sd_ward ~ HalfNormal(1)
    h[hospital] ~ Normal(mu, sd_hospital)
    w[ward] ~ Normal(h[hospital], sd_ward)
    infections ~ Poisson(beds * exp(w[ward] + b * winter))
    """,
    sizes=(8, 60),
    parameters="mu b sd_hospital sd_ward",
    outcome="infections",
)
def simulate_nested_infections(rng, hospital_count):
    """Simulate eight quarterly counts in each of five wards per hospital."""
    ward, quarter = np.divmod(np.arange(40 * hospital_count), 8)
    ward_log_rate = np.repeat(rng.normal(-2, 0.5, hospital_count), 5) + rng.normal(0, 0.35, 5 * hospital_count)
    beds = rng.randint(10, 40, 5 * hospital_count)[ward]
    winter = (quarter % 4 == 0).astype(int)
    infections = rng.poisson(beds * np.exp(ward_log_rate[ward] + 0.3 * winter))
    return {"hospital": ward // 5, "ward": ward, "beds": beds, "winter": winter, "infections": infections}


@register_model(
    """
    typical ~ Beta(1, 4)
    strength ~ LogNormal(3, 1.5)
    rate[shop] ~ Beta(typical * strength, (1 - typical) * strength)
    returned ~ Binomial(sold, rate[shop])
    """,
    sizes=(40, 1500),
    parameters="typical strength",
    outcome="returned",
)
def simulate_return_rates(rng, shop_count):
    """Simulate a hierarchical beta-binomial model."""
    sold = rng.randint(10, 200, shop_count)
    return {"shop": np.arange(shop_count), "sold": sold, "returned": rng.binomial(sold, rng.beta(3, 22, shop_count))}


# Varying slopes


@register_model(
    """
    start ~ Normal(25, 10)
    gain ~ Normal(0, 5)
    sd[2] ~ HalfNormal(3)
    R ~ LKJ(2, 2)
    sigma ~ HalfNormal(3)
    u[child, 2] ~ MultivariateNormal([start, gain], sd=sd, corr=R)
    words ~ Normal(u[child, 0] + u[child, 1] * month, sigma)
    """,
    sizes=(20, 250),
    parameters="start gain sd[0] sd[1] sigma",
    outcome="words",
)
def simulate_growth_curves(rng, child_count):
    """Simulate eight visits per child, with correlated varying intercepts and slopes."""
    child, month = np.divmod(np.arange(8 * child_count), 8)
    z_scores = rng.normal(size=(2, child_count))
    start = 25 + 3 * z_scores[0]
    gain = 1.5 + 0.7 * (0.4 * z_scores[0] + 0.92 * z_scores[1])
    return {
        "child": child,
        "month": month,
        "words": start[child] + gain[child] * month + rng.normal(0, 2, 8 * child_count),
    }


# Mixtures


@register_model(
    """
    share ~ Beta(2, 2)
    base[2] ~ Normal(0, 5)
    gentle ~ Normal(0, 3)
    steep ~ Normal(0, 3)
    sigma[2] ~ LogNormal(0, 0.5)
    require gentle < steep
    spend ~ Mixture([share, 1 - share],
                    [Normal(base[0] + gentle * income, sigma[0]), Normal(base[1] + steep * income, sigma[1])])
    """,
    sizes=(150, 2000),
    parameters="share base[0] base[1] gentle steep sigma[0] sigma[1]",
    outcome="spend",
)
def simulate_two_regressions(rng, customer_count):
    """Simulate a mixture of two linear regressions, with unobserved component labels."""
    income = rng.normal(size=customer_count)
    is_gentle = rng.uniform(size=customer_count) < 0.4
    spend = np.where(
        is_gentle,
        1 + 0.3 * income + rng.normal(0, 0.6, customer_count),
        2.5 + 2 * income + rng.normal(0, 0.9, customer_count),
    )
    return {"income": income, "spend": spend}


@register_model(
    """
    prevalence ~ Beta(1, 1)
    hit[4] ~ Beta(8, 2)
    alarm[4] ~ Beta(1, 9)
    ill[row] ~ Bernoulli(prevalence)
    test0 ~ Bernoulli(where(ill, hit[0], alarm[0]))
    test1 ~ Bernoulli(where(ill, hit[1], alarm[1]))
    test2 ~ Bernoulli(where(ill, hit[2], alarm[2]))
    test3 ~ Bernoulli(where(ill, hit[3], alarm[3]))
    """,
    sizes=(200, 10_000),
    parameters="prevalence hit[0] hit[3] alarm[0] alarm[3]",
    outcome="test0",
)
def simulate_latent_class(rng, patient_count):
    """Simulate four diagnostic tests per patient, with no gold standard."""
    is_ill = rng.uniform(size=patient_count) < 0.3
    positive_rates = [(0.9, 0.1), (0.8, 0.05), (0.7, 0.03), (0.85, 0.15)]
    return {f"test{index}": rng.binomial(1, np.where(is_ill, *rates)) for index, rates in enumerate(positive_rates)}


# Survival


@register_model(
    """
    shape ~ LogNormal(0, 0.5)
    mu ~ Normal(2, 2)
    b ~ Normal(0, 1)
    tau ~ HalfNormal(1)
    frailty[clinic] ~ Normal(mu, tau)
    months ~ Censored(Weibull(shape, exp(frailty[clinic] + b * treated)), right=alive)
    """,
    sizes=(10, 100),
    parameters="shape mu b tau",
    outcome="months",
)
def simulate_shared_frailty(rng, clinic_count):
    """Simulate the survival times of twenty patients per clinic, with right censoring."""
    clinic = np.arange(20 * clinic_count) // 20
    treated = rng.randint(2, size=20 * clinic_count)
    lifetime = np.exp(rng.normal(2.3, 0.4, clinic_count)[clinic] + 0.5 * treated) * rng.weibull(1.4, 20 * clinic_count)
    follow_up = rng.uniform(5, 30, 20 * clinic_count)
    return {
        "clinic": clinic,
        "treated": treated,
        "months": np.minimum(lifetime, follow_up),
        "alive": (lifetime > follow_up).astype(int),
    }


@register_model(
    """
    a ~ Normal(3, 2)
    b[2] ~ Normal(0, 1)
    sigma ~ HalfNormal(1)
    sound ~ Censored(LogNormal(a + b[0] * load + b[1] * coated, sigma), until=cracked)
    """,
    sizes=(120, 2000),
    parameters="a b[0] b[1] sigma",
    outcome="sound",
)
def simulate_inspected_cracks(rng, component_count):
    """Simulate interval-censored failure times, with inspections six weeks apart."""
    load = rng.normal(size=component_count)
    coated = rng.randint(2, size=component_count)
    passed_inspections = np.floor(rng.lognormal(3 - 0.4 * load + 0.3 * coated, 0.5) / 6)
    return {
        "load": load,
        "coated": coated,
        "sound": np.maximum(6 * passed_inspections, 0.1),
        "cracked": 6 * passed_inspections + 6,
    }


# Measurement error


@register_model(
    """
    centre ~ Normal(0, 3)
    spread ~ HalfNormal(2)
    a ~ Normal(0, 3)
    b ~ Normal(0, 3)
    sigma ~ HalfNormal(2)
    intake[row] ~ Normal(centre, spread)
    recalled ~ Normal(intake, se)
    pressure ~ Normal(a + b * intake, sigma)
    """,
    sizes=(60, 1000),
    parameters="centre spread a b sigma",
    outcome="pressure",
)
def simulate_noisy_predictor(rng, person_count):
    """Simulate a regression whose predictor is measured with a known standard error."""
    intake = rng.normal(0.5, 1, person_count)
    se = rng.uniform(0.2, 0.6, person_count)
    return {"se": se, "recalled": rng.normal(intake, se), "pressure": rng.normal(1 + 0.8 * intake, 0.8)}


# Nonlinear curves


@register_model(
    """
    bottom ~ Normal(0, 20)
    span ~ Normal(100, 30)
    ec50 ~ LogNormal(1, 1.5)
    hill ~ LogNormal(0, 0.5)
    cv ~ HalfNormal(0.2)
    level = bottom + span / (1 + (ec50 / dose)^hill)
    signal ~ Normal(level, sqrt(4 + (cv * level)^2))
    """,
    sizes=(40, 1500),
    parameters="bottom span ec50 hill cv",
    outcome="signal",
)
def simulate_hill_curve(rng, well_count):
    """Simulate a sigmoid dose response whose noise grows with the signal."""
    dose = np.exp(rng.uniform(-2.5, 4.5, well_count))
    mean = 8 + 90 / (1 + (3 / dose) ** 1.3)
    return {"dose": dose, "signal": rng.normal(mean, np.sqrt(4 + (0.08 * mean) ** 2))}


@register_model(
    """
    absorption ~ LogNormal(0.5, 0.4)
    mu_k ~ Normal(-2, 0.5)
    mu_v ~ Normal(3, 1)
    sd_k ~ HalfNormal(0.5)
    sd_v ~ HalfNormal(0.5)
    sigma ~ HalfNormal(0.5)
    k[subject] ~ LogNormal(mu_k, sd_k)
    volume[subject] ~ LogNormal(mu_v, sd_v)
    curve = (exp(-k[subject] * hours) - exp(-absorption * hours)) * absorption / (absorption - k[subject])
    measured ~ Normal(300 * curve / volume[subject], sigma)
    """,
    sizes=(12, 80),
    parameters="absorption mu_k mu_v sd_k sd_v sigma",
    outcome="measured",
)
def simulate_pharmacokinetics(rng, subject_count):
    """Simulate a one-compartment model after an oral dose, with eight blood samples per subject."""
    subject = np.arange(8 * subject_count) // 8
    hours = np.tile([0.25, 0.5, 1, 2, 4, 8, 12, 24], subject_count)
    elimination = rng.lognormal(-2.3, 0.3, subject_count)[subject]
    volume = rng.lognormal(3.4, 0.2, subject_count)[subject]
    curve = (np.exp(-elimination * hours) - np.exp(-1.5 * hours)) * 1.5 / (1.5 - elimination)
    return {"subject": subject, "hours": hours, "measured": rng.normal(300 * curve / volume, 0.4)}


@register_model(
    """
    base ~ Normal(20, 10)
    slope ~ Normal(0, 5)
    balance ~ Uniform(5, 25)
    sigma ~ HalfNormal(5)
    energy ~ Normal(base + slope * max(balance - temperature, 0), sigma)
    """,
    sizes=(60, 2000),
    parameters="base slope balance sigma",
    outcome="energy",
)
def simulate_heating_threshold(rng, day_count):
    """Simulate a piecewise linear regression: energy use rises below a threshold temperature."""
    temperature = rng.uniform(-5, 30, day_count)
    return {"temperature": temperature, "energy": rng.normal(18 + 1.6 * np.maximum(15.5 - temperature, 0), 3)}


# Time series


@register_model(
    """
    drift ~ Normal(0, 1)
    phi ~ Uniform(-1, 1)
    calm ~ HalfNormal(1)
    alpha ~ Uniform(0, 1)
    change ~ Normal(drift + phi * prev(change, 0), sqrt(calm + alpha * prev(change, 0)^2))
    """,
    sizes=(200, 4000),
    parameters="drift phi calm alpha",
    outcome="change",
)
def simulate_volatile_returns(rng, step_count):
    """Simulate an AR(1) series with ARCH(1) variance."""
    change = [0.0]
    for shock in rng.normal(size=step_count):
        change.append(0.05 + 0.2 * change[-1] + shock * (0.5 + 0.35 * change[-1] ** 2) ** 0.5)
    return {"change": np.array(change[1:])}


@register_model(
    """
    step ~ HalfNormal(0.3)
    b ~ Normal(0, 1)
    level[row] ~ Normal(prev(level, 3), step)
    cases ~ Poisson(exp(level + b * holiday))
    """,
    sizes=(52, 400),
    parameters="step b",
    outcome="cases",
)
def simulate_drifting_counts(rng, week_count):
    """Simulate weekly counts whose log rate is a random walk."""
    holiday = (rng.uniform(size=week_count) < 0.15).astype(int)
    log_rate = 3 + np.cumsum(rng.normal(0, min(0.12, 1.5 / week_count**0.5), week_count))
    return {"holiday": holiday, "cases": rng.poisson(np.exp(log_rate - 0.4 * holiday))}


@register_model(
    """
    onset ~ Beta(1, 9)
    persist ~ Beta(8, 2)
    quiet ~ Gamma(4, 2)
    extra ~ Gamma(6, 1)
    storm[row] ~ Bernoulli([onset, persist][prev(storm, 0)])
    calls ~ Poisson(quiet + extra * storm)
    """,
    sizes=(120, 800),
    parameters="onset persist quiet extra",
    outcome="calls",
)
def simulate_switching_regimes(rng, day_count):
    """Simulate daily Poisson counts from a two-state hidden Markov model."""
    storm = [0]
    for uniform in rng.uniform(size=day_count):
        storm.append(int(uniform < (0.08, 0.8)[storm[-1]]))
    return {"calls": rng.poisson(2 + 6 * np.array(storm[1:]))}


# A Bayesian network


def generate_network(node_count):
    """Return the parents and the conditional probability table of each node after the two roots, by node index.

    A node has two or three parents among the seven nodes before it.
    """
    rng = np.random.RandomState(node_count)
    network = {}
    for node_index in range(2, node_count):
        candidates = np.arange(max(0, node_index - 7), node_index)
        parents = rng.choice(candidates, min(node_index, rng.randint(2, 4)), replace=False)
        network[node_index] = sorted(parents.tolist()), rng.uniform(0.05, 0.95, (2,) * len(parents)).round(2)
    return network


def generate_network_text(node_count):
    lines = ["wear ~ Beta(2, 5)", "n0 ~ Bernoulli(wear)", "n1 ~ Bernoulli(wear)"]
    for node_index, (parents, table) in generate_network(node_count).items():
        subscripts = "".join(f"[n{parent}]" for parent in parents)
        lines.append(f"n{node_index} ~ Bernoulli({table.tolist()}{subscripts})")
    return "\n".join(lines)


@register_model(generate_network_text, sizes=(30, 60), parameters="wear n0 n1 n7 n16 n28", outcome="n29")
def simulate_fault_network(rng, node_count):
    """Simulate a Bayesian network of binary nodes, of which every third is observed."""
    values = rng.binomial(1, 0.3, 2).tolist()
    for parents, table in generate_network(node_count).values():
        values.append(rng.binomial(1, table[tuple(values[parent] for parent in parents)]))
    return {f"n{node_index}": values[node_index] for node_index in range(2, node_count, 3)}
