"""Tests of hidden Markov models against sums over every state path. All data are simulated."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

from posteriori import Model, PosterioriError

Y = np.array([0.1, 2.3, np.nan, 1.7, -0.4, 0.9])
TRANSITION_MATRIX = np.array([[0.7, 0.3, 0.0], [0.1, 0.6, 0.3], [0.5, 0.0, 0.5]])
THREE_STATE_MODEL = (
    f"z[row] ~ Categorical({TRANSITION_MATRIX.tolist()}[prev(z, Categorical([0.2, 0.3, 0.5]))]); "
    "y ~ Normal([0, 2, 1][z], 0.8)"
)


def enumerate_paths(state_count, row_count):
    """Return every state path, with shape (state_count ** row_count, row_count)."""
    return np.array(list(product(range(state_count), repeat=row_count)))


def compute_path_likelihoods(y, mean, sd):
    """Return the normal likelihood of `y` under each path, skipping missing observations."""
    return np.nan_to_num(stats.norm.pdf(y, mean, sd), nan=1.0).prod(1)


def compute_three_state_joint(y):
    """Return every path of the three-state model and its joint density with `y`, for each initial state."""
    z = enumerate_paths(3, len(y) + 1)
    prior = np.array([0.2, 0.3, 0.5])[z[:, 0]] * TRANSITION_MATRIX[z[:, :-1], z[:, 1:]].prod(1)
    return z[:, 1:], prior * compute_path_likelihoods(y, np.array([0, 2, 1])[z[:, 1:]], 0.8)


@pytest.fixture(scope="module")
def three_state_fit():
    """Return the posterior, every state path, and the joint density of each path."""
    return Model.parse(THREE_STATE_MODEL).posterior({"y": Y}), *compute_three_state_joint(Y)


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("z", lambda z: z),
        ("z == 2", lambda z: z == 2),
        ("[5, -1, 3][z]", lambda z: np.array([5, -1, 3])[z]),
        ("z != prev(z, 1)", lambda z: np.diff(z, prepend=1) != 0),
        ("z[-1]", lambda z: z[:, -1]),
        ("z[4] * z[1] - z[2]", lambda z: z[:, 4] * z[:, 1] - z[:, 2]),
    ],
)
def test_moments_match_enumeration(three_state_fit, text, function):
    posterior, z, weights = three_state_fit
    mean = np.average(function(z), 0, weights)
    assert_allclose(posterior[text].mean(), mean, rtol=1e-10)
    assert_allclose(posterior[text].var(), np.average((function(z) - mean) ** 2, 0, weights), rtol=1e-9)


def test_evidence_probabilities_mode_and_draws_match_enumeration(three_state_fit):
    posterior, z, weights = three_state_fit
    assert posterior.method == "exact"
    assert_allclose(posterior.log_evidence, np.log(weights.sum()), rtol=1e-12)
    assert_allclose([posterior.prob("z == 1"), posterior["z"].pmf(1)], [np.average(z == 1, 0, weights)] * 2, rtol=1e-10)
    assert_allclose(posterior.prob("z[0] == z[5]"), np.average(z[:, 0] == z[:, 5], 0, weights), rtol=1e-10)
    assert_array_equal(posterior.map()["z"], z[weights.argmax()])
    sampled_paths = posterior.sample(20_000)["z"].astype(int)
    assert TRANSITION_MATRIX[sampled_paths[:, :-1], sampled_paths[:, 1:]].all()
    assert_allclose(sampled_paths.mean(0), np.average(z, 0, weights), atol=5 / np.sqrt(20_000))
    state_sum = posterior["sum(z)"]
    assert abs(state_sum.mean() - np.average(z.sum(1), 0, weights)) < 2 * state_sum.error * state_sum.std()


def test_forecast_matches_enumeration():
    posterior = Model.parse(THREE_STATE_MODEL).posterior({"y": Y[:4]})
    z, weights = compute_three_state_joint([*Y[:4], np.nan, np.nan])
    means = np.array([0, 2, 1])[z[:, -2:]]
    new_data = {"day": [5, 6]}
    assert_allclose(posterior.predict("z", new_data).pmf(2), np.average(z[:, -2:] == 2, 0, weights), rtol=1e-10)
    assert_allclose(
        posterior.predict("y", new_data).cdf(1), np.average(stats.norm.cdf(1, means, 0.8), 0, weights), rtol=1e-9
    )
    assert_allclose(
        posterior.predict("y", new_data).pdf(1), np.average(stats.norm.pdf(1, means, 0.8), 0, weights), rtol=1e-9
    )


def test_latent_transition_probability_matches_scipy_integral():
    model = Model.parse("p ~ Beta(3, 2); z[row] ~ Bernoulli([1 - p, p][prev(z, 0)]); y ~ Normal(2 * z, 0.8)")
    posterior = model.posterior(y=Y)
    z = enumerate_paths(2, len(Y))
    stay_counts = (np.diff(z, prepend=0) == 0).sum(1)
    likelihood = compute_path_likelihoods(Y, 2 * z, 0.8)

    def integrand(p):
        weights = stats.beta.pdf(p, 3, 2) * p**stay_counts * (1 - p) ** (len(Y) - stay_counts) * likelihood
        return np.array([weights.sum(), p * weights.sum(), *(weights @ z)])

    integrals = integrate.quad_vec(integrand, 0, 1, epsrel=1e-10)[0]
    assert_allclose(posterior.log_evidence, np.log(integrals[0]), rtol=1e-6)
    assert_allclose([posterior["p"].mean(), *posterior["z"].mean()], integrals[1:] / integrals[0], rtol=1e-5)


def test_second_order_switching_autoregression_with_outliers_matches_enumeration():
    y = np.nan_to_num(Y[:5], nan=1.0)
    posterior = Model.parse("""
        z[row] ~ Bernoulli(0.1 + 0.5 * prev(z, 0) + 0.3 * prev(prev(z, 0), 1))
        outlier[row] ~ Bernoulli(0.1)
        mu = 2 * z
        y ~ Normal(mu + 0.5 * prev(y - mu, 0.3), 0.8 + 2 * outlier)
    """).posterior(y=y)
    z, outlier = np.split(enumerate_paths(2, 10), 2, axis=1)

    def shift_rows(x, initial_value):
        return np.insert(x[:, :-1].astype(float), 0, initial_value, axis=1)

    state_probability = 0.1 + 0.5 * shift_rows(z, 0) + 0.3 * shift_rows(shift_rows(z, 0), 1)
    prior = stats.bernoulli.pmf(z, state_probability) * stats.bernoulli.pmf(outlier, 0.1)
    weights = prior.prod(1) * compute_path_likelihoods(y, 2 * z + 0.5 * shift_rows(y - 2 * z, 0.3), 0.8 + 2 * outlier)
    assert_allclose(posterior.log_evidence, np.log(weights.sum()), rtol=1e-12)
    assert_allclose(
        [posterior["z"].mean(), posterior["outlier"].mean()], np.average([z, outlier], 1, weights), rtol=1e-10
    )


def test_named_states_match_enumeration():
    posterior = Model.parse("""
        stays = {"sun": 0.8, "rain": 0.3}[prev(sky, "sun")]
        sky[row] ~ Categorical({"sun": stays, "rain": 1 - stays})
        umbrella ~ Bernoulli({"sun": 0.1, "rain": 0.9}[sky])
    """).posterior(umbrella=[1, 1, 0])
    z = enumerate_paths(2, 3)
    transition_probabilities = np.array([[0.8, 0.2], [0.3, 0.7]])[np.insert(z[:, :-1], 0, 0, axis=1), z]
    weights = (transition_probabilities * stats.bernoulli.pmf([1, 1, 0], 0.1 + 0.8 * z)).prod(1)
    assert_allclose(posterior.prob('sky == "rain"'), np.average(z, 0, weights), rtol=1e-10)
    assert list(posterior.map()["sky"]) == ["rain", "rain", "sun"]


def test_long_sequence_recovers_a_state_whose_probability_underflows():
    # A filter that did not work in log space would round the first state's probability to zero permanently.
    y = np.repeat([2.0, 0.0], [1000, 2000])
    posterior = Model.parse("z[row] ~ Bernoulli([0.01, 1][prev(z, 0)]); y ~ Normal(2 * z, 1)").posterior(y=y)
    assert posterior["z"].mean()[:2900].max() < 1e-50


def test_simulation_follows_the_transition_matrix():
    z = Model.parse(THREE_STATE_MODEL).simulate(20_000, {"day": range(3)})["z"].astype(int)
    counts = np.histogram2d(z[:, 1], z[:, 2], 3)[0]
    assert_allclose(counts / counts.sum(1, keepdims=True), TRANSITION_MATRIX, atol=0.03)


def test_impossible_data_and_unbounded_states_raise_errors():
    with pytest.raises(PosterioriError, match="impossible"):
        Model.parse("z[row] ~ Bernoulli([0.5, 1][prev(z, 0)]); k ~ Bernoulli(z)").posterior(k=[1, 0])
    with pytest.raises(PosterioriError, match="too many joint values"):
        Model.parse("n[row] ~ Poisson(1 + prev(n, 0)); y ~ Normal(n, 1)").posterior(y=Y)
